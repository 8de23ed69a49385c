"""Compare importing synthetic descriptor files with a bare read of them, and with another checkout of dhbow.

python jobs/benchmarks/descriptor_files.py [--before CHECKOUT] [--scale FRACTION]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
from scipy.io import loadmat, savemat

N_RUNS = 3
N_SMALL_FILES = 2000
N_LARGE_FILES = 64
STIP_HEADER = "point-type y-norm x-norm t-norm y x t sigma2 tau2 dscr-hog(72) dscr-hof(90)"

type Writer = Callable[[Path, np.ndarray], None]


def write_text(path: Path, rows: np.ndarray, value_format: str, delimiter: str, header: str = "") -> None:
    np.savetxt(path, rows, value_format, delimiter, header=header)


def write_trajectories(path: Path, rows: np.ndarray) -> None:
    write_text(path, np.column_stack([np.arange(len(rows)), rows]), "%.7f", "\t")


def write_named_rows(path: Path, rows: np.ndarray) -> None:
    """Write a table as R's write.csv does, with quoted row names."""
    lines = [",".join(['""', *(f'"V{index + 1}"' for index in range(rows.shape[1]))])]
    lines += [",".join([f'"{index + 1}"', *(f"{value:.7g}" for value in row)]) for index, row in enumerate(rows)]
    path.write_text("\n".join(lines) + "\n")


def write_hdf5(path: Path, rows: np.ndarray) -> None:
    with h5py.File(path, "w") as file:
        file["descriptors"] = rows


def write_matlab(path: Path, rows: np.ndarray) -> None:
    savemat(path, {"descriptors": rows.T})


def write_matlab_sift(path: Path, rows: np.ndarray) -> None:
    savemat(path, {"descriptors": (255 * rows.T).astype(np.uint8)}, do_compression=True)


def read_hdf5(path: Path) -> None:
    with h5py.File(path, "r") as file:
        file["descriptors"][:]


# By name: the extension, the writer, the number of files, the shape of each, and the bare reader if there is one.
CASES: dict[str, tuple[str, Writer, int, tuple[int, int], Callable[[Path], object] | None]] = {
    "STIP": (
        ".txt",
        partial(write_text, value_format="%g", delimiter=" ", header=STIP_HEADER),
        N_LARGE_FILES,
        (2000, 171),
        None,
    ),
    "trajectories": (".txt", write_trajectories, N_LARGE_FILES, (800, 435), None),
    "CSV": (".csv", partial(write_text, value_format="%.7g", delimiter=","), N_LARGE_FILES, (2500, 128), None),
    "CSV, small": (".csv", partial(write_text, value_format="%.7g", delimiter=","), N_SMALL_FILES, (50, 128), None),
    "CSV with row names": (".csv", write_named_rows, N_LARGE_FILES // 8, (2500, 128), None),
    ".npy, small": (".npy", np.save, N_SMALL_FILES, (50, 128), None),
    ".h5, small": (".h5", write_hdf5, N_SMALL_FILES, (50, 128), read_hdf5),
    ".mat, small": (".mat", write_matlab, N_SMALL_FILES, (50, 128), loadmat),
    ".mat, small, compressed uint8": (".mat", write_matlab_sift, N_SMALL_FILES, (50, 128), loadmat),
}


def measure_seconds(workload: Callable[[], object]) -> tuple[float, float]:
    """Return the wall time and the CPU time of one call."""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    workload()
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def serve_measurements() -> None:
    """Print the times to import each directory that standard input names, with the dhbow on the module path."""
    import dhbow

    for line in sys.stdin:
        directory = Path(line.strip())
        layout = "columns" if next(directory.iterdir()).suffix == ".mat" else None
        with TemporaryDirectory() as output_directory:
            timing = measure_seconds(
                partial(dhbow.import_files, directory, Path(output_directory, "store"), layout=layout)
            )
        print(json.dumps(timing), flush=True)


def start_importer(checkout: Path) -> subprocess.Popen[str]:
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    command = [sys.executable, __file__, "--serve"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def measure_import(importer: subprocess.Popen[str], directory: Path) -> tuple[float, float]:
    print(directory, file=importer.stdin, flush=True)
    return tuple(json.loads(importer.stdout.readline()))


def read_files(read: Callable[[Path], object], paths: list[Path]) -> None:
    for path in paths:
        read(path)


def format_ratios(timing: tuple[float, float], reference: tuple[float, float] | None) -> str:
    return "" if reference is None else f"{timing[0] / reference[0]:.2f} ({timing[1] / reference[1]:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", type=Path, help="checkout of an earlier version to compare with")
    parser.add_argument("--scale", type=float, default=1, help="fraction of the number of files")
    parser.add_argument("--only", default="", help="text that a case's name must contain")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve_measurements()
        return

    checkouts = {"current": Path(__file__).parents[2], "before": arguments.before}
    importers = {version: start_importer(checkout) for version, checkout in checkouts.items() if checkout}
    print("Ratios are of wall time, and in parentheses of CPU time.\n")
    print("| files | count | import, s | import / before | import / bare read |\n|---|---|---|---|---|")
    for name, (extension, write, n_files, shape, read) in CASES.items():
        if arguments.only not in name:
            continue
        with TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            paths = [directory / f"{index}{extension}" for index in range(max(round(n_files * arguments.scale), 1))]
            write(paths[0], np.random.default_rng(0).random(shape, np.float32))
            for path in paths[1:]:
                path.write_bytes(paths[0].read_bytes())
            measurements = {
                version: partial(measure_import, importer, directory) for version, importer in importers.items()
            }
            if read:
                measurements["bare"] = partial(measure_seconds, partial(read_files, read, paths))
            # The contenders take turns, so that a change in the machine's load affects all of them.
            runs = [[measure() for measure in measurements.values()] for _ in range(N_RUNS)]
        timings = dict(zip(measurements, np.min(runs, axis=0), strict=True))
        timing = timings["current"]
        ratios = (format_ratios(timing, timings.get(reference)) for reference in ("before", "bare"))
        print("|", " | ".join([name, str(len(paths)), f"{timing[0]:.2f}", *ratios]), "|", flush=True)
    for importer in importers.values():
        importer.communicate()


if __name__ == "__main__":
    main()
