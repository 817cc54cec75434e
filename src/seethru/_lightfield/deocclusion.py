"""Recovering the scene behind an occluder: the occluder's matte, then the hidden disparity, then the hidden colors.

The hidden disparity minimizes the plane sweep's cost over the unoccluded rays plus an SGM smoothness penalty. It is
constrained to lie behind the occluder, and close to the reference disparity where the scene is visible. The matte comes
from the difference between the reference view and an initial estimate of the scene.

Reference: synthetic-aperture stereo, Vaish et al. (2006).
"""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from seethru._core.arrays import Array, get_full_scale
from seethru._core.jit import jit_kernel
from seethru._core.threads import map_row_bands
from seethru._imgproc.filters import average_channels, resize_image
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.gather import GatherResult
from seethru._lightfield.occluder_detection import BackgroundEstimate, OccluderSegmentation
from seethru._lightfield.occluder_surface import (
    OccluderSurface,
    build_color_weight_table,
    compute_distance_transform,
    find_textureless_interiors,
)
from seethru._lightfield.plane_sweep import BLOCKED_LABEL, normalize_to_uint8, resize_label_map
from seethru._lightfield.reference_disparity import ReferenceDisparity
from seethru._lightfield.robust_fusion import FULL_OCCLUSION, ColorWeightTable, fuse_rays_robustly
from seethru._lightfield.sgm import aggregate_costs_sgm, refine_subpixel
from seethru._lightfield.view_set import ViewSet

# From this occlusion value, a ray is excluded from matching, and gives its color only if there is no better ray.
_OCCLUDED_RAY_THRESHOLD = 200
# The value for a ray that may meet the occluder. One certainly unoccluded ray outweighs any number of these.
_PROBABLE_OCCLUSION = 240
_NO_LABEL = -9


@dataclass(frozen=True, eq=False)
class OccluderMatte:
    """An occluder at the size of the input views.

    Attributes:
        surface: The occlusion value and the disparity of each pixel.
        replaced_mask: (H, W) booleans, true where the occluder contributes to the reference view.
        opaque_mask: (H, W) booleans, true where it is considered opaque.
        initial_scene: (H, W, C), an initial estimate of the scene behind it.
        color_weights: Ray weights that are low for the occluder's colors.
    """

    surface: OccluderSurface
    replaced_mask: Array
    opaque_mask: Array
    initial_scene: Array
    color_weights: ColorWeightTable


