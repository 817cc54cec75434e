"""Evidence for an obstruction, from data that its estimate was not fitted to."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from seethru._core.arrays import Array, to_float32
from seethru._core.srgb import from_linear
from seethru._imgproc.filters import apply_gaussian_blur, average_channels, compute_vector_norm, map_stack, resize_image
from seethru._motion.config import EvidenceConfig
from seethru._motion.layer_motion import LayerMotion
from seethru._motion.sequence import FrameStack

_HIGH_PASS_SIGMA = 4  # pixels; exposure and vignetting dominate the lower frequencies
_POOLING_SIGMA = 5  # pixels
_TEXTURE_NOISE = 0.004  # sRGB


@dataclass(frozen=True, eq=False)
class Evidence:
    """How much an obstruction lowers the prediction loss of the opaque scene, in nats per pixel.

    Attributes:
        mean: The mean reduction, which is negative if the obstruction makes the prediction worse.
        local: The same, where each region pays a fixed cost or counts as zero. It detects a small obstruction.
        region_mask: (h, w), true in the regions that are worth that cost.
    """

    mean: float
    local: float
    region_mask: Array = field(repr=False)

    @property
    def total(self) -> float:
        """The sum of both measures, by which rival planes are ranked."""
        return self.mean + self.local


def compute_prediction_loss(predictions: FrameStack, config: EvidenceConfig) -> Array:
    """Measure how well the other frames predict the reference frame.

    Args:
        predictions: The reference frame, then its prediction from each other frame.
        config: Gives the scale of the error distribution.

    Returns:
        (h, w) Cauchy negative log-likelihoods of the high-pass error, in nats, averaged over the predictions.
    """
    luminance = from_linear(average_channels(predictions.linear).clip(0), "srgb")
    weights = predictions.valid_weight[1:] * predictions.valid_weight[0]

    def compute_loss(index: int) -> Array:
        error = (luminance[index + 1] - luminance[0]) * weights[index]
        error -= apply_gaussian_blur(error, _HIGH_PASS_SIGMA)
        return np.log1p(np.square(error / config.error_scale)) * weights[index]

    return to_float32(map_stack(compute_loss, len(weights)).sum(0) / np.maximum(weights.sum(0), 1))


def compare_losses(loss: Array, null_loss: Array, loss_without_layer: Array, config: EvidenceConfig) -> Evidence:
    """Compare (h, w) maps from `compute_prediction_loss`.

    Args:
        loss: With the obstruction.
        null_loss: With the opaque scene.
        loss_without_layer: With the depth map that goes with the obstruction. It alone improves some regions.
        config: Gives the cost of a region.
    """
    reduction = apply_gaussian_blur(np.minimum(null_loss, loss_without_layer) - loss, _POOLING_SIGMA)
    net_reduction = (reduction - config.region_cost).clip(0)
    return Evidence(float(np.mean(null_loss - loss)), float(net_reduction.mean()), net_reduction > 0)


def compute_flow_range(motion: LayerMotion, window_size: int) -> Array:
    """Return the (N, h, w) range of each frame's flow within a square window, in pixels. It is large at depth edges."""
    window = np.ones((window_size, window_size), np.uint8)
    return map_stack(
        lambda n: compute_vector_norm(
            cv2.morphologyEx(resize_image(motion.flows[n], motion.frame_shape), cv2.MORPH_GRADIENT, window)
        ),
        len(motion),
    )


def compute_transparency_map(aligned: FrameStack, scene_motion: LayerMotion, config: EvidenceConfig) -> Array:
    """Find added light without knowing its motion: the scene's texture stays aligned while its intensity changes.

    A misalignment or an opaque object changes the texture too.

    Args:
        aligned: Frames that are aligned on the scene, with equal exposure.
        scene_motion: The motion that aligned them. Its depth edges are excluded.
        config: The thresholds.

    Returns:
        (h, w) fraction of the other frames that show such a change from the reference frame, less its noise level.
    """
    luminance = aligned.luminance
    low, high = config.texture_correlation_range

    def compute_texture(index: int) -> Array:
        detail = apply_gaussian_blur(luminance[index], 0.5) - apply_gaussian_blur(luminance[index], 1.5)
        return detail / (np.abs(detail) + _TEXTURE_NOISE)

    textures = map_stack(compute_texture, len(aligned))
    smooth_masks = compute_flow_range(scene_motion, 7) < config.max_flow_range

    def detect_change(index: int) -> Array:
        energy = apply_gaussian_blur(np.square(textures[0]) + np.square(textures[index]), 2.5) + 0.02
        correlation = 2 * apply_gaussian_blur(textures[0] * textures[index], 2.5) / energy
        difference = cv2.medianBlur(luminance[index] - luminance[0], 5)
        difference = np.abs(difference - apply_gaussian_blur(difference, 24))
        weight = cv2.erode(
            aligned.valid_weight[index] * aligned.valid_weight[0] * smooth_masks[index], None, iterations=3
        )
        is_aligned = ((correlation - low) / (high - low)).clip(0, 1)
        return weight * is_aligned * (difference / config.min_intensity_change - 1).clip(0, 1)

    fraction = apply_gaussian_blur(map_stack(lambda n: detect_change(n + 1), len(aligned) - 1).mean(0), 2)
    return (fraction - config.transparency_noise).clip(0)
