"""Read files, collections and estimators into {key: value} snapshots, without their nondeterministic fields."""

import json
import zipfile
from pathlib import Path
from typing import Any

import dhbow

type Snapshot = dict[str, object]

EXCLUDED_SUFFIXES = (".html", ".svg")
EXCLUDED_REPORT_KEYS = ("cautions", "dhbow_version", "versions")
COLLECTION_ATTRIBUTES = (
    *("names", "labels", "groups", "splits", "sizes", "durations", "frame_sizes", "hashes", "spans"),
    *("width", "channels", "origin"),
)


def add_prefix(prefix: str, snapshot: Snapshot) -> Snapshot:
    return {f"{prefix}/{key}": value for key, value in snapshot.items()}


def snapshot_attributes(instance: object, *names: str) -> Snapshot:
    return {name: getattr(instance, name) for name in names}


def snapshot_collection(clips: Any) -> Snapshot:
    snapshot = snapshot_attributes(clips, *COLLECTION_ATTRIBUTES)
    snapshot["descriptors"] = list(clips)
    if clips.has_positions:
        snapshot["positions"] = [clips.positions(index) for index in range(len(clips))]
    return snapshot


def snapshot_report(report: dict[str, Any]) -> Snapshot:
    """Return the fields of an evaluation report, without its prose, versions and timings."""
    snapshot = {key: value for key, value in report.items() if key not in (*EXCLUDED_REPORT_KEYS, "results")}
    snapshot["caution_count"] = len(report["cautions"])
    for index, result in enumerate(report["results"]):
        runs = [{key: value for key, value in run.items() if key != "seconds"} for run in result["runs"]]
        snapshot |= add_prefix(f"results/{index}", result | {"runs": runs})
    return snapshot


def snapshot_archive(path: Path) -> Snapshot:
    """Return the members of a model or .npz file, without the ZIP timestamps."""
    snapshot = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            content = archive.read(name)
            snapshot |= add_prefix(name, json.loads(content)) if name.endswith(".json") else {name: content}
    return snapshot


def snapshot_file(path: Path, segment_aliases: dict[str, str]) -> Snapshot:
    if path.suffix in EXCLUDED_SUFFIXES:
        return {"is_nonempty": path.stat().st_size > 0}
    if path.suffix in (".model", ".npz"):
        return snapshot_archive(path)
    if path.suffix != ".json":
        return {"bytes": path.read_bytes()}
    document = json.loads(replace_segment_names(path.read_text(), segment_aliases))
    if path.name == "results.json":
        return snapshot_report(document)
    if path.name == "zarr.json" and document["node_type"] == "array":
        # One key for the array metadata keeps the many small arrays from dominating a comparison.
        attributes = document.pop("attributes", {})
        return {"metadata": document} | add_prefix("attributes", attributes)
    manifest = document.get("attributes", {}).pop("dhbow", {})
    return document | add_prefix("attributes/dhbow", manifest)


def read_segment_aliases(directory: Path) -> dict[str, str]:
    """Map a store's segment names, which vary between runs, to names based on their manifest order."""
    manifest_path = directory / "zarr.json"
    if not manifest_path.exists():
        return {}
    manifest = json.loads(manifest_path.read_text())["attributes"]["dhbow"]
    segments = [segment for entry in manifest.get("sets", {}).values() for segment in entry["segments"]]
    entries = segments + manifest.get("table", [])
    return {entry["name"]: f"directory#{index}" for index, entry in enumerate(entries)}


def replace_segment_names(text: str, segment_aliases: dict[str, str]) -> str:
    for name, alias in segment_aliases.items():
        text = text.replace(name, alias)
    return text


def snapshot_path(name: str) -> Snapshot:
    """Return the content of the file `name`, or of every file below the directory `name`."""
    root = Path(name)
    if root.is_file():
        return add_prefix(name, snapshot_file(root, {}))
    if not root.is_dir():
        raise FileNotFoundError(f"expected output {name!r} does not exist")
    segment_aliases = read_segment_aliases(root)
    snapshot = {}
    for path in sorted(root.rglob("*")):
        if path.is_file():
            key = replace_segment_names(path.as_posix(), segment_aliases)
            snapshot |= add_prefix(key, snapshot_file(path, segment_aliases))
    return snapshot


def snapshot_model(model: object) -> Snapshot:
    """Save `model` as saved.model and return the archive's members."""
    dhbow.save_model(model, "saved.model")
    return snapshot_path("saved.model")
