"""Reading and writing light fields."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.geometry import Geometry
from seethru._core.light_field import LightField, validate_light_field
from seethru._core.options import StorageLayout, parse_grid_shape, validate_choice, validate_positive
from seethru._core.progress import ProgressCallback, resolve_progress_callback
from seethru._core.stage_logging import log_stage
from seethru._io.image_reader import list_images, open_images
from seethru._io.image_stack import Photos, load_images
from seethru._io.lazy_image import decode_stack
from seethru._io.light_fields.options import LightFieldReadOptions
from seethru._io.light_fields.reader import load_light_field
from seethru._io.light_fields.writer import save_light_field
from seethru._io.paths import PathLike, expand_wildcards, sort_naturally
from seethru._io.rig import parse_finite_array, parse_grid

_logger = logging.getLogger(__name__)

Layout = Literal[StorageLayout, "sweep"]


@block_forks
def read_light_field(
    source: PathLike | Iterable[PathLike],
    *,
    grid: tuple[int, int] | str | None = None,
    layout: Layout | None = None,
    geometry: Geometry | PathLike | None = None,
    pitch_mm: float | None = None,
    gap_mm: float | None = None,
    white: Photos | None = None,
    dark: Photos | None = None,
    corners: Sequence[float] | Sequence[Sequence[float]] | Array | None = None,
    upright: bool = False,
    masks: PathLike | Iterable[PathLike] | None = None,
    views: str | None = None,
    key: str | None = None,
    intrinsics: Sequence[float] | Array | None = None,
    distortion: Sequence[float] | Array | None = None,
    reference: int | str | None = None,
    progress: ProgressCallback | None = None,
) -> LightField:
    """Read a light field from a directory of views, one image, an array file, posed views or a video.

    File names determine the grid. Parallax determines which index is horizontal and whether an axis is reversed.

    Args:
        source: A directory, the views' files, a wildcard, an image, a TIFF of pages, a .npy, .npz, .h5 or .mat file,
            a pose file, a video, a burst or a Live Photo.
        grid: Rows and columns of views, as (5, 11) or "5x11", if the files do not determine them.
        layout: How one image holds the views: "tiles", "lenslets" or "elemental". "sweep" takes files as frames
            from a handheld camera.
        geometry: A geometry, or the path of a rig file. The default is the directory's rig.json or
            parameters.cfg.
        pitch_mm: The lens pitch. With `gap_mm` it defines a lens array, whose lens count comes from `grid` or the
            image.
        gap_mm: The distance from the lenses to the sensor.
        white: A flat-field frame (a uniform white target through the same lenses), or several to average. It
            determines the lens grid and the vignetting.
        dark: A dark frame (an exposure with no light), or several to average.
        corners: The (x, y) of the lens array's four outer corners, in pixels, in any order.
        upright: Elemental images are upright, not inverted as a sensor records them.
        masks: Images laid out as the views are, bright where a view is occluded. Those pixels count as missing.
        views: A subset: "9x9" for the central views, or row and column slices such as "3:12,3:12". One
            slice, such as "5:20", applies to a single row of views.
        key: The array's name, in a file that holds several.
        intrinsics: For posed views, (fx, fy, cx, cy) in pixels from the first pixel's centre, or a 3 x 3 matrix.
            One number is the focal length of a centred camera.
        distortion: For posed views, OpenCV's k1, k2[, p1, p2[, k3[, k4, k5, k6]]].
        reference: For posed views, the view that results are aligned with: a file name, or an index from 0.
        progress: Called with the stage's name and the fraction that has been read.

    Raises:
        InputError: A view is missing, damaged or of another size, the layout is ambiguous, or a limit is exceeded.

    Examples:
        >>> import tempfile, numpy as np
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     write_light_field(LightField(np.zeros((3, 5, 20, 30), np.uint8)), directory)
        ...     read_light_field(directory).grid
        (3, 5)
    """
    paths = _resolve_paths(source, "source")
    if layout is not None:
        validate_choice("layout", layout, Layout)
    if not isinstance(geometry, Geometry | str | os.PathLike | None):
        raise InputError(f"geometry must be one of seethru's geometries or a rig file, not {geometry!r}")
    camera_settings = {"intrinsics": intrinsics, "distortion": distortion, "reference": reference}
    options = LightFieldReadOptions(
        source_name=str(paths[0]) if len(paths) == 1 else f"the list from {paths[0]} to {paths[-1].name}",
        grid=None if grid is None else parse_grid(grid),
        layout=layout,
        geometry=geometry if isinstance(geometry, Geometry) else None,
        lens_dimensions_mm=_parse_lens_dimensions(pitch_mm, gap_mm, geometry),
        white_frames=None if white is None else load_images(white),
        dark_frames=None if dark is None else load_images(dark),
        corners=None if corners is None else _parse_corners(corners),
        upright=upright,
        masks=None if masks is None else decode_stack(open_images(_list_mask_files(masks))),
        array_key=key,
        camera_settings={name: value for name, value in camera_settings.items() if value is not None},
        progress=resolve_progress_callback(progress),
    ).apply_defaults()
    if isinstance(geometry, str | os.PathLike):
        options = options.apply_rig_file(Path(geometry))
    with log_stage(_logger, "read light field") as values:
        field = load_light_field(paths, options)
        values.update(grid=field.grid, view_shape=field.view_shape, geometry=type(field.geometry).__name__)
    return field if views is None else field.subset(*_parse_view_slices(views, field.grid))


@block_forks
def write_light_field(
    field: LightField,
    path: PathLike,
    *,
    layout: StorageLayout | None = None,
    force: bool = False,
    inputs: Iterable[PathLike] = (),
    progress: ProgressCallback | None = None,
) -> None:
    """Write a light field so that `read_light_field(path)` restores its views, geometry and missing pixels.

    Args:
        field: The light field.
        path: A directory; a .png or .tif image; or a .npy, .npz, .h5 or .mat array. PNG rounds floats to 16 bits.
        layout: For an image, "tiles" (the default), "lenslets" or "elemental" (the default for a lens array).
            "views" makes each view a page of a TIFF.
        force: Replace an earlier result.
        inputs: Files or directories that must not be replaced, even with `force`.
        progress: Called with the stage's name and the fraction that has been written.

    Raises:
        OutputError: The path exists or cannot be written. No partial output remains.

    Examples:
        >>> import tempfile, numpy as np
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     write_light_field(LightField(np.zeros((3, 5, 20, 30), np.uint8)), f"{directory}/field.png")
        ...     read_light_field(f"{directory}/field.png", views="3x3").views.shape
        (3, 3, 20, 30)
    """
    validate_light_field(field)
    if layout is not None:
        validate_choice("layout", layout, StorageLayout)
    save_light_field(field, Path(path), layout, force, list(inputs), resolve_progress_callback(progress))


def _resolve_paths(raw_paths: object, option_name: str) -> list[Path]:
    """Convert a path or an iterable of paths to a list, with wildcards expanded."""
    items = list(raw_paths) if isinstance(raw_paths, Iterable) and not isinstance(raw_paths, str) else [raw_paths]
    paths = [Path(item) for item in items if isinstance(item, str | os.PathLike)]
    if not paths or len(paths) < len(items):
        raise InputError(f"{option_name} must be a path or a list of paths; for arrays in memory, use LightField")
    return expand_wildcards(paths)


def _parse_view_slices(views: object, grid: tuple[int, int]) -> list[slice]:
    """Convert the `views` option to a row slice and a column slice."""
    if isinstance(views, str) and "," not in views and (subset_shape := parse_grid_shape(views)):
        if subset_shape[0] > grid[0] or subset_shape[1] > grid[1]:
            raise InputError(f"views={views!r} exceeds the light field's grid of {grid[0]}x{grid[1]}")
        starts = [side // 2 - count // 2 for count, side in zip(subset_shape, grid, strict=True)]
        return [slice(start, start + count) for start, count in zip(starts, subset_shape, strict=True)]
    matches = [re.fullmatch(r"\s*(-?\d{1,9})?:(-?\d{1,9})?\s*", part) for part in str(views).split(",")]
    slices = [slice(*(bound and int(bound) for bound in match.groups())) for match in matches if match]
    if len(slices) != len(matches) or len(slices) > 2 or (len(slices) == 1 and grid[0] > 1):
        raise InputError(
            f'views must be a central block such as "9x9", or row and column slices such as "3:12,3:12", not {views!r}'
        )
    return slices if len(slices) == 2 else [slice(None), *slices]


def _list_mask_files(masks: object) -> list[Path]:
    paths = _resolve_paths(masks, "masks")
    return list_images(paths[0]) if len(paths) == 1 and paths[0].is_dir() else sort_naturally(paths)


def _parse_lens_dimensions(pitch_mm: float | None, gap_mm: float | None, geometry: object) -> dict[str, float] | None:
    """Return both dimensions as keyword arguments of `LensArray`, or None if neither is specified."""
    validate_positive(pitch_mm=pitch_mm, gap_mm=gap_mm)
    if pitch_mm is None and gap_mm is None:
        return None
    if pitch_mm is None or gap_mm is None or geometry is not None:
        raise InputError(
            "specify a lens array either by both its pitch and its gap, or by a rig",
            pitch_mm=...,
            gap_mm=...,
            geometry=...,
        )
    return {"pitch_mm": pitch_mm, "gap_mm": gap_mm}


def _parse_corners(corners: object) -> Array:
    points = parse_finite_array(corners, "corners")
    if points.shape not in ((8,), (4, 2)):
        raise InputError(f"corners must be four (x, y) points, not {points.size} numbers")
    return points.reshape(4, 2)
