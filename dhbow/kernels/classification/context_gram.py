"""The Gram matrix of vectors that concatenate several windows, from the Gram matrix of single windows."""

import numpy as np

from dhbow.kernels.core.jit import kernel


@kernel
def sum_context_products(gram: np.ndarray, window_indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the lower triangle of the (n_samples, n_samples) float32 matrix of weighted dot products.

    `gram` is (n_windows, n_windows). Sample i has the window ``window_indices[k, i]`` at each of the n_offsets indices
    k, whose products are multiplied by ``weights[k]``.
    """
    n_offsets, n_samples = window_indices.shape
    sums = np.zeros((n_samples, n_samples), np.float32)
    for i in range(n_samples):
        row_sums = sums[i]
        for offset in range(n_offsets):
            indices = window_indices[offset]
            products = gram[indices[i]]
            weight = weights[offset]
            for j in range(i + 1):
                row_sums[j] += weight * products[np.uint32(indices[j])]
    return sums
