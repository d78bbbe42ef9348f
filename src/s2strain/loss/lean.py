"""The loss without a batch x length x vocabulary tensor."""

import torch
from torch import Tensor, nn

from ..models import LayeredAdapter, NotApplicable
from ..models.eligibility import layered_adapter
from ..models.wrappers import has_user_hooks, is_overridden, unwrap
from ..types import IGNORED, Inputs
from ..upstream.patches import replacing_forward
from .chunked import summed_cross_entropy


def lean_adapter(model: nn.Module) -> LayeredAdapter:
    """Raises ``NotApplicable`` unless the model's logits are one plain product."""
    adapter = layered_adapter(model)
    head = adapter.head
    if type(head) is not nn.Linear or head.bias is not None or is_overridden(head, "forward") or has_user_hooks(head):
        raise NotApplicable("lm_head is wrapped, hooked or has a bias")
    if adapter.logits_bias is not None and adapter.logits_bias.requires_grad:
        raise NotApplicable("final_logits_bias is trained")
    if isinstance(model, nn.DataParallel):
        raise NotApplicable("DataParallel copies the model for each batch")
    return adapter


def lean_loss(
    model: nn.Module, adapter: LayeredAdapter, inputs: Inputs, smoothing: float, targets: int | None
) -> tuple[Tensor, Tensor]:
    """The mean smoothed and unsmoothed loss. Knowing the number of real ``targets`` saves a host read.

    The model's own forward runs, with ``lm_head`` standing in for the loss. That keeps the loss inside DDP's forward
    and inside mixed precision, and after whatever scaling the model applies.
    """
    labels = inputs["labels"].reshape(-1)
    ignored = labels == IGNORED
    if targets is None:
        targets = int((~ignored).sum())
    real = ignored.to(torch.uint8).argsort(stable=True)[:targets]
    losses: list[Tensor] = []

    def head(hidden: Tensor) -> Tensor:
        # Looked up inside the forward, where a wrapper may have put another tensor in its place.
        weight = adapter.head.weight
        states = hidden.reshape(len(labels), -1).index_select(0, real)
        losses.extend(summed_cross_entropy(states, weight, adapter.logits_bias, labels[real], smoothing))
        return hidden.new_empty(len(hidden), 0, len(weight))

    # DDP looks for unused parameters from what the module returns.
    with unwrap(model).register_forward_hook(lambda *_: losses[0]), replacing_forward(adapter.head, head):
        loss = model(**{**adapter.without_labels(inputs), "use_cache": False})
    return loss / max(targets, 1), losses[1] / max(targets, 1)
