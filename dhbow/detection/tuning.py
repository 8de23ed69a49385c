"""Selects the threshold, the switch penalty and the transition costs from cross-validated probabilities."""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from dhbow.detection.calibration import assign_states
from dhbow.detection.decoding import (
    BACKGROUND_STATE,
    NO_BACKGROUND_THRESHOLD,
    DecodingParams,
    compute_log_odds,
    make_state_scores,
)
from dhbow.detection.matching import find_true_positives
from dhbow.detection.metrics import PRIMARY_MIN_IOU
from dhbow.detection.sampling import WindowSample
from dhbow.detection.training_labels import TrainingLabels
from dhbow.kernels.classification.viterbi import decode_viterbi_path

_THRESHOLD_GRID = (-2.5, -2.0, -1.5, -1.0, -0.5, 0.0, 0.5)  # log odds
_PENALTY_GRID = (0.025, 0.05, 0.1, 0.2, 0.4, 0.8)  # this and the next are per second of the median segment duration
_TRANSITION_WEIGHT = 0.15
_TRANSITION_PSEUDOCOUNT = 0.3
_MIN_TRANSITION_IMPROVEMENT = 0.005

_FALSE_ALARM_WEIGHT = 0.25
# Candidates whose objectives differ by about this much are averaged, because the best alone varies with the seed.
_OBJECTIVE_TEMPERATURE = 0.01


class _TuningResult(NamedTuple):
    objective: float
    threshold: float
    switch_penalty: float


def _count_transitions(labels: TrainingLabels) -> np.ndarray:
    """Return the (n_folds, n_classes + 1, n_classes + 1) counts of the label changes between adjacent known steps."""
    n_states = len(labels.classes) + 1
    n_folds = 1 + max(recording.fold_indices.max() for recording in labels.recordings)
    counts = np.zeros((n_folds, n_states, n_states))
    for (label_indicator, is_known, fold_indices), group in product(labels.recordings, labels.exclusive_groups):
        states = (np.array([-1, *group]) + 1)[assign_states(label_indicator[:, group])]
        steps = np.flatnonzero(is_known[:-1] & is_known[1:] & (states[:-1] != states[1:]))
        np.add.at(counts, (fold_indices[steps], states[steps], states[steps + 1]), 1)
    return counts


def _make_transition_costs(counts: np.ndarray, labels: TrainingLabels) -> np.ndarray:
    """Return costs that are proportional to -log P(next label | label, a change), given the counts of changes."""
    costs = np.zeros(counts.shape)
    for group, has_background in zip(labels.exclusive_groups, labels.has_background, strict=True):
        states = np.array([-1, *group] if has_background else group) + 1
        if len(states) > 1:
            group_counts = counts[np.ix_(states, states)] + _TRANSITION_PSEUDOCOUNT
            totals = group_counts.sum(axis=1, keepdims=True) - _TRANSITION_PSEUDOCOUNT
            costs[np.ix_(states, states)] = np.log(totals / group_counts).clip(0)
    return costs * _TRANSITION_WEIGHT * labels.median_duration


def _make_params(
    labels: TrainingLabels, threshold: float, switch_penalty: float, transition_costs: np.ndarray | None
) -> DecodingParams:
    thresholds = np.empty(len(labels.classes))
    for group, has_background in zip(labels.exclusive_groups, labels.has_background, strict=True):
        thresholds[group] = threshold if has_background else NO_BACKGROUND_THRESHOLD
    return DecodingParams(labels.exclusive_groups, thresholds, switch_penalty, transition_costs)


def _find_runs(mask: np.ndarray, is_sequence_start: np.ndarray) -> np.ndarray:
    """Return the (n_runs, 2) start and stop of each run of True within a sequence."""
    continues_run = mask & np.append(False, mask[:-1]) & ~is_sequence_start
    starts = np.flatnonzero(mask & ~continues_run)
    stops = np.flatnonzero(mask & ~np.append(continues_run[1:], False)) + 1
    return np.column_stack([starts, stops])


