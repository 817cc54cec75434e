"""Handheld sweeps through `clear`, with depth in both layers, exposure changes and JPEG compression."""

import cv2
import numpy as np

import seethru
from benchmarks.quality.scores import Score, compute_psnr
from benchmarks.quality.source_images import SOURCE_IMAGE_NAMES
from seethru._core.arrays import quantize_image
from seethru.simulation.sweeps import SimulatedObstruction, handheld_sweep
from training.simulator.sampler import SceneSampler


def score_window_sweep(sampler: SceneSampler) -> Score:
    """Score a sweep past a reflection."""
    return _score_sweep(sampler, "reflection")


def score_fence_sweep(sampler: SceneSampler) -> Score:
    """Score a sweep past a fence or leaves."""
    return _score_sweep(sampler, "fence" if sampler.sample_bernoulli(0.7) else "leaves")


def score_unobstructed_sweep(sampler: SceneSampler) -> Score:
    """Score a sweep with no obstruction."""
    return _score_sweep(sampler, "none")


def _score_sweep(sampler: SceneSampler, obstruction: SimulatedObstruction) -> Score:
    """Generate a sweep, clear it, and compare the result with the middle frame."""
    scene, reflected = sampler.rng.choice(SOURCE_IMAGE_NAMES, 2, replace=False).tolist()
    sweep = handheld_sweep(
        obstruction,
        scene=scene,
        reflected=reflected,
        shape=sampler.shape,
        frames=int(sampler.rng.choice([3, 5, 5, 5, 7])),
        travel=sampler.sample_uniform(0.08, 0.25),
        direction=sampler.sample_uniform(0, 360),
        depth=sampler.sample_uniform(0, 0.35),
        front_depth=sampler.sample_uniform(0, 0.35),
        strength=sampler.sample_log_uniform(0.06, 0.35),
        shake=sampler.sample_uniform(0.2, 1.5),
        exposure=sampler.sample_uniform(0, 0.25),
        noise=sampler.sample_log_uniform(0.002, 0.01),
        seed=int(sampler.rng.integers(2**31)),
    )
    jpeg_options = [cv2.IMWRITE_JPEG_QUALITY, round(sampler.sample_uniform(75, 97))]
    frames = [
        cv2.imdecode(cv2.imencode(".jpg", frame, jpeg_options)[1], -1)
        for frame in quantize_image(sweep.frames, np.uint8)
    ]
    before = compute_psnr(frames[len(frames) // 2] / 255, sweep.scene)
    try:
        result = seethru.clear(frames)
    except seethru.InputError:
        return Score(before, before, "refused")
    return Score(before, compute_psnr(result.image.clip(0, 1), sweep.scene), result.trust, result.report())
