"""Elementary operations on float32 images: resizing, blurring, channel arithmetic, gradients and sharpness.

Several functions have a one-line NumPy equivalent, and exist because they are several times faster.
"""

from collections.abc import Callable, Iterable

import cv2
import numpy as np

from seethru._core.arrays import Array, Shape, to_float32
from seethru._core.threads import map_threads

_MAX_RESIZE_CHANNELS = 4  # OpenCV's limit for area interpolation
_MAX_DIRECT_BLUR_SIGMA_PX = 6  # a wider blur runs on a downsampled copy
_DOWNSAMPLED_BLUR_SIGMA_PX = 3
_BLUR_RADIUS_SIGMAS = 2.5
_GRADIENT_SIGMA_PX = 0.7
_WHITE_LEVEL_QUANTILE = 0.995
_SHARPNESS_SIGMA_FRACTION = 0.025  # of the longer image side


def map_stack(function: Callable[[int], Array], count: int) -> Array:
    """Call `function` in parallel on each index in `range(count)`, and stack the results along a new first axis."""
    return np.stack(map_threads(function, range(count)))


def limit_shape(shape: tuple[int, ...], max_pixel_count: float) -> Shape:
    """Return the height and width of `shape`, scaled down uniformly to at most about `max_pixel_count` pixels."""
    scale = min(1.0, (max_pixel_count / (shape[0] * shape[1])) ** 0.5)
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def resize_image(image: Array, shape: tuple[int, ...], upsample_interpolation: int = cv2.INTER_LINEAR) -> Array:
    """Resize an image, with area averaging if it shrinks.

    Args:
        image: (H, W) or (H, W, C).
        shape: The output's height and width. Further entries are ignored.
        upsample_interpolation: The OpenCV interpolation flag for enlarging.

    Returns:
        The resized image with the same channel axis; `image` itself if it already has that size.
    """
    if image.shape[:2] == shape[:2]:
        return image
    if image.ndim == 3 and image.shape[2] > _MAX_RESIZE_CHANNELS:
        starts = range(0, image.shape[2], _MAX_RESIZE_CHANNELS)
        channel_groups = (image[..., start : start + _MAX_RESIZE_CHANNELS] for start in starts)
        return np.dstack([resize_image(group, shape, upsample_interpolation) for group in channel_groups])
    is_downsampling = shape[0] * shape[1] < image.shape[0] * image.shape[1]
    interpolation = cv2.INTER_AREA if is_downsampling else upsample_interpolation
    return cv2.resize(image, (shape[1], shape[0]), interpolation=interpolation).reshape(*shape[:2], *image.shape[2:])


def apply_gaussian_blur(image: Array, sigma: float) -> Array:
    """Blur an image, in a time that is bounded for any `sigma`.

    Args:
        image: (H, W) or (H, W, C).
        sigma: The standard deviation, in pixels.

    Returns:
        An image of the same shape. Unlike OpenCV, this preserves a channel axis of length 1.
    """
    if sigma > _MAX_DIRECT_BLUR_SIGMA_PX:
        small_shape = tuple(max(1, round(side * _DOWNSAMPLED_BLUR_SIGMA_PX / sigma)) for side in image.shape[:2])
        downsampled = resize_image(image, small_shape)
        return resize_image(apply_gaussian_blur(downsampled, _DOWNSAMPLED_BLUR_SIGMA_PX), image.shape)
    size = 2 * int(np.ceil(_BLUR_RADIUS_SIGMAS * sigma)) + 1
    return cv2.GaussianBlur(image, (size, size), sigma, borderType=cv2.BORDER_REFLECT).reshape(image.shape)


def multiply_by_weight(image: Array, weight: Array) -> Array:
    """Return an (H, W, C) float32 image multiplied by an (H, W) weight."""
    return image * (cv2.cvtColor(weight, cv2.COLOR_GRAY2RGB) if image.shape[2] == 3 else weight[..., None])


def apply_channel_gains(image: Array, gains: Array) -> Array:
    """Return an (H, W, C) float32 image multiplied by (C,) gains."""
    return cv2.transform(image, np.diag(gains)).reshape(image.shape)


def downsample_weighted(image: Array, weight: Array, shape: Shape) -> Array:
    """Downsample an image by weighted area averaging.

    Args:
        image: (H, W, C) float32.
        weight: (H, W) non-negative float32.
        shape: The output's height h and width w.

    Returns:
        (h, w, C) weighted means; zero where the weight is zero.
    """
    weighted_sum = resize_image(multiply_by_weight(image, weight), shape)
    return multiply_by_weight(weighted_sum, 1 / (resize_image(weight, shape) + 1e-9))


