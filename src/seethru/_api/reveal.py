"""`reveal`: removing an occluder from a light field or a sweep."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from seethru._api.gallery import Gallery, get_gallery_index
from seethru._api.previews import make_capture_thumbnail, render_previews, render_visibility_preview
from seethru._api.result import Result
from seethru._api.result_files import ResultWriter
from seethru._core.arrays import Array, drop_singleton_channel, quantize_image
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.geometry import LensArray, Sweep
from seethru._core.images import Encoding, ImageStack
from seethru._core.light_field import LightField, validate_light_field
from seethru._core.metrics import Metrics, merge_facts
from seethru._core.options import RevealMethodChoice, reject_unused_options, validate_choice
from seethru._core.progress import ProgressCallback, resolve_progress_callback
from seethru._io.preview import MAX_TILE_SIDE, make_thumbnail, stretch_contrast
from seethru._pipeline.load import wrap_light_fields
from seethru._pipeline.methods import run_pipeline
from seethru._pipeline.reconstruction import Reconstruction
from seethru._pipeline.request import OcclusionOptions, Request

REVEAL_FILE_STEM_PATTERN = "revealed|stretched|seen|occluder"
# Small hot objects are what a thermal image is searched for, so almost nothing is clipped at the top.
_STRETCH_QUANTILES = (0.005, 0.99995)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Revealed(Result):
    """A scene without its occluder.

    Attributes:
        image: (H, W[, 3]) floats in 0..1.
        seen: (H, W), the unblocked views divided by the views that cover each pixel. Zero means that it is filled in.
        occluder: (H, W), the opacity of what was removed.
        z_mm: The distance of what was hidden; None without a geometry.
        encoding: How the views were encoded.
    """

    image: Array
    seen: Array
    occluder: Array
    z_mm: float | None = None
    encoding: Encoding = field(default_factory=Encoding)
    _metrics: tuple[Metrics, ...] = ()
    _input_thumbnails: dict[str, Array] = field(default_factory=dict)
    _JOB = "reveal"
    _FILE_STEM_PATTERN = REVEAL_FILE_STEM_PATTERN

    @property
    def facts(self) -> dict[str, Any]:
        """What was estimated or assumed, by name."""
        return merge_facts(self._metrics)

    def _write_files(self, writer: ResultWriter) -> None:
        image = self.image
        writer.write_image("revealed", image, self.encoding)
        if stretch_contrast(image) is not image:  # such as a thermal image, whose true values have little contrast
            low, high = np.quantile(image, _STRETCH_QUANTILES)
            writer.write_image("stretched", np.sqrt(((image - low) / max(high - low, 1e-30)).clip(0, 1)))
        writer.write_fraction_map("seen", self.seen)
        writer.write_fraction_map("occluder", self.occluder)
        opacity_thumbnail = make_thumbnail(self.occluder, min(max(self.seen.shape), MAX_TILE_SIDE))
        writer.write_summary(
            render_previews(self._input_thumbnails | {"Revealed": image}, self.encoding)
            | {"Occluder": quantize_image(opacity_thumbnail, np.uint8)}
            | render_visibility_preview(self.seen)
        )

    def _get_preview_images(self) -> dict[str, Array]:
        return {"revealed": self.image, "occluder": self.occluder, "seen": self.seen}

    def __repr__(self) -> str:
        return f"Revealed(shape={self.image.shape}, verdict={self.verdict!r})"


@dataclass(frozen=True, kw_only=True)
class OcclusionSummary:
    """How much of a scene was hidden.

    Attributes:
        z_mm: The scene's distance, if known.
        mean_opacity: The fraction of the image that the occluder covered.
        inpainted_fraction: The fraction of the pixels that no view shows.
        mean_visibility: The mean fraction of the views that show a pixel.
    """

    z_mm: float | None
    mean_opacity: float
    inpainted_fraction: float
    mean_visibility: float

    def to_facts(self) -> dict[str, Any]:
        return {
            "z_mm": self.z_mm,
            "hidden_share": self.mean_opacity,
            "filled_share": self.inpainted_fraction,
            "mean_seen": self.mean_visibility,
        }


def summarize_occlusion(reconstruction: Reconstruction) -> OcclusionSummary:
    """Return the summary of a reconstruction that has an `opacity`."""
    assert reconstruction.opacity is not None
    visibility = np.ones(1) if reconstruction.visibility is None else reconstruction.visibility
    return OcclusionSummary(
        z_mm=reconstruction.z_mm,
        mean_opacity=float(reconstruction.opacity.mean()),
        inpainted_fraction=float(np.mean(visibility == 0)),
        mean_visibility=float(visibility.mean()),
    )


@block_forks
def reveal(
    field: LightField,
    *,
    z_mm: float | None = None,
    gallery: Gallery | None = None,
    method: RevealMethodChoice = "auto",
    cut_mm: float | None = None,
    cut_disparity: float | None = None,
    masks: Array | None = None,
    extent_mm: float | None = None,
    components: int | None = None,
    threshold: float | None = None,
    block: int | None = None,
    iterations: int | None = None,
    progress: ProgressCallback | None = None,
) -> Revealed:
    """Remove an occluder, and return the scene behind it.

    Whole views, on a grid, posed or swept by hand, give the middle one, sharp at every depth, with the hidden pixels
    taken from the others; with nothing in the way, it comes back as it is. A lens array gives one plane, and so do
    views that show only dense foliage.

    Args:
        field: The views.
        z_mm: The distance of the hidden object, where the geometry is known. By default it is found.
        gallery: Known objects. One of them is shown rather than what is behind it, and they fill in what no view saw.
        method: `"recursive-pca"` is the method of Lee, Liliana and Shin, which needs a gallery.
        cut_mm: Remove everything nearer than this.
        cut_disparity: The same, as a disparity that `refocus` would take, in pixels per view step.
        masks: True or nonzero on the occluder: (rows, columns, H, W) for every view or, for whole views,
            (H, W) for the middle one alone.
        extent_mm: For a lens array, the width of plane to show.
        components: For `"recursive-pca"`, how many principal components to restore with.
        threshold: For `"recursive-pca"`, the change in the coefficients at which to stop.
        block: For `"recursive-pca"`, the side of the block that each sub-image takes from an elemental image.
        iterations: For `"recursive-pca"`, the most iterations to run.
        progress: Called with the current stage and the finished fraction.

    Returns:
        An (H, W[, 3]) image in 0..1, what was seen and removed, and how far to trust it.

    Examples:
        >>> from seethru.simulation.light_fields import obstructed_light_field
        >>> simulated = obstructed_light_field("fence", shape=(128, 128))
        >>> result = reveal(simulated.field)
        >>> bool(abs(result.image - simulated.scene).mean() < 0.01)
        True
    """
    validate_light_field(field)
    validate_choice("method", method, RevealMethodChoice)
    occlusion = OcclusionOptions(
        z_mm=z_mm, cut_mm=cut_mm, cut_disparity=cut_disparity, extent_mm=extent_mm, masks=_parse_masks(masks, field)
    )
    pca_options = {"components": components, "threshold": threshold, "block": block, "iterations": iterations}
    capture = wrap_light_fields([field])
    if isinstance(capture, ImageStack):
        depth_options = {"z_mm": z_mm, "cut_mm": cut_mm, "cut_disparity": cut_disparity, "extent_mm": extent_mm}
        reject_unused_options("to a handheld sweep", **depth_options, gallery=gallery, method=method, **pca_options)
        if occlusion.masks is not None:  # the motion engine treats masked pixels as missing
            valid_mask = ~occlusion.masks if capture.valid_mask is None else capture.valid_mask & ~occlusion.masks
            capture = replace(capture, valid_mask=valid_mask)
    else:
        if not isinstance(field.geometry, LensArray):
            reject_unused_options("to whole views, which keep their middle view's frame", extent_mm=extent_mm)
        occlusion = _add_gallery(occlusion, gallery, method, pca_options)

    progress = resolve_progress_callback(progress)
    request = Request(
        capture="moving" if isinstance(capture, ImageStack) else "light-field",
        obstruction="occluder",
        occlusion=occlusion,
    )
    reconstruction = run_pipeline(capture, request, progress)
    progress("Done", 1)
    assert reconstruction.opacity is not None
    return Revealed(
        image=drop_singleton_channel(np.ascontiguousarray(reconstruction.layers[0])),
        seen=np.ones_like(reconstruction.opacity) if reconstruction.visibility is None else reconstruction.visibility,
        occluder=reconstruction.opacity,
        z_mm=reconstruction.z_mm,
        encoding=field.encoding,
        diagnostics=reconstruction.diagnostics,
        _metrics=(summarize_occlusion(reconstruction), *reconstruction.metrics),
        _input_thumbnails=make_capture_thumbnail(field, reconstruction.z_mm, extent_mm),
    )


def _add_gallery(
    occlusion: OcclusionOptions, gallery: Gallery | None, method: RevealMethodChoice, pca_options: dict[str, Any]
) -> OcclusionOptions:
    """Validate the options that depend on a gallery, and add them to `occlusion`."""
    if method == "auto":
        reject_unused_options('without method="recursive-pca"', **pca_options)
        return occlusion if gallery is None else replace(occlusion, gallery=get_gallery_index(gallery))

    from seethru._recognition.recursive_pca import RecursivePcaOptions, validate_recursive_pca_options

    recursive_pca = validate_recursive_pca_options(method, RecursivePcaOptions(**pca_options))
    if gallery is None:
        raise InputError(f"the method {method} needs a gallery of the known objects", gallery=...)
    return replace(occlusion, gallery=get_gallery_index(gallery), recursive_pca=recursive_pca)


def _parse_masks(masks: Array | None, field: LightField) -> Array | None:
    """Return (N, H, W) booleans in the order of the field's stack, or (H, W) for the reference view of a rig."""
    if masks is None:
        return None
    if np.asarray(masks).dtype.kind not in "biuf":
        raise InputError(f"masks must be an array of booleans or numbers, not {type(masks).__name__}")
    if np.shape(masks) == field.view_shape and not isinstance(field.geometry, LensArray | Sweep):
        return np.asarray(masks, bool)
    grid_shape, stack_shape = (*field.grid, *field.view_shape), field.stack.shape[:3]
    if np.shape(masks) not in (grid_shape, stack_shape):
        raise InputError(f"masks must have shape {grid_shape}, one for each view, not {np.shape(masks)}")
    return np.ascontiguousarray(masks, bool).reshape(stack_shape)
