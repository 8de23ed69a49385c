"""Fingerprints of fitted steps. Vectors are comparable only if the steps that made them have equal fingerprints.

A fingerprint is stored with vectors, so it must survive saving and loading, and later releases. It covers the class,
the fitted attributes, and the parameters that differ from their defaults: a new parameter then changes nothing.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import xxhash
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator

from dhbow.persistence.introspection import get_default_params, get_fitted_attributes, get_non_default_params, is_tree
from dhbow.persistence.stored_keys import to_stored_keys

# These do not change a fitted step's output values, and the first two are not always saved.
_IGNORED_KEYS = {
    "memory",
    "random_state",
    "column_names_",
    "descriptor_scale_",
    "import_options_",
    "sparse_output",
    "training_labels_",
}


def _get_state(estimator: BaseEstimator) -> dict[str, object]:
    """Return the values that a fingerprint covers, by their stored keys."""
    values = get_fitted_attributes(estimator) | get_non_default_params(estimator)
    # Cloning and loading copy a tuple, so that it is no longer the default. It must count in the same way before.
    estimator_class: type = type(estimator)
    for name, default in get_default_params(estimator_class).items():
        if isinstance(default, tuple) and default:
            values[name] = getattr(estimator, name)
    stored_values = to_stored_keys(estimator_class, values)
    return {key: value for key, value in stored_values.items() if key not in _IGNORED_KEYS}


def _iter_buffers(value: object) -> Iterator[bytes | memoryview]:
    """Yield a serialization of `value` in which different values never coincide."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        yield f"{value!a};".encode()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        array = np.ascontiguousarray(value, value.dtype.newbyteorder("<"))
        yield f"{array.dtype.str}{array.shape}".encode()
        yield array.reshape(-1).view(np.uint8).data
    elif isinstance(value, list | tuple | np.ndarray):
        yield f"[{len(value)}]".encode()
        for item in value:
            yield from _iter_buffers(item)
    elif isinstance(value, dict):
        yield from _iter_buffers(list(value.items()))
    elif is_tree(value):
        yield from _iter_buffers(value.to_stored_fields())
    elif isinstance(value, BaseEstimator):
        yield from _iter_buffers([type(value).__name__, _get_state(value)])
    elif issparse(value):
        matrix = csr_array(value)
        yield from _iter_buffers([matrix.data, matrix.indices, matrix.indptr, matrix.shape])
    else:  # such as the function of a FunctionTransformer, which cannot be saved
        from dask.tokenize import tokenize

        yield tokenize(value).encode()


def compute_fingerprint(value: object) -> str:
    digest = xxhash.xxh3_128()
    for buffer in _iter_buffers(value):
        digest.update(buffer)
    return digest.hexdigest()


def compute_model_fingerprint(steps: Iterable[BaseEstimator], applied_fingerprints: Iterable[str] = ()) -> str:
    """Return the fingerprint of a sequence of steps. `applied_fingerprints` identify the steps that precede `steps`."""
    return compute_fingerprint([*applied_fingerprints, *map(compute_fingerprint, steps)])
