"""The gather kernels, compared with a NumPy reference implementation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from seethru._core.geometry import LensArray
from seethru._lightfield.gather import gather_rays
from seethru._lightfield.projection import Projection, make_grid_projection, make_lens_array_projection


def gather_with_numpy(views, projection, disparity):
    y, x = np.indices(projection.shape)
    value_sum, coverage_count = np.zeros((*projection.shape, views.shape[3])), np.zeros(projection.shape)
    for n, view in enumerate(views / 255):
        point = np.stack([x, y, np.ones_like(x)], -1) @ projection.base[n].T
        point = point + np.multiply.outer(disparity, projection.parallax[n])
        u, v = point[..., 0] / point[..., 2], point[..., 1] / point[..., 2]
        is_inside = (u >= -0.5) & (u <= view.shape[1] - 0.5) & (v >= -0.5) & (v <= view.shape[0] - 0.5)
        for k in range(view.shape[2]):
            value_sum[..., k] += is_inside * map_coordinates(view[..., k], [v, u], order=1, mode="nearest")
        coverage_count += is_inside
    return value_sum / np.maximum(coverage_count, 1)[..., None], coverage_count


def assert_matches_reference(views, projection, disparity):
    expected_image, coverage_count = gather_with_numpy(views, projection, disparity)
    result = gather_rays(views, projection, disparity)
    np.testing.assert_allclose(result.coverage_count, coverage_count)
    np.testing.assert_allclose(result.image, expected_image, atol=1e-5)


@given(eighths=st.integers(-120, 120), channels=st.sampled_from([1, 3]), seed=st.integers(0, 99))
def test_grid_gather_matches_reference(eighths, channels, seed):
    views = np.random.default_rng(seed).integers(0, 256, (6, 37, 11, channels), np.uint8)
    assert_matches_reference(views, make_grid_projection((2, 3), (37, 11)), eighths / 8)


@given(seed=st.integers(0, 99))
def test_homography_gather_matches_reference(seed):
    rng = np.random.default_rng(seed)
    base = np.eye(3) + rng.normal(0, [[0.1, 0.1, 2], [0.1, 0.1, 2], [0.002, 0.002, 0]], (4, 3, 3))
    projection = Projection(base, rng.normal(0, [1, 1, 0.01], (4, 3)), (19, 23))
    assert_matches_reference(rng.integers(0, 256, (4, 20, 21, 3), np.uint8), projection, rng.uniform(-2, 2))


@pytest.mark.parametrize("z_mm", [9.0, 13.75])
def test_lens_array_gather_matches_reference(z_mm):
    views = np.random.default_rng(0).integers(0, 256, (35, 8, 8, 1), np.uint8)
    projection = make_lens_array_projection(LensArray(lenses=(5, 7), pitch_mm=1, gap_mm=3), (8, 8), z_mm)
    assert_matches_reference(views, projection, float(np.float32(24 / z_mm)))


def test_occluded_pixels_do_not_contribute():
    unoccluded_mask = np.random.default_rng(0).random((9, 16, 16)) > 0.7
    views = np.where(unoccluded_mask, 51, 255).astype(np.uint8)[..., None]
    result = gather_rays(views, make_grid_projection((3, 3), (16, 16)), 0.4, unoccluded_mask=unoccluded_mask)
    np.testing.assert_allclose(result.image[result.visibility > 0], 0.2, atol=1e-6)
    assert result.visibility.mean() == pytest.approx(0.3, abs=0.05)
