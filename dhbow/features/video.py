"""Decodes a video into rotation-corrected frames of a specified size and frame rate."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dhbow.data.schema import Damage
from dhbow.errors import VideoError
from dhbow.features.containers import get_container_duration, get_stream_duration, open_video_stream
from dhbow.features.decoding import DecodedFrame, Decoder, DecodingOptions
from dhbow.features.frame_source import FrameSource

if TYPE_CHECKING:
    import av

type Crop = tuple[float, float, float, float]  # left, top, width and height, as fractions of the frame

MIN_SHORT_SIDE = 32  # pixels of a scaled frame
_MAX_ASPECT_RATIO = 32
_MAX_GAP_SECONDS = 2.0  # optical flow over a longer interval says nothing about motion
_SIZE_TOLERANCE = 0.01  # scaled sizes within this fraction count as one shape, such as 854 x 480 and exact 16:9


@dataclass(frozen=True)
class Frame:
    """One frame of a video, as an extractor receives it: rotation-corrected, cropped, scaled and resampled.

    Parameters
    ----------
    pixels : ndarray of shape (height, width) or (height, width, 3)
        Gray levels, or RGB values if the extractor sets `uses_color`, as uint8.
    time : float
        Seconds since the first frame of the video.
    index : int
        Index of the frame at the extractor's `rate`, which is ``time * rate`` rounded to the nearest integer. Indices
        increase strictly, and skip values where the video has fewer frames per second than `rate`.
    follows_loss : bool, default=False
        Whether more than 0.25 seconds of the video were lost immediately before this frame.

    See Also
    --------
    Extractor : Base class of the extractors.
    """

    pixels: np.ndarray
    time: float
    index: int
    follows_loss: bool = False


def _is_continuous(frame: Frame, next_frame: Frame) -> bool:
    is_paused = next_frame.time - frame.time > _MAX_GAP_SECONDS
    return not is_paused and not next_frame.follows_loss and next_frame.pixels.shape == frame.pixels.shape


def split_continuous_frames(frames: Iterable[Frame]) -> Iterator[Iterator[Frame]]:
    """Split `frames` into sequences at each pause, loss or change of shape."""
    previous_frame: Frame | None = None
    sequence_index = 0

    def assign_sequence_index(frame: Frame) -> int:
        nonlocal previous_frame, sequence_index
        if previous_frame is not None and not _is_continuous(previous_frame, frame):
            sequence_index += 1
        previous_frame = frame
        return sequence_index

    return (sequence for _, sequence in groupby(frames, assign_sequence_index))


def read_header_duration(path: Path) -> float:
    """Return the duration in seconds that the header states or implies, or 0."""
    with suppress(VideoError), open_video_stream(path) as stream:
        return get_container_duration(stream)
    return 0


def read_header_timing(path: Path) -> tuple[float | None, float | None]:
    """Return the duration in seconds and the mean frames per second, each only if the header states it."""
    with suppress(VideoError), open_video_stream(path) as stream:
        duration = get_stream_duration(stream) or None
        return duration, stream.frames / duration if duration and stream.frames else None
    return None, None


class _PendingFrame(NamedTuple):
    """The decoded frame that is so far the nearest to the time of `frame_index`."""

    decoded: DecodedFrame
    frame_index: int
    follows_loss: bool


class Video:
    """Iterates over the frames nearest to each multiple of `1 / rate` seconds. A multiple with no frame is skipped.

    `duration` (seconds), `frame_size` (the first frame's width and height, as a player shows it), `damage`,
    `clock_offset` and `frame_rate` (None if it varies) are final once the iteration has ended.
    """

    def __init__(
        self,
        path: Path | FrameSource,
        short_side: int,
        rate: float,
        upscale: bool = True,
        crop: Crop | None = None,
        n_threads: int = 1,
        options: DecodingOptions | None = None,
        is_color: bool = False,
    ) -> None:
        self.duration = 0.0
        self.frame_size = (0, 0)
        self.damage: tuple[Damage, ...] = ()
        self.clock_offset = 0.0
        self.frame_rate: float | None = None
        self._path = path
        self._short_side = short_side
        self._rate = rate
        self._upscale = upscale
        self._crop = crop
        # An extra thread keeps the cores busy while one frame waits for a frame that it references.
        self._n_decoder_threads = n_threads + 1 if n_threads > 1 else n_threads
        self._options = options or DecodingOptions()
        self._pixel_format = "rgb24" if is_color else "gray"
        self._converter: _FrameConverter | None = None
        self._pending: _PendingFrame | None = None

    def __iter__(self) -> Iterator[Frame]:
        with closing(self.decode_with([])) as indexed_frames:
            for _, frame in indexed_frames:
                yield frame

    def decode_with(self, other_videos: Sequence[Video]) -> Generator[tuple[int, Frame]]:
        """Decode the file once, and yield the frames of this video and of `other_videos` of the same file.

        Each frame comes with the index of its video, which is 0 for this one. Only this video's metadata is set.
        """
        videos = [self, *other_videos]
        for video in videos:
            video._converter = None
            video._pending = None
        with self._open_decoder() as decoder:
            for decoded in chain(decoder, [None]):
                self.duration = decoder.duration
                self.clock_offset = decoder.clock_offset
                for video_index, video in enumerate(videos):
                    if frame := video._resample_frame(decoded):
                        yield video_index, frame
            if not isinstance(decoder, FrameSource):
                self.damage = tuple(decoder.damage)
                self.frame_rate = decoder.rate_estimator.get_constant_rate()

    @contextmanager
    def _open_decoder(self) -> Iterator[Decoder | FrameSource]:
        if isinstance(self._path, FrameSource):
            yield self._path
            return
        with open_video_stream(self._path) as stream:
            stream.codec_context.thread_count = self._n_decoder_threads
            stream.codec_context.thread_type = "AUTO"
            yield Decoder(self._path, stream, self._options)

    def _resample_frame(self, decoded: DecodedFrame | None) -> Frame | None:
        """Take the next decoded frame, or None at the end. Return the previous frame if no other can replace it."""
        pending = self._pending
        if decoded is not None:
            frame_index = int(decoded.time * self._rate + 0.5)
            if pending is not None and frame_index <= pending.frame_index:
                nearest = min(
                    pending.decoded, decoded, key=lambda frame: abs(frame.time * self._rate - pending.frame_index)
                )
                self._pending = _PendingFrame(
                    nearest, pending.frame_index, pending.follows_loss or decoded.follows_loss
                )
                return None
            self._pending = _PendingFrame(decoded, frame_index, pending is not None and decoded.follows_loss)
        if pending is None:
            return None
        source, pixel_aspect = pending.decoded.picture
        pixels = self._get_converter(source, pixel_aspect).convert_frame(source)
        return Frame(pixels, pending.decoded.time, pending.frame_index, pending.follows_loss)

    def _get_converter(self, source: av.VideoFrame, pixel_aspect: float) -> _FrameConverter:
        """Return the converter for the shape of `source`. A stream changes shape when a phone rotates, for example."""
        previous = self._converter
        if previous is not None and previous.input_shape == (source.width, source.height, pixel_aspect):
            return previous
        converter = _FrameConverter(
            source, pixel_aspect, self._short_side, self._upscale, self._crop, self._pixel_format
        )
        if previous is None:
            self.frame_size = converter.display_size
        elif np.allclose(converter.output_size, previous.output_size, rtol=_SIZE_TOLERANCE):
            converter.output_size = previous.output_size
        self._converter = converter
        return converter


class _Orientation(NamedTuple):
    """How a player displays a stored frame: an optional transpose, and then a step of 1 or -1 along each axis."""

    is_transposed: bool
    x_step: int
    y_step: int

    @classmethod
    def from_frame(cls, source: av.VideoFrame) -> _Orientation:
        display_matrix = source.side_data.get("DISPLAYMATRIX")
        if not display_matrix:
            return cls(False, 1, 1)
        # The matrix maps a stored (x, y) to the displayed (a·x + c·y, b·x + d·y).
        a, b, _, c, d = np.frombuffer(bytes(display_matrix), np.int32)[:5].tolist()
        is_transposed = abs(b) > abs(a)
        x_coefficient = c if is_transposed else a
        y_coefficient = b if is_transposed else d
        return cls(is_transposed, -1 if x_coefficient < 0 else 1, -1 if y_coefficient < 0 else 1)

    def transform_image(self, image: np.ndarray) -> np.ndarray:
        if self.is_transposed:
            image = image.swapaxes(0, 1)
        return image[:: self.y_step, :: self.x_step]


class _FrameConverter:
    """Rotates decoded frames as a player would, crops them, and scales them to square pixels and `short_side`."""

    def __init__(
        self,
        source: av.VideoFrame,
        pixel_aspect: float,
        short_side: int,
        upscale: bool,
        crop: Crop | None,
        pixel_format: str,
    ) -> None:
        from av.video.reformatter import VideoReformatter

        self.input_shape = (source.width, source.height, pixel_aspect)
        self._orientation = _Orientation.from_frame(source)
        self._crop = crop
        self._pixel_format = pixel_format
        self._reformatter = VideoReformatter()

        width = source.width * pixel_aspect
        height: float = source.height
        if self._orientation.is_transposed:
            width, height = height, width
        self.display_size = (round(width), round(height))

        if crop is not None:
            width *= crop[2]
            height *= crop[3]
        input_short_side = min(width, height)
        if max(width, height) > _MAX_ASPECT_RATIO * input_short_side:
            raise VideoError(
                f"The video has frames of {width:.0f} x {height:.0f} pixels. Expected an aspect ratio of at most "
                f"{_MAX_ASPECT_RATIO}:1."
            )
        output_short_side = short_side if upscale else min(short_side, max(input_short_side, MIN_SHORT_SIDE))
        scale = output_short_side / input_short_side
        self.output_size = (round(width * scale), round(height * scale))

    def convert_frame(self, source: av.VideoFrame) -> np.ndarray:
        """Return the uint8 pixels of `source`, as in `Frame`."""
        if self._crop is not None:
            return _crop_image(self._reformat_frame(source, None, None), self._crop, self.output_size)
        width, height = self.output_size
        if self._orientation.is_transposed:
            width, height = height, width
        return np.ascontiguousarray(self._reformat_frame(source, width, height))

    def _reformat_frame(self, source: av.VideoFrame, width: int | None, height: int | None) -> np.ndarray:
        """Return `source` scaled to `width` x `height`, or unscaled if they are None, and then rotation-corrected."""
        frame = self._reformatter.reformat(source, width, height, self._pixel_format, interpolation="AREA", threads=1)
        return self._orientation.transform_image(frame.to_ndarray())


def _crop_image(image: np.ndarray, crop: Crop, output_size: tuple[int, int]) -> np.ndarray:
    """Return the region `crop` of `image`, scaled to the width and height in `output_size`."""
    import cv2

    image_height, image_width = image.shape[:2]
    pixel_crop = np.multiply(crop, (image_width, image_height, image_width, image_height))
    left, top, width, height = np.rint(pixel_crop).astype(int)
    # After rounding, the region must still contain a pixel.
    left = min(left, image_width - 1)
    top = min(top, image_height - 1)
    region = image[top : top + max(height, 1), left : left + max(width, 1)]
    interpolation = cv2.INTER_AREA if region.shape[1] > output_size[0] else cv2.INTER_LINEAR
    return cv2.resize(np.ascontiguousarray(region), output_size, interpolation=interpolation)
