"""The motion engine's components: layer motions, plane search, optical flow and the compiled kernels."""

from dataclasses import replace

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from seethru._imgproc.warping import Window, make_pixel_grid
from seethru._motion.compositing import compute_geometric_median
from seethru._motion.config import MotionConfig
from seethru._motion.layer_motion import LayerMotion, remap_image
from seethru._motion.occluder import compute_occluder_votes
from seethru._motion.optical_flow import refine_flow
from seethru._motion.planes import find_dominant_plane, find_layer_planes
from seethru._motion.reflection_solver import ReflectionProblem, solve_reflection
from seethru._motion.sequence import FrameStack
from seethru.simulation.pictures import picture

CONFIG = MotionConfig()
SEEDS = st.integers(0, 2**32 - 1)


def make_random_motion(seed, shape=(40, 60), margin=(0, 0)):
    rng = np.random.default_rng(seed)
    homographies = np.eye(3) + rng.uniform(-1, 1, (3, 3, 3)) * [[0.03, 0.03, 4], [0.03, 0.03, 4], [1e-4, 1e-4, 0]]
    return replace(
        LayerMotion.from_homographies(homographies, shape, margin),
        flows=rng.uniform(-1, 1, (3, 2, 3, 2)).astype(np.float32),
    )


def shift_image(image, x, y):
    return remap_image(image, make_pixel_grid(image.shape) - np.float32([x, y]), cv2.INTER_CUBIC)


@given(SEEDS)
def test_inverse_map_inverts_sampling_map(seed):
    motion = make_random_motion(seed)
    np.testing.assert_allclose(
        motion.compute_inverse_map(0, motion.compute_sampling_map(0)), make_pixel_grid(motion.frame_shape), atol=0.05
    )


@given(SEEDS)
def test_window_sampling_map_matches_full_frame(seed):
    motion = make_random_motion(seed)
    np.testing.assert_allclose(
        motion.compute_sampling_map(2, Window(7, 9, (20, 30), (40, 60))),
        motion.compute_sampling_map(2)[7:27, 9:39],
        atol=0.05,
    )


@given(SEEDS, st.integers(0, 12), st.integers(0, 12))
def test_resizing_preserves_motion(seed, rows, columns):
    motion = make_random_motion(seed, margin=(rows, columns))
    np.testing.assert_allclose(
        (motion.resize_to((120, 180)).compute_sampling_map(0)[1::3, 1::3] - 1) / 3,
        motion.compute_sampling_map(0),
        atol=0.05,
    )


def test_planes_of_two_additive_layers_are_recovered():
    strong, weak = (picture(name, (150, 200), colour=False) for name in ("motorcycle", "astronaut"))
    steps, neighbor_indices = [0, -1, 1, -2, 2], [0, 0, 0, 1, 2]
    linear = np.stack([0.8 * shift_image(strong, 3 * n, n) + 0.2 * shift_image(weak, -5 * n, 2 * n) for n in steps])
    frames = FrameStack(linear[..., None], np.ones_like(linear))
    planes = find_layer_planes(
        frames, find_dominant_plane(frames, neighbor_indices, CONFIG)[0], neighbor_indices, CONFIG
    )
    for plane, step in (planes.scene, (3, 1)), (planes.foreground, (-5, 2)):
        displacements = [
            LayerMotion.from_homographies(plane, frames.shape).compute_sampling_map(n)[75, 100] - (100, 75)
            for n in range(5)
        ]
        np.testing.assert_allclose(displacements, np.outer(steps, step), atol=0.5)


def test_flow_recovers_translation_and_ignores_masked_pixels():
    image = picture("gravel", (96, 128), colour=False)
    frames = np.stack([shift_image(image, 2.3 * n, -1.4 * n) for n in (0, -1, 1)])[..., None]
    valid_weight = np.ones(frames.shape[:3], np.float32)
    frames[2, :, 60:70], valid_weight[2, :, 60:70] = 1, 0
    identity_motion = LayerMotion.from_homographies(np.tile(np.eye(3), (3, 1, 1)), image.shape)
    motion = refine_flow(
        identity_motion, frames, valid_weight, levels=(4, 4, 2, 2, 1, 1), smoothness_weight=0.3, config=CONFIG
    )
    error = np.abs(motion.compute_sampling_map(2) - make_pixel_grid(image.shape) - (2.3, -1.4))
    assert error[12:-12, 12:-12].max() < 0.2


