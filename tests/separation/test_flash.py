"""Separating flash and no-flash pairs."""

import cv2
import numpy as np
import pytest
from helpers.diagnostics import get_codes
from helpers.glass_scenes import encode_srgb_uint8, load_linear_image, simulate_flash_pair, transform_image
from helpers.metrics import compute_psnr

import seethru
from seethru import DiagnosticCode
from seethru._separation import separator


def test_scene_has_ambient_illumination_for_either_input_order():
    images, scene = simulate_flash_pair()
    result, reversed_result = (seethru.separate(inputs, capture="flash") for inputs in (images, images[::-1]))
    assert compute_psnr(result.layers[0], scene) > max(30, compute_psnr(images[0] / 255, scene) + 12)
    np.testing.assert_allclose(result.layers, reversed_result.layers, atol=1e-6)
    assert (result.report()["flash_photo"], reversed_result.report()["flash_photo"]) == ("photo 2", "photo 1")
    assert result.mixing[1, 0].min() > 1.5
    assert result.diagnostics[0].code == DiagnosticCode.LAYERS_SEPARATED
    assert result.trust == "good"


@pytest.mark.parametrize("exposure", [0.65, 1.2])
def test_scene_is_recovered_despite_exposure_change(exposure):
    images, scene = simulate_flash_pair(exposure)
    result = seethru.separate(images, capture="flash")
    assert compute_psnr(result.layers[0], scene) > 28


def test_flash_glare_is_excluded_from_misaligned_gray_pair():
    images, scene = simulate_flash_pair(colour=False)
    images[1] = transform_image(images[1], 0.5, (2.5, 1))[0]
    images[1, 80:96, 110:126] = 255
    layer = seethru.separate(images, capture="flash").layers[0]
    assert compute_psnr(layer, scene) > 28
    assert np.abs(layer - scene[..., 0])[82:94, 110:122].mean() < 0.08


def simulate_shaded_flash_pair():
    """Return a pair whose flash is bluer than the ambient light, and falls off with each object's distance."""
    shape = (120, 160)
    scene = 0.02 + 0.3 * load_linear_image("coffee", shape)
    distances = np.random.default_rng(0).uniform(1, 2, (4, 5)).repeat(30, 0).repeat(32, 1)[..., None]
    ambient = scene + 0.15 * load_linear_image("motorcycle", shape)
    return encode_srgb_uint8(np.stack([ambient, ambient + scene * [1.2, 1.5, 1.9] / distances**2]), 0.001)


def test_flash_pair_without_exif_is_detected():
    result = seethru.separate(simulate_shaded_flash_pair())
    assert result.report()["capture"] == "flash" and DiagnosticCode.FLASH_ASSUMED in get_codes(result)


@pytest.mark.parametrize(("log_odds", "capture", "suggestion"), [(0.3, "flash", "fixed"), (-0.3, "fixed", "flash")])
def test_ambiguous_pair_is_not_good_and_suggests_other_capture(monkeypatch, log_odds, capture, suggestion):
    monkeypatch.setattr(separator, "compute_flash_log_odds", lambda *args, **kwargs: log_odds)
    result = seethru.separate(simulate_shaded_flash_pair())
    assert result.report()["capture"] == capture and result.trust != "good"
    assert ("capture", suggestion) in [diagnostic.suggested_option for diagnostic in result.diagnostics]


def test_scene_keeps_detail_that_is_finer_than_fusion_maps():
    images, scene = simulate_flash_pair(shape=(480, 640))
    layer = seethru.separate(images, capture="flash").layers[0]
    detail, expected = (image - cv2.GaussianBlur(image, (0, 0), 1.5) for image in (layer, np.float32(scene)))
    assert np.vdot(detail, expected) / np.vdot(expected, expected) > 0.85
    assert np.corrcoef(detail.ravel(), expected.ravel())[0, 1] > 0.9


def test_lamp_that_is_clipped_in_both_photos_is_kept():
    images = simulate_flash_pair(shape=(120, 160))[0]
    images[:, 40:52, 30:100] = 255
    assert seethru.separate(images, capture="flash").layers[0, 44:48, 40:90].min() > 0.95


def test_missing_pixels_reduce_visibility():
    images = simulate_flash_pair()[0] / np.float32(255)
    images[0, 40:44, 50:54] = images[1, 40:42, 50:54] = np.nan
    visibility = seethru.separate(images, capture="flash").extras["seen"]
    assert (visibility[40, 50], visibility[43, 50], visibility[90, 120]) == (0, 0.5, 1)


def test_12_bit_values_in_uint16_are_separated():
    images, scene = simulate_flash_pair()
    layers = seethru.separate(images.astype(np.uint16) * 16, capture="flash").layers
    assert compute_psnr(layers[0] * 65535 / (16 * 255), scene) > 30


def test_pair_without_reflection_returns_no_flash_image():
    scene = 0.02 + 0.3 * load_linear_image("coffee", (120, 160))
    images = encode_srgb_uint8(np.stack([scene, 2.5 * scene]), 0.001)
    assert compute_psnr(seethru.separate(images, capture="flash").layers[0], images[0] / 255) > 35


def test_invalid_pairs_are_rejected():
    images, _ = simulate_flash_pair()
    cases = {
        "two photos": images[[0, 1, 1]],
        "same photo": images[[0, 0]],
        "is blank": [images[0], 0 * images[0]],
        "48 to": images[:, :20],
        "same scene": [images[0], encode_srgb_uint8(load_linear_image("cat", (180, 240)))],
    }
    for message, pair in cases.items():
        with pytest.raises(seethru.InputError, match=message):
            seethru.separate(pair, capture="flash")
