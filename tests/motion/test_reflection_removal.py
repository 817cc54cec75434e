"""Removing reflections from handheld sequences, and validating the sequences."""

import json

import numpy as np
import pytest
from helpers.diagnostics import get_codes
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import seethru
from seethru import DiagnosticCode
from seethru._core.srgb import to_linear
from seethru._core.tone_curve import ToneCurve
from seethru._motion.config import MotionConfig
from seethru._motion.layer_motion import LayerMotion
from seethru._motion.reflection_removal import remove_reflection
from seethru._motion.sequence import FrameStack
from seethru.simulation.pictures import picture
from seethru.simulation.sweeps import handheld_sweep

SHAPE = (150, 200)


def compute_psnr_gain(scene, frames, expected):
    input_psnr, output_psnr = (
        peak_signal_noise_ratio(expected, image, data_range=1) for image in (frames[len(frames) // 2], scene)
    )
    return output_psnr - input_psnr


def test_reflection_is_removed_and_returned_as_second_layer():
    sequence = handheld_sweep("reflection", shape=SHAPE, exposure=0.3, seed=1)
    result = seethru.separate((sequence.frames * 255).round().astype(np.uint8), capture="moving")
    assert compute_psnr_gain(result.layers[0], sequence.frames, sequence.scene) > 8
    assert np.corrcoef(result.layers[1].ravel(), sequence.obstruction.ravel())[0, 1] > 0.9
    assert result.layers.min() >= 0
    assert DiagnosticCode.LAYER_ORDER_AMBIGUOUS not in get_codes(result)
    assert json.loads(json.dumps(result.report()))["tone"] == "srgb"


@pytest.mark.parametrize("seed", [5, 7, 9])
@pytest.mark.slow
def test_dark_textureless_scene_is_selected_over_textured_reflection(seed):
    sequence = handheld_sweep("reflection", scene="rocket", reflected="motorcycle", shape=SHAPE, frames=4, seed=seed)
    result = seethru.separate(sequence.frames, capture="moving")
    assert compute_psnr_gain(result.layers[0], sequence.frames, sequence.scene) > 4


@pytest.mark.slow
def test_weak_reflection_is_tracked_despite_scene_parallax():
    options = {"travel": 0.12, "direction": 85, "depth": 0.28, "exposure": 0.16, "noise": 0.002}
    sequence = handheld_sweep("reflection", scene="retina", reflected="rocket", seed=1006, **options)
    assert (
        compute_psnr_gain(
            seethru.separate(sequence.frames, capture="moving").layers[0], sequence.frames, sequence.scene
        )
        > 3
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_camera_contrast_is_detected_and_inverted(seed):
    sequence = handheld_sweep("reflection", shape=SHAPE, strength=0.3, seed=seed)
    camera_curve = ToneCurve("srgb", tone_coefficients=(0.7, 0.0))
    frames, scene = (
        camera_curve.encode_in_place(to_linear(image, "srgb")) for image in (sequence.frames, sequence.scene)
    )
    result = seethru.separate(frames, capture="moving", tone="srgb")
    assert result.report()["bend"][0] > 0
    assert compute_psnr_gain(result.layers[0], frames, scene) > 8


def test_large_change_without_reflection_falls_back_to_reference_frame():
    scene = to_linear(picture("coffee", (96, 160)), "srgb") * 0.7 + 0.2
    linear = np.stack([scene] * 5)
    linear[1:, :, :60] *= 0.2  # the other frames have different, darker content here
    frames = FrameStack(linear, np.ones(linear.shape[:3], np.float32))
    motion = LayerMotion.from_homographies(np.tile(np.eye(3), (5, 1, 1)), frames.shape)
    removal = remove_reflection(frames, motion, None, np.zeros(frames.shape, np.float32), "median", MotionConfig())
    np.testing.assert_allclose(removal.fusion_maps.fuse_images(linear)[:, :50], scene[:, :50], atol=0.01)


def test_similar_layers_are_reported_as_ambiguous():
    first, second = picture("gravel", (130, 200)), picture("gravel", (130, 200))[::-1]
    frames = np.stack([first[:, 20 + x : 180 + x] + second[:, 20 - x : 180 - x] for x in (-8, -5, 0, 3, 9)]) / 2
    assert DiagnosticCode.LAYER_ORDER_AMBIGUOUS in get_codes(seethru.separate(frames, capture="moving"))


def test_linear_gray_frames_are_detected_as_linear():
    sequence = handheld_sweep("reflection", shape=SHAPE, frames=4, direction=70, noise=0.001, seed=2)
    frames, expected = (to_linear(image, "srgb")[..., 1] for image in (sequence.frames, sequence.scene))
    result = seethru.separate(frames, capture="moving")
    assert result.report()["tone"] == "linear"
    assert compute_psnr_gain(result.layers[0], frames, expected) > 8


@pytest.mark.slow
def test_frames_above_working_resolution_are_separated_at_full_resolution():
    sequence = handheld_sweep("reflection", shape=(390, 520), seed=3)
    result = seethru.separate(sequence.frames, capture="moving", tone="srgb")
    assert compute_psnr_gain(result.layers[0], sequence.frames, sequence.scene) > 8


def test_lexicographically_ordered_files_are_sorted_naturally(tmp_path):
    sequence = handheld_sweep("none", shape=(90, 120), frames=3, shake=2, seed=5)
    frames = (sequence.frames * 255).astype(np.uint8)
    for number, frame in enumerate(frames, 9):
        Image.fromarray(frame).save(tmp_path / f"frame{number}.png")
    result = seethru.separate(sorted(tmp_path.iterdir()), capture="moving")
    np.testing.assert_allclose(result.layers[0], frames[1] / 255, atol=1e-6)


def test_frame_without_reflection_is_unchanged():
    sequence = handheld_sweep("none", shape=SHAPE, depth=0.4, seed=4)
    result = seethru.separate(sequence.frames, capture="moving")
    np.testing.assert_array_equal(result.layers[0], sequence.frames[2])
    assert not result.layers[1].any()
    assert DiagnosticCode.NO_OBSTRUCTION_FOUND in get_codes(result)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_exposure_change_is_not_detected_as_reflection(seed):
    sequence = handheld_sweep("none", scene="tissue", shape=SHAPE, frames=3, exposure=0.25, seed=seed)
    assert seethru.clear(sequence.frames).report()["explained_share"] == 0


STATIC_CAMERA = {"shape": (90, 120), "travel": 0.002, "shake": 0.03}


@pytest.mark.parametrize(
    ("make_frames", "message"),
    [
        (lambda: handheld_sweep("reflection", **STATIC_CAMERA).frames, "too little movement"),
        (lambda: handheld_sweep("fence", **STATIC_CAMERA).frames[[0, 0, 0]], "too little movement"),
        (lambda: handheld_sweep(frames=2, **STATIC_CAMERA).frames, "3 to 30 frames, not 2"),
        (lambda: np.random.default_rng(0).random((31, 60, 60)), "3 to 30 frames, not 31"),
        (lambda: np.random.default_rng(0).random((3, 20, 60)), "not 60 x 20"),
        (lambda: np.random.default_rng(0).random((3, 120, 160)), "too little in common"),
        (lambda: np.zeros((3, 60, 60), np.uint8), "blank"),
    ],
)
def test_invalid_sequences_are_rejected(make_frames, message):
    with pytest.raises(seethru.InputError, match=message):
        seethru.separate(make_frames(), capture="moving")
    with pytest.raises(seethru.InputError, match=message):
        seethru.reveal(seethru.LightField.from_sweep(make_frames()))
