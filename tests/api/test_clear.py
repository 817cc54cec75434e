"""`clear` on each type of capture, and the adjustments of its result."""

import numpy as np
import pytest
from helpers.diagnostics import get_codes
from helpers.glass_scenes import (
    encode_srgb_uint8,
    load_linear_image,
    simulate_flash_pair,
    simulate_mosaic_frame,
    simulate_two_sided_scans,
    transform_image,
)
from helpers.metrics import compute_psnr

import seethru
from seethru import DiagnosticCode
from seethru._core.srgb import to_linear
from seethru.simulation import Layer, glass_photos, handheld_sweep, obstructed_light_field, picture, render_light_field

SHAPE = (144, 192)


@pytest.fixture(scope="module")
def glass():
    simulated = glass_photos(shape=SHAPE)
    return simulated, seethru.clear(simulated.photos)


@pytest.fixture(scope="module")
def window():
    sweep = handheld_sweep("reflection", shape=SHAPE, seed=1)
    return sweep, seethru.clear(sweep.frames, keep_aligned=True)


def test_image_plus_removed_equals_reference(glass):
    simulated, cleared = glass
    assert (cleared.capture, cleared.obstruction, cleared.trust) == ("fixed", "reflection", "good")
    assert compute_psnr(cleared.image, simulated.layers[0]) > 38
    assert (
        compute_psnr(
            to_linear(cleared.image, "srgb") + to_linear(cleared.removed, "srgb"), to_linear(cleared.before, "srgb")
        )
        > 45
    )
    np.testing.assert_allclose(cleared.before, simulated.photos[0] / 255, atol=1e-6)


def test_image_has_reference_exposure():
    scene, reflection = 0.3 * load_linear_image("coffee", SHAPE), load_linear_image("astronaut", SHAPE)
    photos = encode_srgb_uint8(np.stack([scene + 0.05 * reflection, 1.5 * (scene + 0.3 * reflection)]))
    for reference, exposure in (0, 1), (1, 1.5):
        assert (
            compute_psnr(seethru.clear(photos, reference=reference).image, encode_srgb_uint8(exposure * scene) / 255)
            > 36
        )


def test_sweep_reflection_is_removed_and_frames_are_aligned(window):
    sweep, cleared = window
    assert (cleared.capture, cleared.obstruction, cleared.reference) == ("moving", "reflection", 2)
    assert compute_psnr(cleared.image, sweep.scene) > compute_psnr(cleared.before, sweep.scene) + 6
    interior = np.s_[20:-20, 20:-20]
    assert list(cleared.aligned) == [0, 1, 2, 3, 4]
    assert compute_psnr(np.median(list(cleared.aligned.values()), 0)[interior], sweep.frames[2][interior]) > 24


@pytest.mark.slow
def test_any_frame_can_be_the_reference():
    frames = handheld_sweep("fence", shape=SHAPE, seed=2).frames
    cleared = seethru.clear(frames, reference=0)
    unchanged_mask = ~cleared.removed.any(-1)
    assert cleared.obstruction == "occluder" and 0.3 < unchanged_mask.mean() < 0.9
    np.testing.assert_array_equal(cleared.image[unchanged_mask], frames[0][unchanged_mask])


@pytest.mark.parametrize("shake", [0, 3], ids=["tripod", "handheld"])
def test_transients_are_removed_where_they_cover_the_majority_of_photos(shake):
    scene, rng = picture("motorcycle", SHAPE), np.random.default_rng(0)
    photos = np.repeat(scene[None], 5, 0)
    for n, photo in enumerate(photos):
        photo[90:135, 12 + 34 * n : 28 + 34 * n] = 0.08 * rng.random(3)
        if n < 3:
            photo[20:55, 80 + 3 * n : 100 + 3 * n] = np.eye(3)[n]
        photo[:] = transform_image(photo, 0, shake * rng.uniform(-1, 1, 2))[0] if n and shake else photo
    cleared = seethru.clear(rng.normal(photos, 0.003).clip(0, 1), reference=0)
    assert cleared.obstruction == "occluder" and DiagnosticCode.TRANSIENTS_REMOVED in get_codes(cleared)
    assert compute_psnr(cleared.image[8:-8, 8:-8], scene[8:-8, 8:-8]) > 33


