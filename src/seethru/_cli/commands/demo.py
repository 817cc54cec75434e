"""`seethru demo`: write before and after images of generated scenes."""

import shlex
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from seethru._cli.execution import open_job_context, print_output_path, read_job_report
from seethru._cli.options import ImageOutputOptions, OutputOptions
from seethru._cli.terminal import add_json_fields, print_result
from seethru._core.progress import ProgressCallback, discard_progress

_CAPTURE_DIRECTORY_NAME = "captures"


def run_demo(
    names: Sequence[str], output: OutputOptions, *, progress: ProgressCallback = discard_progress
) -> list[str]:
    """Run demo scenes, and write their images and captures.

    Args:
        names: The scenes to run. Empty means all.
        output: The output directory.
        progress: Receives the stage and the completed fraction.

    Returns:
        The lines to print: each scene's PSNR, and a command to try on its capture.
    """
    import cv2

    from seethru._cli.demo_scenes import DEMO_IMAGE_SIZE, DEMO_SCENES, run_demos_in_parallel
    from seethru._cli.results import open_result_directory
    from seethru._core.arrays import quantize_image
    from seethru._io.preview import make_thumbnail, render_montage

    names = list(dict.fromkeys(names or DEMO_SCENES))
    image_output = ImageOutputOptions(output.path, output.force)
    with (
        open_result_directory(image_output, [], job="demo", file_stem_pattern="|".join(DEMO_SCENES)) as results,
        closing(run_demos_in_parallel(results.path / _CAPTURE_DIRECTORY_NAME, names)) as scenes,
    ):
        before_images, after_images, report, lines = {}, {}, {}, []
        for index, name in enumerate(names):
            progress(f"scene {index + 1} of {len(names)}: {name}", index / len(names))
            scene = next(scenes)
            before, after, truth = (
                quantize_image(make_thumbnail(image, DEMO_IMAGE_SIZE), "uint8")
                for image in (scene.before, scene.after, scene.truth)
            )
            psnr_before, psnr_after = (round(cv2.PSNR(image, truth), 1) for image in (before, after))
            results.write_image(name, render_montage({scene.before_label: before, "With seethru": after}))
            before_images[f"{scene.title}: before"] = before
            after_images[f"{scene.title}: after"] = after

            job, capture_name, *options = scene.command
            capture_path = output.path / _CAPTURE_DIRECTORY_NAME / capture_name
            command = ["seethru", job, str(capture_path), *options, "-o", str(output.path / name)]
            report[name] = {
                "verdict": scene.verdict,
                "psnr_before": psnr_before,
                "psnr_after": psnr_after,
                "command": command,
            }
            lines.append(f"{scene.title}: {psnr_before} dB before, {psnr_after} dB after. Try it yourself:")
            lines.append(f"    {shlex.join(command)}")
        results.write_summary(before_images | after_images, column_count=max(len(names), 2))
        results.write_report(report)
    return lines


def demo(
    *scenes: Literal["glass", "occluder", "lens-array", "sweep", "both"],
    output: Annotated[Path, Parameter(alias="-o")] = Path("seethru-demo"),
    force: bool = False,
) -> None:
    """Run every job on generated scenes, with before and after images.

    The scenes' captures are kept too, to try the other commands on.

    Args:
        scenes: The scenes to run. By default, all.
        output: The output directory.
        force: Replace an earlier demo.
    """
    with open_job_context() as progress:
        lines = run_demo(scenes, OutputOptions(output, force), progress=progress)
    print_result(*lines)
    add_json_fields(**read_job_report(output, "demo") or {})
    print_output_path(output)
