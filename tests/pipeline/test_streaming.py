"""Separating large TIFFs in bands of rows."""

import tracemalloc

import numpy as np
import pytest
import tifffile
from helpers.glass_scenes import load_linear_image, simulate_polarizer_pair, transform_image
from helpers.metrics import compute_psnr
from hypothesis import given
from hypothesis import strategies as st

import seethru
from seethru._api import separate_to_files as to_files
from seethru._core.arrays import normalize_to_float
from seethru._core.images import Encoding
from seethru._io.image_stack import load_images
from seethru._io.tiff_streaming import TiledTiffWriter, open_tiff_stack
from seethru._pipeline import streaming


@pytest.fixture
def always_streamed(monkeypatch):
    """Stream small images too, in many bands and blocks."""
    monkeypatch.setattr(to_files, "_MAX_IN_MEMORY_VALUE_COUNT", 0)
    monkeypatch.setattr(streaming, "_BAND_VALUE_COUNT", 1)


def quantize_with_noise(linear, dtype=np.uint16):
    noisy = (linear + np.random.default_rng(0).normal(0, 0.004, linear.shape)).clip(0, 1)
    return np.squeeze(noisy if dtype == np.float32 else np.round(noisy * np.iinfo(dtype).max)).astype(dtype)


def save_tiffs(photos, directory, **options):
    paths = [directory / f"photo {number}.tif" for number in range(len(photos))]
    for path, photo in zip(paths, photos, strict=True):
        tifffile.imwrite(path, photo, **options)
    return paths


def read_layers(written):
    return np.array([normalize_to_float(tifffile.imread(path)) for path in written.paths[:2]])


@pytest.mark.parametrize(("is_color", "dtype"), [(False, np.uint16), (True, np.uint8), (False, np.float32)])
def test_streamed_layers_match_in_memory_layers(tmp_path, always_streamed, is_color, dtype):
    photos = quantize_with_noise(1.25 * simulate_polarizer_pair((530, 600), is_color)[0], dtype)
    written = seethru.separate_to_files(save_tiffs(photos, tmp_path, tile=(128, 64)), tmp_path / "out")
    expected = seethru.separate(photos).layers
    assert written.report()["streamed"]
    assert [path.name for path in written.paths] == ["layer-1.tif", "layer-2.tif", "mixing.json"]
    step = 1e-5 if dtype == np.float32 else 0.51 / np.iinfo(dtype).max
    np.testing.assert_allclose(
        read_layers(written), expected if dtype == np.float32 else expected.clip(0, 1), atol=step
    )
    np.testing.assert_allclose(written.layers["layer-1"].squeeze(), expected[0], atol=1e-5)
    with tifffile.TiffFile(written.paths[0]) as tiff:
        assert tiff.pages.first.is_tiled


def test_streamed_photos_are_aligned(tmp_path, always_streamed):
    linear = simulate_polarizer_pair((540, 560), colour=False)[0]
    linear[1] = transform_image(linear[1], 0.4, (4.3, -2.5))[0]
    photos = quantize_with_noise(linear)
    written = seethru.separate_to_files(save_tiffs(photos, tmp_path), tmp_path / "out")
    expected = seethru.separate(photos)
    assert compute_psnr(read_layers(written)[:, 12:-12, 12:-12], expected.layers[:, 12:-12, 12:-12]) > 50
    assert np.mean(np.abs(tifffile.imread(tmp_path / "out" / "seen.tif") / 255 - expected.extras["seen"]) > 0.01) < 1e-3


