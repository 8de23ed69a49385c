"""The files of one partition of a store's clip table: a Zarr group that has one single-chunk array for each column.

A column has one of three encodings: numbers, UTF-8 strings, or integer codes into a list of JSON values, its
*categories*. The group's attributes list the columns and hold the categories, so that a reader needs no array metadata.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dhbow.data.clip_table import ClipTable
from dhbow.data.columns import CategoricalColumn, Column, EncodedStringColumn
from dhbow.data.schema import ClipInfo, Damage, Label, Span
from dhbow.errors import StorageError
from dhbow.filesystem.location import Location, map_io
from dhbow.filesystem.outputs import ZARR_GROUP
from dhbow.filesystem.zarr_arrays import CHECKSUM_BYTES, ZARR_METADATA, ChunkedArray, compute_chunk_checksum
from dhbow.utils.arrays import make_object_array
from dhbow.utils.runtime import suspend_gc

_CHUNK_KEY = "c.0"
_STRING_DTYPE = np.dtypes.StringDType()
_NUMBER_DTYPES = {name: np.dtype(name).newbyteorder("<") for name in ("int32", "int64", "float64")}

# Other readers can rely on these columns. Any other is omitted if every clip has its default.
_REQUIRED_COLUMNS = ("name", "labels")


def _parse_spans(intervals: Iterable[tuple[float, float, Label | None]] | None) -> tuple[Span, ...] | None:
    if intervals is None:
        return None
    return tuple(Span(float(start), float(end), label) for start, end, label in intervals)


def _parse_damage(intervals: Iterable[tuple[float, float, str]]) -> tuple[Damage, ...]:
    return tuple(Damage(float(start), float(end), str(cause)) for start, end, cause in intervals)


def _parse_frame_size(frame_size: Sequence[int] | None) -> tuple[int, ...] | None:
    return None if frame_size is None else tuple(frame_size)


# The fields of `ClipInfo` whose values change type in JSON. A field's name is its stored name, and must never change.
_JSON_PARSERS: dict[str, Callable[[Any], object]] = {
    "name": str,
    "labels": tuple,
    "frame_size": _parse_frame_size,
    "spans": _parse_spans,
    "damage": _parse_damage,
    "clock_offset": float,
}


def parse_json_values(column_name: str, values: Iterable[object]) -> np.ndarray:
    """Return the object array of a column's values, given those values after a round trip through JSON."""
    parse = _JSON_PARSERS.get(column_name)
    return make_object_array(values if parse is None else map(parse, values))


class _EncodedColumn(NamedTuple):
    dtype: np.dtype
    content: bytes
    categories: list[object] | None = None


def _encode_numbers(values: np.ndarray) -> _EncodedColumn:
    return _EncodedColumn(values.dtype, values.astype(_NUMBER_DTYPES[values.dtype.name]).tobytes())


def _encode_categories(values: np.ndarray) -> _EncodedColumn:
    keys = list(map(repr, values.tolist()))  # the values themselves would not distinguish 1, 1.0 and True
    values_by_key = dict(zip(keys, values.tolist(), strict=True))
    codes_by_key = dict(zip(values_by_key, range(len(values_by_key)), strict=True))
    codes = np.fromiter(map(codes_by_key.__getitem__, keys), np.int32, len(keys))
    return _encode_numbers(codes)._replace(categories=list(values_by_key.values()))


def _encode_column(name: str, values: np.ndarray) -> _EncodedColumn:
    from numcodecs import VLenUTF8

    if values.dtype != object:
        return _encode_numbers(values)
    if name in ("name", "source") or name.endswith("_hash"):
        # A file name that is not valid UTF-8 contains surrogates, which only JSON can represent.
        with suppress(UnicodeEncodeError):
            return _EncodedColumn(_STRING_DTYPE, bytes(VLenUTF8().encode(values)))  # None becomes ""
    return _encode_categories(values)


def _decode_strings(name: str, chunk: bytes) -> np.ndarray:
    from numcodecs import VLenUTF8

    values = VLenUTF8().decode(memoryview(chunk)[:-CHECKSUM_BYTES])
    if name != "name":
        values[~values.astype(bool)] = None
    return values


