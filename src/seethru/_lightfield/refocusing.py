"""Refocusing by the mean or the median of the rays, and the map that tells an interactive viewer where to focus."""

import math
from dataclasses import dataclass

import numpy as np

from seethru._core.arrays import Array, get_result_dtype
from seethru._core.errors import InputError
from seethru._core.jit import jit_kernel
from seethru._core.light_field import LightField
from seethru._core.progress import ProgressCallback, discard_progress
from seethru._core.threads import map_row_bands
from seethru._imgproc.filters import compute_gradient_magnitude, compute_sharpest_index_map, limit_shape, resize_image
from seethru._lightfield.gather import gather_rays
from seethru._lightfield.projection import Projection
from seethru._lightfield.ray_geometry import DepthScale, compute_pinhole_views, make_output_projection

MAX_FOCAL_STACK_BYTES = 16 << 30
# The median holds every view's samples for a band of rows. This bounds their number per thread.
_MAX_MEDIAN_SAMPLES = 1 << 24
# The visibility from which the scene shows through a defocused occluder. Many lenses give a smoother haze.
_MIN_VISIBILITY_MULTI_VIEW = 0.25
_MIN_VISIBILITY_FOCAL_STACK = 0.05
_MIN_DEFOCUS_APERTURE = 0.3
_BACKGROUND_NEIGHBOR_COUNT = 200
_FOCUS_RANGE_FACTOR = 3  # without a disparity map, the range is the object's distance divided and multiplied by this
_MAX_FOCUS_SEARCH_PIXELS = 250_000
_FOCUS_WINDOW_FRACTION = 0.05  # the width of the window in which a disparity mode is counted, relative to their range
_CENTER_SIGMA = 0.17  # of the center weighting, relative to each image side


def compute_focal_stack(
    field: LightField,
    planes: list[float],
    aperture: float,
    extent_mm: float | None,
    progress: ProgressCallback,
    *,
    median: bool,
) -> Array:
    """Refocus a light field on several planes.

    Args:
        field: The light field.
        planes: Their disparities, in pixels per view step.
        aperture: From 0, for the view nearest to the reference, to 1, for all views.
        extent_mm: The width of a lens array's plane image.
        progress: Called with the stage's name and the completed fraction.
        median: Combine the rays by their median rather than their mean.

    Returns:
        (planes, H, W, C) floats, all in the frame of the nearest plane.
    """
    output_projection = make_output_projection(field, max(planes), extent_mm)
    shape, dtype = (len(planes), *output_projection.shape, field.stack.shape[3]), get_result_dtype(field.views.dtype)
    if math.prod(shape) * dtype.itemsize > MAX_FOCAL_STACK_BYTES:
        raise InputError(f"a result of shape {shape} is past the limit of {MAX_FOCAL_STACK_BYTES >> 30} GB")
    views, valid_mask = compute_pinhole_views(field)
    weights = _compute_aperture_weights(output_projection, aperture)

    def refocus_plane(plane: float) -> Array:
        projection = make_output_projection(field, plane, extent_mm, output_projection.shape)
        if median:
            return _refocus_by_median(views, projection, plane, valid_mask, weights)
        return gather_rays(views, projection, plane, unoccluded_mask=valid_mask, weights=weights).image

    if len(planes) == 1:  # avoids a copy, which takes a tenth as long as refocusing
        return refocus_plane(planes[0])[None]
    stack = np.empty(shape, dtype)
    for index, plane in enumerate(planes):
        progress("refocusing", index / len(planes))
        stack[index] = refocus_plane(plane)
    return stack


def _compute_aperture_weights(projection: Projection, aperture: float) -> Array | None:
    """Return each view's weight in a circular aperture with a soft edge, or None for the full aperture."""
    if aperture == 1:
        return None
    center = np.array([(projection.shape[1] - 1) / 2, (projection.shape[0] - 1) / 2])
    # A view's distance from the reference is the displacement of the frame's center per unit of disparity.
    radius = np.linalg.norm(projection.parallax[:, :2] - center * projection.parallax[:, 2:], axis=1)
    aperture_radius = radius.min() + aperture * np.ptp(radius)
    return (
        np.clip(aperture_radius + 1 - radius, 0, 1) if aperture > 0 else (radius <= radius.min() + 1e-9).astype(float)
    )


