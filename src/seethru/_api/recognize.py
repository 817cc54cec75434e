"""Recognizing a known object behind an occluder."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from seethru._api.gallery import Gallery, get_gallery_index
from seethru._api.previews import make_capture_thumbnail, render_previews
from seethru._api.result import Result
from seethru._api.result_files import ResultWriter
from seethru._core.arrays import Array, drop_singleton_channel
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.fork_safety import block_forks
from seethru._core.images import Encoding
from seethru._core.light_field import LightField
from seethru._core.messages import format_diagnostic
from seethru._core.options import RevealMethodChoice, validate_positive
from seethru._core.progress import ProgressCallback, resolve_progress_callback
from seethru._io.image_writer import write_image
from seethru._io.preview import apply_colormap
from seethru._io.writing import write_csv
from seethru._lightfield.ray_geometry import DepthScale, require_depth_scale
from seethru._lightfield.reconstruction import convert_disparities_to_mm, sort_diagnostics
from seethru._lightfield.scene import create_scene
from seethru._recognition.identification import RecognitionResult, recognize_by_descriptors
from seethru._recognition.recursive_pca import (
    RecursivePcaOptions,
    recognize_by_correlation,
    validate_recursive_pca_options,
)

MATCH_FILE_STEM_PATTERN = "object|template|correlation|scores"
_SUMMARY_CODES = {
    DiagnosticCode.OBJECT_RECOGNIZED,
    DiagnosticCode.OBJECT_UNKNOWN,
    DiagnosticCode.OBJECT_DISTANCE,
    DiagnosticCode.OBJECT_VISIBILITY,
}


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Match(Result):
    """Which known object a capture shows. `trust` grades the decision, whether or not it names an object.

    Attributes:
        name: The object's name, or None if it is not in the gallery.
        scores: The similarity to each name, from 0 to 1, best first.
        threshold: The score that the best name needed, for this capture and this gallery.
        z_mm: The object's distance, in millimeters.
        shift_mm: The object's (right, down) offset from its enrolled position, or for cameras from the optical axis.
        degrees: The object's clockwise rotation relative to its enrolled capture, to the nearest 10.
        seen: The fraction of the object that at least one view shows. The default method scores only that part.
        image: (H, W[, 3]), the object as it was scored, with hidden pixels inpainted.
        template: (H, W[, 3]), the most similar enrolled plane image.
        correlation: (2H - 1, 2W - 1), the normalized cross-correlation of `image` and `template`.
        planes_mm: The distance of every plane that was in focus, nearest first.
    """

    name: str | None
    scores: dict[str, float]
    threshold: float
    z_mm: float
    shift_mm: tuple[float, float]
    degrees: float
    seen: float
    image: Array
    template: Array
    correlation: Array
    planes_mm: list[float]
    _input_thumbnails: dict[str, Array] = field(default_factory=dict)
    _input_encoding: Encoding = field(default_factory=Encoding)
    _JOB = "recognize"
    _FILE_STEM_PATTERN = MATCH_FILE_STEM_PATTERN

    @property
    def remarks(self) -> tuple[str, ...]:
        """The messages of the diagnostics that limit the reliability of the decision."""
        return tuple(
            format_diagnostic(diagnostic) for diagnostic in self.diagnostics if diagnostic.code not in _SUMMARY_CODES
        )

    @property
    def facts(self) -> dict[str, Any]:
        """The decision and its measurements, as JSON values."""
        nearest_name, best_score = next(iter(self.scores.items()))
        return {
            "name": self.name,
            "nearest": nearest_name,
            "score": best_score,
            "threshold": self.threshold,
            "z_mm": self.z_mm,
            "seen_share": self.seen,
            "shift_mm": list(self.shift_mm),
            "degrees": self.degrees,
            "planes_mm": self.planes_mm,
            "scores": dict(self.scores),
        }

    def __repr__(self) -> str:
        return f"Match(name={self.name!r}, verdict={self.verdict!r})"

    def _write_files(self, writer: ResultWriter) -> None:
        writer.write_image("object", self.image, self._input_encoding)
        writer.write_image("template", self.template, self._input_encoding)
        write_image(writer.path / "correlation.pfm", self.correlation)
        write_csv(writer.path / "scores.csv", [{"name": name, "score": score} for name, score in self.scores.items()])
        best_name, best_score = next(iter(self.scores.items()))
        match_label = "Match" if self.name else "Unknown; nearest"
        previews = render_previews(
            self._input_thumbnails | {"Seen past the occluder": self.image}, self._input_encoding
        )
        previews[f"{match_label} ({best_score:.2f}): {best_name}"] = self.template
        writer.write_summary(previews | {"Correlation": apply_colormap(self.correlation.clip(0, 1))})

    def _get_preview_images(self) -> dict[str, Array]:
        return {self.name or "unknown": self.image, f"nearest: {next(iter(self.scores))}": self.template}


@block_forks
def recognize(
    field: LightField,
    gallery: Gallery,
    *,
    z_mm: float | None = None,
    method: RevealMethodChoice = "auto",
    components: int | None = None,
    threshold: float | None = None,
    block: int | None = None,
    iterations: int | None = None,
    progress: ProgressCallback | None = None,
) -> Match:
    """Find the object behind any occluder, and compare it with a gallery.

    Args:
        field: A capture by a lens array, a camera grid or posed cameras. It need not be the gallery's rig: objects are
            compared at their true size.
        gallery: The known objects.
        z_mm: The object's distance. By default every plane that is in focus is tried.
        method: `"auto"` compares only the visible pixels. `"recursive-pca"` is the method of Lee, Liliana and Shin:
            restoration, reconstruction, then correlation.
        components: For `"recursive-pca"`, as in `reveal`.
        threshold: For `"recursive-pca"`, as in `reveal`.
        block: For `"recursive-pca"`, as in `reveal`.
        iterations: For `"recursive-pca"`, as in `reveal`.
        progress: Called with the stage and the completed fraction.

    Returns:
        The name, or None; each name's score from 0 to 1; and the object's distance in millimeters.

    Examples:
        >>> from seethru.simulation import Plane, pick_up, subject, tree
        >>> gallery = Gallery.train({"astronaut": [subject("face")], "cat": [subject("cat face")]})
        >>> recognize(pick_up([Plane(subject("cat face"), z_mm=50), tree()]), gallery).name
        'cat'
    """
    scale = require_depth_scale(field, "recognition")
    index = get_gallery_index(gallery)
    progress = resolve_progress_callback(progress)
    validate_positive(z_mm=z_mm)
    options = validate_recursive_pca_options(method, RecursivePcaOptions(components, threshold, block, iterations))
    scene = create_scene(field)
    disparity = None if z_mm is None else scale.to_disparity(z_mm)
    if method == "auto":
        result = recognize_by_descriptors(scene, index, disparity, progress)
    else:
        result = recognize_by_correlation(scene, index, disparity, options, progress)
    match = _build_match(result, index.names, scale)
    return replace(match, _input_thumbnails=make_capture_thumbnail(field, match.z_mm), _input_encoding=field.encoding)


def _build_match(result: RecognitionResult, names: list[str], scale: DepthScale) -> Match:
    """Apply the threshold to the scores of `names`, and convert disparities to distances."""
    scores = {names[label]: float(result.scores[label]) for label in np.argsort(-result.scores, kind="stable")}
    nearest_name, best_score = next(iter(scores.items()))
    is_accepted = best_score >= result.threshold
    z_mm = scale.to_depth_mm(result.reconstruction.disparity)
    decision_code = DiagnosticCode.OBJECT_RECOGNIZED if is_accepted else DiagnosticCode.OBJECT_UNKNOWN
    return Match(
        name=nearest_name if is_accepted else None,
        scores=scores,
        threshold=result.threshold,
        z_mm=z_mm,
        shift_mm=(float(result.shift_mm[0]), float(result.shift_mm[1])),
        degrees=float(result.rotation_degrees),
        seen=result.visible_fraction,
        image=drop_singleton_channel(result.image),
        template=drop_singleton_channel(result.template),
        correlation=result.correlation,
        planes_mm=convert_disparities_to_mm(result.reconstruction.plane_disparities, scale),
        diagnostics=(
            Diagnostic(decision_code, value=best_score, threshold=result.threshold, subject=nearest_name),
            Diagnostic(DiagnosticCode.OBJECT_DISTANCE, value=z_mm),
            Diagnostic(DiagnosticCode.OBJECT_VISIBILITY, value=result.visible_fraction),
            *sort_diagnostics(result.diagnostics),
        ),
    )
