"""The steps of an evaluation on recordings with timed labels."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from dhbow.classifiers.svm import OneVsRestSVM
from dhbow.data.collection import Collection
from dhbow.data.schema import Label, Span, sort_labels
from dhbow.data.spans import merge_spans
from dhbow.detection.inference import SegmentOptions, detect_in_collection
from dhbow.detection.metrics import DetectionCounts
from dhbow.detection.results import Segment
from dhbow.detection.sampling import MAX_SAMPLE_BYTES
from dhbow.detection.training import check_detector_inputs, train_detector
from dhbow.detection.training_labels import list_timed_classes
from dhbow.encoders.pipeline_utils import EncoderLike
from dhbow.evaluation.evaluators import Evaluator
from dhbow.evaluation.plans import EvaluationPlan
from dhbow.evaluation.protocols import Split
from dhbow.ingest.annotation_formats.detections import SEGMENT_COLUMNS
from dhbow.reports.schema import GroupScores, ResultDetails, Timeline

type _DetectorOutput = list[list[tuple[float, float, Label, float]]]  # each recording's (start, end, label, score)


class RecordingPredictions(NamedTuple):
    """The annotated and the detected segments of one test recording."""

    name: str
    group: Label
    duration: float
    true_spans: list[Span]  # including those of unknown time
    segments: list[Segment]


class DetectionEvaluator(Evaluator[_DetectorOutput, list[RecordingPredictions]]):
    """Evaluates a detector that finds segments in each recording."""

    columns = SEGMENT_COLUMNS

    def __init__(self, plan: EvaluationPlan, window: float | None) -> None:
        self.plan = plan
        self._window = window
        self._classes = list_timed_classes(plan.clips)

    def check_model(self, encoder: EncoderLike, svm: OneVsRestSVM) -> int:
        for split in self.plan.splits:
            check_detector_inputs(svm, self.plan.clips[split.train], self._window)
        return MAX_SAMPLE_BYTES // 2

    def fit_and_predict(
        self, encoder: EncoderLike, svm: OneVsRestSVM, train: Collection, test: Collection
    ) -> _DetectorOutput:
        detector = train_detector(encoder, train, svm.C, self._window)
        all_detections = detect_in_collection(encoder, detector, test, SegmentOptions())
        return [[(*segment,) for segment in detections.segments] for detections in all_detections]

    def make_predictions(self, output: _DetectorOutput, split: Split) -> list[RecordingPredictions]:
        recordings = []
        for index, segments in zip(split.test.tolist(), output, strict=True):
            info = self.plan.clips.infos[index]
            group = info.name if self.plan.groups[index] is None else self.plan.groups[index]
            true_spans = merge_spans(info.spans)
            recordings.append(
                RecordingPredictions(info.name, group, info.duration, true_spans, list(map(Segment._make, segments)))
            )
        return recordings

    def _count_detections(self, recordings: Iterable[RecordingPredictions]) -> DetectionCounts:
        counts = DetectionCounts(self._classes)
        for recording in recordings:
            counts.add_recording(recording.true_spans, recording.segments, recording.duration)
        return counts

    def compute_metrics(self, runs: Sequence[list[RecordingPredictions]]) -> dict[str, float | None]:
        return self._count_detections(chain.from_iterable(runs)).compute_metrics()

    def _make_timeline(self, recording: RecordingPredictions) -> Timeline:
        frame_accuracy = self._count_detections([recording]).compute_metrics()["frame_accuracy"]
        return {
            "video": recording.name,
            "duration": recording.duration,
            "true": [[start, end, label] for start, end, label in recording.true_spans if label is not None],
            "unknown": [[start, end] for start, end, label in recording.true_spans if label is None],
            "found": [list(segment[:3]) for segment in recording.segments],
            "error": 0.0 if frame_accuracy is None else 1 - frame_accuracy,
        }

    def _score_groups(self, recordings: Sequence[RecordingPredictions]) -> list[GroupScores]:
        ranks = {group: rank for rank, group in enumerate(sort_labels({item.group for item in recordings}))}
        all_scores: list[GroupScores] = []
        for group, items in groupby(sorted(recordings, key=lambda item: ranks[item.group]), lambda item: item.group):
            group_recordings = list(items)
            n_recordings = len({recording.name for recording in group_recordings})
            metrics = self._count_detections(group_recordings).compute_metrics()
            all_scores.append({"group": group, "recordings": n_recordings, "metrics": metrics})
        return all_scores

    def summarize_runs(self, runs: Sequence[list[RecordingPredictions]]) -> ResultDetails:
        recordings = list(chain.from_iterable(runs))
        counts = self._count_detections(recordings)
        first_seed_recordings = chain.from_iterable(runs[: len(self.plan.splits)])
        return {
            "per_class": counts.compute_class_scores(),
            "per_group": self._score_groups(recordings),
            "confusion_seconds": counts.list_confusion_seconds(),
            "timelines": list(map(self._make_timeline, sorted(first_seed_recordings, key=lambda item: item.name))),
        }

    def iter_csv_rows(self, predictions: list[RecordingPredictions]) -> Iterator[tuple[object, ...]]:
        for recording in predictions:
            for segment in recording.segments:
                yield recording.name, *segment
