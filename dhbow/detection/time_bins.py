"""Sums a recording's descriptors in short time bins, so that overlapping windows share their assignment to words.

Bin i covers the time from i * hop to (i + 1) * hop. Step i is the instant i * hop, between bins i - 1 and i. Each bin
has a sum for each *region* of a grid over the frame, in row-major order.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dhbow.encoders.aggregation import Aggregation, VectorBatch, add_batches, prepare_rows
from dhbow.encoders.compose import fuse_aggregations
from dhbow.encoders.per_set import get_input_steps
from dhbow.encoders.pipeline_utils import EncoderLike, get_first_step
from dhbow.features.selection import get_time_radius
from dhbow.kernels.encoding.csr import SparseRows

GRID_SIZE = 3  # the rows and the columns of regions
N_REGIONS = GRID_SIZE**2

# A fraction of a bin. Many descriptors lie exactly on a bin boundary, and rounding must not move them across it.
_BOUNDARY_TOLERANCE = 0.02


def _slice_sums(sums: VectorBatch, start: int, stop: int) -> VectorBatch:
    return sums.slice_rows(start, stop) if isinstance(sums, SparseRows) else sums[start:stop]


class TimeBins(NamedTuple):
    """The sums of consecutive time bins."""

    start: int  # the index of the first bin
    sizes: np.ndarray  # (n_bins,) descriptor counts
    sums: list[VectorBatch]  # for each aggregation, N_REGIONS rows per bin. Rows that are absent at the end are zero.

    @property
    def stop(self) -> int:
        return self.start + len(self.sizes)

    def select_range(self, start: int, stop: int) -> TimeBins:
        """Return the bins from `start` to `stop`, clipped to those that are present."""
        start_offset, stop_offset = np.clip(np.array([start, stop]) - self.start, 0, len(self.sizes)).tolist()
        row_range = np.array([start_offset, stop_offset]) * N_REGIONS
        sums = [_slice_sums(sums, *row_range.clip(max=count_rows(sums)).tolist()) for sums in self.sums]
        return TimeBins(self.start + start_offset, self.sizes[start_offset:stop_offset], sums)

    def count_rows_between(self, start_steps: np.ndarray, stop_steps: np.ndarray) -> np.ndarray:
        """Return the number of descriptors between each of `start_steps` and the corresponding one of `stop_steps`."""
        cumulative_sizes = np.concatenate([[0], np.cumsum(self.sizes)])
        start_offsets = np.clip(start_steps - self.start, 0, len(self.sizes))
        stop_offsets = np.clip(stop_steps - self.start, 0, len(self.sizes))
        return cumulative_sizes[stop_offsets] - cumulative_sizes[start_offsets]

    def count_adjacent_rows(self, step_indices: np.ndarray) -> np.ndarray:
        """Return the number of descriptors in the two bins that are adjacent to each step."""
        return self.count_rows_between(step_indices - 1, step_indices + 1)


def count_rows(sums: VectorBatch) -> int:
    return sums.n_rows if isinstance(sums, SparseRows) else len(sums)


def count_steps(duration: float, hop: float) -> int:
    """Return the number of steps of a recording that lasts `duration` seconds."""
    return int(duration / hop + 0.5) + 1


def assign_bins(times: np.ndarray, hop: float) -> np.ndarray:
    return (times.astype(float) / hop + _BOUNDARY_TOLERANCE).astype(np.int32)


def make_timed_aggregations(encoder: EncoderLike, n_rows: int) -> list[Aggregation]:
    """Return the aggregations of a fitted encoder, including its preprocessing, for a job of `n_rows` descriptors."""
    time_radii = [get_time_radius(step.origin_) for step in get_input_steps(encoder).values()]
    aggregations = fuse_aggregations(encoder, get_first_step(encoder).width_, n_rows)
    return [replace(aggregation, time_radius=time_radii[aggregation.set_index]) for aggregation in aggregations]


def _accumulate_regions(
    aggregation: Aggregation, rows: np.ndarray, region_indices: np.ndarray, n_regions: int
) -> VectorBatch:
    sums = aggregation.accumulate(prepare_rows(aggregation, rows), region_indices, n_regions)
    return sums if isinstance(sums, SparseRows) else sums.reshape(n_regions, -1)


def merge_bins(partial_bins: Sequence[TimeBins]) -> TimeBins:
    """Add sums whose ranges of bins may overlap or have gaps between them."""
    partial_bins = [bins for bins in partial_bins if len(bins.sizes)] or partial_bins[:1]
    if len(partial_bins) == 1:
        return partial_bins[0]
    start = min(bins.start for bins in partial_bins)
    sizes = np.zeros(max(bins.stop for bins in partial_bins) - start, np.int64)
    for bins in partial_bins:
        sizes[bins.start - start : bins.stop - start] += bins.sizes
    row_offsets = [(bins.start - start) * N_REGIONS for bins in partial_bins]
    all_sums = []
    for batches in zip(*(bins.sums for bins in partial_bins), strict=True):
        stops = (
            offset + count_rows(batch) for batch, offset in zip(batches, row_offsets, strict=True) if count_rows(batch)
        )
        all_sums.append(add_batches(batches, row_offsets, max(stops, default=0)))
    return TimeBins(start, sizes, all_sums)


class DescriptorBinner:
    """Converts descriptors to `TimeBins`. `n_dims_by_set` has the width of each descriptor set."""

    def __init__(self, aggregations: list[Aggregation], hop: float, n_dims_by_set: Sequence[int]) -> None:
        self.aggregations = aggregations
        self.hop = hop
        empty_sums = []
        for aggregation in aggregations:
            no_rows = np.empty((0, n_dims_by_set[aggregation.set_index]), np.float32)
            empty_sums.append(_slice_sums(_accumulate_regions(aggregation, no_rows, np.empty(0, np.int32), 1), 0, 0))
        self.empty_bins = TimeBins(0, np.zeros(0, np.int64), empty_sums)

    @classmethod
    def from_encoder(cls, encoder: EncoderLike, hop: float, n_rows: int) -> DescriptorBinner:
        n_dims_by_set = [step.width_ for step in get_input_steps(encoder).values()]
        return cls(make_timed_aggregations(encoder, n_rows), hop, n_dims_by_set)

    def get_radius(self, set_index: int) -> int:
        """Return the number of bins on either side of its own in which a descriptor counts too."""
        time_radius = next(item.time_radius for item in self.aggregations if item.set_index == set_index)
        return math.ceil(time_radius / self.hop)

    def bin_rows(self, set_index: int, rows: np.ndarray, points: np.ndarray, bin_indices: np.ndarray) -> TimeBins:
        """Sum one set's (n_rows, n_dims) `rows`, given their (n_rows, 2) x and y in 0..1 as `points`."""
        if len(rows) == 0:
            return self.empty_bins
        start = int(bin_indices.min())
        bin_offsets = bin_indices - start
        sizes = np.bincount(bin_offsets)
        columns, grid_rows = np.minimum(GRID_SIZE * points.astype(float), GRID_SIZE - 1).astype(np.int32).T
        region_indices = bin_offsets * N_REGIONS + grid_rows * GRID_SIZE + columns
        sums = [
            _accumulate_regions(aggregation, rows, region_indices, N_REGIONS * len(sizes))
            if aggregation.set_index == set_index
            else empty_sums
            for aggregation, empty_sums in zip(self.aggregations, self.empty_bins.sums, strict=True)
        ]
        # A network describes few frames, and each stands for the time around it.
        radius = self.get_radius(set_index)
        bins = merge_bins([TimeBins(start + shift, sizes, sums) for shift in range(-radius, radius + 1)])
        return bins.select_range(0, bins.stop)
