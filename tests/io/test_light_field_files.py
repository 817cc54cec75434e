"""Light fields in one image or array file, and round trips through every layout."""

import h5py
import numpy as np
import pytest
from helpers.sample_files import make_grid_views
from scipy.io import savemat

from seethru import (
    CameraGrid,
    InputError,
    LensArray,
    LightField,
    OutputError,
    Poses,
    Sweep,
    read_light_field,
    write_light_field,
)
from seethru._core.images import Encoding
from seethru._io.image_writer import write_image
from seethru._io.rig import serialize_geometry

VIEWS = make_grid_views((3, 5), (30, 40))
TILES = VIEWS.transpose(0, 2, 1, 3, 4).reshape(90, 200, 3)
LENSLETS = VIEWS.transpose(2, 0, 3, 1, 4).reshape(90, 200, 3)
ELEMENTAL = VIEWS[:, :, ::-1, ::-1].transpose(0, 2, 1, 3, 4).reshape(90, 200, 3)
FIELDS = {
    "reversed grid": LightField(VIEWS[::-1]),
    "16-bit grayscale with missing pixels": LightField(
        VIEWS[..., 0] * np.uint16(256),
        CameraGrid(pitch_mm=2, focal_mm=35, sensor_width_mm=36),
        valid=VIEWS[..., 1] > 90,
    ),
    "lens array": LightField(VIEWS, LensArray(lenses=(3, 5), pitch_mm=1.08, gap_mm=3), valid=VIEWS[..., 1] > 90),
    "posed floats": LightField.from_poses(
        VIEWS[0] / np.float32(99), Poses(world_to_camera=[np.eye(3, 4)] * 5, intrinsics=np.eye(3), reference=1)
    ),
    "sweep": LightField(VIEWS[:1], Sweep()),
}
TARGETS = [("views", None), ("a.tif", "views"), ("a.tif", "lenslets"), ("a.png", None), ("a.png", "elemental")]
TARGETS += [(f"a.{suffix}", None) for suffix in ("npy", "npz", "h5", "mat")] + [("a.npz", "tiles")]


@pytest.mark.parametrize("field_name", FIELDS)
@pytest.mark.parametrize(("name", "layout"), TARGETS)
def test_round_trip_preserves_views_validity_and_geometry(tmp_path, field_name, name, layout):
    if field_name == "posed floats":
        name = name.replace("png", "tif")
    if (field_name, name) == ("reversed grid", "a.npy"):  # NPY holds no metadata, so the reversal would be corrected
        field_name = "16-bit grayscale with missing pixels"
    write_light_field(FIELDS[field_name], tmp_path / name, layout=layout)
    field = read_light_field(tmp_path / name)
    np.testing.assert_array_equal(field.views, FIELDS[field_name].views, strict=True)
    np.testing.assert_array_equal(field.valid, FIELDS[field_name].valid)
    assert serialize_geometry(field.geometry) == serialize_geometry(FIELDS[field_name].geometry)
    assert field.encoding.exif is None
    with pytest.raises(OutputError):
        write_light_field(field, tmp_path / name, layout=layout)


@pytest.mark.parametrize(("name", "layout"), [("a.jpg", None), ("a.xyz", None), ("a", "tiles"), ("a.png", "views")])
def test_suffix_incompatible_with_layout_is_rejected(tmp_path, name, layout):
    with pytest.raises(InputError, match="must end in"):
        write_light_field(LightField(VIEWS), tmp_path / name, layout=layout)


def test_overwriting_with_smaller_grid_removes_stale_views(tmp_path):
    write_light_field(LightField(VIEWS), tmp_path)
    write_light_field(LightField(VIEWS[:2, :2]), tmp_path, force=True)
    assert read_light_field(tmp_path).grid == (2, 2)


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (TILES, {"layout": "tiles", "grid": "3x5"}),
        (LENSLETS, {"layout": "lenslets", "grid": (3, 5)}),
        (ELEMENTAL, {"layout": "elemental", "grid": (3, 5)}),
        (ELEMENTAL, {"geometry": LensArray(lenses=(3, 5), pitch_mm=1, gap_mm=3)}),
        (TILES, {"layout": "elemental", "grid": (3, 5), "upright": True}),
    ],
)
def test_packed_image_is_unpacked_into_views(tmp_path, image, options):
    write_image(tmp_path / "a.png", image)
    np.testing.assert_array_equal(read_light_field(tmp_path / "a.png", **options).views, VIEWS, strict=True)


