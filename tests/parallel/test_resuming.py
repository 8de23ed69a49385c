"""Interrupted jobs resume from their checkpoints, and dividing the work into batches does not change the result."""

import errno

import dask
import numpy as np
import pytest

import dhbow
from dhbow.codebooks.kmeans import streaming
from dhbow.encoders import blocks
from dhbow.filesystem.zarr_arrays import ChunkedArray
from dhbow.models import fitting
from tests.support.descriptor_files import read_directory_contents

INTERRUPTED_FIT_COUNT = 3


@pytest.fixture
def fitted_stages(monkeypatch):
    """Return a list that receives the stage of each k-means fit. The third fit is interrupted."""
    stages = []
    original_fit = dhbow.KMeans.fit_training_data

    def record_fit(self, training_data, stage, *arguments):
        stages.append(stage)
        if len(stages) == INTERRUPTED_FIT_COUNT:
            raise KeyboardInterrupt
        return original_fit(self, training_data, stage, *arguments)

    monkeypatch.setattr(dhbow.KMeans, "fit_training_data", record_fit)
    return stages


@pytest.mark.parametrize(("change", "n_refitted_levels"), [("nothing", 2), ("seed", 4), ("clips", 4), ("unseeded", 4)])
def test_train_reuses_levels_only_for_the_same_job(stored_clips, tmp_path, fitted_stages, change, n_refitted_levels):
    clips = stored_clips[:9]
    encoder = dhbow.HBoW(8, 4, random_state=None if change == "unseeded" else 0)
    with pytest.raises(KeyboardInterrupt), dhbow.resumable(tmp_path / "work"):
        dhbow.train(clips, encoder)
    if change == "clips":
        clips = stored_clips[1:10]
    if change == "seed":
        encoder.set_params(random_state=1)
    with dhbow.resumable(tmp_path / "work"):
        resumed_model = dhbow.train(clips, encoder)
    assert len(fitted_stages) == INTERRUPTED_FIT_COUNT + n_refitted_levels
    assert list(tmp_path.iterdir()) == []
    if change != "unseeded":
        np.testing.assert_array_equal(resumed_model[1].coef_, dhbow.train(clips, encoder)[1].coef_)


def test_resumable_rejects_a_directory_with_other_files(tmp_path):
    (tmp_path / "bracket.step").write_text("a drawing")
    with pytest.raises(dhbow.OutputExistsError, match=tmp_path.name), dhbow.resumable(tmp_path):
        pass
    assert (tmp_path / "bracket.step").read_text() == "a drawing"


def test_evaluate_reuses_folds_and_recomputes_a_corrupt_checkpoint(stored_clips, tmp_path, fitted_stages):
    def compute_confusion_matrix():
        return dhbow.evaluate(stored_clips[:12], dhbow.BoW(8))["results"][0]["confusion"]

    checkpoint_directory = tmp_path / "work"
    with pytest.raises(KeyboardInterrupt), dhbow.resumable(checkpoint_directory):
        compute_confusion_matrix()
    fold_key = next(checkpoint_directory.iterdir()).name.split("-")[0]
    for path in checkpoint_directory.glob(f"{fold_key}*"):
        path.write_bytes(path.read_bytes()[:-30])
    with dhbow.resumable(checkpoint_directory):
        resumed_matrix = compute_confusion_matrix()
    assert len(fitted_stages) == INTERRUPTED_FIT_COUNT + 3  # the corrupt fold, and the two unfinished ones
    assert resumed_matrix == compute_confusion_matrix()


@pytest.mark.parametrize("encoder", ["hbow", "fast-hbow+fisher"])
def test_transform_to_reuses_completed_chunks(stored_clips, tmp_path, monkeypatch, encoder):
    monkeypatch.setattr(blocks, "_MAX_GROUP_CLIPS", 2)
    model_path = tmp_path / "model"
    dhbow.save_model(
        dhbow.make_model(stored_clips, encoder, n_words=4, n_levels=2)[0].fit(stored_clips[:6]), model_path
    )
    written_indices = []
    original_write_chunk = ChunkedArray.write_chunk

    def fail_fourth_write(self, index, rows):
        written_indices.append(index)
        if len(written_indices) == 4:
            raise OSError(errno.ENOSPC, "No space left")
        original_write_chunk(self, index, rows)

    monkeypatch.setattr(ChunkedArray, "write_chunk", fail_fourth_write)
    with dask.config.set(scheduler="sync"), pytest.raises(OSError, match="No space"):
        dhbow.load_model(model_path).transform_to(stored_clips[:12], tmp_path / "resumed")
    with pytest.raises(dhbow.StorageError, match=r"unfinished|incomplete"):
        dhbow.load_vectors(tmp_path / "resumed")

    chunk_bytes = 2 * np.float32().nbytes * dhbow.load_model(model_path).n_features_out
    for name, n_missing_chunks in (("resumed", 3), ("uninterrupted", 6)):
        free_bytes = n_missing_chunks * chunk_bytes
        monkeypatch.setattr("dhbow.filesystem.preflight.get_free_bytes", lambda _, free_bytes=free_bytes: free_bytes)
        dhbow.load_model(model_path).transform_to(stored_clips[:12], tmp_path / name)
    assert sorted(written_indices[4:-6]) == [3, 4, 5]
    assert read_directory_contents(tmp_path / "resumed") == read_directory_contents(tmp_path / "uninterrupted")


@pytest.mark.parametrize("is_sparse", [False, True])
def test_train_is_independent_of_batching_and_spilling(stored_clips, monkeypatch, is_sparse):
    encoder = dhbow.BoW(32, sparse_output=is_sparse, random_state=0)
    unbatched_model = dhbow.train(stored_clips, encoder)
    monkeypatch.setattr(fitting, "_BATCH_INPUT_VALUES", 2**20)
    np.testing.assert_array_equal(dhbow.train(stored_clips, encoder)[1].coef_, unbatched_model[1].coef_)

    monkeypatch.setattr("dhbow.classifiers.block_solver._BLOCK_CLIPS", 10)
    monkeypatch.setattr("dhbow.classifiers.svm.MAX_EXACT_CLIPS", 0)
    block_solver_model = dhbow.train(stored_clips, encoder)
    monkeypatch.setattr(fitting, "_MAX_IN_MEMORY_BYTES", 0)
    if not is_sparse:
        monkeypatch.setattr(dhbow.LinearSVM, "fit", None)  # dense vectors must be read from disk instead
    np.testing.assert_array_equal(dhbow.train(stored_clips, encoder)[1].coef_, block_solver_model[1].coef_)
    assert block_solver_model.score(stored_clips, stored_clips.labels) == 1


@pytest.mark.parametrize("learning_rate", ["count", 0.002])
def test_kmeans_parallel_streams_match_the_inertia_of_one_stream(stored_clips, monkeypatch, learning_rate):
    def fit_kmeans(refine):
        kmeans = dhbow.KMeans(30, sample_size=300, refine=refine, learning_rate=learning_rate, random_state=0)
        return kmeans.fit(stored_clips)

    one_stream = fit_kmeans("stream")
    unrefined = fit_kmeans(None)
    monkeypatch.setattr(streaming, "_STREAM_ROWS", 80_000)
    parallel_streams = fit_kmeans("stream")
    assert parallel_streams.counts_.sum() == stored_clips.n_rows
    assert not np.array_equal(parallel_streams.cluster_centers_, one_stream.cluster_centers_)
    assert parallel_streams.inertia_ - one_stream.inertia_ < 0.2 * (unrefined.inertia_ - one_stream.inertia_)
