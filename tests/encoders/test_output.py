"""Selection of an output's format, resuming of every output, and outputs that workers cannot access."""

import errno
import shutil
import threading
from pathlib import Path

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster
from scipy.sparse import csr_array
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer

import dhbow
from dhbow.encoders import blocks, output_parts
from dhbow.filesystem import zarr_arrays
from dhbow.filesystem.backends import LocalFileSystem
from dhbow.models.vectorizer import Vectorizer
from dhbow.parallel.scheduler import is_on_worker
from dhbow.persistence import vector_exports, vector_rechunking
from dhbow.persistence.vector_parts import PartFiles
from tests.encoders.helpers import set_block_size
from tests.support.commands import run_command
from tests.support.descriptor_files import read_directory_contents

MODEL_FACTORIES = {
    "dense": lambda: dhbow.VLAD(3, random_state=0),
    "histograms": lambda: dhbow.BoW(200, random_state=0),
    "sparse": lambda: dhbow.BoW(200, sparse_output=True, random_state=0),
    "dense steps": lambda: make_pipeline(dhbow.SignedRoot(), dhbow.BoW(20, random_state=0), PCA(5)),
    "sparse steps": lambda: make_pipeline(dhbow.BoW(20, sparse_output=True, random_state=0), Normalizer("l1")),
}
FILE_NAMES = ["out.npy", "out.npz", "out.libsvm", "out.parquet"]
OUTPUTS = [
    *((model_name, name) for model_name in ("dense", "histograms", "sparse") for name in FILE_NAMES),
    ("sparse", "out.zarr"),
    ("dense steps", "out.zarr"),
    ("dense steps", "out.npy"),
    ("sparse steps", "out.zarr"),
]
N_COMPLETED_PARTS = 3


@pytest.fixture(scope="module")
def store(clips, tmp_path_factory):
    return clips.save(tmp_path_factory.mktemp("output") / "store")


@pytest.fixture(scope="module")
def models(store):
    return {name: make_model().fit(store) for name, make_model in MODEL_FACTORIES.items()}


@pytest.fixture(autouse=True)
def use_small_groups(monkeypatch):
    set_block_size(monkeypatch, 400)
    monkeypatch.setattr(blocks, "_MAX_GROUP_CLIPS", 4)


class PartRecorder:
    """A record of the first clip of each group that is encoded to a part. It can interrupt a job."""

    def __init__(self, monkeypatch):
        self.first_clips = []
        self._error = None
        make_part = output_parts.PartConversion.make_part

        def record_part(conversion, finalizations, aggregate):
            if self._error and len(self.first_clips) == N_COMPLETED_PARTS:
                raise self._error
            self.first_clips.append(aggregate.first_clip)
            return make_part(conversion, finalizations, aggregate)

        monkeypatch.setattr(output_parts.PartConversion, "make_part", record_part)

    def run_job(self, model, clips, path):
        """Write an output, and return the first clips of the groups that this required."""
        self.first_clips = []
        with dask.config.set(scheduler="sync"):
            Vectorizer(model).write(clips, path, overwrite=False)
        return self.first_clips

    def interrupt_job(self, model, clips, path, error_class=KeyboardInterrupt):
        self._error = error_class("injected")
        with pytest.raises(error_class, match="injected"):
            self.run_job(model, clips, path)
        self._error = None


@pytest.fixture
def recorder(monkeypatch):
    return PartRecorder(monkeypatch)


def list_tree(directory):
    return sorted(path.relative_to(directory) for path in directory.rglob("*"))


def assert_same_tree(actual_directory, expected_directory):
    assert list_tree(actual_directory) == list_tree(expected_directory)
    assert read_directory_contents(actual_directory) == read_directory_contents(expected_directory)


@pytest.mark.parametrize(("model_name", "name"), OUTPUTS)
def test_output_resumes_with_its_valid_parts(models, store, tmp_path, recorder, model_name, name):
    model = models[model_name]
    all_groups = recorder.run_job(model, store, tmp_path / "expected" / name)
    assert len(all_groups) > 2 * N_COMPLETED_PARTS
    assert not list(tmp_path.glob("expected/*.work"))

    recorder.interrupt_job(model, store, tmp_path / "resumed" / name)
    with pytest.raises(dhbow.StorageError, match=r"does not exist|is unfinished"):
        dhbow.load_vectors(tmp_path / "resumed" / name)
    (first_part,) = tmp_path.glob("resumed/**/*.0")
    content = bytearray(first_part.read_bytes())
    content[-1] ^= 1
    first_part.write_bytes(content)
    assert recorder.run_job(model, store, tmp_path / "resumed" / name) == [0, *all_groups[N_COMPLETED_PARTS:]]
    assert_same_tree(tmp_path / "resumed", tmp_path / "expected")


