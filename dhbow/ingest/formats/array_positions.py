"""Positions in a file of arrays, and the extent that scales them."""

import numpy as np

from dhbow.errors import InputError
from dhbow.ingest.formats.array_selection import XY_SUFFIX, ClipArrays, read_full_array, select_array
from dhbow.ingest.formats.base import ImportOptions, estimate_extent, scale_positions
from dhbow.ingest.formats.stored_arrays import StoredArrays

# A frame of VLFeat has x and y, and then up to four values that describe a circle or an ellipse.
COORDINATE_COUNTS = range(2, 7)

_HLOC_IMAGE_SIZE = "image_size"  # width and height


def _reshape_positions(values: np.ndarray, n_rows: int, is_in_columns: bool) -> np.ndarray:
    """Return `values` with one row for each descriptor, preferring the orientation of the descriptors."""
    if values.size > 1:
        from_rows = values.reshape(-1, values.shape[-1])
        from_columns = values.reshape(len(values), -1).T
        for positions in (from_columns, from_rows) if is_in_columns else (from_rows, from_columns):
            if len(positions) == n_rows and positions.shape[1] in COORDINATE_COUNTS:
                return positions
    raise InputError(
        f"The file has {n_rows} descriptors, so its positions must be of shape ({n_rows}, 2) or ({n_rows}, 3), or "
        f"frames of up to {COORDINATE_COUNTS[-1]} values, not {values.shape}."
    )


def _find_values(arrays: StoredArrays, clip: ClipArrays, name: str) -> np.ndarray | None:
    """Return the array or else the attribute called `name` that is closest to the clip's arrays."""
    if f"{clip.identifier}/{name}" in arrays:
        return read_full_array(select_array(arrays, f"{clip.identifier}/{name}"))
    for array in (clip.positions, clip.descriptors):
        if array and array.read_attribute and (values := array.read_attribute(name)) is not None:
            return values
    return read_full_array(select_array(arrays, name)) if name.lstrip("/") in arrays else None


def _read_named_extent(arrays: StoredArrays, clip: ClipArrays, names: str) -> np.ndarray:
    """Return the concatenated values of the arrays or attributes in the comma-separated `names`."""
    extent = []
    for name in map(str.strip, names.split(",")):
        values = _find_values(arrays, clip, name)
        if values is None or values.dtype.kind not in "uif":
            raise InputError(f"The file has no array or attribute of numbers called {name!r}, which `extent` names.")
        extent.append(values.ravel())
    return np.concatenate(extent)


def read_positions(
    arrays: StoredArrays, clip: ClipArrays, options: ImportOptions, n_rows: int, is_in_columns: bool
) -> np.ndarray:
    """Return the (n_rows, 3) scaled positions of a clip that has some."""
    assert clip.positions is not None
    positions = _reshape_positions(read_full_array(clip.positions), n_rows, is_in_columns).astype(np.float64)
    if positions.shape[1] > 3 or (options.positions or "").endswith(XY_SUFFIX):
        positions = positions[:, :2]
    extent = _read_named_extent(arrays, clip, options.extent) if isinstance(options.extent, str) else options.extent
    if extent is None and clip.is_hloc:
        extent = _find_values(arrays, clip, _HLOC_IMAGE_SIZE)
        if extent is None:
            extent = estimate_extent(positions)
    if positions.shape[1] == 3 and extent is not None and np.size(extent) == 2:
        raise InputError(
            "The file's positions have 3 values each, but `extent` has 2. If the third is a time, add the duration to "
            f"`extent`. If it is a scale, pass `positions={(options.positions or 'keypoints') + XY_SUFFIX!r}`."
        )
    return scale_positions(positions, extent)