def test_memory_does_not_grow_with_height(tmp_path, always_streamed):
    photos, peaks = quantize_with_noise(simulate_polarizer_pair((256, 256), colour=False)[0]), []
    model = seethru.fit_mixing(photos)
    for repeats in (2, 8, 48):
        paths = save_tiffs(np.tile(photos, (1, repeats, 1)), tmp_path, tile=(256, 256))
        tracemalloc.start()
        seethru.separate_to_files(paths, tmp_path / "out", model=model, force=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


LAYOUTS = [
    {},
    {"byteorder": ">"},
    {"rowsperstrip": 7, "compression": "lzw", "predictor": True},
    {"tile": (16, 32), "compression": "zlib"},
    {"tile": (32, 16), "bigtiff": True},
]


@given(st.sampled_from(LAYOUTS), st.sampled_from([1, 3, 4]), st.booleans(), st.integers(0, 290), st.integers(1, 300))
def test_bands_are_read_as_the_whole_file_would_be(tmp_path_factory, layout, channels, planar, start, rows):
    photos = np.random.default_rng(start).integers(0, 4, (2, 300, 45, channels), np.uint16) * 20000
    if channels > 1:
        layout = layout | {"photometric": "rgb", "planarconfig": "separate" if planar else "contig"}
    on_disk = np.moveaxis(photos, -1, 1) if planar else photos
    paths = save_tiffs(on_disk.squeeze(), tmp_path_factory.mktemp("bands"), **layout)
    whole, stop = load_images(paths), min(start + rows, 300)
    with open_tiff_stack(paths) as files:
        pixels, valid = files.read_rows(start, stop)
        assert (files.shape, files.names) == (whole.pixels.shape, whole.names)
    np.testing.assert_array_equal(pixels, whole.pixels[:, start:stop])
    np.testing.assert_array_equal(valid, None if whole.valid_mask is None else whole.valid_mask[:, start:stop])


@pytest.mark.parametrize("axis", [None, "separate", "contig"])
def test_the_pages_or_channels_of_one_file_are_photos_but_its_pyramid_is_not(tmp_path, axis):
    photos = np.random.default_rng(0).integers(0, 255, (2, 64, 80), np.uint8)
    with tifffile.TiffWriter(tmp_path / "slide.tif") as tiff:
        on_disk = np.moveaxis(photos, 0, -1) if axis == "contig" else photos
        tiff.write(on_disk, tile=(32, 32), photometric="minisblack", planarconfig=axis)
        tiff.write(photos[0, ::2, ::2])
    with open_tiff_stack([tmp_path / "slide.tif"]) as files:
        np.testing.assert_array_equal(files.read_rows(10, 50)[0][..., 0], photos[:, 10:50])


def test_tiles_may_be_written_in_any_order_or_not_at_all(tmp_path):
    image = np.random.default_rng(0).random((300, 530, 3), np.float32)
    writer = TiledTiffWriter(tmp_path / "out.tif", image.shape, Encoding(bits=16), background=1)
    writer.write_region(image[256:, 256:], 256, 256)
    writer.write_region(image[:256], 0, 0)
    writer.finish()
    image[256:, :256] = 1
    np.testing.assert_allclose(tifffile.imread(tmp_path / "out.tif") / 65535, image, atol=1e-5)


def test_small_photos_are_written_as_png_and_not_overwritten_without_force(tmp_path):
    paths = save_tiffs(quantize_with_noise(simulate_polarizer_pair((96, 128))[0], np.uint8), tmp_path, tile=(64, 64))
    written = seethru.separate_to_files(iter(paths), tmp_path / "out")
    assert sorted((tmp_path / "out").glob("[!.]*")) == list(written.paths)
    assert written.paths[0].name == "layer-1.png"
    with pytest.raises(seethru.OutputError):
        seethru.separate_to_files(paths, tmp_path / "out")
    reference = {"layer-1.jpg", "report.json"}
    for name in reference:
        (tmp_path / "out" / name).write_text('{"files": ["layer-1.jpg"]}')
    seethru.separate_to_files(paths, tmp_path / "out", format="tiff", force=True)
    assert {path.name for path in tmp_path.glob("out/[!.]*")} == {
        "layer-1.tif",
        "layer-2.tif",
        "mixing.json",
    } | reference


def test_a_failure_leaves_nothing_behind(tmp_path, always_streamed):
    photos = quantize_with_noise(simulate_polarizer_pair((200, 200), colour=False)[0])
    other = quantize_with_noise(load_linear_image("motorcycle", (200, 200), colour=False))
    for message, pair in {"same scene": [photos[0], other], "same picture": photos[[0, 0]]}.items():
        with pytest.raises(seethru.InputError, match=message):
            seethru.separate_to_files(save_tiffs(pair, tmp_path), tmp_path / "out")
    with pytest.raises(seethru.InputError, match="blank"):
        seethru.separate_to_files(save_tiffs([photos[0], 0 * other], tmp_path), tmp_path / "out")
    paths = save_tiffs(photos, tmp_path, tile=(64, 64), compression="zlib")
    with pytest.raises(seethru.InputError, match="format must"):
        seethru.separate_to_files(paths, tmp_path / "out", format="gif")
    paths[1].write_bytes(paths[1].read_bytes()[:-3000] + bytes(3000))
    with pytest.raises(seethru.InputError, match=r"photo 1\.tif"):
        seethru.separate_to_files(paths, tmp_path / "out")
    assert sorted(tmp_path.iterdir()) == paths


@pytest.mark.parametrize("side", [100_000, 4_000_000_000])
@pytest.mark.parametrize("layout", [{}, {"tile": (64, 64)}])
def test_a_small_file_that_claims_to_be_huge_is_refused(tmp_path, side, layout):
    paths = save_tiffs(np.zeros((2, 64, 64), np.uint16), tmp_path, **layout)
    for path in paths:
        with tifffile.TiffFile(path, mode="r+") as tiff:
            for name in ("ImageWidth", "ImageLength", *(() if layout else ("RowsPerStrip",))):
                tiff.pages.first.tags[name].overwrite(side, dtype="I")
    with pytest.raises(seethru.InputError, match=r"photo 0\.tif"):
        seethru.separate_to_files(paths, tmp_path / "out")
