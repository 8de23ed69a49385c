"""Feeds blocks of rows, in order, to an estimator's `partial_fit`, through dask-ml's `Incremental`."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np

from dhbow.parallel.map_reduce import map_blocks_lazily
from dhbow.parallel.progress import open_progress_bar
from dhbow.parallel.scheduler import (
    broadcast_value,
    get_current_client,
    get_thread_count,
    make_task_name,
    persist_collection,
)

if TYPE_CHECKING:
    import dask.array as da

# `Incremental` has no back-pressure, so the blocks of two calls may be in memory at once, for each concurrent stream.
# Within these limits, a window has one block for each thread that can read it.
_MIN_BLOCKS_PER_WINDOW = 2
_MAX_BLOCKS_PER_WINDOW = 6


def _import_dask_ml() -> None:
    importlib.import_module("dask_ml")


def _start_worker_imports() -> None:
    """Make the workers import dask-ml while this process does. Sequential tasks would import it in turn."""
    client = get_current_client()
    if client is None or "dask_ml" in sys.modules:
        return
    from distributed import fire_and_forget

    # The scheduler gives each of these tasks to another idle worker.
    for _ in client.nthreads():
        fire_and_forget(client.submit(_import_dask_ml, key=make_task_name("startup")))


def _iter_windows[Block: Sized](
    stage: str, read_block: Callable[[Block], object], blocks: Iterable[Block], meta: np.ndarray
) -> Iterator[da.Array]:
    """Yield a Dask array for each window of blocks. A cluster starts to read a window when it is yielded."""
    reader = broadcast_value(read_block, stage)
    window_size = min(max(get_thread_count(), _MIN_BLOCKS_PER_WINDOW), _MAX_BLOCKS_PER_WINDOW)
    for window_blocks in batched(blocks, window_size, strict=False):
        chunks = (tuple(map(len, window_blocks)), (meta.shape[1],))
        window = map_blocks_lazily(make_task_name(stage), reader, window_blocks, meta, new_axis=1, chunks=chunks)
        yield persist_collection(window)


def stream_blocks[Estimator, Block: Sized](
    stage: str,
    estimator: Estimator,
    read_block: Callable[[Block], object],
    blocks: Iterable[Block],
    n_blocks: int,
    meta: np.ndarray,
) -> Estimator:
    """Call `partial_fit(read_block(block))` for each block, and return the fitted estimator.

    Blocks are read in parallel. `len(block)` is a block's number of rows, and `meta` is an empty array with the rows'
    dimensionality and dtype.
    """
    _start_worker_imports()
    from dhbow.parallel.named_incremental import NamedIncremental

    incremental = NamedIncremental(estimator, f"{stage}_fit")
    incremental.estimator_ = estimator  # `Incremental` would otherwise start from an unfitted clone
    windows = _iter_windows(stage, read_block, blocks, meta)
    next_window = next(windows, None)
    with open_progress_bar(stage, n_blocks) as progress_bar:
        while next_window is not None:
            window = next_window
            # A cluster reads the next window while it fits this one.
            next_window = next(windows, None)
            incremental.partial_fit(window)
            progress_bar.update(window.numblocks[0])
    return incremental.estimator_
