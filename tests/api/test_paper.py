"""The steps of Lee, Liliana and Shin, each tested against a known answer or a literal form of its equations."""

import numpy as np
import pytest
from helpers.lens_array_scenes import ARRAY, NEAR_MM, Z_MM, build_gallery, make_object_plane, simulate_capture
from hypothesis import given
from hypothesis import strategies as st

import seethru
from seethru import InputError, LensArray, LightField, paper
from seethru._lightfield.back_projection import project_plane_to_views
from seethru._lightfield.block_matching import _compute_matching_cost
from seethru._lightfield.gather import gather_rays
from seethru._lightfield.ray_geometry import make_output_projection
from seethru.simulation import Plane, pick_up, tree

view_sides = st.integers(5, 9)


def test_pick_up_records_point_along_every_pinhole_ray():
    array = LensArray(lenses=(1, 3), pitch_mm=1.0, gap_mm=2.0)
    point = Plane(np.ones((2, 2)), 10, width_mm=0.4, centre_mm=(0.75, -1.25))
    sensor = paper.elemental_from_field(pick_up([point], array, pixels=10))
    # From the pinholes at -1, 0 and 1 mm, the image is off center by -(point - pinhole) * gap / z.
    assert np.argwhere(sensor).tolist() == [[7, 1], [7, 13], [7, 25]]


def test_nearer_plane_attenuates_farther_plane_by_its_opacity():
    white, black = Plane(np.ones((4, 4)), 50, width_mm=500), np.zeros((4, 4))
    tint = Plane(black, 20, opacity=np.full((3, 3), 0.25), width_mm=500)
    assert np.allclose(pick_up([tint, white], ARRAY, pixels=6).views, 0.75)


@given(st.integers(1, 4), st.integers(2, 4), view_sides, view_sides, st.integers(1, 5), st.sampled_from([(), (3,)]))
def test_sub_image_transform_round_trips_for_any_block_size(rows, columns, height, width, block, channel_shape):
    views = np.random.default_rng(0).integers(0, 256, (rows, columns, height, width, *channel_shape), np.uint8)
    field = LightField(views, LensArray(lenses=(rows, columns), pitch_mm=1, gap_mm=3))
    sub_images = paper.sub_images_from_field(field, block=block)
    assert np.array_equal(sub_images[0, 0, :block, block : 2 * block], views[0, 1, :block, :block])
    assert np.array_equal(paper.field_from_sub_images(sub_images, like=field).views, views)
    assert np.array_equal(LightField.from_elemental(paper.elemental_from_field(field), field.geometry).views, views)


@pytest.mark.parametrize("z_mm", [60, 47.3, 21.9])
def test_ciir_reproduces_ramp_at_any_magnification(z_mm):
    ramp = np.tile(np.linspace(0, 1, 201), (201, 1))
    plane = paper.ciir(pick_up([Plane(ramp, z_mm, width_mm=64.8)], ARRAY, pixels=24), z_mm=z_mm)
    expected = 0.25 + 0.5 * (np.arange(plane.shape[1]) + 0.5) / plane.shape[1]
    assert np.abs(plane - expected).max() < 0.003


def test_depth_sweep_is_sharpest_at_object_distance():
    planes = paper.depth_sweep(simulate_capture(make_object_plane()), z_mm=[40, 50, 60, 70, 80])
    assert np.abs(np.diff(planes[:, 8:-8, 8:-8], 2)).mean((1, 2)).argmax() == 2


@given(st.floats(0.25, 3))
def test_matching_cost_kernel_matches_numpy(disparity):
    views = np.random.default_rng(0).random((3, 3, 9, 9), np.float32)
    coordinates = np.arange(9)
    reference_value = views[1, 1, 4, 4]
    neighbor_values = [
        np.interp(4 - direction * disparity, coordinates, views[1, 1 + direction, 4]) for direction in (1, -1)
    ]
    neighbor_values += [
        np.interp(4 - direction * disparity, coordinates, views[1 + direction, 1, :, 4]) for direction in (1, -1)
    ]
    expected = np.minimum(np.abs(reference_value - np.array(neighbor_values)), 0.3).mean()
    assert _compute_matching_cost(views, disparity, np.float32(0.3))[1, 1, 4, 4] == pytest.approx(expected, abs=1e-5)


