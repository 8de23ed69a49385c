"""Streaming of an encoder's vectors to Zarr or to a file, such that an interrupted job resumes.

A task that finalizes a group of clips also writes its vectors, with a checksum, under a name that identifies the job.
For dense Zarr that file is a chunk of the output. For every other output it is a part (`persistence/vector_parts.py`).
"""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress

import numpy as np

from dhbow.data.collection import Collection
from dhbow.data.hashing import make_cache_key
from dhbow.data.schema import Label
from dhbow.encoders.aggregation import Finalization, PartialAggregate, finalize_aggregate
from dhbow.encoders.blocks import EncodingJob, encode_groups, get_dense_group_size, plan_groups
from dhbow.encoders.output_parts import PartConversion, PartEncoder, Postprocess
from dhbow.errors import FileSystemError, InputError, StorageError
from dhbow.filesystem.location import Location
from dhbow.filesystem.locking import acquire_write_lock
from dhbow.filesystem.preflight import check_disk_space, check_workers_write
from dhbow.filesystem.shared_directory import share_directory
from dhbow.filesystem.zarr_arrays import ChunkedArray
from dhbow.parallel.map_reduce import run_blocks
from dhbow.persistence.vector_exports import FILE_WRITERS, VectorFileWriter
from dhbow.persistence.vector_formats import VECTOR_DTYPE, VectorMetadata, select_vector_format
from dhbow.persistence.vector_parts import PartFiles, open_work_directory, to_dense
from dhbow.persistence.vector_rechunking import write_csr_arrays, write_dense_array
from dhbow.persistence.vectors import (
    commit_dense_vectors,
    commit_sparse_vectors,
    make_dense_array,
    open_vector_transaction,
)
from dhbow.utils.slicing import make_slices

_MAX_BATCH_VALUES = 2**26


