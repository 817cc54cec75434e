"""The mapping from a point of the output frame, at a given disparity, to each view.

Regular grids, camera grids, lens arrays and calibrated cameras all reduce to one plane-plus-parallax model,
`Projection`. Disparities are in pixels per view step. In shapes, N is the number of views.
"""

from dataclasses import dataclass, replace

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.geometry import CameraGrid, LensArray, Poses
from seethru._imgproc.warping import make_translation_matrix


@dataclass(frozen=True, eq=False)
class Projection:
    """A plane-plus-parallax model of the views.

    Output pixel (x, y) at disparity d projects to `base[n] @ (x, y, 1) + d * parallax[n]` in view n, in homogeneous
    coordinates. The first pixel's center is (0, 0).

    Attributes:
        base: (N, 3, 3) homographies of the plane of zero disparity.
        parallax: (N, 3) homogeneous displacement per unit of disparity.
        shape: The output frame's height and width.
    """

    base: Array
    parallax: Array
    shape: tuple[int, int]

    def compute_homographies(self, disparity: float) -> Array:
        """Return the (N, 3, 3) homographies from the output frame to each view, for the plane at `disparity`."""
        homographies = self.base.copy()
        homographies[:, :, 2] += disparity * self.parallax
        return homographies

    def compute_matrices(self) -> Array:
        """Return the (N, 3, 4) float32 matrices that map (x, y, 1, disparity) to each view."""
        return np.concatenate([self.base, self.parallax[..., None]], 2).astype(np.float32)

    def crop_frame(self, left: float, top: float, shape: tuple[int, int]) -> Projection:
        """Return the projection of an output frame of `shape` whose first pixel is (left, top) in this one."""
        return replace(self, base=self.base @ make_translation_matrix(left, top), shape=shape)

    def select_views(self, view_indices: Array) -> Projection:
        """Return the projection to `views[view_indices]`."""
        return replace(self, base=self.base[view_indices], parallax=self.parallax[view_indices])


def make_shift_projection(steps: Array, shape: tuple[int, int]) -> Projection:
    """Create the projection to views that differ only by a translation.

    Args:
        steps: (N, 2) displacement (x, y) in each view of a point of disparity 1, in pixels.
        shape: The output frame's height and width.

    Returns:
        A projection whose plane of zero disparity maps to every view by the identity.
    """
    base = np.tile(np.eye(3), (len(steps), 1, 1))
    parallax = np.pad(np.asarray(steps, float), ((0, 0), (0, 1)))
    return Projection(base, parallax, shape)


def project_points(projection: Projection, points: Array) -> Array:
    """Project points of the output frame into every view.

    Args:
        projection: The mapping to the views.
        points: (3, P) float32 rows of x, y and disparity.

    Returns:
        (N, 2, P) float32 pixel coordinates (x, y); NaN for a point behind a camera.
    """
    base = projection.base.astype(np.float32)
    matrices = np.concatenate([base[..., :2], projection.parallax[..., None].astype(np.float32)], 2)
    coordinates = matrices[:, :2] @ points
    coordinates += base[:, :2, 2:]
    if matrices[:, 2].any() or (base[:, 2, 2] != 1).any():
        depth = matrices[:, 2:] @ points + base[:, 2:, 2:]
        coordinates /= np.where(depth > 0, depth, np.nan)
    return coordinates


