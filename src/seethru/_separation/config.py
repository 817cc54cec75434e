"""The tuned thresholds of the linear separation engine, and the user's options for a fit.

Sizes and memory budgets are constants in the modules that use them.
"""

from dataclasses import dataclass

import numpy as np

from seethru._core.errors import InputError
from seethru._core.options import MethodChoice, ToneChoice, validate_choice, validate_positive_integer

MAX_LAYERS = 12

RGB_TO_OPPONENT = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
"""Converts RGB to opponent colors (brightness and two color differences). It is the orthonormal 3-point DCT."""


@dataclass(frozen=True)
class SeparationConfig:
    """Thresholds of the linear separation engine.

    "Layer correlation" is the mean squared local correlation of two layers, in [0, 1]. "Crosstalk" is the weight of
    one layer in the estimate of another, with both scaled to unit contrast.
    """

    # Signal levels
    saturation_tolerance_ratio: float = 0.985
    "Fraction of the saturation level that counts as clipped: compression and resampling perturb clipped values."
    max_saturation_overshoot: float = 1.06
    "Multiple of the saturation level above which a value cannot have been clipped at that level."
    min_saturated_count: int = 8
    "Minimum number of values equal to the maximum for that maximum to be the saturation level."
    min_illuminated_fraction: float = 0.3
    "Fraction of nonzero pixels below which black is treated as the image's background, not as a border."
    negative_value_threshold: float = 0.05
    "Magnitude, as a fraction of the peak, beyond which a negative value cannot be radiance."
    max_negative_value_fraction: float = 0.01
    "Maximum fraction of such negative values in a non-negative mixture."
    white_quantile: float = 0.995
    "Quantile of an image that is taken as its white level."
    max_linear_median: float = 0.25
    "Median, as a fraction of that white level, below which an image is assumed to be linear rather than sRGB."

    # Noise and JPEG error
    noise_sample_fraction: float = 0.3
    "Fraction of each brightness bin, least textured first, in which noise is measured."
    min_dark_variance_ratio: float = 0.3
    "Minimum noise variance at black, as a fraction of the variance in the least noisy bin."
    min_noise_factor: float = 0.04
    "Minimum noise variance in the solver, as a fraction of the initial estimate. Also that fraction's tolerance."
    min_signal_variance_ratio: float = 2.3
    "Multiple of its noise variance, seldom reached by noise alone, above which a layer's detail counts in a group."
    jpeg_min_match_score: float = 0.5
    "Minimum mean of cos(2 pi coefficient / step) for a candidate quantization step."
    jpeg_min_z_score: float = 2.5
    "Minimum significance of that mean, in standard errors."
    jpeg_min_explained_fraction: float = 0.8
    "Minimum fraction of the nonzero coefficients that the step must explain."
    jpeg_min_frequency_count: int = 5
    "Minimum number of frequencies with a detected step for an image to count as JPEG-compressed."
    jpeg_removable_fraction: float = 0.6
    "Fraction of a uniform error's variance that the denoiser can remove: coefficients rounded to zero add no noise."
    jpeg_color_variance_factors: tuple[float, float] = (2.0, 8.0)
    "Error variance of one channel at the two coarser scales, where chroma error adds to it, as multiples of luma's."

    # Layer count
    min_component_variance_ratio: float = 1.4
    "Multiple of the noise variance, at the coarsest scale, above which a principal component holds signal."
    weak_component_variance_ratio: float = 0.15**2
    "Fraction of the first component's variance above which a component counts even if it is only texture."
    min_low_frequency_ratio: float = 4.0
    "Variance of patch means, as a multiple of white noise's, that distinguishes a weak image from noise."
    min_sparse_skewness: float = 0.7
    "Skewness above which a noise-like component is a sparse image, such as stars or fluorescent beads."
    min_nonlinear_residual_fraction: float = 0.2
    "Fraction of a sparse component's variance that a polynomial of the first component must leave unexplained."
    max_independent_correlation: float = 0.11
    "Layer correlation below which layers are accepted without further plausibility checks."
    max_negative_energy_fraction: float = 0.03
    "Maximum fraction of a true layer's energy that has the wrong sign."
    negative_weight_tolerance: float = 0.15
    "Largest negative mixing weight that fitting error can explain, as a fraction of the layer's largest weight."

    # Model selection
    scene_residual_ratio: float = 0.1
    "Variance of the scene's departure from the model, as a fraction of a reflection's."
    restart_correlation_ratio: float = 0.9
    "A fit restarted from a constant scene is used if its layer correlation is below this fraction of the first fit's."
    encoded_drift_correlation_ratio: float = 0.93
    "If 8-bit values add without a tone curve, drift is used only if it lowers the layer correlation to this fraction."
    max_trial_correlation_ratio: float = 1.4
    "A tone curve gets a full fit if its trial's layer correlation is at most this multiple of the best trial's."
    max_signal_group_ratio: float = 8.0
    "Maximum plausible ratio between the numbers of groups above the noise under two tone curves."
    high_depth_srgb_penalty: float = 1.2
    "Factor on the layer correlation under sRGB for untagged 16-bit and float data, which is nearly always linear."
    low_depth_linear_penalty: float = 1.04
    "Factor on the layer correlation under a linear curve for 8-bit data, which is nearly always sRGB."

    # Joint diagonalization
    working_side_px: int = 400
    "Large images are smooth between pixels, so patches are strided as if the image had this side, in pixels."
    full_resolution_fraction: float = 0.25
    "Fraction of patches that are not strided, in which noise can be distinguished from detail."
    noise_subtraction_fraction: float = 0.9
    "Fraction of the noise subtracted from the images' covariance. Subtracting all of it could make that singular."
    coarse_tolerance: float = 0.01
    "Crosstalk at which a trial fit stops: sufficient to compare tone curves and layer counts."
    fine_tolerance: float = 5e-4
    "Crosstalk at which the full fit stops (-66 dB)."
    max_step_size: float = 0.5
    "Maximum crosstalk that one iteration removes."
    damping: float = 0.02
    "Fraction of the Fisher information that is added to it, for layers whose local variances are proportional."

    # Tint (variation between channels) and drift (variation across the image)
    tint_prior_std: float = 0.06
    "Prior standard deviation of the change in crosstalk between channels."
    drift_prior_stds: tuple[float, ...] = (0.02, 0.1)
    "Candidate prior standard deviations of the change in a reflection's crosstalk across the image."
    drift_decay: float = 0.3
    "Factor on the drift prior for each polynomial degree above 1."
    scene_drift_ratio: float = 0.2
    "Factor on the drift prior for the scene: transmittance changes less with the angle than reflectance does."
    expected_score_dispersion: float = 0.15
    "Expected ratio of a patch's squared score to its information, when the model is exact."
    min_patch_information: float = 10.0
    "Fisher information of a patch below which an error in the noise level outweighs the crosstalk."
    variation_log_odds_penalty: float = 12.0
    "Log odds by which tint and drift must each be favored, because neighboring patches are not independent."
    max_chi_square_ratio: float = 0.85
    "Variation is used only if it reduces the chi-square of some layer pair's scores to this fraction."
    variation_tolerance: float = 2e-3
    "Change in crosstalk at which the variation fit stops."
    min_determinant: float = 0.1
    "Minimum determinant of the mixing at any grid node, as a fraction of the constant mixing's."

    # Layer order, scale and black level
    fixed_exposure_log_std: float = 0.08
    "Standard deviation of the scene's log weight over images of one exposure: a scene is slightly polarized too."
    varying_exposure_log_std: float = 0.25
    "The same if the exposure changed, which the images' brightness indicates only approximately."
    varying_exposure_odds: float = 0.5
    "Prior odds that the exposure changed."
    scene_tie_odds: float = 2.0
    "Layers whose odds of being the scene are within this factor of the best are tied."
    min_relative_weight: float = 0.05
    "Smallest weight, as a fraction of the layer's largest, that is accurate enough for a logarithm or a division."
    black_quantile: float = 0.001
    "Fraction of a layer's values that may lie below its black level."
    fallback_sigma: float = 0.15
    "Radius, as a fraction of the image, around a negative patch in which the scene falls back to the cleanest image."
    min_fallback_weight: float = 0.15
    "Fallback weight, in [0, 1], below which the correction is within the error of a good fit and is skipped."

    # Imputation. Changing this group or the next changes the layers that saved mixing files produce.
    relative_model_error: float = 0.003
    "Minimum standard deviation of an image about the model, as a fraction of the pixel's value."
    default_prior_weight: float = 0.2
    "Weight of the default prior, relative to that of a neighbor at the maximum search distance."
    reflection_prior_variance: float = 0.02
    "A reflection's default prior variance, in white levels squared. The scene's is 1, so it absorbs the signal."
    guide_variance_ratio: float = 0.25
    "Variance of a change that is copied from another channel, as a fraction of its square."
    min_prior_variance: float = 1e-4
    "Variance added to the prior, in white levels squared: neighbors that agree may still be wrong."
    ratio_epsilon: float = 0.03
    "Offset that regularizes ratios of dark values, as a fraction of the white level."

    # Denoising
    power_gains: tuple[float, float] = (0.16, 2.0)
    "Factors on a layer's local power in the two passes: it is mostly noise in the first, oversmoothed in the second."
    deringing_min_noise: float = 0.0025
    "Noise standard deviation, as a fraction of white (about twice 8-bit rounding), above which deringing runs."
    deringing_variance_ratio: float = 8.0
    "Maximum squared ringing amplitude, as a multiple of the noise variance that the other layers do not predict."
    deringing_strength: float = 0.55
    "Fraction of the estimated ringing that is removed, because fine texture resembles it."
    small_block_min_noise: float = 0.008
    "Noise standard deviation, as a fraction of white, above which the 3 x 3 filter also runs, as at a high ISO."
    small_block_gain: float = 0.8
    "Factor on the power of the first estimate, which still contains some noise."
    jpeg_chroma_variance_ratio: float = 12.0
    "Chroma error variance as a multiple of luma's: its steps are coarser, and each sample covers four pixels."

    # Polarization mosaics
    min_pattern_contrast: float = 3.0
    "Minimum amplitude of a mosaic pattern, as a multiple of the image detail at nearly the same frequency."
    min_polarized_fraction: float = 0.01
    "Polarized intensity, as a fraction of the mean intensity, that edges and noise alone can produce."
    polarized_quantile: float = 0.99
    "Quantile of the polarized intensity that must exceed `min_polarized_fraction`."
    global_pooling_weight: float = 0.15
    "Weight of the image-wide mean at each grid node, relative to the local mean."
    edge_sigma_px: float = 1.2
    "Standard deviation of the Gaussian applied before edges are measured, in pixels of the downsampled image."

    # Two-sided pages. Intensities are fractions of the level of unprinted paper.
    paper_quantile: float = 0.9
    "Quantile of a scan that is taken as the level of unprinted paper."
    min_page_median: float = 0.7
    "Minimum median intensity of at least one side of a page."
    max_unflipped_correlation: float = 0.5
    "Correlation of two images' detail above which they show the same scene, so that no flip needs to be tried."
    flip_score_ratio: float = 1.5
    "A flip of the back is ruled out by another whose match score is this many times higher."
    min_show_through: float = 0.01
    "Minimum show-through fraction. The lines of any two texts can be aligned, which simulates up to this much."
    same_side_correlation: float = 0.9
    "Correlation above which two scans show the same side: no paper is that translucent."
    max_show_through_gradient: float = 0.015
    "Intensity change over two pixels that show-through may have. The edges of print exceed it."
    grain_gradient: float = 0.0015
    "Intensity change over two pixels that is due to the paper's grain."
    pair_offset_std_px: float = 6.0
    "Standard deviation, in pixels, of the offset between two pixels whose difference is fitted."
    psf_ridge_weights: tuple[float, float] = (2e-5, 1e-3)
    "Ridge terms, as fractions of the normal matrix's trace: for paper, and for print, where little shows through."
    thickness_sigma_px: float = 10.0
    "Spatial scale of variations in the paper's thickness, in pixels."

    # Assessment. Each pair holds the values above which a result is "fair" and "poor".
    layer_correlation_thresholds: tuple[float, float] = (0.15, 0.35)
    "Layer correlation. Unrelated images have 0.05 to 0.1 by chance, and well-separated real glass 0.1 to 0.25."
    unexplained_thresholds: tuple[float, float] = (0.01, 0.1)
    "Fraction of the images' variance that the model does not explain."
    min_contrast_to_noise: float = 3.0
    "Lower bound on the root of that variance, in noise standard deviations: an empty slice has nothing to explain."
    layer_noise_thresholds: tuple[float, float] = (0.2, 0.8)
    "Standard deviation of the scene's noise, as a fraction of the scene's contrast."
    show_through_thresholds: tuple[float, float] = (0.15, 0.35)
    "Correlation of a restored side's gradients with those of the ink on its reverse."
    clipped_warning_fraction: float = 0.02
    "Fraction of clipped or missing pixels above which a diagnostic reports them."
    min_common_layer_weight: float = 0.2
    "Two images show the same scene if both contain one layer with at least this weight."
    max_tripod_motion_px: float = 1.0
    "Maximum displacement of a camera on a tripod, in pixels."


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options of `separate` that control a fit. A value that is invalid for any input raises InputError."""

    layers: int | None = None
    method: MethodChoice = "auto"
    tone: ToneChoice = "auto"
    scene: int | None = None

    def __post_init__(self) -> None:
        validate_choice("method", self.method, MethodChoice)
        validate_choice("tone", self.tone, ToneChoice)
        validate_positive_integer(layers=self.layers, scene=self.scene)
        if self.layers is not None and not 2 <= self.layers <= MAX_LAYERS:
            raise InputError(f"layers must be from 2 to {MAX_LAYERS}, not {self.layers}")
