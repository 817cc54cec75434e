"""Distinguishing a light field from a series of photos, by its files or by its parallax."""

import math
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._imgproc.view_order import has_orthogonal_parallax
from seethru._io.image_reader import ARRAY_SUFFIXES, IMAGE_SUFFIXES, open_images
from seethru._io.light_fields.options import extract_light_field_metadata
from seethru._io.light_fields.poses import find_pose_file
from seethru._io.light_fields.view_grid import infer_grid_indices, select_view_files
from seethru._io.paths import list_files
from seethru._io.rig import BENCHMARK_PARAMETERS_FILENAME, RIG_FILENAME

_MIN_GRID_VIEW_COUNT = 6
_MAX_PHOTO_COUNT = 64  # more images than this are treated as views
_MAX_CELLS_PER_FILE = 1.25  # a grid may lack a few files; the reader then names them


def is_light_field(paths: list[Path]) -> bool:
    """Decide whether the inputs are a light field, without decoding any pixels.

    Args:
        paths: One directory or file, or several image files.

    Returns:
        Whether they have a rig or pose file, an array format, seethru's metadata, more than `_MAX_PHOTO_COUNT`
        images, or file names with row and column indices.
    """
    first_path = paths[0]
    if not first_path.exists():
        return False
    if len(paths) == 1:
        if first_path.suffix.lower() in ARRAY_SUFFIXES or find_pose_file(first_path) is not None:
            return True
        if not first_path.is_dir():
            return first_path.suffix.lower() in IMAGE_SUFFIXES and _is_light_field_image(first_path)
        if any((first_path / name).is_file() for name in (RIG_FILENAME, BENCHMARK_PARAMETERS_FILENAME)):
            return True
        paths = list_files(first_path, IMAGE_SUFFIXES)
        with suppress(InputError):  # a directory of photos may have several file name patterns
            paths = select_view_files(paths) if paths else []
    return len(paths) > _MAX_PHOTO_COUNT or _has_grid_filenames(paths)


def has_grid_parallax(views: Array) -> bool:
    """Decide whether sequentially numbered images were taken from a two-dimensional grid of positions.

    Args:
        views: (N, H, W, C) images, in file order.

    Returns:
        Whether they can be arranged in rows and columns with orthogonal parallax.
    """
    if len(views) < _MIN_GRID_VIEW_COUNT:
        return False
    try:
        index_table = infer_grid_indices(views, np.arange(len(views)), None, None, "the photos")
    except InputError:
        return False
    return min(index_table.shape) > 1 and has_orthogonal_parallax(views, index_table)


def _is_light_field_image(path: Path) -> bool:
    pages = open_images([path])
    if pages[0].encoding.channel_names:
        return False
    return len(pages) > _MAX_PHOTO_COUNT or extract_light_field_metadata(pages[0].encoding, path)[1] is not None


def _has_grid_filenames(paths: list[Path]) -> bool:
    """Return whether two numeric fields of the file names together index nearly every cell of a grid."""
    numbers = [re.findall("[0-9]+", path.stem) for path in paths]
    if len(paths) < _MIN_GRID_VIEW_COUNT or len(set(map(len, numbers))) > 1:
        return False
    distinct_counts = [len(set(field)) for field in zip(*numbers, strict=True)]
    axis_sizes = [count for count in distinct_counts if 1 < count <= len(paths) / 2 + 1]
    return len(axis_sizes) >= 2 and len(paths) <= math.prod(axis_sizes[:2]) <= _MAX_CELLS_PER_FILE * len(paths)
