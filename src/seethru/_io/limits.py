"""Input size limits. Every reader checks a file's header against them before it decodes any pixels."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from seethru._core.errors import InputError

MAX_PIXELS = 500_000_000  # in one image; 17 x 17 tiles of 1024 x 1024 are 303 million
MAX_IMAGES = 256
MAX_VIEWS = 65_536  # a lens array of 256 x 256
MAX_VIDEO_FRAMES = 18_000  # five minutes at 60 frames per second
MAX_BYTES = 16 << 30  # all the images or views of one job, decoded
MAX_TEXT_BYTES = 64 << 20  # a rig, pose or parameter file

# Deflate compresses by at most 1032:1, and other codecs exceed that only on blank images.
_MAX_COMPRESSION_RATIO = 2000
_COMPRESSION_CHECK_MIN_BYTES = 256 << 20


def check_item_count(name: object, count: int, limit: int, item_name: str) -> None:
    """Raise InputError if `count` exceeds `limit`.

    Args:
        name: The input, as the message names it.
        count: The number of items.
        limit: The maximum number of items.
        item_name: The plural noun for the items, such as "views".
    """
    if count > limit:
        raise InputError(f"{name}: more than the limit of {limit:,} {item_name}; use fewer")


def check_pixel_count(name: object, height: int, width: int) -> None:
    """Raise InputError if the image `name` is empty or has more than `MAX_PIXELS` pixels."""
    if height < 1 or width < 1:
        raise InputError(f"{name} has no pixels: its size is {width} x {height}")
    if height * width > MAX_PIXELS:
        raise InputError(
            f"{name} is {width} x {height}, past the limit of {MAX_PIXELS // 10**6} megapixels; crop or downscale it"
        )


def check_array_size(name: object, shape: Sequence[int], dtype: DTypeLike) -> int:
    """Return the size in bytes of the array `name`, or raise InputError if it exceeds `MAX_BYTES`."""
    byte_count = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    if byte_count > MAX_BYTES:
        raise InputError(
            f"{name} would take {byte_count / 2**30:,.0f} GiB once decoded, past the limit of {MAX_BYTES >> 30} GiB; "
            "use fewer or smaller images"
        )
    return byte_count


def check_declared_size(path: Path, shape: Sequence[int], dtype: DTypeLike) -> None:
    """Raise InputError if a header's array exceeds `MAX_BYTES`, or is implausibly large for the file's size."""
    byte_count = check_array_size(path, shape, dtype)
    file_size = path.stat().st_size
    if byte_count > max(_COMPRESSION_CHECK_MIN_BYTES, _MAX_COMPRESSION_RATIO * file_size):
        raise InputError(
            f"{path} declares {byte_count >> 20:,} MiB of pixels in {file_size:,} bytes, "
            f"past the limit of {_MAX_COMPRESSION_RATIO:,} times its size"
        )
