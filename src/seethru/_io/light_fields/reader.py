"""Detecting how a light field is stored, and reading it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from seethru._core.errors import InputError
from seethru._core.geometry import Poses
from seethru._core.images import ImageStack, cast_to_integer_levels, infer_encoding, split_pixels_and_validity
from seethru._core.light_field import LightField
from seethru._io.image_reader import ARRAY_SUFFIXES, has_clip, list_images, open_images, resolve_input_paths
from seethru._io.lazy_image import LazyImage, decode_stack, wrap_array
from seethru._io.light_fields.arrays import IMAGE_LAYOUTS, mask_low_weight_rays, normalize_view_axes, read_array
from seethru._io.light_fields.assembly import (
    apply_occlusion_masks,
    convert_image_to_light_field,
    convert_stack_to_light_field,
)
from seethru._io.light_fields.options import (
    LightFieldReadOptions,
    extract_light_field_metadata,
    parse_light_field_metadata,
)
from seethru._io.light_fields.posed_views import read_posed_views
from seethru._io.light_fields.poses import find_pose_file
from seethru._io.light_fields.view_grid import check_grid_shape, infer_grid_from_names, select_view_files
from seethru._io.light_fields.writer import get_sidecar_rig_path
from seethru._io.limits import MAX_VIEWS, check_item_count
from seethru._io.reading import translate_read_errors
from seethru._io.rig import BENCHMARK_PARAMETERS_FILENAME, RIG_FILENAME, read_benchmark_parameters


def load_light_field(paths: list[Path], options: LightFieldReadOptions) -> LightField:
    """Read a light field in any supported format.

    Args:
        paths: One directory, pose file, array file, video or image; or several image files, one for each view.
        options: The read options. A rig file or embedded metadata supplies those that are unset.

    Returns:
        The light field.
    """
    paths = resolve_input_paths(paths, is_sequence=True) if len(paths) > 1 else paths
    if len(paths) > 1:
        return _read_view_files(paths, options)
    path = paths[0]
    with translate_read_errors(path):  # the directory may lack search permission
        has_rig = (path / RIG_FILENAME).is_file()
    if has_rig and options.geometry is None:
        options = options.apply_rig_file(path / RIG_FILENAME)
    has_poses = isinstance(options.geometry, Poses) or "world_to_camera" in options.camera_settings
    if not (options.is_sequence or has_poses) and (pose_path := find_pose_file(path)):
        return read_posed_views(pose_path, options)
    if path.is_dir():
        return _read_directory(path, options)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return _read_array_file(path, options)
    if has_clip(path):
        return _read_video(path, options)
    return _read_image_file(path, options)


def _read_directory(directory: Path, options: LightFieldReadOptions) -> LightField:
    parameters_path = directory / BENCHMARK_PARAMETERS_FILENAME
    if parameters_path.is_file() and options.geometry is None:
        options = options.apply_defaults(*read_benchmark_parameters(parameters_path))
    paths = select_view_files(list_images(directory))
    return load_light_field(paths, options) if len(paths) == 1 else _read_view_files(paths, options)


def _read_view_files(paths: list[Path], options: LightFieldReadOptions) -> LightField:
    """Read one view from each file."""
    if options.layout in IMAGE_LAYOUTS:
        raise InputError(
            f"the layout {options.layout} needs one image, but {options.source_name} has {len(paths)}; "
            "give the path of that image"
        )
    check_item_count(options.source_name, len(paths), MAX_VIEWS, "views")
    uses_file_order = (
        options.is_sequence or options.camera_settings or options.has_positions or isinstance(options.geometry, Poses)
    )
    view_order = np.arange(len(paths)) if uses_file_order else infer_grid_from_names(paths, options.grid)
    check_grid_shape(view_order, options.grid, options.source_name)
    images = open_images(paths)
    if len(images) > len(paths):
        raise InputError(
            f"{options.source_name} includes multi-page files; give one such file, or one file for each view"
        )
    encoding, metadata = extract_light_field_metadata(images[0].encoding, paths[0])
    if metadata and metadata.layout == "views" and metadata.grid == view_order.shape:
        options = options.apply_metadata(metadata)
    stack = replace(decode_stack(images, options.progress), encoding=encoding)
    return convert_stack_to_light_field(stack, view_order, options)


def _read_video(path: Path, options: LightFieldReadOptions) -> LightField:
    from seethru._io.formats.video import read_video

    if options.layout not in (None, "sweep") or options.grid or options.masks:
        raise InputError(f"{path} is a video, which is read as a sweep; for a grid or masks, save its frames as files")
    frames = read_video(path, progress=options.progress)
    return convert_stack_to_light_field(frames, np.arange(len(frames.pixels)), replace(options, layout="sweep"))


def _read_image_file(path: Path, options: LightFieldReadOptions) -> LightField:
    """Read one packed image, or a multi-page file with one view on each page."""
    pages = open_images([path])
    encoding, metadata = extract_light_field_metadata(pages[0].encoding, path)
    options = options.apply_metadata(metadata)
    pages = [replace(page, encoding=replace(encoding, channel_names=())) for page in pages]
    if len(pages) == 1:
        return _read_packed_image(pages[0], options)
    if options.layout in IMAGE_LAYOUTS:
        raise InputError(f"the layout {options.layout} needs one image, but {path} has {len(pages)} pages")
    has_explicit_arrangement = options.layout or options.grid or options.geometry or options.camera_settings
    if pages[0].is_sequence_frame and not has_explicit_arrangement:
        options = replace(options, layout="sweep")
    view_order = np.arange(len(pages)).reshape(metadata.grid if metadata else -1)
    check_grid_shape(view_order, options.grid, path)
    return convert_stack_to_light_field(decode_stack(pages, options.progress), view_order, options)


def _read_packed_image(image: LazyImage, options: LightFieldReadOptions) -> LightField:
    layout = options.layout or ("elemental" if options.is_lens_array else None)
    if layout not in IMAGE_LAYOUTS:
        raise InputError(
            f"{image.name} is a single image; give a directory of views, or specify its layout "
            "(tiles, lenslets or elemental) and grid",
            layout=...,
            grid=...,
        )
    if layout == "lenslets":
        decode = image.decode
        image = replace(image, decode=lambda: mask_low_weight_rays(decode()))
    stack = apply_occlusion_masks(decode_stack([image], options.progress), options.masks)
    return convert_image_to_light_field(stack, replace(options, layout=layout))


def _read_array_file(path: Path, options: LightFieldReadOptions) -> LightField:
    dimension_counts = (2, 3) if options.layout in IMAGE_LAYOUTS else (3, 4, 5)
    array, metadata_bytes = read_array(path, options.array_key, dimension_counts)
    metadata = parse_light_field_metadata(metadata_bytes, path)
    if metadata is None:
        array = cast_to_integer_levels(array)
    if options.geometry is None and path.suffix.lower() == ".npy" and get_sidecar_rig_path(path).is_file():
        options = options.apply_rig_file(get_sidecar_rig_path(path))
    options = options.apply_metadata(metadata)
    if options.layout in IMAGE_LAYOUTS or (array.ndim == 2 and options.is_lens_array):
        return _read_packed_image(wrap_array(array, str(path)), options)
    views = normalize_view_axes(array, options.grid, path)
    view_order = np.arange(np.prod(views.shape[:-3])).reshape(views.shape[:-3])
    check_item_count(path, view_order.size, MAX_VIEWS, "views")
    check_grid_shape(view_order, options.grid, path)
    pixels, valid_mask = split_pixels_and_validity(mask_low_weight_rays(views), str(path))
    stack_shape = (view_order.size, *pixels.shape[-3:])
    if valid_mask is not None:
        valid_mask = valid_mask.reshape(stack_shape[:3])
    names = tuple(f"{path} (view {index})" for index in range(view_order.size))
    stack = ImageStack(pixels.reshape(stack_shape), names, infer_encoding(array.dtype), valid_mask)
    return convert_stack_to_light_field(stack, view_order, options)
