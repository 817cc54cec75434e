"""The vignetting profile across a lens, and its use for locating the seams of a capture.

An axis is an array (a, b, c) such that the seams lie where a x + b y + c is an integer. The fractional part of that
value is a pixel's phase.
"""

import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.lens_grid.config import LensGridConfig
from seethru._imgproc.lens_grid.periodicity import shift_both_directions

_PROFILE_BIN_COUNT = 32  # across one lens
_MIN_SAMPLES_PER_BIN = 100
_MAX_SAMPLE_COUNT = 200_000
_GAUSS_NEWTON_ITERATIONS = 6


def estimate_axis_vignetting(image: Array, axis: Array) -> Array:
    """Return the (H, W) mean brightness of an (H, W) capture at each pixel's phase, relative to the brightest phase."""
    rows = np.arange(len(image), dtype=np.float32)[:, None]
    columns = np.arange(image.shape[1], dtype=np.float32)
    a, b, c = axis.tolist()
    phase = (a * columns + b * rows + c) % 1
    profile = _compute_phase_profile(image.ravel(), np.ones(image.size), phase.ravel(), parity=1)
    return _sample_phase_profile(profile / max(profile.max(), 1e-12), phase).astype(np.float32)


def fit_axis_to_vignetting(image: Array, axis: Array, scene_period: float, config: LensGridConfig) -> Array:
    """Refine an axis so that the vignetting is symmetric about the lens centers.

    Two pixels that are one scene period apart image the same point, so their ratio depends only on the vignetting.

    Args:
        image: The (H, W) float32 capture, with its black level subtracted.
        axis: The initial estimate.
        scene_period: The distance at which the scene repeats, in pixels.
        config: The thresholds.

    Returns:
        The refined axis; `axis` itself if too few pixels are bright enough.
    """
    frequency = complex(*axis[:2])
    half_step = scene_period / 2 * frequency / abs(frequency)
    left, right = (shifted.ravel() for shifted in shift_both_directions(image, half_step))
    min_intensity = config.min_ratio_intensity * np.percentile(image[::3, ::3], 99)
    indices = np.flatnonzero(np.minimum(left, right) > min_intensity)
    indices = indices[:: 1 + len(indices) // _MAX_SAMPLE_COUNT]
    if len(indices) < _MIN_SAMPLES_PER_BIN * _PROFILE_BIN_COUNT:
        return axis

    log_ratios = np.log(left[indices] / right[indices])
    points = np.array([indices % image.shape[1], indices // image.shape[1], np.ones(len(indices))])
    robust_weights = np.ones(len(indices))
    for _ in range(_GAUSS_NEWTON_ITERATIONS):
        phase = (axis @ points + 0.5) % 1
        margin = (config.seam_margin_px + abs(scene_period - 1 / axis[0]) / 2) * axis[0]
        weights = robust_weights * (np.minimum(phase, 1 - phase) > margin)
        profile = _compute_phase_profile(log_ratios, weights, phase, parity=-1)
        if np.ptp(profile) < config.min_log_ratio_range:  # the lenses are uniform; the scene darkened their edges
            break
        derivatives = _sample_phase_profile(np.gradient(profile, 1 / _PROFILE_BIN_COUNT), phase)
        residuals = log_ratios - _sample_phase_profile(profile, phase)
        normal_matrix = (points * (weights * derivatives**2)) @ points.T
        axis = axis + np.linalg.lstsq(normal_matrix, points @ (weights * derivatives * residuals))[0]
        # Cauchy weights, because points at other depths are outliers.
        robust_weights = 1 / (1 + (residuals / (np.median(np.abs(residuals)) + 1e-9)) ** 2)
    return axis


def _compute_phase_profile(values: Array, weights: Array, phase: Array, parity: int) -> Array:
    """Return the weighted mean per phase bin, made even (`parity` 1) or odd (-1) about phase 0.5."""
    bins = (phase * _PROFILE_BIN_COUNT).astype(np.intp) % _PROFILE_BIN_COUNT
    value_sums = np.bincount(bins, values * weights, _PROFILE_BIN_COUNT)
    weight_sums = np.bincount(bins, weights, _PROFILE_BIN_COUNT)
    value_sums = value_sums + parity * value_sums[::-1]
    weight_sums = weight_sums + weight_sums[::-1]
    filled_bins = np.flatnonzero(weight_sums)  # an unrotated grid with an integer pitch leaves some bins empty
    if not len(filled_bins):
        return weight_sums
    return np.interp(np.arange(_PROFILE_BIN_COUNT), filled_bins, value_sums[filled_bins] / weight_sums[filled_bins])


def _sample_phase_profile(profile: Array, phase: Array) -> Array:
    return np.interp(phase, (np.arange(_PROFILE_BIN_COUNT) + 0.5) / _PROFILE_BIN_COUNT, profile)
