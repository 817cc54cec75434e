"""The depths at which a cleared light field can be refocused or cut."""

import numpy as np

from seethru._api.cleared import Cleared
from seethru._api.depth import estimate_depth
from seethru._core.geometry import LensArray
from seethru._core.light_field import LightField
from seethru._core.progress import ProgressCallback
from seethru._lightfield.ray_geometry import compute_depth_scale
from seethru._lightfield.refocusing import FocusMap, build_focus_map_from_disparity, build_focus_map_from_planes


def measure_focus(field: LightField, cleared: Cleared, progress: ProgressCallback) -> FocusMap:
    """Estimate the depth of `field`. A lens array or dense foliage has only the planes that `cleared` reports."""
    scale, facts = compute_depth_scale(field), cleared.facts
    if scale and (z_mm := facts.get("z_mm")) and (isinstance(field.geometry, LensArray) or "ground_support" in facts):
        planes = z_mm, facts["occluders_mm"], facts["planes_mm"]
        return build_focus_map_from_planes(field, cleared.seen, scale, *planes, facts.get("cut_disparity"))
    depth = estimate_depth(field, progress=progress)
    sign = 1 if depth.near_is_larger else -1
    cut_disparity, scene_image = facts.get("cut_disparity"), np.atleast_3d(cleared.image)
    return build_focus_map_from_disparity(field, cleared.seen, depth.disparity, sign, cut_disparity, scene_image)
