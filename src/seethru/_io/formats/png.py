"""PNG. libpng codes the pixels, because Pillow truncates 16-bit color to 8 bits.

The metadata chunks are parsed here, because Pillow's public API decodes the image to reach those that follow the pixel
data, and rejects text and profiles over one megabyte. Their layouts are in the W3C PNG specification, section 11.3.
"""

import os
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np

from seethru._core.arrays import Array, drop_singleton_channel, get_full_scale
from seethru._core.images import Encoding
from seethru._io.color import build_cicp_profile, build_linear_profile
from seethru._io.lazy_image import LazyImage
from seethru._io.limits import MAX_TEXT_BYTES
from seethru._io.metadata import (
    add_exif_text_tags,
    build_photoshop_resource,
    extract_iptc,
    parse_image_metadata,
    sanitize_xmp,
)

HEADER_END = 33
"""The byte offset after the signature and the IHDR chunk."""

_COLOR_TYPE_BIT = 2  # set in IHDR's color type for RGB and palette images
_CHUNK_HEADER = struct.Struct(">I4s")  # data length and chunk type
_CHUNK_TYPE_PATTERN = re.compile(rb"\w{4}")
_CRC_BYTES = 4
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_METADATA_CHUNKS = (b"cICP", b"iCCP", b"sRGB", b"gAMA", b"pHYs", b"eXIf", *_TEXT_CHUNKS)
_XMP_KEYWORD = "XML:com.adobe.xmp"
_RAW_PROFILE_KEYWORD = "Raw profile type"
_EXIF_PREFIX = b"Exif\0\0"
_GAMMA_SCALE = 100_000
_UNIT_METER = 1  # pHYs unit specifier
_METERS_PER_INCH = 0.0254
_MAX_PNG_INTEGER = 2**31 - 1
_LIMITED_RANGE_BLACK, _LIMITED_RANGE_SPAN = 16, 219  # 8-bit video levels


def open_png(path: Path) -> list[LazyImage]:
    """Return the image in a PNG file of any bit depth and color type."""
    with path.open("rb") as file:
        width, height, bit_depth, color_type = struct.unpack(">16xIIBB7x", file.read(HEADER_END))
        info, texts = _read_metadata(file)
    bits = max(bit_depth, 8)
    is_color = bool(color_type & _COLOR_TYPE_BIT)
    is_full_range = True
    if "cicp" in info:  # takes precedence over an ICC profile
        primaries, transfer, _, is_full_range = info["cicp"]
        info["icc_profile"] = build_cicp_profile(primaries, transfer, is_color=is_color)
    elif info.get("gamma") == 1 and not {"srgb", "icc_profile"} & info.keys():
        info["icc_profile"] = build_linear_profile(is_color=is_color)
    info["exif"] = info.get("exif") or _decode_raw_profile(texts, "exif") or _decode_raw_profile(texts, "APP1")
    info["xmp"] = info.get("xmp") or _decode_raw_profile(texts, "xmp")
    info["iptc"] = extract_iptc(_decode_raw_profile(texts, "iptc") or _decode_raw_profile(texts, "8bim"))
    encoding, orientation = parse_image_metadata(info, bits=bits)
    encoding = replace(encoding, exif=add_exif_text_tags(encoding.exif, texts))

    def decode() -> Array:
        pixels = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        if not is_full_range:
            colors = pixels[..., : 3 if is_color else 1]
            normalized = (colors / np.float32(2 ** (bits - 8)) - _LIMITED_RANGE_BLACK) / _LIMITED_RANGE_SPAN
            colors[:] = np.rint(normalized.clip(0, 1) * get_full_scale(pixels.dtype))
        return pixels

    return [LazyImage(str(path), (height, width), is_color, np.dtype(f"uint{bits}"), encoding, decode, orientation)]


