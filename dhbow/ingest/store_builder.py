"""Parallel writing of input files to a new or existing store. An interrupted job resumes from its finished segments."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from dhbow.data.clip_table import ClipTable
from dhbow.data.collection import Collection
from dhbow.data.manifest import (
    commit_store,
    describe_segment_clips,
    open_store_transaction,
    parse_segment_clips,
    read_store,
)
from dhbow.data.schema import DescriptorSchema
from dhbow.data.segments import SegmentClips, SegmentWriter
from dhbow.data.store_contents import NewRows, StoreContents, concatenate_segment_clips, join_set_tables
from dhbow.errors import FileSystemError, InputError, StorageError, VideoError
from dhbow.filesystem.input_files import compute_file_fingerprint
from dhbow.filesystem.location import Location
from dhbow.filesystem.outputs import ZARR_GROUP, get_zarr_marker, read_json_object
from dhbow.filesystem.preflight import check_disk_space, check_workers_read, check_workers_write, get_free_bytes
from dhbow.filesystem.transactions import SEGMENT_PREFIX, DirectoryTransaction
from dhbow.filesystem.zarr_arrays import ZARR_METADATA
from dhbow.ingest.annotations import Annotations
from dhbow.ingest.appending import StoredClips
from dhbow.ingest.discovery import InputFile
from dhbow.ingest.readers import ClipReader
from dhbow.parallel.map_reduce import run_blocks
from dhbow.parallel.pools import run_in_processes, run_short_calls
from dhbow.utils.sampling import select_evenly

log = logging.getLogger("dhbow")

# A task gets no further file once it exceeds this fraction of the input, within these limits. With fewer tasks, some
# threads would be idle for much of a short job.
_TASK_INPUT_FRACTION = 1 / 16
_MIN_TASK_INPUT_BYTES = 2**24
_MAX_TASK_INPUT_BYTES = 2**27
_FULL_SIZE_TASK_COUNT = 128  # tasks reach the reader's `max_files_per_segment` once there are this many
_SEGMENT_HASH_LENGTH = 20
_MIN_FILES_FOR_PROCESSES = 2**14  # opening files is bound by the GIL, and this many repay the processes' start-up
_ACCESS_PROBE_FILE_COUNT = 3
_RECORD_KEY = "dhbow_resume"  # the attribute of a finished segment that lists its clips

type _Failures = dict[str, str]  # the cause by the path of each file that failed
type _FileVersion = tuple[int, int]  # size in bytes, and modification time in nanoseconds


class _FileBatch(NamedTuple):
    segment_names: list[str]  # one for each descriptor set
    files: list[InputFile]
    input_bytes: int


class AppendTarget(NamedTuple):
    """The finished store that a job appends to. Without one, `contents` is None."""

    contents: StoreContents | None = None
    clip_count: int = 0

    @property
    def schemas(self) -> dict[str, DescriptorSchema]:
        return {} if self.contents is None else {name: schema for name, (schema, _) in self.contents.sets.items()}

    def iter_names(self) -> Iterator[str]:
        return iter(()) if self.contents is None else self.contents.table.iter_column("name")


def read_append_target(store: Location, append: bool) -> AppendTarget:
    """Read a store before its write lock is acquired. `fill_store` reads it again if it has changed since."""
    document = read_json_object(store / ZARR_METADATA) if append else None
    marker = get_zarr_marker(document)
    if not marker or marker.get("kind") != "store" or marker.get("unfinished"):
        return AppendTarget()
    contents = read_store(store, document)
    return AppendTarget(contents, len(contents.table))


def _read_file_version(path: Path) -> _FileVersion:
    try:
        status = path.stat()
    except OSError:
        return 0, 0  # the error is reported when the file is read
    return status.st_size, status.st_mtime_ns


def _partition_files(files: Sequence[InputFile], max_files: int) -> Iterator[list[tuple[InputFile, _FileVersion]]]:
    """Yield batches of consecutive files, limited in both their number and their total size."""
    file_versions = [_read_file_version(file.path) for file in files]
    total_bytes = sum(size for size, _ in file_versions)
    max_bytes = min(max(total_bytes * _TASK_INPUT_FRACTION, _MIN_TASK_INPUT_BYTES), _MAX_TASK_INPUT_BYTES)
    batch: list[tuple[InputFile, _FileVersion]] = []
    batch_bytes = 0
    for file, file_version in zip(files, file_versions, strict=True):
        batch.append((file, file_version))
        batch_bytes += file_version[0]
        if len(batch) == max_files or batch_bytes > max_bytes:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch


def _compute_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _plan_tasks(files: Sequence[InputFile], reader: ClipReader, committed_manifest: str) -> list[_FileBatch]:
    """Divide `files` into tasks, each of which writes one segment for each descriptor set.

    A segment's name is a hash of all its inputs, so a resumed job finds it again unless they have changed. The hash
    includes `committed_manifest`, so that no segment in use is written again.
    """
    # Below the limit, the number of tasks and their size both grow with the square root of the number of files.
    balanced_size = math.ceil(math.sqrt(len(files) * reader.max_files_per_segment / _FULL_SIZE_TASK_COUNT))
    max_files = min(reader.max_files_per_segment, balanced_size)
    job_hash = _compute_hash((version("dhbow"), reader, committed_manifest))
    set_names = list(reader.schemas)
    tasks = []
    for batch in _partition_files(files, max_files):
        file_keys = [(str(file.path), *file.info, file_version) for file, file_version in batch]
        task_hash = _compute_hash((job_hash, file_keys))
        segment_names = [SEGMENT_PREFIX + _compute_hash((task_hash, name))[:_SEGMENT_HASH_LENGTH] for name in set_names]
        input_bytes = sum(size for _, (size, _) in batch)
        tasks.append(_FileBatch(segment_names, [file for file, _ in batch], input_bytes))
    return tasks


def _load_finished_segment(store: Location, name: str, schema: DescriptorSchema) -> SegmentClips | None:
    """Return the segment if a previous run finished it and all its chunks are valid."""
    record = read_json_object(store / name / ZARR_METADATA, "attributes", _RECORD_KEY)
    if record is None:
        return None
    try:
        segment_clips = parse_segment_clips(store, schema, record)
        arrays = segment_clips.segment.arrays.values() if segment_clips.segment else ()
    except FileSystemError:
        raise
    except LookupError, StorageError, TypeError, ValueError:
        return None
    chunk_errors = (array.verify_chunk(index) for array in arrays for index in range(array.n_chunks))
    return None if any(chunk_errors) else segment_clips


def _write_batch(store: Location, reader: ClipReader, task: _FileBatch) -> tuple[list[SegmentClips], _Failures]:
    schemas = dict(zip(task.segment_names, reader.schemas.values(), strict=True))
    finished_segments = list(filter(None, (_load_finished_segment(store, *entry) for entry in schemas.items())))
    if len(finished_segments) == len(schemas):
        return finished_segments, {}
    writers = [SegmentWriter(store, name, schema) for name, schema in schemas.items()]
    failures = {}
    for path, info in task.files:
        n_previous_clips = len(writers[0].infos)
        try:
            fingerprint = compute_file_fingerprint(path)
            reader.write_clips(InputFile(path, info._replace(source=fingerprint)), writers)
        except (InputError, VideoError) as error:
            for writer in writers:
                writer.drop_clips(n_previous_clips)
            failures[str(path)] = str(error)
    segments = [writer.close() for writer in writers]
    # A segment with a failure gets no record, so that a resumed job retries the file in case the cause was transient.
    for name, segment_clips in zip(schemas, segments, strict=True):
        if segment_clips.segment and not failures:
            document = ZARR_GROUP | {"attributes": {_RECORD_KEY: describe_segment_clips(segment_clips)}}
            (store / name / ZARR_METADATA).write(json.dumps(document).encode())
    return segments, failures


def _check_free_space(store: Location, reader: ClipReader, tasks: list[_FileBatch]) -> None:
    existing_names = set(store.list_names())
    input_bytes = sum(task.input_bytes for task in tasks if existing_names.isdisjoint(task.segment_names))
    if input_bytes * reader.max_size_ratio > get_free_bytes(store):
        files = [file for task in tasks for file in task.files]
        check_disk_space(store, input_bytes * reader.estimate_size_ratio(files))


def _write_segments(
    transaction: DirectoryTransaction, files: Sequence[InputFile], reader: ClipReader
) -> tuple[list[list[SegmentClips]], _Failures]:
    """Return each task's segments, one for each descriptor set, and the failures."""
    store = transaction.location
    tasks = _plan_tasks(files, reader, json.dumps(get_zarr_marker(transaction.previous)))
    _check_free_space(store, reader, tasks)
    check_workers_write(store)
    for path, _ in select_evenly(files, _ACCESS_PROBE_FILE_COUNT):
        check_workers_read(Location.from_path(path.parent), str(path.parent))
    transaction.record_segments(name for task in tasks for name in task.segment_names)
    transaction.keeps_segments = True
    run_tasks: Callable[..., list[tuple[list[SegmentClips], _Failures]]] = run_blocks
    if store.is_local and len(files) >= _MIN_FILES_FOR_PROCESSES:
        run_tasks = run_in_processes
    elif store.is_local and sum(task.input_bytes for task in tasks) < len(files) * reader.small_file_bytes:
        run_tasks = run_short_calls
    results = run_tasks(reader.stage, partial(_write_batch, store, reader), tasks)
    failures = {path: cause for _, task_failures in results for path, cause in task_failures.items()}
    return [segments for segments, _ in results], failures


