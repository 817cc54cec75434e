"""Pose files: COLMAP's sparse models, nerfstudio's transforms.json, and JSON lists of 3 x 4 matrices.

Each is converted to world-to-camera matrices in OpenCV's convention (y down, z forward). pycolmap also reads COLMAP's
models, but it would install all of COLMAP.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from glob import escape
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._io.image_reader import IMAGE_SUFFIXES
from seethru._io.limits import MAX_VIEWS, check_item_count
from seethru._io.paths import get_natural_sort_key, list_files
from seethru._io.reading import read_json, read_text, translate_read_errors
from seethru._io.rig import build_camera_matrix, parse_finite_array

_MATRIX_KEY = "M3x4"
_HEADER_SCAN_BYTES = 4096  # how much of a JSON file is searched for a pose key
_MAX_HEIGHT_ERROR = 1.5  # pixels; the rounding error allowed in views that were resized after calibration


class _ColmapCameraModel(NamedTuple):
    """A camera model whose parameters are its focal lengths, cx, cy, and a prefix of OpenCV's coefficients."""

    model_id: int
    focal_length_count: int
    coefficient_count: int

    @property
    def parameter_count(self) -> int:
        return self.focal_length_count + 2 + self.coefficient_count


_COLMAP_CAMERA_MODELS = {
    "SIMPLE_PINHOLE": _ColmapCameraModel(0, 1, 0),
    "PINHOLE": _ColmapCameraModel(1, 2, 0),
    "SIMPLE_RADIAL": _ColmapCameraModel(2, 1, 1),
    "RADIAL": _ColmapCameraModel(3, 1, 2),
    "OPENCV": _ColmapCameraModel(4, 2, 4),
    "FULL_OPENCV": _ColmapCameraModel(6, 2, 8),
}
_COLMAP_FILENAMES = ("images.bin", "images.txt")
_COLMAP_DIRECTORY_PATTERNS = ("", "sparse/", "sparse/*/", "[0-9]*/")
_COLMAP_POINT_BYTES = 24  # x and y as doubles, and a 64-bit ID
_COLMAP_MAX_NAME_BYTES = 4096

_NERFSTUDIO_MATRIX_KEY = "transform_matrix"
_NERFSTUDIO_INTRINSIC_KEYS = ("fl_x", "fl_y", "cx", "cy", "w", "h")
_NERFSTUDIO_DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")  # in the order of "distortion_params"
_NERFSTUDIO_PINHOLE_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")


@dataclass(frozen=True, eq=False)
class CameraCalibration:
    """A camera whose pixel coordinates have their origin at the image's corner, as in COLMAP and nerfstudio.

    Attributes:
        image_shape: The height and width to which the intrinsics apply.
        intrinsics: (3, 3), in pixels.
        distortion: OpenCV's eight coefficients.
    """

    image_shape: tuple[int, int]
    intrinsics: Array
    distortion: Array


@dataclass(frozen=True, eq=False)
class PoseFile:
    """The views that a pose file lists.

    Attributes:
        paths: Each view's image file.
        world_to_camera: Each view's (3, 4) matrix.
        cameras: Each view's calibration; None if the file has none.
        mask_paths: Each view's mask, black where it is to be ignored, or None. Empty if the format has no masks.
    """

    paths: list[Path]
    world_to_camera: list[Array]
    cameras: list[CameraCalibration] | None = None
    mask_paths: list[Path | None] = field(default_factory=list)

    def build_pose_settings(self, view_shape: tuple[int, int], view_name: str) -> dict[str, Any]:
        """Build the keyword arguments of `Poses`.

        Args:
            view_shape: The views' height and width. The intrinsics are scaled if the calibration's size differs.
            view_name: A view's file name, for error messages.

        Returns:
            `world_to_camera`, and `intrinsics` and `distortion` if the file has them.
        """
        if self.cameras is None:
            return {"world_to_camera": self.world_to_camera}
        view_height, view_width = view_shape
        intrinsics = []
        for camera in self.cameras:
            height, width = camera.image_shape
            if abs(view_width / width * height - view_height) > _MAX_HEIGHT_ERROR:
                raise InputError(f"{view_name} is {view_width} x {view_height} but its camera is {width} x {height}")
            # Scale about the image's corner, then move the origin to the first pixel's center.
            pixel_transform = build_camera_matrix(view_width / width, view_height / height, -0.5, -0.5)
            intrinsics.append(pixel_transform @ camera.intrinsics)
        settings = {"world_to_camera": self.world_to_camera, "intrinsics": intrinsics}
        distortion = [camera.distortion for camera in self.cameras]
        return settings | ({"distortion": distortion} if np.any(distortion) else {})


