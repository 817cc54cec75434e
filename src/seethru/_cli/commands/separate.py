"""`seethru separate`: split photos or light fields into the scene and its reflections."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from seethru._cli.execution import run_job
from seethru._cli.options import JOB_GROUP, ImageOutputOptions, LightFieldOptions
from seethru._cli.terminal import format_flag
from seethru._core.errors import InputError
from seethru._core.messages import format_verdict
from seethru._core.options import CaptureChoice, MethodChoice, ToneChoice
from seethru._core.progress import ProgressCallback, discard_progress, scale_progress

if TYPE_CHECKING:
    from seethru._api.result import Result


@Parameter(name="*", group=JOB_GROUP)
@dataclass(frozen=True, kw_only=True)
class SeparateOptions:
    """The options of `seethru separate`."""

    capture: CaptureChoice = "auto"
    "How the photos were taken: fixed is from one position, as a polarizer or the light changed. Detected by default."
    layers: int | None = None
    "How many layers there are. Found from the photos by default."
    method: MethodChoice = "auto"
    "The best method; the best with no learned weights; or that of Hara, Inoue and Urahama."
    tone: ToneChoice = "auto"
    "Whether layers add after sRGB decoding, as in camera JPEGs, or in the encoded values."
    denoise: Annotated[bool | None, Parameter(negative="--no-denoise")] = None
    "Remove the noise that unmixing amplifies. On by default, except for cyclic."
    scene: int | None = None
    "Put this layer of an earlier run first, as the scene: 2 for layer-2."
    align: Annotated[bool | None, Parameter(negative="--no-align")] = None
    "Align the photos to the first. On by default, except for a microscope's channels with little in common."
    model: Path | None = None
    "Apply the mixing.json of an earlier run on the same rig, without fitting."
    pattern: str | None = None
    "Mosaic: a cell's angles row by row (by default 90,45,135,0), and mono or its colours, such as RGGB."
    black_level: float | None = None
    "Mosaic: the encoded value of no light."
    light_fields: bool = False
    "Each input is a light field of one scene, and so is each layer. Implied by several directories or field options."
    field: LightFieldOptions = LightFieldOptions()


def run_separate(
    inputs: Sequence[Path],
    output: ImageOutputOptions,
    options: SeparateOptions,
    *,
    progress: ProgressCallback = discard_progress,
) -> str:
    """Write the output directory, and return the verdict."""
    from seethru._api.layer_files import SEPARATION_FILE_STEM_PATTERN
    from seethru._api.result import write_result
    from seethru._api.separate_to_files import write_separation
    from seethru._cli.results import open_result_directory

    with open_result_directory(
        output, inputs, job="separate", options=options, file_stem_pattern=SEPARATION_FILE_STEM_PATTERN
    ) as results:
        result: Result
        sources = _find_light_fields(list(inputs), options)
        are_layers_light_fields = len(sources) > 1 or options.light_fields
        if are_layers_light_fields:
            result = _separate_multiple_light_fields(sources, output, options, progress)
        elif sources:
            result = _separate_single_light_field(sources[0], options, progress)
        else:
            keywords = _get_separation_keywords(options)
            result = write_separation(inputs, results.path, format=output.format, progress=progress, **keywords)
        write_result(results, result)
    next_step = " Each layer's file holds all its views; layer-1 is ready for seethru reveal."
    return format_verdict(result.diagnostics, format_flag) + (next_step if are_layers_light_fields else "")


def _find_light_fields(inputs: list[Path], options: SeparateOptions) -> list[list[Path]]:
    """Return the paths of each light field among `inputs`, or an empty list if they are photos."""
    from seethru._io.image_reader import ARRAY_SUFFIXES, IMAGE_SUFFIXES
    from seethru._io.paths import list_files, list_subdirectories
    from seethru._pipeline.load import find_light_field_sources

    is_explicit = options.field != LightFieldOptions()
    directory = inputs[0] if len(inputs) == 1 and inputs[0].is_dir() else None
    # A layout describes one file, so with a layout each file in a directory is a light field.
    if directory and (options.light_fields or options.field.layout):
        calibration_paths = {path.resolve() for path in (options.field.white, options.field.dark) if path}
        files = list_files(directory, IMAGE_SUFFIXES | ARRAY_SUFFIXES)
        entries = list_subdirectories(directory) or [file for file in files if file.resolve() not in calibration_paths]
        return [[entry] for entry in entries or inputs]
    if options.light_fields or (is_explicit and len(inputs) > 1):
        return [[path] for path in inputs]
    sources = find_light_field_sources(inputs, is_explicit=is_explicit)
    # Names that look like a grid do not overrule options that only apply to photos.
    has_photo_options = replace(options, scene=None, tone="auto") != SeparateOptions()
    is_photo_series = len(sources) == 1 and not is_explicit and (len(inputs) > 1 or has_photo_options)
    return [] if is_photo_series else sources


def _separate_single_light_field(paths: Sequence[Path], options: SeparateOptions, progress: ProgressCallback) -> Result:
    import seethru
    from seethru._cli.inputs import read_input_light_field
    from seethru._pipeline.grouping import reject_multiple_scenes

    if options.capture == "auto" and options.field == LightFieldOptions():
        reject_multiple_scenes(paths)
    field = read_input_light_field(paths, options.field, scale_progress(progress, 0, 0.1))
    keywords = _get_separation_keywords(options)
    return seethru.separate(field, progress=scale_progress(progress, 0.1, 0.95), **keywords)


def _separate_multiple_light_fields(
    sources: Sequence[Sequence[Path]],
    output: ImageOutputOptions,
    options: SeparateOptions,
    progress: ProgressCallback,
) -> Result:
    import seethru
    from seethru._api.separate import validate_light_field_format
    from seethru._cli.inputs import read_input_light_field

    keywords = _get_separation_keywords(options)
    if keywords.pop("capture") not in ("auto", "fixed") or keywords.keys() & {"align", "pattern", "black_level"}:
        raise InputError("--capture, --align, --pattern and --black-level apply to photos, not to light fields")
    validate_light_field_format(output.format)
    step = 0.3 / len(sources)
    fields = [
        read_input_light_field(paths, options.field, scale_progress(progress, index * step, (index + 1) * step))
        for index, paths in enumerate(sources)
    ]
    return seethru.separate_fields(fields, progress=scale_progress(progress, 0.3, 0.8), **keywords)


def _get_separation_keywords(options: SeparateOptions) -> dict[str, Any]:
    """Return the options that are set, as keyword arguments of `seethru.separate`."""
    return {
        name: value
        for name, value in vars(options).items()
        if value is not None and name not in ("field", "light_fields")
    }


def separate(
    photos: list[Path], /, *, output: ImageOutputOptions, options: SeparateOptions = SeparateOptions()
) -> None:
    """Split photos taken through glass into the scene and its reflections.

    Writes layer-1 (the scene), layer-2 and so on, and mixing.json, which --model applies to more photos.

    Args:
        photos: Two or more photos, a directory of them, a TIFF of several pages, a video, or one or more light fields.
    """
    run_job("separate", photos, output, options)
