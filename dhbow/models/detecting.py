"""Detects labeled segments in videos or stored recordings with a fitted model."""

from contextlib import closing
from functools import partial
from typing import overload

from sklearn.pipeline import Pipeline

from dhbow.data.collection import Collection, as_collection
from dhbow.data.schema import ClipInfo
from dhbow.detection.detector import Detector
from dhbow.detection.inference import Detections, SegmentOptions, detect_in_collection
from dhbow.detection.results import Recording
from dhbow.detection.streaming import StreamDetector, detect_in_batches
from dhbow.encoders.pipeline_utils import EncoderLike
from dhbow.errors import InputError, VideoError
from dhbow.features.base import DEFAULT_MAX_DELAY
from dhbow.features.decoding import DecodingOptions
from dhbow.features.frame_source import FrameSource, TimedFrames, detect_frame_source
from dhbow.features.selection import FeaturesLike
from dhbow.filesystem.location import Location, PathLike
from dhbow.filesystem.preflight import check_workers_read
from dhbow.ingest.discovery import InputFile, InputPaths
from dhbow.ingest.video_reader import VideoReader, add_video_metadata, log_damage
from dhbow.models.frame_inputs import SegmentStream, detect_in_frames
from dhbow.models.sources import VideoOptions, find_model_videos, resolve_source
from dhbow.parallel.map_reduce import run_blocks


def _split_detection_model(model: object) -> tuple[EncoderLike, Detector]:
    if not (isinstance(model, Pipeline) and isinstance(model[-1], Detector)):
        raise InputError(
            "The model was not trained on timed labels. Use predict instead of detect, or train on an annotation file "
            "with start and end times."
        )
    (_, encoder), (_, detector) = model.steps
    return encoder, detector


def _make_recording(info: ClipInfo, detections: Detections) -> Recording:
    return Recording(
        info.name,
        info.duration or 0.0,
        detections.segments,
        damage=info.damage,
        clock_offset=info.clock_offset,
        frame_rate=info.frame_rate,
        probabilities=detections.probabilities,
    )


def _detect_in_video(
    encoder: EncoderLike, detector: Detector, options: SegmentOptions, reader: VideoReader, file: InputFile
) -> Recording:
    video, batches = reader.describe_video(file.path)
    stream = StreamDetector(encoder, detector, options)
    # With several threads, the extractors of one video are further apart than their own delays.
    max_delay = max(DEFAULT_MAX_DELAY, *(extractor.max_delay for extractor, _ in reader.sets.values()))
    try:
        with closing(batches):
            rounded_batches = ((index, reader.round_batch(index, batch)) for index, batch in batches)
            detections = detect_in_batches(stream, rounded_batches, lambda: video.duration, max_delay)
    except VideoError as error:
        return Recording(file.info.name, 0.0, [], error=str(error))
    return _make_recording(add_video_metadata(file.info, video), detections)._replace(path=str(file.path))


@overload
def detect(
    model: Pipeline,
    source: InputPaths | Collection,
    *,
    threshold: float | None = ...,
    min_duration: float = ...,
    features: FeaturesLike | None = ...,
    weights: PathLike | None = ...,
    frame_rate: float | None = ...,
    max_lost: float = ...,
) -> list[Recording]: ...


@overload
def detect(
    model: Pipeline,
    source: TimedFrames,
    *,
    threshold: float | None = ...,
    min_duration: float = ...,
    features: FeaturesLike | None = ...,
    weights: PathLike | None = ...,
    frame_rate: float | None = ...,
    max_lost: float = ...,
) -> SegmentStream: ...


def detect(
    model: Pipeline,
    source: InputPaths | Collection | TimedFrames,
    *,
    threshold: float | None = None,
    min_duration: float = 0.0,
    features: FeaturesLike | None = None,
    weights: PathLike | None = None,
    frame_rate: float | None = None,
    max_lost: float = DecodingOptions.max_lost,
) -> list[Recording] | SegmentStream:
    """Find the labeled segments in each video or stored recording, or in frames from memory.

    Videos and frames are processed as streams, so nothing is written to disk.

    Parameters
    ----------
    model : Pipeline
        Model that `train` fitted on timed labels.
    source : Collection, str, path-like, list of paths or iterable of (float, ndarray)
        Recordings, the path or URL of a store, video files and directories of videos, or frames. A frame is a pair of
        a time in seconds and a uint8 image in RGB or gray levels. Videos and frames are processed by the extractor that
        produced the model's training descriptors.
    threshold : float, default=None
        Probability above which a class is favored over the background, from 0 to 1. A lower one gives more and longer
        segments. None uses the threshold that training selected.
    min_duration : float, default=0.0
        Duration in seconds below which a segment is omitted.
    features : str, Extractor, callable or list of these, default=None
        Extractors or functions to use on videos, as they were passed to `extract`. This is required only for those
        that the model cannot recreate: functions, and classes that are not registered.
    weights : str or path-like, default=None
        Directory of DINOv2's weights, or ONNX file, if it is not at the path that the model records.
    frame_rate : float, default=None
        Frames per second of raw streams that specify none, as in `extract`.
    max_lost : float, default=0.25
        Maximum fraction of a video's duration that may fail to decode, as in `extract`.

    Returns
    -------
    list of Recording or SegmentStream
        One entry for each video or recording. A video that could not be decoded has its `error` set. For frames, an
        iterator that yields each segment once it is final.

    Raises
    ------
    InputError
        If `model` was not trained on timed labels, if the descriptors differ from its training clips' in origin or
        dimensionality, or if a recording has no duration.

    See Also
    --------
    Detector : The model's last step, whose thresholds can be adjusted.
    save_detections : Write the result as tables, a review page and subtitles.

    Examples
    --------
    >>> import numpy as np
    >>> import dhbow
    >>> rng = np.random.default_rng(0)
    >>> times = np.linspace(0, 1, 1200)
    >>> descriptors = rng.standard_normal((1200, 4), dtype=np.float32)
    >>> descriptors[400:600] += 5
    >>> clips = dhbow.Collection.from_arrays(
    ...     [descriptors],
    ...     positions=[np.column_stack([rng.random((1200, 2)), times])],
    ...     durations=[60],
    ...     spans=[[(20, 30, "wave")]],
    ... )
    >>> model = dhbow.train(clips, dhbow.BoW(4, random_state=0), window=1)
    >>> (recording,) = dhbow.detect(model, clips)
    >>> [(round(segment.start), round(segment.end), segment.label) for segment in recording.segments]
    [(20, 30, 'wave')]
    """
    options = VideoOptions(DecodingOptions(frame_rate, max_lost), features, weights)
    segment_options = SegmentOptions(threshold, min_duration)
    encoder, detector = _split_detection_model(model)
    segment_options.check_detector(detector)
    inputs = source if isinstance(source, Collection) else detect_frame_source(source)
    if isinstance(inputs, FrameSource):
        return detect_in_frames(encoder, detector, inputs, options, segment_options)
    source = resolve_source(model, inputs)
    if isinstance(source, Collection):
        options.check_no_extractor("stored descriptors")
        all_detections = detect_in_collection(encoder, detector, as_collection(source), segment_options)
        recordings = list(map(_make_recording, source.infos, all_detections, strict=True))
    else:
        files, reader = find_model_videos(model, source, options)
        check_workers_read(Location.from_path(files[0].path), str(files[0].path))
        recordings = run_blocks("detect", partial(_detect_in_video, encoder, detector, segment_options, reader), files)
    log_damage((recording.video, recording.damage) for recording in recordings)
    return recordings
