"""Collections over pandas and Dask DataFrames with one descriptor in each row. Importing this module imports pandas."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xxhash

from dhbow.data.clip_runs import ClipRuns
from dhbow.data.collection import Collection
from dhbow.data.column_content import ColumnSample, check_column_content, get_sample_size
from dhbow.data.pandas_columns import (
    SAMPLED_ROW_COUNT,
    MatrixColumns,
    describe_columns,
    find_clip_runs,
    get_first_list_length,
)
from dhbow.data.table_columns import (
    ClipField,
    ColumnSelection,
    TableColumn,
    assign_column_roles,
    get_common_dtype,
    get_descriptor_names,
)
from dhbow.errors import InputError
from dhbow.parallel.partitions import FramePartitions

if TYPE_CHECKING:
    import dask.array as da
    import dask.dataframe as dd

_STRING_CONVERSION_HINT = (
    "Dask converts a column of arrays to strings unless its option dataframe.convert-string is False."
)

type _FieldKeys = Mapping[ClipField, Hashable]  # the name of each field's column or index level


class _PandasTable:
    """A pandas DataFrame, whose values become NumPy arrays."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame
        self.meta = frame

    def read_first_rows(self, keys: list[Hashable]) -> pd.DataFrame:
        return self._frame.iloc[:SAMPLED_ROW_COUNT]

    def find_clips(self, keys: _FieldKeys, positions: MatrixColumns | None) -> ClipRuns:
        return find_clip_runs(self._frame, keys)

    def make_array(self, columns: MatrixColumns) -> np.ndarray:
        return columns.convert(self._frame)


def _copy_first_rows(partition: pd.DataFrame) -> pd.DataFrame:
    return partition.iloc[:SAMPLED_ROW_COUNT].copy()


@dataclass(frozen=True)
class _RowOrder:
    """The columns that show whether two computations of a partition have the same rows in the same order.

    They include the positions, which are read separately from the descriptors, and must stay aligned with them.
    """

    clip_key: Hashable
    positions: MatrixColumns | None

    @property
    def keys(self) -> list[Hashable]:
        return [self.clip_key, *(self.positions.keys if self.positions else ())]

    def compute_hash(self, partition: pd.DataFrame, runs: ClipRuns) -> int:
        digest = xxhash.xxh3_64(ascii((runs.n_rows, runs.starts, runs.values["clip"])).encode())
        if self.positions and runs.n_rows:
            digest.update(np.ascontiguousarray(self.positions.convert(partition)))
        return digest.intdigest()


def _scan_partition(keys: _FieldKeys, order: _RowOrder, index: int, partition: pd.DataFrame) -> tuple[ClipRuns, int]:
    """Return the clips of a partition, and the hash of its row order."""
    try:
        runs = find_clip_runs(partition, keys)
        return runs, order.compute_hash(partition, runs)
    except InputError as error:
        raise InputError(f"In partition {index} of the frame, counting rows from its start: {error}") from error


def _convert_partition(
    columns: MatrixColumns, order: _RowOrder, order_hash: int, first_row: int, partition: pd.DataFrame
) -> np.ndarray:
    """Return the values of a partition, after checking that its rows are those that `_scan_partition` found."""
    try:
        is_unchanged = order.compute_hash(partition, find_clip_runs(partition, {"clip": order.clip_key})) == order_hash
    except InputError:
        is_unchanged = False
    if not is_unchanged:
        raise InputError(
            f"The frame's partition that starts in row {first_row} has other rows than when the collection was "
            "created. Its files have changed, or it comes from a shuffle, whose row order varies. Call the frame's "
            "persist() or write it to Parquet first."
        )
    return np.ascontiguousarray(columns.convert(partition, first_row))


class _DaskTable:
    """A Dask DataFrame, whose values become Dask arrays with one chunk for each nonempty partition."""

    _order: _RowOrder

    def __init__(self, frame: dd.DataFrame) -> None:
        self._frame = frame
        self.meta = frame._meta
        self._first_rows = pd.DataFrame()  # cached, because they cost a read of an entire partition
        self._partition_sizes: dict[int, int] = {}  # of the nonempty partitions, by index
        self._partition_hashes: dict[int, int] = {}

    def _select_columns(self, keys: list[Hashable]) -> FramePartitions:
        return FramePartitions(self._frame, [key for key in keys if key in self.meta.columns])

    def read_first_rows(self, keys: list[Hashable]) -> pd.DataFrame:
        """Return the first rows of the first nonempty partition."""
        if not set(keys).issubset(self._first_rows.columns):
            partitions = self._select_columns(keys)
            for index in range(len(partitions)):
                (self._first_rows,) = partitions.compute("sample_frame", {index: _copy_first_rows})
                if len(self._first_rows):
                    break
        return self._first_rows

    def find_clips(self, keys: _FieldKeys, positions: MatrixColumns | None) -> ClipRuns:
        """Read the columns in `keys` and the positions, and record the partitions for `make_array`."""
        self._order = _RowOrder(keys["clip"], positions)
        partitions = self._select_columns([*keys.values(), *self._order.keys])
        functions = {index: partial(_scan_partition, keys, self._order, index) for index in range(len(partitions))}
        runs = ClipRuns({field: str(key) for field, key in keys.items()})
        for index, (partition_runs, order_hash) in enumerate(partitions.compute("find_clips", functions)):
            runs.extend(partition_runs)
            if partition_runs.n_rows:
                self._partition_sizes[index] = partition_runs.n_rows
                self._partition_hashes[index] = order_hash
        return runs

    def make_array(self, columns: MatrixColumns) -> da.Array:
        functions = {}
        first_row = 0
        for index, size in self._partition_sizes.items():
            functions[index] = partial(
                _convert_partition, columns, self._order, self._partition_hashes[index], first_row
            )
            first_row += size
        meta = np.empty((0, columns.n_dims), columns.dtype)
        partitions = self._select_columns([*self._order.keys, *columns.keys])
        return partitions.to_dask_array("read_frame", functions, list(self._partition_sizes.values()), meta)


