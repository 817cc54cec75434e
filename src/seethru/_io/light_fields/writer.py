"""Writing a light field as a directory of views, one image or one array."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from seethru._core.arrays import Array, drop_singleton_channel, get_full_scale
from seethru._core.geometry import LensArray
from seethru._core.images import Encoding, infer_encoding
from seethru._core.light_field import LightField
from seethru._core.progress import ProgressCallback
from seethru._io.image_reader import ARRAY_SUFFIXES
from seethru._io.image_writer import (
    TIFF_SUFFIXES,
    check_suffix,
    save_image,
    select_lossless_suffix,
    write_image,
    write_stack,
)
from seethru._io.light_fields.arrays import IMAGE_LAYOUTS, pack_views, write_array
from seethru._io.light_fields.options import LightFieldMetadata, add_light_field_metadata
from seethru._io.limits import check_pixel_count
from seethru._io.paths import PathLike
from seethru._io.rig import RIG_FILENAME, format_rig
from seethru._io.writing import check_output_directory, check_output_file, stage_directory, stage_file, write_bytes

_VIEW_FILE_PATTERN = r"view_\d+_\d+\.(png|tif)|rig\.json"


def get_sidecar_rig_path(path: Path) -> Path:
    """Return the path of the rig file for the NPY file at `path`, a format that cannot embed a geometry."""
    return path.with_suffix(f".{RIG_FILENAME}")


def check_light_field_output(path: Path, layout: str | None, *, force: bool, inputs: Sequence[PathLike]) -> None:
    """Validate an output path as `save_light_field` does, so that a caller can fail before it computes anything.

    Args:
        path: The output directory, image or array file.
        layout: "views", one of `IMAGE_LAYOUTS`, or None for the default.
        force: Allow replacing an earlier result.
        inputs: Paths that must never be replaced.

    Raises:
        InputError: The suffix does not support the layout.
        OutputError: The path cannot be written or must not be replaced.
    """
    if _is_directory_output(path, layout):
        check_output_directory(path, force=force, inputs=inputs, exclusive_pattern=_VIEW_FILE_PATTERN)
        return
    # Only lossless formats are allowed. The "views" layout needs pages, which PNG lacks.
    image_suffixes = TIFF_SUFFIXES if layout == "views" else (".png", *TIFF_SUFFIXES)
    check_suffix(path, (*image_suffixes, *sorted(ARRAY_SUFFIXES)))
    check_output_file(path, force=force, inputs=inputs)


def save_light_field(
    field: LightField,
    path: Path,
    layout: str | None,
    force: bool,
    inputs: Sequence[PathLike],
    progress: ProgressCallback,
) -> None:
    """Write a light field atomically, with its geometry and validity mask.

    Args:
        field: The light field.
        path: The output directory, image or array file.
        layout: "views" or one of `IMAGE_LAYOUTS`. For an image, None selects "elemental" for a lens array and
            otherwise "tiles".
        force: Allow replacing an earlier result.
        inputs: Paths that must never be replaced.
        progress: Called for each view that is written to a directory.
    """
    check_light_field_output(path, layout, force=force, inputs=inputs)
    encoding = replace(field.encoding, bits=infer_encoding(field.views.dtype).bits)
    if _is_directory_output(path, layout):
        with stage_directory(path, force=force, inputs=inputs, exclusive_pattern=_VIEW_FILE_PATTERN) as staging_path:
            _write_views(field, staging_path, encoding, progress)
        return
    suffix = path.suffix.lower()
    if layout is None and suffix not in ARRAY_SUFFIXES:
        layout = "elemental" if isinstance(field.geometry, LensArray) else "tiles"
    metadata = LightFieldMetadata(layout or "views", field.grid, field.geometry)
    pixels = _append_validity_alpha(field)
    if layout in IMAGE_LAYOUTS:
        check_pixel_count(path, *np.multiply(field.grid, field.view_shape).tolist())
        pixels = pack_views(pixels, metadata.layout)
    if suffix in ARRAY_SUFFIXES:
        with stage_file(path, force=force, inputs=inputs) as staging_path:
            write_array(staging_path, drop_singleton_channel(pixels), metadata.to_bytes())
            rig_path = get_sidecar_rig_path(path)
            if suffix == ".npy" and (field.geometry is not None or rig_path.exists()):
                write_bytes(rig_path, format_rig(field.geometry).encode(), force=force, inputs=inputs)
        return
    encoding = add_light_field_metadata(encoding, metadata)
    if layout in IMAGE_LAYOUTS:
        write_image(path, pixels, encoding, force=force, inputs=inputs)
    else:
        write_stack(path, pixels.reshape(-1, *pixels.shape[2:]), encoding, force=force, inputs=inputs)


def _is_directory_output(path: Path, layout: str | None) -> bool:
    """Treat a name such as `depth-4.5` as a directory, and one such as `field.xyz` as a file with a wrong suffix."""
    return layout not in IMAGE_LAYOUTS and (path.is_dir() or not re.fullmatch(r"\.[A-Za-z]\w{1,3}", path.suffix))


def _write_views(field: LightField, directory: Path, encoding: Encoding, progress: ProgressCallback) -> None:
    """Write one file for each view, and a rig file."""
    views = _append_validity_alpha(field)
    digit_count = max(2, len(str(max(field.grid) - 1)))
    # The embedded metadata omits the geometry, so that users can edit it in the rig file.
    first_view_encoding = add_light_field_metadata(encoding, LightFieldMetadata("views", field.grid, None))
    for index, (row, column) in enumerate(np.ndindex(field.grid)):
        progress("writing views", index / len(field.stack))
        name = f"view_{row:0{digit_count}}_{column:0{digit_count}}{select_lossless_suffix(encoding)}"
        save_image(directory / name, views[row, column], encoding if index else first_view_encoding)
    (directory / RIG_FILENAME).write_text(format_rig(field.geometry))


def _append_validity_alpha(field: LightField) -> Array:
    """Return (rows, columns, H, W, C) views, with an alpha channel if the field has a validity mask."""
    views = field.stack.reshape(*field.grid, *field.stack.shape[1:])
    if field.valid is None:
        return views
    alpha = field.valid[..., None] * views.dtype.type(get_full_scale(views.dtype))
    return np.concatenate([views, alpha], -1)
