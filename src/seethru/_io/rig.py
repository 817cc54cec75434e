"""Files that describe a capture geometry: seethru's rig file, and the 4D Light Field Benchmark's parameters.cfg.

A rig file is versioned JSON. Users also write it by hand, so parsing is lenient and errors name the setting.
"""

import configparser
import difflib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.geometry import CameraGrid, Geometry, LensArray, Poses, Sweep, Viewpoints
from seethru._core.options import parse_grid_shape
from seethru._io.paths import PathLike
from seethru._io.reading import check_format_version, read_json, read_text
from seethru._io.writing import format_json_object, write_bytes

RIG_FILENAME = "rig.json"
"""The rig file that is read by default from a directory of views."""
BENCHMARK_PARAMETERS_FILENAME = "parameters.cfg"

_FORMAT_NAME = "seethru-rig"
_FORMAT_VERSION = 1
_GEOMETRY_TYPES: dict[str, type[Geometry]] = {
    "lens-array": LensArray,
    "camera-grid": CameraGrid,
    "viewpoints": Viewpoints,
    "poses": Poses,
    "sweep": Sweep,
}
_UNCALIBRATED_GRID_TYPE = "grid"
_MAX_VALUE = 1e9  # a count or length this large is malformed


@block_forks
def read_rig(path: PathLike) -> Geometry | None:
    """Read a rig file.

    Args:
        path: The JSON file to read.

    Returns:
        Its geometry; None for an uncalibrated grid.

    Raises:
        InputError: The file is not a rig, has an invalid setting, or was written by a later version of seethru.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     write_rig(f"{directory}/rig.json", LensArray(lenses=(30, 30), pitch_mm=1.08, gap_mm=3))
        ...     read_rig(f"{directory}/rig.json").pitch_mm
        1.08
    """
    return parse_geometry(read_json(Path(path)), path)


@block_forks
def write_rig(path: PathLike, geometry: Geometry | None, *, force: bool = False) -> None:
    """Write a geometry as a rig file, for the `geometry` option of `read_light_field`.

    Args:
        path: The JSON file to write.
        geometry: A lens array, camera grid, poses or sweep; None for an uncalibrated grid.
        force: Replace the file if it exists.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     write_rig(f"{directory}/rig.json", None)
        ...     print(read_rig(f"{directory}/rig.json"))
        None
    """
    write_bytes(path, format_rig(geometry).encode(), force=force)


def format_rig(geometry: Geometry | None) -> str:
    """Return the text of a rig file for `geometry`, with one setting on each line."""
    return format_json_object({"format": _FORMAT_NAME, "version": _FORMAT_VERSION} | serialize_geometry(geometry))


def serialize_geometry(geometry: Geometry | None) -> dict[str, Any]:
    """Convert a geometry to JSON-serializable values.

    Args:
        geometry: Any geometry; None for an uncalibrated grid.

    Returns:
        Its "type", and each of its fields that is not None.
    """
    if geometry is None:
        return {"type": _UNCALIBRATED_GRID_TYPE}
    if not isinstance(geometry, Geometry):
        raise InputError(f"geometry must be a LensArray, CameraGrid, Viewpoints, Poses or Sweep, not {geometry!r}")
    type_name = next(name for name, geometry_type in _GEOMETRY_TYPES.items() if isinstance(geometry, geometry_type))
    values = {field.name: getattr(geometry, field.name) for field in fields(geometry)}
    settings = {name: np.asarray(value).tolist() for name, value in values.items() if value is not None}
    return {"type": type_name} | settings


def parse_geometry(document: object, source_name: object) -> Geometry | None:
    """Build a geometry from parsed JSON; the inverse of `serialize_geometry`.

    Args:
        document: The parsed JSON.
        source_name: Its origin, for error messages.

    Returns:
        The geometry; None for an uncalibrated grid.
    """
    geometry_type, settings = parse_rig_settings(document, source_name)
    return None if geometry_type is None else build_geometry(geometry_type, settings, source_name)


def parse_rig_settings(document: object, source_name: object) -> tuple[type[Geometry] | None, dict[str, Any]]:
    """Validate a rig's format, version, type and setting names.

    Args:
        document: The parsed JSON.
        source_name: Its origin, for error messages.

    Returns:
        The geometry's class (None for an uncalibrated grid), and its unparsed settings, which may be incomplete.
    """
    if not isinstance(document, dict) or document.get("format", _FORMAT_NAME) != _FORMAT_NAME:
        raise InputError(
            f'{source_name} is not a rig: it should begin {{"format": "{_FORMAT_NAME}", "version": 1, "type": ...'
        )
    settings = {key: value for key, value in document.items() if value is not None and key not in ("format", "note")}
    check_format_version(source_name, "rig", settings.pop("version", _FORMAT_VERSION), _FORMAT_VERSION)
    type_name = settings.pop("type", None)
    if isinstance(type_name, str):
        type_name = re.sub(r"[ _]", "-", type_name.strip().lower())
    if type_name not in (*_GEOMETRY_TYPES, _UNCALIBRATED_GRID_TYPE):
        type_names = f"{', '.join(_GEOMETRY_TYPES)} or {_UNCALIBRATED_GRID_TYPE}"
        raise InputError(f'{source_name}: "type" must be {type_names}, not {type_name!r}')
    geometry_type = _GEOMETRY_TYPES.get(type_name)
    valid_names = [field.name for field in fields(geometry_type)] if geometry_type else []
    _validate_setting_names(settings, valid_names, f"{source_name}: a {type_name} rig")
    return geometry_type, settings


