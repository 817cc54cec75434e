"""Images with deferred decoding, and decoding them in parallel into one stack of one dtype and color space."""

import itertools
import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from seethru._core.arrays import Array, get_full_scale
from seethru._core.errors import InputError
from seethru._core.images import (
    Encoding,
    ImageStack,
    convert_mask_to_alpha,
    infer_encoding,
    split_masked_array,
    split_pixels_and_validity,
    stack_masks,
)
from seethru._core.progress import ProgressCallback, discard_progress
from seethru._core.stage_logging import log_stage
from seethru._core.threads import map_threads
from seethru._io.color import convert_profile, get_compatible_profile
from seethru._io.limits import check_array_size, check_pixel_count
from seethru._io.metadata import read_flash_status
from seethru._io.reading import translate_read_errors

_logger = logging.getLogger(__name__)

_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # cv2.flip's code by EXIF orientation, after any transposition
_UINT8, _UINT16, _INT16 = np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.int16)
_WHITE_LEVEL_SAMPLE_COUNT = 50_000
_HIGHLIGHT_FRACTION = 0.001  # of the samples, which may exceed the white level
_MAX_OVERSHOOT = 1.05  # noise and sharpening raise images with a white level of 1 to this value


@dataclass(frozen=True, eq=False)
class LazyImage:
    """An image's header and decoder, for checking limits and allocating memory before any pixel is decoded.

    Attributes:
        name: Identifies the image in messages.
        stored_shape: Height and width in the file, before `orientation` is applied.
        is_color: RGB rather than grayscale.
        dtype: The dtype of the decoded samples.
        encoding: The bit depth, profile and metadata.
        decode: Returns (H, W) or (H, W, 1 to 4) samples, with any alpha channel last.
        orientation: The EXIF orientation code, 1 to 8. Codes above 4 transpose the image.
        is_sequence_frame: The image is a frame of a video or a burst.
        slice_index: The depth, time or stage position of a microscope's channel, counted through its file.
    """

    name: str
    stored_shape: tuple[int, int]
    is_color: bool
    dtype: np.dtype[Any]
    encoding: Encoding
    decode: Callable[[], Array]
    orientation: int = 1
    is_sequence_frame: bool = False
    slice_index: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width after `orientation` is applied."""
        return self.stored_shape[::-1] if self.orientation > 4 else self.stored_shape

    def decode_oriented(self) -> Array:
        """Return the upright (H, W, C) samples."""
        pixels = np.atleast_3d(self.decode())
        if pixels.shape[:2] != self.stored_shape:
            raise InputError(f"{self.name} does not have the size that its header declares; convert it to TIFF")
        if self.orientation == 1:
            return pixels
        import cv2  # several times faster than NumPy here, and every portrait photo from a phone is rotated

        pixel_bytes = np.ascontiguousarray(pixels).view(np.uint8)  # OpenCV does not support every dtype
        if self.orientation > 4:
            pixel_bytes = cv2.transpose(pixel_bytes)
        if self.orientation in _FLIP_CODES:
            pixel_bytes = cv2.flip(pixel_bytes, _FLIP_CODES[self.orientation])
        return pixel_bytes.reshape(*self.shape, -1).view(pixels.dtype)


def wrap_array(image: object, name: str, encoding: Encoding | None = None) -> LazyImage:
    """Validate an in-memory image and wrap it as a `LazyImage`.

    Args:
        image: An (H, W) or (H, W, 1 to 4) numeric array, masked array or nested list.
        name: Identifies the image in messages.
        encoding: The default is inferred from the dtype.
    """
    try:
        pixels, invalid_mask = split_masked_array(image)
    except ValueError as error:
        raise InputError(f"{name} is not an image: its rows differ in length") from error
    if pixels.dtype.kind not in "biuf":
        raise InputError(f"{name} must be a path or an array of numbers, not {type(image).__name__} of {pixels.dtype}")
    if pixels.ndim not in (2, 3) or (pixels.ndim == 3 and not 1 <= pixels.shape[2] <= 4):
        raise InputError(f"{name} must have shape (H, W) or (H, W, 1 to 4 channels), not {pixels.shape}")
    is_color = pixels.ndim == 3 and pixels.shape[2] > 2
    dtype = pixels.dtype.newbyteorder("=")
    decode = partial(convert_mask_to_alpha, np.atleast_3d(pixels), invalid_mask)
    return LazyImage(name, pixels.shape[:2], is_color, dtype, encoding or infer_encoding(dtype), decode)


def make_corrupt_file_error(path: object) -> InputError:
    """Return the error for a file whose pixel data is corrupt or truncated."""
    return InputError(f"{path} is damaged or cut short; copy it again from its source")


def undo_premultiplied_alpha(samples: Array) -> Array:
    """Divide the color channels of (H, W, C) `samples` by the last channel in place, and return `samples`."""
    full_scale = get_full_scale(samples.dtype)
    translucent_mask = (samples[..., -1] > 0) & (samples[..., -1] < full_scale)
    colors = samples[translucent_mask, :-1] * (full_scale / samples[translucent_mask, -1:].astype(float))
    samples[translucent_mask, :-1] = colors if samples.dtype.kind == "f" else np.minimum(colors + 0.5, full_scale)
    return samples


def scale_to_full_range(pixels: Array, white_level: int) -> Array:
    """Scale integer `pixels` so that the file's `white_level` maps to the maximum of their dtype."""
    full_scale = get_full_scale(pixels.dtype)
    if white_level == full_scale:
        return pixels
    return np.minimum(pixels * np.float32(full_scale / white_level) + 0.5, full_scale).astype(pixels.dtype)


