"""Loading the public functions' `photos` argument as one validated image stack."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.images import (
    ImageStack,
    convert_input_pixels,
    convert_mask_to_alpha,
    infer_encoding,
    split_masked_array,
    split_pixels_and_validity,
)
from seethru._core.progress import ProgressCallback, resolve_progress_callback
from seethru._io.image_reader import has_clip, open_images, resolve_input_paths
from seethru._io.lazy_image import LazyImage, decode_stack, wrap_array
from seethru._io.limits import MAX_IMAGES, check_item_count
from seethru._io.paths import PathLike

Photos = PathLike | Array | Iterable[PathLike | Array] | ImageStack
"""A file, a directory or a video; several files or (H, W[, C]) arrays; or one (N, H, W[, C]) array."""


def load_images(photos: Photos, *, progress: ProgressCallback | None = None) -> ImageStack:
    """Read images of one size, apply their orientation, and convert them to one dtype and color space.

    Args:
        photos: An image file (each page or burst frame is one image), a directory, a wildcard, a video or a Live
            Photo (sharp, evenly spaced frames are selected), a list of files or (H, W[, C]) arrays, or one
            (N, H, W[, C]) array. A single (H, W) or (H, W, 3 or 4) array is one image.
        progress: Called with the stage name and the completed fraction.

    Returns:
        A stack with (N, H, W, 1 or 3) pixels.

    Raises:
        InputError: An image is missing or corrupt, differs in size, or exceeds a limit.

    Examples:
        >>> load_images([np.zeros((20, 30), np.uint8), np.ones((20, 30), np.uint16)]).pixels.shape
        (2, 20, 30, 1)
    """
    if isinstance(photos, ImageStack):
        return photos
    if isinstance(photos, np.ndarray) and photos.dtype.kind not in "OU":
        return _load_array(*split_masked_array(photos))
    if not isinstance(photos, str | os.PathLike | Iterable):
        raise InputError(f"photos must be paths or arrays, not {type(photos).__name__}")
    sources: list[PathLike | Array] = [photos] if isinstance(photos, str | os.PathLike) else list(photos)
    if not sources:
        raise InputError("no photos were given")
    paths = [source for source in sources if isinstance(source, str | os.PathLike)]
    if len(paths) < len(sources):
        check_item_count("the list", len(sources), MAX_IMAGES, "photos")
        images = [image for index, source in enumerate(sources) for image in _open_source(source, index)]
    else:
        files = resolve_input_paths(paths)
        if len(files) == 1 and has_clip(files[0]):
            from seethru._io.formats.video import read_video

            return read_video(files[0], progress=resolve_progress_callback(progress))
        check_item_count(paths[0] if len(paths) == 1 else "the list", len(files), MAX_IMAGES, "photos")
        images = open_images(files)  # together, so that RAW files share one white balance
    if any(image.slice_index for image in images):
        raise InputError(
            f"{paths[0]} holds several slices of a microscope's channels; give it alone to the command "
            "seethru separate or the function separate_to_files, which unmix every slice"
        )
    check_item_count(images[-1].name, len(images), MAX_IMAGES, "photos")
    return decode_stack(images, resolve_progress_callback(progress))


def _open_source(source: PathLike | Array, index: int) -> list[LazyImage]:
    if isinstance(source, str | os.PathLike):
        return open_images([Path(source)])
    return [wrap_array(source, f"photo {index + 1}")]


def _load_array(photos: Array, invalid_mask: Array | None) -> ImageStack:
    photos = convert_input_pixels(photos)
    if photos.ndim not in (2, 3, 4) or photos.size == 0:
        raise InputError(f"an array of photos must have shape (photos, H, W[, channels]), not {photos.shape}")
    if photos.ndim == 2 or (photos.ndim == 3 and photos.shape[2] in (3, 4)):
        photos = photos[None]
    check_item_count(f"the array of shape {photos.shape}", len(photos), MAX_IMAGES, "photos")
    samples = convert_mask_to_alpha(photos.reshape(*photos.shape[:3], -1), invalid_mask)
    pixels, valid_mask = split_pixels_and_validity(samples, "photos")
    names = tuple(f"photo {index + 1}" for index in range(len(pixels)))
    return ImageStack(pixels, names, infer_encoding(photos.dtype), valid_mask)
