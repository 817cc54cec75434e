"""Sub-pixel refinement of a layer's motion by robust, weighted, coarse-to-fine optical flow.

Minimizes, over each frame's flow u,

    sum over pixels of  weight |frame(x + u) - mean of the other frames|^2  +  smoothness_weight |grad u|^2

by linearization and successive over-relaxation. Depth displaces a point along one direction in each frame, so the flows
are decomposed into one disparity map for all frames and a much smoother residual flow for each frame.

References:
    Horn and Schunck, "Determining optical flow", 1981.
    Irani, Anandan and Cohen, "Direct recovery of planar-parallax from multiple frames", 2002.
"""

from dataclasses import replace

import numpy as np

from seethru._core.arrays import Array
from seethru._core.jit import jit_kernel
from seethru._core.threads import map_threads
from seethru._imgproc.filters import (
    apply_gaussian_blur,
    apply_normalized_convolution,
    compute_vector_norm,
    multiply_by_weight,
    resize_image,
)
from seethru._motion.config import MotionConfig
from seethru._motion.layer_motion import LayerMotion, remap_image, remap_weight

_REFERENCE_FRAME_WEIGHT = 4  # relative to any other frame
_FLOW_CELL_SIZE = 4  # pixels per flow node along each axis, at every pyramid level
_RELAXATION_ITERATIONS = 24
_OVER_RELAXATION_FACTOR = 1.7
_ANTIALIAS_SIGMA = 0.7  # pixels
_HIGH_PASS_SIGMA = 3.0  # pixels; lower frequencies are ignored because exposure and the other layer dominate them
_MIN_PIXEL_WEIGHT = 0.02  # pixels with a lower weight are skipped

WeightedImage = tuple[Array, Array]
"""An (h, w, C) image and its (h, w) weight."""


