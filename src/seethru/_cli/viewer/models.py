"""The request models of the page (the options form, images and edits), and the undo history of the edits."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from seethru._cli.commands.clear import ClearLightFieldOptions, ClearOptions
from seethru._cli.options import LightFieldOptions
from seethru._cli.viewer.messages import format_control
from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.options import AnyCaptureChoice, ObstructionChoice, StorageLayout
from seethru._imgproc.brush_masks import create_uniform_mask, draw_brush_stroke
from seethru._pipeline.postprocess import validate_adjustments

_LIGHT_FIELD_CAPTURE_TYPES = ("auto", "light-field")
_MAX_HISTORY_LENGTH = 200

UnitFraction = Annotated[float, Field(ge=0, le=1)]
_StrokeCoordinate = Annotated[float, Field(ge=-20, le=20)]  # a stroke may extend outside the image


class OptionsForm(BaseModel):
    """The page's form. Each control is named after the option that it sets."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    capture: AnyCaptureChoice = "auto"
    obstruction: ObstructionChoice = "auto"
    reference: str | None = None
    z_mm: float | None = None
    cut_disparity: float | None = None
    grid: tuple[PositiveInt, PositiveInt] | None = None
    layout: StorageLayout | None = None
    views: str | None = None
    key: str | None = None
    corners: tuple[float, ...] | None = None
    upright: bool = False
    pitch_mm: float | None = None
    gap_mm: float | None = None
    focal_mm: float | None = None
    sensor_width_mm: float | None = None
    converge_mm: float | None = None
    intrinsics: tuple[float, ...] | None = None
    distortion: tuple[float, ...] | None = None

    @classmethod
    def from_options(cls, options: LightFieldOptions) -> OptionsForm:
        """Return the form with the values of the command line's `options`."""
        try:
            return cls(**{name: value for name, value in vars(options).items() if name in cls.model_fields})
        except ValidationError as error:
            first_error = error.errors()[0]
            raise InputError(f"--{str(first_error['loc'][0]).replace('_', '-')}: {first_error['msg']}") from error

    def to_clear_options(self, auxiliary_files: Mapping[str, Path]) -> ClearOptions:
        """Return the options of `clear`, with the gallery, rig, white and dark files from `auxiliary_files`."""
        values: dict[str, Any] = dict(self) | dict(auxiliary_files)
        if self.capture not in _LIGHT_FIELD_CAPTURE_TYPES:
            # The page hides the light-field options for other capture types, so they are ignored.
            values = {name: values[name] for name in ("capture", "obstruction", "reference")}
        field = {option.name: values.pop(option.name) for option in fields(LightFieldOptions) if option.name in values}
        return ClearOptions(**values, field=ClearLightFieldOptions(**field))

    def get_option_hint(self, auxiliary_files: Mapping[str, Path]) -> str:
        """Return advice about options that are unused or missing but not required, or an empty string."""
        if auxiliary_files and self.capture not in _LIGHT_FIELD_CAPTURE_TYPES:
            file_name = next(iter(auxiliary_files.values())).name
            option = format_control("capture", "light-field")
            return f"{file_name} is not used, because it applies only to light fields ({option})."
        options = self.to_clear_options(auxiliary_files).field
        if options.layout == "elemental" and not (options.pitch_mm or options.gap_mm or options.rig):
            pitch_control, gap_control = (format_control(name, ...) for name in ("pitch_mm", "gap_mm"))
            return f"To treat this as a lens array instead of a grid of views, give {pitch_control} and {gap_control}."
        return ""


