"""Improved dense trajectories (Wang and Schmid, 2013), without their shape descriptor or person detector."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import ClassVar

import numpy as np

from dhbow.features.base import DescriptorBatch
from dhbow.features.optical_flow import compute_frame_motion, compute_stabilized_flow
from dhbow.features.tubes import TubeExtractor
from dhbow.features.video import Frame
from dhbow.kernels.video.orientation_histograms import N_CELL_SUMS, compute_cell_sums
from dhbow.kernels.video.tracking import TRACK_LENGTH, TRACK_SPACING, advance_tracks, allocate_tracks, start_tracks
from dhbow.kernels.video.tubes import describe_tracks
from dhbow.parallel.pools import map_with_prefetch

_TUBE_PIXELS = 32  # a tube's width and height, at its scale
_GRID_SPACING = 4  # pixels; cell sums are computed at this spacing, and interpolated
_CELL_STRIDE = _TUBE_PIXELS // 2 // _GRID_SPACING  # a cell's width and height, in grid points
_STILL_SPEED = 0.4
_STILL_WEIGHT = 1.0
_CORNER_WINDOW = 3
_MIN_CORNER_QUALITY = 0.001  # as a fraction of the strongest corner's
_SLOTS_PER_SQUARE = 3  # tracks accumulate in one square of the sampling grid where the flow converges
_SCALE_STEP = np.float32(0.5**0.5)


class _TrackingScale:
    """The tracks in the frame downscaled by the factor `scale`."""

    def __init__(self, frame_shape: tuple[int, ...], scale: float) -> None:
        self._height = round(frame_shape[0] / scale)
        self._width = round(frame_shape[1] / scale)
        self._scale = scale
        self._n_frames = 0
        n_slots = _SLOTS_PER_SQUARE * self._height * self._width // TRACK_SPACING**2
        self._points, self._ages = allocate_tracks(n_slots)

        n_rows = self._height // _GRID_SPACING - _CELL_STRIDE + 1
        n_columns = self._width // _GRID_SPACING - _CELL_STRIDE + 1
        self._grids = np.zeros((TRACK_LENGTH, n_rows, n_columns, N_CELL_SUMS), np.float32)  # a ring buffer
        grid_margins = np.array([self._width, self._height], np.float32) % _GRID_SPACING // 2
        self._grid_origin = grid_margins + (_TUBE_PIXELS - 1) / 2  # the center of the tube at grid point (0, 0)

    def resize_plane(self, plane: np.ndarray) -> np.ndarray:
        import cv2

        if plane.shape == (self._height, self._width):
            return plane
        return cv2.resize(plane, (self._width, self._height))

    def process_frame(self, image: np.ndarray, motion: np.ndarray, frame_indices: range) -> Iterator[DescriptorBatch]:
        """Yield the descriptors of the tracks that complete, with their mean x, mean y and middle frame index.

        `motion` has the five planes of `compute_stabilized_flow`. x and y are fractions of the frame.
        """
        import cv2

        flow = motion[:2]
        residual_u, residual_v, residual_speeds = motion[2:]
        # Tracks start only at the first of `frame_indices`, because the others have no image of their own.
        corner_strengths = cv2.cornerMinEigenVal(image, _CORNER_WINDOW)
        start_tracks(self._points, self._ages, corner_strengths, _MIN_CORNER_QUALITY * float(corner_strengths.max()))

        square_sums = compute_cell_sums(image, residual_u, residual_v, _GRID_SPACING, _STILL_SPEED, _STILL_WEIGHT)
        cell_sums = cv2.boxFilter(square_sums, -1, (_CELL_STRIDE, _CELL_STRIDE), anchor=(0, 0), normalize=False)
        grid = cell_sums[: 1 - _CELL_STRIDE, : 1 - _CELL_STRIDE]  # without the cells that extend past the frame
        for frame_index in frame_indices:
            self._grids[self._n_frames % TRACK_LENGTH] = grid
            self._n_frames += 1
            completed_slots = advance_tracks(self._points, self._ages, flow, residual_speeds, self._scale)
            if len(completed_slots):
                yield self._describe_tracks(self._points[completed_slots, :, :2], frame_index)

    def _describe_tracks(self, track_points: np.ndarray, last_frame_index: int) -> DescriptorBatch:
        """Return the descriptors and positions of the (n_tracks, TRACK_LENGTH + 1, 2) `track_points`."""
        grid_coordinates = (track_points[:, :-1] - self._grid_origin) / _GRID_SPACING
        descriptors = describe_tracks(self._grids, self._n_frames - TRACK_LENGTH, grid_coordinates, _CELL_STRIDE)
        mean_positions = track_points.mean(axis=1) / (self._width, self._height)
        middle_frame_indices = np.full(len(track_points), last_frame_index + 1 - TRACK_LENGTH / 2)
        return descriptors, np.column_stack([mean_positions, middle_frame_indices])


@dataclass(frozen=True)
class Trajectories(TubeExtractor):
    """Extract HOG, HOF and MBH descriptors along improved dense trajectories.

    Points are tracked for 15 resampled frames at several scales, and the camera's motion is removed [1]_. A descriptor
    covers a tube of 32 x 32 pixels along a track. It has 396 values, in the channels "hog", "hof", "mbhx" and "mbhy".
    The original program's trajectory shape descriptor and person detector are not implemented.

    Parameters
    ----------
    short_side : int, default=240
        Length in pixels to which the shorter side of each frame is reduced, from 32 to 2160. A smaller video keeps
        its size.
    rate : float, default=25.0
        Frames per second to which the video is resampled, from 1 to 1000.
    n_scales : int, default=8
        Maximum number of scales, from 1 to 16. Each is 1/√2 of the previous one, and is used only if a tube fits.
    crop : tuple of 4 float, default=None
        Left, top, width and height of the region to use, as fractions of the frame. None uses the entire frame.

    See Also
    --------
    extract : Apply an extractor to video files.
    Dense : The same descriptor on a fixed grid, which is much faster.
    Stip : Descriptors at space-time interest points.

    References
    ----------
    .. [1] H. Wang and C. Schmid, "Action recognition with improved trajectories", ICCV 2013.

    Examples
    --------
    Track a textured square that moves over a static background.

    >>> import numpy as np
    >>> from dhbow import Frame, Trajectories
    >>> rng = np.random.default_rng(0)
    >>> background = rng.integers(0, 256, (30, 40), np.uint8).repeat(4, axis=0).repeat(4, axis=1)
    >>> images = np.tile(background, (17, 1, 1))
    >>> for index, image in enumerate(images):
    ...     image[40:80, 20 + 2 * index : 60 + 2 * index] = background[:40, :40]
    >>> frames = [Frame(image, index / 25, index) for index, image in enumerate(images)]
    >>> descriptors, positions = next(Trajectories().describe(frames))
    >>> descriptors.shape[1]
    396
    """

    name: ClassVar[str] = "trajectories"
    version: ClassVar[int] = 1
    max_value: ClassVar[float] = 1.0
    upscales_frames: ClassVar[bool] = False

    short_side: int = 240
    n_scales: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integer_field("n_scales", 1, 16)

    @property
    def max_delay(self) -> float:
        """Seconds from the middle of a track to the last frame that it needs."""
        return (TRACK_LENGTH / 2 + 2) / self.rate

    def describe_sequence(self, frames: Iterator[Frame], n_threads: int) -> Iterator[DescriptorBatch]:
        """Compute the descriptors of the completed tracks, in one batch per scale and frame.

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
        compute_motion = partial(compute_frame_motion, compute_stabilized_flow, self.rate)
        tracking_scales: list[_TrackingScale] = []
        for frame, frame_indices, motion in map_with_prefetch(compute_motion, pairwise(frames), n_threads):
            image = frame.pixels.astype(np.float32)
            if not tracking_scales:
                tracking_scales = self._make_tracking_scales(image.shape)
            for scale_index, tracking_scale in enumerate(tracking_scales):
                if scale_index > 0:
                    image = tracking_scale.resize_plane(image)
                    motion = np.stack([tracking_scale.resize_plane(plane) for plane in motion]) * _SCALE_STEP
                for descriptors, positions in tracking_scale.process_frame(image, motion, frame_indices):
                    yield descriptors, positions / (1, 1, self.rate)

    def _make_tracking_scales(self, frame_shape: tuple[int, ...]) -> list[_TrackingScale]:
        scales = [2 ** (scale_index / 2) for scale_index in range(self.n_scales)]
        return [_TrackingScale(frame_shape, scale) for scale in scales if min(frame_shape) / scale >= _TUBE_PIXELS]
