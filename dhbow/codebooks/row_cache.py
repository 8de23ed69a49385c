"""Caching of training rows, so that a fit that makes many passes over them reads their source once.

Cached rows are `LazyRows` with the same values, so a cache affects only the running time, never a result.
"""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

import numpy as np

from dhbow.data.hashing import make_cache_key
from dhbow.data.lazy_rows import LazyRows, should_run_in_process
from dhbow.data.lazy_sources import LazySource, RowValidator
from dhbow.parallel.cache_memory import persist_on_workers, reserve_cache_memory
from dhbow.parallel.chunk_graph import ChunkGraph
from dhbow.parallel.map_reduce import run_blocks
from dhbow.parallel.scheduler import get_current_client, get_thread_count
from dhbow.parallel.task_inputs import TaskCache
from dhbow.utils.arrays import make_object_array
from dhbow.utils.slicing import get_block_size

_BLOCKS_PER_PARTITION = 2
_MIN_PARTITIONS_PER_THREAD = 2
_MIN_PARTITION_ROWS = 256

# A task that needs more cached rows than this fetches one chunk at a time, instead of depending on all of them.
_MAX_DEPENDENCY_BYTES = 2**27

_MAX_SHARED_SAMPLE_BYTES = 2**28


@dataclass(frozen=True, eq=False)
class _WorkerCacheSource(LazySource):
    """Validated rows whose chunks are results of tasks on the cluster."""

    graph: ChunkGraph  # has only the keys of those tasks
    futures: Mapping[Hashable, object]

    def read_chunk(self, index: int) -> np.ndarray:
        return self._load_chunk(index, {})

    def _load_chunk(self, index: int, reused_values: TaskCache) -> np.ndarray:
        (rows,) = self.graph.compute_chunk(index, reused_values)
        return np.asarray(rows)

    def select_rows(self, fragment: np.ndarray, indices: np.ndarray | None, first_row: int) -> np.ndarray:
        return fragment if indices is None else fragment[indices]

    def select_chunks(self, chunk_indices: list[int]) -> Self:
        return replace(self, graph=self.graph.select_chunks(chunk_indices), futures={})

    def get_dependencies(self, chunk_indices: list[int]) -> tuple[list[Hashable], Mapping[Hashable, object]]:
        n_rows = np.diff(self.chunk_offsets)[chunk_indices].sum()
        if len(chunk_indices) > 1 and n_rows * self.n_columns * self.dtype.itemsize > _MAX_DEPENDENCY_BYTES:
            return [], {}
        keys = self.graph.get_keys(chunk_indices)
        return keys, {key: self.futures[key] for key in keys}


def count_bytes(rows: LazyRows) -> int:
    """Return the size of the array that `rows.read` returns."""
    return len(rows) * rows.n_dims * rows.dtype.itemsize


def is_cached(rows: LazyRows) -> bool:
    """Return whether `rows` are in memory and need no conversion, or are in a cluster's cache."""
    return rows.is_contiguous or isinstance(rows.sources[0], _WorkerCacheSource)


def _find_chunk_boundary(rows: LazyRows, start: int) -> int:
    """Return the first index from `start` whose row is in another chunk than its predecessor, or `len(rows)`."""
    previous_chunk = rows[start - 1 : start].get_chunk_range()
    return bisect_left(
        range(len(rows)), True, start, key=lambda index: rows[index : index + 1].get_chunk_range() != previous_chunk
    )


