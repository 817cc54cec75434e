"""Enrollment, and the gallery file format."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers.lens_array_scenes import (
    ARRAY,
    ENROLLED_NAMES,
    OTHER_ARRAY,
    Z_MM,
    build_gallery,
    make_object_plane,
    simulate_capture,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from seethru import Gallery, InputError, LensArray, LightField, OutputError, recognize
from seethru._api.paper.integral_imaging import psnr
from seethru.simulation import subject

VERSION_1_PATH = Path(__file__).with_name("version-1.gallery")


def test_adding_to_saved_gallery_equals_retraining(tmp_path):
    first, *remaining = ({name: [simulate_capture(make_object_plane(name))]} for name in ENROLLED_NAMES)
    Gallery.train(first, z_mm=Z_MM).save(tmp_path / "first")
    Gallery.load(tmp_path / "first").add(remaining[0] | remaining[1], z_mm=Z_MM).save(tmp_path / "extended")
    build_gallery().save(tmp_path / "retrained")
    assert (tmp_path / "extended").read_bytes() == (tmp_path / "retrained").read_bytes()
    field = simulate_capture(make_object_plane("coffee"))
    assert recognize(field, Gallery.load(tmp_path / "extended")).report() == recognize(field, build_gallery()).report()


def test_version_1_file_is_readable():
    gallery = Gallery.load(VERSION_1_PATH)
    assert (gallery.counts, gallery.z_mm) == ({"astronaut": 1, "Kätzchen": 1}, 20)
    assert gallery.array == LensArray(lenses=(6, 6), pitch_mm=2, gap_mm=8)


@pytest.mark.parametrize(
    ("method", "name", "expected_name", "expected_scores"),
    [
        ("auto", "cat face", "Kätzchen", {"Kätzchen": 0.934, "astronaut": 0.216}),
        ("auto", "rocket", None, {"Kätzchen": 0.148, "astronaut": 0.108}),
        ("recursive-pca", "cat face", "Kätzchen", {"Kätzchen": 1.0, "astronaut": 0.197}),
        ("recursive-pca", "rocket", None, {"Kätzchen": 0.208, "astronaut": 0.250}),
    ],
)
def test_version_1_file_gives_the_answers_of_release_0_2(method, name, expected_name, expected_scores):
    gallery = Gallery.load(VERSION_1_PATH)
    field = simulate_capture(make_object_plane(name, 20), array=gallery.array, pixels=12)
    match = recognize(field, gallery, z_mm=20, method=method)
    assert (match.name, match.scores) == (expected_name, pytest.approx(expected_scores, abs=0.03))


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_version_is_saved_unchanged(tmp_path, version):
    def read_members(path):
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    stored_path = VERSION_1_PATH.with_name(f"version-{version}.gallery")
    Gallery.load(stored_path).save(tmp_path / "copy")
    assert read_members(tmp_path / "copy") == read_members(stored_path)


def test_captures_by_different_arrays_survive_save_add_and_remove(tmp_path):
    captures = {
        "face": simulate_capture(make_object_plane()),
        "cat": simulate_capture(make_object_plane("cat face"), array=OTHER_ARRAY, pixels=20),
    }
    gallery = Gallery.train(captures, z_mm=Z_MM)
    gallery.save(tmp_path / "trained")
    Gallery.train({"face": captures["face"]}, z_mm=Z_MM).add({"cat": captures["cat"]}, z_mm=Z_MM).save(
        tmp_path / "added"
    )
    assert (tmp_path / "trained").read_bytes() == (tmp_path / "added").read_bytes()
    with zipfile.ZipFile(tmp_path / "trained") as archive:
        assert json.loads(archive.read("gallery.json"))["version"] == 3
    Gallery.load(tmp_path / "trained").remove("face").save(tmp_path / "reduced")
    np.testing.assert_equal(Gallery.load(tmp_path / "reduced").templates, {"cat": gallery.templates["cat"]})


def test_removing_a_name_equals_training_without_it(tmp_path):
    captures = {name: [simulate_capture(make_object_plane(name))] * 2 for name in ENROLLED_NAMES}
    gallery = Gallery.train(captures, z_mm=Z_MM)
    field = captures.pop("face")[0]
    assert recognize(field, gallery).name == "face"
    assert recognize(field, gallery.remove("face")).name is None
    gallery.save(tmp_path / "reduced")
    Gallery.train(captures, z_mm=Z_MM).save(tmp_path / "retrained")
    assert (tmp_path / "reduced").read_bytes() == (tmp_path / "retrained").read_bytes()
    with pytest.raises(InputError, match="no name 'face'"):
        gallery.remove("face")


def test_capture_distance_is_estimated_and_reused_for_photos():
    gallery = Gallery.train({"captured": simulate_capture(make_object_plane(z_mm=52))}).add({"photo": subject()})
    assert gallery.z_mm == pytest.approx(52, abs=0.5)
    assert psnr(gallery.templates["captured"][0], gallery.templates["photo"][0]) > 33


def test_missing_rays_do_not_darken_template():
    complete_capture = simulate_capture(make_object_plane())
    valid_mask = np.random.default_rng(0).random(complete_capture.views.shape) > 0.2
    gallery = Gallery.train(
        {"face": LightField(complete_capture.views * valid_mask, ARRAY, valid=valid_mask)}, z_mm=Z_MM
    )
    assert psnr(build_gallery().templates["face"][0], gallery.templates["face"][0]) > 60


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ({}, "at least one name"),
        ({"a": []}, "no captures"),
        ({3: subject()}, "must be text"),
        ({"a": np.zeros((20, 20))}, "'a'.*blank"),
        ({"a": "absent.png"}, "does not exist"),
        ({"a": LightField(np.zeros((3, 3, 9, 9)))}, "no geometry"),
    ],
)
def test_invalid_examples_are_rejected(examples, message):
    with pytest.raises(InputError, match=message):
        Gallery.train(examples, z_mm=Z_MM)


def test_save_replaces_existing_file_only_with_force(tmp_path):
    (path := tmp_path / "objects.gallery").write_text("mine")
    with pytest.raises(OutputError):
        build_gallery().save(path)
    build_gallery().save(path, force=True)
    assert Gallery.load(path).names == list(ENROLLED_NAMES)


def write_modified_gallery(path, changes, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(VERSION_1_PATH) as source, zipfile.ZipFile(path, "w", compression) as target:
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, json.dumps(json.loads(content) | changes) if name.endswith("json") else content)
    return path


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4}, "version 4.*upgrade"),
        ({"format": "other"}, "not a gallery"),
        ({"view_shape": [100_000, 100_000]}, "does not match"),
        ({"extent_mm": 1e9}, "limit"),
        ({"captures": []}, "at least one capture"),
        ({"captures": [{"name": "a", "z_mm": 20, "channels": 1, "type": "object"}]}, "damaged"),
    ],
)
def test_newer_or_invalid_description_is_rejected(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        Gallery.load(write_modified_gallery(tmp_path / "modified", changes))


def test_compressed_archive_is_rejected(tmp_path):
    with pytest.raises(InputError, match="not compressed"):
        Gallery.load(write_modified_gallery(tmp_path / "packed", {}, zipfile.ZIP_DEFLATED))


@settings(max_examples=150)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_corrupted_file_is_rejected_or_reads_identically(tmp_path_factory, relative_offset, flipped_bits):
    content = bytearray(VERSION_1_PATH.read_bytes())
    offset = int(relative_offset * len(content))
    content[offset] ^= flipped_bits
    (path := tmp_path_factory.getbasetemp() / "damaged.gallery").write_bytes(
        content if flipped_bits else content[:offset]
    )
    try:
        templates = Gallery.load(path).templates
    except InputError as error:
        assert str(path) in str(error)
    else:
        np.testing.assert_equal(templates, Gallery.load(VERSION_1_PATH).templates)


def test_importing_gallery_loads_no_engine():
    code = "import sys, seethru._api.gallery; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numba", "cv2", "scipy", "seethru._recognition.gallery"}.intersection(modules)
