"""VLAD and Fisher vectors, which sum each word's residuals instead of counting them."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from dhbow.codebooks.flat import Codebook
from dhbow.codebooks.kmeans.estimator import KMeans
from dhbow.codebooks.mixture import MIN_POSTERIOR, GaussianMixture
from dhbow.codebooks.mixture_training import Mixture
from dhbow.codebooks.row_cache import cache_rows
from dhbow.codebooks.training_data import TrainingData
from dhbow.data.collection import Collection
from dhbow.data.lazy_rows import LazyRows
from dhbow.data.schema import DescriptorSchema
from dhbow.encoders.aggregation import Aggregation, count_cells
from dhbow.encoders.base import Encoder
from dhbow.encoders.codebook_fitting import (
    CodebooksLike,
    check_descriptor_count,
    check_fitted_codebooks,
    copy_codebooks,
    export_codebooks,
    find_params_overridden_by_codebooks,
    fit_codebook,
    get_codebook_sizes,
    is_mixture,
    resolve_max_rows,
)
from dhbow.errors import InputError
from dhbow.kernels.core.arrays import as_readonly
from dhbow.kernels.encoding.supervectors import add_residuals, normalize_blocks
from dhbow.kernels.mixture.moments import add_moments
from dhbow.persistence.checkpoints import run_checkpointed
from dhbow.persistence.consistency import check_fitted_mixture
from dhbow.utils.arrays import as_readonly_floats
from dhbow.utils.sampling import as_seed, sample_indices
from dhbow.utils.typing import MaxRows, RandomStateLike
from dhbow.utils.validation import check_choice, check_integer

type SupervectorNormalization = Literal["intra", "ssr-l2", "l2"]


class _SupervectorSteps(NamedTuple):
    """The steps before the L2 normalization of the vector."""

    takes_sqrt: bool
    normalizes_blocks: bool


_NORMALIZATIONS = {
    "intra": _SupervectorSteps(takes_sqrt=False, normalizes_blocks=True),
    "ssr-l2": _SupervectorSteps(takes_sqrt=True, normalizes_blocks=False),
    "l2": _SupervectorSteps(takes_sqrt=False, normalizes_blocks=False),
}
_MAX_POSTERIOR_THRESHOLD_FACTOR = 1000


def _normalize_sums(
    block_weights: np.ndarray, n_dims: int, normalization: SupervectorNormalization, sums: np.ndarray
) -> np.ndarray:
    vectors = np.empty((len(sums), len(block_weights), n_dims), np.float32)
    blocks = as_readonly(sums.reshape(len(sums), len(block_weights), -1))
    normalize_blocks(blocks, as_readonly(block_weights), *_NORMALIZATIONS[normalization], vectors)
    return vectors


def _sum_residuals(codebook: Codebook, rows: np.ndarray, region_indices: np.ndarray, n_regions: int) -> np.ndarray:
    rows = as_readonly_floats(rows)
    sums = np.zeros((n_regions, *codebook.words.shape))
    add_residuals(rows, codebook.words, as_readonly(codebook.assign(rows)), region_indices, sums)
    return sums


def _sum_moments(mixture: Mixture, rows: np.ndarray, region_indices: np.ndarray, n_regions: int) -> np.ndarray:
    # Posteriors below a threshold are dropped. The square root magnifies small sums, but less so relative to the norm
    # of a vector with many rows, so the threshold grows with the size of the region.
    region_sizes = np.bincount(region_indices, minlength=n_regions)
    posterior_thresholds = MIN_POSTERIOR * np.clip(region_sizes, 1, _MAX_POSTERIOR_THRESHOLD_FACTOR)
    moments = mixture.packed.allocate_moments(n_regions)
    add_moments(as_readonly_floats(rows), mixture.packed, region_indices, posterior_thresholds, moments)
    return moments


class _Supervectors(Encoder):
    """Base class of the encoders with one or more blocks of n_dims features for each word."""

    n_words: int
    normalization: SupervectorNormalization
    pyramid: bool

    def _get_word_count(self) -> int:
        """Return the number of words that the parameters specify."""
        if self.codebooks is None:
            return check_integer(self.n_words, "n_words")
        return self.infer_params_from_codebooks(self.codebooks)["n_words"]

    def _find_inapplicable_params(self) -> dict[str, str]:
        return find_params_overridden_by_codebooks(self)

    def _check_normalization(self) -> None:
        check_choice(self.normalization, "normalization", _NORMALIZATIONS)

    def _make_block_aggregation(self, sum_rows: partial[np.ndarray], block_weights: np.ndarray) -> Aggregation:
        self._check_normalization()
        return Aggregation(
            sum_rows,
            finalize=partial(_normalize_sums, block_weights, self.width_, self.normalization),
            cell_length=len(block_weights) * self.width_,
            pyramid=bool(self.pyramid),
        )


class VLAD(_Supervectors):
    """Encode clips as vectors of locally aggregated descriptors (VLAD).

    Each descriptor is assigned to its nearest word, and the residuals are summed per word (HBoW paper, Eq. 2). The
    output has ``n_words * n_dims`` features, or six times as many with ``pyramid=True``.

    Parameters
    ----------
    n_words : int, default=256
        Number of words.
    normalization : {"intra", "ssr-l2", "l2"}, default="intra"
        Step applied before the final L2 normalization: "intra" L2-normalizes each word's block, "ssr-l2" takes signed
        square roots, and "l2" applies none.
    pyramid : bool, default=False
        Whether to concatenate the vectors of six spatio-temporal cells. Requires descriptor positions.
    max_rows : int, "auto" or None, default="auto"
        Maximum number of descriptors sampled to fit the codebook. "auto" is ``1024 * n_words``, and None uses all.
    kmeans : KMeans, default=None
        Template for the codebook estimator. Its `n_clusters` and `random_state` are overridden.
    codebooks : array-like of shape (n_words, n_dims), default=None
        Precomputed words, which `fit` uses instead of running k-means. `n_words` must then match them or keep its
        default, and `max_rows` and `kmeans` must keep their defaults.
    random_state : int, RandomState, Generator or None, default=None
        Seed for sampling and k-means. Pass an int for reproducible results.

    Attributes
    ----------
    codebooks_ : list of one ndarray of shape (n_words, n_dims)
        Read-only words.
    width_ : int
        Descriptor dimensionality seen during `fit`.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors.
    training_labels_ : list
        Distinct labels of the training clips.

    See Also
    --------
    FisherVector : Soft assignment with first- and second-order statistics.

    References
    ----------
    .. [1] H. Jégou, M. Douze, C. Schmid and P. Pérez, "Aggregating local descriptors into a compact image
       representation", CVPR 2010.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import VLAD
    >>> clips = np.random.default_rng(0).random((3, 50, 8))
    >>> VLAD(n_words=4, random_state=0).fit_transform(clips).shape
    (3, 32)
    """

    _detects_non_finite = True

    def __init__(
        self,
        n_words: int = 256,
        *,
        normalization: SupervectorNormalization = "intra",
        pyramid: bool = False,
        max_rows: MaxRows = "auto",
        kmeans: KMeans | None = None,
        codebooks: CodebooksLike | None = None,
        random_state: RandomStateLike = None,
    ) -> None:
        self.n_words = n_words
        self.normalization = normalization
        self.pyramid = pyramid
        self.max_rows = max_rows
        self.kmeans = kmeans
        self.codebooks = codebooks
        self.random_state = random_state

    @classmethod
    def infer_params_from_codebooks(cls, codebooks: object) -> dict[str, int]:
        return {"n_words": get_codebook_sizes(codebooks)[0]}

    def fit_collection(self, clips: Collection) -> None:
        self._check_normalization()
        if self.codebooks is not None:
            self.codebooks_ = copy_codebooks(self.codebooks, clips.width, max_levels=1)
            return
        check_descriptor_count(clips, self.n_words)
        rng = np.random.default_rng(as_seed(self.random_state))
        max_rows = resolve_max_rows(self.max_rows, self.n_words)
        row_indices = slice(None) if max_rows is None else sample_indices(clips.n_rows, max_rows, rng)
        fit_words = partial(self._fit_words, clips.get_rows().as_floats()[row_indices], int(rng.integers(2**31)))
        self.codebooks_ = [as_readonly_floats(run_checkpointed(fit_words))]

    def _fit_words(self, rows: LazyRows, seed: int) -> np.ndarray:
        with cache_rows("words_rows", rows) as cached_rows:
            return fit_codebook(self.kmeans, TrainingData.from_rows(cached_rows), self.n_words, seed, "words")

    def make_aggregations(self, n_rows: int) -> list[Aggregation]:
        codebook = Codebook.from_validated(self.codebooks_[0], self.width_)
        codebook.set_expected_row_count(n_rows)
        return [self._make_block_aggregation(partial(_sum_residuals, codebook), np.ones(len(codebook)))]

    def estimate_output_size(self, schema: DescriptorSchema) -> int:
        return self._get_word_count() * schema.n_dims * count_cells(self.pyramid)

    def export_arrays(self) -> dict[str, np.ndarray]:
        return export_codebooks(self.codebooks_)

    def validate_fitted_state(self) -> None:
        super().validate_fitted_state()
        check_fitted_codebooks(self, [self._get_word_count()])


def _check_mixture_arrays(weights: np.ndarray, means: np.ndarray, variances: np.ndarray, n_dims: int) -> None:
    if weights.ndim != 1 or not means.shape == variances.shape == (len(weights), n_dims):
        raise InputError(
            f"The mixture's weights, means and variances have shapes {weights.shape}, {means.shape} and "
            f"{variances.shape}, but must have (n_words,), (n_words, {n_dims}) and (n_words, {n_dims})."
        )
    if not all(np.isfinite(array).all() for array in (weights, means, variances)):
        raise InputError("The mixture's weights, means and variances must be finite, but contain NaN or infinity.")
    if not (weights.size and weights.min() > 0 and variances.min() > 0):
        raise InputError("The mixture must have at least one component, and its weights and variances must be > 0.")


class FisherVector(_Supervectors):
    """Encode clips as improved Fisher vectors of a mixture of diagonal Gaussians.

    For posteriors γ and z = (x - μ) / σ, a component of weight w has a mean block Σγz / √w and a variance block
    Σγ(z² - 1) / √(2w). All mean blocks come first, as in VLFeat. The output has ``2 * n_words * n_dims`` features, or
    six times as many with ``pyramid=True``. Diagonal Gaussians suit decorrelated descriptors, so precede this encoder
    with `DescriptorPCA`.

    Parameters
    ----------
    n_words : int, default=256
        Number of mixture components.
    normalization : {"intra", "ssr-l2", "l2"}, default="ssr-l2"
        Step applied before the final L2 normalization, as in `VLAD`. "ssr-l2" gives the improved Fisher vector.
    pyramid : bool, default=False
        Whether to concatenate the vectors of six spatio-temporal cells. Requires descriptor positions.
    mixture : GaussianMixture, default=None
        Template for the mixture estimator. Its `n_components` and `random_state` are overridden.
    codebooks : tuple of three array-like, default=None
        Weights, means and variances of a precomputed mixture, which `fit` uses instead of fitting one. `n_words` must
        then match them or keep its default, and `mixture` must be None.
    random_state : int, RandomState, Generator or None, default=None
        Seed for fitting the mixture. Pass an int for reproducible results.

    Attributes
    ----------
    weights_ : ndarray of shape (n_words,)
        Weight of each component.
    means_ : ndarray of shape (n_words, n_dims)
        Mean of each component.
    covariances_ : ndarray of shape (n_words, n_dims)
        Variances of each component.
    width_ : int
        Descriptor dimensionality seen during `fit`.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors.
    training_labels_ : list
        Distinct labels of the training clips.

    See Also
    --------
    VLAD : Hard assignment with first-order statistics.

    References
    ----------
    .. [1] F. Perronnin, J. Sánchez and T. Mensink, "Improving the Fisher kernel for large-scale image
       classification", ECCV 2010.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import FisherVector
    >>> clips = np.random.default_rng(0).random((3, 50, 8))
    >>> FisherVector(n_words=2, random_state=0).fit_transform(clips).shape
    (3, 32)
    """

    _cached_mixture: Mixture | None = None

    def __init__(
        self,
        n_words: int = 256,
        *,
        normalization: SupervectorNormalization = "ssr-l2",
        pyramid: bool = False,
        mixture: GaussianMixture | None = None,
        codebooks: Sequence[ArrayLike] | None = None,
        random_state: RandomStateLike = None,
    ) -> None:
        self.n_words = n_words
        self.normalization = normalization
        self.pyramid = pyramid
        self.mixture = mixture
        self.codebooks = codebooks
        self.random_state = random_state

    @classmethod
    def infer_params_from_codebooks(cls, codebooks: object) -> dict[str, int]:
        if not is_mixture(codebooks):
            raise InputError(
                "`codebooks` for a FisherVector must be a mixture's weights, means and variances: three arrays of "
                "shapes (n_words,), (n_words, n_dims) and (n_words, n_dims)."
            )
        return {"n_words": np.size(codebooks[0])}

    def fit_collection(self, clips: Collection) -> None:
        self._check_normalization()
        if self.codebooks is not None:
            self.weights_, self.means_, self.covariances_ = (np.array(array, float) for array in self.codebooks)
            return
        check_descriptor_count(clips, self.n_words)
        mixture = GaussianMixture() if self.mixture is None else clone(self.mixture)
        mixture.set_params(n_components=self.n_words, random_state=self.random_state)
        mixture = run_checkpointed(partial(mixture.fit, clips))
        self.weights_ = mixture.weights_
        self.means_ = mixture.means_
        self.covariances_ = mixture.covariances_

    def _get_mixture(self) -> Mixture:
        """Return a mixture that is cached until the fitted arrays change. Packing one costs about as much as a clip."""
        weights = np.asarray(self.weights_, float)
        means = np.asarray(self.means_, float)
        variances = np.asarray(self.covariances_, float)
        _check_mixture_arrays(weights, means, variances, self.width_)
        mixture = self._cached_mixture
        if (
            mixture is None
            or not np.array_equal(mixture.weights, weights)
            or not np.array_equal(mixture.means, means)
            or not np.array_equal(mixture.variances, variances)
        ):
            mixture = Mixture(np.copy(weights), np.copy(means), np.copy(variances))
            self._cached_mixture = mixture
        return mixture

    def make_aggregations(self, n_rows: int) -> list[Aggregation]:
        mixture = self._get_mixture()
        block_weights = np.concatenate([mixture.weights, 2 * mixture.weights]) ** -0.5
        return [self._make_block_aggregation(partial(_sum_moments, mixture), block_weights)]

    def estimate_output_size(self, schema: DescriptorSchema) -> int:
        return 2 * self._get_word_count() * schema.n_dims * count_cells(self.pyramid)

    def export_arrays(self) -> dict[str, np.ndarray]:
        return {"weights": self.weights_, "means": self.means_, "covariances": self.covariances_}

    def validate_fitted_state(self) -> None:
        super().validate_fitted_state()
        check_fitted_mixture(self, self._get_word_count(), self.width_)
