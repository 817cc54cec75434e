"""`reveal` on lens arrays, compared with refocusing the same object without an occluder."""

import cv2
import numpy as np
import pytest
from helpers.diagnostics import get_codes
from helpers.lens_array_scenes import (
    ARRAY,
    NEAR_MM,
    Z_MM,
    build_gallery,
    make_card_plane,
    make_object_plane,
    simulate_capture,
)

from seethru import DiagnosticCode, Gallery, InputError, LensArray, LightField, refocus, reveal
from seethru._api.paper.integral_imaging import psnr
from seethru.simulation import Plane, tree
from seethru.simulation.hidden_object import make_fence_plane, make_leaves_plane

NOISY_CAPTURE = {"samples": 2, "noise": 0.01}
WIDE_CAPTURE = {"array": LensArray(lenses=(10, 22), pitch_mm=1.8, gap_mm=5.0), "pixels": 32}


@pytest.mark.parametrize(
    ("target", "occluders", "capture_options", "min_psnr"),
    [
        (make_object_plane(), [tree(z_mm=NEAR_MM)], {}, 55),
        (make_object_plane(), [tree(z_mm=NEAR_MM)], NOISY_CAPTURE, 46),
        (make_object_plane(z_mm=67), [make_leaves_plane(z_mm=27.3)], NOISY_CAPTURE, 38),
        (make_object_plane(), [make_fence_plane(z_mm=22)], NOISY_CAPTURE, 42),
        (make_object_plane(z_mm=70), [make_fence_plane(z_mm=19), tree(z_mm=36)], NOISY_CAPTURE, 33),
        (make_object_plane(colour=True), [tree(z_mm=NEAR_MM, colour=True)], NOISY_CAPTURE, 46),
        (make_object_plane(width_mm=15), [tree(z_mm=NEAR_MM)], NOISY_CAPTURE, 41),
        (make_object_plane(), [make_fence_plane(z_mm=NEAR_MM)], WIDE_CAPTURE, 45),
    ],
    ids=["tree", "noise", "leaves", "fence", "two", "colour", "small", "wide"],
)
def test_depths_are_estimated_and_occluders_removed(target, occluders, capture_options, min_psnr):
    result = reveal(simulate_capture(target, *occluders, **capture_options))
    assert result.z_mm == pytest.approx(target.z_mm, rel=0.01)
    assert result.facts["occluders_mm"] == pytest.approx([plane.z_mm for plane in occluders], rel=0.04)
    truth = refocus(simulate_capture(target, **capture_options | {"noise": 0}), z_mm=result.z_mm)
    assert psnr(truth[result.seen > 0], result.image[result.seen > 0]) > min_psnr
    assert (result.seen > 0).mean() > 0.98


def test_opacity_and_visibility_match_ground_truth():
    plant = tree(z_mm=NEAR_MM)
    result = reveal(simulate_capture(make_object_plane(), plant), z_mm=Z_MM)
    silhouette = simulate_capture(Plane(np.ones((4, 4)), NEAR_MM, opacity=plant.opacity))
    assert np.abs(result.seen - (1 - refocus(silhouette, z_mm=Z_MM))).mean() < 0.06
    assert np.abs(result.occluder - cv2.resize(plant.opacity, (36, 36), interpolation=cv2.INTER_AREA)).mean() < 0.1


@pytest.mark.parametrize("noise", [0, 0.03])
def test_unoccluded_result_equals_refocus(noise):
    field = simulate_capture(make_object_plane(z_mm=55), noise=noise)
    result = reveal(field, z_mm=55)
    assert np.array_equal(result.image, refocus(field, z_mm=55))
    assert get_codes(result) == {DiagnosticCode.NO_OCCLUDER_FOUND}


def test_background_wall_is_not_selected_as_object():
    field = simulate_capture(
        make_object_plane(width_mm=20),
        make_object_plane("brick", 140, width_mm=90),
        make_fence_plane(z_mm=NEAR_MM),
        **NOISY_CAPTURE,
    )
    assert reveal(field).z_mm == pytest.approx(Z_MM, rel=0.02)


def test_cut_removes_only_nearer_layers():
    field = simulate_capture(make_object_plane(z_mm=70), make_fence_plane(z_mm=19), tree(z_mm=36))
    assert reveal(field, z_mm=70, cut_mm=25).facts["occluders_mm"] == pytest.approx([19], rel=0.04)
    assert reveal(field, cut_mm=50).z_mm == pytest.approx(70, rel=0.02)
    before_a_wall = simulate_capture(make_object_plane(width_mm=20), make_object_plane("brick", 140, width_mm=90))
    assert reveal(before_a_wall, cut_mm=30).z_mm == pytest.approx(Z_MM, rel=0.02)


def test_explicit_masks_are_used_unchanged():
    unoccluded, occluded = (
        simulate_capture(make_object_plane()),
        simulate_capture(make_object_plane(), tree(z_mm=NEAR_MM)),
    )
    result = reveal(occluded, z_mm=Z_MM, masks=occluded.views != unoccluded.views)
    assert np.allclose(result.image, refocus(unoccluded, z_mm=Z_MM), atol=1e-5)
    assert reveal(occluded, masks=np.zeros(occluded.views.shape), z_mm=Z_MM).seen.min() == 1


