"""Detecting and segmenting an occluder in the reference view.

Maximizes, over the depth cut, the number of detached pixels in front of it minus a fraction of the solid ones. The
background is the smoothest surface that the unoccluded rays allow, and a pixel is detached if it lies in front of that.
The rim of any solid object is detached too, as is a thin part such as a sword in a figure's hand, so the decision is
made per depth rather than per pixel. A floor is neither detached nor solid.

A detached object can also be the subject of the capture, by the rule of `retention`. The cut then lies in front of it.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.cost_kernels import MAX_COST
from seethru._lightfield.occluder_surface import (
    OccluderSurface,
    compute_distance_transform,
    create_square_footprint,
)
from seethru._lightfield.plane_sweep import CROSS_FOOTPRINT
from seethru._lightfield.reference_disparity import ReferenceDisparity, find_disparity_modes
from seethru._lightfield.retention import (
    ObjectEvidence,
    ObjectRole,
    classify_object,
    compute_outline_ratio,
    select_framed_components,
)
from seethru._lightfield.sgm import aggregate_costs_sgm


@dataclass(frozen=True, eq=False)
class BackgroundEstimate:
    """The surface behind all detached objects.

    Attributes:
        cost: (H, W, labels / 2) uint8 costs of every second plane, over the rays that are not certainly occluded.
        labels: (H, W) uint8, the smoothest surface that those costs allow, with thin structures removed.
    """

    cost: Array
    labels: Array


@dataclass(frozen=True)
class DepthCut:
    """The depth that separates the occluder from the scene.

    Attributes:
        label: Pixels with a larger label are candidates for the occluder.
        is_ambiguous: Whether solid objects at those depths count almost as much against the cut.
        retains_foreground: Whether everything detached is a subject, so that nothing is in front of the cut.
    """

    label: float
    is_ambiguous: bool = False
    retains_foreground: bool = False


@dataclass(frozen=True, eq=False)
class OccluderSegmentation:
    """The occluder, as (H, W) maps at the size of the plane sweep.

    Attributes:
        certain_mask: True where no farther plane is plausible.
        probable_mask: True where the occluder's depth matches best. This includes gaps that show a textureless scene.
        possible_mask: True where the occluder's depth is plausible.
        labels: The occluder's labels, valid in `probable_mask`.
        max_scene_label: The nearest label that the scene behind may have.
    """

    certain_mask: Array
    probable_mask: Array
    possible_mask: Array
    labels: Array
    max_scene_label: Array


def estimate_background(reference: ReferenceDisparity) -> BackgroundEstimate:
    """Sweep every second plane again, without the rays that `reference` shows to be certainly occluded."""
    config, sweep = reference.config, reference.plane_sweep
    # `min_label` is dilated by one pixel. Each pixel's label travels with it, packed into the fractional part.
    packed_labels = cv2.dilate(reference.min_label + reference.labels.clip(0, 255) / np.float32(256), CROSS_FOOTPRINT)
    min_label = packed_labels.astype(np.uint8)
    occluding_surface = OccluderSurface(
        occlusion=cv2.subtract(min_label, round(sweep.layer_gap)) // 2,
        disparity=sweep.convert_labels_to_disparity((packed_labels - min_label) * 256),
    )
    cost = sweep.compute_cost_volume(
        sweep.compute_tolerance(cv2.blur(sweep.gradient_magnitude, (9, 9)), config.hidden_tolerance_factor),
        disparities=sweep.disparities[::2],
        depth_buffers=occluding_surface.splat_into_views(sweep.projection, sweep.missing_mask.copy()),
        is_chained=True,
    )

    # All plausible matches get zero cost, so that smoothness decides between a detached object and its background.
    cost_table = np.interp(np.arange(256), [config.plausible_cost_fraction * MAX_COST, MAX_COST], [0, MAX_COST])
    hinge_cost = cv2.LUT(cost.reshape(len(cost), -1), cost_table.astype(np.uint8)).reshape(cost.shape)
    label_count = cost.shape[2]
    confident_indices = np.flatnonzero(reference.confident_mask)
    confident_labels = (reference.labels.ravel()[confident_indices] / 2 + 0.5).astype(np.intp).clip(0, label_count - 1)
    hinge_cost.ravel()[confident_indices * label_count + confident_labels] = 0
    half_labels = aggregate_costs_sgm(
        hinge_cost,
        sweep.reference_image,
        step_penalty=config.background_step_penalty,
        jump_penalty=2 * config.sgm_jump_penalty,
    )
    labels = cv2.medianBlur(2 * half_labels, 5)
    labels = cv2.morphologyEx(labels, cv2.MORPH_OPEN, create_square_footprint(config.window_size))
    return BackgroundEstimate(cost, labels)


def select_depth_cut(reference: ReferenceDisparity, background: BackgroundEstimate) -> DepthCut | None:
    """Select the depth that best separates detached objects from the scene.

    Args:
        reference: The reference view's disparity.
        background: The surface behind it.

    Returns:
        The cut, or None if there is no occluder.
    """
    config, sweep = reference.config, reference.plane_sweep
    labels = np.rint(reference.labels).astype(np.intp).clip(0, sweep.label_count - 1)
    min_separation = np.float32(sweep.convert_parallax_to_labels(config.min_detached_parallax))
    # Near the border, rays meet objects that are outside the reference view.
    border = _compute_parallax_radius(reference)
    interior_mask = np.pad(np.ones(np.subtract(labels.shape, 2 * border), bool), border)
    # An opening along the rows preserves a floor of any slope.
    row_footprint = create_square_footprint(config.max_object_width_fraction * labels.shape[1])[:1]
    ground_labels = cv2.morphologyEx(background.labels, cv2.MORPH_OPEN, row_footprint)
    detached_mask = reference.min_label > _dilate_by_parallax(reference, background.labels) + min_separation
    is_before_background = reference.min_label > background.labels + min_separation
    solid_mask = ~is_before_background & (background.labels > ground_labels + min_separation)

    def compute_histogram(mask: Array) -> Array:
        return np.bincount(labels[mask & interior_mask], minlength=sweep.label_count + 1) / interior_mask.sum()

    detached_histogram, solid_histogram = compute_histogram(detached_mask), compute_histogram(solid_mask)
    cut = _optimize_depth_cut(reference, detached_histogram, solid_histogram)
    if cut is None or (max_subject_label := _find_foreground_object_limit(reference, cut.label)) is None:
        return cut
    subject_histogram = detached_histogram * (np.arange(sweep.label_count + 1) <= max_subject_label)
    nearer_cut = _optimize_depth_cut(
        reference, detached_histogram - subject_histogram, solid_histogram + subject_histogram
    )
    if nearer_cut is None:
        return DepthCut(sweep.label_count, retains_foreground=True)
    return DepthCut(max_subject_label, nearer_cut.is_ambiguous)


def select_cut_before_plane(
    reference: ReferenceDisparity, background: BackgroundEstimate, object_label: float
) -> DepthCut:
    """Select a cut in front of a hidden object, with room for the object's own depth.

    Args:
        reference: The reference view's disparity.
        background: The surface behind it.
        object_label: The label of the object's plane.

    Returns:
        The automatic cut if it is far enough in front of the object, and otherwise one that is.
    """
    min_cut = object_label + reference.plane_sweep.convert_parallax_to_labels(reference.config.min_detached_parallax)
    automatic_cut = select_depth_cut(reference, background)
    if automatic_cut is not None and not automatic_cut.retains_foreground and automatic_cut.label > min_cut:
        return DepthCut(automatic_cut.label)
    return DepthCut(max(min_cut, (3 * object_label + float(reference.min_label.max())) / 4))


def segment_occluder_by_depth(
    reference: ReferenceDisparity, background: BackgroundEstimate, cut_label: float, *, keep_grounded: bool
) -> OccluderSegmentation:
    """Segment what is in front of a cut.

    Args:
        reference: The reference view's disparity.
        background: The surface behind it.
        cut_label: Pixels with a larger label are the occluder.
        keep_grounded: Exclude the ground, and the solid objects that stand on it.

    Returns:
        The occluder's masks and labels.
    """
    layer_gap = np.float32(reference.plane_sweep.layer_gap)
    min_occluder_label = max_scene_label = np.full(reference.labels.shape, cut_label, np.float32)
    if keep_grounded:
        grounded = _find_ground_connected_labels(background.labels, cut_label, float(layer_gap), reference.config)
        min_occluder_label = np.maximum(_dilate_by_parallax(reference, grounded) + layer_gap, min_occluder_label)
        max_scene_label = np.maximum(grounded + layer_gap, max_scene_label)
    probable_mask = reference.labels > min_occluder_label
    scene_labels = np.maximum(min_occluder_label - 2 * layer_gap, np.minimum(background.labels, cut_label - layer_gap))
    excludes_scene = reference.min_label > scene_labels
    if not keep_grounded:
        excludes_scene |= background.labels > cut_label
    # A false match would discard unoccluded rays, so pixels without confidence take the nearest confident label.
    confident_mask = probable_mask & reference.confident_mask
    labels = reference.labels
    if confident_mask.any():
        _, labels = compute_distance_transform(confident_mask, labels)
    return OccluderSegmentation(
        certain_mask=probable_mask & excludes_scene,
        probable_mask=probable_mask,
        possible_mask=probable_mask | (reference.max_label > min_occluder_label),
        labels=labels,
        max_scene_label=max_scene_label,
    )


def segment_occluder_by_mask(reference: ReferenceDisparity, mask: Array) -> OccluderSegmentation:
    """Segment the occluder from a user's mask.

    Args:
        reference: The reference view's disparity.
        mask: Booleans at the size of the input views. The mask may be loosely drawn, but must not be empty.

    Returns:
        The mask, with the labels of the nearest surface inside it.
    """
    mask = cv2.resize(mask.astype(np.float32), reference.labels.shape[::-1], interpolation=cv2.INTER_AREA) > 0
    occluder_label = np.quantile(reference.min_label[mask], 1 - reference.config.min_mask_fill_fraction)
    scene_label = np.median(reference.labels[~mask]) if not mask.all() else 0
    seed_mask = mask & (reference.min_label >= min((occluder_label + scene_label) / 2, occluder_label))
    _, labels = compute_distance_transform(seed_mask, reference.labels)
    return OccluderSegmentation(mask, mask, mask, labels, labels - np.float32(reference.plane_sweep.layer_gap))


def _dilate_by_parallax(reference: ReferenceDisparity, labels: Array) -> Array:
    """Widen each solid object in `labels` by the distance that other views can see behind it."""
    return cv2.dilate(labels, create_square_footprint(2 * _compute_parallax_radius(reference) + 1))


def _compute_parallax_radius(reference: ReferenceDisparity) -> int:
    """Return the distance in pixels that other views can see behind an object's edge."""
    parallax_span = reference.plane_sweep.label_count / reference.plane_sweep.convert_parallax_to_labels(1)
    return round(min(parallax_span, reference.config.max_rim_fraction * min(reference.labels.shape)))