def find_pose_file(source: Path) -> Path | None:
    """Find the pose file of an input.

    Args:
        source: A file, or a directory that may hold a COLMAP model or a JSON pose file.

    Returns:
        The pose file, which may be `source` itself, or None. Of several COLMAP models, the one with the most images.

    Raises:
        InputError: The directory holds several JSON pose files.
    """
    if not source.is_dir():
        return source if source.suffix.lower() == ".json" or source.name in _COLMAP_FILENAMES else None
    for pattern in _COLMAP_DIRECTORY_PATTERNS:
        paths = [path for name in _COLMAP_FILENAMES for path in sorted(source.glob(pattern + name))]
        if models := [path for path in paths if path.is_file() and path.with_stem("cameras").is_file()]:
            return max(models, key=_count_colmap_images) if len({path.parent for path in models}) > 1 else models[0]
    candidates = [path for path in list_files(source, frozenset({".json"})) if contains_pose_matrices(path)]
    if len(candidates) > 1:
        raise InputError(
            f"{source} holds several pose files ({candidates[0].name}, {candidates[1].name}); give the path of one"
        )
    return candidates[0] if candidates else None


def read_pose_file(path: Path) -> PoseFile:
    """Read a pose file in any supported format, and locate its images.

    Args:
        path: A file that `find_pose_file` returned.

    Returns:
        The views' paths, poses and calibrations.
    """
    if path.name in _COLMAP_FILENAMES:
        return _read_colmap_model(path)
    match read_json(path):
        case {"frames": [_, *_]} as document:
            return _parse_nerfstudio_transforms(document, path)
        case {"images": [_, *_] as entries}:
            return _parse_matrix_list(entries, path)
    raise InputError(
        f'{path} lists no "images" or "frames" with poses; if it is a rig file, pass it as the geometry', geometry=...
    )


def contains_pose_matrices(path: Path) -> bool:
    with translate_read_errors(path), path.open("rb") as file:
        header = file.read(_HEADER_SCAN_BYTES).replace(b"\0", b"")  # removing NULs also matches UTF-16
    return any(f'"{key}"'.encode() in header for key in (_MATRIX_KEY, _NERFSTUDIO_MATRIX_KEY))


def _parse_matrix_list(entries: list[Any], path: Path) -> PoseFile:
    """Parse a list of {"imagefile", "M3x4"} objects."""
    check_item_count(path, len(entries), MAX_VIEWS, "views")
    matrices = []
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or not isinstance(entry.get("imagefile"), str) or _MATRIX_KEY not in entry:
            raise InputError(f'{path}: image {number} needs both "imagefile" and "{_MATRIX_KEY}"')
        matrix = _parse_json_array(entry[_MATRIX_KEY], f"{path}: the {_MATRIX_KEY} of image {number}")
        if matrix.shape != (3, 4):
            raise InputError(f"{path}: the {_MATRIX_KEY} of image {number} is not three rows of four numbers")
        matrices.append(matrix)
    return PoseFile(_locate_images([entry["imagefile"] for entry in entries], path), matrices)


def _sort_views_by_name(views: dict[str, tuple[Array, CameraCalibration]], pose_path: Path) -> PoseFile:
    """Sort the views naturally by file name, because a reconstruction lists them in arbitrary order."""
    if not views:
        raise InputError(f"{pose_path} lists no images")
    names = sorted(views, key=lambda name: get_natural_sort_key(Path(name)))
    matrices = [views[name][0] for name in names]
    cameras = [views[name][1] for name in names]
    return PoseFile(_locate_images(names, pose_path), matrices, cameras)


