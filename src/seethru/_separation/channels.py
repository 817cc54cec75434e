"""Recognizing a microscope's channels, whose layers are dyes that bleed into each other's images.

The mixing is linear, as for glass, but there is no scene. Layer k belongs to image p(k), where the permutation p
maximizes the product of the weights A[p(k), k]. That product is independent of each channel's gain.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from seethru._core.arrays import Array
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.images import Encoding, ImageStack
from seethru._core.layer_model import LayerModel
from seethru._core.metrics import Metrics
from seethru._imgproc.patch_alignment import RegistrationConfig
from seethru._imgproc.registration import RegisteredStack, register_images
from seethru._separation.fitting.estimation import LinearFit
from seethru._separation.fitting.sampling import PatchSample

_MIN_WEIGHT = 1e-3  # keeps the logarithm of an absent layer's weight finite
_SIGNAL_QUANTILES = (0.01, 0.5, 0.995)  # background, median, peak


@dataclass(frozen=True)
class ChannelConfig:
    """Thresholds that tell a microscope's channels from photos through glass."""

    max_dark_field_median: float = 0.08
    "Median, as a fraction of the range from background to peak, below which an image is emission on a dark field."
    max_weight_ratio: float = 0.5
    "A layer's lowest weight over its highest. A layer with a higher ratio is in every image, as a scene is."
    max_dark_field_weight_ratio: float = 0.8
    "The same limit for images with a dark field."
    min_assignment_ratio: float = 2.0
    "Factor by which the product of the weights must fall if any two layers exchange their channels."
    min_warp_correlation: float = 0.6
    "Patch correlation after alignment below which two channels have too little in common to be warped."


@dataclass(frozen=True)
class ChannelMetrics:
    """The channel of each layer: its declared name, or else its file name or page number."""

    names: tuple[str, ...]

    def to_facts(self) -> dict[str, Any]:
        return {"channels": list(self.names)}


def register_stack(
    stack: ImageStack, sample: PatchSample, *, align: bool | None, config: ChannelConfig = ChannelConfig()
) -> RegisteredStack:
    """Align photos, or those channels of a microscope that have enough detail in common with the first.

    Different dyes mark neighboring structures, so the best match of two weakly correlated channels is not their motion.

    Args:
        stack: The images.
        sample: Patches of `stack`.
        align: False returns the images unchanged, and True aligns channels however little they have in common.
        config: The thresholds.
    """
    unchanged = RegisteredStack(stack.pixels, stack.valid_mask, np.zeros(len(stack.pixels)))
    if align is not None and not align:
        return unchanged
    is_declared = bool(stack.encoding.channel_names)
    if align or not (is_declared or _has_dark_field(sample, stack.encoding, config)):
        return register_images(stack.pixels, stack.valid_mask)
    registration = register_images(stack.pixels, stack.valid_mask, make_channel_registration_config(config))
    return unchanged if is_declared and registration.unrelated_indices else registration


def make_channel_registration_config(config: ChannelConfig = ChannelConfig()) -> RegistrationConfig:
    """Return the registration thresholds for a microscope's channels."""
    return RegistrationConfig(min_warp_correlation=config.min_warp_correlation)


def order_layers_by_channel(
    fit: LinearFit | None,
    sample: PatchSample,
    encoding: Encoding,
    scene_number: int | None = None,
    config: ChannelConfig = ChannelConfig(),
) -> LinearFit | None:
    """Return `fit` with its layers in the order and at the scale of their channels, or None for other images.

    Args:
        fit: The linear fit, if there is one.
        sample: Patches of the images.
        encoding: The images' encoding.
        scene_number: The 1-based position, in that order, of the layer to put first.
        config: The thresholds.
    """
    if fit is None or (match := _match_layers(fit.model, sample, encoding, config)) is None:
        return None
    model, first = fit.model, (scene_number or 1) - 1
    image_indices, order = (np.r_[indices[first], np.delete(indices, first)] for indices in match)
    scales = model.mean_mixing[image_indices, order, 0]
    model = replace(
        model,
        mixing=np.ascontiguousarray(model.mixing[..., order] / scales),
        unmixing=np.ascontiguousarray(model.unmixing[..., order, :] * scales[:, None]),
        black=np.ascontiguousarray(model.black[:, order] * scales),
    )
    return LinearFit(model, replace(fit.metrics, scene_tie=False))


