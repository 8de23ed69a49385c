"""Checks of the output of file formats that do not validate it themselves. Kernels trust what a store holds."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from dhbow.data.schema import ClipInfo, DescriptorSchema, validate_column_names
from dhbow.errors import InputError
from dhbow.ingest.formats.base import ArrayFragment
from dhbow.utils.validation import MAX_DIMS, as_positions, check_finite, check_integer, get_stored_dtype


def validate_schema(schema: DescriptorSchema) -> DescriptorSchema:
    """Return `schema` as a store manifest would give it back, so that the two compare equal."""
    n_dims = check_integer(schema.n_dims, "n_dims", 0, MAX_DIMS)
    dtype = get_stored_dtype(np.dtype(schema.dtype))
    validated = DescriptorSchema.from_validated(
        n_dims, dtype, bool(schema.has_positions), schema.channels, schema.origin
    )
    return replace(validated, column_names=validate_column_names(schema.column_names, n_dims))


def _validate_descriptors(rows: np.ndarray, schema: DescriptorSchema, first_row: int) -> np.ndarray:
    if rows.ndim != 2 or rows.shape[1] != schema.n_dims:
        raise InputError(f"The file gives descriptors of shape {rows.shape}; expected (n_rows, {schema.n_dims}).")
    if not np.can_cast(rows.dtype, schema.dtype, "same_kind"):
        raise InputError(f"The file gives descriptors of dtype {rows.dtype}; expected {schema.dtype}.")
    with np.errstate(over="ignore"):  # an overflow gives infinity, which is reported below
        rows = np.ascontiguousarray(rows, schema.dtype)
    return check_finite(rows, "The file", first_row)


def validate_items(
    items: Iterable[ArrayFragment | ClipInfo], schema: DescriptorSchema
) -> Iterator[ArrayFragment | ClipInfo]:
    """Yield the output of `DescriptorFile.read` in the stored dtypes. Raise InputError if it contradicts `schema`."""
    array_names = ("descriptors", "positions") if schema.has_positions else ("descriptors",)
    row_counts = dict.fromkeys(array_names, 0)  # of the current clip
    for item in items:
        if isinstance(item, ClipInfo):
            if len(set(row_counts.values())) > 1:
                raise InputError(
                    f"The file gives {row_counts['descriptors']} descriptors and {row_counts['positions']} positions "
                    f"for the clip {item.name!r}; expected one position for each descriptor."
                )
            row_counts = dict.fromkeys(array_names, 0)
            yield item
            continue
        rows = np.asarray(item.rows)
        if not rows.size:
            continue
        if item.array_name not in array_names:
            raise InputError(f"The file gives the array {item.array_name!r}, but its schema has only {array_names}.")
        if item.array_name == "descriptors":
            rows = _validate_descriptors(rows, schema, row_counts["descriptors"])
        else:
            rows = as_positions(rows, len(rows), "the file")
        row_counts[item.array_name] += len(rows)
        yield ArrayFragment(item.array_name, rows)
    # The writer would assign these rows to the next file's clip.
    if any(row_counts.values()):
        raise InputError("The file gives rows that belong to no clip. Its format must yield a ClipInfo after them.")
