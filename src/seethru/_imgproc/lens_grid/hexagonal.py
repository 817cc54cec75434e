"""Detection of hexagonally packed circular lenses in a white frame, and extraction of their views.

Minimizes, over the lattice and the lens radius,

    sum over the contour of the illuminated area of  tukey(distance to the nearest lens center - radius)

so a field stop that truncates some lenses does not bias their positions. The initial lattice passes through the peaks
of the distance transform.

Points are complex numbers x + iy, in pixels. A lattice is three of them: two basis vectors and the origin.
"""

import logging
from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.stage_logging import log_stage
from seethru._imgproc.lens_grid.config import LensGridConfig

_logger = logging.getLogger(__name__)

_GAUSS_NEWTON_ITERATIONS = 8
_MAX_CONTOUR_POINTS = 50_000
_MAX_TWOFOLD_ORDER = 0.5  # collinear centers have the order 1
_TUKEY_CUTOFF_FACTOR = 4  # times the median absolute residual


@dataclass(frozen=True, eq=False)
class HexagonalGrid:
    """The illuminated lenses of a hexagonal array.

    Attributes:
        centres: (N, 2) positions (x, y) in pixels, row by row.
        pitch: The distance between adjacent lenses, in pixels.
    """

    centres: Array
    pitch: float


