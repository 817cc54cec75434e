"""Selecting and decoding video frames."""

from fractions import Fraction

import cv2
import numpy as np
import pytest
from helpers.sample_files import make_texture, quantize, write_video
from PIL import Image

from seethru import InputError, Sweep, read_light_field
from seethru._io.color import build_cicp_profile
from seethru._io.formats import video as video_module
from seethru._io.formats.video import VideoConfig, read_video, select_frames
from seethru._io.image_stack import load_images

av = pytest.importorskip("av")
CONFIG = VideoConfig()
SELECTED_FRAME_COUNT = CONFIG.selected_frame_count
SCENE = quantize(make_texture((96, 200)))
PAN_FRAMES = [SCENE[:, offset : offset + 128].copy() for offset in range(60)]


def get_frame_indices(stack):
    """Convert names such as "a.mp4 (at 100 ms)" at 30 frames per second."""
    return np.array([round(int(name.split()[-2]) * 30 / 1000) for name in stack.names])


def test_sharp_frames_are_spaced_by_motion(tmp_path):
    positions = [0] * 30 + list(range(31)) + [30] * 10
    frames = [SCENE[:, offset : offset + 128].copy() for offset in positions]
    frames = [cv2.blur(frame, (7, 7)) if index % 2 else frame for index, frame in enumerate(frames)]
    stack = load_images(write_video(tmp_path / "sweep.MP4", frames))
    selected_indices = get_frame_indices(stack)
    assert stack.is_sequence
    assert (selected_indices % 2 == 0).all()
    np.testing.assert_allclose(np.take(positions, selected_indices), np.linspace(0, 30, SELECTED_FRAME_COUNT), atol=2.5)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_display_matrix_is_applied(tmp_path, degrees, mirrored):
    light_field = read_light_field(write_video(tmp_path / "a.mp4", PAN_FRAMES[:3], degrees, mirrored=mirrored))
    assert light_field.geometry == Sweep()
    expected = np.rot90(PAN_FRAMES[1], degrees // 90)[:, :: (-1) ** mirrored]
    assert np.abs(light_field.views[0, 1].astype(int) - expected).mean() < 8


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"x264-params": "keyint=6:open-gop=1:b-adapt=0"}),
        ("a.mkv", "libx264", {"x264-params": "keyint=6:intra-refresh=1"}),
        ("a.avi", "mpeg4", {"bf": "2", "g": "6"}),
    ],
)
def test_selected_frames_match_sequential_decoding(tmp_path, name, codec, options, is_large):
    config = VideoConfig(max_full_decode_pixels=0, max_scan_pixels=1) if is_large else CONFIG
    stack = read_video(write_video(tmp_path / name, PAN_FRAMES, codec=codec, options=options), config=config)
    with av.open(str(tmp_path / name)) as container:
        expected = np.array([frame.to_ndarray(format="rgb24", interpolation="BICUBIC") for frame in container.decode()])
    assert len(stack.names) == SELECTED_FRAME_COUNT
    np.testing.assert_array_equal(stack.pixels, expected[get_frame_indices(stack)])


def test_interlaced_frame_uses_one_field(tmp_path):
    stripes = SCENE[:1].repeat(96, 0)
    interlaced = np.where(np.arange(96)[:, None, None] % 2, stripes[:, :128], stripes[:, 9:137])
    path = write_video(tmp_path / "a.mp4", [interlaced] * 3, codec="libx264", options={"flags": "+ilme+ildct"})
    assert np.abs(np.diff(load_images(path).pixels.astype(int), axis=1)).mean() < 1


@pytest.mark.parametrize(("width", "matrix"), [(1280, "ITU709"), (720, "ITU601")])
def test_untagged_video_uses_color_matrix_for_its_size(tmp_path, width, matrix):
    green = av.VideoFrame.from_ndarray(np.full((16, width, 3), (40, 200, 60), np.uint8), format="rgb24")
    planes = green.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range="MPEG").to_ndarray()
    path = write_video(tmp_path / "a.avi", [av.VideoFrame.from_ndarray(planes, format="yuv420p")])
    np.testing.assert_allclose(load_images(path).pixels[0, 8, 8], (40, 200, 60), atol=4)


def test_latin_1_metadata_is_tolerated(tmp_path):
    path = write_video(tmp_path / "a.avi", PAN_FRAMES[:3], tags={"copyright": "C 2024"})
    path.write_bytes(path.read_bytes().replace(b"C 2024", "© 2024".encode("latin-1")))
    assert len(load_images(path).pixels) == 3


