"""Finding the depth layers of a lens array's scene, and transferring values between its rays and a plane.

Maximizes, over the disparity, the covariance of the fine detail that two groups of views show on that plane. The groups
agree at a layer's depth even if it is occluded in some views. As in matching pursuit, each layer's detail is subtracted
from the views before the next is searched for, which also removes the false peaks of a periodic fence.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from seethru._core.arrays import Array, get_full_scale, normalize_to_float
from seethru._core.threads import map_row_bands, map_threads
from seethru._imgproc.filters import average_channels
from seethru._lightfield.back_projection import project_plane_to_views
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.gather import FULL_COVERAGE_THRESHOLD, accumulate_shifted_views, gather_rays
from seethru._lightfield.projection import make_shift_projection
from seethru._lightfield.view_set import ViewSet

# The search runs hundreds of gathers. One with fewer values takes a few milliseconds, and threads would slow it down.
_MIN_PARALLEL_VALUE_COUNT = 3_000_000
_MAX_LAYER_COUNT = 12
_MAX_SEARCH_RAY_COUNT = 1_000_000
_MIN_BINNED_VIEW_SIZE = 16  # pixels
_SUBTRACTION_PASS_COUNT = 3  # resampling blurs the detail, so one pass leaves some of it
# Each error's description, and the transform of the baselines that corrects it.
_ORIENTATION_ERRORS = (
    ("the views are upside down: say whether the elemental images are upright", [[-1, 0], [0, -1]]),
    ("the rows of lenses run the other way, or each view is flipped", [[1, 0], [0, -1]]),
    ("the columns of lenses run the other way, or each view is mirrored", [[-1, 0], [0, 1]]),
    ("the axes of the rows and columns of lenses are swapped", [[0, 1], [1, 0]]),
)


@dataclass(frozen=True, eq=False)
class BinnedViews:
    """Views that differ only by a translation, as floats and possibly binned.

    Attributes:
        values: (N, h, w, C) float32 in 0..1.
        valid_weight: (N, h, w, 1) float32: 1 for a ray that exists and is not masked, otherwise 0.
        baselines: (N, 2), each view's (x, y) displacement in binned pixels per unit of disparity.
        quantization_variance: The squared difference below which two values count as equal.
        config: The thresholds.
    """

    values: Array
    valid_weight: Array
    baselines: Array
    quantization_variance: float
    config: LightFieldConfig

    @property
    def view_shape(self) -> tuple[int, int]:
        """A view's height and width."""
        return self.values.shape[1], self.values.shape[2]

    @cached_property
    def gray(self) -> Array:
        """(N, h, w), the mean of the channels."""
        return average_channels(self.values.reshape(-1, *self.values.shape[2:])).reshape(self.values.shape[:3])

    def compute_disparity_step(self, disparity: float) -> float:
        """Return the change from `disparity` that moves the outermost ray through a point by one pixel."""
        return float(2 / min(np.ptp(self.baselines, axis=0).max(), max(self.view_shape) / max(disparity, 1e-9)))


@dataclass(frozen=True)
class DepthLayer:
    """A plane that is in focus at `disparity`, with the focus score `strength`."""

    disparity: float
    strength: float


