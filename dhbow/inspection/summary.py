"""The summaries that `dhbow info` prints for a store, a model, vectors or the current machine."""

import platform
from collections import Counter
from importlib.metadata import version

import numpy as np

from dhbow.data.collection import Collection
from dhbow.data.manifest import read_store
from dhbow.data.schema import Label, describe_origin
from dhbow.data.spans import list_span_labels, merge_intervals
from dhbow.filesystem.artifacts import detect_artifact_kind
from dhbow.filesystem.location import Location, PathLike
from dhbow.filesystem.outputs import FORMAT_VERSIONS
from dhbow.parallel.worker_checks import get_versions
from dhbow.persistence.vector_formats import find_vector_format
from dhbow.persistence.vectors import VectorMetadata, open_vector_reader, open_vectors
from dhbow.utils.formatting import format_list

_MAX_LISTED_ITEMS = 12


def _format_items(items: list[str]) -> str:
    return format_list(items, _MAX_LISTED_ITEMS) if items else "none"


def _format_value_counts(counts: Counter[Label | None]) -> str:
    values = sorted(counts.keys() - {None}, key=str)
    return _format_items([f"{value} ({counts[value]})" for value in values])


def _count_labels(clips: Collection) -> tuple[Counter[Label | None], Counter[Label | None]]:
    """Return the number of clips with each label, and the number of timed labels with each."""
    clip_counts: Counter[Label | None] = Counter()
    for labels, count in clips.table.count_values("labels").items():
        clip_counts.update(dict.fromkeys(labels, count))
    span_counts: Counter[Label | None] = Counter()
    for spans, count in clips.table.count_values("spans").items():
        span_counts.update(list_span_labels(spans) * count)
    return clip_counts, span_counts


def _sum_unknown_seconds(clips: Collection) -> float:
    return sum(
        count * (end - start)
        for spans, count in clips.table.count_values("spans").items()
        for start, end in merge_intervals(span[:2] for span in spans or () if span.label is None)
    )


def _describe_format(output_type: str) -> str:
    return f"{output_type}, format {FORMAT_VERSIONS[output_type]}"


def _summarize_set(clips: Collection) -> dict[str, str]:
    schema = clips.schema
    megabytes = clips.n_rows * schema.n_dims * schema.stored_dtype.itemsize / 1e6
    dtype = f"{schema.dtype}" if schema.scale is None else f"{schema.dtype}, stored as {schema.stored_dtype}"
    return {
        "descriptors": f"{clips.n_rows} x {schema.n_dims} {dtype}, {megabytes:.1f} MB",
        "positions": "yes" if schema.has_positions else "no",
        "channels": _format_items([f"{name} {start}:{stop}" for name, (start, stop) in schema.channels.items()]),
        "features": describe_origin(schema.origin),
    }


def summarize_store(clips: Collection, format_version: int = FORMAT_VERSIONS["store"]) -> dict[str, str]:
    """Return the rows of a store's summary, by title."""
    clips_by_set = {set_name: clips.select_set(set_name) for set_name in clips.descriptor_sets}
    n_empty = np.count_nonzero(clips.sizes == 0)
    n_unlabeled = np.count_nonzero(clips.table.match_values("labels", {()}) & clips.table.match_values("spans", {None}))
    total_seconds = np.nansum(clips.durations)
    summary = {
        "kind": f"store, format {format_version}",
        "clips": f"{len(clips)} ({n_empty} empty, {n_unlabeled} unlabeled)",
        "duration": f"{total_seconds:.1f} s" if total_seconds else "unknown",
    }
    clip_labels, timed_labels = _count_labels(clips)
    if clip_labels or not timed_labels:
        summary["labels"] = _format_value_counts(clip_labels)
    if timed_labels:
        summary["timed labels"] = _format_value_counts(timed_labels)
    if unknown_seconds := _sum_unknown_seconds(clips):
        summary["unknown time"] = f"{unknown_seconds:.1f} s"
    summary["groups"] = _format_value_counts(clips.table.count_values("group"))
    summary["splits"] = _format_value_counts(clips.table.count_values("split"))
    for set_name, set_clips in clips_by_set.items():
        prefix = f"{set_name}: " if len(clips_by_set) > 1 else ""
        summary |= {prefix + title: text for title, text in _summarize_set(set_clips).items()}
    if names_with_damage := clips.table[~clips.table.match_values("damage", {()})].get_column("name").tolist():
        summary["corrupt videos"] = _format_items(names_with_damage)
    return summary


