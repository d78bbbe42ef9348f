"""Several processes over torch.distributed: DDP, FSDP and DeepSpeed."""

import pickle
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..models.wrappers import is_sharded
from ..upstream.internals import forget_preparation
from .base import Autocast, SingleDevice, T

# Whoever drops a collective last frees its tensors, which takes the GIL. If that is gloo's thread and Python has begun
# to shut down, the process aborts. So the last few stay alive here.
_recent_collectives: deque[dist.Work] = deque(maxlen=4)


def _wait_for(collective: dist.Work) -> None:
    _recent_collectives.append(collective)
    collective.wait()


@lru_cache(maxsize=1)
def _host_group(world: dist.ProcessGroup | None, timeout: int) -> dist.ProcessGroup | None:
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
        _wait_for(dist.all_reduce(totals, group=self._group, async_op=True))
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
        # As all_gather_object does, which gives no way to keep its collectives.
        payload = pickle.dumps(value)
        longest = int(self._stacked(torch.tensor([len(payload)], device="cpu")).max())
        # Unpickling ignores the padding.
        padded = torch.frombuffer(bytearray(payload).ljust(longest, b"\0"), dtype=torch.uint8)
        return [pickle.loads(part.numpy().data) for part in self._stacked(padded)]

    def _stacked(self, own: torch.Tensor) -> torch.Tensor:
        """Every rank's vector, in rank order."""
        stacked = own.new_empty(self.world_size, len(own))
        _wait_for(dist.all_gather(list(stacked), own, group=self._group, async_op=True))
        return stacked