@given(SEEDS, st.integers(1, 3))
def test_geometric_median_matches_numpy_reference(seed, channel_count):
    rng = np.random.default_rng(seed)
    samples, weights = rng.random((5, 3, 7, channel_count), np.float32), rng.random((5, 3, 7), np.float32)
    irls_weights = weights
    for _ in range(6):
        expected = (irls_weights[..., None] * samples).sum(0) / irls_weights.sum(0)[..., None]
        irls_weights = weights / np.sqrt(np.square(samples - expected).sum(-1) + channel_count * 0.02**2)
    np.testing.assert_allclose(compute_geometric_median(samples, weights, 0.02), expected, atol=1e-4)


@given(SEEDS)
def test_occluder_votes_match_numpy_reference(seed):
    rng = np.random.default_rng(seed)
    (samples, backgrounds), weights = rng.random((2, 4, 3, 5, 3), np.float32), rng.random((4, 3, 5), np.float32)
    normalized_weights = (weights / weights.sum(0))[..., None]
    sample_deviations, background_deviations = (
        values - (normalized_weights * values).sum(0) for values in (samples, backgrounds)
    )
    transmittance = (
        (normalized_weights * sample_deviations * background_deviations).sum((0, 3))
        / (normalized_weights * background_deviations**2).sum((0, 3))
    ).clip(0, CONFIG.occluder.max_transmittance)[..., None]
    scene_error, occluder_error = (
        np.square(samples - backgrounds).mean(-1).clip(0, CONFIG.occluder.outlier_error**2),
        np.square(sample_deviations - transmittance * background_deviations).mean(-1),
    )
    expected = (weights * (scene_error - occluder_error) / (scene_error + occluder_error + 0.1**2)).sum(0) / (
        weights.sum(0) + 0.5
    )
    votes, prediction = compute_occluder_votes(samples, backgrounds, weights, MotionConfig(noise_std=0.1))
    np.testing.assert_allclose(votes, expected, atol=1e-4)
    expected_prediction = (samples - sample_deviations + transmittance * background_deviations)[0]
    np.testing.assert_allclose(prediction, expected_prediction, atol=1e-4)


def test_reflection_solver_matches_dense_least_squares():
    rng, size, frame_count = np.random.default_rng(0), 6, 3
    aligned, weights = rng.random((frame_count, 8, 8, 1), np.float32), rng.random((frame_count, 8, 8), np.float32)
    sampling_maps = rng.uniform(0, size - 1.01, (frame_count, 8, 8, 2)).astype(np.float32)
    edge_weights, prior_weights, prior_rhs = rng.uniform(0.1, 1, (3, size, size)).astype(np.float32)

    taps = (1 - np.abs(sampling_maps[..., None] - np.arange(size))).clip(0)
    reflection_rows = (taps[..., 1, :, None] * taps[..., 0, None, :]).reshape(frame_count, 8, 8, -1)
    y, x = (2 * np.indices((8, 8)) + 1) / 8 - 1
    gain_basis = aligned.mean(0) * np.dstack([np.ones_like(x), x, y])
    gain_rows = np.einsum("nm,yxk->nyxmk", np.eye(frame_count)[:, 1:], gain_basis).reshape(frame_count, 8, 8, -1)
    rows = np.concatenate([reflection_rows, gain_rows], -1)
    rows -= (rows * weights[..., None]).sum(0) / weights.sum(0)[..., None]
    rows, basis, pixels = rows.reshape(weights.size, -1), np.eye(size**2).reshape(size, size, -1), slice(size**2)
    normal_matrix, rhs = rows.T * weights.ravel() @ rows, rows.T @ (weights * aligned[..., 0]).ravel()
    normal_matrix[pixels, pixels] += np.diag(prior_weights.ravel())
    rhs[pixels] += prior_rhs.ravel()
    for axis in (0, 1):
        differences = np.diff(basis, axis=axis, append=basis.take([-1], axis)).reshape(size**2, -1)
        normal_matrix[pixels, pixels] += differences.T * edge_weights.ravel() @ differences
    expected = np.linalg.solve(normal_matrix, rhs)

    problem = ReflectionProblem(
        aligned, sampling_maps, weights, edge_weights, prior_weights[..., None], prior_rhs[..., None]
    )
    reflection, gain_errors = solve_reflection(problem, np.zeros((size, size, 1), np.float32), 25)
    np.testing.assert_allclose(np.append(reflection, gain_errors[1:]), expected, atol=1e-3)
