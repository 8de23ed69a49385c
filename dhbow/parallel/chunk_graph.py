"""Computes single chunks of a user's Dask array, inside the task that needs their rows.

Making a chunk a task of its own would send it between workers, and would let the scheduler load chunks faster than they
are consumed. Each node of the array's graph is therefore either:

- *private*: a few neighboring chunks need it, and each task that reads one of them runs it; or
- *shared*: many chunks need it, as they do the mean in ``x - x.mean(0)``, and it is computed once.

An *external* key has no node in the graph. Its value is on the cluster, or is a dependency of the current task.
"""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING

from dhbow.parallel.scheduler import compute_graph, get_current_client, is_on_worker, make_task_name, persist_graph
from dhbow.parallel.task_inputs import TaskCache, get_task_cache

if TYPE_CHECKING:
    import dask.array as da
    from dask.task_spec import GraphNode
    from distributed import Client, Future, Worker

type _Nodes = Mapping[Hashable, GraphNode]

# A node is a reduction if more chunks than this need it, and it needs more root tasks than this.
_MAX_PRIVATE_FAN = 4
_MAX_PRIVATE_LITERAL_BYTES = 2**20


def _replace_literals(node: object, convert: Callable[[object], object]) -> object:
    """Return `node` with `convert` applied to each literal value, including those of fused tasks."""
    from dask.task_spec import DataNode, Task

    if isinstance(node, DataNode):
        return DataNode(node.key, convert(node.value))
    if not isinstance(node, Task) or node.__class__ is not Task:  # a subclass has another constructor
        return node
    arguments = [_replace_literals(argument, convert) for argument in node.args]
    if node.has_subgraph():
        arguments[0] = {key: _replace_literals(inner_node, convert) for key, inner_node in node.args[0].items()}
    return Task(node.key, node.func, *arguments, _data_producer=node.data_producer, **node.kwargs)


def _find_ancestors(nodes: _Nodes, keys: Iterable[Hashable], *stop_sets: Container[Hashable]) -> set[Hashable]:
    """Return `keys` and all that they depend on, without the dependencies of the keys in `stop_sets`."""
    ancestors = set(keys)
    pending_keys = list(ancestors)
    while pending_keys:
        key = pending_keys.pop()
        if key in nodes and not any(key in stop_set for stop_set in stop_sets):
            new_keys = nodes[key].dependencies - ancestors
            ancestors |= new_keys
            pending_keys += new_keys
    return ancestors


def _find_reductions(nodes: _Nodes, sorted_keys: list[Hashable]) -> set[Hashable]:
    """Return the keys that depend on more than _MAX_PRIVATE_FAN root tasks."""
    from dask.task_spec import DataNode

    reductions: set[Hashable] = set()
    roots_by_key: dict[Hashable, frozenset[Hashable]] = {}
    for key in sorted_keys:
        node = nodes.get(key)
        dependencies = () if node is None else node.dependencies
        roots = frozenset().union(*(roots_by_key[dependency] for dependency in dependencies))
        if len(roots) > _MAX_PRIVATE_FAN or not reductions.isdisjoint(dependencies):
            reductions.add(key)
            roots = frozenset()
        elif not roots and not isinstance(node, DataNode):
            roots = frozenset([key])
        roots_by_key[key] = roots
    return reductions


def _follows_shuffle(nodes: _Nodes, node: GraphNode) -> bool:
    """Return whether `node` receives the output of a peer-to-peer shuffle, which only the scheduler can run."""
    shuffle = sys.modules.get("distributed.shuffle._core")
    return shuffle is not None and any(isinstance(nodes.get(key), shuffle.P2PBarrierTask) for key in node.dependencies)


def _classify_nodes(nodes: _Nodes, chunk_keys: Mapping[int, list[Hashable]]) -> tuple[set[Hashable], set[Hashable]]:
    """Return the shared keys, and the keys of any kind that more than one chunk needs."""
    from dask.sizeof import sizeof
    from dask.task_spec import DataNode

    sorted_keys = list(TopologicalSorter({key: node.dependencies for key, node in nodes.items()}).static_order())
    reductions = _find_reductions(nodes, sorted_keys)
    # For each key, the first and the last chunk that need it.
    consumer_ranges = {key: (index, index) for index, keys in chunk_keys.items() for key in keys}
    shared_keys = set()
    for key in reversed(sorted_keys):
        if key not in consumer_ranges or key not in nodes:
            continue
        node = nodes[key]
        first, last = consumer_ranges[key]
        consumer_count = last - first + 1
        is_shared = 2 * consumer_count > len(chunk_keys) or (consumer_count > _MAX_PRIVATE_FAN and key in reductions)
        if isinstance(node, DataNode):
            is_shared = is_shared and sizeof(node.value) > _MAX_PRIVATE_LITERAL_BYTES
        if is_shared or _follows_shuffle(nodes, node):
            shared_keys.add(key)
            continue
        for dependency in node.dependencies:
            other_first, other_last = consumer_ranges.get(dependency, (first, last))
            consumer_ranges[dependency] = (min(first, other_first), max(last, other_last))
    return shared_keys, {key for key, (first, last) in consumer_ranges.items() if first < last}


async def _gather_from_peers(worker: Worker, key: Hashable) -> Mapping[Hashable, object]:
    """Return a mapping with the value of `key`, which is empty if no worker holds it."""
    from distributed.utils_comm import gather_from_workers

    if key in worker.data:
        return {key: worker.data[key]}
    values, *_ = await gather_from_workers(await worker.scheduler.who_has(keys=[key]), worker.rpc)
    return values


