"""`separate_to_files`: separating photos directly into files, band by band if they are too large for memory."""

import math
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from seethru._api.layer_files import (
    MIXING_FILENAME,
    OME_LAYERS_FILENAME,
    SEPARATION_FILE_STEM_PATTERN,
    label_inputs,
    name_layers,
    write_channel_file,
    write_layer_images,
    write_separation_summary,
)
from seethru._api.mixing import Mixing, build_separation_request
from seethru._api.result import Result
from seethru._api.result_files import ResultWriter
from seethru._api.separate import Separation, build_separation, select_summary_inputs
from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.images import Encoding
from seethru._core.metrics import Metrics, merge_facts
from seethru._core.options import FORMAT_SUFFIXES, OutputFormat, validate_choice
from seethru._core.progress import ProgressCallback, discard_progress, resolve_progress_callback, scale_progress
from seethru._io.image_reader import resolve_input_paths
from seethru._io.image_stack import Photos
from seethru._io.image_writer import TIFF_SUFFIXES
from seethru._io.paths import PathLike, expand_wildcards, select_input_paths
from seethru._io.reading import translate_read_errors
from seethru._io.writing import stage_directory
from seethru._pipeline.load import load_photos
from seethru._pipeline.methods import run_pipeline
from seethru._pipeline.request import Request

_STREAMED_SUFFIXES = (*TIFF_SUFFIXES, ".btf", ".tf8", ".svs")
# Tiled photos are streamed above this many pixels each.
_MAX_TILED_PIXEL_COUNT = 2**20
# Other photos are streamed above this many values in total, which need about 2 GB in memory.
_MAX_IN_MEMORY_VALUE_COUNT = 200_000_000


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Written(Result):
    """The files of a separation.

    Attributes:
        paths: The layers, the scene first; then any further images, and mixing.json if there is a model.
        photos: The inputs by name, subsampled if they were streamed. Of a sweep, only the reference frame; of
            a microscope's slices, the middle one.
        layers: The layers and further images by name, likewise.
        model: The mixing, as in `Separation`.
        encoding: How the photos were encoded.
    """

    paths: tuple[Path, ...]
    photos: dict[str, Array]
    layers: dict[str, Array]
    model: Mixing | None
    encoding: Encoding
    _metrics: tuple[Metrics, ...] = ()
    _JOB = "separate"
    _FILE_STEM_PATTERN = SEPARATION_FILE_STEM_PATTERN

    @property
    def facts(self) -> dict[str, Any]:
        """What was estimated or assumed, by name, with `trust` and `verdict`."""
        return merge_facts(self._metrics) | {"trust": self.trust, "verdict": self.verdict}

    def _write_files(self, writer: ResultWriter) -> None:
        if writer.format and FORMAT_SUFFIXES[writer.format] != self.paths[0].suffix:
            raise InputError(f"the layers are {self.paths[0].suffix} files already; give format to separate_to_files")
        for path in self.paths:
            if path.parent != writer.path:  # streamed layers exist only as files
                shutil.copyfile(path, writer.path / path.name)
        write_separation_summary(writer, self.photos, self.layers, self.encoding, self.facts.get("channels", ()))

    def _get_preview_images(self) -> dict[str, Array]:
        return self.layers

    def __repr__(self) -> str:
        return f"Written({[path.name for path in self.paths]}, verdict={self.verdict!r})"


@dataclass(frozen=True)
class _OutputMetrics:
    """The (photos, K, C) mixing weights, and whether the photos were streamed."""

    mixing_weights: Array
    is_streamed: bool

    def to_facts(self) -> dict[str, Any]:
        weights = self.mixing_weights
        return {"layers": weights.shape[1], "mixing": weights.tolist(), "streamed": self.is_streamed}


