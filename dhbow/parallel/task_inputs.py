"""Support for blocks whose rows come from a user's Dask or Zarr array.

The chunks of such an array can be much larger than a block, and can depend on other tasks. The graph builders find
these inputs in the blocks, so that the code that makes the blocks is the same for every source of rows.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

# A long container holds items of one kind, so it has no inputs if its first items have none.
_MAX_INSPECTED_ITEMS = 16

type TaskCache = dict[Hashable, Any]


class TaskInput(ABC):
    """A description of rows that a task reads."""

    @abstractmethod
    def get_chunk_range(self) -> tuple[Hashable, Hashable] | None:
        """Return identifiers of the first and the last chunk, or None unless the rows are in a user's lazy array."""

    @abstractmethod
    def prepare_tasks(self) -> None:
        """Compute the results that many chunks share. The client calls this before it submits tasks."""

    @abstractmethod
    def get_dependencies(self) -> tuple[list[Hashable], Mapping[Hashable, object]]:
        """Return the Dask keys whose values must be in the task's cache, and a graph that computes them."""


def find_task_inputs(block: object) -> Iterator[TaskInput]:
    """Yield the inputs in a block, which may be nested in tuples, lists, dictionaries and dataclasses."""
    if isinstance(block, int | np.ndarray):  # a shortcut for the most common values
        return
    if isinstance(block, TaskInput):
        yield block
    elif isinstance(block, tuple | list | dict):
        has_inputs = False
        for index, item in enumerate(block.values() if isinstance(block, dict) else block):
            if index == _MAX_INSPECTED_ITEMS and not has_inputs:
                return
            for task_input in find_task_inputs(item):
                has_inputs = True
                yield task_input
    elif is_dataclass(block):
        for field in fields(block):
            yield from find_task_inputs(getattr(block, field.name, None))


def find_chunk_range(block: object) -> tuple[Hashable, Hashable] | None:
    """Return the chunk range of the first input in `block`, which holds the descriptors."""
    task_input = next(find_task_inputs(block), None)
    return None if task_input is None else task_input.get_chunk_range()


class _TaskState(threading.local):
    cache: TaskCache | None = None


_task_state = _TaskState()


def get_task_cache() -> TaskCache:
    """Return the cache of the calling thread's task, or an empty dictionary outside a task."""
    return {} if _task_state.cache is None else _task_state.cache


@contextmanager
def use_task_cache(cache: TaskCache) -> Iterator[None]:
    """Keep the most recently read chunks in `cache`, unless the calling thread's task already has a cache.

    A cache never outlives its task, because the user can modify an array between two calls.
    """
    if _task_state.cache is not None:
        yield
        return
    _task_state.cache = cache
    try:
        yield
    finally:
        _task_state.cache = None
