"""Separating TIFFs that are too large for memory: fit on a sample, then write the layers band by band."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from seethru._core.arrays import Array, get_result_dtype, normalize_to_float
from seethru._core.images import Encoding, ImageStack
from seethru._core.progress import ProgressCallback, scale_progress
from seethru._core.threads import map_threads
from seethru._imgproc.patch_alignment import RegistrationConfig
from seethru._imgproc.registration import MIN_REGISTRATION_SIDE, register_windows
from seethru._imgproc.warping import Window, compute_source_slice, sample_lanczos
from seethru._io.image_writer import ENCODING_8_BIT
from seethru._io.tiff_streaming import TILE_SIZE, TiffStackReader, TiledTiffWriter
from seethru._pipeline.fixed_camera import SeparationPlan, fit_separator, plan_separation
from seethru._pipeline.reconstruction import Reconstruction
from seethru._pipeline.request import Request
from seethru._separation.assessment import validate_mixing_shape
from seethru._separation.channels import make_channel_registration_config
from seethru._separation.config import FitOptions
from seethru._separation.downsampling import compute_subsampling_stride
from seethru._separation.fitting.estimation import fit_linear_model
from seethru._separation.fitting.sampling import PatchSample, sample_patches
from seethru._separation.separator import Separator, select_separator
from seethru._separation.unmixing import UNMIXING_HALO

# Registration uses a grid of square windows: their side in pixels, and their number along each axis.
_REGISTRATION_WINDOW_SIDE = 512
_REGISTRATION_WINDOW_COUNT = 4
_WARP_BLOCK_WIDTH = 2048
# The overlap between blocks, in pixels. A multiple of 8 keeps the denoiser's blocks aligned.
_BLOCK_MARGIN = -(-UNMIXING_HALO // 8) * 8
# A band of rows holds about this many input values, and a block, which is separated at once, a quarter of them.
_BAND_VALUE_COUNT = 2**25
_MAX_PREVIEW_SIDE = 1500


def stream_separation(
    reader: TiffStackReader, request: Request, output_directory: Path, progress: ProgressCallback
) -> tuple[Reconstruction, Array]:
    """Separate photos from a fixed camera, and write layer-1.tif, layer-2.tif, ... and seen.tif as tiled TIFFs.

    Args:
        reader: The open photos.
        request: The options.
        output_directory: Where the files go.
        progress: Receives each stage and the finished fraction.

    Returns:
        The reconstruction, whose images are subsampled previews, and (photos, h, w, C) previews of the inputs.
    """
    photo_count, channel_count = reader.shape[::3]
    if request.saved_mixing:
        validate_mixing_shape(request.saved_mixing.model, photo_count, channel_count)
    photos = _StreamedPhotos(reader, request, scale_progress(progress, 0, 0.25))
    plan = plan_separation(photos, fit_separator(photos, request), request, channel_count)
    return _write_layers(photos, plan, output_directory, scale_progress(progress, 0.25, 1))


class _StreamedPhotos:
    """Photos on disk as `AlignedImages`, in the first one's coordinates."""

    def __init__(self, reader: TiffStackReader, request: Request, progress: ProgressCallback) -> None:
        self.reader, self.names, self.encoding = reader, reader.names, reader.encoding
        self._request, self._frame_shape = request, reader.shape[1:3]
        corners, windows = self._read_registration_windows(scale_progress(progress, 0, 0.2))
        self._dtype = windows[0][0].dtype
        self._value_range = np.array((-np.inf, np.inf) if self._dtype.kind == "f" else (0, 1), np.float32)
        can_register = request.may_align and min(self._frame_shape) >= MIN_REGISTRATION_SIDE
        is_channels = bool(self.encoding.channel_names) and request.align is None
        config = make_channel_registration_config() if is_channels else RegistrationConfig()
        self._warps = register_windows(windows, corners, self._frame_shape, self.names, config) if can_register else {}
        self.motion_px = [
            self._warps[index].compute_rms_displacement() if index in self._warps else 0.0
            for index in range(reader.shape[0])
        ]
        self._patch_sample, self._subsampled_stack = self._sample_photos(scale_progress(progress, 0.2, 1))

    def get_patch_sample(self) -> PatchSample:
        """Return the same patches as would be sampled from the photos in memory."""
        return self._patch_sample

    def build_separator(self, options: FitOptions) -> Separator:
        """Return the separator that suits the photos."""
        config = self._request.config
        fit_model = partial(
            fit_linear_model,
            self._patch_sample,
            self.names,
            encoding=self.encoding,
            is_resampled=any(self.motion_px),
            config=config.separation,
        )
        return select_separator(
            self._subsampled_stack, fit_model, self._request.capture, options, config.separation, config.blend
        )

    def read_rows(self, start: int, stop: int) -> tuple[Array, Array | None]:
        """Return (photos, rows, W, C) aligned pixels, and their (photos, rows, W) validity mask or None."""
        if not self._warps:
            return self.reader.read_rows(start, stop)
        height, width = self._frame_shape
        coarse_columns = range(0, width + TILE_SIZE - 1, TILE_SIZE)
        source_rows = [
            compute_source_slice(warp.compute_sampling_maps(range(start - 1, stop + 1), coarse_columns)[1], height)
            for warp in self._warps.values()
        ]
        top = min(start, *(rows.start for rows in source_rows))
        pixels, valid_mask = self.reader.read_rows(top, max(stop, *(rows.stop for rows in source_rows)))
        band = np.s_[:, start - top : stop - top]
        aligned = normalize_to_float(pixels[band])
        aligned_mask = np.ones(aligned.shape[:3], bool) if valid_mask is None else valid_mask[band].copy()

        def warp_block(left: int) -> None:
            columns = range(left, min(left + _WARP_BLOCK_WIDTH, width))
            for index, warp in self._warps.items():
                x, y = warp.compute_sampling_maps(range(start, stop), columns)
                source_mask = None if valid_mask is None else valid_mask[index]
                block = np.s_[index, :, left : columns.stop]
                aligned[block], aligned_mask[block] = sample_lanczos(
                    pixels[index], source_mask, x, y - top, self._value_range
                )

        map_threads(warp_block, range(0, width, _WARP_BLOCK_WIDTH))
        return aligned, aligned_mask

    def _sample_photos(self, progress: ProgressCallback) -> tuple[PatchSample, ImageStack]:
        """Read the photos once, and return their patch sample and their subsampled stack."""
        count, height, width, channel_count = self.reader.shape
        config = self._request.config.separation
        # Sampling broadcast images of the row and column indices gives the patches' coordinates without any memory.
        row_sample, column_sample = (
            sample_patches(np.broadcast_to(indices, (1, height, width, channel_count)), config=config)
            for indices in (np.arange(height)[:, None, None], np.arange(width)[:, None])
        )
        y, x = row_sample.values[:, 0, 0], column_sample.values[:, 0, 0]
        dtype = get_result_dtype(self._dtype) if self._warps else self._dtype
        values = np.empty((count, *y.shape, channel_count), dtype)
        sample_mask = np.ones((count, *y.shape), bool)
        stride = compute_subsampling_stride(self._frame_shape, self._request.config.blend)
        bands, band_masks = [], []
        for top in range(0, height, TILE_SIZE):
            progress("Sampling the photos", top / height)
            pixels, valid_mask = self.read_rows(top, min(top + TILE_SIZE, height))
            strided = np.s_[:, -top % stride :: stride, ::stride]
            bands.append(pixels[strided].copy())
            band_masks.append(np.ones(bands[-1].shape[:3], bool) if valid_mask is None else valid_mask[strided].copy())
            in_band = y // TILE_SIZE == top // TILE_SIZE
            values[:, in_band] = pixels[:, y[in_band] - top, x[in_band]]
            if valid_mask is not None:
                sample_mask[:, in_band] = valid_mask[:, y[in_band] - top, x[in_band]]
        sample = replace(
            row_sample, values=values.transpose(1, 0, 4, 2, 3).copy(), valid_mask=sample_mask.swapaxes(0, 1).copy()
        )
        stack_mask = np.concatenate(band_masks, 1)
        stack = ImageStack(
            np.concatenate(bands, 1), self.names, self.encoding, None if stack_mask.all() else stack_mask
        )
        return sample, stack

    def _read_registration_windows(
        self, progress: ProgressCallback
    ) -> tuple[list[tuple[int, int]], list[tuple[Array, Array | None]]]:
        """Return each window's (top, left) corner, and its pixels and validity mask."""
        side, height = _REGISTRATION_WINDOW_SIDE, self._frame_shape[0]
        fractions = (np.arange(_REGISTRATION_WINDOW_COUNT) + 0.5) / _REGISTRATION_WINDOW_COUNT
        tops, lefts = (np.unique((fractions * max(size - side, 0)).astype(int)).tolist() for size in self._frame_shape)
        windows = []
        for top in tops:
            progress("Aligning the photos", top / height)
            pixels, valid_mask = self.reader.read_rows(top, min(top + side, height))
            for left in lefts:
                window = np.s_[:, :, left : left + side]
                windows.append((pixels[window].copy(), None if valid_mask is None else valid_mask[window].copy()))
        return [(top, left) for top in tops for left in lefts], windows


