"""Signals, closed streams, special files and a corrupt cache cause no hang, orphan, traceback or temporary file."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress

import numpy as np
import psutil
import pytest

import dhbow
from tests.support.descriptor_files import read_directory_contents, write_numbered_clips
from tests.support.processes import DHBOW_COMMAND, ENVIRONMENT, run_process, start_process, wait_until
from tests.support.videos import render_recording


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_ended(processes):
    wait_until(lambda: not any(map(is_running, processes)), timeout=20)


@pytest.fixture(scope="module")
def job_directory(videos, tmp_path_factory):
    """Return a directory with a model, and synthetic videos that take several seconds to extract."""
    directory = tmp_path_factory.mktemp("job")
    dhbow.save_model(dhbow.train(dhbow.extract(videos, directory / "store"), dhbow.BoW(4)), directory / "model")
    (directory / "videos").mkdir()
    render_recording(directory / "videos/0.mp4", 0, ["walk", "wave"] * 4)
    for index in range(1, 40):
        shutil.copy(directory / "videos/0.mp4", directory / f"videos/{index}.mp4")
    return directory


@pytest.mark.parametrize(
    ("signal_number", "send_signal", "options"),
    [
        (signal.SIGTERM, os.kill, []),
        (signal.SIGTERM, os.killpg, ["--workers", "2"]),
        (signal.SIGINT, os.killpg, ["--workers", "2"]),
    ],
    ids=["SIGTERM", "SIGTERM to workers too", "Ctrl-C with workers"],
)
def test_interrupted_predict_leaves_no_process_or_file(job_directory, tmp_path, signal_number, send_signal, options):
    command = (*DHBOW_COMMAND, "predict", job_directory / "model", job_directory / "videos", *options)
    with start_process(*command, env=ENVIRONMENT | {"TMPDIR": str(tmp_path)}, stderr=subprocess.PIPE, text=True) as job:
        wait_until(lambda: list(tmp_path.glob("dhbow-*/clips/*/descriptors")))
        children = psutil.Process(job.pid).children(recursive=True)
        send_signal(job.pid, signal_number)
        messages = job.communicate(timeout=60)[1]
        wait_until_ended(children)
    assert job.returncode == 128 + signal_number
    assert [line for line in messages.splitlines() if line and not line.startswith("Dashboard: ")] == ["Stopped."]
    assert list(tmp_path.glob("dhbow-*")) == []


def test_ctrl_c_while_workers_start_prints_no_traceback(job_directory):
    with start_process(
        *DHBOW_COMMAND, "verify", job_directory / "store", "--workers", 2, stderr=subprocess.PIPE, text=True
    ) as job:
        wait_until(lambda: len(psutil.Process(job.pid).children()) >= 3)
        children = psutil.Process(job.pid).children()
        os.killpg(job.pid, signal.SIGINT)
        messages = job.communicate(timeout=60)[1]
        wait_until_ended(children)
    assert job.returncode == 130
    assert messages.split() == ["Stopped."]


def test_sigterm_leaves_only_the_parts_of_an_export(tmp_path, rng):
    clips = dhbow.Collection.from_arrays(rng.random((20_000, 50, 2), np.float32)).save(tmp_path / "store")
    dhbow.save_model(dhbow.HBoW(50, 4).fit(clips[:100]), tmp_path / "model")
    (tmp_path / "out").mkdir()
    with start_process(
        *DHBOW_COMMAND, "encode", tmp_path / "model", tmp_path / "store", tmp_path / "out/v.libsvm"
    ) as job:
        wait_until(lambda: list(tmp_path.glob("out/v.libsvm.work/*.0")))
        job.terminate()
        assert job.wait(60) == 143
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["v.libsvm.work"]
    assert not list(tmp_path.glob("out/*/*partial"))


def test_killed_import_leaves_no_process_and_resumes(tmp_path):
    content = write_numbered_clips(tmp_path / "one", [0]).joinpath("a/00.npy").read_bytes()
    (tmp_path / "in").mkdir()
    for index in range(17_000):
        (tmp_path / f"in/{index}.npy").write_bytes(content)
    command = (*DHBOW_COMMAND, "import", tmp_path / "in", tmp_path / "store")
    with start_process(*command, env=ENVIRONMENT | {"DASK_NUM_WORKERS": "2"}) as job:
        wait_until(lambda: list(tmp_path.glob("store/segment-*")))
        children = psutil.Process(job.pid).children(recursive=True)
        job.kill()
        assert len(children) >= 2
        wait_until_ended(children)
    assert "17000 (0 empty" in run_process(*command)
    assert {path.name for path in read_directory_contents(tmp_path / "store")} == {"zarr.json", "c.0", "0"}


@pytest.mark.parametrize("name", ["a.npy", "a.csv", "a.mp4"])
def test_named_pipe_is_reported(videos, tmp_path, name):
    is_video = name.endswith(".mp4")
    command = "extract" if is_video else "import"
    directory = (
        shutil.copytree(videos / "bow", tmp_path / "in")
        if is_video
        else write_numbered_clips(tmp_path / "in", range(3))
    )
    os.mkfifo(directory / name)
    messages = run_process(*DHBOW_COMMAND, command, directory, tmp_path / "store", status=1, timeout=60)
    assert re.search(f"{name}: .*named pipe", messages)
    assert len(dhbow.open_collection(tmp_path / "store")) == 3


@pytest.mark.parametrize("state", ["closed", "broken pipe"])
def test_job_survives_an_unusable_standard_error(clips, tmp_path, state):
    clips.save(tmp_path / "store")
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [*DHBOW_COMMAND, "evaluate", tmp_path / "store", "--out", tmp_path / "out", "--words=4", "--levels=1"]
    shell = ["sh", "-c", 'exec "$@" 2>&-', "sh"] if state == "closed" else []
    result = subprocess.run([*shell, *command], stdout=subprocess.PIPE, stderr=write_end, text=True)
    os.close(write_end)
    assert result.returncode == 0
    assert result.stdout.split()[0] == "encoder"


def test_corrupt_kernel_cache_is_compiled_again(tmp_path):
    (tmp_path / "table.csv").write_text("1.5,2.5\n")
    command = (*DHBOW_COMMAND, "import", tmp_path / "table.csv", tmp_path / "store", "--overwrite")
    environment = ENVIRONMENT | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    run_process(*command, env=environment)
    for pattern, content in (("*.nbi", b""), ("*.nbc", b"\x80\x05garbage")):
        paths = list((tmp_path / "cache").rglob(pattern))
        assert paths
        for path in paths:
            path.write_bytes(content)
        assert "1 x 2 float32" in run_process(*command, env=environment)
        assert all(path.stat().st_size > len(content) for path in paths)
    np.testing.assert_array_equal(dhbow.open_collection(tmp_path / "store")[0], [[1.5, 2.5]])
