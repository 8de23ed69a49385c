"""k-means on a sample, which gives the initial clusters of the Fast-BoW paper, Section 2.1."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dhbow.codebooks.in_memory_samples import run_on_sample
from dhbow.codebooks.kmeans.initialization import init_kmeans_plusplus
from dhbow.codebooks.kmeans.lloyd import Clustering, LloydSolver, find_high_variance_clusters
from dhbow.codebooks.kmeans.statistics import compute_squared_error
from dhbow.codebooks.training_data import TrainingData, TrainingSubset
from dhbow.data.lazy_rows import LazyRows
from dhbow.errors import InputError
from dhbow.utils.arrays import scale_to_unit_length
from dhbow.utils.sampling import sample_indices

type KMeansInit = Literal["auto", "k-means++", "random"] | np.ndarray | Callable[..., ArrayLike]


class _WarmupPhase(NamedTuple):
    rows_per_word: int
    n_iter: int
    overrelaxation: float


# Early iterations need only an approximate direction, so they use mini-batches. Drawing a new batch for each one keeps
# the words from overfitting a few rows. The schedule costs 1.5 passes over a sample of 256 rows per word.
_WARMUP_SCHEDULE = (
    _WarmupPhase(rows_per_word=8, n_iter=4, overrelaxation=1.0),
    _WarmupPhase(rows_per_word=16, n_iter=4, overrelaxation=1.0),
    _WarmupPhase(rows_per_word=32, n_iter=3, overrelaxation=1.0),
    _WarmupPhase(rows_per_word=64, n_iter=1, overrelaxation=1.2),
    _WarmupPhase(rows_per_word=128, n_iter=1, overrelaxation=1.3),
)

# A phase is skipped if its batch is too small, or too close to the size of the sample to save time.
_MIN_WARMUP_BATCH_SIZE = 1024
_MIN_SAMPLE_TO_BATCH_RATIO = 1.5

# With many words, the first phases use `ApproximateAssigner`.
_MAX_EXACT_WARMUP_WORDS = 2048
_MAX_APPROXIMATE_ROWS_PER_WORD = 32
_WORDS_PER_COARSE_CENTER = 256
_COARSE_MAX_ITER = 5

# A larger fraction of high-variance clusters indicates well-separated clusters that coarse boundaries have divided.
_MAX_HIGH_VARIANCE_FRACTION = 0.001

# The default `max_iter` allows this many multiplications, which take negligible time, so small problems converge.
_ITERATION_WORK_BUDGET = 2**31
_MAX_DEFAULT_ITER = 300

# The duplicate rows of a sample are merged if it has at most this many values.
_MAX_DEDUPLICATED_VALUES = 2**14


@dataclass(frozen=True)
class SampleFitter:
    """The parameters of `KMeans` that apply to its sample, and the fit that they define."""

    n_words: int
    init: KMeansInit
    n_init: int
    max_iter: int | None
    tol: float
    seed: int
    stage: str

    def fit(self, sample: TrainingData) -> Clustering:
        """Cluster `sample` `n_init` times, and return the result with the lowest error."""
        is_small = len(sample) * sample.n_dims <= _MAX_DEDUPLICATED_VALUES
        return run_on_sample(self.stage, self._fit_distinct_rows if is_small else self._fit_best, sample)

    def _fit_distinct_rows(self, sample: TrainingData, in_process: bool) -> Clustering:
        # The labels are those of the merged rows, and do not apply to `sample`.
        return self._fit_best(_merge_duplicate_rows(sample), in_process)._replace(labels=None)

    def _fit_best(self, sample: TrainingData, in_process: bool) -> Clustering:
        if self.n_init == 1:
            return self._fit_once(sample, in_process, 0)
        clusterings = (self._fit_once(sample, in_process, init_index) for init_index in range(self.n_init))
        return min(clusterings, key=lambda result: compute_squared_error(sample, result.words, self.stage, in_process))

    def _fit_once(self, sample: TrainingData, in_process: bool, init_index: int) -> Clustering:
        rng = np.random.default_rng([self.seed, init_index])
        solver = LloydSolver(self.stage, in_process)
        words = self._init_words(sample, rng)
        # Words that the user supplies get exact Lloyd iterations only.
        if isinstance(self.init, str):
            words = self._warm_up(solver, sample, words, rng)
        max_iter = self.max_iter or self._get_default_max_iter(sample)
        return solver.run_to_convergence(sample, words, max_iter, self.tol)

    def _init_words(self, sample: TrainingData, rng: np.random.Generator) -> np.ndarray:
        shape = (self.n_words, sample.n_dims)
        if isinstance(self.init, str):
            if self.init != "random":
                return init_kmeans_plusplus(sample, self.n_words, rng, allows_partitions=self.init == "auto")
            rows = sample[sample_indices(len(sample), self.n_words, rng)].read().rows
            # Rows are repeated if merging duplicates left fewer rows than words.
            return np.resize(rows, shape)

        if callable(self.init):
            random_state = np.random.RandomState(rng.integers(2**31))
            words = np.array(self.init(sample.read().rows, self.n_words, random_state=random_state), sample.dtype)
        else:
            words = np.array(self.init, sample.dtype)
        if words.shape != shape:
            raise InputError(f"`init` must have shape (n_clusters, n_features) = {shape}, but has shape {words.shape}.")
        if not np.isfinite(words).all():
            raise InputError(f"`init` must be finite as {sample.dtype}, but contains NaN or infinity.")
        return scale_to_unit_length(words) if sample.unit_length else words

    def _warm_up(
        self, solver: LloydSolver, sample: TrainingData, words: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return `words` after the mini-batch iterations of _WARMUP_SCHEDULE."""
        coarse_centers = self._fit_coarse_centers(words) if self.n_words > _MAX_EXACT_WARMUP_WORDS else None
        for phase in _WARMUP_SCHEDULE:
            batch_size = phase.rows_per_word * self.n_words
            if not _MIN_WARMUP_BATCH_SIZE <= batch_size <= len(sample) / _MIN_SAMPLE_TO_BATCH_RATIO:
                continue
            if phase.rows_per_word > _MAX_APPROXIMATE_ROWS_PER_WORD:
                coarse_centers = None
            for _ in range(phase.n_iter):
                batch = sample[sample_indices(len(sample), batch_size, rng)]
                words, statistics = solver.take_warmup_step(batch, words, phase.overrelaxation, coarse_centers)
                if find_high_variance_clusters(statistics).mean() > _MAX_HIGH_VARIANCE_FRACTION:
                    coarse_centers = None
        return words

    def _fit_coarse_centers(self, words: np.ndarray) -> np.ndarray:
        n_centers = self.n_words // _WORDS_PER_COARSE_CENTER
        fitter = replace(self, n_words=n_centers, init="auto", n_init=1, max_iter=_COARSE_MAX_ITER)
        return fitter.fit(TrainingData.from_rows(words)).words

    def _get_default_max_iter(self, sample: TrainingData) -> int:
        # The constant terms account for the fixed costs of a row.
        work_per_iteration = len(sample) * (self.n_words + 64) * (sample.n_dims + 64)
        n_within_budget = _ITERATION_WORK_BUDGET // work_per_iteration
        # A sample with few rows per word skips most of the warm-up, and gets up to 6 iterations instead.
        n_required = min(round(32 * self.n_words / len(sample)), 6)
        return min(max(n_within_budget, n_required, 1), _MAX_DEFAULT_ITER)


def _merge_duplicate_rows(sample: TrainingData) -> TrainingData:
    """Return the distinct rows of `sample`, sorted and weighted.

    The fit then does not depend on the order of the rows, and repeating a row is equivalent to weighting it.
    """
    rows, weights = sample.read()
    unique_rows, inverse_indices = np.unique(rows, axis=0, return_inverse=True)
    unique_weights = np.bincount(inverse_indices, weights).astype(np.float64)
    return replace(sample, all_rows=TrainingSubset(LazyRows.from_array(unique_rows), weights=unique_weights))
