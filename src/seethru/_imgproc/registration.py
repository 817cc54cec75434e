"""Registration of an image stack to its first image. Images without significant motion are not resampled.

`register_images` handles a stack in memory. `register_windows` estimates the motion of images that are too large for
memory, from windows at the same positions in all of them.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from seethru._core.arrays import Array, Shape, get_result_dtype, normalize_to_float
from seethru._core.errors import InputError
from seethru._core.stage_logging import log_stage
from seethru._core.threads import map_threads
from seethru._imgproc.patch_alignment import ImageAligner, PairAlignment, RegistrationConfig, detect_aligned_images
from seethru._imgproc.warping import (
    AFFINE_TERM_COUNT,
    CUBIC_TERM_COUNT,
    MAX_REMAP_SIDE,
    QUADRATIC_TERM_COUNT,
    PolynomialWarp,
    warp_image,
)

_logger = logging.getLogger(__name__)

MIN_REGISTRATION_SIDE = 48
"""In pixels. Smaller images have too few patches to distinguish motion, or a different scene, from chance."""

_SAMPLES_PER_WINDOW_SIDE = 3
_MIN_QUADRATIC_WINDOW_COUNT = 9  # fewer windows constrain only an affine warp
_TOLERANCE_SCHEDULE = np.geomspace(100, 1, 12)  # multiples of the final tolerance, one per reweighting iteration

WindowStack = tuple[Array, Array | None]
"""One window of every image, (N, h, w, C), and its (N, h, w) validity mask or None."""


@dataclass(frozen=True, eq=False)
class RegisteredStack:
    """Images in the first image's frame.

    Attributes:
        pixels: (N, H, W, C). The input array if no image moved; otherwise encoded floats, where full scale is 1.
        valid_mask: (N, H, W) booleans, false where a pixel is missing or outside its image; None if all are valid.
        rms_displacement_px: (N,) root mean square displacement of each image; 0 if it was not resampled.
        unrelated_indices: The images that show a different scene. If there are any, no image is resampled.
    """

    pixels: Array
    valid_mask: Array | None
    rms_displacement_px: Array
    unrelated_indices: tuple[int, ...] = ()


def register_images(
    pixels: Array,
    valid_mask: Array | None = None,
    config: RegistrationConfig = RegistrationConfig(),
) -> RegisteredStack:
    """Align images that mix the same layers with different weights, to a small fraction of a pixel.

    Args:
        pixels: (N, H, W, C) encoded images of any supported dtype.
        valid_mask: (N, H, W) booleans, or None if all pixels are valid.
        config: The thresholds.

    Returns:
        The images in the first one's frame.
    """
    image_count, height, width = pixels.shape[:3]
    displacements = np.zeros(image_count)
    if min(height, width) < MIN_REGISTRATION_SIDE or max(height, width) > MAX_REMAP_SIDE:
        return RegisteredStack(pixels, valid_mask, displacements)

    masks = [None] * image_count if valid_mask is None else list(valid_mask)
    with log_stage(_logger, "estimate image motion") as values:
        alignments = {}
        if candidate_indices := np.flatnonzero(~detect_aligned_images(pixels, valid_mask, config)).tolist():
            aligner = ImageAligner(pixels[0], masks[0], config)
            alignments = {index: aligner.estimate_alignment(pixels[index], masks[index]) for index in candidate_indices}
        unrelated_indices = _find_unrelated_indices(pixels, masks, alignments, config)
        warps = {index: alignment.warp for index, alignment in alignments.items() if alignment.warp is not None}
        values.update(moved_indices=list(warps), unrelated_indices=unrelated_indices)
    if unrelated_indices or not warps:
        return RegisteredStack(pixels, valid_mask, displacements, unrelated_indices)

    with log_stage(_logger, "resample images") as values:
        aligned = np.empty(pixels.shape, get_result_dtype(pixels.dtype))
        aligned_mask = np.ones(pixels.shape[:3], bool) if valid_mask is None else valid_mask.copy()
        for index in range(image_count):
            if index in warps:
                aligned_mask[index] = warp_image(pixels[index], masks[index], warps[index], aligned[index])
                displacements[index] = warps[index].compute_rms_displacement()
            else:
                aligned[index] = normalize_to_float(pixels[index])
        values["max_rms_displacement_px"] = displacements.max()
    return RegisteredStack(aligned, None if aligned_mask.all() else aligned_mask, displacements)


def make_scene_mismatch_error(name: str, reference_name: str) -> InputError:
    """Create the error for the image `name`, which registration found to be unrelated to `reference_name`."""
    return InputError(
        f"{name} does not show the same scene as {reference_name}; "
        "take every photo from one position, or specify that the camera moved",
        capture="moving",
    )


def _find_unrelated_indices(
    pixels: Array, masks: list[Array | None], alignments: dict[int, PairAlignment], config: RegistrationConfig
) -> tuple[int, ...]:
    """Return the images that no chain of related images connects to the first.

    The search is transitive because the distant spectral channels of a microscope have no detail in common.
    """
    unrelated_indices = {index for index, alignment in alignments.items() if not alignment.is_related}
    pending_indices = [index for index in range(1, len(pixels)) if index not in unrelated_indices]
    while unrelated_indices and pending_indices:
        reference_index = pending_indices.pop()
        aligner = ImageAligner(pixels[reference_index], masks[reference_index], config)
        related_indices = {
            index for index in unrelated_indices if aligner.estimate_alignment(pixels[index], masks[index]).is_related
        }
        unrelated_indices -= related_indices
        pending_indices += sorted(related_indices)
    return tuple(sorted(unrelated_indices))


def register_windows(
    windows: Sequence[WindowStack],
    corners: Sequence[tuple[int, int]],
    shape: Shape,
    names: Sequence[str],
    config: RegistrationConfig = RegistrationConfig(),
) -> dict[int, PolynomialWarp]:
    """Estimate each image's full-frame motion from a sample of windows.

    Args:
        windows: The windows, each cut from every image.
        corners: Each window's top-left corner (y, x) in the frame.
        shape: The frame's height and width.
        names: Each image's name in error messages.
        config: The thresholds.

    Returns:
        The warp of each image that has moved relative to the first, by image index.

    Raises:
        InputError: There are exactly two images, and they show different scenes.
    """
    with log_stage(_logger, "estimate image motion from windows") as values:
        is_aligned = np.array([detect_aligned_images(*window, config) for window in windows])  # (windows, images)
        warps = {}
        for index in np.flatnonzero(is_aligned.mean(0) < 0.5).tolist():
            alignments = map_threads(partial(_align_window, index, config=config), windows)
            is_blank = all(np.ptp(pixels[[0, index]], axis=(1, 2, 3)).min() == 0 for pixels, _ in windows)
            # In a larger stack, such as a microscope's channels, two images need not have any detail in common.
            is_photo_pair = len(names) == 2 and not config.min_warp_correlation
            if is_photo_pair and not is_blank and not any(alignment.is_related for alignment in alignments):
                raise make_scene_mismatch_error(names[index], names[0])
            window_warps = {
                corner: alignment.warp for corner, alignment in zip(corners, alignments, strict=True) if alignment.warp
            }
            related_count = sum(alignment.is_related and alignment.z_score > 0 for alignment in alignments)
            if len(window_warps) > is_aligned[:, index].sum() and 2 * len(window_warps) > related_count:
                warps[index] = _merge_window_warps(window_warps, shape, config)
        values.update(window_count=len(windows), moved_indices=list(warps))
    return warps


def _align_window(image_index: int, window: WindowStack, config: RegistrationConfig) -> PairAlignment:
    pixels, valid_mask = window
    reference_mask, image_mask = (None, None) if valid_mask is None else valid_mask[[0, image_index]]
    return ImageAligner(pixels[0], reference_mask, config).estimate_alignment(pixels[image_index], image_mask)


def _merge_window_warps(
    window_warps: dict[tuple[int, int], PolynomialWarp], shape: Shape, config: RegistrationConfig
) -> PolynomialWarp:
    """Fit one full-frame warp to the windows' warps, keyed by corner (y, x). A few of them may be outliers."""
    identity = PolynomialWarp.make_identity(shape)
    fractions = (np.arange(_SAMPLES_PER_WINDOW_SIDE) + 0.5) / _SAMPLES_PER_WINDOW_SIDE
    bases, displacements = [], []
    for (top, left), warp in window_warps.items():
        x, y = (axis.ravel() for axis in np.meshgrid(fractions * warp.shape[1], fractions * warp.shape[0]))
        bases.append(identity.evaluate_basis(x + left, y + top))
        displacements.append(warp.evaluate_basis(x, y) @ warp.coefficients)
    term_count = QUADRATIC_TERM_COUNT if len(window_warps) >= _MIN_QUADRATIC_WINDOW_COUNT else AFFINE_TERM_COUNT
    basis = np.concatenate(bases)[:, :term_count]
    coefficients = _fit_robust_polynomial(basis, np.concatenate(displacements), config.window_tolerance_px)
    return PolynomialWarp(np.pad(coefficients, ((0, CUBIC_TERM_COUNT - term_count), (0, 0))), shape)


def _fit_robust_polynomial(basis: Array, displacements: Array, tolerance_px: float) -> Array:
    """Solve `basis @ coefficients = displacements` by reweighted least squares with a decreasing tolerance."""
    weights = np.ones((len(basis), 1))
    for tolerance in _TOLERANCE_SCHEDULE * tolerance_px:
        coefficients = np.linalg.lstsq(basis * weights, displacements * weights)[0]
        residuals = np.linalg.norm(basis @ coefficients - displacements, axis=1, keepdims=True)
        weights = 1 / np.hypot(residuals, tolerance)
    return coefficients
