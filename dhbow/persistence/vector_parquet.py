"""Vectors in a Parquet file, with one row for each clip. Importing this module imports pyarrow.

A vector is one list value, because a column for each feature would make the footer grow with features times row groups.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dhbow.data.schema import Label
from dhbow.errors import DhbowError, FileSystemError, InputError, StorageError
from dhbow.filesystem.location import Location
from dhbow.filesystem.outputs import check_format_marker
from dhbow.kernels.encoding.csr import SparseRows
from dhbow.parallel.progress import open_progress_bar
from dhbow.persistence.vector_formats import VECTOR_DTYPE, VectorMetadata
from dhbow.persistence.vector_parts import CompletedParts, PartRange
from dhbow.utils.slicing import make_slices, partition_by_size
from dhbow.utils.typing import JsonObject, Vectors

_MARKER_KEY = b"dhbow"
_ROW_GROUP_VALUES = 2**23
_VALUES_PER_CLIP = 32  # the allowance for a clip's other columns, which limits the rows in a group of short vectors
# Snappy takes little time beside the encoding of the lists, and histograms are mostly zeros.
_WRITER_OPTIONS = {
    "compression": "snappy",
    "use_dictionary": False,
    "write_statistics": ["name", "n_descriptors"],
    "write_page_checksum": True,
}


def _make_list_type(element_type: pa.DataType, length: int = -1) -> pa.DataType:
    return pa.list_(pa.field("element", element_type, nullable=False), length)


def _make_fields(types_by_name: dict[str, pa.DataType]) -> list[pa.Field]:
    return [pa.field(name, data_type, nullable=False) for name, data_type in types_by_name.items()]


_CLIP_FIELDS = _make_fields({"name": pa.string(), "labels": _make_list_type(pa.string()), "n_descriptors": pa.int64()})
_SPARSE_FIELDS = _make_fields(
    {"feature_indices": _make_list_type(pa.int32()), "feature_values": _make_list_type(pa.float32())}
)


def _make_vector_fields(n_features: int, is_sparse: bool) -> list[pa.Field]:
    return _SPARSE_FIELDS if is_sparse else _make_fields({"vector": _make_list_type(pa.float32(), n_features)})


def make_clip_table(
    location: Location, names: list[str], label_sets: Sequence[Sequence[Label]], sizes: np.ndarray
) -> pa.Table:
    """Return the columns that describe the clips. Labels are text, so that all files have the same schema."""
    labels = [list(map(str, label_set)) for label_set in label_sets]
    try:
        return pa.table([names, labels, sizes], schema=pa.schema(_CLIP_FIELDS))
    except UnicodeEncodeError as error:
        raise InputError(
            f"{location} cannot store the clip name or label {error.object!a}, because Parquet requires valid Unicode. "
            "Rename it, or use another output format."
        ) from None


def _read_vector_columns(metadata: VectorMetadata, part_range: PartRange) -> list[pa.Array]:
    if not metadata.is_sparse:
        return [pa.FixedSizeListArray.from_arrays(part_range.read_dense().ravel(), metadata.n_features)]
    vectors = part_range.read_sparse()
    offsets = pa.array(vectors.indptr, pa.int32())
    return [pa.ListArray.from_arrays(offsets, entries) for entries in (vectors.indices, vectors.values)]


def write_parquet(file: IO[bytes], clip_table: pa.Table, metadata: VectorMetadata, parts: CompletedParts) -> None:
    """Write the vectors in `parts`, one row group at a time."""
    n_clips, n_features = metadata.shape
    marker = metadata.make_marker() | {"n_features": n_features}
    if metadata.is_sparse:
        marker["layout"] = "csr"
        clip_slices = partition_by_size(2 * np.diff(parts.indptr) + _VALUES_PER_CLIP, _ROW_GROUP_VALUES)
    else:
        clip_slices = make_slices(n_clips, max(1, _ROW_GROUP_VALUES // (n_features + _VALUES_PER_CLIP)))
    schema = pa.schema([*_CLIP_FIELDS, *_make_vector_fields(n_features, metadata.is_sparse)])
    with (
        pq.ParquetWriter(file, schema, **_WRITER_OPTIONS) as writer,
        open_progress_bar("write", len(clip_slices)) as progress_bar,
    ):
        for clip_slice in clip_slices:
            vector_columns = _read_vector_columns(metadata, parts.select_clips(clip_slice))
            writer.write_table(pa.table([*clip_table[clip_slice].columns, *vector_columns], schema=schema))
            progress_bar.update()
        # Unlike the schema's metadata, this is not copied to the files that other programs derive from this one.
        writer.add_key_value_metadata({_MARKER_KEY: json.dumps(marker)})


def _is_content_error(error: Exception) -> bool:
    """Return whether `error` reports invalid content. Unlike a file system's OSError, pyarrow's has no `errno`."""
    if isinstance(error, DhbowError | MemoryError):
        return False
    return isinstance(error, pa.ArrowException | ValueError) or (type(error) is OSError and error.errno is None)


@contextmanager
def _open_parquet(location: Location) -> Iterator[pq.ParquetFile]:
    """Open a file, and convert the errors of invalid content in the block to StorageError."""
    with location.open() as file:
        try:
            yield pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
        except Exception as error:
            if not _is_content_error(error):
                raise
            raise StorageError(f"{location} is not a Parquet file, or is corrupt: {str(error).strip()}") from error


def _get_marker(parquet_file: pq.ParquetFile) -> JsonObject | None:
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(parquet_file.metadata.metadata[_MARKER_KEY]))
    return None


def read_parquet_marker(location: Location) -> JsonObject | None:
    """Return the format marker of the file at `location`, or None if dhbow did not write it."""
    if not location.is_file():
        return None
    try:
        with _open_parquet(location) as parquet_file:
            return _get_marker(parquet_file)
    except FileSystemError:
        raise
    except StorageError:
        return None


def _read_metadata(location: Location, parquet_file: pq.ParquetFile) -> VectorMetadata:
    marker = _get_marker(parquet_file)
    check_format_marker(location, marker, "vectors")
    assert marker is not None
    n_features = marker.get("n_features", 0)
    is_sparse = marker.get("layout") == "csr"
    is_valid_size = type(n_features) is int and 0 < n_features < 2**31
    fields = list(parquet_file.schema_arrow)
    if not is_valid_size or fields != _CLIP_FIELDS + _make_vector_fields(n_features, is_sparse):
        raise StorageError(f"{location} is corrupt: its columns and its format marker disagree.")
    table = parquet_file.read(["name", "n_descriptors"], use_threads=False)
    empty_clips = np.flatnonzero(table["n_descriptors"].to_numpy() == 0).tolist()
    return VectorMetadata(table["name"].to_pylist(), n_features, is_sparse, marker.get("model"), empty_clips)


def _read_row_group(parquet_file: pq.ParquetFile, metadata: VectorMetadata, index: int) -> np.ndarray | SparseRows:
    table = parquet_file.read_row_group(index, use_threads=False)
    if not metadata.is_sparse:
        return table["vector"].combine_chunks().flatten().to_numpy().reshape(len(table), metadata.n_features)
    indices, values = (table[field.name].combine_chunks() for field in _SPARSE_FIELDS)
    if indices.offsets != values.offsets:
        raise ValueError("feature_indices and feature_values have different lengths.")
    indptr = indices.offsets.to_numpy().astype(np.int64)
    return SparseRows(indptr, indices.flatten().to_numpy(), values.flatten().to_numpy(), metadata.n_features)


def _read_vectors(parquet_file: pq.ParquetFile, metadata: VectorMetadata) -> Vectors:
    batches = map(partial(_read_row_group, parquet_file, metadata), range(parquet_file.num_row_groups))
    if metadata.is_sparse:
        no_rows = SparseRows.from_matrix(np.empty((0, metadata.n_features), VECTOR_DTYPE))
        matrix = SparseRows.stack([no_rows, *cast("Iterator[SparseRows]", batches)]).to_scipy()
        matrix.check_format()
        return matrix
    vectors = np.empty(metadata.shape, VECTOR_DTYPE)
    start = 0
    for batch in batches:
        vectors[start : start + len(batch)] = batch
        start += len(batch)
    return vectors


@contextmanager
def open_parquet_vectors(location: Location) -> Iterator[tuple[VectorMetadata, Callable[[], Vectors]]]:
    """Yield the validated metadata of a file, and a function that reads its vectors within the block."""
    with _open_parquet(location) as parquet_file:
        metadata = _read_metadata(location, parquet_file)
        yield metadata, partial(_read_vectors, parquet_file, metadata)


def verify_parquet_vectors(location: Location) -> list[str]:
    """Return an error message for each row group that cannot be read. Each page is checked against its checksum."""
    messages = []
    with _open_parquet(location) as parquet_file:
        metadata = _read_metadata(location, parquet_file)
        for index in range(parquet_file.num_row_groups):
            try:
                _read_row_group(parquet_file, metadata, index)
            except Exception as error:
                if not _is_content_error(error):
                    raise
                messages.append(f"Row group {index} of {location} is corrupt: {str(error).strip()}")
    return messages
