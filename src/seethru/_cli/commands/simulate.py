"""`seethru simulate`: write a simulated lens-array capture and its ground truth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import Parameter

import seethru
from seethru._cli.execution import run_job
from seethru._cli.options import GridOption, ImageOutputOptions, OutputOptions
from seethru._core.errors import InputError
from seethru._core.options import validate_positive
from seethru._core.progress import ProgressCallback, discard_progress

if TYPE_CHECKING:
    from seethru.simulation.pickup import Plane


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SimulateOptions:
    """The options of `seethru simulate`. Their defaults are the experiment of Lee, Liliana and Shin."""

    z_mm: float = 45.0
    "The object's distance."
    width_mm: float | None = None
    "The object's width. By default the array's own."
    shift_mm: tuple[float, float] = (0.0, 0.0)
    "The object's offset from the optical axis: rightward, then downward."
    occluder: str = "tree"
    "tree, leaves, fence, none, or an image file whose transparent pixels transmit light."
    occluder_mm: float = 18.0
    "The occluder's distance."
    occluder_width_mm: float | None = None
    "The occluder's width. By default the array's own."
    rig: Path | None = None
    "A file that describes the lens array."
    grid: GridOption = None
    "Rows and columns of pinholes. By default 30x30."
    pitch_mm: float | None = None
    "The distance between adjacent pinholes. By default 1.08."
    gap_mm: float | None = None
    "The distance from the pinholes to the sensor. By default 3."
    pixels: int = 30
    "The width of an elemental image in pixels."
    samples: int = 1
    "Rays per pixel along each axis. With more than 1, edge pixels are mixed, as on a real sensor."
    noise: float = 0.0
    "The standard deviation of the sensor noise, as a fraction of the white level."
    seed: int = 0
    "The random seed of the occluder's pattern and the noise."


def run_simulate(
    inputs: Sequence[Path],
    output: OutputOptions,
    options: SimulateOptions,
    *,
    progress: ProgressCallback = discard_progress,
) -> str:
    """Simulate a capture, and write the output directory.

    Args:
        inputs: The object's image file, or nothing for the bundled face.
        output: The output directory.
        options: The command's options.
        progress: Receives the stage and the completed fraction.

    Returns:
        A description of the simulated scene.
    """
    from seethru._cli.inputs import resolve_lens_array
    from seethru._cli.results import open_result_directory
    from seethru._core.images import Encoding
    from seethru.paper import ciir, elemental_from_field
    from seethru.simulation.hidden_object import subject
    from seethru.simulation.pickup import Plane

    _validate_options(options)
    image_output = ImageOutputOptions(output.path, output.force)
    input_paths = [path for path in (*inputs, Path(options.occluder)) if path.exists()]
    with open_result_directory(
        image_output, input_paths, job="simulate", options=options, file_stem_pattern="capture|clear|truth|rig"
    ) as results:
        array = resolve_lens_array(options.rig, options.grid, options.pitch_mm, options.gap_mm)
        target, bits = _load_image_plane(inputs[0], options.z_mm) if inputs else (Plane(subject(), options.z_mm), 8)
        target = replace(target, width_mm=options.width_mm, centre_mm=options.shift_mm)
        progress("simulating the capture", 0)
        unoccluded_field = _simulate_capture([target], array, options, bits, noise_std=0)
        planes = [target, *_build_occluder_planes(options, target)]
        capture = _simulate_capture(planes, array, options, bits, noise_std=options.noise)
        progress("writing", 0.8)
        seethru.write_light_field(capture, results.path / "capture.png", layout="elemental")
        seethru.write_light_field(unoccluded_field, results.path / "clear.png", layout="elemental")
        seethru.write_rig(results.path / "rig.json", array)
        truth, refocused = (ciir(field, z_mm=options.z_mm) for field in (unoccluded_field, capture))
        results.write_image("truth", truth, Encoding(bits=bits))
        results.write_summary(
            {"Elemental images": elemental_from_field(capture), "Plain refocus": refocused, "Truth": truth}
        )
        occluder_note = "" if options.occluder == "none" else f" behind an occluder at {options.occluder_mm:g} mm"
        rows, columns = array.lenses
        verdict = f"Picked up an object at {options.z_mm:g} mm{occluder_note}, through {rows} x {columns} pinholes."
        # A simulation is exact, so it fails only if no ray reaches the object.
        results.write_report({"trust": "good" if truth.any() else "poor", "verdict": verdict})
    return verdict


def _validate_options(options: SimulateOptions) -> None:
    """Raise InputError for an option that is out of range."""
    validate_positive(z_mm=options.z_mm, occluder_mm=options.occluder_mm)
    if not 0 <= options.noise <= 1 or options.seed < 0 or not all(map(math.isfinite, options.shift_mm)):
        raise InputError("--noise must be from 0 to 1, --seed not negative and --shift-mm finite")
    if options.occluder != "none" and options.occluder_mm >= options.z_mm:
        raise InputError(
            f"--occluder-mm {options.occluder_mm:g} must be less than the object's --z-mm {options.z_mm:g}"
        )


def _load_image_plane(path: Path, z_mm: float) -> tuple[Plane, int]:
    """Return an image file as a plane at `z_mm`, and the bit depth that preserves its precision."""
    from seethru._io.image_stack import load_images
    from seethru.simulation.pickup import Plane

    stack = load_images([path])
    if len(stack.pixels) > 1:
        raise InputError(f"{path} holds {len(stack.pixels)} images; give a file with one")
    opacity = None if stack.valid_mask is None else stack.valid_mask[0]
    return Plane(stack.pixels[0], z_mm, opacity=opacity), min(stack.encoding.bits, 16)


def _build_occluder_planes(options: SimulateOptions, target: Plane) -> list[Plane]:
    """Return the plane that `options.occluder` names, or an empty list for "none"."""
    from seethru.simulation.hidden_object import make_fence_plane, make_leaves_plane, tree

    if options.occluder == "none":
        return []
    generators = {"tree": tree, "leaves": make_leaves_plane, "fence": make_fence_plane}
    if generate_plane := generators.get(options.occluder):
        plane = generate_plane(options.seed, z_mm=options.occluder_mm, colour=target.image.shape[2] == 3)
    elif Path(options.occluder).exists():
        plane, _ = _load_image_plane(Path(options.occluder), options.occluder_mm)
        if plane.opacity is None and options.occluder_width_mm is None:
            raise InputError(
                f"{options.occluder} would hide everything; make parts of it transparent, or give --occluder-width-mm"
            )
    else:
        raise InputError(f"--occluder must be {', '.join(generators)}, none or an image file, not {options.occluder!r}")
    return [replace(plane, width_mm=options.occluder_width_mm)]


def _simulate_capture(
    planes: list[Plane], array: seethru.LensArray, options: SimulateOptions, bits: int, noise_std: float
) -> seethru.LightField:
    """Render `planes` through `array`, add Gaussian noise, and quantize to `bits`."""
    import numpy as np

    from seethru._core.arrays import quantize_image
    from seethru.simulation.pickup import pick_up

    views = pick_up(planes, array, pixels=options.pixels, samples=options.samples).views
    views = views + noise_std * np.random.default_rng(options.seed).standard_normal(views.shape, np.float32)
    return seethru.LightField(quantize_image(views, f"uint{bits}"), array)


def simulate(
    image: Path | None = None, /, *, output: OutputOptions, options: SimulateOptions = SimulateOptions()
) -> None:
    """Capture a flat object and an occluder through a simulated pinhole array.

    Writes capture.png (the elemental images), clear.png (the same with no occluder), truth.png (its plane image) and
    rig.json. Every command reads the first two with no options.

    Args:
        image: The object. By default, a bundled face.
    """
    run_job("simulate", [image] if image else [], output, options)
