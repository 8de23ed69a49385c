"""Compares detected intervals of one class with the true ones.

Each argument is an (n_intervals, 2) array of starts and ends. The true intervals are disjoint and in time order.
"""

from collections.abc import Sequence

import numpy as np


def _list_overlaps(true: np.ndarray, detected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the true indices and the detected indices of all pairs that overlap."""
    first_indices = true[:, 1].searchsorted(detected[:, 0], "right")
    counts = (true[:, 0].searchsorted(detected[:, 1], "left") - first_indices).clip(0)
    true_indices = np.repeat(first_indices - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    return true_indices, np.repeat(np.arange(len(detected)), counts)


def count_overlapping(true: np.ndarray, detected: np.ndarray) -> tuple[int, int]:
    """Return the numbers of true and of detected intervals that overlap one of the others."""
    true_indices, detected_indices = _list_overlaps(true, detected)
    return len(np.unique(true_indices)), len(np.unique(detected_indices))


def find_true_positives(true: np.ndarray, detected: np.ndarray, min_iou: float) -> np.ndarray:
    """Return whether each detected interval is correct.

    It is if the true interval with which it has the highest intersection over union reaches `min_iou`, and no earlier
    correct detection has claimed that interval.
    """
    true_indices, detected_indices = _list_overlaps(true, detected)
    pairs = np.stack([true[true_indices], detected[detected_indices]])
    lower_bounds = pairs.min(axis=0)
    upper_bounds = pairs.max(axis=0)
    ious = (lower_bounds[:, 1] - upper_bounds[:, 0]) / (upper_bounds[:, 1] - lower_bounds[:, 0])

    order = np.lexsort([-ious, detected_indices])
    best_pairs = order[np.unique(detected_indices[order], return_index=True)[1]]
    best_pairs = best_pairs[ious[best_pairs] >= min_iou]
    first_claims = best_pairs[np.unique(true_indices[best_pairs], return_index=True)[1]]
    is_correct = np.zeros(len(detected), bool)
    is_correct[detected_indices[first_claims]] = True
    return is_correct


def compute_edit_distance(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the Levenshtein distance of two sequences."""
    second_items = np.asarray(second)
    positions = np.arange(len(second) + 1)
    distances = positions
    for item in first:
        without_insertions = distances + 1
        without_insertions[1:] = np.minimum(without_insertions[1:], distances[:-1] + (second_items != item))
        distances = np.minimum.accumulate(without_insertions - positions) + positions
    return int(distances[-1])
