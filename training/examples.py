"""An infinite data set of simulated captures, in the form that the network takes."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from seethru._core.arrays import Array
from seethru._core.srgb import from_linear
from seethru._core.tone_curve import ToneCurve
from seethru._fusion.candidates import (
    CANDIDATE_COUNT,
    FUSION_MODES,
    FusionMode,
    build_candidates,
    compute_candidate_weights,
)
from seethru._fusion.consistency import estimate_scene_gains
from seethru._imgproc.filters import resize_image
from training.simulator.captures import simulate_fixed_capture, simulate_flash_capture
from training.simulator.sampler import SceneSampler
from training.simulator.sequences import simulate_aligned_sequence

Example = list[Tensor]
"""Candidates (5, 3, S, S), the sRGB scene (3, S, S), opacities (5, S / 2, S / 2) and the one-hot mode, as float16."""

_MODE_PROBABILITIES = (0.3, 0.22, 0.31, 0.17)  # in the order of FUSION_MODES
_SOURCE_SHORTER_SIDE = 512  # pixels
_MAX_RADIANCE = 1000.0  # relative to white; well within the range of float16
_TRAINING_SEED_PREFIX = 1  # the quality benchmark's is 0, so the two never share a scene
# At inference, a first pass estimates the exposures of a fixed series, and later passes get normalized images.
_EXPOSURE_NORMALIZATION_PROBABILITY = 0.75
# Untagged files are sometimes misidentified as linear, most often by the tone-curve fit of a fixed series.
_WRONG_CURVE_PROBABILITY = 0.02
_WRONG_CURVE_PROBABILITY_FIXED = 0.12


def read_source_images(directory: Path) -> list[Array]:
    """Read every image under `directory`, recursively, as (H, W, 3) uint8 with a shorter side of 512 pixels."""
    suffixes = Image.registered_extensions()
    paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in suffixes)
    if not paths:
        raise SystemExit(f"{directory} contains no images")
    images = (ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths)
    return [np.asarray(ImageOps.cover(image, (_SOURCE_SHORTER_SIDE, _SOURCE_SHORTER_SIDE))) for image in images]


def generate_example(sampler: SceneSampler, mode: FusionMode) -> Example:
    """Simulate one capture of the given fusion `mode`, and convert it to the network's inputs and targets."""
    if mode == "fixed":
        capture = simulate_fixed_capture(sampler)
    elif mode == "flash":
        capture = simulate_flash_capture(sampler)
    else:
        capture = simulate_aligned_sequence(sampler, is_occluded=mode == "blocked")
    wrong_curve_probability = _WRONG_CURVE_PROBABILITY_FIXED if mode == "fixed" else _WRONG_CURVE_PROBABILITY
    is_curve_wrong = capture.reflection_estimates is None and sampler.sample_bernoulli(wrong_curve_probability)
    curve = ToneCurve("linear" if is_curve_wrong else "srgb")
    images = curve.to_linear(capture.images)
    if capture.reflection_estimates is not None:
        images = (images - capture.reflection_estimates).clip(0)
    scene = curve.to_linear(capture.scene)
    half_shape = (sampler.shape[0] // 2, sampler.shape[1] // 2)
    half_images = np.stack([resize_image(image, half_shape) for image in images])
    if mode == "fixed" and sampler.sample_bernoulli(_EXPOSURE_NORMALIZATION_PROBABILITY):
        log_gain_errors = sampler.sample_log_uniform(0.005, 0.1) * (
            sampler.sample_normal_array(len(images), 1) + 0.2 * sampler.sample_normal_array(len(images), 3)
        )
        true_gains = estimate_scene_gains(half_images, resize_image(scene, half_shape))
        gains = (true_gains * np.exp(log_gain_errors))[:, None, None]
        images = images / gains
        half_images = half_images / gains
    candidate_weights = compute_candidate_weights(half_images, mode)
    exposure = candidate_weights[0, 0].sum()
    target = from_linear(scene * exposure, "srgb").transpose(2, 0, 1)
    opacity = np.zeros((CANDIDATE_COUNT, *half_shape), np.float32)
    if capture.opacity is not None:
        half_opacities = [resize_image(image_opacity, half_shape) for image_opacity in capture.opacity]
        opacity = np.tensordot(candidate_weights[0] / exposure, half_opacities, 1).clip(0, 1)
    mode_one_hot = np.eye(len(FUSION_MODES))[FUSION_MODES.index(mode)]
    arrays = build_candidates(candidate_weights, images), target, opacity, mode_one_hot
    return [torch.from_numpy(array).clamp(-_MAX_RADIANCE, _MAX_RADIANCE).half() for array in arrays]


class SimulatedDataset(IterableDataset[Example]):
    """Square examples of `size` pixels. Each seed and each worker has an independent random stream."""

    def __init__(self, source_images: list[Array], size: int, seed: int) -> None:
        self._source_images = source_images
        self._size = size
        self._seed = seed

    def __iter__(self) -> Iterator[Example]:
        cv2.setNumThreads(1)
        worker = get_worker_info()
        seed = (_TRAINING_SEED_PREFIX, self._seed, worker.id if worker else 0)
        rng = np.random.default_rng(seed)
        for index in itertools.count():
            sampler = SceneSampler(self._source_images, (self._size, self._size), (*seed, index))
            yield generate_example(sampler, FUSION_MODES[rng.choice(len(FUSION_MODES), p=_MODE_PROBABILITIES)])
