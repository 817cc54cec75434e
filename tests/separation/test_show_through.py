"""Removing show-through from two-sided pages."""

import numpy as np
import pytest
from helpers.glass_scenes import render_printed_page, simulate_two_sided_scans
from helpers.metrics import compute_psnr

import seethru
from seethru._separation.show_through import PAGE_FLIPS


@pytest.mark.parametrize("flip_name", PAGE_FLIPS)
def test_both_sides_are_restored_in_their_scanned_orientation(flip_name):
    scans, sides = simulate_two_sided_scans(PAGE_FLIPS[flip_name])
    result = seethru.separate(scans, capture="two-sided")
    assert result.report()["turned"] == flip_name
    np.testing.assert_allclose(result.report()["show_through"], 0.25, atol=0.04)
    for layer, scan, side in zip(result.layers, scans, sides, strict=True):
        assert compute_psnr(layer[8:-8, 8:-8], side[8:-8, 8:-8]) > compute_psnr(scan / 255, side) + 12


@pytest.mark.parametrize("seed", [1, 3, 5])
def test_page_above_working_size_is_restored(seed):
    scans, sides = simulate_two_sided_scans(seed=seed, shape=(701, 803))
    layers = seethru.separate(scans, capture="two-sided").layers
    assert compute_psnr(layers[:, 8:-8, 8:-8], sides[:, 8:-8, 8:-8]) > compute_psnr(scans / 255, sides) + 12


def test_tinted_paper_keeps_its_color():
    scans, sides = simulate_two_sided_scans()
    tint = np.array([1, 0.93, 0.8])
    layers = seethru.separate(scans[..., None] / 255 * tint, capture="two-sided").layers
    assert compute_psnr(layers[:, 8:-8, 8:-8], sides[:, 8:-8, 8:-8, None] * tint) > 40


def test_pages_of_different_sheets_are_rejected():
    pages = np.stack([render_printed_page(3), render_printed_page(8)])
    with pytest.raises(seethru.InputError, match="two sides of one sheet"):
        seethru.separate(pages + np.random.default_rng(0).normal(0, 0.003, pages.shape), capture="two-sided")


@pytest.mark.parametrize("flip_name", ["left to right", "top to bottom"])
def test_two_sided_capture_is_detected(flip_name):
    result = seethru.separate(simulate_two_sided_scans(PAGE_FLIPS[flip_name])[0])
    assert (result.report()["capture"], result.trust) == ("two-sided", "good")


def test_same_side_scanned_twice_is_rejected():
    scans = np.random.default_rng(0).normal([render_printed_page(3), np.roll(render_printed_page(3), 2, 1)], 0.003)
    with pytest.raises(seethru.InputError, match="the same side"):
        seethru.separate(scans, capture="two-sided")


@pytest.mark.slow
def test_misaligned_page_behind_glass_is_not_classified_as_two_sided():
    first, second = (0.7 * render_printed_page(3) + weight * render_printed_page(8)[:, ::-1] for weight in (0.05, 0.25))
    images = np.random.default_rng(0).normal([first, np.roll(second, 3, axis=1)], 0.003)
    assert seethru.separate(images).report()["motion_px"][1] > 2
