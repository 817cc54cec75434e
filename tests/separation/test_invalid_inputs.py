"""Invalid inputs and options of a separation."""

import cv2
import numpy as np
import pytest
from helpers.diagnostics import get_codes
from helpers.mixtures import GLASS_MIXING, make_layers
from PIL import Image

from seethru import DiagnosticCode, InputError, fit_mixing, separate
from seethru.simulation.mixtures import mix_layers
from seethru.simulation.sweeps import handheld_sweep


@pytest.fixture(scope="module")
def images():
    return mix_layers(make_layers(), GLASS_MIXING, bits=8)


@pytest.mark.parametrize(
    ("kind", "message"),
    [("blank", "is blank"), ("copy", "same picture"), ("other", "same scene"), ("transparent", "no pixels")],
)
def test_error_names_unusable_image(tmp_path, images, kind, message):
    second = {
        "blank": np.full_like(images[0], 90),
        "copy": images[0],
        "other": (255 * make_layers(3)[2]).astype(np.uint8),
        "transparent": np.dstack([images[1], 0 * images[1, ..., 0]]),
    }[kind]
    Image.fromarray(images[0]).save(tmp_path / "good.png")
    Image.fromarray(second).save(tmp_path / "bad.png")
    with pytest.raises(InputError, match=rf"bad\.png.*{message}"):
        separate([tmp_path / "good.png", tmp_path / "bad.png"])


@pytest.mark.parametrize("change", ["noise", "correlated noise", "exposure", "contrast"])
def test_single_layer_images_get_capture_advice(change):
    rng = np.random.default_rng(0)
    scene = 0.7 * make_layers()[0]
    second = {
        "noise": scene + rng.normal(0, 0.01, scene.shape),
        "correlated noise": scene + cv2.GaussianBlur(rng.normal(0, 0.03, scene.shape), (0, 0), 1),
        "exposure": 1.3 * scene,
        "contrast": scene + 0.4 * scene**2,
    }[change]
    pair = np.rint(255 * np.clip([scene, second], 0, 1)).astype(np.uint8)
    result = separate(pair)
    np.testing.assert_allclose(result.layers, [pair[0] / 255, 0 * pair[0]], atol=1e-6)
    assert result.trust != "good" and DiagnosticCode.REFLECTION_CONSTANT in get_codes(result)
    with pytest.raises(InputError, match="turn a polarizer"):
        separate(pair, method="linear")


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda images: images[:1], "only one photo"),
        (lambda images: images[:, :15], "too small"),
        (lambda images: images * 1e28, "scale them"),
        (lambda images: 255 * (images > 80).astype(np.uint8), "too little detail"),
        (lambda images: np.random.default_rng(0).random((65, 20, 20)), "limit of 64"),
    ],
)
def test_inseparable_images_are_rejected(images, transform, message):
    with pytest.raises(InputError, match=message):
        separate(transform(images))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 1}, "from 2 to 12"),
        ({"layers": 13}, "from 2 to 12"),
        ({"layers": 2.0}, "whole number"),
        ({"layers": 3}, "at least 3 photos"),
        ({"scene": 0}, "scene must be"),
        ({"scene": 3}, "one of the 2 layers"),
        ({"method": "ica"}, "auto, linear, cyclic"),
        ({"tone": None}, "tone must be"),
        ({"capture": "tripod"}, "capture must be"),
        ({"capture": "fixed", "pattern": "RGGB"}, "without capture mosaic"),
        ({"capture": "mosaic", "tone": "srgb"}, "which is linear"),
        ({"capture": "flash", "method": "cyclic"}, "does not apply"),
        ({"denoise": "no"}, "denoise must be"),
        ({"capture": "flash", "denoise": "no"}, "denoise must be"),
        ({"capture": "flash", "scene": 3}, "one of the 2 layers"),
        ({"capture": "two-sided", "denoise": True}, "does not apply"),
        ({"model": 3}, "must be a Mixing"),
    ],
)
def test_invalid_options_are_rejected(images, options, message):
    with pytest.raises(InputError, match=message):
        separate(images, **options)


def test_fit_mixing_rejects_flash_capture(images):
    with pytest.raises(InputError, match="no mixing"):
        fit_mixing(images, capture="flash")


def test_handheld_sequence_is_detected_or_suggested():
    frames = handheld_sweep("reflection", shape=(120, 160)).frames
    assert separate(frames).report()["capture"] == "moving"
    assert DiagnosticCode.CAMERA_MOVED in get_codes(separate(frames, capture="fixed", method="linear", denoise=False))
