"""Frames from a handheld camera that moves past an occluder or a window, with ground truth."""

from dataclasses import dataclass
from typing import Literal, get_args

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.options import validate_positive_integer
from seethru._core.srgb import from_linear, to_linear
from seethru._imgproc.warping import make_pixel_grid
from seethru.simulation.occluders import fence, leaves, texture
from seethru.simulation.pictures import picture

SimulatedObstruction = Literal["fence", "leaves", "reflection", "none"]

_BORDER_FRACTION = 0.15  # of the frame width; surfaces extend this far beyond the frame, and are mirrored after that
_INTERSECTION_ITERATIONS = 3  # fixed-point steps to intersect a ray with a surface of varying disparity


@dataclass(frozen=True, eq=False)
class SimulatedSweep:
    """A generated sweep. Images are float32 in [0, 1], sRGB-encoded. The ground truth is for frame `N // 2`.

    Attributes:
        frames: (N, H, W[, 3]).
        scene: (H, W[, 3]), the reference frame without the obstruction.
        obstruction: The occluder's (H, W) opacity, or the (H, W[, 3]) reflection.
    """

    frames: Array
    scene: Array
    obstruction: Array


@block_forks
def handheld_sweep(
    obstruction: SimulatedObstruction = "fence",
    *,
    scene: str = "motorcycle",
    reflected: str = "astronaut",
    shape: tuple[int, int] = (240, 320),
    frames: int = 5,
    travel: float = 0.14,
    direction: float = 10,
    depth: float = 0.15,
    front_depth: float = 0.1,
    strength: float = 0.2,
    shake: float = 0.7,
    exposure: float = 0.1,
    noise: float = 0.004,
    colour: bool = True,
    seed: int = 0,
) -> SimulatedSweep:
    """Simulate a handheld camera that moves past a three-dimensional scene behind an obstruction.

    Args:
        obstruction: "fence", "leaves", "reflection" or "none".
        scene: The bundled picture behind the obstruction.
        reflected: The bundled picture that the window reflects.
        shape: A frame's height and width.
        frames: The number of frames.
        travel: The obstruction's total displacement relative to the scene, as a fraction of the frame width.
        direction: The camera's heading in degrees from the horizontal. The path has some random jitter.
        depth: The parallax within the scene, as a fraction of `travel`. The scene is a slanted, uneven surface
            with an object in front of it.
        front_depth: The parallax within the obstruction, as a fraction of `travel`.
        strength: The window's reflectance, from 0 to 1.
        shake: The standard deviation, in degrees, of the camera's rotation about each axis.
        exposure: The standard deviation of the exposure, in stops.
        noise: The standard deviation of the sensor's noise.
        colour: Return RGB rather than grayscale.
        seed: The random seed for the path, the depths and the occluder.

    Examples:
        >>> handheld_sweep("reflection", shape=(60, 80), frames=3).frames.shape
        (3, 60, 80, 3)
    """
    if obstruction not in get_args(SimulatedObstruction):
        raise InputError(f"obstruction must be one of {', '.join(get_args(SimulatedObstruction))}, not {obstruction!r}")
    validate_positive_integer(frames=frames, height=shape[0], width=shape[1])
    rng = np.random.default_rng(seed)
    border = round(_BORDER_FRACTION * shape[1])
    canvas_shape = (shape[0] + 2 * border, shape[1] + 2 * border)
    background = _Surface(
        image=picture(scene, canvas_shape),
        opacity=np.ones(canvas_shape, np.float32),
        disparity=depth * 0.6 * _generate_height_map(canvas_shape, rng),
    )
    scene_object = _Surface(
        image=picture("cat", canvas_shape),
        opacity=_generate_disc_mask(canvas_shape, rng) * (depth > 0),
        disparity=np.full(canvas_shape, depth, np.float32),
    )
    foreground = _make_obstruction(obstruction, reflected, canvas_shape, front_depth, strength, rng)
    is_reflection = obstruction == "reflection"

    images = []
    for index, translation in enumerate(_generate_camera_path(frames, travel * shape[1], direction, rng)):
        is_perturbed = index != frames // 2  # the reference frame has no rotation and no exposure change
        rays = _compute_rotation_map(shape, is_perturbed * np.radians(shake) * rng.standard_normal(3)) + border
        radiance = np.zeros((*shape, 3), np.float32)
        for surface in (background, scene_object):
            color, opacity = surface.render(rays, translation)
            radiance += opacity * (color - radiance)
        color, opacity = foreground.render(rays, translation)
        if not is_perturbed:
            true_scene = from_linear(radiance, "srgb")
            true_obstruction = from_linear(opacity * color, "srgb") if is_reflection else opacity[..., 0]
        radiance = radiance + opacity * (color if is_reflection else color - radiance)
        gain = 2 ** (is_perturbed * exposure * rng.standard_normal())
        encoded = from_linear(radiance * gain, "srgb")
        images.append((encoded + noise * rng.standard_normal(encoded.shape)).clip(0, 1).astype(np.float32))

    stack = np.stack(images)
    if colour:
        return SimulatedSweep(stack, true_scene, true_obstruction)
    if is_reflection:
        true_obstruction = true_obstruction.mean(-1)
    return SimulatedSweep(stack.mean(-1), true_scene.mean(-1), true_obstruction)


