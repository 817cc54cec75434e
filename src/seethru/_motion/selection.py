"""Model selection: whether a sweep shows an occluder, a reflection or nothing, and which plane is the scene."""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from seethru._core.stage_logging import log_stage
from seethru._core.threads import map_threads
from seethru._fusion.network import FusionMaps
from seethru._imgproc.filters import compute_vector_norm
from seethru._motion.config import MotionConfig
from seethru._motion.hypotheses import OpaqueScene, TwoLayerHypothesis
from seethru._motion.layer_motion import LayerMotion
from seethru._motion.planes import (
    LayerPlanes,
    compute_occluded_fraction,
    compute_plane_distance,
    find_planes_by_opacity,
    find_residual_plane,
    predict_low_resolution,
    score_scene_plane,
)
from seethru._motion.reflection import ReflectionEstimate, ReflectionFit
from seethru._motion.sequence import FrameStack

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ReflectionSelection:
    """A confirmed reflection.

    Attributes:
        hypothesis: Its plane and the scene's, or None if no plane predicts it, as with a reflection of a deep room.
        strength: Its evidence divided by the least that confirms a reflection.
    """

    hypothesis: TwoLayerHypothesis | None
    strength: float


class ModelSelector:
    """Tests the explanations of a sweep against one opaque scene. Each test runs when its result is first needed."""

    def __init__(self, scene: OpaqueScene, planes: LayerPlanes, neighbor_indices: list[int]) -> None:
        """`planes` are those of the two strongest layers, and `scene` is aligned on the first."""
        self.null_hypothesis = scene
        self._planes, self._neighbor_indices, self._config = planes, neighbor_indices, scene.config

    @cached_property
    def occluder_score(self) -> float:
        """By how much an occluder outscores both the opaque scene and a reflection, in nats per pixel.

        A dense fence leaves little to predict the reference frame from, so the network's opinion is added as a prior.
        """
        config, index = self._config.evidence, self._occluder_order
        opaque_fraction = compute_occluded_fraction(self._predictions[index], self._config)
        score = config.opacity_prior_weight * opaque_fraction
        if self._hypotheses:
            score += self._hypotheses[index].occluder_evidence.mean
            if config.min_occluder_score / 2 < score < config.decisive_occluder_score and self._reflection_hypothesis:
                # Added light also explains a bright fence before a dark scene, so it counts less if that looks opaque.
                weight = float(np.interp(opaque_fraction, config.opaque_fraction_range, (1, 0.4)))
                score -= weight * max(self._reflection_hypothesis.reflection_evidence.mean, 0)
        _logger.info("occluder score %.2f, threshold %.2f", score, config.min_occluder_score)
        return score

    @property
    def is_occluded(self) -> bool:
        """Whether an occluder is confirmed: by its score or, if no reflection is, by its local evidence."""
        config = self._config.evidence
        if self.occluder_score > config.min_occluder_score:
            return True
        local_evidence = self._hypotheses[self._occluder_order].occluder_evidence.local if self._hypotheses else 0
        return local_evidence > config.min_local_occluder_evidence and self.reflection is None

    @property
    def rigid_occluder_fraction(self) -> float:
        """The fraction of the reference frame that a confirmed rigid occluder covers."""
        if not (self._hypotheses and self.is_occluded):
            return 0.0
        return float(self._hypotheses[self._occluder_order].occluder.frame_masks[0].mean())

    def find_occluder_planes(self) -> tuple[LayerPlanes, FusionMaps]:
        """Return the planes of the scene and of an occluder, and the network's prediction for that scene.

        They are the two strongest planes or, if they score higher, planes that are tracked by the predicted opacity.
        """
        frames, config, index = self.null_hypothesis.frames, self._config, self._occluder_order
        planes = self._planes.swap_layers() if index else self._planes
        scores = [score_scene_plane(prediction, config) for prediction in self._predictions]
        if planes.is_distinct and scores[index] > config.decisive_prominence_ratio * min(scores):
            return planes, self._predictions[index]
        with log_stage(_logger, "track opaque edges") as values:
            prediction = self._predictions[index]
            candidate = find_planes_by_opacity(frames, planes.scene, prediction, self._neighbor_indices, config)
            if candidate is None:
                return planes, prediction
            prediction = predict_low_resolution(frames, candidate.scene, "blocked", config)
            # At low resolution, a few small raindrops cover too few pixels to determine a plane.
            is_reliable = compute_occluded_fraction(prediction, config) > config.occluded_fraction_threshold
            values["is_accepted"] = is_accepted = is_reliable and score_scene_plane(prediction, config) > scores[index]
        return (candidate, prediction) if is_accepted else (planes, self._predictions[index])

    @cached_property
    def reflection(self) -> ReflectionSelection | None:
        """The reflection that predicts the reference frame best, or None if none is confirmed."""
        config, best = self._config.evidence, self._reflection_hypothesis
        if best is None or best.reflection_evidence.local < config.decisive_reflection_evidence:
            weak = self._find_weak_reflection()
            min_score = best.reflection_evidence.total + config.search_penalty if best else -np.inf
            if weak and weak.reflection_evidence.total > min_score:
                best = weak
        evidence = best.reflection_evidence.local if best else 0.0
        threshold = self._compute_reflection_threshold()
        is_rigid = evidence > 0.8 * threshold
        if evidence < config.decisive_reflection_evidence:
            evidence += config.transparency_weight * float(self.null_hypothesis.transparency.mean())
        _logger.info("reflection evidence %.4f, threshold %.4f", evidence, threshold)
        strength = evidence / threshold
        return ReflectionSelection(best if is_rigid else None, strength) if strength > 1 else None

    def _compute_reflection_threshold(self) -> float:
        """Return the local evidence that confirms a reflection.

        Chance alone yields more where the opaque scene fits badly, as when the subject moves, and in small frames.
        """
        config, loss = self._config.evidence, self.null_hypothesis.loss
        mean_loss = max(float(loss.mean()), config.noise_loss)
        size_factor = max(1, self._config.low_resolution_pixel_count / loss.size)
        return config.min_relative_evidence * mean_loss * size_factor * max(1, mean_loss / config.nonrigid_loss) ** 3

    def _find_weak_reflection(self) -> TwoLayerHypothesis | None:
        """Search for a plane again after alignment by depth, because a scene's parallax outweighs a weak reflection."""
        scene, config, known_plane = self.null_hypothesis, self._config, self._planes.foreground
        plane = find_residual_plane(
            scene.frames.gray, scene.motion, self._neighbor_indices, config, config.weak_layer_pixel_count
        )[0]
        if plane is None or (
            known_plane is not None
            and compute_plane_distance(known_plane, plane, scene.frames.shape) < 1.5 * config.min_relative_motion
        ):
            return None
        return TwoLayerHypothesis(scene, plane, scene, np.inf)

    @cached_property
    def _hypotheses(self) -> list[TwoLayerHypothesis]:
        """Each of the two planes as the scene, behind the other."""
        scene, planes = self.null_hypothesis, self._planes
        if planes.foreground is None:
            return []
        other = OpaqueScene(scene.frames, planes.foreground, self._config)
        return [
            TwoLayerHypothesis(scene, planes.foreground, scene, planes.prominence_ratio),
            TwoLayerHypothesis(other, planes.scene, scene, 1 / planes.prominence_ratio),
        ]

    @cached_property
    def _reflection_hypothesis(self) -> TwoLayerHypothesis | None:
        """The planes in the order that suits a reflection.

        Two added layers predict the frames equally well in either order, so the order comes from priors: the scene is
        the more prominent, and the network expects a smaller error when it recovers it.
        """
        frames, planes, config = self.null_hypothesis.frames, self._planes, self._config
        if planes.foreground is None or planes.prominence_ratio > config.max_swapped_prominence_ratio:
            return self._hypotheses[0] if self._hypotheses else None
        error, swapped_error = map_threads(
            lambda plane: predict_low_resolution(frames, plane, "moving", config).predicted_error.mean() ** 2,
            (planes.scene, planes.foreground),
        )
        return self._hypotheses[int(error > planes.prominence_ratio * swapped_error)]

    @cached_property
    def _predictions(self) -> list[FusionMaps]:
        """The network's occluder for each plane as the scene."""
        frames, planes = self.null_hypothesis.frames, self._planes
        homographies = (
            [planes.scene, planes.foreground]
            if planes.foreground is not None and planes.is_distinct
            else [planes.scene]
        )
        return map_threads(lambda plane: predict_low_resolution(frames, plane, "blocked", self._config), homographies)

    @property
    def _occluder_order(self) -> int:
        """The index of the plane that is the scene if the other is opaque."""
        return int(np.argmax([score_scene_plane(prediction, self._config) for prediction in self._predictions]))


