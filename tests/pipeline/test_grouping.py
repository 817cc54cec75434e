"""Grouping files into scenes, and rejecting several scenes where one is expected."""

import cv2
import numpy as np
import pytest
import tifffile
from helpers.camera_cards import make_burst, make_texture, save_bursts, save_photo
from helpers.sample_files import write_dng, write_video

import seethru
from seethru._cli.batch.discovery import find_scenes
from seethru._cli.commands.clear import ClearOptions
from seethru._cli.options import ImageOutputOptions
from seethru._io.image_reader import resolve_input_paths
from seethru._io.paths import write_manifest
from seethru._pipeline.clustering import GroupingConfig, split_at_pauses
from seethru._pipeline.grouping import reject_multiple_scenes
from seethru._pipeline.load import resolve_reference_index


def make_mask():
    mask = np.zeros((96, 128), np.uint8)
    mask[:, :50] = 255
    return mask


def test_photos_without_exif_are_grouped_by_content_and_size(tmp_path):
    bursts = [make_burst(0), make_burst(1, 2), make_burst(2, 1), make_burst(3, 4, (128, 96)), make_burst(4, 5)]
    expected = save_bursts(tmp_path, bursts)
    assert seethru.group_captures(tmp_path) == expected
    assert seethru.group_captures(map(str, sorted(tmp_path.iterdir(), reverse=True))) == expected


def test_names_in_random_order_do_not_prevent_grouping(tmp_path):
    numbers = iter(np.random.default_rng(0).permutation(24))
    expected = {
        frozenset(save_photo(tmp_path / f"{next(numbers)}.png", photo) for photo in make_burst(seed))
        for seed in range(8)
    }
    assert set(map(frozenset, seethru.group_captures(tmp_path))) == expected


def test_two_bursts_of_one_subject_are_split_by_time_but_can_be_cleared_together(tmp_path):
    times = {"9998": 0, "9999": 1, "0001": 2, "0002": 90, "0003": 91}
    paths = [
        save_photo(tmp_path / f"{name}.jpg", photo, seconds=seconds)
        for (name, seconds), photo in zip(times.items(), make_burst(0, 5), strict=True)
    ]
    assert seethru.group_captures(tmp_path) == [paths[3:], paths[:3]]
    reject_multiple_scenes([tmp_path])


@pytest.mark.parametrize(
    ("times", "expected_lengths"),
    [([0], [1]), ([0, 100], [2]), ([0, 400], [1, 1]), ([0, 1, 2, 60], [4]), ([0, 1, 60, 61], [2, 2])],
)
def test_split_at_pauses(times, expected_lengths):
    assert [len(times[burst]) for burst in split_at_pauses(times, GroupingConfig())] == expected_lengths


def test_one_fence_before_two_scenes_does_not_join_them(tmp_path):
    fence_mask = np.random.default_rng(0).random((48, 100, 1)).repeat(2, 0).repeat(2, 1) < 0.2
    bursts = [
        [
            np.where(fence_mask[:, 9 * index : 9 * index + 128], 20, photo)
            for index, photo in enumerate(make_burst(seed))
        ]
        for seed in (0, 1)
    ]
    expected = save_bursts(tmp_path, bursts)
    assert seethru.group_captures(tmp_path) == expected


@pytest.mark.parametrize("change", ["flash", "show-through", "rotation"])
def test_photos_that_differ_in_appearance_are_one_scene(tmp_path, change):
    scene, other = make_texture(0, (192, 256)), make_texture(1, (192, 256))
    rotation = cv2.getRotationMatrix2D((128, 96), 12, 1.15)
    pair = {
        "flash": (0.1 * scene + 0.05 * other, 0.9 * scene**0.7),
        "show-through": (0.8 * scene + 0.2 * other[:, ::-1], 0.8 * other + 0.2 * scene[:, ::-1]),
        "rotation": (scene, cv2.warpAffine(scene, rotation, (256, 192), borderMode=cv2.BORDER_REFLECT)),
    }[change]
    expected = save_bursts(tmp_path, [np.uint8(255 * np.array(pair))])
    assert seethru.group_captures(tmp_path) == expected


