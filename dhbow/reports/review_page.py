"""The page on which a user reviews and corrects detected segments. Its script is in templates/review.js."""

import base64
import hashlib
import math
from collections.abc import Sequence
from importlib.resources import files

import numpy as np

from dhbow.data.schema import Label
from dhbow.detection.results import ClassProbabilities, Recording
from dhbow.ingest.annotation_formats.detections import REVIEWED_LABEL_COLUMN
from dhbow.ingest.annotation_formats.records import BACKGROUND_LABEL, UNKNOWN_LABEL
from dhbow.reports.class_styles import get_class_style
from dhbow.reports.rendering import render_template
from dhbow.reports.review_videos import VideoLink
from dhbow.utils.formatting import escape_control_characters, format_csv
from dhbow.utils.typing import JsonObject

_MAX_CURVE_VALUES = 2**23  # of all recordings and classes; more are averaged over longer periods
_LEVELS = 255  # of a probability, which is stored as a byte
_MAX_BACKGROUND_PROBABILITY = 1e-3  # of a model whose classes cover all time


def _format_csv_cell(value: object) -> str:
    return format_csv([str(value)], []).removesuffix("\n")


def _encode_curves(probabilities: ClassProbabilities, classes: Sequence[Label], pooling: int) -> JsonObject:
    """Return each class's probabilities in turn as bytes, averaged over `pooling` consecutive times."""
    values = np.zeros((len(classes), len(probabilities.values)), np.float32)
    for label, column in zip(probabilities.classes, probabilities.values.T, strict=True):
        values[classes.index(label)] = column
    starts = np.arange(0, values.shape[1], pooling)
    means = np.add.reduceat(values, starts, axis=1) / np.diff(starts, append=values.shape[1])
    return {
        "start": (pooling - 1) / 2 * probabilities.hop,
        "period": pooling * probabilities.hop,
        "levels": base64.b64encode(np.rint(means * _LEVELS).astype(np.uint8).tobytes()).decode(),
    }


def _has_background(recording: Recording) -> bool:
    """Return whether the model that gave `recording` has a background class."""
    if recording.probabilities is None:
        return True
    return bool(recording.probabilities.values.sum(axis=1).min() < 1 - _MAX_BACKGROUND_PROBABILITY)


def render_review_page(
    recordings: Sequence[Recording], classes: Sequence[Label], links: Sequence[VideoLink | None]
) -> str:
    """Return the page. `links` has the video of each recording, if there is one."""
    tables = [recording.probabilities for recording in recordings if recording.probabilities is not None]
    detected_labels = (segment.label for recording in recordings for segment in recording.segments)
    classes = list(dict.fromkeys([*classes, *detected_labels, *(label for table in tables for label in table.classes)]))
    pooling = max(math.ceil(len(classes) * sum(len(table.values) for table in tables) / _MAX_CURVE_VALUES), 1)
    data = {
        "labelColumn": REVIEWED_LABEL_COLUMN,
        "backgroundLabel": BACKGROUND_LABEL,
        "unknownLabel": UNKNOWN_LABEL,
        "hasBackground": any(map(_has_background, recordings)),
        "classes": [
            {"name": escape_control_characters(str(label)), "cell": _format_csv_cell(label)}
            | get_class_style(index)._asdict()
            for index, label in enumerate(classes)
        ],
        "recordings": [
            {
                "name": escape_control_characters(recording.video),
                "cell": _format_csv_cell(recording.video),
                "duration": recording.duration,
                "url": link and link.url,
                "clockOffset": link.clock_offset if link else recording.clock_offset,
                "fileClockOffset": recording.clock_offset,
                "segments": [
                    [start, end, classes.index(label), score] for start, end, label, score in recording.segments
                ],
                "curves": recording.probabilities and _encode_curves(recording.probabilities, classes, pooling),
            }
            for recording, link in zip(recordings, links, strict=True)
        ],
    }
    script = (files("dhbow.reports") / "templates/review.js").read_text("utf-8")
    return render_template(
        "review.html",
        data=data,
        # The browser keeps the corrections under this key, so that they do not apply to other detections.
        storage_key=hashlib.sha256(repr([classes, *(recording[:3] for recording in recordings)]).encode()).hexdigest(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
