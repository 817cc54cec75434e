"""Simulated integral imaging: ray-traced pickup of textured planes through a pinhole array. Lengths are in millimeters.

The module also renders the sensor image behind round lenses.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array, drop_singleton_channel, normalize_to_float
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.geometry import LensArray, Viewpoints
from seethru._core.images import convert_input_pixels, split_pixels_and_validity
from seethru._core.light_field import LightField
from seethru._core.options import validate_positive, validate_positive_integer
from seethru._lightfield.projection import compute_lens_array_disparity

PAPER_ARRAY = LensArray(lenses=(30, 30), pitch_mm=1.08, gap_mm=3.0)
"""The array of Lee, Liliana and Shin. The paper omits the gap; 3 mm reproduces its sub-images."""

PAPER_PIXELS_PER_LENS = 30
MAX_RAYS_PER_SIDE = 8192
"""The limit on traced rays along one side of the sensor, at which a color pickup uses 3 GB."""

_LENS_DIAMETER = 0.98  # in pitches


@dataclass(frozen=True, eq=False)
class Plane:
    """A textured plane parallel to the array.

    Attributes:
        image: (H, W) or (H, W, 3). An alpha channel is its opacity, and masked or NaN pixels are transparent.
        z_mm: Its distance from the pinholes.
        opacity: (h, w) in [0, 1], spanning the image; None for an opaque plane.
        width_mm: Its width; None for the array's width. The height follows from the image's aspect ratio.
        centre_mm: (x, y) of its centre, right and down from the axis.
    """

    image: Array
    z_mm: float
    _: KW_ONLY
    opacity: Array | None = None
    width_mm: float | None = None
    centre_mm: tuple[float, float] = (0.0, 0.0)

    def __post_init__(self) -> None:
        validate_positive(z_mm=self.z_mm, width_mm=self.width_mm)
        image = np.asanyarray(self.image)
        if image.ndim not in (2, 3) or image.size == 0:
            raise InputError(f"a plane's image must have shape (H, W[, channels]), not {image.shape}")
        image = np.atleast_3d(convert_input_pixels(image))
        pixels, valid_mask = split_pixels_and_validity(image, "a plane's image")
        opacity = self.opacity
        if opacity is None and valid_mask is not None:
            has_alpha = image.shape[2] in (2, 4)
            opacity = np.where(valid_mask, normalize_to_float(image[..., -1]), 0) if has_alpha else valid_mask
        if opacity is not None and (np.ndim(opacity) != 2 or not np.isfinite(opacity).all()):
            raise InputError(f"a plane's opacity must be (H, W) finite numbers, not of shape {np.shape(opacity)}")
        object.__setattr__(self, "image", normalize_to_float(pixels))
        if opacity is not None:
            object.__setattr__(self, "opacity", normalize_to_float(np.ma.filled(opacity, 0)).clip(0, 1))


@block_forks
def pick_up(
    planes: Sequence[Plane], array: LensArray = PAPER_ARRAY, *, pixels: int = PAPER_PIXELS_PER_LENS, samples: int = 1
) -> LightField:
    """Record flat objects and occluders through a pinhole array, against black.

    Args:
        planes: The planes, in any order. Nearer planes occlude farther ones.
        array: The pinhole array.
        pixels: Sensor pixels across one elemental image.
        samples: Rays traced across one pixel. With more than one, edges are antialiased, as on a real sensor.

    Returns:
        One upright float32 view per pinhole. `seethru.paper.elemental_from_field` gives the sensor image.

    Examples:
        >>> pick_up([Plane(np.ones((8, 8)), z_mm=45)]).views.shape
        (30, 30, 30, 30)
    """
    validate_positive_integer(pixels=pixels, samples=samples)
    rows, columns = array.lenses
    rays_per_lens = pixels * samples
    if not planes:
        raise InputError("pick_up needs at least one plane")
    ray_count = round(max(array.size_mm) / array.pitch_mm) * rays_per_lens
    if ray_count > MAX_RAYS_PER_SIDE:
        raise InputError(f"lenses x pixels x samples is {ray_count} per side; the limit is {MAX_RAYS_PER_SIDE}")
    channel_count = max(plane.image.shape[2] for plane in planes)
    centers_mm = array.centres * array.pitch_mm
    views = np.empty((rows * columns, pixels, pixels, channel_count), np.float32)
    # Where each ray meets the sensor, in pitches from the axis of its lens.
    sensor_offsets = (np.arange(rays_per_lens) + 0.5) / rays_per_lens - 0.5
    # The rays of lenses with equal y intersect a plane on a rectilinear grid, so sampling is separable.
    row_y_mm, row_indices = np.unique(centers_mm[:, 1].round(9), return_inverse=True)
    for row_index, y_mm in enumerate(row_y_mm):
        lens_indices = np.flatnonzero(row_indices == row_index)
        radiance = np.zeros((rays_per_lens, len(lens_indices) * rays_per_lens, channel_count), np.float32)
        for plane in sorted(planes, key=lambda plane: -plane.z_mm):
            width_mm = plane.width_mm or array.size_mm[0]
            height_mm = width_mm * plane.image.shape[0] / plane.image.shape[1]
            offsets_mm = sensor_offsets * array.pitch_mm / array.gap_mm * plane.z_mm
            texture_x = (np.add.outer(centers_mm[lens_indices, 0], offsets_mm).ravel() - plane.centre_mm[0]) / width_mm
            texture_x += 0.5
            texture_y = (y_mm + offsets_mm - plane.centre_mm[1]) / height_mm + 0.5
            is_inside = np.outer(np.abs(texture_y - 0.5) <= 0.5, np.abs(texture_x - 0.5) <= 0.5)
            alpha = is_inside[..., None].astype(np.float32)
            if plane.opacity is not None:
                alpha *= _sample_bilinear(plane.opacity[..., None], texture_y, texture_x)
            radiance += alpha * (_sample_bilinear(plane.image, texture_y, texture_x) - radiance)
        radiance = cv2.resize(radiance, (len(lens_indices) * pixels, pixels), interpolation=cv2.INTER_AREA)
        views[lens_indices] = radiance.reshape(pixels, len(lens_indices), pixels, channel_count).swapaxes(0, 1)
    return LightField(views.reshape(rows, columns, *views.shape[1:]), array)


def render_elemental_images(
    image: Array, array: LensArray, view_shape: tuple[int, int], z_mm: float, width_mm: float
) -> Array:
    """Simulate the pickup of one photo, whose resolution may be much higher than the array's.

    Args:
        image: (H, W, C) floats.
        array: The pinhole array.
        view_shape: An elemental image's height and width in pixels, which must be equal.
        z_mm: The photo's distance from the pinholes.
        width_mm: The photo's width.

    Returns:
        (rows, columns, h, w, C) upright float32 views.
    """
    height, width = view_shape
    if height != width:
        raise InputError(f"photos can be picked up only with square elemental images, not {width} x {height}")
    # Pinholes sample points, so the photo is first limited to twice the resolution of the refocused image.
    max_width = 2 * width_mm / array.pitch_mm * compute_lens_array_disparity(array, view_shape, z_mm)
    scale = max_width / image.shape[1]
    if scale < 1:
        size = np.maximum(np.round(scale * np.array(image.shape[1::-1])), 1).astype(int).tolist()
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    field = pick_up([Plane(image, z_mm, width_mm=width_mm)], array, pixels=width)
    return field.stack.reshape(*field.grid, *view_shape, -1)


def _sample_bilinear(image: Array, y: Array, x: Array) -> Array:
    """Sample an (H, W, C) image on the grid of 1-D coordinates `y` and `x`, which span it from 0 to 1."""
    image = image.astype(np.float32, copy=False)
    for axis, coordinates in ((0, y), (1, x)):
        size = image.shape[axis]
        positions = (coordinates * size - 0.5).clip(0, size - 1)
        lower_indices = positions.astype(np.intp)
        fractions = (positions - lower_indices).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        lower = image.take(lower_indices, axis)
        upper = image.take(lower_indices + 1, axis, mode="clip")
        image = lower + fractions * (upper - lower)
    return image


@block_forks
def hexagonal_positions(rings: int, *, degrees: float = 0.0) -> Array:
    """Compute the centers of hexagonally packed lenses.

    Args:
        rings: The number of rings around the central lens.
        degrees: The array's clockwise rotation.

    Returns:
        (lenses, 2) positions as (x, y), in pitches from the central lens.

    Examples:
        >>> len(hexagonal_positions(1)), len(hexagonal_positions(2))
        (7, 19)
    """
    validate_positive_integer(rings=rings)
    row, column = np.indices((2 * rings + 1,) * 2).reshape(2, -1) - rings
    lattice = column + row * np.exp(1j * math.pi / 3)
    positions = lattice[abs(row + column) <= rings] * np.exp(1j * math.radians(degrees))
    return np.column_stack([positions.real, positions.imag])


@block_forks
def sensor_picture(field: LightField, *, upright: bool = False) -> tuple[Array, Array]:
    """Render the sensor image behind round lenses at a light field's positions, and its white frame.

    Args:
        field: Square views, each one pitch wide, with `Viewpoints` or a `LensArray` as their geometry.
        upright: Do not invert each lens's image.

    Returns:
        The (H, W[, 3]) capture and the (H, W) white frame, as float32 in [0, 1].

    Examples:
        >>> field = LightField(np.ones((1, 7, 20, 20)), Viewpoints(positions=hexagonal_positions(1)))
        >>> [frame.shape for frame in sensor_picture(field)]
        [(66, 71), (66, 71)]
    """
    geometry = field.geometry
    pitch = field.view_shape[1]
    if not isinstance(geometry, LensArray | Viewpoints) or field.view_shape[0] != pitch:
        raise InputError("sensor_picture needs square views, with Viewpoints or a LensArray as their geometry")
    positions = np.array(geometry.centres if isinstance(geometry, LensArray) else geometry.positions)
    corners = (positions - positions.min(0) + 0.25) * pitch  # with a margin of a quarter of a pitch
    width, height = np.ceil(corners.max(0) + 1.25 * pitch + 1).astype(int)
    sensor = np.zeros((height, width, field.stack.shape[3] + 1), np.float32)  # the last channel is the white frame
    cell_shape = (pitch + 1, pitch + 1)
    for view, corner in zip(field.stack, corners, strict=True):
        left, top = corner.astype(int)
        subpixel_offset = corner % 1
        image = normalize_to_float(view if upright else view[::-1, ::-1])
        translation = np.column_stack([np.eye(2), subpixel_offset])
        cell = cv2.warpAffine(image, translation, cell_shape, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        center = subpixel_offset + (pitch - 1) / 2
        radius = np.hypot(*(np.indices(cell_shape)[::-1] - center[:, None, None]))
        aperture = (_LENS_DIAMETER * pitch / 2 + 0.5 - radius).clip(0, 1)[..., None]
        sensor[top : top + pitch + 1, left : left + pitch + 1] += aperture * np.dstack([cell, np.ones_like(aperture)])
    sensor = sensor.clip(0, 1)
    return drop_singleton_channel(sensor[..., :-1]), sensor[..., -1]
