"""The steps before descriptor files are read: checks of the options, and what a sample of the files implies."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypedDict, Unpack

from dhbow.data.schema import DescriptorSchema
from dhbow.errors import InputError
from dhbow.filesystem.input_files import check_regular_file, translate_os_errors
from dhbow.filesystem.location import as_local_path
from dhbow.ingest.discovery import DOCUMENTATION_FILE, InputFile, InputFileType, InputPaths, iter_files
from dhbow.ingest.file_reader import SAMPLED_FILE_COUNT, FileReader, infer_common_schema
from dhbow.ingest.formats.array_containers import is_array_file
from dhbow.ingest.formats.arrays import ArrayFile
from dhbow.ingest.formats.base import ImportOptions, Orientation
from dhbow.ingest.formats.orientation import infer_orientation
from dhbow.ingest.formats.selection import FileFormats, collect_extensions, make_extension_pattern, select_format
from dhbow.ingest.formats.unsupported import UNSUPPORTED_EXTENSIONS, describe_unsupported_file
from dhbow.ingest.tables.reader import LOCK_FILE_PREFIX, WORKBOOK_EXTENSIONS
from dhbow.utils.sampling import select_evenly
from dhbow.utils.typing import JsonObject
from dhbow.utils.validation import check_choice, check_integer

# The directories into which the published STIP archives of HMDB51 and UCF101 unpack. They are not labels.
_ARCHIVE_DIRECTORIES = re.compile(r"^(?:(?:hmdb51_org_stips|ucf101_stip\w*)/)+", re.IGNORECASE)
_MAX_AXES = 64  # as in NumPy


class FileOptions(TypedDict, total=False):
    """The arguments of `import_files` that determine how a file is read."""

    format: str | None
    descriptors: str | None
    positions: str | None
    extent: Sequence[float] | str | None
    layout: Orientation | None
    axis: int | None
    header: bool | None
    worksheet: str | None
    clip_column: str | None
    label_column: str | None
    group_column: str | None
    split_column: str | None


def make_import_options(formats: FileFormats, /, **arguments: Unpack[FileOptions]) -> ImportOptions:
    """Validate the arguments that determine how a file is read."""
    for name in arguments.keys() - FileOptions.__optional_keys__:
        raise InputError(f"`{name}` is not an option for descriptor files.")
    extent = arguments.pop("extent", None)
    options = ImportOptions(**arguments)  # type: ignore[arg-type]  # only `extent` has another type
    check_choice(options.format, "format", [None, *formats])
    check_choice(options.layout, "layout", [None, "rows", "columns"])
    check_choice(options.header, "header", [None, True, False])
    if options.axis is not None:
        options = replace(options, axis=check_integer(options.axis, "axis", -_MAX_AXES, _MAX_AXES - 1))
        if options.layout is not None:
            raise InputError("Pass `layout` or `axis`, but not both.")
    return replace(options, extent=extent if extent is None or isinstance(extent, str) else tuple(map(float, extent)))


def make_file_type(formats: FileFormats) -> InputFileType:
    extensions = collect_extensions(formats)
    extension_pattern = re.compile(make_extension_pattern(extensions, max_count=3), re.IGNORECASE)

    def make_clip_name(relative_path: str) -> str | None:
        if DOCUMENTATION_FILE.search(relative_path) or relative_path.rpartition("/")[2].startswith(LOCK_FILE_PREFIX):
            return None
        return _ARCHIVE_DIRECTORIES.sub("", extension_pattern.sub("", relative_path))

    # A workbook beside other descriptor files is likely to hold notes or labels.
    return InputFileType("descriptor files", extensions, make_clip_name, WORKBOOK_EXTENSIONS)


def _check_directory_formats(directory: Path, file_type: InputFileType) -> None:
    unsupported_paths = []
    for path in iter_files(directory):
        extension = path.suffix.lower()
        if extension in file_type.extensions and file_type.make_clip_name(path.name):
            return
        if extension in UNSUPPORTED_EXTENSIONS and path.is_file():
            unsupported_paths.append(path)
    for extension, count in Counter(path.suffix for path in unsupported_paths).most_common(1):
        example_path = min(path for path in unsupported_paths if path.suffix == extension)
        with translate_os_errors(example_path):
            description = describe_unsupported_file(example_path)
        raise InputError(
            f"{directory} contains no descriptor files in a supported format, but {count} with the extension "
            f"{extension}, such as {example_path}: {description}"
        )


def check_for_unsupported_files(sources: InputPaths, file_type: InputFileType) -> None:
    """Raise InputError if all that a directory among `sources` holds is in a format that has to be converted."""
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        path = as_local_path(source)
        if path.suffix not in file_type.extensions and path.is_dir():
            _check_directory_formats(path, file_type)


def _uses_array_format(path: Path, options: ImportOptions, formats: FileFormats) -> bool:
    try:
        check_regular_file(path)
        with translate_os_errors(path):
            return isinstance(select_format(path, options, formats), ArrayFile)
    except InputError:
        return False  # the error is reported when the file is imported


def _sample_array_files(files: Sequence[InputFile], options: ImportOptions, formats: FileFormats) -> list[Path]:
    sample = select_evenly([path for path, _ in files if is_array_file(path)], SAMPLED_FILE_COUNT)
    # A registered format may use an array file's extension, such as .h5, with a structure of its own.
    return [path for path in sample if _uses_array_format(path, options, formats)]


def list_extensions(files: Sequence[InputFile]) -> list[str]:
    """Return the file extensions in a sample of `files`."""
    return sorted({path.suffix.lower() for path, _ in select_evenly(files, SAMPLED_FILE_COUNT)})


def _record_options(files: Sequence[InputFile], options: ImportOptions) -> JsonObject:
    """Return the `import_options` of a schema."""
    arguments = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in asdict(options).items()
        if name in FileOptions.__optional_keys__ and value is not None
    }
    if options.axis is not None:
        arguments.pop("layout", None)
    return {"extensions": list_extensions(files), "arguments": arguments}


def make_file_reader(
    files: Sequence[InputFile],
    options: ImportOptions,
    formats: FileFormats,
    target_schema: DescriptorSchema,
    target_name: str,
    *,
    origin_name: str | None = None,
    keeps_target_dtype: bool = False,
) -> FileReader:
    """Return a reader of `files`. `target_schema` is that of the store or model called `target_name`, or empty."""
    if options.layout is None and options.axis is None:
        options = infer_orientation(_sample_array_files(files, options, formats), options, target_schema.n_dims)
    schema, files_name_clips = infer_common_schema(files, options, formats, target_schema.n_dims)
    if options.extent is not None and options.positions is None and schema.n_dims and not schema.has_positions:
        raise InputError("`extent` scales the positions, so it has no effect without `positions`.")
    schema = replace(schema, import_options=_record_options(files, options))
    origin_name = origin_name or (target_schema.origin or {}).get("name")
    if target_schema.n_dims and keeps_target_dtype:
        schema = replace(schema, dtype=target_schema.dtype)
    if target_schema.column_names is None or target_schema.n_dims != schema.n_dims:
        return FileReader(options, formats, schema, origin_name, files_name_clips)
    schema = replace(schema, column_names=target_schema.column_names)
    return FileReader(options, formats, schema, origin_name, files_name_clips, target_name)
