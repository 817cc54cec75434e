"""The frames of a handheld sequence: encoded at full resolution, and linear at a working resolution."""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from seethru._core.arrays import Array, Shape, get_result_dtype, normalize_to_float, to_float32
from seethru._core.threads import map_row_bands, map_threads
from seethru._core.tone_curve import ToneCurve
from seethru._fusion.network import FusionMaps
from seethru._imgproc.filters import (
    apply_channel_gains,
    apply_gaussian_blur,
    average_channels,
    limit_shape,
    map_stack,
    resize_image,
)
from seethru._imgproc.warping import Window
from seethru._motion.config import MotionConfig
from seethru._motion.layer_motion import LayerMotion, remap_image, remap_weight

MIN_FRAME_COUNT = 3
MAX_FRAME_COUNT = 30
_MIN_SIDE_LENGTH = 48  # pixels
_MAX_SIDE_LENGTH = 32_000  # pixels; OpenCV's remap supports at most 32,767
_MAX_ASPECT_RATIO = 8
_MIN_VALID_FRACTION = 0.05  # of the reference frame
_BAND_PIXEL_COUNT = 100_000  # rendered by one thread at a time
_LEVEL_SAMPLE_COUNT = 30_000  # values from which the black and white levels are estimated
_LEVEL_QUANTILES = (0.002, 0.995)
_GAIN_RATIO_EPSILON = 0.005  # linear intensity; suppresses shadow noise in a ratio of frames


@dataclass(frozen=True, eq=False)
class FrameStack:
    """Linear frames at a working resolution. The reference frame comes first.

    Attributes:
        linear: (N, h, w, C) float32, scaled so that only highlights exceed 1.
        valid_weight: (N, h, w) float32, zero where a pixel is missing.
    """

    linear: Array
    valid_weight: Array

    def __len__(self) -> int:
        return len(self.linear)

    @property
    def shape(self) -> Shape:
        """The height and width of a frame."""
        return self.linear.shape[1], self.linear.shape[2]

    @property
    def pixel_count(self) -> int:
        """The number of pixels in a frame."""
        return self.shape[0] * self.shape[1]

    @cached_property
    def srgb(self) -> Array:
        """(N, h, w, C) sRGB values, for which one set of thresholds suits any image."""
        return ToneCurve("srgb").encode_in_place(self.linear.clip(0, 2))

    @cached_property
    def luminance(self) -> Array:
        """(N, h, w) channel mean of `srgb`."""
        return average_channels(self.srgb)

    @cached_property
    def gray(self) -> FrameStack:
        """The channel mean of the frames."""
        return FrameStack(average_channels(self.linear)[..., None], self.valid_weight)

    def compute_scale_factor(self, config: MotionConfig) -> float:
        """Return the factor, at least 1, that converts a length at the coarse resolution to this one."""
        return max(1.0, (self.pixel_count / config.coarse_pixel_count) ** 0.5)

    def resize_to(self, shape: Shape) -> FrameStack:
        """Return the frames resized to `shape`. A pixel stays valid only if its source pixels are valid."""
        if shape == self.shape:
            return self
        linear = np.stack([resize_image(frame, shape) for frame in self.linear])
        coverage = np.stack([resize_image(weight, shape) for weight in self.valid_weight])
        return FrameStack(linear, to_float32(coverage > 0.99))

    def replace_weights(self, valid_weight: Array) -> FrameStack:
        """Return the same frames with another (N, h, w) `valid_weight`."""
        frames = FrameStack(self.linear, valid_weight)
        vars(frames).update(srgb=self.srgb, luminance=self.luminance)
        return frames

    def select_frames(self, keep_mask: Array) -> FrameStack:
        """Return the frames for which the (N,) `keep_mask` is true."""
        return FrameStack(self.linear[keep_mask], self.valid_weight[keep_mask])

    def apply_gains(self, gains: Array) -> FrameStack:
        """Return each frame multiplied by its row of (N, C) `gains`."""
        linear = map_stack(lambda n: apply_channel_gains(self.linear[n], gains[n]), len(self))
        return FrameStack(linear, self.valid_weight)

    def warp_to_reference(self, motion: LayerMotion) -> FrameStack:
        """Align the frames on a layer.

        Args:
            motion: The layer's motion at this resolution, without a canvas margin.

        Returns:
            The aligned frames. A pixel that a frame lacks has the reference frame's value and zero `valid_weight`.
        """
        linear = self.linear.copy()
        valid_weight = self.valid_weight.copy()

        def align_frame(index: int) -> None:
            sampling_map = motion.compute_sampling_map(index)
            valid_mask = remap_weight(self.valid_weight[index], sampling_map) > 0.99
            warped = remap_image(self.linear[index], sampling_map, cv2.INTER_CUBIC)
            cv2.copyTo(warped, valid_mask.view(np.uint8), linear[index])
            valid_weight[index] = valid_mask

        linear[1:] = linear[0]
        map_threads(align_frame, range(1, len(linear)))
        return FrameStack(linear, valid_weight)

    def warp_to_plane(self, homographies: Array) -> FrameStack:
        """Apply `warp_to_reference` for the plane with these (N, 3, 3) `homographies`."""
        return self.warp_to_reference(LayerMotion.from_homographies(homographies, self.shape))

    def estimate_gains(self) -> Array:
        """Return the (N, C) gains that match aligned frames to the reference frame's exposure.

        Each gain is the median intensity ratio, which assumes that most of a frame is unobstructed.
        """
        thumbnails = [
            apply_gaussian_blur(frame[::2, ::2], 1)[::2, ::2].clip(0) + _GAIN_RATIO_EPSILON for frame in self.linear
        ]
        overlap_masks = (self.valid_weight[:, ::4, ::4] * self.valid_weight[0, ::4, ::4]) > 0
        gains = []
        for thumbnail, overlap_mask in zip(thumbnails, overlap_masks, strict=True):
            sample_mask = overlap_mask if overlap_mask.any() else ~overlap_mask
            gains.append(np.median((thumbnails[0] / thumbnail)[sample_mask], 0))
        return np.stack(gains)


