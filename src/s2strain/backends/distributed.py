"""Several processes over torch.distributed: DDP, FSDP and DeepSpeed."""

import atexit
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..models.wrappers import is_sharded
from ..upstream.internals import forget_preparation
from .base import Autocast, SingleDevice, T


@lru_cache(maxsize=1)
def _host_group(world: dist.ProcessGroup | None, timeout: int) -> dist.ProcessGroup | None:
    # If gloo's threads free the last collective's tensors after Python has begun to shut down, the process aborts.
    # They need only a turn with the GIL, and destroy_process_group does not wait for them.
    atexit.register(time.sleep, 0.2)
    # Counts and results are on the host already; over NCCL, reading them back would drain the GPU's queue.
    if dist.get_backend(world) == "gloo":
        return None
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))


class Distributed(SingleDevice):
    def __init__(self, device: torch.device, autocast: Autocast, timeout: int) -> None:
        super().__init__(device, autocast)
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self._group = _host_group(dist.group.WORLD, timeout)

    def sum_counts(self, counts: Sequence[int]) -> torch.Tensor:
        totals = super().sum_counts(counts)
        dist.all_reduce(totals, group=self._group)
        return totals

    def model_to_wrap(self, model: torch.nn.Module, wrapped: torch.nn.Module) -> torch.nn.Module:
        if is_sharded(model):
            return model
        if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
            return wrapped
        # accelerate prepares a model once. After an evaluation it would leave out DDP, and each rank would train
        # alone; after a training it would keep a DDP that ignores the weights unfrozen since.
        from_accelerate = forget_preparation(wrapped)
        forget_preparation(model)
        return model if from_accelerate else wrapped

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value, group=self._group)
        return values
