"""The default options of each encoder for each source of descriptors, and the papers' presets."""

from typing import Literal

from dhbow.codebooks.kmeans.estimator import KMeans
from dhbow.data.collection import Collection
from dhbow.errors import InputError
from dhbow.features.origins import get_extractor_class
from dhbow.features.selection import is_frame_origin
from dhbow.utils.validation import check_integer

type PresetName = Literal["hbow-paper", "fast-bow-paper"]
type ModelOptions = dict[str, object]

_MIN_ROWS_PER_WORD = 16

# These tables tune particular encoders, by their registered names. An encoder needs no entry in any of them.
_DEFAULTS: dict[str, ModelOptions] = {
    "bow": {"normalization": "intra"},
    "tree-bow": {"normalization": "intra"},
    "fast-bow": {"normalization": "intra"},
    "fisher": {"pca": "half"},
}
# For descriptors that dhbow extracted. docs/methods.md describes the measurements behind these.
_EXTRACTED_DEFAULTS: dict[str, ModelOptions] = {
    "bow": {"n_words": 2000},
    "tree-bow": {"n_words": 2000},
    "fast-bow": {"n_words": 2000},
    "hbow": {"n_words": 2000, "n_levels": 2, "normalization": "ssr-l2"},
    "fast-hbow": {"n_words": 2000, "n_levels": 2, "normalization": "ssr-l2", "branching": 48},
    "vlad": {"n_words": 64},
    "fisher": {"n_words": 64, "channels": "all"},
}
# For descriptors from a network. They are not histograms, and too few frames are described for temporal cells.
_NETWORK_DEFAULTS: dict[str, ModelOptions] = {
    "bow": {"n_words": 2000},
    "tree-bow": {"n_words": 2000},
    "fast-bow": {"n_words": 2000},
    "hbow": {"n_words": 1000, "n_levels": 2, "normalization": "ssr-l2"},
    "fast-hbow": {"n_words": 1000, "n_levels": 2, "normalization": "ssr-l2"},
    "vlad": {"n_words": 16},
    "fisher": {"n_words": 16},
}
# A detector adds its own cells and context, which multiply the length of the vectors.
_TIMED_DEFAULTS: dict[str, ModelOptions] = {
    "vlad": {"n_words": 32},
    "fisher": {"n_words": 16},
}
PRESETS: dict[str, dict[str, ModelOptions]] = {
    "hbow-paper": {
        "hbow": {"max_rows": None},
        "bow": {"n_words": 8000, "max_rows": None, "svm": "chi2"},
        "vlad": {},
        "fisher": {},
    },
    "fast-bow-paper": {
        "bow": {
            "n_words": 1024,
            "sample_fraction": 1,
            "max_rows": None,
            "kmeans": KMeans(learning_rate="paper"),
            "C": 1.0,
        },
        "tree-bow": {"max_rows": None, "C": 1.0},
        # Only the flat form receives `kmeans`, because options that have no effect are dropped.
        "fast-bow": {"max_rows": None, "table_size": "sqrt", "kmeans": KMeans(learning_rate="paper"), "C": 1.0},
    },
}


def get_default_encoder(clips: Collection, needs_histograms: bool) -> str:
    """Return the name of the encoder that suits clips with one descriptor set."""
    return "vlad" if is_frame_origin(clips.origin) and not needs_histograms else "hbow"


def get_default_options(name: str, clips: Collection, preset: PresetName | None) -> ModelOptions:
    if preset is not None:
        if name not in PRESETS[preset]:
            raise InputError(
                f"`encoder={name!r}` must be one of {', '.join(map(repr, PRESETS[preset]))} with `preset={preset!r}`."
            )
        return PRESETS[preset][name]

    options = {"pyramid": clips.has_positions, **_DEFAULTS.get(name, {})}
    extractor_class = get_extractor_class(clips.origin)
    if extractor_class is not None and extractor_class.uses_video_defaults:
        options |= {"root": not extractor_class.is_root_normalized, "pca": "half"}
        if extractor_class.get_mirrored_columns() is not None:
            options["mirror"] = 1 / 3
        options |= _EXTRACTED_DEFAULTS.get(name, {})
    elif is_frame_origin(clips.origin):
        options |= {"pyramid": False, "unit_length": True, **_NETWORK_DEFAULTS.get(name, {})}
    if clips.is_timed:
        options |= {"pyramid": False, **({} if is_frame_origin(clips.origin) else _TIMED_DEFAULTS.get(name, {}))}
    if "n_words" in options:
        # A trial with a few videos may have too few descriptors for the tuned number of words.
        max_words = max(1, clips.n_rows // _MIN_ROWS_PER_WORD)
        options["n_words"] = min(check_integer(options["n_words"], "n_words"), max_words)
    return options
