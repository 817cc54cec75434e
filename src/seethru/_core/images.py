"""Decoded image stacks and their encoding, and conversion of input arrays to the dtypes that the kernels support."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from seethru._core.arrays import Array, get_full_scale, normalize_to_float
from seethru._core.errors import InputError

Tone = Literal["srgb", "linear"]

_SUPPORTED_DTYPES = (np.uint8, np.uint16, np.float32, np.float64)


@dataclass(frozen=True)
class Encoding:
    """The sample format and metadata of the source files, which the outputs inherit.

    Attributes:
        bits: 8 or 16 for integer samples, 32 for floats.
        tone: The tone curve if the file format determines it (RAW and EXR are linear), otherwise None.
        profile: The pixels' ICC profile.
        exif: The EXIF block, with its orientation reset because the pixels are already upright.
        raw: Whether the pixels were developed from a camera RAW file.
        lossy: Whether the pixels were compressed lossily, so that their error is not white noise.
        dpi: The print resolution (x, y), in pixels per inch.
        xmp: The unmodified XMP packet.
        iptc: The IPTC records.
        white: The float value that PNG and JPEG outputs map to full scale; above 1 for brighter images.
        channel_names: The name of each image, if the files declare their images to be a microscope's channels.
    """

    bits: int = 32
    tone: Tone | None = None
    profile: bytes | None = None
    exif: bytes | None = None
    raw: bool = False
    lossy: bool = False
    dpi: tuple[float, float] | None = None
    xmp: bytes | None = None
    iptc: bytes | None = None
    white: float = 1
    channel_names: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class ImageStack:
    """Upright images of one size, dtype and color space.

    Attributes:
        pixels: (N, H, W, 1 or 3), C-contiguous and finite: uint8, uint16, float32 or float64.
            It may be the caller's array, so it must not be modified.
        names: Each image's name in messages.
        encoding: The sample format and metadata of the source files.
        valid_mask: (N, H, W) booleans, false where a pixel is missing; None if all pixels are valid.
        is_sequence: Whether the images are the frames of a video, a burst or a Live Photo.
        flash_fired: Each image's EXIF flash flag, or None where it has none. Empty if the input was one array.
    """

    pixels: Array
    names: tuple[str, ...]
    encoding: Encoding
    valid_mask: Array | None = None
    is_sequence: bool = False
    flash_fired: tuple[bool | None, ...] = ()


def infer_encoding(dtype: DTypeLike) -> Encoding:
    """Return the encoding of an array of this dtype that was not read from a file."""
    dtype = np.dtype(dtype)
    return Encoding(bits=8 * dtype.itemsize if dtype.kind in "biu" and dtype.itemsize <= 2 else 32)


def cast_to_integer_levels(array: Array) -> Array:
    """Restore 8-bit or 16-bit levels that are held in a wider dtype, as after MATLAB's `double(image)`.

    Args:
        array: Pixels of any shape and dtype.

    Returns:
        A uint8 or uint16 copy if all values are such levels and some exceed 1; otherwise `array` itself.
    """
    if array.itemsize <= 2 or array.size == 0 or not 1 < (maximum := array.max()) <= 65535 or array.min() < 0:
        return array
    levels = array.astype(np.uint8 if maximum <= 255 else np.uint16)
    return levels if np.array_equal(levels, array) else array


def split_masked_array(raw_pixels: Any) -> tuple[Array, Array | None]:
    """Separate pixels from their NumPy masks.

    Args:
        raw_pixels: An array, a masked array, or nested lists of them.

    Returns:
        One array with zeros at the masked samples, and booleans of the same shape that are true at those samples.
        The second is None if nothing is masked.
    """
    first_element = raw_pixels
    while isinstance(first_element, list | tuple) and first_element:
        first_element = first_element[0]
    if first_element is not raw_pixels and isinstance(
        first_element, np.ndarray
    ):  # NumPy would drop the masks of arrays in a list
        arrays, masks = zip(*map(split_masked_array, raw_pixels), strict=True)
        return np.asarray(arrays), stack_masks(masks, fill_value=False)
    if type(raw_pixels) is not np.ndarray and np.ma.is_masked(raw_pixels):
        return raw_pixels.filled(0), np.ma.getmaskarray(raw_pixels)
    return np.asarray(raw_pixels), None


def convert_input_pixels(pixels: ArrayLike) -> Array:
    """Convert a user's pixels to an array on a usable scale.

    Args:
        pixels: An array, a masked array, or nested lists of them.

    Returns:
        An array of the same shape. If any sample is masked, the array is normalized floats with NaN at those samples.
    """
    pixels, missing_mask = split_masked_array(pixels)
    # Relative to the full scale of NumPy's default int64, 8-bit and 16-bit levels would be black.
    pixels = cast_to_integer_levels(pixels) if pixels.dtype.kind in "iu" else pixels
    return pixels if missing_mask is None else np.where(missing_mask, np.nan, normalize_to_float(pixels))


def convert_mask_to_alpha(pixels: Array, missing_mask: Array | None) -> Array:
    """Make masked pixels transparent.

    Args:
        pixels: (..., 1 to 4 channels) of any dtype.
        missing_mask: Booleans of the same size, true at masked samples; or None.

    Returns:
        Pixels of the same dtype, with an alpha of zero where any channel is masked; `pixels` if the mask is None.
    """
    if missing_mask is None:
        return pixels
    colors, alpha = (pixels[..., :-1], pixels[..., -1:]) if pixels.shape[-1] in (2, 4) else (pixels, np.True_)
    is_valid = ~missing_mask.reshape(pixels.shape).any(-1, keepdims=True)
    return np.concatenate([colors, is_valid * alpha], -1, dtype=pixels.dtype.newbyteorder("="))


def split_pixels_and_validity(pixels: Array, name: str) -> tuple[Array, Array | None]:
    """Separate finite grayscale or RGB pixels from their validity. Transparent and non-finite pixels are invalid.

    Args:
        pixels: (..., 1 to 4 channels) of any numeric dtype.
        name: The input's name in error messages.

    Returns:
        (..., 1 or 3) C-contiguous uint8, uint16, float32 or float64 pixels, which are not copied if they already have
        that form; and a (...) boolean validity mask, or None if all pixels are valid.
    """
    if pixels.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, not {pixels.dtype}")
    if not 1 <= pixels.shape[-1] <= 4:
        raise InputError(f"{name} must be grey or RGB, with or without alpha, not {pixels.shape[-1]} channels")
    valid_mask = None
    if pixels.shape[-1] in (2, 4):
        pixels, valid_mask = pixels[..., :-1], pixels[..., -1] > 0
    native_dtype = pixels.dtype.newbyteorder("=")
    if native_dtype in _SUPPORTED_DTYPES:
        pixels = np.ascontiguousarray(pixels, native_dtype)
    else:
        pixels = np.multiply(pixels, 1 / get_full_scale(native_dtype), dtype=np.float32, order="C")
    # The minimum and maximum reveal any NaN or infinity without allocating a mask as large as the input.
    if pixels.dtype.kind == "f" and not np.isfinite([pixels.min(), pixels.max()]).all():
        finite_mask = np.asarray(np.isfinite(pixels).all(-1))
        pixels = np.where(finite_mask[..., None], pixels, 0)
        valid_mask = finite_mask if valid_mask is None else valid_mask & finite_mask
    return pixels, None if valid_mask is None or valid_mask.all() else np.ascontiguousarray(valid_mask)


def stack_masks(masks: Sequence[Array | None], *, fill_value: bool = True) -> Array | None:
    """Stack per-image masks, some of which may be None.

    Args:
        masks: N boolean arrays of one shape, or None for an image without a mask.
        fill_value: The value that replaces a mask that is None.

    Returns:
        (N, ...) booleans, or None if every mask is None.
    """
    shape = next((mask.shape for mask in masks if mask is not None), None)
    if shape is None:
        return None
    return np.stack([np.broadcast_to(fill_value, shape) if mask is None else mask for mask in masks])


def apply_exclusion_masks(valid_mask: Array | None, exclusion_masks: Array | None) -> Array | None:
    """Mark excluded pixels as invalid.

    Args:
        valid_mask: (N, H, W) booleans, or None if all pixels are valid.
        exclusion_masks: (N, H, W) booleans, true at the pixels to exclude; or None.

    Returns:
        The combined validity mask, or None if both arguments are None.
    """
    if exclusion_masks is None:
        return valid_mask
    return ~exclusion_masks if valid_mask is None else valid_mask & ~exclusion_masks
