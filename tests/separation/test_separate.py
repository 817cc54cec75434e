"""`separate` on photos from a fixed camera."""

import json

import cv2
import numpy as np
import pytest
from helpers.diagnostics import get_codes
from helpers.metrics import compute_psnr, compute_scaled_psnr
from helpers.mixtures import (
    GLASS_MIXING,
    SHAPE,
    compute_scene_psnr,
    compute_worst_layer_psnr,
    expand_mixing,
    make_layers,
    simulate_photos,
)

from seethru import DiagnosticCode, separate
from seethru._core.srgb import from_linear, to_linear
from seethru.simulation.mixtures import glass_photos, mix_layers, random_mixing
from seethru.simulation.pictures import picture, pictures


def test_layers_have_true_color_brightness_and_order():
    glass = glass_photos(shape=SHAPE)
    result = separate(glass.photos)
    assert result.layers.dtype == np.float32
    assert min(map(compute_psnr, result.layers, glass.layers, strict=True)) > 37
    np.testing.assert_allclose(result.mixing, glass.mixing[..., None].repeat(3, -1), atol=0.01)
    report = json.loads(json.dumps(result.report(), allow_nan=False))
    assert (report["tone"], report["trust"], report["drifts"], report["scene_tie"]) == ("srgb", "good", False, False)
    assert report["shared"] < 0.3 * report["shared_before"]
    assert report["converged"] and report["iterations"] <= 8
    assert result._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(("image_count", "layer_count"), [(2, 2), (5, 2), (4, 4), (6, 3), (12, 12)])
def test_layer_count_is_estimated(image_count, layer_count):
    truth = np.array(pictures(layer_count, SHAPE, colour=False, seed=1))
    result = separate(mix_layers(truth, random_mixing(image_count, layer_count), bits=8))
    assert result.report()["tone"] == "linear"
    assert compute_worst_layer_psnr(result.layers, truth) > 33


@pytest.mark.parametrize("noise", [0.006, 0.02])
def test_noise_is_estimated_and_result_outperforms_true_inverse(noise):
    truth = make_layers(3, False)
    mixing = random_mixing(3, 3)
    images = mix_layers(truth, mixing, noise=noise, bits=16)
    result = separate(images)
    assert result.report()["noise"] == pytest.approx(noise, rel=0.15)
    inverse = np.tensordot(np.linalg.inv(mixing), images / 65535, 1)
    assert compute_worst_layer_psnr(result.layers, truth) > compute_worst_layer_psnr(inverse, truth) + 1.5


def test_jpeg_error_is_reduced():
    truth = make_layers(3, False)
    mixing = random_mixing(3, 3)
    files = [cv2.imencode(".jpg", p, [cv2.IMWRITE_JPEG_QUALITY, 85])[1] for p in mix_layers(truth, mixing, bits=8)]
    images = np.array([cv2.imdecode(file, cv2.IMREAD_UNCHANGED) for file in files])
    inverse = np.tensordot(np.linalg.inv(mixing), images / 255, 1)
    assert compute_worst_layer_psnr(separate(images).layers, truth) > compute_worst_layer_psnr(inverse, truth) + 1


def test_black_border_does_not_bias_noise_estimate():
    images = np.pad(mix_layers(make_layers(), GLASS_MIXING, noise=0.01, bits=8), ((0, 0), (60, 60), (0, 0), (0, 0)))
    result = separate(images)
    assert result.report()["noise"] == pytest.approx(0.01, rel=0.15)
    np.testing.assert_allclose(result.mixing[..., 0], GLASS_MIXING / GLASS_MIXING.max(0), atol=0.03)


def test_weak_sparse_layer_is_not_classified_as_noise():
    truth = np.array([make_layers(1, False)[0], picture("galaxies", SHAPE, colour=False)])
    assert compute_worst_layer_psnr(separate(mix_layers(truth, [[0.6, 0.3], [0.6, 0.4]], bits=8)).layers, truth) > 33


def test_per_channel_mixing_is_recovered():
    weights = expand_mixing(GLASS_MIXING) * np.ones(3)
    weights[0, 1] *= [0.7, 1, 1.3]
    images, scene = simulate_photos(weights)
    result = separate(images)
    assert compute_scene_psnr(result, scene) > 44
    np.testing.assert_allclose(result.mixing[0, 1], np.divide([0.7, 1, 1.3], 3), atol=0.015)


