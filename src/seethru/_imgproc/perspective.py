"""Detection of a rectangular object, such as a framed painting or a page, and its perspective rectification.

An object's outline is a closed contour of four straight edges that end at its corners. That tells it from a chance
arrangement of lines, which has gaps, and from a cell of a grid such as a facade, whose lines continue. One side of
the contour has one color all round: the frame or the margin inside it, or the wall outside it.

References:
    Zhang and He, "Whiteboard scanning and image enhancement", 2007.
"""

import itertools
from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array, Shape, to_float32
from seethru._imgproc.filters import apply_gaussian_blur, compute_gradient, limit_shape, resize_image
from seethru._imgproc.warping import make_resize_matrix

_DETECTION_PIXEL_COUNT = 200_000
_MAX_LINES_PER_AXIS = 14  # the longest lines are retained
_MAX_LINE_DISTANCE_PX = 2.0  # a segment belongs to a line if both endpoints are this close to it
_GRADIENT_SIGMA_PX = 0.8
_BORDER_DISTANCE_PX = 3
_BORDER_SAMPLES_PER_SIDE = 24
_COHERENCE_LAG_PX = 4  # beyond the reach of the blur
# In multiples of the image diagonal.
_MIN_FOCAL_LENGTH = 0.4
_MAX_FOCAL_LENGTH = 3.0
_DEFAULT_FOCAL_LENGTH = 0.8


@dataclass(frozen=True)
class OutlineConfig:
    """Thresholds for accepting four lines as the outline of a frame or a page."""

    min_edge_gradient: float = 0.01
    """Gradient normal to the line, as a fraction of white per pixel."""
    min_normal_gradient_ratio: float = 2.0
    """Ratio of the gradient normal to the line to the gradient along it."""
    min_edge_coherence: float = 0.5
    """Cosine between the color steps at nearby points of an edge. Those of a texture are unrelated."""
    min_side_coverage: float = 0.7
    """Fraction of each side that must lie on an edge."""
    min_outline_coverage: float = 0.87
    """Mean of that fraction over the four sides."""
    extension_fraction: float = 0.12
    """Length, relative to a side, over which it is followed beyond each corner."""
    max_extension_coverage: float = 0.35
    """Mean fraction of the eight extensions that may lie on edges."""
    min_area_fraction: float = 0.08
    """Area relative to the image."""
    max_aspect_ratio: float = 3.5
    """Ratio of adjacent sides."""
    max_border_deviation: float = 0.12
    """Distance from the median color that two thirds of each side stay within, in square-root values."""
    max_side_ratio: float = 1.6
    """Ratio of opposite sides, which perspective makes unequal."""
    max_corner_cosine: float = 0.6
    """Magnitude of the cosine of each corner's angle."""


def detect_quadrilateral(image: Array, config: OutlineConfig = OutlineConfig()) -> Array | None:
    """Find the largest outline of a rectangular object.

    Args:
        image: (H, W, C) floats.
        config: The thresholds.

    Returns:
        (4, 2) corners (x, y) in pixels, clockwise from the top left; None if there is no such outline.
    """
    thumbnail = resize_image(to_float32(image), limit_shape(image.shape, _DETECTION_PIXEL_COUNT))
    white_level = max(np.quantile(thumbnail[::4, ::4], 0.99), 1e-30)
    thumbnail = np.sqrt((thumbnail / white_level).clip(0, 1))
    channels = cv2.split(thumbnail)
    # An edge may be one of hue alone, so each channel is searched.
    segments = [cv2.createLineSegmentDetector().detect(np.uint8(255 * channel))[0] for channel in channels]
    if not (segments := [lines for lines in segments if lines is not None]):
        return None
    endpoints = np.concatenate(segments).reshape(-1, 2, 2)
    gradients = np.stack([compute_gradient(apply_gaussian_blur(channel, _GRADIENT_SIGMA_PX)) for channel in channels])
    horizontal_lines, horizontal_support = _fit_horizontal_lines(endpoints, gradients, config)
    # Vertical lines are the horizontal lines of the transposed image.
    transposed_gradients = gradients.swapaxes(1, 2)[..., ::-1]
    vertical_lines, vertical_support = _fit_horizontal_lines(endpoints[..., ::-1], transposed_gradients, config)
    line_pairs = (itertools.combinations(range(len(lines)), 2) for lines in (horizontal_lines, vertical_lines))
    if not (candidates := np.array(list(itertools.product(*line_pairs)), int)).size:
        return None

    # Each candidate's (2, 2) intersections, indexed by horizontal line and vertical line.
    horizontal_indices, vertical_indices = candidates[:, 0], candidates[:, 1]
    dy_dx, y_intercept = np.moveaxis(horizontal_lines[horizontal_indices], -1, 0)[..., None]
    dx_dy, x_intercept = np.moveaxis(vertical_lines[vertical_indices], -1, 0)[:, :, None]
    x = (dx_dy * y_intercept + x_intercept) / np.maximum(1 - dx_dy * dy_dx, 1e-6)
    y = dy_dx * x + y_intercept
    quadrilaterals = np.stack([x, y], -1).reshape(-1, 4, 2)[:, [0, 1, 3, 2]]
    side_measurements = [
        _measure_sides(horizontal_support, horizontal_indices, x, config),
        _measure_sides(vertical_support, vertical_indices, y.swapaxes(1, 2), config),
    ]
    length, coverage, extension_coverage = np.concatenate(side_measurements, -1)
    is_outline = (
        _is_rectangle_in_view(quadrilaterals, thumbnail.shape, config)
        & (coverage.min(1) >= config.min_side_coverage)
        & (coverage.mean(1) >= config.min_outline_coverage)
        & (extension_coverage.mean(1) <= config.max_extension_coverage)
    )
    scores = (length * (3 * coverage - 2)).sum(1)  # the perimeter on edges, minus twice the remainder
    outlines = quadrilaterals[is_outline][np.argsort(-scores[is_outline])]
    corners = next((outline for outline in outlines if _has_uniform_border(thumbnail, outline, config)), None)
    if corners is None:
        return None
    to_image = make_resize_matrix(image.shape[1] / thumbnail.shape[1], image.shape[0] / thumbnail.shape[0])
    return sort_corners_clockwise(cv2.perspectiveTransform(corners[None], to_image)[0])


