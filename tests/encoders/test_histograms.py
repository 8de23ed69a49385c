import pickle

import dask
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import dhbow
from dhbow import BoW, Collection, HBoW, InputError
from dhbow.codebooks.flat import Codebook
from dhbow.codebooks.search_index import ExactSearchIndex
from dhbow.encoders import blocks, histograms
from tests.encoders.helpers import set_block_size
from tests.support import reference


@pytest.fixture(scope="module")
def hbow(clips):
    return HBoW(10, 3, rho=1.5, random_state=0).fit(clips)


def copy_with_params(encoder, **params):
    return pickle.loads(pickle.dumps(encoder)).set_params(**params)


def test_hbow_matches_hand_computed_vector():
    encoder = HBoW(2, 2, normalization=None).fit([np.arange(4.0)[:, None]])
    encoder.codebooks_ = [np.array([[0.0], [10.0]]), np.array([[-1.0], [1.0]])]
    clip = np.array([[1.0], [2.0], [-1.0], [11.0], [12.0], [3.0], [9.0]])
    assert encoder.transform([clip]).tolist() == [[4, 3, 2, 5]]
    expected = [2 / 5, 3**0.5 / 5, (2 / 29) ** 0.5, (5 / 29) ** 0.5]
    np.testing.assert_allclose(encoder.set_params(normalization="sub-ssr-l2").transform([clip]), [expected], rtol=1e-6)


@pytest.mark.parametrize("pyramid", [False, True])
@pytest.mark.parametrize("normalization", ["intra", "sub-ssr-l2", "ssr-l2", "l2", None])
def test_hbow_matches_reference(clips, hbow, normalization, pyramid):
    vectors = copy_with_params(hbow, normalization=normalization, pyramid=pyramid).transform(clips)
    expected = [
        reference.encode_hbow(rows, hbow.codebooks_, normalization, clips.positions(index) if pyramid else None)
        for index, rows in enumerate(clips)
    ]
    assert vectors.dtype == np.float32
    assert [len(words) for words in hbow.codebooks_] == [10, 15, 23]
    np.testing.assert_allclose(vectors, expected, atol=1e-6)


def test_pyramid_assigns_boundary_positions(hbow):
    positions = np.array([[0, 0, 0], [1, 1, 1], [0.5, 0.5, 0.5]])
    clips = Collection.from_arrays([np.zeros((3, 12))], positions=[positions])
    counts = copy_with_params(hbow, normalization=None, pyramid=True).transform(clips).reshape(6, -1)
    assert counts[:, :10].sum(axis=1).tolist() == [3, 1, 2, 1, 1, 1]


