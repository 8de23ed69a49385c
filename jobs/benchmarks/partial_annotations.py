"""Measure detection when only half of each training recording is annotated, leaving one group out at a time.

    python jobs/benchmarks/partial_annotations.py STORE

Each training recording is divided into stretches of about 10 s, and a random half of them is marked as unknown. The
test recordings keep all their annotations.
"""

import argparse
from dataclasses import replace

import numpy as np

import dhbow
from dhbow.detection.metrics import DetectionCounts
from dhbow.detection.training_labels import list_timed_classes
from dhbow.utils.arrays import make_object_array

STRETCH_SECONDS = 10


def hide_random_half(clips: dhbow.Collection, rng: np.random.Generator) -> dhbow.Collection:
    all_spans = []
    for spans, duration in zip(clips.spans, clips.durations, strict=True):
        n_hidden = max(round(duration / STRETCH_SECONDS / 2), 1)
        boundaries = np.linspace(0, duration, 2 * n_hidden + 1).tolist()
        indices = rng.choice(2 * n_hidden, n_hidden, replace=False)
        all_spans.append((*spans, *(dhbow.Span(boundaries[index], boundaries[index + 1], None) for index in indices)))
    return replace(clips, table=clips.table.assign_columns({"spans": make_object_array(all_spans)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    clips = dhbow.open_collection(parser.parse_args().store)
    partial_clips = hide_random_half(clips, np.random.default_rng(0))
    counts = DetectionCounts(list_timed_classes(clips))
    for group in np.unique(clips.groups):
        train = partial_clips[clips.groups != group]
        test = clips[clips.groups == group]
        recordings = dhbow.detect(dhbow.train(train, dhbow.make_model(train)), test)
        for spans, recording in zip(test.spans, recordings, strict=True):
            counts.add_recording(spans, recording.segments, recording.duration)
    print(counts.compute_metrics())


if __name__ == "__main__":
    main()
