"""Reading camera RAW files."""

import struct

import cv2
import numpy as np
import pytest
import tifffile
from helpers.sample_files import make_texture, quantize, write_dng
from PIL import ExifTags, Image

from seethru import InputError
from seethru._core.arrays import normalize_to_float
from seethru._core.srgb import from_linear
from seethru._io.color import convert_profile
from seethru._io.image_stack import load_images
from seethru._io.image_writer import select_lossless_suffix, write_image

pytest.importorskip("rawpy")
LINEAR_IMAGE = 0.1 + 0.7 * make_texture((64, 96), blur=6)
INTERIOR = np.s_[8:-8, 8:-8]


def test_exposure_ratio_is_independent_of_white_balance_and_orientation(tmp_path):
    write_dng(tmp_path / "a.dng", LINEAR_IMAGE)
    write_dng(tmp_path / "b.DNG", np.rot90(LINEAR_IMAGE / 4), neutral=(0.7, 1, 0.6), orientation=6)
    write_image(tmp_path / "a.jpg", LINEAR_IMAGE)
    bright, dim = load_images(tmp_path).pixels
    np.testing.assert_allclose(bright[INTERIOR] / dim[INTERIOR], 4, rtol=0.04)
    np.testing.assert_allclose(bright.mean((0, 1)) / dim.mean((0, 1)), 4, rtol=0.003)


def test_output_profile_reproduces_srgb_colors(tmp_path):
    stack = load_images(write_dng(tmp_path / "a.dng", LINEAR_IMAGE))
    result = tmp_path / f"result{select_lossless_suffix(stack.encoding)}"
    write_image(result, normalize_to_float(stack.pixels[0]), stack.encoding)
    with tifffile.TiffFile(result) as tiff:
        pixels, profile = tiff.asarray(), tiff.pages.first.iccprofile
    assert pixels.dtype == np.uint16
    srgb = normalize_to_float(convert_profile(pixels, profile, None))
    np.testing.assert_allclose(srgb[INTERIOR], from_linear(LINEAR_IMAGE, "srgb")[INTERIOR], atol=0.015)
    with Image.open(result) as image:
        assert image.getexif()[ExifTags.Base.Model] == "Model 7"
    assert load_images(result).encoding.tone == "linear"


@pytest.mark.parametrize(("pixel_shape", "size"), [((2, 1), (64, 192)), ((4, 3), (64, 128)), ((2, 3), (96, 96))])
def test_non_square_pixels_are_resampled(tmp_path, pixel_shape, size):
    square = load_images(write_dng(tmp_path / "a.dng", LINEAR_IMAGE)).pixels[0]
    stretched = load_images(write_dng(tmp_path / "b.dng", LINEAR_IMAGE, pixel_shape=pixel_shape)).pixels[0]
    np.testing.assert_allclose(stretched[INTERIOR], cv2.resize(square, size[::-1])[INTERIOR], atol=0.04 * 65535)


def test_mixing_raw_and_processed_images_is_rejected(tmp_path):
    with pytest.raises(InputError, match="RAW"):
        load_images([write_dng(tmp_path / "a.dng", LINEAR_IMAGE), quantize(LINEAR_IMAGE)])


@pytest.mark.parametrize("byte_count", [10, 9000])
def test_truncated_raw_is_rejected_by_name(tmp_path, byte_count):
    path = write_dng(tmp_path / "a.dng", LINEAR_IMAGE)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=r"a\.dng is damaged"):
        load_images(path)


def test_baseline_exposure_changes_profile_but_not_samples(tmp_path):
    linear_image = LINEAR_IMAGE / 8
    linear_image[:16] = 1
    reference = load_images(write_dng(tmp_path / "reference.dng", linear_image))
    stack = load_images([write_dng(tmp_path / f"{stops}.dng", linear_image, stops=stops) for stops in (1.5, 0.5)])
    np.testing.assert_array_equal(stack.pixels, reference.pixels.repeat(2, 0))
    write_image(tmp_path / "result.tif", stack.pixels[0], stack.encoding)
    result = load_images(tmp_path / "result.tif")
    srgb = normalize_to_float(convert_profile(result.pixels[0], result.encoding.profile, None))
    np.testing.assert_allclose(srgb[24:-8, 8:-8], from_linear(linear_image * 2**1.5, "srgb")[24:-8, 8:-8], atol=0.015)
    assert srgb[:8].min() > 0.99
    assert result.encoding.tone == "linear"


