"""The observations of BORIS, in its exported tables and in its project files.

An observation has one timeline. It starts at the observation's time offset, and runs through all videos of the first
player in succession. A project file lists the starts and stops of states without marking which is which.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache

from dhbow.data.column_names import normalize_column_name
from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.cell_grid import CellGrid
from dhbow.ingest.annotation_formats.events import EventStatus, pair_events
from dhbow.ingest.annotation_formats.records import AnnotationRecord, ParsedAnnotations, Playlist
from dhbow.ingest.annotation_formats.times import NUMBER, parse_time
from dhbow.ingest.annotation_formats.values import parse_literal_label, parse_subject
from dhbow.ingest.tables.base import TableRow
from dhbow.utils.typing import JsonObject

_FIRST_PLAYER = re.compile(r"player\s#1:\s?(?P<paths>.+?)(?:[|\s]player\s#\d+:.*)?", re.IGNORECASE)
_SOURCE_COLUMNS = ("Source", "Media file")
_OBSERVATION_COLUMNS = ("Observation id", "Time offset (s)", "Media duration (s)", "Total length", *_SOURCE_COLUMNS)


def _parse_offset(text: str) -> float:
    magnitude = parse_time("seconds", text.removeprefix("-")) or 0.0
    return -magnitude if text.startswith("-") else magnitude


def _parse_durations(text: str, count: int) -> tuple[float, ...] | None:
    """Return the durations of the first player's `count` videos, from text such as "60.000;120.000|90.000"."""
    parts = text.partition("|")[0].split(";")
    if len(parts) != count or not all(map(NUMBER.fullmatch, parts)):
        return None
    return tuple(parse_time("seconds", part) or 0.0 for part in parts)


def _read_preamble(preamble: Sequence[TableRow]) -> dict[str, str]:
    """Return the observation's properties, which version 7 writes above the header, by their normalized names."""
    values_by_name: dict[str, list[str]] = defaultdict(list)
    for _, cells in preamble:
        values_by_name[normalize_column_name(cells[0])] += cells[1:2]
    if "observationid" not in values_by_name:
        return {}
    properties = {name: ";".join(values) for name, values in values_by_name.items()}
    if "player1" in properties:
        properties["source"] = f"player #1:{properties['player1']}"
    return properties


def _get_property_cells(grid: CellGrid, preamble: Sequence[TableRow], name: str) -> Sequence[str]:
    value = _read_preamble(preamble).get(normalize_column_name(name), "")
    return grid.get_cells(name) or (value,) * len(grid)


def _get_source_cells(grid: CellGrid, preamble: Sequence[TableRow]) -> Sequence[str] | None:
    all_cells = (_get_property_cells(grid, preamble, name) for name in _SOURCE_COLUMNS)
    return next((cells for cells in all_cells if any(map(_FIRST_PLAYER.fullmatch, set(cells)))), None)


def has_playlists(grid: CellGrid, preamble: Sequence[TableRow]) -> bool:
    """Return whether a table lists the videos of each observation."""
    return _get_source_cells(grid, preamble) is not None


def _is_export(grid: CellGrid, preamble: Sequence[TableRow]) -> bool:
    has_observations = any(_get_property_cells(grid, preamble, "Observation id"))
    return has_playlists(grid, preamble) or (has_observations and bool(grid.find_columns("Behavior")))


def find_observation_columns(grid: CellGrid, preamble: Sequence[TableRow]) -> set[int]:
    """Return the indices of the columns that `add_observations` reads."""
    names = _OBSERVATION_COLUMNS if _is_export(grid, preamble) else ()
    return {index for name in names for index in grid.find_columns(name)}


def _parse_playlist(source: str, durations: str) -> Playlist | None:
    match = _FIRST_PLAYER.fullmatch(source)
    if match is None:
        return None
    names = tuple(map(str.strip, match["paths"].split(";")))
    return Playlist(names, _parse_durations(durations, len(names)))


