"""Local covariances of the images' detail at three scales, and the noise model that is estimated from them.

Each patch is decomposed by the Haar transform, which keeps white noise white. A group is the 12 detail coefficients of
2 x 2 cells at one scale. Groups are small enough that one layer is often flat where another is textured, which is what
makes the layers identifiable. The default fit uses nothing but these covariances.

The noise variance is affine in the radiance, as with shot noise plus read noise. An overestimate makes the denoiser
blur clean images, so noise is measured where the signal is weakest: in the finest diagonal coefficients, of the least
textured groups, of the combination of images in which the layers most nearly cancel.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from seethru._core.arrays import Array
from seethru._core.jit import jit_kernel
from seethru._separation.config import SeparationConfig
from seethru._separation.fitting.sampling import PATCH_SIZE

GROUP_SIZE = 12
SCALE_COUNT = 3
SCALE_OF_GROUP = np.repeat(range(SCALE_COUNT), [16, 4, 1])
FINEST_GROUPS = slice(0, 16)
MIN_GROUP_COUNT = 30
"""The minimum number of groups from which a statistic is computed."""

_BRIGHTNESS_BIN_COUNT = 5


@dataclass(frozen=True, eq=False)
class DetailCovariances:
    """Haar detail statistics of N patches with C channels and G groups each.

    Attributes:
        covariance: (N, C, images, images, G).
        diagonal_covariance: (N, C, images, images, 16), of the finest diagonal coefficients, where noise dominates.
        mean_intensity: (N, C, images, G) mean radiance.
        valid_weight: (N, C, G), 1 where no pixel is clipped or missing. Elsewhere it and the covariances are 0.
    """

    covariance: Array
    diagonal_covariance: Array
    mean_intensity: Array
    valid_weight: Array

    @cached_property
    def mean_covariance(self) -> Array:
        """The (images, images) covariance, averaged over all groups."""
        return self.covariance.mean((0, 1)).mean(-1)

    def compute_contrasts(self, unmixing: Array) -> Array:
        """Return the (K,) standard deviations of the detail in the layers of a (K, images) `unmixing`."""
        return np.sqrt(np.abs(np.einsum("kp,pq,kq->k", unmixing, self.mean_covariance, unmixing)) + 1e-300)

    def normalize_contrast(self, unmixing: Array) -> Array:
        """Return the (K, images) `unmixing`, scaled so that every layer has unit contrast."""
        return unmixing / self.compute_contrasts(unmixing)[:, None]

    def select_coarse_groups(self, scale: int) -> slice:
        """Return the groups at `scale` and coarser, extended to finer scales if too few of them are valid."""
        candidates = [slice(np.searchsorted(SCALE_OF_GROUP, first_scale), None) for first_scale in range(scale, -1, -1)]
        return next(
            (groups for groups in candidates if self.valid_weight[..., groups].sum() >= MIN_GROUP_COUNT), candidates[-1]
        )


def compute_detail_covariances(linear: Array, valid_mask: Array) -> DetailCovariances:
    """Compute the covariances of the Haar detail coefficients in each group.

    Args:
        linear: (N, images, C, PATCH_SIZE, PATCH_SIZE) radiance.
        valid_mask: Booleans of the same shape, false where a value is clipped or missing.
    """
    patch_count, image_count, channel_count = linear.shape[:3]
    group_count = len(SCALE_OF_GROUP)
    details = DetailCovariances(
        covariance=np.empty((patch_count, channel_count, image_count, image_count, group_count)),
        diagonal_covariance=np.empty((patch_count, channel_count, image_count, image_count, FINEST_GROUPS.stop)),
        mean_intensity=np.empty((patch_count, channel_count, image_count, group_count)),
        valid_weight=np.empty((patch_count, channel_count, group_count)),
    )
    cells = np.empty((image_count, PATCH_SIZE, PATCH_SIZE))
    coefficients = np.empty((image_count, GROUP_SIZE))
    nan_masked = np.where(valid_mask, linear, np.float64(np.nan))
    _compute_haar_covariances(
        nan_masked,
        cells,
        coefficients,
        details.covariance,
        details.diagonal_covariance,
        details.mean_intensity,
        details.valid_weight,
    )
    return details


@jit_kernel
def _compute_haar_covariances(
    linear: Array,
    cells: Array,
    coefficients: Array,
    covariance: Array,
    diagonal: Array,
    mean: Array,
    valid_weight: Array,
) -> None:
    """Fill the arrays of a `DetailCovariances`. NaN marks invalid values; `cells` and `coefficients` are scratch."""
    patch_count, image_count, channel_count = linear.shape[:3]
    for patch in range(patch_count * channel_count):
        n, c = patch // channel_count, patch % channel_count
        for p in range(image_count):
            for y in range(PATCH_SIZE):
                for x in range(PATCH_SIZE):
                    cells[p, y, x] = linear[n, p, c, y, x]
        group = 0
        for scale in range(SCALE_COUNT):
            side = 4 >> scale
            for square in range(side * side):
                total = 0.0
                for p in range(image_count):
                    intensity_sum = 0.0
                    for cell in range(4):
                        y = square // side * 2 + cell // 2
                        x = square % side * 2 + cell % 2
                        a = cells[p, 2 * y, 2 * x]
                        b = cells[p, 2 * y, 2 * x + 1]
                        d = cells[p, 2 * y + 1, 2 * x]
                        e = cells[p, 2 * y + 1, 2 * x + 1]
                        coefficients[p, cell] = (a - b - d + e) / 2
                        coefficients[p, 4 + cell] = (a - b + d - e) / 2
                        coefficients[p, 8 + cell] = (a + b - d - e) / 2
                        cells[p, y, x] = (a + b + d + e) / 2  # in place: this cell has already been read
                        intensity_sum += cells[p, y, x]
                    mean[n, c, p, group] = 0.0 if np.isnan(intensity_sum) else intensity_sum / (8 << scale)
                    total += intensity_sum
                is_valid = not np.isnan(total)
                valid_weight[n, c, group] = is_valid
                for p in range(image_count):
                    for q in range(p + 1):
                        diagonal_sum, axial_sum = 0.0, 0.0
                        if is_valid:
                            for i in range(4):
                                diagonal_sum += coefficients[p, i] * coefficients[q, i]
                                axial_sum += (
                                    coefficients[p, 4 + i] * coefficients[q, 4 + i]
                                    + coefficients[p, 8 + i] * coefficients[q, 8 + i]
                                )
                        group_covariance = (diagonal_sum + axial_sum) / GROUP_SIZE
                        covariance[n, c, p, q, group] = covariance[n, c, q, p, group] = group_covariance
                        if scale == 0:
                            diagonal[n, c, p, q, group] = diagonal[n, c, q, p, group] = diagonal_sum / 4
                group += 1


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """Signal-dependent noise: an image's variance is `variance * (coefficients[0] + coefficients[1] * radiance)`.

    Attributes:
        variance: (images,) noise variance in linear units, at `mean_intensity`.
        coefficients: The offset and slope of the factor, which is 1 at `mean_intensity`.
        mean_intensity: The mean radiance of the sample.
    """

    variance: Array
    coefficients: tuple[float, float]
    mean_intensity: float

    def compute_variance(self, linear: Array) -> Array:
        """Return the noise variances of (..., images, G) radiance values."""
        return self.variance[:, None] * (self.coefficients[0] + self.coefficients[1] * np.maximum(linear, 0))


def estimate_noise_model(
    details: DetailCovariances,
    is_full_resolution: Array,
    quantization_line: tuple[float, float],
    config: SeparationConfig,
) -> NoiseModel:
    """Estimate the noise of each image, and its dependence on the radiance.

    Args:
        details: The local covariances.
        is_full_resolution: (N,) true for the patches in which to measure.
        quantization_line: The offset and slope of the quantization variance against radiance, a lower bound.
        config: Thresholds.
    """
    image_count = details.mean_intensity.shape[2]
    group_mask = _select_noise_groups(details, is_full_resolution)
    diagonal, axial = _split_diagonal_covariances(details, group_mask)
    intensities = (np.einsum("ncpg->ncg", details.mean_intensity[..., FINEST_GROUPS])[group_mask] / image_count).clip(0)
    mean_intensity = float(intensities.mean())
    min_variance = quantization_line[0] + quantization_line[1] * mean_intensity
    flatness = 1 / (axial[:, :: image_count + 1].mean(1) + min_variance)
    flat_covariance = (flatness @ diagonal).reshape(image_count, image_count) / flatness.sum()
    relative_variances, combination = _find_min_variance_combination(flat_covariance, min_variance)
    projection = np.outer(combination, combination).ravel()
    bin_intensities, bin_variances = _measure_variance_by_brightness(
        intensities, axial @ projection, diagonal @ projection, config
    )
    offset, slope = _fit_variance_line(bin_intensities, bin_variances, quantization_line, config)
    mean_variance = offset + slope * mean_intensity
    return NoiseModel(
        np.maximum(relative_variances * mean_variance, min_variance),
        (offset / mean_variance, slope / mean_variance),
        mean_intensity,
    )


def _select_noise_groups(details: DetailCovariances, is_full_resolution: Array) -> Array:
    """Return an (N, C, 16) mask of the finest full-resolution groups, without constant borders, which have no noise."""
    nonconstant_mask = details.covariance[:, :, 0, 0, FINEST_GROUPS] > 0
    candidates = (
        nonconstant_mask & is_full_resolution[:, None, None],
        nonconstant_mask,
        details.valid_weight[..., FINEST_GROUPS] > 0,
    )
    return next((mask for mask in candidates if mask.sum() >= MIN_GROUP_COUNT), candidates[-1])


def _split_diagonal_covariances(details: DetailCovariances, group_mask: Array) -> tuple[Array, Array]:
    """Return the (groups, images * images) covariances of the diagonal, and of the horizontal and vertical, details.

    Texture is measured on the latter, whose noise is independent of the former's, so the selection adds no bias.
    """
    diagonal, total = (
        covariance[..., FINEST_GROUPS]
        .transpose(2, 3, 0, 1, 4)
        .reshape(-1, group_mask.size)
        .compress(group_mask.ravel(), 1)
        .T
        for covariance in (details.diagonal_covariance, details.covariance)
    )
    return diagonal, (3 * total - diagonal) / 2


def _find_min_variance_combination(covariance: Array, min_variance: float) -> tuple[Array, Array]:
    """Return the images' relative noise variances, and the combination with the lowest variance relative to them."""
    variances = np.maximum(np.diag(covariance), min_variance)
    # Unequal fine detail implies unequal noise only as far as it is independent between the images.
    independence = np.linalg.eigvalsh(covariance / np.sqrt(np.outer(variances, variances)))[0]
    relative_variances = (variances / variances.mean()) ** independence
    _, eigenvectors = np.linalg.eigh(covariance / np.sqrt(np.outer(relative_variances, relative_variances)))
    return relative_variances, eigenvectors[:, 0] / np.sqrt(relative_variances)


