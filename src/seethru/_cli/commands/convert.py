"""`seethru convert`: store a light field in another layout."""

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
    list_option_paths,
)
from seethru._core.options import StorageLayout
from seethru._core.progress import ProgressCallback, discard_progress, scale_progress


@Parameter(name="*", group=JOB_GROUP)
@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """The options of `seethru convert`."""

    to: StorageLayout | None = None
    "The layout to write into a single image. By default tiles, or elemental for a lens array."
    field: LightFieldOptions = LightFieldOptions()


def run_convert(
    inputs: Sequence[Path],
    output: OutputOptions,
    options: ConvertOptions,
    *,
    progress: ProgressCallback = discard_progress,
) -> str:
    """Read a light field and write it again.

    Args:
        inputs: The light field's files or directory.
        output: The destination, whose suffix selects the format.
        options: The command's options.
        progress: Receives the stage and the completed fraction.

    Returns:
        A description of the light field.
    """
    from seethru._cli.inputs import read_input_light_field
    from seethru._io.light_fields.writer import check_light_field_output

    protected_paths = [*inputs, *list_option_paths(options)]
    check_light_field_output(output.path, options.to, force=output.force, inputs=protected_paths)
    field = read_input_light_field(inputs, options.field, scale_progress(progress, 0, 0.5))
    seethru.write_light_field(
        field,
        output.path,
        layout=options.to,
        force=output.force,
        inputs=protected_paths,
        progress=scale_progress(progress, 0.5, 1),
    )
    rows, columns = field.grid
    height, width = field.view_shape
    geometry_note = "" if field.geometry is None else ", with their geometry"
    return f"Converted {rows} x {columns} views, each {width} pixels wide and {height} high{geometry_note}."


def convert(capture: LightFieldPaths, /, *, output: OutputOptions, options: ConvertOptions = ConvertOptions()) -> None:
    """Store a light field in another layout, without loss.

    The output's suffix selects the format: a directory of views (no suffix), a single image (.png or .tif, with --to),
    or an array (.npy, .npz, .h5 or .mat).
    """
    run_job("convert", capture, output, options)
