"""Robust fusion of bicubic ray samples, for the pixels that de-occlusion reconstructs.

For each point, minimizes over the color c

    sum over rays i of  weight_i * rho(|ray_i - c|_1)

where rho is the Geman-McClure loss, by iteratively reweighted least squares from the rays' medoid. The result is
sharper than the bilinear mean of `gather`, and rejects a minority of rays that hit another surface.

References:
    Geman and McClure, "Statistical methods for tomographic image reconstruction", 1987.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array, get_full_scale, get_result_dtype
from seethru._core.jit import jit_inline, jit_kernel
from seethru._core.threads import map_row_bands
from seethru._lightfield.gather import GatherResult
from seethru._lightfield.projection import Projection, project_points

FULL_OCCLUSION = 255
"""The occlusion value of a ray that is never used. A ray with occlusion q has the weight 1 - q / FULL_OCCLUSION."""

_SAMPLES_PER_BAND = 1 << 18
_MAX_RAY_COUNT = 32  # per point
_POINTS_PER_BATCH = 128  # the inner loops vectorize over this many points
_MIN_TOTAL_WEIGHT = 0.05  # in unoccluded rays; a point with less counts as not visible
_IRLS_ITERATIONS = 2
_LOSS_SCALE_FACTOR = 4  # the scale of the loss, in multiples of the rays' typical distance from the estimate
# The workspace has one column per point of a batch. Its rows hold the fused color and deviation (4), the total weight
# (1), the accumulators of `_compute_robust_means`, and one temporary value for each ray.
_ACCUMULATOR_ROW_COUNT = 6
_WORKSPACE_ROW_COUNT = 4 + 1 + _ACCUMULATOR_ROW_COUNT + _MAX_RAY_COUNT


@dataclass(frozen=True, eq=False)
class ColorWeightTable:
    """A lookup table of ray weights by color.

    Attributes:
        weights: (B, B, B) float32 in [0, 1], indexed by red, green and blue bins. Gray values lie on the diagonal.
        black_level: The start of the first bin, where full scale is 1.
        white_level: The end of the last bin.
    """

    weights: Array
    black_level: float = 0.0
    white_level: float = 1.0

    @property
    def bins_per_unit(self) -> np.float32:
        """The reciprocal of a bin's width."""
        return np.float32(len(self.weights) / (self.white_level - self.black_level))

    def compute_bin_indices(self, image: Array) -> Array:
        """Return the (H, W) index in `weights.ravel()` of each pixel of an (H, W, C) float image."""
        bin_count = len(self.weights)
        scaled = (image - np.float32(self.black_level)) * self.bins_per_unit
        bins = scaled.clip(0, bin_count - 1).astype(np.int16)
        return (bins[..., 0] * bin_count + bins[..., bins.shape[2] // 2]) * bin_count + bins[..., -1]


def fuse_rays_robustly(
    views: Array,
    projection: Projection,
    disparity_map: Array,
    target_mask: Array,
    occlusion: Array,
    *,
    view_indices: Array,
    gains: Array,
    color_weights: ColorWeightTable | None = None,
    target_ray_count: float,
    count_all_pixels: bool = True,
) -> GatherResult:
    """Estimate the color of each target point from the rays through it.

    Args:
        views: (M, h, w, 1 or 3) C-contiguous pixels of any supported dtype.
        projection: The mapping from the output frame to the N selected views.
        disparity_map: (H, W) disparity of the surface, in pixels per view step.
        target_mask: (H, W) booleans, true for the pixels to estimate. The others remain zero.
        occlusion: (N, h, w) uint8, from 0 for an unoccluded pixel to `FULL_OCCLUSION`.
        view_indices: (N,) indices of the selected views in `views`.
        gains: (N, C) exposure gain of each selected view.
        color_weights: Lower weights for colors that are more likely the occluder's than the scene's.
        target_ray_count: Sampling stops at this many unoccluded rays. Views are taken in order of distance from the
            reference view, because the nearest ones resemble it most.
        count_all_pixels: Whether to compute the view counts outside `target_mask` too.

    Returns:
        The fused image, the view counts and the ray deviation.
    """
    height, width = projection.shape
    channels = views.shape[3]
    image = np.zeros((height * width, channels), get_result_dtype(views.dtype))
    statistics = np.zeros((3, height * width), np.float32)  # unoccluded count, coverage count, ray deviation
    view_order = np.argsort(np.linalg.norm(projection.parallax, axis=1), kind="stable")
    view_count = len(view_order)
    scales = (gains / get_full_scale(views.dtype)).astype(np.float32)
    table = color_weights or ColorWeightTable(np.ones((1, 1, 1), np.float32))
    requested_pixels = np.flatnonzero(target_mask | count_all_pixels)

    def fuse_band(start: int, stop: int) -> None:
        pixel_indices = requested_pixels[start:stop]
        y, x = np.divmod(pixel_indices, width)
        coordinates = project_points(projection, np.stack([x, y, disparity_map[y, x]], dtype=np.float32))

        # Every array is allocated here, because each allocation in a kernel adds to its compile time.
        capacity = _count_batches(len(pixel_indices)) * _POINTS_PER_BATCH
        ray_coordinates = np.zeros((view_count, capacity, 2), np.float32)
        ray_points = np.empty((view_count, capacity), np.int32)
        ray_weights = np.empty((view_count, capacity), np.float32)
        rays_per_view = np.zeros(view_count, np.int64)
        view_counts = np.zeros((2, len(pixel_indices)), np.float32)
        _select_rays(
            coordinates,
            occlusion,
            view_order,
            np.float32(target_ray_count),
            np.array(target_mask[y, x], bool),
            view_counts,
            np.zeros((2, len(pixel_indices)), np.int32),
            ray_coordinates,
            ray_points,
            ray_weights,
            rays_per_view,
        )
        statistics[0, pixel_indices] = view_counts[0] * (view_counts[0] >= _MIN_TOTAL_WEIGHT)
        statistics[1, pixel_indices] = view_counts[1]

        _fuse_sampled_rays(
            _sample_rays(views, view_indices, ray_coordinates, rays_per_view),
            scales,
            ray_points,
            ray_weights,
            rays_per_view,
            table.weights,
            np.float32(table.black_level),
            table.bins_per_unit,
            pixel_indices,
            image,
            statistics,
            np.zeros((_MAX_RAY_COUNT, 4, _POINTS_PER_BATCH), np.float32),
            np.zeros((_WORKSPACE_ROW_COUNT, _POINTS_PER_BATCH), np.float32),
            np.zeros(_POINTS_PER_BATCH, np.int64),
            np.zeros(view_count, np.int64),
        )

    batches_per_band = max(_SAMPLES_PER_BAND // (_POINTS_PER_BATCH * view_count), 1)
    map_row_bands(fuse_band, len(requested_pixels), _POINTS_PER_BATCH * batches_per_band)
    return GatherResult(image.reshape(height, width, channels), *statistics.reshape(3, height, width))


def _count_batches(point_count: int) -> int:
    return -(-point_count // _POINTS_PER_BATCH)


def _sample_rays(views: Array, view_indices: Array, ray_coordinates: Array, rays_per_view: Array) -> Array:
    """Return (N, capacity, C) float32 bicubic samples. Only the first `rays_per_view[n]` of view n are defined."""
    channels = views.shape[3]
    colors = np.empty((*ray_coordinates.shape[:2], channels), np.float32)
    for n in np.flatnonzero(rays_per_view):
        sampling_map = ray_coordinates[n].reshape(-1, _POINTS_PER_BATCH, 2)[: _count_batches(rays_per_view[n])]
        view = views[view_indices[n]]
        samples = cv2.remap(view, sampling_map, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        colors[n, : sampling_map.size // 2] = samples.reshape(-1, channels)
    return colors


@jit_kernel
def _select_rays(
    coordinates: Array,
    occlusion: Array,
    view_order: Array,
    target_ray_count: np.float32,
    is_target: Array,
    view_counts: Array,
    workspace: Array,
    ray_coordinates: Array,
    ray_points: Array,
    ray_weights: Array,
    rays_per_view: Array,
) -> None:
    """Count each point's unoccluded and covering views, and list the rays to sample from each view.

    For each listed ray, `ray_coordinates`, `ray_points` and `ray_weights` receive its (x, y) in the view, the index of
    its point, and its weight.
    """
    _, height, width = occlusion.shape
    half = np.float32(0.5)
    point_count = len(is_target)
    unoccluded_count, coverage_count = view_counts[0], view_counts[1]
    rays_per_point, nearest_pixels = workspace[0], workspace[1]
    for n in view_order:
        view_occlusion = occlusion[n].reshape(-1)
        us, vs = coordinates[n, 0], coordinates[n, 1]
        ray_count = 0
        for i in range(point_count):
            u, v = us[i] + half, vs[i] + half
            is_inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
            nearest_pixels[i] = np.int32(v) * np.int32(width) + np.int32(u) if is_inside else -1
            coverage_count[i] += np.float32(is_inside)
        for i in range(point_count):
            if nearest_pixels[i] < 0:
                continue
            ray_occlusion = view_occlusion[np.uint32(nearest_pixels[i])]
            weight = np.float32(FULL_OCCLUSION - ray_occlusion) / np.float32(FULL_OCCLUSION)
            if (
                is_target[i]
                and weight > 0
                and unoccluded_count[i] < target_ray_count
                and rays_per_point[i] < _MAX_RAY_COUNT
            ):
                ray_coordinates[n, ray_count, 0], ray_coordinates[n, ray_count, 1] = us[i], vs[i]
                ray_points[n, ray_count] = i
                ray_weights[n, ray_count] = weight
                rays_per_point[i] += 1
                ray_count += 1
            unoccluded_count[i] += weight
        rays_per_view[n] = ray_count


@jit_kernel
def _fuse_sampled_rays(
    colors: Array,
    scales: Array,
    ray_points: Array,
    ray_weights: Array,
    rays_per_view: Array,
    weight_table: Array,
    black_level: np.float32,
    bins_per_unit: np.float32,
    pixel_indices: Array,
    image: Array,
    statistics: Array,
    rays: Array,
    workspace: Array,
    rays_per_point: Array,
    cursors: Array,
) -> None:
    """Regroup the rays by point, one batch of points at a time, and write the results to `image` and `statistics`.

    The last four arguments are zeroed work arrays. `rays[slot, :, point]` is (red, green, blue, weight), and
    `cursors[n]` is the next unread ray of view n.
    """
    channels = colors.shape[2]
    max_bin = np.float32(len(weight_table) - 1)
    fused, total_weights, scratch = workspace[:4], workspace[4], workspace[5:]
    for start in range(0, len(pixel_indices), _POINTS_PER_BATCH):
        for j in range(_POINTS_PER_BATCH):
            for k in range(rays_per_point[j]):
                rays[k, 3, j] = 0
            total_weights[j] = 0
            rays_per_point[j] = 0
        for n in range(len(rays_per_view)):
            while cursors[n] < rays_per_view[n] and ray_points[n, cursors[n]] < start + _POINTS_PER_BATCH:
                ray = np.uint64(cursors[n])
                i = np.uint64(ray_points[n, cursors[n]] - start)
                red = colors[n, ray, 0] * scales[n, 0]
                blue = colors[n, ray, channels - 1] * scales[n, channels - 1]
                green = colors[n, ray, channels // 2] * scales[n, channels // 2]
                slot = np.uint64(rays_per_point[i])
                red_bin = _quantize_channel(red, black_level, bins_per_unit, max_bin)
                green_bin = _quantize_channel(green, black_level, bins_per_unit, max_bin)
                blue_bin = _quantize_channel(blue, black_level, bins_per_unit, max_bin)
                weight = ray_weights[n, ray] * weight_table[red_bin, green_bin, blue_bin]
                rays[slot, 0, i], rays[slot, 1, i], rays[slot, 2, i], rays[slot, 3, i] = red, green, blue, weight
                total_weights[i] += weight
                rays_per_point[i] += 1
                cursors[n] += 1
        slot_count = rays_per_point[0]
        for j in range(_POINTS_PER_BATCH):
            slot_count = max(slot_count, rays_per_point[j])
        _compute_robust_means(rays, slot_count, total_weights, scratch, fused)
        for j in range(min(_POINTS_PER_BATCH, len(pixel_indices) - start)):
            pixel = pixel_indices[start + j]
            if rays_per_point[j] and total_weights[j] < _MIN_TOTAL_WEIGHT:
                statistics[0, pixel] = 0
            elif rays_per_point[j]:
                statistics[2, pixel] = fused[3, j]
                for k in range(channels):
                    image[pixel, k] = fused[k, j]


@jit_inline
def _quantize_channel(
    value: np.float32, black_level: np.float32, bins_per_unit: np.float32, max_bin: np.float32
) -> np.uint32:
    return np.uint32(min(max((value - black_level) * bins_per_unit, np.float32(0)), max_bin))


@jit_inline
def _compute_l1_distance(first: Array, second: Array, i: int) -> np.float32:
    return abs(first[0, i] - second[0, i]) + abs(first[1, i] - second[1, i]) + abs(first[2, i] - second[2, i])


@jit_inline
def _compute_robust_means(rays: Array, slot_count: int, total_weights: Array, scratch: Array, fused: Array) -> None:
    """Write each point's robust mean color to `fused[:3]`, and its rays' mean absolute deviation to `fused[3]`."""
    point_count = rays.shape[2]
    epsilon, one = np.float32(1e-20), np.float32(1)
    # Each pair of names shares a row; the first is no longer needed when the second is written.
    min_costs = distance_sums = scratch[0]
    root_sums = loss_scales = scratch[1]
    weight_sums, color_sums = scratch[2], scratch[3:_ACCUMULATOR_ROW_COUNT]

    # The medoid is the ray with the smallest weighted sum of square-root distances to the others.
    scratch[: slot_count + _ACCUMULATOR_ROW_COUNT].fill(0)
    for j in range(slot_count):
        for k in range(j):
            ray, other_ray = rays[j], rays[k]
            costs, other_costs = scratch[_ACCUMULATOR_ROW_COUNT + j], scratch[_ACCUMULATOR_ROW_COUNT + k]
            for i in range(point_count):
                root = math.sqrt(_compute_l1_distance(ray, other_ray, i))
                costs[i] += other_ray[3, i] * root
                other_costs[i] += ray[3, i] * root
    min_costs.fill(np.inf)
    for j in range(slot_count):
        for i in range(point_count):
            if rays[j, 3, i] > 0 and scratch[_ACCUMULATOR_ROW_COUNT + j, i] < min_costs[i]:
                min_costs[i] = scratch[_ACCUMULATOR_ROW_COUNT + j, i]
                fused[0, i], fused[1, i], fused[2, i] = rays[j, 0, i], rays[j, 1, i], rays[j, 2, i]

    for _ in range(_IRLS_ITERATIONS):
        scratch[:_ACCUMULATOR_ROW_COUNT].fill(0)
        for j in range(slot_count):
            ray, distances = rays[j], scratch[_ACCUMULATOR_ROW_COUNT + j]
            for i in range(point_count):
                distances[i] = _compute_l1_distance(ray, fused, i)
            for i in range(point_count):
                root_sums[i] += ray[3, i] * math.sqrt(math.sqrt(distances[i]))
                distance_sums[i] += ray[3, i] * distances[i]
        for i in range(point_count):
            # The power mean with exponent 1/4 is insensitive to outliers.
            typical_distance = np.square(np.square(root_sums[i] / (total_weights[i] + epsilon)))
            loss_scales[i] = np.float32(_LOSS_SCALE_FACTOR) * typical_distance + np.float32(1e-12)
        for j in range(slot_count):
            ray = rays[j]
            distances = robust_weights = scratch[_ACCUMULATOR_ROW_COUNT + j]
            for i in range(point_count):
                robust_weights[i] = ray[3, i] / np.square(one + np.square(distances[i] / loss_scales[i]))
                weight_sums[i] += robust_weights[i]
            for k in range(3):
                for i in range(point_count):
                    color_sums[k, i] += robust_weights[i] * ray[k, i]
        for k in range(3):
            for i in range(point_count):
                fused[k, i] = color_sums[k, i] / (weight_sums[i] + epsilon)
    for i in range(point_count):
        fused[3, i] = distance_sums[i] / (np.float32(3) * total_weights[i] + epsilon)
