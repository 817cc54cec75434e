"""The online process of Lee, Liliana and Shin (their figure 2).

It removes the occluder's pixels from each sub-image, restores them from the gallery's principal components,
reconstructs the object's plane, and correlates that with each template.

A sub-image shows the object from one direction. If the capture comes from the gallery's lens array, its sub-images are
restored from the enrolled sub-images, as in the paper. Any other capture has no pixel in common with those, so its
sub-images are resampled on the object's plane and restored from the templates: see `plane_sub_images`.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seethru._core.arrays import Array, drop_singleton_channel, normalize_to_float
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.errors import InputError
from seethru._core.options import (
    RevealMethodChoice,
    reject_unused_options,
    validate_choice,
    validate_positive,
    validate_positive_integer,
)
from seethru._core.progress import ProgressCallback, scale_progress
from seethru._core.stage_logging import log_stage
from seethru._lightfield.block_matching import (
    convert_sub_images_to_views,
    convert_views_to_sub_images,
    estimate_block_disparity,
    resolve_block_size,
)
from seethru._lightfield.gather import gather_rays
from seethru._lightfield.lens_array_scene import LensArrayScene
from seethru._lightfield.reconstruction import LightFieldReconstruction
from seethru._lightfield.scene import LightFieldScene
from seethru._recognition.config import RecognitionConfig
from seethru._recognition.eigenspace import MAX_ITERATIONS, Eigenspace, restore_missing_pixels
from seethru._recognition.gallery import GalleryIndex
from seethru._recognition.identification import (
    PlaneCandidate,
    RecognitionResult,
    correlate_with_template,
    identify_object,
    relax_ray_inconsistency,
)
from seethru._recognition.plane_image import extract_plane_image
from seethru._recognition.plane_sub_images import (
    blend_restored_rays,
    extract_camera_sub_images,
    extract_lens_sub_images,
)

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecursivePcaOptions:
    """The options of `reveal` and `recognize` for this method. None selects the default.

    Attributes:
        components: The maximum number of principal components.
        threshold: A sub-image has converged when no coefficient changes by this much.
        block: The side of the block that each elemental image contributes to a sub-image, in pixels.
        iterations: The maximum number of iterations.
    """

    components: int | None = None
    threshold: float | None = None
    block: int | None = None
    iterations: int | None = None


@dataclass(frozen=True, kw_only=True)
class RestorationMetrics:
    """The measurements of recursive PCA.

    Attributes:
        component_count: The number of principal components.
        iteration_count: The number of iterations of the slowest sub-image.
        has_converged: Whether every sub-image met the stopping criterion.
        max_changes: The largest change of any coefficient in each iteration.
        unexplained_fraction: The fraction of the visible pixels' variance that the components do not explain.
        block_size: The block size in pixels, for a lens array.
    """

    component_count: int
    iteration_count: int
    has_converged: bool
    max_changes: tuple[float, ...]
    unexplained_fraction: float
    block_size: int | None = None

    def to_facts(self) -> dict[str, Any]:
        """Return the report entries."""
        return ({} if self.block_size is None else {"block": self.block_size}) | {
            "components": self.component_count,
            "iterations": self.iteration_count,
            "converged": self.has_converged,
            "largest_changes": list(self.max_changes),
            "unexplained_share": self.unexplained_fraction,
        }


def reconstruct_with_recursive_pca(
    scene: LightFieldScene,
    gallery: GalleryIndex,
    disparity: float | None,
    cut_disparity: float | None,
    options: RecursivePcaOptions,
    progress: ProgressCallback,
) -> LightFieldReconstruction:
    """Restore the occluded pixels of every sub-image, and reconstruct the object's plane from the result.

    Args:
        scene: The scene, whose geometry must define distances.
        gallery: The enrolled objects, and the thresholds.
        disparity: The object's plane, in pixels per view step. If it is None, it is searched for.
        cut_disparity: Surfaces with a larger disparity are occluders. If it is None, it is estimated.
        options: The options of the method.
        progress: Receives the stage and the completed fraction.

    Returns:
        The reconstruction, whose `visibility` counts only rays that were not restored.
    """
    if isinstance(scene, LensArrayScene) and _has_gallery_rig(scene, gallery):
        if disparity is not None:
            return _reconstruct_from_elemental_images(scene, gallery, disparity, cut_disparity, options)
        candidate = identify_object(scene, gallery, None, cut_disparity, scale_progress(progress, 0, 0.3))
        progress("restoring the sub-images", 0.3)
        disparity = candidate.reconstruction.disparity
        reconstruction = _reconstruct_from_elemental_images(scene, gallery, disparity, cut_disparity, options)
        return _flag_unknown_object(reconstruction, candidate)

    candidate = identify_object(scene, gallery, disparity, cut_disparity, scale_progress(progress, 0, 0.6))
    progress("restoring the sub-images", 0.6)
    if isinstance(scene, LensArrayScene):  # the search used another extent
        reconstruction = scene.reconstruct_scene(candidate.reconstruction.disparity, cut_disparity)
        plane_image, _ = extract_plane_image(scene, reconstruction, gallery.config)
        probe = replace(plane_image, transform=candidate.comparison.probe.transform)
        comparison = replace(candidate.comparison, probe=probe)
        candidate = replace(
            candidate, scene=scene, reconstruction=reconstruction, plane_image=plane_image, comparison=comparison
        )
    return _reconstruct_from_templates(gallery, candidate, cut_disparity, options)


def _has_gallery_rig(scene: LensArrayScene, gallery: GalleryIndex) -> bool:
    """Return whether the sub-images of `scene` have the pixel grid of the enrolled sub-images."""
    return (scene.array, scene.field.view_shape) == gallery.common_rig


def _flag_unknown_object(
    reconstruction: LightFieldReconstruction, candidate: PlaneCandidate
) -> LightFieldReconstruction:
    """Return `reconstruction`, with a diagnostic if the gallery that restored it does not contain the object."""
    if candidate.is_accepted:
        return reconstruction
    diagnostic = Diagnostic(DiagnosticCode.OBJECT_NOT_IN_GALLERY, "fair")
    return replace(reconstruction, diagnostics=[*reconstruction.diagnostics, diagnostic])


def _reconstruct_from_elemental_images(
    scene: LensArrayScene,
    gallery: GalleryIndex,
    disparity: float,
    cut_disparity: float | None,
    options: RecursivePcaOptions,
) -> LightFieldReconstruction:
    """Restore a lens array's sub-images, convert them back to elemental images, and refocus those."""
    field = scene.field
    cut_disparity = cut_disparity or disparity / gallery.config.occluder_depth_ratio
    block_size = resolve_block_size(field.view_shape, options.block)
    views = normalize_to_float(field.stack).astype(np.float32, copy=False)

    def to_sub_images(stack: Array) -> Array:
        return convert_views_to_sub_images(stack.reshape(*field.grid, *field.view_shape, -1), block_size)

    def to_views(sub_images: Array) -> Array:
        return convert_sub_images_to_views(sub_images, field.grid, field.view_shape).reshape(*field.stack.shape[:3], -1)

    if scene.masks is not None:
        hole_mask = to_sub_images(scene.masks)
    elif scene.array.positions is not None:  # block matching needs rows and columns of lenses
        hole_mask = to_sub_images(~scene.compute_visible_ray_mask(disparity, cut_disparity))
    else:
        gray_views = views.mean(3).reshape(*field.grid, *field.view_shape)
        hole_mask = estimate_block_disparity(gray_views, block_size)[..., None] > cut_disparity
    if field.valid is not None:
        hole_mask |= to_sub_images(~field.valid)

    eigenspace = gallery.get_sub_image_eigenspace(block_size, options.components, is_color=views.shape[3] == 3)
    restored, metrics = _restore_sub_images(to_sub_images(views), hole_mask, eigenspace, options)
    projection = scene.compute_plane_projection(disparity)
    unoccluded = gather_rays(field.stack, projection, disparity, unoccluded_mask=to_views(~hole_mask)[..., 0])
    return LightFieldReconstruction(
        image=gather_rays(to_views(restored), projection, disparity).image.astype(unoccluded.image.dtype),
        visibility=unoccluded.visibility,
        opacity=np.where(unoccluded.coverage_count > 0, 1 - unoccluded.visibility, 0),
        disparity=disparity,
        occluder_disparities=[plane for plane in scene.plane_disparities if plane > cut_disparity],
        plane_disparities=scene.plane_disparities,
        diagnostics=_assess_restoration(metrics, options, gallery.config),
        metrics=(replace(metrics, block_size=int(block_size)),),
    )


