"""Encoding from Dask and Zarr arrays, and into Dask arrays."""

from functools import cache

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, wait
from scipy.sparse import issparse

import dhbow
from dhbow.parallel import lazy_reduction
from dhbow.utils import slicing
from tests.support.lazy_arrays import ARRAY_FACTORIES, CountingArray, make_centered_array, write_zarr

BLOCK_SIZE = 256
SIZES = np.array([0, 30, 2500, 0, 1, *[70] * 40, 600, 69, 0])
OFFSETS = np.cumsum([0, *SIZES])
NAMES = [f"take{index}" for index in range(len(SIZES))]
VALUES = np.random.default_rng(0).random((OFFSETS[-1], 12), np.float32)
POSITIONS = np.random.default_rng(1).random((OFFSETS[-1], 2))

# The sample is smaller than the data, so that the streaming refinement runs too.
KMEANS = dhbow.KMeans(sample_size=300, max_iter=1)
ENCODERS = {
    "histograms": lambda: dhbow.HBoW(8, 2, n_neighbors=2, pyramid=True, max_rows=900, kmeans=KMEANS, random_state=0),
    "sparse": lambda: dhbow.BoW(codebooks=VALUES[:8], sparse_output=True),
    "sums": lambda: dhbow.VLAD(codebooks=VALUES[:4]),
}


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    """Give a small input many blocks, groups and tasks."""
    monkeypatch.setattr(slicing, "_MAX_BLOCK_ROWS", BLOCK_SIZE)
    monkeypatch.setattr("dhbow.encoders.blocks._MAX_GROUP_CLIPS", 4)
    with dask.config.set(num_workers=2):
        yield


@pytest.fixture
def client():
    options = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=2, threads_per_worker=1, **options) as client:
        yield client


def make_clips(descriptors=VALUES, positions=POSITIONS):
    return dhbow.Collection.from_dask_array(descriptors, OFFSETS, names=NAMES, positions=positions)


@cache
def make_reference_clips():
    return dhbow.Collection.from_arrays(np.split(VALUES, OFFSETS[1:-1]), positions=np.split(POSITIONS, OFFSETS[1:-1]))


@cache
def fit_reference_encoder():
    encoder = ENCODERS["histograms"]()
    with dask.config.set(scheduler="sync"):
        return encoder, encoder.fit_transform(make_reference_clips())


def assert_same_vectors(actual, expected):
    assert type(actual) is type(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if issparse(expected):
        for name in ("data", "indices", "indptr"):
            np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)
    else:
        assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("array_kind", ["numpy", *ARRAY_FACTORIES])
def test_fit_transform_is_independent_of_the_array_kind(array_kind, rng, tmp_path):
    array = VALUES if array_kind == "numpy" else ARRAY_FACTORIES[array_kind](VALUES, tmp_path)
    clips = make_clips(array, da.from_array(POSITIONS, (1111, 1)))
    reference_encoder, expected = fit_reference_encoder()
    encoder = ENCODERS["histograms"]()
    assert_same_vectors(encoder.fit_transform(clips), expected)
    indices = rng.permutation(len(SIZES))[:12]
    expected = reference_encoder.transform(make_reference_clips()[indices])
    assert_same_vectors(encoder.transform(clips[indices]), expected)
    assert_same_vectors(encoder.transform_lazy(clips[indices]).compute(), expected)


@pytest.mark.parametrize("encoder_kind", ENCODERS)
@pytest.mark.parametrize("clip_slice", [slice(None), slice(0, 1), slice(0, 0)])
def test_transform_lazy_equals_transform(encoder_kind, clip_slice, monkeypatch):
    monkeypatch.setattr(lazy_reduction, "_MIN_TASK_COUNT", 4)
    monkeypatch.setattr(lazy_reduction, "_MAX_DENSE_CHUNK_BYTES", 1000)
    clips = make_reference_clips()
    encoder = ENCODERS[encoder_kind]().fit(clips)
    expected = encoder.transform(clips[clip_slice])
    vectors = encoder.transform_lazy(clips[clip_slice])
    assert (vectors.shape, vectors.dtype, type(vectors._meta)) == (expected.shape, expected.dtype, type(expected))
    assert [block.shape[0] for block in dask.compute(*vectors.blocks)] == list(vectors.chunks[0])
    assert_same_vectors(vectors.compute(), expected)


