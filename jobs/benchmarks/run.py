"""Compare the speed of dhbow and reference libraries on the descriptors of a store, and print Markdown tables.

    python jobs/benchmarks/run.py STORE [SUITE ...] [--threads 1 2] [--hold avx2]

The benchmarks require the `bench` extra and an otherwise idle machine.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from llvmlite.binding import get_host_cpu_features, get_host_cpu_name

type Environment = dict[str, str]

DEFAULT_SUITES = (
    "transform",
    "nearest",
    "blas",
    "peak",
    "kmeans",
    "stream",
    "fit",
    "huge",
    "startup",
    "fisher",
    "mixture",
    "vlad",
    "chi2",
    "fast-bow",
    "recall",
    "fast-hbow",
    "grow",
    "text",
    "svm",
)
SYNTHETIC_STORE_SUITES = ("workers", "whole-job")  # require a store from scale.py
VIDEO_SUITES = ("extraction", "matrix")  # require --videos
ALL_SUITES = DEFAULT_SUITES + SYNTHETIC_STORE_SUITES + VIDEO_SUITES

MEASURE_SCRIPT = Path(__file__).with_name("measure.py")
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "DASK_NUM_WORKERS")
# The CPU feature that each OpenBLAS kernel requires.
BLAS_KERNEL_FEATURES = {"Haswell": "avx2", "SkylakeX": "avx512vl"}


class InstructionSet(NamedTuple):
    """Name one x86 instruction set as Numba, OpenBLAS and faiss each identify it."""

    numba_cpu_name: str
    numba_cpu_features: str
    openblas_kernel: str
    faiss_simd_level: str

    def to_environment(self) -> Environment:
        """Return the environment variables that restrict all three libraries to this instruction set."""
        return {
            "NUMBA_CPU_NAME": self.numba_cpu_name,
            "NUMBA_CPU_FEATURES": self.numba_cpu_features,
            "OPENBLAS_CORETYPE": self.openblas_kernel,
            "FAISS_SIMD_LEVEL": self.faiss_simd_level,
        }


INSTRUCTION_SETS = {
    "avx2": InstructionSet("haswell", "+avx,+avx2,+fma,+bmi,+bmi2,+f16c", "Haswell", "AVX2"),
    "avx": InstructionSet("sandybridge", "+avx", "Sandybridge", "NONE"),
    "sse": InstructionSet("nehalem", "+sse4.2", "Nehalem", "NONE"),
}


def run_measure_script(environment: Environment, *arguments: str, stdout: int | None = None) -> str:
    """Run measure.py with the additional variables in `environment`, and return its stdout if that is piped.

    Libraries fix their thread count and BLAS kernel at import, so each configuration needs a new process.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS")}
    command = [sys.executable, str(MEASURE_SCRIPT), *arguments]
    return subprocess.run(command, env=inherited | environment, check=True, text=True, stdout=stdout).stdout


def select_fastest_blas_kernel(environment: Environment) -> Environment:
    """Time faiss with each OpenBLAS kernel that the CPU supports, and return the variables that select the fastest.

    The OpenBLAS that faiss bundles does not recognize recent CPUs, so its default kernel can be slow.
    """
    cpu_features = get_host_cpu_features()
    candidates: list[Environment] = [{}]
    for kernel_name, required_feature in BLAS_KERNEL_FEATURES.items():
        if cpu_features.get(required_feature):
            candidates.append({"OPENBLAS_CORETYPE": kernel_name})
    durations = [
        float(run_measure_script(environment | candidate, "probe", stdout=subprocess.PIPE)) for candidate in candidates
    ]
    return candidates[durations.index(min(durations))]


def parse_arguments() -> argparse.Namespace:
    """Parse and validate the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", help="store of real descriptors")
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(ALL_SUITES)} (default: all except the last four)",
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="thread counts to measure")
    parser.add_argument("--hold", choices=INSTRUCTION_SETS, help="restrict all libraries to this x86 instruction set")
    parser.add_argument("--videos", default="", metavar="DIR", help="real 320 x 240 videos of at least 4 s each")
    parser.add_argument(
        "--only",
        default="",
        metavar="REGEX",
        help="run only the rows whose 'input: operation: interface' (matrix) or options (whole-job) match",
    )
    arguments = parser.parse_args()
    for suite in arguments.suites:
        if suite not in ALL_SUITES:
            parser.error(f"unknown suite {suite!r}; expected one of {', '.join(ALL_SUITES)}")
        if suite in VIDEO_SUITES and not arguments.videos:
            parser.error(f"suite {suite!r} requires --videos")
    return arguments


def main() -> None:
    """Run the requested suites once per thread count."""
    arguments = parse_arguments()
    suites = arguments.suites or DEFAULT_SUITES
    for n_threads in arguments.threads:
        environment = dict.fromkeys(THREAD_COUNT_VARIABLES, str(n_threads))
        if arguments.hold:
            environment |= INSTRUCTION_SETS[arguments.hold].to_environment()
        else:
            environment |= select_fastest_blas_kernel(environment)
        print(f"## {get_host_cpu_name()}, threads: {n_threads}\n", flush=True)
        run_measure_script(environment, arguments.store, arguments.videos, arguments.only, *suites)


if __name__ == "__main__":
    main()