def estimate_occluder_matte(
    reference: ReferenceDisparity, background: BackgroundEstimate, segmentation: OccluderSegmentation, image: Array
) -> OccluderMatte:
    """Reconstruct the scene around a segmented occluder, and grow the occluder over the pixels that differ from it.

    Args:
        reference: The reference view's disparity.
        background: The surface behind it.
        segmentation: The occluder. Its `certain_mask` must not be empty.
        image: The (H, W, C) reference view, as floats.

    Returns:
        The matte at the size of `image`.
    """
    config, sweep, view_set = reference.config, reference.plane_sweep, reference.view_set
    certain_mask = reference.upsample_to_view(segmentation.certain_mask)
    probable_mask = reference.upsample_to_view(segmentation.probable_mask)
    possible_mask = reference.upsample_to_view(segmentation.possible_mask)
    matched_disparity = reference.upsample_to_view(sweep.convert_labels_to_disparity(segmentation.labels))
    distance, nearest_disparity = compute_distance_transform(certain_mask, matched_disparity)
    surface = OccluderSurface(
        occlusion=np.maximum(
            _convert_distance_to_occlusion(distance, 1, FULL_OCCLUSION - 2),
            probable_mask * np.uint8(_PROBABLE_OCCLUSION),
        ),
        disparity=np.where(probable_mask, matched_disparity, nearest_disparity),
        unobserved_occlusion=_PROBABLE_OCCLUSION,
        layer_gap=config.min_layer_parallax / sweep.max_baseline,
        layer_extension_size=config.layer_extension_size,
    )

    target_mask = possible_mask | (distance <= config.max_edge_width)
    color_weights = build_color_weight_table(view_set, image, certain_mask, image, distance > 2)
    scene_disparity = _estimate_initial_disparity(reference, background, segmentation)
    gathered = gather_hidden_colors(
        view_set, surface, scene_disparity, target_mask, color_weights=color_weights, is_preliminary=True
    )
    valid_mask = (gathered.unoccluded_count > 0) | ~target_mask
    scene = inpaint_push_pull(np.where(target_mask[..., None], gathered.image, image), valid_mask)

    # In levels. The lower bound keeps the threshold positive for noise-free images.
    levels_per_unit = np.float32(255 / (color_weights.white_level - color_weights.black_level))
    difference = np.maximum(average_channels(np.abs(scene - image)) * levels_per_unit, 0.5)
    noise_level = _compute_subsampled_median(difference[(distance > 2) & (distance <= config.max_edge_width)])
    min_difference = config.min_difference_ratio * noise_level
    color_weights = build_color_weight_table(view_set, image, distance <= 1, scene, ~certain_mask)
    # A stem one pixel wide is faint and matches poorly, but it has the occluder's color.
    pixel_weights = color_weights.weights.ravel().take(color_weights.compute_bin_indices(image))
    has_occluder_color = (pixel_weights < 0.5) & (difference > min_difference)
    occluder_contrast = _compute_subsampled_median(difference[certain_mask])
    has_high_contrast = probable_mask & (difference > min_difference + occluder_contrast / 4)
    opaque_mask = _select_connected_to_seeds(
        certain_mask | (probable_mask & has_occluder_color), has_high_contrast | (possible_mask & has_occluder_color)
    )
    textureless_mask = reference.upsample_to_view(sweep.gradient_magnitude < config.noise_tolerance * sweep.noise_level)
    opaque_mask |= find_textureless_interiors(opaque_mask, probable_mask & textureless_mask, config)

    distance, disparity = compute_distance_transform(opaque_mask, surface.disparity)
    edge_width = _estimate_edge_width(difference, distance, config)
    occlusion = _convert_distance_to_occlusion(distance, edge_width, _PROBABLE_OCCLUSION)
    surface = replace(surface, occlusion=occlusion, disparity=disparity)
    return OccluderMatte(surface, distance <= edge_width + 0.5, opaque_mask, scene, color_weights)


def estimate_hidden_disparity(
    reference: ReferenceDisparity, occluder: OccluderSurface | None, max_label: Array, guide: Array
) -> Array:
    """Estimate the scene's disparity from the unoccluded rays.

    Args:
        reference: The reference view's disparity.
        occluder: The occluder at the size of the input views; None if pixels are only missing.
        max_label: The nearest permitted label of each pixel of the plane sweep.
        guide: An (H, W, C) initial estimate of the scene in 0..1, whose edges guide SGM.

    Returns:
        (H, W) float32 disparities at the size of the input views.
    """
    config, sweep, view_set = reference.config, reference.plane_sweep, reference.view_set
    depth_buffers = sweep.missing_mask
    visible_mask = (reference.labels < max_label) & reference.confident_mask
    if occluder is not None:
        occluded_mask = resize_label_map(occluder.occlusion, sweep.shape) >= _OCCLUDED_RAY_THRESHOLD
        resized_occluder = replace(
            occluder,
            occlusion=occluded_mask * np.uint8(BLOCKED_LABEL),
            disparity=resize_label_map(occluder.disparity, sweep.shape),
            unobserved_occlusion=BLOCKED_LABEL,
        )
        depth_buffers = resized_occluder.splat_into_views(sweep.projection, depth_buffers.copy())
        visible_mask &= ~occluded_mask

    # The sweep covers the range of the visible scene, with a margin.
    low, high = 0, sweep.label_count
    tail = config.min_occluder_fraction
    if visible_mask.mean() > 10 * tail:
        low, high = np.quantile(reference.labels[visible_mask][::5], [tail, 1 - tail])
    first_label = max(low - sweep.layer_gap, 0)
    last_label = min(high + sweep.layer_gap, max_label.max(), sweep.label_count - 1)
    plane_count = 16 * max(math.ceil((last_label - first_label) / 16), 1)
    plane_labels = np.linspace(first_label, max(last_label, first_label + 1), plane_count)

    scaled_guide = resize_image(guide, sweep.shape) * np.float32(get_full_scale(view_set.views.dtype))
    guide_sweep = replace(sweep, reference_image=normalize_to_uint8(view_set, view_set.reference_index, scaled_guide))
    cost = sweep.compute_cost_volume(
        sweep.compute_tolerance(guide_sweep.gradient_magnitude, config.hidden_tolerance_factor),
        disparities=sweep.convert_labels_to_disparity(plane_labels),
        depth_buffers=depth_buffers,
        is_chained=True,
    )
    return _solve_constrained_disparity(
        reference, cost, plane_labels, visible_mask, max_label, guide_sweep.reference_image
    )


