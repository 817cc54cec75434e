"""How the images were quantized: their white level, saturation level, value step and JPEG error.

JPEG rounds each DCT coefficient of each 8 x 8 block to a multiple of a step. The multiples survive decoding and
lossless copying, so the steps can be estimated from the pixels. The error at each frequency is approximately uniform
over one step.
"""

from dataclasses import dataclass

import numpy as np

from seethru._core.arrays import Array, get_full_scale
from seethru._core.errors import InputError
from seethru._core.images import Encoding, ImageStack
from seethru._core.options import ToneChoice
from seethru._core.tone_curve import ToneCurve
from seethru._separation.config import SeparationConfig
from seethru._separation.fitting.covariance import SCALE_COUNT, SCALE_OF_GROUP
from seethru._separation.fitting.sampling import PATCH_SIZE, PatchSample, has_saturation_peak, sample_patches

_FREQUENCIES = np.arange(8)
_DCT_MATRIX = (
    np.cos(np.outer(_FREQUENCIES, _FREQUENCIES + 0.5) * np.pi / 8) / np.where(_FREQUENCIES == 0, 8**0.5, 2)[:, None]
)
_DCT_2D_MATRIX = np.kron(_DCT_MATRIX, _DCT_MATRIX).astype(np.float32)
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_SAMPLED_BLOCK_COUNT = 400
# Relative steps of typical quantization tables, for frequencies whose coefficients were all rounded to zero.
_TYPICAL_STEP_PROFILE = np.clip(np.add.outer(_FREQUENCIES, _FREQUENCIES) ** 2 / 10 + 0.6, 1, 9).ravel()
# Histogram bins are 0.25 wide, up to 128. Per bin and step: whether it rounds to nonzero, and how closely.
_CANDIDATE_STEPS = np.arange(2, 65)
_COEFFICIENT_BINS = np.arange(512) / 4
_NONZERO_MASK = _COEFFICIENT_BINS[:, None] > np.maximum(_CANDIDATE_STEPS / 2, 1.2)
_STEP_MATCH_SCORES = (np.cos(2 * np.pi * _COEFFICIENT_BINS[:, None] / _CANDIDATE_STEPS) * _NONZERO_MASK).astype(
    np.float32
)
# The power that an error in Y, and one in Cb and Cr together, contributes to each opponent color.
_LUMA_ERROR_POWER = np.array([3.0, 0, 0])
_CHROMA_ERROR_POWER = np.array([0.84, 2.55, 2.33])

# Each Haar scale covers one octave of a block's frequencies.
_SCALE_OF_FREQUENCY = np.array([[SCALE_COUNT - max(u, v).bit_length() for u in range(8)] for v in range(8)])

_MAX_FLOAT_MAGNITUDE = 1e14  # above this, squared values overflow float32


def estimate_jpeg_variances(pixels: Array, config: SeparationConfig) -> Array | None:
    """Estimate the JPEG error from decoded pixels.

    Args:
        pixels: (images, H, W, C) encoded values, aligned with the block grid.
        config: Thresholds.

    Returns:
        (images, 8, 8) error variances per frequency, for a full scale of 1. None if no image shows JPEG quantization.
    """
    block_rows = pixels.shape[1] // 8
    block_columns = pixels.shape[2] // 8
    if not block_rows or not block_columns:
        return None
    block_indices = np.unique(np.random.default_rng(0).integers(0, block_rows * block_columns, _SAMPLED_BLOCK_COUNT))
    y, x = np.divmod(block_indices, block_columns)
    cropped = pixels[:, : 8 * block_rows, : 8 * block_columns]
    blocks = cropped.reshape(len(pixels), block_rows, 8, block_columns, 8, -1)[:, y, :, x]
    blocks = blocks.astype(np.float32) @ (_LUMA_WEIGHTS if pixels.shape[3] == 3 else np.ones(1, np.float32))
    scale_to_8_bits = 255 / get_full_scale(pixels.dtype)
    spectra = np.abs(blocks.reshape(-1, 64) @ _DCT_2D_MATRIX.T).reshape(len(y), -1, 64) * scale_to_8_bits
    steps = np.array(
        [_estimate_quantization_steps(spectra[:, image_index], config) for image_index in range(len(pixels))]
    )
    return (config.jpeg_removable_fraction * (steps / 255) ** 2 / 12).reshape(-1, 8, 8) if steps.any() else None


