"""Building a `LightField` from decoded pixels: a stack of views, or one image of tiles, lenslets or elemental images.

An image from a real sensor is first resampled along its lens grid, which is detected in the white frame or in the
capture, or computed from the array's corners.
"""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from seethru._core.arrays import Array, get_full_scale, normalize_to_float
from seethru._core.errors import InputError
from seethru._core.geometry import Geometry, LensArray, Poses, Sweep, Viewpoints
from seethru._core.images import ImageStack
from seethru._core.light_field import LightField
from seethru._core.stage_logging import log_stage
from seethru._imgproc.filters import sum_channels
from seethru._imgproc.lens_grid.hexagonal import detect_hexagonal_grid, extract_hexagonal_views
from seethru._imgproc.lens_grid.rectangular import (
    LensGrid,
    detect_lens_grid,
    has_seams,
    make_full_frame_grid,
    make_grid_from_corners,
    match_full_frame_grid,
    resample_lens_cells,
)
from seethru._imgproc.view_order import permute_inplace
from seethru._io.file_metadata import copy_file_metadata
from seethru._io.light_fields.arrays import is_divisible_by_grid, unpack_views
from seethru._io.light_fields.options import LightFieldReadOptions, extract_light_field_metadata
from seethru._io.light_fields.view_grid import infer_grid_indices
from seethru._io.limits import MAX_VIEWS, check_item_count
from seethru._io.rig import build_geometry

_logger = logging.getLogger(__name__)

_MIN_RESAMPLED_BITS = 16  # resampled and flat-field-corrected values lie between the input's quantization levels
_ELEMENTAL_PITCH_RANGE = (0.3, 1.05)  # fractions of the pitch at which the specified lenses would fill the image
_LENSLET_PITCH_RANGE = (0.7, 1.4)  # pixels per view along the grid's longer side
_MAX_CORNER_OFFSET = 0.6  # from the image center, as a fraction of the image side


def convert_stack_to_light_field(stack: ImageStack, view_order: Array, options: LightFieldReadOptions) -> LightField:
    """Arrange separately decoded views as a light field.

    Args:
        stack: N views. They are reordered in place, so the caller must not use the stack afterwards.
        view_order: Indices into `stack`: (rows, columns), or (N,) if only their sequence is determined.
        options: The read options.

    Returns:
        The light field, with `options.masks` applied.
    """
    if options.has_sensor_calibration or options.upright:
        raise InputError(
            "white, dark, corners and upright apply only to one image of lenslets or elemental images, "
            f"not to {options.source_name}"
        )
    if view_order.size < 2:
        raise InputError(f"{options.source_name} has one view; a light field needs at least two")
    return _build_light_field(apply_occlusion_masks(stack, options.masks), view_order, options)


def convert_image_to_light_field(image: ImageStack, options: LightFieldReadOptions) -> LightField:
    """Split one packed image into views, resampling it first unless its lens grid is aligned with the pixels.

    Args:
        image: A stack of one (H, W, C) image.
        options: The read options, with `layout` set to one of `IMAGE_LAYOUTS`.

    Returns:
        The light field. Hexagonally packed lenses give one row of views with explicit positions.
    """
    pixels = image.pixels[0]
    valid_mask = None if image.valid_mask is None else image.valid_mask[0]
    layout, grid, encoding = str(options.layout), options.grid, image.encoding
    if layout == "elemental" and (hexagonal_field := _decode_hexagonal_array(image, options)):
        return hexagonal_field
    if layout == "tiles" or options.is_exact:
        _validate_tiles(pixels, options)
    else:
        pixels, valid_mask, grid = _rectify_lens_image(pixels, valid_mask, options)
    if pixels.dtype != image.pixels.dtype:
        encoding = replace(encoding, bits=max(encoding.bits, _MIN_RESAMPLED_BITS))
    assert grid is not None
    check_item_count(options.source_name, grid[0] * grid[1], MAX_VIEWS, "views")
    packing = "tiles" if layout == "elemental" and options.upright else layout

    def unpack_to_stack(packed: Array) -> Array:
        views = unpack_views(packed, packing, grid)
        return np.ascontiguousarray(views).reshape(-1, *views.shape[2:])

    views = unpack_to_stack(pixels)
    valid_stack = None if valid_mask is None else unpack_to_stack(valid_mask)
    stack = ImageStack(views, image.names * len(views), encoding, valid_stack)
    return _build_light_field(stack, np.arange(len(views)).reshape(grid), replace(options, grid=grid))


