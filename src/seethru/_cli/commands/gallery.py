"""`seethru gallery`: build, extend, reduce and list gallery files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import App, Parameter

import seethru
from seethru._cli.execution import open_job_context, print_output_path
from seethru._cli.options import LightFieldOptions, OutputOptions, list_option_paths
from seethru._cli.terminal import format_flag, print_result
from seethru._core.errors import InputError
from seethru._core.progress import ProgressCallback, scale_progress

if TYPE_CHECKING:
    from seethru._api.examples import Example

_LENS_ARRAY_OPTION_NAMES = {"rig", "grid", "pitch_mm", "gap_mm"}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class EnrollmentOptions:
    """How to read the samples that are enrolled."""

    photos: bool = False
    "The inputs are ordinary photos of the objects, from which lens-array captures are simulated."
    z_mm: float | None = None
    "The objects' distance. Estimated from each capture by default."
    field: LightFieldOptions = LightFieldOptions()


def build_gallery(
    directory: Path,
    output: OutputOptions,
    options: EnrollmentOptions,
    *,
    pixels: int | None,
    extent_mm: float | None,
    progress: ProgressCallback,
) -> str:
    """Write a new gallery from the samples in `directory`, and return a summary of it. See `build`."""
    from seethru._cli.inputs import list_paths_by_label
    from seethru._io.writing import check_output_file, lock_file

    paths = list_paths_by_label([directory])
    inputs = [*(path for label_paths in paths.values() for path in label_paths), *list_option_paths(options)]
    check_output_file(output.path, force=output.force, inputs=inputs)
    if pixels is not None and not options.photos:
        raise InputError("--pixels applies only to --photos; a capture has its own resolution")
    gallery = seethru.Gallery.train(
        _load_samples(paths, options, scale_progress(progress, 0, 0.4)),
        z_mm=options.z_mm,
        array=_resolve_enrollment_lens_array(options.field) if options.photos else None,
        pixels=pixels,
        extent_mm=extent_mm,
        progress=scale_progress(progress, 0.4, 0.95),
    )
    with lock_file(output.path):
        gallery.save(output.path, force=output.force, inputs=inputs)
    return _format_gallery_summary(gallery)


def add_to_gallery(
    file: Path,
    sample_paths: Sequence[Path],
    name: str | None,
    options: EnrollmentOptions,
    *,
    progress: ProgressCallback,
) -> str:
    """Extend the gallery `file` under a lock, and return a summary of it. See `add`."""
    from seethru._cli.inputs import list_paths_by_label, list_sample_paths
    from seethru._io.writing import check_output_file, lock_file

    array = seethru.Gallery.load(file).array
    resolved_path = file.resolve()
    check_output_file(resolved_path, force=True)
    has_geometry = options.field != LightFieldOptions()
    if options.photos and has_geometry and _resolve_enrollment_lens_array(options.field) != array:
        raise InputError(f"photos are picked up through the gallery's own {array}; leave the geometry out")
    paths = list_paths_by_label(sample_paths) if name is None else {name: list_sample_paths(sample_paths)}
    samples = _load_samples(paths, options, scale_progress(progress, 0, 0.4))
    progress("waiting for other changes to the gallery", 0.4)
    with lock_file(resolved_path):
        gallery = seethru.Gallery.load(file)  # another process may have changed it since the first load
        gallery.add(samples, z_mm=options.z_mm, progress=scale_progress(progress, 0.4, 0.95)).save(
            resolved_path, force=True
        )
    return f"Added {sum(map(len, paths.values()))}. {_format_gallery_summary(gallery)}"


def remove_from_gallery(file: Path, names: Sequence[str], *, progress: ProgressCallback) -> str:
    """Remove all `names` from the gallery `file` under a lock, or none of them, and return a summary. See `remove`."""
    from seethru._io.writing import check_output_file, lock_file

    seethru.Gallery.load(file)  # reject a missing or invalid file before a lock file is created beside it
    resolved_path = file.resolve()
    check_output_file(resolved_path, force=True)
    distinct_names = list(dict.fromkeys(names))
    progress("waiting for other changes to the gallery", 0)
    with lock_file(resolved_path):
        gallery = seethru.Gallery.load(file)
        for name in distinct_names:
            gallery.remove(name)
        gallery.save(resolved_path, force=True)
    return f"Removed {', '.join(map(repr, distinct_names))}. {_format_gallery_summary(gallery)}"


def format_gallery_listing(file: Path) -> list[str]:
    """Return the summary of the gallery `file`, then a line with each name's capture count."""
    gallery = seethru.Gallery.load(file)
    return [_format_gallery_summary(gallery), *(f"{count:5d}  {name}" for name, count in gallery.counts.items())]


