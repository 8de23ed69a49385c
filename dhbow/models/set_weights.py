"""Selects the weights of a `PerSet` encoder's descriptor sets by cross-validation within the training clips.

The classifier is kernel ridge regression, whose held-out predictions for all folds follow from one inverse.
"""

import logging
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.special import expit

from dhbow.classifiers.gram_solver import compute_gram_matrix
from dhbow.classifiers.labels import LabelSets, list_classes, make_label_indicator
from dhbow.data.schema import Label
from dhbow.encoders.aggregation import count_features
from dhbow.encoders.per_set import PerSet
from dhbow.utils.runtime import limit_blas_threads
from dhbow.utils.typing import Vectors

type Groups = Sequence[Label | None]

_MAX_CLIPS = 1536
_WEIGHT_RATIOS = (1 / 27, 1 / 9, 1 / 3, 3, 9, 27)  # of one set's weight to its current weight
_RIDGE_FRACTION = 0.01  # of the mean squared norm
_N_UNGROUPED_FOLDS = 5
_MARGIN_FRACTION = 0.1  # of the scores' standard deviation; a smaller margin counts as a partial error
_MIN_FOLDS = 3
_MIN_STANDARD_ERRORS = 2  # by which other weights must reduce the loss

log = logging.getLogger("dhbow")


def select_tuning_clips(label_sets: LabelSets) -> np.ndarray:
    """Return the ascending indices of a bounded number of clips, evenly spaced within each class."""
    order = np.argsort([repr(labels) for labels in label_sets], kind="stable")
    n_selected = min(len(order), _MAX_CLIPS)
    return np.sort(order[np.arange(n_selected) * len(order) // n_selected])


def assign_folds(label_sets: LabelSets, groups: Groups) -> np.ndarray:
    """Return each clip's fold: its group, if all have one, and otherwise a range of its class's clips.

    Clips of one source share a scene. In different folds, they would favor a set that describes appearance. Their names
    tend to be similar, so ranges of consecutive clips keep most of them together.
    """
    group_names, group_indices = np.unique([repr(group) for group in groups], return_inverse=True)
    if None not in groups and len(group_names) >= _MIN_FOLDS:
        return group_indices
    class_indices = np.unique([repr(labels[:1]) for labels in label_sets], return_inverse=True)[1]
    fold_indices = np.empty(len(class_indices), int)
    for class_index, class_size in enumerate(np.bincount(class_indices)):
        fold_indices[class_indices == class_index] = np.arange(class_size) * _N_UNGROUPED_FOLDS // class_size
    return fold_indices


def compute_held_out_scores(gram: np.ndarray, targets: np.ndarray, fold_indices: np.ndarray) -> np.ndarray:
    """Return the (n_clips, n_classes) predictions of ridge regression, each fitted without the clip's fold."""
    mean_squared_norm = gram.diagonal().mean() or 1
    # Adding 1 to the kernel gives the regression an intercept.
    inverse = np.linalg.inv(gram / mean_squared_norm + 1 + _RIDGE_FRACTION * np.eye(len(gram)))
    coefficients = inverse @ targets
    scores = np.empty_like(targets)
    for fold_index in np.unique(fold_indices):
        fold = np.flatnonzero(fold_indices == fold_index)
        scores[fold] = targets[fold] - np.linalg.solve(inverse[np.ix_(fold, fold)], coefficients[fold])
    return scores


def _compute_soft_errors(scores: np.ndarray, label_indicator: np.ndarray) -> np.ndarray:
    """Return for each clip a value near 1 if its top class is wrong, near 0 if it is right, and 0.5 for a tie.

    The squared error would be a poor criterion: it favors weights that spread the scores, even with more errors.
    """
    true_scores = scores.max(axis=1, where=label_indicator, initial=scores.min())
    other_scores = scores.max(axis=1, where=~label_indicator, initial=scores.min())
    return expit((other_scores - true_scores) / (_MARGIN_FRACTION * scores.std() or 1))


def select_weights(grams: np.ndarray, label_sets: LabelSets, fold_indices: np.ndarray) -> np.ndarray:
    """Return the weights of the (n_sets, n_clips, n_clips) `grams`. Only a clear gain makes them unequal."""
    targets = make_label_indicator(label_sets, list_classes(label_sets)).astype(float)
    fold_indices = np.unique(fold_indices, return_inverse=True)[1]
    n_folds = fold_indices.max() + 1

    def compute_fold_losses(weights: np.ndarray) -> np.ndarray:
        scores = compute_held_out_scores(np.tensordot(weights, grams, 1), targets, fold_indices)
        return np.bincount(fold_indices, _compute_soft_errors(scores, targets > 0))

    weights = np.ones(len(grams))
    if n_folds < _MIN_FOLDS:
        return weights / weights.sum()
    # With two sets, increasing one weight is the same as decreasing the other.
    first_set_index = 1 if len(grams) == 2 else 0
    for set_index in range(first_set_index, len(grams)):
        candidates = np.tile(weights, (len(_WEIGHT_RATIOS), 1))
        candidates[:, set_index] *= _WEIGHT_RATIOS
        gains = compute_fold_losses(weights) - np.array([compute_fold_losses(candidate) for candidate in candidates])
        gain_lower_bounds = gains.mean(axis=1) - _MIN_STANDARD_ERRORS * gains.std(axis=1, ddof=1) / np.sqrt(n_folds)
        if gain_lower_bounds.max() > 0:
            weights = candidates[gain_lower_bounds.argmax()]
    return weights / weights.sum()


def tune_set_weights(encoder: PerSet, vectors: Vectors, label_sets: LabelSets, groups: Groups) -> np.ndarray:
    """Set the weights of a fitted `encoder`, given its `vectors` of some training clips with equal weights.

    Return the (n_features,) factors that convert such vectors to the encoder's new output.
    """
    aggregations = encoder.make_aggregations(0)
    n_sets = len(encoder.encoders_)
    feature_counts = [
        count_features([item for item in aggregations if item.set_index == index]) for index in range(n_sets)
    ]
    offsets = np.cumsum([0, *feature_counts])
    with limit_blas_threads():
        grams = np.stack([compute_gram_matrix(vectors[:, start:stop]) for start, stop in pairwise(offsets)])
        weights = select_weights(grams, label_sets, assign_folds(label_sets, groups))
    encoder.weights_ = dict(zip(encoder.encoders_, weights.tolist(), strict=True))
    log.info("Weights of the descriptor sets: %s", format_set_weights(encoder.weights_))
    return np.repeat(np.sqrt(weights * n_sets), feature_counts).astype(np.float32)


def format_set_weights(weights: dict[str, float]) -> str:
    return ", ".join(f"{set_name} {weight:.2f}" for set_name, weight in weights.items())
