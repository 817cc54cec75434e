"""Separation of a polarization sensor's raw frame, whose four polarizer angles are known.

At an angle a the radiance is T (1 - t c) + R (1 + r c), where c = cos 2 (a - phi). The reflection R is polarized along
phi to the degree r, and the glass polarizes the scene T perpendicularly to the small degree t. The Stokes images give
phi and the polarized radiance p. Natural images have sparse gradients, so around each node of a grid r minimizes

    sum over pixels of  log |grad (mean - p / r)|^2

and t is estimated from the reflection in the same way.

References:
    Schechner, Shamir and Kiryati, "Polarization and statistical analysis of scenes containing a semireflector", 2000.
"""

import logging
from dataclasses import replace
from numbers import Real

import cv2
import numpy as np

from seethru._core.arrays import Array, drop_singleton_channel, get_full_scale, get_result_dtype
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.errors import InputError
from seethru._core.images import Encoding, ImageStack
from seethru._core.layer_model import LayerModel
from seethru._core.stage_logging import log_stage
from seethru._core.tone_curve import ToneCurve
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._separation.config import SeparationConfig
from seethru._separation.demosaicing import (
    DIFFERENCE_NOISE_GAIN,
    FILTER_SPAN,
    MosaicPattern,
    combine_angles,
    compute_noise_spectrum,
    demosaic_colors,
    dilate_mask_per_angle,
)
from seethru._separation.denoising.wiener import denoise_layers
from seethru._separation.fitting.estimation import LinearFit
from seethru._separation.fitting.metrics import compute_fit_metrics, sample_grid_at_patches
from seethru._separation.fitting.patch_statistics import PatchStatistics, compute_patch_statistics
from seethru._separation.fitting.quantization import estimate_signal_levels
from seethru._separation.fitting.sampling import has_saturation_peak, sample_patches, validate_scene_number
from seethru._separation.stokes import POLARIZER_DEGREES, PolarizationImages, measure_polarization

_logger = logging.getLogger(__name__)

_MAX_WORKING_SIDE = 600  # pixels
_GRID_NODE_COUNT = 7  # per side
_COST_STRIDE = 3  # pixels between samples of the edge cost
# The candidates for 1 / r, which is 1 at Brewster's angle, and for t.
_INVERSE_DOLP_CANDIDATES = np.geomspace(1, 8, 50)
_SCENE_DOLP_CANDIDATES = np.linspace(0, 0.3, 31)

_MIN_MOSAIC_SIDE = 64  # pixels


def _fit_polarization_model(
    angle_images: Array,
    valid_mask: Array | None,
    degrees: tuple[int, ...],
    name: str,
    *,
    swap_layers: bool,
    config: SeparationConfig,
) -> LinearFit:
    """Fit a scene and one reflection to (4, H, W, C) radiance. With `swap_layers` the reflection comes first."""
    scale = min(_MAX_WORKING_SIDE / max(angle_images.shape[1:3]), 1 / 2)
    downsampled = np.array(
        [cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) for image in angle_images]
    )
    downsampled = downsampled.reshape(*downsampled.shape[:3], -1).astype(np.float32)
    doubled_angles = np.radians(2 * np.array(degrees))
    axes = np.stack([np.cos(doubled_angles), np.sin(doubled_angles)])
    gray = downsampled.mean(-1)
    # Demosaicing blurs the angles' differences but not their mean. Edges are comparable only with equal blur.
    mean = cv2.GaussianBlur(gray.mean(0), (3, 3), scale)
    stokes = np.tensordot(axes / 2, gray, 1)
    polarized_magnitude = np.hypot(*(cv2.blur(component, (9, 9)) for component in stokes))
    polarized_level = np.quantile(polarized_magnitude, config.polarized_quantile)
    if polarized_level <= config.min_polarized_fraction * mean.mean():
        raise InputError(
            f"{name} holds no polarized light; give a polarization sensor's raw frame, "
            "taken at an oblique angle to the glass"
        )
    unsaturated_mask = (downsampled < config.saturation_tolerance_ratio * angle_images.max()).all((0, 3))
    direction = _estimate_polarization_direction(mean, stokes, unsaturated_mask, config)
    polarized = (stokes * _interpolate_grid(direction, mean.shape)).sum(0).astype(np.float32)
    inverse_dolp = _estimate_inverse_dolp(mean, polarized, unsaturated_mask, config)
    scene = mean - _interpolate_grid(inverse_dolp[None], mean.shape)[0] * polarized
    scene_costs = _compute_edge_costs(polarized, scene, _SCENE_DOLP_CANDIDATES, unsaturated_mask, config).sum((1, 2))
    scene_dolp = _SCENE_DOLP_CANDIDATES[scene_costs.argmin()]

    cosines = np.einsum("ayx,ap->yxp", direction, axes)
    mixing = np.stack([1 - scene_dolp * cosines, 1 + cosines / inverse_dolp[..., None]], -1)
    mixing = (mixing / mixing.mean((0, 1)).max(0))[..., :: -1 if swap_layers else 1]
    mixing = np.repeat(mixing[:, :, None], angle_images.shape[3], 2)
    # Pixels FILTER_SPAN apart have uncorrelated noise, and the minimum-variance combination is a difference.
    noise = _compute_angle_statistics(angle_images[:, ::FILTER_SPAN, ::FILTER_SPAN], config).noise
    model = LayerModel(
        mixing=mixing,
        unmixing=np.linalg.pinv(mixing),
        black=np.zeros((angle_images.shape[3], 2)),
        tone="linear",
        white=1.0,
        ceiling=np.full(4, np.inf),
        noise=np.full(4, np.sqrt(noise.variance.mean()) / DIFFERENCE_NOISE_GAIN),
        growth=noise.coefficients,
        compression=None,
        bounded=True,
    )
    statistics = _compute_angle_statistics(downsampled, config)
    crosstalk = statistics.compute_crosstalk(sample_grid_at_patches(statistics.centers, model.unmixing))
    metrics = compute_fit_metrics(statistics, model, crosstalk)
    complete_fraction = 1.0 if valid_mask is None else float(valid_mask.all(0).mean())
    invalid_fraction = 1 - min(float(unsaturated_mask.mean()), complete_fraction)
    # Demosaicing halves the noise of the differences, which are what unmixing amplifies.
    return LinearFit(model, replace(metrics, layer_noise=metrics.layer_noise / 2, clipped=invalid_fraction))


