"""Dask and Zarr arrays as sources of rows."""

import pickle
import weakref

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
import zarr

import dhbow
from dhbow.data.array_sources import is_lazy_array
from dhbow.data.lazy_rows import LazyRows
from tests.support.lazy_arrays import ARRAY_FACTORIES, CountingArray, make_delayed_array, write_zarr


@pytest.fixture
def values(rng):
    return rng.standard_normal((3000, 12), np.float32)


@pytest.mark.parametrize("array_kind", ARRAY_FACTORIES)
def test_lazy_rows_equal_the_array(array_kind, values, rng, tmp_path):
    array = ARRAY_FACTORIES[array_kind](values, tmp_path)
    assert is_lazy_array(array)
    rows = LazyRows.from_lazy_array(array, "X")
    indices = np.flatnonzero(rng.random(len(values)) < 0.1)
    assert rows.identity is None
    np.testing.assert_array_equal(rows.read(), values, strict=True)
    np.testing.assert_array_equal(pickle.loads(cloudpickle.dumps(rows[indices])).read(), values[indices])
    np.testing.assert_array_equal(rows[699:1900].to_dask_array().compute(), values[699:1900], strict=True)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", ">f4"])
def test_lazy_rows_convert_dtypes_like_numpy_input(dtype, values):
    array = np.abs(values).astype(dtype)
    expected = dhbow.Collection.from_arrays([array])[0]
    actual = LazyRows.from_lazy_array(da.from_array(array, (700, -1)), "X").read()
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("make_array", "message"),
    [
        (lambda: da.ones(5), r"X has shape \(5,\), but must be 2-D"),
        (lambda: da.ones((5, 0)), "X has width 0"),
        (lambda: da.ones((5, 2), dtype=complex), "X has dtype complex128"),
        (lambda: da.ma.masked_equal(da.ones((5, 2)), 1), "rows 0 to 4 of X has masked values"),
        (lambda: make_delayed_array(np.ones((6, 2)), 3, np.transpose), r"rows 0 to 2 of X has shape \(2, 3\)"),
        (lambda: make_delayed_array(np.ones((6, 2), np.uint8), 3, np.float32), "declares .* dtype uint8"),
    ],
)
def test_lazy_rows_reject_invalid_arrays(make_array, message):
    with pytest.raises(dhbow.InputError, match=message):
        LazyRows.from_lazy_array(make_array(), "X").read()


@pytest.mark.parametrize(
    "wrap", [lambda array: array, da.from_zarr, lambda array: da.from_zarr(array, inline_array=True) * 1]
)
@pytest.mark.parametrize("options", [{"chunks": (500, 12)}, {"chunks": (100, 6), "shards": (500, 12)}])
def test_lazy_rows_reject_a_missing_zarr_chunk(wrap, options, values, tmp_path):
    array = wrap(write_zarr(values, tmp_path, **options))
    rows = LazyRows.from_lazy_array(array, "X")
    (tmp_path / "array.zarr/c/3/0").unlink()
    assert rows[:1500].read().shape == (1500, 12)
    with pytest.raises(dhbow.StorageError, match=r"missing from rows 1500 to .* chunk 'c/3/0'"):
        rows.read()
    values[1500:2000] = 0
    clips = dhbow.Collection.from_dask_array(array, [0, 3000], allow_missing_chunks=True)
    np.testing.assert_array_equal(clips[0], values)


