"""The files of BORIS, ELAN and ActivityNet. All are synthetic."""

import json

import pytest

from dhbow import InputError
from dhbow.data.schema import ClipInfo
from tests.support.annotations import (
    RECORDINGS,
    ROWS,
    SPANS,
    annotate,
    format_rows,
    make_elan_document,
    read_field,
    read_spans,
)

BORIS_COLUMNS = "Observation id,Source,Time offset (s),Media duration (s),Subject,Behavior,Behavioral category"
BORIS_OBSERVATION = "obs,player #1:D:/lab/day1.mp4;D:/lab/day2.mp4|player #2:side.mp4,{offset},60.000;120.000|9.000"
ELAN_TIMES = "00:00:{start:02}.000\t{start}.0\t00:00:{end:02}.000\t{end}.0\t00:00:{length:02}.000\t{length}.0"


@pytest.mark.parametrize("offset", [0, 100, -1])
def test_boris_times_count_from_the_start_of_the_observation(path, offset):
    prefix = BORIS_OBSERVATION.format(offset=offset)
    events = [(2, 8, "groom"), (58, 63, "rear"), (70, 75, "hop")]
    expected = {"day1.mp4": ((2, 8, "groom"), (58, 60, "rear")), "day2.mp4": ((0, 3, "rear"), (10, 15, "hop"))}
    aggregated = [f"{BORIS_COLUMNS},Behavior type,Start (s),Stop (s),Duration (s),Media file name,Image index start"]
    tabular = [f"{BORIS_COLUMNS},Behavior type,Time,Media file name,Image index"]
    for start, end, label in events:
        row = f"{prefix},No focal subject,{label},Not defined"
        aggregated.append(f"{row},STATE,{start + offset}.000,{end + offset}.000,1,Not found,NA")
        tabular += [f"{row},START,{start + offset},Not found,7", f"{row},STOP,{end + offset},Not found,9"]
    assert read_spans(path, "\n".join(aggregated)) == expected
    assert read_spans(path, "\n".join(tabular)) == expected
    assert read_field("group", path) == dict.fromkeys(expected)


def test_boris_lists_the_videos_of_an_observation_that_have_no_events(path):
    text = f"{BORIS_COLUMNS},Start (s),Stop (s)\n{BORIS_OBSERVATION.format(offset=0)},,hop,,63,69"
    assert read_spans(path, text) == {"day1.mp4": (), "day2.mp4": SPANS["day2.mp4"]}
    assert read_spans(path, infos=RECORDINGS[1:], skip_unmatched=True) == {"day2.mp4": SPANS["day2.mp4"]}


def test_boris_7_has_the_observation_above_the_header(path):
    preamble = "Observation id,obs\n,\nMedia file(s),\nPlayer #1,day1.mp4\nPlayer #1,day2.mp4\nTime offset (s),1.0\n"
    rows = "64,day2.mp4,180,,hop,START\n70,day2.mp4,180,,hop,STOP\n"
    text = f"{preamble}Time,Media file path,Total length,Subject,Behavior,Status\n{rows}"
    assert read_spans(path, text) == {"day1.mp4": (), "day2.mp4": SPANS["day2.mp4"]}


def test_boris_without_a_list_of_videos_orders_them_by_their_events(path):
    header = "Observation id,Behavior,Start (s),Stop (s),Media file name"
    spans = read_spans(path, f"{header}\nobs,hop,63,69,day2.mp4\nobs,groom,2,8,day1.mp4\n")
    assert spans == {"day1.mp4": ((2, 8, "groom"),), "day2.mp4": SPANS["day2.mp4"]}

    text = format_rows(header, "obs,{label},{start},{end},{video}")
    with pytest.raises(InputError, match=r"line 4: The event at 3 s is not in 'day2\.mp4', which plays from 60 s"):
        annotate(path, text)
    assert read_spans(path, ignore_columns="Observation id") == SPANS
    with pytest.raises(InputError, match="lasts 180 s, but the videos that its events name last 120 s"):
        annotate(path, f"{header},Total length\nobs,hop,63,69,day2.mp4,180\n")


def test_unpaired_starts_and_stops_are_errors(path):
    rows = ["a,START,1", "a,START,2", "a,STOP,3", "b,STOP,4", "c,START,5", "d,PAUSE,6", "e,POINT,7"]
    with pytest.raises(InputError) as error:
        annotate(path.with_name("day1.csv"), "\n".join(["Behavior,Behavior type,Time", *rows]))
    for message in ["2: The event starts again", "5: The event stops, but", "6: The event starts, but", "7: The type"]:
        assert f"line {message}" in str(error.value)