def _parse_json_array(values: Any, name: str) -> Array:
    """Convert nested lists of finite numbers, which some programs write as strings, to an array."""

    def convert_strings(value: Any) -> Any:
        if isinstance(value, list):
            return [convert_strings(item) for item in value]
        try:
            return float(value) if isinstance(value, str) else value
        except ValueError:
            raise InputError(f"{name} holds {value!r}, which is not a number") from None

    return parse_finite_array(convert_strings(values), name)


def _locate_images(names: list[str], pose_path: Path) -> list[Path]:
    """Resolve image names against the pose file's directory, its two ancestors, and their `images` subdirectories.

    No other directory is searched. Images are often converted after pose estimation, so a missing file is replaced by
    one with the same stem in another format.
    """
    pose_directory = pose_path.absolute().parent
    search_directories = [
        directory / subdirectory
        for directory in (pose_directory, *pose_directory.parents[:2])
        for subdirectory in ("images", ".")
    ]
    paths = []
    for name in names:
        listed_path = PureWindowsPath(name)  # splits at both kinds of slash
        parts = [listed_path.name] if listed_path.anchor or ".." in listed_path.parts else listed_path.parts
        candidates = [directory.joinpath(*parts) for directory in search_directories]
        with translate_read_errors(pose_path):
            matches = next(([path] for path in candidates if path.is_file()), None)
            matches = matches or next(filter(None, map(_find_alternate_formats, candidates)), None)
        if not matches:
            raise InputError(f"{pose_path} lists {name!r}, which is neither next to it nor in a directory named images")
        if len(matches) > 1:
            raise InputError(
                f"{pose_path} lists {name!r}, which may be {matches[0].name} or {matches[1].name}; keep only one"
            )
        paths += matches
    return paths


def _find_alternate_formats(path: Path) -> list[Path]:
    stem = path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name
    siblings = path.parent.glob(f"{escape(stem)}.*")
    return sorted(sibling for sibling in siblings if sibling.stem == stem and sibling.suffix.lower() in IMAGE_SUFFIXES)


class _ColmapImage(NamedTuple):
    """One image record of a COLMAP model.

    Attributes:
        location: The file and the line or record number, for error messages.
        pose: QW, QX, QY, QZ, TX, TY, TZ; None if the record is malformed.
        camera_id: The key of its camera.
        name: The image's file name.
    """

    location: str
    pose: Array | None
    camera_id: str
    name: str


def _count_colmap_images(path: Path) -> int:
    if path.suffix == ".txt":
        return sum(1 for _ in _read_colmap_text_images(path))
    with translate_read_errors(path), path.open("rb") as file:
        return int.from_bytes(file.read(8), "little")


def _read_colmap_model(path: Path) -> PoseFile:
    """Read the model whose images.txt or images.bin is `path`."""
    is_binary = path.suffix == ".bin"
    read_cameras = _read_colmap_binary_cameras if is_binary else _read_colmap_text_cameras
    read_images = _read_colmap_binary_images if is_binary else _read_colmap_text_images
    cameras = dict(read_cameras(path.with_stem("cameras")))
    views = {}
    for location, pose, camera_id, name in read_images(path):
        # The quaternion must have about unit norm; clipping prevents overflow in the norm.
        if pose is None or not np.isfinite(pose).all() or not 0.9 < np.linalg.norm(pose[:4].clip(-2, 2)) < 1.1:
            raise InputError(f"{location}: expected IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME")
        if camera_id not in cameras:
            raise InputError(f"{location}: cameras{path.suffix} has no camera {camera_id!r}")
        views[name] = np.column_stack([_convert_quaternion_to_matrix(pose[:4]), pose[4:]]), cameras[camera_id]
        check_item_count(path, len(views), MAX_VIEWS, "views")
    poses = _sort_views_by_name(views, path)
    # COLMAP names the mask of images/a.jpg masks/a.jpg.png.
    mask_paths = [view_path.parent.parent / "masks" / f"{view_path.name}.png" for view_path in poses.paths]
    return replace(poses, mask_paths=[mask_path if mask_path.is_file() else None for mask_path in mask_paths])


