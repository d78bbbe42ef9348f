"""A plain model with whole weights, made from one whose weights FSDP or ZeRO-3 has sharded."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from .hooks import Feature, require_hooks
from .internals import innermost_function, is_zero3_parameter

_ENGINES = ("torch.distributed.", "deepspeed.")
# Where torch.compile and activation checkpointing keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
# With these, `generate` would wait for the other ranks, and a call would go to the sharded module.
_MARKS = ("_is_fsdp_managed_module", "_compiled_call_impl")


def whole_size(model: nn.Module, ranks: int) -> int:
    """The number of weights on all ranks together."""
    local = sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in model.parameters())
    return local * ranks if FullyShardedDataParallel.fsdp_modules(model) else local


def whole_copy(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    """Every rank must call this. Beside the copy, it holds one block's weights at most."""
    require_hooks(Feature.WHOLE_COPY)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    copier = _Copier(device, dtype)
    result = copier.module(model)
    for twin in copier.modules.values():
        for name, value in vars(twin).items():
            # PEFT and the kernels library keep bound methods on modules.
            if isinstance(value, MethodType) and id(value.__self__) in copier.modules:
                vars(twin)[name] = MethodType(value.__func__, copier.modules[id(value.__self__)])
    return result


def _is_engines(function: Callable[..., object]) -> bool:
    return (getattr(innermost_function(function), "__module__", None) or "").startswith(_ENGINES)


def only_wraps_method(module: nn.Module, name: str) -> bool:
    """Whether an attribute of the object is its class's method again, under accelerate's or FSDP's decorators."""
    own = vars(module)[name]
    method = getattr(type(module), name, None)
    return callable(own) and callable(method) and innermost_function(own) is innermost_function(method)


class _Copier:
    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        self._device = device
        self._dtype = dtype
        self.modules: dict[int, nn.Module] = {}
        # Each original is kept, so that no later one can take its id.
        self._weights: dict[int, tuple[Tensor, nn.Parameter]] = {}

    def module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, FullyShardedDataParallel):
            with FullyShardedDataParallel.summon_full_params(module, recurse=False, writeback=False):
                return self.module(module.module)
        for name in _WRAPPED:
            inner = module._modules.get(name)
            if inner is not None:
                return self.module(inner)
        if id(module) not in self.modules:
            self.modules[id(module)] = self._twin(module)
        return self.modules[id(module)]

    def _twin(self, module: nn.Module) -> nn.Module:
        cls = type(module)
        if isinstance(module, FSDPModule):
            # FSDP2 gives a module a new class, which has the old one as its last base.
            cls = cls.__bases__[-1]
        twin = object.__new__(cls)
        for name, value in vars(module).items():
            if name.endswith("_hooks") and isinstance(value, dict):
                vars(twin)[name] = OrderedDict((key, hook) for key, hook in value.items() if not _is_engines(hook))
            elif name not in _MARKS and not only_wraps_method(module, name):
                vars(twin)[name] = value
        twin._parameters = {name: self._weight(weight) for name, weight in module._parameters.items()}
        twin._buffers = {name: self._buffer(buffer) for name, buffer in module._buffers.items()}
        twin._modules = {name: None if child is None else self.module(child) for name, child in module._modules.items()}
        twin._non_persistent_buffers_set = copy.copy(module._non_persistent_buffers_set)
        return twin

    def _buffer(self, buffer: Tensor | None) -> Tensor | None:
        return None if buffer is None else buffer.to(self._device)

    def _weight(self, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None:
            return None
        if id(parameter) not in self._weights:
            self._weights[id(parameter)] = parameter, nn.Parameter(self._gathered(parameter), requires_grad=False)
        return self._weights[id(parameter)][1]

    @torch.no_grad()
    def _gathered(self, parameter: nn.Parameter) -> Tensor:
        dtype = parameter.dtype
        if self._dtype is not None and parameter.is_floating_point():
            dtype = self._dtype
        if isinstance(parameter, DTensor):
            return parameter.to(parameter.device_mesh.device_type, dtype).full_tensor().to(self._device)  # type: ignore[attr-defined]
        if is_zero3_parameter(parameter):
            import deepspeed

            with deepspeed.zero.GatheredParameters([parameter]):
                return parameter.data.to(self._device, dtype, copy=True)
        return parameter.data.to(self._device, dtype, copy=True)
