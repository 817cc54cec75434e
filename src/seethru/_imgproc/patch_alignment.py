"""Detection and estimation of the motion between two images that mix the same layers differently.

Minimizes, over the coefficients of a polynomial warp,

    sum over patches of  log(1 - c^2)

where c is a patch's correlation (see `patch_correlation`), by coarse-to-fine Gauss-Newton iteration. Phase correlation
provides the initial estimate.

References:
    Evangelidis and Psarakis, "Parametric image alignment using enhanced correlation coefficient maximization", 2008.
    Kuglin and Hines, "The phase correlation image alignment method", 1975.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.filters import sum_channels
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._imgproc.patch_correlation import (
    PATCH_SIDE,
    PatchComparison,
    ReferencePatches,
    extract_patches,
    select_textured_patches,
)
from seethru._imgproc.warping import AFFINE_TERM_COUNT, CUBIC_TERM_COUNT, QUADRATIC_TERM_COUNT, PolynomialWarp

_PRECHECK_PATCH_COUNT = 256
_COARSE_PATCH_COUNT = 600
_FINE_PATCH_COUNT = 3000
_MIN_FIT_PATCH_COUNT = 24  # to take a Gauss-Newton step
_MIN_TEST_PATCH_COUNT = 48  # to decide whether there is motion
_MAX_SEARCH_SIDE = 400  # pixels, of the pyramid level on which phase correlation runs
_MIN_PYRAMID_SIDE = 40  # pixels
_MAX_ITERATIONS = 12
_COARSE_SCORE_ITERATIONS = 4
_RELATIVE_DAMPING = 1e-5  # of the normal matrix's trace
_ROTATION_STEP_DEGREES = 2
_HIGH_PASS_SIZE = (15, 15)  # pixels, of the box filter that is subtracted before phase correlation


@dataclass(frozen=True)
class RegistrationConfig:
    """Empirical thresholds of image registration. Correlations and z-scores are those of `PatchComparison`."""

    min_residual: float = 0.003
    """Lower bound on a patch's unexplained fraction of variance, so that a few patches cannot dominate the fit."""
    blur_sigma_px: float = 0.7
    """Initial blur. Without it, resampling would attenuate noise unevenly and favor some subpixel offsets."""
    max_rotation_degrees: int = 8
    """The largest rotation that the initial search tries."""
    convergence_tolerance_px: float = 0.005
    """Refinement stops at this RMS step, in pixels of the current pyramid level."""
    max_correlation_drop: float = 0.005
    """Refinement also stops when the correlation falls by this much, before it drifts to a chance match."""
    min_motion_chi_square: float = 42.0
    """Significance limit for motion: with 6 to 8 degrees of freedom, chance exceeds it about once in a million."""
    min_displacement_px: float = 0.3
    """Multiplied by sqrt(1 - correlation): smaller motion causes less error than resampling would."""
    min_aligned_correlation: float = 0.35
    """Images with this correlation and no significant motion are aligned; misaligned ones correlate only by chance."""
    min_related_correlation: float = 0.6
    """A correlation after alignment that proves a common scene, even if the warp was fitted to few patches."""
    min_warp_correlation: float = 0.0
    """An image whose correlation after alignment is lower is not warped."""
    min_correlation_ratio: float = 1.25
    """A warp that multiplies the correlation by this is accepted, even if it is too large for the chi-square test."""
    min_unaligned_z_score: float = 4.5
    """The z-score before alignment that indicates a common scene."""
    min_aligned_z_score: float = 9.0
    """The same after alignment. It is higher because a fitted warp finds some correlation in any pair."""
    window_tolerance_px: float = 0.3
    """The deviation from the frame's warp above which a window's displacement is downweighted."""


@dataclass(frozen=True)
class PairAlignment:
    """The result of aligning an image to a reference.

    Attributes:
        warp: The mapping from the reference to the image; None if there is no significant motion.
        is_related: False if the images clearly have no detail in common.
        z_score: The correlation of their finest detail after alignment, in standard errors.
    """

    warp: PolynomialWarp | None
    is_related: bool
    z_score: float


