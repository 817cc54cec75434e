"""Assigning views to the rows and columns of a grid: first from their file names, then from their parallax."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.geometry import CameraGrid, Geometry
from seethru._core.stage_logging import log_stage
from seethru._imgproc.view_order import (
    build_scan_table,
    compute_view_distances,
    detect_scan_layout,
    estimate_grid_orientation,
    find_uniform_run_length,
    has_consistent_row_direction,
    has_orthogonal_parallax,
    undo_serpentine_order,
)

_logger = logging.getLogger(__name__)

_DECIMAL_PATTERN = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_INTEGER_PATTERN = re.compile(r"-?[0-9]+")
_AUXILIARY_NAME_PATTERN = re.compile(
    r"mask|depth|disp(?:arity|(?![a-z]))|(?<![a-z])(?:gt|seg|conf)(?![a-z])|label|objectid|thumb"
)
_MAX_INDEX_CANDIDATES = 8  # the varying numeric fields of a file name that are tried as row and column indices
_MAX_CONCATENATED_DIGITS = 8
_MIN_DISTANCE_GROWTH = 0.1  # per additional lag in a linear scan, as a fraction of the distance at lag 1

type _NumericField = Sequence[re.Match[str]]
"""The match of one number, such as the second, in every file name."""


class _GridAxis(NamedTuple):
    """A numeric field as a grid axis: its sorted distinct `values`, and each file's index into them."""

    field: _NumericField
    values: Array
    indices: Array


def select_view_files(paths: Sequence[Path]) -> list[Path]:
    """Select the views among a directory's images, excluding masks, depth maps and thumbnails.

    Args:
        paths: The images; at least one.

    Returns:
        The largest group whose names differ only in numbers, or all of `paths` if no two names are alike.

    Raises:
        InputError: A second group is more than half as large.
    """
    groups = defaultdict(list)
    for path in paths:
        groups[_get_name_template(path)].append(path)
    view_groups = {
        template: [path for path in group if path.suffix.lower() != ".pfm"] or group
        for template, group in groups.items()
        if len(group) > 1 and not _AUXILIARY_NAME_PATTERN.search(template)
    }
    largest_group, *other_groups = sorted((view_groups or groups).values(), key=len, reverse=True)
    if len(largest_group) == 1:
        return list(paths)
    if other_groups and 2 * len(other_groups[0]) > len(largest_group):
        raise InputError(
            f"{paths[0].parent} holds more than one set of images, such as {largest_group[0].name} and "
            f"{other_groups[0][0].name}; list the files of one set, or move them to a separate directory"
        )
    return largest_group


def infer_grid_from_names(paths: Sequence[Path], grid: tuple[int, int] | None) -> Array:
    """Order views by the numbers in their file names.

    Args:
        paths: The N view files.
        grid: The expected rows and columns. If it has N cells, gaps in the numbering are accepted.

    Returns:
        Indices into `paths`: 2-D if the names hold two indices, of which the first selects the row; otherwise (N,),
        in numerical order.

    Raises:
        InputError: The numbering has a gap or a duplicate.
    """
    allow_gaps = grid is not None and grid[0] * grid[1] == len(paths)
    if len({_get_name_template(path) for path in paths}) > 1 or len({path.name for path in paths}) == 1:
        return np.arange(len(paths))
    for pattern in (_DECIMAL_PATTERN, _INTEGER_PATTERN):
        matches = [list(pattern.finditer(path.stem)) for path in paths]
        if len(set(map(len, matches))) == 1:
            index_table = _parse_index_pairs(paths, list(zip(*matches, strict=True)), allow_gaps)
            if index_table is not None:
                return index_table
    matches = [list(_DECIMAL_PATTERN.finditer(path.stem)) for path in paths]
    varying_fields = [field for field in zip(*matches, strict=True) if len({match[0] for match in field}) > 1]
    if not varying_fields:
        return np.arange(len(paths))
    values = [_parse_field_values(field) for field in varying_fields]
    if len(set(zip(*values, strict=True))) < len(paths):
        raise InputError(f"{_format_duplicate_paths(paths, values)} have the same number; keep one of them")
    if len(varying_fields) == 1:
        (field,) = varying_fields
        if (index_table := _parse_concatenated_indices([match[0] for match in field])) is not None:
            return index_table
        if not allow_gaps and (missing_number := _find_missing_number(np.sort(values[0]))) is not None:
            raise _make_missing_view_error(paths[0], [(field, missing_number)])
    return np.lexsort(values[::-1])


def _get_name_template(path: Path) -> str:
    return _DECIMAL_PATTERN.sub("#", path.stem.casefold())


