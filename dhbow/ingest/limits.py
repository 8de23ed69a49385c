"""Resource limits for descriptor files, and the translation of the errors that libraries raise for corrupt ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dhbow.errors import InputError
from dhbow.filesystem.input_files import raise_if_system_error
from dhbow.utils.formatting import format_size

MAX_LINE_BYTES = 2**22
MAX_IN_MEMORY_BYTES = 2**32  # for an array whose format cannot be read in blocks

_DECOMPRESSION_ALLOWANCE_BYTES = 2**28
_MAX_COMPRESSION_RATIO = 100


def check_decompressed_size(decompressed_bytes: int, file_bytes: int) -> None:
    """Raise InputError if a file expands so much that it may be a decompression bomb."""
    if decompressed_bytes > _DECOMPRESSION_ALLOWANCE_BYTES + _MAX_COMPRESSION_RATIO * file_bytes:
        raise InputError(
            f"The file decompresses to at least {format_size(decompressed_bytes)}, which exceeds the limit of "
            f"{_DECOMPRESSION_ALLOWANCE_BYTES // 2**20} MB plus {_MAX_COMPRESSION_RATIO} times its size. "
            "Decompress it first."
        )


@contextmanager
def translate_read_errors(path: Path, format_description: str) -> Iterator[None]:
    """Convert exceptions to InputError, because a library's reader may raise any type for a corrupt file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise_if_system_error(error, path)
        cause = str(getattr(error, "strerror", None) or error).removesuffix(".")
        raise InputError(f"The file cannot be read as {format_description}: {cause}.") from error
