"""The selection step: scoring candidate scenes by one criterion, and combining them by that score.

A candidate scene S implies a reflection R_n = I_n / g_n - S in each photo I_n, where g_n is the scene's gain in that
photo. The cost of S is a weighted sum of the terms of `CostTerms`, none of which depends on the method that produced
S. Where the network was run, its predictions are also a prior on S. The result is the
mean of the candidates, weighted by exp(-cost).
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.stage_logging import log_stage
from seethru._core.threads import map_threads
from seethru._fusion.consistency import compute_srgb_luminance, estimate_scene_gains
from seethru._fusion.network import FusionMaps
from seethru._imgproc.filters import apply_gaussian_blur, average_channels, resize_image
from seethru._separation.blend_config import BlendConfig, CostTerms
from seethru._separation.candidates import Candidate, CandidateSource
from seethru._separation.downsampling import DownsampledStack

_logger = logging.getLogger(__name__)

_DARK_OFFSET = 0.003  # fraction of white that is added before a square root, to bound its slope
_GRADIENT_NOISE_VARIANCE = 0.002**2  # of the square root of linear values, per pixel
_CORRELATION_SIGMA = 1.5  # pixels
_MIN_CORRELATION = 1e-3  # bounds the logarithm


@dataclass(frozen=True, eq=False, kw_only=True)
class Selection:
    """The combination of the candidates, and its reliability. Differences are in sRGB luminance.

    Attributes:
        maps: The maps that produce the scene.
        candidates: All candidates.
        weights: (candidates,) their weights, which sum to 1.
        cleanest_index: The photo that is closest to the scene.
        rms_change: The difference between the scene and that photo.
        expected_error: The scene's RMS error, from the candidates' disagreement and the network's predicted error.
    """

    maps: FusionMaps
    candidates: Sequence[Candidate]
    weights: Array
    cleanest_index: int
    rms_change: float
    expected_error: float

    @property
    def error_ratio(self) -> float:
        """The expected error as a multiple of the change. Far above 1, no improvement on the photo is shown."""
        return self.expected_error / max(self.rms_change, 1e-9)

    @property
    def best_candidate(self) -> Candidate:
        return self.candidates[int(self.weights.argmax())]

    def get_source_weight(self, *sources: CandidateSource) -> float:
        """Return the total weight of the candidates from `sources`."""
        return float(self.weights[[candidate.source in sources for candidate in self.candidates]].sum())


def select_scene(
    downsampled: DownsampledStack,
    candidates: Sequence[Candidate],
    ambient_index: int | None = None,
    config: BlendConfig = BlendConfig(),
) -> Selection:
    """Score the candidates, and combine them.

    Args:
        downsampled: The aligned photos.
        candidates: Estimates of the scene, which include the photos that could be the cleanest.
        ambient_index: The photo without flash, whose exposure all the candidates of a flash pair have; or None.
        config: The criterion's weights.
    """
    with log_stage(_logger, "select scene") as values:
        white_level, is_flash = np.float32(downsampled.white_level), ambient_index is not None
        shape = tuple(max(side // 2, 1) for side in downsampled.linear.shape[1:3])
        images = np.stack([resize_image(image, shape) for image in downsampled.linear]) / white_level

        def evaluate(candidate: Candidate) -> tuple[Array, Array, CostTerms]:
            scene = resize_image(candidate.maps.fuse_images(downsampled.linear), shape) / white_level
            gains = estimate_scene_gains(images, scene)
            scale = np.ones_like(gains[0]) if is_flash else np.exp(np.log(gains).mean(0))
            return (
                scale,
                compute_srgb_luminance(scene * scale, 1),
                compute_cost_terms(images, scene * scale, gains / scale),
            )

        scales, luminances, terms = map(np.array, zip(*map_threads(evaluate, candidates), strict=True))
        term_weights = config.cost_weights
        if is_flash:  # a flash changes the scene's gain, and not the reflection's
            term_weights = term_weights._replace(exposure_spread=0, excess_removal=0)
        costs = terms @ np.array(term_weights)

        is_network = [candidate.source == "network" for candidate in candidates]
        network_maps = [candidate.maps for candidate in candidates if candidate.source == "network"]
        predicted_variance = 0.0
        if network_maps:
            predicted_variance = float(np.mean([np.square(maps.predicted_error).mean() for maps in network_maps]))
            costs += _compute_prior_costs(luminances, luminances[is_network], predicted_variance, config)
            # The network's passes together count as one candidate.
            costs[is_network] += np.log(len(network_maps)) + (0 if is_flash else config.prediction_cost)
        weights = np.exp(costs.min() - costs)
        weights /= weights.sum()

        maps = _combine_maps(candidates, weights[:, None] * scales, network_maps)
        luminance = np.tensordot(weights, luminances, 1)
        distances = np.square(luminances - luminance).mean((1, 2))
        photo_distances = {
            candidate.index: float(distance)
            for candidate, distance in zip(candidates, distances, strict=True)
            if candidate.source == "photo"
        }
        max_distance = min(photo_distances.values()) + config.photo_tie_distance**2
        cleanest_index = next(index for index, distance in photo_distances.items() if distance <= max_distance)
        selection = Selection(
            maps=maps,
            candidates=candidates,
            weights=weights,
            cleanest_index=cleanest_index,
            rms_change=photo_distances[cleanest_index] ** 0.5,
            expected_error=float(np.sqrt(weights @ distances + predicted_variance)),
        )
        values.update(
            weights=[(candidate.source, round(float(w), 2)) for candidate, w in zip(candidates, weights, strict=True)],
            cleanest_index=cleanest_index,
            rms_change=selection.rms_change,
            expected_error=selection.expected_error,
        )
    return selection


def compute_cost_terms(images: Array, scene: Array, gains: Array) -> CostTerms:
    """Measure how far a scene and its reflections are from being non-negative layers with unrelated edges.

    Args:
        images: (N, h, w, C) aligned linear images, in which white is 1.
        scene: (h, w, C) linear candidate.
        gains: (N, C) gain of `scene` in each image.
    """
    normalized = images * np.repeat(1 / gains[:, None, None], images.shape[2], 2)
    # Differences are scaled by the slope of the square root, which makes shot noise equal at all levels.
    slope = 0.5 / _compress_range(apply_gaussian_blur(normalized.mean(0), 1))
    scene_gradient = _compute_color_gradient(scene) * slope
    squared_covariance, reflection_energy = np.zeros((2, *scene.shape[:2]), np.float32)
    for image in normalized:
        gradient = _compute_color_gradient(image - scene) * slope
        squared_covariance += np.square(_pool_product(gradient, scene_gradient)) / len(images)
        reflection_energy += _pool_product(gradient, gradient) / len(images)
    scene_energy = _pool_product(scene_gradient, scene_gradient)
    energy_product = (scene_energy + _GRADIENT_NOISE_VARIANCE) * (reflection_energy + _GRADIENT_NOISE_VARIANCE)

    darkest, brightest = _compress_range(normalized.min(0)), _compress_range(normalized.max(0))
    removed = darkest - _compress_range(scene)
    log_gains = np.log(gains.mean(1))
    log_brightness = np.log(images.mean((1, 2, 3)).clip(1e-6))
    return CostTerms(
        shared_edges=float(np.log((squared_covariance / energy_product).mean() + _MIN_CORRELATION)),
        negative_reflection=float((-removed).clip(0).mean()),
        negative_scene=float(((-scene).clip(0) * slope).mean()),
        excess_removal=float((removed - (brightest - darkest)).clip(0).mean()),
        exposure_spread=float(min(log_gains.std(), (log_gains - log_brightness).std())),
    )


def _compress_range(linear: Array) -> Array:
    return np.sqrt(np.maximum(linear, 0) + np.float32(_DARK_OFFSET))


def _compute_color_gradient(image: Array) -> Array:
    """Return the (2, h, w, C) derivatives of an (h, w, C) image along x and y."""
    return np.stack([cv2.Scharr(image, -1, dx, 1 - dx, scale=1 / 32).reshape(image.shape) for dx in (1, 0)])


def _pool_product(first: Array, second: Array) -> Array:
    """Return the (h, w) local mean of the dot product of two (2, h, w, C) gradients."""
    return apply_gaussian_blur(average_channels(first[0] * second[0] + first[1] * second[1]), _CORRELATION_SIGMA)


def _compute_prior_costs(luminances: Array, predictions: Array, error_variance: float, config: BlendConfig) -> Array:
    """Return the (J,) costs of the distances of (J, h, w) `luminances` from the network's (M, h, w) `predictions`."""
    squared_distances = np.square(luminances[:, None] - predictions).mean((2, 3))
    floor = config.prior_variance_factor * (error_variance + predictions.var(0).mean())
    costs = config.prior_weight * np.log(np.median(squared_distances, 1) + floor)
    return np.minimum(costs - costs.min(), config.max_prior_cost)


def _combine_maps(candidates: Sequence[Candidate], factors: Array, network_maps: Sequence[FusionMaps]) -> FusionMaps:
    """Return the sum of the candidates' maps times their (J, C) `factors`, with the network's mean opacity."""
    first = candidates[0].maps
    weights, offset = np.zeros_like(first.weights), np.zeros_like(first.offset)
    for candidate, factor in zip(candidates, factors.astype(np.float32), strict=True):
        row_factors = np.tile(factor, (offset.shape[1], 1))  # broadcasting over 3 channels alone is slow
        weights += candidate.maps.weights * row_factors
        offset += candidate.maps.offset * row_factors
    opacity = np.mean([maps.opacity for maps in network_maps], 0) if network_maps else first.opacity
    return replace(first, weights=weights, offset=offset, opacity=opacity)
