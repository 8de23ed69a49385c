"""The memory in which training rows are cached between passes: this process's, or that of the cluster's workers."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dhbow.parallel.scheduler import TASK_RETRIES, compute_graph, is_on_worker, make_task_name
from dhbow.parallel.task_inputs import find_task_inputs
from dhbow.parallel.worker_checks import check_versions

if TYPE_CHECKING:
    from distributed import Client, Future

_MIN_PROCESS_CAPACITY_BYTES = 2**29
_MAX_PROCESS_CAPACITY_BYTES = 2**31
_PROCESS_MEMORY_FRACTION = 0.25

# Dask spills at 60% to 70% of a worker's limit. A worker also holds its libraries, and possibly a k-means sample.
_WORKER_MEMORY_FRACTION = 0.5
_WORKER_OVERHEAD_BYTES = 6 * 10**8
_DEFAULT_WORKER_LIMIT_BYTES = 2 * 10**9  # for a worker without a limit

_POLL_SECONDS = 0.005
_ACTIVE_STATES = ("pending", "finished")


class _ReservationState(threading.local):
    reservation_count = 0


_thread_state = _ReservationState()
_condition = threading.Condition()
_reserved_bytes: Counter[str | None] = Counter()  # by client ID; None is this process


def _get_process_capacity(requested_bytes: int) -> float:
    # Importing `distributed` takes longer than a small job. On a worker, other tasks share the memory.
    if requested_bytes <= _MIN_PROCESS_CAPACITY_BYTES or is_on_worker():
        return _MIN_PROCESS_CAPACITY_BYTES
    from distributed.system import memory_limit

    return min(_PROCESS_MEMORY_FRACTION * memory_limit(), _MAX_PROCESS_CAPACITY_BYTES)


def _get_cluster_capacity(client: Client) -> float:
    """Return the capacity for equal shares, which the smallest worker limits."""
    check_versions(client)  # waits for the first worker
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    min_limit = min((worker["memory_limit"] or _DEFAULT_WORKER_LIMIT_BYTES for worker in workers), default=0)
    return len(workers) * (_WORKER_MEMORY_FRACTION * min_limit - _WORKER_OVERHEAD_BYTES)


@contextmanager
def reserve_cache_memory(n_bytes: int, client: Client | None) -> Iterator[bool]:
    """Yield whether `n_bytes` may be cached on the workers of `client`, or in this process if it is None.

    Concurrent jobs, such as the splits of an evaluation, share the capacity. A job waits for the others' memory, which
    is faster than reading its rows in every pass. A thread that has a reservation never waits, to avoid a deadlock.
    """
    capacity = _get_process_capacity(n_bytes) if client is None else _get_cluster_capacity(client)
    owner = None if client is None else client.id
    with _condition:
        timeout = 0 if _thread_state.reservation_count or n_bytes > capacity else None
        is_reserved = _condition.wait_for(lambda: _reserved_bytes[owner] + n_bytes <= capacity, timeout)
        if is_reserved:
            _reserved_bytes[owner] += n_bytes
    if not is_reserved:
        yield False
        return
    _thread_state.reservation_count += 1
    try:
        yield True
    finally:
        _thread_state.reservation_count -= 1
        with _condition:
            _reserved_bytes[owner] -= n_bytes
            _condition.notify_all()


def _clear_worker_restrictions(client: Client, futures: list[Future]) -> None:
    """Remove the preferred workers of tasks, as soon as the scheduler has assigned them.

    If all workers are lost at once, Dask never gives a task with a preferred worker to one that joins later.
    """
    while futures:
        states = client.sync(client.scheduler.get_task_status, keys=[future.key for future in futures])
        assigned_keys = [key for key, state in states.items() if state is not None]
        client.sync(client.scheduler.set_restrictions, worker=dict.fromkeys(assigned_keys))
        # The scheduler receives tasks asynchronously, and never knows one that it has failed to deserialize.
        futures = [future for future in futures if states[future.key] is None and future.status in _ACTIVE_STATES]
        time.sleep(_POLL_SECONDS)


@contextmanager
def persist_on_workers[Block](
    client: Client, stage: str, load: Callable[[Block], object], blocks: Sequence[Block]
) -> Iterator[list[Future]]:
    """Yield a future of the array `load(block)` for each block. If a worker is lost, others load its blocks again.

    Each worker gets an equal range of consecutive blocks, so a task that needs neighboring blocks rarely transfers one.
    """
    from dask.task_spec import Task, TaskRef

    for task_input in find_task_inputs(blocks[0]):
        task_input.prepare_tasks()
    workers = sorted(client.nthreads())
    name = make_task_name(stage)
    futures = []
    try:
        for index, block in enumerate(blocks):
            worker_index = index * len(workers) // len(blocks)
            preferred_workers = workers[worker_index : worker_index + 1] or None  # the last worker may have just left
            future = client.submit(
                load,
                block,
                key=(name, index),
                workers=preferred_workers,
                allow_other_workers=preferred_workers is not None,
                retries=TASK_RETRIES,
            )
            futures.append(future)
        _clear_worker_restrictions(client, futures)
        # Waiting through a graph gives the progress bar and the error messages of every other stage.
        wait_name = make_task_name(f"{stage}_finish")
        wait_tasks = [Task((wait_name, index), len, TaskRef(future.key)) for index, future in enumerate(futures)]
        graph = {future.key: future for future in futures} | {task.key: task for task in wait_tasks}
        compute_graph(graph, [task.key for task in wait_tasks], stage, in_process=False)
        yield futures
    finally:
        for future in futures:
            future.release()
