"""Recognizing occluded objects, and rejecting impostors."""

import json

import cv2
import numpy as np
import pytest
from helpers.lens_array_scenes import (
    ARRAY,
    ENROLLED_NAMES,
    NEAR_MM,
    OTHER_ARRAY,
    PIXELS,
    Z_MM,
    build_gallery,
    make_card_plane,
    make_object_plane,
    simulate_capture,
)
from helpers.lenslet_sensor import record_lenslet_frames
from helpers.metrics import compute_psnr

from seethru import Gallery, InputError, LensArray, LightField, read_light_field, recognize, refocus, reveal
from seethru._core.diagnostics import DiagnosticCode
from seethru._core.images import Encoding
from seethru._io.image_writer import write_image
from seethru._recognition.config import RecognitionConfig
from seethru._recognition.matching import TemplateMatcher, calibrate_margin
from seethru._recognition.plane_image import PlaneImage
from seethru.simulation import Plane, pick_up, subject, tree
from seethru.simulation.hidden_object import make_leaves_plane


def simulate_occluded_capture(target, **options):
    return simulate_capture(target, make_leaves_plane(z_mm=NEAR_MM), noise=0.01, **options)


@pytest.mark.parametrize("name", ENROLLED_NAMES)
def test_enrolled_object_is_recognized_at_another_depth_and_position(name):
    match = recognize(simulate_occluded_capture(make_object_plane(name, 66, centre_mm=(3.2, -1))), build_gallery())
    assert match.name == next(iter(match.scores)) == name
    assert list(match.scores.values()) == sorted(match.scores.values(), reverse=True)
    assert (match.z_mm, match.shift_mm) == (pytest.approx(66, abs=1), pytest.approx((3.2, -1), abs=2.3))
    assert json.loads(json.dumps(match.report()))["score"] >= match.threshold
    assert (match.diagnostics[0].code, match.diagnostics[0].subject) == (DiagnosticCode.OBJECT_RECOGNIZED, name)


@pytest.mark.parametrize("name", ["profile", "rocket"])
def test_impostor_is_rejected(name):
    match = recognize(simulate_occluded_capture(make_object_plane(name)), build_gallery())
    assert match.name is None
    assert max(match.scores.values()) < match.threshold
    assert match.diagnostics[0].code is DiagnosticCode.OBJECT_UNKNOWN


def test_single_photo_gallery_accepts_only_its_object():
    gallery = Gallery.train({"astronaut": subject()}, array=ARRAY, pixels=PIXELS, z_mm=Z_MM)
    assert [recognize(simulate_occluded_capture(make_object_plane(name)), gallery).name for name in ENROLLED_NAMES] == [
        "astronaut",
        None,
        None,
    ]


def test_only_visible_pixels_are_scored():
    altered = subject().copy()
    altered[105:135, 105:135] = 1  # behind the card
    gallery = Gallery.train({"original": subject(), "altered": altered}, array=ARRAY, pixels=PIXELS, z_mm=Z_MM)
    match = recognize(simulate_capture(make_object_plane(), make_card_plane()), gallery)
    assert match.seen < 0.95
    assert match.scores["altered"] == pytest.approx(match.scores["original"], abs=0.01)


def test_color_capture_from_another_array_matches_grayscale_gallery():
    other_array = LensArray(lenses=(14, 20), pitch_mm=2.0, gap_mm=4.0)
    field = simulate_capture(
        make_object_plane("cat face", colour=True, width_mm=32.4), tree(z_mm=NEAR_MM), array=other_array, pixels=32
    )
    assert recognize(field, build_gallery()).name == "cat face"


def test_color_distinguishes_objects_of_same_shape():
    cup = subject("coffee", colour=True)
    gallery = Gallery.train({"red": cup, "blue": cup[..., ::-1]}, array=ARRAY, pixels=PIXELS, z_mm=Z_MM)
    assert recognize(simulate_capture(Plane(cup[..., ::-1], Z_MM)), gallery).name == "blue"


def test_small_objects_are_compared_at_their_scale():
    gallery = Gallery.train(
        {name: simulate_capture(make_object_plane(name, width_mm=18)) for name in ENROLLED_NAMES[:2]}, z_mm=Z_MM
    )
    assert [
        recognize(simulate_capture(make_object_plane(name, width_mm=18)), gallery).name for name in ENROLLED_NAMES
    ] == [*ENROLLED_NAMES[:2], None]


def test_object_in_front_of_wall_is_recognized():
    assert (
        recognize(
            simulate_capture(make_object_plane(), make_object_plane("brick", 150, width_mm=150)), build_gallery()
        ).name
        == "face"
    )


def test_similar_gallery_entries_raise_required_margin():
    config = RecognitionConfig()

    def compute_required_margin(images):
        templates = [PlaneImage(image[::4, ::4, None], np.ones((60, 60), bool), 30) for image in images]
        return calibrate_margin(
            TemplateMatcher(templates, config, use_color=False).compare, templates, np.arange(len(images)), config
        )

    dissimilar_images = [
        subject(name) for name in ("coffee", "rocket", "tissue", "coins", "brick", "moon", "page", "retina")
    ]
    similar_images = [0.5 * subject() + 0.5 * image for image in dissimilar_images[:5]]
    assert compute_required_margin(similar_images + dissimilar_images[5:]) > compute_required_margin(dissimilar_images)


