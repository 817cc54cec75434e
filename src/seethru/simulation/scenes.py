"""Complete light-field scenes: a furnished room, and a drone's flight over a forest."""

from dataclasses import replace

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.fork_safety import block_forks
from seethru._core.geometry import Poses
from seethru._core.options import validate_positive_integer
from seethru._imgproc.filters import apply_gaussian_blur
from seethru._lightfield.projection import compute_pose_disparity_scale
from seethru.simulation import occluders
from seethru.simulation.light_fields import Layer, SimulatedField, render_light_field
from seethru.simulation.pictures import COLOR_IMAGE_NAMES, picture

GROUND_DISTANCE_MM = 40_000.0
"""In `forest_flight`, the distance from the central camera to the ground, along the optical axis."""
_CANOPY_DISTANCES_MM = np.linspace(31_000, 22_000, 7)


@block_forks
def room(
    shape: tuple[int, int], *, far: float = -1.0, near: float = 1.0, plain: bool = False, seed: int = 0
) -> list[Layer]:
    """Generate a room: a slanted wall, a floor, and two or three opaque objects on the floor.

    Args:
        shape: A view's height and width.
        far: The wall's disparity, in pixels per view step.
        near: The floor's disparity at the view's lower edge.
        plain: Make the wall and the floor textureless, with only shading, shadows and a specular highlight.
        seed: The random seed for the layout and the textures.

    Returns:
        RGB layers for `render_light_field`, far to near.

    Examples:
        >>> from seethru.simulation import render_light_field
        >>> render_light_field(room((48, 64)), shape=(48, 64), grid=(3, 3)).disparity.shape
        (48, 64)
    """
    rng = np.random.default_rng(seed)
    height, width = shape
    size = min(shape)
    disparity_range = near - far
    canvas_shape = 3 * height // 2, 3 * width // 2
    y, x = np.indices(canvas_shape, np.float32) - np.array(canvas_shape, np.float32)[:, None, None] // 2
    texture_names = rng.permutation(COLOR_IMAGE_NAMES[:6]).tolist()
    horizon_y = rng.uniform(0.08, 0.22) * height  # where the floor meets the wall
    floor_height = height / 2 - horizon_y
    slant_x = rng.uniform(-0.2, 0.2) * disparity_range / width
    floor_slant_y = disparity_range / floor_height

    objects = []
    shadow_mask = np.zeros(canvas_shape, np.float32)
    for base_y in np.sort(rng.uniform(0.3, 0.85, rng.integers(2, 4))) * floor_height + horizon_y:
        center_x = rng.uniform(-0.35, 0.35) * width
        radius_x, radius_y = rng.uniform((0.1, 0.15), (0.17, 0.28)) * size
        norm_order = int(rng.choice([2, 8]))  # an ellipse or a rounded rectangle
        distance = np.linalg.norm([(x - center_x) / radius_x, (y - base_y) / radius_y + 1], norm_order, axis=0)
        opacity = ((1 - distance) * radius_x + 0.5).clip(0, 1).astype(np.float32)
        disparity = far + slant_x * center_x + floor_slant_y * (base_y - horizon_y)
        texture = picture(texture_names.pop(), canvas_shape)
        objects.append(Layer(texture, disparity, opacity=opacity, slant=(slant_x, 0)))
        contact_shadow = np.hypot((x - center_x - 0.08 * size) / radius_x, (y - base_y) / (0.04 * size)) < 1
        cast_shadow = np.roll(opacity, round(0.12 * size), 1) * (y < base_y)
        shadow_mask = np.maximum(shadow_mask, np.maximum(cast_shadow, contact_shadow))
    shading = 1 - 0.4 * apply_gaussian_blur(shadow_mask, 0.015 * size)[..., None]

    if plain:
        wall, floor = (_make_shaded_surface(x / size, y / size, rng) for _ in range(2))
    else:
        wall = picture(texture_names.pop(), canvas_shape)
        floor = occluders.texture(canvas_shape, tint=(0.5, 0.42, 0.3), contrast=0.2, seed=seed)
    floor_opacity = (y - horizon_y + 0.5).clip(0, 1)
    floor_disparity = far - floor_slant_y * horizon_y
    layers = [
        Layer(wall * shading, far, slant=(slant_x, 0)),
        Layer(floor * shading * 0.8, floor_disparity, opacity=floor_opacity, slant=(slant_x, floor_slant_y)),
    ]
    if plain:
        # A specular highlight is a mirror image, so its disparity is that of a point behind the floor.
        center = round(rng.uniform(0.3, 0.7) * canvas_shape[1]), round(0.75 * canvas_shape[0])
        highlight = cv2.circle(np.zeros(canvas_shape, np.float32), center, round(0.03 * size), 0.5, -1)
        highlight_opacity = apply_gaussian_blur(highlight, 0.02 * size) * floor_opacity
        layers.append(Layer(np.ones((*canvas_shape, 3), np.float32), far, opacity=highlight_opacity))
    return layers + objects


