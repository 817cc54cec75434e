"""What a caller asks of the pipeline: validated options, and the engines' configuration."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.options import (
    AnyCaptureChoice,
    ObstructionChoice,
    RevealMethodChoice,
    reject_unused_options,
    validate_choice,
    validate_positive,
)
from seethru._lightfield.config import LightFieldConfig
from seethru._motion.config import MotionConfig
from seethru._separation.blend_config import BlendConfig
from seethru._separation.config import FitOptions, SeparationConfig
from seethru._separation.mixing_file import MixingRecord

if TYPE_CHECKING:
    from seethru._recognition.gallery import GalleryIndex
    from seethru._recognition.recursive_pca import RecursivePcaOptions


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    """The thresholds of every engine."""

    separation: SeparationConfig = field(default_factory=SeparationConfig)
    blend: BlendConfig = field(default_factory=BlendConfig)
    motion: MotionConfig = field(default_factory=MotionConfig)
    light_field: LightFieldConfig = field(default_factory=LightFieldConfig)


@dataclass(frozen=True, eq=False, kw_only=True)
class OcclusionOptions:
    """The options of `reveal`, which documents them.

    Attributes:
        masks: (N, H, W) booleans for every view, or (H, W) for the reference view, true on the occluder.
        gallery: The gallery's index.
        recursive_pca: The options of `method="recursive-pca"`; None for the default method.
    """

    z_mm: float | None = None
    cut_mm: float | None = None
    cut_disparity: float | None = None
    extent_mm: float | None = None
    masks: Array | None = None
    gallery: GalleryIndex | None = None
    recursive_pca: RecursivePcaOptions | None = None

    def __post_init__(self) -> None:
        z_mm, cut_mm, cut = self.z_mm, self.cut_mm, self.cut_disparity
        validate_positive(z_mm=z_mm, cut_mm=cut_mm, extent_mm=self.extent_mm)
        if cut is not None and (isinstance(cut, bool) or not isinstance(cut, Real) or not math.isfinite(cut)):
            raise InputError(f"cut_disparity must be a finite number, not {cut!r}")
        if sum(option is not None for option in (cut_mm, cut, self.masks)) > 1:
            raise InputError("say what to remove with only one of cut_mm, cut_disparity and masks")
        if z_mm is not None and cut_mm is not None and cut_mm >= z_mm:
            raise InputError(f"cut_mm={cut_mm:g} would remove the object at z_mm={z_mm:g}; cut nearer than the object")

    @property
    def method(self) -> RevealMethodChoice:
        return "auto" if self.recursive_pca is None else "recursive-pca"


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """The options of one call of `clear`, `separate` or `reveal`.

    Attributes:
        capture: The capture type, or "auto" to classify it.
        obstruction: The obstruction to remove, or "auto" for whichever is present.
        splits_reference: Whether to return the reference image split into the scene and what was removed, as `clear`
            does. Otherwise each layer has its own exposure.
        reference_index: The image to clean, or None for the capture type's default.
        keep_aligned: Whether to return the aligned images too.
        fit: The options of the layer fit.
        denoise: Whether to denoise the layers, or None for the method's default.
        align: Whether to register the images; None for all but channels with little in common.
        saved_mixing: A mixing to apply instead of fitting one.
        pattern: A mosaic's polarizer angles and colour filters.
        black_level: A mosaic's encoded value for no light.
        occlusion: The options of occluder removal.
        config: The engines' thresholds.
    """

    capture: AnyCaptureChoice = "auto"
    obstruction: ObstructionChoice = "auto"
    splits_reference: bool = False
    reference_index: int | None = None
    keep_aligned: bool = False
    fit: FitOptions = field(default_factory=FitOptions)
    denoise: bool | None = None
    align: bool | None = None
    saved_mixing: MixingRecord | None = None
    pattern: str | None = None
    black_level: float | None = None
    occlusion: OcclusionOptions = field(default_factory=OcclusionOptions)
    config: PipelineConfig = field(default_factory=PipelineConfig)

    def __post_init__(self) -> None:
        validate_choice("capture", self.capture, AnyCaptureChoice)
        validate_choice("obstruction", self.obstruction, ObstructionChoice)
        resolve_denoise(self.denoise, default=True)
        if not isinstance(self.align, bool | np.bool_ | None):
            raise InputError(f"align must be True, False or None, not {self.align!r}")
        if self.capture in ("moving", "two-sided") and not self.may_align:
            raise InputError(f"a {self.capture} capture must be aligned", align=True)
        self.validate_mosaic_options(self.capture)

    @property
    def may_align(self) -> bool:
        """Whether the option `align` allows resampling."""
        return self.align is None or bool(self.align)

    def validate_mosaic_options(self, capture_type: str) -> None:
        """Raise InputError unless `tone`, `pattern` and `black_level` apply to `capture_type`."""
        if capture_type == "mosaic":
            tone = None if self.fit.tone == "linear" else self.fit.tone
            reject_unused_options("to a mosaic, which is linear", tone=tone)
        elif capture_type != "auto":
            reject_unused_options("without capture mosaic", pattern=self.pattern, black_level=self.black_level)


def resolve_denoise(denoise: bool | None, *, default: bool) -> bool:
    """Return the option `denoise` as a boolean, with `default` in place of None."""
    if not isinstance(denoise, bool | np.bool_ | None):
        raise InputError(f"denoise must be True, False or None, not {denoise!r}")
    return default if denoise is None else bool(denoise)