def test_subjects_can_be_selected_or_made_part_of_the_label(path):
    rows = ["A,groom,START,2", "B,groom,START,4", "A,groom,STOP,8", "B,groom,STOP,9"]
    path = path.with_name("day1.csv")
    text = "\n".join(["Subject,Behavior,Status,Time", *rows])
    assert read_spans(path, text) == {"day1.mp4": ((2, 8, "groom"), (4, 9, "groom"))}
    assert read_spans(path, subjects="B") == {"day1.mp4": ((4, 9, "groom"),)}
    assert read_spans(path, columns={"label": "Subject+Behavior"}) == {
        "day1.mp4": ((2, 8, "A groom"), (4, 9, "B groom"))
    }


@pytest.mark.parametrize(
    ("subjects", "expected"),
    [
        (["A", "B", "A", "C"], ["A", "B", "A", "C"]),
        (["AB", "C", "bD", "E"], ["A+B+D", "C", "A+B+D", "E"]),
        (["AB", "CD", "BC", "E"], ["A+B+C+D", "A+B+C+D", "A+B+C+D", "E"]),
        (["AB", "AB", "A", "B"], [None] * 4),
    ],
)
def test_no_subject_is_in_two_groups(path, subjects, expected):
    infos = [ClipInfo(f"v{index}", duration=9.0) for index in range(4)]
    rows = [f"v{index},1,2,x,{subject}" for index, names in enumerate(subjects) for subject in names]
    groups = read_field("group", path, "\n".join(["video,start,end,label,subject", *rows]), infos=infos)
    assert list(groups.values()) == expected


def test_boris_project_alternates_starts_and_stops(tmp_path):
    events = [[3, "", "groom", "", ""], [9, "", "groom", "", "", 200], [66, "", "jump", "", ""]]
    observation = {"type": "MEDIA", "file": {"1": ["day1.mp4", "day2.mp4"]}, "time offset": 1, "events": events}
    behaviors = {"0": {"code": "groom", "type": "State event"}, "1": {"code": "jump", "type": "Point event"}}
    project = {"behaviors_conf": behaviors, "observations": {"a": observation, "b": {"type": "LIVE"}}}
    expected = {"day1.mp4": ((2, 8, "groom"),), "day2.mp4": ((4.5, 5.5, "jump"),)}
    assert read_spans(tmp_path / "study.boris", json.dumps(project)) == expected


@pytest.mark.parametrize(
    "tiers",
    [
        {'TIER_ID="action"': SPANS["day1.mp4"], 'TIER_ID="unused"': []},
        {'TIER_ID="Behavior"': SPANS["day1.mp4"], 'TIER_ID="notes"': [(1, 2, "dark")]},
        {'TIER_ID="groom"': [(2, 8, "")], 'TIER_ID="rear"': [(12, 15, "rear")]},
        {'TIER_ID="a" PARTICIPANT="A"': [(2, 8, "groom")], 'TIER_ID="b" PARTICIPANT="B"': [(12, 15, "rear")]},
    ],
)
def test_elan_document_needs_no_options_if_its_tiers_are_of_one_kind(tmp_path, tiers):
    assert read_spans(tmp_path / "any.eaf", make_elan_document(tiers)) == {"day1.mp4": SPANS["day1.mp4"]}


def test_elan_document_divides_a_parent_among_its_dependent_annotations(tmp_path):
    tiers = {
        'TIER_ID="symbolic"': [("a10", None, "a"), ("a10", None, "b")],
        'TIER_ID="speech"': [(2, 8, "hello there")],
        'TIER_ID="unaligned"': [(2, "X", "c"), ("X", 8, "d")],
    }
    path = tmp_path / "any.eaf"
    with pytest.raises(InputError, match=r"'speech' \(1 annotations, such as 'hello there'\).*`tiers='symbolic'`"):
        annotate(path, make_elan_document(tiers))
    assert read_spans(path, tiers="symbolic") == {"day1.mp4": ((2, 5, "a"), (5, 8, "b"))}
    assert read_spans(path, tiers=["Unaligned"]) == {"day1.mp4": ((2, 5, "c"), (5, 8, "d"))}