def _measure_variance_by_brightness(
    intensities: Array, texture: Array, energy: Array, config: SeparationConfig
) -> tuple[Array, Array]:
    """Return the mean intensity and the mean energy of the least textured groups in each brightness bin."""
    bin_count = int(np.clip(len(intensities) // MIN_GROUP_COUNT, 1, _BRIGHTNESS_BIN_COUNT))
    bin_means = []
    for bin_indices in np.array_split(np.argsort(intensities), bin_count):
        last_rank = int(config.noise_sample_fraction * len(bin_indices))
        flat_indices = bin_indices[np.argpartition(texture[bin_indices], last_rank)[: last_rank + 1]]
        bin_means.append((intensities[flat_indices].mean(), energy[flat_indices].mean()))
    bin_intensities, variances = np.transpose(bin_means)
    return bin_intensities, variances


def _fit_variance_line(
    intensities: Array, variances: Array, quantization_line: tuple[float, float], config: SeparationConfig
) -> tuple[float, float]:
    """Fit an offset and a slope no less than `quantization_line`'s, in relative error so that low points dominate."""
    min_variances = quantization_line[0] + quantization_line[1] * intensities
    weights = 1 / np.maximum(variances, min_variances)
    excess = np.maximum(variances - min_variances, 0) * weights
    offset, slope = np.linalg.lstsq(np.stack([weights, weights * intensities], 1), excess)[0]
    if slope <= 0 or len(intensities) < 3:
        offset = excess @ weights / (weights @ weights)
        slope = 0.0
    min_offset = config.min_dark_variance_ratio * (excess / weights).min()
    return quantization_line[0] + max(float(offset), min_offset), quantization_line[1] + float(slope)
