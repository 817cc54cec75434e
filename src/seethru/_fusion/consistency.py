"""Comparing images by their gradients: the scene's gain, a result's consistency, and tests of the mixing model.

Unless stated otherwise, gradients are sRGB luminance per pixel and lengths are pixels, both in an image that is a few
hundred pixels wide.
"""

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.srgb import from_linear
from seethru._imgproc.filters import (
    apply_gaussian_blur,
    apply_normalized_convolution,
    average_channels,
    compute_channel_rms,
    compute_gradient,
    compute_vector_norm,
)

# Scene gains
_STRONG_EDGE_FRACTION = 0.2  # fraction of the gradients that is used
_MAX_GAIN_RATIO = 20.0

# Gradient consistency
_MIN_COMPONENT_ENERGY_RATIO = 0.2  # a principal component is absent below this fraction of the second one's energy

# Illumination changes
_NOISE_SIGMA = 0.7  # scale at which noise is averaged
_ILLUMINATION_SIGMA = 3.0  # scale at which the illumination may vary
_DETAIL_TOLERANCE = 0.1  # fraction of the scene's detail that misalignment or a wrong tone curve can change
_MAX_RESIDUAL_TO_NOISE_RATIO = 0.7
_MAX_RESIDUAL_DETAIL_FRACTION = 0.35  # fraction of the images' detail difference that a gain may leave unexplained
_MAX_UNIFORM_GAIN_GRADIENT = 0.01  # log gain per pixel
_MIN_UNIFORM_GAIN_FRACTION = 0.7  # fraction of the frame in which a piecewise constant gain must be uniform
_GAIN_RATIO_EPSILON = 0.002  # fraction of white; suppresses shadow noise in a ratio
_MAX_EXCESS_RESIDUAL = 0.003  # sRGB difference that may remain after the gain is divided out


def estimate_scene_gains(linear: Array, scene: Array) -> Array:
    """Estimate the scene's gain in each image from gradients, since the mean intensity includes the reflection.

    Args:
        linear: (N, h, w, C) linear images.
        scene: (h, w, C) linear estimate of the scene. The median rejects any reflection that remains in it.

    Returns:
        (N, C) median ratios of each image's gradients to the scene's.
    """
    return np.median(compute_edge_ratios(linear, scene), 1).clip(1 / _MAX_GAIN_RATIO, _MAX_GAIN_RATIO)


def compute_edge_ratios(linear: Array, scene: Array) -> Array:
    """Divide each image's gradients by the scene's, at the scene's most significant edges.

    Args:
        linear: (N, h, w, C) linear images.
        scene: (h, w, C) linear estimate of the scene.

    Returns:
        (N, edges, C) ratios.
    """
    images = np.concatenate([scene[None], linear])
    neighbor_pairs = [(images[:, :-2], images[:, 2:]), (images[:, :, :-2], images[:, :, 2:])]
    flat_shape = len(images), -1, scene.shape[2]
    differences = np.concatenate([(first - second).reshape(flat_shape) for first, second in neighbor_pairs], 1)
    sums = np.concatenate([(first + second).reshape(flat_shape) for first, second in neighbor_pairs], 1)
    # Shot noise grows with the total intensity, so the edges are ranked by their signal-to-noise ratio.
    brightness = average_channels(sums[1:].mean(0)).clip(0)
    snr = np.abs(average_channels(differences[0])) / np.sqrt(brightness + 0.05 * brightness.mean() + 1e-30)
    edges = differences[:, snr >= np.quantile(snr, 1 - _STRONG_EDGE_FRACTION)]
    return edges[1:] * edges[0] / (edges[0] ** 2 + 1e-30)


def compute_srgb_luminance(linear: Array, white_level: float) -> Array:
    """Return the (..., H, W) sRGB luminance of (..., H, W, C) `linear` values, with `white_level` mapped to 1."""
    return from_linear((average_channels(linear) / np.float32(white_level)).clip(0, 2), "srgb")


