"""The individual steps of Lee, Liliana and Shin.

Sub-images are (rows, columns, H, W[, 3]) arrays, with one row and column for each block of an elemental image.
"""

import math
from collections.abc import Iterable

import numpy as np

from seethru._api.refocus import focal_stack, refocus
from seethru._core.arrays import Array, drop_singleton_channel, normalize_to_float
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.geometry import LensArray
from seethru._core.images import apply_exclusion_masks, split_masked_array
from seethru._core.light_field import LightField, validate_light_field
from seethru._core.options import validate_positive, validate_positive_integer
from seethru._io.light_fields.arrays import pack_views
from seethru._lightfield.block_matching import (
    convert_sub_images_to_views,
    convert_views_to_sub_images,
    estimate_block_disparity,
    resolve_block_size,
)
from seethru._lightfield.ray_geometry import require_depth_scale
from seethru._recognition.eigenspace import Eigenspace, Restoration, fit_eigenspace, restore_missing_pixels
from seethru._recognition.matching import Correlation, compute_cross_correlation
from seethru._recognition.recursive_pca import RecursivePcaOptions, validate_recursive_pca_options


@block_forks
def elemental_from_field(field: LightField, *, upright: bool = False) -> Array:
    """Return the (rows * h, columns * w[, 3]) sensor image, with each view inverted unless `upright`.

    It is the inverse of `LightField.from_elemental`.

    Examples:
        >>> elemental_from_field(LightField(np.zeros((2, 3, 8, 8)))).shape
        (16, 24)
    """
    return drop_singleton_channel(pack_views(_get_view_grid(field), "tiles" if upright else "elemental"))


@block_forks
def sub_images_from_field(field: LightField, *, block: int | None = None) -> Array:
    """Convert elemental images to sub-images of the same dtype.

    Sub-image (i, j) tiles block (i, j) of every upright elemental image, so it shows the scene from one direction.

    Args:
        field: A lens array's capture.
        block: A block's side in pixels; by default a sixth of an elemental image. If it does not divide that, the
            last blocks repeat its last pixels.

    Examples:
        >>> from seethru.simulation import Plane, pick_up
        >>> sub_images_from_field(pick_up([Plane(np.eye(9), z_mm=45)]), block=5).shape
        (6, 6, 150, 150)
    """
    views = _get_view_grid(field)
    return drop_singleton_channel(convert_views_to_sub_images(views, resolve_block_size(field.view_shape, block)))


