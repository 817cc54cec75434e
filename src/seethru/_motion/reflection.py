"""Estimating a reflection that moves relative to the scene.

Aligned on the scene S, frame n is  g_n I_n(x) = S(x) + m(x) R(V_n(x)),  where R is the reflection on its own canvas,
V_n its motion, g_n the exposure gain, and the reflectance m is 1 on the glass and 0 beside it. The estimate minimizes

    sum over frames of  rho(g_n I_n - S - m R)  +  rho(grad R)  +  rho(grad S)  +  lambda |R|,    0 <= R <= I_0

with concave penalties rho, by iteratively reweighted least squares from coarse to fine. Each iteration also takes one
step in the gains, the motion and the reflectance.

References:
    Szeliski, Avidan and Anandan, "Layer extraction from multiple images containing reflections and transparency", 2000.
    Levin and Weiss, "User assisted separation of reflections from a single image using a sparsity prior", 2007.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from seethru._core.arrays import Array, Shape, quantize_image, to_float32
from seethru._imgproc.filters import (
    apply_gaussian_blur,
    average_channels,
    compute_channel_rms,
    compute_gradient,
    compute_gradient_magnitude,
    limit_shape,
    map_stack,
    multiply_by_weight,
    resize_image,
)
from seethru._imgproc.warping import make_pixel_grid, make_resize_matrix
from seethru._lightfield.sgm import aggregate_costs_sgm
from seethru._motion.compositing import compute_geometric_median
from seethru._motion.config import ReflectionConfig
from seethru._motion.layer_motion import LayerMotion, remap_image, remap_image_stack, remap_weight, remap_weight_stack
from seethru._motion.reflection_solver import ReflectionProblem, solve_reflection
from seethru._motion.sequence import FrameStack

_REFLECTANCE_LABELS = np.array([0, 0.5, 1], np.float32)
_MIN_REFLECTANCE = 0.05
_NOISE_SIGMA = 0.025  # of the longer image side; separates the reflection's detail from its local level


@dataclass(frozen=True, eq=False)
class ReflectionEstimate:
    """A reflection. Its maps span their domains at any resolution.

    Attributes:
        motion: Its motion.
        linear: (h, w, C) intensity on the canvas of `motion`.
        reflectance: (h, w) in 0..1, in the coordinates of the reference frame.
        log_gains: (N, 3, C), for `apply_gain_fields`. They match the aligned frames to the reference frame.
    """

    motion: LayerMotion
    linear: Array
    reflectance: Array
    log_gains: Array

    @classmethod
    def from_motion(cls, motion: LayerMotion) -> ReflectionEstimate:
        """Return a reflection of zero intensity, from which a fit can start."""
        ones = np.ones((1, 1), np.float32)
        return cls(motion, 0 * ones[..., None], ones, np.zeros((len(motion), 3, 1), np.float32))

    def resize_to(self, shape: Shape) -> ReflectionEstimate:
        """Return the estimate for frames that are resized to `shape`."""
        motion = self.motion.resize_to(shape)
        scale_y, scale_x = np.divide(self.motion.frame_shape, shape)
        offset = self.motion.reference_origin - motion.reference_origin * (scale_x, scale_y)
        matrix = make_resize_matrix(scale_x, scale_y)[:2] + np.column_stack([np.zeros((2, 2)), offset])
        linear = remap_image(self.linear, cv2.transform(make_pixel_grid(motion.canvas_shape), matrix), cv2.INTER_CUBIC)
        return ReflectionEstimate(motion, linear, resize_image(self.reflectance, shape), self.log_gains)

    def suppress_noise(self, confirmed_mask: Array, config: ReflectionConfig) -> ReflectionEstimate:
        """Set the reflection to zero where it is neither confirmed nor brighter than its own noise.

        Args:
            confirmed_mask: A map of the reference frame, true where the reflection's detail predicts that frame.
                Its detail elsewhere measures the noise.
            config: Gives the factor by which the reflection must exceed the noise.
        """
        window, sigma = self.motion.reference_slices, _NOISE_SIGMA * max(self.motion.frame_shape)
        intensity = average_channels(self.linear)
        smoothed = apply_gaussian_blur(intensity, sigma)
        confirmed = apply_gaussian_blur(resize_image(to_float32(confirmed_mask), self.motion.frame_shape), sigma)
        deviations = np.abs(intensity - smoothed)[window][confirmed < 0.25]
        noise = min(float(deviations.mean()), config.max_noise) if deviations.size else 0.0
        weight = smoothed / (config.min_signal_to_noise * noise + 1e-9) - 1
        weight[window] = np.maximum(weight[window], 4 * confirmed - 1)
        return replace(self, linear=multiply_by_weight(self.linear.clip(0), weight.clip(0, 1)))

    def render_aligned(self, scene_motion: LayerMotion) -> Array:
        """Return its (N, h, w, C) intensity in the frames that `scene_motion` aligns, at that motion's resolution."""
        resized = self.resize_to(scene_motion.frame_shape)

        def render_frame(index: int) -> Array:
            coordinates = resized.motion.compute_inverse_map(index, scene_motion.compute_sampling_map(index))
            return multiply_by_weight(remap_image(resized.linear, coordinates).clip(0), resized.reflectance)

        return map_stack(render_frame, len(scene_motion))

    def render_unaligned(self, scene_motion: LayerMotion) -> Array:
        """Likewise, in the frames as they were captured."""
        resized = self.resize_to(scene_motion.frame_shape)

        def render_frame(index: int) -> Array:
            reflectance = remap_image(resized.reflectance, scene_motion.compute_inverse_map(index))
            return multiply_by_weight(
                remap_image(resized.linear, resized.motion.compute_inverse_map(index)).clip(0), reflectance
            )

        return map_stack(render_frame, len(scene_motion))


