"""A lazy 2-D array whose rows are gathered from other arrays: in memory, in a store, or a user's Dask or Zarr array.

An *extent* is a range of consecutive rows of one source array. A *fragment* is what one read returns: rows of one
in-memory extent, of several concatenated short extents, or of one stored chunk.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from operator import is_
from typing import TYPE_CHECKING, SupportsIndex

import numpy as np

from dhbow.data.array_sources import open_lazy_source
from dhbow.data.hashing import make_cache_key
from dhbow.data.lazy_sources import LazySource
from dhbow.data.row_fragments import Fragment, iter_chunk_fragments, iter_memory_fragments
from dhbow.filesystem.preflight import check_workers_read
from dhbow.filesystem.zarr_arrays import ZARR_METADATA
from dhbow.parallel.lazy_reduction import stack_blocks_lazily
from dhbow.parallel.map_reduce import run_blocks
from dhbow.parallel.task_inputs import TaskCache, TaskInput, use_task_cache
from dhbow.utils.arrays import as_dtype, copy_values, get_working_dtype, make_object_array
from dhbow.utils.slicing import get_block_size, make_slices

if TYPE_CHECKING:
    import dask.array as da

# A picklable function on float arrays. Each output row depends on its input row only, and not on the batch.
type RowTransform = Callable[[np.ndarray], np.ndarray]

# Below this many values per extent, the Python overhead of an extent exceeds the cost of copying it. Such extents are
# concatenated into larger fragments.
_SHORT_EXTENT_VALUES = 2**13

_MAX_BACKWARD_SEEKS = 8  # between merged extents; each seek can read every chunk again

_BATCHES_PER_BLOCK = 8  # so that a batch fits in the CPU cache

_MAX_IN_PROCESS_VALUES = 2**24


def apply_transforms(transforms: tuple[RowTransform, ...], rows: np.ndarray) -> np.ndarray:
    """Convert `rows` to their working data type, and apply `transforms` in order."""
    rows = as_dtype(rows, get_working_dtype(rows.dtype))
    for transform in transforms:
        rows = transform(rows)
    return rows


@dataclass(frozen=True)
class LazyRows(TaskInput):
    """A concatenation of extents. Indexing is cheap, and only the `read*` and `iter_*` methods read rows.

    Extent i is rows ``starts[i] : starts[i] + offsets[i + 1] - offsets[i]`` of ``sources[i]``.
    """

    sources: np.ndarray  # (n_extents,) objects: all ndarrays, all ChunkedArrays, or all the same LazySource
    starts: np.ndarray  # (n_extents,)
    offsets: np.ndarray  # (n_extents + 1,) offset of each extent in the concatenation
    n_dims: int  # after `transforms`
    dtype: np.dtype  # of the array that `read` returns
    row_indices: np.ndarray | None = None  # ascending indices into the concatenation; None selects all rows
    transforms: tuple[RowTransform, ...] = ()  # applied to each batch as it is read, while it is in the CPU cache

    @classmethod
    def from_runs(
        cls, sources: np.ndarray, starts: np.ndarray, sizes: np.ndarray, n_dims: int, dtype: np.dtype
    ) -> LazyRows:
        """Concatenate the extents of `sizes` rows that begin at `starts` in `sources`. Empty extents are dropped."""
        is_nonempty = sizes > 0
        offsets = np.concatenate([[0], np.cumsum(sizes[is_nonempty])])
        rows = cls(sources[is_nonempty], starts[is_nonempty], offsets, n_dims, dtype)
        if rows.in_memory and not starts.any():  # each extent is a separate array
            return rows
        rows = rows._merge_extents(max_gap=0)
        source = rows._lazy_source
        return rows if source is None else rows._replace_source(source.open_reader())

    @classmethod
    def from_array(cls, array: np.ndarray) -> LazyRows:
        sources = make_object_array([array])
        return cls.from_runs(sources, np.zeros(1, np.int64), np.array([len(array)]), array.shape[1], array.dtype)

    @classmethod
    def from_lazy_array(cls, array: object, input_name: str) -> LazyRows:
        """Return the rows of a Dask or Zarr array. `input_name` is the subject of error messages."""
        source = open_lazy_source(array, input_name)
        n_rows, n_dims = source.shape
        sources = make_object_array([source])
        return cls.from_runs(sources, np.zeros(1, np.int64), np.array([n_rows]), n_dims, source.dtype)

    def __len__(self) -> int:
        return int(self.offsets[-1]) if self.row_indices is None else len(self.row_indices)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if self.in_memory:  # send a worker only the selected rows, not the arrays that contain them
            return LazyRows.from_array, (self.read(),)
        source = self._lazy_source
        rows = self if source is None else self._replace_source(source.select_chunks(self._find_chunks(source)))
        return object.__reduce_ex__(rows, protocol)

    @property
    def in_memory(self) -> bool:
        return len(self.sources) == 0 or isinstance(self.sources[0], np.ndarray)

    @property
    def _lazy_source(self) -> LazySource | None:
        return self.sources[0] if len(self.sources) and isinstance(self.sources[0], LazySource) else None

    @property
    def is_stored(self) -> bool:
        """Whether the rows are in a store. Any other source is the user's, who can modify it."""
        return not self.in_memory and self._lazy_source is None

    @property
    def identity(self) -> str | None:
        """A cache key for stored rows that is equal in every process, or None if the rows are mutable."""
        if not self.is_stored:
            return None
        paths = ascii([array.location.path for array in self.sources])
        return make_cache_key(paths, self.starts, self.offsets, self.row_indices, self.transforms)

    @property
    def is_contiguous(self) -> bool:
        """Whether reading a block takes no more than copying a few in-memory arrays."""
        if not self.in_memory or self.row_indices is not None or self.transforms or self._has_short_extents:
            return False
        return all(source.dtype == self.dtype for source in self.sources)

    @property
    def _has_short_extents(self) -> bool:
        return len(self.sources) > 2 and self.offsets[-1] * self.n_dims < _SHORT_EXTENT_VALUES * len(self.sources)

    @property
    def _is_shuffled(self) -> bool:
        """Whether many extents begin before their predecessor in the same source."""
        candidates = np.flatnonzero(np.diff(self.starts) < 0).tolist()
        backward_seek_count = sum(self.sources[index] is self.sources[index + 1] for index in candidates)
        return backward_seek_count > _MAX_BACKWARD_SEEKS

    def check_worker_access(self) -> None:
        """Raise an error unless every worker of the current cluster can read the store of these rows, if any."""
        if self.is_stored:
            array_location = self.sources[-1].location
            store_path = array_location.display_path.rsplit("/", 2)[0]  # an array is at store/segment/array
            check_workers_read(array_location / ZARR_METADATA, store_path)

    def _replace_source(self, source: LazySource) -> LazyRows:
        assert (self.sources == self.sources[0]).all()
        return replace(self, sources=np.full(len(self.sources), source, object))

    def _find_chunks(self, source: LazySource) -> list[int]:
        return source.find_chunks(self.starts, self.starts + np.diff(self.offsets))

    def get_chunk_range(self) -> tuple[Hashable, Hashable] | None:
        source = self._lazy_source
        if source is None:
            return None
        last_row = self.starts[-1] + self.offsets[-1] - self.offsets[-2] - 1
        return (source.token, source.locate_row(self.starts[0])[0]), (source.token, source.locate_row(last_row)[0])

    def prepare_tasks(self) -> None:
        if source := self._lazy_source:
            source.prepare_tasks()

    def get_dependencies(self) -> tuple[list[Hashable], Mapping[Hashable, object]]:
        source = self._lazy_source
        return ([], {}) if source is None else source.get_dependencies(self._find_chunks(source))

    def defer(self) -> LazyRows:
        """Return the same rows for a graph that the user computes later. Building that graph computes nothing."""
        source = self._lazy_source
        return self if source is None else self._replace_source(source.open_reader(is_deferred=True))

    def to_dask_array(self) -> da.Array:
        """Return the rows as a Dask array, without reading them."""
        blocks = self.defer().split_into_blocks()
        return stack_blocks_lazily("read", LazyRows.read, blocks, np.empty((0, self.n_dims), self.dtype))

    def split_into_blocks(self) -> list[LazyRows]:
        return [self[row_slice] for row_slice in make_slices(len(self), get_block_size(self.n_dims))]

    def as_floats(self) -> LazyRows:
        """Return the same rows, to be read in their working data type."""
        return replace(self, dtype=get_working_dtype(self.dtype))

    def __getitem__(self, index: slice | np.ndarray) -> LazyRows:
        """Select rows by a slice with step 1, or by strictly ascending indices."""
        if isinstance(index, slice) and self.row_indices is None:
            start, stop, _ = index.indices(len(self))
            return self._slice_extents(start, stop)
        row_indices = np.asarray(index) if self.row_indices is None else self.row_indices[index]
        if len(row_indices) == 0:
            return self._slice_extents(0, 0)
        enclosing_rows = self._slice_extents(int(row_indices[0]), int(row_indices[-1]) + 1)
        if len(enclosing_rows) == len(row_indices):
            return enclosing_rows
        return replace(enclosing_rows, row_indices=row_indices - row_indices[0])

    def _slice_extents(self, start: int, stop: int) -> LazyRows:
        """Return rows `start` to `stop` of the concatenation, ignoring `row_indices`."""
        extent_start = int(np.searchsorted(self.offsets, start, "right")) - 1
        extent_stop = int(np.searchsorted(self.offsets, stop)) if stop > start else extent_start
        extents = slice(extent_start, extent_stop)
        offsets = np.clip(self.offsets[extent_start : extent_stop + 1], start, max(start, stop))
        starts = self.starts[extents] + (offsets[:-1] - self.offsets[extents])
        return LazyRows(self.sources[extents], starts, offsets - start, self.n_dims, self.dtype, None, self.transforms)

    def _merge_extents(self, max_gap: float) -> LazyRows:
        """Merge neighboring extents that are at most `max_gap` rows apart in one source.

        The result has the same rows, because its `row_indices` skip the gaps.
        """
        if len(self.sources) < 2:
            return self
        gaps = np.diff(self.starts) - np.diff(self.offsets)[:-1]
        sources = self.sources.tolist()
        has_same_source = np.fromiter(map(is_, sources[1:], sources, strict=False), bool, len(gaps))
        merges_with_previous = has_same_source & (gaps >= 0) & (gaps <= max_gap)
        first_extents = np.flatnonzero(np.append(True, ~merges_with_previous))

        # Each extent moves by the total size of the merged gaps before it.
        shifts = np.cumsum(np.append(0, np.where(merges_with_previous, gaps, 0)))
        offsets = np.append((self.offsets[:-1] + shifts)[first_extents], self.offsets[-1] + shifts[-1])
        row_indices = self.row_indices
        if shifts[-1]:
            if row_indices is None:
                row_indices = np.arange(len(self))
            rows_per_extent = np.diff(row_indices.searchsorted(self.offsets))
            row_indices = row_indices + np.repeat(shifts, rows_per_extent)
        return replace(
            self,
            sources=self.sources[first_extents],
            starts=self.starts[first_extents],
            offsets=offsets,
            row_indices=row_indices,
        )

    def read(self) -> np.ndarray:
        """Return the rows as one array. It may be a view of the user's array, so never write to it."""
        if len(self.sources) == 1 and self.row_indices is None and self.in_memory and not self.transforms:
            start = self.starts[0]
            return as_dtype(self.sources[0][start : start + len(self)], self.dtype)
        out = np.empty((len(self), self.n_dims), self.dtype)
        self._read_into(out)
        return out

    def read_on_threads(self, stage: str) -> np.ndarray:
        """Return the same array as `read`, reading blocks in parallel. `stage` names the tasks."""
        block_size = get_block_size(self.n_dims)
        if len(self) <= block_size or (self.is_contiguous and len(self.sources) == 1):
            return self.read()
        out = np.empty((len(self), self.n_dims), self.dtype)

        def read_block(block: tuple[LazyRows, slice]) -> None:
            rows, row_slice = block
            rows._read_into(out[row_slice])

        blocks = [(self[row_slice], row_slice) for row_slice in make_slices(len(self), block_size)]
        run_blocks(stage, read_block, blocks, in_process=True)
        return out

    def _read_into(self, out: np.ndarray) -> None:
        if self.transforms:
            for offset, batch in self.iter_batches():
                out[offset : offset + len(batch)] = apply_transforms(self.transforms, batch)
            return
        for offset, fragment, indices in self._iter_fragments():
            if indices is None:
                copy_values(fragment, out[offset : offset + len(fragment)])
            elif fragment.dtype == out.dtype and fragment.flags.c_contiguous:
                # The indices are in range. The default mode would write through a temporary buffer.
                fragment.take(indices, axis=0, out=out[offset : offset + len(indices)], mode="clip")
            else:
                copy_values(fragment[indices], out[offset : offset + len(indices)])

    def read_fragments(self, extra_transforms: tuple[RowTransform, ...]) -> list[np.ndarray]:
        """Return the rows after `extra_transforms`, as one or more arrays. Without transforms, most are views."""
        batches_by_offset = {}
        for offset, batch in self.iter_batches():
            rows = apply_transforms(self.transforms, batch) if self.transforms else batch
            rows = as_dtype(rows, self.dtype)
            batches_by_offset[offset] = apply_transforms(extra_transforms, rows) if extra_transforms else rows
        if not batches_by_offset:  # an empty array still gives the output's width and data type
            return [apply_transforms(extra_transforms, self.read())]
        return [batches_by_offset[offset] for offset in sorted(batches_by_offset)]

    def iter_blocks(self, row_slices: Iterable[slice] | None = None) -> Iterator[np.ndarray]:
        """Yield the rows of each slice, or by default all rows in blocks. Consecutive slices share a chunk's read."""
        cache: TaskCache = {}
        for row_slice in make_slices(len(self), get_block_size(self.n_dims)) if row_slices is None else row_slices:
            with use_task_cache(cache):
                block = self[row_slice].read()
            yield block

    def iter_batches(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (output offset, untransformed rows), in no particular order.

        Long fragments are split to fit in the CPU cache. Short ones are concatenated to amortize the caller's overhead.
        """
        batch_size = 0  # depends on the width before `transforms`, which only a fragment shows
        pending: list[np.ndarray] = []
        pending_start = 0
        pending_stop = 0
        for offset, fragment, indices in self._iter_fragments():
            if not batch_size:
                batch_size = get_block_size(fragment.shape[1]) // _BATCHES_PER_BLOCK
            row_count = len(fragment if indices is None else indices)
            is_short = row_count < batch_size // 16
            extends_pending = is_short and offset == pending_stop and pending_stop - pending_start < batch_size // 2
            if pending and not extends_pending:
                yield pending_start, pending[0] if len(pending) == 1 else np.concatenate(pending)
                pending = []
            if is_short:
                if not pending:
                    pending_start = offset
                pending_stop = offset + row_count
                pending.append(fragment if indices is None else fragment[indices])
            elif indices is None and row_count <= batch_size:
                yield offset, fragment
            else:
                for row_slice in make_slices(row_count, batch_size):
                    yield offset + row_slice.start, fragment[row_slice if indices is None else indices[row_slice]]
        if pending:
            yield pending_start, np.concatenate(pending)

    def _iter_fragments(self) -> Iterator[Fragment]:
        if self.in_memory:
            return iter_memory_fragments(self, self._has_short_extents)
        # Merged extents of shuffled clips would overlap, and each would read the same chunks again.
        merges_extents = self._has_short_extents and not self._is_shuffled
        rows = self._merge_extents(max_gap=np.inf) if merges_extents else self
        return iter_chunk_fragments(rows, is_lazy=self._lazy_source is not None)


def should_run_in_process(rows: LazyRows) -> bool:
    """Return whether `rows` are in memory, and so few that processing them is faster than sending them to a cluster."""
    return rows.in_memory and len(rows) * rows.n_dims <= _MAX_IN_PROCESS_VALUES
