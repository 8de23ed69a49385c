"""Parts: temporary files with the vectors of consecutive clips, from which an output is assembled.

Each task writes its own parts, in any order. A part has a checksum, so an interrupted job resumes with the valid ones.
"""

import io
import logging
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import xxhash

from dhbow.errors import FileSystemError, StorageError
from dhbow.filesystem.location import TEMPORARY_SUFFIX, Location
from dhbow.filesystem.locking import check_write_lock
from dhbow.filesystem.shared_directory import PROBE_NAMES, SharedDirectory
from dhbow.kernels.encoding.csr import SparseRows
from dhbow.parallel.pools import map_with_prefetch
from dhbow.parallel.progress import open_progress_bar
from dhbow.persistence.vector_formats import VECTOR_DTYPE
from dhbow.utils.slicing import make_slices

type Part = np.ndarray | SparseRows  # vectors, or the uint8 bytes of their LIBSVM text

_CHECKSUM_BYTES = 8
_MAX_DENSE_VALUES = 2**22
_MAX_READ_THREADS = 4
_WORK_FILE_PATTERN = re.compile(r"[0-9a-f]{32}\.\d+")  # a job's key, and the index of a part's first clip

log = logging.getLogger("dhbow")


def count_entries(part: Part) -> np.ndarray:
    """Return the number of stored values in each row of a sparse part, or an empty array for any other part."""
    return np.diff(part.indptr) if isinstance(part, SparseRows) else np.empty(0, np.int64)


def to_dense(part: Part) -> np.ndarray:
    if isinstance(part, SparseRows):
        return part.add_to(np.zeros((part.n_rows, part.n_columns), VECTOR_DTYPE))
    return part