def gather_hidden_colors(
    view_set: ViewSet,
    occluder: OccluderSurface | None,
    disparity_map: Array,
    target_mask: Array,
    *,
    color_weights: ColorWeightTable | None = None,
    is_preliminary: bool = False,
) -> GatherResult:
    """Fuse the unoccluded rays through points of the scene.

    Args:
        view_set: The calibrated views.
        occluder: The occluder; None if pixels are only missing.
        disparity_map: (H, W), the scene's disparity.
        target_mask: (H, W) booleans, the pixels to compute.
        color_weights: Ray weights that are low for the occluder's colors.
        is_preliminary: Use half as many rays, and count them only in `target_mask`.

    Returns:
        The colors and the ray counts.
    """
    view_indices = view_set.active_indices
    projection = view_set.projection.select_views(view_indices)
    occlusion = np.zeros((len(view_indices), *view_set.shape), np.uint8)
    if occluder is not None:
        occluder.splat_into_views(projection, occlusion)
    if view_set.valid_mask is not None:
        # Bicubic sampling has a support of two pixels, so the neighbors of a missing pixel are unusable too.
        for view_index, view_occlusion in zip(view_indices, occlusion, strict=True):
            view_occlusion |= cv2.dilate((~view_set.valid_mask[view_index]).view(np.uint8), None) * FULL_OCCLUSION
    return fuse_rays_robustly(
        view_set.views,
        projection,
        disparity_map,
        target_mask,
        occlusion,
        view_indices=view_indices,
        gains=view_set.gains[view_indices],
        target_ray_count=view_set.config.target_ray_count / (2 if is_preliminary else 1),
        count_all_pixels=not is_preliminary,
        color_weights=color_weights,
    )


def estimate_opacity(matte: OccluderMatte, image: Array, scene: Array) -> Array:
    """Solve image = opacity x occluder + (1 - opacity) x scene for the opacity.

    Args:
        matte: The occluder.
        image: The (H, W, C) reference view.
        scene: The (H, W, C) recovered scene.

    Returns:
        (H, W) float32 in 0..1.
    """
    interior_mask = cv2.erode(matte.opaque_mask.view(np.uint8), None).view(bool)
    # A wire too thin to have an interior provides its color from its full width.
    thin_mask = matte.opaque_mask & ~cv2.dilate(interior_mask.view(np.uint8), None, iterations=2).view(bool)
    source_mask = interior_mask | thin_mask
    _, occluder_color = compute_distance_transform(source_mask, image)
    contrast = occluder_color - scene
    contrast_power = average_channels(contrast * contrast)
    # Where the two colors are similar, this prior pulls the opacity toward the binary mask.
    prior_weight = contrast_power[matte.opaque_mask].mean() / 20 + 1e-12
    moment = average_channels((image - scene) * contrast) + prior_weight * matte.opaque_mask
    opacity = moment / (contrast_power + prior_weight)
    return np.where(source_mask, 1, opacity.clip(0, 1) * matte.replaced_mask).astype(np.float32)


def apply_hampel_filter(image: Array, config: LightFieldConfig) -> Array:
    """Replace the pixels of an (H, W, C) image that deviate unusually far from their 3 x 3 median by that median."""
    median = cv2.medianBlur(image.astype(np.float32), 3).reshape(image.shape)
    deviation = average_channels(np.abs(image - median)).astype(np.float32)
    is_outlier = deviation > config.min_difference_ratio * cv2.medianBlur(deviation, 5)
    return np.where(is_outlier[..., None], median, image)


def _estimate_initial_disparity(
    reference: ReferenceDisparity, background: BackgroundEstimate, segmentation: OccluderSegmentation
) -> Array:
    """Estimate the scene's disparity from the background's cost volume, without another sweep."""
    unoccluded_mask = ~cv2.dilate(segmentation.probable_mask.view(np.uint8), None).view(bool)
    visible_mask = unoccluded_mask & (reference.labels < segmentation.max_scene_label) & reference.confident_mask
    plane_labels = np.arange(0, reference.plane_sweep.label_count, 2)
    constant_guide = np.zeros_like(reference.plane_sweep.reference_image)
    return _solve_constrained_disparity(
        reference, background.cost.copy(), plane_labels, visible_mask, segmentation.max_scene_label, constant_guide
    )


