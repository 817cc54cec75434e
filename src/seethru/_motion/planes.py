"""The planes of the scene and the foreground: estimating them and ordering them."""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array, Shape
from seethru._fusion.candidates import FusionMode
from seethru._fusion.network import FusionMaps, compute_network_shape
from seethru._imgproc.filters import (
    apply_gaussian_blur,
    average_channels,
    compute_gradient,
    compute_smoothed_gradient,
    compute_vector_norm,
    estimate_white_level,
    limit_shape,
    map_stack,
    resize_image,
)
from seethru._imgproc.warping import make_pixel_grid
from seethru._motion.compositing import compute_geometric_median, predict_sequence_fusion
from seethru._motion.config import MotionConfig
from seethru._motion.homography_search import normalize_gradients, track_layer
from seethru._motion.layer_motion import LayerMotion, remap_image_stack
from seethru._motion.parallax import compute_dense_flows
from seethru._motion.sequence import FrameStack

_CANVAS_PADDING = 4  # pixels added to the foreground's displacement


@dataclass(frozen=True, eq=False)
class LayerPlanes:
    """The planes of the two layers.

    Attributes:
        scene: (N, 3, 3) homographies of the scene's main plane, from the reference frame.
        foreground: The obstruction's homographies, or None if no rigid layer moves relative to the scene.
        prominence_ratio: The scene's prominence divided by the foreground's.
        is_distinct: Whether the foreground's edges correlate well enough to show a second layer without further tests.
    """

    scene: Array
    foreground: Array | None = None
    prominence_ratio: float = np.inf
    is_distinct: bool = False

    def swap_layers(self) -> LayerPlanes:
        """Return the planes in the opposite order, or unchanged if there is only one."""
        if self.foreground is None:
            return self
        return LayerPlanes(self.foreground, self.scene, 1 / self.prominence_ratio, self.is_distinct)


def build_obstruction_motion(scene_plane: Array, plane: Array, shape: Shape, config: MotionConfig) -> LayerMotion:
    """Return the motion of an obstruction, with a canvas margin for what moves in from outside the reference frame.

    Args:
        scene_plane: (N, 3, 3) homographies of the scene.
        plane: (N, 3, 3) homographies of the obstruction.
        shape: The height and width of the frames on which the planes were estimated.
        config: The engine's settings.
    """
    center_displacement = np.abs(_compute_plane_parallax(scene_plane, plane, shape)[:, 4, 4]).max(0)[::-1]
    margin = np.minimum(center_displacement + _CANVAS_PADDING, config.max_canvas_margin * np.array(shape))
    rows, columns = margin.astype(int).tolist()
    return LayerMotion.from_homographies(plane, shape, (rows, columns))


def find_dominant_plane(frames: FrameStack, neighbor_indices: list[int], config: MotionConfig) -> tuple[Array, Array]:
    """Track the layer that has the most edges.

    Args:
        frames: Unaligned frames.
        neighbor_indices: From `FrameSequence.neighbor_indices`.
        config: The engine's settings.

    Returns:
        (N, 3, 3) homographies, and each frame's (N,) gradient correlation with the reference frame.
    """
    return track_layer(_compute_normalized_gradients(frames), neighbor_indices, config)


def find_layer_planes(
    frames: FrameStack, dominant_plane: Array, neighbor_indices: list[int], config: MotionConfig
) -> LayerPlanes:
    """Find a second plane in the residual of the dominant plane, and order the two.

    Args:
        frames: Unaligned frames.
        dominant_plane: (N, 3, 3) homographies from `find_dominant_plane`.
        neighbor_indices: From `FrameSequence.neighbor_indices`.
        config: The engine's settings.

    Returns:
        The planes, with the more prominent one as the scene.
    """
    dominant_motion = LayerMotion.from_homographies(dominant_plane, frames.shape)
    second_plane, correlation = find_residual_plane(frames, dominant_motion, neighbor_indices, config)
    if second_plane is None or correlation < config.min_second_layer_correlation:
        return LayerPlanes(dominant_plane, second_plane)
    dominant_prominence = _compute_prominence(frames, dominant_plane)
    second_prominence = _compute_prominence(frames, second_plane)
    if dominant_prominence < config.decisive_prominence_ratio * second_prominence:
        # A homography can track one layer at the top and the other at the bottom, but not once the second is removed.
        second_motion = LayerMotion.from_homographies(second_plane, frames.shape)
        refined_plane = find_residual_plane(frames, second_motion, neighbor_indices, config)[0]
        if refined_plane is not None:
            refined_prominence = _compute_prominence(frames, refined_plane)
            if refined_prominence > dominant_prominence:
                dominant_plane, dominant_prominence = refined_plane, refined_prominence
    planes = LayerPlanes(dominant_plane, second_plane, dominant_prominence / second_prominence, is_distinct=True)
    return planes if planes.prominence_ratio >= 1 else planes.swap_layers()


