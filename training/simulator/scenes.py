"""Random scenes, reflections and occluders, as (H, W, 3) float32 linear radiance.

Every function takes the scene's `SceneSampler` first. Occluders are thresholded random fields, which vary more than
the polygons of `seethru.simulation.occluders` and scale with the frame.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.filters import average_channels, compute_gradient, compute_vector_norm
from training.simulator.sampler import SceneSampler, blend_alpha


@dataclass(frozen=True, eq=False)
class SceneRadiance:
    """The scene behind the obstruction.

    Attributes:
        radiance: (H, W, 3) linear radiance.
        foreground_mask: (H, W, 1) coverage of an object near the camera.
        screen_mask: (H, W, 1) coverage of a display, which emits polarized light.
    """

    radiance: Array
    foreground_mask: Array
    screen_mask: Array


def compute_brightness(radiance: Array) -> Array:
    """Return the (H, W, 1) channel mean of (H, W, C) `radiance`."""
    return average_channels(radiance)[..., None]


def sample_source_image(sampler: SceneSampler) -> Array:
    """Return the radiance of a random source image, with random rotation, zoom, mirroring, color and gamma."""
    image = sampler.source_images[int(sampler.rng.integers(len(sampler.source_images)))]
    zoom = sampler.sample_uniform(0.5, 1.25)
    if zoom * min(image.shape[:2]) > 3.4 * sampler.pixels_per_unit:  # bilinear sampling would alias
        image = cv2.pyrDown(image)
    angle = 0.06 * sampler.sample_normal()
    if sampler.sample_bernoulli(0.25):
        angle += sampler.sample_uniform(-math.pi, math.pi)
    scale = zoom * min(image.shape[:2]) / (2 * sampler.pixels_per_unit)
    axis_scales = np.array([sampler.rng.choice([-1, 1]), sampler.sample_log_uniform(0.85, 1.18)])
    linear_part = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    linear_part *= scale * axis_scales
    center = np.array(image.shape[1::-1]) / 2 * (1 + (max(1 - zoom, 0) + 0.05) * sampler.rng.uniform(-1, 1, 2))
    warp = np.column_stack([linear_part, center - linear_part @ np.array(sampler.shape[::-1]) / 2])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    image = cv2.warpAffine(image, warp, sampler.shape[::-1], flags=flags, borderMode=cv2.BORDER_REFLECT)

    channel_permutation = np.eye(3)[sampler.rng.permutation(3) if sampler.sample_bernoulli(0.3) else slice(None)]
    saturation = sampler.sample_uniform(0.4, 1.15)
    color_matrix = blend_alpha(np.full((3, 3), 1 / 3), channel_permutation, saturation) / 255
    encoded = cv2.transform(image.astype(np.float32), color_matrix).clip(1e-4, 1)
    gamma = sampler.sample_uniform(1.6, 2.6)
    black_level = sampler.sample_log_uniform(5e-4, 0.02)
    return (encoded**gamma + black_level) * sampler.sample_color_gains(0.07)


def generate_room(sampler: SceneSampler) -> Array:
    """Return shaded rectangular panels, some of them textured. The source images have few walls and windows."""
    wall_color = sampler.sample_log_uniform(0.02, 0.7) * sampler.sample_color_gains(0.25)
    radiance = wall_color * np.exp(0.3 * sampler.sample_smooth_field(3))
    mean_angle = 0.12 * sampler.sample_normal()
    texture = sample_source_image(sampler)
    for _ in range(sampler.rng.integers(2, 7)):
        if sampler.sample_bernoulli(0.35):
            panel = texture
        else:
            panel_color = sampler.sample_log_uniform(0.01, 0.9) * sampler.sample_color_gains(0.3)
            panel = panel_color * np.exp(0.2 * sampler.sample_smooth_field(3))
        panel_mask = sampler.sample_box_mask(
            half_width=sampler.sample_log_uniform(0.03, 1.2),
            half_height=sampler.sample_log_uniform(0.03, 1.2),
            angle=mean_angle + 0.04 * sampler.sample_normal(),
        )
        radiance = blend_alpha(radiance, panel, panel_mask)
    return radiance * (texture / texture.mean()) ** sampler.sample_log_uniform(0.01, 0.2)


def add_light_sources(sampler: SceneSampler, radiance: Array, probability: float) -> Array:
    """Add sources far above the white level: amplified highlights with `probability`, and up to two lamps."""
    if sampler.sample_bernoulli(probability):
        highlights = ((compute_brightness(radiance) - 0.65) / 0.35).clip(0, 1) ** 2
        radiance = radiance * (1 + sampler.sample_log_uniform(1, 12) * highlights)
    for _ in range(2):
        if sampler.sample_bernoulli(probability / 2):
            lamp_mask = sampler.sample_box_mask(
                half_width=sampler.sample_log_uniform(0.02, 1.0),
                half_height=sampler.sample_log_uniform(0.006, 0.1),
                angle=sampler.sample_uniform(0, math.pi),
            )
            radiance = radiance + lamp_mask * (sampler.sample_log_uniform(1, 25) * sampler.sample_color_gains(0.12))
    return radiance


def generate_scene(
    sampler: SceneSampler, *, screen_probability: float = 0.1, foreground_probability: float = 0.4
) -> SceneRadiance:
    """Generate the scene behind the obstruction.

    Args:
        sampler: The scene's sampler.
        screen_probability: The probability that it contains a display.
        foreground_probability: The probability that it contains an object near the camera.

    Returns:
        Its radiance and masks.
    """
    radiance = generate_room(sampler) if sampler.sample_bernoulli(0.25) else sample_source_image(sampler)
    foreground_mask = screen_mask = np.zeros((*sampler.shape, 1), np.float32)
    if sampler.sample_bernoulli(foreground_probability):
        foreground_mask = sampler.sample_blob_mask()
        radiance = blend_alpha(radiance, sample_source_image(sampler), foreground_mask)
    if sampler.sample_bernoulli(screen_probability):
        half_width = sampler.sample_log_uniform(0.1, 0.5)
        half_height = half_width * sampler.sample_log_uniform(0.5, 1.2)
        angle = 0.07 * sampler.sample_normal()
        screen_mask, bezel_mask = sampler.sample_framed_box_masks(half_width, half_height, angle)
        radiance = blend_alpha(radiance, sampler.sample_log_uniform(0.003, 0.1), bezel_mask)
        radiance = radiance * sampler.sample_log_uniform(0.1, 1)
        screen = sample_source_image(sampler) ** sampler.sample_uniform(0.3, 1) * sampler.sample_uniform(0.6, 2.5)
        radiance = blend_alpha(radiance, screen, screen_mask)
    radiance = add_light_sources(sampler, radiance, 0.12)
    if sampler.sample_bernoulli(0.35):
        radiance = sampler.blur_image(radiance, sampler.sample_uniform(0, 1.5))
    shading = np.exp(sampler.sample_uniform(0, 0.5) * sampler.sample_smooth_field(3))
    return SceneRadiance(radiance * shading, foreground_mask, screen_mask)


def generate_reflection(
    sampler: SceneSampler, scene_radiance: Array, min_strength: float, max_strength: float
) -> Array:
    """Generate a reflection, which is often defocused, or ghosted by the pane's two surfaces.

    Args:
        sampler: The scene's sampler.
        scene_radiance: (H, W, C) radiance behind the glass.
        min_strength: The minimum ratio of the reflection's mean radiance, without light sources, to the scene's.
        max_strength: The maximum ratio.

    Returns:
        (H, W, 3) radiance.
    """
    radiance = generate_room(sampler) if sampler.sample_bernoulli(0.3) else sample_source_image(sampler)
    radiance = radiance ** sampler.sample_uniform(0.8, 1.6)
    radiance = radiance * np.exp(sampler.sample_uniform(0, 1) * sampler.sample_smooth_field(3)).clip(0, 4)
    if sampler.sample_bernoulli(0.3):
        radiance = radiance * (1 - sampler.sample_blob_mask() * sampler.sample_uniform(0.8, 1))
    mean_level = float(radiance.mean()) + 0.01
    radiance = add_light_sources(sampler, radiance, 0.4)
    if sampler.sample_bernoulli(0.15):  # only the highlights are visible
        radiance = (radiance - sampler.sample_uniform(0.5, 3) * mean_level).clip(0)
    if sampler.sample_bernoulli(0.3):
        ghost = sampler.warp_image(radiance, 0.015 * sampler.sample_normal(), 0.015 * sampler.sample_normal())
        radiance = blend_alpha(radiance, ghost, 0.45)
    if sampler.sample_bernoulli(0.55):
        radiance = sampler.blur_image(radiance, sampler.sample_log_uniform(0.4, 4))
    strength = sampler.sample_log_uniform(min_strength, max_strength)
    return radiance * (strength * float(scene_radiance.mean()) / mean_level)


def generate_glass_mask(sampler: SceneSampler, frame_probability: float) -> Array:
    """Return the (H, W, 1) coverage of the glass: a picture frame with `frame_probability`, and otherwise all ones."""
    if sampler.sample_bernoulli(frame_probability):
        return sampler.sample_box_mask(
            half_width=sampler.sample_uniform(0.3, 1.0),
            half_height=sampler.sample_uniform(0.3, 1.0),
            angle=0.15 * sampler.sample_normal(),
            max_offset=0.5,
        )
    return np.ones((*sampler.shape, 1), np.float32)


def generate_occluder(
    sampler: SceneSampler, scene_radiance: Array, *, allow_leaves: bool, force_fence: bool = False
) -> Array:
    """Generate a fence, twigs, raindrops, leaves, or semi-transparent ink or dirt.

    Args:
        sampler: The scene's sampler.
        scene_radiance: (H, W, 3) radiance behind the occluder, which sets its brightness.
        allow_leaves: Include leaves, and raise the probability of a fence.
        force_fence: Always generate a fence.

    Returns:
        (H, W, 4): radiance premultiplied by opacity, and opacity.
    """
    generators = [
        _generate_fence,
        _generate_thin_fence,
        _generate_twigs,
        _generate_raindrops,
        _generate_ink,
        _generate_dirt,
    ]
    if allow_leaves:
        generators = [_generate_fence, _generate_fence, *generators, _generate_leaves]
    generate_opacity = _generate_fence if force_fence else generators[sampler.rng.integers(len(generators))]
    opacity = generate_opacity(sampler)
    if generate_opacity is _generate_fence and sampler.sample_bernoulli(0.25):  # plants or bars on the fence
        attachment = _generate_twigs(sampler) if sampler.sample_bernoulli(0.6) else _generate_fence(sampler)
        opacity = np.maximum(opacity, attachment)
    if generate_opacity is _generate_raindrops:  # each drop refracts another part of the scene
        dx, dy = (0.2 * sampler.sample_smooth_field(40) for _ in range(2))
        radiance = sampler.warp_image(scene_radiance, dx, dy) * sampler.sample_log_uniform(0.5, 1.6)
    else:
        radiance = _generate_occluder_radiance(sampler, opacity, float(scene_radiance.mean()))
    occluder = np.concatenate([radiance * opacity, opacity], -1)
    if sampler.sample_bernoulli(0.6):
        return sampler.blur_image(occluder, sampler.sample_log_uniform(0.3, 2.5))
    return occluder


def _generate_occluder_radiance(sampler: SceneSampler, opacity: Array, scene_level: float) -> Array:
    """Return a desaturated texture, with a highlight or a shadow along one side of the occluder."""
    texture = sample_source_image(sampler)
    texture = blend_alpha(compute_brightness(texture), texture, sampler.sample_uniform(0, 1)) / float(texture.mean())
    rim = sampler.warp_image(opacity, 0.012 * sampler.sample_normal(), 0.012 * sampler.sample_normal()) - 1
    rim_strength = sampler.sample_uniform(-1.5, 2.5) + sampler.sample_uniform(0, 0.8) * sampler.sample_smooth_field(10)
    contrast = sampler.sample_uniform(0.1, 0.8)
    level = sampler.sample_log_uniform(0.03, 3) * scene_level
    return texture.clip(1e-3) ** contrast * np.exp(rim * rim_strength) * level


def _generate_fence(sampler: SceneSampler) -> Array:
    """Return the opacity of a fence whose wires are at least 1.2 pixels wide."""
    period = sampler.sample_log_uniform(0.12, 1.3)
    wire_radius = max(period * sampler.sample_log_uniform(0.02, 0.11), 0.6 / sampler.pixels_per_unit)
    return _generate_wires(sampler, period, wire_radius)


def _generate_thin_fence(sampler: SceneSampler) -> Array:
    """Return the opacity of a mesh whose wires are narrower than a pixel of the network's input."""
    period = sampler.sample_log_uniform(0.07, 0.6)
    return _generate_wires(sampler, period, sampler.sample_uniform(0.25, 0.9) / sampler.pixels_per_unit)


