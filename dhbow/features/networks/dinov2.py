"""Patch tokens of the vision transformer DINOv2 as local descriptors."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from dhbow.errors import InputError
from dhbow.features.base import LOCAL_FIELD
from dhbow.features.networks.base import FrameDescriptors, FrameExtractor, flatten_feature_map
from dhbow.features.networks.dinov2_graph import (
    PATCH_PIXELS,
    Precision,
    build_model,
    get_position_grid,
    resize_position_grid,
)
from dhbow.features.networks.runtime import Network
from dhbow.features.networks.weights import PublishedWeights, read_published_weights, read_weights
from dhbow.filesystem.location import PathLike, as_local_path
from dhbow.utils.runtime import limit_blas_threads
from dhbow.utils.validation import check_choice

DINOV2_SMALL = PublishedWeights(
    repository="facebook/dinov2-small",
    revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
    filename="model.safetensors",
    sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)
_DINOV2_SMALL_DIMS = 384
_MAX_SHORT_SIDE = 64 * PATCH_PIXELS  # the time of attention grows with the square of the number of patches
_MAX_CACHED_GRIDS = 16


class _Checkpoint(NamedTuple):
    sha256: str
    network: Network
    position_grid: np.ndarray


@dataclass(frozen=True)
class Dinov2(FrameExtractor):
    """Extract the patch tokens of DINOv2, a self-supervised vision transformer, from a few frames.

    The middle frame of each interval is divided into patches of 14 x 14 pixels. A patch's descriptor is its token in
    the last layer of the network [1]_, scaled to unit length. These descriptors capture objects, poses and scenes, so
    they complement the motion descriptors of `Dense`. They require the extra "dinov2".

    Parameters
    ----------
    short_side : int, default=168
        Length in pixels to which the shorter side of each frame is scaled, from 32 to 896. A margin that does not
        fill a patch is ignored.
    rate : float, default=2.0
        Frames per second from which the described frames are selected.
    interval : float, default=2.5
        Seconds between described frames, from ``1 / rate`` to 15. Of a shorter video, the middle frame is described.
    precision : {"int8", "float32"}, default="int8"
        Arithmetic of the network's linear layers. "int8" is faster, and "float32" reproduces the publisher's tokens.
    crop : tuple of 4 float, default=None
        Left, top, width and height of the region to use, as fractions of the frame. None uses the entire frame.
    weights : str or path-like, default=None
        Directory with the file model.safetensors of a small, base or large DINOv2 in the format of Hugging Face
        Transformers, or that file. None downloads facebook/dinov2-small (88 MB) on first use, at a fixed revision.
    sha256 : str, default=None
        Hash that the file of weights must have. None accepts any, and is replaced by the actual hash. Stores and
        models record it, and reject descriptors from other weights.
    width : int, default=None
        Descriptor dimensionality. It is set from the weights, and is 384 by default.

    See Also
    --------
    extract : Apply one or several extractors to video files.
    OnnxNetwork : Descriptors from any network in an ONNX file.

    References
    ----------
    .. [1] M. Oquab et al., "DINOv2: Learning robust visual features without supervision", TMLR 2024.

    Examples
    --------
    Creating the extractor downloads nothing. Pass it to `extract`, as in ``features=["dense", extractor]``.

    >>> from dhbow import Dinov2
    >>> extractor = Dinov2(interval=1.0)
    >>> extractor.n_dims
    384
    """

    name: ClassVar[str] = "dinov2"
    version: ClassVar[int] = 1

    precision: Precision = "int8"
    weights: PathLike | None = field(default=None, kw_only=True, repr=False, compare=False, metadata=LOCAL_FIELD)
    sha256: str | None = field(default=None, kw_only=True)
    width: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integer_field("short_side", 1, _MAX_SHORT_SIDE)
        check_choice(self.precision, "precision", ("int8", "float32"))
        if self.weights is None and self.sha256 in (None, DINOV2_SMALL.sha256):
            object.__setattr__(self, "sha256", DINOV2_SMALL.sha256)
            object.__setattr__(self, "width", _DINOV2_SMALL_DIMS)
        else:
            object.__setattr__(self, "sha256", self._checkpoint.sha256)
            object.__setattr__(self, "width", self._checkpoint.position_grid.shape[2])

    @property
    def channels(self) -> dict[str, tuple[int, int]]:  # type: ignore[override]
        """The single channel "tokens", which has all columns."""
        return {"tokens": (0, self.width or 0)}

    @cached_property
    def _checkpoint(self) -> _Checkpoint:
        from safetensors import SafetensorError
        from safetensors.numpy import load

        if self.weights is not None:
            path = as_local_path(self.weights)
            content, sha256 = read_weights(path if path.is_file() else path / DINOV2_SMALL.filename, self.sha256)
        elif self.sha256 == DINOV2_SMALL.sha256:
            content, sha256 = read_published_weights(DINOV2_SMALL)
        else:
            raise InputError(
                f"The DINOv2 weights with the SHA-256 hash {self.sha256} are not those of {DINOV2_SMALL.repository}. "
                "Pass their directory as `weights`."
            )
        try:
            tensors = {name: tensor.astype(np.float32, copy=False) for name, tensor in load(content).items()}
            if "embeddings.register_tokens" in tensors:
                raise ValueError("it has register tokens")
            if tensors["embeddings.patch_embeddings.projection.weight"].shape[1:] != (3, PATCH_PIXELS, PATCH_PIXELS):
                raise ValueError(f"its patches are not {PATCH_PIXELS} x {PATCH_PIXELS} RGB pixels")
            network = Network(f"{sha256}-{self.precision}", build_model(tensors, self.precision))
            return _Checkpoint(sha256, network, get_position_grid(tensors))
        except InputError:  # a missing library
            raise
        except (KeyError, SafetensorError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.weights} is corrupt, or is not a small, base or large DINOv2 in the format of Hugging Face "
                f"Transformers ({type(error).__name__}: {error}). For the default weights, "
                f"{DINOV2_SMALL.manual_download_hint}."
            ) from error

    def load_resources(self) -> None:
        """Read or download the weights, and build the network, so that workers receive it with the extractor."""
        self._checkpoint.network.get_session()

    @cached_property
    def _positions_by_shape(self) -> dict[tuple[int, int], np.ndarray]:
        return {}

    def _get_position_embeddings(self, n_rows: int, n_columns: int) -> np.ndarray:
        embeddings = self._positions_by_shape.get((n_rows, n_columns))
        if embeddings is None:
            with limit_blas_threads():
                embeddings = resize_position_grid(self._checkpoint.position_grid, n_rows, n_columns)
            if len(self._positions_by_shape) < _MAX_CACHED_GRIDS:
                self._positions_by_shape[n_rows, n_columns] = embeddings
        return embeddings

    def describe_image(self, pixels: np.ndarray) -> FrameDescriptors:
        """Compute the token of each patch of one frame.

        Parameters
        ----------
        pixels : ndarray of shape (height, width, 3)
            RGB values, as uint8.

        Returns
        -------
        descriptors : ndarray of shape (n_patches, n_dims)
            Tokens of unit length, row by row.
        positions : ndarray of shape (n_patches, 2)
            The x and y of the patches' centers, as fractions of the frame.
        """
        height, width, _ = pixels.shape
        n_rows = height // PATCH_PIXELS
        n_columns = width // PATCH_PIXELS
        top = height % PATCH_PIXELS // 2
        left = width % PATCH_PIXELS // 2
        region = pixels[top : top + n_rows * PATCH_PIXELS, left : left + n_columns * PATCH_PIXELS]
        patches = region.reshape(n_rows, PATCH_PIXELS, n_columns, -1).swapaxes(1, 2).reshape(n_rows, n_columns, -1)
        inputs = {"patches": patches, "positions": self._get_position_embeddings(n_rows, n_columns)}
        (tokens,) = self._checkpoint.network.get_session().run(None, inputs)
        descriptors, centers = flatten_feature_map(tokens[0, 1:].reshape(n_rows, n_columns, -1))
        return descriptors, ((left, top) + centers * region.shape[1::-1]) / (width, height)
