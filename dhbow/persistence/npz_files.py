"""NumPy .npz archives with a format marker. It is the ZIP comment, so that it does not appear among the arrays."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from dhbow.filesystem.location import Location
from dhbow.filesystem.locking import acquire_write_lock, check_write_lock
from dhbow.filesystem.outputs import check_output_path
from dhbow.utils.typing import JsonObject


def read_npz_marker(location: Location) -> JsonObject | None:
    if location.is_file():
        with location.open() as file, suppress(ValueError, TypeError, zipfile.BadZipFile):
            return dict(json.loads(zipfile.ZipFile(file).comment))
    return None


@contextmanager
def replace_npz(location: Location, marker: JsonObject) -> Iterator[zipfile.ZipFile]:
    """Yield an empty archive that replaces the file at `location` when the block ends. The caller holds its lock."""
    with location.replace(location.staged, durable=location.exists()) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = json.dumps(marker).encode()
        yield archive
        check_write_lock(location)


@contextmanager
def create_npz(location: Location, marker: JsonObject, overwrite: bool) -> Iterator[zipfile.ZipFile]:
    """Lock `location`, check that it may be replaced, and yield the archive of `replace_npz`."""
    with acquire_write_lock(location):
        check_output_path(location, marker["kind"], overwrite, partial(read_npz_marker, location))
        with replace_npz(location, marker) as archive:
            yield archive


def add_arrays(archive: zipfile.ZipFile, arrays: Mapping[str, ArrayLike]) -> None:
    """Write each of `arrays` to an .npz `archive`, under its name."""
    for name, array in arrays.items():
        with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
            np.save(entry, array, allow_pickle=False)
