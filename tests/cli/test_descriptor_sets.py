"""Every command on stores with the sets of `dense+dinov2`, with a small random network."""

import json
import shutil

import numpy as np
import pytest
from distributed import LocalCluster

import dhbow
from dhbow.encoders.pipeline_utils import list_leaf_encoders
from dhbow.features import video
from dhbow.ingest.video_reader import VideoReader
from tests.support.commands import run_command
from tests.support.networks import write_dinov2_weights
from tests.support.videos import render_scene, write_video

FEATURES = ("--features", "dense+dinov2", "--set", "dense.short_side=64", "--set", "dinov2.short_side=70")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_dinov2_weights(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def store(videos, weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("sets") / "store"
    run_command("extract", videos, path, *FEATURES, "--weights", weights, "--group-pattern", r"actor\d")
    return path


@pytest.fixture(scope="module")
def model(store):
    run_command("train", store, store.with_name("model"), "--words", 8)
    return store.with_name("model")


@pytest.fixture
def extractors(weights):
    return [dhbow.Dense(short_side=64), dhbow.Dinov2(short_side=70, weights=weights)]


def test_one_pass_gives_the_sets_of_separate_passes(recordings, extractors, tmp_path, monkeypatch):
    path = recordings / "actor0.mp4"
    expected = [dhbow.extract(path, tmp_path / item.name, features=item, crop=(0.1, 0, 0.8, 1)) for item in extractors]
    decoders = []
    decoder_class = video.Decoder
    monkeypatch.setattr(video, "Decoder", lambda *args: decoders.append(args) or decoder_class(*args))
    clips = dhbow.extract(path, tmp_path / "both", features=extractors, crop=(0.1, 0, 0.8, 1))
    assert len(decoders) == 1
    assert clips.descriptor_sets == ("dense", "dinov2")
    for set_clips, expected_clips in zip(clips.split_sets(), expected, strict=True):
        assert (set_clips.schema, set_clips.hashes) == (expected_clips.schema, expected_clips.hashes)
        assert set_clips.durations == expected_clips.durations
    assert clips.n_rows == sum(set_clips.n_rows for set_clips in expected)


def test_append_uses_all_extractors_and_recognizes_a_moved_static_video(videos, extractors, tmp_path):
    directory = shutil.copytree(videos / "bow", tmp_path / "videos")
    write_video(directory / "static.mp4", render_image=lambda _: render_scene(0))
    first_clips = dhbow.extract(directory, tmp_path / "store", features=extractors)
    assert [set_clips.sizes[-1] > 0 for set_clips in first_clips.split_sets()] == [False, True]
    (directory / "static.mp4").rename(directory / "moved.mp4")
    write_video(directory / "other.mp4", render_image=lambda _: render_scene(1))
    run_command("extract", directory, tmp_path / "store", "--append")
    shutil.copy(videos / "walk/actor0_walk.mp4", directory)
    clips = dhbow.extract(directory, tmp_path / "store", features=extractors[::-1], append=True)
    assert clips.names.tolist() == [*first_clips.names, "other.mp4", "actor0_walk.mp4"]
    assert (
        clips[-1:].hashes == dhbow.extract(directory / "actor0_walk.mp4", tmp_path / "last", features=extractors).hashes
    )
    with pytest.raises(dhbow.InputError, match="has the descriptor sets"):
        dhbow.extract(directory, tmp_path / "store", features=extractors[0], append=True)


def test_interrupted_extraction_resumes_every_set(videos, store, extractors, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dhbow.ingest.store_builder.commit_store", interrupt)
        dhbow.extract(videos, tmp_path / "store", features=extractors)
    monkeypatch.setattr(VideoReader, "write_clips", lambda *_: pytest.fail("A video was extracted again."))
    assert dhbow.extract(videos, tmp_path / "store", features=extractors).hashes == dhbow.open_collection(store).hashes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--features", "dense+dinov2", "--size", 64), "as in --set dense.short_side=64"),
        (("--features", "dense+dinov2", "--set", "stip.n_levels=2"), "not a parameter of any extractor"),
        (("--features", "dense+dense"), "distinct names"),
        (("--features", "onnx"), "as --weights"),
        (("--weights", "."), "'dense' has no parameter 'weights'"),
        (("--features", "dinov2", "--dtype", "uint8"), "'dinov2' does not"),
        (("--features", "dinov2", "--set", "interval=0.1"), "shorter than the time between frames"),
    ],
)
def test_extract_rejects_ambiguous_or_ineffective_options(videos, tmp_path, options, message):
    assert message in run_command("extract", videos, tmp_path / "store", *options, status=1).stderr


@pytest.mark.parametrize(
    ("encoder", "choices", "expected_names", "loss"),
    [
        (None, {}, ["HBoW", "VLAD"], "squared"),
        (None, {"mirror": 0.5, "channels": "hof", "svm": "linear"}, ["HBoW", "VLAD"], "hinge"),
        ("bow", {}, ["BoW", "BoW"], "squared"),
        ("dinov2:fisher+dinov2:bow", {}, ["HBoW", "FisherVector", "BoW"], "squared"),
    ],
)
def test_make_model_selects_each_sets_encoder(store, encoder, choices, expected_names, loss):
    clips = dhbow.open_collection(store)
    model = dhbow.train(clips, dhbow.make_model(clips, encoder, n_words=4, **choices))
    assert [type(leaf).__name__ for leaf in list_leaf_encoders(model)] == expected_names
    assert model["classifier"].loss == loss
    assert model.predict(clips).tolist() == clips.labels.tolist()


def test_commands_accept_several_sets(videos, store, model, tmp_path):
    assert "dinov2: descriptors" in run_command("info", store).stdout
    assert "from descriptors of 396 and 128" in run_command("info", model).stdout
    run_command("verify", store)
    assert run_command("predict", model, videos).stdout == run_command("predict", model, store).stdout
    assert "dinov2_" in run_command("codebooks", model, tmp_path / "words.npz").stdout

    run_command("encode", model, store, tmp_path / "vectors.zarr")
    expected = dhbow.load_model(model)["encoder"].transform(dhbow.open_collection(store))
    np.testing.assert_array_equal(dhbow.load_vectors(tmp_path / "vectors.zarr")[0], expected)
    matches = run_command("search", model, tmp_path / "vectors.zarr", videos / "walk/actor1_walk.mp4", "--top", 1)
    assert matches.stdout.split()[-2:] == ["walk/actor1_walk.mp4", "1.000"]

    run_command("extract", videos, tmp_path / "like", "--like", model, "--preview", tmp_path / "preview.png")
    assert dhbow.open_collection(tmp_path / "like").hashes == dhbow.open_collection(store).hashes

    run_command("evaluate", store, "--out", tmp_path / "results", "--words", 8)
    report = json.loads((tmp_path / "results/results.json").read_text())
    assert (report["results"][0]["encoder"], list(report["origin"]["sets"])) == ("hbow+vlad", ["dense", "dinov2"])
    clips = dhbow.open_collection(store)
    assert report["clips_checksum"] == clips.checksum != clips.select_set("dense").checksum


def test_model_refuses_other_weights_and_other_inputs(videos, model, tmp_path):
    other_weights = write_dinov2_weights(tmp_path / "weights", seed=1)
    run_command("extract", videos / "bow", tmp_path / "store", *FEATURES, "--weights", other_weights)
    for command in (("predict", model, tmp_path / "store"), ("encode", model, tmp_path / "store", tmp_path / "out")):
        assert "are not those that the model was trained on" in run_command(*command, status=1).stderr
    with pytest.raises(dhbow.InputError, match="are not those"):
        dhbow.load_model(model).predict(dhbow.open_collection(tmp_path / "store"))
    assert "other weights" in run_command("predict", model, videos, "--weights", other_weights, status=1).stderr
    np.save(tmp_path / "clip.npy", np.zeros((500, 396), np.float32))
    assert "a descriptor file has only one" in run_command("predict", model, tmp_path / "clip.npy", status=1).stderr


def test_workers_need_no_weights(videos, store, tmp_path):
    extractor = dhbow.Dinov2(short_side=70, weights=write_dinov2_weights(tmp_path / "weights"))
    shutil.rmtree(tmp_path / "weights")
    options = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": None, "env": {"HF_HUB_OFFLINE": "1"}}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        dhbow.cluster(None, cluster.scheduler_address),
    ):
        clips = dhbow.extract(videos, tmp_path / "store", features=[dhbow.Dense(short_side=64), extractor])
        model = dhbow.train(clips, dhbow.make_model(clips, n_words=8))
    assert clips.hashes == dhbow.open_collection(store).hashes
    np.testing.assert_array_equal(model[-1].coef_, dhbow.train(clips, dhbow.make_model(clips, n_words=8))[-1].coef_)


