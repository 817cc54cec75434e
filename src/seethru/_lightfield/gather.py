"""Synthetic-aperture integration: the weighted mean of the rays through each point of a plane.

Views are sampled bilinearly. A view covers a point that lies within half a pixel of its outermost pixel centers.
There is one kernel for each class of homography: translations, axis-aligned scalings, and the general case, which
also applies occlusion masks.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from seethru._core.arrays import Array, Shape, get_full_scale, get_result_dtype
from seethru._core.jit import jit_inline, jit_kernel
from seethru._core.threads import map_row_bands
from seethru._lightfield.projection import Projection

FULL_COVERAGE_THRESHOLD = 0.999
"""A resampled binary mask that exceeds this value was interpolated from true pixels only, up to rounding."""

_MIN_UNOCCLUDED_FRACTION = 0.05  # of a bilinear sample's weight; a sample with less is skipped


@dataclass(frozen=True, eq=False)
class GatherResult:
    """The integrated rays, in the output frame.

    Attributes:
        image: (H, W, C) floats in [0, 1]; zero where `unoccluded_count` is zero.
        unoccluded_count: (H, W) weighted number of views with an unoccluded ray through each pixel.
        coverage_count: (H, W) weighted number of views whose frame contains each pixel.
        ray_deviation: (H, W) mean absolute deviation of the unoccluded rays from `image`, or None if not computed.
    """

    image: Array
    unoccluded_count: Array
    coverage_count: Array
    ray_deviation: Array | None = None

    @property
    def visibility(self) -> Array:
        """(H, W) fraction of the covering views that are unoccluded; zero where no view covers the pixel."""
        return np.minimum(self.unoccluded_count / np.maximum(self.coverage_count, 1e-12), 1)


def gather_rays(
    views: Array,
    projection: Projection,
    disparity: float,
    *,
    unoccluded_mask: Array | None = None,
    weights: Array | None = None,
) -> GatherResult:
    """Average the views over one plane.

    Args:
        views: (N, h, w, 1 or 3) C-contiguous pixels of any supported dtype.
        projection: The mapping from the output frame to the views.
        disparity: The plane's disparity, in pixels per view step.
        unoccluded_mask: (N, h, w), true or 1 where a ray may be used. Other pixels contribute to no sample.
        weights: (N,) weight of each view. By default the views are weighted equally.

    Returns:
        The mean image and the view counts, with the shape `projection.shape`.
    """
    shape = projection.shape
    weights = np.ones(len(views), np.float32) if weights is None else np.ascontiguousarray(weights, np.float32)
    image = np.zeros((*shape, views.shape[3]), get_result_dtype(views.dtype))
    weight_sum = np.zeros(shape, np.float32)
    homographies = np.ascontiguousarray(projection.compute_homographies(disparity), np.float64)
    is_axis_aligned = not homographies[:, (0, 1, 2, 2), (1, 0, 0, 1)].any() and (homographies[:, 2, 2] == 1).all()

    counts = weight_sum, weight_sum
    if unoccluded_mask is not None or not is_axis_aligned:
        if unoccluded_mask is None:
            masks = np.zeros((0, 0, 0), np.uint8)  # None would be another type, and compile the kernel again
        else:
            masks = np.ascontiguousarray(unoccluded_mask).view(np.uint8)
        counts = np.zeros_like(weight_sum), np.zeros_like(weight_sum)
        bounds = _compute_view_bounds(homographies, shape, views.shape[1:3])
        accumulate = partial(_accumulate_projected_views, views, masks, homographies, weights, bounds, *counts)
    elif (homographies[:, (0, 1), (0, 1)] == 1).all():
        accumulate = partial(accumulate_shifted_views, views, np.ascontiguousarray(homographies[:, :2, 2]), weights)
    else:
        bounds = _compute_view_bounds(homographies, shape, views.shape[1:3])
        accumulate = partial(_accumulate_scaled_views, views, homographies, weights, bounds)
    scale = 1 / get_full_scale(views.dtype)

    def gather_band(start: int, stop: int) -> None:
        accumulate(start, stop, image, weight_sum)
        _normalize_rows(image, weight_sum, scale, start, stop)

    map_row_bands(gather_band, shape[0])
    return GatherResult(image, *counts)


def _compute_view_bounds(homographies: Array, shape: Shape, view_shape: tuple[int, ...]) -> Array:
    """Return (N, 4) bounds (left, right, top, bottom) of each view in the output frame. A lens covers little of it."""
    height, width = shape
    bounds = np.tile(np.array([0, width, 0, height], np.int64), (len(homographies), 1))
    corners = np.array([[-1, view_shape[1], -1, view_shape[1]], [-1, -1, view_shape[0], view_shape[0]], [1, 1, 1, 1]])
    is_bounded = np.linalg.det(homographies) != 0
    output_corners = np.linalg.solve(np.where(is_bounded[:, None, None], homographies, np.eye(3)), corners)
    # A tilted view that contains the plane's horizon is unbounded.
    is_bounded &= (output_corners[:, 2] > 0).all(1)
    output_corners = output_corners[is_bounded, :2] / output_corners[is_bounded, 2:]
    bounds[is_bounded, ::2] = np.floor(output_corners.min(2)).clip(0, (width, height))
    bounds[is_bounded, 1::2] = np.ceil(output_corners.max(2) + 1).clip(0, (width, height))
    return bounds


@jit_kernel
def accumulate_shifted_views(
    views: Array, shifts: Array, weights: Array, start: int, stop: int, value_sum: Array, weight_sum: Array
) -> None:
    """Add translated views to a band of output rows.

    Args:
        views: (N, h, w, C) C-contiguous pixels.
        shifts: (N, 2) offsets in pixels. Output pixel (x, y) samples view n at (x, y) + shifts[n].
        weights: (N,) float32 weight of each view.
        start: The first output row.
        stop: The row after the last one.
        value_sum: (H, W, C) weighted sum of samples, updated in place.
        weight_sum: (H, W) sum of weights, updated in place.
    """
    view_count, height, width, channels = views.shape
    flat_views = views.reshape(view_count, height, -1)
    flat_sum = value_sum.reshape(len(value_sum), -1)
    for n in range(view_count):
        dx, dy = shifts[n, 0], shifts[n, 1]
        left = max(0, math.ceil(-0.5 - dx))
        right = min(value_sum.shape[1], math.floor(width - 0.5 - dx) + 1)
        if weights[n] == 0 or left >= right:
            continue
        ix, iy = math.floor(dx), math.floor(dy)
        fx, fy = np.float32(dx - ix), np.float32(dy - iy)
        top_weight = weights[n] * (np.float32(1) - fy)
        bottom_weight = weights[n] * fy
        w01, w11 = top_weight * fx, bottom_weight * fx
        w00, w10 = top_weight - w01, bottom_weight - w11
        # Between these columns both horizontal taps are inside the view. At most one column on each side remains.
        inner_left = min(max(left, -ix), right)
        inner_right = max(min(right, width - 1 - ix), left)
        for y in range(max(start, math.ceil(-0.5 - dy)), min(stop, math.floor(height - 0.5 - dy) + 1)):
            top = flat_views[n, max(y + iy, 0)]
            bottom = flat_views[n, min(y + iy + 1, height - 1)]
            row = flat_sum[y]
            offset = (inner_left + ix) * channels
            inner_row = row[inner_left * channels : inner_right * channels]
            p00, p01 = top[offset:], top[offset + channels :]
            p10, p11 = bottom[offset:], bottom[offset + channels :]
            for i in range(len(inner_row)):
                inner_row[i] += w00 * p00[i] + w01 * p01[i] + w10 * p10[i] + w11 * p11[i]
            for k in range(channels):
                if left < inner_left:
                    row[left * channels + k] += top_weight * top[k] + bottom_weight * bottom[k]
                if inner_right < right:
                    row[inner_right * channels + k] += (
                        top_weight * top[k - channels] + bottom_weight * bottom[k - channels]
                    )
            weight_row = weight_sum[y, left:right]
            view_weight = weights[n]
            for i in range(len(weight_row)):
                weight_row[i] += view_weight


@jit_inline
def _compute_linear_taps(position: float, size: int) -> tuple[int, int, float]:
    """Return the two indices that linear interpolation reads, clamped to the border, and the second one's weight."""
    position = min(max(position, 0.0), size - 1.0)
    index = int(position)
    return index, min(index + 1, size - 1), position - index


