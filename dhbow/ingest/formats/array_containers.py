"""Lazy access to the arrays in NumPy, MATLAB, HDF5, safetensors and vecs files.

Nothing is unpickled, no link to another file is followed, and no array is read before it is opened.
"""

import io
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import IO, BinaryIO, Literal

import numpy as np

from dhbow.errors import InputError
from dhbow.ingest.formats.hdf5_arrays import open_hdf5
from dhbow.ingest.formats.matlab_arrays import open_matlab
from dhbow.ingest.formats.stored_arrays import (
    UNNAMED,
    StoredArray,
    StoredArrays,
    make_empty_array,
    make_in_memory_array,
)
from dhbow.ingest.limits import check_decompressed_size, translate_read_errors
from dhbow.utils.validation import MAX_DIMS

_MMAP_THRESHOLD_BYTES = 2**24  # reading a smaller array is faster than mapping it
_MAX_UNCHECKED_BYTES = 2**20  # arrays of this size are within the decompression limit, whatever the file's size
_MAX_NPY_HEADER_BYTES = 10_000  # as in NumPy
_SCIPY_SPARSE_MEMBERS = {"data", "format", "shape"}
_SAFETENSORS_DTYPES = {
    "BOOL": "?", "U8": "u1", "U16": "u2", "U32": "u4", "U64": "u8", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8",
    "F16": "f2", "F32": "f4", "F64": "f8",
}  # fmt: skip

type _NpyHeader = tuple[tuple[int, ...], bool, np.dtype]  # shape, whether in Fortran order, and dtype


# Parsing dominates the time to read a small file, and many files have the same header.
@lru_cache(maxsize=2**12)
def _parse_npy_header(length_field_bytes: int, header: bytes) -> _NpyHeader:
    parse = np.lib.format.read_array_header_1_0 if length_field_bytes == 2 else np.lib.format.read_array_header_2_0
    return parse(io.BytesIO(header))


def _read_npy_header(file: IO[bytes]) -> _NpyHeader:
    version = np.lib.format.read_magic(file)
    length_field = file.read(2 if version == (1, 0) else 4)
    header_bytes = min(int.from_bytes(length_field, "little"), _MAX_NPY_HEADER_BYTES)
    return _parse_npy_header(len(length_field), length_field + file.read(header_bytes))


def _read_or_map_array(
    file: BinaryIO, offset: int, shape: tuple[int, ...], dtype: np.dtype, order: Literal["C", "F"] = "C"
) -> np.ndarray:
    n_bytes = math.prod(shape) * dtype.itemsize
    if n_bytes > _MMAP_THRESHOLD_BYTES:
        return np.memmap(file, dtype, "r", offset, shape, order)
    file.seek(offset)
    return np.ndarray(shape, dtype, file.read(n_bytes), order=order)


def _make_trailing_data_error(first_bytes: bytes, shape: tuple[int, ...]) -> InputError:
    if first_bytes == np.lib.format.MAGIC_PREFIX:
        return InputError(
            "The file has several arrays, from repeated calls of numpy.save on one open file. Read them with repeated "
            "calls of numpy.load on the open file, and save their concatenation, or each in a file of its own."
        )
    return InputError(f"The file has more data than the shape {shape} in its header. Write it again with numpy.save.")


@contextmanager
def _open_npy(path: Path) -> Iterator[StoredArrays]:
    with path.open("rb") as file:
        shape, is_fortran_order, dtype = _read_npy_header(file)
        offset = file.tell()

        def read_values() -> np.ndarray:
            available_bytes = os.fstat(file.fileno()).st_size - offset
            expected_bytes = math.prod(shape) * dtype.itemsize
            if available_bytes < expected_bytes:
                raise InputError(
                    f"The file is truncated: it has {available_bytes:,} of its array's {expected_bytes:,} bytes."
                )
            if available_bytes > expected_bytes:
                file.seek(offset + expected_bytes)
                raise _make_trailing_data_error(file.read(len(np.lib.format.MAGIC_PREFIX)), shape)
            return _read_or_map_array(file, offset, shape, dtype, "F" if is_fortran_order else "C")

        yield {UNNAMED: StoredArray(shape, dtype, read_values)}


def _read_npz_member(archive: zipfile.ZipFile, member_name: str) -> np.ndarray:
    with archive.open(member_name) as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
        file.read(1)  # the CRC is verified only at the end of the member
    return array


