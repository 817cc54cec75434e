"""`seethru disparity`: write maps of disparity, confidence and depth."""

from collections.abc import Sequence
from pathlib import Path

import seethru
from seethru._cli.execution import run_job
from seethru._cli.options import ImageOutputOptions, LightFieldOptions, LightFieldPaths, OutputOptions
from seethru._cli.terminal import format_flag
from seethru._core.messages import format_verdict
from seethru._core.progress import ProgressCallback, discard_progress, scale_progress


def run_disparity(
    inputs: Sequence[Path],
    output: OutputOptions,
    options: LightFieldOptions,
    *,
    progress: ProgressCallback = discard_progress,
) -> str:
    """Estimate a light field's depth, and write the output directory.

    Args:
        inputs: The light field's files or directory.
        output: The output directory.
        options: The command's options.
        progress: Receives the stage and the completed fraction.

    Returns:
        The verdict.
    """
    from seethru._api.depth import DEPTH_FILE_STEM_PATTERN
    from seethru._api.result import write_result
    from seethru._cli.inputs import read_input_light_field
    from seethru._cli.results import open_result_directory

    image_output = ImageOutputOptions(output.path, output.force)
    with open_result_directory(
        image_output, inputs, job="disparity", options=options, file_stem_pattern=DEPTH_FILE_STEM_PATTERN
    ) as results:
        field = read_input_light_field(inputs, options, scale_progress(progress, 0, 0.2))
        depth = seethru.estimate_depth(field, progress=scale_progress(progress, 0.2, 0.95))
        write_result(results, depth)
    return format_verdict(depth.diagnostics, format_flag)


def disparity(
    capture: LightFieldPaths, /, *, output: OutputOptions, options: LightFieldOptions = LightFieldOptions()
) -> None:
    """Measure the disparity and depth of each pixel.

    Writes a directory with disparity.pfm (pixels per view), disparity.png (with a colour bar), confidence.png and,
    where the geometry is known, depth-mm.pfm and depth-mm.png.
    """
    run_job("disparity", capture, output, options)
