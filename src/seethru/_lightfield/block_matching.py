"""The transform between elemental images and sub-images, and block matching between sub-images.

Block matching minimizes, over each pixel's disparity, a window's sum of truncated absolute differences from the four
neighboring lenses.

Reference: the depth map of Lee, Liliana and Shin (2010).
"""

import math

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.jit import jit_kernel
from seethru._core.options import validate_positive_integer
from seethru._core.threads import map_threads

# Differences are truncated at this fraction of the capture's range, so that an occluded match costs little.
_TRUNCATION_FRACTION = 0.12
_MIN_DISPARITY_STEP = 0.25  # pixels per lens
_MAX_TRIALS = 48  # over the first third of a view; more would widen the step


def convert_views_to_sub_images(views: Array, block: int) -> Array:
    """Tile the same `block` x `block` pixels of every upright view into one sub-image.

    Args:
        views: (rows, columns, h, w, C). If `block` does not divide h or w, the last pixels are repeated.
        block: The side of a block, in pixels.

    Returns:
        (ceil(h / block), ceil(w / block), rows * block, columns * block, C).
    """
    rows, columns, height, width, channels = views.shape
    if height % block or width % block:
        views = np.pad(views, ((0, 0), (0, 0), (0, -height % block), (0, -width % block), (0, 0)), "edge")
    block_rows, block_columns = views.shape[2] // block, views.shape[3] // block
    blocks = views.reshape(rows, columns, block_rows, block, block_columns, block, channels).transpose(
        2, 4, 0, 3, 1, 5, 6
    )
    return np.array(blocks, order="C").reshape(block_rows, block_columns, rows * block, columns * block, channels)


def convert_sub_images_to_views(sub_images: Array, grid: tuple[int, int], view_shape: tuple[int, int]) -> Array:
    """Invert `convert_views_to_sub_images`, for a `grid` of (rows, columns) views of size `view_shape`."""
    block_rows, block_columns, height, _, channels = sub_images.shape
    block = height // grid[0]
    blocks = sub_images.reshape(block_rows, block_columns, grid[0], block, grid[1], block, channels).transpose(
        2, 4, 0, 3, 1, 5, 6
    )
    views = blocks.reshape(*grid, block_rows * block, block_columns * block, channels)
    return np.array(views[:, :, : view_shape[0], : view_shape[1]], order="C")


def resolve_block_size(view_shape: tuple[int, int], block: int | None) -> int:
    """Validate `block` against `view_shape`. If it is None, return the size that gives the paper's 6 x 6 sub-images."""
    validate_positive_integer(block=block)
    if block and block > min(view_shape):
        raise InputError(f"block must be at most the {min(view_shape)} pixels of an elemental image, not {block}")
    return block or math.ceil(min(view_shape) / 6)


def estimate_block_disparity(views: Array, block: int, window: int = 3) -> Array:
    """Estimate the disparity of each pixel of each sub-image.

    In the adjacent sub-images, a point of disparity d lies one lens and d pixels away. Each window is compared with
    those positions by its sum of absolute differences. Ties go to the farther plane.

    Args:
        views: (rows, columns, h, w) float32.
        block: The side of a block, in pixels.
        window: The side of the matching window, in pixels.

    Returns:
        Disparities in pixels per lens, with the sub-images' shape and no channel axis.
    """
    third_of_view = max(views.shape[2:]) / 3
    step = _MIN_DISPARITY_STEP * math.ceil(third_of_view / _MIN_DISPARITY_STEP / _MAX_TRIALS)
    # Near the array, a disparity step is a small distance. Beyond two thirds of a view, few pixels have a match.
    far_trials = np.arange(step, third_of_view + step, step)
    near_trials = np.arange(third_of_view + 2 * step, 2 * third_of_view, 2 * step)
    trials = np.concatenate([far_trials, near_trials], dtype=np.float32)
    max_difference = np.float32(_TRUNCATION_FRACTION * np.ptp(views))

    def search_batch(trial_batch: Array) -> tuple[Array, Array]:
        best_disparity = min_cost = np.empty(0)
        for disparity in trial_batch:
            pixel_cost = _compute_matching_cost(views, disparity, max_difference)
            cost = _aggregate_window_costs(convert_views_to_sub_images(pixel_cost[..., None], block), window)
            if not best_disparity.size:
                best_disparity, min_cost = np.full_like(cost, disparity), cost
            np.copyto(best_disparity, disparity, where=cost < min_cost)
            min_cost = np.minimum(cost, min_cost)
        return best_disparity, min_cost

    batch_disparities, batch_costs = zip(
        *map_threads(search_batch, np.array_split(trials, min(4, len(trials)))), strict=True
    )
    return np.choose(np.argmin(batch_costs, 0), batch_disparities)


def _compute_matching_cost(views: Array, disparity: float, max_difference: np.float32) -> Array:
    """Return each pixel's mean truncated difference from its matches in the four adjacent lenses."""
    total, count = np.zeros((2, *views.shape), np.float32)
    for step_y, step_x in ((0, 1), (0, -1), (1, 0), (-1, 0)):
        _accumulate_differences(views, step_y, step_x, float(disparity), max_difference, total, count)
    return np.divide(total, count, out=np.full_like(total, max_difference), where=count > 0)


@jit_kernel
def _accumulate_differences(
    views: Array, step_y: int, step_x: int, disparity: float, max_difference: np.float32, total: Array, count: Array
) -> None:
    """Accumulate differences from the lens at (`step_y`, `step_x`), where a point is shifted back by `disparity`."""
    rows, columns, height, width = views.shape
    floor_shift, ceil_shift = math.floor(disparity), math.ceil(disparity)
    fraction = np.float32(disparity - floor_shift)
    left, right = max(0, step_x * ceil_shift), width + min(0, step_x * ceil_shift)
    for row in range(max(0, -step_y), rows - max(0, step_y)):
        for column in range(max(0, -step_x), columns - max(0, step_x)):
            neighbor = views[row + step_y, column + step_x]
            for y in range(max(0, step_y * ceil_shift), height + min(0, step_y * ceil_shift)):
                floor_row = neighbor[y - step_y * floor_shift, left - step_x * floor_shift :]
                ceil_row = neighbor[y - step_y * ceil_shift, left - step_x * ceil_shift :]
                reference_row = views[row, column, y, left:]
                total_row, count_row = total[row, column, y, left:], count[row, column, y, left:]
                for x in range(right - left):
                    total_row[x] += min(
                        abs(reference_row[x] - floor_row[x] - fraction * (ceil_row[x] - floor_row[x])), max_difference
                    )
                    count_row[x] += np.float32(1)


def _aggregate_window_costs(sub_images: Array, window: int) -> Array:
    """Add each window's mean to its center pixel. Without that weight, the occluder would grow by half a window."""
    images = sub_images.reshape(-1, *sub_images.shape[2:4])
    sums = np.array([cv2.blur(image, (window, window)) for image in images])
    return (sums + images).reshape(sub_images.shape[:4])
