"""Writing, opening and replacing stores."""

import pickle
import shutil
import tracemalloc
import uuid

import numpy as np
import pytest
import zarr

from dhbow import Clip, Collection, InputError, OutputExistsError, StorageError, open_collection, write_collection

CHUNK_CORRUPTIONS = {
    "missing": lambda content: None,
    "bit flip": lambda content: bytes([content[0] ^ 1]) + content[1:],
    "truncated": lambda content: content[:-5],
    "zeroed": lambda content: bytes(len(content)),
}


@pytest.fixture
def store(clips, tmp_path):
    clips.save(tmp_path / "store.zarr", chunk_rows=100)
    return tmp_path / "store.zarr"


def assert_same_rows(actual, expected):
    np.testing.assert_equal(list(actual), list(expected))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
@pytest.mark.parametrize("is_local", [True, False])
def test_save_round_trips_rows_and_metadata(rng, tmp_path, dtype, is_local):
    arrays = [(200 * rng.random((25, 4))).astype(dtype), None, np.zeros((3, 4), dtype)]
    original = Collection.from_arrays(
        arrays,
        names=["é #1 <b>", "=empty", "zeros"],
        labels=[("run", "jump"), None, "run"],
        groups=[3, 3, 4],
        splits=["train", None, "test"],
        positions=[rng.random((25, 3)), None, np.ones((3, 2))],
        durations=[1.5, None, 2],
        frame_sizes=[(320, 240), None, (9, 16)],
        channels={"a": (0, 1), "b": (1, 4)},
        origin={"extractor": "mine", "scales": (1, 2)},
    )
    path = tmp_path / "a [1]*.zarr" if is_local else f"memory://{uuid.uuid4().hex}/a.zarr"
    original.save(path, chunk_rows=7)
    clips = pickle.loads(pickle.dumps(open_collection(path)))
    assert_same_rows(clips, [arrays[0], np.empty((0, 4)), arrays[2]])
    assert clips[0].dtype == clips[1].dtype == dtype
    assert clips.names.tolist() == ["é #1 <b>", "=empty", "zeros"]
    assert clips.labels.tolist() == [("run", "jump"), (), ("run",)]
    assert clips.groups.tolist() == [3, 3, 4]
    assert clips.splits.tolist() == ["train", None, "test"]
    np.testing.assert_equal(clips.durations, [1.5, np.nan, 2])
    assert clips.frame_sizes == [(320, 240), None, (9, 16)]
    np.testing.assert_array_equal(clips.positions(0), original.positions(0))
    assert clips.positions(-1).tolist() == [[1, 1, 0]] * 3
    assert clips.channels == {"a": (0, 1), "b": (1, 4)}
    assert clips.origin == original.origin == {"extractor": "mine", "scales": [1, 2]}
    assert clips.hashes == original.hashes
    assert len(set(clips.hashes)) == 3


@pytest.mark.parametrize("arrays", [[], [None, []]])
def test_store_supports_zero_rows(tmp_path, arrays):
    streamed_clips = write_collection(arrays, tmp_path / "streamed")
    saved_clips = Collection.from_arrays(arrays).save(tmp_path / "saved")
    for clips in (streamed_clips, saved_clips):
        assert [len(clip) for clip in clips] == [0] * len(arrays)
    assert len(open_collection(tmp_path / "streamed")) == len(open_collection(tmp_path / "saved")) == len(arrays)


def test_write_collection_uses_bounded_memory(tmp_path):
    def generate_clips():
        yield None
        for index in range(100):
            yield Clip(np.full((4000, 64), index, np.float32), name=f"clip {index}", labels=index % 2)

    write_collection([np.ones((1, 1))], tmp_path / "warm-up")  # excludes lazy imports from the measurement
    tracemalloc.start()
    clips = write_collection(generate_clips(), tmp_path / "store")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 15e6
    assert clips.n_rows * clips.schema.row_bytes > 1e8
    assert clips[0].shape == (0, 64)
    assert clips[100].min() == clips[100].max() == 99
    assert clips.labels[100] == 1


