"""`refocus` and `focal_stack` on grids, lens arrays and posed views."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seethru
from seethru import CameraGrid, InputError, LensArray, LightField, Poses


def make_shifted_views(image, disparity, grid=(3, 5)):
    rows, columns = grid
    return np.array(
        [
            [
                np.roll(image, (-disparity * (r - rows // 2), -disparity * (c - columns // 2)), (0, 1))
                for c in range(columns)
            ]
            for r in range(rows)
        ]
    )


@pytest.fixture(scope="module")
def image():
    return np.random.default_rng(0).integers(0, 256, (40, 48, 3), np.uint8)


@given(disparity=st.integers(-4, 4), combine=st.sampled_from(["mean", "median"]), rows=st.integers(1, 4))
def test_refocusing_on_plane_recovers_it_exactly(image, disparity, combine, rows):
    field = LightField(make_shifted_views(image, disparity, (rows, 4)))
    np.testing.assert_allclose(seethru.refocus(field, disparity=disparity, combine=combine), image / 255, atol=1e-6)


def test_median_removes_thin_occluder(image):
    views = make_shifted_views(image, 1)
    views[:, :, :, 20] = 255
    field = LightField(views)
    np.testing.assert_allclose(seethru.refocus(field, disparity=1, combine="median"), image / 255, atol=1e-6)
    assert np.abs(seethru.refocus(field, disparity=1) - image / 255).max() > 0.1


def test_zero_aperture_gives_reference_view_and_larger_apertures_blur(image):
    field = LightField(make_shifted_views(image, 2, (5, 5)))
    images = [seethru.refocus(field, disparity=0, aperture=aperture) for aperture in (0, 0.3, 1)]
    np.testing.assert_allclose(images[0], image / 255, atol=1e-6)
    assert images[0].std() > images[1].std() > images[2].std()


@pytest.mark.parametrize("combine", ["mean", "median"])
def test_missing_pixels_are_excluded(image, combine):
    views = make_shifted_views(image, 1)
    alpha = np.full((*views.shape[:4], 1), 255, np.uint8)
    views[:2, :, 10:20], alpha[:2, :, 10:20] = 0, 0
    refocused = seethru.refocus(LightField(np.concatenate([views, alpha], 4)), disparity=1, combine=combine)
    np.testing.assert_allclose(refocused, image / 255, atol=1e-6)


def test_camera_grid_focuses_by_distance(image):
    field = LightField(make_shifted_views(image, 2), CameraGrid(pitch_mm=2, focal_mm=36, sensor_width_mm=36))
    stack = seethru.focal_stack(field, z_mm=[48, 96])
    np.testing.assert_allclose(stack[0], image / 255, atol=1e-6)
    np.testing.assert_array_equal(stack[1], seethru.refocus(field, disparity=1))


def test_lens_array_focal_stack_has_uniform_size():
    array = LensArray(lenses=(6, 8), pitch_mm=1, gap_mm=3)
    field = LightField.from_elemental(np.full((60, 80), 51, np.uint8), array)
    np.testing.assert_allclose(seethru.focal_stack(field, z_mm=[15, 30]), np.full((2, 12, 16), 0.2), atol=1e-6)


def test_posed_views_focus_world_point_at_its_reference_pixel():
    rng = np.random.default_rng(1)
    matrix, distortion = np.array([[90, 0, 41.0], [0, 85, 29], [0, 0, 1]]), np.array([-0.3, 0.1, 0, 0])
    rotations, translations = rng.normal(0, 0.05, (7, 3)), rng.normal(0, [1, 0.6, 0.2], (7, 3))
    matrices = np.array(
        [
            np.c_[cv2.Rodrigues(rotation)[0], translation]
            for rotation, translation in zip(rotations, translations, strict=True)
        ]
    )
    point = matrices[3, :, :3].T @ (np.linalg.solve(matrix, [55, 20, 1]) * 12 - translations[3])
    y, x = np.indices((60, 80))
    coordinates = [
        cv2.projectPoints(point[None], *pose, matrix, distortion)[0].ravel()
        for pose in zip(rotations, translations, strict=True)
    ]
    views = np.array([255 * np.exp(-((x - u) ** 2 + (y - v) ** 2) / 6) for u, v in coordinates], np.uint8)
    field = LightField.from_poses(views, Poses(world_to_camera=matrices, intrinsics=matrix, distortion=distortion))
    refocused = seethru.refocus(field, z_mm=12_000)
    assert np.unravel_index(refocused.argmax(), refocused.shape) == (20, 55)
    assert refocused.max() > 0.85 > 0.6 > seethru.refocus(field, z_mm=7_000).max()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one of disparity and z_mm"),
        ({"disparity": 1, "z_mm": 3}, "one of disparity and z_mm"),
        ({"z_mm": 30}, "geometry"),
        ({"disparity": float("nan")}, "finite"),
        ({"disparity": 1e30}, "overlapping"),
        ({"disparity": 1, "aperture": 2}, "aperture"),
        ({"disparity": 1, "combine": "mode"}, "mode"),
        ({"disparity": 1, "extent_mm": 5}, "lens arrays"),
    ],
)
def test_invalid_option_error_names_option(image, options, message):
    with pytest.raises(InputError, match=message):
        seethru.refocus(LightField(make_shifted_views(image, 0)), **options)


def test_color_image_stack_is_rejected_as_grid():
    with pytest.raises(InputError, match="stack of colour images"):
        LightField(np.zeros((9, 32, 32, 3)))
