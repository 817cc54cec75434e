"""Calibration of square lens grids on simulated sensor images."""

import numpy as np
import pytest
from helpers.lenslet_sensor import DARK_LEVEL, record_lenslet_frames
from helpers.sample_files import make_grid_views, make_texture
from hypothesis import given
from hypothesis import strategies as st

from seethru import InputError, LensArray, clear, read_light_field
from seethru._core.images import Encoding
from seethru._imgproc.lens_grid import seams
from seethru._imgproc.lens_grid.rectangular import detect_lens_grid
from seethru._io.image_writer import write_image
from seethru._io.light_fields.arrays import pack_views
from seethru.simulation.hidden_object import subject, tree
from seethru.simulation.pickup import Plane, pick_up

ARRAY = LensArray(lenses=(14, 18), pitch_mm=1.08, gap_mm=3)
SMALL_ARRAY = LensArray(lenses=(12, 16), pitch_mm=1.08, gap_mm=3)
ELEMENTAL_VIEWS = pick_up([Plane(make_texture((200, 200), 1, blur=3), z_mm=30, width_mm=40)], ARRAY, pixels=24).views


def read_capture(tmp_path, capture, **options):
    write_image(tmp_path / "capture.png", capture, Encoding(bits=16), force=True)
    return read_light_field(tmp_path / "capture.png", **options)


def compute_rms_error(field, views):
    """The root mean square error relative to the true views, over the valid rays."""
    return np.sqrt(np.mean((field.views / 0.9 - views)[field.valid] ** 2))


@given(st.floats(8, 25), st.floats(-3, 3), st.floats(1, 30), st.floats(0.2, 1))
def test_white_frame_locates_grid_within_a_tenth_of_a_pixel(pitch, degrees, margin, vignetting):
    views = np.ones((12, 15, 16, 16))
    sensor = record_lenslet_frames(
        views, "elemental", pitch=pitch, degrees=degrees, margin=(margin, 5), vignetting=vignetting
    )
    grid = detect_lens_grid(sensor.white.astype(np.float32), "white")
    assert grid.grid_shape == (12, 15)
    np.testing.assert_allclose(grid.corners, sensor.corners, atol=0.1)


@pytest.mark.parametrize(("vignetting", "degrees"), [(0, 0.8), (0.3, -1.4), (0.7, 1.1), (1, 0.3)])
def test_seams_locate_grid_despite_scene_periodicity(vignetting, degrees):
    sensor = record_lenslet_frames(ELEMENTAL_VIEWS, "elemental", pitch=24.37, degrees=degrees, vignetting=vignetting)
    grid = detect_lens_grid(sensor.capture.astype(np.float32), "capture", grid_shape=ARRAY.lenses, use_seams=True)
    np.testing.assert_allclose(grid.corners, sensor.corners, atol=0.7)


@pytest.mark.parametrize(("pitch", "vignetting", "degrees"), [(17.11, 0.3, 1.31), (20.81, 0, 0.04), (19, 0.5, 1.2)])
def test_straight_object_edges_are_not_mistaken_for_seams(pitch, vignetting, degrees):
    views = pick_up([Plane(subject(colour=False), 45), tree(1, colour=False)], SMALL_ARRAY, pixels=40).views
    sensor = record_lenslet_frames(views, "elemental", pitch=pitch, degrees=degrees, vignetting=vignetting)
    grid = detect_lens_grid(sensor.capture.astype(np.float32), "capture", grid_shape=SMALL_ARRAY.lenses, use_seams=True)
    np.testing.assert_allclose(grid.corners, sensor.corners, atol=2)


@pytest.mark.parametrize("seed", range(2))
def test_small_dim_object_is_located_in_large_black_frame(seed):
    array = LensArray(lenses=(20, 20), pitch_mm=1.08, gap_mm=3)
    views = pick_up([Plane(subject(colour=False), 40, width_mm=6)], array, pixels=24).views
    sensor = record_lenslet_frames(views / 5, "elemental", pitch=24.4, degrees=0.6, vignetting=0.2, seed=seed)
    frame = np.random.default_rng(seed).standard_normal((2000, 5000), np.float32) * 200 + DARK_LEVEL * 65535
    frame[700 : 700 + len(sensor.capture), 900 : 900 + sensor.capture.shape[1]] = sensor.capture
    grid = detect_lens_grid(frame, "capture", use_seams=True)
    assert grid.pitch == pytest.approx(24.4, abs=0.15)
    lens_position = np.linalg.solve(grid.to_sensor, (*(sensor.corners.mean(0) + np.array([900, 700])), 1))
    np.testing.assert_allclose(lens_position, lens_position.round(), atol=0.05)


def test_clear_asks_for_pitch_and_gap_of_lens_array_photo():
    sensor = record_lenslet_frames(ELEMENTAL_VIEWS, "elemental", pitch=24.37, degrees=0.8, vignetting=0.3)
    with pytest.raises(InputError, match="lenses 24 pixels apart") as error:
        clear([sensor.capture])
    assert list(error.value.suggested_options) == ["pitch_mm", "gap_mm"]
    tiles = np.tile(make_texture((24, 24)), (14, 18, 1)) * make_texture((336, 432), 1, blur=20)
    with pytest.raises(InputError, match="only one photo"):
        clear([tiles])


def test_fit_at_scene_period_is_rejected(tmp_path, monkeypatch):
    sensor = record_lenslet_frames(ELEMENTAL_VIEWS, "elemental", pitch=24, vignetting=0)
    axis = np.array([1 / (24 * 1.1), 0, 0])
    monkeypatch.setattr(seams, "_estimate_seam_axes", lambda *_: ([axis, axis], 0))
    with pytest.raises(InputError, match=r"cannot be distinguished.*white=.*corners="):
        read_capture(tmp_path, sensor.capture, geometry=ARRAY)


