"""The motion of one layer through a frame sequence: a homography for each frame, plus a dense residual flow."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from seethru._core.arrays import Array, Shape
from seethru._imgproc.filters import map_stack, resize_image
from seethru._imgproc.warping import (
    Window,
    make_pixel_grid,
    make_resize_matrix,
    make_translation_matrix,
    upsample_window,
)

_INVERSION_ITERATIONS = 2  # fixed-point iterations that invert a flow
_RELATIVE_MOTION_GRID_SHAPE = (9, 9)


@dataclass(frozen=True, eq=False)
class LayerMotion:
    """The mapping from a layer's canvas to each frame. Canvas pixel x maps to `homographies[n] @ x + flows[n](x)`.

    Attributes:
        homographies: (N, 3, 3). The reference frame comes first.
        flows: (N, h, w, 2) float32 displacements (x, y) in pixels. They span the canvas, at any resolution.
        frame_shape: The height and width of the frames.
        margin: The rows and columns by which the canvas extends past each side of the reference frame.
    """

    homographies: Array
    flows: Array
    frame_shape: Shape
    margin: Shape = (0, 0)

    @classmethod
    def from_homographies(cls, homographies: Array, frame_shape: Shape, margin: Shape = (0, 0)) -> LayerMotion:
        """Return the motion of a plane.

        Args:
            homographies: (N, 3, 3), from the reference frame to each frame.
            frame_shape: The height and width of the frames.
            margin: The rows and columns to add to each side of the canvas.
        """
        zero_flows = np.zeros((len(homographies), 1, 1, 2), np.float32)
        return cls(homographies @ make_translation_matrix(-margin[1], -margin[0]), zero_flows, frame_shape, margin)

    def __len__(self) -> int:
        return len(self.homographies)

    @property
    def canvas_shape(self) -> Shape:
        return self.frame_shape[0] + 2 * self.margin[0], self.frame_shape[1] + 2 * self.margin[1]

    @property
    def reference_slices(self) -> tuple[slice, slice]:
        """The rows and columns of the canvas that the reference frame covers."""
        top, left = self.margin
        return np.s_[top : top + self.frame_shape[0], left : left + self.frame_shape[1]]

    @property
    def reference_origin(self) -> Array:
        """(2,) float32 canvas coordinates (x, y) of the reference frame's top left pixel."""
        return np.array(self.margin[::-1], np.float32)

    def resize_to(self, frame_shape: Shape) -> LayerMotion:
        """Return the same motion for frames that are resized to `frame_shape`."""
        scale_y = frame_shape[0] / self.frame_shape[0]
        scale_x = frame_shape[1] / self.frame_shape[1]
        margin = round(self.margin[0] * scale_y), round(self.margin[1] * scale_x)
        scaling = make_resize_matrix(scale_x, scale_y)
        to_canvas = make_translation_matrix(*self.margin[::-1])
        homographies = scaling @ self.homographies @ to_canvas @ np.linalg.inv(scaling)
        planar_motion = LayerMotion.from_homographies(homographies, frame_shape, margin)
        return replace(planar_motion, flows=self.flows * np.array([scale_x, scale_y], np.float32))

    def compute_sampling_map(self, index: int, window: Window | None = None) -> Array:
        """Map canvas pixels into one frame.

        Args:
            index: The frame.
            window: The part of the canvas to map. By default, all of it.

        Returns:
            (h, w, 2) frame coordinates (x, y).
        """
        if window is None:
            planar_map = cv2.perspectiveTransform(make_pixel_grid(self.canvas_shape), self.homographies[index])
            return planar_map + resize_image(self.flows[index], self.canvas_shape)
        homography = self.homographies[index] @ make_translation_matrix(window.left, window.top)
        planar_map = cv2.perspectiveTransform(make_pixel_grid(window.shape), homography)
        return planar_map + upsample_window(self.flows[index], window)

    def compute_inverse_map(self, index: int, coordinates: Array | None = None) -> Array:
        """Map points of one frame onto the canvas.

        Args:
            index: The frame.
            coordinates: (h, w, 2) frame coordinates (x, y). By default, all pixels of the frame.

        Returns:
            (h, w, 2) canvas coordinates (x, y).
        """
        if coordinates is None:
            # The displacements are as smooth as the flow, so they are interpolated from half the resolution.
            grid = make_pixel_grid(self.frame_shape)
            sample_points = resize_image(grid, tuple(-(-side // 2) for side in self.frame_shape))
            displacements = self.compute_inverse_map(index, sample_points) - sample_points
            return grid + resize_image(displacements, self.frame_shape)
        flow = resize_image(self.flows[index], self.canvas_shape)
        inverse_homography = np.linalg.inv(self.homographies[index])
        inverse_map = cv2.perspectiveTransform(coordinates, inverse_homography)
        for _ in range(_INVERSION_ITERATIONS):
            inverse_map = cv2.perspectiveTransform(coordinates - remap_image(flow, inverse_map), inverse_homography)
        return inverse_map

    def compose_flows(self, flows: Array) -> LayerMotion:
        """Return this motion corrected by (N, h, w, 2) `flows` that were measured on frames aligned by it."""
        grid = make_pixel_grid(self.canvas_shape)

        def compose_flow(index: int) -> Array:
            points = grid + flows[index]
            homography = self.homographies[index]
            correction = cv2.perspectiveTransform(points, homography) - cv2.perspectiveTransform(grid, homography)
            return correction + remap_image(resize_image(self.flows[index], self.canvas_shape), points)

        return replace(self, flows=map_stack(compose_flow, len(self)))

    def compute_relative_motion(self, other: LayerMotion) -> Array:
        """Return the displacement of another layer's plane relative to this one's.

        A static point at any depth is displaced along the same directions.

        Args:
            other: The other layer, for frames of the same shape.

        Returns:
            (N, 9, 9, 2) displacements (x, y) in pixels, on a grid that spans the reference frame.
        """
        sample_points = resize_image(make_pixel_grid(self.frame_shape), _RELATIVE_MOTION_GRID_SHAPE)

        def project_points(motion: LayerMotion) -> Array:
            canvas_points = sample_points + motion.reference_origin
            return np.stack([cv2.perspectiveTransform(canvas_points, matrix) for matrix in motion.homographies])

        return project_points(other) - project_points(self)


def remap_image(image: Array, coordinates: Array, interpolation: int = cv2.INTER_LINEAR) -> Array:
    """Sample an image, replicating its border.

    Args:
        image: (H, W) or (H, W, C).
        coordinates: (h, w, 2) float32 positions (x, y).
        interpolation: An OpenCV interpolation flag.

    Returns:
        (h, w) or (h, w, C) samples.
    """
    values = cv2.remap(image, coordinates, None, interpolation, borderMode=cv2.BORDER_REPLICATE)
    return values.reshape(*coordinates.shape[:2], *image.shape[2:])


def remap_weight(weight: Array, coordinates: Array) -> Array:
    """Sample an (H, W) `weight` at (h, w, 2) `coordinates`. The (h, w) result is zero outside the image."""
    return cv2.remap(weight, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_CONSTANT)


def remap_image_stack(images: Array, coordinates: Array, interpolation: int = cv2.INTER_LINEAR) -> Array:
    """Apply `remap_image` to (N, H, W[, C]) `images` with (N, h, w, 2) `coordinates`."""
    return map_stack(lambda n: remap_image(images[n], coordinates[n], interpolation), len(coordinates))


def remap_weight_stack(weights: Array, coordinates: Array) -> Array:
    """Apply `remap_weight` to (N, H, W) `weights` with (N, h, w, 2) `coordinates`."""
    return map_stack(lambda n: remap_weight(weights[n], coordinates[n]), len(coordinates))
