"""Graphs over the partitions of a Dask DataFrame."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dhbow.parallel.scheduler import compute_graph, make_task_name

if TYPE_CHECKING:
    import dask.array as da
    import dask.dataframe as dd
    import pandas as pd
    from dask.highlevelgraph import HighLevelGraph

type PartitionFunction[Result] = Callable[[pd.DataFrame], Result]


class FramePartitions:
    """Some columns of a Dask DataFrame. Every selection of one frame's columns has the same partitions."""

    def __init__(self, frame: dd.DataFrame, columns: Sequence[Hashable]) -> None:
        import dask

        # Tuning merges the partitions of a Parquet data set, and merges more of them if fewer columns are read.
        with dask.config.set({"optimization.tune.active": False}):
            self._frame = frame[list(dict.fromkeys(columns))].optimize()

    def __len__(self) -> int:
        return self._frame.npartitions

    def _build_graph(self, functions: Mapping[Hashable, tuple[int, PartitionFunction[object]]]) -> HighLevelGraph:
        """Return the graph in which each key of `functions` is a function of the partition with the given index."""
        from dask.highlevelgraph import HighLevelGraph
        from dask.task_spec import Task, TaskRef

        expression = self._frame.expr
        partition_keys = expression.__dask_keys__()
        tasks = {
            key: Task(key, function, TaskRef(partition_keys[index])) for key, (index, function) in functions.items()
        }
        name = next(iter(tasks))[0]
        graph = HighLevelGraph({name: {**expression.__dask_graph__(), **tasks}}, {name: set()})
        return graph.cull(set(tasks))

    def compute[Result](self, stage: str, functions: Mapping[int, PartitionFunction[Result]]) -> list[Result]:
        """Apply each of `functions` to the partition whose index is its key. `stage` names the tasks."""
        name = make_task_name(stage)
        keys: list[Hashable] = [(name, index) for index in functions]
        graph = self._build_graph(dict(zip(keys, functions.items(), strict=True)))
        return compute_graph(graph, keys, stage, in_process=False)

    def to_dask_array(
        self, stage: str, functions: Mapping[int, PartitionFunction[np.ndarray]], sizes: Sequence[int], meta: np.ndarray
    ) -> da.Array:
        """Return the concatenated results of `compute`, lazily. Result i has `sizes[i]` rows like those of `meta`."""
        import dask.array as da

        name = make_task_name(stage)
        graph = self._build_graph({(name, chunk, 0): item for chunk, item in enumerate(functions.items())})
        return da.Array(graph, name, chunks=(tuple(sizes), (meta.shape[1],)), meta=meta)
