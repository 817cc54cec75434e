"""Writing images, stacks and animations, in the format that the path's suffix selects."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from seethru._core.arrays import Array, drop_singleton_channel, quantize_image
from seethru._core.errors import InputError
from seethru._core.images import Encoding
from seethru._io.color import convert_to_srgb, get_compatible_profile
from seethru._io.formats.jpeg import save_jpeg
from seethru._io.formats.png import serialize_png
from seethru._io.paths import PathLike
from seethru._io.writing import stage_file

TIFF_SUFFIXES = (".tif", ".tiff")
JPEG_SUFFIXES = (".jpg", ".jpeg")
WRITABLE_IMAGE_SUFFIXES = (".png", *TIFF_SUFFIXES, *JPEG_SUFFIXES, ".pfm", ".npy")
ANIMATION_SUFFIXES = (".gif", ".webp", ".png")
ENCODING_8_BIT = Encoding(bits=8)
_FRAME_DURATION_MS = 100
_ANIMATION_QUALITY = 90  # applies to WebP
_PALETTE_SAMPLE_SIZE = (96, 96)  # width and height of the subsample of each frame


def select_lossless_suffix(encoding: Encoding) -> str:
    """Return the suffix of a format that preserves `encoding`: TIFF for RAW and float data, otherwise PNG."""
    return ".tif" if encoding.raw or encoding.bits == 32 else ".png"


def check_suffix(path: PathLike, allowed_suffixes: Sequence[str] = WRITABLE_IMAGE_SUFFIXES) -> str:
    """Return the lower-case suffix of `path`, or raise InputError if it is not in `allowed_suffixes`."""
    suffix = Path(path).suffix.lower()
    if suffix not in allowed_suffixes:
        raise InputError(
            f"cannot write {path}: its name must end in {', '.join(allowed_suffixes[:-1])} or {allowed_suffixes[-1]}"
        )
    return suffix


def get_storage_dtype(encoding: Encoding) -> np.dtype[np.generic]:
    """Return the sample dtype for the encoding's bit depth: uint8, uint16 or float32."""
    return np.dtype({8: np.uint8, 16: np.uint16}.get(encoding.bits, np.float32))


def drop_incompatible_profile(encoding: Encoding, channel_count: int) -> Encoding:
    """Return `encoding` without its ICC profile if that does not describe `channel_count` channels."""
    return replace(encoding, profile=get_compatible_profile(encoding.profile, channel_count > 2))


def encode_png(image: Array, encoding: Encoding = ENCODING_8_BIT) -> bytes:
    """Return the bytes of a PNG file.

    Args:
        image: (H, W[, C]) floats in [0, 1], integers or booleans.
        encoding: The profile and metadata to embed. A bit depth other than 8 is written as 16.
    """
    image = np.atleast_3d(image)
    pixels = quantize_image(_normalize_white_level(image, encoding), np.uint8 if encoding.bits == 8 else np.uint16)
    return serialize_png(pixels, drop_incompatible_profile(encoding, image.shape[2]))


def write_image(
    path: PathLike,
    image: Array,
    encoding: Encoding = ENCODING_8_BIT,
    *,
    force: bool = False,
    inputs: Iterable[PathLike] = (),
) -> None:
    """Write one image atomically.

    PFM, NPY and 32-bit TIFF store floats unscaled, so they also suit disparity and depth maps.

    Args:
        path: The output file, with one of `WRITABLE_IMAGE_SUFFIXES`.
        image: (H, W[, C]) floats in [0, 1], integers or booleans.
        encoding: The bit depth, profile and metadata, which are written as far as the format supports them.
        force: Replace an existing file.
        inputs: Files, or directories of files, that are never replaced.
    """
    check_suffix(path)
    with stage_file(path, force=force, inputs=inputs) as staged_path:
        save_image(staged_path, image, encoding)


def save_image(path: Path, image: Array, encoding: Encoding) -> None:
    """Write as `write_image` does, but directly, to a `path` from `stage_file` or `stage_directory`."""
    suffix = path.suffix.lower()
    image = np.atleast_3d(image)
    if suffix in TIFF_SUFFIXES:
        _save_tiff_pages(path, image[None], encoding)
    elif suffix == ".png":
        path.write_bytes(encode_png(image, encoding))
    elif suffix == ".pfm":
        _save_pfm(path, image)
    elif suffix == ".npy":
        with path.open("wb") as file:
            np.save(file, drop_singleton_channel(image))
    else:
        _save_jpeg(path, image, encoding)