def _reconstruct_from_templates(
    gallery: GalleryIndex, candidate: PlaneCandidate, cut_disparity: float | None, options: RecursivePcaOptions
) -> LightFieldReconstruction:
    """Restore the sub-images inside the templates' window. Outside it, the candidate's reconstruction is retained."""
    scene = candidate.scene
    reconstruction = candidate.reconstruction
    comparison = candidate.comparison
    best_index = int(comparison.distances.argmin())
    size_group = int(gallery.size_groups[best_index])
    template_window = gallery.compute_template_window(size_group)
    template, _ = gallery.templates[best_index].resample(template_window)
    initial_window = template_window.translate(comparison.shifts_mm[best_index])
    window = comparison.probe.register_window(template, initial_window, gallery.config)

    block_size = None
    if isinstance(scene, LensArrayScene):
        block_size = resolve_block_size(scene.field.view_shape, options.block)
        disparity = reconstruction.disparity
        cut_disparity = cut_disparity or disparity / gallery.config.occluder_depth_ratio
        sub_images = extract_lens_sub_images(scene, disparity, cut_disparity, block_size, comparison.probe, window)
    else:
        reject_unused_options("to camera views, each of which is a sub-image", block=options.block)
        sub_images = extract_camera_sub_images(scene, reconstruction, comparison.probe, window)
    is_color = sub_images.images.shape[3] == 3
    eigenspace = gallery.get_template_eigenspace(size_group, options.components, is_color=is_color)
    restored, metrics = _restore_sub_images(sub_images.images, sub_images.hole_mask, eigenspace, options)
    reconstruction = replace(
        reconstruction,
        image=blend_restored_rays(comparison.probe, sub_images, restored),
        diagnostics=reconstruction.diagnostics + _assess_restoration(metrics, options, gallery.config),
        metrics=(*reconstruction.metrics, replace(metrics, block_size=block_size)),
    )
    return _flag_unknown_object(reconstruction, candidate)


