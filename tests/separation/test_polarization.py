"""Detecting and separating a polarization sensor's frames."""

import io

import numpy as np
import pytest
from helpers.glass_scenes import load_linear_image, simulate_mosaic_frame
from helpers.metrics import compute_scaled_psnr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from scipy.ndimage import correlate

import seethru
from seethru._io.image_stack import load_images
from seethru._separation.demosaicing import combine_angles
from seethru._separation.polarization import extract_angle_images, resolve_pattern


@given(st.integers(4, 21), st.integers(4, 21), st.integers(1, 3), st.integers(0, 99))
def test_combine_angles_matches_reference(height, width, nodes, seed):
    rng = np.random.default_rng(seed)
    frame = rng.random((height, width), np.float32)
    weights = rng.normal(size=(nodes, nodes, 2, 4))
    offsets = rng.random(2)
    y, x = np.indices(frame.shape)
    masks = y % 2 * 2 + x % 2 == np.arange(4)[:, None, None]
    binomial_kernel = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 64
    smooth = np.array([correlate(frame * mask, binomial_kernel, mode="mirror") for mask in masks])
    angles = smooth + frame - (smooth * masks).sum(0) - 0.1
    weights_y, weights_x = (
        (1 - abs(np.linspace(0, nodes - 1, n)[:, None] - np.arange(nodes))).clip(0) for n in frame.shape
    )
    expected = np.einsum("yi,xj,ijkp,pyx->kyx", weights_y, weights_x, weights, angles) + offsets[:, None, None]
    actual = combine_angles(frame[..., None], weights[:, :, None], 0.1, offsets[None], 0)
    np.testing.assert_allclose(actual[..., 0], expected.clip(0), atol=1e-5)


def test_unpolarized_edges_have_lower_dolp_than_with_bilinear_demosaicing():
    frame, _ = simulate_mosaic_frame(degree=0)
    _, extras = extract_angle_images(load_images([frame + 0.05]), "90,45,135,0,mono")
    y, x = np.indices(frame.shape)
    linear_kernel = np.outer([1, 2, 1], [1, 2, 1]) / 4
    bilinear = [
        correlate((frame + 0.05) * (y % 2 * 2 + x % 2 == angle_index), linear_kernel, mode="mirror")
        for angle_index in range(4)
    ]
    bilinear_dolp = 2 * np.hypot(bilinear[3] - bilinear[0], bilinear[1] - bilinear[2]) / sum(bilinear)
    assert np.quantile(extras["degree-of-polarization"], 0.99) < np.quantile(bilinear_dolp, 0.99) / 2


def test_dolp_and_aolp_are_measured():
    intensities = 0.3 * (1 + 0.4 * np.cos(2 * np.radians(np.array([[0, 45], [135, 90]]) - 120)))
    frame = np.round(np.tile(intensities, (32, 32)) * 4000 + 200).astype(np.uint16)
    _, extras = extract_angle_images(load_images([frame]), pattern="0 45 / 135 90", black_level=200)
    np.testing.assert_allclose(extras["degree-of-polarization"], 0.4, atol=0.002)
    np.testing.assert_allclose(extras["angle-of-polarization"] * 180, 120, atol=0.2)


@pytest.mark.parametrize(("degree", "direction"), [(0.95, 0), (0.7, 30), (0.4, 115)])
def test_mono_frame_is_separated(degree, direction):
    frame, scene = simulate_mosaic_frame(degree=degree, direction=direction)
    result = seethru.separate([frame], capture="mosaic")
    assert compute_scaled_psnr(result.layers[0], scene) > 36
    assert result.extras["degree-of-polarization"].shape == frame.shape


@pytest.mark.parametrize(("bayer_order", "pattern"), [("RGGB", None), ("GRBG", None), ("BGGR", "bggr")])
def test_color_frame_is_separated_in_color(bayer_order, pattern):
    frame, scene = simulate_mosaic_frame(colours=bayer_order)
    assert compute_scaled_psnr(seethru.separate([frame], capture="mosaic", pattern=pattern).layers[0], scene) > 33


@pytest.mark.parametrize("noise", [0.006, 0.02])
def test_frame_noise_is_estimated(noise):
    frame = np.random.default_rng(1).normal(simulate_mosaic_frame()[0] + 0.1, noise)
    assert seethru.fit_mixing([frame], capture="mosaic").report()["noise"] == pytest.approx(noise, rel=0.2)


