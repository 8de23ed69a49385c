"""Inspection and conversion of the columns of a pandas DataFrame. Importing this module imports pandas and pyarrow."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from dhbow.data.arrow_columns import convert_lists, describe_arrow_column, get_list_length, make_missing_value_error
from dhbow.data.clip_runs import ClipRuns
from dhbow.data.table_columns import ClipField, TableColumn
from dhbow.errors import InputError

SAMPLED_ROW_COUNT = 64  # of a column of Python objects, to find its type

_CONVERSION_ERRORS = (pa.ArrowException, TypeError, OverflowError)


def _describe_column(name: str, values: pd.Series) -> TableColumn:
    try:
        column = describe_arrow_column(name, pa.array(values.iloc[:SAMPLED_ROW_COUNT].dropna().iloc[:1]).type)
        # One number says nothing about the other objects in its column.
        if column.is_list or values.dtype != object:
            return column
    except _CONVERSION_ERRORS:
        pass
    return TableColumn(name, str(values.dtype), None)


def describe_columns(frame: pd.DataFrame, object_sample: pd.DataFrame) -> list[TableColumn]:
    """Describe the columns of `frame`. `object_sample` has at least the first rows of those with Python objects."""
    columns = []
    columns_by_dtype: dict[object, TableColumn] = {}
    for index, (key, dtype) in enumerate(frame.dtypes.items()):
        if dtype == np.dtype(object):
            columns.append(_describe_column(str(key), object_sample[[key]].iloc[:, 0]))
            continue
        if dtype not in columns_by_dtype:
            columns_by_dtype[dtype] = _describe_column("", frame.iloc[:, index])
        columns.append(columns_by_dtype[dtype]._replace(name=str(key)))
    return columns


def find_clip_runs(frame: pd.DataFrame, keys: Mapping[ClipField, Hashable]) -> ClipRuns:
    """Divide `frame` into clips. `keys` has the name of each field's column or index level."""
    arrays = {}
    for field, key in keys.items():
        values = frame[key] if key in frame.columns else frame.index.get_level_values(key)
        try:
            arrays[field] = pa.array(values, from_pandas=True)
        except _CONVERSION_ERRORS as error:
            raise InputError(f"`{field}_column={key!r}` must hold only strings or only numbers: {error}.") from error
    runs = ClipRuns({field: str(key) for field, key in keys.items()})
    runs.add_rows(arrays, len(frame))
    return runs


def _describe_cell(cell: object) -> str:
    if isinstance(cell, np.ndarray):
        return f"a {cell.ndim}-D array of {cell.dtype}"
    return f"a {type(cell).__name__}"


def _convert_to_list_arrays(values: pd.Series, first_row: int) -> list[pa.Array]:
    """Return the chunks of a column of lists or arrays, without a copy if it is already in Arrow's format."""
    if values.dtype == object and values.hasnans:
        raise make_missing_value_error(str(values.name), first_row + int(values.isna().to_numpy().argmax()))
    try:
        array = pa.array(values)
    except _CONVERSION_ERRORS as error:
        expected = _describe_cell(values.iloc[0])
        for index, description in enumerate(map(_describe_cell, values)):
            if description != expected:
                raise InputError(
                    f"The column {values.name!r} has {description} in row {first_row + index}, but {expected} in row "
                    f"{first_row}."
                ) from error
        raise InputError(f"The column {values.name!r} must hold flat lists of numbers: {error}.") from error
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    if not describe_arrow_column("", array.type).is_list:
        raise InputError(
            f"The column {values.name!r} has {_describe_cell(values.iloc[0])} in row {first_row}; expected a list."
        )
    return [chunk for chunk in chunks if len(chunk)]


def get_first_list_length(values: pd.Series) -> int:
    """Return the length of the first list in a column, or 0 if the column is empty."""
    if values.empty:
        return 0
    return get_list_length(_convert_to_list_arrays(values.iloc[:1], 0)[0], str(values.name))


@dataclass(frozen=True)
class MatrixColumns:
    """The columns of a frame that form an (n_rows, n_dims) array: one for each dimension, or one column of lists."""

    keys: list[Hashable]
    is_list: bool
    n_dims: int
    dtype: np.dtype

    def convert(self, frame: pd.DataFrame, first_row: int = 0) -> np.ndarray:
        """Return the values of a nonempty `frame`, as a view if possible. `first_row` is its offset in the table."""
        if self.is_list:
            return self._convert_lists(frame[self.keys[0]], first_row)
        selection = frame[self.keys]
        for key, dtype in selection.dtypes.items():
            # NumPy's data types have no missing value other than NaN, which is reported with its clip.
            if not isinstance(dtype, np.dtype) and selection[key].hasnans:
                raise make_missing_value_error(str(key), first_row + int(selection[key].isna().argmax()))
        return selection.to_numpy(self.dtype)

    def _convert_lists(self, values: pd.Series, first_row: int) -> np.ndarray:
        blocks = []
        for array in _convert_to_list_arrays(values, first_row):
            rows = convert_lists(array, str(values.name), self.n_dims, first_row)
            if rows.dtype.kind not in "buif" or not np.can_cast(rows.dtype, self.dtype):
                raise InputError(
                    f"The column {values.name!r} has {rows.dtype} values from row {first_row}, which the {self.dtype} "
                    "of its first row cannot represent."
                )
            blocks.append(rows.astype(self.dtype, copy=False))
            first_row += len(rows)
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
