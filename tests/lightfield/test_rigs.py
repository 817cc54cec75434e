"""The engine on posed views, flights, lenslet cameras and hexagonal arrays, and its diagnostics for wrong rigs."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers.diagnostics import get_codes
from helpers.light_field_scenes import (
    BACKDROP,
    CAMERA_POSITIONS,
    CAMERAS,
    CANVAS,
    FENCE,
    make_box_mask,
    make_posed_field,
    render_scene,
)
from helpers.metrics import compute_psnr
from imagecodecs import imread

import seethru
from seethru import DiagnosticCode, InputError, LensArray, LightField, Viewpoints, estimate_depth, reveal
from seethru._cli.main import run_command_line
from seethru._core.images import Encoding
from seethru._io.image_writer import write_image
from seethru._lightfield.multi_view_scene import MultiViewScene
from seethru._lightfield.projection import compute_grid_offsets
from seethru._lightfield.ray_geometry import make_reference_projection
from seethru.simulation import Layer, Plane, occluders, pick_up, picture, subject, tree
from seethru.simulation.pickup import hexagonal_positions, sensor_picture
from seethru.simulation.scenes import GROUND_DISTANCE_MM, forest_flight

WALL = Layer(BACKDROP.image, 2, slant=(0.004, 0.006))


@pytest.fixture(scope="module")
def fence_scene():
    return render_scene([WALL], [replace(FENCE, disparity=7.4)])


def test_grid_and_equivalent_poses_give_same_image(fence_scene):
    as_grid = reveal(LightField(fence_scene.field.views, CAMERAS))
    as_poses = reveal(make_posed_field(fence_scene.field.views))
    assert compute_psnr(as_poses.image, as_grid.image) > 50
    assert compute_psnr(as_poses.image, fence_scene.scene) > 38
    assert (as_poses.trust, as_poses.z_mm) == ("good", pytest.approx(as_grid.z_mm, rel=1e-3))


def test_posed_views_retain_subject_and_floor():
    floor = Layer(picture("gravel", CANVAS), 2, slant=(0, 0.06), opacity=np.indices(CANVAS)[0] > 110)
    views = render_scene([WALL, floor, Layer(picture("astronaut", CANVAS), 4.5, opacity=make_box_mask(48))]).field.views
    np.testing.assert_array_equal(reveal(make_posed_field(views)).image, views[2, 2])


@pytest.mark.parametrize("seed", range(2))
def test_small_pose_errors_are_corrected(seed):
    simulated = render_scene([WALL], [replace(FENCE, disparity=7.4)], drift=1.5, seed=seed)
    result = reveal(make_posed_field(simulated.field.views))
    assert compute_psnr(result.image, simulated.scene) > 35
    assert DiagnosticCode.POSES_CORRECTED in get_codes(result)


@pytest.mark.parametrize(
    ("make_field", "trust", "cause"),
    [
        (lambda views: make_posed_field(views, -CAMERA_POSITIONS), "fair", "wrong way"),
        (lambda views: make_posed_field(views, CAMERA_POSITIONS * (1, -1, 1)), "poor", "check the poses"),
        (
            lambda views: make_posed_field(views, np.random.default_rng(0).normal(CAMERA_POSITIONS, 0.02)),
            "fair or poor",
            "check the poses",
        ),
        (lambda views: LightField(views.swapaxes(0, 1)), "fair", "axes are swapped"),
        (lambda views: LightField(np.broadcast_to(views[2, 2], views.shape)), "poor", "no parallax"),
        (lambda views: LightField(np.random.default_rng(0).random((3, 3, 64, 64), "f")), "poor", "too little detail"),
    ],
    ids=["sign", "one axis", "inexact", "swapped", "still", "noise"],
)
def test_wrong_rig_is_downgraded_and_diagnosed(fence_scene, make_field, trust, cause):
    field = make_field(fence_scene.field.views)
    for result in (reveal(field), estimate_depth(field)):
        assert result.report()["trust"] in trust
        assert cause in result.report()["verdict"].lower()
        assert DiagnosticCode.NO_OCCLUDER_FOUND not in get_codes(result)


@pytest.mark.parametrize("seed", range(2))
def test_strong_reflection_is_not_graded_good(seed):
    layers = (Layer(occluders.texture(CANVAS, tint=0.5, seed=seed + n), d) for n, d in enumerate((1, -0.2)))
    scene, reflection = (render_scene([layer], seed=seed).field for layer in layers)
    field = LightField((scene.views + reflection.views) / 2)
    for result in (reveal(field), estimate_depth(field)):
        assert result.trust != "good"
    assert reveal(scene).trust == estimate_depth(scene).trust == "good"


@pytest.mark.parametrize(("seed", "slope", "pose_error"), [(0, 0.0, 0.0), (2, 0.15, 1.5)])
@pytest.mark.slow
def test_ground_is_detected_under_canopy(seed, slope, pose_error):
    flight = forest_flight(shape=(192, 192), slope=slope, pose_error=pose_error, seed=seed)
    result = reveal(flight.field)
    assert result.z_mm == pytest.approx(GROUND_DISTANCE_MM, rel=0.04)
    assert 20_000 < min(result.facts["planes_mm"]) < 32_000
    assert result.trust == "fair"
    assert (
        compute_psnr(result.image, flight.scene)
        > compute_psnr(flight.field.stack[flight.field.reference, ..., 0], flight.scene) + 1
    )


@pytest.mark.parametrize("seed", range(3))
def test_pose_refinement_preserves_distance_scale(seed):
    flight = forest_flight(shape=(160, 160), views=15, pose_error=1, seed=seed)
    input_projection, calibration = make_reference_projection(flight.field), MultiViewScene(flight.field).calibration
    assert calibration.drift > 1
    assert np.abs(calibration.view_set.projection.parallax[:, 0]).sum() == pytest.approx(
        np.abs(input_projection.parallax[:, 0]).sum(), rel=0.02
    )


def test_fully_occluded_ground_is_not_graded_good():
    assert reveal(forest_flight(shape=(192, 192), views=7, cover=0.95).field).trust != "good"


def test_thermal_result_keeps_values_and_has_stretched_copy(fence_scene, tmp_path):
    seethru.write_light_field(LightField(np.uint16(7000 + 200 * fence_scene.field.views.mean(4))), tmp_path / "views")
    assert run_command_line(["reveal", str(tmp_path / "views"), "-o", str(tmp_path / "out")]) == 0
    unstretched, stretched = (imread(tmp_path / "out" / f"{name}.png") for name in ("revealed", "stretched"))
    assert np.abs(unstretched - (7000 + 200 * fence_scene.scene.mean(2))).mean() < 2
    assert np.ptp(stretched) > 0.95 * np.iinfo(stretched.dtype).max
    assert json.loads((tmp_path / "out/report.json").read_text())["result"]["trust"] == "good"


@pytest.mark.parametrize("seed", range(2))
def test_dark_and_out_of_aperture_lenslet_views_are_excluded(seed):
    baselines = -compute_grid_offsets((11, 11))
    radius = np.linalg.norm(baselines, axis=1, keepdims=True)
    compressed_geometry = Viewpoints(positions=baselines * np.minimum(1, 3.3 / (radius + 1e-9)) ** 1.3)
    scene = [Layer(BACKDROP.image, -0.5), Layer(picture("astronaut", CANVAS), 0.5, opacity=make_box_mask(56))]
    simulated = render_scene(scene, geometry=compressed_geometry, seed=seed)
    views = simulated.field.stack * ((7 - radius) / 2).clip(0.02, 1).astype("f")[..., None, None]
    depth = estimate_depth(LightField(views.reshape(11, 11, 112, 112, 3)))
    assert np.mean(np.abs(depth.disparity - simulated.disparity) > 0.07) < 0.05
    assert depth.facts["views_left_out"] > 20


def test_views_option_selects_subgrid(fence_scene, tmp_path):
    seethru.write_light_field(fence_scene.field, path := tmp_path / "field.npy")
    for views, expected in (("3x3", np.s_[1:4, 1:4]), ("0:2,-3:", np.s_[:2, -3:])):
        np.testing.assert_array_equal(
            seethru.read_light_field(path, views=views).views, fence_scene.field.views[expected]
        )
    for views in ("7x7", "1:2,1:2", "middle"):
        with pytest.raises(InputError, match="views"):
            seethru.read_light_field(path, views=views)


def read_through_sensor_image(field, tmp_path, **options):
    capture, white = sensor_picture(field)
    write_image(tmp_path / "capture.png", capture, Encoding(bits=16))
    return seethru.read_light_field(tmp_path / "capture.png", layout="elemental", white=[white], **options)


@pytest.mark.parametrize("degrees", [0, 11])
def test_hexagonal_lenses_give_views_at_true_positions(tmp_path, degrees):
    positions, wire = hexagonal_positions(2, degrees=degrees), replace(FENCE, image=occluders.texture(CANVAS, seed=2))
    simulated = render_scene(in_the_way=[wire], geometry=Viewpoints(positions=positions))
    field, interior = read_through_sensor_image(simulated.field, tmp_path), np.s_[24:88, 24:88]
    assert np.linalg.norm(np.array(field.geometry.positions)[:, None] - positions, axis=2).min(0).max() < 0.003
    assert compute_psnr(reveal(field).image[interior], simulated.scene[interior]) > 32
    assert np.median(np.abs(estimate_depth(field).disparity - simulated.disparity)[interior]) < 0.1
    assert (
        compute_psnr(
            *(seethru.refocus(light_field, disparity=-0.6)[interior] for light_field in (field, simulated.field))
        )
        > 35
    )


def test_hexagonal_lens_array_gives_distances(tmp_path):
    array = LensArray(lenses=(1, 217), pitch_mm=1.8, gap_mm=5, positions=hexagonal_positions(8))
    unoccluded, occluded = (
        pick_up([Plane(subject(), 60), *nearer_planes], array, pixels=28) for nearer_planes in ([], [tree(z_mm=24)])
    )
    result = reveal(read_through_sensor_image(occluded, tmp_path, pitch_mm=1.8, gap_mm=5))
    assert result.z_mm == pytest.approx(60, rel=0.02)
    truth = seethru.refocus(unoccluded, z_mm=result.z_mm)
    assert compute_psnr(result.image[4:-4, 4:-4], truth[4:-4, 4:-4]) > 30