@dataclass(frozen=True, eq=False)
class _Surface:
    """An sRGB image with per-pixel opacity and disparity. A disparity of 1 moves as far as the camera does."""

    image: Array
    opacity: Array
    disparity: Array

    def render(self, rays: Array, translation: Array) -> tuple[Array, Array]:
        """Return the (H, W, 3) linear color and (H, W, 1) opacity along `rays` from a camera at `translation`."""
        coordinates = rays
        for _ in range(_INTERSECTION_ITERATIONS):
            coordinates = rays + _sample_bicubic(self.disparity, coordinates)[..., None] * translation
        color = to_linear(_sample_bicubic(self.image, coordinates).clip(0, 1), "srgb")
        opacity = _sample_bicubic(self.opacity, coordinates).clip(0, 1)
        return color, opacity[..., None]


def _sample_bicubic(image: Array, coordinates: Array) -> Array:
    return cv2.remap(image, coordinates, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


def _make_obstruction(
    obstruction: SimulatedObstruction,
    reflected_name: str,
    shape: tuple[int, int],
    disparity_range: float,
    reflectance: float,
    rng: np.random.Generator,
) -> _Surface:
    """Generate the foreground surface. For "none" it is a transparent fence, so the random draws are the same."""
    seed = int(rng.integers(2**31))
    width = shape[1]
    disparity = 1 + disparity_range * (_generate_height_map(shape, rng) - 0.5)
    if obstruction == "reflection":
        # A mirror image is usually farther away than the scene behind the glass, and out of focus.
        image = cv2.GaussianBlur(picture(reflected_name, shape), (0, 0), width / 600)
        return _Surface(image, np.full(shape, reflectance, np.float32), -disparity)
    if obstruction == "leaves":
        image = texture(shape, seed=seed)
        opacity = leaves(shape, cover=0.22, size=width / 18, seed=seed)
    else:
        image = texture(shape, tint=(0.55, 0.56, 0.6), contrast=0.2, seed=seed)
        wires = fence(shape, spacing=width * rng.uniform(0.09, 0.13), thickness=width / 90, angle=rng.uniform(35, 55))
        deformation = width / 40 * np.dstack([_generate_height_map(shape, rng), _generate_height_map(shape, rng)])
        opacity = _sample_bicubic(wires, make_pixel_grid(shape) + deformation)
    return _Surface(image, cv2.GaussianBlur(opacity, (0, 0), width / 700) * (obstruction != "none"), disparity)


def _generate_height_map(shape: tuple[int, int], rng: np.random.Generator) -> Array:
    """Return smooth noise plus a vertical ramp, normalized to [0, 1]."""
    heights = cv2.resize(rng.random((3, 4), np.float32), shape[::-1], interpolation=cv2.INTER_CUBIC)
    heights += np.linspace(0, 1, shape[0], dtype=np.float32)[:, None]
    return (heights - heights.min()) / np.ptp(heights)


def _generate_disc_mask(shape: tuple[int, int], rng: np.random.Generator) -> Array:
    y, x = np.indices(shape, np.float32)
    distance = np.hypot(x - rng.uniform(0.25, 0.75) * shape[1], y - 0.75 * shape[0])
    return (0.17 * shape[0] - distance).clip(0, 1)


def _generate_camera_path(frame_count: int, length: float, direction: float, rng: np.random.Generator) -> Array:
    """Return (frame_count, 2) jittered positions relative to the reference frame, in pixels of obstruction parallax."""
    jitter = 0.15 / frame_count * (rng.standard_normal(frame_count) + 1j * rng.standard_normal(frame_count))
    positions = length * (np.linspace(0, 1, frame_count) + jitter) * np.exp(1j * np.radians(direction))
    positions -= positions[frame_count // 2]
    return np.stack([positions.real, positions.imag], -1).astype(np.float32)


def _compute_rotation_map(shape: tuple[int, int], rotation_vector: Array) -> Array:
    """Return the (H, W, 2) reference-frame coordinates of a rotated camera's pixels, for a 53-degree field of view."""
    height, width = shape
    intrinsics = np.array([[width, 0, (width - 1) / 2], [0, width, (height - 1) / 2], [0, 0, 1]])
    homography = intrinsics @ cv2.Rodrigues(rotation_vector)[0] @ np.linalg.inv(intrinsics)
    return cv2.perspectiveTransform(make_pixel_grid(shape), homography)