def test_elan_document_finds_its_video_and_its_clock(tmp_path):
    tiers = {'TIER_ID="action"': [(2, 8, "groom")]}
    media = (
        '<MEDIA_DESCRIPTOR MEDIA_URL="file:///day1.wav" MIME_TYPE="audio/x-wav"/>'
        '<MEDIA_DESCRIPTOR MEDIA_URL="file:///d%61y2.mp4" MIME_TYPE="video/mp4" TIME_ORIGIN="1500"/>'
    )
    infos = [info._replace(clock_offset=0.5) for info in RECORDINGS]
    assert read_spans(tmp_path / "a.eaf", make_elan_document(tiers, media), infos=infos) == {
        "day2.mp4": ((3, 9, "groom"),)
    }
    assert read_spans(tmp_path / "day2.eaf", make_elan_document(tiers, "")) == {"day2.mp4": ((2, 8, "groom"),)}


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("", f"action\t\t{ELAN_TIMES}\t{{label}}\t{{video}}.eaf"),
        ("", "action\tAnna\t{start}.0\t{end}.0\t{label}\t{video}.eaf\t/data/{video}.eaf"),
        ("", '"#file:///data/{video} -- offset: 0"\naction\t{start}.0\t{end}.0\t{length}.0\t{label}'),
        ("", '"#{video}.eaf"\n{label}\t\t{start}.0\t{end}.0\t'),
        ("Begin Time - msec\tEnd Time - msec\tPose\tFile\t", "{start}000\t{end}000\t{label}\t{video}.eaf"),
        (
            "\t".join(f"{name} - {unit}" for name in ("Début", "Fin", "Durée") for unit in ("hh:mm:ss.ms", "ss.msec"))
            + "\tPose",
            f'"#{{video}}.eaf"\n{ELAN_TIMES}\t{{label}}',
        ),
    ],
)
def test_elan_text_export_is_read_in_each_layout(path, header, template):
    assert read_spans(path, format_rows(header, template)) == SPANS


def test_elan_text_export_has_a_column_for_each_tier(tmp_path):
    text = "Begin Time - ss.msec\tEnd Time - ss.msec\tPose\tSpeech\n2.0\t8.0\tgroom\tNA\n9.0\t10.0\tNA\thi\n"
    with pytest.raises(InputError, match="The file has the tiers 'Pose'"):
        annotate(tmp_path / "day1.txt", text)
    assert read_spans(tmp_path / "day1.txt", tiers="Pose") == {"day1.mp4": ((2, 8, "groom"),)}
    spans = read_spans(tmp_path / "day1.txt", "Pose\t2000\t8000\tgroom\n", annotation_format="elan")
    assert spans == {"day1.mp4": ((2, 8, "groom"),)}


@pytest.mark.parametrize(("name", "message"), [("Action", "has times but no label"), ("", "no column of labels")])
def test_elan_text_export_needs_labels(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        annotate(tmp_path / "day1.txt", f"Begin Time - ss.msec\tEnd Time - ss.msec\t{name}\n2.0\t8.0\t\n")


def test_activitynet_withholds_the_labels_of_its_test_videos(tmp_path):
    database = {
        "a": {"subset": "training", "annotations": [{"segment": [2, "8.0"], "label": "groom; wash"}]},
        "b": {"subset": "validation", "annotations": []},
        "c": {"subset": "testing", "annotations": []},
    }
    infos = [ClipInfo(f"v_{name}.mp4", duration=9.0) for name in database]
    clips = annotate(tmp_path / "a.json", json.dumps({"version": "1.3", "database": database}), infos=infos).values()
    assert [(clip.split, clip.spans) for clip in clips] == [
        ("train", ((2, 8, "groom; wash"),)),
        ("val", ()),
        ("test", None),
    ]


def test_json_can_be_a_list_of_rows(tmp_path):
    entries = [dict(zip(["video", "start", "end", "label"], row, strict=True)) for row in ROWS]
    assert read_spans(tmp_path / "a.json", json.dumps(entries)) == SPANS
    with pytest.raises(InputError, match="entry 3: The label has no end time"):
        annotate(tmp_path / "a.json", json.dumps([*entries, entries[0] | {"end": None}]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": []}', "JSON with the keys 'images'"),
        ('{"database": {"day1": {"annotations": [{"segment": [1]}]}}}', "video 'day1': An annotation must have"),
        ('{"database": ', "cannot be read as JSON"),
        ('<?xml version="1.0"?><annotations/>', "root element 'annotations'"),
        ("PK\x03\x04 truncated", "cannot be read as a workbook"),
    ],
)
def test_other_documents_are_named_for_what_they_are(path, text, message):
    with pytest.raises(InputError, match=f"labels.csv.*{message}"):
        annotate(path, text)
