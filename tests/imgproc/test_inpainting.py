"""Push-pull inpainting."""

import numpy as np

from seethru._imgproc.inpainting import inpaint_push_pull


def test_inpainting_preserves_valid_pixels_and_continues_a_ramp():
    ramp = np.tile(np.linspace(0, 1, 61, dtype=np.float32), (45, 1))[..., None]
    valid_mask = np.ones((45, 61), bool)
    valid_mask[15:27, 20:33] = False
    inpainted = inpaint_push_pull(ramp * valid_mask[..., None], valid_mask)
    np.testing.assert_array_equal(inpainted[valid_mask], ramp[valid_mask])
    np.testing.assert_allclose(inpainted, ramp, atol=0.06)
