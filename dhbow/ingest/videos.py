"""Runs extractors on videos in parallel, and writes the descriptors to a store."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from dhbow.data.collection import Collection
from dhbow.data.quantization import MAX_CODE
from dhbow.data.schema import DescriptorSchema
from dhbow.errors import InputError, VideoError
from dhbow.features.base import Extractor
from dhbow.features.decoding import DecodingOptions
from dhbow.features.selection import (
    FeaturesLike,
    RecordedExtractor,
    make_extractors,
    name_descriptor_sets,
    restore_extractors,
)
from dhbow.features.video import MIN_SHORT_SIDE, Video
from dhbow.filesystem.location import Location, PathLike
from dhbow.ingest.annotation_formats.options import ColumnMapping
from dhbow.ingest.annotations import Annotations, ManifestLike
from dhbow.ingest.directory_layout import find_labeled_files
from dhbow.ingest.discovery import VIDEOS, InputPaths
from dhbow.ingest.store_builder import fill_store, read_append_target
from dhbow.ingest.video_reader import ExtractionError, SetExtractor, VideoReader, get_threads_per_video, log_damage
from dhbow.utils.typing import StorageOptions
from dhbow.utils.validation import check_choice

_DEFAULT_FEATURES = "dense"

logger = logging.getLogger("dhbow")


def _log_empty_clips(clips: Collection) -> None:
    empty_names = clips[clips.sizes == 0].names
    if len(empty_names):
        logger.warning(
            "Videos without descriptors, because they are too short or have too little motion: %d, such as %r.",
            len(empty_names),
            empty_names[0],
        )


def _apply_crop(extractor: Extractor, crop: Sequence[float], path: Path, options: DecodingOptions) -> Extractor:
    """Return `extractor` with `crop`, which is either in fractions of the frame or in pixels of the video `path`."""
    is_in_pixels = len(crop) == 4 and max(crop) > 1
    if not is_in_pixels:
        return replace(extractor, crop=tuple(crop))  # type: ignore[arg-type]  # the extractor checks the length

    video = Video(path, MIN_SHORT_SIDE, 1, options=options)
    try:
        next(iter(video))  # sets `frame_size`
    except VideoError as error:
        raise VideoError(f"{path} did not decode: {error}") from error
    frame_width, frame_height = video.frame_size
    left, top, width, height = crop
    if left + width > frame_width or top + height > frame_height:
        raise InputError(
            f"`crop={tuple(crop)}` does not fit in {path}, whose frames are {frame_width} x {frame_height} pixels."
        )
    fractions = np.divide(crop, (frame_width, frame_height, frame_width, frame_height))
    return replace(extractor, crop=tuple(fractions.tolist()))


def _select_extractors(
    features: FeaturesLike | None, weights: PathLike | None, stored_schemas: Mapping[str, DescriptorSchema]
) -> dict[str, Extractor]:
    if features is None and stored_schemas:
        records = {
            name: RecordedExtractor(schema.origin, schema.import_options) for name, schema in stored_schemas.items()
        }
        return restore_extractors(records, "store", weights=weights)
    params = {} if weights is None else {"weights": weights}
    extractors = make_extractors(features or _DEFAULT_FEATURES, params)
    if len(extractors) == len(stored_schemas) == 1:
        return dict(zip(stored_schemas, extractors, strict=True))
    return name_descriptor_sets(extractors)


def _choose_scales(
    extractors: Mapping[str, Extractor], dtype: str | None, stored_schemas: Mapping[str, DescriptorSchema]
) -> dict[str, SetExtractor]:
    check_choice(dtype, "dtype", (None, "uint8", "float32"))
    sets = {}
    for set_name, extractor in extractors.items():
        # A subclass of an extractor may compute other values, so it does not inherit the range.
        max_value = vars(type(extractor)).get("max_value")
        scale = None if dtype == "float32" or max_value is None else max_value / MAX_CODE
        if dtype is None and set_name in stored_schemas and stored_schemas[set_name].n_dims:
            scale = stored_schemas[set_name].scale
        sets[set_name] = SetExtractor(extractor, scale)
    if dtype == "uint8" and all(scale is None for _, scale in sets.values()):
        names = " or ".join(repr(extractor.name) for extractor in extractors.values())
        raise InputError(f"`dtype='uint8'` requires an extractor that sets `max_value`, and {names} does not.")
    return sets


def extract(
    videos: InputPaths,
    store: PathLike,
    *,
    features: FeaturesLike | None = None,
    weights: PathLike | None = None,
    crop: Sequence[float] | None = None,
    dtype: Literal["uint8", "float32"] | None = None,
    manifest: ManifestLike | None = None,
    columns: ColumnMapping | None = None,
    group_pattern: str | None = None,
    preview: PathLike | None = None,
    frame_rate: float | None = None,
    max_lost: float = DecodingOptions.max_lost,
    append: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> Collection:
    """Extract local descriptors from videos, and write them to a store.

    Each video becomes one clip. Its label is the name of its subdirectory, unless `manifest` assigns labels. A corrupt
    video is decoded as far as possible. Its lost intervals are logged, and recorded in `Collection.damage`.

    Parameters
    ----------
    videos : path-like or sequence of path-like
        Video files, or directories to search recursively.
    store : path-like
        Path or URL of the store to write.
    features : str, Extractor, callable or list of these, default=None
        Name of a registered extractor, such as "dense", "dinov2", "stip" or "trajectories", an instance with other
        parameters, the path of an `OnnxNetwork`'s file, or the function of a `FrameFunction`. A list, or names that
        are joined as in "dense+dinov2", gives one descriptor set for each extractor, from one pass over each video.
        None uses the extractors of the store that `append` extends, and otherwise "dense".
    weights : path-like, default=None
        Directory of DINOv2's weights, or ONNX file, for an extractor that is given by name or taken from the store.
        None uses the path that the store records, and otherwise downloads DINOv2's weights on first use.
    crop : sequence of 4 float, default=None
        Left, top, width and height of the region to use, as fractions of the frame or in pixels of the first video.
        None keeps the extractor's `crop`.
    dtype : {"uint8", "float32"}, default=None
        How the store holds the descriptors, which are read as float32 in both cases. "uint8" rounds them to 256 levels,
        and takes a quarter of the space. None uses the type of the store that `append` extends, and otherwise "uint8"
        if the extractor has a `max_value`, as "dense", "stip" and "trajectories" do.
    manifest : path-like or AnnotationFile, default=None
        Annotation file with labels, timed labels, groups or splits, or a directory with one for each video.
    columns : dict, default=None
        Columns of the annotation file that are not recognized automatically, as in `relabel`.
    group_pattern : str, default=None
        Regular expression that finds each video's group, such as its person or source, in its file name.
    preview : path-like, default=None
        PNG file in which to draw the crop and the first extractor's descriptor positions of up to six videos.
    frame_rate : float, default=None
        Frames per second of raw streams that state no frame rate. Other videos ignore it.
    max_lost : float, default=0.25
        Maximum fraction of a video's duration that may be lost. A video that has lost more fails.
    append : bool, default=False
        Whether to add the videos that an existing store lacks.
    overwrite : bool, default=False
        Whether to replace an existing store and preview.
    storage_options : dict, default=None
        Options for the fsspec file system of `store`, such as credentials.

    Returns
    -------
    Collection
        The opened store.

    Raises
    ------
    ExtractionError
        If some videos fail. The store is written without them, unless it would replace an existing store.
    InputError
        If a parameter or the annotation file is invalid, or no video is found.
    OutputExistsError
        If `store` or `preview` exists and may not be replaced.

    See Also
    --------
    Dense : The default extractor.
    Extractor : Base class for custom extractors.
    import_files : Write descriptors that other programs computed to a store.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> import dhbow
    >>> from dhbow.demo.synthetic_videos import render_video
    >>> with tempfile.TemporaryDirectory() as name:
    ...     directory = Path(name)
    ...     for action in ("jump", "wave"):
    ...         render_video((directory / "videos" / action / "clip.mp4", action, 0, 0))
    ...     clips = dhbow.extract(directory / "videos", directory / "clips.zarr")
    ...     print(clips.names.tolist(), clips.width)
    ['jump/clip.mp4', 'wave/clip.mp4'] 396
    """
    location = Location.from_path(store, storage_options)
    options = DecodingOptions(frame_rate, max_lost)
    target = read_append_target(location, append)
    extractors = _select_extractors(features, weights, target.schemas)
    annotations = Annotations(manifest, group_pattern, columns)
    files = find_labeled_files(videos, VIDEOS, annotations, target.iter_names())
    if crop is not None:
        extractors = {
            name: _apply_crop(extractor, crop, files[0].path, options) for name, extractor in extractors.items()
        }
    reader = VideoReader(_choose_scales(extractors, dtype, target.schemas), get_threads_per_video(len(files)), options)
    if preview is not None:
        from dhbow.ingest.preview import check_preview_output, write_preview

        check_preview_output(Location.from_path(preview), overwrite or append)

    clips = None
    try:
        clips = fill_store(
            files, location, reader, annotations, append=append, overwrite=overwrite, known_contents=target.contents
        )
    except ExtractionError as error:
        clips = error.clips
        raise
    finally:
        # The videos that were stored are reported even if others failed.
        if clips:
            new_clips = clips[target.clip_count :]
            log_damage(zip(new_clips.names, new_clips.damage, strict=True))
            if preview is not None:
                set_name, extractor = next(iter(extractors.items()))
                write_preview(files, clips.select_set(set_name), extractor.crop, options, Location.from_path(preview))
    _log_empty_clips(clips)
    return clips
