"""Finding the planes of a scene on which an object may lie.

An object that faces the cameras concentrates many pixels in a narrow interval of disparity. A floor or an oblique wall
spreads its pixels uniformly over disparity. An object is therefore an interval with more pixels than both its
neighbors. Disparities are in pixels per view step, and are larger for nearer planes.
"""

import cv2
import numpy as np

from seethru._core.arrays import Array, normalize_to_float
from seethru._lightfield.gather import gather_rays
from seethru._lightfield.multi_view_scene import MultiViewScene
from seethru._lightfield.scene import LightFieldScene
from seethru._lightfield.view_set import ViewSet
from seethru._recognition.config import RecognitionConfig

NO_FOCUSED_PLANE_MESSAGE = "nothing is in focus at any distance; check the geometry, or give the object's distance"
_MAX_INTERVAL_COUNT = 256
_REFINEMENT_TRIAL_COUNT = 11
_REFINEMENT_VIEW_COUNT = 6  # at least; at most twice as many are compared
_PREFILTER_SIGMA = 1.0  # pixels


def find_disparity_peaks(
    disparities: Array, pixel_count: int, min_half_width: float, config: RecognitionConfig
) -> list[float]:
    """Find the disparity intervals that hold more pixels than both adjacent intervals of the same width.

    Args:
        disparities: (P,), the disparities of some pixels of an image. Zero must be at infinity.
        pixel_count: The size of that image, relative to which a peak must be large.
        min_half_width: The accuracy of `disparities`.
        config: The thresholds.

    Returns:
        The median disparity of each peak, nearest first.
    """
    values = np.sort(disparities, axis=None)
    samples = values[:: max(len(values) // _MAX_INTERVAL_COUNT, 1)]
    centers = np.tile(samples, len(config.plane_half_widths))
    half_widths = np.maximum(np.outer(config.plane_half_widths, samples).ravel(), min_half_width)
    edge_indices = np.searchsorted(values, centers + np.outer([-3, -1, 1, 3], half_widths))
    farther_counts, counts, nearer_counts = np.diff(edge_indices, axis=0)
    excess_counts = counts - np.maximum(farther_counts, nearer_counts)

    peaks = []
    while excess_counts.max(initial=0) > config.min_object_fraction * pixel_count:
        index = excess_counts.argmax()
        peaks.append(float(np.median(values[edge_indices[1, index] : edge_indices[2, index]])))
        excess_counts[np.abs(centers - centers[index]) <= half_widths + half_widths[index]] = 0
    return sorted(peaks, reverse=True)


def find_object_disparities(scene: MultiViewScene, config: RecognitionConfig) -> list[float]:
    """Return the disparity of each object at a finite distance in the reference view of `scene`, nearest first."""
    assert scene.scale is not None
    reference = scene.reference_disparity
    sweep = reference.plane_sweep
    offset = scene.scale.offset
    disparity_map = sweep.convert_labels_to_disparity(reference.labels)
    step = sweep.disparity_step
    peaks = find_disparity_peaks(disparity_map[reference.confident_mask] - offset, disparity_map.size, step / 2, config)
    disparities = []
    for peak in peaks:
        disparity = peak + offset
        # The object's size is inversely proportional to its disparity, which the sweep may resolve too coarsely.
        if step / 2 > config.max_size_error * peak:
            object_mask = np.abs(reference.upsample_to_view(disparity_map) - disparity) <= step / 2
            disparity = _refine_disparity(reference.view_set, object_mask, disparity, step)
        disparities.append(disparity)
    return [disparity for disparity in disparities if disparity > offset]


def _refine_disparity(view_set: ViewSet, object_mask: Array, disparity: float, step: float) -> float:
    """Return the disparity within `step` / 2 at which the views match best in the (H, W) `object_mask`."""
    if not object_mask.any():
        return disparity
    reference_image = normalize_to_float(view_set.views[view_set.reference_index])
    # Interpolation blurs a view except at integer shifts. Without this filter, it would bias the result to those.
    expected = cv2.GaussianBlur(reference_image, (0, 0), _PREFILTER_SIGMA)[object_mask]

    def compute_cost(trial: float) -> float:
        cost = 0.0
        for index in view_set.active_indices[:: max(len(view_set.active_indices) // _REFINEMENT_VIEW_COUNT, 1)]:
            projection = view_set.projection.select_views(np.array([index]))
            image = gather_rays(view_set.views[index : index + 1], projection, trial).image * view_set.gains[index]
            difference = cv2.GaussianBlur(image, (0, 0), _PREFILTER_SIGMA)[object_mask] - expected
            cost += float(np.median(np.abs(difference)))  # the median ignores pixels that are hidden in this view
        return cost

    return float(min(disparity + step * np.linspace(-0.5, 0.5, _REFINEMENT_TRIAL_COUNT), key=compute_cost))


def list_candidate_disparities(scene: LightFieldScene, config: RecognitionConfig) -> list[float]:
    """Return the disparity of every plane at a finite distance that may hold the object, nearest first."""
    assert scene.scale is not None
    offset = scene.scale.offset
    planes = [disparity for disparity in scene.plane_disparities if disparity > offset]
    if not isinstance(scene, MultiViewScene):
        return planes
    # The scene's planes merge an object with its backdrop if they have too little parallax to occlude each other.
    objects = find_object_disparities(scene, config)
    ratio = config.object_depth_ratio
    other_planes = [
        plane
        for plane in planes
        if not any(ratio < (disparity - offset) / (plane - offset) < 1 / ratio for disparity in objects)
    ]
    return sorted(objects + other_planes, reverse=True)