def _solve_constrained_disparity(
    reference: ReferenceDisparity, cost: Array, plane_labels: Array, visible_mask: Array, max_label: Array, guide: Array
) -> Array:
    """Return full-size disparities from a cost volume over the evenly spaced `plane_labels`. Modifies `cost`.

    A pixel in `visible_mask` is penalized for leaving its reference label, and no pixel may exceed `max_label`.
    """
    config = reference.config
    first_label, spacing = np.float32(plane_labels[0]), np.float32(plane_labels[1] - plane_labels[0])
    prior_indices = (reference.labels - first_label) / spacing + np.float32(0.5)
    prior_indices = np.where(visible_mask, prior_indices, np.float32(_NO_LABEL)).astype(np.int16)
    max_indices = ((max_label - first_label) / spacing).clip(0).astype(np.int16)
    tolerance = max(round(1 / spacing), 1)
    map_row_bands(
        lambda start, stop: _apply_label_constraints(cost, prior_indices, max_indices, tolerance, start, stop),
        len(cost),
        128,
    )
    indices = aggregate_costs_sgm(
        cost,
        guide,
        step_penalty=config.sgm_step_penalty * min(float(spacing), 2),
        jump_penalty=2 * config.sgm_jump_penalty,
        edge_contrast=2 * config.sgm_edge_contrast,
    )
    labels = first_label + spacing * refine_subpixel(cost, indices)
    return reference.upsample_to_view(cv2.medianBlur(reference.plane_sweep.convert_labels_to_disparity(labels), 3))


@jit_kernel
def _apply_label_constraints(
    cost: Array, prior_labels: Array, max_labels: Array, tolerance: int, start: int, stop: int
) -> None:
    """Raise costs halfway to the maximum beyond `tolerance` of the prior, and to the maximum above `max_labels`."""
    _, width, label_count = cost.shape
    flat_cost = cost.reshape(-1)
    for y in range(start, stop):
        for x in range(width):
            offset = np.uint64((y * width + x) * label_count)
            prior_label, max_label = prior_labels[y, x], max_labels[y, x]
            radius = np.int16(tolerance if prior_label > _NO_LABEL else 999)
            for i in range(np.uint64(label_count)):
                value, label = np.int16(flat_cost[offset + i]), np.int16(i)
                value = np.int16(value + 255) >> 1 if abs(np.int16(label - prior_label)) > radius else value
                flat_cost[offset + i] = 255 if label > max_label else value


def _convert_distance_to_occlusion(distance: Array, edge_width: int, edge_occlusion: int) -> Array:
    """Return full occlusion at distance zero, `edge_occlusion` up to `edge_width`, and zero one pixel further out."""
    knot_distances = [0, 1, edge_width + 0.5, edge_width + 1.5]
    table = np.interp(np.arange(256) / 16, knot_distances, [FULL_OCCLUSION, edge_occlusion, edge_occlusion, 0])
    return cv2.LUT(cv2.convertScaleAbs(distance, alpha=16), table.astype(np.uint8))


def _select_connected_to_seeds(seed_mask: Array, candidate_mask: Array) -> Array:
    """Return the seeds and the candidates connected to them, bridging gaps of up to two pixels."""
    union_mask = seed_mask | candidate_mask
    component_count, components = cv2.connectedComponents(cv2.dilate(union_mask.view(np.uint8), None))
    return union_mask & (np.bincount(components[seed_mask], minlength=component_count) > 0)[components]


def _estimate_edge_width(difference: Array, distance: Array, config: LightFieldConfig) -> int:
    """Return the width in pixels of the occluder's soft edge, which ends where `difference` stops falling steeply."""
    edge_mask = distance <= config.max_edge_width
    rings, difference = np.rint(distance[edge_mask]), difference[edge_mask]
    profile = np.array(
        [_compute_subsampled_median(difference[rings == ring]) for ring in range(1, config.max_edge_width + 1)]
    )
    is_falling = profile[:-2] > config.soft_edge_decay * profile[2:]
    return max(int(np.append(is_falling, False).argmin()), 1)


def _compute_subsampled_median(values: Array) -> float:
    return float(np.median(values[:: 1 + values.size // 5000])) if values.size else 0.0
