"""Simulated handheld sequences, aligned on the scene, with a moving reflection or occluder."""

import math

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.srgb import to_linear
from seethru._imgproc.filters import resize_image
from training.simulator.camera import CameraModel
from training.simulator.captures import SimulatedCapture, measure_exposure_level
from training.simulator.depth import Displacements, simulate_depth_alignment, simulate_planar_alignment
from training.simulator.sampler import SceneSampler, blend_alpha
from training.simulator.scenes import (
    generate_glass_mask,
    generate_occluder,
    generate_reflection,
    generate_scene,
    sample_source_image,
)

_FRAME_OFFSETS = (0, -1, 1, -2, 2)  # each frame's position in a sequence, relative to the reference
_DEPTH_ALIGNMENT_PROBABILITY = 0.65
# The probability that a sequence behind glass has a reflection estimate, with and without a true reflection.
_ESTIMATE_PROBABILITY = 0.6
_SPURIOUS_ESTIMATE_PROBABILITY = 0.15


def simulate_aligned_sequence(sampler: SceneSampler, *, is_occluded: bool) -> SimulatedCapture:
    """Simulate three to five handheld frames, imperfectly aligned on the scene, with a moving foreground layer.

    Args:
        sampler: The scene's sampler.
        is_occluded: Make the foreground usually an occluder, rather than usually a reflection.

    Returns:
        The capture, with the reference frame first. Its ground truth is the unobstructed reference frame.
    """
    background = generate_scene(sampler).radiance
    glass_mask = generate_glass_mask(sampler, 0.25)
    frame_offsets = _FRAME_OFFSETS[: sampler.rng.choice([3, 4, 5], p=[0.1, 0.1, 0.8])]
    displacements = _sample_displacements(sampler, frame_offsets, sampler.sample_log_uniform(0.015, 0.3))
    if sampler.sample_bernoulli(_DEPTH_ALIGNMENT_PROBABILITY):
        scene = simulate_depth_alignment(sampler, background, displacements, is_occluded=is_occluded)
    else:
        scene = simulate_planar_alignment(sampler, background, glass_mask, displacements, is_occluded=is_occluded)
    true_radiance = scene.frames[0]

    frames = scene.frames.copy()
    reflection_disparity = _sample_foreground_disparity(sampler) - scene.estimated_disparity
    reflections = None  # the dominant reflection, which is the only one that the solver models
    if sampler.sample_bernoulli(0.2 if is_occluded else 0.8):
        # If the alignment followed the reflection, the moving layer is the brighter scene, which is not an occluder.
        are_layers_swapped = not is_occluded and sampler.sample_bernoulli(0.05)
        strength_range = (1, 5) if are_layers_swapped else (0.025, 0.5 if is_occluded else 1.1)
        reflection = generate_reflection(sampler, true_radiance, *strength_range)
        reflections = _warp_reflection(sampler, reflection, glass_mask, displacements, reflection_disparity)
        frames += reflections
        if not is_occluded and sampler.sample_bernoulli(0.15):
            reflection = generate_reflection(sampler, true_radiance, 0.025, 0.4)
            disparity = _sample_foreground_disparity(sampler) - scene.estimated_disparity
            frames += _warp_reflection(sampler, reflection, glass_mask, displacements, disparity)

    opacity = np.zeros((len(frames), *sampler.shape, 1), np.float32)
    if sampler.sample_bernoulli(0.75 if is_occluded else 0.08):
        # If the alignment followed a fence, only the fence's appearance identifies it.
        is_aligned_on_fence = is_occluded and sampler.sample_bernoulli(0.1)
        if is_aligned_on_fence and sampler.sample_bernoulli(0.6):
            frames = np.stack(
                [sampler.warp_image(frame, dx, dy) for frame, (dx, dy) in zip(frames, displacements, strict=True)]
            )
        occluder = generate_occluder(sampler, true_radiance, allow_leaves=is_occluded, force_fence=is_aligned_on_fence)
        disparity = _sample_foreground_disparity(sampler)
        disparity = 0.1 * disparity if is_aligned_on_fence else disparity - scene.estimated_disparity
        occluders = _warp_layer(sampler, occluder, displacements, disparity)
        opacity = occluders[..., 3:]
        frames = frames * (1 - opacity) + occluders[..., :3]
    elif is_occluded and sampler.sample_bernoulli(0.5):  # transient occluders
        for frame, frame_opacity in zip(frames, opacity, strict=True):
            frame_opacity[:] = np.max([sampler.sample_silhouette_mask() for _ in range(sampler.rng.integers(1, 4))], 0)
            texture = sample_source_image(sampler) * sampler.sample_log_uniform(0.3, 1.5)
            frame[:] = blend_alpha(frame, texture, frame_opacity)
    is_obstructed = reflections is not None or bool(opacity.any())

    gain = sampler.sample_log_uniform(0.04, 0.55) / measure_exposure_level(frames[0])
    camera = CameraModel(sampler)
    images = _render_frames(sampler, camera, frames * gain)
    ground_truth = camera.render_ground_truth(true_radiance * gain)
    estimates = None
    estimate_probability = _SPURIOUS_ESTIMATE_PROBABILITY if reflections is None else _ESTIMATE_PROBABILITY
    if not is_occluded and sampler.sample_bernoulli(estimate_probability):
        estimates = _generate_solver_error(sampler, ground_truth, displacements, reflection_disparity)
        if reflections is not None:
            estimates += _simulate_solver_estimates(
                sampler, camera, frames * gain, reflections * (gain * (1 - opacity))
            )
        estimates = estimates.clip(0)

    for index in range(1, len(images)):  # pixels that a frame lacks are copied from the reference
        invalid_mask = _sample_out_of_frame_mask(sampler) | scene.invalid_masks[index]
        for stack in (images, opacity, estimates):
            if stack is not None:
                np.copyto(stack[index], stack[0], where=invalid_mask)
    return SimulatedCapture(images, ground_truth, is_obstructed, opacity[..., 0], estimates)


