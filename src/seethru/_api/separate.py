"""`separate` and `separate_fields`: splitting a mixture into the scene and its reflections."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from seethru._api.layer_files import (
    MAX_SUMMARY_INPUTS,
    MIXING_FILENAME,
    SEPARATION_FILE_STEM_PATTERN,
    label_inputs,
    name_layers,
    write_channel_file,
    write_layer_images,
    write_separation_summary,
)
from seethru._api.mixing import Mixing, build_separation_request, wrap_mixing
from seethru._api.previews import copy_thumbnail, make_capture_thumbnail
from seethru._api.result import Result
from seethru._api.result_files import ResultWriter
from seethru._core.arrays import Array, drop_singleton_channel
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.images import Encoding, ImageStack
from seethru._core.light_field import LightField
from seethru._core.metrics import Metrics, merge_facts
from seethru._core.options import CaptureChoice, MethodChoice, ToneChoice, reject_unused_options
from seethru._core.progress import ProgressCallback, resolve_progress_callback, scale_progress
from seethru._io.color import make_linear_encoding
from seethru._io.image_stack import Photos
from seethru._io.light_fields.api import write_light_field
from seethru._io.paths import PathLike, select_input_paths
from seethru._pipeline.load import Capture, load_photos, select_images, sort_stack
from seethru._pipeline.methods import run_pipeline
from seethru._pipeline.reconstruction import Reconstruction
from seethru._separation.channels import name_layers_by_channel


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Separation(Result):
    """A scene and its reflections.

    Attributes:
        layers: (K, H, W[, 3]) floats in the photos' encoding, the scene first.
        mixing: (photos, K, channels): each layer's weight in each photo, in linear light, averaged over the frame.
        model: The mixing to save or to apply to more frames; None for flash, two-sided and moving captures, and
            where no reflection changed. It is the linear one, also where the layers come from a blend.
        encoding: How the photos were encoded.
        extras: Further (H, W[, 3]) images by name. Where pixels were missing or clipped, "seen" is the fraction of the
            photos that show each pixel; zero means that it is filled in.
    """

    layers: Array
    mixing: Array
    model: Mixing | None
    encoding: Encoding
    extras: dict[str, Array] = field(default_factory=dict)
    _metrics: tuple[Metrics, ...] = ()
    _input_thumbnails: dict[str, Array] = field(default_factory=dict)
    _JOB = "separate"
    _FILE_STEM_PATTERN = SEPARATION_FILE_STEM_PATTERN

    @property
    def facts(self) -> dict[str, Any]:
        """What was estimated or assumed, by name."""
        return merge_facts(self._metrics) | {"layers": len(self.layers), "mixing": self.mixing.tolist()}

    @property
    def names(self) -> tuple[str, ...]:
        """Each layer's name: that of its channel if the photos are a microscope's, or else "Layer 1" and so on."""
        return name_layers_by_channel(self._metrics, len(self.layers))

    def _write_files(self, writer: ResultWriter) -> None:
        images = name_layers(self.layers) | self.extras
        write_layer_images(writer.path, images, self.encoding, writer.format)
        write_channel_file(writer.path, self.layers, self.names, self.encoding)
        if self.model is not None:
            self.model.save(writer.path / MIXING_FILENAME)
        write_separation_summary(writer, self._input_thumbnails, images, self.encoding, self.facts.get("channels", ()))

    def _get_preview_images(self) -> dict[str, Array]:
        return {f"layer {number}": layer for number, layer in enumerate(self.layers, 1)} | self.extras

    def __repr__(self) -> str:
        return f"Separation(shape={self.layers.shape}, verdict={self.verdict!r})"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FieldSeparation(Result, Sequence[LightField]):
    """The layers of light fields. It is also a sequence of them, so `scene, reflection = result` works.

    Attributes:
        layers: Light fields of floats with the first input's geometry, the scene first.
        model: The one mixing of all the views.
    """

    layers: tuple[LightField, ...]
    model: Mixing
    _metrics: tuple[Metrics, ...] = ()
    _input_thumbnails: dict[str, Array] = field(default_factory=dict)
    _input_encoding: Encoding = field(default_factory=Encoding)
    _JOB = "separate"
    _FILE_STEM_PATTERN = SEPARATION_FILE_STEM_PATTERN

    @property
    def mixing(self) -> Array:
        """(fields, K, channels): each layer's weight in each light field, in linear light."""
        return self.model.matrix

    @property
    def facts(self) -> dict[str, Any]:
        """What was estimated or assumed, by name, with `trust` and `verdict`."""
        return merge_facts(self._metrics) | {"trust": self.trust, "verdict": self.verdict}

    def _write_files(self, writer: ResultWriter) -> None:
        validate_light_field_format(writer.format)
        for number, layer in enumerate(self.layers, 1):
            write_light_field(layer, writer.get_image_path(f"layer-{number}", self._input_encoding))
        self.model.save(writer.path / MIXING_FILENAME)
        views = name_layers([layer.stack[layer.reference] for layer in self.layers])
        write_separation_summary(writer, self._input_thumbnails, views, self._input_encoding)

    def _get_preview_images(self) -> dict[str, Array]:
        return {f"layer {number}": layer.stack[layer.reference] for number, layer in enumerate(self.layers, 1)}

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: Any) -> Any:
        return self.layers[index]

    def __repr__(self) -> str:
        return f"FieldSeparation({len(self)} x {self.layers[0]!r}, verdict={self.verdict!r})"


