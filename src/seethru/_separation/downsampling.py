"""Low-resolution linear copies of a fixed-camera series, and tests for changes that are not a reflection."""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from seethru._core.arrays import Array, get_full_scale, to_float32
from seethru._core.images import ImageStack
from seethru._core.layer_model import LayerModel
from seethru._fusion.consistency import estimate_scene_gains, is_illumination_change
from seethru._imgproc.filters import (
    apply_gaussian_blur,
    average_channels,
    downsample_weighted,
    estimate_white_level,
    limit_shape,
    map_stack,
    resize_image,
)
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._separation.blend_config import BlendConfig

_MIN_SAMPLES_PER_PIXEL = 4  # input pixels that are read for each downsampled pixel
_MIN_VALID_COVERAGE = 0.25  # fraction of its input pixels that a downsampled pixel needs to be valid
_MIN_OVERLAP_FRACTION = 0.1  # fraction of the frame that must be valid in two images to compare them
_NOISE_SIGMA = 1.0  # pixels over which noise is averaged


def compute_subsampling_stride(shape: tuple[int, ...], config: BlendConfig = BlendConfig()) -> int:
    """Return the largest stride at which a frame of `shape` still has enough pixels for a `DownsampledStack`."""
    return max(1, int((shape[0] * shape[1] / (_MIN_SAMPLES_PER_PIXEL * config.downsampled_pixel_count)) ** 0.5))


def subsample_stack(images: ImageStack, config: BlendConfig = BlendConfig()) -> ImageStack:
    """Return a view of `images` with the stride of `compute_subsampling_stride`."""
    stride = compute_subsampling_stride(images.pixels.shape[1:], config)
    samples = np.s_[:, ::stride, ::stride]
    valid_mask = None if images.valid_mask is None else images.valid_mask[samples]
    return replace(images, pixels=images.pixels[samples], valid_mask=valid_mask)


@dataclass(frozen=True, eq=False)
class DownsampledStack:
    """Linear images at the resolution of the fusion maps.

    Attributes:
        linear: (N, h, w, C) float32. Missing pixels are filled from the other images.
        valid_weight: (N, h, w) float32, zero where a pixel is missing or clipped.
        exposures: (N, C) gains by which filled pixels were scaled.
    """

    linear: Array
    valid_weight: Array
    exposures: Array

    @classmethod
    def from_stack(cls, images: ImageStack, model: LayerModel, config: BlendConfig = BlendConfig()) -> DownsampledStack:
        """Linearize and downsample a series.

        Args:
            images: Aligned images from `subsample_stack`.
            model: Provides the tone curve and the saturation levels.
            config: Provides the resolution.

        Returns:
            Images with at most `config.downsampled_pixel_count` pixels each.
        """
        pixels, valid_mask = np.ascontiguousarray(images.pixels), images.valid_mask
        image_count = len(pixels)
        shape = limit_shape(pixels.shape[1:], config.downsampled_pixel_count)
        decoded = model.curve.to_linear(pixels).astype(np.float32, copy=False)
        saturation_levels = model.ceiling * get_full_scale(pixels.dtype)
        clipped_fraction = map_stack(
            lambda n: average_channels(resize_image(to_float32(pixels[n] >= saturation_levels[n]), shape)), image_count
        )
        if valid_mask is None:
            linear = map_stack(lambda n: resize_image(decoded[n], shape), image_count)
            return cls(linear, to_float32(clipped_fraction == 0), np.ones((image_count, pixels.shape[3]), np.float32))

        linear = map_stack(lambda n: downsample_weighted(decoded[n], to_float32(valid_mask[n]), shape), image_count)
        coverage_mask = map_stack(
            lambda n: resize_image(to_float32(valid_mask[n]), shape) > _MIN_VALID_COVERAGE, image_count
        )
        inpainted = map_stack(lambda n: inpaint_push_pull(linear[n], coverage_mask[n]), image_count)
        exposures = estimate_scene_gains(inpainted, inpainted[inpainted.mean((1, 2, 3)).argmin()])
        linear = fill_missing_pixels(linear, coverage_mask, exposures, inpainted[0])
        return cls(linear, to_float32(coverage_mask & (clipped_fraction == 0)), exposures)

    @cached_property
    def white_level(self) -> float:
        """The linear value that only highlights exceed."""
        return estimate_white_level(self.linear[:, ::3, ::3])


