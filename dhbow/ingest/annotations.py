"""Assignment of the annotation files' labels, groups and splits, and of a pattern's groups, to clips."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dhbow.data.clip_table import ClipTable
from dhbow.data.schema import ClipInfo
from dhbow.errors import InputError
from dhbow.filesystem.location import PathLike
from dhbow.ingest.annotation_formats.options import AnnotationFile, ColumnMapping, ReadingContext
from dhbow.ingest.annotation_formats.records import ParsedAnnotations, make_problems_error
from dhbow.ingest.annotation_formats.subjects import find_subject_groups
from dhbow.ingest.annotation_matching import ClipMatcher, list_name_variants, list_video_names
from dhbow.ingest.annotation_merging import ClipAnnotations, RecordMerger
from dhbow.ingest.discovery import extract_groups
from dhbow.ingest.label_variants import merge_variants
from dhbow.ingest.name_matching import find_candidate_clips
from dhbow.ingest.timed_labels import DEFAULT_POINT_SECONDS
from dhbow.utils.runtime import suspend_gc

log = logging.getLogger("dhbow")

type ManifestLike = PathLike | AnnotationFile


class AnnotationChanges(NamedTuple):
    stored_infos: dict[int, ClipInfo]  # of the stored clips that a record names, by index
    new_infos: list[ClipInfo]
    warnings: list[str]

    def log_warnings(self) -> None:
        for message in self.warnings:
            log.warning("%s", message)


class Annotations:
    """The annotation files and the group pattern of a job. Both are optional.

    The constructor raises InputError for a file that it cannot interpret. `apply` reports all invalid rows at once.
    """

    def __init__(
        self,
        manifest: ManifestLike | None = None,
        group_pattern: str | None = None,
        columns: ColumnMapping | None = None,
    ) -> None:
        self._options = manifest if isinstance(manifest, AnnotationFile) else AnnotationFile(manifest or ())
        self._group_pattern = group_pattern
        self._files: list[ParsedAnnotations] = []
        self._subject_groups: dict[str, str] = {}
        self.paths: list[Path] = []
        if manifest is not None:
            self._read_files(ReadingContext(self._options, columns or {}))
        elif columns:
            raise InputError("`columns` names the columns of an annotation file, so it requires `manifest`.")
        if group_pattern:
            extract_groups([], group_pattern)  # reports an invalid pattern before any file is read
            if "group" in self.fields:
                raise InputError(
                    "`group_pattern` has no effect, because the annotation file has a group column. To ignore that "
                    "column, pass `columns={'group': None}`."
                )

    @suspend_gc()
    def _read_files(self, context: ReadingContext) -> None:
        # Deferred, because the readers take about 40 ms to import, and most jobs have no annotation file.
        from dhbow.ingest.annotation_formats.reader import read_annotation_files

        self._files, self.paths = read_annotation_files(context)
        n_points = sum(
            record.start is not None and record.start == record.end
            for parsed in self._files
            for record in parsed.records
        )
        if n_points:
            context.used_options.add("point_duration")
            if self._options.point_duration is None:
                log.warning(
                    "Point events, each of which labels %g s: %d. `point_duration` sets that length.",
                    DEFAULT_POINT_SECONDS,
                    n_points,
                )
            elif self._options.point_duration == 0:
                log.warning("Skipped point events: %d", n_points)
        context.check_options_used()
        if not ("group" in self.fields or self._group_pattern or context.is_switched_off("group")):
            self._subject_groups = find_subject_groups(self._files)

    @property
    def fields(self) -> set[str]:
        """The fields of ClipInfo that the annotation files set. Clip labels and timed labels replace each other."""
        fields: set[str] = {field for parsed in self._files for field in parsed.fields}
        if self._subject_groups:
            fields.add("group")
        return fields | {"spans"} if "labels" in fields else fields

    @property
    def is_timed(self) -> bool:
        return any(parsed.is_timed for parsed in self._files)

    def check_rows(self) -> None:
        """Raise InputError for the rows that are invalid whatever the clips are."""
        if invalid_files := [parsed for parsed in self._files if parsed.problems]:
            problems = (problem for parsed in invalid_files for problem in parsed.problems)
            raise make_problems_error(problems, [invalid_files[0].layout_description])

    def _find_candidates(self, stored_clips: ClipTable, aliases: Mapping[str, str]) -> np.ndarray:
        """Return the indices of the stored clips that a record may name, and of one to show in an error."""
        if not self._files:
            return np.empty(0, np.int64)
        if self._options.name_pattern:
            return np.arange(len(stored_clips))
        names = {
            variant
            for parsed in self._files
            for name in list_video_names(parsed)
            for variant in list_name_variants(parsed, name)
        }
        is_candidate = find_candidate_clips(stored_clips, names)
        is_candidate |= stored_clips.match_values("name", set(aliases.values()))
        is_candidate[:1] = True
        return np.flatnonzero(is_candidate)

    def apply_group_pattern(self, infos: Sequence[ClipInfo]) -> list[ClipInfo]:
        if not self._group_pattern:
            return list(infos)
        groups = extract_groups([info.name for info in infos], self._group_pattern)
        return [info._replace(group=group) for info, group in zip(infos, groups, strict=True)]

    def _annotate_clips(
        self, infos: Sequence[ClipInfo], annotations_by_clip: Mapping[str, ClipAnnotations]
    ) -> list[ClipInfo]:
        fields = self.fields
        annotated_infos = []
        for info in infos:
            annotations = annotations_by_clip.get(info.name)
            is_listed = annotations is not None
            annotations = annotations or ClipAnnotations()
            if "labels" in fields:
                spans = None if annotations.spans is None else tuple(annotations.spans)
                info = info._replace(labels=tuple(annotations.labels), spans=spans)
            if "group" in fields:
                info = info._replace(group=annotations.values.get("group"))
            if "split" in fields and is_listed:
                info = info._replace(split=annotations.values.get("split"))
            annotated_infos.append(info)
        return annotated_infos

    @suspend_gc()  # saves about 40% of the CPU time for 100,000 annotated clips
    def apply(
        self, stored_clips: ClipTable, new_infos: Sequence[ClipInfo], aliases: Mapping[str, str] | None = None
    ) -> AnnotationChanges:
        """Annotate the stored and the new clips.

        A stored clip changes only if a record names it, possibly by a key of `aliases`. A new clip without a record
        loses the annotated fields that its path gave it, except its split: a test clip must remain one.
        """
        infos = self.apply_group_pattern(new_infos)
        changed_indices = []
        warnings = []
        if self._files:
            candidate_indices = self._find_candidates(stored_clips, aliases or {})
            candidates = dict(
                zip(candidate_indices.tolist(), stored_clips[candidate_indices].make_infos(), strict=True)
            )
            matcher = ClipMatcher([*candidates.values(), *infos], aliases or {}, self._options.name_pattern)
            merger = RecordMerger(matcher, self._options, self._subject_groups)
            for parsed in self._files:
                merger.add_file(parsed)
            merger.finish()
            warnings = merger.warnings
            if omitted_names := [info.name for info in infos if info.name not in merger.annotations_by_clip]:
                warnings.append(
                    "Clips that the annotation file does not list, and that therefore lack its annotations: "
                    f"{len(omitted_names)}, such as {omitted_names[0]!r}"
                )
            changed_indices = [index for index, info in candidates.items() if info.name in merger.annotations_by_clip]
            infos = self._annotate_clips(
                [*map(candidates.__getitem__, changed_indices), *infos], merger.annotations_by_clip
            )
        unchanged_clips = stored_clips
        if changed_indices:
            unchanged_clips = stored_clips[np.delete(np.arange(len(stored_clips)), changed_indices)]
        infos = merge_variants(infos, unchanged_clips)
        stored_infos = dict(zip(changed_indices, infos, strict=False))
        return AnnotationChanges(stored_infos, infos[len(changed_indices) :], warnings)
