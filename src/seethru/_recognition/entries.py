"""Converting unoccluded captures and images to gallery entries."""

import numpy as np

from seethru._core.arrays import Array, quantize_image
from seethru._core.errors import InputError
from seethru._core.light_field import LightField
from seethru._imgproc.filters import limit_shape, resize_image
from seethru._lightfield.lens_array_scene import LensArrayScene
from seethru._lightfield.multi_view_scene import MultiViewScene
from seethru._lightfield.reconstruction import LightFieldReconstruction
from seethru._recognition.config import RecognitionConfig
from seethru._recognition.gallery import GalleryEntry
from seethru._recognition.object_planes import (
    NO_FOCUSED_PLANE_MESSAGE,
    find_object_disparities,
    list_candidate_disparities,
)
from seethru._recognition.plane_image import (
    close_gaps,
    crop_plane_image,
    extract_plane_image,
    find_textured_pixels,
    locate_object,
)

_MAX_ENTRY_PIXELS = 1 << 18  # larger camera images are downsampled


def enroll_elemental_images(
    name: str, light_field: LightField, z_mm: float | None, width_mm: float, config: RecognitionConfig
) -> GalleryEntry:
    """Create an entry that holds all elemental images of a lens-array capture.

    Args:
        name: The object's name.
        light_field: The unoccluded capture. Its missing rays are predicted from the other lenses.
        z_mm: The object's distance in millimeters, or None to find the nearest object and exclude its backdrop.
        width_mm: The width of the image of the object's plane.
        config: The thresholds.

    Returns:
        The entry.
    """
    views = validate_not_blank(light_field.stack).copy()
    scene = LensArrayScene(light_field, extent_mm=width_mm)
    box = None
    if z_mm is None:
        reconstruction = scene.reconstruct_scene()
        disparity = _find_nearest_object(reconstruction, config)
        z_mm = scene.scale.to_depth_mm(disparity)
        box = _locate_object_before_backdrop(reconstruction, disparity, config)
    if (valid_mask := light_field.valid_stack) is not None:
        predicted_views = scene.predict_views(scene.scale.to_disparity(z_mm))
        views[~valid_mask] = quantize_image(predicted_views[~valid_mask], views.dtype)
    return GalleryEntry(
        name, views.reshape(*light_field.grid, *views.shape[1:]), float(z_mm), width_mm, scene.array, box
    )


def _find_nearest_object(reconstruction: LightFieldReconstruction, config: RecognitionConfig) -> float:
    """Return the disparity of the nearest object. The capture is unoccluded, so an apparent occluder is that object.

    Recognition removes everything in front of the plane that it tries, so only this plane can reproduce the template.
    """
    nearest_disparity = max(reconstruction.plane_disparities)
    is_main_object = reconstruction.disparity > config.object_depth_ratio * nearest_disparity
    return reconstruction.disparity if is_main_object else nearest_disparity


def _locate_object_before_backdrop(
    reconstruction: LightFieldReconstruction, disparity: float, config: RecognitionConfig
) -> tuple[float, ...] | None:
    """Return the `GalleryEntry.box` of the object at `disparity`, or None if there is no textured backdrop."""
    min_disparity = config.object_depth_ratio * disparity
    if min(reconstruction.plane_disparities) > min_disparity:
        return None
    object_mask = reconstruction.opacity > 0.5
    if reconstruction.disparity_map is not None:
        object_mask |= reconstruction.disparity_map > min_disparity
    backdrop_mask = close_gaps(find_textured_pixels(reconstruction.image, config) & ~object_mask) & ~object_mask
    if not object_mask.any() or backdrop_mask.sum() <= config.min_backdrop_fraction * np.count_nonzero(~object_mask):
        return None
    rows, columns = locate_object(object_mask, config)
    height, width = object_mask.shape
    return columns.start / width, rows.start / height, columns.stop / width, rows.stop / height


def enroll_camera_views(
    name: str, light_field: LightField, z_mm: float | None, config: RecognitionConfig
) -> GalleryEntry:
    """Create an entry that holds the object, cropped from the reference view of a camera grid or of posed cameras.

    Args:
        name: The object's name.
        light_field: The unoccluded capture, whose geometry must define distances.
        z_mm: The object's distance in millimeters, or None for that of the nearest object.
        config: The thresholds.

    Returns:
        The entry.
    """
    scene = MultiViewScene(light_field)
    assert scene.scale is not None
    disparities = find_object_disparities(scene, config) or list_candidate_disparities(scene, config)
    if z_mm is None and not disparities:
        raise InputError(NO_FOCUSED_PLANE_MESSAGE, z_mm=...)
    disparity = disparities[0] if z_mm is None else scene.scale.to_disparity(z_mm)
    cropped = crop_plane_image(*extract_plane_image(scene, scene.reconstruct_reference_view(disparity), config))
    image = quantize_image(cropped.image, light_field.views.dtype)
    return enroll_image(name, image, scene.scale.to_depth_mm(disparity), cropped.width_mm)


def enroll_image(name: str, image: Array, z_mm: float, width_mm: float) -> GalleryEntry:
    """Create an entry from an (H, W, C) `image` of only the object, which is `width_mm` wide at distance `z_mm`."""
    downsampled = resize_image(validate_not_blank(image), limit_shape(image.shape, _MAX_ENTRY_PIXELS))
    return GalleryEntry(name, np.array(downsampled[None, None]), float(z_mm), float(width_mm))


def validate_not_blank(pixels: Array) -> Array:
    """Return `pixels`, or raise `InputError` if all of them have the same value."""
    if pixels.min() == pixels.max():
        raise InputError("a capture or photo is blank (all pixels have the same value); leave it out")
    return pixels
