"""Which rays of a lens array reach a planar object, and which end on a nearer plane.

The object minimizes the sum over rays of weight x |ray - image(the ray's intersection with the plane)|^2: over the
image by a weighted mean, and over the plane's disparity by Gauss-Newton steps.

A point on a nearer plane is solid if the rays through it agree with each other better than with the object. The object
is in turn the mean of the remaining rays, so the two are refined alternately.

Reference: voxel coloring (Seitz and Dyer, 1999), here on a few planes and with a likelihood ratio as its threshold.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._lightfield.lens_array_planes import BinnedViews, PlaneProjector

_MIN_WEIGHT = 1e-20
_MAX_GAUSS_NEWTON_STEPS = 4
_VISIBILITY_ITERATION_COUNT = 4
_MODE_ITERATION_COUNT = 2
_MODE_ERROR_FLOOR = 0.2  # relative to the mean error of a point's rays
# Where there is no other ray, the object takes an occluded ray's color, so that a wrong mask can be corrected later.
_OCCLUDED_RAY_WEIGHT = 1e-9


@dataclass(frozen=True, eq=False)
class RayVisibility:
    """Where each ray ends.

    Attributes:
        visible_mask: (N, h, w) booleans, true for a ray that reaches the object.
        target: The object, estimated from the rays that are certainly unoccluded.
        occluders: The nearer planes that occlude rays, nearest first.
    """

    visible_mask: Array
    target: PlanarObject
    occluders: list[OccluderPlane]


def estimate_ray_visibility(views: BinnedViews, disparity: float, occluder_disparities: list[float]) -> RayVisibility:
    """Classify each ray as reaching the object or as occluded.

    Args:
        views: The rays.
        disparity: The object's plane.
        occluder_disparities: The candidate planes in front of it, in the order in which they claim rays.

    Returns:
        The rays' visibility, the object, and the candidates that do occlude rays.
    """
    config = views.config
    occluders = [OccluderPlane(views, occluder_disparity) for occluder_disparity in occluder_disparities]
    target = PlanarObject(views, disparity, views.valid_weight)
    # A mean that includes the occluder differs from every ray, so that gaps with a textureless scene would be solid.
    for _ in range(_MODE_ITERATION_COUNT if occluders else 0):
        inlier_weight = views.valid_weight / np.square(target.normalized_error + _MODE_ERROR_FLOOR)
        target = PlanarObject(views, disparity, inlier_weight)
    fallback_weight = _OCCLUDED_RAY_WEIGHT * target.weights
    for _ in range(_VISIBILITY_ITERATION_COUNT):
        unoccluded_weight = views.valid_weight
        occlusion_score = np.zeros_like(views.valid_weight)
        for occluder in list(occluders):
            occluder.update_occupancy(unoccluded_weight, target.excess_error)
            if occluder.count_occluded_rays() < config.min_occluder_fraction * unoccluded_weight.size:
                occluders.remove(occluder)
                continue
            np.maximum(occlusion_score, occluder.compute_occlusion_score(target.normalized_error), out=occlusion_score)
            ray_occupancy = occluder.plane.project_to_views(occluder.occupancy[..., None])
            unoccluded_weight = unoccluded_weight * (ray_occupancy < 0.5)
        if not occluders:
            target = PlanarObject(views, disparity, views.valid_weight) if occluder_disparities else target
            return RayVisibility(views.valid_weight[..., 0] > 0, target, occluders)
        weights = unoccluded_weight / (1 + np.square(occlusion_score * occlusion_score))
        target = PlanarObject(views, disparity, weights + fallback_weight)
    # A possibly occluded ray is kept if it agrees with the object, unless only such rays support the object there.
    is_inlier = target.normalized_error < config.max_inlier_deviation**2
    is_inlier &= target.compute_support_weight() > config.min_visible_ray_fraction
    visible_mask = (unoccluded_weight > 0) & ((occlusion_score < 1) | is_inlier)
    return RayVisibility(
        visible_mask[..., 0], target, sorted(occluders, key=lambda occluder: -occluder.plane.disparity)
    )


class PlanarObject:
    """The weighted mean of the rays on the plane at `disparity`.

    Attributes:
        weights: (N, h, w, 1) float32, each ray's weight.
        residual: (N, h, w, C), each ray's difference from the object.
        error: (N, h, w, 1), the mean square of `residual` over the channels.
    """

    def __init__(self, views: BinnedViews, disparity: float, weights: Array) -> None:
        self.views = views
        self.weights = weights
        self.plane = PlaneProjector(views, disparity)
        self._weight_sum = np.maximum(self.plane.sum_rays(weights), _MIN_WEIGHT)
        valid_mask = self._weight_sum[..., 0] > _MIN_WEIGHT
        self._image = inpaint_push_pull(self._compute_weighted_mean(views.values), valid_mask)
        self.residual = views.values - self.plane.project_to_views(self._image)
        self.error = _compute_mean_square(self.residual)

    @cached_property
    def normalized_error(self) -> Array:
        """Each ray's `error`, divided by the mean error at its point of the object."""
        mean_error = self._compute_weighted_mean(self.error) + self.views.quantization_variance
        return self.error / self.plane.project_to_views(mean_error)

    @cached_property
    def excess_error(self) -> Array:
        """Each ray's `error`, minus the error that resampling causes at the object's edges."""
        gradients = np.concatenate(np.gradient(self._image, axis=(0, 1)), 2)
        return np.maximum(self.error - self.plane.project_to_views(_compute_mean_square(gradients)), 0)

    @cached_property
    def refined_disparity(self) -> float:
        """The disparity that minimizes the error with these weights."""
        trial = self
        for _ in range(_MAX_GAUSS_NEWTON_STEPS):
            update = trial._compute_disparity_update()
            disparity = trial.plane.disparity + update
            if abs(update) < self.views.config.convergence_tolerance * self.views.compute_disparity_step(disparity):
                break
            trial = PlanarObject(self.views, disparity, self.weights)
        return disparity

    def compute_support_weight(self) -> Array:
        """Return, for each ray, the typical weight of the rays that determine its point of the object."""
        return self.plane.project_to_views(self._compute_weighted_mean(self.weights))

    def is_in_focus(self) -> bool:
        """Return whether the error has its minimum within a pixel of this plane, and rises clearly on both sides."""
        config, disparity = self.views.config, self.plane.disparity
        step = self.views.compute_disparity_step(disparity)
        if abs(self.refined_disparity - disparity) > step:
            return False
        defocused_errors = [
            PlanarObject(self.views, disparity + sign * config.min_layer_parallax * step, self.weights)._sum_errors()
            for sign in (-1, 1)
        ]
        return bool(config.min_defocus_error_ratio * self._sum_errors() < min(defocused_errors))

    def _sum_errors(self) -> np.floating:
        return (self.error * self.weights).sum()

    def _compute_weighted_mean(self, values: Array) -> Array:
        return self.plane.sum_rays(values * self.weights) / self._weight_sum

    def _compute_disparity_update(self) -> float:
        """Return one Gauss-Newton step. Unlike the position of a focus peak, it has no bias toward integer shifts."""
        plane, gray = self.plane, self._image.mean(2, keepdims=True)
        directions = -self.views.baselines.astype(np.float32)[..., None, None]
        jacobian = (
            plane.project_to_views(np.gradient(gray, axis=1)) * directions[:, :1]
            + plane.project_to_views(np.gradient(gray, axis=0)) * directions[:, 1:]
        )
        # The component that all rays through a point share only translates the image.
        jacobian -= plane.project_to_views(self._compute_weighted_mean(jacobian))
        # Shading that is common to all views would bias the depth toward infinity.
        if len(jacobian) >= self.views.config.min_views_for_fixed_pattern:
            jacobian -= (jacobian * self.weights).sum(0) / np.maximum(self.weights.sum(0), _MIN_WEIGHT)
        # An object on another plane has large errors relative to its blurred gradients, and must not move this one.
        power = cv2.blur(np.square(np.gradient(gray[..., 0])).sum(0), (5, 5))
        error = cv2.blur(self._compute_weighted_mean(self.error)[..., 0], (5, 5))
        focus_weight = np.square(power / (power + error + np.float32(self.views.quantization_variance)))
        weighted_jacobian = jacobian * self.weights * plane.project_to_views(focus_weight[..., None])
        gradient = (weighted_jacobian * self.residual).mean()
        curvature = (weighted_jacobian * jacobian).mean()
        max_step = self.views.compute_disparity_step(plane.disparity)
        return float(np.clip(gradient / (curvature + _MIN_WEIGHT), max(-max_step, -plane.disparity / 2), max_step))


