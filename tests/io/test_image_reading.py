"""Loading still images from every supported format and from arrays."""

import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers.sample_files import make_texture, quantize
from PIL import ExifTags, Image, ImageOps
from scipy import ndimage

from seethru import InputError, LightField, MissingExtraError
from seethru._core.arrays import normalize_to_float
from seethru._core.images import convert_input_pixels
from seethru._io.color import build_cicp_profile, convert_profile, get_standard_profile
from seethru._io.image_stack import load_images

TEXTURE = make_texture()
RGB8, RGB16 = quantize(TEXTURE), quantize(TEXTURE, np.uint16)
GRAY8, GRAY16 = RGB8[..., :1], RGB16[..., :1]


def make_pillow_writer(pixels, **options):
    return lambda path: Image.fromarray(pixels.squeeze()).save(path, **options)


def make_png_writer(pixels):
    return lambda path: path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


def make_tiff_writer(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels.squeeze(), **options)


def make_bytes_writer(content):
    return lambda path: path.write_bytes(content)


LOSSLESS_CASES = {
    "gray.png": (make_pillow_writer(GRAY8), GRAY8),
    "Vitrine été 窓.PNG": (make_pillow_writer(RGB8), RGB8),
    "really a png.jpg": (make_png_writer(RGB8), RGB8),
    "16-bit.png": (make_png_writer(RGB16), RGB16),
    "16-bit gray.png": (make_png_writer(GRAY16), GRAY16),
    "16-bit gray alpha.png": (make_png_writer(np.dstack([GRAY16, GRAY16 | 1])), GRAY16),
    "opaque.png": (make_png_writer(np.dstack([RGB8, GRAY8 | 255])), RGB8),
    "ten bits.png": (make_png_writer(RGB16 >> 6), RGB16 >> 6),
    "bilevel.png": (make_pillow_writer(GRAY8 > 127), quantize(GRAY8 > 127)),
    "planar.tif": (
        make_tiff_writer(np.moveaxis(RGB8, 2, 0), photometric="rgb", planarconfig="separate", compression="lzw"),
        RGB8,
    ),
    "tiled.tif": (make_tiff_writer(RGB16, tile=(16, 16), compression="zlib", predictor=True), RGB16),
    "big endian.tif": (make_tiff_writer(GRAY16, byteorder=">", bigtiff=True), GRAY16),
    "float.tif": (make_tiff_writer(TEXTURE, photometric="rgb"), TEXTURE),
    "white is zero.tif": (make_tiff_writer(~GRAY8, photometric="miniswhite"), GRAY8),
    "cmyk.tif": (make_tiff_writer(np.dstack([~RGB8, 0 * GRAY8]), photometric="separated"), RGB8),
    "palette.tif": (
        make_tiff_writer(GRAY8, colormap=np.tile(257 * np.arange(256, dtype="u2"), (3, 1))),
        GRAY8.repeat(3, 2) * np.uint16(257),
    ),
    "rgb.bmp": (make_pillow_writer(RGB8), RGB8),
    "rgb.webp": (make_pillow_writer(RGB8, lossless=True), RGB8),
    "rgb.avif": (make_bytes_writer(imagecodecs.avif_encode(RGB8, 100, speed=10)), RGB8),
    "binary.pgm": (make_pillow_writer(GRAY8), GRAY8),
    "windows.ppm": (make_bytes_writer(b"P6\r\n53 41\r\n255\r\n" + RGB8.tobytes()), RGB8),
    "16-bit.ppm": (make_bytes_writer(b"P6\r\n# a note\r\n53 41\r\n65535\n" + RGB16.astype(">u2").tobytes()), RGB16),
    "text.pgm": (make_bytes_writer(b"P2 53 41 255\n" + " ".join(map(str, GRAY8.ravel())).encode()), GRAY8),
    "gray.pfm": (make_pillow_writer(TEXTURE[..., 0]), TEXTURE[..., :1]),
    "color.pfm": (make_bytes_writer(b"PF\n53 41\n1.0\n" + TEXTURE[::-1].astype(">f4").tobytes()), TEXTURE),
}


