"""Failure of each file-system call of each writing job in turn, in the manner of SQLite's I/O error tests."""

import io
import json
import re
from itertools import count

import dask
import numpy as np
import pytest
from scipy.sparse import csr_array

import dhbow
from tests.support.fault_injection import FaultInjector, LocalVolume, RemoteVolume

USER_FILES = {"notes.txt": b"beside", "out/segment-1.mp4": b"inside", "out/data/a.partial": b"below", "out1/c/0": b"x"}


class DistinctFaultInjector(FaultInjector):
    """An injector that chooses no call on a clip table's columns other than `name`, which would repeat its cases."""

    def call(self, description, function):
        is_repeated = re.search(r"/table-[\w-]+/(?!name\b|zarr\.json)\w", str(description))
        if is_repeated and not (self.mode == "crash" and self.has_failed):
            return function()
        return super().call(description, function)


def write_inputs(directory, values):
    for value in values:
        (directory / "ab"[value % 2]).mkdir(parents=True, exist_ok=True)
        np.save(directory / "ab"[value % 2] / f"{value}.npy", np.full((2, 3), value, np.float32))
    return directory


def read_store(url, _):
    clips = dhbow.open_collection(url)
    return clips.names.tolist(), clips.labels.tolist(), clips.get_rows().read().tolist()


def read_vectors(url, _):
    vectors, names = dhbow.load_vectors(url)
    return names, csr_array(vectors).toarray().tolist()


def read_npz(_, files):
    arrays = np.load(io.BytesIO(files["out.npz"]))
    return arrays["names"].tolist(), arrays["vectors"].tolist()


def read_npy(_, files):
    names = json.loads(files["out.npy.json"])["names"] if "out.npy.json" in files else "no index"
    return names, np.load(io.BytesIO(files["out.npy"])).tolist()


class Scenario:
    """A job that creates or replaces an output on `volume`. `name` is one of `SCENARIOS`."""

    def __init__(self, name, tmp_path, volume):
        self.name = name
        self.volume = volume
        extension = name.rpartition(" ")[2] if name.endswith((".npy", ".npz", ".parquet")) else ""
        self.url = f"{volume.url}/out{extension}"
        self.old_inputs = write_inputs(tmp_path / "old", [0, 1])
        self.new_inputs = write_inputs(tmp_path / "new", [2, 3])
        self.annotation_file = tmp_path / "labels.csv"
        self.annotation_file.write_text("file,label\n0,changed\n")
        self.clips = dhbow.import_files([self.old_inputs, self.new_inputs], f"{volume.url}/source")
        readers = {"": read_vectors, ".parquet": read_vectors, ".npy": read_npy, ".npz": read_npz}
        self.reader = readers[extension] if name.startswith("encode") else read_store

    def encode_clips(self, clips, words, is_sparse):
        encoder = dhbow.BoW(codebooks=np.float32(words)[:, None].repeat(3, 1), sparse_output=is_sparse)
        encoder.fit(clips).transform_to(clips, self.url, overwrite=True)

    def write_initial_files(self):
        if self.name.startswith("encode") and self.name != "encode":
            self.encode_clips(self.clips[:3], [0, 2], "sparse to" in self.name)
        elif self.name not in ("import", "encode"):
            dhbow.import_files(self.old_inputs, self.url)
        is_new = self.name in ("import", "encode")
        self.volume.write_files({name: data for name, data in USER_FILES.items() if not (is_new and "out/" in name)})

    def run_job(self, is_retry=False):
        if self.name.startswith("encode"):
            self.encode_clips(self.clips, [3, 1, 0], "to sparse" in self.name)
        elif self.name == "label":
            dhbow.relabel(self.url, self.annotation_file)
        else:
            overwrite = self.name == "overwrite" or (self.name == "import" and is_retry)
            dhbow.import_files(self.new_inputs, self.url, append=self.name == "append", overwrite=overwrite)

    def read_output(self):
        try:
            return self.reader(self.url, self.volume.read_files())
        except dhbow.StorageError as error:
            is_absent = re.search("/out (does not exist|is unfinished|is not a dhbow)", str(error))
            return "absent" if is_absent and self.name in ("import", "encode") else error


