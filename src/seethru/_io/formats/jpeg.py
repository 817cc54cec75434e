"""JPEG. Pillow parses headers and encodes. simplejpeg decodes, because it reports corrupt data."""

import re
import struct
from io import BytesIO
from pathlib import Path

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.images import Encoding
from seethru._io.color import convert_cmyk_to_rgb
from seethru._io.lazy_image import LazyImage, make_corrupt_file_error
from seethru._io.metadata import (
    IPTC_RESOURCE_ID,
    add_exif_dpi,
    build_photoshop_resource,
    parse_image_metadata,
    sanitize_xmp,
)

_FRAME_HEADER_PATTERN = re.compile(rb"(\xff[\xc0-\xc3\xc9\xca]\0[\x0b\x11\x14]\x08)(....)", re.DOTALL)
# The warnings in libjpeg's jerror.h after which it fills in missing pixels.
_CORRUPTION_PATTERN = re.compile(
    r"[Pp]remature end|bad (Huffman|arithmetic) code|instead of RST|Inconsistent progression"
)
_EXTRANEOUS_BYTES_PATTERN = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_MAX_EXTRANEOUS_BYTES = 8
_EOI_MARKER = b"\xff\xd9"
_APP13_MARKER = 0xFFED
_QUALITY = 95
_MAX_SIDE = 65_500  # pixels
_MAX_SEGMENT_BYTES = 65_500
_MAX_JFIF_DPI = 65_535


def open_jpeg(path: Path) -> list[LazyImage]:
    """Return the primary image in a JPEG file."""
    content = path.read_bytes()
    # Pillow's process-wide pixel limit is below the size of phone photos, so its copy of the header declares 1 x 1.
    patched_file = BytesIO(_FRAME_HEADER_PATTERN.sub(rb"\1\0\001\0\001", content))
    header = JpegImageFile(patched_file)
    scan_offset = patched_file.tell()
    _, size_field = _FRAME_HEADER_PATTERN.findall(content, 0, scan_offset)[-1]  # earlier matches belong to thumbnails
    height, width = struct.unpack(">HH", size_field)
    info = dict(header.info)
    mode = header.mode
    info["iptc"] = info.get("photoshop", {}).get(IPTC_RESOURCE_ID)
    if not info.get("jfif_unit"):  # Pillow reports a default resolution in this case
        info.pop("dpi", None)
    encoding, orientation = parse_image_metadata(info, bits=8, lossy=True)

    def decode() -> Array:
        pixels = _decode_jpeg(path, mode, scan_offset, is_progressive="progressive" in info)
        if mode != "CMYK":
            return pixels
        with JpegImageFile(path) as image:  # Pillow handles Adobe's inverted CMYK
            return convert_cmyk_to_rgb(np.asarray(image), encoding.profile)

    return [LazyImage(str(path), (height, width), mode != "L", np.dtype(np.uint8), encoding, decode, orientation)]


def _decode_jpeg(path: Path, mode: str, scan_offset: int, *, is_progressive: bool) -> Array:
    content = path.read_bytes()
    try:
        return simplejpeg.decode_jpeg(content, "GRAY" if mode == "L" else mode, strict=True)
    except ValueError as error:
        if _is_corrupt(str(error), content, content.find(_EOI_MARKER, scan_offset), is_progressive):
            raise make_corrupt_file_error(path) from error
    return imagecodecs.jpeg8_decode(content)  # tolerates some cameras' harmless deviations from the standard


def _is_corrupt(warning: str, content: bytes, eoi_offset: int, is_progressive: bool) -> bool:
    """Return whether a libjpeg warning indicates lost pixel data."""
    if eoi_offset < 0 or _CORRUPTION_PATTERN.search(warning):
        return True
    if not (match := _EXTRANEOUS_BYTES_PATTERN.search(warning)):
        return False
    byte_count, marker = int(match[1]), match[2]
    if byte_count <= _MAX_EXTRANEOUS_BYTES:
        return False
    # Data after a complete scan means that the decoder lost synchronization. Padding or extra header bytes do not.
    if marker == "d9":  # EOI; padding has at most two distinct byte values
        return len(set(content[eoi_offset - byte_count + _MAX_EXTRANEOUS_BYTES : eoi_offset])) > 2
    is_restart_marker = "d0" <= marker <= "d7"
    return is_restart_marker or (is_progressive and marker in ("c4", "da"))  # DHT and SOS follow a progressive scan


def save_jpeg(path: Path, image: Image.Image, encoding: Encoding) -> None:
    """Write a Pillow `image` to `path`, with as much of the metadata in `encoding` as JPEG segments can hold."""
    if max(image.size) > _MAX_SIDE:
        raise InputError(
            f"{image.width} x {image.height} exceeds the JPEG limit of {_MAX_SIDE:,} pixels per side; write PNG or TIFF"
        )
    # The density in the JFIF header is a 16-bit integer, so the exact value is also written to EXIF.
    exif = add_exif_dpi(encoding.exif, encoding.dpi) or b""
    if max(len(exif), len(encoding.iptc or b"")) > _MAX_SEGMENT_BYTES:
        raise InputError("the photo's EXIF or IPTC is too long for a JPEG; write PNG or TIFF")
    iptc_segment = b""
    if encoding.iptc:
        body = b"Photoshop 3.0\0" + build_photoshop_resource(encoding.iptc)
        iptc_segment = struct.pack(">HH", _APP13_MARKER, len(body) + 2) + body
    image.save(
        path,
        quality=_QUALITY,
        subsampling=0,
        icc_profile=encoding.profile,
        dpi=encoding.dpi if encoding.dpi and max(encoding.dpi) <= _MAX_JFIF_DPI else (0, 0),
        exif=exif,
        xmp=sanitize_xmp(encoding.xmp, _MAX_SEGMENT_BYTES),
        extra=iptc_segment,
    )
