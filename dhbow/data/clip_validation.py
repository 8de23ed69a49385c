"""Validation of the descriptor and position arrays that users pass in."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from dhbow.data.clip_metadata import format_clip_name
from dhbow.data.clip_table import ClipTable
from dhbow.data.lazy_rows import LazyRows
from dhbow.errors import InputError
from dhbow.parallel.map_reduce import run_blocks
from dhbow.utils.arrays import are_finite, make_object_array
from dhbow.utils.formatting import capitalize_first
from dhbow.utils.runtime import suspend_gc
from dhbow.utils.slicing import get_block_size, make_slices
from dhbow.utils.validation import STORED_DTYPES, as_positions, as_rows

_BLOCKS_PER_FINITE_CHECK = 4


def _are_uniform(values: Sequence[object]) -> bool:
    """Return whether validating the first array validates all: they have one stored data type and one width."""
    if set(map(type, values)) != {np.ndarray}:
        return False
    arrays = cast(Sequence[np.ndarray], values)
    formats = {(array.dtype, array.shape[1:]) for array in arrays}
    return len(formats) == 1 and arrays[0].dtype in STORED_DTYPES and arrays[0].ndim == 2 and len(arrays[0]) > 0


class ClipValidator:
    """A validator of the array shapes of consecutive clips. It does not read descriptor values.

    Unless `n_dims` is given, the first clip with descriptors is the reference for `n_dims` and `has_positions`.
    """

    def __init__(self, n_dims: int = 0, has_positions: bool = False, reference_phrase: str = "") -> None:
        self.n_dims = n_dims
        self.has_positions = has_positions
        self.reference_phrase = reference_phrase
        self._dtypes: set[np.dtype] = set()

    @property
    def dtype(self) -> np.dtype:
        """The data type that represents the values of all validated clips."""
        return np.result_type(*self._dtypes) if self._dtypes else np.dtype(np.float32)

    def validate(
        self, descriptors: ArrayLike | None, positions: ArrayLike | None, clip_phrase: str
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return the next clip's descriptors and positions. Both are None for an empty clip."""
        rows = None if descriptors is None else as_rows(descriptors, clip_phrase)
        if rows is None or len(rows) == 0:
            return None, None

        has_positions = positions is not None
        if not self.n_dims:
            self.n_dims = rows.shape[1]
            self.has_positions = has_positions
            self.reference_phrase = clip_phrase
        if rows.shape[1] != self.n_dims:
            raise InputError(
                f"{capitalize_first(clip_phrase)} has width {rows.shape[1]}, "
                f"but {self.reference_phrase} has width {self.n_dims}. All clips must have the same width."
            )
        if has_positions != self.has_positions:
            raise InputError(
                f"Only one of {self.reference_phrase} and {clip_phrase} has positions. "
                "Pass positions for all clips or for none."
            )
        self._dtypes.add(rows.dtype)
        return rows, as_positions(positions, len(rows), clip_phrase) if has_positions else None

    @suspend_gc()
    def validate_all(
        self, arrays: Sequence[ArrayLike | None], positions: Sequence[ArrayLike | None] | None, table: ClipTable
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the results of `validate` as two object arrays. `table` has the clips' names."""
        no_positions = np.empty(len(arrays), object)
        if positions is None and _are_uniform(arrays):
            self.validate(arrays[0], None, "")
            return make_object_array(arrays), no_positions
        clip_phrases = map(format_clip_name, table.get_column("name"), range(len(table)), strict=True)
        results = list(
            map(self.validate, arrays, no_positions if positions is None else positions, clip_phrases, strict=True)
        )
        return make_object_array(rows for rows, _ in results), make_object_array(rows for _, rows in results)


def _is_slice_finite(rows: LazyRows, row_slice: slice) -> bool:
    return all(are_finite(batch) for _, batch in rows[row_slice].iter_batches())


def find_non_finite_block(rows: LazyRows) -> slice | None:
    """Scan `rows` on this process's threads, and return the first block that contains NaN or infinity, if any."""
    if rows.dtype.kind != "f":
        return None
    row_slices = make_slices(len(rows), get_block_size(rows.n_dims) * _BLOCKS_PER_FINITE_CHECK)
    finite_flags = run_blocks("check", partial(_is_slice_finite, rows), row_slices, in_process=True)
    return next(
        (row_slice for row_slice, is_finite in zip(row_slices, finite_flags, strict=True) if not is_finite), None
    )
