"""Measure how accurate and how stable detection is on many short recordings, half of which have one short event.

    python jobs/benchmarks/short_events.py STORE --event BodyWeightSquats --test-groups 1 7

The recordings are synthetic: they are spliced from the descriptors of the trimmed clips in STORE, whose names are in
UCF101's format. Each has a background of one clip, with an insertion from another clip of the same group. The insertion
is the event in half of them, and another class otherwise. This script also runs with release 0.4.0.
"""

import argparse
import re
import time
from collections.abc import Sequence

import numpy as np

import dhbow

N_RECORDINGS = 160  # for training, and for testing
RECORDING_SECONDS = (5, 10)
INSERTION_SECONDS = (1, 2.5)
MIN_IOU = 0.5


def cut_piece(
    clips: dhbow.Collection, index: int, seconds: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the descriptors of a random interval of a clip, which is looped, and their x, y and time in seconds."""
    duration = clips.durations[index]
    positions = clips.positions(index) * (1, 1, duration)
    positions[:, 2] = (positions[:, 2] - rng.uniform(0, max(duration - seconds, 0))) % duration
    n_loops = int(seconds / duration) + 1
    positions = np.concatenate([positions + np.array([0, 0, loop * duration]) for loop in range(n_loops)])
    is_inside = positions[:, 2] < seconds
    return np.tile(clips[index], (n_loops, 1))[is_inside], positions[is_inside]


def splice_recordings(
    clips: dhbow.Collection, groups: np.ndarray, selected_groups: Sequence[int], event: str
) -> dhbow.Collection:
    rng = np.random.default_rng(0)
    is_event = clips.labels == event
    recordings = []
    for index in range(N_RECORDINGS):
        group = selected_groups[index // 2 % len(selected_groups)]
        has_event = index % 2 == 0
        duration = rng.uniform(*RECORDING_SECONDS)
        length = rng.uniform(*INSERTION_SECONDS)
        start = rng.uniform(0.5, duration - length - 0.5)
        background_index = rng.choice(np.flatnonzero((groups == group) & ~is_event))
        inserted_index = rng.choice(np.flatnonzero((groups == group) & (is_event == has_event)))
        rows, positions = cut_piece(clips, background_index, duration, rng)
        inserted_rows, inserted_positions = cut_piece(clips, inserted_index, length, rng)
        is_kept = (positions[:, 2] < start) | (positions[:, 2] >= start + length)
        positions = np.concatenate([positions[is_kept], inserted_positions + np.array([0, 0, start])]) / (
            1,
            1,
            duration,
        )
        spans = [(start, start + length, event)] if has_event else []
        recordings.append(
            (np.concatenate([rows[is_kept], inserted_rows]), positions.clip(0, 1), duration, spans, group)
        )
    arrays, positions, durations, spans, recording_groups = map(list, zip(*recordings, strict=True))
    return dhbow.Collection.from_arrays(
        arrays,
        positions=positions,
        durations=durations,
        spans=spans,
        groups=recording_groups,
        channels=clips.channels,
        origin=clips.origin,
    )


def compute_segment_f1(clips: dhbow.Collection, recordings: Sequence[dhbow.Recording]) -> float:
    """Return the F1 score of recordings that have at most one event each."""
    n_matched = 0
    for spans, recording in zip(clips.spans, recordings, strict=True):
        n_matched += any(
            min(span.end, segment.end) - max(span.start, segment.start)
            >= MIN_IOU * (max(span.end, segment.end) - min(span.start, segment.start))
            for span in spans
            for segment in recording.segments
        )
    return 2 * n_matched / (sum(map(len, clips.spans)) + sum(len(recording.segments) for recording in recordings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--event", required=True, metavar="CLASS")
    parser.add_argument("--test-groups", type=int, nargs=2, required=True, metavar=("FIRST", "LAST"))
    parser.add_argument("--seeds", type=int, default=5, help="number of seeds (default: %(default)s)")
    arguments = parser.parse_args()

    clips = dhbow.open_collection(arguments.store)
    groups = np.array([int(re.findall(r"_g(\d+)_c", name)[-1]) for name in clips.names])
    first_group, last_group = arguments.test_groups
    test_groups = list(range(first_group, last_group + 1))
    train = splice_recordings(clips, groups, sorted(set(groups.tolist()) - set(test_groups)), arguments.event)
    test = splice_recordings(clips, groups, test_groups, arguments.event)
    scores = []
    for seed in range(arguments.seeds):
        start_time = time.perf_counter()
        model = dhbow.train(train, dhbow.make_model(train, random_state=seed))
        seconds = time.perf_counter() - start_time
        scores.append(100 * compute_segment_f1(test, dhbow.detect(model, test)))
        print(f"Seed {seed}: segment F1 {scores[-1]:.1f}, trained in {seconds:.0f} s", flush=True)
    print(f"Mean {np.mean(scores):.1f}, standard deviation {np.std(scores, ddof=len(scores) > 1):.1f}")


if __name__ == "__main__":
    main()
