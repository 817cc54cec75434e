"""Undoing foreground fattening, by moving a disparity map's discontinuities to the edges of the image."""

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.jit import jit_inline, jit_kernel
from seethru._core.threads import map_row_bands
from seethru._imgproc.filters import apply_gaussian_blur
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.plane_sweep import PlaneSweep

_EDGE_SEARCH_RADIUS = 5  # pixels
_MAX_FATTENING = 10  # pixels
_DIRECTIONS = np.array([(0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (1, -1), (-1, 1), (-1, -1)])


def extend_textureless_background(labels: Array, sweep: PlaneSweep) -> Array:
    """Extend a textureless surface up to the edge of the object in front of it.

    Next to the object, such a surface matches the object's depth perfectly, and its own depth in only some views.

    Args:
        labels: (H, W) float32.
        sweep: Defines the labels, and provides the image and its noise level.

    Returns:
        (H, W) float32 labels.
    """
    config = sweep.config
    min_jump = sweep.convert_parallax_to_labels(config.min_discontinuity_parallax) / 4
    footprint = np.ones((2 * _MAX_FATTENING + 1,) * 2, np.uint8)
    candidate_mask = labels > cv2.erode(labels, footprint) + np.float32(min_jump)
    image = apply_gaussian_blur(sweep.reference_image, config.guide_sigma)
    tolerance = (config.textureless_noise_ratio * sweep.noise_level + 1) * image.shape[2]
    extended = labels.copy()
    inputs = labels, image, candidate_mask, min_jump, tolerance
    map_row_bands(lambda start, stop: _extend_background_labels(*inputs, start, stop, extended), len(labels))
    return np.minimum(labels, cv2.medianBlur(extended, 3))


def align_discontinuities_to_edges(
    labels: Array, image: Array, labels_per_pixel: float, config: LightFieldConfig
) -> Array:
    """Undo foreground fattening: give pixels near a discontinuity the farther depth if they have that side's color.

    An image edge moves with its nearer side and matching blurs it, so the pixels just behind it match too near.

    Args:
        labels: (H, W) float32.
        image: (H, W, C) uint8.
        labels_per_pixel: The number of labels per pixel of parallax.
        config: The thresholds.

    Returns:
        (H, W) float32 labels.
    """
    narrow_range = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    wide_range = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((15, 15), np.uint8))
    is_steep = narrow_range > config.min_plane_error * labels_per_pixel + config.min_ramp_ratio * wide_range
    ramp_mask = cv2.dilate(is_steep.view(np.uint8), None)
    min_jump = config.min_discontinuity_parallax * labels_per_pixel / 2
    aligned = labels.copy()
    map_row_bands(
        lambda start, stop: _propagate_background_labels(labels, image, ramp_mask, min_jump, start, stop, aligned),
        len(labels),
    )
    return aligned


@jit_inline
def _compute_color_distance(image: Array, y: int, x: int, v: int, u: int) -> float:
    distance = 0.0
    for k in range(image.shape[2]):
        distance += abs(float(image[v, u, k]) - float(image[y, x, k]))
    return distance


@jit_kernel
def _extend_background_labels(
    labels: Array,
    image: Array,
    candidate_mask: Array,
    min_jump: float,
    tolerance: float,
    start: int,
    stop: int,
    out: Array,
) -> None:
    """Lower each pixel that has a farther surface of its own color on one side, and an image edge on the other."""
    height, width = labels.shape
    for y in range(start, stop):
        for x in range(width):
            if not candidate_mask[y, x]:
                continue
            label = labels[y, x]
            for direction in range(len(_DIRECTIONS)):
                dy, dx = _DIRECTIONS[direction, 0], _DIRECTIONS[direction, 1]
                far_label = label
                for step in range(1, _MAX_FATTENING + 1):
                    v, u = y + step * dy, x + step * dx
                    if not (0 <= v + 3 * dy < height and 0 <= u + 3 * dx < width):
                        break
                    if _compute_color_distance(image, y, x, v, u) > tolerance:
                        break
                    # The surface is reached where the labels level out. A slanted plane falls just as steeply there.
                    drop = label - labels[v, u]
                    if drop > min_jump + step * abs(labels[v, u] - labels[v + 3 * dy, u + 3 * dx]):
                        far_label = labels[v, u]
                        break
                if far_label >= out[y, x]:
                    continue
                for step in range(1, _MAX_FATTENING + 1):
                    v, u = y - step * dy, x - step * dx
                    if not (0 <= v < height and 0 <= u < width) or labels[v, u] < label - min_jump:
                        break
                    if _compute_color_distance(image, y, x, v, u) > 3 * tolerance:
                        out[y, x] = far_label
                        break


@jit_kernel
def _propagate_background_labels(
    labels: Array, image: Array, ramp_mask: Array, min_jump: float, start: int, stop: int, out: Array
) -> None:
    """For each ramp pixel, find the most similar non-ramp pixel on each side, and take the other side's if farther."""
    height, width, channel_count = image.shape
    for y in range(start, stop):
        for x in range(width):
            if not ramp_mask[y, x]:
                continue
            same_side_distance, other_side_distance, other_side_label = np.inf, np.inf, labels[y, x]
            for v in range(max(y - _EDGE_SEARCH_RADIUS, 0), min(y + _EDGE_SEARCH_RADIUS + 1, height)):
                for u in range(max(x - _EDGE_SEARCH_RADIUS, 0), min(x + _EDGE_SEARCH_RADIUS + 1, width)):
                    if ramp_mask[v, u]:
                        continue
                    # The spatial term is at most one level, so it only breaks ties.
                    distance = (abs(v - y) + abs(u - x)) / (2 * _EDGE_SEARCH_RADIUS)
                    for k in range(channel_count):
                        distance += abs(float(image[v, u, k]) - float(image[y, x, k])) / channel_count
                    if abs(labels[v, u] - labels[y, x]) <= min_jump:
                        same_side_distance = min(same_side_distance, distance)
                    elif distance < other_side_distance:
                        other_side_distance, other_side_label = distance, labels[v, u]
            if other_side_distance < same_side_distance < np.inf:
                out[y, x] = min(other_side_label, labels[y, x])
