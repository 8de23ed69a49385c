"""Fit an encoder on descriptors that are already in Zarr, and write one vector for each clip, on your own Dask client.

    python jobs/encode_from_zarr.py INPUT OUTPUT --words 1000 --levels 2 --scheduler tcp://127.0.0.1:8786

INPUT is a Zarr group with the arrays "descriptors" (n_rows, n_dims) and "offsets" (n_clips + 1). Every run reads it in
place, so there is no copy that could become stale. Each combination of --words and --levels has its own outputs.
"""

import argparse
from pathlib import Path

import zarr
from distributed import Client

import dhbow


def run_job(input_path: Path, output_directory: Path, n_words: int, n_levels: int) -> None:
    group = zarr.open_group(input_path, mode="r")
    clips = dhbow.Collection.from_dask_array(group["descriptors"], group["offsets"][:])  # also takes labels and names
    encoder = dhbow.HBoW(n_words=n_words, n_levels=n_levels, random_state=0).fit(clips)
    output_path = output_directory / f"hbow-{n_words}x{n_levels}"
    encoder.transform_to(clips, output_path.with_suffix(".zarr"), overwrite=True)
    dhbow.save_model(encoder, output_path.with_suffix(".model"), overwrite=True)
    print(f"Saved {output_path}.zarr and {output_path}.model")


if __name__ == "__main__":  # the processes of a local cluster import this file
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input", type=Path, help="Zarr group, at a path that every worker can read")
    parser.add_argument("output", type=Path, help="directory for the vectors and models, which every worker can write")
    parser.add_argument("--words", type=int, default=1000, help="number of visual words per level")
    parser.add_argument("--levels", type=int, default=2, help="number of HBoW levels")
    parser.add_argument("--scheduler", help="address of a Dask scheduler (default: start a local cluster)")
    arguments = parser.parse_args()

    # dhbow uses the current client, however it was created. Dask's default dashboard would listen on every interface.
    local_options = {} if arguments.scheduler else {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(arguments.scheduler, **local_options), dhbow.show_progress():
        run_job(arguments.input.absolute(), arguments.output.absolute(), arguments.words, arguments.levels)