def _parse_field_values(field: _NumericField) -> Array:
    """Parse a field's numbers. A hyphen that follows a letter or digit in every name is a separator, not a sign."""
    values = np.array([float(match[0]) for match in field])
    is_separator = all(match[0][0] == "-" and match.string[: match.start()][-1:].isalnum() for match in field)
    return -values if is_separator else values


def _parse_index_pairs(paths: Sequence[Path], fields: Sequence[_NumericField], allow_gaps: bool) -> Array | None:
    """Return the (rows, columns) index table of the two fields that identify the files most compactly, or None."""
    view_count = len(paths)
    axes = [_GridAxis(field, *np.unique(_parse_field_values(field), return_inverse=True)) for field in fields]
    candidate_axes = [axis for axis in axes if 1 < len(axis.values) < view_count][:_MAX_INDEX_CANDIDATES]
    axis_pairs = [
        (first, second)
        for first, second in combinations(candidate_axes, 2)
        if len(set(zip(first.indices, second.indices, strict=True))) == view_count
    ]
    if not axis_pairs:
        return None
    row_axis, column_axis = min(axis_pairs, key=lambda pair: len(pair[0].values) * len(pair[1].values))
    row_values, column_values = row_axis.values, column_axis.values
    # Numbers that fill less than two thirds of the grid are timestamps or coordinates, not indices.
    if 3 * view_count < 2 * len(row_values) * len(column_values):
        return None
    index_table = np.full((len(row_values), len(column_values)), -1)
    index_table[row_axis.indices, column_axis.indices] = np.arange(view_count)
    missing_cells = [(row_values[row], column_values[column]) for row, column in np.argwhere(index_table < 0)]
    if not allow_gaps and (missing_row := _find_missing_number(row_values)) is not None:
        missing_cells.append((missing_row, column_values[0]))
    if not allow_gaps and (missing_column := _find_missing_number(column_values)) is not None:
        missing_cells.append((row_values[0], missing_column))
    if missing_cells:
        row_value, column_value = missing_cells[0]
        raise _make_missing_view_error(paths[0], [(row_axis.field, row_value), (column_axis.field, column_value)])
    return index_table