def partition_rows(rows: LazyRows) -> list[slice]:
    """Divide nonempty `rows` into slices for parallel reads. These depend on the cluster, so no result may.

    A sample has few rows in many chunks, so every thread gets slices even if the rows are few. No slice ends inside a
    chunk of a user's array or of a cache, which two tasks would then have to load.
    """
    n_rows = len(rows)
    n_slices = -(-n_rows // (_BLOCKS_PER_PARTITION * get_block_size(rows.n_dims)))
    if not rows.in_memory:
        n_slices = max(n_slices, min(_MIN_PARTITIONS_PER_THREAD * get_thread_count(), n_rows // _MIN_PARTITION_ROWS))
    offsets = {n_rows * index // n_slices for index in range(1, n_slices)}
    if rows.get_chunk_range() is not None:
        offsets = {_find_chunk_boundary(rows, offset) for offset in offsets}
    return [slice(start, stop) for start, stop in pairwise(sorted({0, *offsets, n_rows}))]


def concatenate_arrays(arrays: list[np.ndarray]) -> LazyRows:
    """Return the rows of (n_rows, n_dims) `arrays` without copying them, which would double the memory."""
    sizes = np.array(list(map(len, arrays)))
    sources = make_object_array(arrays)
    return LazyRows.from_runs(sources, np.zeros_like(sizes), sizes, arrays[0].shape[1], arrays[0].dtype)


@contextmanager
def _load_if_possible(stage: str, rows: LazyRows) -> Iterator[LazyRows]:
    client = None if should_run_in_process(rows) else get_current_client()
    # The scheduler would keep another copy of the client's rows for as long as the workers cache them.
    if is_cached(rows) or (client is not None and rows.in_memory):
        yield rows
        return
    with reserve_cache_memory(count_bytes(rows), client) as is_reserved:
        if not is_reserved:
            yield rows
            return
        partitions = [rows[row_slice] for row_slice in partition_rows(rows)]
        if client is None:
            yield concatenate_arrays(run_blocks(stage, LazyRows.read, partitions, in_process=True))
            return
        with persist_on_workers(client, stage, LazyRows.read, partitions) as futures:
            source = _WorkerCacheSource(
                chunk_offsets=np.cumsum([0, *map(len, partitions)]),
                n_columns=rows.n_dims,
                dtype=rows.dtype,
                validator=RowValidator(stage),
                graph=ChunkGraph({}, {index: [future.key] for index, future in enumerate(futures)}, set(), set()),
                futures={future.key: future for future in futures},
            )
            sizes = np.array([len(rows)])
            yield LazyRows.from_runs(make_object_array([source]), np.zeros_like(sizes), sizes, rows.n_dims, rows.dtype)


@contextmanager
def cache_rows(stage: str, rows: LazyRows) -> Iterator[LazyRows]:
    """Yield `rows`, from the memory of the workers or of this process if they fit, and otherwise unread."""
    with _load_if_possible(stage, load_shared_sample(stage, rows)) as cached_rows:
        yield cached_rows


@dataclass
class _SharedSamples:
    rows_by_key: dict[Hashable, LazyRows] = field(default_factory=dict)  # before any transform
    caches: ExitStack = field(default_factory=ExitStack)


class _SharingState(threading.local):
    samples: _SharedSamples | None = None


_sharing_state = _SharingState()


@contextmanager
def share_samples() -> Iterator[None]:
    """Read each small sample once within this block, even if several fits apply different transforms to it.

    The copies of a model that are fitted on each channel have the same seed, so they sample the same rows.
    """
    if _sharing_state.samples is not None:
        yield
        return
    samples = _SharedSamples()
    _sharing_state.samples = samples
    try:
        with samples.caches:
            yield
    finally:
        _sharing_state.samples = None


def load_shared_sample(stage: str, rows: LazyRows) -> LazyRows:
    """Return `rows` from the cache of the enclosing `share_samples` block, or unchanged if there is none."""
    samples = _sharing_state.samples
    if samples is None or rows.in_memory or is_cached(rows):
        return rows
    source = rows.sources[0]
    source_rows = replace(rows, n_dims=source.shape[1], dtype=source.dtype, transforms=())
    if count_bytes(source_rows) > _MAX_SHARED_SAMPLE_BYTES:
        return rows
    # A store has an identity, and a user's array has a chunk range.
    key = (source_rows.identity, rows.get_chunk_range(), make_cache_key(rows.starts, rows.offsets, rows.row_indices))
    if key not in samples.rows_by_key:
        samples.rows_by_key[key] = samples.caches.enter_context(_load_if_possible(stage, source_rows))
    return replace(samples.rows_by_key[key], n_dims=rows.n_dims, dtype=rows.dtype, transforms=rows.transforms)
