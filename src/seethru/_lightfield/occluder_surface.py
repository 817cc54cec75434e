"""An occluder's surface, its projection into the views and its color model, and helpers for its masks."""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array, get_full_scale
from seethru._lightfield.back_projection import splat_labels
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.projection import Projection
from seethru._lightfield.robust_fusion import FULL_OCCLUSION, ColorWeightTable
from seethru._lightfield.view_set import ViewSet

_COLOR_BIN_COUNT = 24  # per channel
_MAX_POLYGON_COORDINATE = 30000  # pixels, within the range of OpenCV's fixed-point drawing


@dataclass(frozen=True, eq=False)
class OccluderSurface:
    """A surface in front of the scene, as (H, W) maps in the reference view.

    Attributes:
        occlusion: uint8, the value for each ray that meets the surface; zero where there is no occluder.
        disparity: float32, larger for nearer.
        unobserved_occlusion: The value for rays where the occluder may continue unobserved: outside the frame, and
            behind a nearer layer of itself. Zero disables that.
        layer_gap: The disparity difference from which two parts are separate layers. Zero disables the extension.
        layer_extension_size: The side in pixels of the window by which a farther layer is extended.
    """

    occlusion: Array
    disparity: Array
    unobserved_occlusion: int = 0
    layer_gap: float = 0.0
    layer_extension_size: int = 0

    def splat_into_views(self, projection: Projection, views: Array) -> Array:
        """Forward-warp the occlusion into each view.

        Args:
            projection: Maps the surface into N views.
            views: (N, h, w) uint8. Each entry is raised in place to the occlusion that its ray meets.

        Returns:
            `views`.
        """
        splat_labels(self.occlusion, self.disparity, projection, views)
        if not self.unobserved_occlusion or not self.occlusion.any():
            return views
        for view in views:  # forward warping leaves holes where the surface is stretched
            view |= cv2.morphologyEx(cv2.compare(view, FULL_OCCLUSION, cv2.CMP_EQ), cv2.MORPH_CLOSE, None)
        if self.layer_gap:
            self._splat_extended_layers(projection, views)
        self._mask_rays_outside_frame(projection, views)
        return views

    def _splat_extended_layers(self, projection: Projection, views: Array) -> None:
        """Mark the rays that would meet a farther layer where it continues behind a nearer one."""
        solid_mask = self.occlusion >= self.unobserved_occlusion
        footprint = create_square_footprint(self.layer_extension_size)
        farthest_disparity = cv2.erode(np.where(solid_mask, self.disparity, np.float32(np.inf)), footprint)
        overlap_mask = solid_mask & (farthest_disparity < self.disparity - np.float32(self.layer_gap))
        if np.count_nonzero(overlap_mask):
            occlusion = overlap_mask * np.uint8(self.unobserved_occlusion)
            splat_labels(occlusion, np.minimum(farthest_disparity, self.disparity), projection, views)

    def _mask_rays_outside_frame(self, projection: Projection, views: Array) -> None:
        """Mark the rays that cross the occluder's nearest plane outside the reference view's frame."""
        height, width = self.occlusion.shape
        nearest_disparity = float(self.disparity[self.occlusion > 0].max())
        corners = np.array([[[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]]], float)
        for view, homography in zip(views, projection.compute_homographies(nearest_disparity), strict=True):
            polygon = cv2.perspectiveTransform(corners, homography)
            polygon = polygon.clip(-_MAX_POLYGON_COORDINATE, _MAX_POLYGON_COORDINATE).round().astype(np.int32)
            np.maximum(view, cv2.fillConvexPoly(np.full_like(view, self.unobserved_occlusion), polygon, 0), out=view)


def compute_distance_transform(mask: Array, values: Array) -> tuple[Array, Array]:
    """Find each pixel's nearest pixel in a mask.

    Args:
        mask: (H, W) booleans, with at least one true.
        values: (H, W[, C]).

    Returns:
        The (H, W) distance to that pixel, and the (H, W[, C]) `values` at that pixel.
    """
    distance, nearest_ids = cv2.distanceTransformWithLabels(
        (~mask).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return distance, values[mask].take(nearest_ids - 1, axis=0)


def create_square_footprint(side: float) -> Array:
    """Return a square structuring element whose side is an odd number of pixels near `side`, and at least 3."""
    return np.ones((max(int(side), 3) | 1,) * 2, np.uint8)


def find_textureless_interiors(occluder_mask: Array, textureless_mask: Array, config: LightFieldConfig) -> Array:
    """Find the interiors of wide, textureless occluders, whose rays also match a textureless scene.

    Args:
        occluder_mask: (H, W) booleans, the occluder as detected so far.
        textureless_mask: (H, W) booleans, the candidate regions.
        config: The thresholds.

    Returns:
        (H, W) booleans, true on the regions whose boundary lies mostly in `occluder_mask`.
    """
    region_count, regions = cv2.connectedComponents(textureless_mask.view(np.uint8), connectivity=4)
    boundary = textureless_mask & ~cv2.erode(textureless_mask.view(np.uint8), None).view(bool)
    boundary_lengths = np.bincount(regions[boundary], minlength=region_count)
    occluded_lengths = np.bincount(regions[boundary & occluder_mask], minlength=region_count)
    return (occluded_lengths > config.min_enclosed_fraction * boundary_lengths)[regions]


def build_color_weight_table(
    view_set: ViewSet, reference_image: Array, occluder_mask: Array, scene_image: Array, scene_mask: Array
) -> ColorWeightTable:
    """Build ray weights that are low for colors that are much more frequent on the occluder than in the scene.

    Args:
        view_set: The views, for their intensity range.
        reference_image: (H, W, C) floats, with the occluder.
        occluder_mask: (H, W) booleans, the occluder's pixels in `reference_image`.
        scene_image: (H, W, C) floats.
        scene_mask: (H, W) booleans, the scene's pixels in `scene_image`.

    Returns:
        A weight in 0..1 for each color bin.
    """
    black_level, white_level = np.divide(view_set.intensity_range, get_full_scale(view_set.views.dtype)).tolist()
    uniform_table = ColorWeightTable(np.ones((_COLOR_BIN_COUNT,) * 3, np.float32), black_level, white_level)

    def compute_histogram(image: Array, mask: Array) -> Array:
        bin_indices = uniform_table.compute_bin_indices(image[::2])[mask[::2]]
        counts = np.bincount(bin_indices, minlength=_COLOR_BIN_COUNT**3).reshape(uniform_table.weights.shape)
        histogram: Array = counts / max(len(bin_indices), 1)
        for axis in range(3):  # smooth with the kernel (1, 18, 1) / 20
            histogram = histogram + np.diff(histogram, 2, axis, prepend=0, append=0) / 20
        return histogram

    occluder_histogram = compute_histogram(reference_image, occluder_mask)
    scene_histogram = compute_histogram(scene_image, scene_mask) + 1e-6
    weights = (4 * scene_histogram / (scene_histogram + occluder_histogram)).clip(max=1)
    return ColorWeightTable(weights.astype(np.float32), black_level, white_level)
