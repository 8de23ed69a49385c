"""Files that previous releases wrote from synthetic data still load, and give their recorded outputs."""

import json
import re
import shutil
import zipfile

import numpy as np
import pytest
from scipy.sparse import csr_array

import dhbow
from dhbow.persistence.stored_keys import STORED_KEYS
from dhbow.registry import MODEL_COMPONENTS
from tests.persistence.write_release_fixtures import RELEASED, compute_output, describe_store, write_videos
from tests.support.factories import make_timed_clips


def test_release_0_1_0_store_and_model_load(tmp_path, videos):
    shutil.unpack_archive(RELEASED / "0.1.0-store.zip", tmp_path / "store")
    clips = dhbow.open_collection(tmp_path / "store")
    model = dhbow.load_model(RELEASED / "0.1.0.model")
    assert clips.sizes.tolist() == [4, 0, 4]
    assert clips.labels.tolist() == ["bow", "bow", "walk"]
    assert clips.groups.tolist() == [1, 1, 2]
    assert clips.save(tmp_path / "copy").hashes[2] == "af3708443738cdf7265c4174c4977836"
    predictions = dhbow.predict(model, clips)
    assert [prediction.label for prediction in predictions] == ["bow", None, "walk"]
    assert [predictions[0].score, predictions[2].score] == pytest.approx([0.335685, 0.872944], abs=1e-5)

    # The training videos lie on the SVM's margins. The tolerance allows for optical flow that differs between CPUs.
    predictions = [prediction for prediction in dhbow.predict(model, videos) if "actor2" not in prediction.clip]
    assert [prediction.label for prediction in predictions] == ["bow", "bow", "walk", "walk"]
    assert [prediction.score for prediction in predictions] == pytest.approx([1] * 4, abs=0.1)


def test_release_0_2_0_model_loads(clips):
    """The model joins soft HBoW and per-channel Fisher vectors, with whitening, mirroring and the pyramid."""
    scores = dhbow.load_model(RELEASED / "0.2.0.model").decision_function(clips[[0, 15, 35]])
    assert scores[:, 0] == pytest.approx([-0.3961, -1.01063, -0.99387], abs=1e-4)


def test_release_0_3_0_timed_store_detector_and_sparse_vectors_load(tmp_path):
    """The detector joins all tree encoders."""
    shutil.unpack_archive(RELEASED / "0.3.0.zip", tmp_path)
    clips = dhbow.open_collection(tmp_path / "store")
    model = dhbow.load_model(tmp_path / "detector.model")
    assert dhbow.verify(tmp_path / "store") == []
    assert clips.splits.tolist() == ["train", "train", "test"]
    assert clips.spans[2] == ((4, 8, "b"), (12, 16, "a"), (16, 20, "b"), (20, 24, "a"))
    segments = dhbow.detect(model, clips)[2].segments
    assert [segment[:3] for segment in segments] == [
        (3.75, 7.75, "b"),
        (11.75, 16.75, "a"),
        (16.75, 19.75, "b"),
        (19.75, 23.75, "a"),
    ]
    assert [segment.score for segment in segments] == pytest.approx([4.2198, 2.3806, 3.0559, 3.1753], abs=1e-3)
    vectors, names = dhbow.load_vectors(tmp_path / "vectors")
    assert names == ["0", "1", "2"]
    assert vectors.toarray() == pytest.approx(model[0].transform(clips).toarray(), abs=1e-5)


def test_release_0_9_0_model_of_two_sets_loads(clips):
    narrow_clips = dhbow.Collection.from_arrays([rows[:, :5] for rows in clips], names=clips.names)
    sets = dhbow.Collection.from_sets({"wide": clips, "narrow": narrow_clips})
    scores = dhbow.load_model(RELEASED / "0.9.0.model").decision_function(sets[[0, 15, 35]])
    assert scores[:, 0] == pytest.approx([0.9981, -1.0302, -1.03152], abs=1e-4)


def test_release_0_10_0_detector_with_context_and_probabilities_loads():
    (recording,) = dhbow.detect(dhbow.load_model(RELEASED / "0.10.0.model"), make_timed_clips(n_recordings=1))
    assert [segment[:3] for segment in recording.segments[:2]] == [(0, 9.75, "d"), (9.75, 19.25, "a")]
    assert recording.probabilities.values[20] == pytest.approx([0.940664, 0.001139, 0.003607, 0.054589], abs=1e-4)


@pytest.fixture
def release(tmp_path):
    """Return a directory with everything that `write_release_fixtures` wrote under 0.4.0."""
    shutil.unpack_archive(RELEASED / "0.4.0.zip", tmp_path / "release")
    return tmp_path / "release"


def test_release_fixtures_contain_every_savable_class(release):
    paths = [*release.glob("*.model"), RELEASED / "0.9.0.model"]
    descriptions = "".join(zipfile.ZipFile(path).read("model.json").decode() for path in paths)
    expected_names = {*STORED_KEYS, *MODEL_COMPONENTS.list_names()} - {"Tree"}  # a tree is stored without a class name
    assert set(re.findall(r'"class": "(\w+)"', descriptions)) == expected_names


def test_released_models_give_their_recorded_outputs(release):
    expected_outputs = np.load(release / "expected.npz")
    assert len(expected_outputs) == 22
    for name, expected in expected_outputs.items():
        store = release / (f"{name}.zarr" if name in ("dense", "stip", "trajectories") else "clips.zarr")
        output = compute_output(dhbow.load_model(release / f"{name}.model"), dhbow.open_collection(store))
        np.testing.assert_allclose(output, expected, rtol=1e-4, atol=1e-5, err_msg=name)


def test_released_stores_open_with_all_metadata_and_rows(release):
    expected_stores = json.loads((release / "expected.json").read_text())["stores"]
    assert len(expected_stores) == 6
    for name, expected in expected_stores.items():
        assert describe_store(dhbow.open_collection(release / f"{name}.zarr")) == expected
        assert dhbow.verify(release / f"{name}.zarr") == []


def test_released_detector_gives_its_recorded_segments(release):
    expected = json.loads((release / "expected.json").read_text())["segments"]
    recordings = dhbow.detect(dhbow.load_model(release / "detector.model"), release / "recordings.zarr")
    assert [[list(segment) for segment in recording.segments] for recording in recordings] == [
        [[start, end, label, pytest.approx(score, abs=1e-4)] for start, end, label, score in segments]
        for segments in expected
    ]
    assert recordings[0].probabilities is None
    with pytest.raises(dhbow.InputError, match="from a release that gave none"):
        dhbow.detect(dhbow.load_model(release / "detector.model"), release / "recordings.zarr", threshold=0.5)


@pytest.mark.parametrize("name", ["bow", "bow-sparse"])
def test_released_vectors_load(release, name):
    vectors, names = dhbow.load_vectors(release / f"{name}-vectors.zarr")
    np.testing.assert_array_equal(csr_array(vectors).toarray(), np.load(release / "expected.npz")[name])
    assert names == [f"clip{index}" for index in range(12)]
    assert dhbow.verify(release / f"{name}-vectors.zarr") == []


@pytest.mark.parametrize("name", ["dense", "stip", "trajectories"])
def test_released_models_extract_videos_as_they_were_trained(release, name):
    write_videos(release / "videos")
    predictions = dhbow.predict(dhbow.load_model(release / f"{name}.model"), release / "videos")
    assert [prediction.label for prediction in predictions] == ["bow", "walk"]
