"""Format variants that ImageMagick, GIMP, ImageJ and renderers write."""

import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
from helpers.sample_files import make_texture, quantize, write_dng, write_png_with_chunk
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from seethru import InputError
from seethru._core.images import Encoding
from seethru._io.color import (
    build_cicp_profile,
    build_linear_profile,
    build_raw_profile,
    convert_profile,
    detect_profile_tone,
    get_standard_profile,
)
from seethru._io.image_stack import load_images
from seethru._io.image_writer import write_image

TEXTURE = make_texture()
RGB = quantize(TEXTURE)
GRAY = RGB[..., 0]


@pytest.mark.parametrize("location", ["trailing chunk", "text chunk"])
def test_png_orientation_is_read_from_trailing_or_text_chunk(tmp_path, location):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    block = exif.tobytes()
    text = f"Raw profile type exif\0\nexif\n{len(block):8}\n{block[:9].hex()}\n{block[9:].hex()}\n"
    chunk = (b"tEXt", text.encode()) if location == "text chunk" else (b"eXIf", block[6:])
    write_png_with_chunk(tmp_path / "a.png", np.rot90(RGB), *chunk, offset=-12)
    np.testing.assert_array_equal(load_images(tmp_path).pixels[0], RGB)


@pytest.mark.parametrize("pixels", [RGB, GRAY])
@pytest.mark.parametrize(("gamma", "tone"), [(100_000, "linear"), (45_455, None)])
def test_png_with_gamma_one_is_linear(tmp_path, pixels, gamma, tone):
    info = PngInfo()
    info.add(b"gAMA", struct.pack(">I", gamma))
    Image.fromarray(pixels).save(tmp_path / "a.png", pnginfo=info)
    assert load_images(tmp_path).encoding.tone == tone


@pytest.mark.parametrize(("primaries", "transfer"), [(9, 16), (12, 13), (1, 8), (1, 13)])
def test_png_cicp_chunk_determines_profile(tmp_path, primaries, transfer):
    write_png_with_chunk(tmp_path / "a.png", RGB, b"cICP", bytes([primaries, transfer, 0, 1]))
    assert load_images(tmp_path).encoding.profile == build_cicp_profile(primaries, transfer)


def test_limited_range_png_is_expanded_to_full_range(tmp_path):
    write_png_with_chunk(tmp_path / "a.png", np.array([[16, 235]], np.uint8), b"cICP", bytes([1, 13, 0, 0]))
    assert load_images(tmp_path).pixels.ravel().tolist() == [0, 255]


@pytest.mark.parametrize(
    ("chunk_type", "prefix", "field_name"),
    [(b"zTXt", b"Comment\0\0", None), (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0", "xmp"), (b"iCCP", b"a\0\0", "profile")],
)
def test_png_text_and_profile_may_exceed_one_megabyte(tmp_path, chunk_type, prefix, field_name):
    content = get_standard_profile("adobergb") + bytes(9_000_000)
    stack = load_images(write_png_with_chunk(tmp_path / "a.png", RGB, chunk_type, prefix + zlib.compress(content)))
    np.testing.assert_array_equal(stack.pixels[0], RGB)
    assert not field_name or getattr(stack.encoding, field_name) == content


@pytest.mark.parametrize(
    ("chunk_type", "data"),
    [
        (b"gAMA", b"\1"),
        (b"pHYs", b"\1"),
        (b"cICP", b"\1"),
        (b"iCCP", b"name\0\0not zlib"),
        (b"zTXt", b"Author\0\7unknown method"),
        (b"iTXt", b"Author\0"),
        (b"iTXt", b"Author\0\0\0\0\0\xff"),
    ],
)
def test_malformed_png_metadata_chunk_is_ignored(tmp_path, chunk_type, data):
    stack = load_images(write_png_with_chunk(tmp_path / "a.png", RGB, chunk_type, data))
    np.testing.assert_array_equal(stack.pixels[0], RGB)
    assert stack.encoding == Encoding(bits=8)


def test_linear_profiles_are_detected_by_tone_curve():
    linear_profiles = [
        build_linear_profile(is_color=True),
        build_raw_profile(-1, is_color=True),
        build_raw_profile(2, is_color=False),
    ]
    other_profiles = [
        get_standard_profile("srgb"),
        get_standard_profile("adobergb"),
        build_cicp_profile(9, 18),
        linear_profiles[0][:99],
        None,
    ]
    assert [detect_profile_tone(profile) for profile in linear_profiles + other_profiles] == ["linear"] * 3 + [None] * 5


@pytest.mark.parametrize(("transfer", "signal"), [(13, 0.461), (16, 0.41), (18, 0.378)])
def test_gray_card_maps_to_middle_gray_in_sdr_pq_and_hlg(transfer, signal):
    srgb = convert_profile(np.full((1, 1, 3), signal, np.float32), build_cicp_profile(9, transfer), None)
    np.testing.assert_allclose(srgb, 0.461, atol=0.01)


def test_premultiplied_alpha_is_undone(tmp_path):
    samples = np.dstack([TEXTURE, np.ones_like(GRAY)]) * np.float32(0.5)
    tifffile.imwrite(tmp_path / "a.tif", quantize(samples, np.uint16), photometric="rgb", extrasamples=["assocalpha"])
    np.testing.assert_allclose(load_images(tmp_path / "a.tif").pixels[0] / 65535, TEXTURE, atol=1e-4)
    pytest.importorskip("OpenEXR").File({}, {"RGBA": samples}).write(str(tmp_path / "a.exr"))
    np.testing.assert_allclose(load_images(tmp_path / "a.exr").pixels[0], TEXTURE)


def test_imagej_lookup_table_is_not_applied(tmp_path):
    green = np.outer([0, 256, 0], np.arange(256)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GRAY, ~GRAY]), imagej=True, colormap=green)
    np.testing.assert_array_equal(load_images(tmp_path).pixels[..., 0], [GRAY, ~GRAY])


