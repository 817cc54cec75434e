"""The methods for light fields: occluder removal, and reflection removal from one field or from several."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seethru._core.arrays import Array, normalize_to_float
from seethru._core.errors import InputError
from seethru._core.geometry import LensArray, Poses
from seethru._core.images import ImageStack
from seethru._core.light_field import LightField
from seethru._core.progress import ProgressCallback, discard_progress, scale_progress
from seethru._lightfield.ray_geometry import require_depth_scale
from seethru._lightfield.reconstruction import assess_reconstruction, convert_disparities_to_mm
from seethru._lightfield.refocusing import compute_focal_stack
from seethru._lightfield.scene import create_scene
from seethru._motion.analysis import MotionAnalysis, UnusableSequence
from seethru._pipeline.classify import CaptureInfo, analyze_stack
from seethru._pipeline.reconstruction import Reconstruction
from seethru._pipeline.request import Request

# The (row, column) directions of the views that stand for a grid: a path through the reference view, in the middle.
_VIEW_DIRECTIONS = ((-1, -1), (-1, 0), (-1, 1), (0, 1), (0, 0), (0, -1), (1, -1), (1, 0), (1, 1))
# Relative to the reference view. A lenslet camera's outermost views are darker, and unusable.
_MIN_RELATIVE_BRIGHTNESS = 0.7


@dataclass(frozen=True, kw_only=True)
class DeocclusionMetrics:
    """How an occluder was removed from a light field.

    Attributes:
        method: The value of the option `method`.
        is_fully_visible: Whether some view shows every pixel, so that none is filled in.
        occluder_distances_mm: The planes on which rays were blocked, nearest first; None without a geometry.
        plane_distances_mm: The planes on which something is in focus, likewise.
    """

    method: str
    is_fully_visible: bool
    occluder_distances_mm: list[float] | None
    plane_distances_mm: list[float] | None

    def to_facts(self) -> dict[str, Any]:
        fill_source = "the pixels around" if self.method == "auto" else "the gallery"
        facts: dict[str, Any] = {
            "method": self.method,
            "filled_from": "nothing" if self.is_fully_visible else fill_source,
        }
        if self.plane_distances_mm is not None:
            facts |= {"occluders_mm": self.occluder_distances_mm, "planes_mm": self.plane_distances_mm}
        return facts


def remove_any_obstruction(
    fields: tuple[LightField, ...], info: CaptureInfo, request: Request, progress: ProgressCallback
) -> Reconstruction:
    """Remove an occluder or, if there is none, a reflection. This is a `Method`."""
    reconstruction = remove_occluder(fields, info, request, scale_progress(progress, 0, 0.7))
    if reconstruction.obstruction != "none" or isinstance(fields[0].geometry, LensArray | Poses):
        return reconstruction
    views = _select_outer_views(fields[0])
    analysis = _analyze_views(views, request)
    if isinstance(analysis, UnusableSequence) or not analysis.is_translucent:
        return reconstruction
    return _separate_views(views, analysis, request, scale_progress(progress, 0.7, 1))


def remove_reflection(
    fields: tuple[LightField, ...], info: CaptureInfo, request: Request, progress: ProgressCallback
) -> Reconstruction:
    """Remove a reflection by its disparity in one light field, or by its weights in several. This is a `Method`."""
    from seethru._pipeline.field_separation import separate_light_fields
    from seethru._pipeline.moving_layers import require_usable

    if len(fields) > 1 and request.splits_reference:
        return remove_occluder(fields, info, request, progress)
    if len(fields) > 1:
        return separate_light_fields(fields, request, progress)
    views = _select_outer_views(fields[0])
    return _separate_views(views, require_usable(_analyze_views(views, request)), request, progress)


def remove_occluder(
    fields: tuple[LightField, ...], _info: CaptureInfo, request: Request, progress: ProgressCallback
) -> Reconstruction:
    """Remove an occluder. Light fields at several polarizer angles lose their reflection first. This is a `Method`."""
    if len(fields) == 1:
        reconstruction = _deocclude_field(fields[0], request, progress)
        return _split_reference_view(reconstruction, fields[0]) if request.splits_reference else reconstruction

    from seethru._pipeline.field_separation import separate_light_fields

    separation = separate_light_fields(fields, request, scale_progress(progress, 0, 0.5))
    scene_field = separation.layer_fields[0]
    deocclusion = _deocclude_field(scene_field, request, scale_progress(progress, 0.5, 1))
    scene, occluder = _split_reference_view(deocclusion, scene_field).layers
    reference_image = _render_reference_view(fields[0], deocclusion.z_mm)
    return replace(
        deocclusion,
        obstruction="both" if deocclusion.obstruction == "occluder" else "reflection",
        layers=np.stack([scene, np.maximum(occluder, reference_image - scene)]),
        reference_image=reference_image,
        diagnostics=separation.diagnostics + deocclusion.diagnostics,
        metrics=separation.metrics + deocclusion.metrics,
    )


def _deocclude_field(field: LightField, request: Request, progress: ProgressCallback) -> Reconstruction:
    options, config = request.occlusion, request.config.light_field
    if options.gallery is not None:
        require_depth_scale(field, "a gallery")
    target = None if options.z_mm is None else require_depth_scale(field, "z_mm").to_disparity(options.z_mm)
    cut = None if options.cut_mm is None else require_depth_scale(field, "cut_mm").to_disparity(options.cut_mm)
    scene = create_scene(field, options.masks, options.extent_mm, config=config)
    if options.cut_disparity is not None:
        cut = scene.normalize_disparity(options.cut_disparity)
    if target is not None and cut is not None and cut <= target:
        raise InputError(f"that cut would remove the object at z_mm={options.z_mm:g}; cut nearer than the object")

    if options.gallery is None:
        result = scene.reconstruct_scene(target, cut, progress)
    elif options.recursive_pca is None:
        from seethru._recognition.identification import reconstruct_with_gallery

        result = reconstruct_with_gallery(scene, options.gallery, target, cut, progress)
    else:
        from seethru._recognition.recursive_pca import reconstruct_with_recursive_pca

        result = reconstruct_with_recursive_pca(scene, options.gallery, target, cut, options.recursive_pca, progress)

    scale = scene.scale
    metrics = DeocclusionMetrics(
        method=options.method,
        is_fully_visible=bool(result.visibility.all()),
        occluder_distances_mm=convert_disparities_to_mm(result.occluder_disparities, scale) if scale else None,
        plane_distances_mm=convert_disparities_to_mm(result.plane_disparities, scale) if scale else None,
    )
    estimated_z_mm = next(iter(convert_disparities_to_mm([result.disparity], scale)), None)
    return Reconstruction(
        capture_type="light-field",
        obstruction="occluder" if result.opacity.any() else "none",
        layers=result.image[None],
        encoding=field.encoding,
        diagnostics=assess_reconstruction(result, scale, config),
        metrics=(metrics, *result.metrics),
        visibility=result.visibility,
        opacity=result.opacity,
        z_mm=estimated_z_mm if options.z_mm is None else float(options.z_mm),
    )


def _split_reference_view(reconstruction: Reconstruction, field: LightField) -> Reconstruction:
    """Add the reference image, and the occluder on black as the second layer."""
    assert reconstruction.opacity is not None
    reference_image = _render_reference_view(field, reconstruction.z_mm)
    layers = np.stack([reconstruction.layers[0], reference_image * reconstruction.opacity[..., None]])
    return replace(reconstruction, layers=layers, reference_image=reference_image)


def _render_reference_view(field: LightField, z_mm: float | None) -> Array:
    """Return the (H, W, C) capture in the result's coordinates. One lens shows too little, so an array is refocused."""
    if isinstance(field.geometry, LensArray | Poses) and z_mm is not None:
        disparity = require_depth_scale(field, "z_mm").to_disparity(z_mm)
        aperture = float(isinstance(field.geometry, LensArray))
        return compute_focal_stack(field, [disparity], aperture, None, discard_progress, median=False)[0]
    return normalize_to_float(field.stack[field.reference])


