"""`seethru clear`: remove the obstruction from any capture."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from seethru._cli.execution import run_job
from seethru._cli.options import JOB_GROUP, LIGHT_FIELD_GROUP, ImageOutputOptions, LightFieldOptions, NumberListOption
from seethru._cli.terminal import format_flag
from seethru._core.messages import format_verdict
from seethru._core.options import AnyCaptureChoice, ObstructionChoice
from seethru._core.progress import ProgressCallback, discard_progress, scale_progress

if TYPE_CHECKING:
    from seethru._api.cleared import Cleared


@Parameter(name="*", group=LIGHT_FIELD_GROUP)
@dataclass(frozen=True, kw_only=True)
class ClearLightFieldOptions(LightFieldOptions):
    """The light-field options of `seethru clear`, whose `reference` also applies to photos."""

    reference: Annotated[str | None, Parameter(group=JOB_GROUP, metavar="FRAME")] = None
    "The photo, frame or posed view to clean, by path, name, or counted from 0."


@Parameter(name="*", group=JOB_GROUP)
@dataclass(frozen=True, kw_only=True)
class ClearOptions:
    """The options of `seethru clear`."""

    capture: AnyCaptureChoice = "auto"
    "How it was captured: fixed is from one position, and moving is a handheld sweep. Detected by default."
    obstruction: ObstructionChoice = "auto"
    "What to remove. Detected by default."
    scene: int | None = None
    "2 swaps the scene and the reflection."
    strength: float = 1.0
    "How much to remove, from 0 to 1."
    only: Annotated[Path | None, Parameter(metavar="MASK")] = None
    "An image that is white where to remove, and black where to keep the photo."
    flatten: bool = False
    "Find a framed picture or a page, and return it rectified and cropped."
    flatten_corners: Annotated[NumberListOption, Parameter(metavar="X,Y X,Y X,Y X,Y")] = None
    "Flatten by these four corners, in pixels and in any order."
    stretch: bool = False
    "Scale the values of dim or low-contrast images, such as thermal ones, from black to white."
    keep_aligned: bool = False
    "Also write the aligned frames, as aligned-0, aligned-1 and so on."
    z_mm: float | None = None
    "Light field: the hidden object's distance. Found from the views by default."
    cut_disparity: float | None = None
    "Light field: remove everything nearer than this disparity, in pixels per view."
    gallery: Path | None = None
    "Light field: known objects, from which to fill what no view saw."
    field: ClearLightFieldOptions = ClearLightFieldOptions()


def run_clear(
    inputs: Sequence[Path],
    output: ImageOutputOptions,
    options: ClearOptions,
    *,
    progress: ProgressCallback = discard_progress,
) -> str:
    """Write the output directory, and return the verdict."""
    from seethru._api.cleared import CLEAR_FILE_STEM_PATTERN
    from seethru._api.result import write_result
    from seethru._cli.results import open_result_directory

    with open_result_directory(
        output, inputs, job="clear", options=options, file_stem_pattern=CLEAR_FILE_STEM_PATTERN
    ) as results:
        cleared = clear_files(inputs, options, scale_progress(progress, 0, 0.9))
        progress("Writing the results", 0.9)
        write_result(results, cleared)
    return format_verdict(cleared.diagnostics, format_flag)


def clear_files(
    inputs: Sequence[Path], options: ClearOptions, progress: ProgressCallback = discard_progress
) -> Cleared:
    """Call `seethru.clear` on `inputs` with the command's `options`."""
    import seethru
    from seethru._cli.inputs import parse_reference, read_input_light_field
    from seethru._io.reading import translate_read_errors

    if options.only:
        with translate_read_errors(options.only):  # report a missing mask before the reconstruction
            options.only.stat()
    gallery = seethru.Gallery.load(options.gallery) if options.gallery else None
    field_options = LightFieldOptions(
        **{option.name: getattr(options.field, option.name) for option in fields(LightFieldOptions)}
    )
    capture: Any = inputs
    reference = field_options.reference
    has_field_options = replace(field_options, reference=None) != LightFieldOptions()
    # Posed views take their reference when they are read.
    if has_field_options or (reference and _has_pose_or_rig_file(inputs)):
        capture, reference = read_input_light_field(inputs, field_options, scale_progress(progress, 0, 0.15)), None
    return seethru.clear(
        capture,
        capture=options.capture,
        obstruction=options.obstruction,
        reference=parse_reference(reference),
        scene=options.scene,
        strength=options.strength,
        only=options.only,
        flatten=options.flatten_corners or options.flatten,
        stretch=options.stretch,
        keep_aligned=options.keep_aligned,
        z_mm=options.z_mm,
        cut_disparity=options.cut_disparity,
        gallery=gallery,
        progress=progress,
    )


def _has_pose_or_rig_file(inputs: Sequence[Path]) -> bool:
    from seethru._io.light_fields.poses import find_pose_file
    from seethru._io.rig import RIG_FILENAME

    return len(inputs) == 1 and (find_pose_file(inputs[0]) is not None or (inputs[0] / RIG_FILENAME).is_file())


def clear(files: list[Path], /, *, output: ImageOutputOptions, options: ClearOptions = ClearOptions()) -> None:
    """Remove a reflection, a fence or passers-by from whatever was shot.

    Writes clear (the scene), removed (what was taken out) and seen.png (black where pixels are filled in).

    Args:
        files: Photos, a directory, a video, a burst, a Live Photo, a polarization sensor's frame or a light field.
    """
    run_job("clear", files, output, options)
