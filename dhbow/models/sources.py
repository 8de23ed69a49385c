"""Opens the inputs of a fitted model: a collection, a store, descriptor files, or videos for its extractor."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dhbow.base import ClipTransformer, get_column_names, get_descriptor_scale, get_import_options
from dhbow.data.collection import Collection
from dhbow.data.column_order import find_column_order
from dhbow.data.schema import Origin, check_same_origin, describe_origin
from dhbow.data.stores import open_store
from dhbow.encoders.per_set import PerSet, get_input_steps
from dhbow.encoders.pipeline_utils import EncoderLike, get_first_step
from dhbow.errors import InputError
from dhbow.features.base import Extractor
from dhbow.features.decoding import DecodingOptions
from dhbow.features.selection import FeaturesLike, RecordedExtractor, restore_extractors
from dhbow.filesystem.artifacts import detect_artifact_kind
from dhbow.filesystem.location import Location, PathLike
from dhbow.ingest.annotations import Annotations
from dhbow.ingest.discovery import VIDEOS, InputFile, InputPaths, find_files
from dhbow.ingest.import_plan import FileOptions
from dhbow.ingest.readers import ClipReader, InputFilesError
from dhbow.ingest.store_builder import fill_store
from dhbow.ingest.video_reader import SetExtractor, VideoReader, get_threads_per_video, log_damage
from dhbow.models.file_inputs import are_descriptor_files, check_no_file_options, find_model_files
from dhbow.utils.typing import JsonObject


class VideoOptions(NamedTuple):
    """The parameters of `predict`, `detect` and `search` that apply only to videos."""

    decoding: DecodingOptions
    features: FeaturesLike | None
    weights: PathLike | None

    def check_no_extractor(self, input_name: str) -> None:
        """Raise InputError if the options select an extractor, although the input is `input_name`."""
        for name in ("features", "weights"):
            if getattr(self, name) is not None:
                raise InputError(f"`{name}` applies to videos, so it has no effect on {input_name}.")

    def check_no_decoding(self, input_name: str) -> None:
        """Raise InputError if the options affect decoding, although the input is `input_name`."""
        if self.decoding != DecodingOptions():
            raise InputError(f"`frame_rate` and `max_lost` apply to videos, so they have no effect on {input_name}.")


def get_model_origin(model: EncoderLike) -> Origin:
    """Return the origin of the descriptors that a fitted model accepts."""
    return get_first_step(model).origin_


def has_extractor(model: EncoderLike) -> bool:
    """Return whether extractors computed the model's training descriptors, so that its inputs are videos."""
    return all("extractor" in (step.origin_ or {}) for step in get_input_steps(model).values())


def restore_model_extractors(
    model: EncoderLike, features: FeaturesLike | None = None, weights: PathLike | None = None
) -> dict[str, Extractor]:
    """Return the extractor of each descriptor set that a fitted model accepts."""
    steps = get_input_steps(model)
    records = {name: RecordedExtractor(step.origin_, get_import_options(step)) for name, step in steps.items()}
    return restore_extractors(records, "model", features, weights)


def _select_model_set(step: ClipTransformer, clips: Collection, input_name: str) -> Collection:
    """Return the only descriptor set of `clips` that has the origin and the width of `step`'s training clips."""
    if len(clips.descriptor_sets) == 1:
        return clips
    sets = clips.split_sets()
    matches = [set_clips for set_clips in sets if (set_clips.origin, set_clips.width) == (step.origin_, step.width_)]
    if len(matches) != 1:
        raise InputError(
            f"{len(matches)} of the descriptor sets of {input_name} ({', '.join(clips.descriptor_sets)}) have the "
            f"model's width {step.width_} and features ({describe_origin(step.origin_)}), but exactly one must. Give "
            "each set its own origin, or choose one with Collection.select_set."
        )
    return matches[0]


def select_model_descriptors(model: EncoderLike, clips: Collection, input_name: str = "these clips") -> Collection:
    """Return the model's descriptor sets of `clips`, with any named columns in the order of the training clips'."""
    step = get_first_step(model)
    if isinstance(step, PerSet):
        return step.select_sets(clips)
    clips = _select_model_set(step, clips, input_name)
    expected_names = get_column_names(step)
    order = find_column_order(clips.schema.column_names, expected_names, input_name, "the model's training clips")
    if order is None:
        return clips
    return clips.map_descriptors(partial(np.take, indices=order, axis=1), replace(clips.schema, channels={}))


