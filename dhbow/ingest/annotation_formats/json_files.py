"""Annotation files in JSON: ActivityNet's format, BORIS's projects, and lists of records."""

from functools import lru_cache

from dhbow.errors import InputError
from dhbow.ingest.annotation_formats import boris
from dhbow.ingest.annotation_formats.cell_grid import CellGrid
from dhbow.ingest.annotation_formats.options import ReadingContext, format_names
from dhbow.ingest.annotation_formats.records import AnnotationRecord, ParsedAnnotations
from dhbow.ingest.annotation_formats.table import TableConverter
from dhbow.ingest.annotation_formats.times import parse_time
from dhbow.ingest.annotation_formats.values import parse_single_label, parse_split
from dhbow.ingest.tables.base import TableRow
from dhbow.utils.typing import JsonObject

_MAX_KEY_COUNT = 1024

_parse_label = lru_cache(maxsize=4096)(parse_single_label)


def _parse_json_time(value: object) -> float | None:
    # THUMOS's files in ActivityNet's format have the times as strings.
    return value if isinstance(value, float) else parse_time("seconds", str(value))


def _parse_activitynet_annotation(listing: AnnotationRecord, annotation: object) -> AnnotationRecord:
    match annotation:
        case {"segment": [start, end], "label": str(label) | int(label)}:
            start_time = _parse_json_time(start)
            end_time = _parse_json_time(end)
            labels = _parse_label(str(label))
            return AnnotationRecord(listing.position, listing.name, labels, start_time, end_time, None, listing.split)
    raise InputError('An annotation must have a "segment" of two times, and a "label".')


def _read_activitynet_video(name: str, video: object, parsed: ParsedAnnotations) -> None:
    position = f"video {name!r}"
    if not isinstance(video, dict) or not isinstance(video.get("annotations"), list):
        raise InputError('The video has no list of "annotations".')
    listing = AnnotationRecord(position, name, split=parse_split(str(video.get("subset") or "")))
    parsed.records.append(listing)
    parsed.alternative_names[name] = (f"v_{name}",)
    if listing.split:
        parsed.fields.add("split")
    if listing.split == "test" and not video["annotations"]:
        parsed.unannotated_names.add(name)
    parsed.records += [_parse_activitynet_annotation(listing, annotation) for annotation in video["annotations"]]


def _read_activitynet(database: JsonObject, parsed: ParsedAnnotations) -> None:
    parsed.fields = {"labels", "spans"}
    for name, video in database.items():
        try:
            _read_activitynet_video(name, video, parsed)
        except InputError as error:
            parsed.add_problem(f"video {name!r}", str(error))


def _format_cell(value: object) -> str:
    if isinstance(value, list):
        return ";".join(map(_format_cell, value))
    return "" if value is None else str(value).strip()


def _read_entries(
    entries: list[JsonObject], parsed: ParsedAnnotations, context: ReadingContext, file_name: str
) -> None:
    """Read a list of objects as a table with a column for each key."""
    keys = list(dict.fromkeys(key for entry in entries for key in entry))
    if len(keys) > _MAX_KEY_COUNT:
        raise InputError(f"The entries have {len(keys)} different keys, but the limit is {_MAX_KEY_COUNT}.")
    parsed.layout_description = f"The keys in {parsed.source} are {format_names(keys)}."
    grid = CellGrid(keys, [TableRow(0, [_format_cell(entry.get(key)) for key in keys]) for entry in entries], parsed)
    grid.positions = [f"entry {index}" for index in range(len(entries))]
    TableConverter(grid, context, file_name).convert()


def read_json_document(document: object, parsed: ParsedAnnotations, context: ReadingContext, file_name: str) -> None:
    match document:
        case {"database": dict(database)}:
            _read_activitynet(database, parsed)
        case dict() if boris.is_project(document):
            boris.read_project(document, parsed)
        case list() if document and all(isinstance(entry, dict) for entry in document):
            _read_entries(document, parsed, context, file_name)
        case _:
            content = f"the keys {format_names(list(document))}" if isinstance(document, dict) else "no list of objects"
            raise InputError(
                f'The file is JSON with {content}; expected ActivityNet\'s "database", a BORIS project, or a list of '
                "objects whose keys are column names."
            )
