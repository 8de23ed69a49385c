"""Loading of a training sample into one process, for algorithms that make many short passes over it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from dhbow.codebooks.row_cache import cache_rows, concatenate_arrays, count_bytes, load_shared_sample, partition_rows
from dhbow.codebooks.training_data import SubsetReader, TrainingData, TrainingSubset, WeightedRows
from dhbow.data.lazy_rows import LazyRows
from dhbow.parallel.map_reduce import run_reduction
from dhbow.parallel.reduction import Reduction
from dhbow.parallel.scheduler import get_host_thread_count, use_worker_threads

_MAX_IN_MEMORY_BYTES = 2**29


def _replace_rows(data: TrainingData, rows: LazyRows) -> TrainingData:
    """Return `data` with the same rows from another source, such as a cache."""
    return replace(data, all_rows=replace(data.all_rows, rows=rows))


def run_on_sample[Result](stage: str, fit: Callable[[TrainingData, bool], Result], sample: TrainingData) -> Result:
    """Return ``fit(sample, in_process)``, after loading `sample` in one process if it fits in memory.

    On a cluster that process is a worker, which uses the cores of its host's other workers too, because they would be
    idle. `in_process` tells `fit` to keep its tasks in its own process. The choice affects only the running time, never
    the result.
    """
    rows = sample.all_rows.rows
    if count_bytes(rows) > _MAX_IN_MEMORY_BYTES:
        with cache_rows(f"{stage}_rows", rows) as cached_rows:
            cached_sample = _replace_rows(sample, cached_rows)
            return fit(cached_sample, cached_sample.in_process)
    if sample.is_materialized and rows.is_contiguous:
        return fit(sample, True)
    sample = _replace_rows(sample, load_shared_sample(f"{stage}_rows", rows))
    blocks = [sample.all_rows[row_slice] for row_slice in partition_rows(sample.all_rows.rows)]
    load_block = partial(_load_block, sample.reader)
    fit_blocks = partial(_fit_loaded_blocks, fit, sample.unit_length, get_host_thread_count())
    reduction = Reduction(load_block, _concatenate_lists, fit_blocks)
    in_process = sample.in_process or sample.is_materialized
    return run_reduction(stage, reduction, blocks, [len(blocks)], in_process, max_task_size=1)[0]


def _load_block(read: SubsetReader, block: TrainingSubset) -> list[WeightedRows]:
    # Dask measures the size of lists and tuples of arrays, and schedules the next task near the largest.
    return [read(block)]


def _concatenate_lists(block_lists: list[list[WeightedRows]]) -> list[WeightedRows]:
    return list(chain.from_iterable(block_lists))


def _fit_loaded_blocks[Result](
    fit: Callable[[TrainingData, bool], Result], unit_length: bool, thread_count: int, blocks: list[WeightedRows]
) -> Result:
    """Call `fit` on `blocks` as one sample."""
    rows = concatenate_arrays([block.rows for block in blocks])
    block_weights = [block.weights for block in blocks if block.weights is not None]
    weights = np.concatenate(block_weights) if block_weights else None
    sample = TrainingData(TrainingSubset(rows, weights=weights), unit_length=unit_length, is_prenormalized=True)
    with use_worker_threads(thread_count):
        return fit(sample, True)
