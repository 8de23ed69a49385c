"""The columns of a `ClipTable`.

A Python object for each of a million clips takes about a second to create. A stored column therefore stays encoded, and
answers a query from its encoded form where it can. Subclasses override methods of `Column` only to be faster.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from functools import cached_property, partial
from itertools import chain

import numpy as np

from dhbow.utils.arrays import make_object_array

_MAX_SEARCHED_VALUES = 16  # searching a column's bytes for more values takes longer than decoding it


class Column:
    """An immutable sequence of `length` values, which `load` returns as an array when they are first needed."""

    def __init__(self, length: int, load: Callable[[], np.ndarray]) -> None:
        self.length = length
        self._load = load

    @classmethod
    def from_array(cls, values: np.ndarray) -> Column:
        return cls(len(values), values.view)

    @cached_property
    def _values(self) -> np.ndarray:
        return self._load()

    def read(self, indices: np.ndarray | None = None) -> np.ndarray:
        """Return a new array of all values, or of those at the non-negative `indices`."""
        return self._values.copy() if indices is None else self._values[indices]

    def iter_values(self) -> Iterator[object]:
        return iter(self.read().tolist())

    def factorize(self) -> tuple[np.ndarray, np.ndarray]:
        """Return categories, which may repeat, and the index of each value among them."""
        first_indices: dict[object, int] = {}
        indices = map(first_indices.setdefault, self._values.tolist(), range(self.length), strict=True)
        return self._values, np.fromiter(indices, np.int64, self.length)

    def match(self, values: AbstractSet[object]) -> np.ndarray:
        """Return a mask of the elements that are among `values`."""
        return np.fromiter(map(values.__contains__, self.iter_values()), bool, self.length)

    def search(self, fragments: AbstractSet[str]) -> np.ndarray:
        """Return a mask of the strings that contain one of `fragments`, once in Unicode form NFC and case-folded."""
        pattern = re.compile("|".join(map(re.escape, fragments)))
        texts = map(str.casefold, map(partial(unicodedata.normalize, "NFC"), self.read().tolist()))
        return np.fromiter(map(bool, map(pattern.search, texts)), bool, self.length)


class CategoricalColumn(Column):
    """A column whose values are `codes` into the categories that `load_categories` returns."""

    def __init__(self, codes: np.ndarray, load_categories: Callable[[], np.ndarray]) -> None:
        super().__init__(len(codes), load_categories)
        self._codes = codes

    @classmethod
    def from_constant(cls, length: int, value: object) -> CategoricalColumn:
        return cls(np.broadcast_to(np.int32(0), length), make_object_array([value]).view)

    def read(self, indices: np.ndarray | None = None) -> np.ndarray:
        return self._values[self._codes if indices is None else self._codes[indices]]

    def factorize(self) -> tuple[np.ndarray, np.ndarray]:
        return self._values, self._codes

    def match(self, values: AbstractSet[object]) -> np.ndarray:
        return Column.from_array(self._values).match(values)[self._codes]


class EncodedStringColumn(Column):
    """A column of strings. `content` includes the UTF-8 encoding of each, and `decode` returns them."""

    def __init__(self, length: int, content: bytes, decode: Callable[[], np.ndarray]) -> None:
        super().__init__(length, decode)
        self._content = content

    def match(self, values: AbstractSet[object]) -> np.ndarray:
        if len(values) <= _MAX_SEARCHED_VALUES and all(isinstance(value, str) for value in values):
            encoded_values = (str(value).encode(errors="replace") for value in values)
            if not any(map(self._content.__contains__, encoded_values)):
                return np.zeros(self.length, bool)
        return super().match(values)

    def search(self, fragments: AbstractSet[str]) -> np.ndarray:
        text = unicodedata.normalize("NFC", self._content.decode(errors="ignore")).casefold()
        return super().search(fragments) if any(map(text.__contains__, fragments)) else np.zeros(self.length, bool)


class ConcatenatedColumn(Column):
    """The values of one or more columns in turn. It loads only those that a query needs."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._offsets = np.cumsum([0, *(column.length for column in columns)])
        self.length = int(self._offsets[-1])

    def read(self, indices: np.ndarray | None = None) -> np.ndarray:
        if indices is None:
            return np.concatenate([column.read() for column in self._columns])
        if len(indices) == 0:
            return self._columns[0].read(indices)
        order = np.argsort(indices, kind="stable")
        index_groups = np.split(indices[order], indices[order].searchsorted(self._offsets[1:-1]))
        groups = zip(self._columns, index_groups, self._offsets, strict=False)
        sorted_values = np.concatenate([column.read(group - offset) for column, group, offset in groups if len(group)])
        values = np.empty_like(sorted_values)
        values[order] = sorted_values
        return values

    def iter_values(self) -> Iterator[object]:
        return chain.from_iterable(column.iter_values() for column in self._columns)

    def factorize(self) -> tuple[np.ndarray, np.ndarray]:
        all_categories, all_codes = zip(*(column.factorize() for column in self._columns), strict=True)
        code_offsets = np.cumsum([0, *map(len, all_categories)]).tolist()
        return np.concatenate(all_categories), np.concatenate(list(map(np.add, all_codes, code_offsets, strict=False)))

    def match(self, values: AbstractSet[object]) -> np.ndarray:
        return np.concatenate([column.match(values) for column in self._columns])

    def search(self, fragments: AbstractSet[str]) -> np.ndarray:
        return np.concatenate([column.search(fragments) for column in self._columns])
