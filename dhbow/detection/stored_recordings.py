"""Computes the time bins of ranges of stored recordings in parallel, and applies a function to each range."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from dhbow.data.collection import Collection
from dhbow.data.lazy_rows import LazyRows
from dhbow.data.schema import MAX_RECORDING_SECONDS
from dhbow.detection.time_bins import N_REGIONS, DescriptorBinner, TimeBins, assign_bins, count_steps, merge_bins
from dhbow.detection.windows import WindowEncoder
from dhbow.errors import InputError
from dhbow.parallel.map_reduce import run_blocks
from dhbow.utils.runtime import limit_blas_threads
from dhbow.utils.slicing import get_block_size, make_slices

_ROWS_PER_GROUP = 512  # the index has the range of bins of each group of consecutive rows
_POSITIONS_PER_READ = 2**9 * _ROWS_PER_GROUP

# A task's bins have at most this many values if they are dense, within these limits on their number.
_MAX_TASK_VALUES = 2**23
_MIN_TASK_BINS = 32
_MAX_TASK_BINS = 512


class _PositionedRows(NamedTuple):
    rows: LazyRows
    positions: LazyRows


class StepRange(NamedTuple):
    recording_index: int
    steps: range


class _BinningTask(NamedTuple):
    sets: tuple[_PositionedRows, ...]  # each has all rows that the steps depend on, and possibly others
    duration: float  # of the entire recording
    steps: range


class _RowIndex(NamedTuple):
    """Where the rows of each time are, in one descriptor set of a recording."""

    bin_sizes: np.ndarray  # (n_steps,) descriptor counts
    first_bins: np.ndarray  # (n_groups,)
    last_bins: np.ndarray  # (n_groups,)

    def find_rows(self, start_bin: int, stop_bin: int) -> slice:
        group_indices = np.flatnonzero((self.first_bins < stop_bin) & (self.last_bins >= start_bin)).tolist()
        if not group_indices:
            return slice(0, 0)
        return slice(group_indices[0] * _ROWS_PER_GROUP, (group_indices[-1] + 1) * _ROWS_PER_GROUP)


def _assign_position_bins(positions: np.ndarray, duration: float, hop: float) -> np.ndarray:
    return assign_bins(positions[:, 2].astype(float) * duration, hop)


def _index_rows(hop: float, recording: tuple[LazyRows, float]) -> _RowIndex:
    positions, duration = recording
    bin_sizes = np.zeros(count_steps(duration, hop), np.int64)
    first_bins = [np.empty(0, np.int32)]
    last_bins = [np.empty(0, np.int32)]
    for row_slice in make_slices(len(positions), _POSITIONS_PER_READ):
        bin_indices = _assign_position_bins(positions[row_slice].read(), duration, hop)
        bin_sizes += np.bincount(bin_indices, minlength=len(bin_sizes))
        group_starts = np.arange(0, len(bin_indices), _ROWS_PER_GROUP)
        first_bins.append(np.minimum.reduceat(bin_indices, group_starts))
        last_bins.append(np.maximum.reduceat(bin_indices, group_starts))
    return _RowIndex(bin_sizes, np.concatenate(first_bins), np.concatenate(last_bins))


def _get_bin_range(binner: DescriptorBinner, set_index: int, steps: range, window_radius: int) -> tuple[int, int]:
    radius = window_radius + binner.get_radius(set_index)
    return steps[0] - radius, steps[-1] + radius


def _run_task[Result](
    encoder: WindowEncoder, function: Callable[[TimeBins, np.ndarray], Result], task: _BinningTask
) -> Result:
    binner = encoder.binner
    partial_bins = [binner.empty_bins]
    with limit_blas_threads():
        for set_index, (rows, positions) in enumerate(task.sets):
            start_bin, stop_bin = _get_bin_range(binner, set_index, task.steps, encoder.radius)
            for row_slice in make_slices(len(rows), get_block_size(rows.n_dims)):
                block_positions = positions[row_slice].read()
                bin_indices = _assign_position_bins(block_positions, task.duration, binner.hop)
                is_needed = (bin_indices >= start_bin) & (bin_indices < stop_bin)
                if is_needed.any():
                    selection = slice(None) if is_needed.all() else is_needed
                    block_rows = rows[row_slice].read()[selection]
                    points = block_positions[selection, :2]
                    partial_bins.append(binner.bin_rows(set_index, block_rows, points, bin_indices[selection]))
        return function(merge_bins(partial_bins), np.array(task.steps))


def check_durations(clips: Collection) -> None:
    """Raise InputError unless each clip has a duration within the limit."""
    for name, duration in zip(clips.names, clips.durations.tolist(), strict=True):
        if np.isnan(duration):
            raise InputError(f"Clip {name!r} has no duration. Detection requires one to compute descriptor times.")
        if duration > MAX_RECORDING_SECONDS:
            raise InputError(
                f"Clip {name!r} lasts {duration:.0f} s, and the limit is {MAX_RECORDING_SECONDS} s. "
                "If an incorrect timestamp caused this, extract the video again."
            )


class StoredRecordings:
    """The descriptors of `clips`, which have valid durations and an encoder's sets in its order, indexed by time."""

    def __init__(self, clips: Collection, hop: float) -> None:
        self._durations = clips.durations.tolist()
        self._in_process = all(set_clips.get_rows().in_memory for set_clips in clips.split_sets())
        self._sets_by_recording = [
            [
                _PositionedRows(clip.get_rows().as_floats(), clip.get_rows("positions"))
                for clip in clips[[index]].split_sets()
            ]
            for index in range(len(clips))
        ]
        blocks = [
            (set_rows.positions, duration)
            for sets, duration in zip(self._sets_by_recording, self._durations, strict=True)
            for set_rows in sets
        ]
        indices = iter(run_blocks("times", partial(_index_rows, hop), blocks, in_process=self._in_process))
        self._indices_by_recording = [list(islice(indices, len(sets))) for sets in self._sets_by_recording]

    def count_bin_rows(self, recording_index: int) -> np.ndarray:
        """Return the (n_steps,) number of descriptors in the bin that follows each step."""
        return np.sum([index.bin_sizes for index in self._indices_by_recording[recording_index]], axis=0)

    def _make_task(self, encoder: WindowEncoder, recording_index: int, steps: range) -> _BinningTask:
        sets = []
        for set_index, (rows, positions) in enumerate(self._sets_by_recording[recording_index]):
            bin_range = _get_bin_range(encoder.binner, set_index, steps, encoder.radius)
            row_slice = self._indices_by_recording[recording_index][set_index].find_rows(*bin_range)
            sets.append(_PositionedRows(rows[row_slice], positions[row_slice]))
        return _BinningTask(tuple(sets), self._durations[recording_index], steps)

    def map_steps[Result](
        self,
        stage: str,
        encoder: WindowEncoder,
        function: Callable[[TimeBins, np.ndarray], Result],
        step_ranges: Sequence[StepRange],
    ) -> list[list[Result]]:
        """Divide each range into parts, and return `function(bins, step_indices)` for each part of each range."""
        n_bin_values = N_REGIONS * sum(item.cell_length for item in encoder.binner.aggregations if not item.is_sparse)
        n_task_bins = min(max(_MAX_TASK_VALUES // max(n_bin_values, 1), _MIN_TASK_BINS), _MAX_TASK_BINS)
        tasks = []
        task_counts = []
        for recording_index, steps in step_ranges:
            step_slices = make_slices(len(steps), max(n_task_bins // steps.step, 1))
            tasks += [self._make_task(encoder, recording_index, steps[step_slice]) for step_slice in step_slices]
            task_counts.append(len(step_slices))
        results = iter(run_blocks(stage, partial(_run_task, encoder, function), tasks, in_process=self._in_process))
        return [list(islice(results, task_count)) for task_count in task_counts]