def decode_stack(images: Sequence[LazyImage], progress: ProgressCallback = discard_progress) -> ImageStack:
    """Decode images in parallel into one preallocated array.

    Args:
        images: Images of one upright size.
        progress: Called with the fraction of images that are decoded.

    Returns:
        A stack of upright (N, H, W, 1 or 3) pixels, in the widest dtype of the images and the first one's profile.

    Raises:
        InputError: The images are incompatible, exceed a limit or cannot be decoded.
    """
    _validate_compatible_images(images)
    dtypes = {image.dtype for image in images}
    dtype = _select_common_dtype(dtypes)
    is_color = any(image.is_color for image in images)
    encoding = _merge_encodings(images, is_color)
    shape = (len(images), *images[0].shape, 3 if is_color else 1)
    stack_name = images[0].name + (f" with {len(images) - 1} more" if len(images) > 1 else "")
    check_array_size(stack_name, shape, dtype)
    # Instruments save the same sensor counts as either dtype, so int16 uses the scale of uint16 if both occur.
    has_mixed_signedness = dtypes == {_INT16, _UINT16}
    has_wide_integers = len(dtypes) == 1 and images[0].dtype.kind in "iu" and images[0].dtype.itemsize > 2
    progress_lock = threading.Lock()
    decoded_counter = itertools.count(1)

    def decode_into_stack(index: int) -> Array | None:
        image = images[index]
        with translate_read_errors(image.name):
            samples = image.decode_oriented()
            if has_mixed_signedness:
                samples = samples / np.float32(get_full_scale(_UINT16))
            image_pixels, image_valid_mask = split_pixels_and_validity(samples, image.name)
            _copy_rescaled(image_pixels, pixels[index])
            profile = get_compatible_profile(image.encoding.profile, is_color)
            if is_color and profile != encoding.profile:
                pixels[index] = convert_profile(pixels[index], profile, encoding.profile)
        with progress_lock:
            progress("reading", next(decoded_counter) / len(images))
        return image_valid_mask

    with log_stage(_logger, "decode images") as values, translate_read_errors(stack_name):
        pixels = np.empty(shape, dtype)
        valid_mask = stack_masks(map_threads(decode_into_stack, range(len(images))))
        if has_mixed_signedness and pixels.min() >= 0:
            pixels = np.rint(pixels * get_full_scale(_UINT16)).astype(_UINT16)
        if has_wide_integers and (levels := _reduce_bit_depth(pixels, get_full_scale(images[0].dtype))) is not None:
            pixels = levels
            encoding = replace(encoding, bits=8 * levels.itemsize)
        if pixels.dtype.kind == "f":
            encoding = replace(encoding, white=_estimate_white_level(pixels))
        values.update(shape=shape, dtype=pixels.dtype, tone=encoding.tone, lossy=encoding.lossy)
    names = tuple(image.name for image in images)
    is_sequence = all(image.is_sequence_frame for image in images)
    flash_fired = tuple(read_flash_status(image.encoding.exif) for image in images)
    return ImageStack(pixels, names, encoding, valid_mask, is_sequence, flash_fired)


