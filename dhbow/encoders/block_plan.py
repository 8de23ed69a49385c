"""The blocks of an encoding job as a few arrays, so that the client's work grows with tasks and not with blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, overload

import numpy as np

from dhbow.data.lazy_rows import LazyRows
from dhbow.encoders.aggregation import EncodingBlock
from dhbow.utils.slicing import get_block_size


class SetRows(NamedTuple):
    """The rows of one descriptor set."""

    rows: LazyRows
    positions: LazyRows | None
    clip_offsets: np.ndarray  # (n_clips + 1,) into `rows`; the first and the last may be outside it

    def select(self, row_slice: slice, clip_start: int, clip_stop: int) -> SetRows:
        positions = None if self.positions is None else self.positions[row_slice]
        return SetRows(self.rows[row_slice], positions, self.clip_offsets[clip_start : clip_stop + 1] - row_slice.start)


@dataclass(frozen=True)
class BlockPlan(Sequence[list[EncodingBlock]]):
    """A sequence that creates each item, a block of each descriptor set, on demand.

    A slice of it references only its own clips and rows.
    """

    sets: list[SetRows]
    first_clip: int  # index in the job of the plan's clip 0
    row_ranges: np.ndarray  # (n_blocks, n_sets, 2) start and stop in each set's rows
    clip_ranges: np.ndarray  # (n_blocks, 2) start and stop in the plan's clips

    @classmethod
    def from_groups(cls, groups: list[slice], sets: list[SetRows]) -> tuple[BlockPlan, list[int]]:
        """Divide each group's rows into equal blocks, and return the plan and each group's number of blocks.

        A group without rows has one block. The largest set determines the number of blocks of all sets.
        """
        group_clips = np.array([(group.start, group.stop) for group in groups], np.int64).reshape(-1, 2)
        group_rows = np.stack([rows.clip_offsets[group_clips] for rows in sets], axis=1)
        first_rows = group_rows[..., :1]
        row_counts = np.diff(group_rows)
        block_sizes = np.array([[get_block_size(rows.n_dims)] for rows, _, _ in sets])
        block_counts = (-(-row_counts // block_sizes)).max(axis=(1, 2), initial=1)
        first_blocks = np.cumsum(block_counts) - block_counts

        group_indices = np.repeat(np.arange(len(groups)), block_counts)
        block_indices = np.arange(len(group_indices)) - first_blocks[group_indices]
        bound_indices = block_indices[:, None, None] + (0, 1)
        row_ranges = (
            first_rows[group_indices]
            + row_counts[group_indices] * bound_indices // block_counts[group_indices, None, None]
        )
        # The clip at a boundary belongs to the blocks on both sides, so that every clip, even if empty, is in a block.
        set_clips = np.stack(
            [rows.clip_offsets.searchsorted(row_ranges[:, index], "right") for index, rows in enumerate(sets)], axis=1
        )
        # A set without rows in a group must not widen its blocks.
        has_rows = row_counts[group_indices, :, 0] > 0
        clip_starts = set_clips[..., 0].min(axis=1, where=has_rows, initial=group_clips.max(initial=0)) - 1
        clip_stops = set_clips[..., 1].max(axis=1, where=has_rows, initial=0)
        clip_ranges = np.column_stack([clip_starts, clip_stops])
        clip_ranges[first_blocks, 0] = group_clips[:, 0]
        clip_ranges[first_blocks + block_counts - 1, 1] = group_clips[:, 1]
        return cls(sets, 0, row_ranges, clip_ranges), block_counts.tolist()

    def __len__(self) -> int:
        return len(self.row_ranges)

    def __iter__(self) -> Iterator[list[EncodingBlock]]:
        # The inherited method would take an IndexError from any cause as the end of the sequence.
        return map(self._make_blocks, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> list[EncodingBlock]: ...
    @overload
    def __getitem__(self, index: slice) -> BlockPlan: ...
    def __getitem__(self, index: int | slice) -> list[EncodingBlock] | BlockPlan:
        return self._select_blocks(index) if isinstance(index, slice) else self._make_blocks(index)

    def _make_blocks(self, index: int) -> list[EncodingBlock]:
        clip_start, clip_stop = self.clip_ranges[index].tolist()
        blocks = []
        for set_rows, (start, stop) in zip(self.sets, self.row_ranges[index].tolist(), strict=True):
            rows, positions, offsets = set_rows.select(slice(start, stop), clip_start, clip_stop)
            offsets = np.maximum(np.minimum(offsets, stop - start), 0)
            blocks.append(EncodingBlock(self.first_clip + clip_start, offsets, rows, positions))
        return blocks

    def _select_blocks(self, block_slice: slice) -> BlockPlan:
        row_ranges = self.row_ranges[block_slice]
        clip_ranges = self.clip_ranges[block_slice]
        row_starts = row_ranges.min(axis=(0, 2))
        row_stops = row_ranges.max(axis=(0, 2))
        clip_start = int(clip_ranges.min())
        sets = [
            rows.select(slice(start, stop), clip_start, int(clip_ranges.max()))
            for rows, start, stop in zip(self.sets, row_starts.tolist(), row_stops.tolist(), strict=True)
        ]
        return BlockPlan(sets, self.first_clip + clip_start, row_ranges - row_starts[:, None], clip_ranges - clip_start)
