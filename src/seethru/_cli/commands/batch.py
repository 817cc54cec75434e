"""`seethru batch`: run one job on every scene in a directory."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from seethru._cli.commands.clear import ClearOptions
from seethru._cli.commands.recognize import RecognizeOptions
from seethru._cli.commands.reveal import RevealOptions
from seethru._cli.commands.separate import SeparateOptions
from seethru._cli.options import BATCH_GROUP, BatchOptions, ImageOutputOptions
from seethru._cli.terminal import add_json_fields, open_progress_display, print_error, print_result

if TYPE_CHECKING:
    from seethru._cli.batch.runner import BatchResult
    from seethru._cli.batch.scenes import JobName

_MAX_LISTED_NAMES = 10

batch = App(name="batch", help="Run a job on every scene in a directory. A rerun skips finished scenes.")


@batch.command
def clear(
    parent: Path,
    /,
    *,
    output: ImageOutputOptions,
    batch_options: BatchOptions = BatchOptions(),
    collect: Annotated[Path | None, Parameter(group=BATCH_GROUP, metavar="DIRECTORY")] = None,
    options: ClearOptions = ClearOptions(),
) -> int:
    """Clear every scene. The capture type is detected for each.

    Args:
        parent: A directory of photos, which are grouped into scenes, and of videos or subdirectories.
        collect: Also copy each finished image into this directory, named after its reference photo.
    """
    return _run_batch_command("clear", parent, output, options, batch_options, collect)


@batch.command
def separate(
    parent: Path,
    /,
    *,
    output: ImageOutputOptions,
    batch_options: BatchOptions = BatchOptions(),
    options: SeparateOptions = SeparateOptions(),
) -> int:
    """Separate every scene.

    Args:
        parent: A directory of photos, which are grouped into scenes, and of multi-page TIFFs, videos or subdirectories.
    """
    return _run_batch_command("separate", parent, output, options, batch_options)


@batch.command
def reveal(
    parent: Path,
    /,
    *,
    output: ImageOutputOptions,
    batch_options: BatchOptions = BatchOptions(),
    options: RevealOptions = RevealOptions(),
) -> int:
    """Remove the occluder from every scene.

    Args:
        parent: A directory with one capture for each scene, as a subdirectory or a file.
    """
    return _run_batch_command("reveal", parent, output, options, batch_options)


@batch.command
def recognize(
    parent: Path,
    /,
    *,
    output: ImageOutputOptions,
    batch_options: BatchOptions = BatchOptions(),
    options: RecognizeOptions,
) -> int:
    """Identify the hidden object in every scene.

    Args:
        parent: A directory with one capture for each scene, as a subdirectory or a file.
    """
    return _run_batch_command("recognize", parent, output, options, batch_options)


def _run_batch_command(
    job: JobName,
    parent: Path,
    output: ImageOutputOptions,
    options: object,
    batch_options: BatchOptions,
    collection_directory: Path | None = None,
) -> int:
    """Run the batch, print its table, and return the exit status."""
    from seethru._cli.batch.runner import run_batch
    from seethru._cli.batch.summary import build_summary_row, format_result_table

    with open_progress_display() as progress:
        result = run_batch(
            job, parent, output, options, batch_options, collection_directory=collection_directory, progress=progress
        )
    scenes = result.scenes
    print_result(*format_result_table(scenes), *_format_notes(result, collection_directory))
    print_result(f"This table is in {result.summary_path}")
    add_json_fields(
        job=job,
        output=output.path,
        scenes=[build_summary_row(scene) for scene in scenes],
        lone_photos=result.lone_photos,
        collected=result.collection.paths,
    )
    if result.edited_summary_path:  # printed even with --quiet, since the user's file has moved
        print_error(f"{result.summary_path} had been edited, and that version is now {result.edited_summary_path}")
    if failures := [scene for scene in scenes if scene.status == "failed"]:
        print_error(
            f"error: {len(failures)} of {len(scenes)} scenes failed; {failures[0].scene}: {failures[0].message}"
        )
    return 1 if failures else 0


def _format_notes(result: BatchResult, collection_directory: Path | None) -> list[str]:
    notes = []
    if count := len(result.lone_photos):
        subject = "1 lone photo, which matches" if count == 1 else f"{count} lone photos, which match"
        notes.append(f"Skipped {subject} no other: {_list_names(result.lone_photos)}")
    if collection_directory:
        count = len(result.collection.paths)
        notes.append(f"Collected {count} image{'s' * (count != 1)} in {collection_directory}")
    if retained_paths := result.collection.retained_paths:
        notes.append(f"Kept these, which differ from their scenes' results: {_list_names(retained_paths)}")
    return notes


def _list_names(paths: list[Path]) -> str:
    omitted_count = len(paths) - _MAX_LISTED_NAMES
    names = ", ".join(path.name for path in paths[:_MAX_LISTED_NAMES])
    return f"{names} and {omitted_count} more" if omitted_count > 0 else names
