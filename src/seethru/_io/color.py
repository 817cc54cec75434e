"""ICC profiles: building them for files that describe color in another way, and converting between them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache

import imagecodecs
import numpy as np

from seethru._core.arrays import Array, normalize_to_float
from seethru._core.images import Encoding, Tone
from seethru._core.srgb import from_linear, to_linear

# White points and primaries are in CIE xyY.
_D50 = (0.3457, 0.3585, 1.0)
_D65 = (0.3127, 0.3290, 1.0)
_PROPHOTO_PRIMARIES = (0.7347, 0.2653, 1.0, 0.1596, 0.8404, 1.0, 0.0366, 0.0001, 1.0)
_SRGB_PRIMARIES = (0.64, 0.33, 1.0, 0.30, 0.60, 1.0, 0.15, 0.06, 1.0)
# BT.2020 and Display P3, by their ITU-T H.273 codes. The other primaries in use equal or approximate sRGB's.
_WIDE_PRIMARIES = {
    9: (0.708, 0.292, 1.0, 0.170, 0.797, 1.0, 0.131, 0.046, 1.0),
    12: (0.680, 0.320, 1.0, 0.265, 0.690, 1.0, 0.150, 0.060, 1.0),
}
_TRANSFER_LINEAR, _TRANSFER_PQ, _TRANSFER_HLG = 8, 16, 18  # H.273 transfer characteristics
# Diffuse white as a fraction of peak luminance, from ITU-R BT.2408.
_HDR_REFERENCE_WHITES = {_TRANSFER_PQ: 203 / 10_000, _TRANSFER_HLG: 0.265}
_ICC_COLOR_SPACE_FIELD = slice(16, 20)  # bytes of the ICC header
_ICC_DATE_FIELD = slice(24, 36)
_FIXED_DATE = np.array([2000, 1, 1, 0, 0, 0], ">u2").tobytes()
_CURVE_POINT_COUNT = 4096
_SHADOW_TEST_LEVEL = 1 / 32
# Converted to sRGB, the test level is 0.19 under a linear profile, and at most 0.09 under any common tone curve.
_LINEAR_SHADOW_THRESHOLD = 0.11


@cache
def get_standard_profile(name: str) -> bytes:
    """Return the ICC profile that `name` identifies: "srgb" or "adobergb"."""
    return _reset_creation_date(imagecodecs.cms_profile(name))


def build_linear_profile(*, is_color: bool, chromaticities: Sequence[float] | None = None) -> bytes:
    """Return an ICC profile for linear data.

    Args:
        is_color: Build an RGB profile rather than a grayscale one.
        chromaticities: The x and y of red, green, blue and white (8 values). The default is sRGB's.
    """
    if not is_color or chromaticities is None:
        return _build_profile(_D65, _SRGB_PRIMARIES if is_color else None, None)
    xyy_values = np.c_[np.reshape(chromaticities, (4, 2)), np.ones(4)].ravel().tolist()
    return _build_profile(tuple(xyy_values[9:]), tuple(xyy_values[:9]), None)


def make_linear_encoding(encoding: Encoding, *, is_color: bool) -> Encoding:
    """Return `encoding` adapted to linear RGB data, or to grayscale data if not `is_color`.

    Without a linear profile, viewers display the image nearly black. It has at least 16 bits, because 8 cause banding
    in the shadows.
    """
    return replace(
        encoding, bits=max(encoding.bits, 16), tone="linear", profile=build_linear_profile(is_color=is_color)
    )


def build_raw_profile(stops: float, *, is_color: bool) -> bytes:
    """Return an ICC profile for linear ProPhoto RGB or grayscale data, with a display gain and highlight roll-off.

    Args:
        stops: The display gain, in stops.
        is_color: Build an RGB profile rather than a grayscale one.
    """
    curve = _apply_gain_with_rolloff(np.linspace(0, 1, _CURVE_POINT_COUNT), 2**stops) if stops else None
    return _build_profile(_D50, _PROPHOTO_PRIMARIES if is_color else None, curve)


def build_cicp_profile(primaries: int, transfer: int, *, is_color: bool = True) -> bytes | None:
    """Return the ICC profile for ITU-T H.273 code points, or None if sRGB approximates them.

    Args:
        primaries: The ColourPrimaries code.
        transfer: The TransferCharacteristics code.
        is_color: Build an RGB profile rather than a grayscale one.
    """
    if primaries not in _WIDE_PRIMARIES and transfer not in (_TRANSFER_LINEAR, _TRANSFER_PQ, _TRANSFER_HLG):
        return None
    signal = np.linspace(0, 1, _CURVE_POINT_COUNT)
    if transfer == _TRANSFER_PQ:  # the EOTF of ITU-R BT.2100
        power = signal ** (32 / 2523)
        linear = (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    elif transfer == _TRANSFER_HLG:  # the inverse OETF of ITU-R BT.2100
        linear = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        linear = to_linear(signal, "linear" if transfer == _TRANSFER_LINEAR else "srgb")
    curve = _apply_gain_with_rolloff(linear, 1 / _HDR_REFERENCE_WHITES.get(transfer, 1))
    return _build_profile(_D65, _WIDE_PRIMARIES.get(primaries, _SRGB_PRIMARIES) if is_color else None, curve)


def _apply_gain_with_rolloff(linear: Array, gain: float) -> Array:
    """Multiply shadows and midtones by `gain`, and compress highlights so that 1 maps to 1."""
    return gain * linear / np.cbrt(1 + (gain**3 - 1) * linear**3)


def _build_profile(white_point: tuple[float, ...], primaries: tuple[float, ...] | None, curve: Array | None) -> bytes:
    """Build an RGB profile, or a grayscale one if `primaries` is None. It is linear if `curve` is None."""
    table = None if curve is None else np.rint(65535 * curve.clip(0, 1)).astype(np.uint16)
    space = "rgb" if primaries else "gray"
    gamma = 1.0 if table is None else None
    return _reset_creation_date(
        imagecodecs.cms_profile(space, whitepoint=white_point, primaries=primaries, transferfunction=table, gamma=gamma)
    )


def _reset_creation_date(profile: bytes) -> bytes:
    """Set a fixed creation date, so that output files are byte-for-byte reproducible."""
    return profile[: _ICC_DATE_FIELD.start] + _FIXED_DATE + profile[_ICC_DATE_FIELD.stop :]


def get_compatible_profile(profile: bytes | None, is_color: bool) -> bytes | None:
    """Return `profile` if its color space is that of the pixels (RGB if `is_color`, else grayscale), or None."""
    return profile if profile and profile[_ICC_COLOR_SPACE_FIELD] == (b"RGB " if is_color else b"GRAY") else None


@lru_cache(maxsize=8)  # the views of a light field share one profile
def detect_profile_tone(profile: bytes | None) -> Tone | None:
    """Return "linear" if the profile's tone curve does not attenuate shadows as a gamma curve does, or None."""
    if not profile or profile[_ICC_COLOR_SPACE_FIELD] not in (b"RGB ", b"GRAY"):
        return None
    space, shape = ("rgb", (1, 1, 3)) if profile[_ICC_COLOR_SPACE_FIELD] == b"RGB " else ("gray", (1, 1))
    shadow = np.full(shape, _SHADOW_TEST_LEVEL, np.float32)
    try:
        srgb_shadow = imagecodecs.cms_transform(
            shadow, profile, get_standard_profile("srgb"), colorspace=space, outcolorspace="rgb"
        )
    except imagecodecs.CmsError:  # the pixels remain valid if the profile is corrupt
        return None
    return "linear" if srgb_shadow.mean() > _LINEAR_SHADOW_THRESHOLD else None


