"""The denoiser's two refinement steps, which follow the 8 x 8 Wiener filter.

Deringing is an edge-preserving mean, for the faint ringing that the blocks leave beside edges.

Under heavy noise the joint Wiener filter then runs again, on a 3 x 3 block at every pixel. An edge spreads over every
frequency of an 8 x 8 block, which passes noise throughout that block; small blocks confine it to the edge. They are too
small to estimate a layer's power, so they take it from the previous result.
"""

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.jit import jit_inline, jit_kernel
from seethru._separation.config import RGB_TO_OPPONENT, SeparationConfig

DERINGING_RADIUS = 2
DERINGING_OFFSETS = np.array([(0, 1), (1, 1), (1, 2), (2, 1), (2, 2)])
"""The neighbors of a pixel: each (y, x) offset, at its four rotations by 90 degrees."""
_MIN_NOISE_SCALE = 1e-3  # lower bound on the signal-dependent factor of the noise variance

_DCT3_MATRIX = RGB_TO_OPPONENT.astype(np.float32)
_NEAREST_DCT8_FREQUENCIES = [0, 3, 5]
_SCRATCH_ROW_COUNT = 5 + 9  # per layer, besides the matrix: 5 intermediate rows, and a correction per frequency


@jit_inline
def _compute_range_weight(difference: float, inverse_limit: float) -> np.float32:
    """Return Tukey's biweight of `difference`, which is zero where its square reaches `1 / inverse_limit`."""
    similarity = max(np.float32(1) - difference * difference * inverse_limit, np.float32(0))
    return similarity * similarity


@jit_kernel
def accumulate_ringing(
    denoised: Array,
    channel_count: int,
    limits: Array,
    noise_coefficients: Array,
    strength: float,
    scratch: Array,
    noise_estimate: Array,
) -> None:
    """Add to `noise_estimate` a fraction of each pixel's difference from the mean of its similar neighbors.

    Args:
        denoised: (K, rows, columns * C) layers, with a margin of `DERINGING_RADIUS` pixels.
        channel_count: 1 or 3.
        limits: (K,) squared differences beyond which a neighbor is ignored.
        noise_coefficients: (K + 1,); `limits` are multiplied by the first plus the others' product with the layers.
        strength: The fraction of the difference to add.
        scratch: (3, columns * C), without the margin.
        noise_estimate: The accumulator, with the shape of `denoised`.
    """
    layer_count, rows = denoised.shape[:2]
    margin = DERINGING_RADIUS * channel_count
    inverse_scale = scratch[0]
    weighted_sum = scratch[1]
    weight_sum = scratch[2]
    for y in range(DERINGING_RADIUS, rows - DERINGING_RADIUS):
        for x in range(len(inverse_scale)):
            inverse_scale[x] = noise_coefficients[0]
        for k in range(layer_count):
            row = denoised[k, y, margin:]
            slope = noise_coefficients[k + 1]
            for x in range(len(inverse_scale)):
                inverse_scale[x] += slope * row[x]
        for x in range(len(inverse_scale)):
            inverse_scale[x] = np.float32(1) / max(inverse_scale[x], np.float32(_MIN_NOISE_SCALE))
        for k in range(layer_count):
            row = denoised[k, y, margin:]
            out = noise_estimate[k, y, margin:]
            scale = np.float32(1 / limits[k])
            for x in range(len(weighted_sum)):
                weighted_sum[x], weight_sum[x] = 0, 1
            for n in range(len(DERINGING_OFFSETS)):
                dy = DERINGING_OFFSETS[n, 0]
                dx = DERINGING_OFFSETS[n, 1]
                first = denoised[k, y + dy, margin + dx * channel_count :]
                second = denoised[k, y + dx, margin - dy * channel_count :]
                third = denoised[k, y - dy, margin - dx * channel_count :]
                fourth = denoised[k, y - dx, margin + dy * channel_count :]
                for x in range(len(weighted_sum)):
                    value = row[x]
                    inverse_limit = scale * inverse_scale[x]
                    d1 = value - first[x]
                    d2 = value - second[x]
                    d3 = value - third[x]
                    d4 = value - fourth[x]
                    w1 = _compute_range_weight(d1, inverse_limit)
                    w2 = _compute_range_weight(d2, inverse_limit)
                    w3 = _compute_range_weight(d3, inverse_limit)
                    w4 = _compute_range_weight(d4, inverse_limit)
                    weighted_sum[x] += w1 * d1 + w2 * d2 + w3 * d3 + w4 * d4
                    weight_sum[x] += w1 + w2 + w3 + w4
            for x in range(len(weighted_sum)):
                out[x] += np.float32(strength) * weighted_sum[x] / weight_sum[x]


