"""The disparity of the reference view, its confidence and its sign, and the diagnostics that follow from them.

The sign of disparity that means "nearer" is decided by a vote: where two points project to one pixel of a view, that
pixel shows the nearer point.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.jit import jit_kernel
from seethru._core.threads import map_row_bands, map_threads
from seethru._imgproc.filters import apply_gaussian_blur
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.cost_kernels import MAX_COST
from seethru._lightfield.disparity_range import configure_plane_sweep
from seethru._lightfield.plane_sweep import PlaneSweep, compute_missing_mask, resize_label_map
from seethru._lightfield.reconstruction import assess_error
from seethru._lightfield.rig_calibration import RigCalibration
from seethru._lightfield.sgm import aggregate_costs_sgm, refine_subpixel
from seethru._lightfield.view_set import ViewSet

_VOTING_VIEW_COUNT = 8
_OUTER_VIEW_COUNT = 4
_MAX_MODE_COUNT = 6


@dataclass(frozen=True, eq=False)
class ReferenceDisparity:
    """The surface that the reference view shows, at the size (H, W) of the plane sweep.

    Attributes:
        view_set: The calibrated views, with the sign of disparity chosen so that larger is nearer.
        plane_sweep: The matched views and their planes, with the same sign.
        disparity_sign: 1 if a larger disparity is nearer in the input geometry, otherwise -1.
        labels: (H, W) float32, each pixel's plane.
        min_label: (H, W) uint8, the farthest plausible plane. A gap in a fence that shows textureless sky matches the
            fence's plane best, and only its `min_label` distinguishes it from the wire.
        max_label: (H, W) uint8, the nearest plausible plane.
        confidence: (H, W) float32 in 0..1.
    """

    view_set: ViewSet
    plane_sweep: PlaneSweep
    disparity_sign: int
    labels: Array
    min_label: Array
    max_label: Array
    confidence: Array

    @property
    def config(self) -> LightFieldConfig:
        """The thresholds."""
        return self.view_set.config

    @property
    def confident_mask(self) -> Array:
        """(H, W) booleans, true where the label is supported by the pixel's own texture."""
        return self.confidence > self.config.min_confidence

    def upsample_to_view(self, values: Array) -> Array:
        """Resize an (H, W) map to the size of the input views, by nearest neighbor."""
        return resize_label_map(values, self.view_set.shape)


@dataclass(frozen=True)
class MatchStatistics:
    """How well the views match on the reference view's textured pixels.

    Attributes:
        confident_fraction: The fraction of those pixels that are confident.
        discontinuity_fraction: The fraction that are next to a depth discontinuity.
        parallax_span: The depth range of the confident ones, in pixels of parallax.
    """

    confident_fraction: float
    discontinuity_fraction: float
    parallax_span: float


def estimate_reference_disparity(calibration: RigCalibration, *, is_zero_at_infinity: bool) -> ReferenceDisparity:
    """Match the views over the disparity range that coarse matching found.

    Args:
        calibration: The calibrated views and their coarse disparity.
        is_zero_at_infinity: Whether the geometry puts zero disparity at infinity. Then the scene's sign is the near
            one, unless much of the scene has each sign.

    Returns:
        The labels and their uncertainty, with larger labels nearer.
    """
    view_set, config = calibration.view_set, calibration.view_set.config
    sweep = configure_plane_sweep(view_set, calibration.coarse_disparity)
    cost, integer_labels = match_reference_view(sweep, half_aperture_weight=config.half_aperture_weight)
    labels = refine_subpixel(cost, integer_labels)
    min_label, max_label, confidence = _estimate_label_uncertainty(
        cost, integer_labels, max(round(sweep.layer_gap), 2), config
    )
    confidence *= compute_missing_mask(view_set, view_set.reference_index, sweep.shape) == 0

    disparity_map = sweep.convert_labels_to_disparity(labels)
    parallax = sweep.max_baseline * disparity_map[confidence > config.min_confidence]
    minority_count = min(np.count_nonzero(parallax > 1), np.count_nonzero(parallax < -1))
    if is_zero_at_infinity and minority_count <= config.max_opposite_sign_fraction * parallax.size:
        near_is_larger = bool(np.median(disparity_map) >= 0)
    else:
        # With few occlusions, the default sign is kept.
        voter_mask = confidence > config.min_confidence / 2
        larger_votes, smaller_votes = _count_occlusion_votes(sweep, disparity_map, voter_mask)
        near_is_larger = smaller_votes < config.min_reversed_vote_ratio * larger_votes + config.min_track_count
    if not near_is_larger:
        last_label = sweep.label_count - 1
        view_set, sweep = view_set.flip_disparity_sign(), sweep.flip_disparity_sign()
        labels = last_label - labels
        min_label, max_label = last_label - max_label, last_label - min_label
    sign = 1 if near_is_larger else -1
    return ReferenceDisparity(view_set, sweep, sign, labels, cv2.medianBlur(min_label, 3), max_label, confidence)