def _select_outer_views(field: LightField) -> ImageStack:
    """Return a single row's views, or a grid's reference view and its farthest bright view in 8 directions."""
    if isinstance(field.geometry, LensArray):
        raise InputError("one lens array's picture cannot be separated; take one for each angle of a polarizer")
    indices = np.arange(len(field.stack))
    if min(field.grid) > 1:
        brightness = field.stack[:, ::8, ::8].mean((1, 2, 3))
        is_bright = brightness >= _MIN_RELATIVE_BRIGHTNESS * brightness[field.reference]
        center = np.array(divmod(field.reference, field.grid[1]))
        distances = np.arange(max(field.grid) // 2, -1, -1)[:, None]
        paths = (np.ravel_multi_index((center + distances * step).T, field.grid, "clip") for step in _VIEW_DIRECTIONS)
        indices = np.array([path[np.argmax(is_bright[path])] for path in paths])
    valid_mask = None if field.valid_stack is None else field.valid_stack[indices]
    names = tuple(f"view {index}" for index in indices)
    return ImageStack(field.stack[indices], names, field.encoding, valid_mask, is_sequence=min(field.grid) == 1)


def _analyze_views(views: ImageStack, request: Request) -> MotionAnalysis | UnusableSequence:
    """Analyze the views' motion, under the tone curve for which a moving reflection explains them best."""
    center_index = len(views.pixels) // 2
    analysis = analyze_stack(views, request, center_index)
    if isinstance(analysis, UnusableSequence) or views.is_sequence:
        return analysis
    if analysis.planes.is_distinct and request.fit.tone == "auto" and views.encoding.tone is None:
        other_fit = replace(request.fit, tone="linear" if analysis.sequence.curve.tone == "srgb" else "srgb")
        alternative = analyze_stack(views, replace(request, fit=other_fit), center_index)
        if isinstance(alternative, MotionAnalysis):
            analysis = max(analysis, alternative, key=_get_explained_fraction)
    analysis.is_light_field = True
    return analysis


def _get_explained_fraction(analysis: MotionAnalysis) -> float:
    reflection = analysis.light_field_reflection
    return reflection.explained_fraction if reflection else 0


def _separate_views(
    views: ImageStack, analysis: MotionAnalysis, request: Request, progress: ProgressCallback
) -> Reconstruction:
    from seethru._pipeline.moving_layers import reconstruct_from_analysis

    is_sweep = views.is_sequence and not request.splits_reference
    reflection_request = replace(request, obstruction="reflection")
    reconstruction = reconstruct_from_analysis(
        views, analysis, "moving" if is_sweep else "light-field", reflection_request, progress
    )
    return replace(reconstruction, reference_index=None, opacity=None)
