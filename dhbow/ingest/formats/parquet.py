"""Parquet tables, with one descriptor in each row."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from dhbow.data.schema import EMPTY_SCHEMA, DescriptorSchema
from dhbow.data.table_columns import ColumnRoles, TableColumn, get_common_dtype, get_descriptor_names
from dhbow.errors import InputError
from dhbow.ingest.formats.base import ImportOptions, check_table_options
from dhbow.ingest.formats.table_file import TableBatch, TableFile, assign_table_roles
from dhbow.ingest.formats.text_table import open_text_table
from dhbow.ingest.limits import check_decompressed_size, translate_read_errors
from dhbow.utils.arrays import are_finite
from dhbow.utils.slicing import get_block_size

if TYPE_CHECKING:
    import pyarrow as pa

_SIGNATURE = b"PAR1"  # at the start and at the end of a file
_READ_BUFFER_BYTES = 2**16  # for each column; without a buffer, Arrow reads an entire row group at once
_UNNAMED_INDEX = re.compile(r"__index_level_[0-9]+__|__null_dask_index__")  # as pandas and Dask store it


@lru_cache(maxsize=8)  # most files of an import have one schema, and a wide one takes longer than a small file's rows
def _assign_roles(serialized_schema: bytes, options: ImportOptions) -> tuple[list[TableColumn], ColumnRoles]:
    import pyarrow as pa

    from dhbow.data.arrow_columns import describe_arrow_column

    schema = pa.ipc.read_schema(pa.py_buffer(serialized_schema))
    columns = [describe_arrow_column(field.name, field.type) for field in schema]
    index_columns = [index for index, column in enumerate(columns) if _UNNAMED_INDEX.fullmatch(column.name)]
    return columns, assign_table_roles(columns, options, index_columns, is_typed=True)


class ParquetTableFile(TableFile):
    """A Parquet file. It is read in batches of rows."""

    extensions = (".parquet", ".pq")

    def can_read(self) -> bool:
        if super().can_read():
            return True
        # The text formats share this parser, so a text file is not opened a second time.
        with suppress(InputError):
            if not open_text_table(self).file.starts_with(_SIGNATURE):
                return False
        with self.path.open("rb", buffering=0) as file:
            if file.read(len(_SIGNATURE)) != _SIGNATURE:
                return False
            file.seek(-len(_SIGNATURE), os.SEEK_END)
            return file.read() == _SIGNATURE

    def read_schema(self) -> DescriptorSchema:
        options = self.options
        check_table_options(options)
        with translate_read_errors(self.path, "Parquet"):
            self._open_table()
            if not self._n_rows:
                return EMPTY_SCHEMA
            self._n_dims = self._count_values(self._roles.descriptors)
            self._n_coordinates = self._count_values(self._roles.positions)
        if self._n_coordinates not in (0, 2, 3):
            raise InputError(
                f"`positions={options.positions!r}` has {self._n_coordinates} values in each row; expected 2 (x and y) "
                "or 3 (x, y and t)."
            )
        self._dtype = get_common_dtype([self._columns[index] for index in self._roles.descriptors])
        check_decompressed_size(self._n_rows * self._n_dims * self._dtype.itemsize, self.path.stat().st_size)
        names = get_descriptor_names(self._columns, self._roles)
        return DescriptorSchema(self._n_dims, self._dtype, bool(self._n_coordinates), column_names=names)

    def _open_table(self) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        # Given a path instead of a file, Arrow would also interpret it as a URL.
        source = self.resources.enter_context(pa.OSFile(os.fsencode(self.path)))
        self._table = pq.ParquetFile(
            source, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        self._n_rows = self._table.metadata.num_rows
        if self._n_rows or self._table.metadata.num_columns:
            serialized_schema = self._table.schema_arrow.remove_metadata().serialize().to_pybytes()
            self._set_roles(*_assign_roles(serialized_schema, self.options))

    def _get_names(self, indices: list[int]) -> list[str]:
        return [self._columns[index].name for index in indices]

    def _iter_record_batches(self, indices: list[int], batch_size: int) -> Iterator[pa.RecordBatch]:
        names = self._get_names(sorted(set(indices)))
        with translate_read_errors(self.path, "Parquet"):
            yield from self._table.iter_batches(batch_size, columns=names, use_threads=False)

    def _count_values(self, indices: list[int]) -> int:
        """Return the number of values that the columns at `indices` have in one row."""
        from dhbow.data.arrow_columns import get_list_length

        if not indices or not self._columns[indices[0]].is_list:
            return len(indices)
        first_batch = next(self._iter_record_batches(indices, 1))
        return get_list_length(first_batch.column(0), self._columns[indices[0]].name)

    def _convert_batch(self, batch: pa.RecordBatch, first_row: int) -> TableBatch:
        from dhbow.data.arrow_columns import convert_columns

        names = self._get_names(self._roles.descriptors)
        descriptors = convert_columns(batch.select(names), self._n_dims, self._dtype, first_row)
        if not are_finite(descriptors):
            row, column = np.argwhere(~np.isfinite(descriptors))[0]
            name = names[min(column, len(names) - 1)]
            raise InputError(f"The column {name!r} has NaN or infinity in row {first_row + row}.")
        positions = None
        if self._n_coordinates:
            position_batch = batch.select(self._get_names(self._roles.positions))
            positions = convert_columns(position_batch, self._n_coordinates, np.dtype(np.float64), first_row)
        fields = {field: batch.column(self._columns[index].name) for field, index in self._roles.clip_fields.items()}
        with translate_read_errors(self.path, "Parquet"):  # Arrow does not validate text when it reads it
            for values in fields.values():
                values.validate(full=True)
        return TableBatch(descriptors, positions, fields)

    def _iter_batches(self) -> Iterator[TableBatch]:
        if not self._n_rows:
            return
        roles = self._roles
        used_indices = [*roles.descriptors, *roles.positions, *roles.clip_fields.values()]
        n_rows = 0
        for batch in self._iter_record_batches(used_indices, get_block_size(self._n_dims) // 4):
            yield self._convert_batch(batch, n_rows)
            n_rows += batch.num_rows
        if n_rows != self._n_rows:
            raise InputError(f"The file has {n_rows} rows, but its footer states {self._n_rows}.")