def _generate_wires(sampler: SceneSampler, period: float, wire_radius: float) -> Array:
    """Return the opacity of one or two sets of bent, parallel wires. Lengths are in normalized units."""
    angle = sampler.rng.choice([0, math.pi / 4, math.pi / 4]) + 0.12 * sampler.sample_normal()
    kink_amplitude = sampler.sample_uniform(0, 0.04) * period
    crossing_angle = math.pi / 2 + 0.15 * sampler.sample_normal()
    angle_offsets = [0.0] if sampler.sample_bernoulli(0.1) else [0.0, crossing_angle]
    wire_masks = []
    for angle_offset in angle_offsets:
        coordinate = (
            sampler.sample_rotated_coordinates(float(angle + angle_offset))[0]
            + 0.04 * sampler.sample_smooth_field(2)
            + kink_amplitude * sampler.sample_smooth_field(round(4 / period))
        )
        distance = abs(coordinate % period - period / 2)
        local_radius = wire_radius * (1 + 0.1 * sampler.sample_smooth_field(3))
        wire_masks.append(((local_radius - distance) * sampler.pixels_per_unit + 0.5).clip(0, 1))
    opacity = np.max(wire_masks, 0)
    if len(wire_masks) == 2 and sampler.sample_bernoulli(0.5):  # twisted wires are thicker where they cross
        crossings = sampler.blur_image(np.min(wire_masks, 0), 100 * wire_radius)
        opacity = np.maximum(opacity, (12 * (crossings - 0.1)).clip(0, 1))
    return opacity


