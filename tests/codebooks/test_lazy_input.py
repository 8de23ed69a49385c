"""`KMeans`, `GaussianMixture` and `nearest` on Dask and Zarr arrays, against their results on NumPy arrays."""

import pickle
from functools import partial

import cloudpickle
import dask.array as da
import numpy as np
import pytest
import zarr
from sklearn.base import clone

import dhbow
from dhbow.utils import slicing

N_ROWS = 700
N_DIMS = 6
ROWS = np.random.default_rng(0).standard_normal((N_ROWS, N_DIMS), np.float32)
WORDS = ROWS[:5]
FUNCTION_NAMES = [
    "euclidean.predict",
    "euclidean.transform",
    "cosine.predict",
    "cosine.transform",
    "mixture.predict",
    "mixture.predict_proba",
    "mixture.score_samples",
    "nearest",
    "nearest.m",
    "nearest.indices",
    "nearest.distances",
]


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(slicing, "_MAX_BLOCK_ROWS", 256)


@pytest.fixture(scope="module")
def functions():
    """Each function that has one output for each row, by name."""
    estimators = {
        metric: dhbow.KMeans(5, metric=metric, random_state=0).fit(ROWS) for metric in ("euclidean", "cosine")
    }
    estimators["mixture"] = dhbow.GaussianMixture(3, random_state=0).fit(ROWS)
    names = (name.split(".") for name in FUNCTION_NAMES if not name.startswith("nearest"))
    return {f"{model}.{method}": getattr(estimators[model], method) for model, method in names} | {
        "nearest": partial(dhbow.nearest, codebook=WORDS),
        "nearest.m": partial(dhbow.nearest, codebook=WORDS, m=2),
        "nearest.indices": lambda rows: dhbow.nearest(rows, WORDS, return_distances=True)[0],
        "nearest.distances": lambda rows: dhbow.nearest(rows, WORDS, 2, return_distances=True)[1],
    }


def make_zarr_array(rows):
    return zarr.create_array({}, data=rows, chunks=(90, 4))


def make_dask_array(rows):
    return da.from_array(rows, chunks=(300, 4))


def make_array_of_unknown_size(rows):
    array = make_dask_array(np.vstack([rows, np.full((310, N_DIMS), 9, rows.dtype)]))
    return array[array[:, 0] != 9]


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_dask_input_gives_a_lazy_result(functions, name):
    read_sizes = []

    def record_read(chunk):
        read_sizes.append(len(chunk))
        return chunk

    result = functions[name](make_dask_array(ROWS).map_blocks(record_read, meta=ROWS[:0]))
    expected = functions[name](ROWS)
    assert (type(result), result.shape, result.dtype, read_sizes) == (da.Array, expected.shape, expected.dtype, [])
    np.testing.assert_array_equal(result.compute(), expected, strict=True)
    assert sum(read_sizes) == 2 * N_ROWS  # each of the two column chunks once


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_other_lazy_inputs_give_the_numpy_result(functions, name):
    function = functions[name]
    np.testing.assert_array_equal(function(make_array_of_unknown_size(ROWS)).compute(), function(ROWS), strict=True)
    integers = (ROWS * 10).astype(np.int16)
    result = function(make_zarr_array(integers))
    assert isinstance(result, np.ndarray)
    np.testing.assert_array_equal(result, function(integers), strict=True)
    assert function(make_dask_array(ROWS[:0])).compute().shape == (0, *result.shape[1:])


@pytest.mark.parametrize("make_array", [make_dask_array, make_array_of_unknown_size, make_zarr_array])
@pytest.mark.parametrize("name", ["euclidean.predict", "cosine.transform", "mixture.predict_proba", "nearest"])
def test_lazy_input_errors_name_the_row_or_width(functions, name, make_array):
    rows = ROWS.copy()
    rows[613, 5] = np.nan
    with pytest.raises(dhbow.InputError, match="NaN or infinity in row 613"):
        np.asarray(functions[name](make_array(rows)))
    with pytest.raises(ValueError, match=r"4 features|width 4"):
        functions[name](make_dask_array(ROWS[:, :4]))


def test_lazy_result_holds_one_copy_of_the_codebook():
    words = np.random.default_rng(1).standard_normal((64, N_DIMS))
    expected = dhbow.nearest(ROWS, words)
    word_bytes = words.tobytes()
    result = dhbow.nearest(make_dask_array(ROWS), words)
    words[:] = 0
    nodes = result.__dask_optimize__(result.dask, result.__dask_keys__()).values()
    assert sum(word_bytes in cloudpickle.dumps(node) for node in nodes) == 1
    np.testing.assert_array_equal(result.compute(), expected)


@pytest.mark.parametrize("make_array", [make_dask_array, make_array_of_unknown_size, make_zarr_array])
@pytest.mark.parametrize("refine", ["stream", "lloyd"])
def test_kmeans_fits_lazy_input_like_numpy(make_array, refine, rng):
    weights = rng.integers(0, 3, N_ROWS)
    lazy_weights = da.from_array(weights, 99)
    array = make_array(ROWS)
    expected = dhbow.KMeans(4, sample_size=100, max_iter=2, refine=refine, random_state=0)
    kmeans = clone(expected)

    labels = kmeans.fit_predict(array, sample_weight=lazy_weights)
    assert isinstance(labels, np.ndarray if isinstance(array, zarr.Array) else da.Array)
    np.testing.assert_array_equal(labels, expected.fit_predict(ROWS, sample_weight=weights))
    assert kmeans.inertia_ == expected.inertia_
    assert kmeans.score(array, sample_weight=lazy_weights) == expected.score(ROWS, sample_weight=weights)
    np.testing.assert_array_equal(
        kmeans.partial_fit(array).cluster_centers_, expected.partial_fit(ROWS).cluster_centers_
    )
    np.testing.assert_array_equal(kmeans.labels_, expected.labels_)


@pytest.mark.parametrize("make_array", [make_dask_array, make_zarr_array])
def test_mixture_fits_lazy_input_like_numpy(make_array):
    expected = dhbow.GaussianMixture(3, max_rows=400, max_iter=2, random_state=0).fit(ROWS)
    mixture = clone(expected).fit(make_array(ROWS))
    np.testing.assert_array_equal(mixture.means_, expected.means_)
    assert mixture.score(make_array(ROWS)) == expected.score(ROWS) == pytest.approx(expected.score_samples(ROWS).mean())


def test_kmeans_pickle_omits_a_dask_array():
    kmeans = dhbow.KMeans(4, random_state=0)
    assert isinstance(kmeans.fit_transform(make_dask_array(ROWS)), da.Array)
    assert isinstance(kmeans.labels_, da.Array)
    inertia = kmeans.inertia_
    content = pickle.dumps(kmeans)
    assert len(content) < ROWS.nbytes / 8
    assert pickle.loads(content).inertia_ == inertia
    with pytest.raises(AttributeError, match="requires the training rows"):
        _ = pickle.loads(content).labels_


def test_kmeans_predicts_a_subset_of_one_array(functions):
    clips = dhbow.Collection.from_dask_array(ROWS, [0, 100, 300, N_ROWS])
    predict = functions["euclidean.predict"]
    np.testing.assert_array_equal(predict(clips[[1]]), predict(ROWS[100:300]))
