"""The two products that turn d loss / d logits into the gradients of the head's input and of its weight."""

import torch
from torch import Tensor

# With room for rounding, since float16 ends just below 2^16.
_LARGEST_SUM = 2**15


class GradientProducts:
    """``matrix`` is the head's weight, in the type that the products are to have."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix

    def factor(self, gradient: Tensor) -> Tensor:
        """d loss / d logits as the two methods below take it. ``gradient`` may be overwritten."""
        return gradient.to(self._matrix.dtype)

    def of_states(self, factor: Tensor) -> Tensor:
        return factor @ self._matrix

    def add_of_weight(self, total: Tensor, factor: Tensor, states: Tensor) -> None:
        if total.dtype == factor.dtype:
            total.addmm_(factor.T, states)
        else:
            total += factor.T @ states


class Float16Products(GradientProducts):
    """They are made before the loss is scaled, so they need scales of their own, which are found on the device.

    Unscaled, a sum over many positions overflows, and the probability of a rare token rounds to zero.

    Args:
        reach: No element of d loss / d logits is larger, and a row's magnitudes add up to at most twice this.
    """

    def __init__(self, matrix: Tensor, reach: float) -> None:
        super().__init__(matrix)
        largest = torch.linalg.vector_norm(matrix, torch.inf).float().clamp(min=1)
        self._scale = _LARGEST_SUM / (2 * reach) / largest

    def factor(self, gradient: Tensor) -> Tensor:
        return super().factor(gradient.mul_(self._scale))

    def of_states(self, factor: Tensor) -> Tensor:
        return super().of_states(factor).float().div_(self._scale)

    def add_of_weight(self, total: Tensor, factor: Tensor, states: Tensor) -> None:
        # Each feature has its own unit, since a few are thousands of times larger than the rest.
        units = states.float().abs().sum(0).div_(2).clamp_(min=torch.finfo(torch.float16).tiny)
        total.addcmul_(factor.T @ (states / units).half(), units / self._scale)


def gradient_products(matrix: Tensor, reach: float) -> GradientProducts:
    if matrix.dtype == torch.float16:
        return Float16Products(matrix, reach)
    return GradientProducts(matrix)
