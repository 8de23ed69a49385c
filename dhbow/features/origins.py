"""Creates registered extractors, and converts between an extractor and the origin that stores and models record."""

from collections.abc import Mapping
from dataclasses import fields

from dhbow.data.schema import Origin, describe_origin
from dhbow.errors import InputError
from dhbow.features.base import LOCAL_FIELD, Extractor
from dhbow.filesystem.location import PathLike
from dhbow.registry import EXTRACTORS
from dhbow.utils.typing import JsonObject
from dhbow.utils.validation import check_choice


def load_extractor_class(name: str) -> type[Extractor]:
    """Return the class that is registered as `name`."""
    if not (isinstance(name, str) and name in EXTRACTORS):  # listing the names reads the entry points, which is slow
        check_choice(name, "features", EXTRACTORS.list_names())
    extractor_class = EXTRACTORS.load_class(name)
    if not (isinstance(extractor_class, type) and issubclass(extractor_class, Extractor)):
        raise InputError(
            f"The extractor {name!r} is registered as {extractor_class!r}. Expected an Extractor subclass."
        )
    declared_name = getattr(extractor_class, "name", None)
    if declared_name != name:
        raise InputError(
            f"The extractor {extractor_class.__name__} is registered as {name!r}, but its `name` attribute is "
            f"{declared_name!r}. The two must be equal."
        )
    return extractor_class


def list_param_names(extractor_class: type[Extractor]) -> list[str]:
    return [field.name for field in fields(extractor_class)]


def make_extractor(name: str, params: JsonObject) -> Extractor:
    """Return the registered extractor `name`, with its defaults overridden by `params`."""
    extractor_class = load_extractor_class(name)
    valid_names = list_param_names(extractor_class)
    for param_name in params:
        if param_name not in valid_names:
            raise InputError(
                f"The extractor {name!r} has no parameter {param_name!r}. Expected one of {', '.join(valid_names)}."
            )
    return extractor_class(**params)


def check_registered_class(extractor: Extractor) -> None:
    """Raise InputError if another class is registered under the name of `extractor`."""
    # A model would later recreate the registered class, and compute other descriptors than it was trained on.
    if extractor.name in EXTRACTORS and not isinstance(extractor, load_extractor_class(extractor.name)):
        raise InputError(
            f"The extractor {type(extractor).__name__} has the name {extractor.name!r}, under which another class is "
            "registered. Change its `name` attribute, or register it again if it was redefined."
        )


def make_origin(extractor: Extractor) -> JsonObject:
    """Return the origin of `extractor`'s descriptors. It omits the parameters that have their implicit values."""
    implicit_params = {"crop": None} | extractor.implicit_params
    params = {}
    for field in fields(extractor):
        name = field.name
        value = getattr(extractor, name)
        if field.metadata != LOCAL_FIELD and (name not in implicit_params or value != implicit_params[name]):
            params[name] = list(value) if isinstance(value, tuple) else value  # JSON has no tuples
    return {"extractor": extractor.name, "version": extractor.version, "settings": params}


def _get_extractor_name(origin: Origin) -> str | None:
    name = None if origin is None else origin.get("extractor")
    return name if isinstance(name, str) else None


def get_extractor_class(origin: Origin) -> type[Extractor] | None:
    """Return the registered class that `origin` names, or None if there is none."""
    name = _get_extractor_name(origin)
    if name is None or name not in EXTRACTORS:
        return None
    return load_extractor_class(name)


def _restore_extractor(
    extractor_class: type[Extractor], origin: JsonObject, local_params: JsonObject
) -> Extractor | None:
    """Return the instance of `extractor_class` that has exactly this `origin`, or None if there is none."""
    params = origin.get("settings")
    if origin.get("version") != extractor_class.version or not isinstance(params, Mapping):
        return None
    try:
        extractor = extractor_class(**{**extractor_class.implicit_params, **params, **local_params})
    except TypeError:  # an unknown parameter
        return None
    return extractor if make_origin(extractor) == origin else None


def make_extractor_from_origin(origin: Origin, owner_name: str = "model", weights: PathLike | None = None) -> Extractor:
    """Return the extractor that computes descriptors of `origin`, which a model or a store has recorded."""
    summary = f"Cannot extract the {owner_name}'s features ({describe_origin(origin)}) from video"
    name = _get_extractor_name(origin)
    if origin is None or name is None:
        raise InputError(
            f"{summary}, because no extractor computed them. Import descriptor files into a store instead."
        )
    extractor_class = get_extractor_class(origin)
    if extractor_class is None:
        raise InputError(
            f"{summary}, because the extractor {name!r} is not registered. Register it with "
            "dhbow.register_extractor, or install the package that provides it."
        )
    extractor = _restore_extractor(extractor_class, origin, {} if weights is None else {"weights": weights})
    if extractor is None:
        raise InputError(
            f"{summary}, because the installed extractor {name!r} (version {extractor_class.version}) has another "
            "version or other parameters. Install the version that computed them, or use an existing store."
        )
    return extractor