def _infer_playlists(
    records: Sequence[AnnotationRecord], observation_ids: Sequence[str], total_durations: Sequence[str]
) -> list[Playlist | None]:
    """Return each record's playlist: the videos that its observation's events name, in order of time."""
    names_by_id: dict[str, dict[str, None]] = defaultdict(dict)
    for observation_id, record in sorted(
        zip(observation_ids, records, strict=True), key=lambda pair: pair[1].start or 0
    ):
        if observation_id and record.name and record.start is not None:
            names_by_id[observation_id][record.name] = None
    playlists = {}
    for observation_id, text in dict(zip(observation_ids, total_durations, strict=True)).items():
        total_duration = parse_time("seconds", text) if NUMBER.fullmatch(text) else None
        if observation_id in names_by_id:
            playlists[observation_id] = Playlist(tuple(names_by_id[observation_id]), None, total_duration, False)
    return list(map(playlists.get, observation_ids))


def add_observations(grid: CellGrid, preamble: Sequence[TableRow], records: list[AnnotationRecord]) -> list[Hashable]:
    """Add the playlist to each row's record, and subtract the time offset, if the table is an export of BORIS.

    Return a key for each row. The start and the stop of an event have the same key.
    """
    if not _is_export(grid, preamble):
        return [record.name for record in records]
    observation_ids = _get_property_cells(grid, preamble, "Observation id")
    sources = _get_source_cells(grid, preamble)
    if sources is None:
        playlists = _infer_playlists(records, observation_ids, _get_property_cells(grid, preamble, "Total length"))
    else:
        durations = _get_property_cells(grid, preamble, "Media duration (s)")
        playlists = list(map(cache(_parse_playlist), sources, durations, strict=True))
    offsets = grid.parse_cells(_get_property_cells(grid, preamble, "Time offset (s)"), _parse_offset, 0.0)
    for index, (playlist, offset) in enumerate(zip(playlists, offsets, strict=True)):
        position, name, labels, start, end, group, split, subject, _ = records[index]
        if playlist and playlist.is_complete:
            name = playlist.names[0]  # BORIS derives the row's own file name without regard to the offset
        if offset:
            start, end = (None if time is None else round(time - offset, 6) for time in (start, end))
        records[index] = AnnotationRecord(position, name, labels, start, end, group, split, subject, playlist)
    grid.parsed.uses_player_clock = True
    modifier_columns = [
        cells
        for name, cells in zip(grid.column_names, grid.columns, strict=True)
        if normalize_column_name(name).startswith("modifier")
    ]
    return list(zip(observation_ids, playlists, *modifier_columns, strict=True))


def is_project(document: JsonObject) -> bool:
    return {"observations", "behaviors_conf"} <= document.keys()


def _read_observation(
    parsed: ParsedAnnotations, observation_id: str, observation: JsonObject, point_codes: set[str]
) -> None:
    position = f"observation {observation_id!r}"
    if observation["type"] != "MEDIA":
        return  # a live observation, or one of images
    if observation.get("media_creation_date_as_offset"):
        raise InputError(f"The {position} counts from its videos' creation dates, which is not supported.")
    names = tuple(map(str, observation["file"]["1"]))
    lengths = observation.get("media_info", {}).get("length", {})
    durations = tuple(float(lengths[name]) for name in names) if lengths.keys() >= set(names) else None
    listing = AnnotationRecord(position, names[0], playlist=Playlist(names, durations))
    offset = float(observation.get("time offset") or 0)
    events: list[tuple[AnnotationRecord, EventStatus, Hashable]] = []
    open_states: set[Hashable] = set()
    for time, subject, code, modifiers, *_ in sorted(observation["events"], key=lambda event: float(event[0])):
        record = listing._replace(
            position=f"{position} at {float(time):g} s",
            labels=parse_literal_label(code),
            start=round(float(time) - offset, 6),
            subject=parse_subject(subject),
        )
        status: EventStatus = "point"
        if code not in point_codes:
            open_states ^= {(subject, code, modifiers)}
            status = "start" if (subject, code, modifiers) in open_states else "stop"
        events.append((record, status, modifiers))
    parsed.records += [listing, *pair_events(parsed, events)]


def read_project(document: JsonObject, parsed: ParsedAnnotations) -> None:
    parsed.fields = {"labels", "spans"}
    parsed.uses_player_clock = True
    behaviors = document["behaviors_conf"].values()
    point_codes = {behavior["code"] for behavior in behaviors if "point" in behavior["type"].casefold()}
    for observation_id, observation in document["observations"].items():
        _read_observation(parsed, observation_id, observation, point_codes)
