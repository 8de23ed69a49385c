"""Compare the CPU time of Parquet import and of `from_dataframe` with that of a bare read, on synthetic tables.

python jobs/benchmarks/tables.py [--rows 400000] [--files 100]
"""

import argparse
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import dhbow

N_DIMS = 128
ROWS_PER_CLIP = 200


def compare_cpu_times(name: str, function: Callable[[], object], baseline: Callable[[], object]) -> None:
    seconds, baseline_seconds = (
        min(timeit.repeat(case, timer=time.process_time, repeat=3, number=1)) for case in (function, baseline)
    )
    print(f"| {name} | {seconds:.3f} | {baseline_seconds:.3f} |", flush=True)


def read_tables(directory: Path) -> None:
    for path in directory.iterdir():
        pq.ParquetFile(path).read(use_threads=False)


def run_benchmarks(frame: pd.DataFrame, layout: str, n_files: int, directory: Path) -> None:
    """Time one long table, and `n_files` files of one clip each."""
    long_directory = directory / "long"
    clip_directory = directory / "clips"
    long_directory.mkdir()
    clip_directory.mkdir()
    frame.to_parquet(long_directory / "table.parquet")
    for index in range(n_files):
        clip_rows = frame[index * ROWS_PER_CLIP :][:ROWS_PER_CLIP]
        clip_rows.drop(columns="clip_id").to_parquet(clip_directory / f"{index}.parquet")

    store = directory / "clips.zarr"
    compare_cpu_times(
        f"import one table, {layout}",
        lambda: dhbow.import_files(long_directory, store, clip_column="clip_id", overwrite=True),
        lambda: read_tables(long_directory),
    )
    compare_cpu_times(
        f"import {n_files} files, {layout}",
        lambda: dhbow.import_files(clip_directory, store, overwrite=True),
        lambda: read_tables(clip_directory),
    )
    compare_cpu_times(
        f"open and read a Dask frame, {layout}",
        lambda: dhbow.Collection.from_dataframe(dd.read_parquet(long_directory)).to_dask_array().sum().compute(),
        lambda: dd.read_parquet(long_directory).compute(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=400_000, help="number of rows in the long table")
    parser.add_argument("--files", type=int, default=100, help="number of files with one clip each")
    arguments = parser.parse_args()
    rows = np.random.default_rng(0).random((arguments.rows, N_DIMS), np.float32)
    clip_ids = (np.arange(len(rows)) // ROWS_PER_CLIP).astype(str)
    wide_frame = pd.DataFrame(rows, copy=False).add_prefix("f").assign(clip_id=clip_ids)
    list_frame = pd.DataFrame({"embedding": list(rows), "clip_id": clip_ids})

    print("| case | dhbow (s) | bare read (s) |\n|---|---|---|")
    compare_cpu_times(
        "open a pandas frame",
        lambda: dhbow.Collection.from_dataframe(wide_frame),
        lambda: (np.isfinite(rows).all(), pd.factorize(wide_frame["clip_id"])),
    )
    for layout, frame in {f"{N_DIMS} columns": wide_frame, "one list column": list_frame}.items():
        with tempfile.TemporaryDirectory() as directory:
            run_benchmarks(frame, layout, arguments.files, Path(directory))


if __name__ == "__main__":
    main()
