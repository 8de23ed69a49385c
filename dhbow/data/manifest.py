"""The store manifest: the list of a store's segments and table partitions in its zarr.json.

Writing it commits the store.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import xxhash

from dhbow.data.clip_table import ClipTable
from dhbow.data.schema import DEFAULT_SET, ClipInfo, DescriptorSchema, validate_column_names
from dhbow.data.segments import SegmentClips, StoreSegment, check_directory_name
from dhbow.data.store_contents import (
    NewRows,
    StoreContents,
    StoredSet,
    TablePartition,
    concatenate_segment_clips,
    select_set_columns,
)
from dhbow.data.table_files import encode_partition, parse_json_values, read_partition
from dhbow.errors import InputError, StorageError
from dhbow.filesystem.location import Location
from dhbow.filesystem.outputs import (
    ZARR_GROUP,
    check_format_marker,
    get_zarr_marker,
    make_format_marker,
    read_json_object,
)
from dhbow.filesystem.transactions import DirectoryTransaction, open_transaction
from dhbow.filesystem.zarr_arrays import ZARR_METADATA
from dhbow.utils.runtime import suspend_gc
from dhbow.utils.typing import JsonObject
from dhbow.utils.validation import STORED_DTYPES

_DTYPES_BY_NAME = {dtype.name: dtype for dtype in STORED_DTYPES}
_NAME_DIGITS = 20


def _describe_set(stored_set: StoredSet) -> JsonObject:
    schema = stored_set.schema
    optional_entries = {"column_names": schema.column_names, "import_options": schema.import_options}
    return {
        "width": schema.n_dims,
        "dtype": schema.stored_dtype.name,
        "scale": schema.scale,
        "has_positions": schema.has_positions,
        "channels": schema.channels,
        "origin": schema.origin,
        **{key: value for key, value in optional_entries.items() if value is not None},
        "segments": [segment.make_entry() for segment in stored_set.segments],
    }


def _parse_schema(entry: JsonObject) -> DescriptorSchema:
    dtype = _DTYPES_BY_NAME[entry["dtype"]]
    schema = DescriptorSchema.from_validated(
        int(entry["width"]), dtype, entry["has_positions"], entry["channels"], entry["origin"]
    )
    schema = replace(
        schema,
        column_names=validate_column_names(entry.get("column_names"), schema.n_dims),
        import_options=dict(entry["import_options"]) if "import_options" in entry else None,
    )
    scale = entry.get("scale")
    if scale is None:
        return schema
    if dtype != np.uint8 or not 0 < scale < math.inf:
        raise ValueError(f"scale={scale} must be positive, and requires uint8 instead of {dtype}")
    return replace(schema, dtype=np.dtype(np.float32), scale=scale)


def _read_format_2(store: Location, manifest: JsonObject) -> StoreContents:
    def read_entry(entry: JsonObject) -> TablePartition:
        directory = store / check_directory_name(entry["name"])
        return TablePartition(read_partition(directory, int(entry["clips"]), entry["checksum"]), entry)

    sets = {}
    for set_name, set_entry in manifest["sets"].items():
        schema = _parse_schema(set_entry)
        segments = [StoreSegment.from_entry(store, schema, entry) for entry in set_entry["segments"]]
        sets[set_name] = StoredSet(schema, segments)
    if not sets:
        raise ValueError("it lists no descriptor set")
    return StoreContents(store, sets, store.map_reads(read_entry, manifest["table"]))


def describe_segment_clips(segment_clips: SegmentClips) -> JsonObject:
    """Return a segment that has rows, with its clips, as JSON values. `parse_segment_clips` is the inverse."""
    segment, table = segment_clips
    assert segment is not None
    records = zip(table.make_infos(), table.iter_column("start"), table.iter_column("rows"), strict=True)
    clip_entries = [info._asdict() | {"start": start, "rows": n_rows} for info, start, n_rows in records]
    return segment.make_entry() | {"clips": clip_entries}


def parse_segment_clips(store: Location, schema: DescriptorSchema, entry: JsonObject) -> SegmentClips:
    """Parse a segment's entry that lists its clips, as a manifest of format 1 or a job's record of a segment has."""
    clip_entries = entry["clips"]
    columns = {name: np.array([clip[name] for clip in clip_entries], np.int64) for name in ("start", "rows")}
    columns["name"] = parse_json_values("name", [clip["name"] for clip in clip_entries])
    for field, default in ClipInfo._field_defaults.items():
        values = [clip.get(field, default) for clip in clip_entries]
        if values.count(default) < len(values):
            columns[field] = parse_json_values(field, values)
    segment = StoreSegment.from_entry(store, schema, entry) if entry["rows"] else None
    return SegmentClips(segment, ClipTable.from_columns(len(clip_entries), columns))


def _parse_format_1(store: Location, manifest: JsonObject) -> StoreContents:
    """Return contents whose table has yet to be written, so that the next commit migrates the store."""
    schema = _parse_schema(manifest)
    segments, table = concatenate_segment_clips(
        [parse_segment_clips(store, schema, entry) for entry in manifest["segments"]]
    )
    return StoreContents(store, {}, []).append_clips(table, {DEFAULT_SET: NewRows(schema, segments, table)})


def _check_row_ranges(table: ClipTable, segment_sizes: np.ndarray) -> None:
    max_stops = segment_sizes[table.get_column("segment")]
    starts = table.get_column("start")
    stops = starts + table.get_column("rows")
    is_invalid = (starts < 0) | (stops < starts) | (stops > max_stops)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise ValueError(
            f"clip {table.get_column('name')[index]!r} has rows {starts[index]}:{stops[index]}, "
            f"outside its segment's 0:{max_stops[index]}"
        )


@suspend_gc()
def _read_version(store: Location, document: JsonObject | None) -> StoreContents:
    manifest = get_zarr_marker(document)
    check_format_marker(store, manifest, "store")
    assert manifest is not None
    try:
        read_contents = _parse_format_1 if manifest["version"] == 1 else _read_format_2
        contents = replace(read_contents(store, manifest), document=document)
        for set_name, (_, segments) in contents.sets.items():
            segment_sizes = np.array([*(segment.n_rows for segment in segments), 0])  # the last is for NO_SEGMENT
            for partition in contents.partitions:
                _check_row_ranges(select_set_columns(partition.table, set_name), segment_sizes)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise StorageError(f"{store} has a corrupt store manifest ({type(error).__name__}: {error}).") from error
    return contents


def read_store(store: Location, document: JsonObject | None = None) -> StoreContents:
    """Return the validated contents of a store. Pass its zarr.json as `document` if that has already been read."""
    document = document or read_json_object(store / ZARR_METADATA)
    while True:
        try:
            return _read_version(store, document)
        except StorageError:
            # Another job may have committed since `document` was read, and deleted the partitions that it replaced.
            current_document = read_json_object(store / ZARR_METADATA)
            if current_document == document:
                raise
            document = current_document


def _list_directories(store: Location, document: JsonObject) -> set[str]:
    """Return the directories that `document` references. A corrupt manifest must remain replaceable."""
    manifest = get_zarr_marker(document) or {}
    sets = manifest.get("sets")
    set_entries = sets.values() if isinstance(sets, dict) else [manifest]  # format 1 describes one set
    entry_lists = [manifest.get("table"), *(entry.get("segments") for entry in set_entries if isinstance(entry, dict))]
    entries = [entry for entry_list in entry_lists if isinstance(entry_list, list) for entry in entry_list]
    return {f"{entry['name']}/" for entry in entries if isinstance(entry, dict) and "name" in entry}


@contextmanager
def open_store_transaction(
    store: Location,
    *,
    append: bool,
    overwrite: bool = False,
    resumes: bool = False,
    known_contents: StoreContents | None = None,
) -> Iterator[tuple[DirectoryTransaction, StoreContents]]:
    """Lock a store, and yield a transaction and the contents to extend. The block must call `commit_store` last.

    The contents are empty without `append`. `known_contents` are used if they are still the current version.
    """
    if append and overwrite:
        raise InputError("Pass `append=True` or `overwrite=True`, but not both.")
    with open_transaction(
        store, "store", _list_directories, overwrite=append or overwrite, resumes=resumes
    ) as transaction:
        if not append or transaction.previous is None:
            yield transaction, StoreContents(store, {}, [])
        elif known_contents is not None and known_contents.document == transaction.previous:
            yield transaction, known_contents
        else:
            yield transaction, read_store(store, transaction.previous)


def commit_store(transaction: DirectoryTransaction, contents: StoreContents) -> None:
    """Write the table partitions that have changed, and make `contents` the current version of the store."""
    previous_digest = xxhash.xxh3_128_digest(json.dumps(get_zarr_marker(transaction.previous)).encode())
    entries = []
    new_partitions = {}
    for table, entry in contents.partitions:
        if entry is None:
            files = encode_partition(contents.store, table)
            # The name is never one that is in use, yet a resumed job chooses the same as an uninterrupted one.
            name_hash = xxhash.xxh3_128_hexdigest(previous_digest + files.checksum.encode())
            name = f"table-{name_hash[:_NAME_DIGITS]}"
            entry = {"name": name, "clips": len(table), "checksum": files.checksum}
            new_partitions[name] = files
        entries.append(entry)
    transaction.record_segments(new_partitions)
    for name, files in new_partitions.items():
        files.write(contents.store / name)
    sets = {set_name: _describe_set(stored_set) for set_name, stored_set in contents.sets.items()}
    manifest = make_format_marker("store") | {"sets": sets, "table": entries}

    # The keys that other programs added are preserved, except metadata that would not list the new directories.
    document = dict(contents.document or ZARR_GROUP)
    document.pop("consolidated_metadata", None)
    document["attributes"] = document.get("attributes", {}) | {"dhbow": manifest}
    transaction.commit(document)
