"""Selects a detector's context and views by cross-validation, adding one at a time if it improves the predictions."""

import logging
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from dhbow.classifiers.gram_solver import compute_gram_matrix
from dhbow.detection.ridge import RidgeRegression, compute_offset_weights
from dhbow.detection.sampling import MAX_CONTEXT_RADIUS, WindowSample
from dhbow.detection.windows import WindowEncoder, WindowView

type ViewWeights = Mapping[WindowView, float]  # each view's fraction of the kernel

_CONTEXT_RADII = (0, 2, MAX_CONTEXT_RADIUS)
_MAX_FEATURES = 2**18  # of all views
_MIN_IMPROVEMENT = 0.002  # of the explained variance

# The weight of added views, relative to that of all earlier ones. They are added with each in turn while that helps.
_COLUMNS_WEIGHTS = (2.0,)
_ROWS_WEIGHTS = (0.5, 0.8)
_LENGTHS_WEIGHTS = (0.4,)
_SET_WEIGHTS = (0.3, 0.6, 1.0, 2.0)

log = logging.getLogger("dhbow")


class ViewProposal(NamedTuple):
    views: tuple[WindowView, ...]
    weights: tuple[float, ...]


class LinearModel(NamedTuple):
    weights: np.ndarray  # (n_classes, n_offsets, n_features)
    intercepts: np.ndarray  # (n_classes,)


class ViewSelection(NamedTuple):
    context_radius: int
    view_weights: ViewWeights
    held_out_scores: np.ndarray  # (n_steps, n_classes)
    objective: float


def list_proposals(
    encoder: WindowEncoder, set_indices: Sequence[int | None], has_fixed_window: bool
) -> list[ViewProposal]:
    """Return the groups of views to try in order. The first is always used."""
    main_set, *other_sets = set_indices
    proposals = [
        ViewProposal((WindowView(main_set, 1, "frame"),), (1,)),
        ViewProposal((WindowView(main_set, 1, "columns"),), _COLUMNS_WEIGHTS),
    ]
    if not any(aggregation.pyramid for aggregation in encoder.binner.aggregations):
        proposals.append(ViewProposal((WindowView(main_set, 1, "rows"),), _ROWS_WEIGHTS))
    if not has_fixed_window:
        scales = (0.5, 2) if encoder.half_window > 1 else (2, 4)
        proposals.append(
            ViewProposal(tuple(WindowView(main_set, scale, "frame") for scale in scales), _LENGTHS_WEIGHTS)
        )
    set_proposals = [ViewProposal((WindowView(set_index, 1, "frame"),), _SET_WEIGHTS) for set_index in other_sets]

    # Each descriptor set is tried, however long its vectors are.
    n_free_features = _MAX_FEATURES - sum(encoder.count_view_features(item.views[0]) for item in set_proposals)
    feature_counts = accumulate(sum(map(encoder.count_view_features, proposal.views)) for proposal in proposals)
    n_fitting = sum(feature_count <= n_free_features for feature_count in feature_counts)
    return proposals[: max(n_fitting, 1)] + set_proposals


def _compute_explained_variance(scores: np.ndarray, label_indicator: np.ndarray) -> float:
    """Return the mean squared correlation of each class's scores with its labels. Rare classes weigh somewhat less."""
    centered_scores = scores - scores.mean(axis=0, dtype=float)
    centered_labels = label_indicator - label_indicator.mean(axis=0)
    covariances = (centered_scores * centered_labels).sum(axis=0).clip(0)
    variance_products = (centered_scores**2).sum(axis=0) * (centered_labels**2).sum(axis=0)
    squared_correlations = covariances**2 / np.maximum(variance_products, np.finfo(float).tiny)
    return float(np.average(squared_correlations, weights=np.sqrt(label_indicator.sum(axis=0) + 1)))