@pytest.mark.parametrize("imagej", [True, False])
def test_stack_with_single_ifd_is_rejected(tmp_path, imagej):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GRAY, ~GRAY]), imagej=imagej, truncate=True)
    with pytest.raises(InputError, match="only the first image"):
        load_images(tmp_path)


def test_leading_tiff_preview_is_skipped(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(RGB[::4, ::4], subfiletype=1)
        tiff.write(RGB)
    np.testing.assert_array_equal(load_images(tmp_path).pixels, [RGB])


@pytest.mark.parametrize("levels", [GRAY, GRAY * np.uint16(257)])
def test_low_levels_in_32_bit_tiff_are_reduced_in_bit_depth(tmp_path, levels):
    Image.fromarray(levels).convert("I").save(tmp_path / "a.tif")
    stack = load_images(tmp_path)
    np.testing.assert_array_equal(stack.pixels[0, ..., 0], levels, strict=True)
    assert stack.encoding.bits == 8 * levels.itemsize


@pytest.mark.parametrize(("library", "name"), [("rawpy", "a.dng"), ("OpenEXR", "a.exr")])
def test_decoder_adds_no_output_to_command_error(tmp_path, library, name):
    module = pytest.importorskip(library)
    path = tmp_path / name
    linear_image = make_texture((64, 96))
    if library == "rawpy":
        write_dng(path, linear_image)
    else:
        module.File({}, {"RGB": linear_image}).write(str(path))
    path.write_bytes(path.read_bytes()[:9000])
    command = [sys.executable, "-m", "seethru", "separate", name, name, "-o", "out"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    error_lines = [line for line in process.stderr.splitlines() if "%" not in line]  # a slow run also prints progress
    assert (process.returncode, process.stdout) == (1, "")
    assert [line.startswith(f"seethru: error: {name} is damaged or cut short") for line in error_lines] == [True]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
def test_exif_preserves_utf8_text_and_standard_tag_types(tmp_path, suffix):
    exif, copyright_text = Image.Exif(), "© José 窓".encode()
    exif[ExifTags.Base.Copyright] = copyright_text
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.SceneType: b"\1", ExifTags.Base.ExposureBiasValue: 0.5}
    Image.fromarray(RGB).save(tmp_path / "in.jpg", exif=exif)
    write_image(tmp_path / f"out{suffix}", RGB, load_images(tmp_path / "in.jpg").encoding)
    content = (tmp_path / f"out{suffix}").read_bytes()
    assert copyright_text in content
    assert struct.pack("<HH", ExifTags.Base.SceneType, tifffile.DATATYPE.UNDEFINED) in content
    assert struct.pack("<HH", ExifTags.Base.ExposureBiasValue, tifffile.DATATYPE.SRATIONAL) in content
