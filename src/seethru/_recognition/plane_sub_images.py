"""Sub-images on the object's plane, which let recursive PCA restore a capture by any rig from the templates.

A sub-image holds the rays of one direction: one camera view, or the same block of every elemental image. Here its rays
are projected on the object's plane, and resampled to a window whose pixels correspond to those of the templates.
Disparities are in pixels per view step.
"""

from dataclasses import dataclass, replace
from itertools import product

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.threads import map_threads
from seethru._imgproc.warping import make_translation_matrix
from seethru._lightfield.gather import FULL_COVERAGE_THRESHOLD, gather_rays
from seethru._lightfield.lens_array_scene import LensArrayScene
from seethru._lightfield.multi_view_scene import MultiViewScene
from seethru._lightfield.reconstruction import LightFieldReconstruction
from seethru._lightfield.robust_fusion import FULL_OCCLUSION
from seethru._recognition.plane_image import PlaneImage, PlaneWindow


@dataclass(frozen=True, eq=False)
class PlaneSubImages:
    """N sub-images in one window of shape (h, w).

    Attributes:
        images: (N, h, w, C) float32.
        hole_mask: (N, h, w, 1) booleans, true where `images` does not show the object.
        occluded_weight: (N, h, w, 1), the fraction of each pixel's rays that the sub-image's restored value replaces.
        window: The pixel grid.
    """

    images: Array
    hole_mask: Array
    occluded_weight: Array
    window: PlaneWindow


def extract_camera_sub_images(
    scene: MultiViewScene, reconstruction: LightFieldReconstruction, probe: PlaneImage, window: PlaneWindow
) -> PlaneSubImages:
    """Resample each camera view on the object's plane.

    Args:
        scene: The scene.
        reconstruction: The object's plane, with the occluder's surface.
        probe: `reconstruction` at metric scale, in the coordinates of `window`.
        window: The pixel grid of the sub-images.

    Returns:
        One sub-image for each view.
    """
    view_set = scene.reference_disparity.view_set
    projection = view_set.projection.select_views(view_set.active_indices)
    occlusion = np.zeros((len(view_set.active_indices), *view_set.shape), np.uint8)
    if reconstruction.occluder_surface is not None:
        reconstruction.occluder_surface.splat_into_views(projection, occlusion)

    sub_images = []
    valid_weights = []
    for index, view_index in enumerate(view_set.active_indices):
        unoccluded_mask = occlusion[index] < FULL_OCCLUSION / 2
        if view_set.valid_mask is not None:
            unoccluded_mask = unoccluded_mask & view_set.valid_mask[view_index]
        on_plane = gather_rays(
            view_set.views[view_index : view_index + 1],
            projection.select_views(np.array([index])),
            reconstruction.disparity,
            unoccluded_mask=unoccluded_mask[None],
        )
        plane_image = replace(
            probe,
            image=(on_plane.image * view_set.gains[view_index]).astype(np.float32),
            valid_mask=on_plane.unoccluded_count > FULL_COVERAGE_THRESHOLD,
        )
        sub_image, valid_weight = plane_image.resample(window)
        sub_images.append(sub_image)
        valid_weights.append(valid_weight)
    hole_mask = np.array(valid_weights)[..., None] < FULL_COVERAGE_THRESHOLD
    return PlaneSubImages(np.array(sub_images), hole_mask, hole_mask / np.float32(len(hole_mask)), window)


def extract_lens_sub_images(
    scene: LensArrayScene,
    disparity: float,
    cut_disparity: float,
    block_size: int,
    probe: PlaneImage,
    window: PlaneWindow,
) -> PlaneSubImages:
    """Refocus each block of the elemental images on the object's plane.

    Args:
        scene: The scene.
        disparity: The object's plane.
        cut_disparity: Surfaces with a larger disparity are occluders.
        block_size: The side of a block, in pixels.
        probe: The scene's plane image at `disparity`, in the coordinates of `window`.
        window: The pixel grid of the sub-images.

    Returns:
        One sub-image for each block.
    """
    views = scene.field.stack
    visible_mask = scene.compute_visible_ray_mask(disparity, cut_disparity)
    if (valid_mask := scene.field.valid_stack) is not None:
        visible_mask = visible_mask & valid_mask
    projection = scene.compute_plane_projection(disparity)

    def refocus_block(corner: tuple[int, ...]) -> tuple[Array, Array, Array]:
        top, left = corner
        block = np.s_[:, top : top + block_size, left : left + block_size]
        gathered = gather_rays(
            np.ascontiguousarray(views[block]),
            replace(projection, base=make_translation_matrix(-left, -top) @ projection.base),
            disparity,
            unoccluded_mask=np.ascontiguousarray(visible_mask[block]),
        )
        has_rays = gathered.unoccluded_count > 0
        image, valid_weight = replace(probe, image=gathered.image, valid_mask=has_rays).resample(window)
        ray_counts = np.dstack([gathered.coverage_count, gathered.coverage_count * ~has_rays])
        ray_counts, coverage = replace(probe, image=ray_counts, valid_mask=np.ones_like(has_rays)).resample(window)
        return image, valid_weight, ray_counts * coverage[..., None]

    corners = list(product(*(range(0, side, block_size) for side in scene.field.view_shape)))
    images, valid_weights, ray_counts = map(np.array, zip(*map_threads(refocus_block, corners), strict=True))
    # A sub-image shows only a part of the plane. Its other pixels are holes too, but they replace no ray.
    occluded_weight = ray_counts[..., 1:] / np.maximum(ray_counts[..., :1].sum(0), 1)
    return PlaneSubImages(images, valid_weights[..., None] < FULL_COVERAGE_THRESHOLD, occluded_weight, window)


def blend_restored_rays(probe: PlaneImage, sub_images: PlaneSubImages, restored: Array) -> Array:
    """Average the restored rays with the unoccluded ones, which contribute at the full resolution of `probe`.

    Args:
        probe: The (H, W, C) mean of the unoccluded rays, in the coordinates of the sub-images' window.
        sub_images: The sub-images before restoration.
        restored: (N, h, w, C), their images after restoration.

    Returns:
        The (H, W, C) mean of all rays.
    """
    window = sub_images.window
    weight = PlaneImage(
        sub_images.occluded_weight.sum(0),
        np.ones(window.shape, bool),
        window.pixel_mm * window.shape[1],
        window.transform,
    )
    premultiplied, _ = replace(weight, image=(restored * sub_images.occluded_weight).sum(0)).resample(probe.window)
    restored_weight, coverage = weight.resample(probe.window)
    blend_mask = (cv2.erode(coverage, None) * probe.valid_mask)[..., None]
    return probe.image + blend_mask * (premultiplied - restored_weight * probe.image)
