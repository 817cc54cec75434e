"""`group_captures`: splitting the files of a camera card into scenes."""

import os
from collections.abc import Iterable
from pathlib import Path

from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.progress import ProgressCallback, resolve_progress_callback
from seethru._io.paths import PathLike, expand_wildcards, list_files
from seethru._io.reading import translate_read_errors
from seethru._pipeline.grouping import CAPTURE_SUFFIXES, group_files, select_capture_files


@block_forks
def group_captures(
    paths: PathLike | Iterable[PathLike], *, progress: ProgressCallback | None = None
) -> list[list[Path]]:
    """Split files into scenes, by what they show and when they were taken.

    Photos of one size that show one view form a scene, unless their EXIF times are far apart. A video, a stack, a
    polarization mosaic or a light field is a scene of its own. Sidecar files, masks, seethru's results and the JPEG
    of a RAW+JPEG pair are left out.

    Args:
        paths: A directory or a wildcard, or several of those or files. Subdirectories are not searched.
        progress: Called with the current stage and the finished fraction.

    Returns:
        One list for each scene, in the order of the first files' names, with the files in the order of capture. A
        photo that matches no other, and a file that cannot be read, each get a list of their own.

    Raises:
        InputError: A path does not exist.

    Examples:
        >>> import tempfile
        >>> from PIL import Image
        >>> from seethru.simulation import glass_photos
        >>> photos = [*glass_photos("coffee", "astronaut").photos, *glass_photos("cat", "motorcycle").photos]
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     for number, photo in enumerate(photos):
        ...         Image.fromarray(photo).save(f"{directory}/{number}.jpg")
        ...     scenes = group_captures(directory)
        >>> [[path.name for path in scene] for scene in scenes]
        [['0.jpg', '1.jpg'], ['2.jpg', '3.jpg']]
    """
    items = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise InputError("paths must be a directory, a wildcard or a list of files")
    files = []
    for path in expand_wildcards(items):
        with translate_read_errors(path):
            path.stat()
        files += list_files(path, CAPTURE_SUFFIXES) if path.is_dir() else [path]
    scenes = group_files(select_capture_files(files), progress=resolve_progress_callback(progress))
    return [list(scene.paths) for scene in scenes]
