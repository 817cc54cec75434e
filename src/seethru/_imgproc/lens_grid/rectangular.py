"""Calibration of a square lens grid, and resampling of a capture along it with flat-field correction.

On a real sensor the grid is offset and slightly rotated, and its pitch is not an integer number of pixels.
"""

import logging
from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.stage_logging import log_stage
from seethru._imgproc.lens_grid.config import LensGridConfig
from seethru._imgproc.lens_grid.seams import fit_grid_to_seams
from seethru._imgproc.lens_grid.spectrum import (
    MAX_SPECTRUM_SIDE,
    compute_fourier_coefficient,
    find_lattice,
    refine_frequency,
)
from seethru._imgproc.warping import make_translation_matrix

_logger = logging.getLogger(__name__)

_MAX_BRIGHTNESS_SAMPLES = 16  # per lens side, for measuring each lens's brightness
_MIN_BRIGHT_LENS_COUNT = 4


@dataclass(frozen=True, eq=False)
class LensGrid:
    """A square grid of lenses.

    Attributes:
        to_sensor: (3, 3) homography from lens coordinates to pixels. Lens (r, c) spans x from c to c + 1, and y from r
            to r + 1.
        grid_shape: The number of rows and columns of lenses.
    """

    to_sensor: Array
    grid_shape: tuple[int, int]

    @property
    def corners(self) -> Array:
        """(4, 2) outer corners (x, y) in pixels, clockwise from the top left."""
        return cv2.perspectiveTransform(_make_rectangle_corners(self.grid_shape)[None], self.to_sensor)[0]

    @property
    def pitch(self) -> float:
        """The mean distance between adjacent lenses, in pixels."""
        return float(np.sum(_measure_side_lengths(self.corners)) / sum(self.grid_shape))

    def rectify_image(self, image: Array, samples_per_lens: int, interpolation: int = cv2.INTER_CUBIC) -> Array:
        """Resample an (H, W[, C]) image so that each lens spans exactly `samples_per_lens` pixels per side."""
        step, offset = 1 / samples_per_lens, 0.5 / samples_per_lens
        matrix = self.to_sensor @ [[step, 0, offset], [0, step, offset], [0, 0, 1]]
        height, width = (lens_count * samples_per_lens for lens_count in self.grid_shape)
        flags = interpolation | cv2.WARP_INVERSE_MAP
        rectified = cv2.warpPerspective(image, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)
        return rectified.reshape(height, width, *image.shape[2:])


