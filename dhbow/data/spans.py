"""Operations on timed labels and on the intervals that they cover. A span without a label marks unknown time."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from dhbow.data.schema import Label, Span

type Interval = tuple[float, float]  # start and end, in seconds


def merge_intervals(intervals: Iterable[Interval]) -> list[Interval]:
    """Join the intervals that touch or overlap, and return them in time order."""
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged


def list_gaps(intervals: Iterable[Interval], duration: float) -> list[Interval]:
    """Return the parts of the time from 0 to `duration` that none of `intervals` covers."""
    boundaries = [0.0, *(time for interval in merge_intervals(intervals) for time in interval), duration]
    return [(start, end) for start, end in zip(boundaries[::2], boundaries[1::2], strict=True) if start < end]


def group_intervals(spans: Iterable[Span]) -> dict[Label | None, list[Interval]]:
    """Return the merged intervals of each label."""
    intervals_by_label: dict[Label | None, list[Interval]] = {}
    for start, end, label in spans:
        intervals_by_label.setdefault(label, []).append((start, end))
    return {label: merge_intervals(intervals) for label, intervals in intervals_by_label.items()}


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Join the spans of each label that touch or overlap, and return all spans in time order."""
    merged = [Span(*interval, label) for label, intervals in group_intervals(spans).items() for interval in intervals]
    return sorted(merged, key=lambda span: (span.start, span.end, str(span.label)))


def list_span_labels(spans: Iterable[Span] | None) -> list[Label]:
    """Return the label of each span, except of those that mark unknown time."""
    return [span.label for span in spans or () if span.label is not None]


def make_interval_mask(intervals: Iterable[Interval], times: np.ndarray) -> np.ndarray:
    """Return whether each of the ascending `times` is in one of `intervals`."""
    mask = np.zeros(len(times), bool)
    for interval in intervals:
        start_index, stop_index = times.searchsorted(interval)
        mask[start_index:stop_index] = True
    return mask


class AnnotatedClock:
    """Converts the times of a recording to those of a copy from which the unknown time has been cut."""

    def __init__(self, spans: Iterable[Span], duration: float) -> None:
        self.unknown_intervals = group_intervals(spans).get(None, [])
        self._known_intervals = np.reshape(list_gaps(self.unknown_intervals, duration), (-1, 2))
        self.duration = float(np.diff(self._known_intervals).sum())

    def convert_times(self, times: ArrayLike) -> np.ndarray:
        if not self.unknown_intervals:
            return np.asarray(times, float)
        if self.duration == 0:
            return np.zeros_like(times, float)
        boundaries = np.concatenate([[0], np.diff(self._known_intervals).cumsum()]).repeat(2)[1:-1]
        return np.interp(np.asarray(times, float), self._known_intervals.ravel(), boundaries)

    def convert_spans(self, spans: Iterable[Span]) -> list[Span]:
        """Return the converted `spans` in time order, except those that are entirely in unknown time."""
        spans = list(spans)
        intervals = self.convert_times([span[:2] for span in spans]).tolist()
        converted = (Span(start, end, span.label) for (start, end), span in zip(intervals, spans, strict=True))
        return merge_spans(span for span in converted if span.start < span.end and span.label is not None)