@pytest.mark.parametrize("first_extractor", [0, 1], ids=["dense+dinov2", "dinov2"])
def test_detection_streams_and_has_tokens_at_every_step(recordings, extractors, tmp_path, monkeypatch, first_extractor):
    clips = dhbow.extract(
        recordings, tmp_path / "store", features=extractors[first_extractor:], manifest=recordings / "labels.csv"
    )
    model = dhbow.train(clips, dhbow.make_model(clips, n_words=32), window=1)
    expected = dhbow.detect(model, clips[:1])[0].segments
    for span in clips.spans[0]:
        overlaps = [
            min(end, span.end) - max(start, span.start) for start, end, label, _ in expected if label == span.label
        ]
        assert max(overlaps) > 2

    # With many threads, the network's batches come long after those of `dense`.
    monkeypatch.setattr("dhbow.models.sources.get_threads_per_video", lambda _: 4)
    monkeypatch.setattr("dhbow.detection.streaming._STEPS_PER_BATCH", 1)
    monkeypatch.setattr("dhbow.models.detecting.DEFAULT_MAX_DELAY", 5)
    segments = dhbow.detect(model, recordings / "actor0.mp4")[0].segments
    assert segments == [(*segment[:3], pytest.approx(segment.score, abs=1e-3)) for segment in expected]