def detect_aligned_images(
    pixels: Array, valid_mask: Array | None, config: RegistrationConfig = RegistrationConfig()
) -> Array:
    """Test cheaply, on a few patches, which images are already aligned with the first.

    Args:
        pixels: (N, H, W, C) images of any dtype.
        valid_mask: (N, H, W) booleans, or None if all pixels are valid.
        config: The thresholds.

    Returns:
        (N,) booleans. False means that the image has moved or that the test is inconclusive.
    """
    corners = select_textured_patches(pixels[0], _PRECHECK_PATCH_COUNT)
    reference = ReferencePatches(extract_patches(pixels[0], corners), config.min_residual)
    identity = PolynomialWarp.make_identity(pixels.shape[1:3])
    basis = identity.evaluate_basis(corners[:, 1], corners[:, 0])[:, :AFFINE_TERM_COUNT]

    def is_aligned(index: int) -> bool:
        is_valid = reference.is_textured
        if valid_mask is not None:
            for mask in (valid_mask[0], valid_mask[index]):
                is_valid = is_valid & extract_patches(mask[..., None], corners).all((1, 2))
        comparison = reference.compare(extract_patches(pixels[index], corners)[:, 1:-1, 1:-1], is_valid)
        if not (
            is_valid.sum() >= _MIN_TEST_PATCH_COUNT and comparison.mean_correlation > config.min_aligned_correlation
        ):
            return False
        if _compute_motion_chi_square(comparison, basis[is_valid]) < config.min_motion_chi_square:
            return True
        step = PolynomialWarp(_solve_gauss_newton_step(comparison, basis[is_valid]), identity.shape)
        # The limit is divided by 3 because noise makes a single step underestimate the motion.
        return step.compute_rms_displacement() < _compute_min_displacement(comparison, config) / 3

    return np.array([True, *map(is_aligned, range(1, len(pixels)))])


class ImageAligner:
    """Estimates the motion of images relative to a reference image of the same size.

    Args:
        image: The (H, W, C) reference, of any dtype.
        valid_mask: (H, W) booleans, or None if all pixels are valid.
        config: The thresholds.
    """

    def __init__(
        self, image: Array, valid_mask: Array | None, config: RegistrationConfig = RegistrationConfig()
    ) -> None:
        self._config = config
        self._identity = PolynomialWarp.make_identity(image.shape[:2])
        pyramid = _build_gray_pyramid(image, valid_mask, config)
        self._levels = [_PyramidLevel(gray, 2**index, self._identity, config) for index, gray in enumerate(pyramid)]
        oversized_level_count = sum(max(gray.shape) > _MAX_SEARCH_SIDE for gray in pyramid)
        self._search_index = min(oversized_level_count, len(pyramid) - 1)
        self._search_level = self._levels[self._search_index]
        self._search_reference = pyramid[self._search_index]

    def estimate_alignment(self, image: Array, valid_mask: Array | None) -> PairAlignment:
        """Estimate the warp from the reference to an image, and test its significance.

        Args:
            image: (H, W, C) pixels of any dtype.
            valid_mask: (H, W) booleans, or None if all pixels are valid.

        Returns:
            The warp if it is significant, and whether the images show the same scene.
        """
        config = self._config
        pyramid = _build_gray_pyramid(image, valid_mask, config)
        coefficients = self._refine_coarse_to_fine(pyramid)
        finest_level = self._levels[0]
        unaligned, unaligned_basis = finest_level.compare(pyramid[0], self._identity.coefficients)
        aligned, aligned_basis = finest_level.compare(pyramid[0], coefficients)
        if len(unaligned_basis) < _MIN_TEST_PATCH_COUNT:
            return PairAlignment(None, True, 0.0)

        # Noise can dominate the finest detail, so the images are also compared at low resolution.
        unaligned_z_score = max(unaligned.z_score, self._score_at_search_level(pyramid, self._identity.coefficients))
        aligned_z_score = max(aligned.z_score, self._score_at_search_level(pyramid, coefficients))
        if aligned_z_score < config.min_aligned_z_score and aligned.mean_correlation < config.min_related_correlation:
            return PairAlignment(None, unaligned_z_score > config.min_unaligned_z_score, unaligned.z_score)

        if _compute_motion_chi_square(aligned, aligned_basis[:, QUADRATIC_TERM_COUNT:]) > config.min_motion_chi_square:
            coefficients = finest_level.refine(pyramid[0], coefficients, CUBIC_TERM_COUNT)
        warp = PolynomialWarp(coefficients, self._identity.shape)
        has_large_motion = aligned.mean_correlation > config.min_correlation_ratio * unaligned.mean_correlation
        has_small_motion = (
            aligned.mean_correlation > unaligned.mean_correlation
            and _compute_motion_chi_square(unaligned, unaligned_basis[:, :AFFINE_TERM_COUNT])
            > config.min_motion_chi_square
        )
        exceeds_minimum = warp.compute_rms_displacement() > _compute_min_displacement(aligned, config)
        is_reliable = aligned.mean_correlation >= config.min_warp_correlation
        is_significant = (has_large_motion or has_small_motion) and exceeds_minimum and is_reliable
        return PairAlignment(warp if is_significant else None, True, aligned.z_score)

    def estimate_coarse_z_score(self, image: Array) -> float:
        """Approximate the `z_score` of aligning an (H, W, C) image, quickly and at low resolution."""
        pyramid = _build_gray_pyramid(image, None, self._config)
        estimates = self._estimate_affine_motions(pyramid, _COARSE_SCORE_ITERATIONS)
        return max(self._score_at_search_level(pyramid, coefficients) for coefficients in estimates)

    def _score_at_search_level(self, pyramid: list[Array], coefficients: Array) -> float:
        return self._search_level.compare(pyramid[self._search_index], coefficients)[0].z_score

    def _estimate_affine_motions(self, pyramid: list[Array], max_iterations: int) -> list[Array]:
        """Refine three initial estimates: the identity, phase correlation, and that refined on coarser levels."""
        gray = pyramid[self._search_index]
        rigid = _search_rigid_motion(self._search_reference, gray, self._config) * self._search_level.scale
        affine = rigid
        for index in range(len(pyramid) - 1, self._search_index, -1):
            affine = self._levels[index].refine(pyramid[index], affine, AFFINE_TERM_COUNT)
        initial_estimates = self._identity.coefficients, rigid, affine
        return [
            self._search_level.refine(gray, start, AFFINE_TERM_COUNT, max_iterations) for start in initial_estimates
        ]

    def _refine_coarse_to_fine(self, pyramid: list[Array]) -> Array:
        """Return the coefficients of a quadratic warp, refined from the best affine estimate."""
        estimates = self._estimate_affine_motions(pyramid, _MAX_ITERATIONS)
        coefficients = max(estimates, key=lambda estimate: self._score_at_search_level(pyramid, estimate))
        for index in range(self._search_index, -1, -1):
            coefficients = self._levels[index].refine(pyramid[index], coefficients, QUADRATIC_TERM_COUNT)
        return coefficients


