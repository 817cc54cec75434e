"""The scene of a camera grid or of posed views: the reference view, with its occluded pixels taken from the others."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from seethru._core.arrays import Array, normalize_to_float
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.errors import InputError
from seethru._core.geometry import Poses
from seethru._core.images import apply_exclusion_masks
from seethru._core.light_field import LightField
from seethru._core.progress import ProgressCallback, discard_progress, scale_progress
from seethru._core.stage_logging import log_stage
from seethru._imgproc.filters import average_channels
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._lightfield.canopy import reconstruct_through_canopy
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.deocclusion import (
    apply_hampel_filter,
    estimate_hidden_disparity,
    estimate_occluder_matte,
    estimate_opacity,
    gather_hidden_colors,
)
from seethru._lightfield.gather import GatherResult
from seethru._lightfield.occluder_detection import (
    BackgroundEstimate,
    DepthCut,
    OccluderSegmentation,
    estimate_background,
    segment_occluder_by_depth,
    segment_occluder_by_mask,
    select_cut_before_plane,
    select_depth_cut,
)
from seethru._lightfield.ray_geometry import compute_depth_scale, compute_pinhole_views, make_reference_projection
from seethru._lightfield.reconstruction import LightFieldReconstruction, assess_error
from seethru._lightfield.reference_disparity import (
    MatchStatistics,
    ReferenceDisparity,
    assess_capture,
    assess_surface_opacity,
    compute_match_statistics,
    estimate_reference_disparity,
    find_disparity_modes,
)
from seethru._lightfield.retention import ObjectRole, classify_object, measure_removed_object
from seethru._lightfield.rig_calibration import RigCalibration, calibrate_rig
from seethru._lightfield.view_set import ViewSet, create_view_set

_logger = logging.getLogger(__name__)

_MIN_VIEW_SIZE = 16  # pixels
_MIN_VALID_FRACTION = 0.01  # of the reference view
_FOREGROUND_RETAINED_DIAGNOSTIC = Diagnostic(
    DiagnosticCode.FOREGROUND_OBJECT_RETAINED, "fair", suggested_option=("cut_disparity", ...)
)
_AMBIGUOUS_CUT_DIAGNOSTIC = Diagnostic(
    DiagnosticCode.DEPTH_CUT_AMBIGUOUS, "fair", suggested_option=("cut_disparity", ...)
)


@dataclass(frozen=True)
class RigMetrics:
    """What calibration and matching measured about the rig.

    Attributes:
        near_is_larger: Whether nearer points have larger disparities in the input geometry.
        rows_reversed: Whether a grid's rows run opposite to its columns. None for posed views.
        axes_swapped: Whether a grid's first index moves the scene horizontally. None for posed views.
        drift_px: The largest correction of a view, in pixels.
        excluded_view_count: The number of views that were too dark or inconsistent with their positions.
        searched_disparities: The two ends of the plane sweep, with the sign of the input geometry.
    """

    near_is_larger: bool
    rows_reversed: bool | None
    axes_swapped: bool | None
    drift_px: float
    excluded_view_count: int
    searched_disparities: tuple[float, ...]

    def to_facts(self) -> dict[str, Any]:
        """Return the measurements as JSON values, under their report keys."""
        grid_entries = {"rows_reversed": self.rows_reversed, "axes_swapped": self.axes_swapped}
        return {
            "near_is_larger": self.near_is_larger,
            **({} if self.rows_reversed is None else grid_entries),
            "drift_corrected_px": round(self.drift_px, 2),
            "views_left_out": self.excluded_view_count,
            "searched_disparities": sorted(self.searched_disparities),
        }


@dataclass(frozen=True)
class DepthCutMetrics:
    """The disparity in front of which things were removed, with the sign of the input geometry; None if no cut."""

    cut_disparity: float | None

    def to_facts(self) -> dict[str, Any]:
        """Return the measurements as JSON values, under their report keys."""
        return {"cut_disparity": self.cut_disparity}


class MultiViewScene:
    """A light field whose views each show the entire frame. Each stage runs once, when it is first needed.

    Disparities are in pixels per view step, larger for nearer; see `normalize_disparity`.

    Args:
        field: A grid of views, or posed views.
        masks: Booleans, true on the occluder: (N, H, W) for every view, or (H, W) for the reference view.
        config: The thresholds.
    """

    def __init__(
        self,
        field: LightField,
        masks: Array | None = None,
        config: LightFieldConfig = LightFieldConfig(),
    ) -> None:
        self.field = field
        self.config = config
        self.scale = compute_depth_scale(field)
        self._masks = masks
        self._is_posed = isinstance(field.geometry, Poses)
        views, valid_mask = compute_pinhole_views(field)
        if masks is not None and masks.ndim == 3:
            valid_mask = apply_exclusion_masks(valid_mask, masks)
        projection = make_reference_projection(field)
        self._input_views = create_view_set(views, valid_mask, projection, field.reference, config)
        _validate_reference_view(self._input_views)

    @cached_property
    def calibration(self) -> RigCalibration:
        """The measured geometry and gains of the views."""
        with log_stage(_logger, "calibrate rig") as values:
            calibration = calibrate_rig(self._input_views, is_grid=not self._is_posed)
            values.update(
                drift_px=calibration.drift,
                baseline_error=calibration.baseline_error,
                excluded_view_count=calibration.excluded_view_count,
                rows_reversed=calibration.rows_reversed,
                axes_swapped=calibration.axes_swapped,
            )
        return calibration

    @cached_property
    def reference_disparity(self) -> ReferenceDisparity:
        """The surface that the reference view shows."""
        calibration = self.calibration
        with log_stage(_logger, "match reference view") as values:
            is_zero_at_infinity = self.scale is not None and self.scale.offset == 0
            reference = estimate_reference_disparity(calibration, is_zero_at_infinity=is_zero_at_infinity)
            sweep = reference.plane_sweep
            values.update(
                view_count=len(sweep.view_indices),
                plane_count=sweep.label_count,
                shape=sweep.shape,
                noise_level=sweep.noise_level,
                disparity_sign=reference.disparity_sign,
            )
        return reference

    @cached_property
    def background(self) -> BackgroundEstimate:
        """The surface behind the reference view's detached objects."""
        reference = self.reference_disparity
        with log_stage(_logger, "estimate background"):
            return estimate_background(reference)

    @cached_property
    def match_statistics(self) -> MatchStatistics:
        """How well the views match on the reference view's surface."""
        reference = self.reference_disparity
        with log_stage(_logger, "compute match statistics") as values:
            statistics = compute_match_statistics(reference)
            values.update(vars(statistics))
        return statistics

    @cached_property
    def plane_disparities(self) -> list[float]:
        """The disparities at which large parts of the reference view lie, nearest first."""
        reference, sweep = self.reference_disparity, self.reference_disparity.plane_sweep
        confident_labels = reference.labels[::2, ::2][reference.confident_mask[::2, ::2]]
        disparities = sweep.convert_labels_to_disparity(confident_labels)
        return find_disparity_modes(sweep, disparities, reference.labels.size // 4)

    def normalize_disparity(self, disparity: float) -> float:
        """Convert a `disparity` of the input geometry, as `refocus` takes it, to one that is larger for nearer."""
        return self.reference_disparity.disparity_sign * disparity

    def collect_diagnostics(self, *, has_dense_occlusion: bool = False) -> list[Diagnostic]:
        """List the problems of the capture that affect every result. See `assess_capture`."""
        return assess_capture(
            self.calibration,
            self.reference_disparity,
            self.match_statistics,
            is_posed=self._is_posed,
            has_dense_occlusion=has_dense_occlusion,
        )

    def collect_metrics(self) -> RigMetrics:
        """Return what was measured about the rig."""
        sign = self.reference_disparity.disparity_sign
        sweep_limits = self.reference_disparity.plane_sweep.disparities[[0, -1]]
        return RigMetrics(
            near_is_larger=sign > 0,
            rows_reversed=None if self._is_posed else self.calibration.rows_reversed,
            axes_swapped=None if self._is_posed else self.calibration.axes_swapped,
            drift_px=self.calibration.drift,
            excluded_view_count=self.calibration.excluded_view_count,
            searched_disparities=tuple(float(sign * disparity) for disparity in sweep_limits),
        )

    def reconstruct_scene(
        self, plane: float | None = None, cut: float | None = None, progress: ProgressCallback = discard_progress
    ) -> LightFieldReconstruction:
        """Remove the occluder from the reference view.

        Args:
            plane: The disparity of the hidden object. Detached objects in front of it are removed, and the hidden
                pixels are gathered on this plane. By default, each hidden pixel's disparity is estimated.
            cut: Everything nearer than this disparity is removed. By default, detached objects are.
            progress: Called with the stage's name and the completed fraction.

        Returns:
            The scene in the reference view's frame.
        """
        return self._run_reconstruction(plane, cut, progress, is_planar=plane is not None)

    def reconstruct_plane(self, plane: float, cut: float | None = None) -> LightFieldReconstruction:
        """Like `reconstruct_scene` for one of `plane_disparities`, but with every pixel in focus at its own depth."""
        return replace(self._run_reconstruction(plane, cut, discard_progress, is_planar=False), disparity=plane)

    def reconstruct_reference_view(self, plane: float) -> LightFieldReconstruction:
        """Return the reference view with nothing removed, for an object at the disparity `plane`."""
        return replace(self._reconstruct_hidden_pixels(None, None, discard_progress), disparity=plane)

    def _run_reconstruction(
        self, plane: float | None, cut: float | None, progress: ProgressCallback, *, is_planar: bool
    ) -> LightFieldReconstruction:
        progress("measuring the rig", 0)
        reliable_fraction = self.calibration.coarse_disparity.reliable_mask.mean()
        progress("matching the views", 0.15)
        reference = self.reference_disparity
        progress("finding the occluder", 0.35)
        if self._has_dense_occlusion() and (self._masks is None or self._masks.ndim == 3):
            is_matched = bool(reliable_fraction > self.config.min_confident_fraction)
            ground = reconstruct_through_canopy(
                reference, self.scale, plane, cut, scale_progress(progress, 0.4, 1), is_occluder_matched=is_matched
            )
            if ground is not None:
                return replace(
                    ground,
                    diagnostics=self.collect_diagnostics(has_dense_occlusion=True) + ground.diagnostics,
                    metrics=(self.collect_metrics(), *ground.metrics),
                )

        with log_stage(_logger, "segment occluder") as values:
            depth_cut = self._resolve_depth_cut(plane, cut)
            segmentation = self._segment_occluder(depth_cut, is_explicit=cut is not None)
            values.update(cut=depth_cut, has_occluder=segmentation is not None)
        reconstruction = self._reconstruct_hidden_pixels(
            segmentation, plane if is_planar else None, scale_progress(progress, 0.5, 1)
        )

        is_automatic = self._masks is None and plane is None and cut is None
        has_many_views = len(reference.view_set.active_indices) > self.config.max_sparse_view_count
        cut_diagnostics = []
        if segmentation is None:
            if depth_cut is not None and depth_cut.retains_foreground:
                cut_diagnostics = [_FOREGROUND_RETAINED_DIAGNOSTIC]
            elif is_automatic:
                cut_diagnostics = self._assess_undetected_occlusion()
        elif depth_cut is not None:
            if is_automatic and has_many_views and self._is_foreground_object(reconstruction, depth_cut):
                reconstruction = self._reconstruct_hidden_pixels(None, None, discard_progress)
                cut_diagnostics = [_FOREGROUND_RETAINED_DIAGNOSTIC]
            else:
                if depth_cut.is_ambiguous:
                    cut_diagnostics = [_AMBIGUOUS_CUT_DIAGNOSTIC]
                if cut is None:
                    cut = float(reference.plane_sweep.convert_labels_to_disparity(np.array(depth_cut.label)))
        cut_metrics = DepthCutMetrics(None if cut is None else reference.disparity_sign * cut)
        return replace(
            reconstruction,
            occluder_disparities=[
                disparity for disparity in self.plane_disparities if cut is not None and disparity > cut
            ],
            plane_disparities=self.plane_disparities,
            diagnostics=[*self.collect_diagnostics(), *reconstruction.diagnostics, *cut_diagnostics],
            metrics=(self.collect_metrics(), cut_metrics),
        )

    def _has_dense_occlusion(self) -> bool:
        """In dense occlusion almost every pixel is next to a depth discontinuity, and few are seen by many views."""
        config, statistics = self.config, self.match_statistics
        is_matched = statistics.confident_fraction > config.min_confident_fraction
        threshold = config.dense_discontinuity_fraction if is_matched else config.unmatched_discontinuity_fraction
        is_poorly_matched = statistics.confident_fraction < config.dense_max_confident_fraction
        if statistics.discontinuity_fraction > threshold and is_poorly_matched:
            return True
        if statistics.discontinuity_fraction <= config.dense_discontinuity_fraction:
            return False
        # Foliage that matches well differs from a fine mesh in that no clear cut separates it from a scene.
        cut = select_depth_cut(self.reference_disparity, self.background)
        return cut is None or cut.is_ambiguous or cut.retains_foreground

    def _is_foreground_object(self, reconstruction: LightFieldReconstruction, cut: DepthCut) -> bool:
        """Return whether the object that `reconstruction` removed must be kept after all."""
        evidence = measure_removed_object(reconstruction.image, reconstruction.opacity > 0.5, reconstruction.visibility)
        evidence = replace(evidence, is_among_solid_objects=cut.is_ambiguous)
        return classify_object(evidence, self.config) is not ObjectRole.OCCLUDER

    def _assess_undetected_occlusion(self) -> list[Diagnostic]:
        """List the reasons why there may be an obstruction although none was found."""
        config, statistics = self.config, self.match_statistics
        view_count = len(self.reference_disparity.view_set.active_indices)
        if view_count <= config.max_sparse_view_count:
            return [Diagnostic(DiagnosticCode.TOO_FEW_VIEWS, "fair", view_count, config.max_sparse_view_count)]
        if statistics.discontinuity_fraction > config.unmatched_discontinuity_fraction:
            measurement = statistics.discontinuity_fraction, config.unmatched_discontinuity_fraction
            return [Diagnostic(DiagnosticCode.OCCLUSION_TOO_DENSE, "fair", *measurement)]
        if statistics.confident_fraction < config.min_confident_fraction:
            return []
        return assess_surface_opacity(self.reference_disparity)

    def _resolve_depth_cut(self, plane: float | None, cut: float | None) -> DepthCut | None:
        """Return the explicit cut, a cut in front of `plane`, or the automatic one. None if there are masks."""
        reference, sweep = self.reference_disparity, self.reference_disparity.plane_sweep
        if self._masks is not None:
            return None
        if cut is not None:
            return DepthCut(float(np.clip(sweep.convert_disparity_to_label(cut), -1, sweep.label_count)))
        if plane is not None:
            return select_cut_before_plane(reference, self.background, sweep.convert_disparity_to_label(plane))
        return select_depth_cut(reference, self.background)

    def _segment_occluder(self, cut: DepthCut | None, *, is_explicit: bool) -> OccluderSegmentation | None:
        """Segment by the cut or by the reference view's mask. Only an explicit cut also removes grounded objects."""
        reference = self.reference_disparity
        is_matched = self.match_statistics.confident_fraction >= self.config.min_confident_fraction
        if cut is not None and (is_explicit or is_matched):
            segmentation = segment_occluder_by_depth(
                reference, self.background, cut.label, keep_grounded=not is_explicit
            )
        elif self._masks is not None and self._masks.ndim == 2 and self._masks.any():
            segmentation = segment_occluder_by_mask(reference, self._masks)
        else:
            return None
        return segmentation if segmentation.certain_mask.any() else None

    def _reconstruct_hidden_pixels(
        self, segmentation: OccluderSegmentation | None, plane: float | None, progress: ProgressCallback
    ) -> LightFieldReconstruction:
        """Return the reference view with its occluded and missing pixels gathered from the other views."""
        reference = self.reference_disparity
        view_set, sweep = reference.view_set, reference.plane_sweep
        image = normalize_to_float(view_set.views[view_set.reference_index])
        hidden_mask = np.zeros(view_set.shape, bool)
        if view_set.valid_mask is not None:
            hidden_mask = ~view_set.valid_mask[view_set.reference_index]
        opacity = np.zeros(view_set.shape, np.float32)
        if self._masks is not None and self._masks.ndim == 3:
            opacity[self._masks[view_set.reference_index]] = 1
        if segmentation is None and not hidden_mask.any():
            disparity_map = reference.upsample_to_view(sweep.convert_labels_to_disparity(reference.labels))
            return LightFieldReconstruction(
                image=image,
                visibility=np.ones_like(opacity),
                opacity=opacity,
                disparity=float(np.median(disparity_map[::4, ::4])) if plane is None else plane,
                disparity_map=disparity_map,
            )

        progress("tracing the occluder", 0)
        matte = occluder = color_weights = None
        if segmentation is not None:
            with log_stage(_logger, "estimate occluder matte"):
                matte = estimate_occluder_matte(reference, self.background, segmentation, image)
            occluder, color_weights = matte.surface, matte.color_weights
            hidden_mask = hidden_mask | matte.replaced_mask

        progress("rebuilding the scene", 0.5)
        with log_stage(_logger, "reconstruct hidden pixels") as values:
            if plane is not None:
                disparity_map = np.full(view_set.shape, plane, np.float32)
            elif matte is None or segmentation is None:
                max_label = np.full(reference.labels.shape, sweep.label_count, np.float32)
                guide = inpaint_push_pull(image, ~hidden_mask)
                disparity_map = estimate_hidden_disparity(reference, None, max_label, guide)
            else:
                max_label = segmentation.max_scene_label
                disparity_map = estimate_hidden_disparity(reference, occluder, max_label, matte.initial_scene)
            gathered = gather_hidden_colors(view_set, occluder, disparity_map, hidden_mask, color_weights=color_weights)
            scene, visibility = self._compose_scene(image, gathered, hidden_mask)
            values["disparity"] = disparity = float(np.median(disparity_map[hidden_mask][::7]))

        diagnostics = []
        if matte is not None and gathered.ray_deviation is not None:
            opacity = estimate_opacity(matte, image, scene)
            # The rays that replace an occluder should agree with each other much better than with the occluder.
            removed_contrast = average_channels(np.abs(scene - image))[hidden_mask].mean()
            scatter = float(gathered.ray_deviation[hidden_mask].mean() / (removed_contrast + 1e-12))
            if scatter > self.config.max_ray_scatter:
                measurement = scatter, self.config.max_ray_scatter
                grade = assess_error(*measurement, self.config)
                diagnostics.append(Diagnostic(DiagnosticCode.HIDDEN_SCENE_INCONSISTENT, grade, *measurement))
        return LightFieldReconstruction(
            image=scene,
            visibility=visibility,
            opacity=opacity,
            disparity=disparity,
            disparity_map=disparity_map,
            occluder_surface=occluder,
            diagnostics=diagnostics,
        )

    def _compose_scene(self, image: Array, gathered: GatherResult, hidden_mask: Array) -> tuple[Array, Array]:
        """Return `image` with its hidden pixels gathered or inpainted, and each pixel's visibility."""
        # Every pixel that is not hidden was seen at least by the reference view.
        min_visibility = 1 / np.maximum(gathered.coverage_count, 1)
        visibility = np.where(hidden_mask, gathered.visibility, np.maximum(gathered.visibility, min_visibility))
        # Bicubic sampling overshoots. Floats may have any scale, so they are clipped to 0..1 only if the view is in it.
        colors = gathered.image.clip(0 if image.min() >= 0 else -np.inf, 1 if image.max() <= 1 else np.inf)
        scene = inpaint_push_pull(np.where(hidden_mask[..., None], colors, image), visibility > 0)
        # Few rays give no majority against an outlier, so the neighboring pixels reject it instead.
        sparse_mask = hidden_mask & (gathered.unoccluded_count < self.config.min_ray_count)
        sparse_mask &= gathered.unoccluded_count < gathered.coverage_count / 4
        if sparse_mask.any():
            scene = np.where(sparse_mask[..., None], apply_hampel_filter(scene, self.config), scene)
        return scene, visibility


def _validate_reference_view(view_set: ViewSet) -> None:
    height, width = view_set.shape
    if min(height, width) < _MIN_VIEW_SIZE:
        raise InputError(
            f"views of {height} x {width} pixels are too small to match; they need at least {_MIN_VIEW_SIZE} on each "
            "side. Are the axes (rows, columns, H, W)?"
        )
    view = view_set.views[view_set.reference_index]
    valid_pixels = view if view_set.valid_mask is None else view[view_set.valid_mask[view_set.reference_index]]
    if valid_pixels.size < _MIN_VALID_FRACTION * view.size:
        raise InputError("the middle view is missing or wholly masked, but the other views must be matched against it")
    if (valid_pixels == valid_pixels.reshape(-1, view.shape[2])[0]).all():
        raise InputError("the middle view is blank, so the other views cannot be matched against it")
