"""Columns of times: their names, their units, and those that no field uses."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dhbow import InputError
from dhbow.data.schema import ClipInfo
from dhbow.ingest.annotation_formats.times import parse_plain_seconds, parse_time
from tests.support.annotations import RECORDINGS, SPANS, format_rows, read_field, read_spans

ROW = "{video},{start},{end},{label}"
CLIP_LABELS = {"day1.mp4": ("groom", "rear"), "day2.mp4": ("hop",)}


@pytest.mark.parametrize(
    ("names", "scale"),
    [
        ("Start (s),Stop (s)", 1),
        ("t_start,t_end", 1),
        ("startTime,endTime", 1),
        ("time_begin,time_finish", 1),
        ("Onset [sec],Offset [sec]", 1),
        ("action_start,action_end", 1),
        ("time,end", 1),
        ("start_ms,end_ms", 1000),
        ("Start (milliseconds),End", 1000),
        ("start_frame,end_frame", 25),
        ("FrameStart,FrameEnd", 25),
        ("first frame,last frame", 25),
        ("Start (min),End (min)", 1 / 60),
    ],
)
def test_time_columns_are_read_in_the_unit_that_their_names_state(path, names, scale):
    spans = read_spans(path, format_rows(f"video,{names},label", ROW, scale))
    assert spans == {name: tuple(map(pytest.approx, clip_spans)) for name, clip_spans in SPANS.items()}


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("video,Start (mm:ss),End (mm:ss),label", "{video},0:{start:02},0:{end:02},{label}"),
        ("video,Start (hh:mm:ss),End (hh:mm:ss),label", "{video},00:00:{start:02}.000,00:00:{end:02}.000,{label}"),
        ("video,start,end,label,type", "{video},{start},{end},{label},{label}"),
        ("video,start,duration,label", "{video},{start},{length},{label}"),
        ("video,start,end,duration,label", "{video},{start},{end},999,{label}"),
        ("video,start_frame,stop_frame,start_timestamp,stop_timestamp,label", "{video},1,2,{start},{end},{label}"),
        ("video\tstart\tend\tlabel", "{video}\t{start},000\t{end},000\t{label}"),
        ("video start end label", "{video} {start}e0 {end}.0 {label}"),
        ('"video" "start" "end" "label"', None),
    ],
)
def test_time_columns_read_each_notation(path, header, template):
    r_rows = [
        f'"{number}" {line}' for number, line in enumerate(format_rows("", ROW.replace(",", " ")).splitlines(), 1)
    ]
    assert read_spans(path, format_rows(header, template) if template else "\n".join([header, *r_rows])) == SPANS


def test_time_unit_applies_to_columns_that_state_none(path):
    assert read_spans(path, format_rows("video,start,end,label", ROW, 25), time_unit="frames") == SPANS
    columns = {"start": "Anfang (ms)", "end": "Ende (ms)"}
    assert read_spans(path, format_rows("video,Anfang (ms),Ende (ms),label", ROW, 1000), columns=columns) == SPANS
    with pytest.raises(InputError, match="`time_unit='frames'` contradicts the name of the column 'start_ms'"):
        read_spans(path, format_rows("video,start_ms,end_ms,label", ROW), time_unit="frames")


def test_minutes_that_a_spreadsheet_read_as_hours_are_asked_about(path):
    text = format_rows("video,Start (mm:ss),End (mm:ss),label", "{video},00:{start:02}:00,00:{end:02}:00,{label}")
    with pytest.raises(InputError, match="`time_unit='m:ss'`"):
        read_spans(path, text)
    assert read_spans(path, text, time_unit="m:ss") == SPANS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('video,start,end,label\nday1,950,"1,200",a', "may separate thousands or decimals"),
        ('video,start,end,label\nday1,"1,100","1,200",a', "may separate thousands or decimals"),
        ("video;start;end;label\nday1;1;2;a\nday1;1.100;1.200;a", "may separate thousands or decimals"),
        ("video\tstart\tend\tlabel\nday1\t0,5\t1.200\ta", "may separate thousands or decimals"),
        ("video,start_ms,end_ms,label\nday1,950,1.200,a", "may separate thousands or decimals"),
        ("video;start_frame;end_frame;label\nday1;950;1.000;a", "'1.000' is not an integer"),
        ("video,start (mm:ss),end (mm:ss),label\nday1,0.10,0.45,a", "'0.10' has no colon"),
        ("video,start,end,label\nday1,00:00:01:10,00:00:02:00,a", "is a timecode"),
        ("video,start_frame,end (s),label\nday1,1,2,a", "both be frame numbers"),
        ("video,start,onset,end,label\nday1,1,2,3,a", "'start' and 'onset' could each be the start"),
        ("video,start,end,label\nday1,1,#VALUE!,a", "line 2: The time '#VALUE!'"),
        ("video,start,end,label\nday1,1,NA,a", "line 2: The label has no end time"),
    ],
)
def test_ambiguous_times_are_errors(path, text, message):
    with pytest.raises(InputError, match=message):
        read_spans(path, text)


@given(
    st.lists(st.text("0123456789.\n", max_size=8), min_size=1, max_size=3)
    | st.lists(
        st.from_regex(r"[0-9]{1,2}:[0-6][0-9]:[0-6][0-9](\.[0-9]{0,3})?", fullmatch=True), min_size=1, max_size=3
    )
)
def test_parse_plain_seconds_matches_parse_time(cells):
    if (seconds := parse_plain_seconds(cells)) is not None:
        assert seconds == [parse_time("seconds", cell) for cell in cells]


@pytest.mark.parametrize(
    ("rows", "first_frame", "expected"),
    [
        ([(0, 50), (50, 100)], None, [(0, 2), (2, 4)]),
        ([(0, 49), (50, 99)], None, [(0, 2), (2, 4)]),
        ([(1, 50), (51, 100)], 1, [(0, 2), (2, 4)]),
        ([(1, 51), (51, 101)], 1, [(0, 2), (2, 4)]),
        ([(26, 50), (76, 100)], 1, [(1, 2), (3, 4)]),
    ],
)
def test_consecutive_frame_ranges_neither_overlap_nor_leave_gaps(path, rows, first_frame, expected):
    text = "video,start_frame,end_frame,label\n" + "".join(f"day1,{start},{end},a{start}\n" for start, end in rows)
    assert [span[:2] for span in read_spans(path, text, first_frame=first_frame)["day1.mp4"]] == expected


def test_frame_numbers_need_a_constant_frame_rate(path):
    infos = [info._replace(frame_rate=None) for info in RECORDINGS]
    text = format_rows("video,start_frame,end_frame,label", ROW, 10)
    with pytest.raises(InputError, match=r"variable or unrecorded frame rate.*`annotation_rate`"):
        read_spans(path, text, infos=infos)
    assert read_spans(path, text, infos=infos, annotation_rate=10) == SPANS
    assert read_spans(path, text, annotation_rate=10) == SPANS


@pytest.mark.parametrize(
    ("names", "template"),
    [
        ("Anfang,Ende", "{start},{end}"),
        ("t0,t1", "{start}.5,{end}.5"),
        ("In,Out", "0:{start:02},0:{end:02}"),
        ("when,notes", "0:{start:02}-0:{end:02},ok"),
        ("segment,notes", "{start}.0 to {end}.0,ok"),
        ("frames,notes", "{start}-{end},ok"),
        ("starts at about,notes", "{start} s,ok"),
    ],
)
def test_unrecognized_time_columns_are_never_dropped(path, names, template):
    text = format_rows(f"video,{names},label", f"{{video}},{template},{{label}}")
    with pytest.raises(InputError, match=r"look like times.*`ignore_columns=.*\nThe columns of .* are 'video', "):
        read_spans(path, text)
    assert read_field("labels", path, text, ignore_columns=names.split(",")) == CLIP_LABELS


@pytest.mark.parametrize(
    ("names", "template"),
    [
        ("duration,num_frames", "60,1500"),
        ("length,fps", "1:00,25"),
        ("timestamp,media", "2024-01-02T10:30,web"),
        ("height,width", "240,320"),
        ("upload time,notes", "2024-01-02 10:30,seen at 0:05 first"),
    ],
)
def test_properties_of_entire_clips_are_ignored_with_a_message(path, names, template, caplog):
    caplog.set_level("INFO")
    text = format_rows(f"video,{names},label", f"{{video}},{template},{{label}}")
    assert read_field("labels", path, text) == CLIP_LABELS
    assert names.replace(",", ", ") in caplog.text


def test_times_can_be_switched_off(path):
    text = format_rows("video,start,end,start_frame,end_frame,label", "{video},{start},{end},1,2,{label}")
    assert read_field("labels", path, text, columns={"start": None, "end": None}) == CLIP_LABELS


def test_labels_that_include_their_times_are_spans_or_an_error(path):
    text = "id,actions\nday1,groom 2.00 8.00;rear 12.00 15.00\nday2,\n"
    assert read_spans(path, text) == SPANS | {"day2.mp4": ()}
    text = "video,label\nday1,groom 0:02-0:08\n"
    with pytest.raises(InputError, match="seem to include times"):
        read_spans(path, text)
    assert read_field("labels", path, text, columns={"label": 1}) == {"day1.mp4": ("groom 0:02-0:08",)}


@pytest.mark.parametrize("duration", [10.0, 6.5, None])
@pytest.mark.parametrize("names", [("abc.mp4", "x-z.mp4"), ("abc_000000_000010.mp4", "x-z_000417_000427.mp4")])
def test_kinetics_labels_its_trimmed_clips(path, names, duration):
    text = "label,youtube_id,time_start,time_end,split\nski,abc,0,10,train\nrow,x-z,417,427,val\n"
    infos = [ClipInfo(name, duration=duration, hash=name) for name in names]
    assert read_field("labels", path, text, infos=infos) == dict(zip(names, [("ski",), ("row",)], strict=True))


def test_times_apply_to_videos_that_are_not_trimmed(path, caplog):
    assert read_spans(path, "label,youtube_id,time_start,time_end\nski,day2,30,40\n") == {
        "day2.mp4": ((30, 40, "ski"),)
    }
    assert read_spans(path, "video,start,end,label\nday1,0,60,ski\n") == {"day1.mp4": ((0, 60, "ski"),)}
    assert not caplog.text
    assert read_field("labels", path, "video,start,end,label\nday1,300,360,ski\n") == {"day1.mp4": ("ski",)}
    assert "already trimmed" in caplog.text


def test_point_events_become_short_spans(path, caplog):
    text = "video,start,end,label\nday1,0,0,a\nday1,30,30,b\nday1,60,60,c\n"
    assert read_spans(path, text) == {"day1.mp4": ((0, 0.5, "a"), (29.5, 30.5, "b"), (59.5, 60, "c"))}
    assert "Point events, each of which labels 1 s: 3" in caplog.text
    assert read_spans(path, text, point_duration=0) == {"day1.mp4": ()}
    assert "Skipped point events: 3" in caplog.text
    with pytest.raises(InputError, match=r"line 2: 'day1\.mp4' lasts 60"):
        read_spans(path, "video,start,end,label\nday1,70,70,a\n")


def test_a_single_time_column_is_asked_about(path):
    text = "video,time,label\nday1,0:10,jump\n"
    with pytest.raises(InputError, match="gives one time for each label"):
        read_spans(path, text)
    assert read_spans(path, text, point_duration=2) == {"day1.mp4": ((9, 11, "jump"),)}
    assert read_field("labels", path, text, columns={"time": None}) == {"day1.mp4": ("jump",)}
