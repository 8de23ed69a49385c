"""Measure the time and memory of training, encoding and evaluation on a synthetic store of a data set's size.

    python jobs/benchmarks/scale.py make REAL_STORE big.zarr --size ucf101
    python jobs/benchmarks/scale.py run big.zarr --workers 2 --worker-memory 2GB
    python jobs/benchmarks/scale.py fit big.zarr --workers 2 --worker-memory 2GB

`make` samples each clip's descriptors from two real clips and adds a little noise, so scores on the store are not
meaningful. `run` prints a Markdown table. It needs free space for the vectors in the store's parent directory.
`fit` reports the bytes that fitting reads and, on workers, its serial fraction.
"""

import argparse
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from distributed import Client, Scheduler, Worker, get_task_stream
from fit_profile import ClusterReadCounter, print_time_breakdown
from sklearn.pipeline import Pipeline

import dhbow
from dhbow.encoders.base import Encoder


class DatasetSize(NamedTuple):
    """Describe the size of a public data set."""

    n_clips: int
    n_classes: int
    mean_rows_per_clip: int
    train_fraction: float


DATASET_SIZES = {
    "kth": DatasetSize(599, 6, 849, 0.64),
    "hmdb51": DatasetSize(6766, 51, 1456, 0.7),
    "ucf101": DatasetSize(13_320, 101, 1574, 0.716),
}
STAGE_NAMES = ["fit", "encode", "evaluate"]
TARGET_SOURCE_VALUES = 2**27  # the real store is subsampled to about this size, because it is loaded into memory
N_EXEMPLARS_PER_CLASS = 8
N_NOISE_ROWS = 2**16
RELATIVE_NOISE_STD = 0.05  # fraction of the standard deviation of the descriptor values
N_WARM_UP_CLIPS = 64
N_WARM_UP_WORDS = 256
MEMORY_SAMPLE_INTERVAL_SECONDS = 0.1
MEMORY_SAMPLES_PER_PROCESS_SCAN = 10


