"""Estimating a rigid occluder, by testing on its own canvas whether it explains the frames better than the scene."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from seethru._core.arrays import Array, Shape, to_float32
from seethru._core.jit import jit_kernel
from seethru._core.srgb import to_linear
from seethru._core.threads import map_row_bands
from seethru._imgproc.filters import apply_gaussian_blur, average_channels, map_stack, multiply_by_weight, resize_image
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._motion.compositing import compute_geometric_median
from seethru._motion.config import MotionConfig
from seethru._motion.layer_motion import LayerMotion, remap_image, remap_image_stack, remap_weight, remap_weight_stack
from seethru._motion.optical_flow import refine_flow
from seethru._motion.sequence import FrameStack

_OPACITY_GRADIENT_NOISE = 0.04  # opacity per pixel
_DENSITY_SIGMA = 6  # coarse pixels over which the occluder's density is measured
_MIN_SUPPORT = 0.4  # the weight of a background that is inpainted from nearby pixels


@dataclass(frozen=True, eq=False)
class OccluderEstimate:
    """An occluder.

    Attributes:
        motion: Its motion, or None if it is not rigid, as with pedestrians.
        mask: 1 where it is and 0 elsewhere: one map on the canvas of `motion`, or without one, a map for each frame.
        opacity: The network's estimate on the canvas, at any resolution, if the network has run.
    """

    motion: LayerMotion | None
    mask: Array
    opacity: Array | None = None

    @classmethod
    def from_motion(cls, motion: LayerMotion) -> OccluderEstimate:
        """Return an empty occluder, from which a fit can start."""
        return cls(motion, np.zeros(motion.canvas_shape, np.float32))

    def resize_to(self, shape: Shape) -> OccluderEstimate:
        """Return the estimate for frames that are resized to `shape`."""
        if self.motion is None:
            return OccluderEstimate(None, np.stack([resize_image(mask, shape) for mask in self.mask]))
        motion = self.motion.resize_to(shape)
        return OccluderEstimate(motion, resize_image(self.mask, motion.canvas_shape), self.opacity)

    @cached_property
    def frame_masks(self) -> Array:
        """(N, h, w) masks in the coordinates of each frame, dilated by one pixel for the occluder's blurred edge."""
        return self._warp_to_frames(lambda mask: cv2.dilate(mask, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))))

    def mask_frames(self, frames: FrameStack) -> FrameStack:
        """Return `frames` with `frame_masks` marked as missing."""
        return frames.replace_weights(frames.valid_weight * (1 - self.frame_masks)) if self.mask.any() else frames

    def compute_soft_masks(self, scale: float) -> Array:
        """Return (N, h, w) masks that fall from 1 to 0 over the blurred edge. `scale` is pixels per coarse pixel."""

        def blur_edge(mask: Array) -> Array:
            outside_distance = cv2.distanceTransform(np.uint8(mask < 0.5), cv2.DIST_L2, 5)
            inside_distance = cv2.distanceTransform(np.uint8(mask >= 0.5), cv2.DIST_L2, 5)
            edge_width = 1.5 * scale + 0.7
            return 1 - np.square(((outside_distance - inside_distance + scale / 2) / edge_width).clip(0, 1))

        return self._warp_to_frames(blur_edge)

    def _warp_to_frames(self, transform: Callable[[Array], Array]) -> Array:
        """Apply `transform` to the mask, and return the result in the coordinates of each frame."""
        motion = self.motion
        if motion is None:
            return map_stack(lambda n: transform(self.mask[n]), len(self.mask))
        values = transform(self.mask)
        return map_stack(lambda n: remap_weight(values, motion.compute_inverse_map(n)), len(motion))