def _fetch_from_cluster(key: Hashable) -> object:
    """Return the value of a persisted key.

    It is not a dependency of the task, because a sample's block can have rows in every chunk of a persisted array.
    """
    from dask.task_spec import Alias
    from distributed import get_client, get_worker

    if is_on_worker():
        worker = get_worker()
        values = asyncio.run_coroutine_threadsafe(_gather_from_peers(worker, key), worker.loop.asyncio_loop).result()
        if values:
            return values[key]
    # In a task, `get` frees the worker's thread until the value has been computed.
    name = make_task_name("fetch")
    return get_client().get({name: Alias(name, key)}, name)


@dataclass
class _SharedResults:
    """The shared nodes' values, or their futures on `client`. A pickle holds neither."""

    values: dict[Hashable, object] = field(default_factory=dict)
    futures: list[Future] = field(default_factory=list)
    client: Client | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _SharedResults, ()


@dataclass(frozen=True, eq=False)
class ChunkGraph:
    """The graph of a 2-D Dask array. A *chunk* is one of its ranges of rows, with all its column chunks."""

    nodes: _Nodes
    chunk_keys: Mapping[int, list[Hashable]]
    shared_keys: set[Hashable]
    reused_keys: set[Hashable]  # a task keeps their values for its next chunk
    is_deferred: bool = False  # whether the chunks are dependencies of the tasks, in a graph that the user computes
    _results: _SharedResults = field(default_factory=_SharedResults)

    @classmethod
    def from_array(cls, array: da.Array, convert_literal: Callable[[object], object]) -> ChunkGraph:
        """Analyze the graph of `array`, after applying `convert_literal` to each literal value in it."""
        from dask._task_spec import convert_legacy_graph

        keys = array.__dask_keys__()
        graph = convert_legacy_graph(dict(array.__dask_optimize__(array.__dask_graph__(), keys)))
        nodes = {key: _replace_literals(node, convert_literal) for key, node in graph.items()}
        chunk_keys = dict(enumerate(keys))
        return cls(nodes, chunk_keys, *_classify_nodes(nodes, chunk_keys))

    def reset(self, is_deferred: bool) -> ChunkGraph:
        """Return a copy that has not computed the shared nodes."""
        return replace(self, is_deferred=is_deferred, _results=_SharedResults())

    def get_keys(self, chunk_indices: Iterable[int]) -> list[Hashable]:
        return [key for index in chunk_indices for key in self.chunk_keys[index]]

    def select_chunks(self, chunk_indices: list[int]) -> ChunkGraph:
        """Return the subgraph that another process needs to compute `chunk_indices`."""
        chunk_keys = {index: self.chunk_keys[index] for index in chunk_indices}
        if self.is_deferred:
            return ChunkGraph({}, chunk_keys, set(), set())
        external_keys = self.shared_keys if self._results.futures else set()
        keys = _find_ancestors(self.nodes, self.get_keys(chunk_indices), external_keys)
        nodes = {key: self.nodes[key] for key in keys - external_keys if key in self.nodes}
        return ChunkGraph(nodes, chunk_keys, self.shared_keys.intersection(nodes), self.reused_keys & keys)

    def compute_shared_nodes(self) -> None:
        """Compute the shared nodes on the current cluster or in this process, unless that has been done."""
        from dask.task_spec import Task

        if not self.shared_keys or self.is_deferred:
            return
        results = self._results
        client = get_current_client()
        with results.lock:
            if results.values or (client is not None and client is results.client):
                return
            keys = list(self.shared_keys)
            ancestors = _find_ancestors(self.nodes, keys)
            graph = {key: self.nodes[key] for key in ancestors if key in self.nodes}
            results.futures = persist_graph(client, graph, keys) if client else []
            results.client = client
            if not client:
                graph |= {key: Task(key, _fetch_from_cluster, key) for key in ancestors - graph.keys()}
                results.values = dict(zip(keys, compute_graph(graph, keys, "input", in_process=True), strict=True))

    def _get_boundary_value(self, key: Hashable) -> object:
        """Return the value of a shared or external key."""
        if key in self.shared_keys:
            self.compute_shared_nodes()
        return self._results.values[key] if key in self._results.values else _fetch_from_cluster(key)

    def compute_chunk(self, index: int, reused_values: TaskCache) -> list[object]:
        """Return the column chunks of chunk `index`. `reused_values` carries values from one call to the next."""
        from dask.core import get
        from dask.task_spec import DataNode

        output_keys = self.chunk_keys[index]
        task_cache = get_task_cache()
        if output_keys[0] in task_cache:
            return [task_cache[key] for key in output_keys]
        keys = _find_ancestors(self.nodes, output_keys, self.shared_keys, reused_values)
        for unused_key in reused_values.keys() - keys:
            del reused_values[unused_key]
        graph = {}
        for key in keys:
            if key in reused_values:
                graph[key] = DataNode(key, reused_values[key])
            elif key in self.shared_keys or key not in self.nodes:
                graph[key] = DataNode(key, self._get_boundary_value(key))
            else:
                graph[key] = self.nodes[key]
        reused_keys = list(keys & self.reused_keys)
        column_chunks, values = get(graph, [output_keys, reused_keys])
        reused_values.update(zip(reused_keys, values, strict=True))
        return list(column_chunks)
