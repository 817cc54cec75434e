"""Rendering a run's images. The page displays and saves an image through the same `ImageRequest`, so the two agree.

While a slider moves or the brush paints, the page composites the separate layers itself, which needs no request.
"""

import threading
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from seethru._api.cleared import Cleared, compute_occluder_mask, sample_value_range, stretch_result
from seethru._api.refocus import refocus
from seethru._cli.viewer.models import EditState, ImageRequest
from seethru._cli.viewer.tasks import RunOutput
from seethru._core.arrays import Array, normalize_to_float
from seethru._core.errors import InputError
from seethru._core.images import Encoding
from seethru._imgproc.brush_masks import rectify_mask
from seethru._io.color import convert_to_srgb
from seethru._io.preview import (
    INPAINTED_COLOR,
    encode_alpha_png,
    encode_outline_png,
    encode_preview_png,
    make_thumbnail,
    stretch_contrast,
)

OCCLUDER_OVERLAY_COLOR = (255, 176, 32)
_BRIGHTNESS_THUMBNAIL_SIDE = 128  # pixels

LayerName = Literal["before", "image", "removed", "occluded", "inpainted"]
CornerCoordinates = tuple[float, ...] | None
_LayerVariant = tuple[CornerCoordinates, bool]  # the corners, and whether the contrast is stretched


class ImageRenderer:
    """Renders the images and the layers of one run.

    Attributes:
        can_stretch: Whether the data has more than 8 bits, and a range that the option `stretch` would change.
        is_dim: Whether, in addition, it needs that option to be legible. A RAW file's profile already brightens it.
    """

    def __init__(self, output: RunOutput) -> None:
        self._output = output
        self._range_samples = sample_value_range(output.cleared)
        self._rectified: tuple[_LayerVariant, Cleared] = (None, False), output.cleared
        self._png_cache: dict[tuple[LayerName, _LayerVariant], bytes] = {}
        self._rectification_lock = threading.Lock()
        self.can_stretch = output.cleared.encoding.bits != 8 and _needs_stretch(self._range_samples)
        self.is_dim = self.can_stretch and not _is_legible_through_profile(output.cleared)

    def render_image(self, request: ImageRequest, edits: EditState) -> tuple[Array, Encoding]:
        """Return the requested (H, W[, C]) image at full precision, as the commands compute it, and its encoding."""
        if request.kind == "before":
            cleared = self._get_base_result(bool(edits.stretched))
            return cleared.before, cleared.encoding
        if request.kind in ("clear", "removed"):
            cleared = self.apply_edits(edits)
            return cleared.image if request.kind == "clear" else cleared.removed, cleared.encoding
        field = self._output.require_focus_map().field
        if request.kind == "focused":
            image = refocus(field, disparity=request.disparity, aperture=request.aperture)
            return stretch_contrast(image) if edits.stretched else image, field.encoding
        if request.view_index >= len(field.stack):
            raise InputError(f"view_index must be below {len(field.stack)}, not {request.view_index}")
        view = field.stack[request.view_index]
        if edits.stretched:
            return stretch_contrast(normalize_to_float(view), self._range_samples), replace(field.encoding, white=1)
        return view, field.encoding

    def apply_edits(self, edits: EditState) -> Cleared:
        """Return the result that `clear` gives with the options in `edits`."""
        cleared = self._get_base_result(bool(edits.stretched))
        if edits.swapped:
            cleared = cleared.swapped()
        return cleared.adjusted(strength=edits.strength, only=edits.mask, flatten=edits.corners or False)

    def render_layer(self, name: LayerName, corners: CornerCoordinates, *, stretched: bool) -> bytes:
        """Return a layer as a PNG, unswapped and at full strength, rectified to `corners` (x, y, ...) if given."""
        variant = corners, stretched
        if (png := self._png_cache.get((name, variant))) is None:
            cleared = self._get_rectified_result(variant) if corners else self._get_base_result(stretched)
            if name == "occluded":
                png = encode_outline_png(compute_occluder_mask(cleared), OCCLUDER_OVERLAY_COLOR)
            elif name == "inpainted":
                png = encode_outline_png(cleared.seen == 0, INPAINTED_COLOR)
            else:
                png = encode_preview_png(getattr(cleared, name), cleared.encoding)
            self._png_cache[name, variant] = png
        return png

    def render_mask(self, mask: Array, corners: CornerCoordinates) -> bytes:
        """Return an (h, w) brush mask as a PNG that is opaque where the obstruction is removed."""
        if corners:
            mask = rectify_mask(mask, np.reshape(corners, (4, 2)), self._output.cleared.seen.shape)
        return encode_alpha_png(mask)

    @cached_property
    def _stretched_result(self) -> Cleared:
        return stretch_result(self._output.cleared)

    def _get_base_result(self, stretched: bool) -> Cleared:
        return self._stretched_result if stretched else self._output.cleared

    def _get_rectified_result(self, variant: _LayerVariant) -> Cleared:
        """Rectify the result. Only the latest variant stays cached, with its PNGs."""
        corners, stretched = variant
        with self._rectification_lock:
            if self._rectified[0] != variant:
                self._rectified = variant, self._get_base_result(stretched).adjusted(flatten=corners or False)
                self._png_cache = {key: png for key, png in self._png_cache.copy().items() if key[1][0] is None}
            return self._rectified[1]


def _needs_stretch(image: Array) -> bool:
    return stretch_contrast(image) is not image


def _is_legible_through_profile(cleared: Cleared) -> bool:
    encoding = cleared.encoding
    if encoding.white > 1 or not (encoding.tone == "linear" or encoding.profile):
        return False
    return not _needs_stretch(convert_to_srgb(make_thumbnail(cleared.before, _BRIGHTNESS_THUMBNAIL_SIDE), encoding))