def compute_grid_offsets(grid: tuple[int, int], origin: tuple[float, float] | None = None) -> Array:
    """Compute the displacement of a point of disparity 1 in each view of a regular grid.

    Args:
        grid: The number of rows and columns of views.
        origin: The (row, column) with zero displacement. The default is the central view.

    Returns:
        (N, 2) displacements (x, y) in pixels, in row-major order.
    """
    origin = origin or (grid[0] // 2, grid[1] // 2)
    return (np.array(origin, float) - np.indices(grid).reshape(2, -1).T)[:, ::-1]


def make_grid_projection(grid: tuple[int, int], view_shape: tuple[int, int]) -> Projection:
    """Return the projection from the central view's frame to a (rows, columns) `grid` of views of `view_shape`."""
    return make_shift_projection(compute_grid_offsets(grid), view_shape)


def compute_camera_grid_disparity_scale(cameras: CameraGrid, view_width: int) -> tuple[float, float]:
    """Return (gain, offset) such that disparity = gain / z_mm + offset, for views `view_width` pixels wide."""
    scale = cameras.pitch_mm * cameras.focal_mm * view_width / cameras.sensor_width_mm
    return scale, -scale / cameras.converge_mm if cameras.converge_mm else 0.0


def compute_lens_array_disparity(array: LensArray, view_shape: tuple[int, int], z_mm: float) -> float:
    """Return the disparity of a point at `z_mm`, in pixels per lens. An elemental image is one pitch wide."""
    return view_shape[1] * array.gap_mm / z_mm


def make_lens_array_projection(
    array: LensArray,
    view_shape: tuple[int, int],
    z_mm: float,
    *,
    extent_mm: float | None = None,
    shape: tuple[int, int] | None = None,
) -> Projection:
    """Create the projection from an upright plane, centered on the optical axis, to a lens array's views.

    Args:
        array: The lens array's geometry.
        view_shape: The height and width of an elemental image.
        z_mm: The plane's distance from the lenses.
        extent_mm: The plane's width. The default is the array's width.
        shape: The output frame's height and width. By default an output pixel is the size of a sensor pixel
            projected onto the plane.

    Returns:
        The projection, to be evaluated at the disparity of `z_mm`.
    """
    # These arrays are in (y, x) order.
    array_size = np.ptp(array.centres, axis=0)[::-1] + 1  # in pitches
    extent_pitches = array_size * (1.0 if extent_mm is None else extent_mm / (array_size[1] * array.pitch_mm))
    extent_px = extent_pitches * compute_lens_array_disparity(array, view_shape, z_mm)
    output_size = np.maximum(np.round(extent_px), 1) if shape is None else np.array(shape)
    step = extent_px / output_size
    offset = (np.array(view_shape) - 1 - step * (output_size - 1)) / 2
    output_to_view = np.array([[step[1], 0, offset[1]], [0, step[0], offset[0]], [0, 0, 1]])
    unscaled = make_shift_projection(-array.centres, (int(output_size[0]), int(output_size[1])))
    return replace(unscaled, base=unscaled.base @ output_to_view)


def compute_camera_centers(poses: Poses) -> Array:
    """Return the (N, 3) world positions of the cameras, in the poses' unit."""
    return -np.linalg.solve(poses.world_to_camera[:, :, :3], poses.world_to_camera[:, :, 3:])[..., 0]


def compute_pose_disparity_scale(poses: Poses, reference: int) -> float:
    """Compute the gain in disparity = gain / z_mm. One view step is the median distance to the nearest camera.

    Args:
        poses: The calibrated cameras.
        reference: The index of the view whose focal length defines a pixel.

    Returns:
        The gain, in pixels times millimeters.
    """
    centers = compute_camera_centers(poses)
    distances = np.linalg.norm(centers[:, None] - centers, axis=2)
    # Cameras that coincide, up to rounding, do not count as neighbors.
    distances[distances <= 1e-9 * max(np.abs(centers).max(), 1)] = np.inf
    step = np.median(distances.min(1))
    if not np.isfinite(step):
        raise InputError("all cameras in the poses are at one position, so there is no parallax; check the poses")
    return float(poses.intrinsics[reference, 0, 0] * step * poses.unit_mm)


def make_pose_projection(poses: Poses, reference: int, view_shape: tuple[int, int]) -> Projection:
    """Return the projection from view `reference` to undistorted views. Planes of equal disparity are frontal to it."""
    rotations, translations = poses.world_to_camera[:, :, :3], poses.world_to_camera[:, :, 3:]
    relative_rotations = rotations @ np.linalg.inv(rotations[reference])
    relative_translations = translations - relative_rotations @ translations[reference]
    base = poses.intrinsics @ relative_rotations @ np.linalg.inv(poses.intrinsics[reference])
    parallax = (
        (poses.intrinsics @ relative_translations)[..., 0]
        * poses.unit_mm
        / compute_pose_disparity_scale(poses, reference)
    )
    return Projection(base, parallax, view_shape)
