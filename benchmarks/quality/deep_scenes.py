"""Sweeps past scenes with depth edges, scored also by how much of the unobstructed area changes."""

import cv2
import numpy as np

import seethru
from benchmarks.quality.scores import Score, compute_psnr
from benchmarks.quality.source_images import SOURCE_IMAGE_NAMES
from seethru._core.arrays import Array, quantize_image, to_float32
from seethru._core.srgb import from_linear, to_linear
from seethru.simulation.pictures import picture
from seethru.simulation.sweeps import SimulatedObstruction
from training.simulator.sampler import SceneSampler

_FRAME_COUNT = 5
_MARGIN = 48  # pixels around the frame, in each layer's canvas
_VISIBLE_CHANGE = 0.04  # sRGB


def score_window_sweep(sampler: SceneSampler) -> Score:
    """Score a sweep past a reflection that covers one side of the frame."""
    return _score_sweep(sampler, "reflection")


def score_fence_sweep(sampler: SceneSampler) -> Score:
    """Score a sweep past a fence."""
    return _score_sweep(sampler, "fence")


def score_unobstructed_sweep(sampler: SceneSampler) -> Score:
    """Score a sweep with no obstruction."""
    return _score_sweep(sampler, "none")


def _score_sweep(sampler: SceneSampler, obstruction: SimulatedObstruction) -> Score:
    """Render a backdrop, three objects and the obstruction as fronto-parallel layers, and clear the middle frame."""
    rng, (height, width), middle = sampler.rng, sampler.shape, _FRAME_COUNT // 2
    canvas_shape = (height + 2 * _MARGIN, width + 2 * _MARGIN)
    angle = rng.uniform(0, 2 * np.pi)
    positions = np.outer(np.arange(_FRAME_COUNT) - middle, [np.cos(angle), np.sin(angle)])
    positions += rng.normal(0, 0.15, positions.shape)
    positions -= positions[middle]
    y, x = np.indices(canvas_shape, np.float32)

    def load_canvas() -> Array:
        return to_linear(picture(str(rng.choice(SOURCE_IMAGE_NAMES)), canvas_shape), "srgb")

    def render_layer(canvas: Array, disparity: float) -> Array:
        transforms = [np.column_stack([np.eye(2), disparity * position - _MARGIN]) for position in positions]
        return np.stack([np.atleast_3d(cv2.warpAffine(canvas, matrix, (width, height))) for matrix in transforms])

    scene = render_layer(load_canvas(), 2)
    for disparity in np.sort(rng.uniform(3, 7, 3)):
        center_y, center_x = _MARGIN + rng.uniform(0, 1, 2) * (height, width)
        radius_y, radius_x = rng.uniform(0.08, 0.3, 2) * height
        mask = to_float32(np.hypot((x - center_x) / radius_x, (y - center_y) / radius_y) < 1)
        scene += render_layer(mask, disparity) * (render_layer(load_canvas(), disparity) - scene)
    mixture = scene = 0.75 * scene
    if obstruction == "reflection":
        ramp = ((x / canvas_shape[1] - 0.45) / 0.1).clip(0, 1)[..., None]
        reflection = cv2.GaussianBlur(load_canvas(), (0, 0), rng.uniform(0.5, 2)) * ramp
        mixture = scene + rng.uniform(0.1, 0.35) * render_layer(reflection, rng.uniform(-12, -5))
    elif obstruction == "fence":
        period = rng.uniform(45, 80)
        distance = np.minimum(*(np.abs((x + sign * y) % period - period / 2) for sign in (-1, 1)))
        opacity = render_layer(to_float32((rng.uniform(2, 3.5) - distance).clip(0, 1)), rng.uniform(13, 19))
        mixture = scene + opacity * (rng.uniform(0, 0.5) - scene)

    frames = quantize_image(from_linear(mixture.clip(0, 1), "srgb") + rng.normal(0, 0.004, mixture.shape), np.uint8)
    reference, truth = frames[middle] / 255, from_linear(scene[middle], "srgb")
    result = seethru.clear(frames)
    unobstructed_mask = cv2.dilate(np.uint8(np.abs(mixture - scene)[middle].max(2) > 1e-4), np.ones((7, 7))) == 0
    change = np.abs(cv2.GaussianBlur(result.image - reference, (0, 0), 1)).max(2)
    damaged_fraction = float(np.mean(change[unobstructed_mask] > _VISIBLE_CHANGE))
    before, after = (compute_psnr(image.clip(0, 1), truth) for image in (reference, result.image))
    return Score(before, after, result.trust, result.report(), damaged_fraction)
