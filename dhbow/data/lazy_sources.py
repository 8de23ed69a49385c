"""A user's Dask or Zarr array as a source of `LazyRows`. Its values are validated each time that they are read."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self
from weakref import WeakValueDictionary

import numpy as np

from dhbow.data.schema import POSITION_DIMS
from dhbow.errors import InputError, StorageError
from dhbow.filesystem.zarr_reader import ZarrRowReader
from dhbow.parallel.chunk_graph import ChunkGraph
from dhbow.parallel.task_inputs import TaskCache, get_task_cache
from dhbow.utils.arrays import are_finite
from dhbow.utils.formatting import capitalize_first
from dhbow.utils.validation import as_rows

if TYPE_CHECKING:
    import zarr


@dataclass(frozen=True, eq=False)
class ClipLocator:
    """The clips of an array, for error messages. A pickle of it holds only its token."""

    offsets: np.ndarray
    get_clip_name: Callable[[int], str]
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        _locators_by_token[self.token] = self

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (self.token,)


_locators_by_token: WeakValueDictionary[str, ClipLocator] = WeakValueDictionary()


class _InvalidRowError(InputError):
    """An invalid value in a row. Workers lack the clips' names, so the client adds one when it unpickles the error."""

    def __init__(self, locator: ClipLocator | str | None, input_name: str, row: int, problem: str) -> None:
        self._parameters = (locator, input_name, row, problem)
        if isinstance(locator, str):
            locator = _locators_by_token.get(locator)
        if locator is None:
            super().__init__(f"{capitalize_first(input_name)} {problem} in row {row}.")
            return
        clip_index = int(locator.offsets.searchsorted(row, "right")) - 1
        subject = capitalize_first(locator.get_clip_name(clip_index))
        super().__init__(f"{subject} {problem} in row {row - locator.offsets[clip_index]} (row {row} of {input_name}).")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return _InvalidRowError, self._parameters


@dataclass(frozen=True)
class RowValidator:
    """The check of one input array's values."""

    input_name: str
    holds_positions: bool = False
    locator: ClipLocator | str | None = None  # in another process, its token

    def check_rows(self, rows: np.ndarray, first_row: int, indices: np.ndarray | None = None) -> None:
        """Raise InputError for an invalid value. Row i is row ``first_row + indices[i]`` of the input array."""
        if self.holds_positions:
            if rows.min() >= 0 and rows.max() <= 1:  # also rejects NaN
                return
            index = ((rows >= 0) & (rows <= 1)).all(axis=1).argmin()
            problem = f"has the position ({', '.join(f'{value:g}' for value in rows[index])}), outside [0, 1],"
        elif are_finite(rows):
            return
        else:
            index = np.isfinite(rows).all(axis=1).argmin()
            problem = "contains NaN or infinity"
        row = first_row + int(index if indices is None else indices[index])
        raise _InvalidRowError(self.locator, self.input_name, row, problem)


def pad_positions(positions: np.ndarray) -> np.ndarray:
    """Append t = 0 to (x, y) positions."""
    return positions if positions.shape[1] == POSITION_DIMS else np.pad(positions, ((0, 0), (0, 1)))


