"""Tests of the files that `save_detections` writes."""

import json

import numpy as np
import pytest

import dhbow
from dhbow.data.schema import ClipInfo
from dhbow.detection.results import Recording, Segment
from tests.support.annotations import read_spans

MARKUP_LABEL = "<i>{\\an8}\n\n-->"


def test_save_detections_sanitizes_subtitle_names_and_text(tmp_path):
    recordings = [Recording(name, 9, [Segment(1, 2, MARKUP_LABEL, 1)]) for name in ("../a.mp4", "b.mp4", "b.avi")]
    output_directory = tmp_path / "out"
    dhbow.save_detections(recordings, [MARKUP_LABEL], output_directory)
    names = sorted(str(path.relative_to(output_directory)) for path in tmp_path.rglob("*.srt"))
    assert names == ["_/a.srt", "b.avi.srt", "b.mp4.srt"]
    text = (output_directory / "b.mp4.srt").read_text("utf-8")
    assert "<i" not in text
    assert "{\\" not in text
    assert text.count("-->") == 1
    assert len(text.strip().splitlines()) == 3


def test_save_detections_replaces_only_recorded_subtitles(tmp_path):
    for name in ("a.mp4", "b.mp4", "a.mp4"):
        dhbow.save_detections([Recording(name, 1, [])], [], tmp_path, overwrite=True)
    recorded_names = json.loads((tmp_path / "detections.json").read_text())["dhbow"]["files"]
    assert recorded_names == [
        "a.srt",
        "b.srt",
        "detections.boris",
        "elan/a.eaf",
        "elan/b.eaf",
        "probabilities.csv",
        "review.html",
        "segments.csv",
        "summary.csv",
        "timeline.svg",
        "totals.csv",
    ]

    (tmp_path / "c.srt").write_text("user content")
    with pytest.raises(dhbow.OutputExistsError, match="never replaced"):
        dhbow.save_detections([Recording("c.mp4", 1, [])], [], tmp_path, overwrite=True)
    assert (tmp_path / "c.srt").read_text() == "user content"


def test_save_detections_rejects_file_as_directory(tmp_path):
    (tmp_path / "out").write_text("user content")
    with pytest.raises(dhbow.OutputExistsError, match=r"is a file\. Expected a directory"):
        dhbow.save_detections([], [], tmp_path / "out", overwrite=True)


@pytest.mark.parametrize("name", ["", "segments.csv", "detections.boris", "elan"])
def test_saved_detections_go_back_in_as_labels_unchanged(tmp_path, name):
    labels = ["=1+1", "NA", "cut; stir", "<b> & é"]
    segments = [Segment(0.25 + index, 2.5 + index, label, 1) for index, label in enumerate(labels)]
    recordings = [
        Recording("-a 100%.mp4", 9, [*segments, Segment(7, 9, "NA", 1)], clock_offset=0.5),
        Recording("b/c.mp4", 9, [], path=str(tmp_path / "b/c.mp4")),
    ]
    dhbow.save_detections(recordings, labels, tmp_path)
    infos = [ClipInfo(recording.video, duration=9.0, clock_offset=recording.clock_offset) for recording in recordings]
    expected = {recording.video: tuple(segment[:3] for segment in recording.segments) for recording in recordings}
    assert read_spans(tmp_path / name, infos=infos) == expected


def test_saved_annotation_files_use_the_clock_of_a_player(tmp_path):
    dhbow.save_detections([Recording("a.mp4", 9, [Segment(1, 2, "x", 1)], clock_offset=0.5)], ["x"], tmp_path)
    project = json.loads((tmp_path / "detections.boris").read_text())
    assert [event[0] for event in project["observations"]["a.mp4"]["events"]] == [1.5, 2.5]
    assert 'TIME_VALUE="1500"' in (tmp_path / "elan/a.eaf").read_text()


def test_summarize_detections_equals_counting_each_bin(rng):
    segments = [
        Segment(start, end, "a", 1) for start, end in np.sort(rng.choice(95, 20, replace=False)).reshape(-1, 2).tolist()
    ]
    recordings = [Recording("a.mp4", 95, segments), Recording("b.mp4", 0, [], error="corrupt")]
    rows = dhbow.summarize_detections(recordings, ["a", "b"], time_bin=10)
    assert [row[:4] for row in rows] == [
        ("a.mp4", label, start, min(start + 10, 95)) for label in "ab" for start in range(0, 95, 10)
    ]
    for row in rows:
        class_segments = segments if row.label == "a" else []
        starting = [segment for segment in class_segments if row.start <= segment.start < row.end]
        assert row.segments == len(starting)
        assert row.seconds == sum(
            max(min(end, row.end) - max(start, row.start), 0) for start, end, _, _ in class_segments
        )
        assert row.latency == (starting[0].start - row.start if starting else None)
        assert row.mean_duration == (np.mean([end - start for start, end, _, _ in starting]) if starting else None)
    assert dhbow.summarize_detections(recordings, ["a"])[0][2:5] == (0, 95, 10)


@pytest.mark.parametrize(("time_bin", "message"), [(0, "must be a number > 0"), (1e-9, "more than 10,000,000 rows")])
def test_summarize_detections_rejects_invalid_time_bin(time_bin, message):
    with pytest.raises(dhbow.InputError, match=message):
        dhbow.summarize_detections([Recording("a.mp4", 95, [])], ["a"], time_bin)
