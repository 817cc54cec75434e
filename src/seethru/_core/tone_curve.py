"""Fast tone-curve conversion of entire images. `srgb` holds the reference formulas."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from seethru._core.arrays import Array, get_full_scale, normalize_to_float
from seethru._core.images import Tone
from seethru._core.jit import jit_inline, jit_kernel
from seethru._core.srgb import IDENTITY_TONE_COEFFICIENTS, ToneCoefficients, to_linear

_NEWTON_ITERATIONS = 4


@dataclass(frozen=True)
class ToneCurve:
    """The mapping between encoded pixel values and linear light.

    Attributes:
        tone: The base curve.
        white_level: The encoded value that the curve treats as full scale, where the dtype's maximum is 1.
        tone_coefficients: The cubic that the camera applies in addition to the sRGB curve.
    """

    tone: Tone
    white_level: float = 1.0
    tone_coefficients: ToneCoefficients = IDENTITY_TONE_COEFFICIENTS

    def to_linear(self, encoded: Array) -> Array:
        """Decode pixels to linear light, through a lookup table where that is faster.

        Args:
            encoded: (..., H, W, C) pixels of any dtype.

        Returns:
            A new float array of the same shape.
        """
        uses_table = encoded.dtype == np.uint8 or (encoded.dtype == np.uint16 and self.tone != "linear")
        if not uses_table:
            return to_linear(normalize_to_float(encoded), self.tone, self.white_level, self.tone_coefficients)
        table = _build_lookup_table(self, int(get_full_scale(encoded.dtype)))
        linear = np.empty(encoded.shape, np.float32)
        for index in np.ndindex(encoded.shape[:-3]):
            if encoded.dtype == np.uint8:
                height = encoded.shape[-3]
                cv2.LUT(encoded[index].reshape(height, -1), table, linear[index].reshape(height, -1))
            else:
                table.take(encoded[index], out=linear[index], mode="clip")
        return linear

    def encode_in_place(self, linear: Array) -> Array:
        """Overwrite linear values with encoded ones.

        Args:
            linear: A C-contiguous float array of any shape.

        Returns:
            The same array, on the scale where the dtype's maximum is 1.
        """
        if self.tone == "srgb":
            _encode_srgb_in_place(linear.reshape(-1), self.white_level, *self.tone_coefficients)
        return linear


@lru_cache(8)
def _build_lookup_table(curve: ToneCurve, full_scale: int) -> Array:
    """Return the float32 linear value of each integer level from 0 to `full_scale`."""
    levels = np.arange(full_scale + 1) / full_scale
    return to_linear(levels, curve.tone, curve.white_level, curve.tone_coefficients).astype(np.float32)


@jit_kernel
def _encode_srgb_in_place(values: Array, white_level: float, contrast: float, brightening: float) -> None:
    """Apply the sRGB curve, and then the camera's curve, to a flat array."""
    scale = np.float32(white_level)
    for i in range(len(values)):
        values[i] = scale * _encode_srgb_value(values[i] / scale)
    if contrast or brightening:
        for i in range(len(values)):
            values[i] = scale * _invert_tone_cubic(values[i] / scale, np.float32(contrast), np.float32(brightening))


@jit_inline
def _encode_srgb_value(linear: Any) -> Any:
    """Evaluate the sRGB curve to a few parts per million without `pow`, which is slow."""
    # linear ** (5 / 12) is the square root divided by the cube root of the fourth root.
    square_root = np.sqrt(max(linear, np.float32(1e-3)))
    fourth_root = np.sqrt(square_root)
    eighth_root = np.sqrt(fourth_root)
    # An initial estimate of that cube root, followed by one step of Halley's method.
    estimate = (eighth_root + np.float32(2) * np.sqrt(eighth_root)) * np.float32(1 / 3)
    cube = estimate * estimate * estimate
    power = square_root * (cube + cube + fourth_root) / (estimate * (cube + fourth_root + fourth_root))
    power_segment = np.float32(1.055) * power - np.float32(0.055)
    return power_segment if linear > np.float32(0.0031308) else np.float32(12.92) * linear


@jit_inline
def _invert_tone_cubic(value: Any, contrast: Any, brightening: Any) -> Any:
    """Solve c1 x + c2 x^2 + c3 x^3 = value, the cubic in `srgb.to_linear`, by Newton's method."""
    target = x = min(max(value, np.float32(0)), np.float32(1))
    c1 = np.float32(1) + contrast - brightening
    c2 = brightening - np.float32(3) * contrast
    c3 = contrast + contrast
    for _ in range(_NEWTON_ITERATIONS):
        derivative = c1 + x * (c2 + c2 + np.float32(3) * c3 * x)
        x -= (x * (c1 + x * (c2 + c3 * x)) - target) / derivative
    return x + (value - target)  # outside [0, 1] the curve has unit slope
