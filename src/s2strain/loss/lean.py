"""The loss without a batch x length x vocabulary tensor."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import shadow
from ..batching.collate import IGNORED
from ..decoding.eligibility import known_family
from ..decoding.recipe import NotApplicable
from ..introspection import base_model, has_user_hooks, is_overridden, unwrap
from .chunked import summed_cross_entropy


def check_lean(model: Any) -> None:
    known_family(model)
    base = base_model(model)
    head = base.lm_head
    if type(head) is not nn.Linear or head.bias is not None or is_overridden(head, "forward") or has_user_hooks(head):
        raise NotApplicable("lm_head is wrapped, hooked or has a bias")
    if getattr(getattr(base, "final_logits_bias", None), "requires_grad", False):
        raise NotApplicable("final_logits_bias is trained")
    if isinstance(model, nn.DataParallel):
        raise NotApplicable("DataParallel copies the model for each batch")


def with_decoder_inputs(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs without the labels, and with what the model would have derived from them."""
    base, rest = base_model(model), dict(inputs)
    labels = rest.pop("labels")
    if rest.get("decoder_input_ids") is not None or rest.get("decoder_inputs_embeds") is not None:
        return rest
    if hasattr(base, "prepare_decoder_input_ids_from_labels"):
        return {**rest, "decoder_input_ids": base.prepare_decoder_input_ids_from_labels(labels=labels)}
    shifted = nn.functional.pad(labels[:, :-1], (1, 0), value=base.config.decoder_start_token_id)
    return {**rest, "decoder_input_ids": shifted.masked_fill(shifted == IGNORED, base.config.pad_token_id)}


def lean_loss(model: Any, inputs: Mapping[str, Any], smoothing: float, targets: int | None) -> tuple[Tensor, Tensor]:
    """The mean smoothed and unsmoothed loss. Knowing the number of real ``targets`` saves a host read.

    The model's own forward runs, with ``lm_head`` standing in for the loss. That keeps the loss inside DDP's forward
    and inside mixed precision, and after whatever scaling the family applies.
    """
    base = base_model(model)
    labels = inputs["labels"].reshape(-1)
    ignored = labels == IGNORED
    if targets is None:
        targets = int((~ignored).sum())
    real = ignored.to(torch.uint8).argsort(stable=True)[:targets]
    losses: list[Tensor] = []

    def head(hidden: Tensor) -> Tensor:
        states = hidden.reshape(len(labels), -1).index_select(0, real)
        bias = getattr(base, "final_logits_bias", None)
        losses.extend(summed_cross_entropy(states, base.lm_head.weight, bias, labels[real], smoothing))
        return hidden.new_empty(len(hidden), 0, len(base.lm_head.weight))

    # DDP looks for unused parameters from what the module returns.
    hook = unwrap(model).register_forward_hook(lambda *_: losses[0])
    try:
        with shadow(base.lm_head, forward=head):
            loss = model(**{**with_decoder_inputs(model, inputs), "use_cache": False})
    finally:
        hook.remove()
    return loss / max(targets, 1), losses[1] / max(targets, 1)
