"""`PerSet`, and the selection of its weights."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import issparse
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import dhbow
from dhbow import VLAD, BoW, Collection, InputError, PerSet
from dhbow.models import fitting
from dhbow.models.set_weights import assign_folds, compute_held_out_scores


def make_set(rng, sizes, n_dims):
    arrays = [rng.random((size, n_dims), np.float32) for size in sizes]
    return Collection.from_arrays(arrays, positions=[rng.random((size, 3)) for size in sizes])


def make_encoder(**params):
    appearance = make_pipeline(dhbow.DescriptorPCA(2), VLAD(3, random_state=0))
    return PerSet({"motion": BoW(5, pyramid=True, random_state=0), "appearance": appearance}, **params)


@pytest.fixture(scope="module")
def two_sets():
    rng = np.random.default_rng(0)
    return Collection.from_sets(
        {"appearance": make_set(rng, [9, 30, 0, 0], 3), "motion": make_set(rng, [70, 0, 20, 0], 8)}
    )


@pytest.fixture(scope="module")
def encoder(two_sets):
    return make_encoder(weights={"motion": 3, "appearance": 1}).fit(two_sets)


def encode_separately(encoder, clips):
    motion, appearance = (model.transform(clips.select_set(name)) for name, model in encoder.encoders_.items())
    return np.hstack([motion * (0.75 / 6) ** 0.5, appearance * 0.25**0.5])


@given(st.lists(st.tuples(*[st.sampled_from([0, 0, 1, 7, 60])] * 2), min_size=1, max_size=12), st.integers(2, 40))
def test_per_set_equals_separate_encoders_for_any_blocks(encoder, sizes, block_size):
    rng = np.random.default_rng(0)
    motion_sizes, appearance_sizes = zip(*sizes, strict=True)
    clips = Collection.from_sets(
        {"motion": make_set(rng, motion_sizes, 8), "appearance": make_set(rng, appearance_sizes, 3)}
    )
    expected = encode_separately(encoder, clips)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("dhbow.encoders.block_plan.get_block_size", lambda n_dims: block_size)
        monkeypatch.setattr("dhbow.encoders.blocks._MAX_GROUP_CLIPS", 5)
        np.testing.assert_allclose(encoder.transform(clips), expected, atol=1e-6)


@pytest.mark.parametrize("extension", ["zarr", "parquet"])
def test_per_set_gives_the_same_vectors_in_every_form(encoder, two_sets, tmp_path, extension):
    expected = encoder.transform(two_sets)
    assert np.square(expected[0]).sum() == pytest.approx(1)
    stored_clips = two_sets.save(tmp_path / "store")
    dhbow.save_model(encoder, tmp_path / "model")
    loaded_encoder = dhbow.load_model(tmp_path / "model")
    np.testing.assert_array_equal(loaded_encoder.transform_lazy(stored_clips).compute(), expected)
    loaded_encoder.transform_to(stored_clips, tmp_path / f"vectors.{extension}")
    np.testing.assert_array_equal(dhbow.load_vectors(tmp_path / f"vectors.{extension}")[0], expected)
    assert dhbow.search(encoder, tmp_path / f"vectors.{extension}", "0") == dhbow.search(encoder, stored_clips, "0")
    assert not encoder.transform([None]).any()


def test_per_set_rejects_other_sets(encoder, two_sets):
    motion = two_sets.select_set("motion")
    with pytest.raises(InputError, match=r"requires the descriptor sets \['motion', 'appearance'\]"):
        encoder.transform(motion)
    with pytest.raises(InputError, match="has width 8"):
        encoder.transform(Collection.from_sets({"motion": motion, "appearance": motion}))
    with pytest.raises(InputError, match=r"set 'motion': .*n_words=500"):
        PerSet({"motion": BoW(500)}).fit(two_sets)
    for weights in ({"motion": 1}, {"motion": 1, "appearance": 0}):
        with pytest.raises(InputError, match="weights"):
            make_encoder(weights=weights).fit(two_sets)


def test_compute_held_out_scores_equals_refitting(rng):
    vectors = rng.standard_normal((30, 50))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    targets = rng.random((30, 3))
    fold_indices = rng.integers(0, 4, 30)
    scores = compute_held_out_scores(7 * vectors @ vectors.T, targets, fold_indices)
    features = np.column_stack([vectors, np.ones(30)])
    for is_held_out in fold_indices == np.arange(4)[:, None]:
        ridge = Ridge(0.01, fit_intercept=False).fit(features[~is_held_out], targets[~is_held_out])
        np.testing.assert_allclose(scores[is_held_out], ridge.predict(features[is_held_out]), atol=1e-9)


def test_assign_folds_keeps_groups_or_neighbors_together():
    label_sets = [("a",), ("b",)] * 10
    assert assign_folds(label_sets, [*"xyzx"] * 5).tolist() == [0, 1, 2, 0] * 5
    assert assign_folds(label_sets, [None, *"xyz"] * 5).tolist() == np.repeat(range(5), 4).tolist()


def make_scene_clips():
    """Synthetic: "motion" weakly indicates the class, and "scene" identifies the group, which has one class."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), 3)
    labels = groups % 3
    motion = [rng.standard_normal((100, 4)) + 0.25 * np.eye(4)[label] for label in labels]
    scenes = rng.standard_normal((60, 20, 12))
    scene = [scenes[group] + rng.standard_normal((20, 12)) / 10 for group in groups]
    motion_clips = Collection.from_arrays(motion, labels=labels, groups=groups)
    return Collection.from_sets({"motion": motion_clips, "scene": Collection.from_arrays(scene)})


