"""Simulate HBoW encoding on a large cluster, to find the limits of the client and the scheduler.

    python jobs/benchmarks/simulated_cluster.py STORE --workers 128 --gigabytes 500

The client, the scheduler, the workers and dhbow's planning and graphs are real, and communicate over loopback. Reading,
encoding and writing are replaced by waits, whose lengths are first measured on STORE with one thread. The simulated
collection repeats the sizes of its clips. Parallel efficiency is the sum of the waits, divided by the number of workers
and by the elapsed time. The simulation assumes that storage keeps up with any number of workers.
"""

import argparse
import asyncio
import logging
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.queues import Queue
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import dask
import dask.array as da
import numpy as np
from distributed import Client, Scheduler, Worker
from harness import make_temporary_directory, measure_min_seconds, print_header, print_row, take_leading_clips

import dhbow
from dhbow.data.lazy_rows import LazyRows
from dhbow.filesystem.location import Location
from dhbow.filesystem.zarr_arrays import ChunkedArray
from dhbow.parallel.startup import reduce_gc_frequency
from dhbow.utils.arrays import make_object_array

HOST = "127.0.0.1"
N_WORKER_PROCESSES = 4
N_MEASURED_ROWS = 500_000
N_MEASURED_VECTORS = 150
SEGMENT_BYTES = 2**30
WARM_UP_BLOCKS_PER_WORKER = 2
N_GATHERED_FEATURES = 64  # the vectors of `transform` must fit in the client's memory

# Each worker of a real cluster has its own core for monitoring itself. Here, all of them would share a few cores.
WORKER_CONFIG = {
    "distributed.admin.system-monitor.interval": "1h",
    "distributed.admin.tick.interval": "10s",
    "distributed.admin.tick.cycle": "1h",
    "distributed.admin.tick.limit": "1h",
    "distributed.worker.profile.enabled": False,
    "distributed.worker.http.routes": [],
}


class Durations(NamedTuple):
    """Hold the lengths of the waits, in seconds."""

    per_row: float  # to read and encode a descriptor
    per_written_byte: float


@dataclass(frozen=True)
class SimulatedArray(ChunkedArray):
    """Stand for a stored array, without reading or allocating its rows."""

    def read_chunk(self, index: int) -> np.ndarray:
        return np.broadcast_to(self.dtype.type(0), self.shape)


def wait_for_rows(
    seconds_per_row: float, _codebooks: object, _rows: object, region_indices: np.ndarray, n_regions: int
) -> np.ndarray:
    """Wait for as long as reading and encoding a block takes."""
    time.sleep(seconds_per_row * len(region_indices))
    return np.zeros((n_regions, 1), np.float32)


def make_zero_vectors(n_features: int, sums: np.ndarray) -> np.ndarray:
    """Return vectors that occupy no memory."""
    return np.broadcast_to(np.float32(0), (len(sums), n_features))


def stack_zero_vectors(batches: list[np.ndarray], clip_slice: slice) -> np.ndarray:
    """Return a chunk of `transform_lazy` that occupies no memory. The measured wait includes copying the vectors."""
    return np.broadcast_to(np.float32(0), (clip_slice.stop - clip_slice.start, batches[0].shape[1]))


def wait_for_write(seconds_per_byte: float, vectors: np.ndarray) -> None:
    """Wait for as long as writing `vectors` takes."""
    time.sleep(seconds_per_byte * vectors.nbytes)


class SimulatedEncoder(dhbow.Encoder):
    """Wait instead of encoding. The codebooks are sent to the workers as usual."""

    def __init__(self, codebooks: list[np.ndarray], n_features: int, seconds_per_row: float) -> None:
        self.codebooks = codebooks
        self.n_features = n_features
        self.seconds_per_row = seconds_per_row

    def fit_collection(self, clips: dhbow.Collection) -> None:
        pass

    def make_aggregations(self, n_rows: int) -> list[dhbow.Aggregation]:
        accumulate = partial(wait_for_rows, self.seconds_per_row, self.codebooks)
        finalize = partial(make_zero_vectors, self.n_features)
        return [dhbow.Aggregation(accumulate, finalize=finalize, cell_length=self.n_features, accepts_fragments=True)]


def measure_seconds_per_row(encoder: dhbow.HBoW, clips: dhbow.Collection) -> float:
    """Time the real reader and encoder on one thread."""
    measured_clips = take_leading_clips(clips, N_MEASURED_ROWS)
    with dask.config.set(scheduler="sync"):
        return measure_min_seconds(partial(encoder.transform, measured_clips)) / measured_clips.n_rows


