import errno
import shutil
from types import SimpleNamespace

import dask
import numpy as np
import pytest

import dhbow
from dhbow import InputError, StorageError, import_files, open_collection
from dhbow.filesystem.location import Location
from dhbow.filesystem.locking import acquire_write_lock
from dhbow.ingest.file_reader import FileReader
from tests.support.descriptor_files import read_directory_contents, write_numbered_clips

FILES_BEFORE_FAILURE = 6


@pytest.fixture
def reader_spy(monkeypatch):
    """Record the names of the clips that are read. If `failure` is set, raise it after FILES_BEFORE_FAILURE of them."""
    spy = SimpleNamespace(names=[], failure=None)
    write_clips = FileReader.write_clips

    def record_and_write(reader, file, writer):
        if spy.failure and len(spy.names) == FILES_BEFORE_FAILURE:
            raise spy.failure
        spy.names.append(file.info.name)
        write_clips(reader, file, writer)

    monkeypatch.setattr(FileReader, "write_clips", record_and_write)
    monkeypatch.setattr(FileReader, "max_files_per_segment", 2)
    return spy


def test_append_reads_only_new_files(tmp_path, reader_spy):
    directory = write_numbered_clips(tmp_path / "in", range(4))
    store = tmp_path / "store"
    initial_clips = import_files(directory, store, append=True)
    reader_spy.names.clear()
    clips = import_files(write_numbered_clips(directory, range(6)), store, append=True)
    assert sorted(reader_spy.names) == ["a/04", "b/05"]
    assert [int(clip[0, 0]) for clip in open_collection(store)] == [0, 2, 1, 3, 4, 5]
    assert clips.labels.tolist() == list("aabbab")
    assert initial_clips[3].shape == (4, 4)

    (tmp_path / "labels.csv").write_text("file,label\n00,new\n")
    clips = import_files(directory, store, append=True, manifest=tmp_path / "labels.csv")
    assert clips.labels.tolist() == ["new", *"abbab"]
    assert len(reader_spy.names) == 2


def test_append_leaves_the_store_unchanged_on_invalid_input(tmp_path):
    store = tmp_path / "store"
    import_files(write_numbered_clips(tmp_path / "in", range(2)), store, origin="sift")
    expected_contents = read_directory_contents(store)
    (tmp_path / "bad.npy").write_text("no array")
    for files, options, message in [
        (write_numbered_clips(tmp_path / "wide", [7], 5), {}, "of 4 float32 values .*the new descriptors have 5"),
        (write_numbered_clips(tmp_path / "more", [7]), {"origin": "orb"}, "sift.*orb"),
        (write_numbered_clips(tmp_path / "same", [1]), {"overwrite": True}, "not both"),
        (tmp_path / "bad.npy", {}, "bad.npy"),
        ([tmp_path / "in", tmp_path / "same"], {}, r"would both be the clip 'b/01'\. Rename one"),
    ]:
        with pytest.raises(InputError, match=message):
            import_files(files, store, append=True, **options)
    np.save(tmp_path / "same/b/01.npy", np.zeros((2, 4), np.float32))
    with pytest.raises(InputError, match="a clip 'b/01' that came from a file with other content"):
        import_files(tmp_path / "same", store, append=True)
    assert read_directory_contents(store) == expected_contents


@pytest.mark.parametrize(
    "failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")], ids=["interrupt", "disk full"]
)
@pytest.mark.parametrize("append", [False, True])
def test_fill_store_resumes_to_identical_bytes(tmp_path, reader_spy, failure, append):
    store = tmp_path / "store"
    reference_store = tmp_path / "uninterrupted"
    directory = write_numbered_clips(tmp_path / "in", range(2))
    if append:
        import_files(directory, store)
        import_files(directory, reference_store)
    import_files(write_numbered_clips(directory, range(2, 12)), reference_store, append=append)

    reader_spy.names.clear()
    reader_spy.failure = failure
    with dask.config.set(scheduler="sync"), pytest.raises(type(failure)):
        import_files(directory, store, append=append)
    if append:
        assert len(open_collection(store).get_rows().read()) == 3
    else:
        with pytest.raises(StorageError, match="unfinished"):
            open_collection(store)

    latest_record = max(store.glob("segment-*/zarr.json"), key=lambda path: path.stat().st_mtime_ns)
    (latest_record.parent / "descriptors/c/0/0").write_bytes(b"corrupted by a power failure")
    reader_spy.names.clear()
    reader_spy.failure = None
    import_files(directory, store, append=append)
    n_new_files = 10 if append else 12
    n_corrupt_files = 1
    assert len(reader_spy.names) == n_new_files - FILES_BEFORE_FAILURE + n_corrupt_files
    assert read_directory_contents(store) == read_directory_contents(reference_store)


