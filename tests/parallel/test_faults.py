"""Killed processes, full disks and concurrent writers do not change the outputs.

The environment variable DHBOW_KILLS sets the number of times that a client is killed.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import dask
import numpy as np
import pytest
from dask.utils import key_split
from distributed import WorkerPlugin

import dhbow
from dhbow.parallel import worker_checks
from tests.support.commands import run_command
from tests.support.descriptor_files import read_directory_contents
from tests.support.processes import DHBOW_COMMAND, run_process, skip_unless_installed, start_process

COMMANDS_SCRIPT = Path(__file__).with_name("run_resumable_commands.py")


@pytest.fixture(scope="module")
def input_directory(stored_clips, tmp_path_factory):
    """Return a directory with the clips as LABEL/GROUP/NAME.npy."""
    directory = tmp_path_factory.mktemp("files")
    for info, descriptors in zip(stored_clips.infos, stored_clips, strict=True):
        group_directory = directory / f"{info.labels[0]}/{info.group}"
        group_directory.mkdir(parents=True, exist_ok=True)
        np.save(group_directory / info.name, descriptors)
    return directory


def read_files(directory):
    return {str(path): content for path, content in read_directory_contents(directory).items()}


def import_train_and_encode(input_directory, output_directory):
    """Run the job, and return the contents of its output files."""
    clips = dhbow.import_files(input_directory, output_directory / "store")
    model = dhbow.train(clips, dhbow.make_model(clips, n_words=64, n_levels=2, pca=20))
    dhbow.save_model(model, output_directory / "model")
    preprocessing = model[0][:-1]
    encoder = model[0][-1]
    encoder.transform_to(preprocessing.transform(clips), output_directory / "vectors")
    return read_files(output_directory)


def test_job_survives_a_killed_worker_in_each_stage(input_directory, tmp_path):
    marker_directory = tmp_path / "killed"
    marker_directory.mkdir()

    # A local class is pickled by value, so workers need not import this module.
    class KillOncePerStage(WorkerPlugin):
        """Kills the first worker that finishes a task of each stage, before it reports the result."""

        def transition(self, key, start, finish, **_):
            stage = key_split(key)
            is_auxiliary = stage.startswith(("_", "blocks", "startup")) or stage.endswith(
                ("settings", "combine", "pool_finish")
            )
            if start != "executing" or is_auxiliary:
                return
            try:
                (marker_directory / stage).touch(exist_ok=False)
            except FileExistsError:
                return
            os._exit(1)

    expected = import_train_and_encode(input_directory, tmp_path / "uninterrupted")
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "8s"}), dhbow.cluster(workers=2) as client:
        client.register_plugin(KillOncePerStage())
        assert import_train_and_encode(input_directory, tmp_path / "interrupted") == expected
    assert {path.name for path in marker_directory.iterdir()} >= {
        "import",
        "pca",
        "level_1_pool",
        "level_1_sample",
        "level_1_stream",
        "level_1_stream_fit",
        "level_2_codes",
        "level_2_sample",
        "encode",
        "encode_finish",
    }


def run_commands_script(input_directory, working_directory, kill_after_seconds=None):
    """Run the script until it ends or is killed, and return its duration without the imports."""
    working_directory.mkdir(exist_ok=True)
    command = (sys.executable, COMMANDS_SCRIPT, input_directory)
    with start_process(*command, cwd=working_directory, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        start_time = time.monotonic()
        if kill_after_seconds is None:
            job.communicate()
            assert job.returncode == 0
        else:
            time.sleep(kill_after_seconds)
        return time.monotonic() - start_time


def read_reproducible_outputs(directory):
    files = read_files(directory)
    # The two report files contain durations.
    report = json.loads(files.pop("results/results.json"))
    del files["results/report.html"]
    # Replaced vectors have different chunk keys from new ones, so they are compared by value.
    vectors, clip_names = dhbow.load_vectors(directory / "vectors")
    return {
        "files": {path: content for path, content in files.items() if not path.startswith("vectors/")},
        "metrics": [result["metrics"] for result in report["results"]],
        "vector_file_count": sum(path.startswith("vectors/") for path in files),
        "vectors": vectors.tobytes(),
        "clip_names": clip_names,
    }


def assert_committed_outputs_match(directory, expected):
    """Assert that each output either cannot be opened, or is complete."""
    for name in ("store", "model", "vectors"):
        try:
            assert dhbow.verify(directory / name) == []
        except dhbow.StorageError:
            continue
        if name == "vectors":
            assert dhbow.load_vectors(directory / name)[0].tobytes() == expected["vectors"]
        files = read_files(directory)
        assert all(files[path] == content for path, content in expected["files"].items() if path.startswith(name))


def test_job_resumes_after_its_client_is_killed(input_directory, tmp_path, rng):
    run_commands_script(input_directory, tmp_path / "warmup")  # compiles the kernels
    duration = run_commands_script(input_directory, tmp_path / "uninterrupted")
    expected = read_reproducible_outputs(tmp_path / "uninterrupted")
    n_kills = int(os.environ.get("DHBOW_KILLS", "3"))
    for index in range(n_kills):
        directory = tmp_path / str(index)
        # Stratified times, biased toward the short commands at the start.
        duration_fraction = ((index + rng.random()) / n_kills) ** 1.5
        run_commands_script(input_directory, directory, kill_after_seconds=duration * duration_fraction)
        assert_committed_outputs_match(directory, expected)
        run_commands_script(input_directory, directory)
        assert read_reproducible_outputs(directory) == expected


def test_import_resumes_after_the_disk_fills_up(input_directory, tmp_path):
    skip_unless_installed("unshare", "mount", root=True)
    disk = tmp_path / "disk"
    disk.mkdir()
    # The free-space check passes, as if another program filled the disk after it.
    program = (
        "from dhbow.cli.main import main; from dhbow.filesystem import preflight; "
        "preflight.get_free_bytes = lambda _: 2**60; main()"
    )
    import_command = f"{sys.executable} -c '{program}' import {input_directory} {disk}/store"
    script = f"""
        mount -t tmpfs -o size=25m none {disk}
        {import_command}
        {sys.executable} -m dhbow info {disk}/store
        mount -o remount,size=99m {disk}
        {import_command} && cp -r {disk}/store {tmp_path}/resumed
    """
    output = run_process("unshare", "--mount", "sh", "-c", script)
    assert "No space left" in output
    assert re.search(f"{disk}/store is (unfinished|incomplete)", output)
    assert "Traceback" not in output
    dhbow.import_files(input_directory, tmp_path / "uninterrupted")
    assert read_directory_contents(tmp_path / "resumed") == read_directory_contents(tmp_path / "uninterrupted")


def test_concurrent_appends_lose_no_clips(input_directory, tmp_path):
    store = tmp_path / "store"
    commands = [[*DHBOW_COMMAND, "import", input_directory / label, store, "--append"] for label in "01"]
    with start_process(*commands[0]) as first_job, start_process(*commands[1]) as second_job:
        statuses = [first_job.wait(), second_job.wait()]
    failed_commands = [command for command, status in zip(commands, statuses, strict=True) if status != 0]
    assert len(dhbow.open_collection(store)) == 16 * (2 - len(failed_commands))
    for command in failed_commands:
        run_process(*command)
    assert len(dhbow.open_collection(store)) == 32
    assert dhbow.verify(store) == []


def test_verify_names_each_corrupt_clip(clips, tmp_path):
    store = tmp_path / "store"
    dhbow.BoW(4).fit(clips).transform_to(clips.save(store, chunk_rows=100), tmp_path / "vectors")
    assert run_command("verify", store).output == f"{store} is valid.\n"

    def find_chunk(index):
        return next(store.glob(f"*/descriptors/c/{index}/0"))

    last_chunk_index = clips.n_rows // 100
    find_chunk(0).write_bytes(find_chunk(1).read_bytes())
    find_chunk(last_chunk_index).unlink()
    stops = np.cumsum(clips.sizes)
    starts = stops - clips.sizes
    is_corrupt = (starts < 100) | (stops > last_chunk_index * 100)
    problems = dhbow.verify(store)
    assert [problem.split("'")[1] for problem in problems] == clips.names[is_corrupt].tolist()
    assert re.search("stored|hash", problems[0])
    assert "missing" in problems[-1]

    (tmp_path / "vectors/c/0/0").write_bytes(b"x")
    result = run_command("verify", tmp_path / "vectors", status=1)
    assert "vectors/c/0/0" in result.stdout
    assert re.search("size|bytes", result.stdout.partition("vectors/c/0/0")[2])


def test_performance_report_replaces_only_a_previous_report(clips, tmp_path):
    clips.save(tmp_path / "store")
    report_path = tmp_path / "reports/report.html"
    with dhbow.cluster(workers=1) as client:
        command = ("verify", tmp_path / "store", "--scheduler", client.scheduler.address, "--performance-report")
        for _ in range(2):
            run_command(*command, report_path)
            assert "Dask Performance Report" in report_path.read_text("utf-8")
        report_path.write_text("user data")
        for path in (report_path, report_path.parent):
            message = run_command(*command, path, status=1).stderr
            assert f"{path} " in message
            assert "performance report" in message
        assert report_path.read_text() == "user data"
        assert "--performance-report must be a local file" in run_command(*command, "memory://a", status=1).stderr


def test_version_check_names_the_mismatched_worker(clips, tmp_path, monkeypatch):
    clips.save(tmp_path / "store")
    versions = worker_checks.get_versions()
    monkeypatch.setattr(worker_checks, "get_versions", lambda: versions | {"numba": "0.1.0"})
    with dhbow.cluster(workers=1) as client:
        (worker,) = client.nthreads()
        message = run_command("verify", tmp_path / "store", "--scheduler", client.scheduler.address, status=1).stderr
    assert f"Worker {worker} has numba {versions['numba']}, but this client has numba 0.1.0" in message
