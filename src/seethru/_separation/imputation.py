"""Estimation of the radiance that an image did not record, because a pixel is clipped or missing.

The prior for the layers at such a pixel is the weighted mean and variance of the nearest valid pixels. Each image that
recorded the pixel updates that prior (a Kalman update), and the layers then predict the other images. With as many
valid images as layers, the prior has no influence.
"""

from typing import NamedTuple

import numpy as np

from seethru._core.arrays import Array
from seethru._core.jit import jit_inline, jit_kernel
from seethru._core.layer_model import LayerModel
from seethru._separation.config import SeparationConfig

_SEARCH_DISTANCES = (1, 2, 3, 5, 8, 12, 17, 24)
IMPUTATION_RADIUS = _SEARCH_DISTANCES[-1]
"""How far from a pixel, in pixels, imputation reads."""
_TRUNCATED_NORMAL_FACTOR = 2.55  # 8 / pi: makes the approximation exact where the prediction equals the clipped value


class _ImputationPrior(NamedTuple):
    """The `SeparationConfig` fields of the same names, as a type that a kernel accepts."""

    relative_model_error: float
    default_prior_weight: float
    guide_variance_ratio: float
    min_prior_variance: float
    ratio_epsilon: float


def impute_missing_values(
    model: LayerModel,
    linear: Array,
    valid_mask: Array,
    rows: range,
    node_rows: Array,
    node_columns: Array,
    config: SeparationConfig,
) -> None:
    """Estimate the invalid values in some rows, in place. A clipped value can only increase.

    Args:
        model: The layer model.
        linear: (images, h, w, C) radiance, with minus infinity where a pixel is missing. It must include
            `IMPUTATION_RADIUS` rows on each side of `rows`, where the image has them.
        valid_mask: Booleans of the same shape, false where a value is clipped or missing.
        rows: The rows to process.
        node_rows: (h,) fractional index of each row in the model's grid.
        node_columns: (w,) fractional index of each column.
        config: Thresholds.
    """
    layer_count, image_count = model.unmixing.shape[-2:]
    complete_mask = np.asarray(valid_mask.all(0))
    invalid_indices = np.flatnonzero(~complete_mask[rows.start : rows.stop]) + rows.start * complete_mask[0].size
    prior_variances = np.r_[1.0, np.full(layer_count - 1, config.reflection_prior_variance)] * model.white**2
    grids = np.stack([model.unmixing, model.mixing.swapaxes(-1, -2)])
    scratch = np.empty((3, layer_count, image_count)), np.empty((layer_count, layer_count)), np.empty((4, layer_count))
    prior = _ImputationPrior(*(float(getattr(config, name)) for name in _ImputationPrior._fields))
    _impute_pixels(
        linear,
        valid_mask,
        complete_mask,
        invalid_indices,
        grids,
        node_rows,
        node_columns,
        np.array(model.noise),
        prior_variances,
        prior,
        *scratch,
    )


