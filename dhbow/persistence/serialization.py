"""Conversion of fitted estimators to and from JSON and arrays, without pickle.

A file selects a class only by a name in `dhbow.registry`, so loading runs no code that the file specifies. An
estimator's state must consist of its constructor parameters and its public attributes that end in an underscore.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator

from dhbow.errors import InputError, StorageError
from dhbow.filesystem.location import Location
from dhbow.persistence.archive import pack_archive, pack_bits, read_archive, unpack_bits
from dhbow.persistence.introspection import (
    get_default_params,
    get_fitted_attributes,
    is_fitted_attribute,
    is_tree,
    load_tree_class,
)
from dhbow.persistence.stored_keys import from_stored_keys, get_implicit_attributes, to_stored_keys
from dhbow.registry import MODEL_COMPONENTS, find_model_class
from dhbow.utils.typing import JsonObject


class _ModelSerializer:
    """Converts values to JSON. Arrays are appended to `arrays`, and referenced by their indices."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def serialize(self, value: object) -> object:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, np.random.RandomState | np.random.Generator):
            return None  # the state after `fit` cannot reproduce the fit
        if isinstance(value, list):
            return self._serialize_items(value)
        if isinstance(value, tuple):
            return {"tuple": self._serialize_items(value)}
        if isinstance(value, dict):
            return {"dict": [self._serialize_items(pair) for pair in value.items()]}
        if isinstance(value, np.ndarray):
            return self._serialize_array(value)
        if issparse(value):
            matrix = csr_array(value)
            return {"csr": self._serialize_items([matrix.data, matrix.indices, matrix.indptr, matrix.shape])}
        if is_tree(value):
            return {"tree": self._serialize_fields(value.to_stored_fields())}
        return self._serialize_estimator(value)

    def _serialize_items(self, items: Iterable[object]) -> list[object]:
        return [self.serialize(item) for item in items]

    def _serialize_fields(self, fields: Mapping[str, object]) -> JsonObject:
        return {key: self.serialize(value) for key, value in fields.items()}

    def _serialize_array(self, array: np.ndarray) -> JsonObject:
        if array.dtype == object:
            return {"objects": self.serialize(array.tolist())}
        if array.dtype == np.int8 and array.size:
            return {"bits": self._serialize_items(pack_bits(array))}
        self.arrays.append(array)
        return {"array": len(self.arrays) - 1}

    def _serialize_estimator(self, estimator: BaseEstimator) -> JsonObject:
        estimator_class = type(estimator)
        class_name = estimator_class.__name__
        if estimator_class is not find_model_class(class_name):
            raise InputError(
                f"{class_name} cannot be saved, because the class is not registered and model files do not use pickle. "
                f"If it is an encoder, register it with `dhbow.register_encoder(name, {class_name})`. Besides "
                f"encoders, a model may contain {', '.join(MODEL_COMPONENTS.list_names())}."
            )
        params = to_stored_keys(estimator_class, estimator.get_params(deep=False))
        attributes = to_stored_keys(estimator_class, get_fitted_attributes(estimator))
        return {
            "class": class_name,
            "settings": self._serialize_fields(params),
            "fitted": self._serialize_fields(attributes),
        }


class _ModelDeserializer:
    """Inverts `_ModelSerializer`. `location` is used only in error messages."""

    def __init__(self, location: Location, arrays: list[np.ndarray]) -> None:
        self._location = location
        self._arrays = arrays

    def deserialize(self, value: object) -> object:
        if isinstance(value, list):
            return self._deserialize_items(value)
        if not isinstance(value, dict):
            return value
        if "array" in value:
            return self._arrays[value["array"]]
        if "tuple" in value:
            return tuple(self._deserialize_items(value["tuple"]))
        if "dict" in value:
            return dict(self._deserialize_items(value["dict"]))
        if "objects" in value:
            return np.array(self.deserialize(value["objects"]), object)
        if "bits" in value:
            return unpack_bits(*self._deserialize_items(value["bits"]))
        if "csr" in value:
            data, indices, indptr, shape = self._deserialize_items(value["csr"])
            matrix = csr_array((data, indices, indptr), shape)
            matrix.check_format()
            return matrix
        if "tree" in value:
            return load_tree_class().from_stored_fields(self._deserialize_fields(value["tree"]))
        return self._deserialize_estimator(value)

    def _deserialize_items(self, items: list[object]) -> list:
        return [self.deserialize(item) for item in items]

    def _deserialize_fields(self, fields: JsonObject) -> dict[str, object]:
        return {key: self.deserialize(value) for key, value in fields.items()}

    def _deserialize_estimator(self, description: JsonObject) -> BaseEstimator:
        class_name = description["class"]
        estimator_class = find_model_class(class_name)
        if estimator_class is None:
            raise StorageError(
                f"{self._location} contains the class {class_name!r}, which is not registered. If it is a custom "
                "encoder, register it with `dhbow.register_encoder` before loading. Otherwise, upgrade dhbow."
            )
        params = from_stored_keys(estimator_class, self._deserialize_fields(description["settings"]))
        if estimator_class.__module__.startswith("sklearn."):
            # Later versions of scikit-learn remove parameters.
            params = {name: value for name, value in params.items() if name in get_default_params(estimator_class)}
            # A Pipeline would load pickles from this cache directory.
            params.pop("memory", None)
        estimator = estimator_class(**params)
        attributes = from_stored_keys(estimator_class, self._deserialize_fields(description["fitted"]))
        if attributes:
            vars(estimator).update(get_implicit_attributes(estimator_class))
        vars(estimator).update({name: value for name, value in attributes.items() if is_fitted_attribute(name)})
        return estimator


def serialize_value(value: object) -> bytes:
    """Return the content of a model file that contains `value`."""
    serializer = _ModelSerializer()
    description = {"model": serializer.serialize(value)}
    return pack_archive(description, serializer.arrays)


def read_value(location: Location) -> object:
    """Return the value in a model file, without checking its consistency."""
    description, arrays = read_archive(location)
    try:
        return _ModelDeserializer(location, arrays).deserialize(description["model"])
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise StorageError(
            f"{location} is corrupt, or requires a newer version of dhbow ({type(error).__name__}: {error})."
        ) from error