def _generate_twigs(sampler: SceneSampler) -> Array:
    """Return the opacity of the zero contours of a random field, which also resemble handwriting."""
    field = sampler.sample_smooth_field(round(sampler.sample_log_uniform(3, 12)))
    distance = abs(field) / (compute_vector_norm(compute_gradient(field[..., 0]))[..., None] + 1e-4)
    mean_radius = sampler.sample_log_uniform(0.006, 0.04) * sampler.pixels_per_unit
    return (mean_radius * (1 + 0.6 * sampler.sample_smooth_field(4)) - distance).clip(0, 1)


def _generate_raindrops(sampler: SceneSampler) -> Array:
    knot_count = round(sampler.sample_log_uniform(14, 60))
    field = sampler.sample_smooth_field(knot_count) + 0.4 * sampler.sample_smooth_field(4)
    return (6 * (field - sampler.sample_uniform(1, 2))).clip(0, 1) * sampler.sample_uniform(0.6, 1)


def _generate_leaves(sampler: SceneSampler) -> Array:
    knot_count = round(sampler.sample_log_uniform(5, 22))
    field = sampler.sample_smooth_field(knot_count) + 0.2 * sampler.sample_smooth_field(40)
    return (12 * (field - sampler.sample_uniform(0.5, 1.4))).clip(0, 1)


