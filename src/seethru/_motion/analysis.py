"""Coarse analysis of a frame sequence: the camera's motion, the layers' planes and the type of obstruction."""

import logging
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from seethru._core.arrays import Array, to_float32
from seethru._core.images import ImageStack
from seethru._core.srgb import from_linear
from seethru._core.stage_logging import log_stage
from seethru._core.tone_curve import ToneCurve
from seethru._fusion.consistency import estimate_scene_gains, is_illumination_change, is_linear_mixture
from seethru._imgproc.filters import (
    apply_gaussian_blur,
    compute_vector_norm,
    estimate_white_level,
    limit_shape,
    map_stack,
    resize_image,
)
from seethru._imgproc.warping import make_pixel_grid
from seethru._motion.config import MotionConfig
from seethru._motion.hypotheses import OpaqueScene
from seethru._motion.layer_motion import LayerMotion
from seethru._motion.planes import LayerPlanes, compute_single_layer_residual, find_dominant_plane, find_layer_planes
from seethru._motion.reflection_refinement import RefinedReflection, estimate_light_field_reflection
from seethru._motion.selection import ModelSelector
from seethru._motion.sequence import MIN_FRAME_COUNT, FrameSequence, FrameStack, find_sequence_defect

_logger = logging.getLogger(__name__)


@dataclass(eq=False)
class MotionAnalysis:
    """Features of a frame sequence. Each is computed on first access.

    Attributes:
        sequence: The frames that show the reference frame's scene, with gains that match its exposure.
        frames: The same frames at the coarse resolution.
        dominant_homographies: (N, 3, 3) homographies of the layer with the most edges.
        dropped_indices: The indices of the frames that do not match the reference frame.
        config: The engine's settings.
        is_light_field: Whether the frames are views of a light field.
    """

    sequence: FrameSequence
    frames: FrameStack
    dominant_homographies: Array
    dropped_indices: tuple[int, ...]
    config: MotionConfig
    is_light_field: bool = False

    @cached_property
    def planes(self) -> LayerPlanes:
        """The layers' planes, ordered on the assumption that the foreground is a reflection."""
        with log_stage(_logger, "find layer planes") as values:
            neighbor_indices = self.sequence.neighbor_indices
            planes = find_layer_planes(self.frames, self.dominant_homographies, neighbor_indices, self.config)
            values.update(has_foreground=planes.is_distinct, prominence_ratio=planes.prominence_ratio)
        return planes

    @cached_property
    def selector(self) -> ModelSelector:
        """The tests of what obstructs the scene."""
        scene = OpaqueScene(self.frames, self.planes.scene, self.config)
        return ModelSelector(scene, self.planes, self.sequence.neighbor_indices)

    @cached_property
    def has_transient_occluders(self) -> bool:
        """Whether single frames are dark where the others agree, which an additive reflection cannot cause.

        A fence causes that too, but it moves rigidly over the entire frame.
        """
        config = self.config
        luminance, overlap_mask = self._aligned_luminance
        smoothed = [apply_gaussian_blur(from_linear(frame, "srgb"), 1) for frame in luminance]
        darkest, second_darkest, *_, brightest = np.sort(smoothed, 0)
        changed_mask = overlap_mask & (brightest - darkest > config.min_transient_contrast / 2)
        outlier_mask = (
            overlap_mask
            & (second_darkest - darkest > config.min_transient_contrast)
            & (brightest - second_darkest < 2 * config.noise_std)
        )
        outlier_count = cv2.erode(np.uint8(outlier_mask), None).sum()
        has_dark_outliers = outlier_count > config.min_transient_fraction * changed_mask.sum()
        # With a static camera, only a moving object makes the frames differ at constant exposure.
        has_static_change = self.camera_motion < config.min_relative_motion / 4 and changed_mask.any()
        if (
            self.is_mixture
            or not (has_dark_outliers or (has_static_change and self.has_constant_exposure))
            or self._is_illumination_change()
        ):
            return False
        if not self.planes.is_distinct:
            return True
        return bool(changed_mask.sum() < config.max_transient_coverage * overlap_mask.sum())

    @cached_property
    def light_field_reflection(self) -> RefinedReflection | None:
        """The reflection that moves between the views of a light field, if there is one."""
        return estimate_light_field_reflection(self.sequence, self.planes, self.frames.shape, self.config)

    @cached_property
    def is_translucent(self) -> bool:
        """Whether two additive layers explain a light field's views far better than one opaque surface does."""
        if not self.is_light_field:
            return False
        single_layer_residual = compute_single_layer_residual(self.frames.luminance, self.config)
        if single_layer_residual < self.config.min_single_layer_residual or self.light_field_reflection is None:
            return False
        two_layer_residual = 1 - self.light_field_reflection.explained_fraction
        return two_layer_residual < self.config.max_two_layer_residual_ratio * min(single_layer_residual, 0.5)

    @cached_property
    def camera_motion(self) -> float:
        """The largest median displacement of the dominant layer, as a fraction of the longer image side."""
        motion = LayerMotion.from_homographies(self.dominant_homographies, self.frames.shape)
        grid = make_pixel_grid(self.frames.shape)
        displacements = (
            np.median(compute_vector_norm(motion.compute_sampling_map(n) - grid)[::8, ::8]) for n in range(len(motion))
        )
        return float(max(displacements)) / max(self.frames.shape)

    @cached_property
    def is_mixture(self) -> bool:
        """Whether the aligned frames are linear mixtures of a few static images, as with a rotating polarizer."""
        return is_linear_mixture(*self._aligned_luminance)

    @cached_property
    def has_constant_exposure(self) -> bool:
        """Whether the frames have equal means once the scene's gain is divided out, as when a foreground only moves."""
        luminance, overlap_mask = self._aligned_luminance
        # Without the blur, misaligned edges would lower the gain estimates.
        smoothed = map_stack(lambda n: apply_gaussian_blur(luminance[n], 3), len(luminance))[..., None]
        equalized = (luminance / estimate_scene_gains(smoothed, smoothed[0])[..., None])[:, overlap_mask]
        return bool(np.ptp(equalized.mean(1)) < self.config.exposure_tolerance * equalized.mean())

    @property
    def has_parallax(self) -> bool:
        """Whether the camera was translated, as opposed to held at one position with some shake."""
        if self.camera_motion <= self.config.min_relative_motion:
            return not self.is_mixture and self.planes.is_distinct
        is_shake = self.camera_motion <= self.config.max_camera_shake
        resembles_fixed_camera = is_shake and self.is_mixture and not self.has_constant_exposure
        if not resembles_fixed_camera or self.planes.is_distinct:
            return True
        reflection = self.selector.reflection
        return bool(reflection and reflection.hypothesis and reflection.strength > self.config.evidence.sweep_strength)

    def _is_illumination_change(self) -> bool:
        """Return whether the frames differ only in illumination, as under moving clouds."""
        luminance, overlap_mask = self._aligned_luminance
        shape = limit_shape(overlap_mask.shape, self.config.low_resolution_pixel_count)
        normalized = luminance / estimate_white_level(luminance[0])
        reference, *other_frames = (resize_image(frame, shape)[..., None] for frame in normalized)
        weight = to_float32(resize_image(to_float32(overlap_mask), shape) > 0.99)
        return all(is_illumination_change(reference, frame, weight, 0) for frame in other_frames)

    @cached_property
    def _aligned_luminance(self) -> tuple[Array, Array]:
        """(N, h, w) linear luminance aligned on the dominant layer, and the (h, w) mask where all frames are valid."""
        aligned = self.frames.gray.warp_to_plane(self.dominant_homographies)
        overlap_mask = cv2.erode(aligned.valid_weight.min(0), np.ones((9, 9), np.uint8)) > 0
        return aligned.linear[..., 0], overlap_mask