def apply_normalized_convolution(image: Array, weight: Array, sigma: float, epsilon: float = 1e-6) -> Array:
    """Compute the weighted mean of each pixel's Gaussian neighborhood.

    Args:
        image: (H, W, C) float32.
        weight: (H, W) non-negative float32.
        sigma: The Gaussian's standard deviation, in pixels.
        epsilon: Added to the denominator, so that the result tends to zero where the local weight is below it.

    Returns:
        (H, W, C) weighted means.
    """
    weighted_sum = apply_gaussian_blur(multiply_by_weight(image, weight), sigma)
    return multiply_by_weight(weighted_sum, 1 / (apply_gaussian_blur(weight, sigma) + epsilon))


def sum_channels(image: Array) -> Array:
    """Return the (H, W) float32 channel sum of (H, W, C) pixels of any dtype, without a float copy of the image."""
    total = image[..., 0].astype(np.float32)
    for channel in range(1, image.shape[2]):
        total += image[..., channel]
    return total


def average_channels(image: Array) -> Array:
    """Return the (...) mean over the last axis of a (..., C) float image."""
    if image.shape[-1] == 1:
        return image[..., 0].copy()
    return image @ np.full(image.shape[-1], 1 / image.shape[-1], image.dtype)


def compute_vector_norm(vectors: Array) -> Array:
    """Return the (...) Euclidean norms of (..., D) float vectors."""
    return np.sqrt(np.square(vectors) @ np.ones(vectors.shape[-1], vectors.dtype))


def compute_channel_rms(image: Array) -> Array:
    """Return the (...) root mean square over the channels of a (..., C) float image."""
    return np.sqrt(average_channels(np.square(image)))


def compute_gradient(image: Array) -> Array:
    """Return the (H, W, 2) Scharr derivatives (d/dx, d/dy) of an (H, W) image, per pixel."""
    derivatives = [cv2.Scharr(image, -1, dx, 1 - dx, scale=1 / 32, borderType=cv2.BORDER_REPLICATE) for dx in (1, 0)]
    return cv2.merge(derivatives)


def compute_smoothed_gradient(image: Array) -> Array:
    """Return the (H, W, 2) gradient of an (H, W) image after a small blur that suppresses pixel noise."""
    return compute_gradient(apply_gaussian_blur(image, _GRADIENT_SIGMA_PX))


def compute_gradient_magnitude(image: Array) -> Array:
    """Return the (H, W) locally averaged gradient magnitude of an (H, W, C) image's channel mean, per pixel."""
    return apply_gaussian_blur(compute_vector_norm(compute_gradient(average_channels(image))), 1)


def estimate_white_level(linear_image: Array) -> float:
    """Return a positive value that only the highlights of an image of any shape exceed."""
    return max(float(np.quantile(linear_image, _WHITE_LEVEL_QUANTILE)), 1e-30)


def interpolate_peak(samples: Array) -> Array:
    """Locate the maximum of the parabola through three evenly spaced samples.

    Args:
        samples: (3, ...) values.

    Returns:
        (...) offsets from the central sample, in sample spacings. Where the parabola has no maximum, the offset is
        very large and points toward the higher side.
    """
    return (samples[2] - samples[0]) / np.maximum(2 * (2 * samples[1] - samples[0] - samples[2]), 1e-20)


def compute_sharpest_index_map(images: Iterable[Array], shape: Shape) -> Array:
    """Find the image with the highest local Laplacian energy at each pixel (depth from focus).

    Args:
        images: Each (h, w[, C]). They are compared at one resolution, so that finer noise does not count as detail.
        shape: The height H and width W of that resolution.

    Returns:
        (H, W) indices into `images`.
    """
    max_sharpness = np.full(shape, -1, np.float32)
    index_map = np.zeros(shape, int)
    for index, image in enumerate(images):
        gray = resize_image(average_channels(np.atleast_3d(to_float32(image))), shape)
        laplacian = cv2.Laplacian(apply_gaussian_blur(gray, 1.0), -1)
        sharpness = apply_gaussian_blur(np.square(laplacian), _SHARPNESS_SIGMA_FRACTION * max(shape))
        index_map[sharpness > max_sharpness] = index
        max_sharpness = np.maximum(max_sharpness, sharpness)
    return index_map
