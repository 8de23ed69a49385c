"""A Gaussian mixture with diagonal covariances, as a scikit-learn estimator."""

from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils.validation import check_is_fitted

from dhbow.codebooks.in_memory_samples import run_on_sample
from dhbow.codebooks.mixture_training import Mixture, MixtureTrainer
from dhbow.codebooks.row_mapping import RowMapping, RowOutput, is_dask_array
from dhbow.codebooks.training_data import TrainingData, validate_rows
from dhbow.data.collection import ClipsLike
from dhbow.errors import InputError
from dhbow.kernels.mixture.moments import compute_posteriors
from dhbow.utils.sampling import as_seed, sample_indices
from dhbow.utils.typing import MaxRows, RandomStateLike
from dhbow.utils.validation import check_integer, check_positive, check_real

# A posterior below this fraction of its row's maximum posterior is treated as 0.
MIN_POSTERIOR = 1e-9

# For max_rows="auto".
_AUTO_ROWS_PER_COMPONENT = 1000
_MIN_AUTO_ROWS = 2**16

type _MixtureFunction = Callable[[Mixture, np.ndarray], np.ndarray]


def _predict_posteriors(mixture: Mixture, rows: np.ndarray) -> np.ndarray:
    return compute_posteriors(rows, mixture.packed, MIN_POSTERIOR)[0]


def _predict_components(mixture: Mixture, rows: np.ndarray) -> np.ndarray:
    return _predict_posteriors(mixture, rows).argmax(axis=1)


def _compute_log_densities(mixture: Mixture, rows: np.ndarray) -> np.ndarray:
    return compute_posteriors(rows, mixture.packed, MIN_POSTERIOR)[1]


