"""Ridge regression on the concatenated windows around each step, solved in its dual form."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve

from dhbow.kernels.classification.context_gram import sum_context_products

_PENALTY_FACTOR = 30.0  # divided by C, and relative to the mean squared norm of the centered vectors
_MIN_PENALTY = 0.01  # a smaller one would be lost in the rounding errors of float32


class ContextDesign(NamedTuple):
    """Which windows form the vector of each sample."""

    window_indices: np.ndarray  # (n_offsets, n_samples) int32
    weights: np.ndarray  # (n_offsets,) float32 factors of the dot products, with a sum of 1


class RidgeRegression:
    """The regression of (n_samples, n_classes) `targets` on vectors whose windows have the Gram matrix `gram`.

    `gram` has a mean diagonal of about 1. A constant feature supplies the intercept.
    """

    def __init__(self, gram: np.ndarray, design: ContextDesign, targets: np.ndarray, C: float) -> None:
        # LAPACK reads the lower triangle of a row-major matrix as the upper triangle of its transpose, with no copy.
        kernel = sum_context_products(gram, *design).T
        kernel += 1
        kernel[np.diag_indices(len(kernel))] += max(_PENALTY_FACTOR / C, _MIN_PENALTY)
        self._factor, status = lapack.spotrf(kernel, overwrite_a=True)
        if status:
            raise FloatingPointError(f"The kernel matrix is not positive definite at row {status}.")
        self._targets = targets.astype(np.float32)
        self.multipliers, _ = lapack.spotrs(self._factor, self._targets)

    def predict_held_out(self, fold_indices: np.ndarray) -> np.ndarray:
        """Return each sample's prediction by the regression on all other folds, without fitting those again."""
        inverse, _ = lapack.spotri(self._factor)
        predictions = self._targets.copy()
        for fold_index in np.unique(fold_indices):
            indices = np.flatnonzero(fold_indices == fold_index)
            fold_inverse = inverse[np.ix_(indices, indices)]
            predictions[indices] -= solve(fold_inverse, self.multipliers[indices], assume_a="pos", lower=False)
        return predictions


def compute_offset_weights(vectors: np.ndarray, design: ContextDesign, multipliers: np.ndarray) -> np.ndarray:
    """Return the (n_classes, n_offsets, n_features) primal weights, given the (n_windows, n_features) `vectors`."""
    n_classes = multipliers.shape[1]
    window_multipliers = np.zeros((len(vectors), n_classes, len(design.weights)), np.float32)
    for offset_index, (indices, weight) in enumerate(zip(*design, strict=True)):
        np.add.at(window_multipliers[:, :, offset_index], indices, weight * multipliers)
    return (window_multipliers.reshape(len(vectors), -1).T @ vectors).reshape(n_classes, len(design.weights), -1)
