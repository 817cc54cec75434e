"""The parts of a DNG file that LibRaw leaves to its caller: lens shading and the default crop.

References:
    Adobe, "Digital Negative (DNG) Specification", version 1.7: "Opcode List Processing", GainMap, FixVignetteRadial.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._io.formats.tiff import read_tag_bytes
from seethru._io.lazy_image import make_corrupt_file_error

_RAW_PHOTOMETRICS = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
_LIBRAW_COMPRESSIONS = (COMPRESSION.NONE, COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY)
_COMPRESSION_NAMES = {8: "Deflate", 9: "GoPro VC-5", 50002: "JPEG XL", 52546: "JPEG XL"}
_DEFAULT_CROP_ORIGIN_TAG, _DEFAULT_CROP_SIZE_TAG, _ACTIVE_AREA_TAG, _DEFAULT_USER_CROP_TAG = 50719, 50720, 50829, 51125
_LINEAR_OPCODES_TAG, _DEMOSAICED_OPCODES_TAG = 51009, 51022
_FIX_VIGNETTE_RADIAL, _GAIN_MAP = 3, 9
_OPCODE_HEADER = struct.Struct(">4I")  # ID, version, flags and parameter size
_GAIN_MAP_HEADER = struct.Struct(">10I4dI")
_BAND_HEIGHT = 256

GainFunction = Callable[[Array, Array, int], Array]
"""Returns the (rows, columns) gains of one plane, from the row and the column indices in the active area."""


@dataclass(frozen=True)
class _Shading:
    """A gain that applies to some rows, columns and planes. After demosaicing, the planes are red, green and blue."""

    rows: range
    columns: range
    planes: range
    compute_gains: GainFunction
    is_demosaiced: bool


@dataclass(frozen=True)
class DngCorrections:
    """What a DNG asks for. Rectangles are (top, left, bottom, right) in the stored image.

    Attributes:
        active_area: The pixels that receive light.
        crop: The part that is shown.
        shadings: The lens-shading corrections.
    """

    active_area: tuple[int, ...]
    crop: tuple[float, ...]
    shadings: tuple[_Shading, ...]


def read_dng_corrections(path: Path) -> DngCorrections | None:
    """Return the corrections of a DNG's main image, or None for any other TIFF-based RAW file.

    Raises:
        InputError: The file is truncated, or LibRaw cannot decode its compression.
    """
    with tifffile.TiffFile(path) as tiff:
        first_page = tiff.pages.first
        pages = [page.aspage() for page in (*tiff.pages, *(first_page.pages or ()))] if first_page.is_dng else []
        page = next((page for page in pages if page.photometric in _RAW_PHOTOMETRICS and not page.subfiletype), None)
        if page is None:
            return None
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > tiff.filehandle.size:
            raise make_corrupt_file_error(path)
        is_deflated_float = page.compression == COMPRESSION.ADOBE_DEFLATE and page.dtype.kind == "f"
        if page.compression not in _LIBRAW_COMPRESSIONS and not is_deflated_float:
            compression = _COMPRESSION_NAMES.get(page.compression, f"type {int(page.compression)}")
            raise InputError(
                f"{path} uses {compression} compression, which LibRaw cannot decode; "
                "convert it to a DNG with lossless JPEG compression, or to TIFF"
            )
        active_area = _read_numbers(page, _ACTIVE_AREA_TAG, (0, 0, page.imagelength, page.imagewidth)).astype(int)
        shape = active_area[2:] - active_area[:2]
        origin = active_area[:2] + _read_numbers(page, _DEFAULT_CROP_ORIGIN_TAG, (0, 0))[::-1]
        size = _read_numbers(page, _DEFAULT_CROP_SIZE_TAG, tuple(shape[::-1]))[::-1]
        crop = origin + size * _read_numbers(page, _DEFAULT_USER_CROP_TAG, (0, 0, 1, 1)).reshape(2, 2)
        shadings = [
            shading
            for tag_code in (_LINEAR_OPCODES_TAG, _DEMOSAICED_OPCODES_TAG)
            for shading in _parse_opcodes(read_tag_bytes(page, tag_code), shape, tag_code == _DEMOSAICED_OPCODES_TAG)
        ]
    return DngCorrections(tuple(active_area.tolist()), tuple(crop.ravel().tolist()), tuple(shadings))


def correct_shading(
    samples: Array, colors: Array | None, black_levels: list[int], white_level: int, corrections: DngCorrections
) -> None:
    """Multiply the signal by the lens-shading gains in place. As the specification requires, it clips at white.

    Args:
        samples: The stored (H, W) mosaic or (H, W, planes) values.
        colors: For a mosaic, each pixel's (H, W) index into `black_levels`, where 3 is the second green; or None.
        black_levels: The black level of each color.
        white_level: The saturation level.
        corrections: From `read_dng_corrections`.
    """
    top, left, bottom, right = corrections.active_area
    active = np.atleast_3d(samples)[top:bottom, left:right]
    for shading in corrections.shadings:
        columns = np.array(shading.columns)
        selects_colors = colors is not None and shading.is_demosaiced
        for plane in (plane for plane in range(3 if selects_colors else active.shape[2]) if plane in shading.planes):
            for start in range(0, len(shading.rows), _BAND_HEIGHT):
                rows = shading.rows[start : start + _BAND_HEIGHT]
                region = tuple(slice(axis.start, axis.stop, axis.step) for axis in (rows, shading.columns))
                gains = shading.compute_gains(np.array(rows), columns, plane)
                band = active[..., 0 if selects_colors else plane][region]
                band_colors = plane if colors is None else colors[top:bottom, left:right][region]
                if selects_colors:
                    gains = np.where(np.take([0, 1, 2, 1], band_colors) == plane, gains, 1)
                black = np.take(np.array(black_levels, np.float32), band_colors)
                band[:] = np.rint((band - black) * gains + black).clip(0, white_level)


def _read_numbers(page: tifffile.TiffPage, tag_code: int, default: tuple[int, ...]) -> Array:
    """Return a tag's integers or rationals as floats."""
    if (tag := page.tags.get(tag_code)) is None or tag.count != len(default):
        return np.array(default, float)
    values = np.array(tag.value, float).reshape(tag.count, -1)
    return values[:, 0] / np.maximum(values[:, 1], 1) if values.shape[1] == 2 else values[:, 0]


