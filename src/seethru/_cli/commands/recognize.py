"""`seethru recognize`: identify an occluded object in a gallery."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

import seethru
from seethru._cli.execution import run_job
from seethru._cli.options import JOB_GROUP, ImageOutputOptions, LightFieldOptions, LightFieldPaths
from seethru._cli.terminal import format_flag
from seethru._core.messages import format_verdict
from seethru._core.options import RevealMethodChoice
from seethru._core.progress import ProgressCallback, discard_progress, scale_progress


@Parameter(name="*", group=JOB_GROUP)
@dataclass(frozen=True, kw_only=True)
class RecognizeOptions:
    """The options of `seethru recognize`."""

    gallery: Path
    "The known objects, from `seethru gallery build`."
    z_mm: float | None = None
    "The object's distance. Estimated from the capture by default."
    method: RevealMethodChoice = "auto"
    "Compare only the visible pixels, or follow Lee, Liliana and Shin: restoration, CIIR, then correlation."
    field: LightFieldOptions = LightFieldOptions()


def run_recognize(
    inputs: Sequence[Path],
    output: ImageOutputOptions,
    options: RecognizeOptions,
    *,
    progress: ProgressCallback = discard_progress,
) -> str:
    """Match a light field against a gallery, and write the output directory.

    Args:
        inputs: The light field's files or directory.
        output: The output directory.
        options: The command's options.
        progress: Receives the stage and the completed fraction.

    Returns:
        The verdict.
    """
    from seethru._api.recognize import MATCH_FILE_STEM_PATTERN
    from seethru._api.result import write_result
    from seethru._cli.inputs import read_input_light_field
    from seethru._cli.results import open_result_directory

    with open_result_directory(
        output, inputs, job="recognize", options=options, file_stem_pattern=MATCH_FILE_STEM_PATTERN
    ) as results:
        gallery = seethru.Gallery.load(options.gallery)
        field = read_input_light_field(inputs, options.field, scale_progress(progress, 0, 0.2))
        match = seethru.recognize(
            field, gallery, z_mm=options.z_mm, method=options.method, progress=scale_progress(progress, 0.2, 0.95)
        )
        write_result(results, match)
    return format_verdict(match.diagnostics, format_flag)


def recognize(capture: LightFieldPaths, /, *, output: ImageOutputOptions, options: RecognizeOptions) -> None:
    """Identify the known object behind an occluder, or report that it is unknown.

    Writes object (the image that was scored), template (the nearest enrolled image), correlation.pfm (of those two) and
    scores.csv (every name, best first).
    """
    run_job("recognize", capture, output, options)
