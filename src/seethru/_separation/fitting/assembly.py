"""Conversion of a solver's solution into a `LayerModel`.

A solution leaves each layer's sign, scale, order and black level undetermined. This module resolves them, and applies
the physical constraint that mixing weights and layers are non-negative.
"""

from dataclasses import dataclass, replace

import numpy as np

from seethru._core.arrays import Array
from seethru._core.layer_model import FitMetrics, LayerModel
from seethru._separation.config import SeparationConfig
from seethru._separation.fitting.covariance import FINEST_GROUPS
from seethru._separation.fitting.joint_diagonalization import UnmixingSolution, compute_mixing_matrix
from seethru._separation.fitting.metrics import compute_fit_metrics, sample_grid_at_patches
from seethru._separation.fitting.patch_statistics import PatchStatistics
from seethru._separation.fitting.quantization import SignalLevels
from seethru._separation.fitting.variation import GRID_NODE_COUNT, MAX_DRIFTING_LAYERS, MixingVariation


def _compute_layer_scales(mixing: Array, config: SeparationConfig) -> Array:
    """Return the (..., C, K) signed factors that make each layer as bright as in the image where it is strongest.

    `mixing` is (..., C, images, K). One image sets a layer's scale at every node and channel, to preserve its color.
    """
    mean_mixing = mixing.reshape(-1, *mixing.shape[-2:]).mean(0)
    strongest_images = np.abs(mean_mixing).argmax(0)
    layer_indices = np.arange(mean_mixing.shape[1])
    mean_scales = mean_mixing[strongest_images, layer_indices]
    relative_scales = mixing[..., strongest_images, layer_indices] / mean_scales
    return mean_scales * np.maximum(relative_scales, config.min_relative_weight)


def _compute_layer_order(
    mixing: Array, brightness: Array, contrasts: Array, config: SeparationConfig
) -> tuple[Array, bool]:
    """Order the layers: first the scene, which changes least between images, then the others by brightness.

    Args:
        mixing: (images, K), with a maximum of 1 in each column.
        brightness: (K,) mean radiance of the layers.
        contrasts: (K,) local contrast, which breaks a tie because the camera was focused on the scene.
        config: Thresholds.

    Returns:
        The (K,) layer indices, and whether several layers were tied for the scene.
    """
    log_weights = np.log(np.maximum(mixing, config.min_relative_weight))
    image_brightness = mixing @ brightness
    log_exposure = np.log(image_brightness) if image_brightness.min() > 0 else np.zeros(len(image_brightness))
    fixed_likelihood = np.exp(-log_weights.std(0) / config.fixed_exposure_log_std) / config.fixed_exposure_log_std
    compensated_stds = (log_weights - log_exposure[:, None]).std(0)
    varying_likelihood = np.exp(-compensated_stds / config.varying_exposure_log_std) / config.varying_exposure_log_std
    odds = fixed_likelihood + config.varying_exposure_odds * varying_likelihood
    tied_indices = np.flatnonzero(config.scene_tie_odds * odds >= odds.max())
    scene_index = tied_indices[contrasts[tied_indices].argmax()]
    other_indices = [layer for layer in np.argsort(-brightness, kind="stable") if layer != scene_index]
    return np.array([scene_index, *other_indices]), len(tied_indices) > 1


def _is_nonnegative_mixture(cells: Array, mixing: Array, solution: UnmixingSolution, config: SeparationConfig) -> bool:
    """Return False for synthetic mixtures with negative values or clearly negative weights."""
    weights = mixing / _compute_layer_scales(mixing, config)[:, None]
    has_negative_weights = (
        weights.mean(0).min() < -config.negative_weight_tolerance
        and solution.crosstalk.compute_mean_correlation() < config.max_independent_correlation
    )
    negative_fraction = np.mean(cells < -config.negative_value_threshold * np.abs(cells).max())
    return not has_negative_weights and bool(negative_fraction < config.max_negative_value_fraction)


