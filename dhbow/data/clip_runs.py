"""Division of a long table's rows into clips. Import this module where it is used, because it imports pyarrow."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dhbow.data.arrow_columns import is_list_type
from dhbow.data.table_columns import ClipField
from dhbow.errors import InputError
from dhbow.utils.formatting import capitalize_first
from dhbow.utils.slicing import make_slices

_BATCH_ROWS = 2**20  # limits the runs that become Python objects before a table of interleaved clips is rejected


def _normalize_values(array: pa.Array, field: ClipField) -> pa.Array:
    """Return `array` as strings, numbers or lists of labels, with null for NaN. Dates and times become strings."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_floating(array.type):
        array = array.cast(pa.float64())
        return pc.if_else(pc.is_nan(array), None, array)
    is_label_list = field == "label" and is_list_type(array.type)
    if is_label_list or pa.types.is_integer(array.type) or pa.types.is_boolean(array.type):
        return array
    return array.cast(pa.large_string())


def _find_run_ends(array: pa.Array) -> np.ndarray:
    """Return the index after each run of equal values. Nulls are equal to each other."""
    if is_list_type(array.type):
        array = pc.binary_join(array.cast(pa.list_(pa.string())), "\0")
    return pc.run_end_encode(array).run_ends.to_numpy()


class ClipRuns:
    """The clips in the first `n_rows` rows of a table, each a run of rows with one identifier and the same metadata.

    `column_names` has the column of each field. Without a "clip" column, all rows are one clip. `starts` and each list
    in `values` have one entry per clip. `locate_row` gives the phrase for a 0-based row index in messages.
    """

    def __init__(
        self, column_names: Mapping[ClipField, str], locate_row: Callable[[int], str] = "row {}".format
    ) -> None:
        self._locate_row = locate_row
        self.n_rows = 0
        self.starts: list[int] = []
        self.values: dict[ClipField, list[Any]] = {"clip": [], **{field: [] for field in column_names}}
        self._column_names = column_names
        self._clip_names: set[str] = set()

    def add_rows(self, arrays: Mapping[ClipField, pa.Array | pa.ChunkedArray], n_rows: int) -> None:
        """Append the next `n_rows` rows of the table. Raise InputError if they do not continue it with valid clips."""
        for row_slice in make_slices(n_rows, _BATCH_ROWS):
            batch_size = row_slice.stop - row_slice.start
            is_start = np.zeros(batch_size + 1, bool)
            is_start[0] = True
            batches = {}
            for field, array in arrays.items():
                batch = array[row_slice]
                try:
                    batch = batch.combine_chunks() if isinstance(batch, pa.ChunkedArray) else batch
                    batches[field] = _normalize_values(batch, field)
                    is_start[_find_run_ends(batches[field])] = True
                except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                    raise InputError(
                        f"`{field}_column={self._column_names[field]!r}` has the type {array.type}; expected strings "
                        "or numbers."
                    ) from error
            starts = np.flatnonzero(is_start[:-1])
            run_values = {field: batch.take(starts) for field, batch in batches.items()}
            names = self._convert_names(run_values.pop("clip"), starts) if "clip" in arrays else [""] * len(starts)
            values = {field: array.to_pylist() for field, array in run_values.items()}
            self._add_runs(starts, {"clip": names, **values}, batch_size)

    def extend(self, other: ClipRuns) -> None:
        """Append the clips of the table's next rows. A clip may continue from the previous rows."""
        if other.n_rows:
            self._add_runs(np.array(other.starts), other.values, other.n_rows)

    def _convert_names(self, identifiers: pa.Array, starts: np.ndarray) -> list[str]:
        names = identifiers.cast(pa.large_string()).fill_null("")
        missing_index = names.index("").as_py()
        if missing_index >= 0:
            location = self._locate_row(self.n_rows + int(starts[missing_index]))
            raise InputError(
                f"{capitalize_first(location)} has no clip identifier in the column "
                f"{self._column_names['clip']!r}. Fill it in, or remove the row."
            )
        return names.to_pylist()

    def _add_runs(self, starts: np.ndarray, values: Mapping[ClipField, list[Any]], n_rows: int) -> None:
        continues_clip = self.n_rows > 0 and all(values[field][0] == self.values[field][-1] for field in values)
        new_runs = slice(int(continues_clip), None)
        self.starts += (self.n_rows + starts[new_runs]).tolist()
        for field, field_values in values.items():
            self.values[field] += field_values[new_runs]
        self.n_rows += n_rows
        self._clip_names.update(values["clip"])
        if len(self._clip_names) < len(self.starts):
            raise self._make_repeated_clip_error()

    def _make_repeated_clip_error(self) -> InputError:
        """Describe the first clip that has two runs: its rows are scattered, or its metadata varies."""
        first_runs: dict[str, int] = {}
        for run, name in enumerate(self.values["clip"]):
            first_run = first_runs.setdefault(name, run)
            if first_run != run:
                break
        first_location = self._locate_row(self.starts[first_run])
        location = self._locate_row(self.starts[run])
        if first_run < run - 1:
            return InputError(
                f"The rows of clip {name!r} are not consecutive: it starts in {first_location}, and again "
                f"in {location}. Sort the table by {self._column_names['clip']!r} if these rows are one "
                "clip, or give different clips different identifiers."
            )
        field = next(field for field, values in self.values.items() if values[first_run] != values[run])
        is_named = "clip" in self._column_names
        clip_phrase = f"clip {name!r}" if is_named else "the clip"
        hint = "" if is_named else " If the table has several clips, pass `clip_column`."
        return InputError(
            f"The column {self._column_names[field]!r} varies within {clip_phrase}: it is "
            f"{self.values[field][first_run]!r} in {first_location}, but {self.values[field][run]!r} in "
            f"{location}. All rows of a clip must have the same {field}.{hint}"
        )
