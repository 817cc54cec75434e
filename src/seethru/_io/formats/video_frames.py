"""Converting a decoded video frame to the RGB image that a player shows. Color codes are those of ITU-T H.273."""

import struct
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

import numpy as np

from seethru._core.arrays import Array, quantize_image
from seethru._core.errors import InputError
from seethru._core.images import Encoding
from seethru._io.color import build_cicp_profile, detect_profile_tone
from seethru._io.lazy_image import LazyImage, wrap_array

_MAX_PIXEL_ASPECT_RATIO = 4  # exceeds that of every anamorphic format
_MAX_SD_WIDTH, _MAX_SD_HEIGHT = 1279, 576  # players assume BT.709 for a larger untagged video

# Matrix coefficients.
_BT709, _BT601, _YCGCO, _BT2020, _BT2020_CONSTANT, _DERIVED, _DERIVED_CONSTANT = 1, 6, 8, 9, 10, 12, 13
_UNSPECIFIED_MATRICES = (2, 3)
_FFMPEG_MATRICES = (0, 1, 4, 5, 6, 7, 9)  # FFmpeg's scaler refuses the others
_MATRIX_NAMES = {11: "SMPTE 2085", 13: "constant-luminance", 14: "ICtCp", 15: "IPT-C2", 16: "YCgCo-Re", 17: "YCgCo-Ro"}
_BT2020_PRIMARIES = 9
# The luminance of red and of blue, by primaries.
_LUMINANCE_WEIGHTS = {
    1: (0.2126, 0.0722),
    5: (0.2220, 0.0713),
    6: (0.2124, 0.0866),
    7: (0.2124, 0.0866),
    9: (0.2627, 0.0593),
    11: (0.2095, 0.0689),
    12: (0.2290, 0.0793),
}
_FULL_RANGE = 2  # FFmpeg's code

# EXIF orientations by the signs of the display matrix (a, b, c, d), which maps (x, y) to (ax + cy, bx + dy).
_DISPLAY_MATRIX_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


@dataclass(frozen=True)
class DisplayGeometry:
    """How a container asks for its frames to be shown.

    Attributes:
        pixel_aspect_ratio: A pixel's width over its height.
        crop: The pixels to discard at the top, bottom, left and right: QuickTime's clean aperture or Matroska's crop.
    """

    pixel_aspect_ratio: float
    crop: tuple[int, ...]

    @classmethod
    def from_stream(cls, stream: Any) -> Self:
        """Read the geometry of a PyAV video stream."""
        ratio = min(max(float(stream.sample_aspect_ratio or 1), 1 / _MAX_PIXEL_ASPECT_RATIO), _MAX_PIXEL_ASPECT_RATIO)
        cropping = stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
        return cls(ratio, struct.unpack_from("<4I", cropping))


def convert_frame(frame: Any, name: str, geometry: DisplayGeometry) -> LazyImage:
    """Convert a PyAV frame to RGB: deinterlaced, cropped, with square pixels, and with its orientation.

    Raises:
        InputError: The frame's color matrix is not supported. The message calls it `name`.
    """
    profile = build_cicp_profile(frame.color_primaries, frame.color_trc)
    matrix, orientation = _resolve_matrix(frame), _read_orientation(frame)
    set_scalable_matrix(frame)
    source = _extract_first_field(frame) if frame.interlaced_frame else frame
    dtype = np.uint16 if frame.format.components[0].bits > 8 else np.uint8
    scaling = {"width": round(frame.width * geometry.pixel_aspect_ratio), "interpolation": "BICUBIC"}
    if matrix in _FFMPEG_MATRICES:
        source.colorspace = matrix
        pixels = source.to_ndarray(format="rgb48le" if dtype is np.uint16 else "rgb24", **scaling)
    else:
        planes = source.to_ndarray(format="yuv444p16le", dst_color_range=frame.color_range, **scaling)
        pixels = quantize_image(_convert_planes(planes, frame, matrix, name), dtype)
    top, bottom, left, right = geometry.crop
    if top + bottom < frame.height and left + right < frame.width:
        start, stop = (round(x * geometry.pixel_aspect_ratio) for x in (left, frame.width - right))
        pixels = pixels[top : frame.height - bottom, start:stop]
    encoding = Encoding(bits=8 * pixels.itemsize, tone=detect_profile_tone(profile), profile=profile, lossy=True)
    return replace(wrap_array(pixels, name, encoding), orientation=orientation, is_sequence_frame=True)


