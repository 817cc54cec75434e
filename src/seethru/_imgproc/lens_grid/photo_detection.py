"""Recognizing a photograph through a lens array: a grid of cells, each of which repeats its neighbors' content."""

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.lens_grid.config import LensGridConfig
from seethru._imgproc.lens_grid.rectangular import LensGrid
from seethru._imgproc.lens_grid.regions import find_illuminated_boxes
from seethru._imgproc.lens_grid.seams import fit_grid_to_seams
from seethru._imgproc.warping import make_resize_matrix, make_translation_matrix

_CELL_SIDE = 16  # samples
_MAX_SHIFT = 5  # samples; an object at three times the lens-to-sensor gap
_MIN_PITCH_PX = 10.0  # above the blocks of JPEG


def detect_elemental_pitch(image: Array, config: LensGridConfig = LensGridConfig()) -> float | None:
    """Test whether an image consists of elemental images.

    Args:
        image: (H, W) float32.
        config: The thresholds.

    Returns:
        Their pitch in pixels, or None for an ordinary photograph.
    """
    pitch_range = _MIN_PITCH_PX, min(image.shape) / config.min_lenses_per_side
    if (fit := fit_grid_to_seams(image, pitch_range, False, config)) is None:
        return None
    pitch = float(np.linalg.norm(fit.to_sensor[:2, 0]))
    left, top, right, bottom = find_illuminated_boxes(image, config)[-1]
    image, to_sensor = image[top:bottom, left:right], make_translation_matrix(-left, -top) @ fit.to_sensor
    if min(image.shape) < 3 * pitch:
        return None
    reduction = max(int(pitch / _CELL_SIDE), 1)
    reduced = cv2.resize(image, None, None, 1 / reduction, 1 / reduction, cv2.INTER_AREA)
    grid_shape = int(len(image) / pitch), int(image.shape[1] / pitch)
    center = np.linalg.solve(to_sensor, (image.shape[1] / 2, len(image) / 2, 1))[:2]
    origin = np.round(center - np.divide(grid_shape[::-1], 2))
    to_reduced = make_resize_matrix(1 / reduction, 1 / reduction) @ to_sensor @ make_translation_matrix(*origin)
    rectified = LensGrid(to_reduced, grid_shape).rectify_image(reduced, _CELL_SIDE, cv2.INTER_LINEAR)
    cells = rectified.reshape(grid_shape[0], _CELL_SIDE, grid_shape[1], _CELL_SIDE)
    # Tiles and fences repeat exactly, so each cell's multiple of the mean cell is subtracted.
    pattern = cells.mean((0, 2), keepdims=True)
    pattern -= pattern.mean()
    cells = cells - pattern * (cells * pattern).sum((1, 3), keepdims=True) / (np.square(pattern).sum() + 1e-20)
    similarity = min(_correlate_adjacent_cells(cells), _correlate_adjacent_cells(cells.transpose(2, 3, 0, 1)))
    return pitch if similarity > config.min_cell_correlation else None


def _correlate_adjacent_cells(cells: Array) -> float:
    """Return the best correlation of the vertical gradient between (rows, h, columns, w) cells and those below."""
    gradient = np.diff(cells, axis=1).reshape(len(cells), _CELL_SIDE - 1, -1, 4).mean(3)  # averaged against noise
    correlations = []
    for shift in range(-_MAX_SHIFT, _MAX_SHIFT + 1):
        upper = gradient[:-1, max(-shift, 0) : _CELL_SIDE - 1 - max(shift, 0)]
        lower = gradient[1:, max(shift, 0) : _CELL_SIDE - 1 - max(-shift, 0)]
        correlations.append((upper * lower).sum() / np.sqrt(np.square(upper).sum() * np.square(lower).sum() + 1e-20))
    return float(max(correlations))
