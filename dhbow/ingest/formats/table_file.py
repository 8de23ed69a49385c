"""The base class of text tables, workbooks and Parquet files, which divides their rows into clips."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dhbow.data.clip_metadata import as_label_set
from dhbow.data.column_content import ColumnSample, get_sample_size
from dhbow.data.schema import ClipInfo
from dhbow.data.table_columns import ClipField, ColumnRoles, TableColumn, assign_column_roles, has_column
from dhbow.ingest.formats.base import (
    ArrayFragment,
    DescriptorFile,
    ImportOptions,
    make_nested_clip_name,
    scale_positions,
)

if TYPE_CHECKING:
    import pyarrow as pa

    from dhbow.data.clip_runs import ClipRuns


class TableBatch(NamedTuple):
    """Consecutive rows of a table."""

    descriptors: np.ndarray  # finite
    positions: np.ndarray | None  # not yet scaled
    fields: Mapping[ClipField, pa.Array | pa.ChunkedArray]


def assign_table_roles(
    columns: Sequence[TableColumn], options: ImportOptions, index_columns: Sequence[int], *, is_typed: bool
) -> ColumnRoles:
    field_columns = {
        field: name
        for field, name in options.field_columns.items()
        if field not in options.optional_fields or has_column(columns, name)
    }
    return assign_column_roles(
        columns, options.descriptors, options.positions, field_columns, index_columns, is_typed=is_typed
    )


def _make_clip_info(file_info: ClipInfo, runs: ClipRuns, index: int) -> ClipInfo:
    """Return the metadata of a clip. Its columns override what the file's path gives."""
    values = {field: field_values[index] for field, field_values in runs.values.items()}
    name = make_nested_clip_name(file_info, values["clip"]) if values["clip"] else file_info.name
    return file_info._replace(
        name=name,
        labels=as_label_set(values["label"], f"clip {name!r}") if "label" in values else file_info.labels,
        group=values.get("group", file_info.group),
        split=values.get("split", file_info.split),
    )


class TableFile(DescriptorFile):
    """A table with one descriptor in each row. It holds one clip, or with `clip_column` any number of clips."""

    validates_output = True
    reads_clip_columns = True

    _columns: list[TableColumn]
    _roles = ColumnRoles([], [], {})

    @abstractmethod
    def _iter_batches(self) -> Iterator[TableBatch]:
        """Yield the rows in batches that are not empty. A batch may overwrite the previous one."""

    def _locate_row(self, row_index: int) -> str:
        return f"row {row_index}"

    def _set_roles(self, columns: list[TableColumn], roles: ColumnRoles) -> None:
        self._columns = columns
        self._roles = roles
        self.names_clips = "clip" in roles.clip_fields

    def _make_fragments(self, batch: TableBatch) -> list[ArrayFragment]:
        fragments = [ArrayFragment("descriptors", batch.descriptors)]
        if batch.positions is not None:
            extent = self.options.extent
            assert not isinstance(extent, str)  # `read_schema` rejects a name
            fragments.append(ArrayFragment("positions", scale_positions(batch.positions, extent)))
        return fragments

    def _divide_into_clips(self, info: ClipInfo) -> Iterator[ArrayFragment | ClipInfo]:
        from dhbow.data.clip_runs import ClipRuns

        field_names = {field: self._columns[index].name for field, index in self._roles.clip_fields.items()}
        runs = ClipRuns(field_names, self._locate_row)
        clip_index = 0
        for batch in self._iter_batches():
            first_row = runs.n_rows
            runs.add_rows(batch.fields, len(batch.descriptors))
            fragments = self._make_fragments(batch)
            start = 0
            for next_clip_start in runs.starts[clip_index + 1 :]:
                stop = next_clip_start - first_row
                yield from (ArrayFragment(name, rows[start:stop]) for name, rows in fragments if stop > start)
                yield _make_clip_info(info, runs, clip_index)
                clip_index += 1
                start = stop
            yield from (ArrayFragment(name, rows[start:]) for name, rows in fragments)
        if runs.n_rows:
            yield _make_clip_info(info, runs, clip_index)
        elif not self.names_clips:
            yield info

    def read(self, info: ClipInfo) -> Iterator[ArrayFragment | ClipInfo]:
        if self._roles.clip_fields:
            yield from self._divide_into_clips(info)
            return
        for batch in self._iter_batches():
            yield from self._make_fragments(batch)
        if self._roles.descriptors or self.options.clip_column is None:
            yield info

    def read_sample(self) -> ColumnSample:
        """Return the first descriptors of a table that has any. Call this instead of `read`."""
        clips: list[list[np.ndarray]] = [[]]
        n_rows = 0
        for item in self.read(ClipInfo("")):
            if isinstance(item, ClipInfo):
                clips.append([])
            elif item.array_name == "descriptors":
                sample_size = get_sample_size(item.rows.shape[1])
                clips[-1].append(item.rows[: sample_size - n_rows].copy())
                n_rows += len(item.rows)
                if n_rows >= sample_size:
                    break
        arrays = [np.concatenate(fragments) for fragments in clips if fragments]
        return ColumnSample(self._columns, self._roles.descriptors, arrays)
