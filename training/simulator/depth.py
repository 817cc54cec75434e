"""Scenes with depth edges, and the errors that remain after their frames are aligned on the reference.

A layer of disparity `d` is displaced by `d` times a frame's displacement. The background has disparity 0, and a
reflection or an occluder about 1. Alignment subtracts an estimated disparity map from the disparity of every layer.
"""

import math
from dataclasses import dataclass

import numpy as np

from seethru._core.arrays import Array
from training.simulator.sampler import SceneSampler, blend_alpha
from training.simulator.scenes import compute_brightness, sample_source_image

Displacements = list[list[float]]
"""Each frame's (dx, dy) in normalized units, for a layer of disparity 1. The reference's is zero."""


@dataclass(frozen=True, eq=False)
class AlignedScene:
    """An unobstructed scene in each aligned frame. The reference is first, and is not warped.

    Attributes:
        frames: (N, H, W, 3) linear radiance.
        estimated_disparity: The (H, W, 1) map that the frames were aligned with, or 0 for a plane.
        invalid_masks: (N, H, W, 1) booleans: pixels that the alignment identified as hidden in each frame.
    """

    frames: Array
    estimated_disparity: Array | float
    invalid_masks: Array


@dataclass(frozen=True, eq=False)
class _OpaqueObject:
    """A fronto-parallel object.

    Attributes:
        rgba: (H, W, 4) radiance and mask in the reference frame.
        disparity: Its true disparity.
        estimated_mask: (H, W, 1) region to which the alignment assigned `disparity`; zero if it missed the object.
        highlights: (H, W, 1) specular radiance, or None for a diffuse surface.
        highlight_disparity: The disparity of `highlights`, relative to the surface.
    """

    rgba: Array
    disparity: float
    estimated_mask: Array
    highlights: Array | None
    highlight_disparity: float


def simulate_depth_alignment(
    sampler: SceneSampler, background: Array, displacements: Displacements, *, is_occluded: bool
) -> AlignedScene:
    """Add one to three opaque objects to a scene, and align its frames with an imperfect per-pixel disparity map.

    Args:
        sampler: The scene's sampler.
        background: (H, W, 3) linear radiance.
        displacements: The displacement of each frame.
        is_occluded: Keep the objects behind an occluder of disparity 1, and miss fewer of them.

    Returns:
        Frames with disocclusion bands, outline errors and moving highlights, none of which is an obstruction.
    """
    sign = 1 if is_occluded or sampler.sample_bernoulli(0.5) else -1  # a reflection can be on either side
    magnitudes = [
        sampler.sample_log_uniform(0.08, 0.6 if is_occluded else 1.3) for _ in range(sampler.rng.integers(1, 4))
    ]
    objects = [  # from far to near
        _generate_object(sampler, sign * magnitude, miss_probability=0.1 if is_occluded else 0.2)
        for magnitude in sorted(magnitudes)
    ]
    object_disparity = np.zeros((*sampler.shape, 1), np.float32)
    for item in objects:
        object_disparity = np.where(item.estimated_mask > 0.5, item.disparity, object_disparity)
    estimated_disparity = object_disparity + sampler.sample_log_uniform(0.002, 0.03) * sampler.sample_smooth_field(12)
    if sampler.sample_bernoulli(0.15):  # patches of false matches, often at the obstruction's disparity
        outlier_mask = sampler.sample_smooth_field(10) > sampler.sample_uniform(1.2, 2)
        outlier_disparity = 1.0 if sampler.sample_bernoulli(0.5) else 0.5 * sampler.sample_normal()
        estimated_disparity = np.where(outlier_mask, outlier_disparity, estimated_disparity)
    error_std = sampler.sample_log_uniform(0.05, 0.6) / sampler.pixels_per_unit
    has_visibility_test = sampler.sample_bernoulli(0.5)

    frames = np.empty((len(displacements), *background.shape), np.float32)
    invalid_masks = np.zeros((len(displacements), *sampler.shape, 1), bool)
    for index, (dx, dy) in enumerate(displacements):
        flow_x, flow_y = (
            error_std * (index > 0) * sampler.sample_smooth_field(6) - estimated_disparity * component
            for component in (dx, dy)
        )
        frame = sampler.warp_image(background, flow_x, flow_y)
        for item in objects:
            object_x, object_y = flow_x + item.disparity * dx, flow_y + item.disparity * dy
            rgba = sampler.warp_image(item.rgba, object_x, object_y)
            radiance = rgba[..., :3]
            if item.highlights is not None:
                highlights = sampler.warp_image(
                    item.highlights, object_x + item.highlight_disparity * dx, object_y + item.highlight_disparity * dy
                )
                radiance = radiance * np.exp(0.04 * sampler.sample_smooth_field(5)) + highlights
            frame = blend_alpha(frame, radiance, rgba[..., 3:])
            if has_visibility_test and index > 0:
                is_covered = sampler.warp_image(item.estimated_mask, object_x, object_y) > 0.5
                invalid_masks[index] |= is_covered & (abs(object_disparity) < abs(item.disparity) - 1e-4)
        frames[index] = frame
    return AlignedScene(frames, estimated_disparity, invalid_masks)


