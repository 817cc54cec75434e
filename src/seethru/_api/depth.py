"""Disparity and depth from a light field."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seethru._api.previews import make_capture_thumbnail, render_previews
from seethru._api.result import Result
from seethru._api.result_files import ResultWriter
from seethru._core.arrays import Array, quantize_image
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.geometry import Sweep
from seethru._core.images import Encoding
from seethru._core.light_field import LightField, validate_light_field
from seethru._core.messages import format_diagnostic
from seethru._core.progress import ProgressCallback, resolve_progress_callback
from seethru._io.image_writer import write_image
from seethru._io.preview import apply_colormap, render_with_colorbar
from seethru._lightfield.disparity import estimate_disparity_map
from seethru._lightfield.multi_view_scene import MultiViewScene, RigMetrics
from seethru._lightfield.reconstruction import sort_diagnostics

DEPTH_FILE_STEM_PATTERN = "disparity|confidence|depth-mm"
_RANGE_QUANTILES = (0.005, 0.995)
# With fewer confident pixels than this fraction, ranges are computed over all pixels.
_MIN_CONFIDENT_FRACTION = 0.01


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Depth(Result):
    """The disparity and distance of each pixel of the middle view.

    Attributes:
        disparity: (H, W) float32, in pixels per view step: the value that brings the pixel into focus in `refocus`.
        confidence: (H, W) float32, from 0, where the value is interpolated from the pixel's surroundings, to 1.
        z_mm: (H, W) float32 distances, infinite at or beyond the horizon; None without a geometry.
        near_is_larger: False if the grid is reversed, so that nearer points have smaller disparities.
        diagnostics: What was estimated and what limits its reliability. `trust` and `verdict` derive from them.
    """

    disparity: Array
    confidence: Array
    z_mm: Array | None = None
    near_is_larger: bool = True
    _rig_metrics: RigMetrics
    _min_confidence: float
    _input_thumbnails: dict[str, Array]
    _input_encoding: Encoding
    _JOB = "disparity"
    _FILE_STEM_PATTERN = DEPTH_FILE_STEM_PATTERN

    @property
    def limits(self) -> tuple[float, float]:
        """The disparity range that `coloured` spans, which holds 99% of the confident pixels."""
        low, high = np.quantile(self._select_confident(self.disparity), _RANGE_QUANTILES)
        return float(low), float(high)

    @property
    def remarks(self) -> tuple[str, ...]:
        """The messages of the diagnostics that report a problem or a correction."""
        summary = self._list_summary_diagnostics()
        return tuple(format_diagnostic(diagnostic) for diagnostic in self.diagnostics if diagnostic not in summary)

    @property
    def facts(self) -> dict[str, Any]:
        """The ranges of disparity and distance, the fraction of confident pixels, and the rig's measurements."""
        return {
            "disparity_range": list(self.limits),
            "z_mm_range": self._compute_distance_range(),
            "sure_share": self._compute_confident_fraction(),
            **self._rig_metrics.to_facts(),
        }

    @block_forks
    def coloured(self) -> Array:
        """Return the disparity as (H, W, 3) uint8 in the Turbo colormap, from blue at the lower of `limits` to red."""
        low, high = self.limits
        return apply_colormap((self.disparity.clip(low, high) - low) / max(high - low, 1e-9))

    def _compute_confident_fraction(self) -> float:
        return float(np.mean(self.confidence > self._min_confidence))

    def _select_confident(self, values: Array) -> Array:
        if self._compute_confident_fraction() > _MIN_CONFIDENT_FRACTION:
            return values[self.confidence > self._min_confidence]
        return values

    def _compute_distance_range(self) -> list[float] | None:
        distances = np.zeros(0) if self.z_mm is None else self._select_confident(self.z_mm)
        finite_distances = distances[np.isfinite(distances)]
        return np.quantile(finite_distances, _RANGE_QUANTILES).tolist() if finite_distances.size else None

    def _list_summary_diagnostics(self) -> list[Diagnostic]:
        farthest, nearest = self.limits if self.near_is_larger else self.limits[::-1]
        summary = [
            Diagnostic(DiagnosticCode.DISPARITY_ESTIMATED, value=self._compute_confident_fraction()),
            Diagnostic(DiagnosticCode.NEAREST_DISPARITY, value=nearest),
            Diagnostic(DiagnosticCode.FARTHEST_DISPARITY, value=farthest),
        ]
        if distance_range := self._compute_distance_range():
            summary.append(Diagnostic(DiagnosticCode.NEAREST_DISTANCE, value=distance_range[0]))
            summary.append(Diagnostic(DiagnosticCode.FARTHEST_DISTANCE, value=distance_range[1]))
        return summary

    def _write_files(self, writer: ResultWriter) -> None:
        previews = render_previews(self._input_thumbnails, self._input_encoding)
        write_image(writer.path / "disparity.pfm", self.disparity)
        previews["Disparity (red is near)"] = disparity_image = render_with_colorbar(
            self.disparity, self.limits, "disparity, pixels per view", reverse=not self.near_is_larger
        )
        writer.write_image("disparity", disparity_image)
        if self.z_mm is not None:
            write_image(writer.path / "depth-mm.pfm", self.z_mm)
            if distance_range := self._compute_distance_range():
                nearest, farthest = distance_range
                previews["Depth"] = render_with_colorbar(self.z_mm, (nearest, farthest), "distance, mm", reverse=True)
                writer.write_image("depth-mm", previews["Depth"])
        writer.write_fraction_map("confidence", self.confidence)
        writer.write_summary({**previews, "Confidence": quantize_image(self.confidence, np.uint8)})

    def _get_preview_images(self) -> dict[str, Array]:
        return {"disparity": self.coloured(), "confidence": self.confidence}

    def __repr__(self) -> str:
        return f"Depth(shape={self.disparity.shape}, verdict={self.verdict!r})"


