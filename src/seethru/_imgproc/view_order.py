"""Inference of the arrangement of views from their content: the row length, and the direction of each grid axis.

An index table is a (rows, columns) integer array such that view (r, c) of the grid is `views[table[r, c]]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import cv2
import numpy as np

from seethru._core.arrays import Array

ViewSequence = Array | Sequence[Array]
_AxisCosts = dict[int, list[Array]]
"""For each grid axis, the block-matching costs of two views under shifts along y, and under shifts along x."""

_WORKING_SIDE = 192  # pixels
_THUMBNAIL_SIDE = 48  # pixels
_BLOCK_SIDE = 8  # pixels
_MIN_VIEW_SIDE = 2 * _BLOCK_SIDE
_MAX_COMPARED_VIEWS = 1024  # the distance matrix grows with the square of this
_MIN_Z_SCORE = 4  # of a mean over blocks


@dataclass(frozen=True)
class ViewOrderConfig:
    """Thresholds of view-order inference. Scores lie in [-1, 1], and pure noise stays below a third of each limit."""

    max_baseline: int = 4
    """The largest distance between two compared views, in view steps."""
    subpixel_shifts: tuple[float, ...] = (0.25, 0.5, 0.75, 1.0, 1.5)
    """The shifts that are tried in addition to the integers from 2, in pixels."""
    cost_epsilon: float = 0.01
    """Blocks with a lower matching cost are downweighted, in standard deviations of the image."""
    min_axis_score: float = 0.06
    """The score that determines which grid axis displaces the scene horizontally."""
    min_direction_score: float = 0.3
    """The score that determines the direction of a grid axis."""
    min_row_consistency: float = 0.6
    """The score that determines whether two rows have the same direction."""
    max_step_deviation: float = 0.15
    """A step between views ends a uniform run if it deviates by this fraction of the median step."""
    max_vertical_distance_ratio: float = 0.9
    """Limit on a view's distance from the view below it, relative to its distance from its diagonal neighbors."""


@dataclass(frozen=True)
class GridOrientation:
    """The orientation of a grid of views, according to their parallax.

    Attributes:
        is_transposed: Whether the first grid axis displaces the scene horizontally.
        has_reversed_rows: Whether, after any transposition, the two axes have opposite directions.
        has_negative_disparity: Whether most of the scene has negative disparity along a row.
    """

    is_transposed: bool
    has_reversed_rows: bool
    has_negative_disparity: bool


def estimate_grid_orientation(
    views: Array, table: Array, config: ViewOrderConfig = ViewOrderConfig()
) -> GridOrientation | None:
    """Estimate the orientation of a grid by block matching along each of its axes.

    Args:
        views: (N, H, W, C) views.
        table: The grid's index table.
        config: The thresholds.

    Returns:
        The orientation, or None if the parallax is inconclusive.
    """
    if min(views.shape[1:3]) < _MIN_VIEW_SIDE:
        return None
    # Adjacent views suit wide rigs. Distant views, and failing that a full-resolution crop, suit subpixel parallax.
    max_baseline = min(config.max_baseline, min(size for size in table.shape if size > 1) - 1)
    trials = [_compute_axis_costs(views, table, baseline, config) for baseline in {1, max_baseline}]
    axis_score = _score_axis_assignment(trials, config)
    if abs(axis_score) < 3 * config.min_axis_score and max(views.shape[1:3]) > _WORKING_SIDE:
        trials.append(_compute_axis_costs(views, table, max_baseline, config, use_crop=True))
        axis_score = _score_axis_assignment(trials, config)
    if abs(axis_score) < config.min_axis_score:
        return None
    consistency_score, sign_score = _score_axis_directions(trials, axis_score, config)
    return GridOrientation(
        is_transposed=axis_score < 0,
        has_reversed_rows=consistency_score < -config.min_direction_score,
        has_negative_disparity=sign_score < -config.min_direction_score,
    )


def has_orthogonal_parallax(views: Array, table: Array, config: ViewOrderConfig = ViewOrderConfig()) -> bool:
    """Test whether a candidate table arranges the views as a two-dimensional grid.

    Args:
        views: (N, H, W, C) views.
        table: The candidate index table.
        config: The thresholds.

    Returns:
        True if its first two rows displace the scene alike along one image axis, and its columns along the other.
    """
    if _score_row_consistency(views, table, config) < config.min_row_consistency:
        return False
    axis_costs = _compute_axis_costs(views, table, 1, config)
    first_score, second_score = (_score_axis_assignment([{axis: costs}], config) for axis, costs in axis_costs.items())
    return first_score * second_score > 0 and min(abs(first_score), abs(second_score)) > config.min_axis_score


