"""Tests of the SVMs' `class_weight` against scikit-learn's weighted estimators."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.svm import SVC

import dhbow
from dhbow.classifiers import svm


@pytest.fixture
def problem(rng):
    labels = np.repeat(["a", "b", "c"], [150, 40, 10])
    return np.abs(rng.standard_normal((200, 6)) + 2 * (labels[:, None] == list("abcabc"))), labels


@pytest.mark.parametrize("class_weight", ["balanced", {"c": 5}])
@pytest.mark.parametrize(("loss", "max_exact_clips"), [("hinge", 200), ("squared", 200), ("squared", 0)])
def test_linear_svm_with_class_weight_matches_reference(problem, monkeypatch, class_weight, loss, max_exact_clips):
    monkeypatch.setattr(svm, "MAX_EXACT_CLIPS", max_exact_clips)
    vectors, labels = problem
    scores = dhbow.LinearSVM(0.1, loss=loss, class_weight=class_weight).fit(vectors, labels).class_scores(vectors)
    weights = [50 / 150, 160 / 40, 190 / 10] if class_weight == "balanced" else [1, 1, 5]
    for label, weight, class_scores in zip("abc", weights, scores.T, strict=True):
        reference = SVC(C=0.1, kernel="linear") if loss == "hinge" else Ridge(alpha=10)
        reference.fit(vectors, np.where(labels == label, 1, -1), sample_weight=np.where(labels == label, weight, 1))
        expected = reference.decision_function(vectors) if loss == "hinge" else reference.predict(vectors)
        np.testing.assert_allclose(class_scores, expected, atol=0.01 if max_exact_clips else 0.05)


def test_chi2_svm_with_class_weight_matches_reference_after_loading(problem, tmp_path):
    vectors, labels = problem
    dhbow.save_model(dhbow.ChiSquareSVM(0.1, 0.5, class_weight={"c": 5}).fit(vectors, labels), tmp_path / "model")
    model = dhbow.load_model(tmp_path / "model")
    kernel = dhbow.chi2_kernel(vectors, gamma=0.5)
    reference = SVC(C=0.1, kernel="precomputed", class_weight={True: 5}).fit(kernel, labels == "c")
    assert model.class_weight == {"c": 5}
    np.testing.assert_allclose(model.class_scores(vectors)[:, 2], reference.decision_function(kernel), atol=0.01)


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [("auto", "must be one of"), ({"C": 2}, "has the label 'C'"), ({"a": 0}, "must be a number > 0")],
)
def test_svm_rejects_invalid_class_weight(problem, class_weight, message):
    with pytest.raises(dhbow.InputError, match=message):
        dhbow.LinearSVM(class_weight=class_weight).fit(*problem)
