"""Mapping images and labels from the output frame into the views: the reverse direction of `gather`."""

import numpy as np

from seethru._core.arrays import Array, Shape
from seethru._core.jit import jit_kernel
from seethru._core.threads import map_row_bands, map_threads
from seethru._lightfield.projection import Projection

_RAYS_PER_BAND = 1 << 20


def project_plane_to_views(image: Array, shifts: Array, view_shape: Shape) -> Array:
    """Render the views of a plane, for views that differ only by a translation.

    Args:
        image: (H, W, C) texture of the plane. Every view must lie within it.
        shifts: (N, 2) displacement (x, y) of the texture in each view, in pixels.
        view_shape: The height h and width w of a view.

    Returns:
        (N, h, w, C) float32 views, sampled bilinearly.
    """
    channels = image.shape[2]
    padded = np.pad(image.astype(np.float32, copy=False), ((0, 1), (0, 1), (0, 0)), "edge")
    max_origin = np.subtract(image.shape[:2], view_shape)[::-1]
    origins = (-shifts).clip(0, max_origin).astype(np.float64, order="C")
    views = np.empty((len(shifts), *view_shape, channels), np.float32)
    flat_image = padded.reshape(len(padded), -1)
    flat_views = views.reshape(len(views), view_shape[0], -1)

    def sample_views(start: int, stop: int) -> None:
        _sample_shifted_views(flat_image, channels, origins[start:stop], flat_views[start:stop])

    views_per_band = max(1, _RAYS_PER_BAND // (view_shape[0] * view_shape[1]))
    map_row_bands(sample_views, len(views), views_per_band)
    return views


@jit_kernel
def _sample_shifted_views(flat_image: Array, channels: int, origins: Array, flat_views: Array) -> None:
    """Fill (N, h, w * C) views from an (H, W * C) image, given the (x, y) of each view's first pixel."""
    for n in range(len(flat_views)):
        x0, y0 = int(origins[n, 0]), int(origins[n, 1])
        fx, fy = np.float32(origins[n, 0] - x0), np.float32(origins[n, 1] - y0)
        offset = x0 * channels
        for y in range(flat_views.shape[1]):
            top, bottom = flat_image[y0 + y], flat_image[y0 + y + 1]
            row = flat_views[n, y]
            p00, p01 = top[offset:], top[offset + channels :]
            p10, p11 = bottom[offset:], bottom[offset + channels :]
            for i in range(len(row)):
                top_value = p00[i] + fx * (p01[i] - p00[i])
                row[i] = top_value + fy * (p10[i] + fx * (p11[i] - p10[i]) - top_value)


def splat_labels(labels: Array, disparity: Array, projection: Projection, views: Array) -> Array:
    """Forward-warp labels to the nearest pixel of each view, keeping the largest label where several coincide.

    Args:
        labels: (H, W) uint8 in the output frame; zero is skipped. Labels that increase with disparity give each view a
            depth buffer.
        disparity: (H, W) disparity of each labeled point, in pixels per view step.
        projection: The mapping to the views. Their resolution must not be much higher than the output frame's, or the
            splats leave gaps.
        views: (N, h, w) uint8 label images, updated in place.

    Returns:
        `views`.
    """
    labels = np.ascontiguousarray(labels)
    disparity = np.ascontiguousarray(disparity, np.float32)
    matrices = projection.compute_matrices()
    map_threads(lambda n: _splat_into_view(labels, disparity, matrices[n], views[n]), range(len(views)))
    return views


@jit_kernel
def _splat_into_view(labels: Array, disparity: Array, matrix: Array, view: Array) -> None:
    """Splat labels into one view through a (3, 4) matrix that acts on (x, y, 1, disparity)."""
    height, width = view.shape
    half = np.float32(0.5)
    flat_view = view.reshape(-1)
    target_indices = np.empty(labels.shape[1], np.int32)
    ux, uy, u1, ud = matrix[0]
    vx, vy, v1, vd = matrix[1]
    wx, wy, w1, wd = matrix[2]
    for row in range(len(labels)):
        row_labels, row_disparity = labels[row], disparity[row]
        y = np.float32(row)
        # The indices are computed in a separate loop, which vectorizes.
        for column in range(len(row_labels)):
            x, d = np.float32(column), row_disparity[column]
            inverse_w = np.float32(1) / (wx * x + wy * y + w1 + wd * d)
            u = (ux * x + uy * y + u1 + ud * d) * inverse_w + half
            v = (vx * x + vy * y + v1 + vd * d) * inverse_w + half
            is_valid = (inverse_w > 0) & (u >= 0) & (u < width) & (v >= 0) & (v < height) & (row_labels[column] > 0)
            target_indices[column] = np.int32(v) * np.int32(width) + np.int32(u) if is_valid else -1
        for column in range(len(row_labels)):
            if target_indices[column] >= 0:
                index = np.uint32(target_indices[column])
                flat_view[index] = max(flat_view[index], row_labels[column])
