"""Transactions that keep one complete version in a Zarr directory, and delete only files that dhbow wrote.

New data goes to paths that the current version does not use. One atomic write of `zarr.json` commits it. A journal
records each path before it is created, and the old version's paths before they become unreferenced, so a later job can
finish the cleanup after a crash.
"""

import json
import logging
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dhbow.errors import FileSystemError
from dhbow.filesystem.location import TEMPORARY_SUFFIX, Location
from dhbow.filesystem.locking import INNER_LOCK, acquire_write_lock, check_write_lock
from dhbow.filesystem.outputs import (
    ZARR_GROUP,
    check_replaceable,
    get_zarr_marker,
    make_format_marker,
    read_json_object,
)
from dhbow.filesystem.zarr_arrays import ZARR_METADATA
from dhbow.utils.typing import JsonObject

# Returns the relative paths that a committed zarr.json references. A segment directory's path ends with "/".
type PathLister = Callable[[Location, JsonObject], set[str]]

JOURNAL = ".dhbow-journal"
SEGMENT_PREFIX = "segment-"
WORKER_PROBE = ".dhbow-probe"

_ARRAY_FILE = rf"(\w+/)?({re.escape(ZARR_METADATA)}|c([/.]\d+)+)"
_SEGMENT_FILE = re.compile(rf"{_ARRAY_FILE}|finished\.json")  # segments of format 1 have that file

# The top-level zarr.json is the commit itself, so a corrupt journal must not make it obsolete.
_RECORDABLE_PATH = re.compile(rf"[\w-]+/|(?!{re.escape(ZARR_METADATA)}){_ARRAY_FILE}")

log = logging.getLogger("dhbow")


def make_segment_prefix(job_key: str | None = None) -> str:
    """Return the prefix of a job's segment names. Without `job_key` it is random, so the job cannot be resumed."""
    job_id = job_key or uuid.uuid4().hex
    return f"{SEGMENT_PREFIX}{job_id[:12]}-"


def write_document(location: Location, document: JsonObject, *, durable: bool) -> None:
    """Atomically replace the `zarr.json` of a directory whose lock the caller holds."""
    check_write_lock(location)
    file = location / ZARR_METADATA
    file.write(json.dumps(document).encode(), staged=file.staged, durable=durable)


def _is_committed(document: JsonObject | None) -> bool:
    marker = get_zarr_marker(document) or {}
    return document is not None and not marker.get("unfinished")


