"""Tests of training, detection and evaluation on synthetic descriptors with times."""

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline

import dhbow
from dhbow import Collection, InputError
from dhbow.codebooks.search_index import ExactSearchIndex
from dhbow.data.spans import group_intervals, make_interval_mask
from dhbow.detection import sampling
from dhbow.detection.inference import SegmentOptions
from dhbow.detection.streaming import StreamDetector, detect_in_batches
from dhbow.detection.training_labels import TrainingLabels
from tests.support.factories import make_timed_clips
from tests.support.recordings import count_detections, make_sequence_clips, replace_metadata

DURATION = 240  # of each recording of `make_timed_clips`


@pytest.fixture(scope="module")
def model():
    return dhbow.train(make_timed_clips(n_recordings=6), dhbow.BoW(16, random_state=0))


def test_detect_finds_common_rare_and_overlapping_classes_but_nothing_without_motion(model, tmp_path):
    dhbow.save_model(model, tmp_path / "model")
    clips = make_timed_clips(seed=1).save(tmp_path / "store")
    recordings = dhbow.detect(dhbow.load_model(tmp_path / "model"), tmp_path / "store")
    assert recordings == dhbow.detect(model, clips)

    counts = count_detections(clips, recordings)
    for recording in recordings:
        assert not any(segment.end > 101 and segment.start < 119 for segment in recording.segments)
    assert counts.compute_metrics()["segment_f1"] == 1
    assert min(scores["recall"] for scores in counts.compute_class_scores()) > 0.85
    assert len(model["detector"].tracks_) == 2


def make_delayed_batches(clips, max_delay, rng):
    centers = clips.positions(0) * np.float32([1, 1, DURATION])
    delayed_order = np.argsort(centers[:, 2] + rng.uniform(0, max_delay, len(centers)))
    return [(0, (clips[0][indices], centers[indices])) for indices in np.array_split(delayed_order, 200)]


def test_detect_in_batches_equals_detect_in_collection(model, rng):
    def detect_in_stream(batches, duration):
        stream = StreamDetector(model["encoder"], model["detector"], SegmentOptions())
        return detect_in_batches(stream, batches, lambda: duration, max_delay=10)

    clips = make_timed_clips(n_recordings=1, seed=2)
    (expected,) = dhbow.detect(model, clips)
    assert detect_in_stream(make_delayed_batches(clips, 9, rng), DURATION) == (
        expected.segments,
        expected.probabilities,
    )
    assert detect_in_stream([], 0.1).segments == []
    with pytest.raises(InputError, match="later than its `max_delay` allows"):
        detect_in_stream(make_delayed_batches(clips, 100, rng), DURATION)


@pytest.mark.parametrize("encoder", [dhbow.VLAD(1), dhbow.FisherVector(4)], ids=["vlad", "fisher"])
def test_detect_with_supervectors_finds_segments(encoder, tmp_path):
    dhbow.save_model(dhbow.train(make_timed_clips(), encoder.set_params(random_state=0)), tmp_path / "model")
    clips = make_timed_clips(seed=1)
    recordings = dhbow.detect(dhbow.load_model(tmp_path / "model"), clips)
    assert count_detections(clips, recordings).compute_metrics()["segment_f1"] > 0.95


def shift_by_index(index, rows, points, rng):
    rows[rng.random(len(rows)) < 0.5, index] += 6


def train_and_count(labels, shift_rows, **options):
    model = dhbow.train(make_sequence_clips(labels, shift_rows, **options), dhbow.BoW(12, random_state=0))
    clips = make_sequence_clips(labels, shift_rows, seed=1, **options)
    recordings = dhbow.detect(model, clips)
    return model["detector"], recordings, count_detections(clips, recordings).compute_metrics()


def test_detect_predicts_no_background_if_classes_cover_all_time():
    model = dhbow.train(make_sequence_clips("abc", shift_by_index), dhbow.BoW(12, random_state=0))
    (recording,) = dhbow.detect(model, make_timed_clips(n_recordings=1))  # mostly noise, with a pause
    starts, ends, _, _ = zip(*recording.segments, strict=True)
    assert (*starts, DURATION) == (0, *ends)
    np.testing.assert_allclose(recording.probabilities.values.sum(axis=1), 1, atol=1e-5)


