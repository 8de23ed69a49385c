"""Time opening, appending to and relabeling a synthetic store of many short clips.

python stores.py DIRECTORY [--clips 1000000]

Each operation runs in a new process, so its time and peak memory include starting Python and importing dhbow.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

N_DIMS = 8
ROWS_PER_CLIP = 2
CLIPS_PER_GROUP = 40
N_CLASSES = 100
N_RUNS = 3


def format_clip_name(index: int) -> str:
    return f"class{index % N_CLASSES:03}/person{index // CLIPS_PER_GROUP:06}/take{index:07}"


def write_store(path: Path, n_clips: int) -> None:
    """Write clips that have the metadata of extracted videos."""
    import numpy as np

    import dhbow
    from dhbow.utils.arrays import make_object_array

    rng = np.random.default_rng(0)
    names = list(map(format_clip_name, range(n_clips)))
    clips = dhbow.Collection.from_dask_array(
        rng.random((n_clips * ROWS_PER_CLIP, N_DIMS), np.float32),
        np.arange(n_clips + 1) * ROWS_PER_CLIP,
        names=names,
        labels=[name.split("/")[0] for name in names],
        groups=[name.split("/")[1] for name in names],
        durations=rng.integers(25, 500, n_clips) / 25,
        frame_sizes=[(320, 240)] * n_clips,
    )
    fingerprints = make_object_array(f"{index:032x}" for index in range(n_clips))
    replace(clips, table=clips.table.assign_columns({"source": fingerprints})).save(path)


def write_input_file(directory: Path, run: int) -> Path:
    import numpy as np

    path = directory / f"class000/person000000/new{time.time_ns()}.npy"
    path.parent.mkdir(parents=True)
    np.save(path, np.random.default_rng().random((ROWS_PER_CLIP + run, N_DIMS), np.float32))
    return directory


def measure_process(*arguments: object) -> tuple[float, float]:
    """Return the duration in seconds and the peak memory in MB of a Python process."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed with status {status}")
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024


def make_commands(store: Path, run: int) -> dict[str, tuple[object, ...]]:
    run_directory = store.parent / f"inputs{time.time_ns()}"
    inputs = write_input_file(run_directory / "files", run)
    exact_file = run_directory / "exact.csv"
    exact_file.write_text(f"clip,label\n{format_clip_name(7)},relabeled{run}\n")
    short_file = run_directory / "short.csv"
    short_file.write_text(f"clip,label\nTake0000008.mp4,relabeled{run}\n")
    prefix = f"import dhbow, numpy as np; store = {str(store)!r}; "
    rows = f"np.ones((2, {N_DIMS}), np.float32)"
    return {
        "import dhbow alone": ("-c", prefix + "dhbow.open_collection"),
        "open_collection": ("-c", prefix + "dhbow.open_collection(store)"),
        "open_collection and read a clip": ("-c", prefix + "dhbow.open_collection(store)[-1]"),
        "write_collection, append": ("-c", prefix + f"dhbow.write_collection([{rows}], store, append=True)"),
        "relabel": ("-c", prefix + f"dhbow.relabel(store, {str(exact_file)!r})"),
        "dhbow import --append": ("-m", "dhbow", "import", inputs, store, "--append"),
        "dhbow label, by file name": ("-m", "dhbow", "label", store, short_file),
        "dhbow info": ("-m", "dhbow", "info", store),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--clips", type=int, default=1_000_000)
    arguments = parser.parse_args()
    store = arguments.directory / f"clips{arguments.clips}.zarr"
    if not store.exists():
        # A child inherits its parent's peak memory, so the parent must stay small.
        process = multiprocessing.Process(target=write_store, args=(store, arguments.clips))
        process.start()
        process.join()
    measurements: dict[str, list[tuple[float, float]]] = {}
    for run in range(N_RUNS):
        for title, command in make_commands(store, run).items():
            measurements.setdefault(title, []).append(measure_process(*command))
    for title, runs in measurements.items():
        seconds, megabytes = sorted(runs)[N_RUNS // 2]
        print(f"{title:34} {seconds:5.2f} s {megabytes:5.0f} MB")


if __name__ == "__main__":
    main()
