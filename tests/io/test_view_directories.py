"""Directories of views: inferring the grid from file names and parallax."""

from pathlib import Path

import numpy as np
import pytest
from helpers.rigs import PARAMETERS
from helpers.sample_files import make_grid_views, make_texture, quantize, save_views, shift_image
from hypothesis import given
from hypothesis import strategies as st

from seethru import CameraGrid, InputError, LensArray, Sweep, read_light_field
from seethru._core.arrays import normalize_to_float
from seethru._imgproc.view_order import (
    GridOrientation,
    estimate_grid_orientation,
    find_uniform_run_length,
    permute_inplace,
)
from seethru._io.image_writer import write_image
from seethru.simulation.light_fields import obstructed_light_field

VIEWS = make_grid_views((3, 11))

NAMING_SCHEMES = {
    "row first": lambda r, c: f"{r + 1}_{c + 1}.png",
    "column first": lambda r, c: f"view_{c}_{r}.PNG",
    "dashes": lambda r, c: f"cam2-{r}-{c}.png",
    "dots": lambda r, c: f"{r}.{c}.png",
    "signed": lambda r, c: f"x{c - 5}_y{r - 1}.png",
    "millimeters": lambda r, c: f"at_{0.5 * r - 0.5}_{0.5 * c - 2}.png",
    "uneven": lambda r, c: f"col_{c * c}_{(15, 40, 115)[r]}.png",
    "gantry": lambda r, c: f"out_{r:02}_{c:02}_{8 * r - 9.25 + c / 100:.2f}_{1100.5 - 8 * c + r / 100:.2f}.png",
    "counter and indices": lambda r, c: f"{11 * r + c:03}_{r}_{c}.png",
    "concatenated": lambda r, c: f"{r + 1:02}{c + 1:02}.png",
    "numbered": lambda r, c: f"frame{11 * r + c + 1}.png",
    "numbered column-major": lambda r, c: f"frame{3 * c + r}.png",
    "numbered serpentine": lambda r, c: f"IMG_{900 + 11 * r + (10 - c if r % 2 else c):04}.png",
    "rows reversed": lambda r, c: f"{2 - r}_{c}.png",
    "column first, rows reversed": lambda r, c: f"{c}_{2 - r}.png",
}


@pytest.mark.parametrize("scheme", NAMING_SCHEMES)
def test_grid_is_inferred_from_names_and_parallax(tmp_path, scheme):
    save_views(tmp_path, VIEWS, NAMING_SCHEMES[scheme])
    for system_filename in ("Thumbs.db", ".DS_Store", "._" + NAMING_SCHEMES[scheme](0, 0)):
        (tmp_path / system_filename).write_bytes(b"\0\5")
    write_image(tmp_path / "overview.png", VIEWS[0, 0, :9])
    np.testing.assert_array_equal(read_light_field(tmp_path).views, VIEWS)
    np.testing.assert_array_equal(read_light_field(tmp_path, grid="3x11").views, VIEWS)


@pytest.mark.parametrize("grid", [(2, 2), (3, 3), (4, 6), (1, 9), (5, 1)])
@pytest.mark.parametrize("name", ["{r}_{c}.png", "{n}.png"])
def test_even_square_and_single_row_grids_are_inferred(tmp_path, grid, name):
    views = make_grid_views(grid, channels=1, disparities=(-2, -1))
    save_views(tmp_path, views, lambda r, c: name.format(r=r, c=c, n=r * grid[1] + c))
    np.testing.assert_array_equal(read_light_field(tmp_path).views, views[..., 0])


@pytest.mark.parametrize("scheme", ["numbered", "numbered serpentine"])
def test_fence_does_not_change_inferred_order(tmp_path, scheme):
    views = obstructed_light_field("fence", shape=(96, 96), grid=(3, 11), seed=3).field.views
    field = read_light_field(save_views(tmp_path, views, NAMING_SCHEMES[scheme]))
    np.testing.assert_allclose(normalize_to_float(field.views), normalize_to_float(views).clip(0, 1), atol=0.003)


