"""Synthetic-aperture refocusing of a light field."""

import math
from collections.abc import Iterable
from numbers import Real

from seethru._core.arrays import Array, drop_singleton_channel
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.light_field import LightField, validate_light_field
from seethru._core.options import CombineChoice, validate_choice, validate_positive
from seethru._core.progress import ProgressCallback, resolve_progress_callback
from seethru._lightfield.ray_geometry import compute_depth_scale
from seethru._lightfield.refocusing import compute_focal_stack

# Pixels per view step. At a larger disparity, no two views of any permitted size overlap.
_MAX_DISPARITY = 1e6


@block_forks
def refocus(
    field: LightField,
    *,
    disparity: float | None = None,
    z_mm: float | None = None,
    aperture: float = 1.0,
    combine: CombineChoice = "mean",
    extent_mm: float | None = None,
) -> Array:
    """Return the image of a lens as wide as the light field, focused on one plane.

    Args:
        field: The light field.
        disparity: The plane, in pixels per view step.
        z_mm: The plane, by its distance in millimeters, if the geometry is known. Give this or `disparity`.
        aperture: From 1 (every view) down to 0 (only the central view, sharp everywhere).
        combine: The `"median"` of the rays suppresses the haze of a thin occluder; the `"mean"` blurs as a lens does.
        extent_mm: For a lens array, the width of the plane image in millimeters. By default, the array's width.

    Returns:
        (H, W[, 3]) floats in 0..1; zero where no view covers the plane.

    Examples:
        >>> import numpy as np
        >>> views = np.zeros((1, 3, 5, 7))
        >>> for column in range(3):
        ...     views[0, column, 2, 5 - 2 * column] = 1  # a point that moves 2 pixels per view
        >>> refocus(LightField(views), disparity=2)[2]
        array([0., 0., 0., 1., 0., 0., 0.])
    """
    return focal_stack(
        field,
        disparity=None if disparity is None else [disparity],
        z_mm=None if z_mm is None else [z_mm],
        aperture=aperture,
        combine=combine,
        extent_mm=extent_mm,
    )[0]


@block_forks
def focal_stack(
    field: LightField,
    *,
    disparity: Iterable[float] | None = None,
    z_mm: Iterable[float] | None = None,
    aperture: float = 1.0,
    combine: CombineChoice = "mean",
    extent_mm: float | None = None,
    progress: ProgressCallback | None = None,
) -> Array:
    """Run `refocus` on each of several planes.

    Args:
        field: The light field.
        disparity: The planes, in pixels per view step.
        z_mm: The planes, by their distances in millimeters. Give this or `disparity`.
        aperture: As in `refocus`.
        combine: As in `refocus`.
        extent_mm: As in `refocus`.
        progress: Called with the stage and the completed fraction.

    Returns:
        (planes, H, W[, 3]) floats in 0..1. For a lens array, every plane has the size of the nearest.

    Examples:
        >>> import numpy as np
        >>> focal_stack(LightField(np.ones((3, 3, 20, 30))), disparity=[-1, 0, 1]).shape
        (3, 20, 30)
    """
    planes = _resolve_disparities(field, disparity, z_mm)
    if not (isinstance(aperture, Real) and 0 <= aperture <= 1):
        raise InputError(f"aperture must be from 0 to 1, not {aperture!r}")
    validate_choice("combine", combine, CombineChoice)
    validate_positive(extent_mm=extent_mm)
    stack = compute_focal_stack(
        field, planes, aperture, extent_mm, resolve_progress_callback(progress), median=combine == "median"
    )
    return drop_singleton_channel(stack)


def _resolve_disparities(
    field: LightField, disparity: Iterable[float] | None, z_mm: Iterable[float] | None
) -> list[float]:
    """Validate the requested planes, and return their disparities."""
    validate_light_field(field)
    requested_planes = z_mm if disparity is None else disparity
    if requested_planes is None or (disparity is not None and z_mm is not None):
        raise InputError("say where to focus with one of disparity and z_mm")
    values = list(requested_planes) if isinstance(requested_planes, Iterable) else [requested_planes]
    if not values or not all(isinstance(value, Real) and math.isfinite(value) for value in values):
        raise InputError(f"the planes to focus on must be finite numbers, not {values!r}")
    planes = [float(value) for value in values]
    if disparity is None:
        scale = compute_depth_scale(field)
        if scale is None:
            raise InputError("a distance needs the light field's geometry; give a rig, or focus by disparity")
        if min(planes) <= 0:
            raise InputError(f"z_mm must be positive, not {min(planes):g}")
        planes = [scale.to_disparity(distance_mm) for distance_mm in planes]
    if max(map(abs, planes)) > _MAX_DISPARITY:
        raise InputError(f"a disparity of {max(planes, key=abs):g} pixels per view leaves no views overlapping")
    return planes
