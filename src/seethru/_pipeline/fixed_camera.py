"""The methods for photos from a fixed camera: polarizer series, flash pairs, mosaics and two-sided pages."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from seethru._core.arrays import Array, normalize_to_float, to_float32
from seethru._core.diagnostics import Diagnostic, DiagnosticCode, compute_grade
from seethru._core.errors import InputError
from seethru._core.images import Encoding, ImageStack
from seethru._core.metrics import Metrics
from seethru._core.progress import ProgressCallback
from seethru._imgproc.registration import MIN_REGISTRATION_SIDE
from seethru._imgproc.warping import MAX_REMAP_SIDE, Window
from seethru._io.color import make_linear_encoding
from seethru._pipeline.classify import CaptureInfo
from seethru._pipeline.load import select_images
from seethru._pipeline.reconstruction import CaptureType, Reconstruction
from seethru._pipeline.request import Request, resolve_denoise
from seethru._separation.assessment import MixingMetrics, assess_separator, validate_mixing_shape
from seethru._separation.channels import describe_channels, order_layers_by_channel
from seethru._separation.config import FitOptions
from seethru._separation.fitting.estimation import LinearFit
from seethru._separation.fitting.metrics import update_fit_metrics
from seethru._separation.fitting.sampling import PatchSample
from seethru._separation.mixing_file import MixingRecord
from seethru._separation.polarization import unmix_mosaic
from seethru._separation.preprocessing import PreparedStack, prepare_stack
from seethru._separation.separator import Separator, decompose_image


class AlignedImages(Protocol):
    """Aligned images that a separator can be fitted to, whether in memory, on disk or the views of light fields."""

    @property
    def names(self) -> tuple[str, ...]: ...

    @property
    def encoding(self) -> Encoding: ...

    @property
    def motion_px(self) -> list[float] | None:
        """How far each image was moved to align it; None for a mosaic's angle images."""

    def get_patch_sample(self) -> PatchSample: ...

    def build_separator(self, options: FitOptions) -> Separator: ...


@dataclass(frozen=True, kw_only=True)
class SeparationMetrics:
    """How a separator was applied.

    Attributes:
        capture_type: The capture type, once a flash pair has been told from other photos.
        mixing_weights: (images, K, C), each layer's weight in each image.
        is_denoised: Whether the layers were denoised.
        is_reused: Whether a saved mixing was applied.
        motion_px: How far each image was moved to align it.
    """

    capture_type: CaptureType
    mixing_weights: Array
    is_denoised: bool
    is_reused: bool
    motion_px: list[float] | None

    def to_facts(self) -> dict[str, Any]:
        facts = {
            "capture": self.capture_type,
            "denoised": self.is_denoised,
            "reused": self.is_reused,
            "layers": self.mixing_weights.shape[1],
            "mixing": self.mixing_weights.tolist(),
        }
        return facts if self.motion_px is None else facts | {"motion_px": self.motion_px}


@dataclass(frozen=True, eq=False, kw_only=True)
class SeparationPlan:
    """A fitted separator, and all that a reconstruction states about it before any layer is computed."""

    separator: Separator
    summary: SeparationMetrics
    mixing: MixingRecord | None
    diagnostics: tuple[Diagnostic, ...]
    metrics: tuple[Metrics, ...]
    encoding: Encoding

    def to_reconstruction(self, layers: Array, **fields: Any) -> Reconstruction:
        """Return the reconstruction with (K, H, W, C) `layers` and any other `fields`."""
        return Reconstruction(
            capture_type=self.summary.capture_type,
            obstruction="reflection" if self.separator.fit else "none",
            layers=layers,
            encoding=self.encoding,
            diagnostics=self.diagnostics,
            metrics=self.metrics,
            mixing_weights=self.summary.mixing_weights,
            mixing=self.mixing,
            **fields,
        )


