"""The default recognition method: finding which plane of a scene shows which gallery object, from visible pixels only.

Disparities are in pixels per view step, and are larger for nearer planes.
"""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np

from seethru._core.arrays import Array
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.errors import InputError
from seethru._core.progress import ProgressCallback
from seethru._core.stage_logging import log_stage
from seethru._lightfield.lens_array_scene import LensArrayScene
from seethru._lightfield.reconstruction import LightFieldReconstruction, assess_error
from seethru._lightfield.scene import LightFieldScene
from seethru._recognition.config import RecognitionConfig
from seethru._recognition.gallery import GalleryIndex
from seethru._recognition.matching import (
    Correlation,
    TemplateComparison,
    compute_cross_correlation,
    compute_distance_threshold,
    compute_min_distance_per_label,
    convert_distance_to_score,
)
from seethru._recognition.object_planes import NO_FOCUSED_PLANE_MESSAGE, list_candidate_disparities
from seethru._recognition.plane_image import PlaneImage, convert_channels, crop_plane_image, extract_plane_image
from seethru._recognition.template_inpainting import inpaint_from_templates

_MAX_EXTENT_IN_FIELDS_OF_VIEW = 2  # leaves room for the search border around an object that fills the field of view

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class PlaneCandidate:
    """The comparison of one plane of a scene with a gallery.

    Attributes:
        scene: The scene. For a lens array, its extent is that of `reconstruction`.
        reconstruction: The plane, without its occluders.
        plane_image: The reconstruction at metric scale, unrotated.
        comparison: The comparison with each template.
        label_distances: (labels,), the distance to each label's nearest template.
        distance_threshold: The largest distance at which the best label is accepted.
        margin: The log ratio of `distance_threshold` to the best label's distance; negative for an impostor.
    """

    scene: LightFieldScene
    reconstruction: LightFieldReconstruction
    plane_image: PlaneImage
    comparison: TemplateComparison
    label_distances: Array
    distance_threshold: float
    margin: float

    @property
    def is_accepted(self) -> bool:
        """Whether the plane shows an enrolled object."""
        return self.margin >= 0


@dataclass(frozen=True, eq=False, kw_only=True)
class RecognitionResult:
    """The result of either recognition method.

    Attributes:
        scores: (labels,), the similarity to each of the gallery's names, from 0 to 1.
        threshold: The score at which the best label is accepted.
        reconstruction: The object's plane.
        shift_mm: (x, y), the object's offset from its enrolled position, or for cameras from the optical axis.
        rotation_degrees: The object's clockwise rotation relative to `template`.
        visible_fraction: The fraction of the object that was visible.
        image: (H, W, C), the object on the pixel grid of `template`.
        template: (H, W, C'), the best matching template.
        correlation: (2H - 1, 2W - 1), the normalized cross-correlation of `image` and `template`.
        diagnostics: What limits the reliability of the decision.
    """

    scores: Array
    threshold: float
    reconstruction: LightFieldReconstruction
    shift_mm: Array
    rotation_degrees: float
    visible_fraction: float
    image: Array
    template: Array
    correlation: Array
    diagnostics: list[Diagnostic]


@dataclass(frozen=True)
class GalleryInpaintingMetrics:
    """Records that hidden pixels were inpainted from the gallery."""

    def to_facts(self) -> dict[str, str]:
        """Return the report entries."""
        return {"filled_from": "the gallery"}


