"""The entry point of the light-field engine.

Every geometry shares one model: each ray ends on the first opaque surface that it meets, and the output image is the
mean of the rays that end on the scene. Only the detection of occluded rays depends on the capture:

- `multi_view_scene`: the occluder is segmented in the reference view and warped into the other views.
- `canopy`: if dense occlusion fills the reference view, each view is matched with its own neighbors.
- `lens_array_scene`: if each view covers little of the frame, the occluder's occupancy is estimated on its planes.

One rule, in `retention`, decides for all of them which objects in front of the scene are kept.
"""

from seethru._core.arrays import Array
from seethru._core.geometry import LensArray
from seethru._core.light_field import LightField
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.lens_array_scene import LensArrayScene
from seethru._lightfield.multi_view_scene import MultiViewScene

LightFieldScene = LensArrayScene | MultiViewScene
"""Both have `field`, `config`, `scale`, `plane_disparities`, `reconstruct_scene` and `reconstruct_plane`."""


def create_scene(
    field: LightField,
    masks: Array | None = None,
    extent_mm: float | None = None,
    config: LightFieldConfig = LightFieldConfig(),
) -> LightFieldScene:
    """Create the scene that suits a light field's geometry.

    Args:
        field: A grid of views, posed views or a lens array.
        masks: Booleans, true on the occluder: (N, H, W) for every view, or (H, W) for the reference view.
        extent_mm: The width of a lens array's plane image. By default, the width of the array.
        config: The thresholds.

    Returns:
        The scene. Each stage of its analysis runs when it is first needed.
    """
    if isinstance(field.geometry, LensArray):
        return LensArrayScene(field, masks, extent_mm, config)
    return MultiViewScene(field, masks, config)
