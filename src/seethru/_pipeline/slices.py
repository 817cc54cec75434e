"""Unmixing a microscope's slices under one mixing, and writing them as OME-TIFF one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from seethru._core.arrays import Array, quantize_image
from seethru._core.images import Encoding, ImageStack
from seethru._core.options import reject_unused_options
from seethru._core.progress import ProgressCallback
from seethru._imgproc.warping import Window
from seethru._io.formats.ome import ChannelLayout, write_ome_tiff
from seethru._io.image_writer import get_storage_dtype
from seethru._io.lazy_image import LazyImage, decode_stack
from seethru._pipeline.fixed_camera import fit_separator, plan_separation
from seethru._pipeline.reconstruction import Reconstruction
from seethru._pipeline.request import Request
from seethru._separation.assessment import validate_mixing_shape
from seethru._separation.channels import name_layers_by_channel
from seethru._separation.config import FitOptions, SeparationConfig
from seethru._separation.fitting.estimation import fit_linear_model
from seethru._separation.fitting.sampling import PatchSample, merge_samples, sample_patches
from seethru._separation.separator import Separator

_MAX_SAMPLED_SLICE_COUNT = 16


class _Slices:
    """The slices of one file as `AlignedImages`. Their channels are never resampled."""

    def __init__(self, images: Sequence[LazyImage], layout: ChannelLayout, config: SeparationConfig) -> None:
        self._images, self._channel_count, self._config = images, len(layout.channel_names), config
        self.middle_stack = self.read_slice(layout.slice_count // 2)
        self.names: tuple[str, ...] = self.middle_stack.names
        self.encoding: Encoding = self.middle_stack.encoding
        self.motion_px = [0.0] * self._channel_count
        sampled_count = min(layout.slice_count, _MAX_SAMPLED_SLICE_COUNT)
        indices = ((np.arange(sampled_count) + 0.5) * layout.slice_count / sampled_count).astype(int)
        self._sample = merge_samples(
            sample_patches(stack.pixels, stack.valid_mask, sample_fraction=1 / sampled_count, config=config)
            for stack in map(self.read_slice, indices)
        )

    def read_slice(self, index: int) -> ImageStack:
        """Return the channels of one slice."""
        return decode_stack(self._images[index * self._channel_count : (index + 1) * self._channel_count])

    def get_patch_sample(self) -> PatchSample:
        """Return patches from evenly spaced slices."""
        return self._sample

    def build_separator(self, options: FitOptions) -> Separator:
        """Fit a linear mixing."""
        fit = fit_linear_model(self._sample, self.names, options, encoding=self.encoding, config=self._config)
        return Separator(fit=fit, config=self._config)


def separate_slices(
    images: Sequence[LazyImage], layout: ChannelLayout, request: Request, path: Path, progress: ProgressCallback
) -> tuple[Reconstruction, ImageStack, list[Path]]:
    """Fit one mixing to a sample of all slices, and write every slice's layers.

    Args:
        images: The pages, by slice and then by channel.
        layout: Their arrangement.
        request: The options.
        path: The OME-TIFF to write. If any pixel is filled in, seen.ome.tif is written beside it.
        progress: Receives each stage and the finished fraction.

    Returns:
        The middle slice's reconstruction, that slice's channels, and the files that were written.
    """
    capture = None if request.capture == "fixed" else request.capture
    reject_unused_options("to a file with slices", capture=capture, align=request.align or None)
    channel_count = len(layout.channel_names)
    if request.saved_mixing:
        validate_mixing_shape(request.saved_mixing.model, channel_count, 1)
    progress("Fitting the mixing", 0)
    slices = _Slices(images, layout, request.config.separation)
    plan = plan_separation(slices, fit_separator(slices, request), request, 1)
    shape, dtype = images[0].shape, get_storage_dtype(slices.encoding)
    previews: list[Array] = []
    visibility_maps: dict[int, Array] = {}

    def unmix_slices() -> Iterator[Array]:
        for index in range(layout.slice_count):
            progress("Separating the slices", 0.1 + 0.9 * index / layout.slice_count)
            stack = slices.read_slice(index)
            layers = plan.separator.compute_layers(
                stack.pixels, stack.valid_mask, Window.from_frame_shape(shape), denoise=plan.summary.is_denoised
            )
            if (visibility := plan.separator.compute_visibility(stack.pixels, stack.valid_mask, layers[0])) is not None:
                visibility_maps[index] = quantize_image(visibility, np.uint8)
            if index == layout.slice_count // 2:
                previews.append(layers)
            yield quantize_image(layers[..., 0], dtype)

    layer_names = name_layers_by_channel(plan.metrics, plan.summary.mixing_weights.shape[1])
    output_layout = replace(layout, channel_names=layer_names, dpi=slices.encoding.dpi)
    write_ome_tiff(path, unmix_slices(), output_layout, shape, dtype)
    paths = [path]
    if visibility_maps:
        all_seen = np.full(shape, 255, np.uint8)
        maps = ([visibility_maps.get(index, all_seen)] for index in range(layout.slice_count))
        paths.append(path.with_name("seen.ome.tif"))
        write_ome_tiff(paths[1], maps, replace(output_layout, channel_names=("Seen",)), shape, all_seen.dtype)
    return plan.to_reconstruction(previews[0]), slices.middle_stack, paths
