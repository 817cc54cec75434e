"""Estimation of a lens grid's pitch and rotation from the peaks of an image's power spectrum.

Frequencies are complex numbers fx + i fy, in cycles per pixel, so that a rotation is a multiplication.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.filters import interpolate_peak
from seethru._imgproc.lens_grid.config import LensGridConfig

MAX_SPECTRUM_SIDE = 2048
"""The spectrum is computed on a central crop of at most this many pixels per side."""

_BACKGROUND_WINDOWS = ((21, 21), (21, 1), (1, 21))  # in frequency bins
_MAX_PEAK_COUNT = 20
_BASEBAND_BLOCK_COUNT = 48  # per image side, after demodulation
_SEARCH_ITERATIONS = 4
_SEARCH_GRID_SIDE = 17
_SEARCH_SHRINK_FACTOR = 6  # of the radius, per iteration


@dataclass(frozen=True)
class Lattice:
    """A detected lens lattice.

    Attributes:
        frequency: The fundamental frequency along its rows.
        is_hexagonal: Whether it is hexagonal rather than square.
    """

    frequency: complex
    is_hexagonal: bool


class _PowerSpectrum:
    """The windowed power spectrum of an (H, W) image, with zero frequency at its center."""

    def __init__(self, image: Array) -> None:
        top, left = (max(0, (length - MAX_SPECTRUM_SIDE) // 2) for length in image.shape)
        crop = image[top : top + MAX_SPECTRUM_SIDE, left : left + MAX_SPECTRUM_SIDE]
        windowed = (crop - crop.mean()) * _make_hann_window(crop.shape[0])[:, None] * _make_hann_window(crop.shape[1])
        self.size = cv2.getOptimalDFTSize(max(crop.shape))
        padded = np.pad(windowed, [(0, self.size - length) for length in crop.shape])
        transform = cv2.dft(padded, flags=cv2.DFT_COMPLEX_OUTPUT)
        self.power = np.fft.fftshift(transform[..., 0] ** 2 + transform[..., 1] ** 2)
        self.power += self.power.max() * 1e-7 + 1e-30  # so that rounding error in a noiseless image forms no peaks
        # Straight edges produce a ridge along an axis, so a peak must also exceed its own row and column.
        log_power = np.log(self.power)
        background = np.maximum.reduce([cv2.blur(log_power, window) for window in _BACKGROUND_WINDOWS])
        self.prominence = cv2.dilate(np.exp(log_power - background), None)

    def find_peaks(self, pitch_range: tuple[float, float], min_prominence: float) -> Array:
        """Return the frequencies of the peaks with a period in `pitch_range`, strongest first, in one half-plane."""
        is_peak = (self.power == cv2.dilate(self.power, None)) & (self.prominence > min_prominence)
        rows, columns = np.nonzero(is_peak)
        is_interior = (np.minimum(rows, columns) > 0) & (np.maximum(rows, columns) < self.size - 1)
        rows, columns = rows[is_interior], columns[is_interior]
        x_offsets = interpolate_peak(np.log([self.power[rows, columns + step] for step in (-1, 0, 1)]))
        y_offsets = interpolate_peak(np.log([self.power[rows + step, columns] for step in (-1, 0, 1)]))
        center = self.size // 2
        frequencies = (columns + x_offsets - center + 1j * (rows + y_offsets - center)) / self.size
        is_in_range = (abs(frequencies) * pitch_range[0] <= 1) & (abs(frequencies) * pitch_range[1] >= 1)
        is_selected = is_in_range & (frequencies.real + frequencies.imag > 0)
        log_power = np.log(self.power[rows, columns])
        return frequencies[is_selected][np.argsort(-log_power[is_selected], kind="stable")]

    def get_prominence(self, frequency: complex) -> float:
        """Return the ratio of the power near a frequency to the surrounding background."""
        row = round(frequency.imag * self.size + self.size // 2) % self.size
        column = round(frequency.real * self.size + self.size // 2) % self.size
        return float(self.prominence[row, column])


def find_lattice(image: Array, pitch_range: tuple[float, float], config: LensGridConfig) -> Lattice | None:
    """Detect a square or hexagonal lattice.

    Args:
        image: (H, W) float32.
        pitch_range: The minimum and maximum pitch, in pixels.
        config: The thresholds.

    Returns:
        The lattice of the strongest peak that belongs to one, or None.
    """
    spectrum = _PowerSpectrum(image)
    for peak in spectrum.find_peaks(pitch_range, config.min_peak_prominence)[:_MAX_PEAK_COUNT]:
        hexagonal_prominence = min(spectrum.get_prominence(peak * np.exp(1j * np.pi * k / 3)) for k in (1, 2))
        if hexagonal_prominence > max(config.min_peak_prominence, spectrum.get_prominence(1j * peak)):
            return Lattice(peak, is_hexagonal=True)
        row_frequency = peak if peak.real > peak.imag else -1j * peak
        if abs(np.angle(row_frequency)) > config.max_lattice_rotation:
            continue
        # The strongest peak may be a harmonic: thin seams produce many of similar power.
        for harmonic in range(int(abs(peak) * pitch_range[1]), 0, -1):
            frequency = row_frequency / harmonic
            prominence = min(spectrum.get_prominence(frequency), spectrum.get_prominence(1j * frequency))
            if prominence > config.min_peak_prominence:
                return Lattice(frequency, is_hexagonal=False)
    return None


def refine_frequency(images: list[Array], frequency: complex, harmonics: Array, search_radius: float) -> complex:
    """Maximize the total power of some harmonics of a frequency, by successively finer grid searches.

    Args:
        images: (H, W) float32 images, whose powers are summed.
        frequency: The initial estimate.
        harmonics: The multiples of the frequency to include.
        search_radius: The half-width of the first search, in cycles per pixel.

    Returns:
        The refined frequency.
    """
    zero_mean_images = [image - image.mean() for image in images]
    basebands = [
        (harmonic, _shift_to_baseband(image, frequency * harmonic))
        for harmonic in harmonics
        for image in zero_mean_images
    ]
    block_y, block_x = (_sum_blocks(np.arange(length)) / _sum_blocks(np.ones(length)) for length in images[0].shape)
    correction = 0j
    for _ in range(_SEARCH_ITERATIONS):
        offsets = np.linspace(-search_radius, search_radius, _SEARCH_GRID_SIDE)
        power = np.zeros((_SEARCH_GRID_SIDE, _SEARCH_GRID_SIDE))
        for harmonic, baseband in basebands:
            y_basis = _compute_fourier_basis(harmonic * (correction.imag + offsets), block_y)
            x_basis = _compute_fourier_basis(harmonic * (correction.real + offsets), block_x)
            power += abs(y_basis @ baseband @ x_basis.T) ** 2
        row, column = np.unravel_index(power.argmax(), power.shape)
        correction += complex(offsets[column], offsets[row])
        search_radius /= _SEARCH_SHRINK_FACTOR
    return frequency + correction


def compute_fourier_coefficient(image: Array, frequency: complex) -> complex:
    """Return an (H, W) image's windowed complex amplitude at a frequency, with the phase taken at pixel (0, 0)."""
    window_sum = _make_hann_window(image.shape[0]).sum() * _make_hann_window(image.shape[1]).sum()
    return complex(_shift_to_baseband(image - image.mean(), frequency).sum() / window_sum)


