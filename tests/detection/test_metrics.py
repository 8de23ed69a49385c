"""Tests of the detection metrics against manual calculations and plain loops."""

from functools import cache

import numpy as np
import pytest

from dhbow import Segment, Span
from dhbow.detection.matching import compute_edit_distance, count_overlapping, find_true_positives
from dhbow.detection.metrics import DETECTION_METRICS, DetectionCounts


def count_recording(true_spans, segments, duration=10):
    counts = DetectionCounts(["a", "b"], frame_seconds=0.1)
    counts.add_recording(map(Span._make, true_spans), map(Segment._make, segments), duration)
    return counts


def test_detection_counts_match_manual_calculation():
    counts = count_recording(
        [(0, 2, "a"), (2, 4, "a"), (6, 8, "a"), (7, 9, "b")],
        [(0, 2, "a", 0.5), (4, 6.4, "a", 0.9), (7, 10, "b", 0.8), (1, 1.5, "b", 0.1)],
    )
    metrics = counts.compute_metrics()
    assert list(metrics) == list(DETECTION_METRICS)
    assert metrics == pytest.approx(
        {
            "segment_f1": 4 / 7,
            "segment_f1_25": 4 / 7,
            "segment_f1_10": 6 / 7,
            "edit_score": 3 / 4,
            "mean_average_precision": (1 / 4 + 1) / 2,
            "events_found": 1,
            "false_alarms_per_hour": 360,
            "frame_accuracy": 0.29,
            "background_labelled": 1,
        }
    )
    class_scores = counts.compute_class_scores()
    assert [(scores["precision"], scores["recall"]) for scores in class_scores] == [(24 / 44, 24 / 60), (20 / 35, 1)]
    assert [scores["false_alarms"] for scores in class_scores] == [0, 1]
    assert counts.list_confusion_seconds() == [[0, 0, 2.4], [0, 2, 3.6], [1, 1, 2], [2, 0, 2], [2, 1, 1.5]]


def test_detection_counts_ignore_unknown_time():
    true_spans = [(0, 5, "a"), (7, 10, "b"), (2, 3, None), (5, 7, None)]
    segments = [(0, 2.2, "a", 1), (2.2, 2.8, "b", 1), (2.8, 6, "a", 1), (6, 10, "b", 1)]
    counts = count_recording(true_spans, segments)
    assert counts.seconds == 7
    assert counts.compute_metrics() == dict.fromkeys(DETECTION_METRICS, 1) | {
        "false_alarms_per_hour": 0,
        "background_labelled": None,
    }


def test_detection_counts_of_unknown_or_empty_recording_are_undefined():
    for true_spans, segments in [([(0, 10, None)], [(1, 2, "a", 1)]), ([], [])]:
        metrics = count_recording(true_spans, segments).compute_metrics()
        assert [metrics[name] for name in ("edit_score", "mean_average_precision", "events_found")] == [None] * 3


def test_interval_matching_equals_reference(rng):
    for _ in range(100):
        true, detected = (np.sort(rng.choice(40, 2 * rng.integers(8), replace=False)).reshape(-1, 2) for _ in range(2))
        ious = np.zeros((len(detected), len(true) + 1))
        for row, (start, end) in enumerate(detected):
            for column, (true_start, true_end) in enumerate(true):
                intersection = max(min(end, true_end) - max(start, true_start), 0)
                ious[row, column] = intersection / (end - start + true_end - true_start - intersection)
        assert count_overlapping(true, detected) == (ious.any(axis=0).sum(), ious.any(axis=1).sum())
        for min_iou in (0.1, 0.5):
            claimed = set()
            expected = []
            for row_ious in ious:
                expected.append(row_ious.max() >= min_iou and row_ious.argmax() not in claimed)
                claimed |= {row_ious.argmax()} if expected[-1] else set()
            assert find_true_positives(true, detected, min_iou).tolist() == expected


def test_edit_distance_equals_recursive_definition(rng):
    @cache
    def compute_reference(first, second):
        if not (first and second):
            return len(first) + len(second)
        substitution = compute_reference(first[1:], second[1:]) + (first[0] != second[0])
        return min(substitution, compute_reference(first[1:], second) + 1, compute_reference(first, second[1:]) + 1)

    for _ in range(200):
        first, second = (tuple(rng.integers(0, 3, rng.integers(9)).tolist()) for _ in range(2))
        assert compute_edit_distance(first, second) == compute_reference(first, second)