def _refocus_by_median(
    views: Array, projection: Projection, disparity: float, valid_mask: Array | None, weights: Array | None
) -> Array:
    """Return the (H, W, C) per-channel median of the views that cover each pixel and lie mostly inside the aperture."""
    view_indices = np.arange(len(views)) if weights is None else np.flatnonzero(weights >= 0.5)
    (height, width), channels = projection.shape, views.shape[3]
    image = np.zeros((height, width, channels), get_result_dtype(views.dtype))

    def refocus_band(start: int, stop: int) -> None:
        band = projection.crop_frame(0, start, (stop - start, width))
        samples = np.empty((stop - start, width, channels, len(view_indices)), image.dtype)
        counts = np.zeros((stop - start, width), np.int64)
        for n in view_indices:
            view_slice = slice(n, n + 1)
            gathered = gather_rays(
                views[view_slice],
                band.select_views(np.array([n])),
                disparity,
                unoccluded_mask=None if valid_mask is None else valid_mask[view_slice],
            )
            _append_samples(samples, counts, gathered.image, gathered.unoccluded_count)
        _compute_sample_median(samples, counts, image[start:stop])

    map_row_bands(
        refocus_band, height, int(np.clip(_MAX_MEDIAN_SAMPLES // (len(view_indices) * width * channels), 1, 16))
    )
    return image


@jit_kernel
def _append_samples(samples: Array, counts: Array, image: Array, ray_counts: Array) -> None:
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            if ray_counts[y, x] > 0:
                for k in range(image.shape[2]):
                    samples[y, x, k, counts[y, x]] = image[y, x, k]
                counts[y, x] += 1


def _compute_sample_median(samples: Array, counts: Array, image: Array) -> None:
    """Write the median of each pixel's first `counts` samples to `image`."""
    is_unused = np.arange(samples.shape[3]) >= counts[..., None, None]
    np.copyto(samples, np.inf, where=is_unused)
    samples.sort()
    median_indices = np.stack([(counts - 1) // 2, counts // 2], -1)[:, :, None]
    np.copyto(image, np.take_along_axis(samples, median_indices, 3).mean(3), where=counts[..., None] > 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class FocusMap:
    """The depths that are useful to focus on. All depths are disparities of the input geometry.

    Attributes:
        field: The light field.
        disparity: (H, W), that of the nearest surface at each pixel.
        is_stereo_matched: Whether that map comes from stereo matching, rather than from the sharpest of a few planes.
        visibility: (H, W), the fraction of the views that see past the occluder.
        far_disparity: The far end of the useful focus range.
        near_disparity: Its near end.
        scene_disparity: The typical disparity of the scene.
        occluder_disparity: The typical disparity of the occluder; None if there is none.
        cut_disparity: Separates the two.
    """

    field: LightField
    disparity: Array
    is_stereo_matched: bool
    visibility: Array
    far_disparity: float
    near_disparity: float
    scene_disparity: float
    occluder_disparity: float | None
    cut_disparity: float

    def compute_nearer_mask(self, plane: float) -> Array:
        """Return (H, W) booleans, true where the surface is nearer than the disparity `plane`."""
        return (self.disparity - plane) * (self.near_disparity - self.far_disparity) > 0

    def estimate_disparity_at(self, x: float, y: float, focus_disparity: float, aperture: float) -> float:
        """Return the disparity of what a refocused image shows at a point: the scene, if the occluder is defocused.

        Args:
            x: The point's position, as a fraction of the image width.
            y: The same, of the image height.
            focus_disparity: The disparity that is in focus.
            aperture: From 0 to 1.
        """
        nearest_disparity = float(np.median(_get_neighborhood(self.disparity, x, y)))
        near_direction = self.near_disparity - self.far_disparity
        scene_mask = ~self.compute_nearer_mask(self.cut_disparity)
        min_visibility = _MIN_VISIBILITY_MULTI_VIEW if self.is_stereo_matched else _MIN_VISIBILITY_FOCAL_STACK
        is_scene_visible = _get_neighborhood(self.visibility, x, y).mean() > min_visibility
        is_occluder_defocused = (
            aperture > _MIN_DEFOCUS_APERTURE and (focus_disparity - self.cut_disparity) * near_direction < 0
        )
        is_occluder = (nearest_disparity - self.cut_disparity) * near_direction > 0
        if not (is_occluder and is_scene_visible and is_occluder_defocused and scene_mask.any()):
            return nearest_disparity
        rows, columns = np.nonzero(scene_mask)
        distances = np.hypot(rows - y * scene_mask.shape[0], columns - x * scene_mask.shape[1])
        return float(np.median(self.disparity[scene_mask][np.argsort(distances)[:_BACKGROUND_NEIGHBOR_COUNT]]))


def build_focus_map_from_disparity(
    field: LightField, visibility: Array, disparity: Array, sign: int, cut: float | None, scene_image: Array
) -> FocusMap:
    """Build the focus map of a light field that has a disparity map.

    Args:
        field: The light field.
        visibility: (H, W), the fraction of the views that see past the occluder.
        disparity: (H, W), in pixels per view step.
        sign: 1 if larger disparities are nearer, otherwise -1.
        cut: The disparity that separates the occluder from the scene; None if there is no occluder.
        scene_image: (H, W, C), the scene without the occluder.
    """
    low, high = np.percentile(disparity[::2, ::2], [0.1, 99.9]).tolist()
    margin = max(0.1 * (high - low), 0.25)
    far, near = (low - margin, high + margin)[::sign]
    cut = near if cut is None else cut
    occluder_mask = (disparity - cut) * sign > 0
    # Defocus is visible only on texture, and the subject is usually near the center.
    weights = compute_gradient_magnitude(resize_image(scene_image.astype(np.float32), disparity.shape))
    weights *= np.outer(*(np.exp(-0.5 * (np.linspace(-0.5, 0.5, side) / _CENTER_SIGMA) ** 2) for side in weights.shape))
    window = _FOCUS_WINDOW_FRACTION * abs(near - far)
    return FocusMap(
        field=field,
        disparity=disparity,
        is_stereo_matched=True,
        visibility=visibility,
        far_disparity=far,
        near_disparity=near,
        cut_disparity=cut,
        scene_disparity=_find_mode(disparity, weights, ~occluder_mask, window) if not occluder_mask.all() else far,
        occluder_disparity=float(np.median(disparity[occluder_mask])) if occluder_mask.any() else None,
    )


def _find_mode(values: Array, weights: Array, mask: Array, window: float) -> float:
    """Return the weighted median of the interval of width `window` that holds the most weight inside `mask`.

    The median of all values can lie between two surfaces, where nothing is in focus.
    """
    step = int(mask.sum()) // _MAX_FOCUS_SEARCH_PIXELS | 1
    values, weights = values[mask][::step], weights[mask][::step]
    order = np.argsort(values)
    values = values[order]
    cumulative_weights = np.r_[0, np.cumsum(weights[order] + np.finfo(np.float32).eps, dtype=float)]
    window_weights = cumulative_weights[np.searchsorted(values, values + window, "right")] - cumulative_weights[:-1]
    start = window_weights.argmax()
    return float(values[np.searchsorted(cumulative_weights, cumulative_weights[start] + window_weights[start] / 2) - 1])


def build_focus_map_from_planes(
    field: LightField,
    visibility: Array,
    scale: DepthScale,
    z_mm: float,
    occluders_mm: list[float],
    planes_mm: list[float],
    cut: float | None,
) -> FocusMap:
    """Build the focus map of a light field that is modeled as a few planes.

    Args:
        field: The light field.
        visibility: (H, W), the fraction of the views that see past the occluder.
        scale: Converts distance to disparity.
        z_mm: The object's distance.
        occluders_mm: The occluders' distances.
        planes_mm: The distances of all detected planes.
        cut: The disparity that separates the occluder from the scene. By default, halfway between them.
    """
    planes = np.array([scale.to_disparity(z) for z in (z_mm, *planes_mm)])
    images = (compute_focal_stack(field, [plane], 1, None, discard_progress, median=False)[0] for plane in planes)
    index_map = compute_sharpest_index_map(images, limit_shape(visibility.shape, _MAX_FOCUS_SEARCH_PIXELS))
    near = scale.to_disparity(min([z_mm / _FOCUS_RANGE_FACTOR, *(0.8 * z for z in occluders_mm)]))
    scene_disparity = scale.to_disparity(z_mm)
    occluder_disparity = scale.to_disparity(max(occluders_mm)) if occluders_mm else None
    return FocusMap(
        field=field,
        disparity=planes[index_map],
        is_stereo_matched=False,
        visibility=visibility,
        far_disparity=scale.to_disparity(z_mm * _FOCUS_RANGE_FACTOR),
        near_disparity=near,
        scene_disparity=scene_disparity,
        occluder_disparity=occluder_disparity,
        cut_disparity=cut or (near if occluder_disparity is None else (scene_disparity + occluder_disparity) / 2),
    )


def _get_neighborhood(values: Array, x: float, y: float) -> Array:
    row, column = (min(int(fraction * side), side - 1) for fraction, side in zip((y, x), values.shape, strict=True))
    return values[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
