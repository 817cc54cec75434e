"""EXIF, XMP and IPTC metadata: parsing it, and preserving the fields that remain valid for a processed image.

Archives and agencies store credits, captions and rights in XMP and IPTC.
"""

import math
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import IO, Any

from PIL import ExifTags, Image, TiffTags

from seethru._core.images import Encoding
from seethru._io.color import detect_profile_tone, get_standard_profile

ExifDirectories = dict[int | None, dict[int, Any]]
"""The tags of each image file directory (IFD), keyed by the tag that points to it. The main IFD's key is None."""

_TAG, _IFD = ExifTags.Base, ExifTags.IFD
_TEXT_TAGS = {  # by PNG text keyword
    "Description": _TAG.ImageDescription,
    "Author": _TAG.Artist,
    "Copyright": _TAG.Copyright,
}
_WINDOWS_TAGS = (_TAG.XPTitle, _TAG.XPComment, _TAG.XPAuthor, _TAG.XPKeywords, _TAG.XPSubject)
_RATING_TAGS = (_TAG.Rating, _TAG.RatingPercent)
_DESCRIPTIVE_TAGS = (_TAG.Make, _TAG.Model, _TAG.DateTime, *_TEXT_TAGS.values(), *_WINDOWS_TAGS, *_RATING_TAGS)
# Scientific software stores the stack layout in ImageDescription, and would misread a result that copied it.
_LAYOUT_DESCRIPTION_PATTERN = re.compile(rb"\s*([{<]|ImageJ=|SCIFIO=|shape=|Aperio|state\.|scanimage\.|\[)")
_RESOLUTION_UNIT_INCH, _RESOLUTION_UNIT_CENTIMETER = 2, 3
_UNITS_PER_INCH = {_RESOLUTION_UNIT_INCH: 1, _RESOLUTION_UNIT_CENTIMETER: 2.54}
_DPI_STEP = 0.0254  # PNG stores an integer number of pixels per meter
_SUB_IFDS = (_IFD.Exif, _IFD.GPSInfo)
# Maker notes contain offsets into the original file, and the other tags describe its pixel data.
_STALE_TAGS = (_IFD.MakerNote, _IFD.Interop, _TAG.ExifImageWidth, _TAG.ExifImageHeight, _TAG.CFAPattern)
_SIGNED_TAGS = (_TAG.ShutterSpeedValue, _TAG.BrightnessValue, _TAG.ExposureBiasValue)
_GPS_TEXT_TAGS = (ExifTags.GPS.GPSProcessingMethod, ExifTags.GPS.GPSAreaInformation)
_TIFF_HEADER, _BIG_TIFF_HEADER = b"II*\0\x08\0\0\0", b"II+\0\x08\0\0\0"
_UNCALIBRATED_COLOR_SPACE = 0xFFFF

IPTC_RESOURCE_ID = 0x0404  # among Photoshop image resources
_IPTC_RESOURCE_PREFIX = b"8BIM" + struct.pack(">H", IPTC_RESOURCE_ID)

# Properties that are invalid for a result, by namespace and name. Editors would apply some of them a second time.
_STALE_XMP_PATTERN = re.compile(
    r"""https?://(
        ns\.adobe\.com/(
            camera-raw-.* | hdr-gain-map/.* | xmp/note/.*
            | tiff/1\.0/(?!(Artist|Copyright|ImageDescription|Make|Model|DateTime)$).*
            | exif/1\.0/(Pixel[XY]Dimension|ColorSpace)
            | photoshop/1\.0/(ColorMode|ICCProfile|DocumentAncestors|LegacyIPTCDigest)
            | xap/1\.0/(Thumbnails|mm/InstanceID)
        )
        | purl\.org/dc/elements/1\.1/format
        | darktable\.sf\.net/.*
        | ns\.google\.com/photos/(?!1\.0/panorama/).*  # videos, depth and gain maps appended to the image
        | ns\.apple\.com/(HDRGainMap|pixeldatainfo)/.*
    )""",
    re.VERBOSE,
)
_RDF_NAMESPACE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_XMP_PACKET_TEMPLATE = '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>{}<?xpacket end="w"?>'


@dataclass(frozen=True)
class ExifInfo:
    """The parsed contents of an EXIF block.

    Attributes:
        orientation: The EXIF orientation code, 1 to 8.
        block: The serialized tags to copy to a result.
        is_adobe_rgb: The camera was set to Adobe RGB.
        dpi: The (x, y) resolution after orientation.
        xmp: The embedded XMP packet.
    """

    orientation: int = 1
    block: bytes | None = None
    is_adobe_rgb: bool = False
    dpi: tuple[float, float] | None = None
    xmp: bytes | None = None