def match_reference_view(
    sweep: PlaneSweep, *, half_aperture_weight: float, depth_buffers: Array | None = None
) -> tuple[Array, Array]:
    """Match the views against the reference view, and aggregate the costs by SGM.

    Args:
        sweep: The views and planes.
        half_aperture_weight: As in `PlaneSweep.compute_cost_volume`.
        depth_buffers: As in `PlaneSweep.compute_cost_volume`.

    Returns:
        The (H, W, labels) uint8 cost volume and the (H, W) uint8 labels.
    """
    tolerance = sweep.compute_tolerance(sweep.gradient_magnitude)
    cost = sweep.compute_cost_volume(tolerance, half_aperture_weight=half_aperture_weight, depth_buffers=depth_buffers)
    labels = aggregate_costs_sgm(
        cost,
        sweep.reference_image,
        step_penalty=sweep.config.sgm_step_penalty,
        jump_penalty=sweep.config.sgm_jump_penalty,
        edge_contrast=sweep.config.sgm_edge_contrast,
    )
    return cost, labels


def compute_match_statistics(reference: ReferenceDisparity) -> MatchStatistics:
    """Return the statistics of the textured pixels of `reference`."""
    sweep = reference.plane_sweep
    textured_mask = sweep.gradient_magnitude > 2 * sweep.noise_level
    textured_count = max(int(textured_mask.sum()), 1)
    confident_mask = textured_mask & reference.confident_mask
    label_range = cv2.morphologyEx(cv2.medianBlur(reference.labels, 5), cv2.MORPH_GRADIENT, np.ones((7, 7), np.uint8))
    discontinuity_count = np.count_nonzero(textured_mask & (label_range > sweep.layer_gap))
    parallax_span = 0.0
    if confident_mask.any():
        tail = reference.config.min_occluder_fraction
        label_span = np.ptp(np.quantile(reference.labels[confident_mask][::3], [tail, 1 - tail]))
        parallax_span = float(label_span / sweep.convert_parallax_to_labels(1))
    return MatchStatistics(
        confident_fraction=float(np.count_nonzero(confident_mask) / textured_count),
        discontinuity_fraction=float(discontinuity_count / textured_count),
        parallax_span=parallax_span,
    )


def find_disparity_modes(sweep: PlaneSweep, disparities: Array, pixel_count: int) -> list[float]:
    """Find the peaks of a histogram of disparities.

    Args:
        sweep: Its planes are the histogram's bins.
        disparities: (P,), the disparities of some pixels of an image.
        pixel_count: The size of that image, relative to which a peak must be large.

    Returns:
        The median disparity of each peak, nearest first.
    """
    labels = np.rint((disparities - sweep.disparities[0]) / sweep.disparity_step).astype(np.intp).clip(0)
    radius = max(round(sweep.layer_gap / 2), 1)
    counts = np.convolve(np.bincount(labels, minlength=1), np.ones(2 * radius + 1))[radius:-radius]
    modes: list[float] = []
    while counts.max() > 10 * sweep.config.min_occluder_fraction * pixel_count and len(modes) < _MAX_MODE_COUNT:
        label = int(counts.argmax())
        modes.append(float(np.median(disparities[abs(labels - label) <= radius])))
        counts[max(label - 2 * radius, 0) : label + 2 * radius + 1] = 0
    return sorted(modes, reverse=True)


