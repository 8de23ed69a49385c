"""Construction of a complete model from an encoder's name and options, with dhbow's defaults or a paper's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

from sklearn.pipeline import Pipeline, make_pipeline

from dhbow.classifiers.chi2_svm import ChiSquareSVM
from dhbow.classifiers.svm import LinearSVM, OneVsRestSVM
from dhbow.data.collection import Collection
from dhbow.encoders.base import Encoder
from dhbow.encoders.compose import Joined, Mirrored, PerChannel
from dhbow.encoders.per_set import PerSet
from dhbow.encoders.pipeline_utils import EncoderLike, clone_with_seed
from dhbow.errors import InputError
from dhbow.features.selection import is_frame_origin
from dhbow.models.defaults import PRESETS, ModelOptions, PresetName, get_default_encoder, get_default_options
from dhbow.models.selection import get_test_mask
from dhbow.persistence.introspection import get_default_params
from dhbow.preprocessing import DescriptorPCA, DescriptorTransformer, SignedRoot, UnitLength
from dhbow.registry import ENCODERS
from dhbow.utils.typing import RandomStateLike
from dhbow.utils.validation import check_choice, check_integer


@dataclass(frozen=True)
class _PipelineOptions:
    """The options that configure the steps around an encoder. All other options are the encoder's parameters."""

    root: bool = False
    unit_length: bool = False
    pca: int | Literal["half"] = 0
    channels: str | Sequence[str] = "none"
    mirror: float = 0
    svm: str = "linear"
    C: float = 100.0


_PIPELINE_OPTION_NAMES = frozenset(field.name for field in fields(_PipelineOptions))
_SVM_CLASSES: dict[str, Callable[[float], OneVsRestSVM]] = {
    "linear": LinearSVM,
    "least-squares": partial(LinearSVM, loss="squared"),
    "chi2": ChiSquareSVM,
}

_NON_NETWORK_OPTIONS = ("channels", "mirror")  # a network's descriptors have one channel, and cannot be mirrored

_MIN_SPARSE_WORDS = 8192

# Encoders by their registered names.
_SPARSE_IF_LARGE = {"tree-bow", "fast-bow", "fast-hbow"}
_HAS_NEGATIVE_FEATURES = {"vlad", "fisher"}


class _EncoderConfig(NamedTuple):
    name: str
    encoder: Encoder
    pipeline_options: _PipelineOptions
    used_options: set[str]
    ineffective_options: dict[str, str]  # the error message for each option that was dropped


def _get_codebook_options(encoder_class: type[Encoder], user_options: ModelOptions) -> ModelOptions:
    """Return the options that precomputed codebooks imply. They apply to the descriptors without preprocessing."""
    for option_name in ("n_words", "n_levels", "rho", "pca"):
        if user_options.get(option_name):
            raise InputError(f"`{option_name}={user_options[option_name]!r}` cannot be combined with `codebooks`.")
    size_params = encoder_class.infer_params_from_codebooks(user_options["codebooks"])
    return {"root": False, "pca": 0, "channels": "none", **size_params}


def _configure_encoder(
    name: str, clips: Collection, preset: PresetName | None, user_options: ModelOptions
) -> _EncoderConfig:
    """Merge the defaults with the user's options, and apply those that this encoder has."""
    encoder_class: type[Encoder] = ENCODERS.load_class(name)
    default_params = get_default_params(encoder_class)
    options: dict[str, Any] = dict(get_default_options(name, clips, preset))
    if "codebooks" in user_options and "codebooks" in default_params:
        options |= _get_codebook_options(encoder_class, user_options)
    options |= user_options
    if name in _SPARSE_IF_LARGE:
        n_words = check_integer(options.get("n_words", default_params["n_words"]), "n_words")
        options.setdefault("sparse_output", n_words >= _MIN_SPARSE_WORDS)
    if name == "fast-bow" and options.get("branching") == 0:
        options["branching"] = None  # as an option, None would select the default

    pipeline_options = {key: value for key, value in options.items() if key in _PIPELINE_OPTION_NAMES}
    params = {key: value for key, value in options.items() if key in default_params and key not in pipeline_options}
    ineffective_options = encoder_class(**params).find_ineffective_params()
    params = {key: value for key, value in params.items() if key not in ineffective_options}
    return _EncoderConfig(
        name,
        encoder_class(**params),
        _PipelineOptions(**pipeline_options),
        {*params, *pipeline_options},
        ineffective_options,
    )