def test_spatially_varying_mixing_is_recovered():
    weights = expand_mixing(GLASS_MIXING) * np.ones((SHAPE[1], 1))
    weights[0, 1] *= np.linspace(0.4, 1.6, SHAPE[1])[:, None]
    images, scene = simulate_photos(weights)
    result = separate(images)
    assert result.report()["drifts"]
    assert compute_scene_psnr(result, scene) > 42


def test_imputation_reduces_error_in_clipped_highlights():
    images, scene = simulate_photos(expand_mixing(GLASS_MIXING) * 1.55)
    result = separate(images)
    assert result.report()["clipped"] > 0.02
    unsaturated_mask = (images[0] < 255).all(-1)
    naive = np.tensordot(np.linalg.inv(GLASS_MIXING)[0], to_linear(images / 255, "srgb"), 1)
    imputed_psnr = compute_scaled_psnr(to_linear(result.layers[0], "srgb")[unsaturated_mask], scene[unsaturated_mask])
    assert imputed_psnr > compute_scaled_psnr(naive[unsaturated_mask], scene[unsaturated_mask]) + 4


def test_saturation_level_of_12_bit_data_in_uint16_is_detected():
    linear = mix_layers(make_layers(), [[0.5, 0.1], [0.5, 0.3], [0.5, 0.9]])
    result = separate(np.rint(4095 * linear.clip(0, 1)).astype(np.uint16))
    assert result.report()["clipped"] > 0.02
    assert compute_worst_layer_psnr(result.layers, make_layers()) > 48


@pytest.mark.parametrize("exposure", [0.7, 1.4])
def test_scene_is_first_despite_exposure_change(exposure):
    images, scene = simulate_photos(expand_mixing(0.7 * GLASS_MIXING * [[1], [exposure]]))
    assert compute_scene_psnr(separate(images), scene) > 42


def test_black_offset_does_not_clip_layer_shadows():
    images = (3000 * mix_layers(make_layers(), GLASS_MIXING * [[1], [0.5]]) + 600).astype(np.uint16)
    for layer in separate(images).layers:
        assert max(np.corrcoef(layer.ravel(), expected.ravel())[0, 1] for expected in make_layers()) > 0.9995


def test_negative_scene_falls_back_to_cleanest_image():
    weights = expand_mixing(GLASS_MIXING) * np.ones((*SHAPE, 1))
    linear = to_linear(make_layers(), "srgb")
    # Smooth glare in the second image only: it has no detail from which the fit could estimate it.
    glare = 0.4 * np.exp(-(((np.indices(SHAPE) - [[[140]], [[30]]]) / 35) ** 2).sum(0))[..., None]
    images = (weights * linear).sum(1) + np.array([0 * glare, glare])
    scene = separate(images, tone="linear", denoise=False).layers[0]
    naive = np.tensordot(np.linalg.inv(GLASS_MIXING)[0], images, 1)
    assert np.mean(scene[120:, :60] <= 0) < 0.6 * np.mean(naive[120:, :60] <= 0)


def test_scene_tie_is_reported_and_resolved_by_scene_option():
    images = mix_layers(make_layers(), [[0.6, 0.3], [0.3, 0.6]], bits=8)
    default_result = separate(images)
    swapped_result = separate(images, scene=2)
    assert default_result.report()["scene_tie"] and DiagnosticCode.LAYER_ORDER_AMBIGUOUS in get_codes(default_result)
    assert not swapped_result.report()["scene_tie"]
    assert compute_psnr(swapped_result.layers, default_result.layers[::-1]) > 50


def test_result_is_invariant_to_image_order():
    images = glass_photos(shape=SHAPE, strengths=(0.1, 0.45, 0.3)).photos
    assert compute_psnr(separate(images).layers, separate(images[[2, 0, 1]]).layers) > 50


def test_missing_pixels_are_filled_and_marked():
    images = mix_layers(make_layers(), [[0.5, 0.1], [0.5, 0.3], [0.5, 0.5]])
    images[0, 40:80, 60:120], images[:, 5:7, 5:7] = np.nan, np.inf
    result = separate(images)
    assert compute_scaled_psnr(result.layers[0, 40:80, 60:120], make_layers()[0, 40:80, 60:120]) > 38
    assert np.isfinite(result.layers).all()
    np.testing.assert_allclose(result.extras["seen"][[0, 50, 5], [0, 70, 5]], [1, 2 / 3, 0], atol=1e-6)


