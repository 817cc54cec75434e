"""The scene of a lens array: objects at several depths, some of which may be occluders."""

import copy
import logging
import math
from collections.abc import Container
from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.errors import InputError
from seethru._core.geometry import LensArray
from seethru._core.images import apply_exclusion_masks
from seethru._core.light_field import LightField
from seethru._core.progress import ProgressCallback, discard_progress
from seethru._core.stage_logging import log_stage
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._imgproc.warping import make_resize_matrix
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.gather import GatherResult, gather_rays
from seethru._lightfield.lens_array_objects import SceneObject, classify_layers
from seethru._lightfield.lens_array_planes import (
    BinnedViews,
    DepthLayer,
    compute_search_bin_size,
    create_binned_views,
    detect_orientation_error,
    find_depth_layers,
    refine_depth_layers,
)
from seethru._lightfield.lens_array_surface import LensArrayRays, estimate_surface_disparity, gather_surface
from seethru._lightfield.lens_array_visibility import (
    OccluderPlane,
    PlanarObject,
    RayVisibility,
    estimate_ray_visibility,
)
from seethru._lightfield.projection import Projection, make_shift_projection
from seethru._lightfield.ray_geometry import DepthScale, compute_depth_scale, make_output_projection
from seethru._lightfield.reconstruction import LightFieldReconstruction, assess_error
from seethru._lightfield.retention import ObjectRole
from seethru._lightfield.view_set import create_view_set

_logger = logging.getLogger(__name__)

_MIN_VIEW_SIZE = 4  # pixels
_MAX_RAY_COUNT = 4_000_000  # above this, visibility is estimated on binned views
_MAX_PLANE_PIXELS = 250_000_000


