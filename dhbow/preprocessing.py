"""Steps that transform descriptors. Each returns a lazy Collection, so it runs within the next step's pass."""

import hashlib
from abc import abstractmethod
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from typing import Literal, NamedTuple

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dhbow.base import ClipTransformer, check_matches_training, is_fitted
from dhbow.codebooks.row_cache import cache_rows, load_shared_sample
from dhbow.data.collection import ClipsLike, Collection, as_collection
from dhbow.data.lazy_rows import LazyRows, RowTransform, should_run_in_process
from dhbow.data.schema import DescriptorSchema
from dhbow.errors import InputError
from dhbow.kernels.core.simd import LANES
from dhbow.kernels.search.projection import pack_panels, project_rows
from dhbow.parallel.map_reduce import reduce_blocks
from dhbow.parallel.scheduler import get_thread_count
from dhbow.persistence.checkpoints import run_checkpointed
from dhbow.persistence.consistency import check_fitted_array
from dhbow.persistence.fingerprints import compute_fingerprint
from dhbow.utils.arrays import get_working_dtype, scale_to_unit_length
from dhbow.utils.runtime import limit_blas_threads
from dhbow.utils.sampling import as_seed, sample_indices
from dhbow.utils.slicing import get_block_size, make_slices
from dhbow.utils.typing import RandomStateLike
from dhbow.utils.validation import check_integer

MAX_PCA_DIMS = 2**13

# Relative to the largest variance. Along a weaker axis, float32 coordinates are mostly rounding error.
_MIN_RELATIVE_VARIANCE = 1e-10


class DescriptorTransformer(ClipTransformer[Collection]):
    """Base class of the preprocessing steps, which map each descriptor to another descriptor.

    A subclass implements `make_row_transform`. It also overrides `fit_collection` if it learns from the training
    clips, and `make_output_schema` if it changes the number of dimensions. It can then precede an encoder in a
    Pipeline. `save_model` supports only dhbow's own preprocessing steps.

    Attributes
    ----------
    width_ : int
        Descriptor dimensionality seen during `fit`.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors.

    See Also
    --------
    Encoder : Base class of the steps that map each clip to a vector.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import DescriptorTransformer
    >>> class Magnitude(DescriptorTransformer):
    ...     def make_row_transform(self):
    ...         return np.abs
    >>> Magnitude().fit_transform([np.array([[-1.0, 2.0]])])[0]
    array([[1., 2.]])
    """

    def fit_collection(self, clips: Collection) -> None:
        """Set the fitted attributes, if there are any.

        `fit` calls this method. By default, it does nothing.

        Parameters
        ----------
        clips : Collection
            Validated training clips.
        """

    @abstractmethod
    def make_row_transform(self) -> RowTransform:
        """Return the function that transforms descriptors.

        Returns
        -------
        callable
            Picklable function from an (n_descriptors, n_dims) floating-point array to a new array with as many rows.
            It must not modify its argument, and each output row must depend only on the same input row.
        """

    def make_output_schema(self, schema: DescriptorSchema) -> DescriptorSchema:
        """Describe the descriptors that the fitted step outputs.

        By default, they keep their dimensions and channels, and have the floating-point dtype of the input.

        Parameters
        ----------
        schema : DescriptorSchema
            Dataclass that describes the input, with fields such as `n_dims`, `dtype` and `channels`.

        Returns
        -------
        DescriptorSchema
            A modified copy of `schema`, as made by `dataclasses.replace`.
        """
        return replace(schema, dtype=get_working_dtype(schema.dtype))

    def estimate_output_size(self, schema: DescriptorSchema) -> int:
        """Return the dimensionality of the output descriptors, even before `fit`.

        By default, an unfitted step is assumed to keep the dimensionality.

        Parameters
        ----------
        schema : DescriptorSchema
            Description of the input descriptors.

        Returns
        -------
        int
            Number of dimensions.
        """
        return self.make_output_schema(schema).n_dims if is_fitted(self) else schema.n_dims

    def _describe_transform(self) -> str:
        """Return the text that identifies this transform in an origin. Stores and models record it."""
        return type(self).__name__

    def transform(self, X: ClipsLike) -> Collection:
        """Transform each descriptor lazily, without reading any now.

        Parameters
        ----------
        X : Collection or iterable of array-like of shape (n_descriptors, n_dims)
            Clips to transform. None denotes a clip without descriptors.

        Returns
        -------
        Collection
            The transformed clips. If `X` has an origin, theirs also names this step, so an encoder that is fitted on
            them rejects untransformed clips.
        """
        check_is_fitted(self)
        clips = as_collection(X)
        check_matches_training(self, clips)
        origin = None if clips.origin is None else {"prepared": self._describe_transform(), "from": clips.origin}
        schema = self.make_output_schema(replace(clips.schema, origin=origin))
        return clips.map_descriptors(self.make_row_transform(), schema, (compute_fingerprint(self),))


