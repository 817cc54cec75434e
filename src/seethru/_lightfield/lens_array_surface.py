"""The depth of each pixel of a lens array's image, and the image with every pixel in focus.

The image is orthographic: the point at position X (in pitches) and disparity d (in pixels per lens) is seen by the lens
at c in the pixel u = d (X - c), measured from the center of the elemental image. Dividing the elemental images into
cells and refocusing each cell on one plane, at the distance z0, gives a small grid of sub-aperture views. In the view
of the cell at u, a point at the distance z is displaced by u (1 - z / z0) pixels. So these views are an ordinary light
field with the disparity 1 - z / z0, and the plane sweep and SGM of the other geometries apply to them.
"""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from seethru._core.arrays import Array, get_full_scale, get_result_dtype
from seethru._core.jit import jit_kernel
from seethru._core.threads import map_row_bands
from seethru._imgproc.filters import limit_shape
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.cost_kernels import MAX_COST
from seethru._lightfield.disparity_range import compute_label_count
from seethru._lightfield.gather import GatherResult
from seethru._lightfield.plane_sweep import normalize_to_uint8, prepare_plane_sweep, resize_label_map
from seethru._lightfield.projection import compute_grid_offsets, make_shift_projection
from seethru._lightfield.sgm import aggregate_costs_sgm, refine_subpixel
from seethru._lightfield.view_set import ViewSet, create_view_set

MISSING_RAY, BLOCKED_RAY, VISIBLE_RAY = 0, 1, 2
"""The values of `LensArrayRays.states`."""

_MARGIN = 8  # pixels
_MAX_CELL_COUNT = 5  # along each axis
_MAX_PARALLAX_SPAN = 100  # pixels, which limits the sweep when a layer is almost at infinity


@dataclass(frozen=True, eq=False)
class LensArrayRays:
    """The rays of a lens array, and the frame in which they are integrated.

    Attributes:
        views: (N, h, w, C) C-contiguous elemental images of any supported dtype.
        states: (N, h, w) uint8: `MISSING_RAY`, `BLOCKED_RAY` or `VISIBLE_RAY`.
        centers: (N, 2) lens positions (x, y) in pitches, relative to the frame's center.
        extent: The frame's width and height in pitches.
    """

    views: Array
    states: Array
    centers: Array
    extent: tuple[float, float]

    def integrate_cells(self, disparity_map: Array, cell_count: int, object_disparities: Array) -> Array:
        """Sum the rays through each point of a surface, separately for each cell of the elemental images.

        Args:
            disparity_map: (H, W) positive disparities in pixels per lens.
            cell_count: The number K of cells along each axis.
            object_disparities: Planes on which the surface itself may block the rays to its farther parts.

        Returns:
            (H, W, K * K, C + 3) float32: the weighted colors in 0..1, their weight, the number of visible rays, and
            the number of rays that are visible or blocked.
        """
        height, width = disparity_map.shape
        channel_count = self.views.shape[3]
        sums = np.zeros((height, width, cell_count**2, channel_count + 3), np.float32)
        inputs = (
            self.views,
            self.states,
            np.ascontiguousarray(self.centers, np.float32),
            np.divide(self.extent, (width, height), dtype=np.float32),
            np.ascontiguousarray(disparity_map, np.float32),
            np.asarray(object_disparities, np.float32),
            cell_count,
        )
        map_row_bands(lambda start, stop: _accumulate_surface_rays(*inputs, start, stop, sums), height, 16)
        sums[..., :channel_count] /= get_full_scale(self.views.dtype)
        return sums


