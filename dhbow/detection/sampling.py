"""Selects excerpts of the training recordings that fit in memory, and encodes their windows."""

import math
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from dhbow.detection.ridge import ContextDesign
from dhbow.detection.stored_recordings import StepRange, StoredRecordings
from dhbow.detection.time_bins import TimeBins
from dhbow.detection.training_labels import TrainingLabels
from dhbow.detection.windows import WindowEncoder
from dhbow.utils.slicing import make_slices

MAX_CONTEXT_RADIUS = 6  # windows on either side of a step
MAX_SAMPLE_BYTES = 2**30  # of one sample's vectors

_CONTEXT_DECAY = 0.8  # the ratio between the weights of consecutive windows

_STEPS_PER_INTERVAL = 48
_MIN_SAMPLE_STEPS = 512
_MAX_SAMPLE_STEPS = 5000
_MAX_SAMPLES = 10
_MAX_UNUSED_SAMPLES = 0.25  # a smaller remainder does not justify another sample


class _Interval(NamedTuple):
    """Consecutive training steps, which are selected together."""

    recording_index: int
    start: int
    stop: int
    stratum: int  # the index of its rarest class, or the number of classes for background


class WindowSample(NamedTuple):
    """The vectors of consecutive windows, and the known steps among them, in order."""

    vectors: np.ndarray  # (n_windows, n_features)
    context_indices: np.ndarray  # (2 * MAX_CONTEXT_RADIUS + 1, n_steps) indices of the windows around each step
    label_indicator: np.ndarray  # (n_steps, n_classes)
    fold_indices: np.ndarray  # (n_steps,), as are the remaining fields
    excerpt_indices: np.ndarray
    row_counts: np.ndarray  # of the descriptors in the two adjacent bins
    weights: np.ndarray  # the number of steps of the recordings that each represents

    def make_design(self, context_radius: int, step_mask: np.ndarray) -> ContextDesign:
        """Return the context of `context_radius` windows on either side of the steps that `step_mask` selects."""
        offsets = np.arange(-context_radius, context_radius + 1)
        weights = _CONTEXT_DECAY ** np.abs(offsets)
        indices = self.context_indices[MAX_CONTEXT_RADIUS + offsets][:, step_mask]
        return ContextDesign(np.ascontiguousarray(indices, np.int32), (weights / weights.sum()).astype(np.float32))