def set_scalable_matrix(frame: Any) -> None:
    """Relabel a frame whose matrix FFmpeg's scaler refuses, so that its planes can still be resized."""
    if frame.colorspace not in _FFMPEG_MATRICES:
        frame.colorspace = _BT601


def _resolve_matrix(frame: Any) -> int:
    if frame.colorspace not in _UNSPECIFIED_MATRICES:
        return int(frame.colorspace)
    if frame.color_primaries == _BT2020_PRIMARIES:
        return _BT2020
    return _BT709 if frame.width > _MAX_SD_WIDTH or frame.height > _MAX_SD_HEIGHT else _BT601


def _convert_planes(planes: Array, frame: Any, matrix: int, name: str) -> Array:
    """Convert (H, W, 3) 16-bit luma and chroma to (H, W, 3) R'G'B' floats."""
    black, luma_range, chroma_range = (0, 65535, 65535) if frame.color_range == _FULL_RANGE else (4096, 56064, 57344)
    luma = (planes[..., 0] - np.float32(black)) / luma_range
    first, second = (np.moveaxis(planes[..., 1:], -1, 0) - np.float32(32768)) / (
        luma_range if matrix == _YCGCO else chroma_range
    )
    if matrix == _YCGCO:
        return np.dstack([luma - first + second, luma + first, luma - first - second])
    if matrix == _BT2020_CONSTANT or (matrix == _DERIVED_CONSTANT and frame.color_primaries == _BT2020_PRIMARIES):
        return _convert_constant_luminance(luma, first, second)
    if matrix != _DERIVED or frame.color_primaries not in _LUMINANCE_WEIGHTS:
        raise InputError(
            f"{name} uses the color matrix {_MATRIX_NAMES.get(matrix, matrix)}, which seethru does not convert; "
            "export the video as BT.709 or BT.2020"
        )
    red_weight, blue_weight = _LUMINANCE_WEIGHTS[frame.color_primaries]
    red, blue = luma + 2 * (1 - red_weight) * second, luma + 2 * (1 - blue_weight) * first
    return np.dstack([red, (luma - red_weight * red - blue_weight * blue) / (1 - red_weight - blue_weight), blue])


def _convert_constant_luminance(luma: Array, chroma_blue: Array, chroma_red: Array) -> Array:
    """Invert table 4 of ITU-R BT.2020, in which luminance is the weighted sum of linear light."""
    red = luma + chroma_red * np.where(chroma_red > 0, np.float32(0.9936), np.float32(1.7184))
    blue = luma + chroma_blue * np.where(chroma_blue > 0, np.float32(1.5816), np.float32(1.9404))
    encoded = np.clip([luma, red, blue], 0, 1)
    linear = np.where(encoded < 0.081, encoded / 4.5, ((encoded + 0.099) / 1.099) ** (1 / 0.45))
    red_weight, blue_weight = _LUMINANCE_WEIGHTS[_BT2020_PRIMARIES]
    green = ((linear[0] - red_weight * linear[1] - blue_weight * linear[2]) / (1 - red_weight - blue_weight)).clip(0)
    return np.dstack([red, np.where(green < 0.018, 4.5 * green, 1.099 * green**0.45 - 0.099), blue])


def _read_orientation(frame: Any) -> int:
    """Return the EXIF orientation code that is equivalent to the frame's 3 x 3 display matrix."""
    if not (matrix := frame.side_data.get("DISPLAYMATRIX")):
        return 1
    coefficients = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
    signs = np.rint(coefficients / max(np.abs(coefficients).max(), 1)).astype(int)
    return _DISPLAY_MATRIX_ORIENTATIONS.get(tuple(signs.tolist()), 1)


def _extract_first_field(frame: Any) -> Any:
    """Return the first field of an interlaced frame, with the lines of the second field interpolated."""
    from av.filter import Graph

    graph = Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1))
    graph.link_nodes(source, graph.add("estdif", "mode=frame"), graph.add("buffersink")).configure()
    graph.push(frame)
    graph.push(None)
    return graph.pull()