def _ensure_nonnegative_mixing(constant_mixing: Array, correction: Array, config: SeparationConfig) -> Array:
    """Adjust a (..., C, K, K) `correction` minimally so that `constant_mixing @ correction` is non-negative.

    With a negative weight, unmixing would add a reflection to the cleanest image.
    """
    correction = correction * np.sign(_compute_layer_scales(constant_mixing, config))[:, None, :]
    for layer in range(correction.shape[-1]):
        mixing = constant_mixing @ correction
        weakest_image = mixing[..., layer].argmin(-1)[..., None, None]
        weights = np.take_along_axis(mixing, weakest_image, -2)[..., 0, :]
        # Cancel the negative weight with the layer that is strongest in that image.
        strongest_layer = weights.argmax(-1)[..., None]
        strongest_weight = np.maximum(np.take_along_axis(weights, strongest_layer, -1), 1e-30)
        deficit = np.maximum(-weights[..., [layer]], 0) / strongest_weight
        strongest_column = np.take_along_axis(correction, strongest_layer[..., None], -1)[..., 0]
        correction[..., layer] += np.minimum(deficit, 1e3) * strongest_column
    return correction


def _estimate_black_levels(layer_cells: Array, unmixing: Array, image_cells: Array, config: SeparationConfig) -> Array:
    """Return (K,) black levels, which are negative where unmixing subtracts too much of the images' black offset.

    Args:
        layer_cells: (K, cells) radiance of the layers.
        unmixing: (K, images).
        image_cells: (images, cells) radiance of the images. Its minimum is an upper bound on their offset.
        config: Thresholds.
    """
    max_offsets = max(float(image_cells.min()), 0) * unmixing.sum(1)
    return np.minimum(np.maximum(np.quantile(layer_cells, config.black_quantile, axis=1), max_offsets), 0)


def compute_cleanest_image_weights(mixing: Array) -> Array:
    """Return each layer's weight, relative to the scene's, in the image with the least reflection.

    Args:
        mixing: (..., images, K), with the scene first.

    Returns:
        (..., K) weights.
    """
    relative_weights = np.maximum(mixing, 0) / np.maximum(mixing[..., :1], 1e-3)
    cleanest_index = relative_weights[..., 1:].sum(-1).reshape(-1, relative_weights.shape[-2]).sum(0).argmin()
    return relative_weights[..., cleanest_index, :]


