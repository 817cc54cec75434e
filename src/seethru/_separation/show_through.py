"""Removal of show-through from the scans of both sides of a page.

Paper scatters light, so the ink on the reverse appears blurred, and its effect depends on the side's own print:

    show_through = reflectance (h_paper * ink) + (1 - reflectance) (h_print * ink)

The point spread functions (PSFs) h minimize a robust Geman-McClure loss of the differences of scan + show_through
between nearby pixels, where the side's own print is an outlier. Each PSF is a sum of 3 x 3 kernels on pyramid levels.

A side's ink is first estimated from a scan that contains show-through itself, so each side is restored from the latest
estimate of the other: twice at a bounded size, and then once at full size.

References:
    Sharma, "Show-through cancellation in scans of duplex printed documents", 2001.
"""

import logging
from dataclasses import dataclass, replace

import cv2
import numpy as np

from seethru._core.arrays import Array, normalize_to_float, to_float32
from seethru._core.diagnostics import assess_metric
from seethru._core.errors import InputError
from seethru._core.images import ImageStack, Tone
from seethru._core.options import Grade
from seethru._core.progress import ProgressCallback
from seethru._core.stage_logging import log_stage
from seethru._core.threads import map_row_bands, map_threads
from seethru._core.tone_curve import ToneCurve
from seethru._imgproc.filters import (
    apply_gaussian_blur,
    average_channels,
    compute_gradient,
    compute_vector_norm,
    multiply_by_weight,
    resize_image,
)
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._imgproc.patch_alignment import ImageAligner, PairAlignment
from seethru._imgproc.registration import MIN_REGISTRATION_SIDE
from seethru._imgproc.warping import PolynomialWarp
from seethru._separation.config import SeparationConfig

_logger = logging.getLogger(__name__)

PAGE_FLIPS: dict[str, slice | tuple[slice, slice]] = {
    "left to right": np.s_[:, ::-1],
    "top to bottom": np.s_[::-1],
    "already mirrored": np.s_[:],
}
"""The index expressions that may map the back's scan onto the front's, by the name that the report shows."""

_MAX_WORKING_PIXELS = 400_000

_PYRAMID_LEVEL_COUNT = 4
_TILE_SIZE = 160  # pixels per side of the tiles on which the PSFs are fitted
_MAX_TILES = 12
_PIXEL_PAIR_COUNT = 24_000

_ITERATION_COUNT = 3


def _downsample_scans(scans: Array) -> Array:
    """Return (2, H, W, C) `scans` as floats, halved until they have at most about `_MAX_WORKING_PIXELS` pixels."""
    height, width = scans.shape[1:3]
    while height * width > _MAX_WORKING_PIXELS and min(height, width) >= 2 * MIN_REGISTRATION_SIDE:
        height, width = height // 2, width // 2
    return np.stack([normalize_to_float(resize_image(scan, (height, width))) for scan in scans])


def _estimate_paper_level(scans: Array, config: SeparationConfig) -> Array:
    """Return the (2, C) intensity of unprinted paper in each scan."""
    return np.quantile(_subsample_scans(scans), config.paper_quantile, axis=(1, 2))


def is_recto_verso_pair(pixels: Array, config: SeparationConfig = SeparationConfig()) -> bool:
    """Return whether (2, H, W, C) `pixels` show paper, and match better when one image is mirrored."""
    medians = np.median(_subsample_scans(pixels), (1, 2, 3))
    if (medians < config.min_page_median * _estimate_paper_level(pixels, config).mean(1)).all():
        return False
    downsampled = _downsample_scans(pixels)
    first, second = (apply_gaussian_blur(scan, 1) - apply_gaussian_blur(scan, 3) for scan in to_float32(downsampled))
    if np.vdot(first, second) > config.max_unflipped_correlation * np.linalg.norm(first) * np.linalg.norm(second):
        return False
    aligner = ImageAligner(downsampled[0], None)
    scores = _score_page_flips(aligner, downsampled[1])
    unflipped_score = scores.pop("already mirrored")
    flip_name = max(scores, key=scores.__getitem__)
    is_flip_better = scores[flip_name] > config.flip_score_ratio * max(unflipped_score, 0)
    return is_flip_better and aligner.estimate_alignment(downsampled[1][PAGE_FLIPS[flip_name]], None).is_related