def read_exif(source: bytes | IO[bytes] | None) -> ExifInfo:
    """Parse an EXIF block, or an open file with a TIFF structure. Malformed data gives default values."""
    if not source:
        return ExifInfo()
    exif = Image.Exif()
    orientation = 1
    try:
        if isinstance(source, bytes):
            exif.load(source)
        else:
            _load_exif_from_file(exif, source)
        if exif.get(_TAG.Orientation) in range(1, 9):
            orientation = int(exif[_TAG.Orientation])
        resolution = exif.get(_TAG.XResolution), exif.get(_TAG.YResolution)
        units_per_inch = _UNITS_PER_INCH.get(exif.get(_TAG.ResolutionUnit, _RESOLUTION_UNIT_INCH), 0)
        dpi = orient_dpi(resolution, orientation, units_per_inch)
        xmp = xmp if isinstance(xmp := exif.get(_TAG.XMLPacket), bytes) else None
        return ExifInfo(orientation, serialize_exif(_select_preserved_tags(exif)), _is_adobe_rgb(exif), dpi, xmp)
    except Exception:  # malformed EXIF is common in valid images, and Pillow raises arbitrary types for it
        return ExifInfo(orientation)


def _load_exif_from_file(exif: Image.Exif, file: IO[bytes]) -> None:
    header = file.read(16)
    file.seek(0)
    if header.startswith(_BIG_TIFF_HEADER):  # Pillow does not detect BigTIFF
        exif.bigtiff, exif.endian = True, "<"
        exif.load_from_fp(file, int.from_bytes(header[8:], "little"))
    elif not header.startswith(b"MM\0+"):  # Pillow cannot read big-endian BigTIFF
        exif.load_from_fp(file)


def orient_dpi(resolution: Any, orientation: int, units_per_inch: float = 1) -> tuple[float, float] | None:
    """Return the (x, y) pixels per inch of the upright image, or None if `resolution` is invalid.

    Args:
        resolution: The unvalidated (x, y) pixels per unit from the file.
        orientation: The EXIF orientation code. Codes above 4 transpose the image.
        units_per_inch: The conversion factor for the unit of `resolution`.
    """
    try:
        dpi_x, dpi_y = (float(value) * units_per_inch for value in resolution)
    except TypeError, ValueError, ZeroDivisionError:
        return None
    if not (1 < dpi_x < math.inf and 1 < dpi_y < math.inf):  # some software writes 1 for an unknown resolution
        return None
    dpi_x, dpi_y = (round(dpi) if abs(dpi - round(dpi)) < _DPI_STEP / 2 else dpi for dpi in (dpi_x, dpi_y))
    return (dpi_y, dpi_x) if orientation > 4 else (dpi_x, dpi_y)


def add_exif_dpi(block: bytes | None, dpi: tuple[float, float] | None) -> bytes | None:
    """Return the EXIF `block` with its resolution tags set to the (x, y) `dpi`, unless that is None."""
    if dpi is None:
        return block
    directories = parse_exif_directories(block)
    directories[None] |= {
        _TAG.XResolution: dpi[0],
        _TAG.YResolution: dpi[1],
        _TAG.ResolutionUnit: _RESOLUTION_UNIT_INCH,
    }
    return serialize_exif(directories)


def add_exif_text_tags(block: bytes | None, texts: Mapping[Any, Any]) -> bytes | None:
    """Return the EXIF `block` with a missing description, author or copyright taken from a PNG's `texts`."""
    text_tags = {int(tag): texts[name].encode().decode("latin-1") for name, tag in _TEXT_TAGS.items() if name in texts}
    if not text_tags:
        return block
    directories = parse_exif_directories(block)
    return serialize_exif(directories | {None: text_tags | directories[None]})


def read_flash_status(block: bytes | None) -> bool | None:
    """Return whether the flash fired (bit 0 of the Flash tag), or None if the EXIF `block` has no such tag."""
    flash_tag = parse_exif_directories(block)[_IFD.Exif].get(_TAG.Flash) if block else None
    return bool(flash_tag & 1) if isinstance(flash_tag, int) else None