@pytest.mark.parametrize("is_textureless", [False, True])
def test_gallery_inpaints_only_unseen_pixels(is_textureless):
    shifted_object = make_object_plane(centre_mm=(1.3, -0.7))
    field, truth = (
        simulate_capture(shifted_object, make_card_plane(plain=is_textureless), **NOISY_CAPTURE),
        refocus(simulate_capture(shifted_object, samples=2), z_mm=Z_MM),
    )
    without_gallery, with_gallery = (reveal(field, z_mm=Z_MM, gallery=gallery) for gallery in (None, build_gallery()))
    unseen_mask = without_gallery.seen == 0
    assert unseen_mask[16:20, 16:20].all()
    assert np.array_equal(with_gallery.seen, without_gallery.seen)
    assert np.array_equal(with_gallery.image[~unseen_mask], without_gallery.image[~unseen_mask])
    assert (
        psnr(truth[unseen_mask], with_gallery.image[unseen_mask])
        > psnr(truth[unseen_mask], without_gallery.image[unseen_mask]) + 6
    )


def test_gallery_does_not_degrade_unenrolled_object():
    field, truth = (
        simulate_capture(make_object_plane("profile"), make_card_plane()),
        refocus(simulate_capture(make_object_plane("profile")), z_mm=Z_MM),
    )
    without_gallery, with_gallery = (
        reveal(field, z_mm=Z_MM, gallery=gallery).image for gallery in (None, build_gallery())
    )
    assert psnr(truth, with_gallery) > psnr(truth, without_gallery) - 1


def test_objects_side_by_side_are_kept_and_in_focus():
    near = make_object_plane("coffee", 40, width_mm=11, centre_mm=(-9, 0))
    far = make_object_plane(z_mm=70, width_mm=13, centre_mm=(8, 0))
    for occluders in ([], [make_leaves_plane(z_mm=20)]):
        result = reveal(simulate_capture(near, far, *occluders, **NOISY_CAPTURE))
        assert result.facts["occluders_mm"] == pytest.approx([plane.z_mm for plane in occluders], rel=0.04)
        for plane, columns in ((near, np.s_[:18]), (far, np.s_[18:])):
            expected = refocus(simulate_capture(plane, samples=2), z_mm=plane.z_mm)
            expected, image = (
                cv2.resize(source, (36, 36), interpolation=cv2.INTER_AREA) for source in (expected, result.image)
            )
            assert np.corrcoef(expected[:, columns].ravel(), image[:, columns].ravel())[0, 1] > 0.98


def test_compact_object_that_hides_another_object_is_removed():
    result = reveal(simulate_capture(make_object_plane(), make_card_plane()))
    assert result.facts["occluders_mm"] == pytest.approx([NEAR_MM], rel=0.04)
    assert DiagnosticCode.SOLID_OBJECT_REMOVED in get_codes(result)


def test_object_before_wall_is_kept_and_wall_is_reported_as_alternative():
    small, wall = make_object_plane(width_mm=20), make_object_plane("gravel", 140, width_mm=150)
    result = reveal(simulate_capture(small, wall))
    assert (result.trust, result.facts["planes_mm"]) == ("fair", pytest.approx([Z_MM, 140], rel=0.03))
    assert result.z_mm == pytest.approx(Z_MM, rel=0.02)
    assert DiagnosticCode.FARTHER_PLANE_FOUND in get_codes(result)
    gallery = Gallery.train({"face": simulate_capture(small)}, z_mm=Z_MM)
    assert reveal(simulate_capture(small, wall), gallery=gallery).z_mm == pytest.approx(Z_MM, rel=0.02)
    wide = reveal(simulate_capture(make_object_plane(width_mm=42), make_object_plane("brick", 170, width_mm=200)))
    assert wide.z_mm == pytest.approx(Z_MM, rel=0.02)


def test_result_is_independent_of_thread_count_and_input_is_unchanged(monkeypatch):
    field = LightField(
        simulate_capture(make_object_plane(), tree(z_mm=NEAR_MM), **NOISY_CAPTURE).views / np.float32(255), ARRAY
    )
    original_views, images = field.views.copy(), []
    for threads in "13":
        monkeypatch.setenv("SEETHRU_THREADS", threads)
        images.append(reveal(field).image)
    assert np.array_equal(*images)
    assert np.array_equal(field.views, original_views)


@pytest.mark.parametrize(
    ("field", "options", "cause"),
    [
        (LightField(np.zeros((18, 18, 9, 9)), ARRAY), {}, "nothing comes into focus"),
        (LightField(np.random.default_rng(0).random((18, 18, 24, 24)), ARRAY), {}, "nothing comes into focus"),
        (LightField(simulate_capture(make_object_plane()).views[:, :, ::-1, ::-1], ARRAY), {}, "upright"),
        (LightField(simulate_capture(make_object_plane()).views.swapaxes(0, 1), ARRAY), {}, "swapped"),
        (
            LightField(simulate_capture(make_object_plane()).views[::-1], ARRAY),
            {"z_mm": Z_MM},
            "rows of lenses run the other way",
        ),
        (simulate_capture(make_object_plane()), {"cut_mm": 100}, "behind the cut"),
        (simulate_capture(make_object_plane()), {"z_mm": 1e-3}, "limit"),
        (simulate_capture(make_object_plane()), {"z_mm": Z_MM, "masks": np.ones((18, 18, 24, 24))}, "no view sees"),
        (simulate_capture(make_object_plane()), {"block": 4}, "does not apply without method"),
        (simulate_capture(make_object_plane()), {"method": "recursive-pca"}, "needs a gallery"),
        (simulate_capture(make_object_plane()), {"gallery": "known.gallery"}, "Gallery.load"),
    ],
)
def test_invalid_input_error_names_cause(field, options, cause):
    with pytest.raises(InputError, match=cause):
        reveal(field, **options)


def test_gallery_requires_geometry():
    with pytest.raises(InputError, match="no geometry"):
        reveal(LightField(np.zeros((3, 3, 9, 9))), gallery=build_gallery())
