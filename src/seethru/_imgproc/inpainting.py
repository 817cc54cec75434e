"""Smooth interpolation of missing pixels by the push-pull algorithm.

References:
    Gortler, Grzeszczuk, Szeliski and Cohen, "The Lumigraph", 1996.
"""

import cv2
import numpy as np

from seethru._core.arrays import Array


def inpaint_push_pull(image: Array, valid_mask: Array) -> Array:
    """Fill the invalid pixels from a pyramid of the valid ones, which remain unchanged.

    Args:
        image: (H, W, C) finite floats.
        valid_mask: (H, W) booleans.

    Returns:
        The filled (H, W, C) image; `image` itself if all pixels are valid, or none is.
    """
    if valid_mask.all() or not valid_mask.any():
        return image
    interpolated = _interpolate_push_pull(image * valid_mask[..., None], valid_mask.astype(image.dtype))
    return np.where(valid_mask[..., None], image, interpolated)


def _interpolate_push_pull(weighted_image: Array, weight: Array) -> Array:
    """Return one level's weighted mean, blended with the next coarser level where the weight is low."""
    height, width, channels = weighted_image.shape
    mean = weighted_image / np.maximum(weight, 1e-20)[..., None]
    if max(height, width) <= 2:
        return np.where(weight[..., None] > 0, mean, weighted_image.sum((0, 1)) / weight.sum())
    coarse_weight = cv2.pyrDown(weight)
    coarse_image = cv2.pyrDown(weighted_image).reshape(*coarse_weight.shape, channels)
    coarse_mean = _interpolate_push_pull(coarse_image, coarse_weight)
    upsampled = cv2.pyrUp(coarse_mean, dstsize=(width, height)).reshape(weighted_image.shape)
    return upsampled + np.minimum(2 * weight, 1)[..., None] * (mean - upsampled)