def _check_options_are_used(user_options: ModelOptions, configs: list[_EncoderConfig]) -> None:
    """Raise InputError for an option that has no effect on any of the encoders."""
    for option_name in user_options:
        if any(option_name in config.used_options for config in configs):
            continue
        for config in configs:
            if option_name in config.ineffective_options:
                raise InputError(config.ineffective_options[option_name])
        encoder_names = " or ".join(dict.fromkeys(config.name for config in configs))
        raise InputError(f"`{option_name}` is not a parameter of the encoder {encoder_names}.")


def _wrap_encoder(encoder: Encoder, options: _PipelineOptions) -> EncoderLike:
    """Add the preprocessing steps and composite encoders that `options` specify."""
    preprocessors: list[DescriptorTransformer] = []
    if options.root:
        preprocessors.append(SignedRoot())
    if options.unit_length:
        preprocessors.append(UnitLength())
    if options.pca:
        preprocessors.append(DescriptorPCA(options.pca))
    model = make_pipeline(*preprocessors, encoder) if preprocessors else encoder

    channels = options.channels.split(",") if isinstance(options.channels, str) else options.channels
    if channels != ["none"]:
        model = PerChannel(model, None if channels == ["all"] else channels)
    return Mirrored(model, options.mirror) if options.mirror else model


def _join_encoders(configs: list[_EncoderConfig]) -> EncoderLike:
    encoders = [_wrap_encoder(config.encoder, config.pipeline_options) for config in configs]
    return encoders[0] if len(encoders) == 1 else Joined(encoders)


def _build_model(configs_by_set: dict[str, list[_EncoderConfig]]) -> Pipeline:
    """Join the encoders, and append the SVM that the first encoder's options specify."""
    configs = list(chain.from_iterable(configs_by_set.values()))
    svm_options = configs[0].pipeline_options
    check_choice(svm_options.svm, "svm", _SVM_CLASSES)
    for config in configs:
        if svm_options.svm == "chi2" and config.name in _HAS_NEGATIVE_FEATURES:
            raise InputError(
                f"`svm='chi2'` requires non-negative vectors such as histograms, but {config.name} has negative "
                "values. Pass `svm='linear'`."
            )
    encoders = {set_name: _join_encoders(set_configs) for set_name, set_configs in configs_by_set.items()}
    encoder = PerSet(encoders) if len(encoders) > 1 else next(iter(encoders.values()))
    return Pipeline([("encoder", encoder), ("classifier", _SVM_CLASSES[svm_options.svm](svm_options.C))])


def _list_set_encoders(model_name: str | None, clips: Collection, needs_histograms: bool) -> dict[str, list[str]]:
    """Return the names of the encoders that `model_name` selects for each descriptor set."""
    names_by_set: dict[str, list[str]] = {set_name: [] for set_name in clips.descriptor_sets}
    for item in [] if model_name is None else model_name.split("+"):
        prefix, _, name = item.rpartition(":")
        if prefix and prefix not in names_by_set:
            raise InputError(
                f"`encoder={model_name!r}` names the set {prefix!r}, but the clips have {list(names_by_set)}."
            )
        for set_name in [prefix] if prefix else names_by_set:
            names_by_set[set_name].append(name)
    for set_name, names in names_by_set.items():
        if not names:
            names.append(get_default_encoder(clips.select_set(set_name), needs_histograms))
    return {set_name: list(dict.fromkeys(names)) for set_name, names in names_by_set.items()}


def _select_set_options(user_options: ModelOptions, clips: Collection, set_name: str) -> ModelOptions:
    """Return the options for one descriptor set. Some do not apply to a network's set if there is another set."""
    is_network_set = {name: is_frame_origin(clips.select_set(name).origin) for name in clips.descriptor_sets}
    if is_network_set[set_name] and not all(is_network_set.values()):
        return {name: value for name, value in user_options.items() if name not in _NON_NETWORK_OPTIONS}
    return user_options