def iter_dense_batches(part: Part) -> Iterator[np.ndarray]:
    """Yield the vectors of `part` in arrays of bounded size. A small sparse part can have many long vectors."""
    if not isinstance(part, SparseRows):
        yield part
        return
    for row_slice in make_slices(part.n_rows, max(1, _MAX_DENSE_VALUES // part.n_columns)):
        yield to_dense(part.slice_rows(row_slice.start, row_slice.stop))


@dataclass(frozen=True)
class PartFiles:
    """The files of one job's parts. A file is named `prefix` and the index of the part's first clip."""

    directory: Location
    prefix: str

    def get_file(self, first_clip: int) -> Location:
        return self.directory / f"{self.prefix}{first_clip}"

    def list_existing(self, first_clips: Sequence[int]) -> list[int]:
        names = set(self.directory.list_names())
        return [first_clip for first_clip in first_clips if f"{self.prefix}{first_clip}" in names]

    def write(self, first_clip: int, part: Part) -> None:
        """Write a checksum, and then each array of `part` in NumPy's format."""
        stream = io.BytesIO()
        for array in part if isinstance(part, SparseRows) else [part]:
            np.save(stream, array, allow_pickle=False)
        content = stream.getvalue()
        self.get_file(first_clip).write(xxhash.xxh3_64_digest(content), content)

    def read(self, first_clip: int) -> Part:
        file = self.get_file(first_clip)
        content = file.read()
        if content is None or xxhash.xxh3_64_digest(memoryview(content)[_CHECKSUM_BYTES:]) != content[:_CHECKSUM_BYTES]:
            raise StorageError(f"The temporary file {file} is missing or corrupt. Run the job again to recompute it.")
        stream = io.BytesIO(content)
        stream.seek(_CHECKSUM_BYTES)
        arrays = []
        while stream.tell() < len(content):
            arrays.append(np.load(stream, allow_pickle=False))
        if len(arrays) == 1:
            return arrays[0]
        indptr, indices, values, n_columns = arrays
        return SparseRows(indptr, indices, values, int(n_columns))

    def inspect_parts(self, first_clips: Sequence[int]) -> dict[int, np.ndarray]:
        """Return the result of `count_entries` for each part that is valid, by its first clip."""
        entry_counts = {}
        for first_clip in first_clips:
            try:
                entry_counts[first_clip] = count_entries(self.read(first_clip))
            except FileSystemError:
                raise
            except StorageError:
                continue
        return entry_counts


class PartRange(NamedTuple):
    """A reference to the vectors of `clip_slice`, which is small enough to send in a task."""

    files: PartFiles
    first_clips: list[int]  # of the parts that contain those vectors
    clip_slice: slice

    def _iter_fragments(self) -> Iterator[Part]:
        for first_clip in self.first_clips:
            part = self.files.read(first_clip)
            start = max(self.clip_slice.start - first_clip, 0)
            stop = self.clip_slice.stop - first_clip
            yield part.slice_rows(start, min(stop, part.n_rows)) if isinstance(part, SparseRows) else part[start:stop]

    def read_dense(self) -> np.ndarray:
        return np.concatenate(list(map(to_dense, self._iter_fragments())))

    def read_sparse(self) -> SparseRows:
        """Return the vectors of a sparse output, all of whose parts are sparse."""
        return SparseRows.stack(cast("list[SparseRows]", list(self._iter_fragments())))


class CompletedParts(NamedTuple):
    """All parts of an output."""

    files: PartFiles
    first_clips: list[int]
    indptr: np.ndarray  # of the complete CSR matrix; meaningful only if every part is sparse
    shared_directory: SharedDirectory  # runs the tasks that read or write parts

    def select_clips(self, clip_slice: slice) -> PartRange:
        start = bisect_right(self.first_clips, clip_slice.start) - 1
        stop = bisect_left(self.first_clips, clip_slice.stop)
        return PartRange(self.files, self.first_clips[start:stop], clip_slice)

    def iter_parts(self) -> Iterator[Part]:
        """Yield the parts in order, reading a few ahead."""
        n_parts = len(self.first_clips)
        # The caller writes to an open file meanwhile, which may use the same connection.
        max_threads = _MAX_READ_THREADS if self.files.directory.filesystem.is_thread_safe else 1
        thread_count = min(max(n_parts // 2, 1), max_threads)
        with open_progress_bar("write", n_parts) as progress_bar:
            for part in map_with_prefetch(self.files.read, self.first_clips, thread_count):
                yield part
                progress_bar.update()


class WorkDirectory:
    """The directory beside an output file that holds its parts.

    A job sets `keeps_parts` once an error should leave its parts for the next run.
    """

    def __init__(self, output: Location, job_key: str) -> None:
        self.location = output.with_name(f"{output.name}.work")
        self.files = PartFiles(self.location, f"{job_key}.")
        self.keeps_parts = False
        self._output = output

    def remove_files(self, *, keep_parts: bool) -> None:
        """Remove the files that any job has written here, except this job's parts with `keep_parts`."""
        check_write_lock(self._output)
        obsolete_names = []
        for name in self.location.list_names():
            is_work_file = name in PROBE_NAMES or _WORK_FILE_PATTERN.fullmatch(TEMPORARY_SUFFIX.sub("", name))
            is_part = name.removeprefix(self.files.prefix).isdigit()
            if is_work_file and not (keep_parts and is_part):
                obsolete_names.append(name)
        self.location.remove_files(obsolete_names)
        self.location.remove_if_empty()


@contextmanager
def open_work_directory(output: Location, job_key: str) -> Iterator[WorkDirectory]:
    """Yield the work directory of `output`, whose lock the caller holds, and remove it when the block succeeds."""
    work_directory = WorkDirectory(output, job_key)
    if work_directory.location.get_type() not in (None, "directory"):
        raise StorageError(
            f"{work_directory.location} is a file, but writing {output} requires a temporary directory of that name. "
            "Move the file, or choose another output path."
        )
    work_directory.remove_files(keep_parts=True)
    try:
        yield work_directory
    except BaseException:
        with suppress(OSError):  # the first error is the one to report
            work_directory.remove_files(keep_parts=work_directory.keeps_parts)
        raise
    try:
        work_directory.remove_files(keep_parts=False)
    except FileSystemError as error:
        log.warning("%s is complete, but temporary files remain until its next write: %s", output, error)
