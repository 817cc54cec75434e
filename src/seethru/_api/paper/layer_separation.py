"""The individual steps of Hara, Inoue and Urahama's method.

Images are (K, H, W) or (K, H, W, 3), and no tone curve is applied. Every channel of a color image contributes windows.
"""

from collections.abc import Sequence

import numpy as np

from seethru._core.arrays import Array, get_full_scale
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.options import validate_positive, validate_positive_integer
from seethru._separation.fitting.cyclic import (
    DEFAULT_MAX_CYCLES,
    DEFAULT_TOLERANCE,
    DEFAULT_WINDOW_SIZE,
    CyclicResult,
    compute_local_covariances,
    compute_multiple_correlation,
    compute_step_coefficients,
    solve_cyclic_unmixing,
)

__all__ = [
    "CyclicResult",
    "cyclic_coefficients",
    "cyclic_step",
    "cyclic_unmixing",
    "gngc",
    "local_covariances",
    "mgngc",
]

Images = Array | Sequence[Array]


@block_forks
def local_covariances(images: Images, *, window: int = DEFAULT_WINDOW_SIZE) -> Array:
    """The covariances C_i of the images in every square window that fits.

    Returns:
        (K, K, H - window + 1, W - window + 1[, 3]) float64. The diagonal holds the variances V_i.

    Examples:
        >>> local_covariances(np.random.default_rng(0).random((2, 32, 40))).shape
        (2, 2, 28, 36)
    """
    stack = _validate_and_stack(images, window)
    if stack.ndim == 3:
        return compute_local_covariances(stack, window)
    return np.stack([compute_local_covariances(channel, window) for channel in np.moveaxis(stack, 3, 0)], -1)


@block_forks
def mgngc(images: Images, *, window: int = DEFAULT_WINDOW_SIZE) -> float:
    """The multiple generalized normalized grey-scale correlation of the last image with the others (equation 2).

    Returns:
        From 0, where no window of the last image is related to the others', to 1, where each is a mix of theirs.

    Examples:
        >>> first, second = np.random.default_rng(0).random((2, 32, 32))
        >>> round(mgngc([first, second, first - 2 * second]), 6)
        1.0
    """
    return compute_multiple_correlation(_compute_flat_covariances(images, window))


@block_forks
def gngc(first: Array, second: Array, *, window: int = DEFAULT_WINDOW_SIZE) -> float:
    """Sarel and Irani's generalized normalized grey-scale correlation of two images: `mgngc` with K = 2.

    Examples:
        >>> image = np.random.default_rng(0).random((32, 32))
        >>> round(gngc(image, 1 - image), 6)
        1.0
    """
    return mgngc([first, second], window=window)


@block_forks
def cyclic_coefficients(images: Images, *, window: int = DEFAULT_WINDOW_SIZE) -> Array:
    """Step 1: the (K - 1,) weights sigma of the other images to subtract from the last (equations 22 to 24).

    Examples:
        >>> image = np.random.default_rng(0).random((32, 32))
        >>> cyclic_coefficients([image, 0.25 * image]).round(6)
        array([0.25])
    """
    return compute_step_coefficients(_compute_flat_covariances(images, window))


@block_forks
def cyclic_step(images: Images, *, window: int = DEFAULT_WINDOW_SIZE) -> Array:
    """Steps 1 and 2 once: the images, as float64, with the last one corrected and moved to the front (equation 7).

    Examples:
        >>> images = np.random.default_rng(0).random((3, 32, 32))
        >>> np.array_equal(cyclic_step(images)[1:], images[:2])
        True
    """
    stack = _validate_and_stack(images, window)
    corrected = stack[-1] - np.tensordot(cyclic_coefficients(stack, window=window), stack[:-1], 1)
    return np.concatenate([corrected[None], stack[:-1]])


@block_forks
def cyclic_unmixing(
    images: Images,
    *,
    window: int = DEFAULT_WINDOW_SIZE,
    cycles: int = DEFAULT_MAX_CYCLES,
    tolerance: float = DEFAULT_TOLERANCE,
) -> CyclicResult:
    """Repeat the steps, over every window, until a cycle of K steps changes no image by more than `tolerance`.

    Args:
        images: K mixtures of K layers.
        window: The side W of a window, in pixels.
        cycles: The maximum number of cycles.
        tolerance: The largest change of an image that counts as converged, as a fraction of its local contrast.

    Examples:
        >>> layers = np.random.default_rng(0).random((2, 64, 64)) ** 8
        >>> mixing = np.array([[0.7, 0.3], [0.4, 0.6]])
        >>> cyclic_unmixing(np.tensordot(mixing, layers, 1)).converged
        True
    """
    validate_positive_integer(cycles=cycles)
    validate_positive(tolerance=tolerance)
    return solve_cyclic_unmixing(_compute_flat_covariances(images, window), cycles, tolerance)


def _compute_flat_covariances(images: Images, window: int) -> Array:
    """Return the local covariances as (K, K, windows)."""
    covariances = local_covariances(images, window=window)
    return covariances.reshape(*covariances.shape[:2], -1)


def _validate_and_stack(images: Images, window: int) -> Array:
    """Validate `images` and `window`, and return the images as one float64 array with a full scale of 1."""
    if any(map(np.ma.is_masked, images)):
        raise InputError("images must have no masked pixels; separate() takes photos with missing pixels")
    arrays = [np.asarray(image) for image in images]
    shapes = sorted({image.shape for image in arrays})
    if len(arrays) < 2 or len(shapes) != 1 or len(shapes[0]) < 2 or shapes[0][2:] not in ((), (1,), (3,)):
        raise InputError(f"images must be two or more (H, W[, 3]) arrays of one shape, not {len(arrays)} of {shapes}")
    if any(image.dtype.kind not in "biuf" or not np.isfinite(image).all() for image in arrays):
        raise InputError("images must hold finite numbers; separate() takes photos with missing pixels")
    validate_positive_integer(window=window)
    if window is None or not 2 <= window <= min(shapes[0][:2]):
        raise InputError(f"window must be from 2 to the images' shorter side, {min(shapes[0][:2])}, not {window}")
    return np.array([image / np.float64(get_full_scale(image.dtype)) for image in arrays])
