"""Format markers, and the checks that decide whether an output may be opened or replaced.

A format marker is a JSON object in each output. Its "kind" is the output type, a key of `FORMAT_VERSIONS`.
"""

import json
from collections.abc import Callable, Mapping

from dhbow.errors import OutputExistsError, StorageError
from dhbow.filesystem.location import Location
from dhbow.filesystem.zarr_arrays import ZARR_METADATA
from dhbow.utils.runtime import suspend_gc
from dhbow.utils.typing import JsonObject

# The version that is written. Every earlier version is read too.
FORMAT_VERSIONS = {"store": 2, "vectors": 1, "model": 1, "results": 1, "codebooks": 1, "detections": 1}

ZARR_GROUP: JsonObject = {"zarr_format": 3, "node_type": "group"}


def _get_nested_object(document: object, *keys: str) -> JsonObject | None:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else None


def read_json_object(file: Location, *keys: str) -> JsonObject | None:
    """Return the object under `keys` in a JSON file, or None if it is absent or invalid. A failed read raises."""
    content = file.read()
    if content is None:
        return None
    try:
        with suspend_gc():  # the file may be a store manifest
            document = json.loads(content)
    except ValueError, RecursionError:
        return None
    return _get_nested_object(document, *keys)


def make_format_marker(output_type: str) -> JsonObject:
    return {"kind": output_type, "version": FORMAT_VERSIONS[output_type]}


def get_zarr_marker(document: JsonObject | None) -> JsonObject | None:
    """Return the format marker in the content of a zarr.json. A store's marker includes its manifest."""
    return _get_nested_object(document, "attributes", "dhbow")


def read_zarr_marker(directory: Location) -> JsonObject | None:
    return get_zarr_marker(read_json_object(directory / ZARR_METADATA))


def check_format_marker(location: Location, marker: Mapping[str, object] | None, output_type: str) -> None:
    """Raise StorageError unless `marker`, read from `location`, identifies a readable output of `output_type`."""
    if marker is None and not location.exists():
        raise StorageError(f"{location} does not exist.")
    if marker is None or marker.get("kind") != output_type:
        raise StorageError(f"{location} is not a dhbow {output_type} output, or is corrupt.")
    if marker.get("version") not in range(1, FORMAT_VERSIONS[output_type] + 1):
        raise StorageError(
            f"{location} has {output_type} format {marker.get('version')}, but this version of dhbow reads formats "
            f"up to {FORMAT_VERSIONS[output_type]}. Upgrade dhbow."
        )
    if marker.get("unfinished"):
        raise StorageError(f"{location} is unfinished: the job that writes it is still running, or was interrupted.")


def check_replaceable(
    location: Location, marker: Mapping[str, object] | None, output_type: str, overwrite: bool
) -> None:
    """Raise OutputExistsError unless `overwrite` is set and the existing `location` is an output of `output_type`.

    `marker` is the format marker of `location`, or None if dhbow did not write it.
    """
    if marker is None or marker.get("kind") != output_type:
        raise OutputExistsError(
            f"{location} exists and is not a dhbow {output_type} output, so it is never replaced. "
            "Move it, or choose another output path."
        )
    if not overwrite:
        state = "contains an unfinished output" if marker.get("unfinished") else "already exists"
        raise OutputExistsError(f"{location} {state}. Pass `overwrite=True` to replace it.")


def check_output_path(
    location: Location, kind: str, overwrite: bool, read_marker: Callable[[], Mapping[str, object] | None]
) -> None:
    """Raise OutputExistsError unless `location` is absent, or `overwrite` is set and it is an output of this `kind`.

    `read_marker` returns the format marker of the existing output, or None if dhbow did not write it.
    """
    if location.exists():
        check_replaceable(location, read_marker(), kind, overwrite)
