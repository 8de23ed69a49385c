"""Bag of words and hierarchical bag of words, with exact nearest-word assignment."""

from functools import partial
from typing import ClassVar

import numpy as np

from dhbow.codebooks.flat import Codebook
from dhbow.codebooks.kmeans.estimator import KMeans
from dhbow.codebooks.search_index import ExactSearchIndex
from dhbow.data.collection import Collection
from dhbow.encoders.aggregation import Aggregation
from dhbow.encoders.codebook_fitting import (
    CodebooksLike,
    check_fitted_codebooks,
    copy_codebooks,
    find_params_overridden_by_codebooks,
    fit_codebook,
    get_codebook_sizes,
)
from dhbow.encoders.normalization import HistogramNormalization
from dhbow.encoders.word_counts import MAX_LEVELS, WordHistograms, compute_level_sizes, count_words
from dhbow.errors import InputError
from dhbow.kernels.core.arrays import as_readonly
from dhbow.kernels.core.distances import subtract_words
from dhbow.kernels.encoding.csr import SparseRows
from dhbow.kernels.encoding.histograms import compute_soft_weights
from dhbow.utils.arrays import as_readonly_floats
from dhbow.utils.typing import MaxRows, RandomStateLike
from dhbow.utils.validation import check_integer, check_positive


def _compute_chain_weights(
    rows: np.ndarray, codebooks: list[np.ndarray], word_indices: np.ndarray, softness: float
) -> np.ndarray:
    """Return the (n_rows, n_levels * n_neighbors) weights of (n_levels, n_rows, n_neighbors) `word_indices`."""
    weights = []
    for level, (words, level_indices) in enumerate(zip(codebooks, word_indices, strict=True)):
        weights.append(compute_soft_weights(as_readonly_floats(rows), words, as_readonly(level_indices), softness))
        if level + 1 < len(codebooks):
            # HBoW paper, Eq. 3. At level 0, `rows` is the caller's array.
            rows = subtract_words(rows, words, level_indices[:, 0], in_place=level > 0)
    return np.hstack(weights)


def _count_nearest_words(
    search_index: ExactSearchIndex,
    n_neighbors: int,
    softness: float,
    rows: np.ndarray,
    region_indices: np.ndarray,
    n_regions: int,
) -> SparseRows:
    codebooks = search_index.codebooks
    word_indices = search_index.search(rows, n_neighbors)
    weights = _compute_chain_weights(rows, codebooks, word_indices, softness) if n_neighbors > 1 else None
    return count_words(list(map(len, codebooks)), np.hstack(list(word_indices)), region_indices, n_regions, weights)


class _ExactHistograms(WordHistograms):
    """Base class of the histogram encoders with flat codebooks."""

    _max_levels: ClassVar[int]

    n_neighbors: int
    softness: float
    kmeans: KMeans | None
    codebooks: CodebooksLike | None
    codebooks_: list[np.ndarray]
    _search_index: ExactSearchIndex | None = None

    @classmethod
    def infer_params_from_codebooks(cls, codebooks: object) -> dict[str, int]:
        return {"n_words": get_codebook_sizes(codebooks)[0]}

    def get_level_sizes(self) -> list[int]:
        return super().get_level_sizes() if self.codebooks is None else get_codebook_sizes(self.codebooks)

    def _find_inapplicable_params(self) -> dict[str, str]:
        reasons = super()._find_inapplicable_params() | find_params_overridden_by_codebooks(self)
        if self.n_neighbors == 1:
            reasons["softness"] = "`n_neighbors=1` selects hard assignment"
        return reasons

    def _check_assignment_params(self, level_sizes: list[int]) -> None:
        check_positive(self.softness, "softness")
        if check_integer(self.n_neighbors, "n_neighbors") > min(level_sizes):
            raise InputError(
                f"`n_neighbors={self.n_neighbors}` must be <= the number of words at the smallest level "
                f"({min(level_sizes)})."
            )

    def fit_collection(self, clips: Collection) -> None:
        if self.codebooks is None:
            codebooks = self._fit_chain(clips, partial(fit_codebook, self.kmeans), Codebook)
            self.codebooks_ = list(map(as_readonly_floats, codebooks))
        else:
            self.codebooks_ = copy_codebooks(self.codebooks, clips.width, self._max_levels)

    def _get_search_index(self) -> ExactSearchIndex:
        """Return an index that is cached until `codebooks_` changes. Building one costs about as much as 300 rows."""
        search_index = self._search_index
        if search_index is None or list(map(id, self.codebooks_)) != list(map(id, search_index.codebooks)):
            codebooks = [Codebook.from_validated(words, self.width_).words for words in self.codebooks_]
            search_index = ExactSearchIndex(codebooks)
            self._search_index = search_index
            # The index's arrays are read-only, so their identities reveal any change.
            self.codebooks_ = list(search_index.codebooks)
        return search_index

    def make_aggregations(self, n_rows: int) -> list[Aggregation]:
        search_index = self._get_search_index()
        search_index.set_expected_row_count(n_rows)
        level_sizes = list(map(len, self.codebooks_))
        self._check_assignment_params(level_sizes)
        count_rows = partial(_count_nearest_words, search_index, self.n_neighbors, float(self.softness))
        return [self._make_histogram_aggregation(level_sizes, count_rows)]

    def validate_fitted_state(self) -> None:
        super().validate_fitted_state()
        check_fitted_codebooks(self, self.get_level_sizes())

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "_search_index"}


