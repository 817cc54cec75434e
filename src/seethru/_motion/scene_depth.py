"""The motion of a rigid scene: one disparity for each pixel, from a cost volume and semi-global matching.

The cost compares contrast-normalized detail and is truncated, so it tolerates an added layer. A point may be hidden
from the frames on one side of the reference, so the better side counts more. Disparities near the plane that the frames
are aligned on are slightly preferred, and those of an obstruction are penalized.

References:
    Kang, Szeliski and Chai, "Handling occlusions in dense multi-view stereo", 2001.
    Sinha, Kopf, Goesele, Scharstein and Szeliski, "Image-based rendering for scenes with reflections", 2012.
"""

import cv2
import numpy as np

from seethru._core.arrays import Array, quantize_image, to_float32
from seethru._core.jit import jit_kernel
from seethru._core.threads import map_row_bands
from seethru._imgproc.filters import (
    apply_gaussian_blur,
    apply_normalized_convolution,
    limit_shape,
    map_stack,
    resize_image,
)
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._imgproc.warping import make_pixel_grid
from seethru._lightfield.sgm import aggregate_costs_sgm, refine_subpixel
from seethru._motion.config import DepthConfig
from seethru._motion.layer_motion import LayerMotion, remap_image, remap_weight
from seethru._motion.parallax import fit_parallax_model, sample_flows
from seethru._motion.sequence import FrameStack

_FINE_LABELS = np.arange(-4, 4, dtype=np.float32) * 0.7  # pixels around the coarse disparity
_RESIDUAL_FLOW_CELL_SIZE = 8  # pixels


class SceneMatcher:
    """Frames that are aligned on one plane of the scene, and matched for the scene's motion."""

    def __init__(self, frames: FrameStack, homographies: Array, config: DepthConfig) -> None:
        """`homographies` is (N, 3, 3), from the reference to each of `frames`. Missing pixels are not matched."""
        self._plane, self._config = LayerMotion.from_homographies(homographies, frames.shape), config
        sampling_maps = map_stack(self._plane.compute_sampling_map, len(frames))

        def align_frame(index: int) -> Array:
            luminance, weight = frames.luminance[index], frames.valid_weight[index]
            if not weight.all():  # otherwise the optical flow would follow what is masked
                luminance = inpaint_push_pull(luminance[..., None], weight > 0.5)[..., 0]
            return remap_image(luminance, sampling_maps[index], cv2.INTER_CUBIC)

        luminance = map_stack(align_frame, len(frames))
        weights = map_stack(lambda n: remap_weight(frames.valid_weight[n], sampling_maps[n]), len(frames))
        self._samples = sample_flows(luminance, weights)
        self._fine = _MatchingLevel(luminance, weights, config)
        coarse_shape = limit_shape(frames.shape, config.coarse_pixel_count)
        coarse_luminance, coarse_weights = (
            np.stack([resize_image(image, coarse_shape) for image in images]) for images in (luminance, weights)
        )
        self._coarse = _MatchingLevel(coarse_luminance, coarse_weights, config)

    def estimate_motion(self, obstruction: LayerMotion | None = None) -> LayerMotion:
        """Return the scene's motion. Whatever moves like `obstruction` is not taken for a part of the scene."""
        config, shape, coarse_shape = self._config, self._fine.shape, self._coarse.shape
        excluded_flows = None if obstruction is None else self._compute_relative_flows(obstruction)
        model = fit_parallax_model(self._samples, excluded_flows)

        scale = np.float32(coarse_shape[1] / shape[1])
        low, high = model.disparity_range
        padding = config.range_padding * max(shape)
        low, high = (min(low, 0) - padding) * scale, (max(high, 0) + padding) * scale
        spacing = max(1.0, (high - low) / config.max_label_count)
        labels = to_float32(np.arange(np.floor(low / spacing), np.ceil(high / spacing) + 1) * spacing)
        prior = config.plane_prior_weight * np.sqrt(np.abs(labels) / np.abs(labels).max())
        if excluded_flows is not None:
            disparity, residual = (values[..., None] * scale for values in model.project_flows(excluded_flows))
            distance = np.hypot(labels - disparity, residual) / (config.exclusion_radius * np.abs(disparity) + 1e-3)
            prior = resize_image(to_float32(prior + config.exclusion_cost * (1 - distance).clip(0)), coarse_shape)
        plane_flows, directions = model.resample_flows(coarse_shape)
        disparity = self._coarse.match_labels(plane_flows * scale, directions, labels, prior, config.coarse_penalties)

        flows, directions = model.resample_flows(shape)
        flows += directions * (resize_image(disparity, shape) / scale)[..., None]
        offsets = self._fine.match_labels(
            flows, directions, _FINE_LABELS, 0.01 * np.abs(_FINE_LABELS), config.fine_penalties
        )
        flows += directions * offsets[..., None]
        return self._plane.compose_flows(self._fine.refine_flows(flows))

    def _compute_relative_flows(self, other: LayerMotion) -> Array:
        """Return the (N, h, w, 2) flows of another layer, in the frames that are aligned on the plane."""
        grid = make_pixel_grid(self._fine.shape)

        def compute_flow(index: int) -> Array:
            points = other.compute_sampling_map(index)[other.reference_slices]
            return cv2.perspectiveTransform(points, np.linalg.inv(self._plane.homographies[index])) - grid

        return map_stack(compute_flow, len(other))


