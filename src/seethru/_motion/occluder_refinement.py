"""Estimating a confirmed occluder's mask and the scene's motion behind it, alternately and from coarse to fine."""

import itertools
from dataclasses import dataclass, replace

import cv2
import numpy as np

from seethru._core.arrays import Array, to_float32
from seethru._fusion.network import FusionMaps
from seethru._imgproc.filters import apply_gaussian_blur, map_stack, resize_image
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._motion.compositing import predict_sequence_fusion, select_network_frames
from seethru._motion.config import MotionConfig
from seethru._motion.layer_motion import LayerMotion, remap_image, remap_image_stack, remap_weight_stack
from seethru._motion.occluder import OccluderEstimate, OccluderFit, refine_occluder_flow
from seethru._motion.optical_flow import refine_flow
from seethru._motion.planes import LayerPlanes, build_obstruction_motion
from seethru._motion.scene_depth import SceneMatcher
from seethru._motion.sequence import FrameStack
from seethru._motion.transients import detect_transient_occluders

_COARSE_FLOW_LEVELS = ((8, 8, 6, 6, 4, 4, 3, 2, 2, 1), (4, 4, 2, 2, 1))  # of the scene's flow, in each round
_MAX_FULL_DETAIL_FLOW_SCALE = 2.0  # at larger scale factors, a full-resolution flow step costs more than it gains
_MATCHING_SIGMA = 4  # coarse pixels over which two flows are compared
_MATCHING_FRAME_COUNT = 5  # the frames nearest the reference, on which they are compared


@dataclass(frozen=True, eq=False)
class Occlusion:
    """An occluder, and the motion of the scene behind it, at one resolution."""

    scene_motion: LayerMotion
    occluder: OccluderEstimate


def estimate_occlusion(
    frames: FrameStack, planes: LayerPlanes, prediction: FusionMaps, config: MotionConfig
) -> Occlusion:
    """Estimate a static occluder from the network's opacity.

    Args:
        frames: Unaligned frames at the coarse resolution.
        planes: The planes of the scene and, if one was found, of the occluder.
        prediction: The network's first estimate, for frames that are aligned on the scene's plane.
        config: The engine's settings.
    """
    scene_motion, motion = LayerMotion.from_homographies(planes.scene, frames.shape), None
    if planes.foreground is not None:
        motion = build_obstruction_motion(planes.scene, planes.foreground, frames.shape, config)
    for round_index, levels in enumerate(_COARSE_FLOW_LEVELS):
        aligned = frames.warp_to_reference(scene_motion)
        if round_index:
            prediction = predict_sequence_fusion(aligned, "blocked", frames.shape)
        occluder = _pool_opacity(prediction, aligned.valid_weight, scene_motion, motion, config)
        scene_motion = _refine_scene_flow(frames, Occlusion(scene_motion, occluder), levels, config)
        # The low-resolution round can miss small raindrops, so the next round retries their motion.
        motion = occluder.motion or motion
    return _follow_depth_edges(frames, Occlusion(scene_motion, occluder), config)


def estimate_masked_occlusion(frames: FrameStack, plane: Array, config: MotionConfig) -> Occlusion:
    """Like `estimate_occlusion`, where the only obstruction is the pixels that `frames` marks as missing."""
    occluder = OccluderEstimate(None, np.zeros_like(frames.valid_weight))
    occlusion = Occlusion(LayerMotion.from_homographies(plane, frames.shape), occluder)
    for levels in _COARSE_FLOW_LEVELS:
        occlusion = Occlusion(_refine_scene_flow(frames, occlusion, levels, config), occluder)
    return _follow_depth_edges(frames, occlusion, config)


def estimate_transient_occlusion(frames: FrameStack, plane: Array, config: MotionConfig) -> Occlusion:
    """Like `estimate_occlusion`, for occluders that move independently."""
    motion = LayerMotion.from_homographies(plane, frames.shape)
    occluder = OccluderEstimate(None, detect_transient_occluders(frames, motion, config)[0])
    return Occlusion(_refine_scene_flow(frames, Occlusion(motion, occluder), _COARSE_FLOW_LEVELS[-1], config), occluder)


def refine_occlusion(frames: FrameStack, occlusion: Occlusion, config: MotionConfig) -> Occlusion:
    """Refine the motions at the higher resolution of `frames`, and a rigid occluder's mask by the frames' votes."""
    occluder = occlusion.occluder.resize_to(frames.shape)
    occlusion = Occlusion(occlusion.scene_motion.resize_to(frames.shape), occluder)
    levels = (4, 2, 1) if frames.compute_scale_factor(config) < _MAX_FULL_DETAIL_FLOW_SCALE else (2,)
    scene_motion = _refine_scene_flow(frames, occlusion, levels, config)
    if occluder.motion is not None:
        occluder = OccluderFit(frames, scene_motion, config).refine_estimate(occluder, (2,))
    return Occlusion(scene_motion, occluder)


