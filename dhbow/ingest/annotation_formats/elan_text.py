"""ELAN's export as delimited text.

With a column for each tier, a header names the columns: the times, the tiers and optionally the file. Otherwise there
is no header, and a row has a tier, optionally its participant, the times, the value and optionally the file. The
times are the start, the end and optionally the duration, each in one or more formats. A line that starts with a number
sign names the document or a video of the rows below it.
"""

import re
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.cell_grid import CellGrid
from dhbow.ingest.annotation_formats.options import ReadingContext
from dhbow.ingest.annotation_formats.records import AnnotationRecord, ParsedAnnotations
from dhbow.ingest.annotation_formats.tiers import Tier, select_tier_records
from dhbow.ingest.annotation_formats.times import CLOCK_TIME, TIMECODE, ColumnUnit, is_time, parse_time
from dhbow.ingest.annotation_formats.values import parse_single_label, parse_subject
from dhbow.ingest.name_matching import has_file_extension
from dhbow.ingest.tables.base import TableRow, count_cells

# The quantity's name depends on the language of the user interface, and the format's does not.
_TIME_COLUMN = re.compile(r"(?P<quantity>.+) - (?P<format>hh:mm:ss\.ms|ss\.msec|msec|PAL|PAL-50|NTSC)", re.IGNORECASE)
_FILE_COLUMN = re.compile("file|file ?name|file ?path", re.IGNORECASE)
_FILE_LINE = re.compile(r"#(?P<name>.+?)(?: -- offset: (?P<offset>-?\d{1,18}).*)?")
_AUDIO_FILE = re.compile(r".*\.(?:wav|mp3|m4a|aac|flac|ogg)", re.IGNORECASE)
_UNITS: dict[str, ColumnUnit] = {"hh:mm:ss.ms": "seconds", "ss.msec": "seconds", "msec": "milliseconds"}
_DURATION_TOLERANCE_SECONDS = 0.0025


class ElanLayout(NamedTuple):
    start_index: int
    end_index: int
    unit: ColumnUnit
    value_indices: list[int]
    file_index: int | None
    has_participant: bool = False


def is_file_line(cells: Sequence[str]) -> bool:
    return cells[0].startswith("#") and count_cells(cells) == 1


def parse_header(column_names: Sequence[str]) -> ElanLayout | None:
    """Return the layout if `column_names` are those of an export with a column for each tier."""
    matches = list(filter(None, takewhile(bool, map(_TIME_COLUMN.fullmatch, column_names))))
    n_formats = sum(match["quantity"] == matches[0]["quantity"] for match in matches)
    if len(matches) <= n_formats:
        return None
    other_indices = [index for index in range(len(matches), len(column_names)) if column_names[index]]
    file_indices = [index for index in other_indices if _FILE_COLUMN.fullmatch(column_names[index])]
    tier_indices = [index for index in other_indices if index not in file_indices]
    unit = _UNITS.get(matches[0]["format"].lower(), "timecode")
    return ElanLayout(0, n_formats, unit, tier_indices, max(file_indices, default=None))


def _get_time_format(cell: str) -> str | None:
    if TIMECODE.fullmatch(cell):
        return "timecode"
    if CLOCK_TIME.fullmatch(cell):
        return "hh:mm:ss.ms"
    return None if not is_time(cell) else "msec" if cell.isdecimal() else "ss.msec"


