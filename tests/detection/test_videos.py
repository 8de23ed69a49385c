"""Tests of detection, and of the extraction options for long recordings, on synthetic videos."""

import csv
import json
import shutil
import tracemalloc
from dataclasses import replace
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from PIL import Image

import dhbow
from tests.support.commands import run_command
from tests.support.videos import render_recording, render_scene, write_video

ACTIONS = ["still", "wave", "walk", "bow", "still", "bow"]
EXPECTED_SEGMENTS = [(4, 8, "wave"), (12, 16, "bow"), (20, 24, "bow")]
# The frames are stored rotated, with metadata that tells players to rotate them back.
ROTATION_OPTIONS = {"transform": lambda image: np.rot90(image, -1), "rotation": (90,)}


def assert_segments_close(actual, expected):
    assert [segment[2] for segment in actual] == [segment[2] for segment in expected]
    np.testing.assert_allclose([segment[:2] for segment in actual], [segment[:2] for segment in expected], atol=1)


def read_subtitle_cues(path):
    with av.open(path) as container:
        packets = (packet for packet in container.demux() if packet.size)
        return [(float(packet.pts * packet.time_base), bytes(packet).decode()) for packet in packets]


def test_detect_command_writes_segments_totals_timeline_and_subtitles(trained_directory, tmp_path):
    video_directory = tmp_path / "videos"
    output_directory = tmp_path / "out"
    video_directory.mkdir()
    render_recording(video_directory / "=a é.mp4", 9, ACTIONS)
    render_recording(video_directory / "quiet.mp4", 9, ["still"])
    (video_directory / "bad.mp4").write_text("no video")
    arguments = ("detect", trained_directory / "model", video_directory, "--out", output_directory, "--format", "json")

    result = run_command(*arguments, status=1)
    rows = json.loads(result.stdout)
    assert_segments_close([(row["start"], row["end"], row["label"]) for row in rows], EXPECTED_SEGMENTS)
    assert list(rows[0]) == ["video", "start", "end", "label", "score"]
    assert "bad.mp4" in result.stderr
    _, *total_rows = csv.reader((output_directory / "totals.csv").read_text("utf-8").splitlines())
    assert [row[:3] for row in total_rows] == [
        ["'=a é.mp4", "bow", "2"],
        ["'=a é.mp4", "wave", "1"],
        ["quiet.mp4", "bow", "0"],
        ["quiet.mp4", "wave", "0"],
    ]
    assert len(ElementTree.parse(output_directory / "timeline.svg").findall(".//{*}title")) == 3
    assert read_subtitle_cues(output_directory / "=a é.srt") == [(row["start"], row["label"]) for row in rows]
    header, *probability_rows = csv.reader((output_directory / "probabilities.csv").read_text("utf-8").splitlines())
    assert header == ["video", "time", "bow", "wave"]
    assert probability_rows[12][:2] == ["'=a é.mp4", "6.000"]
    assert float(probability_rows[12][3]) > 0.9
    assert "--overwrite" in run_command(*arguments, status=1).stderr

    result = run_command(*arguments, "--overwrite", "--time-bin", 12, "--threshold", 0.5, "--min-duration", 9, status=1)
    assert json.loads(result.stdout) == []
    assert len((output_directory / "summary.csv").read_text("utf-8").splitlines()) == 1 + 2 * 2 + 2


def test_detect_is_invariant_to_rotation_frame_rate_and_storage(trained_directory, tmp_path, rng):
    model = dhbow.load_model(trained_directory / "model")
    original_path = render_recording(tmp_path / "original.mp4", 9, ACTIONS)
    keep_probabilities = np.where(np.arange(600) < 300, 0.5, 0.9)
    frame_times = np.flatnonzero(rng.random(600) < keep_probabilities) / 25
    frame_times[0] = 0
    rotated_path = render_recording(tmp_path / "rotated.mp4", 9, ACTIONS, frame_times, **ROTATION_OPTIONS)

    original, rotated = dhbow.detect(model, [original_path, rotated_path])
    assert_segments_close(rotated.segments, original.segments)
    assert dhbow.detect(model, original_path) == [original]
    assert dhbow.detect(model, dhbow.extract(original_path, tmp_path / "store")) == [original._replace(path=None)]
    assert original.path == str(original_path)