@pytest.mark.parametrize("name", LOSSLESS_CASES)
def test_lossless_format_preserves_every_sample(tmp_path, name):
    save, expected = LOSSLESS_CASES[name]
    save(tmp_path / name)
    stack = load_images(tmp_path / name)
    np.testing.assert_array_equal(stack.pixels[0], expected, strict=True)
    assert stack.valid_mask is None
    assert not stack.encoding.lossy


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.jpg", "RGB", {"progressive": True}),
        ("a.jpg", "CMYK", {}),
        ("a.jpg", "L", {}),
        ("a.tif", "RGB", {"compression": "jpeg"}),
        ("a.webp", "RGB", {}),
        ("a.png", "P", {}),
        ("a.gif", "P", {}),
    ],
)
def test_lossy_and_palette_files_match_pillow(tmp_path, name, mode, options):
    Image.fromarray(RGB8).convert(mode).save(tmp_path / name, **options)
    stack = load_images(tmp_path / name)
    with Image.open(tmp_path / name) as image:
        expected = np.atleast_3d(image.convert("L" if mode == "L" else "RGB"))
    np.testing.assert_allclose(stack.pixels[0].astype(int), expected, atol=1)
    assert stack.encoding.lossy == (mode != "P")


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg", "webp", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(RGB8).save(path := tmp_path / f"a.{suffix}", exif=exif)
    with Image.open(path) as image:
        np.testing.assert_allclose(load_images(path).pixels[0].astype(int), ImageOps.exif_transpose(image), atol=1)


@pytest.mark.parametrize("pixels", [RGB16, TEXTURE, GRAY16.astype(np.float64)])
def test_orientation_is_applied_to_16_bit_and_float_images(tmp_path, pixels):
    photometric = None if pixels.shape[2] == 1 else "rgb"
    orientation_tag = (ExifTags.Base.Orientation, "H", 1, 6)
    make_tiff_writer(np.rot90(pixels), extratags=[orientation_tag], photometric=photometric)(tmp_path / "a.tif")
    np.testing.assert_array_equal(load_images(tmp_path).pixels[0], pixels)


def test_malformed_exif_is_ignored(tmp_path):
    Image.fromarray(RGB8).save(tmp_path / "a.png", exif=b"Exif\0\0nonsense")
    np.testing.assert_array_equal(load_images(tmp_path / "a.png").pixels[0], RGB8)


def test_transparent_and_non_finite_pixels_are_invalid(tmp_path):
    invalid_mask = GRAY8[..., 0] > 170
    make_png_writer(np.dstack([RGB8, quantize(~invalid_mask)]))(tmp_path / "a.png")
    non_finite = np.where(invalid_mask[..., None], [np.nan, np.inf, 0], TEXTURE)
    stack = load_images([tmp_path / "a.png", non_finite, RGB8])
    np.testing.assert_array_equal(stack.valid_mask, [~invalid_mask, ~invalid_mask, invalid_mask | True])
    assert np.isfinite(stack.pixels).all()
    assert np.isnan(non_finite).any()


def test_masked_pixels_are_invalid_and_dtype_is_preserved():
    invalid_mask = GRAY8[..., 0] > 170
    masked = np.ma.array(RGB8, mask=invalid_mask[..., None] & [True, False, False])
    for inputs in ([masked, RGB8], np.ma.stack([masked, RGB8])):
        stack = load_images(inputs)
        np.testing.assert_array_equal(stack.valid_mask, [~invalid_mask, invalid_mask | True])
        np.testing.assert_array_equal(stack.pixels[:, ~invalid_mask], np.array([RGB8[~invalid_mask]] * 2), strict=True)
    np.testing.assert_array_equal(np.isnan(convert_input_pixels([[masked, RGB8]]))[0, 0], masked.mask)


def test_mixed_bit_depths_and_channel_counts_are_unified():
    stack = load_images([GRAY8, RGB16])
    np.testing.assert_array_equal(stack.pixels, [GRAY8.repeat(3, 2) * np.uint16(257), RGB16])
    assert stack.encoding.bits == 16


