"""Linear SVMs by block coordinate descent, in memory that is linear in the number of vectors.

The dual problem is improved one block of vectors at a time, on that block's Gram matrix. Between blocks, two matrix
products update the scores and the weights of many classes at once. The vectors are implicitly centered, which does not
change the solution because the intercept is not regularized.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from dhbow.classifiers.gram_solver import compute_gram_matrix, list_least_squares_problems, make_bounds
from dhbow.kernels.classification.svm_dual import descend_dual
from dhbow.parallel.map_reduce import run_blocks
from dhbow.utils.typing import Vectors

type Loss = Literal["hinge", "squared"]
type BlockReader = Callable[[], Vectors]  # returns the vectors of one block

_BLOCK_CLIPS = 512
_MIN_BLOCK_CLIPS = 64
_MAX_BLOCK_VALUES = 2**24
_MAX_CLASSES_PER_BATCH = 64
_MAX_PASSES = 40
# The tolerance is relative to the gap between the mean scores of a class's positives and negatives, because a small C
# narrows that gap.
_TOLERANCES = {"hinge": 0.125, "squared": 0.02}


class _GramBlock(NamedTuple):
    clip_slice: slice
    read_vectors: BlockReader
    gram: np.ndarray  # of the centered vectors, including the intercept feature


class _DualProblem(NamedTuple):
    blocks: list[_GramBlock]
    mean: np.ndarray
    # Each vector has one more, constant feature, whose weight is the intercept. This is the square of its value.
    intercept_scale: float


def _solve_least_squares_block(
    gram: np.ndarray,
    label_indicator: np.ndarray,
    bounds: np.ndarray,
    scores: np.ndarray,
    multipliers: np.ndarray,
    max_violations: np.ndarray,
) -> None:
    """Do what `descend_dual` does, for the squared loss."""
    for classes, penalties in list_least_squares_problems(label_indicator, bounds):
        residuals = np.where(label_indicator[classes], 1, -1) - scores[classes] - multipliers[classes] * penalties
        max_violations[classes] = np.maximum(max_violations[classes], np.abs(residuals).max(axis=1))
        deltas = np.linalg.solve(gram + np.diag(penalties), residuals.T).T
        multipliers[classes] += deltas
        scores[classes] += deltas @ gram


def _make_strided_slices(n_blocks: int) -> list[slice]:
    return [slice(start, None, n_blocks) for start in range(n_blocks)]


def make_strided_blocks(n_clips: int, n_features: int) -> list[slice]:
    """Return each block's clips. With a stride, every block of a sorted store has all classes and needs no copy."""
    block_size = min(_BLOCK_CLIPS, max(_MAX_BLOCK_VALUES // n_features, _MIN_BLOCK_CLIPS))
    return _make_strided_slices(-(-n_clips // block_size))


def _compute_centered_gram(mean: np.ndarray, read_vectors: BlockReader) -> np.ndarray:
    vectors = read_vectors()
    gram = compute_gram_matrix(vectors, mean.dtype)
    corrections = vectors @ mean - mean @ mean / 2
    gram -= corrections
    gram -= corrections[:, None]
    return gram


def _compute_mean(readers: Sequence[BlockReader], n_clips: int) -> np.ndarray:
    feature_sums = np.zeros(1)
    for read_vectors in readers:
        block_sums = np.ravel(read_vectors().sum(axis=0))
        feature_sums = feature_sums + block_sums.astype(float)
    return (feature_sums / n_clips).astype(block_sums.dtype)


def _make_dual_problem(readers: Sequence[BlockReader], n_clips: int) -> _DualProblem:
    mean = _compute_mean(readers, n_clips)
    grams = run_blocks("svm_blocks", partial(_compute_centered_gram, mean), list(readers), in_process=True)
    mean_squared_norm = float(np.mean([gram.diagonal().mean() for gram in grams]))
    intercept_scale = mean_squared_norm / 16 or 1.0
    for gram in grams:
        gram += intercept_scale
    blocks = list(map(_GramBlock, _make_strided_slices(len(readers)), readers, grams, strict=True))
    return _DualProblem(blocks, mean, intercept_scale)


def _solve_classes(problem: _DualProblem, loss: Loss, class_batch: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return the (n_classes, n_features + 1) weights of a batch of classes. The last column is the intercept."""
    blocks, mean, intercept_scale = problem
    label_indicator, bounds = class_batch
    n_classes, n_clips = label_indicator.shape
    improve_block = descend_dual if loss == "hinge" else _solve_least_squares_block
    rng = np.random.default_rng(0)
    multipliers = np.zeros((n_classes, n_clips))
    solutions = np.zeros((n_classes, len(mean) + 1), np.float32)
    n_positives = label_indicator.sum(axis=1, keepdims=True)
    # A dot product with this gives the positives' mean score minus the negatives' mean score.
    contrasts = np.where(label_indicator, 1 / n_positives, -1 / (n_clips - n_positives)).astype(mean.dtype)

    # These three have a row for each class that has not converged.
    active = np.arange(n_classes)
    weights = np.zeros((n_classes, len(mean)), mean.dtype)
    intercepts = np.zeros(n_classes)
    for pass_index in range(_MAX_PASSES):
        max_violations = np.zeros(len(active))
        score_gaps = np.zeros(len(active))
        for block_index in rng.permutation(len(blocks)):
            clip_slice, read_vectors, gram = blocks[block_index]
            vectors = read_vectors()
            scores = (vectors @ weights.T + (intercepts - weights @ mean)).T.astype(mean.dtype, order="C")
            previous_multipliers = multipliers[active, clip_slice]
            new_multipliers = np.array(previous_multipliers, order="C")
            block_indicator = np.ascontiguousarray(label_indicator[active, clip_slice])
            improve_block(gram, block_indicator, bounds[active], scores, new_multipliers, max_violations)
            score_gaps += np.einsum("ij,ij->i", scores, contrasts[active, clip_slice])
            multipliers[active, clip_slice] = new_multipliers
            deltas = (new_multipliers - previous_multipliers).astype(mean.dtype)
            weights += deltas @ vectors
            weights -= np.outer(deltas.sum(axis=1), mean)
            intercepts += intercept_scale * deltas.sum(axis=1)
        # The method of multipliers: at convergence they sum to 0, so the intercept is not regularized.
        intercepts += intercept_scale * multipliers[active].sum(axis=1) / 2

        # Overlapping classes converge slowly. A weighted average of the passes is then closer to the optimum than the
        # last pass is.
        is_unconverged = max_violations > _TOLERANCES[loss] * np.minimum(score_gaps, 2)
        averaging_rates = np.where(is_unconverged, 4 / (pass_index + 4), 1)[:, None]
        iterates = np.column_stack([weights, intercepts - weights @ mean])
        solutions[active] += averaging_rates * (iterates - solutions[active])
        active = active[is_unconverged]
        weights = weights[is_unconverged]
        intercepts = intercepts[is_unconverged]
        if len(active) == 0:
            break
    return solutions


def solve_by_blocks(
    readers: Sequence[BlockReader],
    label_indicator: np.ndarray,
    C: float,
    positive_class_weights: np.ndarray,
    loss: Loss,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the float32 (n_classes, n_features) weights and (n_classes,) intercepts.

    `readers` correspond to the slices of `make_strided_blocks`. The other parameters are those of `solve_on_gram`.
    """
    n_classes, n_clips = label_indicator.shape
    bounds = make_bounds(C, positive_class_weights)
    n_batches = min(max(2, -(-n_classes // _MAX_CLASSES_PER_BATCH)), n_classes)
    class_batches = zip(np.array_split(label_indicator, n_batches), np.array_split(bounds, n_batches), strict=True)
    solve_classes = partial(_solve_classes, _make_dual_problem(readers, n_clips), loss)
    solutions = np.concatenate(run_blocks("svm", solve_classes, list(class_batches), in_process=True))
    return np.ascontiguousarray(solutions[:, :-1]), solutions[:, -1].copy()
