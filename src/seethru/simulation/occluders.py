"""Procedural occluders.

`fence`, `leaves` and `tree` return an antialiased (H, W) float32 opacity in [0, 1]. `texture` generates its color.
"""

import math

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks

_OVERSAMPLING = 3  # shapes are drawn this many times larger and then downsampled, which antialiases their edges
_LEAF_AREA = 0.29  # mean area of a leaf, as a fraction of its squared nominal length
_TREE_DEPTH = 5  # levels of branching
# A leaf of length 2, bounded by two parabolas. Points in this module are complex numbers x + iy.
_LEAF_AXIS_SAMPLES = np.linspace(-1, 1, 9)
_LEAF_OUTLINE = np.concatenate([_LEAF_AXIS_SAMPLES, _LEAF_AXIS_SAMPLES[::-1]]) + 0.42j * np.concatenate(
    [1 - _LEAF_AXIS_SAMPLES**2, _LEAF_AXIS_SAMPLES**2 - 1]
)


@block_forks
def fence(shape: tuple[int, int], *, spacing: float = 32, thickness: float = 5, angle: float = 45) -> Array:
    """Generate the opacity of two sets of straight wires that cross at right angles.

    Args:
        shape: Height and width in pixels.
        spacing: The distance between adjacent wires' centers, in pixels.
        thickness: A wire's width in pixels.
        angle: Degrees from the horizontal; 45 is chain link, 0 a grille.

    Returns:
        (H, W) float32 in [0, 1].
    """
    if not 0 < thickness < spacing:
        raise InputError(f"thickness must be between 0 and the spacing of {spacing}, not {thickness!r}")
    y, x = np.indices(shape, np.float32)
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    rotated_coordinates = x * cos + y * sin, y * cos - x * sin
    wire_distance = np.minimum(*(np.abs(coordinate % spacing - spacing / 2) for coordinate in rotated_coordinates))
    return (thickness / 2 + 0.5 - wire_distance).clip(0, 1)


@block_forks
def leaves(shape: tuple[int, int], *, cover: float = 0.35, size: float = 24, seed: int = 0) -> Array:
    """Generate the opacity of randomly scattered leaves.

    Args:
        shape: Height and width in pixels.
        cover: The expected fraction of the image that is occluded.
        size: The mean length of a leaf, in pixels.
        seed: The random seed.

    Returns:
        (H, W) float32 in [0, 1].
    """
    if not 0 <= cover < 1 or size < 1:
        raise InputError(f"cover must be from 0 to below 1 and size at least 1, not {cover!r} and {size!r}")
    rng = np.random.default_rng(seed)
    canvas = _create_canvas(shape)
    # Leaves also fall just outside the frame, so that coverage is uniform up to the border.
    height, width = shape[0] + size, shape[1] + size
    leaf_area = _LEAF_AREA * size**2
    for _ in range(round(-math.log(1 - cover) * height * width / leaf_area)):
        center = complex(rng.uniform(0, width), rng.uniform(0, height)) - size * (0.5 + 0.5j)
        _draw_leaf(canvas, center, size, rng)
    return _downsample_to_opacity(canvas, shape)


@block_forks
def tree(shape: tuple[int, int], *, foliage: float = 0.5, seed: int = 0) -> Array:
    """Generate the opacity of a branching tree whose trunk starts at the image's lower edge.

    Args:
        shape: Height and width in pixels.
        foliage: The probability that an outer branch has a leaf, from 0 to 1.
        seed: The random seed.

    Returns:
        (H, W) float32 in [0, 1].
    """
    rng = np.random.default_rng(seed)
    canvas = _create_canvas(shape)
    height, width = shape
    aspect_ratio = width / height
    size = min(shape)

    def draw_branch(start: complex, angle: float, length: float, thickness: float, depth: int) -> None:
        end = start + length * complex(aspect_ratio * math.sin(angle), -math.cos(angle))
        end_points = _to_canvas_coordinates(np.array([start, end])).tolist()
        cv2.line(canvas, *end_points, 255, max(1, round(thickness * _OVERSAMPLING)))
        if depth <= 1 and rng.random() < foliage:
            _draw_leaf(canvas, end, 0.075 * size, rng)
        if depth:
            # One branch continues from the tip. Two side branches start lower, which fills the crown's interior.
            draw_branch(end, angle + rng.uniform(-0.3, 0.3), 0.72 * length, 0.68 * thickness, depth - 1)
            for side in (-1, 1):
                branch_start = start + rng.uniform(0.55, 1) * (end - start)
                branch_angle = side * rng.uniform(0.6, 1.05)
                draw_branch(
                    branch_start, angle + branch_angle, length * rng.uniform(0.5, 0.68), 0.5 * thickness, depth - 1
                )

    draw_branch(complex(width / 2, height), rng.uniform(-0.05, 0.05), 0.32 * height, 0.07 * size, _TREE_DEPTH)
    return _downsample_to_opacity(canvas, shape)


@block_forks
def texture(
    shape: tuple[int, int],
    *,
    tint: float | tuple[float, float, float] = (0.24, 0.42, 0.16),
    contrast: float = 0.35,
    grain: float = 4,
    seed: int = 0,
) -> Array:
    """Generate a surface texture as the sum of three scales of smooth noise.

    Args:
        shape: Height and width in pixels.
        tint: The mean color as RGB, leaf green by default; a scalar gives a grayscale image.
        contrast: The standard deviation of the brightness, as a fraction of its mean.
        grain: The size in pixels of the finest detail.
        seed: The random seed.

    Returns:
        (H, W, 3) or (H, W) float32 in [0, 1].
    """
    rng = np.random.default_rng(seed)
    pattern = np.zeros(shape, np.float32)
    for cell_size in (grain, 3 * grain, 9 * grain):
        coarse = rng.standard_normal([math.ceil(side / cell_size) + 1 for side in shape], np.float32)
        pattern += cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)
    brightness = 1 + contrast * (pattern - pattern.mean()) / max(pattern.std(), 1e-6)
    return np.multiply.outer(brightness, np.asarray(tint, np.float32)).clip(0, 1)


def _create_canvas(shape: tuple[int, int]) -> Array:
    return np.zeros((shape[0] * _OVERSAMPLING, shape[1] * _OVERSAMPLING), np.uint8)


def _to_canvas_coordinates(points: Array) -> Array:
    """Convert N complex points x + iy to (N, 2) integer coordinates on the oversampled canvas."""
    return np.round(np.stack([points.real, points.imag], -1) * _OVERSAMPLING).astype(np.int32)


def _draw_leaf(canvas: Array, center: complex, size: float, rng: np.random.Generator) -> None:
    half_length = size / 2 * rng.uniform(0.7, 1.3) * np.exp(1j * rng.uniform(0, np.pi))
    cv2.fillConvexPoly(canvas, _to_canvas_coordinates(center + half_length * _LEAF_OUTLINE), 255)


def _downsample_to_opacity(canvas: Array, shape: tuple[int, int]) -> Array:
    return cv2.resize(canvas, (shape[1], shape[0]), interpolation=cv2.INTER_AREA) / np.float32(255)
