"""The outputs of `reveal`, `disparity`, `demo` and the separation of light fields."""

import numpy as np
import pytest
from helpers.command_files import (
    list_file_names,
    make_fence_field,
    quantize_to_uint8,
    read_encoded_image,
    read_float_image,
    read_report,
    save_image,
    save_photos,
    save_views,
)
from helpers.metrics import compute_psnr
from helpers.sample_files import write_video

from seethru._cli.options import ImageOutputOptions
from seethru._cli.results import open_result_directory
from seethru._io.preview import render_with_colorbar
from seethru.simulation import Layer, handheld_sweep, picture, render_light_field


def compute_revealed_psnr(output_directory):
    return compute_psnr(read_float_image(output_directory / "revealed.png"), make_fence_field().scene)


def test_reveal_writes_scene_visibility_and_occluder(command, view_directory, output_directory):
    captured = command("reveal", view_directory, "-o", output_directory)
    assert list_file_names(output_directory) == {
        "revealed.png",
        "seen.png",
        "occluder.png",
        "summary.png",
        "report.json",
    }
    assert compute_revealed_psnr(output_directory) > 30
    assert (
        np.mean((read_float_image(output_directory / "occluder.png") > 0.5) == (make_fence_field().occluder > 0.5))
        > 0.85
    )
    assert read_report(output_directory)["result"]["verdict"] in captured.out


@pytest.mark.parametrize("order", [np.s_[::-1, ::-1], np.s_[::-1], np.s_[:, ::-1]])
def test_reveal_is_invariant_to_reversed_grid_axes(command, tmp_path, output_directory, order):
    command(
        "reveal",
        save_views(tmp_path / "views", quantize_to_uint8(make_fence_field().field.views[order])),
        "-o",
        output_directory,
    )
    assert compute_revealed_psnr(output_directory) > 30


def test_masks_and_cut_disparity_select_what_is_removed(command, view_directory, tmp_path, output_directory):
    masks = np.zeros((5, 5, *make_fence_field().occluder.shape), np.uint8)
    masks[2, 2, 10:20, 30:50] = 255
    command("reveal", view_directory, "--masks", save_views(tmp_path / "masks", masks), "-o", output_directory)
    assert (read_encoded_image(output_directory / "occluder.png")[10:20, 30:50] == 255).all()
    assert read_float_image(output_directory / "occluder.png").mean() < 0.05
    command("reveal", view_directory, "--cut-disparity", 50, "-o", output_directory, "--force")
    np.testing.assert_array_equal(
        read_encoded_image(output_directory / "revealed.png"), read_encoded_image(view_directory / "2_2.png")
    )


def test_tiny_visibility_is_not_written_as_zero(output_directory):
    with open_result_directory(ImageOutputOptions(output_directory, format="jpeg"), [], job="reveal") as results:
        results.write_fraction_map("seen", np.array([[0, 1e-4, 0.2, 1]], np.float32))
    assert read_encoded_image(output_directory / "seen.png").tolist() == [[0, 1, 51, 255]]


@pytest.mark.parametrize("source", ["photos", "video"])
def test_reveal_improves_a_handheld_sweep(command, tmp_path, output_directory, source):
    sweep = handheld_sweep("fence", shape=(128, 160), depth=0, exposure=0)
    frames = quantize_to_uint8(sweep.frames)
    if source == "video":
        pytest.importorskip("av")
        inputs = [write_video(tmp_path / "sweep.MP4", np.rot90(frames, -1, (1, 2)).copy(), 90)]
    else:
        inputs = save_photos(tmp_path / "frames", frames)
    command("reveal", *inputs, "--capture", "moving", "-o", output_directory)
    assert (
        compute_psnr(read_float_image(output_directory / "revealed.png"), sweep.scene)
        > compute_psnr(sweep.frames[2], sweep.scene) + 3
    )


