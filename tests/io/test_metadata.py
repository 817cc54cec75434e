"""Preservation of an input's resolution, credit, caption and brightness in output files."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
from helpers.sample_files import make_texture, quantize
from PIL import ExifTags, Image, IptcImagePlugin
from PIL.PngImagePlugin import PngInfo

from seethru._io import tiff_streaming
from seethru._io.color import convert_to_srgb
from seethru._io.image_stack import load_images
from seethru._io.image_writer import write_image
from seethru._io.metadata import sanitize_xmp
from seethru._io.tiff_streaming import TiledTiffWriter, open_tiff_stack

TEXTURE = make_texture()
RGB = quantize(TEXTURE)
CAPTION = "Vitrine été 窓"
IPTC = b"\x1c\x02\x6e\x00\x06Museum\x1c\x02\x78\x00\x05A jug"
XMP = f"""<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:tiff="http://ns.adobe.com/tiff/1.0/"
 xmlns:crs="http://ns.adobe.com/camera-raw-settings/1.0/" xmlns:museum="urn:museum"
 tiff:Orientation="6" museum:shelf="B7">
<dc:description>{CAPTION}</dc:description><crs:Exposure2012>2</crs:Exposure2012>
</rdf:Description></rdf:RDF></x:xmpmeta>""".encode()


@pytest.fixture
def encoding(tmp_path):
    """The encoding of a JPEG with the EXIF, XMP and IPTC fields that archive software writes."""
    exif = Image.Exif()
    exif.update({ExifTags.Base.ImageDescription: "A jug", ExifTags.Base.XPTitle: "窓\0".encode("utf-16-le")})
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.LensModel: "A lens"}
    resource = b"Photoshop 3.0\08BIM\4\4\0\0" + len(IPTC).to_bytes(4) + IPTC + b"\0"
    segment = b"\xff\xed" + (len(resource) + 2).to_bytes(2) + resource
    Image.fromarray(RGB).save(tmp_path / "in.jpg", dpi=(600, 300), exif=exif, xmp=XMP, extra=segment)
    return load_images(tmp_path / "in.jpg").encoding


def assert_metadata_preserved(path, encoding):
    reloaded = load_images(path).encoding
    assert (reloaded.dpi, reloaded.exif, reloaded.iptc.rstrip(b"\0")) == ((600, 300), encoding.exif, IPTC)
    with Image.open(path) as image:
        assert image.info["dpi"] == pytest.approx((600, 300), abs=0.02)
        assert CAPTION.encode() in image.info["xmp"]
        assert image.getexif()[ExifTags.Base.ImageDescription] == "A jug"
        assert path.suffix == ".png" or IptcImagePlugin.getiptcinfo(image)[2, 110] == b"Museum"


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_resolution_credit_and_caption_are_written(tmp_path, encoding, suffix):
    write_image(tmp_path / f"out.{suffix}", TEXTURE, encoding)
    assert_metadata_preserved(tmp_path / f"out.{suffix}", encoding)


@pytest.mark.parametrize("is_bigtiff", [False, True])
def test_streamed_tiff_preserves_metadata(tmp_path, monkeypatch, encoding, is_bigtiff):
    if is_bigtiff:
        monkeypatch.setattr(tiff_streaming, "_MAX_CLASSIC_TIFF_BYTES", 0)
    write_image(input_path := tmp_path / "scan.tif", TEXTURE, encoding)
    with open_tiff_stack([input_path, input_path]) as reader:
        writer = TiledTiffWriter(tmp_path / "out.tif", TEXTURE.shape, reader.encoding)
    writer.write_region(TEXTURE, 0, 0)
    writer.finish()
    assert_metadata_preserved(tmp_path / "out.tif", encoding)


def test_sanitize_xmp_removes_only_stale_properties():
    sanitized = sanitize_xmp(XMP)
    assert b'museum:shelf="B7"' in sanitized
    assert b"Orientation" not in sanitized
    assert b"Exposure" not in sanitized
    assert sanitize_xmp(XMP[:-9]) is None


def test_jpeg_drops_longest_xmp_properties_to_fit(tmp_path, encoding):
    long_xmp = XMP.replace(
        b"<dc:description>", b"<museum:history>" + b"a" * 70_000 + b"</museum:history><dc:description>"
    )
    write_image(tmp_path / "out.jpg", TEXTURE, replace(encoding, xmp=long_xmp))
    assert_metadata_preserved(tmp_path / "out.jpg", encoding)


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_resolution_follows_orientation_and_has_no_default(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for dpi, expected_dpi in (({"dpi": (600, 300)}, (300, 600)), ({}, None)):
        Image.fromarray(RGB).save(tmp_path / f"a.{suffix}", exif=exif, **dpi)
        assert load_images(tmp_path).encoding.dpi == expected_dpi


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_imagej_scale_is_preserved_without_stack_layout(tmp_path, suffix):
    tifffile.imwrite(tmp_path / "a.tif", RGB[..., 0], imagej=True, resolution=(4, 4), metadata={"unit": "um"})
    write_image(output_path := tmp_path / f"out.{suffix}", TEXTURE, load_images(tmp_path / "a.tif").encoding)
    assert load_images(output_path).encoding.dpi == (4 * 25_400, 4 * 25_400)
    assert b"ImageJ" not in output_path.read_bytes()


def test_png_author_text_becomes_artist_tag(tmp_path):
    texts = PngInfo()
    texts.add_text("Author", CAPTION)
    Image.fromarray(RGB).save(tmp_path / "a.png", pnginfo=texts)
    write_image(tmp_path / "out.tif", TEXTURE, load_images(tmp_path / "a.png").encoding)
    with tifffile.TiffFile(tmp_path / "out.tif") as tiff:
        assert tiff.pages.first.tags["Artist"].value == CAPTION


@pytest.mark.parametrize(("suffix", "scale"), [("tif", 1), ("png", 1 / 8), ("jpg", 1 / 8)])
def test_linear_values_above_one_are_not_clipped_or_treated_as_srgb(tmp_path, suffix, scale):
    pytest.importorskip("OpenEXR").File({}, {"RGB": 6 * TEXTURE}).write(str(tmp_path / "a.exr"))
    stack = load_images(tmp_path / "a.exr")
    write_image(tmp_path / f"out.{suffix}", stack.pixels[0], stack.encoding)
    reloaded = load_images(tmp_path / f"out.{suffix}")
    expected = convert_to_srgb(6 * scale * TEXTURE, stack.encoding)
    assert np.abs(convert_to_srgb(reloaded.pixels[0], reloaded.encoding) - expected).mean() < 0.01
