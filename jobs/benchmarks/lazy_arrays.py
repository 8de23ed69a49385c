"""Compare fitting and encoding from Dask arrays with the same jobs on a store, on a local cluster.

    python jobs/benchmarks/lazy_arrays.py STORE --gigabytes 10 --workers 2 --worker-memory 2GB

The leading clips of STORE are copied to a plain Zarr array, once for each layout, in STORE's parent directory or in
--directory. That needs as much free space as --gigabytes. The script prints a Markdown table.
"""

import argparse
import hashlib
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from distributed import Client
from harness import make_temporary_directory, print_header, print_row, take_leading_clips, time_call
from scale import MemoryMonitor, get_spilled_bytes
from zarr.storage import LocalStore

import dhbow
from dhbow.filesystem.zarr_arrays import get_chunk_rows
from dhbow.utils.slicing import make_slices

N_CLUSTERS = 1000
N_WARM_UP_CLIPS = 100
DASK_CHUNK_BYTES = 2**27
JOB_NAMES = ["kmeans", "fit_transform", "transform"]
ARRAY_NAMES = ["zstd", "elementwise", "blockwise", "uncompressed", "large"]


class LoggingStore(LocalStore):
    """Append the key of each chunk that any process reads to a file."""

    def _log_read(self, key: str) -> None:
        if key.startswith("c/"):
            with self.root.with_suffix(".log").open("a") as log:
                print(key, file=log)

    async def get(self, key: str, *args: object, **options: object) -> object:
        self._log_read(key)
        return await super().get(key, *args, **options)

    def get_sync(self, key: str, **options: object) -> object:
        self._log_read(key)
        return super().get_sync(key, **options)


