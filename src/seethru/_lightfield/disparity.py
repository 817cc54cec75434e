"""The final disparity map: occlusion-aware matching, subpixel refinement, smoothing and edge alignment.

The smoothing approximately minimizes

    sum over p of w(p) (d(p) - m(p))^2 + sum over neighbors p, q of e(p, q) (d(p) - d(q))^2

for measurements m with weights w and edge weights e. It passes Gaussian messages along rows and then columns, and in
the opposite order. Along a single line this is a Kalman smoother, and exact.
"""

import logging

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.diagnostics import Diagnostic, DiagnosticCode, compute_grade
from seethru._core.jit import jit_kernel
from seethru._core.progress import ProgressCallback
from seethru._core.stage_logging import log_stage
from seethru._core.threads import map_threads
from seethru._imgproc.filters import apply_gaussian_blur
from seethru._lightfield.disparity_refinement import (
    GrayViews,
    compute_slanted_plane_labels,
    measure_subpixel_disparity,
    prepare_gray_views,
    render_depth_buffers,
)
from seethru._lightfield.edge_alignment import align_discontinuities_to_edges, extend_textureless_background
from seethru._lightfield.multi_view_scene import MultiViewScene
from seethru._lightfield.occluder_detection import segment_occluder_by_depth, select_depth_cut
from seethru._lightfield.occluder_surface import compute_distance_transform
from seethru._lightfield.plane_sweep import resize_label_map
from seethru._lightfield.reference_disparity import ReferenceDisparity, assess_surface_opacity, match_reference_view
from seethru._lightfield.sgm import refine_subpixel

_logger = logging.getLogger(__name__)


def estimate_disparity_map(scene: MultiViewScene, progress: ProgressCallback) -> tuple[Array, Array, list[Diagnostic]]:
    """Estimate the reference view's disparity.

    Args:
        scene: The views.
        progress: Called with the stage's name and the completed fraction.

    Returns:
        The (H, W) float32 disparity in pixels per view step, larger for nearer; its (H, W) confidence in 0..1; and the
        diagnostics.
    """
    progress("matching the views", 0)
    config, reference = scene.config, scene.reference_disparity
    sweep = reference.plane_sweep
    progress("matching what each view sees", 0.4)
    with log_stage(_logger, "match unoccluded rays"):
        labels = _match_unoccluded_rays(reference)

    progress("refining", 0.6)
    with log_stage(_logger, "refine disparity"):
        filled_labels = _fill_textureless_gaps(scene, labels)
        max_change = _compute_max_label_change(reference, filled_labels, filled_labels != labels)
        # Noise leaves false discontinuities in textureless regions. They block measurement until one pass removes them.
        views = prepare_gray_views(reference)
        labels = _refine_labels(reference, views.select_first(config.max_swept_view_count), filled_labels, max_change)
        labels = _refine_labels(reference, views, labels, max_change)
        labels_per_pixel = sweep.convert_parallax_to_labels(1)
        labels = extend_textureless_background(labels, sweep)
        labels = align_discontinuities_to_edges(labels, sweep.reference_image, labels_per_pixel, config)

    # Confidence is lowered where the result differs from the first matching.
    min_jump = sweep.convert_parallax_to_labels(config.min_discontinuity_parallax)
    confidence = reference.confidence / (1 + np.square((labels - reference.labels) / np.float32(2 * min_jump)))
    disparity_map = _upsample_disparity(
        sweep.convert_labels_to_disparity(labels), reference.view_set.shape, min_jump * sweep.disparity_step
    )
    return disparity_map, reference.upsample_to_view(confidence), _assess_disparity_map(scene, confidence)


