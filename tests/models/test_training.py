"""Tests of `train` with clip-level labels."""

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline

import dhbow
from dhbow import BoW, ChiSquareSVM, Collection, InputError, LinearSVM
from dhbow.models import fitting


@pytest.mark.parametrize("svm_class", [LinearSVM, ChiSquareSVM])
def test_train_ignores_empty_clip(clips, svm_class):
    model = make_pipeline(BoW(codebooks=clips[0][:20]), svm_class())
    clips_with_empty_clip = Collection.from_arrays([*clips, None], labels=[*clips.labels, "a"])
    expected = dhbow.train(clips, model).decision_function(clips)
    np.testing.assert_array_equal(dhbow.train(clips_with_empty_clip, model).decision_function(clips), expected)


def test_linear_svm_learns_class_of_zero_vectors():
    svm = LinearSVM().fit([[1, 0], [2, 0], [0, 0]], ["a", "a", "b"])
    assert svm.predict([[1, 0], [0, 0]]).tolist() == ["a", "b"]


def test_train_passes_c_to_added_svm(clips):
    assert dhbow.train(clips, BoW(4))["classifier"].C == 100
    assert dhbow.train(clips, BoW(4), C=2)["classifier"].C == 2
    assert dhbow.train(clips, make_pipeline(BoW(4), LinearSVM(3)))["classifier"].C == 3


def test_train_rejects_invalid_or_ineffective_c(clips):
    with pytest.raises(InputError, match="`C=0` must be a number > 0"):
        dhbow.train(clips, BoW(4), C=0)
    with pytest.raises(InputError, match="`C=2` has no effect, because the Pipeline already ends with an SVM"):
        dhbow.train(clips, make_pipeline(BoW(4), LinearSVM()), C=2)
    with pytest.raises(InputError, match=r"`C=2` has no effect.*at least two classes"):
        dhbow.train(Collection.from_arrays(clips), BoW(4), C=2)


def test_train_batches_encoder_without_size_estimate(clips, monkeypatch):
    encoder = dhbow.VLAD(2, random_state=0)
    expected = dhbow.train(clips, encoder)["classifier"].coef_
    monkeypatch.setattr(fitting, "estimate_clip_features", lambda encoder, clips: 0)
    monkeypatch.setattr(fitting, "_BATCH_INPUT_VALUES", 10_000)
    np.testing.assert_allclose(dhbow.train(clips, encoder)["classifier"].coef_, expected, atol=1e-4)
