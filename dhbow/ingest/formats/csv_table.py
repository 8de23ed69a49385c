"""Generic numeric tables in text files and workbooks, with one descriptor in each row."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

import numpy as np

from dhbow.data.schema import EMPTY_SCHEMA, DescriptorSchema
from dhbow.data.table_columns import ColumnRoles, TableColumn, get_descriptor_names
from dhbow.errors import InputError
from dhbow.ingest.formats.base import ImportOptions, check_table_options
from dhbow.ingest.formats.table_file import TableBatch, TableFile, assign_table_roles
from dhbow.ingest.formats.table_layout import TableHead, TableLayout, check_has_no_rows, find_layout, is_number
from dhbow.ingest.formats.text_table import CommentLine, TextDescriptorFile
from dhbow.ingest.tables.base import Table, TableRow
from dhbow.ingest.tables.reader import WORKBOOK_EXTENSIONS
from dhbow.utils.formatting import format_list

_CSV_EXTENSION = re.compile(r"\.[ct]sv(?:\.|$)", re.IGNORECASE)
_DTYPE = np.dtype(np.float32)


@lru_cache(maxsize=8)  # most files of an import have one header, and a wide one takes longer than a small file's rows
def _assign_roles(
    n_columns: int, names: tuple[str, ...] | None, text_columns: tuple[int, ...], options: ImportOptions
) -> tuple[list[TableColumn], ColumnRoles, DescriptorSchema]:
    columns = [
        TableColumn(name, "text", None) if index in text_columns else TableColumn(name, "number", _DTYPE)
        for index, name in enumerate(names or map(str, range(n_columns)))
    ]
    # pandas and R leave the names of the index columns empty.
    n_index_columns = next(index for index, column in enumerate(columns) if column.name)
    roles = assign_table_roles(columns, options, range(n_index_columns), is_typed=False)
    column_names = get_descriptor_names(columns, roles) if names else None
    schema = DescriptorSchema(len(roles.descriptors), _DTYPE, bool(roles.positions), column_names=column_names)
    return columns, roles, schema


class UntypedTableFile(TableFile):
    """A table whose cells are text, so that its first rows have to show its header and the types of its columns."""

    _layout: TableLayout

    @abstractmethod
    def _read_layout(self) -> TableLayout: ...

    @abstractmethod
    def _iter_rows(self) -> Iterator[TableRow]:
        """Yield the rows of data."""

    def read_schema(self) -> DescriptorSchema:
        layout = self._read_layout()
        self._layout = layout
        if not layout.first_row:
            check_has_no_rows(layout)
            return EMPTY_SCHEMA
        check_table_options(self.options)
        columns, roles, schema = _assign_roles(layout.n_columns, layout.names, layout.text_columns, self.options)
        self._set_roles(columns, roles)
        return schema

    def _locate_row(self, row_index: int) -> str:
        return f"line {next(islice(self._iter_rows(), row_index, None)).line_number}"


class NumericTableFile(TextDescriptorFile, UntypedTableFile):
    """A CSV, TSV or other delimited text file."""

    def can_read(self) -> bool:
        if self.options.format is not None:
            return False
        if not self.allows_detection or _CSV_EXTENSION.search(self.path.name):
            return True
        # An empty file is a clip without descriptors, whatever its extension.
        return not self.table.layout.first_row and not self.table.layout.preamble

    def _read_layout(self) -> TableLayout:
        layout = self.table.layout
        if layout.names is None and self.options.header is not False:
            return layout._replace(names=self.table.find_comment_names())
        return layout

    def _iter_rows(self) -> Iterator[TableRow]:
        return self.table.iter_rows()

    def _iter_batches(self) -> Iterator[TableBatch]:
        table = self.table
        descriptor_columns, position_columns, clip_fields = self._roles
        if not descriptor_columns:
            return
        if clip_fields or not table.has_plain_rows:
            from dhbow.ingest.formats.cell_batches import read_mixed_text

            yield from read_mixed_text(table, self._roles)
            return
        uses_all_columns = descriptor_columns == list(range(table.layout.n_columns))
        for batch in table.iter_batches(descriptor_columns + position_columns):
            if not isinstance(batch, CommentLine):
                descriptors = batch if uses_all_columns else batch.take(descriptor_columns, axis=1)
                yield TableBatch(descriptors, batch[:, position_columns] if position_columns else None, {})


class WorkbookFile(UntypedTableFile):
    """One sheet of an Excel or OpenDocument workbook."""

    extensions = WORKBOOK_EXTENSIONS

    _sheet: Table | None

    def _select_sheet(self) -> Table | None:
        # Deferred, because few jobs read a workbook.
        from dhbow.ingest.tables.workbook import read_worksheets

        all_sheets = read_worksheets(self.path)
        name = self.options.worksheet
        if name is None:
            sheets = [sheet for sheet in all_sheets if sheet.head]
            sheets = [sheet for sheet in sheets if any(any(map(is_number, cells)) for _, cells in sheet.head)] or sheets
            if len(sheets) > 1:
                names = format_list([repr(sheet.sheet_name) for sheet in sheets])
                raise InputError(f"The file has the sheets {names}. Select the one to read with `worksheet`.")
            return next(iter(sheets), None)
        for sheet in all_sheets:
            if sheet.sheet_name == name:
                return sheet
        names = format_list([repr(sheet.sheet_name) for sheet in all_sheets])
        raise InputError(f"The file has no sheet `worksheet={name!r}`. Its visible sheets are {names}.")

    def _read_layout(self) -> TableLayout:
        self._sheet = self._select_sheet()
        rows = self._sheet.iter_rows() if self._sheet else iter(())
        return find_layout(TableHead(rows), self.options.header)

    def _iter_rows(self) -> Iterator[TableRow]:
        if self._sheet and self._layout.first_row:
            yield from self._sheet.iter_rows(self._layout.first_row.line_number)

    def _iter_batches(self) -> Iterator[TableBatch]:
        from dhbow.ingest.formats.cell_batches import convert_rows

        if self._layout.first_row:
            yield from convert_rows(self._iter_rows(), self._layout, self._roles, ".")
