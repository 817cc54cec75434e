"""Reading the mask of the option `only`."""

import numpy as np
import pytest
from PIL import Image

from seethru._pipeline.postprocess import load_selection_mask

SELECTION = np.tri(6, 8, dtype=np.uint8)


@pytest.mark.parametrize(
    "mask",
    [
        SELECTION,
        255 * SELECTION,
        np.uint16(SELECTION),
        255 * np.uint16(SELECTION),
        SELECTION[..., None] * np.uint8([128, 0, 0]),
    ],
)
def test_mask_of_one_label_selects_fully(tmp_path, mask):
    Image.fromarray(mask).save(tmp_path / "mask.png")
    for source in (tmp_path / "mask.png", mask, mask.astype(int)):
        np.testing.assert_allclose(load_selection_mask(source, (6, 8)), SELECTION)


def test_gray_selects_partly():
    np.testing.assert_allclose(load_selection_mask(102 * SELECTION, (6, 8)), 0.4 * SELECTION, atol=1e-6)
