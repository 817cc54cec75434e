"""Bundle adjustment: correcting a rig's geometry from tracked corners.

Minimizes, over each corner's disparity d, and each view's affine map A and baseline correction c,

    sum of rho(|displacement - d (baseline + c) - A (x, y, 1)|) + a small ridge penalty on A and c,

with the Geman-McClure loss rho, by alternating weighted least squares. It is linearized about the input geometry.

References: Triggs et al. (2000); the plane-plus-parallax form of Vaish et al. (2004).
"""

from dataclasses import dataclass, replace

import numpy as np

from seethru._core.arrays import Array
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.projection import Projection
from seethru._lightfield.view_set import compute_inner_ring_radius

_ITERATION_COUNT = 10
_INNER_VIEW_COUNT = 16
_RING_VIEW_COUNT = 6
# Each view has (4, 2) parameters: c, then the columns of A. These are the rows of c and of A's translation.
_BASELINE_ROW, _SHIFT_ROW = 0, 3


@dataclass(frozen=True, eq=False)
class BundleAdjustment:
    """The corrections of V views.

    Attributes:
        baseline_corrections: (V, 2), c.
        affine_maps: (V, 2, 3), A, in pixels.
        outlier_mask: (V,) booleans, true for a view that should be excluded.
        drift: The largest median displacement of a view, in pixels, that the input geometry did not explain. Zero if
            the correction should not be applied.
        baseline_error: The median length of c over the inner views, as a fraction of their baselines.
    """

    baseline_corrections: Array
    affine_maps: Array
    outlier_mask: Array
    drift: float = 0.0
    baseline_error: float = 0.0

    def minimize_correction(self, baselines: Array) -> BundleAdjustment:
        """Return the smallest correction with the same residual, for views with (V, 2) `baselines`.

        Scaling all disparities or adding a plane to them changes no image. Poses are noisy but unbiased, so together
        they fix this gauge freedom, and with it every distance.
        """
        inlier_mask = ~self.outlier_mask & self.affine_maps.any((1, 2))
        if not self.drift or inlier_mask.sum() < _RING_VIEW_COUNT / 2:
            return self
        corrected = baselines + self.baseline_corrections
        corrected = corrected * np.square(baselines[inlier_mask]).sum() / (corrected * baselines)[inlier_mask].sum()
        centered = corrected[inlier_mask] - corrected[inlier_mask].mean(0)
        plane = np.einsum("vk,vkj->j", centered, self.affine_maps[inlier_mask]) / (np.square(centered).sum() + 1e-12)
        affine_maps = self.affine_maps - corrected[..., None] * plane
        return replace(self, baseline_corrections=corrected - baselines, affine_maps=affine_maps)

    def apply_to_projection(self, projection: Projection, view_indices: Array, plane_disparity: float) -> Projection:
        """Return `projection` with the V `view_indices` corrected, whose tracks were relative to `plane_disparity`."""
        if not self.drift:
            return projection
        homographies = projection.compute_homographies(plane_disparity)
        parallax = projection.parallax.copy()
        parallax[view_indices] += (homographies[view_indices, :, :2] @ self.baseline_corrections[..., None])[..., 0]
        homographies[view_indices] += homographies[view_indices, :, :2] @ self.affine_maps
        base = Projection(homographies, parallax, projection.shape).compute_homographies(-plane_disparity)
        return Projection(base, parallax, projection.shape)


