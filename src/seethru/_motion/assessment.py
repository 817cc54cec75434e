"""The diagnostics and the reported metrics of a reconstruction from moving layers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seethru._core.diagnostics import Diagnostic, DiagnosticCode, assess_metric
from seethru._motion.analysis import MotionAnalysis
from seethru._motion.config import MotionConfig
from seethru._motion.planes import compute_plane_displacements
from seethru._motion.result import MotionReconstruction

_REMOVAL_CODES = {
    "reflection": DiagnosticCode.REFLECTION_REMOVED,
    "occluder": DiagnosticCode.OCCLUDER_REMOVED,
    "both": DiagnosticCode.OCCLUDER_REMOVED,
    "passers-by": DiagnosticCode.TRANSIENTS_REMOVED,
    "masked": DiagnosticCode.MASKED_PIXELS_REPLACED,
}
# The obstruction type is ambiguous if the occluder's score is within this factor of its threshold.
_AMBIGUITY_FACTOR = 1.5


@dataclass(frozen=True, kw_only=True)
class MotionMetrics:
    """What the motion engine estimated or assumed. Indices are 0-based here, and 1-based in the facts.

    Attributes:
        tone: The tone curve under which the layers add.
        tone_coefficients: The cubic correction of that curve.
        reference_index: The frame that was cleaned.
        used_indices: The frames that were used, in order.
        dropped_indices: The frames that had too little in common with the reference.
        relative_motion_px: For each frame that was used, the mean displacement between the two layers.
        explained_fraction: The fraction of the aligned frames' differences that a reflection explains.
        removed_magnitude: The size of what was removed, in sRGB values.
        predicted_error: The scene's expected error, in sRGB values.
    """

    tone: str
    tone_coefficients: tuple[float, ...]
    reference_index: int
    used_indices: list[int]
    dropped_indices: tuple[int, ...]
    relative_motion_px: list[float]
    explained_fraction: float
    removed_magnitude: float
    predicted_error: float

    def to_facts(self) -> dict[str, Any]:
        return {
            "tone": self.tone,
            "tone_exponent": 2.2 if self.tone == "srgb" else 1.0,
            "bend": list(self.tone_coefficients),
            "frames_left_out": [index + 1 for index in self.dropped_indices],
            "reference_frame": self.reference_index + 1,
            "frames_used": [index + 1 for index in self.used_indices],
            "layers_apart_px": self.relative_motion_px,
            "explained_share": round(self.explained_fraction, 3),
            "change": self.removed_magnitude,
            "expected_error": self.predicted_error,
        }


def build_motion_metrics(result: MotionReconstruction, analysis: MotionAnalysis) -> MotionMetrics:
    """Collect the metrics of `result`, which was reconstructed from `analysis`."""
    frame_indices = result.sequence.frame_indices
    order = np.argsort(frame_indices)
    planes, shape = result.planes, analysis.frames.shape
    relative_motion_px = []
    if planes.foreground is not None:
        scale = result.sequence.shape[1] / shape[1]
        distances = scale * compute_plane_displacements(planes.scene, planes.foreground, shape)
        relative_motion_px = distances[order].astype(float).round(1).tolist()
    return MotionMetrics(
        tone=analysis.sequence.curve.tone,
        tone_coefficients=tuple(result.sequence.curve.tone_coefficients),
        reference_index=int(frame_indices[0]),
        used_indices=frame_indices[order].tolist(),
        dropped_indices=analysis.dropped_indices,
        relative_motion_px=relative_motion_px,
        explained_fraction=result.explained_fraction,
        removed_magnitude=result.removed_magnitude,
        predicted_error=result.predicted_error,
    )


def assess_motion_reconstruction(
    result: MotionReconstruction,
    analysis: MotionAnalysis,
    reference_name: str,
    *,
    is_type_explicit: bool,
    is_scene_explicit: bool,
) -> list[Diagnostic]:
    """Return the diagnostics of `result`, starting with what was done.

    Args:
        result: The reconstruction.
        analysis: The analysis that it started from, which holds the thresholds.
        reference_name: What to call the reference frame.
        is_type_explicit: Whether the caller chose the obstruction type.
        is_scene_explicit: Whether the caller chose which layer is the scene.
    """
    config, obstruction_type = analysis.config, result.obstruction_type
    has_unremoved_object = result.unremoved_fraction > config.occluder.min_fraction
    if obstruction_type is None:
        if has_unremoved_object:
            return [Diagnostic(DiagnosticCode.MOVING_OBJECT_NOT_REMOVABLE, "poor", subject=reference_name)]
        if result.is_inconsistent:
            return [Diagnostic(DiagnosticCode.FRAMES_INCONSISTENT, "poor", subject=reference_name)]
        # An obstruction at the scene's distance moves with it, so no sweep can rule one out.
        return [Diagnostic(DiagnosticCode.NO_OBSTRUCTION_FOUND, "fair", subject=reference_name)]

    covered_fraction = None if obstruction_type == "reflection" else float(result.opacity.mean())
    diagnostics = [Diagnostic(_REMOVAL_CODES[obstruction_type], value=covered_fraction, subject=reference_name)]
    if obstruction_type == "both":
        diagnostics.append(Diagnostic(DiagnosticCode.REFLECTION_REMOVED, subject="it"))
    if obstruction_type != "masked":
        diagnostics += _assess_error_ratio(result, config)
    if obstruction_type == "passers-by" and _compute_single_frame_fraction(result) > config.max_single_frame_fraction:
        diagnostics.append(Diagnostic(DiagnosticCode.SINGLE_FRAME_SUPPORT, "fair"))
    if has_unremoved_object:
        diagnostics.append(Diagnostic(DiagnosticCode.MOVING_OBJECT_REMAINS, "fair", result.unremoved_fraction))
    if len(result.sequence.frame_indices) < min(len(result.sequence.pixels), config.max_frame_count):
        diagnostics.append(Diagnostic(DiagnosticCode.FRAMES_DROPPED, "fair"))
    if inpainted_fraction := float(np.mean(result.visibility == 0)):
        grade = assess_metric(inpainted_fraction, config.inpainted_fraction_thresholds)
        diagnostics.append(
            Diagnostic(
                DiagnosticCode.PIXELS_INPAINTED, grade, inpainted_fraction, config.inpainted_fraction_thresholds[0]
            )
        )
    if not is_scene_explicit and result.is_order_ambiguous:
        diagnostics.append(Diagnostic(DiagnosticCode.LAYER_ORDER_AMBIGUOUS, "fair", suggested_option=("scene", 2)))
    if not is_type_explicit and obstruction_type in ("reflection", "occluder") and _is_type_ambiguous(analysis):
        if obstruction_type == "reflection":
            code, alternative = DiagnosticCode.COULD_BE_OCCLUDER, "occluder"
        else:
            code, alternative = DiagnosticCode.COULD_BE_REFLECTION, "reflection"
        diagnostics.append(Diagnostic(code, suggested_option=("obstruction", alternative)))
    return diagnostics


def _assess_error_ratio(result: MotionReconstruction, config: MotionConfig) -> list[Diagnostic]:
    """Compare the predicted error with the size of what was removed."""
    thresholds, error_ratio = result.get_error_ratio_thresholds(config), result.error_ratio
    if error_ratio > thresholds[1]:
        return [Diagnostic(DiagnosticCode.RESULT_INCONSISTENT, "poor", error_ratio, thresholds[1])]
    if error_ratio > thresholds[0] or result.is_incomplete:
        return [Diagnostic(DiagnosticCode.OBSTRUCTION_TRACES_REMAIN, "fair", error_ratio, thresholds[0])]
    return []


def _is_type_ambiguous(analysis: MotionAnalysis) -> bool:
    ratio = analysis.selector.occluder_score / analysis.config.evidence.min_occluder_score
    return 1 / _AMBIGUITY_FACTOR < ratio < _AMBIGUITY_FACTOR


def _compute_single_frame_fraction(result: MotionReconstruction) -> float:
    """Return the fraction of the replaced pixels that at most one frame shows."""
    frame_counts = result.visibility[result.opacity > 0.5] * len(result.sequence.frame_indices)
    return float(np.mean(frame_counts < 1.5)) if frame_counts.size else 0.0
