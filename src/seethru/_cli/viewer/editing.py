"""A finished run with the user's edits: the single source of what the page displays, saves and shows as a command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from seethru._api.cleared import Cleared
from seethru._cli.commands.clear import ClearOptions
from seethru._cli.commands.recognize import RecognizeOptions
from seethru._cli.commands.refocus import RefocusOptions
from seethru._cli.viewer.command_line import format_command_line
from seethru._cli.viewer.messages import format_control
from seethru._cli.viewer.models import EditHistory, EditRequest, EditState, ImageRequest
from seethru._cli.viewer.rendering import ImageRenderer
from seethru._cli.viewer.tasks import RunOutput
from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.geometry import Poses
from seethru._core.images import Encoding
from seethru._core.messages import format_verdict
from seethru._io.image_writer import select_lossless_suffix
from seethru._lightfield.ray_geometry import compute_depth_scale
from seethru._lightfield.refocusing import FocusMap

OUTPUT_DIRECTORY_NAME = "seethru-clear"
_MAX_LISTED_MATCHES = 8


class EditableResult:
    """The output of a run on `inputs` with `options`, together with the user's edits."""

    def __init__(self, output: RunOutput, inputs: Sequence[Path], options: ClearOptions, history: EditHistory) -> None:
        self.output = output
        self.inputs = inputs
        self.history = history
        self.renderer = ImageRenderer(output)
        self.focus_disparity = round(output.focus_map.scene_disparity, 3) if output.focus_map else 0.0
        self.aperture = 1.0
        self._options = options
        self._has_inpainted_pixels = not output.cleared.seen.all()

    @property
    def unadjusted_result(self) -> Cleared:
        """The result with any swap applied, but without stretch, strength, mask or rectification."""
        is_swapped = self._resolve_edits(self.history.current).swapped
        return self.output.cleared.swapped() if is_swapped else self.output.cleared

    def apply_edit(self, request: EditRequest) -> None:
        """Update the edit history and the refocusing parameters. Neither requires a new run."""
        if request.swapped and not self._is_swappable():
            raise InputError("no reflection was found to swap the scene with")
        self.history.apply_edit(request)
        if request.focus_disparity is not None:
            self.focus_disparity = round(request.focus_disparity, 3)
        if request.aperture is not None:
            self.aperture = request.aperture

    def get_edits(self, request: ImageRequest) -> EditState:
        """Return the edits that apply to the requested image."""
        edits = self._resolve_edits(self.history.find_state("edit_id", request.edit_id))
        return edits if request.rectified else replace(edits, corners=None)

    def render_image(self, request: ImageRequest) -> tuple[Array, Encoding]:
        """Return the requested (H, W[, C]) image, and the encoding in which it is saved."""
        return self.renderer.render_image(request, self.get_edits(request))

    def get_file_name(self, request: ImageRequest) -> str:
        """Return the name under which the requested image is saved."""
        cleared = self.output.cleared
        reference_path = self.inputs[0] if cleared.reference is None else Path(cleared.names[cleared.reference])
        label = f"view-{request.view_index}" if request.kind == "view" else request.kind
        return f"{reference_path.stem or 'seethru'}-{label}{select_lossless_suffix(cleared.encoding)}"

    def build_clear_options(self, edits: EditState) -> ClearOptions:
        """Return the options with which `seethru clear` applies `edits`."""
        return replace(
            self._options,
            scene=2 if edits.swapped else None,
            strength=edits.strength,
            only=Path(edits.mask_name) if edits.mask_name else None,
            flatten_corners=edits.corners,
            stretch=bool(edits.stretched),
        )

    def format_commands(self, request: ImageRequest) -> str:
        """Return the command lines that write the requested image, or an empty string if it is an input view."""
        edits, options = self.get_edits(request), self._options
        if request.kind == "focused":
            refocus_options = RefocusOptions(
                disparity=(request.disparity,),
                aperture=request.aperture,
                stretch=bool(edits.stretched),
                field=options.field,
            )
            file_name = f"seethru-focused{select_lossless_suffix(self.output.cleared.encoding)}"
            return format_command_line("refocus", self.inputs, refocus_options, file_name)
        if request.kind in ("before", "view"):
            return ""
        commands = [format_command_line("clear", self.inputs, self.build_clear_options(edits), OUTPUT_DIRECTORY_NAME)]
        if self.output.match and options.gallery:
            recognize_options = RecognizeOptions(gallery=options.gallery, z_mm=options.z_mm, field=options.field)
            commands.append(format_command_line("recognize", self.inputs, recognize_options, "seethru-recognize"))
        return "\n".join(commands)

    def serialize_result(self) -> dict[str, Any]:
        """Return the result and the current edits as JSON values."""
        cleared = self.unadjusted_result
        edits = self._resolve_edits(self.history.current)
        match = self.output.match
        verdicts = [format_verdict(cleared.diagnostics, format_control)]
        if match:
            verdicts.append(format_verdict(match.diagnostics, format_control))
        overlays = {"occluded": cleared.obstruction in ("occluder", "both"), "inpainted": self._has_inpainted_pixels}
        encoding = cleared.encoding
        return {
            "size": cleared.seen.shape[::-1],
            **{name: getattr(cleared, name) for name in ("capture", "obstruction", "trust", "reference")},
            "verdict": " ".join(verdicts),
            "match": match and {"name": match.name, "scores": list(match.scores.items())[:_MAX_LISTED_MATCHES]},
            "overlays": [name for name, is_available in overlays.items() if is_available],
            "can_swap": self._is_swappable(),
            "can_stretch": self.renderer.can_stretch,
            # The page blends sRGB values, which approximates a blend of values that have another tone curve.
            "is_blend_exact": encoding.tone != "linear" and (encoding.bits == 8 or not encoding.profile),
            "edit_id": self.history.current.edit_id,
            **{name: getattr(edits, name) for name in ("swapped", "stretched", "strength", "mask_name", "corners")},
            "can_undo": self.history.current_index > 0,
            "can_redo": self.history.current_index < len(self.history.states) - 1,
            "light_field": self.output.focus_map and self._serialize_light_field(self.output.focus_map),
        }

    def _serialize_light_field(self, focus_map: FocusMap) -> dict[str, Any]:
        field = focus_map.field
        scale = compute_depth_scale(field)
        cut_disparity = self._options.cut_disparity
        has_positions = isinstance(field.geometry, Poses) or getattr(field.geometry, "positions", None) is not None
        is_grid = field.grid[0] > 1 or not has_positions
        return {
            "far_disparity": focus_map.far_disparity,
            "near_disparity": focus_map.near_disparity,
            "scene_disparity": focus_map.scene_disparity,
            "foreground_disparity": focus_map.occluder_disparity,
            "cut_disparity": focus_map.cut_disparity if cut_disparity is None else cut_disparity,
            "has_disparity_map": focus_map.is_stereo_matched,
            "grid": field.grid,
            "is_grid": is_grid,
            # Nearer points have smaller disparities if the first view is at the bottom right.
            "is_reversed": is_grid and focus_map.near_disparity < focus_map.far_disparity,
            "reference": field.reference,
            "depth_scale": scale and {"gain": scale.gain, "offset": scale.offset},
            "focus_disparity": self.focus_disparity,
            "aperture": self.aperture,
        }

    def _resolve_edits(self, edits: EditState) -> EditState:
        """Fill in the default stretch, and drop what this run does not support, since the history may predate it."""
        stretched = self.renderer.is_dim if edits.stretched is None else edits.stretched and self.renderer.can_stretch
        swapped = edits.swapped and self._is_swappable()
        return replace(edits, swapped=swapped, stretched=stretched)

    def _is_swappable(self) -> bool:
        return self.output.cleared.obstruction == "reflection" and self.output.cleared.capture != "two-sided"
