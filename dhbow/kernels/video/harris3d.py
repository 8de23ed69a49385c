"""Streaming Harris3D corner detection at one scale (Laptev, "On space-time interest points", IJCV 2005).

As in that paper, L is the video smoothed with the variances σ² and τ², and H = det(μ) − k · trace³(μ) is the response
of the second-moment matrix μ. Planes are flattened. A ring buffer holds frame t in row `t % n_slots`.
"""

from typing import NamedTuple

import numpy as np

from dhbow.kernels.core.arrays import allocate_aligned_zeros, round_up
from dhbow.kernels.core.jit import inline_kernel, kernel
from dhbow.kernels.video.common import TWO, copy_values, multiply_planes
from dhbow.kernels.video.smoothing import (
    FILTER_BLOCK_SIZE,
    N_SHARED_OUTPUTS,
    allocate_smoothing_buffers,
    apply_padded_taps,
    find_frame_offsets,
    make_gaussian_taps,
    pad_taps,
    smooth_plane,
)

_MOMENT_AXES = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))  # μ's distinct entries: xx, yy, tt, xy, xt, yt
_WINDOW_FRAMES = N_SHARED_OUTPUTS + 2  # the frames of one call, and a neighbor on each side
_TILE_PIXELS = 16 * FILTER_BLOCK_SIZE  # whose moments stay in the cache until their responses are computed
_TRACE_WEIGHT = np.float32(0.0005)  # k
_BORDER_PIXELS = 5
_TAN_22_5_DEGREES = np.float32(np.tan(np.pi / 8))


