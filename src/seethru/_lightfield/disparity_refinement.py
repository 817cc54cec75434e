"""Subpixel disparity from angular gradients, and a slanted-plane prior for textureless surfaces.

The measurement minimizes the squared differences between the rays through a point, by one Gauss-Newton step. If the
disparity is wrong by e, a view with baseline b shows the image displaced by e b. So the gradient of intensity over
baseline is e times the spatial gradient. Specular reflection adds an angular gradient that varies slowly over the
image, so fine and coarse detail are fitted separately, and each is weighted by its residual.

The prior fits planes to the measurements by sequential RANSAC. Each pixel then selects one plane, or none, to minimize
the plane's truncated distance from the nearby measurements plus a Potts penalty that is low at image edges.

References: Lucas and Kanade (1981); Fischler and Bolles (1981); Sinha, Steedly and Szeliski (2009).
"""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.jit import jit_kernel
from seethru._core.threads import map_row_bands, map_threads
from seethru._imgproc.filters import apply_gaussian_blur, average_channels, resize_image
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._lightfield.back_projection import splat_labels
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.cost_kernels import MAX_COST
from seethru._lightfield.plane_sweep import PlaneSweep, compute_missing_mask
from seethru._lightfield.projection import Projection
from seethru._lightfield.reference_disparity import ReferenceDisparity
from seethru._lightfield.sgm import aggregate_costs_sgm

_SLANTED_PLANE_COUNT = 15
_RANSAC_TRIAL_COUNT = 400
_RANSAC_POINT_COUNT = 3000
_RANSAC_REFIT_COUNT = 4
_PLANE_RIDGE_WEIGHT = 0.1  # squared pixels; negligible for points that span a plane


@dataclass(frozen=True, eq=False)
class DisparityMeasurement:
    """Subpixel labels and their precision.

    Attributes:
        labels: (H, W) float32.
        information: (H, W) float32, the inverse variance in pixels of parallax.
    """

    labels: Array
    information: Array


@dataclass(frozen=True, eq=False)
class GrayViews:
    """Unblurred gray views at the size (H, W) of the plane sweep, starting with the reference.

    Attributes:
        images: (N, H, W) float32, in levels.
        missing_mask: (N, H, W) uint8, as in `PlaneSweep`.
        projection: Maps the reference view into the views.
        baselines: (N, 2) float32, relative to the largest.
    """

    images: Array
    missing_mask: Array
    projection: Projection
    baselines: Array

    def select_first(self, count: int) -> GrayViews:
        """Return the first `count` views, which are spread over the aperture."""
        projection = self.projection.select_views(np.arange(len(self.images))[:count])
        return GrayViews(self.images[:count], self.missing_mask[:count], projection, self.baselines[:count])


def prepare_gray_views(reference: ReferenceDisparity) -> GrayViews:
    """Prepare the views for `measure_subpixel_disparity`, which uses more of them than the plane sweep."""
    config, sweep, view_set = reference.config, reference.plane_sweep, reference.view_set
    max_baseline = np.abs(view_set.baselines[sweep.view_indices]).max()
    view_indices = view_set.select_distributed_views(config.max_view_count, max_baseline)
    channel_weight = 255 / np.ptp(view_set.intensity_range) / view_set.views.shape[3]
    images = np.empty((len(view_indices), *sweep.shape), np.float32)
    missing_mask = np.empty(images.shape, np.uint8)

    def prepare_view(index: int) -> None:
        view_index = view_indices[index]
        view = resize_image(view_set.views[view_index], sweep.shape)
        images[index] = cv2.transform(view.astype(np.float32), channel_weight * view_set.gains[view_index, None])
        missing_mask[index] = compute_missing_mask(view_set, view_index, sweep.shape)

    map_threads(prepare_view, range(len(view_indices)))
    projection = view_set.scale_projection(sweep.shape).select_views(view_indices)
    baselines = (view_set.baselines[view_indices] / max_baseline).astype(np.float32)
    return GrayViews(images, missing_mask, projection, baselines)


