"""The training loss."""

import torch
from torch import Tensor
from torch.nn import functional

from seethru._fusion.candidates import FUSION_MODES
from training.network import FusionNetwork, apply_fusion_maps

# The unpenalized fraction of a global gain error in a fixed series, whose exposures leave the gain ambiguous.
_GAIN_ERROR_DISCOUNT = 0.8


def compute_loss(
    network: FusionNetwork, candidates: Tensor, target: Tensor, opacity: Tensor, mode: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the network on a batch, and compute the loss.

    The loss sums the logarithms of each scene's squared error and gradient error, the total variation of the fusion
    maps, the cross-entropy of the opacity, and the negative log-likelihood of the predicted error. The logarithm makes
    degrading an easy scene cost as much as failing on a hard one. The network runs at half resolution and is evaluated
    at full resolution, so detail must come from the input images.

    Args:
        network: The network.
        candidates: (B, 5, 3, S, S) linear radiance.
        target: (B, 3, S, S) sRGB ground truth.
        opacity: (B, 5, S / 2, S / 2) true occluder opacity of each candidate.
        mode: (B, 4) one-hot fusion mode.

    Returns:
        The scalar loss, and each scene's (B,) PSNR in dB.
    """
    half_candidates = functional.avg_pool2d(candidates.flatten(1, 2), 2).unflatten(1, (-1, 3))
    with torch.autocast("cuda", torch.bfloat16, enabled=candidates.is_cuda):
        maps = network(half_candidates, mode)
    scene = apply_fusion_maps(candidates, maps)
    gain = (scene * target).sum((2, 3), keepdim=True) / (target.square().sum((2, 3), keepdim=True) + 1e-6)
    discount = _GAIN_ERROR_DISCOUNT * mode[:, FUSION_MODES.index("fixed"), None, None, None]
    error = scene / (1 + discount * (gain.clamp(0.7, 1.4) - 1)) - target
    half_error = functional.avg_pool2d(error, 2)
    squared_error = error.square().mean((1, 2, 3))
    gradient_error = (
        _compute_total_variation(error)
        + _compute_total_variation(half_error)
        + _compute_total_variation(functional.avg_pool2d(half_error, 4))
    )
    fidelity_loss = 0.7 * (squared_error + 3e-5).log() + 1.3 * (gradient_error + 5e-3).log()
    # The maps must be smooth, because inference upsamples them up to thirty times.
    smoothness_loss = (
        0.15 * _compute_total_variation(maps.weights)
        + _compute_total_variation(maps.gain)
        + 10 * _compute_total_variation(maps.offset)
    )
    opacity_loss = functional.binary_cross_entropy_with_logits(maps.opacity, opacity)
    absolute_error = half_error.detach().abs().mean(1, keepdim=True) + 1e-3
    uncertainty_loss = (absolute_error * torch.exp(-maps.error) + maps.error).mean()  # for a Laplace distribution
    loss = (fidelity_loss + smoothness_loss).mean() + 4 * opacity_loss + 0.1 * uncertainty_loss
    return loss, -10 * squared_error.detach().log10()


def _compute_total_variation(images: Tensor) -> Tensor:
    """Return the (B,) mean anisotropic total variation of (B, C, H, W) images."""
    return images.diff(dim=2).abs().mean((1, 2, 3)) + images.diff(dim=3).abs().mean((1, 2, 3))
