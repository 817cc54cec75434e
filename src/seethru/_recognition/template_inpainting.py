"""Inpainting hidden pixels from the templates that match the visible ones.

Minimizes |W (D x - sum_i a_i D t_i)|^2 over weights a >= 0, where x is the image, t_i are the aligned templates, D is a
high-pass filter, and W weights the visible pixels around the holes. The solver is non-negative least squares (Lawson
and Hanson, 1974).

A template thus contributes only the detail that smooth inpainting lacks, and only as far as it predicts the detail
around the holes. An enrolled object recovers its features, and any other object gets little more than the smooth fill.
"""

from dataclasses import replace

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._lightfield.gather import FULL_COVERAGE_THRESHOLD
from seethru._recognition.config import RecognitionConfig
from seethru._recognition.matching import TemplateComparison
from seethru._recognition.plane_image import PlaneImage, convert_channels, estimate_affine_ecc

_NNLS_ITERATIONS_PER_TEMPLATE = 100


def inpaint_from_templates(
    probe: PlaneImage, templates: list[PlaneImage], comparison: TemplateComparison, config: RecognitionConfig
) -> Array:
    """Add detail from the templates to the holes of an image.

    Args:
        probe: An (H, W, C) image whose invalid pixels are already smoothly inpainted. It has valid and invalid pixels.
        templates: The enrolled objects.
        comparison: The comparison of `probe` with `templates`.
        config: The thresholds.

    Returns:
        The (H, W, C) image, with its valid pixels unchanged.
    """
    from scipy.optimize import nnls

    image = probe.image
    valid_mask = probe.valid_mask
    hole_mask = ~valid_mask
    distance_to_valid = cv2.distanceTransform(hole_mask.astype(np.uint8), cv2.DIST_L2, 3)
    detail_sigma = max(1.0, config.detail_sigma_factor * float(distance_to_valid[hole_mask].mean()))
    context_sigma = detail_sigma + config.context_sigma_fraction * len(valid_mask)
    context_weight = cv2.GaussianBlur(hole_mask.astype(np.float32), (0, 0), context_sigma)
    residual_weight = np.sqrt(context_weight[valid_mask])[:, None]

    # Global alignment fits the enrolled image exactly. Alignment around the holes alone fits another pose better.
    context_mask = valid_mask & (context_weight > config.min_context_weight * context_weight.max())
    alignment_targets = (probe, replace(probe, valid_mask=context_mask))
    nearest_indices = np.argsort(comparison.distances, kind="stable")[: config.inpainting_template_count]
    aligned_templates = [
        _align_template(templates[index], comparison.shifts_mm[index], target, config)
        for index in nearest_indices
        for target in alignment_targets
    ]

    def extract_detail(source: Array) -> Array:
        low_pass = cv2.GaussianBlur(inpaint_push_pull(source, valid_mask), (0, 0), detail_sigma).reshape(source.shape)
        return ((source - low_pass)[valid_mask] * residual_weight).ravel()

    design_matrix = np.stack([extract_detail(template) for template in aligned_templates], 1)
    max_iterations = _NNLS_ITERATIONS_PER_TEMPLATE * config.inpainting_template_count
    mixing_weights, _ = nnls(design_matrix, extract_detail(image), maxiter=max_iterations)
    prediction = np.tensordot(mixing_weights, aligned_templates, 1).astype(image.dtype)
    inpainted = image + prediction - inpaint_push_pull(prediction, valid_mask)
    return np.where(valid_mask[..., None], image, inpainted.clip(min(image.min(), 0), max(image.max(), 1)))


def _align_template(template: PlaneImage, shift_mm: Array, probe: PlaneImage, config: RecognitionConfig) -> Array:
    """Return `template` on the pixel grid of `probe`, registered with sub-pixel accuracy."""
    shifted, coverage = template.resample(probe.window.translate(-shift_mm))
    # ECC masks the image that it warps, so the probe is registered to the template, and the warp is then inverted.
    valid_mask = probe.valid_mask & (coverage > FULL_COVERAGE_THRESHOLD)
    warp = estimate_affine_ecc(shifted, probe.image, valid_mask, blur_sizes=(3,), config=config)
    size = probe.window.shape[::-1]
    aligned = cv2.warpAffine(shifted, warp, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    return convert_channels(np.atleast_3d(aligned), probe.image.shape[2])