def test_saved_mosaic_mixing_reproduces_layers(tmp_path):
    frame = np.round(simulate_mosaic_frame(degrees=(0, 45, 135, 90))[0] * 4000 + 64).astype(np.uint16)
    result = seethru.separate(
        [frame], capture="mosaic", pattern="0,45,135,90", black_level=64, denoise=False, method="linear"
    )
    result.model.save(tmp_path / "rig.json")
    reapplied = seethru.Mixing.load(tmp_path / "rig.json").apply([frame], denoise=False)
    np.testing.assert_allclose(reapplied, result.layers, atol=1e-6)


@pytest.mark.parametrize("bayer_order", [None, "RGGB"])
def test_layers_are_written_with_a_linear_profile(tmp_path, bayer_order):
    frame = np.round(255 * simulate_mosaic_frame((96, 128), colours=bayer_order)[0].clip(0, 1)).astype(np.uint8)
    layer, _, degree, *_ = seethru.separate_to_files([frame], tmp_path / "out", capture="mosaic").paths
    stack = load_images(layer)
    assert (stack.encoding.bits, load_images(degree).encoding.profile) == (16, None)
    gray = Image.new("RGB" if bayer_order else "L", (1, 1), "#373737")
    srgb = ImageCms.profileToProfile(
        gray, io.BytesIO(stack.encoding.profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
    )
    np.testing.assert_allclose(srgb.getpixel((0, 0)), 128, atol=2)


def test_missing_pixels_are_filled_and_reported():
    frame, scene = simulate_mosaic_frame()
    frame[100:103, 50:53] = np.nan
    result = seethru.separate([frame], capture="mosaic")
    assert compute_scaled_psnr(result.layers[0], scene) > 36
    assert result.extras["seen"][101, 51] == 0


@pytest.mark.parametrize("crop", [(0, 1), (1, 0), (1, 1)])
def test_bayer_offset_of_cropped_frame_is_detected(crop):
    frame, scene = (array[crop[0] :, crop[1] :] for array in simulate_mosaic_frame(colours="RGGB"))
    result = seethru.separate([frame])
    assert result.report()["pattern"].endswith(f"RGGB+{crop[0]}{crop[1]}")
    assert compute_scaled_psnr(result.layers[0], scene) > 32
    with pytest.raises(seethru.InputError, match="crop them alike"):
        seethru.separate(
            [frame], model=seethru.fit_mixing([simulate_mosaic_frame(colours="RGGB")[0]], capture="mosaic")
        )


def test_single_image_is_classified_as_mosaic_only_with_polarizer_pattern():
    image = load_linear_image("coffee", (240, 320))
    y, x = np.indices(image.shape[:2])
    for frame in (
        simulate_mosaic_frame()[0],
        simulate_mosaic_frame(direction=0)[0],
        simulate_mosaic_frame(colours="RGGB")[0],
    ):
        assert seethru.separate([frame]).report()["capture"] == "mosaic"
        with pytest.raises(seethru.InputError, match='capture="mosaic'):
            seethru.separate([frame], capture="fixed")
    for frame in (image, image[..., 0], image[y, x, y % 2 + x % 2]):
        with pytest.raises(seethru.InputError, match="only one photo"):
            seethru.separate([frame])


@pytest.mark.parametrize("pattern", ["0,45,90", "0,45,90,90", "RGB", "RGGB mono", "-45,0,45,90", "²"])
def test_invalid_pattern_is_rejected(pattern):
    with pytest.raises(seethru.InputError, match="pattern must"):
        resolve_pattern(load_images([simulate_mosaic_frame()[0]]), pattern)


def test_unusable_frames_are_rejected():
    frame = simulate_mosaic_frame()[0]
    cases = [
        ("one raw frame", [frame, frame], {}),
        ("too small", [frame[:10]], {}),
        ("in colour", [load_linear_image("coffee", (80, 80))], {}),
        ("black_level must", [frame], {"black_level": -1}),
        ("nothing above", [frame], {"black_level": 4096}),
        ("no polarized light", [simulate_mosaic_frame(degree=0)[0]], {}),
        ("no polarized light", [np.full((80, 80), 90, np.uint8)], {}),
    ]
    for message, frames, options in cases:
        with pytest.raises(seethru.InputError, match=message):
            seethru.separate(frames, capture="mosaic", **options)
