"""Semi-global matching (SGM): from a cost volume to one label per pixel.

Approximately minimizes

    sum over p of cost(p, label(p)) + sum over neighbors p, q of P(|label(p) - label(q)|),

where P is `step_penalty` for a change of one label and `jump_penalty` for a larger one, along four paths.

Reference: Hirschmüller (2008).
"""

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.jit import jit_kernel
from seethru._core.threads import map_row_bands
from seethru._lightfield.cost_kernels import MAX_COST

_SENTINEL_COST = 20000  # above any path cost, and small enough that adding a penalty does not overflow int16


def aggregate_costs_sgm(
    cost: Array, guide: Array, *, step_penalty: float | None, jump_penalty: float, edge_contrast: float = np.inf
) -> Array:
    """Select each pixel's label.

    Args:
        cost: (H, W, labels) uint8.
        guide: (H, W, C) uint8 image whose edges lower `jump_penalty`.
        step_penalty: The cost of a change of one label between neighbors, as a multiple of `MAX_COST`. None if the
            labels are unordered.
        jump_penalty: The cost of any larger change, in the same unit; at most 15.
        edge_contrast: The difference in `guide` that halves `jump_penalty`.

    Returns:
        (H, W) uint8 labels.
    """
    height, width, label_count = cost.shape
    total_cost = np.empty(cost.shape, np.int16)
    labels = np.empty((height, width), np.uint8)
    step_cost = round((step_penalty or jump_penalty) * MAX_COST)
    jump_cost_table = jump_penalty * MAX_COST / (1 + np.arange(256) / edge_contrast)
    jump_cost_table = np.maximum(jump_cost_table, step_cost if step_penalty else 0).astype(np.int16)
    for axis, line_count in ((0, width), (1, height)):
        # Matching blurs edges, so the penalty is lowered one pixel to either side of an edge too.
        contrast = cv2.dilate(_compute_axis_contrast(guide, axis), np.ones((1, 3) if axis else (3, 1), np.uint8))
        jump_costs = cv2.LUT(contrast, jump_cost_table)

        def aggregate_lines(
            start: int, stop: int, jump_costs: Array = jump_costs, is_horizontal: bool = axis == 1
        ) -> None:
            # Each line's path costs at two successive pixels, with a sentinel at both ends, and their minimum.
            previous, current = np.full((2, (stop - start) * (label_count + 2)), _SENTINEL_COST, np.int16)
            buffers = previous, current, np.zeros(stop - start, np.int16)
            _accumulate_path_costs(
                cost, jump_costs, np.int16(step_cost), is_horizontal, start, *buffers, total_cost, labels
            )

        map_row_bands(aggregate_lines, line_count, 8 if axis else 64)
    return labels


def _compute_axis_contrast(image: Array, axis: int) -> Array:
    """Return the (H, W) mean absolute difference of each pixel of an (H, W, C) image from its predecessor on `axis`."""
    difference = cv2.absdiff(image, np.roll(image, 1, axis))
    return cv2.transform(difference, np.full((1, image.shape[2]), 1 / image.shape[2], np.float32))


def refine_subpixel(cost: Array, labels: Array, radius: int = 2) -> Array:
    """Refine labels to the minimum of a V-shaped fit to their costs, pooled over neighbors on the same surface.

    Args:
        cost: (H, W, labels) uint8.
        labels: (H, W) uint8.
        radius: The radius of the pooling window, in pixels.

    Returns:
        (H, W) float32 labels.
    """
    height, width = labels.shape
    moment, weight, refined = (np.zeros(np.add(labels.shape, 2 * radius), np.float32) for _ in range(3))
    padded = cv2.copyMakeBorder(labels, *[radius] * 4, cv2.BORDER_REPLICATE)
    map_row_bands(lambda start, stop: _fit_cost_minima(cost, labels, radius, start, stop, moment, weight), height, 128)
    map_row_bands(
        lambda start, stop: _pool_subpixel_labels(padded, moment, weight, radius, start, stop, refined), height, 128
    )
    return refined[:height, :width].copy()