class LensArrayScene:
    """A light field from a lens array. Disparities are in pixels per lens, larger for nearer.

    Args:
        field: The capture. Its geometry must be a `LensArray`.
        masks: (N, h, w) booleans, true on the occluder. With masks, no other occluder is searched for.
        extent_mm: The width of a plane image. By default, the width of the array.
        config: The thresholds.
    """

    def __init__(
        self,
        field: LightField,
        masks: Array | None = None,
        extent_mm: float | None = None,
        config: LightFieldConfig = LightFieldConfig(),
    ) -> None:
        assert isinstance(field.geometry, LensArray)
        if min(field.view_shape) < _MIN_VIEW_SIZE:
            height, width = field.view_shape
            raise InputError(
                f"views of {height} x {width} pixels are too small; they need at least {_MIN_VIEW_SIZE} on each side"
            )
        self.field = field
        self.array = field.geometry
        self.masks = masks
        self.config = config
        self.extent_mm = extent_mm or self.array.size_mm[0]
        self.scale = compute_depth_scale(field) or DepthScale(1)
        # Relative to the first lens, an integer disparity shifts every view by integer pixels, which avoids blur.
        projection = make_shift_projection(self.array.centres[0] - self.array.centres, field.view_shape)
        valid_mask = apply_exclusion_masks(field.valid_stack, masks)
        self._view_set = create_view_set(field.stack, valid_mask, projection, field.reference, config)
        self._bin_size = math.ceil(math.sqrt(math.prod(field.stack.shape[:3]) / _MAX_RAY_COUNT))

    @cached_property
    def _binned_views(self) -> BinnedViews:
        return create_binned_views(self._view_set, self._bin_size)

    @cached_property
    def _coarse_views(self) -> BinnedViews:
        """The views on which layers are found and classified."""
        bin_size = compute_search_bin_size(self._view_set)
        return create_binned_views(self._view_set, bin_size) if bin_size > self._bin_size else self._binned_views

    @cached_property
    def _layers(self) -> list[DepthLayer]:
        with log_stage(_logger, "find depth layers") as values:
            layers = find_depth_layers(self._coarse_views)
            if self._coarse_views is not self._binned_views:
                layers = refine_depth_layers(self._binned_views, layers)
            values["layers"] = layers
        if cause := detect_orientation_error(self._coarse_views, layers):
            raise InputError(f"nothing comes into focus, because {cause}")
        return layers

    @property
    def plane_disparities(self) -> list[float]:
        """The disparity of each object's strongest layer, nearest first."""
        disparities: list[float] = []
        for layer in sorted(self._layers, key=lambda layer: -layer.strength):
            if not any(self._is_same_object(layer.disparity, disparity) for disparity in disparities):
                disparities.append(layer.disparity)
        return sorted(disparities, reverse=True)

    def normalize_disparity(self, disparity: float) -> float:
        """Return `disparity`, which is already larger for nearer. Raise `InputError` if it has no finite distance."""
        return self.scale.to_disparity(self.scale.to_depth_mm(disparity))

    def reconstruct_scene(
        self, plane: float | None = None, cut: float | None = None, progress: ProgressCallback = discard_progress
    ) -> LightFieldReconstruction:
        """Reconstruct the scene from the rays that reach it.

        Args:
            plane: The disparity of the only plane to show. By default, each pixel is in focus at its own depth.
            cut: Layers nearer than this disparity are occluders. By default, all those in front of `plane`, or
                else those that hide something.
            progress: Called with the stage's name and the completed fraction.

        Returns:
            The orthographic image, `extent_mm` wide, at the resolution of the main object's plane.
        """
        progress("finding the planes", 0)
        if plane is not None:
            if plane > max(self.field.view_shape):
                raise InputError(
                    "that distance is below the near limit, where no two lenses see the same point; give a larger one",
                    z_mm=...,
                )
            reconstruction = self._build_reconstruction(self._estimate_visibility(plane, cut), plane)
            if not any(self._is_same_object(layer.disparity, plane) for layer in self._layers):
                reconstruction.diagnostics.append(Diagnostic(DiagnosticCode.PLANE_NOT_IN_FOCUS, "fair"))
            return reconstruction
        max_disparity = math.inf if cut is None else cut
        visibility = self._find_farthest_layer([layer for layer in self._layers if layer.disparity < max_disparity])
        if visibility is None:
            searched_range = "at any distance" if cut is None else "behind the cut"
            raise InputError(
                f"nothing comes into focus {searched_range}: check the geometry and whether the views are upright, or "
                "give the object's distance",
                z_mm=...,
            )
        progress("gathering the clear rays", 0.7)
        return self._reconstruct_objects(visibility, cut)

    def reconstruct_plane(self, plane: float, cut: float | None = None) -> LightFieldReconstruction | None:
        """Reconstruct one of `plane_disparities` at its refined depth. Return None if almost no rays reach it."""
        visibility = self._estimate_visibility(plane, None)
        return self._refine_and_reconstruct(visibility, cut) if self._has_enough_visible_rays(visibility) else None

    def copy_with_extent(self, extent_mm: float) -> LensArrayScene:
        """Return a scene that shares this one's layers, and whose plane images are `extent_mm` wide."""
        _ = self._layers, self._binned_views  # computed before the copy, so that both scenes cache them
        scene = copy.copy(self)
        scene.extent_mm = extent_mm
        return scene

    def compute_visible_ray_mask(self, plane: float, cut: float) -> Array:
        """Return (N, h, w) booleans, true for rays that reach the disparity `plane` past layers nearer than `cut`."""
        return self._upsample_to_view(self._estimate_visibility(plane, cut).visible_mask)

    def compute_plane_projection(self, disparity: float) -> Projection:
        """Return the projection from the plane image at `disparity` into the views."""
        projection = make_output_projection(self.field, disparity, self.extent_mm)
        if math.prod(projection.shape) > _MAX_PLANE_PIXELS:
            height, width = projection.shape
            raise InputError(
                f"a plane image of {width} x {height} pixels is past the limit of {_MAX_PLANE_PIXELS // 10**6} "
                "megapixels; give a larger distance or a smaller width",
                z_mm=...,
                extent_mm=...,
            )
        return projection

    def predict_views(self, disparity: float) -> Array:
        """Return the (N, h, w, C) float views that would result if all rays ended on the plane at `disparity`."""
        views = create_binned_views(self._view_set)
        return views.values - PlanarObject(views, disparity, views.valid_weight).residual

    def _is_same_object(self, disparity: float, other_disparity: float) -> bool:
        return self.config.object_depth_ratio < disparity / other_disparity < 1 / self.config.object_depth_ratio

    def _upsample_to_view(self, binned: Array) -> Array:
        if self._bin_size > 1:
            for axis in (1, 2):
                binned = binned.take(np.arange(self.field.stack.shape[axis]) // self._bin_size, axis, mode="clip")
        return binned

    def _has_enough_visible_rays(self, visibility: RayVisibility) -> bool:
        """A layer that almost no rays reach is a false peak behind the real object."""
        min_fraction = self.config.min_visible_ray_fraction * visibility.target.views.valid_weight.mean()
        return bool(visibility.visible_mask.mean() > min_fraction)

    def _find_farthest_layer(self, layers: list[DepthLayer]) -> RayVisibility | None:
        """Return the visibility of the farthest real object among `layers`, which are ordered nearest first."""
        # More than two layers may be a fence and its false peaks, so then all but the strongest are verified.
        unverified_strength = max(layer.strength for layer in self._layers) if len(self._layers) > 2 else 0
        if len(self._layers) > 1:
            unverified_strength = max(unverified_strength, self.config.weak_layer_strength)
        while layers:
            max_disparity = layers[-1].disparity / self.config.object_depth_ratio
            object_layers = [layer for layer in layers if layer.disparity < max_disparity]
            strongest = max(object_layers, key=lambda layer: layer.strength)
            visibility = self._estimate_visibility(strongest.disparity, None, self._coarse_views)
            if self._has_enough_visible_rays(visibility) and (
                strongest.strength >= unverified_strength or visibility.target.is_in_focus()
            ):
                return visibility
            layers.remove(strongest)
        return None

    def _estimate_visibility(
        self, disparity: float, cut: float | None, views: BinnedViews | None = None, kept: Container[float] = ()
    ) -> RayVisibility:
        """Find the rays that the layers nearer than `cut` block, except the layers whose disparity is in `kept`."""
        cut = disparity / self.config.object_depth_ratio if cut is None else cut
        candidates = [] if self.masks is not None else [layer for layer in self._layers if layer.disparity > cut]
        candidates = [layer for layer in candidates if layer.disparity not in kept]
        # A weak layer may be spurious, so it gets only the rays that the other layers do not explain.
        min_strength = self.config.min_remaining_peak_ratio * max((layer.strength for layer in candidates), default=0)
        candidates.sort(key=lambda layer: layer.strength < min_strength)
        with log_stage(_logger, "estimate ray visibility") as values:
            visibility = estimate_ray_visibility(
                views or self._binned_views, disparity, [layer.disparity for layer in candidates]
            )
            values.update(
                disparity=disparity, candidate_count=len(candidates), occluder_count=len(visibility.occluders)
            )
        return visibility

    def _reconstruct_objects(self, visibility: RayVisibility, cut: float | None) -> LightFieldReconstruction:
        """Reconstruct every object that is kept, given the `visibility` of the farthest layer."""
        objects = classify_layers(visibility)
        if cut is None:
            kept = [item for item in objects if item.role is not ObjectRole.OCCLUDER]
        else:
            kept = [item for item in objects if item.disparity < cut]
        strengths = {layer.disparity: layer.strength for layer in self._layers}
        main = max(
            kept,
            key=lambda item: (item.role is not ObjectRole.OCCLUDER, not item.is_backdrop, strengths[item.disparity]),
        )
        removed = [item for item in objects if item not in kept]
        disparity, visibility = self._refine_main_object(main, removed, visibility)
        kept_disparities = [disparity, *(item.disparity for item in kept if item is not main)]
        max_disparity = min((occluder.plane.disparity for occluder in visibility.occluders), default=math.inf)
        max_disparity = self.config.object_depth_ratio * max_disparity if cut is None else cut
        reconstruction = self._reconstruct_surface(visibility, kept_disparities, max_disparity)
        diagnostics = [] if cut is not None else self._list_alternatives(objects)
        return replace(
            reconstruction,
            plane_disparities=sorted([*reconstruction.occluder_disparities, *kept_disparities], reverse=True),
            diagnostics=[*reconstruction.diagnostics, *diagnostics],
        )

    def _refine_main_object(
        self, main: SceneObject, removed: list[SceneObject], visibility: RayVisibility
    ) -> tuple[float, RayVisibility]:
        """Return the refined disparity of `main`, and the visibility with only the `removed` objects as occluders."""
        views = self._binned_views if removed else self._coarse_views
        kept = {layer.disparity for layer in self._layers} - {item.disparity for item in removed}
        is_reusable = visibility.target.views is views and len(visibility.occluders) == len(removed)
        if not is_reusable or visibility.target.plane.disparity != main.disparity:
            visibility = self._estimate_visibility(main.disparity, main.disparity, views, kept)
        disparity = visibility.target.refined_disparity
        if removed and not self._has_converged(visibility):
            visibility = self._estimate_visibility(disparity, main.disparity, views, kept)
        return disparity, visibility

    def _reconstruct_surface(
        self, visibility: RayVisibility, plane_disparities: list[float], max_disparity: float
    ) -> LightFieldReconstruction:
        """Estimate each pixel's depth and gather its visible rays. `plane_disparities` starts with the main object."""
        disparity = plane_disparities[0]
        projection = self.compute_plane_projection(disparity)
        valid_mask, visible_mask = self.field.valid_stack, self._compute_ray_mask(visibility)
        states = np.ones(self.field.stack.shape[:3], np.uint8) if valid_mask is None else valid_mask.astype(np.uint8)
        states += states if visible_mask is None else visible_mask
        width, height = np.diag(projection.base[0])[:2] * projection.shape[::-1] / disparity
        rays = LensArrayRays(self.field.stack, states, self.array.centres, (width, height))
        with log_stage(_logger, "estimate surface") as values:
            disparity_map = estimate_surface_disparity(
                rays, projection.shape, plane_disparities, max_disparity, self.config
            )
            values["planar_fraction"] = planar_fraction = np.mean(disparity_map == disparity)
        if planar_fraction == 1:
            return self._build_reconstruction(visibility, disparity)
        gathered = gather_surface(rays, disparity_map, plane_disparities if len(plane_disparities) > 1 else [])
        return replace(
            self._build_reconstruction(visibility, disparity, gathered), disparity_map=disparity_map.astype(np.float32)
        )

    def _list_alternatives(self, objects: list[SceneObject]) -> list[Diagnostic]:
        """Name the other plane if a solid object hides something, because it may be the subject or an occluder."""
        ambiguous = [
            item
            for item in objects[:-1]
            if item.role is ObjectRole.SUBJECT or (item.role is ObjectRole.OCCLUDER and item.is_compact)
        ]
        if not ambiguous:
            return []
        if ambiguous[-1].role is ObjectRole.OCCLUDER:
            code, alternative = DiagnosticCode.SOLID_OBJECT_REMOVED, ambiguous[-1]
        elif not self._is_same_object(ambiguous[-1].disparity, objects[-1].disparity):
            code, alternative = DiagnosticCode.FARTHER_PLANE_FOUND, objects[-1]
        else:
            return []
        z_mm = self.scale.to_depth_mm(alternative.disparity)
        return [Diagnostic(code, "fair", z_mm, suggested_option=("z_mm", float(f"{z_mm:.4g}")))]

    def _has_converged(self, visibility: RayVisibility) -> bool:
        """Return whether refinement leaves the plane of `visibility` almost unchanged."""
        target = visibility.target
        step = target.views.compute_disparity_step(target.refined_disparity)
        return abs(target.refined_disparity - target.plane.disparity) <= 2 * self.config.convergence_tolerance * step

    def _refine_and_reconstruct(self, visibility: RayVisibility, cut: float | None) -> LightFieldReconstruction:
        """Refine the object's depth, and estimate the visibility again if the depth changed or there is a `cut`."""
        disparity = visibility.target.refined_disparity
        if not self._has_converged(visibility) or cut is not None:
            visibility = self._estimate_visibility(disparity, cut)
        return self._build_reconstruction(visibility, disparity)

    def _compute_ray_mask(self, visibility: RayVisibility) -> Array | None:
        """Return (N, h, w) booleans, true for the valid rays that no occluder blocks; None if that is all of them."""
        valid_mask = self._view_set.valid_mask
        if not visibility.occluders:
            return valid_mask
        return self._upsample_to_view(visibility.visible_mask) & (True if valid_mask is None else valid_mask)

    def _gather_plane(self, visibility: RayVisibility, disparity: float) -> GatherResult:
        stack, projection = self.field.stack, self.compute_plane_projection(disparity)
        gathered = gather_rays(stack, projection, disparity, unoccluded_mask=self._compute_ray_mask(visibility))
        if self.field.valid_stack is None:
            return gathered
        # Missing rays do not count as covering a pixel.
        if not visibility.occluders and self.masks is None:
            return replace(gathered, coverage_count=gathered.unoccluded_count)
        valid_rays = gather_rays(stack, projection, disparity, unoccluded_mask=self.field.valid_stack)
        return replace(gathered, coverage_count=valid_rays.unoccluded_count)

    def _build_reconstruction(
        self, visibility: RayVisibility, disparity: float, gathered: GatherResult | None = None
    ) -> LightFieldReconstruction:
        """Assemble the result from `gathered`, by default the visible rays on the plane at `disparity`."""
        projection = self.compute_plane_projection(disparity)
        gathered = gathered or self._gather_plane(visibility, disparity)
        visibility_map = gathered.visibility
        if not visibility_map.any():
            raise InputError("no view sees any of that plane; check the distance, the cut and the masks", z_mm=...)
        opacity = np.zeros_like(visibility_map)
        if self.masks is not None:
            opacity = (1 - visibility_map) * (gathered.coverage_count > 0)
        for occluder in visibility.occluders:
            opacity = np.maximum(opacity, self._compute_opacity(occluder, projection.shape))
        occluder_disparities = [occluder.plane.disparity for occluder in visibility.occluders]
        farther_disparities = [
            plane for plane in self.plane_disparities if plane < self.config.object_depth_ratio * disparity
        ]
        if len(farther_disparities) > 1:  # several planes behind the object are the false peaks of a fence
            farther_disparities = []
        return LightFieldReconstruction(
            image=inpaint_push_pull(gathered.image, visibility_map > 0),
            visibility=visibility_map,
            opacity=opacity,
            disparity=disparity,
            occluder_disparities=occluder_disparities,
            plane_disparities=[*occluder_disparities, disparity, *farther_disparities],
            diagnostics=_assess_ray_consistency(visibility, gathered, self.config),
        )

    def _compute_opacity(self, occluder: OccluderPlane, shape: tuple[int, int]) -> Array:
        """Resample an occluder's occupancy to the output frame of size `shape` on the occluder's plane."""
        plane = occluder.plane
        projection = make_output_projection(self.field, plane.disparity, self.extent_mm, shape)
        to_binned = make_resize_matrix(1 / self._bin_size, 1 / self._bin_size)
        to_view = to_binned @ projection.compute_homographies(plane.disparity)[0]
        to_plane = np.linalg.solve(plane.projection.compute_homographies(plane.disparity)[0], to_view)
        occupancy = cv2.blur(occluder.occupancy, (round(to_plane[0, 0]) | 1,) * 2)
        return cv2.warpPerspective(occupancy, to_plane, shape[::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def _assess_ray_consistency(
    visibility: RayVisibility, gathered: GatherResult, config: LightFieldConfig
) -> list[Diagnostic]:
    """Return a diagnostic unless the visible rays' residual is small compared with the scene's own variance."""
    views, mask = visibility.target.views, visibility.visible_mask
    if not mask.any():
        return []
    if gathered.ray_deviation is None:
        # Noise is independent between adjacent rays of a view, so their covariance measures only the model's error.
        residual = visibility.target.residual
        products = (residual[:, :, 1:] * residual[:, :, :-1])[mask[:, :, 1:] & mask[:, :, :-1]]
        error_variance, colors = products.sum() / max(products.size, 1), views.values[mask]
    else:
        seen_mask = gathered.unoccluded_count > 0
        error_variance, colors = np.square(gathered.ray_deviation[seen_mask]).mean(), gathered.image[seen_mask]
    unexplained_fraction = float(error_variance / (colors.var(0).mean() + views.quantization_variance))
    if unexplained_fraction < config.max_unexplained_variance:
        return []
    measurement = unexplained_fraction, config.max_unexplained_variance
    return [Diagnostic(DiagnosticCode.VISIBLE_RAYS_INCONSISTENT, assess_error(*measurement, config), *measurement)]
