"""Streaming refinement of k-means (Fast-BoW paper, Section 2.1).

After a sample has been clustered, each remaining row f_i is visited once, and updates its nearest word by Eq. 2:

    μ_j ← (1 - η) μ_j + η f_i

Unlike in the paper, the nearest words of a batch are all found before any of its updates is applied.
"""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator

from dhbow.codebooks.flat import Codebook, search_on_threads
from dhbow.codebooks.kmeans.lloyd import move_words
from dhbow.codebooks.kmeans.statistics import ClusterStatistics, compute_squared_error
from dhbow.codebooks.row_cache import cache_rows
from dhbow.codebooks.search_planner import SearchPlanner
from dhbow.codebooks.training_data import TrainingData, TrainingSubset, WeightedRows
from dhbow.parallel.incremental import stream_blocks
from dhbow.parallel.pools import run_concurrently
from dhbow.utils.arrays import scale_to_unit_length
from dhbow.utils.sampling import ComplementIndices
from dhbow.utils.slicing import get_block_size, make_slices

# One stream processes up to the larger of these two numbers of rows.
_STREAM_ROWS = 2**21
_STREAM_ROWS_PER_WORD = 1024

# Fewer rows are divided too if each word is the mean of its rows. Three streams add under 0.1% to the error of one.
_MIN_MEAN_STREAMS = 3
_MIN_BLOCKS_PER_MEAN_STREAM = 6

_MAX_CONCURRENT_STREAMS = 64


def compute_paper_learning_rate(n_words: int, n_rows: float) -> float:
    """Return η = 3k ln(3m) / m of the Fast-BoW paper, Eq. 2, for k words and m rows, capped at 1."""
    n_rows = max(n_rows, 1)
    return min(1.0, 3 * n_words * math.log(3 * n_rows) / n_rows)


def _compute_update_coefficients(labels: np.ndarray, weights: np.ndarray, learning_rate: float) -> np.ndarray:
    """Return the coefficient of each row in its word, after Eq. 2 has been applied to the rows in order.

    That is η (1 - η)^n, where n is the number of later rows with the same label. A row of weight w counts as w rows.
    """
    order = np.argsort(labels, kind="stable")
    sorted_labels = labels[order]
    sorted_weights = weights[order]
    cumulative_weights = np.cumsum(sorted_weights)
    last_positions = np.searchsorted(sorted_labels, sorted_labels, "right") - 1
    later_weights = cumulative_weights[last_positions] - cumulative_weights
    decay = 1 - learning_rate
    coefficients = np.empty(len(labels))
    coefficients[order] = (1 - decay**sorted_weights) * decay**later_weights
    return coefficients


class OnlineKMeans(BaseEstimator):
    """The state of one stream, as an estimator for dask-ml's `Incremental`.

    `learning_rate` is η of Eq. 2. None selects η = 1 / (the word's weight so far), which keeps each word at the mean
    of all its rows. `unit_length` renormalizes the words after each batch. `batch_labels` holds the labels of each
    batch so far, unless it is None.
    """

    def __init__(
        self,
        words: np.ndarray,
        cluster_weights: np.ndarray,
        learning_rate: float | None,
        unit_length: bool,
        batch_labels: tuple[np.ndarray, ...] | None = None,
    ) -> None:
        self.words = words
        self.cluster_weights = cluster_weights
        self.learning_rate = learning_rate
        self.unit_length = unit_length
        self.batch_labels = batch_labels
        self._planner = SearchPlanner()

    def partial_fit(self, batch: WeightedRows, y: None = None) -> Self:
        """Assign `batch` to the current words, and then apply Eq. 2 for each of its rows, in closed form."""
        nearest_words, _ = search_on_threads(Codebook(self.words, self._planner), batch.rows, 1, False)
        labels = nearest_words[:, 0]
        weights = np.ones(len(labels)) if batch.weights is None else batch.weights
        cluster_weights = self.cluster_weights + np.bincount(labels, weights, len(self.words))
        if self.learning_rate is None:
            divisors = cluster_weights
        else:
            batch = WeightedRows(batch.rows, _compute_update_coefficients(labels, weights, self.learning_rate))
            divisors = np.ones(len(self.words))
        statistics = ClusterStatistics.allocate(self.words)
        statistics.add_batch(batch, self.words, labels)
        words = move_words(self.words, statistics.residual_sums, divisors)
        # The state changes last, because a task that fails is retried on the same object.
        self.words = scale_to_unit_length(words) if self.unit_length else words
        self.cluster_weights = cluster_weights
        if self.batch_labels is not None:
            self.batch_labels += (labels,)
        return self

    fit = partial_fit

    def score(self, batch: WeightedRows, y: None = None) -> float:
        """Return the negated squared error of `batch`. `Incremental` requires this method."""
        data = TrainingData.from_rows(batch.rows, batch.weights)
        return -compute_squared_error(data, self.words, "score", in_process=True)


