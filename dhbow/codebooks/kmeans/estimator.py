"""k-means as a scikit-learn estimator."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dhbow.codebooks.kmeans.lloyd import LloydSolver
from dhbow.codebooks.kmeans.prediction import (
    compute_inertia,
    compute_word_distances,
    predict_labels,
    predict_labels_lazily,
)
from dhbow.codebooks.kmeans.sample_fit import KMeansInit, SampleFitter
from dhbow.codebooks.kmeans.streaming import OnlineKMeans, compute_paper_learning_rate, refine_by_streaming
from dhbow.codebooks.row_mapping import RowOutput, is_dask_array
from dhbow.codebooks.training_data import TrainingData, validate_rows, validate_sample_weight
from dhbow.data.collection import ClipsLike
from dhbow.errors import InputError
from dhbow.utils.sampling import as_seed, sample_indices
from dhbow.utils.slicing import get_block_size, make_slices
from dhbow.utils.typing import RandomStateLike
from dhbow.utils.validation import check_choice, check_integer, check_positive, check_real

_DEFAULT_ROWS_PER_WORD = 256
_MIN_DEFAULT_SAMPLE_SIZE = 2**14

_DEFAULT_LLOYD_PASSES = 10

# Fitted attributes that need a pass over all training rows, and the functions that compute them on first access.
_LAZY_ATTRIBUTES = {"labels_": predict_labels, "inertia_": compute_inertia}

# If that pass needs at most this many multiplications, it runs during `fit`.
_MAX_EAGER_WORK = 2**22


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Cluster rows with k-means, in memory that does not grow with the number of rows.

    A random sample is clustered first, and the centers are then refined on the remaining rows, as in Section 2.1 of
    the Fast-BoW paper [1]_. Every method accepts a 2-D array, a `Collection` or a list of clips. Clips are treated as
    their concatenated rows. A Dask or Zarr array is read in blocks. For a Dask array, `predict`, `transform` and
    `labels_` are Dask arrays that have not been computed.

    Parameters
    ----------
    n_clusters : int, default=8
        Number of clusters, k.
    init : {"auto", "k-means++", "random"}, array-like or callable, default="auto"
        Initialization method. "k-means++" is greedy k-means++. "auto" is the same, but for large problems it runs
        within about √k partitions of the rows. "random" selects random rows. An array of shape
        (n_clusters, n_features) gives the initial centers. A callable ``init(X, n_clusters, random_state)`` must
        return such an array.
    n_init : int or "auto", default="auto"
        Number of times that the sample is clustered. The result with the lowest inertia is used. "auto" is 1.
    max_iter : int, default=None
        Maximum number of Lloyd iterations over the full sample and, with ``refine="lloyd"``, of passes over all rows.
        None selects 1 to 6 iterations, which follow cheaper ones on mini-batches, or up to 300 for a small problem;
        and 10 passes.
    tol : float, default=1e-6
        Iteration stops when an update reduces the inertia by at most this fraction of it.
    sample_size : int, default=None
        Number of rows in the sample, at least `n_clusters`. None is ``max(256 * n_clusters, 16384)``.
    refine : {"stream", "lloyd"} or None, default="stream"
        Refinement that is applied if there are more rows than `sample_size`. "stream" makes one pass over the
        remaining rows with dask-ml's ``Incremental``. "lloyd" makes parallel passes over all rows. None skips it.
    learning_rate : {"count", "paper"} or float, default="count"
        Learning rate η of the update ``center = (1 - η) * center + η * row`` (Eq. 2 of [1]_), which
        ``refine="stream"`` and `partial_fit` apply. "count" is the reciprocal of the cluster's weight so far. "paper"
        is the constant ``min(3k ln(3m) / m, 1)`` for m rows. A float must be in (0, 1].
    metric : {"euclidean", "cosine"}, default="euclidean"
        Distance measure. "cosine" scales rows and centers to unit length.
    random_state : int, RandomState, Generator or None, default=None
        Seed for sampling and initialization. The same int gives the same centers for any chunk size and any number of
        threads or workers.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        Cluster centers: float64 for float64 input, and otherwise float32.
    counts_ : ndarray of shape (n_clusters,)
        Total weight of the rows that were assigned to each cluster during training.
    labels_ : ndarray of shape (n_samples,)
        Index of the nearest center of each row passed to the last `fit` or `partial_fit`. For large inputs it is
        computed on first access, which raises AttributeError if rows in memory have been modified since. A Dask or
        Zarr array is read as it is at that time, and is not pickled with the estimator.
    inertia_ : float
        Weighted sum of the squared distances of those rows to their nearest centers, or of ``1 - cosine`` with
        ``metric="cosine"``. It is computed on first access, like `labels_`.
    n_iter_ : int
        Number of Lloyd iterations over the full sample.
    n_features_in_ : int
        Number of features seen during `fit`.

    See Also
    --------
    nearest : Exact nearest-word search in any codebook.
    GaussianMixture : Soft clustering with diagonal Gaussians.

    References
    ----------
    .. [1] D. Singh, A. Bhure, S. Mamtani and C. K. Mohan, "Fast-BoW: Scaling Bag-of-Visual-Words Generation",
       BMVC 2018.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import KMeans
    >>> X = np.array([[0.0], [2.0], [10.0], [14.0]])
    >>> kmeans = KMeans(n_clusters=2, random_state=0).fit(X)
    >>> sorted(kmeans.cluster_centers_[:, 0].tolist())
    [1.0, 12.0]
    >>> kmeans.inertia_
    10.0
    >>> kmeans.cluster_centers_[kmeans.predict([[4.0]])]
    array([[1.]])
    """

    labels_: RowOutput
    inertia_: float
    _lazy_values: dict[str, object]
    _training_data: TrainingData | None
    _has_dask_input = False

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: KMeansInit = "auto",
        n_init: int | Literal["auto"] = "auto",
        max_iter: int | None = None,
        tol: float = 1e-6,
        sample_size: int | None = None,
        refine: Literal["stream", "lloyd"] | None = "stream",
        learning_rate: Literal["count", "paper"] | float = "count",
        metric: Literal["euclidean", "cosine"] = "euclidean",
        random_state: RandomStateLike = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.sample_size = sample_size
        self.refine = refine
        self.learning_rate = learning_rate
        self.metric = metric
        self.random_state = random_state

    def fit(self, X: ArrayLike | ClipsLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Compute the cluster centers.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), Collection or list of clips
            Training rows.
        y : None
            Ignored.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative weight of each row. None gives every row a weight of 1.

        Returns
        -------
        KMeans
            The fitted estimator.

        Raises
        ------
        InputError
            If a parameter is invalid, or `X` has non-finite values or fewer than `n_clusters` rows.
        """
        data = self._validate_input(X, sample_weight, reset=True)
        self.fit_training_data(data)
        self._keep_training_data(data, is_dask_array(X))
        return self

    def fit_training_data(
        self, data: TrainingData, stage: str = "kmeans", labels_out: np.ndarray | None = None
    ) -> Self:
        """Fit on validated rows, without `labels_` and `inertia_`. `stage` names the tasks on the Dask dashboard.

        If the fit streams at the rate "count", the (n_rows,) `labels_out` receives the word that each row contributed
        to, which is not always its nearest final word. Other elements are unchanged. It requires unweighted rows.

        :meta private:
        """
        self._check_params()
        if len(data) < self.n_clusters:
            raise InputError(
                f"`n_clusters={self.n_clusters}` must be <= the number of training rows (n_samples={len(data)})."
            )
        if data.all_rows.weights is not None:
            data = data[np.flatnonzero(data.all_rows.weights)]

        rng = np.random.default_rng(as_seed(self.random_state))
        sample_size = self.sample_size or max(_DEFAULT_ROWS_PER_WORD * self.n_clusters, _MIN_DEFAULT_SAMPLE_SIZE)
        sampled_rows = sample_indices(len(data), sample_size, rng)
        n_init = 1 if isinstance(self.n_init, str) else self.n_init
        seed = int(rng.integers(2**31))
        fitter = SampleFitter(self.n_clusters, self.init, n_init, self.max_iter, self.tol, seed, f"{stage}_sample")
        words, cluster_weights, self.n_iter_, sample_labels = fitter.fit(data[sampled_rows])

        has_remaining_rows = len(sampled_rows) < len(data)
        if has_remaining_rows and self.refine == "stream":
            initial_state = self._make_online_kmeans(words, cluster_weights, len(data))
            if self.learning_rate != "count":  # the words then move too far for the labels to describe them
                labels_out = None
            if labels_out is not None and sample_labels is not None:
                labels_out[sampled_rows] = sample_labels
            final_state = refine_by_streaming(initial_state, data, sampled_rows, rng, f"{stage}_stream", labels_out)
            words = final_state.words
            cluster_weights = final_state.cluster_weights
        elif has_remaining_rows and self.refine == "lloyd":
            solver = LloydSolver(f"{stage}_lloyd", data.in_process)
            max_passes = self.max_iter or _DEFAULT_LLOYD_PASSES
            words, cluster_weights, *_ = solver.run_to_convergence(data, words, max_passes, self.tol)
        self._set_clusters(words, cluster_weights)
        return self

    def partial_fit(self, X: ArrayLike | ClipsLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Update the cluster centers with a batch of rows, at the rate `learning_rate`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), Collection or list of clips
            Training rows. The first call is equivalent to `fit`, and needs at least `n_clusters` rows.
        y : None
            Ignored.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative weight of each row. None gives every row a weight of 1.

        Returns
        -------
        KMeans
            The updated estimator.
        """
        if not hasattr(self, "cluster_centers_"):
            return self.fit(X, sample_weight=sample_weight)
        self._check_params()
        data = self._validate_input(X, sample_weight, reset=False)
        state = self._make_online_kmeans(self.cluster_centers_, self.counts_, self.counts_.sum() + len(data))
        for row_slice in make_slices(len(data), get_block_size(data.n_dims)):
            state.partial_fit(data[row_slice].read())
        self._set_clusters(state.words, state.cluster_weights)
        self._keep_training_data(data, is_dask_array(X))
        return self

    def predict(self, X: ArrayLike | ClipsLike) -> RowOutput:
        """Find the nearest cluster center of each row, with the exact search of `nearest`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), Collection or list of clips
            Rows to assign.

        Returns
        -------
        ndarray or Dask array of shape (n_samples,)
            Index of each row's nearest center, as int32. Ties go to the lowest index.
        """
        check_is_fitted(self)
        predict = predict_labels_lazily if is_dask_array(X) else predict_labels
        return predict(self._validate_input(X, None, reset=False), self.cluster_centers_)

    def transform(self, X: ArrayLike | ClipsLike) -> RowOutput:
        """Compute the distance from each row to each cluster center.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), Collection or list of clips
            Rows to transform.

        Returns
        -------
        ndarray or Dask array of shape (n_samples, n_clusters)
            Euclidean distances, or ``1 - cosine`` with ``metric="cosine"``.
        """
        check_is_fitted(self)
        return compute_word_distances(
            self._validate_input(X, None, reset=False), self.cluster_centers_, is_dask_array(X)
        )

    def score(self, X: ArrayLike | ClipsLike, y: object = None, sample_weight: ArrayLike | None = None) -> float:
        """Compute the negated inertia of `X`, so that a higher score is better.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), Collection or list of clips
            Rows to score.
        y : None
            Ignored.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative weight of each row. None gives every row a weight of 1.

        Returns
        -------
        float
            The negated inertia, as defined for `inertia_`.
        """
        check_is_fitted(self)
        return -compute_inertia(self._validate_input(X, sample_weight, reset=False), self.cluster_centers_)

    if not TYPE_CHECKING:  # with `__getattr__`, a type checker would accept any attribute name

        def __getattr__(self, name: str) -> object:
            # These are not properties, because `dir`, a notebook's repr and Dask's `tokenize` evaluate properties.
            if name in _LAZY_ATTRIBUTES:
                return self._get_lazy_attribute(name)
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, object]:
        data = getattr(self, "_training_data", None)
        if data is None or data.all_rows.rows.is_stored:
            return super().__getstate__()
        # A pickle holds the lazy attributes instead of the user's rows. It holds neither if the rows were modified, or
        # if the attributes would need a pass over a Dask or Zarr array.
        if data.all_rows.rows.in_memory:
            with suppress(AttributeError):
                self._compute_lazy_attributes()
        return {**super().__getstate__(), "_training_data": None}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _check_params(self) -> None:
        check_integer(self.n_clusters, "n_clusters")
        if self.n_init != "auto":
            check_integer(self.n_init, "n_init")
        if self.max_iter is not None:
            check_integer(self.max_iter, "max_iter")
        if self.sample_size is not None:
            check_integer(self.sample_size, "sample_size", minimum=self.n_clusters)
        if isinstance(self.init, str):
            check_choice(self.init, "init", ("auto", "k-means++", "random"))
        check_choice(self.refine, "refine", ("stream", "lloyd", None))
        check_choice(self.metric, "metric", ("euclidean", "cosine"))
        if isinstance(self.learning_rate, str):
            check_choice(self.learning_rate, "learning_rate", ("count", "paper"))
        else:
            check_positive(self.learning_rate, "learning_rate", maximum=1)
        check_real(self.tol, "tol", maximum=math.inf)

    def _validate_input(self, X: ArrayLike | ClipsLike, sample_weight: ArrayLike | None, reset: bool) -> TrainingData:
        rows = validate_rows(self, X, reset)
        weights = validate_sample_weight(sample_weight, len(rows))
        return TrainingData.from_rows(rows, weights, unit_length=self.metric == "cosine")

    def _make_online_kmeans(self, words: np.ndarray, cluster_weights: np.ndarray, n_rows: float) -> OnlineKMeans:
        """Return the state from which streaming starts. `n_rows` is m in the paper's learning rate."""
        learning_rate: float | None
        if self.learning_rate == "count":
            learning_rate = None
        elif self.learning_rate == "paper":
            learning_rate = compute_paper_learning_rate(self.n_clusters, n_rows)
        else:
            learning_rate = self.learning_rate
        return OnlineKMeans(words, cluster_weights, learning_rate, self.metric == "cosine")

    def _set_clusters(self, words: np.ndarray, cluster_weights: np.ndarray) -> None:
        self.cluster_centers_ = words
        self.counts_ = cluster_weights
        self.n_features_in_ = words.shape[1]
        self._lazy_values = {}

    def _keep_training_data(self, data: TrainingData, has_dask_input: bool) -> None:
        """Keep a reference to `data` for the lazy attributes, or compute them now if that is cheap."""
        self._training_data = data
        self._training_hash = data.hash_mutable_rows()
        self._has_dask_input = has_dask_input
        if not has_dask_input and len(data) * self.cluster_centers_.size <= _MAX_EAGER_WORK:
            self._compute_lazy_attributes()
            self._training_data = None

    def _compute_lazy_attributes(self) -> None:
        # The tasks stay in this process, because Dask cannot run a graph while it is pickling the estimator.
        for name in _LAZY_ATTRIBUTES:
            self._get_lazy_attribute(name, in_process=True)

    def _get_lazy_attribute(self, name: str, in_process: bool = False) -> object:
        if name not in getattr(self, "_lazy_values", {}):
            data = getattr(self, "_training_data", None)
            hint = "Call `fit`, or use `predict` and `score` instead."
            if data is None:
                raise AttributeError(f"`{name}` requires the training rows, which this KMeans does not have. {hint}")
            if data.hash_mutable_rows() != self._training_hash:
                raise AttributeError(f"`{name}` requires the training rows, which were modified after `fit`. {hint}")
            if name == "labels_" and self._has_dask_input:  # not cached, so that no pickle holds the array's graph
                return predict_labels_lazily(data, self.cluster_centers_)
            self._lazy_values[name] = _LAZY_ATTRIBUTES[name](data, self.cluster_centers_, in_process)
        return self._lazy_values[name]
