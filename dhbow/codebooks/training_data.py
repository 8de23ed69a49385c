"""The rows that a codebook is trained on, which are read lazily, a block at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import xxhash
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from dhbow.data.array_sources import is_lazy_array
from dhbow.data.collection import ClipsLike, Collection, as_collection
from dhbow.data.lazy_rows import LazyRows, should_run_in_process
from dhbow.errors import InputError
from dhbow.kernels.core.distances import subtract_words
from dhbow.utils.arrays import scale_to_unit_length
from dhbow.utils.slicing import make_slices
from dhbow.utils.validation import as_rows, check_finite

# The number of leading list items that are inspected to distinguish a list of clips from a list of rows.
_MAX_INSPECTED_ITEMS = 64


class Quantizer(Protocol):
    """A codebook of any structure, which maps rows to words."""

    @property
    def words(self) -> np.ndarray:
        """The (n_words, n_dims) words."""

    def assign(self, rows: np.ndarray) -> np.ndarray:
        """Return the (n_rows,) word indices of (n_rows, n_dims) `rows`."""

    def set_expected_row_count(self, n_rows: int) -> None:
        """Declare the total number of rows in the upcoming calls to `assign`, so that the search can be planned."""


@dataclass(frozen=True)
class TrainingSubset:
    """Unread rows with their per-row metadata. It is small enough to be sent in a task."""

    rows: LazyRows
    codes: np.ndarray | None = None  # (n_rows, n_previous_levels) word of each row at each previous level of a chain
    weights: np.ndarray | None = None  # (n_rows,) sample weights

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | np.ndarray) -> TrainingSubset:
        codes = None if self.codes is None else self.codes[index]
        weights = None if self.weights is None else self.weights[index]
        return TrainingSubset(self.rows[index], codes, weights)

    def split_into_blocks(self, block_size: int) -> list[TrainingSubset]:
        return [self[row_slice] for row_slice in make_slices(len(self), block_size)]


class WeightedRows(NamedTuple):
    """Rows that have been read."""

    rows: np.ndarray  # (n_rows, n_dims)
    weights: np.ndarray | None  # (n_rows,); None means that all weights are 1


type SubsetReader = Callable[[TrainingSubset], WeightedRows]


def _read_residuals(codebooks: Sequence[Quantizer], should_normalize: bool, subset: TrainingSubset) -> WeightedRows:
    """Read `subset`, and subtract each row's word in each of `codebooks` (HBoW paper, Eq. 3)."""
    rows = subset.rows.read()
    if subset.codes is not None:
        for level, codebook in enumerate(codebooks):
            # A view may share memory with the user's array, and must not be overwritten.
            is_private_copy = level > 0 or rows.base is None
            rows = subtract_words(rows, codebook.words, subset.codes[:, level], in_place=is_private_copy)
    if should_normalize:
        rows = scale_to_unit_length(rows)
    return WeightedRows(rows, subset.weights)


@dataclass(frozen=True)
class TrainingData:
    """The input of one codebook: rows, or their residuals after the previous levels of a chain."""

    all_rows: TrainingSubset
    codebooks: tuple[Quantizer, ...] = ()  # the previous levels
    unit_length: bool = False  # whether rows and words are L2-normalized, for the cosine metric
    is_prenormalized: bool = False  # whether `all_rows` has been normalized already

    @classmethod
    def from_rows(
        cls, rows: LazyRows | np.ndarray, weights: np.ndarray | None = None, unit_length: bool = False
    ) -> TrainingData:
        lazy_rows = LazyRows.from_array(rows) if isinstance(rows, np.ndarray) else rows
        return cls(TrainingSubset(lazy_rows.as_floats(), weights=weights), unit_length=unit_length)

    def __len__(self) -> int:
        return len(self.all_rows)

    def __getitem__(self, index: slice | np.ndarray) -> TrainingData:
        return replace(self, all_rows=self.all_rows[index])

    @property
    def n_dims(self) -> int:
        return self.all_rows.rows.n_dims

    @property
    def dtype(self) -> np.dtype:
        return self.all_rows.rows.dtype

    @property
    def is_materialized(self) -> bool:
        """Whether reading only selects rows from this process's memory, with no computation."""
        rows = self.all_rows.rows
        return rows.in_memory and not (rows.transforms or self.codebooks or self.unit_length)

    @property
    def in_process(self) -> bool:
        """Whether the rows are faster to process locally than to send to a cluster."""
        return should_run_in_process(self.all_rows.rows)

    @property
    def reader(self) -> SubsetReader:
        """A function that reads any subset of `all_rows`. It holds the codebooks, so send it to each worker once."""
        return partial(_read_residuals, self.codebooks, self.unit_length and not self.is_prenormalized)

    def read(self) -> WeightedRows:
        return self.reader(self.all_rows)

    def hash_mutable_rows(self) -> int:
        """Hash the rows if they are in memory, where the user can modify them. Other sources are not read."""
        digest = xxhash.xxh3_64()
        rows = self.all_rows.rows
        if rows.in_memory:
            for _, batch in rows.iter_batches():
                digest.update(np.ascontiguousarray(batch))
        return digest.intdigest()


def _is_list_of_clips(X: object) -> bool:
    return isinstance(X, list | tuple) and any(np.ndim(item) == 2 for item in X[:_MAX_INSPECTED_ITEMS])


def validate_rows(estimator: BaseEstimator, X: ArrayLike | ClipsLike, reset: bool) -> LazyRows:
    """Return the rows of a 2-D array, or the concatenated rows of a Collection or a list of clips.

    A Dask or Zarr array is not loaded, and its values are validated when they are read.

    `reset` is True when fitting, as in scikit-learn. Otherwise `X` must have the estimator's `n_features_in_`.
    """
    if isinstance(X, Collection) or _is_list_of_clips(X):
        rows = as_collection(X).get_rows()
        if not reset and len(rows) and rows.n_dims != estimator.n_features_in_:
            raise InputError(
                f"The clips in `X` have width {rows.n_dims}, "
                f"but {type(estimator).__name__} was fitted on width {estimator.n_features_in_}."
            )
        return rows
    if is_lazy_array(X):
        rows = LazyRows.from_lazy_array(X, "X")
        # This sets or checks `n_features_in_`.
        validate_data(estimator, np.empty((0, rows.n_dims)), reset=reset, skip_check_array=True)
        return rows
    array = validate_data(estimator, X, reset=reset, ensure_all_finite=False)
    return LazyRows.from_array(check_finite(as_rows(array, "X"), "X"))


def validate_sample_weight(sample_weight: ArrayLike | None, n_rows: int) -> np.ndarray | None:
    """Return `sample_weight` as (n_rows,) float64 weights. A scalar is broadcast, and None is returned unchanged."""
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, np.float64)
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.shape != (n_rows,):
        raise InputError(f"`sample_weight` has shape {weights.shape}, but must have shape ({n_rows},) to match `X`.")
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise InputError(f"`sample_weight` must be finite and >= 0, but is {weights[index]} at index {index}.")
    if not weights.any():
        raise InputError("`sample_weight` must contain a positive value, but all weights are zero.")
    return weights
