"""Replacing the reference frame's hidden pixels from the other frames."""

from dataclasses import dataclass

import numpy as np

from seethru._core.arrays import Array
from seethru._fusion.network import FusionMaps
from seethru._imgproc.filters import (
    apply_gaussian_blur,
    apply_normalized_convolution,
    average_channels,
    map_stack,
)
from seethru._motion.compositing import compute_consensus_weights, fill_occluded_pixels
from seethru._motion.config import MotionConfig
from seethru._motion.layer_motion import remap_image_stack
from seethru._motion.occluder_refinement import Occlusion
from seethru._motion.sequence import FrameStack

_SEAM_SIGMA = 2.5  # coarse pixels over which a frame is compared with the reference frame, next to the occluder


@dataclass(frozen=True, eq=False)
class OccluderRemoval:
    """The maps that remove an occluder, and their metrics in sRGB, averaged over the occluded pixels.

    Attributes:
        fusion_maps: The maps that produce the scene.
        visibility: (h, w) fraction of the frames that observed each pixel.
        occluder_contrast: The distance between the reference frame and the scene.
        frame_disagreement: The RMS distance between the unoccluded frames and the scene.
    """

    fusion_maps: FusionMaps
    visibility: Array
    occluder_contrast: float
    frame_disagreement: float


def remove_occluder(frames: FrameStack, occlusion: Occlusion, config: MotionConfig) -> OccluderRemoval:
    """Build the maps that replace the occluded pixels of the reference frame.

    Args:
        frames: Unaligned frames.
        occlusion: The estimate at the resolution of `frames`.
        config: The engine's settings.
    """
    aligned = frames.warp_to_reference(occlusion.scene_motion)
    scale = frames.compute_scale_factor(config)
    sampling_maps = map_stack(occlusion.scene_motion.compute_sampling_map, len(frames))
    opacity = remap_image_stack(occlusion.occluder.compute_soft_masks(scale), sampling_maps)
    visibility = aligned.valid_weight * (1 - opacity)
    confidence = np.square(visibility)
    consensus_weights, squared_distances = compute_consensus_weights(aligned.srgb, confidence, config.noise_std)
    seam_errors = _compute_seam_errors(aligned, confidence, _SEAM_SIGMA * scale) + 4 * config.noise_std**2
    frame_weights = consensus_weights * np.square(np.minimum(seam_errors[1:].min(0) / seam_errors, 1))
    if occlusion.occluder.motion is not None:
        # A frame that contradicts the surroundings shows something else there, such as a person who has moved.
        seam_error = np.einsum("nyx,nyx->yx", seam_errors[1:], frame_weights[1:]) / (frame_weights[1:].sum(0) + 1e-20)
        texture = _compute_local_variance(aligned.srgb[0], confidence[0], _SEAM_SIGMA * scale)
        visibility[1:] *= seam_error < config.occluder.max_seam_error_ratio * (texture + 8 * config.noise_std**2)
    fusion_maps, observed_mask = fill_occluded_pixels(aligned, visibility, frame_weights, config)

    occluder_weight = fusion_maps.opacity[0] / (fusion_maps.opacity[0].sum() + 1e-9)
    disagreement = np.sqrt((confidence * squared_distances).sum(0) / (confidence.sum(0) + 1e-6))
    return OccluderRemoval(
        fusion_maps=fusion_maps,
        visibility=observed_mask * visibility.sum(0) / np.maximum(aligned.valid_weight.sum(0), 1),
        occluder_contrast=float(np.vdot(np.sqrt(squared_distances[0]), occluder_weight)),
        frame_disagreement=float(np.vdot(disagreement, occluder_weight)),
    )


def _compute_seam_errors(aligned: FrameStack, confidence: Array, sigma: float) -> Array:
    """Return each frame's (N, h, w) local mean squared difference from the reference, where both show the scene."""

    def compute_error(index: int) -> Array:
        overlap = confidence[index] * confidence[0]
        squared_difference = average_channels(np.square(aligned.srgb[index] - aligned.srgb[0]))
        error_sum = apply_gaussian_blur(squared_difference * overlap, sigma) + 1e-4
        return error_sum / (apply_gaussian_blur(overlap, sigma) + 0.01)

    return map_stack(compute_error, len(aligned))


def _compute_local_variance(image: Array, weight: Array, sigma: float) -> Array:
    """Return the (h, w) variance of an (h, w, C) image in a Gaussian window with the (h, w) `weight`."""
    squared_deviation = average_channels(np.square(image - apply_normalized_convolution(image, weight, sigma)))
    return apply_normalized_convolution(squared_deviation[..., None], weight, sigma)[..., 0]
