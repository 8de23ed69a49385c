"""Detected segments as files that the annotation tools ELAN and BORIS open. Their times are on a player's clock."""

import json
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from dhbow.data.schema import Label
from dhbow.detection.results import Recording, Segment
from dhbow.utils.formatting import escape_control_characters
from dhbow.utils.typing import JsonObject

_DATE = "2000-01-01T00:00:00"  # both formats require one, and a constant keeps the output reproducible
_LINGUISTIC_TYPE = "detections"
_BORIS_FORMAT_VERSION = "7.0"
_BORIS_PLAYER_COUNT = 8


def _format_label(label: Label) -> str:
    return escape_control_characters(str(label))


def _get_milliseconds(recording: Recording, segment: Segment) -> tuple[int, int]:
    return round(1000 * (segment.start + recording.clock_offset)), round(1000 * (segment.end + recording.clock_offset))


def format_elan_document(recording: Recording, classes: Sequence[Label]) -> str:
    """Return an .eaf document with a tier for each class, because the annotations of one tier cannot overlap."""
    root = Element("ANNOTATION_DOCUMENT", AUTHOR="dhbow", DATE=f"{_DATE}Z", FORMAT="3.0", VERSION="3.0")
    root.set("xmlns:xsi", "http://www.w3.org/2001/XMLSchema-instance")
    root.set("xsi:noNamespaceSchemaLocation", "http://www.mpi.nl/tools/elan/EAFv3.0.xsd")
    header = SubElement(root, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    url = f"file:///{Path(recording.path).as_posix().lstrip('/')}" if recording.path else recording.video
    SubElement(header, "MEDIA_DESCRIPTOR", MEDIA_URL=escape_control_characters(url), MIME_TYPE="video/*")
    SubElement(header, "PROPERTY", NAME="lastUsedAnnotationId").text = str(len(recording.segments))

    time_order = SubElement(root, "TIME_ORDER")
    times = [time for segment in recording.segments for time in _get_milliseconds(recording, segment)]
    slot_ids = {}
    for number, index in enumerate(sorted(range(len(times)), key=times.__getitem__), 1):
        slot_ids[index] = f"ts{number}"
        SubElement(time_order, "TIME_SLOT", TIME_SLOT_ID=slot_ids[index], TIME_VALUE=str(times[index]))

    tiers = {
        label: SubElement(root, "TIER", LINGUISTIC_TYPE_REF=_LINGUISTIC_TYPE, TIER_ID=_format_label(label))
        for label in dict.fromkeys([*classes, *(segment.label for segment in recording.segments)])
    }
    for index, segment in enumerate(recording.segments):
        annotation = SubElement(
            SubElement(tiers[segment.label], "ANNOTATION"),
            "ALIGNABLE_ANNOTATION",
            ANNOTATION_ID=f"a{index + 1}",
            TIME_SLOT_REF1=slot_ids[2 * index],
            TIME_SLOT_REF2=slot_ids[2 * index + 1],
        )
        SubElement(annotation, "ANNOTATION_VALUE").text = _format_label(segment.label)
    SubElement(
        root, "LINGUISTIC_TYPE", GRAPHIC_REFERENCES="false", LINGUISTIC_TYPE_ID=_LINGUISTIC_TYPE, TIME_ALIGNABLE="true"
    )
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _make_boris_observation(recording: Recording) -> JsonObject:
    path = recording.path or recording.video
    events = []  # each has the time, the subject, the behavior, its modifiers and a comment
    for segment in recording.segments:
        start, end = _get_milliseconds(recording, segment)
        events.append([start / 1000, "", _format_label(segment.label), "", f"score {segment.score:.3f}"])
        events.append([end / 1000, "", _format_label(segment.label), "", ""])
    return {
        "type": "MEDIA",
        "date": _DATE,
        "description": "",
        "time offset": 0.0,
        "independent_variables": {},
        "close_behaviors_between_videos": False,
        "file": {str(player): [path] if player == 1 else [] for player in range(1, _BORIS_PLAYER_COUNT + 1)},
        "media_info": {
            "length": {path: round(recording.duration + recording.clock_offset, 3)},
            "fps": {path: recording.frame_rate or 0},
            "hasVideo": {path: True},
            "hasAudio": {path: False},
            "offset": {"1": 0.0},
        },
        "events": sorted(events, key=lambda event: event[0]),
    }


def format_boris_project(recordings: Sequence[Recording], classes: Sequence[Label]) -> str:
    """Return a .boris project with a state behavior for each class, and an observation for each recording."""
    behavior = {"type": "State event", "key": "", "description": "", "category": "", "modifiers": {}, "excluded": ""}
    return json.dumps(
        {
            "project_format_version": _BORIS_FORMAT_VERSION,
            "project_name": "detections",
            "project_description": "Segments that dhbow detected",
            "project_date": _DATE,
            "time_format": "hh:mm:ss",
            "subjects_conf": {},
            "behaviors_conf": {
                str(index): behavior | {"code": _format_label(label), "coding map": ""}
                for index, label in enumerate(classes)
            },
            "behavioral_categories": [],
            "independent_variables": {},
            "coding_map": {},
            "behaviors_coding_map": [],
            "converters": {},
            "observations": {recording.video: _make_boris_observation(recording) for recording in recordings},
        }
    )
