"""Generated input files for the speed benchmarks.

Each `write_*` function fills `directory`. Its `scale` multiplies the default number of pixels, captures or scenes.
"""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import seethru
from seethru import paper, simulation
from seethru._core.arrays import Array

SEED = 271


def _scale_shape(default_shape: tuple[int, int], scale: float) -> tuple[int, int]:
    """Return the even (height, width) that has `scale` times the pixels of `default_shape`."""
    height, width = (2 * round(side * scale**0.5 / 2) for side in default_shape)
    return height, width


def _quantize_to_uint8(image: Array) -> Array:
    return image if image.dtype == np.uint8 else np.rint(image.clip(0, 1) * 255).astype(np.uint8)


def _save_images(images: Array | list[Array], directory: Path) -> None:
    directory.mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(_quantize_to_uint8(image)).save(directory / f"{index:03}.png", compress_level=1)


def write_glass_photos(directory: Path, scale: float) -> None:
    """Two RGB photos through a polarizer, by default of 3 megapixels."""
    _save_images(
        simulation.glass_photos("motorcycle", "cat", shape=_scale_shape((1500, 2000), scale), seed=SEED).photos,
        directory / "in",
    )


def write_four_mixtures(directory: Path, scale: float) -> None:
    """Four gray mixtures, by default 512 x 512."""
    layers = [
        simulation.picture(name, _scale_shape((512, 512), scale), colour=False) for name in simulation.PICTURES[:4]
    ]
    _save_images(
        simulation.mix_layers(np.array(layers), simulation.random_mixing(4, 4, seed=SEED), bits=8), directory / "in"
    )


def write_flash_pair(directory: Path, scale: float) -> None:
    """A photo without flash and one with, by default of 3 megapixels."""
    layers = np.array([simulation.picture(name, _scale_shape((1500, 2000), scale)) for name in ("motorcycle", "cat")])
    _save_images(
        simulation.mix_layers(layers, np.array([[0.3, 0.25], [0.7, 0.25]]), tone="srgb", noise=0.002), directory / "in"
    )


def write_page_scans(directory: Path, scale: float) -> None:
    """Both sides of a page, by default of 3 megapixels."""
    sides = np.array(
        [simulation.picture(name, _scale_shape((2000, 1500), scale), colour=False) for name in ("page", "coins")]
    )
    recto, verso = simulation.mix_layers(sides, np.array([[0.8, 0.2], [0.2, 0.8]]), noise=0.004)
    _save_images([recto, verso[:, ::-1]], directory / "in")


def write_mosaic_frame(directory: Path, scale: float) -> None:
    """A mono polarization sensor's frame, by default of 5 megapixels, and its mixing."""
    scene, reflection = (
        simulation.picture(name, _scale_shape((2048, 2448), scale), colour=False) for name in ("motorcycle", "cat")
    )
    mixing_weights = 0.25 + 0.2 * np.cos(2 * np.radians(np.array([[90, 45], [135, 0]]) - 25))
    frame = _quantize_to_uint8(0.5 * scene + np.tile(mixing_weights, np.array(scene.shape) // 2) * reflection)
    _save_images([frame], directory / "in")
    seethru.fit_mixing([frame], capture="mosaic").save(directory / "mixing.json")


def write_tiled_scans(directory: Path, scale: float) -> None:
    """Two tiled 16-bit scans, by default of 40 megapixels; ten times that is 20,000 x 20,000."""
    side = _scale_shape((6325, 6325), scale)[0]
    tile = 512
    layers = np.array([simulation.picture(name, (tile, tile), colour=False) for name in ("tissue", "galaxies")])
    mixtures = simulation.mix_layers(layers, np.array([[0.7, 0.2], [0.3, 0.6]]), noise=0.002, bits=16)
    (directory / "in").mkdir()
    for index, image in enumerate(mixtures):
        tiles = (image for _ in range((-(-side // tile)) ** 2))
        tifffile.imwrite(directory / f"in/{index}.tif", tiles, shape=(side, side), dtype=np.uint16, tile=(tile, tile))


def _write_view_grid(directory: Path, scale: float, occluder: str | None, views_per_side: int) -> None:
    scene = simulation.obstructed_light_field(
        occluder, shape=_scale_shape((512, 512), scale), grid=(views_per_side, views_per_side), seed=SEED
    )
    np.save(directory / "in.npy", [_quantize_to_uint8(row) for row in scene.field.views])


def write_unoccluded_grid(directory: Path, scale: float) -> None:
    """9 x 9 RGB views, by default 512 x 512."""
    _write_view_grid(directory, scale, None, 9)


def write_fenced_grid(directory: Path, scale: float) -> None:
    """5 x 5 RGB views past a fence, by default 512 x 512."""
    _write_view_grid(directory, scale, "fence", 5)


def _write_sweep(directory: Path, scale: float, obstruction: str) -> None:
    _save_images(
        simulation.handheld_sweep(obstruction, shape=_scale_shape((948, 1264), scale), seed=SEED).frames,
        directory / "in",
    )


def write_fence_sweep(directory: Path, scale: float) -> None:
    """Five frames past a fence, by default of 1.2 megapixels."""
    _write_sweep(directory, scale, "fence")


def write_window_sweep(directory: Path, scale: float) -> None:
    """Five frames past a window, by default of 1.2 megapixels."""
    _write_sweep(directory, scale, "reflection")


def make_object_image(number: int) -> Array:
    """Return a bundled image. Once `number` exceeds their count, it is shifted so that it is distinct."""
    name = simulation.PICTURES[number % len(simulation.PICTURES)]
    return np.roll(simulation.subject(name), 2 * (number // len(simulation.PICTURES)), axis=0)


def write_lens_array_capture(directory: Path, scale: float) -> None:
    """An object behind a tree, by default on the paper's 900 x 900 pixels, and a gallery of ten."""
    pixels = 6 * round(5 * scale**0.5)
    occluded_field = simulation.pick_up(
        [simulation.Plane(make_object_image(0), 45), simulation.tree(SEED)], pixels=pixels
    )
    seethru.write_light_field(
        seethru.LightField(_quantize_to_uint8(occluded_field.views), occluded_field.geometry),
        directory / "in.png",
        layout="elemental",
    )
    object_images = {str(number): make_object_image(number) for number in range(10)}
    seethru.Gallery.train(object_images, z_mm=45, array=simulation.PAPER_ARRAY, pixels=pixels).save(
        directory / "known.gallery"
    )


def write_gallery_captures(directory: Path, scale: float) -> None:
    """By default 10 captures of 900 x 900 pixels, in a directory for each name."""
    for number in range(round(10 * scale)):
        label_directory = directory / "in" / str(number % len(simulation.PICTURES))
        label_directory.mkdir(parents=True, exist_ok=True)
        elemental_image = paper.elemental_from_field(
            simulation.pick_up([simulation.Plane(make_object_image(number), 45)])
        )
        Image.fromarray(_quantize_to_uint8(elemental_image)).save(label_directory / f"{number}.png", compress_level=1)
    seethru.write_rig(directory / "rig.json", simulation.PAPER_ARRAY)


def write_batch_scenes(directory: Path, scale: float) -> None:
    """By default 30 pairs of 0.2-megapixel photos."""
    for number in range(round(30 * scale)):
        _save_images(simulation.glass_photos(seed=number).photos, directory / "in" / str(number))