def test_object_that_covers_every_frame_is_not_fragmented():
    photos = np.repeat(picture("motorcycle", SHAPE)[None], 4, 0)
    for photo, (y, x) in zip(photos, [(40, 60), (52, 76), (30, 82), (58, 50)], strict=True):
        photo[y : y + 56, x : x + 56] = np.rot90(picture("cat", (56, 56)), x // 2)
    cleared = seethru.clear(np.random.default_rng(0).normal(photos, 0.003).clip(0, 1), reference=0)
    assert cleared.trust != "good" or compute_psnr(cleared.image, cleared.before) > 40


def test_ambient_photo_is_the_default_reference():
    photos, scene = simulate_flash_pair()
    cleared = seethru.clear(photos[::-1], capture="flash")
    assert (cleared.capture, cleared.reference) == ("flash", 1)
    assert compute_psnr(cleared.image, scene) > compute_psnr(cleared.before, scene) + 6


def test_mosaic_and_page_are_classified():
    assert seethru.clear([simulate_mosaic_frame()[0]]).capture == "mosaic"
    scans, sides = simulate_two_sided_scans()
    page = seethru.clear(scans)
    assert (
        page.capture == "two-sided" and compute_psnr(page.back, sides[1]) > compute_psnr(scans[1] / 255, sides[1]) + 6
    )


@pytest.mark.slow
def test_light_field_occluder_or_reflection_is_removed():
    occluded = obstructed_light_field("fence", shape=(96, 112))
    cleared = seethru.clear(occluded.field)
    assert (cleared.capture, cleared.obstruction) == ("light-field", "occluder")
    assert compute_psnr(cleared.image, occluded.scene) > 32
    scene, reflection = (
        render_light_field([Layer(picture(name, (130, 150)), disparity)], shape=(96, 112)).field.views
        for name, disparity in (("motorcycle", 0.5), ("astronaut", -1.5))
    )
    field = seethru.LightField(0.6 * scene + 0.35 * reflection)
    assert seethru.clear(field).obstruction == "reflection"
    layer, before = seethru.separate(field).layers[0], field.views[2, 2]
    assert np.std(layer - 0.6 * scene[2, 2]) < np.std(before - 0.6 * scene[2, 2]) / 2


def test_strength_and_mask_scale_the_removal(glass):
    simulated, cleared = glass
    mask = np.zeros((SHAPE[0] // 2, SHAPE[1] // 2), bool)
    mask[:, :40] = True
    partial = seethru.clear(simulated.photos, strength=0.25, only=mask)
    np.testing.assert_allclose(partial.image[:, :78], (0.75 * cleared.before + 0.25 * cleared.image)[:, :78], atol=1e-6)
    np.testing.assert_array_equal(partial.image[:, 82:], cleared.before[:, 82:])
    assert not partial.removed[:, 82:].any()


def test_scene_2_matches_swapped_result(glass):
    simulated, cleared = glass
    np.testing.assert_array_equal(seethru.clear(simulated.photos, scene=2).image, cleared.removed)
    np.testing.assert_array_equal(cleared.swapped().removed, cleared.image)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strength": 1.5}, "from 0 to 1"),
        ({"reference": 2}, "from 0 to 1, not 2"),
        ({"reference": "absent.png"}, "file name"),
        ({"scene": 3}, "1 or 2"),
        ({"only": np.ones((50, 50))}, "same proportions"),
        ({"flatten": [1, 2, 3]}, "four"),
        ({"flatten": [0, 0, 5, 5, 9, 9, 20, 20]}, "rectangle"),
        ({"obstruction": "occluder"}, "three or more"),
        ({"capture": "light-field"}, "given as files"),
    ],
)
def test_invalid_options_are_rejected(glass, options, message):
    with pytest.raises(seethru.InputError, match=message):
        seethru.clear(glass[0].photos, **options)