def _generate_ink(sampler: SceneSampler) -> Array:
    """Return the opacity of short, semi-transparent pen strokes in part of the frame."""
    field = sampler.sample_smooth_field(round(sampler.sample_log_uniform(8, 30)))
    distance = abs(field) / (compute_vector_norm(compute_gradient(field[..., 0]))[..., None] + 1e-4)
    strokes = (sampler.sample_log_uniform(0.008, 0.025) * sampler.pixels_per_unit + 0.5 - distance).clip(0, 1)
    coverage = sampler.sample_smooth_field(4) + sampler.sample_smooth_field(16) - sampler.sample_uniform(-0.5, 1)
    return strokes * (8 * coverage).clip(0, 1) * sampler.sample_uniform(0.35, 0.95)


def _generate_dirt(sampler: SceneSampler) -> Array:
    """Return the opacity of semi-transparent smudges and specks."""
    smudge_field = sampler.sample_smooth_field(round(sampler.sample_log_uniform(5, 20)))
    smudges = (smudge_field + 0.3 * sampler.sample_smooth_field(50) - sampler.sample_uniform(0.3, 1.3)).clip(0, 1)
    specks = (3 * (sampler.sample_smooth_field(70) - sampler.sample_uniform(1.5, 2.5))).clip(0, 1)
    return np.maximum(smudges * sampler.sample_uniform(0.15, 0.7), specks * sampler.sample_uniform(0.3, 0.9))