def _generate_object(sampler: SceneSampler, disparity: float, miss_probability: float) -> _OpaqueObject:
    """Generate an object whose estimated outline is off by 1 to 3 pixels, or is absent with `miss_probability`."""
    mask = _sample_object_mask(sampler, allow_blob=True)
    radiance = sample_source_image(sampler) * sampler.sample_log_uniform(0.4, 1.6)
    dx, dy = (
        sampler.sample_uniform(1, 3) / sampler.pixels_per_unit * sampler.sample_smooth_field(16) for _ in range(2)
    )
    estimated_mask = sampler.warp_image(mask, dx, dy)
    if sampler.sample_bernoulli(0.4):  # window-based matching dilates the foreground
        estimated_mask = (3 * sampler.blur_image(estimated_mask, sampler.sample_uniform(1, 3))).clip(0, 1)
    if sampler.sample_bernoulli(miss_probability):
        estimated_mask = np.zeros_like(mask)
    highlights = None
    if sampler.sample_bernoulli(0.35):
        field = sampler.sample_smooth_field(round(sampler.sample_log_uniform(6, 30)))
        level = sampler.sample_log_uniform(0.3, 4) * float(compute_brightness(radiance).mean())
        highlights = level * (field - sampler.sample_uniform(0.8, 1.6)).clip(0) ** 2
    highlight_disparity = 0.15 * sampler.sample_normal()
    return _OpaqueObject(
        np.concatenate([radiance, mask], -1), disparity, estimated_mask, highlights, highlight_disparity
    )


def _sample_object_mask(sampler: SceneSampler, *, allow_blob: bool) -> Array:
    """Return the mask of a silhouette, of a box that may be as thin as a pole, or of a large irregular region."""
    if allow_blob and sampler.sample_bernoulli(0.3):
        return sampler.sample_blob_mask()
    if sampler.sample_bernoulli(0.5):
        return sampler.sample_silhouette_mask()
    half_width = sampler.sample_log_uniform(0.02, 0.6)
    return sampler.sample_box_mask(half_width, sampler.sample_log_uniform(0.15, 1), 0.3 * sampler.sample_normal())


def simulate_planar_alignment(
    sampler: SceneSampler, background: Array, glass_mask: Array, displacements: Displacements, *, is_occluded: bool
) -> AlignedScene:
    """Align a scene's frames on one plane, which leaves registration errors and the parallax of other depths.

    Args:
        sampler: The scene's sampler.
        background: (H, W, 3) linear radiance.
        glass_mask: (H, W, 1) coverage of the glass. The scene outside it is often at another depth.
        displacements: The displacement of each frame.
        is_occluded: Use smaller errors, so that they are distinguishable from an occluder.

    Returns:
        The frames. The network must reproduce the reference wherever they are misaligned.
    """
    error_std = sampler.sample_log_uniform(0.1, 1.3) * sampler.sample_bernoulli(0.8) / sampler.pixels_per_unit
    outlier_mask = sampler.sample_blob_mask()
    outlier_pixels = sampler.sample_log_uniform(1, 6 if is_occluded else 15) * sampler.sample_bernoulli(0.25)
    outlier_std = outlier_mask * (outlier_pixels / sampler.pixels_per_unit)
    parallax = sampler.sample_log_uniform(0.05, 0.5 if is_occluded else 1.2)
    parallax *= math.copysign(sampler.sample_bernoulli(0.5), sampler.sample_normal())
    depth = 1 - glass_mask if sampler.sample_bernoulli(0.6) else 0
    if sampler.sample_bernoulli(0.4):  # a floor or a wall that recedes from the aligned plane
        depth = depth + 0.5 * (sampler.sample_smooth_field(2) - sampler.sample_uniform(0, 0.8)).clip(0, 2)

    frames = [background] * len(displacements)
    if parallax and sampler.sample_bernoulli(0.5):  # an object that occludes a different region in each frame
        mask = _sample_object_mask(sampler, allow_blob=False)
        object_rgba = np.concatenate([sample_source_image(sampler) * sampler.sample_log_uniform(0.5, 1.6), mask], -1)
        warped_objects = [sampler.warp_image(object_rgba, parallax * dx, parallax * dy) for dx, dy in displacements]
        frames = [blend_alpha(background, rgba[..., :3], rgba[..., 3:]) for rgba in warped_objects]

    misaligned_frames = [frames[0]]
    for frame, displacement in zip(frames[1:], displacements[1:], strict=True):
        error_x, error_y = (
            error_std * sampler.sample_smooth_field(10)
            + outlier_std * sampler.sample_smooth_field(6)
            + depth * parallax * component
            for component in displacement
        )
        misaligned_frames.append(sampler.warp_image(frame, error_x, error_y))
    return AlignedScene(np.stack(misaligned_frames), 0.0, np.zeros((len(frames), *sampler.shape, 1), bool))