def smooth_weighted_least_squares(values: Array, weights: Array, edge_weights: Array) -> Array:
    """Smooth measurements in inverse proportion to their weights.

    Args:
        values: (H, W) float32 measurements.
        weights: (H, W) float32, positive.
        edge_weights: (2, H, W) float32, between each pixel and its upper neighbor, and its left neighbor.

    Returns:
        (H, W) float32.
    """

    def propagate_along_axes(first_axis: int) -> Array:
        moment, weight = values * weights, weights
        for axis in (first_axis, 1 - first_axis):
            transpose = cv2.transpose if axis else np.ascontiguousarray
            moment, weight = _propagate_messages(transpose(moment), transpose(weight), transpose(edge_weights[axis]))
            moment, weight = transpose(moment), transpose(weight)
        return np.array([moment, weight])

    total_moment, total_weight = np.add(*map_threads(propagate_along_axes, (0, 1)))
    return total_moment / total_weight


def _match_unoccluded_rays(reference: ReferenceDisparity) -> Array:
    """Match again, using for each point only the views that see it according to the first matching."""
    sweep = reference.plane_sweep
    depth_buffers = render_depth_buffers(sweep, reference.labels, sweep.projection, sweep.missing_mask.copy())
    half_aperture_weight = reference.config.half_aperture_weight / 2
    labels = refine_subpixel(
        *match_reference_view(sweep, half_aperture_weight=half_aperture_weight, depth_buffers=depth_buffers)
    )
    # No ray contradicts a plane on which all rays are occluded, so isolated pixels can jump to such a plane.
    has_jumped = np.abs(labels - reference.labels) > sweep.layer_gap
    return np.where(has_jumped, cv2.medianBlur(labels, 3), labels)


def _assess_disparity_map(scene: MultiViewScene, confidence: Array) -> list[Diagnostic]:
    """Return the capture's diagnostics, and at most one about the map itself."""
    config, reference = scene.config, scene.reference_disparity
    diagnostics = scene.collect_diagnostics()
    confident_fraction, threshold = scene.match_statistics.confident_fraction, 2 * config.min_confident_fraction
    # A poor capture already explains why few pixels match.
    if confident_fraction < threshold and compute_grade(diagnostics) != "poor":
        return [*diagnostics, Diagnostic(DiagnosticCode.DISPARITY_MATCHES_FEW, "fair", confident_fraction, threshold)]
    if np.mean(confidence > config.min_confidence) < config.min_confident_fraction / 2:
        return [*diagnostics, Diagnostic(DiagnosticCode.DISPARITY_MOSTLY_INTERPOLATED, "fair")]
    if not diagnostics and select_depth_cut(reference, scene.background) is None:
        return assess_surface_opacity(reference)
    return diagnostics


def _fill_textureless_gaps(scene: MultiViewScene, labels: Array) -> Array:
    """Give the background's labels to the gaps of a fence that show a textureless surface and so match the fence."""
    reference, background = scene.reference_disparity, scene.background
    if (cut := select_depth_cut(reference, background)) is None:
        return labels
    max_scene_label = segment_occluder_by_depth(reference, background, cut.label, keep_grounded=True).max_scene_label
    scene_labels = background.labels
    # Where all gaps are textureless, the background estimate is the fence itself, so the nearest scene label is used.
    if not cut.is_ambiguous and (scene_labels < max_scene_label).any():
        _, scene_labels = compute_distance_transform(scene_labels < max_scene_label, scene_labels)
    is_textureless = (reference.confidence < scene.config.min_confidence) | (reference.min_label == 0)
    matches_occluder = (np.maximum(labels, reference.labels) > max_scene_label) & (labels > scene_labels)
    is_scene_plausible = (scene_labels < max_scene_label) & (reference.min_label <= scene_labels)
    return np.where(matches_occluder & is_scene_plausible & is_textureless, scene_labels, labels)


