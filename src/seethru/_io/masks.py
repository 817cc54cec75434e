"""Recognizing a selection mask that is stored among photos."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from seethru._core.arrays import get_full_scale
from seethru._core.errors import SeethruError
from seethru._io.lazy_image import LazyImage
from seethru._io.reading import translate_read_errors

ImageOpener = Callable[[Sequence[Path]], list[LazyImage]]

_NAME_PATTERN = re.compile(r"mask|matte", re.IGNORECASE)
_MAX_SIZE_RATIO = 0.4  # to the median file; even uncompressed, a gray mask is a third of a colour photo
_MAX_PIXEL_COUNT = 160_000_000  # larger images are streamed, and must not be decoded here
_LEVEL_TOLERANCE = 0.02  # of full scale, for JPEG compression
_MIN_TWO_LEVEL_FRACTION = 0.9  # the rest are soft edges
_MIN_NAMED_TWO_LEVEL_FRACTION = 0.5  # the same, for a file that is named as a mask
_SAMPLES_PER_SIDE = 256


def drop_masks(paths: list[Path], open_images: ImageOpener) -> list[Path]:
    """Remove the black-and-white images from a list of photos. A list of only such images is returned unchanged.

    Only a file that is named as a mask, or is much smaller than the others, is decoded. The name alone is no evidence,
    because museums photograph masks.

    Args:
        paths: Image files.
        open_images: Reads the headers of files.
    """
    try:
        sizes = {path: path.stat().st_size for path in paths}
    except OSError:  # the reader reports it
        return paths
    if len(sizes) < 2:
        return paths
    median_path = sorted(sizes, key=sizes.__getitem__)[len(sizes) // 2]
    mask_paths = {
        path
        for path, size in sizes.items()
        if (size < _MAX_SIZE_RATIO * sizes[median_path] or _NAME_PATTERN.search(path.stem))
        and _is_mask(path, open_images)
    }
    largest_path = max(sizes, key=sizes.__getitem__)
    if not mask_paths or _is_mask(largest_path, open_images):
        return paths
    return [path for path in paths if path not in mask_paths]


def _is_mask(path: Path, open_images: ImageOpener) -> bool:
    is_named = bool(_NAME_PATTERN.search(path.stem))
    with suppress(SeethruError), translate_read_errors(path):  # the reader reports an unreadable file
        image, *other_images = open_images([path])
        is_photo_format = image.encoding.raw or (image.encoding.lossy and not is_named)
        if other_images or is_photo_format or image.shape[0] * image.shape[1] > _MAX_PIXEL_COUNT:
            return False
        stride = max(1, min(image.shape) // _SAMPLES_PER_SIDE)
        samples = image.decode_oriented()[::stride, ::stride]
        levels = samples / (1 if samples.max() == 1 else get_full_scale(samples.dtype))
        if levels.shape[2] in (2, 4):
            levels = levels[..., :-1] * levels[..., -1:]
        white_mask, black_mask = (np.abs(levels - level).max(2) < _LEVEL_TOLERANCE for level in (1, 0))
        min_fraction = _MIN_NAMED_TWO_LEVEL_FRACTION if is_named else _MIN_TWO_LEVEL_FRACTION
        # A sparse fluorescence channel is black too, but its bright pixels are not all white.
        is_two_level = np.mean(white_mask | black_mask) >= min_fraction and 2 * white_mask.sum() > np.sum(~black_mask)
        return bool(is_two_level and black_mask.any() and np.ptp(levels, axis=2).mean() < _LEVEL_TOLERANCE)
    return False
