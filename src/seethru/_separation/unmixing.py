"""Application of a `LayerModel` to images, in row bands so that each pixel is read from memory once.

The kernels take flat rows with interleaved channels. Weights are laid out as rows too, so that the loops vectorize.
Without drift, the weights are one short row that is reused along the image row.
"""

import logging

import numpy as np

from seethru._core.arrays import Array, get_result_dtype
from seethru._core.jit import jit_kernel
from seethru._core.layer_model import LayerModel
from seethru._core.stage_logging import log_stage
from seethru._core.threads import map_row_bands
from seethru._separation.config import SeparationConfig
from seethru._separation.denoising.wiener import DENOISING_HALO, denoise_layers
from seethru._separation.fitting.assembly import compute_cleanest_image_weights
from seethru._separation.fitting.quantization import compute_compression_covariance
from seethru._separation.fitting.sampling import compute_saturation_mask
from seethru._separation.imputation import IMPUTATION_RADIUS, impute_missing_values

_logger = logging.getLogger(__name__)

UNMIXING_HALO = IMPUTATION_RADIUS + DENOISING_HALO
"""A window whose origin is a multiple of 8 matches the full image, except within this many pixels of its edges."""

_CONSTANT_WEIGHT_SPAN = 256  # pixels per row of constant weights: short enough to stay in the L1 cache
_BAND_VALUE_COUNT = 2**19


@jit_kernel
def _apply_unmixing_weights(
    linear: Array, input_row: int, weights: Array, node_rows: Array, black_levels: Array, layers: Array, output_row: int
) -> None:
    """Set `layers[:, output_row + y] = weights @ linear[:, input_row + y] - black_levels` for each y of `node_rows`.

    Args:
        linear: (images, h, W * C) radiance.
        input_row: The first row of `linear` to read.
        weights: (nodes, K, images, span), interpolated vertically between the nodes.
        node_rows: Each row's fractional index among the nodes.
        black_levels: (K, span).
        layers: (K, H, W * C) output.
        output_row: The first row of `layers` to write.
    """
    node_count, layer_count, image_count, span = weights.shape
    for y in range(len(node_rows)):
        top = int(node_rows[y])
        fraction_y = np.float32(node_rows[y] - top)
        for left in range(0, linear.shape[2], span):
            for k in range(layer_count):
                out = layers[k, output_row + y, left : left + span]
                black_level = black_levels[k]
                for x in range(len(out)):
                    out[x] = -black_level[x]
                for p in range(image_count):
                    row = linear[p, input_row + y, left : left + span]
                    upper = weights[top, k, p]
                    lower = weights[min(top + 1, node_count - 1), k, p]
                    for x in range(len(out)):
                        out[x] += (upper[x] + fraction_y * (lower[x] - upper[x])) * row[x]


@jit_kernel
def _clip_negative_layers(layers: Array, start: int, stop: int, cleanest_weights: Array) -> None:
    """Clip rows `start` to `stop` of (K, H, W * C) `layers` at zero, in place.

    Glass only adds radiance, so a negative reflection means that the scene exceeds even the cleanest image. The excess,
    which is the reflection times its entry of the (K,) `cleanest_weights`, is subtracted from the scene.
    """
    zero = np.float32(0)
    for y in range(start, stop):
        scene = layers[0, y]
        for k in range(len(layers) - 1, -1, -1):
            row, weight = layers[k, y], cleanest_weights[k]
            if k:
                for x in range(len(row)):
                    scene[x] += weight * min(row[x], zero)
            for x in range(len(row)):
                row[x] = max(row[x], zero)


