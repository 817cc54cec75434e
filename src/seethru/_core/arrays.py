"""Array type aliases, and conversion between pixel dtypes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from seethru._core.threads import map_row_bands

Array = NDArray[Any]
Shape = tuple[int, int]
"""A height and a width, in pixels."""

_SAMPLES_PER_BAND = 1 << 17  # few enough that a band's temporary floats stay in the CPU cache


def get_full_scale(dtype: DTypeLike) -> float:
    """Return the pixel value that represents 1: the maximum of an integer dtype, and 1 for other dtypes."""
    resolved_dtype: np.dtype[Any] = np.dtype(dtype)
    return float(np.iinfo(resolved_dtype).max) if resolved_dtype.kind in "iu" else 1.0


def get_result_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return the dtype of results for an input dtype: float64 for float64, and float32 for all others."""
    return np.dtype(np.float64 if np.dtype(dtype) == np.float64 else np.float32)


def normalize_to_float(pixels: Array) -> Array:
    """Return a float copy of pixels of any shape and dtype, divided by the dtype's full scale."""
    return np.multiply(pixels, 1 / get_full_scale(pixels.dtype), dtype=get_result_dtype(pixels.dtype))


def to_float32(values: Any) -> Array:
    """Cast booleans or numbers to float32 without scaling. A float32 array is not copied."""
    return np.asarray(values, np.float32)


def drop_singleton_channel(image: Array) -> Array:
    """Convert (..., 1) to (...). Internal images always have a channel axis; public grayscale results have none."""
    return image[..., 0] if image.shape[-1] == 1 else image


def quantize_image(image: Array, dtype: DTypeLike) -> Array:
    """Convert pixels to another dtype and its full scale.

    Args:
        image: (H, ...) pixels of any dtype.
        dtype: The output dtype. For an integer dtype, values are rounded and clipped, and NaN becomes 0.

    Returns:
        An array of the same shape; `image` itself if it already has that dtype.
    """
    if image.dtype == dtype:
        return image
    full_scale = get_full_scale(dtype)
    scale = np.float32(full_scale / get_full_scale(image.dtype))
    output = np.empty(image.shape, dtype)
    if output.dtype.kind == "f":
        return np.multiply(image, scale, out=output)

    def round_band(start: int, stop: int) -> None:
        band = image[start:stop] * scale
        band += 0.5
        np.fmax(band, 0, out=band)  # unlike clip, fmax replaces NaN
        output[start:stop] = np.fmin(band, full_scale, out=band)

    map_row_bands(round_band, len(image), max(1, _SAMPLES_PER_BAND // image[0].size))
    return output
