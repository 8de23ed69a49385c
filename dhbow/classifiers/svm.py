"""One-vs-rest SVMs, for one label or several labels per clip."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Self

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from dhbow.classifiers.block_solver import BlockReader, Loss, make_strided_blocks, solve_by_blocks
from dhbow.classifiers.gram_solver import compute_gram_matrix, solve_least_squares_on_gram, solve_on_gram
from dhbow.classifiers.labels import ClassWeight, LabelSets, compute_class_weights, encode_label_sets
from dhbow.data.clip_metadata import as_label_set
from dhbow.errors import InputError
from dhbow.utils.runtime import limit_blas_threads
from dhbow.utils.typing import Vectors, VectorsLike
from dhbow.utils.validation import check_choice, check_positive

MAX_EXACT_CLIPS = 2048  # above this, the block solver replaces the exact one, whose memory is quadratic

log = logging.getLogger("dhbow")


def _solve_linear(
    vectors: Vectors,
    label_indicator: np.ndarray,
    C: float,
    positive_class_weights: np.ndarray,
    loss: Loss,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n_classes, n_features) weights and (n_classes,) intercepts of one-vs-rest linear SVMs.

    `label_indicator` is (n_classes, n_vectors). `positive_class_weights` multiplies C for each class's positives.
    """
    n_vectors, n_features = vectors.shape
    if n_vectors <= MAX_EXACT_CLIPS:
        gram = compute_gram_matrix(vectors)
        if loss == "hinge":
            multipliers, intercepts = solve_on_gram(gram, label_indicator, C, positive_class_weights)
        else:
            multipliers, intercepts = solve_least_squares_on_gram(gram, label_indicator, C, positive_class_weights)
        weights = multipliers.astype(vectors.dtype) @ vectors
        return weights.astype(np.float32, copy=False), intercepts
    values_per_vector = n_features if isinstance(vectors, np.ndarray) else vectors.nnz // n_vectors + 1
    blocks = [vectors[clip_slice] for clip_slice in make_strided_blocks(n_vectors, values_per_vector)]
    readers = [partial(blocks.__getitem__, index) for index in range(len(blocks))]
    return solve_by_blocks(readers, label_indicator, C, positive_class_weights, loss)


