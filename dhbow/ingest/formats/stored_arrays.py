"""The description of an array in a file, which is read only when it is opened."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from dhbow.errors import InputError
from dhbow.ingest.limits import MAX_IN_MEMORY_BYTES
from dhbow.utils.formatting import format_size

UNNAMED = ""  # the key of the only array in a format that stores no names


class SliceableArray(Protocol):
    """A NumPy array or an HDF5 dataset."""

    def __getitem__(self, key: slice | tuple[slice, slice], /) -> np.ndarray: ...


class StoredArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    open: Callable[[], SliceableArray]
    is_transposed: bool = False  # MATLAB 7.3 stores the axes in the reverse of the order that its user sees
    read_attribute: Callable[[str], np.ndarray | None] | None = None  # of the array, or of a group that contains it
    unsupported_content: str | None = None  # what it is and how to convert it, if it is not an array of numbers

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def logical_shape(self) -> tuple[int, ...]:
        """The shape that the array's author saw."""
        return self.shape[::-1] if self.is_transposed else self.shape

    @property
    def is_real(self) -> bool:
        return self.dtype.kind in "buif"


type StoredArrays = dict[str, StoredArray]


def make_in_memory_array(shape: tuple[int, ...], dtype: np.dtype, read: Callable[[], np.ndarray]) -> StoredArray:
    """Describe an array that can only be read in full, and whose size is therefore limited."""

    def read_within_limit() -> np.ndarray:
        n_bytes = math.prod(shape) * dtype.itemsize
        if n_bytes > MAX_IN_MEMORY_BYTES:
            raise InputError(
                f"The file has an array of {format_size(n_bytes)}, which exceeds the limit of "
                f"{MAX_IN_MEMORY_BYTES // 2**30} GB for its format. Save it as .npy or HDF5."
            )
        return read()

    return StoredArray(shape, dtype, read_within_limit)


def make_empty_array(unsupported_content: str | None = None) -> StoredArray:
    """Describe an array without values, or with `unsupported_content` a variable that cannot be read."""
    values = np.empty((0, 0), object if unsupported_content else float)
    return StoredArray(values.shape, values.dtype, lambda: values, unsupported_content=unsupported_content)


def describe_matlab_class(matlab_class: str) -> str:
    """Return the `unsupported_content` of a MATLAB variable that is not a full numeric array."""
    match matlab_class:
        case "cell":
            return "a MATLAB cell array. Join its cells with cell2mat, or save each cell in a file of its own"
        case "struct":
            return "a MATLAB struct. Save its fields as variables, with save(FILE, '-struct', NAME)"
        case "sparse":
            return "a sparse MATLAB matrix. Convert it with full"
        case "char":
            return "MATLAB text. Save a numeric array instead"
    return (
        "a MATLAB object, such as a table or binaryFeatures. Save its numbers as an array, such as table2array(T) or "
        "features.Features"
    )