@dataclass(frozen=True, kw_only=True)
class PageMetrics:
    """What was measured on a two-sided page.

    Attributes:
        tone: The tone curve under which the sides were separated.
        mixing_weights: (2, 2, C), the weight of each side in each scan.
        flip_name: How the back was flipped to match the front.
        motion_px: How far the back was moved to align it.
        residual_correlation: The detail that the cleaned sides still have in common, from 0 to 1.
    """

    tone: str
    mixing_weights: Array
    flip_name: str
    motion_px: float
    residual_correlation: float

    def to_facts(self) -> dict[str, Any]:
        return {
            "capture": "two-sided",
            "tone": self.tone,
            "show_through": [float(self.mixing_weights[0, 1, 0]), float(self.mixing_weights[1, 0, 0])],
            "turned": self.flip_name,
            "motion_px": [0.0, self.motion_px],
            "shared": self.residual_correlation,
            "layers": 2,
            "mixing": self.mixing_weights.tolist(),
        }


def fit_separator(images: AlignedImages, request: Request) -> Separator:
    """Return the request's saved mixing, assessed on `images`, or else the separator that suits them."""
    saved_mixing, sample = request.saved_mixing, images.get_patch_sample()
    if saved_mixing is None:
        separator = images.build_separator(request.fit)
        # A microscope's channels mix linearly, and none of them is a scene to select.
        channel_fit = order_layers_by_channel(separator.fit, sample, images.encoding, request.fit.scene)
        is_channels = channel_fit is not None and request.capture not in ("flash", "mosaic")
        return Separator(fit=channel_fit, config=request.config.separation) if is_channels else separator
    if sample.values.shape[2] != saved_mixing.model.mean_mixing.shape[2]:
        raise InputError("the photos and the mixing are not both grey or both colour; fit again")
    metrics = update_fit_metrics(
        sample, images.encoding, saved_mixing.model, saved_mixing.trust, request.config.separation
    )
    return Separator(fit=LinearFit(saved_mixing.model, metrics), config=request.config.separation)


def plan_separation(
    images: AlignedImages,
    separator: Separator,
    request: Request,
    channel_count: int,
    mosaic_settings: dict[str, Any] | None = None,
) -> SeparationPlan:
    """Assess `separator`, and resolve the options that depend on it.

    Args:
        images: The images that it was fitted to.
        separator: The result of `fit_separator`.
        request: The options.
        channel_count: The number of colour channels in `images`.
        mosaic_settings: The pattern and black level, if the images are a mosaic's angles.
    """
    fit, config, is_reused = separator.fit, request.config, request.saved_mixing is not None
    capture_type: CaptureType = "mosaic" if mosaic_settings else "fixed" if separator.flash_index is None else "flash"
    mixing = None if fit is None else MixingRecord(fit.model, fit.metrics, capture_type, mosaic_settings or {})
    summary = SeparationMetrics(
        capture_type=capture_type,
        mixing_weights=separator.get_mixing_matrix(len(images.names), channel_count),
        is_denoised=fit is not None
        and resolve_denoise(request.denoise, default=fit.metrics.method == "auto" and separator.source != "photo"),
        is_reused=is_reused,
        motion_px=images.motion_px,
    )
    diagnostics = assess_separator(
        separator, [Path(name).name for name in images.names], config.separation, config.blend
    )
    grade, max_motion_px = compute_grade(diagnostics), max(images.motion_px or [0])
    if is_reused:
        diagnostics.insert(0, Diagnostic(DiagnosticCode.SAVED_MIXING_APPLIED))
        if grade == "poor":
            diagnostics.append(Diagnostic(DiagnosticCode.SAVED_MIXING_MISMATCH, "poor"))
    if grade != "good" and len(images.names) > 2 and max_motion_px > config.separation.max_tripod_motion_px:
        diagnostics.append(
            Diagnostic(
                DiagnosticCode.CAMERA_MOVED,
                value=max_motion_px,
                threshold=config.separation.max_tripod_motion_px,
                suggested_option=("capture", "moving"),
            )
        )
    sample = images.get_patch_sample()
    diagnostics, channel_metrics = describe_channels(diagnostics, fit, sample, images.encoding, images.names)
    mixing_metrics = () if mixing is None else (MixingMetrics(mixing),)
    return SeparationPlan(
        separator=separator,
        summary=summary,
        mixing=request.saved_mixing or (None if capture_type == "flash" else mixing),
        diagnostics=tuple(diagnostics),
        metrics=(*mixing_metrics, *channel_metrics, separator.build_metrics(images.names), summary),
        encoding=images.encoding,
    )


