"""The arrays in HDF5 files, including MATLAB's version 7.3."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np

from dhbow.errors import InputError
from dhbow.ingest.formats.stored_arrays import (
    SliceableArray,
    StoredArray,
    StoredArrays,
    describe_matlab_class,
    make_empty_array,
)

if TYPE_CHECKING:
    import h5py

_MAX_SMALL_DATASET_BYTES = 2**22
_NUMERIC_MATLAB_PREFIXES = ("double", "single", "logical", "int", "uint")


def _describe_matlab_variable(node: h5py.HLObject, array: StoredArray) -> StoredArray:
    """Apply the attributes with which MATLAB describes a dataset."""
    matlab_class = np.bytes_(node.attrs["MATLAB_class"]).decode()
    if not matlab_class.startswith(_NUMERIC_MATLAB_PREFIXES) or "MATLAB_object_decode" in node.attrs:
        return make_empty_array(describe_matlab_class(matlab_class))
    if node.attrs.get("MATLAB_empty"):  # the dataset then holds the array's shape instead of its values
        return make_empty_array()
    return array._replace(is_transposed=True)


class _Hdf5Reader:
    """An open file. It uses h5py's low-level functions, which take half the time for a small file."""

    def __init__(self, path: Path) -> None:
        try:
            import h5py
        except ModuleNotFoundError as error:
            raise InputError(
                "The file is in HDF5 format, which requires the package h5py. Run 'pip install h5py'. If that finds no "
                "wheel for this version of Python, use Python 3.14, or convert the file to .npy or .npz."
            ) from error
        self._h5py = h5py
        self._file_id = h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY)
        # Only the most recent one, because a file can have millions, and each takes several kilobytes.
        self._open_datasets: dict[bytes, h5py.h5d.DatasetID] = {}

    def close(self) -> None:
        for dataset_id in self._open_datasets.values():
            dataset_id.close()
        self._file_id.close()

    def _open_dataset(self, name: bytes) -> h5py.h5d.DatasetID:
        if name not in self._open_datasets:
            self._open_datasets = {name: self._h5py.h5d.open(self._file_id, name)}
        return self._open_datasets[name]

    def _read_values(self, name: bytes, shape: tuple[int, ...], dtype: np.dtype) -> SliceableArray:
        """Return the values of a small dataset, or an object that reads slices of a large one."""
        if math.prod(shape) * dtype.itemsize > _MAX_SMALL_DATASET_BYTES:
            return self._h5py.Dataset(self._open_dataset(name), readonly=True)
        values = np.zeros(shape, dtype)
        self._open_dataset(name).read(self._h5py.h5s.ALL, self._h5py.h5s.ALL, values)
        return values

    def _read_attribute(self, dataset_name: str, attribute_name: str) -> np.ndarray | None:
        """Return an attribute of a dataset, or else of the innermost group around it that has one of this name."""
        dataset_path = PurePosixPath("/", dataset_name)
        for path in map(str, (dataset_path, *dataset_path.parents)):
            if self._h5py.h5a.exists(self._file_id, attribute_name.encode(), obj_name=path.encode()):
                return np.asarray(self._h5py.File(self._file_id)[path].attrs[attribute_name])
        return None

    def _describe_dataset(self, name: str) -> StoredArray | None:
        h5py = self._h5py
        dataset_id = self._open_dataset(name.encode())
        shape = dataset_id.shape
        if shape is None:
            return None
        properties = dataset_id.get_create_plist()
        if properties.get_external_count() or properties.get_layout() == h5py.h5d.VIRTUAL:
            raise InputError(f"The file's array {name!r} is stored in other files, and such links are not followed.")
        dtype = dataset_id.dtype
        read_values = partial(self._read_values, name.encode(), shape, dtype)
        array = StoredArray(shape, dtype, read_values, read_attribute=partial(self._read_attribute, name))
        is_matlab = h5py.h5a.exists(dataset_id, b"MATLAB_class")
        return _describe_matlab_variable(h5py.Dataset(dataset_id), array) if is_matlab else array

    def list_arrays(self) -> StoredArrays:
        h5py = self._h5py
        nodes: list[tuple[str, int]] = []
        # Only hard links are visited. The callback's argument is reused, so its type is copied.
        h5py.h5o.visit(self._file_id, lambda name, info: nodes.append((name.decode(), info.type)), info=True)
        arrays = {}
        skipped_prefixes: tuple[str, ...] = ("#refs#", "#subsystem#")  # MATLAB's internal data
        for name, node_type in nodes:
            if name.startswith(skipped_prefixes):
                continue
            if node_type == h5py.h5o.TYPE_DATASET:
                if array := self._describe_dataset(name):
                    arrays[name] = array
            elif h5py.h5a.exists(self._file_id, b"MATLAB_sparse", obj_name=name.encode()):
                arrays[name] = make_empty_array(describe_matlab_class("sparse"))
                skipped_prefixes += (f"{name}/",)
        return arrays


@contextmanager
def open_hdf5(path: Path) -> Iterator[StoredArrays]:
    with closing(_Hdf5Reader(path)) as reader:
        yield reader.list_arrays()