def _make_shaded_surface(x: Array, y: Array, rng: np.random.Generator) -> Array:
    """Return a uniform color whose illumination falls off around a random point."""
    falloff = 1 / (1 + 0.5 * ((x - rng.uniform(-0.5, 0.5)) ** 2 + (y - rng.uniform(-0.5, 0.5)) ** 2))
    return np.multiply.outer(falloff, rng.uniform(0.4, 0.7) * rng.uniform(0.85, 1, 3)).astype(np.float32)


@block_forks
def forest_flight(
    *,
    shape: tuple[int, int] = (256, 256),
    views: int = 11,
    cover: float = 0.75,
    slope: float = 0.1,
    pose_error: float = 0.0,
    noise: float = 0.005,
    seed: int = 0,
) -> SimulatedField:
    """Simulate posed thermal views, about 1 m apart, of four warm bodies on the ground under a canopy 22 to 31 m away.

    Args:
        shape: A view's height and width.
        views: The number of views.
        cover: The approximate fraction of the ground that the canopy occludes in one view.
        slope: The ground's gradient, in a random direction.
        pose_error: The standard deviation of the rotation error in the returned poses, in pixels.
        noise: The standard deviation of the sensor's noise, where 1 is white.
        seed: The random seed for the forest, the flight path and the errors.

    Examples:
        >>> forest_flight(shape=(48, 64), views=3).field.views.shape
        (1, 3, 48, 64)
    """
    validate_positive_integer(views=views, height=shape[0], width=shape[1])
    rng = np.random.default_rng(seed)
    height, width = shape
    focal_length = 1.3 * width  # pixels
    scale = min(shape) / 256
    reference_index = views // 2
    nominal_positions = np.column_stack([np.arange(views) - reference_index, np.zeros((views, 2))])
    positions = nominal_positions + rng.normal(0, 0.08, (views, 3))
    intrinsics = np.array([[focal_length, 0, (width - 1) / 2], [0, focal_length, (height - 1) / 2], [0, 0, 1]])
    rotation_vectors = rng.normal(0, 0.015, (views, 3))
    rotation_errors = rng.normal(0, pose_error / focal_length, (views, 3))
    rotation_errors[reference_index] = 0
    true_poses = _build_poses(positions, rotation_vectors, intrinsics)
    measured_poses = _build_poses(positions, rotation_vectors + rotation_errors, intrinsics)
    disparity_scale = compute_pose_disparity_scale(true_poses, reference_index)
    canvas_shape = height + height // 2, width + round(focal_length * views / 18)

    ground_level = rng.uniform(0.2, 0.35)
    ground = occluders.texture(canvas_shape, tint=ground_level, contrast=0.15, grain=max(3 * scale, 1), seed=seed)
    body_axes = round(6 * scale), round(3 * scale)
    for center in (np.array(canvas_shape) / 2 + rng.uniform(-0.35, 0.35, (4, 2)) * shape).astype(int):
        cv2.ellipse(ground, center[::-1].tolist(), body_axes, rng.uniform(0, 180), 0, 360, 0.9, -1)
    ground_disparity = disparity_scale / GROUND_DISTANCE_MM
    slant = ground_disparity * slope / focal_length * np.exp(2j * np.pi * rng.random())
    scene = [Layer(ground, ground_disparity, slant=(slant.real, slant.imag))]

    # Each canopy layer is sparse foliage within a contour of the height map, so crowns narrow toward the top.
    height_map = occluders.texture(canvas_shape, tint=0.5, contrast=0.2, grain=max(14 * scale, 1), seed=seed + 1)
    canopy_layers = []
    for index, z_mm in enumerate(_CANOPY_DISTANCES_MM):
        crown_mask = height_map > np.quantile(height_map, 0.8 * index / len(_CANOPY_DISTANCES_MM) + (1 - cover) / 3)
        layer_seed = int(rng.integers(1 << 30))
        foliage = occluders.leaves(canvas_shape, cover=0.5 * cover**2, size=max(9 * scale, 2), seed=layer_seed)
        texture = occluders.texture(canvas_shape, tint=0.35 + 0.04 * index, contrast=0.25, grain=2, seed=layer_seed)
        canopy_layers.append(Layer(texture, disparity_scale / z_mm, opacity=foliage * crown_mask))
    simulated = render_light_field(scene, canopy_layers, shape=shape, geometry=true_poses, noise=noise, seed=seed)
    return replace(simulated, field=replace(simulated.field, geometry=measured_poses))


def _build_poses(positions: Array, rotation_vectors: Array, intrinsics: Array) -> Poses:
    """Build poses from (N, 3) camera positions in meters and (N, 3) Rodrigues vectors."""
    rotations = np.array([cv2.Rodrigues(vector)[0] for vector in rotation_vectors])
    translations = -rotations @ positions[..., None]
    return Poses(world_to_camera=np.concatenate([rotations, translations], 2), intrinsics=intrinsics)
