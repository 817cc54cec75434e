"""The files that the page downloads, written exactly as the commands write them.

Each public function takes the result, the request for the displayed image and an empty directory, and returns the path
of the file that it wrote there.
"""

import zipfile
from pathlib import Path

from seethru._api.cleared import CLEAR_FILE_STEM_PATTERN
from seethru._api.result import write_result
from seethru._cli.options import ImageOutputOptions
from seethru._cli.results import open_result_directory
from seethru._cli.viewer.editing import OUTPUT_DIRECTORY_NAME, EditableResult
from seethru._cli.viewer.models import ImageRequest
from seethru._core.errors import InputError
from seethru._io.image_writer import select_lossless_suffix, write_image
from seethru._io.writing import write_csv


def write_displayed_image(result: EditableResult, request: ImageRequest, directory: Path) -> Path:
    """Write the displayed image at full size and precision."""
    image, encoding = result.render_image(request)
    write_image(path := directory / f"{request.kind}{select_lossless_suffix(encoding)}", image, encoding)
    return path


def write_brush_mask(result: EditableResult, request: ImageRequest, directory: Path) -> Path:
    """Write the brush mask, which the command line reads with `--only`."""
    edits = result.get_edits(request)
    if edits.mask is None:
        raise InputError("there is no brush mask to save; paint with the brush first")
    write_image(path := directory / str(edits.mask_name), edits.mask)
    return path


def write_result_archive(result: EditableResult, request: ImageRequest, directory: Path) -> Path:
    """Write a ZIP file of the output directory of `clear`, any mask and scores, and any other displayed image."""
    edits = result.get_edits(request)
    with open_result_directory(
        ImageOutputOptions(directory / OUTPUT_DIRECTORY_NAME),
        result.inputs,
        job="clear",
        options=result.build_clear_options(edits),
        file_stem_pattern=CLEAR_FILE_STEM_PATTERN,
    ) as results:
        write_result(results, result.renderer.apply_edits(edits))
    if request.kind not in ("clear", "removed"):
        write_displayed_image(result, request, directory)
    if edits.mask is not None:
        write_brush_mask(result, request, directory)
    if match := result.output.match:
        write_csv(directory / "scores.csv", [{"name": name, "score": score} for name, score in match.scores.items()])
    files = sorted(path for path in directory.rglob("[!.]*") if path.is_file())
    archive_path = directory / f"{OUTPUT_DIRECTORY_NAME}.zip"
    with zipfile.ZipFile(archive_path, "w") as archive:  # uncompressed, because the images are already compressed
        for file in files:
            archive.write(file, file.relative_to(directory))
    return archive_path
