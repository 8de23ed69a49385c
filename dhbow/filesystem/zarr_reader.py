"""Reads rows of a user's Zarr array, which can have any layout, codecs and store."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import zarr
    from zarr.abc.buffer import Buffer
    from zarr.core.array_spec import ArraySpec
    from zarr.core.chunk_utils import ChunkTransform
    from zarr.storage import StorePath


def _read_content(path: StorePath) -> Buffer | None:
    """Return the bytes at `path`, or None if it does not exist."""
    from zarr.abc.store import SupportsGetSync
    from zarr.core.sync import sync

    # `da.from_zarr` opens even a local path through fsspec, whose store is only asynchronous.
    return path.get_sync() if isinstance(path.store, SupportsGetSync) else sync(path.get())


class ZarrRowReader:
    """A reader of one task. It decodes a chunk of entire rows in the calling thread, with Zarr's codecs.

    Indexing the array takes 2 to 3 ms more for a chunk of 2 MB, in Zarr's event loop and in a copy.
    """

    def __init__(self, array: zarr.Array) -> None:
        self._array = array

    @cached_property
    def _decoder(self) -> tuple[ChunkTransform, ArraySpec] | None:
        """The codecs and the chunks' properties, or None if the array must be read by indexing."""
        array = self._array
        try:
            from zarr.buffer import default_buffer_prototype
            from zarr.core.array_spec import ArraySpec
            from zarr.core.chunk_utils import ChunkTransform

            metadata = array.metadata
            if metadata.zarr_format == 2 or array.shards or array.chunks[1] != array.shape[1]:
                return None
            spec = ArraySpec(array.chunks, metadata.dtype, array.fill_value, array.config, default_buffer_prototype())
            transform = ChunkTransform(codecs=metadata.codecs)
        except ImportError, NotImplementedError, TypeError:
            # Zarr's internal classes have changed, the chunks differ in size, or a codec is asynchronous.
            return None
        return transform, spec

    def read_chunk(self, index: int, start: int, stop: int) -> np.ndarray:
        """Return the rows from `start` to `stop`, which are those of chunk `index` along the first axis."""
        array = self._array
        if self._decoder is not None:
            content = _read_content(array.store_path / array.metadata.encode_chunk_key((index, 0)))
            if content is not None:  # otherwise, Zarr reports the missing chunk
                transform, spec = self._decoder
                return transform.decode_chunk(content, spec).as_numpy_array()[: stop - start]
        return np.asarray(array[start:stop])