def assess_capture(
    calibration: RigCalibration,
    reference: ReferenceDisparity,
    statistics: MatchStatistics,
    *,
    is_posed: bool,
    has_dense_occlusion: bool = False,
) -> list[Diagnostic]:
    """List the problems of a capture that affect every result from it.

    Args:
        calibration: The rig's calibration.
        reference: The reference view's disparity.
        statistics: Its statistics.
        is_posed: Whether the views have poses, rather than forming a grid.
        has_dense_occlusion: Whether dense occlusion explains poor matching, even with a correct geometry.

    Returns:
        The diagnostics; none for a good capture.
    """
    config, sweep = reference.config, reference.plane_sweep
    geometry = "the poses (world to camera, with x right and y down)" if is_posed else "the order of the views"
    if statistics.confident_fraction < config.min_confident_fraction:
        measurement = statistics.confident_fraction, config.min_confident_fraction
        if has_dense_occlusion:
            return [Diagnostic(DiagnosticCode.VIEWS_UNMATCHED_THROUGH_OCCLUDER, "fair", *measurement, subject=geometry)]
        return [Diagnostic(DiagnosticCode.VIEWS_UNMATCHED, "poor", *measurement, subject=geometry)]

    diagnostics = []
    if statistics.parallax_span < 1:
        median_disparity = np.median(sweep.convert_labels_to_disparity(reference.labels))
        if abs(median_disparity) * sweep.max_baseline < 1:
            diagnostics.append(Diagnostic(DiagnosticCode.NO_PARALLAX, "poor"))
        else:
            diagnostics.append(Diagnostic(DiagnosticCode.SCENE_PLANAR))
    if calibration.baseline_error > config.max_baseline_error:
        code = DiagnosticCode.VIEW_POSITIONS_INCONSISTENT
        diagnostics.append(
            Diagnostic(code, "poor", calibration.baseline_error, config.max_baseline_error, subject=geometry)
        )
    elif is_posed and calibration.drift > config.max_pose_drift:
        measurement = calibration.drift, config.max_pose_drift
        grade = assess_error(*measurement, config)
        diagnostics.append(Diagnostic(DiagnosticCode.POSE_ERROR_HIGH, grade, *measurement, subject=geometry))
    elif is_posed and calibration.drift:
        diagnostics.append(Diagnostic(DiagnosticCode.POSES_CORRECTED, value=calibration.drift))
    if calibration.axes_swapped:
        diagnostics.append(Diagnostic(DiagnosticCode.GRID_AXES_SWAPPED, "fair"))
    if is_posed and reference.disparity_sign < 0:
        diagnostics.append(Diagnostic(DiagnosticCode.POSE_DIRECTION_REVERSED, "fair"))
    return diagnostics


def assess_surface_opacity(reference: ReferenceDisparity) -> list[Diagnostic]:
    """Return a diagnostic if no outer view reproduces the detail of `reference`, as happens through glass."""
    config, sweep = reference.config, reference.plane_sweep
    disparity_map = sweep.convert_labels_to_disparity(reference.labels)

    def compute_detail(index: int) -> Array:
        view = sweep.warp_view_to_reference(index, disparity_map)
        return view - apply_gaussian_blur(view, 3)

    def compute_local_power(image: Array) -> Array:
        return cv2.blur(np.square(image), (config.window_size,) * 2)[::3, ::3]

    reference_detail = compute_detail(0)
    power = compute_local_power(reference_detail)
    outer_indices = range(1, min(_OUTER_VIEW_COUNT + 1, len(sweep.view_indices)))
    residuals = [compute_local_power(compute_detail(index) - reference_detail) for index in outer_indices]
    textured_mask = power >= np.quantile(power, 1 - config.textured_fraction)
    residual_ratios = (np.min(residuals, 0) / (power + 1e-3))[textured_mask]
    residual_ratio = float(np.quantile(residual_ratios, config.surface_residual_quantile))
    if residual_ratio < config.max_surface_residual:
        return []
    return [Diagnostic(DiagnosticCode.SURFACE_NOT_OPAQUE, "fair", residual_ratio, config.max_surface_residual)]


def _estimate_label_uncertainty(
    cost: Array, labels: Array, exclusion_radius: int, config: LightFieldConfig
) -> tuple[Array, Array, Array]:
    """Return each pixel's lowest and highest plausible label, and its margin over labels `exclusion_radius` away."""
    cost_fraction = round(256 * config.plausible_cost_fraction)
    last_label = cost.shape[2] - 1

    def scan_labels(first: int, last: int) -> Array:
        out = np.empty((4, *labels.shape), np.uint8)
        inputs = cost, labels, first, last, exclusion_radius, cost_fraction
        map_row_bands(lambda start, stop: _scan_label_costs(*inputs, start, stop, out), len(cost))
        return out

    selected_cost, min_label, max_label, second_best_cost = scan_labels(0, last_label)
    margin = cv2.blur(cv2.subtract(second_best_cost, selected_cost, dtype=cv2.CV_32F), (3, 3))
    confidence = (margin * np.float32(2 / MAX_COST)).clip(0, 1)

    # A wire also matches adjacent wires, on planes outside the scene's range. Such planes count as plausible only if
    # the plausible labels inside the range extend to its end.
    confident_labels = labels[::2, ::2][confidence[::2, ::2] > config.min_confidence]
    low, high = 0, last_label
    if confident_labels.size:
        scene_range = np.quantile(confident_labels, [config.outlier_fraction, 1 - config.outlier_fraction])
        low, high = scene_range.astype(int) + np.array([-exclusion_radius, exclusion_radius])
    if low > 0 or high < last_label:
        _, inner_min_label, inner_max_label, _ = scan_labels(low, high)
        min_label = np.where(inner_min_label > low, inner_min_label, min_label)
        max_label = np.where(inner_max_label < high, inner_max_label, max_label)
    return min_label, max_label, confidence


