"""Quicker float32 matrix products on CPUs, where torch's choice of kernel is poor for evaluation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TypeGuard

import torch
from torch import Tensor, nn

from ..upstream.internals import has_onednn_linear, onednn_linear
from ..upstream.patches import replacing_forward

Product = Callable[[Tensor, Tensor], Tensor]
"""``rows @ weight.T``. It may come transposed in memory: the next product likes that, and the rest does not mind."""


def mkl_product(rows: Tensor, weight: Tensor) -> Tensor:
    # In this range MKL takes up to three times as long for `x @ W.T` as for `W @ x.T`. Above it, on Intel's processors,
    # copying the transposed result costs more than the product gains.
    if 2 <= len(rows) < 60:
        return (weight @ rows.contiguous().T).T
    return rows @ weight.T


def onednn_product(rows: Tensor, weight: Tensor) -> Tensor:
    # oneDNN repacks its second operand at every call, so that should be the smaller one.
    if len(rows) <= 96:
        return onednn_linear(weight, rows).T
    return onednn_linear(rows, weight)


def intel_product(rows: Tensor, weight: Tensor) -> Tensor:
    # For a few rows, MKL spends longer on repacking a large weight than on the product. oneDNN reads it in place.
    if 4 <= len(rows) <= 32 and weight.numel() >= 2**19:
        return onednn_product(rows, weight)
    return mkl_product(rows, weight)


@cache
def _best_product() -> Product | None:
    if not torch.backends.mkl.is_available():
        return None
    # On some of AMD's processors MKL runs at less than half of oneDNN's speed, and on the others about level.
    info = Path("/proc/cpuinfo")
    on_amd = info.exists() and "AuthenticAMD" in info.read_text()
    if not has_onednn_linear():
        return mkl_product
    return onednn_product if on_amd else intel_product


def _is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    if type(module) is not nn.Linear or "forward" in vars(module):
        return False
    return type(module.weight) is nn.Parameter and module.weight.is_cpu and module.weight.dtype == torch.float32


def product_for(weight: Tensor) -> Product | None:
    """``None`` where torch's own choice stands."""
    if weight.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
        return _best_product()
    return None


def is_replacement(forward: object) -> bool:
    return isinstance(forward, partial) and forward.func is _linear


def _linear(product: Product, contiguous: bool, layer: nn.Linear, inputs: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu") or not inputs.numel():
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    result = product(inputs.reshape(-1, inputs.shape[-1]), layer.weight)
    if contiguous:
        result = result.contiguous()
    if layer.bias is not None:
        result.add_(layer.bias)
    return result.view(*inputs.shape[:-1], result.shape[1])


@contextmanager
def fast_cpu_matmul(model: nn.Module, contiguous: bool) -> Iterator[None]:
    """For inference only. Needs no copy of the weights, as packing them would."""
    product = _best_product()
    with ExitStack() as stack:
        for module in model.modules():
            if product is not None and _is_plain_linear(module):
                stack.enter_context(replacing_forward(module, partial(_linear, product, contiguous, module)))
        yield
