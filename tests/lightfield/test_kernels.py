"""Each kernel against a NumPy reference implementation or an analytic result."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from seethru._lightfield.back_projection import splat_labels
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.cost_kernels import MAX_COST, sample_half_pixel_phases
from seethru._lightfield.disparity import align_discontinuities_to_edges, smooth_weighted_least_squares
from seethru._lightfield.plane_sweep import prepare_plane_sweep
from seethru._lightfield.projection import Projection, compute_grid_offsets, make_grid_projection, project_points
from seethru._lightfield.robust_fusion import FULL_OCCLUSION, ColorWeightTable, fuse_rays_robustly
from seethru._lightfield.sgm import aggregate_costs_sgm, refine_subpixel
from seethru._lightfield.view_set import create_view_set

CONFIG = LightFieldConfig()
seeds = st.integers(0, 99)


@given(seed=seeds)
def test_half_pixel_phases_match_quadratic_spline(seed):
    plane, phases = np.random.default_rng(seed).integers(0, 256, (7, 9), np.uint8), np.empty((2, 2, 7, 9), np.uint8)
    sample_half_pixel_phases(plane, phases)
    padded, (y, x) = np.pad(plane.astype(float), 2, "edge"), np.indices(plane.shape) + 2
    for offset_y, offset_x in np.ndindex(2, 2):
        expected = map_coordinates(padded, [y + offset_y / 2, x + offset_x / 2], order=2, prefilter=False)
        np.testing.assert_allclose(phases[offset_y, offset_x], expected, atol=0.51)


def compute_reference_cost_volume(sweep, tolerance, depth_buffers, is_chained):
    (y, x), costs = np.indices(sweep.shape), []
    for label, disparity in enumerate(sweep.disparities):
        cost_sum, ray_count = np.zeros((2, *sweep.shape))
        for n, homography in enumerate(sweep.projection.compute_homographies(disparity)):
            offset_x, offset_y = np.floor(2 * homography[:2, 2] + 0.5).astype(int)
            indices = y + offset_y // 2, x + offset_x // 2
            color = sweep.phases[n, :, offset_y % 2, offset_x % 2][:, *indices].astype(float)
            is_unoccluded = depth_buffers[n][indices] <= label
            if n == 0:
                anchor, has_anchor = color, is_unoccluded | (not is_chained)
                continue
            cost_sum += (is_unoccluded & has_anchor) * np.minimum(np.abs(color - anchor).mean(0) / tolerance, 1)
            ray_count += is_unoccluded & has_anchor
            if is_chained:
                anchor, has_anchor = np.where(is_unoccluded, color, anchor), has_anchor | is_unoccluded
        costs.append((cost_sum + CONFIG.unobserved_cost / 2) / (ray_count + 0.5))
    return MAX_COST * np.stack(costs, -1)


@given(seed=seeds, channels=st.sampled_from([1, 3]), is_chained=st.booleans())
def test_cost_volume_matches_numpy_reference(seed, channels, is_chained):
    rng = np.random.default_rng(seed)
    view_set = create_view_set(
        rng.integers(0, 256, (6, 18, 37, channels), np.uint8), None, make_grid_projection((2, 3), (18, 37)), 4, CONFIG
    )
    sweep = prepare_plane_sweep(
        view_set, view_set.select_distributed_views(6), rng.uniform(-2, 0) + np.arange(8) * 0.37, view_set.shape
    )
    depth_buffers = np.maximum(sweep.missing_mask, rng.integers(0, 8, sweep.missing_mask.shape, np.uint8))
    cost = sweep.compute_cost_volume(np.float32(40), depth_buffers=depth_buffers, is_chained=is_chained)
    np.testing.assert_allclose(cost, compute_reference_cost_volume(sweep, 40, depth_buffers, is_chained), atol=1.01)


def compute_reference_path_costs(cost, step, jump):
    """Return the SGM path costs forward along the first axis."""
    change = np.abs(np.subtract.outer(*[np.arange(cost.shape[2])] * 2))
    penalty, paths = np.select([change == 0, change == 1], [0, step], jump), [cost[0]]
    for line in cost[1:]:
        paths.append(line + (paths[-1][:, None] + penalty).min(2) - paths[-1].min(1, keepdims=True))
    return np.array(paths)


@given(seed=seeds, labels=st.integers(2, 40))
def test_sgm_matches_numpy_reference(seed, labels):
    cost = np.random.default_rng(seed).integers(0, MAX_COST + 1, (35, 6, labels), np.uint8)

    def sum_both_directions(volume):
        return sum(
            compute_reference_path_costs(volume[::direction].astype(int), 51, 510)[::direction] for direction in (1, -1)
        )

    expected = (sum_both_directions(cost) + sum_both_directions(cost.swapaxes(0, 1)).swapaxes(0, 1)).argmin(2)
    np.testing.assert_array_equal(
        aggregate_costs_sgm(cost, np.zeros((35, 6, 1), np.uint8), step_penalty=0.2, jump_penalty=2), expected
    )


@given(minimum=st.floats(1, 6))
def test_subpixel_refinement_finds_cost_minimum(minimum):
    cost = np.broadcast_to(40 * np.abs(np.arange(8) - minimum), (4, 5, 8)).round().astype(np.uint8, order="C")
    np.testing.assert_allclose(refine_subpixel(cost, cost.argmin(2).astype(np.uint8)), minimum, atol=0.05)


@given(seed=seeds)
def test_splat_labels_matches_numpy_reference(seed):
    rng = np.random.default_rng(seed)
    values, disparity = rng.integers(0, 9, (11, 13), np.uint8), rng.integers(-20, 20, (11, 13)) / 7
    (y, x), views = np.indices(values.shape), np.zeros((6, 11, 13), np.uint8)
    splat_labels(values, disparity, make_grid_projection((2, 3), (11, 13)), views)
    for (dx, dy), splatted in zip(compute_grid_offsets((2, 3)), views, strict=True):
        v, u = np.rint(y + disparity * dy).astype(int), np.rint(x + disparity * dx).astype(int)
        inside, expected = (v >= 0) & (v < 11) & (u >= 0) & (u < 13), np.zeros_like(values)
        np.maximum.at(expected, (v[inside], u[inside]), values[inside])
        np.testing.assert_array_equal(splatted, expected)


def test_project_points_applies_homography():
    projection = Projection(np.array([[[2, 0, 1], [0, 2, 0], [0.1, 0, 1]]]), np.array([[1.0, 0, 0]]), (8, 20))
    coordinates = project_points(projection, np.float32([[10, -20], [4, 0], [3, 0]]))
    np.testing.assert_allclose(coordinates[0], [[12, np.nan], [4, np.nan]])


def fuse_rays(views, occlusion=None, **options):
    occlusion = np.zeros(views.shape[:3], np.uint8) if occlusion is None else occlusion
    projection, shape = make_grid_projection((3, 3), views.shape[1:3]), views.shape[1:3]
    defaults = {"view_indices": np.arange(9), "gains": np.ones((9, 1)), "target_ray_count": 9}
    return fuse_rays_robustly(
        views, projection, np.full(shape, 0.3), np.ones(shape, bool), occlusion, **options | defaults
    )


def test_robust_fusion_rejects_minority_of_outliers():
    y, x = np.indices((20, 24))
    views = np.float32(
        [0.5 + 0.3 * np.sin((x - 0.3 * dx) / 2 + (y - 0.3 * dy) / 3) for dx, dy in compute_grid_offsets((3, 3))]
    )
    truth, views[[0, 4, 7]] = views[4].copy(), 2
    np.testing.assert_allclose(fuse_rays(views[..., None]).image[2:-2, 2:-2, 0], truth[2:-2, 2:-2], atol=0.01)


def test_occlusion_and_color_weights_override_majority_of_rays():
    views, occlusion = np.full((9, 8, 8, 1), 0.9, np.float32), np.zeros((9, 8, 8), np.uint8)
    views[:2], occlusion[2:] = 0.2, FULL_OCCLUSION
    assert fuse_rays(views, occlusion).image == pytest.approx(0.2)
    assert fuse_rays(views, occlusion).visibility == pytest.approx(2 / 9)
    dark_only = ColorWeightTable(np.float32([1, 0.01])[:, None, None] * np.ones((2, 2, 2), np.float32))
    assert fuse_rays(views, color_weights=dark_only).image == pytest.approx(0.2, abs=0.01)
    assert not fuse_rays(views, occlusion | FULL_OCCLUSION).visibility.any()


@given(seed=seeds)
def test_smoothing_one_line_solves_least_squares(seed):
    values, weight, edge_weights = np.random.default_rng(seed).uniform(0.1, 2, (3, 9, 1)).astype(np.float32)
    difference_operator = np.diff(np.eye(9), axis=0)
    expected = np.linalg.solve(
        np.diag(weight[:, 0]) + difference_operator.T @ (edge_weights[1:] * difference_operator), weight * values
    )
    np.testing.assert_allclose(
        smooth_weighted_least_squares(values, weight, np.array([edge_weights, 0 * edge_weights])), expected, rtol=1e-4
    )


def test_discontinuity_is_aligned_to_image_edge():
    x = np.indices((9, 24))[1]
    labels = align_discontinuities_to_edges(np.float32(10 * (x < 12)), np.uint8(100 * (x < 11))[..., None], 1.0, CONFIG)
    np.testing.assert_array_equal(labels, 10 * (x < 11))
