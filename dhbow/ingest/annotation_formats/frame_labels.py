"""Files that have one line for each frame of a video, with that frame's label."""

from collections.abc import Sequence
from itertools import groupby, pairwise

from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.column_names import is_label_name
from dhbow.ingest.annotation_formats.options import ReadingContext
from dhbow.ingest.annotation_formats.records import BACKGROUND_LABEL, AnnotationRecord, ParsedAnnotations
from dhbow.ingest.annotation_formats.values import is_background, parse_labels
from dhbow.ingest.name_matching import has_file_extension
from dhbow.ingest.tables.base import TableRow, count_cells

_MIN_ROW_COUNT = 4


def has_frame_labels(head: Sequence[TableRow], context: ReadingContext) -> bool:
    """Return whether most of a file's first rows repeat the previous one, or it is a video's file of single words."""
    if any(has_file_extension(cell) for _, cells in head for cell in cells):
        return False
    if context.is_file_per_video and all(count_cells(cells) == 1 for _, cells in head):
        return True
    n_repeats = sum(row.cells == next_row.cells for row, next_row in pairwise(head))
    return len(head) >= _MIN_ROW_COUNT and 2 * n_repeats >= len(head) - 1


def _has_header(texts: Sequence[str], context: ReadingContext) -> bool:
    """Return whether the first line is a column name, which is plausible only if no other line has its text."""
    if "label" in context.columns:
        context.used_options.add("columns")
        return not str(context.columns["label"]).isdecimal()
    if len(texts) < 2 or texts[0] in texts[1:]:
        return False
    if is_label_name(texts[0]):
        return True
    raise InputError(
        f"The first line, {texts[0][:40]!r}, occurs once, so it may be a column name instead of the first frame's "
        f"label. Pass `columns={{'label': {texts[0][:40]!r}}}` if so, and otherwise `columns={{'label': 0}}`."
    )


def read_frame_labels(
    rows: Sequence[TableRow], separator: str, parsed: ParsedAnnotations, context: ReadingContext, file_name: str
) -> None:
    """Read the labels of the video `file_name`. `separator` joins a row's cells. An empty line is background."""
    texts = [separator.join(filter(None, cells)) for _, cells in rows]
    first_line = 1
    if _has_header(texts, context):
        first_line = rows[0].line_number + 1
        rows = rows[1:]
        texts = texts[1:]
    parsed.fields = {"labels", "spans"}
    parsed.counts_frames = True
    parsed.frame_counts[file_name] = rows[-1].line_number - first_line + 1 if rows else 0
    parsed.records = [AnnotationRecord(None, file_name)]
    if rows:
        parsed.records.append(AnnotationRecord(None, file_name, (BACKGROUND_LABEL,), 0, parsed.frame_counts[file_name]))
    # Within a run of consecutive lines, the line number minus the index is constant.
    for (text, line_shift), run in groupby(
        range(len(rows)), lambda index: (texts[index], rows[index].line_number - index)
    ):
        indices = list(run)
        line_number = indices[0] + line_shift
        try:
            labels = tuple(label for label in parse_labels(text) if not is_background(label))
        except InputError as error:
            parsed.add_problem(line_number, str(error))
            continue
        if labels:
            start = line_number - first_line
            parsed.records.append(AnnotationRecord(line_number, file_name, labels, start, start + len(indices)))
