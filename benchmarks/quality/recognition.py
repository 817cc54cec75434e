"""python -m benchmarks.quality.recognition: identifying rotated objects behind leaves, and rejecting impostors."""

from collections.abc import Callable
from pathlib import Path

import cv2
import cyclopts
import numpy as np

from benchmarks.quality.scores import format_rate
from seethru import CameraGrid, Gallery, LightField, recognize
from seethru._core.arrays import Array, normalize_to_float, quantize_image
from seethru._io.image_stack import load_images
from seethru.simulation import Layer, Plane, occluders, pick_up, render_light_field
from seethru.simulation.hidden_object import make_leaves_plane, subject
from seethru.simulation.pictures import PICTURES

_IMAGE_SIDE = 240  # pixels
_MAX_ROTATION_DEGREES = 20
_PHOTOS_PER_PERSON = 3
_VIEW_SHAPE = (160, 160)
_CANVAS_SHAPE = (280, 280)
_CAMERAS = CameraGrid(pitch_mm=10, focal_mm=36, sensor_width_mm=36)  # a disparity is 1600 / z_mm


def simulate_lens_array(image: Array, degrees: float, rng: np.random.Generator | None) -> LightField:
    """Capture `image` through the paper's array. `rng` adds rotation, a change of distance, leaves and noise."""
    if rng is None:
        return pick_up([Plane(image, 45)])
    # Padded, so that rotation does not crop the corners.
    rotated, opacity = _rotate_image(image, degrees, 1, (2 * _IMAGE_SIDE,) * 2)
    target = Plane(rotated, rng.uniform(42, 51), opacity=opacity, width_mm=2 * 32.4)
    field = pick_up([target, make_leaves_plane(int(rng.integers(999)))])
    return LightField(quantize_image(field.views + rng.normal(0, 0.01, field.views.shape), np.uint8), field.geometry)


def simulate_camera_grid(image: Array, degrees: float, rng: np.random.Generator | None) -> LightField:
    """Capture `image`, 200 mm wide in front of a wall, with 5 x 5 cameras. `rng` varies its depth and adds leaves."""
    z_mm, seed = (350, 0) if rng is None else (rng.uniform(300, 420), int(rng.integers(999)))
    rotated, opacity = _rotate_image(image, degrees, 200 * _VIEW_SHAPE[1] / z_mm / _IMAGE_SIDE, _CANVAS_SHAPE)
    scene = [
        Layer(occluders.texture(_CANVAS_SHAPE, tint=0.5, grain=3), 1.2),
        Layer(rotated, 1600 / z_mm, opacity=opacity),
    ]
    foliage = occluders.leaves(_CANVAS_SHAPE, cover=0.3, size=14, seed=seed)
    leaves = (
        [] if rng is None else [Layer(occluders.texture(_CANVAS_SHAPE, tint=0.3, seed=seed), 11.3, opacity=foliage)]
    )
    return render_light_field(scene, leaves, shape=_VIEW_SHAPE, geometry=_CAMERAS, noise=0.005, seed=seed).field


def _rotate_image(image: Array, degrees: float, scale: float, shape: tuple[int, int]) -> tuple[Array, Array]:
    """Return `image` rotated, scaled and centered on a canvas of `shape`, and its opacity there."""
    warp = cv2.getRotationMatrix2D(((_IMAGE_SIDE - 1) / 2,) * 2, degrees, scale)
    warp[:, 2] += np.subtract(shape[::-1], _IMAGE_SIDE) / 2
    antialiased = cv2.GaussianBlur(image, (0, 0), 0.4 / scale)
    rotated = cv2.warpAffine(antialiased, warp, shape[::-1], borderMode=cv2.BORDER_REPLICATE)
    return rotated, cv2.warpAffine(np.ones_like(image), warp, shape[::-1])


def _load_objects(faces: Path | None) -> list[list[Array]]:
    """Return the (H, W) gray photos of each object."""
    if faces is None:
        return [[subject(name)] for name in PICTURES[:-3]]  # the last three are crops of others
    people = (
        normalize_to_float(load_images(directory).pixels[:_PHOTOS_PER_PERSON]).mean(3)
        for directory in sorted(faces.iterdir())
        if directory.is_dir()
    )
    return [
        [cv2.resize(photo, (_IMAGE_SIDE, _IMAGE_SIDE), interpolation=cv2.INTER_CUBIC) for photo in photos]
        for photos in people
    ]


def _evaluate_rig(
    name: str, capture: Callable[..., LightField], objects: list[list[Array]], rng: np.random.Generator
) -> str:
    """Enroll the first half of `objects`, probe with all of them, and return the table row."""
    enrolled_count = len(objects) // 2
    gallery = Gallery.train(
        {str(index): [capture(photo, 0, None) for photo in objects[index]] for index in range(enrolled_count)}
    )
    matches = [
        recognize(capture(photos[0], rng.uniform(-1, 1) * _MAX_ROTATION_DEGREES, rng), gallery) for photos in objects
    ]
    is_correct = np.array(
        [match.name == (str(index) if index < enrolled_count else None) for index, match in enumerate(matches)]
    )
    is_named, is_good = np.array([(match.name is not None, match.trust == "good") for match in matches]).T
    masks = (
        is_correct[:enrolled_count],
        (is_named & ~is_correct)[:enrolled_count],
        is_named[enrolled_count:],
        ~is_correct[is_good],
        is_good[is_correct],
    )
    cells = " | ".join(map(format_rate, masks))
    return f"| {name} | {enrolled_count} + {len(objects) - enrolled_count} | {cells} |"


def run(*, seed: int = 0, faces: Path | None = None) -> None:
    """Enroll half of the objects, and probe each rig with every object, rotated by up to 20 degrees.

    Args:
        seed: The random seed of the enrolled subset, the rotations and the leaves.
        faces: A directory with one subdirectory of photos for each person. By default, the bundled images are used.
    """
    rng = np.random.default_rng(seed)
    objects = _load_objects(faces)
    objects = [objects[index] for index in rng.permutation(len(objects))]
    columns = "Rig", "Known + strangers", "Named", "Misnamed", "Strangers named", "Good but wrong", "Right called good"
    print(f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", sep="\n")
    for name, capture in (("lens array", simulate_lens_array), ("camera grid", simulate_camera_grid)):
        print(_evaluate_rig(name, capture, objects, rng), flush=True)


if __name__ == "__main__":
    cyclopts.run(run)
