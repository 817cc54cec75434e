"""Readers for the formats that need only a thin wrapper around a codec library.

- BMP, GIF and WebP use Pillow's format classes, because `Image.open` has a lower pixel limit than seethru.
- PGM, PPM and PFM use netpbmfile, because Pillow truncates 16-bit PPM to 8 bits and lacks color PFM.
- AVIF uses imagecodecs. HEIC, JPEG XL and OpenEXR each need an extra.
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from netpbmfile import NetpbmFile
from PIL import ImageFile

from seethru._core.arrays import Array
from seethru._core.errors import InputError, require_extra
from seethru._core.images import Encoding, infer_encoding
from seethru._io.color import build_cicp_profile, build_linear_profile, detect_profile_tone
from seethru._io.lazy_image import LazyImage, make_corrupt_file_error, scale_to_full_range, undo_premultiplied_alpha
from seethru._io.limits import check_pixel_count
from seethru._io.metadata import parse_image_metadata

_MAX_BURST_FRAMES = 30  # the maximum length of a frame sequence
# No library reports an AVIF's bit depth and color codes without decoding it. The primary image's boxes come first.
_AV1_CONFIG_PATTERN = re.compile(rb"av1C\x81.(.)", re.DOTALL)
_NCLX_PATTERN = re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)
_HIGH_BIT_DEPTH_FLAG, _TWELVE_BIT_FLAG = 0x40, 0x20
_MAX_LOSSLESS_RATIO = 4  # the highest plausible compression ratio of a lossless photo


def open_bmp(path: Path) -> list[LazyImage]:
    """Return the image in a Windows bitmap file."""
    from PIL.BmpImagePlugin import BmpImageFile

    return _open_with_pillow(path, BmpImageFile, lossy=False)


def open_gif(path: Path) -> list[LazyImage]:
    """Return the first frame of a GIF file."""
    from PIL.GifImagePlugin import GifImageFile

    return _open_with_pillow(path, GifImageFile, lossy=False)


def open_webp(path: Path) -> list[LazyImage]:
    """Return the first frame of a WebP file."""
    from PIL.WebPImagePlugin import WebPImageFile

    return _open_with_pillow(path, WebPImageFile, lossy=b"VP8L" not in path.read_bytes())


def _open_with_pillow(path: Path, image_class: Callable[[Path], ImageFile.ImageFile], lossy: bool) -> list[LazyImage]:
    with image_class(path) as header:
        shape = header.height, header.width
        is_color = header.mode not in ("1", "L", "LA")
        encoding, orientation = parse_image_metadata(header.info, bits=8, lossy=lossy)

    def decode() -> Array:
        with image_class(path) as image:
            mode = "RGB" if is_color else "L"
            return np.asarray(image.convert(mode + "A" if image.has_transparency_data else mode))

    return [LazyImage(str(path), shape, is_color, np.dtype(np.uint8), encoding, decode, orientation)]


def open_netpbm(path: Path) -> list[LazyImage]:
    """Return the first image in a binary or ASCII PGM or PPM file, or in a PFM file."""
    with NetpbmFile(path) as header:
        shape = header.height, header.width, header.depth
        dtype = header.dtype.newbyteorder("=")

    def decode() -> Array:
        with NetpbmFile(path) as file:
            extra_byte_count = path.stat().st_size - file.dataoffset - np.prod(shape) * dtype.itemsize
            if extra_byte_count < 0 and not file.header.startswith(("P2", "P3")):  # those store text
                raise make_corrupt_file_error(path)
            if file.header.endswith("\r") and extra_byte_count == 1:  # the header ends in CRLF
                file.dataoffset += 1
            pixels = file.asarray().reshape(-1, *shape)[0].astype(dtype)
        if dtype.kind == "f":
            return pixels[::-1]  # PFM stores rows from bottom to top
        return scale_to_full_range(pixels, file.maxval)

    return [LazyImage(str(path), shape[:2], shape[2] > 2, dtype, infer_encoding(dtype), decode)]


def open_heic(path: Path, *, read_burst: bool = False) -> list[LazyImage]:
    """Return the primary image in a HEIC file or, with `read_burst`, evenly spaced frames of its burst."""
    with require_extra("heic", f"Reading {path}"):
        import pi_heif

    def open_container() -> Any:
        return pi_heif.open_heif(path, convert_hdr_to_8bit=False)

    def decode(index: int) -> Array:
        image = open_container()[index]
        return undo_premultiplied_alpha(np.array(image)) if image.premultiplied_alpha else np.array(image)

    file = open_container()
    indices = [file.primary_index]
    if read_burst:
        indices = [index for index, image in enumerate(file) if image.size == file.size]
        indices = indices[:: math.ceil(len(indices) / _MAX_BURST_FRAMES)]
    is_burst = len(indices) > 1
    images = []
    for index in indices:
        image = file[index]
        bits = 16 if "16" in image.mode else 8
        is_color = image.mode.startswith("RGB")
        info = file.info | image.info
        if (codes := info.get("nclx_profile")) and not info.get("icc_profile"):
            info["icc_profile"] = build_cicp_profile(
                codes["color_primaries"], codes["transfer_characteristics"], is_color=is_color
            )
        encoding, _ = parse_image_metadata(info, bits=bits, lossy=True)  # libheif applies the orientation
        name = f"{path} (frame {index + 1})" if is_burst else str(path)
        dtype = np.dtype(f"uint{bits}")
        images.append(
            LazyImage(
                name, image.size[::-1], is_color, dtype, encoding, partial(decode, index), is_sequence_frame=is_burst
            )
        )
    return images


def open_avif(path: Path) -> list[LazyImage]:
    """Return the primary image in an AVIF file. Pillow reads only the header, as it would truncate to 8 bits."""
    from PIL.AvifImagePlugin import AvifImageFile

    with AvifImageFile(path) as header:
        info = dict(header.info)
        shape = header.height, header.width
        is_color = header.mode.startswith("RGB")
    content = path.read_bytes()
    flags = ord(_AV1_CONFIG_PATTERN.findall(content)[0])
    bit_depth = 8
    if flags & _HIGH_BIT_DEPTH_FLAG:
        bit_depth = 12 if flags & _TWELVE_BIT_FLAG else 10
    if (codes := _NCLX_PATTERN.search(content)) and not info.get("icc_profile"):
        info["icc_profile"] = build_cicp_profile(ord(codes[1]), ord(codes[2]), is_color=is_color)
    bits = 8 if bit_depth == 8 else 16
    encoding, orientation = parse_image_metadata(info, bits=bits, lossy=_is_lossy(content, shape, is_color, bit_depth))

    def decode() -> Array:
        return scale_to_full_range(imagecodecs.avif_decode(path.read_bytes(), index=0), 2**bit_depth - 1)

    return [LazyImage(str(path), shape, is_color, np.dtype(f"uint{bits}"), encoding, decode, orientation)]


def open_jpeg_xl(path: Path) -> list[LazyImage]:
    """Return the image in a JPEG XL file, oriented by libjxl. imagecodecs reports neither size nor profile."""
    with require_extra("jxl", f"Reading {path}"):
        import pyjpegxl

    content = path.read_bytes()
    header = pyjpegxl.probe(content)
    shape = header.height, header.width
    is_color = header.num_color_channels > 1
    bit_depth = header.bits_per_sample
    # A lossy file with an embedded profile decodes to linear values, which 8 bits would quantize and clip.
    is_linear = detect_profile_tone(header.icc) == "linear"
    bits = 16 if bit_depth > 8 or is_linear else 8
    if bit_depth > 16:
        bits = 32
    dtype = np.dtype(np.float32 if bits == 32 or is_linear else f"uint{bits}")
    exif = header.exif and header.exif[4 + int.from_bytes(header.exif[:4]) :]  # the box starts with a 4-byte offset
    info = {"icc_profile": header.icc, "exif": exif, "xmp": header.xmp}
    encoding = replace(parse_image_metadata(info, bits=bits)[0], lossy=_is_lossy(content, shape, is_color, bit_depth))

    def decode() -> Array:
        return pyjpegxl.decode_to_numpy(path.read_bytes(), dtype=dtype.name)[1]

    return [LazyImage(str(path), shape, is_color, dtype, encoding, decode)]


def _is_lossy(content: bytes, shape: tuple[int, int], is_color: bool, bit_depth: int) -> bool:
    """Infer lossy compression from the compression ratio, because the header does not record it."""
    return 8 * len(content) * _MAX_LOSSLESS_RATIO < shape[0] * shape[1] * (3 if is_color else 1) * bit_depth


def open_exr(path: Path) -> list[LazyImage]:
    """Return the display window of an OpenEXR file's first part. Pixels outside the data window are invalid."""
    with require_extra("exr", f"Reading {path}"):
        import OpenEXR

    header = OpenEXR.File(str(path), header_only=True).header()
    channel_names = [channel.name for channel in header["channels"]]
    is_color = {"R", "G", "B"} <= set(channel_names)
    if is_color:
        selected_channels = ["R", "G", "B"]
    elif "Y" in channel_names and "RY" not in channel_names:
        selected_channels = ["Y"]
    elif len(channel_names) == 1:
        selected_channels = channel_names
    else:
        raise InputError(
            f"{path} is neither RGB nor grayscale, but has {', '.join(channel_names[:8])}; export one layer as RGB"
        )
    if "A" in channel_names and "A" not in selected_channels:
        selected_channels = [*selected_channels, "A"]
    display_start, display_stop = _parse_exr_window(header["displayWindow"])
    data_start, data_stop = _parse_exr_window(header["dataWindow"])
    check_pixel_count(path, *(data_stop - data_start).tolist())
    height, width = (display_stop - display_start).tolist()

    def decode() -> Array:
        file = OpenEXR.File(str(path), separate_channels=True)
        if not file.parts:  # OpenEXR omits parts that it cannot decode
            raise make_corrupt_file_error(path)
        samples = np.stack([file.channels()[name].pixels for name in selected_channels], -1, dtype=np.float32)
        samples = undo_premultiplied_alpha(samples) if len(selected_channels) in (2, 4) else samples
        pixels = np.full((height, width, len(selected_channels)), np.nan, np.float32)
        overlap_start = np.maximum(display_start, data_start)
        overlap_stop = np.minimum(display_stop, data_stop)
        if (overlap_start >= overlap_stop).any():
            raise InputError(f"{path} has no pixels inside its display window")
        display_slices = tuple(map(slice, overlap_start - display_start, overlap_stop - display_start, strict=True))
        data_slices = tuple(map(slice, overlap_start - data_start, overlap_stop - data_start, strict=True))
        pixels[display_slices] = samples[data_slices]
        return pixels

    profile = build_linear_profile(is_color=is_color, chromaticities=header.get("chromaticities"))
    encoding = Encoding(tone="linear", profile=profile)
    return [LazyImage(str(path), (height, width), is_color, np.dtype(np.float32), encoding, decode)]


def _parse_exr_window(corners: tuple[Array, Array]) -> tuple[Array, Array]:
    """Convert inclusive (x, y) corners to a half-open range of (row, column) coordinates."""
    min_corner, max_corner = np.array(corners, np.int64)[:, ::-1]
    return min_corner, max_corner + 1