def test_int16_uses_uint16_scale_in_mixed_stack(tmp_path):
    counts = GRAY16 >> 4
    make_tiff_writer(counts.astype(np.int16))(tmp_path / "a.tif")
    make_tiff_writer(counts)(tmp_path / "b.tif")
    np.testing.assert_array_equal(load_images(tmp_path).pixels, np.array([counts, counts]), strict=True)
    below_black = load_images([counts.astype(np.int16) - 500, counts]).pixels
    np.testing.assert_allclose(below_black[1] - below_black[0], 500 / 65535, rtol=1e-4)


def test_declared_maximum_is_scaled_to_full_range(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 2 1 4095\n\x0f\xff\x00\x00")
    assert load_images(tmp_path).pixels.ravel().tolist() == [65535, 0]


@pytest.mark.parametrize("layout", ["pages", "series", "imagej", "channels"])
def test_tiff_pages_are_separate_images(tmp_path, layout):
    images = np.moveaxis(RGB16, 2, 0)
    path = tmp_path / "a.tif"
    if layout == "series":
        for image in images:
            tifffile.imwrite(path, image, append=True)
        tifffile.imwrite(path, images[0, ::4, ::4], append=True, subfiletype=1)
    else:
        options = {"pages": {}, "imagej": {"imagej": True}, "channels": {"planarconfig": "separate"}}[layout]
        tifffile.imwrite(path, images, photometric="minisblack", **options)
    stack = load_images(path)
    np.testing.assert_array_equal(stack.pixels[..., 0], images)
    assert stack.names[2].endswith("a.tif (page 3)")


def test_images_are_converted_to_first_profile(tmp_path):
    adobe_profile = get_standard_profile("adobergb")
    adobe_pixels = convert_profile(RGB8, None, adobe_profile)
    assert np.abs(adobe_pixels.astype(int) - RGB8).max() > 10
    make_pillow_writer(adobe_pixels, icc_profile=adobe_profile)(tmp_path / "a.png")
    make_pillow_writer(RGB8)(tmp_path / "b.png")
    stack = load_images(tmp_path)
    assert stack.encoding.profile == adobe_profile
    np.testing.assert_array_equal(stack.pixels, [adobe_pixels, adobe_pixels])


def test_adobe_rgb_exif_marker_selects_profile(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    make_pillow_writer(RGB8, exif=exif)(tmp_path / "a.jpg")
    assert load_images(tmp_path).encoding.profile == get_standard_profile("adobergb")


def test_flash_status_is_read_from_exif(tmp_path):
    for name, flash_tag in (("a", 0x19), ("b", 0x18)):  # in automatic mode: fired, and did not
        exif = Image.Exif()
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.Flash: flash_tag}
        make_pillow_writer(RGB8, exif=exif)(tmp_path / f"{name}.jpg")
    make_pillow_writer(RGB8)(tmp_path / "c.jpg")
    stack = load_images(tmp_path)
    assert (stack.flash_fired, stack.is_sequence) == ((True, False, None), False)


def test_directory_is_read_in_natural_order_without_unrelated_files(tmp_path):
    for number in (10, 2, 1):
        make_pillow_writer(RGB8 // 10 + number)(tmp_path / f"shot{number}.png")
    for filename in ("Thumbs.db", ".DS_Store", "._shot1.png", "notes.txt", "shot1.MOV"):
        (tmp_path / filename).write_bytes(b"\0\5")
    (tmp_path / "older.png").mkdir()
    assert [Path(name).stem for name in load_images(str(tmp_path)).names] == ["shot1", "shot2", "shot10"]


def test_array_input_is_not_copied():
    images = np.array([RGB8, RGB8])
    stack = load_images(images)
    assert np.shares_memory(stack.pixels, images)
    assert load_images(stack) is stack
    assert load_images(RGB8).pixels.shape == (1, *RGB8.shape)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp", "webp", "ppm", "gif", "avif"])
def test_truncated_file_is_rejected_by_name(tmp_path, suffix):
    make_pillow_writer(RGB8)(complete_path := tmp_path / f"complete.{suffix}")
    (tmp_path / f"truncated.{suffix}").write_bytes(complete_path.read_bytes()[: complete_path.stat().st_size * 9 // 10])
    with pytest.raises(InputError, match=rf"truncated\.{suffix} is .*cut short"):
        load_images([complete_path, tmp_path / f"truncated.{suffix}"])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize(
    "patch", [b"", bytes(2048), np.random.default_rng(0).integers(0, 255, 2048, np.uint8).tobytes()]
)
def test_jpeg_with_corrupt_scan_is_rejected(tmp_path, options, patch):
    make_pillow_writer(quantize(make_texture((200, 300))), quality=95, **options)(path := tmp_path / "a.jpg")
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2] + patch + content[len(content) // 2 + 2048 :])
    with pytest.raises(InputError, match=r"a\.jpg is damaged"):
        load_images(path)


@pytest.mark.parametrize(
    ("marker", "replacement"),
    [(b"\xff\xd9", bytes(300) + b"\xff\xd9"), (b"\xff\xd9", b"\xff\xd9a video"), (b"\xff\xc0", b"??\xff\xc0")],
)
def test_jpeg_with_camera_padding_is_read(tmp_path, marker, replacement):
    make_pillow_writer(RGB8)(complete_path := tmp_path / "a.jpg")
    (tmp_path / "b.jpg").write_bytes(complete_path.read_bytes().replace(marker, replacement))
    np.testing.assert_array_equal(*load_images(tmp_path).pixels)


def test_tiff_with_missing_pages_is_rejected(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.array([GRAY8[..., 0]] * 5))
    path.write_bytes(path.read_bytes()[:6000])
    with pytest.raises(InputError, match="cut short"):
        load_images(path)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: None, "does not exist"),
        (make_bytes_writer(b""), "is empty"),
        (make_bytes_writer(b"some notes"), "is not an image"),
        (make_bytes_writer(b"\x89LFP\r\n\x1a\n"), "is an undecoded Lytro"),
        (make_pillow_writer(RGB8[:20]), "is 53 x 20 but .* 53 x 41"),
        (Path.mkdir, "is not a file"),
    ],
)
def test_invalid_file_is_rejected_by_name(tmp_path, save, message):
    make_pillow_writer(RGB8)(tmp_path / "good.png")
    save(tmp_path / "bad.png")
    with pytest.raises(InputError, match=rf"bad\.png {message}"):
        load_images([tmp_path / "good.png", tmp_path / "bad.png"])


@pytest.mark.parametrize(
    "images", [[], None, [None], np.zeros(5), np.zeros((2, 0, 9)), [np.zeros((9, 9, 7))], [[[1], []]]]
)
def test_invalid_photos_argument_is_rejected(images):
    with pytest.raises(InputError):
        load_images(images)


def test_exr_is_linear_and_preserves_range(tmp_path):
    exr = pytest.importorskip("OpenEXR")
    exr.File({"compression": exr.ZIP_COMPRESSION}, {"RGB": 9 * TEXTURE}).write(str(tmp_path / "a.exr"))
    stack = load_images(tmp_path)
    np.testing.assert_array_equal(stack.pixels[0], 9 * TEXTURE)
    assert stack.encoding.tone == "linear"


@pytest.mark.parametrize("corner", [(8, 5), (-4, -3)])
def test_exr_data_is_positioned_in_display_window(tmp_path, corner):
    exr = pytest.importorskip("OpenEXR")
    box = np.array([[0, 0], [52, 40]], np.int32)
    header = {"displayWindow": tuple(box), "dataWindow": tuple(box + np.int32(corner))}
    exr.File(header, {"RGB": TEXTURE}).write(str(tmp_path / "a.exr"))
    stack = load_images(tmp_path)
    np.testing.assert_allclose(stack.pixels[0], ndimage.shift(TEXTURE, (*corner[::-1], 0), order=0))
    np.testing.assert_array_equal(stack.valid_mask[0], stack.pixels[0].any(-1))


@pytest.mark.parametrize("depth", [10, 12])
def test_high_bit_depth_avif_preserves_depth_and_profile(tmp_path, depth):
    levels = np.rint(TEXTURE * (2**depth - 1)).astype(np.uint16)
    content = imagecodecs.avif_encode(levels, 100, speed=10, bitspersample=depth, primaries=9, transfer=16)
    (tmp_path / "a.avif").write_bytes(content)
    stack = load_images(tmp_path)
    np.testing.assert_allclose(stack.pixels[0] / 65535, TEXTURE, atol=2**-depth)
    assert stack.encoding.profile == build_cicp_profile(9, 16)


@pytest.mark.parametrize("pixels", [RGB8, GRAY8, RGB16, TEXTURE])
def test_jpeg_xl_preserves_every_sample(tmp_path, pixels):
    pytest.importorskip("pyjpegxl")
    (tmp_path / "a.jxl").write_bytes(imagecodecs.jpegxl_encode(pixels.squeeze(), lossless=True))
    np.testing.assert_allclose(
        normalize_to_float(load_images(tmp_path).pixels[0]), normalize_to_float(pixels), atol=1e-6
    )


def test_jpeg_transcoded_to_jpeg_xl_preserves_orientation_profile_and_exif(tmp_path):
    pytest.importorskip("pyjpegxl")
    exif, adobe_profile = Image.Exif(), get_standard_profile("adobergb")
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "Ada"})
    make_pillow_writer(RGB8, exif=exif, icc_profile=adobe_profile, quality=100, subsampling=0)(tmp_path / "a.jpg")
    (tmp_path / "a.jxl").write_bytes(imagecodecs.jpegxl_encode_jpeg((tmp_path / "a.jpg").read_bytes()))
    jpeg, transcoded = load_images(tmp_path / "a.jpg"), load_images(tmp_path / "a.jxl")
    np.testing.assert_allclose(transcoded.pixels.astype(int), jpeg.pixels, atol=4)
    assert (transcoded.encoding.profile, transcoded.encoding.exif) == (adobe_profile, jpeg.encoding.exif)


