"""Dask and Zarr arrays of each kind, all with the values of one NumPy array, and a counter of their reads."""

from collections import Counter
from itertools import pairwise

import dask
import dask.array as da
import numpy as np
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, TransposeCodec


def write_zarr(values, directory, **options):
    return zarr.create_array(directory / "array.zarr", data=values, overwrite=True, **options)


def make_uneven_chunks(values):
    """Return chunk sizes that include a single row, and no rows at the start, in the middle and at the end."""
    return (0, 1, 700, 0, 0, len(values) - 751, 50, 0), values.shape[1]


def make_delayed_array(values, chunk_rows, read_chunk=np.copy):
    offsets = [*range(0, len(values), chunk_rows), len(values)]
    chunks = [values[start:stop] for start, stop in pairwise(offsets)]
    return da.concatenate(
        [da.from_delayed(dask.delayed(read_chunk)(chunk), chunk.shape, chunk.dtype) for chunk in chunks]
    )


def make_frame_array(values):
    """Return an array whose chunk sizes are unknown."""
    import dask.dataframe as dd

    return dd.from_array(values, chunksize=len(values) // 3).to_dask_array()


def make_centered_array(values):
    """Return an array whose chunks all depend on a reduction."""
    array = da.from_array(values, (len(values) // 7, -1))
    return array + 0 * array.max(axis=0)


def make_xarray(values, directory):
    import xarray

    xarray.Dataset({"rows": (("row", "dim"), values)}).to_zarr(directory / "xarray.zarr", consolidated=False)
    return xarray.open_zarr(directory / "xarray.zarr", chunks=None, consolidated=False)["rows"]


# Each function takes an array of over 1000 rows and a directory.
ARRAY_FACTORIES = {
    "one chunk": lambda values, _: da.from_array(values, -1) * 1,
    "small chunks": lambda values, _: da.from_array(values, (len(values) // 97, -1)),
    "uneven chunks": lambda values, _: da.from_array(values, make_uneven_chunks(values)),
    "column chunks": lambda values, _: da.from_array(np.asfortranarray(values), (len(values) // 3, 5)),
    "rechunked": lambda values, _: make_delayed_array(values, len(values) // 4).rechunk((len(values) // 31, -1)),
    "delayed": lambda values, _: make_delayed_array(values, len(values) // 5),
    "data frame": lambda values, _: make_frame_array(values),
    "reduction": lambda values, _: make_centered_array(values),
    "zarr": lambda values, directory: write_zarr(values, directory, chunks=(len(values) // 9, values.shape[1])),
    "zarr codecs": lambda values, directory: write_zarr(
        values,
        directory,
        chunks=(700, values.shape[1]),
        filters=TransposeCodec(order=(1, 0)),
        serializer=BytesCodec(endian="big"),
        compressors=[BloscCodec(), Crc32cCodec()],
    ),
    "zarr 2": lambda values, directory: write_zarr(values, directory, chunks=(900, 7), zarr_format=2, order="F"),
    "zarr shards": lambda values, directory: write_zarr(values, directory, chunks=(500, 4), shards=(2000, 8)),
    "dask on zarr": lambda values, directory: da.from_zarr(write_zarr(values, directory, chunks=(800, 8))),
    "steps on zarr": lambda values, directory: -da.from_zarr(write_zarr(-values, directory, chunks=(800, 8))),
    "blocks of zarr": lambda values, directory: da.from_zarr(
        write_zarr(values, directory, chunks=(800, 8)), chunks=(1600, -1)
    ).map_blocks(np.copy),
    "xarray": make_xarray,
}


class CountingArray:
    """An array for `da.from_array`, which counts the reads of each chunk by its first row. It works on threads."""

    def __init__(self, values):
        self._values = values
        self._first_rows = []
        self.shape = values.shape
        self.dtype = values.dtype
        self.ndim = values.ndim

    def __getitem__(self, index):
        self._first_rows.append(index[0].start)
        return self._values[index]

    @property
    def read_counts(self):
        return Counter(self._first_rows)

    def to_dask_array(self, chunk_rows):
        return da.from_array(self, (chunk_rows, -1), name=False, meta=self._values[:0])
