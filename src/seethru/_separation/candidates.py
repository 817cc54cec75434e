"""Candidate scenes of a fixed-camera series or a flash pair. `selection` scores and combines them.

Every candidate is a set of low-resolution maps that weight the photos, so its fine detail comes from the photos.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from seethru._core.arrays import Array
from seethru._core.layer_model import LayerModel
from seethru._core.threads import map_threads
from seethru._fusion.candidates import FusionMode
from seethru._fusion.consistency import estimate_scene_gains
from seethru._fusion.network import FusionMaps, compute_network_shape, predict_fusion_maps
from seethru._imgproc.filters import apply_gaussian_blur, resize_image

CandidateSource = Literal["photo", "mean", "linear", "network"]

# The network's errors vary with its input's mean side length and flip axes, so each pass has its own.
_Augmentation = tuple[int, tuple[int, ...]]
_FLASH_AUGMENTATIONS: tuple[_Augmentation, ...] = ((160, ()), (128, (-1,)), (112, (-2,)), (96, (-2, -1)))
_CLIPPED_REGION_SIGMA = 2.0  # pixels
_CLIPPED_LEVEL_FRACTION = 0.9
_MIN_SCENE_GAIN = 0.05  # a smaller mixing weight is not an exposure


@dataclass(frozen=True, eq=False)
class Candidate:
    """One estimate of the scene.

    Attributes:
        source: The method that produced it.
        maps: The weights of the photos. Only the network's have an opacity and a predicted error.
        index: The photo's index, or the layer's in the linear model.
    """

    source: CandidateSource
    maps: FusionMaps
    index: int = 0


def make_photo_candidates(linear: Array) -> list[Candidate]:
    """Return each of the (N, h, w, C) `linear` images as a candidate."""
    weights = np.eye(len(linear), dtype=np.float32)[..., None, None, None]
    return [Candidate("photo", _make_maps(linear, weights[index], 0), index) for index in range(len(linear))]


def make_mean_candidate(linear: Array) -> Candidate:
    """Return the mean of the (N, h, w, C) `linear` images, which is what a camera without a polarizer records."""
    return Candidate("mean", _make_maps(linear, 1 / len(linear), 0))


def make_linear_candidates(linear: Array, model: LayerModel) -> list[Candidate]:
    """Return each layer of `model`, applied to the (N, h, w, C) `linear` images, as a candidate."""
    layer_grids = model.unmixing.astype(np.float32).transpose(3, 4, 0, 1, 2)
    candidates = []
    for index, (grids, black_level) in enumerate(zip(layer_grids, model.black.T, strict=True)):
        weights = np.stack([_interpolate_grid(grid, linear.shape[1:3]) for grid in grids])
        candidates.append(Candidate("linear", _make_maps(linear, weights, -black_level), index))
    return candidates


def predict_series_candidates(linear: Array, model: LayerModel) -> list[Candidate]:
    """Run the network under several hypotheses about the photos' exposures.

    The network needs photos in which the scene is equally bright, and a wrong estimate of the exposures tends to
    confirm itself. The hypotheses are equal exposures, those of the linear model, and those of an earlier pass.

    Args:
        linear: (N, h, w, C) aligned linear images.
        model: Their linear model.
    """

    def predict(gains: Array, augmentation: _Augmentation) -> FusionMaps:
        return _predict_maps(linear, gains.astype(np.float32)[:, None, None], "fixed", augmentation)

    def estimate_gains(maps: FusionMaps) -> Array:
        return estimate_scene_gains(linear, maps.fuse_images(linear))

    equal_gains = np.ones((len(linear), 1))
    model_gains = model.mean_mixing[:, 0].mean(1, keepdims=True).clip(_MIN_SCENE_GAIN)
    second_pass = predict(estimate_gains(predict(equal_gains, (64, (-1,)))), (80, (-2,)))
    refined_gains = estimate_gains(second_pass)
    passes: list[tuple[Array, _Augmentation]] = [
        (refined_gains, (128, (-1,))),
        (refined_gains, (112, ())),
        (model_gains, (112, (-2,))),
        (equal_gains, (96, (-2, -1))),
    ]
    return [Candidate("network", maps) for maps in (*map_threads(lambda args: predict(*args), passes), second_pass)]


def predict_flash_candidates(linear: Array, valid_weight: Array, ambient_index: int) -> list[Candidate]:
    """Run the network on a flash pair. Where the flash photo recorded nothing, the scene is the other photo.

    Args:
        linear: (2, h, w, C) aligned linear images.
        valid_weight: (2, h, w), zero where a pixel is missing or clipped.
        ambient_index: The image without flash.
    """
    order = [ambient_index, 1 - ambient_index]  # the network takes the photo without flash first
    gains = np.ones((2, 1, 1, 1), np.float32)
    ambient_weights = np.eye(2)[ambient_index, :, None, None, None]
    flash = linear[order[1]]
    is_white = flash.min(-1) >= _CLIPPED_LEVEL_FRACTION * flash.max()  # one unclipped channel is still evidence
    unrecorded = (2 * apply_gaussian_blur((1 - valid_weight[order[1]]) * is_white, _CLIPPED_REGION_SIGMA)).clip(0, 1)

    def predict(augmentation: _Augmentation) -> Candidate:
        maps = _predict_maps(linear[order], gains, "flash", augmentation)
        maps = replace(maps, weights=maps.weights[order]).interpolate_toward(ambient_weights, 0, unrecorded)
        return Candidate("network", maps)

    return map_threads(predict, _FLASH_AUGMENTATIONS)


def _predict_maps(linear: Array, gains: Array, mode: FusionMode, augmentation: _Augmentation) -> FusionMaps:
    """Run the network on `linear / gains` at one resolution and flip, and return maps that apply to `linear`."""
    side_length, flip_axes = augmentation
    shape = compute_network_shape(linear.shape[1:], side_length**2)
    maps = predict_fusion_maps(np.stack([resize_image(image, shape) for image in linear]) / gains, mode, flip_axes)
    return replace(maps, weights=maps.weights / gains).resize_to(linear.shape[1:])


def _make_maps(linear: Array, weights: Array | float, offset: Array | float) -> FusionMaps:
    """Return maps for `linear` from broadcastable `weights` and `offset`."""
    zeros = np.zeros(linear.shape[:3], np.float32)
    return FusionMaps(
        weights=np.broadcast_to(np.float32(weights), linear.shape).copy(),
        offset=np.broadcast_to(np.float32(offset), linear.shape[1:]).copy(),
        opacity=zeros,
        predicted_error=zeros[0],
    )


def _interpolate_grid(nodes: Array, shape: tuple[int, ...]) -> Array:
    """Interpolate (rows, columns, C) `nodes`, which span the frame from corner to corner, bilinearly to `shape`."""
    weights_y, weights_x = (
        (1 - np.abs(np.linspace(0, node_count - 1, size)[:, None] - np.arange(node_count))).clip(0).astype(np.float32)
        for node_count, size in zip(nodes.shape, shape, strict=False)
    )
    return weights_x @ np.tensordot(weights_y, nodes, 1)
