"""Reading and writing TIFF, with its ICC profile, resolution, EXIF, XMP and IPTC.

Each full-resolution page is one image, and so is each channel of a multichannel page that is not a color image.
"""

import itertools
import math
import os
import struct
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from seethru._core.arrays import Array, get_full_scale
from seethru._core.errors import InputError
from seethru._core.images import Encoding, infer_encoding
from seethru._core.threads import get_thread_count
from seethru._io.color import convert_cmyk_to_rgb, detect_profile_tone
from seethru._io.formats.ome import ChannelLayout, read_channel_layout
from seethru._io.lazy_image import LazyImage, scale_to_full_range, undo_premultiplied_alpha
from seethru._io.limits import MAX_TEXT_BYTES, MAX_VIEWS, check_item_count
from seethru._io.metadata import (
    encode_tag_text,
    extract_iptc,
    orient_dpi,
    parse_exif_directories,
    read_exif,
    sanitize_xmp,
    serialize_ifd,
)

_GRAY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.CFA)
_COLOR_PHOTOMETRICS = (PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED)
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
_ALPHA_SAMPLE_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_XMP_TAG = 700
_IPTC_TAG = 33723
_PHOTOSHOP_TAG = 34377
_UNITS_PER_INCH = {RESUNIT.INCH: 1, RESUNIT.CENTIMETER: 2.54, RESUNIT.MILLIMETER: 25.4, RESUNIT.MICROMETER: 25_400}
_IMAGEJ_UNITS_PER_INCH = {"mm": 25.4, "nm": 25.4e6} | dict.fromkeys(["micron", "um", "µm", r"\u00B5m"], 25_400)
_MAX_SMOOTH_PALETTE_STEP = 0.02  # mean step between adjacent entries, as a fraction of the maximum
_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**28  # offsets have 32 bits


def open_tiff(path: Path) -> list[LazyImage]:
    """Return the images in a TIFF file in order, without its thumbnails and reduced-resolution pages."""
    return open_tiff_with_layout(path)[0]


def open_tiff_with_layout(path: Path) -> tuple[list[LazyImage], ChannelLayout | None]:
    """Return what `open_tiff` does, and the layout of a microscope's file, whose images are ordered by slice."""
    with tifffile.TiffFile(path) as tiff, path.open("rb") as file:
        exif = read_exif(file).block
        pages = [page.aspage() for page in itertools.islice(tiff.pages, MAX_VIEWS + 1)]
        check_item_count(path, len(pages), MAX_VIEWS, "pages")
        _validate_page_chain(path, tiff)
        _reject_contiguous_stack(path, tiff)
        if channels := read_channel_layout(tiff):
            layout, offsets = channels
            pages_by_offset = {page.offset: page for page in pages}
            images = [image for offset in offsets for image in _open_page(path, pages_by_offset[offset], exif)]
            return [_label_channel(image, index, layout) for index, image in enumerate(images)], layout
        images = []
        for page in _select_full_size_pages(pages):
            images += _open_page(path, page, exif)
            check_item_count(path, len(images), MAX_VIEWS, "pages")
    if len(images) > 1:
        images = [replace(image, name=f"{path} (page {number})") for number, image in enumerate(images, 1)]
    return images, None


def _select_full_size_pages(pages: list[tifffile.TiffPage]) -> list[tifffile.TiffPage]:
    """Drop masks and previews. Slide scanners and microscopes do not flag their thumbnails and labels as reduced."""
    pages = [page for page in pages if not page.is_mask]
    pages = [page for page in pages if not page.is_reduced] or pages[:1]
    height, width = max(((page.imagelength, page.imagewidth) for page in pages), key=math.prod)
    return [page for page in pages if 2 * page.imagelength > height + 1 or 2 * page.imagewidth > width + 1] or pages


def _label_channel(image: LazyImage, index: int, layout: ChannelLayout) -> LazyImage:
    slice_index, channel_index = divmod(index, len(layout.channel_names))
    channel_name = layout.channel_names[channel_index]
    encoding = replace(image.encoding, channel_names=(channel_name,), dpi=layout.dpi or image.encoding.dpi)
    slice_label = f"slice {slice_index + 1}, " if layout.slice_count > 1 else ""
    name = f"{image.name} ({slice_label}channel {channel_index + 1})"
    return replace(image, name=name, encoding=encoding, slice_index=slice_index)


def _read_page_encoding(page: tifffile.TiffPage, exif: bytes | None) -> Encoding:
    return replace(
        infer_encoding(page.dtype),
        tone=detect_profile_tone(page.iccprofile),
        profile=page.iccprofile,
        exif=exif,
        lossy=page.compression in _JPEG_COMPRESSIONS,
        dpi=_read_dpi(page),
        xmp=read_tag_bytes(page, _XMP_TAG) or None,
        iptc=extract_iptc(read_tag_bytes(page, _IPTC_TAG) or read_tag_bytes(page, _PHOTOSHOP_TAG)) or None,
    )


