"""Tests of the vectors and the scores of windows, against encoding and scoring each window separately."""

import numpy as np
import pytest
from scipy.sparse import issparse
from sklearn.base import clone
from sklearn.linear_model import Ridge

import dhbow
from dhbow import Collection
from dhbow.detection import stored_recordings
from dhbow.detection.ridge import ContextDesign, RidgeRegression, compute_offset_weights
from dhbow.detection.scoring import ContextScorer, WindowResponses
from dhbow.detection.time_bins import DescriptorBinner
from dhbow.detection.windows import WindowEncoder, WindowView
from tests.support.factories import make_timed_clips

DURATION = 240  # of each recording of `make_timed_clips`
HOP = 0.5


def encode_trimmed_windows(encoder, clips, step_indices, half_length, select_points):
    positions = clips.positions(0)
    times = positions[:, 2].astype(float) * DURATION + 0.01  # the tolerance at bin boundaries
    arrays = []
    window_positions = []
    for step_index in step_indices:
        relative_times = (times - step_index * HOP) / (2 * half_length * HOP) + 0.5
        is_inside = (relative_times >= 0) & (relative_times < 1) & select_points(positions)
        arrays.append(clips[0][is_inside])
        window_positions.append(np.column_stack([positions[is_inside, :2], relative_times[is_inside]]))
    vectors = encoder.transform(Collection.from_arrays(arrays, positions=window_positions))
    return vectors.toarray() if issparse(vectors) else vectors


@pytest.mark.parametrize(
    "encoder",
    [
        dhbow.HBoW(5, 2, pyramid=True),
        dhbow.FastBoW(9, sparse_output=True),
        dhbow.Mirrored(dhbow.BoW(6, n_neighbors=2, pyramid=True), columns=[1, 0, 3, 2]),
        dhbow.VLAD(3, pyramid=True),
        dhbow.Joined([dhbow.FisherVector(2), dhbow.BoW(4)]),
    ],
    ids=lambda encoder: type(encoder).__name__,
)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_window_views_equal_encoding_trimmed_clips(encoder, is_shuffled, monkeypatch, rng):
    monkeypatch.setattr(stored_recordings, "get_block_size", lambda n_dims: 1000)
    monkeypatch.setattr(stored_recordings, "_MAX_TASK_BINS", 100)
    clips = make_timed_clips(n_recordings=1)
    if is_shuffled:
        order = rng.permutation(clips.n_rows)
        clips = Collection.from_arrays([clips[0][order]], positions=[clips.positions(0)[order]], durations=[DURATION])
    encoder = clone(encoder).fit(clips)
    views = [WindowView(None, 1, "frame"), WindowView(None, 2, "columns"), WindowView(None, 1, "rows")]
    window_encoder = WindowEncoder(DescriptorBinner.from_encoder(encoder, HOP, 0), views, half_window=3)
    steps = range(0, 481, 20)
    (parts,) = stored_recordings.StoredRecordings(clips, HOP).map_steps(
        "test",
        window_encoder,
        lambda bins, step_indices: np.concatenate(list(window_encoder.iter_vectors(bins, step_indices))),
        [stored_recordings.StepRange(0, steps)],
    )

    expected = [encode_trimmed_windows(encoder, clips, steps, 3, lambda _: True)]
    for nested_encoder in (encoder, getattr(encoder, "encoder_", encoder)):
        nested_encoder.pyramid = False
    for axis, half_length in ((0, 6), (1, 3)):
        for third in range(3):

            def select_third(positions, axis=axis, third=third):
                return (3 * positions[:, axis].astype(float)).astype(int) == third

            expected.append(encode_trimmed_windows(encoder, clips, steps, half_length, select_third))
    np.testing.assert_allclose(
        np.concatenate(parts), np.hstack(expected), atol=2e-3 if "Fisher" in str(encoder) else 1e-6
    )


@pytest.mark.parametrize("n_steps", [1, 3, 40])
def test_context_scorer_equals_clamped_convolution_for_any_batches(n_steps, rng):
    offsets = [-4, -2, 0, 2, 4]
    values = rng.standard_normal((n_steps, 3, len(offsets)))
    has_motion = rng.random(n_steps) < 0.9
    intercepts = rng.standard_normal(3)
    expected = np.full((n_steps, 3), -np.inf)
    for step in np.flatnonzero(has_motion):
        neighbors = np.clip(step + np.array(offsets), 0, n_steps - 1)
        expected[step] = intercepts + values[neighbors, :, range(len(offsets))].sum(axis=0)

    scorer = ContextScorer(offsets, intercepts)
    batches = []
    for indices in np.split(np.arange(n_steps), np.sort(rng.integers(0, n_steps, 12))):
        scorer.add_responses(WindowResponses(values[indices], has_motion[indices]))
        batches.append(scorer.take_scores(is_final=False))
    np.testing.assert_allclose(np.concatenate([*batches, scorer.take_scores(is_final=True)]), expected)


def test_ridge_regression_equals_refitting_on_concatenated_windows(rng):
    vectors = rng.standard_normal((50, 8), np.float32) / np.float32(8**0.5)
    design = ContextDesign(rng.integers(0, 50, (3, 40), np.int32), np.float32([0.2, 0.5, 0.3]))
    targets = rng.random((40, 2)) < 0.4
    fold_indices = rng.integers(0, 4, 40)
    regression = RidgeRegression(vectors @ vectors.T, design, targets, C=100)

    features = np.hstack(
        [*(vectors[indices] * weight**0.5 for indices, weight in zip(*design, strict=True)), np.ones((40, 1))]
    )
    reference = Ridge(alpha=0.3, fit_intercept=False)
    expected = np.empty(targets.shape)
    for fold_index in range(4):
        is_test = fold_indices == fold_index
        expected[is_test] = reference.fit(features[~is_test], targets[~is_test]).predict(features[is_test])
    np.testing.assert_allclose(regression.predict_held_out(fold_indices), expected, atol=1e-4)

    weights = compute_offset_weights(vectors, design, regression.multipliers)
    scores = np.einsum("ksf,ckf->sc", vectors[design.window_indices], weights) + regression.multipliers.sum(axis=0)
    np.testing.assert_allclose(scores, reference.fit(features, targets).predict(features), atol=1e-4)
