"""`StoreContents`: the descriptor sets and the clip table of one version of a store, and edits that give the next."""

from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dhbow.data.clip_table import ClipTable
from dhbow.data.column_order import check_column_order
from dhbow.data.hashing import join_clip_hashes
from dhbow.data.schema import DEFAULT_SET, ClipInfo, DescriptorSchema, describe_schema
from dhbow.data.segments import SegmentClips, StoreSegment
from dhbow.errors import InputError
from dhbow.filesystem.location import Location
from dhbow.filesystem.outputs import get_zarr_marker, make_format_marker
from dhbow.utils.arrays import make_object_array
from dhbow.utils.slicing import make_slices
from dhbow.utils.typing import JsonObject

# An edit rewrites the partitions that it changes, and opening a store reads a few files for each partition.
MAX_PARTITION_CLIPS = 2**15

NO_SEGMENT = -1  # for a clip without rows

_SET_COLUMNS = ("segment", "start", "rows", "hash")  # each descriptor set has its own
_ANNOTATION_FIELDS = ("labels", "group", "split", "spans")


def _get_stored_names(set_name: str) -> dict[str, str]:
    return {column: f"{set_name}_{column}" for column in _SET_COLUMNS}


def select_set_columns(table: ClipTable, set_name: str) -> ClipTable:
    """Return the clips' metadata, and the columns "segment", "start", "rows" and "hash" of one set."""
    new_names = {stored_name: column for column, stored_name in _get_stored_names(set_name).items()}
    return table.select_columns({field: field for field in ClipInfo._fields} | new_names)


def join_set_tables(tables: Sequence[ClipTable]) -> ClipTable:
    """Return the clips' metadata from the tables of their descriptor sets, with the "rows" and "hash" of all sets."""
    if len(tables) == 1:
        return tables[0]
    hashes = join_clip_hashes([table.iter_column("hash") for table in tables])
    row_counts = np.sum([table.get_column("rows") for table in tables], axis=0)
    return tables[0].assign_columns({"hash": make_object_array(hashes), "rows": row_counts})


class StoredSet(NamedTuple):
    """A descriptor set in a store. The clip table refers to its segments by index."""

    schema: DescriptorSchema
    segments: list[StoreSegment]


class TablePartition(NamedTuple):
    """Consecutive clips of a store."""

    table: ClipTable
    entry: JsonObject | None = None  # its entry in the store manifest, or None if it has yet to be written


def _make_partitions(table: ClipTable) -> list[TablePartition]:
    return [TablePartition(table[clip_slice]) for clip_slice in make_slices(len(table), MAX_PARTITION_CLIPS)]


def _make_empty_set_table() -> ClipTable:
    columns = {column: np.empty(0, np.int64) for column in _SET_COLUMNS}
    return ClipTable.from_columns(0, columns | {"hash": make_object_array(())})


def concatenate_segment_clips(written_segments: Sequence[SegmentClips]) -> tuple[list[StoreSegment], ClipTable]:
    """Return the segments that have rows, and all clips with a column "segment" of indices into that list."""
    segments: list[StoreSegment] = []
    tables = []
    for segment, table in written_segments:
        if len(table) == 0:
            continue
        segment_indices = np.full(len(table), NO_SEGMENT if segment is None else len(segments), np.int64)
        tables.append(table.assign_columns({"segment": segment_indices}))
        if segment is not None:
            segments.append(segment)
    return segments, ClipTable.concatenate(tables or [_make_empty_set_table().join(ClipTable.from_infos([]))])


class NewRows(NamedTuple):
    """The rows of new clips in one descriptor set. See `concatenate_segment_clips`."""

    schema: DescriptorSchema
    segments: list[StoreSegment]
    table: ClipTable