@dataclass(frozen=True, eq=False)
class LensCells:
    """A rectified capture, in which every lens spans the same integer number of pixels.

    Attributes:
        image: (rows * samples_per_lens, columns * samples_per_lens, C) float32.
        valid_mask: Booleans of the same height and width, true where a ray was recorded with a sufficient response.
        samples_per_lens: The side of a lens, in pixels.
    """

    image: Array
    valid_mask: Array
    samples_per_lens: int

    def crop_centers(self, rows: int, columns: int) -> tuple[Array, Array]:
        """Return the image and the validity mask with only the central `rows` x `columns` pixels of each lens."""
        top = (self.samples_per_lens - rows) // 2
        left = (self.samples_per_lens - columns) // 2

        def crop_cells(array: Array) -> Array:
            cells = _reshape_by_lens(array, self.samples_per_lens)[:, top : top + rows, :, left : left + columns]
            return cells.reshape(len(cells) * rows, -1, *array.shape[2:])

        return crop_cells(self.image), crop_cells(self.valid_mask)

    def measure_illuminated_side(self) -> int:
        """Return the side, in pixels, of the largest central square that is valid in most lenses."""
        side = self.samples_per_lens
        valid_fraction = _reshape_by_lens(self.valid_mask, side).mean((0, 2))
        is_illuminated = valid_fraction >= 0.5 * valid_fraction.max()
        for margin in range(side // 2):
            if is_illuminated[margin : side - margin, margin : side - margin].all():
                return side - 2 * margin
        return side


def make_full_frame_grid(shape: tuple[int, ...], grid_shape: tuple[int, int]) -> LensGrid:
    """Return the grid of `grid_shape` (rows, columns) lenses that exactly fills an image of `shape`."""
    pitch_y, pitch_x = shape[0] / grid_shape[0], shape[1] / grid_shape[1]
    return LensGrid(np.array([[pitch_x, 0, -0.5], [0, pitch_y, -0.5], [0, 0, 1]]), grid_shape)


def match_full_frame_grid(
    measured_grid: LensGrid,
    shape: tuple[int, ...],
    config: LensGridConfig = LensGridConfig(),
) -> LensGrid | None:
    """Find the full-frame grid with an integer pitch that contains a measured grid, within the measurement error.

    Args:
        measured_grid: The result of `detect_lens_grid`.
        shape: The image's shape.
        config: The thresholds.

    Returns:
        That grid, or None if there is none.
    """
    pitch = round(measured_grid.pitch)
    corners = (measured_grid.corners + 0.5) / pitch  # in lenses
    spanned_shape = np.abs(np.diff(corners.round()[[0, 2]], axis=0)[0, ::-1])
    if shape[0] % pitch or shape[1] % pitch or (spanned_shape != measured_grid.grid_shape).any():
        return None
    is_aligned = np.abs(corners - corners.round()).max() * pitch < config.max_corner_error_px
    return make_full_frame_grid(shape, (shape[0] // pitch, shape[1] // pitch)) if is_aligned else None


def make_grid_from_corners(
    corners: Array, grid_shape: tuple[int, int] | None, pitch: float | None, name: str
) -> LensGrid:
    """Create a grid from the outer corners of the array.

    Args:
        corners: (4, 2) corners (x, y) in pixels, in any order.
        grid_shape: The number of rows and columns of lenses, or None to derive it from `pitch`.
        pitch: The approximate pitch in pixels, or None if it is unknown.
        name: The image's name in error messages.

    Returns:
        The grid.
    """
    offsets = corners - corners.mean(0)
    corners = corners[np.argsort(np.arctan2(offsets[:, 1], offsets[:, 0]))]
    side_lengths = _measure_side_lengths(corners)
    if grid_shape is None:
        if pitch is None:
            message = f"the lenses in {name} could not be counted; give a white frame, or their rows and columns"
            raise InputError(message, white=..., grid=...)
        grid_shape = round(side_lengths[0] / pitch), round(side_lengths[1] / pitch)
    outline = corners.astype(np.float32)
    if min(grid_shape) < 1 or (side_lengths < np.multiply(grid_shape, 2)).any() or not cv2.isContourConvex(outline):
        raise InputError(f"the corners {corners.tolist()} do not enclose the lenses; give (x, y) in pixels")
    lens_corners = _make_rectangle_corners(grid_shape).astype(np.float32)
    return LensGrid(cv2.getPerspectiveTransform(lens_corners, outline), grid_shape)


def detect_lens_grid(
    image: Array,
    name: str,
    *,
    grid_shape: tuple[int, int] | None = None,
    pitch_range: tuple[float, float] | None = None,
    use_seams: bool = False,
    is_upright: bool = False,
    config: LensGridConfig = LensGridConfig(),
) -> LensGrid | None:
    """Locate a square grid of lenses.

    Args:
        image: An (H, W) float32 white frame or capture.
        name: The image's name in error messages.
        grid_shape: The number of rows and columns of lenses. By default, all illuminated lenses inside the image.
        pitch_range: The minimum and maximum pitch to consider, in pixels.
        use_seams: Whether to fit the seams instead of the vignetting. A capture of elemental images needs this,
            because the scene dominates its brightness.
        is_upright: Whether those elemental images are upright rather than inverted.
        config: The thresholds.

    Returns:
        The grid, or None if the image shows none.

    Raises:
        InputError: The grid is hexagonal, ambiguous, or smaller than `grid_shape`.
    """
    min_pitch, max_pitch = pitch_range or (config.min_pitch_px, min(image.shape) / config.min_lenses_per_side)
    pitch_range = max(min_pitch, config.min_pitch_px), max_pitch
    with log_stage(_logger, "detect lens grid") as values:
        frequency = _detect_vignetting_frequency(image, pitch_range, name, config)
        grid = None
        if not use_seams and frequency is not None:
            grid = _fit_array_to_vignetting(image, frequency, grid_shape, name, config)
        elif use_seams and (fit := fit_grid_to_seams(image, pitch_range, is_upright, config)) is not None:
            if not fit.is_confident:
                raise _make_calibration_error(
                    f"the lens grid in {name} cannot be distinguished from the repetition of the scene"
                )
            grid = _find_array_extent(image, fit.to_sensor, grid_shape, name, config)
        values.update(use_seams=use_seams, grid_shape=grid and grid.grid_shape, pitch_px=grid and grid.pitch)
    return grid


def has_seams(image: Array, grid_shape: tuple[int, int], config: LensGridConfig = LensGridConfig()) -> bool:
    """Test whether an image consists of elemental images that fill it exactly.

    Args:
        image: (H, W) floats. H and W are multiples of the rows and columns in `grid_shape`.
        grid_shape: The number of rows and columns of lenses.
        config: The thresholds.

    Returns:
        True if, along both axes, the mean gradient is clearly highest at the borders between lenses.
    """
    for oriented_image, lens_count in ((image, grid_shape[0]), (image.T, grid_shape[1])):
        row_gradients = np.abs(np.diff(oriented_image, axis=0, append=oriented_image[:1])).mean(1)
        gradients = row_gradients.reshape(lens_count, -1)[:-1]  # the last column is at the seams
        if gradients.size <= lens_count:
            continue
        if gradients[:, -1].mean() <= config.min_seam_gradient_ratio * gradients[:, :-1].mean(0).max():
            return False
    return True


def resample_lens_cells(
    image: Array,
    valid_mask: Array | None,
    white_frame: Array | None,
    grid: LensGrid,
    samples_per_lens: int,
    *,
    is_elemental: bool,
    config: LensGridConfig = LensGridConfig(),
) -> LensCells:
    """Rectify a capture along its lens grid, and correct its vignetting.

    Args:
        image: The (H, W, C) float32 capture, with the dark frame subtracted.
        valid_mask: (H, W) booleans, or None if all pixels are valid.
        white_frame: (H, W, 1 or C) float32, with the dark frame subtracted; None to estimate the vignetting.
        grid: The lens grid.
        samples_per_lens: The side of a lens in the output, in pixels.
        is_elemental: Whether each lens records an elemental image, rather than the directions of one scene point.
        config: The thresholds.

    Returns:
        The corrected cells, which are zero where they are invalid.
    """
    rectified = grid.rectify_image(image, samples_per_lens)
    sensor_mask = (
        np.ones(image.shape[:2], np.uint8) if valid_mask is None else cv2.erode(valid_mask.view(np.uint8), None)
    )
    # A border of zeros invalidates the samples that lie outside the sensor.
    padded_grid = LensGrid(make_translation_matrix(1, 1) @ grid.to_sensor, grid.grid_shape)
    rectified_mask = padded_grid.rectify_image(np.pad(sensor_mask, 1), samples_per_lens, cv2.INTER_NEAREST).view(bool)
    if white_frame is None:
        lens_response = _estimate_flat_field(rectified, samples_per_lens, is_elemental, config)
        flat_field = np.tile(lens_response, (*grid.grid_shape, 1))
    else:
        flat_field = grid.rectify_image(white_frame, samples_per_lens)
        flat_field /= np.maximum(np.median(_reshape_by_lens(flat_field, samples_per_lens), (0, 2)).max((0, 1)), 1e-12)
    rectified_mask &= flat_field.min(2) > config.min_flat_field
    if not _is_pixel_aligned(grid, samples_per_lens):  # interpolation mixes a lens's outer samples with its neighbors'
        cell_masks = _reshape_by_lens(rectified_mask, samples_per_lens)
        cell_masks[:, [0, -1]] = cell_masks[:, :, :, [0, -1]] = False
    rectified *= rectified_mask[..., None] / np.maximum(flat_field, config.min_flat_field)
    return LensCells(rectified, rectified_mask, samples_per_lens)


def _make_calibration_error(cause: str) -> InputError:
    return InputError(f"{cause}; give a white frame, or the array's corners", white=..., corners=...)


def _make_rectangle_corners(shape: tuple[int, int]) -> Array:
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]], float) * shape[::-1]


