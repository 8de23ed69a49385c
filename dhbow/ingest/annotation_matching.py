"""Matching of the video names in annotation files to clips."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from dhbow.data.schema import ClipInfo
from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.records import ParsedAnnotations
from dhbow.ingest.label_variants import normalize_label
from dhbow.ingest.name_matching import NameIndex


def list_name_variants(parsed: ParsedAnnotations, name: str) -> list[str]:
    """Return the names to try for a record's video, in order. The last lacks any invisible characters."""
    return [name, *parsed.alternative_names.get(name, ()), normalize_label(name)]


def list_video_names(parsed: ParsedAnnotations) -> set[str]:
    playlists = filter(None, parsed.list_distinct_values("playlist"))
    return set(parsed.list_distinct_values("name")).union(*(playlist.names for playlist in playlists))


class ClipMatcher:
    """Finds the clips that a name refers to. `aliases` maps further names to those of `infos`."""

    def __init__(self, infos: Iterable[ClipInfo], aliases: Mapping[str, str], name_pattern: str | None) -> None:
        self._pattern = re.compile(name_pattern) if name_pattern else None
        self._infos_by_name = {info.name: info for info in infos}
        self._names_by_key: dict[str, set[str]] = defaultdict(set)
        for name in [*self._infos_by_name, *aliases]:
            self._names_by_key[self._make_key(name)].add(aliases.get(name, name))
        self._index = NameIndex(self._names_by_key)

    def _make_key(self, name: str) -> str:
        match = self._pattern.search(name) if self._pattern else None
        return (match and match[1 if match.re.groups else 0]) or name

    def find_clips(self, name_variants: Sequence[str]) -> list[ClipInfo]:
        """Return the clips of the first variant that has any. Only `name_pattern` can make them several."""
        for name in name_variants:
            keys = self._index.find_matches(self._make_key(name)) if name else []
            clip_names = sorted({clip_name for key in keys for clip_name in self._names_by_key[key]})
            if len({frozenset(self._names_by_key[key]) for key in keys}) > 1:
                raise InputError(f"{name!r} could be {clip_names[0]!r} or {clip_names[1]!r}. Use its full path.")
            if clip_names:
                return [self._infos_by_name[clip_name] for clip_name in clip_names]
        return []

    def describe_clips(self) -> str:
        """Return a note for the error about names that match no clip."""
        examples = f"The clips have names such as {next(iter(self._infos_by_name))!r}. " if self._infos_by_name else ""
        return (
            f"{examples}If the annotations use only a part of each name, pass a regular expression for that part as "
            "`name_pattern`. To skip the videos that are not among the clips, pass `skip_unmatched=True`."
        )
