"""Simulated captures with ground truth: fixed-camera series and flash pairs."""

import math
from dataclasses import dataclass

import numpy as np

from seethru._core.arrays import Array
from training.simulator.camera import CameraModel
from training.simulator.sampler import SceneSampler, blend_alpha
from training.simulator.scenes import (
    SceneRadiance,
    compute_brightness,
    generate_glass_mask,
    generate_reflection,
    generate_scene,
    sample_source_image,
)

_GLASS_REFRACTIVE_INDEX = 1.5


@dataclass(frozen=True, eq=False)
class SimulatedCapture:
    """Approximately aligned images of one scene.

    Attributes:
        images: (N, H, W, 3) uint8.
        scene: (H, W, 3) floats: the unobstructed scene, with the same tone mapping.
        is_obstructed: Whether a reflection, or in a sequence an occluder, was added.
        opacity: (N, H, W) opacity of the occluders in each image; None for a flash pair.
        reflection_estimates: (N, H, W, 3) non-negative linear values to subtract from the sRGB-decoded `images`, as
            the reflection solver would supply them; None if nothing is subtracted.
    """

    images: Array
    scene: Array
    is_obstructed: bool
    opacity: Array | None = None
    reflection_estimates: Array | None = None


def measure_exposure_level(radiance: Array) -> float:
    """Return the metered level of (H, W, C) `radiance`: its mean, clipped so that light sources do not dominate."""
    return float(radiance[::4, ::4].clip(0, 2).mean()) + 1e-6


def simulate_fixed_capture(sampler: SceneSampler) -> SimulatedCapture:
    """Simulate two to four images from a fixed camera, through a rotated polarizer or under changing illumination.

    Args:
        sampler: The scene's sampler.

    Returns:
        The capture. Its ground truth is the mean over the images, so a polarized display remains visible.
    """
    scene = generate_scene(sampler, screen_probability=0.3)
    image_count = int(sampler.rng.choice([2, 3, 4], p=[0.35, 0.15, 0.5]))
    if sampler.sample_bernoulli(0.12):
        weights = _sample_lighting_weights(sampler, image_count)
    else:
        weights = _sample_polarization_weights(sampler, image_count, scene)
    transmission_weights, reflection_weights, second_reflection_weights = weights
    if sampler.sample_bernoulli(0.12):  # a cloud's shadow
        shadow = 1 / (1 + np.exp(sampler.sample_log_uniform(2, 15) * sampler.sample_smooth_field(3).clip(-4, 4)))
        shadow_gains = np.exp(0.4 * shadow * sampler.sample_normal_array(image_count, 1, 1, 1))
        transmission_weights = transmission_weights * shadow_gains
    radiances = transmitted = scene.radiance * transmission_weights
    is_obstructed = sampler.sample_bernoulli(0.86)
    if is_obstructed:
        reflection = generate_reflection(sampler, scene.radiance, 0.025, 1.3) * generate_glass_mask(sampler, 0.15)
        radiances = radiances + reflection * reflection_weights
        if sampler.sample_bernoulli(0.2):
            radiances = radiances + generate_reflection(sampler, scene.radiance, 0.03, 0.4) * second_reflection_weights
    opacity = np.zeros((image_count, *sampler.shape, 1), np.float32)
    if sampler.sample_bernoulli(0.05 if is_obstructed else 0.35):  # a transient occluder in one image
        silhouette = sampler.sample_silhouette_mask()
        opacity[sampler.rng.integers(image_count)] = silhouette
        radiances = blend_alpha(radiances, sample_source_image(sampler) * sampler.sample_log_uniform(0.3, 1.5), opacity)
    gains = _sample_exposure_gains(sampler, radiances, allow_bracketing=not is_obstructed)
    camera = CameraModel(sampler)
    images = np.stack([camera.render_image(radiance) for radiance in radiances * gains])
    ground_truth = camera.render_ground_truth((transmitted * gains).mean(0))
    return SimulatedCapture(images, ground_truth, is_obstructed, opacity[..., 0])


