"""The steps of an evaluation that depend on the type of labels, and those steps for clip-level labels."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from dhbow.classifiers.svm import OneVsRestSVM
from dhbow.data.collection import Collection
from dhbow.encoders.pipeline_utils import EncoderLike
from dhbow.evaluation.datasets import DATASETS
from dhbow.evaluation.metrics import METRICS, align_scores
from dhbow.evaluation.plans import EvaluationPlan
from dhbow.evaluation.predictions import SplitPredictions, summarize_predictions
from dhbow.evaluation.protocols import Split
from dhbow.models.fitting import check_training_resources, compute_class_scores, fit_classifier
from dhbow.reports.schema import ResultDetails

type _ClassifierOutput = tuple[np.ndarray, np.ndarray]  # the trained classes, and their (n_clips, n_classes) scores


class Evaluator[Output, Predictions](Protocol):
    """Trains and scores the last step of a model on the splits of `plan`.

    A run is one split with one seed. Its `Output` consists of arrays and built-in types, so that it can be stored as a
    checkpoint. Its `Predictions` combine that output with the test clips' labels.
    """

    plan: EvaluationPlan
    columns: tuple[str, ...]  # of predictions.csv, after the encoder, the seed and the split

    def check_model(self, encoder: EncoderLike, svm: OneVsRestSVM) -> int:
        """Raise an error if the model cannot be evaluated. Return the memory that one run requires, in bytes."""

    def fit_and_predict(self, encoder: EncoderLike, svm: OneVsRestSVM, train: Collection, test: Collection) -> Output:
        """Train the step that follows the fitted `encoder` on `train`, and apply both to `test`."""

    def make_predictions(self, output: Output, split: Split) -> Predictions:
        """Pair the `output` for the test clips of `split` with their labels."""

    def compute_metrics(self, runs: Sequence[Predictions]) -> Mapping[str, float | None]:
        """Return every metric over some splits of one seed."""

    def summarize_runs(self, runs: Sequence[Predictions]) -> ResultDetails:
        """Return the per-class results over all runs, which are ordered by seed and then by split."""

    def iter_csv_rows(self, predictions: Predictions) -> Iterator[tuple[object, ...]]:
        """Yield the values of `columns` for one run."""


class ClassificationEvaluator(Evaluator[_ClassifierOutput, SplitPredictions]):
    """Evaluates a classifier that predicts one class for each clip."""

    columns = ("clip", "label", "predicted", "score", "correct")

    def __init__(self, plan: EvaluationPlan) -> None:
        self.plan = plan
        self._classes = plan.classes
        self._groups_by_name = dict(zip(plan.clips.names, plan.groups, strict=True))

    def check_model(self, encoder: EncoderLike, svm: OneVsRestSVM) -> int:
        return check_training_resources(encoder, svm, self.plan.clips)

    def fit_and_predict(
        self, encoder: EncoderLike, svm: OneVsRestSVM, train: Collection, test: Collection
    ) -> _ClassifierOutput:
        fit_classifier(encoder, svm, train, [self._groups_by_name[name] for name in train.names])
        return svm.classes_, compute_class_scores(encoder, svm, test)

    def make_predictions(self, output: _ClassifierOutput, split: Split) -> SplitPredictions:
        trained_classes, trained_scores = output
        test_clips = self.plan.clips[split.test]
        y_true, scores = align_scores(trained_classes, trained_scores, test_clips, self._classes)
        return SplitPredictions(test_clips, y_true, scores)

    def compute_metrics(self, runs: Sequence[SplitPredictions]) -> dict[str, float]:
        y_true_by_split = [predictions.y_true for predictions in runs]
        scores_by_split = [predictions.scores for predictions in runs]
        dataset = DATASETS.get(self.plan.protocol)
        if dataset and dataset.is_pooled:
            y_true_by_split = [np.concatenate(y_true_by_split)]
            scores_by_split = [np.concatenate(scores_by_split)]
        return {
            name: float(np.mean(list(map(metric, y_true_by_split, scores_by_split, strict=True))))
            for name, metric in METRICS.items()
        }

    def summarize_runs(self, runs: Sequence[SplitPredictions]) -> ResultDetails:
        return summarize_predictions(runs, self._classes.tolist())

    def iter_csv_rows(self, predictions: SplitPredictions) -> Iterator[tuple[object, ...]]:
        clips = predictions.clips
        predicted_labels = self._classes[predictions.predicted_indices].tolist()
        top_scores = predictions.scores.max(axis=1).tolist()
        for info, size, predicted_label, score, is_correct in zip(
            clips.infos, clips.sizes, predicted_labels, top_scores, predictions.is_correct.tolist(), strict=True
        ):
            true_labels = ";".join(map(str, info.labels))
            prediction = (predicted_label, score) if size else (None, None)
            yield info.name, true_labels, *prediction, int(is_correct)
