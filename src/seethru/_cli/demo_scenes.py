"""The demo's scenes. Each writes its 8-bit capture to the path that it is given, for users to try the commands on."""

import multiprocessing
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from seethru import clear, refocus, write_light_field
from seethru._cli.execution import initialize_worker_process
from seethru._cli.terminal import report_jit_compilation
from seethru._core.arrays import Array, quantize_image
from seethru._core.geometry import LensArray
from seethru._core.light_field import LightField
from seethru._core.threads import get_thread_count
from seethru._io.image_writer import ENCODING_8_BIT, write_image
from seethru.simulation import occluders
from seethru.simulation.hidden_object import OBJECT_DISTANCE_MM, subject, tree
from seethru.simulation.light_fields import Layer, render_light_field
from seethru.simulation.mixtures import glass_photos, mix_layers
from seethru.simulation.pickup import Plane, pick_up
from seethru.simulation.pictures import picture
from seethru.simulation.sweeps import handheld_sweep

DEMO_IMAGE_SIZE = 300
_IMAGE_SHAPE = (DEMO_IMAGE_SIZE, DEMO_IMAGE_SIZE)
_CANVAS_SHAPE = (360, 360)  # pixels; larger than the frame, so that it covers every view
_NOISE_STD = 0.004


@dataclass(frozen=True, eq=False, kw_only=True)
class DemoResult:
    """One demo scene before and after clearing. The images are (H, W[, 3]).

    Attributes:
        title: The scene's heading.
        before_label: The caption of `before`.
        before: The best image that is available without seethru.
        after: The result of `clear`.
        truth: The ground truth.
        verdict: The result's verdict.
        command: A command's name, the capture's file name and any options, which reproduce the result.
    """

    title: str
    before_label: str
    before: Array
    after: Array
    truth: Array
    verdict: str
    command: tuple[str, ...]


def run_glass_demo(path: Path) -> DemoResult:
    """Clear two photos through a window, with the polarizer rotated between them."""
    scene = glass_photos("coffee", "astronaut", shape=_IMAGE_SHAPE, strengths=(0.22, 0.45))
    _write_numbered_images(path, "photo", scene.photos)
    return _clear_capture("Glass", scene.photos, "The cleaner of 2 photos", scene.photos[0], scene.layers[0], path)


def run_camera_grid_demo(path: Path) -> DemoResult:
    """Clear a grid of views of a cat behind leaves."""
    foliage = Layer(occluders.texture(_CANVAS_SHAPE), 9, opacity=occluders.leaves(_CANVAS_SHAPE, cover=0.35, size=30))
    cat = Layer(picture("cat", _CANVAS_SHAPE), 1, slant=(0.002, 0))
    scene = render_light_field([cat], [foliage], shape=_IMAGE_SHAPE, noise=_NOISE_STD)
    field = _quantize_and_write_light_field(scene.field, path)
    return _clear_capture("Camera grid", field, "The middle of 25 views", field.views[2, 2], scene.scene, path)


def run_lens_array_demo(path: Path) -> DemoResult:
    """Clear one exposure of an astronaut behind a tree, through a pinhole array."""
    array = LensArray(lenses=(30, 30), pitch_mm=1.08, gap_mm=5.0)
    portrait = Plane(subject("astronaut", colour=True), OBJECT_DISTANCE_MM)
    unoccluded_field = pick_up([portrait], array, pixels=72)
    occluded_field = pick_up([portrait, tree(colour=True)], array, pixels=72)
    capture_path = path.with_suffix(".png")
    field = _quantize_and_write_light_field(occluded_field, capture_path)
    before = refocus(field, z_mm=OBJECT_DISTANCE_MM)
    truth = refocus(unoccluded_field, z_mm=OBJECT_DISTANCE_MM)
    return _clear_capture("Lens array", field, "Plain refocusing", before, truth, capture_path)


def run_handheld_demo(path: Path) -> DemoResult:
    """Clear five photos from a phone that moves past a fence."""
    scene = handheld_sweep("fence", shape=_IMAGE_SHAPE, depth=0)
    frames = quantize_image(scene.frames, np.uint8)
    _write_numbered_images(path, "frame", frames)
    field = LightField.from_sweep(frames)
    return _clear_capture("Phone sweep", field, "The middle of 5 frames", frames[2], scene.scene, path)


