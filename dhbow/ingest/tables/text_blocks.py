"""Reading of plain or gzipped text in blocks of complete lines."""

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from isal import igzip

from dhbow.errors import InputError
from dhbow.ingest.limits import MAX_LINE_BYTES, check_decompressed_size, translate_read_errors

PADDING_BYTES = 16  # as many as the float parser's; importing its constant would import Numba

_BLOCK_BYTES = 2**18
_CACHED_BLOCKS = 2
_BUFFER_BYTES = 2**9  # the part of a block that passes through the file's buffer is copied twice

_LINE = re.compile(rb"([^\r\n]*)(?:\r\n?|\n)?")
_CONTENT_BYTE = re.compile(rb'[^\s,;"]')  # a line without one is an empty row


class TextBlock(NamedTuple):
    buffer: bytes  # starts with complete lines, and ends with the padding that the float parser needs
    stop: int  # offset after the last complete line
    is_unterminated: bool  # whether the file ends in the middle of a cell, so that a terminator had to be added


def _read_blocks(path: Path) -> Iterator[TextBlock]:
    padding = bytes(PADDING_BYTES)
    is_gzipped = path.suffix.lower() == ".gz"
    with (
        translate_read_errors(path, "text"),
        igzip.open(path) if is_gzipped else path.open("rb", _BUFFER_BYTES) as file,
    ):
        file_bytes = path.stat().st_size if is_gzipped else 0
        decompressed_bytes = 0
        incomplete_line = b""
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        while content := file.read(_BLOCK_BYTES):
            if is_gzipped:
                decompressed_bytes += len(content)
                check_decompressed_size(decompressed_bytes, file_bytes)
            elif not incomplete_line and len(content) == _BLOCK_BYTES:
                # Reading the last line again saves a copy of the block, and that line serves as the padding.
                stop = content.rfind(b"\n", 0, -PADDING_BYTES) + 1
                if stop:
                    file.seek(stop - len(content), os.SEEK_CUR)
                    yield TextBlock(content, stop, False)
                    continue
            buffer = b"".join((incomplete_line, content, padding))
            stop = buffer.rfind(b"\n") + 1
            if not stop:
                # A CR in the last byte is excluded, because it may be the start of a CRLF.
                stop = buffer.rfind(b"\r", 0, -PADDING_BYTES - 1) + 1
            incomplete_line = buffer[stop:-PADDING_BYTES]
            if len(incomplete_line) > MAX_LINE_BYTES:
                raise InputError(f"The file has a line that exceeds the limit of {MAX_LINE_BYTES // 2**20} MB.")
            yield TextBlock(buffer, stop, False)
            if len(content) < _BLOCK_BYTES and not is_gzipped:
                break
        if incomplete_line:
            is_unterminated = bool(_CONTENT_BYTE.match(incomplete_line[-1:]))
            yield TextBlock(incomplete_line + b"\n" + padding, len(incomplete_line) + 1, is_unterminated)


class TextFile:
    """A plain or gzipped file that can be read repeatedly. A short one is opened only once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._first_blocks = list(islice(_read_blocks(path), _CACHED_BLOCKS))

    def starts_with(self, prefix: bytes | tuple[bytes, ...]) -> bool:
        return bool(self._first_blocks) and self._first_blocks[0].buffer.startswith(prefix)

    def iter_blocks(self) -> Iterator[TextBlock]:
        yield from self._first_blocks
        if len(self._first_blocks) == _CACHED_BLOCKS:
            yield from islice(_read_blocks(self.path), _CACHED_BLOCKS, None)


def read_line(buffer: bytes, start: int, stop: int) -> tuple[bytes, int]:
    """Return the line at offset `start` without its terminator, and the offset of the next line."""
    match = _LINE.match(buffer, start, stop)
    assert match is not None
    return match[1], match.end()


def count_lines(text: bytes) -> int:
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def decode_text(content: bytes, first_line_number: int) -> str:
    """Decode one or more lines of UTF-8."""
    try:
        # UTF-16 text is often valid UTF-8, but it contains NUL bytes. 0xFF is never valid.
        return content.replace(b"\0", b"\xff").decode()
    except UnicodeDecodeError as error:
        line_number = first_line_number + count_lines(content[: error.start])
        raise InputError(
            f"Line {line_number} is not UTF-8 text. Save the file as UTF-8 (in a spreadsheet, as CSV UTF-8)."
        ) from error


def iter_nonempty_lines(blocks: Iterable[TextBlock], first_line_number: int = 1) -> Iterator[tuple[int, bytes]]:
    """Yield the 1-based number and the content of each line that has more than whitespace, delimiters and quotes."""
    line_number = first_line_number - 1
    for buffer, stop, _ in blocks:
        offset = 0
        while content_match := _CONTENT_BYTE.search(buffer, offset, stop):
            last_lf = buffer.rfind(b"\n", offset, content_match.start())
            last_cr = buffer.rfind(b"\r", offset, content_match.start())
            line_start = max(offset, last_lf + 1, last_cr + 1)
            line_number += count_lines(buffer[offset:line_start]) + 1
            line, offset = read_line(buffer, line_start, stop)
            yield line_number, line
        line_number += count_lines(buffer[offset:stop])