@given(st.sampled_from([(0.15, -0.1), (1, -1), (-3, -0.5), (18, 30)]), st.booleans(), st.booleans(), st.integers(0, 99))
def test_orientation_is_estimated_for_subpixel_to_30_pixel_disparities(disparities, transposed, reversed_rows, seed):
    views = make_grid_views((5, 5), (150, 210), disparities, channels=1, dtype=np.float32, seed=seed)
    views += np.random.default_rng(seed).normal(0, 0.005, views.shape)
    table = np.arange(25).reshape(5, 5)[:: -1 if reversed_rows else 1]
    orientation = estimate_grid_orientation(views.reshape(25, 150, 210, 1), table.T if transposed else table)
    assert isinstance(orientation, GridOrientation)
    assert (orientation.is_transposed, orientation.has_reversed_rows) == (transposed, reversed_rows)


@given(st.integers(8, 120), st.integers(0, 999))
def test_uncorrelated_views_have_no_orientation(side, seed):
    assert (
        estimate_grid_orientation(np.random.default_rng(seed).random((9, side, side, 1)), np.arange(9).reshape(3, 3))
        is None
    )


@given(st.permutations(range(9)))
def test_permute_inplace_matches_indexing(order):
    permute_inplace(items := np.arange(18).reshape(9, 2), np.array(order))
    np.testing.assert_array_equal(items, np.arange(18).reshape(9, 2)[order])


def test_parallel_camera_grid_is_oriented_for_positive_disparity(tmp_path):
    save_views(tmp_path, VIEWS[::-1, ::-1], NAMING_SCHEMES["row first"])
    cameras = CameraGrid(pitch_mm=2, focal_mm=35, sensor_width_mm=36)
    np.testing.assert_array_equal(read_light_field(tmp_path, geometry=cameras).views, VIEWS)
    np.testing.assert_array_equal(read_light_field(tmp_path).views, VIEWS[::-1, ::-1])


def test_benchmark_directory_gives_views_and_cameras(tmp_path):
    for template in ("input_Cam{:03}.png", "mask_planes_Cam{:03}.png", "gt_disp_lowres_Cam{:03}.pfm"):
        save_views(
            tmp_path,
            VIEWS if "input" in template else ~VIEWS,
            lambda r, c, template=template: template.format(11 * r + c),
        )
    (tmp_path / "parameters.cfg").write_text("\ufeff" + PARAMETERS.replace("\nnum", " # note\r\n  num"), "utf-8")
    field = read_light_field(tmp_path)
    np.testing.assert_array_equal(field.views, VIEWS)
    assert field.geometry == CameraGrid(pitch_mm=25, focal_mm=100, sensor_width_mm=35, converge_mm=4250)
    (tmp_path / "parameters.cfg").write_text(PARAMETERS.replace("4.25", "4,25"))
    with pytest.raises(InputError, match=r"focus_distance_m .* not '4,25'"):
        read_light_field(tmp_path)


def test_masks_are_reordered_with_views(tmp_path):
    occluded = VIEWS[..., 0] > 150
    save_views(tmp_path / "views", VIEWS, NAMING_SCHEMES["column first, rows reversed"])
    save_views(tmp_path / "masks", occluded.astype(np.uint8), NAMING_SCHEMES["column first, rows reversed"])
    np.testing.assert_array_equal(read_light_field(tmp_path / "views", masks=tmp_path / "masks").valid, ~occluded)
    with pytest.raises(InputError, match="one for each"):
        read_light_field(tmp_path / "views", masks=tmp_path / "masks" / "0_0.png")


@pytest.mark.parametrize("scheme", ["row first", "column first", "dashes", "signed", "numbered"])
def test_missing_view_error_names_file(tmp_path, scheme):
    (save_views(tmp_path, VIEWS, NAMING_SCHEMES[scheme]) / NAMING_SCHEMES[scheme](1, 6)).unlink()
    with pytest.raises(InputError, match=f"{NAMING_SCHEMES[scheme](1, 6)} is missing"):
        read_light_field(tmp_path)


