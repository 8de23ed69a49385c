"""Inference of the fields of a table that has no header, from which of its columns hold numbers."""

from collections import Counter
from collections.abc import Sequence

from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.options import ColumnField, ReadingContext, format_names
from dhbow.ingest.annotation_formats.times import is_time
from dhbow.ingest.name_matching import has_file_extension
from dhbow.ingest.tables.base import TableRow, count_cells

# The keys have N for a number or a clock time, and T for other text. Any other row could be read in several ways.
_FIELDS_BY_SHAPE: dict[str, tuple[ColumnField, ...]] = {
    "TT": ("video", "label"),
    "TN": ("video", "label"),
    "NT": ("video", "label"),
    "NN": ("video", "label"),
    "NNT": ("start", "end", "label"),
    "TNNT": ("video", "start", "end", "label"),
    "TTNN": ("video", "label", "start", "end"),
}


def _get_shape(cells: Sequence[str]) -> str:
    return "".join("N" if is_time(cell) else "T" for cell in cells[: count_cells(cells)])


def _join_path(cells: list[str]) -> list[str]:
    """Join the cells up to the first that has a file extension, unless that is the last."""
    stop = next((index + 1 for index, cell in enumerate(cells[:-1]) if has_file_extension(cell)), 1)
    return cells if stop == 1 else [" ".join(cells[:stop]), *cells[stop:]]


def _join_label(cells: list[str]) -> list[str]:
    start = max(len(_get_shape(cells).rstrip("T")), 1)
    return [*cells[:start], " ".join(cells[start:])] if start < len(cells) else cells


def join_words(rows: Sequence[TableRow]) -> list[TableRow]:
    """Undo the splitting of paths and labels that contain spaces, in a table that spaces delimit.

    The words at the end of a row are one label only if their number varies. Otherwise they may be several columns.
    """
    rows = [TableRow(line_number, _join_path(cells[: count_cells(cells)])) for line_number, cells in rows]
    if len({len(cells) for _, cells in rows if len(cells) > 1}) > 1:
        return [TableRow(line_number, _join_label(cells)) for line_number, cells in rows]
    return rows


def infer_fields(rows: Sequence[TableRow], context: ReadingContext) -> tuple[dict[ColumnField, int], int]:
    """Return the column of each field that the most common form of `rows` implies, and the number of columns."""
    shapes = Counter(_get_shape(cells) for _, cells in rows)
    # A row with only a name lists a video without labels.
    shape = max(shapes, key=lambda shape: (len(shape) > 1, shapes[shape]))
    fields = _FIELDS_BY_SHAPE.get(shape, ())
    if context.is_file_per_video and shape in ("NT", "NN"):
        fields = ("time", "label")
    if any(selector not in (None, "") for selector in context.columns.values()):
        fields = fields or (("video",) if shape.startswith("T") else ())
        return dict(zip(fields, range(len(fields)), strict=True)), max(map(len, shapes))
    if not fields:
        example = next(cells for _, cells in rows if _get_shape(cells) == shape)
        suggestion = {"start": 0, "end": 1, "label": 2} if shape.startswith("NN") else {"video": 0, "label": 1}
        raise InputError(
            f"The file has no recognized header, and its rows, such as {format_names(example[: len(shape)])}, are "
            f"ambiguous. Add a header, or give the columns' names or 0-based indices, as in `columns={suggestion}`."
        )
    return dict(zip(fields, range(len(fields)), strict=True)), len(fields)