def _optimize_depth_cut(
    reference: ReferenceDisparity, detached_histogram: Array, solid_histogram: Array
) -> DepthCut | None:
    """Maximize the cut's score, given the fractions of the frame that are detached and solid at each label."""
    config = reference.config
    label_count = len(detached_histogram) - 1
    detached_nearer = detached_histogram[::-1].cumsum()[::-1]
    solid_nearer = solid_histogram[::-1].cumsum()[::-1]
    clearance = round(reference.plane_sweep.layer_gap / 2)
    near_labels = np.minimum(np.arange(label_count) + clearance, label_count)
    far_labels = np.maximum(np.arange(label_count) - clearance, 0)
    # Detached pixels within the clearance of a cut count against it.
    solid_penalties = config.solid_pixel_weight * solid_nearer[far_labels]
    scores = 2 * detached_nearer[near_labels] - detached_nearer[far_labels] - solid_penalties
    if scores.max() < config.min_occluder_fraction:
        return None
    # All cuts between the scene and the occluder score alike. Textureless scenes need the larger margin.
    candidates = np.flatnonzero(scores >= config.near_best_cut_ratio * scores.max())
    label = int(candidates[len(candidates) * 2 // 3])
    return DepthCut(label, is_ambiguous=bool(scores[label] < solid_penalties[label] + 4 * config.min_occluder_fraction))


def _find_foreground_object_limit(reference: ReferenceDisparity, cut_label: float) -> float | None:
    """Return the label up to which the objects in front of the cut are subjects; None if the farthest is not one."""
    sweep, labels, confident_mask = reference.plane_sweep, reference.labels, reference.confident_mask
    config = reference.config
    near_disparities = sweep.convert_labels_to_disparity(labels[confident_mask & (labels > cut_label)])
    modes = find_disparity_modes(sweep, near_disparities, labels.size)
    mode_labels = np.array([sweep.label_count, *map(sweep.convert_disparity_to_label, modes)])
    for max_label in (mode_labels[1:] + mode_labels[:-1]) / 2:
        visible_mask = confident_mask & (labels <= max_label)
        if not visible_mask.any():
            continue
        # Behind anything nearer, the closest visible surface is assumed to continue.
        object_mask = compute_distance_transform(visible_mask, labels)[1] > cut_label
        framed_mask = select_framed_components(object_mask, config)
        evidence = ObjectEvidence(
            outline_ratio=compute_outline_ratio(framed_mask),
            is_framed=framed_mask[object_mask & visible_mask].sum()
            > config.min_enclosed_fraction * np.count_nonzero(object_mask & visible_mask),
        )
        if classify_object(evidence, config) is not ObjectRole.OCCLUDER:
            return float(max_label)
    return None


def _find_ground_connected_labels(labels: Array, cut_label: float, layer_gap: float, config: LightFieldConfig) -> Array:
    """Return `labels`, with zero on the components in front of the cut that do not continue smoothly through it."""
    near_mask = labels > cut_label
    component_count, components = cv2.connectedComponents(near_mask.view(np.uint8))
    outline = near_mask & (cv2.erode(labels, None) <= cut_label)
    is_smooth = labels - cv2.erode(labels, create_square_footprint(config.window_size)) <= 2 * layer_gap
    outline_lengths = np.bincount(components[outline], minlength=component_count)
    smooth_lengths = np.bincount(components[outline], is_smooth[outline], component_count)
    # A table's other edges are not smooth, but it still crosses the cut along a line that is wider than any object.
    required_lengths = np.clip(
        config.min_grounded_outline_fraction * outline_lengths,
        config.min_grounded_outline_length * min(labels.shape),
        config.max_object_width_fraction * labels.shape[1],
    )
    return labels * ((smooth_lengths > required_lengths)[components] | ~near_mask)
