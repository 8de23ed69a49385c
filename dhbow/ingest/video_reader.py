"""Converts a video file to a clip, with one descriptor set for each extractor and one pass over the file."""

import logging
import tempfile
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dhbow.data.quantization import round_rows
from dhbow.data.schema import ClipInfo, Damage, DescriptorSchema
from dhbow.data.segments import SegmentWriter
from dhbow.errors import VideoError
from dhbow.features.base import DescriptorBatch, Extractor
from dhbow.features.decoding import DecodingOptions, format_damage
from dhbow.features.frame_source import FrameSource
from dhbow.features.origins import make_origin
from dhbow.features.selection import describe_weights_path
from dhbow.features.video import Video, read_header_duration, read_header_timing
from dhbow.ingest.discovery import InputFile
from dhbow.ingest.readers import ClipReader, InputFilesError
from dhbow.parallel.scheduler import get_current_client, get_thread_count
from dhbow.parallel.streams import feed_consumers
from dhbow.utils.sampling import select_evenly

_SPOOL_BYTES = 12 * 2**16  # a multiple of the 12 bytes of a position

# The sample from which the size of a store is estimated.
_N_SAMPLE_VIDEOS = 5
_SAMPLE_SECONDS = 4.0

logger = logging.getLogger("dhbow")


class ExtractionError(InputFilesError, VideoError):
    """Raised by `extract` if some videos cannot be decoded.

    Parameters
    ----------
    failures : dict of str to str
        Cause of the failure for the path of each such video.
    clips : Collection or None
        The store, with the other videos, or None if no store was written.
    consequence : str, default=""
        Text for the message that explains why no store was written.

    Attributes
    ----------
    failures : dict of str to str
        Cause of the failure for the path of each such video.
    clips : Collection or None
        The store, with the other videos, or None if no store was written.
    """

    description = "videos did not decode"


def add_video_metadata(info: ClipInfo, video: Video) -> ClipInfo:
    """Return `info` with the metadata of `video`, which must have been decoded to its end."""
    return info._replace(
        duration=video.duration,
        frame_rate=video.frame_rate,
        frame_size=video.frame_size,
        damage=video.damage,
        clock_offset=video.clock_offset,
    )


class SetExtractor(NamedTuple):
    """How one descriptor set is computed and stored."""

    extractor: Extractor
    scale: float | None  # see `DescriptorSchema`

    @property
    def schema(self) -> DescriptorSchema:
        extractor = self.extractor
        schema = DescriptorSchema.from_validated(
            extractor.n_dims, np.dtype(np.float32), True, extractor.channels, make_origin(extractor)
        )
        return replace(schema, scale=self.scale, import_options=describe_weights_path(extractor))


@dataclass(frozen=True, repr=False)
class VideoReader(ClipReader):
    """Converts each video file to one clip."""

    sets: Mapping[str, SetExtractor]
    n_threads: int  # per video
    options: DecodingOptions

    stage = "extract"
    error_class = ExtractionError
    max_files_per_segment = 32
    max_size_ratio = 2000

    def __post_init__(self) -> None:
        for extractor, _ in self.sets.values():
            extractor.load_resources()

    def __repr__(self) -> str:
        # This text identifies the segments that a job may resume from, so it has all that affects the descriptors.
        sets = [(extractor, extractor.version, scale) for extractor, scale in self.sets.values()]
        return f"VideoReader({sets!r}, {self.options!r})"

    @property
    def schemas(self) -> dict[str, DescriptorSchema]:
        return {set_name: set_extractor.schema for set_name, set_extractor in self.sets.items()}

    def probe_metadata(self, input_file: InputFile) -> ClipInfo:
        duration, frame_rate = read_header_timing(input_file.path)
        return input_file.info._replace(duration=duration, frame_rate=frame_rate)

    def describe_video(self, path: Path | FrameSource) -> tuple[Video, Generator[tuple[int, DescriptorBatch]]]:
        """Return the video, and a generator of each batch with the index of its set. The generator decodes the file."""
        extractors = [extractor for extractor, _ in self.sets.values()]
        video, *other_videos = (extractor.open_video(path, self.n_threads, self.options) for extractor in extractors)

        def iter_batches() -> Generator[tuple[int, DescriptorBatch]]:
            if other_videos:
                consumers = [partial(extractor.describe, n_threads=self.n_threads) for extractor in extractors]
                with closing(video.decode_with(other_videos)) as indexed_frames:
                    yield from feed_consumers(consumers, indexed_frames)
            else:
                with closing(extractors[0].describe(video, self.n_threads)) as batches:
                    yield from ((0, batch) for batch in batches)

        return video, iter_batches()

    def round_batch(self, set_index: int, batch: DescriptorBatch) -> DescriptorBatch:
        """Return `batch` with the descriptor values that a store would hold."""
        descriptors, positions = batch
        return round_rows(list(self.sets.values())[set_index].scale, descriptors), positions

    def write_clips(self, input_file: InputFile, writers: Sequence[SegmentWriter]) -> None:
        video, batches = self.describe_video(input_file.path)
        # A store has times as fractions of the duration, which is known only at the end. Until then, positions are
        # spooled, so that those of a long video wait on disk.
        with ExitStack() as stack, closing(batches):
            spools = [stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES)) for _ in writers]
            for set_index, (descriptors, positions) in batches:
                writers[set_index].append("descriptors", descriptors)
                spools[set_index].write(positions.tobytes())
            for writer, spool in zip(writers, spools, strict=True):
                spool.seek(0)
                while content := spool.read(_SPOOL_BYTES):
                    positions = np.frombuffer(content, np.float32).reshape(-1, 3)
                    writer.append("positions", np.minimum(positions / (1, 1, video.duration), 1))
                writer.end_clip(add_video_metadata(input_file.info, video))

    def estimate_size_ratio(self, files: Sequence[InputFile]) -> float:
        n_output_bytes = 0.0
        n_input_bytes = 0
        for path, _ in select_evenly(files, _N_SAMPLE_VIDEOS):
            with suppress(VideoError, OSError):
                n_output_bytes += sum(
                    self._estimate_row_count(set_extractor.extractor, path) * set_extractor.schema.row_bytes
                    for set_extractor in self.sets.values()
                )
                n_input_bytes += path.stat().st_size
        return n_output_bytes / max(n_input_bytes, 1)

    def _estimate_row_count(self, extractor: Extractor, path: Path) -> float:
        """Extrapolate a video's number of descriptors from its first seconds."""
        video = extractor.open_video(path, options=self.options)
        sample_frames = takewhile(lambda frame: frame.time < _SAMPLE_SECONDS, video)
        n_sample_rows = sum(len(descriptors) for descriptors, _ in extractor.describe(sample_frames))
        return n_sample_rows * max(1, read_header_duration(path) / video.duration)


def get_threads_per_video(n_videos: int) -> int:
    """Divide the local threads among `n_videos` videos. A task on a cluster has one thread."""
    return 1 if get_current_client() else max(get_thread_count() // n_videos, 1)


def log_damage(damage_by_name: Iterable[tuple[str, Sequence[Damage]]]) -> None:
    """Log a warning for each video that has `damage`."""
    for name, damage in damage_by_name:
        if damage:
            logger.warning("%s: %s", name, format_damage(damage))
