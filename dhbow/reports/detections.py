"""Writes detected segments as tables, a review page, a timeline image, subtitles and annotation files."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from dhbow.data.schema import Label
from dhbow.detection.results import Recording
from dhbow.filesystem.file_sets import FileContent
from dhbow.filesystem.location import Location, PathLike
from dhbow.ingest.annotation_formats.detections import (
    INDEX_FILE,
    SEGMENT_COLUMNS,
    SEGMENTS_FILE,
    TOTAL_COLUMNS,
    TOTALS_FILE,
)
from dhbow.reports.annotation_tools import format_boris_project, format_elan_document
from dhbow.reports.output_directory import ReportDirectory
from dhbow.reports.rendering import render_timelines
from dhbow.reports.review_page import render_review_page
from dhbow.reports.review_videos import prepare_review_videos
from dhbow.reports.schema import Timeline
from dhbow.reports.summaries import ClassSummary, as_label_list, summarize_detections
from dhbow.utils.formatting import escape_control_characters, format_csv

REVIEW_FILE = "review.html"
_PROBABILITIES_FILE = "probabilities.csv"
_SUMMARY_FILE = "summary.csv"
_TIMELINE_FILE = "timeline.svg"
_BORIS_FILE = "detections.boris"
_FIXED_FILES = (
    SEGMENTS_FILE,
    TOTALS_FILE,
    REVIEW_FILE,
    _PROBABILITIES_FILE,
    _SUMMARY_FILE,
    _TIMELINE_FILE,
    _BORIS_FILE,
)

_SUBTITLE_MARKUP = re.compile(r"[<{\\&]|--")
_ZERO_WIDTH_SPACE = "\u200b"
# An empty or all-dots path component, or a character that denotes a drive or terminates a path.
_UNSAFE_PATH_TEXT = re.compile(r"^\.*$|[:\0]")


def list_segment_rows(recordings: Sequence[Recording]) -> list[tuple[str, float, float, Label, float]]:
    """Return the values of SEGMENT_COLUMNS for each segment."""
    return [(recording.video, *segment) for recording in recordings for segment in recording.segments]


def list_total_rows(recordings: Sequence[Recording], classes: Sequence[Label]) -> list[tuple[str, Label, int, float]]:
    """Return the values of TOTAL_COLUMNS for each decoded recording and each class."""
    rows = []
    for recording in recordings:
        if recording.error:
            continue
        for label in classes:
            durations = [segment.end - segment.start for segment in recording.segments if segment.label == label]
            rows.append((recording.video, label, len(durations), float(sum(durations))))
    return rows


def _iter_probability_rows(recordings: Sequence[Recording], classes: Sequence[Label]) -> Iterator[list[object]]:
    for recording in recordings:
        if (table := recording.probabilities) is not None:
            column_indices = [table.classes.index(label) if label in table.classes else -1 for label in classes]
            values = np.pad(table.values, ((0, 0), (0, 1)))[:, column_indices]
            for time, row in zip(table.times.tolist(), values.tolist(), strict=True):
                yield [recording.video, time, *row]


def _format_subtitle_time(time_seconds: float) -> str:
    total_seconds, milliseconds = divmod(round(1000 * time_seconds), 1000)
    total_minutes, seconds = divmod(total_seconds, 60)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02},{milliseconds:03}"


def _escape_subtitle_text(text: str) -> str:
    """Insert zero-width spaces so that `text` is not parsed as markup or a time range. SubRip has no escape syntax."""
    return _SUBTITLE_MARKUP.sub(lambda match: match[0] + _ZERO_WIDTH_SPACE, escape_control_characters(text))


def _format_subtitles(recording: Recording) -> str:
    """Return the segments in SubRip format, with times on the video player's clock."""
    cues = []
    for cue_number, segment in enumerate(recording.segments, 1):
        start = _format_subtitle_time(segment.start + recording.clock_offset)
        end = _format_subtitle_time(segment.end + recording.clock_offset)
        cues.append(f"{cue_number}\n{start} --> {end}\n{_escape_subtitle_text(str(segment.label))}\n\n")
    return "".join(cues)


def _sanitize_path(video_name: str) -> PurePosixPath:
    """Return `video_name` as a relative path that cannot leave the output directory."""
    components = re.split(r"[/\\]", video_name)
    return PurePosixPath(*(_UNSAFE_PATH_TEXT.sub("_", component) for component in components))


