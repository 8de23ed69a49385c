import numpy as np
import pytest
import sklearn
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import clone

import dhbow
from dhbow import VLAD, BoW, FastBoW, FastHBoW, HBoW, Joined, Mirrored, PerChannel
from dhbow.classifiers import chi2_distances, gram_solver, svm
from dhbow.encoders.pipeline_utils import clone_with_seed, list_leaf_encoders
from dhbow.kernels.encoding.csr import SparseRows
from tests.encoders.helpers import set_block_size

ENCODERS = [
    BoW(30, n_neighbors=2),
    HBoW(9, 2, pyramid=True),
    FastBoW(500, pyramid=True),
    FastBoW(9, branching=None, assignment="soft"),
    Mirrored(PerChannel(FastHBoW(20, 2, pyramid=True), {"a": (0, 5), "b": (5, 12)}), columns=np.arange(12)[::-1]),
    Joined([VLAD(2), Mirrored(FastBoW(50), columns=np.arange(12)[::-1]), BoW(4)]),
]


@pytest.fixture(scope="module")
def sparse_vectors(clips):
    return FastBoW(2000, sparse_output=True, random_state=0).fit_transform(clips)


@given(st.integers(0, 30), st.sampled_from([1, 63, 64, 65, 4096, 70_000]), st.integers(1, 9), st.integers(1, 3))
def test_sum_rows_matches_dense_sum(n_rows, n_columns, n_targets, n_copies):
    rng = np.random.default_rng([n_rows, n_columns])
    columns = rng.integers(0, n_columns, (n_rows, 5), np.int32)
    columns[:1] = n_columns - 1
    values = rng.integers(1, 9, (n_rows, 5), np.int32)
    targets = rng.integers(0, n_targets, (n_rows, n_copies))
    expected = np.zeros((n_targets, n_columns), np.int32)
    np.add.at(expected, (targets[:, :, None], columns[:, None]), values[:, None])

    sums = SparseRows.from_entries(columns, values, n_columns).sum_rows(targets, n_targets)
    assert sums.to_scipy().has_canonical_format
    np.testing.assert_array_equal(sums.to_scipy().toarray(), expected)
    np.testing.assert_array_equal(sums.reshape_rows(n_targets).to_scipy().toarray(), expected.reshape(1, -1))


@pytest.mark.parametrize("template", ENCODERS, ids=lambda encoder: repr(encoder)[:12])
def test_sparse_output_matches_dense_output(clips, template, tmp_path, monkeypatch):
    set_block_size(monkeypatch, 100)
    expected = clone_with_seed(template, 0).fit_transform(clips)
    encoder = clone_with_seed(template, 0)
    for leaf_encoder in list_leaf_encoders(encoder):
        if not isinstance(leaf_encoder, VLAD):
            leaf_encoder.set_params(sparse_output=True)

    vectors = encoder.fit_transform(clips)
    assert vectors.format == "csr"
    assert vectors.dtype == np.float32
    assert vectors.has_canonical_format
    np.testing.assert_allclose(vectors.toarray(), expected, atol=1e-7)
    assert encoder.transform([]).shape == (0, vectors.shape[1])

    encoder.transform_to(clips, tmp_path / "out")
    stored_vectors, names = dhbow.load_vectors(tmp_path / "out")
    assert names == list(clips.names)
    np.testing.assert_allclose(stored_vectors.toarray(), expected, atol=1e-7)


def test_sparse_output_follows_sklearn_sparse_interface(clips):
    encoder = BoW(4, sparse_output=True).fit(clips)
    with sklearn.config_context(sparse_interface="sparray"):
        assert isinstance(encoder.transform(clips), sparse.csr_array)


def test_transform_to_overwrites_dense_and_sparse_layouts(clips, tmp_path):
    encoder = FastBoW(300, random_state=0).fit(clips)
    expected = encoder.transform(clips)
    path = tmp_path / "out"
    for is_sparse, n_clips in [(False, 36), (True, 5), (True, 0), (False, 7), (True, 36)]:
        encoder.set_params(sparse_output=is_sparse).transform_to(clips[:n_clips], path, overwrite=True)
        vectors, _ = dhbow.load_vectors(path)
        np.testing.assert_array_equal(vectors.toarray() if is_sparse else vectors, expected[:n_clips])
        expected_entries = {"data", "indices", "indptr"} if is_sparse else {"c"}
        assert {entry.name for entry in path.iterdir()} - {"zarr.json"} == expected_entries

    group = zarr.open(path, mode="r")
    matrix = sparse.csr_array((group["data"][:], group["indices"][:], group["indptr"][:]), tuple(group.attrs["shape"]))
    np.testing.assert_array_equal(matrix.toarray(), expected)
    (path / "indices/c/0").unlink()
    with pytest.raises(dhbow.StorageError, match="missing"):
        dhbow.load_vectors(path)


@pytest.mark.parametrize("classifier", [dhbow.LinearSVM(), dhbow.ChiSquareSVM()], ids=repr)
@pytest.mark.parametrize(
    "override", [(gram_solver, "_GRAM_TILE", 7), (gram_solver, "_MAX_SPARSE_DENSITY", 0), (svm, "MAX_EXACT_CLIPS", 5)]
)
def test_svm_scores_match_for_sparse_and_dense_vectors(
    clips, sparse_vectors, classifier, override, monkeypatch, tmp_path
):
    monkeypatch.setattr(*override)
    monkeypatch.setattr(chi2_distances, "MAX_BATCH_VALUES", 1)
    monkeypatch.setattr("dhbow.classifiers.chi2_svm.MAX_BATCH_VALUES", 1)
    monkeypatch.setattr(chi2_distances, "PANEL_SIZE", 10)
    training_vectors = sparse.vstack([sparse_vectors[::2], 0 * sparse_vectors[:1]])
    labels = [*clips.labels[::2], "a"]
    expected = clone(classifier).fit(training_vectors.toarray(), labels).class_scores(sparse_vectors.toarray())
    dhbow.save_model(clone(classifier).fit(training_vectors, labels), tmp_path / "model")
    for vectors in (sparse_vectors, sparse_vectors.toarray()):
        np.testing.assert_allclose(dhbow.load_model(tmp_path / "model").class_scores(vectors), expected, atol=1e-3)


def test_normalize_counts_and_burstiness_accept_sparse_vectors(clips):
    encoder = FastHBoW(40, 2, pyramid=True, normalization=None, sparse_output=True, random_state=0)
    vectors = dhbow.normalize_counts(encoder.fit_transform(clips), [40, 40])
    expected = encoder.set_params(normalization="intra").transform(clips)
    np.testing.assert_array_equal(vectors.toarray(), expected.toarray())
    np.testing.assert_allclose(dhbow.burstiness(vectors), dhbow.burstiness(vectors.toarray()))
