"""Parsing of a table's columns of times."""

from functools import partial
from itertools import chain

from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.cell_grid import CellGrid
from dhbow.ingest.annotation_formats.column_names import TIME_FIELDS, find_unit
from dhbow.ingest.annotation_formats.column_roles import FieldColumns
from dhbow.ingest.annotation_formats.options import ReadingContext, TimeUnit
from dhbow.ingest.annotation_formats.times import (
    ColumnUnit,
    check_digit_grouping,
    check_minutes_not_hours,
    parse_plain_seconds,
    parse_time,
)

type Times = list[float | None]

_CLOCK_UNITS = ("clock", "m:ss")


def _choose_units(grid: CellGrid, indices: list[int], option: TimeUnit | None) -> list[ColumnUnit | None]:
    """Return each column's unit. One whose name states none has the unit of the other, as in "start (ms), end"."""
    stated_units = [find_unit(grid.column_names[index]) for index in indices]
    if option is None:
        common_unit = next((unit for unit in stated_units if unit and unit not in _CLOCK_UNITS), None)
        return [unit or common_unit for unit in stated_units]
    for index, unit in zip(indices, stated_units, strict=True):
        if unit not in (None, option, *_CLOCK_UNITS):
            raise InputError(f"`time_unit={option!r}` contradicts the name of the column {grid.format_column(index)}.")
    return [option] * len(indices)


def _parse_column(grid: CellGrid, index: int, unit: ColumnUnit) -> Times:
    cells = grid.columns[index]
    seconds = (
        parse_plain_seconds(cells) if unit == "seconds" or (unit == "clock" and cells and ":" in cells[0]) else None
    )
    return seconds or grid.parse_cells(cells, partial(parse_time, unit), None)


def parse_time_columns(
    grid: CellGrid, columns: FieldColumns, context: ReadingContext, *, has_header: bool
) -> tuple[Times, Times]:
    """Return each row's start and end, in seconds or in frames. A table with one time in each row has no ends."""
    context.used_options.add("time_unit")
    time_unit = context.options.time_unit
    indices = [columns[field][0] for field in TIME_FIELDS if field in columns]
    optional_units = _choose_units(grid, indices, time_unit)
    cells = list(chain.from_iterable(grid.columns[index] for index in indices))
    if not has_header and not any(optional_units) and "".join(cells).isdecimal():
        raise InputError(
            "The times are integers and have no column names, so their unit is ambiguous. Pass `time_unit='frames'`, "
            "with `first_frame=1` if frames count from 1, or `time_unit='seconds'` or `time_unit='milliseconds'`."
        )
    units = [unit or "seconds" for unit in optional_units]
    if time_unit is None and "m:ss" in units:
        check_minutes_not_hours(cells)
        # Only the option drops the last field of a time.
        units = ["clock" if unit == "m:ss" else unit for unit in units]
    if "frames" not in units:
        check_digit_grouping(cells, units[0], grid.parsed.delimiter)
    grid.parsed.counts_frames = "frames" in units

    starts, *other_times = map(partial(_parse_column, grid), indices, units, strict=True)
    if not other_times:
        return starts, [None] * len(starts)
    if "duration" not in columns:
        return starts, other_times[0]
    pairs = zip(starts, other_times[0], strict=True)
    return starts, [None if start is None or length is None else round(start + length, 9) for start, length in pairs]