def _compute_max_label_change(reference: ReferenceDisparity, labels: Array, gap_mask: Array) -> Array:
    """Return by how many labels a slanted plane may move each pixel. Planes are unreliable among wires and leaves."""
    config = reference.config
    large_jump = 2 * config.min_layer_parallax * reference.plane_sweep.convert_parallax_to_labels(1)
    label_range = cv2.morphologyEx(cv2.medianBlur(labels, 3), cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
    jump_mask = (label_range > large_jump) & (cv2.dilate(reference.confidence, None) > config.min_confidence)
    clutter_mask = apply_gaussian_blur(jump_mask.astype(np.float32), config.window_size) > config.max_clutter_fraction
    max_change = np.where(reference.confident_mask, np.float32(large_jump), np.float32(np.inf))
    return np.where(clutter_mask | gap_mask, np.float32(0), max_change)


def _refine_labels(reference: ReferenceDisparity, views: GrayViews, labels: Array, max_change: Array) -> Array:
    """Measure subpixel labels, use a slanted plane where the measurement is weak, and smooth."""
    config, sweep = reference.config, reference.plane_sweep
    labels_per_pixel = np.float32(sweep.convert_parallax_to_labels(1))
    measurement = measure_subpixel_disparity(reference, views, labels)
    plane_labels = compute_slanted_plane_labels(sweep, measurement)
    # A plane overrides texture only if that lies behind the plane, as a specular highlight does.
    is_weak = cv2.blur(measurement.information, (5, 5)) < config.min_information
    uses_plane = is_weak | (plane_labels > labels + labels_per_pixel)
    uses_plane &= np.abs(plane_labels - labels) < max_change
    labels = np.where(uses_plane, plane_labels, labels)

    # The linearization is invalid for errors above one pixel of parallax.
    error = (measurement.labels - labels) / labels_per_pixel
    measurement_weight = measurement.information / (1 + np.square(np.minimum(np.square(error), 100)))
    prior_weight = np.where(uses_plane, np.float32(config.min_information), np.float32(config.min_information / 100))
    weights = measurement_weight + prior_weight
    values = labels + labels_per_pixel * error.clip(-1, 1) * measurement_weight / weights

    def compute_edge_weights(axis: int) -> Array:
        scale = np.float32(3 / (config.min_discontinuity_parallax * labels_per_pixel))
        step = cv2.absdiff(labels, np.roll(labels, 1, axis)) * scale
        fourth_power = np.square(np.square(np.minimum(step, 100)))  # the bound prevents overflow
        return np.float32(config.smoothness_weight) / np.square(1 + np.square(fourth_power))

    return smooth_weighted_least_squares(values, weights, np.array([compute_edge_weights(0), compute_edge_weights(1)]))


def _upsample_disparity(disparity_map: Array, shape: tuple[int, int], min_jump: float) -> Array:
    """Resize to `shape`: bilinearly within a surface, and by nearest neighbor at discontinuities."""
    if disparity_map.shape == shape:
        return disparity_map
    nearest, bilinear = resize_label_map(disparity_map, shape), cv2.resize(disparity_map, shape[::-1])
    return np.where(np.abs(bilinear - nearest) < min_jump / 2, bilinear, nearest)


@jit_kernel
def _propagate_messages(moment: Array, weight: Array, edge_weights: Array) -> tuple[Array, Array]:
    """Return each pixel's moment and weight plus the messages from above and below in its column."""
    height, width = moment.shape
    total_moment, total_weight = moment.copy(), weight.copy()
    for direction in (1, -1):
        message_moment, message_weight = np.zeros(width, np.float32), np.zeros(width, np.float32)
        for step in range(1, height):
            y = step if direction > 0 else height - 1 - step
            edge_row = edge_weights[max(y, y - direction)]
            previous_moment, previous_weight = moment[y - direction], weight[y - direction]
            moment_row, weight_row = total_moment[y], total_weight[y]
            for x in range(width):
                gain = edge_row[x] / (edge_row[x] + message_weight[x] + previous_weight[x])
                message_moment[x], message_weight[x] = (
                    gain * (message_moment[x] + previous_moment[x]),
                    gain * (message_weight[x] + previous_weight[x]),
                )
            for x in range(width):
                moment_row[x] += message_moment[x]
                weight_row[x] += message_weight[x]
    return total_moment, total_weight