def test_low_weight_eslf_rays_are_marked_missing(tmp_path):
    weights = np.tile(np.array([[0, 9, 200, 9, 0], [99, 255, 255, 255, 99], [0, 99, 200, 99, 0]], np.uint8), (30, 40))
    write_image(tmp_path / "a_eslf.png", np.dstack([LENSLETS, weights]), Encoding(bits=16))
    field = read_light_field(tmp_path / "a_eslf.png", layout="lenslets", grid=(3, 5))
    np.testing.assert_array_equal(field.views, VIEWS * np.uint16(257))
    np.testing.assert_array_equal(field.valid.all((2, 3)), weights[:3, :5] > 9)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({}, "layout="), ({"layout": "tiles"}, "grid="), ({"layout": "tiles", "grid": (4, 3)}, "did you mean 3x4")],
)
def test_ambiguous_image_error_suggests_option(tmp_path, options, expected_message):
    write_image(tmp_path / "a.png", TILES)
    with pytest.raises(InputError, match=expected_message):
        read_light_field(tmp_path / "a.png", **options)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3, 4), (1, 0, 2, 3, 4), (2, 3, 0, 1, 4), (2, 3, 4, 0, 1), (0, 1, 4, 2, 3)])
def test_common_axis_orders_are_detected(tmp_path, axes):
    views = make_grid_views((5, 7), (30, 40))
    np.save(tmp_path / "a.npy", views.transpose(axes))
    np.testing.assert_array_equal(read_light_field(tmp_path / "a.npy").views, views)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_integer_levels_in_wide_dtype_are_restored_to_uint8(tmp_path, dtype):
    savemat(tmp_path / "a.mat", {"LF": VIEWS.astype(dtype)})
    np.testing.assert_array_equal(read_light_field(tmp_path / "a.mat").views, VIEWS, strict=True)


def test_grid_is_inferred_from_view_stack(tmp_path):
    np.save(tmp_path / "a.npy", VIEWS.reshape(15, 30, 40, 3))
    np.testing.assert_array_equal(read_light_field(tmp_path / "a.npy").views, VIEWS)


def test_matlab_5_and_7_3_files_are_read(tmp_path):
    h5py = pytest.importorskip("h5py")
    savemat(tmp_path / "five.mat", {"LF": VIEWS, "options": {"a": 1}, "K": np.eye(3)}, do_compression=True)
    with h5py.File(tmp_path / "seven.mat", "w", userblock_size=512) as hdf5_file:
        hdf5_file["LF"] = VIEWS.T
        hdf5_file["LF"].attrs["MATLAB_class"] = np.bytes_("uint8")
        hdf5_file["depth"] = np.zeros((3, 5, 9))
    with (tmp_path / "seven.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    for name in ("five.mat", "seven.mat"):
        np.testing.assert_array_equal(read_light_field(tmp_path / name).views, VIEWS, strict=True)


def test_multiple_arrays_require_key(tmp_path):
    np.savez(tmp_path / "a.npz", clean=VIEWS, noisy=~VIEWS)
    with pytest.raises(InputError, match=r"'clean' \(3, 5, 30, 40, 3\), 'noisy' .*key="):
        read_light_field(tmp_path / "a.npz")
    np.testing.assert_array_equal(read_light_field(tmp_path / "a.npz", key="noisy").views, ~VIEWS)


def test_object_arrays_are_not_unpickled(tmp_path):
    class UnpickleDetector:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    np.save(tmp_path / "a.npy", np.full((2, 2, 9, 9), UnpickleDetector()))
    np.savez(tmp_path / "a.npz", views=np.full((2, 2, 9, 9), UnpickleDetector()))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(InputError, match="plain numbers"):
            read_light_field(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


def test_hdf5_file_is_read_while_open_for_writing(tmp_path):
    views = make_grid_views((2, 3))
    with h5py.File(tmp_path / "field.h5", "w") as hdf5_file:
        hdf5_file["LF"] = views
        hdf5_file.flush()
        np.testing.assert_array_equal(read_light_field(tmp_path / "field.h5", progress=None).views, views)


def test_masked_array_elements_become_missing_pixels():
    views = np.ma.array(make_grid_views((2, 3)))
    views[1, 2, 5, 6, 0] = np.ma.masked
    sensor = views.swapaxes(1, 2).reshape(96, 192, 3)
    fields = [
        LightField(views),
        LightField([list(row) for row in views]),
        LightField.from_sweep(list(views.reshape(6, 48, 64, 3))),
        LightField.from_elemental(sensor, LensArray(lenses=(2, 3), pitch_mm=1, gap_mm=3), upright=True),
    ]
    for field in fields:
        assert np.argwhere(~field.valid_stack).tolist() == [[5, 5, 6]]
        assert type(field.views) is np.ndarray