def _render_frames(sampler: SceneSampler, camera: CameraModel, frames: Array) -> Array:
    """Render (N, H, W, 3) radiance as uint8, with exposure changes and blur in all frames but the reference."""
    log_gain_std = sampler.sample_uniform(0, 0.07) * sampler.sample_bernoulli(0.6)
    images = [camera.render_image(frames[0], is_reference=True)]
    for frame in frames[1:]:
        # The spatial variation models vignetting and gloss.
        frame_gain = np.exp(log_gain_std * (sampler.sample_normal() + sampler.sample_smooth_field(3)))
        if sampler.sample_bernoulli(0.15):
            frame = sampler.blur_image(frame, sampler.sample_log_uniform(0.3, 1.2))
        images.append(camera.render_image(frame * frame_gain))
    return np.stack(images)


def _warp_reflection(
    sampler: SceneSampler, reflection: Array, glass_mask: Array, displacements: Displacements, disparity: Array
) -> Array:
    """Return the (N, H, W, 3) radiance of `reflection` in every frame. It often covers only part of the glass."""
    if sampler.sample_bernoulli(0.35):
        coverage = sampler.sample_blob_mask() if sampler.sample_bernoulli(0.6) else sampler.sample_silhouette_mask()
        reflection = reflection * sampler.blur_image(coverage, sampler.sample_log_uniform(0.5, 15))
    frames = _warp_layer(sampler, reflection, displacements, disparity)
    flicker = sampler.sample_uniform(0, 0.3) * sampler.sample_bernoulli(0.3)
    return np.stack([frame * (glass_mask * np.exp(flicker * sampler.sample_smooth_field(3))) for frame in frames])


