"""Bringing photos into one coordinate frame: aligning them, or splitting a mosaic into its angle images."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from seethru._core.arrays import Array
from seethru._core.diagnostics import Diagnostic
from seethru._core.errors import InputError
from seethru._core.images import Encoding, ImageStack
from seethru._core.stage_logging import log_stage
from seethru._imgproc.registration import make_scene_mismatch_error
from seethru._separation.assessment import is_within_limits
from seethru._separation.blend_config import BlendConfig
from seethru._separation.channels import register_stack
from seethru._separation.config import MAX_LAYERS, FitOptions, SeparationConfig
from seethru._separation.demosaicing import is_polarization_mosaic
from seethru._separation.downsampling import subsample_stack
from seethru._separation.fitting.estimation import LinearFit, fit_linear_model
from seethru._separation.fitting.sampling import PatchSample, reject_blank_or_duplicate_images, sample_patches
from seethru._separation.polarization import assess_pattern, extract_angle_images, fit_mosaic, resolve_pattern
from seethru._separation.separator import Separator, select_separator

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedStack:
    """Aligned images that are ready to fit.

    Attributes:
        stack: The aligned photos, or a mosaic's angle images.
        capture: "fixed", "flash" or "mosaic"; or "auto" if the fit is to tell a flash pair from other photos.
        config: The thresholds of the linear fit.
        blend_config: The settings of the selection step.
        motion_px: How far each photo was moved to align it; None for a mosaic.
        sample: The patches that were sampled to validate the photos; None if they have been resampled since.
        mosaic_settings: A mosaic's pattern and black level, which later frames must follow.
        raw_frame: A mosaic before it was split.
        extra_images: A mosaic's (H, W[, 3]) polarization maps, by name.
        diagnostics: What had to be assumed.
    """

    stack: ImageStack
    capture: str
    config: SeparationConfig
    blend_config: BlendConfig
    motion_px: list[float] | None = None
    sample: PatchSample | None = None
    mosaic_settings: dict[str, Any] = field(default_factory=dict)
    raw_frame: ImageStack | None = None
    extra_images: dict[str, Array] = field(default_factory=dict)
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.stack.names

    @property
    def encoding(self) -> Encoding:
        return self.stack.encoding

    def get_patch_sample(self) -> PatchSample:
        """Return patches of the aligned images."""
        return self.sample or sample_patches(self.stack.pixels, self.stack.valid_mask, config=self.config)

    def fit_model(self, options: FitOptions) -> LinearFit:
        """Fit the linear model. A mosaic's known angles give it, except for more layers or the cyclic method."""
        stack = self.stack
        if self.capture == "mosaic" and options.method != "cyclic" and options.layers in (None, 2):
            return fit_mosaic(stack, self.mosaic_settings["pattern"], options.scene, self.config)
        return fit_linear_model(
            self.get_patch_sample(),
            stack.names,
            options,
            encoding=stack.encoding,
            is_resampled=self.sample is None,
            full_images=(stack.pixels, stack.valid_mask),
            config=self.config,
        )

    def build_separator(self, options: FitOptions) -> Separator:
        """Return the separator that suits these images."""
        return select_separator(
            subsample_stack(self.stack, self.blend_config),
            self.fit_model,
            self.capture,
            options,
            self.config,
            self.blend_config,
        )


def prepare_stack(
    stack: ImageStack,
    capture: str,
    pattern: str | None = None,
    black_level: float | None = None,
    *,
    is_known_rig: bool = False,
    align: bool | None = None,
    config: SeparationConfig,
    blend_config: BlendConfig,
) -> PreparedStack:
    """Validate the photos, and align them or split the mosaic.

    Args:
        stack: The photos, or a mosaic's raw frame.
        capture: As in `PreparedStack`.
        pattern: A mosaic's polarizer angles and colour filters; None to detect them.
        black_level: A mosaic's encoded value for no light.
        is_known_rig: Whether a saved mixing will be applied. Such photos may be blank or unrelated.
        align: As in `register_stack`.
        config: The thresholds of the linear fit.
        blend_config: The settings of the selection step.

    Raises:
        InputError: There is only one photo, or the photos are blank, identical or of different scenes.
    """
    prepared = PreparedStack(stack=stack, capture=capture, config=config, blend_config=blend_config)
    if capture == "mosaic":
        return _split_mosaic(prepared, pattern, black_level, is_known_rig)
    if len(stack.pixels) == 1:
        problem = f"{stack.names[0]} is only one photo"
        if is_polarization_mosaic(stack.pixels[0, ..., 0], config):
            raise InputError(f"{problem}; it looks like a polarization sensor's raw frame", capture="mosaic")
        raise InputError(f"{problem}; take more, with a polarizer turned, the flash on, or the camera moved sideways")
    with log_stage(_logger, "align photos") as values:
        sample = sample_patches(stack.pixels, stack.valid_mask, config=config)
        if not is_known_rig:
            reject_blank_or_duplicate_images(sample, stack.names)
        registration = register_stack(stack, sample, align=align)
        values["motion_px"] = registration.rms_displacement_px.round(2).tolist()
    if not is_known_rig and (indices := _find_unrelated_images(sample, stack, registration.unrelated_indices, config)):
        raise make_scene_mismatch_error(stack.names[indices[0]], stack.names[0])
    return replace(
        prepared,
        stack=replace(stack, pixels=registration.pixels, valid_mask=registration.valid_mask),
        sample=sample if registration.pixels is stack.pixels else None,
        motion_px=registration.rms_displacement_px.tolist(),
    )


def _split_mosaic(
    prepared: PreparedStack, requested_pattern: str | None, black_level: float | None, is_known_rig: bool
) -> PreparedStack:
    raw_frame = prepared.stack
    pattern = resolve_pattern(raw_frame, requested_pattern, prepared.config)
    if is_known_rig and pattern.upper() != str(requested_pattern).upper():
        raise InputError(
            f"{raw_frame.names[0]} has the pattern {pattern}, and the mixing {requested_pattern}; crop them alike"
        )
    angle_images, extra_images = extract_angle_images(raw_frame, pattern, black_level, prepared.config)
    return replace(
        prepared,
        stack=angle_images,
        mosaic_settings={"pattern": pattern, "black_level": float(black_level or 0)},
        extra_images=extra_images,
        raw_frame=raw_frame,
        diagnostics=assess_pattern(pattern, requested_pattern),
    )


def _find_unrelated_images(
    sample: PatchSample, stack: ImageStack, unmatched_indices: tuple[int, ...], config: SeparationConfig
) -> list[int]:
    """Return those of `unmatched_indices` whose photos contain none of the first photo's layers.

    Mixtures with weights of both signs can be uncorrelated, and still contain the same layers.
    """
    if not unmatched_indices or len(stack.names) > MAX_LAYERS:
        return list(unmatched_indices)
    options = FitOptions(layers=len(stack.names))
    try:
        fit = fit_linear_model(sample, stack.names, options, encoding=stack.encoding, config=config)
    except InputError:  # no mixing relates the photos, which is then the better error to report
        return list(unmatched_indices)
    if not is_within_limits(fit.metrics, config):
        return list(unmatched_indices)
    weights = np.abs(fit.model.mean_mixing).mean(-1)
    return [
        index
        for index in unmatched_indices
        if np.minimum(weights[index], weights[0]).max() < config.min_common_layer_weight
    ]