def make_clip_batches(n_features: int, n_clips: int) -> list[slice]:
    """Return slices of clips whose vectors fit in memory together."""
    return make_slices(n_clips, max(1, _MAX_BATCH_VALUES // n_features))


def describe_vectors(clips: Collection, n_features: int, is_sparse: bool, model_fingerprint: str) -> VectorMetadata:
    empty_clips = np.flatnonzero(clips.sizes == 0).tolist()
    return VectorMetadata(clips.names.tolist(), n_features, is_sparse, model_fingerprint, empty_clips)


def _make_job_key(job: EncodingJob, metadata: VectorMetadata, groups: list[slice], content_name: str) -> str | None:
    """Return a key for everything that determines the files of `groups`, or None if the rows have no identity."""
    rows_identity = job.clips.rows_identity
    if rows_identity is None:
        return None
    group_stops = np.array([group.stop for group in groups])
    # The fingerprint ignores `sparse_output`, which postprocessing steps can depend on.
    sparse_flags = [metadata.is_sparse, *(aggregation.sparse_output for aggregation in job.aggregations)]
    return make_cache_key(rows_identity, metadata.model_fingerprint, sparse_flags, group_stops, content_name)


@contextmanager
def _keep_for_retry(job_key: str | None, set_keeps_files: Callable[[bool], None]) -> Iterator[None]:
    """Keep the job's files after any error from now on, except after one in the block that a retry would repeat."""
    set_keeps_files(job_key is not None)
    try:
        yield
    except FileSystemError:
        raise
    except InputError, StorageError:
        set_keeps_files(False)
        raise


def _check_space(location: Location, metadata: VectorMetadata, n_dense_vectors: int) -> None:
    check_disk_space(location, VECTOR_DTYPE.itemsize * metadata.n_features * n_dense_vectors)


def _count_dense_part_vectors(job: EncodingJob, metadata: VectorMetadata, groups: list[slice]) -> int:
    """Return the number of vectors in the parts of `groups`, or 0 if those are sparse, and so of unknown size."""
    if metadata.is_sparse or all(aggregation.is_sparse for aggregation in job.aggregations):
        return 0
    return sum(group.stop - group.start for group in groups)


def _finalize_to_chunk(array: ChunkedArray, finalizations: list[Finalization], aggregate: PartialAggregate) -> None:
    vectors = to_dense(finalize_aggregate(finalizations, aggregate))
    array.write_chunk(aggregate.first_clip // array.chunk_rows, vectors)


def _write_zarr_chunks(job: EncodingJob, location: Location, metadata: VectorMetadata, overwrite: bool) -> None:
    """Write dense Zarr vectors with one chunk for each group."""
    group_size = get_dense_group_size(job.aggregations)
    groups = make_slices(len(job.clips), group_size)
    job_key = _make_job_key(job, metadata, groups, "chunks")
    with open_vector_transaction(location, overwrite, job_key) as (transaction, segment):
        array = make_dense_array(segment, metadata, group_size)
        if not job.runs_in_process:
            check_workers_write(location)
        if segment.exists():
            chunk_errors = run_blocks("check", array.verify_chunk, range(array.n_chunks))
            groups = list(compress(groups, chunk_errors))
        _check_space(location, metadata, array.chunk_rows * len(groups))
        with _keep_for_retry(job_key, partial(setattr, transaction, "keeps_segments")):
            encode_groups(job, groups, partial(_finalize_to_chunk, array))
        commit_dense_vectors(transaction, metadata, array)


def _write_zarr_from_parts(
    job: EncodingJob, location: Location, metadata: VectorMetadata, postprocess: Postprocess | None, overwrite: bool
) -> None:
    """Write Zarr vectors whose chunks are not the groups: sparse vectors, or those of postprocessing steps."""
    groups = plan_groups(job)
    job_key = _make_job_key(job, metadata, groups, "vectors")
    with open_vector_transaction(location, overwrite, job_key) as (transaction, segment):
        # A transaction deletes only files that are named like those of a Zarr array.
        files = PartFiles(segment / "parts", "c.")
        with share_directory(location, job.runs_in_process) as directory:
            encoder = PartEncoder(job, groups, files, directory)
            encoder.find_valid_parts()
            n_output_vectors = 0 if metadata.is_sparse else len(job.clips)
            n_part_vectors = _count_dense_part_vectors(job, metadata, encoder.missing_groups)
            _check_space(location, metadata, n_output_vectors + n_part_vectors)
            with _keep_for_retry(job_key, partial(setattr, transaction, "keeps_segments")):
                parts = encoder.encode_missing_parts(PartConversion(metadata.is_sparse, postprocess))
            if metadata.is_sparse:
                commit_sparse_vectors(transaction, metadata, write_csr_arrays(segment, parts))
            else:
                commit_dense_vectors(transaction, metadata, write_dense_array(segment, metadata, parts))


def _write_file(job: EncodingJob, writer: VectorFileWriter, postprocess: Postprocess | None, overwrite: bool) -> None:
    location = writer.location
    metadata = writer.metadata
    groups = plan_groups(job)
    serialize = writer.get_part_serializer()
    job_key = _make_job_key(job, metadata, groups, "vectors" if serialize is None else serialize.__name__)
    with acquire_write_lock(location):
        writer.prepare(overwrite)
        with (
            open_work_directory(location, job_key or uuid.uuid4().hex) as work_directory,
            share_directory(work_directory.location, job.runs_in_process) as directory,
        ):
            encoder = PartEncoder(job, groups, work_directory.files, directory)
            encoder.find_valid_parts()
            n_output_vectors = len(job.clips) if writer.stores_every_value else 0
            n_part_vectors = _count_dense_part_vectors(job, metadata, encoder.missing_groups)
            _check_space(location, metadata, n_output_vectors + n_part_vectors)
            with _keep_for_retry(job_key, partial(setattr, work_directory, "keeps_parts")):
                parts = encoder.encode_missing_parts(PartConversion(metadata.is_sparse, postprocess, serialize))
            writer.write(parts)


def write_vectors(
    job: EncodingJob,
    location: Location,
    metadata: VectorMetadata,
    model_classes: Sequence[Label],
    overwrite: bool,
    postprocess: Postprocess | None = None,
) -> None:
    """Write the vectors of `job` in the format that the extension of `location` selects.

    Each task applies `postprocess` to its vectors. `metadata` describes the result.
    """
    vector_format = select_vector_format(location)
    if vector_format != "zarr":
        writer = FILE_WRITERS[vector_format](location, job.clips, metadata, model_classes)
        _write_file(job, writer, postprocess, overwrite)
    elif metadata.is_sparse or postprocess is not None:
        _write_zarr_from_parts(job, location, metadata, postprocess, overwrite)
    else:
        _write_zarr_chunks(job, location, metadata, overwrite)
