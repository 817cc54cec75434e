"""Removing the obstruction from the reference frame of a handheld sequence.

Frame n, with gain g_n, shows a rigid scene S through a reflection R and an occluder of opacity a and colour F:

    g_n I_n = (1 - a(U_n)) (S(W_n) + R(V_n)) + F(U_n)

W_n follows from one depth per pixel, and U_n and V_n are nearly planar. A layer is used only if it helps to predict the
reference frame from the other frames. The result is the reference frame less R, and other frames where a is not zero.

References:
    Xue, Rubinstein, Liu and Freeman, "A computational approach for obstruction-free photography", 2015.
    Liu, Lai, Yang, Chuang and Huang, "Learning to see through obstructions", 2020.
"""

import logging
from dataclasses import replace

import numpy as np

from seethru._core.arrays import Array, Shape, normalize_to_float, to_float32
from seethru._core.errors import InputError
from seethru._core.progress import ProgressCallback
from seethru._core.stage_logging import log_stage
from seethru._fusion.candidates import CANDIDATE_COUNT
from seethru._fusion.consistency import compute_srgb_luminance
from seethru._fusion.network import FusionMaps
from seethru._imgproc.filters import apply_gaussian_blur, limit_shape, resize_image
from seethru._motion.analysis import MotionAnalysis
from seethru._motion.config import MotionConfig
from seethru._motion.layer_motion import LayerMotion
from seethru._motion.occluder import OccluderEstimate, OccluderFit
from seethru._motion.occluder_refinement import (
    Occlusion,
    estimate_masked_occlusion,
    estimate_occlusion,
    estimate_transient_occlusion,
    refine_occlusion,
)
from seethru._motion.occluder_removal import remove_occluder
from seethru._motion.planes import LayerPlanes
from seethru._motion.reflection import ReflectionEstimate, compute_gain_fields
from seethru._motion.reflection_refinement import refine_sweep_reflection
from seethru._motion.reflection_removal import FusionMethod, remove_reflection
from seethru._motion.result import MotionReconstruction, ObstructionType
from seethru._motion.selection import select_reflection_behind_occluder
from seethru._motion.sequence import FrameSequence, FrameStack
from seethru._motion.transients import detect_transient_occluders

_logger = logging.getLogger(__name__)

_SATURATION_FRACTION = 0.97  # of the reference frame's maximum; brighter pixels may be clipped
_FUSION_PIXEL_DIVISOR = 7  # full resolution divided by fusion resolution, within `fusion_pixel_count_range`


def reconstruct_sequence(
    analysis: MotionAnalysis,
    obstruction_type: ObstructionType | None,
    progress: ProgressCallback,
    *,
    use_network: bool = True,
) -> MotionReconstruction:
    """Separate the reference frame into the scene and the obstruction.

    Args:
        analysis: From `analyze_motion`. It holds the frames and the settings.
        obstruction_type: What to remove, or None to detect it.
        progress: Receives each stage's description and the completed fraction.
        use_network: Whether to fuse with the network when removing a reflection. An occluder always needs it.

    Returns:
        The layers at full resolution, and their metrics.

    Raises:
        InputError: The camera did not move enough to separate the layers.
    """
    frames, config = analysis.frames, analysis.config
    progress("Identifying the obstruction", 0.0)
    if obstruction_type == "masked":
        occlusion = estimate_masked_occlusion(frames, analysis.dominant_homographies, config)
        return _reconstruct_behind_occluder(analysis, occlusion, "masked", progress)

    is_camera_static = analysis.camera_motion < config.min_relative_motion
    if obstruction_type != "reflection" and analysis.has_transient_occluders:
        occlusion = estimate_transient_occlusion(frames, analysis.dominant_homographies, config)
        # Marks on glass look like passers-by, but one rigid layer explains them.
        min_rigid_fraction = config.min_rigid_coverage * occlusion.occluder.mask[0].mean()
        if is_camera_static or analysis.selector.rigid_occluder_fraction <= min_rigid_fraction:
            result = _reconstruct_behind_occluder(analysis, occlusion, "passers-by", progress)
            if result.obstruction_type or obstruction_type is None:
                return result

    # With a static camera, the absence of relative motion is no evidence that the scene is unobstructed.
    if is_camera_static and not analysis.planes.is_distinct and analysis.has_constant_exposure:
        raise InputError(
            "the frames show too little movement to separate the scene from an obstruction; "
            "move the camera sideways by 5 to 20 cm instead of only turning it"
        )
    if obstruction_type == "reflection" or (obstruction_type is None and not analysis.selector.is_occluded):
        return _reconstruct_behind_reflection(analysis, "learned" if use_network else "median", progress)
    progress("Finding the occluder", 0.2)
    with log_stage(_logger, "estimate occluder") as values:
        planes, prediction = analysis.selector.find_occluder_planes()
        occlusion = estimate_occlusion(frames, planes, prediction, config)
        values["is_rigid"] = is_rigid = occlusion.occluder.motion is not None
    if occlusion.occluder.mask.mean() < config.occluder.min_fraction and frames.valid_weight[0].all():
        return _keep_reference_frame(analysis)
    result = _reconstruct_behind_occluder(analysis, occlusion, obstruction_type or "both", progress)
    return replace(result, planes=planes) if is_rigid else result


