"""Ranks clips by the cosine similarity between their vectors and a query's."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.extmath import row_norms, safe_sparse_dot

from dhbow.credentials import redact_url
from dhbow.data.collection import Collection, as_collection
from dhbow.encoders.pipeline_utils import EncoderLike
from dhbow.errors import InputError, VideoError
from dhbow.features.decoding import DecodingOptions
from dhbow.features.selection import FeaturesLike
from dhbow.filesystem.artifacts import detect_artifact_kind
from dhbow.filesystem.location import Location, PathLike
from dhbow.ingest.import_plan import FileOptions
from dhbow.models.file_inputs import check_no_file_options
from dhbow.models.sources import VideoOptions, has_extractor, open_clips, open_store_for_model, select_model_descriptors
from dhbow.models.vectorizer import Vectorizer
from dhbow.persistence.vector_formats import is_vector_file
from dhbow.persistence.vectors import open_vector_reader
from dhbow.utils.formatting import format_list
from dhbow.utils.typing import JsonObject, Vectors
from dhbow.utils.validation import check_integer

_MAX_SUGGESTIONS = 3
_MAX_FUZZY_MATCH_NAMES = 20_000  # difflib is too slow for more


class Match(NamedTuple):
    """A clip that `search` retrieved.

    Parameters
    ----------
    clip : str
        Name of the clip.
    similarity : float
        Cosine similarity between the clip's vector and the query's.

    See Also
    --------
    search : Retrieve the clips that are most similar to a query.
    """

    clip: str
    similarity: float


def _check_fingerprint(location: Location, stored_fingerprint: str | None, model_fingerprint: str) -> None:
    if stored_fingerprint == model_fingerprint:
        return
    if stored_fingerprint is None:
        cause = "does not record the model that encoded it"
    else:
        cause = f"was encoded by another model (fingerprint {stored_fingerprint}, not {model_fingerprint})"
    raise InputError(f"{location} {cause}. Encode the store again with this model, or search the store itself.")


class _Database(NamedTuple):
    """The clips to search. Their vectors are read or computed on demand."""

    names: list[str]
    is_empty: np.ndarray  # needed because a step after the encoder can give an empty clip a nonzero vector
    get_vectors: Callable[[slice], Vectors]

    @classmethod
    def from_clips(cls, vectorizer: Vectorizer, clips: Collection) -> _Database:
        return cls(clips.names.tolist(), clips.sizes == 0, lambda clip_slice: vectorizer.transform(clips[clip_slice]))

    @classmethod
    def from_stored_vectors(cls, vectorizer: Vectorizer, location: Location, document: JsonObject | None) -> _Database:
        with open_vector_reader(location, document) as (metadata, read_vectors):
            _check_fingerprint(location, metadata.model_fingerprint, vectorizer.compute_fingerprint())
            vectors = read_vectors()
        is_empty = np.isin(np.arange(len(metadata.names)), metadata.empty_clips)
        return cls(metadata.names, is_empty, lambda clip_slice: vectors[clip_slice])


def _is_file_source(source: PathLike | Collection) -> bool:
    """Return whether `source` is the path of videos or descriptor files, instead of clips or of stored vectors."""
    if isinstance(source, Collection) or "://" in os.fspath(source):
        return False
    location = Location.from_path(source)
    artifact_kind, _ = detect_artifact_kind(location)
    return artifact_kind not in ("store", "vectors") and location.exists() and not is_vector_file(location)


def _open_stored_database(model: EncoderLike, vectorizer: Vectorizer, source: PathLike | Collection) -> _Database:
    if isinstance(source, Collection):
        return _Database.from_clips(vectorizer, select_model_descriptors(model, source))
    location = Location.from_path(source)
    artifact_kind, document = detect_artifact_kind(location)
    if artifact_kind == "vectors" or is_vector_file(location):
        return _Database.from_stored_vectors(vectorizer, location, document)
    return _Database.from_clips(vectorizer, open_store_for_model(model, location, document))


@contextmanager
def _read_files(
    model: EncoderLike, path: PathLike, scratch: PathLike | None, options: VideoOptions, file_options: FileOptions
) -> Iterator[Collection]:
    """Yield the clips of the videos or descriptor files at `path`. Raise an error if one of them cannot be read."""
    with open_clips(model, path, scratch, options, file_options) as (clips, errors_by_name):
        for name, error in errors_by_name.items():
            display_path = redact_url(os.fspath(path)) if Path(path).expanduser().is_file() else name
            if has_extractor(model):
                raise VideoError(f"{display_path} could not be decoded: {error}")
            raise InputError(f"{display_path} could not be read: {error}")
        yield clips


def _make_unknown_query_error(query: str, clip_names: list[str]) -> InputError:
    similar_names = [name for name in clip_names if query in name][:_MAX_SUGGESTIONS]
    if not similar_names:
        similar_names = get_close_matches(query, clip_names[:_MAX_FUZZY_MATCH_NAMES], _MAX_SUGGESTIONS)
    hint = f" Did you mean {' or '.join(map(repr, similar_names))}?" if similar_names else ""
    return InputError(f"The query {query!r} is neither a clip name nor a file.{hint}")


def _encode_query(vectorizer: Vectorizer, query_clips: Collection) -> tuple[Vectors, bool]:
    """Return the vector of a query, and whether the query has no descriptors."""
    if len(query_clips) != 1:
        raise InputError(
            f"The query has {len(query_clips)} clips ({format_list(query_clips.names.tolist())}); expected one."
        )
    return vectorizer.transform(query_clips), query_clips.n_rows == 0


def _compute_similarities(database: _Database, batch_slices: list[slice], query_vector: Vectors) -> np.ndarray:
    """Return each clip's cosine similarity to the (1, n_features) `query_vector`, or NaN if it is undefined."""
    similarities = np.empty(len(database.names))
    query_norm = row_norms(query_vector)
    for clip_slice in batch_slices:
        vectors = database.get_vectors(clip_slice)
        dot_products = safe_sparse_dot(vectors, query_vector.T, dense_output=True)[:, 0]
        norms = row_norms(vectors)
        similarities[clip_slice] = dot_products / np.where(norms > 0, norms * query_norm, np.nan)
    similarities[database.is_empty] = np.nan
    return similarities