def _measure_side_lengths(corners: Array) -> Array:
    """Return the mean height and width of a quadrilateral."""
    return np.linalg.norm(corners - np.roll(corners, 1, 0), axis=1).reshape(2, 2).mean(0)


def _detect_vignetting_frequency(
    image: Array, pitch_range: tuple[float, float], name: str, config: LensGridConfig
) -> complex | None:
    """Return the row frequency of a square vignetting pattern, or None. Raise InputError for a hexagonal one."""
    lattice = find_lattice(image, pitch_range, config)
    if lattice is None:
        return None
    if abs(compute_fourier_coefficient(image, lattice.frequency)) < config.min_vignetting_amplitude * abs(image.mean()):
        return None
    if lattice.is_hexagonal:
        raise InputError(
            f"{name} has a hexagonal lens grid. Decode a Lytro or Raytrix raw file first, with PlenoptiCam or the "
            "Light Field Toolbox. If each lens records a complete image, give that layout and a white frame",
            layout="elemental",
            white=...,
        )
    return lattice.frequency


def _fit_array_to_vignetting(
    image: Array, frequency: complex, grid_shape: tuple[int, int] | None, name: str, config: LensGridConfig
) -> LensGrid:
    """Fit the grid to the entire image, and then again inside the array, whose outline biases the phase."""
    to_sensor = _fit_grid_to_vignetting(image, frequency, np.array([[0, 0], image.shape[::-1]]), config)
    initial_grid = _find_array_extent(image, to_sensor, grid_shape, name, config)
    inner_box = np.sort(initial_grid.corners, 0)[1:3].round().astype(int).clip(0, image.shape[::-1])
    to_sensor = _fit_grid_to_vignetting(image, frequency, inner_box, config)
    return _find_array_extent(image, to_sensor, grid_shape, name, config)


