"""Compositing aligned frames: robust per-pixel statistics, and the fusion maps that produce the scene."""

import functools
from dataclasses import replace

import numpy as np

from seethru._core.arrays import Array
from seethru._core.jit import jit_kernel
from seethru._core.threads import map_row_bands
from seethru._fusion.candidates import CANDIDATE_COUNT, FusionMode
from seethru._fusion.network import FusionMaps, compute_network_shape, predict_fusion_maps_tiled
from seethru._imgproc.filters import average_channels, map_stack, multiply_by_weight, resize_image
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._motion.config import MotionConfig
from seethru._motion.sequence import FrameStack

_WEISZFELD_ITERATIONS = 5


def compute_geometric_median(samples: Array, weights: Array, noise_std: float) -> Array:
    """Compute the weighted geometric median of each pixel.

    Args:
        samples: (N, H, W, C) float32.
        weights: (N, H, W) float32.
        noise_std: The distance below which samples are averaged.

    Returns:
        (H, W, C) float32.
    """
    median = np.zeros(samples.shape[1:], np.float32)
    map_row_bands(
        lambda start, stop: _compute_median_rows(samples, weights, noise_std, start, stop, median), len(median)
    )
    return median


@jit_kernel
def _compute_median_rows(
    samples: Array, weights: Array, noise_std: float, start: int, stop: int, median: Array
) -> None:
    """Run Weiszfeld's iteration from the mean. Rows are copied to planar layout so that the loops vectorize."""
    sample_count, _, width, channel_count = samples.shape
    rows = np.empty((sample_count, channel_count, width), np.float32)
    center = np.empty((channel_count, width), np.float32)
    sums = np.empty((channel_count + 1, width), np.float32)  # the last row sums the weights
    buffer = np.empty(width, np.float32)  # a sample's squared distance, then its weight
    for y in range(start, stop):
        for n in range(sample_count):
            for k in range(channel_count):
                for x in range(width):
                    rows[n, k, x] = samples[n, y, x, k]
        for iteration in range(_WEISZFELD_ITERATIONS + 1):
            sums.fill(0)
            for n in range(sample_count):
                buffer.fill(noise_std * noise_std * channel_count)
                for k in range(channel_count * (iteration > 0)):
                    for x in range(width):
                        buffer[x] += (rows[n, k, x] - center[k, x]) * (rows[n, k, x] - center[k, x])
                for x in range(width):
                    buffer[x] = weights[n, y, x] / np.sqrt(buffer[x])
                    sums[channel_count, x] += buffer[x]
                for k in range(channel_count):
                    for x in range(width):
                        sums[k, x] += buffer[x] * rows[n, k, x]
            for k in range(channel_count):
                for x in range(width):
                    center[k, x] = sums[k, x] / (sums[channel_count, x] + np.float32(1e-20))
        for k in range(channel_count):
            for x in range(width):
                median[y, x, k] = center[k, x]


def select_network_frames(frame_count: int) -> Array:
    """Return the indices of the network's inputs: the reference, two frames at half distance and the two farthest."""
    if frame_count <= CANDIDATE_COUNT:
        return np.arange(frame_count)
    median_index = (frame_count - 1) // 2
    return np.array([0, median_index - 1, median_index, frame_count - 2, frame_count - 1])


def predict_sequence_fusion(aligned: FrameStack, mode: FusionMode, shape: tuple[int, ...]) -> FusionMaps:
    """Run the network on aligned frames.

    Args:
        aligned: Frames that are aligned on the scene.
        mode: The capture type that the network is conditioned on.
        shape: The approximate height and width at which to run the network.

    Returns:
        Maps for all frames. Frames that `select_network_frames` omits have zero weight and opacity.
    """
    indices = select_network_frames(len(aligned))
    network_shape = compute_network_shape(shape, shape[0] * shape[1])
    inputs = map_stack(lambda n: resize_image(aligned.linear[indices[n]], network_shape), len(indices))
    maps = predict_fusion_maps_tiled(inputs, mode)
    if len(indices) == len(aligned):
        return maps
    weights = np.zeros((len(aligned), *maps.weights.shape[1:]), np.float32)
    opacity = np.zeros((len(aligned), *maps.opacity.shape[1:]), np.float32)
    weights[indices] = maps.weights
    opacity[indices] = maps.opacity
    return replace(maps, weights=weights, opacity=opacity)


def fill_occluded_pixels(
    aligned: FrameStack, visibility: Array, frame_weights: Array, config: MotionConfig
) -> tuple[FusionMaps, Array]:
    """Build maps that replace the reference frame's occluded pixels from the other frames, or else by inpainting.

    Args:
        aligned: Frames that are aligned on the scene.
        visibility: (N, h, w), from 0 where a pixel is occluded or missing to 1.
        frame_weights: (N, h, w) relative weight of each frame in a replaced pixel.
        config: The engine's settings.

    Returns:
        The maps, and an (h, w) mask that is false where no frame observed the scene and it is inpainted.
    """
    observed_mask = visibility.sum(0) > config.occluder.min_visibility_sum
    weights = frame_weights * (observed_mask / (frame_weights.sum(0) + 1e-20))
    replaced_fraction = 1 - np.square(visibility[0])
    observed_scene = functools.reduce(np.add, map(multiply_by_weight, aligned.linear, weights, strict=True))
    weights *= replaced_fraction
    weights[0] += 1 - replaced_fraction
    maps = FusionMaps(
        weights=np.repeat(weights[..., None], aligned.linear.shape[3], -1),
        offset=multiply_by_weight(inpaint_push_pull(observed_scene, observed_mask) - observed_scene, replaced_fraction),
        opacity=1 - visibility,
        predicted_error=np.zeros_like(replaced_fraction),
    )
    return maps, observed_mask


def compute_consensus_weights(srgb: Array, visibility: Array, noise_std: float) -> tuple[Array, Array]:
    """Weight each frame by its agreement with the median of all frames.

    Args:
        srgb: (N, h, w, C) aligned frames.
        visibility: (N, h, w) prior weights in [0, 1].
        noise_std: The expected difference between frames that agree.

    Returns:
        (N, h, w) unnormalized weights, and (N, h, w) mean squared distances from the median.
    """
    median = compute_geometric_median(srgb, visibility + 1e-6, noise_std)
    squared_distances = map_stack(lambda n: average_channels(np.square(srgb[n] - median)), len(srgb))
    return visibility / (squared_distances + 4 * noise_std**2), squared_distances