@given(st.lists(st.sampled_from([0, 0, 1, 5, 64, 700]), max_size=12), st.integers(8, 200), st.integers(1, 5))
def test_transform_handles_empty_and_multi_block_clips(hbow, sizes, block_size, max_group_clips):
    arrays = [np.random.default_rng(size).standard_normal((size, 12), np.float32) for size in sizes]
    expected = [reference.encode_hbow(array, hbow.codebooks_, "intra") for array in arrays]
    with pytest.MonkeyPatch.context() as monkeypatch:
        set_block_size(monkeypatch, block_size)
        monkeypatch.setattr(blocks, "_MAX_GROUP_CLIPS", max_group_clips)
        vectors = hbow.transform([array if len(array) else None for array in arrays])
    np.testing.assert_allclose(vectors, np.reshape(expected, (-1, 48)), atol=1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_hbow_accepts_any_dtype_and_order_without_modifying_input(rng, dtype):
    arrays = [np.asfortranarray((40 * rng.random((200, 6))).astype(dtype)), (40 * rng.random((300, 6))).astype(dtype)]
    originals = [array.copy() for array in arrays]
    for subset in (arrays, arrays[1:]):
        encoder = HBoW(8, 3, sample_fraction=1, random_state=0).fit(subset)
        expected = [reference.encode_hbow(array, encoder.codebooks_, "intra") for array in subset]
        np.testing.assert_allclose(encoder.transform(subset), expected, atol=1e-6)
    np.testing.assert_equal(arrays, originals)


def test_hbow_preserves_float64_precision_at_large_offset(clips):
    shifted_clips = [clip.astype(np.float64) + 1e10 for clip in clips]
    vectors = HBoW(12, 2, random_state=0).fit_transform(shifted_clips)
    assert dhbow.LinearSVM().fit(vectors[::2], clips.labels[::2]).score(vectors[1::2], clips.labels[1::2]) == 1


def test_hbow_assigns_identical_rows_to_first_word():
    vectors = HBoW(50, 3, normalization=None, random_state=0).fit_transform([np.ones((3000, 8), np.float32)])
    assert vectors[0, ::50].tolist() == [3000] * 3


def test_hbow_first_levels_equal_shallower_model(clips):
    codebooks = HBoW(16, 4, random_state=5).fit(clips).codebooks_
    np.testing.assert_equal(HBoW(16, 2, random_state=5).fit(clips).codebooks_, codebooks[:2])
    np.testing.assert_equal(BoW(16, random_state=5).fit(clips).codebooks_, codebooks[:1])


def test_hbow_levels_reduce_quantization_error(clips):
    residuals = np.vstack(list(clips))
    errors = []
    for words in HBoW(16, 4, random_state=5).fit(clips).codebooks_:
        residuals = residuals - words[reference.find_nearest(residuals, words)]
        errors.append((residuals**2).sum())
    assert (np.diff(errors) < -0.1 * np.array(errors[:-1])).all()


@pytest.mark.parametrize(("max_rows", "sample_size"), [("auto", 2048), (None, 4000), (100, 100)])
def test_hbow_fits_each_level_on_residuals_of_independent_sample(rng, monkeypatch, max_rows, sample_size):
    samples = []
    residual_samples = []
    fit_training_data = dhbow.KMeans.fit_training_data

    def record_and_fit(kmeans, training_data, *arguments):
        samples.append(training_data.all_rows.rows.read())
        residual_samples.append(training_data.read().rows)
        return fit_training_data(kmeans, training_data, *arguments)

    monkeypatch.setattr(dhbow.KMeans, "fit_training_data", record_and_fit)
    rows = rng.standard_normal((12_000, 5), np.float32)
    codebooks = HBoW(2, 4, max_rows=max_rows, random_state=0).fit([rows]).codebooks_
    for level, residuals in enumerate(residual_samples):
        expected = samples[level]
        for words in codebooks[:level]:
            expected = expected - words[reference.find_nearest(expected, words)]
        assert len(residuals) == sample_size
        np.testing.assert_array_equal(residuals, expected)
    n_common_rows = len(np.intersect1d(samples[0][:, 0], samples[1][:, 0]))
    assert n_common_rows == pytest.approx(sample_size / 3, rel=0.4)


@pytest.mark.parametrize("max_rows", [None, 300])
def test_hbow_fit_search_count_is_linear_in_levels(rng, monkeypatch, max_rows):
    row_counts = []
    assign = Codebook.assign

    def record_and_assign(codebook, rows):
        row_counts.append(len(rows))
        return assign(codebook, rows)

    monkeypatch.setattr(Codebook, "assign", record_and_assign)
    monkeypatch.setattr(histograms, "fit_codebook", lambda kmeans, data, *_: data[:4].read().rows)
    HBoW(4, 20, max_rows=max_rows, random_state=0).fit([rng.random((6000, 3))])
    assert 0 < sum(row_counts) <= 19 * (6000 if max_rows is None else 900)


def test_transform_builds_graph_only_for_large_input(hbow, clips, rng):
    graphs = []

    def record_and_compute(graph, keys, **options):
        graphs.append(graph)
        return dask.get(graph, keys, **options)

    with dask.config.set(scheduler=record_and_compute, num_workers=2):
        hbow.transform(clips)
        assert not graphs
        hbow.transform([rng.random((100_000, 12), np.float32)])
        assert len(graphs) == 1


def test_transform_single_block_does_not_retry_after_error(hbow, clips, monkeypatch):
    calls = []

    def fail_search(*arguments):
        calls.append(arguments)
        raise InputError("The search failed.")

    monkeypatch.setattr(ExactSearchIndex, "search", fail_search)
    with pytest.raises(InputError, match="The search failed"):
        hbow.transform([clips[0], clips[1]])
    assert len(calls) == 1


def test_hbow_works_in_grid_search(clips, tmp_path):
    pipeline = make_pipeline(clone(HBoW(8, 2, pyramid=True, random_state=0)), LinearSVC())
    for data in (clips, clips.save(tmp_path / "store")):
        search = GridSearchCV(pipeline, {"hbow__n_words": [1, 12]}, cv=GroupKFold(3), error_score="raise")
        assert search.fit(data, data.labels, groups=data.groups).best_params_ == {"hbow__n_words": 12}
        assert search.best_score_ == 1
    search.set_params(estimator__hbow__pyramid=False).fit(list(clips), clips.labels, groups=clips.groups)
    assert search.predict([clips[0]]) == "a"


def test_transform_to_writes_zarr_array_with_names(hbow, clips, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_GROUP_CLIPS", 5)
    path = tmp_path / "vectors.zarr"
    hbow.transform_to(clips, path)
    np.testing.assert_array_equal(zarr.open(path, mode="r")[:], hbow.transform(clips))
    with pytest.raises(dhbow.OutputExistsError):
        hbow.transform_to(clips[:7], path)
    hbow.transform_to(clips[:7], path, overwrite=True)
    assert zarr.open(path, mode="r").attrs["names"] == clips.names[:7].tolist()
    np.testing.assert_array_equal(zarr.open(path, mode="r")[:], hbow.transform(clips[:7]))
    assert sorted(entry.name for entry in path.iterdir()) == ["c.0.0", "c.1.0", "zarr.json"]


def test_transform_to_keeps_previous_vectors_on_failure(hbow, clips, tmp_path):
    hbow.transform_to(clips[:3], tmp_path / "out")
    store = clips.save(tmp_path / "store")
    next((tmp_path / "store").glob("*/descriptors/c/0/0")).unlink()
    with pytest.raises(dhbow.StorageError):
        hbow.transform_to(store, tmp_path / "out", overwrite=True)
    np.testing.assert_array_equal(zarr.open(tmp_path / "out", mode="r")[:], hbow.transform(clips[:3]))


def test_burstiness_is_coefficient_of_variation():
    assert dhbow.burstiness([[1, 1, 1, 1], [0, 0, 2, 2], [0, 0, 0, 0]]).tolist() == [0, 1, 0]


def test_transform_rejects_invalid_clips(hbow, clips):
    with pytest.raises(InputError, match=r"[Cc]lip 1 .*NaN or infinity.* row 2"):
        hbow.transform([clips[0], np.pad(np.zeros((2, 12)), ((0, 1), (0, 0)), constant_values=np.nan)])
    with pytest.raises(InputError, match="Clip '1' has width 5, but HBoW was fitted on width 12"):
        hbow.transform([None, np.zeros((2, 5))])
    with pytest.raises(InputError, match=r"\[array\]"):
        hbow.transform(clips[0])
    encoder = BoW(2).fit(Collection.from_arrays(clips, origin={"a": 1}))
    with pytest.raises(InputError, match="the model was trained on"):
        encoder.transform(Collection.from_arrays(clips, origin={"a": 2}))
    with pytest.raises(NotFittedError):
        HBoW().transform(clips)


def test_fit_rejects_insufficient_clips(clips):
    with pytest.raises(InputError, match=r"words at level 3 \(4000\) must be <= the number of training descriptors"):
        HBoW(1000, 3, rho=2).fit(clips)
    with pytest.raises(InputError, match="`pyramid=True` requires the position"):
        HBoW(4, pyramid=True).fit(list(clips))


@pytest.mark.parametrize(
    ("name", "value"),
    [("n_words", 0), ("n_levels", 0), ("rho", 0), ("normalization", "x"), ("max_rows", 1), ("sample_fraction", 2)],
)
def test_hbow_rejects_invalid_params(clips, name, value):
    with pytest.raises(InputError, match=f"`{name}={value!r}` must be"):
        HBoW(4).set_params(**{name: value}).fit(clips)


@pytest.mark.parametrize(("n_neighbors", "softness"), [(2, 0.1), (5, 1.0)])
def test_soft_assignment_matches_reference(clips, n_neighbors, softness):
    encoder = HBoW(9, 3, n_neighbors=n_neighbors, softness=softness, random_state=0).fit(clips)
    np.testing.assert_array_equal(encoder.codebooks_, HBoW(9, 3, random_state=0).fit(clips).codebooks_)
    expected = [reference.encode_soft_hbow(rows, encoder.codebooks_, "intra", n_neighbors, softness) for rows in clips]
    np.testing.assert_allclose(encoder.transform(clips), expected, atol=1e-6)
    with pytest.raises(InputError, match=r"`n_neighbors=10` must be <= .* \(9\)"):
        encoder.set_params(n_neighbors=10).transform(clips)


def test_soft_assignment_at_zero_distance_weights_only_equal_words():
    encoder = BoW(3, n_neighbors=3, normalization=None).fit([np.eye(3)[:, :1]])
    encoder.codebooks_ = [np.array([[0.0], [0], [1]])]
    assert encoder.transform([[[0.0]], [[1.0]]]).tolist() == [[0.5, 0.5, 0], [0, 0, 1]]


def test_normalize_counts_matches_encoder(clips):
    encoder = HBoW(8, 2, rho=0.5, pyramid=True, normalization=None, random_state=0)
    counts = encoder.fit_transform(clips)
    expected = encoder.set_params(normalization="intra").transform(clips)
    np.testing.assert_array_equal(dhbow.normalize_counts(counts, [8, 4]), expected)
    for invalid_counts in (counts[:, 1:], -counts, counts[0]):
        with pytest.raises(InputError, match="`counts` must be"):
            dhbow.normalize_counts(invalid_counts, [8, 4])
