"""Light-field input formats, through `seethru refocus` and `seethru convert`."""

import json

import numpy as np
import pytest
import tifffile
from helpers.command_files import quantize_to_uint8, read_encoded_image, read_float_image, save_image, save_views
from helpers.lenslet_sensor import record_lenslet_frames
from helpers.metrics import compute_psnr
from helpers.sample_files import make_grid_views, make_texture
from PIL import Image
from scipy.io import savemat

from seethru import CameraGrid, LensArray, LightField, read_light_field, refocus
from seethru.simulation import Plane, pick_up

VIEWS = make_grid_views((3, 5))
FOCUSED = refocus(LightField(VIEWS), disparity=1.5)
GRID = ("--grid", "3x5")


@pytest.fixture
def run_refocus(command, tmp_path):
    def run(*arguments):
        plane_options = () if {"--z-mm", "--disparity"} & set(arguments) else ("--disparity", 1.5)
        command("refocus", *arguments, *plane_options, "-o", tmp_path / "focused.png", "--force")
        return read_float_image(tmp_path / "focused.png")

    return run


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("{row}_{column}.png", ()),
        ("view_{column:02}_{row:02}.PNG", ()),
        (lambda row, column: f"col_{column + 1}_{15 + 45 * row}.png", ()),
        (lambda row, column: f"out_{row:02}_{column:02}_{-380.5 + 8 * row}_{1100.25 - 8 * column}.png", ()),
        (lambda row, column: f"frame{5 * row + column + 1}.png", GRID),
    ],
)
def test_file_names_define_the_grid_and_system_files_are_ignored(run_refocus, tmp_path, name, options):
    directory = save_views(tmp_path / "views", VIEWS, name)
    for system_file in ("Thumbs.db", ".DS_Store", "._0_0.png"):
        (directory / system_file).write_bytes(bytes(64))
    assert compute_psnr(run_refocus(directory, *options), FOCUSED) > 50


def test_benchmark_directory_provides_views_and_geometry(command, tmp_path):
    directory = save_views(tmp_path / "views", VIEWS, "input_Cam{number:03}.png")
    save_image(directory / "mask_planes_lowres.png", VIEWS[0, 0])
    (directory / "parameters.cfg").write_text(
        "[intrinsics]\nfocal_length_mm = 100\nsensor_size_mm = 35\n"
        "image_resolution_x_px = 64\nimage_resolution_y_px = 48\n"
        "[extrinsics]\nnum_cams_x = 5\nnum_cams_y = 3\nbaseline_mm = 25\nfocus_distance_m = 4\n"
    )
    command("convert", directory, "-o", tmp_path / "field.npz")
    field = read_light_field(tmp_path / "field.npz")
    np.testing.assert_array_equal(field.views, VIEWS)
    assert field.geometry == CameraGrid(pitch_mm=25, focal_mm=100, sensor_width_mm=35, converge_mm=4000)


@pytest.mark.parametrize(
    ("views", "disparity"),
    [
        (make_grid_views((4, 4), channels=1), 1.5),
        (make_grid_views((1, 5), dtype=np.uint16), 1.5),
        (make_grid_views((3, 3), disparities=(-2, -2)), -2),
        (make_grid_views((3, 3), (96, 128), disparities=(30, 30)), 30),
    ],
    ids=["even and gray", "one row of 16 bits", "negative", "wide"],
)
def test_unusual_grids_refocus_and_keep_their_bit_depth(run_refocus, tmp_path, views, disparity):
    focused = run_refocus(save_views(tmp_path / "views", views), "--disparity", disparity)
    central_view = views[len(views) // 2, views.shape[1] // 2].squeeze() / np.iinfo(views.dtype).max
    assert compute_psnr(focused[4:-4, 4:26], central_view[4:-4, 4:26]) > 38
    assert read_encoded_image(tmp_path / "focused.png").dtype == views.dtype


@pytest.mark.parametrize(("layout", "axes"), [("tiles", (0, 2, 1, 3, 4)), ("lenslets", (2, 0, 3, 1, 4))])
@pytest.mark.parametrize("alpha", [False, True])
def test_single_image_layouts_match_separate_views(run_refocus, tmp_path, layout, axes, alpha):
    image = VIEWS.transpose(axes).reshape(3 * 48, 5 * 64, 3)
    save_image(tmp_path / "all.png", np.dstack([image, 200 + 0 * image[..., 0]]) if alpha else image)
    assert compute_psnr(run_refocus(tmp_path / "all.png", "--layout", layout, *GRID), FOCUSED) > 50


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.mat", "a.h5", "v7.3.mat"])
def test_array_files_match_separate_views(run_refocus, tmp_path, name):
    path = tmp_path / name
    if name in ("a.h5", "v7.3.mat"):
        with pytest.importorskip("h5py").File(path, "w", userblock_size=512 * (name != "a.h5")) as file:
            file["LF"] = VIEWS if name == "a.h5" else VIEWS.T
            if name != "a.h5":
                file["LF"].attrs["MATLAB_class"] = np.bytes_("uint8")
        if name != "a.h5":
            path.write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + path.read_bytes()[128:])
    else:
        {".npy": np.save, ".npz": np.savez, ".mat": lambda *_: savemat(path, {"LF": VIEWS})}[path.suffix](path, VIEWS)
    assert compute_psnr(run_refocus(path), FOCUSED) > 50


