"""Conversion between float32 descriptors and the uint8 codes of a store that has a `scale`."""

import numpy as np

MAX_CODE = np.iinfo(np.uint8).max


def quantize_rows(scale: float, rows: np.ndarray) -> np.ndarray:
    """Return the nearest code of each value. Raise ValueError if that is outside the range of uint8."""
    codes = np.rint(rows / np.float32(scale))
    if not 0 <= codes.min(initial=0) <= codes.max(initial=0) <= MAX_CODE:
        raise ValueError(
            f"Descriptor values from {rows.min()} to {rows.max()} cannot be stored as scaled uint8, which holds 0 to "
            f"{MAX_CODE * scale:g}."
        )
    return codes.astype(np.uint8)


def dequantize_rows(scale: float, codes: np.ndarray) -> np.ndarray:
    """Return the float32 value of each code."""
    return codes * np.float32(scale)


def round_rows(scale: float | None, rows: np.ndarray) -> np.ndarray:
    """Return the values that a store with this `scale` would return for `rows`."""
    return rows if scale is None else dequantize_rows(scale, quantize_rows(scale, rows))


def is_representable(scale: float, rows: np.ndarray) -> bool:
    """Return whether a store with this `scale` would return `rows` unchanged."""
    try:
        return np.array_equal(round_rows(scale, rows), rows)
    except ValueError:
        return False
