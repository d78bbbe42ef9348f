"""TPUs through torch-xla: one device, one process for each device, or SPMD."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.spmd as spmd
import torch_xla.runtime as runtime
from transformers.training_args import OptimizerNames, TrainingArguments

from ..errors import InputError
from ..types import Inputs
from ..upstream.hooks import Feature, require_hooks
from ..upstream.internals import drop_hub_kernels
from ..upstream.patches import masks_unread
from ..upstream.xla import raising_loader_errors
from .base import T
from .launch import end_job_if_rank_fails

_SMALLEST_PAYLOAD = 1024


class Xla:
    fixed_shapes = True
    # accelerate would set XLA_USE_BF16, which is deprecated and turns the weights and the optimizer to bf16 too.
    owns_precision = True

    def __init__(self, args: TrainingArguments) -> None:
        require_hooks(Feature.XLA)
        if args.fp16:
            raise InputError("XLA devices have no fp16 training: use bf16.")
        if args.optim == OptimizerNames.ADAMW_TORCH_FUSED:
            # The fused kernel rejects XLA tensors, and the compiler fuses the plain one anyway.
            args.optim = OptimizerNames.ADAMW_TORCH
        self.device = args.device
        self.rank = args.process_index
        self.world_size = args.world_size
        self._bf16 = args.mixed_precision == "bf16"
        end_job_if_rank_fails(self.world_size)
        self._mesh = None
        self.devices_per_process = 1
        if runtime.is_spmd():
            if runtime.process_count() > 1:
                raise InputError("xla_spmd drives the devices of one host. Across hosts, use torch_xla.launch.")
            self.devices_per_process = runtime.global_runtime_device_count()
            self._mesh = spmd.Mesh(np.arange(self.devices_per_process), (self.devices_per_process,), ("rows",))

    def sum_counts(self, counts: Sequence[int]) -> torch.Tensor:
        own = torch.tensor(counts, dtype=torch.int64)
        if self.world_size == 1:
            return own
        # In float32, which every TPU reduces; the digits of a split keep the sum exact for up to 4,096 ranks.
        digits = torch.stack([own % 4096, own // 4096 % 4096, own // 4096**2]).float().to(self.device)
        low, middle, high = xm.all_reduce(xm.REDUCE_SUM, digits).long()
        return low + 4096 * (middle + 4096 * high)

    def gather(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        payload = pickle.dumps(value)
        # A rendezvous compiles once for each size. Unpickling ignores the padding.
        size = max(1 << (len(payload) - 1).bit_length(), _SMALLEST_PAYLOAD)
        return [pickle.loads(part) for part in xm.rendezvous("s2strain.gather", payload.ljust(size, b"\0"))]

    def scalar(self, value: int) -> torch.Tensor:
        # Sent as data: `torch.full` would write the value into the graph.
        return torch.tensor([value]).to(self.device)[0]

    def shard(self, batch: Inputs) -> None:
        if self._mesh is None:
            return
        for value in batch.values():
            if isinstance(value, torch.Tensor) and value.device.type == "xla" and value.ndim:
                spmd.mark_sharding(value, self._mesh, ("rows", *[None] * (value.ndim - 1)))

    def adopt(self, model: torch.nn.Module) -> None:
        drop_hub_kernels(model)
        if self.world_size == 1:
            return
        # As DDP does. Ranks that are threads draw from one generator, so even a seeded script gives them other weights.
        tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
        if len(set(self.gather(tuple((tensor.shape, tensor.dtype) for tensor in tensors)))) > 1:
            raise InputError(
                "The ranks' models differ in their weights' shapes, types or ties. Build the same model on each, and "
                "import s2strain at the top of the script, so that ranks which share a process load in turns."
            )
        if all(tensor.device.type == "xla" for tensor in tensors):
            self._take_from_rank_zero(tensors)

    @torch.no_grad()
    def _take_from_rank_zero(self, tensors: list[torch.Tensor]) -> None:
        # Not by a product with 0, as in torch-xla's broadcast: that turns a mask's infinities into NaN.
        is_first = self.scalar(self.rank) == 0
        for tensor in tensors:
            tensor.copy_(torch.where(is_first, tensor, torch.zeros_like(tensor)))
        xm.all_reduce(xm.REDUCE_SUM, tensors)
        torch_xla.sync()

    def reading_batches(self) -> AbstractContextManager[object]:
        return raising_loader_errors()

    def model_to_wrap(self, model: torch.nn.Module, wrapped: torch.nn.Module) -> torch.nn.Module:
        return wrapped

    def scale_gradients(self, model: torch.nn.Module, factor: torch.Tensor) -> None:
        factor = factor.reshape(1).to(self.device)[0]
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        # Every forward pass runs in here. Reading a mask would stall it, and compile another graph for a full one.
        with torch.autocast("xla", dtype=torch.bfloat16, enabled=self._bf16), masks_unread("xla"):
            yield

    @contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        seed = xm.get_rng_state()
        with torch.random.fork_rng([]):
            yield
        xm.set_rng_state(seed)

    def flush(self) -> None:
        torch_xla.sync()

    def synchronize(self) -> None:
        torch_xla.sync(wait=True)

    def compilations(self) -> int | None:
        compiled = metrics.metric_data("CompileTime")
        return compiled[0] if compiled else 0