@dataclass(frozen=True, eq=False)
class FrameSequence:
    """Encoded frames, and their conversion to linear values of one exposure at which only highlights exceed 1.

    Attributes:
        pixels: (F, H, W, C) encoded frames, in capture order.
        valid: (F, H, W) booleans, false where a pixel is missing. None if no pixel is missing.
        frame_indices: (N,) indices into `pixels` of the frames in use: the reference, then the others by distance.
        curve: The tone curve between encoded and linear values.
        black_level: The linear value of a pedestal, such as thermal cameras have.
        gains: (N, C) linear gains of the frames in use.
    """

    pixels: Array
    valid: Array | None
    frame_indices: Array
    curve: ToneCurve
    black_level: float
    gains: Array

    @classmethod
    def from_frames(
        cls,
        pixels: Array,
        valid_mask: Array | None,
        curve: ToneCurve,
        reference_index: int,
        config: MotionConfig,
    ) -> FrameSequence:
        """Select the frames to use, and estimate their black and white levels.

        Args:
            pixels: (F, H, W, C) encoded frames that have passed `find_sequence_defect`.
            valid_mask: (F, H, W) booleans, or None if no pixel is missing.
            curve: The tone curve of `pixels`.
            reference_index: The frame to reconstruct.
            config: The engine's settings.

        Returns:
            A sequence of at most `config.max_frame_count` evenly spaced frames, all with the same gain.
        """
        frame_count = min(len(pixels), config.max_frame_count)
        indices = np.linspace(0, len(pixels) - 1, frame_count).round().astype(int)
        indices[np.abs(indices - reference_index).argmin()] = reference_index
        frame_indices = indices[np.argsort(np.abs(indices - reference_index), kind="stable")]

        stride = max(1, round((pixels[0].size / _LEVEL_SAMPLE_COUNT) ** 0.5))
        samples = curve.to_linear(np.ascontiguousarray(pixels[reference_index, ::stride, ::stride]))
        if valid_mask is not None:
            samples = samples[valid_mask[reference_index, ::stride, ::stride]]
        low, high = np.quantile(samples, _LEVEL_QUANTILES)
        black_level = float(low) if low < 0 or low > high / 2 else 0.0
        gains = np.full((frame_count, pixels.shape[3]), 1 / max(high - black_level, 1e-30), np.float32)
        return cls(pixels, valid_mask, frame_indices, curve, black_level, gains)

    @property
    def shape(self) -> Shape:
        """The height and width of a frame."""
        return self.pixels.shape[1], self.pixels.shape[2]

    @property
    def pixel_count(self) -> int:
        """The number of pixels in a frame."""
        return self.shape[0] * self.shape[1]

    @property
    def neighbor_indices(self) -> list[int]:
        """For each entry of `frame_indices`, the index of the earlier entry that was captured closest to it."""
        indices = self.frame_indices
        return [0, *(int(np.abs(indices[:n] - indices[n]).argmin()) for n in range(1, len(indices)))]

    def select_frames(self, keep_mask: Array) -> FrameSequence:
        """Return a sequence that uses only the frames for which the (N,) `keep_mask` is true."""
        return replace(self, frame_indices=self.frame_indices[keep_mask], gains=self.gains[keep_mask])

    def apply_gains(self, gains: Array) -> FrameSequence:
        """Return a sequence whose gains are multiplied by (N, C) `gains`."""
        return replace(self, gains=to_float32(self.gains * gains))

    def downsample_frames(self, max_pixel_count: float) -> FrameStack:
        """Return the frames in use as linear values, with at most `max_pixel_count` pixels each."""
        return self.resize_frames(limit_shape(self.shape, max_pixel_count))

    def resize_frames(self, shape: Shape) -> FrameStack:
        """Return the frames in use as linear values of this height and width."""
        linear = map_stack(
            lambda n: self._decode_frame(resize_image(self.pixels[self.frame_indices[n]], shape), n),
            len(self.frame_indices),
        )
        if self.valid is None:
            return FrameStack(linear, np.ones(linear.shape[:3], np.float32))
        coverage = np.stack([resize_image(to_float32(self.valid[n]), shape) for n in self.frame_indices])
        return FrameStack(linear, to_float32(coverage > 0.999))

    def warp_frame(self, scene_motion: LayerMotion, index: int) -> Array:
        """Align one frame with the reference frame at full resolution.

        Args:
            scene_motion: The scene's motion, at any resolution.
            index: An index into `frame_indices`.

        Returns:
            (H, W, C) floats in the encoding of `pixels`.
        """
        frame = normalize_to_float(self.pixels[self.frame_indices[index]])
        return remap_image(frame, scene_motion.resize_to(self.shape).compute_sampling_map(index), cv2.INTER_CUBIC)

    def render_layers(self, scene_motion: LayerMotion, fusion_maps: FusionMaps) -> Array:
        """Fuse the frames at full resolution.

        Args:
            scene_motion: The scene's motion, at any resolution.
            fusion_maps: The weights of the aligned frames, or of the first few, at any resolution.

        Returns:
            (2, H, W, C) floats in the encoding of `pixels`: the scene, and the reference frame minus the scene.
        """
        scene_motion = scene_motion.resize_to(self.shape)
        frame_window = Window.from_frame_shape(self.shape)
        layers = np.empty((2, *self.pixels.shape[1:]), get_result_dtype(self.pixels.dtype))

        def render_band(start: int, stop: int) -> None:
            window = frame_window.slice_rows(start, stop)
            linear = np.empty((len(fusion_maps.weights), *window.shape, layers.shape[3]), np.float32)
            linear[0] = self._decode_frame(self.pixels[self.frame_indices[0], start:stop], 0)
            for index in range(1, len(linear)):
                sampling_map = scene_motion.compute_sampling_map(index, window)
                warped = remap_image(self.pixels[self.frame_indices[index]], sampling_map, cv2.INTER_CUBIC)
                linear[index] = self._decode_frame(warped, index)
            scene = np.maximum(fusion_maps.fuse_images(linear, window), 0)
            layers[0, start:stop] = apply_channel_gains(scene, 1 / self.gains[0]) + self.black_level
            layers[1, start:stop] = apply_channel_gains(np.maximum(linear[0] - scene, 0), 1 / self.gains[0])
            for layer in layers:
                self.curve.encode_in_place(layer[start:stop])

        map_row_bands(render_band, self.shape[0], max(8, _BAND_PIXEL_COUNT // self.shape[1]))
        return layers

    def _decode_frame(self, encoded: Array, index: int) -> Array:
        linear = self.curve.to_linear(encoded).astype(np.float32, copy=False)
        return apply_channel_gains(linear - self.black_level if self.black_level else linear, self.gains[index])


def find_sequence_defect(frames: Array, valid_mask: Array | None, reference_index: int) -> str | None:
    """Return why the motion engine cannot process the frames, or None if it can.

    Args:
        frames: (F, H, W, C) encoded frames.
        valid_mask: (F, H, W) booleans, or None if no pixel is missing.
        reference_index: The frame to reconstruct.
    """
    frame_count, height, width = frames.shape[:3]
    if not MIN_FRAME_COUNT <= frame_count <= MAX_FRAME_COUNT:
        return f"a sweep needs {MIN_FRAME_COUNT} to {MAX_FRAME_COUNT} frames, not {frame_count}"
    short_side, long_side = sorted((height, width))
    if short_side < _MIN_SIDE_LENGTH or long_side > min(_MAX_SIDE_LENGTH, _MAX_ASPECT_RATIO * short_side):
        return (
            f"a sweep's frames must have sides of {_MIN_SIDE_LENGTH} to {_MAX_SIDE_LENGTH:,} pixels and an aspect "
            f"ratio of at most {_MAX_ASPECT_RATIO}:1, not {width} x {height}"
        )
    if valid_mask is not None and valid_mask[reference_index].mean() < _MIN_VALID_FRACTION:
        return (
            f"more than {1 - _MIN_VALID_FRACTION:.0%} of the reference frame is missing or masked; "
            "reduce the mask, or use another frame as the reference"
        )
    if not np.ptp(frames[reference_index]):
        return "the reference frame is blank; remove it, or use another frame as the reference"
    return None