class HBoW(_ExactHistograms):
    """Encode clips as hierarchical bags of words (HBoW).

    The first level is a histogram of the descriptors' nearest words. Each later level is a histogram of the nearest
    words of the previous level's residuals. The vector concatenates the levels (HBoW paper, Eq. 3 to 6).

    Parameters
    ----------
    n_words : int, default=1000
        Number of words at the first level, the paper's K.
    n_levels : int, default=7
        Number of levels, the paper's L + 1, at most 256. One level is a plain bag of words.
    rho : float, default=1.0
        Ratio of each level's number of words to the previous level's, from 1/16 to 8.
    normalization : {"intra", "sub-ssr-l2", "ssr-l2", "l2"} or None, default="intra"
        "sub-ssr-l2" divides the square roots of each level's counts by the L2 norm of those counts (Eq. 7), and "intra"
        then L2-normalizes the vector (Eq. 8). "ssr-l2" L2-normalizes the square roots of all counts, "l2"
        L2-normalizes the counts, and None returns the counts.
    pyramid : bool, default=False
        Whether to concatenate six separately normalized vectors: of the entire clip, of its two halves in time, and of
        the top, middle and bottom thirds of the frame. Requires descriptor positions.
    sparse_output : bool, default=False
        Whether to return and store vectors in CSR format. With hard assignment, each descriptor makes at most one
        feature nonzero per level and cell.
    n_neighbors : int, default=1
        Number of nearest words among which each descriptor's count is divided at each level (soft assignment). The
        residual is always that of the nearest word, so the codebooks do not depend on this parameter.
    softness : float, default=0.1
        For soft assignment, a word whose squared distance exceeds the nearest word's by this fraction receives 1/e of
        the nearest word's weight.
    sample_fraction : float, default=1/3
        Fraction of the descriptors that is sampled, independently for each level, to fit its codebook.
    max_rows : int, "auto" or None, default="auto"
        Maximum size of each level's sample. "auto" is 1024 descriptors per word, and None sets no limit. With a limit,
        the levels of a large fit share one sample, so that it can stay in memory.
    kmeans : KMeans, default=None
        Template for each level's estimator. Its `n_clusters` and `random_state` are overridden.
    codebooks : array-like of shape (n_words, n_dims) or sequence of such arrays, default=None
        Precomputed words for one or more levels, which `fit` uses instead of running k-means. `n_words`, `n_levels`
        and `rho` must then match them or keep their defaults, and `sample_fraction`, `max_rows` and `kmeans` must keep
        their defaults.
    random_state : int, RandomState, Generator or None, default=None
        Seed for sampling and k-means. An int gives the same codebooks with any chunk size, threads or workers.

    Attributes
    ----------
    codebooks_ : list of ndarray of shape (n_level_words, n_dims)
        Read-only words of each level.
    width_ : int
        Descriptor dimensionality seen during `fit`.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors.
    training_labels_ : list
        Distinct labels of the training clips.

    See Also
    --------
    BoW : A single level.
    FastHBoW : Faster, approximate assignment with a tree at each level.
    normalize_counts : Apply a normalization to counts afterward.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import HBoW
    >>> clips = np.random.default_rng(0).random((3, 50, 8))
    >>> HBoW(n_words=4, n_levels=3, random_state=0).fit_transform(clips).shape
    (3, 12)
    """

    _max_levels = MAX_LEVELS

    def __init__(
        self,
        n_words: int = 1000,
        n_levels: int = 7,
        *,
        rho: float = 1.0,
        normalization: HistogramNormalization = "intra",
        pyramid: bool = False,
        sparse_output: bool = False,
        n_neighbors: int = 1,
        softness: float = 0.1,
        sample_fraction: float = 1 / 3,
        max_rows: MaxRows = "auto",
        kmeans: KMeans | None = None,
        codebooks: CodebooksLike | None = None,
        random_state: RandomStateLike = None,
    ) -> None:
        self.n_words = n_words
        self.n_levels = n_levels
        self.rho = rho
        self.normalization = normalization
        self.pyramid = pyramid
        self.sparse_output = sparse_output
        self.n_neighbors = n_neighbors
        self.softness = softness
        self.sample_fraction = sample_fraction
        self.max_rows = max_rows
        self.kmeans = kmeans
        self.codebooks = codebooks
        self.random_state = random_state

    @classmethod
    def infer_params_from_codebooks(cls, codebooks: object) -> dict[str, int]:
        level_sizes = get_codebook_sizes(codebooks)
        return {"n_words": level_sizes[0], "n_levels": len(level_sizes)}

    def get_level_sizes(self) -> list[int]:
        if self.codebooks is None:
            return compute_level_sizes(self.n_words, self.n_levels, self.rho)
        return super().get_level_sizes()

    def _find_inapplicable_params(self) -> dict[str, str]:
        reasons = super()._find_inapplicable_params()
        if self.codebooks is not None:
            level_sizes = self.get_level_sizes()
            if min(level_sizes) > 0 and level_sizes != compute_level_sizes(level_sizes[0], len(level_sizes), self.rho):
                reasons["rho"] = f"`codebooks` has the level sizes {level_sizes}"
        return reasons


