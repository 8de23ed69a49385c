"""Export of a model's codebooks as NumPy arrays, and import of other tools' codebooks."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator

from dhbow.encoders.pipeline_utils import export_model_arrays
from dhbow.errors import InputError
from dhbow.filesystem.input_files import check_regular_file
from dhbow.filesystem.location import Location, PathLike, as_local_path
from dhbow.filesystem.outputs import make_format_marker
from dhbow.ingest.formats.array_containers import is_array_file, open_arrays
from dhbow.ingest.formats.array_selection import read_full_array, select_array
from dhbow.persistence.npz_files import add_arrays, create_npz
from dhbow.utils.formatting import format_list

# The names that scikit-learn and VLFeat use for each of a mixture's three arrays.
_MIXTURE_ARRAY_ALIASES = (("weights", "priors"), ("means",), ("covariances", "variances"))
_PREPROCESSING_NAME_PATTERN = re.compile(r"(^|_)step_\d+_")  # as in `export_model_arrays`


def save_codebooks(model: BaseEstimator, path: PathLike, *, overwrite: bool = False) -> dict[str, np.ndarray]:
    """Write a fitted model's words or mixtures, and the arrays of its preprocessing steps, to a ``.npz`` file.

    Parameters
    ----------
    model : Encoder or Pipeline
        Fitted encoder, or a fitted Pipeline that contains one.
    path : str or path-like
        Output path or URL, with the extension ``.npz``.
    overwrite : bool, default=False
        Whether to replace an existing codebook file that dhbow wrote.

    Returns
    -------
    dict of str to ndarray
        The arrays in the file. Words are named "level_1", "level_2" and so on, and a mixture's arrays "weights",
        "means" and "covariances". `PerChannel` prefixes the channel's name, and `Joined` "part_1", "part_2" and so on.

    Raises
    ------
    OutputExistsError
        If `path` exists and may not be replaced.

    See Also
    --------
    load_codebooks : Read codebooks.
    save_model : Save a complete model.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from dhbow import HBoW, save_codebooks
    >>> encoder = HBoW(n_words=4, n_levels=2, random_state=0).fit(np.random.default_rng(0).random((3, 50, 8)))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     list(save_codebooks(encoder, f"{directory}/words.npz"))
    ['level_1', 'level_2']
    """
    location = Location.from_path(path)
    if not location.name.lower().endswith(".npz"):
        raise InputError(f"{location} must have the extension .npz, which is the format of codebook files.")
    arrays = {name: np.asarray(array) for name, array in export_model_arrays(model).items()}
    with create_npz(location, make_format_marker("codebooks"), overwrite) as archive:
        add_arrays(archive, arrays)
    return arrays


def _as_word_rows(words: np.ndarray, n_dims: int, is_matlab: bool) -> np.ndarray:
    """Return `words` with one word per row. MATLAB tools usually store one per column."""
    if words.ndim != 2 or n_dims not in words.shape:
        raise InputError(
            f"The file has words of shape {words.shape}, but descriptors of {n_dims} dimensions require "
            f"(n_words, {n_dims}) or ({n_dims}, n_words)."
        )
    if is_matlab and words.shape == (n_dims, n_dims):
        raise InputError(
            f"The file has a square array of shape {words.shape}, so the words could be its rows or its columns. "
            "Save them as the rows of a .npy file."
        )
    return words if words.shape[1] == n_dims else words.T


def _find_mixture_names(array_names: Iterable[str]) -> list[str] | None:
    """Return the names of a mixture's weights, means and variances, or None if one of them is missing."""
    names_by_alias = {name.lower().strip("_"): name for name in array_names}
    mixture_names = []
    for aliases in _MIXTURE_ARRAY_ALIASES:
        matching_names = [names_by_alias[alias] for alias in aliases if alias in names_by_alias]
        if not matching_names:
            return None
        mixture_names.append(matching_names[0])
    return mixture_names


def _get_level_names(array_names: list[str]) -> list[str]:
    if len(array_names) == 1:
        return array_names
    level_names = [f"level_{index + 1}" for index in range(len(array_names))]
    if not array_names or set(array_names) != set(level_names):
        raise InputError(
            "The file must contain a single array, or level_1, level_2 and so on, or weights, means and covariances, "
            f"but contains {format_list(array_names) or 'no arrays'}."
        )
    return level_names


def _read_codebooks(path: Path, n_dims: int) -> list[np.ndarray]:
    if not is_array_file(path):
        raise InputError("The file must be a .npy, .npz, .mat, .h5 or .fvecs file.")
    check_regular_file(path)
    with open_arrays(path) as stored_arrays:
        for name in stored_arrays:
            if _PREPROCESSING_NAME_PATTERN.search(name):
                raise InputError(
                    f"The file contains {name}, so its words apply only to preprocessed descriptors. "
                    "Use the model that it was exported from instead."
                )
        mixture_names = _find_mixture_names(stored_arrays)
        names = mixture_names or _get_level_names(list(stored_arrays))
        arrays = [np.array(read_full_array(select_array(stored_arrays, name))) for name in names]

    is_matlab = path.suffix.lower() == ".mat"
    if mixture_names:
        weights, means, variances = arrays
        return [weights.ravel(), *(_as_word_rows(array, n_dims, is_matlab) for array in (means, variances))]
    levels = arrays[0] if arrays[0].ndim == 3 else arrays
    return [_as_word_rows(words, n_dims, is_matlab) for words in levels]


def load_codebooks(path: PathLike, width: int) -> list[np.ndarray]:
    """Read words or a mixture from a file, for an encoder's `codebooks` parameter.

    The file contains one array of words, one (n_levels, n_words, n_dims) array, or arrays named "level_1", "level_2"
    and so on. Alternatively, it contains a mixture's "weights" (or "priors"), "means" and "covariances" (or
    "variances"). The words may be rows or columns.

    Parameters
    ----------
    path : str or path-like
        Local file in any array format that `import_files` reads, such as ``.npy``, ``.npz``, ``.mat`` or ``.h5``.
    width : int
        Dimensionality of the descriptors, which determines whether the words are rows or columns.

    Returns
    -------
    list of ndarray
        The (n_words, width) words of each level, or the mixture's weights, means and variances.

    Raises
    ------
    InputError
        If the arrays have other names or shapes, or if the words are for preprocessed descriptors.

    See Also
    --------
    save_codebooks : Write a model's codebooks.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from dhbow import load_codebooks
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     np.save(f"{directory}/words.npy", np.ones((8, 100)))
    ...     load_codebooks(f"{directory}/words.npy", width=8)[0].shape
    (100, 8)
    """
    local_path = as_local_path(path)
    try:
        return _read_codebooks(local_path, width)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
