"""Counts, durations and latencies of detected segments, by class and time bin."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dhbow.data.schema import Label
from dhbow.detection.results import Recording
from dhbow.errors import InputError
from dhbow.utils.validation import check_positive

_MAX_ROWS = 10**7


class ClassSummary(NamedTuple):
    """The segments of one class in one time bin of a recording.

    Parameters
    ----------
    video : str
        Name of the video or clip.
    label : str, int or float
        Class of the segments.
    start : float
        Start of the bin, in seconds.
    end : float
        End of the bin, in seconds.
    segments : int
        Number of segments that start in the bin.
    seconds : float
        Time within the bin that the class's segments cover.
    mean_duration : float or None
        Mean entire duration of the segments that start in the bin, or None if there are none.
    latency : float or None
        Seconds from the start of the bin to the first of those segments, or None if there are none.

    See Also
    --------
    summarize_detections : Compute these rows.
    """

    video: str
    label: Label
    start: float
    end: float
    segments: int
    seconds: float
    mean_duration: float | None
    latency: float | None


def as_label_list(classes: Sequence[Label] | np.ndarray) -> list[Label]:
    return classes.tolist() if isinstance(classes, np.ndarray) else list(classes)


def check_time_bin(time_bin: float | None) -> None:
    if time_bin is not None:
        check_positive(time_bin, "time_bin")


def _count_bins(duration: float, time_bin: float | None) -> int:
    # The rounding prevents a last bin that has only a rounding error's length.
    return 1 if time_bin is None else max(math.ceil(round(min(duration / time_bin, _MAX_ROWS + 1), 6)), 1)


def _summarize_class(recording: Recording, label: Label, boundaries: np.ndarray) -> list[ClassSummary]:
    starts, ends = np.reshape(sorted(item[:2] for item in recording.segments if item.label == label), (-1, 2)).T
    cumulative_durations = np.concatenate([[0], np.cumsum(ends - starts)])
    first_indices = starts.searchsorted(boundaries)
    # The segments that start before a boundary cover all their time, except what the last has after the boundary.
    covered_seconds = cumulative_durations[first_indices] - (np.append(0, ends)[first_indices] - boundaries).clip(0)
    rows = []
    for index in range(len(boundaries) - 1):
        start, end = boundaries[index : index + 2].tolist()
        first, stop = first_indices[index : index + 2].tolist()
        count = stop - first
        seconds = float(covered_seconds[index + 1] - covered_seconds[index])
        mean_duration = float(cumulative_durations[stop] - cumulative_durations[first]) / count if count else None
        latency = float(starts[first]) - start if count else None
        rows.append(ClassSummary(recording.video, label, start, end, count, seconds, mean_duration, latency))
    return rows


def summarize_detections(
    recordings: Sequence[Recording], classes: Sequence[Label] | np.ndarray, time_bin: float | None = None
) -> list[ClassSummary]:
    """Compute the count, duration and latency of each class's segments, in each time bin of each recording.

    Parameters
    ----------
    recordings : list of Recording
        Result of `detect`. Videos that could not be decoded are skipped.
    classes : array-like of shape (n_classes,)
        All labels that the model can detect, which are its `classes_`.
    time_bin : float, default=None
        Length of the bins in seconds. The last bin of a recording may be shorter. None gives one bin per recording.

    Returns
    -------
    list of ClassSummary
        One row for each recording, class and bin, in that order. ``pandas.DataFrame`` accepts this list.

    Raises
    ------
    InputError
        If there would be more than 10 million rows.

    See Also
    --------
    save_detections : Write this table to a file.

    Examples
    --------
    >>> from dhbow import Recording, Segment, summarize_detections
    >>> recording = Recording("monday.mp4", 120.0, [Segment(50.0, 70.0, "wave", 0.8)])
    >>> [(row.segments, row.seconds, row.latency) for row in summarize_detections([recording], ["wave"], 60)]
    [(1, 10.0, 50.0), (0, 10.0, None)]
    """
    check_time_bin(time_bin)
    labels = as_label_list(classes)
    recordings = [recording for recording in recordings if recording.error is None]
    if len(labels) * sum(_count_bins(recording.duration, time_bin) for recording in recordings) > _MAX_ROWS:
        raise InputError(f"`time_bin={time_bin!r}` would give more than {_MAX_ROWS:,} rows. Use longer bins.")
    rows = []
    for recording in recordings:
        starts = np.arange(_count_bins(recording.duration, time_bin)) * (time_bin or 0.0)
        for label in labels:
            rows += _summarize_class(recording, label, np.append(starts, recording.duration))
    return rows
