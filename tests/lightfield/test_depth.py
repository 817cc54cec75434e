"""`estimate_depth` and `estimate_disparity` on simulated scenes."""

import json

import cv2
import numpy as np
import pytest
from helpers.light_field_scenes import BACKDROP, CANVAS, FENCE, make_box_mask, make_constant_image, render_scene

from seethru import CameraGrid, InputError, LightField, estimate_depth, estimate_disparity
from seethru._core.diagnostics import DiagnosticCode
from seethru._lightfield.multi_view_scene import MultiViewScene
from seethru.simulation import occluders
from seethru.simulation.light_fields import Layer, obstructed_light_field
from seethru.simulation.pictures import picture
from seethru.simulation.scenes import room

CARD = Layer(picture("astronaut", CANVAS), 1.4, opacity=make_box_mask(48), slant=(-0.004, 0))


def compute_bad_pixel_fraction(estimate, truth, tolerance=0.07):
    return np.mean(~(np.abs(estimate - truth) <= tolerance))


@pytest.fixture(scope="module")
def simulated():
    return render_scene([BACKDROP, CARD], grid=(7, 7))


def test_slanted_surfaces_and_their_boundary_are_accurate(simulated):
    depth = estimate_depth(simulated.field)
    assert depth.disparity.dtype == depth.confidence.dtype == np.float32
    assert compute_bad_pixel_fraction(depth.disparity, simulated.disparity) < 0.02
    assert depth.near_is_larger
    assert depth.z_mm is None
    assert json.loads(json.dumps(depth.report()))["disparity_range"] == pytest.approx([-1.1, 1.5], abs=0.15)
    assert depth.coloured().shape == (112, 112, 3)
    assert depth._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(("view_order", "sign"), [(np.s_[::-1, ::-1], -1), (np.s_[::-1], 1), (np.s_[:, ::-1], -1)])
def test_disparity_sign_follows_column_order(simulated, view_order, sign):
    depth = estimate_depth(LightField(simulated.field.views[view_order]))
    assert compute_bad_pixel_fraction(sign * depth.disparity, simulated.disparity) < 0.02
    assert depth.near_is_larger == (sign > 0)


@pytest.mark.parametrize(("far", "near", "tolerance"), [(0.03, 0.17, 0.04), (-12.0, -9.5, 0.1), (33.0, 40.0, 0.15)])
def test_disparity_range_is_detected(far, near, tolerance):
    canvas = (360, 360)
    card = Layer(picture("astronaut", canvas), near, opacity=np.pad(np.ones((80, 80)), 140))
    simulated = render_scene([Layer(picture("grass", canvas), far), card], shape=(176, 176), grid=(3, 3))
    assert compute_bad_pixel_fraction(estimate_disparity(simulated.field), simulated.disparity, tolerance) < 0.12


def test_textureless_patch_is_interpolated_with_low_confidence():
    image = picture("gravel", CANVAS)
    image[80:120, 80:120] = 0.5
    simulated = render_scene([Layer(image, 0.8, slant=(0.005, 0))])
    depth = estimate_depth(simulated.field)
    assert compute_bad_pixel_fraction(depth.disparity, simulated.disparity, 0.1) < 0.02
    assert depth.confidence[48:64, 48:64].mean() < 0.05 < 0.5 < depth.confidence[:30].mean()


@pytest.mark.parametrize("seed", range(2))
def test_slanted_planes_fill_textureless_wall_and_floor(seed):
    layers = [
        layer for index, layer in enumerate(room((160, 160), plain=True, seed=seed)) if index != 2
    ]  # no highlight
    simulated = render_scene(layers, shape=(160, 160), grid=(7, 7), seed=seed)
    assert (
        compute_bad_pixel_fraction(estimate_disparity(simulated.field), simulated.disparity) < 0.1
    )  # half of it is at object boundaries


