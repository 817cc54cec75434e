"""The result of `clear`, and the changes to it that need no new reconstruction."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from seethru._api.previews import render_previews, render_visibility_preview
from seethru._api.result import Result
from seethru._api.result_files import ResultWriter
from seethru._core.arrays import Array
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.images import Encoding
from seethru._core.metrics import Metrics, merge_facts
from seethru._core.threads import map_threads
from seethru._imgproc.filters import sum_channels
from seethru._imgproc.perspective import compute_rectifying_homography, detect_quadrilateral, rectify_perspective
from seethru._io.image_reader import IMAGE_SUFFIXES
from seethru._pipeline.postprocess import (
    Corners,
    ExplicitLayerOrder,
    Mask,
    RectificationMetrics,
    load_selection_mask,
    parse_corners,
    validate_adjustments,
)
from seethru._pipeline.reconstruction import RemovedObstruction

CLEAR_FILE_STEM_PATTERN = r"clear|removed|seen|clear-back|aligned-\d+"
_RANGE_SAMPLE_COUNT = 15_000  # per layer


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Cleared(Result):
    """An image without its obstruction. Images are (H, W[, 3]) floats in 0..1, in the input's encoding.

    Attributes:
        image: The scene.
        removed: What was removed: a reflection's light, or an occluder on black.
        seen: (H, W), the fraction of the captures that show each pixel. Zero means that it is filled in.
        before: The same view as it was captured.
        capture: "fixed", "flash", "mosaic", "two-sided", "moving" or "light-field".
        obstruction: "reflection", "occluder", "both" or "none".
        encoding: How the input was encoded.
        names: The photos or frames, in the order that `reference` counts them; empty for a light field.
        reference: The index of the one that was cleaned; None for a light field.
        aligned: With `keep_aligned`, the photos or frames that were used, by index, aligned with `image`.
        back: The other side of a two-sided page.
    """

    image: Array
    removed: Array
    seen: Array
    before: Array
    capture: str
    obstruction: RemovedObstruction
    encoding: Encoding
    names: tuple[str, ...] = ()
    reference: int | None = None
    aligned: dict[int, Array] = field(default_factory=dict)
    back: Array | None = None
    _metrics: tuple[Metrics, ...] = ()
    _JOB = "clear"
    _FILE_STEM_PATTERN = CLEAR_FILE_STEM_PATTERN

    @property
    def facts(self) -> dict[str, Any]:
        """What was estimated or assumed, by name."""
        return merge_facts(self._metrics)

    @block_forks
    def report(self) -> dict[str, Any]:
        """Return the diagnostics, the facts and the capture's classification as one dictionary of JSON values."""
        return super().report() | {
            "capture": self.capture,
            "obstruction": self.obstruction,
            "reference": self.reference,
            "reference_file": self._get_reference_file_name(),
            "filled_share": float(np.mean(self.seen == 0)),
        }

    @block_forks
    def swapped(self) -> Cleared:
        """Return the result with the reflection as `image` and the scene as `removed`."""
        if self.obstruction != "reflection" or self.capture == "two-sided":
            raise InputError("scene 2 swaps a scene and its reflection, and no reflection was found; leave it out")
        result = confirm_layer_order(self)
        diagnostics = (*result.diagnostics, Diagnostic(DiagnosticCode.LAYERS_SWAPPED))
        return replace(result, image=self.removed, removed=self.image, diagnostics=diagnostics)

    @block_forks
    def adjusted(self, *, strength: float = 1, only: Mask | None = None, flatten: bool | Corners = False) -> Cleared:
        """Return the result with less removed, or rectified. The options are those of `clear`."""
        validate_adjustments(strength, flatten)
        result = self if strength == 1 and only is None else self._apply_strength(strength, only)
        return result if flatten is False or flatten is None else result._rectify_images(flatten)

    def _get_reference_file_name(self) -> str | None:
        """An array, a page of a stack and a frame of a video have no file of their own."""
        path = Path(self.names[self.reference] if self.names and self.reference is not None else "")
        return path.name if path.suffix.lower() in IMAGE_SUFFIXES else None

    def _apply_strength(self, strength: float, only: Mask | None) -> Cleared:
        selection = np.ones((1, 1), np.float32) if only is None else load_selection_mask(only, self.seen.shape)
        weight_map = np.float32(strength) * selection
        weights = weight_map if self.image.ndim == 2 else weight_map[..., None]
        return replace(
            self,
            image=self.before * (1 - weights) + self.image * weights,
            removed=self.removed * weights,
            seen=np.where((weight_map == 0) & (self.seen == 0), np.float32(1), self.seen),
        )

    def _rectify_images(self, flatten: bool | Corners) -> Cleared:
        shape = self.seen.shape
        corners = detect_quadrilateral(np.atleast_3d(self.image)) if flatten is True else parse_corners(flatten, shape)
        if corners is None:
            diagnostic = Diagnostic(DiagnosticCode.NO_FRAME_FOUND, "fair", suggested_option=("flatten", ...))
            return replace(self, diagnostics=(*self.diagnostics, diagnostic))
        rectification = compute_rectifying_homography(corners, shape)
        return replace(
            self,
            image=rectify_perspective(self.image, *rectification),
            removed=rectify_perspective(self.removed, *rectification),
            before=rectify_perspective(self.before, *rectification),
            seen=rectify_perspective(self.seen, *rectification, cv2.INTER_NEAREST),
            aligned={index: rectify_perspective(image, *rectification) for index, image in self.aligned.items()},
            _metrics=(*self._metrics, RectificationMetrics(corners.round(1).tolist())),
        )

    def _write_files(self, writer: ResultWriter) -> None:
        images = {"clear": self.image, "removed": self.removed}
        if self.back is not None:
            images["clear-back"] = self.back
        images |= {f"aligned-{index}": frame for index, frame in self.aligned.items()}
        map_threads(lambda stem: writer.write_image(stem, images[stem], self.encoding), images)
        writer.write_fraction_map("seen", self.seen)
        previews = render_previews({"Before": self.before, "Clear": self.image, "Removed": self.removed}, self.encoding)
        if not self.seen.all():
            previews |= render_visibility_preview(self.seen)
        writer.write_summary(previews)

    def _get_preview_images(self) -> dict[str, Array]:
        return {"before": self.before, "clear": self.image, "removed": self.removed}

    def __repr__(self) -> str:
        return f"Cleared(shape={self.image.shape}, verdict={self.verdict!r})"


