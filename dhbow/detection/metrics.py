"""Compares detected segments with annotated ones, by segment and by time. Unknown time is cut out of both first."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from dhbow.data.schema import Label, Span
from dhbow.data.spans import AnnotatedClock, group_intervals, make_interval_mask
from dhbow.detection.matching import compute_edit_distance, count_overlapping, find_true_positives
from dhbow.detection.results import Segment

_DEFAULT_FRAME_SECONDS = 0.04  # the sampling interval of the metrics that count time
_SECONDS_PER_HOUR = 3600

PRIMARY_METRIC = "segment_f1"
PRIMARY_MIN_IOU = 0.5  # intersection over union
_MIN_IOUS = {PRIMARY_METRIC: PRIMARY_MIN_IOU, "segment_f1_25": 0.25, "segment_f1_10": 0.1}


class MetricInfo(NamedTuple):
    title: str
    unit: Literal["time", "segments"]  # what it counts
    is_fraction: bool = True


DETECTION_METRICS = {
    PRIMARY_METRIC: MetricInfo("Segment F1 at 50%", "segments"),
    "segment_f1_25": MetricInfo("F1 at 25%", "segments"),
    "segment_f1_10": MetricInfo("F1 at 10%", "segments"),
    "edit_score": MetricInfo("Edit score", "segments"),
    "mean_average_precision": MetricInfo("Mean average precision", "segments"),
    "events_found": MetricInfo("Events found", "segments"),
    "false_alarms_per_hour": MetricInfo("False alarms per hour", "segments", is_fraction=False),
    "frame_accuracy": MetricInfo("Frame accuracy", "time"),
    "background_labelled": MetricInfo("Background labeled", "time"),
}

ClassDetectionScores = TypedDict(
    "ClassDetectionScores",
    {
        "class": Label,
        "seconds": float,
        "precision": float | None,
        "recall": float | None,
        "segments": int,
        "segment_precision": float | None,
        "segment_recall": float | None,
        "average_precision": float | None,
        "events_found": float | None,
        "false_alarms": int,
    },
)


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


class _ClassCounts:
    """The counts of one class."""

    def __init__(self) -> None:
        self.n_true = 0
        self.n_found = 0  # true segments that a detection overlaps
        self.n_false_alarms = 0  # detections that overlap no true segment
        self.n_matched = dict.fromkeys(_MIN_IOUS, 0)
        # For each detection.
        self.scores: list[float] = []
        self.is_correct: list[bool] = []

    def add_intervals(self, true: np.ndarray, detected: np.ndarray, scores: Iterable[float]) -> None:
        n_found, n_overlapping = count_overlapping(true, detected)
        self.n_true += len(true)
        self.n_found += n_found
        self.n_false_alarms += len(detected) - n_overlapping
        self.scores += scores
        for metric, min_iou in _MIN_IOUS.items():
            is_correct = find_true_positives(true, detected, min_iou)
            self.n_matched[metric] += int(is_correct.sum())
            if metric == PRIMARY_METRIC:
                self.is_correct += is_correct.tolist()

    def compute_average_precision(self) -> float | None:
        """Return the area under the interpolated precision-recall curve of the detections, ranked by their scores."""
        # Among equal scores, errors come first.
        is_correct = np.array(self.is_correct, bool)
        is_correct = is_correct[np.lexsort([is_correct, -np.array(self.scores)])]
        precisions = is_correct.cumsum() / np.arange(1, len(is_correct) + 1)
        return _divide_or_none(np.maximum.accumulate(precisions[::-1])[::-1] @ is_correct, self.n_true)


class DetectionCounts:
    """Segment and frame counts, accumulated over any number of recordings."""

    def __init__(self, classes: Sequence[Label], frame_seconds: float = _DEFAULT_FRAME_SECONDS) -> None:
        self.classes = list(classes)
        self.seconds = 0.0
        self._frame_seconds = frame_seconds
        self._class_counts = [_ClassCounts() for _ in classes]
        self._edit_scores: list[float] = []
        # The three columns are the true, detected and matched frames of each class.
        self._frame_counts = np.zeros((len(classes), 3), np.int64)
        # Frames by true and by detected class. The last index is the background.
        self._confusion = np.zeros((len(classes) + 1, len(classes) + 1))
        self._n_frames = 0
        self._n_correct_frames = 0
        self._n_background_frames = 0

    def add_recording(self, true_spans: Iterable[Span], segments: Iterable[Segment], duration: float) -> None:
        true_spans = list(true_spans)
        segments = list(segments)
        clock = AnnotatedClock(true_spans, duration)
        self.seconds += clock.duration
        known_spans = clock.convert_spans(true_spans)
        detected_spans = clock.convert_spans(Span(*segment[:3]) for segment in segments)
        self._add_edit_score(known_spans, detected_spans)

        times = np.arange(self._frame_seconds / 2, clock.duration, self._frame_seconds)
        y_true = np.zeros((len(times), len(self.classes)), bool)
        y_pred = np.zeros_like(y_true)
        true_by_label = group_intervals(known_spans)
        detected_by_label = group_intervals(detected_spans)
        for class_index, label in enumerate(self.classes):
            true = true_by_label.get(label, [])
            detected = detected_by_label.get(label, [])
            if true or detected:
                y_true[:, class_index] = make_interval_mask(true, times)
                y_pred[:, class_index] = make_interval_mask(detected, times)
                intervals = np.reshape(detected, (-1, 2))
                scores = self._merge_scores([item for item in segments if item.label == label], intervals, clock)
                self._class_counts[class_index].add_intervals(np.reshape(true, (-1, 2)), intervals, scores)
        self._count_frames(y_true, y_pred)

    @staticmethod
    def _merge_scores(segments: Sequence[Segment], intervals: np.ndarray, clock: AnnotatedClock) -> list[float]:
        """Return the highest score of the `segments` that form each of `intervals`, which are on `clock`."""
        scores = np.full(len(intervals), -np.inf)
        for segment, (start, end) in zip(segments, clock.convert_times([item[:2] for item in segments]), strict=True):
            if start < end:
                index = intervals[:, 0].searchsorted(start, "right") - 1
                scores[index] = max(scores[index], segment.score)
        return scores.tolist()

    def _add_edit_score(self, true_spans: Sequence[Span], detected_spans: Sequence[Span]) -> None:
        indices_by_label: dict[Label | None, int] = {label: index for index, label in enumerate(self.classes)}
        true, detected = ([indices_by_label[span.label] for span in spans] for spans in (true_spans, detected_spans))
        if true or detected:
            self._edit_scores.append(1 - compute_edit_distance(true, detected) / max(len(true), len(detected)))

    def _count_frames(self, y_true: np.ndarray, y_pred: np.ndarray) -> None:
        matched = y_true & y_pred
        self._frame_counts += np.stack([y_true.sum(axis=0), y_pred.sum(axis=0), matched.sum(axis=0)], axis=1)
        is_correct = (y_true == y_pred).all(axis=1)
        is_background = ~y_true.any(axis=1)
        self._n_frames += len(y_true)
        self._n_correct_frames += int(is_correct.sum())
        self._n_background_frames += int(is_background.sum())

        self._confusion += np.diag([*matched.sum(axis=0), (is_correct & is_background).sum()])
        # Each missed class is confused with each extra one, or with the background if there is none, and vice versa.
        missed, extra = (labels[~is_correct] & ~matched[~is_correct] for labels in (y_true, y_pred))
        missed, extra = (np.column_stack([labels, ~labels.any(axis=1)]).astype(float) for labels in (missed, extra))
        self._confusion += missed.T @ extra

    def compute_metrics(self) -> dict[str, float | None]:
        """Return each of `DETECTION_METRICS` over all classes. A metric is None if it has nothing to measure."""
        class_counts = self._class_counts
        n_true = sum(counts.n_true for counts in class_counts)
        n_segments = n_true + sum(len(counts.scores) for counts in class_counts)
        precisions = [counts.compute_average_precision() or 0 for counts in class_counts if counts.n_true]
        n_false_alarms = sum(counts.n_false_alarms for counts in class_counts)
        n_labeled_frames = self._n_background_frames - self._confusion[-1, -1]
        return {
            **{
                metric: 2 * sum(counts.n_matched[metric] for counts in class_counts) / max(n_segments, 1)
                for metric in _MIN_IOUS
            },
            "edit_score": _divide_or_none(sum(self._edit_scores), len(self._edit_scores)),
            "mean_average_precision": _divide_or_none(sum(precisions), len(precisions)),
            "events_found": _divide_or_none(sum(counts.n_found for counts in class_counts), n_true),
            "false_alarms_per_hour": _divide_or_none(n_false_alarms * _SECONDS_PER_HOUR, self.seconds),
            "frame_accuracy": _divide_or_none(self._n_correct_frames, self._n_frames),
            "background_labelled": _divide_or_none(n_labeled_frames, self._n_background_frames),
        }

    def list_confusion_seconds(self) -> list[list[float]]:
        """Return [true index, detected index, seconds] for each nonzero cell. The last index is the background."""
        return [
            [row, column, round(float(self._confusion[row, column]) * self._frame_seconds, 6)]
            for row, column in np.argwhere(self._confusion).tolist()
        ]

    def compute_class_scores(self) -> list[ClassDetectionScores]:
        """Return each class's scores, by time and by segment."""
        return [self._score_class(class_index) for class_index in range(len(self.classes))]

    def _score_class(self, class_index: int) -> ClassDetectionScores:
        n_true_frames, n_detected_frames, n_matched_frames = self._frame_counts[class_index].tolist()
        counts = self._class_counts[class_index]
        n_matched_segments = counts.n_matched[PRIMARY_METRIC]
        return {
            "class": self.classes[class_index],
            "seconds": n_true_frames * self._frame_seconds,
            "precision": _divide_or_none(n_matched_frames, n_detected_frames),
            "recall": _divide_or_none(n_matched_frames, n_true_frames),
            "segments": counts.n_true,
            "segment_precision": _divide_or_none(n_matched_segments, len(counts.scores)),
            "segment_recall": _divide_or_none(n_matched_segments, counts.n_true),
            "average_precision": counts.compute_average_precision(),
            "events_found": _divide_or_none(counts.n_found, counts.n_true),
            "false_alarms": counts.n_false_alarms,
        }
