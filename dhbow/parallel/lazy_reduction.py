"""Dask arrays of the results of blocks, for the user to compute. Building one computes and submits nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Sized
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from dhbow.parallel.map_reduce import build_reduction_graph
from dhbow.parallel.reduction import Reduction
from dhbow.parallel.scheduler import make_task_name
from dhbow.parallel.task_inputs import find_chunk_range
from dhbow.utils.slicing import make_slices
from dhbow.utils.typing import Vectors

if TYPE_CHECKING:
    import dask.array as da

# The cluster is unknown, so the size of a task depends only on the number of blocks.
_MIN_TASK_COUNT = 256
_MAX_BLOCKS_PER_TASK = 32
_MAX_BLOCKS_IN_MEMORY = 8  # about 128 MB; a task holds all the chunks that it needs of a user's Dask array
_MAX_DENSE_CHUNK_BYTES = 2**27


def reduce_blocks_lazily[Block, Result](
    stage: str,
    reduction: Reduction[Block, Any, Result],
    blocks: Sequence[Block],
    group_sizes: Sequence[int],
    *,
    row_counts: Sequence[int],
    make_chunk: Callable[[list[Result], slice], Vectors],
    empty_result: Vectors,
    max_task_size: int = _MAX_BLOCKS_PER_TASK,
) -> da.Array:
    """Return the stacked results of the groups of `reduction`, which have `row_counts` rows each.

    ``make_chunk(results, row_slice)`` stacks consecutive results, and selects a range of their rows. `empty_result`
    has no rows, and the type, data type and number of columns of the chunks.
    """
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import DataNode, Task, TaskRef

    name = make_task_name(f"{stage}_output")
    _, n_columns = empty_result.shape
    if not blocks:
        key = (name, 0, 0)
        return da.Array({key: DataNode(key, empty_result)}, name, ((0,), (n_columns,)), meta=empty_result)

    task_size = min(max(len(blocks) // _MIN_TASK_COUNT, 1), max_task_size)
    if find_chunk_range(blocks) is not None:
        task_size = min(task_size, _MAX_BLOCKS_IN_MEMORY)
    graph, keys, group_counts = build_reduction_graph(
        stage, reduction, blocks, group_sizes, task_size, in_process=True, max_extended_size=max_task_size
    )

    max_dense_rows = max(1, _MAX_DENSE_CHUNK_BYTES // (n_columns * empty_result.dtype.itemsize))
    nodes = dict(graph)
    chunk_sizes: list[int] = []
    for result_key, (start, stop) in zip(keys, pairwise([0, *accumulate(group_counts)]), strict=True):
        n_rows = sum(row_counts[start:stop])
        for row_slice in make_slices(n_rows, max_dense_rows if isinstance(empty_result, np.ndarray) else n_rows):
            key = (name, len(chunk_sizes), 0)
            nodes[key] = Task(key, make_chunk, TaskRef(result_key), row_slice)
            chunk_sizes.append(row_slice.stop - row_slice.start)
    chunks = (tuple(chunk_sizes), (n_columns,))
    return da.Array(HighLevelGraph.from_collections(name, nodes), name, chunks, meta=empty_result)


def stack_arrays(arrays: list[np.ndarray], row_slice: slice) -> np.ndarray:
    """Return a copy of the rows `row_slice` of the concatenated `arrays`."""
    offsets = accumulate(map(len, arrays), initial=0)
    return np.concatenate(
        [
            array[max(row_slice.start - offset, 0) : max(row_slice.stop - offset, 0)]
            for array, offset in zip(arrays, offsets, strict=False)
        ]
    )


def stack_blocks_lazily[Block: Sized](
    stage: str, function: Callable[[Block], np.ndarray], blocks: Sequence[Block], empty_result: np.ndarray
) -> da.Array:
    """Return the concatenation of ``function(block)``, which has ``len(block)`` rows. See `reduce_blocks_lazily`."""
    return reduce_blocks_lazily(
        stage,
        Reduction(function, itemgetter(0), None),
        blocks,
        [1] * len(blocks),
        row_counts=list(map(len, blocks)),
        make_chunk=stack_arrays,
        empty_result=empty_result,
        max_task_size=_MAX_BLOCKS_IN_MEMORY,
    )
