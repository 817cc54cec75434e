"""Subtracting a reflection from the reference frame, and removing its residue by comparison with the other frames.

The solver's reflection is smooth. What it leaves, mostly fine edges, differs from frame to frame, so fusing the frames
removes it. Fusion also erases whatever is misaligned, so its change to the reference frame is accepted in full only
where the reflection is present and the scene has no depth edge.
"""

from dataclasses import dataclass, replace
from typing import Literal

import cv2
import numpy as np

from seethru._core.arrays import Array, to_float32
from seethru._fusion.network import FusionMaps
from seethru._imgproc.filters import (
    apply_gaussian_blur,
    apply_normalized_convolution,
    average_channels,
    compute_channel_rms,
    map_stack,
    multiply_by_weight,
    resize_image,
)
from seethru._motion.compositing import compute_consensus_weights, fill_occluded_pixels, predict_sequence_fusion
from seethru._motion.config import MotionConfig
from seethru._motion.layer_motion import LayerMotion
from seethru._motion.reflection import ReflectionEstimate, compute_gain_fields, compute_srgb_slope
from seethru._motion.sequence import FrameStack
from seethru._motion.verification import compute_flow_range

FusionMethod = Literal["learned", "median", "reference"]
"""The source of the fusion weights: the network, agreement with the median, or the reference frame alone."""

_SHADING_SIGMA = 8  # coarse pixels; broader changes are shading, which only the solver may alter without support
_DEPTH_EDGE_SIGMA = 10  # coarse pixels over which a depth edge disturbs the alignment
_DEPTH_EDGE_GAIN = 5  # restores the peak of an edge after that blur


@dataclass(frozen=True, eq=False)
class ReflectionRemoval:
    """The maps that remove a reflection.

    Attributes:
        fusion_maps: The maps, which apply to the aligned frames before any subtraction.
        aligned: Those frames.
        depth_edge_fraction: The fraction of the frame that is near a depth edge.
    """

    fusion_maps: FusionMaps
    aligned: FrameStack
    depth_edge_fraction: float


def remove_reflection(
    frames: FrameStack,
    scene_motion: LayerMotion,
    estimate: ReflectionEstimate | None,
    transparency: Array | None,
    method: FusionMethod,
    config: MotionConfig,
) -> ReflectionRemoval:
    """Build the maps that remove a reflection.

    Args:
        frames: Unaligned frames, at the resolution of the fusion.
        scene_motion: The scene's motion, at the coarse resolution.
        estimate: The reflection, or None if it has no rigid motion.
        transparency: From `compute_transparency_map`. It locates a reflection that has no `estimate`.
        method: How the frames are weighted once `estimate` is subtracted.
        config: The engine's settings.
    """
    motion = scene_motion.resize_to(frames.shape)
    aligned = frames.warp_to_reference(motion)
    linear, valid_weight = aligned.linear, aligned.valid_weight
    valid_mask = valid_weight[..., None] > 0
    fill_maps = None
    if not valid_mask[0].all():
        fill_maps = fill_occluded_pixels(aligned, valid_weight, valid_weight, config)[0]
        linear = np.where(valid_mask, linear, fill_maps.fuse_images(linear))
    gains, reflections = np.ones_like(linear[:, :1, :1]), np.zeros_like(linear)
    if estimate is not None:
        gains = np.where(valid_mask, compute_gain_fields(estimate.log_gains, frames.shape), 1)
        linear = linear * gains
        reflections = estimate.render_aligned(motion)
        reflections = np.minimum(np.where(valid_mask, reflections, reflections[0]), linear).clip(0)

    maps = _fuse_subtracted_frames(FrameStack(linear, valid_weight), reflections, method, config)
    scale, slope = frames.compute_scale_factor(config), compute_srgb_slope(linear[0])
    change = multiply_by_weight(maps.fuse_images(linear) - (linear[0] - reflections[0]), 1 / slope)  # in sRGB units
    if transparency is None:
        intensity = cv2.dilate(average_channels(reflections[0]), np.ones((round(7 * scale),) * 2))
        support = apply_gaussian_blur(intensity, 2 * scale) / (slope * config.reflection.min_intensity) - 0.5
    else:
        spread_transparency = apply_gaussian_blur(cv2.dilate(transparency, np.ones((5, 5))), 3)
        support = resize_image(spread_transparency, frames.shape) / config.reflection.min_transparency
    magnitude = apply_gaussian_blur(compute_channel_rms(apply_gaussian_blur(change, scale)), 3 * scale)
    edges = (compute_flow_range(scene_motion, 5).max(0) / config.evidence.max_flow_range - 1).clip(0, 1)
    proximity = resize_image(
        (_DEPTH_EDGE_GAIN * apply_gaussian_blur(edges, _DEPTH_EDGE_SIGMA)).clip(0, 1), frames.shape
    )
    detail_weight, shading_weight = _compute_fusion_acceptance(magnitude, support.clip(0, 1), proximity, config)
    shading = apply_normalized_convolution(change, detail_weight + 1e-3, _SHADING_SIGMA * scale)
    maps = replace(maps, offset=maps.offset - multiply_by_weight(shading, slope * (1 - shading_weight)))
    maps = maps.interpolate_toward(np.eye(len(linear))[0, :, None, None, None], -reflections[0], 1 - detail_weight)
    # A reflection only adds light, so the scene is not brighter than the reference frame by more than noise.
    excess = apply_gaussian_blur(maps.fuse_images(linear) - linear[0], 1) - config.noise_std * slope[..., None]
    maps = replace(maps, offset=maps.offset - excess.clip(0))

    # A frame's missing pixels were copied from the reference frame, which therefore takes their weight. The erosion
    # excludes the frame's border when the maps are upsampled.
    weights = map_stack(lambda n: multiply_by_weight(maps.weights[n], cv2.erode(valid_weight[n], None)), len(linear))
    weights[0] = maps.weights.sum(0) - weights[1:].sum(0)
    weights, offset = weights * gains, maps.offset
    if fill_maps is not None:
        reference_weight = weights[0].copy()
        weights[0] = 0
        weights, offset = weights + reference_weight * fill_maps.weights, offset + reference_weight * fill_maps.offset
    return ReflectionRemoval(replace(maps, weights=weights, offset=offset), aligned, float(proximity.mean()))


