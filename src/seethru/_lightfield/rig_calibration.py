"""Self-calibration of a rig: each view's geometry and gain, and which views to exclude.

Corners of the reference view are tracked into the other views, by minimizing the squared difference of a window over
each corner's displacement. `bundle_adjustment` then corrects the geometry from those tracks.

References: Lucas and Kanade (1981); Shi and Tomasi (1994).
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.threads import map_threads
from seethru._imgproc.filters import limit_shape, resize_image
from seethru._imgproc.warping import make_resize_matrix
from seethru._lightfield.bundle_adjustment import (
    compute_finite_median,
    estimate_corner_disparities,
    run_bundle_adjustment,
)
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.disparity_range import NEIGHBOR_VIEW_COUNT, CoarseDisparity, estimate_coarse_disparity
from seethru._lightfield.projection import Projection
from seethru._lightfield.view_set import ViewSet, compute_inner_ring_radius

_TRACKER_TERMINATION_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03)
_MAX_TRACKING_PIXELS = 1 << 20
_COLOR_SAMPLE_OFFSETS = np.indices((3, 3), np.float32).reshape(2, -1).T * 2 - 2
# The possible axis orders of a grid, by (rows reversed, axes swapped). The sign of both axes is determined later.
_AXIS_TRANSFORMS = {
    (False, False): np.eye(2),
    (True, False): np.diag([1.0, -1.0]),
    (False, True): np.array([[0.0, 1.0], [1.0, 0.0]]),
    (True, True): np.array([[0.0, -1.0], [1.0, 0.0]]),
}
_BRIGHTNESS_SAMPLES_PER_SIDE = 48


@dataclass(frozen=True, eq=False)
class RigCalibration:
    """The result of `calibrate_rig`.

    Attributes:
        view_set: The views with their corrected projection and gains. Excluded views have zero gain.
        coarse_disparity: The coarse disparity from those views.
        rows_reversed: Whether the grid's rows ran opposite to its columns.
        axes_swapped: Whether the grid's first index moved the scene horizontally.
        drift: As in `BundleAdjustment`, in pixels.
        baseline_error: As in `BundleAdjustment`.
        excluded_view_count: The number of tracked views that were too dark, or inconsistent with their positions.
    """

    view_set: ViewSet
    coarse_disparity: CoarseDisparity
    rows_reversed: bool = False
    axes_swapped: bool = False
    drift: float = 0.0
    baseline_error: float = 0.0
    excluded_view_count: int = 0


def calibrate_rig(view_set: ViewSet, *, is_grid: bool) -> RigCalibration:
    """Measure the views' geometry and gains. With too few corners, the input geometry is kept.

    Args:
        view_set: The uncalibrated views.
        is_grid: Whether the views form a grid, whose axes may be swapped or reversed, rather than having poses.

    Returns:
        The calibrated views, and what was corrected.
    """
    calibration = _calibrate_from_tracks(view_set, is_grid)
    # If many outer views were excluded, calibration is repeated with more of the inner views instead.
    radii = np.linalg.norm(view_set.baselines, axis=1)
    active_indices = calibration.view_set.active_indices
    is_inner = radii <= radii[active_indices].max()
    has_unused_inner_views = is_inner.sum() > 2 * len(active_indices) and not is_inner.all()
    if calibration.excluded_view_count > len(active_indices) / 2 and has_unused_inner_views:
        calibration = _calibrate_from_tracks(replace(view_set, gains=view_set.gains * is_inner[:, None]), is_grid)
        return replace(calibration, excluded_view_count=calibration.excluded_view_count + int((~is_inner).sum()))
    return calibration


def _calibrate_from_tracks(input_views: ViewSet, is_grid: bool) -> RigCalibration:
    """Track corners ring by ring from the reference outward, then estimate the gains and adjust the geometry."""
    config = input_views.config
    tracker = _CornerTracker(input_views)
    corners = tracker.corners
    radii = np.linalg.norm(input_views.baselines, axis=1)
    if len(corners) < config.min_track_count:
        keep_mask = np.isin(range(len(radii)), input_views.select_distributed_views(config.max_view_count))
        view_set = replace(input_views, gains=input_views.gains * keep_mask[:, None])
        return RigCalibration(view_set, estimate_coarse_disparity(view_set, 0))

    # The inner ring determines the axis order and the scene's median disparity.
    neighbor_indices = input_views.select_nearest_views(NEIGHBOR_VIEW_COUNT)[1:]
    ring_radius = compute_inner_ring_radius(radii[neighbor_indices])
    tracked_indices = neighbor_indices[radii[neighbor_indices] <= ring_radius]
    displacements, colors = tracker.track_corners(
        input_views.projection, tracked_indices, 0, np.zeros((len(tracked_indices), *corners.shape)), max_level=4
    )
    axis_order, view_set = (False, False), input_views
    if is_grid:
        axis_order = _detect_axis_order(displacements, input_views.baselines[tracked_indices], config)
    if any(axis_order):
        parallax = input_views.projection.parallax.copy()
        parallax[:, :2] = parallax[:, :2] @ _AXIS_TRANSFORMS[axis_order]
        view_set = replace(input_views, projection=replace(input_views.projection, parallax=parallax))
    baselines = _compute_corner_baselines(view_set, tracked_indices, 0, corners)
    plane_disparity = float(compute_finite_median(estimate_corner_disparities(displacements, baselines), 0, 0.0))
    displacements = _transform_displacements_to_plane(
        view_set, tracked_indices, plane_disparity, corners, displacements
    )

    # On a long camera path, most views do not overlap with the reference.
    overlap_radius = max(view_set.shape) / max(abs(plane_disparity), 1e-9)
    candidates = np.union1d(neighbor_indices, view_set.select_distributed_views(config.max_view_count, overlap_radius))
    # Each further ring has twice the radius, and is initialized from the disparities of the rings inside it.
    while (radii[candidates] > ring_radius).any():
        ring_indices = candidates[(radii[candidates] > ring_radius) & (radii[candidates] <= 2 * ring_radius)]
        ring_indices = ring_indices[np.argsort(radii[ring_indices], kind="stable")]
        ring_radius *= 2
        baselines = _compute_corner_baselines(view_set, tracked_indices, plane_disparity, corners)
        disparities = np.nan_to_num(estimate_corner_disparities(displacements, baselines))
        predictions = disparities[:, None] * _compute_corner_baselines(view_set, ring_indices, plane_disparity, corners)
        ring_displacements, ring_colors = tracker.track_corners(
            view_set.projection, ring_indices, plane_disparity, predictions, max_level=1
        )
        tracked_indices = np.r_[tracked_indices, ring_indices]
        displacements = np.r_[displacements, ring_displacements]
        colors = np.r_[colors, ring_colors]

    reference_colors = tracker.sample_colors(input_views.reference_index, corners)
    gains = _estimate_view_gains(input_views, tracked_indices, reference_colors, colors)
    displacements[gains[tracked_indices, 0] == 0] = np.nan
    baselines = _compute_corner_baselines(view_set, tracked_indices, plane_disparity, corners)
    adjustment = run_bundle_adjustment(corners, displacements, baselines, plane_disparity, view_set.shape, config)
    if not is_grid:
        adjustment = adjustment.minimize_correction(baselines.mean(1))
    inlier_gains = gains.copy()
    if inlier_gains[tracked_indices[~adjustment.outlier_mask]].any():
        inlier_gains[tracked_indices[adjustment.outlier_mask]] = 0
    projection = adjustment.apply_to_projection(view_set.projection, tracked_indices, plane_disparity)
    view_set = replace(view_set, projection=projection, gains=inlier_gains)
    coarse_disparity = estimate_coarse_disparity(view_set, plane_disparity)

    # A fence's corners can all lock onto the adjacent mesh cell, so a correction must lower the matching cost.
    view_count = len(tracked_indices) + 1
    if adjustment.drift or any(axis_order):
        uncorrected_views = replace(input_views, gains=gains)
        uncorrected_disparity = estimate_coarse_disparity(uncorrected_views, plane_disparity)
        if coarse_disparity.mean_cost > uncorrected_disparity.mean_cost:
            excluded_view_count = view_count - len(uncorrected_views.active_indices)
            return RigCalibration(uncorrected_views, uncorrected_disparity, excluded_view_count=excluded_view_count)
    return RigCalibration(
        view_set,
        coarse_disparity,
        *axis_order,
        drift=adjustment.drift,
        baseline_error=adjustment.baseline_error,
        excluded_view_count=view_count - len(view_set.active_indices),
    )


def _estimate_view_gains(view_set: ViewSet, view_indices: Array, reference_colors: Array, colors: Array) -> Array:
    """Return (N, C) gains from the corners' (P, C) and (V, P, C) colors; zero for dark and untracked views."""
    config = view_set.config
    ratios = compute_finite_median(reference_colors / np.where(colors != 0, colors, np.nan), 1, 1.0)
    is_black = ~np.nan_to_num(colors).any((1, 2))  # such a view has no ratio
    is_dark = (ratios.mean(1) > 1 / config.min_view_brightness) | (ratios.min(1) <= 0) | is_black
    if (
        is_dark.all()
        or np.abs(ratios[~is_dark] - 1).max() < config.min_gain_difference
        or _have_equal_brightness(view_set, view_indices[~is_dark])
    ):
        ratios = np.ones_like(ratios)
    gains = np.zeros_like(view_set.gains)
    gains[view_set.reference_index] = 1
    gains[view_indices] = ratios * (~is_dark | is_dark.all())[:, None]
    return gains


