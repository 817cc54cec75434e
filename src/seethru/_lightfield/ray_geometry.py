"""Conversion of a light field's geometry to pinhole views, a `Projection` and a depth scale."""

from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.geometry import CameraGrid, LensArray, Poses, Sweep, Viewpoints
from seethru._core.light_field import LightField, validate_light_field
from seethru._core.threads import map_threads
from seethru._lightfield.projection import (
    Projection,
    compute_camera_grid_disparity_scale,
    compute_lens_array_disparity,
    compute_pose_disparity_scale,
    make_grid_projection,
    make_lens_array_projection,
    make_pose_projection,
    make_shift_projection,
)


def _undistort_views(views: Array, valid_mask: Array | None, poses: Poses) -> tuple[Array, Array | None]:
    """Resample (N, H, W, C) views and their validity mask to pinhole cameras with the same intrinsics."""
    distortion = poses.distortion
    if distortion is None or not distortion.any():
        return views, valid_mask
    undistorted = np.empty_like(views)
    undistorted_mask = np.empty(views.shape[:3], bool)

    def undistort_view(maps: tuple[Array, Array], index: int) -> None:
        resampled = cv2.remap(views[index], *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        undistorted[index] = resampled.reshape(views.shape[1:])
        source_mask = np.ones(views.shape[1:3], bool) if valid_mask is None else valid_mask[index]
        undistorted_mask[index] = cv2.remap(source_mask * np.uint8(255), *maps, cv2.INTER_LINEAR) == 255

    # Views with identical calibration share one sampling map.
    calibrations = np.hstack([poses.intrinsics.reshape(-1, 9), distortion])
    _, first_views, camera_indices = np.unique(calibrations, axis=0, return_index=True, return_inverse=True)
    size = views.shape[2], views.shape[1]
    for camera_index, first_view in enumerate(first_views):
        intrinsics = poses.intrinsics[first_view]
        maps = cv2.initUndistortRectifyMap(intrinsics, distortion[first_view], None, intrinsics, size, cv2.CV_32FC1)
        map_threads(partial(undistort_view, maps), np.flatnonzero(camera_indices == camera_index).tolist())
    return undistorted, None if undistorted_mask.all() else undistorted_mask


@dataclass(frozen=True)
class DepthScale:
    """The conversion between depth and disparity: disparity = gain / z_mm + offset."""

    gain: float
    offset: float = 0.0

    def to_disparity(self, z_mm: float) -> float:
        """Return the disparity of a point at depth `z_mm`, in pixels per view step."""
        return self.gain / z_mm + self.offset

    def to_depth_mm(self, disparity: float) -> float:
        """Return the depth of a point at `disparity`. Raise InputError if it is at or beyond infinity."""
        if disparity <= self.offset:
            raise InputError(f"in this geometry a disparity must be above {self.offset:g}, not {disparity:g}")
        return self.gain / (disparity - self.offset)

    def to_depth_map(self, disparities: Array) -> Array:
        """Return float32 depths in millimeters for an array of disparities; infinite at or below `offset`."""
        scaled_inverse_depth = (disparities - self.offset).astype(np.float32)
        return np.divide(
            self.gain,
            scaled_inverse_depth,
            out=np.full_like(scaled_inverse_depth, np.inf),
            where=scaled_inverse_depth > 0,
        )


def compute_depth_scale(field: LightField) -> DepthScale | None:
    """Return the conversion between depth and disparity, or None if the geometry has no metric scale."""
    match field.geometry:
        case CameraGrid() as cameras:
            return DepthScale(*compute_camera_grid_disparity_scale(cameras, field.view_shape[1]))
        case LensArray() as array:
            return DepthScale(compute_lens_array_disparity(array, field.view_shape, 1.0))
        case Poses() as poses:
            return DepthScale(compute_pose_disparity_scale(poses, field.reference))
    return None


def compute_focal_length_px(field: LightField) -> float:
    """Return the reference camera's focal length in pixels, for a camera grid or posed views."""
    if isinstance(field.geometry, Poses):
        return float(field.geometry.intrinsics[field.reference, 0, 0])
    assert isinstance(field.geometry, CameraGrid)
    return field.geometry.focal_mm * field.view_shape[1] / field.geometry.sensor_width_mm


def compute_pinhole_views(field: LightField) -> tuple[Array, Array | None]:
    """Return the (N, H, W, C) views without lens distortion, and their (N, H, W) validity mask or None."""
    if isinstance(field.geometry, Poses):
        return _undistort_views(field.stack, field.valid_stack, field.geometry)
    return field.stack, field.valid_stack


def make_output_projection(
    field: LightField, disparity: float, extent_mm: float | None = None, shape: tuple[int, int] | None = None
) -> Projection:
    """Create the projection from the output frame to the views of `compute_pinhole_views`.

    Args:
        field: The light field. Unless it is from a lens array, the output frame is its reference view's.
        disparity: For a lens array, the focal plane, in pixels per lens.
        extent_mm: For a lens array, the output frame's width. The default is the array's width.
        shape: For a lens array, the output frame's height and width in pixels.

    Returns:
        The projection.
    """
    if isinstance(field.geometry, LensArray):
        z_mm = DepthScale(compute_lens_array_disparity(field.geometry, field.view_shape, 1.0)).to_depth_mm(disparity)
        return make_lens_array_projection(field.geometry, field.view_shape, z_mm, extent_mm=extent_mm, shape=shape)
    if extent_mm is not None:
        raise InputError("extent_mm is for lens arrays; other light fields use their reference view's frame")
    return make_reference_projection(field)


def make_reference_projection(field: LightField) -> Projection:
    """Return the projection from the reference view's frame to the views of `compute_pinhole_views`."""
    if isinstance(field.geometry, Viewpoints | LensArray) and (positions := field.geometry.positions) is not None:
        return make_shift_projection(np.subtract(positions[field.reference], positions), field.view_shape)
    if isinstance(field.geometry, Poses):
        return make_pose_projection(field.geometry, field.reference, field.view_shape)
    if isinstance(field.geometry, Sweep):
        raise InputError("a handheld sweep has no fixed disparities; reveal it, or give its poses")
    return make_grid_projection(field.grid, field.view_shape)


def require_depth_scale(field: object, purpose: str) -> DepthScale:
    """Return the disparity-to-distance conversion, or raise `InputError` if the geometry defines none.

    Args:
        field: The value that should be a `LightField`.
        purpose: What needs distances, as the subject of the error message.
    """
    if (scale := compute_depth_scale(validate_light_field(field))) is None:
        raise InputError(
            f"{purpose} needs distances, and this light field has no geometry that gives them; describe its "
            "lens array, camera grid or poses"
        )
    return scale
