"""The result of a light-field reconstruction, for any geometry, and its assessment."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from seethru._core.arrays import Array
from seethru._core.diagnostics import Diagnostic, DiagnosticCode, compute_grade
from seethru._core.metrics import Metrics
from seethru._core.options import Grade
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.occluder_surface import OccluderSurface
from seethru._lightfield.ray_geometry import DepthScale


@dataclass(frozen=True, eq=False, kw_only=True)
class LightFieldReconstruction:
    """A scene without its occluder, in the output frame. Disparities are in pixels per view step, larger for nearer.

    Attributes:
        image: (H, W, C) floats in 0..1, inpainted where `visibility` is zero.
        visibility: (H, W), the number of unoccluded views divided by the number of views that cover each pixel.
        opacity: (H, W), the opacity of the removed occluder.
        disparity: The typical disparity of the recovered surface.
        disparity_map: (H, W), the disparity of each pixel, if the scene is not modeled as a single plane.
        occluder_surface: The occluder, if it was segmented in the reference view.
        occluder_disparities: The planes that occlude rays, nearest first.
        plane_disparities: Every plane on which something is in focus, nearest first.
        summary_override: What was done, if that was not the removal of an occluder.
        diagnostics: What limits the reliability of the result.
        metrics: The measurements of each stage. A later entry overrides the report keys of an earlier one.
    """

    image: Array
    visibility: Array
    opacity: Array
    disparity: float
    disparity_map: Array | None = None
    occluder_surface: OccluderSurface | None = None
    occluder_disparities: list[float] = field(default_factory=list)
    plane_disparities: list[float] = field(default_factory=list)
    summary_override: Diagnostic | None = None
    diagnostics: list[Diagnostic] = field(default_factory=list)
    metrics: tuple[Metrics, ...] = ()


def assess_error(value: float, threshold: float, config: LightFieldConfig = LightFieldConfig()) -> Grade:
    """Return "fair" or "poor" for an error `value` that exceeds `threshold`, depending on their ratio."""
    return "fair" if value < config.poor_grade_factor * threshold else "poor"


def sort_diagnostics(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Return `diagnostics` with the worst grade first, and otherwise in their original order."""
    return sorted(diagnostics, key=lambda diagnostic: ("poor", "fair", "good").index(diagnostic.max_grade))


def assess_reconstruction(
    reconstruction: LightFieldReconstruction,
    scale: DepthScale | None,
    config: LightFieldConfig = LightFieldConfig(),
) -> tuple[Diagnostic, ...]:
    """List what was done and what limits the result's reliability.

    Args:
        reconstruction: The result to assess.
        scale: Converts disparity to distance. If it is not None, the scene's distance is stated too.
        config: The thresholds.

    Returns:
        The statement of what was done, the scene's distance and visibility, then the rest with the worst grade first.
    """
    occluded_fraction = float(reconstruction.opacity.mean())
    inpainted_mask = reconstruction.visibility == 0
    inpainted_fraction = float(np.mean(inpainted_mask))
    diagnostics = list(reconstruction.diagnostics)
    # Pixels outside every view's field of view were not occluded, so they do not lower the grade.
    unrecovered_fraction = float(np.mean(inpainted_mask & (reconstruction.opacity > 0)))
    if unrecovered_fraction > config.max_inpainted_fraction and reconstruction.summary_override is None:
        grade = assess_error(unrecovered_fraction, config.max_inpainted_fraction, config)
        diagnostics.append(
            Diagnostic(DiagnosticCode.APERTURE_TOO_SMALL, grade, unrecovered_fraction, config.max_inpainted_fraction)
        )

    if reconstruction.summary_override is not None:
        summary = reconstruction.summary_override
    elif occluded_fraction:
        summary = Diagnostic(DiagnosticCode.OCCLUDER_REMOVED, value=occluded_fraction, subject="the image")
    else:
        is_reliable = compute_grade(diagnostics) == "good"
        summary = Diagnostic(DiagnosticCode.NO_OCCLUDER_FOUND if is_reliable else DiagnosticCode.NOTHING_REMOVED)

    details = []
    if reconstruction.summary_override is not None or occluded_fraction or inpainted_fraction:
        distances_mm = convert_disparities_to_mm([reconstruction.disparity], scale)
        details += [Diagnostic(DiagnosticCode.SCENE_DISTANCE, value=z_mm) for z_mm in distances_mm]
    if inpainted_fraction:
        details.append(Diagnostic(DiagnosticCode.PIXELS_INPAINTED, value=inpainted_fraction))
    elif summary.code is DiagnosticCode.OCCLUDER_REMOVED:
        details.append(Diagnostic(DiagnosticCode.ALL_PIXELS_SEEN))
    return summary, *details, *sort_diagnostics(diagnostics)


def convert_disparities_to_mm(disparities: list[float], scale: DepthScale | None) -> list[float]:
    """Return the distances in millimeters of the `disparities` that are nearer than infinity; none without `scale`."""
    return [scale.to_depth_mm(disparity) for disparity in disparities if scale and disparity > scale.offset]