def _compute_angle_statistics(angle_images: Array, config: SeparationConfig) -> PatchStatistics:
    """Return the patch statistics of (4, H, W, C) radiance."""
    sample = sample_patches(angle_images, config=config)
    return compute_patch_statistics(
        sample, estimate_signal_levels(sample, Encoding(), config=config), ToneCurve("linear"), config
    )


def _pool_to_grid(maps: Array, config: SeparationConfig) -> Array:
    """Return (n, nodes, nodes) local means of (n, h, w) `maps`, plus a weighted mean over the whole image."""
    kernel_y, kernel_x = (
        np.exp(-(np.subtract.outer(np.arange(_GRID_NODE_COUNT), np.linspace(0, _GRID_NODE_COUNT - 1, n)) ** 2))
        for n in maps.shape[1:]
    )
    local_means = kernel_y / kernel_y.sum(1, keepdims=True) @ maps @ (kernel_x / kernel_x.sum(1, keepdims=True)).T
    return local_means + config.global_pooling_weight * maps.mean((1, 2), keepdims=True)


def _interpolate_grid(nodes: Array, shape: tuple[int, ...]) -> Array:
    """Interpolate (n, nodes, nodes) values bilinearly to (n, *shape)."""
    weights_y, weights_x = (
        1 - np.abs(np.subtract.outer(np.linspace(0, _GRID_NODE_COUNT - 1, n), np.arange(_GRID_NODE_COUNT)))
        for n in shape
    )
    return weights_y.clip(0) @ nodes @ weights_x.clip(0).T


def _estimate_polarization_direction(
    mean: Array, stokes: Array, unsaturated_mask: Array, config: SeparationConfig
) -> Array:
    """Return (2, nodes, nodes) unit vectors, in the Stokes plane, along the reflection's polarization."""
    smooth_stokes = np.array([cv2.blur(component, (3, 3)) for component in stokes])
    normalized_stokes = smooth_stokes / (cv2.blur(mean, (3, 3)) + mean.mean())
    # The scene is polarized perpendicularly, so only the axis is estimated: squaring maps opposites together.
    squared_stokes = (normalized_stokes[0] + 1j * normalized_stokes[1]) ** 2
    votes = squared_stokes * np.hypot(*normalized_stokes) * (unsaturated_mask + 1e-9)
    global_axis = np.sqrt(votes.mean())
    local_axes = np.sqrt(_pool_to_grid(votes[None], config)[0] / global_axis**2) * global_axis
    # The reflection's direction is the end of the axis with the highest degree of polarization at any pixel.
    projection = normalized_stokes[0] * global_axis.real + normalized_stokes[1] * global_axis.imag
    sign = 1 if projection.max() >= -projection.min() else -1
    return np.stack([local_axes.real, local_axes.imag]) / np.abs(local_axes) * sign


