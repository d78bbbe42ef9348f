"""What the trainer needs from a device, and its simplest provider."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Protocol, TypeVar

import torch

from ..logs import get_logger
from ..types import Inputs
from ..upstream.hooks import Feature, missing_hook
from ..upstream.internals import scale_in_place

T = TypeVar("T")
Autocast = Callable[[], AbstractContextManager[object]]


class Backend(Protocol):
    device: torch.device
    rank: int
    world_size: int
    devices_per_process: int
    """How many devices share each batch of this process, beyond what upstream's batch size counts."""
    fixed_shapes: bool
    """Whether each new tensor shape costs a compilation."""
    owns_precision: bool
    """Whether ``autocast`` takes the place of accelerate's mixed precision."""

    def sum_counts(self, counts: Sequence[int]) -> torch.Tensor:
        """Add integers over all ranks, without waiting for the device."""

    def gather(self, value: T) -> list[T]:
        """Every rank's picklable ``value``, in rank order. Also a barrier."""

    def scalar(self, value: int) -> torch.Tensor:
        """``value`` on the device, without waiting for it."""

    def shard(self, batch: Inputs) -> None:
        """Spread the rows of a placed batch over this process's devices."""

    def adopt(self, model: torch.nn.Module) -> None:
        """Before a training or an evaluation: make a placed model fit to run. Every rank must call this."""

    def reading_batches(self) -> AbstractContextManager[object]:
        """Around the use of a loader that accelerate has prepared."""

    def model_to_wrap(self, model: torch.nn.Module, wrapped: torch.nn.Module) -> torch.nn.Module:
        """What a training starts from, given what earlier evaluations and trainings have wrapped ``model`` in."""

    def scale_gradients(self, model: torch.nn.Module, factor: torch.Tensor) -> None:
        """``factor`` is derived from ``sum_counts``."""

    def autocast(self) -> AbstractContextManager[object]:
        """The mixed precision that training runs under."""

    def keeping_random_state(self) -> AbstractContextManager[object]:
        """Random numbers drawn within the block are drawn again after it."""

    def flush(self) -> None:
        """Start the work that a lazy device has only recorded."""

    def synchronize(self) -> None:
        """Wait until the device is idle."""

    def compilations(self) -> int | None:
        """How many graphs have been compiled, where that happens."""


class SingleDevice:
    rank = 0
    world_size = 1
    devices_per_process = 1
    fixed_shapes = False
    owns_precision = False

    def __init__(self, device: torch.device, autocast: Autocast) -> None:
        self.device = device
        self._autocast = autocast

    def sum_counts(self, counts: Sequence[int]) -> torch.Tensor:
        return torch.tensor(counts, dtype=torch.int64)

    def gather(self, value: T) -> list[T]:
        return [value]

    def scalar(self, value: int) -> torch.Tensor:
        return torch.full((), value, device=self.device)

    def shard(self, batch: Inputs) -> None:
        pass

    def adopt(self, model: torch.nn.Module) -> None:
        pass

    def reading_batches(self) -> AbstractContextManager[object]:
        return nullcontext()

    def model_to_wrap(self, model: torch.nn.Module, wrapped: torch.nn.Module) -> torch.nn.Module:
        return wrapped

    def scale_gradients(self, model: torch.nn.Module, factor: torch.Tensor) -> None:
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        if not self._scales_at_once:
            for gradient in gradients:
                gradient.mul_(float(factor))
            return
        # One call cannot take both sharded and plain tensors.
        for kind in set(map(type, gradients)):
            scale_in_place([gradient for gradient in gradients if type(gradient) is kind], float(factor))

    @cached_property
    def _scales_at_once(self) -> bool:
        missing = missing_hook(Feature.FUSED_SCALING)
        if missing is not None:
            get_logger().info(f"Gradients are scaled one by one: {missing}.")
        return missing is None

    def autocast(self) -> AbstractContextManager[object]:
        return self._autocast()

    def keeping_random_state(self) -> AbstractContextManager[object]:
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [])

    def flush(self) -> None:
        pass

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def compilations(self) -> int | None:
        return None