@block_forks
def separate_to_files(
    paths: Photos,
    folder: PathLike,
    *,
    format: OutputFormat | None = None,
    force: bool = False,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Written:
    """Separate photos of any size, and write layer-1, layer-2, ... and mixing.json to a directory.

    Large TIFFs from a fixed camera are streamed: they are fitted on a sample, separated a band at a time, and written
    as tiled TIFFs, so that memory does not grow with their height. Anything else is separated in memory.
    A microscope's OME-TIFF also gives layers.ome.tif. If it has slices, they share one mixing and only that file.

    Args:
        paths: The photos, as for `separate`.
        folder: Where the files go. They appear together, or not at all.
        format: "png", "tiff" or "jpeg"; None for one that loses nothing of the input. Only TIFF is streamed.
        force: Replace the results of an earlier run. An input is never replaced.
        progress: Called with the current stage and the finished fraction.
        **options: Those of `separate`.

    Returns:
        The paths, with (H, W[, C]) copies of the images to show, and the verdict.

    Raises:
        InputError: The photos cannot be separated, or an option does not fit them.
        OutputError: The directory holds results already, or cannot be written.

    Examples:
        >>> import tempfile
        >>> from seethru.simulation.mixtures import glass_photos
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     written = separate_to_files(glass_photos(shape=(96, 128)).photos, directory)
        >>> [path.name for path in written.paths]
        ['layer-1.png', 'layer-2.png', 'mixing.json']
    """
    photos = list(paths) if isinstance(paths, Iterable) and not hasattr(paths, "__len__") else paths
    input_paths = expand_wildcards(_select_paths(photos)) + _select_paths(options.get("model"))
    output_pattern = rf"({SEPARATION_FILE_STEM_PATTERN})\.(png|tif|jpg|json)"
    with stage_directory(folder, force=force, inputs=input_paths, output_pattern=output_pattern) as staging_directory:
        written = write_separation(
            photos, staging_directory, format=format, progress=resolve_progress_callback(progress), **options
        )
    output_paths = tuple(Path(folder, path.name) for path in written.paths)
    return replace(written, paths=output_paths, _input_paths=select_input_paths(input_paths))


def write_separation(
    photos: Photos,
    output_directory: Path,
    *,
    format: OutputFormat | None = None,
    progress: ProgressCallback = discard_progress,
    **options: Any,
) -> Written:
    """Do the work of `separate_to_files` in an empty directory, which the caller publishes once it is complete."""
    if format is not None:
        validate_choice("format", format, OutputFormat)
    request = build_separation_request(**options)
    tiff_paths = _resolve_tiff_paths(photos)
    written = (
        _write_slices(tiff_paths[0], request, output_directory, format, progress) if len(tiff_paths) == 1 else None
    )
    if written is None and tiff_paths and format in (None, "tiff") and request.capture in ("auto", "fixed"):
        written = _write_streamed(tiff_paths, request, output_directory, progress)
    written = written or _write_from_memory(photos, request, output_directory, format, progress)
    if written.model is None:
        return written
    mixing_path = output_directory / MIXING_FILENAME
    written.model.save(mixing_path)
    return replace(written, paths=(*written.paths, mixing_path))


def _write_from_memory(
    photos: Photos, request: Request, output_directory: Path, format: OutputFormat | None, progress: ProgressCallback
) -> Written:
    stack = load_photos(photos, request, scale_progress(progress, 0, 0.2))
    reconstruction = run_pipeline(stack, request, scale_progress(progress, 0.2, 0.8))
    separation = build_separation(reconstruction)
    stack = select_summary_inputs(stack, reconstruction)
    progress("Writing the layers", 0.8)
    paths = write_layer_images(output_directory, _get_images_by_stem(separation), separation.encoding, format)
    paths += write_channel_file(output_directory, separation.layers, separation.names, separation.encoding)
    return _build_written(separation, paths, stack.names, stack.pixels, is_streamed=False)


def _resolve_tiff_paths(photos: Photos) -> list[Path]:
    """Return the files of `photos` if all are TIFFs, and otherwise none."""
    paths = _select_paths(photos)
    if not paths or (isinstance(photos, list | tuple) and len(paths) < len(photos)):
        return []
    paths = resolve_input_paths(paths)
    return paths if all(map(_is_readable_tiff, paths)) else []


def _write_slices(
    path: Path, request: Request, output_directory: Path, format: OutputFormat | None, progress: ProgressCallback
) -> Written | None:
    """Unmix a microscope's file that has several slices. Return None for any other TIFF."""
    from seethru._io.formats.tiff import open_tiff_with_layout
    from seethru._pipeline.slices import separate_slices

    with translate_read_errors(path):
        images, layout = open_tiff_with_layout(path)
    if layout is None or layout.slice_count == 1:
        return None
    if format not in (None, "tiff"):
        raise InputError(f"{path} has {layout.slice_count} slices, which only OME-TIFF can hold", format="tiff")
    reconstruction, stack, paths = separate_slices(
        images, layout, request, output_directory / OME_LAYERS_FILENAME, progress
    )
    return _build_written(build_separation(reconstruction), paths, stack.names, stack.pixels, is_streamed=True)


def _write_streamed(
    paths: list[Path], request: Request, output_directory: Path, progress: ProgressCallback
) -> Written | None:
    """Stream large TIFFs from a fixed camera. Return None for any other input."""
    from seethru._io.tiff_streaming import open_tiff_stack
    from seethru._pipeline.streaming import stream_separation

    with open_tiff_stack(paths) as reader:
        if reader is None:
            return None
        is_large_tiled = reader.is_tiled and math.prod(reader.shape[1:3]) > _MAX_TILED_PIXEL_COUNT
        # A microscope's channels are written as OME-TIFF only from memory.
        prefers_streaming = is_large_tiled and not reader.encoding.channel_names
        if math.prod(reader.shape) <= _MAX_IN_MEMORY_VALUE_COUNT and not prefers_streaming:
            return None
        reconstruction, input_previews = stream_separation(reader, request, output_directory, progress)
    separation = build_separation(reconstruction)
    output_paths = [output_directory / f"{name}.tif" for name in _get_images_by_stem(separation)]
    return _build_written(separation, output_paths, reader.names, input_previews, is_streamed=True)


def _build_written(
    separation: Separation, paths: list[Path], input_names: Sequence[str], input_images: Array, *, is_streamed: bool
) -> Written:
    return Written(
        paths=tuple(paths),
        photos=dict(zip(label_inputs(input_names), input_images, strict=True)),
        layers=_get_images_by_stem(separation),
        model=separation.model,
        encoding=separation.encoding,
        diagnostics=separation.diagnostics,
        _metrics=(*separation._metrics, _OutputMetrics(separation.mixing, is_streamed)),
    )


def _get_images_by_stem(separation: Separation) -> dict[str, Array]:
    """Return the layers and the further images by the stems of their files."""
    return name_layers(separation.layers) | separation.extras


def _is_readable_tiff(path: Path) -> bool:
    """Any other file, and one that cannot be opened, is left to the ordinary readers and their messages."""
    if path.suffix.lower() not in _STREAMED_SUFFIXES or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(2) in (b"II", b"MM")


def _select_paths(inputs: object) -> list[Path]:
    items = inputs if isinstance(inputs, list | tuple) else [inputs]
    return [Path(item) for item in items if isinstance(item, str | os.PathLike)]
