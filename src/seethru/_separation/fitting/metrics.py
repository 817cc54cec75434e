"""Goodness-of-fit metrics of a layer model on a patch sample, which need not be the one that it was fitted to."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.images import Encoding
from seethru._core.layer_model import FitMetrics, LayerModel
from seethru._separation.config import SeparationConfig
from seethru._separation.fitting.covariance import FINEST_GROUPS
from seethru._separation.fitting.patch_statistics import (
    Crosstalk,
    PatchStatistics,
    compute_patch_statistics,
    measure_crosstalk,
)
from seethru._separation.fitting.quantization import estimate_signal_levels
from seethru._separation.fitting.sampling import PATCH_SIZE, PatchSample

_CELL_SIZE = 4  # pixels per side


def sample_grid_at_patches(centers: Array, grid: Array) -> Array:
    """Look up the grid node that is nearest to each patch.

    Args:
        centers: (N, 2) coordinates as (y, x), normalized to [0, 1].
        grid: (rows, columns, ...) values at nodes that span the image.

    Returns:
        (N, ...) values.
    """
    return grid[tuple(np.rint(centers * (np.array(grid.shape[:2]) - 1)).astype(int).T)]


def _compute_unexplained_fraction(
    model: LayerModel, cells: Array, valid_mask: Array, centers: Array, config: SeparationConfig
) -> float:
    """Return the fraction of the images' variance, beyond noise, that `model` does not explain.

    Args:
        model: The layer model.
        cells: (N, C, images, cells) mean radiance of the 4 x 4 cells of N patches.
        valid_mask: (N, C, cells), true where every image is valid.
        centers: (N, 2) normalized patch centers.
        config: Thresholds.
    """
    layers = sample_grid_at_patches(centers, model.unmixing) @ cells
    clipped_layers = np.maximum(layers, model.black[..., None]) if model.bounded else layers
    observed, predicted = (
        np.moveaxis(array, 2, -1)[valid_mask]
        for array in (cells, sample_grid_at_patches(centers, model.mixing) @ clipped_layers)
    )
    if not len(observed):
        return 0.0
    noise_variance = float(np.mean(model.noise**2))
    redundancy = 1 - layers.shape[2] / cells.shape[2]
    residual_variance = np.square(observed - predicted).mean() - redundancy * noise_variance / _CELL_SIZE**2
    total_variance = max(observed.var(0).mean(), config.min_contrast_to_noise**2 * noise_variance, 1e-300)
    return float(max(residual_variance, 0) / total_variance)


def compute_fit_metrics(
    statistics: PatchStatistics, model: LayerModel, crosstalk: Crosstalk, noise_factor: float = 1.0
) -> FitMetrics:
    """Compute the metrics of a model.

    Args:
        statistics: The images' local covariances and noise.
        model: The layer model.
        crosstalk: The crosstalk between its layers.
        noise_factor: The white noise variance, as a fraction of its initial estimate.

    Returns:
        The metrics. The fields that describe the solver are those of a one-step fit, for the caller to replace.
    """
    cells = statistics.details.mean_intensity[..., FINEST_GROUPS]
    valid_mask = statistics.details.valid_weight[..., FINEST_GROUPS] > 0
    scene = (sample_grid_at_patches(statistics.centers, model.unmixing) @ cells)[:, :, 0][valid_mask]
    patch_subset = slice(None, None, 4)
    covariance = statistics.details.covariance[patch_subset].copy()
    noise_variances = statistics.compute_noise_variances(noise_factor)[patch_subset].copy()
    input_crosstalk = measure_crosstalk(covariance, noise_variances, np.eye(cells.shape[2]), statistics.config)
    return FitMetrics(
        method="auto",
        shared=float(crosstalk.compute_pairwise_correlation().max()),
        shared_before=float(input_crosstalk.compute_pairwise_correlation().max()),
        unexplained=_compute_unexplained_fraction(model, cells, valid_mask, statistics.centers, statistics.config),
        layer_noise=model.scene_noise_std / max(float(scene.std()), 1e-30),
        clipped=statistics.invalid_fraction,
        scene_tie=False,
        iterations=1,
        converged=True,
    )


def update_fit_metrics(
    sample: PatchSample,
    encoding: Encoding,
    model: LayerModel,
    metrics: FitMetrics,
    config: SeparationConfig = SeparationConfig(),
) -> FitMetrics:
    """Measure a model's metrics again on other images.

    Args:
        sample: Patches of the other images.
        encoding: Their encoding.
        model: The fitted model.
        metrics: The metrics of the original fit.
        config: Thresholds.

    Returns:
        `metrics`, with new values of `unexplained`, `clipped` and `shared`.
    """
    valid_mask = sample.compute_recorded_mask(model.ceiling, config).all(1)
    linear = sample.to_linear(model.curve).swapaxes(1, 2)
    cells_per_side = PATCH_SIZE // _CELL_SIZE
    cells, valid_fractions = (
        array.reshape(*array.shape[:-2], cells_per_side, _CELL_SIZE, cells_per_side, _CELL_SIZE)
        .mean((-3, -1))
        .reshape(*array.shape[:-2], -1)
        for array in (linear, valid_mask)
    )
    unexplained = _compute_unexplained_fraction(model, cells, valid_fractions == 1, sample.centers, config)
    metrics = replace(metrics, unexplained=unexplained, clipped=1 - float(valid_mask.mean()))
    with suppress(InputError):  # images without detail keep the layer correlation of the original fit
        statistics = compute_patch_statistics(
            sample, estimate_signal_levels(sample, encoding, config=config), model.curve, config
        )
        crosstalk = statistics.compute_crosstalk(sample_grid_at_patches(sample.centers, model.unmixing))
        metrics = replace(metrics, shared=float(crosstalk.compute_pairwise_correlation().max()))
    return metrics
