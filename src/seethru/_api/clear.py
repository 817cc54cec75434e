"""`clear`: the one call for any capture."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from seethru._api.cleared import Cleared, confirm_layer_order, stretch_result
from seethru._api.gallery import Gallery, get_gallery_index
from seethru._api.reveal import summarize_occlusion
from seethru._core.arrays import drop_singleton_channel
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.images import ImageStack
from seethru._core.light_field import LightField
from seethru._core.options import AnyCaptureChoice, ObstructionChoice, reject_unused_options, validate_choice
from seethru._core.progress import ProgressCallback, resolve_progress_callback, scale_progress
from seethru._io.image_stack import Photos
from seethru._io.paths import PathLike, select_input_paths
from seethru._pipeline.load import load_capture, resolve_reference_index
from seethru._pipeline.methods import run_pipeline
from seethru._pipeline.postprocess import Corners, Mask, validate_adjustments
from seethru._pipeline.reconstruction import Reconstruction
from seethru._pipeline.request import OcclusionOptions, Request


@block_forks
def clear(
    files: Photos | LightField | Iterable[LightField],
    *,
    capture: AnyCaptureChoice = "auto",
    obstruction: ObstructionChoice = "auto",
    reference: int | PathLike | None = None,
    scene: int | None = None,
    strength: float = 1,
    only: Mask | None = None,
    flatten: bool | Corners = False,
    stretch: bool = False,
    keep_aligned: bool = False,
    z_mm: float | None = None,
    cut_disparity: float | None = None,
    gallery: Gallery | None = None,
    progress: ProgressCallback | None = None,
) -> Cleared:
    """Detect how a scene was captured and what obstructs it, and remove the obstruction.

    Args:
        files: Photos, a directory, a video, a burst, a Live Photo or a mosaic; (H, W[, C]) arrays; or a light field, or
            one for each angle of a polarizer.
        capture: As for `separate`, or "light-field". By default it is detected.
        obstruction: "reflection" or "occluder", to look for only that.
        reference: The photo or frame to clean, by path, name, or counted from 0. By default a sweep's middle frame, a
            flash pair's photo without flash, and otherwise the first.
        scene: 2 swaps the scene and the reflection.
        strength: How much to remove, from 0 to 1.
        only: A mask or its file, white where to remove. It has the image's proportions, at any size.
        flatten: True finds a framed picture or a page, and returns it rectified and cropped. Its four corners can be
            given instead, as (x, y) in pixels and in any order.
        stretch: Scale the values of dim or low-contrast images, such as thermal ones, from black to white.
        keep_aligned: Keep the aligned photos in the result.
        z_mm: For a light field, the distance of what is hidden, as for `reveal`.
        cut_disparity: For a light field, remove everything nearer than this disparity.
        gallery: For a light field, known objects from which to fill in what no view saw.
        progress: Called with the current stage and the finished fraction.

    Returns:
        The (H, W[, 3]) image in 0..1, with the input's brightness and colour; what was removed, and what was seen.

    Raises:
        InputError: The capture cannot be used, the files hold several scenes (see `group_captures`), or
            an option does not fit it.

    Examples:
        >>> from seethru.simulation import handheld_sweep
        >>> cleared = clear(handheld_sweep("fence", shape=(150, 200)).frames)
        >>> cleared.capture, cleared.obstruction, cleared.image.shape
        ('moving', 'occluder', (150, 200, 3))
    """
    validate_choice("capture", capture, AnyCaptureChoice)
    validate_choice("obstruction", obstruction, ObstructionChoice)
    validate_adjustments(strength, flatten)
    if scene not in (None, 1, 2):
        raise InputError(f"scene must be 1 or 2, not {scene!r}")
    occlusion = OcclusionOptions(
        z_mm=z_mm, cut_disparity=cut_disparity, gallery=None if gallery is None else get_gallery_index(gallery)
    )
    depth_options = {"cut_disparity": cut_disparity, "gallery": gallery, "z_mm": z_mm}
    depth_option = next((name for name, value in depth_options.items() if value is not None), None)

    if isinstance(files, Iterator):
        files = list(files)
    loaded = load_capture(files, capture, scale_progress(progress, 0, 0.15), mask=only)
    names = loaded.names if isinstance(loaded, ImageStack) else ()
    if not isinstance(loaded, ImageStack):
        photo_capture = None if capture == "light-field" else capture
        reject_unused_options(
            "to a light field", capture=photo_capture, reference=reference, keep_aligned=keep_aligned or None
        )
    elif depth_option:
        raise InputError(
            f"{depth_option} is for a light field; leave it out, or say that this is one", capture="light-field"
        )
    elif capture == "light-field":
        raise InputError("a light field is given as files, or as a LightField")
    if depth_option and obstruction == "reflection":
        raise InputError(f"{depth_option} is for an occluder, not a reflection; leave it out")

    request = Request(
        capture=capture,
        obstruction="occluder" if depth_option else obstruction,
        splits_reference=True,
        reference_index=resolve_reference_index(reference, names),
        keep_aligned=keep_aligned,
        occlusion=occlusion,
    )
    cleared = _build_result(run_pipeline(loaded, request, scale_progress(progress, 0.15, 1)), names)
    if stretch:
        cleared = stretch_result(cleared)
    if scene is not None:
        cleared = cleared.swapped() if scene == 2 else confirm_layer_order(cleared)
    cleared = cleared.adjusted(strength=strength, only=only, flatten=flatten)
    resolve_progress_callback(progress)("Done", 1)
    return replace(cleared, _input_paths=select_input_paths(files) + select_input_paths(only))


def _build_result(reconstruction: Reconstruction, names: tuple[str, ...]) -> Cleared:
    scene, removed = reconstruction.layers
    visibility, back_image, metrics = reconstruction.visibility, reconstruction.back_image, reconstruction.metrics
    assert reconstruction.reference_image is not None
    if reconstruction.capture_type == "light-field" and reconstruction.opacity is not None:
        metrics = (summarize_occlusion(reconstruction), *metrics)
    classification = Diagnostic(DiagnosticCode.CAPTURE_CLASSIFIED, subject=reconstruction.capture_type)
    return Cleared(
        image=drop_singleton_channel(scene),
        removed=drop_singleton_channel(removed),
        seen=np.ones(scene.shape[:2], np.float32) if visibility is None else visibility,
        before=drop_singleton_channel(reconstruction.reference_image),
        capture=reconstruction.capture_type,
        obstruction=reconstruction.obstruction,
        encoding=reconstruction.encoding,
        names=names,
        reference=reconstruction.reference_index,
        aligned={index: drop_singleton_channel(image) for index, image in reconstruction.aligned_images.items()},
        back=None if back_image is None else drop_singleton_channel(back_image),
        diagnostics=(classification, *reconstruction.diagnostics),
        _metrics=metrics,
    )
