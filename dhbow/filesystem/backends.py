"""The primitive operations of a local disk and of an fsspec file system.

Every path is literal, and only FileNotFoundError (or NotADirectoryError) means that it is absent. That rules out
fsspec's `exists` and `isfile`, which turn any error into False, and its `rm`, `copy` and `mv`, which expand `[]?*`.
"""

from __future__ import annotations

import os
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


type PathType = Literal["file", "directory", "special"]

ABSENT_ERRORS = (FileNotFoundError, NotADirectoryError)
_RENAME_RETRY_DELAYS = (0.05, 0.2, 1.0)  # seconds

# These protocols have real directories and a literal rename, and expose a file while it is being written.
_HIERARCHICAL_PROTOCOLS = {"ftp", "hdfs", "sftp", "smb", "ssh", "webhdfs"}

# memory:// iterates over a dictionary that other threads may be changing, and the others use a single connection.
_THREAD_UNSAFE_PROTOCOLS = {"ftp", "memory", "sftp", "ssh"}

_backend_lock = threading.RLock()


@dataclass(frozen=True)
class LocalFileSystem:
    """A local or mounted disk. It has the same interface as `RemoteFileSystem`, apart from `write`."""

    has_atomic_writes = False
    is_thread_safe = True
    secrets = ()

    def get_lock(self) -> AbstractContextManager[object]:
        return nullcontext()

    def get_type(self, path: str) -> PathType:
        mode = Path(path).stat().st_mode
        if stat.S_ISREG(mode):
            return "file"
        return "directory" if stat.S_ISDIR(mode) else "special"

    def list_names(self, path: str) -> list[str]:
        with os.scandir(path) as entries:
            return [entry.name for entry in entries]

    def list_files(self, path: str) -> list[str]:
        """Return the relative paths of all files below `path`, without following links."""
        if stat.S_ISLNK(os.lstat(path).st_mode):
            return []
        return list(self._iter_files(path, ""))

    def _iter_files(self, path: str, prefix: str) -> Iterator[str]:
        with os.scandir(path) as entries:
            children = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]
        for name, is_directory in children:
            if is_directory:
                yield from self._iter_files(f"{path}/{name}", f"{prefix}{name}/")
            else:
                yield prefix + name

    def read(self, path: str) -> bytes:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (building a Path costs as much as a small read)
            return file.read()

    def open(self, path: str, mode: Literal["rb", "wb"]) -> IO[bytes]:
        if mode == "wb":
            self._make_parent_directory(path)
        return Path(path).open(mode)

    def _make_parent_directory(self, path: str) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)

    def move(self, source: str, destination: str) -> None:
        if source.rpartition("/")[0] != destination.rpartition("/")[0]:
            self._make_parent_directory(destination)
        for delay in _RENAME_RETRY_DELAYS:
            # On Windows, a rename fails while a reader or a virus scanner has the file open.
            with suppress(PermissionError):
                Path(source).replace(destination)
                return
            time.sleep(delay)
        Path(source).replace(destination)

    def remove_file(self, path: str) -> None:
        Path(path).unlink()

    def remove_empty_directory(self, path: str) -> None:
        Path(path).rmdir()

    def sync(self, path: str) -> None:
        """Flush a file's content, or a directory's entries, to the storage device."""
        is_posix = os.name == "posix"
        if is_posix or self.get_type(path) == "file":  # Windows cannot open a directory
            file_descriptor = os.open(path, os.O_RDONLY if is_posix else os.O_RDWR)
            try:
                os.fsync(file_descriptor)
            finally:
                os.close(file_descriptor)


@dataclass(frozen=True)
class RemoteFileSystem:
    """An fsspec file system: an object store, or a server with directories."""

    backend: AbstractFileSystem
    secrets: tuple[str, ...] = field(repr=False)  # the URL's credentials, to be masked in the backend's messages

    @property
    def _protocols(self) -> set[str]:
        protocol = self.backend.protocol
        return {protocol} if isinstance(protocol, str) else set(protocol)

    @property
    def has_atomic_writes(self) -> bool:
        """Whether this is an object store, which exposes an object only once it is complete."""
        return self._protocols.isdisjoint(_HIERARCHICAL_PROTOCOLS)

    @property
    def is_thread_safe(self) -> bool:
        return self._protocols.isdisjoint(_THREAD_UNSAFE_PROTOCOLS)

    def get_lock(self) -> AbstractContextManager[object]:
        """Return the lock for each use of the backend, and of a file that it has opened."""
        return nullcontext() if self.is_thread_safe else _backend_lock

    def get_type(self, path: str) -> PathType:
        with self.get_lock():
            self.backend.invalidate_cache()
            return "directory" if self.backend.info(path)["type"] == "directory" else "file"

    def list_names(self, path: str) -> list[str]:
        with self.get_lock():
            self.backend.invalidate_cache()
            children = [child.rstrip("/") for child in self.backend.ls(path, detail=False)]
        return [child.rpartition("/")[2] for child in children if child != path]

    def list_files(self, path: str) -> list[str]:
        with self.get_lock():
            self.backend.invalidate_cache()
            # fsspec's generic `find` skips a directory that it cannot list. Object stores override that method.
            find_options = {} if self.backend.async_impl else {"on_error": "raise"}
            paths = self.backend.find(path, **find_options)
        return [child.removeprefix(f"{path}/") for child in paths if child.startswith(f"{path}/")]

    def read(self, path: str) -> bytes:
        with self.get_lock():
            return self.backend.cat_file(path)

    def write(self, path: str, content: bytes) -> None:
        with self.get_lock():
            self.backend.pipe_file(path, content)

    def open(self, path: str, mode: Literal["rb", "wb"]) -> IO[bytes]:
        with self.get_lock():
            if mode == "wb" and not self.has_atomic_writes:
                self.backend.makedirs(path.rpartition("/")[0], exist_ok=True)
            return self.backend.open(path, mode)

    def move(self, source: str, destination: str) -> None:
        with self.get_lock():
            if self.has_atomic_writes:
                self.backend.cp_file(source, destination)
                self.backend.rm_file(source)
            else:
                self.backend.makedirs(destination.rpartition("/")[0], exist_ok=True)
                self.backend.mv(source, destination)

    def remove_file(self, path: str) -> None:
        with self.get_lock():
            try:
                self.backend.rm_file(path)
            except Exception:
                # FTP's error does not identify a missing file. This call raises FileNotFoundError for one.
                self.get_type(path)
                raise

    def remove_empty_directory(self, path: str) -> None:
        # An object store has no directories, and its `rmdir` would delete an empty bucket.
        if not self.has_atomic_writes:
            with self.get_lock():
                self.backend.rmdir(path)

    def sync(self, path: str) -> None:
        """Do nothing: the server has acknowledged each write."""
