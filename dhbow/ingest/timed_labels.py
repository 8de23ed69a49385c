"""Conversion of annotation records to the timed labels of clips, whose durations and frame rates that needs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby
from operator import attrgetter

from dhbow.data.clip_metadata import END_TOLERANCE_SECONDS, validate_span
from dhbow.data.schema import ClipInfo, Span
from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.options import AnnotationFile
from dhbow.ingest.annotation_formats.records import (
    BACKGROUND_LABEL,
    UNKNOWN_LABEL,
    AnnotationProblem,
    AnnotationRecord,
    ParsedAnnotations,
    Playlist,
)

DEFAULT_POINT_SECONDS = 1.0

_JOINT_TOLERANCE_SECONDS = 0.1  # programs disagree about a video's duration by a few frames

_make_span = partial(tuple.__new__, Span)  # several times as fast as `Span`


def is_metadata_final(info: ClipInfo) -> bool:
    """Return whether the clip has been read. Before that, only a header can give its duration and frame rate."""
    return info.hash is not None


def _get_playlist_durations(playlist: Playlist, find_clip: Callable[[str], ClipInfo | None]) -> list[float] | None:
    """Return each video's playing time, or None if that is not known yet. Raise InputError if it cannot be."""
    if playlist.durations:
        return list(playlist.durations)
    durations = []
    for name in playlist.names:
        info = find_clip(name)
        if info is None or (info.duration is None and is_metadata_final(info)):
            raise InputError(
                f"The observation's times run through several videos, but the duration of {name!r} is unknown."
            )
        if info.duration is None:
            return None
        durations.append(info.duration + info.clock_offset)
    if (playlist.total_duration or 0) > sum(durations) + END_TOLERANCE_SECONDS * len(durations):
        raise InputError(
            f"The observation lasts {playlist.total_duration:g} s, but the videos that its events name last "
            f"{sum(durations):g} s, so their positions in it are unknown. Use the BORIS project file instead."
        )
    return durations


def _split_record(record: AnnotationRecord, playlist: Playlist, bounds: Sequence[float]) -> Iterator[AnnotationRecord]:
    """Yield the part of an event in each video. `bounds` has the time at which each video starts, and the last ends."""
    assert record.start is not None and record.end is not None
    last_index = len(playlist.names) - 1
    first_index = min(sum(bound <= record.start for bound in bounds[1:]), last_index)
    if not playlist.is_complete:
        index = playlist.names.index(record.name)
        if not bounds[index] - _JOINT_TOLERANCE_SECONDS <= record.start <= bounds[index + 1] + END_TOLERANCE_SECONDS:
            raise InputError(
                f"The event at {record.start:g} s is not in {record.name!r}, which plays from {bounds[index]:g} s to "
                f"{bounds[index + 1]:g} s of its observation. If the times count from the start of each video, pass "
                "`ignore_columns='Observation id'`."
            )
    for index in range(first_index, last_index + 1):
        start = max(record.start, bounds[index])
        end = record.end if index == last_index else min(record.end, bounds[index + 1])
        is_remainder = index > first_index and end - start <= _JOINT_TOLERANCE_SECONDS
        is_before_joint = end < record.end and end - start <= _JOINT_TOLERANCE_SECONDS < record.end - end
        if not (is_remainder or is_before_joint):
            start, end = (round(time - bounds[index], 6) for time in (start, end))
            yield record._replace(name=playlist.names[index], start=start, end=end)


def split_playlists(
    parsed: ParsedAnnotations, find_clip: Callable[[str], ClipInfo | None], problems: list[AnnotationProblem]
) -> list[AnnotationRecord]:
    """Return the records with times that count from the start of each video, and one more that lists each video."""
    records: list[AnnotationRecord] = []
    for playlist, group in groupby(parsed.records, attrgetter("playlist")):
        if playlist is None or (len(playlist.names) == 1 and playlist.total_duration is None):
            records += group
            continue
        playlist_records = list(group)
        first_record = playlist_records[0]
        records += [first_record.remove_event()._replace(name=name) for name in playlist.names]
        try:
            durations = _get_playlist_durations(playlist, find_clip)
        except InputError as error:
            problems.append(AnnotationProblem(parsed.source, first_record.position, str(error)))
            continue
        bounds = [0.0, *accumulate(durations or ())]
        for record in playlist_records if durations else ():
            try:
                records += [record] if record.start is None else _split_record(record, playlist, bounds)
            except InputError as error:
                problems.append(AnnotationProblem(parsed.source, record.position, str(error)))
    return records


