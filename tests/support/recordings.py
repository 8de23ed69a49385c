"""Synthetic recordings with timed labels, and the comparison of detections with those."""

from itertools import pairwise

import numpy as np

from dhbow import Collection
from dhbow.detection.metrics import DetectionCounts
from dhbow.detection.training_labels import list_timed_classes


def replace_metadata(clips, **fields):
    """Return `clips` with their positions and durations, and with `fields` as their only other metadata."""
    positions = [clips.positions(index) for index in range(len(clips))]
    return Collection.from_arrays(clips, positions=positions, durations=clips.durations, **fields)


def count_detections(clips, recordings):
    counts = DetectionCounts(list_timed_classes(clips))
    for true_spans, recording in zip(clips.spans, recordings, strict=True):
        counts.add_recording(true_spans, recording.segments, recording.duration)
    return counts


def make_sequence_clips(labels, shift_rows, n_recordings=6, seed=0, segment_seconds=5, n_repeats=6):
    """Return recordings that repeat `labels` in order, where None is background.

    `shift_rows(index, rows, points, rng)` changes in place the noise rows of the segment with that index in `labels`,
    given their x and y.
    """
    rng = np.random.default_rng(seed)
    recordings = []
    for _ in range(n_recordings):
        lengths = segment_seconds * rng.uniform(0.7, 1.3, n_repeats * len(labels))
        boundaries = np.append(0, lengths.cumsum())
        duration = boundaries[-1]
        times = np.sort(rng.uniform(0, duration, int(40 * duration)))
        rows = rng.standard_normal((len(times), 4), np.float32)
        points = rng.random((len(times), 2))
        spans = []
        for index, (start, end) in enumerate(pairwise(boundaries)):
            segment_rows = slice(*times.searchsorted([start, end]))
            shift_rows(index % len(labels), rows[segment_rows], points[segment_rows], rng)
            if labels[index % len(labels)] is not None:
                spans.append((start, end, labels[index % len(labels)]))
        recordings.append((rows, np.column_stack([points, times / duration]), duration, spans))
    arrays, positions, durations, spans = map(list, zip(*recordings, strict=True))
    return Collection.from_arrays(arrays, positions=positions, durations=durations, spans=spans)
