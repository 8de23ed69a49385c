"""Gram matrices, and the exact solution of one-vs-rest SVMs on them."""

from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from dhbow.kernels.encoding.csr import SparseRows, fill_lower_gram
from dhbow.parallel.map_reduce import run_blocks
from dhbow.utils.slicing import make_slices
from dhbow.utils.typing import Vectors

_GRAM_TILE = 512  # rows per task
_MAX_SPARSE_DENSITY = 1 / 8  # above this fraction of nonzero values, dense BLAS is faster than skipping the zeros


def _mirror_rows(gram: np.ndarray, row_slice: slice) -> None:
    gram[: row_slice.start, row_slice] = gram[row_slice, : row_slice.start].T


def _fill_dense_rows(vectors: np.ndarray, gram: np.ndarray, row_slice: slice) -> None:
    gram[row_slice, : row_slice.stop] = vectors[row_slice] @ vectors[: row_slice.stop].T
    _mirror_rows(gram, row_slice)


def _fill_sparse_rows(rows: SparseRows, columns: SparseRows, gram: np.ndarray, row_slice: slice) -> None:
    fill_lower_gram(rows, columns, row_slice.start, row_slice.stop, gram)
    gram[row_slice, row_slice] += np.tril(gram[row_slice, row_slice], -1).T
    _mirror_rows(gram, row_slice)


def compute_gram_matrix(vectors: Vectors, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return the (n_vectors, n_vectors) dot products. The tiles are fixed, so no value depends on the thread count."""
    n_vectors, n_features = vectors.shape
    if isinstance(vectors, np.ndarray):
        fill_rows = partial(_fill_dense_rows, vectors)
    elif vectors.nnz < _MAX_SPARSE_DENSITY * n_vectors * n_features:
        fill_rows = partial(_fill_sparse_rows, SparseRows.from_matrix(vectors), SparseRows.from_matrix(vectors.T))
    else:
        fill_rows = partial(_fill_dense_rows, vectors.toarray())
    gram = np.zeros((n_vectors, n_vectors), dtype)
    run_blocks("gram", partial(fill_rows, gram), make_slices(n_vectors, _GRAM_TILE), in_process=True)
    return gram


def _solve_class(gram: np.ndarray, C: float, problem: tuple[np.ndarray, float]) -> tuple[np.ndarray, float]:
    from sklearn.svm import SVC

    is_positive, positive_class_weight = problem
    svm = SVC(C=C, kernel="precomputed", class_weight={True: positive_class_weight, False: 1})
    svm.fit(gram, is_positive)
    multipliers = np.zeros(len(gram))
    multipliers[svm.support_] = svm.dual_coef_[0]
    return multipliers, svm.intercept_[0]


def solve_on_gram(
    gram: np.ndarray, label_indicator: np.ndarray, C: float, positive_class_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the signed (n_classes, n_vectors) multipliers and the (n_classes,) intercepts.

    `label_indicator` is (n_classes, n_vectors). `positive_class_weights` multiplies C for each class's positives.
    """
    problems = list(zip(label_indicator, positive_class_weights, strict=True))
    solutions = run_blocks("svm", partial(_solve_class, gram, C), problems, in_process=True)
    multipliers, intercepts = zip(*solutions, strict=True)
    return np.array(multipliers), np.array(intercepts, np.float32)


def _solve_least_squares(
    gram: np.ndarray, label_indicator: np.ndarray, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    right_sides = np.column_stack([np.where(label_indicator.T, 1.0, -1.0), np.ones(len(gram))])
    solutions = np.linalg.solve(gram + np.diag(penalties), right_sides)
    # The intercept is not regularized, so each class's multipliers sum to 0.
    intercepts = solutions[:, :-1].sum(axis=0) / solutions[:, -1].sum()
    return (solutions[:, :-1] - solutions[:, -1:] * intercepts).T, intercepts.astype(np.float32)


def list_least_squares_problems(label_indicator: np.ndarray, bounds: np.ndarray) -> list[tuple[slice, np.ndarray]]:
    """Return slices of the classes that share one linear system, each with the (n_vectors,) penalties of its diagonal.

    `bounds` is (n_classes, 2), with each class's C for negative and for positive vectors.
    """
    if (bounds == bounds[0, 0]).all():
        return [(slice(None), np.full(label_indicator.shape[1], 1 / bounds[0, 0]))]
    penalties = 1 / np.where(label_indicator, bounds[:, 1:], bounds[:, :1])
    return [(slice(index, index + 1), class_penalties) for index, class_penalties in enumerate(penalties)]


def make_bounds(C: float, positive_class_weights: np.ndarray) -> np.ndarray:
    return C * np.column_stack([np.ones(len(positive_class_weights)), positive_class_weights])


def solve_least_squares_on_gram(
    gram: np.ndarray, label_indicator: np.ndarray, C: float, positive_class_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `solve_on_gram` for the squared loss, which is ridge regression on targets of -1 and 1."""
    problems = list_least_squares_problems(label_indicator, make_bounds(C, positive_class_weights))
    solutions = [_solve_least_squares(gram, label_indicator[classes], penalties) for classes, penalties in problems]
    multipliers, intercepts = map(np.concatenate, zip(*solutions, strict=True))
    return multipliers, intercepts
