"""Checks that the columns which no field uses hold nothing that would change the meaning of the rows."""

import logging
import re
from collections.abc import Sequence
from itertools import pairwise

from dhbow.data.column_names import TIME_WORDS, normalize_column_name, split_column_name
from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.cell_grid import CellGrid
from dhbow.ingest.annotation_formats.times import CLOCK_TIME, DATE, NUMBER, TIMECODE, is_time, parse_time
from dhbow.ingest.name_matching import has_file_extension
from dhbow.ingest.tables.cells import MISSING_VALUES

log = logging.getLogger("dhbow")

_SAMPLED_ROW_COUNT = 1000

_TIME = r"\d+(?:[:.,]\d+){0,3}"
# Text that ends with a range, such as "0:02-0:08" or "groom (2.0, 8.5)". "2024-01-02" and "1-2" are not ranges.
_TIME_RANGE = re.compile(rf"(?:^|[\s(\[])(?=[^:.]{{0,20}}[:.]){_TIME} ?s?(?: ?[-–—] ?|,? | to ){_TIME} ?s?[)\]]?$")
_INTEGER_RANGE = re.compile(r"\d+ ?[-–—] ?\d+")
_TIME_FRAGMENT = re.compile("time|start|begin|onset|stop|frame")

# A column with one of these words describes an entire clip, so it cannot place a label in time.
_CLIP_PROPERTY_WORDS = frozenset(["count", "duration", "fps", "frames", "length", "n", "num", "rate", "total"])
_NON_TIME_WORDS = _CLIP_PROPERTY_WORDS | frozenset(
    [
        "age",
        "cage",
        "camera",
        "confidence",
        "day",
        "fold",
        "h",
        "height",
        "id",
        "index",
        "month",
        "rating",
        "score",
        "session",
        "size",
        "trial",
        "unnamed",
        "w",
        "weight",
        "width",
        "x",
        "y",
        "year",
    ]
)


def _sample_values(grid: CellGrid, index: int) -> list[str]:
    return [cell for cell in grid.columns[index][:_SAMPLED_ROW_COUNT] if cell not in MISSING_VALUES]


def _is_named_like_time(name: str) -> bool:
    return not TIME_WORDS.isdisjoint(split_column_name(name)) or bool(
        _TIME_FRAGMENT.search(normalize_column_name(name))
    )


def has_time_ranges(values: Sequence[str]) -> bool:
    """Return whether most of `values` end with a start and an end time."""
    return 2 * sum(bool(_TIME_RANGE.search(value[-80:])) for value in values) > len(values)


def _may_hold_video_times(name: str, values: Sequence[str]) -> bool:
    words = set(split_column_name(name))
    is_clip_property = words & _CLIP_PROPERTY_WORDS and not words & {"start", "begin", "first", "end", "stop", "last"}
    if not values or all(map(DATE.fullmatch, values)):
        return False
    if has_time_ranges(values) or (_is_named_like_time(name) and all(map(_INTEGER_RANGE.fullmatch, values))):
        return True
    if is_clip_property:
        return False
    if _is_named_like_time(name):
        return any(character.isdigit() for value in values for character in value)
    return 2 * sum(bool(CLOCK_TIME.fullmatch(value) or TIMECODE.fullmatch(value)) for value in values) > len(values)


def _may_be_interval(grid: CellGrid, start_index: int, end_index: int) -> bool:
    """Return whether two columns of unknown meaning hold numbers of which the second is always the greater."""
    for index in (start_index, end_index):
        if not _NON_TIME_WORDS.isdisjoint(split_column_name(grid.column_names[index])):
            return False
    cell_pairs = zip(grid.columns[start_index][:_SAMPLED_ROW_COUNT], grid.columns[end_index], strict=False)
    pairs = [pair for pair in cell_pairs if not MISSING_VALUES.issuperset(pair)]
    if not pairs or not all(NUMBER.fullmatch(start) and NUMBER.fullmatch(end) for start, end in pairs):
        return False
    lengths = [(parse_time("seconds", end) or 0) - (parse_time("seconds", start) or 0) for start, end in pairs]
    return min(lengths) >= 0 and 2 * lengths.count(0) < len(lengths)


def _check_no_times(grid: CellGrid, indices: Sequence[int]) -> None:
    time_indices = {
        index for index in indices if _may_hold_video_times(grid.column_names[index], _sample_values(grid, index))
    }
    for pair in pairwise(indices):
        if pair[1] == pair[0] + 1 and _may_be_interval(grid, *pair):
            time_indices.update(pair)
    if not time_indices:
        return
    first_index, *other_indices = sorted(time_indices)
    example = _sample_values(grid, first_index)[0]
    selectors = [grid.column_names[index] or index for index in sorted(time_indices)]
    if other_indices and is_time(example):
        hint = f"name them, as in `columns={dict(zip(('start', 'end'), selectors, strict=False))}`"
    else:
        hint = "put them in two columns named start and end"
    raise InputError(
        f"The column {grid.format_column(first_index)} has values such as {example[:40]!r}, which look like times. If "
        f"they are the times of the labels, {hint}. To label entire clips, pass `ignore_columns={selectors!r}`."
    )


def check_unused_columns(grid: CellGrid, indices: Sequence[int], *, has_times: bool, has_video: bool) -> None:
    """Raise InputError if a column at `indices` may hold the times or the videos that the table seems to lack."""
    if not has_times:
        _check_no_times(grid, indices)
    for index in () if has_video else indices:
        if any(map(has_file_extension, _sample_values(grid, index)[:1])):
            selector = grid.column_names[index] or index
            raise InputError(
                f"The column {grid.format_column(index)} has file names. Pass `columns={{'video': {selector!r}}}` if "
                f"they are the annotated videos, and otherwise `ignore_columns={[selector]!r}`."
            )
    if names := [grid.column_names[index] for index in indices if grid.column_names[index]]:
        level = logging.WARNING if not has_times and any(map(_is_named_like_time, names)) else logging.INFO
        log.log(level, "Ignoring these columns of %s: %s", grid.parsed.source, ", ".join(names))
