"""Cross-entropy from hidden states, a chunk of positions at a time, with label smoothing in the same pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .products import gradient_products

# As (logits, least positions). On a CPU, 512 positions of a 32k vocabulary; fewer than the least would leave the
# products bound by memory. An accelerator needs four times as many to stay busy between two launches.
_CPU_CHUNK = 2**24, 256
_ACCELERATOR_CHUNK = 2**26, 1024


def _chunk_rows(positions: int, vocabulary: int, device: str) -> int:
    logits, least = _CPU_CHUNK if device == "cpu" else _ACCELERATOR_CHUNK
    chunks = max(-(-positions // max(logits // vocabulary, least)), 1)
    return max(-(-positions // chunks), 1)


@dataclass
class SoftTargets:
    """A teacher's side of the loss. The pass leaves the sums of the two terms here.

    Args:
        logits: The teacher's at some of the positions, from a product in the given type.
    """

    logits: Callable[[slice, torch.dtype], Tensor]
    weight: float
    temperature: float
    cross_entropy: Tensor | float = 0.0
    divergence: Tensor | float = 0.0
    """Times the temperature squared."""

    def add(self, scores: Tensor, rows: slice, product_type: torch.dtype) -> Tensor:
        """Returns this term's part of d loss / d logits."""
        temperature = self.temperature
        own = softened(scores, temperature)
        taught = softened(self.logits(rows, product_type).to(scores.dtype), temperature)
        gaps = taught - own
        self.divergence = self.divergence + temperature**2 * gaps.mul_(taught.exp_()).sum()
        return own.exp_().sub_(taught).mul_(self.weight * temperature)


def softened(logits: Tensor, temperature: float) -> Tensor:
    """Log-probabilities that are finite also for a banned token, whose 0 x infinity would be NaN."""
    return torch.log_softmax(logits / temperature, -1).clamp(min=-1e4)


class _Context(Protocol):
    needs_input_grad: tuple[bool, ...]
    gradients: tuple[Tensor | None, Tensor | None] | None

    def mark_non_differentiable(self, *outputs: Tensor) -> None: ...


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Gradients are made while each chunk's logits exist, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: _Context,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        smoothing: float,
        train: bool,
        soft: SoftTargets | None,
    ) -> tuple[Tensor, Tensor]:
        device = hidden.device.type
        vocabulary = len(weight)
        product_type = weight.dtype
        if torch.is_autocast_enabled(device) and product_type != torch.float64:
            product_type = torch.get_autocast_dtype(device)
        sum_type = torch.promote_types(weight.dtype, torch.float32)
        hidden_grad = None
        if train and ctx.needs_input_grad[0]:
            # Not in float16, in which the loss scale itself would overflow.
            hidden_grad = torch.empty_like(hidden, dtype=sum_type if hidden.dtype == torch.float16 else hidden.dtype)
        weight_grad = None
        if train and ctx.needs_input_grad[1]:
            weight_grad = torch.zeros_like(weight, dtype=sum_type)
        nll = hidden.new_zeros((), dtype=sum_type)
        spread = hidden.new_zeros((), dtype=sum_type)

        size = _chunk_rows(len(hidden), vocabulary, device)
        with torch.autocast(device, enabled=False):
            matrix = weight.to(product_type)
            products = None
            if hidden_grad is not None or weight_grad is not None:
                products = gradient_products(matrix, reach=max(soft.temperature, 1) if soft else 1)
            buffer = hidden.new_empty(size, vocabulary, dtype=product_type)
            for start in range(0, len(hidden), size):
                states = hidden[start : start + size].to(product_type)
                wanted = labels[start : start + size].unsqueeze(1)
                scores = torch.mm(states, matrix.T, out=buffer[: len(states)]).to(sum_type)
                if bias is not None:
                    scores += bias
                pull = soft.add(scores, slice(start, start + size), product_type) if soft else None
                torch.log_softmax(scores, -1, out=scores)
                nll -= scores.gather(1, wanted).sum()
                if smoothing:
                    spread -= scores.sum() / vocabulary
                if products is None:
                    continue
                # d loss / d logits = softmax - (1 - smoothing) * one_hot - smoothing / vocabulary
                scores.exp_().scatter_add_(1, wanted, scores.new_full(wanted.shape, smoothing - 1))
                if smoothing:
                    scores -= smoothing / vocabulary
                if soft is not None and pull is not None:
                    scores.mul_(1 - soft.weight).add_(pull)
                factor = products.factor(scores)
                if hidden_grad is not None:
                    hidden_grad[start : start + size] = products.of_states(factor)
                if weight_grad is not None:
                    products.add_of_weight(weight_grad, factor, states)
        ctx.gradients = hidden_grad, weight_grad
        ctx.mark_non_differentiable(nll)
        loss = (1 - smoothing) * nll + smoothing * spread
        if soft is not None:
            soft.cross_entropy = loss
            loss = (1 - soft.weight) * loss + soft.weight * soft.divergence
        return loss, nll

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _Context, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError("The lean loss supports one backward pass for each forward: set lean_loss=False.")
        # Scaled in place and handed over, since the weight's gradient is as large as the embedding.
        gradients = ctx.gradients
        ctx.gradients = None
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(scale)
        return *gradients, None, None, None, None, None


def summed_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    smoothing: float,
    soft: SoftTargets | None = None,
) -> tuple[Tensor, Tensor]:
    """The smoothed and the unsmoothed loss of ``hidden @ weight.T + bias``, each summed over the positions.

    With ``soft``, the first is mixed with the divergence from the teacher.
    """
    return _ChunkedCrossEntropy.apply(hidden, weight, bias, labels, smoothing, torch.is_grad_enabled(), soft)
