"""Rendering images for display, and montages of them."""

import imagecodecs
import numpy as np
import pytest

from seethru._io.preview import encode_montage_png, make_thumbnail, render_for_display, render_montage

RAMP = np.tile(np.linspace(0, 1, 300, dtype=np.float32), (200, 1))


def test_montage_preserves_image_colors():
    colors = [(200, 10, 10), (10, 200, 10), (10, 10, 20)]
    images = {f"été [b] {color}\n" * 40: np.full((300, 300, 3), color, np.uint8) for color in colors}
    montage = imagecodecs.png_decode(encode_montage_png(images))
    assert [(montage == color).all(-1).sum() for color in colors] == [300 * 300] * 3


def test_results_start_a_new_row_after_the_inputs():
    gray_images = {str(level): np.full((300, 300), level, np.uint8) for level in (100, 110, 120, 130, 140)}
    montage = render_montage(gray_images, input_count=2)
    top_rows = [np.flatnonzero((montage == int(level)).all(-1).sum(1) >= 300)[0] for level in gray_images]
    assert top_rows[0] == top_rows[1] < top_rows[2] == top_rows[3] == top_rows[4]


@pytest.mark.parametrize(
    "image", [(RAMP * 4095).astype(np.uint16), (28000 + RAMP * 900).astype(np.uint16), RAMP * 50, RAMP - 3]
)
def test_dim_flat_and_overexposed_images_are_stretched(image):
    rendered = render_for_display(make_thumbnail(image, 300))
    assert (rendered.min(), rendered.max()) == (0, 255)
    assert rendered.mean() == pytest.approx(127, abs=3)


def test_normal_image_is_not_stretched():
    image = 0.2 + 0.5 * RAMP[..., None]
    np.testing.assert_allclose(render_for_display(image)[..., :1], image * 255, atol=0.5)


def test_montage_accepts_degenerate_images_without_modifying_them():
    nan_image = np.where(RAMP > 0.9, np.nan, RAMP)
    huge = np.broadcast_to(np.float32(0.5), (60_000, 90_000))
    montage = render_montage({"holed": nan_image, "huge": huge, "dot": np.ones((1, 1), bool), "line": RAMP[:1]})
    assert montage.shape[1] <= 1600
    assert np.isnan(nan_image).any()
