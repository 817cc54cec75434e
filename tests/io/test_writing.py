"""Image encoding, and atomic replacement of output files and directories."""

import errno
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers.sample_files import make_texture, quantize
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from seethru import InputError, OutputError
from seethru._core.arrays import quantize_image
from seethru._core.images import Encoding
from seethru._io.color import get_standard_profile
from seethru._io.image_stack import load_images
from seethru._io.image_writer import encode_png, write_animation, write_image, write_stack
from seethru._io.paths import MANIFEST_FILENAME, list_output_names
from seethru._io.writing import check_output_file, stage_directory, stage_file, write_bytes

TEXTURE = make_texture()
LAYER_PATTERN = r"layer-\d\.png"


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_FILENAME)
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def write_earlier_results(directory):
    with stage_directory(directory) as staged_path:
        for name in ("layer-1.png", "layer-3.png"):
            write_bytes(staged_path / name, b"old")
    write_bytes(directory / "layer-4.png", b"the user's")
    return read_files(directory)


@given(st.integers(1, 600), st.integers(1, 300), st.integers(1, 4), st.sampled_from([8, 16]))
def test_encoded_png_round_trips_through_libpng(height, width, channels, bits):
    pixels = np.random.default_rng(0).integers(0, 2**bits, (height, width, channels), f"uint{bits}")
    decoded = imagecodecs.png_decode(encode_png(pixels, Encoding(bits=bits)))
    np.testing.assert_array_equal(np.atleast_3d(decoded), pixels, strict=True)


def test_quantization_clips_without_wrapping():
    assert quantize_image(np.array([[-1, 0.499, 0.501, 2, np.nan]]), np.uint8).tolist() == [[0, 127, 128, 255, 0]]


@pytest.mark.parametrize(
    ("suffix", "bits", "tolerance"), [("png", 16, 1e-5), ("TIF", 16, 1e-5), ("tif", 32, 0), ("jpg", 8, 0.05)]
)
def test_bit_depth_profile_and_exif_are_written(tmp_path, suffix, bits, tolerance):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Model: "Model 7", ExifTags.Base.Orientation: 6})
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.FNumber: 2.8, ExifTags.Base.LensModel: "A lens"}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    Image.fromarray(quantize(TEXTURE)).save(
        tmp_path / "in.jpg", exif=exif, icc_profile=get_standard_profile("adobergb")
    )
    encoding = load_images(tmp_path / "in.jpg").encoding
    write_image(
        path := tmp_path / f"out.{suffix}", TEXTURE, Encoding(bits=bits, profile=encoding.profile, exif=encoding.exif)
    )
    stack = load_images(path)
    np.testing.assert_allclose(quantize_image(stack.pixels[0], np.float32), TEXTURE, atol=tolerance)
    assert (stack.encoding.bits, stack.encoding.profile, stack.encoding.exif) == (bits, encoding.profile, encoding.exif)
    if suffix == "TIF":
        with tifffile.TiffFile(path) as tiff:
            assert tiff.pages.first.tags["ExifTag"].value["LensModel"] == "A lens"


def test_pfm_preserves_float_disparities(tmp_path):
    write_image(tmp_path / "d.pfm", disparity := 40 * TEXTURE[..., 0] - 9)
    with Image.open(tmp_path / "d.pfm") as image:
        np.testing.assert_array_equal(image, disparity)


@pytest.mark.parametrize("channels", [1, 3])
def test_stack_has_one_page_per_image(tmp_path, channels):
    images = quantize(np.array([make_texture(channels=channels, seed=seed) for seed in range(3)]))
    write_stack(tmp_path / "a.tif", images.squeeze())
    np.testing.assert_array_equal(load_images(tmp_path / "a.tif").pixels, images)


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_animation_plays_forward_and_backward(tmp_path, suffix):
    write_animation(tmp_path / f"a.{suffix}", [make_texture(seed=seed) for seed in range(4)])
    with Image.open(tmp_path / f"a.{suffix}") as image:
        assert image.n_frames == 6
        image.seek(5)
        assert np.abs(np.asarray(image.convert("RGB")) / 255 - make_texture(seed=1)).mean() < 0.04


def test_unknown_suffix_is_rejected(tmp_path):
    with pytest.raises(InputError, match="must end in"):
        write_image(tmp_path / "a.docx", TEXTURE)


def test_file_is_replaced_only_with_force(tmp_path):
    write_bytes(path := tmp_path / "new" / "a.bin", b"old")
    with pytest.raises(OutputError, match="force=True"):
        write_bytes(path, b"new")
    write_bytes(path, b"newer", force=True)
    assert read_files(path.parent) == {"a.bin": b"newer"}


def test_input_is_never_replaced_even_through_symlink(tmp_path):
    write_bytes(photo := tmp_path / "photos" / "layer-1.png", b"photo")
    (tmp_path / "link").symlink_to(photo.parent)
    for inputs in ([photo], [photo.parent]):
        with pytest.raises(OutputError, match="among the inputs"):
            check_output_file(tmp_path / "link" / photo.name, force=True, inputs=inputs)
        with (
            pytest.raises(OutputError, match="among the inputs"),
            stage_directory(photo.parent, force=True, inputs=inputs) as staged_path,
        ):
            (staged_path / photo.name).write_bytes(b"result")
    assert read_files(photo.parent) == {photo.name: b"photo"}