def render_depth_buffers(sweep: PlaneSweep, labels: Array, projection: Projection, depth_buffers: Array) -> Array:
    """Render the reference view's surface into the depth buffers of the other views.

    Args:
        sweep: Defines the labels.
        labels: (H, W) float32, the surface.
        projection: Maps the surface into N views, of which the first is the reference.
        depth_buffers: (N, h, w) uint8. Each entry is raised in place to the label below which it occludes a point.

    Returns:
        `depth_buffers`.
    """
    nearest_labels = cv2.dilate(cv2.medianBlur(labels, 3), None)
    margin = np.float32(sweep.convert_parallax_to_labels(sweep.config.min_discontinuity_parallax))
    splat_labels(
        (nearest_labels - margin).clip(0).astype(np.uint8),
        sweep.convert_labels_to_disparity(nearest_labels),
        projection.select_views(np.arange(1, len(depth_buffers))),
        depth_buffers[1:],
    )
    return depth_buffers


def measure_subpixel_disparity(reference: ReferenceDisparity, views: GrayViews, labels: Array) -> DisparityMeasurement:
    """Measure each pixel's label from its neighborhood alone.

    Args:
        reference: The plane sweep, which defines the labels.
        views: The views to measure from.
        labels: (H, W) float32 initial labels, accurate to about one pixel of parallax.

    Returns:
        The measured labels and their precision.
    """
    config, sweep = reference.config, reference.plane_sweep
    labels_per_pixel = np.float32(sweep.convert_parallax_to_labels(1))
    fits = _compute_angular_gradients(reference, views, labels)
    # At a discontinuity the spatial gradient belongs to the nearer surface's edge, not to the farther surface.
    label_range = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    is_continuous = (label_range <= (config.min_layer_parallax + 0.5) * labels_per_pixel).astype(np.float32)
    angular_gradients = fits[1:3] * is_continuous
    noise_variances = np.float32((sweep.noise_level / 2) ** 2) / np.maximum(fits[3:], 1e-6)

    def fit_axis(axis: int) -> Array:
        spatial = cv2.Sobel(fits[0], cv2.CV_32F, 1 - axis, axis, ksize=1, scale=0.5) * is_continuous
        angular, variance, sigma = angular_gradients[axis], noise_variances[axis], config.detail_split_sigma
        coarse_spatial, coarse_angular = apply_gaussian_blur(spatial, sigma), apply_gaussian_blur(angular, sigma)
        fine_fit = _fit_local_regression(spatial - coarse_spatial, angular - coarse_angular, variance, 0, config)
        return fine_fit + _fit_local_regression(coarse_spatial, coarse_angular, variance, sigma, config)

    moment, information = np.add(*map_threads(fit_axis, (0, 1)))
    measured_labels = labels - labels_per_pixel * moment / (information + np.float32(1e-9))
    return DisparityMeasurement(measured_labels, information * is_continuous)


