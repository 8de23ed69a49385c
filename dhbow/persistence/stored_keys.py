"""The keys under which model files and fingerprints store the parameters and fitted attributes of released classes.

Each table maps a Python name to its stored key. To rename an attribute, change the name on the left. Never change a
key on the right: released model files would no longer load, and fingerprints of stored vectors would no longer match.

A class without a row, such as scikit-learn's or a user's, stores its Python names.
"""

import copy
from collections.abc import Mapping
from typing import NamedTuple


class StoredKeys(NamedTuple):
    params: Mapping[str, str]
    attributes: Mapping[str, str]


_ENCODER_PARAMS = {
    "n_words": "n_words",
    "normalization": "normalization",
    "pyramid": "pyramid",
    "random_state": "random_state",
}
_HISTOGRAM_PARAMS = _ENCODER_PARAMS | {
    "max_rows": "max_rows",
    "sample_fraction": "sample_fraction",
    "sparse_output": "sparse_output",
}
_BOW_PARAMS = _HISTOGRAM_PARAMS | {
    "codebooks": "codebooks",
    "kmeans": "kmeans",
    "n_neighbors": "n_neighbors",
    "softness": "softness",
}
_TREE_PARAMS = _HISTOGRAM_PARAMS | {"branching": "branching"}
_SOFTMAX_PARAMS = _TREE_PARAMS | {
    "beam": "beam",
    "regularization": "regularization",
    "routing": "routing",
    "table_size": "table_size",
}
_LEVEL_PARAMS = {"n_levels": "n_levels", "rho": "rho"}

_TRANSFORMER_ATTRIBUTES = {
    "column_names_": "column_names_",
    "descriptor_scale_": "descriptor_scale_",
    "import_options_": "import_options_",
    "origin_": "origin_",
    "width_": "width_",
}
_ENCODER_ATTRIBUTES = _TRANSFORMER_ATTRIBUTES | {"training_labels_": "training_labels_"}
_CODEBOOK_ATTRIBUTES = _ENCODER_ATTRIBUTES | {"codebooks_": "codebooks_"}
_TREE_ATTRIBUTES = _ENCODER_ATTRIBUTES | {"trees_": "trees_"}
_MIXTURE_ATTRIBUTES = {"covariances_": "covariances_", "means_": "means_", "weights_": "weights_"}
_SVM_ATTRIBUTES = {
    "classes_": "classes_",
    "intercept_": "intercept_",
    "multi_label_": "multi_label_",
    "n_features_in_": "n_features_in_",
}

