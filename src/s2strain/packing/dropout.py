"""Dropout. On a CPU, torch draws a number for each element in turn, which can take a fifth of a step."""

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16
# Below this, making a generator costs more than it saves.
_FEWEST_ELEMENTS = 4096


def dropout(values: Tensor, rate: float) -> Tensor:
    dropped = round(rate * _LEVELS)
    if values.device.type != "cpu" or values.numel() < _FEWEST_ELEMENTS or not 0 < dropped < _LEVELS:
        return nn.functional.dropout(values, rate) if rate else values
    # The seed is torch's, so a resume and a recomputed layer draw the same again.
    seed = int(torch.randint(2**62, ()))
    draws = np.random.SFC64(seed).random_raw(-(-values.numel() // 4)).view(np.uint16)[: values.numel()]
    kept = torch.from_numpy((draws >= dropped).view(np.uint8)).view(values.shape)
    return _Masked.apply(values, kept, _LEVELS / (_LEVELS - dropped))


def _scaled(values: Tensor, kept: Tensor, scale: float) -> Tensor:
    # One new tensor. A product with the mask itself would first convert that into another.
    factors = kept.to(values.dtype)
    return torch.addcmul(values.new_zeros(()), factors, values, value=scale, out=factors)


class _Masked(torch.autograd.Function):
    """Keeps one byte for each element."""

    @staticmethod
    def forward(context: torch.autograd.function.FunctionCtx, values: Tensor, kept: Tensor, scale: float) -> Tensor:
        context.save_for_backward(kept)
        vars(context)["scale"] = scale
        return _scaled(values, kept, scale)

    @staticmethod
    def backward(context: torch.autograd.function.BackwardCFunction, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (kept,) = context.saved_tensors
        return _scaled(gradients[0], kept, vars(context)["scale"]), None, None