def _compute_signed_root(rows: np.ndarray) -> np.ndarray:
    roots = np.abs(rows)
    np.sqrt(roots, out=roots)
    return np.copysign(roots, rows, out=roots)


class SignedRoot(DescriptorTransformer):
    """Replace each descriptor value x with sign(x) · sqrt(abs(x)).

    This suits histogram descriptors such as STIP's. The descriptors of `Dense` and `Trajectories` are already
    square-root normalized.

    Attributes
    ----------
    width_ : int
        Descriptor dimensionality seen during `fit`.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import SignedRoot
    >>> SignedRoot().fit_transform([np.array([[9.0, -16.0]])])[0]
    array([[ 3., -4.]])
    """

    def make_row_transform(self) -> RowTransform:
        return _compute_signed_root


class UnitLength(DescriptorTransformer):
    """Divide each descriptor by its L2 norm.

    A descriptor of zeros is unchanged.

    Attributes
    ----------
    width_ : int
        Descriptor dimensionality seen during `fit`.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import UnitLength
    >>> UnitLength().fit_transform([np.array([[3.0, -4.0]])])[0]
    array([[ 0.6, -0.8]])
    """

    def make_row_transform(self) -> RowTransform:
        return scale_to_unit_length


class _ScatterStatistics(NamedTuple):
    n_rows: int
    mean: np.ndarray
    scatter: np.ndarray  # (n_dims, n_dims) sum of the centered rows' outer products

    @classmethod
    def from_rows(cls, rows: LazyRows) -> _ScatterStatistics:
        values = rows.read().astype(np.float64)
        mean = values.mean(axis=0)
        values -= mean
        return cls(len(values), mean, values.T @ values)

    def merge(self, other: _ScatterStatistics) -> _ScatterStatistics:
        """Return the statistics of the union of both sets of rows."""
        n_rows = self.n_rows + other.n_rows
        mean_difference = other.mean - self.mean
        mean = self.mean + mean_difference * (other.n_rows / n_rows)
        between_scatter = np.outer(mean_difference, mean_difference * (self.n_rows * other.n_rows / n_rows))
        return _ScatterStatistics(n_rows, mean, self.scatter + other.scatter + between_scatter)