def _have_equal_brightness(view_set: ViewSet, view_indices: Array) -> bool:
    """Return whether each view's median ratio to the reference, over the entire frame, is close to 1.

    Corners on silhouettes mix two surfaces and so suggest false gains, which tilt the disparity of textureless ones.
    """
    stride = max(min(view_set.shape) // _BRIGHTNESS_SAMPLES_PER_SIDE, 1)
    samples = view_set.views[:, ::stride, ::stride].astype(np.float32)
    reference = samples[view_set.reference_index].reshape(1, -1, samples.shape[3])
    others = samples[view_indices].reshape(len(view_indices), *reference.shape[1:])
    # The mean of the ratios near the median is not quantized as the median of 8-bit values is.
    ratios = others / np.where(reference > 0, reference, np.nan)
    ratios = np.where(np.abs(ratios - compute_finite_median(ratios, 1, 1.0)[:, None]) < 0.1, ratios, np.nan)
    deviations = np.nansum(ratios - 1, 1) / np.maximum(np.isfinite(ratios).sum(1), 1)
    return bool(np.abs(deviations).max() < view_set.config.min_gain_difference)


def _compute_corner_baselines(view_set: ViewSet, view_indices: Array, plane_disparity: float, corners: Array) -> Array:
    """Return each corner's (V, P, 2) displacement per unit of disparity, in views that are warped by a plane."""
    homographies = view_set.projection.compute_homographies(plane_disparity)[view_indices]
    parallax = np.linalg.solve(homographies, view_set.projection.parallax[view_indices, :, None])[:, None, :, 0]
    return parallax[..., :2] - corners * parallax[..., 2:]


def _transform_displacements_to_plane(
    view_set: ViewSet, view_indices: Array, plane_disparity: float, corners: Array, displacements: Array
) -> Array:
    """Convert (V, P, 2) displacements relative to the plane of zero disparity to ones relative to another plane."""
    homographies = view_set.projection.compute_homographies(plane_disparity)[view_indices]
    warps = np.linalg.solve(homographies, view_set.projection.base[view_indices])
    coordinates = (corners + displacements) @ warps[:, :, :2].mT + warps[:, None, :, 2]
    return coordinates[..., :2] / coordinates[..., 2:] - corners


def _detect_axis_order(displacements: Array, baselines: Array, config: LightFieldConfig) -> tuple[bool, bool]:
    """Return the key of `_AXIS_TRANSFORMS` that best explains the motion. The input order wins unless clearly worse."""
    total_energy = np.nansum(displacements**2, (0, 2)) + len(displacements) * config.min_track_error**2

    def score_axis_order(axis_order: tuple[bool, bool]) -> float:
        transformed = baselines @ _AXIS_TRANSFORMS[axis_order]
        explained_energy = np.nansum(displacements * transformed[:, None], (0, 2)) ** 2 / (transformed**2).sum()
        score = float(np.mean((explained_energy / total_energy) ** 4))
        return score if any(axis_order) else 2 * score + config.axis_transform_margin

    return max(_AXIS_TRANSFORMS, key=score_axis_order)


class _CornerTracker:
    """Detects corners in the reference view and tracks them into other views.

    Attributes:
        corners: (P, 2) positions (x, y) in the full-size reference view.
    """

    def __init__(self, view_set: ViewSet) -> None:
        config, reference_index = view_set.config, view_set.reference_index
        self._view_set = view_set
        self._shape = limit_shape(view_set.shape, _MAX_TRACKING_PIXELS)
        self._scale = np.divide(view_set.shape, self._shape)[::-1]
        self._reference_intensity = self._compute_mean_intensity(reference_index)
        self._reference_gray = self._convert_to_gray(reference_index)
        mask = None
        if view_set.valid_mask is not None:
            mask = resize_image(view_set.valid_mask[reference_index].view(np.uint8), self._shape)
            mask = cv2.erode(mask, np.ones((15, 15)))
        spacing = max(np.sqrt(self._reference_gray.size / config.max_corner_count) * config.corner_spacing_ratio, 2)
        corners = cv2.goodFeaturesToTrack(
            self._reference_gray, config.max_corner_count, config.min_corner_quality, spacing, mask=mask, blockSize=5
        )
        self._scaled_corners = np.zeros((0, 2), np.float32) if corners is None else corners.reshape(-1, 2)
        self.corners = (self._scaled_corners + 0.5) * self._scale - 0.5

    def track_corners(
        self, projection: Projection, view_indices: Array, plane_disparity: float, predictions: Array, max_level: int
    ) -> tuple[Array, Array]:
        """Track the corners into V views, each warped by a plane.

        Args:
            projection: The views' geometry.
            view_indices: (V,).
            plane_disparity: The plane to which displacements are relative.
            predictions: (V, P, 2) initial displacements, in pixels.
            max_level: The number of pyramid levels above the base.

        Returns:
            (V, P, 2) displacements in pixels and (V, P, C) colors. Both are NaN where a corner was lost.
        """
        homographies = projection.compute_homographies(plane_disparity)[view_indices]
        tracks = map_threads(
            lambda i: self._track_into_view(view_indices[i], homographies[i], predictions[i], max_level),
            range(len(view_indices)),
        )
        shape = len(view_indices), len(self.corners)
        displacements = np.reshape([displacement for displacement, _ in tracks], (*shape, 2))
        colors = np.reshape([color for _, color in tracks], (*shape, self._view_set.views.shape[3]))
        return displacements, colors

    def sample_colors(self, view_index: int, coordinates: Array) -> Array:
        """Return the (P, C) mean colors of a view around (P, 2) `coordinates` (x, y)."""
        sample_points = np.nan_to_num(coordinates[:, None] + _COLOR_SAMPLE_OFFSETS).round()
        x, y = sample_points.clip(0, np.array(self._view_set.shape[::-1]) - 1).astype(int).T
        return self._view_set.views[view_index, y, x].mean(0)

    def _track_into_view(
        self, view_index: int, homography: Array, prediction: Array, max_level: int
    ) -> tuple[Array, Array]:
        view_set = self._view_set
        gray = self._convert_to_gray(view_index)
        upscale = make_resize_matrix(*self._scale)
        warp = np.linalg.solve(upscale, homography @ upscale)
        if np.allclose(warp[:, :2], np.eye(3, 2)):  # a translation needs no resampling
            offset = warp[:2, 2]
        else:
            offset = np.zeros(2)
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            gray = cv2.warpPerspective(gray, warp, self._shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)
        tracked_corners, status, _ = cv2.calcOpticalFlowPyrLK(
            self._reference_gray,
            gray,
            self._scaled_corners,
            (self._scaled_corners + offset + prediction / self._scale).astype(np.float32),
            winSize=(view_set.config.window_size,) * 2,
            maxLevel=max_level,
            criteria=_TRACKER_TERMINATION_CRITERIA,
            flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
            minEigThreshold=1e-5,
        )
        displacements = (tracked_corners.reshape(-1, 2) - offset - self._scaled_corners) * self._scale
        coordinates = cv2.perspectiveTransform((self.corners + displacements)[None], homography)[0]
        is_inside = ((coordinates >= 0) & (coordinates <= np.array(view_set.shape[::-1]) - 1)).all(1)
        is_valid = (status.ravel() > 0) & is_inside
        if view_set.valid_mask is not None:
            x, y = coordinates[is_valid].round().astype(int).T
            is_valid[is_valid] = view_set.valid_mask[view_index, y, x]
        colors = self.sample_colors(view_index, coordinates)
        return np.where(is_valid[:, None], displacements, np.nan), np.where(is_valid[:, None], colors, np.nan)

    def _compute_mean_intensity(self, view_index: int) -> float:
        sample = self._view_set.views[view_index, ::8, ::8]
        if self._view_set.valid_mask is not None:
            sample = sample[self._view_set.valid_mask[view_index, ::8, ::8]]
        return float(sample.mean()) if sample.any() else 1.0

    def _convert_to_gray(self, view_index: int) -> Array:
        """Return a view as uint8, which the tracker requires, with the reference view's brightness."""
        view = self._view_set.views[view_index]
        view = resize_image(view.astype(np.float32) if view.dtype == np.float64 else view, self._shape)
        gray = cv2.cvtColor(view, cv2.COLOR_RGB2GRAY) if view.shape[2] == 3 else view[..., 0]
        black_level, white_level = self._view_set.intensity_range
        contrast = 255 / (white_level - black_level)
        gain = self._reference_intensity / self._compute_mean_intensity(view_index)
        # Scene content also changes the mean, so only a clear difference in exposure is compensated.
        gain = gain if abs(gain - 1) > 3 * self._view_set.config.min_gain_difference else 1
        return cv2.addWeighted(gray, contrast * gain, gray, 0, -contrast * black_level, dtype=cv2.CV_8U)