def read_capture_time(block: bytes | None) -> tuple[str, float] | None:
    """Return the camera that an EXIF `block` names and its clock's reading in seconds, or None without a valid time."""
    directories = parse_exif_directories(block)
    main_tags, exif_tags = directories[None], directories[_IFD.Exif]
    text = str(exif_tags.get(_TAG.DateTimeOriginal, main_tags.get(_TAG.DateTime))).strip("\0 ")
    try:
        seconds = datetime.strptime(text, "%Y:%m:%d %H:%M:%S").replace(tzinfo=UTC).timestamp()
    except ValueError:
        return None
    fraction_digits = str(exif_tags.get(_TAG.SubsecTimeOriginal, "")).strip("\0 ")
    camera = f"{main_tags.get(_TAG.Make)} {main_tags.get(_TAG.Model)} {exif_tags.get(_TAG.BodySerialNumber)}"
    return camera, seconds + (float(f"0.{fraction_digits}") if fraction_digits.isdecimal() else 0)


def parse_exif_directories(block: bytes | None) -> ExifDirectories:
    """Return the tags of an EXIF `block` that remain valid for a result."""
    exif = Image.Exif()
    exif.load(block or b"")
    return _select_preserved_tags(exif)


def serialize_exif(directories: ExifDirectories) -> bytes | None:
    """Return an EXIF block for upright pixels, or None if `directories` has no tags.

    Pillow's `Exif.tobytes` would give some tags types that readers reject.
    """
    if not any(directories.values()):
        return None
    main_tags = directories[None] | {_TAG.Orientation: 1}
    sub_ifds = {pointer_tag: tags for pointer_tag, tags in directories.items() if pointer_tag and tags}
    main_offset = len(_TIFF_HEADER)
    sub_ifd_offsets = dict.fromkeys(sub_ifds, 0)  # placeholders, to measure the main IFD
    main_end = main_offset + len(serialize_ifd(None, main_tags | sub_ifd_offsets, main_offset))
    sub_ifd_bytes = b""
    for pointer_tag, tags in sub_ifds.items():
        sub_ifd_offsets[pointer_tag] = main_end + len(sub_ifd_bytes)
        sub_ifd_bytes += serialize_ifd(pointer_tag, tags, sub_ifd_offsets[pointer_tag])
    return b"Exif\0\0" + _TIFF_HEADER + serialize_ifd(None, main_tags | sub_ifd_offsets, main_offset) + sub_ifd_bytes


def serialize_ifd(pointer_tag: int | None, tags: dict[int, Any], offset: int, *, is_bigtiff: bool = False) -> bytes:
    """Return the bytes of one little-endian image file directory.

    Args:
        pointer_tag: The tag that points to the directory, or None for the main one.
        tags: Values by tag number.
        offset: The byte offset at which the directory will be written.
        is_bigtiff: Use 64-bit offsets.
    """
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    directory = ImageFileDirectory_v2(_BIG_TIFF_HEADER + bytes(8) if is_bigtiff else _TIFF_HEADER, group=pointer_tag)
    for tag, value in tags.items():
        if isinstance(value, str):
            directory.tagtype[tag] = TiffTags.ASCII
        elif isinstance(value, bytes) and (pointer_tag == _IFD.Exif or tag in _GPS_TEXT_TAGS):
            directory.tagtype[tag] = TiffTags.UNDEFINED
        elif tag in _SIGNED_TAGS:
            directory.tagtype[tag] = TiffTags.SIGNED_RATIONAL
        directory[tag] = encode_tag_text(value) if isinstance(value, str) else value
    return directory.tobytes(offset)


def encode_tag_text(text: object) -> bytes:
    """Recover the bytes that Pillow decoded as Latin-1. They are often UTF-8, which it would write as "?"."""
    return text if isinstance(text, bytes) else str(text).encode("latin-1", "replace")


def _select_preserved_tags(exif: Image.Exif) -> ExifDirectories:
    directories: ExifDirectories = {None: {int(tag): exif[tag] for tag in _DESCRIPTIVE_TAGS if tag in exif}}
    if _LAYOUT_DESCRIPTION_PATTERN.match(encode_tag_text(exif.get(_TAG.ImageDescription, ""))):
        del directories[None][_TAG.ImageDescription]
    for pointer_tag in _SUB_IFDS:
        directories[int(pointer_tag)] = {
            tag: value for tag, value in exif.get_ifd(pointer_tag).items() if tag not in _STALE_TAGS
        }
    return directories