def write_array(clips: dhbow.Collection, path: Path, chunk_rows: int, compressors: str | None) -> zarr.Array:
    """Replace the Zarr array at `path` with the descriptors of `clips`, and open it with a `LoggingStore`."""
    shutil.rmtree(path, ignore_errors=True)
    shape = (clips.n_rows, clips.width)
    array = zarr.create_array(
        path, shape=shape, chunks=(chunk_rows, clips.width), dtype=clips.dtype, compressors=compressors
    )
    # Each slice holds entire chunks, which Zarr compresses in parallel.
    row_slices = make_slices(clips.n_rows, chunk_rows * max(1, 2**16 // chunk_rows))
    for row_slice, rows in zip(row_slices, clips.get_rows().iter_blocks(row_slices), strict=True):
        array[row_slice] = rows
    return zarr.open_array(LoggingStore(path, read_only=True), mode="r")


def iter_arrays(clips: dhbow.Collection, path: Path, names: list[str]) -> Iterator[tuple[str, da.Array]]:
    """Yield a description and a Dask array for each layout. An array is valid until the next is yielded."""
    small_rows = get_chunk_rows(clips.width, clips.dtype)
    large_rows = small_rows * (DASK_CHUNK_BYTES // (small_rows * clips.width * clips.dtype.itemsize))
    if {"zstd", "elementwise", "blockwise"} & set(names):
        array = write_array(clips, path, small_rows, "auto")
        large_chunk_array = da.from_zarr(array, chunks=(large_rows, -1))
        if "zstd" in names:
            yield "Zarr, 2 MB chunks, zstd", da.from_zarr(array)
        if "elementwise" in names:
            yield "The same, times 1, in 128 MB Dask chunks", large_chunk_array * 1
        if "blockwise" in names:  # dhbow cannot divide the chunks of an arbitrary function
            yield "The same, through map_blocks, in 128 MB Dask chunks", large_chunk_array.map_blocks(np.copy)
    if "uncompressed" in names:
        yield "Zarr, 2 MB chunks, uncompressed", da.from_zarr(write_array(clips, path, small_rows, None))
    if "large" in names:
        yield "Zarr, 128 MB chunks, uncompressed", da.from_zarr(write_array(clips, path, large_rows, None))


def fit_kmeans(rows: dhbow.Collection | da.Array) -> np.ndarray:
    """Return the centers of a default k-means."""
    return dhbow.KMeans(N_CLUSTERS, random_state=0).fit(rows).cluster_centers_


class JobRunner:
    """Run jobs on a cluster, and compare each with the first run of the same job, which is on the store."""

    def __init__(self, client: Client, encoder: dhbow.HBoW, job_names: list[str], log_path: Path) -> None:
        self._client = client
        self._encoder = encoder
        self._job_names = job_names
        self._log_path = log_path
        self._monitor = MemoryMonitor()
        self._baselines: dict[str, tuple[float, bytes]] = {}

    def run_jobs(self, input_name: str, clips: dhbow.Collection, rows: dhbow.Collection | da.Array) -> None:
        """Print a table row for each job."""
        jobs = {
            "kmeans": partial(fit_kmeans, rows),
            "fit_transform": partial(self._encoder.fit_transform, clips),
            "transform": partial(self._encoder.transform, clips),
        }
        for job_name in self._job_names:
            self._run_job(input_name, job_name, jobs[job_name])

    def _run_job(self, input_name: str, job_name: str, job: Callable[[], np.ndarray]) -> None:
        self._log_path.write_text("")
        self._monitor.reset_peaks()
        seconds, result = time_call(job)
        digest = hashlib.sha256(result).digest()
        store_seconds, store_digest = self._baselines.setdefault(job_name, (seconds, digest))
        read_counts = list(Counter(self._log_path.read_text().split()).values())
        print_row(
            input_name,
            job_name,
            f"{seconds:.1f}",
            f"{store_seconds / seconds:.0%}",
            "yes" if digest == store_digest else "NO",
            f"{np.mean(read_counts):.2f}, {max(read_counts)}" if read_counts else "",
            f"{self._monitor.client_peak_bytes / 1e6:.0f}",
            f"{self._monitor.worker_peak_bytes / 1e6:.0f}",
            f"{sum(self._client.run(get_spilled_bytes).values()):.0f}",
        )


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path, help="store of descriptors, such as one that scale.py wrote")
    parser.add_argument("--gigabytes", type=float, default=10, help="maximum size of the descriptors")
    parser.add_argument("--workers", type=int, default=2, help="number of local worker processes")
    parser.add_argument("--worker-memory", default="2GB", help="memory limit per worker")
    parser.add_argument("--levels", type=int, default=7, help="number of levels of HBoW")
    parser.add_argument("--jobs", nargs="+", choices=JOB_NAMES, default=JOB_NAMES, help="jobs to run")
    parser.add_argument("--arrays", nargs="+", choices=ARRAY_NAMES, default=ARRAY_NAMES, help="layouts to run them on")
    parser.add_argument("--directory", type=Path, help="directory for the Zarr array")
    return parser.parse_args()


def main() -> None:
    """Run the jobs on the store, and then on each array."""
    arguments = parse_arguments()
    all_clips = dhbow.open_collection(arguments.store)
    max_rows = int(arguments.gigabytes * 1e9) // (all_clips.width * all_clips.dtype.itemsize)
    clips = take_leading_clips(all_clips, max_rows)
    offsets = np.cumsum([0, *clips.sizes])
    encoder = dhbow.HBoW(n_levels=arguments.levels, random_state=0)
    with (
        make_temporary_directory(arguments.directory or arguments.store.parent) as directory,
        dhbow.cluster(arguments.workers, worker_memory=arguments.worker_memory) as client,
    ):
        worker_addresses = set(client.nthreads())
        # This also loads the kernels in each worker.
        encoder.fit_transform(clips[:N_WARM_UP_CLIPS] if "fit_transform" in arguments.jobs else clips)
        runner = JobRunner(client, encoder, arguments.jobs, directory / "array.log")
        print(f"{clips}, {clips.n_rows * clips.width * clips.dtype.itemsize / 1e9:.1f} GB.\n")
        result_columns = ("seconds", "rate relative to the store", "same bytes", "mean and maximum reads of a chunk")
        print_header("input", "job", *result_columns, "client peak MB", "worker peak MB", "bytes spilled so far")
        runner.run_jobs("Store", clips, clips)
        for input_name, array in iter_arrays(clips, directory / "array.zarr", arguments.arrays):
            array_clips = dhbow.Collection.from_dask_array(array, offsets, origin=clips.origin)
            runner.run_jobs(input_name, array_clips, array)
        print(f"\nWorkers restarted: {len(worker_addresses - set(client.nthreads()))}.")


if __name__ == "__main__":
    main()
