"""A small U-Net that predicts per-pixel weights for combining candidate images into the scene.

The modules' attribute names are the keys of the shipped weights, and the fields of `FusionMaps` are the ONNX outputs.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from seethru._fusion.candidates import CANDIDATE_COUNT, FUSION_MODES

WIDTHS = (32, 48, 64, 96, 128)
ENCODER_BLOCK_COUNTS = (1, 1, 2, 3, 4)
DECODER_BLOCK_COUNTS = (1, 1, 1, 2)
_INPUT_CHANNELS = 64
# Logits of the least and the most obstructed mixture, the extrapolation between them, gain, offset, opacity and error.
_OUTPUT_CHANNELS = (CANDIDATE_COUNT, CANDIDATE_COUNT, 1, 3, 3, CANDIDATE_COUNT, 2)


class FusionMaps(NamedTuple):
    """(B, C, H, W) maps. The scene's radiance is gain * sum(weights * candidates) + offset.

    Attributes:
        weights: One channel for each candidate. They sum to 1.
        gain: One channel for each color.
        offset: One channel for each color.
        opacity: For each candidate, the logit of its being occluded.
        error: The logarithm of the predicted absolute error, in sRGB.
    """

    weights: Tensor
    gain: Tensor
    offset: Tensor
    opacity: Tensor
    error: Tensor


def encode_srgb(radiance: Tensor) -> Tensor:
    """Apply the sRGB transfer function, extended linearly below zero."""
    power_segment = 1.055 * torch.exp(radiance.clamp(min=0.0031308).log() / 2.4) - 0.055
    return torch.where(radiance > 0.0031308, power_segment, 12.92 * radiance)


def _normalize_rms(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 0.01)


def _upsample_bilinear(x: Tensor, factor: float) -> Tensor:
    return functional.interpolate(x, scale_factor=factor, mode="bilinear")


def _compute_gradient_features(candidates: Tensor) -> list[Tensor]:
    """Regress each candidate's gradients on the reference's. The slope identifies an edge's layer at any contrast."""
    reference_level = candidates[:, :1].mean(2, keepdim=True).clamp(min=0).mean((3, 4), keepdim=True)
    candidates = candidates / (reference_level + 1e-3)
    gradient_x = functional.pad(candidates[..., 1:] - candidates[..., :-1], (0, 1))
    gradient_y = functional.pad(candidates[..., 1:, :] - candidates[..., :-1, :], (0, 0, 0, 1))
    gradients = torch.cat([gradient_x, gradient_y], 2)
    reference = gradients[:, :1]
    differences = gradients[:, 1:] - gradients[:, :1]
    products = [reference.square(), reference * differences, differences.square()]
    moments = functional.avg_pool2d(torch.cat([product.mean(2) for product in products], 1), 3, 1, 1)
    reference_energy, covariance, difference_energy = moments.split([1, CANDIDATE_COUNT - 1, CANDIDATE_COUNT - 1], 1)
    reference_energy = reference_energy + 2e-4 * (candidates[:, 0].mean(1, keepdim=True).abs() + 0.1)
    slope = covariance / reference_energy
    residual = ((difference_energy / reference_energy - slope.square()).clamp(min=0) + 1e-4).sqrt()
    return [2 * torch.tanh(1.2 * slope), 2 * torch.tanh(1.5 * residual) - 0.5, 0.4 * reference_energy.log() + 2]


def _compute_input_features(candidates: Tensor, mode: Tensor) -> Tensor:
    """Return (B, _INPUT_CHANNELS, H, W) features of about unit scale, padded with zero channels."""
    encoded = encode_srgb(candidates.clamp(-0.003, 4))
    differences = encoded[:, 1:] - encoded[:, :1]
    log_encoded = torch.log(encoded.clamp(min=0) + 0.03)
    color_features = [2 * encoded - 1, 5 * differences, 2.5 * (log_encoded[:, 1:] - log_encoded[:, :1])]
    extrema = [5 * differences.amin(1), 5 * differences.amax(1)]
    mode_channels = mode[..., None, None].expand(-1, -1, *candidates.shape[-2:])
    # Small differences are also amplified, so that a faint reflection is as detectable as a strong one.
    amplified_differences = torch.tanh(25 * differences.mean(2))
    features = [
        *(feature.flatten(1, 2) for feature in color_features),
        *extrema,
        mode_channels,
        *_compute_gradient_features(candidates),
        amplified_differences,
    ]
    feature_count = 9 * CANDIDATE_COUNT + len(FUSION_MODES) + 13
    return functional.pad(torch.cat(features, 1), (0, 0, 0, 0, 0, _INPUT_CHANNELS - feature_count))