def make_models(
    names: Sequence[str | None], clips: Collection, preset: PresetName | None, seed: RandomStateLike, **options: object
) -> dict[str, Pipeline]:
    """Apply `make_model` to each of `names`. An option applies to the encoders on which it has an effect."""
    check_choice(preset, "preset", [None, *PRESETS])
    user_options = {key: value for key, value in options.items() if value is not None}
    if "codebooks" in user_options and len(clips.descriptor_sets) > 1:
        raise InputError(
            f"`codebooks` applies to one descriptor set, but the clips have {list(clips.descriptor_sets)}."
        )
    needs_histograms = preset is not None or user_options.get("svm") == "chi2"
    if not needs_histograms and any(is_frame_origin(set_clips.origin) for set_clips in clips.split_sets()):
        user_options.setdefault("svm", "least-squares")
    configs_by_model = {}
    for model_name in names:
        names_by_set = _list_set_encoders(model_name, clips, needs_histograms)
        configs_by_model[model_name or "+".join(chain.from_iterable(names_by_set.values()))] = {
            set_name: [
                _configure_encoder(
                    name, clips.select_set(set_name), preset, _select_set_options(user_options, clips, set_name)
                )
                for name in encoder_names
            ]
            for set_name, encoder_names in names_by_set.items()
        }
    set_configs = chain.from_iterable(configs_by_set.values() for configs_by_set in configs_by_model.values())
    _check_options_are_used(user_options, list(chain.from_iterable(set_configs)))
    return {name: clone_with_seed(_build_model(configs), seed) for name, configs in configs_by_model.items()}


def make_model(
    clips: Collection,
    encoder: str | None = None,
    *,
    preset: PresetName | None = None,
    random_state: RandomStateLike = 0,
    all_splits: bool = False,
    **choices: object,
) -> Pipeline:
    """Build the unfitted Pipeline that ``dhbow train`` would fit on these clips.

    Parameters
    ----------
    clips : Collection
        Training clips. Their origin, positions and number of descriptors determine the defaults.
    encoder : str, default=None
        One of "bow", "hbow", "tree-bow", "fast-bow", "fast-hbow", "vlad" and "fisher", or a name that was passed to
        `register_encoder`. Several names joined by "+", as in "hbow+fisher", concatenate their vectors. A
        name applies to every descriptor set, unless it has a prefix as in "dinov2:fisher". A set without one gets
        "hbow", or "vlad" if a network computed its descriptors.
    preset : {"hbow-paper", "fast-bow-paper"}, default=None
        Paper whose parameters replace the defaults. It supports only the encoders of that paper.
    random_state : int, RandomState, Generator or None, default=0
        Value of every `random_state` in the model.
    all_splits : bool, default=False
        Whether clips in the "test" split count as training clips, as in `train`.
    **choices : dict
        The encoder's parameters, where ``branching=0`` selects the flat form of `FastBoW`, and the options below. A
        value of None selects the default.

        - ``root`` and ``unit_length``: whether to apply `SignedRoot` and `UnitLength`.
        - ``pca``: the `n_components` of `DescriptorPCA`, or 0 for no PCA.
        - ``channels``: channel names for `PerChannel`, "all" or "none".
        - ``mirror``: the weight of the flipped clip in `Mirrored`, or 0 for no mirroring.
        - ``svm``: "linear" for `LinearSVM`, "least-squares" for one with ``loss="squared"``, or "chi2" for
          `ChiSquareSVM`.
        - ``C``: the SVM's regularization parameter.

    Returns
    -------
    Pipeline
        The steps "encoder" and "classifier". For several descriptor sets, the former is a `PerSet`.

    Raises
    ------
    InputError
        If a name is unknown, or if an option has no effect on any of the encoders.

    See Also
    --------
    train : Fit the model.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import Collection, make_model
    >>> clips = Collection.from_arrays(np.random.default_rng(0).random((4, 50, 8)))
    >>> make_model(clips, "vlad", n_words=4)["encoder"]
    VLAD(n_words=4, random_state=0)
    """
    is_test = get_test_mask(clips)
    if not (all_splits or is_test.all()):
        clips = clips[~is_test]
    (model,) = make_models([encoder], clips, preset, random_state, **choices).values()
    return model
