"""Random numbers, fields and masks for one scene.

Fields and masks are (H, W, 1) float32. Lengths are in normalized units: a square frame spans -1 to 1.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.filters import apply_gaussian_blur


class SceneSampler:
    """The random number generator, source images and coordinate grid of one scene.

    Attributes:
        source_images: (H, W, 3) uint8 photographs to build scenes from.
        shape: The frame's height and width in pixels.
        rng: The generator behind every random draw.
        pixels_per_unit: Pixels per normalized unit.
        x: (1, W, 1) horizontal coordinates, in normalized units from the frame's center.
        y: (H, 1, 1) vertical coordinates, in the same units.
    """

    def __init__(self, source_images: Sequence[Array], shape: tuple[int, int], seed: int | Sequence[int]) -> None:
        self.source_images = source_images
        self.shape = shape
        self.rng = np.random.default_rng(seed)
        self.pixels_per_unit = math.sqrt(shape[0] * shape[1]) / 2
        y, x = ((np.arange(side, dtype=np.float32) - (side - 1) / 2) / self.pixels_per_unit for side in shape)
        self.x = x[None, :, None]
        self.y = y[:, None, None]

    def sample_bernoulli(self, probability: float) -> bool:
        """Return True with `probability`."""
        return bool(self.rng.random() < probability)

    def sample_uniform(self, low: float, high: float) -> float:
        """Return a value that is uniform in [low, high)."""
        return float(self.rng.uniform(low, high))

    def sample_log_uniform(self, low: float, high: float) -> float:
        """Return a value in [low, high) whose logarithm is uniform."""
        return math.exp(self.sample_uniform(math.log(low), math.log(high)))

    def sample_normal(self) -> float:
        """Return a standard normal value."""
        return float(self.rng.normal())

    def sample_normal_array(self, *shape: int) -> Array:
        """Return a float32 array of standard normal values."""
        return self.rng.standard_normal(shape, np.float32)

    def sample_color_gains(self, log_std: float) -> Array:
        """Return (3,) log-normal RGB gains. They vary mostly along the red-blue axis, as illuminants do."""
        temperature_shift = self.sample_normal() * np.array([1, 0, -1], np.float32)
        return np.exp(log_std * (temperature_shift + 0.5 * self.sample_normal_array(3)))

    def sample_smooth_field(self, knot_count: int) -> Array:
        """Return a field of about unit variance, interpolated from `knot_count` values per two normalized units."""
        knot_shape = (max(2, round(knot_count * side / (2 * self.pixels_per_unit))) for side in self.shape)
        knots = self.sample_normal_array(*knot_shape)
        return cv2.resize(knots, self.shape[::-1], interpolation=cv2.INTER_CUBIC)[..., None]

    def sample_rotated_coordinates(self, angle: float, max_offset: float = 0.9) -> tuple[Array, Array]:
        """Return coordinates along and perpendicular to `angle` (radians), with an origin within `max_offset`."""
        x = self.x - self.sample_uniform(-max_offset, max_offset)
        y = self.y - self.sample_uniform(-max_offset, max_offset)
        return x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle)

    def sample_box_mask(self, half_width: float, half_height: float, angle: float, max_offset: float = 0.9) -> Array:
        """Return the mask of a rectangle that is rotated by `angle` (radians) and centered within `max_offset`."""
        return self.sample_framed_box_masks(half_width, half_height, angle, max_offset)[0]

    def sample_framed_box_masks(
        self, half_width: float, half_height: float, angle: float, max_offset: float = 0.9
    ) -> list[Array]:
        """Return the mask of a rectangle, as `sample_box_mask` does, and that of the rectangle plus a border."""
        u, v = self.sample_rotated_coordinates(angle, max_offset)
        signed_distance = np.minimum(half_width - abs(u), half_height - abs(v))
        border_width = self.sample_log_uniform(0.01, 0.07)
        return [((signed_distance + margin) * self.pixels_per_unit + 0.5).clip(0, 1) for margin in (0, border_width)]

    def sample_blob_mask(self) -> Array:
        """Return the mask of a large region with a sharp, irregular boundary."""
        field = self.sample_smooth_field(4) + 0.15 * self.sample_smooth_field(14)
        threshold = self.sample_uniform(-0.3, 0.8)
        return ((field - threshold) * 0.6 * self.pixels_per_unit).clip(0, 1)

    def sample_silhouette_mask(self) -> Array:
        """Return the mask of an upright, irregular ellipse that approximates a person."""
        u, v = self.sample_rotated_coordinates(0.15 * self.sample_normal())
        half_height = self.sample_uniform(0.12, 0.7)
        aspect_ratio = self.sample_uniform(0.25, 0.6)
        radius = np.hypot(u / aspect_ratio, v) * (1 + 0.15 * self.sample_smooth_field(16))
        return ((half_height - radius) * 0.4 * self.pixels_per_unit).clip(0, 1)

    def sample_material_field(self, radiance: Array) -> Array:
        """Return a field in [-1, 1] that changes where the (H, W, 3) `radiance` does, as material and depth do."""
        projection = np.log(radiance + 0.01) @ self.sample_normal_array(3, 1)
        return np.tanh(projection - projection.mean() + self.sample_smooth_field(3))

    def blur_image(self, image: Array, sigma: float) -> Array:
        """Apply a Gaussian blur. `sigma` is in hundredths of a normalized unit, so it scales with the frame."""
        return apply_gaussian_blur(image, max(sigma * self.pixels_per_unit / 100, 0.1))

    def warp_image(self, image: Array, dx: Array | float, dy: Array | float) -> Array:
        """Sample an (H, W, C) image at (x + dx, y + dy), in normalized units, with mirrored borders."""
        height, width = self.shape
        map_x = (self.x + dx) * self.pixels_per_unit + (width - 1) / 2
        map_y = (self.y + dy) * self.pixels_per_unit + (height - 1) / 2
        maps = [np.broadcast_to(coordinates, (height, width, 1)).astype(np.float32) for coordinates in (map_x, map_y)]
        return cv2.remap(image, *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT).reshape(image.shape)


def blend_alpha(background: Array, foreground: Array | float, alpha: Array | float) -> Array:
    """Return `foreground` composited over `background` with opacity `alpha`. All three are broadcast."""
    return background + (foreground - background) * alpha
