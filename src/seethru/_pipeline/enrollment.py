"""Converting captures and photos to gallery entries."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from seethru._core.arrays import normalize_to_float, quantize_image
from seethru._core.errors import InputError
from seethru._core.geometry import LensArray
from seethru._core.images import ImageStack
from seethru._core.light_field import LightField
from seethru._core.progress import ProgressCallback, resolve_progress_callback
from seethru._core.stage_logging import log_stage
from seethru._core.threads import get_thread_count, map_threads
from seethru._recognition.config import RecognitionConfig
from seethru._recognition.entries import enroll_camera_views, enroll_elemental_images, enroll_image, validate_not_blank
from seethru._recognition.gallery import GalleryEntry, GalleryIndex
from seethru.simulation.pickup import PAPER_ARRAY, PAPER_PIXELS_PER_LENS, render_elemental_images

_DEFAULT_PHOTO_DISTANCE_IN_GAPS = 15  # multiples of the lens gap, as for the paper's faces

_logger = logging.getLogger(__name__)

ImageLoader = Callable[[], ImageStack]
"""Reads one photo on demand, so that not all photos are in memory at once."""
NamedExample = tuple[str, ImageLoader | LightField]


@dataclass(frozen=True, kw_only=True)
class _EnrollmentParameters:
    """How examples are converted to entries.

    Attributes:
        array: The lens array through which photos are rendered, or None to enroll them as single images.
        view_shape: The height and width of a rendered elemental image.
        extent_mm: The width of a photo on the object's plane.
        capture_z_mm: The object's distance in captures, or None to estimate it in each.
        photo_z_mm: The object's distance in photos.
        config: The thresholds.
    """

    array: LensArray | None
    view_shape: tuple[int, int]
    extent_mm: float
    capture_z_mm: float | None
    photo_z_mm: float
    config: RecognitionConfig


def build_gallery_index(
    examples: list[NamedExample],
    z_mm: float | None,
    array: LensArray | None,
    pixels_per_lens: int | None,
    extent_mm: float | None,
    progress: ProgressCallback | None,
    config: RecognitionConfig = RecognitionConfig(),
) -> GalleryIndex:
    """Enroll examples in a new gallery. Each None selects the default that `Gallery.train` documents.

    Args:
        examples: Each capture or photo, with its object's name.
        z_mm: The objects' distance, in millimeters.
        array: The lens array through which photos are rendered.
        pixels_per_lens: The side of a rendered elemental image, in pixels.
        extent_mm: The width of a photo, and of a lens array's plane image, in millimeters.
        progress: Receives the stage and the completed fraction.
        config: The thresholds.

    Returns:
        The gallery.
    """
    light_fields = [example for _, example in examples if isinstance(example, LightField)]
    lens_array_field = next((field for field in light_fields if isinstance(field.geometry, LensArray)), None)
    if array is None and lens_array_field:
        array = cast(LensArray, lens_array_field.geometry)
    elif array is None and (pixels_per_lens or not light_fields):
        array = PAPER_ARRAY
    if lens_array_field and not pixels_per_lens:
        view_shape = lens_array_field.view_shape
    else:
        view_shape = (pixels_per_lens or PAPER_PIXELS_PER_LENS,) * 2
    # Only photos use the extent and their own distance, and both are replaced before any photo is enrolled.
    parameters = _EnrollmentParameters(
        array=array, view_shape=view_shape, extent_mm=1, capture_z_mm=z_mm, photo_z_mm=1, config=config
    )

    if array is not None:
        extent_mm = float(extent_mm or array.size_mm[0])
        photo_z_mm = float(z_mm or _DEFAULT_PHOTO_DISTANCE_IN_GAPS * array.gap_mm)
        entries = _enroll_examples(examples, replace(parameters, extent_mm=extent_mm, photo_z_mm=photo_z_mm), progress)
        return GalleryIndex(array, view_shape, extent_mm, entries, config)

    # Without a lens array, the objects in the captures determine the width and the distance of the photos.
    captures = [(name, example) for name, example in examples if isinstance(example, LightField)]
    photos = [(name, example) for name, example in examples if not isinstance(example, LightField)]
    entries = _enroll_examples(captures, parameters, progress)
    extent_mm = float(extent_mm or np.mean([entry.width_mm for entry in entries]))
    photo_z_mm = float(z_mm or entries[0].z_mm)
    entries += _enroll_examples(photos, replace(parameters, extent_mm=extent_mm, photo_z_mm=photo_z_mm), None)
    return GalleryIndex(None, (0, 0), extent_mm, entries, config)


def add_gallery_entries(
    gallery: GalleryIndex,
    examples: list[NamedExample],
    capture_z_mm: float | None,
    photo_z_mm: float,
    progress: ProgressCallback | None,
) -> GalleryIndex:
    """Enroll more examples.

    Args:
        gallery: The existing gallery, which is not modified.
        examples: Each capture or photo, with its object's name.
        capture_z_mm: The object's distance in captures, in millimeters, or None to estimate it in each.
        photo_z_mm: The object's distance in photos, in millimeters.
        progress: Receives the stage and the completed fraction.

    Returns:
        A gallery with the existing entries, followed by the new ones.
    """
    parameters = _EnrollmentParameters(
        array=gallery.array,
        view_shape=gallery.view_shape if all(gallery.view_shape) else (PAPER_PIXELS_PER_LENS,) * 2,
        extent_mm=gallery.extent_mm,
        capture_z_mm=capture_z_mm,
        photo_z_mm=float(photo_z_mm),
        config=gallery.config,
    )
    return replace(gallery, entries=gallery.entries + _enroll_examples(examples, parameters, progress))


def _enroll_examples(
    examples: Sequence[NamedExample], parameters: _EnrollmentParameters, progress: ProgressCallback | None
) -> tuple[GalleryEntry, ...]:
    """Enroll `examples` in parallel batches, with a progress report before each batch."""
    progress = resolve_progress_callback(progress)
    batch_size = 2 * get_thread_count()
    entries: list[GalleryEntry] = []
    with log_stage(_logger, "enroll examples") as values:
        for start in range(0, len(examples), batch_size):
            progress("enrolling", start / len(examples))
            batch = examples[start : start + batch_size]
            entries += map_threads(lambda named_example: _enroll_example(*named_example, parameters), batch)
        values.update(entry_count=len(entries), array=parameters.array)
    return tuple(entries)


def _enroll_example(name: str, example: ImageLoader | LightField, parameters: _EnrollmentParameters) -> GalleryEntry:
    """Enroll one capture or photo, and prefix any input error with `name`."""
    try:
        if isinstance(example, LightField):
            return _enroll_capture(name, example, parameters)
        return _enroll_photo(name, example(), parameters)
    except InputError as error:
        raise InputError(f"{name!r}: {error.message}", **error.suggested_options) from error


def _enroll_photo(name: str, stack: ImageStack, parameters: _EnrollmentParameters) -> GalleryEntry:
    """Enroll the only image of `stack`, rendered as elemental images if the gallery has a lens array."""
    valid_weight = 1 if stack.valid_mask is None else stack.valid_mask[0, ..., None]
    image = normalize_to_float(validate_not_blank(stack.pixels[0])) * valid_weight
    z_mm = parameters.photo_z_mm
    if parameters.array is None:
        return enroll_image(name, quantize_image(image, stack.pixels.dtype), z_mm, parameters.extent_mm)
    views = render_elemental_images(image, parameters.array, parameters.view_shape, z_mm, parameters.extent_mm)
    views = validate_not_blank(quantize_image(views, stack.pixels.dtype))
    return GalleryEntry(name, views, z_mm, parameters.extent_mm, parameters.array)


def _enroll_capture(name: str, light_field: LightField, parameters: _EnrollmentParameters) -> GalleryEntry:
    """Enroll a capture by cameras, or by any lens array."""
    if not isinstance(light_field.geometry, LensArray):
        return enroll_camera_views(name, light_field, parameters.capture_z_mm, parameters.config)
    # Unless the gallery has an explicit extent, each template is as wide as the array that captured it.
    has_explicit_extent = parameters.array is not None and parameters.extent_mm != parameters.array.size_mm[0]
    width_mm = parameters.extent_mm if has_explicit_extent else light_field.geometry.size_mm[0]
    return enroll_elemental_images(name, light_field, parameters.capture_z_mm, width_mm, parameters.config)