class _Preview:
    """A subsampled copy of an (H, W, C) image that arrives in blocks."""

    def __init__(self, shape: tuple[int, int, int], background: float = 0) -> None:
        self._stride = math.ceil(max(shape[:2]) / _MAX_PREVIEW_SIDE)
        preview_shape = (*(math.ceil(size / self._stride) for size in shape[:2]), shape[2])
        self.image = np.full(preview_shape, background, np.float32)

    def add_block(self, block: Array, top: int, left: int) -> None:
        stride = self._stride
        subsampled = normalize_to_float(block[-top % stride :: stride, -left % stride :: stride])
        y, x = math.ceil(top / stride), math.ceil(left / stride)
        self.image[y : y + subsampled.shape[0], x : x + subsampled.shape[1]] = subsampled


class _OutputImage:
    """A tiled TIFF that is being written, and its preview."""

    def __init__(self, path: Path, shape: tuple[int, int, int], encoding: Encoding, background: float = 0) -> None:
        self._writer = TiledTiffWriter(path, shape, encoding, background)
        self._preview = _Preview(shape, background)

    def write_block(self, block: Array, top: int, left: int) -> None:
        self._writer.write_region(block, top, left)
        self._preview.add_block(block, top, left)

    def finish_file(self) -> Array:
        """Complete the file, and return the preview."""
        self._writer.finish()
        return self._preview.image