def _estimate_quantization_steps(spectra: Array, config: SeparationConfig) -> Array:
    """Return (64,) steps from (blocks, 64) coefficient magnitudes, or zeros if those were not quantized."""
    bin_count = len(_COEFFICIENT_BINS) + 1  # the last bin collects overflow, and is discarded
    bins = np.minimum(4 * spectra + 0.5, bin_count - 1).astype(np.intp) + np.arange(64) * bin_count
    counts = np.bincount(bins.ravel(), minlength=64 * bin_count).reshape(64, -1)[:, :-1].astype(np.float32)
    match_scores = counts @ _STEP_MATCH_SCORES
    nonzero_counts = counts @ _NONZERO_MASK.astype(np.float32)
    # The true step's divisors also match, but less closely. A step that is too large leaves values unexplained.
    is_confident = match_scores > config.jpeg_min_match_score * nonzero_counts
    is_confident &= match_scores > config.jpeg_min_z_score * np.sqrt(nonzero_counts)
    is_confident &= nonzero_counts > config.jpeg_min_explained_fraction * nonzero_counts[:, :1]
    is_detected = is_confident.any(1) & (np.arange(64) > 0)
    if is_detected.sum() < config.jpeg_min_frequency_count:
        return np.zeros(64)
    steps = _CANDIDATE_STEPS[(match_scores * is_confident).argmax(1)].astype(float)
    return np.where(is_detected, steps, _TYPICAL_STEP_PROFILE * np.median((steps / _TYPICAL_STEP_PROFILE)[is_detected]))


def compute_compression_covariance(variances: Array, unmixing: Array, config: SeparationConfig) -> Array:
    """Propagate the JPEG error through an unmixing, for the denoiser.

    Args:
        variances: (images, 8, 8), from `estimate_jpeg_variances`.
        unmixing: (C, K, images).
        config: Thresholds.

    Returns:
        (C, 8, 8, K, K) covariances of the layers' error, per opponent color and frequency.
    """
    spectrum = variances[None]
    if len(unmixing) == 3:
        # Chroma is stored at half resolution, so its error lies in the lowest quarter of the frequencies.
        chroma_response = np.cos(_FREQUENCIES * np.pi / 16) ** 12
        chroma_variances = (
            config.jpeg_chroma_variance_ratio
            * variances[:, 1, 2, None, None]
            * np.outer(chroma_response, chroma_response)
        )
        luma_spectrum = np.multiply.outer(_LUMA_ERROR_POWER, variances)
        spectrum = luma_spectrum + np.multiply.outer(_CHROMA_ERROR_POWER, chroma_variances)
    return np.einsum("cpvu,kp,mp->cvukm", spectrum, unmixing.mean(0), unmixing.mean(0))


def _estimate_sample_jpeg_variances(
    sample: PatchSample, assume_same_compression: bool, config: SeparationConfig
) -> Array | None:
    """Return `estimate_jpeg_variances` of the full-resolution patches.

    With `assume_same_compression`, an image without detected steps gets the mean variances of the others.
    """
    patches = sample.values[sample.is_full_resolution]
    if not len(patches):
        return None
    patch_column = patches.transpose(1, 0, 3, 4, 2).reshape(patches.shape[1], -1, PATCH_SIZE, patches.shape[2])
    variances = estimate_jpeg_variances(patch_column, config)
    if variances is not None and assume_same_compression:
        # Rotation or alignment hides an image's block grid, but it came from the same camera as the others.
        is_detected = variances.any((1, 2))
        variances[~is_detected] = variances[is_detected].mean(0)
    return variances


def compute_group_compression_variances(
    variances: Array, channel_count: int, is_full_resolution: Array, config: SeparationConfig
) -> Array:
    """Convert JPEG error per frequency to error per group. The fit sees all of it, not only the removable fraction.

    Args:
        variances: (images, 8, 8), from `estimate_jpeg_variances`.
        channel_count: 1 or 3.
        is_full_resolution: (N,) true for patches of adjacent pixels.
        config: Thresholds.

    Returns:
        (N, 1, images, G) variances of the encoded values.
    """
    spectrum = variances / config.jpeg_removable_fraction
    scale_variances = np.stack([spectrum[:, scale == _SCALE_OF_FREQUENCY].mean(1) for scale in range(SCALE_COUNT)], 1)
    if channel_count == 3:
        scale_variances *= (1, *config.jpeg_color_variance_factors)
    # The pixels of a strided patch have uncorrelated errors.
    patch_variances = np.where(is_full_resolution[:, None, None], scale_variances, spectrum.mean((1, 2))[:, None])
    return patch_variances[:, None, :, SCALE_OF_GROUP]