def run_bundle_adjustment(
    corners: Array,
    displacements: Array,
    baselines: Array,
    plane_disparity: float,
    shape: tuple[int, int],
    config: LightFieldConfig,
) -> BundleAdjustment:
    """Estimate the corrections of V views, ordered from the nearest to the reference, from P tracked corners.

    Args:
        corners: (P, 2) positions (x, y) in the reference view.
        displacements: (V, P, 2) in pixels, relative to the plane; NaN where a corner was lost.
        baselines: (V, P, 2), each corner's displacement per unit of disparity.
        plane_disparity: The plane by which the views were warped for tracking.
        shape: A view's height and width.
        config: The thresholds.

    Returns:
        The corrections. They are zero if the tracks cannot determine them.
    """
    view_count = len(displacements)
    parameters = np.zeros((view_count, 4, 2))
    is_tracked = np.isfinite(displacements[..., 0])
    has_tracks = is_tracked.any(1)
    has_too_few_tracks = is_tracked.sum() < 2 * config.min_track_count * max(int(has_tracks.sum()), 1)
    if has_too_few_tracks or min(shape) < 5 * config.window_size:
        # Few corners, or strongly overlapping windows, would fit a spurious drift.
        return BundleAdjustment(parameters[:, _BASELINE_ROW], parameters[:, 1:].mT, np.zeros(view_count, bool))

    normalization = np.array([[2, 0, -shape[1]], [0, 2, -shape[0]], [0, 0, max(shape)]]) / max(shape)
    coordinates = np.column_stack([corners, np.ones(len(corners))]) @ normalization.T
    mean_baselines = baselines.mean(1)
    baseline_lengths = np.linalg.norm(mean_baselines, axis=1)
    disparities = estimate_corner_disparities(displacements[:_INNER_VIEW_COUNT], baselines[:_INNER_VIEW_COUNT])
    disparities = np.nan_to_num(disparities)
    finite_displacements = np.nan_to_num(displacements)
    # Where the corners are ambiguous, the ridge favors a shift. The inner views set the scale of disparity.
    ridge = np.tile(np.diag([0, 1, 1, 1e-6]), (view_count, 1, 1))
    ridge[:, 0, 0] = 1 / np.maximum(baseline_lengths, 1) ** 4

    def compute_residuals() -> Array:
        return displacements - disparities[:, None] * (baselines + parameters[:, :1]) - coordinates @ parameters[:, 1:]

    def compute_errors() -> Array:
        return np.linalg.norm(compute_residuals(), axis=2)

    def compute_truncated_loss() -> Array:
        return np.fmin(compute_errors(), 1).sum(1, where=is_tracked)

    # Each view is initialized with a shift or, where that fits clearly better, with a rescaled baseline.
    initial_errors = compute_errors()
    shifts = compute_finite_median(compute_residuals(), 1, 0.0)
    absolute_disparities = disparities + plane_disparity
    is_large = np.abs(absolute_disparities) > np.median(np.abs(absolute_disparities)) / 2
    measured_disparities = _project_onto_baselines(displacements, baselines) + plane_disparity
    scales = compute_finite_median(measured_disparities / np.where(is_large, absolute_disparities, np.nan), 1, 1.0)
    parameters[:, _SHIFT_ROW] = shifts
    shift_loss = compute_truncated_loss()
    parameters[:, _BASELINE_ROW] = (scales[:, None] - 1) * mean_baselines
    parameters[:, _SHIFT_ROW] = plane_disparity * parameters[:, _BASELINE_ROW]
    is_rescaled = compute_truncated_loss() < config.max_stretch_residual_ratio * shift_loss
    parameters[~is_rescaled, _BASELINE_ROW] = 0
    parameters[~is_rescaled, _SHIFT_ROW] = shifts[~is_rescaled]

    for _ in range(_ITERATION_COUNT):
        errors = compute_errors()
        global_scale = max(2 * np.quantile(errors[is_tracked], config.inlier_quantile), config.min_track_error)
        error_scales = np.maximum(global_scale, compute_finite_median(errors, 1, 0.0)[:, None] / 2)
        weights = np.nan_to_num(1 / (1 + (errors / error_scales) ** 2) ** 2)
        corrected = baselines + parameters[:, :1]
        moments = np.einsum("vp,vpk,vpk->p", weights, finite_displacements - coordinates @ parameters[:, 1:], corrected)
        disparities = moments / (np.einsum("vp,vpk,vpk->p", weights, corrected, corrected) + 1e-9)
        design = np.column_stack([disparities, coordinates])
        weighted_design = design.T * weights[:, None]
        targets = finite_displacements - disparities[:, None] * baselines
        parameters = np.linalg.solve(weighted_design @ design + ridge, weighted_design @ targets)

    # Baselines and disparities share a scale ambiguity. The nearest views keep their baselines, as in refocusing.
    baseline_lengths = np.maximum(baseline_lengths, 1e-9)
    scales = 1 + (parameters[:, _BASELINE_ROW] * mean_baselines).sum(1) / baseline_lengths**2
    inner_scale = np.clip(np.median(scales[baseline_lengths <= compute_inner_ring_radius(baseline_lengths)]), 0.5, 2)
    corrections = (mean_baselines + parameters[:, _BASELINE_ROW]) / inner_scale - mean_baselines
    outlier_mask = _find_views_outside_aperture(baseline_lengths, scales / inner_scale, has_tracks, config)

    error_before = _compute_finite_quantile(initial_errors, 1, config.inlier_quantile, 0.0)
    error_after = _compute_finite_quantile(compute_errors(), 1, config.inlier_quantile, 0.0)
    inlier_mask = ~outlier_mask & has_tracks
    drift = 0.0
    if inlier_mask.any():
        remaining_error = max(np.median(error_after[inlier_mask]), config.min_track_error)
        if 2 * remaining_error < np.median(error_before[inlier_mask]):
            drift = float(compute_finite_median(initial_errors, 1, 0.0)[inlier_mask].max())
    baseline_errors = np.linalg.norm(corrections, axis=1) / baseline_lengths * (error_after < error_before / 2)
    baseline_error = float(np.median(baseline_errors[:_INNER_VIEW_COUNT]))
    return BundleAdjustment(corrections, parameters[:, 1:].mT @ normalization, outlier_mask, drift, baseline_error)


