"""Tables with and without a header, workbooks, directories, and the values in their cells."""

import datetime
from itertools import groupby

import numpy as np
import pytest

from dhbow import InputError
from dhbow.data.schema import ClipInfo
from tests.support.annotations import RECORDINGS, ROWS, SPANS, annotate, format_rows, read_field, read_spans
from tests.support.descriptor_files import write_workbook

HEADER = ["video", "start", "end", "label"]


def make_frame_labels(name, background="background"):
    info = next(info for info in RECORDINGS if info.name == name)
    labels = [background] * round(info.duration * 25)
    for start, end, label in SPANS[name]:
        labels[25 * start : 25 * end] = [label] * (25 * (end - start))
    return labels


@pytest.mark.parametrize("missing", ["NA", "#N/A", "N/A", "NaN", "NULL", "<NA>", "#NV", "\u200b"])
def test_missing_values_are_not_classes_groups_or_splits(path, missing):
    info = annotate(path, f"video,label,group,split\nday1,{missing},{missing},{missing}\nday2,a;{missing},g,test")
    assert [(clip.labels, clip.group, clip.split) for clip in info.values()] == [
        ((), None, None),
        (("a",), "g", "test"),
    ]


@pytest.mark.parametrize(
    "variant", ["café\u00a0bar", "cafe\u0301 bar", "café  bar", "\ufeffca\u00adfé bar\u200b", "café ｂａｒ"]
)
def test_labels_that_look_the_same_are_one(path, variant):
    text = f"video,label,group\nday1,café bar,café bar\nday2\u200b,{variant},{variant}"
    assert {(info.labels, info.group) for info in annotate(path, text).values()} == {(("café bar",), "café bar")}


@pytest.mark.parametrize("names", ["Behavior,Category", "action,notes", "label,class", "gesture,score"])
def test_the_most_specific_label_column_is_used(path, names):
    assert read_field("labels", path, f"video,{names}\nday1,groom,care") == {"day1.mp4": ("groom",)}


def test_equally_likely_label_columns_are_asked_about(path):
    text = "video,action,activity\nday1,cut,cook"
    with pytest.raises(
        InputError, match=r"'action' and 'activity' could each be the label.*`columns={'label': 'action'}`"
    ):
        annotate(path, text)
    assert read_field("labels", path, text, columns={"label": "activity"}) == {"day1.mp4": ("cook",)}
    assert read_field("labels", path, text, ignore_columns="act*y") == {"day1.mp4": ("cut",)}
    assert read_field("labels", path, text, columns={"label": "activity+action"}) == {"day1.mp4": ("cook cut",)}


def test_a_group_column_can_be_switched_off(path):
    infos = [info._replace(group="kept") for info in RECORDINGS]
    groups = read_field("group", path, "video,label,subject\nday1,a,p1", infos=infos, columns={"group": None})
    assert groups == {"day1.mp4": "kept"}


def test_all_invalid_rows_are_reported_together(path):
    rows = ["day1,50,62,a", "day3,1,2,a", "day2,x,2,a", "day2,5,4,a", "day2,1,2,#REF!", "day3,3,4,a", "day2,1,2,A"]
    with pytest.raises(InputError) as error:
        annotate(path, "\n".join(["video,start,end,label", *rows]))
    summary, *lines, hint, _, column_list = str(error.value).splitlines()
    assert summary == "The annotations have 6 errors:"
    locations = [line.removeprefix(f"  {path}, ").partition(":")[0] for line in lines]
    assert locations == ["line 2", "lines 3, 7", "line 4", "line 5", "line 6", "line 8"]
    assert "`skip_unmatched=True`" in hint
    assert column_list.endswith("are 'video', 'start', 'end', 'label'.")


def test_skip_unmatched_skips_only_if_something_matches(path, caplog):
    assert read_field("labels", path, "video,label\nday1,a\nday7,b", skip_unmatched=True) == {"day1.mp4": ("a",)}
    assert "not among the clips: 1, such as 'day7'" in caplog.text
    with pytest.raises(InputError, match="No annotated video, such as 'day7', is among the clips"):
        annotate(path, "video,label\nday7,b", skip_unmatched=True)