def test_signed_mixtures_are_not_clamped():
    for layer in separate(mix_layers(make_layers() - 0.5, [[1, -0.6], [0.4, 1]])).layers:
        assert max(abs(np.corrcoef(layer.ravel(), expected.ravel())[0, 1]) for expected in make_layers()) > 0.999


def test_misaligned_images_are_registered():
    images, scene = simulate_photos(expand_mixing(GLASS_MIXING))
    affine = np.array([[1, 0.004, 2.3], [-0.004, 1, -1.6]])
    images[1] = cv2.warpAffine(images[1], affine, SHAPE[::-1], flags=cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT)
    result = separate(images)
    assert result.report()["motion_px"][1] > 2
    assert compute_scene_psnr(result, scene) > 38


def test_excess_layer_count_is_graded_poor():
    result = separate(glass_photos(shape=SHAPE, strengths=(0.1, 0.45, 0.3)).photos, layers=3)
    assert (result.report()["trust"], result.report()["faint_layers"]) == ("poor", 1)


def test_result_is_independent_of_thread_count_and_input_is_unmodified(monkeypatch):
    images = mix_layers(make_layers(), GLASS_MIXING * 1.5, noise=0.01).clip(0, 1)
    images.flags.writeable = False
    results, fractions = [], []
    for threads in ("1", "3"):
        monkeypatch.setenv("SEETHRU_THREADS", threads)
        results.append(separate(images, progress=lambda stage, fraction: fractions.append(fraction)).layers)
    np.testing.assert_array_equal(*results)
    assert fractions[: len(fractions) // 2] == sorted(fractions[: len(fractions) // 2]) and fractions[-1] == 1


@pytest.mark.parametrize(
    ("scene", "brightness", "reflection", "min_psnr"),
    [("tissue", 0.5, "cat", 36), ("galaxies", 0.5, "tissue", 42), ("cat", 0.06, "motorcycle", 32)],
    ids=["textured scene", "ambiguous tone curve", "dim scene"],
)
def test_scene_is_recovered_under_strong_drift(scene, brightness, reflection, min_psnr):
    scene, reflection = (to_linear(picture(name, (384, 512)), "srgb") for name in (scene, reflection))
    x = np.linspace(-1, 1, 512)[:, None]
    linear = brightness * scene + np.array([0.12 + 0.07 * x, 0.45 - 0.09 * x])[:, None] * reflection
    result = separate(np.rint(255 * from_linear(linear, "srgb")).astype(np.uint8))
    assert result.report()["used"] == "linear"
    assert (result.report()["drifts"], result.report()["tone"]) == (True, "srgb")
    assert compute_scene_psnr(result, scene) > min_psnr


def test_smooth_layer_with_detail_below_noise_is_counted():
    truth = make_layers(3, False).copy()
    truth[2] = cv2.GaussianBlur(truth[2], (0, 0), 8)
    images = mix_layers(truth, 0.2 + 0.4 * np.eye(3), noise=0.03, bits=8)
    assert compute_worst_layer_psnr(separate(images).layers, truth) > 25


def test_shadow_noise_is_not_counted_as_layers():
    images, scene = simulate_photos(
        0.15 * expand_mixing([[0.5, 0.1], [0.5, 0.9], [0.5, 0.5], [0.5, 0.3]]), noise_std=0.006
    )
    result = separate(images)
    assert (result.report()["tone"], len(result.layers)) == ("srgb", 2)
    assert compute_scene_psnr(result, scene) > 24


@pytest.mark.parametrize("count", [2, 4])
def test_mixing_is_recovered_with_scattered_missing_pixels(count):
    mixing = np.array([[0.5, 0.1], [0.5, 0.5], [0.5, 0.3], [0.5, 0.2]])[:count]
    images = mix_layers(make_layers(), mixing, noise=0.004)
    images[np.random.default_rng(0).random(images.shape[:3]) < 0.3] = np.nan
    result = separate(images)
    np.testing.assert_allclose(result.mixing[..., 1], 2 * mixing, atol=0.03)
    assert compute_scaled_psnr(result.layers[0], make_layers()[0]) > 30
