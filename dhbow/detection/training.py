"""Trains a detector on recordings with timed labels."""

import logging
from itertools import chain

import numpy as np

from dhbow.classifiers.svm import LinearSVM, OneVsRestSVM
from dhbow.data.collection import Collection
from dhbow.detection.calibration import compute_probabilities, fit_calibration
from dhbow.detection.decoding import DecodingParams
from dhbow.detection.detector import Detector
from dhbow.detection.sampling import WindowSample, WindowSampler
from dhbow.detection.stored_recordings import StoredRecordings, check_durations
from dhbow.detection.time_bins import DescriptorBinner
from dhbow.detection.training_labels import TrainingLabels, list_timed_classes
from dhbow.detection.tuning import tune_decoding_params
from dhbow.detection.view_selection import LinearModel, SampleRegression, ViewSelection, list_proposals, select_views
from dhbow.detection.windows import WindowEncoder
from dhbow.encoders.per_set import find_tunable_encoder, get_input_steps, select_input_sets
from dhbow.encoders.pipeline_utils import EncoderLike
from dhbow.errors import InputError
from dhbow.features.selection import is_frame_origin
from dhbow.utils.runtime import limit_blas_threads
from dhbow.utils.validation import check_positive

_MAX_WINDOW_SECONDS = 600

# The motion threshold is this fraction of the descriptor count at this quantile of a class's steps.
_MIN_ROWS_FRACTION = 0.2
_MIN_ROWS_QUANTILE = 0.1

# A label is decided after about this many times the median segment duration, within these limits.
_LAG_SEGMENTS = 1.5
_MIN_LAG_SECONDS = 3
_MAX_LAG_SECONDS = 60

log = logging.getLogger("dhbow")


def check_window_applies(clips: Collection, window: float | None) -> None:
    """Raise InputError if `window` is set although `clips` have no timed labels."""
    if window is not None and not clips.is_timed:
        raise InputError(f"`window={window!r}` applies only to timed labels, and these clips have none.")


def check_detector_inputs(svm: OneVsRestSVM, clips: Collection, window: float | None) -> None:
    """Raise InputError unless a detector can be trained with these arguments."""
    if not isinstance(svm, LinearSVM):
        raise InputError(f"Timed labels require the linear SVM, but the model has a {type(svm).__name__}.")
    if svm.class_weight is not None:
        raise InputError("`class_weight` has no effect with timed labels. Pass `threshold` to detect instead.")
    if window is not None:
        check_positive(window, "window", maximum=_MAX_WINDOW_SECONDS)
    if not list_timed_classes(clips):
        raise InputError(
            "The training recordings contain only background or unknown time. At least one timed label is required."
        )


def _list_set_indices(encoder: EncoderLike) -> list[int | None]:
    """Return the descriptor sets that get weights of their own, with those of networks last. None is all sets."""
    if find_tunable_encoder(encoder) is None:
        return [None]
    is_network = [is_frame_origin(step.origin_) for step in get_input_steps(encoder).values()]
    return list(np.argsort(is_network, kind="stable").tolist())


def _choose_min_rows(sample: WindowSample, labels: TrainingLabels) -> int:
    """Return the descriptor count below which a step is background, or 0 if some classes cover all time."""
    class_quantiles = []
    for label, class_mask in zip(labels.classes, sample.label_indicator.T, strict=True):
        class_row_counts = sample.row_counts[class_mask]
        if len(class_row_counts) and all(labels.has_background) and not class_row_counts.any():
            raise InputError(
                f"The intervals labeled {label!r} contain no descriptors. If the subject is small or motionless, "
                "extract the videos again with `crop`, a larger `short_side` or `keep_still=True`."
            )
        if len(class_row_counts):
            class_quantiles.append(np.quantile(class_row_counts, _MIN_ROWS_QUANTILE))
    return max(1, int(_MIN_ROWS_FRACTION * min(class_quantiles))) if all(labels.has_background) else 0


