"""The parameters of a Gaussian mixture, and their expectation-maximization (EM) over blocks of rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from dhbow.codebooks.kmeans.estimator import KMeans
from dhbow.codebooks.training_data import TrainingData, TrainingSubset, WeightedRows
from dhbow.errors import InputError
from dhbow.kernels.mixture.moments import add_moments
from dhbow.kernels.mixture.packing import PackedMixture
from dhbow.parallel.map_reduce import reduce_blocks
from dhbow.utils.arrays import as_readonly_floats
from dhbow.utils.sampling import sample_indices
from dhbow.utils.slicing import get_block_size, make_slices

# During training, a posterior below this fraction of its row's maximum posterior is treated as 0.
_MIN_TRAINING_POSTERIOR = 1e-4

# (rows per component, iterations). Early iterations need only approximate statistics, so they use subsamples.
_WARM_UP_SCHEDULE = ((128, 12), (256, 6))
_MIN_SUBSAMPLE_ROWS = 2**14

_KMEANS_MAX_ITER = 1  # after the warm-up of k-means itself; EM moves the means anyway

# Relative to the data's variance. It is small, so that the first E-step assigns each row to its k-means center.
_INITIAL_RELATIVE_VARIANCE = 1e-3

# A component with a lower sum of posteriors keeps its mean and variances, and is weighted as if it had this sum.
_MIN_POSTERIOR_SUM = 1e-3

_MAX_MAGNITUDE = 1e140  # sums of the squares of larger values could overflow


@dataclass(frozen=True, eq=False)
class Mixture:
    """The parameters of a Gaussian mixture with diagonal covariances."""

    weights: np.ndarray  # (n_components,)
    means: np.ndarray  # (n_components, n_dims)
    variances: np.ndarray  # (n_components, n_dims)

    @cached_property
    def packed(self) -> PackedMixture:
        return PackedMixture.from_parameters(self.weights, self.means, self.variances)

    def __reduce__(self) -> tuple[type[Mixture], tuple[np.ndarray, ...]]:
        # The packed form is specific to one CPU type, so each process creates it again.
        return Mixture, (self.weights, self.means, self.variances)


class _MixtureStatistics(NamedTuple):
    """The result of an E-step: sums over rows, where γ is a posterior and z the standard scores for its component."""

    log_likelihood: float
    posterior_sums: np.ndarray  # (n_components,) Σγ
    moments: np.ndarray  # (2, n_components, n_dims) Σγz and Σγ(z² - 1)


def _compute_block_statistics(
    mixture: Mixture, read_rows: Callable[[TrainingSubset], WeightedRows], block: TrainingSubset
) -> _MixtureStatistics:
    rows = as_readonly_floats(read_rows(block).rows)
    moments = mixture.packed.allocate_moments(n_bins=1)
    bin_indices = np.zeros(len(block), np.int32)
    min_posteriors = np.array([_MIN_TRAINING_POSTERIOR])
    log_likelihood, posterior_sums = add_moments(rows, mixture.packed, bin_indices, min_posteriors, moments)
    return _MixtureStatistics(log_likelihood, posterior_sums, moments[0, ..., : rows.shape[1]].astype(np.float64))


def _sum_statistics(statistics: list[_MixtureStatistics]) -> _MixtureStatistics:
    return _MixtureStatistics._make(map(sum, zip(*statistics, strict=True)))


def _take_em_step(
    data: TrainingData, mixture: Mixture, min_variances: np.ndarray, in_process: bool
) -> tuple[Mixture, float]:
    """Return the updated mixture, and the mean log-likelihood of `data` under the previous one."""
    blocks = [data.all_rows[row_slice] for row_slice in make_slices(len(data), get_block_size(data.n_dims) // 4)]
    compute_statistics = partial(_compute_block_statistics, mixture, data.reader)
    statistics = reduce_blocks("mixture", compute_statistics, [blocks], _sum_statistics, in_process=in_process)[0]

    is_empty = statistics.posterior_sums < _MIN_POSTERIOR_SUM
    posterior_sums = np.maximum(statistics.posterior_sums, _MIN_POSTERIOR_SUM)
    # The weighted means of z and of z² - 1.
    first_moments, second_moments = np.where(is_empty[:, None], 0, statistics.moments / posterior_sums[:, None])
    weights = posterior_sums / posterior_sums.sum()
    means = mixture.means + first_moments * np.sqrt(mixture.variances)
    variances = np.maximum(mixture.variances * (1 + second_moments - first_moments**2), min_variances)
    return Mixture(weights, means, variances), statistics.log_likelihood / len(data)


def _compute_column_variances(rows: np.ndarray) -> np.ndarray:
    """Return a positive variance for each column. A constant column gets the mean variance of the others, or 1."""
    max_magnitude = np.abs(rows).max()
    if max_magnitude > np.float64(_MAX_MAGNITUDE):
        raise InputError(
            f"X contains a value of magnitude {max_magnitude:g}, but the maximum is {_MAX_MAGNITUDE:g}, beyond which "
            "the variance cannot be represented. Rescale the data."
        )
    # Subtracting one row makes the variance of a constant column exactly 0.
    variances = (rows - rows[0].astype(np.float64)).var(axis=0)
    is_varying = variances > _MAX_MAGNITUDE**-2
    fallback_variance = variances[is_varying].mean() if is_varying.any() else 1.0
    return np.where(is_varying, variances, fallback_variance)


@dataclass(frozen=True)
class MixtureTrainer:
    """The validated parameters of `GaussianMixture`, in a form that can be sent to a worker."""

    n_components: int
    max_iter: int
    tol: float
    variance_floor: float
    seed: int

    def fit_mixture(self, sample: TrainingData, in_process: bool) -> tuple[Mixture, list[float]]:
        """Return the fitted mixture, and the mean log-likelihood before each iteration over the entire `sample`."""
        rng = np.random.default_rng(self.seed)
        variance_indices = sample_indices(len(sample), _MIN_SUBSAMPLE_ROWS, rng)
        column_variances = _compute_column_variances(sample[variance_indices].read().rows)
        min_variances = self.variance_floor * column_variances
        mixture = self._initialize_mixture(sample, column_variances)

        for rows_per_component, n_iter in _WARM_UP_SCHEDULE:
            subsample_size = max(rows_per_component * self.n_components, _MIN_SUBSAMPLE_ROWS)
            if 2 * subsample_size > len(sample):
                continue
            for _ in range(n_iter):
                subsample = sample[sample_indices(len(sample), subsample_size, rng)]
                mixture, _ = _take_em_step(subsample, mixture, min_variances, in_process)

        log_likelihoods: list[float] = []
        for _ in range(self.max_iter):
            mixture, log_likelihood = _take_em_step(sample, mixture, min_variances, in_process)
            is_improving = not log_likelihoods or log_likelihood - log_likelihoods[-1] > self.tol
            log_likelihoods.append(log_likelihood)
            if not is_improving:
                break
        return mixture, log_likelihoods

    def _initialize_mixture(self, sample: TrainingData, column_variances: np.ndarray) -> Mixture:
        kmeans = KMeans(self.n_components, max_iter=_KMEANS_MAX_ITER, refine=None, random_state=self.seed)
        centers = kmeans.fit_training_data(sample, "mixture").cluster_centers_
        weights = np.full(self.n_components, 1 / self.n_components)
        variances = np.full(centers.shape, _INITIAL_RELATIVE_VARIANCE * column_variances.mean())
        return Mixture(weights, centers.astype(np.float64), variances)
