"""Tests of Viterbi decoding, offline and with a lag."""

from itertools import pairwise, product

import numpy as np
import pytest

from dhbow.detection.decoding import DecodingParams, GroupDecoder, make_state_scores
from dhbow.kernels.classification.viterbi import decode_viterbi_path


def make_switch_costs(rng):
    return rng.uniform(0.2, 1.5, (3, 3)) * ~np.eye(3, dtype=bool)


@pytest.mark.parametrize("ends_in_background", [False, True])
def test_viterbi_path_equals_exhaustive_search(rng, ends_in_background):
    def score_path(path):
        states = [initial_state, *path, *[0] * ends_in_background]
        return state_scores[range(len(path)), path].sum() - sum(costs[pair] for pair in pairwise(states))

    for _ in range(30):
        state_scores = rng.standard_normal((5, 3))
        costs = make_switch_costs(rng)
        initial_state = int(rng.integers(3))
        path = decode_viterbi_path(state_scores, costs, initial_state, ends_in_background)
        assert score_path(path) == pytest.approx(max(map(score_path, product(range(3), repeat=5))))


def decode_batches(margins, costs, n_lag_steps, boundaries):
    decoder = GroupDecoder("ab", costs, 0.5, n_lag_steps)
    segments = [segment for batch in np.split(margins, boundaries) for segment in decoder.add_steps(batch, batch)]
    return segments + decoder.finish((len(margins) - 0.5) * 0.5)


@pytest.mark.parametrize("n_lag_steps", [0, 3, None])
def test_group_decoder_is_independent_of_batches(rng, n_lag_steps):
    margins = rng.standard_normal((200, 2))
    costs = make_switch_costs(rng)
    expected = decode_batches(margins, costs, n_lag_steps, [])
    assert len(expected) > 3
    assert decode_batches(margins, costs, n_lag_steps, np.sort(rng.integers(0, 200, 60))) == expected


def test_group_decoder_with_long_lag_gives_viterbi_path_and_mean_scores(rng):
    margins = rng.standard_normal((300, 2))
    costs = make_switch_costs(rng)
    path = np.zeros(300, int)
    for start, end, label, score in decode_batches(margins, costs, 60, []):
        steps = slice(int(np.ceil(start / 0.5)), int(np.ceil(end / 0.5)))
        path[steps] = "ab".index(label) + 1
        assert score == pytest.approx(margins[steps, "ab".index(label)].mean())
    np.testing.assert_array_equal(path, decode_viterbi_path(make_state_scores(margins, 0.5), costs, 0, True))


def test_switch_costs_never_favor_a_detour_through_an_improbable_class():
    transition_costs = np.zeros((4, 4))
    transition_costs[1, 3] = 100
    costs = DecodingParams([[0, 1, 2]], np.zeros(3), 1, transition_costs).make_switch_costs([0, 1, 2])
    margins = np.repeat([[9, 5, 5], [5, 5, 9]], 10, axis=0)
    assert set(decode_viterbi_path(make_state_scores(margins, 1), costs, 0, True)) == {1, 3}