@pytest.mark.parametrize("encoder_kind", ["sparse", "sums"])
@pytest.mark.parametrize("chunk_rows", [40, 300, 1700])
def test_transform_reads_each_chunk_at_most_twice(encoder_kind, chunk_rows):
    encoder = ENCODERS[encoder_kind]().fit(make_reference_clips())
    counter = CountingArray(VALUES)
    encoder.transform(make_clips(counter.to_dask_array(chunk_rows)))
    assert len(counter.read_counts) == -(-len(VALUES) // chunk_rows)
    assert max(counter.read_counts.values()) <= 2


def test_save_and_iteration_compute_a_shared_dependency_once(tmp_path):
    counter = CountingArray(VALUES)
    array = counter.to_dask_array(500)
    clips = make_clips(array + 0 * array.max(axis=0))
    assert clips.save(tmp_path / "store").hashes == make_reference_clips().hashes
    np.testing.assert_array_equal(np.concatenate(list(clips)), VALUES)
    assert max(counter.read_counts.values()) <= 5


def test_lazy_outputs_read_only_the_chunks_of_a_slice():
    encoder = ENCODERS["sums"]().fit(make_reference_clips())
    expected = encoder.transform(make_reference_clips())
    counter = CountingArray(VALUES)
    clips = make_clips(counter.to_dask_array(500))
    vectors = encoder.transform_lazy(clips)
    rows = clips.to_dask_array()
    assert not counter.read_counts
    assert_same_vectors(vectors[8:12].compute(), expected[8:12])
    assert counter.read_counts == {2500: 1, 3000: 1}
    np.testing.assert_array_equal(rows[:10].compute(), VALUES[:10])
    assert counter.read_counts == {0: 1, 500: 1, 2500: 1, 3000: 1}


def test_transform_sees_changes_to_the_array(tmp_path):
    encoder = ENCODERS["sums"]().fit(make_reference_clips())
    array = write_zarr(VALUES, tmp_path, chunks=(500, 12))
    clips = make_clips(da.from_zarr(array) - da.from_zarr(array).min(axis=0))
    encoder.transform(clips)
    array[:] = 2 * VALUES
    assert clips.rows_identity is None
    assert_same_vectors(encoder.transform(clips), encoder.transform(make_clips(2 * VALUES - 2 * VALUES.min(axis=0))))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 6, 4, 10], r"`offsets\[2\]`, the end of clip 'b', is 4, but must be >= the previous"),
        (np.array([0, 6, 4, 10], np.uint64), "the end of clip 'b', is 4"),
        ([0, 4, 11, 12], r"the end of clip 'b', is 11, but must be <= .* \(10\)"),
        ([0, 4, 6, 8], "the end of clip 'c', is 8, .* rows 8 to 9 belong to no clip"),
        ([2, 4, 6, 10], "the start of clip 'a', is 2, but must be 0"),
        ([0, 4.5, 6, 10], "the end of clip 'a', is 4.5, but must be an integer"),
        ([0, 4, np.nan, 10], "the end of clip 'b', is nan"),
        (["0", "4", "6", "10"], "must be a 1-D array"),
    ],
)
def test_from_dask_array_rejects_invalid_offsets(offsets, message):
    with pytest.raises(dhbow.InputError, match=message):
        dhbow.Collection.from_dask_array(da.ones((10, 2)), offsets, names=["a", "b", "c"])


def check_invalid_values_are_named():
    encoder, _ = fit_reference_encoder()
    values = VALUES.copy()
    values[OFFSETS[20] + 7, 3] = np.inf
    clips = make_clips(da.from_array(values, (900, 5)))
    message = rf"Clip 'take20' contains NaN or infinity in row 7 \(row {OFFSETS[20] + 7} of `descriptors`\)"
    for encode in (
        encoder.transform,
        lambda clips: encoder.transform_lazy(clips).compute(),
        dhbow.KMeans(2, max_iter=1).fit,
    ):
        with pytest.raises(dhbow.InputError, match=message):
            encode(clips[2:])
    assert encoder.transform(clips[np.arange(len(clips)) != 20]).any()

    positions = POSITIONS.copy()
    positions[OFFSETS[2] + 2000] = (0.5, 1.25)
    with pytest.raises(dhbow.InputError, match=r"Clip 'take2' has the position \(0.5, 1.25\), .* in row 2000"):
        encoder.transform(make_clips(positions=da.from_array(positions, 900)))


def test_invalid_values_are_named_on_threads():
    check_invalid_values_are_named()


def test_lazy_arrays_on_a_cluster(client, monkeypatch):
    _, expected = fit_reference_encoder()
    persisted = (da.from_array(VALUES, (700, -1)) * 1).persist()
    wait(persisted)
    shuffled = da.from_array(VALUES, (-1, 3)).rechunk((700, -1), method="p2p")
    for array in (persisted, persisted + 0 * persisted.mean(0), make_centered_array(VALUES), shuffled):
        clips = make_clips(array)
        encoder = ENCODERS["histograms"]()
        assert_same_vectors(encoder.fit_transform(clips), expected)
        np.testing.assert_array_equal(clips[2], VALUES[30:2530])
        with monkeypatch.context() as patches:
            patches.delattr(Client, "_graph_to_futures")  # every submission goes through it
            vectors = encoder.transform_lazy(clips)
            rows = clips.to_dask_array()
        assert_same_vectors(vectors.compute(), expected)
        np.testing.assert_array_equal(rows.compute(), VALUES)
    check_invalid_values_are_named()
