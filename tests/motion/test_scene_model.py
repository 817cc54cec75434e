"""Sweeps past a scene with depth edges: its motion, and the verification of what is in front of it."""

import cv2
import numpy as np
import pytest
from helpers.metrics import compute_psnr

import seethru
from seethru._core.srgb import from_linear, to_linear
from seethru._imgproc.warping import make_pixel_grid
from seethru._motion.config import DepthConfig, EvidenceConfig
from seethru._motion.scene_depth import SceneMatcher
from seethru._motion.sequence import FrameStack
from seethru._motion.verification import compare_losses
from seethru.simulation.pictures import picture

SHAPE = (120, 160)
MARGIN = 40
STEPS = np.array([(-2, 0.4), (-0.9, 0.1), (0, 0), (1.1, 0.2), (2, 0.6)])  # camera positions
OBJECT_DISPARITY = 3
OBJECT_WINDOW = np.s_[30:90, 40:85]


def load_canvas(name):
    return to_linear(picture(name, (SHAPE[0] + 2 * MARGIN, SHAPE[1] + 2 * MARGIN)), "srgb")


def translate_canvas(canvas, disparity):
    transforms = [np.column_stack([np.eye(2), disparity * step - MARGIN]) for step in STEPS]
    return np.stack([cv2.warpAffine(canvas, matrix, SHAPE[::-1]).reshape(*SHAPE, -1) for matrix in transforms])


def render_deep_scene(backdrop_disparity=1.5):
    mask = np.zeros(SHAPE, np.float32)
    mask[OBJECT_WINDOW] = 1
    opacity = translate_canvas(np.pad(mask, MARGIN), backdrop_disparity + OBJECT_DISPARITY)
    foreground = translate_canvas(load_canvas("astronaut"), backdrop_disparity + OBJECT_DISPARITY)
    return 0.7 * (
        opacity * foreground + (1 - opacity) * translate_canvas(load_canvas("motorcycle"), backdrop_disparity)
    )


def render_reflection_on_right():
    canvas = load_canvas("coffee")
    canvas[:, : MARGIN + 90] = 0
    return 0.35 * translate_canvas(cv2.GaussianBlur(canvas, (0, 0), 1), -7)


def encode_frames(linear):
    noise = np.random.default_rng(0).normal(0, 0.003, linear.shape).astype(np.float32)
    return (from_linear(linear.clip(0, 1), "srgb") + noise).clip(0, 1)


def test_depth_map_follows_an_object_to_its_outline():
    order = [2, 1, 3, 0, 4]
    frames = FrameStack(render_deep_scene(0)[order], np.ones((5, *SHAPE), np.float32))
    motion = SceneMatcher(frames, np.tile(np.eye(3), (5, 1, 1)), DepthConfig()).estimate_motion()
    expected = np.zeros((*SHAPE, 2))
    expected[OBJECT_WINDOW] = OBJECT_DISPARITY * STEPS[4]
    errors = np.linalg.norm(motion.compute_sampling_map(4) - make_pixel_grid(SHAPE) - expected, axis=2)
    assert np.mean(errors < 1) > 0.9
    assert np.mean(errors[OBJECT_WINDOW] < 1) > 0.85


def test_object_in_front_of_a_backdrop_is_not_an_obstruction():
    frames = encode_frames(render_deep_scene())
    result = seethru.clear(frames)
    assert (result.obstruction, result.trust) == ("none", "fair")
    np.testing.assert_array_equal(result.image, frames[2])


@pytest.mark.parametrize("direction", [1, -1], ids=["forward", "reversed"])
def test_reflection_is_removed_without_changing_the_rest(direction):
    scene = render_deep_scene()
    frames, expected = encode_frames(scene + render_reflection_on_right()), from_linear(scene[2], "srgb")
    result = seethru.clear(frames[::direction])
    assert result.obstruction == "reflection"
    assert compute_psnr(result.image, expected) > compute_psnr(frames[2], expected) + 6
    assert np.mean(np.abs(result.image - frames[2])[:, :80].max(2) > 0.04) < 0.08


def test_fence_and_reflection_are_removed_together():
    scene = 0.7 * translate_canvas(load_canvas("motorcycle"), 1.5)
    y, x = np.indices((SHAPE[0] + 2 * MARGIN, SHAPE[1] + 2 * MARGIN))
    opacity = translate_canvas(np.float32(((x + y) % 71 < 5) | ((x - y) % 71 < 5)), 8)
    with_reflection = scene + 0.3 * translate_canvas(load_canvas("astronaut"), -5)
    result = seethru.clear(encode_frames((1 - opacity) * with_reflection + 0.01 * opacity))
    expected = from_linear(scene[2], "srgb")
    assert result.obstruction == "both"
    assert compute_psnr(result.image, expected) > compute_psnr(from_linear(with_reflection[2], "srgb"), expected) + 1


def test_local_evidence_ignores_regions_that_got_worse_or_that_depth_alone_improves():
    null_loss, loss, loss_without_layer = np.ones((3, 60, 300), np.float32)
    loss[:, :100], loss[:, 100:200], loss[:, 200:], loss_without_layer[:, 200:] = 0, 3, 0, 0
    evidence = compare_losses(loss, null_loss, loss_without_layer, EvidenceConfig(region_cost=0.25))
    assert evidence.mean == pytest.approx(0, abs=1e-6)
    assert evidence.local == pytest.approx(0.75 / 3, abs=0.02)
    assert not evidence.region_mask[:, 100:].any()