def describe_channels(
    diagnostics: Sequence[Diagnostic],
    fit: LinearFit | None,
    sample: PatchSample,
    encoding: Encoding,
    image_names: Sequence[str],
    config: ChannelConfig = ChannelConfig(),
) -> tuple[list[Diagnostic], tuple[Metrics, ...]]:
    """If the layers of `fit` are in channel order, replace the `diagnostics` about a scene, and name the channels."""
    match = None if fit is None else _match_layers(fit.model, sample, encoding, config)
    if match is None or (np.diff(match[1]) < 0).any():
        return list(diagnostics), ()
    short_names = (re.sub(r".* \((page \d+)\)$", r"\1", Path(name).name) for name in image_names)
    all_names = encoding.channel_names or tuple(short_names)
    names = tuple(all_names[index] for index in match[0])
    statement = Diagnostic(DiagnosticCode.CHANNELS_UNMIXED, value=len(names), subject=", ".join(names))
    return [
        statement if diagnostic.code == DiagnosticCode.LAYERS_SEPARATED else diagnostic
        for diagnostic in diagnostics
        if diagnostic.code not in (DiagnosticCode.LAYER_ORDER_AMBIGUOUS, DiagnosticCode.CAMERA_MOVED)
    ], (ChannelMetrics(names),)


def name_layers_by_channel(metrics: Sequence[Metrics], layer_count: int) -> tuple[str, ...]:
    """Return the channels' names if `metrics` has them, and otherwise "Layer 1", "Layer 2" and so on."""
    numbered_names = tuple(f"Layer {index + 1}" for index in range(layer_count))
    return next((entry.names for entry in metrics if isinstance(entry, ChannelMetrics)), numbered_names)


def _match_layers(
    model: LayerModel, sample: PatchSample, encoding: Encoding, config: ChannelConfig
) -> tuple[Array, Array] | None:
    """Return ascending image indices and the layer of each, or None if the images may be photos through glass."""
    image_count, layer_count, color_count = model.mean_mixing.shape
    if color_count != 1:
        return None
    weights = np.maximum(model.mean_mixing[..., 0] / model.mean_mixing[..., 0].max(0), _MIN_WEIGHT)
    if not encoding.channel_names:
        if image_count != layer_count or encoding.lossy or model.tone != "linear":
            return None
        is_dark_field = _has_dark_field(sample, encoding, config)
        if weights.min(0).max() > (config.max_dark_field_weight_ratio if is_dark_field else config.max_weight_ratio):
            return None
    from scipy.optimize import linear_sum_assignment

    image_indices, order = linear_sum_assignment(np.log(weights), maximize=True)
    relative_weights = weights[image_indices][:, order] / weights[image_indices, order]
    exchange_products = (relative_weights * relative_weights.T)[np.triu_indices(layer_count, 1)]
    is_clear = config.min_assignment_ratio * exchange_products.max() <= 1
    return (image_indices, order) if is_clear or encoding.channel_names else None


def _has_dark_field(sample: PatchSample, encoding: Encoding, config: ChannelConfig) -> bool:
    """Return whether the images are losslessly stored gray levels, and one is mostly near its background."""
    if encoding.lossy or sample.values.shape[2] != 1:
        return False
    background, median, peak = np.quantile(sample.values[..., ::4, ::4], _SIGNAL_QUANTILES, axis=(0, 2, 3, 4))
    return bool((median - background < config.max_dark_field_median * (peak - background)).any())