def unmix_images(
    model: LayerModel,
    pixels: Array,
    valid_mask: Array | None = None,
    *,
    origin: tuple[int, int] = (0, 0),
    frame_shape: tuple[int, int] | None = None,
    denoise: bool = False,
    config: SeparationConfig = SeparationConfig(),
) -> Array:
    """Separate images into layers.

    Args:
        model: A model that was fitted to these images, or to others from the same rig.
        pixels: (images, h, w, C) encoded values: the full images, or a window of them.
        valid_mask: (images, h, w), false where a pixel is missing.
        origin: The window's first row and column in the full image.
        frame_shape: The full image's height and width. None means that `pixels` is the full image.
        denoise: Whether to remove the noise that unmixing amplifies.
        config: Thresholds.

    Returns:
        (K, h, w, C) floats in the images' encoding.
    """
    height, width, channel_count = pixels.shape[1:]
    layer_count = model.unmixing.shape[3]
    dtype = get_result_dtype(pixels.dtype)
    frame_shape = frame_shape or (height, width)
    node_rows, node_columns = (
        (origin[axis] + np.arange(size)) * ((model.unmixing.shape[axis] - 1) / max(frame_shape[axis] - 1, 1))
        for axis, size in enumerate((height, width))
    )
    weights = _interpolate_weight_rows(
        model, node_columns if model.has_drift else np.zeros(_CONSTANT_WEIGHT_SPAN), dtype
    )
    black_levels = np.ascontiguousarray(np.tile(model.black.T, weights.shape[-1] // channel_count), dtype)
    layers = np.empty((layer_count, height, width, channel_count), dtype)
    flat_layers = layers.reshape(layer_count, height, -1)
    cleanest_weights = np.minimum(compute_cleanest_image_weights(model.mean_mixing.mean(-1)), 1).astype(dtype)

    def finish_band(start: int, stop: int) -> None:
        if model.bounded:
            _clip_negative_layers(flat_layers, start, stop, cleanest_weights)
        for layer in layers:
            model.curve.encode_in_place(layer[start:stop])

    def unmix_band(start: int, stop: int) -> None:
        linear, input_row = _decode_and_impute(
            model, pixels, valid_mask, range(start, stop), node_rows, node_columns, config
        )
        _apply_unmixing_weights(
            linear.reshape(*linear.shape[:2], -1),
            input_row,
            weights,
            node_rows[start:stop],
            black_levels,
            flat_layers,
            start,
        )
        if not denoise:
            finish_band(start, stop)

    band_height = max(32, _BAND_VALUE_COUNT // pixels[:, 0].size)
    with log_stage(_logger, "unmix images") as values:
        map_row_bands(unmix_band, height, band_height)
        if denoise:
            denoise_with_model(model, layers, config=config)
            map_row_bands(finish_band, height, band_height)
        values.update(layers=layer_count, height=height, width=width, denoise=denoise)
    return layers


def _decode_and_impute(
    model: LayerModel,
    pixels: Array,
    valid_mask: Array | None,
    rows: range,
    node_rows: Array,
    node_columns: Array,
    config: SeparationConfig,
) -> tuple[Array, int]:
    """Return (images, h, w, C) radiance with invalid values imputed in `rows`, and the index of the first of `rows`."""
    saturation_levels = model.ceiling if model.bounded else np.full(len(pixels), np.inf)
    band = np.s_[:, rows.start : rows.stop]
    if (valid_mask is None or valid_mask[band].all()) and not compute_saturation_mask(
        pixels[band], saturation_levels, config
    ).any():
        return model.curve.to_linear(pixels[band]), 0
    padded_rows = slice(max(rows.start - IMPUTATION_RADIUS, 0), rows.stop + IMPUTATION_RADIUS)
    linear = model.curve.to_linear(pixels[:, padded_rows])
    recorded_mask = ~compute_saturation_mask(pixels[:, padded_rows], saturation_levels, config)
    if valid_mask is not None:
        missing_mask = ~valid_mask[:, padded_rows]
        recorded_mask[missing_mask], linear[missing_mask] = False, -np.inf
    first_row = rows.start - padded_rows.start
    impute_missing_values(
        model,
        linear,
        recorded_mask,
        range(first_row, first_row + len(rows)),
        node_rows[padded_rows],
        node_columns,
        config,
    )
    return linear, first_row


def _interpolate_weight_rows(model: LayerModel, node_columns: Array, dtype: np.dtype) -> Array:
    """Return the (node rows, K, images, columns * C) unmixing, interpolated horizontally at `node_columns`."""
    left = node_columns.astype(int)
    nodes = model.unmixing.transpose(0, 3, 4, 1, 2).astype(dtype)
    left_weights = nodes[..., left, :]
    right_weights = nodes[..., np.minimum(left + 1, nodes.shape[3] - 1), :]
    rows = left_weights + (node_columns - left).astype(dtype)[:, None] * (right_weights - left_weights)
    return np.ascontiguousarray(rows.reshape(*nodes.shape[:3], -1))


def denoise_with_model(model: LayerModel, layers: Array, config: SeparationConfig = SeparationConfig()) -> None:
    """Remove the noise that the unmixing of `model` has amplified, in place.

    Args:
        model: The model that produced the layers.
        layers: (K, h, w, C) radiance.
        config: Thresholds.
    """
    noise_gains = model.unmixing * model.noise
    covariance = (noise_gains @ noise_gains.swapaxes(-1, -2)).mean((0, 1))
    compression = None
    if model.compression is not None:
        compression = compute_compression_covariance(model.compression, model.unmixing.mean((0, 1)), config)
    denoise_layers(
        layers,
        covariance,
        noise_coefficients=model.layer_noise_coefficients,
        compression=compression,
        white_level=model.white,
        config=config,
    )
