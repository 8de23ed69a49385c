"""A path on a local disk or behind an fsspec URL."""

import os
import re
import uuid
from collections.abc import Buffer, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from dhbow.credentials import find_secrets, redact_text, redact_url
from dhbow.errors import DhbowError, FileSystemError, InputError, StorageError
from dhbow.filesystem.backends import ABSENT_ERRORS, LocalFileSystem, PathType, RemoteFileSystem
from dhbow.parallel.cancellation import guard_write
from dhbow.parallel.pools import map_with_prefetch
from dhbow.utils.typing import StorageOptions

PathLike = str | os.PathLike[str]

TEMPORARY_SUFFIX = re.compile(r"\.[0-9a-f]{8}\.partial$")  # of the file that `Location.write` renames

_MAX_IO_THREADS = 16


def _describe_error(error: Exception, secrets: tuple[str, ...]) -> str:
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return redact_text(str(cause), secrets).rstrip(".")


@dataclass(frozen=True, repr=False)
class Location:
    """A literal path on a file system.

    Its methods raise FileSystemError if the file system fails. A failure is never reported as an absent path.
    """

    filesystem: LocalFileSystem | RemoteFileSystem
    path: str  # absolute, because a worker may start in another directory
    display_path: str  # as the user wrote it, without credentials

    @classmethod
    def from_path(cls, path: PathLike, storage_options: StorageOptions = None) -> Location:
        """Return the location of a local path or of an fsspec URL."""
        text = os.fspath(path)
        if "://" in text:
            return cls._from_url(text, storage_options)
        local_path = Path(text).expanduser()
        try:
            # Strict, because an unresolved link would give one output two locks.
            local_path = Path(os.path.realpath(local_path, strict=os.path.ALLOW_MISSING))
        except NotADirectoryError:
            local_path = local_path.absolute()
        return cls(LocalFileSystem(), local_path.as_posix(), redact_url(text))

    @classmethod
    def _from_url(cls, url: str, storage_options: StorageOptions) -> Location:
        import fsspec
        from fsspec.implementations import local

        secrets = find_secrets(url)
        try:
            backend, remote_path = fsspec.url_to_fs(url, **(storage_options or {}))
        except Exception as error:  # some backends connect in this call, and each has different exception types
            raise StorageError(f"Cannot open {redact_url(url)}: {_describe_error(error, secrets)}.") from None
        is_local = isinstance(backend, local.LocalFileSystem)
        filesystem = LocalFileSystem() if is_local else RemoteFileSystem(backend, secrets)
        return cls(filesystem, remote_path.rstrip("/"), redact_url(url))

    def __truediv__(self, name: str) -> Location:
        return Location(self.filesystem, f"{self.path}/{name}", f"{self.display_path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.display_path

    def __repr__(self) -> str:
        return f"Location({self.display_path!r})"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        parent_path = self.path.rpartition("/")[0] or "/"
        parent_display_path = self.with_name("").display_path or "."
        return Location(self.filesystem, parent_path, parent_display_path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    @property
    def staged(self) -> Location:
        """The temporary file for the holder of this path's lock. The next writer reuses one that a crash left."""
        return self.with_name(f".{self.name}.dhbow-partial")

    def with_name(self, name: str) -> Location:
        """Return the location of `name` in the same directory, as `pathlib` does."""
        display_parent = self.display_path.rstrip("/").removesuffix(self.name)
        return Location(self.filesystem, self.path.removesuffix(self.name) + name, display_parent + name)

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        """Convert the file system's exceptions in the block to FileSystemError. `action` is the message's verb."""
        try:
            yield
        except DhbowError, MemoryError:
            raise
        except Exception as error:  # each fsspec backend has different exception types
            if self.is_local and not isinstance(error, OSError):
                raise
            secrets = self.filesystem.secrets
            translated = FileSystemError(f"Cannot {action} {self}: {_describe_error(error, secrets)}.")
            translated.errno = getattr(error, "errno", None)
            cause = None if secrets else error  # a traceback would print the original message, with its credentials
            raise translated from cause

    def _call_unless_absent[Result](self, action: str, operation: Callable[[str], Result]) -> Result | None:
        with self._translate_errors(action), suppress(*ABSENT_ERRORS):
            return operation(self.path)
        return None

    def get_type(self) -> PathType | None:
        """Return the type of this path, or None if it is absent."""
        return self._call_unless_absent("access", self.filesystem.get_type)

    def exists(self) -> bool:
        return self.get_type() is not None

    def is_file(self) -> bool:
        return self.get_type() == "file"

    def list_names(self) -> list[str]:
        """Return the names in a directory, or an empty list if it is absent."""
        return self._call_unless_absent("list", self.filesystem.list_names) or []

    def list_files(self) -> list[str]:
        """Return the relative paths of all files below a directory, or an empty list if it is absent."""
        return self._call_unless_absent("list", self.filesystem.list_files) or []

    def read(self) -> bytes | None:
        """Return a file's content, or None if there is no such file."""
        with self._translate_errors("read"), suppress(*ABSENT_ERRORS, IsADirectoryError):
            return self.filesystem.read(self.path)
        return None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open a file for reading."""
        with self._translate_errors("read"), self.filesystem.open(self.path, "rb") as file:
            yield file

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """Open a file for writing, without staging, and remove it if the block fails."""
        with guard_write():
            try:
                with self._translate_errors("write"), self.filesystem.open(self.path, "wb") as file:
                    yield file
            except BaseException:
                with suppress(OSError):
                    self.remove_file()
                raise

    def write(self, *buffers: Buffer, staged: Location | None = None, durable: bool = False) -> None:
        """Write `buffers` atomically: readers see all of the old file or all of the new one.

        The content passes through `staged`, by default a unique name, so that two workers can run the same task.
        With `durable`, the new file has reached the storage device when this returns.
        """
        if isinstance(self.filesystem, RemoteFileSystem) and self.filesystem.has_atomic_writes:
            with guard_write(), self._translate_errors("write"):
                self.filesystem.write(self.path, b"".join(buffers))
            return
        staged = staged or self.with_name(f"{self.name}.{uuid.uuid4().hex[:8]}.partial")
        with self.filesystem.get_lock(), self.replace(staged, durable=durable) as file:
            for buffer in buffers:
                file.write(buffer)

    @contextmanager
    def replace(self, staged: Location, *, durable: bool) -> Iterator[IO[bytes]]:
        """Open `staged` for writing, and move it to this path atomically when the block ends."""
        with guard_write():
            with staged.create() as file:
                yield file
            try:
                if durable:
                    staged.sync()
                staged.move_to(self)
            except BaseException:
                with suppress(OSError):
                    staged.remove_file()
                raise
        if durable:
            self.parent.sync()

    def move_to(self, destination: Location) -> None:
        """Move a file, replacing `destination` atomically."""
        with destination._translate_errors("write"):
            self.filesystem.move(self.path, destination.path)

    def sync(self) -> None:
        """Flush a file or a directory to the storage device."""
        with self._translate_errors("sync"):
            self.filesystem.sync(self.path)

    def sync_files(self, relative_paths: Iterable[str]) -> None:
        """Flush files below this directory, and the directories that lead to them, to the storage device."""
        if self.is_local:
            paths = set(relative_paths)
            paths |= _list_parents(paths)
            map_io(Location.sync, [self, *(self / path for path in paths)])

    def map_reads[Item, Result](self, read: Callable[[Item], Result], items: list[Item]) -> list[Result]:
        """Apply a function that makes small reads on this file system. Threads would only slow down a local disk."""
        return list(map(read, items)) if self.is_local else map_io(read, items)

    def remove_file(self) -> None:
        """Remove a file, if it exists."""
        self._call_unless_absent("remove", self.filesystem.remove_file)

    def remove_files(self, relative_paths: Iterable[str]) -> None:
        """Remove files below this directory, and then the subdirectories that this leaves empty."""
        paths = set(relative_paths)
        map_io(Location.remove_file, [self / path for path in sorted(paths)])
        for parent in sorted(_list_parents(paths), reverse=True):
            (self / parent).remove_if_empty()

    def remove_if_empty(self) -> None:
        with suppress(FileSystemError):  # file systems have no common error for a directory that is not empty
            self._call_unless_absent("remove", self.filesystem.remove_empty_directory)


def as_local_path(path: PathLike) -> Path:
    """Return the path of an input that must be on a local disk. Raise InputError for a URL."""
    if "://" in os.fspath(path):
        raise InputError(f"{redact_url(os.fspath(path))} is a URL, but this input must be on a local disk.")
    return Path(path).expanduser()


def _list_parents(relative_paths: Iterable[str]) -> set[str]:
    return {str(parent) for path in relative_paths for parent in PurePosixPath(path).parents[:-1]}


def map_io[Item, Result](function: Callable[[Item], Result], items: list[Item]) -> list[Result]:
    """Apply an I/O-bound function to `items` on a thread pool, and return the results in order."""
    thread_count = min(max(len(items) // 2, 1), _MAX_IO_THREADS)
    return list(map_with_prefetch(function, items, thread_count))
