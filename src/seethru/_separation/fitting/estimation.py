"""Estimation of the linear model that separates a sample of images.

1. `patch_statistics` measures local covariances and noise under each candidate tone curve.
2. `joint_diagonalization` counts the layers, and finds the unmixing that decorrelates them in every group.
3. `variation` lets the mixing vary between channels and across the image.
4. The tone curve with the lowest layer correlation is selected, and `assembly` builds the model.

With `method="cyclic"`, the solver in `cyclic` replaces the full joint diagonalization and step 3.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.images import Encoding, Tone
from seethru._core.layer_model import FitMetrics, LayerModel
from seethru._core.stage_logging import log_stage
from seethru._core.threads import map_threads
from seethru._core.tone_curve import ToneCurve
from seethru._separation.config import MAX_LAYERS, FitOptions, SeparationConfig
from seethru._separation.fitting.assembly import (
    FitCandidate,
    build_layer_model,
    compute_weighted_unmixing,
    infer_scene_index,
)
from seethru._separation.fitting.cyclic import (
    DEFAULT_WINDOW_SIZE,
    compute_window_covariances,
    sample_windows,
    solve_cyclic_unmixing,
)
from seethru._separation.fitting.joint_diagonalization import (
    UnmixingSolution,
    compute_principal_components,
    count_layers_including_smooth,
    drop_spurious_layers,
    solve_joint_diagonalization,
)
from seethru._separation.fitting.patch_statistics import PatchStatistics, compute_patch_statistics
from seethru._separation.fitting.quantization import SignalLevels, estimate_signal_levels
from seethru._separation.fitting.sampling import (
    PatchSample,
    make_single_layer_error,
    reject_blank_or_duplicate_images,
    validate_scene_number,
)
from seethru._separation.fitting.variation import (
    fit_mixing_variation,
    make_constant_scene_solution,
    make_zero_variation,
)

_logger = logging.getLogger(__name__)

_TRIAL_PATCH_COUNTS = {"auto": 288, "cyclic": 128}  # counting each channel: enough to compare tone curves
_MAX_IMAGES = 64  # covariances grow quadratically, so more images would leave memory for too few patches
_MAX_COVARIANCE_VALUES = 2304 * 12**2  # patches times images squared


@dataclass(frozen=True, eq=False)
class LinearFit:
    """A fitted model and its metrics."""

    model: LayerModel
    metrics: FitMetrics


def fit_linear_model(
    sample: PatchSample,
    names: Sequence[str],
    options: FitOptions,
    *,
    encoding: Encoding | None = None,
    is_resampled: bool = False,
    full_images: tuple[Array, Array | None] | None = None,
    config: SeparationConfig = SeparationConfig(),
) -> LinearFit:
    """Fit the mixing of aligned images.

    Args:
        sample: Patches of two or more images.
        names: The name of each image, for messages.
        options: The user's options.
        encoding: The bit depth and tone curve that the files declare.
        is_resampled: Whether alignment has interpolated some of the images.
        full_images: The (images, H, W, C) pixels and their validity mask, which the cyclic method prefers to `sample`.
        config: Thresholds.

    Returns:
        The model and its metrics.

    Raises:
        InputError: The images cannot be separated.
    """
    method = "cyclic" if options.method == "cyclic" else "auto"
    reject_blank_or_duplicate_images(sample, names)
    _validate_image_count(len(names), options.layers)
    encoding = encoding or Encoding()
    levels = estimate_signal_levels(sample, encoding, is_resampled, config=config)
    explicit_tone = encoding.tone if options.tone == "auto" else options.tone
    tones: list[Tone] = [explicit_tone] if explicit_tone else ["linear", "srgb"]
    sample = sample.subsample_patches(_MAX_COVARIANCE_VALUES / len(names) ** 2).pack_valid_pixels()

    with log_stage(_logger, "count layers") as values:
        trial_sample = sample.subsample_patches(_TRIAL_PATCH_COUNTS[method])
        trials, detected_count = _evaluate_tone_curves(trial_sample, levels, tones, options.layers, config)
        if method == "auto" and detected_count < 2:
            raise make_single_layer_error(names)
        if options.layers is None:
            trials = [(statistics, drop_spurious_layers(statistics, solution)) for statistics, solution in trials]
        values.update(layers_above_noise=detected_count, candidate_tones=[trial[0].curve.tone for trial in trials])

    with log_stage(_logger, "fit linear model") as values:
        is_untagged_high_depth = levels.quantization_step != 1 / 255 and encoding.profile is None

        def get_penalty(statistics: PatchStatistics) -> float:
            return _get_selection_penalty(statistics, is_untagged_high_depth, config)

        if method == "cyclic":
            statistics, solution = min(
                trials, key=lambda trial: get_penalty(trial[0]) * trial[1].crosstalk.compute_mean_correlation()
            )
            best = _fit_cyclic(statistics, len(solution.unmixing), _extract_valid_windows(sample, full_images))
        else:
            candidates = map_threads(lambda trial: _fit_joint_diagonalization(sample, levels, *trial), trials)
            best = min(candidates, key=lambda fit: get_penalty(fit.statistics) * fit.compute_layer_correlation())
        layer_count = len(best.solution.unmixing)
        validate_scene_number(layer_count, options.scene)
        model, metrics = build_layer_model(best, levels, options.scene)
        if options.layers or detected_count < 2:
            components, detailed_count = compute_principal_components(best.statistics)
            detected_count = count_layers_including_smooth(best.statistics, components, detailed_count)
            metrics = replace(metrics, faint_layers=max(layer_count - detected_count, 0))
        values.update(method=method, layers=layer_count, tone=model.tone, has_drift=model.has_drift)
        values.update(layer_correlation=metrics.shared, unexplained=metrics.unexplained, iterations=metrics.iterations)
    return LinearFit(model, metrics)


def _validate_image_count(image_count: int, layer_count: int | None) -> None:
    """Raise InputError if there are too many images, or too few for `layer_count`."""
    if image_count > _MAX_IMAGES:
        raise InputError(f"{image_count} photos exceed the limit of {_MAX_IMAGES} for a separation; use fewer")
    if layer_count is not None and layer_count > image_count:
        raise InputError(f"{layer_count} layers need at least {layer_count} photos, and there are {image_count}")


def _evaluate_tone_curves(
    sample: PatchSample, levels: SignalLevels, tones: list[Tone], requested_count: int | None, config: SeparationConfig
) -> tuple[list[tuple[PatchStatistics, UnmixingSolution]], int]:
    """Return coarse solutions for the tone curves that merit a full fit, and the number of layers above the noise.

    A wrong curve turns a change of exposure into a second layer, so the lowest count over the curves is returned.
    """
    statistics_per_tone = map_threads(
        lambda tone: compute_patch_statistics(sample, levels, ToneCurve(tone, levels.white_level), config), tones
    )
    decompositions = [(statistics, *compute_principal_components(statistics)) for statistics in statistics_per_tone]
    detected_count = min(count_layers_including_smooth(*entry) for entry in decompositions)
    trials = []
    for statistics, components, detailed_count in decompositions:
        layer_count = requested_count or min(max(detailed_count, detected_count, 2), MAX_LAYERS)
        trials.append(
            (statistics, solve_joint_diagonalization(statistics, components[:layer_count], config.coarse_tolerance))
        )
    # A wrong curve can distort the noise beyond the noise model, which is then mistaken for uncorrelated detail.
    min_signal_groups = min(solution.crosstalk.count_signal_groups() for _, solution in trials)
    max_signal_groups = config.max_signal_group_ratio * max(min_signal_groups, 1)
    trials = [entry for entry in trials if entry[1].crosstalk.count_signal_groups() <= max_signal_groups]
    min_correlation = min(solution.crosstalk.compute_mean_correlation() for _, solution in trials)
    max_correlation = config.max_trial_correlation_ratio * min_correlation
    trials = [entry for entry in trials if entry[1].crosstalk.compute_mean_correlation() <= max_correlation]
    return trials, detected_count


def _get_selection_penalty(
    statistics: PatchStatistics, is_untagged_high_depth: bool, config: SeparationConfig
) -> float:
    """Return the factor on the layer correlation that penalizes the tone curve that is less likely a priori."""
    if statistics.curve.tone == "srgb":
        return config.high_depth_srgb_penalty if is_untagged_high_depth else 1.0
    return 1.0 if is_untagged_high_depth else config.low_depth_linear_penalty


def _fit_joint_diagonalization(
    sample: PatchSample, levels: SignalLevels, trial_statistics: PatchStatistics, coarse_solution: UnmixingSolution
) -> FitCandidate:
    """Refine a trial's solution on the full sample, and fit its tint and drift."""
    config = trial_statistics.config
    statistics = compute_patch_statistics(sample, levels, trial_statistics.curve, config)
    scene_index = infer_scene_index(statistics, coarse_solution)
    initial_unmixing = compute_weighted_unmixing(statistics, coarse_solution, scene_index)
    solution = solve_joint_diagonalization(
        statistics, initial_unmixing, config.fine_tolerance, coarse_solution.noise_factor
    )
    candidate = FitCandidate(statistics, solution, fit_mixing_variation(statistics, solution, scene_index))
    if not candidate.variation.has_drift:
        return candidate
    # Encoded 8-bit values add only in mixtures that software made, and those seldom drift.
    correlation = candidate.variation.crosstalk.compute_mean_correlation()
    is_drift_weak = correlation > config.encoded_drift_correlation_ratio * solution.crosstalk.compute_mean_correlation()
    if is_drift_weak and statistics.curve.tone == "linear" and levels.quantization_step == 1 / 255:
        without_drift = replace(statistics, config=replace(config, drift_prior_stds=()))
        return replace(candidate, variation=fit_mixing_variation(without_drift, solution, scene_index))

    restart_solution, scene_index = make_constant_scene_solution(statistics, solution, candidate.variation)
    restart_variation = fit_mixing_variation(statistics, restart_solution, scene_index)
    # Both candidates are compared with the crosstalk of the best solution without drift.
    restart = FitCandidate(statistics, replace(restart_solution, crosstalk=solution.crosstalk), restart_variation)
    max_correlation = config.restart_correlation_ratio * candidate.compute_layer_correlation()
    return restart if restart.compute_layer_correlation() < max_correlation else candidate


