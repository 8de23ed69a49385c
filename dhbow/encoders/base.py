"""The base class of all encoders."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.utils.validation import check_is_fitted

from dhbow.base import ClipTransformer, check_matches_training, is_fitted
from dhbow.data.collection import ClipsLike, Collection, as_collection
from dhbow.data.schema import DescriptorSchema, Label
from dhbow.encoders.aggregation import Aggregation, count_features, has_sparse_output
from dhbow.encoders.blocks import (
    EncodingJob,
    can_encode_arrays,
    encode_arrays,
    encode_collection,
    encode_lazily,
    get_single_block_offsets,
)
from dhbow.encoders.output import describe_vectors, write_vectors
from dhbow.errors import InputError
from dhbow.filesystem.location import Location, PathLike
from dhbow.persistence.fingerprints import compute_model_fingerprint
from dhbow.persistence.vector_formats import select_vector_format
from dhbow.utils.typing import StorageOptions, Vectors

if TYPE_CHECKING:
    import dask.array as da


def check_has_positions(clips: Collection) -> None:
    if clips.n_rows and not clips.has_positions:
        raise InputError(
            "`pyramid=True` requires the position of each descriptor, but the clips have no positions. "
            "Pass `pyramid=False`."
        )


def _check_clip_values(arrays: list[np.ndarray]) -> None:
    """Raise InputError that names the clip and row of a non-finite value. A kernel knows only its row in a block."""
    as_collection(arrays)


class Encoder(ClassNamePrefixFeaturesOutMixin, ClipTransformer[Vectors]):
    """Base class of the encoders, which map each clip's descriptors to one float32 vector.

    An encoder computes sums over a clip's descriptors, and converts those sums to features. A subclass implements two
    methods: `fit_collection` learns from the training clips, and `make_aggregations` describes the sums. This class
    validates the input, and provides parallel, out-of-core `transform`, `transform_lazy` and `transform_to`.

    Follow scikit-learn's conventions: `__init__` only stores its parameters, and all fitted state is in public
    attributes whose names end in an underscore. Those may contain numbers, strings, arrays, lists, tuples,
    dictionaries and the estimators that `save_model` supports.

    A subclass works as it is in `train`, `evaluate`, `save_codebooks`, `Joined`, `Mirrored` and `PerChannel`. After
    `register_encoder`, it also works in `make_model`, `save_model` and `load_model`. Overriding
    `estimate_output_size`, `export_arrays` and `validate_fitted_state` is optional.

    Attributes
    ----------
    width_ : int
        Descriptor dimensionality seen during `fit`. `transform` rejects any other.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors. `transform` rejects any other.
    training_labels_ : list
        Distinct labels of the training clips.

    See Also
    --------
    Aggregation : A sum over descriptors, and its conversion to features.
    register_encoder : Make an encoder available by name.

    Examples
    --------
    This encoder returns the fraction of a clip's descriptors that exceed a training quantile, in each dimension. Its
    sums are those counts, followed by the number of descriptors.

    >>> from functools import partial
    >>> import numpy as np
    >>> from dhbow import Aggregation, Encoder
    >>> def count_exceedances(thresholds, rows, region_indices, n_regions):
    ...     counts = np.zeros((n_regions, len(thresholds) + 1))
    ...     np.add.at(counts, region_indices, np.column_stack([rows > thresholds, np.ones(len(rows))]))
    ...     return counts
    >>> def compute_fractions(counts):
    ...     return counts[:, :-1] / np.maximum(counts[:, -1:], 1)
    >>> class Exceedance(Encoder):
    ...     def __init__(self, quantile=0.5):
    ...         self.quantile = quantile
    ...
    ...     def fit_collection(self, clips):
    ...         self.thresholds_ = np.quantile(np.vstack(list(clips)), self.quantile, axis=0)
    ...
    ...     def make_aggregations(self, n_rows):
    ...         accumulate = partial(count_exceedances, self.thresholds_)
    ...         return [Aggregation(accumulate, finalize=compute_fractions, cell_length=self.width_)]
    >>> clips = [np.array([[0.0, 3.0], [1.0, 0.0]]), np.array([[2.0, 2.0], [3.0, 1.0]])]
    >>> Exceedance().fit_transform(clips)
    array([[0. , 0.5],
           [1. , 0.5]], dtype=float32)

    ``dhbow.register_encoder("exceedance", Exceedance)`` would then enable
    ``dhbow.make_model(clips, "exceedance", quantile=0.9)``.
    """

    # Whether `accumulate` raises InputError for NaN and infinity, so that arrays need no separate validation pass.
    _detects_non_finite: ClassVar[bool] = False

    @abstractmethod
    def fit_collection(self, clips: Collection) -> None:
        """Set the fitted attributes from the training clips.

        `fit` calls this method, and then sets `width_`, `origin_` and `training_labels_`.

        Parameters
        ----------
        clips : Collection
            Validated training clips, which may be larger than memory.
        """

    @abstractmethod
    def make_aggregations(self, n_rows: int) -> list[Aggregation]:
        """Describe how the fitted encoder computes its features.

        Each call of `transform` calls this method, so it should be fast.

        Parameters
        ----------
        n_rows : int
            Number of descriptors that will be encoded, which may be 0. It is a hint for choosing an algorithm, and
            must not affect the features.

        Returns
        -------
        list of Aggregation
            One or more aggregations, whose features are concatenated.
        """

    def estimate_output_size(self, schema: DescriptorSchema) -> int:
        """Return the number of features that are stored densely, even before `fit`.

        `train` and `evaluate` use this number to check for enough memory and disk space before they fit anything. By
        default, it is 0 until the encoder is fitted, which skips that check.

        Parameters
        ----------
        schema : DescriptorSchema
            Description of the input descriptors, whose `n_dims` is their dimensionality.

        Returns
        -------
        int
            Number of features per clip, excluding sparse output. For a fitted encoder, it must be exact.
        """
        if not is_fitted(self):
            return 0
        return count_features(
            [aggregation for aggregation in self.make_aggregations(0) if not aggregation.sparse_output]
        )

    @classmethod
    def infer_params_from_codebooks(cls, codebooks: object) -> dict[str, int]:
        """Return the values of the size parameters that a `codebooks` argument implies.

        :meta private:
        """
        return {}

    def _set_fitted_state(self, clips: Collection) -> None:
        # Without this check, the error would come only after fitting.
        if getattr(self, "pyramid", False):
            check_has_positions(clips)
        super()._set_fitted_state(clips)
        self.training_labels_ = clips.distinct_labels

    def transform(self, X: ClipsLike) -> Vectors:
        """Encode each clip as a vector.

        Parameters
        ----------
        X : Collection or iterable of array-like of shape (n_descriptors, n_dims)
            Clips to encode. None denotes a clip without descriptors, whose vector is zero.

        Returns
        -------
        ndarray or sparse matrix of shape (n_clips, n_features_out)
            The float32 vectors, in CSR format if the encoder has ``sparse_output=True``.

        Raises
        ------
        InputError
            If a descriptor is not finite, or if the clips' dimensionality or origin differs from the training clips'.

        See Also
        --------
        transform_lazy : Return the vectors as a Dask array.
        transform_to : Write vectors that do not fit in memory to a file.
        """
        if self._detects_non_finite and is_fitted(self):
            clip_offsets = get_single_block_offsets(X, self.width_)
            if clip_offsets is not None:
                return self._transform_single_block(cast("list[np.ndarray]", X), clip_offsets)
        return self._transform_collection(X)

    def _transform_single_block(self, arrays: list[np.ndarray], clip_offsets: list[int]) -> Vectors:
        aggregations = self.make_aggregations(clip_offsets[-1])
        if not can_encode_arrays(aggregations, len(arrays)):
            return self._transform_collection(arrays)
        try:
            return encode_arrays(aggregations, arrays, clip_offsets)
        except InputError:
            _check_clip_values(arrays)
            raise

    def _transform_collection(self, X: ClipsLike) -> Vectors:
        with self.open_job(X) as job:
            return encode_collection(job)

    def transform_lazy(self, X: ClipsLike) -> da.Array:
        """Return the clips' vectors as a Dask array, without reading or encoding any clip.

        The array computes to the result of `transform`, on whichever Dask scheduler is then current. For a Pipeline,
        call ``model[-1].transform_lazy(model[:-1].transform(clips))``: preprocessing steps are lazy too.

        Parameters
        ----------
        X : Collection or iterable of array-like of shape (n_descriptors, n_dims)
            Clips to encode. None denotes a clip without descriptors, whose vector is zero.

        Returns
        -------
        dask.array.Array of shape (n_clips, n_features_out)
            The float32 vectors, chunked by clips only. With ``sparse_output=True``, each chunk is a CSR matrix.

        Raises
        ------
        InputError
            If the clips' dimensionality or origin differs from the training clips', or if a descriptor is not finite.
            For a descriptor in a Dask or Zarr array, computing the result raises that error.

        See Also
        --------
        transform : Compute the vectors in memory.
        transform_to : Write the vectors and the clips' names to a file.

        Examples
        --------
        >>> import numpy as np
        >>> from dhbow import BoW
        >>> clips = list(np.random.default_rng(0).random((3, 50, 8), dtype=np.float32))
        >>> vectors = BoW(n_words=4, random_state=0).fit(clips).transform_lazy(clips)
        >>> vectors.shape
        (3, 4)
        >>> vectors.mean(axis=0).compute().shape
        (4,)
        """
        self._check_fitted()
        # For a Collection, `as_collection` would run a check on the workers of the current cluster.
        clips = X if isinstance(X, Collection) else as_collection(X)
        return encode_lazily(self._make_job(clips))

    def transform_to(
        self,
        X: ClipsLike,
        path: PathLike,
        *,
        overwrite: bool = False,
        classes: Sequence[Label] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        """Encode clips, and stream their vectors and names to a file.

        If the clips are in a store, repeating an interrupted call resumes it, and gives the same bytes.

        Parameters
        ----------
        X : Collection or iterable of array-like of shape (n_descriptors, n_dims)
            Clips to encode. None denotes a clip without descriptors.
        path : str or path-like
            Output path or URL. Its extension selects the format, in any letter case: ``.zarr``, ``.parquet``,
            ``.npy``, ``.npz``, or ``.libsvm`` (also ``.svm`` and ``.svmlight``). No extension selects Zarr.
        overwrite : bool, default=False
            Whether to replace existing vectors that dhbow wrote.
        classes : sequence of labels, default=None
            Class order for a LIBSVM file, which stores each label's 1-based index. The default is `training_labels_`.
        storage_options : dict, default=None
            Options for the fsspec file system of `path`.

        Raises
        ------
        InputError
            If `path` has any other extension.
        OutputExistsError
            If `path` exists and may not be replaced.

        See Also
        --------
        load_vectors : Read Zarr or Parquet vectors.
        """
        location = Location.from_path(path, storage_options)
        select_vector_format(location)
        with self.open_job(X) as job:
            aggregations, clips, _ = job
            fingerprint = compute_model_fingerprint([self], clips.step_fingerprints)
            is_sparse = has_sparse_output(aggregations)
            metadata = describe_vectors(clips, count_features(aggregations), is_sparse, fingerprint)
            write_vectors(job, location, metadata, self._resolve_classes(classes), overwrite)

    def _resolve_classes(self, classes: Sequence[Label] | None) -> Sequence[Label]:
        if classes is None:
            return getattr(self, "training_labels_", ())  # models saved before 0.5.0 lack this attribute
        return np.array(classes, object).tolist()

    def _check_fitted(self) -> None:
        if not is_fitted(self):
            check_is_fitted(self, "width_")

    def _make_job(self, clips: Collection) -> EncodingJob:
        aggregations = self.make_aggregations(clips.n_rows)
        check_matches_training(self, clips)
        if any(aggregation.pyramid for aggregation in aggregations):
            check_has_positions(clips)
        return EncodingJob(aggregations, clips, [self.width_])

    @contextmanager
    def open_job(self, X: ClipsLike) -> Iterator[EncodingJob]:
        """Validate `X`. If encoding then finds a non-finite value, raise an error that names its clip.

        :meta private:
        """
        self._check_fitted()
        clips = as_collection(X, check_values=not self._detects_non_finite)
        job = self._make_job(clips)
        try:
            yield job
        except InputError:
            if clips is not X:
                _check_clip_values(list(clips))
            raise

    @property
    def n_features_out(self) -> int:
        """Number of features in each vector."""
        check_is_fitted(self)
        return count_features(self.make_aggregations(0))

    _n_features_out = n_features_out  # the name that scikit-learn's `get_feature_names_out` reads