def test_lexicographic_argument_order_keeps_the_reference_frame(command, tmp_path, output_directory):
    sweep = handheld_sweep("reflection", shape=(96, 128), depth=0, exposure=0)
    frames = [
        save_image(tmp_path / f"frame{8 + index}.png", frame)
        for index, frame in enumerate(quantize_to_uint8(sweep.frames))
    ]
    command("separate", *sorted(frames), "--capture", "moving", "-o", output_directory)
    assert compute_psnr(read_float_image(output_directory / "layer-1.png"), sweep.scene) > compute_psnr(
        sweep.frames[2], sweep.scene
    )


def test_disparity_writes_maps_previews_and_depth(command, view_directory, output_directory):
    command("disparity", view_directory, "-o", output_directory)
    assert list_file_names(output_directory) == {
        "disparity.pfm",
        "disparity.png",
        "confidence.png",
        "summary.png",
        "report.json",
    }
    assert np.median(abs(read_float_image(output_directory / "disparity.pfm") - make_fence_field().disparity)) < 0.2
    camera_options = ["--pitch-mm", 2, "--focal-mm", 36, "--sensor-width-mm", 36, "--converge-mm", 56]
    command("disparity", view_directory, *camera_options, "-o", output_directory, "--force")
    np.testing.assert_allclose(
        read_float_image(output_directory / "depth-mm.pfm"),
        2 * 112 / (read_float_image(output_directory / "disparity.pfm") + 4),
        rtol=1e-4,
    )
    assert "depth-mm.png" in list_file_names(output_directory)


@pytest.mark.parametrize("is_reversed", [False, True])
def test_colorbar_matches_the_colors_of_its_map(is_reversed):
    image = render_with_colorbar(np.tile(np.linspace(-1, 3, 400), (10, 1)), (0, 2), "mm", reverse=is_reversed)
    bar = image[25, 26:-26]
    np.testing.assert_array_equal(bar[[0, -1]], image[0, [0, -1]])
    assert (bar[-1, 0] > bar[-1, 2]) != is_reversed


@pytest.mark.slow
def test_demo_improves_every_scene_and_its_commands_run(command, output_directory):
    captured = command("demo", "-o", output_directory)
    result = read_report(output_directory)["result"]
    assert list(result) == ["glass", "occluder", "lens-array", "sweep", "both"]
    for name, scene in result.items():
        assert scene["psnr_after"] > scene["psnr_before"] + 6, name
        assert (output_directory / f"{name}.png").exists()
        assert " ".join(scene["command"]) in captured.out
    command(*result["glass"]["command"][1:])
    assert read_report(output_directory / "glass")["result"]["verdict"] == result["glass"]["verdict"]
    assert "--force" in command.expect_error("demo", output=output_directory)


@pytest.mark.parametrize("inputs", ["folders", "their parent", "tiles"])
def test_separated_light_field_can_be_revealed(command, tmp_path, output_directory, inputs):
    transmitted = make_fence_field().field.views
    reflected = render_light_field(
        [Layer(picture("astronaut", (120, 130)), -2)], shape=transmitted.shape[2:4]
    ).field.views
    for name, weight in (("a", 0.15), ("b", 0.4)):
        mixed = quantize_to_uint8(0.6 * transmitted + weight * reflected)
        save_views(tmp_path / "folders" / name, mixed)
        save_image(tmp_path / "tiles" / f"{name}.png", np.vstack([np.hstack(row) for row in mixed]))
    (tmp_path / "folders" / "__MACOSX").mkdir()  # left by unpacking a ZIP archive from macOS
    arguments = {
        "folders": [tmp_path / "folders" / "a", tmp_path / "folders" / "b"],
        "their parent": [tmp_path / "folders"],
        "tiles": [tmp_path / "tiles", "--layout", "tiles", "--grid", "5x5"],
    }
    command("separate", *arguments[inputs], "-o", output_directory)
    assert list_file_names(output_directory) == {
        "layer-1.png",
        "layer-2.png",
        "mixing.json",
        "summary.png",
        "report.json",
    }
    command("reveal", output_directory / "layer-1.png", "-o", output_directory / "revealed")
    assert (
        compute_psnr(read_float_image(output_directory / "revealed" / "revealed.png"), 0.6 * make_fence_field().scene)
        > 28
    )