@pytest.mark.parametrize("calibration_source", ["white", "corners", "capture"])
def test_object_is_recognized_with_offset_rotated_fractional_lens_grid(tmp_path, calibration_source):
    ideal = pick_up([make_object_plane("cat face", 64), tree(z_mm=NEAR_MM)], ARRAY, pixels=PIXELS, samples=2)
    frames = record_lenslet_frames(ideal.views, "elemental", pitch=25.4, degrees=0.8, vignetting=0.3)
    write_image(tmp_path / "capture.png", frames.capture, Encoding(bits=16))
    calibration_options = {
        "white": {"white": frames.white, "dark": frames.dark},
        "corners": {"corners": frames.corners},
        "capture": {},
    }
    field = read_light_field(
        tmp_path / "capture.png", layout="elemental", geometry=ARRAY, **calibration_options[calibration_source]
    )
    match = recognize(field, build_gallery())
    assert (match.name, match.z_mm) == ("cat face", pytest.approx(64, rel=0.03))


@pytest.mark.parametrize(("name", "degrees"), [("face", 20), ("cat face", -14), ("rocket", 20)])
def test_rotated_object_is_recognized_and_rotated_impostor_is_rejected(name, degrees):
    rotated = cv2.warpAffine(subject(name), cv2.getRotationMatrix2D((119.5, 119.5), -degrees, 1), (240, 240))
    match = recognize(simulate_occluded_capture(Plane(rotated, Z_MM)), build_gallery())
    assert match.name == (name if name in ENROLLED_NAMES else None)
    assert match.name is None or match.degrees == pytest.approx(degrees, abs=7)


@pytest.mark.parametrize("near_mm", [NEAR_MM, 11])
def test_recursive_pca_score_is_correlation_peak(near_mm):
    field = simulate_capture(make_object_plane("cat face"), tree(z_mm=near_mm, foliage=0.2))
    match = recognize(field, build_gallery(), method="recursive-pca")
    assert (match.name, match.trust) == ("cat face", "good")
    assert match.remarks == ()
    assert match.correlation.shape == tuple(2 * side - 1 for side in match.template.shape)
    assert match.correlation.max() == pytest.approx(match.scores["cat face"], abs=1e-4)


@pytest.mark.parametrize("method", ["auto", "recursive-pca"])
def test_captures_by_different_arrays_are_compared_at_true_size(method):
    def make_plane(name, z_mm=Z_MM, width_mm=28, **options):
        return make_object_plane(name, z_mm, width_mm=width_mm, **options)

    captures = {
        "face": simulate_capture(make_plane("face")),
        "cat face": simulate_capture(make_plane("cat face"), array=OTHER_ARRAY, pixels=20),
    }
    gallery = Gallery.train(captures, z_mm=Z_MM)
    probe_array = LensArray(lenses=(20, 22), pitch_mm=1.6, gap_mm=5.0)
    planes = [make_plane(name, 66, centre_mm=(2, -1)) for name in ("face", "cat face", "rocket")]
    fields = [simulate_occluded_capture(plane, array=probe_array, pixels=26) for plane in planes]
    fields.append(simulate_capture(make_plane("face", width_mm=16), array=probe_array, pixels=26))
    assert [recognize(field, gallery, method=method).name for field in fields] == ["face", "cat face", None, None]


def test_small_object_in_gallery_of_large_ones_is_compared_without_its_surroundings():
    def make_plane(name, centre_mm):
        return make_object_plane(name, 30, width_mm=11, centre_mm=centre_mm)

    captures = {"large": make_object_plane("coffee"), "small": make_plane("face", (-6, 4))}
    gallery = Gallery.train({name: simulate_capture(plane) for name, plane in captures.items()})
    clutter = make_plane("brick", (10, -8))
    match = recognize(simulate_capture(make_plane("face", (-3, 5)), clutter), gallery)
    assert (match.name, match.shift_mm) == ("small", pytest.approx((3, 1), abs=1))
    assert recognize(simulate_capture(make_plane("profile", (-6, 4))), gallery).name is None


@pytest.mark.parametrize("width_mm", [14, 22])
def test_object_is_enrolled_without_its_backdrop(tmp_path, width_mm):
    def simulate_scene(name, wall_name):
        plane = make_object_plane(name, 30, width_mm=width_mm, centre_mm=(3, -2))
        return simulate_capture(plane, make_object_plane(wall_name, 70, width_mm=70))

    Gallery.train({"face": simulate_scene("face", "gravel")}).save(tmp_path / "known.gallery")
    gallery = Gallery.load(tmp_path / "known.gallery")
    assert gallery.z_mm == pytest.approx(30, abs=1)
    pixel_mm = ARRAY.pitch_mm / PIXELS * 30 / ARRAY.gap_mm
    assert gallery.templates["face"][0].shape == pytest.approx((width_mm / pixel_mm,) * 2, rel=0.2)
    assert recognize(simulate_scene("face", "brick"), gallery).name == "face"
    assert recognize(simulate_scene("coffee", "gravel"), gallery).name is None


def test_recursive_pca_restores_capture_by_another_array():
    plane = make_object_plane("cat face", 66, width_mm=32.4, centre_mm=(2, -1))
    expected = refocus(simulate_capture(plane, array=OTHER_ARRAY), z_mm=66)
    field = simulate_occluded_capture(plane, array=OTHER_ARRAY)
    result = reveal(field, z_mm=66, gallery=build_gallery(), method="recursive-pca")
    assert compute_psnr(result.image, expected) > compute_psnr(refocus(field, z_mm=66), expected) + 10
    assert result.facts["iterations"] > 1


def test_light_field_without_geometry_is_rejected():
    with pytest.raises(InputError, match="no geometry"):
        recognize(LightField(np.zeros((3, 3, 20, 20))), build_gallery())
