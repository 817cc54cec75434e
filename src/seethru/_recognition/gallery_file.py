"""The gallery file format: an uncompressed ZIP archive with a JSON description and the raw pixels of each capture.

Compressed members are rejected, so reading never needs more memory than the size of the file.
"""

import json
import math
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from seethru._core.errors import InputError
from seethru._core.geometry import LensArray
from seethru._core.options import validate_positive, validate_positive_integer
from seethru._io.limits import MAX_BYTES, MAX_VIEWS, check_item_count
from seethru._io.paths import PathLike
from seethru._io.reading import check_format_version, translate_read_errors
from seethru._io.rig import parse_geometry, serialize_geometry
from seethru._io.writing import stage_file
from seethru._recognition.config import RecognitionConfig
from seethru._recognition.gallery import GalleryEntry, GalleryIndex

MAX_CAPTURES = 10_000
_FORMAT_NAME = "seethru-gallery"
_FORMAT_VERSION = 3
_DESCRIPTION_FILENAME = "gallery.json"
_PIXEL_DTYPES = {name: np.dtype(name).newbyteorder("<") for name in ("uint8", "uint16", "float32", "float64")}


def write_gallery(path: PathLike, gallery: GalleryIndex, *, force: bool, inputs: Iterable[PathLike]) -> None:
    """Write a gallery atomically. The same gallery always produces the same bytes.

    Args:
        path: The output file.
        gallery: The gallery.
        force: Whether an existing file may be replaced.
        inputs: Files that are never replaced, even with `force`.
    """
    records = [_serialize_entry(entry, gallery) for entry in gallery.entries]
    description = {
        "format": _FORMAT_NAME,
        # The lowest sufficient version is written, so that earlier releases can read as many galleries as possible.
        "version": max(3 if "geometry" in record else 2 if "width_mm" in record else 1 for record in records),
        "geometry": serialize_geometry(gallery.array),
        "view_shape": gallery.view_shape,
        "extent_mm": gallery.extent_mm,
        "captures": records,
    }
    with stage_file(path, force=force, inputs=inputs) as staged_path, zipfile.ZipFile(staged_path, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_DESCRIPTION_FILENAME), json.dumps(description, indent=1))
        for index, entry in enumerate(gallery.entries):
            pixels = entry.views.astype(_PIXEL_DTYPES[entry.views.dtype.name], copy=False)
            archive.writestr(zipfile.ZipInfo(_format_member_name(index)), pixels.tobytes())


def _serialize_entry(entry: GalleryEntry, gallery: GalleryIndex) -> dict[str, Any]:
    """Describe `entry`. Version 2 adds single images, and version 3 elemental images with their own geometry or box."""
    record: dict[str, Any] = {
        "name": entry.name,
        "z_mm": entry.z_mm,
        "channels": entry.views.shape[4],
        "type": entry.views.dtype.name,
    }
    if entry.array is None:
        return record | {"width_mm": entry.width_mm, "shape": entry.view_shape}
    if entry.box is not None:
        record["box"] = entry.box
    elif (entry.array, entry.view_shape, entry.width_mm) == (gallery.array, gallery.view_shape, gallery.extent_mm):
        return record
    return record | {"width_mm": entry.width_mm, "shape": entry.view_shape, "geometry": serialize_geometry(entry.array)}


