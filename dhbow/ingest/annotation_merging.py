"""Merging of the records of annotation files into the fields of each clip."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain

from dhbow.data.schema import ClipInfo, Label, Span
from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.options import AnnotationFile
from dhbow.ingest.annotation_formats.records import (
    BACKGROUND_LABEL,
    AnnotationProblem,
    AnnotationRecord,
    ParsedAnnotations,
    make_problems_error,
)
from dhbow.ingest.annotation_matching import ClipMatcher, list_name_variants
from dhbow.ingest.label_variants import fold_label_case
from dhbow.ingest.name_matching import normalize_path
from dhbow.ingest.timed_labels import SpanConverter, split_playlists
from dhbow.ingest.unannotated_time import find_annotation_stop, make_annotation_stop_error, resolve_unannotated_time

type _ClipRecords = list[tuple[list[AnnotationRecord], ClipInfo]]

_RANGE_HINT = (
    "If the times have another unit, pass `time_unit`. If the clips are already trimmed to them, pass "
    "`columns={'start': None, 'end': None}`."
)


@dataclass
class ClipAnnotations:
    """What the records of all files state about one clip."""

    labels: dict[Label, None] = field(default_factory=dict)
    spans: dict[Span, None] | None = None
    values: dict[str, str] = field(default_factory=dict)  # of "group" and "split"
    duration: float = 0.0  # of a clip with `spans`, if it is known
    is_exhaustive: bool = False


class RecordMerger:
    """Collects the annotations of each clip in `annotations_by_clip`, and every problem, from one file at a time."""

    def __init__(self, matcher: ClipMatcher, options: AnnotationFile, subject_groups: Mapping[str, str]) -> None:
        self._matcher = matcher
        self._options = options
        self._subject_groups = subject_groups
        self._problems: list[AnnotationProblem] = []
        self._notes: list[str] = []
        self._first_paths: dict[str, str] = {}  # by clip name
        self._skipped_names: list[str] = []
        self.annotations_by_clip: dict[str, ClipAnnotations] = defaultdict(ClipAnnotations)
        self.warnings: list[str] = []

    def _add_problem(self, parsed: ParsedAnnotations, records: Sequence[AnnotationRecord], message: str) -> None:
        self._problems += [AnnotationProblem(parsed.source, record.position, message) for record in records]

    def _check_same_directory(self, path: str, clip_name: str) -> None:
        """Raise InputError if the records of one clip have different directories, and so may mean different files."""
        first_path = self._first_paths.setdefault(clip_name, path)
        if path != first_path and normalize_path(path)[:-1] != normalize_path(first_path)[:-1]:
            raise InputError(
                f"{path!r} and {first_path!r} both match the clip {clip_name!r}. Use one path for each clip."
            )

    def _match_records(self, parsed: ParsedAnnotations) -> _ClipRecords:
        """Return each clip that the file names, with its records."""

        @cache
        def find_clip(name: str) -> ClipInfo | None:
            return next(iter(self._matcher.find_clips(list_name_variants(parsed, name))), None)

        records_by_name = defaultdict(list)
        for record in split_playlists(parsed, find_clip, self._problems):
            records_by_name[record.name].append(record)
        records_by_name.pop("", None)  # the reader has reported these
        clips = []
        for name, records in records_by_name.items():
            try:
                infos = self._matcher.find_clips(list_name_variants(parsed, name))
                for info in infos:
                    self._check_same_directory(name, info.name)
                    clips.append((records, info))
            except InputError as error:
                self._add_problem(parsed, records, str(error))
                continue
            if not infos and self._options.skip_unmatched:
                self._skipped_names.append(name)
            elif not infos:
                self._add_problem(parsed, records, f"{name!r} is not among the clips.")
                self._notes.append(self._matcher.describe_clips())
        return clips

    def _merge_values(self, parsed: ParsedAnnotations, records: Sequence[AnnotationRecord], clip_name: str) -> None:
        """Set the group and the split of a clip. Some of its records may omit one, but none may contradict it."""
        values = self.annotations_by_clip[clip_name].values
        if group := self._subject_groups.get(records[0].name):
            values.setdefault("group", group)
        for field_name in sorted(parsed.fields & {"group", "split"}):
            for record in records:
                value = getattr(record, field_name)
                first_value = value and values.setdefault(field_name, value)
                if value != first_value and fold_label_case(value) != fold_label_case(first_value):
                    message = (
                        f"The {field_name} of {record.name!r} is {value!r}, but {first_value!r} in an earlier row."
                    )
                    self._add_problem(parsed, [record], message)

    def add_file(self, parsed: ParsedAnnotations) -> None:
        n_previous_problems = len(self._problems)
        self._problems += parsed.problems
        clips = self._match_records(parsed)
        converter = SpanConverter(parsed, self._options, self._problems)
        is_timed = parsed.is_timed
        if is_timed and clips and converter.are_clips_trimmed(clips):
            is_timed = False
            self.warnings.append(
                f"The clips are already trimmed to the times in {parsed.source}, so its labels apply to entire clips."
            )
        for records, info in clips:
            annotations = self.annotations_by_clip[info.name]
            self._merge_values(parsed, records, info.name)
            if not is_timed:
                annotations.labels |= dict.fromkeys(chain.from_iterable(record.labels for record in records))
                annotations.labels.pop(BACKGROUND_LABEL, None)
            elif records[0].name not in parsed.unannotated_names:
                annotations.spans = (annotations.spans or {}) | dict.fromkeys(converter.convert(records, info))
                annotations.duration = info.duration or 0.0
                annotations.is_exhaustive |= parsed.is_exhaustive
        if converter.has_times_out_of_range and not parsed.uses_player_clock and not parsed.frame_counts:
            self._notes.append(_RANGE_HINT)
        if len(self._problems) > n_previous_problems == 0:
            self._notes.append(parsed.layout_description)

    def _resolve_unannotated_time(self) -> None:
        unannotated = self._options.unannotated
        stop_times = {}
        unknown_names = []
        for name, annotations in self.annotations_by_clip.items():
            if annotations.spans is None:
                continue
            spans = list(annotations.spans)
            if unannotated is None and not annotations.is_exhaustive:
                stop_time = find_annotation_stop(spans, annotations.duration)
                if stop_time is not None:
                    stop_times[name] = (stop_time, annotations.duration)
            elif unannotated == "ignore" and not spans:
                unknown_names.append(name)
            annotations.spans = dict.fromkeys(resolve_unannotated_time(spans, annotations.duration, unannotated))
        if stop_times:
            raise make_annotation_stop_error(stop_times)
        if unknown_names:
            self.warnings.append(
                f"Recordings that are listed without any time, and are therefore unknown throughout: "
                f"{len(unknown_names)}, such as {unknown_names[0]!r}. The label {BACKGROUND_LABEL!r} marks background."
            )

    def finish(self) -> None:
        """Raise InputError with all problems, if there are any. Otherwise, complete each clip's timed labels."""
        if self._problems:
            raise make_problems_error(self._problems, self._notes)
        self._resolve_unannotated_time()
        if self._skipped_names:
            example = self._skipped_names[0]
            if not self.annotations_by_clip:
                raise InputError(
                    f"No annotated video, such as {example!r}, is among the clips. {self._matcher.describe_clips()}"
                )
            self.warnings.append(
                f"Annotated videos that are not among the clips: {len(self._skipped_names)}, such as {example!r}"
            )
