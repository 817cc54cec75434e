"""The statistics of a patch sample under one tone curve, and the crosstalk between layers that they reveal.

If layer k contains a small weight e[k, l] of layer l, then their covariance in a group, less that of the noise, is
approximately e[k, l] V[l] + e[l, k] V[k], where V holds the layers' variances. A group is most informative where layer
k is flat and layer l is well above its noise, and is weighted accordingly. Without noise this is maximum-likelihood
joint diagonalization (Pham, 2001).
"""

from dataclasses import dataclass

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.jit import jit_kernel
from seethru._core.tone_curve import ToneCurve
from seethru._separation.config import SeparationConfig
from seethru._separation.fitting.covariance import (
    FINEST_GROUPS,
    GROUP_SIZE,
    DetailCovariances,
    NoiseModel,
    compute_detail_covariances,
    estimate_noise_model,
)
from seethru._separation.fitting.quantization import SignalLevels, compute_group_compression_variances
from seethru._separation.fitting.sampling import PatchSample

_FINEST_GROUP_COUNT = FINEST_GROUPS.stop

# Offset and slope, against radiance, of a curve's squared derivative, which scales the quantization variance.
_SQUARED_SLOPE_COEFFICIENTS = {"srgb": (0.006, 4.2), "linear": (1.0, 0.0)}


@dataclass(frozen=True, eq=False)
class Crosstalk:
    """Evidence of crosstalk between K layers. Each array is (N, C, K, K), summed over a patch's groups.

    Attributes:
        score: The likelihood's score, approximately information[k, l] e[k, l] + coupling[k, l] e[l, k].
        information: The Fisher information about e[k, l].
        coupling: The score's sensitivity to e[l, k].
        squared_correlation_sum: The weighted sum of the squared correlations of layers k and l.
        weight_sum: The sum of those weights.
        noise_excess: Unmixing correlates the layers' noise predictably, so the covariance that remains measures the
            noise. `noise_excess / noise_information` is the relative underestimate of its variance at the finest scale.
        noise_information: The denominator of that ratio.
    """

    score: Array
    information: Array
    coupling: Array
    squared_correlation_sum: Array
    weight_sum: Array
    noise_excess: float
    noise_information: float

    def compute_mean_correlation(self) -> float:
        """Return the mean squared local correlation over all pairs of layers. Chance alone gives 0.05 to 0.1."""
        return float(self.squared_correlation_sum.sum() / max(self.weight_sum.sum(), 1e-30))

    def count_signal_groups(self) -> float:
        """Return the effective number of groups in which a pair of layers exceeds the noise, averaged over pairs."""
        layer_count = self.weight_sum.shape[-1]
        return float(self.weight_sum.sum()) / (layer_count * (layer_count - 1))

    def compute_pairwise_correlation(self) -> Array:
        """Return the (K, K) mean squared local correlations, with zeros on the diagonal."""
        return self.squared_correlation_sum.sum((0, 1)) / np.maximum(self.weight_sum.sum((0, 1)), 1e-30)


def measure_crosstalk(
    covariance: Array, noise_variances: Array, unmixing: Array, config: SeparationConfig
) -> Crosstalk:
    """Measure the crosstalk between the layers that `unmixing` produces.

    Args:
        covariance: (N, C, images, images, G).
        noise_variances: (N, C, images, G).
        unmixing: (K, images), or any shape that broadcasts to (N, C, K, images).
        config: Thresholds.
    """
    patch_count, channel_count, image_count, group_count = noise_variances.shape
    layer_count = unmixing.shape[-2]
    unmixing = np.broadcast_to(unmixing, (patch_count, channel_count, layer_count, image_count)).copy()
    sums = np.empty((5, patch_count * channel_count, layer_count, layer_count))
    noise_sums = np.zeros(2)
    _accumulate_crosstalk(
        covariance.reshape(-1, image_count, image_count, group_count),
        noise_variances.reshape(-1, image_count, group_count),
        unmixing.reshape(-1, layer_count, image_count),
        config.min_signal_variance_ratio,
        np.empty((layer_count, image_count, group_count)),
        np.empty((2, layer_count, layer_count, group_count)),
        np.empty((4, layer_count, group_count)),
        sums,
        noise_sums,
    )
    return Crosstalk(*sums.reshape(5, patch_count, channel_count, layer_count, layer_count), *noise_sums)


