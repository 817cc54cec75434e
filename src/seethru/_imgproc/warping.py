"""Windows of a frame, coordinate transforms, polynomial warps and Lanczos resampling.

Pixel coordinates are (x, y), and the first pixel's center is (0, 0).
"""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array, Shape, normalize_to_float
from seethru._core.threads import map_row_bands

AFFINE_TERM_COUNT = 3
QUADRATIC_TERM_COUNT = 6
CUBIC_TERM_COUNT = 10
MAX_REMAP_SIDE = 32766
"""The largest image side that `cv2.remap` accepts, in pixels."""

# The exponents of x and y in each term of a cubic, in order of increasing degree.
_MONOMIAL_EXPONENTS = np.array([(degree - y_power, y_power) for degree in range(4) for y_power in range(degree + 1)])
_LANCZOS_RADIUS = 4
_WARP_BAND_HEIGHT = 64


@dataclass(frozen=True)
class Window:
    """A rectangular region of a frame.

    Attributes:
        top: Its first row in the frame.
        left: Its first column.
        shape: Its height and width.
        frame_shape: The frame's height and width.
    """

    top: int
    left: int
    shape: Shape
    frame_shape: Shape

    @classmethod
    def from_frame_shape(cls, shape: tuple[int, ...]) -> "Window":
        """Return the window that covers an entire frame."""
        return cls(0, 0, (shape[0], shape[1]), (shape[0], shape[1]))

    def slice_rows(self, start: int, stop: int) -> "Window":
        """Return the window of rows `start` to `stop`, counted from this window's top."""
        return Window(self.top + start, self.left, (stop - start, self.shape[1]), self.frame_shape)


def make_pixel_grid(shape: tuple[int, ...]) -> Array:
    """Return the (H, W, 2) float32 coordinates (x, y) of every pixel of an image of `shape`."""
    grid = np.empty((shape[0], shape[1], 2), np.float32)
    grid[..., 0] = np.arange(shape[1])
    grid[..., 1] = np.arange(shape[0])[:, None]
    return grid


def make_translation_matrix(x: float, y: float) -> Array:
    """Return the (3, 3) homography that translates by (x, y)."""
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def make_resize_matrix(scale_x: float, scale_y: float) -> Array:
    """Return the (3, 3) homography from an image's pixels to those of a copy resized by these factors."""
    return np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])


