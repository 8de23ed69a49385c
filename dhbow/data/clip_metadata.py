"""Validation of the names, labels and other metadata that users pass in, for one clip or for a column of clips."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dhbow.data.clip_table import ClipTable
from dhbow.data.columns import Column
from dhbow.data.schema import Clip, ClipInfo, Label, Span
from dhbow.errors import InputError
from dhbow.utils.arrays import make_object_array
from dhbow.utils.formatting import capitalize_first
from dhbow.utils.runtime import suspend_gc

END_TOLERANCE_SECONDS = 1.0


def format_clip_name(name: str, index: int) -> str:
    """Return the phrase for a clip in messages. The default name, which is the clip's index, is not quoted."""
    return f"clip {name}" if name == str(index) else f"clip {name!r}"


def check_unique_names(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        ((name, count),) = Counter(names).most_common(1)
        raise InputError(f"{count} clips are named {name!r}, but clip names must be unique.")


def check_column_length(parameter_name: str, length: int, clip_count: int) -> None:
    if length != clip_count:
        raise InputError(
            f"`{parameter_name}` has length {length}, but must have one entry for each of the {clip_count} clips."
        )


def validate_span(span: Span, duration: float | None, subject: str) -> Span:
    """Return `span` with its end clipped to `duration`, or raise an InputError that starts with `subject`.

    The end may exceed the duration slightly, because annotators round times up.
    """
    if duration is None:
        raise InputError(f"{subject} has no duration, but timed labels require one.")
    if not 0 <= span.start < span.end:
        raise InputError(
            f"{subject} has a label from {span.start:g} s to {span.end:g} s, but 0 <= start < end is required."
        )
    if span.start >= duration or span.end > duration + END_TOLERANCE_SECONDS:
        raise InputError(f"{subject} lasts {duration:.1f} s, but has a label from {span.start:g} s to {span.end:g} s.")
    return span._replace(end=min(span.end, duration))


def _as_label(value: object, field_name: str, clip_phrase: str) -> Label | None:
    """Convert a label, group or split to a Python scalar. NaN, which pandas uses for missing values, gives None."""
    if value is None:
        return None
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and math.isnan(value):
        return None
    if not isinstance(value, Label):
        raise InputError(f"The {field_name} of {clip_phrase} must be a string or a number, not {type(value).__name__}.")
    return value


def as_label_set(value: object, clip_phrase: str) -> tuple[Label, ...]:
    """Convert None, one label or several labels to a tuple of distinct labels."""
    if value is None:
        return ()
    if type(value) is str:  # a shortcut for the common case
        return (value,)
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    elements = value if isinstance(value, list | tuple | np.ndarray) else [value]
    labels = (_as_label(element, "label", clip_phrase) for element in elements)
    return tuple(dict.fromkeys(label for label in labels if label is not None))


def _as_spans(
    intervals: Iterable[tuple[float, float, Label | None]] | None, duration: float | None, clip_phrase: str
) -> tuple[Span, ...] | None:
    if intervals is None:
        return None
    try:
        # NaN, which is more likely a mistake than None, gives an empty label set, for which `Span` raises TypeError.
        spans = [
            Span(float(start), float(end), *([None] if label is None else as_label_set([label], clip_phrase)))
            for start, end, label in intervals
        ]
    except (TypeError, ValueError) as error:
        raise InputError(f"Each timed label of {clip_phrase} must be (start, end, label).") from error
    subject = capitalize_first(clip_phrase)
    return tuple(validate_span(span, duration, subject) for span in spans)


def _as_group(value: object, clip_phrase: str) -> Label | None:
    return _as_label(value, "group", clip_phrase)


def _as_split(value: object, clip_phrase: str) -> Label | None:
    return _as_label(value, "split", clip_phrase)


def _as_duration(value: float | None, clip_phrase: str) -> float | None:
    try:
        duration = None if value is None or math.isnan(value) else float(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"The duration of {clip_phrase} must be a number of seconds, not {value!r}.") from error
    if duration is not None and not 0 <= duration < math.inf:
        raise InputError(f"The duration of {clip_phrase} must be finite and >= 0, not {duration}.")
    return duration


def _as_frame_size(value: Sequence[int] | None, clip_phrase: str) -> tuple[int, int] | None:
    try:
        return None if value is None else (int(value[0]), int(value[1]))
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"The frame size of {clip_phrase} must be (width, height), not {value!r}.") from error


