"""Conversion of the forms in which files record events to half-open intervals."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Literal

from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.records import BACKGROUND_LABEL, AnnotationRecord, ParsedAnnotations
from dhbow.ingest.annotation_formats.values import is_background
from dhbow.ingest.tables.cells import MISSING_VALUES

type EventStatus = Literal["start", "stop", "point", "state"]

STATUSES: dict[str, EventStatus] = {
    "start": "start",
    "state start": "start",
    "stop": "stop",
    "state stop": "stop",
    "point": "point",
    "state": "state",
}

_MIN_STRIDED_ROW_COUNT = 10  # fewer frame numbers may be evenly spaced by chance


def parse_status(text: str) -> EventStatus | None:
    if text in MISSING_VALUES:
        return None
    if text.casefold() not in STATUSES:
        raise InputError(f"The type of the event is {text[:40]!r}; expected START, STOP, STATE or POINT.")
    return STATUSES[text.casefold()]


def pair_events(
    parsed: ParsedAnnotations, events: Iterable[tuple[AnnotationRecord, EventStatus | None, Hashable]]
) -> list[AnnotationRecord]:
    """Return an interval for each start and the next stop with the same labels, subject and key.

    Each event is a record with only a `start`, its status, and a key that identifies its timeline.
    """
    records = []
    open_records: dict[Hashable, AnnotationRecord] = {}
    for record, status, timeline_key in sorted(events, key=lambda event: event[0].start or 0):
        key = (timeline_key, record.labels, record.subject)
        if record.start is None:
            records.append(record)
        elif status == "point":
            records.append(record._replace(end=record.start))
        elif status == "start" and key not in open_records:
            open_records[key] = record
        elif status == "stop" and key in open_records:
            records.append(open_records.pop(key)._replace(end=record.start))
            if record.name != records[-1].name:
                records.append(record.remove_event())
        elif status == "start":
            parsed.add_problem(open_records[key].position, "The event starts again before it stops.")
            open_records[key] = record
        elif status == "stop":
            parsed.add_problem(record.position, "The event stops, but has not started.")
        else:
            parsed.add_problem(record.position, "The row has one time, so its type must be START, STOP or POINT.")
    for record in open_records.values():
        parsed.add_problem(record.position, "The event starts, but never stops.")
    return records


def collect_frames(records: Iterable[AnnotationRecord]) -> dict[str, list[float]]:
    """Return the distinct frames at which each video's records start, in order."""
    frames_by_name = defaultdict(set)
    for record in records:
        if record.start is not None:
            frames_by_name[record.name].add(record.start)
    return {name: sorted(frames) for name, frames in frames_by_name.items()}


def find_frame_stride(frames_by_video: Iterable[Sequence[float]]) -> float | None:
    """Return the step between consecutive frames, or None if most of them are not evenly spaced."""
    steps = [stop - start for frames in frames_by_video for start, stop in pairwise(frames)]
    stride = min(steps, default=None)
    is_regular = 2 * steps.count(stride or 0) > len(steps) and (stride == 1 or len(steps) >= _MIN_STRIDED_ROW_COUNT)
    return stride if is_regular else None


def merge_frame_records(records: Iterable[AnnotationRecord], stride: float) -> list[AnnotationRecord]:
    """Return an interval for each run of frames with one label. Each record has only a `start`, and lasts `stride`.

    A frame that has no label, or the label "background", is background.
    """
    merged_records: list[AnnotationRecord] = []
    ends: list[float | None] = []
    listed_videos = set()
    last_indices: dict[Hashable, int] = {}  # in `merged_records`, for each video, subject and label
    for record in sorted(records, key=lambda record: record.start or 0):
        if (record.name, record.group, record.split) not in listed_videos:
            listed_videos.add((record.name, record.group, record.split))
            merged_records.append(record.remove_event())
            ends.append(None)
        if record.start is None:
            continue
        for label in [label for label in record.labels if not is_background(label)] or [BACKGROUND_LABEL]:
            key = (record.name, record.subject, label)
            if key not in last_indices or (ends[last_indices[key]] or 0) < record.start:
                last_indices[key] = len(ends)
                merged_records.append(record._replace(labels=(label,)))
                ends.append(None)
            ends[last_indices[key]] = record.start + stride
    return [record._replace(end=end) for record, end in zip(merged_records, ends, strict=True)]


def includes_end_frames(records: Sequence[AnnotationRecord], first_frame: int) -> bool:
    """Return whether the end of an interval of frame numbers is its last frame, instead of the frame after that.

    Consecutive intervals show which it is. Without any, it is the last frame if frames count from 1.
    """
    intervals = [record for record in records if record.start is not None and record.end is not None]
    starts = set(map(attrgetter("name", "start"), intervals))
    ends = [(record.name, record.end or 0) for record in intervals if record.end != record.start]
    n_touching = sum(end in starts for end in ends)
    n_adjacent = sum((name, end + 1) in starts for name, end in ends)
    return n_adjacent > n_touching or (n_adjacent == n_touching and first_frame == 1)


def shift_records(records: Iterable[AnnotationRecord], start_shift: float, end_shift: float) -> list[AnnotationRecord]:
    return [
        record
        if record.start is None or record.end is None
        else record._replace(start=record.start + start_shift, end=record.end + end_shift)
        for record in records
    ]


def check_intervals(parsed: ParsedAnnotations) -> None:
    """Add a problem for each record that is not a labeled interval or point, and leave only its video's name."""
    invalid_positions = {problem.position for problem in parsed.problems}
    for index, record in enumerate(parsed.records):
        position, _, labels, start, end, _, _, _, _ = record
        if start is None or end is None:
            if start is None and end is None and not labels:
                continue
            message = f"The label has no {'start' if start is None else 'end'} time."
        elif not labels:
            message = "The event has times but no label."
        elif not start <= end < math.inf:
            message = f"The end, {end:g}, must not be before the start, {start:g}."
        elif start < 0:
            message = "The event starts before its video does."
        else:
            continue
        if position not in invalid_positions:
            parsed.add_problem(position, message)
        parsed.records[index] = record.remove_event()
