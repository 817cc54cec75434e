"""The outer structure of media files: where a clip is, and whether a file ends before its own structure does.

MP4, MOV, HEIC and AVIF are sequences of boxes (ISO/IEC 14496-12), each with its size and a four-letter type.
"""

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

Content = bytes | mmap.mmap

_BOX_HEADER_BYTES = 8
_BOX_TYPE_PATTERN = re.compile(rb"[a-z][a-z0-9 ]{3}")
_STILL_SIGNATURE = re.compile(rb"\xff\xd8\xff|....ftyp(hei[cx]|mif1|msf1|hev|avi[fs])", re.DOTALL)
_MAX_CLIP_CANDIDATES = 64  # occurrences of "ftyp" that are examined in one file
_MIN_HEADER_BYTES = 32
_TIFF_ENTRY_BYTES = 12
# The signature of a format, and the marker that ends it.
_END_MARKERS = {b"\x89PNG": b"IEND", b"\xff\xd8\xff": b"\xff\xd9"}


class Box(NamedTuple):
    """A box's type, and its byte range, including its header."""

    type: bytes
    start: int
    stop: int


@contextmanager
def map_file(path: Path) -> Iterator[Content]:
    """Yield a file's bytes without reading those that are not used. Anything but a regular file is empty."""
    if not path.is_file() or not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def iterate_boxes(content: Content, start: int = 0) -> Iterator[Box]:
    """Yield consecutive boxes from `start` until the data is no box. The last may extend beyond `content`."""
    while _BOX_TYPE_PATTERN.fullmatch(box_type := content[start + 4 : start + _BOX_HEADER_BYTES]):
        size = int.from_bytes(content[start : start + 4])
        if size == 1:  # a 64-bit size follows
            size = int.from_bytes(content[start + 8 : start + 16])
        elif size == 0:
            size = len(content) - start
        if size < _BOX_HEADER_BYTES:
            return
        yield Box(box_type, start, start + size)
        start += size


def locate_clip(path: Path) -> slice | None:
    """Return the byte range of a complete MP4 or MOV that is the file, or that follows its still image.

    A Motion Photo is a JPEG, HEIC or AVIF with an appended MP4. Makers describe its position in different ways, and
    exports strip that metadata, so the boxes themselves are found.
    """
    with map_file(path) as content:
        if not _STILL_SIGNATURE.match(content[:_MIN_HEADER_BYTES]):
            return _parse_clip(content, 0)
        offset = _BOX_HEADER_BYTES
        for _ in range(_MAX_CLIP_CANDIDATES):
            if (offset := content.find(b"ftyp", offset + 1)) < 0:
                break
            if clip := _parse_clip(content, offset - 4):
                return clip
    return None


def _parse_clip(content: Content, start: int) -> slice | None:
    # Samsung appends an index that can resemble a box of an impossible size.
    boxes = [box for box in iterate_boxes(content, start) if box.stop <= len(content)]
    is_raw_photo = content[start + 8 : start + 12] == b"crx "  # Canon's CR3
    is_clip = {b"ftyp", b"moov", b"mdat"} <= {box.type for box in boxes} and not is_raw_photo
    return slice(start, boxes[-1].stop) if is_clip else None


def is_truncated(path: Path) -> bool:
    """Return whether a file is shorter than its container declares. False if that cannot be told."""
    with map_file(path) as content:
        header = content[:_MIN_HEADER_BYTES]
        if header[4:8] == b"ftyp":
            boxes = list(iterate_boxes(content))
            has_index = any(box.type in (b"moov", b"meta") for box in boxes)
            return not has_index or boxes[-1].stop > len(content)
        if header.startswith(b"RIFF"):
            return int.from_bytes(header[4:8], "little") + 8 > len(content)
        if header[:4] in (b"II*\0", b"MM\0*"):
            order: Literal["little", "big"] = "little" if header.startswith(b"II") else "big"
            offset = int.from_bytes(header[4:8], order)
            entry_count = int.from_bytes(content[offset : offset + 2], order)
            return max(offset, 8) + _TIFF_ENTRY_BYTES * max(entry_count, 1) > len(content)
        if header.startswith(b"GIF8"):
            return content.rfind(b"\0;") < 0 or content[-1:] not in (b";", b"\0")
        if header.startswith(b"BM"):
            return int.from_bytes(header[2:6], "little") > len(content)
        if header.startswith(b"\x1a\x45\xdf\xa3"):
            return _is_matroska_truncated(content)
        return any(header.startswith(start) and content.rfind(end) < 0 for start, end in _END_MARKERS.items())


def _is_matroska_truncated(content: Content) -> bool:
    """The segment's size follows its ID, as an integer whose leading zero bits give its length in bytes."""
    if (offset := content.find(b"\x18\x53\x80\x67", 0, 4096) + 4) < 4 or offset >= len(content):
        return True
    length = 9 - content[offset].bit_length()
    unknown_size = (1 << 7 * length) - 1
    size = int.from_bytes(content[offset : offset + length]) & unknown_size
    return size != unknown_size and offset + length + size > len(content)