@dataclass(frozen=True)
class UnusableSequence:
    """Frames that the motion engine cannot process. `reason` names the cause and the remedy."""

    reason: str


def analyze_motion(
    stack: ImageStack, reference_index: int, curve: ToneCurve, config: MotionConfig
) -> MotionAnalysis | UnusableSequence:
    """Track the dominant layer, drop the frames that lack it, and equalize the exposures.

    Args:
        stack: The frames, in capture order.
        reference_index: The frame to reconstruct.
        curve: The frames' tone curve.
        config: The engine's settings, which the analysis holds for all later stages.

    Returns:
        The analysis, whose other features are computed on demand; or why these frames are not a usable sequence.
    """
    if reason := find_sequence_defect(stack.pixels, stack.valid_mask, reference_index):
        return UnusableSequence(reason)
    sequence = FrameSequence.from_frames(stack.pixels, stack.valid_mask, curve, reference_index, config)
    with log_stage(_logger, "track dominant layer") as values:
        pixel_count = np.clip(sequence.pixel_count / 3, config.coarse_pixel_count / 2, config.coarse_pixel_count)
        frames = sequence.downsample_frames(pixel_count)
        homographies, correlations = find_dominant_plane(frames, sequence.neighbor_indices, config)
        keep_mask = correlations > config.min_frame_correlation
        keep_mask[0] = True
        dropped_indices = tuple(sorted(sequence.frame_indices[~keep_mask].tolist()))
        values.update(coarse_shape=frames.shape, frame_count=len(frames), dropped_indices=dropped_indices)
    if keep_mask.sum() < MIN_FRAME_COUNT:
        return UnusableSequence(
            f"{len(dropped_indices)} of the {len(frames) - 1} frames that were compared with the reference frame have "
            "too little in common with it; give sharp frames of one scene, in order, with small steps between them"
        )
    sequence = sequence.select_frames(keep_mask)
    frames = frames.select_frames(keep_mask)
    homographies = homographies[keep_mask]
    gains = frames.warp_to_plane(homographies).estimate_gains()
    return MotionAnalysis(sequence.apply_gains(gains), frames.apply_gains(gains), homographies, dropped_indices, config)
