"""Coarse matching, which determines the disparity range, the noise level and the views of the full plane sweep."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.filters import limit_shape
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.cost_kernels import MAX_COST
from seethru._lightfield.plane_sweep import PlaneSweep, compute_missing_mask, prepare_plane_sweep, resize_label_map
from seethru._lightfield.sgm import aggregate_costs_sgm, refine_subpixel
from seethru._lightfield.view_set import ViewSet

NEIGHBOR_VIEW_COUNT = 9
_SIMD_LABEL_COUNT = 16  # labels per instruction in SGM
_MAX_LABEL_COUNT = 160
# Pixels x planes. At three bytes each, this is 480 MB. Larger views are matched at a reduced size.
_MAX_COST_VOLUME_SIZE = 160 << 20
_QUANTIZATION_NOISE = 0.4  # levels, from 8-bit rounding
_COARSE_NOISE_LEVEL = 2.0  # levels, assumed until the noise is measured


@dataclass(frozen=True, eq=False)
class CoarseDisparity:
    """The disparity from the nearest views, at a reduced size (h, w).

    Attributes:
        disparity: (h, w) float32.
        reliable_mask: (h, w) booleans, true where the match is clearly better than the pixel's mean cost.
        unique_mask: The subset of those pixels that have no similar match nearer to the median disparity.
        disparity_per_pixel: The disparity that displaces those views by one pixel of the reduced size.
        mean_cost: The mean matching cost, from 0 to 1.
    """

    disparity: Array
    reliable_mask: Array
    unique_mask: Array
    disparity_per_pixel: float
    mean_cost: float


def estimate_coarse_disparity(view_set: ViewSet, center_disparity: float) -> CoarseDisparity:
    """Match the nearest views at a reduced size, over the widest permitted range.

    Args:
        view_set: The views.
        center_disparity: The center of the range, in pixels per view step.

    Returns:
        The disparity map and its reliability.
    """
    config = view_set.config
    view_indices = view_set.select_distributed_views(NEIGHBOR_VIEW_COUNT, view_set.inner_ring_radius)
    shape = limit_shape(view_set.shape, config.coarse_pixel_count)
    longer_side = max(view_set.shape)
    max_baseline = np.abs(view_set.baselines[view_indices]).max()
    search_radius = min(config.max_neighbor_disparity * max(longer_side / 1024, 1), longer_side / 3) / max_baseline
    disparity_per_pixel = view_set.shape[1] / shape[1] / max_baseline
    label_count = compute_label_count(2 * search_radius / disparity_per_pixel * config.plane_spacing, config)
    disparities = center_disparity + np.linspace(-search_radius, search_radius, label_count)
    sweep = replace(prepare_plane_sweep(view_set, view_indices, disparities, shape), noise_level=_COARSE_NOISE_LEVEL)
    cost = sweep.compute_cost_volume(
        sweep.compute_tolerance(sweep.gradient_magnitude), half_aperture_weight=2 * config.half_aperture_weight
    )

    # A periodic fence also matches one period away, so the match nearer to the center of the range is favored.
    bias = config.alias_penalty * MAX_COST * np.sqrt(np.abs(np.linspace(-1, 1, label_count)))
    biased_cost = cv2.add(cost.reshape(len(cost), -1), np.tile(bias.astype(np.uint8), (len(cost), shape[1])))
    labels = aggregate_costs_sgm(
        biased_cost.reshape(cost.shape),
        sweep.reference_image,
        step_penalty=config.sgm_step_penalty / 2,
        jump_penalty=config.sgm_jump_penalty / 2,
        edge_contrast=4 * config.sgm_edge_contrast,
    )

    selected_cost = np.take_along_axis(cost, labels[..., None], 2)[..., 0]
    average_cost = cv2.reduce(cost.reshape(-1, label_count), 1, cv2.REDUCE_AVG).reshape(shape)
    reliable_mask = selected_cost < average_cost - np.float32(config.min_coarse_cost_margin * MAX_COST)
    reliable_mask &= compute_missing_mask(view_set, view_set.reference_index, shape) == 0
    return CoarseDisparity(
        disparity=sweep.convert_labels_to_disparity(refine_subpixel(cost, labels, 1)),
        reliable_mask=reliable_mask,
        unique_mask=reliable_mask & _find_unique_matches(cost, labels, selected_cost, config),
        disparity_per_pixel=disparity_per_pixel,
        mean_cost=float(selected_cost.mean()) / MAX_COST,
    )


def configure_plane_sweep(view_set: ViewSet, coarse: CoarseDisparity) -> PlaneSweep:
    """Select the views, planes and image size of the full plane sweep.

    Args:
        view_set: The calibrated views.
        coarse: Their coarse disparity.

    Returns:
        The prepared sweep, with its noise level measured.
    """
    config = view_set.config
    min_span = config.min_parallax_span / np.abs(view_set.baselines[view_set.active_indices]).max()
    low, high = _estimate_disparity_range(coarse, min_span, config)

    # Outer views are excluded if they would need too many planes, or overlap little with the reference view.
    is_parallel = np.allclose(view_set.projection.base[:, :, :2], np.eye(3, 2), atol=config.max_parallel_angle)
    inlier_range = np.quantile(coarse.disparity[::2, ::2], [config.alias_fraction, 1 - config.alias_fraction])
    max_disparity = np.abs(inlier_range).max() if is_parallel else np.ptp(inlier_range) / 2
    max_disparity = max(max_disparity, coarse.disparity_per_pixel)
    radius = min(_MAX_LABEL_COUNT / (high - low), max(view_set.shape) / 2 / max_disparity)
    radius = max(radius, view_set.inner_ring_radius)
    view_indices = view_set.select_distributed_views(config.max_swept_view_count, radius)

    parallax_span = (high - low) * np.abs(view_set.baselines[view_indices]).max()
    shape = limit_shape(view_set.shape, _MAX_COST_VOLUME_SIZE / compute_label_count(parallax_span, config))
    label_count = compute_label_count(parallax_span * shape[1] / view_set.shape[1], config)
    sweep = prepare_plane_sweep(view_set, view_indices, np.linspace(low, high, label_count), shape)
    return replace(sweep, noise_level=_estimate_noise_level(sweep, resize_label_map(coarse.disparity, shape)))


def compute_label_count(parallax_span: float, config: LightFieldConfig) -> int:
    """Return the number of planes, a multiple of 16, for a sweep over `parallax_span` pixels of parallax."""
    vector_count = max(round(parallax_span / config.plane_spacing / _SIMD_LABEL_COUNT), 1)
    return min(_SIMD_LABEL_COUNT * vector_count, _MAX_LABEL_COUNT)


def _find_unique_matches(cost: Array, labels: Array, selected_cost: Array, config: LightFieldConfig) -> Array:
    """Return (H, W) booleans, true where no label between the median and the selected one has a similar cost."""
    median_label, radius = int(np.median(labels)), config.uniqueness_radius
    y, x = np.nonzero(cv2.absdiff(labels, median_label) > radius)
    selected_labels = labels[y, x, None].astype(np.int16)
    all_labels = np.arange(cost.shape[2], dtype=np.int16)
    is_between = all_labels >= np.minimum(median_label, selected_labels + radius + 1)
    is_between &= all_labels <= np.maximum(median_label, selected_labels - radius - 1)
    second_best_cost = np.where(is_between, cost[y, x], np.uint8(MAX_COST)).min(1)
    unique_mask = np.ones(labels.shape, bool)
    unique_mask[y, x] = second_best_cost > selected_cost[y, x] + config.min_coarse_cost_margin / 2 * MAX_COST
    return unique_mask


def _estimate_disparity_range(
    coarse: CoarseDisparity, min_span: float, config: LightFieldConfig
) -> tuple[float, float]:
    """Return the range of the disparities that more than a few pixels have, with a margin; at least `min_span` wide."""
    has_unique_matches = coarse.unique_mask.mean() > config.min_occluder_fraction
    values = np.sort(coarse.disparity[coarse.unique_mask] if has_unique_matches else coarse.disparity.ravel())[::4]
    # False matches are scattered, so a value counts only if enough others lie within half a pixel of it.
    radius = coarse.disparity_per_pixel / 2
    neighbor_counts = np.searchsorted(values, values + radius) - np.searchsorted(values, values - radius)
    min_count = min(max(config.min_occluder_fraction * coarse.disparity.size / 8, 3), int(neighbor_counts.max()))
    low, high = values[neighbor_counts >= min_count][[0, -1]]
    margin = max(
        config.min_range_margin * coarse.disparity_per_pixel,
        config.range_margin_fraction * (high - low),
        (min_span - (high - low)) / 2,
    )
    return float(low - margin), float(high + margin)


def _estimate_noise_level(sweep: PlaneSweep, disparity_map: Array) -> float:
    """Return the RMS difference in levels between the reference and its nearest view, where they match best."""
    nearest_index = 1 + int(np.linalg.norm(sweep.projection.parallax[1:, :2], axis=1).argmin())
    reference = sweep.warp_view_to_reference(0, disparity_map)
    neighbor = sweep.warp_view_to_reference(nearest_index, disparity_map)
    local_errors = cv2.blur((reference - neighbor) ** 2, (5, 5))[::4, ::4]
    local_errors = local_errors[local_errors > 0.01]  # saturated and missing regions show no noise
    noise_level = math.sqrt(np.quantile(local_errors, sweep.config.noise_quantile)) if local_errors.size else 0
    return max(noise_level, _QUANTIZATION_NOISE)