class _PyramidLevel:
    """One level of the reference's pyramid. Its pixel (x, y) is the frame's pixel (scale * x, scale * y)."""

    def __init__(self, gray: Array, scale: int, identity: PolynomialWarp, config: RegistrationConfig) -> None:
        self.scale = scale
        self._config = config
        corners = select_textured_patches(gray[..., None], _FINE_PATCH_COUNT if scale == 1 else _COARSE_PATCH_COUNT)
        self._reference = ReferencePatches(extract_patches(gray[..., None], corners), config.min_residual)
        offsets = np.arange(PATCH_SIDE)
        y, x = np.broadcast_arrays(corners[:, :1, None] + offsets[:, None], corners[:, 1:, None] + offsets)
        self._coordinates = np.stack([x, y], -1).reshape(len(corners), PATCH_SIDE * PATCH_SIDE, 2).astype(np.float32)
        self._pixel_basis = identity.evaluate_basis(*np.moveaxis(self._coordinates, -1, 0) * scale)
        self._patch_basis = self._pixel_basis.mean(1, dtype=np.float64)

    def compare(self, gray: Array, coefficients: Array) -> tuple[PatchComparison, Array]:
        """Return the comparison under a warp, and the (P, 10) basis of the patches that remain inside the image."""
        displacements = self._pixel_basis.reshape(-1, CUBIC_TERM_COUNT) @ (coefficients / self.scale).astype(np.float32)
        coordinates = self._coordinates + displacements.reshape(self._coordinates.shape)
        corners = coordinates[:, [0, -1]]
        is_inside = ((corners >= 0) & (corners <= np.array(gray.shape[::-1]) - 1)).all((1, 2))
        is_valid = self._reference.is_textured & is_inside
        interpolation = cv2.INTER_LANCZOS4 if self.scale == 1 else cv2.INTER_CUBIC
        patches = cv2.remap(gray, coordinates, None, interpolation, borderMode=cv2.BORDER_REFLECT)
        return self._reference.compare(patches, is_valid), self._patch_basis[is_valid]

    def refine(self, gray: Array, coefficients: Array, term_count: int, max_iterations: int = _MAX_ITERATIONS) -> Array:
        """Return (10, 2) warp coefficients after Gauss-Newton iteration on the first `term_count` of them."""
        accepted_coefficients = coefficients
        best_correlation = -1.0
        for _ in range(max_iterations):
            comparison, basis = self.compare(gray, coefficients)
            has_diverged = comparison.mean_correlation < best_correlation - self._config.max_correlation_drop
            if len(basis) < _MIN_FIT_PATCH_COUNT or has_diverged:
                break
            accepted_coefficients = coefficients
            best_correlation = max(comparison.mean_correlation, best_correlation)
            step = _solve_gauss_newton_step(comparison, basis[:, :term_count])
            coefficients = coefficients + step * self.scale
            if np.square(basis @ step).sum(1).mean() < self._config.convergence_tolerance_px**2:
                return coefficients
        return accepted_coefficients