def search(
    model: EncoderLike,
    source: PathLike | Collection,
    query: PathLike | ArrayLike,
    *,
    top: int = 10,
    scratch: PathLike | None = None,
    features: FeaturesLike | None = None,
    weights: PathLike | None = None,
    frame_rate: float | None = None,
    max_lost: float = DecodingOptions.max_lost,
    **file_options: Unpack[FileOptions],
) -> list[Match]:
    """Retrieve the clips whose vectors have the highest cosine similarity to a query's.

    A clip's vector is the output of all steps before the model's classifier. Clips without descriptors never match.

    Parameters
    ----------
    model : Encoder or Pipeline
        Fitted model.
    source : Collection, str or path-like
        Clips, the path or URL of a store, or that of the Zarr or Parquet vectors that this model wrote for a store.
        Searching stored vectors avoids encoding the clips again. Descriptor files and videos, or a directory of
        them, are read into a temporary store.
    query : str, path-like or array-like of shape (n_descriptors, n_dims)
        Name of a clip in `source`, path of a video or of a descriptor file with one clip, or descriptors. A named clip
        is excluded from the result.
    top : int, default=10
        Maximum number of clips to return.
    scratch : str or path-like, default=None
        Directory for the temporary stores of files, as in `predict`.
    features : str, Extractor, callable or list of these, default=None
        Extractors or functions to use on videos, as they were passed to `extract`. This is required only for those
        that the model cannot recreate: functions, and classes that are not registered.
    weights : str or path-like, default=None
        Directory of DINOv2's weights, or ONNX file, if it is not at the path that the model records.
    frame_rate : float, default=None
        Frames per second of a raw query stream that specifies none, as in `extract`.
    max_lost : float, default=0.25
        Maximum fraction of a query video's duration that may fail to decode, as in `extract`.
    **file_options : dict
        Arguments of `import_files` that determine how descriptor files are read, from `format` to `split_column`. For
        files with the extension of the model's training files, the defaults are the arguments that imported those.

    Returns
    -------
    list of Match
        Matching clips, in order of decreasing similarity.

    Raises
    ------
    InputError
        If the query does not exist or has no descriptors, or if `source` does not match the model.
    VideoError
        If the query video cannot be decoded.

    Examples
    --------
    >>> import numpy as np
    >>> import dhbow
    >>> rng = np.random.default_rng(0)
    >>> arrays = [rng.normal(center, size=(50, 4)) for center in (0, 5, 0, 5)]
    >>> clips = dhbow.Collection.from_arrays(arrays, names=["run1", "walk1", "run2", "walk2"])
    >>> encoder = dhbow.BoW(n_words=4, random_state=0).fit(clips)
    >>> [match.clip for match in dhbow.search(encoder, clips, "run1", top=1)]
    ['run2']
    """
    check_integer(top, "top")
    options = VideoOptions(DecodingOptions(frame_rate, max_lost), features, weights)
    vectorizer = Vectorizer(model)
    with ExitStack() as stack:

        def read_files(path: PathLike) -> Collection:
            return stack.enter_context(_read_files(model, path, scratch, options, file_options))

        has_source_files = _is_file_source(source)
        if has_source_files:
            assert not isinstance(source, Collection)
            source = read_files(source)
        database = _open_stored_database(model, vectorizer, source)

        query_index = database.names.index(query) if isinstance(query, str) and query in database.names else None
        if query_index is None and isinstance(query, str | os.PathLike):
            if not Path(query).expanduser().is_file():
                raise _make_unknown_query_error(redact_url(os.fspath(query)), database.names)
            query_vector, is_query_empty = _encode_query(vectorizer, read_files(query))
        else:
            if not has_source_files:
                check_no_file_options(file_options)
                options.check_no_extractor("stored descriptors")
            if query_index is None:
                query_vector, is_query_empty = _encode_query(vectorizer, as_collection([cast(ArrayLike, query)]))
            else:
                query_vector = database.get_vectors(slice(query_index, query_index + 1))
                is_query_empty = database.is_empty[query_index]
        if is_query_empty or abs(query_vector).sum() == 0:
            raise InputError("The query has no descriptors or a zero vector, so its cosine similarity is undefined.")
        similarities = _compute_similarities(database, vectorizer.make_batch_slices(len(database.names)), query_vector)

    if query_index is not None:
        similarities[query_index] = np.nan
    # NaN sorts last.
    top_indices = np.argsort(-similarities, kind="stable")[:top].tolist()
    return [
        Match(database.names[index], float(similarities[index]))
        for index in top_indices
        if not np.isnan(similarities[index])
    ]