@jit_kernel
def _impute_pixels(
    linear: Array,
    valid_mask: Array,
    complete_mask: Array,
    invalid_indices: Array,
    grids: Array,
    node_rows: Array,
    node_columns: Array,
    noise: Array,
    prior_variances: Array,
    prior: _ImputationPrior,
    matrices: Array,
    covariance: Array,
    vectors: Array,
) -> None:
    """Impute the values at `invalid_indices`, which are flat indices into (h, w, C). The last three are scratch."""
    image_count, _, width, channel_count = linear.shape
    layer_count = len(prior_variances)
    mean, gain = vectors[0], vectors[1]
    for flat_index in invalid_indices:
        y = flat_index // (width * channel_count)
        x = flat_index // channel_count % width
        c = flat_index % channel_count
        guide = c
        for candidate in range(channel_count):
            if complete_mask[y, x, candidate] and (
                guide == c or candidate == 1
            ):  # green is the best guide to red and to blue
                guide = candidate
        top, left = int(node_rows[y]), int(node_columns[x])
        bottom = min(top + 1, grids.shape[1] - 1)
        right = min(left + 1, grids.shape[2] - 1)
        fraction_y = node_rows[y] - top
        fraction_x = node_columns[x] - left
        for i in range(3):  # interpolate the unmixing, the mixing, and the guide channel's unmixing
            grid = grids[i % 2, :, :, guide if i == 2 else c]
            for k in range(layer_count):
                for p in range(image_count):
                    upper = grid[top, left, k, p] * (1 - fraction_x) + grid[top, right, k, p] * fraction_x
                    lower = grid[bottom, left, k, p] * (1 - fraction_x) + grid[bottom, right, k, p] * fraction_x
                    matrices[i, k, p] = upper + fraction_y * (lower - upper)
        _estimate_layer_prior(
            linear, complete_mask, y, x, c, guide, matrices, prior_variances, prior, covariance, vectors
        )
        has_observation = False
        # The first pass updates the layers from the valid images. The second predicts the invalid ones.
        for step in range(2 * image_count):
            p = step % image_count
            if valid_mask[p, y, x, c] != (step < image_count):
                continue
            value = float(linear[p, y, x, c])
            expected = 0.0
            variance = 0.0
            for k in range(layer_count):
                gain[k] = 0.0
                for m in range(layer_count):
                    gain[k] += covariance[k, m] * matrices[1, m, p]
                variance += gain[k] * matrices[1, k, p]
                expected += mean[k] * matrices[1, k, p]
            if step < image_count:
                has_observation = True
                model_error = prior.relative_model_error * value
                variance += noise[p] * noise[p] + model_error * model_error
                for k in range(layer_count):
                    mean[k] += gain[k] * (value - expected) / variance
                    for m in range(layer_count):
                        covariance[k, m] -= gain[k] * gain[m] / variance
            elif value == -np.inf:
                linear[p, y, x, c] = expected
            else:
                # Approximates the mean of a normal distribution that is truncated below the clipped value.
                excess = expected - value
                variance_term = has_observation * _TRUNCATED_NORMAL_FACTOR * max(variance, 0.0)
                linear[p, y, x, c] += (excess + np.sqrt(excess * excess + variance_term)) / 2


@jit_inline
def _estimate_layer_prior(
    linear: Array,
    complete_mask: Array,
    y: int,
    x: int,
    c: int,
    guide: int,
    matrices: Array,
    prior_variances: Array,
    prior: _ImputationPrior,
    covariance: Array,
    vectors: Array,
) -> None:
    """Estimate the layers' mean and covariance at a pixel, from the nearest valid pixel in each of eight directions.

    If the `guide` channel is valid at the pixel, the layers are assumed to change from each neighbor as they do in it.
    """
    image_count, height, width, _ = linear.shape
    mean = vectors[0]
    second_moment = vectors[2]
    guide_at_pixel = vectors[3]
    default_weight = prior.default_prior_weight / IMPUTATION_RADIUS**2
    epsilon = prior.ratio_epsilon * np.sqrt(prior_variances[0])
    weight_sum = default_weight
    for k in range(len(prior_variances)):
        mean[k], second_moment[k], guide_at_pixel[k] = 0.0, default_weight * prior_variances[k], 0.0
        for p in range(image_count if guide != c else 0):
            guide_at_pixel[k] += matrices[2, k, p] * linear[p, y, x, guide]
    for direction in range(9):
        dy, dx = direction // 3 - 1, direction % 3 - 1
        for distance in _SEARCH_DISTANCES:
            v, u = y + dy * distance, x + dx * distance
            if direction == 4 or not (0 <= v < height and 0 <= u < width):
                break
            if complete_mask[v, u, c] and complete_mask[v, u, guide]:
                weight = 1 / (distance * distance * (dy * dy + dx * dx))
                weight_sum += weight
                for k in range(len(prior_variances)):
                    value = guide_at_neighbor = 0.0
                    for p in range(image_count):
                        value += matrices[0, k, p] * linear[p, v, u, c]
                        guide_at_neighbor += matrices[2, k, p] * linear[p, v, u, guide]
                    change = guide_at_pixel[k] - guide_at_neighbor if guide != c else 0.0
                    value += change * min((max(value, 0.0) + epsilon) / (max(guide_at_neighbor, 0.0) + epsilon), 1.0)
                    mean[k] += weight * value
                    second_moment[k] += weight * (value * value + prior.guide_variance_ratio * change * change)
                break
    for k in range(len(prior_variances)):
        mean[k] /= weight_sum
        for m in range(len(prior_variances)):
            covariance[k, m] = 0.0
        neighbor_variance = max(second_moment[k] / weight_sum - mean[k] * mean[k], 0.0)
        covariance[k, k] = neighbor_variance + prior.min_prior_variance * prior_variances[0]
