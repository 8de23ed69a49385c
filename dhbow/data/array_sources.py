"""Validation of a user's Dask, Zarr or NumPy array of descriptors, and of the offsets that divide it into clips."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dhbow.data.lazy_sources import ClipLocator, DaskSource, LazySource, RowValidator, ZarrSource, pad_positions
from dhbow.data.schema import POSITION_DIMS, POSITION_DTYPE, ArrayName
from dhbow.data.zarr_expressions import find_zarr_expression
from dhbow.errors import InputError
from dhbow.filesystem.zarr_arrays import ChunkedArray
from dhbow.parallel.chunk_graph import ChunkGraph
from dhbow.utils.formatting import capitalize_first
from dhbow.utils.slicing import get_block_size, make_slices
from dhbow.utils.validation import as_rows

type RowSource = np.ndarray | ChunkedArray | LazySource


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Return `isinstance`, without importing the class's module."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _unwrap_xarray(value: Any) -> Any:
    """Return the data of an xarray DataArray, as a Dask array if it has not been loaded. Return other values as is."""
    if not _is_instance(value, "xarray", "DataArray"):
        return value
    is_unread_file = value.chunks is None and not value.variable._in_memory
    return (value.chunk("auto") if is_unread_file else value).data


def is_lazy_array(value: object) -> bool:
    """Return whether `value` is a Dask or Zarr array, or an xarray DataArray that is not in memory."""
    array = _unwrap_xarray(value)
    return _is_instance(array, "dask.array", "Array") or _is_instance(array, "zarr", "Array")


def _configure_zarr(allow_missing_chunks: bool, value: Any) -> Any:
    """Return a Zarr array with the given handling of missing chunks. Return any other value unchanged."""
    return (
        value.with_config({"read_missing_chunks": allow_missing_chunks})
        if _is_instance(value, "zarr", "Array")
        else value
    )


def _make_offsets(sizes: tuple[int, ...]) -> np.ndarray:
    return np.cumsum([0, *sizes], dtype=np.int64)


def _open_source(value: object, validator: RowValidator, allow_missing_chunks: bool = False) -> LazySource:
    array = _unwrap_xarray(value)
    input_name = validator.input_name
    if array.ndim != 2:
        raise InputError(
            f"{capitalize_first(input_name)} has shape {array.shape}, but must be 2-D, with one descriptor per row."
        )
    is_dask_array = _is_instance(array, "dask.array", "Array")
    if is_dask_array and np.isnan(array.shape).any():
        array = array.copy().compute_chunk_sizes()  # which would modify the user's array
    n_columns = array.shape[1]
    dtype = as_rows(np.zeros((1, n_columns), array.dtype), input_name).dtype
    if validator.holds_positions:
        dtype = POSITION_DTYPE
    expression = find_zarr_expression(array) if is_dask_array else (array, None)
    if expression is not None:
        zarr_array, function = expression
        offsets = _make_offsets(zarr_array.read_chunk_sizes[0])
        zarr_array = _configure_zarr(allow_missing_chunks, zarr_array)
        return ZarrSource(offsets, n_columns, dtype, validator, zarr_array, function)
    graph = ChunkGraph.from_array(array, partial(_configure_zarr, allow_missing_chunks))
    return DaskSource(_make_offsets(array.chunks[0]), n_columns, dtype, validator, graph, array)


def open_lazy_source(array: object, input_name: str) -> LazySource:
    """Validate the shape and data type of a Dask or Zarr array. Only unknown chunk sizes make this read it."""
    return _open_source(array, RowValidator(input_name))


def check_offsets_shape(values: object) -> np.ndarray:
    """Return offsets as a numeric array, whose length gives the number of clips."""
    offsets = np.asarray(values)
    if offsets.ndim != 1 or len(offsets) == 0 or offsets.dtype.kind not in "iuf":
        raise InputError(
            f"`offsets` has shape {offsets.shape} and dtype {offsets.dtype}, but must be a 1-D array of n_clips + 1 "
            "integers: the first row of each clip, and then the number of rows."
        )
    return offsets


def _validate_offsets(values: object, n_rows: int, get_clip_name: Callable[[int], str]) -> np.ndarray:
    offsets = check_offsets_shape(values)

    def describe_offset(index: int) -> str:
        if len(offsets) == 1:
            return f"`offsets[0]` is {offsets[0]}"
        bound = f"the end of {get_clip_name(index - 1)}" if index else f"the start of {get_clip_name(0)}"
        return f"`offsets[{index}]`, {bound}, is {offsets[index]}"

    def check_offsets(is_valid: np.ndarray, requirement: str) -> None:
        if not is_valid.all():
            raise InputError(f"{describe_offset(int(is_valid.argmin()))}, but must be {requirement}.")

    check_offsets(np.isfinite(offsets) & (offsets == np.floor(offsets)), "an integer")
    check_offsets(offsets[:1] == 0, "0. Pass the n_clips + 1 row offsets, and not the sizes of the clips")
    check_offsets(np.append(True, offsets[1:] >= offsets[:-1]), ">= the previous offset")
    check_offsets(offsets <= n_rows, f"<= the number of rows in `descriptors` ({n_rows})")
    if offsets[-1] < n_rows:
        raise InputError(
            f"{describe_offset(len(offsets) - 1)}, but `descriptors` has {n_rows} rows, so rows {int(offsets[-1])} to "
            f"{n_rows - 1} belong to no clip. Append {n_rows} to `offsets`, or slice `descriptors`."
        )
    return offsets.astype(np.int64)


def _open_array(
    array: object, input_name: str, holds_positions: bool, allow_missing_chunks: bool
) -> np.ndarray | LazySource:
    if is_lazy_array(array):
        return _open_source(array, RowValidator(input_name, holds_positions), allow_missing_chunks)
    return as_rows(array, input_name)


def _add_validation(source: np.ndarray | LazySource, validator: RowValidator) -> np.ndarray | LazySource:
    """Validate the values of an array in memory now, and those of a lazy array when they are read."""
    if isinstance(source, LazySource):
        return replace(source, validator=validator)
    for row_slice in make_slices(len(source), get_block_size(source.shape[1])):
        validator.check_rows(source[row_slice], row_slice.start)
    return pad_positions(source).astype(POSITION_DTYPE, copy=False) if validator.holds_positions else source


def open_array_sources(
    descriptors: object,
    offsets: object,
    positions: object,
    get_clip_name: Callable[[int], str],
    allow_missing_chunks: bool,
) -> tuple[np.ndarray, dict[ArrayName, RowSource]]:
    """Return the int64 offsets, and the sources of the descriptors and, unless they are None, of the positions.

    ``get_clip_name(index)`` is the phrase for a clip in error messages. It is called only in this process.
    """
    descriptor_source = _open_array(descriptors, "`descriptors`", False, allow_missing_chunks)
    n_rows = descriptor_source.shape[0]
    clip_offsets = _validate_offsets(offsets, n_rows, get_clip_name)
    locator = ClipLocator(clip_offsets, get_clip_name)
    sources: dict[ArrayName, RowSource] = {
        "descriptors": _add_validation(descriptor_source, RowValidator("`descriptors`", False, locator))
    }
    if positions is not None:
        source = _open_array(positions, "`positions`", True, allow_missing_chunks)
        shape = (source.shape[0], source.n_columns if isinstance(source, LazySource) else source.shape[1])
        if shape not in ((n_rows, POSITION_DIMS), (n_rows, 2)):
            raise InputError(
                f"`positions` has shape {shape}, but must have shape ({n_rows}, 3) or ({n_rows}, 2) "
                "to match `descriptors`."
            )
        sources["positions"] = _add_validation(source, RowValidator("`positions`", True, locator))
    return clip_offsets, sources
