"""Functions over models: encoders, and Pipelines of preprocessing steps, an encoder and later steps."""

import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from dhbow.base import ClipTransformer
from dhbow.data.schema import DescriptorSchema
from dhbow.encoders.base import Encoder
from dhbow.errors import InputError
from dhbow.preprocessing import DescriptorTransformer
from dhbow.utils.typing import RandomStateLike

type EncoderLike = Encoder | Pipeline  # a Pipeline has preprocessing steps, and then an encoder


def iter_pipeline_steps(model: BaseEstimator) -> Iterator[BaseEstimator]:
    """Yield a model's estimators in order, flattening nested Pipelines."""
    if isinstance(model, Pipeline):
        for _, step in model.steps:
            yield from iter_pipeline_steps(step)
    elif model not in (None, "passthrough"):
        yield model


def split_model(model: BaseEstimator) -> tuple[list[DescriptorTransformer], Encoder, list[BaseEstimator]]:
    """Return a model's preprocessing steps, its encoder, and the steps after the encoder."""
    steps = list(iter_pipeline_steps(model))
    for index, step in enumerate(steps):
        if isinstance(step, Encoder):
            return steps[:index], step, steps[index + 1 :]
        if not isinstance(step, DescriptorTransformer):
            raise InputError(
                f"Step {index + 1} of the model has type {type(step).__name__}, but must be an encoder such as HBoW, "
                "or a preprocessing step such as DescriptorPCA."
            )
    raise InputError("The model has no encoder. Add one, such as HBoW, after its preprocessing steps.")


def get_first_step(model: BaseEstimator) -> ClipTransformer:
    """Return the step that receives the model's input."""
    preprocessors, encoder, _ = split_model(model)
    return preprocessors[0] if preprocessors else encoder


def split_encoder(model: EncoderLike) -> tuple[list[DescriptorTransformer], Encoder]:
    """Return the preprocessing steps and the encoder of a model that must end with its encoder."""
    preprocessors, encoder, later_steps = split_model(model)
    if later_steps:
        raise InputError(f"The encoder must be the last step, but {type(later_steps[0]).__name__} follows it.")
    return preprocessors, encoder


def _iter_nested_estimators(value: object) -> Iterator[BaseEstimator]:
    """Yield the estimators in `value` and in their parameters, at any depth."""
    if isinstance(value, BaseEstimator):
        yield value
        yield from _iter_nested_estimators(list(value.get_params(deep=False).values()))
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_nested_estimators(item)


def clone_with_seed(model: BaseEstimator, seed: RandomStateLike) -> BaseEstimator:
    """Return an unfitted copy of `model` in which every `random_state` is `seed`."""
    model = clone(model)
    for estimator in _iter_nested_estimators(model):
        if "random_state" in estimator.get_params(deep=False):
            estimator.set_params(random_state=seed)
    return model


def list_random_states(model: BaseEstimator) -> list[RandomStateLike]:
    """Return the `random_state` values that take effect. An encoder overrides that of its `kmeans` or `mixture`."""
    return [
        estimator.random_state
        for estimator in _iter_nested_estimators(model)
        if isinstance(estimator, ClipTransformer) and hasattr(estimator, "random_state")
    ]


def _list_encoders(model: BaseEstimator) -> list[Encoder]:
    return [estimator for estimator in _iter_nested_estimators(model) if isinstance(estimator, Encoder)]


def list_leaf_encoders(model: BaseEstimator) -> list[Encoder]:
    """Return the encoders in `model` that contain no other encoder."""
    return [encoder for encoder in _list_encoders(model) if len(_list_encoders(encoder)) == 1]


def estimate_dense_features(model: BaseEstimator, schema: DescriptorSchema) -> int:
    """Return the number of dense features per clip from the encoder of `model`, which need not be fitted."""
    preprocessors, encoder, _ = split_model(model)
    for preprocessor in preprocessors:
        schema = replace(schema, n_dims=preprocessor.estimate_output_size(schema))
    return encoder.estimate_output_size(schema)


def export_model_arrays(model: BaseEstimator) -> dict[str, np.ndarray]:
    """Return the arrays of a fitted model's preprocessing steps and encoder, by their names in a codebook file."""
    preprocessors, encoder, _ = split_model(model)
    check_is_fitted(encoder)
    arrays: dict[str, np.ndarray] = {}
    for step_number, preprocessor in enumerate(preprocessors, 1):
        step_name = f"step_{step_number}_{type(preprocessor).__name__}"
        step_arrays = {f"{step_name}_{name}": array for name, array in preprocessor.export_arrays().items()}
        # A step without arrays is recorded too, because the words apply only to its output.
        arrays |= step_arrays or {step_name: np.asarray(True)}
    return arrays | encoder.export_arrays()


def describe_model(model: object) -> str:
    """Format a model's steps and all their parameters on one line."""
    if isinstance(model, Pipeline):
        return " > ".join(map(describe_model, iter_pipeline_steps(model)))
    if isinstance(model, BaseEstimator):
        arguments = [f"{name}={describe_model(value)}" for name, value in model.get_params(deep=False).items()]
        return f"{type(model).__name__}({', '.join(arguments)})"
    if isinstance(model, np.ndarray):
        return f"<{' x '.join(map(str, model.shape))} array {zlib.crc32(model.tobytes()):08x}>"
    # `repr` would abbreviate estimators and arrays.
    if isinstance(model, dict) and any(isinstance(value, BaseEstimator) for value in model.values()):
        return f"{{{', '.join(f'{key!r}: {describe_model(value)}' for key, value in model.items())}}}"
    if isinstance(model, list) or (
        isinstance(model, tuple) and any(isinstance(item, BaseEstimator | np.ndarray) for item in model)
    ):
        return f"[{', '.join(map(describe_model, model))}]"
    return repr(model)
