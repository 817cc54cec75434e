"""Running a batch, or resuming one."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from seethru._api.result_files import validate_output_directory_name
from seethru._cli.batch.collection import Collection, collect_images
from seethru._cli.batch.discovery import find_scenes
from seethru._cli.batch.executors import run_scenes_locally, run_scenes_on_cluster
from seethru._cli.batch.scenes import JobName, SceneResult, SceneTask, load_completed_result
from seethru._cli.batch.summary import write_summary
from seethru._cli.options import BatchOptions, ImageOutputOptions
from seethru._core.errors import InputError
from seethru._core.options import validate_positive_integer
from seethru._core.progress import ProgressCallback, discard_progress
from seethru._core.threads import get_thread_count
from seethru._io.paths import BATCH_SUMMARY_FILENAME, REPORT_FILENAME, list_output_names
from seethru._io.writing import check_output_directory, check_output_file, remove_abandoned_staging


@dataclass(frozen=True, kw_only=True)
class BatchResult:
    """How a batch ended.

    Attributes:
        scenes: The result of every scene, in the natural order of their names.
        lone_photos: The photos that were skipped because they belong to no scene.
        summary_path: The CSV file.
        edited_summary_path: Where an edited summary was moved to, if there was one.
        collection: The images that were collected.
    """

    scenes: list[SceneResult]
    lone_photos: list[Path]
    summary_path: Path
    edited_summary_path: Path | None
    collection: Collection


def run_batch(
    job: JobName,
    parent_directory: Path,
    output: ImageOutputOptions,
    options: Any,
    batch_options: BatchOptions,
    *,
    collection_directory: Path | None = None,
    progress: ProgressCallback = discard_progress,
) -> BatchResult:
    """Run a job on each scene that has no current result, and write summary.csv.

    Args:
        job: The command's name.
        parent_directory: Holds the scenes.
        output: The directory that receives one subdirectory for each scene.
        options: The job's dataclass of options.
        batch_options: Where to run, and whether to replace outdated results.
        collection_directory: For `clear`, where to collect the finished images.
        progress: Receives the stage and its completed fraction.
    """
    validate_positive_integer(workers=batch_options.workers)
    if batch_options.workers and batch_options.scheduler:
        raise InputError("--workers counts processes on this machine; leave it out with --scheduler")
    for directory in filter(None, (output.path, collection_directory)):
        validate_output_directory_name(directory)
        check_output_directory(directory)
    summary_path = output.path / BATCH_SUMMARY_FILENAME
    check_output_file(summary_path, force=True)
    plan = find_scenes(
        job, parent_directory, output, options, collection_directory=collection_directory, progress=progress
    )
    scenes = plan.scenes
    results = {scene.name: result for scene in scenes if (result := _check_existing_result(scene, batch_options))}
    pending_scenes = [
        _set_force_if_replaceable(scene) if batch_options.update else scene
        for scene in scenes
        if scene.name not in results
    ]
    if pending_scenes:
        result_stream = (
            run_scenes_on_cluster(pending_scenes, batch_options.scheduler)
            if batch_options.scheduler
            else run_scenes_locally(pending_scenes, batch_options.workers or get_thread_count())
        )
        progress("running scenes", 0)
        with closing(result_stream):
            for completed_count, result in enumerate(result_stream, 1):
                results[result.scene] = result
                progress("running scenes", completed_count / len(pending_scenes))
    finished_scenes = [scene for scene in scenes if results[scene.name].status != "failed"]
    _remove_staging_directories(output.path, scenes, finished_scenes)
    ordered_results = [results[scene.name] for scene in scenes]
    edited_summary_path = write_summary(summary_path, ordered_results)
    collection = Collection()
    if collection_directory:
        remove_abandoned_staging(collection_directory)
        rerun_names = {scene.name for scene in pending_scenes if scene.output.force}
        collection = collect_images(finished_scenes, collection_directory, rerun_names)
    return BatchResult(
        scenes=ordered_results,
        lone_photos=plan.lone_photos,
        summary_path=summary_path,
        edited_summary_path=edited_summary_path,
        collection=collection,
    )


def _remove_staging_directories(
    output_directory: Path, scenes: Sequence[SceneTask], finished_scenes: Sequence[SceneTask]
) -> None:
    """A killed run leaves them beside a new scene's directory, or inside one that it was replacing."""
    names = [scene.name for scene in scenes]
    remove_abandoned_staging(output_directory, names, finished_names=[scene.name for scene in finished_scenes])
    for scene in scenes:
        remove_abandoned_staging(scene.output.path, [scene.name])


def _check_existing_result(scene: SceneTask, batch_options: BatchOptions) -> SceneResult | None:
    """Return the result of a scene that is skipped or whose output may not be replaced, or None if it must run."""
    if scene.output.force:
        return None
    if result := load_completed_result(scene, "skipped"):
        return result
    if not batch_options.update and (scene.output.path / REPORT_FILENAME).exists():
        reason = "its results are incomplete, or came from other inputs or options; --update replaces them"
        return SceneResult(scene.name, "failed", reason)
    return None


def _set_force_if_replaceable(scene: SceneTask) -> SceneTask:
    """Allow the scene to replace the files that its report lists. Without a report, the files may be the user's."""
    return replace(scene, output=replace(scene.output, force=True)) if list_output_names(scene.output.path) else scene
