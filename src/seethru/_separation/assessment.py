"""The diagnostics and the reported metrics of a separation."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from seethru._core.diagnostics import Diagnostic, DiagnosticCode, check_metric
from seethru._core.errors import InputError
from seethru._core.layer_model import FitMetrics, LayerModel
from seethru._core.options import Grade
from seethru._separation.blend_config import BlendConfig
from seethru._separation.config import SeparationConfig
from seethru._separation.mixing_file import MixingRecord
from seethru._separation.selection import Selection
from seethru._separation.separator import Separator


@dataclass(frozen=True)
class MixingMetrics:
    """The reported properties of a linear mixing."""

    mixing: MixingRecord

    def to_facts(self) -> dict[str, Any]:
        model, metrics = self.mixing.model, self.mixing.trust
        return {
            "capture": self.mixing.capture,
            **self.mixing.settings,
            "layers": model.mean_mixing.shape[1],
            "tone": model.tone,
            "bend": list(model.bend),
            "mixing": model.mean_mixing.tolist(),
            "drifts": model.has_drift,
            "noise": float(np.sqrt(np.mean(model.noise**2))),
            **asdict(metrics),
            "history": list(metrics.history),
        }


def validate_mixing_shape(model: LayerModel, photo_count: int, channel_count: int) -> None:
    """Raise InputError unless `model` was fitted to `photo_count` photos with `channel_count` channels."""
    expected_photo_count, expected_channel_count = model.mean_mixing.shape[::2]
    if (photo_count, channel_count) != (expected_photo_count, expected_channel_count):
        kinds = {1: "grey", 3: "colour"}
        raise InputError(
            f"the mixing was fitted to {expected_photo_count} {kinds[expected_channel_count]} photos, "
            f"not {photo_count} {kinds[channel_count]}; give the same set in the same order, or fit again"
        )


def is_within_limits(metrics: FitMetrics, config: SeparationConfig) -> bool:
    """Return whether no metric of a linear fit exceeds its first threshold."""
    return not _check_fit_metrics(metrics, config)


def assess_fit(metrics: FitMetrics, layer_count: int, config: SeparationConfig) -> list[Diagnostic]:
    """Return the diagnostics of a linear fit with `layer_count` layers."""
    diagnostics = [Diagnostic(DiagnosticCode.LAYERS_SEPARATED, value=layer_count), *_check_fit_metrics(metrics, config)]
    if metrics.clipped > config.clipped_warning_fraction:
        diagnostics.append(
            Diagnostic(DiagnosticCode.PIXELS_CLIPPED, "good", metrics.clipped, config.clipped_warning_fraction)
        )
    if metrics.scene_tie:
        diagnostics.append(Diagnostic(DiagnosticCode.LAYER_ORDER_AMBIGUOUS, suggested_option=("scene", 2)))
    return diagnostics


def assess_separator(
    separator: Separator, names: Sequence[str], config: SeparationConfig, blend_config: BlendConfig
) -> list[Diagnostic]:
    """Return the diagnostics of whichever method `separator` uses.

    Args:
        separator: The fitted separator.
        names: The photos' names, for the messages.
        config: The thresholds of the linear fit.
        blend_config: The thresholds of the selection step.
    """
    fit, selection = separator.fit, separator.selection
    layer_count = 2 if fit is None or separator.blend_fit else fit.model.mixing.shape[-1]
    if fit is None:
        diagnostics = _assess_unchanged_photo(separator, names)
    elif selection and selection.get_source_weight("network") > 0:
        diagnostics = _assess_selection(selection, names, blend_config, layer_count)
        if separator.flash_index is None and fit.metrics.scene_tie and not separator.is_scene_explicit:
            diagnostics.append(Diagnostic(DiagnosticCode.LAYER_ORDER_AMBIGUOUS, "fair", suggested_option=("scene", 2)))
    else:
        diagnostics = assess_fit(fit.metrics, layer_count, config)
        if selection and separator.blend_fit:
            photo_weight = 1.0 if separator.is_blend_photo else selection.get_source_weight("photo", "mean")
            cleanest_name = names[selection.cleanest_index]
            diagnostics.append(
                Diagnostic(DiagnosticCode.FALLBACK_TO_INPUT, "fair", photo_weight, subject=cleanest_name)
            )
        elif not separator.is_exact and is_within_limits(fit.metrics, config):
            diagnostics.append(Diagnostic(DiagnosticCode.MIXING_INEXACT, "fair"))
        if not fit.model.bounded and fit.metrics.method != "cyclic":
            diagnostics.append(Diagnostic(DiagnosticCode.MIXING_NEGATIVE, "fair"))
    return diagnostics + _assess_flash_odds(separator, names, blend_config)


def _assess_unchanged_photo(separator: Separator, names: Sequence[str]) -> list[Diagnostic]:
    outcome = DiagnosticCode.ONLY_LIGHTING_CHANGED
    if separator.has_transient_occluder:
        outcome = DiagnosticCode.ONLY_TRANSIENT_CHANGED
    elif separator.has_only_detail_change:
        outcome = DiagnosticCode.ONLY_DETAIL_CHANGED
    advice = DiagnosticCode.REFLECTION_CONSTANT if separator.flash_index is None else DiagnosticCode.FLASH_TOO_WEAK
    return [Diagnostic(outcome, "fair", subject=names[separator.scene_image_index]), Diagnostic(advice)]


def _assess_flash_odds(separator: Separator, names: Sequence[str], blend_config: BlendConfig) -> list[Diagnostic]:
    """State how a pair without EXIF was read. If the other reading is nearly as likely, the result is not good."""
    log_odds, min_log_odds = separator.flash_log_odds, blend_config.flash.min_decisive_log_odds
    if log_odds is None or log_odds <= -min_log_odds:
        return []
    if separator.flash_index is None:
        return [Diagnostic(DiagnosticCode.COULD_BE_FLASH, "fair", log_odds, -min_log_odds, ("capture", "flash"))]
    grade: Grade = "good" if log_odds >= min_log_odds else "fair"
    name = names[separator.flash_index]
    return [Diagnostic(DiagnosticCode.FLASH_ASSUMED, grade, log_odds, min_log_odds, ("capture", "fixed"), name)]


def _check_fit_metrics(metrics: FitMetrics, config: SeparationConfig) -> list[Diagnostic]:
    return [
        *check_metric(DiagnosticCode.LAYERS_CORRELATED, metrics.shared, config.layer_correlation_thresholds),
        *check_metric(DiagnosticCode.MIXING_RESIDUAL_HIGH, metrics.unexplained, config.unexplained_thresholds),
        *check_metric(DiagnosticCode.LAYERS_NOISY, metrics.layer_noise, config.layer_noise_thresholds),
        *check_metric(DiagnosticCode.LAYERS_EMPTY, metrics.faint_layers, (0, 0)),
    ]


def _assess_selection(
    selection: Selection, names: Sequence[str], blend_config: BlendConfig, layer_count: int
) -> list[Diagnostic]:
    error_ratio, cleanest_name = selection.error_ratio, names[selection.cleanest_index]
    diagnostics = [Diagnostic(DiagnosticCode.LAYERS_SEPARATED, value=layer_count)]
    if error_ratio > blend_config.max_useful_error_ratio:
        code, threshold = DiagnosticCode.IMPROVEMENT_NEGLIGIBLE, blend_config.max_useful_error_ratio
    else:
        code, threshold = DiagnosticCode.IMPROVEMENT_SMALL, blend_config.max_good_error_ratio
    if error_ratio >= threshold:
        diagnostics.append(Diagnostic(code, "fair", error_ratio, threshold, subject=cleanest_name))
    return diagnostics + check_metric(
        DiagnosticCode.REFLECTION_REMAINS, selection.expected_error, blend_config.expected_error_thresholds
    )
