"""Local descriptors from a user's Python function."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from dhbow.errors import InputError
from dhbow.features.base import LOCAL_FIELD
from dhbow.features.networks.base import FrameDescriptors, FrameExtractor, flatten_feature_map, make_probe_image

type ImageFunction = Callable[[np.ndarray], ArrayLike | tuple[ArrayLike, ArrayLike]]

_POSITION_DIMS = 2


@dataclass(frozen=True)
class FrameFunction(FrameExtractor):
    """Extract local descriptors from a few frames with a Python function, such as a PyTorch network.

    `extract` wraps a plain function in this class. A model cannot contain code, so pass the same `features` again to
    `predict`, `detect` and `search`. The function is called once on noise to find the descriptor dimensionality. It may
    be called by several threads at once, and is pickled to reach the workers of a cluster.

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
    function : callable
        Function that takes a (height, width, 3) uint8 RGB frame. It returns an (n_rows, n_columns, n_dims) feature map
        that covers the frame, or (n_descriptors, n_dims) descriptors, or a tuple of those descriptors and their
        (n_descriptors, 2) x and y as fractions of the frame. Descriptors without positions are at the center.
    identifier : str, default=None
        Text by which stores and models recognize these descriptors. Change it whenever the function's values change.
        None uses the function's name, and is an error for a lambda or another callable without one.
    width : int, default=None
        Descriptor dimensionality. It is set from the function's result.

    See Also
    --------
    OnnxNetwork : A network in a file, which the command line can use too.
    Extractor : Base class for extractors that use several frames at once.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import Frame, FrameFunction
    >>> def sample_colors(pixels):
    ...     return pixels[8::16, 8::16] / 255
    >>> frames = [Frame(np.zeros((32, 48, 3), np.uint8), time=0.0, index=0)]
    >>> descriptors, positions = next(FrameFunction(function=sample_colors).describe(frames))
    >>> descriptors.shape, positions.shape
    ((6, 3), (6, 3))
    """

    name: ClassVar[str] = "function"
    version: ClassVar[int] = 1

    short_side: int = 224
    function: ImageFunction | None = field(default=None, kw_only=True, repr=False, compare=False, metadata=LOCAL_FIELD)
    identifier: str | None = field(default=None, kw_only=True)
    width: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function):
            raise InputError(
                f"These descriptors require the Python function {self.identifier or 'that computes them'}, which no "
                "file can contain. In Python, pass that function, or a FrameFunction with it, as features."
            )
        if self.identifier is None:
            function_name = getattr(self.function, "__name__", "")
            if not function_name.isidentifier():
                raise InputError(f"{self.function!r} has no name. Use FrameFunction, and set its `identifier`.")
            object.__setattr__(self, "identifier", function_name)
        descriptors, _ = self.describe_image(make_probe_image(self.short_side, self.short_side))
        object.__setattr__(self, "width", descriptors.shape[1])

    @property
    def channels(self) -> dict[str, tuple[int, int]]:  # type: ignore[override]
        """The single channel "features", which has all columns."""
        return {"features": (0, self.width or 0)}

    def describe_image(self, pixels: np.ndarray) -> FrameDescriptors:
        """Call the function on one frame.

        Parameters
        ----------
        pixels : ndarray of shape (height, width, 3)
            RGB values, as uint8.

        Returns
        -------
        descriptors : ndarray of shape (n_descriptors, n_dims)
            Descriptors.
        positions : ndarray of shape (n_descriptors, 2)
            Their x and y as fractions of the frame.
        """
        assert self.function is not None
        result = self.function(pixels)
        values, given_positions = result if isinstance(result, tuple) else (result, None)
        descriptors = np.asarray(values, np.float32)
        if descriptors.ndim == 3 and given_positions is None:
            descriptors, positions = flatten_feature_map(descriptors)
        elif given_positions is None:
            positions = np.full((*descriptors.shape[:1], _POSITION_DIMS), 0.5)
        else:
            positions = np.asarray(given_positions, float)

        has_valid_width = descriptors.ndim == 2 and descriptors.shape[1] == (self.width or descriptors.shape[1]) > 0
        if not (has_valid_width and positions.shape == (len(descriptors), _POSITION_DIMS)):
            raise InputError(
                f"The function {self.identifier!r} returned descriptors of shape {np.shape(values)}, and positions of "
                f"shape {np.shape(given_positions)}. Expected (n_rows, n_columns, n_dims), or (n, n_dims) and "
                f"optionally (n, 2), with n_dims = {self.width or 'the same for every frame'}."
            )
        if not ((positions >= 0) & (positions <= 1)).all():
            raise InputError(
                f"The function {self.identifier!r} returned positions from {positions.min():g} to {positions.max():g}. "
                "Expected fractions of the frame, from 0 to 1."
            )
        return descriptors, positions