def _summarize_vectors(metadata: VectorMetadata) -> dict[str, str]:
    n_clips, n_features = metadata.shape
    sparse_suffix = ", sparse" if metadata.is_sparse else ""
    return {
        "kind": _describe_format("vectors"),
        "vectors": f"{n_clips} x {n_features} float32{sparse_suffix}",
        "model fingerprint": metadata.model_fingerprint or "not recorded",
    }


def _summarize_model(path: PathLike) -> dict[str, str]:
    # These modules import scikit-learn, which is slow and which the other summaries do not need.
    from dhbow.encoders.per_set import PerSet, get_input_steps
    from dhbow.encoders.pipeline_utils import describe_model, iter_pipeline_steps
    from dhbow.models.model_io import load_model
    from dhbow.models.set_weights import format_set_weights
    from dhbow.models.vectorizer import Vectorizer

    model = load_model(path)
    summary = {"kind": _describe_format("model")}
    for name, step in getattr(model, "steps", [("estimator", model)]):
        summary[name] = describe_model(step)
    estimators = list(iter_pipeline_steps(model))
    input_estimator = estimators[0]
    for estimator in estimators:
        if hasattr(estimator, "n_features_out"):
            vectorizer = Vectorizer(model)
            widths = " and ".join(str(step.width_) for step in get_input_steps(model).values())
            summary["vectors"] = f"{vectorizer.count_features()} values, from descriptors of {widths}"
            summary["model fingerprint"] = vectorizer.compute_fingerprint()
            summary["features"] = describe_origin(input_estimator.origin_)
        if isinstance(estimator, PerSet) and not hasattr(estimators[-1], "window_"):  # a detector has its own
            summary["set weights"] = format_set_weights(estimator.weights_)
        if hasattr(estimator, "classes_"):
            summary["classes"] = _format_items([str(label) for label in estimator.classes_])
        if hasattr(estimator, "window_"):
            summary["windows"] = estimator.describe_windows()
    return summary


def _summarize_machine() -> dict[str, str]:
    # These modules import Numba, which is slow and which the other summaries do not need.
    from dhbow.kernels.core.cpu_dispatch import CPU_PATH
    from dhbow.kernels.core.jit import get_compile_target
    from dhbow.parallel.scheduler import get_thread_count

    cpu_name = get_compile_target()[1]
    libraries = [f"{name} {release}" for name, release in get_versions().items() if name not in ("dhbow", "python")]
    return {
        "dhbow": version("dhbow"),
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "cpu": f"{cpu_name}, {get_thread_count()} threads",
        "search path": CPU_PATH.name,
        "libraries": ", ".join(libraries),
    }


def summarize(path: PathLike | None) -> dict[str, str]:
    """Return the rows of the summary of the artifact at `path`, or of the current machine if `path` is None."""
    if path is None:
        return _summarize_machine()
    location = Location.from_path(path)
    match detect_artifact_kind(location):
        case "model", _ if find_vector_format(location) == "parquet":
            with open_vector_reader(location) as (metadata, _):
                return _summarize_vectors(metadata)
        case "model", _:
            return _summarize_model(path)
        case "vectors", document:
            metadata, _ = open_vectors(location, document)
            return _summarize_vectors(metadata)
        case _, document:
            contents = read_store(location, document)
            return summarize_store(Collection.from_store(contents), contents.format_version)