def _compute_fusion_acceptance(
    magnitude: Array, support: Array, proximity: Array, config: MotionConfig
) -> tuple[Array, Array]:
    """Return the (h, w) fractions of the fusion's change to accept: of its detail, and of its broad shading.

    Args:
        magnitude: (h, w) local size of the change, in sRGB.
        support: (h, w), from 0 where no reflection is present to 1.
        proximity: (h, w), from 0 far from the scene's depth edges to 1.
        config: The engine's settings.
    """
    is_excessive = (magnitude / config.reflection.max_unsupported_change - 1).clip(0, 1)
    # A few depth edges within a reflection are usually its own, which the depth map has followed.
    reliability = 1 - float(np.interp(proximity.mean(), config.reflection.depth_edge_fraction_range, (0, 1)))
    detail_weight = (1 - proximity * (1 - (1 + reliability) / 2 * support)) * (1 - (1 - support) * is_excessive)
    return to_float32(detail_weight), (1 - proximity * (1 - reliability)) * support


def _fuse_subtracted_frames(
    aligned: FrameStack, reflections: Array, method: FusionMethod, config: MotionConfig
) -> FusionMaps:
    """Fuse `aligned` less the (N, h, w, C) `reflections`. The maps apply to the frames before the subtraction."""
    if method == "learned":
        # Subtract too little at edges: the network removes a bright halo, but treats a dark one as scene.
        eroded = map_stack(lambda n: apply_gaussian_blur(cv2.erode(reflections[n], None), 0.7), len(aligned))
        reflections = eroded.reshape(reflections.shape)
    subtracted = FrameStack(aligned.linear - reflections, aligned.valid_weight)
    if method == "learned":
        maps = predict_sequence_fusion(subtracted, "moving", subtracted.shape).resize_to(subtracted.shape)
    else:
        consensus, distances = compute_consensus_weights(subtracted.srgb, aligned.valid_weight + 1e-6, config.noise_std)
        consensus[1:] *= method == "median"
        weights = np.repeat((consensus / consensus.sum(0))[..., None], reflections.shape[3], -1)
        maps = FusionMaps(weights, np.zeros_like(weights[0]), np.zeros_like(consensus), np.sqrt(distances.mean(0)))
    return replace(maps, offset=maps.offset - np.einsum("nyxc,nyxc->yxc", maps.weights, reflections))
