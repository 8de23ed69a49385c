"""Assignment of a table's columns to the fields of an annotation."""

from collections.abc import Mapping
from typing import cast

from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.cell_grid import CellGrid
from dhbow.ingest.annotation_formats.column_names import TIME_FIELDS, find_field_columns, find_unit, match_column_name
from dhbow.ingest.annotation_formats.events import STATUSES
from dhbow.ingest.annotation_formats.options import ColumnField, ReadingContext
from dhbow.ingest.annotation_formats.times import DATE
from dhbow.ingest.tables.cells import MISSING_VALUES

type FieldColumns = dict[ColumnField, list[int]]  # only "label" can have several

LABEL_JOINER = "+"  # between the column names in `columns`, for a label that combines those columns


def _resolve_column(grid: CellGrid, field: ColumnField, selector: str | int) -> list[int]:
    """Return the columns that a value of `columns` selects: by name, by 0-based index, or as several joined names."""
    text = str(selector).strip()
    if isinstance(selector, str) and (indices := grid.find_columns(text)):
        return indices
    if text.isdecimal() and int(text) < len(grid.columns):
        return [int(text)]
    if field == "label" and LABEL_JOINER in text:
        return [_resolve_column(grid, field, part)[0] for part in text.split(LABEL_JOINER)]
    raise InputError(f"`columns={{{field!r}: {selector!r}}}` matches no column.")


def joins_label_columns(grid: CellGrid, context: ReadingContext) -> bool:
    selector = str(context.columns.get("label"))
    return LABEL_JOINER in selector and not grid.find_columns(selector)


def _check_unambiguous(grid: CellGrid, field: ColumnField, indices: list[int]) -> None:
    """Raise InputError if several columns are equally likely to hold `field`, unless they are a list of labels."""
    match = match_column_name(grid.column_names[indices[0]])
    is_label_list = field == "label" and match is not None and match.rank < 2
    if len(indices) > 1 and not is_label_list:
        names = " and ".join(map(grid.format_column, indices))
        selector = indices[0] if len(grid.find_columns(grid.column_names[indices[0]])) > 1 else None
        raise InputError(
            f"The columns {names} could each be the {field}. Choose one, as in "
            f"`columns={{{field!r}: {grid.column_names[indices[0]] if selector is None else selector!r}}}`."
        )


def _remove_inapplicable_fields(grid: CellGrid, columns: FieldColumns, context: ReadingContext) -> None:
    """Remove the recognized columns that have another meaning beside the others."""
    if "time" in columns and "time" not in context.columns:
        values = set(grid.columns[columns["time"][0]]) - MISSING_VALUES
        if len(grid) and all(map(DATE.fullmatch, values)):
            del columns["time"]
    if "end" in columns or "start" not in columns:
        columns.pop("duration", None)
    if "start" in columns and columns.keys() & {"end", "duration"}:
        columns.pop("time", None)
    elif "time" in columns and "start" not in columns and "end" in columns:
        columns["start"] = columns.pop("time")
    is_timed = bool(columns.keys() & {"start", "time"})
    if "status" in columns and "status" not in context.columns:
        values = set(grid.columns[columns["status"][0]]) - MISSING_VALUES
        is_status = [value.casefold() in STATUSES for value in values]
        # Rows with one time depend on their status, so an invalid one among valid ones must be reported.
        if not is_timed or not (all(is_status) or ("time" in columns and any(is_status))):
            del columns["status"]
    if not is_timed and "subject" in columns:
        subject_indices = columns.pop("subject")
        if not context.is_switched_off("group"):
            columns.setdefault("group", subject_indices)


def _check_interval_columns(grid: CellGrid, columns: FieldColumns) -> None:
    present_field: ColumnField = "start" if "start" in columns else "end"
    if present_field in columns and not (columns.keys() >= {"start", "end"} or "duration" in columns):
        missing_field = "end" if present_field == "start" else "start"
        raise InputError(
            f"The table has the {present_field} column {grid.format_column(columns[present_field][0])}, but no "
            f"{missing_field} column. Name it, as in `columns={{{missing_field!r}: 'NAME'}}`, or ignore the times with "
            f"`columns={{{present_field!r}: None}}`."
        )
    units = {find_unit(grid.column_names[columns[field][0]]) for field in TIME_FIELDS if field in columns} - {None}
    if "frames" in units and len(units) > 1:
        raise InputError("The table's start and end must both be frame numbers, or both be times.")


def assign_columns(
    grid: CellGrid, context: ReadingContext, defaults: Mapping[ColumnField, int] | None = None
) -> tuple[FieldColumns, list[int]]:
    """Return the columns of each field, and the columns that are neither used nor switched off.

    `defaults` gives the fields of a table without a header.
    """
    context.used_options.add("columns")
    selectors = [name or str(index) for index, name in enumerate(grid.column_names)]
    ignored_names = context.select_names("ignore_columns", selectors)
    excluded_indices = {index for index, name in enumerate(selectors) if name in ignored_names}
    grid.hide_columns(excluded_indices)
    chosen_columns: FieldColumns = {
        cast(ColumnField, field): _resolve_column(grid, cast(ColumnField, field), selector)
        for field, selector in context.columns.items()
        if selector is not None and selector != ""
    }
    # One column may be both the subject and a part of the label.
    chosen_indices = {
        index for field, indices in chosen_columns.items() for index in indices if field != "label" or len(indices) == 1
    }
    available_names = ["" if index in chosen_indices else name for index, name in enumerate(grid.column_names)]
    columns = find_field_columns(available_names, context.options.time_unit)
    columns |= {
        field: [index] for field, index in (defaults or {}).items() if index not in chosen_indices | excluded_indices
    }
    for field in list(columns):
        if context.is_switched_off(field):
            indices = columns.pop(field)
            matches = enumerate(map(match_column_name, grid.column_names))
            excluded_indices |= {*indices, *(index for index, match in matches if match and match.field == field)}
    columns |= chosen_columns
    _remove_inapplicable_fields(grid, columns, context)
    for field, indices in columns.items():
        if field != "label" or field not in chosen_columns:
            _check_unambiguous(grid, field, indices)
    _check_interval_columns(grid, columns)
    excluded_indices.update(*columns.values())
    return columns, [index for index in range(len(grid.columns)) if index not in excluded_indices]