def validate_light_field_format(format: str | None) -> None:
    """Raise InputError if `format` cannot hold a light field."""
    if format == "jpeg":
        raise InputError("a light field cannot be written as JPEG; choose png or tiff")


@block_forks
def separate(
    photos: Photos | LightField,
    *,
    layers: int | None = None,
    method: MethodChoice = "auto",
    capture: CaptureChoice = "auto",
    tone: ToneChoice = "auto",
    denoise: bool | None = None,
    scene: int | None = None,
    align: bool | None = None,
    model: Mixing | PathLike | None = None,
    pattern: str | None = None,
    black_level: float | None = None,
    progress: ProgressCallback | None = None,
) -> Separation:
    """Separate photos in which a scene and its reflections mix in different, unknown amounts.

    Args:
        photos: Paths, a directory, (H, W[, C]) arrays, one array whose first axis is the photo, or one light field.
        layers: How many there are, from 2 to 12 and no more than the photos; None to count them.
        method: "auto"; "linear" for the best that uses no learned weights; or "cyclic" for the method of Hara, Inoue
            and Urahama as published.
        capture: "fixed" (a tripod or nearly so, the polarizer or the lighting changed), "flash", "mosaic" (one raw
            frame of a polarization sensor), "two-sided" (the front and back of a page) or "moving" (a sweep).
            "auto" detects it from the photos.
        tone: "srgb" if layers add after decoding, as in camera JPEGs; "linear" if the encoded values add; "auto" for
            the one under which they separate better.
        denoise: Remove the noise that unmixing amplifies. None means on, except for "cyclic".
        scene: The layer to put first, counted from 1 in the order that comes without this option.
        align: False never resamples a photo. True aligns all to the first. None does too, except for a microscope's
            channels that have little detail in common.
        model: A mixing, or its file, to apply in place of fitting one.
        pattern: A mosaic's polarizer angles row by row, its colours, or both, as in "90,45,135,0,RGGB".
        black_level: A mosaic's encoded value for no light.
        progress: Called with the current stage and the finished fraction.

    Returns:
        (K, H, W[, 3]) layers in 0..1, the scene first, with the mixing and how far to trust them. They are in the
        frame of the first photo, or of a sweep's or a light field's middle one.

    Raises:
        InputError: The photos cannot be separated, or an option does not fit them.

    Examples:
        >>> from seethru.simulation.mixtures import glass_photos
        >>> result = separate(glass_photos(shape=(192, 256)).photos)
        >>> result.layers.shape
        (2, 192, 256, 3)
        >>> result.trust
        'good'
    """
    if isinstance(photos, LightField):
        photo_capture = None if capture == "moving" else capture
        reject_unused_options(
            "to one light field",
            align=align,
            capture=photo_capture,
            model=model,
            pattern=pattern,
            black_level=black_level,
        )
    request = build_separation_request(
        layers=layers,
        method=method,
        capture=capture,
        tone=tone,
        denoise=denoise,
        scene=scene,
        align=align,
        model=model,
        pattern=pattern,
        black_level=black_level,
    )
    if isinstance(photos, Iterator):
        photos = list(photos)
    loaded: Capture = (
        (photos,) if isinstance(photos, LightField) else load_photos(photos, request, scale_progress(progress, 0, 0.25))
    )
    reconstruction = run_pipeline(loaded, request, scale_progress(progress, 0.25, 1))
    resolve_progress_callback(progress)("Done", 1)
    return replace(
        build_separation(reconstruction),
        _input_paths=select_input_paths(photos) + select_input_paths(model),
        _input_thumbnails=_make_input_thumbnails(loaded, reconstruction),
    )


