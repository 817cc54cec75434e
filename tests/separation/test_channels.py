"""Unmixing a microscope's channels, from arrays and from OME-TIFF."""

import cv2
import numpy as np
import pytest
import tifffile
from helpers.diagnostics import get_codes

import seethru
from seethru import DiagnosticCode, InputError
from seethru._io.image_stack import load_images

MIXING = np.array([[1, 0.3, 0.02], [0.25, 1, 0.2], [0.03, 0.35, 1]])
NAMES = ["DAPI", "GFP <488/520>", "Cy5 µ"]


def make_dyes(seed=0, shape=(96, 112)):
    """Return three images of sparse spots. The last is the brightest, and the first the dimmest."""
    spots = np.random.default_rng(seed).random((3, *shape)) > 0.99
    dyes = np.array([cv2.GaussianBlur(np.float32(image), (0, 0), 1.3) for image in spots])
    return dyes * np.reshape([40_000, 60_000, 100_000], (3, 1, 1))


def record_channels(dyes, mixing=MIXING):
    signal = np.einsum("ck,...kyx->...cyx", mixing, dyes)
    return np.uint16(signal + np.random.default_rng(1).normal(100, 8, signal.shape))


def assert_matches_dyes(layers, dyes):
    error = layers - dyes
    assert (error.std((-2, -1)) < 0.05 * dyes.std((-2, -1))).all()


def test_layers_keep_the_order_and_scale_of_their_channels():
    dyes = make_dyes()
    channels = record_channels(dyes)
    result = seethru.separate(channels)
    assert_matches_dyes(65535 * result.layers, dyes)
    assert get_codes(result) == {DiagnosticCode.CHANNELS_UNMIXED}
    np.testing.assert_allclose(seethru.fit_mixing(channels).matrix[..., 0], MIXING, atol=0.02)
    np.testing.assert_allclose(seethru.separate(channels, scene=2).mixing[..., 0], MIXING[:, [1, 0, 2]], atol=0.02)


def test_layer_that_is_equally_strong_in_every_image_is_still_the_scene():
    dyes = make_dyes()[:2]
    result = seethru.separate(record_channels(dyes, np.array([[1, 1], [0.2, 1]])), method="linear")
    assert_matches_dyes(65535 * result.layers[0], dyes[1])
    assert result.names == ("Layer 1", "Layer 2")


def test_weakly_related_channels_are_warped_only_on_request():
    dyes = make_dyes(shape=(160, 160))
    neighboring_dye = dyes[1] + 0.9 * np.roll(dyes[0], 2, 1)
    channels = record_channels(np.array([dyes[0], neighboring_dye]), np.eye(2))
    assert seethru.separate(channels).facts["motion_px"] == [0, 0]
    assert seethru.separate(channels, align=True).facts["motion_px"][1] == pytest.approx(2, abs=0.3)


def test_align_false_never_resamples():
    photos = seethru.simulation.glass_photos(shape=(96, 128)).photos
    photos = [photos[0], np.roll(photos[1], 1, 1)]
    assert seethru.separate(photos, align=False, method="cyclic").facts["motion_px"] == [0, 0]
    with pytest.raises(InputError, match="must be aligned"):
        seethru.separate(photos, align=False, capture="two-sided")


def test_ome_tiff_keeps_its_names_and_ignores_its_thumbnail(tmp_path):
    dyes = make_dyes()
    metadata = {"axes": "CYX", "Channel": {"Name": NAMES}, "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5}
    with tifffile.TiffWriter(path := tmp_path / "cells.ome.tif") as writer:
        writer.write(record_channels(dyes), photometric="minisblack", metadata=metadata)
        writer.write(np.zeros((12, 14, 3), np.uint8), metadata={"Name": "thumbnail"})
    result = seethru.separate(path)
    assert list(result.names) == result.report()["channels"] == NAMES
    result.save(tmp_path / "out")
    with tifffile.TiffFile(tmp_path / "out" / "layers.ome.tif") as tiff:
        assert_matches_dyes(tiff.asarray(), dyes)
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
    assert [channel["Name"] for channel in pixels["Channel"]] == NAMES
    assert (pixels["PhysicalSizeX"], pixels["PhysicalSizeY"]) == (0.25, 0.5)


@pytest.mark.parametrize("axes", ["TZCYX", "CTZYX", "imagej", "positions"])
def test_slices_share_one_mixing(tmp_path, axes):
    dyes = np.array([make_dyes(seed, (64, 64)) for seed in range(6)]).reshape(2, 3, 3, 64, 64)
    channels, path = record_channels(dyes), tmp_path / "volume.ome.tif"
    options = {"photometric": "minisblack", "metadata": {"axes": axes, "PhysicalSizeZ": 2.5}}
    if axes == "imagej":
        path = tmp_path / "volume.tif"
        tifffile.imwrite(path, channels, imagej=True, metadata={"axes": "TZCYX", "spacing": 2.5, "unit": "um"})
    elif axes == "positions":
        with tifffile.TiffWriter(path) as writer:
            for volume in channels:
                writer.write(volume, **options | {"metadata": {"axes": "ZCYX", "PhysicalSizeZ": 2.5}})
    else:
        tifffile.imwrite(path, np.moveaxis(channels, 2, axes.index("C")), **options)
    written = seethru.separate_to_files(path, tmp_path / "out", denoise=False)
    assert [path.name for path in written.paths] == ["layers.ome.tif", "mixing.json"]
    with tifffile.TiffFile(written.paths[0]) as tiff:
        assert tiff.series[0].axes == ("ZCYX" if axes == "positions" else "TZCYX")
        assert 'PhysicalSizeZ="2.5"' in tiff.ome_metadata
        assert_matches_dyes(np.reshape([series.asarray() for series in tiff.series], dyes.shape), dyes)
    with pytest.raises(InputError, match="separate_to_files"):
        load_images(path)


def test_missing_pixels_in_a_slice_are_marked(tmp_path):
    channels = np.float32(record_channels(np.array([make_dyes(seed, (64, 64)) for seed in range(2)])) / 65535)
    channels[1, :, 10, 20] = np.nan
    tifffile.imwrite(path := tmp_path / "a.ome.tif", channels, photometric="minisblack", metadata={"axes": "ZCYX"})
    seethru.separate_to_files(path, tmp_path / "out", denoise=False)
    assert np.argwhere(tifffile.imread(tmp_path / "out" / "seen.ome.tif") == 0).tolist() == [[1, 10, 20]]


def test_fewer_dyes_than_declared_channels_are_named_after_their_channels(tmp_path):
    dyes = make_dyes()[::2]
    channels, metadata = record_channels(dyes, MIXING[:, ::2]), {"axes": "CYX", "Channel": {"Name": NAMES}}
    tifffile.imwrite(tmp_path / "a.ome.tif", channels, photometric="minisblack", metadata=metadata)
    result = seethru.separate(tmp_path / "a.ome.tif")
    assert list(result.names) == NAMES[::2]
    assert_matches_dyes(65535 * result.layers, dyes)


def test_spill_over_pair_on_a_dark_field_keeps_its_order():
    dyes = make_dyes()[:2]
    result = seethru.separate(record_channels(dyes, np.array([[1, 0.65], [0, 1]])))
    assert_matches_dyes(65535 * result.layers, dyes)