class GatedResidualBlock(nn.Module):
    """A gated residual block. With `use_global_context`, the spatial mean is an additional input."""

    def __init__(self, width: int, *, use_global_context: bool) -> None:
        super().__init__()
        self.expand = nn.Conv2d(width, 2 * width, 3, padding=1)
        self.context = nn.Conv2d(width, 2 * width, 1, bias=False) if use_global_context else None
        self.project = _initialize_to_zero(nn.Conv2d(width, width, 3, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        normalized = _normalize_rms(x)
        y = self.expand(normalized)
        if self.context is not None:
            y = y + self.context(normalized.mean((2, 3), keepdim=True))
        value, gate = y.chunk(2, 1)
        return x + self.project(value * torch.sigmoid(gate))


def _initialize_to_zero(layer: nn.Conv2d) -> nn.Conv2d:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _build_blocks(level: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(GatedResidualBlock(WIDTHS[level], use_global_context=level >= 2) for _ in range(count)))


class FusionNetwork(nn.Module):
    """Maps (B, 5, 3, H, W) candidates and a (B, 4) one-hot mode to `FusionMaps`. H and W are multiples of 16."""

    def __init__(self) -> None:
        super().__init__()
        width_pairs = list(itertools.pairwise(WIDTHS))
        output_count = sum(_OUTPUT_CHANNELS)
        self.stem = nn.Conv2d(_INPUT_CHANNELS, WIDTHS[0], 3, padding=1)
        self.encoders = nn.ModuleList(_build_blocks(level, count) for level, count in enumerate(ENCODER_BLOCK_COUNTS))
        self.decoders = nn.ModuleList(_build_blocks(level, count) for level, count in enumerate(DECODER_BLOCK_COUNTS))
        self.downs = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in width_pairs)
        self.ups = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in width_pairs)
        # Canceling a reflection needs accurate, smooth weights, so the coarse levels have their own output heads.
        self.head_whole = _initialize_to_zero(nn.Conv2d(WIDTHS[-1], output_count, 1))
        self.head_coarse = _initialize_to_zero(nn.Conv2d(WIDTHS[3], output_count, 1))
        self.head_fine = _initialize_to_zero(nn.Conv2d(WIDTHS[0], output_count, 3, padding=1))

    def forward(self, candidates: Tensor, mode: Tensor) -> FusionMaps:
        x = self.stem(_compute_input_features(candidates, mode).contiguous(memory_format=torch.channels_last))
        skips = []
        for level, downsample in enumerate(self.downs):
            skips.append(self.encoders[level](x))
            x = downsample(skips[-1])
        x = self.encoders[-1](x)
        outputs = self.head_whole(_normalize_rms(x).mean((2, 3), keepdim=True)).float()
        for level in reversed(range(len(skips))):
            coarse = functional.interpolate(self.ups[level](_normalize_rms(x)), scale_factor=2.0, mode="nearest")
            x = self.decoders[level](skips[level] + coarse)
            if level == 3:
                outputs = _upsample_bilinear(outputs + self.head_coarse(_normalize_rms(x)).float(), 8.0)
        outputs = 0.5 * outputs + 0.5 * self.head_fine(_normalize_rms(x)).float()
        return _decode_outputs(outputs, candidates)


def _decode_outputs(outputs: Tensor, candidates: Tensor) -> FusionMaps:
    """Convert raw outputs to maps. With no extrapolation the weights are a softmax, which can exclude a candidate."""
    scene_logits, obstruction_logits, extrapolation, gain, offset, opacity, error = outputs.split(_OUTPUT_CHANNELS, 1)
    extrapolation = functional.softplus(extrapolation - 2.5)
    scene_weights = (1 + extrapolation) * torch.softmax(1.5 * scene_logits, 1)
    weights = scene_weights - extrapolation * torch.softmax(obstruction_logits, 1)
    reference_level = candidates[:, 0].mean((2, 3), keepdim=True).mean(1, keepdim=True)
    # The gain and the offset are mostly common to the three channels, which limits color casts.
    gain, offset = (0.3 * channels + channels.mean(1, keepdim=True) for channels in (gain, offset))
    return FusionMaps(
        weights=weights,
        gain=torch.exp(0.12 * gain.clamp(-30, 20)),
        offset=0.03 * reference_level * offset,
        opacity=2 * opacity - 4,
        error=error[:, :1] - 4,
    )


def apply_fusion_maps(candidates: Tensor, maps: FusionMaps) -> Tensor:
    """Combine the candidates into the scene.

    Args:
        candidates: (B, 5, 3, H, W) linear radiance, at an integer multiple of the maps' resolution.
        maps: The network's output.

    Returns:
        The (B, 3, H, W) sRGB scene.
    """
    factor = candidates.shape[-1] / maps.weights.shape[-1]
    upsampled = _upsample_bilinear(torch.cat([maps.weights, maps.gain, maps.offset], 1), factor)
    weights, gain, offset = upsampled.split([CANDIDATE_COUNT, 3, 3], 1)
    return encode_srgb(gain * (weights[:, :, None] * candidates).sum(1) + offset)