def _read_orientation(page: tifffile.TiffPage) -> int:
    orientation = page.tags.valueof("Orientation")
    return int(orientation) if orientation in range(1, 9) else 1


def _read_dpi(page: tifffile.TiffPage) -> tuple[float, float] | None:
    imagej_unit = (page.parent.imagej_metadata or {}).get("unit", "")
    units_per_inch = _IMAGEJ_UNITS_PER_INCH.get(imagej_unit) or _UNITS_PER_INCH.get(page.resolutionunit, 0)
    return orient_dpi(page.resolution, _read_orientation(page), units_per_inch) if "XResolution" in page.tags else None


def read_tag_bytes(page: tifffile.TiffPage, tag_code: int) -> bytes:
    """Return a tag's bytes regardless of its declared type, since Photoshop declares IPTC records as LONG."""
    if (tag := page.tags.get(tag_code)) is None:
        return b""
    page.parent.filehandle.seek(tag.valueoffset)
    return bytes(page.parent.filehandle.read(min(tag.valuebytecount, MAX_TEXT_BYTES)))


def _reject_contiguous_stack(path: Path, tiff: tifffile.TiffFile) -> None:
    """Reject a stack with one IFD for all its images, which ImageJ writes above 4 GB and tifffile on request."""
    if len(tiff.pages) == 1 and (tiff.is_imagej or tiff.is_shaped) and tiff.series[0].size > tiff.pages.first.size:
        raise InputError(
            f"{path} is a stack whose directory lists only the first image; save it as an image sequence or OME-TIFF"
        )


def _validate_page_chain(path: Path, tiff: tifffile.TiffFile) -> None:
    """Reject an IFD offset beyond the end of the file, at which tifffile would silently drop the later pages."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    (next_offset,) = struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))
    if next_offset or not tiff.pages:
        raise InputError(f"{path} is cut short after {len(tiff.pages)} pages; copy it again from its source")


def _open_page(path: Path, page: tifffile.TiffPage, exif: bytes | None) -> list[LazyImage]:
    is_color = page.photometric in _COLOR_PHOTOMETRICS or (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEG_COMPRESSIONS
    )
    if not (is_color or page.photometric in _GRAY_PHOTOMETRICS) or page.dtype is None or page.dtype.kind not in "biuf":
        raise InputError(f"{path} has pixels that are not numeric grayscale, RGB or CMYK; export it as RGB")
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > page.parent.filehandle.size:
        raise InputError(f"{path} is cut short; copy it again from its source")
    check_item_count(path, page.imagedepth * page.samplesperpixel, MAX_VIEWS, "pages")
    is_color = is_color and not _is_false_color(page)
    channels = [None] if is_color or has_alpha(page) or page.samplesperpixel == 1 else range(page.samplesperpixel)
    encoding = _read_page_encoding(page, exif)
    dtype = page.dtype
    if is_color and page.photometric == PHOTOMETRIC.PALETTE:
        dtype = np.dtype(np.uint16)
    shape = int(page.imagelength), int(page.imagewidth)
    orientation = _read_orientation(page)
    return [
        LazyImage(
            str(path),
            shape,
            is_color,
            dtype,
            encoding,
            partial(_decode_page, path, page.offset, depth_index, channel),
            orientation,
        )
        for depth_index in range(page.imagedepth)
        for channel in channels
    ]


def _is_false_color(page: tifffile.TiffPage) -> bool:
    """Return whether the palette is a smooth ImageJ lookup table, whose indices are the measured values."""
    if page.photometric != PHOTOMETRIC.PALETTE or not page.parent.is_imagej:
        return False
    return bool(np.abs(np.diff(page.colormap.astype(int))).mean() < _MAX_SMOOTH_PALETTE_STEP * page.colormap.max())


def has_alpha(page: tifffile.TiffPage) -> bool:
    """Return whether the page's last sample is an alpha channel."""
    return len(page.extrasamples) == 1 and page.extrasamples[0] in _ALPHA_SAMPLE_TYPES


def _decode_page(path: Path, offset: int, depth_index: int, channel: int | None) -> Array:
    with tifffile.TiffFile(path) as tiff:
        tiff.filehandle.seek(offset)  # traversing the IFD chain for each page would take quadratic time
        page = tifffile.TiffPage(tiff, index=0)
        planes = page.asarray(squeeze=False, maxworkers=1)[
            :, depth_index
        ]  # (separate samples, H, W, interleaved samples)
        samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        return convert_photometric(samples if channel is None else samples[..., channel : channel + 1], page)