class _DetectorTrainer:
    def __init__(self, encoder: EncoderLike, clips: Collection, C: float, window: float | None) -> None:
        self._C = C
        self._window = window
        clips = select_input_sets(encoder, clips)
        check_durations(clips)
        self._labels = TrainingLabels(clips, window)
        grid = self._labels.grid
        window_encoder = WindowEncoder(
            DescriptorBinner.from_encoder(encoder, grid.hop, clips.n_rows), (), grid.half_window
        )
        self._proposals = list_proposals(window_encoder, _list_set_indices(encoder), window is not None)
        self._encoder = window_encoder._replace(views=list(chain.from_iterable(item.views for item in self._proposals)))
        n_features = sum(map(self._encoder.count_view_features, self._encoder.views))
        self._sampler = WindowSampler(StoredRecordings(clips, grid.hop), self._labels, n_features)

    def _fit_first_sample(self) -> tuple[WindowSample, int, ViewSelection, LinearModel]:
        """Return the sample without its vectors, the motion threshold, the selected views and their regression."""
        sample = self._sampler.draw_sample(self._encoder, 0)
        min_rows = _choose_min_rows(sample, self._labels)
        regression = SampleRegression(sample, self._encoder, sample.row_counts >= min_rows, self._C)
        selection, gram = select_views(regression, self._proposals)
        model = regression.fit_model(gram, selection.context_radius, selection.view_weights)
        return sample._replace(vectors=np.empty((0, 0))), min_rows, selection, model

    def _fit_further_sample(self, sample_index: int, min_rows: int, selection: ViewSelection) -> LinearModel:
        encoder = self._encoder._replace(views=list(selection.view_weights))
        sample = self._sampler.draw_sample(encoder, sample_index)
        regression = SampleRegression(sample, encoder, sample.row_counts >= min_rows, self._C)
        gram = regression.compute_gram(selection.view_weights)
        return regression.fit_model(gram, selection.context_radius, selection.view_weights)

    def _calibrate_and_tune(
        self, sample: WindowSample, has_motion: np.ndarray, scores: np.ndarray, model: LinearModel
    ) -> tuple[LinearModel, DecodingParams]:
        labels = self._labels
        calibration = fit_calibration(
            scores,
            sample.label_indicator[has_motion],
            sample.weights[has_motion],
            labels.exclusive_groups,
            labels.has_background,
        )
        probabilities = np.zeros(sample.label_indicator.shape)
        probabilities[has_motion] = compute_probabilities(calibration.transform_scores(scores), labels.exclusive_groups)
        weights = np.tensordot(calibration.matrix.astype(np.float32), model.weights, axes=1)
        calibrated_model = LinearModel(weights, calibration.transform_scores(model.intercepts))
        return calibrated_model, tune_decoding_params(sample, probabilities, labels)

    def train(self) -> Detector:
        sample, min_rows, selection, (weights, intercepts) = self._fit_first_sample()
        n_samples = self._sampler.n_samples
        for sample_index in range(1, n_samples):
            model = self._fit_further_sample(sample_index, min_rows, selection)
            weights += model.weights
            intercepts += model.intercepts
        model = LinearModel(weights / n_samples, intercepts / n_samples)
        has_motion = sample.row_counts >= min_rows
        model, params = self._calibrate_and_tune(sample, has_motion, selection.held_out_scores, model)

        labels = self._labels
        grid = labels.grid
        detector = Detector(self._window, self._C)
        detector.classes_ = np.array(labels.classes)
        detector.hop_ = grid.hop
        detector.window_ = 2 * grid.half_window * grid.hop
        detector.views_ = list(map(tuple, selection.view_weights))
        detector.context_ = [
            grid.spacing * index for index in range(-selection.context_radius, selection.context_radius + 1)
        ]
        detector.min_rows_ = min_rows
        detector.coef_ = model.weights.reshape(len(labels.classes), -1)
        detector.intercept_ = model.intercepts
        detector.calibrated_ = True
        detector.tracks_, detector.thresholds_, detector.price_, detector.transitions_ = params
        lag = min(max(_LAG_SEGMENTS * labels.median_duration, _MIN_LAG_SECONDS), _MAX_LAG_SECONDS)
        detector.lag_ = round(lag / grid.hop) * grid.hop
        return detector


def train_detector(encoder: EncoderLike, clips: Collection, C: float, window: float | None) -> Detector:
    """Train a detector on the sums of a fitted `encoder`, with every choice cross-validated within `clips`."""
    with limit_blas_threads():
        detector = _DetectorTrainer(encoder, clips, C, window).train()
    log.info("Using windows of %s", detector.describe_windows())
    return detector