def test_train_selects_context_and_transitions_if_only_order_distinguishes_classes():
    def shift_rows(index, rows, points, rng):
        shift_by_index([0, 1, 2, 1][index], rows, points, rng)

    detector, _, metrics = train_and_count("abcd", shift_rows)
    assert max(detector.context_) > 0
    assert metrics["frame_accuracy"] > 0.93


@pytest.mark.parametrize(("axis", "area"), [(0, "columns"), (1, "rows")])
def test_train_selects_only_the_cells_that_distinguish_classes(axis, area):
    def shift_rows(index, rows, points, rng):
        if index % 2 == 0:
            rows[(3 * points[:, axis]).astype(int) == index, 0] += 6

    labels = ["a", None, "b", None]
    detector, _, metrics = train_and_count(labels, shift_rows, segment_seconds=12, n_repeats=2)
    assert {view_area for _, _, view_area in detector.views_} == {"frame", area}
    assert metrics["segment_f1"] > 0.95


def test_train_learns_transitions_only_if_they_help():
    def shift_rows(index, rows, points, rng):
        shift_by_index([0, 1, 2, 1][index], rows, points, rng)

    # The context is far shorter than these segments, so only the transitions tell "b" from "d".
    detector, _, metrics = train_and_count("abcd", shift_rows, segment_seconds=60, n_repeats=2, n_recordings=3)
    assert metrics["frame_accuracy"] > 0.9
    assert detector.transitions_[1, 2] < detector.transitions_[1, 4]
    assert train_and_count(["a", None], shift_by_index)[0].transitions_ is None


def test_probabilities_are_calibrated_on_new_recordings():
    def shift_rows(index, rows, points, rng):
        rows[:, index] += 0.25 * (index < 2)

    labels = ["a", "b", None]
    _, recordings, _ = train_and_count(labels, shift_rows, n_recordings=12)
    clips = make_sequence_clips(labels, shift_rows, seed=1, n_recordings=12)
    probabilities = np.concatenate([recording.probabilities.values[:, 0] for recording in recordings])
    is_active = np.concatenate(
        [
            make_interval_mask(group_intervals(spans)["a"], recording.probabilities.times)
            for spans, recording in zip(clips.spans, recordings, strict=True)
        ]
    )
    for low, high in [(0, 0.1), (0.1, 0.4), (0.4, 0.7), (0.7, 1.1)]:
        is_inside = (probabilities >= low) & (probabilities < high)
        assert is_inside.sum() > 100
        assert is_active[is_inside].mean() == pytest.approx(probabilities[is_inside].mean(), abs=0.12)


def test_detect_threshold_and_min_duration_select_segments(model):
    clips = make_timed_clips(n_recordings=1, seed=1)

    def detect_segments(**options):
        return dhbow.detect(model, clips, **options)[0].segments

    seconds = [
        sum(end - start for start, end, _, _ in detect_segments(threshold=value)) for value in (0.01, 0.5, 0.99, 1)
    ]
    assert seconds[0] > seconds[1] > seconds[2] >= seconds[3] == 0
    segments = detect_segments()
    assert all(0.5 < segment.score <= 1 for segment in segments)
    assert (
        detect_segments(min_duration=7)
        == [segment for segment in segments if segment.end - segment.start >= 7]
        != segments
    )


def test_train_does_not_depend_on_labels_in_unknown_time():
    clips = make_timed_clips()
    detectors = []
    for hidden_spans in ([], [(150, 160, "a"), (200, 230, "b")]):
        spans = [
            [*(span for span in spans if span.start < 140), (60, 66, "b"), (140, DURATION, None), *hidden_spans]
            for spans in clips.spans
        ]
        model = dhbow.train(replace_metadata(clips, spans=spans), dhbow.BoW(16, random_state=0))
        detectors.append(model["detector"])
    np.testing.assert_equal(*map(vars, detectors))
    scores, _ = count_detections(clips, dhbow.detect(model, clips)).compute_class_scores()
    assert scores["segment_recall"] == 1


