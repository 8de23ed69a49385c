"""Tables in delimited text, such as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from dhbow.errors import InputError
from dhbow.ingest.tables.base import MAX_PREAMBLE_LINES, Table, TableRow
from dhbow.ingest.tables.text_blocks import TextFile, decode_text, iter_nonempty_lines

WHITESPACE = " "  # as a delimiter, it stands for any run of spaces and tabs

_DELIMITERS = "\t;,|"  # the comma follows the tab and the semicolon, because it may be a decimal point beside them
_QUOTED_TEXT = re.compile(rb'"[^"]*"')


def _make_quoting_error(line_number: int, error: csv.Error) -> InputError:
    return InputError(f"Line {line_number} has a misplaced quotation mark, or too long a cell ({error}).")


def split_line(text: str, delimiter: str, line_number: int) -> TableRow:
    """Return the row that `DelimitedTable` gives for one line, for a caller that reads most lines by other means."""
    if '"' not in text:  # several times faster
        cells = text.split() if delimiter == WHITESPACE else list(map(str.strip, text.split(delimiter)))
        return TableRow(line_number, cells)
    if delimiter == WHITESPACE:
        text = text.replace("\t", " ")
    try:
        (raw_cells,) = csv.reader([text.strip(" ")], delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        raise _make_quoting_error(line_number, error) from error
    return TableRow(line_number, list(map(str.strip, raw_cells)))


class DelimitedTable(Table):
    """A text file, read with one delimiter."""

    def __init__(self, file: TextFile, delimiter: str) -> None:
        self.file = file
        self.delimiter = delimiter

    def _iter_line_batches(self) -> Iterator[list[str]]:
        line_number = 1
        for buffer, stop, _ in self.file.iter_blocks():
            text = decode_text(buffer[:stop], line_number)
            if self.delimiter == WHITESPACE:
                text = text.replace("\t", " ")
            lines = io.StringIO(text, newline=None).readlines()
            line_number += len(lines)
            yield lines

    def iter_rows(self, start_line: int = 1, *, strict: bool = True) -> Iterator[TableRow]:
        lines = islice(chain.from_iterable(self._iter_line_batches()), start_line - 1, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=strict)
        line_number = start_line
        try:
            for raw_cells in reader:
                cells = list(map(str.strip, raw_cells))
                if any(cells):
                    yield tuple.__new__(TableRow, (line_number, cells))  # twice as fast as the constructor
                line_number = start_line + reader.line_num
        except csv.Error as error:
            raise _make_quoting_error(line_number, error) from error


def rank_line_delimiters(lines: Iterable[bytes]) -> list[str]:
    """Return the delimiters that occur in `lines`, starting with the one that most lines have.

    Whitespace is last, because names and labels contain it too.
    """
    lines = [_QUOTED_TEXT.sub(b"", line) if b'"' in line else line for line in lines]
    line_counts = {delimiter: sum(delimiter.encode() in line for line in lines) for delimiter in _DELIMITERS}
    return [*sorted(filter(line_counts.get, line_counts), key=line_counts.__getitem__, reverse=True), WHITESPACE]


def rank_delimiters(file: TextFile) -> list[str]:
    """Return `rank_line_delimiters` of the first lines of `file`."""
    numbered_lines = islice(iter_nonempty_lines(file.iter_blocks()), 2 * MAX_PREAMBLE_LINES)
    return rank_line_delimiters(line for _, line in numbered_lines)
