"""Diagnostics: typed statements about a result, from which its grade and its verdict are derived."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, get_args

from seethru._core.options import Grade

_GRADES: tuple[Grade, ...] = get_args(Grade)


class DiagnosticCode(StrEnum):
    """What a diagnostic states. Each value is the name in lower case, as it appears in `report.json`."""

    # Pipeline
    CAPTURE_CLASSIFIED = auto()
    NO_FRAME_FOUND = auto()
    LAYERS_SWAPPED = auto()
    LAYER_ORDER_AMBIGUOUS = auto()

    # Photos from a fixed camera
    LAYERS_SEPARATED = auto()
    SAVED_MIXING_APPLIED = auto()
    SAVED_MIXING_MISMATCH = auto()
    LAYERS_CORRELATED = auto()
    MIXING_RESIDUAL_HIGH = auto()
    LAYERS_NOISY = auto()
    LAYERS_EMPTY = auto()
    MIXING_INEXACT = auto()
    MIXING_NEGATIVE = auto()
    PIXELS_CLIPPED = auto()
    IMPROVEMENT_SMALL = auto()
    IMPROVEMENT_NEGLIGIBLE = auto()
    REFLECTION_REMAINS = auto()
    FALLBACK_TO_INPUT = auto()
    ONLY_LIGHTING_CHANGED = auto()
    ONLY_TRANSIENT_CHANGED = auto()
    ONLY_DETAIL_CHANGED = auto()
    REFLECTION_CONSTANT = auto()
    FLASH_TOO_WEAK = auto()
    FLASH_ASSUMED = auto()
    COULD_BE_FLASH = auto()
    CAMERA_MOVED = auto()
    COLOR_PATTERN_AMBIGUOUS = auto()
    CHANNELS_UNMIXED = auto()
    SHOW_THROUGH_REMOVED = auto()
    SHOW_THROUGH_REMAINS = auto()
    PAGE_MISALIGNED = auto()

    # Handheld sweeps
    REFLECTION_REMOVED = auto()
    OCCLUDER_REMOVED = auto()
    TRANSIENTS_REMOVED = auto()
    MASKED_PIXELS_REPLACED = auto()
    NO_OBSTRUCTION_FOUND = auto()
    FRAMES_INCONSISTENT = auto()
    MOVING_OBJECT_NOT_REMOVABLE = auto()
    MOVING_OBJECT_REMAINS = auto()
    OBSTRUCTION_TRACES_REMAIN = auto()
    RESULT_INCONSISTENT = auto()
    SINGLE_FRAME_SUPPORT = auto()
    FRAMES_DROPPED = auto()
    PIXELS_INPAINTED = auto()
    COULD_BE_OCCLUDER = auto()
    COULD_BE_REFLECTION = auto()

    # Light fields
    NO_OCCLUDER_FOUND = auto()
    NOTHING_REMOVED = auto()
    FOCUSED_THROUGH_DENSE_OCCLUDER = auto()
    SCENE_DISTANCE = auto()
    ALL_PIXELS_SEEN = auto()
    APERTURE_TOO_SMALL = auto()
    FOREGROUND_OBJECT_RETAINED = auto()
    TOO_FEW_VIEWS = auto()
    OCCLUSION_TOO_DENSE = auto()
    DEPTH_CUT_AMBIGUOUS = auto()
    HIDDEN_SCENE_INCONSISTENT = auto()
    OCCLUDER_HAZE_REMAINS = auto()
    OCCLUDER_TOO_FINE = auto()
    VIEWS_UNMATCHED = auto()
    VIEWS_UNMATCHED_THROUGH_OCCLUDER = auto()
    NO_PARALLAX = auto()
    SCENE_PLANAR = auto()
    VIEW_POSITIONS_INCONSISTENT = auto()
    POSE_ERROR_HIGH = auto()
    POSES_CORRECTED = auto()
    GRID_AXES_SWAPPED = auto()
    POSE_DIRECTION_REVERSED = auto()
    SURFACE_NOT_OPAQUE = auto()
    PLANE_NOT_IN_FOCUS = auto()
    SOLID_OBJECT_REMOVED = auto()
    FARTHER_PLANE_FOUND = auto()
    VISIBLE_RAYS_INCONSISTENT = auto()
    DISPARITY_ESTIMATED = auto()
    NEAREST_DISPARITY = auto()
    FARTHEST_DISPARITY = auto()
    NEAREST_DISTANCE = auto()
    FARTHEST_DISTANCE = auto()
    DISPARITY_MATCHES_FEW = auto()
    DISPARITY_MOSTLY_INTERPOLATED = auto()

    # Recognition
    OBJECT_RECOGNIZED = auto()
    OBJECT_UNKNOWN = auto()
    OBJECT_DISTANCE = auto()
    OBJECT_VISIBILITY = auto()
    OBJECT_IN_GALLERY = auto()
    OBJECT_NOT_IN_GALLERY = auto()
    OBJECT_MOSTLY_HIDDEN = auto()
    MATCH_AMBIGUOUS = auto()
    GALLERY_FIT_POOR = auto()
    GALLERY_FIT_LOOSE = auto()


@dataclass(frozen=True)
class Diagnostic:
    """One statement about a result: what was done, or what limits its reliability.

    Attributes:
        code: What is stated.
        max_grade: The best `trust` that a result with this diagnostic can have.
        value: The measurement that the statement rests on, if any.
        threshold: The limit that `value` was compared with, in the same unit.
        suggested_option: The name and value of a keyword argument that may improve the result.
        subject: The file, frame or gallery entry that the statement is about.
    """

    code: DiagnosticCode
    max_grade: Grade = "good"
    value: float | None = None
    threshold: float | None = None
    suggested_option: tuple[str, object] | None = None
    subject: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the fields that are set, as JSON values. A suggestion of any value has the value null."""
        fields: dict[str, Any] = {"code": self.code.value, "max_grade": self.max_grade}
        fields |= {
            name: float(number) for name in ("value", "threshold") if (number := getattr(self, name)) is not None
        }
        if self.suggested_option:
            name, value = self.suggested_option
            fields["suggested_option"] = {name: None if value is ... else value}
        return fields if self.subject is None else fields | {"subject": self.subject}


def assess_metric(value: float, thresholds: tuple[float, float]) -> Grade:
    """Return "fair" if `value` exceeds the first threshold, "poor" if it exceeds the second, and otherwise "good"."""
    return _GRADES[sum(value > threshold for threshold in thresholds)]


def check_metric(
    code: DiagnosticCode, value: float, thresholds: tuple[float, float], *, subject: str | None = None
) -> list[Diagnostic]:
    """Return a diagnostic with `code`, graded by `assess_metric`, or none if `value` is within `thresholds`."""
    grade = assess_metric(value, thresholds)
    return [] if grade == "good" else [Diagnostic(code, grade, value, thresholds[0], subject=subject)]


def select_worst_grade(*grades: Grade) -> Grade:
    """Return the worst of `grades`."""
    return max(grades, key=_GRADES.index)


def compute_grade(diagnostics: Iterable[Diagnostic]) -> Grade:
    """Return the `trust` of a result: the worst `max_grade` among its diagnostics."""
    return select_worst_grade("good", *(diagnostic.max_grade for diagnostic in diagnostics))


def format_percentage(fraction: float) -> str:
    """Format a fraction as a percentage that is never rounded to zero."""
    return "less than 0.1%" if fraction < 0.001 else f"{fraction:.1%}"