def test_array_with_dark_outer_lenses_is_located_only_if_centered():
    views = ELEMENTAL_VIEWS.copy()
    views[:, [0, 1, -2, -1]] = 0
    centered, off_center = (
        record_lenslet_frames(views, "elemental", pitch=24.3, vignetting=0, margin=(margin, 30)) for margin in (30, 75)
    )
    grid = detect_lens_grid(centered.capture.astype(np.float32), "capture", grid_shape=ARRAY.lenses, use_seams=True)
    np.testing.assert_allclose(grid.corners, centered.corners, atol=1)
    with pytest.raises(InputError, match="where the array ends"):
        detect_lens_grid(
            off_center.capture[:, :-12].astype(np.float32), "capture", grid_shape=ARRAY.lenses, use_seams=True
        )


@pytest.mark.parametrize("calibration", ["white", "corners", "nothing"])
def test_elemental_images_are_rectified_and_flat_field_corrected(tmp_path, calibration):
    sensor = record_lenslet_frames(ELEMENTAL_VIEWS, "elemental", pitch=24.37, degrees=0.9, vignetting=0.3)
    options = {"white": {"white": sensor.white}, "corners": {"corners": sensor.corners[[2, 0, 1, 3]]}, "nothing": {}}
    field = read_capture(tmp_path, sensor.capture, pitch_mm=1.08, gap_mm=3, dark=sensor.dark, **options[calibration])
    assert field.geometry == ARRAY
    assert field.valid.mean() > 0.8
    assert compute_rms_error(field, ELEMENTAL_VIEWS) < (0.012 if calibration == "white" else 0.025)


def test_upright_elemental_images_are_calibrated(tmp_path):
    sensor = record_lenslet_frames(
        ELEMENTAL_VIEWS[:, :, ::-1, ::-1], "elemental", pitch=24.2, degrees=-0.6, vignetting=0
    )
    assert (
        compute_rms_error(
            read_capture(tmp_path, sensor.capture, geometry=ARRAY, upright=True, dark=sensor.dark), ELEMENTAL_VIEWS
        )
        < 0.02
    )


def test_pixel_aligned_image_is_split_exactly(tmp_path):
    views = pick_up([Plane(make_texture((99, 99), 1), z_mm=20, width_mm=8)], ARRAY, pixels=24).views
    field = read_capture(tmp_path, pack_views(views, "elemental"), pitch_mm=1.08, gap_mm=3)
    assert (field.geometry, field.valid) == (ARRAY, None)
    np.testing.assert_allclose(field.views / 65535, views, atol=1e-5)


def test_white_frame_without_vignetting_falls_back_to_seams(tmp_path):
    sensor = record_lenslet_frames(ELEMENTAL_VIEWS, "elemental", pitch=23.8, degrees=-0.5, vignetting=0)
    assert (
        compute_rms_error(
            read_capture(tmp_path, sensor.capture, geometry=ARRAY, white=sensor.white, dark=sensor.dark),
            ELEMENTAL_VIEWS,
        )
        < 0.015
    )


@pytest.mark.parametrize("with_white", [True, False])
def test_lenslet_views_are_limited_to_illuminated_aperture(tmp_path, with_white):
    views = make_grid_views((11, 11), (30, 36), (0.4, 0.4), dtype=np.float32)
    sensor = record_lenslet_frames(views, "lenslets", pitch=11.38, degrees=0.4, vignetting=1)
    field = read_capture(
        tmp_path, sensor.capture, layout="lenslets", white=sensor.white if with_white else None, dark=sensor.dark
    )
    assert field.views.shape == (7, 7, 30, 36, 3)
    assert np.abs(field.views / 0.9 - views[2:9, 2:9])[field.valid].mean() < 0.015
    assert read_capture(tmp_path, sensor.capture, layout="lenslets", grid=(3, 5)).grid == (3, 5)


@pytest.mark.parametrize(
    "options", [{"layout": "lenslets"}, {"layout": "lenslets", "grid": (10, 10)}, {"layout": "elemental"}]
)
def test_hexagonal_lenslets_are_rejected(tmp_path, options):
    y, x = np.mgrid[:300, :400] * 2 * np.pi / 8.7
    honeycomb = sum(np.cos(x * np.cos(angle) + y * np.sin(angle)) for angle in np.radians([30.2, 90.2, 150.2]))
    with pytest.raises(InputError, match=r'hexagonal.*layout="elemental", white='):
        read_capture(tmp_path, (honeycomb + 1.5) / 4.5 * make_texture((300, 400), 1, blur=9)[..., 0], **options)


@pytest.mark.parametrize("layout", ["lenslets", "elemental"])
@pytest.mark.parametrize("image", [make_texture((211, 307)), np.zeros((211, 307)), make_texture((5, 7))])
def test_image_without_lens_grid_is_rejected(tmp_path, layout, image):
    with pytest.raises(InputError, match="no lens grid"):
        read_capture(tmp_path, image, layout=layout)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"white": np.ones((9, 9))}, "taken as the capture was"),
        ({"corners": [0, 0, 900, 0, 900, 900, 0, 900]}, "outside"),
        ({"corners": [0, 0, 1, 0, 1, 1, 0, 1]}, "do not enclose"),
    ],
)
def test_mismatched_white_frame_and_invalid_corners_are_rejected(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        read_capture(tmp_path, make_texture((100, 130)), geometry=ARRAY, **options)
