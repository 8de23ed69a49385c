"""The output formats of vectors, the file extensions that select them, and the metadata that they share."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

import numpy as np

from dhbow.errors import InputError
from dhbow.filesystem.location import Location
from dhbow.filesystem.outputs import make_format_marker
from dhbow.utils.typing import JsonObject

type VectorFormat = Literal["zarr", "parquet", "npy", "npz", "libsvm"]

VECTOR_DTYPE = np.dtype(np.float32)

_FORMATS_BY_EXTENSION: dict[str, VectorFormat] = {
    ".zarr": "zarr",
    ".parquet": "parquet",
    ".npy": "npy",
    ".npz": "npz",
    ".libsvm": "libsvm",
    ".svm": "libsvm",
    ".svmlight": "libsvm",
}


@dataclass(frozen=True)
class VectorMetadata:
    """The description of an output with one vector for each of the clips `names`."""

    names: list[str]
    n_features: int
    is_sparse: bool
    model_fingerprint: str | None  # None in vectors from before 0.5.0
    empty_clips: list[int]  # indices of the clips that have no descriptors

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.names), self.n_features

    def make_marker(self) -> JsonObject:
        """Return the keys that the format markers of all formats have."""
        return make_format_marker("vectors") | {"model": self.model_fingerprint}


def find_vector_format(location: Location) -> VectorFormat | None:
    """Return the format that the extension of `location` selects in any letter case, or None if it is unknown."""
    extension = PurePosixPath(location.name).suffix
    return _FORMATS_BY_EXTENSION.get(extension.lower() or ".zarr")


def is_vector_file(location: Location) -> bool:
    """Return whether `location` is a file whose extension selects a format other than Zarr.

    Earlier releases wrote Zarr under any unknown extension, so a directory is Zarr whatever its name.
    """
    return find_vector_format(location) not in (None, "zarr") and location.is_file()


def select_vector_format(location: Location) -> VectorFormat:
    """Return the format in which to write `location`. Raise InputError if its extension is unknown."""
    vector_format = find_vector_format(location)
    if vector_format is None:
        raise InputError(
            f"{location} has the extension {PurePosixPath(location.name).suffix!r}, which is not a format for vectors. "
            f"Use one of {', '.join(_FORMATS_BY_EXTENSION)}. A name without an extension also selects Zarr."
        )
    return vector_format