SCENARIOS = [
    "import",
    "append",
    "overwrite",
    "label",
    "encode",
    "encode dense to dense",
    "encode dense to sparse",
    "encode sparse to sparse",
    "encode .npz",
    "encode .npy",
    "encode .parquet",
]
FAULTS = [
    (LocalVolume, "once"),
    (LocalVolume, "crash"),
    (RemoteVolume, "once"),
    (RemoteVolume, "crash"),
    (RemoteVolume, "lost response"),
]


@pytest.mark.parametrize(("volume_class", "mode"), FAULTS)
@pytest.mark.parametrize("name", SCENARIOS)
def test_job_leaves_the_old_or_the_new_output_after_any_fault(tmp_path, name, volume_class, mode):
    volume = volume_class(tmp_path)
    scenario = Scenario(name, tmp_path, volume)
    scenario.write_initial_files()
    initial_files = volume.read_files()
    other_files = {
        path: data for path, data in initial_files.items() if path in USER_FILES or path.startswith("source/")
    }
    old_output = scenario.read_output()
    scenario.run_job()
    new_output = scenario.read_output()
    n_final_files = len(volume.read_files())
    assert old_output != new_output

    outputs = []
    for fault_index in count():
        volume.clear()
        volume.write_files(initial_files)
        injector = DistinctFaultInjector(fault_index, mode)
        allowed_outputs = [new_output]
        with dask.config.set(scheduler="sync"), volume.inject_faults(injector):
            try:
                scenario.run_job()
            except OSError, dhbow.DhbowError:
                allowed_outputs.append(old_output)
        if not injector.has_failed:
            break
        if name == "encode .npy" and mode == "crash":
            # Two files cannot be renamed atomically. The names are then absent, and never those of the other version.
            allowed_outputs += [("no index", vectors) for _, vectors in allowed_outputs]
        failed_call = injector.calls[fault_index]
        outputs.append(scenario.read_output())
        assert outputs[-1] in allowed_outputs, failed_call
        assert other_files.items() <= volume.read_files().items(), failed_call

        scenario.run_job(is_retry=True)
        files = volume.read_files()
        assert (scenario.read_output(), len(files)) == (new_output, n_final_files), (failed_call, sorted(files))
        assert other_files.items() <= files.items(), failed_call
    assert old_output in outputs
    assert new_output in outputs


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in ("import", "encode")])
def test_job_syncs_the_new_output_before_modifying_the_old_one(tmp_path, name):
    volume = LocalVolume(tmp_path)
    scenario = Scenario(name, tmp_path, volume)
    scenario.write_initial_files()
    old_files = volume.read_files()
    injector = FaultInjector()
    with volume.inject_faults(injector):
        scenario.run_job()
    old_paths = {f"{volume.url}/{path}" for path in old_files}
    new_paths = {f"{volume.url}/{path}" for path, data in volume.read_files().items() if old_files.get(path) != data}

    synced_paths = set()
    unsynced_directories = set()
    written_paths = set()
    for call, *paths in injector.calls:
        destroys_old_file = call in ("replace", "unlink") and paths[-1] in old_paths
        if destroys_old_file:
            required_paths = (written_paths & new_paths) | ({paths[0]} if call == "replace" else set())
            assert required_paths <= synced_paths, (call, paths)
            assert call == "replace" or not unsynced_directories, (call, paths)
        if call == "fsync":
            synced_paths.add(paths[0])
            unsynced_directories.discard(paths[0])
        elif call == "replace":
            source, destination = paths
            written_paths.add(destination)
            if source in synced_paths:
                synced_paths.add(destination)
            else:
                synced_paths.discard(destination)
            synced_paths.discard(source)
            if destination in new_paths:
                unsynced_directories.add(destination.rpartition("/")[0])
    assert new_paths
    assert new_paths <= synced_paths
    assert not unsynced_directories
