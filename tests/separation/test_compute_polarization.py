"""The polarization images of a raw frame."""

import numpy as np
import pytest
import tifffile
from helpers.diagnostics import get_codes
from helpers.glass_scenes import simulate_mosaic_frame
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import correlate

from seethru import DiagnosticCode, InputError, compute_polarization
from seethru._io.preview import render_polarization_angle
from seethru._separation.stokes import POLARIZER_DEGREES, measure_polarization


@given(st.integers(3, 20), st.integers(3, 20), st.sampled_from([1, 3]), st.permutations(POLARIZER_DEGREES))
def test_kernel_matches_the_definitions(height, width, channel_count, degrees):
    planes = np.random.default_rng(height * width).random((height, width, channel_count), np.float32) + 1
    y, x = np.indices(planes.shape)[:2]
    masks = np.reshape(degrees, (2, 2))[y % 2, x % 2] == np.reshape(POLARIZER_DEGREES, (4, 1, 1, 1))
    kernel = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1])[..., None] / 64
    smooth = np.array([correlate((planes - 0.1) * mask, kernel, mode="mirror") for mask in masks])
    offset = smooth.mean(0) / 4
    images = (smooth + offset) * (planes - 0.1 + offset) / ((smooth * masks).sum(0) + offset) - offset
    stokes = np.array([images.sum(0) / 2, images[0] - images[2], images[1] - images[3]])
    actual = measure_polarization(planes, tuple(degrees), 0.1)
    np.testing.assert_allclose(actual.angle_images, images, atol=1e-5)
    np.testing.assert_allclose(actual.stokes, stokes, atol=1e-5)
    polarized = actual.stokes[0] * actual.dolp * np.exp(2j * np.radians(actual.aolp_degrees))
    np.testing.assert_allclose(polarized, stokes[1] + 1j * stokes[2], atol=5e-5)
    assert 0 <= actual.aolp_degrees.min() <= actual.aolp_degrees.max() < 180


@pytest.mark.parametrize("crop", [0, 1])
def test_color_sensor_gives_each_color_its_own_polarization(crop):
    intensity, dolp, aolp = np.array([[0.3, 0.6, 0.2], [0.2, 0.3, 0.6], [10, 20, 170]])
    y, x = np.indices((700, 72))
    color = np.array([[0, 1], [1, 2]])[y // 2 % 2, x // 2 % 2]
    polarizer = np.array([[90, 45], [135, 0]])[y % 2, x % 2]
    frame = intensity[color] / 2 * (1 + dolp[color] * np.cos(2 * np.radians(polarizer - aolp[color])))
    result = compute_polarization(np.uint16(65535 * frame[crop:] + 500), black_level=500)
    assert result.angle_images.shape == (4, 700 - crop, 72, 3)
    for actual, expected in ((result.stokes[0], intensity), (result.dolp, dolp), (result.aolp_degrees, aolp)):
        np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), rtol=0.002)
    assert (DiagnosticCode.COLOR_PATTERN_AMBIGUOUS in get_codes(result)) == bool(crop)


def test_black_frame_is_unpolarized_and_missing_pixels_are_marked():
    frame = np.zeros((64, 64), np.float32)
    frame[20, 30] = np.nan
    result = compute_polarization(frame)
    assert not result.dolp.any()
    assert not result.aolp_degrees.any()
    assert not result.seen[19:22, 29:32].any()
    assert result.seen.mean() > 0.99


def test_processed_color_image_is_rejected():
    frame = simulate_mosaic_frame((64, 64))[0]
    with pytest.raises(InputError, match="not a raw mosaic"):
        compute_polarization(np.dstack([frame, frame / 2, frame]))


def test_angle_color_map_is_cyclic_and_has_a_scale():
    near_0, near_180, near_90 = (render_polarization_angle(np.full((40, 400), angle)) for angle in (0.2, 179.8, 90))
    assert near_0.shape[0] > 40
    assert np.abs(near_0[0, 0].astype(int) - near_180[0, 0]).max() <= 3
    assert np.abs(near_0[0, 0].astype(int) - near_90[0, 0]).max() > 100


def test_saved_images_keep_their_sign_and_unit(tmp_path):
    result = compute_polarization(np.tile(np.uint8([[100, 50], [150, 100]]), (32, 32)))
    result.save(tmp_path)
    np.testing.assert_allclose(tifffile.imread(tmp_path / "stokes-2.tif"), -100 / 255, atol=1e-5)
    np.testing.assert_allclose(tifffile.imread(tmp_path / "aolp-degrees.tif"), 135, atol=0.01)