def estimate_residual_noise(
    denoised: Array,
    noisy: Array,
    covariance: Array,
    unit_variance: float,
    noise_coefficients: Array,
    config: SeparationConfig,
) -> Array:
    """Estimate the noise that remains in denoised layers, with 3 x 3 blocks.

    Args:
        denoised: (K, rows, columns, C) layers after the first filter.
        noisy: The same layers before it.
        covariance: (C, 8, K, K, 8) per vertical and horizontal frequency of an 8 x 8 block, over `unit_variance`.
        unit_variance: A variance near the noise's, which keeps the arithmetic within float32's range.
        noise_coefficients: (K + 1,); the variance is multiplied by the first plus the others' product with the layers.
        config: Thresholds.

    Returns:
        (K, rows, columns, C) values to subtract from `denoised`. They are valid except within 2 pixels of the border.
    """
    layer_count, _, columns, channel_count = denoised.shape
    color_transform = _DCT3_MATRIX if channel_count == 3 else np.ones((1, 1), np.float32)
    denoised_planes, noisy_planes = (
        np.tensordot(color_transform / np.float32(unit_variance**0.5), layers, (1, 3)) for layers in (denoised, noisy)
    )
    slopes = noise_coefficients[1:] * (unit_variance / channel_count) ** 0.5
    noise_scale = np.maximum(noise_coefficients[0] + np.tensordot(slopes, denoised_planes[0], 1), _MIN_NOISE_SCALE)
    nearest_covariance = covariance[:, _NEAREST_DCT8_FREQUENCIES][..., _NEAREST_DCT8_FREQUENCIES]
    spectrum = np.ascontiguousarray(nearest_covariance.transpose(0, 1, 4, 2, 3))
    scratch = np.zeros((_SCRATCH_ROW_COUNT + layer_count, layer_count, columns + 2), np.float32)
    residual = np.zeros_like(denoised_planes)
    weights = np.zeros_like(denoised_planes[0])
    gain = np.float32(config.small_block_gain)
    for channel in range(channel_count):
        _accumulate_residual_noise(
            denoised_planes[channel],
            noisy_planes[channel],
            spectrum[channel],
            noise_scale,
            _DCT3_MATRIX,
            gain,
            scratch,
            weights,
            residual[channel],
        )
        for layer, weight in zip(residual[channel], weights, strict=True):
            layer /= cv2.boxFilter(weight, -1, (3, 3), anchor=(2, 2), normalize=False, borderType=cv2.BORDER_CONSTANT)
    return np.tensordot(residual, color_transform * np.float32(unit_variance**0.5), (0, 0))