def test_whole_captures_are_scenes_and_other_files_are_left_out(tmp_path):
    (photos,) = save_bursts(tmp_path, [make_burst(0)], ".png")
    for name in ("IMG_0001.xmp", "IMG_0001.AAE", "clip.mp4", "clip.SRT", "clip.LRF", "clip.THM", "live.mov"):
        (tmp_path / name).touch()
    save_photo(tmp_path / "live.jpg", make_burst(1)[0])
    save_photo(tmp_path / "selection.png", make_mask())
    save_photo(tmp_path / "clear.png", make_burst(0)[1])
    write_manifest(tmp_path, ["clear.png"])
    tifffile.imwrite(tmp_path / "stack.tif", np.array(make_burst(0)), photometric="rgb")
    for name in ("mosaic1.png", "mosaic2.png"):
        save_photo(tmp_path / name, np.uint8(make_burst(2)[0][..., 0] * np.tile([[1, 0.8], [0.6, 0.4]], (48, 64))))
    assert [[path.name for path in scene] for scene in seethru.group_captures(tmp_path)] == [
        ["clip.mp4"],
        [path.name for path in photos],
        ["live.jpg", "live.mov"],
        ["mosaic1.png"],
        ["mosaic2.png"],
        ["stack.tif"],
    ]


def test_raw_files_are_grouped_from_upright_previews_without_their_jpegs(tmp_path):
    rawpy = pytest.importorskip("rawpy")
    photos = [*make_burst(0, 2), *make_burst(1, 2)]
    paths = [write_dng(tmp_path / f"{index}.dng", photo / 255, orientation=6) for index, photo in enumerate(photos)]
    for path, photo in zip(paths[1:], photos[1:], strict=True):  # the first has no preview, and is developed
        tifffile.imwrite(path, photo, append=True, compression="jpeg", subfiletype=1, metadata=None)
        save_photo(path.with_suffix(".jpg"), photo)
    assert seethru.group_captures(tmp_path) == [paths[:2], paths[2:]]
    with rawpy.imread(str(paths[1])) as raw:
        assert raw.extract_thumb().format == rawpy.ThumbFormat.JPEG


def test_motion_photos_are_scenes_unless_they_form_a_burst(tmp_path):
    pytest.importorskip("av")
    clip = write_video(tmp_path / "clip.mp4", make_burst(0)).read_bytes()
    pair, burst = save_bursts(tmp_path / "card", [make_burst(0, 2), make_burst(1, 3)])
    for path in (*pair, *burst):
        path.write_bytes(path.read_bytes() + clip)
    plan = find_scenes("clear", tmp_path / "card", ImageOutputOptions(tmp_path / "out"), ClearOptions())
    assert [list(scene.sources) for scene in plan.scenes] == [pair[:1], pair[1:], burst]


def test_group_captures_rejects_missing_files_and_arrays(tmp_path):
    with pytest.raises(seethru.InputError, match="absent"):
        seethru.group_captures([tmp_path / "absent.jpg"])
    with pytest.raises(seethru.InputError, match="paths"):
        seethru.group_captures(make_burst(0))


@pytest.mark.parametrize("function", [seethru.clear, seethru.separate])
@pytest.mark.parametrize("lengths", [(2, 2), (3, 3, 3), (35, 35)])
def test_several_scenes_are_named_in_the_error(tmp_path, function, lengths):
    scenes = save_bursts(tmp_path, [make_burst(seed, length) for seed, length in enumerate(lengths)])
    with pytest.raises(seethru.InputError, match="batch clear") as error:
        function(tmp_path)
    assert all(f"{paths[0].name} to {paths[-1].name}" in str(error.value) for paths in scenes)


def test_wildcard_skips_sidecars_and_masks_but_not_photos_of_masks(tmp_path):
    photos = [save_photo(tmp_path / f"mask_{index}.png", photo) for index, photo in enumerate(make_burst(0))]
    masks = [save_photo(tmp_path / name, make_mask() // scale) for name, scale in (("a.png", 1), ("b.png", 255))]
    (tmp_path / "mask_0.xmp").touch()
    assert resolve_input_paths([tmp_path / "*"]) == resolve_input_paths([tmp_path]) == photos
    assert resolve_input_paths(masks) == masks


def test_reference_is_found_however_it_is_spelled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "card").mkdir()
    for name in ("a.dng", "b.dng", "b.jpg"):
        (tmp_path / "card" / name).touch()
    names = ["card/a.dng", "card/b.dng"]
    for reference in (1, "b", "B.DNG", "./card/b.dng", "card/../card/b.dng", tmp_path / names[1], "card/b.jpg"):
        assert resolve_reference_index(reference, names) == 1
    for reference in (2, "elsewhere/b.dng", "c.dng"):
        with pytest.raises(seethru.InputError, match="reference"):
            resolve_reference_index(reference, names)
