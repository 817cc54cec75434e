"""Photos from a fixed camera. Each function generates one scene from `sampler`, separates it and scores the result."""

from collections.abc import Callable

import cv2
import numpy as np

import seethru
from benchmarks.quality.scores import Score, compute_psnr
from benchmarks.quality.source_images import SOURCE_IMAGE_NAMES
from seethru._core.arrays import Array, quantize_image
from seethru._core.srgb import from_linear
from seethru.simulation.mixtures import mix_layers, random_mixing
from seethru.simulation.pictures import picture
from training.simulator.captures import measure_exposure_level, simulate_fixed_capture, simulate_flash_capture
from training.simulator.sampler import SceneSampler
from training.simulator.scenes import (
    compute_brightness,
    generate_reflection,
    generate_scene,
    sample_source_image,
)


def score_fixed_capture(sampler: SceneSampler) -> Score:
    """Score a series in which a polarizer or the lighting changed. The baseline is the best input photo."""
    simulated = simulate_fixed_capture(sampler)
    return _score_separation(
        simulated.images / 255, simulated.scene, lambda: seethru.separate(simulated.images, capture="fixed")
    )


def score_flash_pair(sampler: SceneSampler) -> Score:
    """Score a flash pair. The baseline is the photo without flash."""
    simulated = simulate_flash_capture(sampler)
    # Cameras record the flash in EXIF, so the benchmark also supplies the correct layer order.
    scene = 1 if simulated.images[1].mean() > simulated.images[0].mean() else 2
    return _score_separation(
        simulated.images[:1] / 255,
        simulated.scene,
        lambda: seethru.separate(simulated.images, capture="flash", scene=scene),
    )


def score_mosaic(sampler: SceneSampler) -> Score:
    """Score a 12-bit polarization sensor's frame through glass, of a scene that is slightly polarized itself."""
    scene = sampler.blur_image(compute_brightness(generate_scene(sampler).radiance), 0.6)
    reflection = sampler.blur_image(compute_brightness(generate_reflection(sampler, scene, 0.1, 1.3)), 0.6)
    doubled_angles = np.radians(2 * np.array([90, 45, 135, 0])).reshape(4, 1, 1, 1)
    phase = doubled_angles - sampler.sample_uniform(0, 6.3) - 0.2 * sampler.sample_smooth_field(2)
    reflection_dolp = (sampler.sample_uniform(0.4, 0.9) + 0.1 * sampler.sample_smooth_field(3)).clip(0.1, 1)
    scene_dolp = sampler.sample_log_uniform(0.01, 0.15) * sampler.sample_smooth_field(5)
    scene_modulation = scene_dolp * np.cos(phase + sampler.sample_smooth_field(3))
    radiance = scene * (1 + scene_modulation) + reflection * (1 + reflection_dolp * np.cos(phase))
    gain = sampler.sample_log_uniform(0.08, 0.35) / measure_exposure_level(radiance.mean(0))
    noise_std = np.sqrt(gain * radiance.clip(0) * sampler.sample_log_uniform(2e-5, 3e-4))
    angle_images = (gain * radiance + noise_std * sampler.sample_normal_array(*radiance.shape))[..., 0]
    y, x = np.indices(sampler.shape)
    frame = np.rint(4095 * angle_images[y % 2 * 2 + x % 2, y, x].clip(0, 1)).astype(np.uint16)
    images, truth = (from_linear(image.clip(0, 1), "srgb") for image in (angle_images, gain * scene[..., 0]))
    return _score_separation(
        images, truth, lambda: seethru.separate([frame], capture="mosaic"), white_level=4095 / 65535
    )


def score_exact_mixture(sampler: SceneSampler) -> Score:
    """Score two layers that the linear model fits. The glass may be tinted, and its weight may vary spatially."""
    scene, reflection = (sample_source_image(sampler).clip(0, 1) for _ in range(2))
    mixing_weights = np.linspace(
        sampler.sample_uniform(0.05, 0.2), sampler.sample_uniform(0.3, 0.6), sampler.rng.integers(2, 5)
    )
    tint = 0.15 * sampler.sample_bernoulli(0.3)
    drift = sampler.sample_uniform(0.1, 0.5) * sampler.sample_bernoulli(0.5)
    transmitted = 0.5 * scene * (sampler.sample_log_uniform(0.15, 1) if sampler.sample_bernoulli(0.3) else 1)
    mixtures = []
    for weight in mixing_weights:
        color_weights = weight * sampler.sample_color_gains(tint)
        ramp = sampler.sample_rotated_coordinates(sampler.sample_uniform(0, 6.3), 0)[0]
        mixtures.append(transmitted + color_weights * np.exp(drift * ramp) * reflection)
    radiance = np.stack(mixtures)
    noise = sampler.sample_log_uniform(3e-4, 4e-3) * sampler.sample_normal_array(*radiance.shape)
    images = quantize_image(from_linear(radiance + noise, "srgb"), np.uint8)
    return _score_separation(images / 255, from_linear(transmitted, "srgb"), lambda: seethru.separate(images))


def score_many_layers(sampler: SceneSampler) -> Score:
    """Score the worst of three to five gray layers, whose count must be estimated, under noise or JPEG."""
    layer_count = int(sampler.rng.integers(3, 6))
    layers = np.stack(
        [
            picture(name, sampler.shape, colour=False)
            for name in sampler.rng.choice(SOURCE_IMAGE_NAMES, layer_count, False)
        ]
    )
    mixing = random_mixing(
        layer_count + int(sampler.rng.integers(2)), layer_count, seed=int(sampler.rng.integers(2**31))
    )
    images = mix_layers(layers, mixing, noise=sampler.sample_log_uniform(0.001, 0.015), bits=8)
    if sampler.sample_bernoulli(0.3):
        images = np.stack([cv2.imdecode(cv2.imencode(".jpg", image)[1], -1) for image in images])
    result = seethru.separate(images)
    before, after = (
        min(max(compute_psnr(image, layer, fit_gain=True) for image in candidates) for layer in layers)
        for candidates in (images / 255, result.layers)
    )
    return Score(before, after, result.trust, result.report())


def score_linear_method(sampler: SceneSampler) -> Score:
    """Score the scenes of `score_fixed_capture`, without the network."""
    simulated = simulate_fixed_capture(sampler)
    return _score_separation(
        simulated.images / 255,
        simulated.scene,
        lambda: seethru.separate(simulated.images, capture="fixed", method="linear"),
    )


def _score_separation(
    images: Array, truth: Array, run_separation: Callable[[], seethru.Separation], white_level: float = 0
) -> Score:
    """Compare the first layer with the best of `images`. A `white_level` marks the result as linear sensor values."""
    before = max(compute_psnr(image, truth, fit_gain=True) for image in images)
    try:
        result = run_separation()
    except seethru.InputError:
        return Score(before, before, "refused")
    scene = from_linear(result.layers[0] / white_level, "srgb") if white_level else result.layers[0]
    return Score(before, compute_psnr(scene.clip(0, 1), truth, fit_gain=True), result.trust, result.report())