@given(st.floats(0, 6), st.floats(0, 6))
def test_back_projection_matches_scipy(left, top):
    from scipy.ndimage import map_coordinates

    image, (y, x) = np.random.default_rng(0).random((14, 15, 1), np.float32), np.indices((8, 9))
    expected = map_coordinates(image[..., 0], [y + top, x + left], order=1, mode="nearest")
    assert np.allclose(project_plane_to_views(image, -np.array([[left, top]]), (8, 9))[0, ..., 0], expected, atol=1e-5)


def test_block_matching_finds_both_depths_and_segments_occluder():
    unoccluded, occluded = (
        simulate_capture(make_object_plane()),
        simulate_capture(make_object_plane(), tree(z_mm=NEAR_MM)),
    )
    true_mask = paper.sub_images_from_field(occluded) != paper.sub_images_from_field(unoccluded)
    depth = paper.match_blocks(occluded)
    assert (np.median(depth[true_mask]), np.median(depth[~true_mask])) == (NEAR_MM, Z_MM)
    occluder = paper.segment_occluder(depth, cut_mm=40)
    assert occluder[true_mask].mean() > 0.98
    assert occluder[~true_mask].mean() < 0.25


@pytest.mark.parametrize("side", [2, 6])
def test_pca_matches_singular_value_decomposition(side):
    images = np.random.default_rng(1).random((3, 4, side, side))
    eigenspace = paper.train_pca([images], components=3)
    _, values, vectors = np.linalg.svd((images - images.mean((0, 1))).reshape(12, -1), full_matrices=False)
    assert np.allclose(eigenspace.eigenvalues, values[:3] ** 2, rtol=1e-4)
    assert np.allclose(np.abs(vectors[:3] @ eigenspace.basis), np.eye(3), atol=1e-3)


@given(st.floats(0, 0.9), st.sampled_from([(), (3,)]))
def test_restoration_matches_equations_8_to_10(hole_fraction, channel_shape):
    rng = np.random.default_rng(2)
    eigenspace = paper.train_pca([rng.random((3, 3, 6, 7, *channel_shape))], components=5)
    images, holes = rng.random((2, 1, 6, 7, *channel_shape)), rng.random((2, 1, 6, 7)) < hole_fraction
    restoration = paper.restore(images, holes, eigenspace, threshold=0, iterations=6)
    visible_mask = ~holes[..., None] if channel_shape else ~holes
    expected = images * visible_mask
    for iteration in range(1, 7):
        expected = np.where(visible_mask, images, eigenspace.reconstruct(eigenspace.project(expected)))
        assert np.allclose(restoration.sub_images(iteration), expected, atol=1e-4)
        assert np.allclose(restoration.coefficients[iteration], eigenspace.project(expected), atol=1e-4)


def test_restoration_stops_at_first_change_below_threshold():
    rng = np.random.default_rng(3)
    images = rng.random((2, 3, 10, 10))
    holes = rng.random(images.shape) < np.array([0.1, 0.6])[:, None, None, None]
    restoration = paper.restore(images, holes, paper.train_pca([images]), threshold=1e-4)
    assert restoration.converged
    assert np.array_equal(restoration.stopped_at, (restoration.changes < 1e-4).argmax(0) + 1)
    assert restoration.stopped_at[0].max() < restoration.stopped_at[1].min()
    assert np.allclose(restoration.sub_images(), images, atol=1e-3)


def test_correlation_matches_equation_14_and_finds_shift():
    template = np.pad(np.random.default_rng(4).random((6, 7)), 4)
    image = np.roll(template, (2, -3), (0, 1))
    unnormalized = paper.correlate(image, template, normalised=False)
    assert (unnormalized.peak, unnormalized.shift) == (pytest.approx((template**2).mean(), rel=1e-4), (2, -3))
    assert paper.correlate(0.5 * template + 0.1, template).peak == pytest.approx(1, abs=1e-4)


def test_psnr_is_equal_for_uint8_and_float():
    assert paper.psnr(np.zeros((3, 3), np.uint8), np.full((3, 3), 5 / 255)) == pytest.approx(20 * np.log10(51))


