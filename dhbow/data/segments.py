"""Store segments: Zarr groups that one writer fills with the rows of some clips, and that are immutable afterward."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from dhbow.data.clip_table import ClipTable
from dhbow.data.hashing import ClipHasher, compute_clip_hashes
from dhbow.data.quantization import dequantize_rows, quantize_rows
from dhbow.data.schema import POSITION_DIMS, POSITION_DTYPE, ArrayName, ClipInfo, DescriptorSchema, get_array_formats
from dhbow.filesystem.location import Location
from dhbow.filesystem.outputs import ZARR_GROUP, read_json_object
from dhbow.filesystem.zarr_arrays import ZARR_METADATA, ChunkedArray, ChunkWriter, get_chunk_rows
from dhbow.utils.arrays import make_object_array
from dhbow.utils.typing import JsonObject

DIMENSION_NAMES = {"descriptors": ("row", "dimension"), "positions": ("row", "coordinate")}

_DIRECTORY_NAME = re.compile(r"[\w-]+")


def check_directory_name(name: str) -> str:
    """Return a name that a store manifest lists. Raise ValueError if it could lead out of the store."""
    if not _DIRECTORY_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a valid directory name")
    return name


@dataclass(frozen=True, eq=False)
class StoreSegment:
    """A reference to a finished segment, which has one or more rows. Creating one performs no I/O."""

    store: Location
    name: str
    schema: DescriptorSchema
    n_rows: int
    chunk_rows: Mapping[ArrayName, int]

    @classmethod
    def from_entry(cls, store: Location, schema: DescriptorSchema, entry: JsonObject) -> StoreSegment:
        """Parse the result of `make_entry`."""
        chunk_rows = {array_name: int(entry["chunk_rows"][array_name]) for array_name in get_array_formats(schema)}
        if min(chunk_rows.values()) < 1:
            raise ValueError(f"segment {entry['name']} has chunk_rows={chunk_rows}, which must be >= 1")
        return cls(store, check_directory_name(entry["name"]), schema, int(entry["rows"]), chunk_rows)

    def make_entry(self) -> JsonObject:
        """Return this segment's entry in a store manifest."""
        return {"name": self.name, "rows": self.n_rows, "chunk_rows": self.chunk_rows}

    @cached_property
    def arrays(self) -> dict[ArrayName, ChunkedArray]:
        """The arrays, whose zarr.json files are checked on first use. A missing array fails only when it is read."""
        arrays = {}
        for array_name, (n_columns, dtype) in get_array_formats(self.schema).items():
            location = self.store / self.name / array_name
            arrays[array_name] = ChunkedArray(location, (self.n_rows, n_columns), dtype, self.chunk_rows[array_name])
            metadata = read_json_object(location / ZARR_METADATA)
            if metadata is not None:
                arrays[array_name].check_metadata(metadata)
        return arrays


class SegmentClips(NamedTuple):
    """Clips that were written together. Rows of `segment` that no clip in `table` refers to are unused."""

    segment: StoreSegment | None  # None if no rows were written
    table: ClipTable  # with the columns "start" (index of the clip's first row), "rows" (their number) and "hash"