def test_write_collection_allows_a_generator_to_reuse_arrays(rng, tmp_path):
    sizes = [0, 0, *rng.choice([0, 1, 7, 3000], 600, p=[0.1, 0.3, 0.597, 0.003]), 3000, 0]
    descriptor_arrays = [rng.random((size, 4), np.float32) for size in sizes]
    position_arrays = [rng.random((size, 3), np.float32) for size in sizes]

    def generate_clips():
        descriptor_buffer = np.empty((3000, 4), np.float32)
        position_buffer = np.empty((3000, 3), np.float32)
        for size, descriptors, positions in zip(sizes, descriptor_arrays, position_arrays, strict=True):
            descriptor_buffer[:size] = descriptors
            position_buffer[:size] = positions
            yield Clip(descriptor_buffer[:size], positions=position_buffer[:size])

    write_collection(generate_clips(), tmp_path / "store")
    clips = open_collection(tmp_path / "store")
    assert clips.sizes.tolist() == sizes
    np.testing.assert_array_equal(clips.get_rows().read(), np.concatenate(descriptor_arrays))
    np.testing.assert_array_equal(clips.get_rows("positions").read(), np.concatenate(position_arrays))
    assert clips.hashes == Collection.from_arrays(descriptor_arrays, positions=position_arrays).hashes


def test_write_collection_identifies_non_finite_value_among_short_clips(tmp_path):
    arrays = np.ones((300, 5, 2))
    arrays[201, 3, 1] = np.inf
    with pytest.raises(InputError, match="Clip 201 contains NaN or infinity in row 3"):
        write_collection(arrays, tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_write_collection_rejects_a_lossy_cast(tmp_path):
    with pytest.raises(InputError, match="Clip '1' has dtype float32, which cannot be cast safely to uint8"):
        write_collection([np.ones((1, 2), np.uint8), np.full((1, 2), 0.5, np.float32)], tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_write_collection_rejects_duplicate_names(tmp_path):
    with pytest.raises(InputError, match="2 clips are named 'a'"):
        write_collection([Clip(None, name="a"), Clip(np.ones((1, 2)), name="a")], tmp_path / "store")
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("corruption", CHUNK_CORRUPTIONS)
@pytest.mark.parametrize("array_name", ["descriptors", "positions"])
def test_read_rejects_a_corrupt_chunk(store, corruption, array_name):
    (chunk_path,) = store.glob(f"*/{array_name}/c/0/0")
    corrupt_content = CHUNK_CORRUPTIONS[corruption](chunk_path.read_bytes())
    chunk_path.unlink()
    if corrupt_content is not None:
        chunk_path.write_bytes(corrupt_content)
    with pytest.raises(StorageError, match=rf"store.zarr/.*/{array_name}/c/0/0 is (missing|corrupt)"):
        open_collection(store).get_rows(array_name).read()


def test_read_rejects_a_store_that_was_replaced_while_open(clips, store):
    stale_clips = open_collection(store)
    shutil.rmtree(store)
    clips[::-1].save(store, chunk_rows=100)
    with pytest.raises(StorageError, match="replaced"):
        stale_clips[0]


def test_open_collection_rejects_other_paths_without_creating_them(tmp_path):
    zarr.create_group(tmp_path / "other.zarr")
    (tmp_path / "file").write_text("text")
    for name in ("other.zarr", "file", "."):
        with pytest.raises(StorageError, match="is not a dhbow store"):
            open_collection(tmp_path / name)
    with pytest.raises(StorageError, match="typo does not exist"):
        open_collection(tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_open_collection_rejects_an_unfinished_store(clips, tmp_path):
    def generate_then_interrupt():
        yield clips[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_collection(generate_then_interrupt(), tmp_path / "store", chunk_rows=5)
    with pytest.raises(StorageError, match="unfinished"):
        open_collection(tmp_path / "store")
    assert_same_rows(clips.save(tmp_path / "store", overwrite=True), clips)
    assert len(list((tmp_path / "store").iterdir())) == 3


def test_overwrite_keeps_the_old_store_until_the_new_one_is_complete(clips, store):
    initial_paths = sorted(store.rglob("*"))
    with pytest.raises(OutputExistsError, match="Pass `overwrite=True`"):
        clips.save(store)
    with pytest.raises(InputError):
        write_collection([clips[0], [[np.nan] * 12]], store, overwrite=True, chunk_rows=5)
    assert sorted(store.rglob("*")) == initial_paths
    open_collection(store)[[3, 1]].save(store, overwrite=True)
    assert_same_rows(open_collection(store), clips[[3, 1]])


def test_overwrite_never_replaces_foreign_files(clips, tmp_path):
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents/thesis.tex").write_text("user data")
    zarr.create_group(tmp_path / "other.zarr")
    for name in ("documents", "documents/thesis.tex", "other.zarr"):
        with pytest.raises(OutputExistsError, match="never replaced"):
            clips.save(tmp_path / name, overwrite=True)
    assert (tmp_path / "documents/thesis.tex").read_text() == "user data"