def upsample_window(image: Array, window: Window) -> Array:
    """Upsample one window of a low-resolution map bilinearly. Adjacent windows join seamlessly.

    Args:
        image: (h, w[, C]) float32 map that spans the entire frame.
        window: The region to compute.

    Returns:
        An array of shape `window.shape`, with the same channel axis.
    """
    scale_y = image.shape[0] / window.frame_shape[0]
    scale_x = image.shape[1] / window.frame_shape[1]
    offset_x = (window.left + 0.5) * scale_x - 0.5
    offset_y = (window.top + 0.5) * scale_y - 0.5
    to_source = np.array([[scale_x, 0, offset_x], [0, scale_y, offset_y]], np.float64)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    upsampled = cv2.warpAffine(image, to_source, window.shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return upsampled.reshape(*window.shape, *image.shape[2:])


@dataclass(frozen=True, eq=False)
class PolynomialWarp:
    """The displacement from each pixel of a frame to its position in another image, as a cubic polynomial.

    A cubic covers camera rotation, and also lens distortion, a rolling shutter and the curl of a page.

    Attributes:
        coefficients: (10, 2) displacement (x, y) in pixels for each term of `evaluate_basis`.
        shape: The frame's height and width.
    """

    coefficients: Array
    shape: Shape

    @classmethod
    def make_identity(cls, shape: Shape) -> "PolynomialWarp":
        """Return the warp with zero displacement."""
        return cls(np.zeros((CUBIC_TERM_COUNT, 2)), shape)

    def evaluate_basis(self, x: Array, y: Array) -> Array:
        """Return the (..., 10) monomials, in order of increasing degree, at pixel coordinates of shape (...)."""
        x, y = self._normalize_coordinates(x, y)
        xx, yy = x * x, y * y
        return np.stack([np.ones_like(x), x, y, xx, x * y, yy, xx * x, xx * y, x * yy, yy * y], -1)

    def compute_rms_displacement(self) -> float:
        """Return the root mean square displacement over the frame, in pixels."""
        displacements = self.evaluate_basis(*self._make_sample_grid(7)) @ self.coefficients
        return float(np.sqrt(np.square(displacements).sum(-1).mean()))

    def invert(self) -> "PolynomialWarp":
        """Return the least-squares inverse warp, for two images of one size."""
        x, y = (coordinates.ravel() for coordinates in self._make_sample_grid(9))
        displacements = self.evaluate_basis(x, y) @ self.coefficients
        displaced_basis = self.evaluate_basis(x + displacements[:, 0], y + displacements[:, 1])
        return PolynomialWarp(np.linalg.lstsq(displaced_basis, -displacements)[0], self.shape)

    def compute_sampling_maps(self, rows: range, columns: range) -> tuple[Array, Array]:
        """Return the x and y in the other image of the given pixels, each (len(rows), len(columns)) float64."""
        pixel_x = np.arange(columns.start, columns.stop, columns.step)
        pixel_y = np.arange(rows.start, rows.stop, rows.step)
        x, y = self._normalize_coordinates(pixel_x, pixel_y)
        x_powers = x ** _MONOMIAL_EXPONENTS[:, :1]
        y_powers = y[:, None] ** _MONOMIAL_EXPONENTS[:, 1]
        dx, dy = (y_powers * self.coefficients[:, axis] @ x_powers for axis in (0, 1))
        return dx + pixel_x, dy + pixel_y[:, None]

    def _normalize_coordinates(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Center the coordinates, and scale the longer side to [-1, 1]."""
        half_side = max(self.shape) / 2
        return (x - (self.shape[1] - 1) / 2) / half_side, (y - (self.shape[0] - 1) / 2) / half_side

    def _make_sample_grid(self, samples_per_side: int) -> tuple[Array, ...]:
        return np.meshgrid(*(np.linspace(0, side - 1, samples_per_side) for side in self.shape[::-1]))


def warp_image(image: Array, valid_mask: Array | None, warp: PolynomialWarp, out: Array) -> Array:
    """Resample an image into a warp's frame.

    Args:
        image: (H, W, C) pixels of any dtype.
        valid_mask: (H, W) booleans, or None if all pixels are valid.
        warp: The mapping from the output frame to `image`.
        out: The float array that receives the result, where full scale is 1.

    Returns:
        The boolean validity mask of `out`, of shape `warp.shape`.
    """
    output_mask = np.empty(warp.shape, bool)
    value_range = normalize_to_float(np.array([image.min(), image.max()]))

    def resample_band(start: int, stop: int) -> None:
        x, y = warp.compute_sampling_maps(range(start, stop), range(warp.shape[1]))
        out[start:stop], output_mask[start:stop] = sample_lanczos(image, valid_mask, x, y, value_range)

    map_row_bands(resample_band, warp.shape[0], _WARP_BAND_HEIGHT)
    return output_mask


def sample_lanczos(
    image: Array, valid_mask: Array | None, x: Array, y: Array, value_range: Array
) -> tuple[Array, Array]:
    """Sample an image with a Lanczos kernel.

    Args:
        image: (H, W, C) pixels of any dtype.
        valid_mask: (H, W) booleans, or None if all pixels are valid.
        x: (h, w) horizontal pixel coordinates.
        y: (h, w) vertical pixel coordinates.
        value_range: The minimum and maximum to which samples are clipped, where full scale is 1.

    Returns:
        (h, w, C) float samples, where full scale is 1, and their (h, w) boolean validity mask.
    """
    height, width = image.shape[:2]
    output_mask = (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)
    rows, columns = compute_source_slice(y, height), compute_source_slice(x, width)
    source = normalize_to_float(image[rows, columns])
    maps = (x - columns.start).astype(np.float32), (y - rows.start).astype(np.float32)
    values = cv2.remap(source, *maps, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT)
    # A saturated pixel must remain at the maximum, or later stages would treat it as a valid measurement.
    is_saturated = cv2.remap(source, *maps, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REFLECT) == value_range[1]
    values[is_saturated] = value_range[1]
    if valid_mask is not None:
        # A missing pixel invalidates every sample in whose kernel it has a significant weight.
        eroded_mask = cv2.erode(valid_mask[rows, columns].astype(np.uint8), np.ones((5, 5), np.uint8))
        output_mask &= cv2.remap(eroded_mask, *maps, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE) > 0
    return values.clip(*value_range).reshape(*x.shape, -1), output_mask


def compute_source_slice(coordinates: Array, size: int) -> slice:
    """Return the indices that Lanczos sampling at `coordinates` reads along an axis of length `size`."""
    first, last = np.clip([np.floor(coordinates.min()), np.ceil(coordinates.max())], 0, size - 1).astype(int).tolist()
    return slice(max(first - _LANCZOS_RADIUS, 0), min(last + _LANCZOS_RADIUS + 1, size))
