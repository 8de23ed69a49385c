"""A single flat codebook, and its multithreaded exact search."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Literal, Protocol, overload

import numpy as np
from numpy.typing import ArrayLike

from dhbow.codebooks.row_mapping import RowMapping, RowOutput, is_dask_array
from dhbow.codebooks.search_index import ExactSearchIndex
from dhbow.codebooks.search_planner import SearchPlanner
from dhbow.data.array_sources import is_lazy_array
from dhbow.data.lazy_rows import LazyRows
from dhbow.errors import InputError
from dhbow.kernels.core.arrays import divide_rounding_up
from dhbow.kernels.core.distances import compute_exact_distances
from dhbow.parallel.map_reduce import run_blocks
from dhbow.parallel.scheduler import get_thread_count
from dhbow.utils.arrays import as_readonly_floats, get_working_dtype
from dhbow.utils.slicing import get_block_size, make_slices
from dhbow.utils.validation import as_rows, check_finite, check_integer

if TYPE_CHECKING:
    import dask.array as da

# Searching a row costs about (n_words + _OVERHEAD_WORDS) · (n_dims + _OVERHEAD_DIMS) multiplications.
_OVERHEAD_WORDS = 128
_OVERHEAD_DIMS = 64

_WORK_UNIT_MULTIPLICATIONS = 2**29  # about 4 ms, the minimum that justifies another thread

# A large search gives each thread several blocks, to balance the load.
_MAX_BLOCKS_PER_THREAD = 4
_MIN_WORK_UNITS_PER_BLOCK = 8


class _DaskCollection(Protocol):
    def __dask_graph__(self) -> object: ...


class Codebook:
    """A quantizer that maps each row to the nearest of (n_words, n_dims) finite words."""

    def __init__(self, words: np.ndarray, planner: SearchPlanner | None = None) -> None:
        self._index = ExactSearchIndex([words], planner)

    @classmethod
    def from_validated(cls, values: ArrayLike, n_dims: int | None = None) -> Codebook:
        """Create a codebook from user input. Raise InputError unless it is finite, non-empty and `n_dims` wide."""
        words = check_finite(as_rows(values, "the codebook"), "the codebook")
        if len(words) == 0:
            raise InputError(f"The codebook has shape {words.shape}, but it must contain at least one word.")
        if n_dims is not None and words.shape[1] != n_dims:
            raise InputError(f"The codebook has width {words.shape[1]}, but the descriptors have width {n_dims}.")
        return cls(words)

    @property
    def words(self) -> np.ndarray:
        return self._index.codebooks[0]

    def __len__(self) -> int:
        return len(self.words)

    def set_expected_row_count(self, n_rows: int) -> None:
        self._index.set_expected_row_count(n_rows)

    def search(self, rows: np.ndarray, m: int, row_offset: int = 0) -> np.ndarray:
        """Return the (n_rows, m) indices of the nearest words. `row_offset` is added to row indices in errors."""
        return self._index.search(rows, m, row_offset)[0]

    def assign(self, rows: np.ndarray) -> np.ndarray:
        """Return the (n_rows,) index of each row's nearest word."""
        return self.search(rows, 1)[:, 0]