def _make_file_stems(recordings: Sequence[Recording]) -> list[str]:
    """Return each video's name without its extension, which is how video players look for subtitles.

    The extension is kept if two names would otherwise collide on a case-insensitive file system.
    """
    paths = [_sanitize_path(recording.video) for recording in recordings]
    stems = [str(path.with_suffix("")) for path in paths]
    stem_counts = Counter(stem.lower() for stem in stems)
    return [stem if stem_counts[stem.lower()] == 1 else str(path) for path, stem in zip(paths, stems, strict=True)]


def _make_timeline(recording: Recording) -> Timeline:
    spans = [(segment.start, segment.end, segment.label) for segment in recording.segments]
    return {"video": recording.video, "duration": recording.duration, "found": spans}


def _as_detections_directory(location: Location) -> ReportDirectory:
    return ReportDirectory(location, INDEX_FILE, "detections")


def check_detections_output(location: Location, overwrite: bool) -> None:
    """Raise OutputExistsError if `location` is a file, or holds detections that may not be replaced."""
    _as_detections_directory(location).check_writable(_FIXED_FILES, overwrite)


def save_detections(
    recordings: Sequence[Recording],
    classes: Sequence[Label] | np.ndarray,
    out: PathLike,
    *,
    time_bin: float | None = None,
    video_copies: bool = True,
    overwrite: bool = False,
) -> None:
    """Write detected segments to a directory as tables, a review page, subtitles and annotation files.

    The files are segments.csv, totals.csv, summary.csv, probabilities.csv, review.html, timeline.svg, the BORIS project
    detections.boris, and the index detections.json. Each video also gets a SubRip (.srt) file, and an ELAN document in
    the subdirectory elan.

    Parameters
    ----------
    recordings : list of Recording
        Result of `detect`. Videos that could not be decoded are skipped.
    classes : array-like of shape (n_classes,)
        All labels that the model can detect, which are its `classes_`.
    out : str or path-like
        Output directory. It is created if necessary.
    time_bin : float, default=None
        Length in seconds of the time bins of summary.csv, as in `summarize_detections`.
    video_copies : bool, default=True
        Whether to write a small copy of each video that browsers cannot play, for the review page. The copies are in
        the subdirectory review-videos.
    overwrite : bool, default=False
        Whether to replace earlier detections in `out`. Files that dhbow did not write are never replaced.

    Raises
    ------
    OutputExistsError
        If `out` is a file, or contains files that may not be replaced.

    See Also
    --------
    detect : Find the segments in videos.

    Examples
    --------
    >>> import os
    >>> import tempfile
    >>> from dhbow import Recording, Segment, save_detections
    >>> recording = Recording("monday.mp4", 60.0, [Segment(20.0, 30.0, "wave", 0.8)])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save_detections([recording], ["bow", "wave"], directory)
    ...     sorted(name for name in os.listdir(directory) if name.endswith((".csv", ".html")))
    ['probabilities.csv', 'review.html', 'segments.csv', 'summary.csv', 'totals.csv']
    """
    directory = _as_detections_directory(Location.from_path(out))
    labels = as_label_list(classes)
    recordings = [recording for recording in recordings if recording.error is None]
    contents: dict[str, str | FileContent] = {
        SEGMENTS_FILE: format_csv(SEGMENT_COLUMNS, list_segment_rows(recordings)),
        TOTALS_FILE: format_csv(TOTAL_COLUMNS, list_total_rows(recordings, labels)),
        _SUMMARY_FILE: format_csv(ClassSummary._fields, summarize_detections(recordings, labels, time_bin)),
        _PROBABILITIES_FILE: format_csv(
            ["video", "time", *map(str, labels)], _iter_probability_rows(recordings, labels)
        ),
        _TIMELINE_FILE: render_timelines([_make_timeline(recording) for recording in recordings], labels),
        _BORIS_FILE: format_boris_project(recordings, labels),
    }
    stems = _make_file_stems(recordings)
    for stem, recording in zip(stems, recordings, strict=True):
        contents[f"{stem}.srt"] = _format_subtitles(recording)
        contents[f"elan/{stem}.eaf"] = format_elan_document(recording, labels)

    def format_index(recorded_names: Sequence[str]) -> str:
        # Other videos' files from earlier runs stay in the directory, so they stay listed as replaceable.
        return json.dumps(directory.make_index_header(sorted({*recorded_names, *contents})))

    with tempfile.TemporaryDirectory(prefix="dhbow-") as copy_directory:
        links, copies = prepare_review_videos(
            recordings, stems, directory.location, Path(copy_directory) if video_copies else None
        )
        contents |= copies
        contents[REVIEW_FILE] = render_review_page(recordings, labels, links)
        directory.write_files(contents, format_index, overwrite)
