"""`ClipTable`: one value for each clip in each of several columns, which are decoded only when they are used."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from functools import cached_property, partial
from typing import Any, SupportsIndex

import numpy as np

from dhbow.data.columns import CategoricalColumn, Column, ConcatenatedColumn
from dhbow.data.schema import ClipInfo, make_clip_infos
from dhbow.utils.arrays import make_object_array
from dhbow.utils.runtime import suspend_gc

type ClipIndex = slice | Sequence[int] | np.ndarray


class ClipTable:
    """An immutable table with one row for each clip.

    A column that is named after a field of `ClipInfo` is an object array of that field's values, except that "duration"
    is a float array in which NaN is unknown. If the table lacks such a column, every clip has the field's default.
    Selecting rows or columns loads nothing.
    """

    def __init__(self, clip_count: int, columns: Mapping[str, Column], indices: np.ndarray | None = None) -> None:
        self._clip_count = clip_count
        self._columns = columns
        self._indices = indices  # of this table's rows in the columns, or None for all rows

    @classmethod
    def from_columns(cls, clip_count: int, columns: Mapping[str, np.ndarray]) -> ClipTable:
        arrays = {name: values.astype(float) if name == "duration" else values for name, values in columns.items()}
        return cls(clip_count, {name: Column.from_array(values) for name, values in arrays.items()})

    @classmethod
    def from_infos(cls, infos: Sequence[ClipInfo]) -> ClipTable:
        columns = {"name": make_object_array(())}
        for field, values in zip(ClipInfo._fields, zip(*infos, strict=True), strict=False):
            if field == "name" or values.count(ClipInfo._field_defaults[field]) < len(infos):
                columns[field] = make_object_array(values)
        return cls.from_columns(len(infos), columns)

    @classmethod
    def concatenate(cls, tables: Sequence[ClipTable]) -> ClipTable:
        """Return the rows of one or more `tables`, in order."""
        if len(tables) == 1:
            return tables[0]
        names = dict.fromkeys(name for table in tables for name in table.column_names)
        columns = {name: ConcatenatedColumn([table._get_lazy_column(name) for table in tables]) for name in names}
        return cls(sum(map(len, tables)), columns)

    def __len__(self) -> int:
        return self._clip_count

    def __getitem__(self, index: ClipIndex) -> ClipTable:
        indices = self._all_indices[index]
        return ClipTable(len(indices), self._columns, indices)

    @cached_property
    def _all_indices(self) -> np.ndarray:
        return np.arange(len(self)) if self._indices is None else self._indices

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return ClipTable.from_columns, (len(self), {name: self.get_column(name) for name in self.column_names})

    @property
    def column_names(self) -> list[str]:
        return list(self._columns)

    def _get_lazy_column(self, name: str) -> Column:
        if name in self._columns:
            column = self._columns[name]
            return column if self._indices is None else Column(len(self), partial(column.read, self._indices))
        if name == "duration":
            return Column.from_array(np.broadcast_to(np.nan, len(self)))
        return CategoricalColumn.from_constant(len(self), ClipInfo._field_defaults[name])

    def get_column(self, name: str) -> np.ndarray:
        """Return a new array with one value for each clip."""
        return self._columns[name].read(self._indices) if name in self._columns else self._get_lazy_column(name).read()

    def iter_column(self, name: str) -> Iterator[Any]:
        return self._get_lazy_column(name).iter_values()

    def select_columns(self, names: Iterable[str] | Mapping[str, str]) -> ClipTable:
        """Return those of the columns `names` that exist. A mapping gives each of them a new name."""
        new_names = names if isinstance(names, Mapping) else {name: name for name in names}
        columns = {new_names[name]: column for name, column in self._columns.items() if name in new_names}
        return ClipTable(len(self), columns, self._indices)

    def drop_columns(self, names: AbstractSet[str]) -> ClipTable:
        return self.select_columns(self._columns.keys() - names)

    def join(self, other: ClipTable) -> ClipTable:
        """Return this table with the columns of `other`, which has the same clips, added or replaced."""
        columns = {name: table._get_lazy_column(name) for table in (self, other) for name in table.column_names}
        return ClipTable(len(self), columns)

    def assign_columns(self, columns: Mapping[str, np.ndarray]) -> ClipTable:
        return self.join(ClipTable.from_columns(len(self), columns))

    def match_values(self, name: str, values: AbstractSet[object]) -> np.ndarray:
        """Return a mask of the clips whose value in the column `name` is among `values`."""
        return self._get_lazy_column(name).match(values) if values else np.zeros(len(self), bool)

    def search_names(self, fragments: AbstractSet[str]) -> np.ndarray:
        """Return a mask of the clips whose name, in Unicode form NFC and case-folded, contains one of `fragments`."""
        return self._get_lazy_column("name").search(fragments) if fragments else np.zeros(len(self), bool)

    def factorize(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return categories, which may repeat or be unused, and the index of each clip's value among them."""
        if name not in self._columns or self._indices is None:
            return self._get_lazy_column(name).factorize()
        categories, codes = self._columns[name].factorize()
        return categories, codes[self._indices]

    def count_values(self, name: str) -> Counter[Any]:
        """Return the number of clips that have each distinct value in the column `name`."""
        categories, codes = self.factorize(name)
        code_counts = np.bincount(codes)
        used_codes = np.flatnonzero(code_counts)
        counts: Counter[Any] = Counter()
        for value, count in zip(categories[used_codes].tolist(), code_counts[used_codes].tolist(), strict=True):
            counts[value] += count
        return counts

    @suspend_gc()
    def make_infos(self) -> list[ClipInfo]:
        """Return a record for each clip. This takes far more time and memory than a column does."""
        if len(self) == 0:
            return []
        columns = {field: self.get_column(field) for field in ClipInfo._fields if field in self._columns}
        if "duration" in columns:
            columns["duration"] = np.where(np.isnan(columns["duration"]), np.array(None), columns["duration"])
        return list(make_clip_infos(len(self), {field: values.tolist() for field, values in columns.items()}))
