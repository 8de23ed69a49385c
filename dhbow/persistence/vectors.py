"""Storage of one vector per clip in Zarr: a dense array, or a group with the three arrays of a CSR matrix.

Zarr allows two separators in a chunk key, as in `c/0/0` and `c.0.0`. New vectors use the one that the old vectors
do not use, so both versions' chunks exist side by side until `zarr.json` switches between them.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from dhbow.errors import FileSystemError, StorageError
from dhbow.filesystem.location import Location, PathLike, map_io
from dhbow.filesystem.locking import check_write_lock
from dhbow.filesystem.outputs import (
    ZARR_GROUP,
    check_format_marker,
    check_replaceable,
    get_zarr_marker,
    read_json_object,
)
from dhbow.filesystem.transactions import DirectoryTransaction, make_segment_prefix, open_transaction
from dhbow.filesystem.zarr_arrays import CHUNK_KEY_SEPARATORS, ZARR_METADATA, ChunkedArray, get_chunk_rows
from dhbow.persistence.vector_formats import VECTOR_DTYPE, VectorMetadata, find_vector_format, is_vector_file
from dhbow.utils.typing import JsonObject, StorageOptions, Vectors

_CSR_DTYPES: dict[str, np.dtype] = {
    "data": VECTOR_DTYPE,
    "indices": np.dtype(np.int32),
    "indptr": np.dtype(np.int64),
}
_CSR_DIMENSIONS = {"data": "entry", "indices": "entry", "indptr": "clip_boundary"}
_DENSE_DIMENSIONS = ("clip", "feature")


def _make_zarr_marker(metadata: VectorMetadata) -> JsonObject:
    return metadata.make_marker() | {"empty_clips": metadata.empty_clips}


def _is_sparse(document: JsonObject) -> bool:
    marker = get_zarr_marker(document) or {}
    return marker.get("layout") == "csr"


def _open_arrays(location: Location, document: JsonObject) -> dict[str, ChunkedArray]:
    """Return the arrays of committed vectors, by the prefix of their files' relative paths."""
    if not _is_sparse(document):
        return {"": ChunkedArray.from_metadata(location, document)}
    # The consolidated metadata takes precedence: it is committed atomically, and each array's copy is written later.
    consolidated = (document.get("consolidated_metadata") or {}).get("metadata") or {}
    arrays = {}
    for name in _CSR_DTYPES:
        array_metadata = read_json_object(location / name / ZARR_METADATA)
        if array_metadata is not None:  # raises if another program has rewritten the array
            ChunkedArray.from_metadata(location / name, array_metadata)
        arrays[f"{name}/"] = ChunkedArray.from_metadata(location / name, consolidated.get(name, array_metadata))
    return arrays


def _list_chunk_paths(prefix: str, array: ChunkedArray) -> list[str]:
    return [prefix + array.get_chunk_key(index) for index in range(array.n_chunks)]


def _list_vector_paths(location: Location, document: JsonObject) -> set[str]:
    """Return the relative paths of the files that `document` references.

    Vectors with invalid metadata must remain replaceable. Their chunks are not listed, and so are never deleted.
    """
    paths = {f"{name}/{ZARR_METADATA}" for name in _CSR_DTYPES} if _is_sparse(document) else set()
    try:
        arrays = _open_arrays(location, document)
    except FileSystemError:
        raise
    except StorageError:
        return paths
    for prefix, array in arrays.items():
        paths.update(_list_chunk_paths(prefix, array))
    return paths


@contextmanager
def open_vector_transaction(
    location: Location, overwrite: bool, job_key: str | None
) -> Iterator[tuple[DirectoryTransaction, Location]]:
    """Yield a transaction, which the block must commit, and the segment directory in which to stage its files.

    The segment already contains any files that an interrupted run with the same `job_key` wrote.
    """
    segment_name = f"{make_segment_prefix(job_key)}0"
    with open_transaction(location, "vectors", _list_vector_paths, overwrite=overwrite, resumes=True) as transaction:
        transaction.record_segments([segment_name])
        yield transaction, location / segment_name