def _keep_reference_frame(analysis: MotionAnalysis) -> MotionReconstruction:
    scene = analysis.selector.null_hypothesis
    result = MotionReconstruction.from_reference_frame(analysis.sequence, scene.motion)
    error = float(np.abs(scene.aligned_frames.luminance[1:] - scene.aligned_frames.luminance[0]).mean())
    is_inconsistent = bool(scene.loss.mean() > analysis.config.evidence.max_opaque_loss)
    return replace(result, predicted_error=error, is_inconsistent=is_inconsistent)


def _reconstruct_behind_reflection(
    analysis: MotionAnalysis, method: FusionMethod, progress: ProgressCallback
) -> MotionReconstruction:
    """Subtract the reflection, if one is confirmed, and fuse the frames to remove its residue."""
    sequence, planes, config = analysis.sequence, analysis.planes, analysis.config
    progress("Solving for the reflection", 0.2)
    reflection = analysis.light_field_reflection if analysis.is_light_field else None
    is_weak = False
    if reflection is None:
        selection = analysis.selector.reflection
        if selection is None and analysis.frames.valid_weight[0].all():
            return _keep_reference_frame(analysis)
        is_weak = selection is None or selection.strength < config.evidence.good_reflection_strength
        planes = LayerPlanes(planes.scene)
        if selection and (hypothesis := selection.hypothesis):
            reflection = refine_sweep_reflection(sequence, hypothesis)
            planes = LayerPlanes(hypothesis.scene.plane, hypothesis.obstruction_plane, hypothesis.prominence_ratio)

    progress("Blending the frames", 0.6)
    with log_stage(_logger, "remove reflection") as values:
        pixel_count = np.clip(sequence.pixel_count / _FUSION_PIXEL_DIVISOR, *config.fusion_pixel_count_range)
        if reflection is None:
            scene = analysis.selector.null_hypothesis
            scene_motion, estimate, transparency = scene.motion, None, scene.transparency
        else:
            sequence, estimate, transparency = reflection.sequence, reflection.estimate, None
            scene_motion = reflection.scene_motion.resize_to(analysis.frames.shape)
            if estimate.motion.frame_shape == sequence.shape and analysis.is_light_field:
                method, pixel_count = "reference", sequence.pixel_count  # no finer detail is left to remove
        frames = sequence.downsample_frames(pixel_count)
        removal = remove_reflection(frames, scene_motion, estimate, transparency, method, config)
        aligned, fusion_maps = removal.aligned, removal.fusion_maps
        reference_luminance = compute_srgb_luminance(aligned.linear[0], 1)
        scene_luminance = compute_srgb_luminance(fusion_maps.fuse_images(aligned.linear), 1)
        difference = apply_gaussian_blur(reference_luminance - scene_luminance, 1) * aligned.valid_weight[0]
        magnitude = float(np.sqrt(np.mean(np.square(difference))))
        values.update(method=method, removed_magnitude=magnitude, depth_edge_fraction=removal.depth_edge_fraction)

    progress("Blending the frames", 0.8)
    # Where every frame is clipped but the scene is darker, the value is an estimate.
    clipped_mask = aligned.linear.min((0, 3)) > _SATURATION_FRACTION * aligned.linear[0].max()
    inpainted_mask = clipped_mask & (scene_luminance < config.inpainted_luminance_ratio * reference_luminance)
    with log_stage(_logger, "render layers"):
        layers = sequence.render_layers(
            scene_motion, _limit_fusion_resolution(sequence, scene_motion, fusion_maps, config)
        )
    return MotionReconstruction(
        layers=layers,
        visibility=_upsample_visibility(aligned.valid_weight.mean(0) * ~inpainted_mask, sequence.shape),
        opacity=np.zeros(sequence.shape, np.float32),
        obstruction_type="reflection",
        sequence=sequence,
        scene_motion=scene_motion,
        planes=planes,
        removed_magnitude=magnitude,
        predicted_error=float(fusion_maps.predicted_error.mean()),
        explained_fraction=reflection.explained_fraction if reflection else 0.0,
        is_incomplete=is_weak or removal.depth_edge_fraction > config.max_depth_edge_fraction,
        is_order_ambiguous=planes.prominence_ratio < config.decisive_prominence_ratio,
    )


