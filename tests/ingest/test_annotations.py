from itertools import compress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dhbow import InputError
from dhbow.data.clip_table import ClipTable
from dhbow.data.schema import ClipInfo
from dhbow.ingest.annotations import Annotations
from dhbow.ingest.name_matching import NameIndex, find_candidate_clips

CLIP_NAMES = ["in/=1 é.mp4", "in/#a, <b>.AVI", "in/take", "out/take", "in/unlisted.mp4"]
PATHS = st.lists(
    st.sampled_from(["a", "A", "é", "e\u0301", "ß", "ss", "/", "\\", ".", ".mp4", "'", "="]), max_size=5
).map("".join)
ANNOTATION_TEXT = """video,label,group,split
in/=1 é.mp4,wave;walk,p1,train
"in/#a, <b>.AVI",wave,p2,test
in/take,wave,p1,
in/take,run,,val
out/take,,p3,train
"""
EXPECTED_FIELDS = [
    (("wave", "walk"), "p1", "train"),
    (("wave",), "p2", "test"),
    (("wave", "run"), "p1", "val"),
    ((), "p3", "train"),
    ((), None, None),
]
DIALECTS = {
    "unchanged": str,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n").replace("/", "\\"),
    "classic mac": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: "sep=;\n" + text.replace(";", "|").replace(",", ";").replace("a; ", "a, "),
    "tabs": lambda text: text.replace(",", "\t").replace("a\t ", "a, "),
    "title and empty rows": lambda text: 'Our 5" videos, by label,,\n,,,\n' + text.replace("\n", ",,\n,,,\n\n"),
    "other column names": lambda text: text.replace("video,label,group,split", "File Name, CLASS ,Person,Set,notes"),
    "letter case": lambda text: text.replace("in/", "IN/").replace("train", "Training"),
    "decomposed accents": lambda text: text.replace("é", "e\u0301"),
    "absolute paths": lambda text: text.replace("in/", "C:\\data\\in\\").replace("take", "take.npy"),
    "file names only": lambda text: text.replace("in/=", "'=").replace("in/#", "#").replace(".mp4", ""),
}


def annotate_new_clips(tmp_path, content):
    """Return the labels, group and split of each of CLIP_NAMES, whose directory is its initial label."""
    path = tmp_path / "labels.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    new_infos = [ClipInfo(name, (name.split("/")[0],)) for name in CLIP_NAMES]
    infos = Annotations(path).apply(ClipTable.from_infos([]), new_infos).new_infos
    return [(info.labels, info.group, info.split) for info in infos]


def annotate_recordings(tmp_path, text, **columns):
    """Return the spans of three stored recordings of 4000 seconds."""
    path = tmp_path / "labels.csv"
    path.write_text(text)
    stored_infos = [ClipInfo(name, ("directory",), duration=4000.0) for name in ("a.mp4", "b.mp4", "c.mp4")]
    changes = Annotations(path, columns=columns).apply(ClipTable.from_infos(stored_infos), [])
    return [changes.stored_infos.get(index, info).spans for index, info in enumerate(stored_infos)]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_annotations_read_each_dialect(tmp_path, dialect):
    assert annotate_new_clips(tmp_path, DIALECTS[dialect](ANNOTATION_TEXT)) == EXPECTED_FIELDS


def test_annotations_keep_fields_that_have_no_column(tmp_path):
    fields = annotate_new_clips(tmp_path, "file,group\nout/take,7\n")
    assert fields[2:4] == [(("in",), None, None), (("out",), "7", None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("in/take,wave,p1\n", "no recognized header, and its rows, such as 'in/take', 'wave', 'p1', are ambiguous"),
        ("video,label\n", "no rows"),
        ("video,label\n\ntypo.mp4,a\n", "line 3: 'typo.mp4' is not among the clips"),
        ("video,label\ntake,a\n", "line 2: 'take' could be 'in/take' or 'out/take'"),
        ("video,label\na/in/take,a\nb/in/take,b\n", "line 3: .* both match the clip 'in/take'"),
        ("video,label\nin/take,wave\nout/take,Wave\n", "line 3: The label 'Wave' differs .* from 'wave' in an earlier"),
        ("video,label\nin/take,wave,walk\n", "line 2: The row has more cells than the table"),
        ('video,label\nin/take,"wave\nout/take,run\n', "Line 2 has a misplaced quotation mark"),
        ("video,split\nin/take,dev\n", "line 2: The split is 'dev'"),
        ("video,split\nin/take,train\nin/take,test\n", "line 3: The split of 'in/take' is 'test', but 'train'"),
        ("video,label\n,wave\n", "line 2: The row has no file name"),
        ("video,group,Group\nin/take,a,b\n", "The columns 'group' and 'Group' could each be the group"),
        (ANNOTATION_TEXT.encode("cp1252"), "not UTF-8"),
        (ANNOTATION_TEXT.encode("utf-16"), "not UTF-8"),
    ],
)
def test_annotations_report_an_invalid_file_with_its_path(tmp_path, content, message):
    with pytest.raises(InputError, match=f"labels.csv.*{message}"):
        annotate_new_clips(tmp_path, content)


def test_annotations_parse_timed_labels(tmp_path):
    rows = "a.mp4,1.5,1:02,x\nA,01:01.25,1:02:05,x|y\nb,,,\na,3990,4000.5,y\n"
    expected = [((1.5, 62, "x"), (61.25, 3725, "x"), (61.25, 3725, "y"), (3990, 4000, "y")), (), None]
    assert annotate_recordings(tmp_path, f"video,start,end,label\n{rows}") == expected

    decimal_comma_rows = rows.replace(",", ";").replace(".5", ",5")
    assert annotate_recordings(tmp_path, f"Recording;Start (s);Stop time;Behaviour\n{decimal_comma_rows}") == expected

    columns = {"video": "film", "start": "In", "end": "Out", "label": "What"}
    assert annotate_recordings(tmp_path, f"Film,In,Out,What,label\n{rows}", **columns) == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,1,2,x\nz,1,2,x", "line 3: 'z' is not among"),
        ("a,1,2,x\na,3990,1:10:00,x", "line 3: 'a.mp4' .*4000.0 s.* 3990 s to 4200 s"),
        ("a,3,2,x", "line 2: The end, 2, must not be before the start, 3"),
        ("a,1,2,", "line 2: The event has times but no label"),
        ("a,,,x", "line 2: The label has no start time"),
        *(
            (f"a,0,{time},x", f"line 2: The time '{time}' is not")
            for time in ("1:75", "1:60:00", "-1", "1:02 PM", "inf")
        ),
    ],
)
def test_annotations_report_an_invalid_time_with_its_line(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        annotate_recordings(tmp_path, f"video,start,end,label\n{rows}\n")


def test_annotations_reject_a_start_column_without_an_end_column(tmp_path):
    with pytest.raises(InputError, match=r"no end column\. Name it, as in `columns={'end'"):
        annotate_recordings(tmp_path, "video,start,Ende,label\na,1,2,x\n")


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(PATHS, max_size=8), st.sets(PATHS, max_size=3))
def test_find_candidate_clips_includes_every_match(names, paths):
    candidate_index = NameIndex(
        compress(names, find_candidate_clips(ClipTable.from_infos(list(map(ClipInfo, names))), paths))
    )
    for path in paths:
        assert candidate_index.find_matches(path) == NameIndex(names).find_matches(path)