def _sample_lighting_weights(sampler: SceneSampler, image_count: int) -> tuple[Array, Array, Array]:
    """Return each image's weights for the scene and two reflections, under changing illumination."""
    reflection_weights = sampler.rng.uniform(0.1, 2, (2, image_count, 1, 1, 1)).astype(np.float32)
    transmission_weights = np.exp(0.12 * sampler.sample_normal_array(image_count, 1, 1, 1))
    return transmission_weights, reflection_weights[0], reflection_weights[1]


def _sample_polarization_weights(
    sampler: SceneSampler, image_count: int, scene: SceneRadiance
) -> tuple[Array, Array, Array]:
    """Return each image's per-pixel weights for the scene and two reflections, through a rotated polarizer."""
    angle_step = math.pi / (4 if image_count > 2 and sampler.sample_bernoulli(0.4) else image_count)
    if image_count == 2 and sampler.sample_bernoulli(0.8):  # near the reflection's maximum and minimum
        first_angle = 0.25 * sampler.sample_normal()
    else:
        first_angle = sampler.sample_uniform(0, math.pi)
    angle_errors = 0.25 * sampler.sample_bernoulli(0.3) * sampler.sample_normal_array(image_count)
    angles = first_angle + angle_step * np.arange(image_count, dtype=np.float32) + angle_errors
    phases = 2 * sampler.rng.permutation(angles).reshape(-1, 1, 1, 1)  # Malus's law has a period of pi

    incidence = sampler.sample_uniform(0.35, 1.2) + sampler.sample_uniform(0, 0.2) * sampler.sample_smooth_field(2)
    reflectance_s, reflectance_p = _compute_pane_reflectance(incidence.clip(0.1, 1.4))
    pane_phase = sampler.sample_log_uniform(0.04, 0.7) * sampler.sample_smooth_field(2)

    scene_modulation = _sample_scene_polarization(sampler, scene, phases)
    transmission_dolp = (reflectance_s - reflectance_p) / (2 - reflectance_s - reflectance_p)
    pane_modulation = transmission_dolp * sampler.sample_uniform(0.3, 1) * np.cos(phases - pane_phase)
    transmission_weights = (1 - pane_modulation) * (1 + scene_modulation).clip(0)

    # The incident light is itself partly polarized, which changes the reflection's angle and degree of polarization.
    phase_shift = sampler.sample_log_uniform(0.02, 0.6) * np.tanh(sampler.sample_smooth_field(5))
    reflection_dolp = (reflectance_s - reflectance_p) / (reflectance_s + reflectance_p) * sampler.sample_uniform(0.8, 1)
    reflection_dolp = (reflection_dolp * (1 + 0.25 * sampler.sample_normal() * phase_shift)).clip(0, 0.99)
    reflection_weights = 1 + reflection_dolp * np.cos(phases - pane_phase - phase_shift)
    second_dolp = sampler.sample_uniform(0.5, 1)
    second_reflection_weights = 1 + second_dolp * np.cos(phases - pane_phase + sampler.sample_normal())
    return transmission_weights, reflection_weights, second_reflection_weights


def _compute_pane_reflectance(incidence: Array) -> tuple[Array, Array]:
    """Return the s and p reflectance of both surfaces of a pane, by Fresnel's equations. `incidence` is in radians."""
    index = _GLASS_REFRACTIVE_INDEX
    cos_incident = np.cos(incidence)
    cos_refracted = np.sqrt(1 - (np.sin(incidence) / index) ** 2)
    surface_s = ((cos_incident - index * cos_refracted) / (cos_incident + index * cos_refracted)) ** 2
    surface_p = ((index * cos_incident - cos_refracted) / (index * cos_incident + cos_refracted)) ** 2
    return 2 * surface_s / (1 + surface_s), 2 * surface_p / (1 + surface_p)