class OneVsRestSVM(ClassifierMixin, BaseEstimator, ABC):
    """Base class of the SVMs, which fit one binary problem for each class."""

    C: float
    class_weight: ClassWeight
    classes_: np.ndarray
    multi_label_: bool
    intercept_: np.ndarray

    @abstractmethod
    def _solve(self, vectors: Vectors, label_indicator: np.ndarray, class_weights: np.ndarray) -> None:
        """Set the fitted weights and `intercept_` from an (n_classes, n_vectors) indicator and each class's weight."""

    @abstractmethod
    def _compute_raw_scores(self, vectors: Vectors) -> np.ndarray:
        """Return the (n_vectors, n_classes) scores without the intercepts."""

    def _validate_vectors(self, X: VectorsLike, reset: bool) -> Vectors:
        vectors = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=(np.float32, np.float64))
        return csr_array(vectors) if issparse(vectors) else np.require(vectors, requirements=["C", "A"])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: VectorsLike, y: Iterable[object]) -> Self:
        """Fit one SVM for each class against the other classes.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_clips, n_features)
            Training vectors. Sparse vectors stay sparse.
        y : array-like of shape (n_clips,)
            The label of each clip, or a tuple of its labels.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        vectors = self._validate_vectors(X, reset=True)
        label_sets = [as_label_set(labels, f"clip {index}") for index, labels in enumerate(y)]
        if len(label_sets) != vectors.shape[0]:
            raise InputError(f"`X` has {vectors.shape[0]} vectors, but `y` has {len(label_sets)} labels.")
        return self._fit_with_solver(partial(self._solve, vectors), label_sets)

    def _fit_with_solver(self, solve: Callable[[np.ndarray, np.ndarray], None], label_sets: LabelSets) -> Self:
        check_positive(self.C, "C")
        classes, label_indicator = encode_label_sets(label_sets)
        class_weights = compute_class_weights(self.class_weight, classes, label_indicator)
        log.debug("Fitting %s on %d clips of %d classes", type(self).__name__, len(label_sets), len(classes))
        with limit_blas_threads():
            solve(label_indicator, class_weights)
        self.classes_ = classes
        self.multi_label_ = any(len(labels) > 1 for labels in label_sets)
        return self

    def class_scores(self, X: VectorsLike) -> np.ndarray:
        """Compute the signed score of each class, even if there are only two classes.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_clips, n_features)
            Vectors to score.

        Returns
        -------
        scores : ndarray of shape (n_clips, n_classes)
            Scores in the order of `classes_`. The margins are at -1 and 1.
        """
        check_is_fitted(self)
        return self._compute_raw_scores(self._validate_vectors(X, reset=False)) + self.intercept_

    def decision_function(self, X: VectorsLike) -> np.ndarray:
        """Compute the signed scores in scikit-learn's form.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_clips, n_features)
            Vectors to score.

        Returns
        -------
        scores : ndarray of shape (n_clips, n_classes) or (n_clips,)
            The result of `class_scores`. With two classes and one label per clip, a single score per clip, which is
            positive for ``classes_[1]``.
        """
        scores = self.class_scores(X)
        is_binary = len(self.classes_) == 2 and not self.multi_label_
        return (scores[:, 1] - scores[:, 0]) / 2 if is_binary else scores

    def predict(self, X: VectorsLike) -> np.ndarray:
        """Predict the class with the highest score.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_clips, n_features)
            Vectors to classify.

        Returns
        -------
        labels : ndarray of shape (n_clips,)
            The best class of each clip.
        """
        class_indices = self.class_scores(X).argmax(axis=1)
        return self.classes_[class_indices]


class LinearSVM(OneVsRestSVM):
    """Classify vectors with one linear SVM for each class against the other classes.

    Up to 2048 training clips, each SVM is solved exactly on a shared Gram matrix. More clips use block coordinate
    descent, whose memory is linear in their number. `fit` learns from every row, including rows of zeros, whereas
    `train` and `evaluate` exclude empty clips.

    Parameters
    ----------
    C : float, default=100.0
        Weight of the loss relative to the L2 regularization. Must be positive.
    loss : {"hinge", "squared"}, default="hinge"
        "squared" is half the squared difference between the score and -1 or 1. It gives the least-squares SVM, which
        is ridge regression with ``alpha=1 / C``.
    class_weight : dict or "balanced", default=None
        Factor of `C` for a class's own clips in its SVM, by label. A class that is not listed has the factor 1.
        "balanced" gives those clips the same total weight as the other clips.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        Sorted class labels.
    coef_ : ndarray of shape (n_classes, n_features)
        Weights of each class.
    intercept_ : ndarray of shape (n_classes,)
        Intercept of each class.
    multi_label_ : bool
        Whether any training clip had more than one label.
    n_features_in_ : int
        Number of features seen during `fit`.

    See Also
    --------
    ChiSquareSVM : Nonlinear SVM for histograms.

    Examples
    --------
    >>> from dhbow import LinearSVM
    >>> svm = LinearSVM().fit([[1, 0], [0.9, 0.2], [0, 1], [0.1, 0.8]], ["run", "run", "wave", "wave"])
    >>> svm.predict([[0.8, 0.1], [0.2, 0.9]]).tolist()
    ['run', 'wave']
    """

    coef_: np.ndarray

    def __init__(self, C: float = 100.0, *, loss: Loss = "hinge", class_weight: ClassWeight = None) -> None:
        self.C = C
        self.loss = loss
        self.class_weight = class_weight

    def _fit_with_solver(self, solve: Callable[[np.ndarray, np.ndarray], None], label_sets: LabelSets) -> Self:
        check_choice(self.loss, "loss", ("hinge", "squared"))
        return super()._fit_with_solver(solve, label_sets)

    def _solve(self, vectors: Vectors, label_indicator: np.ndarray, class_weights: np.ndarray) -> None:
        self.coef_, self.intercept_ = _solve_linear(vectors, label_indicator, self.C, class_weights, self.loss)

    def fit_blocks(self, readers: Sequence[BlockReader], label_sets: LabelSets, n_features: int) -> Self:
        """Fit on vectors that are read again in each pass, with one reader for each slice of `make_strided_blocks`.

        :meta private:
        """

        def solve(label_indicator: np.ndarray, class_weights: np.ndarray) -> None:
            self.coef_, self.intercept_ = solve_by_blocks(readers, label_indicator, self.C, class_weights, self.loss)

        self.n_features_in_ = n_features
        return self._fit_with_solver(solve, label_sets)

    def _compute_raw_scores(self, vectors: Vectors) -> np.ndarray:
        return vectors @ self.coef_.T