def make_clip_info(clip: Clip, name: str, clip_phrase: str) -> ClipInfo:
    duration = _as_duration(clip.duration, clip_phrase)
    return ClipInfo(
        name,
        as_label_set(clip.labels, clip_phrase),
        _as_group(clip.group, clip_phrase),
        _as_split(clip.split, clip_phrase),
        duration,
        _as_frame_size(clip.frame_size, clip_phrase),
        spans=_as_spans(clip.spans, duration, clip_phrase),
    )


type _ColumnLike = Iterable[object] | None
type _Converter = Callable[[Any, str], object]

_CONVERTERS: dict[str, _Converter] = {
    "labels": as_label_set,
    "group": _as_group,
    "split": _as_split,
    "duration": _as_duration,
    "frame_size": _as_frame_size,
}


def as_list(values: Iterable[object]) -> list[Any]:
    """Return a per-clip argument as a list. A lazy array or series is computed once, and not element by element."""
    if hasattr(values, "__array__"):
        array = np.asarray(values)
        return array.tolist() if array.ndim == 1 and array.dtype.kind in "biufOTU" else list(array)
    return list(values)


def _find_first_equal_indices(values: list[object]) -> np.ndarray:
    """Return, for each value, the index of the first one that is equal to it and has its type."""
    with suppress(TypeError):  # a value is not hashable
        first_indices: dict[object, int] = {}
        keys = zip(map(type, values), values, strict=True)
        return np.fromiter(map(first_indices.setdefault, keys, range(len(values)), strict=True), np.int64, len(values))
    return np.arange(len(values))


def _convert_column(convert: _Converter, values: list[object], names: ClipTable) -> np.ndarray:
    """Convert each distinct value once. An error names the first clip that has an invalid value."""
    first_indices = _find_first_equal_indices(values)
    converted = np.empty(len(values), object)
    for index in np.flatnonzero(first_indices == np.arange(len(values))).tolist():
        try:
            converted[index] = convert(values[index], "")
        except InputError:
            convert(values[index], format_clip_name(names.get_column("name")[index], index))
            raise
    return converted[first_indices]


def _make_name_table(clip_count: int, names: list[object] | None) -> ClipTable:
    if names is None:
        return ClipTable(
            clip_count, {"name": Column(clip_count, lambda: make_object_array(map(str, range(clip_count))))}
        )
    if type(None) in set(map(type, names)):
        names = [index if name is None else name for index, name in enumerate(names)]
    name_list = list(map(str, names))
    check_unique_names(name_list)
    return ClipTable.from_columns(clip_count, {"name": make_object_array(name_list)})


@suspend_gc()
def convert_columns(table: ClipTable, columns: Mapping[str, list[Any]]) -> ClipTable:
    """Return `table`, which has the clips' names, with validated `columns`. Their keys are fields of `Clip`."""
    converted = {
        field: _convert_column(convert, columns[field], table)
        for field, convert in _CONVERTERS.items()
        if field in columns
    }
    table = table.assign_columns(converted)
    if "spans" not in columns:
        return table
    clip_phrases = map(format_clip_name, table.get_column("name"), range(len(table)), strict=True)
    durations = converted.get("duration", [None] * len(table))
    spans = map(_as_spans, columns["spans"], durations, clip_phrases, strict=True)
    return table.assign_columns({"spans": make_object_array(spans)})


def make_clip_table(
    clip_count: int,
    names: _ColumnLike = None,
    labels: _ColumnLike = None,
    groups: _ColumnLike = None,
    splits: _ColumnLike = None,
    durations: _ColumnLike = None,
    frame_sizes: _ColumnLike = None,
    spans: _ColumnLike = None,
) -> ClipTable:
    """Validate the per-clip arguments of a constructor of `Collection`."""
    arguments = {
        "name": names,
        "labels": labels,
        "group": groups,
        "split": splits,
        "duration": durations,
        "frame_size": frame_sizes,
        "spans": spans,
    }
    columns = {field: as_list(values) for field, values in arguments.items() if values is not None}
    for field, values in columns.items():
        check_column_length(f"{field.removesuffix('s')}s", len(values), clip_count)
    return convert_columns(_make_name_table(clip_count, columns.get("name")), columns)
