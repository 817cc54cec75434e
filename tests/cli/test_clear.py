"""The inputs and outputs of `seethru clear`."""

import numpy as np
import pytest
from helpers.command_files import (
    list_file_names,
    make_fence_field,
    make_glass_photos,
    quantize_to_uint8,
    read_float_image,
    read_report,
    save_image,
    save_photos,
    save_views,
)
from helpers.glass_scenes import simulate_flash_pair
from helpers.metrics import compute_psnr
from PIL import Image

from seethru.simulation import Layer, handheld_sweep, picture, render_light_field


def test_clear_writes_images_metadata_and_report(command, tmp_path, output_directory):
    exif = Image.Exif()
    exif[0x013B] = "An archive"
    for index, photo in enumerate(make_glass_photos().photos):
        Image.fromarray(photo).save(tmp_path / f"{index}.png", exif=exif, dpi=(600, 600))
    captured = command(
        "clear",
        tmp_path / "0.png",
        tmp_path / "1.png",
        "--reference",
        "1.png",
        "--keep-aligned",
        "-o",
        output_directory,
    )
    result = read_report(output_directory)["result"]
    assert [result[key] for key in ("capture", "obstruction", "trust", "reference")] == [
        "fixed",
        "reflection",
        "good",
        1,
    ]
    assert result["verdict"] in captured.out
    assert {"clear.png", "removed.png", "seen.png", "aligned-0.png", "aligned-1.png", "summary.png"} < list_file_names(
        output_directory
    )
    assert compute_psnr(read_float_image(output_directory / "clear.png"), make_glass_photos().layers[0]) > 36
    with Image.open(output_directory / "clear.png") as image:
        assert (image.getexif()[0x013B], round(image.info["dpi"][0])) == ("An archive", 600)


def test_clear_applies_mask_strength_and_corners(command, photo_paths, tmp_path, output_directory):
    mask = save_image(tmp_path / "mask.png", np.zeros(make_glass_photos().photos.shape[1:3], np.uint8))
    corners = ["9.5,9.5", "49.5,9.5", "49.5,39.5", "9.5,39.5"]
    command(
        "clear", *photo_paths, "--only", mask, "--strength", 0.5, "--flatten-corners", *corners, "-o", output_directory
    )
    np.testing.assert_allclose(
        read_float_image(output_directory / "clear.png"), make_glass_photos().photos[0, 10:40, 10:50] / 255
    )
    assert "absent.png" in command.expect_error(
        "clear", *photo_paths, "--only", tmp_path / "absent.png", output=tmp_path / "no"
    )


def test_exif_identifies_the_flash_photo(command, tmp_path, output_directory):
    for index, photo in enumerate(simulate_flash_pair(exposure=0.4)[0]):
        exif = Image.Exif()
        exif.get_ifd(0x8769)[0x9209] = index
        Image.fromarray(photo).save(tmp_path / f"{1 - index}.jpg", exif=exif, quality=97)
    command("clear", tmp_path / "*.jpg", "-o", output_directory)
    assert [read_report(output_directory)["result"][key] for key in ("capture", "reference")] == ["flash", 1]


@pytest.mark.parametrize("name", ["{row}_{column}.png", "view{number}.png"])
def test_view_grid_is_detected_as_a_light_field(command, tmp_path, output_directory, name):
    command(
        "clear",
        save_views(tmp_path / "views", quantize_to_uint8(make_fence_field().field.views), name),
        "-o",
        output_directory,
    )
    assert read_report(output_directory)["result"]["capture"] == "light-field"
    assert compute_psnr(read_float_image(output_directory / "clear.png"), make_fence_field().scene) > 32


def test_separate_splits_a_single_light_field(command, tmp_path, output_directory):
    scene, reflection = (
        render_light_field([Layer(picture(name, (110, 120)), disparity)], shape=(80, 96)).field.views[1:4, 1:4]
        for name, disparity in (("motorcycle", 0.5), ("astronaut", -2.5))
    )
    command(
        "separate",
        save_views(tmp_path / "views", quantize_to_uint8(0.7 * scene + 0.25 * reflection)),
        "-o",
        output_directory,
    )
    assert np.std(read_float_image(output_directory / "layer-1.png") - 0.7 * scene[1, 1]) < 0.7 * np.std(
        0.25 * reflection[1, 1]
    )


@pytest.mark.slow
def test_batch_clear_detects_capture_types_and_matches_reveal(command, tmp_path, output_directory):
    save_photos(tmp_path / "scenes" / "case", make_glass_photos().photos)
    save_photos(tmp_path / "scenes" / "zoo", quantize_to_uint8(handheld_sweep("fence", shape=(120, 160)).frames))
    command("batch", "clear", tmp_path / "scenes", "--workers", 1, "-o", output_directory)
    assert [read_report(output_directory / name)["result"]["obstruction"] for name in ("case", "zoo")] == [
        "reflection",
        "occluder",
    ]
    command("reveal", tmp_path / "scenes" / "zoo", "-o", tmp_path / "revealed")
    assert (
        compute_psnr(
            read_float_image(tmp_path / "revealed" / "revealed.png"),
            read_float_image(output_directory / "zoo" / "clear.png"),
        )
        > 40
    )
