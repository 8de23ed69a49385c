"""Tests of unknown time, explicit background, and the time that annotation files do not list."""

import numpy as np
import pytest

import dhbow
from dhbow import InputError, Span
from dhbow.ingest.unannotated_time import find_annotation_stop
from tests.support.annotations import read_field
from tests.support.commands import run_command

HEADER = "video,start,end,label\n"
# These cover the first 50 of the 120 seconds of day2.mp4.
PARTIAL_ROWS = "".join(f"day2.mp4,{start},{start + 10},{'ab'[start // 10 % 2]}\n" for start in range(0, 50, 10))


def read_span_sets(*arguments, **options):
    return {name: set(spans) for name, spans in read_field("spans", *arguments, **options).items()}


def test_reserved_and_declared_labels_mark_unknown_time_and_background(tmp_path):
    rows = (
        "day1.mp4,2,8,groom\nday1.mp4,8,9,?\nday1.mp4,20,30,Hidden\nday1.mp4,30,99,(background)\nday1.mp4,9,12,rest\n"
    )
    expected = {(2, 8, "groom"), (8, 9, None), (20, 30, None)}
    options = {"unknown": "hid*", "background": "rest"}
    assert read_span_sets(tmp_path / "a.csv", HEADER + rows, **options) == {"day1.mp4": expected}
    assert read_span_sets(tmp_path / "a.csv", unannotated="ignore", **options) == {
        "day1.mp4": expected | {(0, 2, None), (12, 20, None)}
    }


def test_unannotated_ignore_makes_a_listed_recording_without_times_unknown(tmp_path, caplog):
    spans = read_span_sets(tmp_path / "a.csv", HEADER + "day1.mp4,0,60,a\nday2.mp4,,,\n", unannotated="ignore")
    assert spans == {"day1.mp4": {(0, 60, "a")}, "day2.mp4": {(0, 120, None)}}
    assert "unknown throughout: 1, such as 'day2.mp4'" in caplog.text


def test_unannotated_ignore_keeps_the_background_of_frame_labels(tmp_path):
    labels = ["background"] * 25 + ["a"] * 50 + ["background"] * 25
    table = "video,frame,label\n" + "".join(f"day1.mp4,{250 + index},{label}\n" for index, label in enumerate(labels))
    assert read_span_sets(tmp_path / "a.csv", table, unannotated="ignore") == {
        "day1.mp4": {(0, 10, None), (11, 13, "a"), (14, 60, None)}
    }
    spans = read_span_sets(tmp_path / "day1.txt", "\n".join(labels), annotation_rate=25, unannotated="ignore")
    assert spans == {"day1.mp4": {(1, 3, "a"), (4, 60, None)}}


def test_labels_that_stop_partway_require_a_choice(tmp_path):
    path = tmp_path / "a.csv"
    with pytest.raises(InputError, match=r"stop partway through 'day2.mp4' at 50 s of 120 s.*`unannotated='ignore'`"):
        read_span_sets(path, HEADER + PARTIAL_ROWS)
    (labeled_spans,) = read_span_sets(path, unannotated="background").values()
    assert len(labeled_spans) == 5
    assert read_span_sets(path, unannotated="ignore") == {"day2.mp4": labeled_spans | {(50, 120, None)}}
    for label, added_spans in {"?": {(50, 120, None)}, "(background)": set()}.items():
        spans = read_span_sets(path, f"{HEADER}{PARTIAL_ROWS}day2.mp4,50,120,{label}\n")
        assert spans == {"day2.mp4": labeled_spans | added_spans}


def test_annotation_stop_is_rarely_found_among_random_events(rng):
    def is_stop_found(n_events, duration):
        spans = [Span(start, start + 2, "a") for start in rng.uniform(0, 598, n_events)]
        return find_annotation_stop(spans, duration) is not None

    assert np.mean([is_stop_found(n_events, 600) for n_events in rng.integers(1, 30, 2000)]) < 0.005
    assert np.mean([is_stop_found(30, 1200) for _ in range(200)]) > 0.95


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("video,label\nday1.mp4,a\n", {"unannotated": "ignore"}, "`unannotated` has no effect"),
        (HEADER + "day1.mp4,1,2,a\n", {"unannotated": "skip"}, "`unannotated='skip'` must be one of"),
        (HEADER + "day1.mp4,1,2,a\n", {"unknown": "b"}, "`unknown='b'` matches nothing"),
        (HEADER + "day1.mp4,1,2,a\n", {"unknown": "a", "background": "*"}, "matches both"),
    ],
)
def test_invalid_options_for_unknown_time_raise(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        read_span_sets(tmp_path / "a.csv", content, **options)


def test_label_command_stores_unknown_time_or_changes_nothing(tmp_path):
    store = tmp_path / "store"
    dhbow.Collection.from_arrays([np.ones((2, 4))], names=["day2.mp4"], durations=[120]).save(store)
    (tmp_path / "a.csv").write_text(HEADER + PARTIAL_ROWS)
    assert "--unannotated ignore" in run_command("label", store, tmp_path / "a.csv", status=1).stderr
    assert dhbow.open_collection(store).spans == [None]

    summary = run_command("label", store, tmp_path / "a.csv", "--unannotated", "ignore").stdout
    assert "a (3), b (2)\nunknown time  70.0 s" in summary
    assert dhbow.open_collection(store).spans[0][-1] == (50, 120, None)
    assert dhbow.verify(store) == []
