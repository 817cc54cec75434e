"""`reveal` on grids of views."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers.diagnostics import get_codes
from helpers.light_field_scenes import (
    BACKDROP,
    CAMERAS,
    CANVAS,
    FENCE,
    make_box_mask,
    make_constant_image,
    render_scene,
)
from helpers.metrics import compute_psnr

from seethru import DiagnosticCode, InputError, LightField, reveal
from seethru._lightfield import disparity_range
from seethru.simulation import occluders
from seethru.simulation.light_fields import Layer, obstructed_light_field
from seethru.simulation.pictures import picture

GREEN = occluders.texture(CANVAS, seed=1)


@pytest.fixture(scope="module")
def fence_scene():
    return render_scene(in_the_way=[FENCE])


@pytest.fixture(scope="module")
def fence_result(fence_scene):
    return reveal(fence_scene.field)


def test_fence_is_removed_and_reported(fence_scene, fence_result):
    assert compute_psnr(fence_result.image, fence_scene.scene) > 40
    assert np.abs(fence_result.occluder - fence_scene.occluder).mean() < 0.04
    assert 0.4 < fence_result.seen.mean() < 1 - fence_scene.occluder.mean()
    assert fence_result.z_mm is None
    report = json.loads(json.dumps(fence_result.report()))
    assert report["hidden_share"] == pytest.approx(fence_scene.occluder.mean(), abs=0.04)
    assert 0 < report["cut_disparity"] < FENCE.disparity
    assert fence_result._repr_png_().startswith(b"\x89PNG")


def test_unoccluded_pixels_are_unchanged(fence_scene, fence_result):
    unoccluded_mask = cv2.dilate(fence_scene.occluder, np.ones((7, 7), np.uint8)) < 0.05
    assert np.mean(fence_result.image[unoccluded_mask] == fence_scene.field.views[2, 2][unoccluded_mask]) > 0.99


@pytest.mark.parametrize(
    ("layers", "min_psnr"),
    [
        (
            [
                Layer(
                    make_constant_image(0.1, 0.1, 0.1), 6.3, opacity=occluders.fence(CANVAS, spacing=20, thickness=1.5)
                )
            ],
            38,
        ),
        ([Layer(GREEN, 6.7, opacity=occluders.leaves(CANVAS, cover=0.6, size=12))], 32),
        (
            [Layer(GREEN, 7.3, opacity=cv2.GaussianBlur(occluders.fence(CANVAS, spacing=44, thickness=6), (0, 0), 2))],
            38,
        ),
        ([Layer(GREEN, 4.6, opacity=occluders.leaves(CANVAS, cover=0.2, size=14)), replace(FENCE, disparity=8.2)], 34),
        ([replace(FENCE, slant=(0.03, 0))], 38),
    ],
    ids=["thin", "dense", "soft", "two layers", "slanted"],
)
def test_thin_dense_soft_layered_and_slanted_occluders_are_removed(layers, min_psnr):
    simulated = render_scene(in_the_way=layers)
    assert compute_psnr(reveal(simulated.field).image, simulated.scene) > min_psnr


def test_textureless_gaps_are_not_segmented_as_fence():
    simulated = render_scene(
        [Layer(picture("rocket", CANVAS), 0.2)], [replace(FENCE, image=make_constant_image(0.8, 0.8, 0.8))]
    )
    result = reveal(simulated.field)
    assert compute_psnr(result.image, simulated.scene) > 38
    assert result.occluder.mean() < simulated.occluder.mean() + 0.05


@pytest.mark.parametrize("seed", range(3))
def test_foliage_before_textureless_wall_is_removed_or_downgraded(seed):
    scene = [
        Layer(make_constant_image(0.6, 0.65, 0.7), -0.5),
        Layer(picture("cat", CANVAS), -0.3, opacity=make_box_mask(64)),
    ]
    foliage = occluders.leaves(CANVAS, cover=0.5, size=14, seed=seed)
    simulated = render_scene(scene, [Layer(occluders.texture(CANVAS, seed=seed), 5.3, opacity=foliage)])
    result = reveal(simulated.field)
    assert compute_psnr(result.image, simulated.scene) > 27 or result.trust != "good"


@pytest.mark.parametrize(
    "near",
    [
        Layer(picture("page", CANVAS), 4, opacity=make_box_mask(64)),
        Layer(make_constant_image(0.2, 0.3, 0.7), 4, opacity=make_box_mask(56)),
        Layer(picture("gravel", CANVAS), -0.6, slant=(0, 0.1), opacity=np.indices(CANVAS)[0] > 100),
    ],
    ids=["printed card", "plain box", "floor"],
)
def test_solid_objects_and_floors_are_retained(near):
    field = render_scene([BACKDROP, near]).field
    result = reveal(field)
    np.testing.assert_array_equal(result.image, field.views[2, 2])
    assert result.diagnostics[0].code in (DiagnosticCode.NO_OCCLUDER_FOUND, DiagnosticCode.NOTHING_REMOVED)
    assert result.seen.min() == 1


@pytest.mark.parametrize("view_order", [np.s_[::-1, ::-1], np.s_[::-1], np.s_[:, ::-1]])
def test_reversed_axes_give_same_image(fence_scene, fence_result, view_order):
    assert compute_psnr(reveal(LightField(fence_scene.field.views[view_order])).image, fence_result.image) > 42


@pytest.mark.parametrize(("grid", "min_psnr"), [((4, 6), 33), ((1, 7), 30), ((3, 3), 31)])
def test_even_linear_and_small_grids_are_supported(grid, min_psnr):
    simulated = obstructed_light_field("fence", shape=(112, 128), grid=grid)
    assert compute_psnr(reveal(simulated.field).image, simulated.scene) > min_psnr


def test_drift_and_uneven_exposure_are_corrected():
    simulated = render_scene(in_the_way=[FENCE], drift=1.5, shape=(144, 144))
    gains = np.random.default_rng(0).uniform(0.85, 1, (5, 5, 1, 1, 1)).astype(np.float32)
    gains[2, 2] = 1
    result = reveal(LightField(simulated.field.views * gains))
    assert compute_psnr(result.image, simulated.scene) > 37
    assert result.facts["drift_corrected_px"] > 0.5


def test_twelve_bit_gray_in_uint16_is_supported(fence_scene):
    result = reveal(LightField((fence_scene.field.views.mean(4) * 4095).astype(np.uint16)))
    assert compute_psnr(result.image * 65535 / 4095, fence_scene.scene.mean(2)) > 37


def test_result_is_invariant_to_float_scale(fence_scene, fence_result):
    assert compute_psnr(reveal(LightField(fence_scene.field.views * 1e6)).image / 1e6, fence_result.image) > 45


def test_missing_pixels_are_gathered_from_other_views(fence_scene):
    views = fence_scene.field.views.copy()
    views[2, 2, 40:60, 30:70] = views[0, 1] = np.nan
    assert compute_psnr(reveal(LightField(views)).image[40:60, 30:70], fence_scene.scene[40:60, 30:70]) > 30


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("occluder_layers", [[], [replace(FENCE, disparity=12.3)]])
def test_detached_subject_is_retained(occluder_layers, seed):
    subject = Layer(picture("astronaut", CANVAS), 7.2, opacity=make_box_mask(32 + 4 * seed))
    simulated = render_scene([BACKDROP, subject], occluder_layers, noise=0.004, seed=seed)
    result = reveal(simulated.field)
    assert compute_psnr(result.image, simulated.scene) > 30
    assert (DiagnosticCode.FOREGROUND_OBJECT_RETAINED in get_codes(result)) == (not occluder_layers)


@pytest.mark.parametrize("seed", range(2))
def test_plant_inside_frame_is_removed(seed):
    plant = np.pad(occluders.tree((100, 76), foliage=0.3, seed=seed), ((66, 34), (62, 62)))
    simulated = render_scene(in_the_way=[Layer(GREEN, 5.3, opacity=plant)], seed=seed)
    assert (
        compute_psnr(reveal(simulated.field).image, simulated.scene)
        > compute_psnr(simulated.field.views[2, 2], simulated.scene) + 8
    )


def test_post_crossing_frame_is_removed():
    post = np.abs(np.indices(CANVAS)[1] - CANVAS[1] / 2) < 8
    simulated = render_scene(in_the_way=[Layer(GREEN, 7.2, opacity=post)])
    assert compute_psnr(reveal(simulated.field).image, simulated.scene) > 35


def test_cut_removes_solid_object_and_marks_unseen_pixels():
    simulated = render_scene(in_the_way=[Layer(GREEN, 4.3, opacity=make_box_mask(44))])
    result = reveal(simulated.field, cut_disparity=2)
    assert not result.seen[50:62, 50:62].any()
    assert result.occluder[38:74, 38:74].mean() > 0.95
    assert compute_psnr(result.image[result.seen > 0.1], simulated.scene[result.seen > 0.1]) > 35
    assert (result.image[50:62, 50:62, 0] > result.image[50:62, 50:62, 1]).all()  # the cat's brown, not the green
    assert DiagnosticCode.PIXELS_INPAINTED in get_codes(result)


@pytest.mark.parametrize("seed", range(2))
def test_interior_of_textureless_occluder_is_unseen(seed):
    shading = make_constant_image(0.8, 0.8, 0.7) - np.linspace(0, 0.1, CANVAS[0], dtype=np.float32)[:, None, None]
    simulated = render_scene(in_the_way=[Layer(shading, 3.3, opacity=make_box_mask(56))], noise=0.008, seed=seed)
    assert not reveal(simulated.field, cut_disparity=1.5).seen[42:70, 42:70].any()


def test_cut_in_front_of_scene_removes_nothing(fence_scene):
    np.testing.assert_array_equal(reveal(fence_scene.field, cut_disparity=30).image, fence_scene.field.views[2, 2])


def test_cut_follows_sign_of_reversed_grid(fence_scene):
    assert (
        compute_psnr(reveal(LightField(fence_scene.field.views[::-1, ::-1]), cut_disparity=-3).image, fence_scene.scene)
        > 40
    )


@pytest.mark.parametrize("options", [{}, {"cut_mm": 250}, {"z_mm": 560}])
@pytest.mark.parametrize("order", [1, -1])
def test_camera_grid_accepts_and_reports_mm(options, order):
    simulated = render_scene([Layer(BACKDROP.image, 2)], [replace(FENCE, disparity=7.4)])
    result = reveal(LightField(simulated.field.views[::order, ::order], CAMERAS), **options)
    assert compute_psnr(result.image, simulated.scene) > 38
    assert result.z_mm == pytest.approx(560, rel=0.02)


def test_per_view_masks_define_occluder(fence_scene):
    white = replace(FENCE, image=make_constant_image(1, 1, 1))
    masks = render_scene([Layer(make_constant_image(0, 0, 0), 0)], [white], noise=0).field.views[..., 0] > 0.02
    result = reveal(fence_scene.field, masks=masks)
    assert compute_psnr(result.image, fence_scene.scene) > 37
    np.testing.assert_array_equal(result.occluder, masks[2, 2])


def test_loose_reference_mask_removes_occluder():
    wire = np.abs(np.indices(CANVAS).sum(0) - 200) < 4
    simulated = render_scene(in_the_way=[Layer(GREEN, 6.3, opacity=wire)])
    result = reveal(simulated.field, masks=cv2.dilate(simulated.occluder, np.ones((5, 5), np.uint8)) > 0.1)
    assert compute_psnr(result.image, simulated.scene) > 38


def test_downsampled_matching_gives_full_size_result(fence_scene, monkeypatch):
    monkeypatch.setattr(disparity_range, "_MAX_COST_VOLUME_SIZE", 200_000)
    assert compute_psnr(reveal(fence_scene.field).image, fence_scene.scene) > 33


def test_result_is_independent_of_thread_count_and_input_is_unchanged(fence_scene, fence_result, monkeypatch):
    monkeypatch.setenv("SEETHRU_THREADS", "1")
    views, fractions = fence_scene.field.views.copy(), []
    single_threaded = reveal(LightField(views), progress=lambda _stage, fraction: fractions.append(fraction))
    np.testing.assert_array_equal(single_threaded.image, fence_result.image)
    np.testing.assert_array_equal(views, fence_scene.field.views)
    assert fractions == sorted(fractions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"z_mm": 40}, "no geometry"),
        ({"cut_mm": -1}, "positive"),
        ({"cut_disparity": np.nan}, "finite"),
        ({"cut_disparity": 1, "masks": np.ones((112, 112))}, "only one"),
        ({"z_mm": 40, "cut_mm": 50}, "would remove the object"),
        ({"masks": np.ones((9, 9))}, "must have shape"),
        ({"masks": "masks.png"}, "array"),
        ({"masks": np.ones((5, 5, 112, 112))}, "wholly masked"),
        ({"method": "best"}, "method"),
        ({"components": 3}, "does not apply"),
    ],
)
def test_invalid_options_are_rejected(fence_scene, options, message):
    with pytest.raises(InputError, match=message):
        reveal(fence_scene.field, **options)


@pytest.mark.parametrize(
    ("views", "message"),
    [
        (np.ones((3, 3, 40, 40)), "blank"),
        (np.full((3, 3, 40, 40), np.nan), "missing"),
        (np.ones((3, 3, 8, 8)), "small"),
    ],
)
def test_unusable_views_are_rejected(views, message):
    with pytest.raises(InputError, match=message):
        reveal(LightField(views))


def test_converging_views_work_without_convergence_in_geometry():
    field = obstructed_light_field(shape=(96, 96), grid=(3, 3)).field  # the scene has a negative disparity
    np.testing.assert_allclose(reveal(replace(field, geometry=CAMERAS)).image, reveal(field).image)
