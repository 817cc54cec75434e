"""Running the fusion network at a low resolution, and applying its smooth weight maps at any resolution."""

import functools
import itertools
import math
import os
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import numpy as np

from seethru._core.arrays import Array, Shape
from seethru._core.threads import map_threads
from seethru._fusion.candidates import FUSION_MODES, FusionMode, build_candidates, compute_candidate_weights
from seethru._imgproc.filters import multiply_by_weight, resize_image
from seethru._imgproc.warping import Window, upsample_window

_NETWORK_STRIDE = 16  # the network halves its input four times
_TILE_PIXEL_COUNT = 110_000  # maximum, without the overlap
_TILE_OVERLAP = 16  # pixels on each side


@dataclass(frozen=True, eq=False)
class FusionMaps:
    """Maps that span the frame. The linear scene is the sum of each image times its weights, plus the offset.

    Attributes:
        weights: (N, h, w, C).
        offset: (h, w, C) linear values.
        opacity: (N, h, w) probability that an occluder covers each image.
        predicted_error: (h, w) error that the network predicts for the scene, in sRGB.
    """

    weights: Array
    offset: Array
    opacity: Array
    predicted_error: Array

    def fuse_images(self, linear: Array, window: Window | None = None) -> Array:
        """Apply the maps.

        Args:
            linear: (N, H, W, C) aligned linear images, at any resolution.
            window: The part of the frame that `linear` covers. By default, all of it.

        Returns:
            The (H, W, C) linear scene.
        """
        window = window or Window.from_frame_shape(linear.shape[1:])
        scene = upsample_window(self.offset, window).astype(linear.dtype, copy=False)
        for weights, image in zip(self.weights, linear, strict=True):
            scene += upsample_window(weights, window) * image
        return scene

    def resize_to(self, shape: tuple[int, ...]) -> "FusionMaps":
        """Return the maps resized to the height and width in `shape`."""
        return FusionMaps(
            weights=np.stack([resize_image(weights, shape) for weights in self.weights]),
            offset=resize_image(self.offset, shape),
            opacity=np.stack([resize_image(opacity, shape) for opacity in self.opacity]),
            predicted_error=resize_image(self.predicted_error, shape),
        )

    def interpolate_toward(self, weights: Array, offset: Array | float, fraction: Array) -> "FusionMaps":
        """Interpolate linearly between these maps and a target.

        Args:
            weights: The target's weights, broadcastable to (N, h, w, C).
            offset: The target's offset, broadcastable to (h, w, C).
            fraction: (h, w), 0 for these maps and 1 for the target.

        Returns:
            The interpolated maps. `opacity` and `predicted_error` are unchanged.
        """
        differences = np.float32(weights) - self.weights
        return replace(
            self,
            weights=self.weights + np.stack([multiply_by_weight(difference, fraction) for difference in differences]),
            offset=self.offset + multiply_by_weight(np.float32(offset) - self.offset, fraction),
        )


def compute_network_shape(shape: tuple[int, ...], pixel_count: float) -> Shape:
    """Return a height and width that the network accepts, with about `pixel_count` pixels and the aspect of `shape`."""
    scale = (pixel_count / (shape[0] * shape[1])) ** 0.5
    height, width = (max(2, round(side * scale / _NETWORK_STRIDE)) * _NETWORK_STRIDE for side in shape[:2])
    return height, width