def identify_object(
    scene: LightFieldScene,
    gallery: GalleryIndex,
    disparity: float | None,
    cut_disparity: float | None,
    progress: ProgressCallback,
) -> PlaneCandidate:
    """Find the plane that best matches an enrolled object.

    Args:
        scene: The scene, whose geometry must define distances.
        gallery: The enrolled objects, and the thresholds.
        disparity: The object's plane. If it is None, every focused plane is tried.
        cut_disparity: Surfaces with a larger disparity are occluders. If it is None, it is estimated.
        progress: Receives the stage and the completed fraction.

    Returns:
        The accepted plane with the largest margin, or else the best plane that is not an occluder.
    """
    progress("finding the planes", 0)
    with log_stage(_logger, "identify object") as values:
        if disparity is None:
            candidate = _search_planes(scene, gallery, cut_disparity, progress)
        elif isinstance(scene, LensArrayScene):
            scene = _resize_to_search_window(scene, gallery, disparity)
            candidate = _evaluate_plane(scene, scene.reconstruct_scene(disparity, cut_disparity), gallery)
        else:
            candidate = _evaluate_plane(scene, scene.reconstruct_plane(disparity, cut_disparity), gallery)
        values.update(
            disparity=candidate.reconstruction.disparity,
            is_accepted=candidate.is_accepted,
            margin=candidate.margin,
            distance_threshold=candidate.distance_threshold,
            visible_fraction=candidate.comparison.visible_fraction,
            rotation_degrees=candidate.comparison.rotation_degrees,
        )
    return candidate


def _search_planes(
    scene: LightFieldScene, gallery: GalleryIndex, cut_disparity: float | None, progress: ProgressCallback
) -> PlaneCandidate:
    """Compare every focused plane behind `cut_disparity` with the gallery, and return the best."""
    disparities = [
        disparity
        for disparity in list_candidate_disparities(scene, gallery.config)
        if disparity < (cut_disparity or math.inf)
    ]
    candidates: list[PlaneCandidate] = []

    def try_plane(disparity: float) -> None:
        search_scene = _resize_to_search_window(scene, gallery, disparity)
        if (reconstruction := search_scene.reconstruct_plane(disparity, cut_disparity)) is not None:
            candidates.append(_evaluate_plane(search_scene, reconstruction, gallery))

    for index, disparity in enumerate(disparities):
        progress("comparing each plane with the gallery", 0.3 + 0.7 * index / len(disparities))
        try_plane(disparity)
    if candidates and isinstance(scene, LensArrayScene):
        # Behind an occluder, the plane of a dim object may go undetected, so its enrolled distance is tried too.
        best = max(candidates, key=lambda candidate: candidate.margin)
        disparity = scene.scale.to_disparity(gallery.entries[int(best.comparison.distances.argmin())].z_mm)
        ratio = gallery.config.object_depth_ratio
        is_tried = any(ratio < disparity / other < 1 / ratio for other in disparities)
        if not is_tried and min(disparities) < disparity < max(disparities):
            try_plane(disparity)
    if accepted := [candidate for candidate in candidates if candidate.is_accepted]:
        return max(accepted, key=lambda candidate: candidate.margin)

    default_reconstruction = scene.reconstruct_scene(None, cut_disparity)
    if not candidates:
        if scene.scale is None or default_reconstruction.disparity <= scene.scale.offset:
            raise InputError(NO_FOCUSED_PLANE_MESSAGE, z_mm=...)
        return _evaluate_plane(scene, default_reconstruction, gallery)
    occluder_disparity = min(default_reconstruction.occluder_disparities, default=math.inf)
    max_disparity = gallery.config.object_depth_ratio * occluder_disparity
    behind_occluder = [candidate for candidate in candidates if candidate.reconstruction.disparity < max_disparity]
    return max(behind_occluder or candidates, key=lambda candidate: candidate.margin)


def _resize_to_search_window(scene: LightFieldScene, gallery: GalleryIndex, disparity: float) -> LightFieldScene:
    """Return `scene`, for a lens array with the extent that matching reads on the plane at `disparity`."""
    if not isinstance(scene, LensArrayScene):
        return scene
    object_width, object_height = gallery.size_mm
    array_width, array_height = scene.array.size_mm
    # A plane image has the aspect ratio of the array.
    aspect_ratio = array_width / array_height
    search_border = (gallery.config.search_window_scale - 1) * max(object_width, object_height)
    required_width = max(object_width, object_height * aspect_ratio) + search_border * max(1, aspect_ratio)
    # No ray reaches beyond the field of view, so the size of a plane image is bounded whatever the templates' size.
    view_height, view_width = np.multiply(scene.field.view_shape, scene.array.pitch_mm / disparity)
    visible_width = array_width + max(view_width, view_height * aspect_ratio)
    return scene.copy_with_extent(float(min(required_width, _MAX_EXTENT_IN_FIELDS_OF_VIEW * visible_width)))


