"""Fitting, saving and applying a linear mixing."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers.metrics import compute_psnr
from helpers.mixtures import GLASS_MIXING, SHAPE, expand_mixing, make_layers, simulate_photos
from hypothesis import given
from hypothesis import strategies as st

from seethru import InputError, Mixing, OutputError, fit_mixing, separate
from seethru._separation.unmixing import UNMIXING_HALO, unmix_images
from seethru.simulation.mixtures import mix_layers

VERSION_1_PATH = Path(__file__).with_name("mixing-v1.json")


@pytest.fixture(scope="module")
def images():
    weights = expand_mixing(1.5 * GLASS_MIXING) * np.ones((SHAPE[1], 1))
    weights[0, 1] *= np.linspace(0.4, 1.6, SHAPE[1])[:, None]
    return simulate_photos(weights)[0]


@pytest.fixture(scope="module")
def mixing(images):
    return fit_mixing(images)


def test_saved_mixing_reproduces_layers(tmp_path, images, mixing):
    path = tmp_path / "rig.json"
    mixing.save(path)
    assert Mixing.load(path).report() == mixing.report()
    reused = separate(images, model=path)
    np.testing.assert_array_equal(reused.layers, separate(images).layers)
    assert reused.report()["reused"]
    with pytest.raises(OutputError):
        mixing.save(path)


def test_mixing_preserves_scale_on_other_images():
    mixing = fit_mixing(mix_layers(make_layers(), GLASS_MIXING))
    other_layers = 0.3 * make_layers(4)[2:]
    assert (
        compute_psnr(
            mixing.apply(mix_layers(other_layers, GLASS_MIXING)),
            other_layers * GLASS_MIXING.max(0)[:, None, None, None],
        )
        > 55
    )


@pytest.mark.parametrize("denoise", [False, True])
def test_window_matches_full_image_inside_halo(images, mixing, denoise):
    assert mixing.model.has_drift and mixing.trust.clipped
    full_layers = unmix_images(mixing.model, images, denoise=denoise)
    window = unmix_images(
        mixing.model, images[:, 16:136, 40:].copy(), origin=(16, 40), frame_shape=SHAPE, denoise=denoise
    )
    np.testing.assert_allclose(
        window[:, UNMIXING_HALO:-UNMIXING_HALO, UNMIXING_HALO:],
        full_layers[:, 16 + UNMIXING_HALO : 136 - UNMIXING_HALO, 40 + UNMIXING_HALO :],
        atol=2e-5,
    )


def test_incompatible_images_and_options_are_rejected(images, mixing):
    with pytest.raises(InputError, match="2 colour photos, not 2 grey"):
        mixing.apply(images[..., 0])
    with pytest.raises(InputError, match="with a model"):
        separate(images, model=mixing, layers=2)
    with pytest.raises(InputError, match="not a mosaic"):
        separate(images, model=mixing, capture="mosaic")


def test_version_1_file_loads():
    truth = make_layers(2, False)
    layers = Mixing.load(VERSION_1_PATH).apply(mix_layers(truth, GLASS_MIXING), denoise=False)
    assert compute_psnr(layers, truth * GLASS_MIXING.max(0)[:, None, None]) > 50


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "newer"), ({"format": "rig"}, "not a mixing file"), ({"noise": [1]}, "damaged.*noise")],
)
def test_invalid_files_are_rejected(tmp_path, change, message):
    (tmp_path / "bad.json").write_text(json.dumps(json.loads(VERSION_1_PATH.read_text()) | change))
    with pytest.raises(InputError, match=rf"bad\.json.*{message}"):
        Mixing.load(tmp_path / "bad.json")


json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=3), lambda x: st.lists(x, max_size=3)
)


@pytest.mark.parametrize("name", json.loads(VERSION_1_PATH.read_text()))
@given(value=json_values)
def test_corrupt_entry_is_rejected_or_loads(tmp_path_factory, name, value):
    path = tmp_path_factory.mktemp("fuzz") / "fuzzed.json"
    path.write_text(json.dumps(json.loads(VERSION_1_PATH.read_text()) | {name: value}))
    try:
        assert Mixing.load(path).verdict
    except InputError as error:
        assert "fuzzed.json" in str(error)
