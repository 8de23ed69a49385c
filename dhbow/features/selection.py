"""Resolves the parameters `features` and `weights` to extractors: new ones, or those of a store or a model."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dhbow.data.descriptor_set import check_set_name
from dhbow.data.schema import DEFAULT_SET, Origin, check_same_origin
from dhbow.errors import InputError
from dhbow.features.base import Extractor
from dhbow.features.networks.base import MAX_INTERVAL_RATIO, FrameExtractor
from dhbow.features.networks.function import FrameFunction, ImageFunction
from dhbow.features.origins import (
    check_registered_class,
    get_extractor_class,
    list_param_names,
    load_extractor_class,
    make_extractor,
    make_extractor_from_origin,
    make_origin,
)
from dhbow.filesystem.location import PathLike, as_local_path
from dhbow.utils.typing import JsonObject

type Features = str | os.PathLike[str] | Extractor | ImageFunction
type FeaturesLike = Features | Sequence[Features]

_ONNX_EXTENSION = ".onnx"


class RecordedExtractor(NamedTuple):
    """What a store or a model records about the extractor of one descriptor set."""

    origin: Origin
    import_options: JsonObject | None  # see `describe_weights_path`

    def find_weights(self) -> Path | None:
        """Return the path from which the weights were read, if it exists on this machine."""
        path = (self.import_options or {}).get("weights")
        return Path(path) if isinstance(path, str) and Path(path).exists() else None


def describe_weights_path(extractor: Extractor) -> JsonObject | None:
    """Return the record of where the user's weights are. Unlike the origin, it does not identify the descriptors."""
    weights = getattr(extractor, "weights", None) if isinstance(extractor, FrameExtractor) else None
    return None if weights is None else {"weights": str(as_local_path(weights).absolute())}


def is_frame_origin(origin: Origin) -> bool:
    """Return whether the descriptors come from a network or a function on single frames."""
    extractor_class = get_extractor_class(origin)
    return extractor_class is not None and issubclass(extractor_class, FrameExtractor)


def get_time_radius(origin: Origin) -> float:
    """Return the seconds before and after its time that a descriptor must stand for, so that no time is without one."""
    if origin is None or not is_frame_origin(origin):
        return 0
    return origin["settings"]["interval"] * MAX_INTERVAL_RATIO / 2


def _split_features(features: FeaturesLike) -> list[Features]:
    if isinstance(features, str):
        # The name of a file may contain a plus sign.
        is_single_file = features.lower().endswith(_ONNX_EXTENSION) and Path(features).is_file()
        return [features] if is_single_file else [name.strip() for name in features.split("+")]
    if isinstance(features, Sequence):
        return [item for element in features for item in _split_features(element)]
    return [features]


def _assign_params(params_by_name: Mapping[str, dict[str, object]], params: JsonObject) -> None:
    """Add each of `params`, whose name may start with an extractor's name and a dot, to its extractor's parameters."""
    for key, value in params.items():
        extractor_name, _, param_name = key.rpartition(".")
        names = [extractor_name] if extractor_name else list(params_by_name)
        if len(names) > 1:
            names = [name for name in names if param_name in list_param_names(load_extractor_class(name))]
        if len(names) > 1:
            raise InputError(
                f"The extractors {' and '.join(names)} all have the parameter {key!r}. Name one of them, as in "
                f"`extractor_params={ {f'{names[0]}.{key}': value}!r}`."
            )
        if not names or names[0] not in params_by_name:
            raise InputError(
                f"{key!r} is not a parameter of any extractor that is selected by name "
                f"({', '.join(params_by_name) or 'none'})."
            )
        if params_by_name[names[0]].setdefault(param_name, value) != value:
            raise InputError(f"The parameter {param_name!r} of the extractor {names[0]!r} is given two values.")


def make_extractors(features: FeaturesLike, params: JsonObject) -> list[Extractor]:
    """Return the extractors that `features` selects. `params` apply to those that are given by name."""
    items: list[str | Extractor] = []
    params_by_name: dict[str, dict[str, object]] = {}
    for item in _split_features(features):
        if isinstance(item, os.PathLike) or (isinstance(item, str) and item.lower().endswith(_ONNX_EXTENSION)):
            items.append("onnx")
            params_by_name["onnx"] = {"weights": item}
        elif isinstance(item, Extractor):
            check_registered_class(item)
            items.append(item)
        elif callable(item) and not isinstance(item, type):
            items.append(FrameFunction(function=item))
        else:
            items.append(load_extractor_class(item).name)  # type: ignore[arg-type]  # it rejects all but names
            params_by_name[str(item)] = {}

    name_counts = Counter(item if isinstance(item, str) else item.name for item in items)
    if max(name_counts.values(), default=0) != 1:
        raise InputError(
            f"`features` must have one or more extractors with distinct names, not {[*name_counts.elements()]}."
        )
    _assign_params(params_by_name, params)
    return [make_extractor(item, params_by_name[item]) if isinstance(item, str) else item for item in items]


def name_descriptor_sets(extractors: Sequence[Extractor]) -> dict[str, Extractor]:
    """Return each extractor by the name of its descriptor set."""
    if len(extractors) == 1:
        return {DEFAULT_SET: extractors[0]}
    # The order in which they are given has no effect on a store or a model.
    sorted_extractors = sorted(extractors, key=lambda extractor: extractor.name)
    return {check_set_name(extractor.name.lower().replace("-", "_")): extractor for extractor in sorted_extractors}


def _takes_weights(origin: Origin) -> bool:
    extractor_class = get_extractor_class(origin)
    return extractor_class is not None and is_frame_origin(origin) and "weights" in list_param_names(extractor_class)


def restore_extractors(
    records: Mapping[str, RecordedExtractor],
    owner_name: str,
    features: FeaturesLike | None = None,
    weights: PathLike | None = None,
) -> dict[str, Extractor]:
    """Return the extractor of each descriptor set. One of the same name in `features` is used instead of a new one."""
    given_extractors = {extractor.name: extractor for extractor in make_extractors(features, {})} if features else {}
    extractors = {}
    for set_name, (origin, _) in records.items():
        if origin is not None and origin.get("extractor") in given_extractors:
            extractor = given_extractors.pop(origin["extractor"])
            # `extract` takes the crop separately from the extractor.
            if extractor.crop is None and "crop" in origin["settings"]:
                extractor = replace(extractor, crop=origin["settings"]["crop"])
            check_same_origin(origin, make_origin(extractor), "`features`")
            extractors[set_name] = extractor
    if given_extractors:
        raise InputError(
            f"`features` has the extractor {next(iter(given_extractors))!r}, but the {owner_name} does not."
        )

    weighted_sets = [
        name for name, record in records.items() if name not in extractors and _takes_weights(record.origin)
    ]
    if weights is not None and len(weighted_sets) > 1:
        weighted_sets = [
            name for name in weighted_sets if records[name].import_options and not records[name].find_weights()
        ]
    if weights is not None and len(weighted_sets) != 1:
        raise InputError(
            f"`weights={os.fspath(weights)!r}` must apply to exactly one of the {owner_name}'s extractors, but "
            f"{len(weighted_sets)} of them need a file of weights."
        )
    for set_name, record in records.items():
        if set_name not in extractors:
            path = weights if weights is not None and set_name in weighted_sets else record.find_weights()
            extractors[set_name] = make_extractor_from_origin(record.origin, owner_name, path)
    return {set_name: extractors[set_name] for set_name in records}