def _evaluate_plane(
    scene: LightFieldScene, reconstruction: LightFieldReconstruction, gallery: GalleryIndex
) -> PlaneCandidate:
    """Compare one reconstructed plane with the gallery."""
    config = gallery.config
    plane_image, _ = extract_plane_image(scene, reconstruction, config)
    is_color = reconstruction.image.shape[2] == 3
    comparison = gallery.get_matcher(is_color=is_color).compare_with_rotations(plane_image)
    label_distances = compute_min_distance_per_label(comparison.distances, gallery.labels)
    required_margin = gallery.get_required_margin(is_color=is_color)
    threshold = compute_distance_threshold(label_distances, required_margin, comparison.visible_fraction, config)
    margin = math.log((threshold + config.distance_floor + 1e-9) / (label_distances.min() + config.distance_floor))
    return PlaneCandidate(scene, reconstruction, plane_image, comparison, label_distances, threshold, margin)


def reconstruct_with_gallery(
    scene: LightFieldScene,
    gallery: GalleryIndex,
    disparity: float | None,
    cut_disparity: float | None,
    progress: ProgressCallback,
) -> LightFieldReconstruction:
    """Reconstruct the scene on an enrolled object's plane, if it has one, and inpaint hidden pixels from the gallery.

    Args:
        scene: The scene, whose geometry must define distances.
        gallery: The enrolled objects, and the thresholds.
        disparity: The plane to reconstruct. If it is None, it is searched for.
        cut_disparity: Surfaces with a larger disparity are occluders. If it is None, it is estimated.
        progress: Receives the stage and the completed fraction.

    Returns:
        The reconstruction, whose `visibility` is still zero at the inpainted pixels.
    """
    candidate = identify_object(scene, gallery, None, cut_disparity, progress) if disparity is None else None
    if candidate is None or not candidate.is_accepted:
        reconstruction = scene.reconstruct_scene(disparity, cut_disparity)
    else:
        reconstruction = candidate.reconstruction
        if isinstance(scene, LensArrayScene):  # the search used another extent
            reconstruction = scene.reconstruct_scene(reconstruction.disparity, cut_disparity)
        name = gallery.names[int(candidate.label_distances.argmin())]
        diagnostic = Diagnostic(DiagnosticCode.OBJECT_IN_GALLERY, subject=name)
        reconstruction = replace(reconstruction, diagnostics=[*reconstruction.diagnostics, diagnostic])
    if reconstruction.visibility.all() or scene.scale is None or reconstruction.disparity <= scene.scale.offset:
        return reconstruction
    return _inpaint_from_gallery(scene, reconstruction, gallery)


def _inpaint_from_gallery(
    scene: LightFieldScene, reconstruction: LightFieldReconstruction, gallery: GalleryIndex
) -> LightFieldReconstruction:
    """Inpaint the hidden pixels inside the object's bounding box."""
    with log_stage(_logger, "inpaint from gallery") as values:
        plane_image, box = extract_plane_image(scene, reconstruction, gallery.config)
        matcher = gallery.get_matcher(is_color=reconstruction.image.shape[2] == 3)
        comparison = matcher.compare_with_rotations(plane_image)
        probe = crop_plane_image(replace(comparison.probe, valid_mask=reconstruction.visibility > 0), box)
        is_partly_hidden = probe.valid_mask.any() and not probe.valid_mask.all()
        values.update(is_partly_hidden=is_partly_hidden, visible_fraction=comparison.visible_fraction)
        if not is_partly_hidden:
            return reconstruction
        image = reconstruction.image.copy()
        image[box] = inpaint_from_templates(probe, gallery.templates, comparison, gallery.config)
    return replace(reconstruction, image=image, metrics=(*reconstruction.metrics, GalleryInpaintingMetrics()))