def _simulate_solver_estimates(sampler: SceneSampler, camera: CameraModel, frames: Array, reflections: Array) -> Array:
    """Return blurred, shifted and scaled estimates of `reflections`, whose subtraction leaves fringes of both signs.

    Both arguments are (N, H, W, 3) radiance, and `frames` includes `reflections`. The solver sees only the camera's
    output, so the estimates are in sRGB-decoded values, after tone mapping and clipping.
    """
    half_shape = (sampler.shape[0] // 2, sampler.shape[1] // 2)
    fraction = sampler.sample_uniform(0.85, 1.08) if sampler.sample_bernoulli(0.7) else sampler.sample_uniform(0.5, 0.9)
    fraction_field = fraction + sampler.sample_log_uniform(0.02, 0.15) * sampler.sample_smooth_field(4)
    sigma = sampler.sample_log_uniform(0.3, 2)
    shift_std = sampler.sample_log_uniform(0.1, 1.2) / sampler.pixels_per_unit
    is_eroded = sampler.sample_bernoulli(0.3)  # erosion biases the fringes toward positive values
    estimates = []
    for frame, reflection in zip(frames, reflections, strict=True):
        obstructed, unobstructed = (
            to_linear(camera.apply_tone_mapping(resize_image(radiance, half_shape)), "srgb")
            for radiance in (frame, frame - reflection)
        )
        estimate = obstructed - unobstructed
        if is_eroded:
            estimate = cv2.erode(estimate, None)
        estimate = sampler.blur_image(resize_image(estimate, sampler.shape), sigma)
        dx, dy = (shift_std * sampler.sample_smooth_field(4) for _ in range(2))
        estimates.append(fraction_field * sampler.warp_image(estimate, dx, dy))
    return np.stack(estimates)


def _generate_solver_error(
    sampler: SceneSampler, ground_truth: Array, displacements: Displacements, disparity: Array
) -> Array:
    """Return an (N, H, W, 3) signed error that moves with the reflection: broad shading and leaked scene edges."""
    scene = to_linear(ground_truth, "srgb")
    low_pass = sampler.blur_image(scene, sampler.sample_log_uniform(2, 12))
    shading = sampler.sample_smooth_field(round(sampler.sample_log_uniform(3, 10))) * sampler.sample_color_gains(0.2)
    error = sampler.sample_log_uniform(0.005, 0.15) * shading * sampler.blur_image(scene, 20)
    if sampler.sample_bernoulli(0.3):
        error += sampler.sample_log_uniform(0.03, 0.25) * sampler.blur_image(scene - low_pass, 1)
    return _warp_layer(sampler, error, displacements, disparity)


def _sample_foreground_disparity(sampler: SceneSampler) -> Array:
    """Return the (H, W, 1) disparity of a reflection or an occluder, which is log-normal around 1."""
    return np.exp(
        sampler.sample_uniform(0, 0.3) * sampler.sample_smooth_field(3)
        + 0.3 * sampler.sample_normal()
        + 0.5 * sampler.sample_bernoulli(0.2) * sampler.sample_blob_mask()
    )


def _warp_layer(sampler: SceneSampler, layer: Array, displacements: Displacements, disparity: Array) -> Array:
    """Return `layer` in every frame, displaced in proportion to the (H, W, 1) `disparity`."""
    return np.stack([sampler.warp_image(layer, dx * disparity, dy * disparity) for dx, dy in displacements])


def _sample_displacements(sampler: SceneSampler, frame_offsets: tuple[int, ...], step: float) -> Displacements:
    """Return the foreground's (dx, dy) in each frame: about `step` normalized units per frame, along a random line."""
    direction = sampler.sample_uniform(0, 2 * math.pi)
    jitter_std = sampler.sample_uniform(1, 3) if sampler.sample_bernoulli(0.25) else sampler.sample_uniform(0, 0.4)
    linear_path = np.outer(frame_offsets, (math.cos(direction), math.sin(direction)))
    jitter = jitter_std * np.sign(frame_offsets)[:, None] * sampler.sample_normal_array(len(frame_offsets), 2)
    return (step * (linear_path + jitter)).tolist()


def _sample_out_of_frame_mask(sampler: SceneSampler) -> Array:
    """Return an (H, W, 1) mask of the border that a shifted frame does not cover."""
    shift_std = 0.15 * sampler.sample_bernoulli(0.6)
    outside_x, outside_y = (
        abs(coordinates + shift_std * sampler.sample_normal()) > coordinates.max()
        for coordinates in (sampler.x, sampler.y)
    )
    return outside_x | outside_y
