"""The bounded sample of patches on which every fit runs, and the checks that reject unusable images from it."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seethru._core.arrays import Array, get_full_scale
from seethru._core.errors import InputError
from seethru._core.tone_curve import ToneCurve
from seethru._separation.config import SeparationConfig

PATCH_SIZE = 16
_PATCH_COUNT = 1152  # counting each channel separately: 0.3 million values per image
_JPEG_BLOCK_SIZE = 8  # full-resolution patches align with JPEG's blocks, so its steps can be estimated
# The indices of a patch's pixels along a Z-order curve, which interleaves the bits of row and column.
_MORTON_ORDER = np.arange(PATCH_SIZE**2).reshape((2,) * 8).transpose(0, 4, 1, 5, 2, 6, 3, 7).ravel()

CAPTURE_ADVICE = "keep the camera still, and between shots turn a polarizer by 45 to 90 degrees or change the lighting"
_SPARSE_THEN_FULL_SLICES = (slice(None, None, 64), slice(None))  # a few patches suffice to accept nearly every image


def has_saturation_peak(values: Array, config: SeparationConfig) -> bool:
    """Return whether the maximum of `values` is a saturation level: frequent, also relative to the values near it.

    Args:
        values: Encoded values of any shape.
        config: Thresholds.
    """
    maximum = values.max()
    maximum_count = np.count_nonzero(values == maximum)
    near_maximum_count = np.count_nonzero(values > config.saturation_tolerance_ratio * maximum)
    return bool(
        maximum > 0
        and maximum_count >= config.min_saturated_count
        and config.min_saturated_count * maximum_count > near_maximum_count
    )


def compute_saturation_mask(encoded: Array, saturation_levels: Array, config: SeparationConfig) -> Array:
    """Find the clipped values.

    Args:
        encoded: (images, ...) encoded values.
        saturation_levels: (images,) lowest clipped value of each image, as a fraction of the dtype's full scale.
        config: Thresholds.

    Returns:
        Booleans with the shape of `encoded`.
    """
    full_scale = get_full_scale(encoded.dtype)
    limits = np.outer(saturation_levels, (full_scale, config.max_saturation_overshoot * full_scale))
    if encoded.dtype.kind == "u":  # integer limits avoid converting the pixels to floats
        limits = np.ceil(limits.clip(0, 2 * full_scale)).astype(int)
    saturated_mask = np.zeros(encoded.shape, bool)
    for image_index, (lower_limit, upper_limit) in enumerate(limits.tolist()):
        if encoded[image_index].max() >= lower_limit:
            saturated_mask[image_index] = (encoded[image_index] >= lower_limit) & (encoded[image_index] <= upper_limit)
    return saturated_mask


@dataclass(frozen=True, eq=False)
class PatchSample:
    """N square patches, extracted at the same coordinates from every image.

    Attributes:
        values: (N, images, C, PATCH_SIZE, PATCH_SIZE) encoded values, in the images' dtype.
        valid_mask: (N, images, PATCH_SIZE, PATCH_SIZE), false where a pixel is missing.
        centers: (N, 2) patch centers as (y, x), normalized to [0, 1].
        is_full_resolution: (N,) true for patches of adjacent pixels, false for strided ones.
    """

    values: Array
    valid_mask: Array
    centers: Array
    is_full_resolution: Array

    def to_linear(self, curve: ToneCurve) -> Array:
        """Return `values` decoded with `curve`."""
        return curve.to_linear(self.values.reshape(1, -1, 1)).reshape(self.values.shape)

    def compute_recorded_mask(self, saturation_levels: Array, config: SeparationConfig) -> Array:
        """Return a mask of the `values` that are neither missing nor clipped at the (images,) `saturation_levels`."""
        saturated_mask = compute_saturation_mask(self.values.swapaxes(0, 1), saturation_levels, config)
        return self.valid_mask[:, :, None] & ~saturated_mask.swapaxes(0, 1)

    def subsample_patches(self, max_count: float) -> PatchSample:
        """Return at most about `max_count` patches, counting each channel separately."""
        fraction = max_count / (len(self.values) * self.values.shape[2])
        if fraction >= 1:
            return self
            # Steps of the golden ratio cannot alias with the grid of patches.
        keep_mask = np.arange(len(self.values)) * (5**0.5 - 1) / 2 % 1 < fraction
        return PatchSample(*(getattr(self, field.name)[keep_mask] for field in fields(self)))

    def pack_valid_pixels(self) -> PatchSample:
        """If scattered holes leave few complete 4 x 4 cells, compact each patch's valid pixels along a Z-order curve.

        All images are permuted identically, so the mixing is unchanged, noise stays white, and neighbors stay close.
        """
        complete_mask = self.valid_mask.all(1)
        cells = complete_mask.reshape(-1, PATCH_SIZE // 4, 4, PATCH_SIZE // 4, 4)
        if complete_mask.all() or 2 * cells.all((2, 4)).mean() >= complete_mask.mean():
            return self
        is_incomplete = ~complete_mask.reshape(-1, PATCH_SIZE**2)[:, _MORTON_ORDER]
        packed_order = _MORTON_ORDER[np.argsort(is_incomplete, axis=1, kind="stable")]
        source_indices = packed_order[:, None, np.argsort(_MORTON_ORDER)]
        values, valid_mask = (
            np.take_along_axis(array.reshape(len(array), -1, PATCH_SIZE**2), source_indices, 2).reshape(array.shape)
            for array in (self.values, self.valid_mask)
        )
        return replace(self, values=values, valid_mask=valid_mask)


def sample_patches(
    pixels: Array,
    valid_mask: Array | None = None,
    *,
    sample_fraction: float = 1.0,
    config: SeparationConfig = SeparationConfig(),
) -> PatchSample:
    """Sample patches evenly across the images.

    Args:
        pixels: (images, H, W, C) encoded values.
        valid_mask: (images, H, W), false where a pixel is missing.
        sample_fraction: The fraction of a full sample to take, for one of several views.
        config: Thresholds.

    Returns:
        The patches. Most patches of a large image are strided.

    Raises:
        InputError: The images are smaller than a patch.
    """
    _, height, width, channels = pixels.shape
    if min(height, width) < PATCH_SIZE:
        raise InputError(
            f"photos of {width} x {height} pixels are too small to separate; each side needs at least {PATCH_SIZE}"
        )
    patch_count = sample_fraction * _PATCH_COUNT / channels
    working_stride = round(math.sqrt(height * width) / config.working_side_px)
    coarse_stride = max(1, min(working_stride, min(height, width) // (4 * PATCH_SIZE)))
    full_resolution_count = patch_count * config.full_resolution_fraction
    strides_and_counts = (
        [(1, patch_count)]
        if coarse_stride == 1
        else [(1, full_resolution_count), (coarse_stride, patch_count - full_resolution_count)]
    )
    samples = []
    for stride, requested_count in strides_and_counts:
        span = (PATCH_SIZE - 1) * stride + 1
        corners = _compute_patch_corners(height - span, width - span, requested_count)
        if stride == 1:
            corners -= corners % _JPEG_BLOCK_SIZE
        all_valid_mask = np.ones((len(corners), len(pixels), PATCH_SIZE, PATCH_SIZE), bool)
        samples.append(
            PatchSample(
                values=_extract_patches(pixels, corners, stride),
                valid_mask=all_valid_mask if valid_mask is None else _extract_patches(valid_mask, corners, stride),
                centers=(corners + (span - 1) / 2) / (height - 1, width - 1),
                is_full_resolution=np.full(len(corners), stride == 1),
            )
        )
    return merge_samples(samples)


def merge_samples(samples: Iterable[PatchSample]) -> PatchSample:
    """Concatenate the samples of several views, which have equal image and channel counts."""
    samples = list(samples)
    return PatchSample(
        *(np.concatenate([getattr(sample, field.name) for sample in samples]) for field in fields(PatchSample))
    )


def _compute_patch_corners(last_row: int, last_column: int, count: float) -> Array:
    """Return (N, 2) evenly spaced corners: about `count`, or fewer if patches would overlap by more than half."""
    height = last_row + PATCH_SIZE
    width = last_column + PATCH_SIZE
    spacing = max(math.sqrt(height * width / count), PATCH_SIZE / 2)
    row_count = min(max(1, round(height / spacing)), math.ceil(count))
    column_count = max(1, min(round(count / row_count), round(width / spacing)))
    axes = [
        ((np.arange(n) + 0.5) * (last + 1) / n).astype(int)
        for n, last in ((row_count, last_row), (column_count, last_column))
    ]
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)


def _extract_patches(images: Array, corners: Array, stride: int) -> Array:
    """Return the strided patch at each of the (N, 2) `corners`, with the patch axis first."""
    span = (PATCH_SIZE - 1) * stride + 1
    windows = sliding_window_view(images, (span, span), (1, 2))[..., ::stride, ::stride]
    return np.ascontiguousarray(windows[:, corners[:, 0], corners[:, 1]].swapaxes(0, 1))


class SingleLayerError(InputError):
    """The images contain only one layer."""


def reject_blank_or_duplicate_images(sample: PatchSample, names: Sequence[str]) -> None:
    """Raise InputError, naming the image, if one is empty, constant or a duplicate of another.

    Args:
        sample: Patches of the images.
        names: The name of each image, for messages.
    """
    values = sample.values
    for image_index, name in enumerate(names):
        valid_mask = sample.valid_mask[:, image_index]
        if not valid_mask.any():
            raise InputError(f"{name} has no pixels: all are transparent or not finite; leave it out")
        if all(
            _is_constant(values[patch_slice, image_index], valid_mask[patch_slice])
            for patch_slice in _SPARSE_THEN_FULL_SLICES
        ):
            raise InputError(f"{name} is blank; leave it out, or take it again")
    for first, second in itertools.combinations(range(len(names)), 2):
        if all(
            np.array_equal(values[patch_slice, first], values[patch_slice, second])
            for patch_slice in _SPARSE_THEN_FULL_SLICES
        ):
            raise InputError(f"{names[second]} is the same picture as {names[first]}; {CAPTURE_ADVICE}")


def _is_constant(values: Array, valid_mask: Array) -> bool:
    """Return whether each channel of (N, C, h, w) `values` is constant where `valid_mask` is true."""
    valid_values = np.moveaxis(values, 1, 0)[:, valid_mask]
    return bool((valid_values == valid_values[:, :1]).all())


def make_single_layer_error(names: Sequence[str]) -> SingleLayerError:
    """Return the error for the images called `names`, in which only one layer exceeds the noise."""
    subject = f"{names[0]} and {names[1]}" if len(names) == 2 else f"{names[0]} and the {len(names) - 1} other photos"
    return SingleLayerError(f"{subject} differ by no more than exposure and noise; {CAPTURE_ADVICE}")


def validate_scene_number(layer_count: int, scene: int | None) -> None:
    """Raise InputError if the 1-based option `scene` exceeds `layer_count`."""
    if scene is not None and scene > layer_count:
        raise InputError(f"scene must be one of the {layer_count} layers, counted from 1, not {scene}")
