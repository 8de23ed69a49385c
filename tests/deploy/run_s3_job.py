"""Usage: run_s3_job.py TRAIN_OPTIONS...

Runs a complete job on the S3 server in the environment, from the input files in the working directory. It writes the
model, the vectors and its observations (observations.json) there, for test_object_store.py to check.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
import s3fs

import dhbow
from dhbow.cli.main import cli

STORE = "s3://bucket/store"
MODEL = "s3://bucket/model"


def run_commands(train_options):
    commands = [
        ["import", "in/first", STORE, "--manifest", "first.csv"],
        ["import", "in/first", "in/second", STORE, "--append", "--manifest", "all.csv"],
        ["train", STORE, MODEL, *train_options],
        ["encode", MODEL, STORE, "s3://bucket/vectors"],
        ["encode", MODEL, STORE, "s3://bucket/vectors.npz"],
        ["evaluate", STORE, "--out", "s3://bucket/results", "--folds=2", "--words=4", "--levels=1"],
    ]
    with dhbow.cluster(2) as client:
        for command in commands:
            cli([*command, "--scheduler", client.scheduler.address], standalone_mode=False)


def write_to_glob_like_paths(filesystem):
    """Write and replace outputs whose paths, read as glob patterns, match other outputs. Return all keys."""
    clips = dhbow.open_collection(STORE)
    encoder = dhbow.load_model("model")[0]
    filesystem.mkdir("globs")
    for name in ("v1.zarr", "run1/v.zarr", "v?.zarr", "run[1]/v.zarr", "v?.zarr", "run[1]/v.zarr"):
        encoder.transform_to(clips[: len(name)], f"s3://globs/{name}", overwrite=True)
    filesystem.invalidate_cache()
    return filesystem.find("globs")


def write_with_lost_lock(filesystem):
    """Write a store while another writer takes over its lock, and return the error message."""

    def iter_clips():
        yield np.ones((2, 40))
        filesystem.pipe("bucket/.store.lock", b"a later writer")

    try:
        dhbow.write_collection(iter_clips(), STORE, overwrite=True)
    except dhbow.StorageError as error:
        return str(error)
    return None


def main(train_options):
    filesystem = s3fs.S3FileSystem()
    filesystem.mkdir("bucket")
    run_commands(train_options)
    filesystem.invalidate_cache()
    filesystem.get("bucket/model", "model")
    filesystem.get("bucket/vectors.npz", "vectors.npz")
    np.save("vectors", dhbow.load_vectors("s3://bucket/vectors")[0])

    observations = {}
    observations["keys"] = [key for key in filesystem.find("bucket") if not re.search("/(segment|table)-", key)]
    observations["valid_store_problems"] = dhbow.verify(STORE)
    observations["glob_keys"] = write_to_glob_like_paths(filesystem)
    observations["lost_lock_error"] = write_with_lost_lock(filesystem)
    chunk = dhbow.open_collection(STORE).get_rows().sources[0].location / "c/0/0"
    chunk.remove_file()
    observations["corrupt_store_problems"] = dhbow.verify(STORE)
    Path("observations.json").write_text(json.dumps(observations))


if __name__ == "__main__":
    main(sys.argv[1:])
