"""Galleries, recognition and recursive PCA, with camera grids and posed cameras."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers.lens_array_scenes import ARRAY, PIXELS, Z_MM, make_object_plane, simulate_capture
from helpers.light_field_scenes import CAMERAS, CANVAS, FENCE, make_posed_field, render_scene
from helpers.metrics import compute_psnr

from seethru import Gallery, paper, recognize, refocus, reveal
from seethru._recognition.config import RecognitionConfig
from seethru._recognition.object_planes import find_disparity_peaks
from seethru.simulation import Layer, picture, subject

ENROLLED_NAMES = ("face", "cat face", "coffee")


@cache
def render_object_scene(name, z_mm, *, is_occluded=False):
    """Render an object 200 mm wide in front of a wall, optionally behind a fence."""
    margin = round((CANVAS[0] - 200 * 112 / z_mm) / 2)
    image = cv2.resize(subject(name, colour=True), (CANVAS[0] - 2 * margin,) * 2, interpolation=cv2.INTER_AREA)
    card = Layer(
        np.pad(image, [(margin,), (margin,), (0,)]), 1120 / z_mm, opacity=np.pad(np.ones(image.shape[:2]), margin)
    )
    wall = Layer(picture("gravel", CANVAS), 0.8)
    return render_scene([wall, card], [replace(FENCE, disparity=9.3)] if is_occluded else [], geometry=CAMERAS)


@cache
def build_camera_gallery():
    return Gallery.train({name: render_object_scene(name, 280).field for name in ENROLLED_NAMES})


@pytest.mark.parametrize("name", [*ENROLLED_NAMES[:2], "rocket"])
@pytest.mark.parametrize(
    "convert_field", [lambda field: field, lambda field: make_posed_field(field.views)], ids=["grid", "poses"]
)
def test_enrolled_object_is_recognized_at_another_distance_and_impostor_is_rejected(name, convert_field):
    match = recognize(convert_field(render_object_scene(name, 340, is_occluded=True).field), build_camera_gallery())
    assert match.name == (name if name in ENROLLED_NAMES else None)
    assert (match.trust, match.z_mm) == ("good", pytest.approx(340, rel=0.02))


def test_recursive_pca_restores_and_recognizes_object():
    simulated = render_object_scene("cat face", 340, is_occluded=True)
    result = reveal(simulated.field, gallery=build_camera_gallery(), method="recursive-pca")
    center = np.s_[28:84, 28:84]
    refocused = paper.ciir(simulated.field, z_mm=340)
    np.testing.assert_array_equal(refocused, refocus(simulated.field, z_mm=340))
    assert (
        compute_psnr(result.image[center], simulated.scene[center])
        > compute_psnr(refocused[center], simulated.scene[center]) + 6
    )
    assert recognize(simulated.field, build_camera_gallery(), method="recursive-pca").name == "cat face"


def test_camera_gallery_survives_save_and_load(tmp_path):
    build_camera_gallery().save(tmp_path / "objects.gallery")
    loaded = Gallery.load(tmp_path / "objects.gallery")
    assert (loaded.array, loaded.z_mm) == (None, pytest.approx(280, rel=0.02))
    np.testing.assert_equal(loaded.templates, build_camera_gallery().templates)


def test_gallery_of_photos_with_known_width_matches_camera_capture():
    gallery = Gallery.train({name: subject(name) for name in ENROLLED_NAMES}, extent_mm=200, z_mm=280)
    assert recognize(render_object_scene("face", 340, is_occluded=True).field, gallery).name == "face"


@pytest.mark.parametrize(
    ("method", "name", "expected_name", "expected_scores"),
    [
        ("auto", "cat face", "cat face", {"cat face": 0.957, "face": 0.179}),
        ("auto", "rocket", None, {"cat face": 0.047, "face": 0.068}),
        ("recursive-pca", "cat face", "cat face", {"cat face": 0.958, "face": 0.185}),
    ],
)
def test_version_2_file_gives_the_answers_of_release_0_2(method, name, expected_name, expected_scores):
    gallery = Gallery.load(Path(__file__).with_name("version-2.gallery"))
    match = recognize(render_object_scene(name, 340, is_occluded=True).field, gallery, method=method)
    assert (match.name, match.scores) == (expected_name, pytest.approx(expected_scores, abs=0.03))


def test_object_with_little_parallax_against_its_backdrop_is_enrolled_and_recognized():
    def render_field(name, z_mm):
        margin = round((CANVAS[0] - 400 * 112 / z_mm) / 2)
        image = cv2.resize(subject(name, colour=True), (CANVAS[0] - 2 * margin,) * 2, interpolation=cv2.INTER_AREA)
        opacity = np.pad(np.ones(image.shape[:2]), margin)
        card = Layer(np.pad(image, [(margin,), (margin,), (0,)]), 1120 / z_mm, opacity=opacity)
        return render_scene([Layer(picture("gravel", CANVAS), 0.5), card], geometry=CAMERAS, grid=(3, 3)).field

    gallery = Gallery.train({"face": render_field("face", 640)})
    assert gallery.z_mm == pytest.approx(640, rel=0.08)
    assert gallery.templates["face"][0].shape[:2] == pytest.approx((70, 70), abs=6)
    assert [recognize(render_field(name, 600), gallery).name for name in ("face", "coffee")] == ["face", None]


def test_floor_is_not_a_disparity_peak():
    rng = np.random.default_rng(0)
    disparities = np.concatenate([rng.normal(1, 0.02, 4000), rng.normal(4, 0.15, 1000), rng.uniform(1, 9, 5000)])
    assert find_disparity_peaks(disparities, 10_000, 0.1, RecognitionConfig()) == pytest.approx([4, 1], abs=0.1)


@pytest.mark.parametrize("method", ["auto", "recursive-pca"])
def test_objects_of_very_different_sizes_share_a_gallery(method):
    gallery = Gallery.train({"face": subject(), "cup": subject("coffee")}, array=ARRAY, pixels=PIXELS, z_mm=Z_MM)
    lens_field = simulate_capture(make_object_plane())
    expected_score = recognize(lens_field, gallery, method=method).scores["face"]
    gallery.add({"cat": render_object_scene("cat face", 280).field})
    match = recognize(lens_field, gallery, method=method)
    assert (match.name, match.scores["face"]) == ("face", pytest.approx(expected_score, abs=0.01))
    assert recognize(render_object_scene("cat face", 340, is_occluded=True).field, gallery, method=method).name == "cat"
