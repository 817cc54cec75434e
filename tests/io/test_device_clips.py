"""Clips as devices write them: Motion Photos, Live Photos, display crops, color matrices and timestamps."""

import struct
from pathlib import Path

import numpy as np
import pytest
from helpers.sample_files import make_texture, quantize, write_video
from PIL import Image

from seethru import InputError, Sweep, read_light_field
from seethru._io.image_reader import find_live_photo_clips
from seethru._io.image_stack import load_images

av = pytest.importorskip("av")
SCENE = quantize(make_texture((48, 80)))
FRAMES = [SCENE[:, offset : offset + 64].copy() for offset in range(3)]
IDENTIFIERS = ["7A7D4193-1D91-4907-98F8-3B7E41D991D7", "0B7D4193-1D91-4907-98F8-3B7E41D991D8"]


def write_motion_photo(path, clip, trailer=b""):
    Image.fromarray(SCENE).save(path, comment=b"ftyp")
    wrapper = struct.pack(">I4s", len(clip) + 8, b"mpvd") if path.suffix == ".avif" else b""
    path.write_bytes(path.read_bytes() + wrapper + clip + trailer)
    return path


@pytest.mark.parametrize(("name", "trailer"), [("a.MP.jpg", b""), ("a.jpg", b"SEFH" + bytes(9)), ("a.avif", b"")])
def test_motion_photo_gives_its_clip_alone_and_its_still_among_others(tmp_path, name, trailer):
    video = write_video(tmp_path / "clip.mp4", FRAMES)
    path = write_motion_photo(tmp_path / name, video.read_bytes(), trailer)
    np.testing.assert_array_equal(load_images(path).pixels, load_images(video).pixels)
    assert read_light_field(path).geometry == Sweep()
    assert load_images([path, path]).pixels.shape == (2, *SCENE.shape)


def test_clip_is_recognized_under_any_suffix(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES).rename(tmp_path / "PXL_1.MP")
    assert load_images(path).is_sequence


@pytest.mark.parametrize("name", ["IMG_1_HEVC.MOV", "IMG_1.JPG.mov", "img_1.mp4", "IMG_1(1).MOV"])
def test_live_photo_is_paired_by_an_extended_name(tmp_path, name):
    Image.fromarray(SCENE).save(tmp_path / "IMG_1.JPG")
    write_video(tmp_path / name, FRAMES)
    assert load_images(tmp_path).is_sequence
    assert not find_live_photo_clips([Path("IMG_1.JPG"), Path("IMG_12.MOV")])


def test_renamed_live_photos_are_paired_by_identifier(tmp_path):
    stills, videos = [tmp_path / "one.jpg", tmp_path / "two.jpg"], [tmp_path / "y.mov", tmp_path / "x.mov"]
    for still, video, identifier in zip(stills, videos, IDENTIFIERS, strict=True):
        Image.fromarray(SCENE).save(still, comment=identifier.encode())
        write_video(video, FRAMES, tags={"com.apple.quicktime.content.identifier": identifier})
    assert find_live_photo_clips(stills + videos) == dict(zip(stills, videos, strict=True))
    assert load_images(stills + videos).pixels.shape == (2, *SCENE.shape)


def test_clean_aperture_is_applied_before_rotation(tmp_path):
    path = write_video(tmp_path / "a.mov", FRAMES, 90)
    expected = load_images(path).pixels
    content = bytearray(path.read_bytes())
    clap_box = struct.pack(">I4s8i", 40, b"clap", 48, 1, 40, 1, 4, 1, 0, 1)  # 48 x 40, 4 pixels right of the center
    offset = 0
    for box_type in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"mp4v"):
        offset = content.index(box_type, offset + 4) - 4
        size = int.from_bytes(content[offset : offset + 4])
        content[offset : offset + 4] = (size + len(clap_box)).to_bytes(4)
    content[offset + size : offset + size] = clap_box
    chunk_offset = content.index(b"stco") + 12
    data_start = int.from_bytes(content[chunk_offset : chunk_offset + 4])
    content[chunk_offset : chunk_offset + 4] = (data_start + len(clap_box)).to_bytes(4)
    path.write_bytes(content)
    np.testing.assert_array_equal(load_images(path).pixels, expected[:, 4:52, 4:44])


def encode_color(rgb, matrix):
    """Return luma in [0, 1] and chroma in [-0.5, 0.5], by the equations of ITU-T H.273."""
    red, green, blue = rgb
    if matrix == 8:
        return green / 2 + (red + blue) / 4, green / 2 - (red + blue) / 4, (red - blue) / 2
    if matrix == 10:
        luma = 1.099 * (((rgb + 0.099) / 1.099) ** (1 / 0.45) @ [0.2627, 0.678, 0.0593]) ** 0.45 - 0.099
        return luma, (blue - luma) / 1.9404, (red - luma) / 0.9936
    red_weight, blue_weight = {4: (0.3, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593), 12: (0.229, 0.0793)}[matrix]
    luma = rgb @ [red_weight, 1 - red_weight - blue_weight, blue_weight]
    return luma, (blue - luma) / (2 - 2 * blue_weight), (red - luma) / (2 - 2 * red_weight)


def write_uniform_video(path, levels, **codec_attributes):
    planes = np.uint8(np.rint(levels))[:, None, None] * np.ones((3, 16, 16), np.uint8)
    frame = av.VideoFrame.from_ndarray(planes, "yuv444p")
    frame.colorspace, frame.color_range = codec_attributes["colorspace"], codec_attributes.get("color_range", 1)
    return write_video(path, [frame], codec="ffv1", pix_fmt="yuv444p", **codec_attributes)


@pytest.mark.parametrize("color_range", [1, 2])
@pytest.mark.parametrize("matrix", [4, 7, 8, 9, 10, 12])
def test_tagged_color_matrix_and_range_are_applied(tmp_path, matrix, color_range):
    rgb = np.array([0.85, 0.45, 0.2])
    black, scales = (0, 255) if color_range == 2 else (16, [219, 219, 219] if matrix == 8 else [219, 224, 224])
    levels = np.multiply(encode_color(rgb, matrix), scales) + np.array([black, 128, 128])
    path = write_uniform_video(
        tmp_path / "a.mkv", levels, colorspace=matrix, color_range=color_range, color_primaries=12
    )
    np.testing.assert_allclose(load_images(path).pixels[0, 8, 8], 255 * rgb, atol=2.5)


def test_unsupported_color_matrix_is_named(tmp_path):
    with pytest.raises(InputError, match="color matrix ICtCp"):
        load_images(write_uniform_video(tmp_path / "a.mkv", [100, 128, 128], colorspace=14))


def test_frames_are_named_by_their_timestamps(tmp_path):
    names = load_images(write_video(tmp_path / "a.mkv", FRAMES, rate=1000)).names
    assert [Path(name).name for name in names] == ["a.mkv (at 0 ms)", "a.mkv (at 33 ms)", "a.mkv (at 66 ms)"]