def _choose_block_size(rows: np.ndarray, n_words: int, n_dims: int) -> int:
    """Return the number of rows per task. The search is exact, so the block size does not affect the result."""
    needs_copy = rows.dtype != get_working_dtype(rows.dtype) or not rows.flags.c_contiguous
    block_size = get_block_size(n_dims) if needs_copy else len(rows)

    n_multiplications = len(rows) * (n_words + _OVERHEAD_WORDS) * (n_dims + _OVERHEAD_DIMS)
    n_work_units = n_multiplications // _WORK_UNIT_MULTIPLICATIONS
    n_threads = min(get_thread_count(in_process=True), n_work_units) if n_work_units > 1 else 1
    if n_threads > 1:
        blocks_per_thread = min(n_work_units // (_MIN_WORK_UNITS_PER_BLOCK * n_threads), _MAX_BLOCKS_PER_THREAD)
        n_blocks = n_threads * max(blocks_per_thread, 1)
        block_size = min(block_size, divide_rounding_up(len(rows), n_blocks))
    return max(block_size, 1)


def _search_block(
    codebook: Codebook, rows: np.ndarray, m: int, return_distances: bool, block: slice
) -> tuple[np.ndarray, np.ndarray | None]:
    block_rows = as_readonly_floats(rows[block])
    word_indices = codebook.search(block_rows, m, block.start)
    if not return_distances:
        return word_indices, None
    return word_indices, compute_exact_distances(block_rows, codebook.words, word_indices)


def _check_width(codebook: Codebook, n_rows: int, n_dims: int) -> None:
    if n_rows and n_dims != codebook.words.shape[1]:
        raise InputError(f"The rows have width {n_dims}, but the codebook has width {codebook.words.shape[1]}.")


def search_on_threads(
    codebook: Codebook, rows: np.ndarray, m: int, return_distances: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the (n_rows, m) indices of the nearest words, and their squared distances if `return_distances`."""
    n_words, n_dims = codebook.words.shape
    _check_width(codebook, *rows.shape)
    # An empty block gives results of the correct shape if there are no rows.
    blocks = make_slices(len(rows), _choose_block_size(rows, n_words, n_dims)) or [slice(0, 0)]
    codebook.set_expected_row_count(len(rows))
    search_block = partial(_search_block, codebook, rows, m, return_distances)
    results = run_blocks("nearest", search_block, blocks, in_process=True)
    word_indices, distances = zip(*results, strict=True)
    return np.concatenate(word_indices), np.concatenate(distances) if return_distances else None


def _search_with_distances(codebook: Codebook, m: int, rows: np.ndarray) -> np.ndarray:
    """Return the m word indices and then the m squared distances of each row, as float64."""
    word_indices = codebook.search(rows, m)
    return np.hstack([word_indices, compute_exact_distances(as_readonly_floats(rows), codebook.words, word_indices)])


def _search_in_blocks(
    words: np.ndarray, rows: LazyRows, m: int, return_distances: bool, is_lazy: bool
) -> tuple[RowOutput, RowOutput | None]:
    """Return the result of `search_on_threads` for rows that are not in memory. With `is_lazy`, return Dask arrays."""
    codebook = Codebook(words.copy())  # the caller may modify `words` before a lazy result is computed
    _check_width(codebook, len(rows), rows.n_dims)
    codebook.set_expected_row_count(len(rows))
    if not return_distances:
        mapping = RowMapping("nearest", partial(codebook.search, m=m), np.dtype(np.int32), (m,))
        return mapping.apply(rows, is_lazy), None
    mapping = RowMapping("nearest", partial(_search_with_distances, codebook, m), np.dtype(np.float64), (2 * m,))
    output = mapping.apply(rows, is_lazy)
    return output[:, :m].astype(np.int32), output[:, m:]


@overload
def nearest(
    rows: _DaskCollection, codebook: ArrayLike, m: int | None = ..., *, return_distances: Literal[False] = ...
) -> da.Array: ...


@overload
def nearest(
    rows: _DaskCollection, codebook: ArrayLike, m: int | None = ..., *, return_distances: Literal[True]
) -> tuple[da.Array, da.Array]: ...


@overload
def nearest(
    rows: ArrayLike, codebook: ArrayLike, m: int | None = ..., *, return_distances: Literal[False] = ...
) -> np.ndarray: ...


@overload
def nearest(
    rows: ArrayLike, codebook: ArrayLike, m: int | None = ..., *, return_distances: Literal[True]
) -> tuple[np.ndarray, np.ndarray]: ...


def nearest(
    rows: ArrayLike | _DaskCollection, codebook: ArrayLike, m: int | None = None, *, return_distances: bool = False
) -> RowOutput | tuple[RowOutput, RowOutput]:
    """Find the nearest word of a codebook for each row.

    The search is exact. It minimizes the squared Euclidean distance, computed in float64 from the input values and
    summed from the first dimension to the last. Ties go to the lowest index. The result does not depend on the CPU or
    on the number of threads.

    A Dask or Zarr array is read in blocks. For a Dask array the results are Dask arrays, and no row is searched until
    they are computed.

    Parameters
    ----------
    rows : array-like of shape (n_rows, n_dims)
        Finite query vectors, of any real dtype.
    codebook : array-like of shape (n_words, n_dims)
        Finite visual words.
    m : int, default=None
        Number of nearest words to return for each row, at most ``n_words``. None returns only the nearest word, without
        a second axis.
    return_distances : bool, default=False
        Whether to also return the squared distances.

    Returns
    -------
    word_indices : ndarray of shape (n_rows,) or (n_rows, m), dtype=int32
        Indices into `codebook`, nearest first.
    squared_distances : ndarray of shape (n_rows,) or (n_rows, m), dtype=float64
        Squared Euclidean distances to those words. Only returned if ``return_distances=True``.

    Raises
    ------
    InputError
        If `rows` or `codebook` is not a finite 2-D array, if their widths differ, or if `m` is not between 1 and
        ``n_words``.

    See Also
    --------
    KMeans : Learn a codebook.
    BoW : Count the nearest words of each clip's descriptors.

    Examples
    --------
    >>> from dhbow import nearest
    >>> codebook = [[0, 0], [4, 0], [0, 3]]
    >>> nearest([[1, 0], [1, 3]], codebook)
    array([0, 2], dtype=int32)
    >>> nearest([[1, 0]], codebook, m=2, return_distances=True)
    (array([[0, 1]], dtype=int32), array([[1., 9.]]))
    """
    validated_codebook = Codebook.from_validated(codebook)
    n_nearest = 1 if m is None else check_integer(m, "m")
    if n_nearest > len(validated_codebook):
        raise InputError(f"`m={n_nearest}` must be <= the number of words (n_words={len(validated_codebook)}).")
    if is_lazy_array(rows):
        lazy_rows = LazyRows.from_lazy_array(rows, "the input")
        words = validated_codebook.words
        word_indices, distances = _search_in_blocks(words, lazy_rows, n_nearest, return_distances, is_dask_array(rows))
    else:
        array = as_rows(rows, "the input")
        word_indices, distances = search_on_threads(validated_codebook, array, n_nearest, return_distances)
    columns = 0 if m is None else slice(None)
    if distances is None:
        return word_indices[:, columns]
    return word_indices[:, columns], distances[:, columns]