def _move_chunks(
    transaction: DirectoryTransaction, staged_arrays: Mapping[str, ChunkedArray]
) -> dict[str, ChunkedArray]:
    """Move the chunks of `staged_arrays` to unused keys, and return the arrays with the separator of those keys.

    Both mappings are keyed by the prefix of the destination paths.
    """
    location = transaction.location
    foreign_paths = transaction.list_foreign_files()
    occupied_paths = transaction.previous_paths | foreign_paths
    conflicting_paths: set[str] = set()
    for separator in CHUNK_KEY_SEPARATORS:
        arrays = {prefix: replace(array, separator=separator) for prefix, array in staged_arrays.items()}
        chunk_paths = [path for prefix, array in arrays.items() for path in _list_chunk_paths(prefix, array)]
        if occupied_paths.isdisjoint(chunk_paths):
            conflicting_paths.clear()
            break
        conflicting_paths |= occupied_paths.intersection(chunk_paths)
    metadata_paths = [prefix + ZARR_METADATA for prefix in arrays if prefix]
    conflicting_paths |= foreign_paths.intersection(metadata_paths)
    if conflicting_paths:
        # A file without a marker is never replaceable, so this raises.
        reported_path = min(conflicting_paths & foreign_paths or conflicting_paths)
        check_replaceable(location / reported_path, None, "vectors", overwrite=True)

    transaction.record_files([*chunk_paths, *metadata_paths])
    check_write_lock(location)
    sources = [array.location / key for array in staged_arrays.values() for key in _list_chunk_paths("", array)]
    moves = [(source, location / path) for source, path in zip(sources, chunk_paths, strict=True)]
    map_io(lambda move: Location.move_to(*move), moves)
    return arrays


def make_dense_array(segment: Location, metadata: VectorMetadata, chunk_rows: int) -> ChunkedArray:
    """Return the staged array of dense vectors, whose chunks have at most `chunk_rows` rows."""
    chunk_rows = min(chunk_rows, max(len(metadata.names), 1))
    return ChunkedArray(segment, metadata.shape, VECTOR_DTYPE, chunk_rows, dimension_names=_DENSE_DIMENSIONS)


def commit_dense_vectors(transaction: DirectoryTransaction, metadata: VectorMetadata, array: ChunkedArray) -> None:
    """Commit a staged array whose every chunk has been written."""
    (array,) = _move_chunks(transaction, {"": array}).values()
    attributes = {"dhbow": _make_zarr_marker(metadata), "names": metadata.names}
    transaction.commit(array.make_metadata() | {"attributes": attributes})


def make_csr_arrays(segment: Location, indptr: np.ndarray) -> dict[str, ChunkedArray]:
    """Return the staged arrays of the CSR matrix that has `indptr`, by name."""
    arrays = {}
    for name, dtype in _CSR_DTYPES.items():
        length = len(indptr) if name == "indptr" else int(indptr[-1])
        chunk_rows = min(get_chunk_rows(1, dtype), max(length, 1))
        dimension_names = (_CSR_DIMENSIONS[name],)
        arrays[name] = ChunkedArray(segment / name, (length,), dtype, chunk_rows, dimension_names=dimension_names)
    return arrays


def commit_sparse_vectors(
    transaction: DirectoryTransaction, metadata: VectorMetadata, staged_arrays: dict[str, ChunkedArray]
) -> None:
    """Commit the arrays of `make_csr_arrays`, whose every chunk has been written."""
    arrays = _move_chunks(transaction, {f"{name}/": array for name, array in staged_arrays.items()})
    array_metadata = {name: arrays[f"{name}/"].make_metadata() for name in _CSR_DTYPES}

    def write_array_metadata() -> None:
        for name, document in array_metadata.items():
            file = transaction.location / name / ZARR_METADATA
            staged_file = staged_arrays[name].location / ZARR_METADATA
            file.write(json.dumps(document).encode(), staged=staged_file, durable=transaction.previous is not None)

    # Previous sparse vectors use the same metadata files, which must describe them until the commit.
    replaces_sparse = transaction.previous is not None and _is_sparse(transaction.previous)
    if not replaces_sparse:
        write_array_metadata()
    attributes = {
        "dhbow": _make_zarr_marker(metadata) | {"layout": "csr"},
        "shape": metadata.shape,
        "names": metadata.names,
    }
    consolidated_metadata = {"kind": "inline", "must_understand": False, "metadata": array_metadata}
    transaction.commit(ZARR_GROUP | {"attributes": attributes, "consolidated_metadata": consolidated_metadata})
    if replaces_sparse:
        write_array_metadata()


