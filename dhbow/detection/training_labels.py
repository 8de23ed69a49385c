"""Converts the timed labels of recordings to labels and cross-validation folds on a regular grid of steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dhbow.classifiers.labels import list_classes
from dhbow.data.collection import Collection
from dhbow.data.schema import Label, Span
from dhbow.data.spans import AnnotatedClock, group_intervals, list_span_labels, make_interval_mask
from dhbow.detection.decoding import group_exclusive_classes
from dhbow.detection.time_bins import count_steps
from dhbow.errors import InputError

_MAX_FOLDS = 8
_MIN_GROUPS = 3  # with fewer, the folds are recordings, and with fewer of those, time intervals
_N_INTERVAL_FOLDS = 6

_DEFAULT_HOP_SECONDS = 0.5
_FINE_HOP_SECONDS = 0.25  # for segments or windows that are shorter than four default hops
_WINDOWS_PER_SEGMENT = 2.5  # of the median duration
_MAX_SPACING = 4  # in bins; also the longest half window that is selected automatically
_MAX_FINE_GRID_STEPS = 2500  # more are thinned to one per spacing, because adjacent windows overlap

# With less, the background is attributed to imprecise annotation.
_MIN_BACKGROUND_FRACTION = 0.01


class TimeGrid(NamedTuple):
    hop: float  # seconds
    half_window: int  # this and the next two are in bins
    spacing: int  # between the windows of a step's context
    stride: int  # between training steps; a divisor of `spacing`


class RecordingLabels(NamedTuple):
    """The labels at each training step of one recording."""

    label_indicator: np.ndarray  # (n_steps, n_classes) booleans, all False at an unknown step
    is_known: np.ndarray  # (n_steps,)
    fold_indices: np.ndarray  # (n_steps,)


def select_timed_recordings(clips: Collection) -> Collection:
    """Return the clips that have timed labels and some known time. The others are not background."""
    return clips[
        np.array(
            [
                spans is not None and (not spans or AnnotatedClock(spans, duration).duration > 0)
                for spans, duration in zip(clips.spans, clips.durations.tolist(), strict=True)
            ],
            bool,
        )
    ]


def _list_known_spans(clips: Collection) -> list[Span]:
    """Return the timed labels of all recordings, with the unknown time cut out."""
    return [
        span
        for spans, duration in zip(clips.spans, clips.durations.tolist(), strict=True)
        if spans
        for span in AnnotatedClock(spans, duration).convert_spans(spans)
    ]


def list_timed_classes(clips: Collection) -> list[Label]:
    return list_classes([tuple(list_span_labels(_list_known_spans(clips)))]).tolist()


def list_recording_groups(clips: Collection) -> list[Label]:
    """Return each recording's group. A recording without one forms a separate group, which has its name."""
    return [name if group is None else group for name, group in zip(clips.names, clips.groups.tolist(), strict=True)]


def _choose_time_grid(durations: Sequence[float], median_duration: float, window: float | None) -> TimeGrid:
    time_scale = median_duration if window is None else min(median_duration, window)
    hop = _DEFAULT_HOP_SECONDS if time_scale >= 4 * _DEFAULT_HOP_SECONDS else _FINE_HOP_SECONDS
    if window is None:
        exponent = round(math.log2(median_duration / _WINDOWS_PER_SEGMENT / hop / 2))
        half_window = min(2 ** max(exponent, 0), _MAX_SPACING)
    else:
        half_window = max(round(window / hop / 2), 1)
    spacing = min(half_window, _MAX_SPACING)
    n_steps = sum(count_steps(duration, hop) for duration in durations)
    strides = (stride for stride in range(1, spacing) if spacing % stride == 0)
    stride = next((stride for stride in strides if n_steps / stride <= _MAX_FINE_GRID_STEPS), spacing)
    return TimeGrid(hop, half_window, spacing, stride)


def _label_steps(spans: Sequence[Span], classes: Sequence[Label], times: np.ndarray, period: float) -> RecordingLabels:
    """Return the labels at `times`, which are `period` seconds apart. The folds are time intervals."""
    intervals_by_label = group_intervals(spans)
    is_known = ~make_interval_mask(intervals_by_label.get(None, ()), times)
    label_indicator = np.zeros((len(times), len(classes)), bool)
    for class_index, label in enumerate(classes):
        intervals = intervals_by_label.get(label, [])
        label_indicator[:, class_index] = make_interval_mask(intervals, times)
        for start, end in intervals:
            if end - start < period:  # it may lie between two steps
                label_indicator[min(round((start + end) / 2 / period), len(times) - 1), class_index] = True
    label_indicator &= is_known[:, None]
    fold_indices = (np.cumsum(is_known) - 1).clip(0) * _N_INTERVAL_FOLDS // max(is_known.sum(), 1)
    return RecordingLabels(label_indicator, is_known, fold_indices)


class TrainingLabels:
    """The labels of the recordings `clips`, and what follows from them alone."""

    def __init__(self, clips: Collection, window: float | None) -> None:
        self.classes = list_timed_classes(clips)
        self.median_duration = float(np.median([span.end - span.start for span in _list_known_spans(clips)]))
        durations = clips.durations.tolist()
        self.grid = _choose_time_grid(durations, self.median_duration, window)
        self.step_seconds = self.grid.stride * self.grid.hop

        group_names = [repr(group) for group in list_recording_groups(clips)]
        _, group_indices = np.unique(group_names, return_inverse=True)
        if group_indices.max() + 1 < _MIN_GROUPS:
            group_indices = np.arange(len(clips))
        has_group_folds = group_indices.max() + 1 >= _MIN_GROUPS
        self.recordings = []
        for spans, duration, group_index in zip(clips.spans, durations, group_indices, strict=True):
            times = np.arange(0, count_steps(duration, self.grid.hop), self.grid.stride) * self.grid.hop
            # The last step may be at or after the end, where no label applies.
            times = times.clip(max=np.nextafter(duration, 0))
            recording = _label_steps(spans or (), self.classes, times, self.step_seconds)
            if has_group_folds:
                recording.fold_indices[:] = group_index % _MAX_FOLDS
            self.recordings.append(recording)

        label_indicator = np.concatenate([item.label_indicator[item.is_known] for item in self.recordings])
        self.class_step_counts = label_indicator.sum(axis=0)
        if not self.class_step_counts.all():
            label = self.classes[self.class_step_counts.argmin()]
            raise InputError(f"The intervals labeled {label!r} lie almost entirely in time that is marked as unknown.")
        self.exclusive_groups = group_exclusive_classes(label_indicator)
        self.has_background = [
            bool(1 - label_indicator[:, group].any(axis=1).mean() >= _MIN_BACKGROUND_FRACTION)
            for group in self.exclusive_groups
        ]