def test_key_selects_one_of_several_arrays(command, run_refocus, tmp_path):
    np.savez(tmp_path / "two.npz", before=0 * VIEWS, after=VIEWS)
    line = command.expect_error("refocus", tmp_path / "two.npz", "--disparity", 1, output=tmp_path / "out.png")
    assert all(word in line for word in ("before", "after", "--key"))
    assert compute_psnr(run_refocus(tmp_path / "two.npz", "--key", "after"), FOCUSED) > 50


@pytest.mark.parametrize("calibration", ["white", "corners"])
def test_elemental_image_is_calibrated_from_white_frame_or_corners(run_refocus, tmp_path, calibration):
    array = LensArray(lenses=(12, 12), pitch_mm=1.08, gap_mm=3)
    field = pick_up([Plane(make_texture((64, 64), 1, blur=3), 18)], array, pixels=20)
    frames = record_lenslet_frames(
        field.views, "elemental", pitch=20.4, degrees=0.8, vignetting=0.2 * (calibration == "white")
    )
    capture, white, dark = (
        save_image(tmp_path / f"{name}.png", getattr(frames, name)) for name in ("capture", "white", "dark")
    )
    corners = ["--corners", *(f"{x},{y}" for x, y in frames.corners), "--grid", "12x12"]
    array_options = ["--layout", "elemental", "--pitch-mm", 1.08, "--gap-mm", 3, "--dark", dark, "--z-mm", 18]
    focused = run_refocus(capture, *(["--white", white] if calibration == "white" else corners), *array_options)
    truth = np.array(Image.fromarray(refocus(field, z_mm=18)).resize(focused.shape[::-1]))
    assert np.corrcoef(focused[3:-3, 3:-3].ravel(), truth[3:-3, 3:-3].ravel())[0, 1] > 0.98


def test_camera_grid_refocuses_by_distance(run_refocus, tmp_path):
    camera_options = ["--pitch-mm", 2, "--focal-mm", 27, "--sensor-width-mm", 36]
    assert compute_psnr(run_refocus(save_views(tmp_path / "views", VIEWS), *camera_options, "--z-mm", 64), FOCUSED) > 50


def test_posed_views_refocus_by_distance(run_refocus, tmp_path):
    save_views(tmp_path / "flight" / "images", VIEWS[1:2], "{column}.png")
    poses = [{"imagefile": f"{index}.png", "M3x4": np.c_[np.eye(3), [2 - index, 0, 0]].tolist()} for index in range(5)]
    (tmp_path / "flight" / "poses.json").write_text(json.dumps({"images": poses}))
    camera_options = ["--intrinsics", "60,60,31.5,23.5", "--distortion", "-0,0", "--reference", "2.png"]
    focused = run_refocus(tmp_path / "flight", *camera_options, "--z-mm", 40_000)
    assert compute_psnr(focused, refocus(LightField(VIEWS[1:2]), disparity=1.5)) > 45