# By the class name that model files store.
STORED_KEYS = {
    "BoW": StoredKeys(_BOW_PARAMS, _CODEBOOK_ATTRIBUTES),
    "HBoW": StoredKeys(_BOW_PARAMS | _LEVEL_PARAMS, _CODEBOOK_ATTRIBUTES),
    "TreeBoW": StoredKeys(_TREE_PARAMS, _TREE_ATTRIBUTES),
    "FastBoW": StoredKeys(_SOFTMAX_PARAMS | {"assignment": "assignment", "kmeans": "kmeans"}, _TREE_ATTRIBUTES),
    "FastHBoW": StoredKeys(_SOFTMAX_PARAMS | _LEVEL_PARAMS, _TREE_ATTRIBUTES),
    "VLAD": StoredKeys(
        _ENCODER_PARAMS | {"codebooks": "codebooks", "kmeans": "kmeans", "max_rows": "max_rows"},
        _CODEBOOK_ATTRIBUTES,
    ),
    "FisherVector": StoredKeys(
        _ENCODER_PARAMS | {"codebooks": "codebooks", "mixture": "mixture"},
        _ENCODER_ATTRIBUTES | _MIXTURE_ATTRIBUTES,
    ),
    "Joined": StoredKeys({"encoders": "encoders"}, _ENCODER_ATTRIBUTES | {"encoders_": "encoders_"}),
    "PerChannel": StoredKeys(
        {"channels": "channels", "encoder": "encoder"},
        _ENCODER_ATTRIBUTES | {"channels_": "channels_", "encoders_": "encoders_"},
    ),
    "Mirrored": StoredKeys(
        {"columns": "columns", "encoder": "encoder", "share": "share"},
        _ENCODER_ATTRIBUTES | {"columns_": "columns_", "encoder_": "encoder_"},
    ),
    "PerSet": StoredKeys(
        {"encoders": "encoders", "weights": "weights"},
        {
            "encoders_": "encoders_",
            "origin_": "origin_",
            "training_labels_": "training_labels_",
            "weights_": "weights_",
            "width_": "width_",
        },
    ),
    "SignedRoot": StoredKeys({}, _TRANSFORMER_ATTRIBUTES),
    "UnitLength": StoredKeys({}, _TRANSFORMER_ATTRIBUTES),
    "DescriptorPCA": StoredKeys(
        {"max_rows": "max_rows", "n_components": "n_components", "random_state": "random_state", "whiten": "whiten"},
        _TRANSFORMER_ATTRIBUTES
        | {"components_": "components_", "explained_variance_": "explained_variance_", "mean_": "mean_"},
    ),
    "KMeans": StoredKeys(
        {
            "init": "init",
            "learning_rate": "learning_rate",
            "max_iter": "max_iter",
            "metric": "metric",
            "n_clusters": "n_clusters",
            "n_init": "n_init",
            "random_state": "random_state",
            "refine": "refine",
            "sample_size": "sample_size",
            "tol": "tol",
        },
        {
            "cluster_centers_": "cluster_centers_",
            "counts_": "counts_",
            "n_features_in_": "n_features_in_",
            "n_iter_": "n_iter_",
        },
    ),
    "GaussianMixture": StoredKeys(
        {
            "max_iter": "max_iter",
            "max_rows": "max_rows",
            "n_components": "n_components",
            "random_state": "random_state",
            "tol": "tol",
            "variance_floor": "variance_floor",
        },
        _MIXTURE_ATTRIBUTES
        | {"lower_bound_": "lower_bound_", "n_features_in_": "n_features_in_", "n_iter_": "n_iter_"},
    ),
    "LinearSVM": StoredKeys(
        {"C": "C", "class_weight": "class_weight", "loss": "loss"}, _SVM_ATTRIBUTES | {"coef_": "coef_"}
    ),
    "ChiSquareSVM": StoredKeys(
        {"C": "C", "class_weight": "class_weight", "gamma": "gamma"},
        _SVM_ATTRIBUTES | {"dual_coef_": "dual_coef_", "gamma_": "gamma_", "support_vectors_": "support_vectors_"},
    ),
    "Detector": StoredKeys(
        {"C": "C", "window": "window"},
        {
            "calibrated_": "calibrated_",
            "classes_": "classes_",
            "coef_": "coef_",
            "context_": "context_",
            "min_rows_": "fewest_rows_",
            "hop_": "hop_",
            "intercept_": "intercept_",
            "lag_": "lag_",
            "price_": "price_",
            "thresholds_": "thresholds_",
            "tracks_": "tracks_",
            "transitions_": "transitions_",
            "views_": "views_",
            "window_": "window_",
        },
    ),
}

# Fitted attributes that earlier releases did not store, with the values that reproduce those releases' behavior.
_IMPLICIT_ATTRIBUTES: dict[str, dict[str, object]] = {
    "Detector": {
        "calibrated_": False,
        "context_": [0],
        "lag_": None,
        "transitions_": None,
        "views_": [(None, 1, "frame")],
    },
}


def get_implicit_attributes(estimator_class: type) -> dict[str, object]:
    """Return the values of the fitted attributes that a model file may omit."""
    return copy.deepcopy(_IMPLICIT_ATTRIBUTES.get(estimator_class.__name__, {}))


def _get_keys_by_name(estimator_class: type) -> dict[str, str]:
    row = STORED_KEYS.get(estimator_class.__name__)
    return {} if row is None else {**row.params, **row.attributes}


def to_stored_keys[Value](estimator_class: type, values: Mapping[str, Value]) -> dict[str, Value]:
    """Replace the Python names in `values` with stored keys, and sort by key, so that a rename changes no order."""
    keys_by_name = _get_keys_by_name(estimator_class)
    stored_values = {keys_by_name.get(name, name): value for name, value in values.items()}
    return {key: stored_values[key] for key in sorted(stored_values)}


def from_stored_keys[Value](estimator_class: type, stored_values: Mapping[str, Value]) -> dict[str, Value]:
    """Replace the stored keys in `stored_values` with Python names."""
    names_by_key = {key: name for name, key in _get_keys_by_name(estimator_class).items()}
    return {names_by_key.get(key, key): value for key, value in stored_values.items()}
