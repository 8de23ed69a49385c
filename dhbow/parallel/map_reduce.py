"""Maps a function over blocks with Dask's `map_blocks`, and combines the results in a fixed order."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import attrgetter, getitem, itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from dhbow.parallel.progress import open_progress_bar
from dhbow.parallel.reduction import Combine, Reduction, TaskBlocks, partition_into_tasks, reduce_tree
from dhbow.parallel.scheduler import (
    GatherCallback,
    Graph,
    broadcast_value,
    cancel_on_error,
    compute_graph,
    get_thread_count,
    is_in_process,
    is_on_worker,
    make_task_name,
    persist_collection,
)
from dhbow.parallel.task_inputs import find_chunk_range, find_task_inputs, use_task_cache

if TYPE_CHECKING:
    import dask.array as da
    from dask.delayed import Delayed
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import GraphNode

# Threads idle during the last task of a job, so tasks are short. Two tasks read the chunk of a user's array at their
# boundary, so there they are longer.
_TASKS_PER_THREAD = 16
_TASKS_PER_THREAD_ON_USER_ARRAYS = 6
_MAX_BLOCKS_PER_TASK = 128  # a few seconds of work, which a lost worker wastes
_OBJECT_META = np.empty(0, object)


def _wrap_in_chunk(
    block: object, input_keys: Sequence[Hashable] = (), input_values: Sequence[object] = ()
) -> np.ndarray:
    """Return an object array of `block`, followed by a (key, value) pair for each of its dependencies."""
    return np.fromiter([block, *zip(input_keys, input_values, strict=True)], object)


def _apply_to_chunk(chunk: np.ndarray, function: Callable[..., object]) -> object:
    with use_task_cache(dict(chunk[1:])):
        return function(chunk[0])


def _make_block_node(key: Hashable, block: object, input_graphs: dict[int, Graph]) -> GraphNode:
    """Return the node whose value is the chunk of `block`. Add the graphs of its dependencies to `input_graphs`."""
    from dask.task_spec import DataNode, List, Task, TaskRef

    input_keys = []
    for task_input in find_task_inputs(block):
        task_input.prepare_tasks()
        keys, input_graph = task_input.get_dependencies()
        input_keys += keys
        input_graphs[id(input_graph)] = input_graph
    if not input_keys:
        return DataNode(key, _wrap_in_chunk(block))
    input_values = List(*map(TaskRef, input_keys))
    return Task(key, _wrap_in_chunk, DataNode(None, block), DataNode(None, input_keys), input_values)


def map_blocks_lazily(
    name: str, function: Delayed, blocks: Sequence[object], meta: np.ndarray, **map_options: object
) -> da.Array:
    """Return a Dask array with one chunk per block, which holds `function(block)`.

    The graph holds only the blocks, and `function` reads the data that they describe.
    """
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph

    source_name = make_task_name("blocks")
    input_graphs: dict[int, Graph] = {}
    block_nodes = {
        (source_name, index): _make_block_node((source_name, index), block, input_graphs)
        for index, block in enumerate(blocks)
    }
    source = da.Array(block_nodes, source_name, chunks=((1,) * len(blocks),), meta=_OBJECT_META)
    mapped = source.map_blocks(_apply_to_chunk, function, name=name, meta=meta, **map_options)
    # Inlining each block halves the number of tasks, and lets the scheduler queue them until any worker is free.
    nodes = {key: task.substitute(block_nodes) for key, task in mapped.dask.layers[mapped.name].items()}
    for input_graph in input_graphs.values():
        nodes |= input_graph
    graph = HighLevelGraph.from_collections(mapped.name, nodes, dependencies=[function])
    return da.Array(graph, mapped.name, mapped.chunks, meta=meta)


class ReductionGraph(NamedTuple):
    """A graph in which each output is a list of the results of consecutive groups."""

    graph: HighLevelGraph
    output_keys: list[Hashable]
    group_counts: list[int]  # for each output


# Every task returns a list of results. This is the key of a task, and an index into its list.
type _ResultRef = tuple[Hashable, int]


def _combine_results[Partial](
    combine: Combine[Partial], indices: list[int], outputs: list[list[Partial]]
) -> list[Partial]:
    return [combine(list(map(getitem, outputs, indices, strict=True)))]


def _finalize_result[Partial, Result](finalize: Callable[[Partial], Result], output: list[Partial]) -> list[Result]:
    return [finalize(output[0])]


def _add_reduction_tasks(
    stage: str,
    mapped: da.Array,
    reduction: Reduction,
    shared_reduction: Delayed,
    unit_counts: Sequence[int],
    group_sizes: Sequence[int],
    task_size: int,
) -> ReductionGraph:
    """Add the tasks that combine and finalize the chunks of `mapped`, which hold `unit_counts` results each."""
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import List, Task, TaskRef

    combine_name = make_task_name(f"{stage}_combine")
    finalize_name = make_task_name(f"{stage}_finish")
    nodes: dict[Hashable, Task] = {}

    def add_task(name: str, function: Callable[..., object], *arguments: object) -> Hashable:
        key = (name, len(nodes))
        nodes[key] = Task(key, function, *arguments)
        return key

    def add_combine_task(children: list[_ResultRef]) -> _ResultRef:
        outputs = List(*(TaskRef(key) for key, _ in children))
        return add_task(combine_name, _combine_results, reduction.combine, [index for _, index in children], outputs), 0

    result_counts: dict[Hashable, int] = {(mapped.name, index): count for index, count in enumerate(unit_counts)}
    units: Iterator[_ResultRef] = ((key, index) for key, count in result_counts.items() for index in range(count))
    runs: list[tuple[Hashable, list[int]]] = []
    for n_blocks in group_sizes:
        key, index = reduce_tree(units, n_blocks, add_combine_task, task_size)
        # The task of a complete group has already finalized it.
        if reduction.finalize is not None and n_blocks > task_size:
            finalize = Task(None, attrgetter("finalize"), TaskRef(shared_reduction.key))
            key = add_task(finalize_name, _finalize_result, finalize, TaskRef(key))
        if not runs or runs[-1][0] != key:
            runs.append((key, []))
        runs[-1][1].append(index)

    # A task that also has leaves of a large group is not an output, because the client does not need those.
    output_keys = [
        key
        if len(indices) == result_counts.get(key, 1)
        else add_task(finalize_name, getitem, TaskRef(key), slice(indices[0], indices[-1] + 1))
        for key, indices in runs
    ]
    graph = HighLevelGraph.from_collections(finalize_name, nodes, dependencies=[mapped])
    return ReductionGraph(graph, output_keys, [len(indices) for _, indices in runs])


def build_reduction_graph[Block](
    stage: str,
    reduction: Reduction[Block, Any, Any],
    blocks: Sequence[Block],
    group_sizes: Sequence[int],
    task_size: int,
    in_process: bool,
    max_extended_size: float = math.inf,
) -> ReductionGraph:
    """Return the graph of `reduction`, with about `task_size` blocks per task. With `in_process`, submit nothing."""
    shared_reduction = broadcast_value(reduction, stage, in_process)
    tasks = partition_into_tasks(blocks, group_sizes, task_size, max_extended_size)
    mapped = map_blocks_lazily(make_task_name(stage), shared_reduction, tasks, _OBJECT_META)
    unit_counts = [len(task.unit_sizes) for task in tasks]
    return _add_reduction_tasks(stage, mapped, reduction, shared_reduction, unit_counts, group_sizes, task_size)


def _compute_results(
    reduction_graph: ReductionGraph, stage: str, in_process: bool, on_gather: GatherCallback | None = None
) -> list[Any]:
    graph, output_keys, _ = reduction_graph
    on_gather_output = None if on_gather is None else lambda results: list(map(on_gather, results))
    return list(chain.from_iterable(compute_graph(graph, output_keys, stage, in_process, on_gather_output)))


def run_reduction[Block](
    stage: str,
    reduction: Reduction[Block, Any, Any],
    blocks: Sequence[Block],
    group_sizes: Sequence[int],
    in_process: bool,
    max_task_size: int = _MAX_BLOCKS_PER_TASK,
    on_gather: GatherCallback | None = None,
) -> list[Any]:
    """Return the result of each group of `group_sizes` consecutive blocks. See `reduce_blocks`.

    A task receives a slice of `blocks`, so a sequence that creates its items on demand does so on the workers. On a
    cluster, each result is replaced by ``on_gather(result)`` when it arrives.
    """
    n_blocks = len(blocks)
    runs_in_process = is_in_process(in_process)
    if n_blocks == 0 or (n_blocks == 1 and runs_in_process):
        return reduction(TaskBlocks.from_groups(blocks, group_sizes))

    n_threads = get_thread_count(in_process)
    if n_threads == 1 and (in_process or is_on_worker()):
        return reduction(TaskBlocks.from_groups(blocks, group_sizes))
    if n_threads == 1 and runs_in_process:
        # Work that a cluster would have run may take long, so it gets a progress bar.
        return _run_with_progress(stage, reduction, TaskBlocks.from_groups(blocks, group_sizes))

    # Scheduling a task costs as much as a fast block, so a long job has many blocks per task. The tree is the same.
    tasks_per_thread = _TASKS_PER_THREAD if find_chunk_range(blocks) is None else _TASKS_PER_THREAD_ON_USER_ARRAYS
    task_size = min(max(n_blocks // (tasks_per_thread * n_threads), 1), max_task_size)
    with cancel_on_error(in_process) as job:
        finalize = None if reduction.finalize is None else job.bind(reduction.finalize)
        reduction = Reduction(job.bind(reduction.function), reduction.combine, finalize)
        graph = build_reduction_graph(stage, reduction, blocks, group_sizes, task_size, in_process)
        return _compute_results(graph, stage, in_process, on_gather)


def _run_with_progress[Block, Partial, Result](
    stage: str, reduction: Reduction[Block, Partial, Result], task: TaskBlocks[Block]
) -> list[Partial | Result]:
    with open_progress_bar(stage, len(task.blocks)) as progress_bar:

        def run_block(block: Block) -> Partial:
            partial_result = reduction.function(block)
            progress_bar.update()
            return partial_result

        return replace(reduction, function=run_block)(task)


@overload
def reduce_blocks[Block, Partial](
    stage: str,
    function: Callable[[Block], Partial],
    groups: Sequence[Sequence[Block]],
    combine: Combine[Partial],
    finalize: None = None,
    *,
    in_process: bool = False,
) -> list[Partial]: ...


@overload
def reduce_blocks[Block, Partial, Result](
    stage: str,
    function: Callable[[Block], Partial],
    groups: Sequence[Sequence[Block]],
    combine: Combine[Partial],
    finalize: Callable[[Partial], Result],
    *,
    in_process: bool = False,
) -> list[Result]: ...


def reduce_blocks[Block, Partial, Result](
    stage: str,
    function: Callable[[Block], Partial],
    groups: Sequence[Sequence[Block]],
    combine: Combine[Partial],
    finalize: Callable[[Partial], Result] | None = None,
    *,
    in_process: bool = False,
) -> list[Partial] | list[Result]:
    """Reduce each group of blocks to one result.

    `function` is applied to every block, `combine` to lists of consecutive results, and `finalize` to the last
    remaining result of each group. `stage` names the tasks and the progress bar.

    `function` may hold much data, because each worker receives it once. Blocks should be small descriptions of data.
    `in_process` keeps the work off the cluster, for data that is faster to process than to transfer.
    """
    blocks = list(chain.from_iterable(groups))
    return run_reduction(stage, Reduction(function, combine, finalize), blocks, list(map(len, groups)), in_process)


def run_blocks[Block, Result](
    stage: str, function: Callable[[Block], Result], blocks: Sequence[Block], *, in_process: bool = False
) -> list[Result]:
    """Return `function(block)` for each block, in order, with one task per block. See `reduce_blocks`."""
    reduction: Reduction[Block, Result, Result] = Reduction(function, itemgetter(0), None)
    return run_reduction(stage, reduction, list(blocks), [1] * len(blocks), in_process, max_task_size=1)


def _prepare_chunk[Block](prepare: Callable[[Block], object], block: Block) -> np.ndarray:
    return _wrap_in_chunk(TaskBlocks.from_groups([prepare(block)], [1]))


class PersistedBlocks[Prepared]:
    """Blocks that are prepared once for many passes. On a cluster, workers hold them and recompute any that is lost."""

    def __init__[Block](
        self, stage: str, prepare: Callable[[Block], Prepared], blocks: Sequence[Block], *, in_process: bool = False
    ) -> None:
        self._in_process = is_in_process(in_process)
        if self._in_process:
            self._prepared_blocks = run_blocks(stage, prepare, blocks, in_process=True)
        else:
            prepare_chunk = broadcast_value(partial(_prepare_chunk, prepare), stage)
            lazy_array = map_blocks_lazily(make_task_name(stage), prepare_chunk, blocks, _OBJECT_META)
            self._persisted_array = persist_collection(lazy_array)

    def reduce[Partial](
        self, stage: str, function: Callable[[Prepared], Partial], combine: Combine[Partial]
    ) -> Partial:
        """Apply `function` to every prepared block, and combine the results as `reduce_blocks` does."""
        if self._in_process:
            return reduce_blocks(stage, function, [self._prepared_blocks], combine, in_process=True)[0]
        reduction: Reduction[Prepared, Partial, Partial] = Reduction(function, combine, None)
        shared_reduction = broadcast_value(reduction, stage)
        mapped = self._persisted_array.map_blocks(
            _apply_to_chunk, shared_reduction, name=make_task_name(stage), meta=_OBJECT_META
        )
        n_blocks = mapped.npartitions
        graph = _add_reduction_tasks(stage, mapped, reduction, shared_reduction, [1] * n_blocks, [n_blocks], 1)
        return _compute_results(graph, stage, in_process=False)[0]
