"""Sweeps with missing or masked pixels."""

import numpy as np
from helpers.diagnostics import get_codes

import seethru
from seethru import DiagnosticCode


def test_missing_pixels_are_filled_from_other_frames_or_marked_as_inpainted():
    sequence = seethru.simulation.handheld_sweep("reflection", shape=(96, 128), frames=3)
    frames = sequence.frames
    frames[1, 40:50, 60:70] = frames[:, 64:90, 10:40] = np.nan
    result = seethru.separate(frames, capture="moving")
    assert np.isfinite(result.layers).all()
    assert np.abs(result.layers[0] - sequence.scene)[40:50, 60:70].mean() < 0.1
    np.testing.assert_allclose(result.extras["seen"][[20, 45, 77], [64, 65, 25]], [1, 2 / 3, 0], atol=1e-6)
    assert DiagnosticCode.PIXELS_INPAINTED in get_codes(result)
