"""Checks that a model's fitted arrays agree with its parameters and with each other.

Kernels do not check bounds and NumPy broadcasts, so an inconsistent model would give wrong values instead of an error.
Encoders and preprocessing steps implement their checks in `validate_fitted_state`; this module has the other classes'.
"""

from collections.abc import Callable
from numbers import Integral
from typing import get_args

import numpy as np
from sklearn.base import BaseEstimator

from dhbow.base import ClipTransformer
from dhbow.classifiers.chi2_svm import ChiSquareSVM
from dhbow.classifiers.svm import LinearSVM
from dhbow.codebooks.kmeans.estimator import KMeans
from dhbow.codebooks.mixture import GaussianMixture
from dhbow.data.schema import MAX_RECORDING_SECONDS, DescriptorSchema
from dhbow.detection.detector import Detector
from dhbow.detection.inference import make_window_encoder
from dhbow.detection.windows import WindowArea
from dhbow.encoders.base import Encoder
from dhbow.encoders.per_set import get_input_steps
from dhbow.encoders.pipeline_utils import iter_pipeline_steps
from dhbow.errors import InputError
from dhbow.persistence.consistency import (
    MIN_POSITIVE_FLOAT,
    check_equal,
    check_fitted_array,
    check_fitted_mixture,
    check_float_array,
)
from dhbow.preprocessing import DescriptorTransformer
from dhbow.utils.validation import check_choice, check_integer, check_positive, check_real

_MAX_CONTEXT_OFFSET = 1000
_MAX_VIEW_SCALE = 16


def _check_classes(classifier: BaseEstimator) -> int:
    """Validate `classes_`, and return its length."""
    classes = classifier.classes_
    if not (isinstance(classes, np.ndarray) and classes.ndim == 1 and np.array_equal(np.unique(classes), classes)):
        raise InputError(
            f"{type(classifier).__name__}.classes_ must be a sorted 1-D array of distinct labels, but is {classes!r}."
        )
    return len(classes)


def _check_kmeans(kmeans: KMeans) -> None:
    kmeans._check_params()
    check_fitted_array(kmeans, "cluster_centers_", (kmeans.n_clusters, kmeans.n_features_in_))
    check_fitted_array(kmeans, "counts_", (kmeans.n_clusters,), minimum=0)


def _check_gaussian_mixture(mixture: GaussianMixture) -> None:
    check_fitted_mixture(mixture, mixture.n_components, mixture.n_features_in_)


def _check_linear_weights(classifier: BaseEstimator, n_classes: int, n_features: int | None) -> None:
    check_fitted_array(classifier, "coef_", (n_classes, n_features))
    check_fitted_array(classifier, "intercept_", (n_classes,))


def _check_linear_svm(svm: LinearSVM) -> None:
    check_equal(svm, "type(multi_label_)", type(svm.multi_label_), bool)
    _check_linear_weights(svm, _check_classes(svm), svm.n_features_in_)


def _check_chi2_svm(svm: ChiSquareSVM) -> None:
    check_equal(svm, "type(multi_label_)", type(svm.multi_label_), bool)
    n_classes = _check_classes(svm)
    check_fitted_array(svm, "support_vectors_", (None, svm.n_features_in_), minimum=0)
    check_fitted_array(svm, "dual_coef_", (n_classes, svm.support_vectors_.shape[0]))
    check_fitted_array(svm, "intercept_", (n_classes,))
    check_positive(svm.gamma_, "ChiSquareSVM.gamma_")


def _check_detector(detector: Detector) -> None:
    n_classes = _check_classes(detector)
    _check_linear_weights(detector, n_classes, None)
    # Users may assign these two attributes, so integers and infinite thresholds are valid.
    check_float_array(np.clip(detector.thresholds_, -1e9, 1e9), "Detector.thresholds_", (n_classes,))
    check_float_array(np.array([detector.price_], float), "Detector.price_", (1,), minimum=0)
    grouped_classes = sorted(index for class_group in detector.tracks_ for index in class_group)
    check_equal(detector, "the class indices in tracks_", grouped_classes, list(range(n_classes)))
    check_integer(detector.min_rows_, "Detector.min_rows_", minimum=0)
    check_equal(detector, "type(calibrated_)", type(detector.calibrated_), bool)
    if detector.transitions_ is not None:
        check_fitted_array(detector, "transitions_", (n_classes + 1, n_classes + 1), minimum=0)
    if detector.lag_ is not None:
        check_real(detector.lag_, "Detector.lag_", 0, MAX_RECORDING_SECONDS)
    check_integer(len(detector.context_), "len(Detector.context_)")
    for offset in detector.context_:
        check_integer(offset, "an offset in Detector.context_", -_MAX_CONTEXT_OFFSET, _MAX_CONTEXT_OFFSET)
    check_integer(len(detector.views_), "len(Detector.views_)")
    for _, scale, area in detector.views_:
        check_positive(scale, "a length in Detector.views_", _MAX_VIEW_SCALE)
        check_choice(area, "an area in Detector.views_", get_args(WindowArea))
    window = check_positive(detector.window_, "Detector.window_")
    hop = check_positive(detector.hop_, "Detector.hop_")
    check_integer(round(window / hop / 2), "round(Detector.window_ / Detector.hop_ / 2)")


