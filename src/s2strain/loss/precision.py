"""Many models compute their loss in the precision of their weights, which in bf16 is wrong in the third digit."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from ..models import adapter_for
from ..models.wrappers import is_overridden

_HALF = (torch.float16, torch.bfloat16)


def _to_float32(head: nn.Module, inputs: object, logits: object) -> object:
    if isinstance(logits, Tensor) and logits.dtype in _HALF:
        return logits.float()
    return logits


def float32_logits(model: nn.Module, forward_dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """Within the block the output layer gives float32. ``forward_dtype`` is what an engine casts the weights to."""
    adapter = adapter_for(model)
    # A forward of the user's own may pass the logits on to layers in half precision.
    if not adapter.can_generate or is_overridden(adapter.model, "forward"):
        return nullcontext()
    head = adapter.model.get_output_embeddings()
    if head is None or (forward_dtype or adapter.model.dtype) not in _HALF:
        return nullcontext()
    return head.register_forward_hook(_to_float32)