class DirectoryTransaction:
    """One job's changes to a directory.

    `previous` is the committed zarr.json at the start of the job, if any. A job sets `keeps_segments` once an error
    should leave its segments for the next run.
    """

    def __init__(self, location: Location, list_paths: PathLister) -> None:
        self.location = location
        self.previous: JsonObject | None = None
        self.previous_paths: set[str] = set()
        self.keeps_segments = False
        self._list_paths = list_paths
        self._journal: set[str] = set()
        self._inherited_journal: set[str] = set()  # entries that previous jobs left
        self._committed_paths: set[str] | None = None
        self._is_new_output = False
        self._directory_existed = True

    def _begin(self, output_type: str, overwrite: bool, resumes: bool) -> None:
        """Check that the directory may be written, and write an unfinished marker if it is new."""
        location = self.location
        path_type = location.get_type()
        if path_type not in (None, "directory"):
            check_replaceable(location, None, output_type, overwrite)
        document = read_json_object(location / ZARR_METADATA)
        # A job that was killed during its first write leaves only these files.
        ignored_names = {INNER_LOCK, (location / ZARR_METADATA).staged.name}
        if document is None and ignored_names.issuperset(location.list_names()):
            self._is_new_output = True
            self._directory_existed = path_type is not None
            unfinished_marker = make_format_marker(output_type) | {"unfinished": True}
            write_document(location, ZARR_GROUP | {"attributes": {"dhbow": unfinished_marker}}, durable=False)
            return
        is_resumed = resumes and not _is_committed(document)
        check_replaceable(location, get_zarr_marker(document), output_type, overwrite or is_resumed)
        self.previous = document if _is_committed(document) else None
        self.previous_paths = self._get_referenced_paths(document)
        self._inherited_journal = self._read_journal()
        self._journal = set(self._inherited_journal)

    def _get_referenced_paths(self, document: JsonObject | None) -> set[str]:
        if document is None or not _is_committed(document):
            return set()
        return set(filter(_RECORDABLE_PATH.fullmatch, self._list_paths(self.location, document)))

    def _read_journal(self) -> set[str]:
        content = (self.location / JOURNAL).read() or b""
        lines = content.decode(errors="replace").splitlines()
        return set(filter(_RECORDABLE_PATH.fullmatch, lines))

    def _write_journal(self, paths: set[str]) -> None:
        file = self.location / JOURNAL
        self._journal |= paths  # a write that reports failure may still have happened
        if paths:
            content = "\n".join(sorted(paths)).encode()
            file.write(content, staged=file.staged, durable=self.previous is not None)
        else:
            self.location.remove_files([JOURNAL, file.staged.name, WORKER_PROBE])
        self._journal = paths

    def _record_paths(self, paths: set[str]) -> None:
        if not paths <= self._journal:
            self._write_journal(self._journal | paths)

    def record_segments(self, names: Iterable[str]) -> None:
        """Record segment directories before anything is written into them."""
        self._record_paths({f"{name}/" for name in names})

    def record_files(self, paths: Iterable[str]) -> None:
        """Record files before they are written. None may be among `list_foreign_files`."""
        self._record_paths(set(paths))

    def list_foreign_files(self) -> set[str]:
        """Return the relative paths of the files that neither the committed version nor the journal lists."""
        if self._is_new_output:
            return set()
        return set(self.location.list_files()) - self._journal - self.previous_paths

    def _expand_paths(self, paths: Iterable[str]) -> list[str]:
        """Expand recorded paths into file paths, omitting any files that a user has put into a segment."""
        files = []
        for path in sorted(paths):
            if path.endswith("/"):
                names = (self.location / path.rstrip("/")).list_files()
                files += [path + name for name in names if _SEGMENT_FILE.fullmatch(TEMPORARY_SUFFIX.sub("", name))]
            else:
                files.append(path)
        return files

    def commit(self, document: JsonObject) -> None:
        """Make `document` the current version. If it replaces another, its data is flushed to the device first."""
        paths = self._get_referenced_paths(document)
        self._record_paths(self.previous_paths - paths)
        if self.previous is not None and self.location.is_local:
            self.location.sync_files(self._expand_paths(paths - self.previous_paths))
        write_document(self.location, document, durable=self.previous is not None)
        self._committed_paths = paths

    def _remove_temporary_files(self) -> None:
        """Remove the temporary files of workers that were killed while writing."""
        if not self.location.filesystem.has_atomic_writes:
            files = self._expand_paths(self._journal - self.previous_paths)
            self.location.remove_files(filter(TEMPORARY_SUFFIX.search, files))

    def _remove_paths(self, paths: set[str]) -> None:
        check_write_lock(self.location)
        self.location.remove_files(self._expand_paths(paths))
        for path in paths:
            if path.endswith("/") and self.location.is_local:
                _remove_empty_tree(self.location / path.rstrip("/"))

    def _clean_up(self) -> None:
        assert self._committed_paths is not None, "the block must call commit"
        self._remove_paths(self._journal - self._committed_paths)
        self._journal &= self._committed_paths
        self._remove_temporary_files()
        self._write_journal(set())

    def _roll_back(self) -> None:
        """Remove what this job added, unless its commit took effect: a write can succeed and still report failure."""
        document = read_json_object(self.location / ZARR_METADATA)
        if _is_committed(document) and document != self.previous:
            return
        self._remove_paths(self._journal - self._inherited_journal - self.previous_paths)
        self._write_journal(self._inherited_journal)
        if self._is_new_output:
            (self.location / ZARR_METADATA).remove_file()
        if not self._directory_existed:
            self.location.remove_if_empty()


def _remove_empty_tree(directory: Location) -> None:
    """Remove the empty directories that a failed write leaves in a segment."""
    if directory.get_type() == "directory" and not Path(directory.path).is_symlink():
        for name in directory.list_names():
            _remove_empty_tree(directory / name)
        directory.remove_if_empty()


@contextmanager
def open_transaction(
    location: Location, output_type: str, list_paths: PathLister, *, overwrite: bool, resumes: bool = False
) -> Iterator[DirectoryTransaction]:
    """Lock a directory and begin a transaction for an output of `output_type`. The block must call `commit` last.

    A job that `resumes` may write to an unfinished output without `overwrite`. An error rolls the directory back.
    An interrupt, which should not wait for a large deletion, leaves the segments to the next job.
    """
    with acquire_write_lock(location):
        transaction = DirectoryTransaction(location, list_paths)
        transaction._begin(output_type, overwrite, resumes)
        try:
            yield transaction
        except BaseException as error:
            with suppress(OSError):  # the first error is the one to report
                if transaction.keeps_segments or not isinstance(error, Exception):
                    transaction._remove_temporary_files()
                else:
                    transaction._roll_back()
            raise
        try:
            transaction._clean_up()
        except FileSystemError as error:
            log.warning("%s is complete, but obsolete files remain until its next write: %s", location, error)
