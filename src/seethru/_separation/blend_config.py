"""The criterion's weights and the thresholds of the selection step, for photos from a fixed camera."""

from dataclasses import dataclass, field
from typing import NamedTuple


class CostTerms(NamedTuple):
    """The terms of a candidate scene's cost, or their weights. Intensities are square roots of fractions of white.

    Attributes:
        shared_edges: The logarithm of the mean squared local correlation of the scene's and the reflections' gradients.
        negative_reflection: The mean intensity by which the scene exceeds the darkest photo.
        negative_scene: The mean intensity by which the scene is negative.
        excess_removal: The mean intensity that is removed from the darkest photo, beyond the range of the photos.
        exposure_spread: The standard deviation of the scene's log gain over the photos, at a fixed or at an automatic
            exposure, whichever is less. It is large if a reflection is taken for the scene.
    """

    shared_edges: float
    negative_reflection: float
    negative_scene: float
    excess_removal: float
    exposure_spread: float


_DEFAULT_COST_WEIGHTS = CostTerms(
    shared_edges=4, negative_reflection=100, negative_scene=400, excess_removal=180, exposure_spread=20
)


@dataclass(frozen=True)
class FlashConfig:
    """Settings for flash pairs."""

    # The log odds of a flash. The intercept and the next four weights are fitted to simulated pairs.
    log_odds_intercept: float = 1.66
    "The regression's constant term."
    dominance_weight: float = 1.14
    "Weight of how much better the added layer explains the darker photo's edges than the reverse."
    color_shift_weight: float = 0.81
    "Weight of the logarithm of the color shift between the photos. A flash seldom has the ambient light's color."
    min_ratio_weight: float = 0.38
    "Weight of the smallest log ratio of the photos. A polarizer that passes more reflection passes less of the scene."
    upper_edge_gain_weight: float = 2.09
    "Weight of the upper quartile of the log gains of the darker photo's edges."
    lower_edge_gain_weight: float = 4.0
    "Weight of the lower quartile of those gains, if it is positive: a reflection seldom has three edges in four."
    exact_mixing_penalty: float = 3.0
    "Log odds against a flash if a smoothly varying mixing explains the photos."
    typical_color_shift: float = 0.045
    "The color shift that is assumed for gray photos."
    min_decisive_log_odds: float = 0.65
    "Magnitude of the log odds below which both readings are plausible, so that the result is at best fair."

    # Detail transfer. Lengths are downsampled pixels.
    guide_sigma: float = 3.0
    "Gaussian sigma of the guided filter's window."
    guide_regularization: float = 0.05
    "Relative contrast of the flash-only image below which a window counts as smooth."
    flash_fraction_range: tuple[float, float] = (0.08, 0.25)
    "The flash's fraction of the light in the flash photo, over which the transfer rises from none to full."
    removed_fraction_range: tuple[float, float] = (0.15, 0.45)
    "The reflection's fraction of the light in the other photo, over which the transfer rises from none to full."
    removal_sigma: float = 6.0
    "Gaussian sigma over which that fraction is pooled."
    max_transfer_fraction: float = 0.8
    "Weight of a full transfer. The rest preserves ambient shadows, which the flash-only image lacks."


@dataclass(frozen=True)
class BlendConfig:
    """Settings of the selection step. Errors and distances are sRGB values in [0, 1]."""

    # Exact linear models
    chance_layer_correlation: float = 0.07
    "The typical layer correlation of unrelated layers."
    unexplained_variance_weight: float = 2.5
    "The linear model's residual is its layer correlation plus this weight times the root of its unexplained variance."
    max_exact_residual: float = 0.145
    "Residual below which the linear model explains the images."

    # The criterion. Its weights minimize the error on simulated scenes, with a penalty on results worse than a photo.
    downsampled_pixel_count: int = 36_000
    "Pixels per image at which the candidates' maps are computed."
    cost_weights: CostTerms = _DEFAULT_COST_WEIGHTS
    "Weight of each term of the cost."
    prior_weight: float = 8.0
    "Weight of the logarithm of a candidate's median squared distance from the network's predictions, if it was run."
    prior_variance_factor: float = 3.0
    "Multiple of the predictions' error variance that is added to that squared distance."
    max_prior_cost: float = 10.0
    "Limit on that cost above its minimum, so that the photos can overrule predictions that they contradict."
    prediction_cost: float = 1.5
    "Cost added to the predictions themselves, which would otherwise be rewarded for agreeing with their own prior."
    min_decisive_weight: float = 0.9
    "Weight above which a photo or the linear model is used alone."
    max_flash_error_ratio: float = 3.0
    "Expected error divided by the RMS change, above which a flash pair's photo without flash is used alone."
    photo_tie_distance: float = 0.006
    "Distance from the scene within which photos are equally clean, so that the first is preferred."

    # Photos without a changing reflection
    opacity_threshold: float = 0.4
    "Opacity above which a pixel shows a transient occluder."
    max_extra_clipped_fraction: float = 0.2
    "Fraction of the frame that the returned photo may have clipped or missing, beyond the most complete photo's."
    local_mean_sigma_fraction: float = 0.04
    "Gaussian sigma of the local means, as a fraction of the mean side length."
    min_local_mean_fraction: float = 0.35
    "Contrast of a difference's local means, as a fraction of its own, below which it is not a non-negative layer."
    min_exact_local_mean_fraction: float = 0.18
    "The same if the linear model is exact, as it is for a mixture of two fine textures."
    min_relative_local_mean_fraction: float = 0.75
    "The same relative to the first image's fraction, because sparse layers such as stars also vanish when blurred."
    inpainted_luminance_ratio: float = 0.9
    "A pixel that is clipped in every image counts as inpainted if the scene has less than this fraction of its value."

    # Assessment
    max_good_error_ratio: float = 0.8
    "Expected error divided by the RMS change, below which a result is good."
    max_useful_error_ratio: float = 1.4
    "Expected error divided by the RMS change, above which a result hardly improves on the cleanest image."
    expected_error_thresholds: tuple[float, float] = (0.08, 0.1)
    "Expected error above which a result is fair, and poor."

    flash: FlashConfig = field(default_factory=FlashConfig)
    "Settings for flash pairs."
