"""Each kernel of the linear separation, compared with a NumPy reference implementation."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from seethru._core.arrays import normalize_to_float
from seethru._core.layer_model import LayerModel
from seethru._core.srgb import from_linear, to_linear
from seethru._separation.config import SeparationConfig
from seethru._separation.fitting.covariance import compute_detail_covariances
from seethru._separation.fitting.patch_statistics import measure_crosstalk
from seethru._separation.unmixing import unmix_images

seeds = st.integers(0, 2**32 - 1)


def make_model(mixing, tone="linear", bounded=True):
    channel_count, image_count, layer_count = mixing.shape[2:]
    return LayerModel(
        mixing=mixing,
        unmixing=np.linalg.pinv(mixing),
        black=np.zeros((channel_count, layer_count)),
        tone=tone,
        white=1.0,
        ceiling=np.full(image_count, np.inf),
        noise=np.full(image_count, 1e-4),
        growth=(1.0, 0.0),
        compression=None,
        bounded=bounded,
    )


@given(st.floats(-0.1, 4), st.sampled_from([1.0, 1 / 16]))
def test_tone_curve_round_trips(value, white_level):
    linear = to_linear(np.array(value), "srgb", white_level)
    assert white_level * from_linear(linear / white_level, "srgb") == pytest.approx(value, abs=1e-6)


@given(seeds)
def test_detail_covariances_match_reference(seed):
    linear = cells = np.random.default_rng(seed).random((3, 16, 16))
    expected = []
    for side in (4, 2, 1):
        a, b, c, d = (cells[:, y::2, x::2] for y in (0, 1) for x in (0, 1))
        coefficients = np.stack([a - b - c + d, a - b + c - d, a + b - c - d], 1).reshape(3, 3, side, 2, side, 2) / 2
        expected.append(np.einsum("pdyvxu,qdyvxu->pqyx", coefficients, coefficients).reshape(3, 3, -1) / 12)
        cells = (a + b + c + d) / 2
    valid_mask = np.ones((1, 3, 1, 16, 16), bool)
    valid_mask[0, 1, 0, 0, 5] = False
    details = compute_detail_covariances(linear[None, :, None], valid_mask)
    expected_valid = ~np.isin(np.arange(21), [1, 16, 20])
    np.testing.assert_array_equal(details.valid_weight[0, 0], expected_valid)
    np.testing.assert_allclose(details.covariance[0, 0], np.concatenate(expected, -1) * expected_valid, atol=1e-13)
    np.testing.assert_allclose(details.mean_intensity[0, 0, :, 0], linear[:, :4, :4].mean((1, 2)))


@given(seeds)
def test_crosstalk_matches_reference(seed):
    rng = np.random.default_rng(seed)
    details = rng.normal(size=(3, 12, 21)) * rng.random((3, 1, 21))
    unmixing = rng.normal(size=(2, 3))
    covariance = np.einsum("pig,qig->pqg", details, details) / 12
    noise = rng.uniform(0.01, 0.1, (3, 21))
    layer_covariance = np.einsum("kp,pqg,mq->kmg", unmixing, covariance, unmixing)
    noise_covariance = np.einsum("kp,pg,mp->kmg", unmixing, noise, unmixing)
    reliability = np.maximum(1 - (2.3 * noise_covariance[1, 1] / layer_covariance[1, 1]) ** 2, 0)
    total = layer_covariance[0, 0] + noise_covariance[0, 0]
    bias = (reliability > 0) * (2 * (1 - reliability) - reliability * layer_covariance[0, 0] / total) / 6
    crosstalk = measure_crosstalk(
        np.ascontiguousarray(covariance)[None, None], noise[None, None], unmixing, SeparationConfig()
    )
    assert crosstalk.score[0, 0, 0, 1] == pytest.approx(
        ((reliability * layer_covariance[0, 1] - (reliability + bias) * noise_covariance[0, 1]) / total).sum()
    )
    assert crosstalk.information[0, 0, 0, 1] == pytest.approx(
        (reliability * (layer_covariance[1, 1] - noise_covariance[1, 1]) / total).sum()
    )


@given(seeds, st.sampled_from([1, 3]), st.sampled_from(["linear", "srgb"]), st.sampled_from(["u1", "u2", "f4"]))
def test_unmixing_matches_reference(seed, nodes, tone, dtype):
    rng = np.random.default_rng(seed)
    model = make_model(rng.uniform(0.1, 0.4, (nodes, nodes, 3, 3, 2)) + np.eye(3, 2), tone, bounded=False)
    pixels = (rng.random((3, 5, 301, 3)) * {"u1": 255, "u2": 65535, "f4": 1}[dtype]).astype(dtype)
    coordinates = np.meshgrid(np.linspace(0, nodes - 1, 5), np.linspace(0, nodes - 1, 301), indexing="ij")
    grids = model.unmixing.reshape(nodes, nodes, -1).transpose(2, 0, 1)
    local_unmixing = np.array([map_coordinates(grid, coordinates, order=1) for grid in grids]).reshape(3, 2, 3, 5, 301)
    expected = np.einsum("ckpyx,pyxc->kyxc", local_unmixing, to_linear(normalize_to_float(pixels), tone))
    np.testing.assert_allclose(unmix_images(model, pixels), from_linear(expected, tone), atol=3e-5)


@given(st.floats(0, 1), st.floats(-0.1, 0.7))
def test_camera_tone_curve_round_trips(contrast, brightening):
    model = replace(make_model(np.eye(2).reshape(1, 1, 1, 2, 2), "srgb"), bend=(contrast, brightening))
    pixels = np.linspace(0, 1.1, 400, dtype=np.float32).reshape(2, 1, -1, 1)
    np.testing.assert_allclose(unmix_images(model, pixels), pixels, atol=1e-4)


def test_scene_never_exceeds_cleanest_image():
    model = make_model(np.array([[1, 0.3], [1, 1.0]]).reshape(1, 1, 1, 2, 2))
    pixels = np.random.default_rng(0).random((2, 20, 20, 1), np.float32)
    unconstrained = np.tensordot(model.unmixing[0, 0, 0], pixels, 1)
    np.testing.assert_allclose(
        unmix_images(model, pixels), [unconstrained[0].clip(0, pixels[0]), unconstrained[1].clip(0)], atol=1e-6
    )


@given(seeds)
def test_clipped_values_are_imputed_from_redundant_image(seed):
    model = make_model(np.array([[1, 0.1], [1, 0.5], [1, 1.0]]).reshape(1, 1, 1, 3, 2))
    truth = np.random.default_rng(seed).random((2, 20, 20, 1), np.float32) * np.float32(0.65)
    pixels = np.tensordot(model.mixing[0, 0, 0], truth, 1).astype(np.float32).clip(0, 1)
    actual = unmix_images(replace(model, ceiling=np.full(3, 0.9999)), pixels)
    assert np.abs(actual - truth).mean() < 0.2 * np.abs(unmix_images(model, pixels) - truth).mean()
