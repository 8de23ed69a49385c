"""Outputs on an FTP server, which has real directories and a password in its URLs."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np

import dhbow
from tests.support.commands import run_command
from tests.support.descriptor_files import read_directory_contents
from tests.support.processes import start_process


def read_server_address(server):
    """Return the address that pyftpdlib logs at startup."""
    for line in server.stderr:
        if match := re.search(r"127\.0\.0\.1:\d+", line):
            return match[0]
    raise AssertionError("The FTP server exited without logging its address.")


@contextmanager
def start_ftp_server(directory):
    """Yield the URL of a server of `directory`."""
    command = (sys.executable, "-m", "pyftpdlib", "-i", "127.0.0.1", "-p", 0, "-w", "-u", "anna", "-P", "hunter2")
    with start_process(*command, cwd=directory, stderr=subprocess.PIPE, text=True) as server:
        address = read_server_address(server)
        threading.Thread(target=server.stderr.read, daemon=True).start()  # a full pipe would block the server
        yield f"ftp://anna:hunter2@{address}"


def test_ftp_receives_a_file_of_many_parts(clips, tmp_path, monkeypatch):
    monkeypatch.setattr("dhbow.encoders.blocks._MAX_GROUP_CLIPS", 4)
    encoder = dhbow.VLAD(4, random_state=0).fit(clips)
    with start_ftp_server(tmp_path) as root:
        encoder.transform_to(clips, f"{root}/vectors.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "vectors.npy"), encoder.transform(clips))


def test_ftp_outputs_are_complete_and_contain_no_password(clips, tmp_path):
    options = ("--encoder", "bow", "--words", 4)
    with start_ftp_server(tmp_path) as root:
        clips.save(f"{root}/store")
        results = [run_command("train", f"{root}/store", f"{root}/model", *options)]
        for _ in range(2):
            results.append(run_command("encode", f"{root}/model", f"{root}/store", f"{root}/vectors", "--overwrite"))
            results.append(
                run_command("evaluate", f"{root}/store", "--out", f"{root}/results", "--overwrite", *options)
            )
    files = {
        str(path): content
        for path, content in read_directory_contents(tmp_path).items()
        if not re.search("(segment|table)-", str(path))
    }
    result_names = [f"results/{name}" for name in ("predictions.csv", "repeat.toml", "report.html", "results.json")]
    assert sorted(files) == ["model", *result_names, "store/zarr.json", "vectors/c.0.0", "vectors/zarr.json"]
    assert not any(b"hunter2" in content for content in files.values())
    assert not any("hunter2" in result.output for result in results)
    expected = dhbow.load_model(tmp_path / "model")[0].transform(clips)
    np.testing.assert_array_equal(dhbow.load_vectors(tmp_path / "vectors")[0], expected)
