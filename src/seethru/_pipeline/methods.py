"""Running the pipeline: classify a capture, and call the method for its capture type and obstruction."""

import importlib
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from seethru._core.diagnostics import compute_grade
from seethru._core.errors import InputError
from seethru._core.images import ImageStack
from seethru._core.options import reject_unused_options
from seethru._core.progress import ProgressCallback, scale_progress
from seethru._core.stage_logging import log_stage
from seethru._io.file_metadata import copy_file_metadata
from seethru._io.paths import sort_naturally
from seethru._pipeline.classify import CaptureInfo, ObstructionType, classify_capture
from seethru._pipeline.load import Capture
from seethru._pipeline.reconstruction import CaptureType, Reconstruction
from seethru._pipeline.request import Request
from seethru._separation.fitting.sampling import validate_scene_number

_logger = logging.getLogger(__name__)

Method = Callable[[Capture, CaptureInfo, Request, ProgressCallback], Reconstruction]

METHODS: dict[tuple[CaptureType, ObstructionType], str] = {
    ("fixed", "reflection"): "fixed_camera:separate_photos",
    ("flash", "reflection"): "fixed_camera:separate_photos",
    ("mosaic", "reflection"): "fixed_camera:separate_photos",
    ("two-sided", "reflection"): "fixed_camera:separate_page",
    ("fixed", "occluder"): "moving_layers:reconstruct_frames",
    ("moving", "reflection"): "moving_layers:reconstruct_frames",
    ("moving", "occluder"): "moving_layers:reconstruct_frames",
    ("moving", "auto"): "moving_layers:reconstruct_frames",
    ("light-field", "reflection"): "light_fields:remove_reflection",
    ("light-field", "occluder"): "light_fields:remove_occluder",
    ("light-field", "auto"): "light_fields:remove_any_obstruction",
}
"""Each `Method` as "module:function" in this package. It is imported on first use, which keeps start-up short."""


def run_pipeline(capture: Capture, request: Request, progress: ProgressCallback) -> Reconstruction:
    """Classify `capture` and reconstruct its scene. Every interface calls this.

    Args:
        capture: The loaded capture.
        request: The validated options.
        progress: Receives each stage and the finished fraction.

    Raises:
        InputError: The capture cannot be used, or an option does not apply to its type.
    """
    progress("Classifying the capture", 0)
    info = classify_capture(capture, request)
    _validate_request(capture, info, request)
    module_name, function_name = METHODS[info.capture_type, info.obstruction_type].split(":")
    method: Method = getattr(importlib.import_module(f"{__package__}.{module_name}"), function_name)
    with log_stage(_logger, "reconstruct") as values:
        reconstruction = method(capture, info, request, scale_progress(progress, 0.1, 1))
        values.update(
            method=function_name, removed=reconstruction.obstruction, grade=compute_grade(reconstruction.diagnostics)
        )
    if not isinstance(capture, ImageStack):
        return reconstruction
    paths = [Path(name) for name in capture.names]
    # A sweep's reference index counts its frames in the order of capture.
    name = str((sort_naturally(paths) if info.capture_type == "moving" else paths)[reconstruction.reference_index or 0])
    return replace(reconstruction, encoding=copy_file_metadata(reconstruction.encoding, name))


def _validate_request(capture: Capture, info: CaptureInfo, request: Request) -> None:
    """Reject the options that do not apply to the capture type that was found."""
    if not isinstance(capture, ImageStack):
        if len(capture) == 1:
            _validate_two_layer_options("moving", request)
        return
    if len(capture.pixels) == 1 and info.capture_type == "fixed":
        _reject_lens_array_photo(capture)
    request.validate_mosaic_options(info.capture_type)
    if request.obstruction == "occluder" and info.obstruction_type != "occluder":
        raise InputError(f"an occluder is removed from three or more photos, not from {len(capture.pixels)}")
    if info.capture_type in ("flash", "two-sided", "moving"):
        _validate_two_layer_options(info.capture_type, request)


def _reject_lens_array_photo(stack: ImageStack) -> None:
    """Ask for the geometry if the only image of `stack` was taken through a lens array."""
    from seethru._imgproc.lens_grid.photo_detection import detect_elemental_pitch

    if (pitch_px := detect_elemental_pitch(stack.pixels[0].mean(2, dtype="float32"))) is not None:
        raise InputError(
            f"{stack.names[0]} looks like a photograph through a lens array, with lenses {pitch_px:.0f} pixels apart; "
            "read it as a light field with the array's pitch and gap",
            pitch_mm=...,
            gap_mm=...,
        )


def _validate_two_layer_options(capture_type: CaptureType, request: Request) -> None:
    """These capture types have one method with two layers, and only a flash pair's amplifies noise."""
    options = request.fit
    reject_unused_options(
        f"to a {capture_type} capture",
        layers=None if options.layers == 2 else options.layers,
        method=None if options.method == "linear" else options.method,
        scene=options.scene if capture_type == "two-sided" else None,
        denoise=None if capture_type == "flash" else request.denoise or None,
    )
    validate_scene_number(2, options.scene)