def test_detect_memory_is_independent_of_video_duration(trained_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("dhbow.models.detecting.DEFAULT_MAX_DELAY", 2)
    monkeypatch.setattr("dhbow.detection.streaming._STEPS_PER_BATCH", 8)
    model = dhbow.load_model(trained_directory / "model")
    peak_bytes = {}
    for n_actions in (1, 4, 20):  # the first video only warms up caches
        path = render_recording(tmp_path / f"{n_actions}.mp4", 9, ["bow"] * n_actions, np.arange(40 * n_actions) / 10)
        tracemalloc.start()
        dhbow.detect(model, path)
        _, peak_bytes[n_actions] = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes[20] < 1.1 * peak_bytes[4]


def test_relabel_replaces_timed_labels_without_videos(trained_directory, tmp_path):
    store = shutil.copytree(trained_directory / "store", tmp_path / "store")
    annotation_file = tmp_path / "new.csv"
    annotation_file.write_text("Film;Von;Bis;Was\nactor1;1,5;0:09;nicken\n")
    column_options = [f"--column={mapping}" for mapping in ("video=Film", "start=Von", "end=Bis", "label=Was")]
    run_command("label", store, annotation_file, *column_options, "--replace")
    assert dhbow.open_collection(store).spans == [None, ((1.5, 9, "nicken"),), None, None]
    annotation_file.write_text("video,label\nactor1,nod\n")
    assert not dhbow.relabel(store, annotation_file).is_timed


def test_commands_reject_label_past_video_end_before_writing(trained_directory, recordings, tmp_path):
    store = shutil.copytree(trained_directory / "store", tmp_path / "store")
    annotation_file = tmp_path / "new.csv"
    annotation_file.write_text("video,start,end,label\nactor0,1,2,a\n\nactor1,30,34,a\n")
    label_arguments = ("label", store, annotation_file)
    extract_arguments = ("extract", recordings, tmp_path / "new_store", "--manifest", annotation_file)
    for arguments in (label_arguments, extract_arguments):
        assert "line 4: 'actor1.mp4' lasts 32.0 s" in run_command(*arguments, status=1).stderr
    assert not (tmp_path / "new_store").exists()


@pytest.mark.parametrize("video_options", [{}, ROTATION_OPTIONS], ids=["unrotated", "rotated"])
def test_extract_with_crop_matches_cropped_video(tmp_path, video_options):
    small_path = write_video(tmp_path / "small.mp4", transform=lambda image: image[16:136, 32:232])
    full_path = write_video(tmp_path / "full.mp4", **video_options)
    expected = dhbow.extract(small_path, tmp_path / "small")
    cropped = dhbow.extract(full_path, tmp_path / "cropped", crop=(32, 16, 200, 120))
    assert np.corrcoef(expected[0].mean(axis=0), cropped[0].mean(axis=0))[0, 1] > 0.99
    assert cropped.origin["settings"]["crop"] == [0.1, 0.066667, 0.625, 0.5]
    np.testing.assert_allclose(cropped.positions(0).mean(axis=0), expected.positions(0).mean(axis=0), atol=0.02)
    for crop, message in [
        ((300, 0, 40, 40), "does not fit"),
        ((0.5, 0, 0.6, 1), "must be the left, top, width and height"),
        ((1, 2), "must be the left, top, width and height"),
    ]:
        with pytest.raises(dhbow.InputError, match=message):
            dhbow.extract(full_path, tmp_path / "invalid", crop=crop)


def test_extract_options_are_stored_in_model_and_drawn_in_preview(tmp_path):
    video_directory = tmp_path / "videos"
    store = tmp_path / "store"
    preview_path = tmp_path / "preview.png"
    for name, time in {"one/a.mp4": 0, "two/b.mp4": 1}.items():
        (video_directory / name).parent.mkdir(parents=True)
        write_video(video_directory / name, render_image=lambda _, time=time: render_scene(time))
    options = ("--crop", "0,0,0.5,0.5", "--size", 64, "--keep-still", "--preview", preview_path)
    assert "(0 empty" in run_command("extract", video_directory, store, *options).stdout

    run_command("train", store, tmp_path / "model")
    predictions = dhbow.predict(dhbow.load_model(tmp_path / "model"), video_directory)
    assert [prediction.label for prediction in predictions] == ["one", "two"]

    extractor = dhbow.Dense(64, crop=(0, 0, 0.5, 0.5), keep_still=True)
    clips = dhbow.extract(video_directory, tmp_path / "from_python", features=extractor)
    assert clips.hashes == dhbow.open_collection(store).hashes
    moving_clips = dhbow.extract(video_directory, tmp_path / "moving", features=replace(extractor, keep_still=False))
    assert moving_clips.n_rows == 0

    first_panel = np.array(Image.open(preview_path))[:, :480]
    marker_pixels = np.argwhere((first_panel == (255, 230, 0)).all(axis=2))
    assert len(marker_pixels) > 50
    assert (marker_pixels.max(axis=0) < (22 + 180, 240)).all()
    Image.new("L", (1, 1)).save(preview_path)
    assert (
        "is not a dhbow preview output"
        in run_command("extract", video_directory, store, *options, "--overwrite", status=1).stderr
    )
