"""Detecting transient occluders, such as pedestrians, from the agreement between frames.

A median fails in a crowd, where most frames may be occluded. The scene is therefore accepted only where most frames
agree. Elsewhere one source frame is selected: one that is unoccluded nearby, resembles its surroundings and agrees with
other frames.

References:
    Agarwala and others, "Interactive digital photomontage", 2004.
"""

import itertools

import cv2
import numpy as np

from seethru._core.arrays import Array, to_float32
from seethru._imgproc.filters import (
    apply_gaussian_blur,
    average_channels,
    compute_channel_rms,
    compute_gradient_magnitude,
    map_stack,
    multiply_by_weight,
)
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._motion.config import MotionConfig
from seethru._motion.layer_motion import LayerMotion, remap_image
from seethru._motion.sequence import FrameStack

_MIN_CONSENSUS_FRACTION = 0.4  # of the frames, which must agree with one more frame to determine the scene
_MISSING_PIXEL_PENALTY = 9  # exceeds any difference between scores


def detect_transient_occluders(
    frames: FrameStack, scene_motion: LayerMotion, config: MotionConfig
) -> tuple[Array, float]:
    """Mask the transient occluders of each frame, so that every scene point stays unmasked in some frame.

    Args:
        frames: Unaligned frames.
        scene_motion: The scene's motion at the resolution of `frames`.
        config: The engine's settings.

    Returns:
        (N, h, w) masks in each frame's coordinates, 1 where it is occluded, and the fraction of the reference frame
        that shows a moving object which cannot be removed.
    """
    aligned = frames.warp_to_reference(scene_motion)
    frame_count = len(frames)
    selection_sigma = config.selection_sigma * frames.compute_scale_factor(config)
    similarity = _compute_pairwise_similarity(aligned, config)
    support = similarity.sum(1) - 1
    consensus_mask = support.max(0) > _MIN_CONSENSUS_FRACTION * frame_count
    visibility = support / np.maximum(support.max(0), 1e-6)
    weights = np.square(np.square(visibility)) + 1e-9
    weighted_frames = list(map(multiply_by_weight, aligned.srgb, weights / weights.sum(0), strict=True))
    context = inpaint_push_pull(np.sum(weighted_frames, 0), consensus_mask)

    def score_frame(index: int) -> Array:
        nearby_visibility = inpaint_push_pull(visibility[index, ..., None], consensus_mask)[..., 0]
        context_cost = config.context_distance_weight * compute_channel_rms(aligned.srgb[index] - context)
        score = apply_gaussian_blur(nearby_visibility - context_cost + support[index] / frame_count, selection_sigma)
        return score - _MISSING_PIXEL_PENALTY * (1 - aligned.valid_weight[index])

    source_indices = map_stack(score_frame, frame_count).argmax(0)
    outlier_masks = np.take_along_axis(similarity, source_indices[None, None], 1)[:, 0] < 0.5
    disk = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * round(selection_sigma) + 1,) * 2)

    def build_mask(index: int) -> Array:
        # Opening removes noise. Closing and dilation prevent the ghosting that a partly masked object would cause.
        mask = np.uint8(outlier_masks[index] & (aligned.valid_weight[index] > 0))
        opened_mask = cv2.morphologyEx(mask, cv2.MORPH_OPEN, None)
        dilated_mask = cv2.dilate(cv2.morphologyEx(opened_mask, cv2.MORPH_CLOSE, disk), disk)
        source_mask = cv2.dilate(np.uint8(source_indices == index), None, iterations=2)
        return remap_image(to_float32(dilated_mask > source_mask), scene_motion.compute_inverse_map(index))

    masks = map_stack(build_mask, frame_count)
    occluded_mask = masks[0] > 0.5
    masks[0] = _select_removable_regions(occluded_mask, source_indices, similarity, aligned.valid_weight, config)
    return masks, float(np.mean(occluded_mask > masks[0]))


def _select_removable_regions(
    occluded_mask: Array, source_indices: Array, similarity: Array, valid_weight: Array, config: MotionConfig
) -> Array:
    """Drop the regions whose replacement would have long seams, as an object that moves without leaving does."""
    rows = np.arange(source_indices.shape[0])[:, None]
    columns = np.arange(source_indices.shape[1])
    seam_mask = np.zeros(source_indices.shape, bool)
    for axis in (0, 1):
        adjacent_indices = np.roll(source_indices, 1, axis)
        min_similarity = config.min_seam_similarity * valid_weight[adjacent_indices, rows, columns]
        seam_mask |= similarity[source_indices, adjacent_indices, rows, columns] < min_similarity
    labels = cv2.connectedComponents(cv2.dilate(np.uint8(occluded_mask), None, iterations=4))[1]
    seam_lengths = np.bincount(labels.ravel(), seam_mask.ravel())
    areas = np.bincount(labels.ravel())
    is_removable = seam_lengths < config.max_relative_seam_length * np.sqrt(areas)
    return to_float32(occluded_mask & is_removable[labels])


def _compute_pairwise_similarity(aligned: FrameStack, config: MotionConfig) -> Array:
    """Return the (N, N, h, w) local similarity of each pair of frames, in [0, 1]."""
    frame_count = len(aligned)
    scale = aligned.compute_scale_factor(config)
    gradient_magnitudes = [compute_gradient_magnitude(frame) for frame in aligned.srgb]
    similarity = np.ones((frame_count, frame_count, *aligned.shape), np.float32)
    for i, j in itertools.combinations(range(frame_count), 2):
        # Different dark objects have similar values, so the tolerance is lower in dark regions.
        brightness = np.minimum(aligned.luminance[i] + aligned.luminance[j], 1)
        common_gradient = np.minimum(gradient_magnitudes[i], gradient_magnitudes[j])
        tolerance = (0.5 + 3 * brightness) * config.noise_std + 2 * config.alignment_tolerance * scale * common_gradient
        squared_difference = average_channels(np.square(aligned.srgb[i] - aligned.srgb[j]))
        distance = apply_gaussian_blur(squared_difference / tolerance**2, config.similarity_sigma * scale)
        overlap = aligned.valid_weight[i] * aligned.valid_weight[j]
        similarity[i, j] = similarity[j, i] = overlap / (1 + np.square(distance))
    return similarity
