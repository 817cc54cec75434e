"""Adjustments that need no new reconstruction: strength, a selection mask, and perspective rectification."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import cv2
import numpy as np

from seethru._core.arrays import Array, normalize_to_float, to_float32
from seethru._core.errors import InputError
from seethru._imgproc.filters import average_channels, resize_image
from seethru._imgproc.perspective import sort_corners_clockwise
from seethru._io.image_stack import load_images
from seethru._io.paths import PathLike
from seethru._io.rig import parse_finite_array

Mask = Array | PathLike
Corners = Sequence[float] | Sequence[Sequence[float]] | Array

# The largest relative difference between the aspect ratios of a mask and of the image.
_ASPECT_RATIO_TOLERANCE = 0.02
_MIN_QUADRILATERAL_AREA_PX = 4


@dataclass(frozen=True)
class RectificationMetrics:
    """The four (x, y) corners, in pixels, that were mapped to the output's corners."""

    corners: list[list[float]]

    def to_facts(self) -> dict[str, Any]:
        return {"corners": self.corners}


@dataclass(frozen=True)
class ExplicitLayerOrder:
    """Records that the caller chose which layer is the scene."""

    def to_facts(self) -> dict[str, Any]:
        return {"scene_tie": False}


def validate_adjustments(strength: object, flatten: object) -> None:
    """Raise InputError for values of `strength` and `flatten` that are invalid for any image."""
    if isinstance(strength, bool) or not isinstance(strength, Real) or not 0 <= float(strength) <= 1:
        raise InputError(f"strength must be from 0 to 1, not {strength!r}")
    if not isinstance(flatten, bool | None):
        parse_corners(flatten, None)


def load_selection_mask(mask: Mask, shape: tuple[int, ...]) -> Array:
    """Read the option `only`.

    Args:
        mask: An image or its path, of any size with the aspect ratio of `shape`. Transparent pixels count as black.
        shape: The (H, W) of the result.

    Returns:
        (H, W) weights in 0..1.
    """
    if isinstance(mask, np.ndarray) and mask.dtype.kind == "i":  # a signed type's full scale is no mask's white
        mask = mask.clip(0, 65535).astype(np.uint8 if mask.max(initial=0) <= 255 else np.uint16)
    stack = load_images([mask])
    weights = to_float32(average_channels(normalize_to_float(stack.pixels[0]))).clip(0, 1)
    height, width = weights.shape
    if abs(height * shape[1] / (width * shape[0]) - 1) > _ASPECT_RATIO_TOLERANCE:
        name = "the mask" if isinstance(mask, np.ndarray) else mask
        raise InputError(
            f"{name} is {width} x {height}, and the image is {shape[1]} x {shape[0]}; "
            "give a mask of the same proportions"
        )
    if _is_binary_mask(stack.pixels[0]):
        weights = to_float32(weights > 0)
    return resize_image(weights if stack.valid_mask is None else weights * stack.valid_mask[0], shape)


def _is_binary_mask(pixels: Array) -> bool:
    """Return whether (H, W, C) `pixels` are black and one label: 1, or 255 in a wider type, or a colour."""
    label = pixels.max((0, 1))
    is_label = np.ptp(label) > 0 or (pixels.dtype.kind == "u" and label[0] in (1, 255))
    return bool(is_label and ((pixels == label).all(-1) | ~pixels.any(-1)).all())


def parse_corners(corners: object, shape: tuple[int, ...] | None) -> Array:
    """Return the option `flatten` as (4, 2) clockwise (x, y) points. With an (H, W) `shape`, they must lie near it."""
    points = parse_finite_array(corners, "flatten")
    if points.shape not in ((8,), (4, 2)):
        raise InputError(f"the corners to flatten must be four (x, y) points, not {points.size} numbers")
    points = sort_corners_clockwise(points.reshape(4, 2))
    contour = to_float32(points)
    if not cv2.isContourConvex(contour) or cv2.contourArea(contour) < _MIN_QUADRILATERAL_AREA_PX:
        raise InputError(f"the corners to flatten, {points.tolist()}, do not outline a rectangle")
    if shape and np.abs(points / shape[::-1] - 0.5).max() > 1:
        raise InputError(f"the corners to flatten lie far outside the image of {shape[1]} x {shape[0]} pixels")
    return points
