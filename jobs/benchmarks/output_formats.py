"""Measure `transform_to` for each output format on local workers, using a synthetic store.

The CPU time of the client's calling thread is the sequential part of a job, which more workers cannot shorten.
"""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np
from harness import make_temporary_directory, print_header, print_row

import dhbow

N_DIMS = 128
N_WARM_UP_CLIPS = 20
ROWS_PER_CLIP = 200
EXTENSIONS = ("zarr", "parquet", "npy", "npz", "libsvm")


def write_store(path: Path, n_clips: int, rng: np.random.Generator) -> dhbow.Collection:
    def make_clip() -> dhbow.Clip:
        descriptors = rng.integers(0, 256, (ROWS_PER_CLIP, N_DIMS), np.uint8)
        return dhbow.Clip(descriptors, positions=rng.random((ROWS_PER_CLIP, 3)))

    return dhbow.write_collection((make_clip() for _ in range(n_clips)), path)


def make_encoders(rng: np.random.Generator) -> dict[str, dhbow.Encoder]:
    words = rng.uniform(96, 160, (1024, N_DIMS))
    return {
        "VLAD": dhbow.VLAD(codebooks=words[:128], pyramid=True),
        "BoW": dhbow.BoW(codebooks=words, pyramid=True),
        "sparse BoW": dhbow.BoW(codebooks=words, pyramid=True, sparse_output=True),
    }


def measure_output(encoder: dhbow.Encoder, clips: dhbow.Collection, path: Path) -> tuple[float, float, int]:
    """Return the seconds, the sequential CPU seconds and the bytes of one output, whose directory is then removed."""
    encoder.transform_to(clips[:N_WARM_UP_CLIPS], path)
    shutil.rmtree(path.parent)
    start_time = time.perf_counter()
    start_cpu_time = time.thread_time()
    encoder.transform_to(clips, path)
    cpu_seconds = time.thread_time() - start_cpu_time
    seconds = time.perf_counter() - start_time
    n_bytes = sum(file.stat().st_size for file in path.parent.rglob("*") if file.is_file())
    shutil.rmtree(path.parent)
    return seconds, cpu_seconds, n_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=2000, help="number of clips (default: %(default)s)")
    parser.add_argument("--workers", type=int, default=2, help="number of workers (default: %(default)s)")
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    with make_temporary_directory() as directory, dhbow.cluster(arguments.workers):
        clips = write_store(directory / "clips.zarr", arguments.clips, rng)
        print_header("encoder", "features", "format", "MB", "seconds", "sequential CPU seconds")
        for name, encoder in make_encoders(rng).items():
            encoder.fit(clips)
            for extension in EXTENSIONS:
                if (name, extension) == ("VLAD", "libsvm"):  # text does not suit dense vectors of this length
                    continue
                seconds, cpu_seconds, n_bytes = measure_output(encoder, clips, directory / f"out/vectors.{extension}")
                cells = (f"{n_bytes / 1e6:.0f}", f"{seconds:.1f}", f"{cpu_seconds:.2f}")
                print_row(name, encoder.n_features_out, extension, *cells)


if __name__ == "__main__":
    main()
