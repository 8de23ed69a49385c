"""Annotation files through the command line, on stores of real video files."""

from fractions import Fraction

import av
import numpy as np
import pytest

import dhbow
from tests.support.annotations import SPANS, read_spans
from tests.support.commands import run_command
from tests.support.descriptor_files import write_file

GROOMING = {"day1.mp4": ((2, 8, "groom"),)}
SHARED_CASES = {
    "mmss.csv": SPANS,
    "elan-export.txt": SPANS,
    "frames.csv": SPANS,
    "boris-tabular.csv": SPANS,
    "boris-aggregated.csv": GROOMING | {"day2.mp4": ((3, 9, "rear"),)},
    "boris-point-event.csv": {"day1.mp4": ((2, 8, "groom"), (11.5, 12.5, "jump"))},
    "boris-two-subjects.csv": {"day1.mp4": ((2, 8, "groom"), (3, 9, "rear"))},
    "boris-joined-videos.csv": GROOMING | {"day2.mp4": ((5, 10, "rear"),)},
    "times-in-a-cell.csv": {"day1.mp4": ((2, 8.5, "c001"), (9, 12, "c002")), "day2.mp4": ((3, 9, "c001"),)},
    "two-label-columns.csv": GROOMING | {"day2.mp4": ((3, 9, "rear"),)},
    "workbook.xlsx": GROOMING,
}


def write_video(path, frame_times, rate=25):
    """Write a synthetic video whose frames have the timestamps `frame_times`, in units of 1 / `rate` seconds."""
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=rate, width=32, height=32)
        for time in frame_times:
            frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), format="rgb24")
            frame.pts = time
            frame.time_base = 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def test_extract_reads_a_directory_of_frame_ranges_with_options_alone(tmp_path):
    for name in ("task_B001_capture1", "task_B001_capture2", "task_C001_capture1"):
        write_video(tmp_path / f"{name}.avi", range(90), rate=30)
    write_file(tmp_path / "transcriptions/task_B001.txt", "31 60 G1 \r\n61 90 G5 \r\n")
    write_file(tmp_path / "transcriptions/task_C001.txt", "1 30 G1 \r\n")
    arguments = ["extract", tmp_path, tmp_path / "s.zarr", "--size", 32, "--manifest", tmp_path / "transcriptions"]
    assert "Pass --time-unit frames, with --first-frame 1" in run_command(*arguments, status=1).stderr
    arguments += ["--time-unit", "frames", "--first-frame", 1, "--group-pattern", r"_([A-Z])\d"]
    assert "--name-pattern" in run_command(*arguments, status=1).stderr
    run_command(*arguments, "--name-pattern", "(.*)_capture")
    clips = dhbow.open_collection(tmp_path / "s.zarr")
    assert clips.spans == [((1, 2, "G1"), (2, 3, "G5"))] * 2 + [((0, 1, "G1"),)]
    assert clips.groups.tolist() == ["B", "B", "C"]


def test_extract_records_only_a_constant_frame_rate(tmp_path):
    write_video(tmp_path / "constant.mkv", range(90), rate=Fraction(30000, 1001))
    write_video(tmp_path / "halved.mp4", range(0, 120, 2))
    write_video(tmp_path / "variable.mp4", [*range(50), *range(50, 150, 3)])
    clips = dhbow.extract(tmp_path, tmp_path / "s.zarr", features=dhbow.Dense(short_side=32))
    assert [info.frame_rate for info in clips.infos] == [pytest.approx(29.97, abs=1e-3), 12.5, None]


def test_label_suggests_options_that_work_as_printed(tmp_path):
    dhbow.Collection.from_arrays([np.ones((2, 4))], names=["a"], durations=[9]).save(tmp_path / "s.zarr")
    arguments = ["label", tmp_path / "s.zarr", write_file(tmp_path / "a.csv", "video,In,Out,label\na,1,2,x\n")]
    message = run_command(*arguments, status=1).stderr
    for options, expected in [
        ("--column start=In --column end=Out", ((1, 2, "x"),)),
        ("--ignore-column In --ignore-column Out", None),
    ]:
        assert options in message
        run_command(*arguments, *options.split())
        assert dhbow.open_collection(tmp_path / "s.zarr").spans == [expected]
    assert (
        "requires --manifest"
        in run_command("import", tmp_path, tmp_path / "t.zarr", "--first-frame", 0, status=2).stderr
    )


@pytest.mark.parametrize("name", SHARED_CASES)
def test_annotations_read_the_shared_cases(real_data, name):
    path = real_data.parent / "cases/annotations" / name
    assert read_spans(path) == SHARED_CASES[name]
