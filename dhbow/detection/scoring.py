"""Scores steps by a linear function of the windows at several offsets in time, which is a temporal convolution."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dhbow.detection.time_bins import TimeBins
from dhbow.detection.windows import WindowEncoder


class WindowResponses(NamedTuple):
    """What the windows of consecutive steps add to the scores of the steps around them."""

    values: np.ndarray  # (n_steps, n_classes, n_offsets)
    has_motion: np.ndarray  # (n_steps,)

    @classmethod
    def concatenate(cls, batches: Sequence[WindowResponses]) -> WindowResponses:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))


class WindowClassifier(NamedTuple):
    """The part of the convolution that depends on descriptors."""

    encoder: WindowEncoder
    # In float32, a window's responses would depend noticeably on the other windows of its batch.
    weights: np.ndarray  # (n_classes, n_offsets, n_features) float64
    min_rows: int  # a step with fewer descriptors in its two adjacent bins is considered motionless

    def compute_responses(self, bins: TimeBins, step_indices: np.ndarray) -> WindowResponses:
        """Return the responses at one or more ascending `step_indices`."""
        n_classes, n_offsets, n_features = self.weights.shape
        values = np.zeros((len(step_indices), n_classes * n_offsets))
        radius = self.encoder.radius
        has_rows = bins.count_rows_between(step_indices - radius, step_indices + radius) > 0
        if has_rows.any():
            weights = self.weights.reshape(-1, n_features).T
            batches = self.encoder.iter_vectors(bins, step_indices[has_rows])
            values[has_rows] = np.concatenate([vectors @ weights for vectors in batches])
        has_motion = bins.count_adjacent_rows(step_indices) >= self.min_rows
        return WindowResponses(values.reshape(-1, n_classes, n_offsets), has_motion)


class ContextScorer:
    """Sums the responses of one recording's windows, which arrive in order, into the scores of its steps.

    An offset that leads outside the recording selects its first or last window.
    """

    def __init__(self, offsets: Sequence[int], intercepts: np.ndarray) -> None:
        self._offsets = offsets
        self._radius = max(map(abs, offsets))
        self._intercepts = intercepts
        self._responses = WindowResponses(np.empty((0, len(intercepts), len(offsets))), np.empty(0, bool))
        self._n_scored = 0  # of the steps in `_responses`

    def add_responses(self, responses: WindowResponses) -> None:
        self._responses = WindowResponses.concatenate([self._responses, responses])

    def take_scores(self, is_final: bool) -> np.ndarray:
        """Return the (n_steps, n_classes) scores that have become complete, with -inf at motionless steps."""
        values, has_motion = self._responses
        stop = max(len(values) - (0 if is_final else self._radius), self._n_scored)
        step_indices = np.arange(self._n_scored, stop)
        scores = np.tile(self._intercepts.astype(float), (len(step_indices), 1))
        for offset_index, offset in enumerate(self._offsets):
            scores += values[np.clip(step_indices + offset, 0, len(values) - 1), :, offset_index]
        scores[~has_motion[step_indices]] = -np.inf

        n_dropped = max(stop - self._radius, 0)
        self._responses = WindowResponses(values[n_dropped:], has_motion[n_dropped:])
        self._n_scored = stop - n_dropped
        return scores
