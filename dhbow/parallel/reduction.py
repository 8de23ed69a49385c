"""The fixed tree in which the results of blocks are combined, and its partition into tasks.

The tree depends only on the number of blocks, so floating-point sums do not depend on the number of workers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from dhbow.parallel.task_inputs import find_chunk_range, use_task_cache

FAN_IN = 8

type Combine[Partial] = Callable[[list[Partial]], Partial]


def _make_subtree_slices(n_blocks: int) -> list[slice]:
    """Return the blocks under each child of the root of the tree over `n_blocks` blocks."""
    subtree_size = 1
    while subtree_size * FAN_IN < n_blocks:
        subtree_size *= FAN_IN
    return [slice(start, min(start + subtree_size, n_blocks)) for start in range(0, n_blocks, subtree_size)]


def reduce_tree[Partial](
    partial_results: Iterator[Partial], n_blocks: int, combine: Combine[Partial], leaf_size: int = 1
) -> Partial:
    """Combine the results of `n_blocks` blocks depth first, so that few are in memory at once.

    `partial_results` yields one result per leaf: a subtree of up to `leaf_size` blocks that is already combined.
    """
    if 0 < n_blocks <= leaf_size:
        return next(partial_results)
    subtree_results = [
        reduce_tree(partial_results, subtree.stop - subtree.start, combine, leaf_size)
        for subtree in _make_subtree_slices(n_blocks)
    ]
    return combine(subtree_results)


def _get_leaf_sizes(n_blocks: int, max_leaf_size: int) -> list[int]:
    if n_blocks <= max_leaf_size:
        return [n_blocks]
    subtree_sizes = (subtree.stop - subtree.start for subtree in _make_subtree_slices(n_blocks))
    return [size for subtree_size in subtree_sizes for size in _get_leaf_sizes(subtree_size, max_leaf_size)]


class TaskBlocks[Block](NamedTuple):
    """The consecutive blocks of one task, in *units*: complete groups, or leaves of a larger group's tree."""

    blocks: Sequence[Block]
    unit_sizes: Sequence[int]
    is_complete: Sequence[bool]  # for each unit

    @classmethod
    def from_groups(cls, blocks: Sequence[Block], group_sizes: Sequence[int]) -> TaskBlocks[Block]:
        return cls(blocks, group_sizes, [True] * len(group_sizes))


@dataclass(frozen=True)
class Reduction[Block, Partial, Result]:
    """The three steps of `reduce_blocks`."""

    function: Callable[[Block], Partial]
    combine: Combine[Partial]
    finalize: Callable[[Partial], Result] | None

    def __call__(self, task: TaskBlocks[Block]) -> list[Partial | Result]:
        """Return one result per unit. Only the results of complete groups are finalized."""
        partial_results = map(self.function, task.blocks)
        results: list[Partial | Result] = []
        with use_task_cache({}):
            for n_blocks, is_complete in zip(task.unit_sizes, task.is_complete, strict=True):
                result = reduce_tree(partial_results, n_blocks, self.combine)
                results.append(self.finalize(result) if is_complete and self.finalize is not None else result)
        return results


def _continues_chunk(blocks: Sequence[object], unit_start: int, unit_stop: int) -> bool:
    """Return whether a unit is inside one chunk of a user's array, in which the next unit starts."""
    first_range = find_chunk_range(blocks[unit_start])
    if first_range is None:
        return False
    last_range = find_chunk_range(blocks[unit_stop - 1]) or first_range
    next_range = find_chunk_range(blocks[unit_stop]) or last_range
    return first_range[0] == last_range[1] == next_range[0]


def partition_into_tasks[Block](
    blocks: Sequence[Block], group_sizes: Sequence[int], task_size: int, max_extended_size: float
) -> list[TaskBlocks[Block]]:
    """Split each group of more than `task_size` blocks into leaves, and pack consecutive units into tasks.

    A task has about `task_size` blocks, or up to `max_extended_size` to finish a chunk of a user's array. At most two
    tasks then read each chunk.
    """
    unit_sizes: list[int] = []
    is_complete: list[bool] = []
    for group_size in group_sizes:
        leaf_sizes = _get_leaf_sizes(group_size, task_size)
        unit_sizes += leaf_sizes
        is_complete += [group_size <= task_size] * len(leaf_sizes)

    has_chunks = find_chunk_range(blocks) is not None
    offsets = [0, *accumulate(unit_sizes)]
    first_units = [0]
    for unit in range(1, len(unit_sizes)):
        size = offsets[unit] - offsets[first_units[-1]]
        extended_size = size + unit_sizes[unit]
        is_nearer_task_size = extended_size - task_size <= task_size - size
        can_extend = has_chunks and extended_size <= max_extended_size
        if not (is_nearer_task_size or (can_extend and _continues_chunk(blocks, offsets[unit - 1], offsets[unit]))):
            first_units.append(unit)
    return [
        TaskBlocks(blocks[offsets[start] : offsets[stop]], unit_sizes[start:stop], is_complete[start:stop])
        for start, stop in pairwise([*first_units, len(unit_sizes)])
    ]
