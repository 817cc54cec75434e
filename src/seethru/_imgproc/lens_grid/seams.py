"""Estimation of a square lens grid from the seams between the elemental images of a capture.

Maximizes, over the pitch and the rotation, the power in the harmonics of thin, straight ridges. The scene repeats from
lens to lens at a period close to the pitch, which masks the grid's lowest frequencies but not these harmonics.

The strips in which the scene does not repeat (see `periodicity`) give a second fit. It replaces the edge fit when it is
more accurate, and when the two conflict the result is marked as not confident.

`images` is always the capture and its transpose, and `axes` holds one axis (see `ridges`) for each of them.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.threads import map_threads
from seethru._imgproc.lens_grid.config import LensGridConfig
from seethru._imgproc.lens_grid.periodicity import (
    compute_log_intensity,
    compute_periodicity_error,
    estimate_scene_period,
    shift_both_directions,
)
from seethru._imgproc.lens_grid.regions import find_illuminated_boxes
from seethru._imgproc.lens_grid.ridges import RidgeMaps, estimate_ridge_angle, estimate_ridge_period, fit_grid_axis
from seethru._imgproc.lens_grid.vignetting import estimate_axis_vignetting, fit_axis_to_vignetting
from seethru._imgproc.warping import make_resize_matrix, make_translation_matrix

_WORKING_SIDE = 1600  # pixels; a larger capture is downsampled
_MIN_WORKING_PITCH_PX = 16  # downsampling keeps the largest candidate pitch above this
_REFINEMENT_ITERATIONS = 3


@dataclass(frozen=True, eq=False)
class SeamGridFit:
    """An unbounded lens grid.

    Attributes:
        to_sensor: (3, 3) affine map from lens coordinates (column, row) to pixels.
        is_confident: Whether the fit passed the checks, which are independent of the fitting.
    """

    to_sensor: Array
    is_confident: bool


def fit_grid_to_seams(
    image: Array, pitch_range: tuple[float, float], is_upright: bool, config: LensGridConfig
) -> SeamGridFit | None:
    """Fit a square grid to the seams of a capture.

    Args:
        image: The (H, W) float32 capture.
        pitch_range: The minimum and maximum pitch, in pixels.
        is_upright: Whether the elemental images are upright. The scene's period is then shorter than the pitch, and
            otherwise longer.
        config: The thresholds.

    Returns:
        The fit, or None if no seams are detected.
    """
    boxes = [(0, 0, image.shape[1], len(image))]
    if max(image.shape) > _WORKING_SIDE:
        # Small objects need a higher resolution than the entire frame permits, and black regions add only noise.
        illuminated_boxes = find_illuminated_boxes(image, config)
        left, top, right, bottom = illuminated_boxes[0]
        is_sparse = (right - left) * (bottom - top) < config.max_sparse_fraction * image.size
        boxes = [*illuminated_boxes, *boxes] if is_sparse else [*boxes, *illuminated_boxes[1:]]
    unconfirmed_fit = None
    for left, top, right, bottom in boxes:
        crop = image[top:bottom, left:right]
        max_pitch = pitch_range[1] if crop.size == image.size else min(crop.shape) / config.min_lenses_per_side
        fit = _fit_grid_to_region(crop, (pitch_range[0], min(pitch_range[1], max_pitch)), is_upright, config)
        if fit is not None and fit.is_confident:
            return SeamGridFit(make_translation_matrix(left, top) @ fit.to_sensor, is_confident=True)
        unconfirmed_fit = fit or unconfirmed_fit
    return unconfirmed_fit


def _fit_grid_to_region(
    image: Array, pitch_range: tuple[float, float], is_upright: bool, config: LensGridConfig
) -> SeamGridFit | None:
    """Like `fit_grid_to_seams`, from all of `image` at the working resolution."""
    if pitch_range[0] >= pitch_range[1]:
        return None
    reduction = max(1, min(-(-max(image.shape) // _WORKING_SIDE), int(pitch_range[1] // _MIN_WORKING_PITCH_PX)))
    height, width = (length // reduction for length in image.shape)
    cropped = image[: height * reduction, : width * reduction]
    downsampled = cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)
    images = [downsampled, np.ascontiguousarray(downsampled.T)]
    working_range = pitch_range[0] / reduction, pitch_range[1] / reduction
    estimate = _estimate_seam_axes(images, working_range, is_upright, config)
    if estimate is None:
        return None
    axes, support = estimate

    # If the scene's period was mistaken for the pitch, the true seams remain when that period is canceled.
    frequency = complex(*axes[0][:2]) / 2 + complex(*axes[1][:2]).conjugate() / 2
    pitch, rotation_angle = 1 / abs(frequency), float(np.angle(frequency))
    *_, residual_score = _detect_aperiodic_strips(images, pitch, rotation_angle, is_upright, config)
    is_confident = (
        support >= 0
        and residual_score < max(config.min_missed_grid_score, config.max_echo_fraction * support)
        and _compute_grid_skew(axes) < config.max_skew
    )
    to_lenses = np.array([axes[0], axes[1][[1, 0, 2]], [0, 0, 1]])
    return SeamGridFit(make_resize_matrix(reduction, reduction) @ np.linalg.inv(to_lenses), is_confident)


def _estimate_seam_axes(
    images: list[Array], pitch_range: tuple[float, float], is_upright: bool, config: LensGridConfig
) -> tuple[list[Array], float] | None:
    """Return the axes and their support from the strips, or None if there are no seams.

    The support is the strips' comb score if they agree with the axes, 0 if they are uninformative, and negative if they
    indicate that the seams lie elsewhere.
    """
    edge_maps = map_threads(lambda image: _compute_edge_maps(image, config), images)
    ridges = [_extract_ridges(axis_maps) for axis_maps in edge_maps]
    angle = estimate_ridge_angle(ridges, config)
    pitch, score = estimate_ridge_period(ridges, angle, pitch_range, config)
    if score < config.min_seam_score:
        return None
    period_range = pitch / config.max_period_ratio, pitch * config.max_period_ratio
    period_sign = -1 if is_upright else 1  # the sign of (scene period - pitch)
    resolution = config.min_period_difference_px
    correlation_period = estimate_scene_period(images, angle, period_range, config)
    strips, strip_pitch, strip_score = _detect_aperiodic_strips(images, correlation_period, angle, is_upright, config)

    # A straight edge in a planar scene also produces a comb. Cancel the first comb, and search for a second one.
    residual_ridges = _remove_periodic_edges(edge_maps, pitch, angle)
    second_period, second_score = estimate_ridge_period(residual_ridges, angle, period_range, config)
    # A smooth scene produces a weak comb, which does not justify a swap but is still the best estimate of its period.
    scene_period = next(
        (period for period in (second_period, correlation_period) if period_sign * (period - pitch) > resolution), None
    )
    is_confirmed = strip_score > config.min_seam_score and abs(second_period - strip_pitch) < resolution
    if (second_score > config.min_secondary_score or is_confirmed) and abs(second_period - pitch) > resolution:
        pitch, scene_period = sorted((pitch, second_period), reverse=is_upright)
        ridges = residual_ridges if pitch == second_period else _remove_periodic_edges(edge_maps, scene_period, angle)
    initial_axes = _fit_grid_axes(ridges, pitch, angle, config)
    edge_axes = map_threads(lambda axis: _refine_axis(images[axis], initial_axes[axis], scene_period, config), (0, 1))

    has_missed_grid = strip_score > config.min_missed_grid_score and period_sign * (pitch - strip_pitch) > resolution
    if strip_score < config.min_strip_fit_score:
        return edge_axes, -1 if has_missed_grid else 0
    # The strips lie half a pitch from the seams.
    strip_axes = [axis + np.array([0, 0, 0.5]) for axis in _fit_grid_axes(strips, strip_pitch, angle, config)]
    center_offset, border_drift = _compare_axis_fits(strip_axes, edge_axes, images)
    if _is_strip_fit_better(strip_axes, edge_axes, center_offset, period_sign * border_drift, config):
        return strip_axes, strip_score
    if abs(strip_pitch - pitch) > resolution:  # unless a grid was missed, they are edges of an object at another depth
        return edge_axes, -1 if has_missed_grid else 0
    are_strips_resolved = abs(correlation_period - pitch) > config.min_strip_width_px
    has_conflict = center_offset > config.min_conflict_offset_px and are_strips_resolved
    return edge_axes, -strip_score if has_conflict else strip_score


def _is_strip_fit_better(
    strip_axes: list[Array], edge_axes: list[Array], center_offset: float, drift: float, config: LensGridConfig
) -> bool:
    """Choose between the two fits, given the strip fit's `drift` away from the scene's period, in pixels.

    The scene biases any fit toward its own period. Of two fits that agree at the center, the one further from that
    period is therefore more accurate.
    """
    if center_offset > config.min_conflict_offset_px:
        return False
    if drift > config.min_conflict_offset_px:
        return True
    edge_skew = _compute_grid_skew(edge_axes)
    has_small_drift = center_offset < config.max_agreement_offset_px < drift
    return _compute_grid_skew(strip_axes) < edge_skew and (has_small_drift or edge_skew > config.max_skew)


def _compare_axis_fits(axes: list[Array], other_axes: list[Array], images: list[Array]) -> tuple[float, float]:
    """Return two fits' offset at the image center, and the first's shortfall from there to the border, in pixels."""
    centers = np.array([[image.shape[1] / 2, len(image) / 2, 1] for image in images])
    differences = np.subtract(axes, other_axes)
    pitch = 1 / other_axes[0][0]
    phase_offset = np.abs(((differences * centers).sum(1) + 0.5) % 1 - 0.5).max()
    return phase_offset * pitch, np.mean(differences[:, 0] * centers[:, 0]) * pitch


def _detect_aperiodic_strips(
    images: list[Array], period: float, rotation_angle: float, is_upright: bool, config: LensGridConfig
) -> tuple[RidgeMaps, float, float]:
    """Return the ridges along which the scene does not repeat at `period`, their pitch, and their comb score."""
    steps = _make_axis_steps(period, rotation_angle)
    strips = map_threads(
        lambda axis: _extract_ridges([compute_periodicity_error(images[axis], steps[axis], config)]), (0, 1)
    )
    if is_upright:
        pitch_range = period + config.min_period_difference_px, period * config.max_period_ratio
    else:
        pitch_range = period / config.max_period_ratio, period - config.min_period_difference_px
    return strips, *estimate_ridge_period(strips, rotation_angle, pitch_range, config)


def _make_axis_steps(period: float, rotation_angle: float) -> Array:
    """Return one period along the grid as a vector x + iy, in the capture and in its transpose."""
    return period * np.exp([1j * rotation_angle, -1j * rotation_angle])


def _compute_grid_skew(axes: list[Array]) -> float:
    """Return the relative difference of the two axes. They are fitted independently, so it estimates their error."""
    return abs(complex(*axes[0][:2]) / complex(*axes[1][:2]).conjugate() - 1)


def _fit_grid_axes(ridges: RidgeMaps, pitch: float, rotation_angle: float, config: LensGridConfig) -> list[Array]:
    return [
        fit_grid_axis(axis_maps, np.exp(1j * sign * rotation_angle) / pitch, config)
        for axis_maps, sign in zip(ridges, (1, -1), strict=True)
    ]


def _compute_edge_maps(image: Array, config: LensGridConfig) -> list[Array]:
    """Return two maps that are symmetric about a vertical seam: of its step edge, and of its dark line."""
    log_image = compute_log_intensity(image, config.seam_log_offset)
    # The logarithm would displace a step edge, so that map uses the linear image.
    step_edges = np.abs(cv2.Sobel(image, cv2.CV_32F, 1, 0, ksize=1))
    log_gradient = np.abs(cv2.Sobel(log_image, cv2.CV_32F, 1, 0, ksize=1))
    dark_lines = cv2.morphologyEx(log_image, cv2.MORPH_BLACKHAT, np.ones((1, 7), np.uint8))
    # Normalizing by the local contrast gives every textured region the same weight.
    return [
        edges / (cv2.blur(contrast, (15, 5)) + 0.5 * float(contrast.mean()) + 1e-12)
        for edges, contrast in ((step_edges, step_edges), (dark_lines, log_gradient))
    ]


def _extract_ridges(edge_maps: list[Array]) -> list[Array]:
    """Apply a horizontal high-pass filter to each map."""
    return [edge_map - cv2.GaussianBlur(edge_map, (0, 1), 2.0) for edge_map in edge_maps]


def _remove_periodic_edges(edge_maps: list[list[Array]], period: float, rotation_angle: float) -> RidgeMaps:
    """Return the ridges of both axes' edge maps, without the edges that recur one period to either side."""

    def subtract_repetitions(edge_map: Array, step: complex) -> Array:
        return np.maximum(edge_map - np.maximum(*shift_both_directions(edge_map, step)), 0)

    return [
        _extract_ridges([subtract_repetitions(edge_map, step) for edge_map in axis_maps])
        for axis_maps, step in zip(edge_maps, _make_axis_steps(period, rotation_angle), strict=True)
    ]


def _refine_axis(image: Array, axis: Array, scene_period: float | None, config: LensGridConfig) -> Array:
    """Refit an axis with the vignetting, which displaces step edges, divided out; or to the vignetting if strong."""
    black_level = min(float(np.percentile(image[::3, ::3], 1)), float(image.mean()) / 2)
    image = image - black_level
    for _ in range(_REFINEMENT_ITERATIONS):
        vignetting = estimate_axis_vignetting(image, axis)
        if scene_period is not None and vignetting.min() < config.strong_vignetting_level:
            return fit_axis_to_vignetting(image, axis, scene_period, config)
        if vignetting.min() < config.dark_gap_level:  # there is no step edge, and the gap itself was fitted
            break
        step_edges = _compute_edge_maps(image / vignetting, config)[:1]
        axis = fit_grid_axis(_extract_ridges(step_edges), complex(*axis[:2]), config)
    return axis