def measure_seconds_per_written_byte(encoder: dhbow.HBoW, directory: Path) -> float:
    """Time the real chunk writer."""
    vectors = np.ones((N_MEASURED_VECTORS, encoder.n_features_out), np.float32)
    array = ChunkedArray(Location.from_path(directory / "chunk"), vectors.shape, vectors.dtype, len(vectors))
    return measure_min_seconds(partial(array.write_chunk, 0, vectors)) / vectors.nbytes


@contextmanager
def simulate_store(real_clips: dhbow.Collection, n_bytes: float) -> Iterator[dhbow.Collection]:
    """Yield a collection of `n_bytes` whose rows are in segments of `SimulatedArray`."""
    n_dims = real_clips.width
    row_bytes = 4 * n_dims
    sizes = np.resize(real_clips.sizes, max(1, round(n_bytes / row_bytes / real_clips.sizes.mean())))
    offsets = np.cumsum([0, *sizes])
    _, first_clips, segment_indices = np.unique(
        offsets[:-1] * row_bytes // SEGMENT_BYTES, return_index=True, return_inverse=True
    )
    segment_offsets = offsets[[*first_clips, len(sizes)]]
    location = real_clips.get_rows().sources[0].location  # which the workers' access check finds
    segments = make_object_array(
        SimulatedArray(location, (n_rows, n_dims), np.dtype(np.float32), n_rows)
        for n_rows in np.diff(segment_offsets).tolist()
    )
    starts = offsets[:-1] - segment_offsets[segment_indices]
    get_rows = partial(LazyRows.from_runs, segments[segment_indices], starts, sizes, n_dims, np.dtype(np.float32))
    clips = dhbow.Collection.from_dask_array(da.zeros((offsets[-1], n_dims), dtype=np.float32, chunks=-1), offsets)
    with patch.object(dhbow.Collection, "get_rows", lambda _clips: get_rows()):
        yield clips


def run_scheduler(addresses: Queue) -> None:
    """Run a scheduler with Dask's default configuration, and put its address in `addresses`."""

    async def serve() -> None:
        async with Scheduler(host=HOST, port=0, dashboard=False, dashboard_address=f"{HOST}:0") as scheduler:
            addresses.put(scheduler.address)
            await scheduler.finished()

    logging.disable(logging.WARNING)
    asyncio.run(serve())


def run_workers(scheduler_address: str, n_workers: int, seconds_per_written_byte: float) -> None:
    """Run `n_workers` single-threaded workers that wait, and write empty files, instead of writing chunks."""

    async def serve() -> None:
        options = {"nthreads": 1, "host": HOST, "memory_limit": 0, "dashboard_address": f"{HOST}:0"}
        async with AsyncExitStack() as stack:
            for _ in range(n_workers):
                worker = await stack.enter_async_context(Worker(scheduler_address, **options))
            await worker.finished()

    def write_chunk(array: ChunkedArray, index: int, vectors: np.ndarray) -> None:
        wait_for_write(seconds_per_written_byte, vectors)
        (array.location / array.get_chunk_key(index)).write(b"")  # the client renames it when it commits the output

    logging.disable(logging.WARNING)
    reduce_gc_frequency()
    with (
        dask.config.set(WORKER_CONFIG),
        patch.object(ChunkedArray, "write_chunk", write_chunk),
        patch("dhbow.encoders.blocks.stack_arrays", stack_zero_vectors),
    ):
        asyncio.run(serve())


@contextmanager
def start_cluster(n_workers: int, durations: Durations) -> Iterator[Client]:
    """Yield a client of a scheduler in its own process, whose workers share a few other processes."""
    context = multiprocessing.get_context("spawn")
    addresses = context.Queue()
    processes = [context.Process(target=run_scheduler, args=(addresses,), daemon=True)]
    processes[0].start()
    try:
        address = addresses.get(timeout=300)
        for worker_indices in np.array_split(range(n_workers), min(n_workers, N_WORKER_PROCESSES)):
            arguments = (address, len(worker_indices), durations.per_written_byte)
            processes.append(context.Process(target=run_workers, args=arguments, daemon=True))
            processes[-1].start()
        with Client(address) as client:
            client.wait_for_workers(n_workers, timeout=600)
            yield client
    finally:
        for process in reversed(processes):  # the workers would log the loss of their scheduler
            process.kill()
            process.join()


# Dask injects the argument `dask_scheduler` by name.
def get_scheduler_counters(dask_scheduler: Scheduler) -> tuple[int, float]:
    """Return the cumulative task count and the CPU seconds of the scheduler's process."""
    return dask_scheduler.n_tasks, time.process_time()


