"""Loading a capture: deciding whether the inputs are photos or light fields, and reading them."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from seethru._core.errors import InputError
from seethru._core.geometry import Sweep
from seethru._core.images import ImageStack
from seethru._core.light_field import LightField
from seethru._core.options import AnyCaptureChoice
from seethru._core.progress import ProgressCallback
from seethru._core.stage_logging import log_stage
from seethru._io.image_reader import ARRAY_SUFFIXES, IMAGE_SUFFIXES, resolve_input_paths
from seethru._io.image_stack import Photos, load_images
from seethru._io.light_fields.api import read_light_field
from seethru._io.light_fields.detection import has_grid_parallax, is_light_field
from seethru._io.paths import PathLike, expand_wildcards, is_same_file, list_files, list_subdirectories, sort_naturally
from seethru._pipeline.grouping import reject_multiple_scenes
from seethru._pipeline.request import Request

_logger = logging.getLogger(__name__)

Capture = ImageStack | tuple[LightField, ...]
"""Photos or frames; one light field; or one light field for each polarizer angle."""


def load_capture(inputs: Any, capture: AnyCaptureChoice, progress: ProgressCallback, *, mask: object = None) -> Capture:
    """Read whatever `clear` accepts.

    Args:
        inputs: Paths, arrays, a decoded stack, or light fields.
        capture: The requested capture type. Files are considered as light fields only for "auto" and "light-field".
        progress: Receives the fraction that has been read.
        mask: The option `only`. If it is a file among the inputs, it is not read as a photo.

    Returns:
        Photos in the natural order of their names, or light fields.

    Raises:
        InputError: The files cannot be read or, with `capture` "auto", hold several scenes.
    """
    with log_stage(_logger, "load capture") as values:
        loaded = _load_inputs(inputs, capture, progress, mask)
        if isinstance(loaded, ImageStack):
            values.update(shape=loaded.pixels.shape, dtype=loaded.pixels.dtype)
        else:
            values.update(light_field_count=len(loaded), shape=loaded[0].views.shape)
    return loaded


def _load_inputs(inputs: Any, capture: AnyCaptureChoice, progress: ProgressCallback, mask: object) -> Capture:
    if isinstance(inputs, np.ndarray) and inputs.ndim == 5:
        return (LightField(inputs),)
    is_single_item = not isinstance(inputs, Iterable) or isinstance(inputs, str | np.ndarray)
    items = [inputs] if is_single_item else list(inputs)
    if fields := [item for item in items if isinstance(item, LightField)]:
        if len(fields) < len(items):
            raise InputError("give either light fields or photos, not both")
        return wrap_light_fields(fields)
    paths = expand_wildcards(item for item in items if isinstance(item, str | os.PathLike))
    if capture == "auto":
        reject_multiple_scenes(paths)
    may_be_light_field = capture in ("auto", "light-field") and bool(paths)
    if may_be_light_field and (sources := find_light_field_sources(paths, is_explicit=capture == "light-field")):
        return wrap_light_fields([read_light_field(source, progress=progress) for source in sources])
    if isinstance(mask, str | os.PathLike) and paths and len(paths) >= len(items):
        files = resolve_input_paths(paths)
        if 0 < len(photo_paths := [file for file in files if not is_same_file(file, mask)]) < len(files):
            items, paths, is_single_item = photo_paths, photo_paths, False
    stack = sort_stack(load_images(items[0] if is_single_item else items, progress=progress))
    if may_be_light_field and not stack.is_sequence and has_grid_parallax(stack.pixels):
        return (read_light_field(paths),)
    return stack


def load_photos(photos: Photos, request: Request, progress: ProgressCallback) -> ImageStack:
    """Read photos in the given order. Several scenes raise InputError, unless `request` says how they were taken."""
    if request.capture == "auto" and request.may_align and request.saved_mixing is None:
        items = photos if isinstance(photos, list | tuple) else [photos]
        reject_multiple_scenes(expand_wildcards(item for item in items if isinstance(item, str | os.PathLike)))
    return load_images(photos, progress=progress)


def wrap_light_fields(fields: Sequence[LightField]) -> Capture:
    """Return `fields` as a capture. A single field with a `Sweep` geometry becomes a stack of frames."""
    field = fields[0]
    if len(fields) > 1 or not isinstance(field.geometry, Sweep):
        return tuple(fields)
    names = tuple(f"frame {index + 1}" for index in range(len(field.stack)))
    return ImageStack(field.stack, names, field.encoding, field.valid_stack, is_sequence=True)


def find_light_field_sources(paths: list[Path], *, is_explicit: bool = False) -> list[list[Path]]:
    """Return the paths of each light field among `paths`, or an empty list if they are photos.

    Several directories or array files, or one directory that holds those and no images, are one light field each.

    Args:
        paths: The inputs, with wildcards expanded.
        is_explicit: Whether the caller stated that they are a light field.
    """
    entries = paths
    if len(paths) == 1 and paths[0].is_dir() and not list_files(paths[0], IMAGE_SUFFIXES) and not is_light_field(paths):
        entries = list_subdirectories(paths[0]) or list_files(paths[0], ARRAY_SUFFIXES)
    if len(entries) > 1 and all(entry.is_dir() or entry.suffix.lower() in ARRAY_SUFFIXES for entry in entries):
        return [[entry] for entry in entries]
    return [paths] if is_explicit or is_light_field(paths) else []


def sort_stack(stack: ImageStack) -> ImageStack:
    """Return `stack` in the natural order of its names. A shell sorts frame10 before frame5."""
    paths = [Path(name) for name in stack.names]
    sorted_paths = sort_naturally(paths)
    return stack if sorted_paths == paths else select_images(stack, [paths.index(path) for path in sorted_paths])


def select_images(stack: ImageStack, indices: list[int]) -> ImageStack:
    """Return a stack of the images at `indices`, in that order."""
    return replace(
        stack,
        pixels=stack.pixels[indices],
        valid_mask=None if stack.valid_mask is None else stack.valid_mask[indices],
        names=tuple(stack.names[index] for index in indices),
        flash_fired=tuple(stack.flash_fired[index] for index in indices if stack.flash_fired),
    )


def resolve_reference_index(reference: int | PathLike | None, names: Sequence[str]) -> int | None:
    """Return the index in `names` that the option `reference` selects: an index from 0, or a file's path or name."""
    if reference is None:
        return None
    if isinstance(reference, Integral) and not isinstance(reference, bool) and 0 <= int(reference) < len(names):
        return int(reference)
    text = str(reference)
    paths = [Path(name) for name in names]
    # The last two tests accept a name without its suffix, and the JPEG of a RAW+JPEG pair.
    tests: tuple[Callable[[Path], bool], ...] = (
        lambda path: path == Path(text) or (isinstance(reference, str | os.PathLike) and is_same_file(path, text)),
        lambda path: path.name == text,
        lambda path: text.casefold() in (path.name.casefold(), path.stem.casefold()),
        lambda path: path.stem == Path(text).stem and is_same_file(path.with_name(Path(text).name), text),
    )
    matches = next(filter(None, ([index for index, path in enumerate(paths) if test(path)] for test in tests)), [])
    if len(matches) != 1:
        raise InputError(
            f"reference must be a photo's path or file name, or its index from 0 to {len(names) - 1}, "
            f"not {text if isinstance(reference, os.PathLike) else reference!r}"
        )
    return matches[0]
