"""Export of vectors for other programs, and the resource checks that precede encoding."""

import json

import numpy as np
import pytest
from scipy.sparse import load_npz
from sklearn.datasets import load_svmlight_file

import dhbow
from dhbow import Collection, InputError, OutputExistsError
from dhbow.encoders.base import Encoder
from dhbow.encoders.pipeline_utils import estimate_dense_features
from dhbow.filesystem import preflight
from dhbow.persistence import vector_parts
from tests.encoders.helpers import set_block_size


@pytest.mark.parametrize("is_sparse", [False, True])
def test_transform_to_exports_vectors_with_names_and_labels(clips, tmp_path, monkeypatch, is_sparse):
    set_block_size(monkeypatch, 600)
    monkeypatch.setattr(vector_parts, "_MAX_DENSE_VALUES", 100)
    names = ["=é #1: <b>\n", "empty", *clips.names[2:]]
    labels = [("c", "a"), None, *clips.labels[2:]]
    named_clips = Collection.from_arrays([clips[0], None, *clips[2:]], names=names, labels=labels)
    encoder = dhbow.BoW(40, random_state=0).fit(clips)
    expected = encoder.transform(named_clips)
    encoder.set_params(sparse_output=is_sparse)
    for extension in ("npy", "npz", "libsvm"):
        path = tmp_path / f"out.{extension}"
        encoder.transform_to(named_clips, path)
        with pytest.raises(OutputExistsError, match="`overwrite=True`"):
            encoder.transform_to(named_clips, path)
        encoder.transform_to(named_clips, path, overwrite=True)
        user_path = tmp_path / f"user.{extension}"
        user_path.write_text("user data")
        with pytest.raises(OutputExistsError, match="never replaced"):
            encoder.transform_to(named_clips, user_path, overwrite=True)

    npz_arrays = np.load(tmp_path / "out.npz")
    npz_vectors = load_npz(tmp_path / "out.npz").toarray() if is_sparse else npz_arrays["vectors"]
    libsvm_vectors, libsvm_labels = load_svmlight_file(
        tmp_path / "out.libsvm", n_features=40, multilabel=True, zero_based=False
    )
    for vectors in (np.load(tmp_path / "out.npy"), npz_vectors, libsvm_vectors.toarray()):
        np.testing.assert_array_equal(vectors.astype(np.float32), expected)
    npy_metadata = json.loads((tmp_path / "out.npy.json").read_text())
    libsvm_metadata = json.loads((tmp_path / "out.libsvm.json").read_text())
    assert npz_arrays["names"].tolist() == npy_metadata["names"] == libsvm_metadata["names"] == names
    assert libsvm_labels[:3] == [(1, 3), (0,), (1,)]
    assert libsvm_metadata["classes"] == list("abc")
    assert npz_arrays["labels"][0] == "c;a"
    assert len(list(tmp_path.iterdir())) == 8


@pytest.mark.parametrize("encoder_name", ["hbow", "fast-bow+vlad", "fisher"])
def test_train_and_evaluate_check_memory_before_fitting(clips, encoder_name, monkeypatch):
    channel_clips = Collection.from_arrays(
        clips, labels=clips.labels, groups=clips.groups, channels={"a": (0, 5), "b": (5, 12)}
    )
    for training_clips, options in [(clips, {}), (channel_clips, {"channels": "all", "pca": "half"})]:
        model = dhbow.make_model(training_clips, encoder_name, n_words=3, **options)
        estimate = estimate_dense_features(model, training_clips.schema)
        assert estimate == model[0].fit_transform(training_clips).shape[1]
    monkeypatch.setattr(preflight, "_MAX_UNCHECKED_MEMORY_BYTES", 0)
    monkeypatch.setattr("distributed.system.memory_limit", lambda: 1000)
    monkeypatch.setattr(Encoder, "fit", None)
    for run_job in (dhbow.train, dhbow.evaluate):
        with pytest.raises(InputError, match=r"36 vectors of \d+ .* of memory"):
            run_job(channel_clips, model)


def test_transform_to_checks_disk_space_before_writing(clips, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "get_free_bytes", lambda _: 500)
    for name in ("out.npy", "out.npz"):
        with pytest.raises(dhbow.StorageError, match="disk space"):
            dhbow.BoW(4).fit(clips).transform_to(clips, tmp_path / name)
    assert list(tmp_path.iterdir()) == []