@contextmanager
def _open_npz(path: Path) -> Iterator[StoredArrays]:
    with zipfile.ZipFile(path) as archive:
        arrays = {}
        for member_name in archive.namelist():
            if member_name.endswith(".npy"):
                with archive.open(member_name) as file:
                    shape, _, dtype = _read_npy_header(file)
                read_values = partial(_read_npz_member, archive, member_name)
                arrays[member_name.removesuffix(".npy")] = make_in_memory_array(shape, dtype, read_values)
        if arrays.keys() >= _SCIPY_SPARSE_MEMBERS and arrays["format"].dtype.kind in "SU":
            raise InputError(
                "The file is a SciPy sparse matrix. Write scipy.sparse.load_npz(FILE).toarray() with numpy.save."
            )
        yield arrays


@contextmanager
def _open_safetensors(path: Path) -> Iterator[StoredArrays]:
    from safetensors import deserialize, safe_open

    @cache
    def read_raw_tensors() -> dict[str, bytes]:
        return {name: tensor["data"] for name, tensor in deserialize(path.read_bytes())}

    def read_bfloat16(name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Convert a type that NumPy lacks. Its bits are the upper half of the same float32 value."""
        upper_bits = np.frombuffer(read_raw_tensors()[name], "<u2").astype(np.uint32)
        return (upper_bits << 16).view(np.float32).reshape(shape)

    with safe_open(path, "numpy") as file:
        arrays = {}
        for name in file.keys():  # noqa: SIM118 (the file is not iterable)
            tensor = file.get_slice(name)
            shape = tuple(tensor.get_shape())
            type_name = tensor.get_dtype()
            if type_name == "BF16":
                arrays[name] = make_in_memory_array(shape, np.dtype(np.float32), partial(read_bfloat16, name, shape))
            elif type_name in _SAFETENSORS_DTYPES:
                dtype = np.dtype(_SAFETENSORS_DTYPES[type_name])
                arrays[name] = make_in_memory_array(shape, dtype, partial(file.get_tensor, name))
            else:
                arrays[name] = make_empty_array(f"a tensor of type {type_name}. Save it as float16 or float32")
        yield arrays


@contextmanager
def _open_vecs(dtype: np.dtype, path: Path) -> Iterator[StoredArrays]:
    """Open a file in which each row is its int32 length followed by its values."""
    with path.open("rb") as file:
        file_bytes = os.fstat(file.fileno()).st_size
        n_dims = int.from_bytes(file.read(4), "little", signed=True)
        if file_bytes and not 1 <= n_dims <= MAX_DIMS:
            raise InputError(f"The file's first row has length {n_dims}; expected 1 to {MAX_DIMS}.")
        record_dtype = np.dtype([("length", "<i4"), ("values", dtype, (n_dims,))])
        n_complete_rows, trailing_bytes = divmod(file_bytes, record_dtype.itemsize)

        def read_values() -> np.ndarray:
            records = _read_or_map_array(file, 0, (n_complete_rows,), record_dtype)
            mismatched_rows = np.flatnonzero(records["length"] != n_dims)
            if len(mismatched_rows):
                row = mismatched_rows[0]
                raise InputError(f"Row {row + 1} has length {records['length'][row]}, but row 1 has length {n_dims}.")
            if trailing_bytes:
                raise InputError(f"The file is truncated in row {n_complete_rows + 1}.")
            return records["values"]

        # The incomplete row is counted, so that a file with no other row is reported instead of read as empty.
        n_rows = n_complete_rows + 1 if trailing_bytes else n_complete_rows
        yield {UNNAMED: StoredArray((n_rows, n_dims), dtype, read_values)}


_OPENERS: dict[str, Callable[[Path], AbstractContextManager[StoredArrays]]] = {
    ".npy": _open_npy,
    ".npz": _open_npz,
    ".mat": open_matlab,
    ".h5": open_hdf5,
    ".hdf5": open_hdf5,
    ".safetensors": _open_safetensors,
    ".fvecs": partial(_open_vecs, np.dtype("<f4")),
    ".bvecs": partial(_open_vecs, np.dtype("u1")),
}

ARRAY_EXTENSIONS = tuple(_OPENERS)


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


@contextmanager
def open_arrays(path: Path) -> Iterator[StoredArrays]:
    """Yield a regular file's arrays by name. Any exception inside the block becomes an InputError about the file."""
    extension = path.suffix.lower()
    if extension not in _OPENERS:
        raise InputError(f"The file has the extension {extension!r}; expected one of {', '.join(_OPENERS)}.")
    with translate_read_errors(path, f"a {extension} file"), _OPENERS[extension](path) as arrays:
        total_bytes = sum(array.n_bytes for array in arrays.values())
        if total_bytes > _MAX_UNCHECKED_BYTES and UNNAMED not in arrays:  # .npy and vecs have no compression
            check_decompressed_size(total_bytes, path.stat().st_size)
        yield arrays
