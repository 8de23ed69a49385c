"""Recognition of row numbers, times, identifiers and classes by their values, whatever their columns are called."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dhbow.data.table_columns import TableColumn, make_metadata_error, split_into_series

_SAMPLED_VALUES = 2**14

# The row counts from which a pattern is unlikely to occur by chance.
_MIN_COUNTER_ROWS = 3
_MIN_PROGRESSION_ROWS = 5
_MIN_TREND_ROWS = 16

_ROWS_PER_CLASS = 4
_MAX_CLASSES = 32
_STEP_TOLERANCE = 0.1  # relative to the step, because times are written with few decimals
_MAX_METADATA_COLUMNS = 8  # a pattern that more columns have is a property of the descriptors
_MIN_SPARSE_FRACTION = 0.02  # of values that are zero


class ColumnSample(NamedTuple):
    """The first rows of a table whose descriptor columns were not selected explicitly."""

    columns: list[TableColumn]  # all of the table's
    indices: list[int]  # of the descriptor columns
    clips: list[np.ndarray]  # the (n_rows, n_dims) descriptors of each clip


def get_sample_size(n_dims: int) -> int:
    """Return the number of rows in a `ColumnSample`."""
    return max(_SAMPLED_VALUES // n_dims, _MIN_TREND_ROWS)


def _find_patterns(clips: Sequence[np.ndarray], is_in_series: np.ndarray) -> dict[str, np.ndarray]:
    """Return a mask of the columns that have each pattern, by its description."""
    dtype = np.result_type(np.float32, *{clip.dtype for clip in clips})
    rows = np.concatenate(clips, dtype=dtype)
    is_clip_start = np.isin(np.arange(1, len(rows)), np.cumsum([len(clip) for clip in clips]))
    with np.errstate(over="ignore"):
        steps = np.diff(rows, axis=0)[~is_clip_start]
    n_rows = len(steps) + 1  # the first row of another clip continues no pattern
    is_integer = (rows == np.round(rows)).all(axis=0)
    is_beside_floats = is_integer & ~is_integer.all()
    patterns = {}
    if n_rows >= _MIN_COUNTER_ROWS or (n_rows > 1 and is_beside_floats.any()):
        patterns["counts the rows"] = is_integer & (steps == 1).all(axis=0)
    if n_rows >= _MIN_PROGRESSION_ROWS:
        is_even = steps.min(axis=0) > (1 - _STEP_TOLERANCE) * np.abs(steps.max(axis=0))
        patterns["increases in equal steps, like a time"] = is_even
    if n_rows > 1:
        is_constant = (steps == 0).all(axis=0)
        patterns["has one integer throughout a clip, like a class"] = is_constant & (
            is_integer if n_rows >= _MIN_TREND_ROWS else is_beside_floats
        )
    if n_rows >= _MIN_TREND_ROWS:
        # A sparse descriptor's column can have one nonzero value, in its last row.
        is_increasing = (steps >= 0).all(axis=0) & (((steps > 0).sum(axis=0) > 1) | is_beside_floats)
        patterns["never decreases, like a time or an identifier"] = is_increasing & (steps > 0).any(axis=0)
    if len(rows) >= _MIN_TREND_ROWS:
        has_few_values = is_beside_floats.copy()
        for column in np.flatnonzero(is_beside_floats):
            has_few_values[column] = len(np.unique(rows[:, column])) <= min(len(rows) / _ROWS_PER_CLASS, _MAX_CLASSES)
        patterns["has a few distinct integers, like a class"] = has_few_values
    # Among columns with individual names, such as hue and area, integers alone are no evidence.
    if (is_in_series & ~is_integer).any() and len(rows) > 1:
        is_conclusive = ~is_in_series | (len(rows) >= _MIN_PROGRESSION_ROWS)
        patterns["has only integers, unlike the other columns"] = is_integer & is_conclusive
    return patterns


def _find_inactive_columns(rows: np.ndarray, is_in_series: np.ndarray, n_tables: int) -> np.ndarray:
    """Return a mask of the columns that are zero throughout, as an empty bin or a rectified unit can be."""
    is_inactive = is_in_series & ~rows.any(axis=0)
    if is_inactive.all() or (rows[:, ~is_inactive] == 0).mean() < _MIN_SPARSE_FRACTION:
        return np.zeros_like(is_inactive)
    if n_tables == 1:  # the first rows of a single table may all have the class 0
        is_inactive[[0, -1]] &= is_inactive.sum() > 2
    return is_inactive


def check_column_content(samples: Sequence[ColumnSample]) -> None:
    """Raise InputError if a few columns have the values of metadata in all `samples`, whose columns are the same."""
    columns, indices, _ = samples[0]
    # NaN and infinity are reported when they are read.
    clips = [clip for sample in samples for clip in sample.clips if len(clip) and np.isfinite(clip).all()]
    if not clips or len(indices) == 1 or columns[indices[0]].is_list:
        return
    series_indices = {index for series in split_into_series(columns, indices) if len(series) > 1 for index in series}
    is_in_series = np.array([index in series_indices for index in indices])
    is_inactive = _find_inactive_columns(np.concatenate(clips), is_in_series, len(samples))
    reasons: dict[int, str] = {}
    for description, has_pattern in _find_patterns(clips, is_in_series).items():
        matches = np.flatnonzero(has_pattern & ~is_inactive)
        if len(matches) <= _MAX_METADATA_COLUMNS and len(matches) < len(indices):
            for match in matches:
                reasons.setdefault(indices[match], description)
    if reasons:
        raise make_metadata_error(columns, indices, reasons)