class SegmentWriter:
    """A writer of one segment.

    To stream a clip, call `append` with its descriptors and positions in any interleaving, and then `end_clip`.
    `add_clips` writes several complete clips in one call. `chunk_rows` applies to the descriptors only.
    """

    def __init__(self, store: Location, name: str, schema: DescriptorSchema, chunk_rows: int | None = None) -> None:
        self._store = store
        self._name = name
        self._schema = schema
        # Scaled rows have as many rows per chunk as float32 ones, which limits the padding of a segment's last chunk.
        descriptor_chunk_rows = chunk_rows or get_chunk_rows(schema.n_dims, schema.dtype)
        self._chunk_writers: dict[ArrayName, ChunkWriter] = {}
        for array_name, (n_columns, dtype) in get_array_formats(schema).items():
            is_descriptors = array_name == "descriptors"
            self._chunk_writers[array_name] = ChunkWriter(
                store / name / array_name,
                (n_columns,),
                dtype,
                descriptor_chunk_rows if is_descriptors else None,
                DIMENSION_NAMES[array_name],
                {"scale_factor": schema.scale} if is_descriptors and schema.scale else None,
            )
        self.infos: list[ClipInfo] = []
        self._hashes: list[str] = []
        self._starts: list[int] = []
        self._sizes: list[int] = []
        self._begin_clip()

    @property
    def n_rows(self) -> int:
        return self._chunk_writers["descriptors"].n_rows

    def _begin_clip(self) -> None:
        self._clip_start = self.n_rows
        self._clip_hasher = ClipHasher()

    def _write_rows(self, array_name: ArrayName, rows: np.ndarray) -> np.ndarray:
        """Write `rows`, and return them as they will be read, which is what the hash covers."""
        scale = self._schema.scale
        if array_name == "descriptors" and scale is not None:
            codes = quantize_rows(scale, rows)
            self._chunk_writers[array_name].append(codes)
            return dequantize_rows(scale, codes)
        stored_rows = rows.astype(self._schema.dtype if array_name == "descriptors" else POSITION_DTYPE, copy=False)
        self._chunk_writers[array_name].append(stored_rows)
        return stored_rows

    def append(self, array_name: ArrayName, rows: np.ndarray) -> None:
        """Append `rows` to the descriptors or the positions of the current clip."""
        stored_rows = self._write_rows(array_name, rows)
        self._clip_hasher.update(array_name, stored_rows)

    def end_clip(self, info: ClipInfo) -> None:
        """Record the rows since the previous clip as a clip with the metadata `info`."""
        self.infos.append(info)
        self._hashes.append(self._clip_hasher.get_hash())
        self._starts.append(self._clip_start)
        self._sizes.append(self.n_rows - self._clip_start)
        self._begin_clip()

    def add_clips(
        self, infos: Sequence[ClipInfo], sizes: np.ndarray, blocks: Mapping[ArrayName, Iterable[np.ndarray]]
    ) -> None:
        """Write clips with `sizes` rows each, whose rows are concatenated in each array's `blocks`.

        `infos` is empty if the caller keeps the metadata of all the segment's clips itself.
        """
        # Each block is written as the hasher consumes it, so that the rows are read only once.
        written_blocks = {
            array_name: map(partial(self._write_rows, array_name), array_blocks)
            for array_name, array_blocks in blocks.items()
        }
        self._hashes += compute_clip_hashes(sizes, written_blocks)
        self.infos += infos
        self._starts += (self._clip_start + np.cumsum(sizes) - sizes).tolist()
        self._sizes += sizes.tolist()
        self._begin_clip()

    def drop_clips(self, keep_count: int) -> None:
        """Discard the current clip, and all but the first `keep_count` others.

        Their rows remain, unused. No chunk is ever written with two contents, because two workers may run one task.
        """
        for values in (self.infos, self._hashes, self._starts, self._sizes):
            del values[keep_count:]
        if position_writer := self._chunk_writers.get("positions"):
            # The discarded clip may have had fewer positions than descriptors, and the arrays must stay aligned.
            padding_shape = (self.n_rows - position_writer.n_rows, POSITION_DIMS)
            position_writer.append(np.broadcast_to(POSITION_DTYPE.type(0), padding_shape))
        self._begin_clip()

    def close(self) -> SegmentClips:
        """Flush the arrays and return the finished segment. A segment without rows writes no files."""
        segment = None
        if self.n_rows:
            chunk_rows = {array_name: writer.close().chunk_rows for array_name, writer in self._chunk_writers.items()}
            (self._store / self._name / ZARR_METADATA).write(json.dumps(ZARR_GROUP).encode())
            segment = StoreSegment(self._store, self._name, self._schema, self.n_rows, chunk_rows)
        row_columns = {
            "start": np.array(self._starts, np.int64),
            "rows": np.array(self._sizes, np.int64),
            "hash": make_object_array(self._hashes),
        }
        table = ClipTable.from_columns(len(self._sizes), row_columns)
        return SegmentClips(segment, ClipTable.from_infos(self.infos).join(table) if self.infos else table)