def test_frame_limit_ignores_declared_rate(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mkv", PAN_FRAMES, rate=1000)
    monkeypatch.setattr(video_module, "MAX_VIDEO_FRAMES", len(PAN_FRAMES))
    assert len(load_images(path).pixels) == SELECTED_FRAME_COUNT
    monkeypatch.setattr(video_module, "MAX_VIDEO_FRAMES", len(PAN_FRAMES) - 1)
    with pytest.raises(InputError, match="limit"):
        load_images(path)


@pytest.mark.parametrize("name", ["IMG_1.MOV", "pairedVideo.mov"])
def test_live_photo_is_read_from_its_video(tmp_path, name):
    Image.fromarray(SCENE).save(still := tmp_path / "IMG_1.JPG")
    tags = {} if name.startswith("IMG") else {"com.apple.quicktime.content.identifier": "7A"}
    video = write_video(tmp_path / name, PAN_FRAMES, tags=tags)
    for inputs in (tmp_path, [still, video]):
        stack = load_images(inputs)
        assert (stack.pixels.shape, stack.is_sequence) == ((SELECTED_FRAME_COUNT, *PAN_FRAMES[0].shape), True)
        assert read_light_field(inputs).geometry == Sweep()


def test_multiple_live_photos_use_stills_and_reject_unpaired_video(tmp_path):
    for stem in "ab":
        Image.fromarray(SCENE).save(tmp_path / f"{stem}.jpg")
        write_video(tmp_path / f"{stem}.mov", PAN_FRAMES[:3])
    assert load_images(sorted(tmp_path.iterdir())).pixels.shape == (2, *SCENE.shape)
    with pytest.raises(InputError, match="give it alone"):
        load_images([tmp_path / "a.jpg", tmp_path / "b.mov"])


def test_long_back_and_forth_motion_uses_center_of_one_pass():
    positions_x = np.r_[np.linspace(0, 1, 101), np.linspace(0.99, 0.1, 90)]
    selected_indices = select_frames(np.c_[positions_x, 0 * positions_x], np.ones(len(positions_x)), CONFIG)
    np.testing.assert_allclose(selected_indices, np.linspace(37.5, 62.5, SELECTED_FRAME_COUNT), atol=2)


@pytest.mark.parametrize("shake_std", [0, 0.01])
def test_static_camera_gives_frames_spaced_in_time(shake_std):
    positions = np.random.default_rng(0).normal(0, shake_std, (61, 2))
    np.testing.assert_allclose(
        select_frames(positions, np.ones(61), CONFIG), np.linspace(0, 60, SELECTED_FRAME_COUNT), atol=4
    )


def test_short_steady_motion_after_pause_is_spaced_by_position():
    positions_x = np.r_[np.zeros(40), np.linspace(0, 0.03, 31)]
    selected_indices = select_frames(np.c_[positions_x, 0 * positions_x], np.ones(len(positions_x)), CONFIG)
    np.testing.assert_allclose(positions_x[selected_indices], np.linspace(0, 0.03, SELECTED_FRAME_COUNT), atol=0.002)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.9])
def test_truncated_video_is_rejected_by_name(tmp_path, name, fraction):
    path = write_video(tmp_path / name, PAN_FRAMES)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        load_images(path)


@pytest.mark.parametrize("codec", ["mpeg4", "libx264", "libx265"])
def test_video_with_zeroed_sector_is_rejected_by_name(tmp_path, codec):
    content = bytearray(write_video(path := tmp_path / "a.mp4", PAN_FRAMES[:4], codec=codec).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 512] = bytes(512)
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"a\.mp4 is damaged"):
        load_images(path)


def test_playlist_with_video_suffix_is_rejected(tmp_path):
    write_video(tmp_path / "other.mp4", [SCENE] * 3)
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(InputError):
        load_images(tmp_path / "a.mp4")


def test_non_square_pixels_are_resampled(tmp_path):
    path = write_video(tmp_path / "a.mp4", [SCENE[:, :120].copy()] * 3, sample_aspect_ratio=Fraction(4, 3))
    assert np.abs(load_images(path).pixels[0] - cv2.resize(SCENE[:, :120], (160, 96)).astype(int)).mean() < 8


def test_hdr_video_gets_matching_profile(tmp_path):
    path = write_video(tmp_path / "a.mp4", [SCENE] * 3, color_primaries=9, color_trc=18, colorspace=9)
    assert load_images(path).encoding.profile == build_cicp_profile(9, 18)