def sort_corners_clockwise(corners: Array) -> Array:
    """Return (4, 2) corners (x, y) in clockwise order, starting at the top left."""
    x, y = (corners - corners.mean(0)).T
    ordered = corners[np.argsort(np.arctan2(y, x))]
    return np.roll(ordered, -ordered.sum(1).argmin(), 0)


def compute_rectifying_homography(corners: Array, frame_shape: tuple[int, ...]) -> tuple[Array, Shape]:
    """Recover a rectangle's true aspect ratio from its perspective projection.

    Args:
        corners: (4, 2) corners (x, y) in pixels, clockwise from the top left.
        frame_shape: The image's shape. The principal point is assumed to be at its center.

    Returns:
        The (3, 3) homography from the rectified image to the original, and the rectified height and width.
    """
    unit_square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)
    center = (np.array(frame_shape[1::-1]) - 1) / 2
    diagonal = np.hypot(frame_shape[0], frame_shape[1])
    x_axis, y_axis, _ = cv2.getPerspectiveTransform(unit_square, to_float32((corners - center) / diagonal)).T
    # The sides are orthogonal in space. That determines the focal length, unless two sides are parallel in the image.
    with np.errstate(all="ignore"):
        focal_length = np.sqrt(-(x_axis[:2] @ y_axis[:2]) / (x_axis[2] * y_axis[2]))
    if not _MIN_FOCAL_LENGTH < focal_length < _MAX_FOCAL_LENGTH:
        focal_length = _DEFAULT_FOCAL_LENGTH
    to_camera = (1, 1, focal_length)
    aspect_ratio = float(np.linalg.norm(x_axis * to_camera) / np.linalg.norm(y_axis * to_camera))

    top, right, bottom, left = np.linalg.norm(corners - np.roll(corners, -1, 0), axis=1)
    height = (max(top, bottom) * max(left, right) / aspect_ratio) ** 0.5
    shape = max(1, round(height)), max(1, round(height * aspect_ratio))
    return cv2.getPerspectiveTransform(to_float32(unit_square * shape[::-1] - 0.5), to_float32(corners)), shape


