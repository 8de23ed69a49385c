"""Encodes sliding windows. A window is centered on a step, and its vector is the finalized sum of its time bins."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dhbow.detection.time_bins import GRID_SIZE, N_REGIONS, DescriptorBinner, TimeBins, count_rows
from dhbow.encoders.aggregation import Aggregation, PartialAggregate, VectorBatch, count_features, finalize_aggregate
from dhbow.kernels.encoding.csr import SparseRows
from dhbow.utils.slicing import make_slices

WindowArea = Literal["frame", "columns", "rows"]

_WINDOWS_PER_BATCH = 32
_REGION_ROWS, _REGION_COLUMNS = np.divmod(np.arange(N_REGIONS), GRID_SIZE)


class WindowView(NamedTuple):
    """One vector that describes the time around a step. Model files store these fields, in this order."""

    set_index: int | None  # None for all descriptor sets
    scale: float  # the length, as a multiple of the detector's window
    area: WindowArea  # the entire frame, with the encoder's pyramid if it has one, or each of its thirds separately


def _assign_cells(area: WindowArea, has_pyramid: bool, n_bins: int) -> np.ndarray:
    """Return the (n_bins, N_REGIONS) index of the sum to which each region of a window's bins is added."""
    if has_pyramid:
        is_second_half = np.arange(n_bins) >= n_bins // 2
        return GRID_SIZE * is_second_half[:, None] + _REGION_ROWS
    cell_indices = {"frame": np.zeros(N_REGIONS, int), "columns": _REGION_COLUMNS, "rows": _REGION_ROWS}[area]
    return np.tile(cell_indices, (n_bins, 1))


def _sum_window_cells(sums: VectorBatch, bin_offsets: np.ndarray, cell_indices: np.ndarray) -> VectorBatch:
    """Return a sum for each cell of each window, whose bins are a row of `bin_offsets`. Absent bins are empty."""
    n_windows = len(bin_offsets)
    n_cells = int(cell_indices.max()) + 1
    source_rows = N_REGIONS * bin_offsets[:, :, None] + np.arange(N_REGIONS)
    target_rows = n_cells * np.arange(n_windows)[:, None, None] + cell_indices
    is_present = (source_rows >= 0) & (source_rows < count_rows(sums))
    source_rows = source_rows[is_present]
    target_rows = target_rows[is_present]
    if isinstance(sums, SparseRows):
        return sums.take_rows(source_rows).sum_rows(target_rows[:, None], n_cells * n_windows)
    ones = np.ones(len(source_rows), sums.dtype)
    return csr_array((ones, (target_rows, source_rows)), (n_cells * n_windows, len(sums))) @ sums


class WindowEncoder(NamedTuple):
    """Computes the vectors of `views` from the bins of `binner`."""

    binner: DescriptorBinner
    views: Sequence[WindowView]
    half_window: int  # in bins, at scale 1

    def _get_half_length(self, view: WindowView) -> int:
        return max(round(view.scale * self.half_window), 1)

    @property
    def radius(self) -> int:
        """The number of bins on either side of a step that its vectors depend on."""
        return max(map(self._get_half_length, self.views))

    def _select_aggregations(self, view: WindowView) -> dict[int, Aggregation]:
        return {
            index: aggregation if view.area == "frame" else replace(aggregation, pyramid=False)
            for index, aggregation in enumerate(self.binner.aggregations)
            if view.set_index in (None, aggregation.set_index)
        }

    def count_view_features(self, view: WindowView) -> int:
        n_parts = 1 if view.area == "frame" else GRID_SIZE
        return n_parts * count_features(list(self._select_aggregations(view).values()))

    def _encode_view(self, view: WindowView, bins: TimeBins, step_indices: np.ndarray) -> np.ndarray:
        half_length = self._get_half_length(view)
        bin_offsets = step_indices[:, None] - bins.start + np.arange(-half_length, half_length)
        n_vectors = len(step_indices) * (1 if view.area == "frame" else GRID_SIZE)
        aggregations = self._select_aggregations(view)
        all_sums = []
        for index, aggregation in aggregations.items():
            cell_indices = _assign_cells(view.area, aggregation.pyramid, 2 * half_length)
            sums = _sum_window_cells(bins.sums[index], bin_offsets, cell_indices)
            all_sums.append(sums if isinstance(sums, SparseRows) else sums.reshape(n_vectors, aggregation.n_cells, -1))
        vectors = finalize_aggregate(list(aggregations.values()), PartialAggregate(0, n_vectors, all_sums))
        if isinstance(vectors, SparseRows):
            vectors = vectors.add_to(np.zeros((n_vectors, vectors.n_columns), np.float32))
        return vectors.reshape(len(step_indices), -1)

    def iter_vectors(self, bins: TimeBins, step_indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the concatenated views of the ascending `step_indices`, in batches."""
        for batch_slice in make_slices(len(step_indices), _WINDOWS_PER_BATCH):
            batch_steps = step_indices[batch_slice]
            nearby_bins = bins.select_range(batch_steps[0] - self.radius, batch_steps[-1] + self.radius)
            yield np.hstack([self._encode_view(view, nearby_bins, batch_steps) for view in self.views])
