"""The labelled previews in a result's summary.png."""

import cv2
import numpy as np

from seethru._api.refocus import refocus
from seethru._core.arrays import Array, quantize_image
from seethru._core.geometry import LensArray, Poses, Sweep
from seethru._core.images import Encoding
from seethru._core.light_field import LightField
from seethru._io.color import convert_to_srgb
from seethru._io.preview import INPAINTED_COLOR, MAX_TILE_SIDE, make_thumbnail, stretch_contrast


def render_preview(image: Array, encoding: Encoding) -> Array:
    """Render an image for display.

    Args:
        image: (H, W[, C]) values, of any size.
        encoding: The tone curve and color profile of `image`.

    Returns:
        An sRGB copy whose longer side is at most `MAX_TILE_SIDE` pixels.
    """
    thumbnail = make_thumbnail(image, min(max(image.shape[:2]), MAX_TILE_SIDE))
    if encoding.tone == "linear":  # before the tone curve, which would clip highlights above 1
        thumbnail = stretch_contrast(thumbnail)
    return convert_to_srgb(thumbnail, encoding)


def render_visibility_preview(visibility: Array) -> dict[str, Array]:
    """Render a visibility map for the summary.

    Args:
        visibility: (H, W) in [0, 1], the fraction of the captures that show the scene. Zero means inpainted.

    Returns:
        One (h, w, 3) uint8 image, by label.
    """
    side = min(max(visibility.shape), MAX_TILE_SIDE)
    thumbnail = quantize_image(make_thumbnail(visibility, side), np.uint8)
    inpainted_mask = make_thumbnail(visibility == 0, side) > 0
    return {"Seen (pink: filled in)": np.where(inpainted_mask, np.array(INPAINTED_COLOR, np.uint8), thumbnail)}


def copy_thumbnail(image: Array) -> Array:
    """Return a copy of an (H, W[, C]) input in its dtype, at most `MAX_TILE_SIDE` pixels long, for a result to keep."""
    scale = MAX_TILE_SIDE / max(image.shape[:2])
    if scale >= 1:
        return image.copy()
    height, width = (max(1, round(side * scale)) for side in image.shape[:2])
    subsample = image[:: max(1, int(0.5 / scale)), :: max(1, int(0.5 / scale))]
    return cv2.resize(subsample, (width, height), interpolation=cv2.INTER_AREA)


def make_capture_thumbnail(
    field: LightField, z_mm: float | None = None, extent_mm: float | None = None
) -> dict[str, Array]:
    """Return one (h, w[, C]) image of `field` in its encoding, by label.

    Args:
        field: The capture. One lens shows too little, so a lens array is refocused instead of cropped to one view.
        z_mm: The distance at which to refocus a lens array.
        extent_mm: The width of that plane.
    """
    if isinstance(field.geometry, LensArray) and z_mm is not None:
        return {f"Plain refocus at {z_mm:.4g} mm": copy_thumbnail(refocus(field, z_mm=z_mm, extent_mm=extent_mm))}
    labels: dict[type, str] = {Sweep: "Middle frame", Poses: "Reference view"}
    label = f"{labels.get(type(field.geometry), 'Middle view')} of {len(field.stack)}"
    return {label: copy_thumbnail(field.stack[field.reference])}


def render_previews(images: dict[str, Array], encoding: Encoding) -> dict[str, Array]:
    """Apply `render_preview` to each of `images`, which share `encoding`."""
    return {label: render_preview(image, encoding) for label, image in images.items()}
