"""The plane sweep: the matching cost of each pixel at each disparity.

The cost of pixel p on a plane is the mean, over the views whose ray through that point is not occluded, of

    min(|ray - anchor|_1, t(p)) / t(p),    t(p) = a noise + b |gradient(p)|.

The anchor is the reference view's pixel or, where that is occluded, the previous unoccluded ray. Time is proportional
to pixels x planes x views, and memory is one byte per pixel and plane.

References: Collins (1996) for the sweep; Kang, Szeliski and Chai (2001) for the weight on the best half of the views.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.threads import map_row_bands, map_threads
from seethru._imgproc.filters import resize_image
from seethru._imgproc.warping import make_translation_matrix
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.cost_kernels import SIMD_WIDTH, compute_cost_rows, sample_half_pixel_phases
from seethru._lightfield.projection import Projection
from seethru._lightfield.view_set import ViewSet

BLOCKED_LABEL = 255
"""In a depth buffer, marks a pixel that is unusable on every plane."""
CROSS_FOOTPRINT = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
_CANVAS_MARGIN = 3  # pixels beyond the largest displacement, for the spline's support and a blocked border


@dataclass(frozen=True, eq=False)
class PlaneSweep:
    """Views that are normalized and warped, so that each plane maps into them by a translation and a scale.

    The first view is the reference. A plane's label is its index. The views, of size (h, w), have a margin around the
    frame, of size (H, W).

    Attributes:
        view_indices: (N,), the views' indices in their `ViewSet`.
        phases: (N, C, 2, 2, h, w) uint8, sampled at integer and half-pixel positions.
        missing_mask: (N, h, w) uint8: `BLOCKED_LABEL` where a view has no pixel, otherwise zero.
        reference_image: (H, W, C) uint8.
        projection: Maps the frame into the warped views. Disparities are those of the full-size views.
        disparities: The planes, evenly spaced and increasing.
        max_baseline: The largest displacement in pixels per unit of disparity, over all views and both axes.
        config: The thresholds.
        noise_level: The typical difference between two views of one point, in levels.
    """

    view_indices: Array
    phases: Array
    missing_mask: Array
    reference_image: Array
    projection: Projection
    disparities: Array
    max_baseline: float
    config: LightFieldConfig
    noise_level: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        """The frame's height and width."""
        return self.projection.shape

    @property
    def label_count(self) -> int:
        """The number of planes."""
        return len(self.disparities)

    @property
    def disparity_step(self) -> float:
        """The disparity between adjacent planes."""
        return float(self.disparities[1] - self.disparities[0])

    @property
    def layer_gap(self) -> float:
        """The number of labels from which one surface counts as occluding another."""
        return self.convert_parallax_to_labels(self.config.min_layer_parallax)

    @cached_property
    def gradient_magnitude(self) -> Array:
        """(H, W) float32 gradient magnitude of the reference image, in levels per pixel."""
        local_range = cv2.morphologyEx(self.reference_image, cv2.MORPH_GRADIENT, CROSS_FOOTPRINT)
        channel_count = self.reference_image.shape[2]
        return cv2.transform(local_range.astype(np.float32), np.full((1, channel_count), 0.5 / channel_count))

    def convert_parallax_to_labels(self, parallax: float) -> float:
        """Convert a depth difference from pixels of parallax in the outermost view to labels."""
        return parallax / (self.disparity_step * self.max_baseline)

    def convert_labels_to_disparity(self, labels: Array) -> Array:
        """Convert an array of integer or fractional labels to float32 disparities."""
        return np.float32(self.disparities[0]) + np.float32(self.disparity_step) * labels.astype(np.float32, copy=False)

    def convert_disparity_to_label(self, disparity: float) -> float:
        """Convert a disparity to a fractional label."""
        return (disparity - float(self.disparities[0])) / self.disparity_step

    def flip_disparity_sign(self) -> PlaneSweep:
        """Return the same planes with disparity negated, which reverses the labels."""
        projection = replace(self.projection, parallax=-self.projection.parallax)
        return replace(self, projection=projection, disparities=-self.disparities[::-1])

    def warp_view_to_reference(self, index: int, disparity_map: Array) -> Array:
        """Return the green or gray channel of view `index`, warped by an (H, W) `disparity_map`, as (H, W) float32."""
        base = self.projection.base[index].astype(np.float32)
        parallax = self.projection.parallax[index].astype(np.float32)
        y, x = np.indices(self.shape, np.float32)
        w = base[2, 2] + parallax[2] * disparity_map
        u = (x + base[0, 2] + parallax[0] * disparity_map) / w
        v = (y + base[1, 2] + parallax[1] * disparity_map) / w
        channel = self.phases[index, self.phases.shape[1] // 2, 0, 0]
        return cv2.remap(channel.astype(np.float32), u, v, cv2.INTER_LINEAR)

    def compute_tolerance(self, gradient_magnitude: Array | float, factor: float = 1.0) -> Array:
        """Return `factor` times t(p), in levels of one channel, for a `gradient_magnitude` in levels per pixel."""
        noise_term = self.config.noise_tolerance * self.noise_level
        return np.asarray(factor * (noise_term + self.config.misalignment_tolerance * gradient_magnitude))

    def compute_cost_volume(
        self,
        tolerance: Array,
        *,
        disparities: Array | None = None,
        depth_buffers: Array | None = None,
        half_aperture_weight: float = 0.0,
        is_chained: bool = False,
    ) -> Array:
        """Compute the matching cost of each pixel on each plane.

        Args:
            tolerance: (H, W), t(p).
            disparities: Planes to use instead of `self.disparities`. Their number must be a multiple of 8.
            depth_buffers: (N, h, w) uint8, at least `missing_mask`. A pixel occludes every label below its entry.
            half_aperture_weight: The weight, from 0 to 1, of the half of the aperture with the lowest cost.
            is_chained: Compare each ray with the previous one rather than with the reference, which may be occluded.

        Returns:
            (H, W, labels) uint8 costs, from 0 to `MAX_COST`.
        """
        disparities = self.disparities if disparities is None else disparities
        depth_buffers = self.missing_mask if depth_buffers is None else depth_buffers
        height, width = self.shape
        translations = self.projection.base[:, :, 2] + disparities[:, None, None] * self.projection.parallax
        scales = np.broadcast_to(self.projection.base[:, 0, :1], (*translations.shape[:2], 1))
        transforms = np.concatenate([scales, translations[..., :2]], 2) / np.maximum(translations[..., 2:], 1e-6)
        tolerance = np.maximum(tolerance, np.full((height, width), 1, np.float32))
        padded_tolerance = np.ones((height, _pad_to_simd_width(width)), np.uint8)
        padded_tolerance[:, :width] = cv2.convertScaleAbs(tolerance, alpha=3)  # the kernel sums three channels
        cost = np.empty((height, width, len(disparities)), np.uint8)
        inputs = self.phases, depth_buffers, transforms, self._aperture_quadrants, padded_tolerance
        options = is_chained, half_aperture_weight, self.config.unobserved_cost
        map_row_bands(lambda start, stop: compute_cost_rows(*inputs, *options, start, stop, cost), height, 16)
        return cost

    @cached_property
    def _aperture_quadrants(self) -> Array:
        """(N,), each view's quadrant of the aperture. The quadrants have equal numbers of views in any layout."""
        x, y = self.projection.parallax[1:, :2].T - self.projection.base[0, :2, 2:] * self.projection.parallax[1:, 2]
        ranks = np.argsort(np.argsort((np.arctan2(y, x) + 0.01) % (2 * np.pi), kind="stable"))
        return np.concatenate([[0], 4 * ranks // len(ranks)])


def prepare_plane_sweep(
    view_set: ViewSet, view_indices: Array, disparities: Array, shape: tuple[int, int]
) -> PlaneSweep:
    """Resize, normalize and warp views for a plane sweep.

    Args:
        view_set: The views.
        view_indices: The views to use, starting with the reference.
        disparities: The planes, evenly spaced and increasing.
        shape: The height and width at which to match.

    Returns:
        The sweep, with a `noise_level` of 1.
    """
    height, width = shape
    warps, projection = _compute_alignment_warps(view_set, view_indices, float(disparities.mean()), shape)
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    projected = np.array([projection.compute_homographies(disparity) @ corners for disparity in disparities[[0, -1]]])
    displacements = projected[:, :, :2] / np.maximum(projected[:, :, 2:], 1e-6) - corners[:2]
    max_displacement = np.abs(displacements).max((0, 1, 3))
    margin_x, margin_y = (np.minimum(max_displacement, (width, height)) + _CANVAS_MARGIN).astype(int).tolist()
    canvas_shape = height + 2 * margin_y, _pad_to_simd_width(width) + 2 * margin_x
    phases = np.empty((len(view_indices), view_set.views.shape[3], 2, 2, *canvas_shape), np.uint8)
    missing_mask = np.empty((len(view_indices), *canvas_shape), np.uint8)

    def resize_and_normalize(view_index: int) -> Array:
        return normalize_to_uint8(view_set, view_index, resize_image(view_set.views[view_index], shape))

    def prepare_view(index: int) -> None:
        view_index = view_indices[index]
        warp = warps[index] @ make_translation_matrix(-margin_x, -margin_y)
        view = _warp_with_border(resize_and_normalize(view_index), warp, canvas_shape)
        for channel, channel_phases in zip(cv2.split(view), phases[index], strict=True):
            sample_half_pixel_phases(channel, channel_phases)
        view_mask = compute_missing_mask(view_set, view_index, shape)
        missing_mask[index] = _warp_with_border(view_mask, warp, canvas_shape, fill_value=BLOCKED_LABEL)
        missing_mask[index, [0, -1]] = missing_mask[index, :, [0, -1]] = BLOCKED_LABEL

    map_threads(prepare_view, range(len(view_indices)))
    to_canvas = make_translation_matrix(margin_x, margin_y)
    return PlaneSweep(
        view_indices=view_indices,
        phases=phases,
        missing_mask=missing_mask,
        reference_image=resize_and_normalize(view_set.reference_index),
        projection=Projection(to_canvas @ projection.base, projection.parallax @ to_canvas.T, shape),
        disparities=disparities,
        max_baseline=float(np.abs(view_set.baselines[view_indices]).max()) * width / view_set.shape[1],
        config=view_set.config,
    )


def compute_missing_mask(view_set: ViewSet, view_index: int, shape: tuple[int, int]) -> Array:
    """Return a uint8 mask of `shape` that is `BLOCKED_LABEL` within a pixel of the view's missing pixels, else zero."""
    if view_set.valid_mask is None:
        return np.zeros(shape, np.uint8)
    missing = resize_image(~view_set.valid_mask[view_index] * np.uint8(BLOCKED_LABEL), shape)
    return cv2.dilate((missing > 0) * np.uint8(BLOCKED_LABEL), None)  # by the sampler's support


def normalize_to_uint8(view_set: ViewSet, view_index: int, image: Array) -> Array:
    """Apply a view's gain to its (H, W, C) `image`, and map the reference's intensity range to uint8 0..255."""
    black_level, white_level = view_set.intensity_range
    matrix = np.column_stack([np.diag(view_set.gains[view_index]), np.full(image.shape[2], -black_level)])
    matrix = matrix * 255 / (white_level - black_level)
    if image.dtype == np.uint8:
        return cv2.transform(image, matrix).reshape(image.shape)
    scaled = cv2.transform(image.astype(np.float32), matrix)
    return cv2.convertScaleAbs(np.maximum(scaled, 0, out=scaled)).reshape(image.shape)


def resize_label_map(values: Array, shape: tuple[int, int]) -> Array:
    """Resize a map of labels, disparities or booleans to `shape` by nearest neighbor, which never mixes surfaces."""
    if values.shape == shape:
        return values
    numeric_values = values.view(np.uint8) if values.dtype == bool else values
    return cv2.resize(numeric_values, shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT).view(values.dtype)


def _pad_to_simd_width(width: int) -> int:
    return SIMD_WIDTH * math.ceil(width / SIMD_WIDTH)


def _compute_alignment_warps(
    view_set: ViewSet, view_indices: Array, disparity: float, shape: tuple[int, int]
) -> tuple[Array, Projection]:
    """Return the (N, 3, 3) warps that align views of size `shape` on a plane, and the warped views' projection."""
    projection = view_set.scale_projection(shape).select_views(view_indices)
    warps = projection.compute_homographies(disparity)
    # Pure translations are rounded to integer pixels, which avoids resampling blur.
    is_translation = np.isclose(warps[:, :, :2], np.eye(3, 2), atol=1e-9).all((1, 2)) & np.isclose(warps[:, 2, 2], 1)
    warps[is_translation] = warps[is_translation].round()
    parallax = np.linalg.solve(warps, projection.parallax[..., None])[..., 0]
    return warps, Projection(np.linalg.solve(warps, projection.base), parallax, shape)


def _warp_with_border(image: Array, warp: Array, shape: tuple[int, int], fill_value: int | None = None) -> Array:
    """Sample `image` at `warp` p for each pixel p: bicubic with a replicated border, or nearest with `fill_value`."""
    is_mask = fill_value is not None
    border_type = cv2.BORDER_CONSTANT if is_mask else cv2.BORDER_REPLICATE
    left, top = warp[:2, 2].astype(int)
    height, width = image.shape[:2]
    overlaps_image = -shape[1] < left < width and -shape[0] < top < height
    if overlaps_image and np.array_equal(warp, make_translation_matrix(left, top)):
        crop = image[max(top, 0) : top + shape[0], max(left, 0) : left + shape[1]]
        padding = max(-top, 0), max(top + shape[0] - height, 0), max(-left, 0), max(left + shape[1] - width, 0)
        warped = cv2.copyMakeBorder(crop, *padding, borderType=border_type, value=fill_value or 0)
    else:
        flags = (cv2.INTER_NEAREST if is_mask else cv2.INTER_CUBIC) | cv2.WARP_INVERSE_MAP
        warped = cv2.warpPerspective(
            image, warp, shape[::-1], flags=flags, borderMode=border_type, borderValue=fill_value or 0
        )
    return warped.reshape(*shape, *image.shape[2:])