@dataclass(frozen=True, eq=False)
class SignalLevels:
    """How images were stored, with values as fractions of their dtype's full scale.

    Attributes:
        white_level: The value of white: less than 1 for 10 or 12 bits stored in 16.
        saturation_levels: (images,) lowest value that counts as clipped; infinite if an image does not clip.
        quantization_step: The difference between adjacent values.
        compression_variances: (images, 8, 8) variances of the JPEG error; None if there is none.
        is_resampled: Whether alignment has interpolated some of the images.
    """

    white_level: float
    saturation_levels: Array
    quantization_step: float
    compression_variances: Array | None
    is_resampled: bool


def estimate_signal_levels(
    sample: PatchSample, encoding: Encoding, is_resampled: bool = False, *, config: SeparationConfig
) -> SignalLevels:
    """Measure the signal levels of a sample.

    Args:
        sample: Patches of the images.
        encoding: The files' encoding, which gives the bit depth of integers that have been converted to floats.
        is_resampled: Whether alignment has interpolated some of the images.
        config: Thresholds.
    """
    values = sample.values
    bit_depth = 8 * values.itemsize if values.dtype.kind == "u" else encoding.bits
    if bit_depth == 8:
        white_level, saturation_levels, step = 1.0, np.ones(values.shape[1]), 1 / 255
    else:
        white_level, saturation_levels, step = _estimate_high_depth_levels(values, bit_depth, config)
    compression = None
    if step == 1 / 255:
        compression = _estimate_sample_jpeg_variances(sample, encoding.lossy or is_resampled, config)
    is_lossless = compression is None and not encoding.lossy and not is_resampled
    saturation_levels = (
        saturation_levels - step / 2 if is_lossless else saturation_levels * config.saturation_tolerance_ratio
    )
    return SignalLevels(white_level, saturation_levels, step, compression, is_resampled)


def infer_tone_curve(stack: ImageStack, tone: ToneChoice, config: SeparationConfig = SeparationConfig()) -> ToneCurve:
    """Choose a tone curve without a fit: 8-bit images are sRGB, and deeper ones are linear if their median is low.

    Args:
        stack: The images.
        tone: The requested curve. With "auto", a curve that the files declare takes precedence.
        config: Thresholds.
    """
    sample = sample_patches(stack.pixels, stack.valid_mask, config=config)
    levels = estimate_signal_levels(sample, stack.encoding, config=config)
    if explicit_tone := stack.encoding.tone if tone == "auto" else tone:
        return ToneCurve(explicit_tone, levels.white_level)
    median, highlight_level = np.quantile(stack.pixels[:, ::4, ::4], (0.5, config.white_quantile))
    is_linear = levels.quantization_step != 1 / 255 and median < config.max_linear_median * highlight_level
    return ToneCurve("linear" if is_linear else "srgb", levels.white_level)


def _estimate_high_depth_levels(values: Array, bit_depth: int, config: SeparationConfig) -> tuple[float, Array, float]:
    """Return the white level, saturation levels and step of 16-bit or float values, which often use a partial range."""
    image_count = values.shape[1]
    encoded_maxima = [values[:, image_index].max() for image_index in range(image_count)]
    maxima = np.array(encoded_maxima, np.float64) / get_full_scale(values.dtype)
    if bit_depth == 16:
        white_level = min(1.0, (2 ** max(8, round(maxima.max() * 65535).bit_length()) - 1) / 65535)
        step = max(1, int(np.gcd.reduce(values[::16], axis=None))) / 65535 if values.dtype.kind == "u" else 1 / 65535
        saturation_levels = np.full(image_count, white_level)
    else:
        peak = max(float(maxima.max()), -float(values.min()))
        white_level = 1.0 if 0.02 < peak < 2 else peak
        if not 1 / _MAX_FLOAT_MAGNITUDE < white_level < _MAX_FLOAT_MAGNITUDE:
            raise InputError(f"the photos' values reach {white_level:.3g}; scale them so that white is about 1")
        step = _estimate_float_step(values, white_level)
        saturation_levels = np.full(image_count, np.inf)
    for image_index in range(image_count):
        if maxima[image_index] >= config.saturation_tolerance_ratio * maxima.max() and has_saturation_peak(
            values[:, image_index], config
        ):
            saturation_levels[image_index] = maxima[image_index]
    return white_level, saturation_levels, step


def _estimate_float_step(values: Array, white_level: float) -> float:
    """Return the quantization step of floats, which are often integer counts, or integers divided by 255 or 65535."""
    subsample = values[::8].astype(np.float64)
    for step in (1.0, 1 / 255, 1 / 65535):
        if step < white_level / 16 and np.abs(subsample / step - np.rint(subsample / step)).max() < 0.01:
            return step
    return float(np.finfo(values.dtype).eps) * white_level