@pytest.mark.parametrize(
    ("fault", "expected_text"), [("missing", "1_3"), ("smaller", "1_3"), ("uncounted", "--grid"), ("lytro", "Lytro")]
)
def test_unusable_light_field_is_rejected(command, tmp_path, fault, expected_text):
    source = save_views(tmp_path / "views", VIEWS, "{number}.png" if fault == "uncounted" else "{row}_{column}.png")
    if fault == "missing":
        (source / "1_3.png").unlink()
    elif fault == "uncounted":
        (source / "14.png").unlink()
        (source / "13.png").unlink()
    elif fault == "smaller":
        save_image(source / "1_3.png", VIEWS[1, 3, :40])
    elif fault == "lytro":
        (source := tmp_path / "shot.lfr").write_bytes(b"\x89LFP\r\n\x1a\n" + bytes(64))
    assert expected_text in command.expect_error("refocus", source, "--disparity", 1, output=tmp_path / "out.png")


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("", "--disparity"),
        ("--disparity 1 --z-mm 3", "--disparity"),
        ("--disparity nan", "finite"),
        ("--z-mm 40", "geometry"),
        ("--z-mm 40 --pitch-mm 2", "--gap-mm"),
        ("--z-mm 40 --focal-mm 2", "--sensor-width-mm"),
        ("--z-mm 40 --focal-mm 2 --gap-mm 3", "--gap-mm"),
        ("--disparity 1 --aperture 2", "aperture"),
    ],
)
def test_invalid_focal_plane_options_are_rejected(command, tmp_path, arguments, expected_text):
    source = save_views(tmp_path / "views", VIEWS)
    assert expected_text in command.expect_error("refocus", source, *arguments.split(), output=tmp_path / "out.png")


def test_aperture_and_combine_are_passed_to_refocus(run_refocus, tmp_path):
    expected = refocus(LightField(VIEWS), disparity=1.5, aperture=0.6, combine="median")
    assert (
        compute_psnr(
            run_refocus(save_views(tmp_path / "views", VIEWS), "--aperture", 0.6, "--combine", "median"), expected
        )
        > 55
    )


def test_thermal_values_are_preserved_unless_stretched(command, tmp_path):
    source = save_views(tmp_path / "views", np.uint16(6000) + VIEWS[..., 0])
    assert "--stretch" in command("refocus", source, "--disparity", 1.5, "-o", tmp_path / "kept.png").out
    np.testing.assert_allclose(read_encoded_image(tmp_path / "kept.png"), 6000 + 255 * FOCUSED[..., 0], atol=0.6)
    for name, *options in [("a.png", "--stretch"), ("a.jpg",)]:
        command("refocus", source, "--disparity", 1.5, *options, "-o", tmp_path / name)
        assert np.ptp(read_float_image(tmp_path / name)) > 0.95


def test_plane_range_writes_a_stack_or_an_animation(command, tmp_path):
    source = save_views(tmp_path / "views", VIEWS)
    command("refocus", source, "--disparity", "-1.5:1.5:4", "-o", tmp_path / "stack.tif")
    pages = tifffile.imread(tmp_path / "stack.tif")
    assert len(pages) == 4
    assert compute_psnr(pages[3] / 255, FOCUSED) > 50
    assert "21 planes from -3 to 3" in command("refocus", source, "--disparity", "-3:3", "-o", tmp_path / "a.gif").out
    with Image.open(tmp_path / "a.gif") as animation:
        assert animation.n_frames == 40  # forward, then in reverse
    assert ".gif" in command.expect_error("refocus", source, "--disparity", "0:1", output=tmp_path / "stack.jpg")


def test_conversions_between_layouts_are_lossless(command, tmp_path):
    views = quantize_to_uint8(np.random.default_rng(0).random((3, 5, 20, 24, 3))) * np.uint16(251)
    np.save(source := tmp_path / "first.npy", views)
    for name, *options in [
        ("a.png", "--to", "lenslets"),
        ("b.mat",),
        ("c.tif", "--to", "tiles"),
        ("folder",),
        ("d.npy",),
    ]:
        command("convert", source, *options, "-o", source := tmp_path / name)
    np.testing.assert_array_equal(np.load(source), views)