def open_store_for_model(model: EncoderLike, location: Location, document: JsonObject | None = None) -> Collection:
    """Open a store. Raise InputError if its descriptors have another origin than the model's training clips.

    `document` is the content of the store's zarr.json, if the caller has read it.
    """
    clips = select_model_descriptors(model, open_store(location, document), str(location))
    check_same_origin(get_model_origin(model), clips.origin, str(location))
    return clips


def resolve_source(model: EncoderLike, source: InputPaths | Collection) -> InputPaths | Collection:
    """Open `source` if it is a store's path. Select the model's descriptor set, and leave other paths unchanged."""
    if isinstance(source, Collection):
        return select_model_descriptors(model, source)
    if not isinstance(source, str | os.PathLike):
        return source
    location = Location.from_path(source)
    artifact_kind, document = detect_artifact_kind(location)
    is_url = "://" in os.fspath(source)  # videos must be local files, so a URL always denotes a store
    if is_url or artifact_kind in ("store", "vectors"):
        return open_store_for_model(model, location, document)
    return source


def make_model_reader(model: EncoderLike, options: VideoOptions, n_threads: int) -> VideoReader:
    """Return a reader that extracts the model's descriptors from videos."""
    extractors = restore_model_extractors(model, options.features, options.weights)
    sets = {
        name: SetExtractor(extractors[name], get_descriptor_scale(step))
        for name, step in get_input_steps(model).items()
    }
    return VideoReader(sets, n_threads, options.decoding)


def find_model_videos(
    model: EncoderLike, paths: InputPaths, options: VideoOptions
) -> tuple[list[InputFile], VideoReader]:
    """Return the video files at or below `paths`, and their reader."""
    files = find_files(paths, VIDEOS)
    return files, make_model_reader(model, options, get_threads_per_video(len(files)))


def _find_inputs(
    model: EncoderLike, paths: InputPaths, options: VideoOptions, file_options: FileOptions
) -> tuple[list[InputFile], ClipReader]:
    """Return the videos or the descriptor files at or below `paths`, and their reader."""
    if not are_descriptor_files(paths, has_extractor(model)):
        check_no_file_options(file_options)
        return find_model_videos(model, paths, options)
    options.check_no_extractor("descriptor files")
    options.check_no_decoding("descriptor files")
    step = get_first_step(model)
    if isinstance(step, PerSet):
        raise InputError(
            f"The model requires the descriptor sets {list(step.encoders)}, but a descriptor file has only one. Pass "
            "videos, or a store that has those sets."
        )
    return find_model_files(step, paths, file_options)


def _read_inputs(files: list[InputFile], reader: ClipReader, store: Location) -> tuple[Collection, dict[str, str]]:
    """Read `files` into `store`. Return the clips, and each failed file's error by clip name."""
    errors_by_path = {}
    try:
        clips = fill_store(files, store, reader, Annotations(), append=False, overwrite=False)
    except InputFilesError as error:
        clips = error.clips or Collection.from_arrays([])
        errors_by_path = error.failures
    log_damage(zip(clips.names, clips.damage, strict=True))
    return clips, {file.info.name: errors_by_path[str(file.path)] for file in files if str(file.path) in errors_by_path}


@contextmanager
def open_clips(
    model: EncoderLike,
    source: InputPaths | Collection,
    scratch: PathLike | None,
    options: VideoOptions,
    file_options: FileOptions,
) -> Iterator[tuple[Collection, dict[str, str]]]:
    """Yield the clips of `source`, and each unreadable file's error by clip name.

    Videos and descriptor files are read into a temporary store inside `scratch`, which bounds the memory use.
    """
    source = resolve_source(model, source)
    if isinstance(source, Collection):
        check_no_file_options(file_options)
        options.check_no_extractor("stored descriptors")
        yield source, {}
        return
    files, reader = _find_inputs(model, source, options, file_options)
    with tempfile.TemporaryDirectory(prefix="dhbow-", dir=scratch, ignore_cleanup_errors=True) as directory:
        yield _read_inputs(files, reader, Location.from_path(directory) / "clips")