def _load_samples(
    paths: dict[str, list[Path]], options: EnrollmentOptions, progress: ProgressCallback
) -> dict[str, list[Example]]:
    """Return each name's samples: the paths of photos, or light fields."""
    samples: dict[str, list[Example]] = {}
    for name, label_paths in paths.items():
        progress("reading", len(samples) / len(paths))
        samples[name] = [
            path if options.photos else _read_sample_light_field(path, options.field) for path in label_paths
        ]
    return samples


def _read_sample_light_field(path: Path, options: LightFieldOptions) -> seethru.LightField:
    """Read one capture. If that fails, suggest --photos."""
    from seethru._cli.inputs import read_input_light_field

    try:
        return read_input_light_field([path], options)
    except InputError as error:
        raise InputError(f"{error.format_message(format_flag)} (for ordinary photos, give --photos)") from error


def _resolve_enrollment_lens_array(options: LightFieldOptions) -> seethru.LensArray:
    """Return the lens array through which photos are simulated."""
    from seethru._cli.inputs import resolve_lens_array

    if capture_options := {name for name, value in vars(options).items() if value} - _LENS_ARRAY_OPTION_NAMES:
        raise InputError(
            f"{format_flag(min(capture_options), ...)} describes a capture, so it does not go with --photos"
        )
    return resolve_lens_array(options.rig, options.grid, options.pitch_mm, options.gap_mm)


def _format_gallery_summary(gallery: seethru.Gallery) -> str:
    """Describe the gallery's size and geometry in one sentence."""
    from seethru._api.gallery import get_gallery_index

    arrays = {entry.array for entry in get_gallery_index(gallery).elemental_entries if entry.array}
    name_count = len(gallery.names)
    capture_count = sum(gallery.counts.values())
    rig = f"{len(arrays)} lens arrays" if arrays else "the cameras"
    if len(arrays) == 1:
        array = arrays.pop()
        rig = f"{array.lenses[0]} x {array.lenses[1]} lenses (pitch {array.pitch_mm:g} mm, gap {array.gap_mm:g} mm)"
    return (
        f"The gallery holds {name_count} name{'s' * (name_count != 1)} in {capture_count} "
        f"capture{'s' * (capture_count != 1)}, at about "
        f"{gallery.z_mm:.4g} mm from {rig}."
    )


gallery = App(name="gallery", help="Build or list a gallery of known objects, or add and remove objects.")


@gallery.command
def build(
    directory: Path,
    /,
    *,
    output: OutputOptions,
    pixels: int | None = None,
    extent_mm: float | None = None,
    options: EnrollmentOptions = EnrollmentOptions(),
) -> None:
    """Make a gallery file from one directory for each name.

    Args:
        directory: Holds one subdirectory for each name, with unobstructed captures or ordinary photos of that object.
        pixels: With --photos, the width of an elemental image in pixels. By default 30.
        extent_mm: The width of plane that holds an object, and so of a photo. By default the array's own.
    """
    with open_job_context() as progress:
        verdict = build_gallery(directory, output, options, pixels=pixels, extent_mm=extent_mm, progress=progress)
    print_result(verdict)
    print_output_path(output.path)


@gallery.command
def add(
    file: Path,
    sample_paths: list[Path],
    /,
    *,
    name: str | None = None,
    options: EnrollmentOptions = EnrollmentOptions(),
) -> None:
    """Enrol more captures or photos in a gallery file. The result is the same as building it from them all.

    Args:
        file: The gallery, which is updated atomically.
        sample_paths: Directories with one subdirectory for each name; or, with --name, that object's captures or
            photos.
        name: The one object that all of them show.
    """
    with open_job_context() as progress:
        verdict = add_to_gallery(file, sample_paths, name, options, progress=progress)
    print_result(verdict)


@gallery.command
def remove(file: Path, names: list[str], /) -> None:
    """Remove objects, with all their captures, from a gallery file.

    Args:
        file: The gallery, which is updated atomically.
        names: The names to remove. If one is not enrolled, or no name would remain, the file is not changed.
    """
    with open_job_context() as progress:
        verdict = remove_from_gallery(file, names, progress=progress)
    print_result(verdict)


@gallery.command(name="list")
def list_names(file: Path, /) -> None:
    """Show a gallery's array, its names and how many captures each has.

    Args:
        file: The gallery.
    """
    print_result(*format_gallery_listing(file))
