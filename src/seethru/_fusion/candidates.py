"""The network's five candidate images, each a fixed linear combination of the input images.

Training and inference both use this module, so that the network always receives identically prepared inputs.
"""

from typing import Literal, get_args

import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.filters import average_channels, estimate_white_level

FusionMode = Literal["fixed", "flash", "moving", "blocked"]
"""A fixed-camera series, a flash pair, a moving camera behind glass, or a moving camera behind an occluder."""
FUSION_MODES: tuple[FusionMode, ...] = get_args(FusionMode)
CANDIDATE_COUNT = 5

# Hypotheses for the flash image's exposure of the ambient illumination, as fractions of its upper bound.
_AMBIENT_EXPOSURE_FRACTIONS = np.array([0, 0.6, 0.87, 1])


def compute_candidate_weights(linear: Array, mode: FusionMode) -> Array:
    """Compute the weight of each image in each candidate.

    Args:
        linear: (N, h, w, C) aligned linear images. The no-flash image or the reference frame comes first.
        mode: The capture type.

    Returns:
        (C, 5, N) float32 weights, scaled so that white is about 1. The first candidate is the reference.
    """
    image_count, channel_count = len(linear), linear.shape[3]
    white_level = max(estimate_white_level(linear[:, ::2, ::2]), 1e-3 * float(linear.max()))
    if mode == "flash":
        weights = _compute_flash_only_weights(linear)
    elif mode == "fixed":
        brightness_order = np.argsort(linear.mean((1, 2, 3)), kind="stable")
        mean_weights = np.full(image_count, 1 / image_count)
        weights = np.vstack([mean_weights, _compute_group_weights(brightness_order, image_count)])
    else:
        weights = np.vstack([np.eye(1, image_count), _compute_group_weights(np.arange(1, image_count), image_count)])
    return np.broadcast_to(weights / white_level, (channel_count, CANDIDATE_COUNT, image_count)).astype(np.float32)


def build_candidates(weights: Array, linear: Array) -> Array:
    """Combine images into candidates.

    Args:
        weights: (C, 5, N) from `compute_candidate_weights`.
        linear: (N, h, w, C) linear images, at any resolution.

    Returns:
        (5, C, h, w) linear candidates.
    """
    planes = linear.transpose(3, 0, 1, 2).reshape(*weights.shape[::2], -1)
    return (weights @ planes).reshape(len(weights), CANDIDATE_COUNT, *linear.shape[1:3]).swapaxes(0, 1)


def _compute_group_weights(order: Array, image_count: int) -> Array:
    """Return (4, N) weights that average consecutive groups of `order`. Fewer than four images are repeated."""
    group_count = CANDIDATE_COUNT - 1
    if len(order) < group_count:
        order = order[np.arange(group_count) * len(order) // group_count]
    return np.array([np.eye(image_count)[group].mean(0) for group in np.array_split(order, group_count)])


def _compute_flash_only_weights(linear: Array) -> Array:
    """Return (C, 5, 2) weights of the no-flash image, then of the flash-only image under each exposure hypothesis.

    The flash-only image has no reflection. It is scaled to the mean of the no-flash image.
    """
    ambient, flash = average_channels(linear)
    epsilon = 0.1 * float(ambient.mean()) + 1e-30  # suppresses shadow noise in the ratio
    max_exposure = np.quantile((flash + epsilon) / (ambient + epsilon), 0.02).clip(0, 1)
    weights = np.column_stack([-max_exposure * _AMBIENT_EXPOSURE_FRACTIONS, np.ones(len(_AMBIENT_EXPOSURE_FRACTIONS))])
    means = linear.mean((1, 2)).clip(1e-30)
    gains = means[0] / np.maximum(weights @ means, 0.05 * means[1])
    ambient_weights = np.tile([[[1.0, 0.0]]], (linear.shape[3], 1, 1))
    return np.concatenate([ambient_weights, gains.T[..., None] * weights], 1)