def _limit_fusion_resolution(
    sequence: FrameSequence, scene_motion: LayerMotion, fusion_maps: FusionMaps, config: MotionConfig
) -> FusionMaps:
    """Return maps that take all detail above `config.max_fused_pixel_count` from the reference frame.

    The motion is not accurate enough to align such detail, and a reflection rarely has any.
    """
    if sequence.pixel_count <= 2 * config.max_fused_pixel_count or sequence.valid is not None:
        return fusion_maps
    frames = sequence.downsample_frames(config.max_fused_pixel_count)
    linear = frames.warp_to_reference(scene_motion.resize_to(frames.shape)).linear
    change = fusion_maps.fuse_images(linear) - linear[0]
    return replace(fusion_maps, weights=np.ones_like(linear[:1, :1, :1]), offset=change)


def _reconstruct_behind_occluder(
    analysis: MotionAnalysis, occlusion: Occlusion, obstruction_type: ObstructionType, progress: ProgressCallback
) -> MotionReconstruction:
    """Refine the coarse `occlusion`, and replace the masked pixels. With "both", also look for a reflection."""
    sequence, frames, config = analysis.sequence, analysis.frames, analysis.config
    # With more frames than the network takes, the resolution is lowered to keep the runtime constant.
    fine_frames = sequence.downsample_frames(config.fine_pixel_count * min(1, CANDIDATE_COUNT / len(frames)))
    medium_frames = fine_frames.resize_to(
        limit_shape(fine_frames.shape, (fine_frames.pixel_count * frames.pixel_count) ** 0.5)
    )
    reflection = _find_hidden_reflection(analysis, occlusion) if obstruction_type == "both" else None
    if reflection is not None:
        medium_frames, fine_frames = (
            _subtract_reflection(level, occlusion.scene_motion, reflection) for level in (medium_frames, fine_frames)
        )
    elif obstruction_type == "both":
        obstruction_type = "occluder"

    unremoved_fraction = 0.0
    progress("Refining the outline", 0.5)
    with log_stage(_logger, "refine occluder") as values:
        occlusion = refine_occlusion(medium_frames, occlusion, config)
        if obstruction_type == "passers-by":
            masks, unremoved_fraction = detect_transient_occluders(medium_frames, occlusion.scene_motion, config)
            occlusion = replace(occlusion, occluder=OccluderEstimate(None, masks))
            values["unremoved_fraction"] = unremoved_fraction
            if masks[0].mean() < config.occluder.min_fraction / 10 and frames.valid_weight[0].all():
                result = MotionReconstruction.from_reference_frame(
                    sequence, occlusion.scene_motion.resize_to(frames.shape)
                )
                return replace(result, unremoved_fraction=unremoved_fraction)
        progress("Refining the outline", 0.65)
        occlusion = refine_occlusion(fine_frames, occlusion, config)
        values["fine_shape"] = fine_frames.shape

    progress("Rebuilding what was hidden", 0.85)
    with log_stage(_logger, "remove occluder") as values:
        removal = remove_occluder(fine_frames, occlusion, config)
        fusion_maps = removal.fusion_maps
        opacity = resize_image(1 - np.square(1 - fusion_maps.opacity[0]), sequence.shape)
        if reflection is not None:
            weights = fusion_maps.weights * compute_gain_fields(reflection.log_gains, fine_frames.shape)
            added_light = np.einsum(
                "nyxc,nyxc->yxc", fusion_maps.weights, reflection.render_aligned(occlusion.scene_motion)
            )
            fusion_maps = replace(fusion_maps, weights=weights, offset=fusion_maps.offset - added_light)
        layers = sequence.render_layers(occlusion.scene_motion, fusion_maps)
        reference = normalize_to_float(sequence.pixels[sequence.frame_indices[0]])
        if reflection is None:
            np.copyto(layers[0], reference, where=opacity[..., None] == 0)
            np.multiply(reference, opacity[..., None], out=layers[1])
        else:
            layers[1] += (reference - layers[1]) * opacity[..., None]
        values.update(occluder_contrast=removal.occluder_contrast, frame_disagreement=removal.frame_disagreement)
    coarse_motion = occlusion.scene_motion.resize_to(frames.shape)
    return MotionReconstruction(
        layers=layers,
        visibility=_upsample_visibility(removal.visibility, sequence.shape),
        opacity=opacity,
        obstruction_type=obstruction_type,
        sequence=sequence,
        scene_motion=coarse_motion,
        planes=LayerPlanes(coarse_motion.homographies),
        removed_magnitude=removal.occluder_contrast,
        predicted_error=removal.frame_disagreement,
        unremoved_fraction=unremoved_fraction,
        is_incomplete=reflection is not None,
    )


