"""Cross-entropy from hidden states, a chunk of positions at a time, with label smoothing in the same pass."""

from typing import Protocol

import torch
from torch import Tensor

# As (logits, least positions). On a CPU, 512 positions of a 32k vocabulary; fewer than the least would leave the
# products bound by memory. An accelerator needs four times as many to stay busy between two launches.
_CPU_CHUNK, _ACCELERATOR_CHUNK = (2**24, 256), (2**26, 1024)


def _chunk_rows(positions: int, vocabulary: int, device: str) -> int:
    logits, least = _CPU_CHUNK if device == "cpu" else _ACCELERATOR_CHUNK
    chunks = max(-(-positions // max(logits // vocabulary, least)), 1)
    return max(-(-positions // chunks), 1)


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
    ) -> tuple[Tensor, Tensor]:
        device, vocabulary = hidden.device.type, len(weight)
        product_type = weight.dtype
        if torch.is_autocast_enabled(device) and product_type != torch.float64:
            product_type = torch.get_autocast_dtype(device)
        sum_type = torch.promote_types(weight.dtype, torch.float32)
        hidden_grad = torch.empty_like(hidden) if train and ctx.needs_input_grad[0] else None
        weight_grad = torch.zeros_like(weight, dtype=sum_type) if train and ctx.needs_input_grad[1] else None
        nll, spread = hidden.new_zeros((), dtype=sum_type), hidden.new_zeros((), dtype=sum_type)

        size = _chunk_rows(len(hidden), vocabulary, device)
        with torch.autocast(device, enabled=False):
            matrix = weight.to(product_type)
            buffer = hidden.new_empty(size, vocabulary, dtype=product_type)
            for start in range(0, len(hidden), size):
                states = hidden[start : start + size].to(product_type)
                wanted = labels[start : start + size].unsqueeze(1)
                scores = torch.mm(states, matrix.T, out=buffer[: len(states)]).to(sum_type)
                if bias is not None:
                    scores += bias
                torch.log_softmax(scores, -1, out=scores)
                nll -= scores.gather(1, wanted).sum()
                if smoothing:
                    spread -= scores.sum() / vocabulary
                if hidden_grad is None and weight_grad is None:
                    continue
                # d loss / d logits = softmax - (1 - smoothing) * one_hot - smoothing / vocabulary
                scores.exp_().scatter_add_(1, wanted, scores.new_full(wanted.shape, smoothing - 1))
                if smoothing:
                    scores -= smoothing / vocabulary
                scores = scores.to(product_type)
                if hidden_grad is not None:
                    hidden_grad[start : start + size] = scores @ matrix
                if weight_grad is not None and product_type == sum_type:
                    weight_grad.addmm_(scores.T, states)
                elif weight_grad is not None:
                    weight_grad += scores.T @ states
        ctx.gradients = hidden_grad, weight_grad
        ctx.mark_non_differentiable(nll)
        return (1 - smoothing) * nll + smoothing * spread, nll

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _Context, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError("The lean loss supports one backward pass for each forward: set lean_loss=False.")
        # Scaled in place and handed over, since the weight's gradient is as large as the embedding.
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if gradient is None else gradient.mul_(scale) for gradient in gradients), None, None, None, None)


def summed_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """The smoothed and the unsmoothed loss of ``hidden @ weight.T + bias``, each summed over the positions."""
    return _ChunkedCrossEntropy.apply(hidden, weight, bias, labels, smoothing, torch.is_grad_enabled())