@dataclass
class _ChunkCache:
    """What one task has most recently read from one source."""

    index: int = -1
    rows: np.ndarray | None = None
    reused_values: TaskCache = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class LazySource(ABC):
    """A 2-D array that is read in chunks of entire rows."""

    chunk_offsets: np.ndarray  # (n_chunks + 1,) a chunk may have no rows
    n_columns: int  # in the user's array
    dtype: np.dtype  # a stored data type, to which the rows are converted
    validator: RowValidator
    token: str = field(default_factory=lambda: uuid.uuid4().hex, kw_only=True)  # equal in the copies in other processes

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.chunk_offsets[-1]), POSITION_DIMS if self.validator.holds_positions else self.n_columns

    def locate_row(self, row: int) -> tuple[int, int, int]:
        """Return the index of the chunk that contains `row`, the index of `row` in it, and its number of rows."""
        index = int(self.chunk_offsets.searchsorted(row, "right")) - 1
        start, stop = self.chunk_offsets[index : index + 2].tolist()
        return index, row - start, stop - start

    def find_chunks(self, starts: np.ndarray, stops: np.ndarray) -> list[int]:
        """Return the indices of the chunks that overlap the nonempty row ranges from `starts` to `stops`."""
        first_chunks = self.chunk_offsets.searchsorted(starts, "right") - 1
        chunk_stops = self.chunk_offsets.searchsorted(stops)
        chunk_ranges = set(zip(first_chunks.tolist(), chunk_stops.tolist(), strict=True))
        return sorted({index for start, stop in chunk_ranges for index in range(start, stop)})

    def read_chunk(self, index: int) -> np.ndarray:
        """Return a chunk as the user's array holds it. Pass its rows through `select_rows`."""
        from zarr.errors import ChunkNotFoundError

        cache = get_task_cache().setdefault(self.token, _ChunkCache())
        if cache.index != index or cache.rows is None:
            cache.rows = None  # frees the previous chunk first
            try:
                cache.rows = self._load_chunk(index, cache.reused_values)
            except ChunkNotFoundError as error:
                raise StorageError(
                    f"A Zarr chunk is missing from {self._describe_chunk(index)}. The array is incomplete, or this "
                    "process cannot access it. By default, Zarr also omits a chunk that holds only the fill value. "
                    "To read it as that value, pass the array to Collection.from_dask_array with "
                    f"`allow_missing_chunks=True`; the offsets [0, {self.shape[0]}] make one clip. "
                    f"Zarr reported: {' '.join(str(error).partition('Missing chunks:')[2].split()) or error}"
                ) from error
            cache.index = index
        return cache.rows

    def select_rows(self, fragment: np.ndarray, indices: np.ndarray | None, first_row: int) -> np.ndarray:
        """Convert and validate the rows `indices` of `fragment`, which starts at row `first_row` of the array."""
        # A view would keep a large chunk in memory while the next one is computed.
        _, _, chunk_rows = self.locate_row(first_row)
        needs_copy = indices is None and 2 * len(fragment) < chunk_rows
        with np.errstate(over="ignore"):  # an overflow gives infinity, which the validator reports
            selected_rows = fragment if indices is None else fragment[indices]
            rows = np.array(selected_rows, self.dtype, order="C", copy=needs_copy or None)
        self.validator.check_rows(rows, first_row, indices)
        return pad_positions(rows) if self.validator.holds_positions else rows

    def _describe_chunk(self, index: int) -> str:
        start, stop = self.chunk_offsets[index : index + 2]
        return f"rows {start} to {stop - 1} of {self.validator.input_name}"

    @abstractmethod
    def _load_chunk(self, index: int, reused_values: TaskCache) -> np.ndarray: ...

    # The remaining methods matter only for a Dask array.

    def open_reader(self, is_deferred: bool = False) -> Self:
        """Return the source for one job, which reuses no result of an earlier job. See `LazyRows.defer`."""
        return self

    def select_chunks(self, chunk_indices: list[int]) -> Self:
        """Return a source that can read `chunk_indices`, and is small enough to send with a task."""
        return self

    def prepare_tasks(self) -> None:
        """See `TaskInput.prepare_tasks`."""
        return

    def get_dependencies(self, chunk_indices: list[int]) -> tuple[list[Hashable], Mapping[Hashable, object]]:
        """See `TaskInput.get_dependencies`."""
        return [], {}


@dataclass(frozen=True, eq=False)
class ZarrSource(LazySource):
    array: zarr.Array
    function: Callable[[np.ndarray], np.ndarray] | None  # elementwise; `dtype` describes its result

    def _load_chunk(self, index: int, reused_values: TaskCache) -> np.ndarray:
        from zarr.errors import ChunkNotFoundError

        start, stop = self.chunk_offsets[index : index + 2].tolist()
        reader = reused_values.setdefault("reader", ZarrRowReader(self.array))
        try:
            rows = reader.read_chunk(index, start, stop)
        except ChunkNotFoundError:
            raise
        except (RuntimeError, ValueError) as error:  # the codecs' errors do not name the chunk
            raise StorageError(f"The Zarr chunk with {self._describe_chunk(index)} is corrupt: {error}") from error
        return rows if self.function is None else self.function(rows)


@dataclass(frozen=True, eq=False)
class DaskSource(LazySource):
    graph: ChunkGraph
    # A persisted array's data stays on the cluster only while its futures are referenced.
    futures: object = None

    def _load_chunk(self, index: int, reused_values: TaskCache) -> np.ndarray:
        chunk_name = f"the chunk with {self._describe_chunk(index)}"
        columns = [as_rows(values, chunk_name) for values in self.graph.compute_chunk(index, reused_values)]
        rows = columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)
        # Dask does not check the shape and data type that `from_delayed` or `map_blocks` declares.
        expected_shape = (int(self.chunk_offsets[index + 1] - self.chunk_offsets[index]), self.n_columns)
        if rows.shape != expected_shape or not np.can_cast(rows.dtype, self.dtype, "same_kind"):
            raise InputError(
                f"{capitalize_first(chunk_name)} has shape {rows.shape} and dtype {rows.dtype}, "
                f"but the Dask array declares shape {expected_shape} and dtype {self.dtype}."
            )
        return rows

    def open_reader(self, is_deferred: bool = False) -> Self:
        return replace(self, graph=self.graph.reset(is_deferred))

    def select_chunks(self, chunk_indices: list[int]) -> Self:
        return replace(self, graph=self.graph.select_chunks(chunk_indices), futures=None)

    def prepare_tasks(self) -> None:
        self.graph.compute_shared_nodes()

    def get_dependencies(self, chunk_indices: list[int]) -> tuple[list[Hashable], Mapping[Hashable, object]]:
        return (self.graph.get_keys(chunk_indices), self.graph.nodes) if self.graph.is_deferred else ([], {})
