"""Links the review page to its videos, or to small copies of those that browsers cannot play."""

import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import quote

from dhbow.detection.results import Recording
from dhbow.errors import VideoError
from dhbow.features.containers import open_video_stream
from dhbow.features.decoding import DecodingOptions
from dhbow.features.video import Video
from dhbow.filesystem.file_sets import FileContent
from dhbow.filesystem.location import Location
from dhbow.parallel.map_reduce import run_blocks

_COPIES_DIRECTORY = "review-videos"
_COPY_EXTENSION = ".webm"

_BROWSER_CODECS = {
    ".m4v": {"h264"},
    ".mov": {"h264"},
    ".mp4": {"h264", "vp9", "av1"},
    ".webm": {"vp8", "vp9", "av1"},
}
_BROWSER_FORMATS = ("mov", "matroska")  # as FFmpeg calls them
_BROWSER_PIXEL_FORMATS = ("yuv420p", "yuvj420p")

_SHORT_SIDE = 240
_FRAME_RATE = 12
_BITS_PER_SECOND = 200_000
_TIME_BASE = Fraction(1, 1000)
_ENCODER_OPTIONS = {"deadline": "realtime", "cpu-used": "16"}

log = logging.getLogger("dhbow")


class VideoLink(NamedTuple):
    url: str
    clock_offset: float  # the player's time of the first frame


def _is_playable(path: Path) -> bool:
    """Return whether the common browsers support a video's container, codec and pixel format."""
    with suppress(VideoError), open_video_stream(path) as stream:
        context = stream.codec_context
        return (
            stream.container.format.name.startswith(_BROWSER_FORMATS)
            and context.codec.canonical_name in _BROWSER_CODECS.get(path.suffix.lower(), ())
            and context.pix_fmt in _BROWSER_PIXEL_FORMATS
        )
    return False


def _write_small_copy(path: Path, output_path: Path, frame_rate: float | None) -> None:
    """Write a rotation-corrected copy without audio, in which the first frame is at time 0."""
    import av

    options = DecodingOptions(frame_rate, max_lost=1)
    with av.open(output_path, "w", format="webm") as container:
        stream = container.add_stream("libvpx", _FRAME_RATE, _ENCODER_OPTIONS)
        assert isinstance(stream, av.VideoStream)
        context = stream.codec_context
        previous_pts = -1
        for frame in Video(path, _SHORT_SIDE, _FRAME_RATE, upscale=False, options=options, is_color=True):
            if previous_pts < 0:
                context.height, context.width = frame.pixels.shape[:2]
                context.pix_fmt = "yuv420p"
                context.time_base = _TIME_BASE
                context.bit_rate = _BITS_PER_SECOND
                context.gop_size = 2 * _FRAME_RATE
                context.thread_count = 1
            output_frame = av.VideoFrame.from_ndarray(frame.pixels, "rgb24")
            output_frame.pts = max(round(frame.time / _TIME_BASE), previous_pts + 1)
            output_frame.time_base = _TIME_BASE
            previous_pts = output_frame.pts
            container.mux(stream.encode(output_frame))
        container.mux(stream.encode())


def _link_video(recording: Recording, output_directory: Location) -> VideoLink | None:
    """Return a link to the original video, if a browser can play it."""
    if recording.path is None or recording.damage or not _is_playable(Path(recording.path)):
        return None
    path = Path(recording.path).absolute()
    # A relative link keeps working if the videos and the page are moved together.
    if output_directory.is_local and path.drive == Path(output_directory.path).absolute().drive:
        relative_path = Path(os.path.relpath(path, output_directory.path)).as_posix()
        return VideoLink(quote(os.fsencode(relative_path)), recording.clock_offset)
    return VideoLink(path.as_uri(), recording.clock_offset)


def _write_copy(job: tuple[Recording, Path]) -> None:
    recording, output_path = job
    try:
        _write_small_copy(Path(recording.path or ""), output_path, recording.frame_rate)
    except VideoError as error:
        output_path.unlink(missing_ok=True)
        log.warning("The review page will lack the video %s: %s", recording.video, error)


def _copy_file(path: Path, output: IO[bytes]) -> None:
    with path.open("rb") as file:
        shutil.copyfileobj(file, output)


def prepare_review_videos(
    recordings: Sequence[Recording], stems: Sequence[str], output_directory: Location, copy_directory: Path | None
) -> tuple[list[VideoLink | None], dict[str, FileContent]]:
    """Return each recording's link, and the small copies by name, which are first written to `copy_directory`."""
    links = [_link_video(recording, output_directory) for recording in recordings]
    if copy_directory is None:
        return links, {}
    paths = {
        index: copy_directory / str(index)
        for index, link in enumerate(links)
        if link is None and recordings[index].path
    }
    run_blocks("copies", _write_copy, [(recordings[index], path) for index, path in paths.items()], in_process=True)
    contents: dict[str, FileContent] = {}
    for index, path in paths.items():
        if path.exists():
            name = f"{_COPIES_DIRECTORY}/{stems[index]}{_COPY_EXTENSION}"
            links[index] = VideoLink(quote(os.fsencode(name)), 0.0)
            contents[name] = partial(_copy_file, path)
    return links, contents
