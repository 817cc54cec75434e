"""Photo input formats, through `seethru separate`."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers.command_files import (
    list_file_names,
    make_glass_photos,
    quantize_to_uint8,
    read_encoded_image,
    read_float_image,
    read_report,
    save_image,
    save_photos,
)
from helpers.metrics import compute_psnr
from helpers.sample_files import write_dng
from PIL import Image

from seethru.simulation import glass_photos, mix_layers

EXIF_ORIENTATION_TAG = 0x0112


def make_pillow_writer(**options):
    return lambda path, photo: Image.fromarray(photo).save(path, **options)


def make_tiff_writer(convert=np.asarray, **options):
    return lambda path, photo: tifffile.imwrite(path, convert(photo), photometric="rgb", **options)


def write_rotated_image(path, photo):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    Image.fromarray(np.rot90(photo)).save(path, exif=exif, quality=100, subsampling=0)


def write_pfm(path, photo):
    path.write_bytes(b"PF\n%d %d\n-1\n" % photo.shape[1::-1] + (photo[::-1] / 255).astype("<f4").tobytes())


def write_exr(path, photo):
    OpenEXR = pytest.importorskip("OpenEXR")
    OpenEXR.File({"type": OpenEXR.scanlineimage}, {"RGB": (photo / 255).astype(np.float32)}).write(str(path))


@pytest.fixture
def reference_scene(command, photo_paths, tmp_path):
    command("separate", *photo_paths, "-o", tmp_path / "clean")
    return read_float_image(tmp_path / "clean" / "layer-1.png")


def read_scene_layer(directory):
    (file,) = directory.glob("layer-1.*")
    return read_float_image(file), f"{file.suffix} {read_encoded_image(file).dtype}"


def test_photo_pair_writes_layers_summary_and_report(command, photo_paths, output_directory):
    captured = command("separate", *photo_paths, "-o", output_directory)
    assert list_file_names(output_directory) == {
        "layer-1.png",
        "layer-2.png",
        "mixing.json",
        "summary.png",
        "report.json",
    }
    assert (
        compute_psnr(read_float_image(output_directory / "layer-1.png"), make_glass_photos().layers[0])
        > compute_psnr(make_glass_photos().photos[0] / 255, make_glass_photos().layers[0]) + 10
    )
    assert captured.out.splitlines()[0] == read_report(output_directory)["result"]["verdict"]
    assert set(read_report(output_directory)["files"]) == list_file_names(output_directory) - {"report.json"}


@pytest.mark.parametrize(
    ("name", "write", "expected_format"),
    [
        ("Vitrine été 窓.PNG", save_image, ".png uint8"),
        ("deep.png", lambda path, photo: save_image(path, photo * np.uint16(257)), ".png uint16"),
        ("alpha.png", lambda path, photo: save_image(path, np.dstack([photo, 255 + 0 * photo[..., 0]])), ".png uint8"),
        ("a.bmp", make_pillow_writer(), ".png uint8"),
        ("a.ppm", make_pillow_writer(), ".png uint8"),
        ("a.webp", make_pillow_writer(lossless=True), ".png uint8"),
        ("a.pfm", write_pfm, ".tif float32"),
        ("planar.tif", make_tiff_writer(lambda photo: np.moveaxis(photo, 2, 0), planarconfig="separate"), ".png uint8"),
        ("tiled.tif", make_tiff_writer(tile=(32, 32), compression="zlib"), ".png uint8"),
        ("float.tif", make_tiff_writer(lambda photo: photo / np.float32(255)), ".tif float32"),
        ("turned.jpg", write_rotated_image, ".png uint8"),
    ],
)
def test_every_file_format_gives_the_same_scene(
    command, reference_scene, tmp_path, output_directory, name, write, expected_format
):
    files = [tmp_path / f"{number} {name}" for number in (0, 1)]
    for file, photo in zip(files, make_glass_photos().photos, strict=True):
        write(file, photo)
    command("separate", *files, "-o", output_directory)
    scene, actual_format = read_scene_layer(output_directory)
    assert actual_format == expected_format
    assert compute_psnr(scene, reference_scene) > (30 if "jpg" in name else 40)


@pytest.mark.parametrize("input_form", ["folder", "pages", "series", "other order", "one turned"])
def test_every_input_form_gives_the_same_scene(
    command, reference_scene, photo_paths, tmp_path, output_directory, input_form
):
    inputs = {"folder": [photo_paths[0].parent], "other order": photo_paths[::-1], "one turned": photo_paths}.get(
        input_form
    )
    if input_form == "one turned":
        write_rotated_image(photo_paths[1], make_glass_photos().photos[1])
    if not inputs:
        inputs = [tmp_path / "both.tif"]
        with tifffile.TiffWriter(inputs[0]) as file:
            for part in make_glass_photos().photos if input_form == "series" else [make_glass_photos().photos]:
                file.write(part, photometric="rgb")
    command("separate", *inputs, "-o", output_directory)
    assert compute_psnr(read_scene_layer(output_directory)[0], reference_scene) > 40


def test_twelve_bit_signed_and_unsigned_tiffs_keep_their_scale(command, tmp_path, output_directory):
    layers = make_glass_photos(color=False).layers
    first, second = np.rint(3000 * mix_layers(layers, [[1, 0.2], [1, 0.7]]))
    tifffile.imwrite(tmp_path / "a.tif", first.astype(np.uint16))
    tifffile.imwrite(tmp_path / "b.tif", second.astype(np.int16))
    command("separate", tmp_path / "a.tif", tmp_path / "b.tif", "-o", output_directory)
    assert compute_psnr(read_encoded_image(output_directory / "layer-1.png") / 3000, layers[0]) > 30
    assert read_encoded_image(output_directory / "summary.png").max(-1).mean() > 60


def test_palette_png_matches_gray_png(command, tmp_path, output_directory):
    gray_images = make_glass_photos(color=False).photos
    for number, photo in enumerate(gray_images):
        Image.fromarray(photo).convert("P").save(tmp_path / f"{number}.png")
    command("separate", tmp_path / "0.png", tmp_path / "1.png", "-o", output_directory)
    command("separate", *save_photos(tmp_path / "grey", gray_images), "-o", tmp_path / "plain")
    assert (
        compute_psnr(read_scene_layer(output_directory)[0], np.dstack([read_scene_layer(tmp_path / "plain")[0]] * 3))
        > 40
    )


def test_icc_profile_is_preserved(command, tmp_path, output_directory):
    profile = imagecodecs.cms_profile("adobergb")
    for number, photo in enumerate(make_glass_photos().photos):
        Image.fromarray(photo).save(tmp_path / f"{number}.png", icc_profile=profile)
    command("separate", tmp_path / "0.png", tmp_path / "1.png", "-o", output_directory)
    with Image.open(output_directory / "layer-1.png") as layer:
        assert layer.info["icc_profile"] == profile


@pytest.mark.parametrize("missing", ["transparent", "not a number"])
def test_missing_pixels_are_marked_and_do_not_affect_others(
    command, reference_scene, tmp_path, output_directory, missing
):
    hole = np.zeros(reference_scene.shape[:2], bool)
    hole[40:50, 60:80] = True
    for number, photo in enumerate(make_glass_photos().photos):
        if missing == "transparent":
            save_image(tmp_path / "holed" / f"{number}.png", np.dstack([photo, quantize_to_uint8(1.0 - hole)]))
        else:
            (tmp_path / "holed").mkdir(exist_ok=True)
            make_tiff_writer()(
                tmp_path / "holed" / f"{number}.tif", np.where(hole[..., None], np.nan, photo / np.float32(255))
            )
    command("separate", tmp_path / "holed", "-o", output_directory)
    assert compute_psnr(read_scene_layer(output_directory)[0][~hole], reference_scene[~hole]) > 35
    np.testing.assert_array_equal(read_encoded_image(next(output_directory.glob("seen.*"))) == 0, hole)


def test_raw_input_gives_a_16_bit_tiff_with_a_profile(command, tmp_path, output_directory):
    pytest.importorskip("rawpy")
    linear_images = mix_layers(make_glass_photos().layers[:, :120, :160] ** 2.2, [[1, 0.2], [1, 0.7]])
    command(
        "separate",
        *(write_dng(tmp_path / f"{index}.DNG", photo) for index, photo in enumerate(linear_images)),
        "-o",
        output_directory,
    )
    with tifffile.TiffFile(output_directory / "layer-1.tif") as file:
        assert (file.pages[0].dtype, file.pages[0].shape) == (np.uint16, (120, 160, 3))
        assert file.pages[0].iccprofile


def test_exr_input_gives_float_output(command, tmp_path, output_directory):
    layers = make_glass_photos().layers
    for number, photo in enumerate(mix_layers(layers, [[1, 0.2], [1, 0.7]])):
        write_exr(tmp_path / f"{number}.exr", 255 * photo)
    command("separate", tmp_path / "0.exr", tmp_path / "1.exr", "-o", output_directory)
    assert compute_psnr(tifffile.imread(output_directory / "layer-1.tif"), layers[0]) > 30


def test_large_tiled_tiffs_are_streamed(command, tmp_path, output_directory):
    large = glass_photos(shape=(1030, 1040), colour=False)
    for number, photo in enumerate(large.photos):
        tifffile.imwrite(tmp_path / f"{number}.tif", photo, tile=(256, 256))
    command("separate", tmp_path / "0.tif", tmp_path / "1.tif", "-o", output_directory)
    assert read_report(output_directory)["result"]["streamed"]
    assert compute_psnr(read_float_image(output_directory / "layer-1.tif"), large.layers[0]) > 30


def test_polarization_mosaic_is_detected_and_separated(command, tmp_path, output_directory):
    scene, reflection = make_glass_photos(color=False).layers[:, :120, :160].repeat(2, 1).repeat(2, 2)
    angles = np.radians(np.tile([[90, 45], [135, 0]], (120, 160)))
    mosaic = save_image(
        tmp_path / "mosaic.png", quantize_to_uint8(0.6 * scene + 0.7 * reflection * np.cos(angles - 0.4) ** 2)
    )
    command("separate", mosaic, "--pattern", "90,45,135,0", "--black-level", 0, "-o", output_directory)
    assert {"degree-of-polarization.png", "angle-of-polarization.png"} < list_file_names(output_directory)
    assert np.corrcoef(read_float_image(output_directory / "layer-1.png").ravel(), scene.ravel())[0, 1] > 0.98


@pytest.mark.parametrize("name", ["absent", "twice", "blank", "smaller", "elsewhere", "cut", "text", "empty"])
def test_unusable_photo_is_named_in_the_error(command, photo_paths, tmp_path, output_directory, name):
    bad_path, photo = tmp_path / f"{name}.png", make_glass_photos().photos[1]
    images = {
        "twice": make_glass_photos().photos[0],
        "blank": 0 * photo,
        "smaller": photo[:99],
        "elsewhere": photo[::-1],
    }
    contents = {"cut": photo_paths[1].read_bytes()[:9000], "text": b"notes", "empty": b""}
    if name in images:
        save_image(bad_path, images[name])
    elif name in contents:
        bad_path.write_bytes(contents[name])
    assert bad_path.name in command.expect_error("separate", photo_paths[0], bad_path, output=output_directory)


def test_single_photo_is_rejected(command, photo_paths, output_directory):
    assert photo_paths[0].name in command.expect_error("separate", photo_paths[0], output=output_directory)


def test_saved_mixing_gives_the_same_layers(command, reference_scene, photo_paths, tmp_path, output_directory):
    command("separate", *photo_paths, "--model", tmp_path / "clean" / "mixing.json", "-o", output_directory)
    np.testing.assert_array_equal(read_scene_layer(output_directory)[0], reference_scene)


def test_scene_reorders_layers_and_format_selects_the_suffix(command, reference_scene, photo_paths, output_directory):
    command("separate", *photo_paths, "--scene", 2, "--format", "tiff", "-o", output_directory)
    assert compute_psnr(read_float_image(output_directory / "layer-2.tif"), reference_scene) > 30


def test_unexpanded_wildcard_is_expanded(command, photo_paths, output_directory):
    command("separate", photo_paths[0].parent / "*.png", "-o", output_directory)
    assert read_report(output_directory)["inputs"] == list(map(str, photo_paths))