@jit_kernel
def _scan_label_costs(
    cost: Array,
    labels: Array,
    first: int,
    last: int,
    exclusion_radius: int,
    cost_fraction: int,
    start: int,
    stop: int,
    out: Array,
) -> None:
    """Write to (4, H, W) `out` the selected cost, the plausible range within `first`..`last`, and the second-best cost.

    `cost_fraction` is `plausible_cost_fraction` in 256ths.
    """
    _, width, label_count = cost.shape
    flat_cost, max_cost = cost.reshape(-1), np.int16(255)
    for y in range(start, stop):
        for x in range(width):
            offset = np.uint64((y * width + x) * label_count)
            selected = np.int16(labels[y, x])
            selected_cost = np.int16(cost[y, x, selected])
            below, above = np.int16(selected - exclusion_radius), np.int16(selected + exclusion_radius)
            cost_threshold = np.int16(selected_cost + (cost_fraction * (max_cost - selected_cost) >> 8))
            min_label, max_label, second_best_cost = selected, selected, max_cost
            for i in range(np.uint64(label_count)):
                value, label = np.int16(flat_cost[offset + i]), np.int16(i)
                is_plausible = (value <= cost_threshold) & (label >= np.int16(first)) & (label <= np.int16(last))
                min_label = min(min_label, label if is_plausible else selected)
                max_label = max(max_label, label if is_plausible else selected)
                second_best_cost = min(second_best_cost, value if (label <= below) | (label >= above) else max_cost)
            out[0, y, x], out[1, y, x] = selected_cost, min_label
            out[2, y, x], out[3, y, x] = max_label, second_best_cost


def _count_occlusion_votes(sweep: PlaneSweep, disparity_map: Array, voter_mask: Array) -> tuple[float, float]:
    """Return how often per view the larger disparity is the visible one of two points, and how often the smaller."""
    base, parallax = sweep.projection.base, sweep.projection.parallax
    left, top = base[0, :2, 2].round().astype(int)

    def count_votes(index: int) -> tuple[int, int]:
        geometry = top, left, base[index, :, 2].copy(), parallax[index]
        thresholds = 2 / np.linalg.norm(parallax[index, :2]), 3 * sweep.noise_level
        point_ids = np.zeros(sweep.missing_mask.shape[1:], np.int32)
        return _count_view_votes(sweep.phases, index, *geometry, disparity_map, voter_mask, *thresholds, point_ids)

    votes = map_threads(count_votes, range(1, min(_VOTING_VIEW_COUNT + 1, len(base))))
    larger_votes, smaller_votes = np.mean(votes, 0)
    return float(larger_votes), float(smaller_votes)


@jit_kernel
def _count_view_votes(
    phases: Array,
    view_index: int,
    top: int,
    left: int,
    offset: Array,
    parallax: Array,
    disparity_map: Array,
    voter_mask: Array,
    min_disparity_difference: float,
    min_error_margin: float,
    point_ids: Array,
) -> tuple[int, int]:
    """Count one view's votes. `point_ids` records the 1-based index of the last point that projected to each pixel."""
    _, channel_count, _, _, view_height, view_width = phases.shape
    height, width = disparity_map.shape
    larger_votes = smaller_votes = 0
    for y in range(height):
        for x in range(width):
            disparity = disparity_map[y, x]
            scale = 1 / (offset[2] + disparity * parallax[2])
            u = (x + offset[0] + disparity * parallax[0]) * scale + 0.5
            v = (y + offset[1] + disparity * parallax[1]) * scale + 0.5
            if not (voter_mask[y, x] and 0 <= u < view_width and 0 <= v < view_height):
                continue
            other_index = point_ids[int(v), int(u)] - 1
            point_ids[int(v), int(u)] = y * width + x + 1
            other_y, other_x = other_index // width, other_index % width
            if other_index < 0 or abs(disparity - disparity_map[other_y, other_x]) < min_disparity_difference:
                continue
            error = other_error = 0.0
            for k in range(channel_count):
                observed = float(phases[view_index, k, 0, 0, int(v), int(u)])
                error += abs(observed - phases[0, k, 0, 0, y + top, x + left]) / channel_count
                other_error += abs(observed - phases[0, k, 0, 0, other_y + top, other_x + left]) / channel_count
            if max(error, other_error) > 2 * min(error, other_error) + min_error_margin:
                if (error < other_error) == (disparity > disparity_map[other_y, other_x]):
                    larger_votes += 1
                else:
                    smaller_votes += 1
    return larger_votes, smaller_votes
