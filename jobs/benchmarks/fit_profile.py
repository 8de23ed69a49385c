"""Measure the bytes that a fit reads from a store, and the part of its time that more workers do not shorten."""

import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dask.utils import key_split
from distributed import Client

# The tasks that a larger cluster does not shorten: clustering a sample, dask-ml's few streams, and training a tree.
SERIAL_TASK_PATTERN = re.compile(r".*(_sample_finish|mixture_finish|_stream_fit|_tree)")
PROJECTED_WORKER_COUNTS = (16, 128)

type TaskRecord = Mapping[str, object]  # an item of Dask's task stream


class ReadCounter:
    """Count the bytes of the store's files that this process opens. dhbow reads each chunk file entirely."""

    def __init__(self, store: Path) -> None:
        self.n_bytes = 0
        self._store = store.resolve()
        self._lock = threading.Lock()
        sys.addaudithook(self._record_event)

    def _record_event(self, event: str, arguments: tuple[str | bytes | int, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        path = Path(os.fsdecode(arguments[0])).resolve()
        if path.is_relative_to(self._store) and path.is_file():
            with self._lock:
                self.n_bytes += path.stat().st_size


class ClusterReadCounter:
    """Count the bytes that this process and the workers of `client`, if there is one, read from a store."""

    def __init__(self, store: Path, client: Client | None) -> None:
        self._local_counter = ReadCounter(store)
        self._client = client
        if client is not None:
            client.upload_file(__file__)
            client.run(lambda dask_worker: setattr(dask_worker, "read_counter", ReadCounter(store)))

    def count_bytes(self) -> int:
        """Return the total since this object was created."""
        if self._client is None:
            return self._local_counter.n_bytes
        worker_bytes = self._client.run(lambda dask_worker: dask_worker.read_counter.n_bytes)
        return self._local_counter.n_bytes + sum(worker_bytes.values())


class TimeBreakdown(NamedTuple):
    """Divide the duration of a fit by what would shorten it."""

    serial_task_seconds: float  # while a serial task runs
    idle_seconds: float  # while no task runs: the client and the scheduler work, or data is transferred
    parallel_task_seconds: float  # summed over the workers

    @property
    def serial_seconds(self) -> float:
        """Return the time that does not shrink with more workers."""
        return self.serial_task_seconds + self.idle_seconds

    def project_seconds(self, n_workers: int) -> float:
        """Return the duration on `n_workers` by Amdahl's law."""
        return self.serial_seconds + self.parallel_task_seconds / n_workers


def measure_union(intervals: Sequence[tuple[float, float]]) -> float:
    """Return the length of the union of (start, stop) intervals."""
    length = 0.0
    covered_until = -float("inf")
    for start, stop in sorted(intervals):
        length += max(stop - max(start, covered_until), 0)
        covered_until = max(covered_until, stop)
    return length


def list_compute_intervals(records: Sequence[TaskRecord]) -> list[tuple[str, float, float]]:
    """Return the name without its level number, the start and the stop of each task."""
    return [
        (re.sub(r"level_\d+", "level_N", key_split(record["key"])), interval["start"], interval["stop"])
        for record in records
        for interval in record["startstops"]
        if interval["action"] == "compute"
    ]


def compute_time_breakdown(records: Sequence[TaskRecord], seconds: float) -> TimeBreakdown:
    """Analyze the task stream of a fit that took `seconds`."""
    tasks = list_compute_intervals(records)
    serial_intervals = [(start, stop) for name, start, stop in tasks if SERIAL_TASK_PATTERN.fullmatch(name)]
    return TimeBreakdown(
        serial_task_seconds=measure_union(serial_intervals),
        idle_seconds=seconds - measure_union([(start, stop) for _, start, stop in tasks]),
        parallel_task_seconds=sum(
            stop - start for name, start, stop in tasks if not SERIAL_TASK_PATTERN.fullmatch(name)
        ),
    )


def print_time_breakdown(records: Sequence[TaskRecord], seconds: float) -> None:
    """Print the time of each kind of task, the serial fraction and its projection to larger clusters."""
    task_counts: Counter[str] = Counter()
    task_seconds: Counter[str] = Counter()
    for name, start, stop in list_compute_intervals(records):
        task_counts[name] += 1
        task_seconds[name] += stop - start
    print("\n| task | count | seconds | serial |\n|---|---|---|---|")
    for name, total_seconds in task_seconds.most_common():
        is_serial = SERIAL_TASK_PATTERN.fullmatch(name)
        print(f"| {name} | {task_counts[name]} | {total_seconds:.1f} | {'yes' if is_serial else 'no'} |")

    breakdown = compute_time_breakdown(records, seconds)
    one_worker_seconds = breakdown.project_seconds(1)
    print(
        f"\nSerial time: {breakdown.serial_seconds:.1f} s, of which {breakdown.idle_seconds:.1f} s is between tasks. "
        f"Parallel work: {breakdown.parallel_task_seconds:.1f} s. "
        f"Serial fraction of one worker's time: {breakdown.serial_seconds / one_worker_seconds:.0%}."
    )
    for n_workers in PROJECTED_WORKER_COUNTS:
        print(f"Projected time on {n_workers} workers: {breakdown.project_seconds(n_workers):.1f} s.")
