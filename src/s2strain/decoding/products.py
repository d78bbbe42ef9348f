"""Matrix products of a few dozen rows, which is what decoding mostly does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from .._compat import shadow
from .families import Family

# MKL takes about twice as long for `x @ W.T` as for `W @ x.T` in this range of rows, and no longer outside it.
_SLOW_ROWS = range(10, 60)


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    flat = inputs.reshape(-1, inputs.shape[-1])
    if len(flat) not in _SLOW_ROWS:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    # Left transposed in memory: the next product likes it that way, and the rest does not mind.
    product = (layer.weight @ flat.T).T
    return (product if layer.bias is None else product.add_(layer.bias)).view(*inputs.shape[:-1], -1)


@contextmanager
def quick_products(family: Family) -> Iterator[None]:
    """Changes nothing but on a CPU with MKL in float32. Needs no copy of the weights, as packing them would."""
    model = family.model
    with ExitStack() as stack:
        on_mkl = model.device.type == "cpu" and torch.backends.mkl.is_available()
        if on_mkl and model.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
            for module in (*family.decoder.modules(), model.lm_head):
                if type(module) is nn.Linear and "forward" not in vars(module):
                    stack.enter_context(shadow(module, forward=partial(_linear, module)))
        yield