def test_heic_burst_is_read_as_sequence():
    pytest.importorskip("pi_heif")
    burst = Path(__file__).with_name("fixtures") / "burst.heic"  # three uniform gray frames
    stack = load_images(burst)
    np.testing.assert_allclose(stack.pixels.mean((1, 2, 3)), [50, 120, 200], atol=2)
    assert stack.is_sequence
    assert len(load_images([burst, burst]).pixels) == 2


@pytest.mark.parametrize("bits", [8, 10])
def test_heic_is_rotated_once_and_preserves_bit_depth(bits):
    pytest.importorskip("pi_heif")
    # Stored 64 wide and 48 high, red on the left, and tagged with a 90-degree clockwise rotation.
    pixels = load_images(Path(__file__).with_name("fixtures") / f"turned-{bits}-bits.heic").pixels[0]
    assert (pixels.shape, pixels.itemsize) == ((64, 48, 3), 1 + (bits > 8))
    np.testing.assert_allclose(pixels[[8, 56], 24] / np.iinfo(pixels.dtype).max, [[1, 0, 0], [0, 0, 1]], atol=0.03)


def test_missing_extra_error_names_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rawpy", None)
    (tmp_path / "a.NEF").write_bytes(b"MM\0*")
    with pytest.raises(MissingExtraError, match=r"seethru\[raw\]"):
        load_images(tmp_path)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_default_integer_array_is_interpreted_as_8_or_16_bit_levels(dtype):
    levels = quantize(np.stack([make_texture(seed=seed) for seed in (0, 1)]), dtype)
    for pixels in load_images(levels.astype(int)).pixels, LightField(levels[None].tolist()).stack:
        np.testing.assert_array_equal(pixels, levels, strict=True)
