"""The cyclic permutation method of Hara, Inoue and Urahama, computed on local covariances.

Over matrices B with determinant 1, it minimizes

    sum over windows of  the product of the K variances diag(B C B')

one row at a time, where C is the images' covariance in a window. The images are filtered once, and the iterations use
only the covariances.

References:
    Hara, Inoue and Urahama, "Separation of layers from images containing multiple reflections and transparency using
        cyclic permutation".
"""

import functools
import math
from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array

DEFAULT_WINDOW_SIZE = 5
DEFAULT_MAX_CYCLES = 200
DEFAULT_TOLERANCE = 1e-5
_EPSILON = 1e-300
_MAX_WINDOWS = 2**15  # larger images are sampled on a lattice
_MAX_COVARIANCE_VALUES = 2**22  # bounds the memory when there are many images


@dataclass(frozen=True, eq=False)
class CyclicResult:
    """The result of the cyclic iteration.

    Attributes:
        unmixing: (K, K) matrix with determinant 1 that maps the input images to the separated ones.
        history: The objective after each cycle of K steps, as a fraction of its initial value. The objective is the sum
            over windows of the product of the K variances, and it never increases.
        converged: Whether the last cycle's changes were within the tolerance.
    """

    unmixing: Array
    history: tuple[float, ...]
    converged: bool


def compute_local_covariances(images: Array, window_size: int) -> Array:
    """Compute the images' covariance in every window that lies inside them.

    Args:
        images: (K, H, W).
        window_size: The side of a window, in pixels.

    Returns:
        (K, K, H - window_size + 1, W - window_size + 1) float64.
    """
    images = images - images.mean((1, 2), keepdims=True, dtype=np.float64)
    height = images.shape[1] - window_size + 1
    width = images.shape[2] - window_size + 1

    def apply_box_filter(image: Array) -> Array:
        return cv2.blur(image, (window_size, window_size), anchor=(0, 0))[:height, :width]

    means = [apply_box_filter(image) for image in images]
    covariances = np.empty((len(images), len(images), height, width))
    for k, m in zip(*np.tril_indices(len(images)), strict=True):
        covariances[k, m] = covariances[m, k] = apply_box_filter(images[k] * images[m]) - means[k] * means[m]
    return covariances


