"""Variation of the mixing between channels (tint) and across the image (drift).

The crosstalk from each layer into each other one is a weighted sum of a constant, two channel contrasts and Legendre
polynomials. The weights w maximize the joint diagonalization's likelihood times a Gaussian prior:

    log likelihood(w) - sum over terms of (w / prior_std)^2 / 2

The prior standard deviations, which may be zero, are the candidates with the highest marginal likelihood. Fitting each
channel or region independently would leave patchy artifacts.

References:
    MacKay, "Bayesian interpolation", 1992.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial.legendre import legvander

from seethru._core.arrays import Array
from seethru._separation.config import RGB_TO_OPPONENT, SeparationConfig
from seethru._separation.fitting.joint_diagonalization import UnmixingSolution, compute_mixing_matrix
from seethru._separation.fitting.patch_statistics import Crosstalk, PatchStatistics

GRID_NODE_COUNT = 17  # per side: interpolating a quartic between this many nodes is accurate to 0.1%
_POLYNOMIAL_DEGREE = 4
_POLYNOMIAL_POWERS = np.array(
    [(y, x) for y in range(_POLYNOMIAL_DEGREE + 1) for x in range(_POLYNOMIAL_DEGREE + 1 - y) if x + y]
)
_TINT_BASIS = 2**0.5 * RGB_TO_OPPONENT[1:].T
MAX_DRIFTING_LAYERS = 3  # mixtures of more layers come from microscopes or software, not from glass
_MAX_ITERATIONS = 15
_LINE_SEARCH_STEP_COUNT = 5
_FIRST_DRIFT_TERM = 3  # after the constant and the two tint terms


@dataclass(frozen=True, eq=False)
class MixingVariation:
    """A near-identity correction matrix that maps the true layers to those of a constant solution.

    Attributes:
        weights: (terms, K, K) crosstalk weights of the constant, the two tint terms and the polynomials.
        cross_weights: (K, K) weight of layer k relative to layer m, in the image where m is strongest. The correction's
            diagonal keeps m's weight in that image constant, so that the ratios between images vary smoothly.
        crosstalk: The crosstalk that remains after the correction.
    """

    weights: Array
    cross_weights: Array
    crosstalk: Crosstalk

    @property
    def has_drift(self) -> bool:
        """Whether the mixing changes across the image."""
        return bool(self.weights[_FIRST_DRIFT_TERM:].any())

    def compute_correction(self, basis: Array) -> Array:
        """Return the (N, C, K, K) correction for (N, C, terms) `basis` values."""
        off_diagonal = np.tensordot(basis, self.weights, 1)
        diagonal = 1 - np.einsum("km,nckm->ncm", self.cross_weights, off_diagonal)
        return off_diagonal + np.eye(len(self.cross_weights)) * diagonal[:, :, None]

    def evaluate_on_grid(self, channel_count: int) -> Array:
        """Return the (rows, columns, C, K, K) correction on a grid over the image. Without drift it has one node."""
        node_count = GRID_NODE_COUNT if self.has_drift else 1
        coordinates = np.indices((node_count, node_count)).reshape(2, -1).T / max(node_count - 1, 1)
        correction = self.compute_correction(_evaluate_basis(coordinates, channel_count))
        return correction.reshape(node_count, node_count, channel_count, *self.cross_weights.shape)


def make_zero_variation(solution: UnmixingSolution) -> MixingVariation:
    """Return the variation that leaves `solution` unchanged."""
    layer_count = len(solution.unmixing)
    return MixingVariation(
        np.zeros((_FIRST_DRIFT_TERM + len(_POLYNOMIAL_POWERS), layer_count, layer_count)),
        np.zeros((layer_count, layer_count)),
        solution.crosstalk,
    )


def fit_mixing_variation(statistics: PatchStatistics, solution: UnmixingSolution, scene_index: int) -> MixingVariation:
    """Fit as much tint and drift as the data support.

    Args:
        statistics: The images' local covariances and noise.
        solution: The constant solution.
        scene_index: The 0-based index of the scene among its layers.

    Returns:
        The variation, whose weights are zero unless they fit significantly better than the constant solution.
    """
    config = statistics.config
    layer_count = len(solution.unmixing)
    channel_count = statistics.details.valid_weight.shape[1]
    mixing = compute_mixing_matrix(statistics, solution.unmixing, solution.noise_factor).mean(0)
    strongest_image_weights = mixing[np.abs(mixing).argmax(0)].T
    cross_weights = strongest_image_weights / np.diag(strongest_image_weights)
    constant = variation = replace(make_zero_variation(solution), cross_weights=cross_weights)
    if channel_count == 1 and layer_count > MAX_DRIFTING_LAYERS:
        return constant
    basis = _evaluate_basis(statistics.centers, channel_count)
    prior_stds = [
        _build_prior_stds(layer_count, channel_count, layer == scene_index, config) for layer in range(layer_count)
    ]
    inverse = np.eye(layer_count)
    for _ in range(_MAX_ITERATIONS):
        weights = np.zeros_like(variation.weights)
        for k, m in itertools.permutations(range(layer_count), 2):
            sensitivity = inverse[..., k, k] - variation.cross_weights[k, m] * inverse[..., k, m]
            score = sensitivity * variation.crosstalk.score[..., k, m]
            information = sensitivity**2 * variation.crosstalk.information[..., k, m]
            weights[:, k, m] = _solve_bayesian_regression(
                basis, score.ravel(), information.ravel() + 1e-9, variation.weights[:, k, m], prior_stds[m], config
            )
        trial = _search_step(variation, weights, channel_count, config)
        if trial is None or not weights[1:].any():
            break
        inverse = np.linalg.inv(trial.compute_correction(basis))
        crosstalk = statistics.compute_crosstalk(inverse @ solution.unmixing, solution.noise_factor)
        change = np.abs(trial.weights - variation.weights).max()
        variation = replace(trial, crosstalk=crosstalk)
        if change < config.variation_tolerance:
            break
    max_chi_square = config.max_chi_square_ratio * _compute_score_chi_square(constant.crosstalk, config)
    return variation if (_compute_score_chi_square(variation.crosstalk, config) < max_chi_square).any() else constant


def _search_step(
    variation: MixingVariation, target_weights: Array, channel_count: int, config: SeparationConfig
) -> MixingVariation | None:
    """Halve the step toward `target_weights` until the correction is far from singular. Return None if it never is."""
    for halving_count in range(_LINE_SEARCH_STEP_COUNT):
        trial = replace(variation, weights=variation.weights + (target_weights - variation.weights) / 2**halving_count)
        if np.linalg.det(trial.evaluate_on_grid(channel_count)).min() > config.min_determinant:
            return trial
    return None


def make_constant_scene_solution(
    statistics: PatchStatistics, solution: UnmixingSolution, variation: MixingVariation
) -> tuple[UnmixingSolution, int]:
    """Build a second starting point, because the drift residual of a bright reflection can be mistaken for a dim scene.

    Args:
        statistics: The images' local covariances and noise.
        solution: The constant solution.
        variation: The variation that was fitted to it.

    Returns:
        The mean solution with its least varying layer given equal weight in all images, and that layer's index.
    """
    mean_unmixing = np.linalg.inv(variation.evaluate_on_grid(1).mean((0, 1, 2))) @ solution.unmixing
    mixing = compute_mixing_matrix(statistics, mean_unmixing, solution.noise_factor).mean(0)
    scene_index = int(np.argmax(np.abs(mixing.sum(0)) / np.linalg.norm(mixing, axis=0)))
    mixing[:, scene_index] = 1
    unmixing = statistics.details.normalize_contrast(np.linalg.pinv(mixing))
    crosstalk = statistics.compute_crosstalk(unmixing, solution.noise_factor)
    return replace(solution, unmixing=unmixing, crosstalk=crosstalk), scene_index


def _compute_score_chi_square(crosstalk: Crosstalk, config: SeparationConfig) -> Array:
    """Return the (K, K) chi-square of the patches' scores, which detects even a reflection with little detail."""
    return (crosstalk.score**2 / (crosstalk.information + config.min_patch_information)).sum((0, 1))


