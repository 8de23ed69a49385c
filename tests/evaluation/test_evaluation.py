"""Tests of `make_splits` and `evaluate`."""

import json

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline

import dhbow
from dhbow import BoW, Collection, HBoW, InputError, LinearSVM
from dhbow.encoders.base import Encoder
from dhbow.evaluation import runner
from dhbow.evaluation.protocols import make_splits
from dhbow.registry import ENCODERS, Registry


class FixedWords(Encoder):
    """A custom encoder that has no `n_words`, `codebooks` or `random_state`, and parameters that are not JSON."""

    def __init__(self, words, n_neighbors):
        self.words = words
        self.n_neighbors = n_neighbors

    def fit_collection(self, clips):
        self.encoder_ = BoW(codebooks=self.words, n_neighbors=self.n_neighbors).fit(clips)

    def make_aggregations(self, n_rows):
        return self.encoder_.make_aggregations(n_rows)


def test_ucf101_split_n_tests_groups_7n_minus_6_to_7n():
    clips = Collection.from_arrays([None] * 25, names=[f"Ab/v_Ab_g{group:02}_c01.avi" for group in range(1, 26)])
    for number, split in enumerate(make_splits(clips, "ucf101", clips.groups, 5), 1):
        assert (split.test + 1).tolist() == list(range(7 * number - 6, 7 * number + 1))
        assert sorted([*split.train, *split.test]) == list(range(25))


def test_ucf101_splits_equal_official_lists(real_data):
    def read_names(file_name):
        lines = (real_data / "splits/ucf101" / file_name).read_text().splitlines()
        return {line.split()[0] for line in lines if line}

    names = sorted(read_names("trainlist01.txt") | read_names("testlist01.txt"))
    clips = Collection.from_arrays([None] * len(names), names=names)
    for number, split in enumerate(make_splits(clips, "ucf101", clips.groups, 5), 1):
        assert set(clips.names[split.test]) == read_names(f"testlist0{number}.txt")
        assert set(clips.names[split.train]) == read_names(f"trainlist0{number}.txt")


@pytest.mark.parametrize("n_folds", [2, 4, 6, 50])
def test_group_folds_divide_no_group_and_test_each_clip_once(clips, n_folds):
    splits = make_splits(clips, "groups", clips.groups.tolist(), n_folds)
    assert len(splits) == min(n_folds, 6)
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(36))
    for split in splits:
        assert set(clips.groups[split.train]).isdisjoint(clips.groups[split.test])


def test_group_folds_keep_duplicate_clips_in_one_fold():
    clips = Collection.from_arrays([[[1]], [[2]], [[1]], [[3]], None, None], labels="ababab")
    test_sets = {tuple(split.test) for split in make_splits(clips, "groups", range(6), 10)}
    assert test_sets == {(0, 2), (1,), (3,), (4,), (5,)}


def test_evaluate_fits_nothing_on_test_clips(clips, monkeypatch):
    encoder_training_groups = []
    svm_training_sizes = []
    original_encoder_fit = HBoW.fit_collection
    original_svm_fit = LinearSVM.fit

    def record_encoder_fit(self, training_clips):
        encoder_training_groups.append(set(training_clips.groups))
        return original_encoder_fit(self, training_clips)

    def record_svm_fit(self, X, y):
        svm_training_sizes.append(len(X))
        return original_svm_fit(self, X, y)

    monkeypatch.setattr(HBoW, "fit_collection", record_encoder_fit)
    monkeypatch.setattr(LinearSVM, "fit", record_svm_fit)
    report = dhbow.evaluate(clips, HBoW(12, 2))
    assert encoder_training_groups == [{8, 9, 15, 16}, {1, 2, 15, 16}, {1, 2, 8, 9}]
    assert svm_training_sizes == [24] * 3
    assert report["protocol"] == "ucf101"
    (result,) = report["results"]
    assert result["metric"] == "accuracy"
    assert result["mean"] == 1