def _estimate_inverse_dolp(mean: Array, polarized: Array, unsaturated_mask: Array, config: SeparationConfig) -> Array:
    """Return the (nodes, nodes) ratio of the reflection to its polarized component, which is 1 / r."""
    costs = _compute_edge_costs(mean, polarized, -_INVERSE_DOLP_CANDIDATES, unsaturated_mask, config)
    # Radiance is non-negative, which excludes large candidates even where there are no edges.
    local_mean, local_polarized = (
        cv2.blur(image, (5, 5))[::_COST_STRIDE, ::_COST_STRIDE] for image in (mean, polarized)
    )
    is_scene_negative = _INVERSE_DOLP_CANDIDATES[:, None, None] * local_polarized > local_mean
    costs += is_scene_negative * unsaturated_mask[::_COST_STRIDE, ::_COST_STRIDE]
    return cv2.GaussianBlur(_INVERSE_DOLP_CANDIDATES[_pool_to_grid(costs, config).argmin(0)], (3, 3), 0)


def _compute_edge_costs(
    base: Array, other: Array, factors: Array, unsaturated_mask: Array, config: SeparationConfig
) -> Array:
    """Return the (factors, h / stride, w / stride) log of the local gradient energy of `base + factor * other`."""
    base_gradient, other_gradient = (
        np.dstack(np.gradient(cv2.GaussianBlur(image.astype(np.float32), (0, 0), config.edge_sigma_px)))
        for image in (base, other)
    )
    pairs = ((base_gradient, base_gradient), (base_gradient, other_gradient), (other_gradient, other_gradient))
    aa, ab, bb = (cv2.blur((a * b).sum(-1), (5, 5))[::_COST_STRIDE, ::_COST_STRIDE] for a, b in pairs)
    valid_weight = cv2.erode(unsaturated_mask.view(np.uint8), np.ones((9, 9), np.uint8))[::_COST_STRIDE, ::_COST_STRIDE]
    factors = factors[:, None, None].astype(np.float32)
    energy = np.maximum(aa + 2 * factors * ab + factors**2 * bb, 1e-5 * aa)  # float32 cannot resolve less
    return np.log(energy + 1e-30) * valid_weight


def resolve_pattern(stack: ImageStack, pattern: str | None, config: SeparationConfig = SeparationConfig()) -> str:
    """Return the full text of `pattern`, with what it omits detected in the one raw frame of `stack`."""
    return str(MosaicPattern.from_frame(_get_raw_frame(stack), pattern, config))


def assess_pattern(pattern: str, requested_pattern: str | None) -> tuple[Diagnostic, ...]:
    """Return what had to be assumed to resolve `requested_pattern` to `pattern`."""
    ambiguity = Diagnostic(DiagnosticCode.COLOR_PATTERN_AMBIGUOUS, suggested_option=("pattern", ...))
    return (ambiguity,) if "+" in pattern and not requested_pattern else ()


def measure_raw_frame(stack: ImageStack, pattern: str, black_level: float | None) -> PolarizationImages:
    """Return the polarization of one raw frame. The arguments are those of `extract_angle_images`."""
    planes, degrees = _extract_color_planes(stack, pattern), MosaicPattern.from_text(pattern).degrees
    return measure_polarization(planes, degrees, _normalize_black_level(stack, black_level))


def extract_angle_images(
    stack: ImageStack,
    pattern: str,
    black_level: float | None = None,
    config: SeparationConfig = SeparationConfig(),
) -> tuple[ImageStack, dict[str, Array]]:
    """Demosaic a raw frame into one image per polarizer angle.

    Args:
        stack: One raw frame.
        pattern: The result of `resolve_pattern`.
        black_level: The raw value of zero radiance. None means 0.
        config: Thresholds.

    Returns:
        The four images as radiance above black, and the maps of the degree and angle of polarization by name.
        Both maps range from 0 to 1, which for the angle is 180 degrees.
    """
    degrees = MosaicPattern.from_text(pattern).degrees
    frame = _get_raw_frame(stack)
    sorted_images, _, dolp, aolp_degrees = measure_raw_frame(stack, pattern, black_level)
    angle_indices = [POLARIZER_DEGREES.index(angle) for angle in degrees]
    angle_images = sorted_images[angle_indices].astype(get_result_dtype(frame.dtype), copy=False)
    saturation_level = float(frame.max()) / get_full_scale(frame.dtype) - _normalize_black_level(stack, black_level)
    if saturation_level <= 0:
        raise InputError(f"{stack.names[0]} has nothing above the black level of {black_level or 0}")
    np.clip(angle_images, 0, saturation_level, out=angle_images)
    if has_saturation_peak(frame, config):
        angle_images[dilate_mask_per_angle(frame == frame.max())] = saturation_level
    valid_mask = None if stack.valid_mask is None else ~dilate_mask_per_angle(~stack.valid_mask[0])
    names = tuple(f"{stack.names[0]} at {angle} degrees" for angle in degrees)
    dolp, aolp = map(drop_singleton_channel, (dolp, aolp_degrees / 180))
    angle_stack = ImageStack(angle_images, names, replace(stack.encoding, tone="linear"), valid_mask)
    return angle_stack, {"degree-of-polarization": dolp, "angle-of-polarization": aolp}


