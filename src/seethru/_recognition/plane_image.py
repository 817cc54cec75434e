"""Images of a plane at a known metric scale, which makes captures at different distances comparable."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.filters import average_channels, compute_gradient_magnitude
from seethru._imgproc.warping import make_translation_matrix
from seethru._lightfield.gather import FULL_COVERAGE_THRESHOLD
from seethru._lightfield.lens_array_scene import LensArrayScene
from seethru._lightfield.occluder_surface import create_square_footprint
from seethru._lightfield.ray_geometry import compute_focal_length_px
from seethru._lightfield.reconstruction import LightFieldReconstruction
from seethru._lightfield.scene import LightFieldScene
from seethru._recognition.config import RecognitionConfig

_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-5)
_MAX_UNFILTERED_DOWNSCALE = 1.5  # stronger downscaling needs an anti-aliasing filter
_ANTIALIASING_SIGMA = 0.4  # output pixels

BoundingBox = tuple[slice, slice]
"""Rows and columns of an image."""


@dataclass(frozen=True, eq=False)
class PlaneWindow:
    """A rectangular pixel grid on a plane.

    Attributes:
        pixel_mm: The side of a pixel, in millimeters.
        shape: (H, W) in pixels.
        transform: The (3, 3) affine transform, in millimeters, from a window that is centered on the optical axis.
    """

    pixel_mm: float
    shape: tuple[int, int]
    transform: Array

    def translate(self, offset_mm: Array) -> PlaneWindow:
        """Return this window, translated by `offset_mm` (x, y)."""
        return replace(self, transform=make_translation_matrix(*offset_mm) @ self.transform)

    def compute_pixel_to_mm(self) -> Array:
        """Return the (3, 3) transform from pixel coordinates to millimeters on the plane."""
        centering = make_translation_matrix(*(1 - np.flip(self.shape)) / 2)
        return self.transform @ np.diag([self.pixel_mm, self.pixel_mm, 1]) @ centering


@dataclass(frozen=True, eq=False)
class PlaneImage:
    """An image of a plane, with its size and position.

    Attributes:
        image: (H, W, C) floats.
        valid_mask: (H, W) booleans, true where the plane was visible.
        width_mm: The width of the image on the plane, in millimeters.
        transform: The `transform` of its window.
    """

    image: Array
    valid_mask: Array
    width_mm: float
    transform: Array = field(default_factory=lambda: np.eye(3))

    @property
    def window(self) -> PlaneWindow:
        """The pixel grid of `image`."""
        height, width = self.valid_mask.shape
        return PlaneWindow(self.width_mm / width, (height, width), self.transform)

    @property
    def size_mm(self) -> tuple[float, float]:
        """The width and height of `image` on the plane, in millimeters."""
        height, width = self.valid_mask.shape
        return self.width_mm, self.width_mm * height / width

    def translate(self, offset_mm: Array) -> PlaneImage:
        """Return this image, translated by `offset_mm` (x, y), without resampling."""
        return replace(self, transform=make_translation_matrix(*offset_mm) @ self.transform)

    def rotate(self, degrees: float, center_mm: Array) -> PlaneImage:
        """Return this image, rotated counterclockwise by `degrees` about `center_mm` (x, y), without resampling."""
        rotation = np.vstack([cv2.getRotationMatrix2D(center_mm.tolist(), degrees, 1), (0, 0, 1)])
        return replace(self, transform=rotation @ self.transform)

    def resample(self, window: PlaneWindow) -> tuple[Array, Array]:
        """Resample the image bilinearly.

        Args:
            window: The output's pixel grid, of shape (h, w).

        Returns:
            The (h, w, C) float32 image, and the (h, w) interpolated `valid_mask`, from 0 to 1.
        """
        warp = np.linalg.solve(self.window.compute_pixel_to_mm(), window.compute_pixel_to_mm())[:2]
        image = self.image.astype(np.float32)
        downscale = window.pixel_mm / self.window.pixel_mm
        if downscale > _MAX_UNFILTERED_DOWNSCALE:
            image = cv2.GaussianBlur(image, (0, 0), _ANTIALIASING_SIGMA * downscale)
        size = window.shape[::-1]
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
        warped = cv2.warpAffine(image, warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        return np.atleast_3d(warped), cv2.warpAffine(self.valid_mask.astype(np.float32), warp, size, flags=flags)

    def register_window(self, target: Array, initial_window: PlaneWindow, config: RecognitionConfig) -> PlaneWindow:
        """Find, with sub-pixel accuracy, the window in which this image best matches `target`.

        Args:
            target: (h, w, C) floats.
            initial_window: The initial estimate, of shape (h, w).
            config: The thresholds.

        Returns:
            `initial_window` with a refined transform.
        """
        image, valid_weight = self.resample(initial_window)
        blur_sizes = (max(initial_window.shape) // 8 | 1, 3)
        warp = estimate_affine_ecc(target, image, valid_weight > FULL_COVERAGE_THRESHOLD, blur_sizes, config)
        pixel_to_mm = initial_window.compute_pixel_to_mm()
        warp_mm = pixel_to_mm @ np.vstack([warp, (0, 0, 1)]) @ np.linalg.inv(pixel_to_mm)
        return replace(initial_window, transform=warp_mm @ initial_window.transform)


def estimate_affine_ecc(
    target: Array, image: Array, valid_mask: Array, blur_sizes: tuple[int, ...], config: RecognitionConfig
) -> Array:
    """Maximize the enhanced correlation coefficient over affine warps (Evangelidis and Psarakis, 2008).

    Args:
        target: (H, W, C) floats.
        image: (H, W, C') floats, the image that is warped.
        valid_mask: (H, W) booleans, the pixels of `image` to use.
        blur_sizes: The Gaussian kernel size of each pass, coarse to fine, in pixels.
        config: The thresholds.

    Returns:
        The (2, 3) transform from pixels of `target` to pixels of `image`.
    """
    gray_target = target.mean(2, dtype=np.float32)
    gray_image = image.mean(2, dtype=np.float32)
    warp = np.eye(2, 3, dtype=np.float32)
    with suppress(cv2.error):  # if a pass does not converge, keep the previous estimate
        for blur_size in blur_sizes:
            _, new_warp = cv2.findTransformECC(
                gray_target,
                gray_image,
                warp.copy(),
                cv2.MOTION_AFFINE,
                _ECC_CRITERIA,
                valid_mask.view(np.uint8),
                blur_size,
            )
            if np.abs(new_warp[:, :2] - np.eye(2)).max() < config.max_affine_deviation:
                warp = new_warp
    return warp


def compute_bounding_box(templates: list[PlaneImage], config: RecognitionConfig) -> tuple[Array, Array]:
    """Compute the box that contains the non-background pixels of all templates.

    Args:
        templates: Objects on a dark background.
        config: The thresholds.

    Returns:
        The box's center (x, y) and its size (width, height), in millimeters.
    """
    corners_mm = []
    for template in templates:
        brightness = template.image.max(2)
        foreground_mask = brightness >= config.background_level * brightness.max()
        left, top, width, height = cv2.boundingRect(foreground_mask.astype(np.uint8))
        # Homogeneous coordinates of the outer pixel edges.
        corners = np.array([[left - 0.5, top - 0.5, 1], [left + width - 0.5, top + height - 0.5, 1]])
        corners_mm.append(corners @ template.window.compute_pixel_to_mm()[:2].T)
    minimum = np.min(corners_mm, (0, 1))
    maximum = np.max(corners_mm, (0, 1))
    return (minimum + maximum) / 2, maximum - minimum


def convert_channels(image: Array, channel_count: int) -> Array:
    """Convert a (..., 1 or 3) float image to `channel_count` channels, by averaging or repeating them."""
    if image.shape[-1] == channel_count:
        return image
    return image.mean(-1, keepdims=True) if channel_count == 1 else np.repeat(image, channel_count, -1)


def extract_plane_image(
    scene: LightFieldScene, reconstruction: LightFieldReconstruction, config: RecognitionConfig
) -> tuple[PlaneImage, BoundingBox]:
    """Give a reconstruction its metric scale, and locate the object in it.

    For a lens array, the origin is on the optical axis. For cameras, the object may be anywhere in the frame, so the
    origin is the object's center, and pixels at other depths are marked invalid.

    Args:
        scene: The scene, whose geometry must define distances.
        reconstruction: The scene, reconstructed on the object's plane.
        config: The thresholds.

    Returns:
        The uncropped plane image, and the object's bounding box in it.
    """
    image = reconstruction.image
    visible_mask = reconstruction.visibility > 0
    height, width = visible_mask.shape
    if isinstance(scene, LensArrayScene):
        return PlaneImage(image, visible_mask, scene.extent_mm), np.s_[0:height, 0:width]
    assert scene.scale is not None
    pixel_mm = scene.scale.to_depth_mm(reconstruction.disparity) / compute_focal_length_px(scene.field)

    # A textureless background matches at any depth, so only textured pixels locate the object.
    textured_mask = find_textured_pixels(image, config)
    on_plane_mask = np.ones_like(visible_mask)
    if reconstruction.disparity_map is not None:
        offset = scene.scale.offset
        depth_ratio = (reconstruction.disparity_map - offset) / (reconstruction.disparity - offset)
        on_plane_mask = (depth_ratio > config.object_depth_ratio) & (depth_ratio < 1 / config.object_depth_ratio)
    rows, columns = locate_object(close_gaps(textured_mask & on_plane_mask & visible_mask), config)

    center_offset = _compute_center_offset((rows, columns), (height, width))
    clutter_mask = ~on_plane_mask & (average_channels(image) > config.background_level * image.max())
    transform = make_translation_matrix(*-center_offset * pixel_mm)
    return PlaneImage(image, visible_mask & ~clutter_mask, width * pixel_mm, transform), (rows, columns)


def find_textured_pixels(image: Array, config: RecognitionConfig) -> Array:
    """Return (H, W) booleans, true where the (H, W, C) `image` has a gradient that is not small for this image."""
    gradient = compute_gradient_magnitude(image.astype(np.float32))
    gradient_scale = np.quantile(gradient[::3, ::3], 1 - config.gradient_scale_fraction)
    return gradient > config.min_relative_gradient * gradient_scale


def close_gaps(mask: Array) -> Array:
    """Return the (H, W) boolean `mask` with its gaps of up to a tenth of the shorter side filled."""
    footprint = create_square_footprint(min(mask.shape) / 10)
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_CLOSE, footprint) > 0


def locate_object(object_mask: Array, config: RecognitionConfig) -> BoundingBox:
    """Return the box of the rows and columns that hold many pixels of the (H, W) boolean `object_mask`."""
    columns = _find_occupied_range(object_mask.sum(0), config)
    return _find_occupied_range(object_mask[:, columns].sum(1), config), columns


def crop_to_foreground(template: PlaneImage, config: RecognitionConfig) -> PlaneImage:
    """Return the part of `template` that holds most of its contrast with the median of its border."""
    image = template.image
    border = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
    energy = np.square(image - np.median(border, 0)).sum(2, dtype=np.float64) * template.valid_mask
    if not energy.any():
        return template
    quantiles = energy.sum() * np.array([config.foreground_tail_fraction, 1 - config.foreground_tail_fraction])
    top, bottom = np.searchsorted(energy.sum(1).cumsum(), quantiles).tolist()
    left, right = np.searchsorted(energy.sum(0).cumsum(), quantiles).tolist()
    margin = math.ceil(config.foreground_margin * (max(bottom - top, right - left) + 1))
    height, width = energy.shape
    rows = slice(max(top - margin, 0), min(bottom + 1 + margin, height))
    columns = slice(max(left - margin, 0), min(right + 1 + margin, width))
    return crop_plane_image(template, (rows, columns))


def crop_plane_image(plane_image: PlaneImage, box: BoundingBox) -> PlaneImage:
    """Return the part of `plane_image` inside `box`, at the same position on the plane."""
    window = plane_image.window
    _, columns = box
    center_offset = _compute_center_offset(box, window.shape)
    transform = plane_image.transform @ make_translation_matrix(*center_offset * window.pixel_mm)
    width_mm = (columns.stop - columns.start) * window.pixel_mm
    return PlaneImage(plane_image.image[box], plane_image.valid_mask[box], width_mm, transform)


def _find_occupied_range(pixel_counts: Array, config: RecognitionConfig) -> slice:
    """Return the range of lines with many object pixels. This excludes the thin band where a floor meets the plane."""
    occupied = np.flatnonzero(pixel_counts >= config.min_occupancy_fraction * pixel_counts.max())
    return slice(int(occupied[0]), int(occupied[-1]) + 1)


def _compute_center_offset(box: BoundingBox, shape: tuple[int, int]) -> Array:
    """Return the (x, y) offset of the box's center from the image's center, in pixels."""
    rows, columns = box
    height, width = shape
    return np.array([columns.start + columns.stop - width, rows.start + rows.stop - height]) / 2