def select_source_clips(real_clips: dhbow.Collection) -> dhbow.Collection:
    """Return evenly spaced non-empty clips that fit in memory."""
    non_empty_clips = real_clips[real_clips.sizes > 0]
    stride = max(1, non_empty_clips.n_rows * non_empty_clips.width // TARGET_SOURCE_VALUES)
    return non_empty_clips[::stride]


def generate_clips(real_clips: dhbow.Collection, size: DatasetSize, clip_fraction: float) -> Iterator[dhbow.Clip]:
    """Yield synthetic clips, each sampled from an exemplar of its class and from one random real clip."""
    rng = np.random.default_rng(0)
    sources = select_source_clips(real_clips)
    source_rows = list(sources)
    source_positions = [sources.positions(index) for index in range(len(sources))] if sources.has_positions else None
    noise_std = np.float32(RELATIVE_NOISE_STD * source_rows[0].std())
    noise_rows = noise_std * rng.standard_normal((N_NOISE_ROWS, sources.width), np.float32)
    class_exemplars = rng.integers(len(sources), size=(size.n_classes, N_EXEMPLARS_PER_CLASS))

    n_clips = round(size.n_clips * clip_fraction)
    for clip_index in range(n_clips):
        label = clip_index * size.n_classes // n_clips  # real stores are also sorted by class
        exemplar_index = rng.choice(class_exemplars[label])
        distractor_index = rng.integers(len(sources))
        sampled_rows = []
        sampled_positions = []
        for source_index in (exemplar_index, distractor_index):
            n_sampled = rng.integers(1, size.mean_rows_per_clip)
            row_indices = rng.integers(len(source_rows[source_index]), size=n_sampled)
            sampled_rows.append(source_rows[source_index][row_indices])
            if source_positions is not None:
                sampled_positions.append(source_positions[source_index][row_indices])
        descriptors = np.concatenate(sampled_rows)
        noise_indices = rng.integers(N_NOISE_ROWS, size=len(descriptors))
        is_training_clip = rng.random() < size.train_fraction
        yield dhbow.Clip(
            descriptors + noise_rows[noise_indices],
            name=f"synthetic-{clip_index}",
            labels=label,
            split="train" if is_training_clip else "test",
            positions=np.concatenate(sampled_positions) if sampled_positions else None,
        )


def make_store(arguments: argparse.Namespace) -> None:
    """Write the synthetic store and print its summary."""
    real_clips = dhbow.open_collection(arguments.real)
    clips = generate_clips(real_clips, DATASET_SIZES[arguments.size], arguments.clip_fraction)
    collection = dhbow.write_collection(clips, arguments.store, origin={"name": "synthetic"})
    print(collection)


class MemoryMonitor:
    """Sample the peak resident memory of this process and of its largest child on a background thread."""

    def __init__(self) -> None:
        self.reset_peaks()
        threading.Thread(target=self._sample_memory, daemon=True).start()

    def reset_peaks(self) -> None:
        """Discard the peaks sampled so far."""
        self.client_peak_bytes = 0
        self.worker_peak_bytes = 0

    def _sample_memory(self) -> None:
        """Update the peaks until the process exits."""
        process = psutil.Process()
        while True:
            try:
                children = process.children()
                for _ in range(MEMORY_SAMPLES_PER_PROCESS_SCAN):
                    self.client_peak_bytes = max(self.client_peak_bytes, process.memory_info().rss)
                    child_bytes = [child.memory_info().rss for child in children]
                    self.worker_peak_bytes = max([self.worker_peak_bytes, *child_bytes])
                    time.sleep(MEMORY_SAMPLE_INTERVAL_SECONDS)
            except psutil.NoSuchProcess:
                continue  # a child exited, so the list of children is stale


# Dask injects the arguments `dask_scheduler` and `dask_worker` by name.
def get_scheduler_counters(dask_scheduler: Scheduler) -> tuple[int, float]:
    """Return the cumulative task count and the CPU seconds of the scheduler's thread."""
    return dask_scheduler.n_tasks, time.thread_time()


def get_spilled_bytes(dask_worker: Worker) -> float:
    """Return the number of bytes that the worker has spilled to disk."""
    metrics = getattr(dask_worker.data, "cumulative_metrics", {})
    return metrics.get(("disk-write", "bytes"), 0)


def print_worker_health(client: Client, initial_worker_addresses: set[str]) -> None:
    """Print how many workers have been restarted, and how many bytes the workers have spilled."""
    n_restarted = len(initial_worker_addresses - set(client.nthreads()))
    spilled_bytes = sum(client.run(get_spilled_bytes).values())
    print(f"\nWorkers restarted: {n_restarted}. Bytes spilled: {spilled_bytes:.0f}.")


def encode_clips(encoder: Encoder | Pipeline, clips: dhbow.Collection, output_directory: Path) -> None:
    """Stream the vectors of `clips` to a store, applying any preprocessing steps of `encoder` first."""
    if isinstance(encoder, Pipeline):
        *preprocessors, encoder = (estimator for _, estimator in encoder.steps)
        for preprocessor in preprocessors:
            clips = preprocessor.transform(clips)
    encoder.transform_to(clips, output_directory / "vectors.zarr")


def evaluate_model(model: Pipeline, clips: dhbow.Collection, output_directory: Path) -> None:
    """Evaluate `model` on the stored train/test split, with checkpoints enabled."""
    with dhbow.resumable(output_directory / "steps.work"):
        dhbow.evaluate(clips, model, protocol="splits", out=output_directory / "results")


def make_stages(
    clips: dhbow.Collection, output_directory: Path, arguments: argparse.Namespace
) -> dict[str, Callable[[], object]]:
    """Return the requested stages by name, in the requested order."""
    model = dhbow.make_model(clips, arguments.encoder, pyramid=arguments.pyramid, n_words=arguments.words)
    stages = {
        "fit": partial(model["encoder"].fit, clips),
        "encode": partial(encode_clips, model["encoder"], clips, output_directory),
        "evaluate": partial(evaluate_model, model, clips, output_directory),
    }
    return {name: stages[name] for name in arguments.stages}


def measure_stage(name: str, run_stage: Callable[[], object], client: Client, monitor: MemoryMonitor) -> None:
    """Run one stage and print its table row."""
    monitor.reset_peaks()
    initial_counters = client.run_on_scheduler(get_scheduler_counters)
    start_time = time.perf_counter()
    run_stage()
    seconds = time.perf_counter() - start_time
    final_counters = client.run_on_scheduler(get_scheduler_counters)
    n_tasks, scheduler_seconds = np.subtract(final_counters, initial_counters)
    print(
        f"| {name} | {seconds:.1f} | {n_tasks:.0f} | {scheduler_seconds:.1f} "
        f"| {monitor.client_peak_bytes / 1e6:.0f} | {monitor.worker_peak_bytes / 1e6:.0f} |",
        flush=True,
    )


def run_stages(arguments: argparse.Namespace) -> None:
    """Run the stages on a local cluster and print a table of their costs."""
    clips = dhbow.open_collection(arguments.store)
    monitor = MemoryMonitor()
    n_files = sum(path.is_file() for path in arguments.store.rglob("*"))
    n_bytes = clips.n_rows * clips.schema.row_bytes
    print(f"{len(clips)} synthetic clips, {n_bytes / 1e9:.1f} GB in {n_files} files.\n")
    print("| stage | seconds | tasks | scheduler CPU seconds | client peak MB | worker peak MB |")
    print("|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory(dir=arguments.store.parent) as output_directory,
        dhbow.cluster(arguments.workers, worker_memory=arguments.worker_memory) as client,
        dhbow.show_progress(),
    ):
        print(f"Dashboard: {client.dashboard_link}", file=sys.stderr)
        initial_worker_addresses = set(client.nthreads())
        for name, run_stage in make_stages(clips, Path(output_directory), arguments).items():
            measure_stage(name, run_stage, client, monitor)
        print_worker_health(client, initial_worker_addresses)


def profile_fit(arguments: argparse.Namespace) -> None:
    """Fit the encoder on threads or on a local cluster, and print its reads, its memory and its serial fraction."""
    clips = dhbow.open_collection(arguments.store)
    encoder = dhbow.make_model(clips, arguments.encoder, n_words=arguments.words)["encoder"]
    store_bytes = sum(path.stat().st_size for path in arguments.store.rglob("*") if path.is_file())
    monitor = MemoryMonitor()
    with dhbow.cluster(arguments.workers, worker_memory=arguments.worker_memory) as client, dhbow.show_progress():
        initial_worker_addresses = set(client.nthreads() if client else ())
        # A small fit excludes the imports and the loading of the kernels from the measurement.
        dhbow.HBoW(N_WARM_UP_WORDS, 2, kmeans=dhbow.KMeans(sample_size=N_WARM_UP_WORDS)).fit(clips[:N_WARM_UP_CLIPS])
        read_counter = ClusterReadCounter(arguments.store, client)
        with get_task_stream(client) if client else nullcontext() as task_stream:
            start_time = time.perf_counter()
            encoder.fit(clips)
            seconds = time.perf_counter() - start_time
        read_bytes = read_counter.count_bytes()
        print("| store GB | GB read | passes | seconds | client peak MB | worker peak MB |")
        print("|---|---|---|---|---|---|")
        print(
            f"| {store_bytes / 1e9:.1f} | {read_bytes / 1e9:.1f} | {read_bytes / store_bytes:.2f} | {seconds:.1f} "
            f"| {monitor.client_peak_bytes / 1e6:.0f} | {monitor.worker_peak_bytes / 1e6:.0f} |"
        )
        if client:
            print_time_breakdown(task_stream.data, seconds)
            print_worker_health(client, initial_worker_addresses)


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(dest="command", required=True)

    make_parser = subparsers.add_parser("make", help="write a synthetic store")
    make_parser.add_argument("real", help="store to sample descriptors from")
    make_parser.add_argument("store", help="synthetic store to write")
    make_parser.add_argument("--size", choices=DATASET_SIZES, required=True, help="data set whose size to match")
    make_parser.add_argument(
        "--share", dest="clip_fraction", type=float, default=1.0, help="fraction of the data set's clips to generate"
    )

    run_parser = subparsers.add_parser("run", help="measure the stages on a synthetic store")
    run_parser.add_argument("--workers", type=int, default=2, help="number of local worker processes")
    run_parser.add_argument("--pyramid", action="store_true", help="use the spatio-temporal pyramid")
    run_parser.add_argument("--stages", nargs="+", choices=STAGE_NAMES, default=STAGE_NAMES, help="stages to run")

    fit_parser = subparsers.add_parser("fit", help="measure the reads and the serial fraction of fitting")
    fit_parser.add_argument("--workers", type=int, help="number of local worker processes (default: use threads)")

    for subparser in (run_parser, fit_parser):
        subparser.add_argument("store", type=Path, help="store that `make` wrote")
        subparser.add_argument("--worker-memory", help="memory limit per worker, such as 2GB")
        subparser.add_argument("--encoder", default="hbow", help="as in `dhbow train`")
        subparser.add_argument("--words", type=int, help="number of visual words")
    return parser.parse_args()


def main() -> None:
    """Run the requested subcommand."""
    arguments = parse_arguments()
    commands = {"make": make_store, "run": run_stages, "fit": profile_fit}
    try:
        commands[arguments.command](arguments)
    except dhbow.DhbowError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