@pytest.mark.parametrize(
    "options",
    [
        {"time_unit": "frames"},
        {"first_frame": 1},
        {"annotation_rate": 5},
        {"point_duration": 1},
        {"tiers": "a"},
        {"sheets": "a"},
        {"subjects": "a"},
        {"background": "b"},
        {"ignore_columns": "typo"},
    ],
    ids=str,
)
def test_an_option_without_effect_is_an_error(path, options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}.*(has no effect|matches nothing)"):
        annotate(path, "video,label\nday1,a", **options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("day1.mp4 0\nday2.mp4 1\n", ("0", "1")),
        ("# a comment\nday1\tdeep bow\nday2\thop\n", ("deep bow", "hop")),
        ("day1.mp4 deep bow\nday2.mp4 hop\n", ("deep bow", "hop")),
        ("my videos/day1.mp4 7\nmy videos/day2.mp4 8\n", ("7", "8")),
        ("day1.mp4,action\nday2.mp4,drama\n", ("action", "drama")),
    ],
)
def test_a_list_of_paths_and_labels_needs_no_header(path, text, expected):
    assert tuple(label for (label,) in read_field("labels", path, text).values()) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("day1.mp4 150 3\nday2.mp4 200 4\n", "are ambiguous"),
        ("day1.mp4 wave p1\nday2.mp4 bow p2\n", "are ambiguous"),
        ("day1.mp4\nday2.mp4\n", "are ambiguous"),
        ("day1.mp4 2 8 groom\n", "their unit is ambiguous"),
        ("film,label\nday1,a\n", "no video column"),
        ("film,start,end,label\nday1.mp4,1,2,a\n", "'film' has file names"),
        ("video,start,end,what\nday1,1,2,a\n", "no label column"),
        ("day1.mp4,a\nvideo,label\nday2.mp4,b\n", "line 1: The row is above the header"),
        ("day1,1,2,a\nvideo,start,end,label\nday2,1,2,a\n", "line 1: The row is above the header"),
        ("video,frame,label\nday1,0,a\nday1,1,a\nday1,2,b\n", "labels for 3 frames, but 'day1.mp4' has 1500"),
        ("Film,Was\nday1,a\n", "line 1: 'Film' is not among the clips"),
    ],
)
def test_an_unknown_layout_is_an_error(path, text, message):
    with pytest.raises(InputError, match=message):
        annotate(path, text)


def test_a_label_is_not_mistaken_for_a_header(tmp_path):
    assert read_spans(tmp_path / "day1.txt", "2.0\t8.0\tstart video\n") == {"day1.mp4": ((2, 8, "start video"),)}


def test_columns_can_be_given_by_index(path):
    assert read_field("labels", path, "day1.mp4 150 3\n", columns={"label": 2}) == {"day1.mp4": ("3",)}
    text = format_rows("", "{label},{video},{start}.0,{end}.0")
    assert read_spans(path, text, columns={"label": "0", "video": "1", "start": "2", "end": "3"}) == SPANS
    assert read_spans(path, format_rows("", "{video} 0:{start:02} 0:{end:02} {label}")) == SPANS


def test_a_directory_has_a_file_for_each_video(tmp_path):
    files = {
        "day1.txt": "2.0\t8.0\tgroom\n12.0\t15.0\trear\n",
        "day2.csv": "start,end,label\n3,9,hop",
        "README.txt": "?",
    }
    assert read_spans(tmp_path, files) == SPANS
    assert read_spans(tmp_path, {"day2.csv": ""}) == SPANS | {"day2.mp4": ()}
    assert read_spans(tmp_path / "day1.txt") == {"day1.mp4": SPANS["day1.mp4"]}
    with pytest.raises(InputError, match=r"has timed labels, but .* labels entire clips"):
        annotate(tmp_path, {"day2.csv": "video,label\nday2,a"})


def test_name_pattern_labels_every_camera_of_a_recording(tmp_path):
    infos = [
        ClipInfo(f"task_B{take}_capture{camera}.avi", duration=9.0, frame_rate=30.0)
        for take in (1, 2)
        for camera in (1, 2)
    ]
    files = {"task_B1.txt": "31 60 G1 \r\n61 90 G5 \r\n", "task_B2.txt": "1 30 G1 \r\n"}
    options = {"time_unit": "frames", "first_frame": 1, "infos": infos}
    with pytest.raises(InputError, match=r"(?s)'task_B1' is not among the clips.*`name_pattern`"):
        annotate(tmp_path, files, **options)
    spans = read_spans(tmp_path, name_pattern="(.*)_capture", **options)
    assert list(spans.values()) == [((1, 2, "G1"), (2, 3, "G5"))] * 2 + [((0, 1, "G1"),)] * 2