def apply_occlusion_masks(stack: ImageStack, masks: ImageStack | None) -> ImageStack:
    """Mark occluded pixels as missing.

    Args:
        stack: (N, H, W, C) images.
        masks: N masks of the same size, bright where the image is occluded; None for no masks.

    Returns:
        `stack` with its validity mask updated.
    """
    if masks is None:
        return stack
    if masks.pixels.shape[:3] != stack.pixels.shape[:3]:
        raise InputError(
            f"the masks ({masks.names[0]}) are {_format_stack_size(masks)} but the images are "
            f"{_format_stack_size(stack)}; give one for each image, of the same size"
        )
    mask_values = masks.pixels.max(-1)
    if masks.valid_mask is not None:
        mask_values = mask_values * masks.valid_mask
    # A relative threshold accepts masks saved as 0 and 1 as well as 0 and 255.
    unoccluded = mask_values <= mask_values.max() / 2
    return replace(stack, valid_mask=unoccluded if stack.valid_mask is None else unoccluded & stack.valid_mask)


def _format_stack_size(stack: ImageStack) -> str:
    count, height, width, _ = stack.pixels.shape
    return f"{count} of {width} x {height}"


def _build_light_field(stack: ImageStack, view_order: Array, options: LightFieldReadOptions) -> LightField:
    """Determine the grid and the geometry, and reorder the stack in place to match."""
    geometry: Geometry | None
    if options.is_sequence:
        index_table, geometry = view_order.reshape(1, -1), Sweep()
    elif options.camera_settings or isinstance(options.geometry, Poses):
        index_table, geometry = view_order.reshape(1, -1), _build_poses(stack.names, options)
    elif options.has_positions:
        index_table, geometry = view_order.reshape(options.grid or (1, -1)), options.geometry
    else:
        # An elemental image is too small, and often has too little texture, for measuring parallax.
        is_order_fixed = options.is_exact or options.is_lens_array
        if is_order_fixed and options.grid and (view_order.ndim == 1 or view_order.shape == options.grid):
            index_table = view_order.reshape(options.grid)
        else:
            index_table = infer_grid_indices(
                stack.pixels, view_order, options.grid, options.geometry, options.source_name
            )
        geometry = options.resolve_geometry(index_table.shape)
    permute_inplace(stack.pixels, index_table.ravel())
    valid_mask = None
    if stack.valid_mask is not None:
        permute_inplace(stack.valid_mask, index_table.ravel())
        valid_mask = stack.valid_mask.reshape(*index_table.shape, *stack.valid_mask.shape[1:])
    views = stack.pixels.reshape(*index_table.shape, *stack.pixels.shape[1:])
    field = LightField(views, geometry, valid=valid_mask, encoding=stack.encoding)
    if isinstance(geometry, Sweep | Poses):  # these views are separate exposures, and results show one of them
        name = stack.names[index_table.flat[field.reference]]
        encoding, _ = extract_light_field_metadata(copy_file_metadata(stack.encoding, name), Path(name))
        return replace(field, encoding=encoding)
    return field


def _build_poses(view_names: tuple[str, ...], options: LightFieldReadOptions) -> Geometry:
    """Merge `options.camera_settings` into any specified `Poses`, resolving a reference that is a file name."""
    source_name = options.source_name
    settings = (vars(options.geometry) if isinstance(options.geometry, Poses) else {}) | options.camera_settings
    if "world_to_camera" not in settings:
        raise InputError(
            f"intrinsics, distortion and reference need posed views, but {source_name} has no poses; "
            "give the directory that holds the pose file"
        )
    reference = settings.get("reference")
    if isinstance(reference, str):
        matching_indices = [
            index for index, name in enumerate(view_names) if Path(reference).name in (Path(name).name, Path(name).stem)
        ]
        if not matching_indices and not reference.isdecimal():
            raise InputError(f"the reference {reference!r} is not among the views of {source_name}")
        settings["reference"] = matching_indices[0] if matching_indices else int(reference[:9])
    poses = build_geometry(Poses, {key: value for key, value in settings.items() if value is not None}, source_name)
    pose_count = len(np.asarray(settings["world_to_camera"]))
    if pose_count != len(view_names):
        raise InputError(f"{source_name} has {len(view_names)} views but {pose_count} poses")
    return poses