def test_fill_store_discards_segments_of_changed_files(tmp_path, reader_spy):
    directory = write_numbered_clips(tmp_path / "in", range(12))
    reader_spy.failure = OSError("simulated failure")
    with pytest.raises(OSError, match="simulated failure"):
        import_files(directory, tmp_path / "store")
    reader_spy.failure = None
    for path in directory.glob("*/*.npy"):
        np.save(path, -np.load(path))
    assert import_files(directory, tmp_path / "store").get_rows().read().max() == 0
    assert len(list((tmp_path / "store").iterdir())) == 12 + 2  # the segments, the clip table and the store manifest


def test_write_lock_rejects_a_second_writer(tmp_path, clips):
    directory = write_numbered_clips(tmp_path / "in", [1])
    for store in (tmp_path / "store", f"memory://{tmp_path.name}/store"):
        with acquire_write_lock(Location.from_path(store)):
            with pytest.raises(StorageError, match=r"[Aa]nother job is writing"):
                clips.save(store)
            with pytest.raises(StorageError, match=r"[Aa]nother job is writing"):
                import_files(directory, store)
        assert len(clips.save(store)) == 36
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "store"]


def test_extract_appends_with_the_stored_extractor_and_an_annotation_file(videos, tmp_path):
    store = tmp_path / "store"
    dhbow.extract(videos / "bow", store, features=dhbow.Dense(short_side=64))
    (tmp_path / "labels.csv").write_text("video;label\nactor0_bow;x|y\nwalk/actor1_walk.mp4;y\n")
    clips = dhbow.extract([videos / "bow", videos / "walk"], store, manifest=tmp_path / "labels.csv", append=True)
    assert clips.label_sets == [("x", "y"), (), (), (), ("y",), ()]
    assert clips.origin["settings"]["short_side"] == 64
    with pytest.raises(InputError, match="holds descriptors of 396"):
        dhbow.extract(videos, store, features="stip", append=True)


def test_jobs_check_free_space_before_writing(videos, clips, tmp_path, monkeypatch):
    directory = write_numbered_clips(tmp_path / "in", range(90, 99), 500)
    encoder = dhbow.BoW(900).fit(clips)
    jobs = {
        "extract": lambda output: dhbow.extract(videos, output),
        "import": lambda output: import_files(directory, output),
        "save": clips.save,
        "encode": lambda output: encoder.transform_to(clips, output),
    }
    output_bytes = {}
    for name, run_job in jobs.items():
        run_job(tmp_path / name)
        output_bytes[name] = sum(map(len, read_directory_contents(tmp_path / name).values()))

    disk_usage = SimpleNamespace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk_usage)
    for name, run_job in jobs.items():
        disk_usage.free = 0.7 * output_bytes[name]
        with pytest.raises(StorageError, match=r"needs about .* MB of disk space"):
            run_job(tmp_path / "out")
        assert not (tmp_path / "out").exists()
        disk_usage.free = 1.3 * output_bytes[name]
        run_job(tmp_path / f"{name}-again")


def test_save_uses_an_empty_directory_in_a_read_only_parent(tmp_path, clips, monkeypatch):
    store = tmp_path / "store"
    store.mkdir()
    monkeypatch.setattr("os.access", lambda path, mode: path != tmp_path)
    with acquire_write_lock(Location.from_path(store)):
        assert list(tmp_path.iterdir()) == [store]
    clips.save(store)
    assert len(open_collection(store)) == 36
    assert len(list(store.iterdir())) == 3
