"""Viterbi decoding."""

import numpy as np

from dhbow.kernels.core.jit import kernel


@kernel
def decode_viterbi_path(
    state_scores: np.ndarray, switch_costs: np.ndarray, initial_state: int, ends_in_background: bool
) -> np.ndarray:
    """Return the (n_steps,) state sequence that maximizes the sum of (n_steps, n_states) `state_scores`, minus costs.

    A change from state i to state j costs ``switch_costs[i, j]``, which is 0 on the diagonal. The path follows
    `initial_state` and, if `ends_in_background`, is followed by state 0.
    """
    n_steps, n_states = state_scores.shape
    path_scores = np.full(n_states, -np.inf)
    path_scores[initial_state] = 0.0
    next_scores = np.empty(n_states)
    previous_states = np.empty((n_steps, n_states), np.int32)
    for step in range(n_steps):
        for state in range(n_states):
            best_state = state  # a tie keeps the state
            best_score = path_scores[state]
            for previous_state in range(n_states):
                score = path_scores[previous_state] - switch_costs[previous_state, state]
                if score > best_score:
                    best_state = previous_state
                    best_score = score
            previous_states[step, state] = best_state
            next_scores[state] = best_score + state_scores[step, state]
        path_scores, next_scores = next_scores, path_scores

    if ends_in_background:
        for state in range(n_states):
            path_scores[state] -= switch_costs[state, 0]
    state = int(path_scores.argmax())
    path = np.empty(n_steps, np.int32)
    for step in range(n_steps - 1, -1, -1):
        path[step] = state
        state = previous_states[step, state]
    return path
