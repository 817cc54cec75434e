"""Reading views with known poses: their masks, and their orientation."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.geometry import Poses
from seethru._core.images import ImageStack, stack_masks
from seethru._core.light_field import LightField
from seethru._io.image_reader import open_images
from seethru._io.lazy_image import LazyImage, decode_stack
from seethru._io.light_fields.assembly import apply_occlusion_masks, convert_stack_to_light_field
from seethru._io.light_fields.options import LightFieldReadOptions
from seethru._io.light_fields.poses import PoseFile, read_pose_file
from seethru._io.rig import parse_finite_array

# By EXIF orientation, the matrix that maps a stored direction (x, y) to the upright one.
_ORIENTATION_MATRICES = {
    1: ((1, 0), (0, 1)),
    2: ((-1, 0), (0, 1)),
    3: ((-1, 0), (0, -1)),
    4: ((1, 0), (0, -1)),
    5: ((0, 1), (1, 0)),
    6: ((0, -1), (1, 0)),
    7: ((0, -1), (-1, 0)),
    8: ((0, 1), (-1, 0)),
}
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other orientation is its own inverse


def read_posed_views(pose_path: Path, options: LightFieldReadOptions) -> LightField:
    """Read the views that a pose file lists, and turn them and their cameras upright.

    Pose estimation ignores the EXIF orientation, so poses, intrinsics and masks refer to the stored pixels.

    Args:
        pose_path: A file that `find_pose_file` returned.
        options: The read options.
    """
    poses = read_pose_file(pose_path)
    if poses.cameras is None and "intrinsics" not in options.camera_settings:
        raise InputError(
            f"{pose_path} has poses but no camera intrinsics; specify fx, fy, cx, cy and any distortion, "
            "or a rig file that has them",
            intrinsics=...,
            distortion=...,
            geometry=...,
        )
    images, orientation = open_images(poses.paths), 1
    if not _is_calibrated_upright(poses, images[0]):
        orientation = Counter(image.orientation for image in images).most_common(1)[0][0]
        images = [replace(image, orientation=1) for image in images]
    height, width = shape = images[0].shape
    camera_settings = poses.build_pose_settings(shape, images[0].name) | options.camera_settings
    intrinsics = parse_finite_array(camera_settings["intrinsics"], "intrinsics")
    if intrinsics.size == 1:
        camera_settings["intrinsics"] = [intrinsics.item(), intrinsics.item(), (width - 1) / 2, (height - 1) / 2]
    masks = options.masks
    if masks is not None and orientation > 4 and masks.pixels.shape[1:3] != shape:  # drawn on the upright views
        masks = _orient_stack(masks, _INVERSE_ORIENTATIONS.get(orientation, orientation))
    stack = _apply_listed_masks(decode_stack(images, options.progress), poses.mask_paths)
    stack = _orient_stack(apply_occlusion_masks(stack, masks), orientation)
    options = replace(options, camera_settings=camera_settings, masks=None)
    field = convert_stack_to_light_field(stack, np.arange(len(images)), options)
    if orientation == 1 or not isinstance(field.geometry, Poses):
        return field
    geometry = _orient_poses(field.geometry, shape, orientation)
    return LightField(field.views, geometry, valid=field.valid, encoding=field.encoding)


def _is_calibrated_upright(poses: PoseFile, image: LazyImage) -> bool:
    """Return whether the camera has the proportions of the upright image and not those of the stored one."""
    if poses.cameras is None or image.shape == image.stored_shape:
        return False
    height, width = poses.cameras[0].image_shape
    return (height > width) == (image.shape[0] > image.shape[1])


def _apply_listed_masks(stack: ImageStack, mask_paths: list[Path | None]) -> ImageStack:
    """Mark as missing the pixels that are black in a view's mask, as nerfstudio and COLMAP define it."""
    shape = stack.pixels.shape[1:3]
    valid_mask = stack_masks([_read_keep_mask(path, shape) if path else None for path in mask_paths])
    if valid_mask is None:
        return stack
    return replace(stack, valid_mask=valid_mask if stack.valid_mask is None else valid_mask & stack.valid_mask)


def _read_keep_mask(path: Path, shape: tuple[int, ...]) -> Array:
    """Return (H, W) booleans. Views are often downscaled after their masks were made."""
    image = open_images([path])[0]
    values = decode_stack([replace(image, orientation=1)]).pixels[0].max(-1)
    if abs(shape[1] / values.shape[1] * values.shape[0] - shape[0]) > 1.5:
        raise InputError(
            f"the mask {path} is {values.shape[1]} x {values.shape[0]} but its view is {shape[1]} x {shape[0]}"
        )
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(values.shape, shape, strict=True)
    )
    return values[np.ix_(rows, columns)] > values.max() / 2


def _orient_stack(stack: ImageStack, orientation: int) -> ImageStack:
    """Return `stack` as an EXIF `orientation` displays it."""
    step_x, step_y = np.sum(_ORIENTATION_MATRICES[orientation], 1).tolist()

    def orient(images: Array) -> Array:
        return np.ascontiguousarray((images.swapaxes(1, 2) if orientation > 4 else images)[:, ::step_y, ::step_x])

    valid_mask = None if stack.valid_mask is None else orient(stack.valid_mask)
    return replace(stack, pixels=orient(stack.pixels), valid_mask=valid_mask)


def _orient_poses(poses: Poses, stored_shape: tuple[int, int], orientation: int) -> Poses:
    """Return the cameras that see the upright views. For a mirrored orientation the world is mirrored too."""
    matrix = np.array(_ORIENTATION_MATRICES[orientation])
    axes, pixel_transform = np.eye(3), np.eye(3)
    axes[:2, :2] = pixel_transform[:2, :2] = matrix
    pixel_transform[:2, 2] = np.maximum(-matrix, 0) @ (np.array(stored_shape[::-1]) - 1)
    world_to_camera = axes @ poses.world_to_camera * (round(np.linalg.det(matrix)), 1, 1, 1)
    distortion = None
    if poses.distortion is not None:
        distortion = poses.distortion.copy()
        distortion[:, [3, 2]] = distortion[:, [3, 2]] @ matrix.T  # (p2, p1) is a vector in the image plane
    intrinsics = pixel_transform @ poses.intrinsics @ axes.T
    return replace(poses, world_to_camera=world_to_camera, intrinsics=intrinsics, distortion=distortion)
