"""Each feature as a function call and as a command, with its baselines. All run in the directory of their inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import inputs
import numpy as np
import peers
from PIL import Image

import seethru
from seethru import paper
from seethru._core.arrays import Array


@dataclass(frozen=True)
class Case:
    """One row of the timing table.

    Attributes:
        write_inputs: Writes the input files into a directory, at a scale.
        load_inputs: Reads the argument of `call` and of the `peers`. It is not timed.
        call: The library call to time, if there is one.
        command: The command line to time, without the program's name.
        peers: The baselines to time, by name.
    """

    write_inputs: Callable[[Path, float], None]
    load_inputs: Callable[[], Any] = lambda: None
    call: Callable[[Any], object] | None = None
    command: str = ""
    peers: Mapping[str, Callable[[Any], object]] = field(default_factory=dict)


def _load_photos() -> Array:
    return np.array([Image.open(path) for path in sorted(Path("in").iterdir())])


def _load_view_grid() -> seethru.LightField:
    return seethru.read_light_field("in.npy")


def _load_lens_array_field() -> seethru.LightField:
    return seethru.read_light_field("in.png")


def _load_field_and_gallery() -> tuple[seethru.LightField, seethru.Gallery]:
    return _load_lens_array_field(), seethru.Gallery.load("known.gallery")


def _load_occluded_sub_images() -> tuple[Array, Array, paper.Eigenspace]:
    occluded_field, gallery = _load_field_and_gallery()
    unoccluded_field = seethru.simulation.pick_up(
        [paper.Plane(inputs.make_object_image(0), 45)], pixels=occluded_field.view_shape[0]
    )
    sub_images = paper.sub_images_from_field(occluded_field)
    return (
        sub_images,
        np.abs(sub_images / 255 - paper.sub_images_from_field(unoccluded_field)) > 0.01,
        gallery.eigenspace(),
    )


def _load_gallery_captures() -> dict[str, list[seethru.LightField]]:
    array = seethru.simulation.PAPER_ARRAY
    return {
        directory.name: [
            seethru.LightField.from_elemental(np.array(Image.open(path)), array) for path in directory.iterdir()
        ]
        for directory in Path("in").iterdir()
    }


def _make_separation_case(
    write_inputs: Callable[[Path, float], None], flags: str, baselines: Mapping[str, Any], **options: Any
) -> Case:
    return Case(
        write_inputs,
        _load_photos,
        lambda photos: seethru.separate(photos, **options),
        f"separate in {flags} -o out",
        baselines,
    )


CASES = {
    "separate": _make_separation_case(
        inputs.write_glass_photos, "", {"FastICA": peers.run_fastica, "Picard": peers.run_picard}
    ),
    "separate, undenoised": _make_separation_case(
        inputs.write_glass_photos, "--no-denoise", {"FastICA": peers.run_fastica}, denoise=False
    ),
    "cyclic": _make_separation_case(
        inputs.write_four_mixtures, "--method cyclic", {"on pixels": peers.run_cyclic_on_pixels}, method="cyclic"
    ),
    "flash": _make_separation_case(inputs.write_flash_pair, "--capture flash", {}, capture="flash"),
    "two-sided": _make_separation_case(inputs.write_page_scans, "--capture two-sided", {}, capture="two-sided"),
    "mosaic": _make_separation_case(inputs.write_mosaic_frame, "--capture mosaic", {}, capture="mosaic"),
    "mosaic, saved mixing": Case(
        inputs.write_mosaic_frame,
        lambda: (seethru.Mixing.load("mixing.json"), _load_photos()),
        lambda loaded: loaded[0].apply(loaded[1], denoise=False),
        "separate in --model mixing.json --no-denoise -o out",
    ),
    "streamed": Case(inputs.write_tiled_scans, command="separate in -o out"),
    "window sweep": _make_separation_case(inputs.write_window_sweep, "--capture moving", {}, capture="moving"),
    "fence sweep": Case(
        inputs.write_fence_sweep,
        lambda: seethru.LightField.from_sweep(_load_photos()),
        seethru.reveal,
        "reveal in --capture moving -o out",
    ),
    "refocus": Case(
        inputs.write_unoccluded_grid,
        _load_view_grid,
        lambda light_field: seethru.refocus(light_field, disparity=0.6),
        "refocus in.npy --disparity 0.6 -o out.png",
        {"OpenCV": lambda light_field: peers.refocus_with_opencv(light_field.views, 0.6)},
    ),
    "disparity": Case(inputs.write_unoccluded_grid, _load_view_grid, seethru.estimate_depth, "disparity in.npy -o out"),
    "convert": Case(inputs.write_unoccluded_grid, command="convert in.npy -o out"),
    "reveal": Case(inputs.write_fenced_grid, _load_view_grid, seethru.reveal, "reveal in.npy -o out"),
    "CIIR": Case(
        inputs.write_lens_array_capture,
        _load_lens_array_field,
        lambda light_field: paper.ciir(light_field, z_mm=45),
        "refocus in.png --z-mm 45 -o out.png",
        {
            "NumPy": lambda light_field: peers.compute_ciir_with_numpy(
                light_field.views, round(light_field.view_shape[0] / 15)
            )
        },
    ),
    "CIIR, fractional": Case(
        inputs.write_lens_array_capture,
        _load_lens_array_field,
        lambda light_field: paper.ciir(light_field, z_mm=51),
        "refocus in.png --z-mm 51 -o out.png",
    ),
    "reveal, lens array": Case(
        inputs.write_lens_array_capture, _load_lens_array_field, seethru.reveal, "reveal in.png -o out"
    ),
    "70 recursions": Case(
        inputs.write_lens_array_capture,
        _load_occluded_sub_images,
        lambda loaded: paper.restore(*loaded, threshold=0, iterations=70).sub_images(),
        "reveal in.png --method recursive-pca --gallery known.gallery --iterations 70 -o out",
        {
            "on pixels, in turn": lambda loaded: peers.run_sequential_recursive_pca(*loaded, 70),
            "all at once": lambda loaded: peers.run_batched_recursive_pca(*loaded, 70),
        },
    ),
    "recognize": Case(
        inputs.write_lens_array_capture,
        _load_field_and_gallery,
        lambda loaded: seethru.recognize(*loaded),
        "recognize in.png --gallery known.gallery -o out",
    ),
    "gallery": Case(
        inputs.write_gallery_captures,
        _load_gallery_captures,
        lambda samples: seethru.Gallery.train(samples, z_mm=45).eigenspace(),
        "gallery build in --layout elemental --rig rig.json --z-mm 45 -o out.gallery",
    ),
    "batch, 1 worker": Case(inputs.write_batch_scenes, command="batch separate in --workers 1 -o out"),
    "batch, 2 workers": Case(inputs.write_batch_scenes, command="batch separate in --workers 2 -o out"),
}
