"""A streaming parser of numeric tables in text files, and the base class of the formats that use it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dhbow.errors import InputError
from dhbow.ingest.formats.base import DescriptorFile
from dhbow.ingest.formats.table_layout import TableHead, find_layout, is_number, is_value, parse_numbers
from dhbow.ingest.tables.base import MAX_PREAMBLE_LINES, TableRow, count_cells
from dhbow.ingest.tables.delimited import WHITESPACE, rank_line_delimiters, split_line
from dhbow.ingest.tables.text_blocks import TextFile, decode_text, iter_nonempty_lines, read_line

BATCH_VALUES = 2**16

_DELIMITER_SAMPLE_LINES = 4  # that have a digit
_MAX_HEADER_CELL_LINES = 256
_MIN_TYPICAL_INTEGER = 10  # beside values such as 1,234; a smaller one may be a decimal that was written without zeros

_PLAIN_BYTES = b"0123456789+-.,;eE \t"
_NUMBER_SIGN_LINE = re.compile(rb'[\r\n]([ \t"]*#[^\r\n]*)')
_DIGIT = re.compile(rb"[0-9]")
_OPEN_QUOTED_CELL = re.compile(rb'(?:^|[,;\t|])"[^"]*\Z')
_GROUPED_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")

type NumberedLine = tuple[int, bytes]


class CommentLine(NamedTuple):
    line_number: int
    text: str  # without the leading "#"


def _is_plain_line(line: bytes) -> bool:
    """Return whether `line` has only the characters of unquoted numbers and of delimiters."""
    return not line.translate(None, _PLAIN_BYTES) and _DIGIT.search(line) is not None


def _is_row_with_number_sign(text: str) -> bool:
    """Return whether a line that starts with "#" is a row whose first cell is an error such as #N/A, or a name."""
    if text.lstrip('"').removeprefix("#")[:1].isspace():
        return False
    delimiter = rank_line_delimiters([text.encode()])[0]
    _, cells = split_line(text, delimiter, 0)
    # Spaces also separate the words of a comment, such as "#version 2".
    min_values = max(2, len(cells) / 2) if delimiter == WHITESPACE else 1
    has_values = sum(map(is_value, cells[1:])) >= min_values
    if not cells[0].strip("#"):  # a separator line, or a column that was too narrow to display
        return is_value(cells[0]) and has_values
    is_disabled_row = is_number(cells[0][1:])
    return is_value(cells[0]) or (has_values and not is_disabled_row)


def _parse_comment(line: bytes, line_number: int) -> CommentLine | None:
    if not line.lstrip(b' \t"').startswith(b"#"):
        return None
    # A STIP header contains a path in the encoding of the machine that wrote it.
    text = line.decode(errors="backslashreplace").strip()
    if _is_row_with_number_sign(text):
        return None
    # A spreadsheet adds delimiters and quotation marks to the comments that it saves.
    return CommentLine(line_number, text.strip(",; \t").replace('"', "")[1:].strip())


def has_comment(content: bytes) -> bool:
    """Return whether one of the lines of `content` is a comment."""
    return b"#" in content and any(_parse_comment(line, 0) for line in _NUMBER_SIGN_LINE.findall(b"\n" + content))


def _join_quoted_lines(lines: Iterator[NumberedLine]) -> Iterator[NumberedLine]:
    """Join the lines of a row that has a quoted line break, as a spreadsheet's wrapped heading does."""
    for line_number, line in lines:
        for _ in range(_MAX_HEADER_CELL_LINES):
            if not (line.count(b'"') % 2 and _OPEN_QUOTED_CELL.search(line)):
                break
            _, continuation = next(lines, (0, b""))
            line += b" " + continuation
        else:
            raise InputError(f"Line {line_number} has a quotation mark that is not closed.")
        yield line_number, line


def _select_delimiter(lines: list[NumberedLine]) -> str:
    """Return the delimiter that divides the first lines into the most values, and then into the fewest cells."""
    if lines and _is_plain_line(lines[-1][1]):
        return rank_line_delimiters([lines[-1][1].strip()])[0]

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        rows = [split_line(decode_text(line, number), delimiter, number) for number, line in lines]
        n_values = sum(is_value(cell) for row in rows for cell in row.cells)
        return n_values, -sum(count_cells(row.cells) for row in rows) if n_values else 0

    delimiters = rank_line_delimiters(line for _, line in lines)
    if lines and len(rank_line_delimiters([lines[-1][1].strip()])) > 1:
        delimiters.remove(WHITESPACE)  # it may group a number's digits
    return delimiters[0] if len(delimiters) == 1 else max(delimiters, key=score_delimiter)


