"""The cells below a table's header, arranged by column."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest

from dhbow.data.column_names import normalize_column_name
from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.records import ParsedAnnotations, RecordPosition
from dhbow.ingest.tables.base import TableRow

_MAX_CELL_COUNT = 2**26


def _has_row_names(column_names: Sequence[str], rows: Sequence[TableRow]) -> bool:
    """Return whether the rows start with their numbers, for which R's `write.table` writes no column name."""
    return bool(rows) and all(
        len(cells) == len(column_names) + 1 and cells[0] == str(number) for number, (_, cells) in enumerate(rows, 1)
    )


class CellGrid:
    """Columns of equal length. An invalid cell or row is added to the problems of `parsed`."""

    def __init__(self, column_names: Sequence[str], rows: Sequence[TableRow], parsed: ParsedAnnotations) -> None:
        self.parsed = parsed
        self.column_names = ["", *column_names] if _has_row_names(column_names, rows) else list(column_names)
        n_columns = len(self.column_names)
        if len(rows) * n_columns > _MAX_CELL_COUNT:
            raise InputError(f"The table has {len(rows) * n_columns:,} cells, but the limit is {_MAX_CELL_COUNT:,}.")
        self.positions: list[RecordPosition] = [line_number for line_number, _ in rows]
        cells_by_row = [cells for _, cells in rows]
        if max(map(len, cells_by_row), default=0) > n_columns:
            for line_number, cells in rows:
                if any(cells[n_columns:]):
                    parsed.add_problem(
                        line_number,
                        f"The row has more cells than the table's {n_columns} columns. Put quotation marks around any "
                        "cell that contains the delimiter.",
                    )
            cells_by_row = [cells[:n_columns] for cells in cells_by_row]
        self.columns: list[tuple[str, ...]] = list(zip_longest(*cells_by_row, fillvalue=""))
        self.columns += [("",) * len(rows)] * (n_columns - len(self.columns))

    def __len__(self) -> int:
        return len(self.positions)

    def hide_columns(self, indices: Iterable[int]) -> None:
        """Remove the names of columns, so that nothing recognizes them."""
        for index in indices:
            self.column_names[index] = ""

    def find_columns(self, name: str) -> list[int]:
        """Return the indices of the columns with this name. Letter case and punctuation count only to choose."""
        if name in self.column_names:
            return [index for index, column_name in enumerate(self.column_names) if column_name == name]
        normalized_name = normalize_column_name(name)
        normalized_names = map(normalize_column_name, self.column_names)
        return [index for index, other in enumerate(normalized_names) if other and other == normalized_name]

    def get_cells(self, name: str) -> tuple[str, ...] | None:
        indices = self.find_columns(name)
        return self.columns[indices[0]] if indices else None

    def format_column(self, index: int) -> str:
        return repr(self.column_names[index]) if self.column_names[index] else f"number {index}"

    def parse_cells[Value](self, cells: Sequence[str], parse: Callable[[str], Value], default: Value) -> list[Value]:
        """Parse each distinct text of one cell per row once. An invalid cell gives `default`."""
        values = dict.fromkeys(cells, default)
        messages = {}
        for text in values:
            try:
                values[text] = parse(text)
            except InputError as error:
                messages[text] = str(error)
        if messages:
            for position, text in zip(self.positions, cells, strict=True):
                if text in messages:
                    self.parsed.add_problem(position, messages[text])
        return list(map(values.__getitem__, cells))