def fill_missing_pixels(linear: Array, valid_mask: Array, exposures: Array, fallback: Array) -> Array:
    """Fill each image's missing pixels, in place, with the exposure-matched mean of the valid images.

    Args:
        linear: (N, h, w, C) aligned linear images.
        valid_mask: (N, h, w) booleans.
        exposures: (N, C) relative exposures.
        fallback: (h, w, C) values, at the first image's exposure, for pixels that are missing in all images.

    Returns:
        `linear`.
    """
    incomplete_mask = ~valid_mask.all(0)
    is_valid = valid_mask[:, incomplete_mask, None]
    values = linear[:, incomplete_mask]
    gains = exposures[:, None]
    valid_count = is_valid.sum(0)
    mean = (values * is_valid / gains).sum(0) / np.maximum(valid_count, 1)
    estimate = np.where(valid_count > 0, mean, fallback[incomplete_mask] / exposures[0])
    linear[:, incomplete_mask] = np.where(is_valid, values, estimate * gains)
    return linear


def has_only_illumination_change(
    downsampled: DownsampledStack, noise_std: float, ignored_mask: Array | None = None
) -> bool:
    """Test whether every image is the first one under a different illumination.

    Args:
        downsampled: The images.
        noise_std: The linear noise, up to which a residual is accepted.
        ignored_mask: (h, w) booleans that exclude pixels from the test.

    Returns:
        Whether a gain leaves no more than the noise, or explains the detail by which the images differ.
    """
    white_level = downsampled.white_level
    reference = downsampled.linear[0] / white_level
    for image, valid_weight in zip(downsampled.linear[1:], downsampled.valid_weight[1:], strict=True):
        overlap = downsampled.valid_weight[0] * valid_weight * (1 if ignored_mask is None else ~ignored_mask)
        overlap = cv2.erode(overlap, None)
        if overlap.mean() < _MIN_OVERLAP_FRACTION:
            return False
        if not is_illumination_change(reference, image / white_level, overlap, noise_std / white_level):
            return False
    return True


def has_only_detail_change(downsampled: DownsampledStack, *, is_exact: bool, config: BlendConfig) -> bool:
    """Test whether the images differ only in detail, as they do when the focus changes or leaves move.

    A reflection is a non-negative layer, so changing its weight changes the local means about as much as the detail.

    Args:
        downsampled: The images.
        is_exact: Whether a linear model explains them, which needs stronger evidence to overrule.
        config: Provides the thresholds.

    Returns:
        Whether, after matching the exposures, every image's difference from the first nearly vanishes when blurred.
    """
    valid_weight = downsampled.valid_weight.min(0)
    if valid_weight.mean() < _MIN_OVERLAP_FRACTION:
        return False
    reference, *images = average_channels(downsampled.linear) * valid_weight
    sigma = config.local_mean_sigma_fraction * reference.size**0.5

    def compute_local_mean_fraction(image: Array) -> float:
        return float(apply_gaussian_blur(image, sigma).std() / (apply_gaussian_blur(image, _NOISE_SIGMA).std() + 1e-30))

    min_fraction = min(
        config.min_exact_local_mean_fraction if is_exact else config.min_local_mean_fraction,
        config.min_relative_local_mean_fraction * compute_local_mean_fraction(reference),
    )
    differences = (image * (reference.mean() / (image.mean() + 1e-30)) - reference for image in images)
    return all(compute_local_mean_fraction(difference) < min_fraction for difference in differences)