@pytest.mark.parametrize("storage", ["dense", "sparse", "disk"])
def test_train_reduces_the_weight_of_a_set_that_does_not_generalize(monkeypatch, storage):
    if storage == "disk":
        monkeypatch.setattr(fitting, "_MAX_IN_MEMORY_BYTES", 0)
    clips = make_scene_clips()
    encoders = {"motion": BoW(8, sparse_output=storage == "sparse", random_state=0), "scene": VLAD(4, random_state=0)}
    model = dhbow.train(clips, make_pipeline(PerSet(encoders), dhbow.LinearSVM(loss="squared")))
    weights = model["encoder"].weights_
    assert weights["scene"] < 0.3
    assert issparse(model["encoder"].transform(clips)) == (storage == "sparse")
    fixed_model = dhbow.train(clips, make_pipeline(PerSet(encoders, weights), dhbow.LinearSVM(loss="squared")))
    np.testing.assert_allclose(model.decision_function(clips), fixed_model.decision_function(clips), atol=1e-3)


def test_evaluate_selects_weights_on_training_clips_with_the_protocol_groups(monkeypatch):
    clips = make_scene_clips()
    names = [f"clip{index}_group{group}" for index, group in enumerate(clips.groups)]
    sets = {
        name: Collection.from_arrays(clips.select_set(name), names=names, labels=clips.labels)
        for name in clips.descriptor_sets
    }
    group_counts = []
    tune_set_weights = fitting.tune_set_weights

    def count_groups(encoder, vectors, label_sets, groups):
        group_counts.append((len(vectors), len(set(groups))))
        return tune_set_weights(encoder, vectors, label_sets, groups)

    monkeypatch.setattr(fitting, "tune_set_weights", count_groups)
    encoder = PerSet({"motion": BoW(8), "scene": VLAD(4)})
    report = dhbow.evaluate(Collection.from_sets(sets), encoder, group_pattern=r"group\d+", n_folds=2)
    assert group_counts == [(90, 30), (90, 30)]
    assert report["results"][0]["encoder"] == "bow+vlad"
    assert "random_state=0" in report["results"][0]["model"]
