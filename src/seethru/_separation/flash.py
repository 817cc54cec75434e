"""Flash pairs: telling them from polarizer pairs, and taking the scene's detail from the flash-only image."""

import cv2
import numpy as np

from seethru._core.arrays import Array, to_float32
from seethru._fusion.consistency import compute_edge_ratios
from seethru._fusion.network import FusionMaps
from seethru._imgproc.filters import (
    apply_gaussian_blur,
    average_channels,
    compute_gradient,
    estimate_white_level,
    limit_shape,
    resize_image,
)
from seethru._separation.blend_config import FlashConfig
from seethru._separation.downsampling import DownsampledStack

_CLASSIFICATION_PIXEL_COUNT = 9000
_RATIO_EPSILON = 0.01  # fraction of white; suppresses shadow noise in a ratio
_MIN_RATIO_QUANTILE = 0.02
_CORRELATION_SIGMA = 1.5  # pixels


def compute_flash_log_odds(linear: Array, *, is_exact: bool, config: FlashConfig) -> float:
    """Return the log odds that the brighter of two photos was taken with flash rather than through a polarizer.

    In both cases the brighter photo is the darker one plus a layer, so the two readings have the same layers and the
    same cost. The odds are a logistic regression on evidence that the added layer is the scene under another light.

    Args:
        linear: (2, h, w, C) aligned linear images, in any order.
        is_exact: Whether one smooth mixing explains them, which a flash's shading seldom allows.
        config: The regression's coefficients.
    """
    shape = limit_shape(linear.shape[1:], _CLASSIFICATION_PIXEL_COUNT)
    pair = np.stack([resize_image(linear[index], shape) for index in np.argsort(linear.mean((1, 2, 3)))]).clip(0)
    pair /= estimate_white_level(pair)
    darker, brighter = average_channels(pair)
    log_ratios = np.log((pair[1] + _RATIO_EPSILON) / (pair[0] + _RATIO_EPSILON))
    min_log_ratio = float(np.quantile(average_channels(log_ratios), _MIN_RATIO_QUANTILE))
    edge_ratios = compute_edge_ratios(brighter[None, ..., None], darker[..., None])
    lower_edge_gain, upper_edge_gain = np.log(np.quantile(edge_ratios, (0.25, 0.75)).clip(1))
    color_shift = log_ratios.mean((0, 1)).std() if pair.shape[3] > 1 else config.typical_color_shift
    return float(
        config.log_odds_intercept
        + config.dominance_weight * _compute_dominance(darker, brighter - min(np.exp(min_log_ratio), 1) * darker)
        + config.color_shift_weight * np.log(color_shift + 0.02)
        + config.min_ratio_weight * np.clip(min_log_ratio, -0.3, 0.3)
        + config.upper_edge_gain_weight * min(upper_edge_gain, 0.5)
        + config.lower_edge_gain_weight * lower_edge_gain
        - config.exact_mixing_penalty * is_exact
    )


def _compute_dominance(image: Array, layer: Array) -> float:
    """Return how much better the (h, w) `layer` explains the edges of `image` than `image` explains the layer's."""
    image_gradient, layer_gradient = compute_gradient(image), compute_gradient(layer)
    covariance, image_variance, layer_variance = (
        apply_gaussian_blur((first * second).sum(-1), _CORRELATION_SIGMA)
        for first, second in ((image_gradient, layer_gradient), (image_gradient,) * 2, (layer_gradient,) * 2)
    )
    image_contrast, layer_contrast = np.sqrt(image_variance + 1e-7), np.sqrt(layer_variance + 1e-7)
    correlation = covariance / (image_contrast * layer_contrast)
    return float(np.average(correlation, weights=image_contrast) - np.average(correlation, weights=layer_contrast))


def transfer_flash_detail(
    maps: FusionMaps, downsampled: DownsampledStack, ambient_index: int, config: FlashConfig
) -> FusionMaps:
    """Replace the scene's detail by that of the flash-only image, wherever a reflection was removed.

    The flash-only image F has no reflection. A guided filter (He, Sun and Tang, 2013) fits the scene as a F + b in
    each window, which keeps the ambient illumination, drops the reflection's outline and is as sharp as the photos.

    Args:
        maps: The maps that produce the scene.
        downsampled: The pair.
        ambient_index: The photo without flash.
        config: The filter's settings.

    Returns:
        The new maps. They are unchanged where the flash does not reach or a photo is clipped.
    """
    linear, floor = downsampled.linear, _RATIO_EPSILON * downsampled.white_level
    ambient, flash = average_channels(linear[[ambient_index, 1 - ambient_index]])
    epsilon = 0.1 * abs(float(ambient.mean())) + 1e-30
    exposure = np.quantile((flash.clip(0) + epsilon) / (ambient.clip(0) + epsilon), _MIN_RATIO_QUANTILE).clip(0, 1)
    flash_only = linear[1 - ambient_index] - np.float32(exposure) * linear[ambient_index]
    scene = maps.fuse_images(linear)

    def pool(image: Array) -> Array:
        return apply_gaussian_blur(image, config.guide_sigma)

    guide_mean, scene_mean = pool(flash_only), pool(scene)
    guide_level = guide_mean.clip(0) + floor
    # In a window without detail the slope is the ratio of the means, since both images are the same albedo.
    prior_variance = np.square(config.guide_regularization * guide_level)
    covariance = pool(flash_only * scene) - guide_mean * scene_mean + prior_variance * scene_mean / guide_level
    slope = (covariance / ((pool(flash_only**2) - guide_mean**2).clip(0) + prior_variance)).clip(0)
    weights = np.stack([pool(slope)] * 2)
    weights[ambient_index] *= -exposure

    flash_fraction = average_channels(guide_mean) / (pool(flash).clip(0) + floor)
    removed = apply_gaussian_blur(ambient - average_channels(scene), config.removal_sigma)
    removed_fraction = removed / (apply_gaussian_blur(ambient, config.removal_sigma).clip(0) + floor)
    fraction = (
        np.interp(flash_fraction, config.flash_fraction_range, (0, 1))
        * np.interp(removed_fraction, config.removed_fraction_range, (0, config.max_transfer_fraction))
        * pool(cv2.erode(downsampled.valid_weight.min(0), None))
    )
    return maps.interpolate_toward(weights, pool(scene_mean - slope * guide_mean), to_float32(fraction))
