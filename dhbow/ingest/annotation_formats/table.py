"""Annotation tables, with one row for each clip, interval, start or stop, or frame."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, repeat

from dhbow.data.column_names import normalize_column_name
from dhbow.errors import InputError
from dhbow.ingest.annotation_formats import boris, events
from dhbow.ingest.annotation_formats.cell_grid import CellGrid
from dhbow.ingest.annotation_formats.column_roles import assign_columns, joins_label_columns
from dhbow.ingest.annotation_formats.detections import REVIEWED_LABEL_COLUMN
from dhbow.ingest.annotation_formats.options import ColumnField, ReadingContext
from dhbow.ingest.annotation_formats.records import AnnotationRecord
from dhbow.ingest.annotation_formats.time_columns import parse_time_columns
from dhbow.ingest.annotation_formats.times import is_time, parse_time
from dhbow.ingest.annotation_formats.unused_columns import check_unused_columns, has_time_ranges
from dhbow.ingest.annotation_formats.values import (
    parse_labels,
    parse_literal_label,
    parse_name,
    parse_split,
    parse_subject,
)
from dhbow.ingest.name_matching import has_file_extension
from dhbow.ingest.tables.base import TableRow

_KINETICS_COLUMNS = {"youtubeid", "timestart", "timeend"}
_CHARADES_ACTION = re.compile(r"(?P<label>\S+) (?P<start>\d{1,6}\.\d+) (?P<end>\d{1,6}\.\d+)")
_SAMPLED_ROW_COUNT = 1000


class TableConverter:
    """Converts the rows of `grid` to the records of `grid.parsed`.

    `file_name` is the video of a table without a video column. `default_columns` is for one without a header.
    """

    def __init__(
        self,
        grid: CellGrid,
        context: ReadingContext,
        file_name: str,
        preamble: Sequence[TableRow] = (),
        default_columns: Mapping[ColumnField, int] | None = None,
    ) -> None:
        self._grid = grid
        self._parsed = grid.parsed
        self._context = context
        self._file_name = file_name
        self._preamble = preamble
        self._has_header = default_columns is None
        self._columns, self._unused_indices = assign_columns(grid, context, default_columns)

    def _parse_field[Value](self, field: ColumnField, parse: Callable[[str], Value | None]) -> list[Value | None]:
        if field not in self._columns:
            return [None] * len(self._grid)
        return self._grid.parse_cells(self._grid.columns[self._columns[field][0]], parse, None)

    def _parse_indicator_columns(self) -> list[tuple[str, ...]] | None:
        """Return the labels of a table that has a column of 0 and 1 for each class, and a row for each frame."""
        grid = self._grid
        indices = [index for index in self._unused_indices if grid.column_names[index]]
        is_binary = all(set(grid.columns[index]) <= {"0", "1"} for index in indices)
        if not ("time" in self._columns and indices and is_binary):
            return None
        self._unused_indices = []
        labels = [parse_literal_label(grid.column_names[index]) for index in indices]
        rows = zip(*(grid.columns[index] for index in indices), strict=True)
        return [
            tuple(chain.from_iterable(label for label, cell in zip(labels, row, strict=True) if cell == "1"))
            for row in rows
        ]

    def _parse_label_columns(self) -> list[tuple[str, ...]] | None:
        grid = self._grid
        if "label" not in self._columns:
            return self._parse_indicator_columns()
        cells_by_column = [grid.columns[index] for index in self._columns["label"]]
        if joins_label_columns(grid, self._context):
            parts_by_column = [grid.parse_cells(cells, parse_subject, None) for cells in cells_by_column]
            return [parse_literal_label(" ".join(filter(None, parts))) for parts in zip(*parts_by_column, strict=True)]
        is_literal = self._parsed.has_literal_labels or REVIEWED_LABEL_COLUMN in grid.column_names
        parse = parse_literal_label if is_literal else parse_labels
        return grid.parse_cells(list(map(";".join, zip(*cells_by_column, strict=True))), parse, ())

    def _parse_video_column(self) -> Sequence[str]:
        if "video" not in self._columns:
            return (self._file_name,) * len(self._grid)
        names = self._grid.columns[self._columns["video"][0]]
        if "" in names:
            for position, name in zip(self._grid.positions, names, strict=True):
                if not name:
                    self._parsed.add_problem(position, "The row has no file name.")
        return names

    def _check_required_columns(self, has_labels: bool, has_times: bool) -> None:
        if has_times and not has_labels:
            raise InputError("The table has times but no label column. Name it, as in `columns={'label': 'NAME'}`.")
        if not has_times and "video" not in self._columns:
            raise InputError("The table has no video column. Name it, as in `columns={'video': 'NAME'}`.")
        if not has_labels and not self._columns.keys() & {"group", "split"}:
            raise InputError(
                "The table has no label, group or split column. Name one, as in `columns={'label': 'NAME'}`."
            )

    def _check_preamble(self) -> None:
        """Report the rows above the header that are data, as they are after a sort that included the header."""
        n_used_cells = max(chain.from_iterable(self._columns.values())) + 1
        for line_number, cells in self._preamble:
            if len(cells) >= n_used_cells and cells[n_used_cells - 1]:
                values = {field: cells[indices[0]] for field, indices in self._columns.items()}
                has_interval = is_time(values.get("start", "")) and is_time(values.get("end", ""))
                if has_interval or has_file_extension(values.get("video", "")):
                    self._parsed.add_problem(line_number, "The row is above the header. Move the header to the top.")

    def _make_records(
        self, labels: Sequence[tuple[str, ...]], starts: Sequence[float | None], ends: Sequence[float | None]
    ) -> list[AnnotationRecord]:
        grid = self._grid
        groups = self._parse_field("group", parse_name)
        splits = self._parse_field("split", parse_split)
        subjects = self._parse_field("subject", parse_subject)
        names = self._parse_video_column()
        rows = zip(grid.positions, names, labels, starts, ends, groups, splits, subjects, repeat(None), strict=False)
        return list(map(partial(tuple.__new__, AnnotationRecord), rows))  # without any Python call for each row

    def _expand_labels_with_times(self) -> None:
        """Read labels that include their times, as those of Charades do: "c001 2.00 8.50"."""
        labels = list(dict.fromkeys(chain.from_iterable(self._parsed.list_distinct_values("labels"))))
        if not has_time_ranges(labels[:_SAMPLED_ROW_COUNT]) or "label" in self._context.columns:
            return
        matches = {label: match for label in labels if (match := _CHARADES_ACTION.fullmatch(label))}
        if len(matches) < len(labels):
            example = next(label for label in labels if label not in matches)
            raise InputError(
                f"The labels, such as {example[:60]!r}, seem to include times. Put those in columns named start and "
                f"end. If they are class names, pass `columns={{'label': {self._columns['label'][0]}}}`."
            )
        records = []
        for record in self._parsed.records:
            records.append(record.remove_event())
            for label, start, end in (matches[label].groups() for label in record.labels):
                records.append(
                    record._replace(labels=(label,), start=parse_time("seconds", start), end=parse_time("seconds", end))
                )
        self._parsed.records = records
        self._parsed.fields.add("spans")

    def _convert_single_times(self, records: list[AnnotationRecord]) -> list[AnnotationRecord]:
        """Return the intervals of a table whose rows have one time each, and no status."""
        frames_by_name = events.collect_frames(records) if self._parsed.counts_frames else {}
        if stride := events.find_frame_stride(frames_by_name.values()):
            self._parsed.frame_counts = {
                name: int(stride) * len(frames)
                for name, frames in frames_by_name.items()
                if frames[0] <= 1 and frames[-1] - frames[0] == stride * (len(frames) - 1)
            }
            return events.merge_frame_records(records, stride)
        if self._context.options.point_duration is None:
            index = self._columns["time"][0]
            raise InputError(
                f"The column {self._grid.format_column(index)} gives one time for each label. If the labels are point "
                "events, pass their length in seconds, as in `point_duration=1`. To label entire clips, pass "
                "`columns={'time': None}`."
            )
        return [record._replace(end=record.start) for record in records]

    def _convert_timed_rows(self, labels: Sequence[tuple[str, ...]]) -> list[AnnotationRecord]:
        grid = self._grid
        starts, ends = parse_time_columns(grid, self._columns, self._context, has_header=self._has_header)
        statuses = self._parse_field("status", events.parse_status)
        if "point" in statuses:
            rows = zip(starts, ends, statuses, strict=True)
            ends = [start if status == "point" and end is None else end for start, end, status in rows]
        records = self._make_records(labels, starts, ends)
        timeline_keys = boris.add_observations(grid, self._preamble, records)
        if "time" not in self._columns:
            return self._convert_frame_numbers(records, has_end_column="end" in self._columns)
        if "status" in self._columns:
            records = events.pair_events(self._parsed, zip(records, statuses, timeline_keys, strict=True))
        else:
            records = self._convert_single_times(records)
        return self._convert_frame_numbers(records, has_end_column=False)

    def _convert_frame_numbers(
        self, records: list[AnnotationRecord], *, has_end_column: bool
    ) -> list[AnnotationRecord]:
        """Return `records` with any frame numbers counted from 0, and with exclusive ends."""
        if not self._parsed.counts_frames:
            return records
        self._context.used_options.add("first_frame")
        first_frame = self._context.options.first_frame or 0
        includes_end = has_end_column and events.includes_end_frames(records, first_frame)
        return events.shift_records(records, -first_frame, includes_end - first_frame)

    def _add_kinetics_names(self) -> None:
        """Refer to each clip as Kinetics' downloads name it: its video's identifier, its start and its end."""
        parsed = self._parsed
        parsed.lists_trimmed_clips = True
        for index, record in enumerate(parsed.records):
            if record.name and record.start is not None and record.end is not None:
                name = f"{record.name}_{int(record.start):06}_{int(record.end):06}"
                parsed.records[index] = record._replace(name=name)
                parsed.alternative_names[name] = (record.name,)

    def convert(self) -> None:
        parsed = self._parsed
        has_times = bool(self._columns.keys() & {"start", "time"})
        labels = self._parse_label_columns()
        has_video = "video" in self._columns or boris.has_playlists(self._grid, self._preamble)
        observation_indices = boris.find_observation_columns(self._grid, self._preamble) if has_times else set()
        unused_indices = [index for index in self._unused_indices if index not in observation_indices]
        check_unused_columns(self._grid, unused_indices, has_times=has_times, has_video=has_video)
        self._check_required_columns(labels is not None, has_times)
        self._check_preamble()
        parsed.fields.update(field for field in ("group", "split") if field in self._columns)
        if labels is not None:
            parsed.fields.add("labels")
        if labels is not None and has_times:
            parsed.fields.add("spans")
            parsed.records = self._convert_timed_rows(labels)
            if set(map(normalize_column_name, self._grid.column_names)) >= _KINETICS_COLUMNS:
                self._add_kinetics_names()
        else:
            no_times = [None] * len(self._grid)
            parsed.records = self._make_records(labels or [()] * len(self._grid), no_times, no_times)
            self._expand_labels_with_times()