def _find_page_flip(scans: Array, downsampled: Array, config: SeparationConfig) -> tuple[str, PairAlignment]:
    """Return the key of `PAGE_FLIPS` that best maps the back onto the front, and the alignment after that flip."""
    coarse_aligner, aligner = map_threads(lambda front: ImageAligner(front, None), (downsampled[0], scans[0]))
    scores = _score_page_flips(coarse_aligner, downsampled[1])
    candidates = [
        flip_name
        for flip_name in PAGE_FLIPS
        if config.flip_score_ratio * abs(scores[flip_name]) >= max(scores.values())
    ]
    alignments = map_threads(
        lambda flip_name: aligner.estimate_alignment(scans[1][PAGE_FLIPS[flip_name]], None), candidates
    )
    return max(zip(candidates, alignments, strict=True), key=lambda candidate: candidate[1].z_score)


def _subsample_scans(scans: Array) -> Array:
    """Return a lattice of the pixels, which unlike a downsampled copy does not average print into the paper."""
    step = max(1, min(scans.shape[1:3]) // 128)
    return scans[:, ::step, ::step]


def _score_page_flips(front_aligner: ImageAligner, back: Array) -> dict[str, float]:
    """Return the coarse match score of each flip of `back`."""
    scores = map_threads(lambda flip: front_aligner.estimate_coarse_z_score(back[flip]), PAGE_FLIPS.values())
    return dict(zip(PAGE_FLIPS, scores, strict=True))


def _build_psf_basis() -> Array:
    """Return (n, levels, 3, 3): a blur on every level, impulses on the finest two, derivatives for oblique light."""
    impulse, binomial, derivative = np.array([[0, 4, 0], [1, 2, 1], [-2, 0, 2]]) / 4
    terms = [(pyramid_level, binomial, binomial) for pyramid_level in range(_PYRAMID_LEVEL_COUNT)]
    terms += [(0, impulse, impulse), (1, impulse, impulse), (1, binomial, derivative), (1, derivative, binomial)]
    return np.array(
        [
            np.multiply.outer(np.eye(_PYRAMID_LEVEL_COUNT)[pyramid_level], np.outer(kernel_y, kernel_x))
            for pyramid_level, kernel_y, kernel_x in terms
        ]
    )


_PSF_BASIS = _build_psf_basis()


def _fit_psfs(scan: Array, reflectance: Array, ink: Array, config: SeparationConfig) -> Array:
    """Fit the PSFs by iteratively reweighted least squares. All images are (H, W, C), with unprinted paper at 1.

    Args:
        scan: The scan of one side.
        reflectance: The current estimate of that side without show-through.
        ink: The fraction of light that the ink on the reverse absorbs, aligned with `scan`.
        config: Thresholds.

    Returns:
        (2, levels, 3, 3) kernels, for unprinted paper and for print.
    """
    tiles = _select_high_ink_tiles(ink)
    scan, reflectance, ink = (
        np.vstack([average_channels(image[tile]) for tile in tiles]) for image in (scan, reflectance, ink)
    )
    first_indices, second_indices = _sample_pixel_pairs(scan.shape, len(tiles), config)
    pyramid = _build_pyramid(ink)
    responses = (_apply_pyramid_psf(pyramid, kernels) for kernels in _PSF_BASIS)
    basis_differences = np.array(
        [response.take(first_indices) - response.take(second_indices) for response in responses]
    )
    # Both pixels of a pair use one reflectance. Otherwise the regressors would contain the side's own edges.
    pair_reflectance = (reflectance.take(first_indices) + reflectance.take(second_indices)) / 2
    regressors = np.vstack([basis_differences * pair_reflectance, basis_differences * (1 - pair_reflectance)])
    differences = scan.take(second_indices) - scan.take(first_indices)
    coefficients = np.zeros(len(regressors), regressors.dtype)
    for tolerance in np.geomspace(4, 1, 6, dtype=regressors.dtype) * config.max_show_through_gradient:
        weighted_regressors = regressors / (1 + ((differences - coefficients @ regressors) / tolerance) ** 2) ** 2
        normal_matrix = np.float64(weighted_regressors @ regressors.T)
        ridge = np.diag(np.repeat(config.psf_ridge_weights, len(_PSF_BASIS)) * np.trace(normal_matrix) + 1e-12)
        moments = weighted_regressors @ differences
        coefficients = np.linalg.solve(normal_matrix + ridge, moments).astype(regressors.dtype)
    return np.tensordot(coefficients.reshape(2, -1), _PSF_BASIS, 1)


def _predict_show_through(psfs: Array, scan: Array, reflectance: Array, ink: Array, config: SeparationConfig) -> Array:
    """Return the (H, W, C) intensity that show-through has subtracted from `scan`, for the `psfs` of `_fit_psfs`."""
    pyramid = _build_pyramid(ink)
    on_paper, on_print = (_apply_pyramid_psf(pyramid, kernels) for kernels in psfs)
    show_through = on_print + reflectance * (on_paper - on_print)
    show_through += _estimate_thickness_correction(scan, show_through, config)
    return show_through


def _measure_residual_show_through(side: Array, ink: Array, config: SeparationConfig) -> float:
    """Return the correlation of the gradients of `side` and `ink`, away from print. Paper grain adds to the norm."""
    side_gradient, ink_gradient = (
        compute_gradient(cv2.GaussianBlur(_downsample_to_gray(image), (3, 3), 0)) for image in (side, ink)
    )
    side_gradient *= (compute_vector_norm(side_gradient) < config.max_show_through_gradient)[..., None]
    grain_energy = side_gradient.size * config.grain_gradient**2
    side_energy = np.vdot(side_gradient, side_gradient) + grain_energy
    ink_energy = np.vdot(ink_gradient, ink_gradient)
    return float(abs(np.vdot(side_gradient, ink_gradient)) / np.sqrt(side_energy * ink_energy + 1e-30))


def _build_pyramid(image: Array) -> list[Array]:
    pyramid = [image]
    for _ in range(_PYRAMID_LEVEL_COUNT - 1):
        pyramid.append(cv2.pyrDown(pyramid[-1]))
    return pyramid


def _apply_pyramid_psf(pyramid: list[Array], kernels: Array) -> Array:
    """Return the sum of the pyramid's levels, each filtered with its kernel, at the size of the finest."""
    total = cv2.filter2D(pyramid[-1], -1, kernels[-1])
    for image, kernel in zip(pyramid[-2::-1], kernels[-2::-1], strict=True):
        total = cv2.pyrUp(total, dstsize=image.shape[1::-1])
        if kernel.any():
            total += cv2.filter2D(image, -1, kernel)
    return total.reshape(pyramid[0].shape)


def _estimate_thickness_correction(scan: Array, show_through: Array, config: SeparationConfig) -> Array:
    """Return a correction to the detail of `show_through`, for variations in the paper's thickness and contact."""
    gray_show_through = _downsample_to_gray(show_through)
    model_gradient = compute_gradient(gray_show_through)
    residual_gradient = compute_gradient(_downsample_to_gray(scan) + gray_show_through)
    residual_energy = cv2.blur(_compute_dot_product(residual_gradient, residual_gradient), (3, 3))
    weight = 1 / (1 + residual_energy / config.max_show_through_gradient**2) ** 2
    covariance, power = (
        apply_gaussian_blur(weight * _compute_dot_product(model_gradient, other), config.thickness_sigma_px / 2)
        for other in (residual_gradient, model_gradient)
    )
    gain = cv2.pyrUp((-covariance / (power + config.grain_gradient**2)).clip(-0.5, 1), dstsize=scan.shape[1::-1])
    return multiply_by_weight(show_through - apply_gaussian_blur(show_through, config.thickness_sigma_px), gain)


def _downsample_to_gray(image: Array) -> Array:
    return to_float32(cv2.pyrDown(average_channels(image) if image.shape[2] > 1 else image))


def _compute_dot_product(first: Array, second: Array) -> Array:
    return first[..., 0] * second[..., 0] + first[..., 1] * second[..., 1]


def _sample_pixel_pairs(shape: tuple[int, ...], tile_count: int, config: SeparationConfig) -> tuple[Array, Array]:
    """Return the flat indices of pairs of nearby pixels in `tile_count` vertically stacked tiles, each within one."""
    rng = np.random.default_rng(0)
    tile_shape = np.array([[shape[0] // tile_count], [shape[1]]])
    first = rng.integers(0, tile_shape, (2, _PIXEL_PAIR_COUNT))
    second = (first + rng.normal(0, config.pair_offset_std_px, first.shape)).round().astype(int).clip(0, tile_shape - 1)
    tile_starts = np.arange(_PIXEL_PAIR_COUNT) % tile_count * tile_shape.prod()
    return tile_starts + first[0] * shape[1] + first[1], tile_starts + second[0] * shape[1] + second[1]


def _select_high_ink_tiles(ink: Array) -> list[tuple[slice, slice]]:
    """Return the tiles with the most ink detail on the reverse, or one tile that covers a small page."""
    height, width = ink.shape[:2]
    if height * width <= _MAX_TILES * _TILE_SIZE**2 or min(height, width) < _TILE_SIZE:
        return [np.s_[:, :]]
    corners = [
        (y, x)
        for y in range(0, height - _TILE_SIZE + 1, _TILE_SIZE)
        for x in range(0, width - _TILE_SIZE + 1, _TILE_SIZE)
    ]
    tiles = [np.s_[y : y + _TILE_SIZE, x : x + _TILE_SIZE] for y, x in corners]
    return sorted(tiles, key=lambda tile: -np.abs(np.diff(ink[tile][::4, ::4], axis=0)).mean())[:_MAX_TILES]


@dataclass(frozen=True, eq=False)
class RestoredPage:
    """Both sides of a page without show-through.

    Attributes:
        sides: (2, H, W, C), each in the coordinates of its own scan.
        show_through: (2,) fraction of each side's intensity that solid ink on the reverse removed.
        flip_name: The key of `PAGE_FLIPS` that maps the back onto the front.
        motion_px: The RMS displacement that aligned the back after that flip, in pixels.
        residual_correlation: The correlation of the worse side's gradients with those of the ink on its reverse.
        thresholds: The values of `residual_correlation` above which the result is "fair" and "poor".
    """

    sides: Array
    show_through: Array
    flip_name: str
    motion_px: float
    residual_correlation: float
    thresholds: tuple[float, float]

    @property
    def grade(self) -> Grade:
        """The grade of `residual_correlation` under `thresholds`."""
        return assess_metric(self.residual_correlation, self.thresholds)


@dataclass(frozen=True, eq=False)
class _PageAlignment:
    """The geometry of the two sides: a flip, and then a warp from the front's coordinates to the back's."""

    flip_name: str
    warp: PolynomialWarp | None
    curve: ToneCurve

    def compute_reverse_ink(self, side_index: int, reverse: Array) -> Array:
        """Return the fraction of light that the ink of the (h, w, C) `reverse` absorbs, aligned with side 0 or 1."""
        flip = PAGE_FLIPS[self.flip_name]
        ink = np.empty_like(reverse)
        source = reverse if side_index else reverse[flip]

        def decode_band(start: int, stop: int) -> None:
            np.subtract(1, self.curve.to_linear(source[start:stop]), out=ink[start:stop])

        map_row_bands(decode_band, len(ink))
        warped = ink if self.warp is None else _warp_scan(ink, self.warp.invert() if side_index else self.warp)
        return np.ascontiguousarray(warped[flip]) if side_index else warped


def remove_show_through(
    stack: ImageStack,
    tone: Tone,
    progress: ProgressCallback,
    config: SeparationConfig = SeparationConfig(),
) -> RestoredPage:
    """Remove the show-through from both sides of a page.

    Args:
        stack: The scans of the front and the back.
        tone: The scans' tone curve.
        progress: Receives the stage and the completed fraction.
        config: Thresholds.

    Raises:
        InputError: The scans are not the two sides of one sheet.
    """
    (front_name, back_name), advice = stack.names, "give the two sides of one sheet, scanned at one scale"
    unrelated_error = InputError(f"nothing of {back_name} shows through {front_name}; {advice}")
    scans = normalize_to_float(stack.pixels)
    if stack.valid_mask is not None:
        scans = np.stack([inpaint_push_pull(scan, mask) for scan, mask in zip(scans, stack.valid_mask, strict=True)])
    downsampled = _downsample_scans(scans)
    with log_stage(_logger, "align page sides") as values:
        flip_name, match = _find_page_flip(scans, downsampled, config)
        values.update(flip=flip_name, z_score=match.z_score)
    if not match.is_related:
        raise unrelated_error
    min_value, max_value = scans.min(), scans.max()
    paper_levels = np.maximum(_estimate_paper_level(scans, config), (max_value - min_value) / 255)[:, None, None]
    alignment = _PageAlignment(flip_name, match.warp, ToneCurve(tone))
    downsampled = to_float32(downsampled / paper_levels)
    if flip_name == "already mirrored":
        back_ink = alignment.compute_reverse_ink(0, downsampled[1])
        correlation = -np.corrcoef(downsampled[0].ravel(), back_ink.ravel())[0, 1]
        if correlation > config.same_side_correlation:
            raise InputError(f"{front_name} and {back_name} show the same side; {advice}")

    with log_stage(_logger, "remove show-through") as values:
        estimates = [np.zeros_like(scan) for scan in downsampled]
        for iteration in range(1, _ITERATION_COUNT + 1):
            progress("Cleaning the two sides", iteration / (_ITERATION_COUNT + 1))
            estimates, inks, fractions = _update_show_through(
                alignment,
                downsampled if iteration < _ITERATION_COUNT else to_float32(scans / paper_levels),
                estimates,
                config,
            )
        if max(fractions) < config.min_show_through:
            raise unrelated_error

        def restore_side(side_index: int) -> float:
            """Restore one of `scans` in place, and return its residual correlation."""
            scan = scans[side_index]
            scan += paper_levels[side_index] * estimates[side_index]
            np.clip(scan, min_value, max_value, out=scan)
            return _measure_residual_show_through(scan / paper_levels[side_index], inks[side_index], config)

        residual_correlation = max(map_threads(restore_side, (0, 1)))
        values.update(front=fractions[0], back=fractions[1], residual_correlation=residual_correlation)
    return RestoredPage(
        sides=scans,
        show_through=np.array(fractions),
        flip_name=flip_name,
        motion_px=0.0 if match.warp is None else match.warp.compute_rms_displacement(),
        residual_correlation=residual_correlation,
        thresholds=config.show_through_thresholds,
    )


def _update_show_through(
    alignment: _PageAlignment, scans: Array, previous: list[Array], config: SeparationConfig
) -> tuple[list[Array], list[Array], list[float]]:
    """Return each side's show-through, reverse ink and show-through fraction, from `previous` estimates of any size."""
    reflectances = map_threads(
        lambda side_index: (scans[side_index] + resize_image(previous[side_index], scans[side_index].shape)).clip(0),
        (0, 1),
    )

    def fit_side(side_index: int) -> tuple[Array, Array, float]:
        ink = alignment.compute_reverse_ink(side_index, reflectances[1 - side_index])
        reflectance = np.minimum(reflectances[side_index], 1)
        psfs = _fit_psfs(scans[side_index], reflectance, ink, config)
        return _predict_show_through(psfs, scans[side_index], reflectance, ink, config), ink, float(psfs[0].sum())

    estimates, inks, fractions = zip(*map_threads(fit_side, (0, 1)), strict=True)
    return list(estimates), list(inks), list(fractions)


def _warp_scan(image: Array, warp: PolynomialWarp) -> Array:
    """Apply a `warp` that was estimated at any size to an (h, w, C) `image`, with reflection at the border."""
    height, width = image.shape[:2]
    warp = replace(warp, coefficients=warp.coefficients * (width / warp.shape[1]), shape=(height, width))
    warped = np.empty_like(image)

    def warp_band(start: int, stop: int) -> None:
        x, y = map(to_float32, warp.compute_sampling_maps(range(start, stop), range(width)))
        cv2.remap(image, x, y, cv2.INTER_CUBIC, warped[start:stop], cv2.BORDER_REFLECT)

    map_row_bands(warp_band, height)
    return warped