@jit_kernel
def _accumulate_scaled_views(
    views: Array,
    homographies: Array,
    weights: Array,
    bounds: Array,
    start: int,
    stop: int,
    value_sum: Array,
    weight_sum: Array,
) -> None:
    """Add views whose homographies only scale and translate to output rows `start` to `stop`."""
    view_count, height, width, channels = views.shape
    taps = np.empty((value_sum.shape[1], 3), np.uint32)  # the output column, and the two view columns that it reads
    fractions = np.empty(value_sum.shape[1], np.float32)
    for n in range(view_count):
        top, bottom = max(start, bounds[n, 2]), min(stop, bounds[n, 3])
        column_count = 0
        if weights[n] == 0 or top >= bottom:
            continue
        # Every row reads the same columns of the view.
        for x in range(bounds[n, 0], bounds[n, 1]):
            u = homographies[n, 0, 0] * x + homographies[n, 0, 2]
            if -0.5 <= u <= width - 0.5:
                taps[column_count, 0] = x
                taps[column_count, 1], taps[column_count, 2], fractions[column_count] = _compute_linear_taps(u, width)
                column_count += 1
        for y in range(top, bottom):
            v = homographies[n, 1, 1] * y + homographies[n, 1, 2]
            if not -0.5 <= v <= height - 0.5:
                continue
            y0, y1, fy = _compute_linear_taps(v, height)
            # Unsigned indices avoid Numba's check for negative ones.
            row0, row1, output_row = np.uint32(y0), np.uint32(y1), np.uint32(y)
            w0, w1 = np.float32(weights[n] * (1 - fy)), np.float32(weights[n] * fy)
            for k in range(channels):
                for i in range(column_count):
                    left = w0 * views[n, row0, taps[i, 1], k] + w1 * views[n, row1, taps[i, 1], k]
                    right = w0 * views[n, row0, taps[i, 2], k] + w1 * views[n, row1, taps[i, 2], k]
                    value_sum[output_row, taps[i, 0], k] += left + fractions[i] * (right - left)
            for i in range(column_count):
                weight_sum[output_row, taps[i, 0]] += weights[n]