@dataclass(frozen=True, eq=False)
class StoreContents:
    """Everything that a store records, apart from its rows. A store that does not exist yet has no `sets`."""

    store: Location
    sets: dict[str, StoredSet]
    partitions: list[TablePartition]
    document: JsonObject | None = None  # the zarr.json that these contents were read from, or derived from

    @property
    def format_version(self) -> int:
        """The format of the version of the store that was read."""
        return (get_zarr_marker(self.document) or make_format_marker("store"))["version"]

    @cached_property
    def table(self) -> ClipTable:
        """All clips, with the columns of all descriptor sets."""
        if self.partitions:
            return ClipTable.concatenate([partition.table for partition in self.partitions])
        table = ClipTable.from_infos([])
        for set_name in self.sets:
            table = table.join(_make_empty_set_table().select_columns(_get_stored_names(set_name)))
        return table

    def get_set_table(self, set_name: str | None = None) -> ClipTable:
        """Return `select_set_columns` of all clips, by default for the first set."""
        if not self.sets:
            return self.table.join(_make_empty_set_table())
        return select_set_columns(self.table, set_name or next(iter(self.sets)))

    def get_only_set(self, default_schema: DescriptorSchema) -> tuple[str, DescriptorSchema]:
        """Return the name and the schema of the set to which clips are appended. A new store gets the defaults."""
        if len(self.sets) > 1:
            raise InputError(
                f"{self.store} has the descriptor sets {list(self.sets)}, but the new clips have only one. Combine all "
                "sets of the new clips with Collection.from_sets, and save them with append=True."
            )
        return next(
            ((name, stored_set.schema) for name, stored_set in self.sets.items()), (DEFAULT_SET, default_schema)
        )

    def merge_schemas(self, schemas: Mapping[str, DescriptorSchema]) -> dict[str, DescriptorSchema]:
        """Return the schema of each set after clips with `schemas` are appended. Raise InputError if they cannot be."""
        if not self.sets:
            return dict(schemas)
        if schemas.keys() != self.sets.keys():
            raise InputError(
                f"{self.store} has the descriptor sets {list(self.sets)}, but the new clips have {list(schemas)}."
            )
        merged_schemas = {}
        for set_name, (stored_schema, _) in self.sets.items():
            new_schema = schemas[set_name]
            # A schema with no dimensions belongs to empty clips, and matches any other.
            if stored_schema.n_dims and new_schema.n_dims and new_schema != stored_schema:
                raise InputError(
                    f"{self.store} holds descriptors of {describe_schema(stored_schema)}, but the new descriptors have "
                    f"{describe_schema(new_schema)}. Write them to a separate store."
                )
            check_column_order(new_schema.column_names, stored_schema.column_names, "the new clips", str(self.store))
            merged_schemas[set_name] = stored_schema if stored_schema.n_dims else new_schema
        return merged_schemas

    def append_clips(self, metadata: ClipTable, rows_by_set: Mapping[str, NewRows]) -> StoreContents:
        """Return the contents with new clips at the end. Of the stored partitions, only the last can change."""
        table = metadata.select_columns(ClipInfo._fields).drop_columns({"hash"})
        sets = {}
        for set_name in self.sets or rows_by_set:
            schema, new_segments, set_table = rows_by_set[set_name]
            stored_segments = self.sets[set_name].segments if self.sets else []
            sets[set_name] = StoredSet(schema, stored_segments + new_segments)
            segment_indices = set_table.get_column("segment")
            segment_indices[segment_indices != NO_SEGMENT] += len(stored_segments)
            set_table = set_table.assign_columns({"segment": segment_indices})
            table = table.join(set_table.select_columns(_get_stored_names(set_name)))
        partitions = list(self.partitions)
        if partitions and len(table) and len(partitions[-1].table) < MAX_PARTITION_CLIPS:
            table = ClipTable.concatenate([partitions.pop().table, table])
        return replace(self, sets=sets, partitions=partitions + _make_partitions(table))

    def annotate_clips(self, infos_by_index: Mapping[int, ClipInfo]) -> StoreContents:
        """Return the contents with other labels, groups, splits and timed labels for some clips."""
        clip_indices = np.fromiter(infos_by_index, np.int64)
        annotations = ClipTable.from_infos(list(infos_by_index.values()))
        partitions = []
        clip_start = 0
        for partition in self.partitions:
            table = partition.table
            is_in_partition = (clip_indices >= clip_start) & (clip_indices < clip_start + len(table))
            if is_in_partition.any():
                columns = {field: table.get_column(field) for field in _ANNOTATION_FIELDS}
                for field, values in columns.items():
                    values[clip_indices[is_in_partition] - clip_start] = annotations[is_in_partition].get_column(field)
                partition = TablePartition(table.assign_columns(columns))
            partitions.append(partition)
            clip_start += len(table)
        return replace(self, partitions=partitions)

    def clear_fields(self, fields: AbstractSet[str]) -> StoreContents:
        """Return the contents with the default values of `fields` for all clips."""
        partitions = [TablePartition(partition.table.drop_columns(fields)) for partition in self.partitions]
        return replace(self, partitions=partitions)