def fit_mosaic(
    angle_stack: ImageStack,
    pattern: str,
    scene: int | None,
    config: SeparationConfig = SeparationConfig(),
) -> LinearFit:
    """Fit a scene and one reflection, using the known polarizer angles.

    Args:
        angle_stack: The four images from `extract_angle_images`.
        pattern: The result of `resolve_pattern`.
        scene: 2 to put the reflection first; otherwise 1 or None.
        config: Thresholds.

    Raises:
        InputError: The frame has no measurable polarization.
    """
    validate_scene_number(2, scene)
    name = angle_stack.names[0].rpartition(" at ")[0]
    with log_stage(_logger, "fit polarization model") as values:
        degrees = MosaicPattern.from_text(pattern).degrees
        fit = _fit_polarization_model(
            angle_stack.pixels, angle_stack.valid_mask, degrees, name, swap_layers=scene == 2, config=config
        )
        values.update(pattern=pattern, layer_correlation=fit.metrics.shared, unexplained=fit.metrics.unexplained)
    return fit


def unmix_mosaic(
    model: LayerModel,
    stack: ImageStack,
    *,
    denoise: bool,
    pattern: str,
    black_level: float | None = None,
    config: SeparationConfig = SeparationConfig(),
) -> Array:
    """Separate a raw frame directly, without computing the four angle images.

    Args:
        model: A model that was fitted to a frame of this sensor.
        stack: One raw frame.
        denoise: Whether to remove the noise that unmixing amplifies.
        pattern: The result of `resolve_pattern`.
        black_level: The raw value of zero radiance. None means 0.
        config: Thresholds.

    Returns:
        (K, H, W, C) radiance.
    """
    planes = _extract_color_planes(stack, pattern)
    if planes.shape[2] != model.unmixing.shape[2]:
        raise InputError(f"{stack.names[0]} and the mixing are not both mono or both colour; fit again")
    min_value = 0 if model.bounded else -np.inf
    layers = combine_angles(
        planes,
        model.unmixing,
        _normalize_black_level(stack, black_level),
        -model.black,
        -np.inf if denoise else min_value,
    )
    if denoise:
        spectrum = np.mean(model.noise**2) * compute_noise_spectrum(model.unmixing.mean((0, 1, 2)))
        denoise_layers(
            layers,
            np.zeros(spectrum.shape[2:]),
            noise_coefficients=model.layer_noise_coefficients,
            compression=spectrum[None],
            white_level=model.white,
            config=config,
        )
        np.maximum(layers, min_value, out=layers)
    return layers


def _normalize_black_level(stack: ImageStack, black_level: float | None) -> float:
    """Validate `black_level`, and return it as a fraction of full scale."""
    raw_level = 0 if black_level is None else black_level
    if isinstance(raw_level, bool) or not isinstance(raw_level, Real) or not 0 <= raw_level < np.inf:
        raise InputError(f"black_level must be a raw pixel value of at least 0, not {black_level!r}")
    return float(raw_level) / get_full_scale(stack.pixels.dtype)


def _extract_color_planes(stack: ImageStack, pattern: str) -> Array:
    """Return an (H, W, C) mosaic of angles per color. Missing pixels are inpainted from those under equal filters."""
    frame = _get_raw_frame(stack)
    mosaic_pattern = MosaicPattern.from_text(pattern)
    if stack.valid_mask is not None:
        frame = frame.copy()
        for lattice in (np.s_[y::4, x::4] for y in range(4) for x in range(4)):
            plane = frame[lattice][..., None].astype(np.float32)
            frame[lattice] = inpaint_push_pull(plane, stack.valid_mask[0][lattice])[..., 0]
    if mosaic_pattern.bayer_order:
        return demosaic_colors(frame, mosaic_pattern.bayer_order, mosaic_pattern.offset)
    return frame[..., None]


def _get_raw_frame(stack: ImageStack) -> Array:
    """Return the (H, W) frame of `stack`, or raise InputError if it cannot be a raw mosaic."""
    frame_count, height, width, channel_count = stack.pixels.shape
    if frame_count != 1:
        raise InputError(f"a mosaic capture is one raw frame, not {frame_count} photos; separate each frame by itself")
    if min(height, width) < _MIN_MOSAIC_SIDE:
        raise InputError(
            f"{stack.names[0]} is too small for a mosaic: {width} x {height} pixels; "
            f"each side needs at least {_MIN_MOSAIC_SIDE}"
        )
    if channel_count == 3 and np.ptp(stack.pixels[0, ::7, ::7], axis=-1).any():
        raise InputError(f"{stack.names[0]} is in colour, so it is not a raw mosaic; give the sensor's raw, grey frame")
    return stack.pixels[0, ..., 0]