def find_residual_plane(
    frames: FrameStack,
    motion: LayerMotion,
    neighbor_indices: list[int],
    config: MotionConfig,
    pixel_count: float = np.inf,
) -> tuple[Array | None, float]:
    """Track the edges that one layer does not explain.

    Args:
        frames: Unaligned frames.
        motion: The motion of the layer to remove.
        neighbor_indices: From `FrameSequence.neighbor_indices`.
        config: The engine's settings.
        pixel_count: The maximum resolution of the search. A lower one favours a blurred layer.

    Returns:
        (N, 3, 3) homographies, or None if the edges do not move relative to `motion`, and their median correlation.
    """
    aligned = frames.gray.warp_to_reference(motion)
    aligned = aligned.resize_to(limit_shape(frames.shape, min(pixel_count, frames.pixel_count)))
    gradients = _compute_residual_gradients(aligned.luminance, _erode_valid_weight(aligned.valid_weight))[1]
    relative_homographies, correlations = track_layer(gradients, neighbor_indices, config)
    relative_motion = LayerMotion.from_homographies(relative_homographies, aligned.shape).resize_to(frames.shape)
    plane = motion.homographies @ relative_motion.homographies
    is_distinct = compute_plane_distance(motion.homographies, plane, frames.shape) > config.min_relative_motion
    return plane if is_distinct else None, float(np.median(correlations[1:]))


def compute_plane_displacements(first: Array, second: Array, shape: Shape) -> Array:
    """Return the (N,) mean displacement in pixels between two planes, whose homographies are for frames of `shape`."""
    return compute_vector_norm(_compute_plane_parallax(first, second, shape)).mean((1, 2))


def compute_plane_distance(first: Array, second: Array, shape: Shape) -> float:
    """Return the largest of `compute_plane_displacements`, as a fraction of the longer image side."""
    return float(compute_plane_displacements(first, second, shape).max()) / max(shape)


def _compute_plane_parallax(first: Array, second: Array, shape: Shape) -> Array:
    first_motion, second_motion = (LayerMotion.from_homographies(plane, shape) for plane in (first, second))
    return first_motion.compute_relative_motion(second_motion)


def find_planes_by_opacity(
    frames: FrameStack, plane: Array, prediction: FusionMaps, neighbor_indices: list[int], config: MotionConfig
) -> LayerPlanes | None:
    """Estimate the occluder's plane from the edges that are predicted to be opaque, then the scene's from the residual.

    In front of a deep scene, one homography can track the scene at the top and the occluder at the bottom.

    Args:
        frames: Unaligned frames.
        plane: (N, 3, 3) homographies of the current estimate of the scene.
        prediction: From `predict_low_resolution` for `plane`.
        neighbor_indices: From `FrameSequence.neighbor_indices`.
        config: The engine's settings.

    Returns:
        The planes, or None if they do not move relative to each other.
    """
    aligned = frames.gray.warp_to_plane(plane)
    opacity = map_stack(lambda n: resize_image(prediction.opacity[n], frames.shape), len(frames))
    opacity = _erode_valid_weight(aligned.valid_weight) * opacity
    occluder_gradients = _compute_normalized_gradients(aligned) * (2 * opacity).clip(0, 1)[..., None]
    occluder_plane = plane @ track_layer(occluder_gradients, neighbor_indices, config)[0]
    occluder_motion = LayerMotion.from_homographies(occluder_plane, frames.shape)
    scene_plane = find_residual_plane(frames, occluder_motion, neighbor_indices, config)[0]
    return None if scene_plane is None else LayerPlanes(scene_plane, occluder_plane)


def predict_low_resolution(frames: FrameStack, plane: Array, mode: FusionMode, config: MotionConfig) -> FusionMaps:
    """Run the network at a low resolution on frames that are aligned on a plane.

    Args:
        frames: Unaligned frames.
        plane: (N, 3, 3) homographies of the assumed scene, at the resolution of `frames`.
        mode: The capture type that the network is conditioned on.
        config: The engine's settings.

    Returns:
        Maps of about `config.low_resolution_pixel_count` pixels.
    """
    downsampled = frames.resize_to(compute_network_shape(frames.shape, config.low_resolution_pixel_count))
    motion = LayerMotion.from_homographies(plane, frames.shape).resize_to(downsampled.shape)
    return predict_sequence_fusion(downsampled.warp_to_reference(motion), mode, downsampled.shape)


