"""Discovery of input files in directories, and parsing of the groups and splits in their names."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dhbow.data.schema import ClipInfo, Label
from dhbow.errors import InputError
from dhbow.filesystem.location import Location, PathLike, as_local_path

log = logging.getLogger("dhbow")

_RAW_STREAM_EXTENSIONS = {".264", ".265", ".avc", ".h264", ".h265", ".hevc", ".mjpeg", ".mjpg"}
VIDEO_EXTENSIONS = _RAW_STREAM_EXTENSIONS | {
    ".3g2", ".3gp", ".asf", ".avi", ".divx", ".dv", ".f4v", ".flv", ".gif", ".m2t", ".m2ts", ".m2v", ".m4v", ".mj2",
    ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".qt", ".rm", ".rmvb", ".ts", ".vob", ".webm",
    ".wmv", ".y4m",
}  # fmt: skip

SPLIT_ROLES = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
}

_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
_MAX_LISTED_EXTENSIONS = 8

DOCUMENTATION_FILE = re.compile(r"(?:^|/)(?:readme|licen[cs]e)(?:\.txt)?$", re.IGNORECASE)

_UCF_CLIP_NAME = re.compile(r"(?:^|/)v_[^/]+_(?P<group>g\d\d)_c\d\d[^/]*$")

InputPaths = PathLike | Sequence[PathLike]


class InputFile(NamedTuple):
    path: Path
    info: ClipInfo


class InputFileType(NamedTuple):
    plural_name: str
    extensions: Collection[str]
    make_clip_name: Callable[[str], str | None] = str  # from a relative path; None for a file that holds no clip
    fallback_extensions: Collection[str] = ()  # among `extensions`; used only in a directory without any of the others


VIDEOS = InputFileType("videos", VIDEO_EXTENSIONS)


def get_split_role(split: object) -> str | None:
    """Return "train", "val" or "test" for any variant of those names, or None if `split` is none of them."""
    return SPLIT_ROLES.get(str(split).strip().lower())


def extract_groups(names: Sequence[str], pattern: str) -> list[Label]:
    """Return the first capture group of `pattern`, or else its entire match, in the file name of each clip."""
    try:
        compiled_pattern = re.compile(pattern)
    except re.error as error:
        raise InputError(f"`group_pattern={pattern!r}` is not a valid regular expression: {error}.") from error
    capture_index = 1 if compiled_pattern.groups else 0
    groups: list[Label] = []
    for name in names:
        file_name = unicodedata.normalize("NFC", name.rpartition("/")[2])
        match = compiled_pattern.search(file_name)
        if match is None or not match[capture_index]:
            raise InputError(f"`group_pattern={pattern!r}` finds nothing in the file name of the clip {name!r}.")
        groups.append(match[capture_index])
    return groups


def parse_ucf_group(name: str) -> str | None:
    """Return the group of a name in UCF101's style, such as "g08" for "v_YoYo_g08_c01.avi", or None."""
    match = _UCF_CLIP_NAME.search(name)
    return match["group"] if match else None


def iter_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files below `directory`, following links, but skipping hidden entries and system directories."""
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:  # a cycle of symbolic links
        return
    for entry in list(os.scandir(directory)):
        if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES:
            continue
        path = directory / entry.name
        if entry.is_dir():
            yield from iter_files(path, ancestors | {resolved_directory})
        else:
            yield path


def _resolve_path(path: Path) -> Path:
    return Path(Location.from_path(path).path)


def _list_source(
    source: PathLike, file_type: InputFileType, excluded_paths: set[Path], keeps_split_directory: bool
) -> list[tuple[str, Path]]:
    """Return the clip name and the path of each input in the file or directory `source`."""
    root = as_local_path(source).absolute()
    path_type = Location.from_path(root).get_type()
    if path_type is None:
        raise InputError(f"{os.fspath(source)} does not exist.")
    if path_type != "directory":
        return [(file_type.make_clip_name(root.name) or root.name, root)]

    base_directory = root.parent if keeps_split_directory and root.name.lower() in SPLIT_ROLES else root
    base_depth = len(base_directory.parts)
    excluded_names = {path.name for path in excluded_paths}  # resolving every path would be slow
    named_paths: list[tuple[str, Path]] = []
    fallback_paths: list[tuple[str, Path]] = []
    ignored_counts = Counter[str]()  # by extension
    for path in iter_files(root):
        if path.name in excluded_names and _resolve_path(path) in excluded_paths:
            continue
        extension = path.suffix.lower()
        if extension not in file_type.extensions:
            ignored_counts[extension or path.name] += 1
        elif name := file_type.make_clip_name("/".join(path.parts[base_depth:])):
            (fallback_paths if extension in file_type.fallback_extensions else named_paths).append((name, path))

    if named_paths:
        ignored_counts.update(path.suffix.lower() for _, path in fallback_paths)
    named_paths = named_paths or fallback_paths
    if not named_paths:
        raise InputError(
            f"{os.fspath(source)} contains no {file_type.plural_name}. Expected files with one of the extensions "
            f"{', '.join(sorted(file_type.extensions))}."
        )
    if ignored_counts:
        extensions = ", ".join(sorted(ignored_counts)[:_MAX_LISTED_EXTENSIONS])
        log.info("Ignoring files that are not %s (%s): %d", file_type.plural_name, extensions, ignored_counts.total())
    return named_paths


def find_files(
    sources: InputPaths,
    file_type: InputFileType,
    excluded_files: Sequence[Path] = (),
    *,
    keeps_split_directory: bool = False,
) -> list[InputFile]:
    """Return the files in `sources` and below its directories, sorted by clip name: the path from that directory.

    A source directory that is named like a split, such as "test", is the start of its clips' names if there are
    several sources, or with `keeps_split_directory`.
    """
    source_list = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not source_list:
        raise InputError(f"No {file_type.plural_name} were given; expected at least one file or directory.")
    excluded_paths = set(map(_resolve_path, excluded_files))
    keeps_split_directory = keeps_split_directory or len(source_list) > 1
    paths: dict[str, Path] = {}
    for source in source_list:
        for name, path in _list_source(source, file_type, excluded_paths, keeps_split_directory):
            if name not in paths:
                paths[name] = path
            elif paths[name] != path:
                raise InputError(
                    f"{paths[name]} and {path} would both be the clip {name!r}. Rename one, or pass a parent "
                    "directory in which their relative paths differ."
                )
    return [InputFile(paths[name], ClipInfo(name)) for name in sorted(paths)]
