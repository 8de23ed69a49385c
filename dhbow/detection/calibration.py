"""Converts class scores to probabilities, and fits that conversion on cross-validated scores.

Within a group of mutually exclusive classes, a calibrated score is the log odds of its class against the background.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax

_PROBABILITY_DECIMALS = 6  # so that the rounding errors of scores do not show

_INITIAL_LOG_SCALE = 2.0
_MAX_LOG_SCALE = 4.0
_TARGET_SMOOTHING = 0.002  # keeps the scales finite if the classes are separable
_SCALE_PENALTY = 10.0  # of each class's squared deviation from the common log scale, in nats times segments
_NO_BACKGROUND_LOG_ODDS = 60.0


class Calibration(NamedTuple):
    """An affine map from regression scores to calibrated scores."""

    matrix: np.ndarray  # (n_classes, n_classes)
    offsets: np.ndarray  # (n_classes,)

    def transform_scores(self, scores: np.ndarray) -> np.ndarray:
        return scores @ self.matrix.T + self.offsets


def compute_probabilities(scores: np.ndarray, exclusive_groups: Sequence[Sequence[int]]) -> np.ndarray:
    """Return the probability of each class, given (n_steps, n_classes) calibrated scores."""
    probabilities = np.empty(scores.shape)
    for group in exclusive_groups:
        probabilities[:, group] = softmax(np.pad(scores[:, group], ((0, 0), (1, 0))), axis=1)[:, 1:]
    return probabilities.round(_PROBABILITY_DECIMALS)


def _fit_state_scales(
    scores: np.ndarray, states: np.ndarray, weights: np.ndarray, n_segments: int
) -> tuple[np.ndarray, float]:
    """Return the scale of each column of `scores`, and an offset of the first, that maximize the likelihood."""
    from scipy.optimize import minimize

    n_states = scores.shape[1]
    targets = np.eye(n_states)[states] * (1 - _TARGET_SMOOTHING) + _TARGET_SMOOTHING / n_states
    weights = weights[:, None] / weights.sum()
    penalty = _SCALE_PENALTY / n_segments
    is_first_state = np.arange(n_states) == 0

    def compute_loss(params: np.ndarray) -> tuple[float, np.ndarray]:
        log_scales = params[:-1]
        scaled_scores = scores * np.exp(log_scales)
        log_probabilities = log_softmax(scaled_scores + params[-1] * is_first_state, axis=1)
        errors = weights * (np.exp(log_probabilities) - targets)
        deviations = log_scales - log_scales.mean()
        loss = penalty * (deviations**2).sum() / 2 - (weights * targets * log_probabilities).sum()
        return loss, np.append((errors * scaled_scores).sum(axis=0) + penalty * deviations, errors[:, 0].sum())

    initial_params = np.append(np.full(n_states, _INITIAL_LOG_SCALE), 0)
    bounds = [(-_MAX_LOG_SCALE, _MAX_LOG_SCALE)] * n_states + [(None, None)]
    params = minimize(compute_loss, initial_params, jac=True, method="L-BFGS-B", bounds=bounds).x
    return np.exp(params[:-1]), float(params[-1])


def assign_states(label_indicator: np.ndarray) -> np.ndarray:
    """Return 0 for each row without a label, and otherwise 1 plus the index of its first label."""
    return np.where(label_indicator.any(axis=1), label_indicator.argmax(axis=1) + 1, 0)


def fit_calibration(
    scores: np.ndarray,
    label_indicator: np.ndarray,
    weights: np.ndarray,
    exclusive_groups: Sequence[Sequence[int]],
    has_background: Sequence[bool],
) -> Calibration:
    """Fit a softmax for each group on the held-out (n_steps, n_classes) `scores` of a regression on the indicator."""
    n_classes = scores.shape[1]
    calibration = Calibration(np.zeros((n_classes, n_classes)), np.zeros(n_classes))
    for group, group_has_background in zip(exclusive_groups, has_background, strict=True):
        states = assign_states(label_indicator[:, group])
        n_segments = int(np.count_nonzero(np.diff(states))) + 1
        class_scores = scores[:, group].astype(float)
        if group_has_background:
            # The regression is linear, so this is what it would have given for the background's indicator.
            state_scores = np.column_stack([1 - class_scores.sum(axis=1), class_scores])
            scales, offset = _fit_state_scales(state_scores, states, weights, n_segments)
            calibration.matrix[np.ix_(group, group)] = np.diag(scales[1:]) + scales[0]
            calibration.offsets[group] = -scales[0] - offset
        else:
            is_labeled = states > 0
            scales, offset = _fit_state_scales(
                class_scores[is_labeled], states[is_labeled] - 1, weights[is_labeled], n_segments
            )
            calibration.matrix[group, group] = scales
            calibration.offsets[group] = _NO_BACKGROUND_LOG_ODDS
            calibration.offsets[group[0]] += offset
    return calibration
