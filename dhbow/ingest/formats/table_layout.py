"""The layout of a numeric table in a text file or a workbook: its header, its first row and its text columns."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from dhbow.errors import InputError
from dhbow.ingest.tables.base import MAX_PREAMBLE_LINES, TableRow, count_cells
from dhbow.ingest.tables.cells import MISSING_VALUES, is_error_value
from dhbow.utils.validation import MAX_DIMS

_LOOKAHEAD_ROWS = 8
_MAX_AMBIGUOUS_COLUMNS = 7  # a longer row 0, 1, 2, ... is unlikely to be data
_MIN_PROGRESSION_COLUMNS = 4  # a shorter row such as 1, 2, 3 is unlikely to be a header
_FLOAT32_MAX = float(np.finfo(np.float32).max)

_NUMBER = re.compile(r"[+-]?(?:(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:e[+-]?[0-9]+)?|nan|inf(?:inity)?)", re.IGNORECASE)
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_PLAIN_BYTES = b"0123456789+-.,eE"


class TableLayout(NamedTuple):
    """What the first rows of a table show. Without a row of data, only `preamble` is set."""

    preamble: list[TableRow]  # the titles and the header
    first_row: TableRow | None = None
    n_columns: int = 0
    names: tuple[str, ...] | None = None  # None without a header; the name of an index column is empty
    text_columns: tuple[int, ...] = ()


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_value(cell: str) -> bool:
    """Return whether `cell` is a number, or what a tool writes instead of one. Such a cell is never a column name."""
    return is_number(cell) or (cell != "" and cell in MISSING_VALUES) or is_error_value(cell)


def _find_words(cells: Sequence[str]) -> list[int]:
    """Return the indices of the cells that are neither empty nor values."""
    # Nearly every first row is plain numbers, and testing each cell would be a large part of a small file's time.
    if is_number(cells[0]) and not "".join(cells).encode().translate(None, _PLAIN_BYTES):
        return []
    return [index for index, cell in enumerate(cells) if cell and not is_value(cell)]


def _count_values(cells: Sequence[str]) -> int:
    return len(cells) - cells.count("") - len(_find_words(cells))


class TableHead:
    """The first rows of a table, which are read on demand."""

    def __init__(self, rows: Iterator[TableRow]) -> None:
        self._unread_rows = rows
        self._rows: list[TableRow] = []

    def get_rows(self, start: int, count: int) -> list[TableRow]:
        """Return up to `count` rows from the index `start` on."""
        self._rows += islice(self._unread_rows, max(start + count - len(self._rows), 0))
        return self._rows[start : start + count]


def _make_header_error(row: TableRow) -> InputError:
    return InputError(
        f"Line {row.line_number} could be column names or a row of data. Pass `header=True` or `header=False`."
    )


def _is_numeric_header(head: TableHead, index: int, words: list[int]) -> bool:
    """Return whether a row has column numbers, as pandas writes them. Raise InputError if it may be data as well."""
    (row,) = head.get_rows(index, 1)
    if "." in row.cells[count_cells(row.cells) - 1]:  # a shortcut for most rows of data
        return False
    columns = [column for column, cell in enumerate(row.cells) if cell and column not in words]
    if len(columns) < 2 or not all(_INTEGER.fullmatch(row.cells[column]) for column in columns):
        return False
    numbers = [int(row.cells[column]) for column in columns]
    steps = {second - first for first, second in pairwise(numbers)}
    if len(steps) > 1 or min(steps) <= 0:
        return False
    next_cells = [cell for next_row in head.get_rows(index + 1, 1) for cell in next_row.cells]
    next_values = [next_cells[column] for column in columns if column < len(next_cells)]
    n_decimals = sum(is_number(cell) and not _INTEGER.fullmatch(cell) for cell in next_values)
    has_index_column = row.cells[0] == ""
    if numbers[:2] == [0, 1]:
        continues_sequence = next_values == [str(number + len(numbers)) for number in numbers]
        if has_index_column or n_decimals or (len(numbers) > _MAX_AMBIGUOUS_COLUMNS and not continues_sequence):
            return True
        raise _make_header_error(row)
    if has_index_column and next_cells[:1] not in ([], [""]):
        return True
    if len(numbers) >= _MIN_PROGRESSION_COLUMNS and 2 * n_decimals > len(numbers):
        raise _make_header_error(row)
    return False


def _is_above_data(head: TableHead, index: int, header: bool | None) -> bool:
    """Return whether a row is a title or the header. A row with an invalid value is data, so that it is reported."""
    *previous_rows, row = head.get_rows(0, index + 1)
    words = _find_words(row.cells)
    n_values = len(row.cells) - row.cells.count("") - len(words)
    if not n_values:
        return True
    width = count_cells(row.cells)
    previous_widths = [count_cells(cells) for _, cells in previous_rows]
    if not words:
        follows_header = previous_widths[-1:] in ([width], [len(row.cells)])
        return not follows_header and header is None and _is_numeric_header(head, index, words)

    next_rows = [cells for _, cells in head.get_rows(index + 1, _LOOKAHEAD_ROWS) if _count_values(cells)]
    body_width = max(map(count_cells, next_rows), default=width)
    # The last cells of the rows, such as their labels, may be empty.
    header_widths = range(body_width, max(map(len, next_rows), default=len(row.cells)) + 1)
    if any(previous_width in header_widths for previous_width in previous_widths):
        return False
    if width != body_width:
        has_decimals = any(is_number(cell) and not _INTEGER.fullmatch(cell) for cell in row.cells)
        return len(words) >= n_values + has_decimals
    if next_rows and len(set(words) - set(_find_words(next_rows[0]))) > n_values:
        return True
    return header is None and _is_numeric_header(head, index, words)


def _has_row_names(rows: list[TableRow], n_names: int) -> bool:
    """Return whether the first column of `rows` has the row names that R's `write.table` adds without a heading."""
    row_names = [row.cells[0] for row in rows]
    if len(set(row_names)) < len(row_names):
        return False
    if n_names == 1:  # otherwise it may be a title
        return row_names == [str(number + 1) for number in range(len(rows))]
    return all(_INTEGER.fullmatch(name) or not is_value(name) for name in row_names)