def _open_column(name: str, data_type: str, categories: list[object] | None, chunk: bytes, clip_count: int) -> Column:
    if data_type == "string":
        return EncodedStringColumn(clip_count, chunk, partial(_decode_strings, name, chunk))
    numbers = np.frombuffer(memoryview(chunk)[:-CHECKSUM_BYTES], _NUMBER_DTYPES[data_type])
    if len(numbers) != clip_count:
        raise ValueError(f"the column {name!r} has {len(numbers)} values instead of {clip_count}")
    if categories is None:
        return Column.from_array(numbers)
    return CategoricalColumn(numbers, partial(parse_json_values, name, categories))


def _compute_partition_checksum(contents: Iterable[bytes]) -> str:
    digest = xxhash.xxh3_128()
    for content in contents:
        digest.update(content)
    return digest.hexdigest()


def _has_only_defaults(name: str, values: np.ndarray) -> bool:
    if name == "duration":
        return bool(np.isnan(values).all())
    defaults = ClipInfo._field_defaults
    return name in defaults and values.tolist().count(defaults[name]) == len(values)


class PartitionFiles(NamedTuple):
    """The files of a partition that has yet to be written."""

    checksum: str
    contents: dict[str, bytes]  # by relative path

    def write(self, directory: Location) -> None:
        map_io(lambda path: (directory / path).write(self.contents[path]), list(self.contents))


def encode_partition(store: Location, table: ClipTable) -> PartitionFiles:
    """Return the files for a table of one or more clips. Equal tables give identical files."""
    chunks = {}
    array_documents = {}
    data_types = {}
    categories = {}
    for name in sorted({*_REQUIRED_COLUMNS, *table.column_names}):
        values = table.get_column(name)
        if name in _REQUIRED_COLUMNS or not _has_only_defaults(name, values):
            column = _encode_column(name, values)
            array = ChunkedArray(store / name, (len(table),), column.dtype, len(table), ".", ("clip",))
            array_document = array.make_metadata()
            array_documents[f"{name}/{ZARR_METADATA}"] = json.dumps(array_document).encode()
            chunks[f"{name}/{_CHUNK_KEY}"] = column.content + compute_chunk_checksum(column.content)
            data_types[name] = array_document["data_type"]
            if column.categories is not None:
                categories[name] = column.categories
    group_document = ZARR_GROUP | {"attributes": {"columns": data_types, "categories": categories}}
    checksummed_files = {ZARR_METADATA: json.dumps(group_document).encode()} | chunks
    return PartitionFiles(_compute_partition_checksum(checksummed_files.values()), checksummed_files | array_documents)


def _read_file(file: Location) -> bytes:
    content = file.read()
    if content is None:
        raise StorageError(f"{file} is missing: the store's clip table is corrupt.")
    return content


def _parse_attributes(content: bytes) -> tuple[Mapping[str, str], Mapping[str, list[object]]]:
    with suspend_gc():
        attributes = json.loads(content)["attributes"]
    data_types = dict(attributes["columns"])
    if not all(map(str.isidentifier, data_types)):  # excludes paths that lead out of the store
        raise ValueError(f"{list(data_types)} are not valid column names")
    return data_types, attributes["categories"]


def read_partition(directory: Location, clip_count: int, expected_checksum: str) -> ClipTable:
    """Read and verify a partition's files. A column is decoded on first use, even if the files are gone by then."""
    group_content = _read_file(directory / ZARR_METADATA)
    try:
        data_types, categories = _parse_attributes(group_content)
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{directory / ZARR_METADATA} is corrupt ({type(error).__name__}: {error}).") from error
    chunks = directory.map_reads(_read_file, [directory / f"{name}/{_CHUNK_KEY}" for name in data_types])
    checksum = _compute_partition_checksum([group_content, *chunks])
    if checksum != expected_checksum:
        raise StorageError(
            f"The clip table in {directory} is corrupt: its checksum is {checksum}, but should be {expected_checksum}."
        )
    columns = {
        name: _open_column(name, data_type, categories.get(name), chunk, clip_count)
        for (name, data_type), chunk in zip(data_types.items(), chunks, strict=True)
    }
    return ClipTable(clip_count, columns)


def list_column_metadata(directory: Location) -> list[Location]:
    """Return the zarr.json files of a partition's arrays, which only other programs read."""
    data_types, _ = _parse_attributes(_read_file(directory / ZARR_METADATA))
    return [directory / name / ZARR_METADATA for name in data_types]