class OccluderPlane:
    """A plane in front of the object.

    Attributes:
        occupancy: (H, W) float32, 1 at the points that occlude rays and otherwise 0.
        incident_weight: (N, h, w, 1), 1 for the rays that reach this plane.
    """

    def __init__(self, views: BinnedViews, disparity: float) -> None:
        self.plane = PlaneProjector(views, disparity)
        self.occupancy = np.zeros(self.plane.projection.shape, np.float32)
        self._views = views
        self.incident_weight = np.zeros(0, np.float32)

    def update_occupancy(self, incident_weight: Array, error: Array) -> None:
        """Update `occupancy`.

        Args:
            incident_weight: (N, h, w, 1), 1 for the rays that no earlier plane occludes.
            error: (N, h, w, 1), each ray's squared error against the object.
        """
        if incident_weight is not self.incident_weight:
            self._update_ray_statistics(incident_weight)
        error_ratio = self._compute_clipped_mean(error / self._ray_variance)
        solid_mask = (error_ratio > self._views.config.min_solid_error_ratio) & np.isfinite(self._variance)
        if solid_mask.any():
            solid_mask |= self._find_textureless_interiors(solid_mask)
        self.occupancy = solid_mask.astype(np.float32)

    def count_occluded_rays(self) -> float:
        """Return the number of rays that end on this plane."""
        return float((self.occupancy * self._ray_count).sum())

    def compute_occlusion_score(self, normalized_error: Array) -> Array:
        """Return each ray's score for partial occlusion, which is likely from 1. Both arrays are (N, h, w, 1).

        Twigs that are too thin to be solid still raise the `normalized_error` of their rays.
        """
        config = self._views.config
        has_enough_rays = self._ray_count >= config.pooled_ray_count / 2
        error_score = self._compute_clipped_mean(normalized_error) * has_enough_rays / config.min_solid_error_ratio
        adjacency_score = 8 * cv2.GaussianBlur(self.occupancy, (3, 3), 0)  # 1 next to a single solid point
        return self.plane.project_to_views(np.maximum(error_score, adjacency_score)[..., None])

    def _update_ray_statistics(self, incident_weight: Array) -> None:
        """Compute the mean and variance of the rays through each point. The variance is infinite for too few rays."""
        self.incident_weight = incident_weight
        values = self._views.values
        count = self.plane.sum_rays(incident_weight)
        mean = self.plane.sum_rays(values * incident_weight) / np.maximum(count, 1e-6)
        self._ray_count, self._gray = count[..., 0], mean.mean(2)
        pooling_area = self._views.config.pooled_ray_count * count.sum() / (np.square(count).sum() + 1e-6)
        self._pooling_sigma = float(np.sqrt(max(pooling_area - 1, 0) / 12))  # that of a box filter of this area
        squared_errors = _compute_mean_square(values - self.plane.project_to_views(mean)) * incident_weight
        sum_of_squares = self._pool_neighbors(self.plane.sum_rays(squared_errors)[..., 0])
        degrees_of_freedom = self._pool_neighbors(np.maximum(self._ray_count - 1, 0))
        self._variance = np.where(
            degrees_of_freedom > 0.5, sum_of_squares / np.maximum(degrees_of_freedom, 0.5), np.inf
        )
        finite_variance = np.minimum(self._variance, 2 * sum_of_squares.max())
        ray_variance = self.plane.project_to_views(finite_variance[..., None]).clip(0)
        self._ray_variance = ray_variance + self._views.quantization_variance

    def _compute_clipped_mean(self, ratios: Array) -> Array:
        """Average over the rays through each point. Clipping keeps one outlier from dominating."""
        clipped = np.minimum(ratios, self._views.config.max_ray_error_ratio)
        sums = self.plane.sum_rays(clipped * self.incident_weight)[..., 0]
        return self._pool_neighbors(sums) / np.maximum(self._pool_neighbors(self._ray_count), 1e-6)

    def _pool_neighbors(self, sums: Array) -> Array:
        return cv2.GaussianBlur(sums, (0, 0), self._pooling_sigma) if self._pooling_sigma else sums

    def _find_textureless_interiors(self, solid_mask: Array) -> Array:
        """Return the regions with a solid rim of their own color, whose rays also match a textureless object."""
        config = self._views.config
        noise_variance = 4 * np.quantile(self._variance[solid_mask], config.noise_quantile)
        noise_variance = noise_variance + self._views.quantization_variance
        textureless_mask = (self._variance < noise_variance) & ~solid_mask
        region_count, regions = cv2.connectedComponents(textureless_mask.astype(np.uint8), connectivity=4)
        rim_mask = ~textureless_mask & np.isfinite(self._variance)
        adjacent_regions = cv2.dilate(regions.astype(np.float32), None).astype(np.intp)[rim_mask]
        interior_mask = cv2.erode(solid_mask.astype(np.uint8), None, iterations=2) > 0
        gradient_power = cv2.blur(np.square(np.gradient(self._gray)).sum(0), (3, 3))
        texture_variance = np.median(gradient_power[interior_mask]) if interior_mask.any() else 0
        squared_difference = np.square(cv2.dilate(self._gray * textureless_mask, None) - self._gray)
        is_similar = solid_mask & (squared_difference < 4 * (noise_variance + 4 * texture_variance))
        similar_lengths = np.bincount(adjacent_regions, is_similar[rim_mask], region_count)
        rim_lengths = np.bincount(adjacent_regions, minlength=region_count)
        is_enclosed = similar_lengths > config.min_enclosed_fraction * rim_lengths
        is_small = np.bincount(regions.ravel(), minlength=region_count) < solid_mask.sum()
        return textureless_mask & (is_enclosed & is_small)[regions]


def _compute_mean_square(values: Array) -> Array:
    """Return the mean of the squares along the last axis, which is kept with length 1."""
    if values.shape[-1] == 1:
        return values * values
    return np.einsum("...c,...c->...", values, values)[..., None] / values.shape[-1]
