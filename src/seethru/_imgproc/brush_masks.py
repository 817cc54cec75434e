"""Masks that the user paints with a soft brush. They are uint8, and have a lower resolution than their image."""

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.filters import limit_shape
from seethru._imgproc.perspective import compute_rectifying_homography, rectify_perspective, sort_corners_clockwise

_MAX_MASK_PIXEL_COUNT = 500_000
_FEATHER_FRACTION = 0.5  # the outer part of the brush radius, over which the opacity falls to zero


def create_uniform_mask(frame_shape: tuple[int, ...], *, white: bool) -> Array:
    """Return an (h, w) mask for an image of `frame_shape`, filled with 255 if `white` and otherwise with 0."""
    return np.full(limit_shape(frame_shape, _MAX_MASK_PIXEL_COUNT), 255 * white, np.uint8)


def draw_brush_stroke(mask: Array, points: Array, radius: float, *, white: bool) -> Array:
    """Paint a feathered polyline.

    Args:
        mask: (h, w) uint8. It is not modified.
        points: (N, 2) vertices (x, y), as fractions of the width and the height.
        radius: The brush radius, as a fraction of the width.
        white: Whether to paint 255 rather than 0.

    Returns:
        The (h, w) mask with the stroke.
    """
    size = np.array(mask.shape[::-1])
    vertices = np.rint(points * size - 0.5).astype(np.int32)
    radius_px = max(radius * mask.shape[1], 1.0)
    margin = int(radius_px) + 1  # a stroke outside the image can still overlap it
    canvas_start = np.maximum(vertices.min(0) - margin, -margin)
    canvas_stop = np.minimum(vertices.max(0) + 1, size) + margin
    left, top = np.maximum(canvas_start, 0)
    right, bottom = np.minimum(canvas_stop, size)
    if left >= right or top >= bottom:
        return mask

    canvas = np.ones((canvas_stop - canvas_start)[::-1], np.uint8)
    polyline = np.vstack([vertices[:1], vertices])  # the repeated vertex makes a single point visible
    cv2.polylines(canvas, [polyline - canvas_start.astype(np.int32)], False, 0)
    distance = cv2.distanceTransform(canvas, cv2.DIST_L2, cv2.DIST_MASK_5)
    distance = distance[
        top - canvas_start[1] : bottom - canvas_start[1], left - canvas_start[0] : right - canvas_start[0]
    ]
    opacity = ((1 - distance / radius_px) / _FEATHER_FRACTION).clip(0, 1)
    result = mask.copy()
    result[top:bottom, left:right] = np.rint(mask[top:bottom, left:right] * (1 - opacity) + 255 * white * opacity)
    return result


def rectify_mask(mask: Array, corners: Array, frame_shape: tuple[int, ...]) -> Array:
    """Apply an image's perspective rectification to its mask.

    Args:
        mask: (h, w) uint8.
        corners: (4, 2) corners (x, y) of the quadrilateral, in the image's pixels.
        frame_shape: The image's shape.

    Returns:
        The rectified mask, at about its own resolution.
    """
    mask_corners = (sort_corners_clockwise(corners) + 0.5) * np.divide(mask.shape, frame_shape[:2])[::-1] - 0.5
    homography, shape = compute_rectifying_homography(mask_corners, mask.shape)
    return rectify_perspective(mask, homography, shape, cv2.INTER_LINEAR)
