"""Timestamped images from memory, as the input of extractors in place of a video file."""

import math
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from numbers import Real
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from dhbow.data.schema import MAX_RECORDING_SECONDS
from dhbow.errors import InputError
from dhbow.features.decoding import DecodedFrame, Picture
from dhbow.filesystem.location import PathLike


@runtime_checkable
class TimedImage(Protocol):
    """What is used of a `Frame`."""

    @property
    def pixels(self) -> np.ndarray: ...

    @property
    def time(self) -> float: ...


type TimedFrames = Iterable[tuple[float, ArrayLike] | TimedImage]

_PIXEL_FORMATS = {(): "gray", (1,): "gray", (3,): "rgb24", (4,): "rgba"}  # by the shape after the height and width
_MAX_SIDE_PIXELS = 16384
_NO_ITEM = object()


def _unpack_frame(item: object, index: int) -> tuple[float, np.ndarray]:
    if isinstance(item, TimedImage):
        item = (item.time, item.pixels)
    if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], Real)):
        raise InputError(f"Frame {index} must be a pair of a time in seconds and an image, not {type(item).__name__}.")
    time = float(item[0])
    image = np.array(item[1], order="C")  # a copy, because a camera may reuse its buffer
    has_valid_size = image.ndim >= 2 and 0 < min(image.shape[:2]) <= max(image.shape[:2]) <= _MAX_SIDE_PIXELS
    if image.dtype != np.uint8 or not has_valid_size or image.shape[2:] not in _PIXEL_FORMATS:
        raise InputError(
            f"Frame {index} has {image.dtype} values of shape {image.shape}. Expected uint8 values of shape "
            f"(height, width) for gray levels or (height, width, 3) for RGB, with sides of 1 to {_MAX_SIDE_PIXELS}."
        )
    if not math.isfinite(time):
        raise InputError(f"Frame {index} has the time {time}. Expected a finite number of seconds.")
    return time, image


class FrameSource:
    """Iterates once over a user's frames, as a `Decoder` does over a file's.

    `clock_offset` is the user's time of the first frame. `duration` includes one mean frame period after the last.
    """

    def __init__(self, frames: TimedFrames) -> None:
        self._frames = frames
        self.clock_offset = 0.0
        self.duration = 0.0

    def __iter__(self) -> Iterator[DecodedFrame]:
        import av

        previous_time = -math.inf
        for index, item in enumerate(self._frames):
            time, image = _unpack_frame(item, index)
            if index == 0:
                self.clock_offset = time
            if time < previous_time:
                raise InputError(
                    f"Frame {index} has the time {time} s, which is before the previous {previous_time} s."
                )
            previous_time = time
            elapsed = time - self.clock_offset
            if elapsed > MAX_RECORDING_SECONDS:
                raise InputError(
                    f"Frame {index} is {elapsed:.0f} s after the first, and the limit is {MAX_RECORDING_SECONDS} s. "
                    "Times must be in seconds."
                )
            self.duration = elapsed + elapsed / max(index, 1)
            pixel_format = _PIXEL_FORMATS[image.shape[2:]]
            pixels = image.reshape(image.shape[:2]) if pixel_format == "gray" else image
            yield DecodedFrame(Picture(av.VideoFrame.from_ndarray(pixels, pixel_format), 1.0), elapsed, False)


def detect_frame_source(source: PathLike | Iterable[PathLike] | TimedFrames) -> PathLike | list[PathLike] | FrameSource:
    """Return a FrameSource if `source` is an iterable of anything but paths. Its first item is read to find out."""
    if isinstance(source, str | os.PathLike) or not isinstance(source, Iterable):
        return source
    items: Iterator[Any] = iter(source)
    first_item: Any = next(items, _NO_ITEM)
    if first_item is _NO_ITEM:
        raise InputError("`source` is empty. Expected paths, or pairs of a time in seconds and an image.")
    if isinstance(first_item, str | os.PathLike):
        return [first_item, *items]
    return FrameSource(chain([first_item], items))