@jit_kernel
def _accumulate_crosstalk(
    covariance: Array,
    noise_variances: Array,
    unmixing: Array,
    min_signal_ratio: float,
    left_product: Array,
    pair_scratch: Array,
    layer_scratch: Array,
    sums: Array,
    noise_sums: Array,
) -> None:
    """Fill `sums` and `noise_sums` with the fields of a `Crosstalk`, in order. Three scratch arrays precede them."""
    patch_count, image_count, group_count = noise_variances.shape
    layer_count = unmixing.shape[1]
    layer_cov = pair_scratch[0]
    noise_cov = pair_scratch[1]
    signal = layer_scratch[0]
    reliability = layer_scratch[1]
    inverse = layer_scratch[2]
    damping = layer_scratch[3]
    for n in range(patch_count):
        for k in range(layer_count):
            for p in range(image_count):
                for g in range(group_count):
                    left_product[k, p, g] = 0.0
                for q in range(image_count):
                    weight = unmixing[n, k, q]
                    for g in range(group_count):
                        left_product[k, p, g] += weight * covariance[n, q, p, g]
            for m in range(k + 1):
                for g in range(group_count):
                    layer_cov[k, m, g] = noise_cov[k, m, g] = 0.0
                for p in range(image_count):
                    weight = unmixing[n, m, p]
                    weight_product = unmixing[n, m, p] * unmixing[n, k, p]
                    for g in range(group_count):
                        layer_cov[k, m, g] += weight * left_product[k, p, g]
                        noise_cov[k, m, g] += weight_product * noise_variances[n, p, g]
            for g in range(group_count):
                variance = max(layer_cov[k, k, g], 0.0)
                noise_variance = noise_cov[k, k, g]
                noise_ratio = min_signal_ratio * noise_variance / max(variance, noise_variance)
                signal[k, g] = max(variance - noise_variance, 0.0)
                reliability[k, g] = max(1 - noise_ratio * noise_ratio, 0.0)
                inverse[k, g] = 1 / (variance + noise_variance)
                damping[k, g] = variance * inverse[k, g]
        for k in range(layer_count):
            for m in range(layer_count):
                score = information = coupling = correlation_sum = weight_sum = 0.0
                high, low = max(k, m), min(k, m)
                for g in range(group_count if k != m else 0):
                    weight = reliability[m, g] * inverse[k, g]
                    # The weight depends on the same noisy coefficients as the covariance. Stein's lemma gives the bias.
                    bias = 2 / GROUP_SIZE * (2 * (1 - reliability[m, g]) - reliability[m, g] * damping[k, g])
                    signal_cov = layer_cov[high, low, g] - noise_cov[high, low, g]
                    score += weight * signal_cov - (weight > 0) * inverse[k, g] * bias * noise_cov[high, low, g]
                    information += weight * signal[m, g]
                    coupling += weight * signal[k, g]
                    pair_weight = max(reliability[k, g], reliability[m, g])
                    correlation_sum += pair_weight * signal_cov * signal_cov * inverse[k, g] * inverse[m, g]
                    weight_sum += pair_weight
                sums[0, n, k, m], sums[1, n, k, m], sums[2, n, k, m] = score, information, coupling
                sums[3, n, k, m], sums[4, n, k, m] = correlation_sum, weight_sum
            for m in range(k):
                for g in range(_FINEST_GROUP_COUNT):
                    weight = noise_cov[k, m, g] * inverse[k, g] * inverse[m, g] * (layer_cov[k, k, g] > 0)
                    expected = noise_cov[k, m, g] * (1 - 2 / GROUP_SIZE * (damping[k, g] + damping[m, g]))
                    noise_sums[0] += weight * (layer_cov[k, m, g] - expected)
                    noise_sums[1] += weight * expected


