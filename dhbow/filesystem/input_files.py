"""Checks and fingerprints of input files, which distinguish an invalid file from a failing file system."""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from dhbow.errors import FileSystemError, InputError

# These describe the machine or the mount, so skipping the file would commit an incomplete store for no reason.
_SYSTEM_ERRNOS = {errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOTCONN, errno.ESTALE, errno.ETIMEDOUT}

_READ_BYTES = 2**18

# Older stores hold a truncated SHA-256 of the file's size and of two samples, from its start and its middle.
_SAMPLED_BYTES = 2**14
_SAMPLED_FINGERPRINT_LENGTH = 16


def raise_if_system_error(error: BaseException, path: Path) -> None:
    """Raise FileSystemError if `error` is a failure of the file system that holds `path`."""
    if isinstance(error, FileSystemError):
        raise error
    if isinstance(error, OSError) and error.errno in _SYSTEM_ERRNOS:
        raise FileSystemError(f"Cannot read {path}: {os.strerror(error.errno)}.") from error


@contextmanager
def translate_os_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to FileSystemError if the file system failed, and to InputError otherwise."""
    try:
        yield
    except OSError as error:
        raise_if_system_error(error, path)
        raise InputError(f"The file cannot be opened: {error.strerror or error}.") from error


def check_regular_file(path: Path) -> None:
    """Raise InputError unless `path` is a regular file. Opening a named pipe would block until it has a writer."""
    if path.is_file():  # several times as fast as the general case
        return
    with translate_os_errors(path):
        mode = path.stat().st_mode
    if not stat.S_ISREG(mode):
        file_type = "a directory" if stat.S_ISDIR(mode) else "a named pipe, socket or device"
        raise InputError(f"The path is {file_type}, not a regular file.")


def check_input_file(path: Path, max_bytes: int) -> None:
    """Raise InputError, with the path, unless it is a regular file of at most `max_bytes`."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    try:
        check_regular_file(path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} exceeds the size limit of {max_bytes // 2**20} MB.")


def compute_file_fingerprint(path: Path) -> str:
    """Return the XXH3-128 hash of a file's entire content. Raise InputError if it cannot be opened."""
    check_regular_file(path)
    digest = xxhash.xxh3_128()
    with translate_os_errors(path), path.open("rb", buffering=0) as file:
        while block := file.read(_READ_BYTES):
            digest.update(block)
    return digest.hexdigest()


def matches_fingerprint(path: Path, fingerprint: str) -> bool:
    """Return whether a file has this fingerprint, in either of the forms that a store of format 1 may hold."""
    if len(fingerprint) != _SAMPLED_FINGERPRINT_LENGTH:
        return compute_file_fingerprint(path) == fingerprint
    check_regular_file(path)
    with translate_os_errors(path), path.open("rb") as file:
        head = file.read(_SAMPLED_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(size // 2)
        middle = file.read(_SAMPLED_BYTES)
    return hashlib.sha256(b"%d%b%b" % (size, head, middle)).hexdigest().startswith(fingerprint)