def prepare_photos(stack: ImageStack, capture_type: CaptureType, request: Request) -> PreparedStack:
    """Validate `stack`, and align its photos or split its mosaic into angle images."""
    saved_mixing = request.saved_mixing
    if capture_type == "flash":
        _validate_pair(stack, "flash", "one with the flash and one without")
    if saved_mixing and capture_type != "mosaic":
        validate_mixing_shape(saved_mixing.model, len(stack.pixels), stack.pixels.shape[3])
    may_be_flash = capture_type == "fixed" and request.capture == "auto"
    return prepare_stack(
        stack,
        "auto" if may_be_flash else capture_type,
        request.pattern,
        request.black_level,
        is_known_rig=saved_mixing is not None,
        align=request.align,
        config=request.config.separation,
        blend_config=request.config.blend,
    )


def separate_photos(
    stack: ImageStack, info: CaptureInfo, request: Request, progress: ProgressCallback
) -> Reconstruction:
    """Separate a polarizer series, a flash pair or a mosaic into layers. This is a `Method`."""
    # The reference photo goes first, so that it defines the coordinates and is never resampled.
    reference_index = request.reference_index or 0
    order = [reference_index, *(index for index in range(len(stack.pixels)) if index != reference_index)]
    prepared = prepare_photos(select_images(stack, order) if reference_index else stack, info.capture_type, request)
    progress("Fitting the mixing", 0.15)
    separator = fit_separator(prepared, request)
    if request.splits_reference and separator.preferred_reference_index:
        if request.reference_index is None:
            preferred_request = replace(request, reference_index=order[separator.preferred_reference_index])
            return separate_photos(stack, info, preferred_request, progress)
        if separator.flash_index is not None:  # an explicit reference is the photo without flash
            separator = prepared.build_separator(replace(request.fit, scene=2))

    progress("Separating the layers", 0.3)
    pixels, valid_mask = prepared.stack.pixels, prepared.stack.valid_mask
    plan = plan_separation(prepared, separator, request, pixels.shape[3], prepared.mosaic_settings)
    plan = replace(plan, diagnostics=plan.diagnostics + prepared.diagnostics)
    denoise = plan.summary.is_denoised
    if prepared.raw_frame and plan.mixing and not separator.blend_fit:
        layers = unmix_mosaic(
            plan.mixing.model,
            prepared.raw_frame,
            denoise=denoise,
            config=request.config.separation,
            **plan.mixing.settings,
        )
    else:
        layers = separator.compute_layers(
            pixels, valid_mask, Window.from_frame_shape(pixels.shape[1:]), denoise=denoise
        )
    reconstruction = plan.to_reconstruction(
        layers,
        visibility=separator.compute_visibility(pixels, valid_mask, layers[0]),
        reference_index=reference_index,
        extra_images=prepared.extra_images,
    )
    if not request.splits_reference:
        return reconstruction
    indices = range(len(pixels)) if info.capture_type == "mosaic" else order
    aligned_images = {
        index: normalize_to_float(image) for index, image in zip(indices, pixels, strict=True) if request.keep_aligned
    }
    return replace(_split_reference_photo(reconstruction, plan, pixels), aligned_images=aligned_images)


