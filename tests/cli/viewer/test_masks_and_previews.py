"""Brush masks, and the images that the page displays."""

import io

import numpy as np
from PIL import Image

from seethru._api.cleared import Cleared, stretch_result
from seethru._core.images import Encoding
from seethru._core.light_field import LightField
from seethru._imgproc.brush_masks import create_uniform_mask, draw_brush_stroke, rectify_mask
from seethru._io.preview import encode_outline_png
from seethru._lightfield.refocusing import build_focus_map_from_disparity


def decode_png(png):
    return np.asarray(Image.open(io.BytesIO(png)))


def test_stroke_is_solid_on_its_center_line_and_fades_to_its_radius():
    mask = draw_brush_stroke(
        create_uniform_mask((100, 200), white=True), np.array([[0.2, 0.505], [0.8, 0.505]]), 0.1, white=False
    )
    np.testing.assert_allclose(mask[[50, 60, 65, 70, 90], 100], [0, 0, 128, 255, 255], atol=2)
    assert mask[50, 15] == 255


def test_stroke_outside_image_paints_only_pixels_within_its_radius():
    black_mask = create_uniform_mask((100, 200), white=False)
    assert draw_brush_stroke(black_mask, np.array([[-0.02, 0.5]]), 0.1, white=True)[50, [0, 30]].tolist() == [255, 0]
    for outside_points in ([[-3, 0.5]], [[0.5, 4], [2, 4]], [[-1, 0.5], [0.5, -9]]):
        assert not draw_brush_stroke(black_mask, np.array(outside_points, float), 0.1, white=True).any()


def test_downsampled_mask_is_rectified_with_full_size_corners():
    mask = create_uniform_mask((3000, 4000), white=False)
    mask[:, : mask.shape[1] // 2] = 255
    rectified = rectify_mask(mask, np.array([[1000, 500], [3000, 500], [3000, 1500], [1000, 1500.0]]), (3000, 4000))
    np.testing.assert_allclose([rectified.shape[1] / rectified.shape[0], (rectified > 127).mean()], [2, 0.5], atol=0.02)


def test_outline_marks_single_pixel_and_keeps_large_region_translucent():
    region = np.zeros((1500, 2000), bool)
    region[100, 100] = region[500:, 1000:] = True
    alpha = decode_png(encode_outline_png(region, (255, 0, 0)))[..., 3]
    assert alpha[:100, :100].max() > 200
    assert 0 < alpha[-20, -20] < 50


def test_stretch_maps_one_range_for_all_layers():
    before = np.linspace(0.001, 0.06, 400, dtype=np.float32).reshape(20, 20)
    layers = {"before": before, "image": before / 2, "removed": before / 2, "seen": np.ones_like(before)}
    cleared = Cleared(**layers, capture="fixed", obstruction="reflection", encoding=Encoding(bits=16), diagnostics=())
    stretched = stretch_result(cleared)
    np.testing.assert_allclose([stretched.before.max(), stretched.image.max()], [1, 0.5], atol=0.01)
    assert stretch_result(stretched) is stretched


def test_scene_focus_lies_on_a_surface():
    rng = np.random.default_rng(0)
    disparity = np.tile(np.r_[np.zeros(45), np.linspace(0, 8, 10), np.full(45, 8.0)], (60, 1))
    texture = rng.random((60, 100, 1)) * (disparity[..., None] > 4)
    field = LightField(np.zeros((2, 2, 60, 100)))
    assert build_focus_map_from_disparity(field, np.ones((60, 100)), disparity, 1, None, texture).scene_disparity == 8