def _open_table(frame: object) -> _PandasTable | _DaskTable:
    if isinstance(frame, pd.DataFrame):
        return _PandasTable(frame)
    dask_dataframe = sys.modules.get("dask.dataframe")
    if dask_dataframe is not None and isinstance(frame, dask_dataframe.DataFrame):
        return _DaskTable(frame)
    frame_type = type(frame)
    hint = " Call its to_pandas()." if hasattr(frame, "to_pandas") else ""
    raise InputError(
        f"`frame` must be a pandas or Dask DataFrame, not {frame_type.__module__}.{frame_type.__qualname__}.{hint}"
    )


def _describe_matrix(table: _PandasTable | _DaskTable, columns: list[TableColumn], indices: list[int]) -> MatrixColumns:
    """Describe the 2-D array that the columns at `indices` form."""
    keys = table.meta.columns[indices].tolist()
    is_list = columns[indices[0]].is_list
    n_dims = get_first_list_length(table.read_first_rows(keys)[keys[0]]) if is_list else len(keys)
    return MatrixColumns(keys, is_list, n_dims, get_common_dtype([columns[index] for index in indices]))


def read_dataframe(
    frame: pd.DataFrame | dd.DataFrame,
    clip_column: Hashable = "clip_id",
    *,
    descriptors: ColumnSelection | None = None,
    positions: ColumnSelection | None = None,
    label_column: Hashable | None = None,
    group_column: Hashable | None = None,
    split_column: Hashable | None = None,
    channels: Mapping[str, tuple[int, int]] | None = None,
    origin: Mapping[str, object] | None = None,
) -> Collection:
    """Create a collection over the rows of `frame`. `Collection.from_dataframe` describes the parameters."""
    table = _open_table(frame)
    meta = table.meta
    if clip_column is None:
        raise InputError("`clip_column=None` must be the name of a column or of an index level.")
    if meta.columns.nlevels > 1:
        raise InputError(f"The frame has {meta.columns.nlevels} levels of column names; expected 1. Flatten them.")
    field_columns: dict[ClipField, Hashable] = {
        "clip": clip_column,
        "label": label_column,
        "group": group_column,
        "split": split_column,
    }
    index_levels = set(meta.index.names) - {None, *meta.columns}
    keys = {field: key for field, key in field_columns.items() if key in index_levels}

    object_keys = meta.columns[meta.dtypes == np.dtype(object)].tolist()
    object_sample = table.read_first_rows(object_keys) if object_keys else meta
    if object_keys and not len(object_sample):  # the columns' types are unknown
        return Collection.from_arrays([], channels=channels, origin=origin)
    columns = describe_columns(meta, object_sample)
    named_columns = {field: key for field, key in field_columns.items() if field not in keys}
    try:
        roles = assign_column_roles(columns, descriptors, positions, named_columns)
    except InputError as error:
        if isinstance(table, _DaskTable) and all(
            column.dtype is None for column in columns if column.name != str(clip_column)
        ):
            raise InputError(f"{error} {_STRING_CONVERSION_HINT}") from error
        raise
    keys |= {field: meta.columns[index] for field, index in roles.clip_fields.items()}

    position_columns = _describe_matrix(table, columns, roles.positions) if roles.positions else None
    runs = table.find_clips(keys, position_columns)
    if not runs.n_rows:
        return Collection.from_arrays([], channels=channels, origin=origin)
    descriptor_columns = _describe_matrix(table, columns, roles.descriptors)
    rows = table.make_array(descriptor_columns)
    if descriptors is None and isinstance(rows, np.ndarray):  # a Dask frame's descriptors stay unread
        first_rows = rows[: get_sample_size(rows.shape[1])]
        first_clips = np.split(first_rows, runs.starts[1 : len(first_rows)])
        check_column_content([ColumnSample(columns, roles.descriptors, first_clips)])
    clips = Collection.from_dask_array(
        rows,
        np.append(runs.starts, runs.n_rows),
        names=runs.values["clip"],
        labels=runs.values.get("label"),
        groups=runs.values.get("group"),
        splits=runs.values.get("split"),
        positions=table.make_array(position_columns) if position_columns else None,
        channels=channels,
        origin=origin,
    )
    return clips.replace_schema(replace(clips.schema, column_names=get_descriptor_names(columns, roles)))
