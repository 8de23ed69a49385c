"""Conversion of Arrow columns to NumPy rows. Import this module where it is used, because it imports pyarrow."""

from contextlib import suppress
from functools import cache

import numpy as np
import pyarrow as pa

from dhbow.data.table_columns import TableColumn
from dhbow.errors import InputError
from dhbow.utils.validation import MAX_DIMS


def _get_storage_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the list type that stores a 1-D tensor, and any other type unchanged."""
    is_vector = isinstance(arrow_type, pa.FixedShapeTensorType) and len(arrow_type.shape) == 1
    return arrow_type.storage_type if is_vector else arrow_type


def is_list_type(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


@cache
def _describe_type(arrow_type: pa.DataType) -> tuple[str, np.dtype | None, bool]:
    arrow_type = _get_storage_type(arrow_type)
    is_list = is_list_type(arrow_type)
    value_type = arrow_type.value_type if is_list else arrow_type
    is_numeric = pa.types.is_integer(value_type) or pa.types.is_floating(value_type) or pa.types.is_boolean(value_type)
    dtype = np.dtype(value_type.to_pandas_dtype()) if is_numeric else None
    if dtype is not None:
        type_name = dtype.name
    elif pa.types.is_dictionary(value_type):
        type_name = "category"
    else:
        type_name = str(value_type).removeprefix("large_")
    return f"list of {type_name}" if is_list else type_name, dtype, is_list


def describe_arrow_column(name: str, arrow_type: pa.DataType) -> TableColumn:
    return TableColumn(name, *_describe_type(arrow_type))


def make_missing_value_error(column_name: str, row_index: int) -> InputError:
    return InputError(f"The column {column_name!r} has a missing value in row {row_index}.")


def check_no_nulls(array: pa.Array, column_name: str, first_row: int) -> None:
    """Raise InputError if `array` has a null. `first_row` is the index of its first row in the table."""
    if array.null_count:
        raise make_missing_value_error(column_name, first_row + array.is_null().index(True).as_py())


def _as_list_array(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def get_list_length(array: pa.Array, column_name: str) -> int:
    """Return the length of the list in the table's first row, with which `array` starts."""
    first_cell = _as_list_array(array)[:1]
    check_no_nulls(first_cell, column_name, 0)
    length = len(first_cell.flatten())
    if not 1 <= length <= MAX_DIMS:
        raise InputError(f"The column {column_name!r} has {length} values in row 0; expected 1 to {MAX_DIMS}.")
    return length


def convert_lists(array: pa.Array, column_name: str, n_dims: int, first_row: int) -> np.ndarray:
    """Return the (n_rows, n_dims) values of a column of lists, without a copy unless they are booleans."""
    array = _as_list_array(array)
    check_no_nulls(array, column_name, first_row)
    lengths = array.value_lengths().to_numpy()
    if (lengths != n_dims).any():
        index = int((lengths != n_dims).argmax())
        raise InputError(
            f"The column {column_name!r} has {lengths[index]} values in row {first_row + index}, but {n_dims} in row 0."
        )
    values = array.flatten()
    if values.null_count:
        raise make_missing_value_error(column_name, first_row + values.is_null().index(True).as_py() // n_dims)
    return values.to_numpy(zero_copy_only=False).reshape(len(array), n_dims)


def convert_columns(batch: pa.RecordBatch, n_dims: int, dtype: np.dtype, first_row: int) -> np.ndarray:
    """Return the (n_rows, n_dims) values of a batch that has numeric columns, or one column of lists."""
    first_field = batch.schema.field(0)
    if describe_arrow_column(first_field.name, first_field.type).is_list:
        return convert_lists(batch.column(0), first_field.name, n_dims, first_row).astype(dtype, copy=False)
    # One call is much faster for a short batch, but it rejects nulls, booleans and some mixtures of types.
    with suppress(pa.ArrowTypeError, pa.ArrowNotImplementedError):
        return np.ascontiguousarray(batch.to_tensor(row_major=False).to_numpy(), dtype)
    transposed_rows = np.empty((n_dims, batch.num_rows), dtype)
    for name, array, out in zip(batch.schema.names, batch.columns, transposed_rows, strict=True):
        check_no_nulls(array, name, first_row)
        out[:] = array.to_numpy(zero_copy_only=False)
    return np.ascontiguousarray(transposed_rows.T)
