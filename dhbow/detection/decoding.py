"""Converts per-step class scores into segments, with Viterbi smoothing over time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from dhbow.data.schema import Label
from dhbow.detection.results import Segment
from dhbow.kernels.classification.viterbi import decode_viterbi_path

BACKGROUND_STATE = 0  # state i + 1 is class i of a group

# With this threshold, a class always scores far above the background.
NO_BACKGROUND_THRESHOLD = -1000.0

# Probabilities are clipped to this distance from 0 and 1, so that a single step cannot dominate the path.
_MIN_PROBABILITY = 1e-4
# Two classes are exclusive if they overlap for at most this fraction of the rarer one's time. Such small overlaps are
# attributed to imprecise annotation.
_MAX_EXCLUSIVE_OVERLAP = 0.1
_MAX_DETOUR_SAVING = 2.0  # as a multiple of the switch penalty


class DecodingParams(NamedTuple):
    exclusive_groups: list[list[int]]  # indices of classes that exclude each other; each group is decoded separately
    thresholds: np.ndarray  # (n_classes,)
    switch_penalty: float  # the cost of any label change, in score × seconds
    # The further cost of each change, or None. Index 0 is the background, and index i + 1 is class i.
    transition_costs: np.ndarray | None

    def make_switch_costs(self, group: Sequence[int]) -> np.ndarray:
        """Return the (n_states, n_states) total cost of each change between the states of `group`."""
        states = np.array([-1, *group]) + 1
        costs = np.full((len(states), len(states)), float(self.switch_penalty))
        if self.transition_costs is not None:
            costs += self.transition_costs[np.ix_(states, states)]
        np.fill_diagonal(costs, 0)
        # A detour through a third class recovers a brief step of a routine. If it saved much more than a change costs,
        # it would be taken however improbable that class is.
        detour_costs = costs
        for state in range(len(states)):
            detour_costs = np.minimum(detour_costs, detour_costs[:, state, None] + detour_costs[state])
        return np.minimum(costs, detour_costs + _MAX_DETOUR_SAVING * self.switch_penalty)


def group_exclusive_classes(label_indicator: np.ndarray) -> list[list[int]]:
    """Partition the classes of a boolean (n_steps, n_classes) array into groups that do not occur simultaneously."""
    shared_step_counts = label_indicator.T.astype(float) @ label_indicator
    step_counts = shared_step_counts.diagonal()
    overlaps = shared_step_counts > _MAX_EXCLUSIVE_OVERLAP * np.minimum.outer(step_counts, step_counts)

    # Greedy graph coloring, starting with the classes that overlap the fewest others.
    groups: list[list[int]] = []
    for class_index in np.argsort(overlaps.sum(axis=1), kind="stable").tolist():
        for group in groups:
            if not overlaps[class_index, group].any():
                group.append(class_index)
                break
        else:
            groups.append([class_index])
    return groups


def compute_log_odds(probabilities: np.ndarray | float) -> np.ndarray:
    return logit(np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY))


def make_state_scores(margins: np.ndarray, step_seconds: float) -> np.ndarray:
    """Return the scores of a group's states, given its classes' margins. The background always scores 0."""
    state_scores = np.zeros((len(margins), margins.shape[1] + 1))
    state_scores[:, 1:] = margins * step_seconds
    return state_scores


class GroupDecoder:
    """Decodes the steps of one group of mutually exclusive `labels` as they arrive.

    A step's state is decided once `n_lag_steps` further steps have arrived, or at the end if that is None. The result
    does not depend on how the steps are divided into batches.
    """

    def __init__(self, labels: Sequence[Label], switch_costs: np.ndarray, hop: float, n_lag_steps: int | None) -> None:
        self._labels = labels
        self._switch_costs = switch_costs
        self._hop = hop
        self._n_lag_steps = n_lag_steps
        # These have a row for each undecided step.
        self._state_scores = np.empty((0, len(labels) + 1))
        self._confidences = np.empty((0, len(labels)))
        self._n_decided = 0
        # These describe the current run of one state.
        self._state = BACKGROUND_STATE
        self._start_step = 0
        self._confidence_sum = 0.0

    def _end_run(self, end: float) -> list[Segment]:
        # A step represents the half hop on each side of it.
        start = max((self._start_step - 0.5) * self._hop, 0.0)
        if self._state == BACKGROUND_STATE or start >= end:
            return []
        score = self._confidence_sum / (self._n_decided - self._start_step)
        return [Segment(start, end, self._labels[self._state - 1], score)]

    def _decide_step(self, state: int) -> list[Segment]:
        segments = []
        if state != self._state:
            segments = self._end_run((self._n_decided - 0.5) * self._hop)
            self._state = state
            self._start_step = self._n_decided
            self._confidence_sum = 0.0
        if state != BACKGROUND_STATE:
            self._confidence_sum += float(self._confidences[0, state - 1])
        self._state_scores = self._state_scores[1:]
        self._confidences = self._confidences[1:]
        self._n_decided += 1
        return segments

    def add_steps(self, margins: np.ndarray, confidences: np.ndarray) -> list[Segment]:
        """Take two (n_steps, n_labels) arrays, and return the segments that have become final.

        A segment's score is the mean of its class's `confidences`.
        """
        self._state_scores = np.concatenate([self._state_scores, make_state_scores(margins, self._hop)])
        self._confidences = np.concatenate([self._confidences, confidences])
        segments = []
        while self._n_lag_steps is not None and len(self._state_scores) > self._n_lag_steps:
            state_scores = self._state_scores[: self._n_lag_steps + 1]
            path = decode_viterbi_path(state_scores, self._switch_costs, self._state, False)
            segments += self._decide_step(int(path[0]))
        return segments

    def finish(self, duration: float) -> list[Segment]:
        """Return the remaining segments of a recording that lasts `duration` seconds."""
        segments = []
        for state in decode_viterbi_path(self._state_scores, self._switch_costs, self._state, True).tolist():
            segments += self._decide_step(state)
        return segments + self._end_run(duration)
