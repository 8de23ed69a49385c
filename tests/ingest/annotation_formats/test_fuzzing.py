"""Seeded mutations of each format raise only InputError, and each valid input still reads."""

import json

import numpy as np
import pytest

from dhbow import InputError
from tests.support.annotations import ROWS, SPANS, format_rows, make_elan_document, read_spans
from tests.support.descriptor_files import write_workbook

TOKENS = [
    b"", b"\n", b",", b";", b"\t", b" ", b'"', b"#", b"\0", b"\xff", b".", b":", b"-", b"e99", b"NA", b"9" * 30, b"[]",
    b"null", b"0", b"STOP", b"|", b"<a/>",
]  # fmt: skip
DAY1_SPANS = {"day1.mp4": SPANS["day1.mp4"]}
BORIS_EVENTS = [[time, "", label, "", ""] for *times, label in SPANS["day1.mp4"] for time in times]
TEXTS = {
    "table": (format_rows("video,start (m:ss),end,label,group", "{video},0:{start:02},{end},{label},g"), SPANS),
    "frames": (format_rows("video;start_frame;end_frame;label", "{video};{start};{end};{label}", 25), SPANS),
    "headerless": (format_rows("", "{video} {start}.0 {end}.0 {label}"), SPANS),
    "frame labels": ("NA\n" * 50 + "groom\n" * 150 + "NA\n" * 100 + "rear\n" * 75 + "NA\n" * 1125, DAY1_SPANS),
    "charades": ("id,actions\nday1,groom 2.0 8.0;rear 12.0 15.0\n", DAY1_SPANS),
    "kinetics": (format_rows("youtube_id,time_start,time_end,label", "{video},{start},{end},{label}"), SPANS),
    "boris aggregated": (
        format_rows(
            "Observation id,Source,Time offset (s),Media duration (s),Subject,Behavior,Start (s),Stop (s)",
            "{video},player #1:{video};{video},0,60;60,A,{label},{start},{end}",
        ),
        SPANS,
    ),
    "boris tabular": (
        format_rows(
            "Observation id,Behavior,Status,Time,Media file path,Total length",
            "{video},{label},START,{start},{video},60\n{video},{label},STOP,{end},{video},60",
        ),
        SPANS,
    ),
    "boris project": (
        json.dumps(
            {
                "observations": {"a": {"events": BORIS_EVENTS, "type": "MEDIA", "file": {"1": ["day1.mp4"]}}},
                "behaviors_conf": {},
            }
        ),
        DAY1_SPANS,
    ),
    "elan document": (make_elan_document({'TIER_ID="a"': SPANS["day1.mp4"]}), DAY1_SPANS),
    "elan text": (format_rows("", '"#{video} -- offset: 0"\na\tA\t{start}.0\t{end}.0\t{length}.0\t{label}'), SPANS),
    "elan columns": (format_rows("Begin - msec\tEnd - msec\ta\tFile", "{start}\t{end}\t{label}\t{video}", 1000), SPANS),
    "activitynet": (
        json.dumps(
            {"database": {"day2": {"annotations": [{"segment": [3, 9], "label": "hop"}], "subset": "training"}}}
        ),
        {"day2.mp4": SPANS["day2.mp4"]},
    ),
    "json rows": (json.dumps([dict(zip(["video", "start", "end", "label"], row, strict=True)) for row in ROWS]), SPANS),
}


def check_mutations(path, content, expected, n_mutations):
    assert read_spans(path, content) == expected
    rng = np.random.default_rng(0)
    n_rejected = 0
    for _ in range(n_mutations):
        mutated = bytearray(content)
        for _ in range(rng.integers(1, 4)):
            offset = rng.integers(len(mutated) + 1)
            mutated[offset : offset + rng.choice([0, 1, 4, 20, 10**6], p=[0.3, 0.3, 0.2, 0.17, 0.03])] = TOKENS[
                rng.integers(len(TOKENS))
            ]
        try:
            spans_by_name = read_spans(path, bytes(mutated))
        except InputError as error:
            assert path.name in str(error)
            n_rejected += 1
        else:
            assert all(0 <= start < end <= 120 for spans in spans_by_name.values() for start, end, _ in spans or ())
    assert n_rejected > 0


@pytest.mark.parametrize("format_name", TEXTS)
def test_annotations_handle_corrupt_text(tmp_path, format_name):
    text, expected = TEXTS[format_name]
    check_mutations(tmp_path / "day1.txt", text.encode(), expected, 120)


def test_annotations_handle_corrupt_workbooks(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", {"S": [["video", "start", "end", "label"], *ROWS]})
    check_mutations(path, path.read_bytes(), SPANS, 60)