def open_vectors(location: Location, document: JsonObject | None = None) -> tuple[VectorMetadata, list[ChunkedArray]]:
    """Return validated metadata, and either one dense array or the CSR arrays data, indices and indptr.

    `document` is the content of the vectors' zarr.json, if that has already been read.
    """
    document = document or read_json_object(location / ZARR_METADATA)
    marker = get_zarr_marker(document)
    check_format_marker(location, marker, "vectors")
    assert document is not None and marker is not None
    is_sparse = _is_sparse(document)
    arrays = list(_open_arrays(location, document).values())
    expected_dtypes = list(_CSR_DTYPES.values()) if is_sparse else [VECTOR_DTYPE]
    with suppress(KeyError, TypeError, ValueError):
        names = list(document["attributes"]["names"])
        n_clips, n_features = document["attributes"]["shape"] if is_sparse else arrays[0].shape
        empty_clips = list(marker.get("empty_clips", ()))
        is_consistent = (
            n_clips == len(names)
            and [array.dtype for array in arrays] == expected_dtypes
            and (not is_sparse or arrays[2].shape == (n_clips + 1,))
            and all(index in range(n_clips) for index in empty_clips)
        )
        if is_consistent:
            return VectorMetadata(names, int(n_features), is_sparse, marker.get("model"), empty_clips), arrays
    raise StorageError(f"{location} is corrupt: its names, shape and data types disagree.")


def _read_zarr_vectors(location: Location, metadata: VectorMetadata, arrays: list[ChunkedArray]) -> Vectors:
    """Read into memory the vectors that `open_vectors` returned."""
    if not metadata.is_sparse:
        return arrays[0].read()
    from dhbow.kernels.encoding.csr import SparseRows  # imports Numba and SciPy

    values, indices, indptr = (array.read() for array in arrays)
    try:
        vectors = SparseRows(indptr, indices, values, metadata.n_features).to_scipy()
        vectors.check_format()
    except ValueError as error:
        raise StorageError(f"{location} is corrupt: {error}.") from error
    return vectors


@contextmanager
def open_vector_reader(
    location: Location, document: JsonObject | None = None
) -> Iterator[tuple[VectorMetadata, Callable[[], Vectors]]]:
    """Yield the metadata of Zarr or Parquet vectors, and a function that reads them within the block.

    `document` is the content of the vectors' zarr.json, if that has already been read.
    """
    vector_format = find_vector_format(location)
    if not is_vector_file(location):
        metadata, arrays = open_vectors(location, document)
        yield metadata, partial(_read_zarr_vectors, location, metadata, arrays)
    elif vector_format == "parquet":
        from dhbow.persistence.vector_parquet import open_parquet_vectors  # imports pyarrow

        with open_parquet_vectors(location) as reader:
            yield reader
    else:
        raise StorageError(
            f"{location} has the {vector_format} format, but dhbow reads only Zarr and Parquet vectors. "
            "Read it with NumPy, SciPy or scikit-learn, or encode to a .zarr or .parquet path."
        )


def load_vectors(path: PathLike, *, storage_options: StorageOptions = None) -> tuple[Vectors, list[str]]:
    """Load the Zarr or Parquet vectors that an encoder's ``transform_to`` or ``dhbow encode`` wrote.

    Parameters
    ----------
    path : str or path-like
        Local path or fsspec URL of the vectors.
    storage_options : mapping, default=None
        Options for the fsspec file system of a URL, such as credentials.

    Returns
    -------
    vectors : ndarray or scipy.sparse.csr_array of shape (n_clips, n_features)
        One float32 vector per clip. The matrix is sparse if the encoder's output was sparse.
    names : list of str
        Name of each clip.

    Raises
    ------
    StorageError
        If `path` does not exist, does not contain Zarr or Parquet vectors, or is unfinished or corrupt.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from dhbow import BoW, load_vectors
    >>> clips = [np.eye(4, dtype=np.float32), np.ones((3, 4), dtype=np.float32)]
    >>> encoder = BoW(codebooks=np.eye(4)).fit(clips)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = encoder.transform_to(clips, f"{directory}/vectors.zarr")
    ...     vectors, names = load_vectors(f"{directory}/vectors.zarr")
    >>> vectors.shape, names
    ((2, 4), ['0', '1'])
    """
    with open_vector_reader(Location.from_path(path, storage_options)) as (metadata, read_vectors):
        return read_vectors(), metadata.names