def find_uniform_run_length(views: ViewSequence, config: ViewOrderConfig = ViewOrderConfig()) -> int | None:
    """Find runs of equal steps along one image axis, which a motorized rig produces and a handheld camera does not.

    Args:
        views: N views in capture order, each (H, W, C).
        config: The thresholds.

    Returns:
        The number of views per run: N for a rail, and the row length for a raster scan. None if there are no such runs.
    """
    if min(views[0].shape[:2]) < _MIN_VIEW_SIDE:
        return None
    flow = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    flow.setFinestScale(0)
    thumbnails = [_make_flow_input(view) for view in views[:_MAX_COMPARED_VIEWS]]
    steps = np.array([np.abs(flow.calc(*pair, None)).mean((0, 1)) for pair in pairwise(thumbnails)])
    minor_axis_steps, major_axis_steps = sorted(steps.T, key=np.median)
    median_step = np.median(major_axis_steps)
    tolerance = config.max_step_deviation * median_step
    is_irregular = (np.abs(major_axis_steps - median_step) >= tolerance) | (minor_axis_steps >= 2 * tolerance)
    run_starts = np.flatnonzero(is_irregular) + 1
    if not run_starts.size:
        return len(views)
    run_length = int(run_starts[0])
    is_periodic = run_length > 2 and np.array_equal(run_starts, np.arange(run_length, len(thumbnails), run_length))
    return run_length if is_periodic and len(views) % run_length == 0 else None


def has_consistent_row_direction(views: Array, table: Array, config: ViewOrderConfig = ViewOrderConfig()) -> bool:
    """Test whether the first two rows of a table are rows of a grid and have the same direction.

    Args:
        views: (N, H, W, C) views.
        table: The candidate index table.
        config: The thresholds.

    Returns:
        True if swapping the two rows reverses the estimated row order and nothing else.
    """
    original = estimate_grid_orientation(views, table[:2], config)
    swapped = estimate_grid_orientation(views, table[1::-1], config)
    if original is None or swapped is None:
        return False
    return original.is_transposed == swapped.is_transposed and original.has_reversed_rows != swapped.has_reversed_rows


def undo_serpentine_order(views: Array, table: Array, config: ViewOrderConfig = ViewOrderConfig()) -> Array:
    """Reverse every second row of a table if its first two rows have opposite parallax.

    Args:
        views: (N, H, W, C) views.
        table: The index table.
        config: The thresholds.

    Returns:
        The corrected table, or `table` itself.
    """
    if _score_row_consistency(views, table, config) > -config.min_row_consistency:
        return table
    return np.where(np.arange(len(table))[:, None] % 2, table[:, ::-1], table)


def compute_view_distances(views: ViewSequence, *, use_blur: bool) -> Array:
    """Compute the squared Euclidean distance between the thumbnails of each pair of views.

    Args:
        views: N views, each (H, W, C). Only the first `_MAX_COMPARED_VIEWS` are used.
        use_blur: Whether to blur the thumbnails. Small parallax needs sharp ones, but a periodic occluder such as a
            fence, which looks the same from many positions, must be blurred.

    Returns:
        The (N, N) distance matrix.
    """
    thumbnails = [_make_normalized_thumbnail(view, _THUMBNAIL_SIDE) for view in views[:_MAX_COMPARED_VIEWS]]
    if use_blur:
        thumbnails = [cv2.GaussianBlur(thumbnail, (0, 0), _THUMBNAIL_SIDE / 12) for thumbnail in thumbnails]
    vectors = np.array(thumbnails, np.float64).reshape(len(thumbnails), -1)
    vectors -= vectors.mean(0)
    gram = vectors @ vectors.T
    return np.maximum(np.diag(gram)[:, None] + np.diag(gram) - 2 * gram, 0)