@jit_kernel
def _accumulate_path_costs(
    cost: Array,
    jump_costs: Array,
    step_cost: np.int16,
    is_horizontal: bool,
    start: int,
    previous: Array,
    current: Array,
    min_costs: Array,
    total_cost: Array,
    labels: Array,
) -> None:
    """Aggregate lines from `start` in both directions. Columns initialize `total_cost`; rows then write `labels`."""
    height, width, label_count = cost.shape
    length = width if is_horizontal else height
    line_count = len(min_costs)
    flat_cost, flat_total = cost.reshape(-1), total_cost.reshape(-1)
    unsigned_count, one = np.uint64(label_count), np.uint64(1)
    for is_backward in range(2):
        # The first of the four paths overwrites the uninitialized total, and the others add to it.
        total_bitmask = np.int16(-1 if is_horizontal or is_backward else 0)
        for line in range(line_count):
            min_costs[line] = 0
            for i in range(label_count):
                previous[line * (label_count + 2) + i + 1] = 0
        for step in range(length):
            position = length - 1 - step if is_backward else step
            edge_position = min(position + is_backward, length - 1)
            for line in range(line_count):
                y, x = (start + line, position) if is_horizontal else (position, start + line)
                pixel_offset = np.uint64((y * width + x) * label_count)
                line_offset = np.uint64(line * (label_count + 2) + 1)
                previous_min = min_costs[line]
                jump_cost = jump_costs[y, edge_position] if is_horizontal else jump_costs[edge_position, x]
                cost_via_jump = np.int16(previous_min + jump_cost)
                current_min = np.int16(_SENTINEL_COST)
                for i in range(unsigned_count):
                    index = line_offset + i
                    cost_via_step = np.int16(min(previous[index - one], previous[index + one]) + step_cost)
                    transition_cost = min(min(previous[index], cost_via_jump), cost_via_step)
                    path_cost = np.int16(transition_cost - previous_min + np.int16(flat_cost[pixel_offset + i]))
                    current[index] = path_cost
                    flat_total[pixel_offset + i] = np.int16((flat_total[pixel_offset + i] & total_bitmask) + path_cost)
                    current_min = min(current_min, path_cost)
                min_costs[line] = current_min
                if is_horizontal and is_backward:
                    # With the label packed into the low byte, a vectorized minimum also gives the argmin.
                    best = np.int32(1 << 30)
                    for i in range(unsigned_count):
                        best = min(best, np.int32((np.int32(flat_total[pixel_offset + i]) << 8) | np.int32(i)))
                    labels[y, x] = best & 255
            previous, current = current, previous


@jit_kernel
def _fit_cost_minima(
    cost: Array, labels: Array, radius: int, start: int, stop: int, moment: Array, weight: Array
) -> None:
    """Write the sharpness of each pixel's minimum to `weight`, and sharpness times its position to `moment`."""
    last_label = cost.shape[2] - 1
    for y in range(start, stop):
        for x in range(labels.shape[1]):
            label = int(labels[y, x])
            cost_below = float(cost[y, x, abs(label - 1)])
            cost_above = float(cost[y, x, last_label - abs(last_label - label - 1)])
            slope = (cost_above - cost_below) / 2
            # At least the slope, which keeps the minimum within one label, and positive on textureless surfaces.
            sharpness = max(max(cost_above, cost_below) - cost[y, x, label], abs(slope)) + 0.25
            moment[y + radius, x + radius] = sharpness * label - slope
            weight[y + radius, x + radius] = sharpness


@jit_kernel
def _pool_subpixel_labels(
    labels: Array, moment: Array, weight: Array, radius: int, start: int, stop: int, refined: Array
) -> None:
    """Average the minima of the neighbors whose label is within one of each pixel's. Inputs are padded by `radius`."""
    width = labels.shape[1] - 2 * radius
    weight_sum = np.empty(width, np.float32)
    for y in range(start, stop):
        center_labels, moment_sum = labels[y + radius, radius:], refined[y]
        weight_sum.fill(0)
        for v in range(y, y + 2 * radius + 1):
            for u in range(2 * radius + 1):
                neighbor_labels, neighbor_moment, neighbor_weight = labels[v, u:], moment[v, u:], weight[v, u:]
                for x in range(width):
                    is_same_surface = np.float32(abs(np.int32(neighbor_labels[x]) - np.int32(center_labels[x])) <= 1)
                    moment_sum[x] += is_same_surface * neighbor_moment[x]
                    weight_sum[x] += is_same_surface * neighbor_weight[x]
        for x in range(width):
            moment_sum[x] /= weight_sum[x]
