"""The reads that gather the rows of a `LazyRows`, which defines extents and fragments."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from dhbow.data.lazy_rows import LazyRows

# The offset in the output, an array, and the indices of the selected rows in that array (None for all rows).
type Fragment = tuple[int, np.ndarray, np.ndarray | None]

_VALUES_PER_FRAGMENT = 2**17  # of concatenated short extents
_NO_CHUNK = np.empty(0)


def iter_memory_fragments(rows: LazyRows, has_short_extents: bool) -> Iterator[Fragment]:
    """Yield the fragments of rows in memory, in order."""
    n_extents = len(rows.sources)
    row_indices = rows.row_indices
    # If few rows are selected, concatenation would copy extents that contain none of them.
    concatenates = has_short_extents and 2 * len(rows) >= n_extents
    value_count = int(rows.offsets[-1]) * rows.n_dims
    extents_per_fragment = _VALUES_PER_FRAGMENT * n_extents // value_count if concatenates else 1

    input_offsets = np.append(rows.offsets[:-1:extents_per_fragment], rows.offsets[-1])
    output_offsets = input_offsets if row_indices is None else row_indices.searchsorted(input_offsets)
    nonempty_fragments = np.flatnonzero(np.diff(output_offsets))
    first_extents = nonempty_fragments * extents_per_fragment
    for extent, source_start, input_start, input_stop, output_start, output_stop in zip(
        first_extents.tolist(),
        rows.starts[first_extents].tolist(),
        input_offsets[nonempty_fragments].tolist(),
        input_offsets[nonempty_fragments + 1].tolist(),
        output_offsets[nonempty_fragments].tolist(),
        output_offsets[nonempty_fragments + 1].tolist(),
        strict=True,
    ):
        if concatenates:
            fragment = _concatenate_extents(rows, extent, min(extent + extents_per_fragment, n_extents))
        else:
            fragment = rows.sources[extent][source_start : source_start + input_stop - input_start]
        indices = None if row_indices is None else row_indices[output_start:output_stop] - input_start
        yield output_start, fragment, indices


def _concatenate_extents(rows: LazyRows, extent_start: int, extent_stop: int) -> np.ndarray:
    arrays = rows.sources[extent_start:extent_stop].tolist()
    starts = rows.starts[extent_start:extent_stop]
    sizes = np.diff(rows.offsets[extent_start : extent_stop + 1])
    # Slicing takes as long as copying a short extent, and most extents are entire arrays.
    for index in np.flatnonzero(np.fromiter(map(len, arrays), np.int64) != sizes).tolist():
        arrays[index] = arrays[index][starts[index] : starts[index] + sizes[index]]
    return np.concatenate(arrays)


def iter_chunk_fragments(rows: LazyRows, is_lazy: bool) -> Iterator[Fragment]:
    """Yield the fragments of rows in a store or, with `is_lazy`, in a LazySource."""
    offsets = rows.offsets.tolist()
    extents = zip(rows.sources, rows.starts.tolist(), offsets[:-1], offsets[1:], strict=True)
    cached_chunk_key = None
    chunk = _NO_CHUNK
    # Visit the extents in stored order, so that each chunk is read once even if the clips have been shuffled.
    for source, source_start, input_start, input_stop in sorted(extents, key=lambda item: (id(item[0]), item[1])):
        while input_start < input_stop:
            if is_lazy:
                chunk_index, start_in_chunk, chunk_rows = source.locate_row(source_start)
            else:
                chunk_rows = source.chunk_rows
                chunk_index, start_in_chunk = divmod(source_start, chunk_rows)
            row_count = min(chunk_rows - start_in_chunk, input_stop - input_start)
            if rows.row_indices is None:
                output_start = input_start
                indices = None
            else:
                input_range = (input_start, input_start + row_count)
                output_start, output_stop = rows.row_indices.searchsorted(input_range).tolist()
                indices = rows.row_indices[output_start:output_stop] - input_start
            if indices is None or len(indices):
                chunk_key = (id(source), chunk_index)
                if chunk_key != cached_chunk_key:
                    chunk = _NO_CHUNK  # frees the previous chunk first
                    chunk = source.read_chunk(chunk_index)
                    cached_chunk_key = chunk_key
                row_slice = slice(start_in_chunk, start_in_chunk + row_count)
                if is_lazy:
                    yield output_start, source.select_rows(chunk[row_slice], indices, source_start), None
                else:
                    yield output_start, chunk[row_slice], indices
            source_start += row_count
            input_start += row_count
