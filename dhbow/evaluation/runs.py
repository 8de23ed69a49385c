"""Runs each model on every split with every seed, and aggregates the runs into one result per model."""

import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, product
from typing import NamedTuple, cast

import numpy as np

from dhbow.classifiers.svm import OneVsRestSVM
from dhbow.data.collection import Collection
from dhbow.data.schema import Label, sort_labels
from dhbow.data.spans import list_span_labels
from dhbow.encoders.pipeline_utils import (
    EncoderLike,
    clone_with_seed,
    describe_model,
    list_leaf_encoders,
    split_encoder,
)
from dhbow.evaluation.evaluators import Evaluator
from dhbow.evaluation.plans import EvaluationPlan
from dhbow.evaluation.protocols import Split
from dhbow.models.fitting import clone_encoder_and_svm, make_job_key
from dhbow.parallel.pools import run_concurrently
from dhbow.persistence import checkpoints
from dhbow.reports.schema import EncoderResult, RunSummary
from dhbow.utils.formatting import format_list
from dhbow.utils.runtime import limit_blas_threads

_MAX_CONCURRENT_RUNS = 8
_MAX_CONCURRENT_BYTES = 2**29  # of the concurrent runs' vectors

# These hold arrays or estimators, or differ between runs. A result's "model" entry describes them.
_UNREPORTED_PARAMS = ("kmeans", "mixture", "codebooks", "random_state")

log = logging.getLogger("dhbow")


class CompletedRun[Predictions](NamedTuple):
    summary: RunSummary
    predictions: Predictions


def _list_held_out_groups(plan: EvaluationPlan, split: Split) -> list[Label]:
    """Return the groups that have test clips and no training clips."""
    training_groups = {plan.groups[index] for index in split.train.tolist()}
    test_groups = {plan.groups[index] for index in split.test.tolist()}
    return sort_labels(group for group in test_groups - training_groups if group is not None)


def _collect_labels(clips: Collection) -> set[Label]:
    if clips.is_timed:
        return {label for spans in clips.spans for label in list_span_labels(spans)}
    return set(clips.distinct_labels)


def _as_json_value(value: object) -> object:
    """Return `value` if JSON can represent it, or else its description. A custom encoder may have any parameter."""
    if isinstance(value, np.generic):
        value = value.item()
    try:
        json.dumps(value)
    except TypeError:
        return describe_model(value)
    return value


def _get_encoder_params(model: EncoderLike) -> dict[str, object]:
    """Return the parameters of the first encoder in `model` that wraps no other."""
    params = list_leaf_encoders(model)[0].get_params(deep=False)
    return {name: _as_json_value(value) for name, value in params.items() if name not in _UNREPORTED_PARAMS}


def _get_metric_values(metrics_by_seed: Sequence[Mapping[str, float | None]], metric: str) -> list[float]:
    """Return each seed's value. The list is empty for an undefined metric, which is undefined for every seed."""
    values = (metrics[metric] for metrics in metrics_by_seed)
    return [value for value in values if value is not None]