def sample_windows(images: Array, window_size: int) -> Array:
    """Extract all windows, or a regular lattice of them if there are too many.

    Args:
        images: (K, ..., H, W).
        window_size: The side of a window, in pixels.

    Returns:
        (K, window_size, window_size, windows) values.
    """
    windows = np.lib.stride_tricks.sliding_window_view(images, (window_size, window_size), (-2, -1))
    max_windows = min(_MAX_WINDOWS, _MAX_COVARIANCE_VALUES // len(images) ** 2)
    stride = math.ceil(math.sqrt(math.prod(windows.shape[1:-2]) / max_windows))
    lattice = windows[..., ::stride, ::stride, :, :]
    return np.moveaxis(lattice, (-2, -1), (1, 2)).reshape(len(images), window_size, window_size, -1)


def compute_window_covariances(windows: Array) -> Array:
    """Return the (K, K, windows) covariances of (K, size, size, windows) `windows`, which are overwritten."""
    values = windows.reshape(len(windows), -1, windows.shape[-1])
    values -= values.mean(1, keepdims=True)
    covariances = np.empty((len(values), len(values), values.shape[-1]))
    for k, m in zip(*np.tril_indices(len(values)), strict=True):
        covariances[k, m] = covariances[m, k] = np.einsum("in,in->n", values[k], values[m]) / values.shape[1]
    return covariances


def compute_multiple_correlation(covariances: Array) -> float:
    """Return the MGNGC (equations 2 to 4) of the last image with the others, from (K, K, windows) `covariances`."""
    variances = np.einsum("kkn->kn", covariances).clip(0)
    weights = _compute_variance_products(variances)
    keep_mask = weights > 1e-18 * weights.sum()
    if not keep_mask.any():
        return 0.0
    stds = np.sqrt(variances[:, keep_mask].T)
    correlations = np.moveaxis(covariances[..., keep_mask], -1, 0) / (stds[:, :, None] * stds[:, None])
    # Equation 12, which unlike equation 3 also holds where the others explain the last image exactly.
    others = correlations[:, :-1, :-1] + 1e-12 * np.eye(len(variances) - 1)
    last = correlations[:, :-1, -1:]
    squared_correlations = (last * np.linalg.solve(others, last)).sum((1, 2)).clip(0, 1)
    return float(np.average(squared_correlations, weights=weights[keep_mask]))


def compute_step_coefficients(covariances: Array) -> Array:
    """Return the K - 1 sigmas of one step (equations 22 to 24), from (K, K, windows) `covariances`."""
    other_variances = np.einsum("kkn->kn", covariances)[:-1].clip(0)
    return _solve_normal_equations(covariances @ _compute_variance_products(other_variances))


def solve_cyclic_unmixing(
    covariances: Array, max_cycles: int = DEFAULT_MAX_CYCLES, tolerance: float = DEFAULT_TOLERANCE
) -> CyclicResult:
    """Repeat the paper's steps 1 and 2 until convergence.

    Args:
        covariances: (K, K, windows).
        max_cycles: The maximum number of cycles of K steps.
        tolerance: The iteration stops when no step of a cycle changes an image by more than this fraction of its
            local contrast.
    """
    image_count = len(covariances)
    rows, columns = np.tril_indices(image_count)
    packed = covariances[rows, columns]
    multiplicity = np.where(rows == columns, 1.0, 2.0)

    mean_covariance = packed.mean(1)

    def compute_mean_variance(row: Array) -> float:
        return max(float((multiplicity * row[rows] * row[columns]) @ mean_covariance), _EPSILON)

    def compute_relative_variances(row: Array) -> Array:
        """Return the windows' variances divided by their mean, so that products of many do not underflow."""
        return np.maximum((multiplicity * row[rows] * row[columns] / compute_mean_variance(row)) @ packed, 0)

    def compute_log_objective() -> float:
        product = float(functools.reduce(np.multiply, variances).sum())
        return math.log(max(product, _EPSILON)) + sum(math.log(compute_mean_variance(row)) for row in unmixing)

    unmixing = np.eye(image_count)
    moments = np.empty((image_count, image_count))
    variances = [compute_relative_variances(row) for row in unmixing]
    initial_log_objective = compute_log_objective()
    history = []
    for _ in range(max_cycles):
        max_squared_change = 0.0
        for _ in range(image_count):
            moments[rows, columns] = moments[columns, rows] = packed @ functools.reduce(np.multiply, variances[:-1])
            layer_moments = unmixing @ moments @ unmixing.T
            sigmas = _solve_normal_equations(layer_moments)
            squared_change = float(sigmas @ layer_moments[:-1, -1] / max(layer_moments[-1, -1], _EPSILON))
            max_squared_change = max(max_squared_change, squared_change)
            updated_row = unmixing[-1] - sigmas @ unmixing[:-1]
            unmixing = np.vstack([updated_row, unmixing[:-1]])
            variances = [compute_relative_variances(updated_row), *variances[:-1]]
        history.append(math.exp(compute_log_objective() - initial_log_objective))
        if max_squared_change <= tolerance**2:
            return CyclicResult(unmixing, tuple(history), True)
    return CyclicResult(unmixing, tuple(history), False)


def _compute_variance_products(variances: Array) -> Array:
    """Return each window's product of variances, up to a common factor that prevents underflow."""
    return functools.reduce(np.multiply, [variance / max(variance.mean(), _EPSILON) for variance in variances])


def _solve_normal_equations(moments: Array) -> Array:
    """Regress the last image on the others, from their (K, K) second `moments`."""
    stds = np.sqrt(np.maximum(np.diag(moments)[:-1], _EPSILON))
    normal_matrix = moments[:-1, :-1] / np.outer(stds, stds)
    return np.linalg.lstsq(normal_matrix, moments[:-1, -1] / stds)[0] / stds