class ReflectionFit:
    """Frames that are aligned on the scene, to which a reflection is fitted at any lower resolution."""

    def __init__(self, frames: FrameStack, scene_motion: LayerMotion, config: ReflectionConfig) -> None:
        self._config = config
        self._scene_maps = map_stack(scene_motion.compute_sampling_map, len(frames))
        self._aligned = remap_image_stack(frames.linear, self._scene_maps, cv2.INTER_CUBIC)
        self._weights = remap_weight_stack(frames.valid_weight, self._scene_maps)

    def refine_estimate(
        self, estimate: ReflectionEstimate, pixel_count: float, tolerances: Sequence[float]
    ) -> ReflectionEstimate:
        """Run one iteration for each of `tolerances`, the residuals that count as inliers, in units of the noise."""
        level = self._build_level(estimate, pixel_count)
        for tolerance in tolerances:
            level.run_iteration(tolerance)
        return level.estimate

    def refit_without_reference(self, estimate: ReflectionEstimate, pixel_count: float) -> ReflectionEstimate:
        """Solve for the reflection again, without the reference frame."""
        level = self._build_level(estimate, pixel_count)
        level.solve_without_reference()
        return level.estimate

    def compute_explained_fraction(self, estimate: ReflectionEstimate, pixel_count: float) -> float:
        """Return the fraction of the aligned frames' differences that `estimate` explains, near its edges."""
        return self._build_level(estimate, pixel_count).compute_explained_fraction()

    def _build_level(self, estimate: ReflectionEstimate, pixel_count: float) -> _Level:
        full_shape = self._aligned.shape[1:3]
        shape = limit_shape(full_shape, pixel_count)
        aligned, weights, scene_maps = (
            np.stack([resize_image(image, shape) for image in images])
            for images in (self._aligned, self._weights, self._scene_maps)
        )
        scale = np.array([shape[1] / full_shape[1], shape[0] / full_shape[0]], np.float32)
        scene_maps = (scene_maps + 0.5) * scale - 0.5
        return _Level(
            aligned, np.square(np.square(weights)), scene_maps, estimate.resize_to(shape), float(scale[0]), self._config
        )