def _check_annotations(
    files: Sequence[InputFile], stored_clips: StoredClips, reader: ClipReader, annotations: Annotations
) -> None:
    """Report errors in the annotations before any file is read, instead of at the end of a long job."""
    expected_infos = [reader.probe_metadata(file) if annotations.is_timed else file.info for file in files]
    annotations.apply(stored_clips.table, expected_infos, stored_clips.aliases)
    stored_clips.check_moves(annotations)


def _merge_schemas(contents: StoreContents, schemas: dict[str, DescriptorSchema]) -> dict[str, DescriptorSchema]:
    """Return the store's schemas after the job, in the order of a reader's `schemas`."""
    if len(schemas) == 1:
        (schema,) = schemas.values()
        set_name, _ = contents.get_only_set(schema)
        schemas = {set_name: schema}
    merged_schemas = contents.merge_schemas(schemas)
    return {set_name: merged_schemas[set_name] for set_name in schemas}


def _select_new_rows(
    stored_clips: StoredClips, schemas: dict[str, DescriptorSchema], segments_by_task: list[list[SegmentClips]]
) -> dict[str, NewRows]:
    tables = [join_set_tables([table for _, table in segments]) for segments in segments_by_task]
    keep_masks = stored_clips.select_new_clips(tables)
    rows_by_set = {}
    for set_index, (set_name, schema) in enumerate(schemas.items()):
        set_segments = [segments[set_index] for segments in segments_by_task]
        kept_segments = [
            SegmentClips(segment, table[keep_mask])
            for (segment, table), keep_mask in zip(set_segments, keep_masks, strict=True)
        ]
        rows_by_set[set_name] = NewRows(schema, *concatenate_segment_clips(kept_segments))
    return rows_by_set