def _find_hidden_reflection(analysis: MotionAnalysis, occlusion: Occlusion) -> ReflectionEstimate | None:
    """Return the reflection that the frames show once a rigid occluder is removed from each, if one is confirmed."""
    if occlusion.occluder.motion is None:
        return None
    frames = OccluderFit(analysis.frames, occlusion.scene_motion, analysis.config).fill_frames(occlusion.occluder)
    return select_reflection_behind_occluder(
        frames, occlusion.scene_motion, occlusion.occluder.motion, analysis.sequence.neighbor_indices, analysis.config
    )


def _subtract_reflection(frames: FrameStack, scene_motion: LayerMotion, reflection: ReflectionEstimate) -> FrameStack:
    """Return unaligned `frames` less `reflection`, with the gains under which it was estimated."""
    gains = compute_gain_fields(reflection.log_gains, frames.shape)
    linear = frames.linear * gains - reflection.render_unaligned(scene_motion.resize_to(frames.shape))
    return FrameStack(linear.clip(0), frames.valid_weight)


def _upsample_visibility(visibility: Array, shape: Shape) -> Array:
    """Upsample `visibility` so that inpainted pixels keep the value zero."""
    observed_mask = resize_image(to_float32(visibility == 0), shape) < 0.5
    return resize_image(to_float32(visibility), shape) * observed_mask