def estimate_surface_disparity(
    rays: LensArrayRays,
    shape: tuple[int, int],
    plane_disparities: list[float],
    max_disparity: float,
    config: LightFieldConfig,
) -> Array:
    """Estimate the disparity of each pixel from the visible rays.

    Args:
        rays: The rays and the frame.
        shape: The frame's height and width in pixels.
        plane_disparities: The planes of the kept objects, starting with the main one. A pixel stays exactly on one of
            them unless another depth matches clearly better.
        max_disparity: The nearest permitted disparity.
        config: The thresholds.

    Returns:
        (H, W) disparities in pixels per lens.
    """
    main_disparity = plane_disparities[0]
    height, width = limit_shape(shape, 4 * config.coarse_pixel_count)
    # The margin lets every view take part in matching the frame's outermost pixels.
    sweep_shape = height + 2 * _MARGIN, width + 2 * _MARGIN
    frame = np.s_[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
    rays = replace(rays, extent=(rays.extent[0] * sweep_shape[1] / width, rays.extent[1] * sweep_shape[0] / height))
    view_set, mean_image = _create_sub_aperture_views(rays, sweep_shape, main_disparity, config)
    max_baseline = np.abs(view_set.baselines).max()
    plane_offsets = 1 - main_disparity / np.array(plane_disparities)
    nearest_disparity = max(main_disparity * config.surface_depth_range, max(plane_disparities) * 1.25)
    high = 1 - main_disparity / max(min(nearest_disparity, max_disparity), *plane_disparities)
    low = min(1 - config.surface_depth_range, 1 - 1.25 * main_disparity / min(plane_disparities))
    low = max(low, high - _MAX_PARALLAX_SPAN / max_baseline)
    # Twice the usual number of planes, because the outermost rays have more parallax than the center of their cell.
    label_count = compute_label_count(2 * (high - low) * max_baseline, config)
    step = (high - low) / (label_count - 1)
    offsets = (np.arange(label_count) + round(low / step)) * step  # one plane is exactly the main object's

    sweep = prepare_plane_sweep(view_set, view_set.select_distributed_views(_MAX_CELL_COUNT**2), offsets, sweep_shape)
    guide = normalize_to_uint8(view_set, view_set.reference_index, mean_image)
    sweep = replace(sweep, reference_image=guide, noise_level=config.sub_aperture_noise_level)
    assert view_set.valid_mask is not None
    is_chained = bool(view_set.valid_mask[view_set.reference_index][frame].mean() < 1 - config.outlier_fraction)
    cost = sweep.compute_cost_volume(
        sweep.compute_tolerance(cv2.dilate(sweep.gradient_magnitude, None), config.hidden_tolerance_factor),
        half_aperture_weight=config.half_aperture_weight,
        is_chained=is_chained,
    )
    plane_labels = np.rint((plane_offsets - offsets[0]) / step).astype(int).clip(0, label_count - 1)
    distances = np.abs(np.arange(label_count) - plane_labels[:, None]).min(0)
    bias = (config.off_plane_cost * MAX_COST * np.interp(distances, [0, 1, label_count / 2], [0, 1, 3])).astype(
        np.uint8
    )
    labels = aggregate_costs_sgm(
        np.minimum(cost, MAX_COST - bias) + bias,
        guide,
        step_penalty=config.sgm_step_penalty,
        jump_penalty=config.sgm_jump_penalty,
        edge_contrast=4 * config.sgm_edge_contrast,
    )
    labels = cv2.medianBlur(labels, 5)
    surface_offsets = sweep.convert_labels_to_disparity(refine_subpixel(cost, labels)).clip(max=high)
    disparity_map = main_disparity / (1 - surface_offsets.astype(np.float64))
    for label, disparity in reversed(list(zip(plane_labels, plane_disparities, strict=True))):
        disparity_map[labels == label] = disparity
    return resize_label_map(disparity_map[frame], shape)


def gather_surface(rays: LensArrayRays, disparity_map: Array, object_disparities: list[float]) -> GatherResult:
    """Average the visible rays through each point of a surface.

    Args:
        rays: The rays and the frame.
        disparity_map: (H, W) disparities in pixels per lens.
        object_disparities: The planes of the kept objects, which block the rays to farther parts of the surface.

    Returns:
        The image and the ray counts. `ray_deviation` is the RMS deviation among the four quadrants of the aperture,
        to which noise contributes little.
    """
    sums = rays.integrate_cells(disparity_map, 2, np.array(object_disparities))
    totals = sums.sum(2)
    image = totals[..., :-3] / np.maximum(totals[..., -3:-2], 1e-20)
    quadrant_images = sums[..., :-3] / np.maximum(sums[..., -3:-2], 1e-20)
    squared_errors = np.square(quadrant_images - image[:, :, None]).mean(3) * sums[..., -3]
    deviation = np.sqrt(squared_errors.sum(2) / np.maximum(totals[..., -3], 1e-20))
    return GatherResult(image.astype(get_result_dtype(rays.views.dtype)), totals[..., -2], totals[..., -1], deviation)


def _create_sub_aperture_views(
    rays: LensArrayRays, shape: tuple[int, int], disparity: float, config: LightFieldConfig
) -> tuple[ViewSet, Array]:
    """Return the sub-aperture views on the plane at `disparity`, and the (H, W, C) mean of all visible rays."""
    view_size = np.array(rays.views.shape[2:0:-1])
    # A cell that is narrower than the disparity has no ray through some points.
    cell_count = _MAX_CELL_COUNT if view_size.min() >= _MAX_CELL_COUNT * disparity else 3
    sums = rays.integrate_cells(np.full(shape, disparity), cell_count, np.zeros(0))
    totals = sums.sum(2)
    mean_image = inpaint_push_pull(totals[..., :-3] / np.maximum(totals[..., -3:-2], 1e-20), totals[..., -2] > 0)
    sums = np.moveaxis(sums, 2, 0)
    valid_mask = sums[..., -2] > 0.25
    views = np.where(valid_mask[..., None], sums[..., :-3] / np.maximum(sums[..., -3:-2], 1e-20), mean_image)

    pixels_per_view_pixel = shape[1] / (rays.extent[0] * disparity)
    steps = -compute_grid_offsets((cell_count, cell_count)) * view_size / cell_count * pixels_per_view_pixel
    projection = make_shift_projection(steps, shape)
    view_set = create_view_set(np.ascontiguousarray(views), valid_mask, projection, cell_count**2 // 2, config)
    return view_set, mean_image


@jit_kernel
def _accumulate_surface_rays(
    views: Array,
    states: Array,
    centers: Array,
    pixel_size: Array,
    disparity_map: Array,
    object_disparities: Array,
    cell_count: int,
    start: int,
    stop: int,
    sums: Array,
) -> None:
    """Add the bilinear samples for rows `start` to `stop` to `sums`; see `LensArrayRays.integrate_cells`."""
    view_count, view_height, view_width, channel_count = views.shape
    height, width = disparity_map.shape
    center_x, center_y = (width - 1) / 2, (height - 1) / 2
    min_disparity = disparity_map[start:stop].min()
    radius_x, radius_y = view_width / 2 / min_disparity, view_height / 2 / min_disparity
    for n in range(view_count):
        lens_x, lens_y = centers[n, 0], centers[n, 1]
        top = max(start, math.floor(center_y + (lens_y - radius_y) / pixel_size[1]))
        bottom = min(stop, math.ceil(center_y + (lens_y + radius_y) / pixel_size[1]) + 1)
        left = max(0, math.floor(center_x + (lens_x - radius_x) / pixel_size[0]))
        right = min(width, math.ceil(center_x + (lens_x + radius_x) / pixel_size[0]) + 1)
        view, view_states = views[n], states[n]
        for y in range(top, bottom):
            for x in range(left, right):
                disparity = disparity_map[y, x]
                offset_x = disparity * ((x - center_x) * pixel_size[0] - lens_x)
                offset_y = disparity * ((y - center_y) * pixel_size[1] - lens_y)
                if abs(offset_x) >= view_width / 2 or abs(offset_y) >= view_height / 2:
                    continue
                is_self_occluded = False
                for nearer in object_disparities:
                    # The ray crosses that plane at this pixel. One pixel of parallax is too little to hide anything.
                    column = int(center_x + (lens_x + offset_x / nearer) / pixel_size[0] + 0.5)
                    row = int(center_y + (lens_y + offset_y / nearer) / pixel_size[1] + 0.5)
                    is_inside = 0 <= column < width and 0 <= row < height
                    if is_inside and nearer > disparity and abs(column - x) + abs(row - y) > 1:
                        is_self_occluded |= 2 * disparity_map[row, column] > nearer + disparity
                u = min(max(offset_x + (view_width - 1) / 2, 0.0), view_width - 1.0)
                v = min(max(offset_y + (view_height - 1) / 2, 0.0), view_height - 1.0)
                x0, y0 = np.uint32(min(int(u), view_width - 2)), np.uint32(min(int(v), view_height - 2))
                x1, y1 = np.uint32(x0 + 1), np.uint32(y0 + 1)
                fx, fy = u - x0, v - y0
                w00, w01, w10, w11 = (1 - fx) * (1 - fy), fx * (1 - fy), (1 - fx) * fy, fx * fy
                s00, s01, s10, s11 = view_states[y0, x0], view_states[y0, x1], view_states[y1, x0], view_states[y1, x1]
                coverage = w00 * (s00 > 0) + w01 * (s01 > 0) + w10 * (s10 > 0) + w11 * (s11 > 0)
                w00, w01, w10, w11 = w00 * (s00 >> 1), w01 * (s01 >> 1), w10 * (s10 >> 1), w11 * (s11 >> 1)
                visible = w00 + w01 + w10 + w11
                cell_x = int((offset_x / view_width + 0.5) * cell_count)
                cell_y = int((offset_y / view_height + 0.5) * cell_count)
                cell = np.uint32(min(cell_y, cell_count - 1) * cell_count + min(cell_x, cell_count - 1))
                sums[y, x, cell, channel_count + 2] += coverage
                if visible < 0.05:
                    continue
                # Blocked taps displace a sample's centroid, so it should matter only where no complete one exists.
                weight = visible * visible * visible * (1e-4 if is_self_occluded else 1.0)
                sums[y, x, cell, channel_count + 1] += visible
                sums[y, x, cell, channel_count] += weight * visible
                for k in range(channel_count):
                    value = (
                        w00 * view[y0, x0, k] + w01 * view[y0, x1, k] + w10 * view[y1, x0, k] + w11 * view[y1, x1, k]
                    )
                    sums[y, x, cell, k] += weight * value
