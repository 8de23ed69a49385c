"""Matching of the names and paths that users write to clip names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from collections.abc import Set as AbstractSet
from functools import lru_cache

import numpy as np

from dhbow.data.clip_table import ClipTable
from dhbow.ingest.discovery import VIDEO_EXTENSIONS
from dhbow.ingest.formats.selection import collect_extensions, load_file_formats, make_extension_pattern
from dhbow.registry import FILE_FORMATS
from dhbow.utils.formatting import remove_formula_escape

_IMAGE_EXTENSIONS = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".seq", ".tif", ".tiff", ".webp"}

_PATH_SEPARATOR = re.compile(r"[/\\]")

_MAX_SEARCHED_PATHS = 32

type _PathComponents = tuple[str, ...]


@lru_cache(maxsize=1)
def _compile_extension_pattern(format_names: tuple[str, ...]) -> re.Pattern[str]:
    """Compile the pattern again only if `format_names` shows that a format has been registered."""
    extensions = VIDEO_EXTENSIONS | _IMAGE_EXTENSIONS | {".eaf"} | collect_extensions(load_file_formats())
    return re.compile(make_extension_pattern(extensions, max_count=4))


def _get_extension_pattern() -> re.Pattern[str]:
    return _compile_extension_pattern(tuple(FILE_FORMATS.list_names()))


def has_file_extension(name: str) -> bool:
    """Return whether `name` ends like that of a video, an image, a descriptor file or an ELAN document."""
    return "." in name and _get_extension_pattern().search(name.casefold()) is not None


def normalize_path(name: str) -> _PathComponents:
    """Return the components of a path, ignoring letter case, Unicode form, slash direction and file extensions."""
    normalized_name = _get_extension_pattern().sub("", unicodedata.normalize("NFC", name).casefold())
    return tuple(component for component in _PATH_SEPARATOR.split(normalized_name) if component not in ("", "."))


def find_candidate_clips(clips: ClipTable, paths: AbstractSet[str]) -> np.ndarray:
    """Return a mask of `clips` that includes every match of `paths`. Indexing all names would take far longer."""
    is_exact = clips.match_values("name", paths)
    inexact_paths = paths - set(clips[is_exact].get_column("name"))
    if len(inexact_paths) > _MAX_SEARCHED_PATHS:
        return np.ones(len(clips), bool)
    # Every match has the path's last component.
    _compile_extension_pattern.cache_clear()
    all_components = (normalize_path(remove_formula_escape(path)) for path in inexact_paths)
    return is_exact | clips.search_names({"".join(components[-1:]) for components in all_components})


class NameIndex:
    """An index of clip names by their normalized paths."""

    def __init__(self, names: Iterable[str]) -> None:
        # Registering a format's name again can change its extensions without changing the cache key.
        _compile_extension_pattern.cache_clear()
        self._names = set(names)
        self._names_by_path: dict[_PathComponents, list[str]] = defaultdict(list)
        self._names_by_suffix: dict[_PathComponents, list[str]] = defaultdict(list)
        for name in sorted(self._names):
            components = normalize_path(name)
            self._names_by_path[components].append(name)
            for start in range(1, len(components)):
                self._names_by_suffix[components[start:]].append(name)

    def _look_up(self, path: str) -> list[str]:
        if path in self._names:
            return [path]
        components = normalize_path(path)
        if names := self._names_by_path.get(components) or self._names_by_suffix.get(components):
            return names
        for start in range(1, len(components)):
            if names := self._names_by_path.get(components[start:]):
                return names
        return []

    def find_matches(self, path: str) -> list[str]:
        """Return the clip names that `path` may refer to. It may have more or fewer leading directories than they."""
        return self._look_up(path) or self._look_up(remove_formula_escape(path))