def _parse_opcodes(content: bytes, shape: Array, is_demosaiced: bool) -> Iterator[_Shading]:
    """Yield the shading corrections in an opcode list, which is always big-endian, for an image of this `shape`."""
    offset = 4
    for _ in range(int.from_bytes(content[:4])):
        opcode, _, _, size = _OPCODE_HEADER.unpack_from(content, offset)
        offset += _OPCODE_HEADER.size + size
        if opcode == _GAIN_MAP:
            yield _parse_gain_map(content[offset - size : offset], shape, is_demosaiced)
        elif opcode == _FIX_VIGNETTE_RADIAL:
            yield _parse_radial_gain(content[offset - size : offset], shape)


def _parse_gain_map(parameters: bytes, shape: Array, is_demosaiced: bool) -> _Shading:
    top, left, bottom, right, first_plane, plane_count, row_pitch, column_pitch, *grid = _GAIN_MAP_HEADER.unpack_from(
        parameters
    )
    node_counts, spacing, origin, map_plane_count = grid[:2], grid[2:4], grid[4:6], grid[6]
    nodes = np.frombuffer(parameters, ">f4", offset=_GAIN_MAP_HEADER.size).reshape(*node_counts, map_plane_count)

    def compute_weights(indices: Array, axis: int) -> Array:
        positions = ((indices + 0.5) / shape[axis] - origin[axis]) / (spacing[axis] or 1)
        distances = np.abs(positions.clip(0, node_counts[axis] - 1)[:, None] - np.arange(node_counts[axis]))
        return np.maximum(1 - distances, 0).astype(np.float32)

    def compute_gains(rows: Array, columns: Array, plane: int) -> Array:
        return compute_weights(rows, 0) @ nodes[..., min(plane, map_plane_count - 1)] @ compute_weights(columns, 1).T

    if bottom <= top or right <= left:  # an empty rectangle stands for the entire image
        top, left, (bottom, right) = 0, 0, shape
    rows, columns = range(top, min(bottom, shape[0]), row_pitch), range(left, min(right, shape[1]), column_pitch)
    return _Shading(rows, columns, range(first_plane, first_plane + plane_count), compute_gains, is_demosaiced)


def _parse_radial_gain(parameters: bytes, shape: Array) -> _Shading:
    """The gain is 1 + k0 r^2 + ... + k4 r^10, where r is 1 at the corner that is farthest from the optical center."""
    *coefficients, center_x, center_y = struct.unpack(">7d", parameters)
    center = np.array([center_y, center_x]) * (shape - 1)
    max_squared_radius = np.square(np.maximum(center, shape - 1 - center)).sum()

    def compute_gains(rows: Array, columns: Array, _plane: int) -> Array:
        squared_radii = np.add.outer((rows - center[0]) ** 2, (columns - center[1]) ** 2) / max_squared_radius
        return np.polynomial.polynomial.polyval(squared_radii, [1, *coefficients])

    return _Shading(range(shape[0]), range(shape[1]), range(4), compute_gains, is_demosaiced=False)