def test_evaluate_scores_shuffled_labels_near_chance(clips, rng):
    labels = [None, *rng.permutation(clips.labels)[1:]]
    shuffled_clips = Collection.from_arrays(clips, labels=labels, groups=clips.groups)
    report = dhbow.evaluate(shuffled_clips, {"one": BoW(30), "two": HBoW(30, 2)}, n_folds=3, seed=4, repeats=2)
    assert report["protocol"] == "groups"
    assert report["clips"] == 35
    assert report["unlabelled_clips"] == 1
    for result, n_features in zip(report["results"], (30, 60), strict=True):
        assert result["mean"] < 0.6
        assert [summary["seed"] for summary in result["runs"]] == [4, 4, 4, 5, 5, 5]
        assert {summary["n_features"] for summary in result["runs"]} == {n_features}


def test_evaluate_scores_multiple_labels_by_average_precision(clips):
    labels = [label if label == "c" else (label, "not c") for label in clips.labels]
    (result,) = dhbow.evaluate(Collection.from_arrays(clips, labels=labels, groups=clips.groups), BoW(12))["results"]
    assert result["metric"] == "mean_average_precision"
    assert result["mean"] == pytest.approx(1)


def test_evaluate_rejects_invalid_requests(clips):
    ungrouped_clips = Collection.from_arrays(clips, labels=clips.labels)
    for invalid_clips, options, message in [
        (ungrouped_clips, {}, "Clip '0' has no group"),
        (ungrouped_clips, {"protocol": "ucf101"}, "requires clip names like v_Lunges_g01_c03, but got '0'"),
        (Collection.from_arrays(clips), {}, "No clip has a label"),
        (clips[clips.groups > 2], {}, "`protocol='ucf101'` gives no test clips for the split 'split 1'"),
        (clips, {"group_pattern": "v"}, "one group"),
        (clips[:12], {}, "two classes"),
    ]:
        with pytest.raises(InputError, match=message):
            dhbow.evaluate(invalid_clips, BoW(4), **options)
    with pytest.raises(InputError, match="`encoders` is empty"):
        dhbow.evaluate(clips, {})


def test_evaluate_accepts_c_only_if_a_model_has_no_svm(clips):
    pipeline = make_pipeline(BoW(4), LinearSVM(3))
    assert dhbow.evaluate(clips, BoW(4))["C"] == 100
    assert dhbow.evaluate(clips, pipeline)["C"] == 3
    with pytest.raises(InputError, match="`C=2` has no effect"):
        dhbow.evaluate(clips, pipeline, C=2)
    report = dhbow.evaluate(clips, {"pipeline": pipeline, "encoder": BoW(4)}, C=2)
    assert report["C"] is None
    assert [result["model"].split(" > ")[-1] for result in report["results"]] == [
        "LinearSVM(C=3, class_weight=None, loss='hinge')",
        "LinearSVM(C=2, class_weight=None, loss='hinge')",
    ]


def test_model_name_joins_registered_names():
    encoders = [ENCODERS.load_class(name)() for name in ("fast-hbow", "tree-bow", "fisher")]
    assert runner._make_model_name(dhbow.Joined(encoders)) == "fast-hbow+tree-bow+fisher"


@pytest.mark.parametrize(("registered_name", "expected_name"), [(None, "fixedwords"), ("fixed", "fixed")])
def test_evaluate_reports_custom_encoder(clips, tmp_path, monkeypatch, registered_name, expected_name):
    registry = Registry("encoder", None, {})
    if registered_name:
        registry.register(registered_name, FixedWords)
    monkeypatch.setattr(runner, "ENCODERS", registry)
    report = dhbow.evaluate(clips, FixedWords(clips[0][:5], np.int64(1)), out=tmp_path)
    (result,) = report["results"]
    assert result["encoder"] == expected_name
    assert result["settings"]["n_neighbors"] == 1
    assert result["settings"]["words"].startswith("<5 x 12 array")
    assert json.loads((tmp_path / "results.json").read_text())["results"] == [result]
