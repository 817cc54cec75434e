"""Refining a confirmed reflection: the depth behind it, the tone curve, its colour, its flow and its detail."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from seethru._core.stage_logging import log_stage
from seethru._imgproc.filters import average_channels, compute_gradient_magnitude, map_stack
from seethru._motion.compositing import compute_geometric_median
from seethru._motion.config import MotionConfig
from seethru._motion.hypotheses import TwoLayerHypothesis
from seethru._motion.layer_motion import LayerMotion, remap_image_stack, remap_weight_stack
from seethru._motion.optical_flow import refine_flow
from seethru._motion.planes import LayerPlanes, build_obstruction_motion
from seethru._motion.reflection import ReflectionEstimate, ReflectionFit, apply_gain_fields
from seethru._motion.scene_depth import SceneMatcher
from seethru._motion.sequence import FrameSequence, FrameStack

_logger = logging.getLogger(__name__)

_MIN_SCENE_FRACTION = 0.1  # of a pixel's intensity, which is kept for matching however bright the reflection is
_SCENE_GRADIENT_NOISE = 0.02  # per pixel
_REFLECTION_GRADIENT_NOISE = 0.002  # per pixel
_SWEEP_FLOW_LEVELS = (8, 4, 4, 2)
_LIGHT_FIELD_FLOW_LEVELS = ((4, 3, 2, 2), (2, 1), (2, 1), (1,))


@dataclass(frozen=True, eq=False)
class RefinedReflection:
    """A reflection, and the frames from which it can be subtracted.

    Attributes:
        sequence: The frames, with the tone curve under which the layers add.
        scene_motion: The scene's motion.
        estimate: The reflection.
        explained_fraction: The fraction of the aligned frames' differences that it explains at its edges.
    """

    sequence: FrameSequence
    scene_motion: LayerMotion
    estimate: ReflectionEstimate
    explained_fraction: float


def refine_sweep_reflection(sequence: FrameSequence, hypothesis: TwoLayerHypothesis) -> RefinedReflection:
    """Refine the reflection of `hypothesis`, whose frames come from `sequence`."""
    scene, estimate = hypothesis.scene, hypothesis.reflection
    gray, config = scene.frames.gray, scene.config
    with log_stage(_logger, "estimate depth without the reflection"):
        subtracted = gray.linear - estimate.render_unaligned(hypothesis.scene_motion)
        subtracted_frames = FrameStack(np.maximum(subtracted, _MIN_SCENE_FRACTION * gray.linear), gray.valid_weight)
        matcher = SceneMatcher(subtracted_frames, scene.plane, config.depth)
        scene_motion = matcher.estimate_motion(estimate.motion.resize_to(gray.shape))

    with log_stage(_logger, "refine reflection") as values:
        curves = [sequence.curve]
        if sequence.curve.tone == "srgb":
            curves.append(replace(sequence.curve, tone_coefficients=(config.camera_contrast, 0.0)))
        coarse_pixel_count, fine_pixel_count = config.reflection.coarse_pixel_count, config.low_resolution_pixel_count
        candidates = []
        for curve in curves:
            frames = (
                scene.frames if curve is sequence.curve else replace(sequence, curve=curve).resize_frames(gray.shape)
            )
            fit = ReflectionFit(frames, scene_motion, config.reflection)
            candidate = fit.refine_estimate(estimate, coarse_pixel_count, (1,))
            candidates.append(
                (fit.compute_explained_fraction(candidate, coarse_pixel_count), curve, frames, fit, candidate)
            )
        explained_fraction, curve, frames, fit, estimate = max(
            candidates,
            key=lambda candidate: (
                candidate[0] + config.reflection.min_tone_curve_gain * (candidate[1] is sequence.curve)
            ),
        )
        estimate = fit.refine_estimate(estimate, coarse_pixel_count, (1,))
        estimate = _refine_reflection_flow(frames, scene_motion, estimate, _SWEEP_FLOW_LEVELS, config)
        estimate = fit.refine_estimate(estimate, fine_pixel_count, (1,))
        estimate = estimate.suppress_noise(hypothesis.reflection_evidence.region_mask, config.reflection)
        values.update(explained_fraction=explained_fraction, tone_coefficients=curve.tone_coefficients)
    return RefinedReflection(replace(sequence, curve=curve), scene_motion, estimate, explained_fraction)


def estimate_light_field_reflection(
    sequence: FrameSequence, planes: LayerPlanes, coarse_shape: tuple[int, int], config: MotionConfig
) -> RefinedReflection | None:
    """Separate two layers that move only a few pixels apart between the views of a light field.

    Args:
        sequence: The views.
        planes: The layers' planes, for views of `coarse_shape`.
        coarse_shape: The height and width at which `planes` were estimated.
        config: The engine's settings.

    Returns:
        The reflection, or None if there is none that explains `config.min_explained_fraction` of the differences.
    """
    if planes.foreground is None or not planes.is_distinct:
        return None
    with log_stage(_logger, "estimate reflection") as values:
        frames = sequence.downsample_frames(config.light_field_pixel_count)
        scene_motion = LayerMotion.from_homographies(planes.scene, coarse_shape).resize_to(frames.shape)
        motion = build_obstruction_motion(planes.scene, planes.foreground, coarse_shape, config)
        fit = ReflectionFit(frames, scene_motion, config.light_field_reflection)
        estimate = fit.refine_estimate(ReflectionEstimate.from_motion(motion), frames.pixel_count, (1,))
        for levels in _LIGHT_FIELD_FLOW_LEVELS:
            scene_motion = _refine_scene_flow(frames, scene_motion, estimate, config)
            estimate = _refine_reflection_flow(frames, scene_motion, estimate, levels, config)
            fit = ReflectionFit(frames, scene_motion, config.light_field_reflection)
            estimate = fit.refine_estimate(estimate, frames.pixel_count, (1,))
        values["explained_fraction"] = explained_fraction = fit.compute_explained_fraction(estimate, frames.pixel_count)
    if explained_fraction < config.min_explained_fraction:
        return None
    return RefinedReflection(sequence, scene_motion, estimate, explained_fraction)


def _refine_scene_flow(
    frames: FrameStack, scene_motion: LayerMotion, estimate: ReflectionEstimate, config: MotionConfig
) -> LayerMotion:
    """Refine the scene's flow on `frames` less the reflection."""
    subtracted = FrameStack(frames.linear - estimate.render_unaligned(scene_motion), frames.valid_weight)
    return refine_flow(
        scene_motion,
        subtracted.luminance[..., None],
        frames.valid_weight,
        (2, 1),
        config.reflection.flow_smoothness,
        config,
        parallax=scene_motion.compute_relative_motion(estimate.motion),
        gradient_noise=_SCENE_GRADIENT_NOISE,
    )