@pytest.mark.parametrize("opens_path", [False, True])
def test_zarr_chunks_of_entire_rows_are_decoded_without_indexing(values, tmp_path, monkeypatch, opens_path):
    array = write_zarr(values, tmp_path, chunks=(700, 12))
    rows = LazyRows.from_lazy_array(da.from_zarr(tmp_path / "array.zarr" if opens_path else array), "X")
    monkeypatch.delattr(zarr.Array, "__getitem__")
    np.testing.assert_array_equal(rows.read(), values)
    (tmp_path / "array.zarr/c/1/0").write_bytes(b"truncated")
    with pytest.raises(dhbow.StorageError, match="rows 700 to 1399 of X is corrupt"):
        rows.read()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 1,
        lambda x: np.sqrt(abs(x)) * np.sign(x),
        lambda x: (x - np.arange(12, dtype=np.float32)) / np.full((1, 12), 3.0),
        lambda x: np.where(x > 0, x, np.float32(1)).clip(0, 2).astype(np.uint8),
        lambda x: x < 0.5,
    ],
)
def test_elementwise_function_of_zarr_array_reads_only_the_needed_chunks(function, values, tmp_path):
    array = function(da.from_zarr(write_zarr(values, tmp_path, chunks=(500, 12)), chunks=-1))
    expected = dhbow.Collection.from_arrays([array.compute()[:1500]])[0]
    (tmp_path / "array.zarr/c/3/0").unlink()
    rows = pickle.loads(cloudpickle.dumps(LazyRows.from_lazy_array(array, "X")[:1500]))
    np.testing.assert_array_equal(rows.read(), expected, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.map_blocks(np.flipud),
        lambda x: x.T * 2,
        lambda x: x + x.T,
        lambda x: x * np.arange(12)[:, None],
        lambda x: x - x.mean(),
        lambda x: x[::-1] * 2,
        lambda x: x.map_blocks(np.matmul, x),
    ],
)
def test_other_function_of_zarr_array_is_applied_to_dask_chunks(function, values, tmp_path):
    array = function(da.from_zarr(write_zarr(values[:12], tmp_path, chunks=(3, 12)), chunks=-1))
    np.testing.assert_array_equal(LazyRows.from_lazy_array(array, "X").read(), array.compute())


def test_elementwise_function_of_zarr_array_must_return_its_declared_dtype(values, tmp_path):
    array = da.from_zarr(write_zarr(values, tmp_path)).map_blocks(np.abs, dtype=np.uint8)
    with pytest.raises(dhbow.InputError, match=r"declares .* dtype uint8"):
        LazyRows.from_lazy_array(array, "X").read()


def test_lazy_rows_free_a_large_chunk_before_computing_the_next(values):
    chunk_references = []
    live_chunk_counts = []

    def copy_and_track(chunk):
        live_chunk_counts.append(sum(reference() is not None for reference in chunk_references))
        chunk = chunk.copy()
        chunk_references.append(weakref.ref(chunk))
        return chunk

    array = da.from_array(values, (1500, -1)).map_blocks(copy_and_track, meta=values[:0], name="tracked")
    fragments = LazyRows.from_lazy_array(array, "X")[1400:1600].read_fragments(())
    np.testing.assert_array_equal(np.concatenate(fragments), values[1400:1600])
    assert live_chunk_counts == [0, 0]


@pytest.mark.parametrize("make_array", [lambda x: x - x.mean(0), lambda x: x.cumsum(0), lambda x: x.rechunk((20, -1))])
def test_lazy_rows_do_not_recompute_shared_dependencies(make_array, values):
    counter = CountingArray(values)
    rows = LazyRows.from_lazy_array(make_array(counter.to_dask_array(150)), "X")
    assert not counter.read_counts
    actual = np.concatenate(list(rows.iter_blocks(slice(start, start + 10) for start in range(0, 3000, 10))))
    assert max(counter.read_counts.values()) <= 3
    np.testing.assert_array_equal(actual, make_array(counter.to_dask_array(150)).compute())


def test_kmeans_on_a_random_dask_array_equals_numpy_input():
    array = da.random.default_rng(0).random((70_000, 4), chunks=(9000, 4))
    with dask.config.set(num_workers=2):
        kmeans = dhbow.KMeans(5, sample_size=500, random_state=0).fit(array)
    expected = dhbow.KMeans(5, sample_size=500, random_state=0).fit(array.compute())
    np.testing.assert_array_equal(kmeans.cluster_centers_, expected.cluster_centers_)
    with pytest.raises(ValueError, match="X has 3 features"):
        kmeans.score(array[:, :3])
