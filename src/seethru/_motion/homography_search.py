"""Tracking one layer through a frame sequence, as one homography per frame, over large displacements.

A tile that contains two layers correlates with another frame at two shifts, and a tile of a fence at many. Each tile
therefore keeps its full correlation surface, and the homography with the highest sum over all surfaces is selected.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.threads import map_threads
from seethru._imgproc.filters import apply_gaussian_blur, compute_vector_norm, interpolate_peak, resize_image
from seethru._imgproc.warping import make_resize_matrix
from seethru._motion.config import MotionConfig

_TILES_PER_SIDE = 7  # of a square frame
_MIN_TILE_SIZE = 12  # pixels
_PEAKS_PER_TILE = 4
_PROPOSAL_COUNT = 3000
_REFINED_PROPOSAL_COUNT = 8
_MIN_GRADIENT_MAGNITUDE = 0.05  # weaker normalized gradients are rounding error, however well they correlate
_INLIER_TOLERANCE = 2  # pixels by which a layer may deviate from a homography without losing score
_MIN_TRIPLE_DETERMINANT = 0.05  # rejects nearly collinear tile centers, in normalized coordinates
_DISPLACEMENT_PENALTY = 0.1  # fraction of its score that a proposal loses at the search radius
_HOMOGRAPHY_RIDGE = np.diag([1e-3, 1e-3, 1e-9, 1e-3, 1e-3, 1e-9, 3e-3, 3e-3])  # leaves translation unconstrained


def track_layer(gradients: Array, neighbor_indices: Sequence[int], config: MotionConfig) -> tuple[Array, Array]:
    """Estimate the motion of the dominant layer.

    Args:
        gradients: (N, H, W, 2) from `normalize_gradients`. The reference frame comes first.
        neighbor_indices: For each frame, the index of an earlier, adjacent frame that initializes its homography.
        config: The engine's settings.

    Returns:
        (N, 3, 3) homographies from the reference frame, and the (N,) gradient correlations after alignment.
    """
    frame_count, height, width = gradients.shape[:3]
    max_displacement = config.max_displacement * (height * width) ** 0.5
    homographies = np.tile(np.eye(3), (frame_count, 1, 1))
    similarity_maps: dict[int, Array] = {}
    # A wide search at half resolution, then a narrow one at full resolution.
    for radius, reduction in ((max_displacement, 2), (max_displacement / 6, 1)):
        shape = round(height / reduction), round(width / reduction)
        scaling = make_resize_matrix(width / shape[1], height / shape[0])
        for index in range(1, frame_count):
            # Weighting by the edges that other frames have matched keeps all frames on the same layer.
            other_maps = [similarity for other_index, similarity in similarity_maps.items() if other_index != index]
            template = gradients[0] * np.square(np.mean(other_maps, 0))[..., None] if other_maps else gradients[0]
            initial = homographies[index if index in similarity_maps else neighbor_indices[index]]
            fixed = resize_image(template, shape)
            moving = resize_image(_warp_gradients(gradients[index], initial), shape)
            update = _search_homography(fixed, moving, round(radius / reduction), config)
            homographies[index] = initial @ scaling @ update @ np.linalg.inv(scaling)
            aligned = _warp_gradients(gradients[index], homographies[index])
            similarity_maps[index] = _compute_gradient_similarity(gradients[0], aligned)
    correlations = [
        _correlate_gradients(gradients[0], _warp_gradients(frame_gradients, homography))
        for frame_gradients, homography in zip(gradients, homographies, strict=True)
    ]
    return homographies, np.array(correlations)


def normalize_gradients(gradients: Array, noise_floor: float | Array) -> Array:
    """Divide gradients by their local magnitude, so that weak and strong edges have equal weight.

    Args:
        gradients: (H, W, 2).
        noise_floor: A scalar or (H, W) magnitude below which gradients stay attenuated.

    Returns:
        (H, W, 2) normalized gradients.
    """
    return gradients / (apply_gaussian_blur(compute_vector_norm(gradients), 1.5) + noise_floor)[..., None]


def _correlate_gradients(fixed: Array, moving: Array) -> float:
    """Return the normalized correlation of two aligned gradient fields, over the pixels where `moving` is nonzero."""
    fixed = fixed * (compute_vector_norm(moving) > 0)[..., None]
    normalizer = np.linalg.norm(fixed) * np.linalg.norm(moving) + fixed.size * _MIN_GRADIENT_MAGNITUDE**2
    return float(np.vdot(fixed, moving) / normalizer)


def _warp_gradients(gradients: Array, homography: Array) -> Array:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(gradients, homography, gradients.shape[1::-1], flags=flags)


def _compute_gradient_similarity(first: Array, second: Array) -> Array:
    """Return the (H, W) local similarity of two gradient fields, in [0.15, 1]."""
    difference = apply_gaussian_blur(compute_vector_norm(first - second) ** 2, 2)
    energy = apply_gaussian_blur(compute_vector_norm(first) ** 2 + compute_vector_norm(second) ** 2, 2)
    return (1 - difference / (energy + 1e-3)).clip(0.15, 1)


def _search_homography(fixed: Array, moving: Array, radius: int, config: MotionConfig) -> Array:
    """Return the homography from `fixed` to `moving` with the highest correlation, for shifts within `radius`."""
    centers, surfaces = _correlate_tiles(fixed, moving, radius)
    footprint = np.ones((2 * _INLIER_TOLERANCE + 1,) * 2, np.uint8)
    dilated_surfaces = np.stack([cv2.dilate(surface, footprint) for surface in surfaces])
    tile_indices, shifts, peak_values = _find_correlation_peaks(surfaces, dilated_surfaces)
    if len(set(tile_indices)) < 3:
        return np.eye(3)
    surfaces = (surfaces + dilated_surfaces).clip(0)
    mean_side = (fixed.shape[0] * fixed.shape[1]) ** 0.5
    normalization = np.array([[2, 0, -fixed.shape[1]], [0, 2, -fixed.shape[0]], [0, 0, mean_side]]) / mean_side
    points = np.c_[centers, np.ones(len(centers))] @ normalization.T

    def compute_tile_shifts(homography: Array) -> Array:
        projected = points @ homography.T
        return (projected[:, :2] / projected[:, 2:] - points[:, :2]) * mean_side / 2

    def refine_proposal(tile_shifts: Array) -> Array:
        for tolerance in (3 * _INLIER_TOLERANCE, 2 * _INLIER_TOLERANCE, 2 * _INLIER_TOLERANCE, _INLIER_TOLERANCE):
            distances = compute_vector_norm(shifts - tile_shifts[tile_indices])
            weights = peak_values * np.exp(-np.square(distances / tolerance))
            homography = _fit_homography(points[tile_indices], shifts * 2 / mean_side, weights)
            tile_shifts = compute_tile_shifts(homography)
        return homography

    max_coefficient = config.max_affine_distortion * mean_side / 2
    proposals = _generate_proposals(points, tile_indices, shifts, peak_values, max_coefficient)
    best_indices = np.argsort(-_score_proposals(surfaces, proposals))[:_REFINED_PROPOSAL_COUNT]
    candidates = [refine_proposal(proposals[index]) for index in best_indices]
    scores = _score_proposals(surfaces, np.stack([compute_tile_shifts(homography) for homography in candidates]))
    return np.linalg.inv(normalization) @ candidates[scores.argmax()] @ normalization


def _correlate_tiles(fixed: Array, moving: Array, radius: int) -> tuple[Array, Array]:
    """Return the (T, 2) centers of tiles of `fixed`, and their correlations with `moving` at shifts up to `radius`."""
    height, width = fixed.shape[:2]
    size = min(max(round((height * width) ** 0.5 / _TILES_PER_SIDE), _MIN_TILE_SIZE), height, width)
    tops, lefts = (np.linspace(0, side - size, round(side / size)).astype(int) for side in (height, width))
    corners = [(x, y) for y in tops for x in lefts]
    padded = cv2.copyMakeBorder(moving, radius, radius, radius, radius, cv2.BORDER_CONSTANT)
    mean_tile_energy = np.square(fixed).mean() * 2 * size**2 + 1e-9

    def correlate_tile(corner: tuple[int, int]) -> Array:
        x, y = corner
        tile = fixed[y : y + size, x : x + size]
        window = padded[y : y + size + 2 * radius, x : x + size + 2 * radius]
        return cv2.matchTemplate(window, tile, cv2.TM_CCORR) / np.float32(np.square(tile).sum() + mean_tile_energy)

    return np.array(corners) + (size - 1) / 2, np.stack(map_threads(correlate_tile, corners))


def _find_correlation_peaks(surfaces: Array, dilated_surfaces: Array) -> tuple[Array, Array, Array]:
    """Return the tile indices, sub-pixel shifts (x, y) and values of the highest peaks of every surface."""
    records = []
    for tile_index, (surface, local_maxima) in enumerate(zip(surfaces, dilated_surfaces, strict=True)):
        rows, columns = np.nonzero(((surface == local_maxima) & (surface > 1e-4))[1:-1, 1:-1])
        order = np.argsort(-surface[rows + 1, columns + 1])[:_PEAKS_PER_TILE]
        for y, x in zip(rows[order] + 1, columns[order] + 1, strict=True):
            dx = interpolate_peak(surface[y, x - 1 : x + 2])
            dy = interpolate_peak(surface[y - 1 : y + 2, x])
            records.append((tile_index, x + dx, y + dy, surface[y, x]))
    peaks = np.array(records).reshape(-1, 4)
    return peaks[:, 0].astype(int), peaks[:, 1:3] - surfaces.shape[1] // 2, peaks[:, 3]


def _generate_proposals(
    points: Array, tile_indices: Array, shifts: Array, peak_values: Array, max_coefficient: float
) -> Array:
    """Return (P, T, 2) tile shifts: a translation for each peak, and affine motions through random peak triples."""
    probabilities = peak_values**2 / np.sum(peak_values**2)
    triples = np.random.default_rng(0).choice(len(tile_indices), (_PROPOSAL_COUNT, 3), p=probabilities)
    triples = triples[np.abs(np.linalg.det(points[tile_indices[triples]])) > _MIN_TRIPLE_DETERMINANT]
    affine = np.linalg.solve(points[tile_indices[triples]], shifts[triples])
    affine = affine[np.abs(affine[:, :2]).max((1, 2)) < max_coefficient]
    return np.concatenate([np.repeat(shifts[:, None], len(points), 1), points @ affine])


def _score_proposals(surfaces: Array, proposals: Array) -> Array:
    """Return the correlation of each proposal, summed over the tiles."""
    radius = surfaces.shape[1] // 2
    x, y = np.round(proposals).astype(int).clip(-radius, radius).transpose(2, 0, 1) + radius
    correlations = surfaces[np.arange(len(surfaces)), y, x] * (np.abs(proposals).max(2) <= radius)
    # A fence correlates equally well one period further on, so near ties go to the smaller displacement.
    return correlations.sum(1) * (1 - _DISPLACEMENT_PENALTY * compute_vector_norm(proposals).mean(1) / radius)


def _fit_homography(points: Array, shifts: Array, weights: Array) -> Array:
    """Fit a homography by weighted least squares, regularized toward a translation."""
    design: Array = np.zeros((2, len(points), 8))
    design[0, :, :3] = design[1, :, 3:6] = points
    design[:, :, 6:] = -(points[:, :2] + shifts).T[..., None] * points[:, :2]
    design = design.reshape(-1, 8)
    weighted_design = design.T * np.tile(weights / max(weights.sum(), 1e-12), 2)
    parameters = np.linalg.solve(weighted_design @ design + _HOMOGRAPHY_RIDGE, weighted_design @ shifts.T.ravel())
    return np.eye(3) + np.append(parameters, 0).reshape(3, 3)
