"""A model's layers as fewer operators, since on a GPU a step costs what its launches cost.

Only layers that are exactly upstream's are replaced. Any other, such as a quantised one, is called as it is. The model
itself is never changed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from ..upstream.internals import forward_hooks, runs_hub_kernel
from . import cpu_matmul

if TYPE_CHECKING:
    from peft.tuners.lora import Linear as LoraLinear

TensorFunction = Callable[[Tensor], Tensor]


@dataclass
class WeightBudget:
    """Bytes that copies of weights may still take."""

    left: int

    def take(self, size: int) -> bool:
        if size > self.left:
            return False
        self.left -= size
        return True


def _is_unchanged(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    is_own = forward is None or cpu_matmul.is_replacement(forward) or runs_hub_kernel(module)
    return is_own and not forward_hooks(module)


def _without_hub_kernel(module: nn.Module) -> TensorFunction:
    """torch's operators are known to take strided inputs, and to be fit for a graph."""
    if runs_hub_kernel(module) and _is_unchanged(module):
        return partial(type(module).forward, module)
    return module


def _is_plain(module: nn.Module) -> bool:
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and _is_unchanged(module)


def _autocast_type(like: Tensor) -> torch.dtype | None:
    if torch.is_autocast_enabled(like.device.type) and like.dtype != torch.float64:
        return torch.get_autocast_dtype(like.device.type)
    return None


class _Adapted(NamedTuple):
    """``base(x) + x @ down.T @ up.T``."""

    base: nn.Module
    factors: tuple[Tensor, Tensor] | None = None


def _without_lora(module: nn.Module) -> _Adapted:
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return _Adapted(module)
    layer = cast("LoraLinear", module)
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.merged or layer.disable_adapters or len(names) != 1 or getattr(layer, "lora_variant", True):
        return _Adapted(module)
    down, up = (cast(nn.Linear, side[names[0]]) for side in (layer.lora_A, layer.lora_B))
    if not (_is_unchanged(layer) and all(map(_is_plain, (layer.base_layer, down, up)))) or up.bias is not None:
        return _Adapted(module)
    return _Adapted(layer.base_layer, (down.weight, up.weight * layer.scaling[names[0]]))


class FusedLinear:
    """Linear layers that share their input, (tokens, width), as one whose outputs lie side by side.

    LoRA's factors are fused with each other, and not into the weight: half precision would round a small update away.
    """

    def __init__(self, layers: Sequence[nn.Module], room: WeightBudget) -> None:
        parts = list(map(_without_lora, layers))
        self._bases: list[TensorFunction] = [part.base for part in parts]
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None
        self._factors: tuple[Tensor, Tensor] | None = None
        self._product: cpu_matmul.Product | None = None
        if not all(_is_plain(part.base) for part in parts):
            self._bases = list(layers)
            return
        bases = [cast(nn.Linear, part.base) for part in parts]
        first = bases[0].weight
        dtype = _autocast_type(first) or first.dtype
        # Autocast keeps its copy of a weight that is trained, and makes a frozen one's again at every call.
        copies = len(bases) > 1 or (dtype != first.dtype and not first.requires_grad)
        if copies and room.take(sum(base.weight.numel() for base in bases) * dtype.itemsize):
            self._weight = torch.cat([base.weight.to(dtype) for base in bases])
            if any(base.bias is not None for base in bases):
                biases = (first.new_zeros(len(base.weight)) if base.bias is None else base.bias for base in bases)
                self._bias = torch.cat(list(biases)).to(dtype)
        elif len(bases) == 1:
            self._weight = first
            self._bias = bases[0].bias
        if self._weight is not None:
            self._product = cpu_matmul.product_for(self._weight)
        if any(part.factors for part in parts):
            empty = [(first.new_zeros(0, first.shape[1]), first.new_zeros(len(base.weight), 0)) for base in bases]
            pairs = [[each.to(dtype) for each in part.factors or none] for part, none in zip(parts, empty, strict=True)]
            self._factors = torch.cat([down for down, _ in pairs]).T, torch.block_diag(*(up for _, up in pairs)).T

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._weight is None:
            outputs = [base(inputs) for base in self._bases]
            result = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
        elif self._product is None:
            result = nn.functional.linear(inputs, self._weight, self._bias)
        else:
            result = self._product(inputs, self._weight)
            if self._bias is not None:
                result.add_(self._bias)
        return self._add_update(result, inputs)

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        """``residual + self(inputs)``, in the residual's place where their types allow it."""
        weight = self._weight
        bare = self._bias is None and self._product is None
        if weight is not None and bare and residual.dtype == weight.dtype and _autocast_type(weight) is None:
            return self._add_update(residual.addmm_(inputs, weight.T), inputs)
        result = self(inputs)
        if residual.itemsize >= result.itemsize:
            return residual.add_(result)
        return residual + result

    def _add_update(self, result: Tensor, inputs: Tensor) -> Tensor:
        if self._factors is None:
            return result
        down, up = self._factors
        return result.addmm_(inputs @ down, up)


def fused_norm(norm: nn.Module) -> TensorFunction:
    """Upstream writes the RMS norms of T5 and Llama out as six operators."""
    plain = _without_hub_kernel(norm)
    epsilon = getattr(norm, "variance_epsilon", None)
    if epsilon is None or not type(norm).__module__.startswith("transformers.models.") or not _is_unchanged(norm):
        return plain
    weight = cast(Tensor, norm.weight)

    def rms_norm(hidden: Tensor) -> Tensor:
        if hidden.dtype != weight.dtype:
            return plain(hidden)
        return nn.functional.rms_norm(hidden, weight.shape, weight, epsilon)

    return rms_norm


def fused_activation(activation: nn.Module) -> TensorFunction:
    """Flan-T5's is written out as eight."""
    if type(activation) is NewGELUActivation and _is_unchanged(activation):
        return partial(nn.functional.gelu, approximate="tanh")
    return _without_hub_kernel(activation)
