"""Reading the inputs that commands share: light fields by their options, and labelled directories of samples."""

import re
from collections.abc import Sequence
from pathlib import Path

from seethru._cli.options import LightFieldOptions
from seethru._core.errors import InputError
from seethru._core.geometry import CameraGrid, LensArray
from seethru._core.light_field import LightField
from seethru._core.progress import ProgressCallback, discard_progress
from seethru._io.image_reader import ARRAY_SUFFIXES, IMAGE_SUFFIXES
from seethru._io.light_fields.api import read_light_field
from seethru._io.paths import list_files, list_subdirectories
from seethru._io.rig import read_rig
from seethru.simulation.pickup import PAPER_ARRAY


def list_paths_by_label(parents: Sequence[Path]) -> dict[str, list[Path]]:
    """Return the captures or photos in each subdirectory of `parents`, by the subdirectory's name."""
    paths: dict[str, list[Path]] = {}
    for parent in parents:
        if parent.is_file() or not (directories := list_subdirectories(parent)):
            raise InputError(f"{parent} must hold one directory for each name; to add to one name, give --name")
        for directory in directories:
            paths.setdefault(directory.name, []).extend(_list_directory_samples(directory))
    return paths


def list_sample_paths(paths: Sequence[Path]) -> list[Path]:
    """Return one label's captures or photos, where `paths` are files or directories of them."""
    return [entry for path in paths for entry in (_list_directory_samples(path) if path.is_dir() else [path])]


def _list_directory_samples(directory: Path) -> list[Path]:
    entries = list_files(directory, IMAGE_SUFFIXES | ARRAY_SUFFIXES) + list_subdirectories(directory)
    if not entries:
        raise InputError(f"{directory} holds no captures or photos; remove it or fill it")
    return entries


def parse_reference(text: str | None) -> int | str | None:
    """Return the option `--reference` as an index if it is a number without leading zeros, or else as a file."""
    return int(text) if text and re.fullmatch("0|[1-9][0-9]{0,17}", text) else text


def read_input_light_field(
    paths: Sequence[Path],
    options: LightFieldOptions,
    progress: ProgressCallback = discard_progress,
    *,
    sweep: bool = False,
    masks: Path | None = None,
) -> LightField:
    """Read the light field in `paths`. With `sweep`, they are frames from a camera moved by hand."""
    if sweep and options != LightFieldOptions():
        raise InputError("light-field options describe a rig, so they do not go with --capture moving")
    cameras = _build_camera_grid(options)
    return read_light_field(
        paths,
        grid=options.grid,
        layout="sweep" if sweep else options.layout,
        geometry=cameras or options.rig,
        pitch_mm=None if cameras else options.pitch_mm,
        gap_mm=options.gap_mm,
        white=options.white,
        dark=options.dark,
        corners=options.corners,
        upright=options.upright,
        masks=masks,
        views=options.views,
        key=options.key,
        intrinsics=options.intrinsics,
        distortion=options.distortion,
        reference=parse_reference(options.reference),
        progress=progress,
    )


def _build_camera_grid(options: LightFieldOptions) -> CameraGrid | None:
    pitch, focal, width = options.pitch_mm, options.focal_mm, options.sensor_width_mm
    if focal is None and width is None and options.converge_mm is None:
        if pitch is not None and options.gap_mm is None:
            raise InputError(
                "--pitch-mm needs --gap-mm for a lens array, or --focal-mm and --sensor-width-mm for a camera grid"
            )
        return None
    if options.rig or options.gap_mm is not None:
        raise InputError("--focal-mm, --sensor-width-mm and --converge-mm do not go with --rig or --gap-mm")
    if pitch is None or focal is None or width is None:
        raise InputError("a camera grid needs all of --pitch-mm, --focal-mm and --sensor-width-mm")
    return CameraGrid(pitch_mm=pitch, focal_mm=focal, sensor_width_mm=width, converge_mm=options.converge_mm)


def resolve_lens_array(
    rig: Path | None, grid: tuple[int, int] | None, pitch_mm: float | None, gap_mm: float | None
) -> LensArray:
    """Return the lens array of `rig`, or else the paper's, with any other argument overriding its value."""
    array = read_rig(rig) if rig else PAPER_ARRAY
    if not isinstance(array, LensArray):
        raise InputError(f"{rig} must describe a lens array")
    return LensArray(
        lenses=grid or array.lenses,
        pitch_mm=array.pitch_mm if pitch_mm is None else pitch_mm,
        gap_mm=array.gap_mm if gap_mm is None else gap_mm,
    )
