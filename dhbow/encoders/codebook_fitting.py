"""Fitting, validation and export of the flat codebooks that several encoders use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from dhbow.codebooks.flat import Codebook
from dhbow.codebooks.kmeans.estimator import KMeans
from dhbow.codebooks.training_data import TrainingData
from dhbow.data.collection import Collection
from dhbow.errors import InputError
from dhbow.persistence.consistency import check_equal, check_float_array
from dhbow.utils.typing import MaxRows
from dhbow.utils.validation import as_rows, check_integer

if TYPE_CHECKING:
    from dhbow.encoders.base import Encoder

type CodebooksLike = ArrayLike | Sequence[ArrayLike]

_MAX_ROWS_PER_WORD = 1024
_TRAINING_PARAMS = ("kmeans", "mixture", "max_rows", "sample_fraction")


def check_descriptor_count(clips: Collection, n_words: int, *, level: int | None = None) -> None:
    """Raise InputError if `clips` has fewer than `n_words` descriptors. `level` is 1-based."""
    if check_integer(n_words, "n_words") > clips.n_rows:
        subject = f"`n_words={n_words}`" if level in (None, 1) else f"The number of words at level {level} ({n_words})"
        raise InputError(
            f"{subject} must be <= the number of training descriptors ({clips.n_rows} in {len(clips)} clips). "
            "Reduce `n_words`, or add training clips."
        )


def resolve_max_rows(max_rows: MaxRows, n_words: int) -> int | None:
    if max_rows == "auto":
        return _MAX_ROWS_PER_WORD * n_words
    return None if max_rows is None else check_integer(max_rows, "max_rows", minimum=n_words)


def fit_codebook(
    template: KMeans | None,
    training_data: TrainingData,
    n_words: int,
    seed: int,
    stage: str,
    labels_out: np.ndarray | None = None,
) -> np.ndarray:
    """Return (n_words, n_dims) words, fitted with a copy of the `kmeans` parameter `template`."""
    kmeans = KMeans() if template is None else clone(template)
    kmeans.set_params(n_clusters=n_words, random_state=seed)
    if kmeans.metric != "euclidean":
        raise InputError(f"`kmeans` has metric={kmeans.metric!r}, but encoders require metric='euclidean'.")
    return kmeans.fit_training_data(training_data, stage, labels_out).cluster_centers_


def is_mixture(codebooks: object) -> TypeGuard[Sequence[ArrayLike]]:
    """Return whether `codebooks` has the form of a mixture's weights, means and variances."""
    return isinstance(codebooks, list | tuple) and len(codebooks) == 3 and list(map(np.ndim, codebooks)) == [1, 2, 2]


def _split_levels(codebooks: object) -> Sequence[object]:
    """Return the codebook of each level, from one (n_words, n_dims) array or a sequence of them."""
    if is_mixture(codebooks):
        raise InputError(
            "`codebooks` contains a mixture's weights, means and variances, which only FisherVector accepts. "
            "Pass words of shape (n_words, n_dims)."
        )
    if isinstance(codebooks, list | tuple | np.ndarray) and len(codebooks) and np.ndim(codebooks[0]) == 2:
        return list(codebooks)
    return [codebooks]


def get_codebook_sizes(codebooks: object) -> list[int]:
    """Return the number of words at each level of a `codebooks` argument."""
    return [len(as_rows(words, "`codebooks`")) for words in _split_levels(codebooks)]


def copy_codebooks(codebooks: CodebooksLike, n_dims: int, max_levels: int) -> list[np.ndarray]:
    """Return a validated copy of each level of a `codebooks` argument. ``n_dims=0`` accepts any dimensionality."""
    levels = [Codebook.from_validated(np.array(words), n_dims or None).words for words in _split_levels(codebooks)]
    if len(levels) > max_levels:
        raise InputError(f"`codebooks` has {len(levels)} levels, but this encoder accepts at most {max_levels}.")
    return levels


def find_params_overridden_by_codebooks(encoder: Encoder) -> dict[str, str]:
    """Return the reason why each parameter is ignored or contradicted by the encoder's `codebooks`, if that is set."""
    if encoder.codebooks is None:
        return {}
    reasons = dict.fromkeys(_TRAINING_PARAMS, "`codebooks` is used instead of training")
    for name, implied_value in encoder.infer_params_from_codebooks(encoder.codebooks).items():
        if getattr(encoder, name) != implied_value:
            reasons[name] = f"`codebooks` implies {name}={implied_value}"
    return reasons


def export_codebooks(codebooks: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    return {f"level_{level}": words for level, words in enumerate(codebooks, 1)}


def check_fitted_codebooks(encoder: Encoder, level_sizes: list[int]) -> None:
    """Raise InputError unless the encoder's `codebooks_` are finite and have these numbers of words."""
    check_equal(encoder, "len(codebooks_)", len(encoder.codebooks_), len(level_sizes))
    for level, (words, n_words) in enumerate(zip(encoder.codebooks_, level_sizes, strict=True)):
        check_float_array(words, f"{type(encoder).__name__}.codebooks_[{level}]", (n_words, encoder.width_))
