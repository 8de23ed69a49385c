"""Space-time interest points: Harris3D corners with HOG/HOF descriptors, as in version 1.0 of Laptev's program."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, product
from typing import ClassVar

import numpy as np

from dhbow.features.base import DescriptorBatch, Extractor
from dhbow.features.video import Frame
from dhbow.kernels.video.harris3d import HarrisState, find_corners, process_frames
from dhbow.kernels.video.smoothing import N_SHARED_OUTPUTS
from dhbow.kernels.video.stip_descriptors import (
    N_FLOW_PRODUCTS,
    N_HOF_BINS,
    N_HOG_BINS,
    N_HOG_DIMS,
    N_PATCH_DIMS,
    N_SPATIAL_CELLS,
    PATCH_RADIUS_TAUS,
    compute_flow_products,
    describe_patches,
    quantize_flow,
)
from dhbow.parallel.pools import map_with_prefetch
from dhbow.utils.slicing import make_slices
from dhbow.utils.validation import check_real

_SPATIAL_VARIANCES = (4, 8)  # σ², at each pyramid level
_TEMPORAL_VARIANCES = (2, 4)  # τ²
_MAX_PATCH_RADIUS_FRAMES = 8
_BATCH_FRAMES = 48  # one scale processes this many consecutive frames while its ring buffers are in the cache
_MAX_FILTER_DELAY_FRAMES = 32
_N_FLOW_SLOTS = 2 * _MAX_PATCH_RADIUS_FRAMES + 2 + _BATCH_FRAMES
_FLOW_WINDOW = (7, 7)
_STILL_SPEED = 0.5  # pixels of the pyramid level per frame
_SOBEL_SCALE = 1 / 16  # the Sobel filter has a gain of 8, and is applied to the sum of two images

_MIRRORED_HOG_BINS = [0, 3, 2, 1]
_MIRRORED_HOF_BINS = [0, 2, 1, 4, 3]


class _StipLevel:
    """Detects and describes the corners in one level of the image pyramid, at each (σ, τ) scale."""

    def __init__(self, first_image: np.ndarray, threshold: float) -> None:
        height, width = first_image.shape
        self._previous_image = first_image
        self._threshold = threshold
        self._states = [
            HarrisState.allocate(height, width, spatial_variance, temporal_variance, _MAX_PATCH_RADIUS_FRAMES)
            for spatial_variance, temporal_variance in product(_SPATIAL_VARIANCES, _TEMPORAL_VARIANCES)
        ]
        self._flow_bins = np.zeros((_N_FLOW_SLOTS, height * width), np.uint8)  # a ring buffer
        self._flow_products = np.empty((N_FLOW_PRODUCTS, height, width), np.float32)

    def process_images(self, images: list[np.ndarray], start_index: int, n_threads: int) -> Iterator[DescriptorBatch]:
        """Return descriptors with their (x, y, t), in this level's pixels and in frames of the sequence."""
        for frame_index, image in enumerate(images, start_index):
            self._update_flow(image, frame_index)
        describe_corners = partial(self._describe_corners, np.reshape(images, (len(images), -1)), start_index)
        return chain.from_iterable(map_with_prefetch(describe_corners, self._states, n_threads))

    def _describe_corners(self, images: np.ndarray, start_index: int, state: HarrisState) -> list[DescriptorBatch]:
        # Laptev's program computes the flow from frames that its temporal filter has not delayed.
        flow_frame_offset = state.smoothing_delay + 1
        patch_radius_frames = math.ceil(PATCH_RADIUS_TAUS * state.tau)
        batches = []
        for frame_slice in make_slices(len(images), N_SHARED_OUTPUTS):
            start, stop = process_frames(state, images[frame_slice], start_index + frame_slice.start)
            for frame_index in range(max(start, patch_radius_frames + 1), stop):
                corners = find_corners(state, frame_index, self._threshold)
                if len(corners):
                    descriptors = describe_patches(state, self._flow_bins, flow_frame_offset, frame_index, corners)
                    y, x = np.divmod(corners, state.width)
                    batches.append((descriptors, np.stack([x, y, np.full(len(corners), frame_index)], axis=1)))
        return batches

    def _update_flow(self, image: np.ndarray, frame_index: int) -> None:
        """Store the quantized Lucas-Kanade flow from the previous image to `image`."""
        import cv2

        image_sum = image + self._previous_image
        dx = cv2.Sobel(image_sum, -1, 1, 0, scale=_SOBEL_SCALE)
        dy = cv2.Sobel(image_sum, -1, 0, 1, scale=_SOBEL_SCALE)
        dt = image - self._previous_image
        flat_products = self._flow_products.reshape(N_FLOW_PRODUCTS, -1)
        compute_flow_products(dx.ravel(), dy.ravel(), dt.ravel(), flat_products)
        for plane in self._flow_products:
            cv2.blur(plane, _FLOW_WINDOW, dst=plane)
        quantize_flow(flat_products, _STILL_SPEED, self._flow_bins[frame_index % _N_FLOW_SLOTS])
        self._previous_image = image


