"""The encoder of clips that have several descriptor sets."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from sklearn.base import BaseEstimator, clone

from dhbow.base import ClipTransformer, check_matches_training
from dhbow.data.collection import Collection
from dhbow.data.schema import DEFAULT_SET
from dhbow.encoders.aggregation import Aggregation
from dhbow.encoders.base import Encoder, check_has_positions
from dhbow.encoders.blocks import EncodingJob
from dhbow.encoders.compose import export_prefixed_arrays, fuse_aggregations, validate_nested_model
from dhbow.encoders.pipeline_utils import EncoderLike, estimate_dense_features, get_first_step, split_encoder
from dhbow.errors import InputError
from dhbow.persistence.consistency import check_equal
from dhbow.utils.validation import check_positive


def _compute_nominal_squared_norm(aggregations: list[Aggregation]) -> float:
    """Return the squared norm of a vector in which every cell has unit length before its aggregation's weight."""
    norms: list[float] = []
    for aggregation in aggregations:
        norm = aggregation.weight * math.sqrt(aggregation.n_cells)
        if aggregation.adds_to_previous:
            norms[-1] += norm
        else:
            norms.append(norm)
    return sum(norm**2 for norm in norms)


class PerSet(Encoder):
    """Encode each descriptor set with its own encoder, and concatenate the weighted vectors.

    `make_model` creates this encoder for clips with several sets, such as those of ``features="dense+dinov2"``. It must
    be a model's first step, so put each set's preprocessing into that set's Pipeline.

    Parameters
    ----------
    encoders : dict of str to Encoder or Pipeline
        For each descriptor set, an encoder, or a Pipeline of preprocessing steps that ends in an encoder. Other sets of
        the clips are ignored.
    weights : dict of str to float, default=None
        Positive weight of each set: its relative contribution to the dot product of two vectors. With None, `fit`
        makes them equal. `train` and `evaluate` then select them by cross-validation within the training clips, if
        those have clip-level labels.

    Attributes
    ----------
    encoders_ : dict of str to Encoder or Pipeline
        Fitted copies of `encoders`, in the order of the vector.
    weights_ : dict of str to float
        Weights in use, which sum to 1. A set's vector is scaled to a squared length of about its weight.
    width_ : int
        Sum of the sets' descriptor dimensionalities.
    origin_ : dict or None
        Extractors and parameters that produced the training descriptors.
    training_labels_ : list
        Distinct labels of the training clips.

    See Also
    --------
    Collection.from_sets : Combine descriptor sets.
    Joined : Several encoders of one descriptor set.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import VLAD, BoW, Collection, PerSet
    >>> rng = np.random.default_rng(0)
    >>> motion = Collection.from_arrays(rng.random((3, 50, 8)))
    >>> color = Collection.from_arrays(rng.random((3, 20, 3)))
    >>> encoder = PerSet({"motion": BoW(n_words=4, random_state=0), "color": VLAD(n_words=2, random_state=0)})
    >>> encoder.fit_transform(Collection.from_sets({"motion": motion, "color": color})).shape
    (3, 10)
    """

    def __init__(self, encoders: Mapping[str, EncoderLike], weights: Mapping[str, float] | None = None) -> None:
        self.encoders = encoders
        self.weights = weights

    def _check_encoders(self) -> None:
        if not (isinstance(self.encoders, dict) and self.encoders):
            raise InputError(f"`encoders={self.encoders!r}` must be a dict with an encoder for each descriptor set.")
        for model in self.encoders.values():
            split_encoder(model)

    def _resolve_weights(self, weights: Mapping[str, float] | None) -> dict[str, float]:
        """Return `weights`, or equal ones for None, divided by their sum and in the order of `encoders`."""
        if weights is None:
            weights = dict.fromkeys(self.encoders, 1.0)
        if not isinstance(weights, dict) or weights.keys() != self.encoders.keys():
            raise InputError(
                f"The weights of PerSet must be a dict with the keys {list(self.encoders)}, not {weights!r}."
            )
        values = {name: check_positive(weights[name], f"weights[{name!r}]") for name in self.encoders}
        return {name: value / sum(values.values()) for name, value in values.items()}

    def select_sets(self, clips: Collection) -> Collection:
        """Return `clips` with only this encoder's descriptor sets, in the order of the vector.

        :meta private:
        """
        self._check_encoders()
        if self.encoders.keys() <= set(clips.descriptor_sets):
            return clips.select_sets(self.encoders)
        if clips.n_rows:
            raise InputError(
                f"The encoder requires the descriptor sets {list(self.encoders)}, but the clips have "
                f"{list(clips.descriptor_sets)}. Extract the videos with the model's features."
            )
        return Collection.from_sets(dict.fromkeys(self.encoders, clips.split_sets()[0]))

    def _set_fitted_state(self, clips: Collection) -> None:
        clips = self.select_sets(clips)
        self.fit_collection(clips)
        self.width_ = sum(set_clips.width for set_clips in clips.split_sets())
        self.origin_ = clips.origin
        self.training_labels_ = clips.distinct_labels

    def fit_collection(self, clips: Collection) -> None:
        self.weights_ = self._resolve_weights(self.weights)
        self.encoders_ = {}
        for set_name, model in self.encoders.items():
            try:
                self.encoders_[set_name] = clone(model).fit(clips.select_set(set_name))
            except InputError as error:
                raise InputError(f"In the descriptor set {set_name!r}: {error}") from error

    def make_aggregations(self, n_rows: int) -> list[Aggregation]:
        all_aggregations = []
        for set_index, (set_name, model) in enumerate(self.encoders_.items()):
            aggregations = fuse_aggregations(model, get_first_step(model).width_, n_rows)
            scale = math.sqrt(self.weights_[set_name] / _compute_nominal_squared_norm(aggregations))
            all_aggregations += [
                replace(aggregation, weight=aggregation.weight * scale, set_index=set_index)
                for aggregation in aggregations
            ]
        return all_aggregations

    def _make_job(self, clips: Collection) -> EncodingJob:
        clips = select_input_sets(self, clips)
        aggregations = self.make_aggregations(clips.n_rows)
        clips_by_set = clips.split_sets()
        for aggregation in aggregations:
            if aggregation.pyramid:
                check_has_positions(clips_by_set[aggregation.set_index])
        return EncodingJob(aggregations, clips, [step.width_ for step in get_input_steps(self).values()])

    def export_arrays(self) -> dict[str, np.ndarray]:
        arrays = export_prefixed_arrays(self.encoders_, self.encoders_.values())
        return arrays | {"set_weights": np.array(list(self.weights_.values()))}

    def validate_fitted_state(self) -> None:
        super().validate_fitted_state()
        check_equal(self, "the sets in encoders_", list(self.encoders_), list(self.encoders))
        check_equal(self, "the sets in weights_", list(self.weights_), list(self.encoders))
        self._resolve_weights(self.weights_)
        for model in self.encoders_.values():
            validate_nested_model(model)


