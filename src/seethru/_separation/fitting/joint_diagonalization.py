"""Joint diagonalization: the single unmixing U, for all pixels and channels, that minimizes crosstalk.

With Y_g = U C_g U', where C_g is the images' covariance in group g less the noise's, the solver minimizes

    sum over groups of  log det diag(Y_g) - log det Y_g

by relative Gauss-Newton steps U <- (I - E) U. The crosstalk E comes from a 2 x 2 system for each pair of layers.

References:
    Pham, "Joint approximate diagonalization of positive definite Hermitian matrices", 2001.
    Pham and Cardoso, "Blind separation of instantaneous mixtures of nonstationary sources", 2001.

The number of layers is the number of principal components that exceed the noise and have the statistics of images.
"""

from dataclasses import dataclass

import numpy as np

from seethru._core.arrays import Array
from seethru._separation.config import MAX_LAYERS, SeparationConfig
from seethru._separation.fitting.covariance import FINEST_GROUPS, GROUP_SIZE, MIN_GROUP_COUNT
from seethru._separation.fitting.patch_statistics import Crosstalk, PatchStatistics
from seethru._separation.fitting.sampling import PATCH_SIZE

_MAX_ITERATIONS = 30


@dataclass(frozen=True, eq=False)
class UnmixingSolution:
    """A solver's result.

    Attributes:
        unmixing: (K, images), producing layers of arbitrary sign and order.
        crosstalk: The crosstalk that remains between those layers.
        noise_factor: The white noise variance, as a fraction of its initial estimate.
        iteration_count: The number of iterations that ran.
        converged: Whether the tolerance was reached.
    """

    unmixing: Array
    crosstalk: Crosstalk
    noise_factor: float
    iteration_count: int
    converged: bool


def solve_joint_diagonalization(
    statistics: PatchStatistics, initial_unmixing: Array, tolerance: float, noise_factor: float = 1.0
) -> UnmixingSolution:
    """Alternate between updates of the unmixing and of the noise level.

    Args:
        statistics: The images' local covariances and noise.
        initial_unmixing: (K, images). Its rows span the subspace in which the layers are sought.
        tolerance: The crosstalk below which to stop.
        noise_factor: The initial white noise variance, as a fraction of the estimate in `statistics`.

    Returns:
        The solution, whose layers have approximately unit contrast.
    """
    config = statistics.config
    unmixing = initial_unmixing
    converged = False
    iteration_count = 0
    while not converged and iteration_count < _MAX_ITERATIONS:
        iteration_count += 1
        unmixing = statistics.details.normalize_contrast(unmixing)
        crosstalk = statistics.compute_crosstalk(unmixing, noise_factor)
        coefficients = _solve_crosstalk_coefficients(crosstalk, config)
        step_norm = float(np.linalg.norm(coefficients, 2))
        unmixing = unmixing - min(1, config.max_step_size / max(step_norm, 1e-30)) * coefficients @ unmixing
        # A wrong unmixing can cancel the noise correlation, so the noise is updated only near convergence.
        if np.abs(coefficients).max() < config.coarse_tolerance:
            # The initial estimate counts as one group. It is an upper bound, because it may include detail.
            relative_change = (crosstalk.noise_excess + 1 - noise_factor) / (crosstalk.noise_information + 1)
            previous_factor = noise_factor
            noise_factor = float(np.clip(noise_factor * (1 + relative_change), statistics.min_noise_factor, 1))
            is_noise_stable = abs(noise_factor - previous_factor) < config.min_noise_factor
            converged = bool(np.abs(coefficients).max() < tolerance and is_noise_stable)
    return UnmixingSolution(unmixing, crosstalk, noise_factor, iteration_count, converged)


def _solve_crosstalk_coefficients(crosstalk: Crosstalk, config: SeparationConfig) -> Array:
    """Solve each pair's 2 x 2 system for E, damped where proportional variances make the pair unidentifiable."""
    score, information, coupling = (
        sums.sum((0, 1)) for sums in (crosstalk.score, crosstalk.information, crosstalk.coupling)
    )
    information = (1 + config.damping) * information + 1e-9
    information_product = information * information.T
    determinant = np.maximum(information_product - coupling * coupling.T, 2 * config.damping * information_product)
    return (score * information.T - coupling * score.T) / determinant


