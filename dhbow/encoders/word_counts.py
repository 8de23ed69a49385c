"""The base class of the encoders that count words, in one histogram for each codebook of a residual chain."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import numpy as np

from dhbow.codebooks.residual_chain import LevelTrainer, train_residual_chain
from dhbow.codebooks.training_data import Quantizer
from dhbow.data.collection import Collection
from dhbow.data.schema import DescriptorSchema
from dhbow.encoders.aggregation import Aggregation, count_cells
from dhbow.encoders.base import Encoder
from dhbow.encoders.codebook_fitting import check_descriptor_count, export_codebooks, resolve_max_rows
from dhbow.encoders.normalization import HISTOGRAM_NORMALIZATIONS, HistogramNormalization, normalize_rows
from dhbow.kernels.encoding.csr import SparseRows
from dhbow.utils.sampling import as_seed
from dhbow.utils.typing import MaxRows, RandomStateLike
from dhbow.utils.validation import check_choice, check_integer, check_positive, check_real

MAX_LEVELS = 256
_MIN_RHO = 1 / 16
_MAX_RHO = 8


def compute_level_sizes(n_words: int, n_levels: int, rho: float) -> list[int]:
    """Return each level's number of words: ``n_words * rho**level``, rounded half up, and at least 1."""
    n_words = check_integer(n_words, "n_words")
    n_levels = check_integer(n_levels, "n_levels", maximum=MAX_LEVELS)
    rho = check_real(rho, "rho", _MIN_RHO, _MAX_RHO)
    return [max(1, math.floor(n_words * rho**level + 0.5)) for level in range(n_levels)]


def count_words(
    level_sizes: list[int],
    word_indices: np.ndarray,
    region_indices: np.ndarray,
    n_regions: int,
    weights: np.ndarray | None = None,
) -> SparseRows:
    """Return each region's concatenated histograms (HBoW paper, Eq. 1, 4 and 6).

    `word_indices` is (n_rows, n_levels * n_neighbors) int32, ordered by level. Each index adds 1 to its bin, or its
    element of `weights`.
    """
    bin_indices = word_indices
    if len(level_sizes) > 1:
        level_offsets = np.cumsum([0, *level_sizes[:-1]], dtype=np.int32)
        n_neighbors = word_indices.shape[1] // len(level_sizes)
        bin_indices = word_indices + np.repeat(level_offsets, n_neighbors)
    if weights is None:
        weights = np.ones(bin_indices.size, np.int32)
    row_counts = SparseRows.from_entries(bin_indices, weights, sum(level_sizes))
    return row_counts.sum_rows(region_indices[:, None], n_regions)


class WordHistograms(Encoder):
    """Base class of the histogram encoders. Their sums are sparse, so the cost does not grow with `n_words`."""

    _detects_non_finite = True

    n_words: int
    normalization: HistogramNormalization
    pyramid: bool
    sparse_output: bool
    sample_fraction: float
    max_rows: MaxRows
    random_state: RandomStateLike

    def get_level_sizes(self) -> list[int]:
        """Return the number of words that the parameters specify for each level.

        :meta private:
        """
        return [check_integer(self.n_words, "n_words")]

    def estimate_output_size(self, schema: DescriptorSchema) -> int:
        return 0 if self.sparse_output else sum(self.get_level_sizes()) * count_cells(self.pyramid)

    def export_arrays(self) -> dict[str, np.ndarray]:
        return export_codebooks(self.codebooks_)

    def _find_inapplicable_params(self) -> dict[str, str]:
        return {"rho": "the encoder has only one level"} if len(self.get_level_sizes()) == 1 else {}

    @abstractmethod
    def _check_assignment_params(self, level_sizes: list[int]) -> None:
        """Validate the parameters that `transform` reads, which may change after `fit`."""

    def _resolve_max_rows(self, n_words: int, n_dims: int) -> int | None:
        return resolve_max_rows(self.max_rows, n_words)

    def _fit_chain[Level](
        self,
        clips: Collection,
        fit_level: LevelTrainer[Level],
        make_quantizer: Callable[[Level], Quantizer],
    ) -> list[Level]:
        """Return the result of `fit_level` for each level."""
        check_choice(self.normalization, "normalization", HISTOGRAM_NORMALIZATIONS)
        check_positive(self.sample_fraction, "sample_fraction", maximum=1)
        level_sizes = self.get_level_sizes()
        max_size = max(level_sizes)
        check_descriptor_count(clips, max_size, level=level_sizes.index(max_size) + 1)
        self._check_assignment_params(level_sizes)
        max_rows = [self._resolve_max_rows(n_words, clips.width) for n_words in level_sizes]
        seed = as_seed(self.random_state)
        return train_residual_chain(
            clips.get_rows(), level_sizes, max_rows, self.sample_fraction, seed, fit_level, make_quantizer
        )

    def _make_histogram_aggregation(
        self, level_sizes: list[int], count_rows: Callable[..., SparseRows], *, accepts_fragments: bool = False
    ) -> Aggregation:
        check_choice(self.normalization, "normalization", HISTOGRAM_NORMALIZATIONS)
        level_offsets = np.array([0, *accumulate(level_sizes)])
        return Aggregation(
            count_rows,
            finalize=partial(normalize_rows, level_offsets, self.normalization),
            cell_length=sum(level_sizes),
            pyramid=bool(self.pyramid),
            is_sparse=True,
            sparse_output=bool(self.sparse_output),
            accepts_fragments=accepts_fragments,
        )
