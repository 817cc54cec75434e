"""Principal components of sub-images, and recursive PCA restoration: equations 1 to 11 of Lee, Liliana and Shin.

Restoration minimizes |w * (x - m - U y)|^2 over the coefficients y, where x is a sub-image, w its mask of visible
pixels, m the mean and U the basis.

Substituting equations 8 and 10 into 9 gives y(j) = b + G y(j - 1), where b is the projection of the visible pixels and
G = U' diag(1 - w) U. The pixels are therefore read once, and the recursion runs on the coefficients alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from seethru._core.arrays import Array
from seethru._core.fork_safety import block_forks

DEFAULT_COMPONENTS = 500
DEFAULT_THRESHOLD = 1e-3
DEFAULT_ITERATIONS = 1000
MAX_ITERATIONS = 5000
_MIN_RELATIVE_VARIANCE = 1e-6  # of the first component's; in single precision, less is rounding error
_MIN_VARIANCE = 1e-9
_GROUP_SIZE = 6  # sub-images; larger groups split the pixels into too many small matrix products


@dataclass(frozen=True, eq=False)
class Eigenspace:
    """The mean and the principal components of a set of images.

    Attributes:
        mean: (H, W[, 3]) float32.
        basis: (pixels, components) float32, with orthonormal columns in order of decreasing eigenvalue.
        eigenvalues: (components,), of the covariance matrix of equation 3, which is a sum and not a mean.
    """

    mean: Array
    basis: Array
    eigenvalues: Array

    @property
    def eigenvectors(self) -> Array:
        """The components as (components, H, W[, 3]) images."""
        return self.basis.T.reshape(-1, *self.mean.shape)

    @block_forks
    def project(self, images: Array) -> Array:
        """Return the (..., components) coefficients of (..., H, W[, 3]) float `images` (equation 7)."""
        return (images - self.mean).reshape(*images.shape[: -self.mean.ndim], -1) @ self.basis

    @block_forks
    def reconstruct(self, coefficients: Array) -> Array:
        """Return the (..., H, W[, 3]) images that have these (..., components) `coefficients` (equation 8)."""
        return (coefficients @ self.basis.T).reshape(*coefficients.shape[:-1], *self.mean.shape) + self.mean


def fit_eigenspace(images: Array, component_count: int | None) -> Eigenspace:
    """Compute principal components (equations 1 to 6).

    Args:
        images: (count, H, W[, 3]) float32. They are overwritten, to save memory.
        component_count: The maximum number of components, or None for `DEFAULT_COMPONENTS`.

    Returns:
        The eigenspace, without components whose variance is rounding error.
    """
    from scipy.linalg import eigh

    mean = images.mean(0, dtype=np.float64).astype(np.float32)
    images -= mean
    samples = images.reshape(len(images), -1)
    # Equations 5 and 6: with fewer images than pixels, the smaller Gram matrix has the same eigenvalues.
    use_gram = len(samples) <= samples.shape[1]
    matrix = samples @ samples.T if use_gram else samples.T @ samples
    index_range = (max(len(matrix) - (component_count or DEFAULT_COMPONENTS), 0), len(matrix) - 1)
    eigenvalues, eigenvectors = eigh(matrix, subset_by_index=index_range, overwrite_a=True, check_finite=False)

    selected_indices = np.flatnonzero(eigenvalues > max(_MIN_RELATIVE_VARIANCE * eigenvalues[-1], _MIN_VARIANCE))[::-1]
    eigenvalues = eigenvalues[selected_indices]
    eigenvectors = eigenvectors[:, selected_indices]
    basis = samples.T @ (eigenvectors / np.sqrt(eigenvalues)) if use_gram else eigenvectors
    # Rounding leaves the weakest components slightly non-orthogonal, and the recursion then diverges.
    orthonormalizer = np.linalg.inv(np.linalg.cholesky((basis.T @ basis).astype(np.float64))).T
    return Eigenspace(mean, basis @ orthonormalizer.astype(np.float32), eigenvalues)


@dataclass(frozen=True, eq=False)
class Restoration:
    """Restored sub-images, with the history of the recursion.

    Attributes:
        space: The eigenspace that restored them.
        given: (..., H, W[, 3]), the input sub-images, with zeros in their holes.
        holes: Booleans of the same shape, true at the restored values.
        coefficients: (iterations + 1, ..., components), starting with those of `given`. A sub-image's coefficients
            are constant after its last iteration.
        stopped_at: (...), the last iteration of each sub-image.
        converged: Whether every sub-image met the stopping criterion.
    """

    space: Eigenspace
    given: Array
    holes: Array
    coefficients: Array
    stopped_at: Array
    converged: bool

    @property
    def iterations(self) -> int:
        """The number of iterations of the slowest sub-image."""
        return len(self.coefficients) - 1

    @property
    def changes(self) -> Array:
        """(iterations, ...), the largest change of a coefficient of each sub-image: D in equation 11."""
        return np.abs(np.diff(self.coefficients, axis=0)).max(-1, initial=0)

    @block_forks
    def sub_images(self, iteration: int | None = None) -> Array:
        """Return the sub-images after `iteration`, by default the last (equation 10). Iteration 0 is `given`."""
        if iteration is not None and iteration <= 0:
            return self.given.copy()
        previous_iteration = np.minimum(self.stopped_at, iteration or self.iterations) - 1
        coefficients = np.take_along_axis(self.coefficients, previous_iteration[None, ..., None], 0)[0]
        return np.where(self.holes, self.space.reconstruct(coefficients), self.given)


def restore_missing_pixels(
    images: Array, hole_mask: Array, eigenspace: Eigenspace, threshold: float | None, max_iterations: int | None
) -> Restoration:
    """Restore missing pixels by recursive PCA (equations 8 to 11).

    Args:
        images: (..., H, W[, 3]) float32.
        hole_mask: Booleans of the same shape, true at the missing values.
        eigenspace: The principal components of (H, W[, 3]) images.
        threshold: An image has converged when no coefficient changes by this much. None means `DEFAULT_THRESHOLD`.
        max_iterations: The iteration limit. None means `DEFAULT_ITERATIONS`.

    Returns:
        The coefficients of every iteration, from which the restored images follow.
    """
    tolerance = DEFAULT_THRESHOLD if threshold is None else threshold
    iteration_limit = max_iterations or DEFAULT_ITERATIONS
    batch_shape = images.shape[: -eigenspace.mean.ndim]
    hole_rows = hole_mask.reshape(-1, eigenspace.mean.size)
    zero_filled = np.where(hole_mask, np.float32(0), images)
    mean_filled = np.where(hole_mask, eigenspace.mean, images)
    projections = eigenspace.project(np.stack([zero_filled, mean_filled]))
    initial_coefficients, visible_projections = projections.reshape(2, len(hole_rows), -1)

    def has_converged(history: list[Array]) -> bool:
        return bool(np.abs(history[-1] - history[-2]).max(initial=0) < tolerance)

    def run_recursion(initial: Array, visible_projection: Array, feedback_matrix: Array) -> list[Array]:
        history = [initial, visible_projection + feedback_matrix @ initial]
        while len(history) <= iteration_limit and not has_converged(history):
            history.append(visible_projection + feedback_matrix @ history[-1])
        return history

    feedback_matrices = _iterate_feedback_matrices(eigenspace.basis, hole_rows)
    histories = list(map(run_recursion, initial_coefficients, visible_projections, feedback_matrices, strict=True))
    length = max(map(len, histories))
    padded_histories = [history + history[-1:] * (length - len(history)) for history in histories]
    return Restoration(
        space=eigenspace,
        given=zero_filled,
        holes=hole_mask,
        coefficients=np.stack(padded_histories, 1).reshape(length, *batch_shape, -1),
        stopped_at=np.reshape([len(history) - 1 for history in histories], batch_shape),
        converged=all(map(has_converged, histories)),
    )


def _iterate_feedback_matrices(basis: Array, hole_rows: Array) -> Iterator[Array]:
    """Yield G for each row of the (images, pixels) booleans `hole_rows`.

    Pixels that are missing from the same subset of a group of images add the same term to the G of each of them, so
    that term is computed once.
    """
    varying_mask = basis.any(1)  # pixels that are constant in the gallery, such as a black background, add nothing
    for start in range(0, len(hole_rows), _GROUP_SIZE):
        group = hole_rows[start : start + _GROUP_SIZE]
        image_bits = 1 << np.arange(len(group))
        subset_codes = image_bits @ group * varying_mask
        matrices = np.zeros((len(group), basis.shape[1], basis.shape[1]), basis.dtype)
        for subset_code in np.unique(subset_codes[subset_codes > 0]):
            rows = basis[subset_codes == subset_code]
            term = rows.T @ rows
            for index in np.flatnonzero(subset_code & image_bits):
                matrices[index] += term
        yield from matrices