def test_masked_pixels_are_ignored():
    rng = np.random.default_rng(5)
    images, holes = rng.random((2, 2, 8, 8)), rng.random((2, 2, 8, 8)) < 0.2
    masked, eigenspace = np.ma.array(np.where(holes, 9, images), mask=holes), paper.train_pca([images])
    assert np.allclose(
        paper.restore(masked, np.zeros_like(holes), eigenspace, threshold=1e-5).sub_images(), images, atol=1e-3
    )
    assert paper.psnr(images, masked) == np.inf
    assert not paper.segment_occluder(masked, cut_mm=20)[holes].any()
    assert np.array_equal(Plane(masked[0, 0], 40).opacity, ~holes[0, 0])
    with pytest.raises(InputError, match="masked"):
        paper.train_pca([masked])


@pytest.mark.parametrize("seed", range(3))
def test_refocusing_is_adjoint_of_pickup(seed):
    """<pick_up(x), y> = <x, cover * refocus(y)>, for a plane on the pixel grid of the refocused image."""
    rng, array = np.random.default_rng(seed), LensArray(lenses=(6, 6), pitch_mm=1, gap_mm=3)
    rays, z_mm = LightField(rng.random((6, 6, 8, 8), np.float32), array), rng.uniform(9, 20)
    # The extent is a multiple of the ray spacing and the border is black, so boundary handling affects neither side.
    side, plane = 9, np.pad(rng.random((5, 5), np.float32), 2)
    extent_mm = side * z_mm / (3 * 8)
    projection = make_output_projection(rays, 24 / z_mm, extent_mm, (side, side))
    padded = np.pad(rays.stack[:, 1:-1, 1:-1], ((0, 0), (1, 1), (1, 1), (0, 0)))
    focused = gather_rays(padded, projection, 24 / z_mm)
    picked_up = pick_up([Plane(plane, z_mm, width_mm=extent_mm)], array, pixels=8).stack
    assert (picked_up * padded).sum() == pytest.approx(
        (plane * focused.coverage_count * focused.image[..., 0]).sum(), rel=1e-4
    )


@pytest.mark.parametrize("is_color", [False, True])
def test_recursive_pca_restores_enrolled_object(is_color):
    unoccluded = simulate_capture(make_object_plane(colour=is_color))
    gallery = seethru.Gallery.train({"face": [unoccluded]}, z_mm=Z_MM) if is_color else build_gallery()
    occluded = simulate_capture(make_object_plane(colour=is_color), tree(z_mm=NEAR_MM, colour=is_color, foliage=0.1))
    result = seethru.reveal(occluded, gallery=gallery, method="recursive-pca", z_mm=Z_MM)
    assert paper.psnr(paper.ciir(unoccluded, z_mm=Z_MM), result.image) > 40
    assert result.seen.mean() < 0.8


def test_recursive_pca_reports_its_options():
    options = {"components": 20, "block": 5, "iterations": 3, "threshold": 1e-9}
    report = seethru.reveal(
        simulate_capture(make_object_plane(), tree(z_mm=NEAR_MM)),
        gallery=build_gallery(),
        method="recursive-pca",
        **options,
    ).facts
    assert [report[name] for name in ("components", "block", "iterations", "converged")] == [20, 5, 3, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: paper.sub_images_from_field(simulate_capture(make_object_plane()), block=25), "at most the 24"),
        (lambda: paper.ciir(LightField(np.zeros((2, 2, 8, 8))), z_mm=40), "no geometry"),
        (
            lambda: paper.field_from_sub_images(np.zeros((2, 2, 9, 9)), like=simulate_capture(make_object_plane())),
            "do not come from",
        ),
        (lambda: paper.train_pca([]), "one or more"),
        (
            lambda: paper.restore(np.zeros((1, 1, 3, 3)), np.zeros((1, 1, 3, 3)), build_gallery().eigenspace()),
            "learned from",
        ),
        (lambda: paper.correlate(np.full((3, 3), np.nan), np.ones((3, 3))), "NaN"),
        (lambda: pick_up([make_object_plane()], pixels=1000), "limit"),
        (lambda: Plane(np.ones((3, 3)), -1), "z_mm"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call()