def compute_slanted_plane_labels(sweep: PlaneSweep, measurement: DisparityMeasurement) -> Array:
    """Explain the measurements by a few slanted planes.

    Args:
        sweep: Defines the labels, and provides the guide image.
        measurement: The subpixel labels.

    Returns:
        (H, W) float32, the label of each pixel's plane; NaN where no plane is selected.
    """
    config = sweep.config
    labels_per_pixel = sweep.convert_parallax_to_labels(1)
    sigma = 2 * config.detail_split_sigma
    labels, information = _pool_measurement(measurement, sigma)
    smoother_labels, _ = _pool_measurement(measurement, 3 * sigma)
    # Lens aberrations and demosaicing leave errors that pooling does not remove.
    is_informative = measurement.information > config.min_information
    deviations = np.abs(labels - smoother_labels)[is_informative][::7] / labels_per_pixel
    measured_error = config.plane_error_factor * float(np.median(deviations)) if deviations.size else 0
    model_error = max(config.min_plane_error, measured_error)
    # The erosion keeps an object's edge from determining the depth of the textureless wall next to it.
    pooled_information = np.float32(4 * np.pi * sigma**2) * cv2.erode(information, np.ones((5, 5), np.uint8))
    variance = (1 / pooled_information + np.float32(model_error**2)) * np.float32(labels_per_pixel**2)
    planes = _fit_planes_ransac(labels, variance).astype(np.float32)

    # The last of the choices is "no plane".
    outlier_cost = np.float32(config.plane_outlier_cost * MAX_COST)
    costs = np.full((*labels.shape, _SLANTED_PLANE_COUNT + 1), round(outlier_cost / 2), np.uint8)
    height, width = labels.shape
    map_row_bands(
        lambda start, stop: _compute_plane_costs(labels, variance, planes, outlier_cost, start, stop, costs), height
    )
    guide = apply_gaussian_blur(sweep.reference_image, config.guide_sigma)
    edge_contrast = config.plane_edge_contrast * sweep.noise_level
    plane_indices = aggregate_costs_sgm(
        costs, guide, step_penalty=None, jump_penalty=config.sgm_jump_penalty, edge_contrast=edge_contrast
    )
    y, x = np.arange(height, dtype=np.float32)[:, None], np.arange(width, dtype=np.float32)
    coefficients = np.vstack([planes, np.full(3, np.nan, np.float32)]).T
    slope_x, slope_y, offset = (cv2.LUT(plane_indices, np.resize(values, 256)) for values in coefficients)
    plane_labels = slope_x * x + slope_y * y + offset

    # A microscope's black background has no surface. The selection there is arbitrary and would form streaks.
    empty_mask = average_channels(guide.astype(np.float32)) < config.outlier_noise_ratio * sweep.noise_level
    empty_mask[empty_mask] = costs[empty_mask, :-1].max(1) < outlier_cost / 4
    valid_mask = ~empty_mask & (plane_indices < _SLANTED_PLANE_COUNT)
    if not empty_mask.any() or not valid_mask.any():
        return plane_labels
    inpainted_labels = inpaint_push_pull(np.nan_to_num(plane_labels)[..., None], valid_mask)[..., 0]
    return np.where(empty_mask, inpainted_labels, plane_labels)


def _compute_angular_gradients(reference: ReferenceDisparity, views: GrayViews, labels: Array) -> Array:
    """Return the (5, H, W) output of `_fit_angular_gradients`."""
    config, sweep = reference.config, reference.plane_sweep
    inputs = (
        views.images,
        render_depth_buffers(sweep, labels, views.projection, views.missing_mask.copy()),
        views.projection.compute_matrices(),
        views.baselines,
        sweep.convert_labels_to_disparity(labels),
        labels + 1,
        np.square(np.float32(config.outlier_noise_ratio * sweep.noise_level) + sweep.gradient_magnitude),
    )
    fits = np.empty((5, *labels.shape), np.float32)
    map_row_bands(lambda start, stop: _fit_angular_gradients(*inputs, start, stop, fits), len(labels), 16)
    return fits


