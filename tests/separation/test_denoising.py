"""Joint denoising of separated layers."""

import io

import numpy as np
import pytest
from helpers.metrics import compute_psnr
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy.fft import dctn, idctn
from scipy.ndimage import uniform_filter

from seethru._separation.config import SeparationConfig
from seethru._separation.denoising.refinement import DERINGING_OFFSETS
from seethru._separation.denoising.wiener import DENOISING_HALO, TILE_ALIGNMENT, denoise_layers
from seethru._separation.fitting.quantization import compute_compression_covariance, estimate_jpeg_variances
from seethru.simulation.pictures import pictures

CONFIG = SeparationConfig()
MIXING = np.array([[0.5, 0.3, 0.2], [0.25, 0.55, 0.2], [0.3, 0.25, 0.45]])
UNMIXING = np.linalg.inv(MIXING)
OPPONENT = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
BLOCK_WEIGHTS = np.array([0.24, 0.43, 0.57, 0.76, 0.76, 0.57, 0.43, 0.24])


def denoise_copy(layers, covariance, **options):
    layers = layers.copy()
    denoise_layers(layers, covariance, config=CONFIG, **options)
    return layers


def denoise_reference(layers, covariance):
    """Return the result of all three denoising steps, computed with NumPy and SciPy."""
    layer_count, height, width, channel_count = layers.shape
    color_transform = OPPONENT if channel_count == 3 else np.eye(1)
    padded = np.pad(
        layers @ color_transform.T, [(0, 0), (12, 12 + -height % 4), (12, 12 + -width % 4), (0, 0)], "symmetric"
    )
    out = np.zeros_like(padded)
    for y in range(0, padded.shape[1] - 6, 4):
        for x in range(0, padded.shape[2] - 6, 4):
            estimate = data = dctn(padded[:, y : y + 8, x : x + 8], axes=(1, 2), norm="ortho").transpose(3, 1, 2, 0)
            for gain in CONFIG.power_gains:
                squares = estimate**2
                squares[:, 0, 0] = squares[:, 0, 1] + squares[:, 1, 0]
                power = gain * uniform_filter(squares, (1, 3, 3, 1), mode="nearest")
                estimate = (
                    power
                    * np.linalg.solve(power[..., None] * np.eye(layer_count) + covariance, data[..., None])[..., 0]
                )
            estimate[:, 0, 0] = data[:, 0, 0]
            block = idctn(estimate.transpose(3, 1, 2, 0), axes=(1, 2), norm="ortho")
            out[:, y : y + 8, x : x + 8] += block * np.outer(BLOCK_WEIGHTS, BLOCK_WEIGHTS)[..., None]
    denoised = out @ color_transform
    limits = CONFIG.deringing_variance_ratio / np.diag(np.linalg.inv(covariance))[:, None, None, None]
    offsets = [offset for a, b in DERINGING_OFFSETS for offset in ((a, b), (b, -a), (-a, -b), (-b, a))]
    neighbors = np.array([np.roll(denoised, offset, (1, 2)) for offset in [(0, 0), *offsets]])
    weights = (1 - (neighbors - denoised) ** 2 / limits).clip(0) ** 2
    denoised = denoised + CONFIG.deringing_strength * (np.average(neighbors, 0, weights) - denoised)
    return (filter_small_blocks_reference(denoised @ color_transform.T, padded, covariance) @ color_transform)[
        :, 12 : 12 + height, 12 : 12 + width
    ]


def filter_small_blocks_reference(denoised, noisy, covariance):
    """Return the result of the 3 x 3 joint Wiener filter."""
    pilot, data = (
        np.moveaxis(dctn(sliding_window_view(layers, (3, 3), (1, 2)), axes=(-2, -1), norm="ortho"), 0, -1)
        for layers in (denoised, noisy)
    )
    power = CONFIG.small_block_gain * pilot**2
    estimate = power * np.linalg.solve(power[..., None] * np.eye(len(denoised)) + covariance, data[..., None])[..., 0]
    gains = power / (power + np.diag(covariance))
    estimate[..., 0, 0, :], gains[..., 0, 0, :] = pilot[..., 0, 0, :], 1
    blocks = np.moveaxis(idctn(estimate, axes=(3, 4), norm="ortho"), -1, 0)
    weight = 1 / gains.sum((3, 4))
    sums, weights = np.zeros((2, *denoised.shape))
    for y, x in np.ndindex(3, 3):
        window = np.s_[:, y : y + len(weight), x : x + weight.shape[1]]
        sums[window] += np.moveaxis(weight, -1, 0) * blocks[..., y, x]
        weights[window] += np.moveaxis(weight, -1, 0)
    return sums / weights