def _join_header_rows(preamble: list[TableRow]) -> list[str]:
    """Return the names in the last row. If they repeat, as units do, add or substitute those in the row above."""
    names = preamble[-1].cells[: count_cells(preamble[-1].cells)]
    upper_names = preamble[-2].cells if len(preamble) > 1 else []
    if count_cells(upper_names) == len(names) > len(set(names)):
        upper_names = upper_names[: len(names)]
        if len(set(upper_names)) == len(names):
            return upper_names
        return [f"{upper} {lower}".strip() for upper, lower in zip(upper_names, names, strict=True)]
    return names


def _find_names(head: TableHead, preamble: list[TableRow], first_row: TableRow) -> list[str] | None:
    """Return the name of each column, or None if `preamble` has only titles."""
    if not preamble:
        return None
    width = count_cells(first_row.cells)
    header_widths = range(width, len(first_row.cells) + 1)  # the first row's last cells may be empty
    line_number, cells = preamble[-1]
    names = cells[: count_cells(cells)]
    if len(names) in header_widths:
        return _join_header_rows(preamble)
    if len(cells) >= width > 1 and any(count_cells(row.cells) in header_widths for row in preamble):
        raise InputError(f"Line {line_number} is below the header, but has no numbers.")
    if len(names) == width - 1 and _has_row_names(head.get_rows(len(preamble), _LOOKAHEAD_ROWS), len(names)):
        return ["", *names]
    is_title = width == 1 or len(names) == 1 or (len(names) < width and any(" " in name for name in names))
    if is_title or 2 * len(names) <= width:
        return None
    raise InputError(f"Line {first_row.line_number} has {width} values, but the header has {len(names)}.")


def _find_text_columns(head: TableHead, index: int, n_columns: int) -> tuple[int, ...]:
    """Return the columns in which most of the first rows have words. A word among numbers is an invalid value."""
    (first_row,) = head.get_rows(index, 1)
    if not _find_words(first_row.cells):
        return ()
    rows = head.get_rows(index, _LOOKAHEAD_ROWS)
    # A cell without letters, such as "(3.5)", is more likely a number in an unsupported notation.
    word_counts = Counter(
        column for _, cells in rows for column in _find_words(cells[:n_columns]) if any(map(str.isalpha, cells[column]))
    )
    return tuple(sorted(column for column, count in word_counts.items() if 2 * count > len(rows)))


def find_layout(head: TableHead, header: bool | None) -> TableLayout:
    """Find the header and the first row of data. `header` states whether there is a header, unless it is None."""
    index = 0
    while rows := head.get_rows(index, 1):
        line_number, cells = rows[0]
        if len(cells) > MAX_DIMS:
            raise InputError(f"Line {line_number} has {count_cells(cells)} values, but the limit is {MAX_DIMS}.")
        if not _is_above_data(head, index, header):
            break
        index += 1
        if index > MAX_PREAMBLE_LINES:
            raise InputError(f"The file has no row of numbers in its first {line_number} lines.")
    preamble = head.get_rows(0, index)
    names = _find_names(head, preamble, rows[0]) if rows and header is not False else None
    if rows and header and names is None:
        index += 1
        preamble = head.get_rows(0, index)
        rows = head.get_rows(index, 1)
        names = _find_names(head, preamble, rows[0]) if rows else None
    if not rows:
        return TableLayout(preamble)
    n_columns = count_cells(names or rows[0].cells)
    text_columns = _find_text_columns(head, index, n_columns)
    return TableLayout(preamble, rows[0], n_columns, None if names is None else tuple(names), text_columns)


def check_has_no_rows(layout: TableLayout) -> None:
    """Raise InputError unless a table without a row of numbers has at most a title and a header."""
    widths = [count_cells(row.cells) for row in layout.preamble]
    if len(widths) > 2 or (len(widths) == 2 and widths[0] == widths[1] > 1):
        raise InputError("The file contains text but no row of numbers.")


def parse_numbers(row: TableRow, layout: TableLayout, columns: Sequence[int], decimal_point: str) -> list[float]:
    """Return the values of `row` in `columns`. Raise InputError if one is invalid, or if the row has another width."""
    line_number, cells = row
    if not count_cells(cells) <= layout.n_columns <= len(cells):
        assert layout.first_row is not None
        raise InputError(
            f"Line {line_number} has {count_cells(cells)} values, but line {layout.first_row.line_number} has "
            f"{layout.n_columns}."
        )
    wrong_decimal_point = "," if decimal_point == "." else "."
    values = []
    for column in columns:
        cell = cells[column]
        value = float(cell.replace(",", ".")) if is_number(cell) and wrong_decimal_point not in cell else math.nan
        if not abs(value) <= _FLOAT32_MAX:
            raise InputError(
                f"Line {line_number} has {cell[:40]!r} in column {column + 1}; expected a finite float32 number."
            )
        values.append(value)
    return values
