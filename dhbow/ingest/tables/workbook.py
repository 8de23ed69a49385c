"""Tables in spreadsheet workbooks."""

import datetime
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import cast

from python_calamine import CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from dhbow.ingest.limits import check_decompressed_size, translate_read_errors
from dhbow.ingest.tables.base import Table, TableRow


def _format_clock_time(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds, 6), 60)
    hours, minutes = divmod(int(minutes), 60)
    return f"{hours}:{minutes:02}:{seconds:09.6f}".rstrip("0").removesuffix(".")


def _format_cell(value: object) -> str:
    """Return the text that a CSV export would have for a cell, without rounding its number."""
    match value:
        case str():
            return value.strip()
        case bool():
            return str(value).upper()
        case float():
            return repr(value).removesuffix(".0")
        case CellError():
            return value.value
        case datetime.time():
            return _format_clock_time(3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6)
        case datetime.timedelta():
            return _format_clock_time(value.total_seconds())
    return str(value)


class Worksheet(Table):
    """One sheet of a workbook. Its line numbers are the spreadsheet's row numbers."""

    def __init__(self, sheet: CalamineSheet, has_merged_cells: bool) -> None:
        self.sheet_name = sheet.name
        self._first_row, self._first_column = sheet.start or (0, 0)
        self._values = cast("list[list[object]]", sheet.to_python(preserve_errors=True))
        for first_cell, last_cell in sheet.merged_cell_ranges if has_merged_cells else ():
            self._fill_merged_rows(first_cell, last_cell)

    def _fill_merged_rows(self, first_cell: tuple[int, int], last_cell: tuple[int, int]) -> None:
        """Repeat a merged cell's value in each of its rows. The file has it only in the first."""
        first_row = first_cell[0] - self._first_row
        column = first_cell[1] - self._first_column
        if first_row in range(len(self._values)) and column in range(len(self._values[0])):
            for values in self._values[first_row + 1 : last_cell[0] - self._first_row + 1]:
                values[column] = self._values[first_row][column]

    def iter_rows(self, start_line: int = 1, *, strict: bool = True) -> Iterator[TableRow]:
        numbered_values = enumerate(self._values, self._first_row + 1)
        for line_number, values in islice(numbered_values, max(start_line - 1 - self._first_row, 0), None):
            cells = list(map(_format_cell, values))
            if any(cells):
                yield TableRow(line_number, cells)


def read_worksheets(path: Path) -> list[Worksheet]:
    """Return the visible sheets of an Excel or OpenDocument workbook."""
    with translate_read_errors(path, "a workbook"), path.open("rb") as file:
        member_names = []
        if zipfile.is_zipfile(file):
            members = zipfile.ZipFile(file).infolist()
            member_names = [member.filename for member in members]
            check_decompressed_size(sum(member.file_size for member in members), path.stat().st_size)
        has_merged_cells = "content.xml" not in member_names  # the library lacks them for OpenDocument
        file.seek(0)
        workbook = CalamineWorkbook.from_filelike(file)
        return [
            Worksheet(workbook.get_sheet_by_name(sheet.name, load_merged_cells=has_merged_cells), has_merged_cells)
            for sheet in workbook.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        ]