class SampleRegression:
    """Fits regressions on the steps of `sample` that `step_mask` selects. It centers the sample's vectors in place."""

    def __init__(self, sample: WindowSample, encoder: WindowEncoder, step_mask: np.ndarray, C: float) -> None:
        self._sample = sample
        self._step_mask = step_mask
        self._C = C
        self._targets = sample.label_indicator[step_mask]
        self._mean = sample.vectors.mean(axis=0, dtype=float).astype(np.float32)
        sample.vectors[:] -= self._mean
        stops = list(accumulate(map(encoder.count_view_features, encoder.views)))
        self._columns = dict(zip(encoder.views, map(slice, [0, *stops], stops, strict=False), strict=True))

    def _get_view_scale(self, view: WindowView) -> float:
        """Return the factor that gives the view's Gram matrix a mean diagonal of 1."""
        vectors = self._sample.vectors[:, self._columns[view]]
        mean_squared_norm = float(np.einsum("ij,ij->i", vectors, vectors).mean())
        return 1 / mean_squared_norm if mean_squared_norm > np.finfo(np.float32).eps else 0.0

    def compute_gram(self, view_weights: ViewWeights) -> np.ndarray:
        n_windows = len(self._sample.vectors)
        total = np.zeros((n_windows, n_windows), np.float32)
        for view, weight in view_weights.items():
            gram = compute_gram_matrix(self._sample.vectors[:, self._columns[view]], np.float32)
            gram *= np.float32(weight * self._get_view_scale(view))
            total += gram
        return total

    def _solve(self, gram: np.ndarray, context_radius: int) -> RidgeRegression:
        return RidgeRegression(gram, self._sample.make_design(context_radius, self._step_mask), self._targets, self._C)

    def validate(self, gram: np.ndarray, context_radius: int, view_weights: ViewWeights) -> ViewSelection:
        scores = self._solve(gram, context_radius).predict_held_out(self._sample.fold_indices[self._step_mask])
        objective = _compute_explained_variance(scores, self._targets)
        views = ", ".join(f"{view.area} x{view.scale:g} ({weight:.0%})" for view, weight in view_weights.items())
        log.debug("Context of %d windows, views %s: explained variance %.3f", context_radius, views, objective)
        return ViewSelection(context_radius, view_weights, scores, objective)

    def fit_model(self, gram: np.ndarray, context_radius: int, view_weights: ViewWeights) -> LinearModel:
        """Return the regression as a function of the views' vectors, before they were centered."""
        multipliers = self._solve(gram, context_radius).multipliers
        design = self._sample.make_design(context_radius, self._step_mask)
        intercepts = multipliers.sum(axis=0, dtype=float)
        all_weights = []
        for view, view_weight in view_weights.items():
            columns = self._columns[view]
            weights = compute_offset_weights(self._sample.vectors[:, columns], design, multipliers)
            weights *= np.float32(view_weight * self._get_view_scale(view))
            intercepts -= (weights @ self._mean[columns]).sum(axis=1)
            all_weights.append(weights)
        return LinearModel(np.concatenate(all_weights, axis=2), intercepts)


def select_views(regression: SampleRegression, proposals: Sequence[ViewProposal]) -> tuple[ViewSelection, np.ndarray]:
    """Return the selection, and the Gram matrix of its views."""
    view_weights = dict.fromkeys(proposals[0].views, 1.0)
    gram = regression.compute_gram(view_weights)
    best = regression.validate(gram, _CONTEXT_RADII[0], view_weights)
    for context_radius in _CONTEXT_RADII[1:]:
        candidate = regression.validate(gram, context_radius, view_weights)
        if candidate.objective < best.objective + _MIN_IMPROVEMENT:
            break
        best = candidate

    for views, relative_weights in proposals[1:]:
        added_weights = dict.fromkeys(views, 1 / len(views))
        added_gram = regression.compute_gram(added_weights)
        for relative_weight in relative_weights:
            fraction = relative_weight / (1 + relative_weight)
            view_weights = {
                view: (1 - fraction) * best.view_weights.get(view, 0) + fraction * added_weights.get(view, 0)
                for view in {**best.view_weights, **added_weights}
            }
            candidate_gram = np.float32(1 - fraction) * gram + np.float32(fraction) * added_gram
            candidate = regression.validate(candidate_gram, best.context_radius, view_weights)
            if candidate.objective < best.objective + _MIN_IMPROVEMENT:
                break
            best = candidate
            gram = candidate_gram
    return best, gram
