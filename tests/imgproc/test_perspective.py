"""Quadrilateral detection and perspective rectification."""

import cv2
import numpy as np
import pytest
from helpers.diagnostics import get_codes
from hypothesis import given
from hypothesis import strategies as st

import seethru
from seethru import DiagnosticCode
from seethru._imgproc.perspective import compute_rectifying_homography, detect_quadrilateral, sort_corners_clockwise
from seethru.simulation import glass_photos, picture

FRAME_SHAPE = (300, 400)


def project_rectangle(aspect_ratio, rotation, focal_length=420):
    """Return the (4, 2) image corners of a rectangle under a rotation, given as a Rodrigues vector."""
    points = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]]) * [aspect_ratio**0.5, aspect_ratio**-0.5, 0]
    intrinsics = np.array([[focal_length, 0, 199.5], [0, focal_length, 149.5], [0, 0, 1]])
    return cv2.projectPoints(points, np.array(rotation), np.array([0.1, 0, 4.8]), intrinsics, None)[0].reshape(4, 2)


@given(st.floats(0.6, 1.7), st.floats(0.15, 0.5), st.floats(0.15, 0.5), st.permutations(range(4)))
def test_aspect_ratio_is_recovered_from_corners_in_any_order(aspect_ratio, pitch, yaw, order):
    corners = project_rectangle(aspect_ratio, (pitch, -yaw, 0.05))[list(order)]
    _, (height, width) = compute_rectifying_homography(sort_corners_clockwise(corners), FRAME_SHAPE)
    assert width / height == pytest.approx(aspect_ratio, rel=0.02)


@pytest.mark.parametrize(("name", "rotation"), [("cat", (0.2, 0.4, 0.1)), ("motorcycle", (-0.3, 0.1, -0.15))])
def test_framed_image_corners_are_detected(name, rotation):
    framed = np.pad(picture(name, (180, 240)), ((10, 10), (10, 10), (0, 0)), constant_values=0.1)
    corners = project_rectangle(1.3, rotation)
    source_corners = np.float32([[0, 0], [260, 0], [260, 200], [0, 200]]) - 0.5
    homography = cv2.getPerspectiveTransform(source_corners, np.float32(corners))
    image = cv2.warpPerspective(framed, homography, FRAME_SHAPE[::-1], borderValue=(0.8, 0.75, 0.7))
    np.testing.assert_allclose(detect_quadrilateral(image), corners, atol=1.5)


def test_explicit_corners_crop_and_undetected_frame_is_reported():
    cleared = seethru.clear(glass_photos("cat", "coffee", shape=(96, 128)).photos)
    cropped = cleared.adjusted(flatten=np.array([[60, 50], [20, 10], [20, 50], [60, 10]]) - 0.5)
    np.testing.assert_allclose(cropped.image, cleared.image[10:50, 20:60], atol=1e-4)
    unrectified = cleared.adjusted(flatten=True)
    assert unrectified.image.shape == cleared.image.shape
    assert unrectified.trust != "good"
    assert DiagnosticCode.NO_FRAME_FOUND in get_codes(unrectified)


@pytest.mark.parametrize("name", ["cat", "coffee", "astronaut", "motorcycle", "rocket"])
def test_ordinary_photo_has_no_outline(name):
    assert detect_quadrilateral(picture(name, FRAME_SHAPE)) is None


def test_cell_of_a_grid_is_no_outline_but_a_lone_page_is():
    facade, desk = np.full((2, *FRAME_SHAPE, 1), 0.2, np.float32)
    y, x = np.indices(FRAME_SHAPE)
    facade[((y - 90) % 130 < 5) | ((x - 120) % 170 < 5)] = 0.8
    desk[90:220, 120:290] = 0.8
    assert detect_quadrilateral(facade) is None
    expected = np.array([[120, 90], [290, 90], [290, 220], [120, 220]]) - 0.5
    np.testing.assert_allclose(detect_quadrilateral(desk), expected, atol=1)