def _compute_min_displacement(comparison: PatchComparison, config: RegistrationConfig) -> float:
    """Return the smallest RMS displacement that justifies resampling, in pixels."""
    return config.min_displacement_px * max(1 - comparison.mean_correlation, config.min_residual) ** 0.5


def _compute_motion_chi_square(comparison: PatchComparison, basis: Array) -> float:
    """Return the score-test statistic for a coherent motion of the patches within the span of `basis`."""
    scores = (basis[:, :, None] * comparison.gradient[:, None]).reshape(len(basis), 2 * basis.shape[1])
    scores /= np.sqrt(np.linalg.norm(comparison.gradient, axis=1, keepdims=True)) + 1e-12
    total = scores.sum(0)
    return float(total @ np.linalg.lstsq(scores.T @ scores, total, rcond=1e-9)[0])


def _solve_gauss_newton_step(comparison: PatchComparison, basis: Array) -> Array:
    """Return the (10, 2) step, damped so that it is zero along directions that no edge constrains."""
    size = 2 * basis.shape[1]
    weighted_basis = comparison.hessian[:, :, None] * basis[:, None, :, None]
    normal_matrix = (basis.T @ weighted_basis.reshape(len(basis), -1)).reshape(size, size)
    damping = _RELATIVE_DAMPING * np.trace(normal_matrix) + 1e-12
    step = np.linalg.solve(normal_matrix + damping * np.eye(size), (basis.T @ comparison.gradient).ravel())
    return np.pad(step.reshape(-1, 2), ((0, CUBIC_TERM_COUNT - basis.shape[1]), (0, 0)))


def _build_gray_pyramid(image: Array, valid_mask: Array | None, config: RegistrationConfig) -> list[Array]:
    """Return the Gaussian pyramid of the channel sum, finest level first, with missing pixels inpainted."""
    gray = sum_channels(image)
    if valid_mask is not None:
        gray = inpaint_push_pull(gray[..., None], valid_mask)[..., 0]
    pyramid = [cv2.GaussianBlur(gray, (5, 5), config.blur_sigma_px)]
    while min(pyramid[-1].shape) >= 2 * _MIN_PYRAMID_SIDE:
        pyramid.append(cv2.pyrDown(pyramid[-1]))
    return pyramid


def _search_rigid_motion(reference: Array, moving: Array, config: RegistrationConfig) -> Array:
    """Return the (10, 2) coefficients of the rotation and translation with the highest phase correlation."""
    height, width = reference.shape
    window = cv2.createHanningWindow((width, height), cv2.CV_32F) ** 0.5
    reference, moving = (gray - cv2.blur(gray, _HIGH_PASS_SIZE) for gray in (reference, moving))
    best_peak = -np.inf
    coefficients = np.zeros((CUBIC_TERM_COUNT, 2))
    for degrees in range(-config.max_rotation_degrees, config.max_rotation_degrees + 1, _ROTATION_STEP_DEGREES):
        rotation = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
        shift, peak = cv2.phaseCorrelate(cv2.warpAffine(reference, rotation, (width, height)) * window, moving * window)
        if peak > best_peak:
            best_peak = peak
            linear_terms = (rotation[:, :2] - np.eye(2)).T * max(height, width) / 2
            coefficients[:AFFINE_TERM_COUNT] = np.vstack([shift, linear_terms])
    return coefficients