def _interpolate_images(first_frame: Frame, other_frames: Iterable[Frame]) -> Iterator[np.ndarray]:
    """Yield an image with values from 0 to 1 for every frame index. Missing frames are interpolated linearly."""
    frame_index = first_frame.index
    image = first_frame.pixels / np.float32(255)
    yield image
    for next_frame in other_frames:
        next_image = next_frame.pixels / np.float32(255)
        n_steps = next_frame.index - frame_index
        for step in range(1, n_steps):
            yield image + (next_image - image) * np.float32(step / n_steps)
        frame_index = next_frame.index
        image = next_image
        yield image


@dataclass(frozen=True)
class Stip(Extractor):
    """Extract HOG and HOF descriptors at space-time interest points (STIP).

    Harris3D corners [1]_ are detected at four (σ, τ) scales on each level of an image pyramid. The patch around a
    corner has 3 x 3 x 2 cells, each with 4 HOG and 5 HOF bins. A descriptor therefore has 162 values, in the channels
    "hog" and "hof". The values are close to those of version 1.0 of Laptev's program, but not equal to them.

    Parameters
    ----------
    short_side : int, default=120
        Length in pixels to which the shorter side of each frame is scaled, from 32 to 2160.
    rate : float, default=25.0
        Frames per second to which the video is resampled, from 1 to 1000.
    n_levels : int, default=3
        Number of pyramid levels, from 1 to ``log2(short_side) - 2``. Each is half the size of the previous one.
    threshold : float, default=1e-9
        Harris3D response that a corner must exceed, from 0 to 1.
    crop : tuple of 4 float, default=None
        Left, top, width and height of the region to use, as fractions of the frame. None uses the entire frame.

    See Also
    --------
    extract : Apply an extractor to video files.
    Dense : Descriptors on a fixed grid.
    Trajectories : Descriptors along tracked points.

    References
    ----------
    .. [1] I. Laptev, "On space-time interest points", International Journal of Computer Vision 64(2-3), 2005.

    Examples
    --------
    A square that appears briefly has corners in space and time.

    >>> import numpy as np
    >>> from dhbow import Frame, Stip
    >>> images = np.zeros((40, 64, 64), np.uint8)
    >>> images[15:22, 20:40, 24:48] = 255
    >>> frames = [Frame(image, index / 25, index) for index, image in enumerate(images)]
    >>> descriptors, positions = next(Stip(short_side=64).describe(frames))
    >>> descriptors.shape[1]
    162
    """

    name: ClassVar[str] = "stip"
    version: ClassVar[int] = 1
    max_value: ClassVar[float] = 1.0
    channels: ClassVar[dict[str, tuple[int, int]]] = {"hog": (0, N_HOG_DIMS), "hof": (N_HOG_DIMS, N_PATCH_DIMS)}
    uses_video_defaults: ClassVar[bool] = True

    n_levels: int = 3
    threshold: float = 1e-9

    def __post_init__(self) -> None:
        super().__post_init__()
        max_levels = int(math.log2(self.short_side)) - 2  # the smallest level has at least 8 pixels per side
        self._check_integer_field("n_levels", 1, max_levels)
        check_real(self.threshold, "threshold", 0, 1)

    @property
    def max_delay(self) -> float:
        """Seconds from a corner to the last frame of the batch that completes its patch."""
        return (_BATCH_FRAMES + _MAX_FILTER_DELAY_FRAMES) / self.rate

    def describe_sequence(self, frames: Iterator[Frame], n_threads: int) -> Iterator[DescriptorBatch]:
        """Compute the descriptors of the corners, in one batch per scale and frame.

        Parameters
        ----------
        frames : iterator of Frame
            Continuous sequence of frames.
        n_threads : int
            Maximum number of threads.

        Yields
        ------
        descriptors : ndarray of shape (n_descriptors, 162)
            Descriptors.
        positions : ndarray of shape (n_descriptors, 3)
            Their x and y as fractions of the frame, and their time in seconds.
        """
        import cv2

        first_frame = next(frames)
        height, width = first_frame.pixels.shape
        image_stream = _interpolate_images(first_frame, frames)
        levels: list[_StipLevel] = []
        n_processed = 0
        while images := list(islice(image_stream, _BATCH_FRAMES)):
            for level_index in range(self.n_levels):
                if level_index > 0:
                    images = [cv2.pyrDown(image) for image in images]
                if level_index == len(levels):
                    levels.append(_StipLevel(images[0], float(self.threshold)))
                scale = 2**level_index
                for descriptors, coordinates in levels[level_index].process_images(images, n_processed, n_threads):
                    video_coordinates = coordinates * (scale, scale, 1) + (0.5, 0.5, first_frame.index)
                    yield descriptors, video_coordinates / (width, height, self.rate)
            n_processed += len(images)

    @classmethod
    def get_mirrored_columns(cls) -> np.ndarray:
        """Return the column permutation that corresponds to a horizontal flip of the video.

        Returns
        -------
        ndarray of shape (162,)
            Column indices.
        """
        # The axes are x, the (y, t) cell and the bin.
        hog_columns = np.arange(*cls.channels["hog"]).reshape(N_SPATIAL_CELLS, -1, N_HOG_BINS)
        hof_columns = np.arange(*cls.channels["hof"]).reshape(N_SPATIAL_CELLS, -1, N_HOF_BINS)
        mirrored_hog = hog_columns[::-1, :, _MIRRORED_HOG_BINS]
        mirrored_hof = hof_columns[::-1, :, _MIRRORED_HOF_BINS]
        return np.concatenate([mirrored_hog.ravel(), mirrored_hof.ravel()])
