"""Rig files, and pose files from COLMAP, nerfstudio and matrix lists."""

import json
import struct

import numpy as np
import pytest
from helpers.rigs import INTRINSICS, MATRICES, ROTATIONS, VERSION_1, VIEWS, write_colmap_model, write_matrix_list
from helpers.sample_files import save_views

from seethru import CameraGrid, InputError, LensArray, Poses, Sweep, read_light_field
from seethru._io.rig import read_rig, serialize_geometry, write_rig

LENS_ARRAY = LensArray(lenses=(30, 24), pitch_mm=1.08, gap_mm=3)


def write_modified_rig(tmp_path, old, new, encoding="utf-8"):
    assert old in VERSION_1.read_text()
    (tmp_path / "rig.json").write_text(VERSION_1.read_text().replace(old, new), encoding)
    return tmp_path / "rig.json"


def test_version_1_rig_is_read():
    assert read_rig(VERSION_1) == LENS_ARRAY


@pytest.mark.parametrize(
    "geometry",
    [
        None,
        LENS_ARRAY,
        Sweep(),
        CameraGrid(pitch_mm=2, focal_mm=35, sensor_width_mm=np.float32(36), converge_mm=900),
        Poses(world_to_camera=MATRICES, intrinsics=INTRINSICS, distortion=[0.1, 0, 0, 0], unit_mm=1, reference=0),
    ],
)
def test_rig_round_trip_preserves_geometry(tmp_path, geometry):
    write_rig(tmp_path / "rig.json", geometry)
    assert serialize_geometry(read_rig(tmp_path / "rig.json")) == serialize_geometry(geometry)


@pytest.mark.parametrize(
    "change",
    [
        ("\n", "\r\n", "utf-8-sig"),
        ("\n", "\n", "utf-16"),
        ("[30, 24]", '"30 x 24"'),
        ("[30, 24]", "[30.0, 24.0]"),
        ("lens-array", "Lens array"),
        ('"format": "seethru-rig",\n  "version": 1', '"note": "bench 2"'),
    ],
)
def test_rig_accepts_alternative_encodings_and_spellings(tmp_path, change):
    assert read_rig(write_modified_rig(tmp_path, *change)) == LENS_ARRAY


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("1.08", "1,08", "line 6"),
        ("3.0", "3.0,", "not valid JSON"),
        ("1.08", '"1.08 mm"', "pitch_mm must be a positive number"),
        ("1.08", "NaN", "pitch_mm must be a positive number"),
        ("pitch_mm", "pitch", 'did you mean "pitch_mm"'),
        ("pitch_mm", "gap_mm", "twice"),
        ("3.0", "null", 'does not give "gap_mm"'),
        ("[30, 24]", "30", "rows and columns"),
        ('"version": 1', '"version": 2', "upgrade"),
        ("lens-array", "hexagonal", '"type" must be'),
        ("seethru-rig", "seethru-mixing", "not a rig"),
    ],
)
def test_invalid_rig_error_names_file_and_cause(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=rf"rig\.json.*{cause}"):
        read_rig(write_modified_rig(tmp_path, old, new))


def test_matrix_list_takes_intrinsics_from_options_or_rig(tmp_path):
    with pytest.raises(InputError, match="intrinsics="):
        read_light_field(write_matrix_list(tmp_path))
    camera = {"intrinsics": [50, 51, 15.5, 11.5], "distortion": [-0.2, 0.1], "reference": "shot 2.png"}
    (tmp_path / "camera.json").write_text(json.dumps({"type": "poses"} | camera))
    for field in (
        read_light_field(tmp_path, **camera),
        read_light_field(tmp_path / "4.json", geometry=tmp_path / "camera.json"),
    ):
        np.testing.assert_array_equal(field.views, VIEWS)
        np.testing.assert_array_equal(field.geometry.world_to_camera, MATRICES)
        np.testing.assert_array_equal(field.geometry.intrinsics[1], INTRINSICS)
        np.testing.assert_array_equal(field.geometry.distortion[1], [-0.2, 0.1, 0, 0])
        assert field.reference == 2


def test_scalar_intrinsics_imply_centered_principal_point(tmp_path):
    field = read_light_field(write_matrix_list(tmp_path), intrinsics=[50])
    np.testing.assert_array_equal(field.geometry.intrinsics[1], [[50, 0, 15.5], [0, 50, 11.5], [0, 0, 1]])


def test_absolute_and_parent_paths_are_resolved_by_file_name(tmp_path):
    write_matrix_list(tmp_path, ["C:\\flight\\shot 0.png", "../../shot 1.png", "/flight/shot 2.png"])
    np.testing.assert_array_equal(read_light_field(tmp_path, intrinsics=INTRINSICS).views, VIEWS)
    (tmp_path / "images" / "shot 1.png").unlink()
    with pytest.raises(InputError, match=r"shot 1\.png"):
        read_light_field(tmp_path, intrinsics=INTRINSICS)