@given(st.integers(1, 5), st.integers(1, 14), st.integers(1, 70), st.sampled_from([1, 3]), st.integers(0, 99))
def test_denoiser_matches_reference(layer_count, height, width, channel_count, seed):
    rng = np.random.default_rng(seed)
    layers = rng.random((layer_count, height, width, channel_count))
    noise_gains = np.hstack([rng.normal(0, 0.1, (layer_count, layer_count)), 0.02 * np.eye(layer_count)])
    np.testing.assert_allclose(
        denoise_copy(layers, noise_gains @ noise_gains.T),
        denoise_reference(layers, noise_gains @ noise_gains.T),
        atol=2e-4,
    )


def make_noisy_layers(sigma=0.01, shape=(128, 128)):
    truth = pictures(3, shape, colour=False, seed=4)[..., None]
    return truth, truth + np.tensordot(UNMIXING, np.random.default_rng(0).normal(0, sigma, truth.shape), 1)


def test_joint_denoising_outperforms_independent_denoising():
    truth, noisy = make_noisy_layers()
    covariance = 1e-4 * UNMIXING @ UNMIXING.T
    independent_psnr = compute_psnr(denoise_copy(noisy, np.diag(np.diag(covariance))), truth)
    assert independent_psnr > compute_psnr(noisy, truth) + 1.5
    assert compute_psnr(denoise_copy(noisy, covariance), truth) > independent_psnr + 0.5


def test_signal_dependent_noise_model_improves_psnr():
    truth = np.repeat(np.array([0.02, 0.9]), 64)[None, None, :, None] * np.ones((2, 64, 1, 1))
    noisy = truth + np.random.default_rng(0).normal(0, 0.03, truth.shape) * np.sqrt(truth)
    constant_model_result = denoise_copy(noisy, 9e-4 * 0.1 * np.eye(2))
    signal_dependent_result = denoise_copy(noisy, 9e-4 * np.eye(2), noise_coefficients=np.array([0, 0.5, 0.5]))
    assert compute_psnr(signal_dependent_result, truth) > compute_psnr(constant_model_result, truth) + 3


def test_tile_matches_full_image_inside_halo(monkeypatch):
    _, noisy = make_noisy_layers()
    full_result = denoise_copy(noisy, 1e-3 * np.eye(3))
    monkeypatch.setenv("SEETHRU_THREADS", "1")
    tile = denoise_copy(
        noisy[:, 5 * TILE_ALIGNMENT : 30 * TILE_ALIGNMENT, 3 * TILE_ALIGNMENT : 27 * TILE_ALIGNMENT], 1e-3 * np.eye(3)
    )
    inside = np.s_[:, DENOISING_HALO:-DENOISING_HALO, DENOISING_HALO:-DENOISING_HALO]
    np.testing.assert_allclose(
        tile[inside],
        full_result[:, 5 * TILE_ALIGNMENT : 30 * TILE_ALIGNMENT, 3 * TILE_ALIGNMENT : 27 * TILE_ALIGNMENT][inside],
        atol=1e-7,
    )


@pytest.mark.parametrize("scale", [1e-12, 1e-3, 65535, 1e12])
def test_denoising_is_scale_invariant(scale):
    _, noisy = make_noisy_layers(shape=(32, 32))
    covariance = 1e-4 * UNMIXING @ UNMIXING.T
    np.testing.assert_allclose(
        denoise_copy(scale * noisy, scale**2 * covariance, white_level=scale) / scale,
        denoise_copy(noisy, covariance),
        atol=1e-4,
    )


@pytest.mark.parametrize("covariance", [np.zeros((3, 3)), np.full((3, 3), 1e-4), np.diag([1e-4, 0, 0])])
def test_constant_layers_are_unchanged_for_any_covariance(covariance):
    layers = np.full((3, 20, 20, 3), 0.5, np.float32)
    np.testing.assert_allclose(denoise_copy(layers, covariance), layers, atol=1e-6)


def compress_jpeg(image, quality):
    """Return `image` after a JPEG round trip, and its (8, 8) quantization table."""
    Image.fromarray(image[..., 0]).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.atleast_3d(Image.open(file)), np.reshape(Image.open(file).quantization[0], (8, 8))


def test_jpeg_steps_are_estimated_and_error_is_reduced():
    truth = pictures(3, (192, 192), colour=False, seed=4)[..., None]
    images = np.round(255 * np.tensordot(MIXING, truth, 1)).astype(np.uint8)
    assert estimate_jpeg_variances(images, CONFIG) is None
    decoded, tables = map(np.array, zip(*(compress_jpeg(image, 85) for image in images), strict=True))
    variances = estimate_jpeg_variances(decoded, CONFIG)
    ratios = (np.sqrt(variances) / tables)[:, :3, 1:4]
    np.testing.assert_allclose(ratios, ratios[0, 0, 0])
    layers = np.tensordot(UNMIXING, decoded / 255, 1)
    white_covariance = UNMIXING @ UNMIXING.T / 255**2 / 12
    denoised = denoise_copy(
        layers, white_covariance, compression=compute_compression_covariance(variances, UNMIXING[None], CONFIG)
    )
    assert compute_psnr(denoised, truth) > compute_psnr(denoise_copy(layers, white_covariance), truth) + 2
