"""The options that determine how annotation files are read."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from fnmatch import fnmatchcase
from typing import Literal, get_args

from dhbow.errors import InputError
from dhbow.filesystem.location import PathLike
from dhbow.utils.formatting import format_list
from dhbow.utils.validation import check_choice, check_real

AnnotationFormat = Literal["table", "elan", "frame-labels"]
TimeUnit = Literal["seconds", "milliseconds", "minutes", "frames", "m:ss"]
UnannotatedTime = Literal["background", "ignore"]
ColumnField = Literal["video", "label", "group", "split", "start", "end", "duration", "time", "status", "subject"]

type ColumnMapping = Mapping[str, str | int | None]

_SELECTION_OPTIONS = ("ignore_columns", "sheets", "tiers", "subjects", "background", "unknown")

_MAX_POINT_SECONDS = 3600
_MIN_RATE = 1e-4
_MAX_RATE = 100_000
_MAX_LISTED_NAMES = 20


@dataclass(frozen=True)
class AnnotationFile:
    """An annotation file, with the options that an unusual or ambiguous one needs.

    Pass it as the `manifest` of `extract`, `import_files` or `relabel`. A plain path suffices for most files: if one
    needs an option, the error names it. An option that has no effect on the file is an error too.

    Parameters
    ----------
    path : path-like or sequence of path-like
        One or more files, or directories with a file for each video.
    annotation_format : {"table", "elan", "frame-labels"}, default=None
        Layout of a text file or workbook. By default, it is recognized from the content.
    ignore_columns : sequence of str, default=()
        Columns to ignore, by name or by a pattern. A column without a name is given by its 0-based index.
    sheets : sequence of str, default=()
        Sheets of a workbook to read, by name or by a pattern such as "*". By default, the only one with annotations.
    tiers : sequence of str, default=()
        ELAN tiers whose annotations are labels, by name or by a pattern.
    subjects : sequence of str, default=()
        Subjects whose timed labels are kept, by name or by a pattern. By default, all are.
    background : sequence of str, default=()
        Timed labels that denote background, and are therefore not classes. "(background)" always does.
    unknown : sequence of str, default=()
        Timed labels that denote unknown time, which is neither trained on nor scored. "?" always does.
    unannotated : {"background", "ignore"}, default=None
        Whether the time that no row covers is background or unknown. By default it is background, but a recording
        whose labels evidently stop partway is an error.
    time_unit : {"seconds", "milliseconds", "minutes", "frames", "m:ss"}, default=None
        Unit of the times, if their column names state none. The default is seconds. "m:ss" reads 04:10:00, which a
        spreadsheet makes of 4:10, as minutes and seconds.
    first_frame : {0, 1}, default=None
        Number of a video's first frame. The default is 0.
    annotation_rate : float, default=None
        Frames per second in which the file counts. The default is each video's own rate.
    point_duration : float, default=None
        Length in seconds of the timed label that is centered on a point event, or 0 to skip point events. The default
        is 1.
    name_pattern : str, default=None
        Regular expression that finds the common part of a clip's name and the annotation's name for it: the first
        capture group, or the entire match. All clips that have the same part get the same annotations.
    skip_unmatched : bool, default=False
        Whether to skip the annotations of videos that are not among the clips, instead of raising an error.

    See Also
    --------
    relabel : Apply an annotation file to a store.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> import numpy as np
    >>> import dhbow
    >>> clips = dhbow.Collection.from_arrays([np.ones((2, 4))], names=["day1_left.avi"], durations=[60])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = clips.save(Path(directory, "clips.zarr"))
    ...     _ = Path(directory, "day1.txt").write_text("51 200 groom")
    ...     manifest = dhbow.AnnotationFile(
    ...         Path(directory, "day1.txt"),
    ...         time_unit="frames",
    ...         first_frame=1,
    ...         annotation_rate=25,
    ...         name_pattern="(.*)_left",
    ...     )
    ...     dhbow.relabel(Path(directory, "clips.zarr"), manifest).spans
    [(Span(start=2.0, end=8.0, label='groom'),)]
    """

    path: PathLike | Sequence[PathLike]
    _: KW_ONLY
    annotation_format: AnnotationFormat | None = None
    ignore_columns: Sequence[str] = ()
    sheets: Sequence[str] = ()
    tiers: Sequence[str] = ()
    subjects: Sequence[str] = ()
    background: Sequence[str] = ()
    unknown: Sequence[str] = ()
    unannotated: UnannotatedTime | None = None
    time_unit: TimeUnit | None = None
    first_frame: int | None = None
    annotation_rate: float | None = None
    point_duration: float | None = None
    name_pattern: str | None = None
    skip_unmatched: bool = False

    def __post_init__(self) -> None:
        check_choice(self.annotation_format, "annotation_format", (None, *get_args(AnnotationFormat)))
        check_choice(self.time_unit, "time_unit", (None, *get_args(TimeUnit)))
        check_choice(self.unannotated, "unannotated", (None, *get_args(UnannotatedTime)))
        check_choice(self.first_frame, "first_frame", (None, 0, 1))
        if self.annotation_rate is not None:
            check_real(self.annotation_rate, "annotation_rate", _MIN_RATE, _MAX_RATE)
        if self.point_duration is not None:
            check_real(self.point_duration, "point_duration", 0, _MAX_POINT_SECONDS)
        for name in _SELECTION_OPTIONS:
            values = getattr(self, name)
            object.__setattr__(self, name, (values,) if isinstance(values, str) else tuple(map(str, values)))
        try:
            re.compile(self.name_pattern or "")
        except re.error as error:
            message = f"`name_pattern={self.name_pattern!r}` is not a valid regular expression: {error}."
            raise InputError(message) from error

    @property
    def paths(self) -> list[PathLike]:
        """The files and directories of `path`, as a list."""
        return [self.path] if isinstance(self.path, str | os.PathLike) else list(self.path)


def matches_selection(name: str, patterns: Sequence[str]) -> bool:
    """Return whether `name` is one of `patterns` or matches one, ignoring letter case."""
    return any(name == pattern or fnmatchcase(name.casefold(), pattern.casefold()) for pattern in patterns)


def format_names(names: Sequence[str]) -> str:
    return format_list(list(map(repr, names)), _MAX_LISTED_NAMES) or "none"


@dataclass
class ReadingContext:
    """The options of one job, and a record of those that took effect in any of its files."""

    options: AnnotationFile
    columns: ColumnMapping
    is_file_per_video: bool = False  # whether the files come from a directory
    used_options: set[str] = field(default_factory=set)
    # The names that each option which selects by name could have chosen, in any file.
    selectable_names: dict[str, dict[str, None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key in self.columns:
            if key not in get_args(ColumnField):
                raise InputError(
                    f"`columns` has the key {key!r}; expected one of {format_names(get_args(ColumnField))}."
                )

    def is_switched_off(self, column_field: ColumnField) -> bool:
        return self.columns.get(column_field, "?") in (None, "")

    def select_names(self, option_name: str, names: Sequence[str]) -> list[str]:
        """Return those of `names` that the option selects."""
        self.selectable_names.setdefault(option_name, {}).update(dict.fromkeys(names))
        return [name for name in names if matches_selection(name, getattr(self.options, option_name))]

    def check_selections(self) -> None:
        """Raise InputError for a name that selects nothing in any file, which is likely to be misspelled."""
        for option_name in _SELECTION_OPTIONS:
            names = list(self.selectable_names.get(option_name, ()))
            for pattern in getattr(self.options, option_name):
                if not any(matches_selection(name, [pattern]) for name in names):
                    raise InputError(
                        f"`{option_name}={pattern!r}` matches nothing in the annotations. The possible values are "
                        f"{format_names(names)}."
                    )

    def check_options_used(self) -> None:
        subjects_by_option = {
            "annotation_format": "text files and workbooks",
            "time_unit": "columns of times",
            "first_frame": "frame numbers",
            "annotation_rate": "frame numbers",
            "point_duration": "point events",
            "unannotated": "timed labels",
        }
        for option_name, subject in subjects_by_option.items():
            if getattr(self.options, option_name) is not None and option_name not in self.used_options:
                raise InputError(f"`{option_name}` has no effect, because it applies to {subject}, and there are none.")
        if self.columns and "columns" not in self.used_options:
            raise InputError("`columns` has no effect, because the format of the annotations determines their fields.")
