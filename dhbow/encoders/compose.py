"""Encoders that are composed of other encoders. Each reads the descriptors once for all of them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter, methodcaller

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from dhbow.base import is_fitted
from dhbow.codebooks.row_cache import share_samples
from dhbow.data.collection import Collection
from dhbow.data.lazy_rows import RowTransform, apply_transforms
from dhbow.data.schema import DescriptorSchema, describe_origin
from dhbow.encoders.aggregation import Aggregation
from dhbow.encoders.base import Encoder
from dhbow.encoders.pipeline_utils import EncoderLike, estimate_dense_features, export_model_arrays, split_encoder
from dhbow.errors import InputError
from dhbow.features.origins import get_extractor_class
from dhbow.persistence.consistency import check_equal
from dhbow.utils.arrays import get_working_dtype
from dhbow.utils.validation import check_choice, check_positive

_MAX_MIRROR_WEIGHT = 0.5


def fuse_aggregations(
    model: EncoderLike, n_dims: int, n_rows: int, *input_transforms: RowTransform
) -> list[Aggregation]:
    """Return a fitted model's aggregations, extended to apply `input_transforms` and the model's preprocessing.

    `n_dims` is the width of the rows before `input_transforms`.
    """
    preprocessors, encoder = split_encoder(model)
    transforms = (*input_transforms, *(preprocessor.make_row_transform() for preprocessor in preprocessors))
    # Kernels do not check widths.
    for n_preceding, step in enumerate([*preprocessors, encoder], len(input_transforms)):
        input_dims = apply_transforms(transforms[:n_preceding], np.empty((0, n_dims), np.float32)).shape[1]
        if input_dims != step.width_:
            raise InputError(
                f"{type(step).__name__} would receive {input_dims} columns, but was fitted on {step.width_}."
            )
    return [
        replace(aggregation, transforms=(*transforms, *aggregation.transforms))
        for aggregation in encoder.make_aggregations(n_rows)
    ]


def validate_nested_model(model: EncoderLike) -> None:
    preprocessors, encoder = split_encoder(model)
    for step in [*preprocessors, encoder]:
        step.validate_fitted_state()


def export_prefixed_arrays(prefixes: Iterable[str], models: Iterable[EncoderLike]) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for prefix, model in zip(prefixes, models, strict=True):
        identifier = re.sub(r"\W", "_", prefix)
        arrays |= {f"{identifier}_{name}": array for name, array in export_model_arrays(model).items()}
    return arrays


def _make_column_selector(start: int, stop: int) -> RowTransform:
    return itemgetter((slice(None), slice(start, stop)))


def _check_permutation(columns: np.ndarray, n_dims: int, name: str) -> None:
    if columns.dtype.kind not in "iu" or columns.ndim != 1 or not np.array_equal(np.sort(columns), np.arange(n_dims)):
        raise InputError(
            f"{name} must contain each integer from 0 to {n_dims - 1} once, but is "
            f"{np.array2string(columns, threshold=12)}."
        )


class Joined(Encoder):
    """Concatenate the vectors of several encoders.

    Different encoders tend to make different errors, so their concatenation is often more accurate than each of them.
    The vector of an encoder with n channels is divided by √n, so that it does not outweigh the others.

    Parameters
    ----------
    encoders : list of Encoder or Pipeline
        One or more encoders, or Pipelines of preprocessing steps that end in an encoder.

    Attributes
    ----------
    encoders_ : list of Encoder or Pipeline
        Fitted copies of `encoders`.
    width_ : int
        Descriptor dimensionality seen during `fit`.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors.
    training_labels_ : list
        Distinct labels of the training clips.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import VLAD, BoW, Joined
    >>> clips = np.random.default_rng(0).random((3, 50, 8))
    >>> Joined([BoW(n_words=4, random_state=0), VLAD(n_words=2, random_state=0)]).fit_transform(clips).shape
    (3, 20)
    """

    def __init__(self, encoders: Sequence[EncoderLike]) -> None:
        self.encoders = encoders

    def _check_encoders(self) -> None:
        if not (isinstance(self.encoders, list | tuple) and self.encoders):
            raise InputError(f"`encoders={self.encoders!r}` must be a list of one or more encoders.")
        for model in self.encoders:
            split_encoder(model)

    def fit_collection(self, clips: Collection) -> None:
        self._check_encoders()
        self.encoders_ = [clone(model).fit(clips) for model in self.encoders]

    def make_aggregations(self, n_rows: int) -> list[Aggregation]:
        all_aggregations = []
        for model in self.encoders_:
            aggregations = fuse_aggregations(model, self.width_, n_rows)
            n_channels = sum(not aggregation.adds_to_previous for aggregation in aggregations)
            scale = n_channels**-0.5
            all_aggregations += [
                replace(aggregation, weight=aggregation.weight * scale) for aggregation in aggregations
            ]
        return all_aggregations

    def estimate_output_size(self, schema: DescriptorSchema) -> int:
        self._check_encoders()
        models = self.encoders_ if is_fitted(self) else self.encoders
        return sum(estimate_dense_features(model, schema) for model in models)

    def export_arrays(self) -> dict[str, np.ndarray]:
        prefixes = [f"part_{index + 1}" for index in range(len(self.encoders_))]
        return export_prefixed_arrays(prefixes, self.encoders_)

    def validate_fitted_state(self) -> None:
        super().validate_fitted_state()
        check_equal(self, "len(encoders_)", len(self.encoders_), len(self.encoders))
        for model in self.encoders_:
            validate_nested_model(model)


class PerChannel(Encoder):
    """Fit a copy of an encoder on each channel's columns, and concatenate their vectors.

    Parameters
    ----------
    encoder : Encoder or Pipeline
        An encoder, or a Pipeline of preprocessing steps that ends in an encoder.
    channels : list of str or dict of str to (int, int), default=None
        Names of some of the clips' channels, or a mapping from names to half-open ``(start, stop)`` column ranges. By
        default, all of the clips' channels.

    Attributes
    ----------
    channels_ : dict of str to (int, int)
        Column range of each channel, in the order of the vector.
    encoders_ : list of Encoder or Pipeline
        Fitted encoder of each channel, in the same order.
    width_ : int
        Descriptor dimensionality seen during `fit`.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors.
    training_labels_ : list
        Distinct labels of the training clips.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import BoW, PerChannel
    >>> clips = np.random.default_rng(0).random((3, 50, 8))
    >>> encoder = PerChannel(BoW(n_words=4, random_state=0), {"hog": (0, 3), "hof": (3, 8)})
    >>> encoder.fit_transform(clips).shape
    (3, 8)
    """

    def __init__(
        self, encoder: EncoderLike, channels: Iterable[str] | Mapping[str, tuple[int, int]] | None = None
    ) -> None:
        self.encoder = encoder
        self.channels = channels

    def _resolve_channels(self, schema: DescriptorSchema) -> dict[str, tuple[int, int]]:
        if isinstance(self.channels, Mapping) and self.channels:
            return DescriptorSchema.from_validated(schema.n_dims, schema.dtype, False, self.channels, None).channels
        if not schema.channels:
            raise InputError(
                "The clips have no named channels, so `channels` must map names to column ranges, as in "
                "PerChannel(encoder, {'hog': (0, 72)})."
            )
        names = [self.channels] if isinstance(self.channels, str) else list(self.channels or schema.channels)
        for name in names:
            check_choice(name, "channels", schema.channels)
        return {name: schema.channels[name] for name in names}

    def fit_collection(self, clips: Collection) -> None:
        split_encoder(self.encoder)
        channels = self._resolve_channels(clips.schema)
        encoders = []
        with share_samples():
            for start, stop in channels.values():
                schema = DescriptorSchema(stop - start, get_working_dtype(clips.dtype), clips.has_positions)
                channel_clips = clips.map_descriptors(_make_column_selector(start, stop), schema)
                encoders.append(clone(self.encoder).fit(channel_clips))
        self.channels_ = channels
        self.encoders_ = encoders

    def make_aggregations(self, n_rows: int) -> list[Aggregation]:
        aggregations = []
        for (start, stop), model in zip(self.channels_.values(), self.encoders_, strict=True):
            aggregations += fuse_aggregations(model, self.width_, n_rows, _make_column_selector(start, stop))
        return aggregations

    def estimate_output_size(self, schema: DescriptorSchema) -> int:
        channels = self.channels_ if is_fitted(self) else self._resolve_channels(schema)
        models = self.encoders_ if is_fitted(self) else [self.encoder] * len(channels)
        return sum(
            estimate_dense_features(model, replace(schema, n_dims=stop - start))
            for (start, stop), model in zip(channels.values(), models, strict=True)
        )

    def export_arrays(self) -> dict[str, np.ndarray]:
        return export_prefixed_arrays(self.channels_, self.encoders_)

    def validate_fitted_state(self) -> None:
        super().validate_fitted_state()
        check_equal(self, "len(encoders_)", len(self.encoders_), len(self.channels_))
        for (start, stop), model in zip(self.channels_.values(), self.encoders_, strict=True):
            if not 0 <= start < stop <= self.width_:
                raise InputError(f"PerChannel.channels_ has the columns {start}:{stop}, outside 0:{self.width_}.")
            validate_nested_model(model)


class Mirrored(Encoder):
    """Blend each clip's vector with that of the horizontally flipped clip.

    An action then has a similar vector whichever direction it faces. Encoding takes twice as long.

    Parameters
    ----------
    encoder : Encoder or Pipeline
        An encoder, or a Pipeline of preprocessing steps that ends in an encoder.
    share : float, default=1/3
        Weight of the flipped clip, greater than 0 and at most 0.5. At 0.5, classes that differ only in left and right
        cannot be distinguished.
    columns : array-like of shape (n_dims,), default=None
        Permutation of the columns that flips a descriptor. It is required unless dhbow extracted the descriptors.

    Attributes
    ----------
    encoder_ : Encoder or Pipeline
        Fitted copy of `encoder`.
    columns_ : ndarray of shape (n_dims,)
        Permutation in use.
    width_ : int
        Descriptor dimensionality seen during `fit`.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors.
    training_labels_ : list
        Distinct labels of the training clips.

    Examples
    --------
    >>> from dhbow import BoW, Mirrored
    >>> encoder = BoW(codebooks=[[1.0, 0.0], [0.0, 1.0]])
    >>> Mirrored(encoder, share=0.25, columns=[1, 0]).fit_transform([[[1.0, 0.0]]])
    array([[0.75, 0.25]], dtype=float32)
    """

    def __init__(self, encoder: EncoderLike, share: float = 1 / 3, columns: ArrayLike | None = None) -> None:
        self.encoder = encoder
        self.share = share
        self.columns = columns

    def _resolve_mirror_weight(self) -> float:
        return check_positive(self.share, "share", maximum=_MAX_MIRROR_WEIGHT)

    def _resolve_columns(self, clips: Collection) -> np.ndarray:
        if self.columns is not None:
            return np.asarray(self.columns)
        extractor_class = get_extractor_class(clips.origin)
        columns = None if extractor_class is None else extractor_class.get_mirrored_columns()
        if columns is None:
            raise InputError(
                f"Cannot mirror these descriptors ({describe_origin(clips.origin)}), because their mirrored column "
                "order is unknown. Pass it to Mirrored, or use an extractor that implements get_mirrored_columns."
            )
        return columns

    def fit_collection(self, clips: Collection) -> None:
        split_encoder(self.encoder)
        self._resolve_mirror_weight()
        columns = self._resolve_columns(clips)
        _check_permutation(columns, clips.width, "`columns`")
        self.encoder_ = clone(self.encoder).fit(clips)
        self.columns_ = columns

    def make_aggregations(self, n_rows: int) -> list[Aggregation]:
        check_equal(self, "len(columns_)", len(self.columns_), self.width_)
        flip_rows = methodcaller("take", self.columns_, axis=1)
        mirror_weight = self._resolve_mirror_weight()
        aggregations = []
        for aggregation in fuse_aggregations(self.encoder_, self.width_, 2 * n_rows):
            original = replace(aggregation, weight=aggregation.weight * (1 - mirror_weight))
            flipped = replace(
                aggregation,
                weight=aggregation.weight * mirror_weight,
                transforms=(flip_rows, *aggregation.transforms),
                adds_to_previous=True,
            )
            aggregations += [original, flipped]
        return aggregations

    def estimate_output_size(self, schema: DescriptorSchema) -> int:
        return estimate_dense_features(self.encoder_ if is_fitted(self) else self.encoder, schema)

    def export_arrays(self) -> dict[str, np.ndarray]:
        return export_model_arrays(self.encoder_)

    def validate_fitted_state(self) -> None:
        super().validate_fitted_state()
        _check_permutation(self.columns_, self.width_, "Mirrored.columns_")
        validate_nested_model(self.encoder_)
