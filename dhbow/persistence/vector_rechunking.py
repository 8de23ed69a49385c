"""Parallel copying of parts into the regular chunks of Zarr vectors. Each chunk has one writer."""

from functools import partial

import numpy as np

from dhbow.filesystem.location import Location
from dhbow.filesystem.zarr_arrays import ChunkedArray, get_chunk_rows
from dhbow.persistence.vector_formats import VECTOR_DTYPE, VectorMetadata
from dhbow.persistence.vector_parts import CompletedParts, PartRange
from dhbow.persistence.vectors import make_csr_arrays, make_dense_array
from dhbow.utils.slicing import make_slices

_CHUNKS_PER_TASK = 8


def _make_task_slices(array: ChunkedArray) -> list[slice]:
    return make_slices(array.shape[0], _CHUNKS_PER_TASK * array.chunk_rows)


def _write_rows(array: ChunkedArray, first_row: int, rows: np.ndarray) -> None:
    """Write `rows` from `first_row`, which is the start of a chunk."""
    for index, row_slice in enumerate(make_slices(len(rows), array.chunk_rows), first_row // array.chunk_rows):
        array.write_chunk(index, rows[row_slice])


def _write_dense_chunks(array: ChunkedArray, part_range: PartRange) -> None:
    _write_rows(array, part_range.clip_slice.start, part_range.read_dense())


def write_dense_array(segment: Location, metadata: VectorMetadata, parts: CompletedParts) -> ChunkedArray:
    """Write `parts` as the staged array of dense vectors, and return that array."""
    array = make_dense_array(segment, metadata, get_chunk_rows(metadata.n_features, VECTOR_DTYPE))
    part_ranges = list(map(parts.select_clips, _make_task_slices(array)))
    parts.shared_directory.run_blocks("rechunk", partial(_write_dense_chunks, array), part_ranges)
    return array


def _write_entry_chunks(arrays: dict[str, ChunkedArray], task: tuple[PartRange, slice, int]) -> None:
    part_range, entry_slice, first_entry = task
    vectors = part_range.read_sparse()
    local_slice = slice(entry_slice.start - first_entry, entry_slice.stop - first_entry)
    _write_rows(arrays["data"], entry_slice.start, vectors.values[local_slice])
    _write_rows(arrays["indices"], entry_slice.start, vectors.indices[local_slice])


def write_csr_arrays(segment: Location, parts: CompletedParts) -> dict[str, ChunkedArray]:
    """Write `parts` as the staged arrays of sparse vectors, and return those arrays by name."""
    indptr = parts.indptr
    arrays = make_csr_arrays(segment, indptr)
    tasks = []
    for entry_slice in _make_task_slices(arrays["data"]):  # `indices` has the same chunks
        start = int(indptr.searchsorted(entry_slice.start, "right")) - 1
        stop = int(indptr.searchsorted(entry_slice.stop, "left"))
        tasks.append((parts.select_clips(slice(start, stop)), entry_slice, int(indptr[start])))
    parts.shared_directory.run_blocks("rechunk", partial(_write_entry_chunks, arrays), tasks)
    _write_rows(arrays["indptr"], 0, indptr)
    return arrays