@dataclass(frozen=True)
class Experiment[Output, Predictions]:
    """All runs of one call to `evaluate`. A run trains and tests one model on one split with one seed."""

    evaluator: Evaluator[Output, Predictions]
    models: Mapping[str, EncoderLike]
    seeds: Sequence[int]
    C: float | None
    window: float | None

    def check_models(self) -> int:
        """Raise an error if a model cannot be evaluated. Return the number of runs that fit in memory at once."""
        max_run_bytes = max(
            self.evaluator.check_model(*clone_encoder_and_svm(model, self.C)) for model in self.models.values()
        )
        return min(_MAX_CONCURRENT_BYTES // max(max_run_bytes, 1), _MAX_CONCURRENT_RUNS)

    def run_all(self, max_concurrent_runs: int) -> dict[str, list[CompletedRun[Predictions]]]:
        """Return each model's runs, ordered by seed and then by split."""
        tasks = list(product(self.models, self.seeds, self.evaluator.plan.splits))
        with limit_blas_threads():
            runs = run_concurrently(lambda task: self._run_split(*task), tasks, max_concurrent_runs, "splits")
        runs_by_model: dict[str, list[CompletedRun[Predictions]]] = {name: [] for name in self.models}
        for (name, _, _), run in zip(tasks, runs, strict=True):
            runs_by_model[name].append(run)
        return runs_by_model

    def _clone_model(self, name: str, seed: int) -> tuple[EncoderLike, OneVsRestSVM]:
        return clone_encoder_and_svm(clone_with_seed(self.models[name], seed), self.C)

    def _fit_and_predict(
        self, encoder: EncoderLike, svm: OneVsRestSVM, train: Collection, test: Collection
    ) -> tuple[Output, int, float]:
        """Return the evaluator's output, the number of features, and the elapsed seconds."""
        start_time = time.perf_counter()
        encoder.fit(train)
        output = self.evaluator.fit_and_predict(encoder, svm, train, test)
        _, final_encoder = split_encoder(encoder)
        return output, final_encoder.n_features_out, time.perf_counter() - start_time

    def _run_split(self, name: str, seed: int, split: Split) -> CompletedRun[Predictions]:
        plan = self.evaluator.plan
        train = plan.clips[split.train]
        test = plan.clips[split.test]
        encoder, svm = self._clone_model(name, seed)
        fit_and_predict = partial(self._fit_and_predict, encoder, svm, train, test)
        with checkpoints.open_checkpoint_job(make_job_key(encoder, [svm, self.window], train, test)):
            output, n_features, seconds = checkpoints.run_checkpointed(fit_and_predict)
        predictions = self.evaluator.make_predictions(output, split)
        # Only secondary metrics can be None.
        score = cast("float", self.evaluator.compute_metrics([predictions])[plan.metric])

        held_out_groups = _list_held_out_groups(plan, split)
        groups_suffix = f" (held out: {format_list(held_out_groups)})" if held_out_groups else ""
        metric_name = plan.metric.replace("_", " ")
        log.info("%s, seed %d, %s%s: %s %.1f%%", name, seed, split.name, groups_suffix, metric_name, 100 * score)
        summary: RunSummary = {
            "seed": seed,
            "split": split.name,
            "score": score,
            "train_clips": len(train),
            "test_clips": len(test),
            "n_features": n_features,
            "held_out_groups": held_out_groups,
            "untrained_classes": sort_labels(_collect_labels(test) - _collect_labels(train)),
            "seconds": seconds,
        }
        return CompletedRun(summary, predictions)

    def summarize_model(self, name: str, runs: Sequence[CompletedRun[Predictions]]) -> EncoderResult:
        """Return the result of the model called `name`, from its `runs`."""
        plan = self.evaluator.plan
        predictions = [run.predictions for run in runs]
        metrics_by_seed = [
            self.evaluator.compute_metrics(seed_predictions)
            for seed_predictions in batched(predictions, len(plan.splits), strict=True)
        ]
        mean_metrics: dict[str, float | None] = {}
        for metric in metrics_by_seed[0]:
            values = _get_metric_values(metrics_by_seed, metric)
            mean_metrics[metric] = float(np.mean(values)) if values else None
        scores = _get_metric_values(metrics_by_seed, plan.metric)
        return {
            "encoder": name,
            "metric": plan.metric,
            "mean": float(np.mean(scores)),
            "std": float(np.std(scores, ddof=1)) if len(scores) > 1 else None,
            "metrics": mean_metrics,
            "settings": _get_encoder_params(self.models[name]),
            "model": " > ".join(map(describe_model, self._clone_model(name, self.seeds[0]))),
            "runs": [run.summary for run in runs],
            **self.evaluator.summarize_runs(predictions),
        }

    def find_common_c(self) -> float | None:
        """Return the `C` of the models' SVMs, or None if it differs between them."""
        c_values = {clone_encoder_and_svm(model, self.C)[1].C for model in self.models.values()}
        return c_values.pop() if len(c_values) == 1 else None

    def make_csv_header(self) -> tuple[str, ...]:
        return "encoder", "seed", "split", *self.evaluator.columns

    def iter_csv_rows(
        self, runs_by_model: Mapping[str, Sequence[CompletedRun[Predictions]]]
    ) -> Iterator[tuple[object, ...]]:
        """Yield the rows of predictions.csv."""
        for name, runs in runs_by_model.items():
            for run in runs:
                for row in self.evaluator.iter_csv_rows(run.predictions):
                    yield name, run.summary["seed"], run.summary["split"], *row