@dataclass(frozen=True, eq=False)
class PatchStatistics:
    """Everything that a fit uses of N patches.

    Attributes:
        curve: The tone curve with which the patches were decoded.
        details: The local covariances.
        noise: The initial estimate of the white noise.
        white_noise: (N, C, images, G) variance of that noise in each group.
        compression_noise: The same for the JPEG error, or 0.
        min_noise_factor: The lower bound on the white noise variance, as a fraction of the initial estimate.
        centers: (N, 2) patch centers as (y, x), normalized to [0, 1].
        invalid_fraction: The fraction of values that are clipped or missing in some image.
        config: The thresholds of the fit.
    """

    curve: ToneCurve
    details: DetailCovariances
    noise: NoiseModel
    white_noise: Array
    compression_noise: Array | float
    min_noise_factor: float
    centers: Array
    invalid_fraction: float
    config: SeparationConfig

    @property
    def slope_squared(self) -> float:
        """The factor by which decoding multiplies the variance of a small error, at the mean intensity."""
        offset, slope = _SQUARED_SLOPE_COEFFICIENTS[self.curve.tone]
        return offset + slope * self.noise.mean_intensity

    def compute_noise_variances(self, noise_factor: float = 1.0) -> Array:
        """Return the (N, C, images, G) total noise variances, with the white noise multiplied by `noise_factor`."""
        return noise_factor * self.white_noise + self.compression_noise

    def compute_crosstalk(self, unmixing: Array, noise_factor: float = 1.0) -> Crosstalk:
        """Measure the crosstalk between the layers of a (K, images) or (N, C, K, images) `unmixing`."""
        return measure_crosstalk(
            self.details.covariance, self.compute_noise_variances(noise_factor), unmixing, self.config
        )

    def compute_cell_means(self) -> Array:
        """Return the (C, images, cells) mean radiance of every 4 x 4 cell, with zero for invalid cells."""
        means = self.details.mean_intensity[..., FINEST_GROUPS] * self.details.valid_weight[:, :, None, FINEST_GROUPS]
        return means.transpose(1, 2, 0, 3).reshape(*means.shape[1:3], -1)


def compute_patch_statistics(
    sample: PatchSample, levels: SignalLevels, curve: ToneCurve, config: SeparationConfig
) -> PatchStatistics:
    """Decode a sample, and measure its local covariances and its noise.

    Args:
        sample: Patches of the images.
        levels: The sample's signal levels.
        curve: The tone curve to decode with.
        config: Thresholds, which the result also holds.

    Raises:
        InputError: Too few valid groups have any detail.
    """
    valid_mask = sample.compute_recorded_mask(levels.saturation_levels, config)
    # The edge of a black border appears in every layer, and the border has no noise.
    illuminated_mask = sample.values.any(1, keepdims=True)
    has_black_background = illuminated_mask.mean() <= config.min_illuminated_fraction
    details = compute_detail_covariances(
        sample.to_linear(curve), valid_mask if has_black_background else valid_mask & illuminated_mask
    )
    if np.count_nonzero(details.covariance[:, :, 0, 0]) < GROUP_SIZE:
        raise InputError(
            "the photos have too little detail in common: nearly every area is uniform, or is clipped or missing in "
            "one of them; use a lower exposure, or include more of the scene"
        )
    offset, slope = _SQUARED_SLOPE_COEFFICIENTS[curve.tone]
    # Below this variance, floating-point error would be mistaken for detail.
    quantization_variance = max(levels.quantization_step**2 / 12, 1e-14 * float(details.covariance.max()))
    quantization_line = (quantization_variance * offset, quantization_variance * slope / levels.white_level)
    noise = estimate_noise_model(details, sample.is_full_resolution, quantization_line, config)
    min_noise_factor = (quantization_line[0] + quantization_line[1] * noise.mean_intensity) / noise.variance.min()
    if levels.is_resampled and np.count_nonzero(details.covariance[:, :, 0, 0, FINEST_GROUPS.stop :]) >= GROUP_SIZE:
        # Interpolation attenuates the finest details of only some images, which would be mistaken for crosstalk.
        details.covariance[sample.is_full_resolution, ..., FINEST_GROUPS] = 0
    compression: Array | float = 0.0
    if levels.compression_variances is not None:
        encoded_variances = compute_group_compression_variances(
            levels.compression_variances, sample.values.shape[2], sample.is_full_resolution, config
        )
        compression = encoded_variances * (offset + slope * np.maximum(details.mean_intensity, 0))
    return PatchStatistics(
        curve=curve,
        details=details,
        noise=noise,
        white_noise=noise.compute_variance(details.mean_intensity),
        compression_noise=compression,
        min_noise_factor=float(np.clip(min_noise_factor, config.min_noise_factor, 1)),
        centers=sample.centers,
        invalid_fraction=1 - float(valid_mask.all(1).mean()),
        config=config,
    )