def _decode_hexagonal_array(image: ImageStack, options: LightFieldReadOptions) -> LightField | None:
    """Return one view for each lens if the white frame shows hexagonally packed lenses, and None otherwise."""
    pixels = image.pixels[0]
    white_frame, dark_frame = _prepare_calibration_frames(pixels, options)
    if white_frame is None:
        return None
    with log_stage(_logger, "detect hexagonal lens grid") as values:
        lens_grid = detect_hexagonal_grid(_to_grayscale(white_frame))
        values["pitch"] = lens_grid and lens_grid.pitch
    if lens_grid is None:
        return None
    if options.corners is not None or (options.grid and options.geometry is None):
        raise InputError(f"the lenses in {options.source_name} are packed hexagonally; omit the grid and the corners")
    check_item_count(options.source_name, len(lens_grid.centres), MAX_VIEWS, "views")
    signal = normalize_to_float(pixels).astype(np.float32) - (0 if dark_frame is None else dark_frame)
    views, valid_mask = extract_hexagonal_views(
        signal, white_frame, None if image.valid_mask is None else image.valid_mask[0], lens_grid
    )
    positions = ((lens_grid.centres - lens_grid.centres.mean(0)) / lens_grid.pitch).tolist()
    dimensions_mm = options.lens_dimensions_mm
    if isinstance(options.geometry, LensArray):
        dimensions_mm = {"pitch_mm": options.geometry.pitch_mm, "gap_mm": options.geometry.gap_mm}
    geometry: Geometry
    if dimensions_mm:
        geometry = LensArray(lenses=(1, len(views)), positions=positions, **dimensions_mm)
    else:
        geometry = Viewpoints(positions=positions)
    encoding = replace(image.encoding, bits=max(image.encoding.bits, _MIN_RESAMPLED_BITS))
    upright_row = np.s_[None, :] if options.upright else np.s_[None, :, ::-1, ::-1]
    return LightField(views[upright_row], geometry, valid=valid_mask[upright_row], encoding=encoding)


def _validate_tiles(pixels: Array, options: LightFieldReadOptions) -> None:
    """Raise `InputError` unless `options.grid` divides the image exactly."""
    if options.has_sensor_calibration:
        raise InputError("white, dark and corners apply to lenslets or elemental images, not to tiles")
    if options.grid is None:
        raise InputError(f"specify the rows and columns of tiles in {options.source_name}, such as 9x9", grid=...)
    if not is_divisible_by_grid(pixels, options.grid):
        rows, columns = options.grid
        hint = f"; did you mean {columns}x{rows}?" if is_divisible_by_grid(pixels, (columns, rows)) else ""
        raise InputError(
            f"{options.source_name} is {pixels.shape[1]} x {pixels.shape[0]}, which does not divide into "
            f"{rows} rows and {columns} columns of tiles{hint}"
        )


def _rectify_lens_image(
    pixels: Array, valid_mask: Array | None, options: LightFieldReadOptions
) -> tuple[Array, Array | None, tuple[int, int]]:
    """Return the image with its lens grid aligned to the pixels, its validity mask, and the grid of views."""
    white_frame, dark_frame = _prepare_calibration_frames(pixels, options)
    gray = _to_grayscale(pixels)
    if dark_frame is not None:
        gray = gray - _to_grayscale(dark_frame)
    with log_stage(_logger, "locate lens grid") as values:
        lens_grid, is_exact = _resolve_lens_grid(gray, white_frame, options)
        values.update(lenses=lens_grid.grid_shape, pitch=lens_grid.pitch, is_exact=is_exact)
    if is_exact and not options.has_sensor_calibration:
        return pixels, valid_mask, options.grid or lens_grid.grid_shape
    image = normalize_to_float(pixels).astype(np.float32, copy=False)
    if dark_frame is not None:
        image -= dark_frame
    if options.layout == "elemental":
        cell_side = round(lens_grid.pitch)
        cells = resample_lens_cells(image, valid_mask, white_frame, lens_grid, cell_side, is_elemental=True)
        return cells.image, cells.valid_mask, lens_grid.grid_shape
    # The cell side has the parity of the requested grid, odd by default, which puts one view on the optical axes.
    requested_side = max(options.grid or (1,))
    cell_side = max(requested_side, requested_side + 2 * round((lens_grid.pitch - requested_side) / 2))
    cells = resample_lens_cells(image, valid_mask, white_frame, lens_grid, cell_side, is_elemental=False)
    grid = options.grid
    if grid is None:
        illuminated_side = cells.measure_illuminated_side()
        grid = illuminated_side, illuminated_side
    return *cells.crop_centers(*grid), grid


def _prepare_calibration_frames(pixels: Array, options: LightFieldReadOptions) -> tuple[Array | None, Array | None]:
    """Return the mean white frame minus the mean dark frame, and the mean dark frame; None where not supplied."""
    white_frame = _average_frames(options.white_frames, pixels, options.source_name)
    dark_frame = _average_frames(options.dark_frames, pixels, options.source_name)
    if white_frame is not None and dark_frame is not None:
        white_frame = white_frame - dark_frame
    return white_frame, dark_frame


