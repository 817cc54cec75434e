"""Turning photos from a fixed camera into a `Separator`, which separates any window of the frame.

A linear model that explains the photos exactly is used as it is, since no other candidate could explain them better.
Otherwise `selection` scores the photos, the linear model's layers and the network's predictions, and combines them.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import cv2
import numpy as np

from seethru._core.arrays import Array, get_full_scale, normalize_to_float, to_float32
from seethru._core.images import ImageStack
from seethru._core.stage_logging import log_stage
from seethru._core.threads import map_row_bands
from seethru._core.tone_curve import ToneCurve
from seethru._imgproc.inpainting import inpaint_push_pull
from seethru._imgproc.warping import Window
from seethru._separation.blend_config import BlendConfig
from seethru._separation.blending import BlendFit, build_blend
from seethru._separation.candidates import (
    make_linear_candidates,
    make_mean_candidate,
    make_photo_candidates,
    predict_flash_candidates,
    predict_series_candidates,
)
from seethru._separation.config import FitOptions, SeparationConfig
from seethru._separation.downsampling import DownsampledStack, has_only_detail_change, has_only_illumination_change
from seethru._separation.fitting.estimation import LinearFit
from seethru._separation.fitting.quantization import infer_tone_curve
from seethru._separation.fitting.sampling import SingleLayerError, make_single_layer_error
from seethru._separation.flash import compute_flash_log_odds, transfer_flash_detail
from seethru._separation.selection import Selection, select_scene
from seethru._separation.unmixing import unmix_images

_logger = logging.getLogger(__name__)

FitFunction = Callable[[FitOptions], LinearFit]
SceneSource = Literal["blend", "linear", "photo"]


@dataclass(frozen=True, kw_only=True)
class SeparatorMetrics:
    """Which method a separator uses, and the evidence for it.

    Attributes:
        source: What the scene comes from.
        selection: The weights of the candidates, if they were scored.
        names: The photos' names.
        flash_index: The photo that was taken with flash, if any.
    """

    source: SceneSource
    selection: Selection | None
    names: tuple[str, ...]
    flash_index: int | None

    def to_facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"used": self.source}
        if selection := self.selection:
            facts |= {
                "linear_share": selection.get_source_weight("linear"),
                "fallen_back": selection.get_source_weight("photo", "mean"),
                "change": selection.rms_change,
                "expected_error": selection.expected_error,
                "cleanest_photo": self.names[selection.cleanest_index],
            }
        return facts if self.flash_index is None else facts | {"flash_photo": self.names[self.flash_index]}


@dataclass(frozen=True, eq=False, kw_only=True)
class Separator:
    """A fitted method that turns photos into layers: the linear model, a blend of candidates, or one photo.

    Attributes:
        config: The thresholds of the linear model.
        blend_config: The settings of the selection step.
        fit: The linear model; None if the photos contain no second layer.
        blend_fit: The blend of the photos, if it is used instead of the linear model.
        selection: The weights of the candidates, if they were scored.
        is_blend_photo: Whether the blend's scene is the cleanest photo alone.
        scene_image_index: The photo that is the scene, if no reflection changed.
        flash_index: The photo that was taken with flash, if any.
        flash_log_odds: The evidence for a flash, if neither EXIF nor an option says whether a pair has one.
        is_exact: Whether the linear model explains the photos.
        has_transient_occluder: Whether something passed through a photo.
        has_only_detail_change: Whether the photos differ only in focus or by small motions.
        scene_number: The value of the option `scene`. With 2, the blend's reflection comes first.
    """

    config: SeparationConfig
    blend_config: BlendConfig = field(default_factory=BlendConfig)
    fit: LinearFit | None = None
    blend_fit: BlendFit | None = None
    selection: Selection | None = None
    is_blend_photo: bool = False
    scene_image_index: int = 0
    flash_index: int | None = None
    flash_log_odds: float | None = None
    is_exact: bool = True
    has_transient_occluder: bool = False
    has_only_detail_change: bool = False
    scene_number: int | None = None

    @property
    def source(self) -> SceneSource:
        if self.fit is None or self.is_blend_photo:
            return "photo"
        return "blend" if self.blend_fit else "linear"

    @property
    def is_scene_explicit(self) -> bool:
        return self.scene_number is not None

    @property
    def preferred_reference_index(self) -> int:
        """The photo to clean by default: the one without flash, or the one that nothing passed through."""
        return self.scene_image_index if self.flash_index is None else 1 - self.flash_index

    def compute_layers(self, pixels: Array, valid_mask: Array | None, window: Window, *, denoise: bool) -> Array:
        """Separate a window of the frame.

        Args:
            pixels: (photos, h, w, C) encoded pixels.
            valid_mask: (photos, h, w) booleans, false where a pixel is missing; or None.
            window: Where the pixels lie in the frame.
            denoise: Whether to remove the noise that unmixing amplifies.

        Returns:
            (K, h, w, C) floats in the same encoding.
        """
        if self.blend_fit:
            layers = self.blend_fit.compute_layers(pixels, valid_mask, window, denoise=denoise, config=self.config)
            return layers[::-1] if self.scene_number == 2 else layers
        if self.fit:
            return unmix_images(
                self.fit.model,
                pixels,
                valid_mask,
                origin=(window.top, window.left),
                frame_shape=window.frame_shape,
                denoise=denoise,
                config=self.config,
            )
        scene = normalize_to_float(pixels[self.scene_image_index])
        if valid_mask is not None:
            scene = inpaint_push_pull(scene, valid_mask[self.scene_image_index])
        return np.stack([scene, np.zeros_like(scene)])

    def compute_visibility(self, pixels: Array, valid_mask: Array | None, scene: Array) -> Array | None:
        """Return the (h, w) fraction of the photos that show each pixel, or None if it is 1 everywhere.

        It is zero where the scene is filled in, and where all photos are clipped but `scene` is not.

        Args:
            pixels: (photos, h, w, C) encoded pixels.
            valid_mask: (photos, h, w) booleans, or None.
            scene: (h, w, C), the first layer of `compute_layers`.
        """
        if self.fit is None:
            return None if valid_mask is None else to_float32(valid_mask[self.scene_image_index])
        visibility = None if valid_mask is None else valid_mask.mean(0, dtype=np.float32)
        saturation_level = float(self.fit.model.ceiling.max())
        encoded_level = saturation_level * get_full_scale(pixels.dtype)
        if self.fit.model.bounded and pixels[0].max() >= encoded_level:
            clipped_indices = np.flatnonzero(pixels.min(0) >= np.float32(encoded_level))
            is_imputed = (
                scene.reshape(-1)[clipped_indices] < self.blend_config.inpainted_luminance_ratio * saturation_level
            )
            if is_imputed.any():
                visibility = np.ones(pixels.shape[1:3], np.float32) if visibility is None else visibility
                visibility.flat[clipped_indices[is_imputed] // pixels.shape[3]] = 0
        return visibility

    def get_mixing_matrix(self, photo_count: int, channel_count: int) -> Array:
        """Return the (photos, K, C) weight of each layer in each photo, averaged over the frame."""
        if self.blend_fit:
            weights = self.blend_fit.mean_model.mean_mixing
            return weights[:, ::-1] if self.scene_number == 2 else weights
        return self.fit.model.mean_mixing if self.fit else np.tile([[1.0], [0.0]], (photo_count, 1, channel_count))

    def build_metrics(self, names: tuple[str, ...]) -> SeparatorMetrics:
        """Return the metrics for photos with these `names`."""
        return SeparatorMetrics(source=self.source, selection=self.selection, names=names, flash_index=self.flash_index)


def select_separator(
    stack: ImageStack,
    fit_model: FitFunction,
    capture: str,
    options: FitOptions,
    config: SeparationConfig,
    blend_config: BlendConfig,
) -> Separator:
    """Fit the candidate methods, and return the one that suits the photos.

    Args:
        stack: The aligned photos, from `subsample_stack`.
        fit_model: Fits the linear model to the photos at full resolution.
        capture: "fixed", "mosaic" or "flash"; or "auto" for either "fixed" or "flash".
        options: The options of the fit.
        config: The thresholds of the linear model.
        blend_config: The settings of the selection step.
    """
    with log_stage(_logger, "select separator") as values:
        separator = _select_separator(
            Separator(config=config, blend_config=blend_config), stack, fit_model, capture, options
        )
        values.update(source=separator.source, is_exact=separator.is_exact, flash_index=separator.flash_index)
    return separator


def _select_separator(
    identity: Separator, stack: ImageStack, fit_model: FitFunction, capture: str, options: FitOptions
) -> Separator:
    """`identity` holds the thresholds, and returns the first photo unchanged."""
    config, blend_config = identity.config, identity.blend_config
    has_two_layers = options.layers in (None, 2) and options.method != "cyclic"
    may_be_flash = capture == "auto" and has_two_layers and len(stack.pixels) == 2
    if capture == "flash" or (may_be_flash and set(stack.flash_fired) == {True, False}):
        return _select_flash_separator(identity, stack, fit_model, options)
    uses_network = has_two_layers and options.method == "auto"
    try:
        fit = fit_model(options)
    except SingleLayerError:
        if uses_network:
            return identity
        raise
    if options.method == "cyclic":
        return replace(identity, fit=fit)

    is_linear_sensor = fit.model.tone == "linear" and stack.encoding.bits > 8 and capture != "mosaic"
    is_exact = _is_exact(fit, blend_config, allow_related_layers=is_linear_sensor)
    downsampled = DownsampledStack.from_stack(stack, fit.model, blend_config)
    is_relit = capture != "mosaic" and has_only_illumination_change(downsampled, fit.model.total_noise_std)
    if is_relit and not uses_network:
        raise make_single_layer_error(stack.names)
    may_be_unchanged = capture != "mosaic" and uses_network and not is_relit
    if may_be_unchanged and has_only_detail_change(downsampled, is_exact=is_exact, config=blend_config):
        return replace(identity, has_only_detail_change=True)
    # Only synthetic mixtures have negative weights, and those are exact.
    is_synthetic = (
        not fit.model.bounded and not stack.encoding.lossy and _is_exact(fit, blend_config, allow_related_layers=True)
    )
    # A flash illuminates unevenly, and no smooth drift of the mixing follows that exactly.
    is_smooth = is_exact and fit.metrics.shared < config.max_independent_correlation
    # Compression noise can hide that unevenness, so correlated layers from lossy files are still tested.
    is_constant = is_exact and not fit.model.has_drift and (is_smooth or not stack.encoding.lossy)
    if may_be_flash and set(stack.flash_fired) != {False} and not (is_relit or is_synthetic or is_constant):
        flash_model = replace(fit.model, tone=infer_tone_curve(stack, options.tone, config).tone)
        pair = DownsampledStack.from_stack(stack, flash_model, blend_config).linear
        log_odds = compute_flash_log_odds(pair, is_exact=is_exact, config=blend_config.flash)
        identity = replace(identity, flash_log_odds=log_odds)
        if log_odds > 0 and not is_smooth:
            return _select_flash_separator(identity, stack, fit_model, options)
    if not is_relit and (is_exact or is_synthetic or not has_two_layers):
        return replace(identity, fit=fit)

    linear = downsampled.linear
    candidates = [
        *make_photo_candidates(linear),
        make_mean_candidate(linear),
        *make_linear_candidates(linear, fit.model),
    ]
    if uses_network:
        candidates += predict_series_candidates(linear, fit.model)
    selection = select_scene(downsampled, candidates, config=blend_config)
    separator = replace(identity, selection=selection, scene_image_index=selection.cleanest_index)
    if uses_network and (unchanged := _find_unchanged_photo(separator, selection, downsampled, is_relit)):
        return unchanged
    return _apply_selection(replace(separator, scene_image_index=0), selection, downsampled, fit, options.scene)


def _find_unchanged_photo(
    separator: Separator, selection: Selection, downsampled: DownsampledStack, is_relit: bool
) -> Separator | None:
    """Return a separator for one unchanged photo, if illumination or a passing object explains how the photos differ.

    A blurred reflection over a textureless scene also looks like illumination, so the photo is the cleanest one.
    """
    config = separator.blend_config
    occluded_masks = selection.maps.opacity > config.opacity_threshold
    if occluded_masks.any():
        excluded_mask = cv2.dilate(np.uint8(occluded_masks.any(0)), None, iterations=4) > 0
        if has_only_illumination_change(downsampled, np.inf, excluded_mask):
            index = int(occluded_masks.mean((1, 2)).argmin())
            return replace(separator, scene_image_index=index, has_transient_occluder=True)
    valid_fractions = downsampled.valid_weight.mean((1, 2))
    if valid_fractions[selection.cleanest_index] < valid_fractions.max() - config.max_extra_clipped_fraction:
        separator = replace(separator, scene_image_index=int(valid_fractions.argmax()))
    if is_relit:
        return separator
    # Tone curves and compression leave more than noise. That is no reflection if no candidate finds one either.
    is_negligible = selection.error_ratio > config.max_useful_error_ratio
    return separator if is_negligible and has_only_illumination_change(downsampled, np.inf) else None


def _apply_selection(
    separator: Separator, selection: Selection, downsampled: DownsampledStack, fit: LinearFit, scene_number: int | None
) -> Separator:
    """Return the linear model or the cleanest photo if it has nearly all the weight, and otherwise the blend."""
    separator = replace(separator, fit=fit, selection=selection, is_exact=False)
    ambient_index = None if separator.flash_index is None else 1 - separator.flash_index
    best = selection.best_candidate
    is_decisive = selection.weights.max() >= separator.blend_config.min_decisive_weight
    # The option `scene` has moved the layer that the fit would put first to the second place.
    if is_decisive and best.source == "linear" and best.index == int((scene_number or 1) > 1):
        return separator
    maps, exposure_index = selection.maps, ambient_index
    is_unproven = ambient_index is not None and selection.error_ratio > separator.blend_config.max_flash_error_ratio
    is_photo = is_unproven or (is_decisive and best.source == "photo")
    if is_photo:
        exposure_index = selection.cleanest_index
        maps = make_photo_candidates(downsampled.linear)[exposure_index].maps
    elif ambient_index is not None and selection.get_source_weight("network"):
        maps = transfer_flash_detail(maps, downsampled, ambient_index, separator.blend_config.flash)
    blend = build_blend(maps, downsampled, fit.model, exposure_index, ambient_index)
    return replace(separator, blend_fit=blend, is_blend_photo=is_photo, scene_number=scene_number)


def _is_exact(fit: LinearFit, blend_config: BlendConfig, *, allow_related_layers: bool) -> bool:
    """Return whether the linear model explains the photos with uncorrelated layers and a small residual.

    A microscope's channels, and three or more layers that add in the encoded values, are often correlated by nature.
    """
    allow_related_layers = allow_related_layers or (fit.model.mixing.shape[-1] > 2 and fit.model.tone == "linear")
    correlation = blend_config.chance_layer_correlation if allow_related_layers else fit.metrics.shared
    return (
        correlation + blend_config.unexplained_variance_weight * fit.metrics.unexplained**0.5
        < blend_config.max_exact_residual
    )


def _select_flash_separator(
    identity: Separator, stack: ImageStack, fit_model: FitFunction, options: FitOptions
) -> Separator:
    """With `scene=2` the other photo is the one with flash, which resolves a pair whose exposure changed greatly."""
    has_flash_exif = set(stack.flash_fired) == {True, False}
    flash_index = stack.flash_fired.index(True) if has_flash_exif else int(stack.pixels.mean((1, 2, 3)).argmax())
    if options.scene == 2:
        flash_index = 1 - flash_index
    ambient_index = 1 - flash_index
    separator = replace(identity, flash_index=flash_index)
    # No tone curve makes a flash's shading linear, so the fit cannot select one.
    options = replace(options, layers=2, scene=None, tone=infer_tone_curve(stack, options.tone, identity.config).tone)
    try:
        fit = fit_model(options)
    except SingleLayerError:
        return replace(separator, scene_image_index=ambient_index)
    downsampled = DownsampledStack.from_stack(stack, fit.model, identity.blend_config)
    if has_only_illumination_change(downsampled, fit.model.total_noise_std):
        return replace(separator, scene_image_index=ambient_index)
    linear = downsampled.linear
    if options.method == "auto":
        candidates = predict_flash_candidates(linear, downsampled.valid_weight, ambient_index)
    else:
        weights = fit.model.mean_mixing.mean(-1)
        # The scene is the layer that the flash brightens more.
        if weights[flash_index, 0] * weights[ambient_index, 1] < weights[flash_index, 1] * weights[ambient_index, 0]:
            fit = fit_model(replace(options, scene=2))
        fit = replace(fit, model=fit.model.match_exposure(ambient_index))
        candidates = make_linear_candidates(linear, fit.model)[:1]
    candidates.append(make_photo_candidates(linear)[ambient_index])
    selection = select_scene(downsampled, candidates, ambient_index, identity.blend_config)
    return _apply_selection(separator, selection, downsampled, fit, None)


def decompose_image(image: Array, scene: Array, scene_weights: Array, curve: ToneCurve) -> Array:
    """Split a photo into the scene at its exposure, and the remaining light.

    Args:
        image: (H, W, C) encoded pixels.
        scene: (H, W, C) encoded floats.
        scene_weights: (C,), the scene's weight in the photo, in linear light.
        curve: Converts between encoded values and linear light.

    Returns:
        (2, H, W, C) encoded floats.
    """
    layers = np.empty((2, *scene.shape), scene.dtype)
    row_gains = np.tile(scene_weights, (scene.shape[1], 1)).astype(scene.dtype)

    def split_band(start: int, stop: int) -> None:
        scene_band, removed_band = layers[:, start:stop]
        np.multiply(curve.to_linear(scene[start:stop]), row_gains, out=scene_band)
        np.maximum(curve.to_linear(image[start:stop]) - scene_band, 0, out=removed_band)
        curve.encode_in_place(scene_band)
        curve.encode_in_place(removed_band)

    map_row_bands(split_band, len(scene))
    return layers