@pytest.mark.parametrize("name", ["out.zarr", "out.npz"])
@pytest.mark.parametrize("change", ["model", "preprocessing", "clips", "store content", "layout", "groups"])
def test_output_never_reuses_the_parts_of_another_job(models, clips, tmp_path, recorder, monkeypatch, name, change):
    store = clips.save(tmp_path / "store")
    model = models["sparse steps"]
    recorder.interrupt_job(model, store, tmp_path / "resumed" / name)
    match change:
        case "model":
            model = make_pipeline(model[0], Normalizer("l2").fit(np.ones((1, 20))))
        case "preprocessing":
            store = dhbow.UnitLength().fit_transform(store)
        case "clips":
            store = store[:30]
        case "store content":
            changed_clips = dhbow.Collection.from_arrays([rows + 1 for rows in clips], labels=clips.labels)
            store = changed_clips.save(tmp_path / "store", overwrite=True)
        case "layout":
            model = MODEL_FACTORIES["sparse steps"]().set_params(bow__sparse_output=False).fit(store)
        case "groups":
            set_block_size(monkeypatch, 300)
    all_groups = recorder.run_job(model, store, tmp_path / "expected" / name)
    assert recorder.run_job(model, store, tmp_path / "resumed" / name) == all_groups
    assert_same_tree(tmp_path / "resumed", tmp_path / "expected")


def test_libsvm_resumes_with_the_current_labels(models, store, tmp_path, recorder):
    relabeled_store = store.relabelled(store.labels[::-1])
    all_groups = recorder.run_job(models["dense"], relabeled_store, tmp_path / "expected/out.libsvm")
    path = tmp_path / "resumed/out.libsvm"
    recorder.interrupt_job(models["dense"], store, path)
    assert recorder.run_job(models["dense"], relabeled_store, path) == all_groups[N_COMPLETED_PARTS:]
    assert_same_tree(tmp_path / "resumed", tmp_path / "expected")


def test_output_encodes_nothing_after_a_failure_during_assembly(models, store, tmp_path, recorder, monkeypatch):
    def fail_write(*_):
        raise OSError(errno.ENOSPC, "No space left")

    with monkeypatch.context() as patch, pytest.raises(dhbow.StorageError, match="No space left"):
        patch.setattr(vector_exports, "_write_npy", fail_write)
        recorder.run_job(models["dense"], store, tmp_path / "out.npy")
    assert recorder.run_job(models["dense"], store, tmp_path / "out.npy") == []
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), models["dense"].transform(store))


@pytest.mark.parametrize("name", ["out.zarr", "out.npz"])
def test_output_removes_parts_that_a_retry_cannot_use(models, clips, store, tmp_path, recorder, name):
    recorder.interrupt_job(models["sparse"], store, tmp_path / name, dhbow.InputError)
    assert list_tree(tmp_path) == []
    recorder.interrupt_job(models["sparse"], clips, tmp_path / name, MemoryError)
    assert list_tree(tmp_path) == []


def test_work_directory_keeps_user_files(models, store, tmp_path):
    (tmp_path / "out.npy.work").mkdir()
    (tmp_path / "out.npy.work/0").write_text("user data")
    (tmp_path / "out.npz.work").write_text("user data")
    expected = read_directory_contents(tmp_path)
    models["dense"].transform_to(store, tmp_path / "out.npy")
    with pytest.raises(dhbow.StorageError, match=r"out\.npz\.work is a file"):
        models["dense"].transform_to(store, tmp_path / "out.npz")
    assert expected.items() <= read_directory_contents(tmp_path).items()