def _extract_valid_windows(sample: PatchSample, full_images: tuple[Array, Array | None] | None) -> Array:
    """Return the (images, size, size, windows) encoded windows, from all channels, that have no missing pixel."""
    valid_mask: Array | None
    if full_images is None:
        values = sample.values.swapaxes(0, 1)
        valid_mask = sample.valid_mask.swapaxes(0, 1)[:, :, None]
    else:
        values = np.moveaxis(full_images[0], -1, 1)
        valid_mask = None if full_images[1] is None else full_images[1][:, None]
    windows = sample_windows(values, DEFAULT_WINDOW_SIZE)
    if valid_mask is not None:
        window_masks = sample_windows(np.broadcast_to(valid_mask, values.shape), DEFAULT_WINDOW_SIZE)
        windows = windows[..., window_masks.all((0, 1, 2))]
    if not windows.size:
        raise InputError("every window has a missing pixel, and the cyclic method needs complete ones", method="auto")
    return windows


def _fit_cyclic(statistics: PatchStatistics, layer_count: int, windows: Array) -> FitCandidate:
    """Fit `layer_count` layers to `windows` with the cyclic method."""
    linear = statistics.curve.to_linear(windows.reshape(1, -1, 1)).reshape(windows.shape).astype(np.float64)
    # The cyclic method needs as many images as layers, so more are reduced to their principal components.
    projection = np.eye(layer_count)
    if layer_count < len(linear):
        projection = compute_principal_components(statistics)[0][:layer_count]
        linear = np.tensordot(projection, linear, 1)
    result = solve_cyclic_unmixing(compute_window_covariances(linear))
    unmixing = result.unmixing @ projection
    solution = UnmixingSolution(
        unmixing, statistics.compute_crosstalk(unmixing), 1.0, len(result.history), result.converged
    )
    return FitCandidate(statistics, solution, make_zero_variation(solution), result.history)
