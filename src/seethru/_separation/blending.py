"""Applying a selected blend of the photos at any resolution, as a scene and a reflection."""

from dataclasses import dataclass, replace

import numpy as np

from seethru._core.arrays import Array, get_result_dtype
from seethru._core.layer_model import LayerModel
from seethru._core.threads import map_row_bands
from seethru._fusion.consistency import estimate_scene_gains
from seethru._fusion.network import FusionMaps
from seethru._imgproc.filters import apply_channel_gains
from seethru._imgproc.warping import Window, upsample_window
from seethru._separation.config import SeparationConfig
from seethru._separation.downsampling import DownsampledStack, fill_missing_pixels
from seethru._separation.unmixing import denoise_with_model

_BAND_PIXEL_COUNT = 60_000  # rendered by one thread at a time


@dataclass(frozen=True, eq=False, kw_only=True)
class BlendFit:
    """A scene that is a blend of the images, and a reflection that is one image minus that scene.

    Attributes:
        blend: The maps that produce the scene.
        mean_model: The equivalent linear model, averaged over the frame, with the images' tone curve and noise.
        downsampled: The images from which the maps were computed.
        reflection_index: The image from which the reflection is taken.
    """

    blend: FusionMaps
    mean_model: LayerModel
    downsampled: DownsampledStack
    reflection_index: int

    def compute_layers(
        self, pixels: Array, valid_mask: Array | None, window: Window, *, denoise: bool, config: SeparationConfig
    ) -> Array:
        """Apply the blend to a window of the frame.

        Args:
            pixels: (N, h, w, C) encoded, aligned images.
            valid_mask: (N, h, w) booleans, or None if no pixel is missing.
            window: The part of the frame that `pixels` covers.
            denoise: Whether to denoise the layers.
            config: The denoiser's thresholds.

        Returns:
            (2, h, w, C) floats in the encoding of `pixels`: the scene and the reflection.
        """
        layers = np.empty((2, *pixels.shape[1:]), get_result_dtype(pixels.dtype))
        scene_gains = self.mean_model.mean_mixing[self.reflection_index, 0]
        curve = self.mean_model.curve

        def encode_band(start: int, stop: int) -> None:
            for band in layers[:, start:stop]:
                curve.encode_in_place(np.maximum(band, 0, out=band))

        def blend_band(start: int, stop: int) -> None:
            band_window = window.slice_rows(start, stop)
            linear = curve.to_linear(pixels[:, start:stop]).astype(np.float32, copy=False)
            if valid_mask is not None and not valid_mask[:, start:stop].all():
                fallback = upsample_window(self.downsampled.linear[0], band_window)
                fill_missing_pixels(linear, valid_mask[:, start:stop], self.downsampled.exposures, fallback)
            scene = self.blend.fuse_images(linear, band_window)
            layers[0, start:stop] = scene
            layers[1, start:stop] = linear[self.reflection_index] - apply_channel_gains(scene, scene_gains)
            if not denoise:
                encode_band(start, stop)

        band_height = max(8, _BAND_PIXEL_COUNT // window.shape[1])
        map_row_bands(blend_band, window.shape[0], band_height)
        if denoise:
            denoise_with_model(self.mean_model, layers, config)
            map_row_bands(encode_band, window.shape[0], band_height)
        return layers


def build_blend(
    maps: FusionMaps,
    downsampled: DownsampledStack,
    model: LayerModel,
    exposure_index: int | None = None,
    reflection_index: int | None = None,
) -> BlendFit:
    """Fix the scene's exposure, and find the reflection.

    Args:
        maps: The maps that produce the scene.
        downsampled: The aligned images.
        model: Their linear model, for the tone curve and the noise.
        exposure_index: The image whose exposure the scene already has. With None, the scene takes the exposure of the
            image in which it is brightest.
        reflection_index: The image from which to take the reflection. With None, the one in which it is strongest.
    """
    linear = downsampled.linear
    scene_gains = estimate_scene_gains(linear, maps.fuse_images(linear))
    if exposure_index is None:
        max_gains = scene_gains[scene_gains.mean(1).argmax()]
        maps = replace(maps, weights=maps.weights * max_gains, offset=maps.offset * max_gains)
        scene_gains = scene_gains / max_gains
    else:
        scene_gains[exposure_index] = 1
    reflections = linear - scene_gains[:, None, None] * maps.fuse_images(linear)
    if reflection_index is None:
        reflection_index = int(reflections.mean((1, 2, 3)).argmax())
    return BlendFit(
        blend=maps,
        mean_model=_build_mean_model(model, maps, scene_gains, reflections, reflection_index),
        downsampled=downsampled,
        reflection_index=reflection_index,
    )


def _build_mean_model(
    model: LayerModel, blend: FusionMaps, scene_gains: Array, reflections: Array, reflection_index: int
) -> LayerModel:
    """Return `model` with the spatially constant mixing and unmixing matrices that approximate `blend`."""
    reflection_gains = estimate_scene_gains(reflections, reflections[reflection_index])
    mixing = np.stack([scene_gains, reflection_gains], -1).swapaxes(0, 1)
    scene_weights = blend.weights.mean((1, 2)).T
    image_weights = np.eye(len(reflections))[reflection_index]
    reflection_weights = image_weights - scene_gains[reflection_index, :, None] * scene_weights
    unmixing = np.stack([scene_weights, reflection_weights], 1)
    return replace(
        model, mixing=mixing[None, None], unmixing=unmixing[None, None], black=np.zeros((len(scene_weights), 2))
    )