class ImageRequest(BaseModel):
    """Identifies an image that the page displays, and thereby its download and its command.

    Attributes:
        kind: The cleared image, what was removed, the reference view, a refocused image, or one view.
        edit_id: The state of the edit history, so that an edit in another tab cannot change the image.
        rectified: Whether the corners of that state apply. The brush and flatten tools show the whole frame.
        disparity: For "focused", the focal plane in pixels per view step.
        aperture: For "focused", from 0 to 1.
        view_index: For "view", the index in `LightField.stack`.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    kind: Literal["clear", "removed", "before", "focused", "view"]
    edit_id: str
    rectified: bool = True
    disparity: float = 0
    aperture: UnitFraction = 1
    view_index: NonNegativeInt = 0


class BrushStroke(BaseModel):
    """One brush stroke, in fractions of the image size. A stroke without points covers the entire image."""

    removes: bool
    radius: Annotated[float, Field(gt=0, le=1)] = 1
    points: list[tuple[_StrokeCoordinate, _StrokeCoordinate]] = []


class EditRequest(BaseModel):
    """A partial update of the edits. Fields that are None stay unchanged."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    strength: UnitFraction | None = None
    stroke: BrushStroke | None = None
    corners: list[tuple[UnitFraction, UnitFraction]] | None = None
    history_action: Literal["undo", "redo"] | None = None
    swapped: bool | None = None
    stretched: bool | None = None
    focus_disparity: float | None = None
    aperture: UnitFraction | None = None


@dataclass(frozen=True, eq=False)
class EditState:
    """The options `scene`, `stretch`, `strength`, `only` and `flatten` of `clear`.

    Corners are x, y, x, y, ... in pixels. If `stretched` is None, the image's brightness decides.
    """

    swapped: bool = False
    stretched: bool | None = None
    strength: float = 1.0
    mask: Array | None = None
    corners: tuple[float, ...] | None = None

    @cached_property
    def mask_name(self) -> str | None:
        """A file name derived from the mask's hash, so that a command never reads an outdated mask."""
        return None if self.mask is None else f"seethru-mask-{hashlib.sha256(self.mask.data).hexdigest()[:8]}.png"

    @cached_property
    def edit_id(self) -> str:
        """A hash of all the edits."""
        values = self.swapped, self.stretched, self.strength, self.mask_name, self.corners
        return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


class EditHistory:
    """The undo history of the edits to an image of shape (H, W)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.states = [EditState()]
        self.current_index = 0
        self._shape = shape

    @property
    def current(self) -> EditState:
        return self.states[self.current_index]

    def find_state(self, name: Literal["edit_id", "mask_name", "corners"], value: object) -> EditState:
        """Return a state whose attribute `name` equals `value`, or raise `InputError` if there is none."""
        for edits in self.states:
            if getattr(edits, name) == value:
                return edits
        raise InputError(f"no state of the edit history has {name} {value}")

    def apply_edit(self, request: EditRequest) -> None:
        """Apply `request`, and append the new state to the history if it differs from the current state."""
        if request.history_action:
            step = 1 if request.history_action == "redo" else -1
            self.current_index = min(max(self.current_index + step, 0), len(self.states) - 1)
        edits = self.current
        if request.swapped is not None:
            edits = replace(edits, swapped=request.swapped)
        if request.stretched is not None:
            edits = replace(edits, stretched=request.stretched)
        if request.strength is not None:
            edits = replace(edits, strength=request.strength)
        if request.stroke:
            edits = replace(edits, mask=self._apply_stroke(request.stroke))
        if request.corners is not None:
            edits = replace(edits, corners=self._convert_corners_to_pixels(request.corners))
        if edits.edit_id != self.current.edit_id:
            self.states = [*self.states[: self.current_index + 1], edits][-_MAX_HISTORY_LENGTH:]
            self.current_index = len(self.states) - 1

    def _apply_stroke(self, stroke: BrushStroke) -> Array | None:
        if not stroke.points:
            return None if stroke.removes else create_uniform_mask(self._shape, white=False)
        mask = create_uniform_mask(self._shape, white=True) if self.current.mask is None else self.current.mask
        mask = draw_brush_stroke(mask, np.array(stroke.points), stroke.radius, white=stroke.removes)
        return None if mask.min() == 255 else mask

    def _convert_corners_to_pixels(self, corners: list[tuple[float, float]]) -> tuple[float, ...] | None:
        height, width = self._shape
        pixels = tuple(round(value, 1) for x, y in corners for value in (x * width - 0.5, y * height - 0.5)) or None
        validate_adjustments(1, pixels)
        return pixels
