"""Stores, models and results on SeaweedFS's S3 server, without a shared file system."""

import json
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

import dhbow
from tests.support.processes import (
    DHBOW_COMMAND,
    ENVIRONMENT,
    TRAIN_OPTIONS,
    create_hosts,
    run_process,
    skip_unless_installed,
    start_process,
    train_expected_model,
    wait_until,
    write_synthetic_store,
)

JOB_SCRIPT = Path(__file__).with_name("run_s3_job.py")
S3_ADDRESS = "127.0.0.1:8333"  # within the test's network namespace
S3_ENVIRONMENT = ENVIRONMENT | {
    "AWS_ENDPOINT_URL": f"http://{S3_ADDRESS}",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "only-a-test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def write_input_files(directory):
    """Write six clips to in/first and four to in/second, and annotation files for the first six and for all ten."""
    annotation_lines = ["file,label,group"]
    for index, descriptors in enumerate(write_synthetic_store(directory / "store", 10)):
        subdirectory = directory / "in" / ("first" if index < 6 else "second")
        subdirectory.mkdir(parents=True, exist_ok=True)
        np.save(subdirectory / f"c{index}", descriptors)
        annotation_lines.append(f"c{index},{index % 3},{index % 4}")
    (directory / "first.csv").write_text("\n".join(annotation_lines[:7]))
    (directory / "all.csv").write_text("\n".join(annotation_lines))


def run_job_on_s3(directory):
    server_directory = directory / "weed"
    server_directory.mkdir()
    server_options = [
        f"-dir={server_directory}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-volume.max=50",
        "-master.volumeSizeLimitMB=64",
        f"-filer.localSocket={directory}/f",
        f"-s3.localSocket={directory}/s",
    ]
    with create_hosts(1) as (host,):
        server_command = [*host.command_prefix, "weed", "server", "-s3", *server_options]
        with start_process(*server_command, env=S3_ENVIRONMENT, cwd=server_directory):
            wait_until(lambda: S3_ADDRESS in host.list_listening_addresses())
            job_command = [*host.command_prefix, sys.executable, JOB_SCRIPT, *TRAIN_OPTIONS]
            run_process(*job_command, env=S3_ENVIRONMENT, cwd=directory)


def test_job_on_s3_matches_local_job(tmp_path):
    skip_unless_installed("weed")
    write_input_files(tmp_path)
    run_job_on_s3(tmp_path)

    input_directories = [tmp_path / "in/first", tmp_path / "in/second"]
    local_clips = dhbow.import_files(input_directories, tmp_path / "local", manifest=tmp_path / "all.csv")
    assert (tmp_path / "model").read_bytes() == train_expected_model(tmp_path / "local", tmp_path / "expected")
    expected_vectors = dhbow.load_model(tmp_path / "model")[0].transform(local_clips)
    np.testing.assert_array_equal(np.load(tmp_path / "vectors.npy"), expected_vectors)
    np.testing.assert_array_equal(np.load(tmp_path / "vectors.npz")["vectors"], expected_vectors)

    observations = json.loads((tmp_path / "observations.json").read_text())
    assert observations["keys"] == [
        "bucket/model",
        "bucket/results/predictions.csv",
        "bucket/results/repeat.toml",
        "bucket/results/report.html",
        "bucket/results/results.json",
        "bucket/store/zarr.json",
        "bucket/vectors.npz",
        "bucket/vectors/c/0/0",
        "bucket/vectors/zarr.json",
    ]
    assert observations["valid_store_problems"] == []
    assert "another job" in observations["lost_lock_error"].lower()
    # A replaced output uses the other chunk key separator.
    chunk_keys = {"run1/v.zarr": "c/0/0", "run[1]/v.zarr": "c.0.0", "v1.zarr": "c/0/0", "v?.zarr": "c.0.0"}
    assert observations["glob_keys"] == [
        f"globs/{name}/{key}" for name, chunk_key in chunk_keys.items() for key in (chunk_key, "zarr.json")
    ]
    assert "'c0'" in observations["corrupt_store_problems"][0]
    assert "s3://bucket/store/segment-" in observations["corrupt_store_problems"][0]


@pytest.mark.parametrize(("has_keys", "cause"), [(False, "credentials"), (True, "connect")])
def test_s3_failure_is_reported_in_one_line(tmp_path, has_keys, cause):
    np.save(tmp_path / "clip.npy", np.ones((2, 3)))
    environment = {name: value for name, value in S3_ENVIRONMENT.items() if has_keys or "ACCESS_KEY" not in name}
    environment |= {"AWS_MAX_ATTEMPTS": "1", "HOME": str(tmp_path)}
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))  # the socket never listens, so connections fail
        environment["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{endpoint.getsockname()[1]}"
        command = (*DHBOW_COMMAND, "import", tmp_path / "clip.npy", "s3://bucket/store")
        (line,) = run_process(*command, env=environment, status=1).splitlines()
    assert line.lower().startswith("error: cannot write s3://bucket/")
    assert cause in line
