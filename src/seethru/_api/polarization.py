"""`compute_polarization`: the polarization that a polarization camera's raw frame records."""

from dataclasses import dataclass
from typing import Any

from seethru._api.previews import render_preview
from seethru._api.result import Result
from seethru._api.result_files import ResultWriter
from seethru._core.arrays import Array, drop_singleton_channel
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.images import Encoding
from seethru._io.image_stack import load_images
from seethru._io.paths import PathLike, select_input_paths
from seethru._io.preview import render_polarization_angle
from seethru._separation.demosaicing import dilate_mask_per_angle
from seethru._separation.polarization import assess_pattern, measure_raw_frame, resolve_pattern
from seethru._separation.stokes import POLARIZER_DEGREES


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Polarization(Result):
    """The linear polarization at every pixel. Images are float32, with a last axis of 3 for a colour sensor.

    Attributes:
        angle_images: (4, H, W[, 3]), the light behind polarizers at 0, 45, 90 and 135 degrees, where 1 is the full
            scale of the frame's type.
        stokes: (3, H, W[, 3]): S0, half the sum of the four images; S1 = I0 - I90; and S2 = I45 - I135.
        dolp: (H, W[, 3]), the degree of linear polarization, from 0 to 1.
        aolp_degrees: (H, W[, 3]), the angle of linear polarization, from 0 up to 180, measured as the polarizers' are.
        pattern: The sensor's layout, as the option `pattern` spells it.
        seen: (H, W) booleans, false where a value depends on a missing pixel that was filled in; None if none does.
    """

    angle_images: Array
    stokes: Array
    dolp: Array
    aolp_degrees: Array
    pattern: str
    seen: Array | None = None
    _JOB = "polarization"
    _FILE_STEM_PATTERN = r"angle-\d+|stokes-\d|dolp|aolp-degrees|seen"

    @property
    def facts(self) -> dict[str, Any]:
        """What was estimated or assumed, by name."""
        return {"pattern": self.pattern}

    def _write_files(self, writer: ResultWriter) -> None:
        if writer.format not in (None, "tiff"):
            raise InputError("polarization images hold signed floats, which only TIFF stores", format="tiff")
        images = {f"angle-{angle}": image for angle, image in zip(POLARIZER_DEGREES, self.angle_images, strict=True)}
        images |= {f"stokes-{index}": image for index, image in enumerate(self.stokes)}
        for stem, image in (images | {"dolp": self.dolp, "aolp-degrees": self.aolp_degrees}).items():
            writer.write_image(stem, image, Encoding())
        if self.seen is not None:
            writer.write_fraction_map("seen", self.seen)
        writer.write_summary(self._get_preview_images())

    def _get_preview_images(self) -> dict[str, Array]:
        return {
            "Intensity": render_preview(self.stokes[0] / 2, Encoding(tone="linear")),
            "Degree of polarization": self.dolp,
            "Angle of polarization": render_polarization_angle(self.aolp_degrees),
        }

    def __repr__(self) -> str:
        return f"Polarization(shape={self.dolp.shape}, pattern={self.pattern!r})"


@block_forks
def compute_polarization(
    frame: Array | PathLike, *, pattern: str | None = None, black_level: float | None = None
) -> Polarization:
    """Demosaic the raw frame of a mono or colour polarization sensor, and compute its linear polarization.

    Args:
        frame: An (H, W) array or an image file, with values proportional to light.
        pattern: The polarizer angles row by row, the colours, or both, as in "90,45,135,0,RGGB" or "mono". By default
            the angles are those of Sony's sensors, and the colours are detected.
        black_level: The raw value for no light. The default is 0.

    Returns:
        The four angle images, the Stokes images, and the degree and angle of linear polarization, at full size.

    Raises:
        InputError: The frame is in colour or too small, or an option is invalid.

    Examples:
        >>> import numpy as np
        >>> result = compute_polarization(np.tile(np.uint8([[100, 150], [50, 100]]), (32, 32)))
        >>> round(float(result.dolp.mean()), 3), round(float(result.aolp_degrees.mean()), 3)
        (0.5, 45.0)
    """
    stack = load_images(frame)
    full_pattern = resolve_pattern(stack, pattern)
    angle_images, stokes, dolp, aolp = map(drop_singleton_channel, measure_raw_frame(stack, full_pattern, black_level))
    diagnostics, seen = assess_pattern(full_pattern, pattern), None
    if stack.valid_mask is not None:
        seen = ~dilate_mask_per_angle(~stack.valid_mask[0]).any(0)
        diagnostics += (Diagnostic(DiagnosticCode.PIXELS_CLIPPED, value=1 - float(seen.mean())),)
    return Polarization(
        angle_images=angle_images,
        stokes=stokes,
        dolp=dolp,
        aolp_degrees=aolp,
        pattern=full_pattern,
        seen=seen,
        diagnostics=diagnostics,
        _input_paths=select_input_paths(frame),
    )
