"""The exponential χ² kernel between histograms, and the SVM that uses it."""

from typing import Literal

import numpy as np
from sklearn.utils.validation import check_array

from dhbow.classifiers.chi2_distances import MAX_BATCH_VALUES, compute_chi2_distances
from dhbow.classifiers.gram_solver import solve_on_gram
from dhbow.classifiers.labels import ClassWeight
from dhbow.classifiers.svm import OneVsRestSVM
from dhbow.errors import InputError
from dhbow.utils.slicing import make_slices
from dhbow.utils.typing import Vectors, VectorsLike
from dhbow.utils.validation import check_positive

MAX_GRAM_CLIPS = 2**14  # their Gram matrix takes 2 GB


def _validate_histograms(values: VectorsLike, name: str) -> Vectors:
    histograms = check_array(values, accept_sparse="csr", dtype=(np.float32, np.float64))
    if histograms.min() < 0:
        # scikit-learn's estimator checks expect the first four words.
        raise InputError(
            f"Negative values in data: `{name}` has a minimum of {histograms.min():g}. "
            "The χ² kernel is for histograms, such as those of BoW and HBoW."
        )
    return histograms


def _exponentiate_in_place(distances: np.ndarray, gamma: float) -> np.ndarray:
    distances *= -gamma
    return np.exp(distances, out=distances)


def chi2_kernel(X: VectorsLike, Y: VectorsLike | None = None, gamma: float = 1.0) -> np.ndarray:
    """Compute the exponential χ² kernel between histograms.

    This is the function of ``sklearn.metrics.pairwise.chi2_kernel``: exp(-gamma · Σ (x - y)² / (x + y)). The error of
    each sum is within about 1e-6 of the total of the two histograms.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples_X, n_features)
        Non-negative histograms.
    Y : {array-like, sparse matrix} of shape (n_samples_Y, n_features), default=None
        Non-negative histograms. None compares `X` with itself.
    gamma : float, default=1.0
        Scale of the distances. Must be positive.

    Returns
    -------
    kernel : ndarray of shape (n_samples_X, n_samples_Y)
        Float64 kernel values.

    Examples
    --------
    >>> from dhbow import chi2_kernel
    >>> chi2_kernel([[1, 0], [0, 1]], gamma=0.5).round(3).tolist()
    [[1.0, 0.368], [0.368, 1.0]]
    """
    x_histograms = _validate_histograms(X, "X")
    y_histograms = None if Y is None or Y is X else _validate_histograms(Y, "Y")
    distances = compute_chi2_distances(x_histograms, y_histograms)
    return _exponentiate_in_place(distances, check_positive(gamma, "gamma"))


class ChiSquareSVM(OneVsRestSVM):
    """Classify histograms with one χ²-kernel SVM for each class against the other classes.

    The HBoW paper uses this classifier for its BoW baseline. Its memory is quadratic in the number of training clips,
    which is limited to 16,384.

    Parameters
    ----------
    C : float, default=100.0
        Weight of the hinge loss relative to the regularization. Must be positive.
    gamma : float or "mean", default="mean"
        Scale of the distances in `chi2_kernel`. "mean" is the reciprocal of the mean χ² distance between training
        clips.
    class_weight : dict or "balanced", default=None
        Factor of `C` for a class's own clips in its SVM, by label. A class that is not listed has the factor 1.
        "balanced" gives those clips the same total weight as the other clips.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        Sorted class labels.
    gamma_ : float
        The value of `gamma` in use.
    support_vectors_ : {ndarray, sparse matrix} of shape (n_support_vectors, n_features)
        Training vectors that support any class.
    dual_coef_ : ndarray of shape (n_classes, n_support_vectors)
        Signed multipliers of the support vectors.
    intercept_ : ndarray of shape (n_classes,)
        Intercept of each class.
    multi_label_ : bool
        Whether any training clip had more than one label.

    See Also
    --------
    LinearSVM : Faster classifier, which takes any vectors.

    Examples
    --------
    >>> from dhbow import ChiSquareSVM
    >>> svm = ChiSquareSVM().fit([[9, 1], [8, 2], [1, 9], [2, 8]], ["run", "run", "wave", "wave"])
    >>> svm.predict([[7, 3], [3, 7]]).tolist()
    ['run', 'wave']
    """

    gamma_: float
    support_vectors_: Vectors
    dual_coef_: np.ndarray

    def __init__(
        self, C: float = 100.0, gamma: float | Literal["mean"] = "mean", *, class_weight: ClassWeight = None
    ) -> None:
        self.C = C
        self.gamma = gamma
        self.class_weight = class_weight

    def _solve(self, vectors: Vectors, label_indicator: np.ndarray, class_weights: np.ndarray) -> None:
        n_clips = vectors.shape[0]
        if n_clips > MAX_GRAM_CLIPS:
            raise InputError(f"The χ² SVM takes at most {MAX_GRAM_CLIPS} clips, not {n_clips}. Use the linear SVM.")
        gamma = None if self.gamma == "mean" else check_positive(self.gamma, "gamma")
        distances = compute_chi2_distances(_validate_histograms(vectors, "X"), None)
        if gamma is None:
            mean_distance = float(distances.sum()) / (distances.size - n_clips)
            gamma = 1 / (mean_distance or 1)
        multipliers, self.intercept_ = solve_on_gram(
            _exponentiate_in_place(distances, gamma), label_indicator, self.C, class_weights
        )
        is_support = multipliers.any(axis=0)
        self.gamma_ = gamma
        self.support_vectors_ = vectors[is_support]
        self.dual_coef_ = multipliers[:, is_support]

    def _compute_raw_scores(self, vectors: Vectors) -> np.ndarray:
        batch_size = max(1, MAX_BATCH_VALUES // self.dual_coef_.shape[1])
        batch_scores = [
            chi2_kernel(vectors[row_slice], self.support_vectors_, self.gamma_) @ self.dual_coef_.T
            for row_slice in make_slices(vectors.shape[0], batch_size)
        ]
        return np.concatenate(batch_scores)