class PlaneProjector:
    """Transfers values between the rays of `views` and the plane at `disparity`, in a frame that holds every ray."""

    def __init__(self, views: BinnedViews, disparity: float) -> None:
        self.disparity = disparity
        self._view_shape = views.view_shape
        displacements = disparity * views.baselines
        top_left = np.floor(-displacements.max(0))
        bottom_right = np.ceil(np.array(views.view_shape[::-1]) - 1 - displacements.min(0))
        shape = int(bottom_right[1] - top_left[1]) + 1, int(bottom_right[0] - top_left[0]) + 1
        self.projection = make_shift_projection(views.baselines, shape).crop_frame(top_left[0], top_left[1], shape)
        self._shifts = displacements + top_left

    def accumulate_rays(self, values: Array, view_mask: Array | None = None) -> tuple[Array, Array]:
        """Sum ray values on the plane.

        Args:
            values: (N, h, w, C) float32.
            view_mask: (N,) booleans, the views to include. By default, all.

        Returns:
            The (H, W, C) sum and the (H, W, 1) ray count at each point.
        """
        weights = np.ones(len(values), np.float32) if view_mask is None else view_mask.astype(np.float32)
        if values.size > _MIN_PARALLEL_VALUE_COUNT:
            gathered = gather_rays(values, self.projection, self.disparity, weights=weights)
            return gathered.image * gathered.coverage_count[..., None], gathered.coverage_count[..., None]
        shape = self.projection.shape
        total, count = np.zeros((*shape, values.shape[3]), np.float32), np.zeros(shape, np.float32)
        accumulate_shifted_views(values, self._shifts, weights, 0, shape[0], total, count)
        return total, count[..., None]

    def sum_rays(self, values: Array) -> Array:
        """Return the (H, W, C) sum at each point of (N, h, w, C) float32 `values`."""
        return self.accumulate_rays(values)[0]

    def project_to_views(self, image: Array) -> Array:
        """Return the (N, h, w, C) values that the rays meet on an (H, W, C) `image` of the plane."""
        return project_plane_to_views(image, self._shifts, self._view_shape)

    def resample_from(self, other: PlaneProjector, image: Array) -> Array:
        """Project an `image` of the plane `other` along the optical axis onto this plane, with zero outside it."""
        scale = other.disparity / self.disparity
        view_center = (np.array(self._view_shape[::-1]) - 1) / 2
        offset = scale * (self._shifts[0] - view_center) - (other._shifts[0] - view_center)
        matrix = np.column_stack([scale * np.eye(2), offset])
        return cv2.warpAffine(image, matrix, self.projection.shape[::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def create_binned_views(view_set: ViewSet, bin_size: int = 1) -> BinnedViews:
    """Convert views to floats, and average blocks of `bin_size` x `bin_size` pixels. Disparities keep their values."""
    height, width = np.floor_divide(view_set.shape, bin_size).tolist()

    def downsample(stack: Array) -> Array:
        if bin_size == 1:
            return normalize_to_float(stack).astype(np.float32, copy=False)

        def downsample_views(start: int, stop: int) -> Array:
            cropped = normalize_to_float(stack[start:stop, : height * bin_size, : width * bin_size])
            column = cropped.astype(np.float32, copy=False).reshape(-1, *cropped.shape[2:])
            binned = cv2.resize(column, (width, len(cropped) * height), interpolation=cv2.INTER_AREA)
            return binned.reshape(len(cropped), height, width, -1)

        return np.concatenate(map_row_bands(downsample_views, len(stack), 64))

    values = downsample(view_set.views)
    if view_set.valid_mask is None:
        valid_mask, sample = np.ones_like(values[..., :1], bool), values[::3]
    else:
        valid_mask = downsample(view_set.valid_mask[..., None]) > FULL_COVERAGE_THRESHOLD
        sample = values[::3][valid_mask[::3, ..., 0]]
    # Thermal and 12-bit images use a small part of their dtype's range, so the step is relative to the range in use.
    dtype = view_set.views.dtype
    min_step = 1 / get_full_scale(dtype) if dtype.kind == "u" else 1e-9
    step = max(np.ptp(sample) / 255 if sample.size else 0, min_step)
    baselines = view_set.baselines / bin_size
    return BinnedViews(values, valid_mask.astype(np.float32), baselines, float(step / 2) ** 2, view_set.config)


def find_depth_layers(views: BinnedViews) -> list[DepthLayer]:
    """Return the planes of positive disparity on which the views of a lens array come into focus, nearest first."""
    clip_factor = views.config.gradient_clip_factor
    layers = _extract_layers(_LayerSearch(views, clip_factor), [])
    if len(layers) < 2:  # a textureless shape has only its outline, which clipping makes too weak
        layers = _extract_layers(_LayerSearch(views, 10 * clip_factor), layers)
    return sorted(layers, key=lambda layer: -layer.disparity)


def refine_depth_layers(views: BinnedViews, layers: list[DepthLayer]) -> list[DepthLayer]:
    """Locate `layers` again on less binned `views`. Coarse binning biases a peak toward an integer shift."""
    search = _LayerSearch(views, views.config.gradient_clip_factor)
    return [
        layer
        if layer.strength < views.config.weak_layer_strength
        else replace(layer, disparity=search.refine_peak(layer.disparity).disparity)
        for layer in layers
    ]


def detect_orientation_error(views: BinnedViews, layers: list[DepthLayer]) -> str | None:
    """Check whether the views focus much better with their axes flipped or swapped.

    Args:
        views: The views of a lens array.
        layers: The layers that were found with the input orientation.

    Returns:
        The cause, for an error message; None if the orientation seems right.
    """
    config = views.config
    input_strength = max((layer.strength for layer in layers), default=0)
    if input_strength > config.min_reliable_layer_strength:
        return None
    causes_by_score = {}
    for cause, transform in _ORIENTATION_ERRORS:
        search = _LayerSearch(replace(views, baselines=views.baselines @ transform), config.gradient_clip_factor)
        causes_by_score[max(map_threads(search.compute_focus_score, _generate_trial_disparities(views)))] = cause
    strength, significance = max(causes_by_score)
    is_better = strength > 2 * input_strength and significance > config.min_peak_significance
    return causes_by_score[strength, significance] if is_better else None


def compute_search_bin_size(view_set: ViewSet) -> int:
    """Return the `bin_size` at which about a million rays remain."""
    bin_size = round(math.sqrt(math.prod(view_set.views.shape[:3]) / _MAX_SEARCH_RAY_COUNT))
    return max(min(bin_size, min(view_set.shape) // _MIN_BINNED_VIEW_SIZE), 1)


def _extract_layers(search: _LayerSearch, initial_layers: list[DepthLayer]) -> list[DepthLayer]:
    """Return `initial_layers`, and the further layers that appear as each layer is subtracted."""
    config = search.views.config
    trials = _generate_trial_disparities(search.views)
    layers = list(initial_layers)
    residual_bound = np.zeros(len(trials))
    for layer in initial_layers:
        residual_bound = np.maximum(residual_bound, search.subtract_layer(layer.disparity, trials))
    is_candidate = np.isfinite(residual_bound)
    initial_strength = None
    while len(layers) < _MAX_LAYER_COUNT and is_candidate.any():
        strength, significance = np.zeros((2, len(trials)))
        scores = map_threads(search.compute_focus_score, trials[is_candidate])
        strength[is_candidate], significance[is_candidate] = np.transpose(scores)
        initial_strength = strength if initial_strength is None else initial_strength
        # A peak that dropped sharply when another layer was subtracted belonged to that layer.
        min_strength = np.maximum(residual_bound, config.min_remaining_peak_ratio * initial_strength)
        is_significant = (significance > config.min_peak_significance) & (strength > min_strength)
        # Where only two lenses in a row see a point, any periodic pattern matches, so only the highest peak counts.
        is_significant &= (trials < 2 / 3 * trials[-1]) | (strength == (strength * is_significant).max())
        if not is_significant.any():
            break
        strength = strength * is_significant
        if strength.max() < config.weak_layer_strength and layers:
            return [*layers, search.refine_peak(trials[strength.argmax()])]
        layer = search.refine_peak(trials[_find_nearest_high_peak(strength, config)])
        residual_bound = np.maximum(residual_bound, search.subtract_layer(layer.disparity, trials))
        # A dense occluder can mask the peak of a layer behind it, so those trials are repeated after the first layer.
        is_candidate = np.isfinite(residual_bound) & (is_significant | ((trials < layer.disparity) & (not layers)))
        layers.append(layer)
    return layers


def _find_nearest_high_peak(strength: Array, config: LightFieldConfig) -> int:
    """Return the nearest of the comparable peaks, so that a fence is selected before its false peaks behind it."""
    padded = np.pad(strength, 1)
    is_peak = strength >= np.maximum(padded[2:], padded[:-2])
    return int(np.flatnonzero(is_peak & (strength > config.comparable_peak_ratio * strength.max()))[-1])


def _generate_trial_disparities(views: BinnedViews) -> Array:
    """Return increasing disparities, from almost infinity to where only two lenses in a row see a point."""
    baselines = views.baselines
    distances = np.abs(baselines[:: max(1, len(baselines) // 32), None] - baselines).max(2)
    lens_spacing = np.median(np.where(distances > 1e-9, distances, np.inf).min(1))
    trials = [views.compute_disparity_step(0) / 2]
    while trials[-1] * lens_spacing < max(views.view_shape) / 2:
        trials.append(trials[-1] + views.config.trial_step * views.compute_disparity_step(trials[-1]))
    return np.array(trials)


class _LayerSearch:
    """Holds the views' fine detail, minus that of the layers found so far."""

    def __init__(self, views: BinnedViews, clip_factor: float) -> None:
        self.views = views
        self._detail = _compute_clipped_laplacian(views, clip_factor)
        self._view_groups = split_view_groups(views.baselines)

    def compute_focus_score(self, disparity: float) -> tuple[float, float]:
        """Return the covariance of the two view groups on a plane, and its significance in standard deviations."""
        plane = PlaneProjector(self.views, disparity)
        first_sum, first_count = plane.accumulate_rays(self._detail, self._view_groups[0])
        second_sum, second_count = plane.accumulate_rays(self._detail, self._view_groups[1])
        # The product of the two means, weighted by the smaller count.
        products = first_sum * second_sum / np.maximum(np.maximum(first_count, second_count), 1)
        total = float(products.sum(dtype=np.float64))
        return total / self._detail.size, total / math.sqrt(np.square(products, dtype=np.float64).sum() + 1e-30)

    def refine_peak(self, disparity: float) -> DepthLayer:
        """Locate the peak within one trial step of `disparity`, by two rounds of parabolic interpolation."""
        step = self.views.config.trial_step * self.views.compute_disparity_step(disparity)
        for spacing in (step / 2, step / 4):
            trials = np.maximum(disparity + spacing * np.array([-1, 0, 1]), step / 100)
            left, center, right = (strength for strength, _ in map_threads(self.compute_focus_score, trials))
            curvature = 2 * center - left - right
            offset = (right - left) / (2 * curvature) if curvature > 0 else np.sign(right - left)
            disparity = max(disparity + spacing * float(np.clip(offset, -1.5, 1.5)), step / 100)
        return DepthLayer(float(disparity), max(left, center, right))

    def subtract_layer(self, disparity: float, trials: Array) -> Array:
        """Subtract a plane's detail, and return for each trial the strength below which a peak may be its residual."""
        config = self.views.config
        plane = PlaneProjector(self.views, disparity)
        strength = max(self.compute_focus_score(disparity)[0], 0)
        for _ in range(_SUBTRACTION_PASS_COUNT):
            total, count = plane.accumulate_rays(self._detail)
            self._detail -= plane.project_to_views(total / np.maximum(count, 1)) * self.views.valid_weight
        distances = np.abs(trials - disparity) / (config.trial_step * self.views.compute_disparity_step(disparity))
        residual_bound = strength * np.clip(9 / (distances + 1) ** 3, *config.layer_residual_range)
        return np.where(distances < config.peak_exclusion_radius, np.inf, residual_bound)


def split_view_groups(baselines: Array) -> tuple[Array, Array]:
    """Return two interleaved view masks. On a grid they share no row or column, along which edges always match."""
    unique_x, columns = np.unique(baselines[:, 0], return_inverse=True)
    unique_y, rows = np.unique(baselines[:, 1], return_inverse=True)
    if len(unique_x) * len(unique_y) == len(baselines) and min(len(unique_x), len(unique_y)) > 1:
        return (rows % 2 == 0) & (columns % 2 == 0), (rows % 2 == 1) & (columns % 2 == 1)
    is_odd = np.arange(len(baselines)) % 2 == 1
    return ~is_odd, is_odd


def _compute_clipped_laplacian(views: BinnedViews, clip_factor: float) -> Array:
    """Return the (N, h, w, 1) Laplacian from clipped gradients, so that strong edges do not mask a faint object."""
    gray, valid_weight = views.gray, views.valid_weight[..., 0]
    detail = np.zeros_like(gray)
    for before, after in ((np.s_[:, :-1], np.s_[:, 1:]), (np.s_[:, :, :-1], np.s_[:, :, 1:])):
        gradient = (gray[after] - gray[before]) * valid_weight[after] * valid_weight[before]
        magnitudes = np.abs(gradient.ravel()[::37])
        magnitudes = magnitudes[magnitudes * magnitudes > views.quantization_variance]
        max_magnitude = clip_factor * float(np.median(magnitudes)) if magnitudes.size else 1
        gradient = gradient.clip(-max_magnitude, max_magnitude) / max_magnitude
        detail[after] += gradient
        detail[before] -= gradient
    detail[:, [0, -1]] = detail[:, :, [0, -1]] = 0
    if len(detail) >= views.config.min_views_for_fixed_pattern:
        detail -= detail.mean(0) * valid_weight
    return detail[..., None]