@jit_kernel
def _accumulate_residual_noise(
    denoised: Array,
    noisy: Array,
    noise: Array,
    noise_scale: Array,
    dct: Array,
    gain: np.float32,
    scratch: Array,
    weights: Array,
    residual: Array,
) -> None:
    """Sum the blocks' corrections in `residual`. A block's weight, stored at its corner, is 1 / its total gain."""
    layer_count, rows, columns = denoised.shape
    denoised_y = scratch[0]
    noisy_y = scratch[1]
    pilot = scratch[2]
    solution = scratch[3]
    gain_sum = scratch[4]
    corrections = scratch[5:_SCRATCH_ROW_COUNT]
    matrix = scratch[_SCRATCH_ROW_COUNT:]
    block_count = columns - 2
    for y in range(rows - 2):
        row_scale = noise_scale[y + 1, 1:]
        for k in range(layer_count):
            for x in range(block_count):
                gain_sum[k, x] = 1
        for frequency in range(1, 9):  # the DC coefficient keeps the value from the 8 x 8 filter
            v, u = frequency // 3, frequency % 3
            for k in range(layer_count):
                if frequency == 1 or u == 0:
                    _apply_three_tap_filter(
                        dct[v], denoised[k, y], denoised[k, y + 1], denoised[k, y + 2], denoised_y[k], columns
                    )
                    _apply_three_tap_filter(dct[v], noisy[k, y], noisy[k, y + 1], noisy[k, y + 2], noisy_y[k], columns)
                _apply_three_tap_filter(
                    dct[u], denoised_y[k], denoised_y[k, 1:], denoised_y[k, 2:], pilot[k], block_count
                )
                _apply_three_tap_filter(dct[u], noisy_y[k], noisy_y[k, 1:], noisy_y[k, 2:], solution[k], block_count)
                for m in range(k + 1):
                    covariance = noise[v, u, k, m]
                    for x in range(block_count):
                        matrix[k, m, x] = covariance * row_scale[x]
                for x in range(block_count):
                    power = gain * pilot[k, x] * pilot[k, x]
                    matrix[k, k, x] += power
                    gain_sum[k, x] += power / matrix[k, k, x]
            _solve_symmetric_systems(matrix, solution, block_count)
            for k in range(layer_count):
                correction = corrections[frequency, k, 2:]
                for x in range(block_count):
                    correction[x] = pilot[k, x] * (np.float32(1) - gain * pilot[k, x] * solution[k, x])
        for k in range(layer_count):
            weight = weights[k, y]
            for x in range(block_count):
                weight[x] = np.float32(1) / gain_sum[k, x]
            for frequency in range(1, 9):
                _accumulate_inverse_dct(
                    corrections[frequency, k],
                    weight,
                    dct[frequency // 3],
                    dct[frequency % 3],
                    pilot[k],
                    residual[k, y:],
                )


@jit_kernel
def _accumulate_inverse_dct(
    padded: Array, weight: Array, basis_y: Array, basis_x: Array, line: Array, rows: Array
) -> None:
    """Add one frequency of a row of blocks to three rows of pixels. `padded` has two zeros at each end."""
    coefficients, columns = padded[2:], len(weight)
    for x in range(columns - 2):
        coefficients[x] *= weight[x]
    _apply_three_tap_filter(basis_x, coefficients, padded[1:], padded, line, columns)
    for i in range(3):
        row, factor = rows[i], basis_y[i]
        for x in range(columns):
            row[x] += factor * line[x]


@jit_kernel
def _apply_three_tap_filter(weights: Array, first: Array, second: Array, third: Array, out: Array, length: int) -> None:
    """Write the weighted sum of three rows to `out[:length]`."""
    a, b, c = weights[0], weights[1], weights[2]
    for x in range(length):
        out[x] = a * first[x] + b * second[x] + c * third[x]


@jit_kernel
def _solve_symmetric_systems(matrix: Array, vector: Array, length: int) -> None:
    """Solve `length` symmetric systems in place, from their lower triangles. The upper ones receive the factors."""
    layer_count = len(vector)
    for j in range(layer_count):
        for i in range(j + 1, layer_count):
            for x in range(length):
                matrix[j, i, x] = matrix[i, j, x] / matrix[j, j, x]
            for x in range(length):
                vector[i, x] -= matrix[j, i, x] * vector[j, x]
            for m in range(j + 1, i + 1):
                for x in range(length):
                    matrix[i, m, x] -= matrix[j, i, x] * matrix[m, j, x]
    for j in range(layer_count - 1, -1, -1):
        for x in range(length):
            vector[j, x] /= matrix[j, j, x]
        for i in range(j + 1, layer_count):
            for x in range(length):
                vector[j, x] -= matrix[j, i, x] * vector[i, x]
