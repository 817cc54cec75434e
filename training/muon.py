"""The Muon optimizer: momentum that is orthogonalized for each weight matrix (Jordan et al., 2024)."""

import torch
from torch import Tensor

_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.03
_NEWTON_SCHULZ_ITERATIONS = 5


class Muon:
    """Muon for convolution kernels. Kernels of equal shape are batched into one matrix product."""

    def __init__(self, weights: list[Tensor]) -> None:
        shapes = sorted({weight.shape for weight in weights})
        self._groups = [[weight for weight in weights if weight.shape == shape] for shape in shapes]
        self._momenta = [torch.zeros_like(torch.stack(group)).flatten(2) for group in self._groups]

    @torch.no_grad()
    def update_weights(self, learning_rate: float) -> None:
        """Apply one step from the current gradients, treating non-finite values as zero."""
        for group, momentum in zip(self._groups, self._momenta, strict=True):
            gradients = torch.stack([weight.grad for weight in group if weight.grad is not None])
            gradients = gradients.flatten(2).nan_to_num(0, 0, 0)
            momentum.lerp_(gradients, 1 - _MOMENTUM)
            updates = _compute_polar_factor(gradients.lerp(momentum, _MOMENTUM))  # Nesterov momentum
            step_size = 0.2 * max(updates.shape[1:]) ** 0.5 * learning_rate  # matches the RMS of Adam's update
            for weight, update in zip(group, updates, strict=True):
                weight.mul_(1 - _WEIGHT_DECAY * learning_rate).sub_(update.reshape(weight.shape), alpha=step_size)


def _compute_polar_factor(matrices: Tensor) -> Tensor:
    """Approximately orthogonalize (B, M, N) matrices by a quintic Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if is_tall else matrices).to(torch.bfloat16 if matrices.is_cuda else torch.float32)
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return (x.mT if is_tall else x).float()
