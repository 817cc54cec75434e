"""Posed views: the choice among COLMAP models, masks, and EXIF orientation."""

import json
import shutil

import cv2
import numpy as np
import pytest
from helpers.rigs import VIEWS, write_colmap_model
from PIL import ExifTags, Image, ImageOps

from seethru import read_light_field


def set_orientation(directory, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for index, view in enumerate(VIEWS[0]):
        Image.fromarray(view).save(directory / "images" / f"shot {index}.png", exif=exif)


def project_point(poses, point):
    rotation, translation = poses.world_to_camera[0, :, :3], poses.world_to_camera[0, :, 3]
    camera_point = np.array([rotation @ point + translation])
    return cv2.projectPoints(camera_point, np.zeros(3), np.zeros(3), poses.intrinsics[0], poses.distortion[0])[
        0
    ].ravel()


@pytest.mark.parametrize("source", [".", "sparse"])
def test_largest_colmap_model_is_selected(tmp_path, source):
    models = write_colmap_model(tmp_path) / "sparse"
    shutil.copytree(models / "0", models / "1")
    (models / "0" / "images.txt").write_text("\n".join((models / "1" / "images.txt").read_text().splitlines()[:5]))
    assert len(read_light_field(tmp_path / source).stack) == 3


@pytest.mark.parametrize("orientation", range(2, 9))
def test_views_and_cameras_are_turned_upright_together(tmp_path, orientation):
    stored = read_light_field(write_colmap_model(tmp_path, "OPENCV 32 24 50 55 14 11 -0.2 0.1 0.05 -0.03")).geometry
    set_orientation(tmp_path, orientation)
    field = read_light_field(tmp_path)
    with Image.open(tmp_path / "images" / "shot 0.png") as image:
        np.testing.assert_array_equal(field.stack[0], ImageOps.exif_transpose(image))
    point = stored.world_to_camera[0, :, :3].T @ ([0.8, -0.5, 4] - stored.world_to_camera[0, :, 3])
    mirrored_point = point * (-1 if orientation in (2, 4, 5, 7) else 1, 1, 1)
    stored_color, upright_color = (
        cv2.getRectSubPix(np.float32(view), (1, 1), project_point(poses, position).tolist())
        for view, poses, position in ((VIEWS[0, 0], stored, point), (field.stack[0], field.geometry, mirrored_point))
    )
    np.testing.assert_allclose(upright_color, stored_color, atol=0.01)


def test_calibration_of_upright_views_is_used_as_it_is(tmp_path):
    set_orientation(write_colmap_model(tmp_path, "PINHOLE 24 32 50 51 12 16"), 6)
    field = read_light_field(tmp_path)
    assert field.view_shape == (32, 24)
    np.testing.assert_allclose(field.geometry.intrinsics[0], [[50, 0, 11.5], [0, 51, 15.5], [0, 0, 1]])


@pytest.mark.parametrize("source", ["nerfstudio", "colmap", "stored option", "upright option"])
def test_masks_turn_with_their_views(tmp_path, source):
    set_orientation(write_colmap_model(tmp_path), 6)
    keep_mask = np.ones((24, 32), np.uint8)
    keep_mask[:6, :10] = 0
    (masks := tmp_path / "masks").mkdir()
    mask = {"stored option": 1 - keep_mask, "upright option": 1 - np.rot90(keep_mask, -1)}.get(source, keep_mask)
    for index in range(3):
        Image.fromarray(mask).save(masks / f"shot {index}.png{'.png' * (source == 'colmap')}")
    if source == "nerfstudio":
        shutil.rmtree(tmp_path / "sparse")
        frames = [
            {"file_path": f"images/{name}", "mask_path": f"/data/masks/{name}", "transform_matrix": np.eye(4).tolist()}
            for name in ("shot 0.png", "shot 1.png", "shot 2.png")
        ]
        camera = {"fl_x": 50, "fl_y": 50, "cx": 16, "cy": 12, "w": 32, "h": 24}
        (tmp_path / "transforms.json").write_text(json.dumps(camera | {"frames": frames}))
    field = read_light_field(tmp_path, masks=masks if "option" in source else None)
    np.testing.assert_array_equal(field.valid_stack, [np.rot90(keep_mask, -1)] * 3)
