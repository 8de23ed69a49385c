"""Decides what the time of a recording means that no row of its annotation files covers."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from dhbow.data.schema import Span
from dhbow.data.spans import list_gaps, merge_intervals
from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.options import UnannotatedTime
from dhbow.ingest.annotation_formats.records import BACKGROUND_LABEL
from dhbow.utils.formatting import format_list

_MIN_GAP_SECONDS = 1e-3  # a shorter one results from rounding

# Annotations evidently stop if there are this many, and the time after them exceeds each of the other minimums.
_MIN_SPAN_COUNT = 4
_MIN_TAIL_SECONDS = 15
_MIN_TAIL_FRACTION = 0.3  # of the recording
_MIN_TAIL_GAP_RATIO = 4  # to the longest earlier gap
_MIN_TAIL_PERIOD_RATIO = 3  # to the annotated time per span

_MAX_LISTED_RECORDINGS = 3


def find_annotation_stop(spans: Sequence[Span], duration: float) -> float | None:
    """Return the time at which `spans` stop, if the rest of the recording is too long to be a pause between them."""
    if len(spans) < _MIN_SPAN_COUNT or any(span.label is None for span in spans):
        return None
    last_end = max(span.end for span in spans)
    if duration - last_end < max(_MIN_TAIL_SECONDS, _MIN_TAIL_FRACTION * duration):
        return None
    intervals = [(0.0, 0.0), *merge_intervals(span[:2] for span in spans)]
    max_gap = max(start - end for (_, end), (start, _) in pairwise(intervals))
    min_tail = max(_MIN_TAIL_GAP_RATIO * max_gap, _MIN_TAIL_PERIOD_RATIO * last_end / len(spans))
    return last_end if duration - last_end >= min_tail else None


def make_annotation_stop_error(times_by_name: Mapping[str, tuple[float, float]]) -> InputError:
    """Return the error for recordings whose annotations stop, given that time and the duration of each."""
    examples = [f"{name!r} at {stop:.0f} s of {duration:.0f} s" for name, (stop, duration) in times_by_name.items()]
    return InputError(
        f"The timed labels stop partway through {format_list(examples, _MAX_LISTED_RECORDINGS)}. If the rest was not "
        "annotated, pass `unannotated='ignore'`, which excludes all unlisted time, or mark it with the label '?'. If "
        "nothing happens in it, pass `unannotated='background'`."
    )


def resolve_unannotated_time(spans: Iterable[Span], duration: float, unannotated: UnannotatedTime | None) -> list[Span]:
    """Return `spans` without those of explicit background, and with the unknown time that `unannotated` implies."""
    spans = list(spans)
    if unannotated == "ignore":
        gaps = list_gaps((span[:2] for span in spans), duration)
        spans += [
            Span(start, min(end, duration), None)
            for start, end in gaps
            if min(end, duration) - start > _MIN_GAP_SECONDS
        ]
    return [span for span in spans if span.label != BACKGROUND_LABEL]
