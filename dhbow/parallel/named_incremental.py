"""dask-ml's `Incremental`, with tasks that the dashboard shows under a stage's name instead of "fit"."""

from collections.abc import Hashable
from typing import Self

import dask.array as da
from dask._task_spec import convert_legacy_graph
from dask_ml import wrappers

from dhbow.parallel.scheduler import compute_graph, make_task_name


class NamedIncremental(wrappers.Incremental):
    """An `Incremental` that visits the blocks in order, in tasks that are named `stage`."""

    def __init__(self, estimator: object, stage: str) -> None:
        super().__init__(estimator, shuffle_blocks=False)
        self.stage = stage

    def _fit_for_estimator(self, estimator: object, X: da.Array, y: None) -> Self:
        """Rename and compute dask-ml's chain of `partial_fit` tasks. dask-ml has no parameter for their name."""
        fitted_estimator = wrappers.fit(estimator, X, y, compute=False, shuffle_blocks=self.shuffle_blocks)
        default_name, _ = fitted_estimator.key
        name = make_task_name(self.stage)
        new_keys = {key: (name, key[1]) for key in fitted_estimator.dask.layers[default_name]}
        graph: dict[Hashable, object] = {}
        for key, node in convert_legacy_graph(dict(fitted_estimator.dask)).items():
            if key in new_keys:
                graph[new_keys[key]] = node.substitute(new_keys, key=new_keys[key])
            else:
                graph[key] = node
        (self.estimator_,) = compute_graph(graph, [new_keys[fitted_estimator.key]], self.stage, in_process=False)
        return self
