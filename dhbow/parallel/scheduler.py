"""Runs a graph on the current Dask client, on the scheduler that the user configured, or on threads."""

from __future__ import annotations

import sys
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import batched
from typing import TYPE_CHECKING, Any

from dhbow.errors import DhbowError
from dhbow.parallel.cancellation import Job
from dhbow.parallel.progress import open_progress_bar
from dhbow.parallel.worker_checks import check_versions

if TYPE_CHECKING:
    from dask.callbacks import Callback
    from dask.delayed import Delayed
    from distributed import Client, Future
    from tqdm import tqdm

type Graph = Mapping[Hashable, object]
type GatherCallback = Callable[[Any], object]

TASK_RETRIES = 2
_MAX_GATHERED_RESULTS = 16  # in one request, whose results all pass through the scheduler's memory
_SYNCHRONOUS_SCHEDULERS = ("sync", "synchronous", "single-threaded")

_config_lock = threading.Lock()  # Dask's configuration is global, and several threads may submit graphs


class _WorkerTaskState(threading.local):
    thread_count = 1


_worker_task_state = _WorkerTaskState()


def make_task_name(stage: str) -> str:
    """Return a unique task name that the dashboard shows as `stage`. Dask does not hash the data of a named task."""
    return f"{stage}-{uuid.uuid4().hex}"


def is_on_worker() -> bool:
    """Return whether the calling thread runs a cluster's task."""
    if "distributed" not in sys.modules:
        return False
    from distributed import get_worker

    try:
        get_worker()
    except ValueError:
        return False
    return True


def get_current_client() -> Client | None:
    """Return the client to which Dask would submit a graph. Return None if there is none, or inside a task."""
    if "distributed" not in sys.modules or is_on_worker():
        return None
    from dask.base import get_scheduler
    from distributed import Client

    # With a client, the scheduler is the bound method `client.get`.
    client = getattr(get_scheduler(), "__self__", None)
    return client if isinstance(client, Client) else None


def is_in_process(in_process: bool) -> bool:
    """Return whether tasks submitted with `in_process` run in this process, and so can write to its memory."""
    return in_process or get_current_client() is None


def get_thread_count(in_process: bool = False) -> int:
    """Return the number of tasks that can run at once. With `in_process`, ignore the cluster."""
    import dask

    client = get_current_client()
    if client and not in_process:
        return max(1, sum(client.nthreads().values()))
    if is_on_worker():
        return _worker_task_state.thread_count
    if dask.config.get("scheduler", None) in _SYNCHRONOUS_SCHEDULERS:
        return 1
    from dask.system import CPU_COUNT

    return dask.config.get("num_workers", None) or CPU_COUNT


def get_host_thread_count() -> int:
    """Return the number of worker threads on the current cluster's smallest host, or 1 without a cluster."""
    client = get_current_client()
    if client is None:
        return 1
    from distributed.comm import get_address_host

    thread_counts: Counter[str] = Counter()
    for address, thread_count in client.nthreads().items():
        thread_counts[get_address_host(address)] += thread_count
    return min(thread_counts.values(), default=1)


@contextmanager
def use_worker_threads(thread_count: int) -> Iterator[None]:
    """Let a cluster's task use up to `thread_count` threads instead of one, for a step that the other tasks await."""
    from dask.system import CPU_COUNT

    previous_count = _worker_task_state.thread_count
    _worker_task_state.thread_count = min(thread_count, CPU_COUNT)
    try:
        yield
    finally:
        _worker_task_state.thread_count = previous_count


@contextmanager
def cancel_on_error(in_process: bool) -> Iterator[Job]:
    """Yield a job for the block's tasks. If the block fails or is interrupted, none of them writes afterward."""
    job = Job.start()
    try:
        yield job
    except BaseException:
        job.cancel()
        client = None if in_process else get_current_client()
        if client:
            with suppress(Exception):  # the cluster itself may have failed
                client.run(job.cancel, on_error="ignore")
        raise


@contextmanager
def _allow_large_graphs() -> Iterator[None]:
    """Disable Dask's warning. Codebooks are in the graph on purpose: scattered data is lost with its worker."""
    import dask

    with _config_lock, dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
        yield


