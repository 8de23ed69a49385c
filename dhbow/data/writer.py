"""Writing of clips to a store, from the descriptor sets of a collection or from a stream of clips.

This module does not import `Collection`, whose `save` method calls it. It takes and returns the parts of one.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dhbow.data.clip_metadata import check_unique_names, format_clip_name, make_clip_info
from dhbow.data.clip_table import ClipTable
from dhbow.data.clip_validation import ClipValidator
from dhbow.data.descriptor_set import DescriptorSet
from dhbow.data.lazy_rows import LazyRows
from dhbow.data.manifest import commit_store, open_store_transaction
from dhbow.data.quantization import is_representable
from dhbow.data.schema import (
    DEFAULT_SET,
    EMPTY_SCHEMA,
    ArrayName,
    Clip,
    ClipInfo,
    DescriptorSchema,
    replace_description,
)
from dhbow.data.segments import SegmentClips, SegmentWriter
from dhbow.data.store_contents import NewRows, StoreContents, concatenate_segment_clips
from dhbow.errors import InputError
from dhbow.filesystem.location import Location, PathLike
from dhbow.filesystem.preflight import check_disk_space, check_workers_write
from dhbow.filesystem.transactions import DirectoryTransaction, make_segment_prefix
from dhbow.parallel.map_reduce import run_blocks
from dhbow.utils.arrays import are_finite
from dhbow.utils.slicing import get_block_size, make_slices, partition_by_size
from dhbow.utils.typing import StorageOptions
from dhbow.utils.validation import check_finite, check_integer

_SEGMENT_BYTES = 2**26  # of descriptors

# Short streamed clips are written in batches, to amortize the overhead of a write.
_MAX_SHORT_CLIP_VALUES = 2**13
_MAX_PENDING_CLIPS = 128


class _SegmentTask(NamedTuple):
    name: str
    sizes: np.ndarray
    arrays: dict[ArrayName, LazyRows]


class PendingClip(NamedTuple):
    """A validated clip whose values have not yet been checked or written."""

    clip_index: int
    info: ClipInfo
    descriptors: np.ndarray | None
    positions: np.ndarray | None


class StoreWriter:
    """A writer that creates, replaces or extends the store at `path`, in one transaction."""

    def __init__(
        self, path: PathLike, append: bool, overwrite: bool, chunk_rows: int | None, storage_options: StorageOptions
    ) -> None:
        self._chunk_rows = None if chunk_rows is None else check_integer(chunk_rows, "chunk_rows")
        self._store = Location.from_path(path, storage_options)
        self._open_transaction = partial(open_store_transaction, self._store, append=append, overwrite=overwrite)

    def write_sets(self, table: ClipTable, sets: Mapping[str, DescriptorSet]) -> StoreContents:
        """Write the clips of `table`, whose rows are in `sets`."""
        with self._open_transaction() as (transaction, contents):
            if len(sets) == 1 and len(contents.sets) == 1 and DEFAULT_SET in {*sets, *contents.sets}:
                sets = dict(zip(contents.sets, sets.values(), strict=True))  # the default name matches any other
            schemas = contents.merge_schemas({name: rows.schema for name, rows in sets.items()})
            _check_new_names(contents, table)
            check_disk_space(self._store, sum(rows.sizes.sum() * rows.schema.row_bytes for rows in sets.values()))
            rows_by_set = {name: self._write_set(transaction, sets[name], schema) for name, schema in schemas.items()}
            contents = contents.append_clips(table, rows_by_set)
            commit_store(transaction, contents)
        return contents

    def _write_set(self, transaction: DirectoryTransaction, rows: DescriptorSet, schema: DescriptorSchema) -> NewRows:
        """Write one segment per task."""
        rows_per_segment = _SEGMENT_BYTES // (max(schema.n_dims, 1) * schema.stored_dtype.itemsize)
        arrays = rows.get_arrays()
        row_offsets = np.append(0, np.cumsum(rows.sizes))
        prefix = make_segment_prefix()
        tasks = []
        for index, clip_slice in enumerate(partition_by_size(rows.sizes, rows_per_segment)):
            row_slice = slice(row_offsets[clip_slice.start], row_offsets[clip_slice.stop])
            segment_arrays = {array_name: array[row_slice] for array_name, array in arrays.items()}
            tasks.append(_SegmentTask(f"{prefix}{index}", rows.sizes[clip_slice], segment_arrays))
        transaction.record_segments(task.name for task in tasks)
        descriptors = arrays["descriptors"]
        if not descriptors.in_memory:
            descriptors.check_worker_access()
            check_workers_write(self._store)
        write_segment = partial(_write_segment, self._store, schema, self._chunk_rows)
        written_segments = run_blocks("save", write_segment, tasks, in_process=descriptors.in_memory)
        return NewRows(schema, *concatenate_segment_clips(written_segments))

    def write_stream(
        self,
        clips: Iterable[Clip | ArrayLike | None],
        channels: Mapping[str, tuple[int, int]] | None,
        origin: Mapping[str, object] | None,
    ) -> StoreContents:
        """Validate and write `clips` as they arrive. When appending, None stands for the store's value."""
        with self._open_transaction() as (transaction, contents):
            set_name, schema = contents.get_only_set(EMPTY_SCHEMA)
            schema = replace_description(schema, channels, origin)
            contents.merge_schemas({set_name: schema})
            schema, written_segments = self._write_stream_segments(transaction, clips, schema, len(contents.table))
            segments, table = concatenate_segment_clips(written_segments)
            _check_new_names(contents, table)
            contents = contents.append_clips(table, {set_name: NewRows(schema, segments, table)})
            commit_store(transaction, contents)
        return contents

    def _write_stream_segments(
        self,
        transaction: DirectoryTransaction,
        clips: Iterable[Clip | ArrayLike | None],
        schema: DescriptorSchema,
        first_clip_index: int,
    ) -> tuple[DescriptorSchema, list[SegmentClips]]:
        """Write `clips`. If `schema` has no dimensions, the first clip with descriptors completes it."""
        segment_name = f"{make_segment_prefix()}0"
        transaction.record_segments([segment_name])
        validator = ClipValidator(schema.n_dims, schema.has_positions, f"the store {self._store}")
        writers = [_BufferedSegmentWriter(self._store, segment_name, schema, self._chunk_rows)]
        for clip_index, item in enumerate(clips, first_clip_index):
            clip = item if isinstance(item, Clip) else Clip(item)
            name = str(clip_index if clip.name is None else clip.name)
            clip_phrase = format_clip_name(name, clip_index)
            info = make_clip_info(clip, name, clip_phrase)
            descriptors, positions = validator.validate(clip.descriptors, clip.positions, clip_phrase)
            if descriptors is not None:
                if not schema.n_dims:  # the previous writer has no rows, and so writes no files
                    schema = DescriptorSchema.from_validated(
                        validator.n_dims, descriptors.dtype, validator.has_positions, schema.channels, schema.origin
                    )
                    writers.append(_BufferedSegmentWriter(self._store, segment_name, schema, self._chunk_rows))
                _check_lossless(descriptors, name, schema, validator.reference_phrase)
            writers[-1].add_clip(clip_index, info, descriptors, positions)
        return schema, [writer.close() for writer in writers]