class SpanConverter:
    """Converts the records of one file to timed labels. An invalid record is added to `problems`."""

    def __init__(self, parsed: ParsedAnnotations, options: AnnotationFile, problems: list[AnnotationProblem]) -> None:
        self._parsed = parsed
        self._options = options
        self._problems = problems
        self.has_times_out_of_range = False

    def _get_rate(self, info: ClipInfo) -> float | None:
        """Return the file's time units per second for a clip."""
        return (self._options.annotation_rate or info.frame_rate) if self._parsed.counts_frames else 1.0

    def _is_cut_to_interval(self, records: Sequence[AnnotationRecord], info: ClipInfo) -> bool:
        intervals = {(record.start, record.end) for record in records}
        start, end = intervals.pop()
        rate = self._get_rate(info)
        if intervals or start is None or end is None:
            return False
        if info.duration is None or rate is None:
            return self._parsed.lists_trimmed_clips or not is_metadata_final(info)
        excess = info.duration - (end - start) / rate
        if self._parsed.lists_trimmed_clips:
            return excess <= 2 * END_TOLERANCE_SECONDS
        return abs(excess) <= END_TOLERANCE_SECONDS

    def are_clips_trimmed(self, clips: Sequence[tuple[Sequence[AnnotationRecord], ClipInfo]]) -> bool:
        """Return whether each clip is as long as its one interval, and the times cannot be the clips' own."""
        if self._parsed.uses_player_clock or not all(self._is_cut_to_interval(*clip) for clip in clips):
            return False
        return self._parsed.lists_trimmed_clips or any(
            (records[0].start or 0) / (self._get_rate(info) or 1) > 2 * END_TOLERANCE_SECONDS for records, info in clips
        )

    def _check_frame_count(self, name: str, info: ClipInfo, duration: float, rate: float) -> None:
        """Raise InputError if the labels of all frames do not last as long as the video at its own frame rate."""
        frame_count = self._parsed.frame_counts.get(name)
        if frame_count is None or self._options.annotation_rate:
            return
        if abs(frame_count / rate - duration) > END_TOLERANCE_SECONDS:
            raise InputError(
                f"The file has labels for {frame_count} frames, but {info.name!r} has {round(duration * rate)}. Pass "
                f"the number of labels per second as `annotation_rate`; {frame_count / duration:.3g} would fit."
            )

    def _iter_spans(
        self, records: Iterable[AnnotationRecord], info: ClipInfo, duration: float, rate: float
    ) -> Iterator[Span]:
        offset = info.clock_offset if self._parsed.uses_player_clock else 0.0
        point_duration = DEFAULT_POINT_SECONDS if self._options.point_duration is None else self._options.point_duration
        for position, _, labels, start, end, _, _, _, _ in records:
            if start is None or end is None:
                continue
            is_point = start == end
            if rate != 1 or offset:
                start = max(round(start / rate - offset, 6), 0.0)
                end = round(end / rate - offset, 6)
            if is_point and start <= duration + END_TOLERANCE_SECONDS:
                time = min(start, duration)
                start = max(time - point_duration / 2, 0.0)
                end = min(time + point_duration / 2, duration)
            elif is_point:
                end = start + DEFAULT_POINT_SECONDS
            if end <= start:  # a skipped point, or an event that ends before the first frame
                continue
            if end > duration and labels != (BACKGROUND_LABEL,):
                try:
                    _, end, _ = validate_span(Span(start, end, ""), duration, repr(info.name))
                except InputError as error:
                    self._problems.append(AnnotationProblem(self._parsed.source, position, str(error)))
                    self.has_times_out_of_range = True
            for label in labels:
                yield _make_span((start, end, None if label == UNKNOWN_LABEL else label))

    def convert(self, records: Sequence[AnnotationRecord], info: ClipInfo) -> Iterable[Span]:
        """Return the timed labels of one clip, including those of explicit background.

        There are none until its duration and frame rate are known.
        """
        rate = self._get_rate(info)
        first_event = next((record for record in records if record.start is not None), None)
        if first_event is None or ((rate is None or info.duration is None) and not is_metadata_final(info)):
            return ()
        try:
            if info.duration is None:
                self.has_times_out_of_range = True
                raise InputError(f"{info.name!r} has no duration, but timed labels require one.")
            if rate is None:
                raise InputError(
                    f"The times are frame numbers, but {info.name!r} has a variable or unrecorded frame rate. Give "
                    "the times in seconds, or pass the frames per second as `annotation_rate`."
                )
            self._check_frame_count(first_event.name, info, info.duration, rate)
        except InputError as error:
            self._problems.append(AnnotationProblem(self._parsed.source, first_event.position, str(error)))
            return ()
        return self._iter_spans(records, info, info.duration, rate)
