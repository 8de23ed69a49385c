"""Zarr arrays that are chunked along the first axis only, with a CRC-32C checksum on every chunk.

Zarr generates their metadata, and any Zarr library can read them. This module reads and writes the chunks itself, which
is several times faster and makes a missing chunk an error: Zarr would silently return the fill value.
"""

import json
import math
from collections.abc import Buffer
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING

import google_crc32c
import numpy as np

from dhbow.errors import StorageError
from dhbow.filesystem.location import Location
from dhbow.utils.typing import JsonObject

if TYPE_CHECKING:
    from zarr.core.buffer import Buffer as ZarrBuffer

CHUNK_BYTES = 2**21
CHUNK_KEY_SEPARATORS = ("/", ".")
ZARR_METADATA = "zarr.json"

CHECKSUM_BYTES = 4
_CRC32C_RESIDUE = 0x48674BC7  # the CRC-32C of any bytes that are followed by their checksum


def get_chunk_rows(n_dims: int, dtype: np.dtype) -> int:
    """Return the default number of rows in a chunk."""
    return max(1, CHUNK_BYTES // (max(n_dims, 1) * dtype.itemsize))


@dataclass(frozen=True)
class ChunkedArray:
    """A reference to a stored array. Creating one performs no I/O."""

    location: Location
    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int
    separator: str = "/"  # between the components of a chunk key
    # Only other programs read these two. xarray requires the dimension names.
    dimension_names: tuple[str, ...] | None = field(default=None, compare=False)
    attributes: JsonObject | None = field(default=None, compare=False)

    @classmethod
    def from_metadata(cls, location: Location, metadata: JsonObject | None) -> ChunkedArray:
        """Return the array that a zarr.json describes. Raise StorageError unless this module reads it correctly."""
        metadata = metadata or {}
        try:
            shape = tuple(metadata["shape"])
            chunk_shape = tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"])
            dtype = np.dtype(metadata["data_type"])
            key_encoding = metadata["chunk_key_encoding"]
            separator = key_encoding.get("configuration", {}).get("separator", "/")
            codecs = metadata["codecs"]
            is_valid = all(type(size) is int and size >= 0 for size in shape + chunk_shape) and chunk_shape[0] > 0
            actual_and_expected = {
                "chunk shape": (chunk_shape, (chunk_shape[0], *shape[1:])),
                "codecs": ([codec["name"] for codec in codecs], ["bytes", "crc32c"]),
                "byte order": (codecs[0].get("configuration", {}).get("endian") or "little", "little"),
                "chunk key encoding": (key_encoding["name"], "default"),
                "storage transformers": (metadata.get("storage_transformers") or [], []),
            }
        except AttributeError, IndexError, KeyError, TypeError, ValueError:
            is_valid = False
        if not (is_valid and shape and separator in CHUNK_KEY_SEPARATORS):
            raise StorageError(f"{location} is corrupt: its {ZARR_METADATA} is missing or invalid.")
        for name, (actual, expected) in actual_and_expected.items():
            _check_property(location, name, actual, expected)
        return cls(location, shape, dtype, chunk_shape[0], separator)

    def check_metadata(self, metadata: JsonObject) -> None:
        """Raise StorageError unless the content of a zarr.json describes this array."""
        stored_array = ChunkedArray.from_metadata(self.location, metadata)
        for name in ("shape", "dtype", "chunk_rows", "separator"):
            _check_property(self.location, name, getattr(stored_array, name), getattr(self, name))

    def make_metadata(self) -> JsonObject:
        """Return the content of this array's zarr.json."""
        metadata = json.loads(_make_metadata_template(self.shape[1:], self.dtype))
        metadata["shape"][0] = self.shape[0]
        metadata["chunk_grid"]["configuration"]["chunk_shape"][0] = self.chunk_rows
        metadata["chunk_key_encoding"]["configuration"]["separator"] = self.separator
        if self.dimension_names is not None:
            metadata["dimension_names"] = list(self.dimension_names)
        if self.attributes is not None:
            metadata["attributes"] = self.attributes
        return metadata

    @property
    def n_chunks(self) -> int:
        return (self.shape[0] + self.chunk_rows - 1) // self.chunk_rows

    @property
    def _chunk_shape(self) -> tuple[int, ...]:
        return self.chunk_rows, *self.shape[1:]

    def get_chunk_key(self, index: int) -> str:
        trailing_indices = ["0"] * (len(self.shape) - 1)
        return self.separator.join(["c", str(index), *trailing_indices])

    def _get_chunk_file(self, index: int) -> Location:
        return self.location / self.get_chunk_key(index)

    def read(self) -> np.ndarray:
        """Read the entire array."""
        values = np.empty(self.shape, self.dtype)
        for index, start in enumerate(range(0, len(values), self.chunk_rows)):
            values[start : start + self.chunk_rows] = self.read_chunk(index)[: len(values) - start]
        return values

    def read_chunk(self, index: int) -> np.ndarray:
        """Read and verify one chunk. The result is read-only, and includes the padding of the last chunk."""
        file = self._get_chunk_file(index)
        content = file.read()
        if content is None:
            raise StorageError(f"{file} is missing: the store is corrupt, or was replaced while it was open.")
        chunk_shape = self._chunk_shape
        value_count = math.prod(chunk_shape)
        expected_size = value_count * self.dtype.itemsize + CHECKSUM_BYTES
        if len(content) != expected_size:
            raise StorageError(f"{file} is corrupt: its size is {len(content)} bytes, but should be {expected_size}.")
        if google_crc32c.value(content) != _CRC32C_RESIDUE:
            stored_checksum = int.from_bytes(content[-CHECKSUM_BYTES:], "little")
            computed_checksum = google_crc32c.value(content[:-CHECKSUM_BYTES])
            raise StorageError(
                f"{file} is corrupt: its checksum is {computed_checksum:08x}, but should be {stored_checksum:08x}."
            )
        return np.frombuffer(content, self.dtype.newbyteorder("<"), value_count).reshape(chunk_shape)

    def map_verified_chunk(self, index: int) -> np.ndarray:
        """Return a chunk that this job has written or verified. A local one is memory-mapped and not verified again."""
        if not self.location.is_local:
            return self.read_chunk(index)
        path = self._get_chunk_file(index).path
        return np.asarray(np.memmap(path, self.dtype.newbyteorder("<"), "r", shape=self._chunk_shape))

    def verify_chunk(self, index: int) -> str | None:
        """Return an error message if a chunk is missing or corrupt, and None if it is valid."""
        try:
            self.read_chunk(index)
        except StorageError as error:
            return str(error)
        return None

    def write_chunk(self, index: int, rows: np.ndarray) -> None:
        """Write `rows` as one chunk, padding it with zeros to `chunk_rows` rows."""
        if len(rows) < self.chunk_rows:
            padding_shape = (self.chunk_rows - len(rows), *rows.shape[1:])
            rows = np.concatenate([rows, np.zeros(padding_shape, rows.dtype)])
        content = np.ascontiguousarray(rows, self.dtype.newbyteorder("<")).ravel().view(np.uint8)
        content.setflags(write=False)  # google_crc32c requires a read-only buffer
        self._get_chunk_file(index).write(content.data, compute_chunk_checksum(content))


def compute_chunk_checksum(content: Buffer) -> bytes:
    """Return the bytes that follow the read-only `content` in a chunk file."""
    return google_crc32c.value(content).to_bytes(CHECKSUM_BYTES, "little")


def _check_property(location: Location, name: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise StorageError(
            f"{location} has {name} {actual}, but dhbow wrote {expected}: another program has rewritten the array. "
            "Use the original, or a file-by-file copy of it."
        )


@cache
def _make_metadata_template(row_shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    """Return the zarr.json of a one-row array. Zarr takes longer to generate it than a small segment takes to write."""
    import zarr
    from zarr.codecs import Crc32cCodec

    memory_store: dict[str, ZarrBuffer] = {}
    zarr.create_array(
        memory_store,
        shape=(1, *row_shape),
        chunks=(1, *row_shape),
        dtype=dtype,
        compressors=Crc32cCodec(),
        # Other programs then read a missing chunk as NaN, not as plausible zeros.
        fill_value=np.nan if dtype.kind == "f" else None,
        zarr_format=3,
    )
    return memory_store[ZARR_METADATA].to_bytes()


class ChunkWriter:
    """A writer that appends rows to a new array, buffering at most one chunk."""

    def __init__(
        self,
        location: Location,
        row_shape: tuple[int, ...],
        dtype: np.dtype,
        chunk_rows: int | None,
        dimension_names: tuple[str, ...] | None = None,
        attributes: JsonObject | None = None,
    ) -> None:
        chunk_rows = chunk_rows or get_chunk_rows(math.prod(row_shape), dtype)
        self._array = ChunkedArray(location, (0, *row_shape), dtype, chunk_rows, "/", dimension_names, attributes)
        self._buffer = np.empty((chunk_rows, *row_shape), dtype)
        self.n_rows = 0

    def append(self, rows: np.ndarray) -> None:
        chunk_rows = len(self._buffer)
        while len(rows):
            chunk_index, n_buffered = divmod(self.n_rows, chunk_rows)
            fragment = rows[: chunk_rows - n_buffered]
            rows = rows[len(fragment) :]
            self.n_rows += len(fragment)
            if len(fragment) == chunk_rows:  # a complete chunk bypasses the buffer
                self._array.write_chunk(chunk_index, fragment)
                continue
            self._buffer[n_buffered : n_buffered + len(fragment)] = fragment
            if n_buffered + len(fragment) == chunk_rows:
                self._array.write_chunk(chunk_index, self._buffer)

    def close(self) -> ChunkedArray:
        """Write the buffered rows and the metadata, and return the finished array."""
        chunk_index, n_buffered = divmod(self.n_rows, len(self._buffer))
        array = replace(self._array, shape=(self.n_rows, *self._array.shape[1:]))
        if chunk_index == 0:  # shrink the only chunk, so that a small array has no padding
            array = replace(array, chunk_rows=max(n_buffered, 1))
        if n_buffered:
            array.write_chunk(chunk_index, self._buffer[:n_buffered])
        (array.location / ZARR_METADATA).write(json.dumps(array.make_metadata()).encode())
        return array