def build_geometry(geometry_type: type[Geometry], settings: Mapping[str, Any], source_name: object) -> Geometry:
    """Construct a geometry from user-supplied settings.

    Args:
        geometry_type: The geometry's class.
        settings: Its fields by name. Shorthands such as "5x11" or (fx, fy, cx, cy) are expanded.
        source_name: Their origin, for error messages.

    Returns:
        The validated geometry.
    """
    for field in fields(geometry_type):
        if field.default is MISSING and field.name not in settings:
            raise InputError(f'{source_name} does not give "{field.name}"')
    try:
        return geometry_type(**{key: _parse_setting(key, value) for key, value in settings.items()})
    except InputError as error:
        raise InputError(f"{source_name}: {error.message}", **error.suggested_options) from error


def parse_grid(grid: object, name: str = "grid") -> tuple[int, int]:
    """Parse a grid's shape.

    Args:
        grid: Two positive integers, or text such as "5x11".
        name: The option's name, for error messages.

    Returns:
        The row count and the column count.
    """
    parsed_text = parse_grid_shape(grid) if isinstance(grid, str) else None
    try:
        counts = parse_finite_array(parsed_text or grid, name)
    except InputError:
        counts = np.zeros(0)
    if counts.shape != (2,) or (counts < 1).any() or (counts % 1).any() or counts.max() >= _MAX_VALUE:
        raise InputError(f'{name} must be rows and columns, such as "5x11" or [5, 11], not {grid!r}')
    return int(counts[0]), int(counts[1])


def parse_finite_array(values: Any, name: str) -> Array:
    """Convert user-supplied numbers to an array.

    Args:
        values: A finite number, or nested sequences of them with equal lengths.
        name: The option's name, for error messages.

    Returns:
        A float64 array.
    """
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths") from error
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise InputError(f"{name} must hold only finite numbers, without quotes or units")
    return array.astype(np.float64)


def build_camera_matrix(focal_x: float, focal_y: float, center_x: float, center_y: float) -> Array:
    """Return the (3, 3) intrinsic matrix, without skew, for focal lengths and a principal point in pixels."""
    return np.array([[focal_x, 0, center_x], [0, focal_y, center_y], [0, 0, 1]])


def _validate_setting_names(names: Iterable[str], valid_names: list[str], rig_description: str) -> None:
    for name in names:
        if name not in valid_names:
            matches = difflib.get_close_matches(name.lower(), valid_names, 1)
            hint = f'did you mean "{matches[0]}"?' if matches else f"it takes {', '.join(valid_names) or 'none'}"
            raise InputError(f"{rig_description} has no setting {name!r}; {hint}")


def _parse_setting(key: str, value: Any) -> Any:
    """Convert one setting to the form that the geometry's constructor takes."""
    if key == "lenses":
        return parse_grid(value, key)
    if key == "reference" and (isinstance(value, bool) or not isinstance(value, int | np.integer)):
        raise InputError(f"reference must be a view's index, counted from 0, not {value!r}")
    if isinstance(value, str) and key.endswith("_mm"):
        raise InputError(f"{key} must be a positive number, without quotes or units, not {value!r}")
    if key not in ("world_to_camera", "intrinsics", "distortion"):
        return value
    array = parse_finite_array(value, key)
    if key == "intrinsics":
        if array.shape != (4,) and array.shape[-2:] != (3, 3):
            raise InputError(f"intrinsics must be fx, fy, cx, cy or a 3 x 3 matrix, not {array.size} numbers")
        return build_camera_matrix(*array) if array.shape == (4,) else array
    if key == "distortion":
        return np.pad(array, (0, 4 - array.size)) if array.shape in ((1,), (2,)) else array
    if array.ndim != 3:
        raise InputError(f"world_to_camera must be one 3 x 4 matrix for each view, not of shape {array.shape}")
    return array[:, :3] if array.shape[1:] == (4, 4) else array


def read_benchmark_parameters(path: Path) -> tuple[tuple[int, int], CameraGrid]:
    """Read the camera setup of a scene from the 4D Light Field Benchmark.

    Args:
        path: The scene's parameters.cfg.

    Returns:
        The rows and columns of views, and the cameras' geometry.
    """
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        # Lines are stripped because configparser treats an indented line as a continuation of the previous value.
        parser.read_file(map(str.strip, read_text(path).splitlines()), path.name)
    except configparser.Error as error:
        raise InputError(f"{path} cannot be parsed: {' '.join(str(error).split())[:160]}") from error
    values = {key: value for section in parser.values() for key, value in section.items()}

    def parse_number(key: str, exclusive_minimum: float = 0) -> float:
        if key not in values:
            raise InputError(f"{path} does not give {key}; add it, or specify the geometry", geometry=...)
        try:
            value = float(values[key].strip("'\""))
        except ValueError:
            value = math.nan
        if not exclusive_minimum < value < _MAX_VALUE:
            raise InputError(f"{path}: {key} must be a positive number such as 4.25, not {values[key]!r}")
        return value

    width = parse_number("image_resolution_x_px")
    height = parse_number("image_resolution_y_px")
    cameras = CameraGrid(
        pitch_mm=parse_number("baseline_mm"),
        focal_mm=parse_number("focal_length_mm"),
        # sensor_size_mm is the length of the longer side.
        sensor_width_mm=parse_number("sensor_size_mm") * width / max(width, height),
        # A focus distance of zero means infinity.
        converge_mm=1000 * max(parse_number("focus_distance_m", exclusive_minimum=-1), 0) or None,
    )
    rows = round(parse_number("num_cams_y", exclusive_minimum=0.5))
    columns = round(parse_number("num_cams_x", exclusive_minimum=0.5))
    return (rows, columns), cameras