def _estimate_white_level(pixels: Array) -> float:
    """Return the smallest power of two, at least 1, that bounds all float samples except specular highlights."""
    samples = pixels.reshape(-1)[:: pixels.size // _WHITE_LEVEL_SAMPLE_COUNT | 1]
    highlight_level = np.quantile(samples, 1 - _HIGHLIGHT_FRACTION)
    return 2.0 ** math.ceil(math.log2(highlight_level)) if highlight_level > _MAX_OVERSHOOT else 1


def _reduce_bit_depth(pixels: Array, full_scale: float) -> Array | None:
    """Recover 8- or 16-bit levels from normalized 32- or 64-bit integers, where they are black; None if too large."""
    max_level = round(float(pixels.max()) * full_scale)
    if pixels.min() < 0 or max_level > get_full_scale(_UINT16):
        return None
    return np.rint(pixels * np.float32(full_scale)).astype(_UINT8 if max_level <= get_full_scale(_UINT8) else _UINT16)


def _validate_compatible_images(images: Sequence[LazyImage]) -> None:
    """Raise InputError for an image that differs from the majority in size, or in being RAW."""
    common_shape = Counter(image.shape for image in images).most_common(1)[0][0]
    reference = next(image for image in images if image.shape == common_shape)
    check_pixel_count(reference.name, *common_shape)
    for image in images:
        if image.shape != common_shape:
            remedy = "rotate it to match" if image.shape == common_shape[::-1] else "all must be the same size"
            raise InputError(
                f"{image.name} is {image.shape[1]} x {image.shape[0]} but {reference.name} is "
                f"{common_shape[1]} x {common_shape[0]}; {remedy}"
            )
        if image.encoding.raw != reference.encoding.raw:
            raise InputError(f"only one of {reference.name} and {image.name} is a RAW file; give all as RAW, or none")


def _select_common_dtype(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    if dtypes <= {_UINT8, _UINT16}:
        return np.result_type(*dtypes)
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


def get_channel_names(images: Sequence[LazyImage]) -> tuple[str, ...]:
    """Return each image's channel name, or nothing unless all are declared as a microscope's channels."""
    names = tuple(name for image in images for name in image.encoding.channel_names)
    return names if len(names) == len(images) else ()


def _merge_encodings(images: Sequence[LazyImage], is_color: bool) -> Encoding:
    encodings = [image.encoding for image in images]
    first_encoding = encodings[0]
    return replace(
        first_encoding,
        bits=max(encoding.bits for encoding in encodings),
        tone=first_encoding.tone if all(encoding.tone == first_encoding.tone for encoding in encodings) else None,
        profile=get_compatible_profile(first_encoding.profile, is_color),
        lossy=any(encoding.lossy for encoding in encodings),
        channel_names=get_channel_names(images),
    )


def _copy_rescaled(image: Array, out: Array) -> None:
    """Copy `image` to `out`, mapping the full scale of one dtype to that of the other."""
    if image.dtype == out.dtype:
        out[:] = image
    else:
        np.multiply(image, out.dtype.type(get_full_scale(out.dtype) / get_full_scale(image.dtype)), out=out)
