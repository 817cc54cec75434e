"""Finding a batch's scenes, naming them, and fingerprinting their inputs."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

from seethru._cli.batch.scenes import JobName, SceneTask
from seethru._cli.options import ImageOutputOptions, LightFieldOptions, flatten_options, list_option_paths
from seethru._core.errors import InputError, OutputError
from seethru._core.progress import ProgressCallback, discard_progress
from seethru._io.image_reader import is_video
from seethru._io.light_fields.poses import contains_pose_matrices
from seethru._io.paths import (
    BATCH_SUMMARY_FILENAME,
    REPORT_FILENAME,
    get_natural_sort_key,
    is_output_directory,
    is_user_file,
)
from seethru._io.reading import translate_read_errors
from seethru._pipeline.grouping import SceneFiles, group_files, select_capture_files

_MAX_SIGNATURE_DEPTH = 4  # directory levels; includes a COLMAP model's files, and ends any cycle of symbolic links
# Options which say that one image is a whole capture: a light field or a mosaic.
_WHOLE_CAPTURE_OPTIONS = {*vars(LightFieldOptions()), "light_fields", "pattern", "black_level"} - {"reference"}


@dataclass(frozen=True)
class BatchPlan:
    """What a directory holds.

    Attributes:
        scenes: The scenes, in the natural order of their names.
        lone_photos: The ordinary photos that belong to no scene.
    """

    scenes: list[SceneTask]
    lone_photos: list[Path]


def find_scenes(
    job: JobName,
    parent_directory: Path,
    output: ImageOutputOptions,
    options: Any,
    *,
    collection_directory: Path | None = None,
    progress: ProgressCallback = discard_progress,
) -> BatchPlan:
    """List a batch's scenes.

    Args:
        job: The command's name.
        parent_directory: Each subdirectory and each file that is a whole capture is a scene, and the photos are
            grouped. Sidecars, masks, earlier results and files that `options` names are left out.
        output: The batch's output directory.
        options: The job's dataclass of options.
        collection_directory: Where the finished images are collected, which is not a scene either.
        progress: Receives the fraction of the photos that have been read.
    """
    options = _make_paths_absolute(options)
    output_directory = output.path.resolve()
    for file in list_option_paths(options):
        with translate_read_errors(file):
            file.stat()
    with translate_read_errors(parent_directory):
        entries = list(filter(is_user_file, parent_directory.absolute().iterdir()))
    if output_directory == parent_directory.resolve():
        raise OutputError(f"{output.path} holds the scenes themselves; write the results elsewhere")
    excluded_paths = {file.resolve() for file in list_option_paths(options)}
    for directory in (output_directory, (collection_directory or output_directory).resolve()):
        excluded_paths |= {directory, *directory.parents}
    entries = [entry for entry in entries if Path(os.path.realpath(entry)) not in excluded_paths]

    files = select_capture_files(entry for entry in entries if not entry.is_dir())
    if job == "recognize" or _declares_whole_captures(options):
        groups = [SceneFiles((file,)) for file in files]
    else:
        groups = group_files(files, progress=progress)
    lone_photos = [group.paths[0] for group in groups if group.is_lone_photo]
    # A Live Photo's video is all that is read of it.
    sources = [tuple(filter(is_video, group.paths)) or group.paths for group in groups if not group.is_lone_photo]
    sources += [(entry,) for entry in entries if _is_scene_directory(entry) or _is_pose_file(entry)]
    sources.sort(key=lambda paths: get_natural_sort_key(paths[0]))
    if not sources:
        remedy = (
            f"none of its {len(lone_photos)} photos shows the same scene as another"
            if lone_photos
            else "give a directory of photos, or with one subdirectory or file for each scene"
        )
        raise InputError(f"{parent_directory} holds no scenes; {remedy}")
    scenes = []
    for paths, name in zip(sources, _make_scene_names(sources, output_directory), strict=True):
        fingerprint = _compute_fingerprint(job, paths, output, options)
        scenes.append(
            SceneTask(job, paths, replace(output, path=output_directory / name, fingerprint=fingerprint), options)
        )
    return BatchPlan(scenes, lone_photos)


def _declares_whole_captures(options: Any) -> bool:
    values = flatten_options(options)
    is_set = any(values.get(name, False) is not False for name in _WHOLE_CAPTURE_OPTIONS)
    return is_set or values.get("capture") in ("mosaic", "light-field")


def _is_scene_directory(path: Path) -> bool:
    return path.is_dir() and not is_output_directory(path)


def _is_pose_file(path: Path) -> bool:
    return path.suffix.lower() == ".json" and path.is_file() and contains_pose_matrices(path)


def _make_scene_names(sources: Sequence[Sequence[Path]], output_directory: Path) -> list[str]:
    """Name each scene after the stem of its first path.

    The full name is used if stems would collide, or did in an earlier run, so that its results are found again.
    """
    entries = [paths[0] for paths in sources]
    stems = [entry.name if entry.is_dir() else entry.stem for entry in entries]
    names = [entry.name for entry in entries]
    name_counts = Counter(name.casefold() for pair in zip(stems, names, strict=True) for name in set(pair))
    unique_names = [
        name if name_counts[stem.casefold()] > 1 or (output_directory / name / REPORT_FILENAME).exists() else stem
        for stem, name in zip(stems, names, strict=True)
    ]
    return [f"{name}.scene" if name.casefold() == BATCH_SUMMARY_FILENAME else name for name in unique_names]


def _make_paths_absolute(options: Any) -> Any:
    """Return `options` with every path made absolute, including those in nested dataclasses."""
    if isinstance(options, Path):
        return options.absolute()
    if is_dataclass(options) and not isinstance(options, type):
        return replace(options, **{name: _make_paths_absolute(value) for name, value in vars(options).items()})
    return options


def _compute_fingerprint(job: JobName, sources: Sequence[Path], output: ImageOutputOptions, options: Any) -> str:
    """Hash the options, and the name, size and modification time of every file that the job may read."""
    option_values = {
        name: list(_iterate_file_signatures(value)) if isinstance(value, Path) else value
        for name, value in flatten_options(options).items()
    }
    signatures = [signature for source in sources for signature in _iterate_file_signatures(source)]
    description = json.dumps([job, output.format, option_values, signatures])
    return hashlib.sha256(description.encode()).hexdigest()


def _iterate_file_signatures(path: Path, depth: int = _MAX_SIGNATURE_DEPTH) -> Iterator[object]:
    """Yield the name, size and modification time of each file up to `depth` levels below `path`."""
    try:
        if not path.is_dir():
            status = path.stat()
            yield path.name, status.st_size, status.st_mtime_ns
        elif depth:
            for entry in sorted(filter(is_user_file, path.iterdir())):
                yield entry.name, list(_iterate_file_signatures(entry, depth - 1))
    except OSError:  # the job reports the error
        yield path.name