def _read_metadata(file: IO[bytes]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the binary metadata under the keys of `parse_image_metadata`, and the text entries by keyword."""
    info: dict[str, Any] = {}
    texts: dict[str, str] = {}
    text_budget = MAX_TEXT_BYTES  # for all text chunks together, after decompression
    for chunk_type, data in _iterate_metadata_chunks(file):
        with suppress(struct.error, zlib.error, ValueError):  # a malformed chunk does not invalidate the pixels
            if chunk_type not in _TEXT_CHUNKS:
                _parse_binary_chunk(chunk_type, data, info)
            elif text_budget > 0:
                keyword, content = _parse_text_chunk(chunk_type, data)
                text_budget -= len(content)
                if keyword == _XMP_KEYWORD:
                    info["xmp"] = content
                elif keyword == "exif":  # predates the eXIf chunk
                    info["exif"] = content
                else:
                    texts[keyword] = content.decode("utf-8" if chunk_type == b"iTXt" else "latin-1")
    return info, texts


def _iterate_metadata_chunks(file: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Yield (type, data) up to IEND or the first structural error, which is left for the pixel decoder to report."""
    while len(header := file.read(_CHUNK_HEADER.size)) == _CHUNK_HEADER.size:
        length, chunk_type = _CHUNK_HEADER.unpack(header)
        if chunk_type == b"IEND" or not _CHUNK_TYPE_PATTERN.match(chunk_type):
            return
        if chunk_type in _METADATA_CHUNKS and length <= MAX_TEXT_BYTES:
            if len(data := file.read(length)) < length:
                return
            yield chunk_type, data
            file.seek(_CRC_BYTES, os.SEEK_CUR)
        else:
            file.seek(length + _CRC_BYTES, os.SEEK_CUR)


def _parse_binary_chunk(chunk_type: bytes, data: bytes, info: dict[str, Any]) -> None:
    """Add the value of a color, resolution or EXIF chunk to `info`."""
    match chunk_type:
        case b"cICP":
            info["cicp"] = struct.unpack("4B", data)
        case b"iCCP" if "icc_profile" not in info:
            info["icc_profile"] = None  # even a corrupt profile takes precedence over gAMA
            info["icc_profile"] = _decode_zlib_stream(data.partition(b"\0")[2])
        case b"sRGB":
            (info["srgb"],) = struct.unpack_from("B", data)
        case b"gAMA":
            info["gamma"] = struct.unpack_from(">I", data)[0] / _GAMMA_SCALE
        case b"pHYs":
            density_x, density_y, unit = struct.unpack_from(">IIB", data)
            if unit == _UNIT_METER:
                info["dpi"] = density_x * _METERS_PER_INCH, density_y * _METERS_PER_INCH
        case b"eXIf":
            info["exif"] = _EXIF_PREFIX + data


def _parse_text_chunk(chunk_type: bytes, data: bytes) -> tuple[str, bytes]:
    """Return a text chunk's keyword and its decompressed content."""
    keyword, _, content = data.partition(b"\0")
    if chunk_type == b"zTXt":
        content = _decode_zlib_stream(content)
    elif chunk_type == b"iTXt":
        is_compressed, compression_method = struct.unpack_from("?c", content)
        _language, _translated_keyword, content = content[2:].split(b"\0", 2)
        if is_compressed:
            content = _decode_zlib_stream(compression_method + content)
    return keyword.decode("latin-1"), content


def _decode_zlib_stream(data: bytes) -> bytes:
    """Decompress at most `MAX_TEXT_BYTES` from a zlib stream that follows a compression method byte."""
    if not data.startswith(b"\0"):
        raise ValueError("unknown PNG compression method")
    return zlib.decompressobj().decompress(data[1:], MAX_TEXT_BYTES)


def _decode_raw_profile(texts: Mapping[str, str], name: str) -> bytes:
    """Decode binary data as ImageMagick, GIMP and ExifTool store it in text: a name, a length, then hexadecimal."""
    with suppress(ValueError):
        return bytes.fromhex("".join(texts.get(f"{_RAW_PROFILE_KEYWORD} {name}", "").split()[2:]))
    return b""


def serialize_chunk(chunk_type: bytes, data: bytes) -> bytes:
    """Return one PNG chunk: the length, the four-letter `chunk_type`, `data` and the CRC."""
    return _CHUNK_HEADER.pack(len(data), chunk_type) + data + zlib.crc32(chunk_type + data).to_bytes(_CRC_BYTES)


def serialize_png(pixels: Array, encoding: Encoding) -> bytes:
    """Return a PNG file of (H, W, 1 to 4) uint8 or uint16 `pixels`, with the profile and metadata of `encoding`."""
    # Filtered photos contain runs but few longer matches, so run-length coding is faster at a similar size.
    options = {"level": 1, "strategy": imagecodecs.PNG.STRATEGY.RLE, "filter": imagecodecs.PNG.FILTER.UP}
    buffer_size = 2 * (pixels.nbytes + len(pixels)) + 1024  # the default is too small for narrow, noisy images
    samples = np.ascontiguousarray(drop_singleton_channel(pixels))
    content = memoryview(imagecodecs.png_encode(samples, out=buffer_size, **options))
    metadata_chunks = [serialize_chunk(*chunk) for chunk in _generate_metadata_chunks(encoding)]
    return b"".join([content[:HEADER_END], *metadata_chunks, content[HEADER_END:]])


def _generate_metadata_chunks(encoding: Encoding) -> Iterator[tuple[bytes, bytes]]:
    """Yield the (type, data) of a chunk for each metadata field that is set."""
    if encoding.profile:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(encoding.profile)
    if encoding.dpi:
        pixels_per_meter = (min(round(dpi / _METERS_PER_INCH), _MAX_PNG_INTEGER) for dpi in encoding.dpi)
        yield b"pHYs", struct.pack(">IIB", *pixels_per_meter, _UNIT_METER)
    if encoding.exif:
        yield b"eXIf", encoding.exif.removeprefix(_EXIF_PREFIX)
    if xmp := sanitize_xmp(encoding.xmp):
        yield b"iTXt", f"{_XMP_KEYWORD}\0\0\0\0\0".encode() + xmp  # uncompressed, with no language or translation
    if encoding.iptc:
        resource = build_photoshop_resource(encoding.iptc)
        text = f"\niptc\n{len(resource):8}\n{resource.hex()}\n"
        yield b"zTXt", f"{_RAW_PROFILE_KEYWORD} iptc\0\0".encode() + zlib.compress(text.encode())