def read_gallery(path: Path, config: RecognitionConfig = RecognitionConfig()) -> GalleryIndex:
    """Read a gallery file, and verify its checksums.

    Args:
        path: A file that `write_gallery` wrote.
        config: The thresholds, which the file does not store.

    Returns:
        The gallery.
    """
    with translate_read_errors(path):
        with path.open("rb") as file:
            if file.read(2) != b"PK":
                raise InputError(f"{path} is not a gallery; make one with `seethru gallery build` or Gallery.save")
        try:
            return _read_archive(path, config)
        except InputError:
            raise
        except (zipfile.BadZipFile, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({type(error).__name__}: {error}); build it again") from error


def _read_archive(path: Path, config: RecognitionConfig) -> GalleryIndex:
    with zipfile.ZipFile(path) as archive:
        description = _read_description(path, archive)
        try:
            return _read_gallery_index(description, archive, config)
        except InputError as error:
            raise InputError(f"{path} is damaged: {error.message}") from error


def _read_description(path: Path, archive: zipfile.ZipFile) -> dict[str, Any]:
    if _DESCRIPTION_FILENAME not in archive.namelist():
        raise InputError(f"{path} is not a gallery: it contains no {_DESCRIPTION_FILENAME}")
    content_bytes = sum(member.file_size for member in archive.infolist())
    if content_bytes > path.stat().st_size or any(member.compress_type for member in archive.infolist()):
        raise InputError(f"{path} is damaged or was repacked: a gallery's contents are not compressed")
    if content_bytes > MAX_BYTES:
        raise InputError(f"{path} exceeds the limit of {MAX_BYTES >> 30} GiB for a gallery; enroll fewer captures")
    description = json.loads(archive.read(_DESCRIPTION_FILENAME))
    if description["format"] != _FORMAT_NAME:
        raise InputError(f"{path} is not a gallery: its format is {description['format']!r}")
    check_format_version(path, "gallery", description["version"], _FORMAT_VERSION)
    return dict(description)


def _read_gallery_index(
    description: dict[str, Any], archive: zipfile.ZipFile, config: RecognitionConfig
) -> GalleryIndex:
    array = parse_geometry(description["geometry"], "its geometry")
    view_height, view_width = description["view_shape"]
    if not isinstance(array, LensArray | None) or not description["captures"]:
        raise InputError("it needs a lens array or no geometry, and at least one capture")
    validate_positive(extent_mm=description["extent_mm"])
    check_item_count("its list", len(description["captures"]), MAX_CAPTURES, "captures")
    entries = []
    for index, record in enumerate(description["captures"]):
        if "width_mm" in record:
            source_name = f"the geometry of capture {index}"
            entry_array = parse_geometry(record["geometry"], source_name) if "geometry" in record else None
            image_shape = record["shape"]
            width_mm = float(record["width_mm"])
        elif array is None:
            raise InputError(f"capture {index} needs a lens array")
        else:
            entry_array = array
            image_shape = (view_height, view_width)
            width_mm = float(description["extent_mm"])
        if not isinstance(entry_array, LensArray | None):
            raise InputError(f"capture {index} needs a lens array or no geometry")
        grid = entry_array.lenses if entry_array else (1, 1)
        validate_positive_integer(view_height=image_shape[0], view_width=image_shape[1])
        check_item_count("its array", math.prod(grid), MAX_VIEWS, "lenses")
        shape = (*grid, *image_shape[:2], record["channels"])
        dtype = _PIXEL_DTYPES[record["type"]]
        validate_positive(z_mm=record["z_mm"], width_mm=width_mm)
        is_size_valid = (
            shape[4] in (1, 3)
            and archive.getinfo(_format_member_name(index)).file_size == math.prod(shape) * dtype.itemsize
        )
        if not (is_size_valid and isinstance(record["name"], str)):
            raise InputError(f"capture {index} does not match its description")
        views = np.frombuffer(archive.read(_format_member_name(index)), dtype).reshape(shape).astype(record["type"])
        if dtype.kind == "f" and not np.isfinite(views).all():
            raise InputError(f"capture {index} contains values that are not finite")
        entries.append(
            GalleryEntry(record["name"], views, float(record["z_mm"]), width_mm, entry_array, _parse_box(record))
        )
    validate_positive_integer(view_height=view_height or None, view_width=view_width or None)
    return GalleryIndex(array, (view_height, view_width), float(description["extent_mm"]), tuple(entries), config)


def _parse_box(record: dict[str, Any]) -> tuple[float, ...] | None:
    if "box" not in record:
        return None
    left, top, right, bottom = map(float, record["box"])
    if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
        raise InputError(f"a box must be (left, top, right, bottom) from 0 to 1, not {record['box']}")
    return left, top, right, bottom


def _format_member_name(index: int) -> str:
    return f"captures/{index}.bin"
