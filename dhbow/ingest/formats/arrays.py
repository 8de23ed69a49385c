"""Descriptors and positions in a file of arrays."""

import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np

from dhbow.data.schema import EMPTY_SCHEMA, ClipInfo, DescriptorSchema
from dhbow.errors import InputError
from dhbow.ingest.directory_layout import parse_clip_names
from dhbow.ingest.formats.array_containers import ARRAY_EXTENSIONS, open_arrays
from dhbow.ingest.formats.array_positions import read_positions
from dhbow.ingest.formats.array_selection import ClipArrays, find_clip_arrays
from dhbow.ingest.formats.base import ArrayFragment, DescriptorFile, make_nested_clip_name
from dhbow.ingest.formats.stored_arrays import StoredArray, StoredArrays
from dhbow.utils.slicing import get_block_size, make_slices
from dhbow.utils.validation import MAX_DIMS, check_finite, get_stored_dtype

ORIENTATION_HINT = (
    "Pass `layout='rows'` if the last axis is the descriptor dimension, `layout='columns'` if the first axis is, or "
    "any 0-based axis as `axis`."
)


def get_first_axis(shape: tuple[int, ...]) -> int:
    """Return the first axis other than a leading batch axis of length 1."""
    return 1 if len(shape) > 2 and shape[0] == 1 else 0


def is_vecs_file(path: Path) -> bool:
    """Return whether the file's format fixes its orientation as rows."""
    return path.suffix.lower().endswith("vecs")


# Most files have the same schema, and creating one is a significant cost for a small file.
@lru_cache
def _make_schema(n_dims: int, dtypes: frozenset[np.dtype], has_positions: bool) -> DescriptorSchema:
    return DescriptorSchema(n_dims, get_stored_dtype(np.result_type(*dtypes)), has_positions)


def _iter_descriptor_blocks(array: StoredArray, axis: int) -> Iterator[np.ndarray]:
    """Yield (n_rows, n_dims) blocks. The array is sliced lazily where possible, so that it need not fit in memory."""
    shape = array.logical_shape or (1,)
    n_dims = shape[axis]
    block_size = get_block_size(n_dims)
    source = array.open()
    if len(shape) == 2:
        is_stored_in_columns = (axis == 0) != array.is_transposed
        for row_slice in make_slices(shape[1 - axis], block_size):
            yield source[:, row_slice].T if is_stored_in_columns else source[row_slice]
        return
    if axis == 0 or array.is_transposed:
        slabs = iter([np.asarray(source).T if array.is_transposed else np.asarray(source).reshape(shape)])
    else:
        rows_per_item = math.prod(shape[1:]) // n_dims
        slabs = (source[item_slice] for item_slice in make_slices(shape[0], block_size // rows_per_item + 1))
    for slab in slabs:
        rows = np.moveaxis(slab, axis, -1).reshape(-1, n_dims)
        for row_slice in make_slices(len(rows), block_size):
            yield rows[row_slice]


def _make_nested_infos(file_info: ClipInfo, identifiers: list[str]) -> list[ClipInfo]:
    """Return the metadata of the clips in one file. An identifier's directories give what the file's path does not."""
    return [
        file_info._replace(
            name=make_nested_clip_name(file_info, info.name),
            labels=file_info.labels or info.labels,
            group=info.group if file_info.group is None else file_info.group,
            split=info.split if file_info.split is None else file_info.split,
        )
        for info in parse_clip_names(identifiers)
    ]


class ArrayFile(DescriptorFile):
    """A NumPy, MATLAB, HDF5, safetensors or vecs file. It holds one clip, or one in each group or array.

    A vector is a single descriptor. In an array of more than two axes, all but the descriptor axis are flattened.
    """

    extensions = ARRAY_EXTENSIONS
    validates_output = True

    _arrays: StoredArrays
    _clips: list[ClipArrays]
    _schema: DescriptorSchema

    def _get_axis(self, shape: tuple[int, ...]) -> int:
        """Return the 0-based axis of a logical `shape` that is the descriptor dimension."""
        axis = self.options.axis
        if len(shape) < 2:
            return 0
        if axis is None or is_vecs_file(self.path):
            is_in_columns = self.options.layout == "columns" and not is_vecs_file(self.path)
            return get_first_axis(shape) if is_in_columns else len(shape) - 1
        if not -len(shape) <= axis < len(shape):
            raise InputError(f"The file's descriptors have the shape {shape}, which lacks `axis={axis}`.")
        return axis % len(shape)

    def read_schema(self) -> DescriptorSchema:
        self._arrays = self.resources.enter_context(open_arrays(self.path))
        self._clips = find_clip_arrays(self._arrays, self.options)
        self.names_clips = self._clips[0].identifier is not None
        clips_by_n_dims = {}
        dtypes = set()
        for clip in self._clips:
            shape = clip.descriptors.logical_shape or (1,)
            if 0 not in shape:
                clips_by_n_dims[shape[self._get_axis(shape)]] = clip
                dtypes.add(clip.descriptors.dtype)
        if len(clips_by_n_dims) > 1:
            examples = [f"{clip.identifier!r} has {n_dims}" for n_dims, clip in clips_by_n_dims.items()]
            raise InputError(f"The file's clips differ in their dimensions: {' and '.join(examples[:2])}.")
        n_dims = max(clips_by_n_dims, default=0)
        if n_dims > MAX_DIMS:
            raise InputError(
                f"The file's descriptors would have {n_dims} dimensions, but the limit is {MAX_DIMS}. "
                f"{ORIENTATION_HINT}"
            )
        has_positions = self._clips[0].positions is not None
        self._schema = _make_schema(n_dims, frozenset(dtypes), has_positions) if n_dims else EMPTY_SCHEMA
        return self._schema

    def _read_clip(self, clip: ClipArrays) -> Iterator[ArrayFragment]:
        shape = clip.descriptors.logical_shape
        if 0 in shape:
            return
        axis = self._get_axis(shape)
        n_rows = 0
        for block in _iter_descriptor_blocks(clip.descriptors, axis):
            rows = check_finite(np.ascontiguousarray(block, self._schema.dtype), "The file", n_rows)
            n_rows += len(rows)
            yield ArrayFragment("descriptors", rows)
        if clip.positions is not None:
            is_in_columns = axis < len(shape) - 1 and not clip.is_hloc
            yield ArrayFragment("positions", read_positions(self._arrays, clip, self.options, n_rows, is_in_columns))

    def read(self, info: ClipInfo) -> Iterator[ArrayFragment | ClipInfo]:
        if not self.names_clips:
            yield from self._read_clip(self._clips[0])
            yield info
            return
        infos = _make_nested_infos(info, [str(clip.identifier) for clip in self._clips])
        for clip, clip_info in zip(self._clips, infos, strict=True):
            try:
                yield from self._read_clip(clip)
            except InputError as error:
                raise InputError(f"{str(error).removesuffix('.')} (in {clip.identifier!r}).") from error
            yield clip_info
