"""`seethru refocus`: write one refocused image or a focal stack."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

import seethru
from seethru._cli.execution import run_job
from seethru._cli.options import (
    JOB_GROUP,
    LightFieldOptions,
    LightFieldPaths,
    OutputOptions,
    PlaneRangeOption,
    list_option_paths,
)
from seethru._core.errors import InputError
from seethru._core.options import CombineChoice
from seethru._core.progress import ProgressCallback, discard_progress, scale_progress

_STRETCHED_MESSAGE = " Its contrast was stretched from black to white."
_UNSTRETCHED_MESSAGE = " It keeps the input's values, which may look flat; --stretch scales them from black to white."


@Parameter(name="*", group=JOB_GROUP)
@dataclass(frozen=True, kw_only=True)
class RefocusOptions:
    """The options of `seethru refocus`."""

    disparity: PlaneRangeOption = None
    "The focal plane in pixels per view, or a range for a focal stack (21 planes by default)."
    z_mm: PlaneRangeOption = None
    "The focal plane or range as a distance, if the geometry is known."
    aperture: float = 1.0
    "From 1 (every view) to 0 (only the central view)."
    combine: CombineChoice = "mean"
    "The mean blurs as a lens does; the median drops a thin occluder's haze."
    stretch: bool = False
    "Scale the values of a dim or low-contrast image, such as a thermal one, from black to white."
    extent_mm: float | None = None
    "Lens array: the width of plane to show. By default the array's own."
    field: LightFieldOptions = LightFieldOptions()


def run_refocus(
    inputs: Sequence[Path],
    output: OutputOptions,
    options: RefocusOptions,
    *,
    progress: ProgressCallback = discard_progress,
) -> str:
    """Refocus a light field, and write the image or the stack.

    Args:
        inputs: The light field's files or directory.
        output: The destination, whose suffix selects the format.
        options: The command's options.
        progress: Receives the stage and the completed fraction.

    Returns:
        A description of the focal planes.
    """
    from seethru._cli.inputs import read_input_light_field
    from seethru._io.image_writer import (
        ANIMATION_SUFFIXES,
        JPEG_SUFFIXES,
        TIFF_SUFFIXES,
        WRITABLE_IMAGE_SUFFIXES,
        check_suffix,
        write_animation,
        write_image,
        write_stack,
    )
    from seethru._io.preview import stretch_contrast
    from seethru._io.writing import stage_file

    planes = options.disparity or options.z_mm
    if not planes or (options.disparity and options.z_mm):
        raise InputError(
            "give the focal plane with exactly one of --disparity and --z-mm; seethru disparity shows the range"
        )
    suffix = check_suffix(
        output.path, WRITABLE_IMAGE_SUFFIXES if len(planes) == 1 else TIFF_SUFFIXES + ANIMATION_SUFFIXES
    )
    with stage_file(output.path, force=output.force, inputs=[*inputs, *list_option_paths(options)]) as staging_path:
        field = read_input_light_field(inputs, options.field, scale_progress(progress, 0, 0.4))
        stack = seethru.focal_stack(
            field,
            disparity=options.disparity,
            z_mm=options.z_mm,
            aperture=options.aperture,
            combine=options.combine,
            extent_mm=options.extent_mm,
            progress=scale_progress(progress, 0.4, 0.9),
        )
        progress("writing", 0.9)
        stretched = stretch_contrast(stack)
        note = ""
        if stretched is not stack:
            # Quantizing a low-contrast image to 8 bits would erase its detail, so such formats are always stretched.
            is_8_bit_format = suffix in JPEG_SUFFIXES or (len(planes) > 1 and suffix not in TIFF_SUFFIXES)
            if options.stretch or is_8_bit_format:
                stack, note = stretched, _STRETCHED_MESSAGE
            else:
                note = _UNSTRETCHED_MESSAGE
        if len(planes) == 1:
            write_image(staging_path, stack[0], field.encoding)
        elif suffix in TIFF_SUFFIXES:
            write_stack(staging_path, stack, field.encoding)
        else:
            write_animation(staging_path, stack, field.encoding)
    focus = f"at {planes[0]:g}" if len(planes) == 1 else f"on {len(planes)} planes from {planes[0]:g} to {planes[-1]:g}"
    return f"Focused {len(field.stack)} views {focus} {'mm' if options.z_mm else 'pixels per view'}.{note}"


def refocus(capture: LightFieldPaths, /, *, output: OutputOptions, options: RefocusOptions = RefocusOptions()) -> None:
    """Focus on one plane, or make a focal stack.

    The output's suffix selects its format: .png, .tif, .jpg, .pfm or .npy for one plane; for several, .tif (a page for
    each) or an animated .gif, .webp or .png.
    """
    run_job("refocus", capture, output, options)
