"""Reconstruction through dense occlusion, such as a forest canopy: a weighted integral image of the ground.

Each view is matched with its neighbors, and a ray that ends in front of the cut is occluded. In dense foliage those
matches often cover small gaps too, and the only ray through such a gap may be all that shows a person. So occluded rays
keep a small weight, and where all rays are occluded the result is their unweighted mean.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from seethru._core.arrays import Array, get_result_dtype, normalize_to_float
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.progress import ProgressCallback
from seethru._core.stage_logging import log_stage
from seethru._core.threads import map_threads
from seethru._imgproc.filters import apply_gaussian_blur, limit_shape, multiply_by_weight, resize_image
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._lightfield.disparity_range import compute_label_count
from seethru._lightfield.gather import GatherResult
from seethru._lightfield.ground_plane import GroundPlane, align_views_on_plane, estimate_ground_plane
from seethru._lightfield.plane_sweep import prepare_plane_sweep
from seethru._lightfield.ray_geometry import DepthScale
from seethru._lightfield.reconstruction import LightFieldReconstruction, convert_disparities_to_mm
from seethru._lightfield.reference_disparity import ReferenceDisparity, match_reference_view
from seethru._lightfield.view_set import ViewSet

_logger = logging.getLogger(__name__)

_OCCLUDER_QUANTILES = (0.99, 0.5, 0.1)  # of the occluder's disparities, which are reported as its planes
_VIEWS_PER_BATCH = 4


@dataclass(frozen=True)
class GroundMetrics:
    """What was measured about the ground plane.

    Attributes:
        alignment_shift_px: The median shift that aligned the views on the ground. None if they were not aligned.
        support: The fraction of the frame in which the views agree on the ground.
        corner_distances_mm: The ground's distance at each corner of the frame where that is finite.
        cut_disparity: Rays that end nearer than this have a lower weight. None if all rays have equal weight.
    """

    alignment_shift_px: float | None
    support: float
    corner_distances_mm: tuple[float, ...]
    cut_disparity: float | None

    def to_facts(self) -> dict[str, Any]:
        """Return the measurements as JSON values, under their report keys."""
        entries: dict[str, Any] = {}
        if self.alignment_shift_px is not None:
            entries["aligned_on_ground_px"] = self.alignment_shift_px
        entries["ground_support"] = self.support
        if len(self.corner_distances_mm) == 4:
            entries["ground_corners_mm"] = list(self.corner_distances_mm)
        return entries | {"cut_disparity": self.cut_disparity}


def reconstruct_through_canopy(
    reference: ReferenceDisparity,
    scale: DepthScale | None,
    plane: float | None,
    cut: float | None,
    progress: ProgressCallback,
    *,
    is_occluder_matched: bool,
) -> LightFieldReconstruction | None:
    """Compute the integral image of the ground.

    Args:
        reference: The reference view's disparity, which is mostly that of the occluder.
        scale: Converts disparity to distance, if the geometry has one.
        plane: The disparity to focus on. By default, the farthest plane on which the views agree.
        cut: The disparity beyond which rays are occluded. By default, just in front of the ground.
        progress: Called with the stage's name and the completed fraction.
        is_occluder_matched: Whether neighboring views match on the occluder. If so, calibration has corrected the poses
            and occluded rays can be detected. If not, the views are aligned on the ground, and all rays count.

    Returns:
        The reconstruction, or None if `plane` is None and no ground is found.
    """
    progress("finding the ground", 0)
    view_set = reference.view_set
    with log_stage(_logger, "estimate ground plane") as values:
        low, high = _compute_ground_search_range(reference, scale)
        ground = estimate_ground_plane(view_set, low, high if cut is None else max(min(high, cut), low + 1e-3))
        values.update(disparity=ground and ground.disparity, support=ground and ground.support)
    if plane is not None:
        relief = reference.config.ground_relief_fraction * abs(plane)
        ground = ground or GroundPlane(plane, np.zeros(2), np.zeros(2), relief, 0, np.zeros(0))
        ground = replace(ground, disparity=plane, slope=np.zeros(2))
    if ground is None:
        return None

    alignment_shift_px = None
    if not is_occluder_matched:
        progress("aligning the views on the ground", 0.4)
        with log_stage(_logger, "align views on ground") as values:
            view_set, alignment_shift_px = _align_views_on_ground(view_set, ground)
            if plane is None:  # the aligned views give a better estimate of the slope
                search_range = ground.disparity + 2 * ground.relief * np.array([-1, 1])
                refined_ground = estimate_ground_plane(view_set, *search_range) or ground
                ground = replace(refined_ground, occluder_disparities=ground.occluder_disparities, relief=ground.relief)
                view_set, _ = _align_views_on_ground(view_set, ground)
            values.update(median_shift_px=alignment_shift_px, disparity=ground.disparity)

    progress("finding the blocked rays", 0.6)
    view_set = ground.rectify_views(view_set)
    cut = ground.disparity + ground.relief if cut is None else cut
    occluder_disparities = []
    if ground.occluder_disparities.size:
        occluder_disparities = np.quantile(ground.occluder_disparities, _OCCLUDER_QUANTILES).tolist()
    with log_stage(_logger, "compute integral image") as values:
        occlusion = np.zeros((len(view_set.active_indices), 1, 1), np.float32)
        if is_occluder_matched:
            max_disparity = max([cut, *occluder_disparities]) + ground.relief
            noise_level = reference.plane_sweep.noise_level
            occlusion = _estimate_ray_occlusion(view_set, ground.disparity, cut, max_disparity, noise_level)
        gathered = _compute_integral_image(view_set, ground.disparity, occlusion)
        values.update(cut_disparity=cut, is_occluder_matched=is_occluder_matched)

    reference_occlusion = occlusion[list(view_set.active_indices).index(view_set.reference_index)]
    haze_code = DiagnosticCode.OCCLUDER_HAZE_REMAINS if is_occluder_matched else DiagnosticCode.OCCLUDER_TOO_FINE
    metrics = GroundMetrics(
        alignment_shift_px=alignment_shift_px,
        support=ground.support,
        corner_distances_mm=_compute_corner_distances_mm(ground, view_set.shape, scale),
        cut_disparity=reference.disparity_sign * cut if is_occluder_matched else None,
    )
    return LightFieldReconstruction(
        image=gathered.image,
        visibility=gathered.visibility,
        opacity=resize_image(reference_occlusion, view_set.shape),
        disparity=ground.disparity,
        occluder_disparities=occluder_disparities if is_occluder_matched else [],
        plane_disparities=[*occluder_disparities, ground.disparity],
        summary_override=Diagnostic(DiagnosticCode.FOCUSED_THROUGH_DENSE_OCCLUDER),
        diagnostics=[Diagnostic(haze_code, "fair")],
        metrics=(metrics,),
    )


def _compute_ground_search_range(reference: ReferenceDisparity, scale: DepthScale | None) -> tuple[float, float]:
    """Return the disparities from where the sensor's fixed pattern no longer aligns to where few views overlap.

    Without a `scale`, return the reference view's range, extended toward the far side.
    """
    if scale is None:
        low, high = reference.plane_sweep.disparities[[0, -1]]
        return low - (high - low) / 2, high
    view_set = reference.view_set
    disparity_per_frame = max(view_set.shape) / np.ptp(view_set.baselines[view_set.active_indices], axis=0).max()
    min_frames, max_frames = reference.config.ground_search_range
    return scale.offset + min_frames * disparity_per_frame, scale.offset + max_frames * disparity_per_frame


def _align_views_on_ground(view_set: ViewSet, ground: GroundPlane) -> tuple[ViewSet, float]:
    """Apply `align_views_on_plane` to a slanted plane."""
    aligned_views, median_shift = align_views_on_plane(ground.rectify_views(view_set), ground.disparity)
    return ground.undo_rectification(aligned_views), median_shift


def _estimate_ray_occlusion(
    view_set: ViewSet, ground_disparity: float, cut: float, max_disparity: float, noise_level: float
) -> Array:
    """Return (V, h, w) float32 for the active views at a reduced size: 1 where a ray ends in front of `cut`."""
    config = view_set.config
    shape = limit_shape(view_set.shape, 2 * config.coarse_pixel_count)
    min_disparity = 2 * ground_disparity - cut

    def estimate_view_occlusion(view_index: int) -> Array:
        local_views = view_set.transform_to_reference(view_index)
        neighbor_indices = local_views.select_nearest_views(config.occlusion_view_count)
        max_baseline = np.abs(local_views.baselines[neighbor_indices]).max()
        parallax_span = (max_disparity - min_disparity) * max_baseline * shape[1] / view_set.shape[1]
        disparities = np.linspace(min_disparity, max_disparity, compute_label_count(parallax_span, config))
        sweep = replace(prepare_plane_sweep(local_views, neighbor_indices, disparities, shape), noise_level=noise_level)
        _, labels = match_reference_view(sweep, half_aperture_weight=config.half_aperture_weight)
        return apply_gaussian_blur((labels > sweep.convert_disparity_to_label(cut)).astype(np.float32), 1)

    return np.array([estimate_view_occlusion(view_index) for view_index in view_set.active_indices])


def _compute_integral_image(view_set: ViewSet, disparity: float, occlusion: Array) -> GatherResult:
    """Return the full-size mean of the active views on a plane, weighted by their (V, h, w) `occlusion`."""
    config = view_set.config
    homographies = view_set.projection.compute_homographies(disparity)
    height, width = view_set.shape
    view_count = len(occlusion)

    def warp_view(index: int) -> Array:
        """Return the weighted colors, then three channels: the weight, the visibility and the validity."""
        view_index = view_set.active_indices[index]
        visibility = 1 - resize_image(occlusion[index], view_set.shape)
        if view_set.valid_mask is None:
            validity = np.ones(view_set.shape, np.float32)
        else:
            validity = view_set.valid_mask[view_index].astype(np.float32)
        weight = validity * np.maximum(visibility * visibility, np.float32(config.occluded_ray_weight))
        view = (normalize_to_float(view_set.views[view_index]) * view_set.gains[view_index]).astype(np.float32)
        images = multiply_by_weight(view, weight), cv2.merge([weight, validity * visibility, validity])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return np.dstack(
            [cv2.warpPerspective(image, homographies[view_index], (width, height), flags=flags) for image in images]
        )

    # Batches keep the memory independent of the number of views.
    sums = np.zeros((height, width, view_set.views.shape[3] + 3), np.float32)
    for batch in np.array_split(range(view_count), -(-view_count // _VIEWS_PER_BATCH)):
        sums += sum(map_threads(warp_view, batch))
    weight_sum, unoccluded_count, coverage_count = np.moveaxis(sums[..., -3:], 2, 0)
    image = inpaint_push_pull(sums[..., :-3] / np.maximum(weight_sum, 1e-20)[..., None], coverage_count > 0)
    # Where few views overlap, occlusion cannot be detected, so no ray there is known to be unoccluded.
    is_verified = (coverage_count > min(config.occlusion_view_count, view_count) / 2) | ~occlusion.any()
    unoccluded_count = unoccluded_count * ((unoccluded_count >= 0.5) & is_verified)
    return GatherResult(image.astype(get_result_dtype(view_set.views.dtype)), unoccluded_count, coverage_count)


def _compute_corner_distances_mm(
    ground: GroundPlane, shape: tuple[int, int], scale: DepthScale | None
) -> tuple[float, ...]:
    corner_offsets = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * shape[::-1] - ground.centroid
    return tuple(convert_disparities_to_mm((ground.disparity + corner_offsets @ ground.slope).tolist(), scale))
