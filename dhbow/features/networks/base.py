"""The base class of the extractors that describe one color frame in each interval of a video."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from dhbow.errors import InputError
from dhbow.features.base import Extractor
from dhbow.features.video import Frame
from dhbow.parallel.pools import map_with_prefetch
from dhbow.utils.validation import check_real

type FrameDescriptors = tuple[np.ndarray, np.ndarray]  # (n, n_dims) values, and their (n, 2) x and y in 0..1

# The last interval of a sequence is up to this many times as long as the others, so that none is very short.
MAX_INTERVAL_RATIO = 1.5

# A frame is described at most 1.5 intervals late, which must be less than the delay that `detect` allows.
_MAX_INTERVAL_SECONDS = 15


def select_middle_frames(frames: Iterator[Frame], interval: float) -> Iterator[Frame]:
    """Divide a sequence into intervals of `interval` seconds, and yield the frame nearest to the middle of each."""

    def find_nearest(time: float) -> Frame:
        return min(candidates, key=lambda frame: abs(frame.time - time))

    candidates = [next(frames)]
    start = candidates[0].time
    for frame in frames:
        while frame.time >= start + MAX_INTERVAL_RATIO * interval:
            later_frames = [candidate for candidate in candidates if candidate.time >= start + interval]
            del candidates[len(candidates) - len(later_frames) :]
            if candidates:
                yield find_nearest(start + interval / 2)
            candidates = later_frames
            start += interval
        candidates.append(frame)
    yield find_nearest((candidates[0].time + candidates[-1].time) / 2)


def flatten_feature_map(feature_map: np.ndarray) -> FrameDescriptors:
    """Return the cells of an (n_rows, n_columns, n_dims) grid that covers a frame, and their centers."""
    n_rows, n_columns, n_dims = feature_map.shape
    rows, columns = np.divmod(np.arange(n_rows * n_columns), n_columns)
    return feature_map.reshape(-1, n_dims), np.column_stack([(columns + 0.5) / n_columns, (rows + 0.5) / n_rows])


def make_probe_image(height: int, width: int) -> np.ndarray:
    """Return RGB noise, on which a user's network reveals the shape of its output."""
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@dataclass(frozen=True)
class FrameExtractor(Extractor):
    """Base class of the extractors that describe the middle frame of each `interval`, in color.

    The candidates are the frames at `rate`.
    """

    uses_color: ClassVar[bool] = True

    short_side: int = 168
    rate: float = 2.0
    interval: float = 2.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_real(self.interval, "interval", 0, _MAX_INTERVAL_SECONDS)
        if self.interval * self.rate < 1:
            raise InputError(
                f"`interval={self.interval!r}` is shorter than the time between frames at `rate={self.rate!r}`. "
                "Increase one of them."
            )

    @property
    def max_delay(self) -> float:
        """Seconds after which the frame that represents an interval has been selected."""
        return MAX_INTERVAL_RATIO * self.interval

    @abstractmethod
    def describe_image(self, pixels: np.ndarray) -> FrameDescriptors:
        """Compute the descriptors of one frame.

        Parameters
        ----------
        pixels : ndarray of shape (height, width, 3)
            RGB values, as uint8.

        Returns
        -------
        descriptors : ndarray of shape (n_descriptors, n_dims)
            Descriptors.
        positions : ndarray of shape (n_descriptors, 2)
            Their x and y as fractions of the frame.
        """

    def _describe_frame(self, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
        descriptors, positions = self.describe_image(frame.pixels)
        if not np.isfinite(descriptors).all():
            raise InputError(f"The extractor {self.name!r} gave NaN or infinity for the frame at {frame.time:.2f} s.")
        return descriptors, np.column_stack([positions, np.full(len(positions), frame.time)])

    def describe_sequence(self, frames: Iterator[Frame], n_threads: int) -> Iterator[tuple[ArrayLike, ArrayLike]]:
        """Compute the descriptors of the middle frame of each interval, in one batch per frame.

        Parameters
        ----------
        frames : iterator of Frame
            Continuous sequence of frames.
        n_threads : int
            Maximum number of threads.

        Returns
        -------
        iterator of (ndarray, ndarray)
            The (n_descriptors, n_dims) descriptors of a frame, and their x and y as fractions of the frame and their
            time in seconds.
        """
        return map_with_prefetch(self._describe_frame, select_middle_frames(frames, self.interval), n_threads)