def compute_occluded_fraction(prediction: FusionMaps, config: MotionConfig) -> float:
    """Return the fraction of the reference frame whose predicted opacity exceeds the threshold."""
    return float(np.mean(prediction.opacity[0] > config.occluder.opacity_threshold))


def score_scene_plane(prediction: FusionMaps, config: MotionConfig) -> float:
    """Score a plane as the scene: the score is high if `prediction` has an occluder and a low predicted error."""
    occluded_fraction = compute_occluded_fraction(prediction, config)
    return (occluded_fraction + config.occluded_fraction_threshold) / float(prediction.predicted_error.mean())


def compute_single_layer_residual(luminance: Array, config: MotionConfig) -> float:
    """Measure how poorly one opaque surface explains the frames.

    Args:
        luminance: (N, h, w) frames.
        config: The engine's settings.

    Returns:
        The median fraction of band-pass detail that differs after alignment by dense flow; near 0 for an opaque scene.
    """
    coordinates = make_pixel_grid(luminance.shape[1:]) + compute_dense_flows(luminance)
    warped = remap_image_stack(luminance, coordinates, cv2.INTER_CUBIC)
    detail = map_stack(lambda n: apply_gaussian_blur(warped[n], 0.7) - apply_gaussian_blur(warped[n], 3), len(warped))
    residual = apply_gaussian_blur(np.abs(detail[1:] - detail[0]).mean(0), 3)
    magnitude = apply_gaussian_blur(np.abs(detail[0]), 3)
    relative_residual = residual / (magnitude + config.noise_std / 10)
    return float(np.median(relative_residual[magnitude >= np.median(magnitude)]))


def _compute_residual_gradients(luminance: Array, valid_weight: Array) -> tuple[Array, Array]:
    """Return the (h, w) magnitude of aligned frames' median gradient, and the (N, h, w, 2) normalized residuals."""
    gradients = map_stack(lambda n: compute_smoothed_gradient(luminance[n]), len(luminance))
    median = compute_geometric_median(gradients, valid_weight + 1e-6, 0.0005)
    magnitude = compute_vector_norm(median)
    # A slight misalignment leaves a residual at every strong edge.
    noise_floor = 0.001 + 0.2 * apply_gaussian_blur(magnitude, 1)
    residuals = map_stack(
        lambda n: normalize_gradients((gradients[n] - median) * valid_weight[n, ..., None], noise_floor), len(luminance)
    )
    return magnitude, residuals


def _compute_pairwise_coherence(gradients: Array) -> Array:
    """Return the (h, w) mean dot product of (N, h, w, 2) gradients over distinct frames, which noise does not bias."""
    frame_count = len(gradients)
    all_products = np.square(compute_vector_norm(gradients.sum(0)))
    self_products = np.square(compute_vector_norm(gradients)).sum(0)
    return (all_products - self_products) / (frame_count * (frame_count - 1))


def _compute_normalized_gradients(frames: FrameStack) -> Array:
    weight = _erode_valid_weight(frames.valid_weight)[..., None]
    return map_stack(
        lambda n: normalize_gradients(compute_smoothed_gradient(frames.luminance[n]), 0.01) * weight[n], len(frames)
    )


def _erode_valid_weight(valid_weight: Array) -> Array:
    """Exclude the border of the valid region, which would otherwise count as an edge."""
    return np.stack([cv2.erode(weight, np.ones((5, 5), np.uint8)) for weight in valid_weight])


def _compute_prominence(frames: FrameStack, plane: Array) -> float:
    """Return the geometric mean of the fine detail that is coherent on `plane` and the energy of its strongest edges.

    A scene is in focus and has more detail than its reflection. A textureless scene still has the brighter edges,
    because glass reflects only a small fraction.
    """
    aligned = frames.gray.warp_to_plane(plane)
    weight = _erode_valid_weight(aligned.valid_weight)[..., None]
    normalized_gradients = map_stack(
        lambda n: normalize_gradients(compute_gradient(aligned.luminance[n]), 0.004) * weight[n], len(frames)
    )
    linear_gradients = map_stack(
        lambda n: compute_smoothed_gradient(average_channels(aligned.linear[n])) * weight[n], len(frames)
    )
    detail = _compute_pairwise_coherence(normalized_gradients).mean()
    edge_energy = estimate_white_level(_compute_pairwise_coherence(linear_gradients)[::2, ::2])
    return (max(float(detail), 1e-6) * max(edge_energy, 1e-12)) ** 0.5