def _read_colmap_text_images(path: Path) -> Iterator[_ColmapImage]:
    for location, line in _read_data_lines(path):
        # Each image's line is followed by a line of (x, y, ID) triples, which may be empty.
        tokens = line.split()
        if len(tokens) % 3 == 0 and _parse_floats(tokens[-1:]) is not None:
            continue
        fields = line.split(maxsplit=9)
        if len(fields) == 10:
            yield _ColmapImage(location, _parse_floats(fields[1:8]), fields[8], fields[9])
        else:
            yield _ColmapImage(location, None, "", "")


def _read_colmap_text_cameras(path: Path) -> Iterator[tuple[str, CameraCalibration]]:
    for location, line in _read_data_lines(path):
        camera_id, *fields = line.split()
        model_name = fields[0] if fields else ""
        yield camera_id, _parse_colmap_camera(model_name, _parse_floats(fields[1:]), location)


def _read_colmap_binary_images(path: Path) -> Iterator[_ColmapImage]:
    with translate_read_errors(path), path.open("rb") as file:
        (image_count,) = _read_struct(file, "Q")
        for index in range(image_count):
            _, *pose, camera_id = _read_struct(file, "I7dI")
            name_offset = file.tell()
            name = file.read(_COLMAP_MAX_NAME_BYTES).partition(b"\0")[0]
            file.seek(name_offset + len(name) + 1)
            (point_count,) = _read_struct(file, "Q")
            file.seek(_COLMAP_POINT_BYTES * point_count, 1)
            yield _ColmapImage(f"{path}, image {index + 1}", np.array(pose), str(camera_id), name.decode())


def _read_colmap_binary_cameras(path: Path) -> Iterator[tuple[str, CameraCalibration]]:
    model_names = {model.model_id: name for name, model in _COLMAP_CAMERA_MODELS.items()}
    with translate_read_errors(path), path.open("rb") as file:
        (camera_count,) = _read_struct(file, "Q")
        for _ in range(camera_count):
            camera_id, model_id, width, height = _read_struct(file, "IiQQ")
            model_name = model_names.get(model_id, f"number {model_id}")
            model = _COLMAP_CAMERA_MODELS.get(model_name)
            parameters = _read_struct(file, f"{model.parameter_count}d") if model else ()
            values = np.array([width, height, *parameters], float)
            yield str(camera_id), _parse_colmap_camera(model_name, values, f"{path}, camera {camera_id}")


def _parse_colmap_camera(model_name: str, values: Array | None, location: str) -> CameraCalibration:
    """Build a calibration from `values`: WIDTH, HEIGHT and the model's parameters."""
    if model_name not in _COLMAP_CAMERA_MODELS:
        raise InputError(
            f"{location}: the camera model {model_name!r} is not one of {', '.join(_COLMAP_CAMERA_MODELS)}; "
            "run colmap image_undistorter first"
        )
    model = _COLMAP_CAMERA_MODELS[model_name]
    if values is None or len(values) != 2 + model.parameter_count or not 1 <= min(values[:2]) <= max(values[:2]) < 1e9:
        raise InputError(f"{location}: expected a size and {model.parameter_count} numbers for {model_name}")
    width, height = values[:2]
    focal_lengths, principal_point, coefficients = np.split(
        values[2:], [model.focal_length_count, model.focal_length_count + 2]
    )
    intrinsics = build_camera_matrix(focal_lengths[0], focal_lengths[-1], *principal_point)
    return CameraCalibration((int(height), int(width)), intrinsics, np.pad(coefficients, (0, 8 - len(coefficients))))


def _read_struct(file: IO[bytes], struct_format: str) -> tuple[Any, ...]:
    """Read little-endian values without padding."""
    return struct.unpack(f"<{struct_format}", file.read(struct.calcsize(f"<{struct_format}")))