def run_glass_and_occluder_demo(path: Path) -> DemoResult:
    """Clear a face behind a tree behind glass, from a grid of views at each of two polarizer angles."""
    branches = Layer(
        occluders.texture(_CANVAS_SHAPE, seed=1), 14, opacity=occluders.tree(_CANVAS_SHAPE, foliage=0.25, seed=1)
    )
    transmitted = render_light_field([Layer(picture("face", _CANVAS_SHAPE), 1)], [branches], shape=_IMAGE_SHAPE)
    reflected = render_light_field([Layer(picture("motorcycle", _CANVAS_SHAPE), -2)], shape=_IMAGE_SHAPE)
    layers = np.stack([scene.field.views.reshape(-1, _IMAGE_SHAPE[1], 3) for scene in (transmitted, reflected)])
    # Each row sums to less than 1, so no pixel is clipped, and the imputation kernel need not be compiled.
    mixing = np.array([[0.5, 0.22], [0.5, 0.4]])
    mixtures = mix_layers(layers, mixing, tone="srgb", noise=_NOISE_STD / 2, bits=8)
    views_shape = transmitted.field.views.shape
    fields = [
        _quantize_and_write_light_field(LightField(mixture.reshape(views_shape)), path / f"angle-{number}")
        for number, mixture in enumerate(mixtures, 1)
    ]
    truth = mix_layers(transmitted.scene[None], mixing[:1, :1], tone="srgb")[0]
    before = fields[0].views[2, 2]
    return _clear_capture("Glass and an occluder", fields, "The cleanest of 50 views", before, truth, path)


DEMO_SCENES: dict[str, Callable[[Path], DemoResult]] = {
    "glass": run_glass_demo,
    "occluder": run_camera_grid_demo,
    "lens-array": run_lens_array_demo,
    "sweep": run_handheld_demo,
    "both": run_glass_and_occluder_demo,
}


def _write_numbered_images(directory: Path, stem: str, images: Array) -> None:
    """Write `<stem>-1.png`, `<stem>-2.png` and so on."""
    for number, image in enumerate(images, 1):
        write_image(directory / f"{stem}-{number}.png", image)


def _quantize_and_write_light_field(field: LightField, path: Path) -> LightField:
    """Write `field` in 8 bits, and return it as written."""
    quantized = replace(field, views=quantize_image(field.views, np.uint8), encoding=ENCODING_8_BIT)
    write_light_field(quantized, path)
    return quantized


def _clear_capture(
    title: str,
    capture: Array | LightField | list[LightField],
    before_label: str,
    before: Array,
    truth: Array,
    capture_path: Path,
) -> DemoResult:
    """Run `clear` on `capture`, which is stored at `capture_path`."""
    result = clear(capture)
    return DemoResult(
        title=title,
        before_label=before_label,
        before=before,
        after=result.image,
        truth=truth,
        verdict=result.verdict,
        command=("clear", capture_path.name),
    )


def run_demos_in_parallel(directory: Path, names: Sequence[str]) -> Generator[DemoResult]:
    """Run demo scenes in worker processes, because Numba compiles only one kernel at a time in each process.

    Args:
        directory: Where each scene writes its capture, under its name.
        names: Keys of `DEMO_SCENES`.

    Yields:
        The results in the order of `names`. Closing the generator stops the workers.
    """
    worker_count = min(get_thread_count(), len(names))
    if worker_count == 1:
        yield from (DEMO_SCENES[name](directory / name) for name in names)
        return
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), initialize_worker_process)
    try:
        futures = [pool.submit(_run_demo_in_worker, directory / name, name == names[0]) for name in names]
        for future in futures:
            yield future.result()
    finally:
        pool.kill_workers()


def _run_demo_in_worker(path: Path, reports_compilation: bool) -> DemoResult:
    """Run the scene that the last component of `path` names."""
    with report_jit_compilation() if reports_compilation else nullcontext():
        return DEMO_SCENES[path.name](path)