def _is_adobe_rgb(exif: Image.Exif) -> bool:
    """Detect the DCF option file marker, R03, which cameras write instead of embedding an Adobe RGB profile."""
    exif_tags = exif.get_ifd(_IFD.Exif)
    if exif_tags.get(_TAG.ColorSpace) != _UNCALIBRATED_COLOR_SPACE or _IFD.Interop not in exif_tags:
        return False
    return exif.get_ifd(_IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"


def sanitize_xmp(xmp: bytes | None, max_bytes: float = float("inf")) -> bytes | None:
    """Remove the XMP properties that describe the original pixel data.

    Args:
        xmp: The packet from the input file.
        max_bytes: The size limit. The longest properties are removed until the packet fits.

    Returns:
        The new packet, or None if `xmp` is missing or malformed, or cannot fit.
    """
    if not xmp or b"<!DOCTYPE" in xmp:  # XMP has no DTD, and entity expansion is unbounded
        return None
    from xml.dom import minidom
    from xml.parsers.expat import ExpatError

    try:
        root: Any = minidom.parseString(xmp.strip(b"\0 \r\n")).documentElement
        properties = _list_xmp_properties_by_length(root)
    except ExpatError, RecursionError, LookupError, ValueError:  # malformed XMP must not prevent writing
        return None
    for parent, node in properties:
        if _STALE_XMP_PATTERN.fullmatch(f"{node.namespaceURI}{node.localName}"):
            _remove_xmp_property(parent, node)
    while len(packet := _XMP_PACKET_TEMPLATE.format(root.toxml()).encode()) > max_bytes:
        if not (properties := _list_xmp_properties_by_length(root)):
            return None
        _remove_xmp_property(*properties[-1])
    return packet


def _iterate_xmp_properties(root: Any) -> Iterator[tuple[Any, Any]]:
    """Yield (parent, node) for each top-level property, which is either an element or an attribute."""
    for parent in root.getElementsByTagNameNS(_RDF_NAMESPACE, "Description"):
        if parent.parentNode.localName == "RDF":
            nodes = [*parent.attributes.values(), *parent.childNodes]
            yield from ((parent, node) for node in nodes if node.prefix not in (None, "xmlns", "rdf"))


def _list_xmp_properties_by_length(root: Any) -> list[tuple[Any, Any]]:
    return sorted(_iterate_xmp_properties(root), key=lambda pair: _measure_xmp_property(pair[1]))


def _measure_xmp_property(node: Any) -> int:
    return len(node.value if node.nodeType == node.ATTRIBUTE_NODE else node.toxml())


def _remove_xmp_property(parent: Any, node: Any) -> None:
    if node.nodeType == node.ATTRIBUTE_NODE:
        parent.removeAttributeNode(node)
    else:
        parent.removeChild(node)


def extract_iptc(content: bytes) -> bytes:
    """Return the IPTC records in `content`, which holds either bare records or Photoshop image resources."""
    if content.startswith(b"\x1c"):
        return content
    _, _, resource = content.partition(_IPTC_RESOURCE_PREFIX)
    length_offset = (resource[0] + 2) // 2 * 2 if resource else 0  # after the resource name, padded to an even length
    length = int.from_bytes(resource[length_offset : length_offset + 4])
    return resource[length_offset + 4 :][:length]


def build_photoshop_resource(iptc: bytes) -> bytes:
    """Wrap IPTC records in a Photoshop image resource, as JPEG and PNG files store them."""
    return _IPTC_RESOURCE_PREFIX + struct.pack(">HI", 0, len(iptc)) + iptc + b"\0" * (len(iptc) % 2)


def parse_image_metadata(info: Mapping[Any, Any], *, bits: int, lossy: bool = False) -> tuple[Encoding, int]:
    """Return the encoding and the EXIF orientation code of an image in any format.

    Args:
        info: Any of "icc_profile", "exif", "dpi" and "xmp", as in Pillow's `Image.info`, and "iptc".
        bits: The bit depth of the decoded samples.
        lossy: The file uses lossy compression.
    """
    exif_info = read_exif(info.get("exif"))
    profile = info.get("icc_profile") or (get_standard_profile("adobergb") if exif_info.is_adobe_rgb else None)
    encoding = Encoding(
        bits=bits,
        tone=detect_profile_tone(profile),
        profile=profile,
        exif=exif_info.block,
        lossy=lossy,
        dpi=orient_dpi(info.get("dpi"), exif_info.orientation) or exif_info.dpi,
        xmp=info.get("xmp") or exif_info.xmp,
        iptc=info.get("iptc") or None,
    )
    return encoding, exif_info.orientation