def _make_hann_window(length: int) -> Array:
    return np.hanning(length + 2)[1:-1].astype(np.float32)


def _compute_fourier_basis(frequencies: Array, coordinates: Array) -> Array:
    return np.exp(-2j * np.pi * np.multiply.outer(frequencies, coordinates))


def _get_block_size(length: int) -> int:
    return -(-length // _BASEBAND_BLOCK_COUNT)


def _sum_blocks(values: Array) -> Array:
    """Sum consecutive blocks along the first axis."""
    return np.add.reduceat(values, np.arange(0, len(values), _get_block_size(len(values))))


def _shift_to_baseband(image: Array, frequency: complex) -> Array:
    """Return block sums of the windowed image, demodulated so that `frequency` becomes zero."""
    height, width = image.shape
    block_height = _get_block_size(height)
    y_carrier = _compute_fourier_basis(np.array(frequency.imag), np.arange(height)) * _make_hann_window(height)
    x_carrier = _compute_fourier_basis(np.array(frequency.real), np.arange(width)) * _make_hann_window(width)
    # Separate real and imaginary parts avoid a complex copy of the image.
    y_components = np.array([y_carrier.real, y_carrier.imag], np.float32)
    blocks = (slice(top, top + block_height) for top in range(0, height, block_height))
    row_sums = np.array([y_components[:, block] @ image[block] for block in blocks])
    return _sum_blocks(((row_sums[:, 0] + 1j * row_sums[:, 1]) * x_carrier).T).T