def predict_fusion_maps(linear: Array, mode: FusionMode, flip_axes: tuple[int, ...] = ()) -> FusionMaps:
    """Run the network.

    Args:
        linear: (N, h, w, C) aligned linear images, with a shape from `compute_network_shape`.
        mode: The capture type.
        flip_axes: The axes, -2 for rows and -1 for columns, along which the input is flipped and the output restored.

    Returns:
        Maps at the resolution of `linear`.
    """
    mixing_weights = compute_candidate_weights(linear, mode)
    candidates = np.flip(build_candidates(mixing_weights, linear), flip_axes)
    inputs = {
        "light": np.ascontiguousarray(np.broadcast_to(candidates, (1, len(candidates), 3, *linear.shape[1:3]))),
        "kind": np.eye(len(FUSION_MODES), dtype=np.float32)[[FUSION_MODES.index(mode)]],
    }
    outputs = (np.flip(output[0], flip_axes) for output in _load_session().run(None, inputs))
    candidate_weights, gain, offset, opacity_logits, log_error = outputs
    if linear.shape[3] == 1:
        gain = gain.mean(0, keepdims=True)
        offset = offset.mean(0, keepdims=True)

    # Convert the maps of the candidates to maps of the images.
    exposure = mixing_weights[0, 0].sum()
    image_weights = np.tensordot(mixing_weights / exposure, candidate_weights, (1, 0)) * gain[:, None]
    membership = np.abs(mixing_weights[0]) / np.abs(mixing_weights[0]).sum(0)
    return FusionMaps(
        weights=np.ascontiguousarray(image_weights.transpose(1, 2, 3, 0)),
        offset=np.ascontiguousarray(offset.transpose(1, 2, 0) / exposure),
        opacity=np.tensordot(membership, 0.5 + 0.5 * np.tanh(opacity_logits / 2), (0, 0)),
        predicted_error=np.exp(log_error[0]),
    )


def predict_fusion_maps_tiled(linear: Array, mode: FusionMode) -> FusionMaps:
    """Run `predict_fusion_maps` in parallel on overlapping strips, and cross-fade the results.

    Args:
        linear: (N, h, w, C) aligned linear images, with a shape from `compute_network_shape`.
        mode: A moving-camera mode, for which the network needs only local context.

    Returns:
        Maps at the resolution of `linear`.
    """
    axis = 1 if linear.shape[1] >= linear.shape[2] else 2
    length = linear.shape[axis]
    tile_count = 2 * math.ceil(linear[0, ..., 0].size / (2 * _TILE_PIXEL_COUNT))
    if length < 4 * tile_count * _TILE_OVERLAP:
        return predict_fusion_maps(linear, mode)
    boundaries = [_NETWORK_STRIDE * round(length * n / tile_count / _NETWORK_STRIDE) for n in range(tile_count + 1)]
    spans = [
        np.arange(max(start - _TILE_OVERLAP, 0), min(stop + _TILE_OVERLAP, length))
        for start, stop in itertools.pairwise(boundaries)
    ]
    tiles = map_threads(lambda span: predict_fusion_maps(linear.take(span, axis), mode), spans)
    fade_weights = np.zeros((tile_count, length), np.float32)
    for fade_weight, span in zip(fade_weights, spans, strict=True):
        fade_weight[span] = np.minimum(span - span[0] + 1, span[-1] + 1 - span) ** 2
    fade_weights /= fade_weights.sum(0)

    def merge_tiles(tile_maps: list[Array], map_axis: int) -> Array:
        strips = [np.moveaxis(values, map_axis, 0) for values in tile_maps]
        merged = np.zeros((length, *strips[0].shape[1:]), np.float32)
        for strip, fade_weight, span in zip(strips, fade_weights, spans, strict=True):
            merged[span[0] : span[-1] + 1] += strip * fade_weight[span].reshape(-1, *[1] * (strip.ndim - 1))
        return np.ascontiguousarray(np.moveaxis(merged, 0, map_axis))

    return FusionMaps(
        weights=merge_tiles([tile.weights for tile in tiles], axis),
        offset=merge_tiles([tile.offset for tile in tiles], axis - 1),
        opacity=merge_tiles([tile.opacity for tile in tiles], axis),
        predicted_error=merge_tiles([tile.predicted_error for tile in tiles], axis - 1),
    )


@functools.cache
def _load_session() -> Any:
    """Load the model into a single-threaded session: a fork would lose its threads, and callers run it in parallel."""
    # ONNX Runtime stores a device ID and starts its uploader on import unless this is already set (its Privacy.md).
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # the Windows TraceLogging back end ignores the variable
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # both keep memory for every size ever seen
    model = files(__package__).joinpath("blend.onnx").read_bytes()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