def select_reflection_behind_occluder(
    frames: FrameStack,
    scene_motion: LayerMotion,
    occluder_motion: LayerMotion,
    neighbor_indices: list[int],
    config: MotionConfig,
) -> ReflectionEstimate | None:
    """Find a reflection in frames from which an occluder was removed.

    Args:
        frames: Unaligned frames at the coarse resolution, from `OccluderFit.fill_frames`.
        scene_motion: The scene's motion.
        occluder_motion: The occluder's motion. A layer that moves like it is only the occluder's residue.
        neighbor_indices: From `FrameSequence.neighbor_indices`.
        config: The engine's settings.

    Returns:
        The reflection, or None if none is confirmed.
    """
    plane = find_residual_plane(frames, scene_motion, neighbor_indices, config, config.weak_layer_pixel_count)[0]
    if plane is None:
        return None
    scene = OpaqueScene(frames, scene_motion.homographies, config, scene_motion)
    hypothesis = TwoLayerHypothesis(scene, plane, scene, np.inf)
    distance = compute_vector_norm(occluder_motion.compute_relative_motion(hypothesis.obstruction_motion)).mean((1, 2))
    is_distinct = distance.max() > 1.5 * config.min_relative_motion * max(frames.shape)
    if not is_distinct or hypothesis.reflection_evidence.local < config.evidence.min_second_layer_evidence:
        return None
    fit = ReflectionFit(frames, scene_motion, config.reflection)
    estimate = fit.refine_estimate(hypothesis.reflection, config.reflection.coarse_pixel_count, (1, 1))
    estimate = fit.refine_estimate(estimate, config.low_resolution_pixel_count, (1,))
    return estimate.suppress_noise(hypothesis.reflection_evidence.region_mask, config.reflection)
