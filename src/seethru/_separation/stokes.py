"""The angle images, Stokes images, and degree and angle of linear polarization of a mosaic, in one pass.

With I_a the image behind the polarizer at a degrees:

    S0 = (I_0 + I_45 + I_90 + I_135) / 2,    S1 = I_0 - I_90,    S2 = I_45 - I_135
    DoLP = sqrt(S1^2 + S2^2) / S0,           AoLP = atan2(S2, S1) / 2

Each angle's samples are first interpolated smoothly, to L_a. A pixel with the value v under the angle b then lends
its relative detail to all four, so that an edge in unpolarized light stays unpolarized:

    I_a + k = (L_a + k) (v + k) / (L_b + k),    where k is a quarter of the mean of the four L_a
"""

from typing import NamedTuple

import numpy as np

from seethru._core.arrays import Array, get_full_scale
from seethru._core.jit import jit_inline, jit_kernel
from seethru._core.threads import map_row_bands

POLARIZER_DEGREES = (0, 45, 90, 135)

_BAND_HEIGHT = 128
_TINY = np.float32(1e-20)
_ZERO, _HALF, _ONE, _SIX = map(np.float32, (0, 0.5, 1, 6))
_CENTER_GAIN, _EDGE_GAIN, _CORNER_GAIN = map(np.float32, (1 / 64, 1 / 16, 1 / 4))
_OFFSET_FRACTION = np.float32(1 / 16)  # of the sum of the four angles; it limits the gain on a dark pixel's noise
# Half of arctan(t) in degrees is t times a polynomial in t^2 on [0, 1] (Abramowitz and Stegun, 4.4.47).
_A0, _A1, _A2, _A3, _A4 = map(np.float32, np.degrees([0.9998660, -0.3302995, 0.1801410, -0.0851330, 0.0208351]) / 2)
_DEGREES_45, _DEGREES_90, _DEGREES_180 = map(np.float32, (45, 90, 180))


class PolarizationImages(NamedTuple):
    """Float32 images of one frame.

    Attributes:
        angle_images: (4, H, W, C) radiance at `POLARIZER_DEGREES`, where 1 is full scale.
        stokes: (3, H, W, C), S0, S1 and S2.
        dolp: (H, W, C) in [0, 1].
        aolp_degrees: (H, W, C) in [0, 180).
    """

    angle_images: Array
    stokes: Array
    dolp: Array
    aolp_degrees: Array


def measure_polarization(planes: Array, degrees: tuple[int, ...], black_level: float) -> PolarizationImages:
    """Demosaic the polarizer angles, and compute the polarization at every pixel.

    Args:
        planes: (H, W, C) encoded values; each channel is a mosaic of angles. Each side is at least 3.
        degrees: The angles of a 2 x 2 cell, in row-major order.
        black_level: The value of zero radiance, as a fraction of full scale.
    """
    height, width, channel_count = planes.shape
    rows = np.ascontiguousarray(planes).reshape(height, -1)
    # Separate arrays let a caller free those that it does not need.
    images = [np.empty((count, *rows.shape), np.float32) for count in (4, 3, 1, 1)]
    angle_indices = np.array([POLARIZER_DEGREES.index(angle) for angle in degrees])
    is_odd_column = (np.arange(width) % 2 == 1).repeat(channel_count)
    scale, black = np.float32(1 / get_full_scale(planes.dtype)), np.float32(black_level)

    def measure_band(start: int, stop: int) -> None:
        sums = np.empty((2, (width + 4) * channel_count), np.float32)
        _interpolate_rows(rows, is_odd_column, angle_indices, scale, black, start, stop, sums, *images)

    map_row_bands(measure_band, height, _BAND_HEIGHT)
    angle_images, stokes, dolp, aolp = (array.reshape(-1, *planes.shape) for array in images)
    return PolarizationImages(angle_images, stokes, dolp[0], aolp[0])


