"""A fitted linear mixing, which can be saved and applied to more frames from the same rig."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from seethru._api.result import Result
from seethru._core.arrays import Array, drop_singleton_channel
from seethru._core.diagnostics import Diagnostic
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.layer_model import FitMetrics, LayerModel
from seethru._core.messages import format_verdict
from seethru._core.options import CaptureChoice, MethodChoice, ToneChoice, reject_unused_options, validate_choice
from seethru._core.progress import ProgressCallback, resolve_progress_callback, scale_progress
from seethru._io.image_stack import Photos, load_images
from seethru._io.paths import PathLike
from seethru._pipeline.fixed_camera import prepare_photos
from seethru._pipeline.request import Request, resolve_denoise
from seethru._separation.assessment import MixingMetrics, assess_fit, validate_mixing_shape
from seethru._separation.channels import order_layers_by_channel
from seethru._separation.config import FitOptions, SeparationConfig
from seethru._separation.mixing_file import MixingRecord, read_mixing, write_mixing
from seethru._separation.polarization import unmix_mosaic
from seethru._separation.unmixing import unmix_images


@dataclass(frozen=True, eq=False, repr=False)
class Mixing:
    """How a rig's photos mix the layers. `fit_mixing` and `separate` return one.

    Attributes:
        model: The matrices, the tone curve and the noise.
        trust: The metrics of the fit.
        capture: "fixed" or "mosaic".
        settings: A mosaic's pattern and black level.
    """

    model: LayerModel
    trust: FitMetrics
    capture: str = "fixed"
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def matrix(self) -> Array:
        """(photos, K, channels): each layer's weight in each photo, in linear light, averaged over the frame."""
        return self.model.mean_mixing

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """What limits the reliability of the fit, as data."""
        return tuple(assess_fit(self.trust, self.matrix.shape[1], SeparationConfig()))

    @property
    def verdict(self) -> str:
        """The messages of `diagnostics`, as one line."""
        return format_verdict(self.diagnostics)

    @block_forks
    def report(self) -> dict[str, Any]:
        """Return the diagnostics and what was estimated, as one dictionary of JSON values."""
        return Result(diagnostics=self.diagnostics).report() | MixingMetrics(_to_record(self)).to_facts()

    @block_forks
    def apply(self, photos: Photos, *, denoise: bool | None = None) -> Array:
        """Separate more photos, at the same scale as those that were fitted. They are not aligned first.

        Args:
            photos: As many as were fitted, in the same order, of any size; or one mosaic frame.
            denoise: None leaves it to the method: on for "auto", off for "cyclic".

        Returns:
            (K, H, W[, 3]) floats in the photos' encoding, where 1 is full scale, the scene first.

        Examples:
            >>> from seethru.simulation.mixtures import glass_photos
            >>> photos = glass_photos(shape=(96, 128)).photos
            >>> fit_mixing(photos).apply(photos[:, :48]).shape
            (2, 48, 128, 3)
        """
        stack = load_images(photos)
        denoise = resolve_denoise(denoise, default=self.trust.method == "auto")
        if self.capture == "mosaic":
            return drop_singleton_channel(unmix_mosaic(self.model, stack, denoise=denoise, **self.settings))
        validate_mixing_shape(self.model, len(stack.pixels), stack.pixels.shape[3])
        return drop_singleton_channel(unmix_images(self.model, stack.pixels, stack.valid_mask, denoise=denoise))

    @block_forks
    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the mixing as versioned JSON. An existing file is replaced only with `force`."""
        write_mixing(Path(path), _to_record(self), force=force)

    @classmethod
    @block_forks
    def load(cls, path: PathLike) -> Mixing:
        """Read a mixing that `save` wrote, in this or any earlier release."""
        return wrap_mixing(read_mixing(Path(path)))

    def __repr__(self) -> str:
        return f"Mixing(photos={len(self.matrix)}, capture={self.capture!r}, verdict={self.verdict!r})"


def wrap_mixing(record: MixingRecord) -> Mixing:
    """Return the public object for `record`."""
    return Mixing(record.model, record.trust, record.capture, record.settings)


def _to_record(mixing: Mixing) -> MixingRecord:
    return MixingRecord(mixing.model, mixing.trust, mixing.capture, mixing.settings)


@block_forks
def fit_mixing(
    photos: Photos,
    *,
    layers: int | None = None,
    method: MethodChoice = "auto",
    capture: Literal["fixed", "mosaic"] = "fixed",
    tone: ToneChoice = "auto",
    scene: int | None = None,
    align: bool | None = None,
    pattern: str | None = None,
    black_level: float | None = None,
    progress: ProgressCallback | None = None,
) -> Mixing:
    """Find how photos mix their layers, without separating them. The options are those of `separate`.

    A mixing is linear, so "auto" is the same as "linear".

    Returns:
        The mixing. Its `matrix` is (photos, K, channels), each layer's weight in each photo.

    Raises:
        InputError: The photos cannot be separated, or an option does not fit them.

    Examples:
        >>> from seethru.simulation.mixtures import glass_photos
        >>> photos = glass_photos(shape=(96, 128)).photos
        >>> fit_mixing(photos).matrix.shape
        (2, 2, 3)
    """
    request = build_separation_request(
        layers=layers,
        method=method,
        capture=capture,
        tone=tone,
        scene=scene,
        align=align,
        pattern=pattern,
        black_level=black_level,
    )
    if capture not in ("fixed", "mosaic"):
        raise InputError(f"a {capture} capture has no mixing that other frames could reuse; call separate")
    prepared = prepare_photos(load_images(photos, progress=scale_progress(progress, 0, 0.5)), capture, request)
    resolve_progress_callback(progress)("Fitting the mixing", 0.7)
    fit = prepared.build_separator(replace(request.fit, method="linear" if method == "auto" else method)).fit
    assert fit is not None
    if capture == "fixed":
        fit = order_layers_by_channel(fit, prepared.get_patch_sample(), prepared.encoding, scene) or fit
    return Mixing(fit.model, fit.metrics, capture, prepared.mosaic_settings)


def build_separation_request(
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
) -> Request:
    """Validate the options of `separate`, load any saved mixing, and resolve the capture type that they imply."""
    options = FitOptions(layers=layers, method=method, tone=tone, scene=scene)
    validate_choice("capture", capture, CaptureChoice)
    saved_mixing = None
    if model is not None:
        if not isinstance(model, Mixing | str | os.PathLike):
            raise InputError(f"model must be a Mixing or the path of a mixing file, not {type(model).__name__}")
        saved_mixing = _to_record(model) if isinstance(model, Mixing) else read_mixing(Path(model))
        if capture not in ("auto", "fixed", saved_mixing.capture):
            raise InputError(
                f"the model is of a {saved_mixing.capture} capture, not a {capture} one; leave one of them out"
            )
        fit_options = vars(options) | {"method": None if method == "linear" else method}
        reject_unused_options("with a model, which settles it", **fit_options, pattern=pattern, black_level=black_level)
        capture = "mosaic" if saved_mixing.capture == "mosaic" else "fixed"
        pattern, black_level = saved_mixing.settings.get("pattern"), saved_mixing.settings.get("black_level")
    elif capture == "auto" and (pattern is not None or black_level is not None):
        capture = "mosaic"
    return Request(
        capture=capture,
        obstruction="reflection",
        fit=options,
        denoise=denoise,
        align=align,
        saved_mixing=saved_mixing,
        pattern=pattern,
        black_level=black_level,
    )