class OccluderFit:
    """Frames and the scene's motion, to which a rigid occluder is fitted."""

    def __init__(self, frames: FrameStack, scene_motion: LayerMotion, config: MotionConfig) -> None:
        self._frames, self._scene_motion, self._config = frames, scene_motion, config
        self._scene_maps = map_stack(scene_motion.compute_sampling_map, len(frames))
        self._inverse_maps = map_stack(scene_motion.compute_inverse_map, len(frames))
        self._aligned = remap_image_stack(frames.srgb, self._scene_maps)

    def refine_estimate(self, estimate: OccluderEstimate, flow_levels: tuple[int, ...]) -> OccluderEstimate:
        """Refine the occluder's motion at `flow_levels`, and classify each pixel of its canvas."""
        assert estimate.motion is not None
        frames, config = self._frames, self._config
        scale = frames.compute_scale_factor(config)
        backgrounds, confidence = self._predict_backgrounds(estimate.mask_frames(frames).valid_weight)

        def compute_soft_mask(index: int) -> Array:
            # The occluder's shape is the same in every frame but its contrast is not, so the residual is saturated.
            residual = average_channels(np.square(frames.srgb[index] - backgrounds[index]))
            return residual / (residual + 4 * config.noise_std**2)

        soft_masks = map_stack(compute_soft_mask, len(frames))
        motion = refine_occluder_flow(estimate.motion, self._scene_motion, soft_masks, confidence, flow_levels, config)
        votes = self._compute_votes(motion, backgrounds, confidence)[0]
        score = apply_gaussian_blur(votes, 0.7 * scale**0.5)
        if estimate.opacity is not None:
            opacity = resize_image(estimate.opacity, motion.canvas_shape)
            score += config.occluder.opacity_weight * (opacity - config.occluder.neutral_opacity)
            # Within a dense occluder few frames show the scene, so a false positive costs more.
            density = apply_gaussian_blur(
                to_float32(score > config.occluder.score_thresholds[0]), _DENSITY_SIGMA * scale
            )
            score -= config.occluder.density_weight * density
        mask = _threshold_with_hysteresis(score, config.occluder.score_thresholds)
        return OccluderEstimate(motion, mask, estimate.opacity)

    def predict_reference(self, estimate: OccluderEstimate) -> FrameStack:
        """Return the reference frame, then its prediction from each other frame and the occluder, in gray.

        The occluder's colour, and the scene behind it, are estimated without the reference frame.
        """
        assert estimate.motion is not None
        visibility = estimate.mask_frames(self._frames).valid_weight.copy()
        visibility[0] = 0
        backgrounds, confidence = self._predict_backgrounds(visibility, has_reference=False)
        confidence[0] = 0
        window = estimate.motion.reference_slices
        occluded = average_channels(self._compute_votes(estimate.motion, backgrounds, confidence)[1][window])
        scenes = average_channels(self._aligned)
        scenes += (average_channels(backgrounds[0]) - scenes) * (1 - remap_weight_stack(visibility, self._scene_maps))
        predictions = np.where(estimate.mask[window] > 0, occluded, scenes)
        predictions[0] = self._frames.luminance[0]
        valid_weight = remap_weight_stack(self._frames.valid_weight, self._scene_maps)
        return FrameStack(to_linear(predictions.clip(0), "srgb")[..., None], valid_weight)

    def fill_frames(self, estimate: OccluderEstimate) -> FrameStack:
        """Return every frame without the occluder. What it hides gets the scene, and the added light around it."""
        frames = estimate.mask_frames(self._frames)
        backgrounds = to_linear(self._predict_backgrounds(frames.valid_weight)[0].clip(0), "srgb")

        def fill_frame(index: int) -> Array:
            visible_mask = cv2.erode(frames.valid_weight[index], None) > 0.9
            return backgrounds[index] + inpaint_push_pull(frames.linear[index] - backgrounds[index], visible_mask)

        return FrameStack(map_stack(fill_frame, len(frames)).clip(0), self._frames.valid_weight)

    def _predict_backgrounds(self, visibility: Array, *, has_reference: bool = True) -> tuple[Array, Array]:
        """Return each frame's (N, h, w, C) prediction without the occluder, and its (N, h, w) support by the others."""
        weights = remap_weight_stack(visibility, self._scene_maps)
        total_weight = weights.sum(0)
        min_weights = np.full((len(weights), 1, 1), 1e-3, np.float32)
        min_weights[0] *= has_reference
        scene = compute_geometric_median(self._aligned, weights + min_weights, self._config.noise_std)
        # A frame must not predict itself. Where only one frame shows the scene, the surroundings predict it.
        is_shared = total_weight > 1.3
        inpainted = inpaint_push_pull(scene, is_shared)
        min_support = np.minimum(apply_gaussian_blur(to_float32(is_shared), max(scene.shape) / 120), _MIN_SUPPORT)
        detail = scene - inpainted

        def predict_frame(index: int) -> Array:
            support = np.minimum(2 * (total_weight - weights[index]), 1)
            return remap_image(inpainted + multiply_by_weight(detail, support), self._inverse_maps[index])

        def compute_confidence(index: int) -> Array:
            support = np.clip(total_weight - weights[index], min_support, 1)
            return self._frames.valid_weight[index] * remap_weight(support, self._inverse_maps[index])

        return map_stack(predict_frame, len(weights)), map_stack(compute_confidence, len(weights))

    def _compute_votes(self, motion: LayerMotion, backgrounds: Array, confidence: Array) -> tuple[Array, Array]:
        sampling_maps = map_stack(motion.compute_sampling_map, len(motion))
        return compute_occluder_votes(
            remap_image_stack(self._frames.srgb, sampling_maps),
            remap_image_stack(backgrounds, sampling_maps),
            remap_weight_stack(confidence, sampling_maps),
            self._config,
        )