def _select_balanced(strata: np.ndarray, max_count: int, phase: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending indices of about `max_count` evenly spaced items, and the inverse of their sampling rates.

    The largest strata are reduced first. Another `phase` in 0..1 selects other items.
    """
    stratum_sizes = np.bincount(strata)
    remaining_count = max_count
    weights = np.zeros(len(strata))
    for rank, stratum in enumerate(np.argsort(stratum_sizes, kind="stable")):
        size = stratum_sizes[stratum]
        n_selected = min(size, max(remaining_count // (len(stratum_sizes) - rank), 1))
        if n_selected:
            offsets = ((np.arange(n_selected) + phase) * size / n_selected).astype(int)
            weights[np.flatnonzero(strata == stratum)[offsets]] = size / n_selected
            remaining_count -= n_selected
    indices = np.flatnonzero(weights)
    return indices, weights[indices]


def _encode_steps(encoder: WindowEncoder, bins: TimeBins, step_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(list(encoder.iter_vectors(bins, step_indices))), bins.count_adjacent_rows(step_indices)


class WindowSampler:
    """Draws `n_samples` samples of windows with up to `n_features` values. One suffices for about an hour of video."""

    def __init__(self, recordings: StoredRecordings, labels: TrainingLabels, n_features: int) -> None:
        self._recordings = recordings
        self._labels = labels
        self._windows_per_offset = labels.grid.spacing // labels.grid.stride
        self._margin = MAX_CONTEXT_RADIUS * self._windows_per_offset
        self._intervals = [item for index in range(len(labels.recordings)) for item in self._list_intervals(index)]

        max_steps = min(max(MAX_SAMPLE_BYTES // (4 * n_features), _MIN_SAMPLE_STEPS), _MAX_SAMPLE_STEPS)
        self._max_intervals = len(self._intervals)
        if sum(len(self._extend_excerpt(excerpt)) for excerpt in self._join_intervals(self._intervals)) > max_steps:
            mean_length = np.mean([len(self._extend_excerpt([interval])) for interval in self._intervals])
            self._max_intervals = int(max_steps / mean_length)
        self.n_samples = min(math.ceil(len(self._intervals) / self._max_intervals - _MAX_UNUSED_SAMPLES), _MAX_SAMPLES)

    def _list_intervals(self, recording_index: int) -> list[_Interval]:
        """Return the intervals that have a label, or known background with descriptors."""
        labels = self._labels
        label_indicator, is_known, _ = labels.recordings[recording_index]
        bin_sizes = self._recordings.count_bin_rows(recording_index)
        stride = labels.grid.stride
        intervals = []
        for steps in make_slices(len(is_known), _STEPS_PER_INTERVAL):
            class_indices = np.flatnonzero(label_indicator[steps].any(axis=0))
            if len(class_indices):
                rarest_class = class_indices[labels.class_step_counts[class_indices].argmin()]
                intervals.append(_Interval(recording_index, steps.start, steps.stop, int(rarest_class)))
            elif is_known[steps].any() and bin_sizes[steps.start * stride : steps.stop * stride].any():
                intervals.append(_Interval(recording_index, steps.start, steps.stop, len(labels.classes)))
        return intervals

    @staticmethod
    def _join_intervals(intervals: list[_Interval]) -> list[list[_Interval]]:
        """Return the excerpts, each of which is a list of adjacent intervals."""

        def get_excerpt_key(item: tuple[int, _Interval]) -> tuple[int, int]:
            index, interval = item
            return interval.recording_index, interval.start - index * _STEPS_PER_INTERVAL

        return [[interval for _, interval in group] for _, group in groupby(enumerate(intervals), get_excerpt_key)]

    def _extend_excerpt(self, excerpt: list[_Interval]) -> range:
        """Return the training steps whose windows are in the context of an excerpt."""
        n_steps = len(self._labels.recordings[excerpt[0].recording_index].is_known)
        return range(max(excerpt[0].start - self._margin, 0), min(excerpt[-1].stop + self._margin, n_steps))

    def draw_sample(self, encoder: WindowEncoder, sample_index: int) -> WindowSample:
        strata = np.array([interval.stratum for interval in self._intervals])
        indices, weights = _select_balanced(strata, self._max_intervals, sample_index / self.n_samples)
        weights_by_interval = dict(zip(map(self._intervals.__getitem__, indices), weights.tolist(), strict=True))
        excerpts = self._join_intervals(list(weights_by_interval))
        extents = list(map(self._extend_excerpt, excerpts))
        stride = self._labels.grid.stride
        step_ranges = [
            StepRange(excerpt[0].recording_index, range(extent.start * stride, extent.stop * stride, stride))
            for excerpt, extent in zip(excerpts, extents, strict=True)
        ]
        parts_by_excerpt = self._recordings.map_steps("windows", encoder, partial(_encode_steps, encoder), step_ranges)

        vectors = np.empty((sum(map(len, extents)), sum(map(encoder.count_view_features, encoder.views))), np.float32)
        offsets = np.arange(-MAX_CONTEXT_RADIUS, MAX_CONTEXT_RADIUS + 1) * self._windows_per_offset
        fields_by_excerpt = []
        first_window = 0
        for excerpt_index, (excerpt, extent, parts) in enumerate(zip(excerpts, extents, parts_by_excerpt, strict=True)):
            row_counts = np.concatenate([counts for _, counts in parts])
            np.concatenate([part for part, _ in parts], out=vectors[first_window : first_window + len(extent)])
            parts.clear()  # so that the vectors are not in memory twice

            label_indicator, is_known, fold_indices = self._labels.recordings[excerpt[0].recording_index]
            steps = excerpt[0].start + np.flatnonzero(is_known[excerpt[0].start : excerpt[-1].stop])
            context_steps = np.clip(steps[:, None] + offsets, extent.start, extent.stop - 1)
            interval_weights = np.array([weights_by_interval[interval] for interval in excerpt])
            fields_by_excerpt.append(
                (
                    first_window + context_steps - extent.start,
                    label_indicator[steps],
                    fold_indices[steps],
                    np.full(len(steps), excerpt_index),
                    row_counts[steps - extent.start],
                    interval_weights[(steps - excerpt[0].start) // _STEPS_PER_INTERVAL],
                )
            )
            first_window += len(extent)
        context_indices, *fields = map(np.concatenate, zip(*fields_by_excerpt, strict=True))
        return WindowSample(vectors, context_indices.T, *fields)
