"""The interface of a table, whatever file it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

MAX_PREAMBLE_LINES = 32  # the nonempty lines that may precede the header

_HEAD_ROW_COUNT = 2 * MAX_PREAMBLE_LINES


class TableRow(NamedTuple):
    line_number: int  # 1-based; a row with a quoted line break has the number of its first line
    cells: list[str]  # without surrounding whitespace; at least one is not empty


def count_cells(cells: Sequence[str]) -> int:
    """Return the number of cells up to the last one that is not empty."""
    count = len(cells)
    while count and not cells[count - 1]:
        count -= 1
    return count


class Table(ABC):
    """Rows of text cells. The caller decides which row is the header, because only it knows the column names."""

    sheet_name: str | None = None

    @abstractmethod
    def iter_rows(self, start_line: int = 1, *, strict: bool = True) -> Iterator[TableRow]:
        """Yield the nonempty rows from the line `start_line` on. Without `strict`, tolerate stray quotation marks."""

    @cached_property
    def head(self) -> list[TableRow]:
        """The first rows, which include any preamble, the header and some data."""
        return list(islice(self.iter_rows(strict=False), _HEAD_ROW_COUNT))