class BoW(_ExactHistograms):
    """Encode clips as bags of words (BoW): histograms of their descriptors' nearest words.

    This is `HBoW` with one level (HBoW paper, Eq. 1). The default normalization is that of the paper's baseline.

    Parameters
    ----------
    n_words : int, default=1000
        Number of words.
    normalization : {"intra", "sub-ssr-l2", "ssr-l2", "l2"} or None, default="l2"
        Normalization of the counts, as in `HBoW`.
    pyramid : bool, default=False
        Whether to concatenate the vectors of six spatio-temporal cells. Requires descriptor positions.
    sparse_output : bool, default=False
        Whether to return and store vectors in CSR format.
    n_neighbors : int, default=1
        Number of nearest words among which each descriptor's count is divided (soft assignment).
    softness : float, default=0.1
        For soft assignment, a word whose squared distance exceeds the nearest word's by this fraction receives 1/e of
        the nearest word's weight.
    sample_fraction : float, default=1/3
        Fraction of the descriptors that is sampled to fit the codebook.
    max_rows : int, "auto" or None, default="auto"
        Maximum size of the sample. "auto" is ``1024 * n_words``, and None sets no limit.
    kmeans : KMeans, default=None
        Template for the codebook estimator. Its `n_clusters` and `random_state` are overridden.
    codebooks : array-like of shape (n_words, n_dims), default=None
        Precomputed words, which `fit` uses instead of running k-means. `n_words` must then match them or keep its
        default, and `sample_fraction`, `max_rows` and `kmeans` must keep their defaults.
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
    HBoW : Adds histograms of the residuals.
    FastBoW : Faster, approximate assignment with a tree.

    Examples
    --------
    >>> from dhbow import BoW
    >>> clip = [[0.1], [0.2], [0.9]]
    >>> BoW(codebooks=[[0.0], [1.0]], normalization=None).fit_transform([clip])
    array([[2., 1.]], dtype=float32)
    """

    _max_levels = 1

    def __init__(
        self,
        n_words: int = 1000,
        *,
        normalization: HistogramNormalization = "l2",
        pyramid: bool = False,
        sparse_output: bool = False,
        n_neighbors: int = 1,
        softness: float = 0.1,
        sample_fraction: float = 1 / 3,
        max_rows: MaxRows = "auto",
        kmeans: KMeans | None = None,
        codebooks: CodebooksLike | None = None,
        random_state: RandomStateLike = None,
    ) -> None:
        self.n_words = n_words
        self.normalization = normalization
        self.pyramid = pyramid
        self.sparse_output = sparse_output
        self.n_neighbors = n_neighbors
        self.softness = softness
        self.sample_fraction = sample_fraction
        self.max_rows = max_rows
        self.kmeans = kmeans
        self.codebooks = codebooks
        self.random_state = random_state