def _count_streams(initial_state: OnlineKMeans, n_rows: int, n_blocks: int) -> int:
    """Return the number of streams. It affects the result, so it must not depend on the cluster."""
    rows_per_stream = max(_STREAM_ROWS, _STREAM_ROWS_PER_WORD * len(initial_state.words))
    n_streams = min(-(-n_rows // rows_per_stream), n_blocks)
    if initial_state.learning_rate is not None:
        return n_streams
    return max(n_streams, min(n_blocks // _MIN_BLOCKS_PER_MEAN_STREAM, _MIN_MEAN_STREAMS))


def refine_by_streaming(
    initial_state: OnlineKMeans,
    data: TrainingData,
    sampled_rows: np.ndarray,
    rng: np.random.Generator,
    stage: str,
    labels_out: np.ndarray | None,
) -> OnlineKMeans:
    """Return the state after one pass over the rows of `data` whose indices are not in `sampled_rows`.

    Blocks of consecutive rows are visited in random order. A stream is sequential, so a large input is divided
    among several streams, which a cluster runs concurrently. `labels_out` receives the words that those rows updated.
    """
    remaining_rows = ComplementIndices(len(data), sampled_rows)
    # The words are packed again for each block, so the blocks are larger than elsewhere.
    row_slices = make_slices(len(remaining_rows), 2 * get_block_size(data.n_dims))
    n_streams = _count_streams(initial_state, len(remaining_rows), len(row_slices))

    def run_stream(rows: TrainingSubset, block_indices: np.ndarray) -> OnlineKMeans:
        state = OnlineKMeans(**initial_state.get_params())
        state.batch_labels = None if labels_out is None else ()
        blocks = (rows[remaining_rows[row_slices[index]]] for index in block_indices)
        template = np.empty((0, data.n_dims), data.dtype)
        state = stream_blocks(stage, state, data.reader, blocks, len(block_indices), template)
        if labels_out is not None and state.batch_labels is not None:
            for index, labels in zip(block_indices, state.batch_labels, strict=True):
                labels_out[remaining_rows[row_slices[index]]] = labels
        return state

    block_order = rng.permutation(len(row_slices))
    streams = np.array_split(block_order, n_streams)
    rows = data.all_rows.rows
    # A chunk of a user's array can hold many blocks. In random order, each of them would load it again.
    chunk_range = rows[row_slices[0]].get_chunk_range()
    has_large_chunks = chunk_range is not None and chunk_range[0] == chunk_range[1]
    with cache_rows(f"{stage}_rows", rows) if has_large_chunks else nullcontext(rows) as cached_rows:
        subset = replace(data.all_rows, rows=cached_rows)
        final_states = run_concurrently(partial(run_stream, subset), streams, _MAX_CONCURRENT_STREAMS, stage)
    return final_states[0] if n_streams == 1 else _merge_streams(initial_state, final_states)


def _merge_streams(initial_state: OnlineKMeans, final_states: list[OnlineKMeans]) -> OnlineKMeans:
    """Combine streams that all started from `initial_state`."""
    initial_weights = initial_state.cluster_weights
    added_weights = [state.cluster_weights - initial_weights for state in final_states]
    cluster_weights = initial_weights + sum(added_weights)
    if initial_state.learning_rate is None:
        # A stream's displacement times its weight is the sum of its residuals, so each word becomes the mean of its
        # rows in all streams.
        stream_weights = [state.cluster_weights for state in final_states]
        divisors = cluster_weights
    else:
        # The streams' words are averaged, weighted by the rows that each has processed.
        stream_weights = added_weights
        divisors = cluster_weights - initial_weights

    initial_words = initial_state.words.astype(np.float64)
    residual_sums = np.zeros(initial_words.shape)
    for weights, state in zip(stream_weights, final_states, strict=True):
        residual_sums += weights[:, None] * (state.words - initial_words)
    words = move_words(initial_state.words, residual_sums, divisors)
    if initial_state.unit_length:
        words = scale_to_unit_length(words)
    return OnlineKMeans(words, cluster_weights, initial_state.learning_rate, initial_state.unit_length)
