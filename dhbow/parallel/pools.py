"""Thread and process pools, for work that does not suit one Dask graph."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from time import perf_counter, sleep, thread_time

from dhbow.errors import DhbowError
from dhbow.parallel.map_reduce import run_blocks
from dhbow.parallel.progress import open_progress_bar
from dhbow.parallel.scheduler import cancel_on_error, get_current_client, get_thread_count

_PREFETCHED_ITEMS_PER_THREAD = 2
_PARENT_POLL_SECONDS = 0.05
_MIN_CPU_FRACTION = 0.5
_SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def _collect_with_progress[Result](stage: str, results: Iterable[Result], n_results: int) -> list[Result]:
    collected = []
    with open_progress_bar(stage, n_results) as progress_bar:
        for result in results:
            collected.append(result)
            progress_bar.update()
    return collected


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, computed on `threads` threads a few items ahead of the consumer.

    Unlike a Dask graph, this accepts a stream of unknown length.
    """
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads, thread_name_prefix="dhbow") as pool:
        yield from pool.map(function, items, buffersize=_PREFETCHED_ITEMS_PER_THREAD * threads)


def run_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], max_concurrency: int, stage: str
) -> list[Result]:
    """Return `function(item)` for each item, where each call submits its own graphs.

    On a cluster, up to `max_concurrency` calls run at once, so that the sequential steps of one overlap the work of
    the others. Without a cluster, they run one at a time.
    """
    if len(items) < 2:
        return [function(item) for item in items]
    n_threads = min(get_thread_count() + 1, max_concurrency) if get_current_client() else 1
    pool = ThreadPoolExecutor(n_threads) if n_threads > 1 else None
    try:
        with cancel_on_error(in_process=True) as job:
            run_item = job.bind(function)
            results = map(run_item, items) if pool is None else pool.map(run_item, items)
            return _collect_with_progress(stage, results, len(items))
    finally:
        if pool is not None:
            pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def shield_children_from_interrupt() -> Iterator[None]:
    """Make the threads and processes that start in this block leave SIGINT and SIGTERM to their parent.

    A terminal and a job scheduler signal every process of a job. Children inherit the signal mask, so this also covers
    their imports. A signal that arrives during the block is delivered to the caller after it.
    """
    if os.name != "posix":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _exit_with_parent(parent_pid: int) -> None:
    """Exit this process when its parent dies. The parent's lock is then released, and another job may be writing."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    if os.getppid() != parent_pid:
        os._exit(1)
    threading.Thread(target=watch_parent, daemon=True).start()


def run_short_calls[Block, Result](
    stage: str, function: Callable[[Block], Result], blocks: Sequence[Block]
) -> list[Result]:
    """Run like `run_blocks`, for a function that releases the GIL often but only briefly, as reading small files does.

    Threads would spend more time passing the GIL than they save, so this thread runs all blocks, unless the first one
    spent much of its time waiting, as on a network file system.
    """
    if get_current_client() or len(blocks) < 2:
        return run_blocks(stage, function, blocks)
    wall_start = perf_counter()
    cpu_start = thread_time()
    first_result = function(blocks[0])
    if thread_time() - cpu_start < _MIN_CPU_FRACTION * (perf_counter() - wall_start):
        return [first_result, *run_blocks(stage, function, blocks[1:])]
    return _collect_with_progress(stage, chain([first_result], map(function, blocks[1:])), len(blocks))


def run_in_processes[Block, Result](
    stage: str, function: Callable[[Block], Result], blocks: Sequence[Block]
) -> list[Result]:
    """Run like `run_blocks`, but on processes instead of threads, for functions that hold the GIL.

    The processes take about a second to start. A cluster is used instead if there is one.
    """
    if get_current_client() or get_thread_count() == 1:
        return run_blocks(stage, function, blocks)
    from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        get_thread_count(), initializer=_exit_with_parent, initargs=(os.getpid(),), env=_SINGLE_THREAD_ENVIRONMENT
    )
    try:
        with shield_children_from_interrupt():
            futures = [pool.submit(function, block) for block in blocks]
        return _collect_with_progress(stage, (future.result() for future in futures), len(blocks))
    except BrokenProcessPool as error:
        raise DhbowError(f"A worker process died in stage {stage!r}. It may have run out of memory.") from error
    finally:
        pool.shutdown(kill_workers=True)
