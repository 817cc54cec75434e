"""The method for frames in which the obstruction moves relative to the scene: sweeps and passers-by."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from seethru._core.arrays import Array, normalize_to_float
from seethru._core.errors import InputError
from seethru._core.images import ImageStack
from seethru._core.progress import ProgressCallback
from seethru._motion.analysis import MotionAnalysis, UnusableSequence
from seethru._motion.assessment import assess_motion_reconstruction, build_motion_metrics
from seethru._motion.reconstruction import reconstruct_sequence
from seethru._motion.result import ObstructionType
from seethru._pipeline.classify import CaptureInfo
from seethru._pipeline.reconstruction import CaptureType, Reconstruction, RemovedObstruction
from seethru._pipeline.request import Request

_REMOVED_OBSTRUCTIONS: dict[ObstructionType | None, RemovedObstruction] = {
    None: "none",
    "reflection": "reflection",
    "occluder": "occluder",
    "passers-by": "occluder",
    "masked": "occluder",
    "both": "both",
}


@dataclass(frozen=True, kw_only=True)
class MovingLayerMetrics:
    """How the frames were separated.

    Attributes:
        capture_type: How they were captured.
        source: What the scene comes from: "blend", "linear", or "photo" if nothing was removed.
        is_order_ambiguous: Whether the reflection could be the scene.
    """

    capture_type: CaptureType
    source: str
    is_order_ambiguous: bool

    def to_facts(self) -> dict[str, Any]:
        return {"capture": self.capture_type, "used": self.source, "scene_tie": self.is_order_ambiguous}


def reconstruct_frames(
    stack: ImageStack, info: CaptureInfo, request: Request, progress: ProgressCallback
) -> Reconstruction:
    """Remove a reflection, an occluder or passers-by from the reference frame. This is a `Method`."""
    assert info.features is not None
    if info.capture_type == "moving":
        stack, analysis = info.features.sorted_stack, info.features.sweep_analysis
    else:
        analysis = info.features.fixed_analysis
    return reconstruct_from_analysis(stack, require_usable(analysis), info.capture_type, request, progress)


def require_usable(analysis: MotionAnalysis | UnusableSequence) -> MotionAnalysis:
    """Return `analysis`, or raise InputError with the reason why the frames are unusable."""
    if isinstance(analysis, UnusableSequence):
        raise InputError(analysis.reason)
    return analysis


def reconstruct_from_analysis(
    stack: ImageStack, analysis: MotionAnalysis, capture_type: CaptureType, request: Request, progress: ProgressCallback
) -> Reconstruction:
    """Run the motion engine.

    Args:
        stack: The frames that were analyzed.
        analysis: Their motion.
        capture_type: How they were captured.
        request: The options. With `occlusion.masks`, the pixels that are missing from `stack` are the occluder.
        progress: Receives each stage and the finished fraction.
    """
    requested_type: ObstructionType | None = None if request.obstruction == "auto" else request.obstruction
    if request.occlusion.masks is not None:
        requested_type = "masked"
    uses_network, scene_number = request.fit.method == "auto", request.fit.scene
    result = reconstruct_sequence(analysis, requested_type, progress, use_network=uses_network)
    sequence = result.sequence
    reference_index = int(sequence.frame_indices[0])
    diagnostics = assess_motion_reconstruction(
        result,
        analysis,
        "the middle view" if analysis.is_light_field else _describe_frame(stack.names[reference_index]),
        is_type_explicit=requested_type is not None,
        is_scene_explicit=scene_number is not None,
    )
    summary = MovingLayerMetrics(
        capture_type=capture_type,
        source="photo" if result.obstruction_type is None else "blend" if uses_network else "linear",
        is_order_ambiguous=scene_number is None and result.is_order_ambiguous,
    )
    is_fully_visible = not request.splits_reference and stack.valid_mask is None and result.visibility.all()
    reconstruction = Reconstruction(
        capture_type=capture_type,
        obstruction=_REMOVED_OBSTRUCTIONS[result.obstruction_type],
        layers=result.layers[::-1] if scene_number == 2 and result.obstruction_type else result.layers,
        encoding=stack.encoding,
        diagnostics=tuple(diagnostics),
        metrics=(summary, build_motion_metrics(result, analysis)),
        visibility=None if is_fully_visible else result.visibility,
        opacity=result.opacity,
        reference_index=reference_index,
        mixing_weights=np.repeat(result.exposures[:, None], 2, 1),
    )
    if not request.splits_reference:
        return reconstruction
    aligned_images: dict[int, Array] = {
        int(sequence.frame_indices[index]): sequence.warp_frame(result.scene_motion, index)
        for index in np.argsort(sequence.frame_indices)
        if request.keep_aligned
    }
    reference_image = normalize_to_float(stack.pixels[reference_index])
    return replace(reconstruction, reference_image=reference_image, aligned_images=aligned_images)


def _describe_frame(name: str) -> str:
    """Name the reference frame by its file. Other names count from 1, which would contradict the option `reference`."""
    return Path(name).name if Path(name).is_file() or name.endswith(" ms)") else "the reference frame"