@jit_kernel
def _interpolate_rows(
    rows: Array,
    is_odd_column: Array,
    angle_indices: Array,
    scale: np.float32,
    black: np.float32,
    start: int,
    stop: int,
    sums: Array,
    angle_images: Array,
    stokes: Array,
    dolp: Array,
    aolp: Array,
) -> None:
    """Fill rows `start` to `stop`. Each loop touches few arrays, which lets it vectorize."""
    height, length = rows.shape
    step = (sums.shape[1] - length) // 4  # the channel count
    even, odd = sums[0], sums[1]
    for y in range(start, stop):
        top, upper, center_row = rows[abs(y - 2)], rows[abs(y - 1)], rows[y]
        lower, bottom = rows[height - 1 - abs(height - 2 - y)], rows[height - 1 - abs(height - 3 - y)]
        even_0, even_1, even_2, even_3, even_4 = even, even[step:], even[2 * step :], even[3 * step :], even[4 * step :]
        odd_0, odd_1, odd_2, odd_3, odd_4 = odd, odd[step:], odd[2 * step :], odd[3 * step :], odd[4 * step :]
        for x in range(length):
            even_2[x] = np.float32(top[x]) + _SIX * np.float32(center_row[x]) + np.float32(bottom[x])
            odd_2[x] = np.float32(upper[x]) + np.float32(lower[x])
        for row in range(2):
            for x in range(2 * step):  # reflection about the outermost pixel preserves the pattern
                column, channel = x // step, x % step
                sums[row, x] = sums[row, (4 - column) * step + channel]
                sums[row, length + 2 * step + x] = sums[row, length - column * step + channel]
        cell_row = 2 * (y & 1)
        left, right = angle_images[angle_indices[cell_row], y], angle_images[angle_indices[cell_row + 1], y]
        other_left = angle_images[angle_indices[2 - cell_row], y]
        other_right = angle_images[angle_indices[3 - cell_row], y]
        for x in range(length):
            center = np.float32(center_row[x]) * scale - black
            same = max(_CENTER_GAIN * scale * (even_0[x] + _SIX * even_2[x] + even_4[x]) - black, _ZERO)
            horizontal = max(_EDGE_GAIN * scale * (even_1[x] + even_3[x]) - black, _ZERO)
            vertical = max(_EDGE_GAIN * scale * (odd_0[x] + _SIX * odd_2[x] + odd_4[x]) - black, _ZERO)
            diagonal = max(_CORNER_GAIN * scale * (odd_1[x] + odd_3[x]) - black, _ZERO)
            offset = _OFFSET_FRACTION * (same + horizontal + vertical + diagonal) + _TINY
            ratio = (center + offset) / (same + offset)
            horizontal = (horizontal + offset) * ratio - offset
            vertical = (vertical + offset) * ratio - offset
            diagonal = (diagonal + offset) * ratio - offset
            is_odd = is_odd_column[x]
            left[x] = max(horizontal if is_odd else center, _ZERO)
            right[x] = max(center if is_odd else horizontal, _ZERO)
            other_left[x] = max(diagonal if is_odd else vertical, _ZERO)
            other_right[x] = max(vertical if is_odd else diagonal, _ZERO)
        i_0, i_45, i_90, i_135 = angle_images[0, y], angle_images[1, y], angle_images[2, y], angle_images[3, y]
        s_0, s_1, s_2, dolp_row, aolp_row = stokes[0, y], stokes[1, y], stokes[2, y], dolp[0, y], aolp[0, y]
        for x in range(length):
            s_0[x] = _HALF * (i_0[x] + i_45[x] + i_90[x] + i_135[x])
            s_1[x] = i_0[x] - i_90[x]
            s_2[x] = i_45[x] - i_135[x]
        for x in range(length):
            dolp_row[x] = min(np.sqrt(s_1[x] * s_1[x] + s_2[x] * s_2[x]) / max(s_0[x], _TINY), _ONE)
            aolp_row[x] = _compute_aolp_degrees(s_1[x], s_2[x])


@jit_inline
def _compute_aolp_degrees(s_1: np.float32, s_2: np.float32) -> np.float32:
    """Return atan2(s_2, s_1) / 2 in [0, 180) degrees. Unlike the C library's function, this vectorizes."""
    ratio = min(abs(s_1), abs(s_2)) / max(abs(s_1), abs(s_2), _TINY)
    square = ratio * ratio
    angle = ratio * (_A0 + square * (_A1 + square * (_A2 + square * (_A3 + square * _A4))))
    angle = _DEGREES_45 - angle if abs(s_2) > abs(s_1) else angle
    angle = _DEGREES_90 - angle if s_1 < _ZERO else angle
    angle = _DEGREES_180 - angle if s_2 < _ZERO else angle
    return angle if angle < _DEGREES_180 else _ZERO
