"""Descriptor files as the input of a fitted model. They are read as its training store was imported."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from dhbow.base import ClipTransformer, get_column_names, get_import_options
from dhbow.data.schema import DescriptorSchema, check_same_origin
from dhbow.data.table_columns import ClipField
from dhbow.errors import InputError
from dhbow.filesystem.location import as_local_path
from dhbow.ingest.discovery import VIDEO_EXTENSIONS, InputFile, InputPaths, find_files, iter_files
from dhbow.ingest.file_reader import FileReader
from dhbow.ingest.formats.selection import load_file_formats
from dhbow.ingest.import_plan import (
    FileOptions,
    check_for_unsupported_files,
    list_extensions,
    make_file_reader,
    make_file_type,
    make_import_options,
)

_ANNOTATION_FIELDS: tuple[ClipField, ...] = ("label", "group", "split")


def check_no_file_options(file_options: FileOptions) -> None:
    for name, value in file_options.items():
        raise InputError(f"`{name}={value!r}` applies to descriptor files, so it has no effect on this input.")


def are_descriptor_files(paths: InputPaths, expects_videos: bool) -> bool:
    """Return whether `paths` are descriptor files instead of videos, which a model with an extractor expects."""
    extensions = make_file_type(load_file_formats()).extensions
    sources = list(map(as_local_path, [paths] if isinstance(paths, str | os.PathLike) else paths))
    if expects_videos:  # a directory of videos often has an annotation file too
        return any(source.suffix.lower() in extensions and source.is_file() for source in sources)
    has_videos = False
    for source in sources:
        for path in iter_files(source) if source.is_dir() else [source]:
            if path.suffix.lower() in extensions:
                return True
            has_videos = has_videos or path.suffix.lower() in VIDEO_EXTENSIONS
    return not has_videos


def _get_recorded_options(step: ClipTransformer, files: Sequence[InputFile], file_options: FileOptions) -> FileOptions:
    """Return the training store's options that `file_options` do not replace, if `files` are of the same types."""
    record = get_import_options(step) or {}
    if not set(list_extensions(files)).issubset(record.get("extensions", ())):
        return {}
    replaced_names = set(file_options)
    if not replaced_names.isdisjoint(("layout", "axis")):
        replaced_names |= {"layout", "axis"}
    arguments = {name: value for name, value in record.get("arguments", {}).items() if name not in replaced_names}
    # A range of columns would select others if a new table has no labels.
    names = get_column_names(step)
    if "descriptors" in arguments and names and not any("," in name or name.isdecimal() for name in names):
        arguments["descriptors"] = ",".join(names)
    return cast(FileOptions, arguments)


def find_model_files(
    step: ClipTransformer, paths: InputPaths, file_options: FileOptions
) -> tuple[list[InputFile], FileReader]:
    """Return the descriptor files at or below `paths`, and a reader that gives the descriptors that `step` takes."""
    formats = load_file_formats()
    file_type = make_file_type(formats)
    check_for_unsupported_files(paths, file_type)
    files = find_files(paths, file_type)

    recorded_options = _get_recorded_options(step, files, file_options)
    options = make_import_options(formats, **(recorded_options | file_options))
    # If other columns are ignored, a table with another clip column would be taken for a single clip.
    fields: tuple[ClipField, ...] = _ANNOTATION_FIELDS if options.descriptors else ("clip", *_ANNOTATION_FIELDS)
    options = replace(
        options, optional_fields=tuple(field for field in fields if f"{field}_column" in recorded_options)
    )

    model_schema = DescriptorSchema(
        step.width_, np.dtype(np.float32), False, origin=step.origin_, column_names=get_column_names(step)
    )
    reader = make_file_reader(files, options, formats, model_schema, "the model's training clips")
    if reader.schema.n_dims:
        check_same_origin(step.origin_, reader.schema.origin, "these files")
    return files, reader