def test_missing_column_is_rejected_unless_grid_is_explicit(tmp_path):
    for path in save_views(tmp_path, VIEWS, NAMING_SCHEMES["row first"]).glob("?_4.png"):
        path.unlink()
    with pytest.raises(InputError, match=r"1_4\.png is missing"):
        read_light_field(tmp_path)
    assert read_light_field(tmp_path, grid=(3, 10)).grid == (3, 10)


def test_inconsistent_directory_errors_name_cause(tmp_path):
    (save_views(tmp_path, VIEWS, NAMING_SCHEMES["numbered"]) / "frame33.png").unlink()
    with pytest.raises(InputError, match="32 views, which show no grid"):
        read_light_field(tmp_path)
    with pytest.raises(InputError, match="3x11 needs 33"):
        read_light_field(tmp_path, grid=(3, 11))
    write_image(tmp_path / "frame1.png", VIEWS[0, 0, :40], force=True)
    with pytest.raises(InputError, match=r"frame1\.png is 64 x 40"):
        read_light_field(tmp_path)
    save_views(tmp_path, VIEWS, NAMING_SCHEMES["row first"])
    with pytest.raises(InputError, match="more than one set"):
        read_light_field(tmp_path)


@pytest.mark.parametrize("count", [4, 9, 11])
def test_handheld_frames_are_read_as_sweep_and_rejected_as_grid(tmp_path, count):
    positions = np.random.default_rng(count).uniform((0.5, -1.5), (3, 1.5), (count, 2)).cumsum(0)
    frames = quantize(np.array([[shift_image(make_texture((48, 64)), *position) for position in positions]]))
    save_views(tmp_path, frames, lambda r, c: f"frame{c}.png")
    with pytest.raises(InputError, match='layout="sweep"'):
        read_light_field(tmp_path)
    for source in (tmp_path, sorted(tmp_path.iterdir())):
        field = read_light_field(source, layout="sweep")
        np.testing.assert_array_equal(field.views, frames)
        assert field.geometry == Sweep()


def test_lens_count_is_inferred_from_view_directory(tmp_path):
    field = read_light_field(save_views(tmp_path, VIEWS, NAMING_SCHEMES["row first"]), pitch_mm=1, gap_mm=3)
    assert field.geometry == LensArray(lenses=(3, 11), pitch_mm=1, gap_mm=3)


@pytest.mark.parametrize(
    "options",
    [
        {"grid": "3 by 11"},
        {"grid": (3, -11)},
        {"grid": 33},
        {"layout": "tile"},
        {"layout": "tiles"},
        {"geometry": 3},
        {"pitch_mm": 1},
        {"corners": [1, 2]},
        {"upright": True},
        {"intrinsics": (9, 9, 4, 4)},
    ],
)
def test_invalid_options_are_rejected(tmp_path, options):
    with pytest.raises(InputError):
        read_light_field(save_views(tmp_path, VIEWS[:2, :2], NAMING_SCHEMES["row first"]), **options)


@pytest.mark.parametrize("is_serpentine", [False, True])
def test_square_grid_is_inferred_behind_periodic_bars(tmp_path, is_serpentine):
    views = make_grid_views((5, 5), (96, 96), (0.8, 0.5))
    for row in range(5):
        views[row][:, (np.arange(96) + 13 * row) % 24 < 5] = 0
    save_views(tmp_path, views, lambda r, c: f"{5 * r + (4 - c if is_serpentine and r % 2 else c)}.png")
    np.testing.assert_array_equal(read_light_field(tmp_path).views, views)


@pytest.mark.parametrize("grid", [(1, 12), (3, 4), (9, 9)])
def test_uniform_run_length_equals_column_count(grid):
    assert find_uniform_run_length(make_grid_views(grid, channels=1).reshape(-1, 48, 64, 1)) == grid[1]


def test_unexpanded_wildcard_is_read_as_grid(tmp_path):
    for row, column in np.ndindex(3, 11):
        write_image(tmp_path / f"{row}_{column}.png", VIEWS[row, column])
    assert read_light_field(str(tmp_path / "*.png")).grid == (3, 11)


def test_heic_burst_is_read_as_sweep():
    pytest.importorskip("pi_heif")
    assert read_light_field(Path(__file__).with_name("fixtures") / "burst.heic").geometry == Sweep()
