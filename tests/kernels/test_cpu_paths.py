import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

from dhbow.kernels.core.cpu_dispatch import CPU_PATH, select_cpu_path

X86_TRIPLE = "x86_64-unknown-linux-gnu"
ARM_TRIPLE = "aarch64-unknown-linux-gnu"
AVX2 = "+avx,+avx2,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq"
AVX512_VNNI = f"{AVX512},+avx512vnni"
AVX_VNNI = f"{AVX2},+avxvnni"

requires_x86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="compiles for x86")


def run_cpu_script(cache_directory, *arguments, features=None):
    """Run other_cpu.py and return its output. If `features` is set, Numba compiles for an x86 CPU that has them."""
    environment = os.environ | ({"NUMBA_CACHE_DIR": str(cache_directory)} if cache_directory else {})
    if features is not None:
        environment |= {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.other_cpu", *arguments],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize(
    ("triple", "features", "path_name"),
    [
        (X86_TRIPLE, f"{AVX512_VNNI},+avxvnni", "avx512-vnni"),
        (X86_TRIPLE, f"{AVX_VNNI},-avx512vnni,-avx512bw", "avx-vnni"),
        (X86_TRIPLE, f"{AVX512},-avx512vnni", "avx512"),
        (X86_TRIPLE, f"{AVX2},+avx512f,-avx512bw", "avx2"),
        (X86_TRIPLE, "+avx,-avx2", "portable"),
        ("arm64-apple-darwin", "+dotprod", "arm-dotprod"),
        (ARM_TRIPLE, "+neon", "portable"),
    ],
)
def test_select_cpu_path_returns_fastest_supported_path(triple, features, path_name):
    assert select_cpu_path(triple, features).name == path_name


@requires_x86
@pytest.mark.parametrize(
    ("path_name", "features"),
    [("portable", "+sse2"), ("avx2", AVX2), ("avx512", AVX512), ("avx-vnni", AVX_VNNI), ("avx512-vnni", AVX512_VNNI)],
)
def test_x86_paths_match_reference(tmp_path, path_name, features):
    """Use the real instruction if this CPU has it. Otherwise, emulate VNNI."""
    host_features = get_host_cpu_features()
    if path_name == CPU_PATH.name:
        assert run_cpu_script(None, "search") == path_name  # with the kernels that other tests have compiled
    elif all(host_features.get(feature.removeprefix("+")) for feature in features.split(",")):
        assert run_cpu_script(tmp_path, "search", features=features) == path_name
    elif "vnni" in path_name:
        assert run_cpu_script(tmp_path, "search", X86_TRIPLE, features) == path_name
    else:
        pytest.skip(f"this CPU cannot run {path_name}")


@pytest.mark.parametrize(("path_name", "features"), [("portable", "+neon"), ("arm-dotprod", "+dotprod")])
def test_arm_paths_match_reference(tmp_path, path_name, features):
    """Run the Arm tile layouts on this CPU, with sdot emulated."""
    assert run_cpu_script(tmp_path, "search", ARM_TRIPLE, features) == path_name


@requires_x86
@pytest.mark.parametrize(
    ("features", "instruction", "register"),
    [
        (AVX512_VNNI, "vpdpbusd", "zmm"),
        (AVX_VNNI, "vpdpbusd", "ymm"),
        (AVX512, "vpmaddubsw", "zmm"),
        (AVX2, "vpmaddubsw", "ymm"),
    ],
)
def test_x86_paths_compile_to_expected_instruction(tmp_path, features, instruction, register):
    assembly = run_cpu_script(tmp_path, "compile", features=features)
    assert len(re.findall(rf"{instruction}\s.*%{register}", assembly)) >= 12
