"""Parsers of times: seconds and other units, clock times and frame numbers."""

import re
from collections.abc import Collection
from typing import Literal

import numpy as np

from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.options import TimeUnit
from dhbow.ingest.tables.cells import MISSING_VALUES

# A column's name may also state "clock", which is read as seconds are, or "timecode", which is not read.
type ColumnUnit = TimeUnit | Literal["clock", "timecode"]

NUMBER = re.compile(r"(?:\d{1,12}(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d{1,2})?", re.ASCII)
CLOCK_TIME = re.compile(
    r"(?:(?P<hours>\d{1,6}):(?=[0-5]?\d:))?(?P<minutes>\d{1,6}):(?P<seconds>[0-5]?\d(?:[.,]\d*)?)", re.ASCII
)
DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:\D.*)?", re.ASCII)
TIMECODE = re.compile(r"\d{1,2}:\d\d:\d\d[:;]\d\d", re.ASCII)

_FRAME_NUMBER = re.compile(r"(?P<number>\d{1,12})(?:[.,]0{1,2}|\.0{4,})?|(?P<power>\d(?:\.\d+)?[eE]\+\d\d)", re.ASCII)
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_WHOLE_MINUTES = re.compile(r"\d+:\d\d:00", re.ASCII)
_PLAIN_NUMBERS = re.compile(r"(?:\d{1,12}+(?:\.\d*+)?\n)*+", re.ASCII)
_PLAIN_CLOCK_TIMES = re.compile(r"(?:\d{1,6}+:[0-5]\d:[0-5]\d(?:\.\d*+)?\n)*+", re.ASCII)
_UNITS_PER_SECOND: dict[ColumnUnit, float] = {"milliseconds": 1000, "minutes": 1 / 60}


def is_time(text: str) -> bool:
    return bool(NUMBER.fullmatch(text) or CLOCK_TIME.fullmatch(text))


def _parse_number(text: str) -> float:
    return float(text.replace(",", "."))


def _parse_frame_number(text: str) -> float:
    match = _FRAME_NUMBER.fullmatch(text)
    if match is None:
        raise InputError(f"The frame number {text!r} is not an integer >= 0 without separators.")
    return float(match["number"] or match["power"])


def parse_time(unit: ColumnUnit, text: str) -> float | None:
    """Return a time in seconds, or the number of a frame if that is the `unit`, or None if the value is missing."""
    if text in MISSING_VALUES:
        return None
    if unit == "frames":
        return _parse_frame_number(text)
    if unit == "m:ss" and _WHOLE_MINUTES.fullmatch(text):
        text = text.removesuffix(":00")
    if match := CLOCK_TIME.fullmatch(text):
        return 3600 * int(match["hours"] or 0) + 60 * int(match["minutes"]) + _parse_number(match["seconds"])
    if not NUMBER.fullmatch(text):
        if TIMECODE.fullmatch(text):
            raise InputError(f"The time {text!r} is a timecode with a frame count. Export the times in seconds.")
        raise InputError(
            f"The time {text[:40]!r} is not m:ss, h:mm:ss, or a number >= 0 without a unit or grouped digits."
        )
    if unit in ("clock", "m:ss") and not text.isdecimal():
        raise InputError(
            f"The time {text!r} has no colon, but its column's name implies one. Write it as m:ss, or pass "
            "`time_unit='seconds'`."
        )
    return _parse_number(text) / _UNITS_PER_SECOND.get(unit, 1)


def parse_plain_seconds(cells: Collection[str]) -> list[float | None] | None:
    """Return `cells` in seconds if all are plain decimals, or all h:mm:ss. This is far faster than `parse_time`."""
    text = "\n".join(cells) + "\n"
    if text.count("\n") != len(cells):
        return None
    if _PLAIN_NUMBERS.fullmatch(text):
        return list(map(float, cells))
    if not _PLAIN_CLOCK_TIMES.fullmatch(text):
        return None
    hours, minutes, seconds = np.array(text.replace(":", "\n").split(), float).reshape(-1, 3).T
    return (3600 * hours + 60 * minutes + seconds).tolist()


def _may_group_digits(separator: str, cells: Collection[str], unit: ColumnUnit, delimiter: str | None) -> bool:
    """Return whether `separator`, which three digits follow in all `cells` that have it, may separate thousands.

    A tool that always writes three decimals does so for every time. A comma as the delimiter suggests a decimal
    period, and a semicolon a decimal comma.
    """
    other_numbers = [cell for cell in cells if separator not in cell and NUMBER.fullmatch(cell)]
    if separator == ",":
        return unit == "milliseconds" or bool(other_numbers) or delimiter == ","
    if any("," in cell for cell in other_numbers):
        return True
    return unit == "milliseconds" or (bool(other_numbers) and delimiter == ";")


def check_digit_grouping(cells: Collection[str], unit: ColumnUnit, delimiter: str | None) -> None:
    """Raise InputError if a separator in a file's times may be a decimal point or a thousands separator."""
    for separator in ",.":
        example = next((cell for cell in cells if separator in cell), None)
        is_grouped = example and all(_GROUPED_NUMBER.fullmatch(cell) for cell in cells if separator in cell)
        if is_grouped and _may_group_digits(separator, cells, unit, delimiter):
            raise InputError(
                f"The {separator!r} in the time {example!r} may separate thousands or decimals. Write the times "
                "without thousands separators, and with the same number of decimals."
            )


def check_minutes_not_hours(cells: Collection[str]) -> None:
    """Raise InputError if times that should be m:ss all look as a spreadsheet saves them after reading them as h:mm."""
    times = [cell for cell in cells if cell not in MISSING_VALUES]
    if times and all(map(_WHOLE_MINUTES.fullmatch, times)):
        raise InputError(
            f"The column names state minutes and seconds, but all times have the form {times[-1]!r}, as if a "
            "spreadsheet had read them as hours and minutes. Pass `time_unit='m:ss'` if so, and otherwise "
            "`time_unit='seconds'`."
        )
