"""The images that the benchmark's scenes are made of. None of them is in the training set."""

import functools

import numpy as np

from seethru._core.arrays import Array, quantize_image
from seethru.simulation.pictures import picture
from training.simulator.sampler import SceneSampler

SOURCE_IMAGE_NAMES = (
    "astronaut",
    "cat",
    "coffee",
    "rocket",
    "motorcycle",
    "tissue",
    "cameraman",
    "brick",
    "coins",
    "page",
)
_SEED_PREFIX = 0  # the first element of every seed sequence; training uses 1


@functools.cache
def _load_source_images() -> list[Array]:
    return [quantize_image(picture(name, (512, 512)), np.uint8) for name in SOURCE_IMAGE_NAMES]


def create_sampler(shape: tuple[int, int], seed: int, scene_index: int) -> SceneSampler:
    """Return the random sampler of one scene of `shape` (H, W), determined by `seed` and `scene_index`."""
    return SceneSampler(_load_source_images(), shape, (_SEED_PREFIX, seed, scene_index))