def _refine_reflection_flow(
    frames: FrameStack,
    scene_motion: LayerMotion,
    estimate: ReflectionEstimate,
    levels: tuple[int, ...],
    config: MotionConfig,
) -> ReflectionEstimate:
    """Refine the reflection's flow on `frames` less the scene, because what it shows has depth too."""
    estimate = estimate.resize_to(frames.shape)
    gray_estimate = replace(estimate, linear=average_channels(estimate.linear)[..., None])
    aligned = frames.gray.warp_to_reference(scene_motion)
    linear = apply_gain_fields(aligned.linear, estimate.log_gains.mean(2, keepdims=True))
    scenes = linear - gray_estimate.render_aligned(scene_motion)
    scene = compute_geometric_median(scenes, aligned.valid_weight + 1e-6, config.reflection.noise_std)
    # The scene's edges leave a residual, however well they are aligned.
    weight = estimate.reflectance / (1 + np.square(compute_gradient_magnitude(scene) / _SCENE_GRADIENT_NOISE))
    inverse_maps = map_stack(scene_motion.compute_inverse_map, len(frames))
    motion = refine_flow(
        estimate.motion,
        remap_image_stack(linear - scene, inverse_maps),
        remap_weight_stack(aligned.valid_weight * weight, inverse_maps),
        levels,
        config.reflection.flow_smoothness,
        config,
        parallax=scene_motion.compute_relative_motion(estimate.motion),
        gradient_noise=_REFLECTION_GRADIENT_NOISE,
    )
    return replace(estimate, motion=motion)
