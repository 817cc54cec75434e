"""Giving a result the descriptive metadata of the one photo that it shows."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from seethru._core.errors import InputError
from seethru._core.images import Encoding
from seethru._io.image_reader import IMAGE_SUFFIXES, open_images
from seethru._io.metadata import sanitize_xmp
from seethru._io.reading import read_text


def copy_file_metadata(encoding: Encoding, image_name: str) -> Encoding:
    """Return `encoding` with the EXIF, XMP and IPTC of one input, which hold its time, exposure and rating.

    Args:
        encoding: The encoding of a stack, which has the metadata of its first image.
        image_name: An image's name in that stack. An array, a page or a video frame has no metadata of its own.
    """
    path = Path(image_name)
    if path.suffix.lower() not in IMAGE_SUFFIXES or not path.is_file():
        return encoding
    source = open_images([path])[0].encoding
    return replace(encoding, exif=source.exif, xmp=_read_xmp_sidecar(path) or source.xmp, iptc=source.iptc)


def _read_xmp_sidecar(path: Path) -> bytes | None:
    """Photo catalogues keep a RAW file's rating and keywords in IMG_1.xmp or IMG_1.CR3.xmp."""
    for name in (f"{path.name}.xmp", f"{path.stem}.xmp", f"{path.stem}.XMP"):
        with suppress(InputError):  # a missing or unreadable sidecar does not prevent a result
            if packet := sanitize_xmp(read_text(path.with_name(name)).encode()):
                return packet
    return None