def _fit_grid_to_vignetting(image: Array, frequency: complex, box: Array, config: LensGridConfig) -> Array:
    """Return the affine map from lenses to pixels that fits the vignetting between the two corners (x, y) of `box`."""
    (left, top), (right, bottom) = box
    crop = image[top:bottom, left:right]
    search_radius = config.peak_search_radius / min(*crop.shape, MAX_SPECTRUM_SIDE)
    to_lenses = np.eye(3)
    for axis, initial_frequency in enumerate((frequency, 1j * frequency)):
        refined = refine_frequency([crop], initial_frequency, np.ones(1), search_radius)
        # A lens's border is half a pitch from its brightest point.
        border_phase = 0.5 - np.angle(compute_fourier_coefficient(crop, refined)) / (2 * np.pi)
        to_lenses[axis] = refined.real, refined.imag, -border_phase - refined.real * left - refined.imag * top
    return np.linalg.inv(to_lenses)


def _find_array_extent(
    image: Array, to_sensor: Array, grid_shape: tuple[int, int] | None, name: str, config: LensGridConfig
) -> LensGrid:
    """Determine which lenses of an unbounded grid form the array."""
    image_corners = _make_rectangle_corners(image.shape)[None] - 0.5
    outline = np.sort(cv2.perspectiveTransform(image_corners, np.linalg.inv(to_sensor))[0], 0)  # in lens coordinates
    # Counted lenses must lie inside the image. If `grid_shape` is given, the rotation may cut off the array's corners.
    lower_bound, upper_bound = outline[1:3] if grid_shape is None else (outline[0] - 0.5, outline[3] + 0.5)
    origin = np.ceil(lower_bound - config.max_overhang)
    columns, rows = (np.floor(upper_bound + config.max_overhang) - origin).astype(int).tolist()
    if min(rows, columns) < 2 or (grid_shape is not None and (rows < grid_shape[0] or columns < grid_shape[1])):
        pitch = np.linalg.norm(to_sensor[:2, 0])
        raise InputError(
            f"{name} shows lenses {pitch:.2f} pixels apart, too few for its grid; check the grid size or the rig file",
            grid=...,
        )

    candidates = LensGrid(to_sensor @ make_translation_matrix(*origin), (rows, columns))
    brightness = _measure_lens_brightness(image, candidates)
    if grid_shape is None:
        top, bottom = _find_illuminated_rows(brightness, config)[[0, -1]].tolist()
        left, right = _find_illuminated_rows(brightness.T, config)[[0, -1]].tolist()
        grid_shape = bottom - top + 1, right - left + 1
    else:
        x_span, y_span = (outline.reshape(2, 2, 2).mean(1) - origin).T
        left = _find_first_lens_row(brightness.T, grid_shape[1], x_span, name, config)
        top = _find_first_lens_row(brightness, grid_shape[0], y_span, name, config)
    return LensGrid(candidates.to_sensor @ make_translation_matrix(left, top), grid_shape)