def _split_reference_photo(reconstruction: Reconstruction, plan: SeparationPlan, pixels: Array) -> Reconstruction:
    """Return the scene at the reference photo's exposure, and the light that the photo has in addition."""
    separator, weights, scene = plan.separator, plan.summary.mixing_weights, reconstruction.layers[0]
    if reconstruction.capture_type == "mosaic":  # the mean of the four angles is the unpolarized image
        reference_image, scene_weights = pixels.mean(0), weights[:, 0].mean(0)
        encoding = make_linear_encoding(plan.encoding, is_color=scene.shape[2] == 3)
    else:
        reference_image, scene_weights, encoding = pixels[0], weights[0, 0], plan.encoding
    reconstruction = replace(reconstruction, reference_image=normalize_to_float(reference_image), encoding=encoding)
    if separator.fit:
        layers = decompose_image(reference_image, scene, scene_weights, separator.fit.model.curve)
        return replace(reconstruction, layers=layers)
    is_other_photo = separator.has_transient_occluder and separator.preferred_reference_index
    return replace(reconstruction, obstruction="occluder" if is_other_photo else "none")


def separate_page(
    stack: ImageStack, _info: CaptureInfo, request: Request, progress: ProgressCallback
) -> Reconstruction:
    """Remove the show-through from the two sides of a page. This is a `Method`."""
    from seethru._separation.show_through import remove_show_through

    _validate_pair(stack, "two-sided", "the front and the back of one page")
    progress("Matching the two sides", 0.0)
    # Scanners apply a tone curve unless the file says otherwise.
    tone = (stack.encoding.tone or "srgb") if request.fit.tone == "auto" else request.fit.tone
    page = remove_show_through(stack, tone, progress, request.config.separation)
    show_through = page.show_through.clip(0, 1).tolist()
    mixing_weights = np.repeat(
        np.array([[1, show_through[0]], [show_through[1], 1]])[..., None], page.sides.shape[3], -1
    )
    diagnostics = [
        Diagnostic(DiagnosticCode.SHOW_THROUGH_REMOVED, value=value, subject=Path(name).name)
        for value, name in zip(show_through, stack.names, strict=True)
    ]
    if page.grade != "good":
        code = DiagnosticCode.SHOW_THROUGH_REMAINS if page.grade == "fair" else DiagnosticCode.PAGE_MISALIGNED
        diagnostics.append(Diagnostic(code, page.grade, page.residual_correlation))
    metrics = PageMetrics(
        tone=tone,
        mixing_weights=mixing_weights,
        flip_name=page.flip_name,
        motion_px=page.motion_px,
        residual_correlation=page.residual_correlation,
    )
    front_index = request.reference_index or 0
    reconstruction = Reconstruction(
        capture_type="two-sided",
        obstruction="reflection",
        layers=page.sides,
        encoding=stack.encoding,
        diagnostics=tuple(diagnostics),
        metrics=(metrics,),
        # Each side has only its own scan, so a missing pixel in either scan is filled in on one of the layers.
        visibility=None if stack.valid_mask is None else to_float32(stack.valid_mask.all(0)),
        reference_index=front_index,
        mixing_weights=mixing_weights,
    )
    if not request.splits_reference:
        return reconstruction
    front, scan = page.sides[front_index], normalize_to_float(stack.pixels[front_index])
    layers = np.stack([front, np.abs(front - scan)])
    return replace(reconstruction, layers=layers, reference_image=scan, back_image=page.sides[1 - front_index])


def _validate_pair(stack: ImageStack, capture_type: CaptureType, description: str) -> None:
    """Raise InputError unless `stack` is two different photos of a usable size. `description` says which two."""
    count, height, width = stack.pixels.shape[:3]
    if count != 2:
        raise InputError(f"a {capture_type} capture is two photos, {description}, not {count}")
    if min(height, width) < MIN_REGISTRATION_SIDE or max(height, width) > MAX_REMAP_SIDE:
        raise InputError(
            f"{stack.names[0]} is {width} x {height} pixels; a {capture_type} capture needs "
            f"{MIN_REGISTRATION_SIDE} to {MAX_REMAP_SIDE} a side"
        )
    for name, image in zip(stack.names, stack.pixels, strict=True):
        if image.min() == image.max():
            raise InputError(f"{name} is blank")
    if np.array_equal(*stack.pixels):
        raise InputError(f"{stack.names[0]} and {stack.names[1]} are the same photo; give {description}")
