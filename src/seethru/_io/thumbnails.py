"""Reading a file's brightness at low resolution, without a full decode where its format allows."""

from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from seethru._core.arrays import Array
from seethru._core.errors import require_extra
from seethru._io.lazy_image import LazyImage

_JPEG_SIGNATURE = b"\xff\xd8\xff"
_OVERSAMPLING = 3  # input samples per output pixel on each axis, enough to suppress aliasing


def read_reduced_samples(path: Path, image: LazyImage, min_side: int) -> Array:
    """Decode a colour JPEG at a reduced scale, a RAW file's embedded preview, or else the whole image.

    Args:
        path: The file.
        image: Its first image.
        min_side: The number of pixels that a reduced JPEG keeps along its longer side.

    Returns:
        Upright (h, w, C) samples. A grayscale image that is not RAW always has its full size.
    """
    content = _extract_raw_preview(path) if image.encoding.raw else _read_color_jpeg(path, image)
    if content is not None:
        scale = min(1, min_side / max(image.shape))
        min_height, min_width = (int(scale * side) for side in image.stored_shape)
        with suppress(ValueError):  # the full decoder tolerates more, and describes what it cannot read
            samples = simplejpeg.decode_jpeg(content, "GRAY", min_height=min_height, min_width=min_width)
            return replace(image, stored_shape=samples.shape[:2], decode=lambda: samples).decode_oriented()
    return image.decode_oriented()


def make_gray_thumbnail(samples: Array, shape: tuple[int, int], side: int) -> Array:
    """Return finite float32 brightness with the proportions of the (H, W) `shape`, at most `side` pixels long.

    Args:
        samples: (h, w, 1 to 4) samples of any dtype and size.
        shape: The size of the full image, so that all files of one size give thumbnails of one size.
        side: The maximum length of the longer side, in pixels.
    """
    scale = min(1, side / max(shape))
    height, width = (max(1, round(scale * length)) for length in shape)
    stride = max(1, max(samples.shape[:2]) // (_OVERSAMPLING * side))
    colors = samples[::stride, ::stride, : 3 if samples.shape[2] > 2 else 1].astype(np.float32)
    resized = cv2.resize(np.nan_to_num(colors, posinf=0, neginf=0), (width, height), interpolation=cv2.INTER_AREA)
    return np.atleast_3d(resized).mean(2)


def _read_color_jpeg(path: Path, image: LazyImage) -> bytes | None:
    if not (image.is_color and image.encoding.lossy):
        return None
    content = path.read_bytes()
    return content if content.startswith(_JPEG_SIGNATURE) else None


def _extract_raw_preview(path: Path) -> bytes | None:
    with require_extra("raw", f"Reading {path}"):
        import rawpy

    with suppress(rawpy.LibRawError), rawpy.imread(BytesIO(path.read_bytes())) as raw:
        preview = raw.extract_thumb()
        return bytes(preview.data) if preview.format == rawpy.ThumbFormat.JPEG else None
    return None
