"""Registration of images that mix the same layers with different weights."""

import numpy as np
import pytest
from helpers.glass_scenes import encode_srgb_uint8, load_linear_image, simulate_polarizer_pair, transform_image
from helpers.metrics import compute_scaled_psnr
from hypothesis import given, settings
from hypothesis import strategies as st

import seethru
from seethru._core.srgb import to_linear
from seethru._imgproc.patch_alignment import ImageAligner
from seethru._imgproc.registration import register_images
from seethru.simulation.pictures import pictures


def simulate_handheld_pair(degrees, shift):
    linear_images, scene = simulate_polarizer_pair()
    linear_images[1], matrix = transform_image(linear_images[1], degrees, shift)
    return encode_srgb_uint8(linear_images, 0.001), scene, matrix


@settings(max_examples=6)
@given(st.floats(-6, 6), st.floats(0.5, 25), st.floats(-20, 20))
def test_motion_is_estimated_with_subpixel_accuracy(degrees, shift_x, shift_y):
    images, _, matrix = simulate_handheld_pair(degrees, (shift_x, shift_y))
    warp = ImageAligner(images[0], None).estimate_alignment(images[1], None).warp
    x, y = warp.compute_sampling_maps(range(30, 160), range(30, 220))
    expected = np.tensordot(matrix, [*np.meshgrid(range(30, 220), range(30, 160)), np.ones(x.shape)], 1)
    assert np.sqrt(np.mean((x - expected[0]) ** 2 + (y - expected[1]) ** 2)) < 0.06


def test_pixels_outside_the_frame_are_invalid():
    images, _, _ = simulate_handheld_pair(0, (6, 0))
    aligned = register_images(images)
    np.testing.assert_allclose(aligned.rms_displacement_px, [0, 6], atol=0.05)
    assert aligned.valid_mask[0].all()
    assert aligned.valid_mask[1, :, :-6].all()
    assert not aligned.valid_mask[1, :, -6:].any()


def test_invalid_and_saturated_pixels_are_warped_with_their_image():
    images, _, _ = simulate_handheld_pair(0, (5.5, 0))
    valid_mask = np.ones(images.shape[:3], bool)
    valid_mask[1, 50:60, 100:110] = False
    images[1, 50:60, 100:110] = 0
    images[1, 120:130, 40:50] = 255
    aligned = register_images(images, valid_mask)
    assert not aligned.valid_mask[1, 50:60, 94:105].any()
    assert aligned.valid_mask[1, 50:60, 110:120].all()
    assert (aligned.pixels[1, 120:130, 35:44] == 1).all()


@pytest.mark.parametrize(("image_count", "noise"), [(2, 0), (2, 0.03), (5, 0.01), (12, 0), (12, 0.01)])
def test_aligned_images_are_not_resampled(image_count, noise):
    rng = np.random.default_rng(image_count)
    mixing = (rng.uniform(0.1, 1, (image_count, image_count)) + np.eye(image_count)) / (image_count + 1)
    images = np.tensordot(mixing, pictures(image_count, (128, 160), colour=False, seed=image_count), 1)[..., None]
    images += rng.normal(0, noise, images.shape)
    aligned = register_images(images)
    assert aligned.pixels is images
    assert not aligned.unrelated_indices


def test_unrelated_image_is_reported():
    linear_images = np.concatenate([simulate_polarizer_pair()[0], load_linear_image("motorcycle", (192, 256))[None]])
    assert register_images(encode_srgb_uint8(linear_images)).unrelated_indices == (2,)


def test_images_related_through_a_third_are_accepted():
    first, second = simulate_polarizer_pair()[1], load_linear_image("motorcycle", (192, 256))
    assert register_images(encode_srgb_uint8(np.stack([first, second, (first + second) / 2]))).unrelated_indices == ()


def test_handheld_images_are_separated():
    images, scene, _ = simulate_handheld_pair(1, (3.3, -2.6))
    assert compute_scaled_psnr(to_linear(seethru.separate(images).layers[0], "srgb"), scene, border=12) > 40
