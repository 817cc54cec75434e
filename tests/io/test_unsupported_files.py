"""Only a file with evidence of damage is called damaged."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers.sample_files import make_texture, quantize, write_png_with_chunk
from PIL import Image

from seethru import InputError
from seethru._io.image_stack import load_images

IMAGE = quantize(make_texture((64, 96)))


def write_tiff_with_compression(path, code):
    tifffile.imwrite(path, IMAGE)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["Compression"].overwrite(code)


UNSUPPORTED_WRITERS = {
    "12-bit.jpg": lambda path: path.write_bytes(imagecodecs.jpeg8_encode(IMAGE * np.uint16(16), bitspersample=12)),
    "private-chunk.png": lambda path: write_png_with_chunk(path, IMAGE, b"CgBI", bytes(4)),
    "thunderscan.tif": lambda path: write_tiff_with_compression(path, 32809),
    "plain-tiff.nef": lambda path: tifffile.imwrite(path, IMAGE[:8, :8]),
    "text.mp4": lambda path: path.write_text("This is not a video."),
}


@pytest.mark.parametrize("name", UNSUPPORTED_WRITERS)
def test_intact_unsupported_file_is_not_called_damaged(tmp_path, name):
    UNSUPPORTED_WRITERS[name](tmp_path / name)
    with pytest.raises((InputError, ImportError), match=name) as error:
        load_images(tmp_path / name)
    assert "damaged" not in str(error.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("fraction", [0.02, 0.6])
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp", "gif", "webp", "avif", "ppm"])
def test_truncated_file_is_called_cut_short(tmp_path, suffix, fraction):
    Image.fromarray(IMAGE).save(path := tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: max(40, int(fraction * path.stat().st_size))])
    with pytest.raises(InputError, match="cut short"):
        load_images(path)