class TextTable:
    """A table of numbers in a plain or gzipped text file.

    The constructor reads the first lines, and finds the dialect and the layout. `iter_batches` reads the rows.
    """

    def __init__(self, path: Path, header: bool | None = None) -> None:
        self.file = TextFile(path)
        self.comments: list[CommentLine] = []  # only the first few
        lines = self._iter_data_lines(iter_nonempty_lines(self.file.iter_blocks()))
        self._first_lines = self._read_delimiter_sample(lines)
        self.delimiter = _select_delimiter(self._first_lines)
        self.head = TableHead(self._split_lines(chain(self._first_lines, lines)))
        self.layout = find_layout(self.head, header)
        self.decimal_point = self._find_decimal_point()

    @property
    def first_row_line(self) -> int:
        """The 1-based number of the first line of data, or 0 if there is none."""
        return self.layout.first_row.line_number if self.layout.first_row else 0

    @property
    def has_plain_rows(self) -> bool:
        """Whether the first row has only unquoted numbers, for which `iter_batches` is fast."""
        lines = chain(self._first_lines, iter_nonempty_lines(self.file.iter_blocks()))
        return _is_plain_line(next(line for line_number, line in lines if line_number == self.first_row_line))

    def _iter_data_lines(self, lines: Iterable[NumberedLine]) -> Iterator[NumberedLine]:
        def iter_uncommented_lines() -> Iterator[NumberedLine]:
            for line_number, line in lines:
                if (comment := _parse_comment(line, line_number)) is None:
                    yield line_number, line
                elif len(self.comments) < MAX_PREAMBLE_LINES:
                    self.comments.append(comment)

        return _join_quoted_lines(iter_uncommented_lines())

    def _read_delimiter_sample(self, lines: Iterator[NumberedLine]) -> list[NumberedLine]:
        """Read up to a line of plain numbers, or until several lines have had numbers."""
        sample = []
        n_numeric_lines = 0
        for line_number, line in lines:
            sample.append((line_number, line))
            n_numeric_lines += _DIGIT.search(line) is not None
            is_sufficient = n_numeric_lines >= _DELIMITER_SAMPLE_LINES and len(rank_line_delimiters([line])) > 1
            if is_sufficient or len(sample) > MAX_PREAMBLE_LINES or _is_plain_line(line):
                break
        return sample

    def _split_lines(self, lines: Iterable[NumberedLine]) -> Iterator[TableRow]:
        rows = (split_line(decode_text(line, number), self.delimiter, number) for number, line in lines)
        return (row for row in rows if any(row.cells))

    def iter_rows(self, lines: Iterable[NumberedLine] | None = None) -> Iterator[TableRow]:
        """Yield the rows of data among `lines`, or in the entire file. This is much slower than `iter_batches`."""
        lines = iter_nonempty_lines(self.file.iter_blocks()) if lines is None else lines
        first_row_line = self.first_row_line
        return self._split_lines(self._iter_data_lines(item for item in lines if item[0] >= first_row_line))

    def _find_decimal_point(self) -> str:
        """Read rows until a number shows the decimal point. Raise InputError if it may separate thousands instead."""
        if self.delimiter == ",":
            return "."
        ambiguous_cells: dict[int, tuple[int, str]] = {}  # the first in each column, with its line number
        integer_columns = set()
        start = len(self.layout.preamble)
        rows = (row for index in range(start, start + MAX_PREAMBLE_LINES) for row in self.head.get_rows(index, 1))
        for line_number, cells in rows:
            for column, cell in enumerate(cells):
                if _GROUPED_THOUSANDS.fullmatch(cell) and not (self.delimiter == ";" and "," in cell):
                    ambiguous_cells.setdefault(column, (line_number, cell))
                elif ("." in cell or "," in cell) and is_number(cell):
                    return "." if "." in cell else ","
                elif cell.isdecimal() and int(cell[:3]) >= _MIN_TYPICAL_INTEGER:
                    integer_columns.add(column)
        for column in sorted(integer_columns & ambiguous_cells.keys()):
            line_number, cell = ambiguous_cells[column]
            raise InputError(
                f"Line {line_number} has {cell!r}, whose separator could be a decimal point or could group thousands. "
                "Save the numbers without thousands separators, or with a fixed number of decimals."
            )
        return "," if any("," in cell for _, cell in ambiguous_cells.values()) else "."

    def find_comment_names(self) -> tuple[str, ...] | None:
        """Return the names in the comment above the first row, as `numpy.savetxt` writes them, if it has one each."""
        comments = [comment for comment in self.comments if comment.line_number < self.first_row_line]
        if not comments or self.layout.preamble:
            return None
        _, names = split_line(comments[-1].text, self.delimiter, comments[-1].line_number)
        is_header = count_cells(names) == self.layout.n_columns and not any(map(is_number, names))
        return tuple(names[: self.layout.n_columns]) if is_header else None

    def iter_batches(
        self, used_columns: Sequence[int] | None = None, *, requires_terminator: bool = False
    ) -> Iterator[np.ndarray | CommentLine]:
        """Yield (n_rows, n_columns) float32 batches and comments, in file order. Each batch overwrites the last.

        Columns other than `used_columns` may contain text. With `requires_terminator`, a file that ends directly after
        a digit is reported as truncated.
        """
        # Deferred, so that listing the formats' extensions does not import Numba.
        from dhbow.kernels.io.float_parser import read_decimals

        n_columns = self.layout.n_columns
        first_row_line = self.first_row_line
        used_columns = range(n_columns) if used_columns is None else used_columns
        batch_size = max(1, BATCH_VALUES // max(n_columns, 1))
        batch = np.empty((batch_size, n_columns), np.float32)
        separator_codes = (ord(self.delimiter), ord(self.decimal_point))
        n_rows = 0  # in `batch`
        line_number = 0  # of the last line consumed
        for buffer, stop, is_unterminated in self.file.iter_blocks():
            byte_array = np.frombuffer(buffer, np.uint8)
            offset = 0
            while offset < stop:
                if n_rows == batch_size:
                    yield batch
                    n_rows = 0
                # Above the first row, an output without columns makes the kernel skip empty lines and nothing else.
                is_past_preamble = line_number + 1 >= first_row_line > 0
                output = batch[n_rows:] if is_past_preamble else np.empty((1, 0), np.float32)
                offset, n_parsed_rows, n_parsed_lines = read_decimals(byte_array, offset, stop, separator_codes, output)
                n_rows += n_parsed_rows
                line_number += n_parsed_lines
                if offset == stop or n_rows == batch_size:
                    continue

                # The kernel stopped at a line that is not simply numbers.
                line, offset = read_line(buffer, offset, stop)
                line_number += 1
                if comment := _parse_comment(line, line_number):
                    if n_rows:
                        yield batch[:n_rows]
                    yield comment
                    n_rows = 0
                    if offset == stop:
                        is_unterminated = False  # a final comment needs no terminator
                elif line_number >= first_row_line > 0:
                    for row in self._split_lines([(line_number, line)]):
                        batch[n_rows, used_columns] = parse_numbers(row, self.layout, used_columns, self.decimal_point)
                        n_rows += 1
            if is_unterminated and requires_terminator and first_row_line:
                raise InputError(
                    f"Line {line_number} has no line terminator, so the file appears to be truncated. If the file is "
                    "complete, add one."
                )
        if n_rows:
            yield batch[:n_rows]


def are_positions_normalized(positions: np.ndarray) -> bool:
    """Return whether all `positions` are within 0.1 of the range 0 to 1."""
    return bool(np.abs(positions - 0.5).max() <= 0.6)


_TABLE_PARSERS = {header: partial(TextTable, header=header) for header in (None, False, True)}


def open_text_table(file: DescriptorFile) -> TextTable:
    """Return the table that all formats that are tried on `file` share."""
    return file.parse_once(_TABLE_PARSERS[file.options.header])


class TextDescriptorFile(DescriptorFile):
    """Base class of the formats that are numeric tables. Their content identifies them, whatever the extension."""

    extensions = (".csv", ".features", ".gz", ".stip", ".tsv", ".txt")
    validates_output = True

    @property
    def table(self) -> TextTable:
        return open_text_table(self)

    def _check_no_extent(self) -> None:
        if self.options.extent is not None:
            raise InputError("The file's format defines how its positions are scaled, so `extent` has no effect on it.")

    @property
    def allows_detection(self) -> bool:
        """Whether the options leave the format open. Selecting columns implies a generic table."""
        options = self.options
        return not (options.format or options.descriptors or options.positions or options.field_columns)