def _pool_opacity(
    prediction: FusionMaps,
    valid_weight: Array,
    scene_motion: LayerMotion,
    motion: LayerMotion | None,
    config: MotionConfig,
) -> OccluderEstimate:
    """Pool the predicted opacities of frames that `scene_motion` aligns, if `motion` makes them agree."""
    frame_count, threshold = len(scene_motion), config.occluder.opacity_threshold
    inverse_maps = map_stack(scene_motion.compute_inverse_map, frame_count)
    opacity = map_stack(
        lambda n: remap_image(resize_image(prediction.opacity[n], scene_motion.frame_shape), inverse_maps[n]),
        frame_count,
    )
    if motion is not None:
        is_network_input = np.isin(range(frame_count), select_network_frames(frame_count))
        confidence = remap_weight_stack(valid_weight, inverse_maps) * is_network_input[:, None, None]
        motion = refine_occluder_flow(motion, scene_motion, opacity, confidence, (4, 2, 2, 1), config)
        sampling_maps = map_stack(motion.compute_sampling_map, frame_count)
        weights = remap_weight_stack(confidence, sampling_maps)
        aligned_opacity = remap_image_stack(opacity, sampling_maps)
        pooled_opacity = (weights * aligned_opacity).sum(0) / (weights.sum(0) + 1e-3)
        occluded_weight = weights * (aligned_opacity > threshold)
        overlap = (occluded_weight * (pooled_opacity > threshold)).sum()
        if overlap >= config.occluder.min_rigid_overlap * occluded_weight.sum():
            return OccluderEstimate(motion, to_float32(pooled_opacity > threshold), pooled_opacity)
    return OccluderEstimate(None, to_float32(opacity > threshold))


def _refine_scene_flow(
    frames: FrameStack, occlusion: Occlusion, levels: tuple[int, ...], config: MotionConfig
) -> LayerMotion:
    """Refine the scene's flow on the unoccluded pixels."""
    occluder_motion, is_coarse = occlusion.occluder.motion, frames.compute_scale_factor(config) < 1.1
    motion = refine_flow(
        occlusion.scene_motion,
        frames.srgb if is_coarse else frames.luminance[..., None],
        occlusion.occluder.mask_frames(frames).valid_weight,
        levels,
        config.occluder.scene_flow_smoothness,
        config,
        parallax=None if occluder_motion is None else occlusion.scene_motion.compute_relative_motion(occluder_motion),
        gradient_noise=config.noise_std,
    )
    if occluder_motion is None or not is_coarse:
        return motion
    # On a mesh over a textureless scene the flow tracks the occluder, and is wrong in the transition too.
    disparity, threshold = _compute_relative_disparity(motion, occluder_motion), config.occluder.max_relative_disparity
    labels = cv2.connectedComponents(np.uint8(disparity > threshold))[1]
    scene_mask = ~np.isin(labels, labels[disparity > 2 * threshold])
    return replace(motion, flows=np.stack([inpaint_push_pull(flow, scene_mask) for flow in motion.flows]))


def _compute_relative_disparity(scene_motion: LayerMotion, occluder_motion: LayerMotion) -> Array:
    """Return a map of the scene's disparity, from 0 at its main plane to 1 at the occluder's plane."""
    flows = scene_motion.flows
    parallax = scene_motion.compute_relative_motion(occluder_motion)
    parallax = np.stack([resize_image(displacements, flows.shape[1:3]) for displacements in parallax])
    return np.einsum("nyxk,nyxk->yx", flows, parallax) / (np.einsum("nyxk,nyxk->yx", parallax, parallax) + 1e-6)


def _follow_depth_edges(frames: FrameStack, occlusion: Occlusion, config: MotionConfig) -> Occlusion:
    """Replace the smooth flow by that of a depth map, where the unoccluded pixels match clearly better.

    A smooth flow bridges a dense occluder more reliably, but cannot follow a depth edge.
    """
    smooth_motion, occluder_motion = occlusion.scene_motion, occlusion.occluder.motion
    masked = occlusion.occluder.mask_frames(frames)
    depth_motion = SceneMatcher(masked, smooth_motion.homographies, config.depth).estimate_motion(occluder_motion)
    (smooth_cost, smooth_overlap), (cost, overlap) = (
        _compute_matching_cost(masked, motion, config) for motion in (smooth_motion, depth_motion)
    )
    is_better = (smooth_cost - cost > config.occluder.min_depth_gain) & (overlap > smooth_overlap / 2)
    if occluder_motion is not None:
        is_near = _compute_relative_disparity(depth_motion, occluder_motion) > config.occluder.max_relative_disparity
        is_better &= cv2.dilate(np.uint8(is_near), np.ones((9, 9))) == 0
    smooth_flows = np.stack([resize_image(flow, frames.shape) for flow in smooth_motion.flows])
    flows = np.where(is_better[..., None], depth_motion.flows, smooth_flows)
    return replace(occlusion, scene_motion=replace(smooth_motion, flows=flows))


def _compute_matching_cost(frames: FrameStack, motion: LayerMotion, config: MotionConfig) -> tuple[Array, Array]:
    """Return the (h, w) local mean Cauchy loss between pairs of aligned frames, and the weight of those pairs."""
    sampling_maps = map_stack(motion.compute_sampling_map, min(len(frames), _MATCHING_FRAME_COUNT))
    aligned = remap_image_stack(frames.luminance, sampling_maps) / (2 * config.noise_std)
    weights = remap_weight_stack(frames.valid_weight, sampling_maps)
    weights[1:] *= 0.3  # pairs with the reference frame count more
    cost, total_weight = np.zeros((2, *frames.shape), np.float32)
    for i, j in itertools.combinations(range(len(aligned)), 2):
        weight = weights[i] * weights[j]
        cost += weight * np.log1p(np.square(aligned[i] - aligned[j]))
        total_weight += weight
    total_weight = apply_gaussian_blur(total_weight, _MATCHING_SIGMA)
    return apply_gaussian_blur(cost, _MATCHING_SIGMA) / (total_weight + 0.015), total_weight