@pytest.mark.parametrize(("header", "background"), [("", "background"), ("label\n", "NA"), ("", "Background")])
def test_a_file_can_have_a_label_for_each_frame(tmp_path, header, background):
    files = {name.replace("mp4", "txt"): header + "\n".join(make_frame_labels(name, background)) for name in SPANS}
    assert read_spans(tmp_path, files) == SPANS
    assert read_spans(tmp_path / "day2.txt") == {"day2.mp4": SPANS["day2.mp4"]}


def test_frame_labels_match_a_reference(tmp_path, rng):
    for _ in range(10):
        labels = np.repeat(rng.choice(["0", "cut tomato", "action_start", ""], 60), 25).tolist()
        labels[:50] = labels[-50:] = ["0"] * 50
        runs = [(label, list(frames)) for label, frames in groupby(range(1500), labels.__getitem__)]
        expected = tuple((frames[0] / 25, (frames[-1] + 1) / 25, label) for label, frames in runs if label not in "0")
        assert read_spans(tmp_path / "day1.txt", "\n".join(labels), background="0") == {"day1.mp4": expected}


def test_frame_labels_at_another_rate_are_asked_about(tmp_path):
    text = "\n".join(make_frame_labels("day1.mp4")[::5])
    with pytest.raises(InputError, match=r"labels for 300 frames, but 'day1\.mp4' has 1500.*5 would fit"):
        annotate(tmp_path / "day1.txt", text)
    assert read_spans(tmp_path / "day1.txt", annotation_rate=5) == {"day1.mp4": SPANS["day1.mp4"]}
    with pytest.raises(InputError, match="'Zustand', occurs once"):
        annotate(tmp_path / "day1.txt", f"Zustand\n{text}", annotation_rate=5)
    spans = read_spans(tmp_path / "day1.txt", annotation_rate=5, columns={"label": "Zustand"})
    assert spans == {"day1.mp4": SPANS["day1.mp4"]}


@pytest.mark.parametrize("stride", [1, 25])
def test_a_table_can_have_a_row_for_each_frame(path, stride):
    rows = [(name, *frame) for name in SPANS for frame in list(enumerate(make_frame_labels(name, "")))[::stride]]
    assert (
        read_spans(path, "video,frame,label\n" + "".join(f"{name},{frame},{label}\n" for name, frame, label in rows))
        == SPANS
    )
    classes = ["groom", "rear", "hop"]
    lines = [
        f"{name},{frame + 1},{','.join(str(int(label == other)) for other in classes)}" for name, frame, label in rows
    ]
    assert read_spans(path, "\n".join(["video,frame,groom,rear,hop", *lines]), first_frame=1) == SPANS


def test_a_workbook_gives_the_result_of_its_csv_export(tmp_path):
    rows = [
        [None, name, datetime.time(0, 0, start), datetime.timedelta(seconds=end), label]
        for name, start, end, label in ROWS
    ]
    sheets = {"Notes": [["Coded in May"]], "Events": [["Study 1"], [], [None, *HEADER], *rows]}
    assert read_spans(write_workbook(tmp_path / "labels.xlsx", sheets, ["B4:B5"])) == SPANS


def test_a_workbook_reports_its_errors_by_sheet_and_row(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", {"S": [[], ["video", "label"], ["day1", 3], ["day2", "#N/A"]]})
    assert read_field("labels", path) == {"day1.mp4": ("3",), "day2.mp4": ()}
    with pytest.raises(InputError, match="sheet 'S', line 3: A cell has the spreadsheet error #DIV/0!"):
        annotate(write_workbook(path, {"S": [[], ["video", "label"], ["day1", "#DIV/0!"]]}))


def test_a_workbook_with_several_tables_is_asked_about(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", {name[:4]: [HEADER[1:], *spans] for name, spans in SPANS.items()})
    with pytest.raises(InputError, match="annotations in the sheets 'day1', 'day2'"):
        annotate(path)
    assert read_spans(path, sheets="*") == SPANS
    assert read_spans(path, sheets="day2") == {"day2.mp4": SPANS["day2.mp4"]}
