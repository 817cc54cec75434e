"""Image quality metrics, for images in [0, 1]."""

import numpy as np


def compute_psnr(image, truth):
    """Return the PSNR of `image` against `truth` in dB. Axes of length 1 are ignored."""
    return -10 * np.log10(np.mean((np.squeeze(image) - np.squeeze(truth).astype(float)) ** 2) + 1e-20)


def compute_scaled_psnr(image, truth, border=0):
    """Return the PSNR in dB after the best non-negative gain, excluding `border` pixels on each side.

    A separation cannot determine a layer's absolute brightness, so the gain is fitted.
    """
    interior = np.s_[border : len(truth) - border, border : truth.shape[1] - border]
    image, truth = np.squeeze(image)[interior].astype(float), np.squeeze(truth)[interior]
    return compute_psnr(image * max((image * truth).sum() / (image * image).sum(), 0), truth)