def estimate_corner_disparities(displacements: Array, baselines: Array) -> Array:
    """Return each corner's median disparity over the views, as (P,), from (V, P, 2) displacements and baselines."""
    return compute_finite_median(_project_onto_baselines(displacements, baselines), 0)


def compute_finite_median(values: Array, axis: int, default: float = np.nan) -> Array:
    """Return the median of the finite `values` along `axis`, or `default` where there are none."""
    return _compute_finite_quantile(values, axis, 0.5, default)


def _project_onto_baselines(displacements: Array, baselines: Array) -> Array:
    """Return the (V, P) least-squares disparity of each displacement."""
    return (displacements * baselines).sum(2) / np.maximum((baselines**2).sum(2), 1e-12)


def _find_views_outside_aperture(
    baseline_lengths: Array, baseline_scales: Array, has_tracks: Array, config: LightFieldConfig
) -> Array:
    """Return (V,) booleans, true beyond a lenslet camera's aperture, where views move less than their baselines."""
    order = np.flatnonzero(has_tracks)[np.argsort(baseline_lengths[has_tracks], kind="stable")]
    for start in range(_RING_VIEW_COUNT, len(order) - _RING_VIEW_COUNT + 1, _RING_VIEW_COUNT // 2):
        ring_indices, outer_indices = order[start : start + _RING_VIEW_COUNT], order[start:]
        scale = max(np.median(baseline_scales[ring_indices]), np.median(baseline_scales[outer_indices]))
        if scale < 1 - config.max_baseline_shortfall:
            return baseline_lengths >= np.median(baseline_lengths[ring_indices])
    return np.zeros(len(baseline_lengths), bool)


def _compute_finite_quantile(values: Array, axis: int, quantile: float, default: float) -> Array:
    """Replaces `np.nanquantile`, which loops in Python and warns where there are no values."""
    sorted_values = np.sort(values, axis)
    counts = np.isfinite(values).sum(axis, keepdims=True)
    position = quantile * (counts - 1).clip(0)
    lower = np.take_along_axis(sorted_values, np.floor(position).astype(int), axis)
    upper = np.take_along_axis(sorted_values, np.ceil(position).astype(int), axis)
    return np.where(counts > 0, (lower + upper) / 2, default).squeeze(axis)