class _DecodingValidator:
    """Measures decoding parameters on the sequences of a sample, each of which is one fold's part of an excerpt."""

    def __init__(self, sample: WindowSample, probabilities: np.ndarray, labels: TrainingLabels) -> None:
        self._sample = sample
        self._labels = labels
        self._log_odds = compute_log_odds(probabilities)
        is_boundary = (np.diff(sample.excerpt_indices) != 0) | (np.diff(sample.fold_indices) != 0)
        self._is_sequence_start = np.append(True, is_boundary)
        self._sequences = list(pairwise([*np.flatnonzero(self._is_sequence_start).tolist(), len(probabilities)]))
        self._true_runs = [_find_runs(mask, self._is_sequence_start) for mask in sample.label_indicator.T]

    def _predict_labels(self, params_by_fold: Sequence[DecodingParams]) -> np.ndarray:
        predictions = np.zeros(self._log_odds.shape, bool)
        margins = self._log_odds - params_by_fold[0].thresholds
        for group in self._labels.exclusive_groups:
            state_scores = make_state_scores(margins[:, group], self._labels.step_seconds)
            costs_by_fold = [params.make_switch_costs(group) for params in params_by_fold]
            paths = [
                decode_viterbi_path(
                    state_scores[start:stop], costs_by_fold[self._sample.fold_indices[start]], BACKGROUND_STATE, True
                )
                for start, stop in self._sequences
            ]
            predictions[:, group] = np.concatenate(paths)[:, None] == np.arange(1, len(group) + 1)
        return predictions

    def compute_objective(self, params_by_fold: Sequence[DecodingParams]) -> float:
        """Return the mean of each class's segment F1 and frame F1, minus a cost for labeled background.

        The F1 scores are computed per class, so that a rare class has the same weight as a common one.
        """
        y_true = self._sample.label_indicator
        y_pred = self._predict_labels(params_by_fold)
        weights = self._sample.weights
        frame_f1 = 2 * (weights @ (y_true & y_pred)) / np.maximum(weights @ y_true + weights @ y_pred, 1)
        segment_f1 = []
        for true_runs, mask in zip(self._true_runs, y_pred.T, strict=True):
            runs = _find_runs(mask, self._is_sequence_start)
            run_weights = weights[runs[:, 0]]
            n_matched = run_weights @ find_true_positives(true_runs, runs, PRIMARY_MIN_IOU)
            segment_f1.append(2 * n_matched / max(run_weights.sum() + weights[true_runs[:, 0]].sum(), 1))
        objective = float(np.mean([frame_f1, segment_f1]))
        if all(self._labels.has_background):
            background_weights = weights * ~y_true.any(axis=1)
            objective -= (
                _FALSE_ALARM_WEIGHT * (background_weights @ y_pred.any(axis=1)) / max(background_weights.sum(), 1)
            )
        return objective

    def search_grid(self, transition_costs_by_fold: Sequence[np.ndarray | None]) -> _TuningResult:
        labels = self._labels
        thresholds = _THRESHOLD_GRID if any(labels.has_background) else (0.0,)
        grid = np.array(list(product(thresholds, np.multiply(_PENALTY_GRID, labels.median_duration))))
        objectives = np.array(
            [
                self.compute_objective(
                    [_make_params(labels, threshold, penalty, costs) for costs in transition_costs_by_fold]
                )
                for threshold, penalty in grid
            ]
        )
        weights = softmax(objectives / _OBJECTIVE_TEMPERATURE)
        penalty = np.exp(weights @ np.log(grid[:, 1]))
        return _TuningResult(float(weights @ objectives), float(weights @ grid[:, 0]), float(penalty))


def tune_decoding_params(sample: WindowSample, probabilities: np.ndarray, labels: TrainingLabels) -> DecodingParams:
    """Return the parameters for the held-out (n_steps, n_classes) `probabilities` of the steps of `sample`."""
    validator = _DecodingValidator(sample, probabilities, labels)
    counts_by_fold = _count_transitions(labels)
    counts = counts_by_fold.sum(axis=0)
    uniform = validator.search_grid([None] * len(counts_by_fold))
    learned = validator.search_grid([_make_transition_costs(counts - item, labels) for item in counts_by_fold])
    if learned.objective < uniform.objective + _MIN_TRANSITION_IMPROVEMENT:
        return _make_params(labels, uniform.threshold, uniform.switch_penalty, None)
    return _make_params(labels, learned.threshold, learned.switch_penalty, _make_transition_costs(counts, labels))