def _read_data_lines(path: Path) -> list[tuple[str, str]]:
    """Return (location, text) for each line that is neither blank nor a comment."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    return [(f"{path}, line {number}", line) for number, line in lines if line and not line.startswith("#")]


def _parse_floats(tokens: list[str]) -> Array | None:
    """Return the tokens as an array, or None if any is not a finite number."""
    try:
        values = np.array([float(token) for token in tokens])
    except ValueError:
        return None
    return values if np.isfinite(values).all() else None


def _convert_quaternion_to_matrix(quaternion: Array) -> Array:
    from scipy.spatial.transform import Rotation

    return Rotation.from_quat(quaternion, scalar_first=True).as_matrix()


def _parse_nerfstudio_transforms(document: dict[str, Any], path: Path) -> PoseFile:
    """Parse a document with "frames". Top-level camera parameters are the defaults for every frame."""
    frames = document["frames"]
    check_item_count(path, len(frames), MAX_VIEWS, "views")
    matrices, cameras, mask_paths = {}, {}, {}
    for number, frame in enumerate(frames, 1):
        location = f"{path}, frame {number}"
        name = frame.get("file_path") if isinstance(frame, dict) else None
        if not isinstance(name, str) or _NERFSTUDIO_MATRIX_KEY not in frame:
            raise InputError(f'{location} needs both "file_path" and "{_NERFSTUDIO_MATRIX_KEY}"')
        camera_to_world = _parse_json_array(frame[_NERFSTUDIO_MATRIX_KEY], f"{location}: its {_NERFSTUDIO_MATRIX_KEY}")
        matrices[name] = _invert_opengl_pose(camera_to_world, location)
        if isinstance(mask_name := frame.get("mask_path"), str):
            mask_paths[name] = _locate_mask(mask_name, path)
        settings = document | frame
        if settings.keys() >= set(_NERFSTUDIO_INTRINSIC_KEYS):
            cameras[name] = _parse_nerfstudio_camera(settings, location)
    if len(cameras) < len(matrices):
        names, poses = list(matrices), PoseFile(_locate_images(list(matrices), path), list(matrices.values()))
    else:
        names = sorted(matrices, key=lambda name: get_natural_sort_key(Path(name)))
        poses = _sort_views_by_name({name: (matrices[name], cameras[name]) for name in names}, path)
    return replace(poses, mask_paths=[mask_paths.get(name) for name in names])


def _locate_mask(name: str, pose_path: Path) -> Path:
    """Resolve a mask's name. Its directory is kept, because its view often has the same file name."""
    listed_path = PureWindowsPath(name)
    parts = [part for part in listed_path.parts if part not in (listed_path.anchor, "..")]
    return _locate_images(["/".join(parts[-2:] if len(parts) < len(listed_path.parts) else parts)], pose_path)[0]


def _invert_opengl_pose(camera_to_world: Array, location: str) -> Array:
    """Convert a camera-to-world matrix with y up and z backward to OpenCV's (3, 4) world-to-camera matrix."""
    if camera_to_world.shape not in ((3, 4), (4, 4)):
        raise InputError(f"{location}: its {_NERFSTUDIO_MATRIX_KEY} is not four rows of four numbers")
    rotation = (camera_to_world[:3, :3] * (1, -1, -1)).T
    return np.column_stack([rotation, -rotation @ camera_to_world[:3, 3]])


def _parse_nerfstudio_camera(settings: dict[str, Any], location: str) -> CameraCalibration:
    raw_coefficients = settings.get("distortion_params", [settings.get(key, 0) for key in _NERFSTUDIO_DISTORTION_KEYS])
    intrinsics = _parse_json_array([settings[key] for key in _NERFSTUDIO_INTRINSIC_KEYS], f"{location}: its camera")
    coefficients = _parse_json_array(raw_coefficients, f"{location}: its distortion")
    if intrinsics.shape != (6,) or coefficients.shape != (6,) or intrinsics[4:].min() < 1:
        keys = ", ".join(_NERFSTUDIO_INTRINSIC_KEYS + _NERFSTUDIO_DISTORTION_KEYS)
        raise InputError(f"{location}: {keys} must each be one number")
    k1, k2, k3, k4, p1, p2 = coefficients
    # nerfstudio's k4 is a fourth radial term, which OpenCV's model lacks.
    if settings.get("camera_model", "OPENCV") not in _NERFSTUDIO_PINHOLE_MODELS or settings.get("is_fisheye") or k4:
        raise InputError(
            f"{location}: only pinhole cameras with k1 to k3, p1 and p2 are supported; undistort the views first"
        )
    width, height = intrinsics[4:]
    distortion = np.array([k1, k2, p1, p2, k3, 0, 0, 0])
    return CameraCalibration((int(height), int(width)), build_camera_matrix(*intrinsics[:4]), distortion)
