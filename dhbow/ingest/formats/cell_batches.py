"""Conversion of tables that have text beside their numbers, such as clip names, into batches of rows.

Import this module where it is used, because it imports pyarrow.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dhbow.data.table_columns import ColumnRoles
from dhbow.errors import InputError
from dhbow.ingest.formats.table_file import TableBatch
from dhbow.ingest.formats.table_layout import TableLayout, parse_numbers
from dhbow.ingest.formats.text_table import BATCH_VALUES, TextTable, has_comment
from dhbow.ingest.label_variants import normalize_label
from dhbow.ingest.tables.base import TableRow
from dhbow.ingest.tables.cells import MISSING_VALUES, is_error_value
from dhbow.ingest.tables.delimited import WHITESPACE
from dhbow.ingest.tables.text_blocks import TextBlock, count_lines, iter_nonempty_lines, read_line
from dhbow.utils.arrays import are_finite

_MERGED_BLOCKS = 8  # Arrow's cost for each call is proportional to the number of columns
_SUMMARY_NAME = re.compile(r"(?:grand )?(?:totals?|sum|mean|average)\b:?", re.IGNORECASE)


def _make_field_values(cells: pa.Array) -> pa.Array | None:
    """Return `cells` with one form of each text and null for a missing value, or None if one is an error value."""
    encoded_cells = cells.dictionary_encode()
    texts = list(map(normalize_label, encoded_cells.dictionary.to_pylist()))
    if any(map(is_error_value, texts)):
        return None
    return pa.array([None if text in MISSING_VALUES else text for text in texts], pa.string()).take(
        encoded_cells.indices
    )


def _make_batch(values: np.ndarray, cells: Sequence[pa.Array], roles: ColumnRoles) -> TableBatch | None:
    """Divide `values` into descriptors and positions. Return None if the clip fields' `cells` have an error value."""
    fields = dict(zip(roles.clip_fields, map(_make_field_values, cells), strict=True))
    if any(field_values is None for field_values in fields.values()):
        return None
    n_dims = len(roles.descriptors)
    return TableBatch(values[:, :n_dims], values[:, n_dims:] if roles.positions else None, fields)


def _check_not_summary(last_rows: Sequence[TableRow], roles: ColumnRoles) -> None:
    """Raise InputError if the last of a table's rows has the totals of the others."""
    line_number, (first_cell, *_) = last_rows[-1]
    is_new_name = len(last_rows) == 1 or last_rows[-2].cells[0] != first_cell
    is_annotation = any(column == 0 for field, column in roles.clip_fields.items() if field != "clip")
    if _SUMMARY_NAME.fullmatch(first_cell) and is_new_name and not is_annotation:
        raise InputError(
            f"Line {line_number} starts with {first_cell!r}, so it seems to summarize the others. Remove it."
        )


def convert_rows(
    rows: Iterable[TableRow], layout: TableLayout, roles: ColumnRoles, decimal_point: str
) -> Iterator[TableBatch]:
    """Yield batches of `rows`. Raise InputError for the first invalid cell, naming its line."""
    numeric_columns = roles.descriptors + roles.positions
    last_rows: list[TableRow] = []
    for row_batch in batched(rows, BATCH_VALUES // layout.n_columns + 1, strict=False):
        values = [parse_numbers(row, layout, numeric_columns, decimal_point) for row in row_batch]
        cells = [pa.array([row.cells[column] for row in row_batch]) for column in roles.clip_fields.values()]
        batch = _make_batch(np.array(values, np.float32), cells, roles)
        if batch is None:
            raise next(
                InputError(f"Line {line_number} has the spreadsheet error {row_cells[column]!r} as its {field}.")
                for line_number, row_cells in row_batch
                for field, column in roles.clip_fields.items()
                if is_error_value(normalize_label(row_cells[column]))
            )
        yield batch
        last_rows = [*last_rows, *row_batch[-2:]][-2:]
    if last_rows:
        _check_not_summary(last_rows, roles)


def _parse_with_arrow(content: bytes, table: TextTable, roles: ColumnRoles) -> TableBatch | None:
    """Parse complete lines. Return None unless all are valid rows that `convert_rows` would read in the same way."""
    names = list(map(str, range(table.layout.n_columns)))
    numeric_names = [names[column] for column in roles.descriptors + roles.positions]
    field_names = [names[column] for column in roles.clip_fields.values()]
    if not set(numeric_names).isdisjoint(field_names):
        return None
    # The float64 values are rounded to float32 afterward, as the other parsers do.
    column_types = dict.fromkeys(numeric_names, pa.float64()) | dict.fromkeys(field_names, pa.string())
    try:
        parsed_table = csv.read_csv(
            pa.py_buffer(content),
            csv.ReadOptions(use_threads=False, column_names=names, block_size=len(content) + 1),
            csv.ParseOptions(delimiter=table.delimiter),
            csv.ConvertOptions(
                column_types=column_types,
                include_columns=list(column_types),
                null_values=[],
                decimal_point=table.decimal_point,
            ),
        )
    except pa.ArrowInvalid:
        return None
    if not parsed_table.num_rows:
        return None
    (record_batch,) = parsed_table.combine_chunks().to_batches()
    with np.errstate(over="ignore"):  # an overflow gives infinity
        values = record_batch.select(numeric_names).to_tensor(row_major=False).to_numpy().astype(np.float32, "C")
    cells = [record_batch.column(name) for name in field_names]
    # Arrow keeps the quotation marks of a cell that starts with a space.
    has_quotes = any(pc.any(pc.match_substring(array, '"')).as_py() for array in cells)
    return _make_batch(values, cells, roles) if are_finite(values) and not has_quotes else None


def _needs_row_parser(content: bytes, delimiter: str) -> bool:
    """Return whether a block may have a line that Arrow would accept, but read differently from `convert_rows`."""
    last_line = content[content.rfind(b"\n", 0, len(content.rstrip(b'\r\n\t ,;"'))) + 1 :]
    ends_with_summary = _SUMMARY_NAME.match(last_line.lstrip(b'" ').decode(errors="replace")) is not None
    return (
        ends_with_summary or b"\0" in content or (delimiter == WHITESPACE and b"\t" in content) or has_comment(content)
    )


def _iter_data_blocks(table: TextTable) -> Iterator[tuple[int, bytes]]:
    """Yield large blocks of complete lines from the first row of data on, each with the number of its first line."""
    blocks = table.file.iter_blocks()
    line_number = 1
    while content := b"".join(memoryview(buffer)[:stop] for buffer, stop, _ in islice(blocks, _MERGED_BLOCKS)):
        offset = 0
        while line_number < table.first_row_line and offset < len(content):
            _, offset = read_line(content, offset, len(content))
            line_number += 1
        content = content[offset:]
        yield line_number, content
        line_number += count_lines(content)


def read_mixed_text(table: TextTable, roles: ColumnRoles) -> Iterator[TableBatch]:
    """Yield the batches of a text table. Arrow parses all blocks but those with a comment or an invalid row."""
    for line_number, content in _iter_data_blocks(table):
        batch = (
            None
            if not content or _needs_row_parser(content, table.delimiter)
            else _parse_with_arrow(content, table, roles)
        )
        if batch is None:
            lines = iter_nonempty_lines([TextBlock(content, len(content), False)], line_number)
            yield from convert_rows(table.iter_rows(lines), table.layout, roles, table.decimal_point)
        else:
            yield batch