def test_textureless_wall_reaches_object_edges_and_needs_no_gains():
    wall = make_constant_image(0.4, 0.4, 0.4) + 0.1 * (np.indices(CANVAS).max(0) % 24 < 2)[..., None]
    card = Layer(picture("gravel", CANVAS), 1.5, opacity=make_box_mask(40))
    simulated = render_scene([Layer(wall.astype(np.float32), -1), card], grid=(7, 7))
    assert (MultiViewScene(simulated.field).calibration.view_set.gains == 1).all()
    ring_mask = cv2.dilate((simulated.disparity > 0).view(np.uint8), np.ones((11, 11))) > (simulated.disparity > 0)
    assert compute_bad_pixel_fraction(estimate_disparity(simulated.field)[ring_mask], -1, 0.2) < 0.15


@pytest.mark.parametrize("occluder", ["fence", "leaves"])
def test_slanted_planes_preserve_wires_and_gaps(occluder):
    simulated = obstructed_light_field(occluder, shape=(128, 128))
    assert compute_bad_pixel_fraction(estimate_disparity(simulated.field), simulated.disparity, 0.5) < 0.11


def test_textureless_fence_gaps_get_background_disparity():
    background = picture("gravel", CANVAS)
    background[:110] = make_constant_image(0.5, 0.7, 0.9)[:110]
    simulated = render_scene([Layer(background, 0.3)], [FENCE])
    gaps = simulated.occluder[:50] == 0
    assert np.mean(estimate_disparity(simulated.field)[:50][gaps] < 2.5) > 0.85


@pytest.mark.parametrize("seed", range(2))
def test_black_background_has_few_false_discontinuities(seed):
    masks = np.roll(make_box_mask(20), 20, 0), np.roll(make_box_mask(20), -20, 1)
    objects = [
        Layer(picture("gravel", CANVAS), depth, opacity=mask) for depth, mask in zip((-1, 1), masks, strict=True)
    ]
    depth = estimate_depth(render_scene([Layer(make_constant_image(0, 0, 0), 0), *objects], seed=seed).field)
    assert np.mean(np.abs(np.diff(depth.disparity, axis=0)) > 0.2) < 0.04


def test_single_textured_patch_is_graded_fair():
    scene = [Layer(make_constant_image(0, 0, 0), 0), Layer(picture("gravel", CANVAS), 1, opacity=make_box_mask(16))]
    depth = estimate_depth(render_scene(scene).field)
    assert depth.trust == "fair"
    assert depth.diagnostics[0].code is DiagnosticCode.DISPARITY_ESTIMATED
    assert depth.remarks
    assert depth.verdict.endswith(" ".join(depth.remarks))


def test_specular_highlight_does_not_bias_disparity():
    simulated = render_scene(
        [Layer(occluders.texture(CANVAS, contrast=0.06, grain=2, tint=(0.5, 0.5, 0.5)), 0.5)], noise=0.001
    )
    column, x = np.arange(-2, 3)[:, None, None, None], np.arange(112)[:, None]
    highlight = 0.2 * np.exp(-(((x - 56 + 1.5 * column) / 16) ** 2))
    assert (
        compute_bad_pixel_fraction(
            estimate_disparity(LightField((simulated.field.views + highlight).astype("f"))), 0.5, 0.1
        )
        < 0.05
    )


@pytest.mark.parametrize("order", [1, -1])
def test_camera_grid_gives_distances_in_mm(order):
    views = render_scene([Layer(BACKDROP.image, 2), Layer(CARD.image, 4, opacity=make_box_mask(48))]).field.views
    depth = estimate_depth(
        LightField(views[::order, ::order], CameraGrid(pitch_mm=10, focal_mm=36, sensor_width_mm=36))
    )
    assert np.median(depth.z_mm[40:72, 40:72]) == pytest.approx(280, rel=0.01)
    assert np.median(depth.z_mm[:24]) == pytest.approx(560, rel=0.01)


def test_pure_noise_has_no_confident_pixels():
    depth = estimate_depth(LightField(np.random.default_rng(0).random((3, 3, 48, 48), np.float32)))
    assert np.isfinite(depth.disparity).all()
    assert depth.report()["sure_share"] < 0.01


def test_sweeps_and_arrays_are_rejected(simulated):
    with pytest.raises(InputError, match="grid of views"):
        estimate_depth(LightField.from_sweep(simulated.field.views[0]))
    with pytest.raises(InputError, match="LightField"):
        estimate_depth(simulated.field.views)