class _MatchingLevel:
    """The features of (N, h, w) aligned sRGB frames at one resolution."""

    def __init__(self, luminance: Array, weights: Array, config: DepthConfig) -> None:
        self.shape = luminance.shape[1:]
        self._weights, self._config = weights, config
        self._guide = quantize_image(luminance[0][..., None], np.uint8)

        def compute_feature(index: int) -> Array:
            image, weight = luminance[index], weights[index]
            detail = apply_gaussian_blur(image, 0.5) - apply_normalized_convolution(image[..., None], weight, 2)[..., 0]
            contrast = apply_gaussian_blur(np.abs(detail) * weight, 2) + config.contrast_floor
            return detail / contrast + config.intensity_weight * image

        self._features = map_stack(compute_feature, len(luminance))

    def match_labels(
        self, base_flows: Array, directions: Array, labels: Array, prior: Array, penalties: tuple[float, float]
    ) -> Array:
        """Return the (h, w) disparity d for which the flows `base_flows + d * directions` match best."""
        center_directions = directions[:, self.shape[0] // 2, self.shape[1] // 2]
        sides = center_directions @ center_directions[-1] > 0
        cost = np.empty((*self.shape, len(labels)), np.float32)

        def compute_band(start: int, stop: int) -> None:
            _compute_cost_rows(self._features, self._weights, base_flows, directions, sides, labels, start, stop, cost)

        map_row_bands(compute_band, len(cost))
        cost += prior
        volume = cv2.blur(cv2.convertScaleAbs(cost.reshape(len(cost), -1), alpha=255).reshape(cost.shape), (3, 3))
        best = aggregate_costs_sgm(
            volume,
            self._guide,
            step_penalty=penalties[0],
            jump_penalty=penalties[1],
            edge_contrast=self._config.edge_contrast,
        )
        return cv2.medianBlur(labels[0] + (labels[1] - labels[0]) * refine_subpixel(volume, best), 3)

    def refine_flows(self, flows: Array) -> Array:
        """Add one Lucas-Kanade step to each of (N, h, w, 2) `flows`, for lens distortion and rolling shutter."""
        features, weights, grid = self._features, self._weights, make_pixel_grid(self.shape)
        cell_shape = tuple(max(2, round(side / _RESIDUAL_FLOW_CELL_SIZE)) for side in self.shape)

        def refine_flow(index: int) -> Array:
            if index == 0:
                return flows[0]
            coordinates = grid + flows[index]
            warped = remap_image(features[index], coordinates)
            error = warped - features[0]
            dy, dx = np.gradient((warped + features[0]) / 2)
            weight = weights[0] * remap_weight(weights[index], coordinates)
            weight /= 1 + 10 * apply_gaussian_blur(np.square(error), 1)
            xx, xy, yy, xe, ye = (
                apply_gaussian_blur(resize_image(weight * product, cell_shape), 1.2)
                for product in (dx * dx, dx * dy, dy * dy, dx * error, dy * error)
            )
            xx, yy = xx + 0.005, yy + 0.005
            step = np.dstack([yy * xe - xy * ye, xx * ye - xy * xe]) / (xx * yy - xy * xy)[..., None]
            return flows[index] - resize_image(step, self.shape)

        return map_stack(refine_flow, len(flows))


@jit_kernel
def _compute_cost_rows(
    features: Array,
    weights: Array,
    plane_flows: Array,
    directions: Array,
    sides: Array,
    labels: Array,
    start: int,
    stop: int,
    cost: Array,
) -> None:
    """Fill rows of the (h, w, L) `cost`, in 0..1: the frames' truncated deviation from a template.

    The template is the reference frame or, where that is masked, the mean of the other frames. `sides` divides the
    frames into those before and after the reference.
    """
    count, height, width = features.shape
    size = len(labels)
    values, sample_weights = np.empty((count, size), np.float32), np.empty((count, size), np.float32)
    # Pairs of a weighted sum and its weight: of the template, then of the deviations on each side.
    sums = np.empty((6, size), np.float32)
    last_x, last_y, one = np.float32(width - 1.001), np.float32(height - 1.001), np.uint32(1)
    offsets, fx, fy = np.empty(size, np.uint32), np.empty(size, np.float32), np.empty(size, np.float32)
    stride = np.uint32(width)
    flat, flat_weights = features.reshape(-1), weights.reshape(-1)
    for y in range(start, stop):
        for x in range(width):
            reference_weight = np.float32(30) * weights[0, y, x] * weights[0, y, x]
            for k in range(size):
                sums[0, k] = reference_weight * features[0, y, x]
                sums[1, k] = reference_weight + np.float32(1e-6)
                sums[2, k] = sums[4, k] = np.float32(0.1)
                sums[3, k] = sums[5, k] = np.float32(0.25)
            for n in range(1, count):
                x0, y0 = np.float32(x) + plane_flows[n, y, x, 0], np.float32(y) + plane_flows[n, y, x, 1]
                dx, dy = directions[n, y, x, 0], directions[n, y, x, 1]
                base = np.int32(n * height * width)
                for k in range(size):
                    u, v = x0 + labels[k] * dx, y0 + labels[k] * dy
                    cu, cv = min(max(u, np.float32(0)), last_x), min(max(v, np.float32(0)), last_y)
                    sample_weights[n, k] = np.float32(abs(cu - u) + abs(cv - v) < np.float32(0.5))
                    fx[k], fy[k] = cu - np.floor(cu), cv - np.floor(cv)
                    offsets[k] = base + np.int32(cv) * np.int32(width) + np.int32(cu)
                for k in range(size):
                    i, j = offsets[k], offsets[k] + stride
                    top = flat[i] + fx[k] * (flat[i + one] - flat[i])
                    values[n, k] = top + fy[k] * (flat[j] + fx[k] * (flat[j + one] - flat[j]) - top)
                    sample_weights[n, k] *= flat_weights[i]
                for k in range(size):
                    sums[0, k] += sample_weights[n, k] * values[n, k]
                    sums[1, k] += sample_weights[n, k]
            for k in range(size):
                sums[0, k] /= sums[1, k]
                # Without the reference, the mean is biased toward each sample.
                sums[1, k] = sums[1, k] / max(sums[1, k] - np.float32(1), np.float32(0.01))
            for n in range(1, count):
                side = 2 + 2 * sides[n]
                for k in range(size):
                    weight = sample_weights[n, k] * np.float32(sums[1, k] < np.float32(4))
                    sums[side, k] += weight * min(abs(values[n, k] - sums[0, k]) * sums[1, k], np.float32(1))
                    sums[side + 1, k] += weight
            for k in range(size):
                both = (sums[2, k] + sums[4, k]) / (sums[3, k] + sums[5, k])
                cost[y, x, k] = (both + min(sums[2, k] / sums[3, k], sums[4, k] / sums[5, k])) * np.float32(0.5)
