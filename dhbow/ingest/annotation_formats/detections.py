"""The directory that `detect` writes, as an annotation file."""

from pathlib import Path

from dhbow.ingest.annotation_formats.records import AnnotationRecord, ParsedAnnotations
from dhbow.ingest.tables.delimited import DelimitedTable
from dhbow.ingest.tables.text_blocks import TextFile

INDEX_FILE = "detections.json"
SEGMENTS_FILE = "segments.csv"
TOTALS_FILE = "totals.csv"

SEGMENT_COLUMNS = ("video", "start", "end", "label", "score")
REVIEWED_LABEL_COLUMN = "reviewed label"  # of the review page's table, which has one literal label in each cell
TOTAL_COLUMNS = ("video", "label", "count", "seconds")


def is_detections_directory(directory: Path) -> bool:
    return all((directory / name).is_file() for name in (INDEX_FILE, SEGMENTS_FILE, TOTALS_FILE))


def add_videos_without_segments(directory: Path, parsed: ParsedAnnotations) -> None:
    """List the videos in which nothing was detected. Only the table of totals has rows for them."""
    rows = DelimitedTable(TextFile(directory / TOTALS_FILE), ",").iter_rows(start_line=2)
    totals = [dict(zip(TOTAL_COLUMNS, cells, strict=False)) for _, cells in rows]
    names_with_segments = {total["video"] for total in totals if total.get("count") != "0"}
    names = dict.fromkeys(total["video"] for total in totals if total["video"] not in names_with_segments)
    parsed.records += [AnnotationRecord(None, name) for name in names]