@pytest.mark.parametrize("camera", ["OPENCV 32 24 50 51 16 12 -0.2 0.1 0 0", "PINHOLE 64 48 100 102 32 24"])
def test_colmap_intrinsics_are_converted_to_pixel_center_origin(tmp_path, camera):
    field = read_light_field(write_colmap_model(tmp_path, camera))
    np.testing.assert_array_equal(field.views, VIEWS)
    np.testing.assert_allclose(field.geometry.world_to_camera, MATRICES, atol=1e-12)
    np.testing.assert_allclose(field.geometry.intrinsics[0], INTRINSICS)
    assert field.geometry.distortion is None if "PINHOLE" in camera else field.geometry.distortion[0, 0] == -0.2


@pytest.mark.parametrize(
    ("camera", "cause"),
    [
        ("OPENCV_FISHEYE 32 24 1", "undistorter"),
        ("PINHOLE 32 24 50", "line 2"),
        ("PINHOLE 24 32 5 5 1 1", "its camera is"),
    ],
)
def test_invalid_colmap_camera_error_names_cause(tmp_path, camera, cause):
    with pytest.raises(InputError, match=cause):
        read_light_field(write_colmap_model(tmp_path, camera))


def test_matrix_list_accepts_quoted_numbers_and_alternate_formats(tmp_path):
    entries = [
        {"imagefile": f"shot {index}.tiff", "M3x4": matrix.astype(str).tolist()}
        for index, matrix in enumerate(MATRICES)
    ]
    (write_matrix_list(tmp_path) / "4.json").write_text(json.dumps({"images": entries}))
    field = read_light_field(tmp_path, intrinsics=INTRINSICS)
    np.testing.assert_array_equal(field.views, VIEWS)
    np.testing.assert_array_equal(field.geometry.world_to_camera, MATRICES)
    (tmp_path / "images" / "shot 1.jpg").touch()
    with pytest.raises(InputError, match=r"may be shot 1\.jpg or shot 1\.png"):
        read_light_field(tmp_path, intrinsics=INTRINSICS)


def test_binary_colmap_model_matches_text_and_rejects_truncation(tmp_path):
    text_field = read_light_field(write_colmap_model(tmp_path))
    model, images = tmp_path / "sparse" / "0", struct.pack("<Q", 3)
    for index in (2, 0, 1):
        images += struct.pack("<I7dI", index, *ROTATIONS[index].as_quat(scalar_first=True), *MATRICES[index, :, 3], 7)
        images += f"shot {index}.png\0".encode() + struct.pack("<Q", index) + struct.pack("<ddq", 1, 2, -1) * index
    (model / "cameras.bin").write_bytes(struct.pack("<QIiQQ8d", 1, 7, 4, 32, 24, 50, 51, 16, 12, -0.2, 0.1, 0, 0))
    (model / "images.bin").write_bytes(images)
    (model / "images.txt").unlink()
    assert serialize_geometry(read_light_field(tmp_path).geometry) == serialize_geometry(text_field.geometry)
    (model / "images.bin").write_bytes(images[:150])
    with pytest.raises(InputError, match=r"images\.bin is damaged or cut short"):
        read_light_field(tmp_path)


def test_nerfstudio_transforms_are_converted_to_opencv_convention(tmp_path):
    save_views(tmp_path / "images", VIEWS, lambda row, column: f"{column}.png")
    camera_to_world = np.linalg.inv(np.pad(MATRICES, ((0, 0), (0, 1), (0, 0))) + np.diag([0, 0, 0, 1])) * (1, -1, -1, 1)
    frames = [
        {"file_path": f"./images/{index}.png", "transform_matrix": camera_to_world[index].tolist()}
        for index in (1, 2, 0)
    ]
    camera = {"fl_x": 100, "fl_y": 102, "cx": 32, "cy": 24, "w": 64, "h": 48, "k1": -0.2, "k3": 0.01, "p1": 0.03}
    (tmp_path / "transforms.json").write_text(json.dumps(camera | {"frames": frames}))
    field = read_light_field(tmp_path)
    np.testing.assert_array_equal(field.views, VIEWS)
    np.testing.assert_allclose(field.geometry.world_to_camera, MATRICES, atol=1e-12)
    np.testing.assert_allclose(field.geometry.intrinsics[0], INTRINSICS)
    np.testing.assert_array_equal(field.geometry.distortion[0, :5], [-0.2, 0, 0.03, 0, 0.01])
    (tmp_path / "transforms.json").write_text(json.dumps(camera | {"frames": frames, "camera_model": "OPENCV_FISHEYE"}))
    with pytest.raises(InputError, match="undistort"):
        read_light_field(tmp_path)
