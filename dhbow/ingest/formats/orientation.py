"""Inference of the axis that is the descriptor dimension in array files."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dhbow.errors import InputError
from dhbow.ingest.formats.array_containers import open_arrays
from dhbow.ingest.formats.array_positions import COORDINATE_COUNTS
from dhbow.ingest.formats.array_selection import find_clip_arrays
from dhbow.ingest.formats.arrays import ORIENTATION_HINT, get_first_axis, is_vecs_file
from dhbow.ingest.formats.base import ImportOptions
from dhbow.utils.sampling import select_evenly

_SAMPLED_CLIP_COUNT = 16  # of each file

_COMMON_N_DIMS = {32, 64, 96, 128, 162, 192, 256, 384, 396, 426, 512, 768, 1024, 1280, 1536, 2048, 4096}
_CHANNEL_MULTIPLE = 32  # the number of a neural network's channels is usually a multiple of this
_MIN_DEEP_N_DIMS = 128
_MIN_PLAUSIBLE_LENGTH = 12  # the first axis of a matrix is not taken for the descriptor dimension if it is shorter
_MAX_FRAME_COUNT = 16  # an axis beside the channels that is at most this long, or no multiple of 8, counts frames

_FIRST_AXIS = 0
_LAST_AXIS = -1
_CHANNELS_FIRST_AXIS = -3  # before the height and the width

type _Shape = tuple[int, ...]


class _ArraySample(NamedTuple):
    path: Path
    shape: _Shape  # without a leading batch axis
    position_shape: _Shape | None
    is_hloc: bool


def _is_channel_count(length: int) -> bool:
    return length in _COMMON_N_DIMS or length % _CHANNEL_MULTIPLE == 0


def _list_axes(shape: _Shape) -> list[int]:
    """Return the axes, all but the first counted from the end, so that they apply to any number of leading axes."""
    return [_FIRST_AXIS, *range(1 - len(shape), 0)]


def _infer_from_counts(sample: _ArraySample, known_n_dims: int) -> int | None:
    """Return the only axis that gives as many descriptors as there are positions, or else that has `known_n_dims`."""
    shape = sample.shape
    axes = _list_axes(shape)
    if sample.position_shape:
        end_lengths = {sample.position_shape[0], sample.position_shape[-1]}.intersection(COORDINATE_COUNTS)
        position_counts = {math.prod(sample.position_shape) // length for length in end_lengths}
        matching_axes = [axis for axis in axes if math.prod(shape) // shape[axis] in position_counts]
        if len(matching_axes) == 1:
            return matching_axes[0]
    matching_axes = [axis for axis in axes if shape[axis] == known_n_dims]
    return matching_axes[0] if len(matching_axes) == 1 else None


def _infer_from_matrix_shape(n_rows: int, n_columns: int, is_matlab: bool) -> int | None:
    """Return the axis of matrices that all have one shape, or None if either is plausible."""
    if n_rows == 1:
        return _LAST_AXIS
    if is_matlab:
        return _FIRST_AXIS if n_columns == 1 else None
    if n_rows < _MIN_PLAUSIBLE_LENGTH:
        return _LAST_AXIS
    has_common_height = n_rows in _COMMON_N_DIMS and (n_rows >= _MIN_DEEP_N_DIMS or n_columns >= _MIN_PLAUSIBLE_LENGTH)
    has_unusual_width = n_columns in (1, n_rows) or (n_columns > n_rows and not _is_channel_count(n_columns))
    return None if has_common_height or has_unusual_width else _LAST_AXIS


def _infer_from_end_axes(shapes: list[_Shape], is_matlab: bool) -> int | None:
    """Return whichever of the first and the last axis has the same length in all arrays."""
    if len({shape[0] for shape in shapes}) > 1:
        return _LAST_AXIS
    last_axis_lengths = {shape[-1] for shape in shapes}
    if len(last_axis_lengths) == 1:
        return _infer_from_matrix_shape(*shapes[0], is_matlab) if len(shapes[0]) == 2 else None
    # Two lengths may come from a single mismatched file, which must not transpose all the others.
    return _FIRST_AXIS if is_matlab or len(last_axis_lengths) > 2 else None


def _infer_from_square_maps(shapes: list[_Shape], constant_axes: list[int]) -> int | None:
    """Return the channel axis of maps whose last two axes are equal, like a height and a width."""
    shape = shapes[0]
    leading_axes = [axis for axis in constant_axes if axis < -2]
    if not leading_axes:
        return _LAST_AXIS if _LAST_AXIS in constant_axes and shape[-1] >= _CHANNEL_MULTIPLE else None
    # In (8, 256, 256), the equal axes can also be tokens and channels.
    if shape[-1] >= _CHANNEL_MULTIPLE and not any(_is_channel_count(shape[axis]) for axis in leading_axes):
        return None
    if len(leading_axes) == 1:
        is_cube = shape[leading_axes[0]] == shape[-1]
        return None if is_cube else leading_axes[0]
    frame_counts = [shape[axis] for axis in leading_axes if axis != _CHANNELS_FIRST_AXIS]
    are_frames = all(count <= _MAX_FRAME_COUNT or count % 8 for count in frame_counts)
    has_channels = _CHANNELS_FIRST_AXIS in leading_axes and _is_channel_count(shape[_CHANNELS_FIRST_AXIS])
    return _CHANNELS_FIRST_AXIS if are_frames and has_channels else None


def _infer_from_map_shapes(shapes: list[_Shape], is_matlab: bool) -> int | None:
    """Return the channel axis, counted from the end, of arrays that all have the same number of axes, at least 3."""
    shape = shapes[0]
    n_axes = len(shape)
    constant_axes = [
        axis for axis in range(-n_axes, 0) if shape[axis] > 1 and len({each[axis] for each in shapes}) == 1
    ]
    if len(constant_axes) == 1 and len(set(shapes)) != 2:
        return constant_axes[0]
    if all(each[-2] == each[-1] for each in shapes):
        return _infer_from_square_maps(shapes, constant_axes)
    if _LAST_AXIS in constant_axes and all(each[-3] == each[-2] for each in shapes):
        return _LAST_AXIS
    # An axis that is far longer than a map's height and width.
    deep_axes = [
        axis
        for axis in constant_axes
        if _is_channel_count(shape[axis])
        and shape[axis] >= _MIN_DEEP_N_DIMS
        and all(shape[axis] > 2 * shape[other] for other in constant_axes if other != axis and other >= -3)
    ]
    if deep_axes in ([_LAST_AXIS], [_CHANNELS_FIRST_AXIS]):
        return deep_axes[0]
    has_inner_channels = any(_is_channel_count(shape[axis]) for axis in constant_axes if -n_axes < axis < _LAST_AXIS)
    if n_axes > 3 or (has_inner_channels and not _is_channel_count(shape[-1])):
        return None
    return _infer_from_end_axes(shapes, is_matlab)


def _infer_from_shapes(samples: list[_ArraySample]) -> int | None:
    shapes = [sample.shape for sample in samples]
    if not shapes:
        return _LAST_AXIS
    if all(sample.is_hloc for sample in samples) and len({shape[0] for shape in shapes}) == 1:
        return _FIRST_AXIS
    is_matlab = any(sample.path.suffix.lower() == ".mat" for sample in samples)
    axis_counts = {len(shape) for shape in shapes}
    if max(axis_counts) == 2:
        return _infer_from_end_axes(shapes, is_matlab)
    # Each number of axes is judged on its own, since a single map lacks the leading axis of several.
    axes = set()
    for axis_count in axis_counts:
        group = [shape for shape in shapes if len(shape) == axis_count]
        axes.add((_infer_from_end_axes if axis_count == 2 else _infer_from_map_shapes)(group, is_matlab))
    return axes.pop() if len(axes) == 1 else None


def _iter_samples(path: Path, options: ImportOptions) -> Iterator[_ArraySample]:
    """Yield the shapes of some of a file's clips. Vectors and empty arrays have no orientation."""
    try:
        with open_arrays(path) as arrays:
            clips = [] if is_vecs_file(path) else find_clip_arrays(arrays, options)
    except InputError:
        return  # the error is reported when the file is imported
    for clip in select_evenly(clips, _SAMPLED_CLIP_COUNT):
        shape = clip.descriptors.logical_shape
        if len(shape) > 1 and 0 not in shape:
            position_shape = clip.positions.logical_shape if clip.positions else None
            if position_shape:
                position_shape = position_shape[get_first_axis(position_shape) :]
            yield _ArraySample(path, shape[get_first_axis(shape) :], position_shape, clip.is_hloc)


def infer_orientation(paths: Sequence[Path], options: ImportOptions, known_n_dims: int) -> ImportOptions:
    """Return `options` with the `layout` and `axis` of a sample of array files. Raise InputError if it is ambiguous.

    `known_n_dims` is the dimensionality of the store that is appended to or of the model, or 0.
    """
    samples = []
    axis = None
    for sample in (sample for path in paths for sample in _iter_samples(path, options)):
        samples.append(sample)
        axis = _infer_from_counts(sample, known_n_dims)
        if axis is not None:
            if axis == _FIRST_AXIS and len(sample.shape) == 3:
                axis = _CHANNELS_FIRST_AXIS
            break
    else:
        axis = _infer_from_shapes(samples)
    if axis == _LAST_AXIS:
        return replace(options, layout="rows")
    if axis is not None:
        return replace(options, layout="columns", axis=None if axis == _FIRST_AXIS else axis)

    first_paths: dict[_Shape, Path] = {}
    for sample in samples:
        first_paths.setdefault(sample.shape, sample.path)
    examples = [f"{path} has shape {shape}" for shape, path in first_paths.items()]
    raise InputError(f"{' and '.join(examples[:2])}, so the orientation is ambiguous. {ORIENTATION_HINT}")
