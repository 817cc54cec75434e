"""Detection and demosaicing of a polarization sensor's raw frame, which has four polarizers in a 2 x 2 pattern.

Interpolating each angle independently makes the angles disagree at every edge, which appears as false polarization.
Here only the differences between angles are interpolated, smoothly, and all four get the frame's own fine detail.
"""

import re
from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array, get_full_scale, get_result_dtype
from seethru._core.errors import InputError
from seethru._core.jit import jit_kernel
from seethru._core.threads import map_row_bands, map_threads
from seethru._separation.config import SeparationConfig

_DEFAULT_ANGLES = (90, 45, 135, 0)  # Sony's sensors, row by row
_BAYER_ORDERS = ("RGGB", "BGGR", "GRBG", "GBRG")
_DETECTION_BLOCK_SIZE = 16
_SAMPLE_TILE_SIZE = 32  # pixels; a multiple of the pattern's period
_SAMPLE_TILE_COUNT = 20  # per side
_GREEN_KERNEL = np.array([[0, 0, -1, 0, 0], [0, 0, 2, 0, 0], [-1, 2, 4, 2, -1], [0, 0, 2, 0, 0], [0, 0, -1, 0, 0]]) / 8
_LINEAR_KERNEL = np.array([0.5, 1, 0.5])
# Both limit how much of a dark color's noise reaches the other colors.
_MIN_COLOR_GAIN = 0.6  # relative to the brightest color, in square roots
_ROOT_OFFSET_FRACTION = 0.03  # of the frame's mean

FILTER_SPAN = 4
"""The distance in pixels between the outer taps of the interpolation filter (1, 4, 6, 4, 1)."""
DIFFERENCE_NOISE_GAIN = 70 / 128
"""The noise standard deviation in a unit-norm difference of the angles, for unit noise in the frame."""


@dataclass(frozen=True)
class MosaicPattern:
    """A sensor's layout. Its text form is like "90,45,135,0,mono" or "45,90,0,135,RGGB+01".

    Attributes:
        degrees: The four polarizers' angles in degrees, in row-major order.
        bayer_order: The order of the color filters, each of which covers 2 x 2 pixels; None for a mono sensor.
        offset: The rows and columns, 0 or 1, that were cropped from the first color filter.
    """

    degrees: tuple[int, ...]
    bayer_order: str | None = None
    offset: tuple[int, int] = (0, 0)

    @classmethod
    def from_text(cls, text: str | None) -> MosaicPattern:
        """Parse `text`. The default angles, a mono sensor and no offset replace what it omits."""
        return cls._build_with_defaults(*_parse_pattern(text))

    @classmethod
    def from_frame(cls, frame: Array, text: str | None, config: SeparationConfig) -> MosaicPattern:
        """Parse `text`, and detect the Bayer order and offset in the (H, W) `frame` if it omits them."""
        degrees, bayer_order, offset = _parse_pattern(text)
        if bayer_order != "MONO":
            frame = _sample_tiles(frame)
            offset = offset or _detect_bayer_offset(frame)
            bayer_order = bayer_order or _detect_bayer_order(frame, offset, config)
        return cls._build_with_defaults(degrees, bayer_order, offset)

    @classmethod
    def _build_with_defaults(
        cls, degrees: tuple[int, ...], bayer_order: str | None, offset: tuple[int, int] | None
    ) -> MosaicPattern:
        if bayer_order in (None, "MONO"):
            return cls(degrees or _DEFAULT_ANGLES)
        offset = offset or (0, 0)
        shifted = np.roll(np.reshape(_DEFAULT_ANGLES, (2, 2)), offset, (0, 1))
        return cls(degrees or tuple(shifted.ravel().tolist()), bayer_order, offset)

    def __str__(self) -> str:
        offset_suffix = f"+{self.offset[0]}{self.offset[1]}" * any(self.offset)
        return ",".join([*map(str, self.degrees), f"{self.bayer_order or 'mono'}{offset_suffix}"])


def is_polarization_mosaic(frame: Array, config: SeparationConfig = SeparationConfig()) -> bool:
    """Return whether an (H, W) `frame` alternates by row or column as under polarizers, not diagonally like Bayer's."""
    strength_x, strength_y, diagonal, baseline = _measure_pattern_strengths(frame)
    min_strength = max(config.min_pattern_contrast * baseline, 2 * diagonal)
    return bool(max(strength_x, strength_y) > min_strength and min(strength_x, strength_y) > diagonal)


