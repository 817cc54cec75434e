"""The cyclic permutation method of Hara, Inoue and Urahama."""

import numpy as np
import pytest
from helpers.mixtures import compute_worst_layer_psnr, make_layers
from hypothesis import given
from hypothesis import strategies as st

from seethru import InputError, paper, separate
from seethru.simulation.mixtures import mix_layers, random_mixing

seeds = st.integers(0, 2**32 - 1)
counts = st.integers(2, 5)


def make_random_mixtures(seed, count):
    return mix_layers(np.random.default_rng(seed).random((count, 12, 14)) ** 4, random_mixing(count, count, seed=seed))


def compute_reference_covariances(images, window):
    rows, columns = np.subtract(images.shape[1:], window - 1)
    windows = (images[:, y : y + window, x : x + window] for y in range(rows) for x in range(columns))
    return np.array([np.cov(part.reshape(len(images), -1), bias=True) for part in windows])


@given(seeds, counts, st.integers(2, 5))
def test_local_covariances_match_numpy_per_window(seed, count, window):
    images = make_random_mixtures(seed, count)
    actual = paper.local_covariances(images, window=window).reshape(count, count, -1)
    np.testing.assert_allclose(np.moveaxis(actual, -1, 0), compute_reference_covariances(images, window), atol=1e-14)


@given(seeds, counts)
def test_mgngc_follows_equations_2_to_4(seed, count):
    images = make_random_mixtures(seed, count)
    covariances = compute_reference_covariances(images, 5)
    variances = np.einsum("nkk->nk", covariances)
    inverses = np.linalg.inv(covariances / np.sqrt(variances[:, :, None] * variances[:, None]))
    assert paper.mgngc(images) == pytest.approx(np.average(1 - 1 / inverses[:, -1, -1], weights=variances.prod(1)))


@given(seeds)
def test_gngc_matches_sarel_irani_formula(seed):
    images = make_random_mixtures(seed, 2)
    c = compute_reference_covariances(images, 5)
    assert paper.gngc(*images) == pytest.approx((c[:, 0, 1] ** 2).sum() / (c[:, 0, 0] * c[:, 1, 1]).sum())


@given(seeds, counts)
def test_step_minimizes_mgngc_and_rotates_images(seed, count):
    images = make_random_mixtures(seed, count)
    stepped = paper.cyclic_step(images)
    np.testing.assert_array_equal(stepped[1:], images[:-1])
    min_correlation = paper.mgngc([*images[:-1], stepped[0]])
    for perturbation in (-0.01, 0.01):
        assert paper.mgngc([*images[:-1], stepped[0] + perturbation * images[0]]) > min_correlation


@given(seeds, counts)
def test_iterating_on_covariances_equals_iterating_on_pixels(seed, count):
    images = stepped = make_random_mixtures(seed, count)
    for _ in range(2 * count):
        stepped = paper.cyclic_step(stepped)
    unmixing = paper.cyclic_unmixing(images, cycles=2).unmixing
    np.testing.assert_allclose(np.tensordot(unmixing, images, 1), stepped, atol=1e-9)


@given(seeds, counts)
def test_objective_never_increases(seed, count):
    result = paper.cyclic_unmixing(make_random_mixtures(seed, count))
    assert (np.diff([1, *result.history]) <= 1e-9).all()
    assert np.linalg.det(result.unmixing) == pytest.approx(1)


@pytest.mark.parametrize("spread", [1, 1e-3])
@pytest.mark.parametrize("color", [False, True])
def test_four_layers_are_recovered_with_positive_sign_from_similar_images(spread, color):
    truth = make_layers(4, color).astype(np.float64)
    result = separate(mix_layers(truth, 0.25 + spread * (random_mixing(4, 4) - 0.25)), layers=4, method="cyclic")
    report = result.report()
    assert compute_worst_layer_psnr(result.layers, truth) > 25
    assert result.layers.dtype == np.float64
    assert report["converged"] and not report["denoised"]
    assert len(report["history"]) == report["iterations"] < 30


def test_cyclic_method_handles_extra_images_and_missing_pixels():
    images = mix_layers(make_layers(), random_mixing(4, 2))
    images[1, :9, :9] = np.nan
    assert compute_worst_layer_psnr(separate(images, method="cyclic").layers, make_layers()) > 35


def test_twelve_low_amplitude_layers_do_not_underflow():
    images = make_random_mixtures(0, 12)
    scaled, unscaled = (paper.cyclic_unmixing(scale * images, cycles=3).unmixing for scale in (1e-30, 1))
    np.testing.assert_allclose(scaled, unscaled, atol=1e-6)


@pytest.mark.parametrize(
    ("images", "window", "message"),
    [
        (np.ones((1, 9, 9)), 5, "two or more"),
        ([np.ones((9, 9)), np.ones((9, 8))], 5, "one shape"),
        (np.full((2, 9, 9), np.nan), 5, "finite"),
        (np.ones((2, 9, 9)), 10, "window"),
        (np.ones((2, 9, 9)), 2.5, "window"),
    ],
)
def test_invalid_images_are_rejected(images, window, message):
    with pytest.raises(InputError, match=message):
        paper.mgngc(images, window=window)