@jit_kernel
def _fit_angular_gradients(
    gray_views: Array,
    depth_buffers: Array,
    matrices: Array,
    baselines: Array,
    disparity_map: Array,
    max_depth_labels: Array,
    squared_tolerance: Array,
    start: int,
    stop: int,
    fits: Array,
) -> None:
    """Fit each point's intensity as a linear function of the (x, y) baseline, over the views that see it.

    A view sees a point if its depth buffer is at most `max_depth_labels`. Rays have Geman-McClure weights with
    `squared_tolerance`. The five planes of `fits` receive the mean intensity, its slopes over x and y, and the
    effective sums of squared baselines that determine those slopes.
    """
    view_count, height, width = gray_views.shape
    one, half = np.float32(1), np.float32(0.5)
    max_u, max_v = np.float32(width - 1.001), np.float32(height - 1.001)
    # The weighted sums of 1, bx, by, bx^2, by^2 and bx by, then of the difference times 1, bx and by.
    sums = np.empty((9, width), np.float32)
    # Rows 0 to 3: the bilinear taps. Rows 4 and 5: their fractional offsets. Row 6: the weight. Row 7: the depth.
    taps = np.empty((8, width), np.float32)
    indices = np.empty((2, width), np.uint32)  # of the top-left tap, and of the nearest pixel
    flat_views, flat_buffers = gray_views.reshape(view_count, -1), depth_buffers.reshape(view_count, -1)
    row_stride, column_stride = np.uint64(width), np.uint64(1)
    for row in range(start, stop):
        sums.fill(0)
        y, disparities = np.float32(row), disparity_map[row]
        for n in range(view_count):
            (ux, uy, u1, ud), (vx, vy, v1, vd), (wx, wy, w1, wd) = matrices[n, 0], matrices[n, 1], matrices[n, 2]
            # The loops are separate so that all of them vectorize, except the one that fetches the taps.
            for i in range(width):
                x, d = np.float32(i), disparities[i]
                scale = one / (wx * x + wy * y + w1 + wd * d)
                u, v = (ux * x + uy * y + u1 + ud * d) * scale, (vx * x + vy * y + v1 + vd * d) * scale
                taps[6, i] = np.float32((u >= 0) & (u <= width - 1) & (v >= 0) & (v <= height - 1))
                u, v = u if u > 0 else np.float32(0), v if v > 0 else np.float32(0)
                u, v = u if u < max_u else max_u, v if v < max_v else max_v
                taps[4, i], taps[5, i] = u - np.float32(np.int32(u)), v - np.float32(np.int32(v))
                indices[0, i] = np.int32(v) * np.int32(width) + np.int32(u)
                indices[1, i] = np.int32(v + half) * np.int32(width) + np.int32(u + half)
            view, depth_buffer = flat_views[n], flat_buffers[n]
            for i in range(width):
                index = np.uint64(indices[0, i])
                taps[0, i], taps[1, i] = view[index], view[index + column_stride]
                taps[2, i], taps[3, i] = view[index + row_stride], view[index + row_stride + column_stride]
                taps[7, i] = depth_buffer[indices[1, i]]
            differences, weights, reference_row = taps[0], taps[6], gray_views[0, row]
            tolerances, max_depths = squared_tolerance[row], max_depth_labels[row]
            for i in range(width):
                upper = taps[0, i] + taps[4, i] * (taps[1, i] - taps[0, i])
                lower = taps[2, i] + taps[4, i] * (taps[3, i] - taps[2, i])
                taps[0, i] = upper + taps[5, i] * (lower - upper) - reference_row[i]
            for i in range(width):
                weights[i] *= np.float32(taps[7, i] <= max_depths[i]) * np.square(
                    tolerances[i] / (tolerances[i] + differences[i] * differences[i])
                )
            bx, by = baselines[n, 0], baselines[n, 1]
            for k, factor in enumerate((one, bx, by, bx * bx, by * by, bx * by, one, bx, by)):
                total = sums[k]
                if k == 6:
                    for i in range(width):
                        weights[i] *= differences[i]
                for i in range(width):
                    total[i] += factor * weights[i]
        for i in range(width):
            weight = sums[0, i] + 1e-6
            mean_x, mean_y, mean = sums[1, i] / weight, sums[2, i] / weight, sums[6, i] / weight
            xx = sums[3, i] - weight * mean_x * mean_x + 1e-3
            yy = sums[4, i] - weight * mean_y * mean_y + 1e-3
            xy = sums[5, i] - weight * mean_x * mean_y
            moment_x = sums[7, i] - weight * mean_x * mean
            moment_y = sums[8, i] - weight * mean_y * mean
            determinant = max(xx * yy - xy * xy, 1e-7)
            fits[0, row, i] = gray_views[0, row, i] + mean
            fits[1, row, i] = (yy * moment_x - xy * moment_y) / determinant
            fits[2, row, i] = (xx * moment_y - xy * moment_x) / determinant
            fits[3, row, i], fits[4, row, i] = determinant / yy, determinant / xx


def _fit_local_regression(x: Array, y: Array, noise_variance: Array, sigma: float, config: LightFieldConfig) -> Array:
    """Return the (2, H, W) moment and information of the ratio y / x, weighted by its residual around each pixel.

    Both inputs were blurred by `sigma`, which correlates their pixels. The power of the noise in x is discounted.
    """
    window = (config.regression_window_size,) * 2
    xx, xy, yy = (cv2.blur(product, window) for product in (x * x, x * y, y * y))
    xx += np.float32(1e-9)
    residual = np.maximum(yy - xy * xy / xx, 0)
    correlated_area = np.float32(max(4 * np.pi * sigma**2, 1))
    signal_fraction = np.maximum(1 - np.float32(config.noise_gradient_power) * residual / xx, 0)
    weight = x * signal_fraction / (correlated_area * residual + noise_variance)
    return np.array([weight * y, weight * x])


