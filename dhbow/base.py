"""The base class of the estimators that take clips as input."""

import logging
from abc import ABC, abstractmethod
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from dhbow.data.collection import ClipsLike, Collection, as_collection
from dhbow.data.column_order import ColumnNames, check_column_order
from dhbow.data.schema import check_same_origin, validate_column_names
from dhbow.errors import InputError
from dhbow.persistence.introspection import get_fitted_attributes, get_non_default_params
from dhbow.utils.typing import JsonObject
from dhbow.utils.validation import check_integer, check_positive

log = logging.getLogger("dhbow")


class ClipTransformer[Output](TransformerMixin, BaseEstimator, ABC):
    """Base class of `Encoder` and `DescriptorTransformer`: a scikit-learn transformer whose samples are clips."""

    @abstractmethod
    def fit_collection(self, clips: Collection) -> None:
        """Set the fitted attributes. `fit` calls this."""

    @abstractmethod
    def transform(self, X: ClipsLike) -> Output:
        """Transform clips."""

    def fit(self, X: ClipsLike, y: object = None) -> Self:
        """Fit the estimator to the descriptors of training clips.

        Parameters
        ----------
        X : Collection or iterable of array-like of shape (n_descriptors, n_dims)
            Training clips. None denotes a clip without descriptors.
        y : object, default=None
            Ignored. It exists for compatibility with scikit-learn.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        InputError
            If the clips or a parameter are invalid, or if a parameter is set that the others make ineffective.
        """
        if messages := self.find_ineffective_params():
            raise InputError(" ".join(messages.values()))
        clips = as_collection(X)
        log.debug("Fitting %s on %d descriptors of %d clips", type(self).__name__, clips.n_rows, len(clips))
        self._set_fitted_state(clips)
        return self

    def _set_fitted_state(self, clips: Collection) -> None:
        self.fit_collection(clips)
        self.width_ = clips.width
        self.origin_ = clips.origin
        self.descriptor_scale_ = clips.schema.scale  # so that new videos are rounded as the training clips were
        self.column_names_ = clips.schema.column_names
        self.import_options_ = clips.schema.import_options

    def fit_transform(self, X: ClipsLike, y: object = None) -> Output:
        """Fit the estimator to clips, and transform them.

        Parameters
        ----------
        X : Collection or iterable of array-like of shape (n_descriptors, n_dims)
            Training clips. None denotes a clip without descriptors.
        y : object, default=None
            Ignored. It exists for compatibility with scikit-learn.

        Returns
        -------
        ndarray, sparse matrix or Collection
            The result of `transform`.
        """
        clips = as_collection(X)
        return self.fit(clips).transform(clips)

    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return the fitted arrays that `save_codebooks` writes.

        By default, these are the fitted attributes that are NumPy arrays, named without the trailing underscore.

        Returns
        -------
        dict of str to ndarray
            The arrays by name.
        """
        return {
            name.removesuffix("_"): value
            for name, value in get_fitted_attributes(self).items()
            if isinstance(value, np.ndarray) and value.dtype != object
        }

    def validate_fitted_state(self) -> None:
        """Check that the fitted attributes agree with the parameters and with each other.

        `save_model` and `load_model` call this method. By default, it checks only `width_` and `origin_`. Extend it if
        a wrong shape or value could give wrong output instead of an error.

        Raises
        ------
        InputError
            If the fitted attributes are inconsistent.
        """
        class_name = type(self).__name__
        check_integer(self.width_, f"{class_name}.width_", minimum=0)
        if not isinstance(self.origin_, dict | None):
            raise InputError(f"{class_name}.origin_ must be a dictionary or None, but is {self.origin_!r}.")
        validate_column_names(get_column_names(self), self.width_)
        if not isinstance(get_import_options(self), dict | None):
            raise InputError(f"{class_name}.import_options_ must be a dictionary or None.")
        if scale := get_descriptor_scale(self):
            check_positive(scale, f"{class_name}.descriptor_scale_")

    def _find_inapplicable_params(self) -> dict[str, str]:
        """Return the reason why each parameter would be ignored, given the values of the other parameters."""
        return {}

    def find_ineffective_params(self) -> dict[str, str]:
        """Return an error message for each parameter that differs from its default but would be ignored.

        :meta private:
        """
        params = get_non_default_params(self)
        messages = {}
        for name, reason in self._find_inapplicable_params().items():
            if name in params:
                messages[name] = f"`{name}={params[name]!r}` has no effect, because {reason}. Omit `{name}`."
        return messages

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags


def is_fitted(step: ClipTransformer) -> bool:
    """Return whether `fit` has finished. This is much faster than scikit-learn's `check_is_fitted`."""
    return hasattr(step, "width_")


def get_descriptor_scale(step: ClipTransformer) -> float | None:
    """Return the `scale` of the training descriptors. Models saved before 0.7.0 lack the attribute, and had none."""
    return getattr(step, "descriptor_scale_", None)


def get_column_names(step: ClipTransformer) -> ColumnNames | None:
    """Return the column names of the training descriptors. Models saved before 0.8.0 lack the attribute."""
    return getattr(step, "column_names_", None)


def get_import_options(step: ClipTransformer) -> JsonObject | None:
    """Return the record of how the training store was imported. Models saved before 0.8.0 lack the attribute."""
    return getattr(step, "import_options_", None)


def check_matches_training(step: ClipTransformer, clips: Collection) -> None:
    """Raise InputError if the origin, width or columns of `clips` differ from those that `step` was fitted on."""
    if step.origin_ is not None and clips.schema.origin is not None:
        check_same_origin(step.origin_, clips.schema.origin)
    if clips.n_rows and clips.width != step.width_:
        clip_name = clips.names[np.flatnonzero(clips.sizes)[0]]
        raise InputError(
            f"Clip {clip_name!r} has width {clips.width}, but {type(step).__name__} was fitted on width {step.width_}."
        )
    check_column_order(clips.schema.column_names, get_column_names(step), "these clips", "the training clips")
