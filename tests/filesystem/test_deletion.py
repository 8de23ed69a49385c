"""Only files that dhbow recorded writing are ever deleted or replaced."""

import os
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count

import fsspec
import numpy as np
import pytest
import zarr
from scipy.sparse import csr_array

import dhbow
from tests.support.fault_injection import FaultInjector, ObjectStore, RemoteVolume


def write_descriptor_files(directory, indices):
    """Write an .npy file for each of `indices` into two class subdirectories, and return `directory`."""
    for index in indices:
        path = directory / "ab"[index % 2] / f"{index:02}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.full((index + 1, 4), index, np.float32))
    return directory


def read_directory_tree(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_user_files(directory, names):
    """Write files that dhbow must not modify, and return a function that tests whether they are intact."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("user data")
    return lambda: all((directory / name).read_text() == "user data" for name in names)


def test_append_keeps_the_store_after_one_failed_existence_check(tmp_path):
    old_files = write_descriptor_files(tmp_path / "old", range(6))
    new_files = write_descriptor_files(tmp_path / "new", [6, 7])
    real_stat = os.stat
    for fault_index in count():
        store = tmp_path / f"store{fault_index}"
        dhbow.import_files(old_files, store)
        injector = FaultInjector(fault_index)

        def call_stat(path, injector=injector, **kwargs):
            call = partial(real_stat, path, **kwargs)
            return injector.call("stat", call) if "/store" in str(path) else call()

        with pytest.MonkeyPatch.context() as patch, suppress(OSError):
            patch.setattr(os, "stat", call_stat)
            dhbow.import_files(new_files, store, append=True)
        assert (len(dhbow.open_collection(store)), dhbow.verify(store)) in [(6, []), (8, [])]
        if not injector.has_failed:
            break
    assert fault_index > 3


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_import_keeps_user_files_in_the_store(tmp_path, mode):
    store = tmp_path / "store"
    dhbow.import_files(write_descriptor_files(tmp_path / "in", range(2)), store)
    segment = next(store.glob("segment-*")).name
    names = ["segment-notes.txt", "segment-backup/descriptors/c/0/0", "a/b.partial", f"{segment}/notes.txt"]
    are_intact = write_user_files(store, names)
    np.save(store / "segment-1.npy", np.ones((3, 4), np.float32))
    clips = dhbow.import_files(store / "segment-1.npy", store, **{mode: True})
    assert clips.names[-1] == "segment-1"
    assert are_intact()
    assert (store / "segment-1.npy").exists()
    assert (store / segment / "descriptors").exists() == (mode == "append")


def test_overwrite_does_not_follow_a_link_out_of_the_store(clips, tmp_path):
    clips.save(tmp_path / "original")
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/zarr.json").write_bytes((tmp_path / "original/zarr.json").read_bytes())
    for segment in (tmp_path / "original").glob("segment-*"):
        (tmp_path / "linked" / segment.name).symlink_to(segment)
    clips[:2].save(tmp_path / "linked", overwrite=True)
    assert dhbow.verify(tmp_path / "original") == []


def test_journal_cannot_name_a_user_file(clips, tmp_path):
    clips.save(tmp_path / "store")
    are_intact = write_user_files(tmp_path, ["store/notes.txt", "other/c/0"])
    (tmp_path / "store/.dhbow-journal").write_text("notes.txt\n../other/\n../other/c/0")
    clips.save(tmp_path / "store", overwrite=True)
    assert are_intact()


@pytest.mark.parametrize("output_type", ["store", "vectors"])
def test_journal_cannot_name_the_committed_metadata(clips, tmp_path, output_type):
    if output_type == "store":
        write_output = clips.save
    else:
        write_output = partial(dhbow.BoW(5, random_state=0).fit(clips).transform_to, clips)
    path = tmp_path / output_type
    write_output(path)
    (path / ".dhbow-journal").write_text("zarr.json")
    write_output(path, overwrite=True)
    assert zarr.open(path, mode="r").attrs["dhbow"]["kind"] == output_type


@pytest.mark.parametrize("sparse_flags", [(0, 0, 0), (0, 1, 0), (1, 1, 1)])
def test_vectors_overwrite_keeps_user_files_and_stays_readable_by_zarr(clips, tmp_path, sparse_flags):
    path = tmp_path / "vectors"
    names = ["data/notes.txt", "indices/a/b", "c/readme", "segment-1"]
    for index, is_sparse in enumerate(sparse_flags):
        encoder = dhbow.BoW(5 + index, sparse_output=bool(is_sparse), random_state=0).fit(clips)
        encoder.transform_to(clips, path, overwrite=True)
        if index == 0:
            are_intact = write_user_files(path, names)
        assert are_intact()
        expected = csr_array(encoder.transform(clips))
        if is_sparse:
            np.testing.assert_array_equal(zarr.open(path, mode="r")["data"][:], expected.data)
            np.testing.assert_array_equal(zarr.open(path / "indptr", mode="r")[:], expected.indptr)
        else:
            np.testing.assert_array_equal(zarr.open(path, mode="r")[:], expected.toarray())
        assert len(read_directory_tree(path)) == len(names) + (7 if is_sparse else 2)


def test_sparse_vectors_never_replace_a_user_array_named_data(clips, tmp_path):
    encoder = dhbow.BoW(5, random_state=0).fit(clips)
    encoder.transform_to(clips, tmp_path / "vectors")
    zarr.create_array(tmp_path / "vectors/data", data=np.arange(1, 5))
    initial_files = read_directory_tree(tmp_path)
    with pytest.raises(dhbow.OutputExistsError, match=r"data/zarr\.json exists and is not a dhbow vectors output"):
        encoder.set_params(sparse_output=True).transform_to(clips, tmp_path / "vectors", overwrite=True)
    assert read_directory_tree(tmp_path) == initial_files


def test_dense_vectors_never_replace_a_user_file_at_a_chunk_key(clips, tmp_path):
    encoder = dhbow.BoW(5, random_state=0).fit(clips)
    encoder.transform_to(clips, tmp_path / "vectors")
    write_user_files(tmp_path / "vectors", ["c.0.0"])
    initial_files = read_directory_tree(tmp_path)
    with pytest.raises(dhbow.OutputExistsError, match=r"c\.0\.0 exists and is not a dhbow vectors output"):
        encoder.transform_to(clips, tmp_path / "vectors", overwrite=True)
    assert read_directory_tree(tmp_path) == initial_files


@pytest.mark.parametrize(("name", "neighbor"), [("v?.zarr", "v1.zarr"), ("run[1]/v", "run1/v"), ("*.npz", "a.npz")])
def test_overwrite_treats_a_remote_path_literally(clips, name, neighbor):
    volume = RemoteVolume(None)
    encoder = dhbow.BoW(5, random_state=0).fit(clips)
    encoder.transform_to(clips, f"{volume.url}/{neighbor}")
    neighbor_files = volume.read_files()
    for n_clips in (3, 4):
        encoder.transform_to(clips[:n_clips], f"{volume.url}/{name}", overwrite=True)
    assert neighbor_files.items() <= volume.read_files().items()
    assert {path.partition("/c")[0].removesuffix("/zarr.json") for path in volume.read_files()} == {name, neighbor}


def test_append_distinguishes_denied_access_from_an_absent_store(tmp_path, monkeypatch):
    volume = RemoteVolume(None)
    dhbow.import_files(write_descriptor_files(tmp_path / "old", range(6)), f"{volume.url}/store")
    initial_files = volume.read_files()

    def reject_request(*_, **__):
        raise PermissionError("403 Forbidden")

    monkeypatch.setattr(ObjectStore, "ls", reject_request)
    with pytest.raises(dhbow.StorageError, match="403 Forbidden"):
        dhbow.import_files(write_descriptor_files(tmp_path / "new", [6]), f"{volume.url}/store", append=True)
    assert volume.read_files() == initial_files


def test_overwrite_keeps_the_old_store_if_any_input_fails(tmp_path):
    directory = write_descriptor_files(tmp_path / "in", range(24))
    expected = dhbow.import_files(directory, tmp_path / "store").hashes
    for path in sorted(directory.glob("*/*"))[1:]:
        path.write_text("corrupt")
    with pytest.raises(dhbow.ImportingError, match=r"23 of the files .*store is unchanged") as raised:
        dhbow.import_files(directory, tmp_path / "store", overwrite=True)
    assert raised.value.clips is None
    assert dhbow.open_collection(tmp_path / "store").hashes == expected
    assert dhbow.verify(tmp_path / "store") == []
    dhbow.import_files(write_descriptor_files(directory, range(24)), tmp_path / "store", overwrite=True)
    assert len(list((tmp_path / "store").glob("*/descriptors"))) == len(list((tmp_path / "store").glob("segment-*")))


def test_resumable_keeps_a_file_that_was_added_during_the_job(clips, tmp_path):
    store = clips.save(tmp_path / "store")
    with dhbow.resumable(tmp_path / "work"):
        dhbow.train(store, dhbow.HBoW(4, 2, random_state=0))
        write_user_files(tmp_path / "work", ["notes.txt"])
    assert [path.name for path in (tmp_path / "work").iterdir()] == ["notes.txt"]


def test_memory_file_system_supports_concurrent_writers(clips):
    root = f"memory://{uuid.uuid4().hex}"
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            stores = list(pool.map(lambda index: clips.save(f"{root}/{index}", chunk_rows=50), range(8)))
    finally:
        sys.setswitchinterval(switch_interval)
    assert [store.compute_hashes() for store in stores] == [clips.hashes] * 8
    fsspec.filesystem("memory").rm(root, recursive=True)
