"""Separable Gaussian filters, in space and in time. Values at the border are replicated."""

import numpy as np

from dhbow.kernels.core.arrays import allocate_aligned_zeros, round_up
from dhbow.kernels.core.jit import inline_kernel
from dhbow.kernels.core.simd import LANES, load, multiply_add, splat, store
from dhbow.kernels.video.common import copy_values

FILTER_BLOCK_SIZE = 4 * LANES  # values filtered per iteration; every buffer must be padded for a full last block
# Vertical and temporal filters are bound by memory. They compute this many consecutive rows or frames from one load.
N_SHARED_OUTPUTS = 6
_N_PADDING_TAPS = N_SHARED_OUTPUTS - 1


def make_gaussian_taps(variance: float) -> np.ndarray:
    """Return the float32 taps of a Gaussian filter that is truncated at three standard deviations."""
    radius = int(3 * variance**0.5 + 0.5)
    taps = np.exp(-(np.arange(-radius, radius + 1) ** 2) / (2 * variance))
    return (taps / taps.sum()).astype(np.float32)


def pad_taps(taps: np.ndarray) -> np.ndarray:
    """Return `taps` between zeros, in the form that `apply_padded_taps` takes."""
    return np.pad(taps, _N_PADDING_TAPS)


def allocate_smoothing_buffers(height: int, width: int, radius: int) -> np.ndarray:
    """Return the (2, size) `buffers` of `smooth_plane`, for filters of up to `2 * radius + 1` taps."""
    padded_size = (height + 2 * radius + N_SHARED_OUTPUTS) * (width + 2 * radius + LANES)
    return allocate_aligned_zeros((2, round_up(padded_size, LANES) + 2 * FILTER_BLOCK_SIZE), np.float32)


@inline_kernel
def _apply_taps(source: np.ndarray, tap_offsets: np.ndarray, taps: np.ndarray, n_values: int, out: np.ndarray) -> None:
    """Set out[i] = Σ taps[j] · source[tap_offsets[j] + i] for each i < `n_values`, with flat indices."""
    for i in range(0, n_values, FILTER_BLOCK_SIZE):
        sum_0 = splat(0)
        sum_1 = splat(0)
        sum_2 = splat(0)
        sum_3 = splat(0)
        for j in range(np.uint64(len(taps))):
            tap = splat(taps[j])
            offset = tap_offsets[j] + i
            sum_0 = multiply_add(tap, load(source, offset), sum_0)
            sum_1 = multiply_add(tap, load(source, offset + LANES), sum_1)
            sum_2 = multiply_add(tap, load(source, offset + 2 * LANES), sum_2)
            sum_3 = multiply_add(tap, load(source, offset + 3 * LANES), sum_3)
        for register_index, lanes in enumerate((sum_0, sum_1, sum_2, sum_3)):
            store(out, i + register_index * LANES, lanes)


@inline_kernel
def apply_padded_taps(
    source: np.ndarray,
    source_offsets: np.ndarray,
    padded_taps: np.ndarray,
    start: int,
    n_values: int,
    out: np.ndarray,
    out_stride: int,
) -> None:
    """Apply a filter at N_SHARED_OUTPUTS consecutive positions in a sequence of rows or frames, with flat indices.

    This sets out[k · out_stride + i] = Σ taps[j] · source[source_offsets[j + k] + start + i] for each i < `n_values`,
    which is a multiple of LANES. `source` must be finite wherever the n_taps + N_SHARED_OUTPUTS - 1 offsets lead.
    """
    for i in range(0, n_values, LANES):
        sum_0 = splat(0)
        sum_1 = splat(0)
        sum_2 = splat(0)
        sum_3 = splat(0)
        sum_4 = splat(0)
        sum_5 = splat(0)
        for j in range(np.uint64(len(padded_taps) - _N_PADDING_TAPS)):
            values = load(source, source_offsets[j] + start + i)
            sum_0 = multiply_add(splat(padded_taps[j + np.uint64(5)]), values, sum_0)
            sum_1 = multiply_add(splat(padded_taps[j + np.uint64(4)]), values, sum_1)
            sum_2 = multiply_add(splat(padded_taps[j + np.uint64(3)]), values, sum_2)
            sum_3 = multiply_add(splat(padded_taps[j + np.uint64(2)]), values, sum_3)
            sum_4 = multiply_add(splat(padded_taps[j + np.uint64(1)]), values, sum_4)
            sum_5 = multiply_add(splat(padded_taps[j]), values, sum_5)
        for output_index, lanes in enumerate((sum_0, sum_1, sum_2, sum_3, sum_4, sum_5)):
            store(out, output_index * out_stride + i, lanes)


@inline_kernel
def smooth_plane(
    plane: np.ndarray,
    width: int,
    padded_taps: np.ndarray,
    buffers: np.ndarray,
    tap_offsets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Filter the (height * width,) `plane` vertically and then horizontally, into the start of `out`.

    `buffers` and the (>= 2 * len(padded_taps),) `tap_offsets` are overwritten.
    """
    height = len(plane) // width
    taps = padded_taps[_N_PADDING_TAPS:-_N_PADDING_TAPS]
    radius = len(taps) // 2
    row_stride = (width + 2 * radius + LANES - 1) // LANES * LANES
    strip_size = N_SHARED_OUTPUTS * row_stride
    padded = buffers[0]
    vertically_smoothed = buffers[1]
    smoothed = buffers[1, strip_size + FILTER_BLOCK_SIZE :]

    for y in range(height + 2 * radius):
        source_y = min(max(y - radius, 0), height - 1)
        row = plane[source_y * width :][:width]
        padded_row = padded[y * row_stride :]
        copy_values(row, padded_row[radius:])
        for x in range(radius):
            padded_row[x] = row[0]
            padded_row[radius + width + x] = row[width - 1]

    row_offsets = tap_offsets[len(padded_taps) :]
    for j in range(len(padded_taps)):
        tap_offsets[j] = j
        row_offsets[j] = j * row_stride
    # A strip of rows stays in the L1 cache between the two filters.
    for top in range(0, height, N_SHARED_OUTPUTS):
        apply_padded_taps(
            padded, row_offsets, padded_taps, top * row_stride, row_stride, vertically_smoothed, row_stride
        )
        _apply_taps(vertically_smoothed, tap_offsets, taps, strip_size, smoothed)
        for y in range(top, min(top + N_SHARED_OUTPUTS, height)):
            copy_values(smoothed[(y - top) * row_stride :][:width], out[y * width :])


@inline_kernel
def find_frame_offsets(ring_buffer: np.ndarray, frame_index: int, padded_taps: np.ndarray, out: np.ndarray) -> None:
    """Write the `source_offsets` with which `apply_padded_taps` filters the frames from `frame_index` in time.

    `ring_buffer` is (n_slots, size), with frame t in row `t % n_slots`.
    """
    n_slots, size = ring_buffer.shape
    radius = len(padded_taps) // 2 - _N_PADDING_TAPS
    for j in range(len(padded_taps) - _N_PADDING_TAPS):
        out[j] = max(frame_index + j - radius, 0) % n_slots * size