def _parse_concatenated_indices(texts: list[str]) -> Array | None:
    """Return the index table for numbers such as 0101, 0102, ... 0505, whose two indices have no separator."""
    digit_count = len(texts[0])
    if digit_count % 2 or digit_count > _MAX_CONCATENATED_DIGITS:
        return None
    if any(len(text) != digit_count or not text.isdecimal() for text in texts):
        return None
    values = np.array(texts).astype(int)
    rows, columns = (len(np.unique(part)) for part in divmod(values, 10 ** (digit_count // 2)))
    is_counter = len(set(np.diff(np.sort(values)))) == 1
    if rows * columns == len(texts) and rows > 1 and not is_counter:
        return np.argsort(values).reshape(rows, columns)
    return None


def _find_missing_number(sorted_values: Array) -> float | None:
    """Return the first term missing from an arithmetic sequence in which at least two thirds of the steps are equal."""
    steps = np.diff(sorted_values).round(6)
    modal_step, modal_count = Counter(steps.tolist()).most_common(1)[0]
    if modal_count == len(steps) or 3 * modal_count < 2 * len(steps) or (steps % modal_step).any():
        return None
    return float(sorted_values[np.argmax(steps > modal_step)] + modal_step)


def _format_duplicate_paths(paths: Sequence[Path], values: list[Array]) -> str:
    keys = list(zip(*values, strict=True))
    duplicate_key = Counter(keys).most_common(1)[0][0]
    return " and ".join([str(path) for path, key in zip(paths, keys, strict=True) if key == duplicate_key][:2])


def _make_missing_view_error(first_path: Path, missing_values: list[tuple[_NumericField, float]]) -> InputError:
    """Build an error that names the missing file, with its numbers formatted as in the other names."""
    stem = first_path.stem
    for field, missing_value in reversed(missing_values):
        values = _parse_field_values(field)
        nearest_index = int(np.abs(values - missing_value).argmin())
        text = field[nearest_index][0]
        if values[nearest_index] != missing_value:
            digit_count = min(len(match[0].lstrip("-")) for match in field)
            sign = "-" if text[0] == "-" else ""
            text = f"{sign}{abs(missing_value):0{digit_count}.12g}"
        stem = stem[: field[0].start()] + text + stem[field[0].end() :]
    missing_path = first_path.with_name(stem + first_path.suffix)
    return InputError(f"the view {missing_path} is missing; restore it, or list only the files of a complete grid")


def check_grid_shape(view_order: Array, grid: tuple[int, int] | None, source_name: object) -> None:
    """Raise `InputError` if the specified grid contradicts the files.

    Args:
        view_order: View indices, (rows, columns) or (N,). A table may be the transpose of `grid`.
        grid: The specified rows and columns, or None.
        source_name: The input's name, for error messages.
    """
    if grid is None:
        return
    rows, columns = grid
    if view_order.size != rows * columns:
        raise InputError(
            f"{source_name} has {view_order.size} views, but a grid of {rows}x{columns} needs {rows * columns}"
        )
    if view_order.ndim == 2 and sorted(view_order.shape) != sorted(grid):
        raise InputError(
            f"{source_name} is a grid of {view_order.shape[0]}x{view_order.shape[1]}, not {rows}x{columns}"
        )


def infer_grid_indices(
    views: Array, view_order: Array, grid: tuple[int, int] | None, geometry: Geometry | None, source_name: object
) -> Array:
    """Arrange views so that parallax is horizontal along a row and has the same sign along both axes.

    Args:
        views: (N, H, W, C) pixels.
        view_order: Indices into `views`: a 2-D table of any orientation, or (N,) in capture order.
        grid: The expected rows and columns, if specified.
        geometry: The capture geometry, if specified.
        source_name: The input's name, for error messages.

    Returns:
        (rows, columns) indices into `views`.

    Raises:
        InputError: `grid` is None, and the views do not form a grid.
    """
    with log_stage(_logger, "infer view grid") as values:
        index_table = view_order
        if view_order.ndim != 2:
            scan_table = _infer_scan_table(views, view_order, grid, source_name)
            index_table = undo_serpentine_order(views, view_order[scan_table])
        orientation = estimate_grid_orientation(views, index_table)
        values.update(table_shape=index_table.shape, orientation=orientation)
    if orientation is None:
        return index_table if grid in (None, index_table.shape) else index_table.T
    if orientation.is_transposed:
        index_table = index_table.T
    if orientation.has_reversed_rows:
        index_table = index_table[::-1]
    # Parallel cameras cannot produce negative disparity, so it means that both axes are reversed.
    has_parallel_cameras = isinstance(geometry, CameraGrid) and geometry.converge_mm is None
    return index_table[::-1, ::-1] if has_parallel_cameras and orientation.has_negative_disparity else index_table


def _infer_scan_table(views: Array, view_order: Array, grid: tuple[int, int] | None, source_name: object) -> Array:
    """Split a sequence of views into scan lines, and return a 2-D table of indices into `view_order`."""
    view_count = len(view_order)
    if grid is not None and 1 in grid:
        return np.arange(view_count).reshape(grid)
    ordered_views = [views[index] for index in view_order]
    distances = compute_view_distances(ordered_views, use_blur=False)
    low_pass_distances = compute_view_distances(ordered_views, use_blur=True)
    row_lengths = list(grid or range(2, len(distances) // 2 + 1))
    scan_layouts = [detect_scan_layout(matrix, row_lengths) for matrix in (distances, low_pass_distances)]
    candidate_tables = [
        build_scan_table(view_count // layout[0], *layout)
        for layout in scan_layouts
        if layout and view_count % layout[0] == 0
    ]
    for table in candidate_tables:
        if has_consistent_row_direction(views, view_order[table]):
            return table

    # A periodic occluder looks alike from many positions, which confounds the distances but not the parallax.
    side = math.isqrt(view_count)
    is_square = side**2 == view_count
    square_shapes = [(side, side)] if is_square else []
    for shape in [grid, grid[::-1]] if grid else square_shapes:
        for is_serpentine in (False, True):
            table = build_scan_table(*shape, is_serpentine)
            if has_orthogonal_parallax(views, view_order[table]):
                return table

    if candidate_tables and (
        grid is not None or estimate_grid_orientation(views, view_order[candidate_tables[0]]) is not None
    ):
        return candidate_tables[0]
    if grid is not None:
        return np.arange(view_count).reshape(grid)
    if row_length := find_uniform_run_length(ordered_views):
        return np.arange(view_count).reshape(-1, row_length)
    # In a single linear scan, the mean distance between views increases with their lag.
    lag_distances = [np.diagonal(distances, lag).mean() for lag in range(1, min(side + 1, len(distances)))]
    if is_square and not (np.diff(lag_distances) > _MIN_DISTANCE_GROWTH * lag_distances[0]).all():
        return np.arange(view_count).reshape(side, side)
    rows = max(rows for rows in range(1, side + 1) if view_count % rows == 0)
    raise InputError(
        f"{source_name} has {view_count} views, which show no grid; restore any that are missing, specify the grid, "
        "or read them as frames from a handheld camera",
        grid=f"{rows}x{view_count // rows}",
        layout="sweep",
    )