def confirm_layer_order(cleared: Cleared) -> Cleared:
    """Return `cleared` without the diagnostic that either layer could be the scene, since the caller has chosen."""
    diagnostics = tuple(entry for entry in cleared.diagnostics if entry.code != DiagnosticCode.LAYER_ORDER_AMBIGUOUS)
    return replace(cleared, diagnostics=diagnostics, _metrics=(*cleared._metrics, ExplicitLayerOrder()))


def sample_value_range(cleared: Cleared) -> Array:
    """Return (N,) samples of the layers that determine the range of `stretch_result`."""
    layers = [cleared.before, cleared.image, *([cleared.removed] if cleared.obstruction == "reflection" else [])]
    return np.concatenate([layer.flat[:: layer.size // _RANGE_SAMPLE_COUNT | 1] for layer in layers])


def stretch_result(cleared: Cleared) -> Cleared:
    """Map one value range of all images to [0, 1], or return `cleared` itself if they display well as they are."""
    from seethru._io.preview import stretch_contrast

    samples = sample_value_range(cleared)
    if stretch_contrast(samples) is samples:
        return cleared

    def stretch_image(image: Array) -> Array:
        return stretch_contrast(image, samples).astype(image.dtype, copy=False)

    return replace(
        cleared,
        image=stretch_image(cleared.image),
        removed=stretch_image(cleared.removed),
        before=stretch_image(cleared.before),
        aligned={index: stretch_image(image) for index, image in cleared.aligned.items()},
        back=None if cleared.back is None else stretch_image(cleared.back),
        encoding=replace(cleared.encoding, white=1),
    )


def compute_occluder_mask(cleared: Cleared) -> Array:
    """Return (H, W) booleans that are true where the removed occluder gave most of the light."""
    before, image, removed = map(np.atleast_3d, (cleared.before, cleared.image, cleared.removed))
    return (2 * sum_channels(removed) >= sum_channels(before)) & (image != before).any(2)


def detect_frame_corners(cleared: Cleared) -> list[list[float]] | None:
    """Return the four (x, y) corners that `flatten=True` would use, or None if it finds no frame."""
    corners = detect_quadrilateral(np.atleast_3d(cleared.image))
    return None if corners is None else corners.round(1).tolist()
