import numpy as np
import pytest
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC, LinearSVC

from dhbow import InputError, LinearSVM
from dhbow.classifiers import block_solver, gram_solver, svm


@pytest.mark.parametrize("n_classes", [2, 4])
def test_linear_svm_matches_scikit_learn(rng, monkeypatch, n_classes):
    monkeypatch.setattr(gram_solver, "_GRAM_TILE", 50)
    labels = rng.integers(0, n_classes, 120)
    vectors = rng.standard_normal((120, 30)) + np.eye(30)[labels]
    model = LinearSVM(0.5).fit(vectors, labels)
    reference = OneVsRestClassifier(SVC(C=0.5, kernel="linear")).fit(vectors, labels)
    np.testing.assert_allclose(model.decision_function(vectors), reference.decision_function(vectors), atol=0.02)


@pytest.mark.parametrize(
    ("n_features", "C"), [(300, 100), (10, 0.1), (10, 10)], ids=["separable", "overlapping", "slow to converge"]
)
def test_block_solver_converges_to_the_exact_solution(rng, monkeypatch, n_features, C):
    labels = np.sort(rng.integers(0, 5, 400))
    vectors = 3 + rng.standard_normal((400, n_features)) + 2 * np.eye(n_features)[labels]
    vectors = (vectors / n_features**0.5).astype(np.float32)
    exact_model = LinearSVM(C).fit(vectors, labels)
    monkeypatch.setattr(svm, "MAX_EXACT_CLIPS", 0)
    monkeypatch.setattr(block_solver, "_BLOCK_CLIPS", 90)
    assert (LinearSVM(C).fit(vectors, labels).predict(vectors) == exact_model.predict(vectors)).mean() > 0.93
    monkeypatch.setitem(block_solver._TOLERANCES, "hinge", 0.001)
    monkeypatch.setattr(block_solver, "_MAX_PASSES", 1000)
    converged_model = LinearSVM(C).fit(vectors, labels)

    def compute_objectives(model):
        losses = np.maximum(1 - model.class_scores(vectors) * np.where(labels[:, None] == range(5), 1, -1), 0)
        return np.square(model.coef_).sum(axis=1) / 2 + C * (losses - 0.002).clip(0).sum(axis=0)

    assert (compute_objectives(converged_model) < 1.02 * compute_objectives(exact_model)).all()


def test_linear_svm_accepts_several_labels_per_clip():
    model = LinearSVM().fit([[1, 0], [0, 1], [1, 1], [0, 0]], [("a",), ("b",), ("a", "b"), ()])
    assert (model.decision_function([[1, 1], [0, 1]]) > 0).tolist() == [[True, True], [False, True]]


def test_linear_svm_learns_from_rows_of_zeros(rng):
    labels = np.arange(200) % 2
    table = rng.integers(1, 3, (200, 5)) * labels[:, None]
    table[0] = 0, 0, 0, 0, -30
    table[1::4, 4] = 0
    expected = LinearSVC().fit(table, labels).score(table, labels)
    assert LinearSVM().fit(table, labels).score(table, labels) == expected == 1


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "a"], r"two classes or more, but the training clips have \['a'\]"),
        (["a", 1], "mix text and numbers, such as 'a' and 1"),
        ([("a", "b"), ("a",)], "Every training clip has the label 'a'"),
        (["a", "b", "c"], "`X` has 2 vectors, but `y` has 3 labels"),
    ],
)
def test_linear_svm_rejects_invalid_labels(labels, message):
    with pytest.raises(InputError, match=message):
        LinearSVM().fit(np.eye(2), labels)