def _sample_scene_polarization(sampler: SceneSampler, scene: SceneRadiance, phases: Array) -> Array:
    """Return the relative change of the scene's radiance in each image that its own polarization causes."""
    diffuse_dolp = sampler.sample_log_uniform(0.005, 0.15) * sampler.sample_material_field(scene.radiance)
    modulation = diffuse_dolp * np.cos(phases + 2 * sampler.sample_smooth_field(3))
    if sampler.sample_bernoulli(0.3):  # the specular highlights of a glossy region are strongly polarized
        local_contrast = scene.radiance / (sampler.blur_image(scene.radiance, 8) + 0.01) - 1
        highlights = compute_brightness(local_contrast).clip(0, 1) * sampler.sample_blob_mask()
        specular_dolp = sampler.sample_uniform(0.2, 0.6) * highlights
        specular_phases = phases + sampler.sample_smooth_field(5) + sampler.sample_uniform(0, 2 * math.pi)
        modulation = modulation + specular_dolp * np.cos(specular_phases)
    # Displays and panes are both upright, so their axes are often parallel or perpendicular.
    screen_phase = math.pi / 2 * int(sampler.rng.choice([0, 0, 1, 2, 3])) + 0.4 * sampler.sample_normal()
    # A display's birefringent films rotate each channel differently.
    channel_phases = screen_phase + 0.25 * sampler.sample_bernoulli(0.4) * sampler.sample_normal_array(3)
    screen_dolp = 1 - sampler.sample_log_uniform(0.01, 0.2) * np.exp(0.4 * sampler.sample_smooth_field(6))
    return blend_alpha(modulation, screen_dolp * np.cos(phases + channel_phases), scene.screen_mask)


def _sample_exposure_gains(sampler: SceneSampler, radiances: Array, *, allow_bracketing: bool) -> Array:
    """Return (N, 1, 1, 3) gains for fixed, automatic or manual exposure. Bracketing also varies the white balance."""
    levels = np.array([measure_exposure_level(radiance) for radiance in radiances], np.float32)
    auto_exposure_strength = sampler.sample_uniform(0.3, 1) * sampler.sample_bernoulli(0.35)
    gains = (levels.mean() / levels) ** auto_exposure_strength
    if sampler.sample_bernoulli(0.35):
        log_gain_std = sampler.sample_log_uniform(0.03, 0.9 if allow_bracketing else 0.35)
        gains = gains * np.exp(log_gain_std * sampler.sample_normal_array(len(radiances)))
    white_balance_std = 0.15 * (allow_bracketing and sampler.sample_bernoulli(0.25))
    color_gains = np.stack([sampler.sample_color_gains(white_balance_std) for _ in radiances])
    overall_gain = sampler.sample_log_uniform(0.05, 0.5) / float((gains * levels).mean())
    return (gains[:, None] * color_gains * overall_gain)[:, None, None]


def simulate_flash_capture(sampler: SceneSampler) -> SimulatedCapture:
    """Simulate an ambient image followed by a flash image.

    Args:
        sampler: The scene's sampler.

    Returns:
        The capture. Its ground truth is the scene under ambient illumination.
    """
    scene = generate_scene(sampler, foreground_probability=0.6)
    ambient = transmitted = scene.radiance * _generate_ambient_illumination(sampler, scene)
    is_obstructed = sampler.sample_bernoulli(0.82)
    if is_obstructed:
        ambient = transmitted + generate_reflection(sampler, transmitted, 0.06, 1.5) * generate_glass_mask(sampler, 0.1)
    ambient_level = measure_exposure_level(ambient)
    flash_only = _generate_flash_radiance(sampler, scene)
    flash_power = sampler.sample_log_uniform(0.12, 5) * ambient_level / (float(flash_only.mean()) + 1e-4)
    flash = ambient + flash_only * flash_power
    if sampler.sample_bernoulli(0.35):
        flash = flash + ambient_level * _generate_glare(sampler)
    if sampler.sample_bernoulli(0.45):  # automatic exposure, and sometimes automatic white balance
        flash = flash * (ambient_level / measure_exposure_level(flash)) ** sampler.sample_uniform(0.3, 1)
        flash = flash * sampler.sample_color_gains(0.12 * sampler.sample_bernoulli(0.6))
    gain = min(sampler.sample_log_uniform(0.05, 0.45) / ambient_level, 0.6 / measure_exposure_level(flash))
    camera = CameraModel(sampler)
    images = np.stack([camera.render_image(ambient * gain, is_reference=True), camera.render_image(flash * gain)])
    return SimulatedCapture(images, camera.render_ground_truth(transmitted * gain), is_obstructed)


