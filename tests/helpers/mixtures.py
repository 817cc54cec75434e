"""Small mixtures with known layers, and metrics that compare a result with them."""

from functools import cache

import numpy as np
from helpers.metrics import compute_scaled_psnr

from seethru._core.srgb import from_linear, to_linear
from seethru.simulation.pictures import picture

SHAPE = (160, 224)
GLASS_MIXING = np.array([[0.55, 0.15], [0.55, 0.45]])


@cache
def make_layers(count=2, color=True):
    """Return `count` sRGB images of `SHAPE`. The array is cached, so callers must not modify it."""
    names = ("coffee", "astronaut", "cat", "motorcycle", "rocket", "tissue")[:count]
    return np.array([picture(name, SHAPE, colour=color) for name in names])


def simulate_photos(weights, noise_std=0.001):
    """Return 8-bit sRGB mixtures and the scene's radiance, for `weights` that broadcast to (images, K, H, W, 3)."""
    linear = to_linear(make_layers(weights.shape[1]), "srgb")
    images = (weights * linear).sum(1)
    images = images + np.random.default_rng(0).normal(0, noise_std, images.shape)
    return np.rint(255 * from_linear(images, "srgb").clip(0, 1)).astype(np.uint8), linear[0]


def expand_mixing(mixing):
    """Append the (H, W, C) axes that `simulate_photos` expects to an (images, K) `mixing`."""
    return np.asarray(mixing)[..., None, None, None]


def compute_scene_psnr(result, linear):
    """Return the PSNR of a result's sRGB scene against the `linear` radiance, up to scale."""
    return compute_scaled_psnr(to_linear(result.layers[0], "srgb"), linear)


def compute_worst_layer_psnr(estimates, truth):
    """Return the lowest PSNR over the layers of `truth`, each against its best match in `estimates`, up to scale."""
    assert len(estimates) == len(truth)
    return min(max(compute_scaled_psnr(layer, expected) for layer in estimates) for expected in truth)