def _restore_sub_images(
    sub_images: Array, hole_mask: Array, eigenspace: Eigenspace, options: RecursivePcaOptions
) -> tuple[Array, RestorationMetrics]:
    """Return (..., H, W, C) `sub_images` with the pixels of the (..., H, W, 1) `hole_mask` restored."""
    with log_stage(_logger, "restore sub-images") as values:
        images = drop_singleton_channel(sub_images)
        missing_mask = drop_singleton_channel(np.broadcast_to(hole_mask, sub_images.shape))
        restoration = restore_missing_pixels(images, missing_mask, eigenspace, options.threshold, options.iterations)
        restored = restoration.sub_images().reshape(sub_images.shape)

        # Components that restore the holes well must at least explain the visible pixels.
        visible_mask = ~missing_mask
        unexplained_fraction = 1.0
        if visible_mask.any():
            squared_error = np.square(eigenspace.reconstruct(restoration.coefficients[-1]) - images)[visible_mask].sum()
            total_variance = images[visible_mask].var() * np.count_nonzero(visible_mask)
            unexplained_fraction = float(squared_error / (total_variance + 1e-12))
        metrics = RestorationMetrics(
            component_count=eigenspace.basis.shape[1],
            iteration_count=restoration.iterations,
            has_converged=restoration.converged,
            max_changes=tuple(restoration.changes.reshape(restoration.iterations, -1).max(1).tolist()),
            unexplained_fraction=unexplained_fraction,
        )
        values.update(
            iteration_count=metrics.iteration_count,
            has_converged=metrics.has_converged,
            unexplained_fraction=unexplained_fraction,
        )
    return restored, metrics


def _assess_restoration(
    metrics: RestorationMetrics, options: RecursivePcaOptions, config: RecognitionConfig
) -> list[Diagnostic]:
    """Grade how well the components fit the visible pixels."""
    # A correlation of r leaves 1 - r^2 of the variance unexplained. The fair limit is half of that error's amplitude.
    poor_limit = 1 - config.min_correlation_peak**2
    fair_limit = poor_limit / 4
    if metrics.unexplained_fraction > poor_limit:
        return [Diagnostic(DiagnosticCode.GALLERY_FIT_POOR, "poor", metrics.unexplained_fraction, poor_limit)]
    reached_default_iteration_limit = not (metrics.has_converged or options.iterations)
    if metrics.unexplained_fraction > fair_limit or reached_default_iteration_limit:
        return [Diagnostic(DiagnosticCode.GALLERY_FIT_LOOSE, "fair", metrics.unexplained_fraction, fair_limit)]
    return []


