"""The ground under dense occlusion: its plane, and the alignment of the views on it.

The plane minimizes Tukey's biweight of the heights of the focus peaks above it, starting from their lower bound. The
focus score is the sum, over pairs of views, of the product of their band-pass detail.

The alignment maximizes, over each view's rotation and shift, the correlation of its detail with the sum of all other
views. The component of the shifts that is equivalent to a change of depth is removed, so the ground keeps its distance.

References: depth from focus in a synthetic aperture, Vaish et al. (2006); pose error reduction, Kurmi, Schedl and
Bimber (2021).
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.threads import map_threads
from seethru._imgproc.filters import apply_gaussian_blur, interpolate_peak, limit_shape, resize_image, sum_channels
from seethru._imgproc.warping import make_resize_matrix, make_translation_matrix
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.gather import FULL_COVERAGE_THRESHOLD
from seethru._lightfield.view_set import ViewSet

_VIEW_GROUP_COUNT = 10
_MAX_PLANE_COUNT = 300
_PLANE_FIT_ITERATION_COUNT = 12
_ALIGNMENT_ITERATION_COUNT = 3


@dataclass(frozen=True, eq=False)
class GroundPlane:
    """A slanted plane in the reference view's frame.

    Attributes:
        disparity: The disparity at `centroid`.
        centroid: The (x, y) pixel position around which the plane is best observed.
        slope: The change of disparity per pixel in x and in y.
        relief: The disparity by which a point may lie in front of the plane and still belong to the ground.
        support: The fraction of the frame in which the views agree on the plane.
        occluder_disparities: The disparities of the focus peaks in front of the ground.
    """

    disparity: float
    centroid: Array
    slope: Array
    relief: float
    support: float
    occluder_disparities: Array

    def rectify_views(self, view_set: ViewSet) -> ViewSet:
        """Return `view_set` with its planes tilted so that the ground has constant disparity."""
        projection = view_set.projection
        base = projection.base + projection.parallax[..., None] * (*self.slope, -self.slope @ self.centroid)
        return replace(view_set, projection=replace(projection, base=base))

    def undo_rectification(self, view_set: ViewSet) -> ViewSet:
        """Invert `rectify_views`."""
        return replace(self, slope=-self.slope).rectify_views(view_set)


def estimate_ground_plane(view_set: ViewSet, min_disparity: float, max_disparity: float) -> GroundPlane | None:
    """Fit a plane to the farthest points at which the views come into focus.

    Args:
        view_set: The calibrated views.
        min_disparity: The far end of the search range.
        max_disparity: The near end.

    Returns:
        The plane, or None if the views are in focus nowhere.
    """
    config = view_set.config
    shape = limit_shape(view_set.shape, config.coarse_pixel_count)
    max_baseline = np.abs(view_set.baselines[view_set.active_indices]).max()
    parallax_span = (max_disparity - min_disparity) * max_baseline * shape[1] / view_set.shape[1]
    plane_count = int(np.clip(parallax_span, config.max_peak_width, _MAX_PLANE_COUNT))
    trial_disparities = np.linspace(min_disparity, max_disparity, plane_count)
    normalized_scores, raw_scores = _compute_focus_scores(view_set, shape, trial_disparities)
    points, disparities, weights = _find_focus_peaks(normalized_scores, trial_disparities, config)
    if not disparities.size:
        return None
    keep_mask = ~_find_chance_peaks(disparities, weights, config)
    points, disparities, weights = points[keep_mask], disparities[keep_mask], weights[keep_mask]

    relief = config.ground_relief_fraction * max(np.ptp(disparities), abs(disparities.min()))
    relief = max(relief, 3 * (trial_disparities[1] - trial_disparities[0]))
    plane = _fit_lower_bound_plane(points, disparities, relief, config)
    heights = disparities - points @ plane
    support = min(float(np.count_nonzero(heights < relief)) / normalized_scores[0].size, 1)
    occluder_disparities = disparities[heights > relief]

    # High-contrast objects on the ground are what must be sharp, so only their peaks are weighted by height.
    raw_points, raw_disparities, raw_weights = _find_focus_peaks(raw_scores, trial_disparities, config)
    points = np.concatenate([points, raw_points])
    disparities = np.concatenate([disparities, raw_disparities])
    weights = np.concatenate([np.ones_like(weights), raw_weights])
    # Few points, or collinear points, do not determine the slope.
    ridge = np.diag([config.ground_slope_ridge, config.ground_slope_ridge, 0])
    for _ in range(_PLANE_FIT_ITERATION_COUNT):
        residuals = (disparities - points @ plane) / (config.ground_biweight_cutoff * relief)
        weighted_points = points.T * weights * np.maximum(1 - np.square(residuals), 0) ** 2
        plane = np.linalg.solve(weighted_points @ points + ridge, weighted_points @ disparities)
    centroid = weighted_points.sum(1) / weighted_points[2].sum()
    return GroundPlane(
        disparity=float(centroid @ plane),
        centroid=(centroid[:2] + 0.5) * view_set.shape[::-1],
        slope=plane[:2] / view_set.shape[::-1],
        relief=float(relief),
        support=support,
        occluder_disparities=occluder_disparities,
    )


def align_views_on_plane(view_set: ViewSet, disparity: float) -> tuple[ViewSet, float]:
    """Correct each view's rotation and shift so that the views agree on a plane.

    Args:
        view_set: The views.
        disparity: The plane's disparity.

    Returns:
        The aligned views, and their median shift in pixels.
    """
    config, view_indices = view_set.config, view_set.active_indices
    shape = limit_shape(view_set.shape, config.coarse_pixel_count)
    details = _compute_band_pass_views(view_set, shape)[..., 1].copy()
    homographies = view_set.scale_projection(shape).compute_homographies(disparity)[view_indices]
    center = np.subtract(shape[::-1], 1) / 2
    radius = max(round(config.max_pose_shift_fraction * min(shape)), 1)
    angles = np.linspace(-1, 1, 5) * config.max_pose_rotation_degrees
    rotations = [np.vstack([cv2.getRotationMatrix2D(center.tolist(), angle, 1), (0, 0, 1)]) for angle in angles]

    def estimate_correction(index: int, other_sum: Array) -> Array:
        # The signed square emphasizes what many views agree on over the occluders that one neighbor shares.
        template = (other_sum * np.abs(other_sum))[radius:-radius, radius:-radius]
        rotated_views = (_warp_to_plane(details[index], homographies[index] @ rotation) for rotation in rotations)
        scores = np.array([cv2.matchTemplate(view, template, cv2.TM_CCORR) for view in rotated_views])
        rotation_index, y, x = np.unravel_index(scores.argmax(), scores.shape)
        if not (0 < x < 2 * radius and 0 < y < 2 * radius):
            return np.eye(3)
        shift_x = x - radius + interpolate_peak(scores[rotation_index, y, x - 1 : x + 2])
        shift_y = y - radius + interpolate_peak(scores[rotation_index, y - 1 : y + 2, x])
        return rotations[rotation_index] @ make_translation_matrix(float(shift_x), float(shift_y))

    corrections = np.tile(np.eye(3), (len(details), 1, 1))
    warped = np.array([_warp_to_plane(*pair) for pair in zip(details, homographies, strict=True)])
    for _ in range(_ALIGNMENT_ITERATION_COUNT):
        for index in range(len(details)):
            corrections[index] = estimate_correction(index, warped.sum(0) - warped[index])
            warped[index] = _warp_to_plane(details[index], homographies[index] @ corrections[index])

    # Remove the mean shift, and the component of the shifts that is proportional to the baselines.
    shifts = corrections[:, :2] @ (*center, 1) - center
    baselines = view_set.baselines[view_indices] - view_set.baselines[view_indices].mean(0)
    corrections[:, :2, 2] -= shifts.mean(0) + baselines * (shifts * baselines).sum() / np.square(baselines).sum()
    upscale = make_resize_matrix(*np.divide(view_set.shape, shape)[::-1])
    full_size_updates = upscale @ corrections @ np.linalg.inv(upscale) - np.eye(3)
    base = view_set.projection.base.copy()
    base[view_indices] += view_set.projection.compute_homographies(disparity)[view_indices] @ full_size_updates
    median_shift = float(np.median(np.linalg.norm(shifts, axis=1)) * upscale[0, 0])
    return replace(view_set, projection=replace(view_set.projection, base=base)), median_shift


def _compute_band_pass_views(view_set: ViewSet, shape: tuple[int, int]) -> Array:
    """Return the active views' detail as (V, h, w, 2) float32: normalized by local contrast, and globally.

    Local normalization keeps sunlit foliage from dominating dim ground.
    """
    sigma = view_set.config.band_pass_sigma

    def apply_band_pass(view_index: int) -> Array:
        gray = resize_image(sum_channels(view_set.views[view_index]), shape)
        band = apply_gaussian_blur(gray, sigma) - apply_gaussian_blur(gray, 3 * sigma)
        if view_set.valid_mask is None:
            return band
        coverage = cv2.erode(resize_image(view_set.valid_mask[view_index] * np.float32(1), shape), np.ones((9, 9)))
        return band * (coverage > FULL_COVERAGE_THRESHOLD)

    bands = np.array(map_threads(apply_band_pass, view_set.active_indices))
    if len(bands) >= view_set.config.min_views_for_fixed_pattern:
        bands -= np.median(bands, 0) * (bands != 0)
    normalized = [band / np.sqrt(apply_gaussian_blur(band * band, 3) + band.var() / 10 + 1e-20) for band in bands]
    return np.stack([normalized, bands / (bands.std() + np.float32(1e-20))], -1)


def _warp_to_plane(detail: Array, homography: Array) -> Array:
    """Warp a view's detail into the reference frame, with zero outside the view."""
    return cv2.warpPerspective(detail, homography, detail.shape[1::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def _compute_focus_scores(view_set: ViewSet, shape: tuple[int, int], disparities: Array) -> Array:
    """Return (2, planes, h / 8, w / 8) focus scores, for both kinds of detail of `_compute_band_pass_views`."""
    baselines = view_set.baselines[view_set.active_indices]
    details = _compute_band_pass_views(view_set, shape)
    # Adjacent views agree on the occluder at almost any depth, so only pairs from different groups count.
    principal_axis = np.linalg.svd(baselines - baselines.mean(0), full_matrices=False)[2][0]
    groups = np.array_split(np.argsort(baselines @ principal_axis), min(_VIEW_GROUP_COUNT, len(baselines)))
    projection = view_set.scale_projection(shape).select_views(view_set.active_indices)
    pooled_shape = tuple(max(side // 4, 1) for side in shape)

    def compute_plane_score(disparity: float) -> Array:
        homographies = projection.compute_homographies(disparity)
        sums = np.zeros((2, len(groups), *shape, 2), np.float32)  # of the detail, and of the view count
        for group_index, group in enumerate(groups):
            for index in group:
                warped = _warp_to_plane(details[index], homographies[index])
                sums[0, group_index] += warped
                sums[1, group_index] += warped != 0
        products, pair_counts = np.square(sums.sum(1)) - np.square(sums).sum(1)
        scores = resize_image(products / np.sqrt(np.maximum(pair_counts, 1)), pooled_shape)
        return apply_gaussian_blur(scores, view_set.config.focus_pooling_sigma / 4)[::2, ::2]

    return np.moveaxis(np.array(map_threads(compute_plane_score, disparities)), 3, 0)


def _find_focus_peaks(scores: Array, disparities: Array, config: LightFieldConfig) -> tuple[Array, Array, Array]:
    """Return each peak's (x, y, 1), in frame sizes from the center, its disparity and its weight."""
    # An edge parallel to a straight camera path matches at every depth. The top-hat filter removes that ridge.
    profiles = scores.reshape(len(scores), -1)
    profiles = profiles - cv2.morphologyEx(profiles, cv2.MORPH_OPEN, np.ones((config.max_peak_width, 1))).clip(0)
    # Negative scores arise only by chance, so they measure the noise.
    noise = np.sqrt(np.square(profiles.clip(max=0)).sum(0) / np.maximum((profiles < 0).sum(0), 1))
    profiles = profiles / (np.maximum(noise, np.median(noise)) + np.float32(1e-6))
    is_peak = (profiles == cv2.dilate(profiles, np.ones((7, 1)))) & (profiles > config.min_peak_significance)
    preceding_indices, pixel_indices = np.nonzero(is_peak[1:-1])
    heights = np.array([profiles[preceding_indices + offset, pixel_indices] for offset in range(3)], float)
    y, x = ((np.column_stack(np.divmod(pixel_indices, scores.shape[2])) + 0.25) / scores.shape[1:] - 0.5).T
    positions = preceding_indices + 1 + interpolate_peak(heights)
    peak_disparities = np.interp(positions, range(len(disparities)), disparities)
    return np.column_stack([x, y, np.ones_like(x)]), peak_disparities, heights[1] - config.min_peak_significance + 1


def _find_chance_peaks(disparities: Array, weights: Array, config: LightFieldConfig) -> Array:
    """Mark the farthest peaks if they are few, and a much stronger surface lies between them and the occluder."""
    order = np.argsort(disparities)
    min_gap = config.ground_relief_fraction * np.ptp(disparities) / 2
    cluster_indices = np.zeros(len(order), np.intp)
    cluster_indices[order[1:]] = np.cumsum(np.diff(disparities[order]) > min_gap)
    cluster_weights = np.bincount(cluster_indices, weights)
    is_chance = len(cluster_weights) > 2 and cluster_weights[0] < config.max_chance_support * cluster_weights[1]
    return (cluster_indices == 0) & is_chance & (cluster_weights[0] < config.min_ground_support)


def _fit_lower_bound_plane(points: Array, disparities: Array, relief: float, config: LightFieldConfig) -> Array:
    """Return the plane with no point behind it that is nearest at the frame's center, with a penalty on its slope."""
    slopes = np.stack(np.meshgrid(*[np.linspace(-3, 3, 25) * relief] * 2), -1).reshape(-1, 2)
    offsets = (disparities - slopes @ points[:, :2].T).min(1)
    best_index = (offsets - config.ground_slope_penalty * np.square(slopes).sum(1) / relief).argmax()
    return np.array([*slopes[best_index], offsets[best_index]])