def is_linear_mixture(luminance: Array, valid_mask: Array) -> bool:
    """Test whether images are linear mixtures of a few static components.

    A polarizer gives three components for any number of angles. A moving object adds one for each image.

    Args:
        luminance: (N, h, w) aligned linear luminance.
        valid_mask: (h, w) booleans that select the pixels to test.

    Returns:
        Whether the gradients' fourth principal component, or the last if there are fewer, is negligible.
    """
    gradients = np.stack([compute_gradient(apply_gaussian_blur(image, 1.5))[valid_mask].ravel() for image in luminance])
    energies = np.linalg.eigvalsh(gradients @ gradients.T)[::-1]
    return bool(energies[:4][-1] < _MIN_COMPONENT_ENERGY_RATIO * energies[1])


def is_illumination_change(reference: Array, image: Array, weight: Array, noise_std: float) -> bool:
    """Test whether two images differ only by a gain. Illumination multiplies the scene, whereas a reflection adds.

    Args:
        reference: (h, w, C) linear image in which white is 1.
        image: (h, w, C) linear image on the same scale.
        weight: (h, w), 1 where both images are valid and 0 elsewhere.
        noise_std: The linear noise, up to which a residual is accepted.

    Returns:
        Whether a smooth or a piecewise constant gain explains the difference.
    """
    difference = image / estimate_scene_gains(image[None], reference).mean() - reference
    band_pass = apply_gaussian_blur(difference, _NOISE_SIGMA) - apply_gaussian_blur(difference, _ILLUMINATION_SIGMA)
    detail = compute_channel_rms(band_pass)

    image_mean, reference_mean = (
        apply_normalized_convolution(values, weight, _ILLUMINATION_SIGMA).clip(0) + _GAIN_RATIO_EPSILON
        for values in (image, reference)
    )
    excess, residual_rms = _compute_gain_residual(reference, image, image_mean / reference_mean, weight)
    detail_limit = _MAX_RESIDUAL_DETAIL_FRACTION * _compute_weighted_rms(detail, weight)
    if excess < _MAX_EXCESS_RESIDUAL and residual_rms < max(_MAX_RESIDUAL_TO_NOISE_RATIO * noise_std, detail_limit):
        return True

    # A polarizer dims a display by a gain that is uniform within sharp edges.
    ratio = (image.clip(0) + _GAIN_RATIO_EPSILON) / (reference.clip(0) + _GAIN_RATIO_EPSILON)
    piecewise_gain = cv2.medianBlur(ratio, 5).reshape(reference.shape)
    log_gain = apply_gaussian_blur(np.log(average_channels(piecewise_gain)), 1.5)
    gain_gradient = apply_gaussian_blur(compute_vector_norm(compute_gradient(log_gain)), _ILLUMINATION_SIGMA)
    uniform_weight = weight * (gain_gradient < _MAX_UNIFORM_GAIN_GRADIENT)
    excess, residual_rms = _compute_gain_residual(reference, image, piecewise_gain, uniform_weight)
    return (
        residual_rms < _MAX_RESIDUAL_DETAIL_FRACTION * _compute_weighted_rms(detail, uniform_weight)
        and excess < _MAX_EXCESS_RESIDUAL
        and uniform_weight.sum() > _MIN_UNIFORM_GAIN_FRACTION * weight.sum()
    )


def _compute_gain_residual(reference: Array, image: Array, gain: Array, weight: Array) -> tuple[float, float]:
    """Return the RMS difference after dividing out `gain`: in sRGB beyond the detail tolerance, and in linear units."""
    # Comparing at the lower of the two exposures avoids amplifying noise.
    scaled_reference = reference * np.minimum(gain, 1)
    scaled_image = image / np.maximum(gain, 1)
    luminance = compute_srgb_luminance(scaled_reference, 1)
    high_pass = np.abs(luminance - apply_gaussian_blur(luminance, _ILLUMINATION_SIGMA))
    detail = apply_gaussian_blur(high_pass + compute_vector_norm(compute_gradient(luminance)), 1)
    srgb_residual = apply_gaussian_blur(luminance - compute_srgb_luminance(scaled_image, 1), _NOISE_SIGMA)
    excess = (np.abs(srgb_residual) - _DETAIL_TOLERANCE * detail).clip(0)
    linear_residual = apply_gaussian_blur(average_channels(scaled_reference - scaled_image), _NOISE_SIGMA)
    return _compute_weighted_rms(excess, weight), _compute_weighted_rms(linear_residual, weight)


def _compute_weighted_rms(values: Array, weight: Array) -> float:
    return float(np.sqrt(np.vdot(np.square(values), weight) / (weight.sum() + 1e-9)))