class HarrisState(NamedTuple):
    """The filters and buffers of one (σ, τ) scale."""

    height: int
    width: int
    sigma: float
    tau: float
    smoothing_delay: int  # the radius of `temporal_taps`, in frames
    moment_delay: int  # the radius of `moment_temporal_taps`

    # Filters in the form of `pad_taps`.
    spatial_taps: np.ndarray  # smooth the frames
    temporal_taps: np.ndarray
    moment_spatial_taps: np.ndarray  # smooth the products of L's derivatives
    moment_temporal_taps: np.ndarray

    # Ring buffers.
    spatially_smoothed: np.ndarray
    smoothed: np.ndarray  # L
    products: np.ndarray  # the six products of L's derivatives, smoothed in space only
    responses: np.ndarray  # H
    magnitudes: np.ndarray  # of L's spatial gradient
    orientations: np.ndarray  # its bin: 0°, 45°, 90° or 135°, clockwise from +x

    # Temporary storage.
    workspace: np.ndarray  # planes for the three derivatives and one product
    tiles: np.ndarray  # (6, N_SHARED_OUTPUTS, _TILE_PIXELS) temporally filtered values
    smoothing_buffers: np.ndarray
    tap_offsets: np.ndarray

    @classmethod
    def allocate(
        cls, height: int, width: int, spatial_variance: float, temporal_variance: float, n_history_frames: int
    ) -> HarrisState:
        """Return a state that retains the gradients of `n_history_frames` frames before any new corner."""
        spatial_taps = make_gaussian_taps(spatial_variance)
        temporal_taps = make_gaussian_taps(temporal_variance)
        moment_spatial_taps = make_gaussian_taps(2 * spatial_variance)
        moment_temporal_taps = make_gaussian_taps(2 * temporal_variance)
        plane_size = round_up(height * width, FILTER_BLOCK_SIZE)
        n_extra_slots = N_SHARED_OUTPUTS - 1
        n_gradient_slots = len(moment_temporal_taps) // 2 + 2 + n_history_frames + n_extra_slots
        n_product_slots = len(moment_temporal_taps) + n_extra_slots
        n_moments = len(_MOMENT_AXES)
        return cls(
            height=height,
            width=width,
            sigma=spatial_variance**0.5,
            tau=temporal_variance**0.5,
            smoothing_delay=len(temporal_taps) // 2,
            moment_delay=len(moment_temporal_taps) // 2,
            spatial_taps=pad_taps(spatial_taps),
            temporal_taps=pad_taps(temporal_taps),
            moment_spatial_taps=pad_taps(moment_spatial_taps),
            moment_temporal_taps=pad_taps(moment_temporal_taps),
            spatially_smoothed=allocate_aligned_zeros((len(temporal_taps) + n_extra_slots, plane_size), np.float32),
            smoothed=allocate_aligned_zeros((_WINDOW_FRAMES, plane_size), np.float32),
            products=allocate_aligned_zeros((n_product_slots, n_moments * plane_size), np.float32),
            responses=allocate_aligned_zeros((_WINDOW_FRAMES, plane_size), np.float32),
            magnitudes=allocate_aligned_zeros((n_gradient_slots, plane_size), np.float32),
            orientations=allocate_aligned_zeros((n_gradient_slots, plane_size), np.uint8),
            workspace=allocate_aligned_zeros((4, plane_size), np.float32),
            tiles=allocate_aligned_zeros((n_moments, N_SHARED_OUTPUTS, _TILE_PIXELS), np.float32),
            smoothing_buffers=allocate_smoothing_buffers(height, width, len(moment_spatial_taps) // 2),
            tap_offsets=np.zeros(2 * max(len(pad_taps(moment_spatial_taps)), len(pad_taps(moment_temporal_taps))), int),
        )


@inline_kernel
def _apply_sobel(
    above: np.ndarray, row: np.ndarray, below: np.ndarray, left: int, x: int, right: int
) -> tuple[float, float]:
    """Return the Sobel derivatives (dx, dy) at column `x` of three consecutive rows."""
    dx = above[right] - above[left] + TWO * (row[right] - row[left]) + below[right] - below[left]
    dy = below[left] - above[left] + TWO * (below[x] - above[x]) + below[right] - above[right]
    return dx, dy


@inline_kernel
def _compute_spatial_gradient(plane: np.ndarray, height: int, width: int, dx: np.ndarray, dy: np.ndarray) -> None:
    """Write the Sobel derivatives of `plane` to `dx` and `dy`. All three are (>= height * width,)."""
    last_x = width - 1
    for y in range(height):
        above = plane[max(y - 1, 0) * width :]
        row = plane[y * width :]
        below = plane[min(y + 1, height - 1) * width :]
        dx_row = dx[y * width :]
        dy_row = dy[y * width :]
        for x in range(width - 2):
            dx_row[x + 1], dy_row[x + 1] = _apply_sobel(above, row, below, x, x + 1, x + 2)
        dx_row[0], dy_row[0] = _apply_sobel(above, row, below, 0, 0, 1)
        dx_row[last_x], dy_row[last_x] = _apply_sobel(above, row, below, last_x - 1, last_x, last_x)


@inline_kernel
def _quantize_orientation(dx: float, dy: float) -> int:
    """Return the index of the nearest of the unsigned orientations 0°, 45°, 90° and 135°."""
    if abs(dy) <= _TAN_22_5_DEGREES * abs(dx):
        return 0
    if abs(dx) < _TAN_22_5_DEGREES * abs(dy):
        return 2
    return 1 if (dx > 0) == (dy > 0) else 3


@inline_kernel
def _update_derivatives(state: HarrisState, frame_index: int) -> None:
    """Fill the slots of `frame_index` in `magnitudes`, `orientations` and `products`."""
    dx = state.workspace[0]
    dy = state.workspace[1]
    dt = state.workspace[2]
    _compute_spatial_gradient(state.smoothed[frame_index % _WINDOW_FRAMES], state.height, state.width, dx, dy)
    previous_plane = state.smoothed[max(frame_index - 1, 0) % _WINDOW_FRAMES]
    next_plane = state.smoothed[(frame_index + 1) % _WINDOW_FRAMES]
    for i in range(len(dt)):
        dt[i] = next_plane[i] - previous_plane[i]

    gradient_slot = frame_index % len(state.magnitudes)
    magnitudes = state.magnitudes[gradient_slot]
    orientations = state.orientations[gradient_slot]
    for i in range(len(dx)):
        gradient_x = dx[i]
        gradient_y = dy[i]
        magnitudes[i] = np.sqrt(gradient_x * gradient_x + gradient_y * gradient_y)
        orientations[i] = _quantize_orientation(gradient_x, gradient_y)

    derivative_scales = (state.sigma / 2, state.sigma / 2, state.tau / 2)
    product = state.workspace[3, : state.height * state.width]
    products = state.products[frame_index % len(state.products)]
    for moment_index, (axis_a, axis_b) in enumerate(_MOMENT_AXES):
        scale = derivative_scales[axis_a] * derivative_scales[axis_b]
        multiply_planes(state.workspace[axis_a], state.workspace[axis_b], scale, product)
        out = products[moment_index * len(dx) :]
        smooth_plane(product, state.width, state.moment_spatial_taps, state.smoothing_buffers, state.tap_offsets, out)


@inline_kernel
def _update_smoothed(state: HarrisState, start_frame: int, stop_frame: int) -> None:
    """Fill the slots of up to N_SHARED_OUTPUTS frames in `smoothed`."""
    plane_size = state.smoothed.shape[1]
    tile = state.tiles[0]
    find_frame_offsets(state.spatially_smoothed, start_frame, state.temporal_taps, state.tap_offsets)
    for start in range(0, plane_size, _TILE_PIXELS):
        n_pixels = min(_TILE_PIXELS, plane_size - start)
        apply_padded_taps(
            state.spatially_smoothed, state.tap_offsets, state.temporal_taps, start, n_pixels, tile, _TILE_PIXELS
        )
        for frame_index in range(start_frame, stop_frame):
            plane = state.smoothed[frame_index % _WINDOW_FRAMES]
            copy_values(tile[frame_index - start_frame, :n_pixels], plane[start:])


@inline_kernel
def _compute_responses(moments: np.ndarray, frame_offset: int, responses: np.ndarray) -> None:
    """Fill the (n_pixels,) `responses` from one frame of the (6, n_frames, >= n_pixels) `moments`."""
    for i in range(len(responses)):
        xx = moments[0, frame_offset, i]
        yy = moments[1, frame_offset, i]
        tt = moments[2, frame_offset, i]
        xy = moments[3, frame_offset, i]
        xt = moments[4, frame_offset, i]
        yt = moments[5, frame_offset, i]
        determinant = xx * (yy * tt - yt * yt) - xy * (xy * tt - yt * xt) + xt * (xy * yt - yy * xt)
        trace = xx + yy + tt
        responses[i] = determinant - _TRACE_WEIGHT * trace * trace * trace


@inline_kernel
def _update_responses(state: HarrisState, start_frame: int, stop_frame: int) -> None:
    """Fill the slots of up to N_SHARED_OUTPUTS frames in `responses`."""
    plane_size = state.responses.shape[1]
    taps = state.moment_temporal_taps
    find_frame_offsets(state.products, start_frame, taps, state.tap_offsets)
    for start in range(0, plane_size, _TILE_PIXELS):
        n_pixels = min(_TILE_PIXELS, plane_size - start)
        for moment_index in range(len(_MOMENT_AXES)):
            moment_start = moment_index * plane_size + start
            tile = state.tiles[moment_index]
            apply_padded_taps(state.products, state.tap_offsets, taps, moment_start, n_pixels, tile, _TILE_PIXELS)
        for frame_index in range(start_frame, stop_frame):
            responses = state.responses[frame_index % _WINDOW_FRAMES, start : start + n_pixels]
            _compute_responses(state.tiles, frame_index - start_frame, responses)


@inline_kernel
def _is_local_maximum(responses: np.ndarray, frame_index: int, pixel_index: int, width: int) -> bool:
    """Return whether an entry of the ring buffer `responses` exceeds its 26 neighbors in space and time."""
    response = responses[frame_index % _WINDOW_FRAMES, pixel_index]
    for neighbor_frame in (frame_index, frame_index - 1, frame_index + 1):
        for row_center in (pixel_index, pixel_index - width, pixel_index + width):
            for neighbor_index in range(row_center - 1, row_center + 2):
                is_exceeded = responses[neighbor_frame % _WINDOW_FRAMES, neighbor_index] >= response
                if is_exceeded and (neighbor_frame != frame_index or neighbor_index != pixel_index):
                    return False
    return True


@kernel
def process_frames(state: HarrisState, images: np.ndarray, start_index: int) -> tuple[int, int]:
    """Add the (n_frames <= N_SHARED_OUTPUTS, height * width) `images`, which follow `start_index` earlier frames.

    Each stage needs later frames of the previous one, so the result is delayed: it is the (start, stop) of the frames
    to which `find_corners` applies until the next call.
    """
    for frame_offset in range(len(images)):
        plane = state.spatially_smoothed[(start_index + frame_offset) % len(state.spatially_smoothed)]
        image = images[frame_offset]
        smooth_plane(image, state.width, state.spatial_taps, state.smoothing_buffers, state.tap_offsets, plane)

    start = start_index - state.smoothing_delay
    _update_smoothed(state, max(start, 0), start + len(images))
    start -= 1
    for frame_index in range(max(start, 0), start + len(images)):
        _update_derivatives(state, frame_index)
    start -= state.moment_delay
    _update_responses(state, max(start, 0), start + len(images))
    start -= 1
    return max(start, 1), start + len(images)


@kernel
def find_corners(state: HarrisState, frame_index: int, threshold: float) -> np.ndarray:
    """Return the (n_corners,) flat pixel indices of the corners in one of the frames that `process_frames` returned."""
    responses = state.responses[frame_index % _WINDOW_FRAMES]
    corners = np.empty(len(responses) // 4 + 1, np.int64)  # no two local maxima are adjacent
    is_candidate = np.empty(max(state.width - 2 * _BORDER_PIXELS, 0), np.bool_)
    n_corners = 0
    for y in range(_BORDER_PIXELS, state.height - _BORDER_PIXELS):
        row_start = y * state.width + _BORDER_PIXELS
        row = responses[row_start - 1 :]
        # This loop is vectorized, and leaves few pixels for the full test.
        for x in range(len(is_candidate)):
            is_candidate[x] = (row[x + 1] > threshold) & (row[x + 1] > row[x]) & (row[x + 1] > row[x + 2])
        for x in range(len(is_candidate)):
            if is_candidate[x] and _is_local_maximum(state.responses, frame_index, row_start + x, state.width):
                corners[n_corners] = row_start + x
                n_corners += 1
    return corners[:n_corners]