def _compute_principal_axes(rows: LazyRows, n_dims: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean of `rows`, and their variances and (n_dims, n_dims) principal axes by decreasing variance."""
    block_size = max(get_block_size(n_dims), n_dims)
    row_slices = make_slices(len(rows), block_size)
    merge_all = partial(reduce, _ScatterStatistics.merge)
    # A sample has few blocks, each of which spans many chunks. A cache divides their reading among all threads.
    has_idle_threads = not rows.in_memory and len(row_slices) < get_thread_count()
    rows = load_shared_sample("pca_rows", rows)
    with cache_rows("pca_rows", rows) if has_idle_threads else nullcontext(rows) as rows, limit_blas_threads():
        blocks = [rows[row_slice] for row_slice in row_slices]
        (statistics,) = reduce_blocks(
            "pca", _ScatterStatistics.from_rows, [blocks], merge_all, in_process=should_run_in_process(rows)
        )
        if not np.isfinite(statistics.scatter).all():
            raise InputError("The variance of the descriptors overflows float64. Scale the descriptors down.")
        variances, eigenvectors = np.linalg.eigh(statistics.scatter / (statistics.n_rows - 1))
    return statistics.mean, variances[::-1], eigenvectors.T[::-1]


def _project_rows(
    mean: np.ndarray, input_scale: float, panels: np.ndarray, n_components: int, rows: np.ndarray
) -> np.ndarray:
    return project_rows(rows, mean, input_scale, panels)[:, :n_components]


class DescriptorPCA(DescriptorTransformer):
    """Project each descriptor onto the principal axes of the training descriptors.

    The output is float32, and has no channels.

    Parameters
    ----------
    n_components : int, "half" or None, default="half"
        Number of axes. "half" is half of the dimensions, rounded up, as is customary before a `FisherVector`. None
        keeps all dimensions.
    whiten : bool, default=True
        Whether to scale each coordinate to unit variance. Along an axis whose variance is only rounding error, the
        whitened coordinate is 0.
    max_rows : int or None, default=131072
        Maximum number of descriptors sampled to fit the axes. None uses all descriptors. They are read in blocks.
    random_state : int, RandomState, Generator or None, default=0
        Seed for sampling.

    Attributes
    ----------
    mean_ : ndarray of shape (n_dims,)
        Mean of the sampled descriptors.
    components_ : ndarray of shape (n_components, n_dims)
        Principal axes, by decreasing variance.
    explained_variance_ : ndarray of shape (n_components,)
        Variance along each axis.
    width_ : int
        Descriptor dimensionality seen during `fit`.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import DescriptorPCA
    >>> clips = np.random.default_rng(0).random((3, 50, 8))
    >>> DescriptorPCA().fit_transform(clips)[0].shape
    (50, 4)
    """

    def __init__(
        self,
        n_components: int | Literal["half"] | None = "half",
        *,
        whiten: bool = True,
        max_rows: int | None = 2**17,
        random_state: RandomStateLike = 0,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.max_rows = max_rows
        self.random_state = random_state

    def _resolve_n_components(self, n_dims: int) -> int:
        """Return the number of axes for descriptors of `n_dims` dimensions. 0 means that no clip has descriptors."""
        if self.n_components is None:
            return max(n_dims, 1)
        if self.n_components == "half":
            return max((n_dims + 1) // 2, 1)
        n_components = check_integer(self.n_components, "n_components")
        if n_components > n_dims > 0:
            raise InputError(f"`n_components={n_components}` must be <= the descriptor dimensionality ({n_dims}).")
        return n_components

    def fit_collection(self, clips: Collection) -> None:
        if clips.n_rows < 2 or clips.width > MAX_PCA_DIMS:
            raise InputError(
                f"DescriptorPCA requires at least 2 descriptors of at most {MAX_PCA_DIMS} dimensions, but the clips "
                f"have {clips.n_rows} descriptors of {clips.width} dimensions."
            )
        self.mean_, self.explained_variance_, self.components_ = run_checkpointed(partial(self._fit_axes, clips))

    def _fit_axes(self, clips: Collection) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mean, the variances and the components."""
        n_components = self._resolve_n_components(clips.width)
        rows = clips.get_rows()
        if self.max_rows is not None:
            max_rows = check_integer(self.max_rows, "max_rows", minimum=2)
            rng = np.random.default_rng(as_seed(self.random_state))
            rows = rows[sample_indices(len(rows), max_rows, rng)]
        mean, variances, axes = _compute_principal_axes(rows, clips.width)
        variances = variances[:n_components]
        axes = axes[:n_components]

        # Whitening must not amplify variance that comes only from rounding to the stored dtype.
        squared_epsilon = float(np.finfo(clips.dtype).eps) ** 2 if clips.dtype.kind == "f" else 0
        rounding_variance = squared_epsilon * (np.square(mean).max() + variances[0])
        noise_variance = max(_MIN_RELATIVE_VARIANCE * variances[0], rounding_variance)
        # An eigenvector's sign is arbitrary. As in scikit-learn, its largest element is made positive.
        largest_elements = axes[np.arange(n_components), np.abs(axes).argmax(axis=1)]
        return mean, np.where(variances > noise_variance, variances, 0), axes * np.sign(largest_elements)[:, None]

    def make_row_transform(self) -> RowTransform:
        n_components = len(self.components_)
        stds = np.sqrt(self.explained_variance_)
        if self.mean_.shape != (self.width_,) or self.components_.shape != (len(stds), self.width_):
            raise InputError(
                f"DescriptorPCA.mean_ and components_ have shapes {self.mean_.shape} and {self.components_.shape}, "
                f"but width_ and explained_variance_ imply {(self.width_,)} and {(len(stds), self.width_)}."
            )
        input_scale = 1.0
        axis_scales = np.ones(n_components)
        if self.whiten:
            # The input is scaled before the projection, which brings any float64 data into the range of float32.
            input_scale = 1 / (stds[0] or 1.0)
            axis_scales = np.divide(1, input_scale * stds, out=np.zeros(n_components), where=stds > 0)
        padded_axes = np.pad(self.components_.T * axis_scales, ((0, 0), (0, -n_components % LANES)))
        mean = np.array(self.mean_, float)
        return partial(_project_rows, mean, float(input_scale), pack_panels(padded_axes), n_components)

    def make_output_schema(self, schema: DescriptorSchema) -> DescriptorSchema:
        return replace(schema, n_dims=len(self.components_), dtype=np.dtype(np.float32), channels={})

    def estimate_output_size(self, schema: DescriptorSchema) -> int:
        return self._resolve_n_components(schema.n_dims)

    def export_arrays(self) -> dict[str, np.ndarray]:
        return {
            "mean": self.mean_,
            "components": self.components_,
            "variances": self.explained_variance_,
            "whiten": np.asarray(self.whiten),
        }

    def validate_fitted_state(self) -> None:
        super().validate_fitted_state()
        n_components = self._resolve_n_components(self.width_)
        check_fitted_array(self, "mean_", (self.width_,))
        check_fitted_array(self, "components_", (n_components, self.width_))
        check_fitted_array(self, "explained_variance_", (n_components,), minimum=0)

    def _describe_transform(self) -> str:
        digest = hashlib.sha256(self.mean_.tobytes() + self.components_.tobytes()).hexdigest()[:16]
        return f"DescriptorPCA whitened {digest}" if self.whiten else f"DescriptorPCA {digest}"
