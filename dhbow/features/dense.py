"""Dense tubes: HOG, HOF and MBH histograms on a fixed grid, selected where there is motion.

A *base cell* is the smallest cell: 8 x 8 pixels by `cell_ticks` frames. A *grid* is an (n_rows, n_columns, N_CELL_SUMS)
array that holds, for each base cell of one time interval, the sums of the cell that starts there.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise, product
from typing import ClassVar, NamedTuple

import numpy as np

from dhbow.features.base import DescriptorBatch
from dhbow.features.camera_motion import estimate_affine_flow, estimate_translation_flow
from dhbow.features.optical_flow import compute_dis_flow, compute_frame_motion
from dhbow.features.tubes import TubeExtractor
from dhbow.features.video import Frame
from dhbow.kernels.video.orientation_histograms import MBHX_OFFSET, N_BINS, SPEED_INDEX, compute_cell_sums
from dhbow.kernels.video.tubes import N_TUBE_CELLS, TUBE_DEPTH, describe_tubes
from dhbow.parallel.pools import map_with_prefetch
from dhbow.utils.validation import check_real

_BASE_CELL_PIXELS = 8
_CANDIDATES_PER_TUBE = 3
_INVERSE_GOLDEN_RATIO = 0.618  # shifts the selection of tubes from one time to the next, with no short cycle


class _CellShape(NamedTuple):
    size: int  # width and height in base cells, a power of 2
    length: int  # duration in base cells, a power of 2


def _sum_quadrants(grid: np.ndarray, stride: int) -> np.ndarray:
    """Return the sum of each entry of `grid` and the three that are `stride` further right, down, or both."""
    return grid[:-stride, :-stride] + grid[:-stride, stride:] + grid[stride:, :-stride] + grid[stride:, stride:]


class _GridHistory:
    """The recent grids of each cell shape. Larger and longer cells are sums of smaller and shorter ones."""

    def __init__(self, n_sizes: int, n_lengths: int) -> None:
        self._grids: dict[_CellShape, deque[np.ndarray]] = {}
        for size_level, length_level in product(range(n_sizes), range(n_lengths)):
            shape = _CellShape(2**size_level, 2**length_level)
            self._grids[shape] = deque(maxlen=(TUBE_DEPTH - 1) * shape.length + 1)

    def append(self, base_grid: np.ndarray) -> None:
        """Add the next grid of base cells, and the grids of the other shapes that end with it."""
        for (size, length), grids in self._grids.items():
            if length > 1:
                shorter_grids = self._grids[_CellShape(size, length // 2)]
                if len(shorter_grids) > length // 2:
                    grids.append(shorter_grids[-1 - length // 2] + shorter_grids[-1])
            elif size > 1:
                smaller_grid = self._grids[_CellShape(size // 2, 1)][-1]
                grids.append(_sum_quadrants(smaller_grid, size // 2))
            else:
                grids.append(base_grid)

    def iter_tube_grids(self) -> Iterator[tuple[_CellShape, np.ndarray]]:
        """Yield each shape for which a tube fits, with the TUBE_DEPTH stacked grids of its latest tubes."""
        for shape, grids in self._grids.items():
            if len(grids) == grids.maxlen and min(grids[0].shape[:2]) > shape.size:
                yield shape, np.stack(list(grids)[:: shape.length])


@dataclass(frozen=True)
class Dense(TubeExtractor):
    """Extract HOG, HOF and MBH descriptors of space-time tubes on a fixed grid.

    A tube has 2 x 2 spatial cells by 3 temporal cells, and a *shape* is a combination of cell size and cell duration.
    The smallest cell is 8 x 8 pixels. The camera's motion is subtracted from the optical flow, and only tubes that
    move are described. Each descriptor has 396 values, in the channels "hog", "hof", "mbhx" and "mbhy".

    Sizes are in pixels of the scaled frame, and speeds are in those pixels per resampled frame.

    Parameters
    ----------
    short_side : int, default=120
        Length in pixels to which the shorter side of each frame is scaled, from 32 to 2160.
    rate : float, default=10.0
        Frames per second to which the video is resampled, from 1 to 1000.
    still_speed : float, default=0.25
        Flow of up to this speed is counted in HOF's no-motion bin.
    least_speed : float, default=0.2
        Mean speed that a candidate tube must exceed.
    least_boundary : float, default=0.2
        Minimum motion boundary strength of a candidate tube, as a fraction of the strongest tube with the same shape
        and time.
    cell_ticks : int, default=2
        Duration of the shortest cell, from 1 to 100 resampled frames.
    n_sizes : int, default=2
        Number of cell sizes, from 1 to 6. Each has twice the width and height of the previous one.
    n_lengths : int, default=2
        Number of cell durations, from 1 to 6. Each is twice the previous one.
    most_tubes : int, default=24
        Maximum number of tubes per shape and time. They are selected evenly from the ``3 * most_tubes`` strongest
        candidates. 0 selects all candidates.
    affine_camera : bool, default=True
        Whether to subtract the camera's affine motion, which includes scaling and rotation. If False, only the median
        flow is subtracted.
    keep_still : bool, default=False
        Whether to add up to `most_tubes` more tubes from the rest of the frame, whether or not they move.
    crop : tuple of 4 float, default=None
        Left, top, width and height of the region to use, as fractions of the frame. None uses the entire frame.

    See Also
    --------
    extract : Apply an extractor to video files.
    Trajectories : The same descriptor, along tracked points.
    Stip : Descriptors at space-time interest points.

    Examples
    --------
    Describe a textured square that moves to the right.

    >>> import numpy as np
    >>> from dhbow import Dense, Frame
    >>> rng = np.random.default_rng(0)
    >>> images = np.full((12, 120, 160), 128, np.uint8)
    >>> square = rng.integers(0, 256, (10, 10)).repeat(4, axis=0).repeat(4, axis=1)
    >>> for index, image in enumerate(images):
    ...     image[40:80, 20 + 2 * index : 60 + 2 * index] = square
    >>> frames = [Frame(image, index / 10, index) for index, image in enumerate(images)]
    >>> descriptors, positions = next(Dense(most_tubes=8).describe(frames))
    >>> descriptors.shape, positions.shape
    ((8, 396), (8, 3))
    """

    name: ClassVar[str] = "dense"
    version: ClassVar[int] = 1
    max_value: ClassVar[float] = 1.0
    implicit_params: ClassVar[dict[str, object]] = {
        "cell_ticks": 5,
        "n_sizes": 1,
        "n_lengths": 1,
        "most_tubes": 0,
        "affine_camera": False,
        "keep_still": False,
    }

    rate: float = 10.0
    still_speed: float = 0.25
    least_speed: float = 0.2
    least_boundary: float = 0.2
    cell_ticks: int = 2
    n_sizes: int = 2
    n_lengths: int = 2
    most_tubes: int = 24
    affine_camera: bool = True
    keep_still: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_real(self.still_speed, "still_speed", 0, math.inf)
        check_real(self.least_speed, "least_speed", 0, math.inf)
        check_real(self.least_boundary, "least_boundary", 0, 1)
        self._check_integer_field("cell_ticks", 1, 100)
        self._check_integer_field("n_sizes", 1, 6)
        self._check_integer_field("n_lengths", 1, 6)
        self._check_integer_field("most_tubes", 0)
        # The command line passes these flags as numbers.
        check_real(self.affine_camera, "affine_camera", 0, 1)
        check_real(self.keep_still, "keep_still", 0, 1)

    @property
    def max_delay(self) -> float:
        """Seconds from the center of the longest tube to the last frame that it needs."""
        return (TUBE_DEPTH * 2 ** (self.n_lengths - 1) * self.cell_ticks / 2 + 2) / self.rate

    def describe_sequence(self, frames: Iterator[Frame], n_threads: int) -> Iterator[DescriptorBatch]:
        """Compute the descriptors of the moving tubes, in one batch per tube shape and time.

        Parameters
        ----------
        frames : iterator of Frame
            Continuous sequence of frames.
        n_threads : int
            Maximum number of threads.

        Yields
        ------
        descriptors : ndarray of shape (n_descriptors, 396)
            Descriptors.
        positions : ndarray of shape (n_descriptors, 3)
            Their x and y as fractions of the frame, and their time in seconds.
        """
        history = _GridHistory(self.n_sizes, self.n_lengths)
        for time_index, base_grid, frame_shape in self._iter_base_grids(frames, n_threads):
            history.append(base_grid)
            for shape, grids in history.iter_tube_grids():
                rows, columns = self._select_tubes(grids, shape, time_index)
                positions = self._compute_positions(rows, columns, shape, time_index, frame_shape)
                yield describe_tubes(grids, rows, columns, shape.size), positions

    def _compute_frame_grid(self, frame_pair: tuple[Frame, Frame]) -> tuple[Frame, range, np.ndarray]:
        """Return the first frame, the frame indices that the pair covers, and the cell sums for each of them."""
        frame, frame_indices, flow = compute_frame_motion(compute_dis_flow, self.rate, frame_pair)
        camera_flow = estimate_affine_flow(flow) if self.affine_camera else estimate_translation_flow(flow)
        u, v = flow - camera_flow
        still_speed = float(self.still_speed)
        image = frame.pixels.astype(np.float32)
        return frame, frame_indices, compute_cell_sums(image, u, v, _BASE_CELL_PIXELS, still_speed, still_speed)

    def _iter_base_grids(
        self, frames: Iterator[Frame], n_threads: int
    ) -> Iterator[tuple[int, np.ndarray, tuple[int, ...]]]:
        """Yield the time index, the grid and the frame shape of each complete interval of `cell_ticks` frames."""
        pending_grids: list[np.ndarray] = []
        for frame, frame_indices, grid in map_with_prefetch(self._compute_frame_grid, pairwise(frames), n_threads):
            for frame_index in frame_indices:
                pending_grids.append(grid)
                if (frame_index + 1) % self.cell_ticks == 0:
                    if len(pending_grids) == self.cell_ticks:
                        yield frame_index // self.cell_ticks, reduce(np.add, pending_grids), frame.pixels.shape
                    pending_grids.clear()

    def _select_tubes(self, grids: np.ndarray, shape: _CellShape, time_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and columns of the top-left cells of the tubes to describe."""
        tube_volume = N_TUBE_CELLS * (shape.size * _BASE_CELL_PIXELS) ** 2 * shape.length * self.cell_ticks
        speed_sums = grids[..., SPEED_INDEX].sum(axis=0)
        boundary_sums = grids[..., MBHX_OFFSET:N_BINS].sum(axis=-1).sum(axis=0)
        mean_speeds = _sum_quadrants(speed_sums / tube_volume, shape.size)
        boundary_strengths = _sum_quadrants(boundary_sums / tube_volume, shape.size)

        # A moving camera makes the background move too, but the flow there is smooth and has no motion boundaries.
        has_boundaries = boundary_strengths >= self.least_boundary * boundary_strengths.max()
        tube_indices = np.flatnonzero((mean_speeds > self.least_speed) & has_boundaries)
        if 0 < self.most_tubes < len(tube_indices):
            # Neighboring tubes overlap, so an even sample of strong tubes is more informative than the strongest.
            ranking = np.argsort(-boundary_strengths.flat[tube_indices], kind="stable")
            strong_indices = np.sort(tube_indices[ranking[: _CANDIDATES_PER_TUBE * self.most_tubes]])
            tube_indices = self._sample_tubes(strong_indices, time_index)
        if self.keep_still:
            other_indices = np.setdiff1d(np.arange(mean_speeds.size), tube_indices)
            tube_indices = np.union1d(tube_indices, self._sample_tubes(other_indices, time_index))
        return np.divmod(tube_indices, mean_speeds.shape[1])

    def _sample_tubes(self, tube_indices: np.ndarray, time_index: int) -> np.ndarray:
        """Return at most `most_tubes` evenly spaced entries of `tube_indices`."""
        if not 0 < self.most_tubes < len(tube_indices):
            return tube_indices
        phase = time_index * _INVERSE_GOLDEN_RATIO % 1
        fractions = (np.arange(self.most_tubes) + phase) / self.most_tubes
        return tube_indices[(fractions * len(tube_indices)).astype(int)]

    def _compute_positions(
        self, rows: np.ndarray, columns: np.ndarray, shape: _CellShape, time_index: int, frame_shape: tuple[int, ...]
    ) -> np.ndarray:
        """Return the (n_tubes, 3) centers of the tubes whose last base cell is at `time_index`."""
        height, width = frame_shape
        grid_left = width % _BASE_CELL_PIXELS // 2
        grid_top = height % _BASE_CELL_PIXELS // 2
        positions = np.empty((len(rows), 3), np.float32)
        positions[:, 0] = (grid_left + (columns + shape.size) * _BASE_CELL_PIXELS) / width
        positions[:, 1] = (grid_top + (rows + shape.size) * _BASE_CELL_PIXELS) / height
        positions[:, 2] = (time_index + 1 - TUBE_DEPTH * shape.length / 2) * self.cell_ticks / self.rate
        return positions
