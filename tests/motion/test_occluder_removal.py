"""Removing occluders from handheld sequences."""

import numpy as np
import pytest
from helpers.diagnostics import get_codes
from helpers.metrics import compute_psnr

import seethru
from seethru import DiagnosticCode
from seethru._core.tone_curve import ToneCurve
from seethru._io.image_stack import load_images
from seethru._motion.analysis import analyze_motion
from seethru._motion.config import MotionConfig
from seethru._motion.planes import compute_plane_displacements, find_planes_by_opacity
from seethru.simulation.pictures import picture
from seethru.simulation.sweeps import handheld_sweep

SHAPE = (150, 200)


def reveal_frames(frames, **options):
    return seethru.reveal(seethru.LightField.from_sweep(frames), **options)


@pytest.fixture(scope="module")
def fence_case():
    sequence = handheld_sweep("fence", shape=SHAPE, exposure=0.3, seed=1)
    sequence.frames.flags.writeable = False
    return sequence, reveal_frames(sequence.frames)


def test_fence_is_removed_and_masked(fence_case):
    sequence, result = fence_case
    assert compute_psnr(result.image, sequence.scene) > compute_psnr(sequence.frames[2], sequence.scene) + 10
    assert result.occluder[sequence.obstruction > 0.5].mean() > 0.95
    assert result.occluder[sequence.obstruction < 0.001].mean() < 0.2
    assert result.report()["reference_frame"] == 3


def test_unoccluded_pixels_are_unchanged(fence_case):
    sequence, result = fence_case
    unoccluded_mask = result.occluder == 0
    assert unoccluded_mask.mean() > 0.4
    np.testing.assert_array_equal(result.image[unoccluded_mask], sequence.frames[2][unoccluded_mask])
    assert result.seen[unoccluded_mask].min() > 0


def test_result_is_independent_of_thread_count(fence_case, monkeypatch):
    monkeypatch.setenv("SEETHRU_THREADS", "1")
    np.testing.assert_array_equal(reveal_frames(fence_case[0].frames).image, fence_case[1].image)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.slow
def test_fence_plane_is_recovered_from_predicted_opacity(seed):
    frames = handheld_sweep("fence", shape=SHAPE, seed=seed).frames
    analysis = analyze_motion(load_images(frames), 2, ToneCurve("srgb"), MotionConfig())
    expected, prediction = analysis.selector.find_occluder_planes()
    planes = find_planes_by_opacity(
        analysis.frames, expected.scene, prediction, analysis.sequence.neighbor_indices, analysis.config
    )
    assert compute_plane_displacements(planes.scene, expected.scene, SHAPE).mean() < 1.5
    assert compute_plane_displacements(planes.foreground, expected.foreground, SHAPE).mean() < 1.5


def test_fence_is_detected_without_options(fence_case):
    sequence = fence_case[0]
    result = seethru.clear(sequence.frames)
    assert result.obstruction == "occluder"
    assert compute_psnr(result.image, sequence.scene) > compute_psnr(sequence.frames[2], sequence.scene) + 10


@pytest.mark.slow
def test_occluder_with_more_edges_is_not_selected_as_scene():
    sequence = handheld_sweep("leaves", scene="rocket", shape=SHAPE, travel=0.25, direction=100, frames=6, seed=2)
    assert compute_psnr(reveal_frames(sequence.frames).image, sequence.scene) > 32


@pytest.mark.slow
def test_masts_against_textureless_sky_are_not_selected_as_occluder():
    options = {"frames": 4, "travel": 0.09, "direction": 228, "depth": 0, "shake": 1.8, "exposure": 0.17}
    sequence = handheld_sweep("fence", scene="rocket", noise=0.005, seed=912, **options)
    result = reveal_frames(sequence.frames)
    assert result.occluder[sequence.obstruction > 0.5].mean() > 0.8
    assert compute_psnr(result.image, sequence.scene) > compute_psnr(sequence.frames[2], sequence.scene) + 2


def test_wires_parallel_to_camera_motion_are_marked_as_inpainted():
    sequence = handheld_sweep("fence", shape=SHAPE, travel=0.08, direction=45, frames=3, seed=3)
    result = reveal_frames(sequence.frames)
    inpainted_mask = result.seen == 0
    assert inpainted_mask.mean() > 0.02
    assert result.occluder[inpainted_mask].min() > 0.5
    assert DiagnosticCode.PIXELS_INPAINTED in get_codes(result)


@pytest.mark.parametrize("scale", [4095, 255.0], ids=["12 bits in 16", "floats to 255"])
@pytest.mark.slow
def test_gray_frames_are_accepted_in_any_value_range(scale):
    sequence = handheld_sweep("fence", shape=SHAPE, colour=False, seed=4)
    frames = (sequence.frames * scale).astype(np.uint16 if scale == 4095 else np.float64)
    result = reveal_frames(frames)
    assert result.image.shape == SHAPE
    assert result.image.dtype == (np.float32 if scale == 4095 else np.float64)
    assert compute_psnr(result.image * (65535 if scale == 4095 else 1) / scale, sequence.scene) > 29


def test_unobstructed_frame_is_unchanged():
    sequence = handheld_sweep("none", shape=SHAPE, depth=0.4, seed=5)
    result = reveal_frames(sequence.frames)
    np.testing.assert_array_equal(result.image, sequence.frames[2])
    assert not result.occluder.any()
    assert result.seen.min() == 1


def test_explicit_masks_select_the_removed_pixels():
    sequence = handheld_sweep("none", shape=SHAPE, depth=0.4, seed=6)
    masks = np.zeros((5, *SHAPE), bool)
    for n, mask in enumerate(masks):
        mask[:, 40 + 25 * n : 52 + 25 * n] = True
    result = reveal_frames(np.where(masks[..., None], 1, sequence.frames), masks=masks[None])
    np.testing.assert_array_equal(result.occluder, masks[2])
    assert compute_psnr(result.image[masks[2]], sequence.scene[masks[2]]) > 25


def test_unrelated_frame_is_dropped(fence_case):
    sequence = fence_case[0]
    result = reveal_frames([picture("coffee", SHAPE), *sequence.frames[1:]])
    assert result.report()["frames_left_out"] == [1]
    assert compute_psnr(result.image, sequence.scene) > 27