def convert_photometric(samples: Array, page: tifffile.TiffPage) -> Array:
    """Convert the (H, W, samples) values of `page` to grayscale or RGB, followed by alpha if it has any.

    `samples` may be modified in place.
    """
    if page.photometric == PHOTOMETRIC.PALETTE and not _is_false_color(page):
        palette = page.colormap.T
        return scale_to_full_range(palette, 255 if palette.max() < 256 else 65535)[samples[..., 0].astype(np.uint16)]
    if samples.dtype.kind == "u" and isinstance(page.bitspersample, int):
        samples = scale_to_full_range(samples, 2**page.bitspersample - 1)
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return convert_cmyk_to_rgb(samples[..., :4], page.iccprofile)
    if page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):
        samples = undo_premultiplied_alpha(samples)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        gray = samples[..., 0]
        gray[:] = ~gray if gray.dtype.kind in "bu" else get_full_scale(gray.dtype) - gray
    return samples if has_alpha(page) else samples[..., :3]


def write_tiff(path: Path, pages: Array, encoding: Encoding) -> None:
    """Write (N, H, W, 1 to 4) `pages` to `path` in their own dtype, with the metadata of `encoding`."""
    channel_count = pages.shape[3]
    write_tiff_with_metadata(
        path,
        pages[..., 0] if channel_count == 1 else pages,
        encoding,
        is_bigtiff=pages.nbytes > _MAX_CLASSIC_TIFF_BYTES,
        photometric="rgb" if channel_count > 2 else "minisblack",
        planarconfig="contig" if channel_count > 1 else None,
        extrasamples=["unassalpha"] if channel_count in (2, 4) else None,
        compressionargs={"level": 1},
        predictor=pages.dtype.kind == "u",
        maxworkers=get_thread_count(),
    )


def write_tiff_with_metadata(
    path: Path, samples: Any, encoding: Encoding, *, is_bigtiff: bool, **tifffile_options: Any
) -> None:
    """Write a little-endian, Deflate-compressed TIFF.

    Args:
        path: The output file.
        samples: An array, or an iterator of encoded tiles.
        encoding: The profile and metadata to embed.
        is_bigtiff: Use 64-bit offsets.
        **tifffile_options: Further arguments of `tifffile.imwrite`.
    """
    tags = parse_exif_directories(encoding.exif)
    directories = {tag_code: entries for tag_code, entries in tags.items() if tag_code and entries}
    extra_tags: list[tuple[int, str, int, Any, bool]] = [
        (tag_code, "B" if isinstance(value, bytes) else "s", len(value), encode_tag_text(value), True)
        for tag_code, value in tags[None].items()
    ]
    if xmp := sanitize_xmp(encoding.xmp):
        extra_tags.append((_XMP_TAG, "B", len(xmp), xmp, True))
    if encoding.iptc:
        padded = encoding.iptc + bytes(-len(encoding.iptc) % 4)
        extra_tags.append((_IPTC_TAG, "I", len(padded) // 4, padded, True))
    # tifffile refuses EXIF pointer tags, so the unused tag number before each is a placeholder for `_append_ifd`.
    extra_tags += [(tag_code - 1, "I", 1, 0, True) for tag_code in directories]
    tifffile.imwrite(
        path,
        samples,
        bigtiff=is_bigtiff,
        byteorder="<",
        compression="zlib",
        iccprofile=encoding.profile,
        resolution=encoding.dpi,
        resolutionunit="inch" if encoding.dpi else None,
        extratags=extra_tags,
        metadata=None,
        software="seethru",
        **tifffile_options,
    )
    for tag_code, entries in directories.items():
        _append_ifd(path, tag_code, entries, is_bigtiff)


def _append_ifd(path: Path, tag_code: int, entries: dict[int, object], is_bigtiff: bool) -> None:
    """Append an EXIF or GPS directory, and replace its placeholder tag by a pointer to it."""
    with tifffile.TiffFile(path) as tiff:
        entry_offset = tiff.pages.first.tags[tag_code - 1].offset
    with path.open("r+b") as file:
        ifd_offset = file.seek(0, os.SEEK_END)
        ifd_offset += file.write(b"\0" * (ifd_offset % 2))  # an IFD must start at an even offset
        file.write(serialize_ifd(tag_code, entries, ifd_offset, is_bigtiff=is_bigtiff))
        file.seek(entry_offset)
        entry_format, data_type = (
            ("<HHQQ", tifffile.DATATYPE.LONG8) if is_bigtiff else ("<HHII", tifffile.DATATYPE.LONG)
        )
        file.write(struct.pack(entry_format, tag_code, data_type, 1, ifd_offset))
