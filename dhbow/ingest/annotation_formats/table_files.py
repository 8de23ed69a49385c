"""Recognition of the layout of a text file or a workbook: its header, its delimiter or sheet, and its format."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from dhbow.data.column_names import normalize_column_name
from dhbow.errors import InputError
from dhbow.ingest.annotation_formats import elan_text, headerless
from dhbow.ingest.annotation_formats.cell_grid import CellGrid
from dhbow.ingest.annotation_formats.column_names import match_column_name
from dhbow.ingest.annotation_formats.frame_labels import has_frame_labels, read_frame_labels
from dhbow.ingest.annotation_formats.options import ReadingContext, format_names
from dhbow.ingest.annotation_formats.records import AnnotationRecord, ParsedAnnotations
from dhbow.ingest.annotation_formats.table import TableConverter
from dhbow.ingest.annotation_formats.times import is_time
from dhbow.ingest.name_matching import has_file_extension
from dhbow.ingest.tables.base import MAX_PREAMBLE_LINES, Table, TableRow, count_cells
from dhbow.ingest.tables.delimited import WHITESPACE, DelimitedTable

_MIN_HEADER_SCORE = 2


class _HeaderMatch(NamedTuple):
    score: int
    table: Table
    row_index: int  # in `table.head`


def _is_space_delimited(table: Table) -> bool:
    return isinstance(table, DelimitedTable) and table.delimiter == WHITESPACE


def _score_header(cells: Sequence[str], context: ReadingContext) -> int:
    """Return the number of fields whose column a row names. A name that the user has given counts twice."""
    if elan_text.parse_header(cells):
        return len(cells)
    given_names = {normalize_column_name(name) for name in context.columns.values() if isinstance(name, str)}
    found_names = {name for name in map(normalize_column_name, cells) if name in given_names and not name.isdecimal()}
    fields = {match.field for match in map(match_column_name, cells) if match}
    return len(fields) + 2 * len(found_names - {""})


def _has_values(cells: Sequence[str]) -> bool:
    return any(is_time(cell) or has_file_extension(cell) for cell in cells)


def _find_header(tables: Sequence[Table], context: ReadingContext) -> _HeaderMatch | None:
    """Return the first of the rows that name the most fields. A title's words are not column names."""
    best_match = None
    for table in tables:
        if best_match and _is_space_delimited(table):
            break
        head = [*table.head[: MAX_PREAMBLE_LINES + 1], TableRow(0, [])]
        for row_index, ((_, cells), (_, next_cells)) in enumerate(pairwise(head)):
            score = _score_header(cells, context) if cells != next_cells and count_cells(cells) > 1 else 0
            is_sentence = _is_space_delimited(table) and (2 * score < count_cells(cells) or _has_values(cells))
            if score >= _MIN_HEADER_SCORE and not is_sentence and (best_match is None or score > best_match.score):
                best_match = _HeaderMatch(score, table, row_index)
    return best_match


def _choose_delimiter(tables: Sequence[Table]) -> Table:
    """Return the first table in which most rows have several cells."""
    return next(
        (table for table in tables if 2 * sum(count_cells(cells) > 1 for _, cells in table.head) > len(table.head)),
        tables[0],
    )


def select_sheets(sheets: Sequence[Table], context: ReadingContext) -> list[Table]:
    """Return the sheets of a workbook that `sheets` names, or else the only one that holds annotations."""
    selected_names = context.select_names("sheets", [sheet.sheet_name or "" for sheet in sheets])
    if context.options.sheets:
        return [sheet for sheet in sheets if sheet.sheet_name in selected_names]
    filled_sheets = [sheet for sheet in sheets if sheet.head]
    candidates = [sheet for sheet in filled_sheets if _find_header([sheet], context)] or filled_sheets
    if len(candidates) > 1:
        names = [sheet.sheet_name or "" for sheet in candidates]
        raise InputError(
            f"The workbook has annotations in the sheets {format_names(names)}. Choose among them, as in "
            f"`sheets={names[0]!r}`, or read all with `sheets='*'`."
        )
    return candidates or list(sheets[:1])


