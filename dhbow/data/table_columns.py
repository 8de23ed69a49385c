"""The rules that assign the columns of a table to descriptors, positions and clip metadata."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from dhbow.data.column_names import TIME_WORDS, normalize_column_name, split_column_name
from dhbow.errors import InputError
from dhbow.utils.formatting import format_list
from dhbow.utils.validation import MAX_DIMS, get_stored_dtype

type ClipField = Literal["clip", "label", "group", "split"]

# A comma-separated string of names, 0-based indices and half-open ranges, or a sequence of exact names.
type ColumnSelection = str | Sequence[Hashable]

_COLUMN_RANGE = re.compile(r"([0-9]{0,9}):([0-9]{0,9})")
_COLUMN_INDEX = re.compile(r"[0-9]{1,9}")
_NUMBERED_NAME = re.compile(r"(?P<prefix>.*?)(?P<number>[0-9]{1,9})", re.DOTALL)

# A column, or a series such as label1 and label2, is metadata if its name ends with such a word or with its plural.
_METADATA_WORDS = frozenset(
    [
        "action",
        "activity",
        "actor",
        "behavior",
        "behaviour",
        "category",
        "class",
        "classe",
        "clip",
        "date",
        "file",
        "filename",
        "fold",
        "frame",
        "gesture",
        "group",
        "id",
        "idx",
        "index",
        "label",
        "name",
        "participant",
        "path",
        "person",
        "row",
        "session",
        "split",
        "subject",
        "tag",
        "target",
        "time",
        "timestamp",
        "trial",
        "unnamed",
        "video",
    ]
)
# These are metadata only as a list or a series. A single column such as "size" is an ordinary measurement.
_SERIES_METADATA_WORDS = _METADATA_WORDS | frozenset(
    ["bbox", "box", "keypoint", "level", "position", "shape", "size", "xy", "xyt"]
)
_COORDINATE_NAMES = frozenset("xyt")
_UNIT_SUFFIX = re.compile(r"\s*[(\[].*[)\]]$")
_MAX_LISTED_COLUMNS = 12


class TableColumn(NamedTuple):
    """The name and type of one column."""

    name: str
    type_name: str
    dtype: np.dtype | None  # of the numbers in the column or in its lists; None if it holds anything else
    is_list: bool = False


class ColumnRoles(NamedTuple):
    """The indices of the columns that have each role."""

    descriptors: list[int]
    positions: list[int]
    clip_fields: dict[ClipField, int]


def _resolve_selector(selector: str, normalized_names: list[str]) -> range | list[int]:
    """Return the columns that one name, 0-based index or half-open range selects, or none if it is invalid."""
    n_columns = len(normalized_names)
    if range_match := _COLUMN_RANGE.fullmatch(selector):
        start = int(range_match[1] or 0)
        stop = int(range_match[2] or n_columns)
        return range(start, stop) if stop <= n_columns else []
    if _COLUMN_INDEX.fullmatch(selector) and int(selector) < n_columns:
        return [int(selector)]
    name = normalize_column_name(selector)
    return [normalized_names.index(name)] if normalized_names.count(name) == 1 else []


def get_common_dtype(columns: Sequence[TableColumn]) -> np.dtype:
    """Return the stored data type that represents the numbers of all `columns`."""
    return get_stored_dtype(np.result_type(*{column.dtype for column in columns if column.dtype is not None}))


def get_descriptor_names(columns: Sequence[TableColumn], roles: ColumnRoles) -> tuple[str, ...] | None:
    """Return the `column_names` of a schema, or None if the descriptor columns do not name each dimension."""
    names = tuple(columns[index].name for index in roles.descriptors)
    is_list = columns[roles.descriptors[0]].is_list
    return names if not is_list and all(names) and len(set(names)) == len(names) else None


def _get_series_prefix(column: TableColumn) -> str | None:
    """Return the name of a scalar column without its final number, or None if it has no such number."""
    match = None if column.is_list else _NUMBERED_NAME.fullmatch(column.name)
    return match["prefix"] if match else None


def split_into_series(columns: Sequence[TableColumn], indices: Sequence[int]) -> list[list[int]]:
    """Divide `indices` into runs of columns with the same prefix and type. Any other column is a run of its own."""

    def get_series_key(index: int) -> object:
        prefix = _get_series_prefix(columns[index])
        return index if prefix is None else (prefix, columns[index].type_name)

    return [list(series) for _, series in groupby(indices, get_series_key)]


def format_columns(columns: Sequence[TableColumn], indices: Sequence[int] | None = None) -> str:
    """List the columns at `indices`, or all columns, with their types. A numbered series is abbreviated."""
    descriptions = []
    for series in split_into_series(columns, range(len(columns)) if indices is None else indices):
        first = columns[series[0]]
        names = repr(first.name) if len(series) == 1 else f"{first.name!r} to {columns[series[-1]].name!r}"
        descriptions.append(f"{names} ({first.type_name})")
    return format_list(descriptions, _MAX_LISTED_COLUMNS) or "none"


def _select_columns(
    columns: Sequence[TableColumn], selection: ColumnSelection, parameter_name: str, is_typed: bool
) -> list[int]:
    """Return the indices of the selected columns. Only in a typed table does a name take precedence over an index."""
    name_counts = Counter(column.name for column in columns)
    indices_by_name = {
        column.name: index
        for index, column in enumerate(columns)
        if name_counts[column.name] == 1 and (is_typed or not _COLUMN_INDEX.fullmatch(column.name))
    }
    is_expression = isinstance(selection, str) and selection not in indices_by_name
    if isinstance(selection, str):
        selectors = list(map(str.strip, selection.split(","))) if is_expression else [selection]
    else:
        selectors = list(map(str, selection))
    normalized_names = [normalize_column_name(column.name) for column in columns] if is_expression else []
    indices: list[int] = []
    for selector in selectors:
        if selector in indices_by_name:
            indices.append(indices_by_name[selector])
        elif is_expression and (selected_indices := _resolve_selector(selector, normalized_names)):
            indices += selected_indices
        else:
            raise InputError(
                f"{selector!r} in `{parameter_name}` matches no column. The table's {len(columns)} columns are "
                f"{format_columns(columns)}."
            )
    return indices


def _select_field_column(columns: Sequence[TableColumn], field: ClipField, key: Hashable, is_typed: bool) -> int:
    indices = _select_columns(columns, key if isinstance(key, str) else [key], f"{field}_column", is_typed)
    if len(indices) > 1:
        raise InputError(f"`{field}_column={key!r}` selects {format_columns(columns, indices)}; expected one column.")
    return indices[0]


def has_column(columns: Sequence[TableColumn], selector: str) -> bool:
    """Return whether a name or a 0-based index selects one of `columns`."""
    return bool(_resolve_selector(selector, [normalize_column_name(column.name) for column in columns]))


def _ends_with_word(name: str, words: AbstractSet[str]) -> bool:
    """Return whether the last word of `name`, apart from numbers and a unit, is one of `words` or its plural."""
    name_words = [word for word in split_column_name(_UNIT_SUFFIX.sub("", name)) if not word.isdecimal()]
    return bool(name_words) and not words.isdisjoint((name_words[-1], name_words[-1].removesuffix("s")))


def _is_named_like_metadata(columns: Sequence[TableColumn], series: Sequence[int]) -> bool:
    """Return whether the name of a column, or of a numbered series of columns, suggests metadata."""
    first = columns[series[0]]
    if first.is_list or len(series) > 1:
        return _ends_with_word(first.name, _SERIES_METADATA_WORDS)
    is_coordinate = normalize_column_name(_UNIT_SUFFIX.sub("", first.name)) in _COORDINATE_NAMES
    is_time = not TIME_WORDS.isdisjoint(split_column_name(_UNIT_SUFFIX.sub("", first.name)))
    return is_coordinate or is_time or _ends_with_word(first.name, _METADATA_WORDS)


def _match_descriptor_pattern(columns: Sequence[TableColumn], indices: list[int]) -> list[int]:
    """Return `indices` in descriptor order if they are one list column or one numbered series, and otherwise none.

    The numbers of a series are consecutive, and its columns have one type, which tells an integer label from floats.
    """
    if any(columns[index].dtype is None for index in indices) or len(split_into_series(columns, indices)) != 1:
        return []
    first = columns[indices[0]]
    if first.is_list:
        return [] if _is_named_like_metadata(columns, indices) else indices
    prefix = _get_series_prefix(first)
    if prefix is None or len(indices) == 1 or _is_named_like_metadata(columns, indices):
        return []
    indices_by_number = {int(columns[index].name.removeprefix(prefix)): index for index in indices}
    numbers = range(min(indices_by_number), max(indices_by_number) + 1)
    is_consecutive = len(numbers) == len(indices_by_number) == len(indices)
    return [indices_by_number[number] for number in numbers] if is_consecutive else []


def _format_ranges(indices: Sequence[int]) -> str:
    """Return a value of `descriptors` that selects `indices`."""
    selectors = []
    for _, pairs in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        consecutive_indices = [index for _, index in pairs]
        selectors.append(f"{consecutive_indices[0]}:{consecutive_indices[-1] + 1}")
    return ",".join(selectors)


def _make_selection_hint(suggestion: str) -> str:
    example = f", as in `descriptors={suggestion!r}`" if suggestion else " with `descriptors`"
    return (
        "Pass any metadata as `clip_column`, `label_column`, `group_column`, `split_column` or `positions`. To ignore "
        f"the other columns, select the descriptors{example}."
    )


def make_metadata_error(
    columns: Sequence[TableColumn], indices: Sequence[int], reasons: Mapping[int, str]
) -> InputError:
    """Return the error for the default descriptor columns at `indices`, some of which have a reason to be metadata."""
    findings = [f"{columns[index].name!r} {reason}" for index, reason in sorted(reasons.items())]
    suggestion = _format_ranges([index for index in indices if index not in reasons])
    are_numeric = all(columns[index].dtype is not None for index in indices)
    inclusion_hint = f" If all are descriptor values, pass `descriptors={_format_ranges(indices)!r}`." * are_numeric
    return InputError(
        f"Some of the table's columns do not look like descriptor values: {format_list(findings, _MAX_LISTED_COLUMNS)}"
        f". {_make_selection_hint(suggestion)}{inclusion_hint}"
    )


def _find_typed_descriptors(columns: Sequence[TableColumn], indices: list[int]) -> list[int]:
    """Return the descriptor columns if the unassigned columns at `indices` can be nothing else."""
    if descriptor_indices := _match_descriptor_pattern(columns, indices):
        return descriptor_indices
    all_series = [
        series for series in split_into_series(columns, indices) if _match_descriptor_pattern(columns, series)
    ]
    list_names = [columns[series[0]].name for series in all_series if len(series) == 1]
    suggestion = list_names[0] if list_names else _format_ranges([index for series in all_series for index in series])
    raise InputError(
        f"The descriptors are ambiguous among the table's columns {format_columns(columns, indices)}. "
        f"{_make_selection_hint(suggestion)}"
    )


def _find_untyped_descriptors(columns: Sequence[TableColumn], indices: list[int]) -> list[int]:
    """Return the unassigned columns at `indices`. Raise InputError if one holds text or is named like metadata."""
    reasons: dict[int, str] = {}
    for series in split_into_series(columns, indices):
        if columns[series[0]].dtype is None:
            reasons |= dict.fromkeys(series, "holds text")
        elif _is_named_like_metadata(columns, series):
            reasons |= dict.fromkeys(series, "is named like metadata")
    if reasons:
        raise make_metadata_error(columns, indices, reasons)
    return indices


def _check_numeric(columns: Sequence[TableColumn], indices: list[int], parameter_name: str) -> None:
    """Raise InputError unless the columns at `indices` hold numbers, or are one column of lists of numbers."""
    if not 1 <= len(indices) <= MAX_DIMS:
        raise InputError(f"`{parameter_name}` selects {len(indices)} columns; expected 1 to {MAX_DIMS}.")
    if invalid_indices := [index for index in indices if columns[index].dtype is None]:
        raise InputError(
            f"`{parameter_name}` selects {format_columns(columns, invalid_indices)}; expected columns of numbers, or "
            "one column with a flat list of numbers in each row."
        )
    if len(indices) > 1 and any(columns[index].is_list for index in indices):
        raise InputError(
            f"`{parameter_name}` selects {format_columns(columns, indices)}, but a list column must be the only one."
        )


def _check_disjoint(columns: Sequence[TableColumn], indices_by_parameter: Mapping[str, Sequence[int]]) -> None:
    """Raise InputError if a descriptor column is selected twice, or also has another role."""
    parameters_by_index: dict[int, str] = {}
    for parameter_name, indices in indices_by_parameter.items():
        for index in indices:
            if parameter_name == "descriptors" and index in parameters_by_index:
                raise InputError(
                    f"`descriptors` includes the column {columns[index].name!r}, which `{parameters_by_index[index]}` "
                    "has already selected. To use its values twice, copy the column."
                )
            parameters_by_index[index] = parameter_name


def assign_column_roles(
    columns: Sequence[TableColumn],
    descriptors: ColumnSelection | None,
    positions: ColumnSelection | None,
    field_columns: Mapping[ClipField, Hashable | None],
    index_columns: Sequence[int] = (),
    *,
    is_typed: bool = True,
) -> ColumnRoles:
    """Return the role of each column that is used. `field_columns` has the name of each field's column, or None.

    Without `descriptors`, every column needs a role, except those at `index_columns`, which hold the table's index.
    Text files and workbooks are not typed. Their descriptors can have any names, and keep the order of the file.
    """
    for name, count in Counter(column.name for column in columns).most_common(1):
        if is_typed and count > 1:
            raise InputError(f"The table has {count} columns named {name!r}, but column names must be unique.")
    clip_fields = {
        field: _select_field_column(columns, field, name, is_typed)
        for field, name in field_columns.items()
        if name is not None
    }
    indices_by_parameter = {f"{field}_column": [index] for field, index in clip_fields.items()}

    position_indices = []
    if positions is not None:
        position_indices = _select_columns(columns, positions, "positions", is_typed)
        _check_numeric(columns, position_indices, "positions")
        if not columns[position_indices[0]].is_list and len(position_indices) not in (2, 3):
            raise InputError(
                f"`positions` selects {format_columns(columns, position_indices)}; expected 2 columns (x and y), 3 "
                "columns (x, y and t), or one column of such lists."
            )
        indices_by_parameter["positions"] = position_indices

    if descriptors is None:
        assigned_indices = {*index_columns, *position_indices, *clip_fields.values()}
        unassigned_indices = [index for index in range(len(columns)) if index not in assigned_indices]
        if not unassigned_indices:
            raise InputError(
                f"The table has no columns left for the descriptors. Its columns are {format_columns(columns)}."
            )
        find_descriptors = _find_typed_descriptors if is_typed else _find_untyped_descriptors
        descriptor_indices = find_descriptors(columns, unassigned_indices)
    else:
        descriptor_indices = _select_columns(columns, descriptors, "descriptors", is_typed)
    _check_disjoint(columns, indices_by_parameter | {"descriptors": descriptor_indices})
    _check_numeric(columns, descriptor_indices, "descriptors")
    return ColumnRoles(descriptor_indices, position_indices, clip_fields)