def compute_principal_components(statistics: PatchStatistics) -> tuple[Array, int]:
    """Compute the principal components of the coarse detail, after whitening the noise.

    Returns:
        The (images, images) components as rows, strongest first, and the number whose detail exceeds the noise.
    """
    config = statistics.config
    valid_weight = statistics.details.valid_weight
    groups = statistics.details.select_coarse_groups(2)
    weight = valid_weight[..., groups] / valid_weight[..., groups].sum()
    noise_stds = np.sqrt(np.einsum("ncpg,ncg->p", statistics.compute_noise_variances()[..., groups], weight))
    covariance = np.einsum("ncpqg,ncg->pq", statistics.details.covariance[..., groups], weight)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(noise_stds, noise_stds))
    components = (eigenvectors / noise_stds[:, None] / np.sqrt(np.maximum(eigenvalues, 1e-3))).T[::-1]
    # With many images, some combination of pure noise has a high variance by chance.
    noise_eigenvalue = (1 + np.sqrt(len(noise_stds) / (GROUP_SIZE * valid_weight[..., groups].sum()))) ** 2
    count = int(np.count_nonzero(eigenvalues > config.min_component_variance_ratio * noise_eigenvalue))
    if not _has_enough_patches(statistics, count):
        return components, count
    while (
        count > 1
        and eigenvalues[-count] < config.weak_component_variance_ratio * eigenvalues[-1]
        and _measure_component_residual(statistics, components[:count]).is_noise(config)
    ):
        count -= 1
    return components, count


def count_layers_including_smooth(statistics: PatchStatistics, components: Array, count: int) -> int:
    """Return the layer count, including smooth layers that exceed the noise only at low frequencies.

    Args:
        statistics: The images' local covariances and noise.
        components: (images, images), from `compute_principal_components`.
        count: The number of components whose detail exceeds the noise.
    """
    while count < min(len(components), MAX_LAYERS) and _has_enough_patches(statistics, count):
        next_count = max(count + 1, 2)
        if (
            _measure_component_residual(statistics, components[:next_count]).low_frequency_ratio
            <= statistics.config.min_low_frequency_ratio
        ):
            break
        count = next_count
    return count


def _has_enough_patches(statistics: PatchStatistics, layer_count: int) -> bool:
    """Return whether enough patches are fully valid to test the residual of `layer_count` components."""
    return bool(statistics.details.valid_weight[..., -1].sum() >= MIN_GROUP_COUNT + 4 * layer_count)


@dataclass(frozen=True)
class _ComponentResidual:
    """The part of a principal component that stronger ones, and a polynomial of the strongest, do not explain.

    Attributes:
        low_frequency_ratio: The variance of patch means, relative to white noise with the same coarse detail.
        nonlinear_residual_fraction: The fraction of the variance that the polynomial terms leave unexplained.
        skewness: The skewness of the cell means.
    """

    low_frequency_ratio: float
    nonlinear_residual_fraction: float
    skewness: float

    def is_noise(self, config: SeparationConfig) -> bool:
        """Return whether the residual is only spatially correlated noise or a change of contrast.

        In-camera processing makes noise coarser than its finest details suggest, but it still averages out over a
        patch. An image does not, unless it is sparse (stars, beads), and then it is skewed, unlike noise.
        """
        is_sparse_image = (
            abs(self.skewness) >= config.min_sparse_skewness
            and self.nonlinear_residual_fraction >= config.min_nonlinear_residual_fraction
        )
        return self.low_frequency_ratio < config.min_low_frequency_ratio and not is_sparse_image


def _measure_component_residual(statistics: PatchStatistics, components: Array) -> _ComponentResidual:
    """Regress the last of `components` on the others, over the cell means of fully valid patches."""
    valid_mask = statistics.details.valid_weight[..., -1] > 0
    cell_means = components @ statistics.details.mean_intensity[..., FINEST_GROUPS][valid_mask]
    *stronger, weakest = cell_means.swapaxes(0, 1).reshape(len(components), -1)
    channel_indicators = np.eye(valid_mask.shape[1])[:, np.nonzero(valid_mask)[1].repeat(FINEST_GROUPS.stop)]
    strongest = stronger[0] / np.abs(stronger[0]).max()
    powers = np.cumprod([strongest] * 4, 0)[1:]  # degrees 2 to 4
    regressors = np.vstack([channel_indicators, *stronger, powers])
    linear_residual, residual = (
        weakest - np.linalg.lstsq(basis @ basis.T, basis @ weakest)[0] @ basis
        for basis in (regressors[: -len(powers)], regressors)
    )
    variance = max(float(residual.var()), 1e-100)
    return _ComponentResidual(
        low_frequency_ratio=PATCH_SIZE**2 * float(residual.reshape(-1, FINEST_GROUPS.stop).mean(1).var()),
        nonlinear_residual_fraction=variance / max(float(linear_residual.var()), variance),
        skewness=float(np.mean(residual * residual * residual)) / variance**1.5,
    )


