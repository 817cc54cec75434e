"""The selection step on captures that no linear model explains, and its fallback to the input images."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import tifffile
from helpers.diagnostics import get_codes
from helpers.glass_scenes import encode_srgb_uint8, load_linear_image
from helpers.metrics import compute_psnr, compute_scaled_psnr
from hypothesis import given
from hypothesis import strategies as st

import seethru
from seethru import DiagnosticCode
from seethru._core.srgb import from_linear, to_linear
from seethru._fusion import network
from seethru._fusion.network import FusionMaps
from seethru._imgproc.warping import Window
from seethru._separation import candidates

SHAPE = (144, 192)
SEEDS = range(3)


def sample_smooth_field(rng, shape, knot_count):
    """Return an (H, W, 1) random field of about unit variance, interpolated from about `knot_count` knots per side."""
    mean_side = (shape[0] * shape[1]) ** 0.5
    knots = rng.standard_normal([max(2, round(knot_count * side / mean_side)) for side in shape], np.float32)
    return cv2.resize(knots, shape[::-1], interpolation=cv2.INTER_CUBIC)[..., None]


def simulate_varying_polarization(seed=0, shape=SHAPE, image_count=2):
    """Return linear images whose reflection has a spatially varying polarization angle, and the sRGB scene."""
    rng = np.random.default_rng(seed)
    scene = 0.45 * load_linear_image("coffee", shape)
    angles = np.pi * np.arange(image_count).reshape(-1, 1, 1, 1) / image_count
    reflection_gains = 0.25 * (1 + 0.85 * np.cos(2 * angles + 0.7 * sample_smooth_field(rng, shape, 7)))
    scene_gains = 1 + 0.08 * np.cos(2 * angles + sample_smooth_field(rng, shape, 9))
    return scene * scene_gains + reflection_gains * load_linear_image("astronaut", shape), from_linear(scene, "srgb")


def compute_psnr_gain(scene, images, expected):
    return compute_scaled_psnr(scene, expected) - max(compute_scaled_psnr(image, expected) for image in images)


@pytest.mark.parametrize("seed", SEEDS)
def test_blend_outperforms_linear_model_under_varying_polarization(seed):
    radiance, expected = simulate_varying_polarization(seed, image_count=4)
    images = encode_srgb_uint8(radiance, 0.001)
    result, linear_result = (seethru.separate(images, layers=2, method=method) for method in ("auto", "linear"))
    assert result.report()["used"] == "blend"
    assert linear_result.trust != "good"
    assert compute_psnr_gain(result.layers[0], images / 255, expected) > max(
        4, compute_psnr_gain(linear_result.layers[0], images / 255, expected) + 1
    )


@pytest.mark.parametrize("variant", ["16 bits", "linear", "gray", "seven photos"])
def test_blend_improves_other_encodings_and_image_counts(variant):
    radiance, expected = simulate_varying_polarization(image_count=7 if variant == "seven photos" else 4)
    radiance, expected = (radiance[..., 1], expected[..., 1]) if variant == "gray" else (radiance, expected)
    srgb = from_linear(radiance.clip(0, 1), "srgb")
    images = np.rint(65535 * (radiance.clip(0, 1) if variant == "linear" else srgb)).astype(np.uint16)
    scene = seethru.separate(images, layers=2).layers[0]
    assert compute_psnr_gain(from_linear(scene, "srgb") if variant == "linear" else scene, srgb, expected) > 4


def test_linear_method_never_loads_network(monkeypatch):
    monkeypatch.setattr(network, "_load_session", lambda: pytest.fail("the network was run"))
    seethru.separate(encode_srgb_uint8(simulate_varying_polarization()[0]), method="linear")
    sequence = seethru.simulation.handheld_sweep("reflection", shape=SHAPE, seed=1)
    assert (
        compute_psnr_gain(
            seethru.separate(sequence.frames, method="linear").layers[0], sequence.frames[2:3], sequence.scene
        )
        > 3
    )


def test_prediction_that_erases_scene_is_outweighed(monkeypatch):
    def predict_erasing_maps(radiance, *args):
        maps = network.predict_fusion_maps(radiance, *args)
        right_mask = np.arange(radiance.shape[2])[:, None] > 0.4 * radiance.shape[2]
        return replace(maps, weights=maps.weights * right_mask, offset=maps.offset * right_mask)

    monkeypatch.setattr(candidates, "predict_fusion_maps", predict_erasing_maps)
    radiance, expected = simulate_varying_polarization(image_count=4)
    result = seethru.separate(encode_srgb_uint8(0.25 * radiance + 0.75 * to_linear(expected, "srgb")), layers=2)
    assert result.report()["linear_share"] + result.report()["fallen_back"] > 0.9
    assert np.corrcoef(result.layers[0, :, :70, 1].ravel(), expected[:, :70, 1].ravel())[0, 1] > 0.9


def test_linear_method_falls_back_to_clean_photo():
    scene, reflection = (0.45 * load_linear_image(name, SHAPE) for name in ("coffee", "astronaut"))
    rng = np.random.default_rng(0)
    reflections = [0.5 * reflection * np.exp(0.6 * sample_smooth_field(rng, SHAPE, 12)) for _ in range(2)]
    images = encode_srgb_uint8(np.stack([scene + reflections[0], scene, scene + reflections[1][::-1]]), 0.001)
    result = seethru.separate(images, method="linear", layers=2)
    assert result.trust != "good" and DiagnosticCode.FALLBACK_TO_INPUT in get_codes(result)
    assert result.report()["cleanest_photo"] == "photo 2"
    assert compute_scaled_psnr(result.layers[0], from_linear(scene, "srgb")) > 35


@pytest.mark.parametrize("change", ["focus", "sharpening", "moving leaves"])
def test_detail_change_is_not_a_reflection(change):
    scene = 0.6 * load_linear_image("astronaut", SHAPE)
    y, x = np.indices(SHAPE, np.float32)
    dx, dy = (sample_smooth_field(np.random.default_rng(seed), SHAPE, 30)[..., 0] for seed in range(2))
    second = {
        "focus": cv2.GaussianBlur(scene, (0, 0), 2),
        "sharpening": 2 * scene - cv2.GaussianBlur(scene, (0, 0), 2),
        "moving leaves": cv2.remap(scene, x + dx, y + dy, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT),
    }[change]
    images = encode_srgb_uint8(np.stack([scene, second]), 0.001)
    result = seethru.separate(images)
    assert result.trust != "good" and DiagnosticCode.ONLY_DETAIL_CHANGED in get_codes(result)
    np.testing.assert_allclose(result.layers[0], images[0] / 255, atol=1e-6)


def test_sparse_layers_are_not_a_detail_change():
    rng = np.random.default_rng(0)
    stars = np.stack([cv2.GaussianBlur(np.float32(rng.random(SHAPE) < 0.01), (0, 0), 1) for _ in range(2)])
    images = 0.05 + 2 * np.tensordot([[1, 0.3], [0.4, 1]], stars, 1) + rng.normal(0, 0.001, stars.shape)
    assert seethru.separate(images).report()["used"] == "linear"


@pytest.mark.parametrize("change", ["bracket", "white balance", "cloud", "person", "screen", "flash"])
def test_images_without_reflection_are_returned_unchanged(change):
    scene, right_mask = 0.6 * load_linear_image("coffee", SHAPE), np.arange(SHAPE[1])[:, None] > 100
    shadow, box = (
        cv2.GaussianBlur(np.float32(right_mask * np.ones((*SHAPE, 1))), (0, 0), 10)[..., None],
        np.s_[40:100, 50:85],
    )
    gains = {
        "bracket": 4,
        "white balance": np.array([1.2, 1, 0.7]),
        "cloud": 1 - 0.5 * shadow,
        "flash": 1 + 1.5 * shadow,
    }
    second = scene * gains.get(change, 1)
    if change == "person":
        second[box] = 0.5 * load_linear_image("astronaut", SHAPE)[box]
    elif change == "screen":
        second[box] *= 0.3
    images = encode_srgb_uint8(np.stack([scene, second]), 0.001)
    result = seethru.separate(images, capture="flash" if change == "flash" else "auto")
    assert max(compute_psnr(result.layers[0], image / 255) for image in images) > 30
    assert result.trust != "good"


@pytest.mark.parametrize("name", ["astronaut", "motorcycle"])
def test_clipped_white_balance_change_is_not_a_second_layer(name):
    scene = load_linear_image(name, SHAPE)
    images = encode_srgb_uint8(np.stack([scene, scene * [1.25, 1, 0.7]]).clip(0, 1), 0.001)
    assert seethru.separate(images).report()["used"] == "photo"


def test_heavily_clipped_bracket_is_returned_unchanged():
    images = encode_srgb_uint8(load_linear_image("astronaut", SHAPE) * np.reshape([0.9, 4], (2, 1, 1, 1)), 0.001)
    np.testing.assert_allclose(seethru.separate(images).layers[0], images[0] / 255, atol=1e-6)


def test_cloud_shadows_are_not_transient_occluders():
    y, x = np.indices(SHAPE)
    shadows = [
        cv2.GaussianBlur(np.float32(shadow_mask), (0, 0), 12)[..., None]
        for shadow_mask in (x < 0, x > 110, x + y > 170)
    ]
    images = encode_srgb_uint8(
        np.stack([load_linear_image("coffee", SHAPE) * (1 - 0.6 * shadow) for shadow in shadows]), 0.001
    )
    result = seethru.clear(images)
    assert result.obstruction == "none" and np.array_equal(result.image, result.before)


def test_synthesized_values_in_clipped_highlight_are_marked_as_inpainted():
    radiance = simulate_varying_polarization(image_count=3)[0]
    radiance[:, 60:66, 90:120] += 3
    result = seethru.separate(encode_srgb_uint8(radiance), layers=2)
    visibility = result.extras.get("seen", np.ones(SHAPE))
    assert ((visibility == 0) | (result.layers[0].min(-1) > 0.88))[60:66, 90:120].all()
    assert visibility[:50].all()


@given(st.integers(0, 40), st.integers(0, 60), st.integers(0, 99))
def test_fused_window_matches_full_frame(top, left, seed):
    rng = np.random.default_rng(seed)
    weights, radiance = rng.random((2, 5, 7, 3), np.float32), rng.random((2, 70, 90, 3), np.float32)
    blend = FusionMaps(weights, weights[0], weights[..., 0], weights[0, ..., 0])
    window_scene = blend.fuse_images(
        radiance[:, top : top + 30, left : left + 30], Window(top, left, (30, 30), (70, 90))
    )
    np.testing.assert_allclose(window_scene, blend.fuse_images(radiance)[top : top + 30, left : left + 30], atol=1e-4)


def test_streamed_blend_matches_in_memory_blend(tmp_path):
    images = encode_srgb_uint8(simulate_varying_polarization(shape=(1100, 1000), image_count=3)[0][..., 1])
    for n, image in enumerate(images):
        tifffile.imwrite(tmp_path / f"{n}.tif", image, tile=(256, 256))
    result = seethru.separate_to_files(tmp_path / "*.tif", tmp_path / "out", layers=2)
    assert (result.report()["streamed"], result.report()["used"]) == (True, "blend")
    expected = seethru.separate(images, layers=2).layers[0].clip(0, 1)
    np.testing.assert_allclose(tifffile.imread(result.paths[0]) / 255, expected, atol=0.6 / 255)


def test_saved_mixing_is_assessed_on_its_inputs():
    images = seethru.simulation.glass_photos(shape=SHAPE).photos
    model = seethru.fit_mixing(images)
    assert [seethru.separate(inputs, model=model).trust for inputs in (images, images[::-1])] == ["good", "poor"]
    empty = seethru.separate(np.zeros_like(images), model=model)
    assert to_linear(empty.layers, "srgb").max() < 0.01