def _compute_fallback_weights(
    scene: Array, removed: Array, centers: Array, node_count: int, config: SeparationConfig
) -> Array | None:
    """Compute how far to fall back toward the cleanest image, where more radiance was removed than it contained.

    Args:
        scene: (N, cells) radiance of the scene in N patches, plus a noise margin.
        removed: (N, cells) radiance that was subtracted from the cleanest image; zero for cells to ignore.
        centers: (N, 2) normalized patch centers.
        node_count: The number of grid nodes per side.
        config: Thresholds.

    Returns:
        (node_count, node_count) weights in [0, 1], or None if all are negligible.
    """
    required = np.where(removed > 0, -scene / np.maximum(removed, 1e-30), 0).clip(0, 1)
    required = np.sort(required, axis=1)[:, -required.shape[1] // 8]  # skip the worst eighth, which may be motion
    offsets = np.linspace(0, 1, node_count)[:, None] - centers.T[:, None]
    kernel_y, kernel_x = np.exp(-0.5 * (offsets / config.fallback_sigma) ** 2)
    # A sixth-power mean favors the largest weights: other patches may have no dark area to reveal the error.
    weights = ((kernel_y * required**6) @ kernel_x.T / (kernel_y @ kernel_x.T + 1e-30)) ** (1 / 6)
    return weights if weights.max() >= config.min_fallback_weight else None


@dataclass(frozen=True, eq=False)
class FitCandidate:
    """A fit under one tone curve. Only the cyclic method has a `history`, of its objective after each cycle."""

    statistics: PatchStatistics
    solution: UnmixingSolution
    variation: MixingVariation
    history: tuple[float, ...] = ()

    def compute_layer_correlation(self) -> float:
        """Return the layer correlation by which candidates are compared.

        Drift can compensate for a wrong tone curve, so the correlation without drift counts too. The mean is geometric,
        because strong drift makes that term large under any curve, and it would dominate an arithmetic mean.
        """
        with_variation = self.variation.crosstalk.compute_mean_correlation()
        without_variation = self.solution.crosstalk.compute_mean_correlation()
        return float(np.cbrt(with_variation**2 * without_variation))


def infer_scene_index(statistics: PatchStatistics, solution: UnmixingSolution) -> int:
    """Return the 0-based index of the layer of `solution` that is most likely the scene."""
    mixing = compute_mixing_matrix(statistics, solution.unmixing, solution.noise_factor).mean(0)
    scales = _compute_layer_scales(mixing, statistics.config)
    brightness = scales * (solution.unmixing @ statistics.compute_cell_means()).mean((0, 2))
    return int(_compute_layer_order(mixing / scales, brightness, np.abs(scales), statistics.config)[0][0])


def compute_weighted_unmixing(statistics: PatchStatistics, solution: UnmixingSolution, scene_index: int) -> Array:
    """Compute the weighted least-squares unmixing for the same layers, if there are more images than layers.

    Model error beyond the noise comes mostly from the reflections. It is treated as additional noise in each image, in
    proportion to the reflections in that image, so the scene relies most on the cleanest one.

    Args:
        statistics: The images' local covariances and noise.
        solution: An approximate solution.
        scene_index: The 0-based index of the scene among its layers.

    Returns:
        (K, images) unmixing.
    """
    layer_count, image_count = solution.unmixing.shape
    if layer_count == image_count:
        return solution.unmixing
    mixing = compute_mixing_matrix(statistics, solution.unmixing, solution.noise_factor).mean(0)
    layer_errors = np.where(np.arange(layer_count) == scene_index, statistics.config.scene_residual_ratio, 1)
    relative_errors = mixing**2 @ layer_errors
    details = statistics.details
    groups = statistics.details.select_coarse_groups(2)
    valid_noise = statistics.compute_noise_variances(solution.noise_factor) * details.valid_weight[:, :, None]
    noise = valid_noise[..., groups].mean((0, 1, 3))
    residual_projection = np.eye(image_count) - mixing @ solution.unmixing
    signal_covariance = details.covariance[..., groups].mean((0, 1, 4)) - np.diag(noise)
    residual_variance = np.trace(residual_projection @ signal_covariance @ residual_projection.T)
    error_scale = max(residual_variance, 0) / ((residual_projection**2) @ relative_errors).sum()
    weighted_transpose = mixing.T / (noise + error_scale * relative_errors)
    return np.linalg.pinv(weighted_transpose @ mixing) @ weighted_transpose


def build_layer_model(
    candidate: FitCandidate, levels: SignalLevels, scene_number: int | None
) -> tuple[LayerModel, FitMetrics]:
    """Resolve the layers' sign, scale, order and black level, and apply the non-negativity constraints.

    Args:
        candidate: The selected fit.
        levels: The images' signal levels.
        scene_number: The 1-based position, in the automatic order, of the layer to put first. None keeps that order.

    Returns:
        The model and its metrics.
    """
    statistics = candidate.statistics
    solution = candidate.solution
    config = statistics.config
    constant_mixing = compute_mixing_matrix(statistics, solution.unmixing, solution.noise_factor)
    is_nonnegative = _is_nonnegative_mixture(statistics.compute_cell_means(), constant_mixing, solution, config)
    is_bounded = is_nonnegative and not candidate.history
    correction = candidate.variation.evaluate_on_grid(len(constant_mixing))
    if is_bounded:
        correction = _ensure_nonnegative_mixing(constant_mixing, correction, config)
    mixing, unmixing = _normalize_layer_scales(
        constant_mixing @ correction, np.linalg.inv(correction) @ solution.unmixing, config
    )

    layer_cells = _select_valid_cells(statistics, _unmix_cells(statistics, unmixing))
    mean_unmixing = unmixing.mean((0, 1, 2))
    order, is_tie = _compute_layer_order(
        mixing.mean((0, 1, 2)), layer_cells.mean(1), statistics.details.compute_contrasts(mean_unmixing), config
    )
    if scene_number is not None:
        order = np.r_[order[scene_number - 1], np.delete(order, scene_number - 1)]
        is_tie = False
    image_cells = _select_valid_cells(statistics, statistics.details.mean_intensity[..., FINEST_GROUPS])
    if is_nonnegative:
        black_levels = _estimate_black_levels(layer_cells, mean_unmixing, image_cells, config)[order]
    else:
        black_levels = np.minimum(layer_cells.min(1), 0)[order]
    model = LayerModel(
        mixing=np.ascontiguousarray(mixing[..., order]),
        unmixing=np.ascontiguousarray(unmixing[..., order, :]),
        black=np.tile(black_levels, (len(constant_mixing), 1)),
        tone=statistics.curve.tone,
        white=levels.white_level,
        ceiling=levels.saturation_levels,
        noise=np.sqrt(solution.noise_factor * statistics.noise.variance),
        growth=statistics.noise.coefficients,
        compression=None
        if levels.compression_variances is None
        else levels.compression_variances * statistics.slope_squared,
        bounded=is_bounded,
    )
    if is_bounded and len(order) <= MAX_DRIFTING_LAYERS:
        model = _correct_negative_scene(model, statistics)
    return model, replace(
        compute_fit_metrics(statistics, model, candidate.variation.crosstalk, solution.noise_factor),
        method="cyclic" if candidate.history else "auto",
        scene_tie=is_tie,
        iterations=solution.iteration_count,
        converged=solution.converged,
        history=candidate.history,
    )


def _normalize_layer_scales(mixing: Array, unmixing: Array, config: SeparationConfig) -> tuple[Array, Array]:
    """Return `mixing` and `unmixing`, rescaled by `_compute_layer_scales`."""
    scales = _compute_layer_scales(mixing, config)
    return mixing / scales[..., None, :], scales[..., None] * unmixing


def _unmix_cells(statistics: PatchStatistics, unmixing: Array) -> Array:
    """Return the layers' (N, C, K, 16) cell means under a (rows, columns, C, K, images) `unmixing`."""
    return sample_grid_at_patches(statistics.centers, unmixing) @ statistics.details.mean_intensity[..., FINEST_GROUPS]


def _select_valid_cells(statistics: PatchStatistics, cells: Array) -> Array:
    """Return the (images, cells) entries of (N, C, images, 16) `cells` that are valid in every image."""
    valid_mask = statistics.details.valid_weight[..., FINEST_GROUPS].ravel() > 0
    return np.moveaxis(cells, 2, 0).reshape(cells.shape[2], -1).compress(valid_mask, 1)


def _correct_negative_scene(model: LayerModel, statistics: PatchStatistics) -> LayerModel:
    """Return part of the reflections to the scene, around the regions where the scene is negative."""
    layers = _unmix_cells(statistics, model.unmixing) - model.black[..., None]
    cleanest_weights = compute_cleanest_image_weights(model.mixing)
    valid_weight = statistics.details.valid_weight[..., FINEST_GROUPS]
    weighted_layers = sample_grid_at_patches(statistics.centers, cleanest_weights)[..., None] * layers
    removed = weighted_layers[:, :, 1:].sum(2) * valid_weight
    # The margin is one pixel's noise standard deviation, which is four times a cell's.
    scene = layers[:, :, 0] + model.scene_noise_std
    fallback_weights = _compute_fallback_weights(
        scene.reshape(len(scene), -1),
        removed.reshape(len(scene), -1),
        statistics.centers,
        GRID_NODE_COUNT,
        statistics.config,
    )
    if fallback_weights is None:
        return model
    restoration = np.zeros((GRID_NODE_COUNT, GRID_NODE_COUNT, *model.black.shape, model.black.shape[1]))
    restoration[..., 0, 1:] = fallback_weights[..., None, None] * cleanest_weights[..., 1:]
    identity = np.eye(restoration.shape[-1])
    mixing, unmixing = _normalize_layer_scales(
        model.mixing @ (identity - restoration), (identity + restoration) @ model.unmixing, statistics.config
    )
    return replace(model, mixing=mixing, unmixing=unmixing)