def fill_store(
    files: Sequence[InputFile],
    store: Location,
    reader: ClipReader,
    annotations: Annotations,
    *,
    append: bool,
    overwrite: bool,
    known_contents: StoreContents | None = None,
) -> Collection:
    """Write the clips of `files` to a store, and raise the reader's error if any file fails.

    The other files' clips are committed first, unless they would replace an existing store. `known_contents` are
    the store's contents, if the caller has read them.
    """
    with open_store_transaction(
        store, append=append, overwrite=overwrite, resumes=True, known_contents=known_contents
    ) as (transaction, contents):
        schemas = _merge_schemas(contents, reader.schemas)
        stored_clips = StoredClips(join_set_tables([contents.get_set_table(set_name) for set_name in schemas]))
        new_files = stored_clips.select_new_files(files, reader.names_clips)
        if reader.names_clips:
            annotations.check_rows()
        else:
            _check_annotations(new_files, stored_clips, reader, annotations)
        if len(new_files) < len(files):
            log.info("Skipping %d files that the store already has", len(files) - len(new_files))

        new_segments, failures = _write_segments(transaction, new_files, reader)
        if failures and len(failures) == len(new_files):
            transaction.keeps_segments = False
            raise reader.error_class(failures, None)
        if failures and overwrite and transaction.previous:
            consequence = f"{store} is unchanged. Repair or remove these files and try again"
            raise reader.error_class(failures, None, consequence)

        rows_by_set = _select_new_rows(stored_clips, schemas, new_segments)
        table = next(iter(rows_by_set.values())).table
        stored_clips.check_moves(annotations)
        stored_clips.log_moves()
        # Rows of the annotation file may also name the files that failed.
        failed_infos = [info for path, info in new_files if str(path) in failures]
        try:
            changes = annotations.apply(stored_clips.table, table.make_infos() + failed_infos, stored_clips.aliases)
        except InputError as error:
            if not failures:
                raise
            # A row may have matched no clip because the file that holds that clip failed.
            raise InputError(f"{error}\n{reader.error_class(failures, None)}") from error
        changes.log_warnings()
        metadata = ClipTable.from_infos(changes.new_infos[: len(table)])
        contents = contents.annotate_clips(changes.stored_infos)
        contents = contents.append_clips(metadata, rows_by_set)
        commit_store(transaction, contents)
    clips = Collection.from_store(contents)
    if failures:
        raise reader.error_class(failures, clips)
    return clips