def select_summary_inputs(stack: ImageStack, reconstruction: Reconstruction) -> ImageStack:
    """Return the images of `stack` that are aligned with the layers: of a sweep, only the reference frame."""
    if reconstruction.capture_type != "moving":
        return stack
    return select_images(sort_stack(stack), [reconstruction.reference_index or 0])


def _make_input_thumbnails(capture: Capture, reconstruction: Reconstruction) -> dict[str, Array]:
    if not isinstance(capture, ImageStack):
        return make_capture_thumbnail(capture[0])
    stack = select_summary_inputs(capture, reconstruction)
    images = map(copy_thumbnail, stack.pixels[:MAX_SUMMARY_INPUTS])
    return dict(zip(label_inputs(stack.names), images, strict=False))


def build_separation(reconstruction: Reconstruction) -> Separation:
    """Return the public result for a `reconstruction` of layers."""
    assert reconstruction.mixing_weights is not None
    visibility = {} if reconstruction.visibility is None else {"seen": reconstruction.visibility}
    encoding = reconstruction.encoding
    if reconstruction.capture_type == "mosaic":
        encoding = make_linear_encoding(encoding, is_color=reconstruction.layers.shape[3] == 3)
    return Separation(
        layers=drop_singleton_channel(np.ascontiguousarray(reconstruction.layers)),
        mixing=reconstruction.mixing_weights,
        model=None if reconstruction.mixing is None else wrap_mixing(reconstruction.mixing),
        encoding=encoding,
        extras=reconstruction.extra_images | visibility,
        diagnostics=reconstruction.diagnostics,
        _metrics=reconstruction.metrics,
    )


@block_forks
def separate_fields(
    fields: Iterable[LightField],
    *,
    layers: int | None = None,
    method: MethodChoice = "auto",
    tone: ToneChoice = "auto",
    denoise: bool | None = None,
    scene: int | None = None,
    model: Mixing | PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> FieldSeparation:
    """Separate light fields of one scene behind glass, say one for each polarizer angle, with one mixing for all views.

    The options are those of `separate`, except that a lens array's views are denoised only if `denoise` is true.
    The mixing is always linear, so that a point looks the same in every view.

    Args:
        fields: Two or more, from one rig: the same grid, view size and channels.

    Returns:
        The layers as light fields of floats, each of the shape of the inputs, the scene first,
        ready for `reveal` and `recognize`.

    Raises:
        InputError: The light fields do not match, or cannot be separated.

    Examples:
        >>> from seethru.simulation.mixtures import glass_photos
        >>> photos = glass_photos(shape=(128, 140)).photos
        >>> fields = [LightField.from_sweep([photo[:, n : n + 128] for n in (0, 6, 12)]) for photo in photos]
        >>> scene, reflection = separate_fields(fields)
        >>> scene.views.shape
        (1, 3, 128, 128, 3)
    """
    request = build_separation_request(
        layers=layers, method=method, capture="fixed", tone=tone, denoise=denoise, scene=scene, model=model
    )
    capture = tuple(fields) if isinstance(fields, Iterable) else (fields,)
    if not all(isinstance(item, LightField) for item in capture):
        raise InputError("fields must be a list of LightField; read_light_field reads one from files")
    if len(capture) < 2:
        raise InputError("separating needs at least two light fields, with the polarizer or the light changed between")
    reconstruction = run_pipeline(capture, request, resolve_progress_callback(progress))
    assert reconstruction.mixing is not None
    return FieldSeparation(
        layers=reconstruction.layer_fields,
        model=wrap_mixing(reconstruction.mixing),
        _input_paths=select_input_paths(model),
        _input_thumbnails={
            f"Light field {number}": copy_thumbnail(item.stack[item.reference])
            for number, item in enumerate(capture[:MAX_SUMMARY_INPUTS], 1)
        },
        _input_encoding=capture[0].encoding,
        diagnostics=reconstruction.diagnostics,
        _metrics=reconstruction.metrics,
    )