@pytest.mark.parametrize("model_name", ["sparse", "dense steps"])
@pytest.mark.parametrize("chunk_bytes", [8, 52, 400])
def test_zarr_chunks_can_span_and_divide_parts(models, clips, tmp_path, monkeypatch, model_name, chunk_bytes):
    monkeypatch.setattr(zarr_arrays, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(vector_rechunking, "_CHUNKS_PER_TASK", 3)
    clips = dhbow.Collection.from_arrays([None, *clips[:4], None, None, *clips[4:9], None])
    Vectorizer(models[model_name]).write(clips, tmp_path / "out", overwrite=False)
    vectors, _ = dhbow.load_vectors(tmp_path / "out")
    expected = models[model_name].transform(clips)
    np.testing.assert_allclose(csr_array(vectors).toarray(), csr_array(expected).toarray(), atol=1e-6)


@pytest.fixture(scope="module")
def cluster_address():
    """A cluster whose workers are threads, so that they see a test's patches."""
    options = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster.scheduler_address


def restrict_workers(monkeypatch, directory, access):
    """Simulate workers that lack `directory`, that mount it read-only, or that lose it after three reads."""
    read_file = LocalFileSystem.read
    open_file = LocalFileSystem.open
    remaining_reads = threading.Semaphore(3 if access == "lost" else 0)

    def is_restricted(path):
        return is_on_worker() and Path(path).is_relative_to(directory)

    def read_restricted(filesystem, path):
        if access in ("absent", "lost") and is_restricted(path) and not remaining_reads.acquire(blocking=False):
            raise FileNotFoundError(path)
        return read_file(filesystem, path)

    def open_restricted(filesystem, path, mode):
        if access == "read-only" and mode == "wb" and is_restricted(path):
            raise OSError(errno.EROFS, "Read-only file system")
        return open_file(filesystem, path, mode)

    monkeypatch.setattr(LocalFileSystem, "read", read_restricted)
    monkeypatch.setattr(LocalFileSystem, "open", open_restricted)


@pytest.mark.parametrize("access", ["shared", "absent", "read-only", "lost"])
@pytest.mark.parametrize("name", ["out.zarr", "out.parquet"])
def test_cluster_writes_parts_in_workers_only_if_they_have_access(
    models, store, cluster_address, tmp_path, monkeypatch, name, access
):
    models["sparse"].transform_to(store, tmp_path / "expected" / name)
    monkeypatch.setattr(output_parts, "_MAX_GATHERED_PARTS", 4)
    restrict_workers(monkeypatch, tmp_path, access)
    writers = set()
    write_part = PartFiles.write

    def record_writer(files, first_clip, part):
        write_part(files, first_clip, part)
        writers.add("worker" if is_on_worker() else "client")

    monkeypatch.setattr(PartFiles, "write", record_writer)
    with Client(cluster_address):
        models["sparse"].transform_to(store, tmp_path / "actual" / name)
    assert writers == {"shared": {"worker"}, "lost": {"worker", "client"}}.get(access, {"client"})
    assert_same_tree(tmp_path / "actual", tmp_path / "expected")


@pytest.mark.parametrize("name", ["out.csv", "out.h5", "out.MAT", "out.npzz", "out.npy.gz", "out.v1", "out."])
def test_transform_to_rejects_an_unknown_extension_first(tmp_path, name):
    with pytest.raises(
        dhbow.InputError, match=rf"{name} has the extension .*\.zarr, \.parquet, \.npy, \.npz, \.libsvm"
    ):
        dhbow.BoW().transform_to(None, tmp_path / name)
    assert "Use one of .zarr" in run_command("encode", "model", "store", tmp_path / name, status=1).stderr
    assert list_tree(tmp_path) == []


@pytest.mark.parametrize("name", ["out", "out.zarr", "out.v1.zarr", "out.svm", "out.svmlight", *FILE_NAMES])
def test_transform_to_ignores_letter_case(models, store, tmp_path, name):
    paths = [tmp_path / "lower.case" / name, tmp_path / "upper.case" / name.upper()]
    for path in paths:
        models["dense"].transform_to(store[:2], path)
    is_zarr = name == "out" or name.endswith(".zarr")
    lower_content, upper_content = ((path / "zarr.json" if is_zarr else path).read_bytes() for path in paths)
    assert lower_content == upper_content


@pytest.mark.parametrize("name", ["out.v1", "out.parquet"])
def test_load_vectors_reads_a_zarr_directory_of_any_name(models, store, tmp_path, name):
    models["dense"].transform_to(store, tmp_path / "out")
    vectors, _ = dhbow.load_vectors(shutil.move(tmp_path / "out", tmp_path / name))
    np.testing.assert_array_equal(vectors, models["dense"].transform(store))


def test_load_vectors_and_search_name_the_formats_that_they_read(models, store, tmp_path):
    models["dense"].transform_to(store, tmp_path / "out.npz")
    with pytest.raises(dhbow.StorageError, match="reads only Zarr and Parquet vectors"):
        dhbow.load_vectors(tmp_path / "out.npz")
    with pytest.raises(dhbow.StorageError, match="reads only Zarr and Parquet vectors"):
        dhbow.search(models["dense"], tmp_path / "out.npz", store.names[0])