def refine_flow(
    motion: LayerMotion,
    frames: Array,
    valid_weight: Array,
    levels: tuple[int, ...],
    smoothness_weight: float,
    config: MotionConfig,
    *,
    parallax: Array | None = None,
    gradient_noise: float = 0.004,
) -> LayerMotion:
    """Refine the flows of `motion` until each frame matches the mean of the others.

    Args:
        motion: The initial estimate.
        frames: (N, H, W, C) images of one layer, with the other layer removed as far as possible.
        valid_weight: (N, H, W) reliability of each pixel, in [0, 1].
        levels: The downsampling factor of each step. A step corrects errors of about that many pixels.
        smoothness_weight: The weight of the smoothness term, relative to the data term of a well-textured image.
        config: The engine's settings.
        parallax: From `LayerMotion.compute_relative_motion`. By default it is estimated from the current flows.
        gradient_noise: The intensity change per pixel below which texture is treated as noise.

    Returns:
        The refined motion. The flow of the reference frame is unchanged.
    """
    height, width = frames.shape[1:3]
    residual_smoothness = config.residual_flow_smoothness_factor * smoothness_weight
    for level in dict.fromkeys(levels):
        shape = (max(4, round(height / level)), max(4, round(width / level)))
        level_motion = motion.resize_to(shape)
        level_frames = _downsample_weighted_frames(frames, valid_weight, shape)
        node_shape = tuple(-(-side // _FLOW_CELL_SIZE) for side in level_motion.canvas_shape)

        raw_directions = _compute_principal_direction(level_motion.flows) if parallax is None else parallax
        directions = _resize_flows(raw_directions, node_shape)
        mean_square_norm = np.square(compute_vector_norm(directions)).sum(0) / (len(frames) - 1)
        directions /= np.sqrt(mean_square_norm + 1e-12)[..., None]

        initial_flows = flows = _resize_flows(level_motion.flows, node_shape)
        for _ in range(levels.count(level)):
            equations = _build_normal_equations(replace(level_motion, flows=flows), level_frames, gradient_noise)
            flows = _solve_flow_step(flows, equations, directions, smoothness_weight, residual_smoothness)

        finest_shape = max(node_shape, motion.flows.shape[1:3])
        update = (flows - initial_flows) * np.array([width / shape[1], height / shape[0]], np.float32)
        motion = replace(motion, flows=_resize_flows(motion.flows, finest_shape) + _resize_flows(update, finest_shape))
    return motion


def _compute_principal_direction(flows: Array) -> Array:
    """Return the (N, 1, 1, 2) first principal component of the flows over the image, or zeros if they are constant."""
    samples = flows.transpose(1, 2, 0, 3).reshape(-1, 2 * len(flows))
    samples = samples - samples.mean(0)
    eigenvalues, eigenvectors = np.linalg.eigh(samples.T @ samples)
    return (eigenvectors[:, -1] * (eigenvalues[-1] > 1e-9)).reshape(-1, 1, 1, 2)


def _resize_flows(flows: Array, node_shape: tuple[int, ...]) -> Array:
    return np.stack([resize_image(flow, node_shape) for flow in flows])


def _downsample_weighted_frames(frames: Array, valid_weight: Array, shape: tuple[int, ...]) -> list[WeightedImage]:
    """Downsample each frame by normalized convolution, so that invalid pixels do not contribute."""

    def downsample_frame(index: int) -> WeightedImage:
        weight = apply_gaussian_blur(resize_image(valid_weight[index], shape), _ANTIALIAS_SIGMA)
        premultiplied = multiply_by_weight(frames[index], valid_weight[index])
        premultiplied = apply_gaussian_blur(resize_image(premultiplied, shape), _ANTIALIAS_SIGMA)
        return multiply_by_weight(premultiplied, 1 / (weight + 1e-6)), np.square(weight)

    return map_threads(downsample_frame, range(len(frames)))


def _build_normal_equations(motion: LayerMotion, frames: list[WeightedImage], gradient_noise: float) -> Array:
    """Return the (N, h, w, 5) coefficients of the linearized data term at each flow node."""

    def warp_frame(index: int) -> WeightedImage:
        image, weight = frames[index]
        sampling_map = motion.compute_sampling_map(index)
        frame_weight = _REFERENCE_FRAME_WEIGHT if index == 0 else 1
        return remap_image(image, sampling_map), remap_weight(weight, sampling_map) * frame_weight

    aligned = map_threads(warp_frame, range(len(frames)))
    weighted_sum = sum(multiply_by_weight(image, weight) for image, weight in aligned)
    total_weight = sum(weight for _, weight in aligned)
    equations = np.zeros((*motion.flows.shape[:3], 5), np.float32)

    def accumulate_frame(index: int) -> None:
        image, image_weight = aligned[index]
        # The template is the weighted mean of all other frames.
        template_weight = np.maximum(total_weight - image_weight, 1e-3)
        template = multiply_by_weight(weighted_sum - multiply_by_weight(image, image_weight), 1 / template_weight)
        weight = image_weight * np.minimum(template_weight, 1)
        residual = image - template
        residual -= apply_normalized_convolution(residual, weight, _HIGH_PASS_SIGMA, 1e-3)
        _accumulate_normal_equations(template, image, residual, weight, gradient_noise, equations[index])

    map_threads(accumulate_frame, range(1, len(equations)))
    return equations


def _solve_flow_step(
    flows: Array, equations: Array, directions: Array, disparity_smoothness: float, residual_smoothness: float
) -> Array:
    """Update the disparity that is common to all frames, then each frame's residual flow. Modifies `equations`."""
    direction_x, direction_y = np.moveaxis(directions, -1, 0)
    xx, xy, yy, error_x, error_y = np.moveaxis(equations, -1, 0)
    projected_x = xx * direction_x + xy * direction_y
    projected_y = xy * direction_x + yy * direction_y
    moving_frame_count = len(flows) - 1

    # The scalar disparity is solved as the x component of a flow whose y component is zero.
    disparity = np.zeros(flows.shape[1:], np.float32)
    disparity[..., 0] = np.einsum("nyxk,nyxk->yx", flows, directions) / moving_frame_count
    disparity_equations = np.zeros(equations.shape[1:], np.float32)
    disparity_equations[..., 0] = (projected_x * direction_x + projected_y * direction_y).sum(0) / moving_frame_count
    disparity_equations[..., 3] = (error_x * direction_x + error_y * direction_y).sum(0) / moving_frame_count
    new_disparity = _solve_by_relaxation(disparity, disparity_equations, disparity_smoothness)[..., :1]
    disparity_update = (new_disparity - disparity[..., :1])[..., 0]
    error_x += projected_x * disparity_update
    error_y += projected_y * disparity_update
    flows = flows.copy()

    def update_flow(index: int) -> None:
        residual_flow = flows[index] - disparity[..., :1] * directions[index]
        residual_flow = _solve_by_relaxation(residual_flow, equations[index], residual_smoothness)
        flows[index] = new_disparity * directions[index] + residual_flow

    map_threads(update_flow, range(1, len(flows)))
    return flows


def _solve_by_relaxation(initial_flow: Array, equations: Array, smoothness_weight: float) -> Array:
    flow = initial_flow.copy()
    _run_sor_iterations(equations, smoothness_weight, initial_flow, flow)
    return flow


@jit_kernel
def _accumulate_normal_equations(
    first: Array, second: Array, residual: Array, weight: Array, gradient_noise: float, equations: Array
) -> None:
    """Add to each node the structure tensor (xx, xy, yy) and the residual times the x and y gradients."""
    height, width, channel_count = residual.shape
    scale_x = equations.shape[1] / width
    for y in range(1, height - 1):
        node_row = equations[y * equations.shape[0] // height]
        for x in range(1, width - 1):
            if weight[y, x] < _MIN_PIXEL_WEIGHT:
                continue
            xx = xy = yy = error_x = error_y = mismatch = 0.0
            for k in range(channel_count):
                first_dx = first[y, x + 1, k] - first[y, x - 1, k]
                first_dy = first[y + 1, x, k] - first[y - 1, x, k]
                second_dx = second[y, x + 1, k] - second[y, x - 1, k]
                second_dy = second[y + 1, x, k] - second[y - 1, x, k]
                dx = (first_dx + second_dx) / 4
                dy = (first_dy + second_dy) / 4
                error = residual[y, x, k]
                xx += dx * dx
                xy += dx * dy
                yy += dy * dy
                error_x += dx * error
                error_y += dy * error
                # An edge that is present in only one image belongs to the other layer.
                mismatch += ((first_dx - second_dx) ** 2 + (first_dy - second_dy) ** 2) / 2 + 0.3 * error * error
            normalizer = xx + yy + mismatch + channel_count * gradient_noise * gradient_noise
            robust_weight = weight[y, x] / normalizer / _FLOW_CELL_SIZE**2
            node_x = int(x * scale_x)
            node_row[node_x, 0] += robust_weight * xx
            node_row[node_x, 1] += robust_weight * xy
            node_row[node_x, 2] += robust_weight * yy
            node_row[node_x, 3] += robust_weight * error_x
            node_row[node_x, 4] += robust_weight * error_y


@jit_kernel
def _run_sor_iterations(equations: Array, smoothness_weight: float, initial_flow: Array, flow: Array) -> None:
    """Update `flow` by over-relaxed Gauss-Seidel iterations on the linearized data term plus the smoothness term."""
    height, width, _ = flow.shape
    diagonal = 4 * smoothness_weight
    for _ in range(_RELAXATION_ITERATIONS):
        for y in range(height):
            above, below = max(y - 1, 0), min(y + 1, height - 1)
            for x in range(width):
                left, right = max(x - 1, 0), min(x + 1, width - 1)
                u = smoothness_weight * (flow[y, left, 0] + flow[y, right, 0] + flow[above, x, 0] + flow[below, x, 0])
                v = smoothness_weight * (flow[y, left, 1] + flow[y, right, 1] + flow[above, x, 1] + flow[below, x, 1])
                u -= diagonal * initial_flow[y, x, 0] + equations[y, x, 3]
                v -= diagonal * initial_flow[y, x, 1] + equations[y, x, 4]
                xx, xy, yy = equations[y, x, 0] + diagonal, equations[y, x, 1], equations[y, x, 2] + diagonal
                inverse_determinant = 1 / (xx * yy - xy * xy)
                solution_x = initial_flow[y, x, 0] + (yy * u - xy * v) * inverse_determinant
                flow[y, x, 0] += _OVER_RELAXATION_FACTOR * (solution_x - flow[y, x, 0])
                solution_y = initial_flow[y, x, 1] + (xx * v - xy * u) * inverse_determinant
                flow[y, x, 1] += _OVER_RELAXATION_FACTOR * (solution_y - flow[y, x, 1])