def _measure_lens_brightness(image: Array, grid: LensGrid) -> Array:
    """Return the (rows, columns) mean of each lens's interior, which excludes light that leaks across a seam."""
    side = min(round(grid.pitch), _MAX_BRIGHTNESS_SAMPLES)
    cells = _reshape_by_lens(grid.rectify_image(image, side, cv2.INTER_LINEAR), side)
    interior = slice(side // 8, side - side // 8)
    return cells[:, interior, :, interior].mean((1, 3))


def _find_illuminated_rows(brightness: Array, config: LensGridConfig) -> Array:
    """Return the indices of the lens rows whose mean brightness is comparable to the median row's."""
    row_brightness = brightness.mean(1) - min(brightness.mean(1).min(), 0)
    return np.flatnonzero(row_brightness >= config.min_row_brightness * np.median(row_brightness))


def _find_first_lens_row(
    brightness: Array, row_count: int, image_span: Array, name: str, config: LensGridConfig
) -> int:
    """Return the first row of an array of `row_count` rows, in an image whose borders are at rows `image_span`."""
    # An object on black illuminates the outer rows only dimly, and an unsubtracted dark frame brightens every row.
    # Of three criteria, use the one whose extent is closest to `row_count`.
    row_maxima = brightness.max(1) - brightness.min()
    row_sets = (
        np.flatnonzero(row_maxima >= config.min_dim_lens_brightness * row_maxima.max()),
        _find_illuminated_rows(brightness - brightness.min(), config),
        _find_illuminated_rows(brightness, config),
    )
    first, last = min(row_sets, key=lambda rows: abs(rows[-1] - rows[0] + 1 - row_count))[[0, -1]]

    starts = np.arange(len(brightness) - row_count + 1)
    overlaps = np.minimum(starts + row_count - 1, last) - np.maximum(starts, first)
    starts = starts[overlaps == overlaps.max()]
    center_offsets = np.abs(starts + row_count / 2 - image_span.mean())
    start = int(starts[center_offsets.argmin()])

    # Dark lenses look like the margin. The array must then be centered on the image or on its illuminated rows.
    is_inside = (starts >= image_span[0] - config.max_overhang) & (
        starts + row_count <= image_span[1] + config.max_overhang
    )
    is_ambiguous = last - first + 1 < row_count and is_inside.sum() > 1
    is_centered = center_offsets.min() <= config.max_center_offset or 2 * start + row_count == first + last + 1
    if is_ambiguous and not is_centered:
        raise _make_calibration_error(f"the outer lenses in {name} are dark, so it does not show where the array ends")
    return start


def _reshape_by_lens(array: Array, side: int) -> Array:
    """Return a (rows, side, columns, side[, C]) view of a rectified image."""
    return array.reshape(len(array) // side, side, -1, side, *array.shape[2:])


def _is_pixel_aligned(grid: LensGrid, samples_per_lens: int) -> bool:
    """Return whether rectification copies pixels without interpolating."""
    corners = grid.corners + 0.5
    return bool(np.abs(corners - corners.round()).max() < 0.01 and abs(grid.pitch - samples_per_lens) < 1e-3)


def _estimate_flat_field(rectified: Array, side: int, is_elemental: bool, config: LensGridConfig) -> Array:
    """Return the (side, side, 1) relative response of a lens, estimated from all lenses of a capture."""
    samples = _reshape_by_lens(rectified.mean(2), side).transpose(1, 3, 0, 2).reshape(side, side, -1)
    if is_elemental:  # oblique rays miss an object more often, but in some lenses they still hit its brightest parts
        lens_count = max(_MIN_BRIGHT_LENS_COUNT, round(config.bright_lens_fraction * samples.shape[2]))
        samples = np.sort(samples)[..., -lens_count:]
    response = samples.mean(2)
    response = (response + response[::-1, ::-1]) / 2  # cancels a brightness gradient in the scene
    response /= max(float(response.max()), 1e-12)
    return (response if response.min() < config.uniform_response_level else np.ones_like(response))[..., None]
