"""Linear mixtures of layers, with ground truth."""

from dataclasses import dataclass

import numpy as np

from seethru._core.arrays import Array, normalize_to_float
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.images import Tone
from seethru._core.options import validate_positive_integer
from seethru._core.srgb import from_linear, to_linear
from seethru.simulation.pictures import picture

_DTYPE_BY_BIT_DEPTH = {8: np.uint8, 16: np.uint16}
_GLASS_TRANSMITTANCE = 0.55


@dataclass(frozen=True, eq=False)
class SimulatedGlass:
    """Photos through glass, with their ground truth.

    Attributes:
        photos: (photos, H, W[, 3]) uint8, sRGB-encoded.
        layers: (2, H, W[, 3]) sRGB floats: the scene and the reflection, each at its largest mixing weight.
        mixing: (photos, 2) weights in linear light, with a maximum of 1 in each column.
    """

    photos: Array
    layers: Array
    mixing: Array


@block_forks
def random_mixing(photos: int, layers: int, *, seed: int = 0) -> Array:
    """Generate a mixing matrix in which one layer dominates each photo.

    Args:
        photos: The number of photos.
        layers: The number of layers.
        seed: The random seed.

    Returns:
        (photos, layers) positive weights. Each row sums to 1.

    Examples:
        >>> random_mixing(3, 2).sum(1).round(6).tolist()
        [1.0, 1.0, 1.0]
    """
    validate_positive_integer(photos=photos, layers=layers)
    is_dominant = np.arange(photos)[:, None] % layers == np.arange(layers)
    weights = np.random.default_rng(seed).uniform(0.2, 1, (photos, layers)) + np.sqrt(layers) * is_dominant
    return weights / weights.sum(1, keepdims=True)


@block_forks
def mix_layers(
    layers: Array, mixing: Array, *, tone: Tone = "linear", noise: float = 0.0, bits: int | None = None, seed: int = 0
) -> Array:
    """Mix layers linearly into photos.

    Args:
        layers: (K, H, W[, 3]) images.
        mixing: (photos, K) weights.
        tone: With "srgb" the images are decoded, mixed in linear light and encoded again.
        noise: The standard deviation of Gaussian noise in linear light, where 1 is white.
        bits: 8 or 16 to clip and round the photos to integers; None for floats.
        seed: The random seed for the noise.

    Returns:
        (photos, H, W[, 3]).

    Examples:
        >>> mix_layers(np.ones((2, 1, 1)), np.array([[0.2, 0.4]]), bits=8).tolist()
        [[[153]]]
    """
    if np.ma.is_masked(layers):
        raise InputError("layers must have no masked pixels")
    layers = normalize_to_float(np.asarray(layers))
    mixing = np.asarray(mixing)
    if mixing.ndim != 2 or mixing.shape[1] != len(layers):
        raise InputError(f"mixing must have shape (photos, {len(layers)}), one column per layer, not {mixing.shape}")
    if tone not in ("srgb", "linear") or bits not in (None, *_DTYPE_BY_BIT_DEPTH) or not noise >= 0:
        raise InputError(
            f"tone must be srgb or linear, bits 8 or 16 and noise 0 or more, not {tone!r}, {bits}, {noise}"
        )
    radiance = np.tensordot(mixing.astype(layers.dtype), to_linear(layers, tone), 1)
    if noise:
        radiance += noise * np.random.default_rng(seed).standard_normal(radiance.shape, np.float32)
    encoded = from_linear(radiance, tone)
    if bits is None:
        return encoded
    return np.rint(encoded.clip(0, 1) * (2**bits - 1)).astype(_DTYPE_BY_BIT_DEPTH[bits])


@block_forks
def glass_photos(
    scene: str = "coffee",
    reflection: str = "astronaut",
    *,
    shape: tuple[int, int] = (384, 512),
    strengths: tuple[float, ...] = (0.15, 0.45),
    colour: bool = True,
    noise: float = 0.001,
    seed: int = 0,
) -> SimulatedGlass:
    """Simulate photos of a scene behind glass, taken through a polarizer that is rotated between exposures.

    Args:
        scene: The name of a bundled picture; the glass transmits 55% of its light.
        reflection: The name of the bundled picture that is reflected.
        shape: Height and width.
        strengths: The reflection's mixing weight in each photo.
        colour: Return RGB rather than grayscale.
        noise: The standard deviation of the sensor noise, where 1 is white.
        seed: The random seed for the noise.

    Examples:
        >>> glass_photos(shape=(48, 64)).photos.shape
        (2, 48, 64, 3)
    """
    images = np.array([picture(name, shape, colour=colour) for name in (scene, reflection)])
    mixing = np.array([(_GLASS_TRANSMITTANCE, strength) for strength in strengths])
    photos = mix_layers(images, mixing, tone="srgb", noise=noise, bits=8, seed=seed)
    max_weights = mixing.max(0)
    layers = mix_layers(images, np.diag(max_weights), tone="srgb")
    return SimulatedGlass(photos, layers, mixing / max_weights)
