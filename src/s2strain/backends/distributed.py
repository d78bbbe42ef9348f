"""Several processes over torch.distributed: DDP, FSDP and DeepSpeed."""

from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._compat import forget_preparation
from ..introspection import is_sharded
from .base import SingleDevice


@lru_cache(maxsize=1)
def _host_group(world: Any, timeout: int) -> Any:
    # Counts and results are on the host already; over NCCL, reading them back would drain the GPU's queue.
    if dist.get_backend(world) == "gloo":
        return None
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))


class Distributed(SingleDevice):
    def __init__(self, device: torch.device, autocast: Any, timeout: int) -> None:
        super().__init__(device, autocast)
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self._group = _host_group(dist.group.WORLD, timeout)

    def sum_counts(self, counts: Sequence[int]) -> torch.Tensor:
        totals = super().sum_counts(counts)
        dist.all_reduce(totals, group=self._group)
        return totals

    def model_to_wrap(self, model: torch.nn.Module, wrapped: torch.nn.Module) -> torch.nn.Module:
        if is_sharded(model) or any(isinstance(module, DistributedDataParallel) for module in model.modules()):
            return wrapped
        # accelerate prepares a model once. After an evaluation it would leave out DDP, and each rank would train
        # alone; after a training it would keep a DDP that ignores the weights unfrozen since.
        from_accelerate = forget_preparation(wrapped)
        forget_preparation(model)
        return model if from_accelerate else wrapped

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._group)
        return values