def _pool_measurement(measurement: DisparityMeasurement, sigma: float) -> tuple[Array, Array]:
    """Return the information-weighted Gaussian mean of the labels, and the mean information."""
    information = apply_gaussian_blur(measurement.information, sigma) + np.float32(1e-9)
    return apply_gaussian_blur(measurement.information * measurement.labels, sigma) / information, information


def _fit_planes_ransac(labels: Array, variance: Array) -> Array:
    """Return (planes, 3) rows of the slope in x, the slope in y and the label at the origin."""
    rng = np.random.default_rng(0)
    stride = max(1, round((labels.size / _RANSAC_POINT_COUNT / 4) ** 0.5))
    y, x = np.indices(labels.shape)[:, ::stride, ::stride].reshape(2, -1)
    precision = 1 / variance[y, x].astype(float)
    sample_indices = rng.choice(len(x), _RANSAC_POINT_COUNT, p=precision / precision.sum())
    y, x = y[sample_indices], x[sample_indices]
    points = np.column_stack([x, y, np.ones(_RANSAC_POINT_COUNT)])
    values, variances = labels[y, x], variance[y, x]

    # Nearby points are more likely to be coplanar, so the second and third are each the nearest of six candidates.
    first_indices = rng.integers(0, _RANSAC_POINT_COUNT, (_RANSAC_TRIAL_COUNT, 1))
    candidates = rng.integers(0, _RANSAC_POINT_COUNT, (_RANSAC_TRIAL_COUNT, 2, 6))
    distances = np.abs(points[candidates] - points[first_indices][:, None]).sum(3)
    nearest_indices = np.take_along_axis(candidates, distances.argmin(2)[..., None], 2)[..., 0]
    triples = np.column_stack([first_indices, nearest_indices])
    hypotheses = _fit_plane_least_squares(points[triples], values[triples], np.ones((_RANSAC_TRIAL_COUNT, 3)))

    def compute_support(planes: Array) -> Array:
        return np.maximum(1 - np.square((planes @ points.T).astype(np.float32) - values) / (9 * variances), 0)

    hypothesis_support = compute_support(hypotheses)
    is_unassigned = np.ones(_RANSAC_POINT_COUNT, np.float32)
    planes = []
    for _ in range(_SLANTED_PLANE_COUNT):
        plane = hypotheses[(hypothesis_support @ is_unassigned).argmax()]
        for _ in range(_RANSAC_REFIT_COUNT):
            plane = _fit_plane_least_squares(points, values, is_unassigned * compute_support(plane) ** 2 / variances)
        planes.append(plane)
        is_unassigned = is_unassigned * (compute_support(plane) == 0)
    return np.array(planes)


def _fit_plane_least_squares(points: Array, values: Array, weights: Array) -> Array:
    """Fit by weighted least squares. The ridge makes an underdetermined plane fronto-parallel."""
    weighted_points = points.mT * (weights / (weights.sum(-1, keepdims=True) + 1e-30))[..., None, :]
    ridge = np.diag([_PLANE_RIDGE_WEIGHT, _PLANE_RIDGE_WEIGHT, 1e-9])
    return np.linalg.solve(weighted_points @ points + ridge, weighted_points @ values[..., None])[..., 0]


@jit_kernel
def _compute_plane_costs(
    labels: Array, variance: Array, planes: Array, outlier_cost: np.float32, start: int, stop: int, out: Array
) -> None:
    """Write each plane's squared distance from each pixel's label, truncated at three standard deviations."""
    slope_x, slope_y, offset = planes[:, 0].copy(), planes[:, 1].copy(), planes[:, 2].copy()
    for y in range(start, stop):
        for x in range(labels.shape[1]):
            precision, label = outlier_cost / (np.float32(9) * variance[y, x]), labels[y, x]
            for k in range(len(planes)):
                residual = slope_x[k] * np.float32(x) + slope_y[k] * np.float32(y) + offset[k] - label
                out[y, x, k] = np.int32(min(residual * residual * precision, outlier_cost))