def compute_gain_fields(log_gains: Array, shape: Shape) -> Array:
    """Return (N, h, w, C) gains from (N, 3, C) logarithms: at the centre, and the changes to the right and bottom."""
    y, x = ((2 * np.arange(side, dtype=np.float32)[:, None] + 1) / side - 1 for side in shape)
    return np.stack(
        [np.exp(center + y * slope_y)[:, None] * np.exp(x * slope_x) for center, slope_x, slope_y in log_gains]
    )


def apply_gain_fields(frames: Array, log_gains: Array) -> Array:
    """Multiply (N, h, w, C) `frames` by the gains of `compute_gain_fields`."""
    return frames * compute_gain_fields(log_gains, frames.shape[1:3])


def compute_srgb_slope(linear: Array) -> Array:
    """Return the (h, w) change of an (h, w, C) linear image that corresponds to one unit of sRGB."""
    return 2.2 * (apply_gaussian_blur(average_channels(linear), 1).clip(0) + 0.01) ** 0.55


class _Level:
    """The state of the fit at one resolution."""

    def __init__(
        self,
        aligned: Array,
        valid_weights: Array,
        scene_maps: Array,
        estimate: ReflectionEstimate,
        scale: float,
        config: ReflectionConfig,
    ) -> None:
        channel_count = aligned.shape[3]
        self._motion, self._reflectance = estimate.motion, estimate.reflectance
        self._reflection = np.ascontiguousarray(
            np.broadcast_to(estimate.linear, (*estimate.linear.shape[:2], channel_count))
        )
        self._log_gains = np.broadcast_to(estimate.log_gains, (len(aligned), 3, channel_count))
        self._aligned = apply_gain_fields(aligned, self._log_gains)
        self._scene_maps, self._valid_weights, self._scale, self._config = scene_maps, valid_weights, scale, config
        self._slope = compute_srgb_slope(aligned[0])
        self._unit = float(self._slope.mean())
        self._update_maps()

    @property
    def estimate(self) -> ReflectionEstimate:
        return ReflectionEstimate(self._motion, self._reflection, self._reflectance, self._log_gains)

    def run_iteration(self, tolerance: float) -> None:
        """Update the gains, the motion, the reflectance and the reflection, in that order."""
        is_initialized = self._reflection.any()
        scene, residuals = self._estimate_scene(self._weights)
        weights = self._compute_data_weights(scene, residuals, self._weights, tolerance)
        if is_initialized:
            self._update_motion(residuals, weights)
            self._update_reflectance(scene)
        self._solve_reflection(weights, self._aligned[0])

    def solve_without_reference(self) -> None:
        held_out_weights = self._weights.copy()
        held_out_weights[0] = 0
        scene, residuals = self._estimate_scene(held_out_weights)
        weights = self._compute_data_weights(scene, residuals, held_out_weights, 1)
        log_gains = self._log_gains
        self._solve_reflection(weights, scene + self._render_reflection(0))
        self._log_gains = log_gains  # without the reference, their common factor is undetermined

    def compute_explained_fraction(self) -> float:
        edge_weight = np.square(apply_gaussian_blur(compute_gradient_magnitude(self._render_reflection(0)), 3))
        weights = self._weights * (edge_weight / self._slope)
        median = compute_geometric_median(self._aligned, self._weights + 1e-6, self._config.noise_std * self._unit)
        initial_error, final_error = (
            float(np.vdot([compute_channel_rms(apply_gaussian_blur(frame, 1)) for frame in residuals], weights))
            for residuals in (self._aligned - median, self._estimate_scene(self._weights)[1])
        )
        return 1 - final_error / initial_error if initial_error > 0 else 0.0

    def _update_maps(self) -> None:
        self._canvas_maps = np.stack(
            [self._motion.compute_inverse_map(n, points) for n, points in enumerate(self._scene_maps)]
        )
        canvas = np.ones(self._motion.canvas_shape, np.float32)
        self._weights = self._valid_weights * np.stack(
            [remap_weight(canvas, points) > 0.99 for points in self._canvas_maps]
        )

    def _render_reflection(self, index: int) -> Array:
        return multiply_by_weight(remap_image(self._reflection, self._canvas_maps[index]), self._reflectance)

    def _estimate_scene(self, weights: Array) -> tuple[Array, Array]:
        """Return the scene that the current reflection leaves, and each frame's residual."""
        scenes = np.stack([frame - self._render_reflection(n) for n, frame in enumerate(self._aligned)])
        scene = compute_geometric_median(scenes, weights + 1e-6, self._config.noise_std * self._unit)
        return scene, scenes - scene

    def _compute_data_weights(self, scene: Array, residuals: Array, valid_weights: Array, tolerance: float) -> Array:
        """Return the (N, h, w) weights for which least squares approximates the robust penalty at `residuals`."""
        config = self._config
        noise = tolerance * config.noise_std * self._slope
        variance = np.square(noise) + np.square(
            config.alignment_error * self._scale * compute_gradient_magnitude(scene)
        )
        variance = variance + np.stack([average_channels(np.square(residual)) for residual in residuals])
        inlier_variance = np.square(3 * noise)
        inlier_odds = (inlier_variance / (variance + inlier_variance)) ** np.float32(config.outlier_exponent)
        return to_float32(valid_weights * inlier_odds * (1 / (len(residuals) - 1)) / np.sqrt(variance))

    def _update_motion(self, residuals: Array, weights: Array) -> None:
        """Take one Gauss-Newton step in each frame's homography."""
        canvas_shape = self._motion.canvas_shape
        gradient = compute_gradient(apply_gaussian_blur(average_channels(self._reflection), 0.6))
        radius = max(canvas_shape) / 2
        normalization = np.array([[1, 0, -canvas_shape[1] / 2], [0, 1, -canvas_shape[0] / 2], [0, 0, radius]]) / radius
        stride = max(1, round((self._slope.size / 7000) ** 0.5))
        sampled = np.s_[::stride, ::stride]
        updates = []
        for points, residual, weight in zip(self._canvas_maps, residuals, weights, strict=True):
            points = np.ascontiguousarray(points[sampled])
            dx, dy = (
                multiply_by_weight(remap_image(gradient, points), np.ascontiguousarray(self._reflectance[sampled]))
                .reshape(-1, 2)
                .T
            )
            x, y = cv2.transform(points, normalization[:2]).reshape(-1, 2).T
            radial = -(dx * x + dy * y)
            jacobian = np.stack([dx * x, dx * y, dx, dy * x, dy * y, dy, radial * x, radial * y])
            weighted = jacobian * weight[sampled].ravel()
            hessian = (weighted @ jacobian.T).astype(float)
            ridge = (
                self._config.motion_damping
                * (hessian[2, 2] + hessian[5, 5] + 1e-12)
                * np.diag([1, 1, 0.2, 1, 1, 0.2, 3, 3])
            )
            updates.append(np.linalg.solve(hessian + ridge, weighted @ average_channels(residual)[sampled].ravel()))
        steps = np.clip(np.array(updates) - updates[0], -2, 2) / radius
        corrections = np.eye(3) + np.pad(steps, ((0, 0), (0, 1))).reshape(-1, 3, 3)
        corrections = np.linalg.inv(normalization) @ np.linalg.inv(corrections) @ normalization
        self._motion = replace(self._motion, homographies=self._motion.homographies @ corrections)
        self._update_maps()

    def _update_reflectance(self, scene: Array) -> None:
        """Label each pixel by how much of the reflection's change from frame to frame it shows."""
        fractions = self._weights / (self._weights.sum(0) + 1e-6)
        luminance = average_channels(self._reflection)
        observed = np.stack([average_channels(frame) for frame in self._aligned]) / self._slope
        predicted = np.stack([remap_image(luminance, points) for points in self._canvas_maps]) / self._slope
        observed, predicted = (values - (fractions * values).sum(0) for values in (observed, predicted))
        errors = np.dstack([(fractions * np.abs(observed - label * predicted)).sum(0) for label in _REFLECTANCE_LABELS])
        cost = np.log(errors + self._config.noise_std)
        cost = 0.5 * (cost - cost.min(2, keepdims=True)) + 0.02 * (1 - _REFLECTANCE_LABELS)
        guide = quantize_image(np.sqrt(scene.clip(0)), np.uint8)
        step_penalty, jump_penalty = self._config.reflectance_penalties
        labels = aggregate_costs_sgm(
            quantize_image(cost, np.uint8), guide, step_penalty=step_penalty, jump_penalty=jump_penalty, edge_contrast=8
        )
        self._reflectance = apply_gaussian_blur(_REFLECTANCE_LABELS[labels], 0.6)

    def _solve_reflection(self, weights: Array, reference: Array) -> None:
        config, window = self._config, self._motion.reference_slices
        reflectance = np.maximum(self._reflectance, _MIN_REFLECTANCE)
        frames = np.stack([multiply_by_weight(frame, 1 / reflectance) for frame in self._aligned])
        priors = self._build_prior_terms(reference, to_float32(self._reflectance > 0.75))
        problem = ReflectionProblem(frames, self._canvas_maps, weights * np.square(reflectance), *priors)
        reflection, gain_errors = solve_reflection(problem, self._reflection, config.iteration_count)
        log_gains = -gain_errors.clip(-0.5, 0.5)
        self._aligned, self._log_gains = apply_gain_fields(self._aligned, log_gains), self._log_gains + log_gains
        # A uniform intensity cannot be seen to move. The scene keeps it, unless the scene would then be negative.
        samples = reflection[window][::3, ::3]
        excess = multiply_by_weight(samples, reflectance[::3, ::3]) - reference[::3, ::3]
        offset = np.maximum(np.quantile(samples, config.zero_quantile, (0, 1)), np.quantile(excess, 0.97, (0, 1)))
        self._reflection = to_float32(reflection - offset)

    def _build_prior_terms(self, reference: Array, on_glass: Array) -> tuple[Array, Array, Array]:
        """Return the edge weights, the diagonal weights and the right-hand side of the priors at this reflection."""
        config, reflection, window = self._config, self._reflection, self._motion.reference_slices
        noise = config.gradient_noise * self._unit
        reflection_dx, reflection_dy = _compute_forward_differences(reflection)
        reference_dx, reference_dy = _compute_forward_differences(reference)

        def compute_edge_weights(dx: Array, dy: Array, min_magnitude: float = 0) -> Array:
            magnitude = np.sqrt(average_channels(np.square(dx) + np.square(dy))) + min_magnitude
            return (1 + magnitude / (5 * noise)) ** -config.sparsity_exponent / np.sqrt(np.square(magnitude) + noise**2)

        # At the start the reflection is flat only because nothing is known of it.
        min_magnitude = 0 if reflection.any() else 3 * noise
        edge_weights = config.smoothness_weight * compute_edge_weights(reflection_dx, reflection_dy, min_magnitude)
        scene_weights = compute_edge_weights(reference_dx - reflection_dx[window], reference_dy - reflection_dy[window])
        scene_weights *= config.scene_smoothness_weight * on_glass
        edge_weights[window] += scene_weights

        margin, bound_weight = 0.025 * self._unit, np.float32(config.bound_weight)
        excess = reflection[window] - reference
        magnitude = np.abs(reflection)
        sparsity_weights = np.float32(config.sparsity_weight / self._scale) / (1 + magnitude / (4 * margin))
        prior_weights = (sparsity_weights + bound_weight * (reflection < 0)) / (magnitude + margin)
        upper_bound_weights = multiply_by_weight(bound_weight * (excess > 0) / (np.abs(excess) + margin), on_glass)
        prior_weights[window] += upper_bound_weights

        flux_x, flux_y = (
            multiply_by_weight(reference_dx, scene_weights),
            multiply_by_weight(reference_dy, scene_weights),
        )
        prior_rhs = np.zeros_like(reflection)
        interior = prior_rhs[window]
        interior += upper_bound_weights * reference - flux_x - flux_y
        interior[:, 1:] += flux_x[:, :-1]
        interior[1:] += flux_y[:-1]
        return edge_weights, prior_weights, prior_rhs


def _compute_forward_differences(image: Array) -> list[Array]:
    """Return the differences to the next pixel in x and in y, with zeros at the far edges."""
    return [np.diff(image, axis=axis, append=image.take([-1], axis)) for axis in (1, 0)]
