"""Small layered scenes for tests of multi-view light fields."""

import numpy as np

from seethru import CameraGrid, LightField, Poses
from seethru._lightfield.projection import compute_grid_offsets
from seethru.simulation import occluders
from seethru.simulation.light_fields import Layer, render_light_field
from seethru.simulation.pictures import picture

CANVAS = (200, 200)
BACKDROP = Layer(picture("cat", CANVAS), -0.6, slant=(0.004, 0.006))
FENCE = Layer(occluders.texture(CANVAS), 5.3, opacity=occluders.fence(CANVAS, spacing=24, thickness=4))
# Disparity is 1120 / z_mm in views 112 pixels wide.
CAMERAS = CameraGrid(pitch_mm=10, focal_mm=36, sensor_width_mm=36)
CAMERA_POSITIONS = 0.01 * np.pad(compute_grid_offsets((5, 5)), ((0, 0), (0, 1)))


def render_scene(scene=(BACKDROP,), in_the_way=(), **options):
    return render_light_field(scene, in_the_way, **{"shape": (112, 112), "noise": 0.003} | options)


def make_constant_image(*color):
    return np.full((*CANVAS, 3), color, np.float32)


def make_box_mask(side):
    return np.pad(np.ones((side, side), np.float32), (CANVAS[0] - side) // 2)


def make_posed_field(views, positions=CAMERA_POSITIONS):
    """Return a grid of `views` as a posed light field, with the intrinsics of `CAMERAS`."""
    intrinsics = [[112, 0, 55.5], [0, 112, 55.5], [0, 0, 1]]
    poses = Poses(world_to_camera=[np.c_[np.eye(3), position] for position in positions], intrinsics=intrinsics)
    return LightField.from_poses(views.reshape(-1, *views.shape[2:]), poses)