def write_stack(
    path: PathLike,
    images: Array | Sequence[Array],
    encoding: Encoding = ENCODING_8_BIT,
    *,
    force: bool = False,
    inputs: Iterable[PathLike] = (),
) -> None:
    """Write images atomically as the pages of one TIFF.

    Args:
        path: The output file, with one of `TIFF_SUFFIXES`.
        images: (N, H, W[, C]) samples.
        encoding: The bit depth, profile and metadata.
        force: Replace an existing file.
        inputs: Files, or directories of files, that are never replaced.
    """
    check_suffix(path, TIFF_SUFFIXES)
    with stage_file(path, force=force, inputs=inputs) as staged_path:
        _save_tiff_pages(staged_path, np.asarray(images), encoding)


def write_animation(path: PathLike, frames: Array | Sequence[Array], encoding: Encoding = ENCODING_8_BIT) -> None:
    """Write an 8-bit sRGB animation that loops forward and backward.

    Args:
        path: The output file, with one of `ANIMATION_SUFFIXES`.
        frames: (N, H, W[, C]) samples.
        encoding: The profile and white level of `frames`.
    """
    suffix = check_suffix(path, ANIMATION_SUFFIXES)
    images = [
        _convert_to_pillow(convert_to_srgb(_normalize_white_level(frame, encoding), encoding)) for frame in frames
    ]
    if suffix == ".gif" and images[0].mode == "RGB":
        # A shared palette prevents flicker between frames, and dithering prevents banding.
        samples = np.concatenate(
            [np.asarray(frame.resize(_PALETTE_SAMPLE_SIZE, Image.Resampling.NEAREST)) for frame in images]
        )
        palette = Image.fromarray(samples).quantize(method=Image.Quantize.MAXCOVERAGE)
        images = [frame.quantize(palette=palette) for frame in images]
    with stage_file(path) as staged_path:
        following_images = images[1:] + images[-2:0:-1]
        images[0].save(
            staged_path,
            save_all=True,
            append_images=following_images,
            duration=_FRAME_DURATION_MS,
            loop=0,
            quality=_ANIMATION_QUALITY,
        )


def _normalize_white_level(image: Array, encoding: Encoding) -> Array:
    """Divide the float color channels by the white level, so that an integer format does not clip them."""
    if encoding.white == 1 or image.dtype.kind != "f":
        return image
    channel_count = image.shape[2] if image.ndim == 3 else 1
    divisors = [encoding.white] * (3 if channel_count > 2 else 1)
    if channel_count in (2, 4):
        divisors.append(1)
    return image / np.array(divisors, image.dtype)


def _convert_to_pillow(image: Array) -> Image.Image:
    pixels = quantize_image(np.atleast_3d(image), np.uint8)
    return Image.fromarray(pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., 0])


def _save_tiff_pages(path: Path, stack: Array, encoding: Encoding) -> None:
    from seethru._io.formats.tiff import write_tiff

    rows = stack.reshape(-1, *stack.shape[2:])
    rows = rows if encoding.bits == 32 else _normalize_white_level(rows, encoding)
    pages = quantize_image(rows, get_storage_dtype(encoding)).reshape(*stack.shape[:3], -1)
    write_tiff(path, pages, drop_incompatible_profile(encoding, pages.shape[3]))


def _save_pfm(path: Path, image: Array) -> None:
    import cv2

    bgr_samples = quantize_image(image[..., 2::-1] if image.shape[2] > 2 else image[..., 0], np.float32)
    path.write_bytes(cv2.imencode(".pfm", bgr_samples)[1])


def _save_jpeg(path: Path, image: Array, encoding: Encoding) -> None:
    image = _normalize_white_level(image, encoding)
    encoding = drop_incompatible_profile(encoding, image.shape[2])
    if encoding.tone == "linear":  # linear data in 8 bits has banding in the shadows
        image = convert_to_srgb(image, encoding)
        encoding = replace(encoding, profile=None)
    save_jpeg(path, _convert_to_pillow(image), encoding)