def get_input_steps(model: BaseEstimator) -> dict[str, ClipTransformer]:
    """Return the step of a fitted model that receives each descriptor set."""
    first_step = get_first_step(model)
    if isinstance(first_step, PerSet):
        return {set_name: get_first_step(set_model) for set_name, set_model in first_step.encoders_.items()}
    return {DEFAULT_SET: first_step}


def find_tunable_encoder(model: BaseEstimator) -> PerSet | None:
    """Return the model's PerSet if it has several sets and the user has not given their weights."""
    encoder = get_first_step(model)
    return encoder if isinstance(encoder, PerSet) and encoder.weights is None and len(encoder.encoders) > 1 else None


def select_input_sets(model: BaseEstimator, clips: Collection) -> Collection:
    """Return `clips` with the sets of `get_input_steps`. Raise InputError if they differ from the training clips'."""
    first_step = get_first_step(model)
    if not isinstance(first_step, PerSet):
        check_matches_training(first_step, clips)
        return clips
    clips = first_step.select_sets(clips)
    for step, set_clips in zip(get_input_steps(model).values(), clips.split_sets(), strict=True):
        check_matches_training(step, set_clips)
    return clips


def estimate_clip_features(model: BaseEstimator, clips: Collection) -> int:
    """Apply `estimate_dense_features` to clips that have one or more descriptor sets."""
    first_step = get_first_step(model)
    if not isinstance(first_step, PerSet):
        return estimate_dense_features(model, clips.schema)
    models = getattr(first_step, "encoders_", first_step.encoders)
    clips_by_set = first_step.select_sets(clips).split_sets()
    return sum(map(estimate_dense_features, models.values(), (clips.schema for clips in clips_by_set), strict=True))