def write_lazy_chunk(seconds_per_byte: float, vectors: np.ndarray) -> np.ndarray:
    """Wait for as long as writing a chunk of a Dask array takes."""
    wait_for_write(seconds_per_byte, vectors)
    return np.zeros((1, 1), np.uint8)


def list_jobs(
    encoder: dhbow.HBoW, clips: dhbow.Collection, durations: Durations, directory: Path
) -> dict[str, tuple[Callable[[], object], float]]:
    """Return each job by name, with the sum of its waits."""
    n_features = encoder.n_features_out
    writing_encoder = SimulatedEncoder(encoder.codebooks_, n_features, durations.per_row).fit(clips)
    gathering_encoder = SimulatedEncoder(encoder.codebooks_, N_GATHERED_FEATURES, durations.per_row).fit(clips)
    encode_seconds = durations.per_row * clips.n_rows
    total_seconds = encode_seconds + durations.per_written_byte * 4 * n_features * len(clips)

    def write_vectors() -> None:
        with patch("dhbow.encoders.output.check_disk_space"):
            writing_encoder.transform_to(clips, directory / "vectors.zarr", overwrite=True)

    def write_lazy_vectors() -> None:
        vectors = writing_encoder.transform_lazy(clips)
        write_chunk = partial(write_lazy_chunk, durations.per_written_byte)
        vectors.map_blocks(write_chunk, chunks=(1, 1), meta=np.empty((0, 0), np.uint8)).compute()

    return {
        "`transform_to`": (write_vectors, total_seconds),
        "`transform_lazy`, and a write": (write_lazy_vectors, total_seconds),
        f"`transform` to {N_GATHERED_FEATURES} features": (partial(gathering_encoder.transform, clips), encode_seconds),
    }


def measure_job(client: Client, name: str, run_job: Callable[[], object], ideal_seconds: float) -> None:
    """Run one job and print its table row."""
    initial_counters = client.run_on_scheduler(get_scheduler_counters)
    initial_cpu_seconds = time.process_time()
    start_time = time.perf_counter()
    run_job()
    seconds = time.perf_counter() - start_time
    client_seconds = time.process_time() - initial_cpu_seconds
    n_tasks, scheduler_seconds = np.subtract(client.run_on_scheduler(get_scheduler_counters), initial_counters)
    times = (f"{value:.1f}" for value in (ideal_seconds, seconds, scheduler_seconds, client_seconds))
    print_row(name, f"{n_tasks:.0f}", *times, f"{ideal_seconds / seconds:.0%}")


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", help="store on which the waits are measured")
    parser.add_argument("--workers", type=int, default=128, help="number of single-threaded workers")
    parser.add_argument("--gigabytes", type=float, default=500, help="size of the simulated descriptors")
    parser.add_argument("--model", help="saved HBoW encoder, to use instead of fitting one")
    parser.add_argument("--row-microseconds", type=float, default=0, help="wait per descriptor; 0 measures it")
    return parser.parse_args()


def main() -> None:
    """Measure the waits, run each job on the simulated cluster, and print a Markdown table."""
    arguments = parse_arguments()
    warnings.filterwarnings("ignore", "Sending large graph")  # a lazy result holds the codebooks and the offsets
    real_clips = dhbow.open_collection(arguments.store)
    encoder = dhbow.load_model(arguments.model) if arguments.model else dhbow.HBoW(random_state=0).fit(real_clips)
    with make_temporary_directory() as directory:
        seconds_per_row = arguments.row_microseconds / 1e6 or measure_seconds_per_row(encoder, real_clips)
        durations = Durations(seconds_per_row, measure_seconds_per_written_byte(encoder, directory))
        with start_cluster(arguments.workers, durations) as client:
            # The first job checks the workers' versions, and makes them import dhbow.
            with simulate_store(real_clips, WARM_UP_BLOCKS_PER_WORKER * arguments.workers * 2**24) as clips:
                for run_job, _ in list_jobs(encoder, clips, durations, directory).values():
                    run_job()
            with simulate_store(real_clips, arguments.gigabytes * 1e9) as clips:
                print(f"Simulation of {arguments.workers} workers on {clips}.")
                print(f"A descriptor takes {1e6 * durations.per_row:.1f} µs.\n")
                print_header("job", "tasks", "ideal s", "elapsed s", "scheduler CPU s", "client CPU s", "efficiency")
                for name, (run_job, seconds) in list_jobs(encoder, clips, durations, directory).items():
                    measure_job(client, name, run_job, seconds / arguments.workers)


if __name__ == "__main__":
    main()
