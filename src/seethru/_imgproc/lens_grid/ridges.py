"""Estimation of the angle, period and phase of evenly spaced straight ridges.

Both axes of a grid are processed as nearly vertical ridges, the second in the transposed image, where the rotation has
the opposite sign. An axis is an array (a, b, c) such that its ridges lie where a x + b y + c is an integer.
"""

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.lens_grid.config import LensGridConfig
from seethru._imgproc.lens_grid.spectrum import compute_fourier_coefficient, refine_frequency

RidgeMaps = list[list[Array]]
"""The (H, W) float32 ridge maps of an image, followed by the (W, H) maps of its transpose."""

_ZERO_PADDING_FACTOR = 32  # samples the spectrum finely enough for the highest harmonic
_MAX_HARMONIC_COUNT = 16
_PROFILE_BINS_PER_PIXEL = 4
_CANDIDATE_STEP_BINS = 0.25
_NOISE_BAND_COUNT = 8
_PHASE_SAMPLE_COUNT = 256


def estimate_ridge_angle(ridges: RidgeMaps, config: LensGridConfig) -> float:
    """Return the grid's rotation in radians: the direction in which the ridges' spectra have the highest power."""
    side = cv2.getOptimalDFTSize(max(ridges[0][0].shape))
    angles = np.arange(-config.max_seam_rotation, config.max_seam_rotation, 0.5 / side)
    radial_lines = np.exp(1j * angles)[:, None] * np.arange(config.min_frequency * side, config.max_frequency * side)
    scores = np.zeros(len(angles))
    for sign, axis_maps in zip((1, -1), ridges, strict=True):
        x = radial_lines.real.astype(np.float32)
        y = (sign * radial_lines.imag + side // 2).astype(np.float32)
        for ridge_map in axis_maps:
            power = np.fft.fftshift(np.abs(np.fft.rfft2(ridge_map, (side, side))) ** 2, 0)
            line_power = cv2.remap(power, x, y, cv2.INTER_LINEAR).mean(1)
            scores += line_power / max(float(np.median(line_power)), 1e-12)
    return float(angles[scores.argmax()])


def estimate_ridge_period(
    ridges: RidgeMaps, rotation_angle: float, period_range: tuple[float, float], config: LensGridConfig
) -> tuple[float, float]:
    """Find the period with the highest comb score in the profiles perpendicular to the ridges.

    Args:
        ridges: The ridge maps of both axes.
        rotation_angle: The grid's rotation, in radians.
        period_range: The minimum and maximum period, in pixels.
        config: The thresholds.

    Returns:
        The period in pixels and its comb score; (0, 0) if the range is empty.
    """
    length = _ZERO_PADDING_FACTOR * max(ridges[0][0].shape)
    log_power_ratios = []
    for sign, axis_maps in zip((1, -1), ridges, strict=True):
        rows, columns = np.ogrid[: len(axis_maps[0]), : axis_maps[0].shape[1]]
        positions = columns * np.cos(rotation_angle) + rows * np.sin(sign * rotation_angle)
        bins = np.rint(_PROFILE_BINS_PER_PIXEL * (positions - positions.min())).astype(np.intp).ravel()
        power_ratios = []
        for ridge_map in axis_maps:
            profile = np.bincount(bins, ridge_map.ravel())
            power = np.abs(np.fft.rfft(profile, _PROFILE_BINS_PER_PIXEL * length)[: length // 2]) ** 2
            power_ratios.append(power / _estimate_noise_floor(power))
        log_power_ratios.append(np.log1p(np.mean(power_ratios, 0)))
    bin_scores = np.mean(log_power_ratios, 0) - config.harmonic_penalty
    bin_scores[round(config.max_frequency * length) :] = 0

    fundamentals = np.arange(length / period_range[1], length / period_range[0], _CANDIDATE_STEP_BINS)
    if not len(fundamentals):
        return 0, 0
    harmonic_bins = np.rint(fundamentals[:, None] * np.arange(1, _MAX_HARMONIC_COUNT + 1)).astype(int)
    # A defocused seam has few harmonics, so a comb may end at any of them.
    scores = bin_scores[np.minimum(harmonic_bins, len(bin_scores) - 1)].cumsum(1).max(1)
    return float(length / fundamentals[scores.argmax()]), float(scores.max())


def fit_grid_axis(ridge_maps: list[Array], frequency: complex, config: LensGridConfig) -> Array:
    """Fit the frequency and phase of one axis.

    Args:
        ridge_maps: (H, W) float32 maps of nearly vertical ridges.
        frequency: The initial estimate fx + i fy, in cycles per pixel.
        config: The thresholds.

    Returns:
        The axis (a, b, c).
    """
    harmonic_count = max(2, min(int(config.max_frequency / abs(frequency)), _MAX_HARMONIC_COUNT))
    harmonics = np.arange(1, harmonic_count + 1)
    search_radius = config.comb_search_radius / min(ridge_maps[0].shape)
    frequency = refine_frequency(ridge_maps, frequency, harmonics[harmonic_count // 4 :], search_radius)
    amplitudes = np.array(
        [
            [compute_fourier_coefficient(ridge_map, frequency * harmonic) for harmonic in harmonics]
            for ridge_map in ridge_maps
        ]
    )
    phases = np.linspace(0, 1, _PHASE_SAMPLE_COUNT, endpoint=False)
    profiles = (amplitudes @ np.exp(2j * np.pi * np.outer(harmonics, phases))).real
    # The border is at the circular mean of a period's ridges: one for a thin seam, two for a wide dark gap.
    mean_phasor = (np.maximum(profiles, 0) ** 2).sum(0) @ np.exp(2j * np.pi * phases)
    return np.array([frequency.real, frequency.imag, -np.angle(mean_phasor) / (2 * np.pi)])


def _estimate_noise_floor(power: Array) -> Array:
    """Return the mean noise power in each bin, interpolated between the medians of a few bands."""
    bands = np.array_split(power, _NOISE_BAND_COUNT)
    centers = (np.arange(len(bands)) + 0.5) * len(power) / len(bands)
    # Noise power is exponentially distributed, so its mean is its median divided by log 2.
    return np.interp(np.arange(len(power)), centers, [np.median(band) for band in bands]) / np.log(2) + 1e-12
