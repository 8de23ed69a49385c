"""Lloyd's algorithm, with relocation of empty and redundant words."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dhbow.codebooks.flat import Codebook
from dhbow.codebooks.kmeans.assignment import ApproximateAssigner, Assigner
from dhbow.codebooks.kmeans.statistics import ClusterStatistics, compute_cluster_statistics
from dhbow.codebooks.search_planner import SearchPlanner
from dhbow.codebooks.training_data import TrainingData
from dhbow.utils.arrays import scale_to_unit_length

# A relocated word starts at this fraction of the way from a cluster's word to that cluster's farthest row.
_SPLIT_OFFSET_FRACTION = 1 / 64

# A cluster has a high variance if its mean squared error exceeds the median over all clusters by this factor.
_HIGH_VARIANCE_RATIO = 3

# Searching the moved words separately is faster than a full search if less than this fraction has moved.
_MAX_INCREMENTAL_FRACTION = 0.5


class Clustering(NamedTuple):
    """The result of a k-means run."""

    words: np.ndarray  # (n_words, n_dims)
    cluster_weights: np.ndarray  # (n_words,) total weight of the rows assigned to each word
    n_iter: int  # the number of iterations over all rows
    labels: np.ndarray | None  # (n_rows,) nearest words before the last update, if they are known


def move_words(
    words: np.ndarray, residual_sums: np.ndarray, cluster_weights: np.ndarray, overrelaxation: float = 1.0
) -> np.ndarray:
    """Return ``words + overrelaxation * residual_sums / cluster_weights``, by default the means of the clusters.

    A word whose weight is 0 is unchanged.
    """
    step_sizes = np.divide(overrelaxation, cluster_weights, out=np.zeros(len(words)), where=cluster_weights > 0)
    new_words = residual_sums * step_sizes[:, None]
    new_words += words
    return new_words.astype(words.dtype, copy=False)


def find_high_variance_clusters(statistics: ClusterStatistics) -> np.ndarray:
    """Return the (n_words,) mask of the clusters whose mean squared error is far above the median."""
    has_rows = statistics.cluster_weights > 0
    variances = statistics.sq_errors / np.where(has_rows, statistics.cluster_weights, 1)
    return variances > _HIGH_VARIANCE_RATIO * np.median(variances[has_rows])


def _split_clusters(
    words: np.ndarray,
    free_words: np.ndarray,
    clusters_to_split: np.ndarray,
    statistics: ClusterStatistics,
    data: TrainingData,
) -> None:
    """Relocate each of `free_words`, in-place, so that it takes over some rows of one of `clusters_to_split`."""
    clusters_to_split = clusters_to_split[statistics.max_row_errors[clusters_to_split] > 0]
    if len(clusters_to_split) == 0:
        return
    # Rows must be read in ascending order.
    clusters_to_split = clusters_to_split[np.argsort(statistics.farthest_row_indices[clusters_to_split])]
    farthest_rows = data[statistics.farthest_row_indices[clusters_to_split]].read().rows
    centers = words[clusters_to_split]
    new_words = centers + _SPLIT_OFFSET_FRACTION * (farthest_rows - centers)
    # Far from the origin, the offset can round to zero.
    is_unchanged = (new_words == centers).all(axis=1, keepdims=True)
    words[free_words[: len(clusters_to_split)]] = np.where(is_unchanged, farthest_rows, new_words)


def _find_redundant_words(words: np.ndarray, statistics: ClusterStatistics, error_order: np.ndarray) -> np.ndarray:
    """Return words that duplicate another word's cluster, at most one for each word that evidently covers two clusters.

    Lloyd's algorithm cannot leave this local minimum, and partitioned seeding produces it wherever the boundary of a
    partition divides a cluster. `error_order` lists the words by descending error.
    """
    # The number of high-variance clusters at the start of `error_order`.
    n_splittable = int(find_high_variance_clusters(statistics)[error_order].argmin())
    if n_splittable == 0:
        return error_order[:0]

    # The candidates are the first words of the pairs that are each other's nearest neighbors.
    word_indices = np.arange(len(words))
    neighbors = Codebook(words).search(words, 2)[:, 1]
    is_mutual = neighbors[neighbors] == word_indices
    candidates = np.flatnonzero(is_mutual & (word_indices < neighbors) & (statistics.cluster_weights > 0))
    with np.errstate(over="ignore"):
        sq_distances = np.square(words[candidates] - words[neighbors[candidates]], dtype=np.float64).sum(axis=1)
        removal_costs = statistics.cluster_weights[candidates] * sq_distances

    # A word is removed only if that costs much less than the error of the cluster that it would split.
    cheapest = np.argsort(removal_costs, kind="stable")[:n_splittable]
    max_removal_costs = statistics.sq_errors[error_order[: len(cheapest)]] / _HIGH_VARIANCE_RATIO**2
    return candidates[cheapest[removal_costs[cheapest] < max_removal_costs]]


def _update_words(
    data: TrainingData,
    words: np.ndarray,
    statistics: ClusterStatistics,
    overrelaxation: float = 1.0,
    relocates_redundant: bool = False,
) -> np.ndarray:
    """Return the words after the update step. Words without rows are used to split the clusters with most error."""
    new_words = move_words(words, statistics.residual_sums, statistics.cluster_weights, overrelaxation)
    free_words = np.flatnonzero(statistics.cluster_weights == 0)
    error_order = np.argsort(-statistics.sq_errors, kind="stable")
    if relocates_redundant:
        free_words = np.concatenate([free_words, _find_redundant_words(new_words, statistics, error_order)])
    _split_clusters(new_words, free_words, error_order[: len(free_words)], statistics, data)
    return scale_to_unit_length(new_words) if data.unit_length else new_words


def _find_stable_clusters(cluster_weights: np.ndarray, previous_labels: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the (n_words,) mask of the non-empty clusters that neither gained nor lost a row."""
    is_stable = cluster_weights > 0
    changed_rows = np.flatnonzero(previous_labels != labels)
    is_stable[previous_labels[changed_rows]] = False
    is_stable[labels[changed_rows]] = False
    return is_stable


