"""Seeded light fields with ground truth, from common rigs and with their typical defects."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from seethru import LensArray, LightField, Poses, Viewpoints, refocus
from seethru._core.arrays import Array, normalize_to_float, quantize_image
from seethru._lightfield.projection import compute_grid_offsets
from seethru.simulation import Layer, Plane, occluders, pick_up, render_light_field
from seethru.simulation.hidden_object import make_fence_plane, make_leaves_plane, subject, tree
from seethru.simulation.pickup import hexagonal_positions
from seethru.simulation.pictures import COLOR_IMAGE_NAMES, PICTURES, picture
from seethru.simulation.scenes import GROUND_DISTANCE_MM, forest_flight, room

SHAPE = (192, 256)
_CANVAS_SHAPE = (288, 384)
_GRIDS = ((5, 5), (5, 5), (3, 3), (7, 7), (4, 6))


@dataclass(frozen=True)
class Scene:
    """One test scene.

    Attributes:
        field: The capture.
        before: The (H, W[, C]) baseline: the reference view, or a plain refocus for a lens array.
        truth: The unoccluded image.
        z_mm: The true distance, if the geometry defines one.
    """

    field: LightField
    before: Array
    truth: Array
    z_mm: float | None = None


def _generate_occluder_layers(
    kind: str, rng: np.random.Generator, scene_disparity: float, pixel_disparity: float
) -> list[Layer]:
    """Return layers in front of `scene_disparity`. `pixel_disparity` shifts the outermost view by one pixel."""

    def make_layer(opacity: Array, offset_pixels: float) -> Layer:
        tint = tuple(rng.uniform(0.1, 0.8) * rng.uniform(0.5, 1, 3))
        seed = int(rng.integers(1 << 30))
        texture = occluders.texture(_CANVAS_SHAPE, tint=tint, contrast=rng.uniform(0.03, 0.3), seed=seed)
        soft_opacity = cv2.GaussianBlur(opacity, (0, 0), rng.uniform(0.3, 1.0))
        return Layer(
            texture,
            scene_disparity + offset_pixels * pixel_disparity,
            opacity=soft_opacity,
            slant=tuple(rng.normal(0, 0.006 * pixel_disparity, 2)),
        )

    def make_fence(offset_pixels: float) -> Layer:
        fence_options = {"spacing": rng.uniform(20, 45), "thickness": rng.uniform(1.5, 6), "angle": rng.uniform(15, 75)}
        return make_layer(occluders.fence(_CANVAS_SHAPE, **fence_options), offset_pixels)

    def make_leaves(cover: float, offset_pixels: float) -> Layer:
        return make_layer(
            occluders.leaves(_CANVAS_SHAPE, cover=cover, size=rng.uniform(12, 26), seed=int(rng.integers(999))),
            offset_pixels,
        )

    offset_pixels = rng.uniform(7, 13)
    match kind:
        case "fence":
            return [make_fence(offset_pixels)]
        case "leaves":
            return [make_leaves(rng.uniform(0.1, 0.55), offset_pixels + 2)]
        case "bush":
            twigs = make_layer(occluders.tree(_CANVAS_SHAPE, foliage=0.2, seed=int(rng.integers(999))), offset_pixels)
            return [twigs, *(make_leaves(0.08, offset_pixels + step) for step in (2, 4, 6))]
        case "post":
            x_distance = np.abs(np.arange(_CANVAS_SHAPE[1]) - rng.uniform(0.35, 0.65) * _CANVAS_SHAPE[1])
            return [
                make_layer(
                    np.tile(np.float32(x_distance < rng.uniform(0.3, 0.7) * offset_pixels), (_CANVAS_SHAPE[0], 1)),
                    offset_pixels,
                )
            ]
        case "leaves behind a fence":
            return [make_leaves(0.2, offset_pixels), make_fence(offset_pixels + 6)]
    return []


def _simulate_recording(field: LightField, rng: np.random.Generator, gains: Array | float = 1.0) -> LightField:
    """Apply `gains` and noise, quantize to 8 bits, and apply JPEG compression with probability 0.5."""
    noise = rng.uniform(0.002, 0.012) * rng.standard_normal(field.views.shape, np.float32)
    views = quantize_image((field.views * gains + noise).astype(np.float32), np.uint8)
    if rng.random() < 0.5:
        for view in views.reshape(-1, *views.shape[2:]):
            view[...] = cv2.imdecode(cv2.imencode(".jpg", view, [cv2.IMWRITE_JPEG_QUALITY, 92])[1], -1)
    return LightField(views, field.geometry)


def _generate_poses(rng: np.random.Generator, positions: Array, rotation_std: float) -> Poses:
    """Return cameras at (N, 3) `positions`, with random rotations of `rotation_std` radians."""
    rotations = np.array([cv2.Rodrigues(vector)[0] for vector in rng.normal(0, rotation_std, (len(positions), 3))])
    intrinsics = [[300, 0, (SHAPE[1] - 1) / 2], [0, 300, (SHAPE[0] - 1) / 2], [0, 0, 1]]
    return Poses(
        world_to_camera=np.concatenate([rotations, -rotations @ positions[..., None]], 2), intrinsics=intrinsics
    )


def generate_room_scene(kind: str | None, rig: str, seed: int) -> Scene:
    """Generate a room behind an occluder of type `kind`, seen by `rig`. If `kind` is None, `seed` selects it."""
    # The names are part of the seed, so renaming a kind or a rig changes its scenes.
    rng = np.random.default_rng([seed, *f"{kind}{rig}".encode()])
    kind = kind or ("fence", "leaves", "bush")[seed % 3]
    grid = {"grid": _GRIDS[seed % len(_GRIDS)], "row": (1, 9), "lenslets": (11, 11)}.get(rig, (5, 5))
    options: dict = {"grid": grid}
    max_offset = max(grid) // 2  # in view steps
    gains = np.ones((*grid, 1, 1, 1))
    far = rng.uniform(-4, 0)
    if rig == "unrectified":
        options["drift"] = 2.0
        gains = rng.uniform(0.85, 1.1, gains.shape)
        gains[2, 2] = 1
    elif rig == "hexagonal":
        max_offset = 1 + seed % 2
        options["geometry"] = Viewpoints(positions=hexagonal_positions(max_offset, degrees=rng.uniform(0, 60)))
        gains = 1.0
    elif rig == "lenslets":  # the outer views are dark, and repeat the rim of the aperture
        steps = -compute_grid_offsets(grid)
        max_offset = 4
        radius = np.linalg.norm(steps, axis=1, keepdims=True)
        options["geometry"] = Viewpoints(positions=steps * np.minimum(1, 4.3 / (radius + 1e-9)) ** 1.5)
        gains = ((6.3 - radius) / 2).clip(0.02, 1).reshape(1, -1, 1, 1, 1)
    elif rig == "posed":
        positions = 0.05 * (np.pad(-compute_grid_offsets((3, 5)), ((0, 0), (0, 1))) + rng.normal(0, 0.1, (15, 3)))
        options["geometry"] = _generate_poses(rng, positions, 0.02)
        gains = 1.0
        far = rng.uniform(2, 6)
        max_offset = 2.4
        options["drift"] = 1.5 * (seed % 2)
    near = far + rng.uniform(3, 7)
    scene = room(
        SHAPE, far=far / max_offset, near=near / max_offset, plain=seed % 4 == 3, seed=int(rng.integers(1 << 30))
    )
    simulated = render_light_field(
        scene,
        _generate_occluder_layers(kind, rng, near / max_offset, 1 / max_offset),
        shape=SHAPE,
        seed=seed,
        **options,
    )
    field = _simulate_recording(simulated.field, rng, gains)
    if rig == "lenslets":
        field = LightField(field.views.reshape(*grid, *field.views.shape[2:]))
    return Scene(field, normalize_to_float(field.stack[field.reference]), simulated.scene)


def generate_portrait_scene(kind: str, seed: int) -> Scene:
    """Generate a flat subject so far in front of its backdrop that the views may see behind it.

    One subject in three extends to the bottom of the frame.
    """
    rng = np.random.default_rng([seed, *kind.encode()])
    grid = _GRIDS[seed % len(_GRIDS)]
    y, x = (np.indices(_CANVAS_SHAPE).T - np.array(_CANVAS_SHAPE) / 2 - rng.uniform(-0.15, 0.15, 2) * SHAPE).T
    width, height = rng.uniform(0.12, 0.33, 2) * SHAPE[0]
    offset_pixels = rng.uniform(5, 25)
    pixel_disparity = 1 / (max(grid) // 2)
    radius = np.linalg.norm([x / width, (y if seed % 3 else y.clip(None, 0)) / height], rng.choice([2, 8]), axis=0)
    backdrop, subject_image = (
        picture(str(name), _CANVAS_SHAPE) for name in rng.choice(COLOR_IMAGE_NAMES, 2, replace=False)
    )
    scene = [
        Layer(backdrop, 0),
        Layer(subject_image, offset_pixels * pixel_disparity, opacity=((1 - radius) * width + 0.5).clip(0, 1)),
    ]
    simulated = render_light_field(
        scene,
        _generate_occluder_layers(kind, rng, offset_pixels * pixel_disparity, pixel_disparity),
        shape=SHAPE,
        grid=grid,
    )
    field = _simulate_recording(simulated.field, rng)
    return Scene(field, normalize_to_float(field.stack[field.reference]), simulated.scene)


def generate_flight_scene(seed: int) -> Scene:
    """Generate sloping ground under a forest, with pose errors of up to a few pixels."""
    rng = np.random.default_rng(seed)
    flight_options = {"cover": rng.uniform(0.6, 0.95), "slope": rng.uniform(0, 0.25), "pose_error": 1.5 * (seed % 2)}
    simulated = forest_flight(views=int(rng.integers(9, 20)), seed=seed, **flight_options)
    field = LightField(quantize_image(simulated.field.views, np.uint8), simulated.field.geometry)
    return Scene(field, normalize_to_float(field.stack[field.reference, ..., 0]), simulated.scene, GROUND_DISTANCE_MM)


def generate_lens_array_scene(packing: str, seed: int) -> Scene:
    """Generate an image behind a tree, leaves or a fence, through pinholes, with mixed pixels and noise."""
    rng = np.random.default_rng(seed)
    array = LensArray(lenses=(20, 24), pitch_mm=1.5, gap_mm=4.0)
    if packing == "hexagonal":
        array = replace(array, lenses=(1, 397), positions=hexagonal_positions(11))
    z_mm = rng.uniform(42, 65)
    target = Plane(subject(str(rng.choice(PICTURES)), colour=seed % 4 == 0), z_mm)
    make_occluder = (tree, make_leaves_plane, make_fence_plane)[seed % 3]
    occluder = make_occluder(seed, z_mm=z_mm * rng.uniform(0.3, 0.55), colour=seed % 4 == 0)
    unoccluded_field, occluded_field = (
        pick_up(planes, array, pixels=28, samples=2) for planes in ([target], [target, occluder])
    )
    noisy = occluded_field.views + rng.uniform(0.002, 0.015) * rng.standard_normal(
        occluded_field.views.shape, np.float32
    )
    field = LightField(quantize_image(noisy, np.uint8), array)
    return Scene(field, refocus(field, z_mm=z_mm), refocus(unoccluded_field, z_mm=z_mm), z_mm)


def generate_miscalibrated_scene(seed: int) -> Scene:
    """Generate views with the wrong order, the wrong poses, no parallax, or motion between them."""
    rng = np.random.default_rng(seed)
    fault = ("order", "poses", "no parallax", "motion")[seed % 4]
    scene = generate_room_scene(None, "posed" if fault == "poses" else "unrectified", seed)
    field = scene.field
    views = scene.field.stack.copy()
    other_indices = np.delete(np.arange(len(views)), field.reference)
    if fault == "order":
        views[other_indices] = views[rng.permutation(other_indices)]
    elif fault == "poses":
        field = replace(field, geometry=_generate_poses(rng, rng.normal(0, 0.05, (len(views), 3)), 0.03))
    elif fault == "no parallax":
        views[other_indices] = quantize_image(scene.before + rng.normal(0, 0.005, views[other_indices].shape), np.uint8)
    else:
        for index in other_indices:
            displacements = cv2.resize(rng.normal(0, 3, (8, 10, 2)), SHAPE[::-1], interpolation=cv2.INTER_CUBIC)
            coordinates = (np.indices(SHAPE)[::-1].transpose(1, 2, 0) + displacements).astype(np.float32)
            views[index] = cv2.remap(views[index], coordinates, None, cv2.INTER_LINEAR)
    return replace(scene, field=replace(field, views=views.reshape(field.views.shape)))


def generate_textureless_room(seed: int) -> tuple[LightField, Array]:
    """Return 9 x 9 views of a textureless wall and floor, with a shadow and a highlight, and the (H, W) disparity."""
    rng = np.random.default_rng(seed)
    shape = (320, 320)
    layers = room(shape, far=rng.uniform(-1.5, -0.5), near=rng.uniform(0.5, 1.5), plain=True, seed=seed)
    simulated = render_light_field(layers, shape=shape, grid=(9, 9), noise=rng.uniform(0.002, 0.008), seed=seed)
    scene = render_light_field([item for index, item in enumerate(layers) if index != 2], shape=shape, grid=(1, 2))
    return LightField(quantize_image(simulated.field.views, np.uint8)), scene.disparity


KINDS: dict[str, Callable[[int], Scene]] = {
    **{
        kind: partial(generate_room_scene, kind, "grid")
        for kind in ("fence", "leaves", "bush", "leaves behind a fence")
    },
    "post": partial(generate_room_scene, "post", "grid"),
    "portrait": partial(generate_portrait_scene, "nothing"),
    "portrait behind a fence": partial(generate_portrait_scene, "fence"),
    "portrait behind leaves": partial(generate_portrait_scene, "leaves"),
    "nothing in the way": partial(generate_room_scene, "nothing", "grid"),
    "nothing in the way, posed": partial(generate_room_scene, "nothing", "posed"),
    **{
        rig: partial(generate_room_scene, None, rig) for rig in ("row", "unrectified", "lenslets", "hexagonal", "posed")
    },
    "flight": generate_flight_scene,
    "lens array": partial(generate_lens_array_scene, "square"),
    "hexagonal lens array": partial(generate_lens_array_scene, "hexagonal"),
    "miscalibrated": generate_miscalibrated_scene,
}