def _evaluate_basis(coordinates: Array, channel_count: int) -> Array:
    """Return the (N, C, terms) basis values at (N, 2) normalized `coordinates`."""
    legendre = legvander(2 * coordinates - 1, _POLYNOMIAL_DEGREE)
    basis = np.ones((len(coordinates), channel_count, _FIRST_DRIFT_TERM + len(_POLYNOMIAL_POWERS)))
    basis[..., 1:_FIRST_DRIFT_TERM] = _TINT_BASIS if channel_count == 3 else 0
    polynomials = legendre[:, 0, _POLYNOMIAL_POWERS[:, 0]] * legendre[:, 1, _POLYNOMIAL_POWERS[:, 1]]
    basis[..., _FIRST_DRIFT_TERM:] = polynomials[:, None]
    return basis


def _build_prior_stds(layer_count: int, channel_count: int, is_scene: bool, config: SeparationConfig) -> Array:
    """Return (candidates, terms) prior standard deviations for each pairing of a tint with a drift, widest last."""
    tints = (0, config.tint_prior_std) if channel_count == 3 else (0,)
    drifts = (0, *config.drift_prior_stds) if layer_count <= MAX_DRIFTING_LAYERS else (0,)
    degrees = _POLYNOMIAL_POWERS.sum(1)
    drift_profile = (config.scene_drift_ratio if is_scene else 1) * config.drift_decay ** (degrees - 1)
    return np.array([[1, tint, tint, *drift * drift_profile] for tint in tints for drift in drifts])


def _solve_bayesian_regression(
    basis: Array, score: Array, information: Array, weights: Array, prior_stds: Array, config: SeparationConfig
) -> Array:
    """Return one layer pair's next weights, under the candidate prior with the highest marginal likelihood."""
    basis = basis.reshape(len(score), -1)
    reliability = information / (information + config.min_patch_information)
    score = reliability * score
    information = reliability * information
    normal_matrix = (basis.T * information) @ basis
    moments = basis.T @ score
    # Where the model is inexact, the patches' scores are overdispersed, and their errors are correlated.
    widest_prior_precision = np.diag(config.expected_score_dispersion / (prior_stds[-1] ** 2 + 1e-12))
    widest_prior_step = np.linalg.solve(normal_matrix + widest_prior_precision, moments)
    residual = score - information * (basis @ widest_prior_step)
    dispersion = (residual**2 / (information + 1)).sum() / (information / (information + 1)).sum()
    dispersion = max(dispersion**2 / config.expected_score_dispersion, config.expected_score_dispersion)
    target = prior_stds * (moments + normal_matrix @ weights) / dispersion
    systems = prior_stds[:, :, None] * normal_matrix * prior_stds[:, None] / dispersion + np.eye(len(normal_matrix))
    solutions = np.linalg.solve(systems, target[..., None])[..., 0]
    penalty = config.variation_log_odds_penalty * np.count_nonzero(prior_stds[:, [1, _FIRST_DRIFT_TERM]], axis=1)
    best_index = np.argmax((solutions * target).sum(1) / 2 - np.linalg.slogdet(systems)[1] / 2 - penalty)
    return prior_stds[best_index] * solutions[best_index]
