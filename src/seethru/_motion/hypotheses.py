"""The explanations of a sweep that are compared: one opaque scene, or a scene behind a reflection or an occluder."""

import logging
from dataclasses import dataclass
from functools import cached_property

from seethru._core.arrays import Array
from seethru._core.stage_logging import log_stage
from seethru._imgproc.filters import limit_shape
from seethru._motion.config import MotionConfig
from seethru._motion.layer_motion import LayerMotion
from seethru._motion.occluder import OccluderEstimate, OccluderFit
from seethru._motion.planes import build_obstruction_motion
from seethru._motion.reflection import ReflectionEstimate, ReflectionFit, apply_gain_fields
from seethru._motion.scene_depth import SceneMatcher
from seethru._motion.sequence import FrameStack
from seethru._motion.verification import (
    Evidence,
    compare_losses,
    compute_prediction_loss,
    compute_transparency_map,
)

_logger = logging.getLogger(__name__)

_INITIAL_TOLERANCES = (2, 1, 1)  # of the reflection's first iterations, in units of the noise
_INITIAL_FLOW_LEVELS = ((4, 2), (2,))  # of the occluder's first iterations


@dataclass(frozen=True, eq=False)
class OpaqueScene:
    """The null hypothesis: a rigid scene with nothing in front of it. Each property is computed on first access.

    Attributes:
        frames: Unaligned frames at the coarse resolution.
        plane: (N, 3, 3) homographies of the scene's main plane.
        config: The engine's settings.
        known_motion: The scene's motion, if it is not to be estimated from `frames`.
    """

    frames: FrameStack
    plane: Array
    config: MotionConfig
    known_motion: LayerMotion | None = None

    @cached_property
    def matcher(self) -> SceneMatcher:
        return SceneMatcher(self.frames, self.plane, self.config.depth)

    @cached_property
    def motion(self) -> LayerMotion:
        """The scene's motion, with one disparity for each pixel."""
        with log_stage(_logger, "estimate depth"):
            return self.known_motion or self.matcher.estimate_motion()

    @cached_property
    def aligned_frames(self) -> FrameStack:
        """The frames in gray, aligned by `motion`, with equal exposure."""
        aligned = self.frames.gray.warp_to_reference(self.motion)
        return aligned.apply_gains(aligned.estimate_gains())

    @cached_property
    def loss(self) -> Array:
        """The map of `compute_prediction_loss`, at the low resolution."""
        shape = limit_shape(self.frames.shape, self.config.low_resolution_pixel_count)
        return compute_prediction_loss(self.aligned_frames.resize_to(shape), self.config.evidence)

    @cached_property
    def transparency(self) -> Array:
        """The map of `compute_transparency_map`."""
        return compute_transparency_map(self.aligned_frames, self.motion, self.config.evidence)


@dataclass(frozen=True, eq=False)
class TwoLayerHypothesis:
    """A scene, and a plane that may hold a reflection or an occluder. Each property is computed on first access.

    Attributes:
        scene: The frames and the scene's main plane.
        obstruction_plane: (N, 3, 3) homographies of the other layer.
        null_hypothesis: The opaque scene that the layers are compared with.
        prominence_ratio: The scene's prominence divided by the other layer's.
    """

    scene: OpaqueScene
    obstruction_plane: Array
    null_hypothesis: OpaqueScene
    prominence_ratio: float

    @cached_property
    def obstruction_motion(self) -> LayerMotion:
        scene = self.scene
        return build_obstruction_motion(scene.plane, self.obstruction_plane, scene.frames.shape, scene.config)

    @cached_property
    def scene_motion(self) -> LayerMotion:
        """The scene's motion, which does not follow the obstruction."""
        with log_stage(_logger, "estimate depth behind a plane"):
            return self.scene.known_motion or self.scene.matcher.estimate_motion(self.obstruction_motion)

    @cached_property
    def reflection(self) -> ReflectionEstimate:
        """A gray reflection, fitted at the solver's lowest resolution."""
        estimate = ReflectionEstimate.from_motion(self.obstruction_motion)
        pixel_count = self.scene.config.reflection.coarse_pixel_count
        return self._reflection_fit.refine_estimate(estimate, pixel_count, _INITIAL_TOLERANCES)

    @cached_property
    def reflection_evidence(self) -> Evidence:
        """How much a reflection that is solved for without the reference frame improves that frame's prediction."""
        aligned, config = self._aligned_frames, self.scene.config
        with log_stage(_logger, "cross-validate reflection") as values:
            held_out = self._reflection_fit.refit_without_reference(self.reflection, config.low_resolution_pixel_count)
            reflections = held_out.render_aligned(self.scene_motion.resize_to(aligned.shape))
            predictions = apply_gain_fields(aligned.linear, held_out.log_gains) - reflections + reflections[0]
            values["evidence"] = evidence = self._evaluate_predictions(FrameStack(predictions, aligned.valid_weight))
        return evidence

    @cached_property
    def occluder(self) -> OccluderEstimate:
        """An occluder that is fitted without the network."""
        estimate = OccluderEstimate.from_motion(self.obstruction_motion)
        for flow_levels in _INITIAL_FLOW_LEVELS:
            estimate = self._occluder_fit.refine_estimate(estimate, flow_levels)
        return estimate

    @cached_property
    def occluder_evidence(self) -> Evidence:
        """How much an occluder whose colour is estimated without the reference frame improves its prediction."""
        with log_stage(_logger, "cross-validate occluder") as values:
            predictions = self._occluder_fit.predict_reference(self.occluder)
            values["evidence"] = evidence = self._evaluate_predictions(
                predictions.resize_to(self._aligned_frames.shape)
            )
        return evidence

    def _evaluate_predictions(self, predictions: FrameStack) -> Evidence:
        config = self.scene.config.evidence
        loss, loss_without_layer = (
            compute_prediction_loss(frames, config) for frames in (predictions, self._aligned_frames)
        )
        return compare_losses(loss, self.null_hypothesis.loss, loss_without_layer, config)

    @cached_property
    def _aligned_frames(self) -> FrameStack:
        aligned = self.scene.frames.gray.warp_to_reference(self.scene_motion)
        return aligned.resize_to(limit_shape(aligned.shape, self.scene.config.low_resolution_pixel_count))

    @cached_property
    def _reflection_fit(self) -> ReflectionFit:
        return ReflectionFit(self.scene.frames.gray, self.scene_motion, self.scene.config.reflection)

    @cached_property
    def _occluder_fit(self) -> OccluderFit:
        return OccluderFit(self.scene.frames, self.scene_motion, self.scene.config)