def refine_occluder_flow(
    motion: LayerMotion,
    scene_motion: LayerMotion,
    opacity: Array,
    confidence: Array,
    levels: tuple[int, ...],
    config: MotionConfig,
) -> LayerMotion:
    """Refine an occluder's `motion` on (N, h, w) maps of its `opacity` in each frame, with `refine_flow`."""
    return refine_flow(
        motion,
        opacity[..., None],
        confidence,
        levels,
        config.occluder.flow_smoothness,
        config,
        parallax=scene_motion.compute_relative_motion(motion),
        gradient_noise=_OPACITY_GRADIENT_NOISE,
    )


def _threshold_with_hysteresis(score: Array, thresholds: tuple[float, float]) -> Array:
    """Return 1 for the connected regions above the first threshold that reach the second, and 0 elsewhere."""
    count, labels = cv2.connectedComponents(np.uint8(score > thresholds[0]))
    return to_float32(np.bincount(labels[score > thresholds[1]], minlength=count) > 0)[labels]


def compute_occluder_votes(
    samples: Array, backgrounds: Array, weights: Array, config: MotionConfig
) -> tuple[Array, Array]:
    """Test at each pixel whether an occluder explains the samples better than the scene alone does.

    The occluder adds one colour to a fraction of the scene, which covers ink, dirt and blurred edges.

    Args:
        samples: (N, H, W, C) frames, aligned on the occluder.
        backgrounds: (N, H, W, C) prediction of `samples` without the occluder.
        weights: (N, H, W) confidence in `backgrounds`.
        config: The engine's settings.

    Returns:
        (H, W) votes, from -1 for the scene to 1 for the occluder, and the occluder's (H, W, C) prediction of the
        first frame.
    """
    votes, prediction = np.empty(samples.shape[1:3], np.float32), np.empty(samples.shape[1:], np.float32)
    variance, max_transmittance = (
        np.float32(samples.shape[3] * config.noise_std**2),
        np.float32(config.occluder.max_transmittance),
    )
    max_error = np.float32(samples.shape[3] * config.occluder.outlier_error**2)

    def compute_band(start: int, stop: int) -> None:
        _compute_vote_rows(
            samples, backgrounds, weights, variance, max_transmittance, max_error, start, stop, votes, prediction
        )

    map_row_bands(compute_band, len(votes))
    return votes, prediction


@jit_kernel
def _compute_vote_rows(
    samples: Array,
    backgrounds: Array,
    weights: Array,
    noise_variance: np.float32,
    max_transmittance: np.float32,
    max_error: np.float32,
    start: int,
    stop: int,
    votes: Array,
    prediction: Array,
) -> None:
    frame_count, _, width, channel_count = samples.shape
    sample_mean, background_mean = np.empty(channel_count, np.float32), np.empty(channel_count, np.float32)
    zero = np.float32(0)
    for y in range(start, stop):
        for x in range(width):
            total_weight = np.float32(1e-9)
            for n in range(frame_count):
                total_weight += weights[n, y, x]
            covariance, variance = zero, np.float32(1e-9)
            for k in range(channel_count):
                sample_sum, background_sum = zero, zero
                for n in range(frame_count):
                    sample_sum += weights[n, y, x] * samples[n, y, x, k]
                    background_sum += weights[n, y, x] * backgrounds[n, y, x, k]
                sample_mean[k], background_mean[k] = sample_sum / total_weight, background_sum / total_weight
                for n in range(frame_count):
                    deviation = backgrounds[n, y, x, k] - background_mean[k]
                    covariance += weights[n, y, x] * deviation * (samples[n, y, x, k] - sample_mean[k])
                    variance += weights[n, y, x] * deviation * deviation
            transmittance = min(max(covariance / variance, zero), max_transmittance)
            vote = zero
            for n in range(frame_count - 1, -1, -1):
                scene_error, occluder_error = zero, zero
                for k in range(channel_count):
                    value, background = samples[n, y, x, k], backgrounds[n, y, x, k]
                    occluded = sample_mean[k] + transmittance * (background - background_mean[k])
                    scene_error += (value - background) * (value - background)
                    occluder_error += (value - occluded) * (value - occluded)
                    prediction[y, x, k] = occluded
                # A misaligned scene has a large error too, which must not make a poor fit look good.
                scene_error = min(scene_error, max_error)
                normalizer = scene_error + occluder_error + noise_variance
                vote += weights[n, y, x] * (scene_error - occluder_error) / normalizer
            votes[y, x] = vote / (total_weight + np.float32(0.5))