@block_forks
def field_from_sub_images(sub_images: Array, *, like: LightField) -> LightField:
    """Compute the exact inverse of `sub_images_from_field`, for the array and the view size of the capture `like`.

    Examples:
        >>> field = LightField(np.zeros((2, 3, 12, 12)))
        >>> field_from_sub_images(sub_images_from_field(field), like=field).views.shape
        (2, 3, 12, 12)
    """
    array = validate_light_field(like).geometry
    sub_images = _fill_masked_with_nan(sub_images)
    block = max(1, sub_images.shape[2] // like.grid[0]) if sub_images.ndim in (4, 5) else 1
    expected_shape = (*(math.ceil(side / block) for side in like.view_shape), *(block * lenses for lenses in like.grid))
    if sub_images.shape[:4] != expected_shape or sub_images.ndim > 5:
        raise InputError(f"sub-images of shape {sub_images.shape} do not come from a capture like {like}")
    return LightField(
        convert_sub_images_to_views(sub_images.reshape(*expected_shape, -1), like.grid, like.view_shape), array
    )


@block_forks
def ciir(field: LightField, *, z_mm: float, extent_mm: float | None = None) -> Array:
    """Computational integral imaging reconstruction: the (H, W[, 3]) plane image at `z_mm`.

    Each elemental image is magnified by z / g through its pinhole. The sum is divided by the number that overlap at
    each point, so there is no grid pattern at any magnification. It is `refocus` by distance, so it also serves
    camera grids and posed views.

    Examples:
        >>> from seethru.simulation import Plane, pick_up
        >>> ciir(pick_up([Plane(np.eye(9), z_mm=45)]), z_mm=45).shape
        (60, 60)
    """
    require_depth_scale(field, "CIIR")
    return refocus(field, z_mm=z_mm, extent_mm=extent_mm)


@block_forks
def depth_sweep(field: LightField, *, z_mm: Iterable[float], extent_mm: float | None = None) -> Array:
    """`ciir` at each distance, as (planes, H, W[, 3]) on the nearest plane's pixels.

    Examples:
        >>> from seethru.simulation import Plane, pick_up
        >>> depth_sweep(pick_up([Plane(np.eye(9), z_mm=45)]), z_mm=[45, 50]).shape
        (2, 60, 60)
    """
    require_depth_scale(field, "a depth sweep")
    return focal_stack(field, z_mm=z_mm, extent_mm=extent_mm)


@block_forks
def match_blocks(field: LightField, *, block: int | None = None, window: int = 3) -> Array:
    """Block matching between sub-images: the (rows, columns, H, W) depth map of each, in millimeters.

    Args:
        field: A lens array's capture.
        block: As in `sub_images_from_field`.
        window: The side, in pixels, of the blocks that are compared.

    Examples:
        >>> from seethru.simulation import Plane, pick_up, subject
        >>> round(float(np.median(match_blocks(pick_up([Plane(subject("gravel"), z_mm=45)])))))
        45
    """
    validate_positive_integer(window=window)
    if not isinstance(array := validate_light_field(field).geometry, LensArray) or array.positions is not None:
        raise InputError("block matching needs rows and columns of lenses; for other views, use estimate_depth")
    gray_views = normalize_to_float(_get_view_grid(field)).mean(4, dtype=np.float32)
    disparity = estimate_block_disparity(gray_views, resolve_block_size(field.view_shape, block), window)
    return require_depth_scale(field, "block matching").gain / disparity


@block_forks
def segment_occluder(depth_mm: Array, *, cut_mm: float) -> Array:
    """Return a boolean mask of where (..., H, W) depth maps are nearer than `cut_mm`.

    Examples:
        >>> segment_occluder(np.array([[18, 45]]), cut_mm=30).tolist()
        [[True, False]]
    """
    validate_positive(cut_mm=cut_mm)
    if np.ndim(depth_mm) < 2 or not np.size(depth_mm):
        raise InputError(f"depth_mm must contain depth maps, as from match_blocks, not have shape {np.shape(depth_mm)}")
    return np.ma.filled(np.ma.asarray(depth_mm) < cut_mm, False)


@block_forks
def train_pca(sub_images: Iterable[Array], *, components: int | None = None) -> Eigenspace:
    """Equations 1 to 6: the principal components of the sub-images of each of several captures.

    Args:
        sub_images: One (rows, columns, H, W[, 3]) array for each capture.
        components: The maximum number of components; 500 by default. Those at the level of rounding error are dropped.

    Examples:
        >>> train_pca([np.random.default_rng(0).random((2, 2, 8, 8))], components=2).basis.shape
        (64, 2)
    """
    validate_positive_integer(components=components)
    validated_sub_images = [_validate_float_images("sub_images", images, (4, 5)) for images in sub_images]
    if len({images.shape[2:] for images in validated_sub_images}) != 1:
        raise InputError("train_pca needs the sub-images of one or more captures, all of one shape")
    return fit_eigenspace(
        np.concatenate([images.reshape(-1, *images.shape[2:]) for images in validated_sub_images]), components
    )


@block_forks
def restore(
    sub_images: Array,
    occluder: Array,
    space: Eigenspace,
    *,
    threshold: float | None = None,
    iterations: int | None = None,
) -> Restoration:
    """Equations 8 to 11: restore the occluder's pixels by recursive PCA reconstruction.

    Args:
        sub_images: (rows, columns, H, W[, 3]). Masked pixels count as removed.
        occluder: (rows, columns, H, W), true where a pixel is removed. These start at zero.
        space: From `train_pca` or `Gallery.eigenspace`.
        threshold: A sub-image stops when none of its coefficients changes by this much (pixels run from 0 to 1);
            0.001 by default. With 0, every iteration runs.
        iterations: The maximum number of iterations; 1000 by default.

    Examples:
        >>> images = np.random.default_rng(0).random((2, 2, 8, 8))
        >>> restored = restore(images, images > 0.9, train_pca([images])).sub_images()
        >>> bool(abs(restored - images).max() < 0.01)
        True
    """
    validate_recursive_pca_options("recursive-pca", RecursivePcaOptions(threshold=threshold, iterations=iterations))
    pixels, exclusion_mask = split_masked_array(sub_images)
    images = _validate_float_images("sub_images", pixels, (4, 5))
    if not isinstance(space, Eigenspace) or images.shape[2:] != space.mean.shape:
        raise InputError(f"space must be an Eigenspace learned from sub-images of shape {images.shape[2:]}")
    if np.shape(occluder) != images.shape[:4]:
        raise InputError(f"occluder must have shape {images.shape[:4]}, not {np.shape(occluder)}")
    hole_mask = np.array(occluder, bool).reshape(*images.shape[:4], *[1] * (images.ndim - 4))
    hole_mask = hole_mask if exclusion_mask is None else hole_mask | exclusion_mask
    return restore_missing_pixels(images, np.broadcast_to(hole_mask, images.shape), space, threshold, iterations)


@block_forks
def correlate(image: Array, template: Array, *, normalised: bool = True) -> Correlation:
    """Equation 14: the correlation of an (H, W[, 3]) plane image with a template, at every shift.

    As printed (`normalised=False`) it favors bright templates. When normalized, both means are subtracted first, and
    the peak is 1 for a perfect match.

    Examples:
        >>> template = np.pad(np.eye(3), 4)
        >>> correlate(np.roll(template, 2, axis=1), template).shift
        (0.0, 2.0)
    """
    image, template = (np.atleast_3d(_validate_float_images("an image", array, (2, 3))) for array in (image, template))
    if image.shape[2] != template.shape[2] or image.shape[2] > 3:
        raise InputError(f"images of shapes {image.shape} and {template.shape} must both be grayscale or both be color")
    return compute_cross_correlation(image, template, normalize=normalised)


@block_forks
def psnr(original: Array, reconstructed: Array) -> float:
    """Equations 12 and 13, in dB. The peak is an integer type's maximum, and 1 for floats. Masked pixels do not count.

    Examples:
        >>> round(psnr(np.zeros((4, 4)), np.full((4, 4), 0.01)))
        40
    """
    original, original_mask = split_masked_array(original)
    reconstructed, reconstructed_mask = split_masked_array(reconstructed)
    if original.shape != reconstructed.shape or not original.size:
        raise InputError(f"psnr needs two images of the same shape, not {original.shape} and {reconstructed.shape}")
    valid_mask = apply_exclusion_masks(np.ones(original.shape, bool), original_mask)
    valid_mask = apply_exclusion_masks(valid_mask, reconstructed_mask)
    if not np.any(valid_mask):
        raise InputError("psnr needs at least one pixel that is masked in neither image")
    squared_error = np.square(normalize_to_float(original) - normalize_to_float(reconstructed))
    mean_squared_error = squared_error[valid_mask].mean(dtype=np.float64)
    return -10 * math.log10(mean_squared_error) if mean_squared_error else math.inf


def _get_view_grid(field: LightField) -> Array:
    """Return the views as (rows, columns, h, w, C)."""
    validate_light_field(field)
    return field.stack.reshape(*field.grid, *field.stack.shape[1:])


def _fill_masked_with_nan(array: Array) -> Array:
    """Return a plain array, with NaN at any masked values."""
    pixels, exclusion_mask = split_masked_array(array)
    return pixels if exclusion_mask is None else np.where(exclusion_mask, np.nan, normalize_to_float(pixels))


def _validate_float_images(name: str, images: Array, allowed_ndims: tuple[int, int]) -> Array:
    """Return the argument `name` as finite float32 values, or raise `InputError`."""
    images = _fill_masked_with_nan(images)
    if images.ndim not in allowed_ndims or not images.size or images.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must be a numeric array with {allowed_ndims[0]} axes, or one more for color, not {images.shape}"
        )
    if not np.isfinite(images).all():
        raise InputError(f"{name} must not contain NaN, infinity or masked pixels")
    return normalize_to_float(images).astype(np.float32, copy=False)
