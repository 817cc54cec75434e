"""Separating light fields that were captured at several polarizer angles."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.glass_scenes import simulate_polarizer_pair, transform_image
from helpers.metrics import compute_scaled_psnr

import seethru
from seethru.simulation.hidden_object import subject, tree
from seethru.simulation.pickup import Plane, pick_up
from seethru.simulation.pictures import picture


@pytest.mark.slow
def test_separation_then_deocclusion_beats_either_alone():
    hidden = pick_up([Plane(subject(), 45), tree(0)])
    reflection = pick_up([Plane(picture("coffee", (240, 240), colour=False), 60, width_mm=60)])
    noise = np.random.default_rng(0).normal(0, 0.01, (2, *hidden.views.shape))
    fields = [
        replace(hidden, views=0.55 * hidden.views + weight * reflection.views + noise[n])
        for n, weight in enumerate((0.2, 0.45))
    ]
    truth = seethru.refocus(pick_up([Plane(subject(), 45)]), z_mm=45)
    scene, _ = seethru.separate_fields(fields)
    assert scene.geometry == hidden.geometry
    both = compute_scaled_psnr(seethru.reveal(scene, z_mm=45).image, truth)
    assert both > compute_scaled_psnr(seethru.refocus(scene, z_mm=45), truth) + 10
    assert both > compute_scaled_psnr(seethru.reveal(fields[0], z_mm=45).image, truth) + 10


def make_view_grid(image):
    return np.array([[image[y : y + 96, x : x + 120] for x in (0, 4, 8)] for y in (0, 4)])


def test_every_view_of_a_grid_is_separated_and_missing_pixels_stay_missing():
    linear, scene = simulate_polarizer_pair((100, 128))
    views = [make_view_grid(photo) for photo in linear]
    views[1][0, 2, 10, 20] = np.nan
    result = seethru.separate_fields(seethru.LightField(field_views) for field_views in views)
    assert len(result) == result.report()["layers"] == 2
    assert np.argwhere(~result[0].valid).tolist() == [[0, 2, 10, 20]]
    assert compute_scaled_psnr(result[0].views.reshape(-1, 120, 3), make_view_grid(scene).reshape(-1, 120, 3)) > 45
    reapplied = seethru.separate_fields([seethru.LightField(field_views) for field_views in views], model=result.model)
    np.testing.assert_array_equal(reapplied[1].views, result[1].views)
    assert reapplied.verdict == reapplied.report()["verdict"] == f"Applied a saved mixing. {result.verdict}"


def test_shifted_rig_is_aligned():
    linear, scene = simulate_polarizer_pair((100, 128))
    linear[1] = transform_image(linear[1], 0, (1.5, 0))[0]
    result = seethru.separate_fields([seethru.LightField(make_view_grid(photo)) for photo in linear])
    assert result.report()["motion_px"][1] == pytest.approx(1.5, abs=0.1)
    assert compute_scaled_psnr(result[0].views[1, 1], make_view_grid(scene)[1, 1], border=6) > 35


def test_mismatched_fields_are_rejected():
    field = seethru.LightField(make_view_grid(simulate_polarizer_pair((100, 128))[0][0]))
    cases = [
        ("at least two", field),
        ("list of LightField", [field.views, field.views]),
        ("one rig", [field, seethru.LightField(field.views[:, :2])]),
        ("same picture", [field, field]),
    ]
    for message, fields in cases:
        with pytest.raises(seethru.InputError, match=message):
            seethru.separate_fields(fields)