def compute_mixing_matrix(statistics: PatchStatistics, unmixing: Array, noise_factor: float) -> Array:
    """Compute the mixing that corresponds to an unmixing.

    Args:
        statistics: The images' local covariances and noise.
        unmixing: (K, images).
        noise_factor: The white noise variance, as a fraction of its initial estimate.

    Returns:
        (C, images, K) weight of each layer in each image.
    """
    layer_count, image_count = unmixing.shape
    channel_count = statistics.details.valid_weight.shape[1]
    if layer_count == image_count:
        return np.broadcast_to(np.linalg.pinv(unmixing), (channel_count, image_count, layer_count))
    groups = statistics.details.select_coarse_groups(1)
    covariance = statistics.details.covariance[..., groups].sum((0, 4))
    valid_noise = statistics.compute_noise_variances(noise_factor) * statistics.details.valid_weight[:, :, None]
    noise = valid_noise[..., groups].sum((0, 3))
    # Adding a small multiple of the mean over channels makes an empty channel follow the others.
    noise_covariance = statistics.config.noise_subtraction_fraction * noise[:, None] * np.eye(image_count)
    covariance = covariance - noise_covariance + 1e-3 * covariance.mean(0)
    return covariance @ unmixing.T @ np.linalg.pinv(unmixing @ covariance @ unmixing.T)


def _compute_negative_energy_fractions(statistics: PatchStatistics, unmixing: Array) -> Array:
    """Return the (K,) fractions of the layers' energy that have the minority sign: 0.5 for noise, 0 for an image."""
    layers = unmixing @ statistics.compute_cell_means()
    fractions = (np.minimum(layers, 0) ** 2).sum((0, 2)) / np.maximum((layers**2).sum((0, 2)), 1e-300)
    return np.minimum(fractions, 1 - fractions)


def drop_spurious_layers(statistics: PatchStatistics, solution: UnmixingSolution) -> UnmixingSolution:
    """Return `solution`, solved again with fewer layers until all are plausible images or two remain.

    Unmodeled effects (drift, a polarized scene, a camera's tone curve) also exceed the noise. But they stay correlated
    with the true layers, and they require negative radiance.
    """
    components, detailed_count = compute_principal_components(statistics)
    while len(solution.unmixing) > 2 and not _has_only_plausible_layers(statistics, solution, detailed_count):
        solution = solve_joint_diagonalization(
            statistics, components[: len(solution.unmixing) - 1], statistics.config.coarse_tolerance
        )
    return solution


def _has_only_plausible_layers(statistics: PatchStatistics, solution: UnmixingSolution, detailed_count: int) -> bool:
    """Return whether the layers are uncorrelated, or else non-negative with non-negative weights."""
    config = statistics.config
    mixing = compute_mixing_matrix(statistics, solution.unmixing, solution.noise_factor).mean(0)
    mixing = mixing / np.take_along_axis(mixing, np.abs(mixing).argmax(0)[None], 0)
    negative_fraction = _compute_negative_energy_fractions(statistics, solution.unmixing).max()
    # JPEG error, or noise that exceeds its detail, can mask a spurious layer's correlation with the others.
    is_correlation_masked = np.any(statistics.compression_noise) or len(solution.unmixing) > detailed_count
    is_independent = (
        solution.crosstalk.compute_pairwise_correlation().max() < config.max_independent_correlation
        and not is_correlation_masked
    )
    has_nonnegative_layers = negative_fraction < config.max_negative_energy_fraction
    has_nonnegative_weights = mixing.min() > -config.negative_weight_tolerance
    return bool(is_independent or (has_nonnegative_layers and has_nonnegative_weights))