def make_opcode_list_tag(tag_code, opcode, parameter_blocks):
    content = struct.pack(">I", len(parameter_blocks))
    for parameters in parameter_blocks:
        content += struct.pack(">4I", opcode, 0x01030000, 0, len(parameters)) + parameters
    return tag_code, 7, len(content), content


@pytest.mark.parametrize("kind", ["mosaic gain maps", "color gain map", "radial"])
def test_lens_shading_is_corrected(tmp_path, kind):
    y, x = (np.indices((64, 96)) + 0.5) / np.reshape([64, 96], (2, 1, 1))
    slopes = np.array([2.0, 1.0, 0.5])
    gains = 1 + (x + y / 2)[..., None] * slopes
    nodes = (1 + np.array([[0, 1], [0.5, 1.5]])[..., None] * slopes).astype(">f4")
    if kind == "mosaic gain maps":
        blocks = [
            struct.pack(">10I4dI", top, left, 64, 96, 0, 1, 2, 2, 2, 2, 1, 1, 0, 0, 1)
            + nodes[..., top + left].tobytes()
            for top, left in np.ndindex(2, 2)
        ]
        tag = make_opcode_list_tag(51009, 9, blocks)
    elif kind == "color gain map":
        header = struct.pack(">10I4dI", 0, 0, 64, 96, 0, 3, 1, 1, 2, 2, 1, 1, 0, 0, 3)
        tag = make_opcode_list_tag(51022, 9, [header + nodes.tobytes()])
    else:
        squared_radii = ((96 * (x - 0.5)) ** 2 + (64 * (y - 0.5)) ** 2)[..., None] / (47.5**2 + 31.5**2)
        gains = 1 + squared_radii + 0.5 * squared_radii**2
        tag = make_opcode_list_tag(51022, 3, [struct.pack(">7d", 1, 0.5, 0, 0, 0, 0.5, 0.5)])
    shaded = write_dng(tmp_path / "shaded.dng", LINEAR_IMAGE / gains, extra_tags=[tag])
    actual, expected = load_images([shaded, write_dng(tmp_path / "flat.dng", LINEAR_IMAGE)]).pixels
    np.testing.assert_allclose(actual, expected, atol=0.01 * 65535)


@pytest.mark.parametrize("origin", [("H", 2, (6, 4)), ("2I", 2, (12, 2, 4, 1))])
def test_default_crop_is_applied_within_the_active_area_before_rotation(tmp_path, origin):
    active_area = (50829, "H", 4, (2, 8, 64, 96))
    full = load_images(write_dng(tmp_path / "a.dng", LINEAR_IMAGE, extra_tags=[active_area])).pixels[0]
    tags = [active_area, (50719, *origin), (50720, "H", 2, (70, 50))]
    cropped = load_images(write_dng(tmp_path / "b.dng", LINEAR_IMAGE, orientation=6, extra_tags=tags)).pixels[0]
    np.testing.assert_array_equal(np.rot90(cropped), full[4:54, 6:76])


def test_unsupported_compression_is_named(tmp_path):
    tags = [(50706, "B", 4, (1, 7, 0, 0))]
    options = {"photometric": "linear_raw", "planarconfig": "contig", "compression": 52546, "extratags": tags}
    tifffile.imwrite(tmp_path / "a.dng", quantize(LINEAR_IMAGE, np.uint16), **options)
    with pytest.raises(InputError, match=r"a\.dng uses JPEG XL compression"):
        load_images(tmp_path)


@pytest.mark.parametrize(("name", "byte_count"), [("a.raw", 640 * 480), ("a.RAW", 1024 * 768), ("a.crw", 1000)])
def test_headerless_dump_is_rejected(tmp_path, name, byte_count):
    (tmp_path / name).write_bytes(b"I" * byte_count)
    with pytest.raises(InputError, match="has no header"):
        load_images(tmp_path)
