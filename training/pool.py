"""A replay buffer on the training device. A GPU consumes examples much faster than the CPUs simulate them."""

import threading
import time
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

# Simulating a scene costs nearly half as much as a CPU training step on it, so production is throttled to this reuse.
_MIN_USES_PER_EXAMPLE = 3
_MIN_INITIAL_EXAMPLES = 64


class ExamplePool:
    """A ring buffer of the latest `capacity` examples, filled from `batches` by a background thread.

    Attributes:
        produced_count: The number of examples received so far.
    """

    def __init__(self, batches: Iterable[Sequence[Tensor]], capacity: int, device: str) -> None:
        self._capacity = capacity
        self._device = device
        self._buffers: list[Tensor] = []
        self.produced_count = 0
        self._sampled_count = 0
        self._producer = threading.Thread(target=self._fill_buffers, args=(iter(batches),), daemon=True)
        self._producer.start()

    def sample_batch(self, batch_size: int) -> list[Tensor]:
        """Return `batch_size` random examples as float32, with one random transposition and flip for the batch."""
        while self.produced_count < _MIN_INITIAL_EXAMPLES and self._producer.is_alive():
            time.sleep(0.1)
        if not self._producer.is_alive():
            raise RuntimeError("the simulator has stopped")
        self._sampled_count += batch_size
        indices = torch.randint(min(self.produced_count, self._capacity), (batch_size,), device=self._device)
        *images, mode = (buffer[indices] for buffer in self._buffers)
        *should_flip, should_transpose = (torch.rand(3) < 0.5).tolist()
        flip_axes = [axis for axis, is_flipped in zip((-2, -1), should_flip, strict=True) if is_flipped]
        images = [(image.mT if should_transpose else image).flip(flip_axes).contiguous().float() for image in images]
        return [*images, mode.float()]

    def _fill_buffers(self, batches: Iterable[Sequence[Tensor]]) -> None:
        for batch in batches:
            tensors = [tensor.to(self._device, non_blocking=True) for tensor in batch]
            if not self._buffers:
                self._buffers = [tensor.new_empty(self._capacity, *tensor.shape[1:]) for tensor in tensors]
            start = self.produced_count
            indices = torch.arange(start, start + len(tensors[0]), device=self._device) % self._capacity
            for buffer, tensor in zip(self._buffers, tensors, strict=True):
                buffer[indices] = tensor
            self.produced_count += len(indices)
            while self.produced_count > self._capacity + self._sampled_count / _MIN_USES_PER_EXAMPLE:
                time.sleep(0.05)
