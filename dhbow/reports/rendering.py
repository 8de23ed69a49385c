"""Renders HTML pages and SVG timelines. They load no external resources, and only the review page has a script."""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count
from typing import NamedTuple

from dhbow.data.schema import Label, Span
from dhbow.detection.metrics import DETECTION_METRICS
from dhbow.reports.class_styles import get_class_style
from dhbow.reports.schema import EvaluationReport, Timeline
from dhbow.utils.formatting import escape_control_characters, format_list

# The dimensions of the confusion matrix, in pixels.
_TARGET_MATRIX_SIZE = 900
_MIN_CELL_SIZE = 9
_MAX_CELL_SIZE = 40
_MAX_FONT_SIZE = 13
_LABEL_PADDING = 10

_CHARACTER_ASPECT_RATIO = 0.7  # an estimate of a character's width divided by the font size
_MAX_LABEL_LENGTH = 26

_MAX_AXIS_INTERVALS = 12
_SUBHOUR_AXIS_INTERVALS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)  # seconds


class _ConfusionCell(NamedTuple):
    row: int  # the index of the true class
    column: int  # the index of the predicted class
    amount: float  # clips or seconds
    row_fraction: float


class _ConfusionLayout(NamedTuple):
    """The content of a confusion matrix, and its dimensions in pixels."""

    class_names: list[str]
    axis_labels: list[str]
    cell_size: int
    font_size: int
    margin: int
    cells: list[_ConfusionCell]


def _truncate_label(label: str) -> str:
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"


def _make_confusion_layout(confusion: Sequence[tuple[int, int, float]], classes: Sequence[Label]) -> _ConfusionLayout:
    row_totals: dict[int, float] = defaultdict(float)
    for row, _, amount in confusion:
        row_totals[row] += amount
    cells = [_ConfusionCell(row, column, amount, amount / row_totals[row]) for row, column, amount in confusion]
    class_names = list(map(str, classes))
    axis_labels = [_truncate_label(name) for name in class_names]
    cell_size = min(max(_TARGET_MATRIX_SIZE // len(class_names), _MIN_CELL_SIZE), _MAX_CELL_SIZE)
    font_size = min(cell_size, _MAX_FONT_SIZE)
    margin = round(_CHARACTER_ASPECT_RATIO * font_size * max(map(len, axis_labels))) + _LABEL_PADDING
    return _ConfusionLayout(class_names, axis_labels, cell_size, font_size, margin, cells)


def _make_axis_times(duration: float) -> range:
    """Return the round times, in seconds, at which a timeline's axis is labeled."""
    intervals = chain(_SUBHOUR_AXIS_INTERVALS, count(3600, 3600))
    interval = next(interval for interval in intervals if duration / interval <= _MAX_AXIS_INTERVALS)
    return range(0, int(duration) + 1, interval)


def _assign_lanes(spans: Sequence[tuple[float, float, Label]]) -> list[list[Span]]:
    """Distribute `spans`, which are sorted by start time, over one or more lanes without overlaps."""
    lanes: list[list[Span]] = [[]]
    for span in map(Span._make, spans):
        for lane in lanes:
            if not lane or lane[-1].end <= span.start:
                lane.append(span)
                break
        else:
            lanes.append([span])
    return lanes


def _format_percentage(fraction: float | None) -> str:
    return "–" if fraction is None else f"{100 * fraction:.1f}"


def _format_time(time_seconds: float) -> str:
    total_minutes, seconds = divmod(round(time_seconds), 60)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def _escape_raw_text(value: object) -> object:
    # The exact type test excludes Markup, which is rendered output whose line breaks must remain.
    return escape_control_characters(value) if type(value) is str else value


def render_template(template_name: str, **variables: object) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("dhbow.reports", "templates"),
        autoescape=True,
        finalize=_escape_raw_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_count": "{:,}".format,
        "format_json": json.dumps,
        "format_list": format_list,
        "format_percentage": _format_percentage,
        "format_time": _format_time,
    }
    environment.globals |= {
        "assign_lanes": _assign_lanes,
        "detection_metrics": DETECTION_METRICS,
        "get_class_style": get_class_style,
        "make_axis_times": _make_axis_times,
        "make_confusion_layout": _make_confusion_layout,
    }
    return environment.get_template(template_name).render(variables)


def render_report(report: EvaluationReport) -> str:
    """Return `report` as an HTML page."""
    return render_template("report.html", report=report)


def render_timelines(timelines: Sequence[Timeline], classes: list[Label]) -> str:
    """Return an SVG image with one row for each timeline and one color for each of `classes`."""
    return render_template("timelines.svg", timelines=timelines, classes=classes)