@dataclass(frozen=True)
class LloydSolver:
    """The iterations of one k-means run, which reuse one search plan."""

    stage: str  # the name of the tasks
    in_process: bool  # whether the tasks stay off the cluster
    planner: SearchPlanner = field(default_factory=SearchPlanner)

    def take_warmup_step(
        self, data: TrainingData, words: np.ndarray, overrelaxation: float, coarse_centers: np.ndarray | None
    ) -> tuple[np.ndarray, ClusterStatistics]:
        """Run one iteration that also relocates redundant words. With `coarse_centers`, its search is approximate."""
        if coarse_centers is None:
            assigner = Assigner(words, self.planner)
        else:
            assigner = ApproximateAssigner(words, coarse_centers)
        statistics = compute_cluster_statistics(data, assigner, self.stage, self.in_process)
        return _update_words(data, words, statistics, overrelaxation, relocates_redundant=True), statistics

    def run_to_convergence(self, data: TrainingData, words: np.ndarray, max_iter: int, tol: float) -> Clustering:
        """Iterate over all of `data` until an update reduces the error by at most the fraction `tol`."""
        labels: np.ndarray | None = None
        has_moved = np.ones(len(words), bool)
        for n_iter in range(1, max_iter + 1):  # noqa: B007 (used after the loop)
            previous_labels = labels if has_moved.mean() < _MAX_INCREMENTAL_FRACTION else None
            assigner = Assigner(words, self.planner, None if previous_labels is None else has_moved)
            statistics = compute_cluster_statistics(data, assigner, self.stage, self.in_process, previous_labels)
            cluster_weights = statistics.cluster_weights

            previous_words = words
            words = _update_words(data, previous_words, statistics)
            if labels is not None and statistics.labels is not None:
                # Only rounding error could move these words, and that would defeat the incremental search.
                is_stable = _find_stable_clusters(cluster_weights, labels, statistics.labels)
                words[is_stable] = previous_words[is_stable]
            labels = statistics.labels
            has_moved = (words != previous_words).any(axis=1)

            with np.errstate(over="ignore", invalid="ignore"):
                error_reduction = np.square(words - previous_words, dtype=np.float64).sum(axis=1) @ cluster_weights
            has_relocated_words = has_moved[cluster_weights == 0].any()
            if not has_relocated_words and error_reduction <= tol * statistics.sq_errors.sum():
                break
        return Clustering(words, cluster_weights, n_iter, labels)