def test_new_directory_appears_only_on_success(tmp_path):
    with stage_directory(tmp_path / "a" / "b") as staged_path:
        write_bytes(staged_path / "inner" / "c", b"c")
        assert not (tmp_path / "a").exists()
    assert read_files(tmp_path) == {str(Path("a/b/inner/c")): b"c"}


def test_force_replaces_only_earlier_results(tmp_path):
    write_earlier_results(tmp_path)
    with pytest.raises(OutputError, match="already exists"), stage_directory(tmp_path, output_pattern=LAYER_PATTERN):
        pytest.fail("the work should not start")
    with stage_directory(tmp_path, force=True, output_pattern=LAYER_PATTERN) as staged_path:
        (staged_path / "layer-1.png").write_bytes(b"new")
    assert read_files(tmp_path) == {"layer-1.png": b"new", "layer-4.png": b"the user's"}


@pytest.mark.parametrize(
    ("name", "keyword", "message"),
    [
        ("layer-4.png", "output_pattern", "not among the earlier results"),
        ("layer-1.png", "exclusive_pattern", "read as part"),
    ],
)
def test_conflicting_user_file_fails_forced_run(tmp_path, name, keyword, message):
    original_files = write_earlier_results(tmp_path)
    with (
        pytest.raises(OutputError, match=message),
        stage_directory(tmp_path, force=True, **{keyword: LAYER_PATTERN}) as staged_path,
    ):
        (staged_path / name).write_bytes(b"new")
    assert read_files(tmp_path) == original_files


def test_results_of_other_job_remain_in_manifest(tmp_path):
    original_files = write_earlier_results(tmp_path)
    with stage_directory(tmp_path, force=True, output_pattern="revealed.png") as staged_path:
        (staged_path / "revealed.png").write_bytes(b"new")
    assert read_files(tmp_path) == original_files | {"revealed.png": b"new"}
    assert list_output_names(tmp_path) == {"layer-1.png", "layer-3.png", "revealed.png", MANIFEST_FILENAME}


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_replaced_file_preserves_permissions(tmp_path, mode):
    write_earlier_results(tmp_path)
    (path := tmp_path / "layer-1.png").chmod(mode)
    os.utime(path, (0, 0))
    write_bytes(path, b"new", force=True)
    with stage_directory(tmp_path, force=True) as staged_path:
        (staged_path / path.name).write_bytes(b"newer")
    assert (path.stat().st_mode & 0o777, path.read_bytes()) == (mode, b"newer")
    assert path.stat().st_mtime > 0


def test_staging_directory_of_other_host_is_preserved(tmp_path, monkeypatch):
    with monkeypatch.context() as remote_patch:
        remote_patch.setattr(socket, "gethostname", lambda: "another host")
        remote_patch.setattr(os, "getpid", lambda: 99_999_999)
        with stage_directory(tmp_path / "out") as remote_directory:
            (remote_directory / "a").write_bytes(b"remote")
            remote_patch.undo()
            with stage_directory(tmp_path / "out") as local_directory:
                (local_directory / "b").write_bytes(b"local")
    assert read_files(tmp_path / "out") == {"a": b"remote", "b": b"local"}


def test_removed_staging_directory_raises_output_error(tmp_path):
    with (
        pytest.raises(OutputError, match="removed its temporary files"),
        stage_directory(tmp_path / "out") as staged_path,
    ):
        write_bytes(staged_path / "a", b"lost")
        shutil.rmtree(next(tmp_path.iterdir()))
        write_bytes(staged_path / "b", b"kept")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("interrupted_rename", range(6))
def test_interrupted_swap_is_rolled_back(tmp_path, monkeypatch, interrupted_rename):
    original_files = write_earlier_results(tmp_path)
    original_replace = Path.replace
    rename_counter = iter(range(99))

    def replace_and_interrupt(source, target):
        original_replace(source, target)
        if next(rename_counter) == interrupted_rename:
            raise KeyboardInterrupt

    with (
        pytest.raises(KeyboardInterrupt),
        stage_directory(tmp_path, force=True, output_pattern=LAYER_PATTERN) as staged_path,
    ):
        for name in ("layer-1.png", "layer-2.png"):
            (staged_path / name).write_bytes(b"new")
        monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    assert read_files(tmp_path) == original_files


def test_full_disk_leaves_no_files_and_error_names_output(tmp_path):
    with (
        pytest.raises(OutputError, match=r"write \S*out: No space"),
        stage_directory(tmp_path / "out") as directory,
        stage_file(directory / "a.png") as staged_path,
    ):
        staged_path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert not list(tmp_path.iterdir())


def test_unwritable_path_is_rejected_in_advance(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(OutputError, match="is a file"):
        check_output_file(tmp_path / "file" / "a.png")
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions do not restrict an administrator
    with pytest.raises(OutputError, match="read-only"):
        check_output_file(tmp_path / "a.png")


@pytest.mark.skipif(os.name != "posix", reason="checking for a running process needs POSIX signals")
def test_killed_run_leaves_no_result_and_next_run_cleans_up(tmp_path):
    script = (
        "import os, sys; from seethru._io.writing import stage_directory\n"
        "with stage_directory(sys.argv[1]) as staged: (staged / 'a').touch(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "out"]).returncode == -9
    assert [path.name[0] for path in tmp_path.iterdir()] == ["."]
    with stage_directory(tmp_path / "out") as staged_path:
        (staged_path / "b").touch()
    assert list(read_files(tmp_path)) == ["out/b"]
