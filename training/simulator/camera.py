"""The camera model: misalignment, white balance, sensor noise, tone mapping, clipping and JPEG compression."""

import cv2
import numpy as np

from seethru._core.arrays import Array, quantize_image
from seethru._core.srgb import from_linear
from seethru._imgproc.filters import resize_image
from training.simulator.sampler import SceneSampler, blend_alpha
from training.simulator.scenes import compute_brightness


class CameraModel:
    """A camera with random parameters, which are the same for all images of one capture.

    A parameter that is multiplied by a Bernoulli draw is zero when its effect is disabled.
    """

    def __init__(self, sampler: SceneSampler) -> None:
        self._sampler = sampler
        self._is_monochrome = sampler.sample_bernoulli(0.08)
        self._is_exact_srgb = sampler.sample_bernoulli(0.25)
        is_near_linear = sampler.sample_bernoulli(0.05)
        self._exponent = sampler.sample_uniform(0.75, 1) if is_near_linear else 1 / sampler.sample_uniform(1.8, 2.6)
        self._shoulder = sampler.sample_uniform(0, 2) * sampler.sample_bernoulli(0.4)
        self._contrast = sampler.sample_uniform(-0.1, 0.7) * sampler.sample_bernoulli(0.5)
        self._local_compression = sampler.sample_uniform(0.05, 0.35) * sampler.sample_bernoulli(0.15)
        self._shake = sampler.sample_log_uniform(0.1, 0.7) / sampler.pixels_per_unit * sampler.sample_bernoulli(0.35)
        self._white_balance_std = 0.03 * sampler.sample_bernoulli(0.3)
        self._local_gain_std = 0.03 * sampler.sample_bernoulli(0.15)
        self._shot_noise_gain = sampler.sample_log_uniform(1e-6, 3e-4)
        self._read_noise_std = sampler.sample_log_uniform(5e-5, 2e-3)
        self._jpeg_quality = round(sampler.sample_uniform(65, 97)) if sampler.sample_bernoulli(0.6) else None
        self._is_half_resolution = self._jpeg_quality is not None and sampler.sample_bernoulli(0.3)

    def render_image(self, radiance: Array, *, is_reference: bool = False) -> Array:
        """Simulate one exposure.

        Args:
            radiance: (H, W, 3) linear radiance, where 1 is white.
            is_reference: Omit the random misalignment and gain errors, which are relative to this image.

        Returns:
            (H, W, 3) uint8.
        """
        sampler = self._sampler
        if not is_reference:
            if self._shake:
                dx, dy = (self._shake * sampler.sample_smooth_field(2) for _ in range(2))
                radiance = sampler.warp_image(radiance, dx, dy)
            radiance = radiance * sampler.sample_color_gains(self._white_balance_std)
            radiance = radiance * np.exp(self._local_gain_std * sampler.sample_smooth_field(3))
        noise_std = np.sqrt(self._shot_noise_gain * radiance + self._read_noise_std**2)
        noise = noise_std * sampler.sample_normal_array(*radiance.shape)
        image = quantize_image(self._downsample_image(self.apply_tone_mapping(radiance + noise)), np.uint8)
        if self._jpeg_quality:
            _, jpeg_data = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, self._jpeg_quality])
            image = cv2.imdecode(jpeg_data, cv2.IMREAD_COLOR_RGB)
        return resize_image(image, sampler.shape)

    def render_ground_truth(self, radiance: Array) -> Array:
        """Render (H, W, 3) `radiance` as encoded floats, without noise, quantization or compression."""
        return resize_image(self._downsample_image(self.apply_tone_mapping(radiance)), self._sampler.shape)

    def _downsample_image(self, image: Array) -> Array:
        return resize_image(image, (len(image) // 2, image.shape[1] // 2)) if self._is_half_resolution else image

    def apply_tone_mapping(self, radiance: Array) -> Array:
        """Encode (h, w, 3) `radiance` as floats in [0, 1]."""
        if self._is_monochrome:
            radiance = compute_brightness(radiance).repeat(3, -1)
        radiance = radiance.clip(1e-6)
        if self._is_exact_srgb:
            return from_linear(radiance.clip(0, 1), "srgb")
        if self._local_compression:  # a phone's local tone mapping raises shadows and lowers highlights
            local_mean = self._sampler.blur_image(compute_brightness(radiance).clip(0, 1.5), 20) + 0.02
            radiance = radiance * (local_mean / float(local_mean.mean())) ** -self._local_compression
        compressed = radiance * (1 + self._shoulder / 2) / (1 + self._shoulder / 3 * radiance)
        encoded = compressed.clip(0, 1) ** self._exponent
        smoothstep = encoded * encoded * (3 - 2 * encoded)
        return blend_alpha(encoded, smoothstep, self._contrast)
