"""Time the loading of synthetic timed labels into a store, through Python and through the command line."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import dhbow

RECORDING_COUNT = 200
RECORDING_SECONDS = 3600
CLASS_COUNT = 20
REPEAT_COUNT = 3

type Event = tuple[str, float, float, str]


def make_events(count: int) -> list[Event]:
    """Return events that are sorted by video, and of which no two of a video overlap."""
    rng = np.random.default_rng(0)
    per_recording = count // RECORDING_COUNT
    step = RECORDING_SECONDS / per_recording
    events = []
    for index in range(count):
        start = step * (index % per_recording + 0.4 * rng.random())
        label = f"class{rng.integers(CLASS_COUNT)}"
        events.append((f"day{index // per_recording}.mp4", round(start, 3), round(start + 0.5 * step, 3), label))
    return events


def format_clock_time(seconds: float) -> str:
    return f"{seconds // 3600:.0f}:{seconds // 60 % 60:02.0f}:{seconds % 60:06.3f}"


def format_seconds_table(events: list[Event]) -> str:
    return "video,start,end,label\n" + "".join(f"{','.join(map(str, event))}\n" for event in events)


def format_clock_table(events: list[Event]) -> str:
    rows = (
        f"{name};{format_clock_time(start)};{format_clock_time(end)};{label}\n" for name, start, end, label in events
    )
    return "video;start;end;label\n" + "".join(rows)


def format_boris_table(events: list[Event]) -> str:
    header = "Observation id,Source,Time offset (s),Subject,Behavior,Behavior type,Start (s),Stop (s),Media file name\n"
    rows = (
        f"{name},player #1:{name},0,No focal subject,{label},STATE,{start},{end},{name}\n"
        for name, start, end, label in events
    )
    return header + "".join(rows)


def format_activitynet(events: list[Event]) -> str:
    database: dict[str, dict[str, list[object]]] = {}
    for name, start, end, label in events:
        database.setdefault(name, {"annotations": []})["annotations"].append({"segment": [start, end], "label": label})
    return json.dumps({"database": database})


FORMATTERS = {
    "CSV, seconds": format_seconds_table,
    "CSV, clock times": format_clock_table,
    "BORIS, aggregated": format_boris_table,
    "ActivityNet": format_activitynet,
}


def measure_seconds(function: partial[object], store: Path) -> float:
    """Return the shortest time of several runs, each on a store without labels."""
    names = [f"day{index}.mp4" for index in range(RECORDING_COUNT)]
    clips = dhbow.Collection.from_arrays([None] * len(names), names=names, durations=[RECORDING_SECONDS] * len(names))
    times = []
    for _ in range(REPEAT_COUNT):
        clips.save(store, overwrite=True)
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, default=100_000, help=f"a multiple of {RECORDING_COUNT}")
    events = make_events(parser.parse_args().labels)
    print("| format | `relabel`, seconds | `dhbow label`, seconds |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory, "days.zarr")
        path = Path(directory, "labels.txt")
        command = [sys.executable, "-m", "dhbow", "label", store, path]
        for format_name, format_events in FORMATTERS.items():
            path.write_text(format_events(events))
            python_seconds = measure_seconds(partial(dhbow.relabel, store, path), store)
            command_seconds = measure_seconds(partial(subprocess.run, command, check=True, capture_output=True), store)
            assert sum(map(len, dhbow.open_collection(store).spans)) == len(events)
            print(f"| {format_name} | {python_seconds:.2f} | {command_seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