def test_evaluate_excludes_unknown_time_and_entirely_unknown_recordings():
    clips = make_timed_clips()
    spans = [[*(span for span in spans if span.end < 120), (120, DURATION, None)] for spans in clips.spans[:3]]
    report = dhbow.evaluate(replace_metadata(clips, spans=[*spans, [(0, DURATION, None)]]), dhbow.BoW(16))
    assert (report["clips"], report["unlabelled_clips"]) == (3, 1)
    (result,) = report["results"]
    assert (result["mean"], result["metrics"]["false_alarms_per_hour"]) == (1, 0)
    assert sum(seconds for _, _, seconds in result["confusion_seconds"]) == pytest.approx(360)
    assert [timeline["unknown"] for timeline in result["timelines"]] == [[[120, DURATION]]] * 3


def test_train_averages_bounded_samples_that_keep_the_rare_class(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_SAMPLE_STEPS", 600)
    samples = []
    original_draw = sampling.WindowSampler.draw_sample

    def record_sample(*arguments):
        samples.append(original_draw(*arguments))
        return samples[-1]

    monkeypatch.setattr(sampling.WindowSampler, "draw_sample", record_sample)
    model = dhbow.train(make_timed_clips(n_recordings=16), dhbow.BoW(16, random_state=0))
    assert len(samples) > 2
    assert all(len(sample.vectors) <= 700 and sample.label_indicator.any(axis=0).all() for sample in samples)
    assert samples[0].weights.sum() == pytest.approx(16 * DURATION / 2, rel=0.15)
    clips = make_timed_clips(seed=1)
    assert count_detections(clips, dhbow.detect(model, clips)).compute_metrics()["segment_f1"] > 0.95


def test_train_weights_the_descriptor_set_that_has_the_signal(rng):
    def add_noise_set(clips):
        noise = Collection.from_arrays(
            [rng.standard_normal(rows.shape, np.float32) for rows in clips],
            positions=[clips.positions(index) for index in range(len(clips))],
        )
        return Collection.from_sets({"noise": noise, "signal": clips})

    encoder = dhbow.PerSet({"noise": dhbow.BoW(16, random_state=0), "signal": dhbow.VLAD(1, random_state=0)})
    model = dhbow.train(add_noise_set(make_timed_clips()), encoder)
    clips = add_noise_set(make_timed_clips(seed=1))
    assert count_detections(clips, dhbow.detect(model, clips)).compute_metrics()["segment_f1"] > 0.95


def test_train_assigns_each_descriptor_once(monkeypatch):
    clips = make_timed_clips()
    row_counts = []
    original_search = ExactSearchIndex.search

    def record_search(self, rows, *args):
        row_counts.append(len(rows))
        return original_search(self, rows, *args)

    monkeypatch.setattr(ExactSearchIndex, "search", record_search)
    dhbow.train(clips, dhbow.BoW(codebooks=clips[0][:900:50]))
    assert sum(row_counts) == clips.n_rows


def test_evaluate_holds_out_entire_recordings_and_ignores_unlabeled_ones(monkeypatch):
    clips = make_timed_clips(n_recordings=5)
    clips = replace_metadata(clips, spans=[*clips.spans[:4], None], groups=list("ppqrs"))
    training_names = []
    original_fit = dhbow.BoW.fit_collection

    def record_fit(self, training_clips):
        training_names.append("".join(training_clips.names))
        return original_fit(self, training_clips)

    monkeypatch.setattr(dhbow.BoW, "fit_collection", record_fit)
    report = dhbow.evaluate(clips, dhbow.BoW(16), window=3)
    assert sorted(training_names) == ["012", "013", "23"]
    assert report["unlabelled_clips"] == 1
    (result,) = report["results"]
    assert result["metric"] == "segment_f1"
    assert result["mean"] > 0.9
    assert [(scores["group"], scores["recordings"]) for scores in result["per_group"]] == [("p", 2), ("q", 1), ("r", 1)]


def test_make_trial_groups_recordings_by_name_and_ignores_their_clip_labels():
    clips = make_timed_clips()
    fields = {"spans": clips.spans, "groups": ["p", "p", None, None]}
    plan = dhbow.make_trial(replace_metadata(clips, **fields), n_folds=2)
    assert plan.groups == ("p", "p", "2", "3")
    assert plan.clips.spans == clips.spans
    assert not any(plan.clips.label_sets)
    labeled_plan = dhbow.make_trial(replace_metadata(clips, labels=list("xxxy"), **fields), n_folds=2)
    np.testing.assert_equal(labeled_plan.splits, plan.splits)
    with pytest.raises(InputError, match="computed from segments"):
        plan.score(dhbow.LinearSVM(), np.ones((2, 1)), plan.splits[0])


@pytest.mark.parametrize("options", [{"protocol": "kth"}, {"lists": "lists"}, {"metric": "accuracy"}])
def test_make_trial_rejects_clip_level_options_for_timed_labels(options):
    (name,) = options
    with pytest.raises(InputError, match=f"`{name}.* does not apply to timed labels"):
        dhbow.make_trial(make_timed_clips(n_recordings=2), **options)


def test_train_accepts_one_recording_of_one_class():
    clips = make_timed_clips(n_recordings=1)
    spans = [span for span in clips.spans[0] if span.label == "a"]
    model = dhbow.train(replace_metadata(clips, spans=[spans]), dhbow.BoW(16, random_state=0))
    test_clips = make_timed_clips(n_recordings=1, seed=3)
    scores, _ = count_detections(test_clips, dhbow.detect(model, test_clips)).compute_class_scores()
    assert scores["segment_recall"] == 1
    assert scores["precision"] > 0.85


def test_training_rejects_invalid_detection_requests(clips):
    timed_clips = make_timed_clips(n_recordings=1)
    with pytest.raises(InputError, match="only background or unknown time"):
        dhbow.train(replace_metadata(timed_clips, spans=[[(5, 9, "a"), (0, 20, None)]]), dhbow.BoW(4))
    with pytest.raises(InputError, match=r"require the linear SVM.*ChiSquareSVM"):
        dhbow.train(timed_clips, make_pipeline(dhbow.BoW(4), dhbow.ChiSquareSVM()))
    with pytest.raises(InputError, match="`window=-1` must be a number > 0 and <= 600"):
        dhbow.train(timed_clips, dhbow.BoW(4), window=-1)
    with pytest.raises(InputError, match="`window=2` applies only to timed labels"):
        dhbow.train(clips, dhbow.BoW(4), window=2)
    with pytest.raises(InputError, match=r"labeled 'rest'.*`keep_still=True`"):
        dhbow.train(replace_metadata(timed_clips, spans=[[(105, 115, "rest")]]), dhbow.BoW(4))
    with pytest.raises(InputError, match="one group"):
        dhbow.evaluate(timed_clips, dhbow.BoW(4))
    with pytest.raises(InputError, match=r"Call dhbow\.train"):
        dhbow.Detector().fit(np.ones((2, 4)), ["a", "b"])


def test_inference_rejects_mismatched_models_and_recordings(model, clips):
    timed_clips = make_timed_clips(n_recordings=1)
    with pytest.raises(InputError, match="Use detect"):
        dhbow.predict(model, timed_clips)
    with pytest.raises(InputError, match="Use predict"):
        dhbow.detect(dhbow.train(clips, dhbow.BoW(4)), clips)
    for name, value in {"threshold": 1.5, "min_duration": -1}.items():
        with pytest.raises(InputError, match=f"`{name}={value}` must be"):
            dhbow.detect(model, timed_clips, **{name: value})
    with pytest.raises(InputError, match="no duration"):
        dhbow.detect(model, Collection.from_arrays(timed_clips))
    wider_clips = Collection.from_arrays([np.ones((9, 5))], positions=[np.ones((9, 2))], durations=[1])
    with pytest.raises(InputError, match="width 5"):
        dhbow.detect(model, wider_clips)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [("ppqr", [[0], [0], [1], [2]]), ("ppqq", [[0], [1], [2], [3]]), ("pq", [[0, 1, 2, 3, 4, 5]] * 2)],
)
def test_training_folds_are_groups_or_else_recordings_or_else_intervals(groups, expected):
    clips = make_timed_clips(n_recordings=len(groups))
    labels = TrainingLabels(replace_metadata(clips, spans=clips.spans, groups=list(groups)), window=None)
    assert [np.unique(recording.fold_indices).tolist() for recording in labels.recordings] == expected
