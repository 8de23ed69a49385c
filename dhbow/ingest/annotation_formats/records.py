"""The content of an annotation file, independent of its format."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from dhbow.errors import InputError
from dhbow.utils.formatting import format_list

type RecordPosition = int | str | None  # a line number, a phrase such as "annotation a7", or None for the entire file
type AnnotatedField = Literal["labels", "spans", "group", "split"]  # of `ClipInfo`

# Timed labels that are not classes.
BACKGROUND_LABEL = "(background)"
UNKNOWN_LABEL = "?"

_MAX_LISTED_MESSAGES = 200
_MAX_LISTED_POSITIONS = 30
_MAX_LISTED_FILES = 3


class Playlist(NamedTuple):
    """Videos that were played in succession, with times that count from the start of the first."""

    names: tuple[str, ...]
    durations: tuple[float, ...] | None = None  # in seconds, if the file states them
    total_duration: float | None = None  # likewise; it reveals a video that is missing from `names`
    is_complete: bool = True  # False if `names` has only the videos that have events


class AnnotationRecord(NamedTuple):
    """One statement about a video. In a file of timed labels, a record without times only lists its video."""

    position: RecordPosition
    name: str
    labels: tuple[str, ...] = ()
    start: float | None = None
    end: float | None = None  # exclusive; equal to `start` for a point event
    group: str | None = None
    split: str | None = None
    subject: str | None = None
    playlist: Playlist | None = None

    def remove_event(self) -> AnnotationRecord:
        return self._replace(labels=(), start=None, end=None, subject=None)


class AnnotationProblem(NamedTuple):
    source: str
    position: RecordPosition
    message: str


@dataclass(eq=False)
class ParsedAnnotations:
    """The records of one file or sheet. Invalid records are kept as `problems`, to be reported together."""

    source: str  # the path, and the sheet if there is one
    fields: set[AnnotatedField] = field(default_factory=set)
    records: list[AnnotationRecord] = field(default_factory=list)
    problems: list[AnnotationProblem] = field(default_factory=list)
    layout_description: str = ""  # shown below the problems, which a misread column may have caused
    delimiter: str | None = None  # of a text file
    counts_frames: bool = False  # whether the times are 0-based frame numbers instead of seconds
    frame_counts: dict[str, int] = field(default_factory=dict)  # of the videos that have a label for each frame
    has_literal_labels: bool = False  # whether a label cell is never a list or a missing value
    uses_player_clock: bool = False  # whether time 0 is the start of playback, which may precede the first frame
    lists_trimmed_clips: bool = (
        False  # whether the format's times normally refer to the videos that clips were cut from
    )
    alternative_names: dict[str, tuple[str, ...]] = field(default_factory=dict)  # tried in order after a record's name
    is_exhaustive: bool = False  # whether the file is known to list every event of its videos
    unannotated_names: set[str] = field(default_factory=set)  # of videos whose timed labels are withheld

    @property
    def is_timed(self) -> bool:
        return "spans" in self.fields

    def list_distinct_values(self, field_name: str) -> list[Any]:
        """Return the distinct values of a field of `AnnotationRecord`, in order."""
        return list(dict.fromkeys(map(itemgetter(AnnotationRecord._fields.index(field_name)), self.records)))

    def add_problem(self, position: RecordPosition, message: str) -> None:
        self.problems.append(AnnotationProblem(self.source, position, message))


def _format_location(source: str, positions: list[RecordPosition]) -> str:
    line_numbers = sorted({position for position in positions if isinstance(position, int)})
    phrases = list(dict.fromkeys(position for position in positions if isinstance(position, str)))
    parts = [source]
    if line_numbers:
        noun = "line" if len(line_numbers) == 1 else "lines"
        parts.append(f"{noun} {format_list(line_numbers, _MAX_LISTED_POSITIONS)}")
    if phrases:
        parts.append(format_list(phrases, _MAX_LISTED_POSITIONS))
    return ", ".join(parts)


def make_problems_error(problems: Iterable[AnnotationProblem], notes: Iterable[str] = ()) -> InputError:
    """Return an error with one line for each distinct message, in file order, followed by the distinct `notes`."""
    positions_by_message: dict[str, dict[str, list[RecordPosition]]] = defaultdict(lambda: defaultdict(list))
    for source, position, message in sorted(
        problems, key=lambda problem: (problem.source, problem.position if isinstance(problem.position, int) else 0)
    ):
        positions_by_message[message][source].append(position)
    lines = []
    for message, positions_by_source in list(positions_by_message.items())[:_MAX_LISTED_MESSAGES]:
        locations = [_format_location(source, positions) for source, positions in positions_by_source.items()]
        lines.append(f"{format_list(locations, _MAX_LISTED_FILES)}: {message}")
    n_messages = len(positions_by_message)
    if n_messages > len(lines):
        lines.append(f"and {n_messages - len(lines)} more")
    if n_messages > 1:
        lines = [f"The annotations have {n_messages} errors:", *(f"  {line}" for line in lines)]
    return InputError("\n".join([*lines, *dict.fromkeys(filter(None, notes))]))