def convert_profile(rgb: Array, source_profile: bytes | None, target_profile: bytes | None) -> Array:
    """Convert (H, W, 3) pixels between ICC profiles, keeping their dtype. A profile of None means sRGB."""
    srgb = get_standard_profile("srgb")
    return imagecodecs.cms_transform(
        np.ascontiguousarray(rgb),
        source_profile or srgb,
        target_profile or srgb,
        colorspace="rgb",
        outcolorspace="rgb",
        intent=imagecodecs.CMS.INTENT.RELATIVE_COLORIMETRIC,
        # Little CMS's optimized lookup tables are too coarse for the shadows of linear data.
        flags=imagecodecs.CMS.FLAGS.NOOPTIMIZE if rgb.dtype == np.uint16 else None,
    )


def convert_cmyk_to_rgb(cmyk: Array, profile: bytes | None) -> Array:
    """Convert (H, W, 4) unsigned CMYK samples to (H, W, 3) sRGB, through `profile` if it is a CMYK profile."""
    if profile and profile[_ICC_COLOR_SPACE_FIELD] == b"CMYK":
        srgb = get_standard_profile("srgb")
        return imagecodecs.cms_transform(
            np.ascontiguousarray(cmyk), profile, srgb, colorspace="cmyk", outcolorspace="rgb"
        )
    complement = ~cmyk
    return np.rint(complement[..., :3] * normalize_to_float(complement[..., 3:])).astype(cmyk.dtype)


def convert_to_srgb(image: Array, encoding: Encoding) -> Array:
    """Convert an image to sRGB, for a preview that embeds no profile.

    Args:
        image: (H, W[, C]) samples of any dtype. Downscale a large image first, since the conversion is slow.
        encoding: The profile and tone curve of `image`.

    Returns:
        float32 values in [0, 1], with the shape of `image`.
    """
    normalized = normalize_to_float(image).astype(np.float32, copy=False).clip(0, 1)
    if normalized.shape[2:] == (3,) and get_compatible_profile(encoding.profile, is_color=True):
        return convert_profile(normalized, encoding.profile, None).clip(0, 1)
    if encoding.tone == "linear":
        return from_linear(normalized, "srgb")
    return normalized
