"""The arrays in MATLAB files."""

import math
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dhbow.ingest.formats.hdf5_arrays import open_hdf5
from dhbow.ingest.formats.stored_arrays import (
    StoredArray,
    StoredArrays,
    describe_matlab_class,
    make_empty_array,
    make_in_memory_array,
)

_MAX_SMALL_FILE_BYTES = 2**18  # even at the highest compression ratio, such a file stays within the limits
_MATLAB_DTYPES = {"double": "float64", "single": "float32", "logical": "bool"}

# These are from MathWorks' "MAT-File Format". The header ends with the version and the byte order.
_HEADER_BYTES = 128
_VERSION_5_SUFFIX = b"\x00\x01IM"
_VERSION_73_SUFFIX = b"\x00\x02IM"
_MATRIX_ELEMENT = 14
_COMPRESSED_ELEMENT = 15
_COMPLEX_OR_LOGICAL_FLAGS = 0xA00
_ELEMENT_DTYPES = {1: "i1", 2: "u1", 3: "<i2", 4: "<u2", 5: "<i4", 6: "<u4", 7: "<f4", 9: "<f8", 12: "<i8", 13: "<u8"}
_CLASS_DTYPES = dict(enumerate(["f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"], start=6))

type _VariableHeader = tuple[str, tuple[int, ...], str]  # name, shape and class


def _split_elements(content: memoryview) -> list[tuple[int, memoryview]]:
    """Return the type and the data of each consecutive data element."""
    elements = []
    offset = 0
    while offset < len(content):
        element_type, n_bytes = struct.unpack_from("<II", content, offset)
        if element_type >> 16:  # up to four bytes share eight with their type and length
            elements.append((element_type & 0xFFFF, content[offset + 4 : offset + 8][: element_type >> 16]))
            offset += 8
            continue
        if offset + 8 + n_bytes > len(content):
            raise ValueError("a data element is truncated")
        elements.append((element_type, content[offset + 8 : offset + 8 + n_bytes]))
        offset += 8 + n_bytes + (0 if element_type == _COMPRESSED_ELEMENT else -n_bytes % 8)
    return elements


def parse_real_matrices(content: bytes) -> dict[str, np.ndarray] | None:
    """Return the variables of a version 5 file, or None unless all are valid arrays of real numbers.

    For a small file, this takes a tenth of the time of SciPy, which reads all other files and reports their errors.
    """
    matrices = {}
    with suppress(KeyError, TypeError, ValueError, struct.error, zlib.error):
        for element in _split_elements(memoryview(content)[_HEADER_BYTES:]):
            if element[0] == _COMPRESSED_ELEMENT:
                (element,) = _split_elements(memoryview(zlib.decompress(element[1])))
            (_, flag_data), (_, shape_data), (_, name), (value_type, value_data) = _split_elements(element[1])
            flags, _ = struct.unpack("<II", flag_data)
            shape = np.frombuffer(shape_data, "<u4").tolist()
            values = np.frombuffer(value_data, _ELEMENT_DTYPES[value_type])
            is_real_matrix = element[0] == _MATRIX_ELEMENT and not flags & _COMPLEX_OR_LOGICAL_FLAGS
            if not (is_real_matrix and name and len(values) == math.prod(shape)):
                return None
            values = _convert_to_class(values, np.dtype(_CLASS_DTYPES[flags & 0xFF]))
            matrices[str(name, "latin1")] = values.reshape(shape, order="F")
        return matrices
    return None


def _convert_to_class(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    # MATLAB saves integer values in the smallest type that holds them, whatever the variable's class.
    return values.astype(dtype, casting="same_kind", copy=False)


def _list_variables(file: BinaryIO) -> list[_VariableHeader]:
    from scipy.io import whosmat
    from scipy.io.matlab import varmats_from_mat

    try:
        return whosmat(file)
    except TypeError:  # SciPy finds no shape for an instance of a class
        variable_files = varmats_from_mat(file)
    headers = []
    for name, variable_file in variable_files:
        try:
            headers += whosmat(variable_file)
        except TypeError:
            headers.append((name, (), "object"))
    return headers


def _read_variable(file: BinaryIO, name: str, dtype: np.dtype) -> np.ndarray:
    from scipy.io import loadmat

    return _convert_to_class(loadmat(file, variable_names=[name])[name], dtype)


def _list_arrays(file: BinaryIO) -> StoredArrays:
    arrays = {}
    for name, shape, matlab_class in _list_variables(file):
        if name.startswith("__"):  # the workspace of objects and functions
            continue
        if matlab_class in _MATLAB_DTYPES or matlab_class.startswith(("int", "uint")):
            dtype = np.dtype(_MATLAB_DTYPES.get(matlab_class, matlab_class))
            arrays[name] = make_in_memory_array(shape, dtype, partial(_read_variable, file, name, dtype))
        else:
            arrays[name] = make_empty_array(describe_matlab_class(matlab_class))
    return arrays


@contextmanager
def open_matlab(path: Path) -> Iterator[StoredArrays]:
    with path.open("rb") as file:
        is_small = os.fstat(file.fileno()).st_size <= _MAX_SMALL_FILE_BYTES
        content = file.read(-1 if is_small else _HEADER_BYTES)
        version = content[_HEADER_BYTES - len(_VERSION_5_SUFFIX) : _HEADER_BYTES]
        if version == _VERSION_73_SUFFIX:
            with open_hdf5(path) as arrays:
                yield arrays
        elif is_small and version == _VERSION_5_SUFFIX and (matrices := parse_real_matrices(content)):
            yield {name: StoredArray(values.shape, values.dtype, values.view) for name, values in matrices.items()}
        else:
            yield _list_arrays(file)