def _average_frames(frames: ImageStack | None, pixels: Array, source_name: str) -> Array | None:
    """Return the mean of `frames` in [0, 1], reduced to one channel if its channel count differs from `pixels`."""
    if frames is None:
        return None
    if frames.pixels.shape[1:3] != pixels.shape[:2]:
        raise InputError(
            f"{frames.names[0]} is {frames.pixels.shape[2]} x {frames.pixels.shape[1]} but {source_name} is "
            f"{pixels.shape[1]} x {pixels.shape[0]}; white and dark frames must be taken as the capture was"
        )
    mean = frames.pixels.mean(0, dtype=np.float32) / np.float32(get_full_scale(frames.pixels.dtype))
    return mean if mean.shape == pixels.shape else mean.mean(2, keepdims=True)


def _resolve_lens_grid(gray: Array, white_frame: Array | None, options: LightFieldReadOptions) -> tuple[LensGrid, bool]:
    """Return the lens grid, and whether it fills the image with an integer number of pixels per lens."""
    grid = options.grid
    lens_counts = grid if options.layout == "elemental" else None
    if options.corners is not None:
        _validate_corners(options.corners, gray.shape, options.source_name)
        detected_grid = None if lens_counts else _detect_lens_grid(gray, white_frame, options, may_be_exact=False)
        pitch = detected_grid.pitch if detected_grid else None
        return make_grid_from_corners(options.corners, lens_counts, pitch, options.source_name), False
    exact_grid = None
    if grid is not None and is_divisible_by_grid(gray, grid):
        exact_grid = make_full_frame_grid(gray.shape, lens_counts or (len(gray) // grid[0], gray.shape[1] // grid[1]))
        if lens_counts and white_frame is None and has_seams(gray, lens_counts):
            return exact_grid, True
    detected_grid = _detect_lens_grid(gray, white_frame, options, may_be_exact=exact_grid is not None)
    if detected_grid is None:
        if exact_grid is None:
            raise InputError(
                f"no lens grid was detected in {options.source_name}; give a white frame, the array's corners, "
                "or a grid that divides the image",
                white=...,
                corners=...,
                grid=...,
            )
        return exact_grid, True
    full_frame_grid = match_full_frame_grid(detected_grid, gray.shape)
    if full_frame_grid is None or (lens_counts and full_frame_grid.grid_shape != lens_counts):
        return detected_grid, False
    matches_exact_grid = exact_grid is not None and exact_grid.grid_shape == full_frame_grid.grid_shape
    return full_frame_grid, options.layout == "elemental" or matches_exact_grid


def _detect_lens_grid(
    gray: Array, white_frame: Array | None, options: LightFieldReadOptions, *, may_be_exact: bool
) -> LensGrid | None:
    """Detect the lens grid in the white frame, or else in the capture."""
    grid = options.grid
    is_elemental = options.layout == "elemental"
    pitch_range = None
    if grid and is_elemental:
        max_pitch = float(min(np.divide(gray.shape, grid)))
        pitch_range = _ELEMENTAL_PITCH_RANGE[0] * max_pitch, _ELEMENTAL_PITCH_RANGE[1] * max_pitch
    elif grid and may_be_exact and white_frame is None:
        # A longer period would belong to the scene, such as a fence.
        pitch_range = _LENSLET_PITCH_RANGE[0] * max(grid), _LENSLET_PITCH_RANGE[1] * max(grid)
    detect_grid = partial(detect_lens_grid, grid_shape=grid if is_elemental else None, pitch_range=pitch_range)
    lens_grid = None
    if white_frame is not None and options.white_frames:
        lens_grid = detect_grid(_to_grayscale(white_frame), options.white_frames.names[0])
    return lens_grid or detect_grid(gray, options.source_name, use_seams=is_elemental, is_upright=options.upright)


def _to_grayscale(image: Array) -> Array:
    """Return the (H, W) channel mean of an (H, W, C) image, in [0, 1]."""
    return sum_channels(image) / np.float32(image.shape[2] * get_full_scale(image.dtype))


def _validate_corners(corners: Array, shape: tuple[int, ...], source_name: str) -> None:
    if (np.abs(corners / shape[::-1] - 0.5) > _MAX_CORNER_OFFSET).any():
        raise InputError(f"the corners {corners.tolist()} lie outside {source_name}, which is {shape[1]} x {shape[0]}")