def persist_collection[DaskCollection](collection: DaskCollection) -> DaskCollection:
    """Start to compute a Dask collection in the background if there is a cluster. Otherwise, return it unchanged."""
    client = get_current_client()
    if client is None:
        return collection
    with _allow_large_graphs():
        return client.persist(collection, retries=TASK_RETRIES)


def broadcast_value(value: object, stage: str, in_process: bool = False) -> Delayed:
    """Return one task that holds `value`, so that each worker receives it once. With `in_process`, submit nothing."""
    from dask.delayed import Delayed
    from dask.task_spec import DataNode

    name = make_task_name(f"{stage}_settings")
    delayed_value = Delayed(name, {name: DataNode(name, value)})
    return delayed_value if in_process else persist_collection(delayed_value)


def _submit_graph(client: Client, graph: Graph, keys: list[Hashable]) -> list[Future]:
    check_versions(client)
    with _allow_large_graphs():
        return client.get(graph, keys, sync=False, retries=TASK_RETRIES)


def persist_graph(client: Client, graph: Graph, keys: list[Hashable]) -> list[Future]:
    """Compute `keys` on the cluster, and return futures that keep their values there."""
    from distributed import as_completed

    futures = _submit_graph(client, graph, keys)
    for future in as_completed(futures, loop=client.loop):
        if future.status != "finished":
            future.result()  # raises the task's error
    return futures


def compute_graph(
    graph: Graph, keys: list[Hashable], stage: str, in_process: bool, on_gather: GatherCallback | None = None
) -> list[Any]:
    """Return the values of `keys`. With `in_process`, compute them in this process even if there is a client.

    On a cluster, each value is replaced by ``on_gather(value)`` when it arrives, so that it need not be kept.
    """
    client = None if in_process else get_current_client()
    if client:
        return _compute_on_cluster(client, graph, keys, stage, on_gather)
    with open_progress_bar(stage, 1) as progress_bar:
        return _compute_in_process(graph, keys, _make_progress_callback(progress_bar))


def _make_progress_callback(progress_bar: tqdm) -> Callback:
    from dask.callbacks import Callback

    def set_task_count(_graph: object, state: Mapping[str, Sized]) -> None:
        progress_bar.total = len(state["ready"]) + len(state["waiting"])

    return Callback(start_state=set_task_count, posttask=lambda *_: progress_bar.update())


def _compute_in_process(graph: Graph, keys: list[Hashable], callback: Callback) -> list[object]:
    """Compute on threads, or with a function that the user has set as the scheduler.

    Dask's multiprocessing scheduler is never used, because tasks write to this process's memory.
    """
    from dask import config, multiprocessing, threaded
    from dask.callbacks import normalize_callback

    # Entering `callback` would register it for the graphs of all threads.
    callbacks = [normalize_callback(callback)]
    user_scheduler = config.get("scheduler", None)
    is_custom = callable(user_scheduler) and user_scheduler not in (threaded.get, multiprocessing.get)
    if is_custom and not get_current_client():
        return list(user_scheduler(graph, keys, callbacks=callbacks))
    pool = ThreadPoolExecutor(get_thread_count(in_process=True), thread_name_prefix="dhbow")
    try:
        return list(threaded.get(graph, keys, pool=pool, callbacks=callbacks))
    finally:
        # After a failure, no task may still be writing when the caller cleans up. Ctrl-C does not wait.
        pool.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt))


def _compute_on_cluster(
    client: Client, graph: Graph, keys: list[Hashable], stage: str, on_gather: GatherCallback | None
) -> list[object]:
    from distributed import KilledWorker, as_completed

    futures = _submit_graph(client, graph, keys)
    results = {}
    try:
        with open_progress_bar(stage, len(futures)) as progress_bar:
            # One request for each result would limit the rate of tasks to that of round trips to the scheduler.
            for finished_futures in as_completed(futures, loop=client.loop).batches():
                for batch in batched(finished_futures, _MAX_GATHERED_RESULTS, strict=False):
                    for future, result in zip(batch, client.gather(batch), strict=True):
                        results[future.key] = result if on_gather is None else on_gather(result)
                        future.release()
                    progress_bar.update(len(batch))
    except BaseException as error:
        with suppress(Exception):  # a failure to cancel must not hide `error`
            client.cancel(futures)
        if isinstance(error, KilledWorker):
            raise DhbowError(f"Workers died repeatedly in stage {stage!r}. They may have run out of memory.") from error
        raise
    return [results[key] for key in keys]
