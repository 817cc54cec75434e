"""Light fields rendered from planar layers, with ground truth."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array, drop_singleton_channel, normalize_to_float
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.geometry import Geometry, LensArray, Poses, Sweep, Viewpoints
from seethru._core.images import split_masked_array
from seethru._core.light_field import LightField
from seethru._core.options import validate_positive_integer
from seethru._core.threads import map_threads
from seethru._imgproc.warping import make_translation_matrix
from seethru._lightfield.ray_geometry import make_output_projection
from seethru.simulation import occluders
from seethru.simulation.pictures import picture


@dataclass(frozen=True, eq=False)
class Layer:
    """A textured plane, centered on the central view. It is mirrored at its edges, so make it larger than a view.

    Attributes:
        image: (h, w[, 3]), at the scale of the central view. Masked pixels are transparent.
        disparity: At its centre, in pixels per view step.
        opacity: (h, w) in [0, 1]; None for an opaque layer.
        slant: The disparity's gradient along x and y, per pixel.
    """

    image: Array
    disparity: float
    _: KW_ONLY
    opacity: Array | None = None
    slant: tuple[float, float] = (0.0, 0.0)


@dataclass(frozen=True, eq=False)
class SimulatedField:
    """A light field and its ground truth, aligned with the central view.

    Attributes:
        field: The views.
        scene: (H, W[, 3]), the central view without occluders or noise.
        occluder: (H, W), the occluders' opacity.
        disparity: (H, W), of the nearest surface, occluders included.
    """

    field: LightField
    scene: Array
    occluder: Array
    disparity: Array


@block_forks
def render_light_field(
    scene: Sequence[Layer],
    in_the_way: Sequence[Layer] = (),
    *,
    shape: tuple[int, int] = (256, 256),
    grid: tuple[int, int] = (5, 5),
    geometry: Geometry | None = None,
    noise: float = 0.0,
    drift: float = 0.0,
    seed: int = 0,
) -> SimulatedField:
    """Render layers from several viewpoints, as float32 views.

    Args:
        scene: The layers to recover, far to near; all grayscale or all RGB.
        in_the_way: The occluders, far to near.
        shape: A view's height and width.
        grid: Rows and columns of views.
        geometry: A `CameraGrid`; or `Viewpoints` or undistorted `Poses`, which override `grid`.
        noise: The standard deviation of the sensor's noise, where 1 is white.
        drift: The maximum random offset of each non-central view, in pixels, as on an unrectified rig.
        seed: The random seed for the noise and the drift.

    Examples:
        >>> render_light_field([Layer(picture("gravel"), 1.5)], shape=(48, 64), grid=(3, 3)).field.views.shape
        (3, 3, 48, 64, 3)
    """
    validate_positive_integer(rows=grid[0], columns=grid[1], height=shape[0], width=shape[1])
    layers = [*scene, *in_the_way]
    if not scene or len({np.shape(layer.image)[2:] for layer in layers}) > 1:
        raise InputError("a scene needs at least one layer, and its layers must be all grayscale or all RGB")
    if isinstance(geometry, LensArray | Sweep):
        raise InputError("for a lens array use pick_up, and for a sweep use handheld_sweep")
    if isinstance(geometry, Poses | Viewpoints):
        grid = 1, len(geometry.world_to_camera if isinstance(geometry, Poses) else geometry.positions)
    empty_field = LightField(np.zeros((*grid, *shape, 1), np.uint8), geometry)
    reference_index = empty_field.reference
    view_count = len(empty_field.stack)
    projection = make_output_projection(empty_field, 0)
    rng = np.random.default_rng(seed)
    offsets = rng.uniform(-drift, drift, (view_count, 2))
    offsets[reference_index] = 0
    textures = [_to_premultiplied_alpha(layer) for layer in layers]

    def render_layers(layer_indices: Iterable[int], view_index: int = reference_index) -> Array:
        """Composite the layers, far to near, into one view with a trailing alpha channel."""
        image = np.zeros((*shape, textures[0].shape[2]), np.float32)
        homography = make_translation_matrix(*offsets[view_index]) @ projection.base[view_index]
        for index in layer_indices:
            warped = _warp_layer_to_view(
                layers[index], textures[index], shape, homography, projection.parallax[view_index]
            )
            image += warped - warped[..., -1:] * image
        return image.clip(0, 1)

    all_indices = range(len(layers))
    views = np.stack(map_threads(lambda index: render_layers(all_indices, index)[..., :-1], range(view_count)))
    if noise:
        views = (views + noise * rng.standard_normal(views.shape, np.float32)).clip(0, 1)
    disparity = np.zeros(shape, np.float32)
    y, x = np.indices(shape) - np.array(shape)[:, None, None] // 2
    for index, layer in enumerate(layers):
        layer_disparity = layer.disparity + layer.slant[0] * x + layer.slant[1] * y
        np.copyto(disparity, layer_disparity, where=render_layers([index])[..., -1] > 0.5)
    return SimulatedField(
        field=LightField(views.reshape(*grid, *views.shape[1:]), geometry),
        scene=drop_singleton_channel(render_layers(all_indices[: len(scene)])[..., :-1]),
        occluder=render_layers(all_indices[len(scene) :])[..., -1],
        disparity=disparity,
    )


@block_forks
def obstructed_light_field(
    occluder: str | None = "fence",
    *,
    shape: tuple[int, int] = (256, 256),
    grid: tuple[int, int] = (5, 5),
    colour: bool = True,
    noise: float = 0.004,
    drift: float = 0.0,
    seed: int = 0,
) -> SimulatedField:
    """Render a grid of views of a cat's portrait in front of a slanted photograph, through an occluder.

    Args:
        occluder: "fence", "leaves", "both" (leaves behind a fence) or None.
        shape: A view's height and width.
        grid: Rows and columns of views.
        colour: Render RGB rather than grayscale.
        noise: The standard deviation of the sensor's noise, where 1 is white.
        drift: The maximum random offset of each non-central view, in pixels.
        seed: The random seed for the occluder, the noise and the drift.

    Examples:
        >>> obstructed_light_field("leaves", shape=(48, 64), grid=(3, 3)).field.views.shape
        (3, 3, 48, 64, 3)
    """
    if occluder not in ("fence", "leaves", "both", None):
        raise InputError(f'occluder must be "fence", "leaves", "both" or None, not {occluder!r}')
    validate_positive_integer(rows=grid[0], columns=grid[1], height=shape[0], width=shape[1])
    # The total baseline is independent of the view count and proportional to the image size.
    scale = max(min(shape) / 256, 0.75)
    disparity_unit = scale * 2 / max(max(grid) // 2, 1)
    margin = math.ceil(22 * scale)  # pixels around each layer, for parallax
    canvas_shape = (shape[0] + 2 * margin, shape[1] + 2 * margin)
    portrait, portrait_opacity = _make_oval_portrait(canvas_shape, shape, colour)
    background = picture("motorcycle", canvas_shape, colour=colour)
    scene = [
        Layer(background, -0.6 * disparity_unit, slant=(0, disparity_unit / shape[0])),
        Layer(portrait, 1.2 * disparity_unit, opacity=portrait_opacity),
    ]
    occluder_layers = []
    if occluder in ("leaves", "both"):
        coverage = 0.4 if occluder == "leaves" else 0.2
        opacity = occluders.leaves(canvas_shape, cover=coverage, size=24 * scale, seed=seed)
        texture = occluders.texture(canvas_shape, tint=(0.24, 0.42, 0.16) if colour else 0.3, seed=seed)
        occluder_layers.append(Layer(texture, 7.3 * disparity_unit, opacity=opacity))
    if occluder in ("fence", "both"):
        angle = np.random.default_rng(seed).uniform(35, 55)
        opacity = occluders.fence(canvas_shape, spacing=34 * scale, thickness=4.5 * scale, angle=angle)
        tint = (0.6, 0.63, 0.66) if colour else 0.62
        texture = occluders.texture(canvas_shape, tint=tint, contrast=0.15, seed=seed + 1)
        occluder_layers.append(Layer(texture, (9.7 if occluder == "both" else 6.4) * disparity_unit, opacity=opacity))
    return render_light_field(scene, occluder_layers, shape=shape, grid=grid, noise=noise, drift=drift, seed=seed)


def _make_oval_portrait(
    canvas_shape: tuple[int, int], view_shape: tuple[int, int], is_color: bool
) -> tuple[Array, Array]:
    """Return the image and the circular opacity of a portrait in the lower left of the view."""
    side = max(round(0.56 * min(view_shape)), 2)
    top = (canvas_shape[0] - view_shape[0]) // 2 + int(0.4 * view_shape[0])
    left = (canvas_shape[1] - view_shape[1]) // 2 + int(0.06 * view_shape[1])
    padding = [(top, canvas_shape[0] - top - side), (left, canvas_shape[1] - left - side)]
    image = np.pad(picture("cat face", (side, side), colour=is_color), padding + [(0, 0)] * is_color)
    radius = np.hypot(*(np.indices((side, side), np.float32) - (side - 1) / 2))
    return image, np.pad((side / 2 - 1 - radius).clip(0, 1), padding)


def _to_premultiplied_alpha(layer: Layer) -> Array:
    """Return the layer's color multiplied by its opacity, with the opacity as the last channel."""
    pixels, missing_mask = split_masked_array(layer.image)
    image = np.atleast_3d(normalize_to_float(pixels)).astype(np.float32)
    opacity = np.ones(image.shape[:2]) if layer.opacity is None else np.ma.filled(layer.opacity, 0)
    if opacity.shape != image.shape[:2]:
        raise InputError(f"a layer's opacity must have its image's shape, {image.shape[:2]}, not {opacity.shape}")
    if missing_mask is not None:
        opacity = opacity * ~np.atleast_3d(missing_mask).any(2)
    return np.dstack([image * opacity[..., None], opacity]).astype(np.float32)


def _warp_layer_to_view(
    layer: Layer, texture: Array, shape: tuple[int, int], homography: Array, parallax: Array
) -> Array:
    """Warp `texture` by the view's zero-disparity `homography` plus the `parallax` that the layer's plane induces."""
    texture_center = np.array(texture.shape[1::-1]) // 2
    view_center = np.array(shape[1::-1]) // 2
    plane = np.array([*layer.slant, layer.disparity - np.dot(layer.slant, view_center)])
    warp = (homography + np.outer(parallax, plane)) @ make_translation_matrix(*(view_center - texture_center))
    return cv2.warpPerspective(texture, warp, shape[::-1], flags=cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT)