def _check_linear_classifier(classifier: BaseEstimator) -> None:
    n_classes = _check_classes(classifier)
    n_outputs = 1 if n_classes == 2 else n_classes
    check_fitted_array(classifier, "coef_", (n_outputs, classifier.n_features_in_))
    if classifier.fit_intercept:
        check_fitted_array(classifier, "intercept_", (n_outputs,))


def _check_one_vs_rest(classifier: BaseEstimator) -> None:
    n_classes = _check_classes(classifier)
    is_binary = classifier.label_binarizer_.y_type_ == "binary"
    check_equal(classifier, "len(estimators_)", len(classifier.estimators_), 1 if is_binary else n_classes)
    check_equal(classifier, "len(classes_)", n_classes, _check_classes(classifier.label_binarizer_))
    for estimator in classifier.estimators_:
        validate_model(estimator)
        check_equal(classifier, "n_features_in_", classifier.n_features_in_, estimator.n_features_in_)


def _check_pca(pca: BaseEstimator) -> None:
    if isinstance(pca.n_components, Integral):
        check_equal(pca, "n_components_", pca.n_components_, pca.n_components)
    check_fitted_array(pca, "mean_", (pca.n_features_in_,))
    check_fitted_array(pca, "components_", (pca.n_components_, pca.n_features_in_))
    check_fitted_array(pca, "explained_variance_", (pca.n_components_,), minimum=0)


def _check_scaler(scaler: BaseEstimator) -> None:
    if scaler.with_mean:
        check_fitted_array(scaler, "mean_", (scaler.n_features_in_,))
    if scaler.with_std:
        check_fitted_array(scaler, "scale_", (scaler.n_features_in_,), MIN_POSITIVE_FLOAT)


# By class name, so that scikit-learn's modules are imported only if a model uses them.
_CHECKS: dict[str, Callable[[BaseEstimator], None]] = {
    "ChiSquareSVM": _check_chi2_svm,
    "Detector": _check_detector,
    "GaussianMixture": _check_gaussian_mixture,
    "KMeans": _check_kmeans,
    "LinearSVM": _check_linear_svm,
    "LinearSVC": _check_linear_classifier,
    "LogisticRegression": _check_linear_classifier,
    "OneVsRestClassifier": _check_one_vs_rest,
    "PCA": _check_pca,
    "StandardScaler": _check_scaler,
}


def _get_input_width(step: BaseEstimator) -> int | None:
    if isinstance(step, ClipTransformer):
        return step.width_
    return getattr(step, "n_features_in_", None)


def _get_output_width(step: BaseEstimator) -> int | None:
    if isinstance(step, Encoder):
        return step.n_features_out  # also validates the parameters that `transform` reads
    if isinstance(step, DescriptorTransformer):
        return step.estimate_output_size(DescriptorSchema(step.width_, np.dtype(np.float32), False))
    for name in ("components_", "cluster_centers_"):
        if hasattr(step, name):
            return len(getattr(step, name))
    return _get_input_width(step)


def _check_detector_width(encoder: BaseEstimator, detector: Detector) -> None:
    for set_index, _, _ in detector.views_:
        check_choice(set_index, "a set in Detector.views_", [None, *range(len(get_input_steps(encoder)))])
    window_encoder = make_window_encoder(encoder, detector, n_rows=0)
    n_features = len(detector.context_) * sum(map(window_encoder.count_view_features, window_encoder.views))
    if detector.coef_.shape[1] != n_features:
        raise InputError(f"Detector was fitted on {detector.coef_.shape[1]} columns, but receives {n_features}.")


def _validate_step(step: object, received_width: int | None) -> int | None:
    """Validate a step that receives `received_width` columns, and return its output width. None means unknown."""
    if not isinstance(step, BaseEstimator):
        raise InputError(f"Each step of a model must be an estimator, but one has type {type(step).__name__}.")
    if isinstance(step, ClipTransformer):
        step.validate_fitted_state()
    elif check := _CHECKS.get(type(step).__name__):
        check(step)
    input_width = _get_input_width(step)
    if None not in (received_width, input_width) and received_width != input_width:
        raise InputError(f"{type(step).__name__} was fitted on {input_width} columns, but receives {received_width}.")
    return _get_output_width(step) or received_width


def validate_model(model: BaseEstimator) -> None:
    """Raise InputError if a fitted estimator or Pipeline is inconsistent."""
    n_columns = None
    for step in iter_pipeline_steps(model):
        try:
            n_columns = _validate_step(step, n_columns)
            if isinstance(step, Detector) and step is not model:
                _check_detector_width(model[:-1], step)
        except InputError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{type(step).__name__} has a missing or invalid value: {error}") from error
