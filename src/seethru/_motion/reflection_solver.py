"""The weighted least-squares step of reflection removal.

Minimizes, over the reflection R and each frame's relative gain error e_n(x), which is linear in x and y,

    sum over frames n and pixels x of  w_n(x) |frame_n(x) - e_n(x) B(x) - S(x) - R(map_n(x))|^2

plus a quadratic prior on R, for frames that are aligned on the scene S, by preconditioned conjugate gradients. B is the
mean of the frames. For any R the optimal S is a weighted mean over the frames, so S is eliminated. A gain error and a
broad ramp in R have nearly the same effect, so alternating between them would converge very slowly. The gain's slopes
absorb the lens's vignetting, which moves relative to the scene like a faint reflection.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.jit import jit_kernel
from seethru._core.threads import map_threads

_FFT_PADDING = 8  # pixels
_GAIN_BASIS_ENERGY = np.array([1, 1 / 3, 1 / 3], np.float32)  # the means of 1, x^2 and y^2 over the frame


@dataclass(frozen=True, eq=False)
class ReflectionProblem:
    """A weighted least-squares problem for an (h, w, C) reflection.

    Attributes:
        aligned_frames: (N, H, W, C) linear frames, aligned on the scene.
        sampling_maps: (N, H, W, 2) coordinates of each frame's pixels on the reflection's canvas.
        data_weights: (N, H, W) weights of the frames' squared residuals.
        edge_weights: (h, w) weights of the reflection's squared forward differences in x and y.
        prior_weights: (h, w, C) weights of its squared values.
        prior_rhs: (h, w, C) contribution of the priors to the right-hand side of the normal equations.
    """

    aligned_frames: Array
    sampling_maps: Array
    data_weights: Array
    edge_weights: Array
    prior_weights: Array
    prior_rhs: Array


def solve_reflection(
    problem: ReflectionProblem, initial_reflection: Array, iteration_count: int
) -> tuple[Array, Array]:
    """Solve each channel by preconditioned conjugate gradients.

    Args:
        problem: The data and weights.
        initial_reflection: (h, w, C) float32 initial estimate.
        iteration_count: The maximum number of iterations.

    Returns:
        The (h, w, C) linear reflection, and the (N, 3, C) gain errors relative to the first frame's: at the centre, and
        their changes from there to the right and bottom edges.
    """
    spectrum = _build_preconditioner(problem)
    frame_count, canvas_shape = len(problem.aligned_frames), initial_reflection.shape[:2]

    gain_count = 3 * frame_count

    def split_vector(vector: Array) -> tuple[Array, Array]:
        return vector[gain_count:].reshape(canvas_shape), vector[:gain_count].reshape(-1, 3)

    def solve_channel(channel: int) -> tuple[Array, Array]:
        frames = np.ascontiguousarray(problem.aligned_frames[..., channel])
        prior_weights = np.ascontiguousarray(problem.prior_weights[..., channel])
        mean_frame = frames.mean(0)
        gain_curvature = (
            np.float32(np.vdot(problem.data_weights.mean(0), np.square(mean_frame)) + 1e-20) * _GAIN_BASIS_ENERGY
        )

        def apply_operator(vector: Array, data: Array) -> Array:
            result = np.zeros_like(vector)
            (values, gain_errors), (gradient, gain_gradient) = split_vector(vector), split_vector(result)
            np.multiply(prior_weights, values, out=gradient)
            _add_data_gradient(
                values,
                gain_errors,
                data,
                mean_frame,
                problem.sampling_maps,
                problem.data_weights,
                gradient,
                gain_gradient,
            )
            _add_smoothness_gradient(values, problem.edge_weights, gradient)
            return result

        def apply_preconditioner(vector: Array) -> Array:
            values, gain_errors = split_vector(vector)
            return np.concatenate([(gain_errors / gain_curvature).ravel(), _filter_image(values, spectrum).ravel()])

        solution = np.concatenate([np.zeros(gain_count, np.float32), initial_reflection[..., channel].ravel()])
        residual = -apply_operator(solution, frames)
        residual[gain_count:] += problem.prior_rhs[..., channel].ravel()
        direction = np.zeros_like(solution)
        previous_energy = 1.0
        for _ in range(iteration_count):
            preconditioned_residual = apply_preconditioner(residual)
            energy = float(np.vdot(residual, preconditioned_residual))
            if energy <= 0:
                break
            direction = preconditioned_residual + energy / previous_energy * direction
            previous_energy = energy
            operator_direction = apply_operator(direction, frames[:0])
            step_size = energy / max(float(np.vdot(direction, operator_direction)), 1e-30)
            solution += step_size * direction
            residual -= step_size * operator_direction
        return split_vector(solution)

    channels = map_threads(solve_channel, range(initial_reflection.shape[2]))
    reflection, gain_errors = (np.stack(parts, -1) for parts in zip(*channels, strict=True))
    return reflection, gain_errors - gain_errors[0]


def _build_preconditioner(problem: ReflectionProblem) -> Array:
    """Return the inverse spectrum of the operator for uniform weights and pure translations, a convolution.

    Low frequencies barely change under a translation, so without it they would need thousands of iterations.
    """
    height, width = (cv2.getOptimalDFTSize(side + _FFT_PADDING) for side in problem.edge_weights.shape)
    v = 2 * np.pi * np.fft.fftfreq(height)[:, None]
    u = 2 * np.pi * np.fft.rfftfreq(width)
    sample_points = problem.sampling_maps[:, ::8, ::8]
    (xx, xy), (_, yy) = np.cov((sample_points - sample_points.mean(0)).reshape(-1, 2).T)
    phase_variance = xx * u * u + 2 * xy * u * v + yy * v * v
    data_term = problem.data_weights.mean() * len(sample_points) * phase_variance / (1 + phase_variance)
    smoothness_term = np.median(problem.edge_weights[::4, ::4]) * (4 - 2 * np.cos(u) - 2 * np.cos(v))
    return (1 / (data_term + smoothness_term + problem.prior_weights.mean())).astype(np.float32)


def _filter_image(image: Array, spectrum: Array) -> Array:
    from scipy import fft

    fft_shape = [cv2.getOptimalDFTSize(side + _FFT_PADDING) for side in image.shape]
    return fft.irfft2(fft.rfft2(image, fft_shape) * spectrum, fft_shape)[: image.shape[0], : image.shape[1]]


@jit_kernel
def _add_data_gradient(
    values: Array,
    gain_errors: Array,
    frames: Array,
    mean_frame: Array,
    sampling_maps: Array,
    weights: Array,
    out: Array,
    gain_out: Array,
) -> None:
    """Add the data term's gradient to `out` and `gain_out`. If `frames` is empty, add only its linear part."""
    frame_count, height, width = weights.shape
    stride, one = np.uint32(values.shape[1]), np.uint32(1)
    flat_values, flat_out = values.reshape(-1), out.reshape(-1)
    max_x, max_y = np.float32(values.shape[1] - 1.001), np.float32(values.shape[0] - 1.001)
    # Bilinear taps of one row: the flat index of the top left tap, and the fractional position.
    indices = np.empty((frame_count, width), np.uint32)
    fx = np.empty((frame_count, width), np.float32)
    fy = np.empty((frame_count, width), np.float32)
    residual = np.empty((frame_count, width), np.float32)
    mean_residual = np.empty(width, np.float32)
    total_weight = np.empty(width, np.float32)
    columns = np.empty(width, np.float32)
    for x in range(width):
        columns[x] = (2 * x + 1) / width - 1
    for y in range(height):
        row = np.float32((2 * y + 1) / height - 1)
        mean_residual.fill(0)
        total_weight.fill(1e-20)
        for n in range(frame_count):
            for x in range(width):
                u = min(max(sampling_maps[n, y, x, 0], np.float32(0)), max_x)
                v = min(max(sampling_maps[n, y, x, 1], np.float32(0)), max_y)
                fx[n, x], fy[n, x] = u - np.floor(u), v - np.floor(v)
                indices[n, x] = np.int32(v) * np.int32(stride) + np.int32(u)
            for x in range(width):
                i, j = indices[n, x], indices[n, x] + stride
                top = flat_values[i] + fx[n, x] * (flat_values[i + one] - flat_values[i])
                bottom = flat_values[j] + fx[n, x] * (flat_values[j + one] - flat_values[j])
                residual[n, x] = top + fy[n, x] * (bottom - top)
            for x in range(width * (len(frames) > 0)):
                residual[n, x] -= frames[n, y, x]
            gain_error, gain_slope = gain_errors[n, 0] + row * gain_errors[n, 2], gain_errors[n, 1]
            for x in range(width):
                residual[n, x] += (gain_error + gain_slope * columns[x]) * mean_frame[y, x]
                mean_residual[x] += weights[n, y, x] * residual[n, x]
                total_weight[x] += weights[n, y, x]
        for x in range(width):
            mean_residual[x] /= total_weight[x]
        for n in range(frame_count):
            gain_gradient = slope_gradient = np.float32(0)
            for x in range(width):
                residual[n, x] = weights[n, y, x] * (residual[n, x] - mean_residual[x])
                gain_gradient += residual[n, x] * mean_frame[y, x]
                slope_gradient += residual[n, x] * mean_frame[y, x] * columns[x]
            gain_out[n, 0] += gain_gradient
            gain_out[n, 1] += slope_gradient
            gain_out[n, 2] += row * gain_gradient
            for x in range(width):
                i, j = indices[n, x], indices[n, x] + stride
                error = residual[n, x]
                lower = error * fy[n, x]
                upper = error - lower
                flat_out[i] += upper - upper * fx[n, x]
                flat_out[i + one] += upper * fx[n, x]
                flat_out[j] += lower - lower * fx[n, x]
                flat_out[j + one] += lower * fx[n, x]


@jit_kernel
def _add_smoothness_gradient(values: Array, edge_weights: Array, out: Array) -> None:
    """Add the weighted graph Laplacian of `values` to `out`."""
    height, width = values.shape
    for y in range(height):
        below = min(y + 1, height - 1)
        for x in range(width):
            right = min(x + 1, width - 1)
            flux_x = edge_weights[y, x] * (values[y, right] - values[y, x])
            flux_y = edge_weights[y, x] * (values[below, x] - values[y, x])
            out[y, x] -= flux_x + flux_y
            out[y, right] += flux_x
            out[below, x] += flux_y