def infer_layout(cells: Sequence[str], *, is_requested: bool) -> ElanLayout | None:
    """Return the layout if a row is that of an export without a header.

    A row of a name, two times and a value could be any table's, so it is accepted only if `is_requested`.
    """
    if len(cells) < 4 or is_time(cells[0]) or (has_file_extension(cells[0]) and not is_requested):
        return None
    start_index = 1 if _get_time_format(cells[1]) else 2
    formats = list(takewhile(bool, map(_get_time_format, cells[start_index:])))
    if formats[1:].count(formats[0] if formats else None) == 0:
        return None
    n_formats = formats.index(formats[0], 1)
    unit = _UNITS.get(formats[0] or "", "timecode")
    value_index = start_index + 2 * n_formats
    if value_index + n_formats < len(cells) and len(formats) >= 3 * n_formats and unit != "timecode":
        start, end, duration = (parse_time(unit, cells[start_index + count * n_formats]) or 0 for count in range(3))
        if abs(end - start - duration) < _DURATION_TOLERANCE_SECONDS:
            value_index += n_formats
    # The participant's cell may be empty, which that of a generic table's label is not.
    has_signature = n_formats > 1 or value_index > start_index + 2 or (start_index == 2 and value_index < len(cells))
    is_ambiguous_unit = formats[0] == "msec" and not is_requested
    if not (has_signature or is_requested) or is_ambiguous_unit:
        return None
    has_file = any(cell.lower().endswith(".eaf") for cell in cells[value_index + 1 :])
    file_index = count_cells(cells) - 1 if has_file else None
    return ElanLayout(start_index, start_index + n_formats, unit, [value_index], file_index, start_index == 2)


def _assign_videos(
    rows: Sequence[TableRow], file_name: str, parsed: ParsedAnnotations
) -> tuple[list[TableRow], list[str]]:
    """Return the rows that are not file lines, and the video of each: the first that the file lines above it name."""
    data_rows = []
    row_names = []
    names = [file_name]
    follows_file_line = False
    for row in rows:
        match = _FILE_LINE.fullmatch(row.cells[0]) if is_file_line(row.cells) else None
        if match is None:
            data_rows.append(row)
            row_names.append(names[0])
            parsed.alternative_names[names[0]] = tuple(names[1:])
        else:
            names = names if follows_file_line and not match["name"].endswith(".eaf") else []
            if not _AUDIO_FILE.fullmatch(match["name"]) or not names:
                names.append(match["name"])
            if int(match["offset"] or 0):
                raise InputError(
                    f"Line {row.line_number} gives a video an offset, and the export does not state whether its times "
                    "include that. Use the .eaf file instead."
                )
        follows_file_line = match is not None
    return data_rows, row_names


def read_elan_text(
    rows: Sequence[TableRow],
    column_names: Sequence[str] | None,
    layout: ElanLayout,
    parsed: ParsedAnnotations,
    context: ReadingContext,
    file_name: str,
) -> None:
    """Read the `rows` of an export, which exclude the header `column_names` if it has one."""
    if not layout.value_indices:
        raise InputError("The table has times but no column of labels.")
    data_rows, names = _assign_videos(rows, file_name, parsed)
    n_columns = max([layout.value_indices[-1] + 1, *(len(row.cells) for row in data_rows)])
    grid = CellGrid(column_names or [""] * n_columns, data_rows, parsed)
    if layout.file_index is not None:
        names = list(grid.columns[layout.file_index])
    starts, ends = (
        grid.parse_cells(grid.columns[index], partial(parse_time, layout.unit), None)
        for index in (layout.start_index, layout.end_index)
    )
    records = list(map(AnnotationRecord, grid.positions, names, [()] * len(grid), starts, ends, strict=True))
    tiers: dict[tuple[str, str], Tier] = {}
    ignored_names = context.select_names("ignore_columns", column_names or ())
    for index in layout.value_indices:
        all_labels: list[tuple[str, ...]] = grid.parse_cells(grid.columns[index], parse_single_label, ())
        tier_names = grid.columns[0] if column_names is None else (column_names[index],) * len(grid)
        participants = grid.columns[1] if layout.has_participant else ("",) * len(grid)
        for record, labels, tier_name, participant in zip(records, all_labels, tier_names, participants, strict=True):
            # In a tier's own column, an empty cell means that the row is about another tier.
            if tier_name not in ignored_names and (labels or column_names is None or len(layout.value_indices) == 1):
                if (tier_name, participant) not in tiers:
                    tiers[tier_name, participant] = Tier(tier_name, parse_subject(participant))
                tiers[tier_name, participant].records.append(record._replace(labels=labels))
    parsed.fields = {"labels", "spans"}
    parsed.uses_player_clock = True
    listings = {record.name: record.remove_event() for record in reversed(records)}
    parsed.records = [*listings.values(), *select_tier_records(list(tiers.values()), context, parsed.source)]