def _sample_tiles(frame: Array) -> Array:
    """Return a smaller frame with the same pattern, which joins evenly spaced tiles of `frame`."""
    for axis, side in enumerate(frame.shape):
        if side > _SAMPLE_TILE_COUNT * _SAMPLE_TILE_SIZE:
            tile_indices = np.linspace(0, side // _SAMPLE_TILE_SIZE - 1, _SAMPLE_TILE_COUNT).astype(int)
            frame = frame.take(np.add.outer(_SAMPLE_TILE_SIZE * tile_indices, range(_SAMPLE_TILE_SIZE)).ravel(), axis)
    return frame


def _detect_bayer_offset(frame: Array) -> tuple[int, int]:
    """Return the offset at which the color filters' pattern is strongest."""
    return max(
        ((0, 0), (0, 1), (1, 0), (1, 1)),
        key=lambda offset: sum(_measure_pattern_strengths(_average_filter_cells(frame, offset))[:3]),
    )


def _detect_bayer_order(frame: Array, offset: tuple[int, int], config: SeparationConfig) -> str | None:
    """Return the Bayer order, or None if mono. Only green is detectable; sensors have red in the first row."""
    cells = _average_filter_cells(frame, offset)
    *strengths, baseline = _measure_pattern_strengths(cells)
    if (
        np.median(strengths) <= config.min_pattern_contrast * baseline
        and strengths[2] <= config.min_pattern_contrast * baseline
    ):
        return None
    a, b, c, d = (cv2.blur(cells[y::2, x::2], (8, 8)) for y in (0, 1) for x in (0, 1))
    return "RGGB" if np.abs(b - c).mean() <= np.abs(a - d).mean() else "GRBG"


def _average_filter_cells(frame: Array, offset: tuple[int, int]) -> Array:
    """Return the mean under each color filter. A cropped filter is completed by replicating its edge."""
    padded = np.pad(frame, ((offset[0], 0), (offset[1], 0)), "edge")
    rows, columns = (side // 4 * 4 for side in frame.shape)
    return cv2.resize(padded[:rows, :columns].astype(np.float32), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _measure_pattern_strengths(image: Array) -> tuple[float, float, float, float]:
    """Return the amplitudes of alternation by column, by row and diagonally, and that of the image's own detail."""
    rows = image.shape[0] // _DETECTION_BLOCK_SIZE
    columns = image.shape[1] // _DETECTION_BLOCK_SIZE
    if not rows or not columns:
        return 0.0, 0.0, 0.0, 1.0
    step = max(1, min(rows, columns) // 32)
    cropped = image[: rows * _DETECTION_BLOCK_SIZE, : columns * _DETECTION_BLOCK_SIZE]
    blocks = cropped.reshape(rows, _DETECTION_BLOCK_SIZE, columns, _DETECTION_BLOCK_SIZE)[::step, :, ::step]
    blocks = blocks.swapaxes(1, 2).astype(np.float32)
    window = np.hanning(_DETECTION_BLOCK_SIZE + 2)[1:-1]
    nyquist_wave = window * (-1) ** np.arange(_DETECTION_BLOCK_SIZE)
    near_nyquist_wave = window * np.cos(0.75 * np.pi * np.arange(_DETECTION_BLOCK_SIZE)) * 2**0.5
    waves = (
        (window, nyquist_wave),
        (nyquist_wave, window),
        (nyquist_wave, nyquist_wave),
        (window, near_nyquist_wave),
        (near_nyquist_wave, window),
    )
    strength_x, strength_y, diagonal, *baselines = (float(np.median(np.abs(y @ blocks @ x))) for y, x in waves)
    return strength_x, strength_y, diagonal, max(baselines) + 1e-6 * float(np.abs(blocks).max())


def _parse_pattern(pattern: str | None) -> tuple[tuple[int, ...], str | None, tuple[int, int] | None]:
    """Return the angles, the Bayer order and the offset. Each is empty or None if `pattern` omits it."""
    text, _, offset_text = ("" if pattern is None else str(pattern).upper()).partition("+")
    words = re.findall(r"[^\s,;/()\[\]']+", text)
    words = [word.removesuffix(".0") for word in words]
    degrees = tuple(int(word) for word in words if word.isdecimal())
    color_words = [word for word in words if not word.isdecimal()]
    is_valid = (
        len(color_words) <= 1
        and set(color_words) <= {"MONO", *_BAYER_ORDERS}
        and offset_text in ("", "00", "01", "10", "11")
    )
    if sorted(degrees) not in ([], [0, 45, 90, 135]) or not is_valid:
        raise InputError(
            f"pattern must give the angles 0, 45, 90 and 135 row by row, or the colours (mono, "
            f'{", ".join(_BAYER_ORDERS)}), or both, as in "90,45,135,0,RGGB"; not {pattern!r}'
        )
    bayer_order = color_words[0] if color_words else None
    offset = (int(offset_text[0]), int(offset_text[1])) if offset_text else None
    return degrees, bayer_order, offset


def combine_angles(frame: Array, weights: Array, black_level: float, offsets: Array, min_value: float) -> Array:
    """Compute weighted sums of the four demosaiced angles at every pixel, in one pass.

    Args:
        frame: (H, W, C) encoded values; each channel is a mosaic of angles.
        weights: (rows, columns, C, K, 4) for the pattern's angles in row-major order, at nodes that span the frame.
        black_level: The value of zero radiance, as a fraction of full scale.
        offsets: (C, K) constants that are added to the sums.
        min_value: The lower bound on a sum.

    Returns:
        (K, H, W, C) floats.
    """
    height, width, channel_count = frame.shape
    sums = np.empty((channel_count, weights.shape[3], height, width), np.float32)
    for channel in range(channel_count):
        table = _build_row_tables(
            weights[:, :, channel], width, get_full_scale(frame.dtype), black_level, offsets[channel]
        )
        _combine_plane(np.ascontiguousarray(frame[..., channel]), table, min_value, sums[channel])
    return np.ascontiguousarray(np.moveaxis(sums, 0, -1), get_result_dtype(frame.dtype))


def _build_row_tables(weights: Array, width: int, full_scale: float, black_level: float, offsets: Array) -> Array:
    """Return (node rows, K, 2, 6, W): for even and odd rows, a constant and the weights of the kernel's five sums."""
    y, x = np.arange(2)[:, None], np.arange(2)
    center, horizontal, vertical, diagonal = (
        weights[..., 2 * (y ^ dy) + (x ^ dx)] / full_scale for dy in (0, 1) for dx in (0, 1)
    )
    total = center + horizontal + vertical + diagonal
    constant = offsets[:, None, None] - black_level * full_scale * total
    nodes = np.stack([constant, total, (center - total) / 64, horizontal / 16, vertical / 16, diagonal / 4], -2)
    node_count = weights.shape[1]
    interpolation_weights = (1 - np.abs(np.arange(node_count)[:, None] - np.linspace(0, node_count - 1, width))).clip(0)
    parity_masks = np.arange(width) % 2 == x[:, None]
    by_parity = (interpolation_weights[:, None] * parity_masks).reshape(-1, width).astype(np.float32)
    nodes = np.moveaxis(nodes, 1, -2).astype(np.float32)
    return (nodes.reshape(-1, 2 * node_count) @ by_parity).reshape(*nodes.shape[:4], width)


def _combine_plane(plane: Array, table: Array, min_value: float, out: Array) -> None:
    """Run `_combine_rows` on one channel, in parallel row bands."""

    def combine_band(start: int, stop: int) -> None:
        _combine_rows(
            plane, table, np.float32(min_value), start, stop, np.empty((2, plane.shape[1] + 4), np.float32), out
        )

    map_row_bands(combine_band, len(plane), 128)


@jit_kernel
def _combine_rows(
    plane: Array, table: Array, min_value: np.float32, start: int, stop: int, sums: Array, out: Array
) -> None:
    """Apply the separable filter (1, 4, 6, 4, 1), summing even and odd taps separately: each sum sees one angle."""
    height, width = plane.shape
    six, even, odd = np.float32(6), sums[0], sums[1]
    for y in range(start, stop):
        # Reflection about the outermost pixel preserves the pattern.
        top = plane[abs(y - 2)]
        upper = plane[abs(y - 1)]
        center_row = plane[y]
        lower = plane[height - 1 - abs(height - 2 - y)]
        bottom = plane[height - 1 - abs(height - 3 - y)]
        for x in range(width):
            even[x + 2] = np.float32(top[x]) + six * np.float32(center_row[x]) + np.float32(bottom[x])
            odd[x + 2] = np.float32(upper[x]) + np.float32(lower[x])
        for row in range(2):
            for x in range(2):
                sums[row, x], sums[row, width + 3 - x] = sums[row, 4 - x], sums[row, width - 1 + x]
        node_position = y * (len(table) - 1) / (height - 1)
        node = int(node_position)
        fraction_y = np.float32(node_position - node)
        for k in range(len(out)):
            a = table[node, k, y & 1]
            b = table[min(node + 1, len(table) - 1), k, y & 1]
            line = out[k, y]
            for x in range(width):
                center = np.float32(center_row[x])
                same_angle = even[x] + six * even[x + 2] + even[x + 4]
                horizontal = even[x + 1] + even[x + 3]
                vertical = odd[x] + six * odd[x + 2] + odd[x + 4]
                diagonal = odd[x + 1] + odd[x + 3]
                upper_sum = (
                    a[0, x]
                    + a[1, x] * center
                    + a[2, x] * same_angle
                    + a[3, x] * horizontal
                    + a[4, x] * vertical
                    + a[5, x] * diagonal
                )
                lower_sum = (
                    b[0, x]
                    + b[1, x] * center
                    + b[2, x] * same_angle
                    + b[3, x] * horizontal
                    + b[4, x] * vertical
                    + b[5, x] * diagonal
                )
                line[x] = max(upper_sum + fraction_y * (lower_sum - upper_sum), min_value)


def compute_noise_spectrum(weights: Array) -> Array:
    """Compute the spectrum of the noise after `combine_angles`, for unit white noise in the frame.

    Args:
        weights: (K, 4) weights of the angles.

    Returns:
        (8, 8, K, K) covariances at each DCT frequency.
    """
    low_pass = np.cos((np.arange(8) + 0.25) * np.pi / 16) ** 4
    high_pass = np.sin((np.arange(8) + 0.25) * np.pi / 16) ** 4
    detail_response = 1 - np.outer(low_pass, high_pass) - np.outer(high_pass, low_pass) - np.outer(high_pass, high_pass)
    total = weights.sum(1)
    differences = weights @ np.array([[1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]).T
    difference_response = np.outer(low_pass, low_pass)
    detail_covariance = np.multiply.outer(detail_response**2, np.outer(total, total))
    difference_covariance = np.multiply.outer(difference_response**2, differences @ differences.T)
    return detail_covariance + difference_covariance


def dilate_mask_per_angle(mask: Array) -> Array:
    """Return (4, H, W) masks of where each angle is interpolated from a pixel that is true in the (H, W) `mask`."""
    dilated = np.zeros((4, *mask.shape), np.uint8)
    for angle_index in range(4):
        lattice = np.s_[angle_index // 2 :: 2, angle_index % 2 :: 2]
        dilated[angle_index][lattice] = mask[lattice]
        dilated[angle_index] = cv2.dilate(dilated[angle_index], None)
    return dilated.view(bool)


def demosaic_colors(frame: Array, bayer_order: str, offset: tuple[int, int]) -> Array:
    """Interpolate every color at every pixel, keeping each pixel under its own polarizer.

    The pixels of one angle form a Bayer mosaic. Green is interpolated with a correction from the other colors'
    Laplacian, and red and blue as differences from green. The colors are first scaled to equal means, and replaced by
    their square roots. Otherwise a bright color's detail would overshoot in a dark one, as false polarization.

    Args:
        frame: (H, W) encoded values.
        bayer_order: The order of the color filters, as in `MosaicPattern`.
        offset: The crop offset, as in `MosaicPattern`.

    Returns:
        (H, W, 3) float32, with a full scale of 1.
    """
    rgb = np.empty((*frame.shape, 3), np.float32)

    def demosaic_angle(angle_index: int) -> None:
        lattice = np.s_[angle_index // 2 :: 2, angle_index % 2 :: 2]
        bayer = np.multiply(frame[lattice], 1 / get_full_scale(frame.dtype), dtype=np.float32)
        phase_y, phase_x = ((lattice[axis].start + offset[axis]) // 2 for axis in (0, 1))
        sites = [np.s_[y ^ phase_y :: 2, x ^ phase_x :: 2] for y in (0, 1) for x in (0, 1)]
        for channel, plane in enumerate(_demosaic_bayer(bayer, dict(zip(sites, bayer_order, strict=True)))):
            rgb[lattice[0], lattice[1], channel] = plane

    map_threads(demosaic_angle, range(4))
    return rgb


def _demosaic_bayer(bayer: Array, colors_by_site: dict[tuple[slice, slice], str]) -> list[Array]:
    """Return the red, green and blue planes of an (H, W) float32 mosaic, which is overwritten."""
    offset = max(_ROOT_OFFSET_FRACTION * float(np.abs(bayer[::7, ::7]).mean()), 1e-20)
    bayer += offset
    roots = np.sqrt(np.maximum(bayer, 0, out=bayer), out=bayer)
    means = {color: float(roots[site][::4, ::4].mean()) for site, color in colors_by_site.items()}
    gains = {color: max(mean, _MIN_COLOR_GAIN * max(means.values()), 1e-10) for color, mean in means.items()}
    for site, color in colors_by_site.items():
        roots[site] /= gains[color]
    green = cv2.filter2D(roots, -1, _GREEN_KERNEL)
    differences = {color: np.zeros_like(roots) for color in "RB"}
    for site, color in colors_by_site.items():
        if color == "G":
            green[site] = roots[site]
        else:
            differences[color][site] = roots[site] - green[site]
    red, blue = (green + cv2.sepFilter2D(differences[color], -1, _LINEAR_KERNEL, _LINEAR_KERNEL) for color in "RB")
    return [
        cv2.multiply(plane, np.maximum(plane, 0), scale=gains[color] ** 2) - offset
        for plane, color in zip((red, green, blue), "RGB", strict=True)
    ]