def detect_scan_layout(
    distances: Array, row_lengths: list[int], config: ViewOrderConfig = ViewOrderConfig()
) -> tuple[int, bool] | None:
    """Find the row length of a raster scan: the one at which a view is closer to the view below than to its diagonals.

    Args:
        distances: The (N, N) result of `compute_view_distances`, for views in capture order.
        row_lengths: The candidate row lengths.
        config: The thresholds.

    Returns:
        The row length and whether the scan is serpentine, or None if no candidate fits.
    """
    view_count = len(distances)

    def select_distances(first_indices: Array, second_indices: Array) -> Array:
        is_in_range = np.maximum(first_indices, second_indices) < view_count  # the last row may be incomplete
        return distances[first_indices[is_in_range], second_indices[is_in_range]]

    candidates = []
    for row_length, is_serpentine in product(row_lengths, (False, True)):
        table = build_scan_table(-(-view_count // row_length), row_length, is_serpentine)
        below = select_distances(table[:-1], table[1:])
        below_left = select_distances(table[:-1, 1:], table[1:, :-1])
        below_right = select_distances(table[:-1, :-1], table[1:, 1:])
        if not (below.size and below_left.size and below_right.size) or 2 * row_length > view_count:
            continue
        if below.mean() < config.max_vertical_distance_ratio * min(below_left.mean(), below_right.mean()):
            candidates.append((below.mean(), row_length, is_serpentine))
    return min(candidates)[1:] if candidates else None


def build_scan_table(row_count: int, row_length: int, is_serpentine: bool) -> Array:
    """Return the (row_count, row_length) index table of a raster scan. A serpentine scan reverses every second row."""
    table = np.arange(row_count * row_length).reshape(row_count, row_length)
    if is_serpentine:
        table[1::2] = table[1::2, ::-1]
    return table


def permute_inplace(items: Array, order: Array) -> None:
    """Overwrite (N, ...) `items` with `items[order]`, without a copy: a light field may fill most of the memory."""
    is_final = order == np.arange(len(order))
    for cycle_start in np.flatnonzero(~is_final):
        if is_final[cycle_start]:
            continue
        first_item = items[cycle_start].copy()
        index = cycle_start
        while order[index] != cycle_start:
            items[index] = items[order[index]]
            is_final[index] = True
            index = order[index]
        items[index] = first_item
        is_final[index] = True


def _make_normalized_thumbnail(view: Array, max_side: int) -> Array:
    """Downsample one channel, and normalize it to zero mean and unit variance to remove exposure differences."""
    height, width, channels = view.shape
    reduction = max(1.0, max(height, width) / max_side)
    stride = max(1, int(reduction / 4))
    gray = view[::stride, ::stride, channels // 2].astype(np.float32)
    size = [max(round(length / reduction), min(length, _MIN_VIEW_SIDE)) for length in (width, height)]
    gray = cv2.resize(gray, size, interpolation=cv2.INTER_AREA)
    return (gray - gray.mean()) / max(float(gray.std()), 1e-12)


def _make_flow_input(view: Array) -> Array:
    """Return a square uint8 thumbnail for optical flow, with mean 128 and standard deviation 50."""
    gray = cv2.resize(_make_normalized_thumbnail(view, _WORKING_SIDE), (_WORKING_SIDE, _WORKING_SIDE))
    return (128 + 50 * gray).clip(0, 255).astype(np.uint8)


def _compute_axis_costs(
    views: ViewSequence, table: Array, baseline: int, config: ViewOrderConfig, *, use_crop: bool = False
) -> _AxisCosts:
    """Match two central views that are `baseline` steps apart along each grid axis that has more than one view."""

    def prepare_view(position: Array) -> Array:
        view = views[table[position[0], position[1]]]
        if use_crop:
            top, left = (max(0, (length - _WORKING_SIDE) // 2) for length in view.shape[:2])
            view = view[top : top + _WORKING_SIDE, left : left + _WORKING_SIDE]
        # Without the blur, interpolation would reduce the noise and so favor every subpixel shift.
        return cv2.GaussianBlur(_make_normalized_thumbnail(view, _WORKING_SIDE), (0, 0), 1.0)

    start = np.maximum(np.array(table.shape) - baseline, 0) // 2
    reference = prepare_view(start)
    axis_costs = {}
    for axis in np.flatnonzero(np.array(table.shape) > 1).tolist():
        other = prepare_view(start + baseline * np.eye(2, dtype=int)[axis])
        y_costs = _compute_shift_costs(reference, other, config)
        x_costs = _compute_shift_costs(reference.T.copy(), other.T.copy(), config).swapaxes(2, 3)
        axis_costs[axis] = [y_costs, x_costs]
    return axis_costs


def _compute_shift_costs(reference: Array, other: Array, config: ViewOrderConfig) -> Array:
    """Return (2, shifts, block rows, block columns) mean absolute errors for negative, then positive, y disparity."""
    height, width = reference.shape
    block_rows, block_columns = height // _BLOCK_SIDE, width // _BLOCK_SIDE
    max_shift = max(3, max(height, width) // 5)
    padded = np.pad(other, ((max_shift + 1, max_shift + 1), (0, 0)), "edge")

    def compute_block_costs(shift: float) -> Array:
        top, fraction = divmod(max_shift + 1 + shift, 1)
        shifted = padded[int(top) :][:height]
        if fraction:
            shifted = cv2.addWeighted(shifted, 1 - fraction, padded[int(top) + 1 :][:height], fraction, 0)
        error = cv2.absdiff(reference, shifted)[: block_rows * _BLOCK_SIDE, : block_columns * _BLOCK_SIDE]
        return cv2.resize(error, (block_columns, block_rows), interpolation=cv2.INTER_AREA)

    shifts = (0, *config.subpixel_shifts, *range(2, max_shift + 1))
    return np.array([[compute_block_costs(sign * shift) for shift in shifts] for sign in (1, -1)])


def _compute_cost_contrast(first: Array, second: Array, config: ViewOrderConfig) -> Array:
    """Return per-block scores that are positive where `second` is lower, and near 0 in textureless blocks."""
    return ((first - second) / (first + second + config.cost_epsilon)).ravel()


def _score_axis_assignment(trials: list[_AxisCosts], config: ViewOrderConfig) -> float:
    """Return a score that is positive if grid axis 0 shifts the scene along y and axis 1 along x; else negative."""
    block_scores = [
        (1 if axis else -1) * _compute_cost_contrast(y_costs.min((0, 1)), x_costs.min((0, 1)), config)
        for trial in trials
        for axis, (y_costs, x_costs) in trial.items()
    ]
    scores = np.concatenate(block_scores)
    # Small views have few blocks, so their mean can exceed the thresholds by chance.
    is_insignificant = abs(scores.mean()) < _MIN_Z_SCORE * scores.std() / np.sqrt(len(scores))
    return 0.0 if is_insignificant else float(scores.mean())


def _score_axis_directions(trials: list[_AxisCosts], axis_score: float, config: ViewOrderConfig) -> tuple[float, float]:
    """Score whether both grid axes have the same direction (0 for one axis), and the disparity's sign along a row."""
    vertical_axis, horizontal_axis = (0, 1) if axis_score > 0 else (1, 0)
    sign_scores = [
        np.concatenate([_score_disparity_sign(trial[grid_axis][image_axis], config) for trial in trials])
        for grid_axis, image_axis in ((horizontal_axis, 1), (vertical_axis, 0))
        if grid_axis in trials[0]
    ]
    consistency_score = _score_sign_consistency(sign_scores) if len(sign_scores) == 2 else 0
    return consistency_score, _compute_signed_vote_ratio(sign_scores[0])


def _score_row_consistency(views: Array, table: Array, config: ViewOrderConfig) -> float:
    """Score whether a table's first two rows have the same direction; 0 if their parallax follows no image axis."""
    if min(table.shape) < 2 or min(views.shape[1:3]) < _MIN_VIEW_SIDE:
        return 0
    baseline = min(config.max_baseline, table.shape[1] - 1)
    trials = [_compute_axis_costs(views, table[row : row + 1], baseline, config) for row in (0, 1)]
    axis_score = _score_axis_assignment(trials, config)
    if abs(axis_score) > config.min_axis_score:
        image_axis = int(axis_score > 0)
        return _score_sign_consistency([_score_disparity_sign(trial[1][image_axis], config) for trial in trials])
    return 0


def _score_sign_consistency(sign_scores: list[Array]) -> float:
    """Score whether two sets of per-block disparity signs agree."""
    # The cube lets a few unambiguous blocks outweigh many in which stripes match in both directions.
    return _compute_signed_vote_ratio(np.sign(np.prod(sign_scores, 0)) * np.abs(sign_scores).min(0) ** 3)


def _score_disparity_sign(costs: Array, config: ViewOrderConfig) -> Array:
    """Score, for each block, how much better a positive disparity matches than a negative one."""
    return _compute_cost_contrast(costs[0].min(0), costs[1].min(0), config)


def _compute_signed_vote_ratio(votes: Array) -> float:
    return float(votes.sum() / max(abs(votes).sum(), 1e-12))
