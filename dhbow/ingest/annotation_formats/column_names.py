"""The column names by which each field of an annotation table is recognized."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from dhbow.data.column_names import normalize_column_name, split_column_name
from dhbow.ingest.annotation_formats.options import ColumnField, TimeUnit
from dhbow.ingest.annotation_formats.times import ColumnUnit

TIME_FIELDS: tuple[ColumnField, ...] = ("start", "end", "duration", "time")

# Regular expressions for normalized names, in order of preference.
_NAME_PATTERNS: dict[ColumnField, tuple[str, ...]] = {
    "video": (
        "mediafilename",
        "mediafile(path)?",
        "(file|video|videofile|image|clip)?path",
        "file(name)?",
        "video(name|id)?",
        "videofile(name)?",
        "recording(name|id)?",
        "image(name|id)?",
        "clip(name|id)?",
        "youtubeid",
        "name",
        "id",
    ),
    "label": (
        r"labels?\d*",
        "reviewedlabel",
        r"class(es|name)?\d*",
        "actions?|activity|behaviou?rs?",
        "category|gesture|phase|event|annotation|(label|class|action|activity|behaviou?r)(name|label|class|id|code)",
    ),
    "group": ("group(id)?",),
    "subject": ("person(id)?", "subject(id)?", "actor(id)?", "participant(id)?"),
    "split": ("split", "set", "subset"),
    "status": ("behaviou?rtype|eventtype", "status", "type"),
}

# In order of preference, for a table that has the same times in several units. A name without a unit comes first.
_UNIT_PATTERNS: dict[ColumnUnit, str] = {
    "seconds": "s|secs?|seconds?|ssms(?:ec)?",
    "clock": "h+m+s+(?:ms|fff)?",
    "m:ss": "m+ss+(?:ms)?|mins?secs?",
    "milliseconds": "ms|msecs?|millis(?:econds?)?",
    "minutes": "mins?|minutes?",
    "frames": "frames?(?:index|idx|number|num|nr|no|id)?|imageindex",
    "timecode": "pal(?:50)?|ntsc|smpte|hhmmssff",
}
_UNIT = "|".join(_UNIT_PATTERNS.values())
_QUALIFIERS = "(?:time|timestamp|t|at|in|action|event|segment|label|behaviou?r|annotation){0,3}"
_TIME_NAMES: dict[ColumnField, str] = {
    "start": "(?:clip|video)?(?:start(?:ing)?|begin(?:ning)?|onset|from|first(?=frame))",
    # BORIS's "Time offset" is not the end of an event.
    "end": "(?:clip|video)?(?:end(?:ing)?|stop|(?<!time)offset|to|until|finish|last(?=frame))",
    "duration": "duration|length",
    "time": "time|timestamp|(?=frame(?!s))",
}
_TIME_PATTERNS = {
    field: re.compile(f"{_QUALIFIERS}(?P<prefix>{_UNIT})??(?:{name}){_QUALIFIERS}(?P<suffix>{_UNIT})?")
    for field, name in _TIME_NAMES.items()
}
_MAX_NAME_LENGTH = 64


class FieldMatch(NamedTuple):
    field: ColumnField
    rank: int  # lower is preferred
    unit: ColumnUnit | None = None


def _parse_unit(text: str | None) -> ColumnUnit | None:
    return next((unit for unit, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, text or "")), None)


@lru_cache(maxsize=1024)
def match_column_name(column_name: str) -> FieldMatch | None:
    """Return the field that a column with this name holds."""
    name = normalize_column_name(column_name[: 2 * _MAX_NAME_LENGTH])
    if len(name) > _MAX_NAME_LENGTH:
        return None
    for field, patterns in _NAME_PATTERNS.items():
        for rank, pattern in enumerate(patterns):
            if re.fullmatch(pattern, name):
                return FieldMatch(field, rank)
    for field, time_pattern in _TIME_PATTERNS.items():
        if match := time_pattern.fullmatch(name):
            unit = _parse_unit(match["prefix"] or match["suffix"])
            return FieldMatch(field, [None, *_UNIT_PATTERNS].index(unit), unit)
    return None


def is_label_name(column_name: str) -> bool:
    match = match_column_name(column_name)
    return match is not None and match.field == "label"


def find_unit(column_name: str) -> ColumnUnit | None:
    """Return the unit that a column's name states, even if the name is otherwise unknown, as in "Anfang (ms)"."""
    if match := match_column_name(column_name):
        return match.unit
    words = split_column_name(column_name[:_MAX_NAME_LENGTH])
    endings = ["".join(words[start:]) for start in range(1, len(words))]
    return next(filter(None, map(_parse_unit, [*endings, *words[:1]])), None)


def find_field_columns(column_names: Sequence[str], time_unit: TimeUnit | None) -> dict[ColumnField, list[int]]:
    """Return the indices of the most preferred columns for each field that has any."""
    ranked_indices: dict[ColumnField, dict[int, list[int]]] = {}
    for index, name in enumerate(column_names):
        if match := match_column_name(name):
            rank = -1 if time_unit and match.unit == time_unit else match.rank
            ranked_indices.setdefault(match.field, {}).setdefault(rank, []).append(index)
    return {field: indices_by_rank[min(indices_by_rank)] for field, indices_by_rank in ranked_indices.items()}
