"""Camera RAW files, through LibRaw in the `raw` extra."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from seethru._core.arrays import Array
from seethru._core.errors import InputError, require_extra
from seethru._core.images import Encoding
from seethru._io.color import build_raw_profile
from seethru._io.lazy_image import LazyImage, make_corrupt_file_error
from seethru._io.metadata import read_exif

RAW_SIGNATURE = rb"II(\*\0|\+\0|R[OS]|U\0|\x1a\0\0\0HEAP|II.waR)|MM(\0\*|\0\+|OR|MMRaw)|FUJIFILM|\0MRM|....ftypcrx "
"""The first bytes of every supported RAW format. LibRaw would identify a file without a header by its size alone."""

_FLIP_TO_ORIENTATION = (1, 2, 4, 3, 5, 8, 6, 7)  # EXIF orientation by LibRaw flip code
_DEFAULT_BASELINE_EXPOSURE = 0.7  # stops; the typical gain of in-camera JPEGs, for formats without the tag
_BASELINE_EXPOSURE_RANGE = (-1.0, 4.0)


def open_raw(path: Path, reference_path: Path) -> list[LazyImage]:
    """Return the image in a RAW file, as linear 16-bit ProPhoto RGB with no exposure adjustment.

    The baseline exposure is applied only by the ICC profile, which preserves sample ratios and the saturation level.

    Args:
        path: The RAW file.
        reference_path: The RAW file whose white balance and baseline exposure are used.
    """
    with require_extra("raw", f"Reading {path}"):
        import rawpy

    @contextmanager
    def open_with_libraw(file: Path) -> Iterator[Any]:
        with rawpy.RawPy() as raw:
            try:
                raw.open_buffer(BytesIO(file.read_bytes()))  # LibRaw cannot open every path on Windows
                yield raw
            except (rawpy.LibRawIOError, rawpy.LibRawDataError) as error:
                raise make_corrupt_file_error(file) from error
            except rawpy.LibRawError as error:
                raise InputError(
                    f"{file} is not a RAW format that LibRaw supports; convert it to DNG or TIFF"
                ) from error

    def decode() -> Array:
        with open_with_libraw(reference_path) as reference:
            camera_gains = reference.camera_whitebalance
            daylight_gains = reference.daylight_whitebalance
        red, green, blue, second_green = camera_gains if min(camera_gains[:3]) > 0 else daylight_gains
        with open_with_libraw(path) as raw:
            if corrections and corrections.shadings:
                colors = raw.raw_colors if raw.raw_image.ndim == 2 and raw.num_colors > 1 else None
                correct_shading(raw.raw_image, colors, raw.black_level_per_channel, raw.white_level, corrections)
            return raw.postprocess(
                gamma=(1, 1),
                no_auto_bright=True,
                adjust_maximum_thr=0,
                user_wb=[red, green, blue, second_green or green],
                user_flip=0,
                output_bps=16,
                output_color=rawpy.ColorSpace.ProPhoto,
            )[rows, columns]

    from seethru._io.formats.dng import correct_shading, read_dng_corrections

    corrections = read_dng_corrections(path) if path.suffix.lower() == ".dng" else None
    with open_with_libraw(path) as raw, path.open("rb") as file:
        sizes = raw.sizes
        is_color = raw.num_colors > 1
        exif_info = read_exif(file)
        if exif_info.block is None:  # formats without a TIFF structure have a copy in the JPEG preview
            with (
                suppress(rawpy.LibRawError, OSError, ValueError),
                Image.open(BytesIO(raw.extract_thumb().data)) as jpeg,
            ):
                exif_info = read_exif(jpeg.info.get("exif"))
    profile = build_raw_profile(_read_baseline_exposure(reference_path), is_color=is_color)
    encoding = Encoding(
        bits=16, tone="linear", profile=profile, exif=exif_info.block, raw=True, dpi=exif_info.dpi, xmp=exif_info.xmp
    )
    rows, columns = _locate_crop(sizes, corrections.crop if corrections else None)
    shape, orientation = (rows.stop - rows.start, columns.stop - columns.start), _FLIP_TO_ORIENTATION[sizes.flip & 7]
    return [LazyImage(str(path), shape, is_color, np.dtype(np.uint16), encoding, decode, orientation)]


def _locate_crop(sizes: Any, crop: tuple[float, ...] | None) -> list[slice]:
    """Return the rows and columns of LibRaw's output that show `crop`: (top, left, bottom, right) in stored pixels."""
    shape = np.array([sizes.height, sizes.width])
    corners = np.array([(0, 0), shape])
    if crop is not None:
        cropped = (np.reshape(crop, (2, 2)) - (sizes.top_margin, sizes.left_margin)).clip(0, shape)
        corners = cropped if (cropped[1] - cropped[0] >= 1).all() else corners
    # LibRaw makes pixels square by stretching the image along the pixels' longer side.
    scales = 1 / min(sizes.pixel_aspect, 1), max(sizes.pixel_aspect, 1)
    return [slice(*bounds) for bounds in (corners * scales + 0.5).astype(int).T.tolist()]


def _read_baseline_exposure(path: Path) -> float:
    """Return the intended display gain of a RAW file over its sensor values, in stops."""
    if path.suffix.lower() != ".dng":
        return _DEFAULT_BASELINE_EXPOSURE
    tags = Image.Exif()
    with path.open("rb") as file, suppress(SyntaxError, OSError, TypeError, ValueError):
        tags.load_from_fp(file)
        return float(np.nan_to_num(float(tags.get(ExifTags.Base.BaselineExposure, 0))).clip(*_BASELINE_EXPOSURE_RANGE))
    return 0
