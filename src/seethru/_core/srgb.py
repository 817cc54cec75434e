"""Reference conversions between encoded pixel values and linear light, in which layers are additive."""

import numpy as np

from seethru._core.arrays import Array
from seethru._core.images import Tone

ToneCoefficients = tuple[float, float]
"""The contrast and the brightening that a camera adds to sRGB: the coefficients of the cubic that removes them."""
IDENTITY_TONE_COEFFICIENTS: ToneCoefficients = (0.0, 0.0)


def to_linear(
    encoded: Array,
    tone: Tone,
    white_level: float = 1.0,
    tone_coefficients: ToneCoefficients = IDENTITY_TONE_COEFFICIENTS,
) -> Array:
    """Decode pixel values to linear light.

    Args:
        encoded: Floats of any shape.
        tone: The curve that encodes them.
        white_level: The encoded value of full scale, which decodes to itself.
        tone_coefficients: The camera's addition to the sRGB curve.

    Returns:
        Linear values of the same shape; `encoded` itself if `tone` is "linear".
    """
    if tone == "linear":
        return encoded
    normalized = encoded / white_level
    if tone_coefficients != IDENTITY_TONE_COEFFICIENTS:
        contrast, brightening = tone_coefficients
        clipped = normalized.clip(0, 1)
        normalized = normalized + clipped * (1 - clipped) * (contrast * (1 - 2 * clipped) - brightening)
    # NumPy's exp and log are vectorized, and together several times faster than its power.
    power_segment = np.exp(2.4 * np.log((np.abs(normalized) + 0.055) * (1 / 1.055)))
    return white_level * np.where(normalized <= 0.04045, normalized * (1 / 12.92), power_segment)


def from_linear(linear: Array, tone: Tone) -> Array:
    """Encode linear light: the inverse of `to_linear` with its default white level and tone coefficients.

    Args:
        linear: Floats of any shape, where white is 1.
        tone: The curve to apply.

    Returns:
        Encoded values of the same shape; `linear` itself if `tone` is "linear".
    """
    if tone == "linear":
        return linear
    return np.where(linear <= 0.0031308, linear * 12.92, 1.055 * np.abs(linear) ** (1 / 2.4) - 0.055)
