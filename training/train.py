"""Train the fusion network, on a GPU if there is one.

Usage: python -m training.train PHOTOGRAPHS OUT.pt --seconds 3600
"""

import copy
import itertools
import time
from pathlib import Path

import cyclopts
import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from seethru._fusion.candidates import FUSION_MODES
from training.examples import SimulatedDataset, read_source_images
from training.export import load_weights
from training.loss import compute_loss
from training.muon import Muon
from training.network import FusionNetwork
from training.pool import ExamplePool

_WARMUP_STEPS = 200
_AVERAGING_STEPS = 300  # the time constant of the moving average of the weights
_LOADER_BATCH_SIZE = 8
_REPORT_INTERVAL_SECONDS = 60


def train_network(
    photographs: Path,
    out: Path,
    *,
    seconds: float = 3600,
    start: Path | None = None,
    size: int = 192,
    batch: int = 8,
    rate: float = 1e-3,
    cooling: float = 0.7,
    workers: int = 1,
    pool: int = 256,
    seed: int = 0,
) -> None:
    """Train on captures that are simulated from a directory of photographs.

    Args:
        photographs: A directory of source images.
        out: The checkpoint: a moving average of the weights, saved every minute and at the end.
        seconds: The training time, including compilation.
        start: The initial weights: an earlier checkpoint, or the shipped blend.onnx.
        size: The side of the simulated images in pixels, a multiple of 32. The network runs at half of it.
        batch: The number of scenes in each step.
        rate: The peak learning rate.
        cooling: The final fraction of the time, during which the learning rate decays linearly to zero.
        workers: The number of simulator processes. With a GPU, use every core.
        pool: The number of scenes in the replay buffer, at 40 bytes per pixel. With a GPU, fill most of its memory.
        seed: The random seed. Use a new one for each run that resumes another.
    """
    start_time = last_report_time = time.monotonic()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(seed)
    torch.backends.cudnn.benchmark = True
    network = FusionNetwork().to(device, memory_format=torch.channels_last)
    if start:
        network.load_state_dict(load_weights(start), strict=False)  # a newly added block starts as the identity
    averaged_network = copy.deepcopy(network).requires_grad_(False)
    # Muon updates the hidden convolution kernels, and Adam the stem, the heads and the biases.
    parameters = dict(network.named_parameters())
    muon_names = {
        name for name, weight in parameters.items() if weight.ndim == 4 and not name.startswith(("stem", "head"))
    }
    muon = Muon([weight for name, weight in parameters.items() if name in muon_names])
    adam_weights = [weight for name, weight in parameters.items() if name not in muon_names]
    adam = torch.optim.Adam(adam_weights, betas=(0.9, 0.99))
    compute_compiled_loss = torch.compile(compute_loss)
    psnr_totals = torch.zeros(2, len(FUSION_MODES), device=device)  # the sum and the count for each mode
    dataset = SimulatedDataset(read_source_images(photographs), size, seed)
    loader = DataLoader(dataset, _LOADER_BATCH_SIZE, num_workers=workers, pin_memory=device == "cuda")
    example_pool = ExamplePool(loader, pool, device)
    weights = list(network.parameters())
    averaged_weights = list(averaged_network.parameters())
    for step in itertools.count(1):
        remaining_fraction = 1 - (time.monotonic() - start_time) / seconds
        if remaining_fraction <= 0:
            break
        candidates, target, opacity, mode = example_pool.sample_batch(batch)
        network.zero_grad()
        loss, psnr = compute_compiled_loss(network, candidates, target, opacity, mode)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        for weight in adam_weights:  # testing for overflow instead would synchronize with the GPU
            weight.grad.nan_to_num_(0, 0, 0)
        learning_rate = rate * min(step / _WARMUP_STEPS, 1, remaining_fraction / max(cooling, 1e-9))
        adam.param_groups[0]["lr"] = learning_rate
        muon.update_weights(learning_rate)
        adam.step()
        get_ema_multi_avg_fn(1 - 1 / min(step, _AVERAGING_STEPS))(averaged_weights, weights, step)
        psnr_totals += torch.stack([psnr.nan_to_num() @ mode, mode.sum(0)])
        if time.monotonic() - last_report_time > _REPORT_INTERVAL_SECONDS:
            mean_psnr = psnr_totals[0] / psnr_totals[1]
            scores = " ".join(f"{name} {value:.2f}" for name, value in zip(FUSION_MODES, mean_psnr, strict=True))
            scene_count = example_pool.produced_count
            print(f"{1 - remaining_fraction:.0%}, step {step}, {scene_count} scenes, dB: {scores}", flush=True)
            torch.save(averaged_network.state_dict(), out)
            psnr_totals = torch.zeros_like(psnr_totals)
            last_report_time = time.monotonic()
    torch.save(averaged_network.state_dict(), out)


if __name__ == "__main__":
    cyclopts.run(train_network)