def recognize_by_correlation(
    scene: LightFieldScene,
    gallery: GalleryIndex,
    disparity: float | None,
    options: RecursivePcaOptions,
    progress: ProgressCallback,
) -> RecognitionResult:
    """Restore and reconstruct the object, and score each template by its correlation peak (equation 14).

    Args:
        scene: The scene, whose geometry must define distances.
        gallery: The enrolled objects, and the thresholds.
        disparity: The object's plane, in pixels per view step. If it is None, it is searched for.
        options: The options of the method.
        progress: Receives the stage and the completed fraction.

    Returns:
        The scores, and the evidence for them.
    """
    config = gallery.config
    if isinstance(scene, LensArrayScene) and _has_gallery_rig(scene, gallery):
        scene = scene.copy_with_extent(max(entry.width_mm for entry in gallery.elemental_entries))
        reconstruction = reconstruct_with_recursive_pca(scene, gallery, disparity, None, options, progress)
        rotation_degrees = 0.0
        pass_count = 1
    else:
        candidate = identify_object(scene, gallery, disparity, None, scale_progress(progress, 0, 0.6))
        progress("restoring the sub-images", 0.6)
        scene = candidate.scene
        reconstruction = _reconstruct_from_templates(gallery, candidate, None, options)
        rotation_degrees = candidate.comparison.rotation_degrees
        pass_count = 2  # the object is not at its enrolled position, so the first pass centers each window on it
    plane_image, _ = extract_plane_image(scene, reconstruction, config)

    progress("correlating with each template", 0.9)
    with log_stage(_logger, "correlate with templates") as values:
        upright = plane_image.rotate(rotation_degrees, np.zeros(2))
        windows = [template.window for template in gallery.templates]
        for _ in range(pass_count):
            images = [upright.resample(window)[0] for window in windows]
            correlations = list(map(correlate_with_template, images, gallery.templates, strict=True))
            windows = [
                window.translate(np.flip(correlation.shift) * window.pixel_mm)
                for window, correlation in zip(windows, correlations, strict=True)
            ]
        peaks = np.array([correlation.peak for correlation in correlations])
        scores = np.zeros(len(gallery.names))
        np.maximum.at(scores, gallery.labels, peaks.clip(0, 1))
        best_index = int(peaks.argmax())
        values.update(nearest_name=gallery.entries[best_index].name, peak=peaks[best_index])

    template = gallery.templates[best_index]
    shift_mm = windows[best_index].transform[:2, 2] - template.transform[:2, 2]
    return RecognitionResult(
        scores=scores,
        threshold=config.min_correlation_peak,
        reconstruction=reconstruction,
        shift_mm=shift_mm - plane_image.transform[:2, 2],
        rotation_degrees=rotation_degrees,
        visible_fraction=float(np.mean(reconstruction.visibility > 0)),
        image=images[best_index],
        template=template.image.copy(),
        correlation=correlations[best_index].surface,
        diagnostics=_assess_scores(scores, reconstruction, config),
    )


def _assess_scores(
    scores: Array, reconstruction: LightFieldReconstruction, config: RecognitionConfig
) -> list[Diagnostic]:
    """List what limits the reliability of accepting or rejecting the best of the (labels,) `scores`."""
    second_best_score, best_score = np.sort(np.append(scores, 0))[-2:]
    is_accepted = best_score >= config.min_correlation_peak
    restoration = next(metrics for metrics in reconstruction.metrics if isinstance(metrics, RestorationMetrics))
    # A poor fit is expected for an impostor, so it does not weaken a rejection unless the recursion did not converge.
    diagnostics = list(reconstruction.diagnostics) if is_accepted or not restoration.has_converged else []
    margin = abs(best_score - config.min_correlation_peak)
    if is_accepted:
        diagnostics = relax_ray_inconsistency(diagnostics)
        margin = min(margin, best_score - second_best_score)
    if margin < config.ambiguity_peak_difference:
        diagnostics.append(Diagnostic(DiagnosticCode.MATCH_AMBIGUOUS, "fair"))
    return diagnostics


def validate_recursive_pca_options(method: str, options: RecursivePcaOptions) -> RecursivePcaOptions:
    """Return `options`, or raise `InputError` if one is out of range, or is set although `method` does not use it."""
    validate_choice("method", method, RevealMethodChoice)
    if method == "auto":
        reject_unused_options('without method="recursive-pca"', **vars(options))
    validate_positive_integer(components=options.components, block=options.block, iterations=options.iterations)
    validate_positive(threshold=options.threshold or None)
    if options.iterations and options.iterations > MAX_ITERATIONS:
        raise InputError(f"iterations must be at most {MAX_ITERATIONS}, not {options.iterations}")
    return options
