"""Local descriptors from a user's network in an ONNX file."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from dhbow.errors import InputError
from dhbow.features.base import LOCAL_FIELD
from dhbow.features.networks.base import FrameDescriptors, FrameExtractor, flatten_feature_map, make_probe_image
from dhbow.features.networks.dinov2_graph import IMAGENET_MEAN, IMAGENET_STD
from dhbow.features.networks.runtime import Network, import_library
from dhbow.features.networks.weights import read_weights
from dhbow.filesystem.location import PathLike, as_local_path
from dhbow.utils.validation import check_choice

# The mean and the standard deviation of pixel values from 0 to 255.
_PIXEL_STATISTICS = {
    "imagenet": (255 * IMAGENET_MEAN, 255 * IMAGENET_STD),
    "0..1": (0, 255),
    "-1..1": (127.5, 127.5),
    "0..255": (0, 1),
}
_INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}
_PATCH_SIZES = (4, 7, 8, 14, 16, 28, 32)
_MAX_PREFIX_TOKENS = 8  # class, distillation and register tokens


class _ImageInput(NamedTuple):
    name: str
    dtype: type
    is_channels_last: bool
    height: int | None  # None if the network accepts any
    width: int | None


def _find_token_grid(n_tokens: int, height: int, width: int, patch_size: int | None) -> tuple[int, int]:
    """Return the rows and columns of patches that the last of `n_tokens` tokens of an image cover."""
    patch_sizes = _PATCH_SIZES if patch_size is None else [patch_size]
    grids = {
        (height // size, width // size)
        for size, n_prefix_tokens in product(patch_sizes, range(_MAX_PREFIX_TOKENS + 1))
        if 0 < (height // size) * (width // size) == n_tokens - n_prefix_tokens
    }
    if len(grids) != 1:
        raise InputError(
            f"The network gave {n_tokens} tokens for {width} x {height} pixels, which fits {len(grids)} grids of "
            f"patches with `{patch_size=}`. Set `patch_size`, or export a network whose output is a feature map."
        )
    return grids.pop()


@dataclass(frozen=True)
class OnnxNetwork(FrameExtractor):
    """Extract local descriptors from a few frames with a network in an ONNX file.

    The network takes one batch of RGB images, of shape (1, 3, height, width) or (1, height, width, 3). Frames are
    resized to its height and width if those are fixed. Its output is a feature map with the axes in the order of the
    input's, the (1, n_tokens, n_dims) tokens of a vision transformer, or one vector for the frame. Tokens before those
    of the patches are ignored. This extractor requires the extra "dinov2".

    Parameters
    ----------
    short_side : int, default=224
        Length in pixels to which the shorter side of each frame is scaled, from 32 to 2160.
    rate : float, default=2.0
        Frames per second from which the described frames are selected.
    interval : float, default=2.5
        Seconds between described frames, from ``1 / rate`` to 15. Of a shorter video, the middle frame is described.
    crop : tuple of 4 float, default=None
        Left, top, width and height of the region to use, as fractions of the frame. None uses the entire frame.
    weights : str or path-like
        ONNX file of up to 2 GiB that contains its weights.
    pixel_scaling : {"imagenet", "0..1", "-1..1", "0..255"}, default=None
        Pixel values that the network expects: standardized with ImageNet's statistics, or in a range. None is
        "0..255" for a uint8 input, and otherwise "imagenet".
    output : str, default=None
        Name of the output to use. It is required if the network has several.
    patch_size : int, default=None
        Side of a token's patch in pixels. It is required only if the number of tokens does not determine it.
    sha256 : str, default=None
        Hash that the file must have. None accepts any, and is replaced by the actual hash. Stores and models record
        it, and reject descriptors from other weights.
    width : int, default=None
        Descriptor dimensionality. It is set from the network.

    See Also
    --------
    Dinov2 : A pretrained network that needs no export.
    FrameFunction : Descriptors from a Python function.

    Examples
    --------
    This network averages the colors in squares of 32 x 32 pixels.

    >>> import tempfile
    >>> import onnx
    >>> from dhbow import OnnxNetwork
    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 10, opset_import: ["" : 20]>
    ...     colors (float[1, 3, H, W] image) => (float[1, 3, R, C] cells) {
    ...         cells = AveragePool<kernel_shape = [32, 32], strides = [32, 32]>(image)
    ...     }''')
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     onnx.save(model, f"{directory}/colors.onnx")
    ...     extractor = OnnxNetwork(weights=f"{directory}/colors.onnx", interval=1.0)
    >>> extractor.n_dims, extractor.output, extractor.pixel_scaling
    (3, 'cells', 'imagenet')
    """

    name: ClassVar[str] = "onnx"
    version: ClassVar[int] = 1

    short_side: int = 224
    weights: PathLike | None = field(default=None, kw_only=True, repr=False, compare=False, metadata=LOCAL_FIELD)
    pixel_scaling: Literal["imagenet", "0..1", "-1..1", "0..255"] | None = field(default=None, kw_only=True)
    output: str | None = field(default=None, kw_only=True)
    patch_size: int | None = field(default=None, kw_only=True)
    sha256: str | None = field(default=None, kw_only=True)
    width: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.patch_size is not None:
            self._check_integer_field("patch_size", 1)
        object.__setattr__(self, "sha256", self._network.key)

        output_names = [output.name for output in self._network.get_session().get_outputs()]
        if self.output is None and len(output_names) == 1:
            object.__setattr__(self, "output", output_names[0])
        check_choice(self.output, "output", output_names)

        scalings = ["0..255"] if self._input.dtype is np.uint8 else list(_PIXEL_STATISTICS)
        object.__setattr__(self, "pixel_scaling", self.pixel_scaling or scalings[0])
        check_choice(self.pixel_scaling, "pixel_scaling", scalings)

        descriptors, _ = self.describe_image(make_probe_image(self.short_side, self.short_side))
        object.__setattr__(self, "width", descriptors.shape[1])

    @property
    def channels(self) -> dict[str, tuple[int, int]]:  # type: ignore[override]
        """The single channel "features", which has all columns."""
        return {"features": (0, self.width or 0)}

    @cached_property
    def _network(self) -> Network:
        if self.weights is None:
            hash_phrase = f", which has the SHA-256 hash {self.sha256}," if self.sha256 else ""
            raise InputError(f"The extractor 'onnx' requires the path of its ONNX file{hash_phrase} as `weights`.")
        content, sha256 = read_weights(as_local_path(self.weights), self.sha256)
        network = Network(sha256, content)
        onnx = import_library("onnx")
        import_library("onnxruntime")
        try:
            # The hash would not cover other files, and workers would not receive them.
            if any(map(onnx.external_data_helper.uses_external_data, onnx.load_from_string(content).graph.initializer)):
                raise ValueError("its weights are in other files; save it as a single file")
            network.get_session()
        except Exception as error:  # the exceptions of protobuf and ONNX Runtime have no common base class
            raise InputError(f"Cannot load the ONNX model {self.weights}: {error}") from error
        return network

    @cached_property
    def _input(self) -> _ImageInput:
        inputs = self._network.get_session().get_inputs()
        if len(inputs) == 1 and len(inputs[0].shape) == 4 and inputs[0].type in _INPUT_DTYPES:
            _, *sizes = (size if isinstance(size, int) else None for size in inputs[0].shape)
            # Exporters often leave every axis unspecified, and their default order is channels first.
            is_channels_last = sizes[2] == 3 and sizes[0] != 3
            if is_channels_last or sizes[0] in (3, None):
                height, width = sizes[:2] if is_channels_last else sizes[1:]
                return _ImageInput(inputs[0].name, _INPUT_DTYPES[inputs[0].type], is_channels_last, height, width)
        descriptions = ", ".join(f"{value.name} {value.type} {value.shape}" for value in inputs)
        raise InputError(
            f"{self.weights} has the inputs {descriptions}. Expected one float32, float16 or uint8 batch of RGB images."
        )

    def _run_network(self, pixels: np.ndarray) -> np.ndarray:
        mean, std = _PIXEL_STATISTICS[str(self.pixel_scaling)]
        image = ((pixels - mean) / std).astype(self._input.dtype)
        batch = (image if self._input.is_channels_last else image.transpose(2, 0, 1))[None]
        session = self._network.get_session()
        try:
            return np.asarray(session.run([self.output], {self._input.name: batch})[0], np.float32)
        except Exception as error:  # see `_network`
            raise InputError(f"{self.weights} failed on an input of shape {batch.shape}: {error}") from error

    def describe_image(self, pixels: np.ndarray) -> FrameDescriptors:
        """Compute the descriptors of one frame.

        Parameters
        ----------
        pixels : ndarray of shape (height, width, 3)
            RGB values, as uint8.

        Returns
        -------
        descriptors : ndarray of shape (n_descriptors, n_dims)
            The network's output, row by row.
        positions : ndarray of shape (n_descriptors, 2)
            The x and y of each cell's center, as fractions of the frame.
        """
        import cv2

        height = self._input.height or pixels.shape[0]
        width = self._input.width or pixels.shape[1]
        output = self._run_network(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA))
        match output.shape:
            case (1, _, _, _):
                feature_map = output[0] if self._input.is_channels_last else output[0].transpose(1, 2, 0)
            case (1, n_tokens, n_dims):
                n_rows, n_columns = _find_token_grid(n_tokens, height, width, self.patch_size)
                feature_map = output[0, -n_rows * n_columns :].reshape(n_rows, n_columns, n_dims)
            case (1, _):
                feature_map = output[None]
            case _:
                raise InputError(
                    f"The output {self.output!r} of {self.weights} has shape {output.shape}. Expected a batch of one "
                    "feature map, sequence of tokens or vector."
                )
        if self.width not in (None, feature_map.shape[2]):
            raise InputError(
                f"The output {self.output!r} of {self.weights} has shape {output.shape} for {width} x {height} pixels. "
                f"Expected {self.width} channels, on the same axis as the input's."
            )
        return flatten_feature_map(feature_map)
