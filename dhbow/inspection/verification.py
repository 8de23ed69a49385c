"""Integrity checks that read all the data of a store, of vectors or of a model."""

from itertools import chain

from dhbow.data.collection import Collection
from dhbow.data.manifest import read_store
from dhbow.data.schema import get_array_formats
from dhbow.data.store_contents import StoreContents
from dhbow.data.table_files import list_column_metadata
from dhbow.errors import StorageError
from dhbow.filesystem.artifacts import detect_artifact_kind
from dhbow.filesystem.location import Location, PathLike, map_io
from dhbow.filesystem.outputs import read_json_object
from dhbow.filesystem.zarr_arrays import ZARR_METADATA, ChunkedArray
from dhbow.parallel.map_reduce import run_blocks
from dhbow.persistence.vector_formats import find_vector_format
from dhbow.persistence.vectors import open_vectors
from dhbow.utils.slicing import make_slices, partition_by_size
from dhbow.utils.typing import StorageOptions

_BYTES_PER_TASK = 2**27  # for a store
_CHUNKS_PER_TASK = 64  # for vectors


def _verify_clips(clips: Collection) -> list[str]:
    """Return an error message for each clip that cannot be read or does not match its stored hash."""
    try:
        computed_hashes = clips.compute_hashes()
    except StorageError as error:
        if len(clips) == 1:
            return [f"Clip {clips.names[0]!r}: {error}"]
        # Bisect to identify the clips that cannot be read.
        midpoint = (len(clips) + 1) // 2
        return _verify_clips(clips[:midpoint]) + _verify_clips(clips[midpoint:])
    return [
        f"Clip {name!r}: the hash of its rows is {computed_hash}, but the stored hash is {stored_hash}."
        for name, stored_hash, computed_hash in zip(clips.names, clips.stored_hashes, computed_hashes, strict=True)
        if computed_hash != stored_hash
    ]


def _verify_array_metadata(contents: StoreContents) -> list[str]:
    """Return an error message for each array without a zarr.json, which other Zarr readers need and dhbow does not."""
    files = [
        contents.store / segment.name / array_name / ZARR_METADATA
        for schema, segments in contents.sets.values()
        for segment in segments
        for array_name in get_array_formats(schema)
    ]
    for _, entry in contents.partitions:
        if entry is not None:
            files += list_column_metadata(contents.store / entry["name"])
    documents = map_io(read_json_object, files)
    return [f"{file} is missing or invalid." for file, document in zip(files, documents, strict=True) if not document]


def _verify_store(contents: StoreContents) -> list[str]:
    all_clips = Collection.from_store(contents)
    subsets = []
    for set_name in all_clips.descriptor_sets:
        clips = all_clips.select_set(set_name)
        clips.check_worker_access()
        rows_per_task = _BYTES_PER_TASK // max(clips.schema.row_bytes, 1)
        subsets += [clips[clip_slice] for clip_slice in partition_by_size(clips.sizes, rows_per_task)]
    messages_by_task = run_blocks("verify", _verify_clips, subsets)
    return [*chain.from_iterable(messages_by_task), *_verify_array_metadata(contents)]


def _verify_chunks(task: tuple[ChunkedArray, slice]) -> list[str]:
    array, chunk_slice = task
    messages = map(array.verify_chunk, range(chunk_slice.start, chunk_slice.stop))
    return [message for message in messages if message is not None]


def _verify_arrays(arrays: list[ChunkedArray]) -> list[str]:
    tasks = [(array, chunk_slice) for array in arrays for chunk_slice in make_slices(array.n_chunks, _CHUNKS_PER_TASK)]
    messages_by_task = run_blocks("verify", _verify_chunks, tasks)
    return list(chain.from_iterable(messages_by_task))


def verify(path: PathLike, *, storage_options: StorageOptions = None) -> list[str]:
    """Check the integrity of a store, of Zarr or Parquet vectors, or of a model.

    All data is read, in parallel. Each chunk is checked against its CRC-32C checksum, and each clip of
    a store also against its hash. A model is checked by loading it.

    Parameters
    ----------
    path : str or path-like
        Local path or fsspec URL of the store, the vectors or the model.
    storage_options : mapping, default=None
        Options for the fsspec file system of a URL, such as credentials.

    Returns
    -------
    list of str
        One message for each corrupt or missing clip, chunk or metadata file. The list is empty if the
        data is intact.

    Raises
    ------
    StorageError
        If `path` cannot be opened. This includes a corrupt model.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from dhbow import verify, write_collection
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = write_collection([np.ones((5, 8))], f"{directory}/clips.zarr")
    ...     verify(f"{directory}/clips.zarr")
    []
    """
    location = Location.from_path(path, storage_options)
    match detect_artifact_kind(location):
        case "model", _ if find_vector_format(location) == "parquet":
            from dhbow.persistence.vector_parquet import verify_parquet_vectors  # imports pyarrow

            return verify_parquet_vectors(location)
        case "model", _:
            from dhbow.models.model_io import load_model  # imports scikit-learn

            load_model(path, storage_options=storage_options)
            return []
        case "vectors", document:
            _, arrays = open_vectors(location, document)
            return _verify_arrays(arrays)
        case _, document:
            return _verify_store(read_store(location, document))