def _generate_ambient_illumination(sampler: SceneSampler, scene: SceneRadiance) -> Array:
    shading = np.exp(sampler.sample_uniform(0, 0.5) * sampler.sample_smooth_field(4))
    if sampler.sample_bernoulli(0.3):
        shadow_strength = sampler.sample_uniform(0.2, 0.8)
        shadow_mask = sampler.blur_image(sampler.sample_blob_mask(), sampler.sample_uniform(1, 6))
        shading = shading * (1 - shadow_strength * shadow_mask)
    if sampler.sample_bernoulli(0.25):  # the foreground object is under a spotlight or in shadow
        log_gain = sampler.sample_uniform(-2.5, 1.5) * scene.foreground_mask
        shading = shading * np.exp(log_gain + sampler.sample_uniform(0, 0.6) * sampler.sample_smooth_field(3))
    return shading * sampler.sample_color_gains(0.25)


def _generate_flash_radiance(sampler: SceneSampler, scene: SceneRadiance) -> Array:
    """Return the radiance that the flash adds, up to scale. It falls off, casts shadows, and omits displays."""
    foreground_mask = scene.foreground_mask
    log_falloff = sampler.sample_uniform(0, 0.9) * sampler.sample_smooth_field(3)
    log_falloff = log_falloff - sampler.sample_uniform(0, 0.9) * (sampler.x**2 + sampler.y**2)
    depth_variation = sampler.sample_log_uniform(0.08, 1.5)
    depth_field = sampler.sample_material_field(sampler.blur_image(scene.radiance, sampler.sample_uniform(1, 5)))
    log_falloff = log_falloff + depth_variation * depth_field
    background_falloff = sampler.sample_log_uniform(0.2, 5) * (foreground_mask - foreground_mask.max())
    irradiance = np.exp(log_falloff + background_falloff).clip(0, 3)
    if sampler.sample_bernoulli(0.12):  # the sky or a distant wall, beyond the flash's range
        distant_mask = sampler.blur_image(sampler.sample_blob_mask(), sampler.sample_log_uniform(0.3, 20))
        irradiance = irradiance * (1 - blend_alpha(distant_mask, 0, foreground_mask))
    if sampler.sample_bernoulli(0.25):  # specular surfaces reflect the room, and deflect the flash from the camera
        if sampler.sample_bernoulli(0.5):
            specular_mask = sampler.sample_silhouette_mask()
        else:
            specular_mask = sampler.sample_blob_mask() * foreground_mask
        specular_response = sampler.sample_log_uniform(0.02, 0.5) * np.exp(sampler.sample_smooth_field(12))
        irradiance = irradiance * (1 + specular_mask * (specular_response - 1))
    dx, dy = (0.02 * sampler.sample_normal() for _ in range(2))
    shadow_mask = sampler.warp_image(foreground_mask, dx, dy) * (1 - foreground_mask)
    albedo = scene.radiance.clip(1e-6, 1.2) ** sampler.sample_uniform(0.8, 1.1)
    radiance = albedo * (irradiance * (1 - 0.9 * shadow_mask) * (1 - scene.screen_mask))
    glints = 8 * sampler.sample_bernoulli(0.3) * (sampler.sample_smooth_field(24) - 2).clip(0)
    return radiance * (1 + glints)


def _generate_glare(sampler: SceneSampler) -> Array:
    """Return the flash's specular reflection in the glass, with veiling glare and illuminated dust around it."""
    x, y = sampler.sample_rotated_coordinates(0, 1)
    squared_radius = (x**2 + y**2) / sampler.sample_log_uniform(0.015, 0.25) ** 2
    dust = 1 + sampler.sample_log_uniform(0.01, 0.4) * abs(sampler.sample_normal_array(*sampler.shape, 1)) ** 3
    hotspot = 40 * np.exp(-4 * squared_radius)
    veiling_glare = sampler.sample_log_uniform(1, 12) * dust / (1 + squared_radius)
    return (hotspot + veiling_glare) * sampler.sample_color_gains(0.15)