def rectify_perspective(image: Array, homography: Array, shape: Shape, interpolation: int = cv2.INTER_CUBIC) -> Array:
    """Resample an image with the result of `compute_rectifying_homography`.

    Args:
        image: (H, W) or (H, W, 3).
        homography: (3, 3), from the output's pixels to the image's.
        shape: The output's height and width.
        interpolation: An OpenCV interpolation flag.

    Returns:
        The rectified image.
    """
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(image, homography, shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _fit_horizontal_lines(endpoints: Array, gradients: Array, config: OutlineConfig) -> tuple[Array, Array]:
    """Merge (S, 2, 2) segments into (L, 2) lines (slope, intercept), and return each line's edge support too."""
    extents = np.abs(endpoints[:, 1] - endpoints[:, 0])
    endpoints = endpoints[extents[:, 0] > extents[:, 1]]
    candidates: list[tuple[float, Array]] = []  # the total length of a line's segments, and the line
    while len(endpoints) and len(candidates) < 4 * _MAX_LINES_PER_AXIS:
        lengths = np.ptp(endpoints[..., 0], axis=1)
        longest = endpoints[lengths.argmax()]
        seed_line = np.polyfit(longest[:, 0], longest[:, 1], 1)
        distances = np.abs(np.polyval(seed_line, endpoints[..., 0]) - endpoints[..., 1]).max(1)
        is_collinear = distances < _MAX_LINE_DISTANCE_PX
        x, y = endpoints[is_collinear].reshape(-1, 2).T
        candidates.append((lengths[is_collinear].sum(), np.polyfit(x, y, 1, w=lengths[is_collinear].repeat(2))))
        endpoints = endpoints[~is_collinear]
    candidates.sort(key=lambda candidate: -candidate[0])
    lines = np.array([line for _, line in candidates[:_MAX_LINES_PER_AXIS]]).reshape(-1, 2)
    return lines, np.array([_compute_edge_support(gradients, slope, intercept, config) for slope, intercept in lines])


def _compute_edge_support(gradients: Array, slope: float, intercept: float, config: OutlineConfig) -> Array:
    """Return the (W,) cumulative count of columns in which a line follows an edge of (C, H, W, 2) gradients."""
    x = np.arange(gradients.shape[2])
    y = np.rint(slope * x + intercept + np.arange(-1, 2)[:, None]).astype(int).clip(0, gradients.shape[1] - 1)
    line_gradients = gradients[:, y, x] / np.hypot(slope, 1)
    steps = line_gradients @ (-slope, 1)  # (C, 3 offsets, W)
    normal_gradient = np.linalg.norm(steps, axis=0)
    tangent_gradient = np.linalg.norm(line_gradients @ (1, slope), axis=0)
    directions = steps / (normal_gradient + 1e-12)
    coherence = np.maximum(
        *((directions * np.roll(directions, sign * _COHERENCE_LAG_PX, -1)).sum(0) for sign in (-1, 1))
    )
    is_edge = (
        (np.abs(steps).max(0) > config.min_edge_gradient)
        & (normal_gradient > config.min_normal_gradient_ratio * tangent_gradient)
        & (coherence > config.min_edge_coherence)
    )
    return np.cumsum(is_edge[normal_gradient.argmax(0), x])


def _measure_sides(support: Array, line_indices: Array, endpoints: Array, config: OutlineConfig) -> Array:
    """Measure two parallel sides of each of Q candidates.

    Args:
        support: (L, W), each line's cumulative edge count.
        line_indices: (Q, 2), the line of each side.
        endpoints: (Q, 2, 2), the coordinates at which each side ends.
        config: The thresholds.

    Returns:
        (3, Q, 2): each side's length, the fraction of it on an edge, and that fraction beyond its ends.
    """
    start, stop = endpoints.min(-1), endpoints.max(-1)
    length = np.maximum(stop - start, 1)
    margin = config.extension_fraction * length
    positions = np.rint([start - margin, start, stop, stop + margin]).clip(0, support.shape[1] - 1).astype(int)
    before, within, after = np.diff(support[line_indices, positions], axis=0)
    return np.array([length, within / length, (before + after) / (2 * margin)])


def _is_rectangle_in_view(quadrilaterals: Array, shape: tuple[int, ...], config: OutlineConfig) -> Array:
    """Return which of (Q, 4, 2) `quadrilaterals` can be large rectangles, seen whole, frontally and at the center."""
    sides = np.roll(quadrilaterals, -1, 1) - quadrilaterals
    lengths = np.linalg.norm(sides, axis=-1) + 1e-9
    directions = sides / lengths[..., None]
    cosines = (directions * np.roll(directions, 1, 1)).sum(-1)
    center_sides = np.linalg.det(np.stack([sides, np.array(shape[1::-1]) / 2 - quadrilaterals], -1))
    diagonals = quadrilaterals[:, 2:] - quadrilaterals[:, :2]
    return (
        (np.abs(quadrilaterals / shape[1::-1] - 0.5) <= 0.5).all((1, 2))
        & (np.abs(np.linalg.det(diagonals)) / 2 >= config.min_area_fraction * shape[0] * shape[1])
        & (lengths <= config.max_side_ratio * np.roll(lengths, 2, 1)).all(1)
        & (lengths <= config.max_aspect_ratio * np.roll(lengths, 1, 1)).all(1)
        & (np.abs(np.sign(center_sides).sum(1)) == 4)
        & (np.abs(cosines) <= config.max_corner_cosine).all(1)
    )


def _has_uniform_border(image: Array, corners: Array, config: OutlineConfig) -> bool:
    """Return whether an (H, W, C) `image` has one color along the inside or the outside of (4, 2) `corners`."""
    sides = np.roll(corners, -1, 0) - corners
    normals = sides[:, ::-1] * (1, -1) / np.linalg.norm(sides, axis=1, keepdims=True)
    points = corners + np.linspace(0.05, 0.95, _BORDER_SAMPLES_PER_SIDE)[:, None, None] * sides
    for distance in (-_BORDER_DISTANCE_PX, _BORDER_DISTANCE_PX):
        x, y = np.rint(points + distance * normals).clip(0, np.array(image.shape[1::-1]) - 1).astype(int).T
        colors = np.atleast_3d(image)[y, x]  # (4 sides, samples, C)
        deviations = np.abs(colors - np.median(colors, (0, 1))).max(-1)
        if np.quantile(deviations, 2 / 3, axis=1).max() <= config.max_border_deviation:
            return True
    return False
