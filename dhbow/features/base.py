"""The base class of the feature extractors."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, final

import numpy as np
from numpy.typing import ArrayLike

from dhbow.errors import InputError
from dhbow.features.decoding import DecodingOptions
from dhbow.features.frame_source import FrameSource
from dhbow.features.video import MIN_SHORT_SIDE, Crop, Frame, Video, split_continuous_frames
from dhbow.utils.runtime import limit_opencv_threads
from dhbow.utils.validation import check_integer, check_real

type DescriptorBatch = tuple[np.ndarray, np.ndarray]  # (n, n_dims) descriptors and their (n, 3) positions

# The metadata of a field that says where something is on this machine or in this process. An origin omits it.
LOCAL_FIELD = {"is_local": True}

DEFAULT_MAX_DELAY = 30.0  # seconds

_MAX_SHORT_SIDE = 2160
_MAX_RATE = 1000
_CROP_DECIMALS = 6
_MIN_CROP_FRACTION = 0.005
_MAX_CROP_END = 1.00001  # an offset and a size may both have been rounded up


def _check_crop(crop: Iterable[float]) -> Crop:
    """Return `crop` as four rounded floats. Raise InputError unless it is a rectangle inside the frame."""
    with suppress(TypeError, ValueError):
        left, top, width, height = (round(float(value), _CROP_DECIMALS) for value in crop)
        is_inside = min(left, top) >= 0 and max(left + width, top + height) <= _MAX_CROP_END
        if is_inside and min(width, height) >= _MIN_CROP_FRACTION:
            return left, top, width, height
    raise InputError(
        f"`crop={crop!r}` must be the left, top, width and height of a rectangle inside the frame. Its width and "
        f"height must be at least {_MIN_CROP_FRACTION:.1%} of the frame's."
    )


@dataclass(frozen=True)
class Extractor(ABC):
    """Base class of the extractors, which compute local descriptors from the frames of a video.

    A subclass sets `name`, `version` and `channels`, and implements `describe_sequence`. Pass an instance to
    `extract`. Call `register_extractor` too, so that `predict` and `detect` can recreate the instance from a model.

    An extractor is a frozen dataclass whose fields are its parameters. To add a parameter or to change a default,
    decorate the subclass with ``@dataclass(frozen=True)``. Stores and models record the name, the version and the
    parameters as their *origin*, so each parameter must be a number, a string, a bool, None or a tuple of these.
    Instances are pickled to reach Dask workers, and several threads may use one instance at once.

    Parameters
    ----------
    short_side : int, default=120
        Length in pixels to which the shorter side of each frame is scaled, from 32 to 2160.
    rate : float, default=25.0
        Frames per second to which the video is resampled, from 1 to 1000.
    crop : tuple of 4 float, default=None
        Left, top, width and height of the region to use, as fractions of the frame. None uses the entire frame.

    Attributes
    ----------
    name : str
        Name under which the class is registered. Required.
    version : int
        Version of the algorithm. Increment it whenever the same parameters would give other descriptors. Required.
    channels : dict of str to (int, int)
        Half-open range of columns for each named group of descriptor values. The largest end is the descriptor
        dimensionality. Required.
    implicit_params : dict, default={}
        Values of the parameters that an origin omits. When you add a parameter, enter the value that reproduces the
        previous behavior, so that existing models remain usable. Never change an entry.
    upscales_frames : bool, default=True
        Whether frames that are smaller than `short_side` are scaled up.
    uses_color : bool, default=False
        Whether frames have RGB values instead of gray levels.
    uses_video_defaults : bool, default=False
        Whether `make_model` applies the defaults that were tuned for the built-in extractors, such as PCA and larger
        codebooks. They suit histogram descriptors.
    is_root_normalized : bool, default=False
        Whether the descriptors are already square-root normalized. If not, those defaults take their square roots.
    max_value : float, default=None
        If set, all descriptor values are from 0 to `max_value`, and `extract` stores them as scaled uint8. A subclass
        does not inherit this attribute.

    See Also
    --------
    Frame : The input of `describe_sequence`.
    register_extractor : Make a subclass available by its name.
    Dense : The default extractor.

    Examples
    --------
    This extractor describes each frame by a histogram of its gray levels.

    >>> import numpy as np
    >>> from dhbow import Extractor, Frame
    >>> class GrayHistogram(Extractor):
    ...     name = "gray-histogram"
    ...     version = 1
    ...     channels = {"gray": (0, 4)}
    ...
    ...     def describe_sequence(self, frames, n_threads):
    ...         for frame in frames:
    ...             counts, _ = np.histogram(frame.pixels, bins=4, range=(0, 256))
    ...             yield [counts / counts.sum()], [(0.5, 0.5, frame.time)]
    >>> frames = [Frame(np.full((120, 160), 100, np.uint8), time=2.0, index=50)]
    >>> for descriptors, positions in GrayHistogram().describe(frames):
    ...     print(descriptors, positions)
    [[0. 1. 0. 0.]] [[0.5 0.5 2. ]]

    After ``dhbow.register_extractor("gray-histogram", GrayHistogram)``, it is available as
    ``dhbow.extract(videos, store, features="gray-histogram")``.
    """

    name: ClassVar[str]
    version: ClassVar[int]
    channels: ClassVar[dict[str, tuple[int, int]]]
    implicit_params: ClassVar[dict[str, object]] = {}
    upscales_frames: ClassVar[bool] = True
    uses_color: ClassVar[bool] = False
    uses_video_defaults: ClassVar[bool] = False
    is_root_normalized: ClassVar[bool] = False
    max_value: ClassVar[float | None] = None

    short_side: int = 120
    rate: float = 25.0
    crop: Crop | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for attribute in ("name", "version", "channels"):
            if not hasattr(self, attribute):
                raise TypeError(f"The extractor {type(self).__name__} must define the class attribute `{attribute}`.")
        if self.crop is not None:
            object.__setattr__(self, "crop", _check_crop(self.crop))
        self._check_integer_field("short_side", MIN_SHORT_SIDE, _MAX_SHORT_SIDE)
        check_real(self.rate, "rate", 1, _MAX_RATE)

    def _check_integer_field(self, name: str, minimum: int, maximum: int | None = None) -> None:
        """Check the field `name`, and convert a NumPy integer to an int, which an origin can hold."""
        value = getattr(self, name)
        if isinstance(value, bool):  # existing origins may have a bool here
            check_integer(int(value), name, minimum, maximum)
        else:
            object.__setattr__(self, name, check_integer(value, name, minimum, maximum))

    @property
    def n_dims(self) -> int:
        """Number of values in each descriptor."""
        return max(stop for _, stop in self.channels.values())

    @property
    def max_delay(self) -> float:
        """Seconds from a descriptor's time to the last frame that is read, on one thread, before it is yielded.

        The default is 30. A smaller value lets `detect` report the segments of a live stream sooner.
        """
        return DEFAULT_MAX_DELAY

    def load_resources(self) -> None:
        """Load what this extractor needs, such as weights. By default, this does nothing.

        It is called once on the client before any video is read, and before the instance is sent to workers.
        """
        return

    def open_video(self, path: Path | FrameSource, n_threads: int = 1, options: DecodingOptions | None = None) -> Video:
        """Return the frames of a video, cropped, scaled and resampled according to this extractor's parameters.

        Parameters
        ----------
        path : pathlib.Path
            Video file. For frames from memory, dhbow passes an internal object instead.
        n_threads : int, default=1
            Number of threads that decode the video.
        options : DecodingOptions, default=None
            Values of `extract`'s `frame_rate` and `max_lost`. None uses their defaults.

        Returns
        -------
        iterable of Frame
            The frames, which are decoded during the iteration.
        """
        return Video(
            path, self.short_side, self.rate, self.upscales_frames, self.crop, n_threads, options, self.uses_color
        )

    @final
    def describe(self, frames: Iterable[Frame], n_threads: int = 1) -> Generator[DescriptorBatch]:
        """Compute the descriptors of a video, in batches.

        This method splits the frames into continuous sequences, and calls `describe_sequence` for each. OpenCV is
        limited to one thread until the generator is exhausted, raises an exception or is closed.

        Parameters
        ----------
        frames : iterable of Frame
            Frames of one video, as `open_video` returns them.
        n_threads : int, default=1
            Maximum number of threads. It does not affect the result.

        Yields
        ------
        descriptors : ndarray of shape (n_descriptors, n_dims)
            Descriptors, as float32.
        positions : ndarray of shape (n_descriptors, 3)
            Their x and y as fractions of the frame, and their time in seconds, as float32.
        """
        n_dims = self.n_dims
        with limit_opencv_threads():
            for sequence in split_continuous_frames(frames):
                for descriptors, positions in self.describe_sequence(sequence, n_threads):
                    yield self._check_batch(descriptors, positions, n_dims)

    def _check_batch(self, descriptors: ArrayLike, positions: ArrayLike, n_dims: int) -> DescriptorBatch:
        """Return a batch as float32 arrays. An invalid one is a bug in the subclass, so it raises no InputError."""
        descriptors = np.asarray(descriptors, np.float32, order="C")
        positions = np.asarray(positions, np.float32, order="C")
        if descriptors.shape[1:] != (n_dims,) or positions.shape != (len(descriptors), 3):
            raise ValueError(
                f"{type(self).__name__}.describe_sequence yielded descriptors of shape {descriptors.shape} and "
                f"positions of shape {positions.shape}. Expected (n, {n_dims}) and (n, 3)."
            )
        if len(positions) and not (positions.min() >= 0 and positions[:, :2].max() <= 1):
            raise ValueError(
                f"{type(self).__name__}.describe_sequence yielded positions from {positions.min(axis=0).tolist()} to "
                f"{positions.max(axis=0).tolist()}. Expected x and y from 0 to 1, and a time >= 0."
            )
        return descriptors, positions

    @abstractmethod
    def describe_sequence(self, frames: Iterator[Frame], n_threads: int) -> Iterator[tuple[ArrayLike, ArrayLike]]:
        """Compute the descriptors of a continuous sequence of frames. Subclasses must implement this method.

        Yield each batch soon after its frames, so that memory use does not grow with the length of the video.
        `detect` requires that no descriptor is later than `max_delay`, which is 30 seconds by default.

        Parameters
        ----------
        frames : iterator of Frame
            At least one frame. All have the same shape, with no pause of over 2 seconds or loss of over 0.25 seconds
            between them.
        n_threads : int
            Maximum number of threads. It may be ignored, and must not affect the result.

        Yields
        ------
        descriptors : array-like of shape (n_descriptors, n_dims)
            Finite descriptor values.
        positions : array-like of shape (n_descriptors, 3)
            Their x and y as fractions of the frame, from 0 to 1, and their time in seconds, as in `Frame.time`.
        """

    @classmethod
    def get_mirrored_columns(cls) -> np.ndarray | None:
        """Return the column permutation that corresponds to a horizontal flip of the video.

        Override this method to support `Mirrored`.

        Returns
        -------
        ndarray of shape (n_dims,) or None
            Indices such that ``descriptors[:, indices]`` describe the same points in the flipped video. The default,
            None, means that the permutation is unknown.
        """
        return None
