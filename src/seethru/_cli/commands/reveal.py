"""`seethru reveal`: remove an occluder from a light field or a sweep."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from seethru._cli.execution import run_job
from seethru._cli.options import JOB_GROUP, RECURSIVE_PCA_GROUP, ImageOutputOptions, LightFieldOptions, LightFieldPaths
from seethru._cli.terminal import format_flag
from seethru._core.errors import InputError
from seethru._core.messages import format_verdict
from seethru._core.options import RevealMethodChoice
from seethru._core.progress import ProgressCallback, discard_progress, scale_progress

if TYPE_CHECKING:
    from seethru._core.light_field import LightField


@Parameter(name="*", group=JOB_GROUP)
@dataclass(frozen=True, kw_only=True)
class RevealOptions:
    """The options of `seethru reveal`."""

    capture: Literal["auto", "fixed", "moving"] = "auto"
    "A light field from a rig, or photos or a video from a camera moved by hand. Detected by default."
    z_mm: float | None = None
    "The hidden object's distance. Found from the views by default."
    cut_mm: float | None = None
    "Remove everything nearer than this."
    cut_disparity: float | None = None
    "Remove everything nearer than this disparity, in pixels per view."
    masks: Path | None = None
    "Your own masks of the occluder, white where it is: one for each view, stored as the views are."
    gallery: Path | None = None
    "Known objects: one of them is shown, and they fill what no view saw."
    extent_mm: float | None = None
    "Lens array: the width of plane to show. By default the array's own."
    method: RevealMethodChoice = "auto"
    "The best method, or that of Lee, Liliana and Shin, which needs a gallery."
    components: Annotated[int | None, Parameter(group=RECURSIVE_PCA_GROUP)] = None
    "How many principal components to keep."
    threshold: Annotated[float | None, Parameter(group=RECURSIVE_PCA_GROUP)] = None
    "Stop when the coefficients change by less than this."
    block: Annotated[int | None, Parameter(group=RECURSIVE_PCA_GROUP)] = None
    "The side of the block that a sub-image takes from each elemental image, in pixels."
    iterations: Annotated[int | None, Parameter(group=RECURSIVE_PCA_GROUP)] = None
    "The most iterations to run."
    field: LightFieldOptions = LightFieldOptions()


def run_reveal(
    inputs: Sequence[Path],
    output: ImageOutputOptions,
    options: RevealOptions,
    *,
    progress: ProgressCallback = discard_progress,
) -> str:
    """Write the output directory, and return the verdict."""
    import numpy as np

    import seethru
    from seethru._api.result import write_result
    from seethru._api.reveal import REVEAL_FILE_STEM_PATTERN
    from seethru._cli.results import open_result_directory

    with open_result_directory(
        output, inputs, job="reveal", options=options, file_stem_pattern=REVEAL_FILE_STEM_PATTERN
    ) as results:
        field = _read_light_field_or_sweep(inputs, options, scale_progress(progress, 0, 0.15))
        masks = None
        if options.masks:  # they are read as missing pixels, so that they follow the views through any reordering
            masks = np.zeros(field.views.shape[:4], bool) if field.valid is None else ~field.valid
            field = replace(field, valid=None)
        revealed = seethru.reveal(
            field,
            z_mm=options.z_mm,
            gallery=seethru.Gallery.load(options.gallery) if options.gallery else None,
            method=options.method,
            cut_mm=options.cut_mm,
            cut_disparity=options.cut_disparity,
            masks=masks,
            extent_mm=options.extent_mm,
            components=options.components,
            threshold=options.threshold,
            block=options.block,
            iterations=options.iterations,
            progress=scale_progress(progress, 0.15, 0.95),
        )
        progress("Writing the results", 0.95)
        write_result(results, revealed)
    return format_verdict(revealed.diagnostics, format_flag)


def _read_light_field_or_sweep(
    inputs: Sequence[Path], options: RevealOptions, progress: ProgressCallback
) -> LightField:
    """Photos are a sweep if nothing marks them as a light field and their parallax fits no grid."""
    from seethru._cli.inputs import read_input_light_field
    from seethru._io.light_fields.detection import is_light_field
    from seethru._motion.sequence import MAX_FRAME_COUNT
    from seethru._pipeline.grouping import reject_multiple_scenes

    is_explicit = options.capture != "auto" or options.field != LightFieldOptions()
    if not is_explicit:
        reject_multiple_scenes(inputs)
    is_sweep = options.capture == "moving"
    try:
        return read_input_light_field(inputs, options.field, progress, sweep=is_sweep, masks=options.masks)
    except InputError:  # an unreadable file raises the same error again when it is read as a frame
        is_single_file = len(inputs) == 1 and not inputs[0].is_dir()
        if is_explicit or is_single_file or is_light_field(list(inputs)):
            raise
        field = read_input_light_field(inputs, options.field, progress, sweep=True, masks=options.masks)
        if len(field.stack) > MAX_FRAME_COUNT:
            raise
        return field


def reveal(
    capture: LightFieldPaths, /, *, output: ImageOutputOptions, options: RevealOptions = RevealOptions()
) -> None:
    """Remove an occluder from a light field, a lens array's picture or a sweep.

    Writes revealed, occluder.png (its opacity) and seen.png (black where no view saw the scene, and it is filled in).
    An image whose true values have little contrast, such as a thermal one, is also written stretched.
    """
    run_job("reveal", capture, output, options)