class GaussianMixture(DensityMixin, BaseEstimator):
    """Fit a Gaussian mixture with diagonal covariances by expectation-maximization (EM).

    The means are initialized by k-means. Rows are processed in blocks, so the data need not fit in memory. Every method
    accepts a 2-D array, a `Collection` or a list of clips; the rows of clips are concatenated. The array may be a Dask
    or Zarr array. For a Dask array, `predict`, `predict_proba` and `score_samples` return a Dask array that has not
    been computed.

    Parameters
    ----------
    n_components : int, default=1
        Number of mixture components.
    max_rows : int, "auto" or None, default="auto"
        Maximum number of rows sampled for training. "auto" is ``max(1000 * n_components, 65536)``; None uses all rows.
    max_iter : int, default=100
        Maximum number of EM iterations over the entire sample. For a large sample, cheaper iterations on subsamples
        precede these.
    tol : float, default=0.01
        Training stops when an iteration increases the mean log-likelihood per row by at most this value.
    variance_floor : float, default=1e-4
        Minimum variance of a component, as a fraction of the data's variance in the same dimension.
    random_state : int, RandomState, Generator or None, default=None
        Seed for sampling and initialization. An int gives the same mixture for any chunk size and any number of threads
        or workers.

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,), dtype=float64
        Component weights, which sum to 1.
    means_ : ndarray of shape (n_components, n_dims), dtype=float64
        Component means.
    covariances_ : ndarray of shape (n_components, n_dims), dtype=float64
        Diagonal of each component's covariance matrix.
    n_iter_ : int
        Number of EM iterations over the entire sample.
    lower_bound_ : float
        Mean log-likelihood per row of the sample before the last iteration.
    n_features_in_ : int
        Descriptor dimensionality seen during `fit`.

    See Also
    --------
    FisherVector : Encode clips by the gradients of a Gaussian mixture.
    KMeans : Hard clustering, which initializes the means.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import GaussianMixture
    >>> rng = np.random.default_rng(0)
    >>> X = np.vstack([rng.normal(0, 1, (200, 2)), rng.normal(10, 1, (600, 2))])
    >>> mixture = GaussianMixture(n_components=2, random_state=0).fit(X)
    >>> np.sort(mixture.weights_).round(2)
    array([0.25, 0.75])
    >>> mixture.predict_proba(X).shape
    (800, 2)
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        max_rows: MaxRows = "auto",
        max_iter: int = 100,
        tol: float = 0.01,
        variance_floor: float = 1e-4,
        random_state: RandomStateLike = None,
    ) -> None:
        self.n_components = n_components
        self.max_rows = max_rows
        self.max_iter = max_iter
        self.tol = tol
        self.variance_floor = variance_floor
        self.random_state = random_state

    def fit(self, X: ArrayLike | ClipsLike, y: object = None) -> Self:
        """Estimate the mixture's parameters.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_dims), Collection or list of array-like
            Training rows, or clips that contain them.
        y : None, default=None
            Ignored.

        Returns
        -------
        GaussianMixture
            The fitted estimator.

        Raises
        ------
        InputError
            If a parameter is invalid, or if `X` is not finite or has fewer than `n_components` rows.
        """
        data = TrainingData.from_rows(validate_rows(self, X, reset=True))
        n_components = check_integer(self.n_components, "n_components")
        if n_components > len(data):
            raise InputError(
                f"`n_components={n_components}` must be <= the number of training rows (n_samples={len(data)}). "
                "Reduce `n_components` or add training data."
            )
        sample_size = self._resolve_sample_size(len(data), n_components)
        rng = np.random.default_rng(as_seed(self.random_state))
        trainer = MixtureTrainer(
            n_components=n_components,
            max_iter=check_integer(self.max_iter, "max_iter"),
            tol=check_real(self.tol, "tol"),
            variance_floor=check_positive(self.variance_floor, "variance_floor"),
            seed=int(rng.integers(2**31)),
        )
        sample = data if sample_size >= len(data) else data[sample_indices(len(data), sample_size, rng)]
        mixture, log_likelihoods = run_on_sample("mixture", trainer.fit_mixture, sample)

        self.weights_ = mixture.weights
        self.means_ = mixture.means
        self.covariances_ = mixture.variances
        self.n_iter_ = len(log_likelihoods)
        self.lower_bound_ = log_likelihoods[-1]
        self.n_features_in_ = data.n_dims
        return self

    def predict_proba(self, X: ArrayLike | ClipsLike) -> RowOutput:
        """Compute each component's posterior probability for each row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_dims), Collection or list of array-like
            Rows, or clips that contain them.

        Returns
        -------
        ndarray or Dask array of shape (n_rows, n_components), dtype=float32
            Posterior probabilities. Those below 1e-9 times the row's maximum are set to 0.
        """
        return self._map_rows(X, _predict_posteriors, np.float32, has_component_axis=True)

    def predict(self, X: ArrayLike | ClipsLike) -> RowOutput:
        """Predict the component with the maximum posterior probability for each row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_dims), Collection or list of array-like
            Rows, or clips that contain them.

        Returns
        -------
        ndarray or Dask array of shape (n_rows,)
            Component indices.
        """
        return self._map_rows(X, _predict_components, np.intp)

    def score_samples(self, X: ArrayLike | ClipsLike) -> RowOutput:
        """Compute the log-likelihood of each row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_dims), Collection or list of array-like
            Rows, or clips that contain them.

        Returns
        -------
        ndarray or Dask array of shape (n_rows,)
            Natural logarithm of the mixture's density at each row.
        """
        return self._map_rows(X, _compute_log_densities, np.float64)

    def score(self, X: ArrayLike | ClipsLike, y: object = None) -> float:
        """Compute the mean log-likelihood per row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_dims), Collection or list of array-like
            Rows, or clips that contain them.
        y : None, default=None
            Ignored.

        Returns
        -------
        float
            Mean of `score_samples`.
        """
        return self._make_mapping(_compute_log_densities, np.float64).compute_mean(validate_rows(self, X, reset=False))

    def _resolve_sample_size(self, n_rows: int, n_components: int) -> int:
        if self.max_rows is None:
            return n_rows
        if self.max_rows == "auto":
            return max(_AUTO_ROWS_PER_COMPONENT * n_components, _MIN_AUTO_ROWS)
        return check_integer(self.max_rows, "max_rows", minimum=n_components)

    def _make_mapping(self, function: _MixtureFunction, dtype: type, has_component_axis: bool = False) -> RowMapping:
        check_is_fitted(self)
        # The user may modify the attributes before a lazy result is computed.
        mixture = Mixture(self.weights_.copy(), self.means_.copy(), self.covariances_.copy())
        n_components = len(self.weights_)
        output_shape = (n_components,) if has_component_axis else ()
        return RowMapping("posteriors", partial(function, mixture), np.dtype(dtype), output_shape, n_components)

    def _map_rows(
        self, X: ArrayLike | ClipsLike, function: _MixtureFunction, dtype: type, has_component_axis: bool = False
    ) -> RowOutput:
        mapping = self._make_mapping(function, dtype, has_component_axis)
        return mapping.apply(validate_rows(self, X, reset=False), is_dask_array(X))
