"""Joint denoising of separated layers, by an empirical Wiener filter over all layers at once.

At each frequency of overlapping 8 x 8 DCT blocks, the layers' coefficients y are replaced by the x that minimizes

    (y - x)' N^-1 (y - x) + x' V^-1 x

where N is the full covariance of the noise and V the diagonal covariance of the layers. Unmixing leaves nearly the
same amplified noise, up to sign, in every layer. The layers' details are uncorrelated, so where one layer is flat it
reveals the noise in the others.

References:
    Yu and Sapiro, "DCT image denoising: a simple and effective image denoising algorithm", 2011.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.threads import map_threads
from seethru._separation.config import RGB_TO_OPPONENT, SeparationConfig
from seethru._separation.denoising.kernels import BLOCK_STRIDE, STRIP_WIDTH, compute_scratch_size, estimate_block_noise
from seethru._separation.denoising.refinement import DERINGING_RADIUS, accumulate_ringing, estimate_residual_noise

_REFINEMENT_MARGIN = DERINGING_RADIUS + 2  # pixels that deringing and then the 3 x 3 filter read around a pixel
DENOISING_HALO = 2 * BLOCK_STRIDE + _REFINEMENT_MARGIN
"""The margin, in pixels, with which an aligned tile gives the same result as the full image."""
TILE_ALIGNMENT = BLOCK_STRIDE
"""A tile is aligned if its edges are at multiples of this many pixels."""

_BAND_HEIGHT = 96
# A noise standard deviation below this fraction of the largest value is beyond float32's precision.
_MIN_RELATIVE_NOISE = 1e-7
# Independent noise added to each layer, as a fraction of its variance, to keep float32 elimination stable.
_DIAGONAL_JITTER = 1e-5


@dataclass(frozen=True, eq=False)
class _NoiseParameters:
    """The noise model in the form that the kernels take.

    Attributes:
        covariance: (C, 8, K, K, 8) per opponent color, vertical and horizontal frequency, divided by `unit_variance`.
        unit_variance: The largest noise variance of a layer, which keeps the arithmetic within float32's range.
        coefficients: (K + 1,); the noise variance is multiplied by `coefficients[0] + coefficients[1:] @ layers`.
        ringing_limits: (K,) squared differences beyond which deringing ignores a neighbor. None skips the refinement.
        use_small_blocks: Whether the 3 x 3 filter runs after deringing.
    """

    covariance: Array
    unit_variance: float
    coefficients: Array
    ringing_limits: Array | None
    use_small_blocks: bool


def denoise_layers(
    layers: Array,
    noise_covariance: Array,
    *,
    noise_coefficients: Array | None = None,
    compression: Array | None = None,
    white_level: float = 1.0,
    config: SeparationConfig,
) -> None:
    """Remove noise from layers, in place.

    Args:
        layers: (K, H, W, 1 or 3) floats.
        noise_covariance: The covariance of the layers' white noise: (K, K), or (C, K, K) per channel.
        noise_coefficients: (K + 1,), for signal-dependent noise. At each pixel the noise variance is multiplied by
            `noise_coefficients[0] + noise_coefficients[1:] @ layers`.
        compression: (C, 8, 8, K, K) additional covariance per opponent color and frequency, such as the result of
            `compute_compression_covariance`.
        white_level: The layers' full scale.
        config: Thresholds.
    """
    layer_count, height, width, channel_count = layers.shape
    noise = _build_noise_parameters(
        noise_covariance, noise_coefficients, compression, channel_count, white_level, config
    )
    if noise is None:
        return
    rows = np.pad(np.arange(height), (DENOISING_HALO, DENOISING_HALO + -height % BLOCK_STRIDE), "symmetric")
    # Complete strips cover the width plus the halo. The kernel checks no index, and reads up to
    # DENOISING_HALO + BLOCK_STRIDE columns beyond them.
    right_padding = DENOISING_HALO + BLOCK_STRIDE + -(width + DENOISING_HALO) % STRIP_WIDTH
    columns = np.pad(np.arange(width), (DENOISING_HALO, right_padding), "symmetric")
    padding_columns = np.r_[:DENOISING_HALO, DENOISING_HALO + width : len(columns)]
    spans = [(start, min(start + _BAND_HEIGHT, height)) for start in range(0, height, _BAND_HEIGHT)]
    # Copy the rows around each band first, because the neighboring bands modify them concurrently.
    halo_rows = [
        (
            layers[:, rows[start : start + DENOISING_HALO]],
            layers[:, rows[stop + DENOISING_HALO : stop + 2 * DENOISING_HALO + -stop % BLOCK_STRIDE]],
        )
        for start, stop in spans
    ]

    def denoise_band(index: int) -> None:
        (start, stop), (above, below) = spans[index], halo_rows[index]
        band_height = DENOISING_HALO + stop - start + below.shape[1]
        band = np.empty((layer_count, band_height, len(columns), channel_count), np.float32)
        np.concatenate(
            [above, layers[:, start:stop], below], axis=1, out=band[:, :, DENOISING_HALO : DENOISING_HALO + width]
        )
        band[:, :, padding_columns] = band[:, :, columns[padding_columns] + DENOISING_HALO]
        if noise.unit_variance**0.5 >= _MIN_RELATIVE_NOISE * cv2.norm(band.reshape(layer_count, -1), cv2.NORM_INF):
            layers[:, start:stop] -= _estimate_band_noise(band, noise, config)[:, : stop - start, :width]

    map_threads(denoise_band, range(len(spans)))


def _estimate_band_noise(band: Array, noise: _NoiseParameters, config: SeparationConfig) -> Array:
    """Return the noise in a (K, rows, columns, C) `band`, starting `DENOISING_HALO` pixels from its top left corner."""
    if noise.ringing_limits is None:
        return _filter_blocks(band, noise, DENOISING_HALO, config)
    inset = DENOISING_HALO - _REFINEMENT_MARGIN
    estimate = _filter_blocks(band, noise, inset, config)
    layer_count, rows, columns, channel_count = estimate.shape
    noisy = band[:, inset:-inset, inset : inset + columns]
    denoised = (noisy - estimate).reshape(layer_count, rows, -1)
    sums = np.empty((3, (columns - 2 * DERINGING_RADIUS) * channel_count), np.float32)
    accumulate_ringing(
        denoised,
        channel_count,
        noise.ringing_limits,
        noise.coefficients,
        config.deringing_strength,
        sums,
        estimate.reshape(denoised.shape),
    )
    if noise.use_small_blocks:
        estimate += estimate_residual_noise(
            noisy - estimate, noisy, noise.covariance, noise.unit_variance, noise.coefficients, config
        )
    return estimate[:, _REFINEMENT_MARGIN:, _REFINEMENT_MARGIN:]


def _filter_blocks(band: Array, noise: _NoiseParameters, inset: int, config: SeparationConfig) -> Array:
    """Return the noise that the 8 x 8 filter finds, from `inset` pixels inside the corner, where a block starts."""
    layer_count, rows, columns, channel_count = band.shape
    output_width = columns // STRIP_WIDTH * STRIP_WIDTH
    estimate = np.empty((layer_count, rows - 2 * inset, output_width * channel_count), np.float32)
    # A block's DC coefficient is 8 times its mean, and brightness is the channels' sum divided by sqrt(3).
    noise_coefficients = np.r_[noise.coefficients[0], noise.coefficients[1:] / (8 * channel_count**0.5)]
    scratch = _allocate_aligned_zeros(
        compute_scratch_size(layer_count, estimate.shape[1] + 2 * BLOCK_STRIDE, channel_count)
    )
    flat_band = band.reshape(layer_count, rows, -1)
    general_layer_count = None if layer_count == 2 else layer_count
    estimate_block_noise(
        flat_band,
        inset - BLOCK_STRIDE,
        general_layer_count,
        channel_count,
        noise.covariance,
        noise.unit_variance,
        noise_coefficients,
        config.power_gains,
        scratch,
        estimate,
    )
    return estimate.reshape(*estimate.shape[:2], -1, channel_count)


def _build_noise_parameters(
    covariance: Array,
    noise_coefficients: Array | None,
    compression: Array | None,
    channel_count: int,
    white_level: float,
    config: SeparationConfig,
) -> _NoiseParameters | None:
    """Convert the arguments of `denoise_layers` for the kernels. Return None if there is no noise."""
    layer_count = covariance.shape[-1]
    covariance = np.broadcast_to(covariance, (channel_count, layer_count, layer_count))
    if channel_count == 3:
        covariance = np.tensordot(RGB_TO_OPPONENT**2, covariance, 1)
    spectrum = covariance[:, None, None] + (np.zeros((8, 8, 1, 1)) if compression is None else compression)
    variances = np.einsum("cvukk->k", spectrum) / (64 * channel_count)
    unit_variance = float(variances.max())
    if unit_variance <= 0:
        return None
    jitter = np.diag(_DIAGONAL_JITTER * (variances + _DIAGONAL_JITTER * unit_variance))
    spectrum = (spectrum * (1 + _DIAGONAL_JITTER * np.eye(layer_count)) + jitter) / unit_variance
    conditional_variances = unit_variance / np.diag(np.linalg.inv(spectrum.mean((0, 1, 2))))
    use_deringing = conditional_variances.mean() > (config.deringing_min_noise * white_level) ** 2
    return _NoiseParameters(
        covariance=np.ascontiguousarray(spectrum.transpose(0, 1, 3, 4, 2), np.float32),
        unit_variance=unit_variance,
        coefficients=np.array(
            np.eye(1, layer_count + 1)[0] if noise_coefficients is None else noise_coefficients, np.float32
        ),
        ringing_limits=config.deringing_variance_ratio * conditional_variances if use_deringing else None,
        use_small_blocks=bool(
            np.einsum("ckk->ck", covariance).min() > (config.small_block_min_noise * white_level) ** 2
        ),
    )


def _allocate_aligned_zeros(size: int) -> Array:
    """Return float32 zeros that start on a 64-byte cache line, so that no vector spans two lines."""
    buffer = np.zeros(size + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + size]