def recognize_by_descriptors(
    scene: LightFieldScene, gallery: GalleryIndex, disparity: float | None, progress: ProgressCallback
) -> RecognitionResult:
    """Recognize the object from its visible pixels.

    Args:
        scene: The scene, whose geometry must define distances.
        gallery: The enrolled objects, and the thresholds.
        disparity: The object's plane. If it is None, every focused plane is tried.
        progress: Receives the stage and the completed fraction.

    Returns:
        The scores, and the evidence for them.
    """
    config = gallery.config
    candidate = identify_object(scene, gallery, disparity, None, progress)
    comparison = candidate.comparison
    best_index = int(comparison.distances.argmin())
    template = gallery.templates[best_index]
    shift_mm = comparison.shifts_mm[best_index]
    image, _ = comparison.probe.resample(template.window.translate(shift_mm))
    return RecognitionResult(
        scores=np.array([convert_distance_to_score(distance, config) for distance in candidate.label_distances]),
        threshold=convert_distance_to_score(candidate.distance_threshold, config),
        reconstruction=candidate.reconstruction,
        shift_mm=shift_mm - candidate.plane_image.transform[:2, 2],
        rotation_degrees=comparison.rotation_degrees,
        visible_fraction=comparison.visible_fraction,
        image=image,
        template=template.image.copy(),
        correlation=correlate_with_template(image, template).surface,
        diagnostics=_assess_candidate(scene, candidate, config),
    )


def _assess_candidate(scene: LightFieldScene, candidate: PlaneCandidate, config: RecognitionConfig) -> list[Diagnostic]:
    """List what limits the reliability of accepting or rejecting `candidate`."""
    diagnostics = [diagnostic for diagnostic in candidate.reconstruction.diagnostics if diagnostic.max_grade == "poor"]
    if candidate.is_accepted:
        diagnostics = relax_ray_inconsistency(diagnostics)
    visible_fraction = candidate.comparison.visible_fraction
    if visible_fraction < config.min_visible_fraction:
        # The arguments are swapped, because less visibility is worse.
        grade = assess_error(config.min_visible_fraction, visible_fraction, scene.config)
        diagnostics.append(
            Diagnostic(DiagnosticCode.OBJECT_MOSTLY_HIDDEN, grade, visible_fraction, config.min_visible_fraction)
        )
    best_distance = candidate.label_distances.min() + config.distance_floor
    second_best_distance = np.sort(np.append(candidate.label_distances, 1))[1] + config.distance_floor
    is_near_tie = candidate.is_accepted and math.log(second_best_distance / best_distance) < config.ambiguity_margin
    if abs(candidate.margin) < config.ambiguity_margin or is_near_tie:
        diagnostics.append(Diagnostic(DiagnosticCode.MATCH_AMBIGUOUS, "fair"))
    return diagnostics


def relax_ray_inconsistency(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    """Grade inconsistent rays as fair, for an accepted match. Other objects cause them, and blur creates no match."""
    return [
        replace(diagnostic, max_grade="fair")
        if diagnostic.code is DiagnosticCode.VISIBLE_RAYS_INCONSISTENT
        else diagnostic
        for diagnostic in diagnostics
    ]


def correlate_with_template(image: Array, template: PlaneImage) -> Correlation:
    """Return the normalized cross-correlation of an (H, W, C) image with `template`, in color only if both are."""
    channel_count = min(image.shape[2], template.image.shape[2])
    return compute_cross_correlation(
        convert_channels(image, channel_count), convert_channels(template.image, channel_count), normalize=True
    )
