"""Applies a fitted detector to the windows of one recording as they arrive, or to stored recordings."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dhbow.data.collection import Collection
from dhbow.data.schema import MAX_RECORDING_SECONDS
from dhbow.detection.calibration import compute_probabilities
from dhbow.detection.decoding import DecodingParams, GroupDecoder, compute_log_odds
from dhbow.detection.detector import Detector
from dhbow.detection.results import ClassProbabilities, Segment
from dhbow.detection.scoring import ContextScorer, WindowClassifier, WindowResponses
from dhbow.detection.stored_recordings import StepRange, StoredRecordings, check_durations
from dhbow.detection.time_bins import DescriptorBinner, count_steps
from dhbow.detection.windows import WindowEncoder, WindowView
from dhbow.encoders.per_set import select_input_sets
from dhbow.encoders.pipeline_utils import EncoderLike
from dhbow.errors import InputError
from dhbow.utils.slicing import partition_by_size
from dhbow.utils.validation import check_real

_MAX_MARGIN = 1e4  # so that an infinite threshold gives finite path scores
_MAX_UNCALIBRATED_MARGIN = 1.0  # that of an SVM, so that a single window cannot dominate the path
_SECONDS_PER_PARTITION = 12 * 3600  # limits the number of stored recordings whose responses are in memory at once


@dataclass(frozen=True)
class SegmentOptions:
    """The parameters of `detect` that select segments."""

    threshold: float | None = None
    min_duration: float = 0.0

    def __post_init__(self) -> None:
        if self.threshold is not None:
            check_real(self.threshold, "threshold", 0, 1)
        check_real(self.min_duration, "min_duration", 0, MAX_RECORDING_SECONDS)

    def check_detector(self, detector: Detector) -> None:
        if self.threshold is not None and not detector.calibrated_:
            raise InputError(
                f"`threshold={self.threshold!r}` is a probability, but this model is from a release that gave none. "
                "Train it again."
            )


class Detections(NamedTuple):
    segments: list[Segment]  # in time order
    probabilities: ClassProbabilities | None


def make_window_encoder(encoder: EncoderLike, detector: Detector, n_rows: int) -> WindowEncoder:
    """Return the encoder of the detector's windows, for a job of `n_rows` descriptors."""
    binner = DescriptorBinner.from_encoder(encoder, detector.hop_, n_rows)
    return WindowEncoder(
        binner, list(map(WindowView._make, detector.views_)), round(detector.window_ / detector.hop_ / 2)
    )


def make_window_classifier(encoder: EncoderLike, detector: Detector, n_rows: int) -> WindowClassifier:
    weights = detector.coef_.reshape(len(detector.classes_), len(detector.context_), -1).astype(float)
    return WindowClassifier(make_window_encoder(encoder, detector, n_rows), weights, detector.min_rows_)


class SegmentFinder:
    """Converts the responses of one recording's consecutive windows to segments, each as soon as it is final."""

    def __init__(self, detector: Detector, options: SegmentOptions, *, keeps_probabilities: bool = True) -> None:
        self._detector = detector
        self._min_duration = options.min_duration
        self._scorer = ContextScorer(detector.context_, detector.intercept_)
        thresholds = np.asarray(detector.thresholds_, float)  # users may assign a list
        if options.threshold is not None:
            thresholds = np.full(len(thresholds), compute_log_odds(options.threshold))
        self._params = DecodingParams(detector.tracks_, thresholds, detector.price_, detector.transitions_)
        n_lag_steps = None if detector.lag_ is None else round(detector.lag_ / detector.hop_)
        self._decoders = [
            GroupDecoder(
                detector.classes_[group].tolist(), self._params.make_switch_costs(group), detector.hop_, n_lag_steps
            )
            for group in detector.tracks_
        ]
        self._probability_batches: list[np.ndarray] | None = (
            [] if keeps_probabilities and detector.calibrated_ else None
        )
        # The time from a step until the response of the last window that can change its label.
        self.delay = math.inf if n_lag_steps is None else (max(detector.context_) + n_lag_steps) * detector.hop_

    def _select_segments(self, segments: Iterable[Segment]) -> list[Segment]:
        selected_segments = (segment for segment in segments if segment.end - segment.start >= self._min_duration)
        return sorted(selected_segments, key=lambda segment: segment.end)

    def _decode_scores(self, scores: np.ndarray) -> list[Segment]:
        if self._detector.calibrated_:
            confidences = compute_probabilities(scores, self._params.exclusive_groups)
            margins = np.clip(compute_log_odds(confidences) - self._params.thresholds, -_MAX_MARGIN, _MAX_MARGIN)
        else:
            confidences = np.maximum(scores - self._params.thresholds, -_MAX_UNCALIBRATED_MARGIN)
            margins = np.minimum(confidences, _MAX_UNCALIBRATED_MARGIN)
        if self._probability_batches is not None:
            self._probability_batches.append(confidences.astype(np.float32))
        return [
            segment
            for group, decoder in zip(self._params.exclusive_groups, self._decoders, strict=True)
            for segment in decoder.add_steps(margins[:, group], confidences[:, group])
        ]

    def add_responses(self, responses: WindowResponses) -> list[Segment]:
        self._scorer.add_responses(responses)
        return self._select_segments(self._decode_scores(self._scorer.take_scores(is_final=False)))

    def finish(self, duration: float) -> list[Segment]:
        """Return the remaining segments of a recording that lasts `duration` seconds."""
        segments = self._decode_scores(self._scorer.take_scores(is_final=True))
        for decoder in self._decoders:
            segments += decoder.finish(duration)
        return self._select_segments(segments)

    def make_detections(self, segments: Iterable[Segment]) -> Detections:
        """Return all `segments` of a finished recording in time order, with its probabilities."""
        probabilities = None
        if self._probability_batches is not None:
            classes = tuple(self._detector.classes_.tolist())
            probabilities = ClassProbabilities(classes, self._detector.hop_, np.concatenate(self._probability_batches))
        return Detections(sorted(segments, key=lambda segment: (*segment[:2], str(segment.label))), probabilities)


def detect_in_collection(
    encoder: EncoderLike, detector: Detector, clips: Collection, options: SegmentOptions
) -> list[Detections]:
    """Return the detections of each recording in `clips`."""
    clips = select_input_sets(encoder, clips)
    check_durations(clips)
    classifier = make_window_classifier(encoder, detector, clips.n_rows)
    results = []
    for clip_slice in partition_by_size(clips.durations, _SECONDS_PER_PARTITION):
        durations = clips.durations[clip_slice].tolist()
        step_ranges = [
            StepRange(index, range(count_steps(duration, detector.hop_))) for index, duration in enumerate(durations)
        ]
        recordings = StoredRecordings(clips[clip_slice], detector.hop_)
        batches_by_recording = recordings.map_steps(
            "detect", classifier.encoder, classifier.compute_responses, step_ranges
        )
        for batches, duration in zip(batches_by_recording, durations, strict=True):
            finder = SegmentFinder(detector, options)
            segments = [segment for responses in batches for segment in finder.add_responses(responses)]
            results.append(finder.make_detections(segments + finder.finish(duration)))
    return results