def _write_layers(
    photos: _StreamedPhotos, plan: SeparationPlan, output_directory: Path, progress: ProgressCallback
) -> tuple[Reconstruction, Array]:
    count, height, width, channel_count = photos.reader.shape
    image_shape, separator = (height, width, channel_count), plan.separator
    layer_outputs = [
        _OutputImage(output_directory / f"layer-{index + 1}.tif", image_shape, photos.encoding)
        for index in range(plan.summary.mixing_weights.shape[1])
    ]
    visibility_output = None
    input_previews = [_Preview(image_shape) for _ in range(count)]
    band_height = TILE_SIZE * min(max(_BAND_VALUE_COUNT // (count * channel_count * width * TILE_SIZE), 1), 4)
    block_width = TILE_SIZE * max(_BAND_VALUE_COUNT // (4 * count * channel_count * band_height * TILE_SIZE), 1)
    for top in range(0, height, band_height):
        progress("Separating the layers", top / height)
        padded_top = max(top - _BLOCK_MARGIN, 0)
        pixels, valid_mask = photos.read_rows(padded_top, min(top + band_height + _BLOCK_MARGIN, height))
        rows = slice(top - padded_top, top - padded_top + band_height)
        for preview, image in zip(input_previews, pixels, strict=True):
            preview.add_block(image[rows], top, 0)
        for left in range(0, width, block_width):
            padded_left = max(left - _BLOCK_MARGIN, 0)
            padded_block = np.s_[:, :, padded_left : left + block_width + _BLOCK_MARGIN]
            interior = np.s_[rows, left - padded_left : left - padded_left + block_width]
            block = np.ascontiguousarray(pixels[padded_block])
            block_mask = None if valid_mask is None else valid_mask[padded_block]
            window = Window(padded_top, padded_left, block.shape[1:3], (height, width))
            layers = separator.compute_layers(block, block_mask, window, denoise=plan.summary.is_denoised)
            for output, layer in zip(layer_outputs, layers, strict=True):
                output.write_block(layer[interior], top, left)
            visibility = separator.compute_visibility(block, block_mask, layers[0])
            if visibility is not None and visibility.min() < 1:
                visibility_output = visibility_output or _OutputImage(
                    output_directory / "seen.tif", (height, width, 1), ENCODING_8_BIT, background=1
                )
                visibility_output.write_block(visibility[interior][..., None], top, left)
    reconstruction = plan.to_reconstruction(
        np.stack([output.finish_file() for output in layer_outputs]),
        visibility=visibility_output.finish_file()[..., 0] if visibility_output else None,
    )
    return reconstruction, np.array([preview.image for preview in input_previews])
