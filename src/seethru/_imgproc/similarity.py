"""Deciding from thumbnails whether two images show one scene.

Two independent tests find a common layer. Phase correlation survives changes of light, of sign and of a reflection's
strength, and keypoint matching survives rotation, zoom and parallax. A common layer may be only the same fence before
two scenes, so the correlation of the images' coarse brightness is measured too.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array

THUMBNAIL_SIDE = 320
"""The longer side, in pixels, of the thumbnails that the thresholds were measured on."""

_SPECTRUM_SIDES = (64, 128)  # pixels; the small one tolerates parallax, and the large one finds faint detail
_SPECTRUM_BANDWIDTH = 0.35  # cycles per pixel
_COARSE_SIDE = 16
_KEYPOINT_COUNT = 400
_KEYPOINT_TOLERANCE_PX = 8
_MIN_KEYPOINT_COUNT = 4
_MAX_DESCRIPTOR_DISTANCE_RATIO = 0.8  # Lowe's ratio test
_MAX_ZOOM = 1.6


@dataclass(frozen=True, eq=False)
class ImageSignature:
    """What is kept of an image to compare it with others of its size.

    Attributes:
        spectra: For each scale, the phase of the half spectrum, tapered towards high frequencies.
        coarse_image: (16, 16) brightness, with zero mean and unit norm.
        keypoints: (K, 2) positions in the thumbnail, in pixels.
        descriptors: (K, 32) ORB descriptors; None if there are no keypoints.
    """

    spectra: tuple[Array, ...]
    coarse_image: Array
    keypoints: Array
    descriptors: Array | None


def compute_signature(thumbnail: Array) -> ImageSignature:
    """Compute the signature of an (h, w) float32 `thumbnail` of any value range."""
    low, high = np.percentile(thumbnail, [0.5, 99.5])
    image = ((thumbnail - low) / max(high - low, 1e-12)).clip(0, 1).astype(np.float32)
    detector = cv2.ORB.create(_KEYPOINT_COUNT, scaleFactor=1.3, nlevels=3, edgeThreshold=16, fastThreshold=8)
    has_room = min(image.shape) > 2 * detector.getEdgeThreshold()
    keypoints, descriptors = detector.detectAndCompute((255 * image).astype(np.uint8), None) if has_room else ((), None)
    return ImageSignature(
        spectra=tuple(_compute_phase_spectrum(image, side) for side in _SPECTRUM_SIDES),
        coarse_image=_standardize(cv2.resize(image, (_COARSE_SIDE, _COARSE_SIDE), interpolation=cv2.INTER_AREA)),
        keypoints=np.array([keypoint.pt for keypoint in keypoints], np.float32),
        descriptors=descriptors,
    )


def correlate_phases(first: ImageSignature, second: ImageSignature) -> tuple[float, Array]:
    """Find the translation at which the detail of two images agrees best.

    Returns:
        The height of the correlation peak in standard deviations, which is about 4.5 for unrelated images, and the
        (y, x) displacement from `second` to `first` as a fraction of the image's sides.
    """
    peaks = map(_find_correlation_peak, first.spectra, second.spectra)
    return max(peaks, key=lambda peak: peak[0])


def correlate_mirrored_phases(first: ImageSignature, second: ImageSignature) -> float:
    """Return the peak height of `correlate_phases` with `second` mirrored about either axis, as a page's back is."""
    flipped = np.roll(second.spectra[-1][::-1], 1, axis=0)  # negates the vertical frequencies
    return max(_find_correlation_peak(first.spectra[-1], spectrum)[0] for spectrum in (flipped, flipped.conj()))


def count_keypoint_matches(first: ImageSignature, second: ImageSignature) -> int:
    """Return the number of distinct locations whose keypoints agree on one similarity transform."""
    if first.descriptors is None or second.descriptors is None or len(second.keypoints) < _MIN_KEYPOINT_COUNT:
        return 0
    neighbors = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(first.descriptors, second.descriptors, 2)
    matches = {
        best.trainIdx: best.queryIdx
        for best, second_best in neighbors
        if best.distance < _MAX_DESCRIPTOR_DISTANCE_RATIO * second_best.distance
    }
    if len(matches) < _MIN_KEYPOINT_COUNT:
        return 0
    sources, targets = first.keypoints[list(matches.values())], second.keypoints[list(matches)]
    transform, inlier_mask = cv2.estimateAffinePartial2D(
        sources, targets, ransacReprojThreshold=_KEYPOINT_TOLERANCE_PX, maxIters=300
    )
    if transform is None or not 1 / _MAX_ZOOM < np.hypot(*transform[0, :2]) < _MAX_ZOOM:
        return 0
    # One corner is detected at several pyramid levels, and would otherwise count several times.
    cells = (points[inlier_mask.ravel() > 0] // _KEYPOINT_TOLERANCE_PX for points in (sources, targets))
    return min(len(np.unique(cell_indices, axis=0)) for cell_indices in cells)


def correlate_brightness(first: ImageSignature, second: ImageSignature, displacement: Array) -> float:
    """Return the correlation of the coarse images as they are, or after `displacement` if that is higher.

    Args:
        first: One image.
        second: The other image.
        displacement: (y, x) as from `correlate_phases`. Only the overlap is compared.
    """
    offsets = np.rint(displacement * _COARSE_SIDE).astype(int)
    first_overlap, second_overlap = (
        _standardize(image[tuple(slice(max(offset, 0), _COARSE_SIDE + min(offset, 0)) for offset in sign * offsets)])
        for image, sign in ((first.coarse_image, 1), (second.coarse_image, -1))
    )
    return float(max(np.vdot(first.coarse_image, second.coarse_image), np.vdot(first_overlap, second_overlap)))


def _standardize(image: Array) -> Array:
    centered = image - image.mean()
    return centered / max(float(np.linalg.norm(centered)), 1e-6)


def _compute_phase_spectrum(image: Array, side: int) -> Array:
    """Local contrast is equalized first, so that a few strong edges cannot produce a peak by chance."""
    height, width = (max(2, min(side, length) // 2 * 2) for length in image.shape)
    resized = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    detail = resized - cv2.GaussianBlur(resized, (0, 0), 2)
    energy = detail * detail
    detail /= np.sqrt(cv2.GaussianBlur(energy, (0, 0), 3) + 0.1 * energy.mean() + 1e-8)
    border_taper = np.outer(*(np.minimum(1, 6 * np.hanning(length)) for length in (height, width)))
    spectrum = np.fft.rfft2(detail * border_taper)
    squared_frequency = np.fft.fftfreq(height)[:, None] ** 2 + np.fft.rfftfreq(width) ** 2
    weights = np.exp(-squared_frequency / (2 * _SPECTRUM_BANDWIDTH**2))
    # The floor keeps frequencies that hold only rounding errors, as in a smooth gradient, from counting fully.
    magnitude = np.abs(spectrum)
    return (spectrum * weights / (magnitude + 0.05 * magnitude.mean() + 1e-6)).astype(np.complex64)


def _find_correlation_peak(first_spectrum: Array, second_spectrum: Array) -> tuple[float, Array]:
    surface = np.fft.irfft2(first_spectrum * second_spectrum.conj())
    position = np.unravel_index(np.abs(surface).argmax(), surface.shape)
    displacement = (np.array(position) / surface.shape + 0.5) % 1 - 0.5
    return float(abs(surface[position]) / max(float(surface.std()), 1e-12)), displacement