def _check_new_names(contents: StoreContents, table: ClipTable) -> None:
    names = table.get_column("name").tolist()
    check_unique_names(names)
    if len(contents.table):
        duplicates = contents.table[contents.table.match_values("name", set(names))]
        if len(duplicates):
            raise InputError(
                f"{contents.store} already has {len(duplicates)} of the new clips' names, such as "
                f"{duplicates.get_column('name')[0]!r}. Give the new clips unique names."
            )


def _check_lossless(descriptors: np.ndarray, clip_name: str, schema: DescriptorSchema, reference_phrase: str) -> None:
    dtype = descriptors.dtype
    if dtype != schema.dtype and not np.can_cast(dtype, schema.dtype):
        raise InputError(
            f"Clip {clip_name!r} has dtype {dtype}, which cannot be cast safely to {schema.dtype}, the dtype of "
            f"{reference_phrase}. Convert all clips to one dtype."
        )
    if schema.scale is not None and not is_representable(schema.scale, descriptors):
        raise InputError(
            f"Clip {clip_name!r} has values that would be rounded, because {reference_phrase} holds scaled uint8. "
            "Write the clip to a separate store."
        )


def _write_segment(
    store: Location, schema: DescriptorSchema, chunk_rows: int | None, task: _SegmentTask
) -> SegmentClips:
    writer = SegmentWriter(store, task.name, schema, chunk_rows)
    blocks = {array_name: rows.iter_blocks() for array_name, rows in task.arrays.items()}
    writer.add_clips((), task.sizes, blocks)
    return writer.close()


class _BufferedSegmentWriter:
    """A `SegmentWriter` that checks the values of streamed clips, and writes short clips in batches."""

    def __init__(self, store: Location, name: str, schema: DescriptorSchema, chunk_rows: int | None) -> None:
        self._writer = SegmentWriter(store, name, schema, chunk_rows)
        self._pending_clips: list[PendingClip] = []

    def add_clip(
        self, clip_index: int, info: ClipInfo, descriptors: np.ndarray | None, positions: np.ndarray | None
    ) -> None:
        if descriptors is not None and descriptors.size > _MAX_SHORT_CLIP_VALUES:
            self._flush()
            self._write_clips([PendingClip(clip_index, info, descriptors, positions)])
            return
        # Copy the arrays, because the caller may reuse them for the next clip.
        descriptors = None if descriptors is None else descriptors.copy()
        positions = None if positions is None else positions.copy()
        self._pending_clips.append(PendingClip(clip_index, info, descriptors, positions))
        if len(self._pending_clips) == _MAX_PENDING_CLIPS:
            self._flush()

    def close(self) -> SegmentClips:
        self._flush()
        return self._writer.close()

    def _flush(self) -> None:
        if self._pending_clips:
            self._write_clips(self._pending_clips)
            self._pending_clips = []

    def _write_clips(self, clips: Sequence[PendingClip]) -> None:
        blocks: dict[ArrayName, Iterable[np.ndarray]] = {"descriptors": _iter_finite_blocks(clips)}
        if positions := [clip.positions for clip in clips if clip.positions is not None]:
            blocks["positions"] = positions if len(positions) == 1 else [np.concatenate(positions)]
        sizes = np.array([0 if clip.descriptors is None else len(clip.descriptors) for clip in clips])
        self._writer.add_clips([clip.info for clip in clips], sizes, blocks)


def _iter_finite_blocks(clips: Sequence[PendingClip]) -> Iterator[np.ndarray]:
    """Yield the descriptors of `clips` in blocks. Raise InputError for the first clip with NaN or infinity."""
    arrays = [clip.descriptors for clip in clips if clip.descriptors is not None]
    if len(arrays) > 1:
        batch = np.concatenate(arrays)
        if are_finite(batch):
            yield batch
            return
    for clip_index, info, descriptors, _ in clips:
        if descriptors is not None:
            clip_phrase = format_clip_name(info.name, clip_index)
            # Small blocks stay in the CPU cache while they are checked, written and hashed.
            for row_slice in make_slices(len(descriptors), get_block_size(descriptors.shape[1]) // 8):
                yield check_finite(descriptors[row_slice], clip_phrase, row_slice.start)