@block_forks
def estimate_depth(field: LightField, *, progress: ProgressCallback | None = None) -> Depth:
    """Estimate the disparity, confidence and, given a geometry, distance of every pixel of the middle view.

    The disparity range, the direction of the grid's axes and the drift of an unrectified rig are estimated too.

    Args:
        field: A grid of views, posed views, or a lens array, whose middle lens's view is then mapped.
        progress: Called with the stage's name and the completed fraction.

    Returns:
        (H, W) maps: disparity in pixels per view step, confidence from 0 to 1, and distance in millimetres.

    Examples:
        >>> from seethru.simulation.light_fields import obstructed_light_field
        >>> simulated = obstructed_light_field(None, shape=(96, 96))
        >>> depth = estimate_depth(simulated.field)
        >>> bool(np.median(abs(depth.disparity - simulated.disparity)) < 0.03)
        True
    """
    validate_light_field(field)
    if isinstance(field.geometry, Sweep):
        raise InputError("disparity needs a grid of views or their poses; for a sweep, use reveal")
    scene = MultiViewScene(field)
    disparity, confidence, diagnostics = estimate_disparity_map(scene, resolve_progress_callback(progress))
    depth = Depth(
        disparity=scene.reference_disparity.disparity_sign * disparity,
        confidence=confidence,
        z_mm=None if scene.scale is None else scene.scale.to_depth_map(disparity),
        near_is_larger=scene.reference_disparity.disparity_sign > 0,
        diagnostics=tuple(sort_diagnostics(diagnostics)),
        _rig_metrics=scene.collect_metrics(),
        _min_confidence=scene.config.min_confidence,
        _input_thumbnails=make_capture_thumbnail(field),
        _input_encoding=field.encoding,
    )
    return replace(depth, diagnostics=(*depth._list_summary_diagnostics(), *depth.diagnostics))


@block_forks
def estimate_disparity(field: LightField, *, progress: ProgressCallback | None = None) -> Array:
    """Return the (H, W) float32 disparity of the middle view, in pixels per view step. See `estimate_depth`.

    Examples:
        >>> from seethru.simulation import Layer, picture, render_light_field
        >>> wall = render_light_field([Layer(picture("gravel"), 1.5)], shape=(48, 64), grid=(3, 3))
        >>> round(float(np.median(estimate_disparity(wall.field))), 1)
        1.5
    """
    return estimate_depth(field, progress=progress).disparity
