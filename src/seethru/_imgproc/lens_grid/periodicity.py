"""The repetition of a scene from one elemental image to the next, and the strips in which it does not repeat.

Two pixels that are one scene period apart image the same point, unless the step between them crosses two seams or none.
That happens in narrow strips whose positions depend only on the lenses, so the scene's edges cannot imitate them.
"""

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.lens_grid.config import LensGridConfig

_PERIOD_STEP_PX = 0.02
_MAX_CANDIDATE_COUNT = 1000
_FREQUENCY_BIN_COUNT = 2000  # from 0 to 1 cycle per pixel


def estimate_scene_period(
    images: list[Array], rotation_angle: float, period_range: tuple[float, float], config: LensGridConfig
) -> float:
    """Find the shift along the grid's axes that maximizes the autocorrelation of a capture's detail.

    Args:
        images: An (H, W) float32 capture and its transpose.
        rotation_angle: The grid's rotation, in radians.
        period_range: The minimum and maximum period, in pixels.
        config: The thresholds.

    Returns:
        The period, in pixels.
    """
    spectrum = np.zeros(_FREQUENCY_BIN_COUNT)
    for image, sign in zip(images, (1, -1), strict=True):
        detail = cv2.Sobel(cv2.GaussianBlur(image, (0, 0), config.blur_sigma_px), cv2.CV_32F, 1, 0, ksize=1)
        detail -= cv2.blur(detail, (7, 1))
        detail /= np.sqrt(cv2.blur(detail**2, (9, 5)) + np.mean(detail**2) + 1e-24)
        height, width = (cv2.getOptimalDFTSize(length) for length in image.shape)
        power = np.abs(np.fft.rfft2(detail, (height, width))) ** 2
        fx, fy = np.fft.rfftfreq(width), np.fft.fftfreq(height)[:, None]
        axis_frequencies = fx * np.cos(rotation_angle) + fy * np.sin(sign * rotation_angle)
        bins = np.rint(np.abs(axis_frequencies) * _FREQUENCY_BIN_COUNT).astype(np.intp)
        spectrum += np.bincount(bins.ravel(), power.ravel(), _FREQUENCY_BIN_COUNT)
    candidate_count = min(_MAX_CANDIDATE_COUNT, 2 + int((period_range[1] - period_range[0]) / _PERIOD_STEP_PX))
    periods = np.geomspace(*period_range, candidate_count)
    frequencies = np.arange(_FREQUENCY_BIN_COUNT) / _FREQUENCY_BIN_COUNT
    autocorrelation = np.cos(2 * np.pi * np.outer(periods, frequencies)) @ spectrum
    return float(periods[autocorrelation.argmax()])


def compute_periodicity_error(image: Array, step: complex, config: LensGridConfig) -> Array:
    """Compare the two pixels half a period to either side of each pixel.

    Args:
        image: The (H, W) float32 capture.
        step: The scene's period as a vector x + iy, in pixels.
        config: The thresholds.

    Returns:
        (H, W) locally normalized differences. They are high in the strips, which lie midway between the seams.
    """
    log_image = compute_log_intensity(cv2.GaussianBlur(image, (0, 0), config.blur_sigma_px), config.strip_log_offset)
    left, right = shift_both_directions(log_image, step / 2, cv2.BORDER_REPLICATE)
    gradient = sum(np.abs(cv2.Sobel(left + right, cv2.CV_32F, *order, ksize=1)) for order in ((1, 0), (0, 1)))
    error = np.maximum(np.abs(left - right) - config.gradient_tolerance * gradient, 0)
    local_error = cv2.blur(error, (int(abs(step)) | 1, 3))
    return error / (local_error + config.error_floor_fraction * float(error.mean()) + 1e-12)


def compute_log_intensity(image: Array, offset_fraction: float) -> Array:
    """Return the logarithm of an (H, W) image, in which vignetting is additive and independent of the scene.

    Args:
        image: Float intensities.
        offset_fraction: The fraction of the intensity range that is added first, to limit noise in dark regions.
    """
    black_level, white_level = np.percentile(image[::3, ::3], (1, 99)).tolist()
    return np.log(np.maximum(image - black_level, 0) + offset_fraction * (white_level - black_level) + 1e-12)


def shift_both_directions(image: Array, step: complex, border_mode: int = cv2.BORDER_CONSTANT) -> list[Array]:
    """Return an (H, W) image sampled at each pixel minus `step` (x + iy), and at each pixel plus `step`."""
    translations = (np.array([[1, 0, sign * step.real], [0, 1, sign * step.imag]]) for sign in (1, -1))
    return [cv2.warpAffine(image, matrix, image.shape[::-1], borderMode=border_mode) for matrix in translations]
