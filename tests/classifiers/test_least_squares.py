import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.linear_model import RidgeClassifier

from dhbow import InputError, LinearSVM


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
@pytest.mark.parametrize("C", [1, 100])
@pytest.mark.parametrize(
    ("n_clips", "n_features", "tolerance"), [(200, 300, 1e-3), (2200, 3000, 0.02), (2200, 40, 0.05)]
)
def test_squared_loss_equals_ridge_regression(rng, convert, C, n_clips, n_features, tolerance):
    labels = rng.integers(0, 3, n_clips + 100)
    vectors = rng.random((3, n_features), np.float32)[labels] / 3 + rng.random((len(labels), n_features), np.float32)
    vectors *= vectors > 1
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9
    svm = LinearSVM(C, loss="squared").fit(convert(vectors[100:]), labels[100:])
    ridge = RidgeClassifier(1 / C).fit(vectors[100:].astype(float), labels[100:])
    assert np.abs(svm.class_scores(vectors[:100]) - ridge.decision_function(vectors[:100])).mean() < tolerance


def test_unknown_loss_is_rejected():
    with pytest.raises(InputError, match="loss"):
        LinearSVM(loss="log").fit([[0], [1]], ["a", "b"])