@jit_kernel
def _accumulate_projected_views(
    views: Array,
    unoccluded_mask: Array,
    homographies: Array,
    weights: Array,
    bounds: Array,
    unoccluded_count: Array,
    coverage_count: Array,
    start: int,
    stop: int,
    value_sum: Array,
    weight_sum: Array,
) -> None:
    """Add the unoccluded rays of views under any homography to output rows `start` to `stop`, and count the views."""
    view_count, height, width, channels = views.shape
    for n in range(view_count):
        if weights[n] == 0:
            continue
        matrix, view = homographies[n], views[n]
        for y in range(max(start, bounds[n, 2]), min(stop, bounds[n, 3])):
            u_row = matrix[0, 1] * y + matrix[0, 2]
            v_row = matrix[1, 1] * y + matrix[1, 2]
            w_row = matrix[2, 1] * y + matrix[2, 2]
            for x in range(bounds[n, 0], bounds[n, 1]):
                inverse_w = 1 / (matrix[2, 0] * x + w_row)
                u = (matrix[0, 0] * x + u_row) * inverse_w
                v = (matrix[1, 0] * x + v_row) * inverse_w
                if not (inverse_w > 0 and -0.5 <= u <= width - 0.5 and -0.5 <= v <= height - 0.5):
                    continue
                x0, x1, fx = _compute_linear_taps(u, width)
                y0, y1, fy = _compute_linear_taps(v, height)
                w00, w01, w10, w11 = (1 - fx) * (1 - fy), fx * (1 - fy), (1 - fx) * fy, fx * fy
                coverage_count[y, x] += weights[n]
                unoccluded_fraction = 1.0
                sample_weight = np.float64(weights[n])
                if len(unoccluded_mask):
                    w00, w01 = w00 * unoccluded_mask[n, y0, x0], w01 * unoccluded_mask[n, y0, x1]
                    w10, w11 = w10 * unoccluded_mask[n, y1, x0], w11 * unoccluded_mask[n, y1, x1]
                    unoccluded_fraction = w00 + w01 + w10 + w11
                    if unoccluded_fraction < _MIN_UNOCCLUDED_FRACTION:
                        continue
                    # Occluded taps displace a sample's centroid, so it should matter only where no complete one exists.
                    sample_weight *= unoccluded_fraction**3
                unoccluded_count[y, x] += weights[n] * unoccluded_fraction
                weight_sum[y, x] += sample_weight * unoccluded_fraction
                for k in range(channels):
                    value = (
                        w00 * view[y0, x0, k] + w01 * view[y0, x1, k] + w10 * view[y1, x0, k] + w11 * view[y1, x1, k]
                    )
                    value_sum[y, x, k] += sample_weight * value


@jit_kernel
def _normalize_rows(value_sum: Array, weight_sum: Array, scale: float, start: int, stop: int) -> None:
    """Replace the sums in rows `start` to `stop` by their means, multiplied by `scale`."""
    for y in range(start, stop):
        for x in range(value_sum.shape[1]):
            factor = scale / weight_sum[y, x] if weight_sum[y, x] > 0 else 0.0
            for k in range(value_sum.shape[2]):
                value_sum[y, x, k] *= factor
