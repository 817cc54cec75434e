"""The kernels of the plane sweep. They operate on bytes, so that one SIMD instruction processes 32 or 64 rays.

Views are presampled at integer and half-pixel positions with a quadratic B-spline, whose blur and noise gain are about
equal at both. Those of bilinear sampling are not, which biases textureless or noisy surfaces toward half-pixel shifts.
"""

import math

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.jit import jit_inline, jit_kernel

MAX_COST = 255
SIMD_WIDTH = 64
"""Rows are padded to a multiple of this many pixels, so that no loop has a scalar remainder."""

# A uint16 accumulator holds a sum of differences in its low bits and a ray count above them. The sum fits eight rays.
_RAY_COUNT_SHIFT = 11
_RAY_COUNT_INCREMENT = 1 << _RAY_COUNT_SHIFT
# An anchor's rows 0 to 2 hold the color that rays are compared with. These hold the tolerance and a validity flag.
_ANCHOR_TOLERANCE, _ANCHOR_IS_SET = 3, 4
_ROWS_PER_TILE = 4


def sample_half_pixel_phases(image: Array, phases: Array) -> None:
    """Sample an (H, W) uint8 `image` at offsets of 0 and 0.5 pixels in y and x, into the (2, 2, H, W) `phases`."""
    padded = cv2.copyMakeBorder(image, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
    _apply_spline_filters(padded, phases, np.empty((2, padded.shape[1]), np.uint16))


@jit_kernel
def _apply_spline_filters(padded: Array, phases: Array, rows: Array) -> None:
    """Filter with (1, 6, 1) / 8 for an integer position and (0, 4, 4) / 8 for a half pixel. `rows` is scratch."""
    _, _, height, width = phases.shape
    for y in range(height):
        above, center, below = padded[y], padded[y + 1], padded[y + 2]
        integer_row, half_row = rows[0], rows[1]
        for x in range(width + 2):
            integer_row[x] = above[x] + 6 * center[x] + below[x]
        for x in range(width + 2):
            half_row[x] = 4 * (center[x] + below[x])
        for phase_y in range(2):
            left, middle, right = rows[phase_y], rows[phase_y, 1:], rows[phase_y, 2:]
            integer_out, half_out = phases[phase_y, 0, y], phases[phase_y, 1, y]
            for x in range(width):
                integer_out[x] = np.uint16(left[x] + 6 * middle[x] + right[x] + 32) >> 6
            for x in range(width):
                half_out[x] = np.uint16(middle[x] + right[x] + 8) >> 4


def compute_cost_rows(
    phases: Array,
    depth_buffers: Array,
    transforms: Array,
    quadrants: Array,
    tolerance: Array,
    is_chained: bool,
    half_aperture_weight: float,
    unobserved_cost: float,
    start: int,
    stop: int,
    cost: Array,
) -> None:
    """Compute rows of a cost volume: the rays' mean truncated difference, divided by `tolerance`.

    Args:
        phases: (N, C, 2, 2, h, w) uint8 views, from `sample_half_pixel_phases`.
        depth_buffers: (N, h, w) uint8. A ray counts on a label that is at least its entry.
        transforms: (labels, N, 3) rows of (scale, x offset, y offset) that map a pixel on a plane into a view.
        quadrants: (N,), each view's quadrant of the aperture, from 0 to 3.
        tolerance: (H, padded W) uint8, the truncation threshold for the sum over three channels.
        is_chained: Compare each ray with the previous ray that counted, rather than with the first view's. Then no
            particular view needs to see the point.
        half_aperture_weight: The weight, from 0 to 1, of the half of the aperture with the lowest cost.
        unobserved_cost: The cost, from 0 to 1, of a point that no ray reaches.
        start: The first row to compute.
        stop: The row after the last.
        cost: The (H, W, labels) uint8 output. The number of labels must be a multiple of 8.
    """
    _, width, label_count = cost.shape
    padded_width = tolerance.shape[1]
    # The buffers are allocated here, because each allocation in a kernel adds to its compile time.
    _run_plane_sweep(
        phases.reshape(*phases.shape[:2], -1),
        depth_buffers.reshape(len(depth_buffers), -1),
        depth_buffers.shape[2],
        transforms,
        quadrants,
        tolerance,
        is_chained,
        np.float32(half_aperture_weight),
        np.float32(unobserved_cost),
        start,
        stop,
        cost.view(np.uint64),
        np.zeros((_ROWS_PER_TILE, 5, padded_width), np.uint8),
        np.zeros((_ROWS_PER_TILE, 4, padded_width), np.uint16),
        np.zeros((4, padded_width), np.uint8),
        np.zeros((2, width), np.uint32),
        np.empty((_ROWS_PER_TILE, label_count, padded_width), np.uint8),
    )


@jit_kernel
def _run_plane_sweep(
    samples: Array,
    depth_buffers: Array,
    stride: int,
    transforms: Array,
    quadrants: Array,
    tolerance: Array,
    is_chained: bool,
    half_aperture_weight: np.float32,
    unobserved_cost: np.float32,
    start: int,
    stop: int,
    cost_words: Array,
    anchors: Array,
    accumulators: Array,
    gathered: Array,
    column_offsets: Array,
    tile_costs: Array,
) -> None:
    """The kernel of `compute_cost_rows`, on flattened views with rows of `stride`. The last five arrays are scratch."""
    view_count, channel_count, _ = samples.shape
    _, label_count, padded_width = tile_costs.shape
    width, phase_size = cost_words.shape[1], depth_buffers.shape[1]
    view_height = phase_size // stride
    for top in range(start, stop, _ROWS_PER_TILE):
        row_count = min(_ROWS_PER_TILE, stop - top)
        for row in range(row_count):
            for x in range(padded_width):
                anchors[row, _ANCHOR_TOLERANCE, x] = tolerance[top + row, x]
        for label in range(label_count):
            accumulators.fill(0)
            label_byte = np.uint8(label)
            for n in range(0 if is_chained or label == 0 else 1, view_count):
                scale, offset_x, offset_y = transforms[label, n, 0], transforms[label, n, 1], transforms[label, n, 2]
                reds, greens, blues = samples[n, 0], samples[n, channel_count // 2], samples[n, channel_count - 1]
                # A translated view is read in contiguous rows. A scaled one is gathered pixel by pixel.
                is_translation = abs(scale - 1) * width < 0.25 and 0 <= offset_x <= stride - padded_width - 1
                for x in range(0 if is_translation else width):
                    half_pixels = min(max(math.floor(2 * (scale * x + offset_x) + 0.5), 0), 2 * stride - 2)
                    column_offsets[0, x] = (half_pixels & 1) * phase_size + (half_pixels >> 1)
                    column_offsets[1, x] = half_pixels >> 1
                half_pixels_x = math.floor(2 * offset_x + (scale - 1) * width + 0.5)
                for row in range(row_count):
                    half_pixels = math.floor(2 * (scale * (top + row) + offset_y) + 0.5)
                    half_pixels = min(max(half_pixels, 0), 2 * view_height - 2)
                    buffer_offset = (half_pixels >> 1) * stride
                    sample_offset = (half_pixels & 1) * 2 * phase_size + buffer_offset
                    if is_translation:
                        buffer_offset = buffer_offset + (half_pixels_x >> 1)
                        sample_offset = sample_offset + (half_pixels_x & 1) * phase_size + (half_pixels_x >> 1)
                        red, green, blue = reds[sample_offset:], greens[sample_offset:], blues[sample_offset:]
                        depth = depth_buffers[n, buffer_offset:]
                    else:
                        red, green, blue, depth = gathered[0], gathered[1], gathered[2], gathered[3]
                        for x in range(width):
                            index = np.uint64(sample_offset) + column_offsets[0, x]
                            red[x], green[x], blue[x] = reds[index], greens[index], blues[index]
                            depth[x] = depth_buffers[n, np.uint64(buffer_offset) + column_offsets[1, x]]
                    anchor, accumulator = anchors[row], accumulators[row, quadrants[n]]
                    if n == 0:
                        for x in range(padded_width):
                            anchor[_ANCHOR_IS_SET, x] = 0
                    else:
                        _accumulate_ray_costs(red, green, blue, depth, label_byte, anchor, accumulator)
                    if is_chained or n == 0:
                        _update_anchor(red, green, blue, depth, label_byte if is_chained else np.uint8(255), anchor)
            for row in range(row_count):
                _combine_quadrant_costs(
                    accumulators[row],
                    anchors[row, _ANCHOR_TOLERANCE],
                    half_aperture_weight,
                    unobserved_cost,
                    tile_costs[row, label],
                )
        for row in range(row_count):
            _transpose_costs(tile_costs[row], cost_words[top + row])


@jit_inline
def _compute_absolute_difference(first: np.uint8, second: np.uint8) -> np.uint16:
    return np.uint16(np.uint8(max(first, second) - min(first, second)))


@jit_inline
def _accumulate_ray_costs(
    red: Array, green: Array, blue: Array, depth: Array, label: np.uint8, anchor: Array, accumulator: Array
) -> None:
    """Add each unoccluded ray's truncated difference from the anchor, and count the ray."""
    anchor_red, anchor_green, anchor_blue = anchor[0], anchor[1], anchor[2]
    tolerance, is_set = anchor[_ANCHOR_TOLERANCE], anchor[_ANCHOR_IS_SET]
    for x in range(len(accumulator)):
        distance = np.uint16(
            _compute_absolute_difference(red[x], anchor_red[x])
            + _compute_absolute_difference(green[x], anchor_green[x])
            + _compute_absolute_difference(blue[x], anchor_blue[x])
        )
        increment = np.uint16(min(distance, np.uint16(tolerance[x])) + _RAY_COUNT_INCREMENT)
        accumulator[x] += increment if (depth[x] <= label) & (is_set[x] != 0) else np.uint16(0)


@jit_inline
def _update_anchor(red: Array, green: Array, blue: Array, depth: Array, label: np.uint8, anchor: Array) -> None:
    """Copy the colors of the unoccluded rays into the anchor."""
    for channel in range(3):
        anchor_values = anchor[channel]
        values = red if channel == 0 else green if channel == 1 else blue
        for x in range(len(anchor_values)):
            bitmask = np.uint8(255) if depth[x] <= label else np.uint8(0)
            anchor_values[x] = (values[x] & bitmask) | (anchor_values[x] & ~bitmask)
    is_set = anchor[_ANCHOR_IS_SET]
    for x in range(len(is_set)):
        is_set[x] |= np.uint8(depth[x] <= label)


@jit_inline
def _transpose_costs(source: Array, words: Array) -> None:
    """Transpose (labels, W) bytes into (W, labels / 8) 64-bit words."""
    for group in range(words.shape[1]):
        a, b, c, d = source[8 * group], source[8 * group + 1], source[8 * group + 2], source[8 * group + 3]
        e, f, g, h = source[8 * group + 4], source[8 * group + 5], source[8 * group + 6], source[8 * group + 7]
        for x in range(len(words)):
            low = np.uint64(a[x]) | np.uint64(b[x]) << 8 | np.uint64(c[x]) << 16 | np.uint64(d[x]) << 24
            high = np.uint64(e[x]) | np.uint64(f[x]) << 8 | np.uint64(g[x]) << 16 | np.uint64(h[x]) << 24
            words[x, group] = low | high << 32


@jit_inline
def _combine_quadrant_costs(
    accumulators: Array, tolerance: Array, half_aperture_weight: np.float32, unobserved_cost: np.float32, out: Array
) -> None:
    """Blend the full aperture's cost with that of its best half, which sees past the edge of a nearer object."""
    a, b, c, d = accumulators[0], accumulators[1], accumulators[2], accumulators[3]
    for x in range(len(out)):
        scale = np.float32(1) / np.float32(tolerance[x])
        sum_a, sum_b = _unpack_cost_sum(a[x], scale), _unpack_cost_sum(b[x], scale)
        sum_c, sum_d = _unpack_cost_sum(c[x], scale), _unpack_cost_sum(d[x], scale)
        count_a, count_b = _unpack_ray_count(a[x]), _unpack_ray_count(b[x])
        count_c, count_d = _unpack_ray_count(c[x]), _unpack_ray_count(d[x])
        full_cost = _compute_mean_cost(
            sum_a + sum_b + sum_c + sum_d, count_a + count_b + count_c + count_d, unobserved_cost
        )
        half_cost = min(
            _compute_mean_cost(sum_a + sum_b, count_a + count_b, unobserved_cost),
            _compute_mean_cost(sum_c + sum_d, count_c + count_d, unobserved_cost),
        )
        half_cost = min(
            half_cost,
            _compute_mean_cost(sum_b + sum_c, count_b + count_c, unobserved_cost),
            _compute_mean_cost(sum_d + sum_a, count_d + count_a, unobserved_cost),
        )
        blended_cost = full_cost + half_aperture_weight * (min(half_cost, full_cost) - full_cost)
        out[x] = np.int32(np.float32(MAX_COST) * blended_cost)


@jit_inline
def _unpack_cost_sum(accumulator: np.uint16, scale: np.float32) -> np.float32:
    return np.float32(np.int32(accumulator) & np.int32(_RAY_COUNT_INCREMENT - 1)) * scale


@jit_inline
def _unpack_ray_count(accumulator: np.uint16) -> np.float32:
    return np.float32(np.int32(accumulator) >> _RAY_COUNT_SHIFT)


@jit_inline
def _compute_mean_cost(cost_sum: np.float32, ray_count: np.float32, unobserved_cost: np.float32) -> np.float32:
    """Include half a ray of `unobserved_cost` as a prior, so that a chance match among few rays is not favored."""
    return (cost_sum + np.float32(0.5) * unobserved_cost) / (ray_count + np.float32(0.5))