def _read_with_header(
    table: Table, header_index: int, parsed: ParsedAnnotations, context: ReadingContext, file_name: str
) -> None:
    preamble = table.head[:header_index]
    header, *rows = table.iter_rows(table.head[header_index].line_number)
    column_names = header.cells[: count_cells(header.cells)]
    parsed.layout_description = f"The columns of {parsed.source} are {format_names(column_names)}."
    # Files that were concatenated repeat the header.
    rows = [row for row in rows if row.cells != header.cells]
    elan_layout = elan_text.parse_header(column_names)
    if elan_layout and not context.columns and context.options.annotation_format != "table":
        file_lines = [row for row in preamble if elan_text.is_file_line(row.cells)]
        elan_text.read_elan_text([*file_lines, *rows], column_names, elan_layout, parsed, context, file_name)
    elif context.options.annotation_format == "elan":
        raise InputError("The header is not that of an ELAN export, which starts with the columns of the times.")
    else:
        TableConverter(CellGrid(column_names, rows, parsed), context, file_name, preamble).convert()


def _read_without_header(table: Table, parsed: ParsedAnnotations, context: ReadingContext, file_name: str) -> None:
    requested_format = context.options.annotation_format
    rows = [row for row in table.iter_rows() if row.cells[0] != "#" and not row.cells[0].startswith("# ")] or table.head
    if requested_format == "elan" or not (requested_format or context.columns or _is_space_delimited(table)):
        first_cells = next((cells for _, cells in rows if not elan_text.is_file_line(cells)), [])
        if layout := elan_text.infer_layout(first_cells, is_requested=requested_format == "elan"):
            parsed.layout_description = f"{parsed.source} was read as an ELAN export without a header."
            elan_text.read_elan_text(rows, None, layout, parsed, context, file_name)
            return
        if requested_format:
            raise InputError(f"The row {format_names(first_cells)} does not have a tier, two times and a value.")
    if _is_space_delimited(table):
        rows = headerless.join_words(rows)
    default_columns, n_columns = headerless.infer_fields(rows[: 4 * MAX_PREAMBLE_LINES], context)
    parsed.layout_description = (
        f"{parsed.source} has no recognized header; its first row is {format_names(rows[0].cells)}. Without `columns` "
        f"or `annotation_format`, such columns are read as {', '.join(default_columns) or 'nothing'}."
    )
    TableConverter(CellGrid([""] * n_columns, rows, parsed), context, file_name, (), default_columns).convert()


def read_table(tables: Sequence[Table], parsed: ParsedAnnotations, context: ReadingContext, file_name: str) -> None:
    """Read one sheet, or a text file with one of its plausible delimiters. `file_name` is its default video."""
    context.used_options.add("annotation_format")
    requested_format = context.options.annotation_format
    header = None if requested_format == "frame-labels" else _find_header(tables, context)
    table = header.table if header else _choose_delimiter(tables)
    parsed.delimiter = table.delimiter if isinstance(table, DelimitedTable) else None
    if header:
        _read_with_header(table, header.row_index, parsed, context, file_name)
    elif not table.head:
        parsed.fields = {"labels", "spans"}
    elif requested_format == "frame-labels" or (not requested_format and has_frame_labels(table.head, context)):
        separator = " " if _is_space_delimited(table) else ";"
        read_frame_labels(list(table.iter_rows()), separator, parsed, context, file_name)
    elif _score_header(table.head[0].cells, context) and not _has_values(table.head[0].cells):
        # Only one of the names is recognized, so the error can list the others.
        _read_with_header(table, 0, parsed, context, file_name)
    else:
        _read_without_header(table, parsed, context, file_name)
    if not parsed.records and parsed.is_timed and context.is_file_per_video:
        parsed.records.append(AnnotationRecord(None, file_name))  # a video with only background
