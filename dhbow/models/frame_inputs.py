"""Frames from memory as the input of a fitted model."""

from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np

from dhbow.data.collection import Collection
from dhbow.detection.detector import Detector
from dhbow.detection.inference import SegmentOptions
from dhbow.detection.results import Segment
from dhbow.detection.streaming import StreamDetector
from dhbow.encoders.pipeline_utils import EncoderLike
from dhbow.features.base import DescriptorBatch
from dhbow.features.frame_source import FrameSource
from dhbow.ingest.video_reader import VideoReader, get_threads_per_video
from dhbow.models.sources import VideoOptions, make_model_reader
from dhbow.parallel.streams import feed_consumers_in_steps

FRAMES_CLIP_NAME = "frames"

_INPUT_NAME = "frames from memory"


def extract_frames_clip(model: EncoderLike, source: FrameSource, options: VideoOptions) -> Collection:
    """Return a collection of one clip, with the model's descriptors of all frames of `source`."""
    options.check_no_decoding(_INPUT_NAME)
    reader = make_model_reader(model, options, get_threads_per_video(1))
    batches_by_set: list[list[DescriptorBatch]] = [
        [(np.empty((0, schema.n_dims), np.float32), np.empty((0, 3), np.float32))] for schema in reader.schemas.values()
    ]
    _, batches = reader.describe_video(source)
    with closing(batches):
        for set_index, batch in batches:
            batches_by_set[set_index].append(reader.round_batch(set_index, batch))
    sets = {}
    for (set_name, schema), set_batches in zip(reader.schemas.items(), batches_by_set, strict=True):
        rows, positions = map(np.concatenate, zip(*set_batches, strict=True))
        sets[set_name] = Collection.from_arrays(
            [rows],
            names=[FRAMES_CLIP_NAME],
            positions=[np.minimum(positions / (1, 1, source.duration or 1), 1)],
            channels=schema.channels,
            origin=schema.origin,
        )
    return Collection.from_sets(sets)


class SegmentStream(Iterator[Segment]):
    """An iterator over the segments in frames from memory, as `detect` returns it.

    It reads frames only while it is asked for the next segment, and yields each segment as soon as no later frame can
    change it. Segments come in the order of their ends, with times on the clock of the frames' timestamps.

    Parameters
    ----------
    segments : generator of Segment
        The segments.
    delay : float
        Value of the attribute `delay`.

    Attributes
    ----------
    delay : float
        Maximum number of seconds by which the frames that have been read are past the end of a segment when it is
        yielded, apart from the time between frames. It is infinite if the detector's `lag_` is None.

    See Also
    --------
    detect : Create a stream.
    """

    def __init__(self, segments: Generator[Segment], delay: float) -> None:
        self._segments = segments
        self.delay = delay

    def __next__(self) -> Segment:
        return next(self._segments)

    def close(self) -> None:
        """Stop reading frames, and release the extractors' threads."""
        self._segments.close()


def _iter_segments(reader: VideoReader, stream: StreamDetector, source: FrameSource) -> Generator[Segment]:
    def shift_segments(segments: list[Segment]) -> Iterator[Segment]:
        for segment in segments:
            yield segment._replace(start=segment.start + source.clock_offset, end=segment.end + source.clock_offset)

    extractors = [extractor for extractor, _ in reader.sets.values()]
    video, *other_videos = (extractor.open_video(source) for extractor in extractors)
    complete_times = [0.0] * len(extractors)  # before which each set has all its descriptors
    with (
        closing(video.decode_with(other_videos)) as indexed_frames,
        closing(feed_consumers_in_steps([extractor.describe for extractor in extractors], indexed_frames)) as steps,
    ):
        for set_index, frame, batches in steps:
            for batch in batches:
                stream.add_batch(set_index, reader.round_batch(set_index, batch))
            if frame is not None:
                complete_times[set_index] = frame.time - extractors[set_index].max_delay
                yield from shift_segments(stream.advance(min(complete_times)))
    yield from shift_segments(stream.finish(source.duration))


def detect_in_frames(
    encoder: EncoderLike,
    detector: Detector,
    source: FrameSource,
    options: VideoOptions,
    segment_options: SegmentOptions,
) -> SegmentStream:
    options.check_no_decoding(_INPUT_NAME)
    reader = make_model_reader(encoder, options, n_threads=1)
    stream = StreamDetector(encoder, detector, segment_options, keeps_probabilities=False)
    # The resampling holds a frame for up to one period, and the next frame takes up to one and a half more.
    extraction_delay = max(extractor.max_delay + 2.5 / extractor.rate for extractor, _ in reader.sets.values())
    return SegmentStream(_iter_segments(reader, stream, source), stream.delay + extraction_delay)