def detect_hexagonal_grid(white_frame: Array, config: LensGridConfig = LensGridConfig()) -> HexagonalGrid | None:
    """Locate hexagonally packed lenses.

    Args:
        white_frame: (H, W) float32 image of a uniform white scene.
        config: The thresholds.

    Returns:
        The grid, or None if the frame shows no hexagonal packing.
    """
    with log_stage(_logger, "detect hexagonal lens grid") as values:
        local_maximum = cv2.dilate(white_frame, np.ones((max(white_frame.shape) // 8 | 1,) * 2, np.uint8))
        min_threshold = config.min_flat_field / 2 * white_frame.max()
        threshold = np.maximum(config.illumination_threshold * local_maximum, min_threshold)
        illuminated_mask = (white_frame > threshold).view(np.uint8)
        centers, radius = _find_lens_centers(illuminated_mask, config)
        lattice = _fit_lattice_to_centers(centers, white_frame.shape, config) if radius >= 2 else None
        values["is_hexagonal"] = lattice is not None
        if lattice is None:
            return None
        contour = np.argwhere(cv2.morphologyEx(illuminated_mask, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))) - 0.5
        contour_points = contour[:: 1 + len(contour) // _MAX_CONTOUR_POINTS] @ (1j, 1)
        lattice = _fit_lattice_to_contour(lattice, contour_points, radius)
        grid = _select_illuminated_lenses(lattice, illuminated_mask, config)
        values.update(lens_count=len(grid.centres), pitch_px=grid.pitch)
        return grid


def extract_hexagonal_views(
    image: Array,
    white_frame: Array,
    valid_mask: Array | None,
    grid: HexagonalGrid,
    config: LensGridConfig = LensGridConfig(),
) -> tuple[Array, Array]:
    """Resample a square, one pitch wide, around each lens, and correct its vignetting.

    Args:
        image: The (H, W, C) float32 capture.
        white_frame: (H, W, 1 or C) float32.
        valid_mask: (H, W) booleans, or None if all pixels are valid.
        grid: The N lenses.
        config: The thresholds.

    Returns:
        (N, side, side, C) float32 views in the sensor's orientation, and their (N, side, side) validity mask.
    """
    side = round(grid.pitch)
    axis_offsets = ((np.arange(side) - (side - 1) / 2) * grid.pitch / side).astype(np.float32)
    offsets = np.dstack(np.meshgrid(axis_offsets, axis_offsets))
    sensor_mask = (
        np.ones(image.shape[:2], np.uint8) if valid_mask is None else cv2.erode(valid_mask.view(np.uint8), None)
    )

    def sample_views(source: Array, interpolation: int) -> Array:
        views = [cv2.remap(source, offsets + center, None, interpolation) for center in grid.centres.astype(np.float32)]
        return np.reshape(views, (len(views), side, side, -1))

    flat_field = sample_views(white_frame, cv2.INTER_LINEAR)
    flat_field /= np.maximum(np.median(flat_field, 0).max((0, 1)), 1e-12)
    # The outermost samples of a lens are mixed with those of its neighbors.
    is_interior = np.linalg.norm(offsets, axis=2) < grid.pitch / 2 - 1
    is_recorded = sample_views(sensor_mask, cv2.INTER_NEAREST)[..., 0] > 0
    view_mask = is_interior & (flat_field.min(3) > config.min_flat_field) & is_recorded
    views = sample_views(image, cv2.INTER_CUBIC).clip(0) * view_mask[..., None]
    return views / np.maximum(flat_field, config.min_flat_field), view_mask


def _convert_complex_to_xy(points: Array) -> Array:
    return np.column_stack([points.real, points.imag])


def _find_lens_centers(illuminated_mask: Array, config: LensGridConfig) -> tuple[Array, float]:
    """Return the centroids of the distance transform's peaks, and the lens radius in pixels."""
    distance = cv2.distanceTransform(np.pad(illuminated_mask, 1), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)[1:-1, 1:-1]
    radius = float(np.quantile(distance[illuminated_mask > 0], 0.999)) if illuminated_mask.any() else 0
    center_mask = (distance > config.center_distance_fraction * radius).view(np.uint8)
    centroids = cv2.connectedComponentsWithStats(center_mask)[3][1:]  # component 0 is the background
    return centroids @ (1, 1j), radius


def _fit_lattice_to_centers(centers: Array, image_shape: tuple[int, ...], config: LensGridConfig) -> Array | None:
    """Return the least-squares lattice through the lens centers, or None if they are not hexagonally packed."""
    from scipy.spatial import KDTree

    if len(centers) < 3:
        return None
    points = _convert_complex_to_xy(centers)
    distances, neighbors = KDTree(points).query(points, min(7, len(centers)))  # each point and its six neighbors
    pitch = float(np.median(distances[:, 1]))
    bonds = (centers[neighbors] - centers[:, None])[np.abs(distances - pitch) < pitch / 6]
    directions = bonds / np.abs(bonds)
    hexatic_order = np.mean(directions**6)
    # A single row of lenses also has sixfold order, so the bonds must have more than one direction.
    if abs(hexatic_order) < config.min_hexatic_order or abs(np.mean(directions**2)) > _MAX_TWOFOLD_ORDER:
        return None
    basis_vector = np.abs(bonds).mean() * np.exp(1j * np.angle(hexatic_order) / 6)
    origin = centers[np.abs(centers - centers.mean()).argmin()]
    lattice = np.array([basis_vector, basis_vector * np.exp(1j * np.pi / 3), origin])
    # The fitted region doubles each time, so that accumulated error never assigns a center to the wrong lens.
    for radius_in_pitches in 3 * 2 ** np.arange(np.ceil(np.log2(max(image_shape) / pitch))):
        region_centers = centers[np.abs(centers - origin) < radius_in_pitches * pitch]
        lattice = np.linalg.lstsq(_find_nearest_lens(region_centers, lattice), region_centers)[0]
    return lattice


def _find_nearest_lens(points: Array, lattice: Array) -> Array:
    """Return (P, 3) integer coordinates (i, j, 1) such that `result @ lattice` is the lens nearest to each point."""
    basis = _convert_complex_to_xy(lattice[:2]).T
    cells = np.floor(np.linalg.solve(basis, _convert_complex_to_xy(points - lattice[2]).T).T)
    corners = np.dstack([cells[:, None] + [(0, 0), (0, 1), (1, 0), (1, 1)], np.ones((len(points), 4))])
    return corners[np.arange(len(points)), np.abs(corners @ lattice - points[:, None]).argmin(1)]


def _fit_lattice_to_contour(lattice: Array, contour_points: Array, radius: float) -> Array:
    """Refine the lattice, jointly with the radius, by reweighted Gauss-Newton iteration."""
    for _ in range(_GAUSS_NEWTON_ITERATIONS):
        lenses = _find_nearest_lens(contour_points, lattice)
        offsets = contour_points - lenses @ lattice
        normals = offsets / np.maximum(np.abs(offsets), 1e-9)
        residuals = np.abs(offsets) - radius
        cutoff = max(_TUKEY_CUTOFF_FACTOR * np.median(np.abs(residuals)), 1)
        weights = np.maximum(1 - (residuals / cutoff) ** 2, 0)
        jacobian = np.column_stack(
            [normals.real[:, None] * lenses, normals.imag[:, None] * lenses, np.ones(len(lenses))]
        )
        step = np.linalg.lstsq(jacobian * weights[:, None], residuals * weights)[0]
        lattice = lattice + step[:3] + 1j * step[3:6]
        radius += step[6]
    return lattice


def _select_illuminated_lenses(lattice: Array, illuminated_mask: Array, config: LensGridConfig) -> HexagonalGrid:
    """Return the lattice points whose cells contain enough illuminated pixels."""
    pitch = float(np.abs([lattice[0], lattice[1], lattice[1] - lattice[0]]).mean())
    stride = max(int(pitch / 12), 1)
    pixel_lenses = _find_nearest_lens(stride * np.argwhere(illuminated_mask[::stride, ::stride]) @ (1j, 1), lattice)
    # Sorting by the second coordinate first gives row-major order.
    lenses, pixel_counts = np.unique(pixel_lenses[:, [1, 0, 2]], axis=0, return_counts=True)
    illuminated_lenses = lenses[pixel_counts > config.min_illuminated_fraction * pixel_counts.max()][:, [1, 0, 2]]
    return HexagonalGrid(_convert_complex_to_xy(illuminated_lenses @ lattice), pitch)
