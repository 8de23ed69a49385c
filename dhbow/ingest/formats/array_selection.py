"""Selection of the arrays that hold each clip's descriptors and positions, in a file that may have several."""

import math
from collections.abc import Container
from itertools import islice
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from dhbow.errors import InputError
from dhbow.ingest.formats.base import ImportOptions
from dhbow.ingest.formats.stored_arrays import UNNAMED, StoredArray, StoredArrays

XY_SUFFIX = "[:2]"  # after the name of the positions, it selects their first two coordinates

_ALL_ARRAYS = "*"
_MAX_LISTED_ARRAYS = 12

# The names in the HDF5 files of hloc, the Hierarchical Localization toolbox.
_HLOC_DESCRIPTORS = "descriptors"
_HLOC_GLOBAL_DESCRIPTOR = "global_descriptor"
_HLOC_KEYPOINTS = "keypoints"


class ClipArrays(NamedTuple):
    """The arrays of one clip."""

    identifier: str | None  # the name of the clip's group or array; None if the clip is the entire file
    descriptors: StoredArray
    positions: StoredArray | None = None
    is_hloc: bool = False  # whether the descriptors are named as hloc's, which are columns


def _format_arrays(arrays: StoredArrays) -> str:
    if UNNAMED in arrays:
        return "one unnamed array"
    descriptions = [
        f"{name} {'(not numeric)' if array.unsupported_content else array.logical_shape}"
        for name, array in islice(arrays.items(), _MAX_LISTED_ARRAYS)
    ]
    more_suffix = f" and {len(arrays) - len(descriptions)} more" if len(arrays) > len(descriptions) else ""
    return ", ".join(descriptions) + more_suffix or "no arrays"


def _list_candidates(arrays: StoredArrays, excluded_names: Container[object]) -> list[str]:
    """Return the names of the arrays that can hold descriptors. Scalars and text count only if there are no others."""
    names = [name for name in arrays if name not in excluded_names]
    if len(names) < 2:
        return names
    nonscalar_names = [name for name in names if math.prod(arrays[name].shape) != 1]
    numeric_names = [name for name in nonscalar_names if arrays[name].is_real]
    return numeric_names or nonscalar_names or names


def _find_default_name(arrays: StoredArrays, excluded_names: Container[object]) -> str:
    if UNNAMED in arrays:
        return UNNAMED
    candidates = _list_candidates(arrays, excluded_names)
    if len(candidates) == 1 or (candidates and not any(arrays[name].is_real for name in candidates)):
        return candidates[0]
    hint = "Select the descriptor array with `descriptors`, and any positions with `positions`."
    if not candidates:
        hint = "Expected an array of descriptors."
    elif all("/" in name for name in candidates):
        hint += " If each group is a clip, give the array's name without its group."
    else:
        hint += f" If each array is a clip, pass `descriptors={_ALL_ARRAYS!r}`."
    raise InputError(f"The file contains {_format_arrays(arrays)}. {hint}")


def select_array(arrays: StoredArrays, name: str | None, excluded_names: Container[object] = ()) -> StoredArray:
    """Return the real-valued array called `name`, or by default the only one that is not in `excluded_names`."""
    if name is None:
        name = _find_default_name(arrays, excluded_names)
    array = arrays.get(name.lstrip("/"))
    if array is None:
        raise InputError(f"The file has no array {name!r}. It contains {_format_arrays(arrays)}.")
    if array.is_real:
        return array
    subject = f"The file's array {name!r}" if name else "The file's array"
    if array.unsupported_content:
        raise InputError(f"{subject} is {array.unsupported_content}.")
    if array.dtype.hasobject:
        raise InputError(
            f"{subject} contains Python objects, such as a dictionary or arrays of different lengths, which are never "
            "unpickled. If you trust the file, read it with numpy.load(FILE, allow_pickle=True), and write each clip "
            "with numpy.save."
        )
    raise InputError(f"{subject} contains {array.dtype} values. Save an array of real numbers instead.")


def read_full_array(array: StoredArray) -> np.ndarray:
    """Return all of an array's values in its logical shape, without a leading batch axis of length 1."""
    values = np.asarray(array.open())
    if array.is_transposed:
        values = values.T
    return values[0] if values.ndim > 2 and len(values) == 1 else values


def _list_groups(arrays: StoredArrays, array_name: str) -> list[str]:
    """Return the groups that have an array called `array_name`."""
    suffix = f"/{array_name}"
    return [name.removesuffix(suffix) for name in arrays if name.endswith(suffix)]


def _find_hloc_name(arrays: StoredArrays) -> str | None:
    """Return the name of the descriptors in each group of an hloc file, or None for any other file."""
    has_local_descriptors = any(
        f"{group}/{_HLOC_KEYPOINTS}" in arrays or PurePosixPath(group).suffix
        for group in _list_groups(arrays, _HLOC_DESCRIPTORS)
    )
    has_global_descriptors = bool(_list_groups(arrays, _HLOC_GLOBAL_DESCRIPTOR))
    if has_local_descriptors == has_global_descriptors:
        return None
    return _HLOC_DESCRIPTORS if has_local_descriptors else _HLOC_GLOBAL_DESCRIPTOR


def _find_group_clips(arrays: StoredArrays, descriptor_name: str, position_name: str | None) -> list[ClipArrays]:
    groups = _list_groups(arrays, descriptor_name)
    is_hloc = descriptor_name == _HLOC_DESCRIPTORS and _find_hloc_name(arrays) is not None
    if is_hloc and position_name is None and _list_groups(arrays, _HLOC_KEYPOINTS):
        position_name = _HLOC_KEYPOINTS
    if position_name is not None and groups:
        groups = list(dict.fromkeys(groups + _list_groups(arrays, position_name)))  # so that none is lost in silence
    return [
        ClipArrays(
            group,
            select_array(arrays, f"{group}/{descriptor_name}"),
            None if position_name is None else select_array(arrays, f"{group}/{position_name}"),
            is_hloc,
        )
        for group in groups
    ]


def find_clip_arrays(arrays: StoredArrays, options: ImportOptions) -> list[ClipArrays]:
    """Return the file's only clip, or one for each group or array. There is at least one."""
    position_name = options.positions and options.positions.removesuffix(XY_SUFFIX)
    if options.descriptors == _ALL_ARRAYS and arrays:
        if position_name:
            raise InputError(
                f"With `descriptors={_ALL_ARRAYS!r}` each array is a clip, so none can be the `positions`."
            )
        return [ClipArrays(name or None, select_array(arrays, name)) for name in _list_candidates(arrays, ())]
    name = options.descriptors or (None if UNNAMED in arrays else _find_hloc_name(arrays))
    if name and name not in arrays and (clips := _find_group_clips(arrays, name, position_name)):
        return clips
    extent_names = options.extent.split(",") if isinstance(options.extent, str) else []
    descriptors = select_array(arrays, options.descriptors, (position_name, *extent_names))
    return [ClipArrays(None, descriptors, select_array(arrays, position_name) if position_name else None)]
